"""Finds the index of some shards: where `index=` says, beside the shards, or in the cache."""

import contextlib
import contextvars
import dataclasses
import functools
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxdata.errors import DataError, MissingFileError, warn_once
from jaxdata.formats.discovery.paths import expand
from jaxdata.formats.indexing import scanning
from jaxdata.formats.indexing.scanning import Reader, Row, Shard
from jaxdata.formats.indexing.writing import IndexWriter
from jaxdata.formats.readers.checking import Checking
from jaxdata.parallel import ordered_map
from jaxdata.storage import cache, data_files, origins, remote
from jaxdata.storage.data_files import LocalFile
from jaxdata.storage.manifest import MANIFEST
from jaxdata.storage.reader import Store, open_store
from jaxdata.storage.transfer import urls
from jaxdata.storage.transfer.publish import destination
from jaxdata.storage.writer import Writer, writing

VERSION = 1
FOLDER = ".jaxdata-index"
_AGAIN = "Run `jaxdata index` again, with the options of this load"
_REQUESTS_AT_ONCE = 32


class Index(NamedTuple):
    """An opened index, with the shards that it describes and what messages call them."""

    title: str
    store: Store
    shards: Sequence[Shard]


@dataclasses.dataclass
class Sharing:
    """What `jaxdata index` asks of the loads that it makes.

    Attributes:
      out: Where the index goes, if not beside the shards.
      map_shards: Works like `map`, on a cluster. Without it, this machine does the scan.
      written: The location of each index that has been written.
    """

    out: str | None = None
    map_shards: Callable[[Callable[[Any], Any], Sequence[Shard]], Iterable[Any]] | None = None
    written: list[str] = dataclasses.field(default_factory=list)


_sharing: contextvars.ContextVar[Sharing | None] = contextvars.ContextVar("sharing", default=None)


@contextlib.contextmanager
def sharing(request: Sharing) -> Iterator[None]:
    """Has the loads within the block scan their shards, and store the index for all hosts."""
    token = _sharing.set(request)
    try:
        yield
    finally:
        _sharing.reset(token)


def index_of(
    title: str,
    paths: Sequence[Path],
    reader: Reader,
    checking: Checking,
    given: str | os.PathLike[str] | None,
) -> Index:
    """Opens the index of the shards at `paths`, and scans them if there is none that fits."""
    job = _Job(title, paths, reader, checking)
    if given is not None:
        if not isinstance(given, str | os.PathLike):
            raise TypeError(f"index must be the path or URL of an index, found {given!r:.80}.")
        return Index(title, job.named(os.path.expanduser(given)), job.shards)
    request = _sharing.get()
    return Index(title, job.shared(request) if request else job.found(), job.shards)


class _Job:
    """The shards and options of one load."""

    def __init__(
        self, title: str, paths: Sequence[Path], reader: Reader, checking: Checking
    ) -> None:
        self.title, self.paths, self.reader, self.checking = title, paths, reader, checking
        self.shards = Shard.all_of(paths)
        self.is_local = all(isinstance(shard.file, LocalFile) for shard in self.shards)
        whole = [os.path.abspath(path) for path in paths]
        folder = os.path.commonpath({os.path.dirname(path) for path in whole})
        self.names = [path[len(folder) :].lstrip("/") for path in whole]
        self.options = cache.digest(reader.key, checking.key)
        name = cache.digest(VERSION, self.names, self.options)
        self.beside = f"{data_files.location_of(Path(folder)).rstrip('/')}/{FOLDER}/{name}"

    def named(self, location: str) -> Store:
        """The index that the user has named, which must fit."""
        folder = data_files.folder_at(location)
        if folder is None and urls.is_url(location) and data_files.current() is None:
            (folder,) = expand(location)
        shown = urls.shown(location)
        if folder is None or not (folder / MANIFEST).is_file():
            raise MissingFileError(
                f"There is no index at {shown}. Give the --out of `jaxdata index`."
            )
        if fault := self._fault(store := open_store(folder)):
            raise DataError(f"The index {shown} does not fit {self.title}: {fault}. {_AGAIN}.")
        return store

    def found(self) -> Store:
        """The index beside the shards if it fits, and else the one in this machine's cache."""
        folder = data_files.folder_at(self.beside)
        if folder and (folder / MANIFEST).is_file():
            try:
                if not (fault := self._fault(store := open_store(folder))):
                    return store
            except DataError as error:
                fault = str(error).rstrip(".")
            warn_once(f"The index {self.beside} is not used: {fault}. {_AGAIN}.")
        if self.is_local:
            origins.note(self.paths)
        files = [(shard.file.name, shard.file.size, shard.file.version) for shard in self.shards]
        return cache.cached("index", [VERSION, files, self.options], self._build)

    def shared(self, request: Sharing) -> Store:
        """Scans the shards, and writes the index where all hosts find it."""
        if request.out and request.written:
            raise DataError("--out holds one index, and this data needs several. Leave it out.")
        location = request.out or self.beside
        with destination(location, remote.options()) as folder:
            with writing(folder) as out:
                self._build(out, request)
            store = open_store(folder)
        request.written.append(location)
        return store

    def _fault(self, store: Store) -> str | None:
        """Why an index cannot serve this load, if it cannot."""
        meta = store.meta
        if meta.get("kind") != "index":
            return "it is a store, but not an index"
        if meta["index_version"] != VERSION:
            return f"its format has version {meta['index_version']}, and jaxdata reads {VERSION}"
        if (names := [name for name, *_ in meta["shards"]]) != self.names:
            return f"it lists other shards ({len(names)}, from {names[0]} to {names[-1]})"
        if meta["options"] != self.options:
            return f"it was made with other options ({meta['described']})"
        for shard, (_, size, *versions) in zip(self.shards, meta["shards"], strict=True):
            if shard.file.size != size or shard.file.version not in versions:
                return f"{shard} has changed, or was copied, since it was made"
        return None

    def _build(self, out: Writer, request: Sharing | None = None) -> None:
        if not (self.is_local or request):
            warn_once(
                f"{self.title} has no shared index for these options, so this host reads all its "
                f"{sum(shard.file.size for shard in self.shards):,} bytes once to make one. Run "
                "`jaxdata index` on the data first, and no host has to."
            )
        reader = self.reader.settled(self.shards)
        self._require_room(out, reader)
        md5s: list[str | None] = []
        on_damage = "mask" if self.checking.skip_damaged else "raise"
        rows = self._rows(reader, request, md5s)
        IndexWriter(out, self.title, reader, self.shards).write(rows, on_damage)
        for shard in self.shards:
            if isinstance(shard.file, LocalFile) and not shard.file.is_current():
                raise DataError(f"{shard} changed while it was scanned. Load it again.")
        listed = zip(self.names, self.shards, md5s or [None] * len(self.names), strict=True)
        out.meta.update(
            kind="index",
            index_version=VERSION,
            options=self.options,
            described=f"{self.reader.key}, {self.checking}",
            shards=[[name, x.file.size, x.file.version, md5] for name, x, md5 in listed],
        )

    def _rows(self, reader: Reader, request: Sharing | None, md5s: list[Any]) -> Iterator[Row]:
        """Yields the rows of all shards. For a shared index, it adds their MD5s to `md5s`."""
        if request and request.map_shards:
            task = functools.partial(scanning.scan, reader, self.checking)
            for rows, md5 in request.map_shards(task, self.shards):
                md5s.append(md5)
                yield from rows
            return

        def hashed() -> Iterator[Shard]:
            # The hashing runs a few shards ahead, so that the scan finds them in memory.
            for shard, md5 in zip(
                self.shards, ordered_map(scanning.md5_of, self.shards, 1), strict=True
            ):
                md5s.append(md5)
                yield shard

        yield from scanning.rows_of(reader, self.checking, hashed() if request else self.shards)

    def _require_room(self, out: Writer, reader: Reader) -> None:
        """Says so if compression forces a copy, and refuses one that cannot fit."""
        threads = None if self.is_local else _REQUESTS_AT_ONCE
        if not (size := sum(ordered_map(reader.copied_bytes, self.shards, 1, threads=threads))):
            return
        if out.path.is_relative_to(cache.root()):
            cache.require_room(self.title, size, "is compressed, and its copy needs about")
        elif size > (free := shutil.disk_usage(out.path).free):
            raise DataError(
                f"{self.title} is compressed, and its copy needs about {size:,} bytes, but "
                f"{out.path} has {free:,} free. Choose another place with --out."
            )
        warn_once(
            f"{self.title} is compressed, so it cannot be read in place: about {size:,} bytes are "
            f"copied once, into {out.path}. Store it without compression to avoid the copy."
        )
