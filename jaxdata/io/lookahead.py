"""Fetches the rows of one byte store ahead of the steps that need them, with neighbours merged."""

import bisect
import collections
import functools
from collections.abc import Iterator
from typing import Any

import google_crc32c
import numpy as np
import psutil

from jaxdata.errors import DataError
from jaxdata.io.fetched import FetchedBytes
from jaxdata.io.objects import LONGEST_REQUEST, RemoteObject
from jaxdata.io.requests import Request, Requests

# A gap between two rows is fetched with them if it is this small beside the average row. That spans
# a tar's headers and labels, and seldom a whole row.
_GAP_SHARE = 1 / 16
_GAP_BYTES = 16  # A TFRecord's framing, even between tiny rows.
_SECOND_TRIES = 2  # Bytes that are wrong three times are wrong on the server.
# The shares of the free memory for the large extents that one step requests, and for unpacked ones.
_STEP_SHARE, _KEPT_SHARE = 1 / 16, 1 / 4
_WASTEFUL = 4
_ByteRange = tuple[int, int]


class Lookahead:
    """Learns of rows through `expect`, asks for them in `request`, and gives them out in `take`.

    One thread uses it. Rows are given by their offsets and lengths in the store, each `[N]`.
    Each use of an extent is a row of start, length and step, first in `_expected` and then in
    `_held`. That is in the order of the steps, and `_origins` says where each of its extents comes
    from: a request, an entry of the row cache, or None for one that is read when it is needed.

    Where rows share extents, as in a page of parquet, each is unpacked once and then `_kept` up to
    the last step that is known to use it.
    """

    def __init__(self, store: FetchedBytes, requests: Requests) -> None:
        self._store, self._requests = store, requests
        self._expected, self._held = np.empty((2, 0, 3), np.int64)
        self._origins = np.empty(0, object)
        self._kept: dict[_ByteRange, Any] = {}
        self._last_uses: dict[_ByteRange, int] = {}
        self._memory = psutil.virtual_memory().available if store.shares_extents else 0
        self._room, self._has_begun = self._memory * _KEPT_SHARE, False

    @property
    def is_in_use(self) -> bool:
        """Whether any row has yet to be taken."""
        return bool(len(self._held) or len(self._expected))

    def expect(self, offsets: np.ndarray, lengths: np.ndarray, steps: np.ndarray) -> None:
        """Notes that some rows will be taken at these steps."""
        new = np.stack([*self._store.extents(offsets, lengths), steps], axis=1)
        self._expected = np.concatenate([self._expected, new[new[:, 1] > 0]])
        if self._store.shares_extents:
            new = new[np.argsort(steps)]
            self._last_uses.update(zip(_pairs(*new[:, :2].T), new[:, 2].tolist(), strict=True))

    def request(self, before: int) -> list[tuple[int, Request]]:
        """Makes the requests for the steps up to `before`, each with the first step that needs it.

        A request also brings the adjacent rows of later steps. The caller queues the requests.
        """
        expected = self._expected[np.lexsort(self._expected.T[::-1])]
        origins = self._at_hand(expected)
        is_held = origins.astype(bool)
        if self._kept:
            is_held |= np.array([x in self._kept for x in _pairs(*expected[:, :2].T)], bool)
        missing = np.flatnonzero(~is_held)
        starts, lengths, steps = expected[missing].T
        places, ends = self._store.places_of(starts), starts + lengths
        firsts = _firsts_of_runs(starts, ends, places)
        earliest = np.minimum.reduceat(steps, firsts) if len(firsts) else firsts
        stops = np.maximum.reduceat(ends, firsts) if len(firsts) else firsts
        requests, made = np.empty(len(firsts), object), []
        asked = collections.Counter[int]()
        for run in np.flatnonzero(earliest < before).tolist():
            first, step = int(starts[firsts[run]]), int(earliest[run])
            file, start, stop = self._store.within_file(first, int(stops[run]) - first)
            if isinstance(file, RemoteObject):
                if self._store.shares_extents and stop - start > LONGEST_REQUEST:
                    asked[step] += stop - start
                    if asked[step] > self._memory * _STEP_SHARE:
                        continue  # They would not fit at once, so the step reads them in turn.
                requests[run] = Request(file, start, stop)
                made.append((step, requests[run]))
        counts = np.diff(firsts, append=len(starts))
        origins[missing] = requests.repeat(counts)
        is_held[missing] = (earliest < before).repeat(counts)
        held = np.concatenate([self._held, expected[is_held]])
        order = np.argsort(held[:, 2], kind="stable")
        self._origins = np.concatenate([self._origins, origins[is_held]])[order]
        self._expected, self._held = expected[~is_held], held[order]
        return made

    def take(
        self, offsets: np.ndarray, lengths: np.ndarray, checksums: np.ndarray, step: int
    ) -> list[Any]:
        """Waits for the rows of a step, and returns their bytes.

        `checksums` has each row's CRC-32C, or -1. A row that does not match it, or that the store
        cannot unpack, is fetched again, whether the network or the disk did the damage. Only sound
        rows are cached. One that stays damaged is None, so that its column can name it.
        """
        count = bisect.bisect_right(self._held[:, 2], step)
        origins = dict(zip(_pairs(*self._held[:count, :2].T), self._origins[:count], strict=True))
        self._origins[:count] = None  # An answer is freed when its last row has been used.
        self._held, self._origins = self._held[count:], self._origins[count:]
        rows, sums = list(_pairs(offsets, lengths)), checksums.tolist()
        contents: list[Any] = [b""] * len(rows)
        users = collections.defaultdict(list)
        for n, extent in enumerate(_pairs(*self._store.extents(offsets, lengths))):
            # Most rows that share extents need nothing but a look at one that stays in memory.
            if extent in self._kept and sums[n] < 0 and self._last_uses.get(extent, 0) > step:
                contents[n] = self._store.content(*rows[n], self._kept[extent])
                origins.pop(extent, None)
            else:
                users[extent].append(n)
        for attempt in range(_SECOND_TRIES + 1):
            again, fresh = {}, {}
            for extent, data in zip(origins, self._bytes_of(origins), strict=True):
                try:
                    own = users[extent]
                    found = self._contents(extent, data, [rows[n] for n in own], step)
                    is_sound = True
                    for n, content in zip(own, found, strict=True):
                        if sums[n] >= 0 and _checksum(content) != sums[n]:
                            content, is_sound = None, False
                        contents[n] = content
                except DataError:
                    if attempt == _SECOND_TRIES:
                        raise
                    is_sound = False
                if not is_sound and attempt < _SECOND_TRIES:
                    self._forget(extent)
                    again[extent] = self._again(*extent)
                elif is_sound and data is not None and isinstance(origins[extent], Request):
                    fresh[extent] = data
            if fresh and self._cache and (attempt or not self._cache.is_full):
                self._cache.keep(self._keys(np.array(list(fresh))), list(fresh.values()))
            if not (origins := again):
                break
        # At a stream's first step the later uses are not known yet, so all is kept for a step.
        if self._has_begun and self._store.shares_extents:
            for extent in {*users, *self._kept}:
                if self._last_uses.get(extent, 0) <= step:
                    self._forget(extent)
                    self._last_uses.pop(extent, None)
        self._has_begun = True
        return contents

    def _contents(
        self, extent: _ByteRange, data: memoryview | None, rows: list[tuple[int, int]], step: int
    ) -> list[Any]:
        """Some rows of an extent. One that rows share is kept for later uses, if there is room."""
        if (unpacked := self._kept.get(extent)) is None:
            if data is None:
                raise DataError("A cached row is damaged.")  # The second try goes to the server.
            unpacked = self._store.unpacked(rows[0][0], data)
        found = [self._store.content(*row, unpacked) for row in rows]
        if not self._store.shares_extents:
            return found
        is_due = self._last_uses.get(extent, 0) > step
        if extent not in self._kept and self._room > 0 and (is_due or not self._has_begun):
            self._kept[extent], self._room = unpacked, self._room - extent[1]
            if extent[1] > LONGEST_REQUEST:  # Its answer holds nothing else, and can be freed.
                self._origins[(self._held[:, :2] == extent).all(axis=1)] = None
        # A view of a row would hold on to all of its extent until the batch is made.
        is_held_anyway = is_due and extent in self._kept
        is_most = _WASTEFUL * sum(map(len, found)) > extent[1]
        return found if is_held_anyway or is_most else list(map(bytes, found))

    def _forget(self, extent: _ByteRange) -> None:
        if self._kept.pop(extent, None) is not None:
            self._room += extent[1]

    def _again(self, start: int, length: int) -> Request | None:
        """Starts a request for an extent that came damaged. A local file needs none."""
        file, start, stop = self._store.within_file(start, length)
        if not isinstance(file, RemoteObject):
            return None
        self._requests.traffic.retries += 1
        self._requests.add([request := Request(file, start, stop)])
        return request

    def _at_hand(self, expected: np.ndarray) -> np.ndarray:
        """The origin of each extent that is in the cache or on its way, and None for the others."""
        keys, origins = self._keys(expected), np.empty(len(expected), object)
        if self._cache:
            entries = self._cache.find(keys)
            found = np.flatnonzero(entries["length"] == expected[:, 1])
            origins[found] = np.fromiter(entries[found].tolist(), object)
        if len(self._held):
            order = np.argsort(held := self._keys(self._held))
            like = order[np.searchsorted(held[order], keys).clip(max=len(order) - 1)]
            is_same = (self._held[like, :2] == expected[:, :2]).all(axis=1)
            origins[is_same] = self._origins[like[is_same]]
        return origins

    def _bytes_of(self, origins: dict[tuple[int, int], Any]) -> Iterator[Any]:
        """Yields the bytes of each extent, or None for one that is kept or damaged in the cache."""
        places = self._store.places_of([start for start, _ in origins])
        firsts = self._store.starts[places].tolist()
        for ((start, length), origin), first in zip(origins.items(), firsts, strict=True):
            if (start, length) in self._kept:
                yield None
            elif isinstance(origin, Request):
                data = origin.result()[start - first - origin.start :][:length]
                if rest := length - len(data):  # The extent goes on in the next file.
                    data = memoryview(bytes(data) + self._store.span(start + len(data), rest))
                yield data
            elif origin:
                yield memoryview(cached) if (cached := self._cache.read(*origin)) else None
            else:
                yield memoryview(self._store.span(start, length))

    def _keys(self, extents: np.ndarray) -> np.ndarray:
        """uint64 `[N]`: a number for each start and length, which all processes agree on."""
        places = self._store.places_of(extents[:, 0])
        within = extents[:, 0] - self._store.starts[places]
        return self._store.identities[places] + (within + (extents[:, 1] << 36)).astype(np.uint64)

    @functools.cached_property
    def _cache(self) -> Any:
        return row_cache_of(self._store)


def row_cache_of(store: FetchedBytes) -> Any:
    """The `RowCache` of the load that made a store, or None if its files are local."""
    return getattr(store.files[0], "rows", None)


def _checksum(content: Any) -> int:
    return google_crc32c.value(np.frombuffer(content, np.uint8))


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
