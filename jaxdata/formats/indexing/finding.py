"""Finds the index of some shards: where `index=` says, beside the shards, or in the cache.

An index that is nowhere to be found is built in the cache. `jaxdata index` builds one that all
hosts share, and that records enough of its shards to tell whether it still fits them.
"""

import contextlib
import dataclasses
import functools
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar

from jaxdata.data.source import Source, noted
from jaxdata.errors import DataError, MissingFileError, warn_once
from jaxdata.formats import boxes, shard_names
from jaxdata.formats.checking import Checking
from jaxdata.formats.indexing import scanning
from jaxdata.formats.indexing.opening import Index, outdated
from jaxdata.formats.indexing.scanning import Reader, Scanned
from jaxdata.formats.indexing.writing import IndexWriter
from jaxdata.formats.meaning import Numbering
from jaxdata.formats.protocol import Format, Keys
from jaxdata.formats.shards import of_split
from jaxdata.formats.split_names import is_split
from jaxdata.io import disk, urls
from jaxdata.io.progress import progress
from jaxdata.io.tree import Node, title_of
from jaxdata.parallel import ordered_map
from jaxdata.store import cache
from jaxdata.store.array_writer import ArrayWriter, new_store
from jaxdata.store.manifest import MANIFEST, DamagedError
from jaxdata.store.publish import destination, stored_meta
from jaxdata.store.reader import Store, open_store

VERSION = 1
# This rises when a scan comes to give other values for the same files. It is in the cache's key.
RULES = 3
FOLDER = ".jaxdata-index"
_NOTICEABLE_BYTES = 1 << 16
_AGAIN = "Run `jaxdata index` again, with the options of this load"


@dataclasses.dataclass
class Sharing:
    """What `jaxdata index` gives a load as its `index`, to have it write one for all hosts.

    Attributes:
      out: Where the index goes, if not beside the shards.
      map_shards: Works like `map`, on a cluster. Without it, this machine does the scan.
      written: The location of each index that has been written.
      uploads: Publishes those that go to URLs, once the load has no more need of their files.
    """

    out: str | None = None
    map_shards: Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]] | None = None
    written: list[str] = dataclasses.field(default_factory=list)
    uploads: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack)


def index_of(
    shards: Sequence[Node], reader: Reader, checking: Checking, index: Any, title: str | None = None
) -> Index:
    """Opens the index of some shards, and scans them if none fits. `index` is the load's option."""
    search = _Search(title or title_of(shards), shards, reader, checking)
    if isinstance(index, Sharing):
        store = search.shared(index)
    elif isinstance(index, str | os.PathLike):
        store = search.named(search.tree.at(index))
    elif index is None:
        store = search.found()
    else:
        raise TypeError(f"index must be the path or URL of an index, found {index!r:.80}.")
    return Index(search.title, store, shards, reader, checking)


class KeyedReader(Reader):
    """A format of shards whose rows have keys. An instance reads under the options of one load.

    Attributes:
      NAME: The format's part of the name of a shared index.
      ENDINGS: How the names of its shards end.
      asked: The options that choose among the keys.
      main: The keys of the image and the label, once `settle` has found them.
      keys: The key of every field.
      unread: The keys that `fields=` could name.
    """

    NAME: ClassVar[str]
    ENDINGS: ClassVar[Any]

    def __init__(self, asked: Keys) -> None:
        self.asked, self.masks, self.boxes = asked, asked.masks or [], asked.boxes or []
        self.main, self.keys = dict[str, str](), dict[str, str]()
        self.unread: Sequence[str] = ()

    @classmethod
    def format(cls, name: str, recognises: Callable[[Node], bool], rank: int) -> Format:
        """The `FORMAT` of this reader's module."""

        def load(
            paths: Sequence[Node],
            split: str | None,
            *,
            keys: Keys,
            numbering: Numbering,
            checking: Checking,
            index: Any = None,
        ) -> Source:
            split, files = cls.files_of(paths, split)
            found = index_of(files, reader := cls(keys), checking, index)
            others = None if is_split(split or "", "train") else paths
            return noted(reader.source(found, numbering, others), split=split)

        return Format(name, recognises, load, rank, joins_paths=True, has_index=True)

    @classmethod
    def files_of(cls, paths: Sequence[Node], split: str | None) -> tuple[str | None, list[Node]]:
        """The name of a split, and its shards."""
        return of_split(paths, split, cls.ENDINGS)

    @property
    def key(self) -> object:
        # The shared indexes of earlier releases have no entry for boxes.
        return [self.NAME, *self.asked[:3], self.masks, *(self.asked.boxes or ())]

    def notes(self) -> dict[str, Any]:
        keys = {f"{field}_key": self.main.get(field) for field in ("image", "label")}
        return keys | {"unread_fields": list(self.unread)}

    def source(self, index: Index, numbering: Numbering, paths: Sequence[Node] | None) -> Source:
        """The source of an index. Unless this is the training split, that may be among `paths`."""
        return boxes.judged(index.source(numbering), self.boxes, self.asked.boxes)


class _Search:
    """The shards and options of one load, and the places where their index may be.

    Attributes:
      folder: The deepest folder that holds all shards, if there is one.
      names: The shards' paths, counted from that folder.
      options: A hash of the options that decide the rows.
      earlier_options: That hash as it was before `bits` and `background` were options.
    """

    def __init__(
        self, title: str, shards: Sequence[Node], reader: Reader, checking: Checking
    ) -> None:
        self.title, self.shards, self.reader, self.checking = title, shards, reader, checking
        self.tree, whole = shards[0].tree, [str(shard.absolute()) for shard in shards]
        start, above = shard_names.shared_folder(whole), shards[0].absolute().parents
        self.folder = next((x for x in above if str(x).rstrip("/") == start[:-1]), None)
        self.names = [path.removeprefix(start) for path in whole]
        self.options = disk.digest(reader.key, checking.index_key)
        self.earlier_options = disk.digest(reader.key, Checking(*checking[:2]).index_key)

    def _beside(self, options: str) -> Node | None:
        """Where the shared index with this hash of options lies by default."""
        return self.folder and self.folder / FOLDER / disk.digest(VERSION, self.names, options)

    def named(self, place: Node) -> Store:
        """The index that the user has named, which must fit."""
        if not (place / MANIFEST).is_file():
            raise MissingFileError(
                f"There is no index at {place}. Give the --out of `jaxdata index`."
            )
        if fault := self._misfit(store := open_store(place)):
            raise DataError(f"The index {place} does not fit {self.title}: {fault}. {_AGAIN}.")
        return self._instead(place, fault) if (fault := self._outdated(store)) else store

    def found(self) -> Store:
        """The index beside the shards if it fits, and else the one in this machine's cache."""
        for options in dict.fromkeys([self.options, self.earlier_options]):
            if not ((place := self._beside(options)) and (place / MANIFEST).is_file()):
                continue
            try:
                store = open_store(place)
            except DataError as error:
                if type(error) not in (DataError, DamagedError):
                    raise  # The server or the cache has failed, and a scan would be no remedy.
                return self._instead(place, str(error).rstrip("."))
            if options == self.options or "rules" not in store.meta:
                fault = self._misfit(store) or self._outdated(store)
                return self._instead(place, fault) if fault else store
        return self._cached()

    def shared(self, request: Sharing) -> Store:
        """Scans the shards, and writes the index where all hosts find it."""
        if request.out and request.written:
            raise DataError("--out holds one index, and this data needs several. Leave it out.")
        beside = self._beside(self.options)
        if not (location := request.out or (beside and beside.url)):
            raise DataError(f"{self.title} lie in different places. Choose the index's with --out.")
        options = self.tree.storage_options
        if (meta := stored_meta(location, options)) and meta.get("kind") != "index":
            raise DataError(
                f"{urls.shown(location)} holds saved data, which an index does not replace. "
                "Choose another --out."
            )
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(destination(location, options))
            with new_store(folder) as out:
                self._build(out, request)
            request.uploads.push(stack.pop_all())
        request.written.append(location)
        return open_store(folder)

    def _instead(self, place: Node, fault: str) -> Store:
        """Passes over a faulty index. The one in the cache has the right rows, for a scan."""
        warn_once(f"The index {place} is not used: {fault}. {_AGAIN}.")
        return self._cached()

    def _cached(self) -> Store:
        key = [VERSION, RULES, _versions(self.shards), self.options, self.checking.key]
        if self.reader.outline and self.tree.is_costly(self.shards):
            return cache.cached("index", [*key, "outline"], self._outline, inputs=self.shards)
        return cache.cached("index", key, self._build, inputs=self.shards)

    def _outline(self, out: ArrayWriter) -> None:
        """Writes an index from the shards' metadata, unless only a scan can tell their rows."""
        if (pieces := self.reader.outline(self.shards, self.checking)) is None:
            self._build(out)
        else:
            IndexWriter(out, self.title, self.reader, self.shards).write_columns(pieces)

    def _outdated(self, store: Store) -> str | None:
        """What `outdated` says of a shared index. The verdict is cached."""
        if "rules" in store.meta:
            return None
        index = Index(self.title, store, self.shards, self.reader, self.checking)
        key = [store.meta["shards"], store.meta["options"], self.checking.key]
        verdict = cache.cached("verdict", key, lambda out: out.meta.update(fault=outdated(index)))
        return verdict.meta["fault"]

    def _misfit(self, store: Store) -> str | None:
        """Why an index is not one of these shards and options, if it is not."""
        meta = store.meta
        if meta.get("kind") != "index":
            return "it is a store, but not an index"
        if meta["index_version"] != VERSION:
            return f"its format has version {meta['index_version']}, and jaxdata reads {VERSION}"
        if (names := [name for name, *_ in meta["shards"]]) != self.names:
            return f"it lists other shards ({len(names)}, from {names[0]} to {names[-1]})"
        if meta["options"] != (self.options if "rules" in meta else self.earlier_options):
            return f"it was made with other options ({meta['described']})"
        unsure = {}
        for shard, (_, size, *versions) in zip(self.shards, meta["shards"], strict=True):
            if shard.size != size:
                return f"{shard} has changed since it was made"
            if shard.version not in versions:
                unsure[shard] = versions
        for shard, md5 in zip(unsure, self._md5s(list(unsure)) if unsure else (), strict=True):
            if not md5 or md5 not in unsure[shard]:
                return f"{shard} has changed since it was made, or is a copy with another version"
        return None

    def _md5s(self, shards: list[Node]) -> list[str | None]:
        """The MD5s of some shards, which are read only once. A copy differs in its times alone."""

        def build(out: ArrayWriter) -> None:
            self.tree.will_read(shards)
            with progress(f"Comparing {self.title} with its index", len(shards), " shards") as bar:
                for md5 in ordered_map(lambda shard: shard.md5(), shards, 1):
                    out.meta.setdefault("md5s", []).append(md5)
                    bar.update()

        key = _versions(shards)
        # A load that streams gets none, and must not keep a later download from trying.
        return cache.cached("md5", key, build, lambda x: all(x.meta["md5s"]), shards).meta["md5s"]

    def _build(self, out: ArrayWriter, request: Sharing | None = None) -> None:
        """Writes the index. With a `request`, it is one that other machines can check."""
        shards, md5s = self.shards, list[str | None]()
        listed = [[name, x.size, x.version] for name, x in zip(self.names, shards, strict=True)]
        self.tree.will_read(shards)
        self.reader.settle(shards)
        if not request and self.tree.is_costly(shards):
            warn_once(
                f"{self.title} has no shared index for these options, so this host reads all its "
                f"{sum(shard.size for shard in shards):,} bytes once to make one. Run "
                "`jaxdata index` on the data first, and no host has to.",
            )
        self._require_room(out)
        rows = self._rows(request, md5s)
        IndexWriter(out, self.title, self.reader, shards).write(rows, self.checking.skip_damaged)
        for shard in shards:
            now = shard.with_name(shard.name)  # A new node takes a new look at the file.
            if not (now.is_file() and now.version == shard.version):
                raise DataError(f"{shard} changed while it was scanned. Load it again.")
        out.meta.update(
            kind="index",
            index_version=VERSION,
            rules=RULES,
            options=self.options,
            described=f"{self.reader.key}, {self.checking}",
            shards=[[*entry, md5s[n] if md5s else None] for n, entry in enumerate(listed)],
        )

    def _rows(self, request: Sharing | None, md5s: list[Any]) -> Iterator[Scanned]:
        """Yields the rows of all shards. For a shared index, it adds their MD5s to `md5s`."""
        # Other machines scan or use a shared index, so its messages name shards by whole paths.
        numbered = list(enumerate(x.absolute() if request else x for x in self.shards))
        if request and request.map_shards:
            task = functools.partial(_scan, self.reader, self.checking)
            for rows, md5 in request.map_shards(task, numbered):
                md5s.append(md5)
                yield from rows
            return

        def hashed() -> Iterator[tuple[int, Node]]:
            # The hashing runs a few shards ahead, so that the scan finds them in memory.
            for shard, md5 in ordered_map(lambda x: (x, x[1].md5()), numbered, 1):
                md5s.append(md5)
                yield shard

        yield from scanning.rows_of(self.reader, self.checking, hashed() if request else numbered)

    def _require_room(self, out: ArrayWriter) -> None:
        """Says so if the index has to copy images, and refuses a copy that cannot fit."""
        if not (size := sum(self.tree.each(self.reader.copied_bytes, self.shards))):
            return
        name = f"{self.title} {self.reader.why_copied}"
        if out.path.is_relative_to(disk.root()):
            self.tree.require_room(f"{name}, and its copy", size, "needs about")
        elif size > (free := shutil.disk_usage(out.path).free):
            raise DataError(
                f"{name}, and its copy needs about {size:,} bytes, but {out.path} has {free:,} "
                "free. Choose another place with --out."
            )
        if size > _NOTICEABLE_BYTES:
            warn_once(
                f"{name}, so it cannot be read in place: about {size:,} bytes are copied once, "
                f"into {out.path}. docs/shards.md says which shards need no copy."
            )


def _versions(shards: Sequence[Node]) -> list[tuple[str, int, str]]:
    return [(str(shard.absolute()), shard.size, shard.version) for shard in shards]


def _scan(
    reader: Reader, checking: Checking, shard: tuple[int, Node]
) -> tuple[list[Scanned], str | None]:
    """The rows and the MD5 of one numbered shard. This is the task of a cluster's workers."""
    return list(scanning.rows_of(reader, checking, [shard])), shard[1].md5()
