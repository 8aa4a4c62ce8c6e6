"""Notices that a mapped file is overwritten or shortened while a stream reads it.

A mapping shows whatever its file holds now, and a read past the file's end kills the process with
SIGBUS. Asking for the size and time of thousands of files would cost more than a batch, so Linux's
inotify reports the writes. It misses those that go through a mapping or come from another machine,
which is why each batch also looks at a few files in turn.
"""

import collections
import ctypes
import itertools
import os
import struct
import weakref
from collections.abc import Iterable
from pathlib import Path

from jaxdata.errors import DataError
from jaxdata.io.byte_stores import Mapped
from jaxdata.io.disk import checksum

_FILES_IN_TURN = 2
# A writer touches its files all the time, so only small ones are worth checking again.
_RECHECKED_WHILE_GROWING = 4 << 20
_IN_MODIFY, _IN_CLOSE_WRITE = 0x2, 0x8
_EVENT = struct.Struct("iIII")  # The watch, the kinds of event, a cookie and a name's length.

# These calls do not wait, and giving up the interpreter lock could cost milliseconds.
_libc = ctypes.PyDLL(None)


def require_unchanged(files: Iterable[Mapped]) -> None:
    """Raises if any of the files has been shortened or overwritten since it was mapped."""
    for file in files:
        _WatchedFile(file).check()


class Poll:
    """Looks at a few files in turn. It holds nothing open, and any thread may use it."""

    def __init__(self, files: Iterable[Mapped], in_turn: int) -> None:
        self.files = [_WatchedFile(file) for file in files]
        self._turns, self._count = itertools.cycle(self.files), min(in_turn, len(self.files))

    def check(self) -> None:
        """Raises if one of the next files has changed."""
        for _ in range(self._count):
            next(self._turns).check()


class Watch:
    """Watches files until it is closed or dropped. One thread uses it."""

    def __init__(self, files: Iterable[Mapped]) -> None:
        self._poll = Poll(files, _FILES_IN_TURN)
        self._files = self._poll.files
        self._watched: dict[int, list[_WatchedFile]] = collections.defaultdict(list)
        self._unwatched: list[_WatchedFile] = []
        self._buffer = ctypes.create_string_buffer(256 * _EVENT.size)
        start = getattr(_libc, "inotify_init1", lambda _: -1)
        self._events = start(os.O_NONBLOCK | os.O_CLOEXEC) if self._files else -1
        self.close = weakref.finalize(self, os.close if self._events >= 0 else int, self._events)
        for file in self._files:
            number, path = -1, os.fsencode(file.mapped.path)
            if self._events >= 0:
                number = _libc.inotify_add_watch(self._events, path, _IN_MODIFY | _IN_CLOSE_WRITE)
            # Past the system's limit on watches, a file is looked at for every batch.
            if file.check():
                (self._watched[number] if number >= 0 else self._unwatched).append(file)

    def check_reported(self) -> None:
        """Raises if a file has changed in a way that the system has reported."""
        size = len(self._buffer)
        while self._watched and (found := _libc.read(self._events, self._buffer, size)) > 0:
            for number, kinds, _, _ in _EVENT.iter_unpack(self._buffer[:found]):  # type: ignore[arg-type]
                # The number -1 says that events were lost.
                for file in self._watched.get(number, ()) if number >= 0 else self._files:
                    file.check(was_written=bool(kinds & _IN_MODIFY))

    def check(self) -> None:
        """Raises if a file has changed. Call it after a batch was read, and before it is used."""
        self._poll.check()
        for file in self._unwatched:
            file.check()
        self.check_reported()


class _WatchedFile:
    """A mapped file, with the size and time at which it was last found to be sound."""

    def __init__(self, mapped: Mapped) -> None:
        self.mapped, self._grows = mapped, mapped.grows
        self._size, self._time = mapped.size, mapped.mtime_ns

    def check(self, was_written: bool = False) -> bool:
        """Raises if the mapped bytes may have changed. Returns whether the path still has them."""
        mapped = self.mapped
        try:
            stat = os.stat(mapped.path)
        except OSError:
            stat = None
        if stat is None or stat.st_ino != mapped.inode:
            # The mapping keeps a file that was removed, moved or replaced.
            if was_written and mapped.crc is None and not self._grows:
                raise self._changed("was overwritten")
            return False
        if stat.st_size < mapped.size:
            raise self._changed(f"has shrunk from {mapped.size:,} to {stat.st_size:,} bytes")
        if not was_written and stat.st_mtime_ns == self._time:
            return True
        if mapped.crc is None:
            if not self._grows:
                raise self._changed("was overwritten or touched")
        elif stat.st_size > self._size:  # `jd.writer` adds rows to a store.
            self._grows = True
        else:
            is_due = not self._grows or mapped.size <= _RECHECKED_WHILE_GROWING
            if is_due and checksum(Path(mapped.path), mapped.size) != mapped.crc:
                raise self._changed("was overwritten")
        self._size, self._time = stat.st_size, stat.st_mtime_ns
        return True

    def _changed(self, cause: str) -> DataError:
        return DataError(
            f"{self.mapped.path} {cause} since it was loaded, and it is read in place. Load it "
            "again. To replace a file that a job reads, write the new one under another name and "
            "then rename it."
        )
