"""The tree of a load, which reaches URLs too. docs/cache.md and buckets.md describe the behaviour.

Only what a format reads is fetched. Without `cache_bytes`, a file is downloaded whole when it is
first needed, into the one cache entry of its server. With it, files are read by range, and the load
has an entry of its own for what it must keep: its index, and then as many rows as still fit.
"""

import concurrent.futures
import contextlib
import errno
import functools
import hashlib
import math
import os
import posixpath
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import urlsplit

import numpy as np

from jaxdata.errors import DataError, MissingFileError
from jaxdata.io import clients, copies, disk, row_cache, urls
from jaxdata.io.budget import Budget
from jaxdata.io.byte_stores import DataFile, LocalFile, MappedFile
from jaxdata.io.clients import Client, RemoteFile
from jaxdata.io.copies import Copies, Copy
from jaxdata.io.fetched import NARROW_ROW_BYTES, FetchedArray, FetchedBytes, with_crc
from jaxdata.io.objects import RemoteObject
from jaxdata.io.progress import progress
from jaxdata.io.sites import Site
from jaxdata.io.tree import HEAD_BYTES, Child, Node, Tree, title_of

_THREADS = 32
_PIECE_BYTES = 64 << 20
_PREVIEWED_FILES, _PREVIEWED_BYTES = 16, 16 << 10
_MD5, _DOT_STEP = re.compile(r"[0-9a-f]{32}"), re.compile(r"/\.\.?(/|$)")
_T = TypeVar("_T")


class RemoteTree(Tree):
    """The files of one load, at paths and at URLs."""

    def __init__(
        self,
        storage_options: Mapping[str, Any] | None = None,
        cache_bytes: int | None = None,
        purpose: object = None,
        pins: Mapping[str, Any] | None = None,
        offline: bool | None = None,
    ) -> None:
        """Takes the options of `load`, and what `load` itself knows.

        Args:
            storage_options: The settings of every client.
            cache_bytes: The most bytes to keep on the disk, or None to download whole files.
            purpose: Loads that stream, and have the same purpose, share their cache entry.
            pins: Those of the load that is being unpickled.
            offline: Whether to trust the answers in the cache. By default, JAXDATA_OFFLINE says.
        """
        offline = os.environ.get("JAXDATA_OFFLINE") == "1" if offline is None else offline
        super().__init__()
        self.storage_options = dict(urls.checked_options(storage_options))
        self.cache_bytes, self._purpose, self.pins = cache_bytes, purpose, dict(pins or {})
        self._answering = {
            "keeps": not cache_bytes,
            "offline": offline,
            "checked": pins is not None,
        }
        self._sites: dict[str, Site] = {}
        self._unchecked: list[RemoteNode] = []
        self._named: dict[RemoteNode, bool] = {}
        self._used: dict[RemoteNode, RemoteFile] = {}
        self._objects: dict[RemoteNode, RemoteObject] = {}
        self._budget = Budget(cache_bytes or 0)
        self._rows, self._threads = row_cache.RowCache(cache_bytes or 0), 1
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteTree, (self.storage_options, self.cache_bytes, self._purpose)

    def at(self, location: str | os.PathLike[str]) -> Node:
        if not (isinstance(location, str) and urls.is_url(location)):
            return super().at(location)
        client = clients.client_for(location, self.storage_options)
        if self.cache_bytes and not client.has_ranges:
            raise DataError(
                f"{client.name}: cache_bytes streams from s3://, gs://, hf://, http:// and "
                "https:// URLs. Leave it out, and the data is downloaded."
            )
        client.pin(node := self._node(client, client.path.rstrip("/") or "/"))
        return node

    def _node(self, client: Client, path: str, listed: RemoteFile | None = None) -> "RemoteNode":
        if client.lists:
            key = client.key_of(path.partition("/")[0])
        else:  # Whether a query signs a URL or chooses its file can depend on the path.
            key = disk.digest(urlsplit(urls.address(client.url))._replace(path="").geturl())
        with self._lock:
            if key not in self._sites:
                own = disk.digest(key, self._purpose) if self.cache_bytes else key
                kept = Copies(disk.root() / f"{copies.KIND}-{own}")
                kept = self._first.copies if self.cache_bytes and self._sites else kept
                self._sites[key] = Site(client.name, key, kept, **self._answering)
                self._threads = _THREADS if client.threads > 1 else 1
        if listed:
            self._sites[key].files[path] = listed
        return RemoteNode(self, path, client, self._sites[key])

    @property
    def _first(self) -> Site:
        """The first site. A load with `cache_bytes` has its entry for the copies of all sites."""
        return next(iter(self._sites.values()))

    def named(self, node: Node) -> Node:
        """Lists all of a remote folder at once, and drops copies of files that it no longer has."""
        if not isinstance(node, RemoteNode):
            return super().named(node)
        site, file = node.site, node.site.file(node.client, node.path)
        # Some tools mark a folder with an empty object.
        is_folder = not (file and file.size != 0) and bool(site.below(node.client, node.path))
        if not (file or is_folder):
            missing = MissingFileError(f"{node} cannot be read: nothing is there. Check the URL.")
            raise site.refusals.get(node.path, missing)
        if is_folder and node.client.lists and not self.cache_bytes:
            wanted = {f"{node.copy_name}/{name}" for name in site.below(node.client, node.path)}
            node.copies.keep_only(node.copy_name, wanted.__contains__)
        self._named[node] = is_folder
        return node

    def each(self, call: Callable[[Any], _T], items: Sequence[Any]) -> list[_T]:
        return clients.each(call, items, self._threads)

    def will_read(self, files: Iterable[Node]) -> None:
        if self._sites and not self.cache_bytes:
            self.download([x for x in files if isinstance(x, RemoteNode) and x.is_file()])

    def local_paths(self, nodes: Sequence[Node]) -> list[Path]:
        self.download([x for x in nodes if isinstance(x, RemoteNode) and x.is_file()])
        return super().local_paths(nodes)

    def is_costly(self, files: Sequence[Node]) -> bool:
        return bool(self.cache_bytes) and all(isinstance(node, RemoteNode) for node in files)

    def require_room(self, name: object, size: int, verb: str = "unpacks to") -> None:
        if self._sites:
            self._budget.require(name, size)
        super().require_room(name, size, verb)

    def download(self, files: Sequence["RemoteNode"]) -> None:
        """Copies whole files into the cache, several at a time and under one progress bar."""
        if self.cache_bytes and files:
            sizes = {node.copy_name: node.size for node in files}
            fix = ", or make a pack of it with `jaxdata pack`"
            self._budget.reserve(title_of(files), sizes, fix)
        missing = [x for x in files if not x.copies.intact(x.copy_name, x.listed.version)]
        if not missing:
            return
        begun = sum(x.copies.partial_bytes(x.copy_name, x.listed.version) for x in missing)
        size = max(sum(x.listed.size or 0 for x in missing) - begun, 0)
        fix = " Or stream it: jd.load(url, cache_bytes=N) keeps at most N bytes on the disk."
        disk.require_disk(title_of(missing), size, "needs", fix * (not self.cache_bytes))
        failed = threading.Event()
        with progress(f"Fetching {title_of(missing)}", size or None, "B") as bar:

            def on_bytes(count: int) -> None:
                bar.update(count)
                if failed.is_set():
                    raise concurrent.futures.CancelledError

            def bring(node: RemoteNode) -> None:
                complete = functools.partial(node.download, on_bytes)
                with node.site.noting_failure():
                    node.copies.bring(node.copy_name, node.listed.version, complete)

            clients.each(bring, missing, missing[0].client.threads, failed)

    def copy_range(self, node: "RemoteNode", start: int, stop: int, *, needed: bool) -> Copy | None:
        """Copies a part of a file. Unless it is `needed`, it must fit in half of the limit."""
        name, version = node.range_name(start, stop), node.listed.version
        if not self._budget.reserve(self._first.name, {name: stop - start}, needed=needed):
            return None

        def complete(partial: Path) -> None:
            disk.require_disk(node, stop - start, "needs")
            with open(partial, "ab") as out:
                for at in range(start + out.tell(), stop, _PIECE_BYTES):
                    out.write(node.read(at, min(at + _PIECE_BYTES, stop)))

        return node.copies.intact(name, version) or node.copies.bring(name, version, complete)

    def object_of(self, node: "RemoteNode") -> RemoteObject:
        """The reader of a file's ranges."""
        made = RemoteObject(node.client, node.client.spelled(node.path), node.listed, self._rows)
        return self._objects.setdefault(node, made)

    def raise_failure(self) -> None:
        """Raises a server's failure that a format may have taken for damage, or for absence."""
        readers: list[Any] = [*self._sites.values(), *self._objects.values()]
        if failure := next((x.failure for x in readers if x.failure), None):
            raise failure from None

    def discard_suspects(self, complaint: str) -> bool:
        """Drops the new downloads that a complaint of damage names, and that no checksum covered.

        The network may have done the damage. Returns whether there were any.
        """
        suspects = [
            node
            for node in self._unchecked
            if str(node) in complaint or str(node.copies.path(node.copy_name)) in complaint
        ]
        for node in suspects:
            node.copies.discard(node.copy_name)
        return bool(suspects)

    def version(self) -> str:
        """A version of the remote data that was read, which every machine agrees on.

        Hidden files do not count, since a shared index is one. Nor do folders that have a pin.
        """
        roots = {node for node, is_folder in self._named.items() if is_folder}
        found = {(x.path, x.version) for x in self._named if str(x) not in self.pins}
        starts = tuple(f"{root.path}/" for root in roots if root.client.lists)
        for node, listed in list(self._used.items()):
            if not node.path.startswith(starts) and "/." not in node.path:
                found.add((node.path, listed.version))
        return disk.digest(sorted(found))

    def entries_of_copies(self) -> dict[Path, str]:
        """The cache entries that hold this load's copies, each with a URL to show for it."""
        sites = reversed(self._sites.values())
        return {site.copies.entry: site.name for site in sites if site.copies.entry.is_dir()}

    def finish(self, mapped: Mapping[Path, int]) -> None:
        """Ends a load that has `mapped` these files of the cache. Rows get what room is left."""
        for site in self._sites.values():
            site.keep_answers()
        if not (self.cache_bytes and self._sites):
            return
        used = [(node.path, file) for node, file in self._used.items()]
        known = (pair for site in self._sites.values() for pair in site.files.items())
        self._budget.give_rest_to(self._rows, self._first, mapped, used, known)


class RemoteNode(Node):
    """A file or folder on a server. `path` is its path there, which `client` can reach."""

    tree: RemoteTree

    def __init__(self, tree: RemoteTree, path: str, client: Client, site: Site) -> None:
        super().__init__(tree, path)
        self.client, self.site, self.copies = client, site, site.copies

    def _at(self, path: str) -> Self:
        if "/." in path and _DOT_STEP.search(path):  # Two slashes in a row can be part of a key.
            path = posixpath.normpath(path)
        return type(self)(
            self.tree, self.path if path == "." else path or "/", self.client, self.site
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteTree._node, (self.tree, self.client, self.path, self.site.files.get(self.path))

    def __str__(self) -> str:
        return self.client.url_of(self.path)

    def __hash__(self) -> int:
        return hash(self.path)

    def __eq__(self, other: object) -> bool:
        return getattr(other, "site", None) is self.site and self.path == other.path  # type: ignore[attr-defined]

    @property
    def url(self) -> str:
        before, own, after = self.client.url.rpartition(self.client.path.strip("/") or "\0")
        return before + self.path.strip("/") + after if own else str(self)

    @property
    def listed(self) -> RemoteFile:
        """What the server has said of this file. From now on it counts as used by the load."""
        if not (found := self.site.file(self.client, self.path)):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        return self.tree._used.setdefault(self, found)

    @property
    def copy_name(self) -> str:
        """Its name among the copies. A load that streams has those of all servers in one entry."""
        steps = [step for step in self.path.split("/") if step not in ("", ".", "..")]
        return "/".join([self.site.key[:8]] * bool(self.tree.cache_bytes) + (steps or ["data"]))

    def range_name(self, start: int, stop: int) -> str:
        return f"{posixpath.dirname(self.copy_name)}/{start}-{stop}-{self.name}"

    def absolute(self) -> Self:
        return self

    resolve = absolute

    def is_same(self, other: Node) -> bool:
        return type(getattr(other, "client", None)) is type(self.client) and self.path == other.path

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def is_file(self) -> bool:
        return self.site.file(self.client, self.path) is not None

    def is_dir(self) -> bool:
        return self.path in self.site.folders or bool(self.site.children(self.client, self.path))

    def is_symlink(self) -> bool:
        return False

    def scan(self) -> Iterable[Child]:
        return (self / name for name in list(self.site.children(self.client, self.path) or ()))

    def glob(self, pattern: str) -> list[Self]:
        if pattern.startswith("**"):
            self.site.below(self.client, self.path)
        return super().glob(pattern)

    def stamp(self) -> None:
        return None

    @functools.cached_property
    def file(self) -> DataFile:
        return (
            self.tree.object_of(self) if self.tree.cache_bytes else LocalFile.at(str(self.local()))
        )

    @property
    def size(self) -> int:
        return self.file.size if self.listed.size is None else self.listed.size

    @property
    def version(self) -> str:
        if self.is_file():
            return self.listed.md5 or self.listed.tag or self.key(False)
        below = self.site.below(self.client, self.path).items()
        return disk.digest(sorted((x, file.version) for x, file in below if "/." not in f"/{x}"))

    def key(self, is_small: bool) -> str:
        return disk.digest(self.site.key, self.path, self.listed.version)

    def md5(self) -> str | None:
        return None if self.tree.cache_bytes else super().md5()

    def read(self, start: int, stop: int) -> bytes:
        with self.site.noting_failure():
            return super().read(start, stop)

    def head(self) -> bytes:
        """A look at a file of another split must not download it."""
        if not self.is_file():
            return b""

        def ask() -> str:
            is_there = self.copies.intact(self.copy_name, version)
            if is_there or not (self.client.lists and self.listed.size and self.client.has_ranges):
                return Node.head(self).hex()
            return self.tree.object_of(self).read(0, min(self.size, HEAD_BYTES)).hex()

        version = self.listed.version
        return bytes.fromhex(self.site.answer(self.client, ("head", self.path, version), ask))

    def parsed(self, parse: Callable[[Node], _T]) -> _T:
        def attempt() -> _T:
            try:
                return parse(self._at(self.path))
            except DataError as error:
                if not isinstance(error, MissingFileError):
                    self.copies.discard(self.copy_name)
                raise

        try:
            return attempt()
        except DataError as error:
            if isinstance(error, MissingFileError):
                raise
        return attempt()

    def array(
        self, offset: int, shape: Sequence[int], dtype: Any, row_bytes: float | None = None
    ) -> Any:
        """Wide rows stay on the server. Narrow ones are copied, unless there is no room."""
        if not self.tree.cache_bytes:
            return super().array(offset, shape, dtype, row_bytes)
        array = FetchedArray(FetchedBytes([self.file]), offset, tuple(shape), np.dtype(dtype))
        if not array.nbytes:
            return np.empty(shape, dtype)
        if row_bytes is not None and row_bytes >= NARROW_ROW_BYTES:
            return array
        extent = offset, offset + array.nbytes
        if not (copy := self.tree.copy_range(self, *extent, needed=row_bytes is None)):
            return array
        mapped = MappedFile(self.copies.path(self.range_name(*extent)), checksum=copy.crc32)
        return mapped.bytes_from(0).view(dtype).reshape(shape)

    def checked_array(self, shape: Sequence[int], dtype: Any, crc32: int, **how: Any) -> Any:
        """A copy that fails the checksum is fetched once more, and never stays in the cache."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        name = self.range_name(0, size) if self.tree.cache_bytes else self.copy_name
        for _ in range(2):
            if self.tree.cache_bytes:
                found = with_crc(self.array(0, shape, dtype, how["row_bytes"]), crc32)
            else:  # The checksum of a whole copy was taken when it arrived.
                check = how["check"] and self.size != size
                found = super().checked_array(shape, dtype, crc32, **how | {"check": check})
            copy = self.copies.intact(name, self.listed.version)
            if found is not None and not (copy and copy.size == size and copy.crc32 != crc32):
                return found
            self.copies.discard(name)
        return None

    def local(self, names: Iterable[str] | None = None) -> Path:
        if names is None and self.is_file():
            self.tree.download([self])
        else:
            every = self.site.below(self.client, self.path) if names is None else names
            self.tree.download([self / name for name in every])
        return self.copies.path(self.copy_name)

    def preview(self) -> Path:
        if not self.tree.cache_bytes:
            return self.local()
        files = [self] if self.is_file() else [x for x in self.iterdir() if x.is_file()]
        small = [x for x in files if x.size <= min(_PREVIEWED_BYTES, self.tree.cache_bytes >> 8)]
        self.tree.download(small[:_PREVIEWED_FILES])
        return self.local(())

    def download(self, on_bytes: Callable[[int], Any], target: Path) -> None:
        """Completes `target`. If the server has told a checksum that differs, it starts again."""
        listed, found = self.listed, None
        told = listed.sha256 or listed.md5 or (listed.tag if self.site.has_md5_tags else "")
        has_md5 = _MD5.fullmatch(told) and 0 < (listed.size or 0) <= disk.CHECKED_ON_OPEN
        for _ in range(3):
            self.client.download(self.client.spelled(self.path), listed, target, on_bytes)
            if not (listed.sha256 or has_md5):
                return self.tree._unchecked.append(self)
            with open(target, "rb") as file:
                digest = hashlib.file_digest(file, "sha256" if listed.sha256 else "md5")
            earlier, found = found, digest.hexdigest()
            # The same bytes twice show a tag that is no MD5, as with S3's own encryption.
            if found == told or (found == earlier and told == listed.tag):
                self.site.has_md5_tags &= found == told
                return
            os.truncate(target, 0)
        raise DataError(
            f"{self} has failed its server's checksum three times. Check the network and any proxy."
        )


@contextlib.contextmanager
def downloading(
    storage_options: Mapping[str, Any] | None = None, offline: bool | None = None
) -> Iterator[RemoteTree]:
    """A tree for a caller other than `load`. It leaves what a later call needs offline."""
    yield (tree := RemoteTree(storage_options, offline=offline))
    tree.finish({})
