"""Byte stores and arrays that cannot be mapped, so that their rows are fetched before each use."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

from jaxdata.errors import DataError
from jaxdata.io.byte_stores import DataFile, mapped_file_of, starts_of

NARROW_ROW_BYTES = 256
"""Narrower rows, such as labels and captions, are not worth a request each, and are copied."""


class FetchedBytes:
    """A byte store of files laid end to end, as `starts_of` places them, that is read by range.

    A subclass serves files whose rows are not plain ranges, as in ArrayRecord. Its offsets are then
    its own: `extents` says which bytes of the files a row needs, `unpacked` does the work that all
    rows of that extent share, and `content` makes one row. Both raise `DataError` on damage.

    Attributes:
      shares_extents: Whether many rows may lie in one extent, so that it is kept once unpacked.
    """

    shares_extents = False

    def __init__(self, files: Sequence[DataFile]) -> None:
        self.files = tuple(files)
        self.crcs: dict[tuple[int, int], int] = {}
        self.starts = starts_of([file.size for file in self.files])

    @functools.cached_property
    def version(self) -> tuple[Any, ...]:
        return tuple((file.size, file.version) for file in self.files)

    @functools.cached_property
    def identities(self) -> np.ndarray:
        """uint64 `[files]`: a hash of each file's name and version."""
        texts = (repr((file.name, file.size, file.version)).encode() for file in self.files)
        return np.frombuffer(b"".join(hashlib.sha256(x).digest()[:8] for x in texts), np.uint64)

    def bytes_from(self, offset: int) -> np.ndarray:
        raise DataError(
            f"{self.files[0].name} is read by range, and this needs all of it at once. "
            "Load it without cache_bytes, or save a local copy with jd.save."
        )

    def places_of(self, offsets: Any) -> Any:
        """Which of the files each offset lies in."""
        return np.searchsorted(self.starts, offsets, side="right") - 1

    def extents(self, offsets: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The ranges of the files that hold some rows, as offsets and lengths, each `[N]`."""
        return offsets, lengths

    def unpacked(self, offset: int, extent: memoryview) -> Any:
        """What `content` needs of the bytes of an extent, which holds the row at `offset`."""
        return extent

    def content(self, offset: int, length: int, unpacked: Any) -> bytes | memoryview:
        """The row at `offset`, given its unpacked extent."""
        return unpacked

    def read(self, offset: int, length: int) -> bytes:
        """Fetches one row now."""
        (start,), (size,) = self.extents(np.array([offset]), np.array([length]))
        extent = self.span(int(start), int(size))
        return bytes(self.content(offset, length, self.unpacked(offset, memoryview(extent))))

    def span(self, start: int, size: int) -> bytes:
        """Fetches an extent now. It may go on in the next file, as in the pieces of a store."""
        if not size:
            return b""
        file, begin, end = self.within_file(start, size)
        return file.read(begin, end) + self.span(start + end - begin, size - (end - begin))

    def within_file(self, start: int, size: int) -> tuple[DataFile, int, int]:
        """The file in which an extent starts, and where its bytes there start and stop."""
        place = self.places_of(start)
        first, end = self.starts[place : place + 2].tolist()
        return self.files[place], start - first, min(start + size, end) - first


@dataclasses.dataclass(frozen=True, eq=False)
class FetchedArray:
    """The C-ordered array that lies in `store` from `offset` on, and stays there."""

    store: FetchedBytes
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]


def with_crc(array: Any, crc: int, header: bytes = b"") -> Any:
    """Notes the CRC-32 that a file holds of `header` and then a mapped or fetched array's bytes.

    Fingerprints then cover the array without reading it. Returns the array.
    """
    crc ^= zlib_ng.crc32_combine(zlib_ng.crc32(header), 0, array.nbytes)
    if isinstance(array, FetchedArray):
        array.store.crcs[array.offset, array.nbytes] = crc
    elif array.size and (file := mapped_file_of(array)):
        file.crcs[file.offset_of(array), array.nbytes] = crc
    return array
