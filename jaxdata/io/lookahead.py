"""Fetches the rows of one byte store ahead of the steps that need them, with neighbours merged."""

import bisect
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxdata.io.fetched import FetchedBytes
from jaxdata.io.objects import LONGEST_REQUEST, RemoteObject
from jaxdata.io.requests import Request

# A gap between two rows is fetched with them if it is this small beside the average row. That spans
# a tar's headers and labels, and seldom a whole row.
_GAP_SHARE = 1 / 16
_GAP_BYTES = 16  # A TFRecord's framing, even between tiny rows.


class Lookahead:
    """Learns of rows through `expect`, asks for them in `request`, and gives them out in `take`.

    One thread uses it. Rows are given by their offsets and lengths in the store, each `[N]`.
    Each use of an extent is a row of start, length and step, first in `_expected` and then in
    `_held`. That is in the order of the steps, and `_origins` says where each of its extents comes
    from: a request, a position and checksum in the row cache, or None for a local file.
    """

    def __init__(self, store: FetchedBytes) -> None:
        self._store = store
        self._expected, self._held = np.empty((2, 0, 3), np.int64)
        self._origins = np.empty(0, object)

    @property
    def is_in_use(self) -> bool:
        """Whether any row has yet to be taken."""
        return bool(len(self._held) or len(self._expected))

    def expect(self, offsets: np.ndarray, lengths: np.ndarray, steps: np.ndarray) -> None:
        """Notes that some rows will be taken at these steps."""
        new = np.stack([*self._store.extents(offsets, lengths), steps], axis=1)
        self._expected = np.concatenate([self._expected, new[new[:, 1] > 0]])

    def request(self, before: int) -> list[tuple[int, Request]]:
        """Makes the requests for the steps up to `before`, each with the first step that needs it.

        A request also brings the adjacent rows of later steps. The caller queues the requests.
        """
        expected = self._expected[np.lexsort(self._expected.T[::-1])]
        origins = self._at_hand(expected)
        is_held = origins.astype(bool)
        missing = np.flatnonzero(~is_held)
        starts, lengths, steps = expected[missing].T
        places, ends = self._store.places_of(starts), starts + lengths
        firsts = _firsts_of_runs(starts, ends, places)
        earliest = np.minimum.reduceat(steps, firsts) if len(firsts) else firsts
        stops = np.maximum.reduceat(ends, firsts) if len(firsts) else firsts
        requests, made = np.empty(len(firsts), object), []
        for run in np.flatnonzero(earliest < before).tolist():
            place = places[firsts[run]]
            if isinstance(file := self._store.files[place], RemoteObject):
                first = self._store.starts[place]
                start, stop = int(starts[firsts[run]] - first), int(stops[run] - first)
                requests[run] = Request(file, start, stop)
                made.append((int(earliest[run]), requests[run]))
        counts = np.diff(firsts, append=len(starts))
        origins[missing] = requests.repeat(counts)
        is_held[missing] = (earliest < before).repeat(counts)
        held = np.concatenate([self._held, expected[is_held]])
        order = np.argsort(held[:, 2], kind="stable")
        self._origins = np.concatenate([self._origins, origins[is_held]])[order]
        self._expected, self._held = expected[~is_held], held[order]
        return made

    def take(self, offsets: np.ndarray, lengths: np.ndarray, step: int) -> list[Any]:
        """Waits for the rows of a step, and returns their bytes."""
        count = bisect.bisect_right(self._held[:, 2], step)
        origins = dict(zip(_pairs(*self._held[:count, :2].T), self._origins[:count], strict=True))
        self._origins[:count] = None  # An answer is freed when its last row has been used.
        self._held, self._origins = self._held[count:], self._origins[count:]
        extents = dict(zip(origins, self._bytes_of(origins), strict=True))
        if self._cache and not self._cache.is_full:
            fresh = [key for key, origin in origins.items() if isinstance(origin, Request)]
            starts = np.array([start for start, _ in fresh], np.int64)
            self._cache.keep(self._cache_keys(starts), [extents[key] for key in fresh])
        keys = _pairs(*self._store.extents(offsets, lengths))
        return [
            self._store.content(offset, length, extents[key]) if key[1] else b""
            for offset, length, key in zip(offsets.tolist(), lengths.tolist(), keys, strict=True)
        ]

    def _at_hand(self, expected: np.ndarray) -> np.ndarray:
        """The origin of each extent that is in the cache or on its way, and None for the others."""
        starts, lengths, _ = expected.T
        origins = np.empty(len(expected), object)
        if self._cache:
            entries = self._cache.find(self._cache_keys(starts), lengths)
            found = np.flatnonzero(entries["length"])
            origins[found] = np.fromiter(entries[["position", "crc32"]][found].tolist(), object)
        if len(self._held):
            order = np.argsort(self._held[:, 0])
            like = order[np.searchsorted(self._held[order, 0], starts).clip(max=len(order) - 1)]
            is_same = (self._held[like, :2] == expected[:, :2]).all(axis=1)
            origins[is_same] = self._origins[like[is_same]]
        return origins

    def _bytes_of(self, origins: dict[tuple[int, int], Any]) -> Iterator[memoryview]:
        places = self._store.places_of([start for start, _ in origins])
        files = _pairs(places, self._store.starts[places])
        for ((start, length), origin), (place, first) in zip(origins.items(), files, strict=True):
            start -= first
            if isinstance(origin, Request):
                yield origin.result()[start - origin.start : start - origin.start + length]
            else:
                cached = origin and self._cache.read(origin[0], length, origin[1])
                yield memoryview(cached or self._store.files[place].read(start, start + length))

    def _cache_keys(self, starts: np.ndarray) -> np.ndarray:
        places = self._store.places_of(starts)
        return self._store.identities[places] + (starts - self._store.starts[places]).astype("u8")

    @functools.cached_property
    def _cache(self) -> Any:
        return row_cache_of(self._store)


def row_cache_of(store: FetchedBytes) -> Any:
    """The `RowCache` of the load that made a store, or None if its files are local."""
    return getattr(store.files[0], "rows", None)


def _pairs(firsts: np.ndarray, seconds: np.ndarray) -> Iterator[tuple[int, int]]:
    return zip(firsts.tolist(), seconds.tolist(), strict=True)


def _firsts_of_runs(starts: np.ndarray, ends: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Cuts sorted extents into the runs that make one request each, and gives each run's first."""
    if not len(starts):
        return np.empty(0, np.int64)
    reach = np.maximum.accumulate(ends)[:-1]
    allowed = (ends - starts).mean() * _GAP_SHARE + _GAP_BYTES
    is_first = np.append(True, (starts[1:] - reach > allowed) | (places[1:] != places[:-1]))
    piece = (starts - np.maximum.accumulate(np.where(is_first, starts, 0))) // LONGEST_REQUEST
    return np.flatnonzero(is_first | (np.diff(piece, prepend=0) != 0))
