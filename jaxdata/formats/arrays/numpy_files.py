"""The containers npy, npz and safetensors, whose arrays are plain ranges of bytes.

Each is opened in two ways: in place, and from bytes in memory if the file is one small sample.
"""

import contextlib
import io
import json
import math
import re
import struct
import tokenize
import zipfile
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

import ml_dtypes
import numpy as np

from jaxdata.codecs import images
from jaxdata.data import columns
from jaxdata.data.columns import FieldSpec, is_number
from jaxdata.errors import DataError
from jaxdata.formats.arrays.named import KEY, Copied, NamedArrays, bare_part
from jaxdata.formats.arrays.parts import ArrayOptions, Part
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


class Header(NamedTuple):
    """What a file says of an array whose values begin at the byte `start`."""

    shape: tuple[int, ...]
    dtype: np.dtype
    start: int
    fortran: bool = False

    @classmethod
    def of_npy(cls, name: object, file: IO[bytes]) -> "Header":
        """Reads from the start of an npy file up to its values."""
        npy = np.lib.format
        try:
            is_short = npy.read_magic(file) == (1, 0)
            read = npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0
            shape, fortran, dtype = read(file)
        except DataError:
            raise
        except (ValueError, TypeError, SyntaxError, tokenize.TokenError, *ZIP_FAULTS) as error:
            raise damaged(name, "NumPy data", error) from None
        return cls(shape, stored_dtype(dtype), file.tell(), fortran)

    @property
    def spec(self) -> FieldSpec:
        return FieldSpec(self.shape, self.dtype)

    @property
    def end(self) -> int:
        return self.start + math.prod(self.shape) * self.dtype.itemsize

    def check(self, name: object, size: int) -> None:
        """Raises unless the values are plain ones, and lie within `size` bytes."""
        if not (is_number(self.dtype) or (self.dtype.kind in "US" and self.dtype.itemsize)):
            raise DataError(
                f"{name} has dtype {self.dtype}, and only arrays of numbers or strings are read "
                "(never pickled objects). Save it again as one such array."
            )
        if min(self.shape, default=0) < 0 or size < self.end:
            raise DataError(
                f"{name} is cut off: shape {self.shape} needs {self.end} bytes, found {size}. "
                "Copy or write the file again."
            )

    def within(self, data: Any) -> np.ndarray:
        """The array in some bytes that are at hand."""
        flat = data if isinstance(data, np.ndarray) else np.frombuffer(data, np.uint8)
        values = flat[self.start : self.end].view(self.dtype)
        return values.reshape(self.shape, order="F" if self.fortran else "C")

    def in_place(self, file: Node, offset: int = 0) -> Any:
        """The array in a file, from `offset` on. Its rows may be fetched when they are used."""
        shape, dtype, start, fortran = self
        row_bytes: float | None = None
        if len(shape) > 1 and is_number(dtype) and not fortran:
            # Images stay on a server even if they are small, since they may be very many.
            row_bytes = math.inf if len(shape) > 2 else shape[1] * dtype.itemsize
        array = file.array(offset + start, shape[::-1] if fortran else shape, dtype, row_bytes)
        return array.T if fortran else array


def damaged(name: object, kind: str, cause: object) -> DataError:
    """The error for a file that cannot be parsed as its `kind`."""
    return DataError(
        f"{name} is cut off, damaged or not {kind} ({cause!s:.200}). Copy or write it again."
    )


def stored_dtype(dtype: np.dtype) -> np.dtype:
    """Files have no name for bfloat16, so NumPy and h5py write it as two untyped bytes."""
    return np.dtype(ml_dtypes.bfloat16) if dtype == np.dtype("V2") else dtype


def require_sample_size(name: object, size: int) -> None:
    """Refuses to read more into memory than a sample can be."""
    if size > images.MAX_FILE_BYTES:
        raise DataError(
            f"{name} has {size:,} bytes, and the limit for one sample is "
            f"{images.MAX_FILE_BYTES:,}. If it holds many rows, pass sample_per_file=False."
        )


def is_npy(file: Node) -> bool:
    return has_suffix(file, ".npy") or file.head().startswith(b"\x93NUMPY")


def is_npz(file: Node) -> bool:
    if file.suffix.lower() in (".npz", ".zip"):  # A zip is a tree of files, as a folder is.
        return has_suffix(file, ".npz")
    return file.head().startswith(b"PK") and b".npy" in file.head()


def is_safetensors(file: Node) -> bool:
    start = rb'(?s).{4}\0{4}\{\s*".*"dtype"'
    return has_suffix(file, ".safetensors") or bool(re.match(start, file.head()))


def has_suffix(file: Node, *suffixes: str) -> bool:
    """Whether a node is a file with one of these extensions."""
    return file.suffix.lower() in suffixes and file.is_file()


class Npy(NamedArrays):
    """The one array of an npy file."""

    def __init__(self, file: Node) -> None:
        super().__init__(file, [KEY])
        with file.open() as opened:
            self._file, self._header = file, Header.of_npy(file, opened)

    def describe(self, key: str) -> FieldSpec:
        return self._header.spec

    def read(self, key: str) -> Any:
        self._header.check(self.name, self._file.size)
        return self._header.in_place(self._file)

    def part(self, request: ArrayOptions) -> Part:
        return bare_part(self.name, self.read(KEY), request)


def parse_npy(name: object, data: bytes) -> np.ndarray:
    """The array of an npy file that is in memory."""
    header = Header.of_npy(name, io.BytesIO(data))
    header.check(name, len(data))
    return header.within(data)


class Npz(NamedArrays):
    """The members of an npz file. Compressed ones are unpacked once into the cache."""

    def __init__(self, file: Node) -> None:
        with _zip(file, file.open()) as archive:
            self._file, self._members = file, _npy_members(archive, file.size)
            # Each array's header, and the bytes that it takes.
            self._headers: dict[str, tuple[Header, bytes]] = {}
            for key, member in self._members.items():
                with archive.open(member) as opened:
                    header = Header.of_npy(f"{file}: key {key!r}", opened)
                    opened.seek(0)
                    self._headers[key] = header, opened.read(header.start)
        super().__init__(file, self._members)

    def describe(self, key: str) -> FieldSpec:
        return self._headers[key][0].spec

    def read(self, key: str) -> Any:
        file, member, name = self._file, self._members[key], f"{self.name}: key {key!r}"
        header, leading = self._headers[key]

        def unpack() -> Iterator[tuple[str, np.ndarray]]:
            file.tree.require_room(name, member.file_size)
            with (
                _zip(file, file.open()) as archive,
                archive.open(member) as opened,
                progress(f"Unpacking {name}", member.file_size, "B") as bar,
            ):
                while data := opened.read(columns.CHUNK_BYTES):
                    yield KEY, np.frombuffer(data, np.uint8)
                    bar.update(len(data))
                header.check(name, opened.tell())

        if member.compress_type == zipfile.ZIP_STORED:
            start = data_start(file, member)
            header.check(name, min(member.file_size, file.size - start))
            return with_crc(header.in_place(file, start), member.CRC, leading)
        header.check(name, member.file_size)
        version = [member.CRC, member.file_size, member.compress_size]
        unpacked = Copied("npz", name, version, unpack, [file]).read(KEY)
        return with_crc(header.within(unpacked), member.CRC, leading)


def parse_npz(name: object, data: bytes) -> dict[str, np.ndarray]:
    """The arrays of an npz file that is in memory, but for pickled objects."""
    found = {}
    with _zip(name, io.BytesIO(data)) as archive:
        require_sample_size(name, sum(member.file_size for member in archive.infolist()))
        for key, member in _npy_members(archive, len(data)).items():
            where, content = f"{name}: key {key!r}", archive.read(member)
            if not Header.of_npy(where, io.BytesIO(content)).dtype.hasobject:
                found[key] = parse_npy(where, content)
    return found


def verify_npz(file: Node) -> None:
    """Checks every array against its checksum. Loading does not, since it only maps them."""
    with _zip(file, file.open()) as archive:
        _npy_members(archive, file.size)
        if bad := archive.testzip():
            raise zipfile.BadZipFile(f"the checksum of {bad} does not match")


def data_start(file: Node, member: zipfile.ZipInfo) -> int:
    """Where a member's bytes begin. Its own header can differ in length from the directory's."""
    start = member.header_offset + _LOCAL_HEADER.size
    return start + sum(_LOCAL_HEADER.unpack(file.read(member.header_offset, start)))


def _npy_members(archive: zipfile.ZipFile, size: int) -> dict[str, zipfile.ZipInfo]:
    if any(not 0 <= member.header_offset < size for member in archive.infolist()):
        raise zipfile.BadZipFile("a member lies outside the file")
    return {x.filename[:-4]: x for x in archive.infolist() if x.filename.endswith(".npy")}


@contextlib.contextmanager
def _zip(name: object, stream: IO[bytes]) -> Iterator[zipfile.ZipFile]:
    """Opens an npz file, and reports the faults that show while it is read."""
    try:
        with stream, zipfile.ZipFile(stream) as archive:
            yield archive
    except ZIP_FAULTS as error:
        raise damaged(name, "an npz file", error) from None


class Safetensors(NamedArrays):
    """The tensors of a file that has its header's size in 8 bytes, that JSON, and their bytes."""

    noun = "tensor"

    def __init__(self, file: Node) -> None:
        self._file, self._tensors = file, _tensors(file, file.read, file.size)
        super().__init__(file, self._tensors)

    def describe(self, key: str) -> FieldSpec:
        return self._tensors[key][1].spec

    def read(self, key: str) -> Any:
        kind, header = self._tensors[key]
        if kind not in _TENSOR_TYPES:
            raise DataError(
                f"{self.name}: the tensor {key!r} has dtype {kind}, which is not read. Save it as "
                "BF16, F16 or F32, or name the other tensors in fields=."
            )
        return header.in_place(self._file)


def parse_safetensors(name: object, data: bytes) -> dict[str, np.ndarray]:
    """The tensors of a file that is in memory, but for those of types that are not read."""
    tensors = _tensors(name, lambda start, stop: data[start:stop], len(data)).items()
    return {key: header.within(data) for key, (kind, header) in tensors if kind in _TENSOR_TYPES}


def _tensors(name: object, read: Callable[..., bytes], size: int) -> dict[str, tuple[str, Header]]:
    """The type that each tensor is said to have, and its header."""
    start, found = 8 + int.from_bytes(read(0, min(size, 8)), "little"), {}
    text = read(8, start) if start <= min(size, _MAX_JSON_BYTES) else b""
    try:
        for key, entry in json.loads(text).items():
            if key != "__metadata__":
                kind, shape, (first, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
                header = Header(tuple(shape), _TENSOR_TYPES.get(kind, np.dtype("O")), start + first)
                is_sound = all(type(n) is int and n >= 0 for n in (*shape, first, end))
                is_sound = is_sound and (kind not in _TENSOR_TYPES or header.end == start + end)
                if not is_sound or start + end > size:
                    raise ValueError(f"{key!r} of shape {shape} lies at {first} to {end}")
                found[key] = kind, header
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        cause = error if text else f"its header would take {start:,} of its {size:,} bytes"
        raise damaged(name, "a safetensors file", cause) from None
    return found
