"""Pickles of arrays, lists and dicts, which are read without running anything that they name."""

import contextlib
import io
import math
import mmap
import pickle
import pickletools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import psutil

from jaxdata.data.columns import chunks
from jaxdata.data.fields import make_column
from jaxdata.data.source import Source
from jaxdata.errors import DataError, MissingFileError
from jaxdata.formats.arrays.named import Copied
from jaxdata.formats.arrays.numpy_files import has_suffix
from jaxdata.formats.arrays.parts import ArrayOptions, sources_of
from jaxdata.formats.meaning import Numbering
from jaxdata.io.tree import Node

# A protocol from 2 on, and then the start of a frame, dict, list, tuple or class name.
_START = re.compile(rb"\x80[\x02-\x05][\x95}\](c]")
_FOLD = re.compile(r"data_fold_(0|[1-9][0-9]*)\.pkl")
# Older protocols hold an array as text, which is decoded and then encoded again.
_COPIES_IN_MEMORY = 3
_NUMBERS = (bool, int, float)


def is_pickle(file: Node) -> bool:
    return has_suffix(file, ".pkl", ".pickle") or bool(_START.match(file.head()))


class Pickled(Copied):
    """The arrays of a pickled dict, tuple or array."""

    def __init__(self, file: Node) -> None:
        def find() -> Iterator[tuple[str, Any]]:
            for key, value in sorted(named_values(file, _content(file)).items()):
                file.tree.require_room(file, _size(rows := rows_of(f"{file}: {key!r}", value)))
                yield key, rows

        super().__init__("pickle", file, file.tree.identity([file]), find, [file])


def named_values(name: object, content: Any) -> dict[str, Any]:
    """What was unpickled, by key. Arrays without one get the names that `np.savez` would give."""
    content = (content,) if isinstance(content, np.ndarray) else content
    if isinstance(content, tuple):
        content = {f"arr_{number}": value for number, value in enumerate(content)}
    if not isinstance(content, dict):
        raise DataError(
            f"{name} holds a {type(content).__name__}, not a dict of arrays. Read it yourself, "
            "and pass its arrays to jd.from_arrays."
        )
    return {text(key): _plain(x) for key, x in content.items() if isinstance(key, str | bytes)}


def text(value: Any) -> str:
    """Returns a key or a name as text. Python 2 wrote these as bytes."""
    if isinstance(value, bytes):
        return value.decode("utf-8-sig", "replace")
    return value if isinstance(value, str) else type(value).__name__


def rows_of(name: str, value: Any) -> Any:
    """Turns a value into an array of numbers, a list of other rows, or None if it has no rows."""
    if isinstance(value, np.ndarray):
        return value.tolist() if value.dtype.kind in "US" and value.ndim else value
    if not isinstance(value, list | tuple):
        return None
    rows = list(map(_plain, value))
    # A pickle can list one object many times, so the file's size does not bound this one.
    require_memory(name, sum(map(_size, rows)))
    items = (item for row in rows if isinstance(row, list | tuple) for item in row)
    kinds = int | float | str | bytes | None | list | tuple | np.ndarray
    if not all(isinstance(x, kinds) for x in rows) or any(type(x) not in _NUMBERS for x in items):
        return None
    if not any(isinstance(row, str | bytes | None) for row in rows):
        with contextlib.suppress(ValueError):  # Rows of different lengths stay a list.
            return np.array(rows)
    return rows


def _size(row: Any) -> int:
    if isinstance(row, np.ndarray):
        return row.nbytes
    return 8 * len(row) if isinstance(row, list | tuple | str | bytes) else 8


def load_folds(folder: Node) -> list[Source]:
    """Reads GPND's `data_fold_N.pkl` files, each a pickled list of `(label, image)` pairs.

    A missing number is an error, because the later folds would otherwise get the wrong indices.
    """
    matches = (_FOLD.fullmatch(x.name) for x in (folder.scan() if folder.is_dir() else ()))
    numbers = sorted(int(match[1]) for match in matches if match)
    missing = min(set(range(len(numbers) + 1)) - set(numbers))
    if not numbers or missing < len(numbers):
        raise MissingFileError(
            f"{folder} has no data_fold_{missing}.pkl; found the folds {numbers}. "
            "Give the folder that holds all of them, numbered from 0."
        )
    request = ArrayOptions(layout="NHWC", numbering=Numbering(first_label=0))

    def fold(file: Node) -> Any:
        version = file.tree.identity([file])
        return Copied("fold", file, version, lambda: _pairs(file), [file]).part(request)

    return sources_of([fold(folder / f"data_fold_{n}.pkl") for n in numbers], request)


def _pairs(file: Node) -> Iterator[tuple[str, Any]]:
    """Yields the images and the labels of a fold."""
    fix = "A fold is a list of (label, uint8 image) pairs of one size; write it again that way."
    if not isinstance(content := _content(file), list | tuple) or not content:
        is_empty = isinstance(content, list | tuple)
        raise DataError(f"{file} holds {'no rows' if is_empty else _shown(content)}. {fix}")
    labels, images = list[Any](), list[np.ndarray]()
    for row, pair in enumerate(content):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise DataError(f"{file}: row {row} is {_shown(_plain(pair))}, not a pair. {fix}")
        label, image = map(_plain, pair)
        images.append(image)
        labels.append(label)
        if not isinstance(image, np.ndarray) or _shown(image) != _shown(images[0]):
            raise DataError(f"{file}: row {row} is ({_shown(label)}, {_shown(image)}). {fix}")
    # A pickle can refer to one image many times, so the fold may be far larger than the file.
    file.tree.require_room(file, len(images) * images[0].nbytes)
    for rows in chunks(len(images), images[0].nbytes):
        yield "image", make_column(str(file), "image", images[rows])
    yield "label", rows_of(str(file), labels)


def _shown(value: Any) -> str:
    """Describes a value for an error message, by its type and not its contents."""
    is_array = isinstance(value, np.ndarray)
    return f"{value.dtype} {list(value.shape)}" if is_array else type(value).__name__


def require_memory(name: object, size: int) -> None:
    """Raises unless there is enough free memory to unpickle `size` bytes of values."""
    if (needed := _COPIES_IN_MEMORY * size) > (free := psutil.virtual_memory().available):
        raise DataError(
            f"{name} needs up to {needed:,} bytes of memory to unpickle, and {free:,} are free. "
            "Convert it to npz on a larger machine."
        )


def _content(file: Node) -> Any:
    """Unpickles a file of any size that fits in memory."""
    require_memory(file, file.size)
    if not file.size:  # An empty file cannot be mapped.
        return unpickle(file, b"")
    with open(file.local(), "rb") as raw, mmap.mmap(raw.fileno(), 0, prot=mmap.PROT_READ) as data:
        return unpickle(file, data)


def unpickle(name: object, data: bytes | mmap.mmap) -> Any:
    """Returns the object in `data`. The arrays within it are wrapped, and `_plain` unwraps one."""
    stream: Any = io.BytesIO(data) if isinstance(data, bytes) else data
    try:
        # The unpickler allocates for the lengths and memo indices that it is told, so check first.
        for opcode, argument, _ in pickletools.genops(stream):
            if opcode.name.endswith("PUT") and argument > len(data):  # type: ignore[operator]
                raise pickle.UnpicklingError("a memo index is out of range")
        stream.seek(0)
        return _plain(_Unpickler(stream, encoding="latin1").load())
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise DataError(
            f"{name} is cut off, damaged or holds more than arrays ({error}). "
            "Fetch it again, or save its arrays with np.savez."
        ) from None


def _plain(value: Any) -> Any:
    """The NumPy array that an unpickled value stands for, or else the value itself."""
    return value.array if isinstance(value, _UnpickledArray) else value


class _DType:
    """Takes the place of `np.dtype`, whose own `__setstate__` trusts its input."""

    def __init__(self, code: str, *_: object) -> None:
        self.dtype = np.dtype(str(code))
        if self.dtype.kind not in "biufUS":
            raise pickle.UnpicklingError(f"an array has dtype {self.dtype}")

    def __setstate__(self, state: tuple) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _UnpickledArray:
    """Takes the place of `np.ndarray`, which would allocate whatever shape it is told."""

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
        names[f"{core}.multiarray", "_reconstruct"] = lambda *_: _UnpickledArray()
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
