"""Stores that are built once from other data and found again by what that data is."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from jaxdata.errors import DataError
from jaxdata.io.disk import digest, explained, root
from jaxdata.io.tree import Node, title_of
from jaxdata.store import manifest, origins, writer
from jaxdata.store.reader import Store, open_store

__all__ = ["cached", "digest", "entry_path", "explained", "record_origin", "root"]

_log = logging.getLogger("jaxdata")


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
    """The entry for `key`. Of processes that find it missing, damaged or stale, one builds it.

    `inputs` are the files or folders that it is made from, which `jaxdata cache` shows and watches.
    """
    path = entry_path(kind, key)
    store = _usable(path, fresh) or _built(path, build, fresh)
    if inputs:
        record_origin([path], inputs)
    return store


def record_origin(entries: Sequence[Path], inputs: Sequence[Node]) -> None:
    """Notes in some entries which files or folders they are made from."""
    name = title_of([inputs[0].absolute(), *inputs[1:]])
    origins.record(entries, name, [node.local(()) for node in inputs])
    inputs[0].tree.entries.update(entries)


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


def _usable(path: Path, fresh: Callable[[Store], bool]) -> Store | None:
    try:
        store = open_store(path)
    except (FileNotFoundError, NotADirectoryError, DataError):
        return None
    return store if fresh(store) else None
