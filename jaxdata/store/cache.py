"""Stores that are built once from other data and found again by what that data is."""

import contextlib
import errno
import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import platformdirs

from jaxdata.errors import DataError
from jaxdata.io import data_files
from jaxdata.io.byte_stores import HASHED_BYTES
from jaxdata.io.tree import Node
from jaxdata.store import manifest, origins, writer
from jaxdata.store.reader import Store, open_store

_log = logging.getLogger("jaxdata")


def root() -> Path:
    """`JAXDATA_CACHE`, or the user's cache folder."""
    folder = os.environ.get("JAXDATA_CACHE") or platformdirs.user_cache_dir("jaxdata")
    return Path(folder).expanduser().absolute()


def digest(*parts: object) -> str:
    """A name for JSON-safe `parts`."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def identity(paths: Sequence[Path]) -> list[object]:
    """A cache key that changes whenever any of the files does."""
    stats = [path.stat() for path in paths]
    origins.note(paths)
    if sum(stat.st_size for stat in stats) > HASHED_BYTES:
        # ctime moves on every write, also where a copying tool puts the old mtime back.
        return [
            [str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
            for path, stat in zip(paths, stats, strict=True)
        ]
    hashes: list[object] = []
    for path in paths:
        with open(path, "rb") as file:
            hashes.append(hashlib.file_digest(file, "sha256").hexdigest())
    return hashes


def entry_path(kind: str, key: object) -> Path:
    """Where the entry for `key` lives."""
    return root() / f"{kind}-{digest(manifest.VERSION, key)}"


def cached(
    kind: str,
    key: object,
    build: Callable[[writer.Writer], None],
    fresh: Callable[[Store], bool] = lambda store: True,
    inputs: Sequence[Node] = (),
) -> Store:
    """The entry for `key`. Of processes that find it missing, damaged or stale, one builds it."""
    origins.note(Path(node.path) for node in inputs)
    path = entry_path(kind, key)
    store = _usable(path, fresh) or _built(path, build, fresh)
    origins.record(path)
    # What is built next from this entry, such as its decoded images, is outdated along with it.
    origins.note([path / manifest.MANIFEST])
    return store


def _built(
    path: Path, build: Callable[[writer.Writer], None], fresh: Callable[[Store], bool]
) -> Store:
    with explained(), writer.locked(path):
        if store := _usable(path, fresh):
            return store
        if (path / manifest.MANIFEST).exists() and not _usable(path, lambda store: True):
            _log.warning("Rebuilding the damaged cache entry %s", path)
        with writer.writing_locked(path) as out:
            build(out)
        return open_store(path)


def require_room(name: str, size: int, verb: str = "unpacks to") -> None:
    """Refuses, before any is written, more bytes than the disk or a load's `cache_bytes` allow."""
    if stand_ins := data_files.current():
        stand_ins.require_room(name, size)
    require_disk(name, size, verb)


def require_disk(name: str, size: int, verb: str, fix: str = "") -> None:
    """Refuses more bytes than the cache's disk has free."""
    free = shutil.disk_usage(next(p for p in (root(), *root().parents) if p.exists())).free
    if size > free:
        raise DataError(
            f"{name} {verb} {size:,} bytes, and the cache in {root()} has {free:,} free. "
            f"Set JAXDATA_CACHE to a folder with more room.{fix}"
        )


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Turns a failure to write to the cache into a message that says what to do."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        where = Path(os.fsdecode(error.filename or ""))
        if not (full or where.is_relative_to(root()) or where in root().parents):
            raise
        raise OSError(
            error.errno,
            f"Cannot write to the cache in {root()} ({error.strerror}). "
            "Set JAXDATA_CACHE to a writable folder with enough room",
        ) from error


def _usable(path: Path, fresh: Callable[[Store], bool]) -> Store | None:
    try:
        store = open_store(path)
    except (FileNotFoundError, NotADirectoryError, DataError):
        return None
    return store if fresh(store) else None
