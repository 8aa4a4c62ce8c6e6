"""NumPy's `.npz` files. Plain arrays are mapped in place, and compressed ones unpacked once."""

import contextlib
import io
import lzma
import struct
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxdata.data import columns
from jaxdata.errors import DataError
from jaxdata.formats import npy
from jaxdata.formats.arrays import samples
from jaxdata.formats.arrays.keyed import Keyed
from jaxdata.formats.arrays.named import NamedArrays
from jaxdata.formats.discovery import sniff
from jaxdata.formats.protocol import Format
from jaxdata.io import data_files
from jaxdata.io.fetched import with_crc
from jaxdata.io.progress import progress
from jaxdata.store import cache
from jaxdata.store.writer import Writer

_LOCAL_HEADER = struct.Struct("<26xHH")


def recognises(path: Path) -> bool:
    if path.suffix.lower() in (".npz", ".zip"):  # array_folders.py reads a zip of arrays.
        return path.is_file() and path.suffix.lower() == ".npz"
    return sniff.head(path).startswith(b"PK") and b".npy" in sniff.head(path)


class _NpzArrays(NamedArrays):
    def __init__(self, path: Path, archive: zipfile.ZipFile) -> None:
        found = (member for member in archive.infolist() if member.filename.endswith(".npy"))
        self._members = {member.filename.removesuffix(".npy"): member for member in found}
        self._archive, self._file, self._read = archive, data_files.of(path), npy.reader(path)
        super().__init__(path, list(self._members))

    def describe(self, key: str) -> tuple[tuple[int, ...], np.dtype]:
        header = _header(self.path, self._archive, self._members[key])[0]
        return header.shape, header.dtype

    def read(self, key: str) -> Any:
        member, name = self._members[key], f"{self.path}: key {key!r}"
        header, leading = _header(self.path, self._archive, member)
        if member.compress_type != zipfile.ZIP_STORED:
            array = _unpacked(name, header, self._archive, member)
        else:
            start = data_start(self._file, member)
            header.check(name, min(member.file_size, self._file.size - start))
            array = self._read(header, start, len(header.shape) > 2)
        return with_crc(array, member.CRC, leading)


def data_start(file: data_files.DataFile, member: zipfile.ZipInfo) -> int:
    """Where a member's bytes begin. Its own header can differ in length from the directory's."""
    start = member.header_offset + _LOCAL_HEADER.size
    return start + sum(_LOCAL_HEADER.unpack(file.read(member.header_offset, start)))


def parse(name: str, data: bytes) -> dict[str, np.ndarray]:
    """The arrays of a file that is in memory, but for pickled objects."""
    found = {}
    with _explained(name), zipfile.ZipFile(io.BytesIO(data)) as archive:
        samples.require_sample_size(name, sum(x.file_size for x in archive.infolist()))
        for key in (member[:-4] for member in archive.namelist() if member.endswith(".npy")):
            where, content = f"{name}: key {key!r}", archive.read(f"{key}.npy")
            if not npy.read_header(where, io.BytesIO(content)).dtype.hasobject:
                found[key] = npy.parse(where, io.BytesIO(content))
    return found


def verify(path: Path) -> None:
    """Checks every array against its checksum. Loading does not, since it only maps them."""
    with opened(path) as archive:
        if bad := archive.testzip():
            raise zipfile.BadZipFile(f"the checksum of {bad} does not match")


@contextlib.contextmanager
def opened(path: Path) -> Iterator[zipfile.ZipFile]:
    """Opens a zip, and reports the faults that show while it is read."""
    file = data_files.of(path)
    with _explained(path), file.open() as stream, zipfile.ZipFile(stream) as archive:
        if any(not 0 <= i.header_offset < file.size for i in archive.infolist()):
            raise zipfile.BadZipFile("a member lies outside the file")
        yield archive


@contextlib.contextmanager
def _explained(name: object) -> Iterator[None]:
    faults = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, UnicodeError)
    try:
        yield
    except faults as error:
        raise DataError(
            f"{name} is cut off, damaged or not an npz file ({error}). Copy or write it again."
        ) from None


@contextlib.contextmanager
def _arrays(path: Path) -> Iterator[NamedArrays]:
    with opened(path) as archive:
        yield _NpzArrays(path, archive)


def _header(
    path: object, archive: zipfile.ZipFile, member: zipfile.ZipInfo
) -> tuple[npy.Header, bytes]:
    """What a member's header says, and its bytes."""
    with archive.open(member) as file:
        header = npy.read_header(f"{path}: key {member.filename[:-4]!r}", file)
        file.seek(0)
        return header, file.read(header.size)


def _identity(member: zipfile.ZipInfo) -> list[int]:
    return [member.CRC, member.file_size, member.compress_size]


def _unpacked(
    name: str, header: npy.Header, archive: zipfile.ZipFile, member: zipfile.ZipInfo
) -> np.ndarray:
    def unpack(out: Writer) -> None:
        cache.require_room(name, member.file_size)
        with (
            archive.open(member) as file,
            progress(f"Unpacking {name}", member.file_size, "B") as bar,
        ):
            while data := file.read(columns.CHUNK_BYTES):
                out.append("npy", np.frombuffer(data, np.uint8))
                bar.update(len(data))
        header.check(name, out.length("npy"))

    header.check(name, member.file_size)
    return header.view(cache.cached("npz", _identity(member), unpack).arrays["npy"][header.size :])


KEYED = Keyed(_arrays, parse)
FORMAT = Format("npz", recognises, KEYED.load, rank=10, joins_paths=True, streams=True)
