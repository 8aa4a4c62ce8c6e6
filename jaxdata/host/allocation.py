"""Spares the copies and page faults of batches whose memory another library has allocated."""

import functools

import numpy as np

from jaxdata.io.byte_stores import address_of

_COPIED_BYTES = 128 << 10
_LARGEST_KEPT_BYTES = 31 << 20  # glibc adapts to blocks of up to 32 MiB.


@functools.cache
def reuse_freed_memory() -> None:
    """Makes glibc's `malloc` keep the memory of one batch for the next.

    It returns free memory to the system once that exceeds twice the largest block that the process
    has freed so far. The arrays that XLA or TensorFlow need for one batch are more than that, so
    each batch would fault in its pages anew. Freeing one large block, which is never touched,
    raises the limit. Unlike `mallopt`, this leaves a user's own settings for `malloc` in force.
    """
    np.empty(_LARGEST_KEPT_BYTES, np.uint8)


def taken_over(array: np.ndarray) -> np.ndarray:
    """Makes a writable array of a read-only result, whose memory nothing else goes on to use."""
    if array.nbytes < _COPIED_BYTES:  # Small ones can be constants that later batches share.
        return array.copy()
    # The array interface has no names for bfloat16 and the 8-bit floats.
    return np.asarray(_Writable(array.view(f"V{array.itemsize}"))).view(array.dtype)


class _Writable:
    """Presents the memory of a read-only array to NumPy as writable, and keeps it alive."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self.__array_interface__ = {**array.__array_interface__, "data": (address_of(array), False)}
