"""Tells which row of a source a stored result belongs to. docs/storage.md describes the format.

A row is known by its main field, which is the image or else the widest one. Its identity is three
words: a hash of its *unit*, its position there, and a check of its content. A unit is a writer's
part or any other column, so it keeps its positions as it grows, whatever happens to the others.

A check is a checksum of the row wherever that is cheap. Otherwise only a few rows, the *probes*,
get their checksums, and the others get a *mark*: a hash of what is cheap to learn of their file.
The probes tell whether two copies of a unit are the same if one has marks and the other checksums.
"""

import collections
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import numpy as np
from zlib_ng.zlib_ng import crc32

from jaxdata.codecs.records import row_checksums
from jaxdata.data import fingerprints
from jaxdata.data.columns import Column, Dense
from jaxdata.data.source import Source, table_of
from jaxdata.data.unseen import Unseen
from jaxdata.data.views import View
from jaxdata.io.byte_stores import HASHED_BYTES

_MARK = 1 << 31  # This bit is set in a mark, and clear in a checksum.
_PROBES = np.unique([lead << shift for lead in range(8) for shift in range(29)])
_ROWS_AT_ONCE = 1 << 18
_SPOT_CHECKS = 8  # For each unit, among that many rows.


class _Marks(NamedTuple):
    """The checks of a column whose rows are too costly to read.

    Attributes:
      starts: The first row of each of its files.
      marks: The mark of each of those.
      probes: The rows that have checksums, ascending.
      checksums: Their checksums.
    """

    starts: np.ndarray
    marks: np.ndarray
    probes: np.ndarray
    checksums: np.ndarray

    def at(self, rows: np.ndarray) -> np.ndarray:
        checks = self.marks[np.searchsorted(self.starts, rows, side="right") - 1]
        is_probe = np.isin(rows, self.probes)
        checks[is_probe] = self.checksums[np.searchsorted(self.probes, rows[is_probe])]
        return checks


class Identities:
    """The identities of a source's rows.

    Rows are numbered as in the columns of its main field laid end to end, whatever subset of them
    the source has. `view` is that field, and leads from the source's own numbers to these.
    """

    def __init__(self, source: Source) -> None:
        views = table_of(source).views
        self.view = views[fingerprints.main_field(views)]
        self._all = View(tuple(part.decoded_from or part for part in self.view.parts))
        parts, starts = self._all.parts, self._all.starts
        firsts = [n for n, part in enumerate(parts) if not (n and part.rows_before) and len(part)]
        self._starts = np.append(starts[firsts], starts[-1])
        bare = [x for x in parts if not _has_checksums(x) and _file_crc(x) is None]
        sizes = (len(x) * math.prod(n or 100 for n in x.spec.shape) for x in bare if not x.fetched)
        self._reads_local = sum(sizes) <= HASHED_BYTES
        # Units that begin alike, as two jobs with one seed do, are told apart by their order.
        names: dict[int, dict[str, int]] = collections.defaultdict(dict)
        heads = self._heads([parts[n] for n in firsts]).tolist()
        ranks = [
            names[x].setdefault(parts[n].name, len(names[x]))
            for x, n in zip(heads, firsts, strict=True)
        ]
        self._hashes = (np.array(heads, np.int64) + ranks).astype(np.uint32)
        self._marks = functools.cache(_marks_of)

    def of(self, rows: np.ndarray) -> np.ndarray:
        """uint32 `[N, 3]`: the identities of some of the source's own rows."""
        rows = self.view.resolve(rows)
        units = np.searchsorted(self._starts, rows, side="right") - 1
        words = self._hashes[units], rows - self._starts[units], self._checks(rows)
        return np.stack(words, axis=1, dtype=np.uint32, casting="unsafe")

    def matches(self, stored: View) -> np.ndarray:
        """Finds the rows that have stored identities, reading those a piece at a time.

        Returns:
          int64 `[R, 3]`, ascending runs that do not overlap: each one's first row here, its first
          row in `stored`, and its length.
        """
        found, doubtful = [np.empty((0, 3), np.int64)], [np.empty((0, 3), np.int64)]
        # For each unit: whether a row differs, and the last row whose checksum agrees.
        differs, reach = np.zeros(len(self._hashes), bool), np.full(len(self._hashes), -1)
        for places, units, rows, theirs in self._candidates(stored):
            ours = self._comparable(units, rows, theirs)
            is_same, is_open = ours == theirs, (ours ^ theirs) >= _MARK
            differs[units[~(is_same | is_open)]] = True
            is_read = is_same & (ours < _MARK)
            np.maximum.at(reach, units[is_read], rows[is_read])
            found.append(runs_of(rows[is_same], places[is_same]))
            doubtful.append(runs_of(rows[is_open], places[is_open], units[is_open]))
        open_runs = np.concatenate(doubtful)
        open_runs = open_runs[np.argsort(open_runs[:, 0])]
        units = np.searchsorted(self._starts, open_runs[:, 0], side="right") - 1
        # A row with two results has changed at some time, and nothing tells which one is its own.
        differs[units[1:][np.diff(open_runs[:, 0]) < open_runs[:-1, 2]]] = True
        # An agreeing row vouches only for those before it, since later ones may have moved.
        open_runs[:, 2] = (reach[units] - open_runs[:, 0]).clip(0, open_runs[:, 2])
        runs = _disjoint(np.concatenate([*found, open_runs[~differs[units]]]))
        return _disjoint(np.concatenate([runs, self._moved(runs, stored)]))

    def _comparable(self, units: np.ndarray, rows: np.ndarray, theirs: np.ndarray) -> np.ndarray:
        """The checks of some rows, of the same kind as `theirs` as far as that is affordable."""
        ours = self._checks(rows)
        if len(marked := np.flatnonzero((theirs >= _MARK) & (ours < _MARK))):
            marks = self._all.collect(rows[marked], lambda x, own: self._marks(x).at(own))
            # A mark that differs proves nothing, since it may be that of a remote copy.
            ours[marked] = np.where(marks == theirs[marked], marks, ours[marked])
        unread = np.flatnonzero((theirs < _MARK) & (ours >= _MARK))
        unread = unread[np.argsort(rows[unread], kind="stable")]
        for some in filter(len, np.split(unread, np.flatnonzero(np.diff(units[unread])) + 1)):
            spots = some[np.unique(np.linspace(0, len(some) - 1, _SPOT_CHECKS, dtype=int))]
            ours[spots] = _checksums(self._all, rows[spots])
        return ours

    def _candidates(self, stored: View) -> Iterator[tuple[np.ndarray, ...]]:
        """Yields the stored rows whose positions exist here, with units, rows and checks."""
        order = np.argsort(self._hashes, kind="stable")
        hashes, lengths = self._hashes[order], np.diff(self._starts)
        for first, piece in _pieces(stored):
            unit_hashes, positions, checks = piece.T
            low = np.asarray(np.searchsorted(hashes, unit_hashes, "left"))
            high = np.searchsorted(hashes, unit_hashes, "right")
            for nth in range((high - low).max()):  # One file can be in a concat several times.
                places = np.flatnonzero(low + nth < high)
                units = order[low[places] + nth]
                is_inside = positions[places] < lengths[units]
                places, units = places[is_inside], units[is_inside]
                yield first + places, units, self._starts[units] + positions[places], checks[places]

    def _moved(self, runs: np.ndarray, stored: View) -> np.ndarray:
        """The runs of rows that have moved within a column, as when a folder gains images.

        One checksum is too short to find a row by, so two neighbours must match, and only once.
        Results that have their rows are passed over, or a copy would get its original's verdict.
        """
        parts, starts = self._all.parts, self._all.starts
        may_move = np.array([x.flushes is None and _has_checksums(x) for x in parts])
        gaps = gaps_in(runs, int(starts[-1]))
        spans = np.stack([starts[:-1], starts[1:]], axis=1)[may_move]
        pieces = [
            np.arange(max(start, low), min(stop, high))
            for low, high in spans.tolist()
            for start, stop in gaps[(gaps[:, 0] < high) & (gaps[:, 1] > low)].tolist()
        ]
        if len(rows := np.concatenate([np.empty(0, np.int64), *pieces])) < 2:
            return runs[:0]
        pairs, firsts, counts = np.unique(_pairs(self._checks(rows)), True, return_counts=True)
        places, seen = np.zeros(len(pairs), np.int64), np.zeros(len(pairs), np.int64)
        taken = _disjoint(runs[:, [1, 0, 2]])
        for first, piece in _pieces(stored, overlap=1):
            theirs = _pairs(piece[:, 2])
            at = np.searchsorted(pairs, theirs).clip(max=len(pairs) - 1)
            hits = np.flatnonzero(pairs[at] == theirs)
            hits = hits[(places_in(taken, first + hits + np.c_[:2]) < 0).all(axis=0)]
            places[at[hits]] = first + hits
            np.add.at(seen, at[hits], 1)
        is_sure = (counts == 1) & (seen == 1)
        order = np.argsort(firsts[is_sure])
        firsts, places = firsts[is_sure][order], places[is_sure][order]
        return np.concatenate([runs_of(rows[firsts + n], places + n) for n in range(2)])

    def _heads(self, columns: list[Column]) -> np.ndarray:
        """uint32 `[N]`: what stays the same of each column as it grows, which is its first row."""
        crcs = [None if _has_checksums(x) else _file_crc(x) for x in columns]
        heads = np.array([crc or 0 for crc in crcs], np.uint32)
        if read := [n for n, crc in enumerate(crcs) if crc is None]:
            view = View(tuple(columns[n] for n in read))
            heads[read] = _checksums(view, view.starts[:-1])
        return heads

    def _checks(self, rows: np.ndarray) -> np.ndarray:
        return self._all.collect(rows, self._checks_in)

    def _checks_in(self, column: Column, rows: np.ndarray) -> np.ndarray:
        has_crc = not _has_checksums(column) and _file_crc(column) is not None
        if _has_checksums(column) or (self._reads_local and not (has_crc or column.fetched)):
            return _checksums(View((column,)), rows)
        return self._marks(column).at(rows)


def _marks_of(column: Any) -> _Marks:
    """Reads a column's probes, which include its last row. With a file's CRC it needs none."""
    starts, probes = (
        np.zeros(1, int),
        np.append(_PROBES[len(column) - 1 > _PROBES], len(column) - 1),
    )
    if (crc := _file_crc(column)) is not None:
        return _Marks(starts, np.array([crc | _MARK], np.uint32), probes[:0], probes[:0])
    checksums = _checksums(View((column,)), probes)
    if not isinstance(column, Unseen):
        marks = [crc32(checksums.data, len(column))]
    else:  # A shard's mark leaves out later shards, so that it stays as more are added.
        firsts, sizes = zip(*cast(Any, column.fetched).page_sizes(), strict=True)
        starts = np.searchsorted(column.numbers.values, firsts)
        ends = np.searchsorted(_PROBES, np.append(starts[1:], len(column)))
        marks = [
            crc32(checksums[:end].data, crc32(own.tobytes(), start))
            for start, end, own in zip(starts.tolist(), ends, sizes, strict=True)
        ]
    return _Marks(starts, np.array(marks, np.uint32) | _MARK, probes, checksums)


def runs_of(rows: np.ndarray, places: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
    """int64 `[R, 3]`: the first row, first place and length of each run in which both count up."""
    is_first = np.ones(len(rows), bool)
    is_first[1:] = (np.diff(rows) != 1) | (np.diff(places) != 1)
    if groups is not None:
        is_first[1:] |= np.diff(groups) != 0
    firsts = np.flatnonzero(is_first)
    lengths = np.diff(firsts, append=len(rows))
    return np.stack([rows[firsts], places[firsts], lengths], axis=1, dtype=np.int64)


def places_in(runs: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The place that some ascending runs give to each row, or -1 for a row that is in none."""
    if not len(runs):
        return np.full(rows.shape, -1)
    start, place, length = runs.T[:, np.searchsorted(runs[:, 0], rows, side="right") - 1]
    return np.where((start <= rows) & (rows < start + length), place + rows - start, -1)


def gaps_in(runs: np.ndarray, count: int) -> np.ndarray:
    """int64 `[G, 2]`: where the rows below `count` that are in none of the runs start and stop."""
    gaps = np.stack([np.append(0, runs[:, 0] + runs[:, 2]), np.append(runs[:, 0], count)], axis=1)
    return gaps[gaps[:, 0] < gaps[:, 1]]


def _disjoint(runs: np.ndarray) -> np.ndarray:
    """Sorts runs, gives a row that is in several to the first, and joins those that go on."""
    starts, places, lengths = runs[np.argsort(runs[:, 0], kind="stable")].T
    reached = np.maximum.accumulate(np.append(0, starts + lengths))[:-1]
    cut = (reached - starts).clip(0, lengths)
    starts, places, lengths = (
        x[cut < lengths] for x in (starts + cut, places + cut, lengths - cut)
    )
    is_first = np.ones(len(starts), bool)
    is_first[1:] = (np.diff(starts) != lengths[:-1]) | (np.diff(places) != lengths[:-1])
    firsts = np.flatnonzero(is_first)
    totals = np.diff(np.append(0, np.cumsum(lengths))[np.append(firsts, len(starts))])
    return np.stack([starts[firsts], places[firsts], totals], axis=1)


def _pieces(stored: View, overlap: int = 0) -> Iterator[tuple[int, np.ndarray]]:
    for first in range(0, len(stored), _ROWS_AT_ONCE):
        yield first, stored.take(range(first, min(first + _ROWS_AT_ONCE + overlap, len(stored))))


def _pairs(checks: np.ndarray) -> np.ndarray:
    return checks[:-1].astype(np.uint64) << np.uint64(32) | checks[1:]


def _checksums(view: View, rows: np.ndarray) -> np.ndarray:
    """uint32 `[N]`: a checksum of each row, without the bit of a mark."""
    return row_checksums(np.ascontiguousarray(fingerprints.summaries(view, rows))) >> 1


def _file_crc(column: Column) -> int | None:
    return fingerprints.known_crc(column) if isinstance(column, Dense) else None


def _has_checksums(column: Column) -> bool:
    """Whether the rows' checksums are stored, or the rows are so small that they serve as well."""
    return getattr(column, "checksums", None) is not None or fingerprints.is_narrow(column)
