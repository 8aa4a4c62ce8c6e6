"""Shows remote files to the formats as a local folder, without fetching them.

Splits and formats are found by the names of files. So each remote file gets an empty stand-in in a
temporary folder, and formats read it through `data_files.of`. Only small text files, such as
manifests, are really there.
"""

import collections
import contextlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar
from urllib.parse import urlsplit

from jaxdata.errors import DataError, MissingFileError
from jaxdata.io import clients, remote, urls
from jaxdata.io.clients import Client, Match, RemoteFile, UnreachableError
from jaxdata.io.kept import Kept
from jaxdata.io.objects import RemoteObject
from jaxdata.parallel import batched
from jaxdata.store import cache, commits, manifest

_TEXT_SUFFIXES = (".json", ".txt", ".csv", ".flushes")
_LONGEST_TEXT = manifest.MAX_BYTES
# img2dataset writes one of these beside each shard, and no format reads them.
_UNREAD = re.compile(r"\d+_stats\.json")
# A few of a folder's loose images and captions are enough to show what it is.
_LOOSE, _MOST_LOOSE = re.compile(r"(?i)\.(jpe?g|png|webp|bmp|gif|tiff?|avif|txt|json)$"), 100
_T = TypeVar("_T")
_THREADS = 64
_MOST_WEB_FOLDERS = 8


class StandIns:
    """The `data_files.StandIns` of one load, in the empty folder `root`."""

    def __init__(self, root: Path, options: Mapping[str, Any], kept: Kept) -> None:
        self._root, self._options, self.kept = root, options, kept
        self._origins: dict[Path, str] = {}
        self.objects: dict[Path, RemoteObject] = {}
        self.listings: list[Mapping[str, RemoteFile]] = []

    def file(self, path: Path) -> RemoteObject | None:
        return self.objects.get(path)

    def url(self, path: Path) -> str | None:
        return self.with_urls(str(path)) if path.is_relative_to(self._root) else None

    def folder(self, url: str) -> Path | None:
        matches = _unless_missing(lambda: self._look(url, may_be_folder=True))
        return path if matches and (path := self._add(matches)[0]).is_dir() else None

    def copy(self, file: Any, start: int, stop: int, *, needed: bool = True) -> Path | None:
        return self.kept.copy(file, start, stop, needed=needed)

    def require_room(self, name: str, size: int) -> None:
        self.kept.require_room(name, size)

    def with_urls(self, text: str) -> str:
        """`text`, with URLs in place of the paths of stand-ins."""
        for folder, origin in self._origins.items():
            text = text.replace(f"{folder}/", origin)
        return text

    def stage(self, locations: Iterable[str]) -> list[Path]:
        """The stand-ins of the files, folders or globs at some URLs."""
        paths = []
        for some in batched(locations, 4 * _THREADS):
            few = len(some) <= _MOST_WEB_FOLDERS
            found = clients.each(lambda url, few=few: self._look(url, few), some, _THREADS)  # type: ignore[misc]
            paths += self._add([match for matches in found for match in matches])
        remote.note_versions(self.listings)
        return paths

    def _look(self, url: str, may_be_folder: bool) -> list[tuple[str, Client, Match]]:
        server = clients.client_for(url, self._options)
        server.require_ranges()
        if may_be_folder and urls.is_web(url) and (store := self._web_store(url)):
            return [(url, server, store)]
        return [(url, server, match) for match in server.look()]

    def _web_store(self, url: str) -> Match | None:
        """A web server lists no folders, but a store's manifest names its files."""
        parts = urlsplit(url)

        def look(name: str) -> tuple[Client, Match]:
            inside = parts._replace(path=f"{parts.path.rstrip('/')}/{name}").geturl()
            server = clients.client_for(inside, self._options)
            return server, server.look()[0]

        def files_in_manifest() -> list[str]:
            server, found = look(manifest.MANIFEST)
            with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
                if (found.files[""].size or 0) <= _LONGEST_TEXT:
                    arrays = json.loads(server.read(found.path))["arrays"].values()
                    return [x["file"] for x in arrays if manifest.DATA_FILE.fullmatch(x["file"])]
            return []

        def has(name: str) -> bool:
            return bool(_unless_missing(lambda: look(name)))

        logs = (f"{manifest.PARTS}/{manifest.FLUSHES}", commits.file_name(0))
        # No data set has the last file, so it shows a server that answers any path with a page.
        if any(map(has, logs)) and not has(f"{manifest.PARTS}/{manifest.SCRATCH}"):
            raise DataError(
                f"{urls.shown(url)} is a data set in parts, which a web server cannot list. Load "
                f"it from a bucket, or give the URL of each folder in {manifest.PARTS}."
            )
        if not (names := _unless_missing(files_in_manifest)):
            return None
        names.append(manifest.MANIFEST)
        files = clients.each(lambda name: look(name)[1].files[""], names, _THREADS)
        return Match(parts.path.rstrip("/"), "", dict(zip(names, files, strict=True)))

    def _add(self, matches: list[tuple[str, Client, Match]]) -> list[Path]:
        paths, texts = [], []
        for url, server, match in matches:
            self.listings.append(match.files)
            paths.append(top := self._path_of(url, match.path))
            for name, listed in _shown_files(match.files):
                if (path := top / name) in self.objects:
                    continue
                inside = f"{match.path}/{name}" if name else match.path
                self.objects[path] = file = RemoteObject(server, inside, listed, self.kept.rows)
                path.parent.mkdir(parents=True, exist_ok=True)
                is_text = path.name.endswith(_TEXT_SUFFIXES) and not _UNREAD.fullmatch(path.name)
                texts.append(path) if is_text and file.size <= _LONGEST_TEXT else path.touch()

        def bring(path: Path) -> None:
            path.write_bytes(self.objects[path].read(0, self.objects[path].size))

        clients.each(bring, texts, _THREADS)
        return paths

    def _path_of(self, url: str, inside: str) -> Path:
        """Where the stand-in of a path on the server of `url` goes."""
        parts = urlsplit(urls.shown(url))
        is_web = urls.is_web(url)
        # Two URLs that differ only in their queries are different files.
        query = urlsplit(urls.address(url)).query if is_web else ""
        folder = self._root / cache.digest(parts.scheme, query)[:8]
        self._origins[folder] = f"{parts.scheme}://"
        names = PurePosixPath(parts.netloc * is_web, inside.lstrip("/")).parts
        return folder.joinpath(*(name for name in names if name != ".."))


def _unless_missing(call: Callable[[], _T]) -> _T | None:
    try:
        return call()
    except UnreachableError:
        raise
    except MissingFileError:
        return None


def _shown_files(files: Mapping[str, RemoteFile]) -> Iterator[tuple[str, RemoteFile]]:
    counts: collections.Counter[tuple[str, str]] = collections.Counter()
    for name, listed in files.items():
        if (loose := _LOOSE.search(name)) and manifest.PARTS not in name:
            counts[kind := (name.rpartition("/")[0], loose[1])] += 1
            if counts[kind] > _MOST_LOOSE:
                continue
        yield name, listed
