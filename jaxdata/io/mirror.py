"""The cache entry that holds the local copy of one remote file or folder.

`data/` has the copy, and `partial/` the downloads under way. `files.jsonl` gains a line for each
file that arrives, so a killed process loses none of them. A folder is updated in place, one file
at a time. Each version of a lone file has an entry of its own.
"""

import collections
import contextlib
import json
import os
import shutil
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from jaxdata.io.clients import Client, Match, each
from jaxdata.io.download import Downloads
from jaxdata.store import cache, commits, origins, reader, writer
from jaxdata.store.manifest import DATA_FILE, MANIFEST

DATA = "data"
PARTIAL = "partial"
INDEX = "files.jsonl"
# Empty files stand in for those that are not needed, so that splits and classes are found as in
# the whole folder. This many in each folder are enough for that.
_PLACEHOLDERS = 100
_PLACEHOLDER_VERSION = ""


class _Copy(NamedTuple):
    version: str
    size: int
    mtime_ns: int
    crc32: int


class Mirror:
    """The copy of `match`, which may lack the files in `unneeded`.

    Attributes:
        server: Where the files come from.
        entry: The folder in the cache.
        path: The local file or folder to load.
        missing: The files that have to be fetched.
    """

    def __init__(self, server: Client, match: Match, unneeded: Collection[str]) -> None:
        self.server, self._match, self._unneeded = server, match, unneeded
        version = f"-{match.files[''].version[:16]}" if "" in match.files else ""
        self.entry = cache.root() / f"download-{match.key}{version}"
        self.path = self.entry / DATA / (PurePosixPath(match.path).name.strip(".") or "data")
        self._compare()

    def missing_bytes(self) -> int:
        """How much more room the copy needs, as far as the server tells."""
        sizes = sum(self._match.files[name].size or 0 for name in self.missing)
        with contextlib.suppress(OSError):  # Another process may be moving these files.
            sizes -= sum(file.stat().st_size for file in (self.entry / PARTIAL).iterdir())
        return max(sizes, 0)

    def update(self, downloads: Downloads) -> None:
        """Makes the copy equal to the remote file or folder. Of several processes, one fetches."""
        if not self._current:
            with cache.explained(), writer.locked(self.entry):
                self._compare()
                if not self._current:
                    self._update(downloads)
        with origins.reading(self.server.name):
            origins.record(self.entry)
        with contextlib.suppress(OSError):  # Of a file's versions, the last one used is current.
            os.utime(self.entry / INDEX)

    def _compare(self) -> None:
        files, index = self._match.files, _read_index(self.entry)
        small = sum(copy.size for copy in index.values()) <= reader.CHECKED_ON_OPEN
        self._kept = {
            name: copy
            for name, copy in index.items()
            if name in files
            and copy.version in (files[name].version, _PLACEHOLDER_VERSION)
            and _is_intact(self.path / name, copy, small)
        }
        fetched = {name for name, copy in self._kept.items() if copy.version}
        self.missing = [n for n in files if n not in fetched and n not in self._unneeded]
        counts: collections.Counter[str] = collections.Counter()
        self._placeholders = []
        for name in sorted(self._unneeded):
            counts[folder := name.rpartition("/")[0]] += 1
            if counts[folder] <= _PLACEHOLDERS and name not in self._kept:
                self._placeholders.append(name)
        stopped = (self.entry / PARTIAL).exists()
        self._current = not (self.missing or self._placeholders or stopped) and self._kept == index

    def _update(self, downloads: Downloads) -> None:
        partial = self.entry / PARTIAL
        partial.mkdir(exist_ok=True)
        self._remove_others()
        (partial / INDEX).write_text("".join(_line(*item) for item in self._kept.items()))
        (partial / INDEX).replace(self.entry / INDEX)

        def bring(name: str) -> None:
            needed = name not in self._unneeded
            version = self._match.files[name].version if needed else _PLACEHOLDER_VERSION
            file = partial / cache.digest(name, version)
            file.touch()
            if needed:
                downloads.fetch(self.server, self._match, name, file)
            status = file.stat()
            copy = _Copy(version, status.st_size, status.st_mtime_ns, reader.checksum(file))
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            file.replace(self.path / name)
            with open(self.entry / INDEX, "a") as index:
                index.write(_line(name, copy))

        names = self.missing + self._placeholders
        # Another process may be reading this copy, so a file arrives after those that it names.
        for rank in range(3):
            some = [name for name in names if _rank(name) == rank]
            each(bring, some, self.server.threads, downloads.failed)
        if MANIFEST in self.missing:
            self._require_listed_data()
        shutil.rmtree(partial)

    def _require_listed_data(self) -> None:
        """Finds a manifest that was replaced after the listing, and so names other data files."""
        text = (self.path / MANIFEST).read_text(errors="replace")
        if not {*DATA_FILE.findall(text)} <= self._match.files.keys():
            now = {match.path: match.files.get(MANIFEST) for match in self.server.look()}
            if now.get(self._match.path) != self._match.files[MANIFEST]:
                raise self.server.changed(f"{self._match.path}/{MANIFEST}", "it was replaced")

    def _remove_others(self) -> None:
        """Removes the files that are outdated, damaged or no longer on the server."""
        kept = {str(self.path / name) for name in self._kept}
        for folder, _, names in os.walk(self.entry / DATA, topdown=False):
            for file in {os.path.join(folder, name) for name in names} - kept:
                os.unlink(file)
            if not os.listdir(folder):
                os.rmdir(folder)


def verify(entry: Path) -> bool:
    """Whether every file is as it arrived. Those that are not get removed, to be fetched again."""
    index = _read_index(entry)
    damaged = [
        path / name
        for path in (entry / DATA).glob("*")
        for name, copy in index.items()
        if not _is_intact(path / name, copy, True)
    ]
    for file in damaged:
        file.unlink(missing_ok=True)
    return not damaged


def _rank(name: str) -> int:
    return 2 if f"{commits.LOG}/" in name else int(name.endswith(MANIFEST))


def _is_intact(file: Path, copy: _Copy, thorough: bool) -> bool:
    try:
        status = file.stat()
        untouched = not thorough and status.st_mtime_ns == copy.mtime_ns
        return status.st_size == copy.size and (untouched or reader.checksum(file) == copy.crc32)
    except OSError:
        return False


def _line(name: str, copy: _Copy) -> str:
    return json.dumps([name, *copy]) + "\n"


def _read_index(entry: Path) -> dict[str, _Copy]:
    index = {}
    with contextlib.suppress(OSError), open(entry / INDEX, "rb") as lines:
        for line in lines:
            with contextlib.suppress(ValueError, TypeError):  # A kill can cut the last line.
                name, *copy = json.loads(line)
                index[name] = _Copy(*copy)
    return index
