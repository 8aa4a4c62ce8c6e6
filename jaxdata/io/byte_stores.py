"""Byte stores: the places that columns read their bytes from."""

import contextlib
import ctypes
import errno
import hashlib
import math
import mmap
import os
import sys
import weakref
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol

import numpy as np

from jaxdata.errors import DataError

# Data up to this size is known by its bytes. Reading more on every open would be too slow.
HASHED_BYTES = 512 << 20
# Files that are laid end to end each start at a multiple of this, which suits every page size.
_ALIGNMENT = 1 << 16

# Python's mmap module does not name these flags.
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000 if sys.platform == "linux" else 0

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


class DataFile(Protocol):
    """One version of a file. It pickles as its location, and any thread may read it."""

    @property
    def name(self) -> str:
        """The path or the URL, without secrets."""

    @property
    def size(self) -> int:
        """The number of bytes."""

    @property
    def version(self) -> str:
        """Text that changes when the file does. For most objects on S3 it is their MD5, in hex."""

    def open(self) -> IO[bytes]:
        """Opens the file for buffered reading and seeking."""

    def read(self, start: int, stop: int) -> bytes:
        """Reads exactly the bytes from `start` to `stop`."""


class LocalFile(NamedTuple):
    """The `DataFile` of a path."""

    name: str
    size: int
    version: str

    @classmethod
    def at(cls, path: str) -> "LocalFile":
        """Describes the file as it is now."""
        stat = os.stat(path)
        # The ctime moves on every write, even where a copying tool puts the old mtime back.
        return cls(os.path.abspath(path), stat.st_size, f"{stat.st_mtime_ns} {stat.st_ctime_ns}")

    def is_current(self) -> bool:
        """Whether the file is still as it was described."""
        return os.path.isfile(self.name) and self.at(self.name) == self

    def open(self) -> IO[bytes]:
        return open(self.name, "rb")

    def read(self, start: int, stop: int) -> bytes:
        with contextlib.suppress(FileNotFoundError), open(self.name, "rb", buffering=0) as file:
            if len(data := os.pread(file.fileno(), stop - start, start)) == stop - start:
                return data
        raise DataError(f"{self.name} has changed since it was loaded. Load the data again.")


class ByteStore(Protocol):
    """Bytes that never change.

    Any number of threads may read a store at once. A store pickles, and one that is backed by a
    file pickles as the file's location and version.
    """

    @property
    def version(self) -> tuple[Any, ...]:
        """Values that are different if the bytes are."""

    @property
    def crcs(self) -> Mapping[tuple[int, int], int]:
        """The CRC-32 of the ranges for which a file holds one, by their offset and length."""

    def bytes_from(self, offset: int) -> np.ndarray:
        """The bytes from `offset` to the end as a read-only uint8 array, without a copy."""


class Memory:
    """Bytes in this process's memory."""

    def __init__(self, data: np.ndarray) -> None:
        self._data = data
        self.crcs: dict[tuple[int, int], int] = {}

    @property
    def version(self) -> tuple[int, ...]:
        return len(self._data), zlib.crc32(self._data.data)

    def bytes_from(self, offset: int) -> np.ndarray:
        view = self._data[offset:]
        view.flags.writeable = False
        return view


class Mapped(NamedTuple):
    """What `io/watch.py` needs to know of a file whose first `size` bytes are mapped.

    `crc` is their checksum, in a store. A file that `grows` may rightly be written to.
    """

    path: str
    inode: int
    size: int
    mtime_ns: int
    grows: bool
    crc: int | None = None


class _AtAddress:
    """A store whose bytes from `_first` to `size` lie at `_address`. Its arrays keep it alive."""

    size: int
    _address: int
    _first = 0

    @property
    def __array_interface__(self) -> dict[str, Any]:
        shape = (self.size - self._first,)
        return {"version": 3, "shape": shape, "typestr": "|u1", "data": (self._address, True)}

    def bytes_from(self, offset: int) -> np.ndarray:
        return np.asarray(self)[offset - self._first :]

    def _map(self, length: int, file: IO[bytes] | None = None) -> None:
        """Maps a file, or zeros that take no memory, for as long as this object lives."""
        length = max(length, 1)  # An empty mapping is an error.
        self._address = _mmap(length, file)
        # Threads may still read the mapping while Python exits.
        weakref.finalize(self, _libc.munmap, self._address, length).atexit = False


class MappedFile(_AtAddress):
    """A file that is mapped into memory, for as long as this object or an array on it lives.

    Python's own `mmap` keeps a file descriptor for each mapping, so a data set of a few thousand
    parts would run out of them. This class calls the C library instead, and closes the file.
    """

    _memmap: np.memmap | None = None
    grows = False

    def __init__(
        self, path: Path, *, checksum: int | None = None, up_to: int | None = None
    ) -> None:
        """Maps `path`. A known `checksum` of its content is its version, in place of its times.

        Of a file that grows, only the first `up_to` bytes are mapped, and its times are ignored.
        """
        self.path, self._checksum = path.absolute(), checksum
        self.crcs: dict[tuple[int, int], int] = {}
        with open(path, "rb") as file:
            self._stat = os.fstat(file.fileno())
            self._stamp = _stamp(self._stat)
            if up_to is not None:
                self._stamp, self.grows = (min(up_to, self._stamp[0]), 0, 0), True
            self.size = self._stamp[0]
            self._map(self.size, file)

    @classmethod
    def of_memmap(cls, array: np.memmap) -> "MappedFile":
        """Wraps a mapping that NumPy made, which may cover only a part of its file."""
        self = cls.__new__(cls)
        self.path, self._checksum, self._first = Path(str(array.filename)), None, array.offset
        self._stat = self.path.stat()
        self._stamp, self.size = _stamp(self._stat), array.offset + array.nbytes
        self._address, self._memmap, self.crcs = address_of(array), array, {}
        return self

    @property
    def version(self) -> tuple[int, ...]:
        return self._stamp if self._checksum is None else (self.size, self._checksum)

    @property
    def mapped(self) -> list[Mapped]:
        """The file, unless the path of a user's mapping had led to another one all along."""
        stat, size, may_change = self._stat, self.size, self.grows
        if self._memmap is not None:
            if stat.st_size < size:
                return []
            may_change = self._memmap.mode != "r"  # It is as much the user's as an array in memory.
        elif self._checksum is not None:
            size = min(self.crcs, default=(0, size))[1]  # A store's file may go on after its array.
        return [
            Mapped(str(self.path), stat.st_ino, size, stat.st_mtime_ns, may_change, self._checksum)
        ]

    def offset_of(self, array: np.ndarray) -> int:
        """Where in the file the first value of an array on this mapping lies."""
        return address_of(array) - self._address + self._first

    def content_key(self, array: np.ndarray) -> object:
        """A cache key for the bytes beneath an array on this mapping.

        Times are not enough: a write through a mapping may not move them, and the path of a
        user's mapping may lead to another file by now. So the bytes are hashed, except in a huge
        file that jaxdata has just mapped itself.
        """
        low, high = np.lib.array_utils.byte_bounds(array)
        start = low - self._address + self._first
        if self._checksum is not None or (high - low > HASHED_BYTES and self._memmap is None):
            return [str(self.path), self.version, self.offset_of(array)]
        data = self.bytes_from(start)[: high - low]
        return [hashlib.sha256(data.data).hexdigest(), self.offset_of(array) - start]

    def __reduce__(self) -> tuple[Any, ...]:
        if self._memmap is not None and not self._is_at_its_path():
            raise DataError(
                f"{self.path} is no longer the file that this array maps (its content is "
                "different), so the source cannot be pickled as that location. Map the file again, "
                "or make the source of a copy, with np.array(array)."
            )
        extent = (self._first, self.size)
        known = (self._checksum, self._stamp, extent, self._sample(*extent), self.grows)
        return _map_again, (self.path, *known), {"crcs": self.crcs}

    def _is_at_its_path(self) -> bool:
        """Whether the path has the mapped bytes. Its file may have been replaced since."""
        try:
            if _inode_at(self._address) == self.path.stat().st_ino:
                return True
            data = self.bytes_from(self._first)
            with open(self.path, "rb") as file:
                file.seek(self._first)
                pieces = (data[at : at + (1 << 24)] for at in range(0, len(data), 1 << 24))
                return all(file.read(len(piece)) == piece.tobytes() for piece in pieces)
        except FileNotFoundError:
            return False

    def _sample(self, start: int, end: int) -> int:
        """A checksum of some evenly spaced pages, for the changes that the times do not show."""
        data, step = self.bytes_from(start)[: end - start], max((end - start) // 64, 1)
        return zlib.crc32(
            b"".join(data[at : at + 4096].tobytes() for at in range(0, len(data), step))
        )


class MappedPieces(MappedFile):
    """The pieces of one array of a store, mapped side by side so that they read as one file."""

    def __init__(self, pieces: Sequence[MappedFile], checksum: int) -> None:
        self.path, self._pieces, self._checksum, self.crcs = pieces[0].path, pieces, checksum, {}
        sizes = [piece.size for piece in pieces]
        self.size = sum(sizes)
        self._map(self.size)
        for piece, start in zip(pieces, starts_of(sizes).tolist(), strict=False):
            with open(piece.path, "rb") as file:
                _mmap(piece.size, file, self._address + start)

    @property
    def mapped(self) -> list[Mapped]:
        return [file for piece in self._pieces for file in piece.mapped]

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedPieces, (self._pieces, self._checksum), {"crcs": self.crcs}


class JoinedFiles(_AtAddress):
    """Local files that are mapped side by side, so that one column can point into all of them."""

    def __init__(self, files: Sequence[LocalFile]) -> None:
        self.files = tuple(files)
        self.crcs: dict[tuple[int, int], int] = {}
        self.mapped: list[Mapped] = []
        self.starts = starts_of([file.size for file in self.files])
        self.size = int(self.starts[-1])
        # The gaps read as zeros, so a damaged index entry fails its checksum and does not crash.
        self._map(self.size + 1)
        for file, start in zip(self.files, self.starts.tolist(), strict=False):
            with file.open() as opened:
                if (stat := os.fstat(opened.fileno())).st_size != file.size:
                    raise DataError(f"{file.name} changed while it was loaded. Load it again.")
                # Each image has a checksum, so only the size of a file needs watching.
                self.mapped.append(Mapped(file.name, stat.st_ino, file.size, 0, grows=True))
                if file.size:
                    _mmap(file.size, opened, self._address + start)

    @property
    def version(self) -> tuple[Any, ...]:
        return tuple((file.size, file.version) for file in self.files)

    def __reduce__(self) -> tuple[Any, ...]:
        return _join_again, (self.files,)


def starts_of(sizes: Sequence[int] | np.ndarray) -> np.ndarray:
    """int64 `[N + 1]`: where files of these sizes start when laid end to end, and then the end."""
    return np.cumsum([0, *(-(-int(size) // _ALIGNMENT) * _ALIGNMENT for size in sizes)])


class Scattered(_AtAddress):
    """Buffers that lie anywhere in memory, as one store that reaches from the first to the last.

    `offsets` says where each one starts. The gaps between them must never be read, so the kernels
    check each row against `ranges`: the start and the end of each buffer, in order.
    """

    version = ()

    def __init__(self, buffers: Sequence[Any]) -> None:
        self._arrays = [np.frombuffer(buffer, np.uint8) for buffer in buffers or [b"0"]]
        self.crcs: dict[tuple[int, int], int] = {}
        addresses = np.array([array.ctypes.data for array in self._arrays], np.int64)
        self._address = int(addresses.min())
        self.offsets = addresses - self._address
        ends = self.offsets + list(map(len, self._arrays))
        self.ranges = np.stack([self.offsets, ends], axis=1)[np.lexsort((ends, self.offsets))]
        self.size = int(ends.max())


def sparse_zeros(shape: Sequence[int], dtype: Any) -> np.ndarray:
    """An array of any size, which takes memory only where it is written to."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    memory = mmap.mmap(-1, max(size, 1), flags)
    with contextlib.suppress(AttributeError, OSError):  # One row must not cost a huge page.
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, np.uint8, size).view(dtype).reshape(shape)


class LooseFile(NamedTuple):
    """One of many small files, which is read whole when it is needed instead of being mapped."""

    path: str
    size: int
    mtime_ns: int

    @property
    def version(self) -> tuple[int, ...]:
        return self.size, self.mtime_ns

    def bytes_from(self, offset: int) -> np.ndarray:
        try:
            with open(self.path, "rb") as file:
                if _stamp(os.fstat(file.fileno()))[:2] == self.version:
                    return np.frombuffer(file.read(), np.uint8)[offset:]
            cause = "it has changed"
        except (OSError, ValueError) as error:
            cause = str(getattr(error, "strerror", error))
        raise self.changed(cause)

    def changed(self, cause: str) -> DataError:
        """Makes the error for a file that is no longer what it was when it was listed."""
        return DataError(
            f"{self.path} is not as it was listed ({cause}). "
            "Touch its folder and load the source again."
        )


def _mmap(length: int, file: IO[bytes] | None, address: int | None = None) -> int:
    """Maps the start of an open file, or else zeros, for reading. Returns the address."""
    flags = mmap.MAP_SHARED if file else mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    flags |= _MAP_FIXED if address else 0
    address = _libc.mmap(address, length, mmap.PROT_READ, flags, file.fileno() if file else -1, 0)
    if address == -1:
        code = ctypes.get_errno()
        fix = ". If the data has many parts, raise vm.max_map_count" * (code == errno.ENOMEM)
        raise OSError(code, f"Cannot map the file ({os.strerror(code)}){fix}", file and file.name)
    return address


def mapped_file_of(array: np.ndarray) -> MappedFile | None:
    """The file that an array is a view of, whether jaxdata or NumPy mapped it."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    if isinstance(array.base, MappedFile):
        return array.base
    # Mode "c" keeps changes in memory, so the file may not hold the array's values.
    if isinstance(array, np.memmap) and array.mode != "c" and os.path.isfile(array.filename or ""):
        return MappedFile.of_memmap(array)
    return None


def address_of(array: np.ndarray | None) -> int:
    """The address of an array's first value, or 0 for None."""
    return 0 if array is None else array.__array_interface__["data"][0]


def changed_since_pickling(what: object, cause: str) -> DataError:
    """Makes the error for a source that is unpickled against other data than it had."""
    return DataError(
        f"{what} has changed since this source was pickled ({cause}). "
        "Put the data back as it was, or load it again instead of unpickling."
    )


def _inode_at(address: int) -> int | None:
    """The inode of the file that is mapped at an address, if the system tells."""
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as lines:
        for extent, _, _, _, inode, *_ in map(bytes.split, lines):
            if address < int(extent.partition(b"-")[2], 16):
                return int(inode)
    return None


def _stamp(stat: os.stat_result) -> tuple[int, int, int]:
    # The ctime moves on every write, even where a copying tool puts the old mtime back.
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _join_again(files: Sequence[LocalFile]) -> JoinedFiles:
    if stale := next((file for file in files if not file.is_current()), None):
        raise changed_since_pickling(stale.name, "it is gone, or its size or times are different")
    return JoinedFiles(files)


def _map_again(
    path: Path,
    checksum: int | None,
    stamp: tuple[int, int, int],
    extent: tuple[int, int],
    sample: int,
    grows: bool,
) -> MappedFile:
    try:
        file = MappedFile(path, checksum=checksum, up_to=stamp[0] if grows else None)
    except FileNotFoundError:
        raise changed_since_pickling(path, "it is gone") from None
    if file._stamp != stamp:
        raise changed_since_pickling(path, "its size or its change time is different")
    if file._sample(*extent) != sample:
        raise changed_since_pickling(path, "its content is different")
    return file
