"""Lists the cache's entries, finds the outdated ones, and removes them."""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

import filelock

from jaxdata.io import budget, copies, disk, row_cache, sites
from jaxdata.store import array_writer, cache, manifest

_NAME = re.compile(r"([a-z0-9]+)-([0-9a-f]{32})(-[0-9a-f]{16})?")
# The files and folders in the entries that are not stores.
_CONTENTS = {
    copies.KIND: (
        *(copies.DATA, copies.NOTES, copies.PARTIAL),
        *(sites.ANSWERS, budget.VERSIONS, row_cache.ROWS, row_cache.KEYS),
    ),
    "upload": (copies.DATA,),
}
# The kinds of entry in which earlier releases kept remote data.
_EARLIER = ("download", "url", "stream")
_STOPPED, _OLDER = "its writer was stopped", "an older jaxdata wrote it"


@dataclasses.dataclass
class CacheEntry:
    """One entry of the cache.

    Attributes:
        path: Its folder.
        size: The bytes in it.
        names: What it was made from. Nothing is known of an entry that `load` did not make.
        outdated: Why it can be removed, or None if it may still be used.
        busy: Whether a process is writing it.
        written: When a file was last added to it or replaced, in nanoseconds.
    """

    path: Path
    size: int
    names: list[str]
    outdated: str | None
    busy: bool
    written: int


def scan() -> list[CacheEntry]:
    """Lists the entries, largest first, but no folder with files that jaxdata did not write."""
    paths = [path for path in sorted(disk.root().glob("*-*")) if _is_entry(path)]
    entries = []
    for path in paths:
        with _held(path) as free:
            reason, written = _fault(path), _written(path)
        names = sorted({origin.name for origin in cache.origins_of(path)})
        outdated = reason if free else None
        size = disk.size_of(path)
        if _kind(path) == copies.KIND and (left := copies.stopped_downloads(path)) is not None:
            entries.append(CacheEntry(path / copies.PARTIAL, left, names, _STOPPED, False, 0))
            size -= left
        entries.append(CacheEntry(path, size, names, outdated, not free, written))
    return sorted(entries, key=lambda entry: -entry.size)


def remove_outdated(entries: list[CacheEntry]) -> Iterator[CacheEntry]:
    """Removes and yields the outdated entries, except those that were written since the scan."""
    for entry in entries:
        if entry.outdated and _remove(entry):
            yield entry


def _remove(entry: CacheEntry) -> bool:
    if (path := entry.path).name == copies.PARTIAL:
        return copies.stopped_downloads(path.parent, remove=True) is not None
    with _held(path) as free:
        if not (free and _is_entry(path) and _written(path) == entry.written):
            return False
        array_writer.remove(path)
    return True


def _kind(path: Path) -> str:
    return path.name.partition("-")[0]


def _is_entry(path: Path) -> bool:
    if not _NAME.fullmatch(path.name) or path.is_symlink():
        return False
    try:
        names = os.listdir(path)
    except OSError:
        return False
    contents = names if _kind(path) in _EARLIER else _CONTENTS.get(_kind(path), ())
    # A killed writer can leave a scratch file, which is the usual name with a random suffix.
    names = [re.sub(r"(?<=\.json)\.[0-9a-f]{8}$", "", name) for name in names]
    return bool(names) and all(
        manifest.is_ours(name) or cache.ORIGIN_FILE.fullmatch(name) or name in contents
        for name in names
    )


def _fault(path: Path) -> str | None:
    """Returns why the entry is outdated, judged by itself and its inputs."""
    kind, known = _kind(path), cache.origins_of(path)
    if kind in _CONTENTS:
        return _STOPPED if kind == "upload" else None
    if kind in _EARLIER:
        return _OLDER
    try:
        if json.loads((path / manifest.MANIFEST).read_bytes())["version"] < manifest.VERSION:
            return _OLDER
    except FileNotFoundError:
        return _STOPPED
    except (ValueError, KeyError, TypeError):
        return "it is damaged"
    except OSError:
        return None
    changes = [origin.change() for origin in known]
    return changes[0] if changes and all(changes) else None


@contextlib.contextmanager
def _held(path: Path) -> Iterator[bool]:
    """Holds the entry against writers if none has it, and says whether none has."""
    with contextlib.ExitStack() as stack:
        free = True
        try:
            if (path / manifest.LOCK).exists():
                stack.enter_context(filelock.FileLock(path / manifest.LOCK, timeout=0))
        except filelock.Timeout:
            free = False
        except OSError:  # The cache is read-only for us, so only the files can tell.
            free = not (path / manifest.JOURNAL).exists()
        yield free


def _written(path: Path) -> int:
    try:
        return path.lstat().st_mtime_ns
    except OSError:
        return 0
