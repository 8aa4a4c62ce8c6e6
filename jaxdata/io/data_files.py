"""Lets a format read a file in one way, whether it is on the disk or in a bucket.

A load with `cache_bytes` gives formats a folder of empty stand-ins, which shows the names of the
remote files. `of` turns such a path into the file that it stands for.
"""

import contextlib
import contextvars
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol, TypeVar

from jaxdata.errors import DataError
from jaxdata.parallel import ordered_map

_T = TypeVar("_T")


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
    def at(cls, path: Path) -> "LocalFile":
        """Describes the file as it is now."""
        stat = path.stat()
        # The ctime moves on every write, even where a copying tool puts the old mtime back.
        return cls(os.path.abspath(path), stat.st_size, f"{stat.st_mtime_ns} {stat.st_ctime_ns}")

    def is_current(self) -> bool:
        """Whether the file is still as it was described."""
        return os.path.isfile(self.name) and self.at(Path(self.name)) == self

    def open(self) -> IO[bytes]:
        return open(self.name, "rb")

    def read(self, start: int, stop: int) -> bytes:
        with contextlib.suppress(FileNotFoundError), open(self.name, "rb", buffering=0) as file:
            if len(data := os.pread(file.fileno(), stop - start, start)) == stop - start:
                return data
        raise DataError(f"{self.name} has changed since it was loaded. Load the data again.")


class StandIns(Protocol):
    """The remote files of one load."""

    def file(self, path: Path) -> DataFile | None:
        """The file that `path` stands for, if it is a stand-in."""

    def url(self, path: Path) -> str | None:
        """The URL that a file or folder among the stand-ins has, or would have."""

    def folder(self, url: str) -> Path | None:
        """Makes stand-ins for the folder at `url`. Gives None if nothing is there."""

    def stage(self, locations: Iterable[str]) -> list[Path]:
        """Makes stand-ins for the files, folders or globs at some URLs."""

    def copy(self, file: DataFile, start: int, stop: int, *, needed: bool = True) -> Path | None:
        """Copies a remote range to the disk. Unless it is `needed`, only if there is room."""

    def require_room(self, name: str, size: int) -> None:
        """Refuses `size` more bytes on the disk if they pass the load's `cache_bytes`."""


_stand_ins: contextvars.ContextVar[StandIns | None] = contextvars.ContextVar("stand-ins")


@contextlib.contextmanager
def standing_in(stand_ins: StandIns | None) -> Iterator[None]:
    """Has the functions below use these stand-ins, within the block and on this thread."""
    token = _stand_ins.set(stand_ins)
    try:
        yield
    finally:
        _stand_ins.reset(token)


def current() -> StandIns | None:
    """The stand-ins of the load that is under way, if it has `cache_bytes`."""
    return _stand_ins.get(None)


def of(path: Path) -> DataFile:
    """The file at `path`, or the remote one that it stands for."""
    stand_ins = current()
    return (stand_ins and stand_ins.file(path)) or LocalFile.at(path)


def each(call: Callable[[Any], _T], items: Sequence[Any]) -> list[_T]:
    """`call` of every item: several at a time while remote files are opened, and else in turn."""
    if not current() or len(items) < 2:
        return [call(item) for item in items]
    context = contextvars.copy_context()
    return list(ordered_map(lambda item: context.copy().run(call, item), items, 1, threads=32))


def location_of(path: Path) -> str:
    """What the user calls a file or folder: its URL if it is a stand-in, and else its path."""
    stand_ins = current()
    return (stand_ins and stand_ins.url(path)) or str(path)


def folder_at(location: str) -> Path | None:
    """The folder at a path, or with `cache_bytes` at a URL. Gives None if there is none."""
    if "://" in location:
        stand_ins = current()
        return stand_ins.folder(location) if stand_ins else None
    return Path(location) if os.path.isdir(location) else None
