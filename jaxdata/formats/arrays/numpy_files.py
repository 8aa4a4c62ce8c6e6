"""The containers npy, npz, safetensors and idx, in which samples, labels and masks come too.

Their arrays are plain ranges of bytes. The first three are read in place, or parsed in memory if
each file is one small sample. Such samples are stacked in the cache.
"""

import contextlib
import gzip
import io
import json
import math
import re
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

import ml_dtypes
import numpy as np

from jaxdata.codecs import images
from jaxdata.data import columns
from jaxdata.data.columns import FieldSpec, Ragged, is_number
from jaxdata.data.fields import plain_column
from jaxdata.errors import DataError
from jaxdata.formats import further_fields, meaning
from jaxdata.formats.arrays.named import KEY, Copied, NamedArrays
from jaxdata.formats.damage import reported
from jaxdata.io import disk
from jaxdata.io.fetched import with_crc
from jaxdata.io.progress import progress
from jaxdata.io.tree import Node
from jaxdata.io.zip_tree import ZIP_FAULTS

_LOCAL_HEADER = struct.Struct("<26xHH")
_MAX_JSON_BYTES = 100_000_000  # The limit that safetensors sets for its header.
_TENSOR_TYPES = {
    "BOOL": np.dtype(bool),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    **{f"{k.upper()}{8 * size}": np.dtype(f"<{k}{size}") for k in "iu" for size in (1, 2, 4, 8)},
}
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_MAX_ROW_BYTES = 1 << 28
_LENGTHS = "_lengths/"  # It starts the keys that have the first axis of each stacked sample.


class Header(NamedTuple):
    """What a file says of an array whose values begin at the byte `start`.

    `foreign` is the file's name for a type that is not read. The `dtype` is then `object`.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    start: int
    fortran: bool = False
    foreign: str = ""

    @classmethod
    def of_npy(cls, name: object, file: IO[bytes]) -> "Header":
        """Reads from the start of an npy file up to its values."""
        npy = np.lib.format
        with reported(name, ValueError, TypeError, SyntaxError, tokenize.TokenError, *ZIP_FAULTS):
            is_short = npy.read_magic(file) == (1, 0)
            read = npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0
            shape, fortran, dtype = read(file)
        return cls(shape, stored_dtype(dtype), file.tell(), fortran)

    @property
    def end(self) -> int:
        return self.start + math.prod(self.shape) * self.dtype.itemsize

    def checked(self, name: object, size: int) -> "Header":
        """Raises unless the values are plain ones, and lie within `size` bytes."""
        if not (is_number(self.dtype) or (self.dtype.kind in "US" and self.dtype.itemsize)):
            raise DataError(
                f"{name} has dtype {self.foreign or self.dtype}, and only strings and NumPy's own "
                "numbers or bfloat16 are read (never pickled objects). Save it again as one such "
                "array, or name the others in fields=."
            )
        if min(self.shape, default=0) < 0 or size < self.end:
            raise DataError(
                f"{name} is cut off: shape {self.shape} needs {self.end} bytes, found {size}. "
                "Copy or write the file again."
            )
        return self

    def within(self, data: Any) -> np.ndarray:
        """The array in some bytes that are at hand."""
        flat = data if isinstance(data, np.ndarray) else np.frombuffer(data, np.uint8)
        values = flat[self.start : self.end].view(self.dtype)
        return values.reshape(self.shape, order="F" if self.fortran else "C")

    def in_place(self, file: Node, offset: int = 0) -> Any:
        """The array in a file, from `offset` on. Its rows may be fetched when they are used."""
        shape, dtype, start, fortran, _ = self
        row_bytes: float | None = None
        if len(shape) > 1 and is_number(dtype) and not fortran:
            # Images stay on a server even if they are small, since they may be very many.
            row_bytes = math.inf if len(shape) > 2 else shape[1] * dtype.itemsize
        array = file.array(offset + start, shape[::-1] if fortran else shape, dtype, row_bytes)
        return array.T if fortran else array


def stored_dtype(dtype: np.dtype) -> np.dtype:
    """Files have no name for bfloat16, so NumPy and h5py write it as two untyped bytes."""
    return np.dtype(ml_dtypes.bfloat16) if dtype == np.dtype("V2") else dtype


def has_suffix(file: Node, *suffixes: str) -> bool:
    """Whether a node is a file with one of these extensions."""
    return file.suffix.lower() in suffixes and file.is_file()


class _Ranges(NamedArrays):
    """A file with a header for each array. A subclass recognises it and reads those headers."""

    holds_samples = True

    def __init__(self, file: Node) -> None:
        with file.open() as stream:
            self._file, self._headers = file, self.headers(file, stream, file.size)
        self.name, self.specs = str(file), {k: FieldSpec(*x[:2]) for k, x in self._headers.items()}

    @classmethod
    def headers(cls, name: object, file: IO[bytes], size: int) -> dict[str, Header]:
        """The header of each array, by its key."""
        raise NotImplementedError

    @classmethod
    def parse(cls, name: object, data: bytes) -> dict[str, np.ndarray]:
        """The arrays of a file that is in memory, but for tensors of types that are not read."""
        headers = cls.headers(name, io.BytesIO(data), len(data)).items()
        return {k: x.checked(name, len(data)).within(data) for k, x in headers if not x.foreign}

    def read(self, key: str) -> Any:
        name = self.name if self.is_bare else f"{self.name}: {self.noun} {key!r}"
        return self._headers[key].checked(name, self._file.size).in_place(self._file)


class Npy(_Ranges):
    """The one array of an npy file."""

    is_bare = True

    @staticmethod
    def recognises(file: Node) -> bool:
        return has_suffix(file, ".npy") or file.head().startswith(b"\x93NUMPY")

    @classmethod
    def headers(cls, name: object, file: IO[bytes], size: int) -> dict[str, Header]:
        return {KEY: Header.of_npy(name, file)}


def parse_npy(name: object, data: bytes) -> np.ndarray:
    """The array of an npy file that is in memory."""
    return Npy.parse(name, data)[KEY]


class Safetensors(_Ranges):
    """The tensors of a file that has its header's size in 8 bytes, that JSON, and their bytes."""

    noun = "tensor"

    @staticmethod
    def recognises(file: Node) -> bool:
        start = rb'(?s).{4}\0{4}\{\s*".*"dtype"'
        return has_suffix(file, ".safetensors") or bool(re.match(start, file.head()))

    @classmethod
    def headers(cls, name: object, file: IO[bytes], size: int) -> dict[str, Header]:
        start, found = 8 + int.from_bytes(file.read(8), "little"), {}
        faults = ValueError, TypeError, KeyError, AttributeError, RecursionError
        with reported(name, *faults, kind="a safetensors file"):
            if start > min(size, _MAX_JSON_BYTES):
                raise ValueError(f"its header would take {start:,} of its {size:,} bytes")
            for key, entry in json.loads(file.read(start - 8)).items():
                if key == "__metadata__":
                    continue
                kind, shape, (first, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
                dtype = _TENSOR_TYPES.get(kind, np.dtype(object))
                header = Header(tuple(shape), dtype, start + first, False, kind * dtype.hasobject)
                is_sound = all(type(n) is int and n >= 0 for n in (*shape, first, end))
                is_sound = is_sound and (dtype.hasobject or header.end == start + end)
                if not is_sound or start + end > size:
                    raise ValueError(f"{key!r} of shape {shape} lies at {first} to {end}")
                found[key] = header
        return found


class Npz(NamedArrays):
    """The members of an npz file. Compressed ones are unpacked once into the cache."""

    holds_samples = True

    def __init__(self, file: Node) -> None:
        self.name, self._file = str(file), file
        # Each array's member and header, and the bytes that the header takes.
        self._members: dict[str, tuple[zipfile.ZipInfo, Header, bytes]] = {}
        with _zip(file, file.open(), file.size) as (archive, members):
            for key, member in members.items():
                with archive.open(member) as stream:
                    header = Header.of_npy(f"{file}: key {key!r}", stream)
                    stream.seek(0)
                    self._members[key] = member, header, stream.read(header.start)
        self.specs = {key: FieldSpec(*header[:2]) for key, (_, header, _) in self._members.items()}

    @staticmethod
    def recognises(file: Node) -> bool:
        if file.suffix.lower() in (".npz", ".zip"):  # A zip is a tree of files, as a folder is.
            return has_suffix(file, ".npz")
        return file.head().startswith(b"PK") and b".npy" in file.head()

    @staticmethod
    def parse(name: object, data: bytes) -> dict[str, np.ndarray]:
        """The arrays of a file that is in memory, but for pickled objects."""
        found = {}
        with _zip(name, io.BytesIO(data), len(data)) as (archive, members):
            _require_sample_size(name, sum(member.file_size for member in members.values()))
            for key, member in members.items():
                where, content = f"{name}: key {key!r}", archive.read(member)
                if not (header := Header.of_npy(where, io.BytesIO(content))).dtype.hasobject:
                    found[key] = header.checked(where, len(content)).within(content)
        return found

    def read(self, key: str) -> Any:
        file, name = self._file, f"{self.name}: key {key!r}"
        member, header, leading = self._members[key]
        header.checked(name, member.file_size)

        def unpack() -> Iterator[tuple[str, np.ndarray]]:
            file.tree.require_room(name, member.file_size)
            with (
                _zip(file, file.open(), file.size) as (archive, _),
                archive.open(member) as stream,
                progress(f"Unpacking {name}", member.file_size, "B") as bar,
            ):
                while data := stream.read(columns.CHUNK_BYTES):
                    yield KEY, np.frombuffer(data, np.uint8)
                    bar.update(len(data))
                header.checked(name, stream.tell())

        if member.compress_type == zipfile.ZIP_STORED:
            start = data_start(file, member)
            array = header.checked(name, file.size - start).in_place(file, start)
        else:
            version = [member.CRC, member.file_size, member.compress_size]
            array = header.within(Copied("npz", name, version, unpack, [file]).read(KEY))
        return with_crc(array, member.CRC, leading)


def verify_npz(file: Node) -> None:
    """Checks every array against its checksum. Loading does not, since it only maps them."""
    with _zip(file, file.open(), file.size) as (archive, _):
        if bad := archive.testzip():
            raise zipfile.BadZipFile(f"the checksum of {bad} does not match")


def data_start(file: Node, member: zipfile.ZipInfo) -> int:
    """Where a member's bytes begin. Its own header can differ in length from the directory's."""
    start = member.header_offset + _LOCAL_HEADER.size
    return start + sum(_LOCAL_HEADER.unpack(file.read(member.header_offset, start)))


@contextlib.contextmanager
def _zip(name: object, stream: IO[bytes], size: int) -> Iterator[tuple[zipfile.ZipFile, Any]]:
    """Opens an npz file, and gives its members by key. Faults in reading them are reported."""
    with stream, reported(name, *ZIP_FAULTS, kind="npz"), zipfile.ZipFile(stream) as archive:
        members = archive.infolist()
        if any(not 0 <= member.header_offset < size for member in members):
            raise zipfile.BadZipFile("a member lies outside the file")
        yield archive, {x.filename[:-4]: x for x in members if x.filename.endswith(".npy")}


class Idx(Copied):
    """The one array of an idx file, gzipped or not."""

    is_bare = True

    def __init__(self, file: Node) -> None:
        super().__init__("idx", file, file.tree.identity([file]), lambda: _idx_rows(file), [file])

    @staticmethod
    def recognises(file: Node) -> bool:
        return "-ubyte" in file.name or bool(re.match(rb"\0\0[\x08-\x0e]|\x1f\x8b", file.head()))


def _idx_rows(file: Node) -> Iterator[tuple[str, np.ndarray]]:
    with (
        reported(file, EOFError, struct.error, gzip.BadGzipFile, zlib.error, kind="an idx file"),
        file.open() as raw,
        gzip.open(raw) if file.head().startswith(b"\x1f\x8b") else raw as stream,
    ):
        zeros, kind, rank = struct.unpack(">HBB", stream.read(4))
        if zeros or kind not in _IDX_TYPES or not 0 < rank < 5:
            raise EOFError(f"it starts with the numbers {zeros}, {kind} and {rank}")
        count, *row = struct.unpack(f">{rank}I", stream.read(4 * rank))
        dtype = np.dtype(_IDX_TYPES[kind])
        if not 0 < (row_bytes := math.prod(row) * dtype.itemsize) <= _MAX_ROW_BYTES:
            raise EOFError(f"its rows have the shape {row}")
        file.tree.require_room(file, count * row_bytes)
        for rows in columns.chunks(count, row_bytes):
            size = (rows.stop - rows.start) * row_bytes
            if len(data := stream.read(size)) < size:
                raise EOFError(f"{rows.start + len(data) // row_bytes} of {count} rows")
            yield KEY, np.frombuffer(data, dtype).reshape(-1, *row)
        if stream.read(1):
            raise EOFError(f"more bytes than its {count} rows")


def opened(file: Node) -> NamedArrays | None:
    """Opens a file if it is in one of these containers."""
    return next((x(file) for x in (Npy, Npz, Safetensors, Idx) if x.recognises(file)), None)


def version_of(files: Sequence[Node]) -> str:
    """A cache key for samples, which are too many to read for it."""
    return disk.digest([(str(file.absolute()), file.size, file.version) for file in files])


class Stacked(Copied):
    """The arrays of all samples, stacked by key.

    `listed` returns their files in the order of the rows. Given their `version_of`, it is called
    only if the cache lacks them.
    """

    def __init__(
        self, title: object, listed: Callable[[], Sequence[Node]], version: str = ""
    ) -> None:
        version = version or version_of(listed())
        super().__init__("samples", title, version, lambda: _stack(title, listed()))
        self.specs = {key: x for key, x in self.specs.items() if not key.startswith(_LENGTHS)}

    def read(self, key: str) -> Any:
        values = super().read(key)
        if _LENGTHS + key not in self._slots:
            return values
        if not np.ptp(lengths := super().read(_LENGTHS + key)):
            return values.reshape(len(lengths), lengths[0], *values.shape[1:])
        items: Any = plain_column(self.name, key, values)
        return Ragged.of_lengths(self.name, "list", lengths, items)


def _stack(title: object, files: Sequence[Node]) -> Iterator[tuple[str, Any]]:
    """Yields the joined values and the lengths of each key, or the reason why it has none."""
    tree, sizes = files[0].tree, [file.size for file in files]
    tree.require_room(title, sum(sizes))
    tree.will_read(files)
    parse = next((x for x in (Npz, Safetensors) if x.recognises(files[0])), Npy).parse

    def arrays_in(file: Node) -> Mapping[str, np.ndarray]:
        _require_sample_size(file, file.size)
        return parse(file, file.read_bytes())

    sound = dict(arrays_in(files[0]))  # The first sample's keys that all others so far have too.
    scalars: dict[str, list[Any]] = {key: [] for key, array in sound.items() if not _form(array)}
    yield from ((key, None) for key in sound)
    with progress(f"Stacking {title}", len(files), " files") as bar:
        for run in columns.chunks(len(files), 4 * max(sizes)):
            rows = tree.each(arrays_in, files[run])
            for key, first in list(sound.items()):
                arrays: list[Any] = [row.get(key) for row in rows]
                if odd := [n for n, x in enumerate(arrays) if _form(x) != _form(first)]:
                    problem = f"{files[run][odd[0]]} has {_shown(arrays[odd[0]])} as {key!r}, but "
                    fix = "Only the first axis may vary. Save all alike, or images as image files."
                    yield key, DataError(f"{problem}{files[0]} has {_shown(sound.pop(key))}. {fix}")
                elif key in scalars:
                    scalars[key] += (x[()] if is_number(x.dtype) else x.tolist() for x in arrays)
                else:
                    yield key, np.concatenate(arrays, dtype=first.dtype)
                    yield _LENGTHS + key, np.array(list(map(len, arrays)))
            bar.update(len(rows))
    for key in (key for key in sound if key in scalars):
        try:
            origin = meaning.Origin(title, key, lambda row: str(files[row]))
            yield key, further_fields.column(origin, scalars[key])
        except DataError as error:
            yield key, error


def _require_sample_size(name: object, size: int) -> None:
    if size > images.MAX_FILE_BYTES:
        raise DataError(
            f"{name} has {size:,} bytes, and the limit for one sample is "
            f"{images.MAX_FILE_BYTES:,}. If it holds many rows, pass sample_per_file=False."
        )


def _form(array: np.ndarray | None) -> object:
    """What arrays of numbers must share to be stacked. It is empty for one number, or for text."""
    if array is None:
        return None
    return (array.shape[1:], array.dtype.name) if array.ndim and is_number(array.dtype) else ()


def _shown(array: np.ndarray | None) -> str:
    return "nothing" if array is None else str(FieldSpec(array.shape, array.dtype))
