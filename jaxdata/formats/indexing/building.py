"""Scans the shards of a load into an index, and records what the index was made from."""

import contextlib
import dataclasses
import functools
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxdata.errors import DataError, warn_once
from jaxdata.formats.checking import Checking
from jaxdata.formats.indexing import scanning
from jaxdata.formats.indexing.scanning import Reader, Row, Shard
from jaxdata.formats.indexing.writing import IndexWriter
from jaxdata.io import data_files
from jaxdata.io.data_files import LocalFile
from jaxdata.parallel import ordered_map
from jaxdata.store import cache
from jaxdata.store.writer import Writer

VERSION = 1
# This rises when a scan comes to give other values for the same files. It is in the cache's key.
RULES = 2
FOLDER = ".jaxdata-index"
_REQUESTS_AT_ONCE = 32
_NOTICEABLE_BYTES = 1 << 16


@dataclasses.dataclass
class Sharing:
    """What `jaxdata index` asks of the loads that it makes.

    Attributes:
      out: Where the index goes, if not beside the shards.
      map_shards: Works like `map`, on a cluster. Without it, this machine does the scan.
      written: The location of each index that has been written.
      uploads: Publishes those that go to URLs, once the load has no more need of their files.
    """

    out: str | None = None
    map_shards: Callable[[Callable[[Any], Any], Sequence[Shard]], Iterable[Any]] | None = None
    written: list[str] = dataclasses.field(default_factory=list)
    uploads: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack)


class Job:
    """The shards and options of one load.

    Attributes:
      names: The shards' paths, counted from the folder that holds them all.
      options: A hash of the options that decide the rows.
      beside: The path or URL that a shared index has by default.
    """

    def __init__(
        self, title: str, paths: Sequence[Path], reader: Reader, checking: Checking
    ) -> None:
        self.title, self.paths, self.reader, self.checking = title, paths, reader, checking
        self.shards = Shard.all_of(paths)
        self.is_local = all(isinstance(shard.file, LocalFile) for shard in self.shards)
        whole = [os.path.abspath(path) for path in paths]
        folder = os.path.commonpath({os.path.dirname(path) for path in whole})
        self.names = [path[len(folder) :].lstrip("/") for path in whole]
        self.options = cache.digest(reader.key, checking.index_key)
        self._folder = data_files.location_of(Path(folder)).rstrip("/")
        self.beside = self.place_for(self.options)

    def place_for(self, options: str) -> str:
        """Where the shared index with this hash of options lies by default."""
        return f"{self._folder}/{FOLDER}/{cache.digest(VERSION, self.names, options)}"

    def build(self, out: Writer, request: Sharing | None = None) -> None:
        """Writes the index. With a `request`, it is one that other machines can check."""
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
            rules=RULES,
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
        name = f"{self.title} {reader.why_copied}"
        if stand_ins := data_files.current():
            stand_ins.require_room(f"{name}, and its copy", size)
        if out.path.is_relative_to(cache.root()):
            cache.require_room(f"{name}, and its copy", size, "needs about")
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
