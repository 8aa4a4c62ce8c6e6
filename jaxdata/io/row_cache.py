"""Keeps streamed rows on the local disk, for later epochs and for the host's other processes.

The cache fills once and evicts nothing. An epoch reads every row once, so no row is likelier to be
needed than another, and replacing rows would only put the whole stream through the disk.

The file `rows` has the bytes, and `keys` has an `ENTRY` for each row. Both are only appended to,
under a lock. A killed writer can leave bytes without an entry, which do no harm.
"""

import contextlib
import fcntl
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from zlib_ng import zlib_ng

from jaxdata.errors import warn_once

ROWS, KEYS = "rows-1", "keys-1"  # The number is the version of the format.
ENTRY = np.dtype([("key", "<u8"), ("position", "<u8"), ("length", "<u4"), ("crc32", "<u4")])


class RowCache:
    """Rows by a 64-bit key, for a load whose `cache_bytes` is `limit`. It is empty until opened."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._files: tuple[int, int] | None = None
        self._entries, self._keys = np.empty(0, ENTRY), np.empty(0, np.uint64)
        self._lock, self.is_full = threading.Lock(), False

    def open(self, folder: Path, room: int, *, afresh: bool) -> None:
        """Uses the files in `folder`, which may take `room` bytes. The caller locks the folder."""
        self._room, self._folder = room, folder
        paths = (folder / ROWS, folder / KEYS)
        if afresh or sum(path.stat().st_size for path in paths if path.exists()) > room:
            for path in paths:  # Running processes go on with the files that they have open.
                path.unlink(missing_ok=True)
        rows, keys = (os.open(path, os.O_RDWR | os.O_CREAT, 0o666) for path in paths)
        self._files = rows, keys
        for file in self._files:
            weakref.finalize(self, os.close, file).atexit = False

    def find(self, keys: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """The `ENTRY` of each key, of uint64 `[N]`. A row that is not here has the length 0."""
        with self._lock:
            return self._find(keys, lengths)

    def read(self, position: int, length: int, crc32: int) -> bytes | None:
        """The row of an entry, or None if it has been damaged."""
        assert self._files
        data = os.pread(self._files[0], length, position)
        return data if len(data) == length and zlib_ng.crc32(data) == crc32 else None

    def keep(self, keys: np.ndarray, rows: Sequence[memoryview]) -> None:
        """Adds those of the rows that still fit, unless another process has added them."""
        if not self._files or self.is_full:
            return
        try:
            with self._lock, self._locked():
                self._append(keys, rows)
        except OSError as error:
            self.is_full = True
            warn_once(f"No more rows are kept in {self._folder} ({error.strerror}).")

    def _append(self, keys: np.ndarray, rows: Sequence[memoryview]) -> None:
        assert self._files
        known = self._find(keys, np.array([len(row) for row in rows]))["length"]
        end, listed = os.fstat(self._files[0]).st_size, self._entries.nbytes
        entries: list[tuple[int, ...]] = []
        for place in np.flatnonzero(known == 0).tolist():
            row = rows[place]
            if end + len(row) + listed + (len(entries) + 1) * ENTRY.itemsize > self._room:
                self.is_full = True
                break
            if os.pwrite(self._files[0], row, end) == len(row):
                entries.append((keys[place], end, len(row), zlib_ng.crc32(row)))
                end += len(row)
        os.pwrite(self._files[1], np.array(entries, ENTRY).tobytes(), listed)

    def _find(self, keys: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        if self._files and (new := os.fstat(self._files[1]).st_size - self._entries.nbytes) > 0:
            data = os.pread(self._files[1], new, self._entries.nbytes)
            added = np.frombuffer(data, ENTRY, len(data) // ENTRY.itemsize)
            added = added[np.argsort(added["key"])]
            places = np.searchsorted(self._keys, added["key"])
            self._entries = np.insert(self._entries, places, added)
            self._keys = np.insert(self._keys, places, added["key"])
        if not len(self._keys):
            return np.zeros(len(keys), ENTRY)
        found = self._entries[np.searchsorted(self._keys, keys).clip(max=len(self._keys) - 1)]
        found["length"][(found["key"] != keys) | (found["length"] != lengths)] = 0
        return found

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        assert self._files
        fcntl.flock(self._files[1], fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(self._files[1], fcntl.LOCK_UN)
