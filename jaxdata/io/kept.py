"""What a load with `cache_bytes` keeps on the local disk: copies of its index, and then rows."""

import contextlib
import json
import os
import threading
from collections.abc import Collection
from pathlib import Path

from zlib_ng import zlib_ng

from jaxdata.errors import DataError
from jaxdata.io.objects import RemoteObject
from jaxdata.io.row_cache import RowCache
from jaxdata.store import cache, origins, reader, writer

COPIES, OBJECTS = "copies", "objects.json"
_NAME_LENGTH = 12
_PARTIAL = "partial"


class OverLimitError(DataError):
    """What a load has to copy does not fit in its `cache_bytes`, or on the disk."""


class Kept:
    """The cache entry of one data set. It shares `limit` bytes with the others that it uses."""

    def __init__(self, name: str, key: str, limit: int) -> None:
        self.name, self.limit, self.rows = name, limit, RowCache(limit)
        self.entry = cache.root() / f"stream-{key}"
        self._promised, self._lock = 0, threading.Lock()

    def copy(self, file: RemoteObject, start: int, stop: int, *, needed: bool) -> Path | None:
        """A local copy of a range. Unless it is `needed`, it must fit in half of the limit."""
        with self._lock:
            if not needed and self._promised + stop - start > self.limit // 2:
                return None
            self.require_room(self.name, stop - start)
            self._promised += stop - start
        folder = self.entry / COPIES / f"{file.identity[:_NAME_LENGTH]}-{start}-{stop}"
        if path := _intact_copy(folder, stop - start):
            return path
        # Of the processes that start together, one downloads and the others wait for its copy.
        with cache.explained(), writer.locked(folder):
            if path := _intact_copy(folder, stop - start):
                return path
            (folder / _PARTIAL).unlink(missing_ok=True)  # A killed process leaves this.
            try:
                cache.require_disk(file.name, stop - start, "needs")
            except DataError as error:
                raise OverLimitError(*error.args) from None
            return _download(file, start, stop, folder)

    def require_room(self, name: str, size: int) -> None:
        """Refuses `size` more bytes of index or of unpacked data if they pass the limit."""
        if self._promised + size > self.limit:
            raise OverLimitError(
                f"{name} needs at least {self._promised + size:,} bytes on the local disk, for its "
                f"index and for anything that is compressed, but cache_bytes={self.limit:,}. "
                "Raise cache_bytes."
            )

    def finish(self, objects: Collection[RemoteObject], elsewhere: int) -> None:
        """Gives what is left of the limit to rows. Other entries take `elsewhere` bytes of it."""
        self.require_room(self.name, elsewhere)
        names = {file.identity[:_NAME_LENGTH] for file in objects}
        # With a read-only cache, rows are streamed and not kept.
        with contextlib.suppress(OSError), writer.locked(self.entry):
            for folder in self.entry.glob(f"{COPIES}/*"):
                if folder.name[:_NAME_LENGTH] not in names:
                    _remove(folder)
            afresh = not _earlier_names(self.entry) <= names
            origins.write_if_possible(self.entry / OBJECTS, json.dumps(sorted(names)))
            with origins.reading(self.name):
                origins.record(self.entry)
            others = [*self.entry.glob(f"{COPIES}/*/*.bin"), *self.entry.glob("*.json")]
            used = elsewhere + sum(path.stat().st_size for path in others)
            self.rows.open(self.entry, self.limit - used, afresh=afresh)


def _intact_copy(folder: Path, size: int) -> Path | None:
    """A copy is named by its checksum, so that damage is noticed and mended."""
    for path in folder.glob("*.bin"):
        with contextlib.suppress(OSError):
            is_large = size > reader.CHECKED_ON_OPEN
            if path.stat().st_size == size and (
                is_large or f"{reader.checksum(path):08x}" == path.stem
            ):
                return path
            path.unlink()
    return None


def _download(file: RemoteObject, start: int, stop: int, folder: Path) -> Path:
    partial, crc = folder / _PARTIAL, 0
    try:
        with open(partial, "wb") as out:
            for at in range(start, stop, 64 << 20):
                crc = zlib_ng.crc32(data := file.read(at, min(at + (64 << 20), stop)), crc)
                out.write(data)
        return partial.replace(folder / f"{crc:08x}.bin")
    finally:
        partial.unlink(missing_ok=True)


def _earlier_names(entry: Path) -> set[str]:
    try:
        return set(json.loads((entry / OBJECTS).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return set()


def _remove(folder: Path) -> None:
    for name in os.listdir(folder):
        (folder / name).unlink()
    folder.rmdir()
