"""Writes a store so that a reader sees the old one or the new one, never a part of either."""

import concurrent.futures
import contextlib
import ctypes
import functools
import json
import os
import secrets
import shutil
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from zlib_ng import zlib_ng

from jaxdata.errors import DataError
from jaxdata.store import logs, manifest
from jaxdata.store.manifest import JOURNAL, LOCK, MANIFEST, PART_ID, PARTS, Entry, Manifest

# The name of the file that an open `jd.writer` keeps. No array's number has a leading zero.
CLAIM = "jaxdata-{}-00.bin"
# For longer writes Linux breaks up fresh huge pages, which is several times slower in a virtual
# machine that gives its free pages back to the host.
_PIECE_BYTES = 256 << 10
_MOST_OPEN = 64
_OVERLAPPED_BYTES = 2 << 20
_WRITE_BACK_BYTES = 4 << 20
_SYNC_FILE_RANGE_WRITE = 2
_sync_file_range = getattr(ctypes.CDLL(None), "sync_file_range", None)  # Only Linux has it.


class ArrayWriter:
    """Appends rows to the arrays of a store. Readers see them once the manifest is written."""

    def __init__(self, path: Path, job: str | None) -> None:
        self.path = path
        self.meta: dict[str, Any] = {}
        self._job, self._due = job, 0.0
        self._arrays: dict[str, Entry] = {}
        self._generation = secrets.token_hex(8)
        self._open: dict[str, int] = {}  # The descriptors of the files written since the last sync.
        weakref.finalize(self, _close_all, self._open)

    def length(self, name: str) -> int:
        """Returns how many rows the array has so far."""
        return self._arrays[name].shape[0] if name in self._arrays else 0

    def dtype(self, name: str) -> np.dtype | None:
        """Returns the dtype of an array, or None if nothing has been written to it."""
        return np.dtype(self._arrays[name].dtype) if name in self._arrays else None

    def append(self, name: str, rows: np.ndarray, summary: Callable[[], Any] = tuple) -> Any:
        """Adds rows to the end of an array. An array of no dimensions can be given once.

        Returns:
          What `summary` returns. For many rows, it runs on another core while they are written.
        """
        if not manifest.storable(rows.dtype):
            raise DataError(
                f"{self.path}: {name!r} has dtype {rows.dtype}, which cannot be stored. "
                "Convert it to booleans, integers or floats."
            )
        dtype = manifest.dtype_name(rows.dtype)
        rows = np.asarray(rows, dtype, order="C")
        entry = self._arrays.get(name)
        if entry is None:
            file = f"jaxdata-{self._generation}-{len(self._arrays)}.bin"
            entry = self._arrays[name] = Entry(file, dtype, list(rows.shape))
        elif (entry.dtype, entry.shape[1:]) == (dtype, list(rows.shape[1:])):
            entry.shape[0] += len(rows)
        else:
            raise DataError(
                f"{self.path}: rows of {name!r} change from {np.dtype(entry.dtype)} "
                f"{tuple(entry.shape[1:])} to {rows.dtype} {rows.shape[1:]}. Make all rows alike."
            )
        raw = rows.reshape(-1).view(np.uint8).data
        offset = entry.nbytes - len(raw)
        descriptor = self._opened(entry.file, offset)

        def summaries() -> tuple[int, Any]:
            return zlib_ng.crc32(raw, entry.crc32), summary()

        beside = self._background.submit(summaries) if len(raw) >= _OVERLAPPED_BYTES else None
        _write_at(descriptor, offset, raw)
        # A thread that has not begun by now has no free core, and waiting for it gains nothing.
        entry.crc32, result = summaries() if not beside or beside.cancel() else beside.result()
        start, end = (at - at % _WRITE_BACK_BYTES for at in (offset, offset + len(raw)))
        if start < end:
            self._background.submit(_start_write_back, self.path / entry.file, start, end)
        return result

    def take_back(self, name: str) -> np.ndarray:
        """Removes a non-empty array and returns its values, so that it can be written again."""
        self._generation = secrets.token_hex(8)
        return self._mapped(self._arrays.pop(name))

    def arrays(self) -> dict[str, np.ndarray]:
        """Maps the arrays as they are now."""
        return {name: self._mapped(entry) for name, entry in self._arrays.items()}

    def _mapped(self, entry: Entry) -> np.ndarray:
        shape, dtype = tuple(entry.shape), np.dtype(entry.dtype)
        if not entry.nbytes:
            return np.empty(shape, dtype)
        return np.memmap(self.path / entry.file, dtype, "r", shape=shape)

    def checkpoint(self) -> None:
        """Records the arrays and `meta`, so that the same job can continue from here."""
        self._record(JOURNAL, {"job": self._job, "meta": self.meta})

    def checkpoint_now_and_then(self) -> None:
        """Makes a checkpoint if the job can be continued and the last one is a second old."""
        if self._job is not None and time.monotonic() > self._due:
            self.checkpoint()
            self._due = time.monotonic() + 1

    @functools.cached_property
    def _background(self) -> concurrent.futures.Executor:
        return concurrent.futures.ThreadPoolExecutor(2, "jaxdata-writer")

    def _opened(self, name: str, size: int) -> int:
        """Returns the descriptor of a data file, to which `size` bytes have been written."""
        if name not in self._open:
            if len(self._open) == _MOST_OPEN:
                _close_all(self._open)
            file = os.open(f"{self.path}/{name}", os.O_WRONLY | os.O_CREAT, 0o666)
            if os.fstat(file).st_size < size:  # Writing on would leave zeros in place of rows.
                os.close(file)
                raise DataError(
                    f"{self.path}/{name} was removed or cut short while it was being written, so "
                    "nothing more is published. Leave the folder to one job, and run that again."
                )
            self._open[name] = file
        return self._open[name]

    def _sync(self) -> None:
        _close_all(self._open)  # Opening the files by name shows whether they are still there.
        for entry in self._arrays.values():
            os.fsync(self._opened(entry.file, entry.nbytes))
        _close_all(self._open)

    def _record(self, name: str, meta: dict[str, Any]) -> None:
        self._sync()
        manifest.write(self.path / name, Manifest(self._arrays, meta))

    def _resume(self) -> None:
        try:
            journal = manifest.read(self.path / JOURNAL)
            files = {self.path / entry.file: entry.nbytes for entry in journal.arrays.values()}
            whole = all(file.stat().st_size >= size for file, size in files.items())
        except (FileNotFoundError, DataError):
            return
        if self._job is None or journal.meta.get("job") != self._job or not whole:
            return
        for file, size in files.items():
            os.truncate(file, size)
        self._arrays, self.meta = journal.arrays, journal.meta["meta"]


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Holds the folder against other writers. The system frees the lock of a killed process."""
    path.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path / LOCK):
        yield


@contextlib.contextmanager
def new_store(path: Path, job: str | None = None) -> Iterator[ArrayWriter]:
    """Writes or replaces the store in `path`. With a `job`, continues from its last checkpoint."""

    def refuse_new_rows() -> None:
        refuse_flushed(str(path.resolve()), meta_in(path / MANIFEST))

    require_replaceable(path)
    with locked(path):
        refuse_new_rows()  # A `jd.writer` may have flushed while this waited for the lock.
        with new_store_locked(path, job) as writer:
            yield writer
            refuse_new_rows()  # One may also have flushed since, if someone removed the lock.


@contextlib.contextmanager
def new_store_locked(path: Path, job: str | None = None) -> Iterator[ArrayWriter]:
    """Does what `new_store` does, for a caller that already holds the folder's lock."""
    writer = ArrayWriter(path, job)
    writer._resume()
    try:
        with blamed(path):
            writer.checkpoint()
            sweep(path)
            yield writer
            writer._record(MANIFEST, writer.meta)
        job = None
    finally:
        if job is None:
            (path / JOURNAL).unlink(missing_ok=True)
            sweep(path)


@contextlib.contextmanager
def blamed(path: Path) -> Iterator[None]:
    """Names `path` in the errors that name no file, such as that of a full disk."""
    try:
        yield
    except OSError as error:
        if error.filename is None and error.errno:
            error.filename = str(path)
        raise


def _write_at(file: int, offset: int, data: memoryview) -> None:
    done = 0
    while done < len(data):
        done += os.pwrite(file, data[done : done + _PIECE_BYTES], offset + done)


def _close_all(descriptors: dict[str, int]) -> None:
    while descriptors:
        os.close(descriptors.popitem()[1])


def _start_write_back(path: Path, start: int, end: int) -> None:
    """Starts the disk on some pages, so that a later sync has little to wait for.

    This is only a hint. Nothing waits for it, and the sync reports any error.
    """
    if _sync_file_range:
        with open(path, "rb", buffering=0) as file:
            extent = ctypes.c_int64(start), ctypes.c_int64(end - start)
            _sync_file_range(file.fileno(), *extent, _SYNC_FILE_RANGE_WRITE)


def require_replaceable(path: Path) -> None:
    """Raises if a save to `path` would delete anything but an earlier save."""
    refuse_foreign(path)
    refuse_flushed(str(path.resolve()), meta_in(path / MANIFEST))
    if any(path.glob(CLAIM.format("*"))):
        try:
            with filelock.FileLock(path / LOCK, timeout=0):
                pass
        except filelock.Timeout:
            raise DataError(f"{path} is open in a jd.writer. Choose another folder.") from None


def refuse_flushed(name: str, meta: dict[str, Any]) -> None:
    """Raises if the store of this name and `meta` has a writer's rows, which exist nowhere else."""
    *_, parent, own = ["", *name.rstrip("/").split("/")]
    if PART_ID in meta or (parent == PARTS and logs.part_of(own) is not None):
        raise DataError(
            f"{name} holds rows that jd.writer flushed, which are never replaced. Choose another "
            "place, or remove this one first."
        )


def meta_in(file: Path | bytes) -> dict[str, Any]:
    """Reads the `meta` of a manifest, even of one that fails its checksum, or else gives `{}`."""
    try:
        return dict(json.loads(file if isinstance(file, bytes) else file.read_bytes())["meta"])
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return {}


def refuse_foreign(path: Path, but: str | None = None) -> None:
    """Raises unless `path` is absent, empty or holds only a store, and perhaps the entry `but`."""
    if not path.exists():
        return
    if not path.is_dir():
        raise DataError(
            f"{path} is a file, and jaxdata keeps its data in a folder. Choose another path."
        )
    refuse_foreign_names(path, {*os.listdir(path)} - {but, ".DS_Store"})


def refuse_foreign_names(place: object, names: Iterable[str]) -> None:
    """Raises unless all the files of a folder or a prefix, by their paths there, are a store's."""
    foreign = sorted(name for name in names if not manifest.is_ours(name))
    if any(name.partition("/")[0] == PARTS for name in foreign):
        raise DataError(
            f"{place} holds a data set in parts, which is never replaced. Choose another place."
        )
    if foreign:
        raise DataError(
            f"{place} holds {foreign[0]!r}, which is not a part of a saved source, so it is left "
            "alone. Choose a new or empty folder."
        )


def remove(path: Path) -> None:
    """Removes a folder whose lock the caller holds. A reader finds all of its store, or none."""
    for name in sorted(os.listdir(path), key=lambda name: (name != MANIFEST, name == LOCK)):
        file = path / name
        shutil.rmtree(file) if file.is_dir() and not file.is_symlink() else file.unlink()
    with contextlib.suppress(OSError):  # Another process is writing there already.
        path.rmdir()


def sweep(path: Path) -> None:
    """Removes the data files that neither the manifest nor the journal names."""
    keep: set[str] = set()
    for name in (MANIFEST, JOURNAL):
        try:
            keep |= manifest.read(path / name).file_names
        except FileNotFoundError:
            continue
        except DataError:
            return  # Unreadable, so any file may be the only copy of something.
    for name in os.listdir(path):
        if manifest.DATA_FILE.fullmatch(name) and name not in keep:
            (path / name).unlink()
