"""Keeps what a load that streams has on the local disk within its `cache_bytes`.

The load first reserves room for its copies, such as its index. Its cached rows get the rest.
"""

import contextlib
import json
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from jaxdata.io import copies, disk, row_cache
from jaxdata.io.clients import RemoteFile
from jaxdata.io.sites import Site

VERSIONS = "versions.json"
_ORIGIN_BYTES = 512  # Room for the note of what an entry was made from.
_Listed = Iterable[tuple[str, RemoteFile]]


class Budget:
    """The disk space of one load, which is unlimited if `limit` is 0. Any thread may use it."""

    def __init__(self, limit: int) -> None:
        self._limit, self._reserved, self._reserved_bytes = limit, set[str](), 0
        self._lock = threading.Lock()

    def require(self, name: object, size: int, fix: str = "") -> None:
        """Raises unless `size` bytes fit beside the copies."""
        if self._limit and (total := self._reserved_bytes + size) > self._limit:
            raise disk.OverLimitError(
                f"{name} needs at least {total:,} bytes on the local disk, for its index and for "
                "anything that is compressed or cannot be read by range, but "
                f"cache_bytes={self._limit:,}. Raise cache_bytes{fix}."
            )

    def reserve(
        self, name: str, sizes: Mapping[str, int], fix: str = "", *, needed: bool = True
    ) -> bool:
        """Makes room for copies, by their names. Those not `needed` must fit in half the limit."""
        with self._lock:
            if size := sum(size for copy, size in sizes.items() if copy not in self._reserved):
                if not needed and self._reserved_bytes + size > self._limit // 2:
                    return False
                self.require(name, size, fix)
            self._reserved.update(sizes)
            self._reserved_bytes += size
            return True

    def give_rest_to(
        self,
        rows: row_cache.RowCache,
        site: Site,
        mapped: Mapping[Path, int],
        used: _Listed,
        known: _Listed,
    ) -> None:
        """Clears the load's cache entry of what is stale, and opens the cache of rows in it.

        Args:
            rows: That cache.
            site: The site whose entry has all of the load's copies.
            mapped: The size of each file of the cache that the load has mapped.
            used: The remote files that the load has used, by path.
            known: All remote files that it has heard of.
        """
        kept = site.copies
        elsewhere = sum(x for path, x in mapped.items() if not path.is_relative_to(kept.entry))
        self.require(site.name, elsewhere)
        # With a read-only cache, rows are streamed and not kept.
        with contextlib.suppress(OSError), _locked(kept.entry):
            has_changed, room = _has_changed(kept.entry, used, known), self._limit - elsewhere
            if has_changed or disk.size_of(kept.path("")) > room:
                kept.keep_only("", self._reserved.__contains__)
            copies.stopped_downloads(kept.entry, remove=True)
            own = [kept.entry / name for name in (row_cache.ROWS, row_cache.KEYS)]
            taken = disk.size_of(kept.entry) - sum(x.stat().st_size for x in own if x.exists())
            taken -= sum(x.stat().st_size for x in kept.entry.glob("origin-*"))
            rows.open(kept.entry, room - taken - _ORIGIN_BYTES, afresh=has_changed)


def _has_changed(entry: Path, used: _Listed, known: _Listed) -> bool:
    """Whether a file that the entry's last load used is gone or different. Notes this one's."""

    def marks(files: _Listed) -> set[str]:
        return {disk.digest(path, file.version)[:12] for path, file in files}

    now, earlier = marks(used), set()
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
        earlier = set(json.loads((entry / VERSIONS).read_bytes()))
    disk.write_if_possible(entry / VERSIONS, json.dumps(sorted(now)))
    return not (earlier <= now or earlier <= marks(known))


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with disk.flocked(descriptor):
            yield
    finally:
        os.close(descriptor)
