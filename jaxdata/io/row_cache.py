"""Keeps streamed rows on the local disk, for later epochs and for the host's other processes.

The cache fills once and evicts nothing. An epoch reads every row once, so no row is likelier to be
needed than another, and replacing rows would only put the whole stream through the disk.

The file `rows` has the bytes. The file `keys` is a hash table of `ENTRY`s with linear probing,
which every process maps, so finding or adding a row costs the same however many there are. Its
first slot holds the number of rows in place of a position. Both files are changed under a lock. A
killed writer can lose entries or leave wrong ones, which costs only a request: no row is used
unless it matches the checksum, and that covers the key too.
"""

import contextlib
import fcntl
import mmap
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from zlib_ng import zlib_ng

from jaxdata.errors import warn_once
from jaxdata.io.disk import flocked

ROWS, KEYS = "rows-2", "keys-2"  # The number is the version of the format.
ENTRY = np.dtype([("key", "<u8"), ("position", "<u8"), ("length", "<u4"), ("crc32", "<u4")])
_LEAST_SLOTS, _SLOTS_AT_ONCE = 64, 1 << 18
_MOST_PROBES = 256  # A table that is half empty needs a few dozen at most.
_SCATTER = np.uint64(0x9E3779B97F4A7C15)


class RowCache:
    """Rows by a 64-bit key, for a load whose `cache_bytes` is `limit`. It is empty until opened."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._rows = self._keys = -1
        self._table = np.empty(0, ENTRY)
        self._lock, self.is_full = threading.Lock(), True

    def open(self, folder: Path, room: int, *, afresh: bool) -> None:
        """Uses the files in `folder`, which may take `room` bytes. The caller locks the folder."""
        self._room, self._folder = room, folder
        paths = (folder / ROWS, folder / KEYS)
        keeps = not afresh and sum(path.stat().st_size for path in paths if path.exists()) <= room
        for path in (*folder.glob("rows-*"), *folder.glob("keys-*")):
            if not (keeps and path in paths):
                path.unlink()  # Running processes go on with the files that they have open.
        self._rows, self._keys = (os.open(path, os.O_RDWR | os.O_CREAT, 0o666) for path in paths)
        self.is_full = False
        for file in (self._rows, self._keys):
            weakref.finalize(self, os.close, file).atexit = False

    def find(self, keys: np.ndarray) -> np.ndarray:
        """The `ENTRY` of each key, of uint64 `[N]`. A row that is not here has the length 0."""
        if self._keys < 0:
            return np.zeros(len(keys), ENTRY)
        with self._locked(fcntl.LOCK_SH):
            return self._find(keys)

    def read(self, key: int, position: int, length: int, crc32: int) -> bytes | None:
        """The row of an entry, or None if it has been damaged."""
        with contextlib.suppress(OSError, OverflowError):
            if _checksum(key, data := os.pread(self._rows, length, position)) == crc32:
                return data
        return None

    def keep(self, keys: np.ndarray, rows: Sequence[memoryview]) -> None:
        """Adds those of the rows that still fit. A row that is here already is written again."""
        if self._keys < 0:
            return
        try:
            with self._locked(fcntl.LOCK_EX):
                self._write(keys, rows)
        except OSError as error:
            self.is_full = True
            warn_once(f"No more rows are kept in {self._folder} ({error.strerror}).")

    def _write(self, keys: np.ndarray, rows: Sequence[memoryview]) -> None:
        end = os.fstat(self._rows).st_size
        # Slots can be counted, but a damaged count must not be believed.
        count = min(int(self._table["position"][:1].sum()), len(self._table))
        entries = []
        for key, row, known in zip(keys.tolist(), rows, self._find(keys).tolist(), strict=True):
            _, position, length, _ = known
            if length != len(row) or position + length > end:
                if end + len(row) + _slots_for(count + 1) * ENTRY.itemsize > self._room:
                    self.is_full = True
                    continue
                position, end, count = end, end + len(row), count + 1
            if os.pwrite(self._rows, row, position) == len(row):
                entries.append((key, position, len(row), _checksum(key, row)))
        if entries:
            self._grow(_slots_for(count))
            self._insert(np.array(entries, ENTRY))
            self._table["position"][0] = count

    def _find(self, keys: np.ndarray) -> np.ndarray:
        if not len(self._table):
            return np.zeros(len(keys), ENTRY)
        found = self._table[self._slots_of(keys)]
        found["length"][found["key"] != keys] = 0
        return found

    def _slots_of(self, keys: np.ndarray) -> np.ndarray:
        """For each key, the slot that has it, or else the free one that it would go to."""
        table, last = self._table, len(self._table) - 1
        slots = ((keys * _SCATTER >> np.uint64(32)) % np.uint64(last)).astype(np.int64) + 1
        left = np.arange(len(keys))
        for _ in range(_MOST_PROBES):
            here = table[slots[left]]
            if not len(left := left[(here["length"] > 0) & (here["key"] != keys[left])]):
                break
            slots[left] = slots[left] % last + 1
        return slots

    def _insert(self, entries: np.ndarray) -> None:
        """Of the entries that want one slot, one gets it, and the others look again."""
        while len(entries):
            slots = self._slots_of(entries["key"])
            self._table[slots] = entries
            entries = entries[self._table["key"][slots] != entries["key"]]

    def _grow(self, slots: int) -> None:
        if slots <= len(self._table):
            return
        entries = self._table[1:][self._table["length"][1:] > 0]
        # Writing real zeros makes a full disk an error now, and not a crash on a later store.
        for first in range(0, slots, _SLOTS_AT_ONCE):
            zeros = bytes(min(_SLOTS_AT_ONCE, slots - first) * ENTRY.itemsize)
            os.pwrite(self._keys, zeros, first * ENTRY.itemsize)
        self._map()
        for first in range(0, len(entries), _SLOTS_AT_ONCE):
            self._insert(entries[first : first + _SLOTS_AT_ONCE])

    def _map(self) -> None:
        """Maps the table again if its size has changed."""
        slots = os.fstat(self._keys).st_size // ENTRY.itemsize
        if slots < _LEAST_SLOTS:
            self._table = np.empty(0, ENTRY)
        elif slots != len(self._table):
            self._table = np.frombuffer(mmap.mmap(self._keys, slots * ENTRY.itemsize), ENTRY)

    @contextlib.contextmanager
    def _locked(self, how: int) -> Iterator[None]:
        with self._lock, flocked(self._keys, how):
            self._map()
            yield


def _slots_for(rows: int) -> int:
    """The size of the table, which doubles so that at least half of it is always free."""
    return max(_LEAST_SLOTS, 1 << (2 * rows).bit_length())


def _checksum(key: int, row: bytes | memoryview) -> int:
    return zlib_ng.crc32(row, zlib_ng.crc32(key.to_bytes(8, "little")))
