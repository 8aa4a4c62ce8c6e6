"""Fetches the rows of one byte store ahead of the steps that need them, with neighbours merged."""

import dataclasses
import functools
from typing import Any

import numpy as np

from jaxdata.storage.fetched import FetchedBytes
from jaxdata.storage.streaming.objects import LONGEST_REQUEST, RemoteObject
from jaxdata.storage.streaming.requests import Request

# A gap between two rows is fetched with them if it is this small beside them. That spans a tar's
# headers and labels, and never a whole row of the same size.
_GAP_SHARE = 1 / 16
_GAP_BYTES = 16  # A TFRecord's framing, even between tiny rows.


@dataclasses.dataclass(slots=True)
class _Held:
    """An extent that is on its way, or in the cache. It is held until the step `until`."""

    file: Any
    start: int
    length: int
    until: int
    request: Request | None = None
    cached: tuple[int, int, int] | None = None


class Lookahead:
    """Learns of rows through `expect`, asks for them in `request`, and gives them out in `take`.

    One thread uses it. Rows are given by their offsets and lengths in the store, each `[N]`.
    """

    def __init__(self, store: FetchedBytes) -> None:
        self._store = store
        self._expected = np.empty((0, 3), np.int64)  # Each extent's start, length and step.
        self._held: dict[tuple[int, int], _Held] = {}

    @property
    def is_in_use(self) -> bool:
        """Whether any row has yet to be taken."""
        return bool(self._held or len(self._expected))

    def expect(self, offsets: np.ndarray, lengths: np.ndarray, steps: np.ndarray) -> None:
        """Notes that some rows will be taken at these steps."""
        new = np.stack([*self._store.extents(offsets, lengths), steps], axis=1)
        self._expected = np.concatenate([self._expected, new[new[:, 1] > 0]])

    def request(self, before: int) -> list[tuple[int, Request]]:
        """Makes the requests for the steps up to `before`, each with the first step that needs it.

        A request also brings the adjacent rows of later steps. The caller queues the requests.
        """
        expected = self._expected[np.lexsort(self._expected.T[::-1])]
        expected = expected[~self._find_held(expected)]
        starts, ends, steps = expected[:, 0], expected[:, :2].sum(axis=1), expected[:, 2]
        places = self._store.places_of(starts)
        firsts = _firsts_of_runs(starts, ends, places)
        earliest = np.minimum.reduceat(steps, firsts) if len(firsts) else firsts
        bounds, made = np.append(firsts, len(starts)), []
        for run in np.flatnonzero(earliest < before).tolist():
            rows = slice(bounds[run], bounds[run + 1])
            if request := self._hold(expected[rows].tolist(), int(places[rows.start])):
                made.append((int(earliest[run]), request))
        self._expected = expected[np.repeat(earliest >= before, np.diff(bounds))]
        return made

    def take(self, offsets: np.ndarray, lengths: np.ndarray, step: int) -> list[Any]:
        """Waits for the rows of a step, and returns their bytes."""
        keys = list(zip(*(x.tolist() for x in self._store.extents(offsets, lengths)), strict=True))
        held = {key: self._held[key] for key in keys if key[1]}
        extents = {key: _bytes_of(extent) for key, extent in held.items()}
        for key, extent in held.items():
            if extent.until <= step:
                del self._held[key]
        fresh = [key for key, extent in held.items() if extent.request]
        if fresh and self._cache:
            starts = np.array([start for start, _ in fresh])
            self._cache.keep(self._cache_keys(starts), [extents[key] for key in fresh])
        return [
            self._store.content(offset, length, extents[key]) if key[1] else b""
            for offset, length, key in zip(offsets.tolist(), lengths.tolist(), keys, strict=True)
        ]

    def _find_held(self, expected: np.ndarray) -> np.ndarray:
        """bool `[N]`: the extents that need no request, which are now held for their steps."""
        starts, lengths, _ = expected.T
        entries = self._cache and self._cache.find(self._cache_keys(starts), lengths)
        is_held = np.isin(starts, [start for start, _ in self._held])
        if entries is not None:
            is_held |= entries["length"] > 0
        places = self._store.places_of(starts)
        for row in np.flatnonzero(is_held).tolist():
            start, length, step = expected[row].tolist()
            if extent := self._held.get((start, length)):
                extent.until = max(extent.until, step)
            elif entries is not None and entries["length"][row]:
                file, first = self._store.files[places[row]], int(self._store.starts[places[row]])
                cached = entries[row].tolist()[1:]
                self._held[start, length] = _Held(file, start - first, length, step, None, cached)
            else:
                is_held[row] = False
        return is_held

    def _hold(self, rows: list[list[int]], place: int) -> Request | None:
        file, first = self._store.files[place], int(self._store.starts[place])
        stop = max(start + length for start, length, _ in rows) - first
        is_remote = isinstance(file, RemoteObject)
        request = Request(file, rows[0][0] - first, stop) if is_remote else None
        for start, length, step in rows:  # Of equal extents, the one of the latest step is last.
            self._held[start, length] = _Held(file, start - first, length, step, request)
        return request

    def _cache_keys(self, starts: np.ndarray) -> np.ndarray:
        places = self._store.places_of(starts)
        return self._store.identities[places] + (starts - self._store.starts[places]).astype("u8")

    @functools.cached_property
    def _cache(self) -> Any:
        return row_cache_of(self._store)


def row_cache_of(store: FetchedBytes) -> Any:
    """The `RowCache` of the load that made a store, or None if its files are local."""
    return getattr(store.files[0], "rows", None)


def _firsts_of_runs(starts: np.ndarray, ends: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Cuts sorted extents into the runs that make one request each, and gives each run's first."""
    if not len(starts):
        return np.empty(0, np.int64)
    lengths, reach = ends - starts, np.maximum.accumulate(ends)[:-1]
    allowed = (lengths[1:] + lengths[:-1]) / 2 * _GAP_SHARE + _GAP_BYTES
    is_first = np.append(True, (starts[1:] - reach > allowed) | (places[1:] != places[:-1]))
    piece = (starts - np.maximum.accumulate(np.where(is_first, starts, 0))) // LONGEST_REQUEST
    return np.flatnonzero(is_first | (np.diff(piece, prepend=0) != 0))


def _bytes_of(held: _Held) -> memoryview:
    if request := held.request:
        return request.result()[held.start - request.start :][: held.length]
    data = held.file.rows.read(*held.cached) if held.cached else None
    return memoryview(data or held.file.read(held.start, held.start + held.length))
