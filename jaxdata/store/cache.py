"""Stores that are built once from other data, and found again by what that data is.

Each entry also records what it was made from, for `jaxdata cache`.
"""

import contextlib
import dataclasses
import json
import logging
import os
import re
import stat
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from jaxdata.errors import DataError
from jaxdata.io import disk
from jaxdata.io.tree import Node, title_of
from jaxdata.store import array_writer, manifest
from jaxdata.store.reader import Store, open_store

_log = logging.getLogger("jaxdata")


def entry_path(kind: str, key: object) -> Path:
    """Returns where the entry for `key` lives."""
    return disk.root() / f"{kind}-{disk.digest(manifest.VERSION, key)}"


def cached(
    kind: str,
    key: object,
    build: Callable[[array_writer.ArrayWriter], None],
    fresh: Callable[[Store], bool] = lambda store: True,
    inputs: Sequence[Node] = (),
) -> Store:
    """Opens the entry for `key`, after building it if it is missing, damaged or not `fresh`.

    Of several processes that need it at once, only one builds it. `inputs` are the files or folders
    that it is made from, which `jaxdata cache` shows and watches.
    """
    path = entry_path(kind, key)
    store = _usable(path, fresh) or _built(path, build, fresh)
    if inputs:
        record_origin([path], inputs)
    return store


def record_origin(entries: Sequence[Path], inputs: Sequence[Node]) -> None:
    """Notes in some entries which files or folders they are made from."""
    name = title_of([inputs[0].absolute(), *inputs[1:]])
    add_origin(entries, name, [node.local(()) for node in inputs])
    inputs[0].tree.entries.update(entries)


def _built(
    path: Path, build: Callable[[array_writer.ArrayWriter], None], fresh: Callable[[Store], bool]
) -> Store:
    with disk.explained(), array_writer.locked(path):
        if store := _usable(path, fresh):
            return store
        if (path / manifest.MANIFEST).exists() and not _usable(path, lambda store: True):
            _log.warning("Rebuilding the damaged cache entry %s", path)
        with array_writer.new_store_locked(path) as out:
            build(out)
        return open_store(path)


def _usable(path: Path, fresh: Callable[[Store], bool]) -> Store | None:
    try:
        store = open_store(path)
    except (FileNotFoundError, NotADirectoryError, DataError):
        return None
    return store if fresh(store) else None


ORIGIN_FILE = re.compile(r"origin-[0-9a-f]{8}\.json")


@dataclasses.dataclass
class EntryOrigin:
    """What an entry was made from, in one of the loads that use it.

    Attributes:
        name: A path, a data set's name, or a URL without its secrets.
        inputs: The absolute path of each local input, and its stamp at the time.
    """

    name: str
    inputs: dict[str, list[int]]

    def change(self) -> str | None:
        """Returns what has happened to the inputs since, if anything has."""
        for path, then in self.inputs.items():
            try:
                if _stamp(path) != then:
                    return "its input has changed"
            except (FileNotFoundError, NotADirectoryError):
                return "its input is gone"
            except OSError:
                continue  # Another user's input, which may be as it was.
        return None


def add_origin(entries: Iterable[Path], name: str, inputs: Iterable[Path] = ()) -> None:
    """Adds an origin to those of some entries, unless the cache is read-only."""
    origin = EntryOrigin(name, {})
    for path in map(os.path.abspath, inputs):
        with contextlib.suppress(OSError):  # A remote file may have no copy.
            origin.inputs[path] = _stamp(path)
    number = zlib.crc32(json.dumps([name, *origin.inputs]).encode())
    text = json.dumps(vars(origin))
    for entry in entries:
        disk.write_if_possible(entry / f"origin-{number:08x}.json", text)


def origins_of(entry: Path) -> list[EntryOrigin]:
    """Lists an entry's origins. Inputs with equal bytes share an entry, so it can have several."""
    found = []
    for file in sorted(entry.glob("origin-*.json")):
        with contextlib.suppress(OSError, ValueError, TypeError):
            found.append(EntryOrigin(**json.loads(file.read_bytes())))
    return found


def _stamp(path: str) -> list[int]:
    """Returns a file's size and time of change, or a checksum of the names directly in a folder."""
    status = os.stat(path)
    if stat.S_ISDIR(status.st_mode):
        names = sorted(name for name in os.listdir(os.fsencode(path)) if name[:1] != b".")
        return [zlib.crc32(b"/".join(names))]
    return [status.st_size, status.st_mtime_ns]
