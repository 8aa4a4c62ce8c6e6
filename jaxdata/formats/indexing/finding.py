"""Finds the index of some shards: where `index=` says, beside the shards, or in the cache."""

import contextlib
import contextvars
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxdata.errors import DataError, MissingFileError, warn_once
from jaxdata.formats.checking import Checking
from jaxdata.formats.discovery.paths import expand
from jaxdata.formats.indexing import earlier, scanning
from jaxdata.formats.indexing.building import RULES, VERSION, Job, Sharing
from jaxdata.formats.indexing.opening import Index
from jaxdata.formats.indexing.scanning import Reader, Shard
from jaxdata.io import data_files, remote, urls
from jaxdata.io.kept import OverLimitError
from jaxdata.io.progress import progress
from jaxdata.io.remote_files import ChangedError, UnreachableError
from jaxdata.parallel import ordered_map
from jaxdata.store import cache, origins
from jaxdata.store.manifest import MANIFEST
from jaxdata.store.publish import destination, stored_meta
from jaxdata.store.reader import Store, open_store
from jaxdata.store.writer import Writer, writing

_AGAIN = "Run `jaxdata index` again, with the options of this load"
_sharing: contextvars.ContextVar[Sharing | None] = contextvars.ContextVar("sharing", default=None)


@contextlib.contextmanager
def sharing(request: Sharing) -> Iterator[None]:
    """Has the loads within the block scan their shards, and store the index for all hosts."""
    token = _sharing.set(request)
    try:
        yield
    finally:
        _sharing.reset(token)
        request.uploads.close()  # A finished index is kept even if the load then fails.


def is_sharing() -> bool:
    """Whether the load that is under way is only made for its index."""
    return _sharing.get() is not None


def index_of(
    title: str,
    paths: Sequence[Path],
    reader: Reader,
    checking: Checking,
    given: str | os.PathLike[str] | None,
) -> Index:
    """Opens the index of the shards at `paths`, and scans them if there is none that fits."""
    job = _Search(title, paths, reader, checking)
    if given is not None:
        if not isinstance(given, str | os.PathLike):
            raise TypeError(f"index must be the path or URL of an index, found {given!r:.80}.")
        return Index(title, job.named(os.path.expanduser(given)), job.shards)
    request = _sharing.get()
    return Index(title, job.shared(request) if request else job.found(), job.shards)


class _Search(Job):
    """The places where a job's index may be."""

    @property
    def _earlier_options(self) -> str:
        """The `options` of an index from before `bits` and `background` were among them."""
        return cache.digest(self.reader.key, Checking(*self.checking[:2]).index_key)

    def _outdated(self, store: Store) -> str | None:
        return None if "rules" in store.meta else earlier.fault(self, store)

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
        return self._scanned(location, fault) if (fault := self._outdated(store)) else store

    def found(self) -> Store:
        """The index beside the shards if it fits, and else the one in this machine's cache."""
        for place in dict.fromkeys([self.beside, self.place_for(self._earlier_options)]):
            if not ((folder := data_files.folder_at(place)) and (folder / MANIFEST).is_file()):
                continue
            try:
                store = open_store(folder)
                if place != self.beside and "rules" in store.meta:
                    continue
                fault = self._fault(store)
            except (OverLimitError, UnreachableError, ChangedError):
                raise  # The index may be sound, and a scan of all shards would be no remedy.
            except DataError as error:
                fault = str(error).rstrip(".")
            fault = fault or self._outdated(store)
            return self._scanned(place, fault) if fault else store
        return self._scanned(self.beside, None)

    def _scanned(self, passed_over: str, fault: str | None) -> Store:
        """The index in this machine's cache. It has the right rows, at the cost of a scan."""
        if fault:
            warn_once(f"The index {urls.shown(passed_over)} is not used: {fault}. {_AGAIN}.")
        if self.is_local:
            origins.note(self.paths)
        files = [(shard.file.name, shard.file.size, shard.file.version) for shard in self.shards]
        key = [VERSION, RULES, files, self.options, self.checking.key]
        return cache.cached("index", key, self.build)

    def shared(self, request: Sharing) -> Store:
        """Scans the shards, and writes the index where all hosts find it."""
        if request.out and request.written:
            raise DataError("--out holds one index, and this data needs several. Leave it out.")
        if not (request.out or self.is_local or urls.is_url(self.beside)):
            raise DataError(f"{self.title} lie in different places. Choose the index's with --out.")
        location = request.out or self.beside
        if (meta := stored_meta(location, remote.options())) and meta.get("kind") != "index":
            raise DataError(
                f"{urls.shown(location)} holds saved data, which an index does not replace. "
                "Choose another --out."
            )
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(destination(location, remote.options()))
            with writing(folder) as out:
                self.build(out, request)
            request.uploads.push(stack.pop_all())
        request.written.append(location)
        return open_store(folder)

    def _fault(self, store: Store) -> str | None:
        """Why an index cannot serve this load, if it cannot."""
        meta = store.meta
        if meta.get("kind") != "index":
            return "it is a store, but not an index"
        if meta["index_version"] != VERSION:
            return f"its format has version {meta['index_version']}, and jaxdata reads {VERSION}"
        if (names := [name for name, *_ in meta["shards"]]) != self.names:
            return f"it lists other shards ({len(names)}, from {names[0]} to {names[-1]})"
        if meta["options"] != (self.options if "rules" in meta else self._earlier_options):
            return f"it was made with other options ({meta['described']})"
        unsure = []
        for shard, (_, size, *versions) in zip(self.shards, meta["shards"], strict=True):
            if shard.file.size != size:
                return f"{shard} has changed since it was made"
            if shard.file.version not in versions:
                unsure.append((shard, versions))
        md5s = self._md5s([shard for shard, _ in unsure]) if unsure and self.is_local else {}
        for shard, versions in unsure:
            if md5s.get(shard.number, "") not in versions:
                return f"{shard} has changed since it was made, or is a copy with another version"
        return None

    def _md5s(self, shards: list[Shard]) -> dict[int, str]:
        """The MD5s of local shards by their numbers. A copy has other times, but the same MD5."""

        def build(out: Writer) -> None:
            with progress(f"Comparing {self.title} with its index", len(shards), " shards") as bar:
                for md5 in ordered_map(scanning.md5_of, shards, 1):
                    out.meta.setdefault("md5s", []).append(md5)
                    bar.update()

        origins.note(self.paths)
        found = cache.cached("md5", [shard.file for shard in shards], build).meta["md5s"]
        return {shard.number: md5 for shard, md5 in zip(shards, found, strict=True)}
