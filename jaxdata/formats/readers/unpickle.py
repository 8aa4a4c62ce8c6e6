"""Reads pickles of arrays, lists and dicts without running anything that they name."""

import io
import math
import mmap
import pickle
import pickletools
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from jaxdata.errors import DataError

MAX_BYTES = 1 << 30
# Older protocols hold an array as text, which is decoded and then encoded again.
_COPIES_IN_MEMORY = 3


def read_limited(path: Path) -> bytes:
    """Reads a whole file, unless it has more than `MAX_BYTES`."""
    if (size := path.stat().st_size) > MAX_BYTES:
        raise DataError(
            f"{path} has {size:,} bytes; the limit is {MAX_BYTES:,}. Convert it to npz."
        )
    return path.read_bytes()


def require_memory(name: object, size: int) -> None:
    """Raises unless there is enough free memory to unpickle `size` bytes of values."""
    if (needed := _COPIES_IN_MEMORY * size) > (free := psutil.virtual_memory().available):
        raise DataError(
            f"{name} needs up to {needed:,} bytes of memory to unpickle, and {free:,} are free. "
            "Convert it to npz on a larger machine."
        )


def unpickle_file(path: Path) -> Any:
    """Unpickles a file of any size that fits in memory."""
    require_memory(path, size := path.stat().st_size)
    if not size:  # An empty file cannot be mapped.
        return unpickle(path, b"")
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return unpickle(path, data)


def unpickle(name: object, data: bytes | mmap.mmap) -> Any:
    """Returns the object in `data`. Its arrays are wrapped, and `plain` unwraps one."""
    stream: Any = io.BytesIO(data) if isinstance(data, bytes) else data
    try:
        # The unpickler allocates for the lengths and memo indices that it is told, so check first.
        for opcode, argument, _ in pickletools.genops(stream):
            if opcode.name.endswith("PUT") and argument > len(data):  # type: ignore[operator]
                raise pickle.UnpicklingError("a memo index is out of range")
        stream.seek(0)
        return _Unpickler(stream, encoding="latin1").load()
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise DataError(
            f"{name} is cut off, damaged or holds more than arrays ({error}). "
            "Fetch it again, or save its arrays with np.savez."
        ) from None


def plain(value: Any) -> Any:
    """The NumPy array that an unpickled value stands for, or else the value itself."""
    return value.array if isinstance(value, _Array) else value


def text(value: Any) -> str:
    """Returns a key or a name as text. Python 2 wrote these as bytes."""
    if isinstance(value, bytes):
        return value.decode("utf-8-sig", "replace")
    return value if isinstance(value, str) else type(value).__name__


def integers(name: object, value: Any) -> Any:
    """Checks that labels are an array or a flat list. Nested lists could expand to terabytes."""
    flat = isinstance(value, list | tuple) and all(isinstance(item, int) for item in value)
    if not (flat or isinstance(value, np.ndarray)):
        raise DataError(f"{name}: the labels are not a list of integers. Fetch or write it again.")
    return value


class _DType:
    """Stands in for `np.dtype`, whose own `__setstate__` trusts its input."""

    def __init__(self, code: str, *_: object) -> None:
        self.dtype = np.dtype(str(code))
        if self.dtype.kind not in "biufUS":
            raise pickle.UnpicklingError(f"an array has dtype {self.dtype}")

    def __setstate__(self, state: tuple) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    """Stands in for `np.ndarray`, which would allocate whatever shape it is told."""

    array: np.ndarray | None = None

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: tuple) -> None:
        shape, dtype, fortran, data = state[-4:]
        self.array = _from_buffer(data, dtype, shape, "F" if fortran else "C")


def _from_buffer(
    data: Any, dtype: _DType, shape: tuple[int, ...], order: Any = "C", axes: Any = None
) -> np.ndarray:
    """Under protocol 5, NumPy writes a transposed array as it lies in memory, with its `axes`."""
    raw = data.encode("latin1") if isinstance(data, str) else data
    flat = np.frombuffer(raw, dtype.dtype, math.prod(shape))
    return flat.reshape(shape, order=order) if axes is None else flat.reshape(shape).transpose(axes)


def _admitted() -> dict[tuple[str, str], Any]:
    # Fresh callables for each name, since a pickle can set attributes on whatever it is handed.
    names: dict[tuple[str, str], Any] = {
        ("numpy", "ndarray"): None,
        ("numpy", "dtype"): lambda *arguments: _DType(*arguments),
        ("_codecs", "encode"): lambda text, _: text.encode("latin1"),
        ("__builtin__", "bytes"): lambda: b"",
        ("collections", "OrderedDict"): lambda: {},
    }
    for core in ("numpy.core", "numpy._core"):
        names[f"{core}.multiarray", "_reconstruct"] = lambda *_: _Array()
        names[f"{core}.multiarray", "scalar"] = lambda dtype, data: _from_buffer(
            data, dtype, ()
        ).item()
        names[f"{core}.numeric", "_frombuffer"] = lambda *arguments: _from_buffer(*arguments)
    return names


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        admitted = _admitted()
        if (module, name) not in admitted:
            raise pickle.UnpicklingError(f"it names {module}.{name}, which is never run")
        return admitted[module, name]
