"""The cache entry that holds local copies of remote files, and of ranges of them.

`data/` has each copy under its name, and `partial/` the downloads under way. `notes/` has a log for
each folder, which gains a line for every copy that arrives, so a killed process loses none. A new
version takes the place of the old one in one step, and whoever has mapped the old one keeps it.
"""

import contextlib
import fcntl
import json
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from jaxdata.io import disk

KIND = "remote"
DATA, NOTES, PARTIAL = "data", "notes", "partial"


class Copy(NamedTuple):
    """What arrived: the server's version of it, and what shows that it is still whole."""

    version: str
    size: int
    mtime_ns: int
    crc32: int


class Copies:
    """One load's view of the entry in the folder `entry`. Any thread may use it."""

    def __init__(self, entry: Path) -> None:
        self.entry = entry
        self._notes: dict[str, tuple[int, dict[str, Copy]]] = {}
        self._sound: dict[str, Copy] = {}
        self._checked_bytes, self._lock = 0, threading.Lock()

    def path(self, name: str) -> Path:
        """Where the copy of a file or folder is, or will be."""
        return self.entry / DATA / name

    def intact(self, name: str, version: str) -> Copy | None:
        """The copy of this version, if it is there. A load's first 256 MiB are checksummed."""
        if name not in self._sound:
            if not (copy := self._noted(name)) or copy.version != version:
                return None
            self._checked_bytes += copy.size
            if not _is_whole(self.path(name), copy, self._checked_bytes <= disk.CHECKED_ON_OPEN):
                return None
            self._sound[name] = copy
        return self._sound[name]

    def partial_bytes(self, name: str, version: str) -> int:
        """How much of a copy an earlier download has left."""
        with contextlib.suppress(OSError):
            return self._partial(name, version).stat().st_size
        return 0

    def bring(self, name: str, version: str, complete: Callable[[Path], None]) -> Copy:
        """Makes a copy with `complete`, which is given the file that has its start, if any.

        Of the threads and processes that need the same copy, one makes it and the others wait.
        """
        partial, path = self._partial(name, version), self.path(name)
        with disk.explained(), _claimed(partial):
            if copy := self.intact(name, version):
                partial.unlink()
                return copy
            complete(partial)
            status = partial.stat()
            copy = Copy(version, status.st_size, status.st_mtime_ns, disk.checksum(partial))
            self._make_way(path)
            (self.entry / NOTES).mkdir(exist_ok=True)
            # The note comes first, since those who wait stop waiting when the file moves.
            path.unlink(missing_ok=True)
            with open(self._log(name), "a") as log:
                log.write(f"\n{json.dumps([name, *copy])}\n")  # A kill may have cut the last line.
            partial.replace(path)
            self._sound[name] = copy
            return copy

    def discard(self, name: str) -> None:
        """Removes a copy that has turned out to be wrong."""
        self._sound.pop(name, None)
        with contextlib.suppress(OSError):
            self.path(name).unlink()

    def keep_only(self, folder: str, is_wanted: Callable[[str], bool]) -> None:
        """Removes the other copies in and below a folder, where the cache can be written."""
        start, has_removed = len(str(self.path(""))) + 1, False
        for inner, _, names in os.walk(self.path(folder), topdown=False):
            for name in (f"{inner}/{name}"[start:] for name in names):
                if not is_wanted(name):
                    self.discard(name)
                    has_removed = True
            if has_removed:  # Otherwise an empty folder may be one that another load is filling.
                with contextlib.suppress(OSError):
                    os.rmdir(inner)

    def verify(self) -> bool:
        """Whether every copy is as it arrived. The others are removed, to be fetched again."""
        noted = [x for log in self.entry.glob(f"{NOTES}/*") for x in _read_log(log).items()]
        there = [(name, copy) for name, copy in noted if self.path(name).is_file()]
        damaged = [name for name, copy in there if not _is_whole(self.path(name), copy, True)]
        for name in damaged:
            self.discard(name)
        return not damaged

    def _partial(self, name: str, version: str) -> Path:
        return self.entry / PARTIAL / disk.digest(name, version)

    def _log(self, name: str) -> Path:
        return self.entry / NOTES / disk.digest(name.rpartition("/")[0])

    def _noted(self, name: str) -> Copy | None:
        """The last note of a copy. Its log is read again only if it has grown."""
        log = self._log(name)
        try:
            size = log.stat().st_size
        except OSError:
            return None
        with self._lock:
            known, notes = self._notes.get(log.name, (0, {}))
            if size > known:
                # A line that was still being written last time starts a little earlier.
                notes.update(_read_log(log, max(known - 8192, 0)))
                self._notes[log.name] = size, notes
            return notes.get(name)

    def _make_way(self, path: Path) -> None:
        """Makes the folder of a copy. On a server, one name can be a file and later a folder."""
        if path.is_dir():
            shutil.rmtree(path)
        for folder in path.relative_to(self.entry).parents if not path.parent.is_dir() else ():
            if (self.entry / folder).is_file():
                (self.entry / folder).unlink()
        path.parent.mkdir(parents=True, exist_ok=True)


def stopped_downloads(entry: Path, remove: bool = False) -> int | None:
    """The bytes that downloads have left which no process continues, or None if there are none."""
    sizes = []
    for partial in entry.glob(f"{PARTIAL}/*"):
        with contextlib.suppress(OSError), open(partial, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            sizes.append(partial.stat().st_size)
            if remove:
                partial.unlink()
    return sum(sizes) if sizes else None


@contextlib.contextmanager
def _claimed(partial: Path) -> Iterator[None]:
    """Holds a download's file against other threads and processes. A kill frees it."""
    partial.parent.mkdir(parents=True, exist_ok=True)
    while True:
        with open(partial, "ab") as file, disk.flocked(file):
            # The last holder may have moved or removed the file while this one waited.
            if _inode_of(partial) == os.fstat(file.fileno()).st_ino:
                yield
                return


def _inode_of(path: Path) -> int | None:
    with contextlib.suppress(FileNotFoundError):
        return path.stat().st_ino
    return None


def _is_whole(file: Path, copy: Copy, thorough: bool) -> bool:
    try:
        status = file.stat()
        untouched = not thorough and status.st_mtime_ns == copy.mtime_ns
        return status.st_size == copy.size and (untouched or disk.checksum(file) == copy.crc32)
    except OSError:
        return False


def _read_log(log: Path, start: int = 0) -> dict[str, Copy]:
    notes = {}
    with contextlib.suppress(OSError), open(log, "rb") as lines:
        lines.seek(start)
        for line in filter(bytes.strip, lines):
            with contextlib.suppress(ValueError, TypeError):
                name, *copy = json.loads(line)
                notes[name] = Copy(*copy)
    return notes
