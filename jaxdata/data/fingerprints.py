"""Hashes that tell sources apart by their content. Saved states hold them, so they never change.

Each column's rows are covered by the strongest of three methods that is cheap for it:

- By rows: the CRC-32 of the rows' summaries. It does not depend on where the rows are kept. A store
  holds this very number for each of its arrays, so whole columns are not read.
- By files: the CRC-32 of the column's bytes, which an npz holds, and the choice of rows.
- By a sample, and the choice of rows. This is for large arrays that come with no checksum.

The same rows may get another method where they are stored another way, so `candidates` gives what
they would have had there. docs/states.md says what users can rely on.
"""

import functools
import hashlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from zlib_ng.zlib_ng import crc32, crc32_combine

from jaxdata.data.columns import (
    CHECKSUMMED_ROW_BYTES,
    Column,
    Dense,
    FieldSpec,
    Ragged,
    chunks,
    is_fixed,
)
from jaxdata.data.encoded import Encoded
from jaxdata.data.unseen import Unseen
from jaxdata.data.views import View, mapped_files
from jaxdata.io.byte_stores import HASHED_BYTES
from jaxdata.io.watch import require_unchanged

Runs = np.ndarray
"""int64 `[R, 2]`: where some runs of rows start and stop. Only an epoch's may be out of order."""

_UNUSED, _ROWS, _FILES, _SAMPLE = range(4)
# Up to this size, local data is read even if it has a checksum, which a careless edit leaves stale.
_REREAD_BYTES = 64 << 20
_SAMPLED_BYTES, _SAMPLED_ROWS = 64 << 20, 256
_UNSEEN_ROWS = 4  # The sample of unseen images, each of which may cost a whole row group.
_ROWS_AT_ONCE = 1 << 16
_MOST_CANDIDATES = 1024


def of_views(views: Mapping[str, View], runs: Runs | None = None) -> str:
    """Computes a source's fingerprint, or the one that it had when it had only some `runs`."""
    fields = _fields(views, runs)
    return _joined(fields, [field.digest(field.usual) for field in fields])


def candidates(views: Mapping[str, View], runs: Runs, content: int) -> Iterator[str]:
    """Yields the fingerprints that these rows may have had when a state got this `content`.

    That number tells the method of the main field. Only for that one is much data read.
    """
    fields = _fields(views, runs)
    options = (f.digests(content % 4 if f is fields[0] else _UNUSED) for f in fields)
    for digests in itertools.islice(itertools.product(*options), _MOST_CANDIDATES):
        yield _joined(fields, digests)


def content_of(fingerprint: str, epoch: Runs | None) -> int:
    """Computes a source's `content` for a state. `epoch` has the rows of an epoch it grew in.

    It has 31 bits, which survive a trip through JAX's int32. The lowest two are a method.
    """
    text = fingerprint + ("" if epoch is None else str(epoch.tolist()))
    return int(hashlib.sha256(text.encode()).hexdigest()[:8], 16) >> 3 << 2 | int(fingerprint[0])


def sample_of(spec: FieldSpec, count: int) -> np.ndarray:
    """Returns the evenly spaced rows that stand for `count` rows of a field."""
    most = _SAMPLED_ROWS
    if is_fixed(spec):
        most = min(most, max(4, _SAMPLED_BYTES // _row_bytes(spec))) if spec.shape else 2**16
    return np.linspace(0, count - 1, min(count, most), dtype=int)


def summaries(view: View, rows: np.ndarray) -> np.ndarray:
    """Collects the `Column.summary` of some rows, and fetches only those without checksums."""

    def needs_content(column: Column) -> bool:
        return _lacks_checksums(column) and not isinstance(column, Unseen)  # That fetches its own.

    return view.collect_content(rows, lambda column, own: column.summary(own), needs_content)


def rows_at(runs: Runs, places: np.ndarray) -> np.ndarray:
    """Returns the rows at some places among the rows of `runs`."""
    ends = np.cumsum(runs[:, 1] - runs[:, 0])
    return places + (runs[:, 1] - ends)[np.searchsorted(ends, places, side="right")]


def main_field(views: Mapping[str, View]) -> str:
    """Returns the field that tells most about a row: the image, or else the widest."""
    return max(sorted(views), key=lambda name: (name == "image", _row_bytes(views[name].spec)))


def _fields(views: Mapping[str, View], runs: Runs | None) -> list["_FieldRows"]:
    """Returns the fields by name, but for the main one, which is first."""
    require_unchanged(mapped_files(views.values()))
    written = {k for k, view in views.items() if any(x.flushes is not None for x in view.parts)}
    main = main_field(views)
    return [
        # Beside a writer's columns, other fields' row numbers shift whenever a part grows.
        _FieldRows(name, views[name], runs, keeps_numbers=name in written or not written)
        for name in sorted(views, key=lambda name: (name != main, name))
    ]


def _joined(fields: Sequence["_FieldRows"], digests: Sequence[tuple[int, ...]]) -> str:
    text = repr(
        [(f.name, str(f.view.spec), f.count, *d) for f, d in zip(fields, digests, strict=True)]
    )
    return f"{digests[0][0]}{hashlib.sha256(text.encode()).hexdigest()[:15]}"


class _FieldRows:
    """Some rows of one field, as pieces of its columns laid end to end.

    A piece is a range within one column, or an array of rows. An array of `methods` gives the
    method of each column, which is `_UNUSED` if it has none of the rows.
    """

    def __init__(self, name: str, view: View, runs: Runs | None, keeps_numbers: bool) -> None:
        self.name, self.view, self._keeps_numbers = name, view, keeps_numbers
        self._runs = np.array([[0, len(view)]]) if runs is None else runs
        self._all, self._pieces = View(view.parts), list(_pieces(view, self._runs))
        self._sizes, self._counts = np.diff(view.starts), np.zeros(len(view.parts), np.int64)
        for piece in self._pieces:
            if isinstance(piece, range):
                self._counts[self._column_of(piece.start)] += len(piece)
            else:
                self._counts += np.bincount(self._column_of(piece), minlength=len(self._sizes))
        self.count = int(self._counts.sum())
        self._used = self._counts > 0

        def each(describe: Any) -> np.ndarray:
            return np.array([describe(column) for column in view.parts])

        self._has_crcs = each(lambda x: all(known_crc(a) is not None for a in _arrays(x)))
        self._is_unseen = each(lambda x: isinstance(x, Unseen)) & self._used
        self._is_local = each(lambda x: not x.fetched)
        # A row that varies in size takes about as long to find as 128 bytes take to read.
        extra = 0 if is_fixed(view.spec) else 128
        self._bytes = each(lambda x: sum(len(a) * a.row_bytes for a in _arrays(x)) + extra * len(x))
        self._costs = self._bytes / np.maximum(self._sizes, 1) * self._counts
        self._is_free = each(lambda x: not _lacks_checksums(x) or x.flushes is not None)
        if is_narrow(view.parts[0]):
            is_near = self._is_local | (self._counts == self._sizes)
            self._is_free |= (self._has_crcs & is_near) | (not view.spec.shape)

    @functools.cached_property
    def usual(self) -> np.ndarray:
        """The strongest methods that are cheap here."""
        rest = self._used & ~self._is_free
        bare, checked = rest & ~self._has_crcs, rest & self._has_crcs
        methods = self._used * _ROWS
        # A sample of a few rows would fetch all of them too.
        for some in (bare & self._is_local, bare & ~self._is_local):
            is_cheap = self._is_local[some].all() or self._counts[some].sum() <= _SAMPLED_ROWS
            limit = HASHED_BYTES if self._is_local[some].all() else _SAMPLED_BYTES
            if not is_cheap or self._costs[some].sum() > limit:
                methods[some] = _SAMPLE
        is_whole = (self._counts == self._sizes)[checked].all()
        if is_whole or not self._is_local[checked].all() or self._cost(checked) > HASHED_BYTES:
            methods[checked] = _FILES
        return methods

    def digests(self, unlimited: int) -> list[tuple[int, ...]]:
        """Returns the digests by all methods that are affordable, and by the method `unlimited`."""
        options = {self.usual.tobytes(): self.usual}
        is_scalar = is_fixed(self.view.spec) and not self.view.spec.shape
        for method in () if is_scalar else (_ROWS, _FILES, _SAMPLE):
            for kept in (self._is_free, False):
                methods = self._used * np.where(kept, _ROWS, method)
                cost = self._cost((methods == _ROWS) & ~self._is_free)
                cost += self._bytes[(methods == _FILES) & ~self._has_crcs].sum()
                has_no_files = (self._is_unseen & (methods == _FILES)).any()
                if (cost <= HASHED_BYTES or method == unlimited) and not has_no_files:
                    options[methods.tobytes()] = methods
        found = [self.digest(methods) for methods in options.values()]
        if isinstance(self.view.parts[0].decoded_from or self.view.parts[0], Encoded):
            found += [self.digest(x, few=True) for x in options.values() if _SAMPLE in x]
        # A file may have been written again with more rows at its end.
        for methods in options.values():
            spare = (self._bytes - self._costs)[methods == _FILES].sum()
            may_trim = self.count < len(self.view) or spare <= HASHED_BYTES
            if spare > 0 and may_trim and not self._choice(methods):
                found.append(self.digest(methods, trimmed=True))
        return list(dict.fromkeys(found))

    def digest(
        self, methods: np.ndarray, trimmed: bool = False, few: bool = False
    ) -> tuple[int, ...]:
        """Hashes the rows by these methods.

        The result has the method, or 0 if the columns differ in it, and then checksums for each
        method and for the choice of rows.

        With `few`, the sample is the small one that these rows get where they are unseen.
        """
        used = set(methods.tolist()) - {_UNUSED}
        sample = 0
        if _SAMPLE in used:
            places = sample_of(self.view.spec, self.count)
            if few or self._is_unseen.any():
                places = np.linspace(0, self.count - 1, _UNSEEN_ROWS, dtype=int)
            rows = rows_at(self._runs, places)
            sample = crc32(summaries(self.view, rows).tobytes())
        choice = self._choice(methods) if self._keeps_numbers else 0
        only = min(used) if len(used) == 1 else _UNUSED
        by_rows, by_files = self._by_rows(methods == _ROWS), self._by_files(methods, trimmed)
        return only, by_rows, *by_files, sample, choice

    def _by_rows(self, covered: np.ndarray) -> int:
        crc, width = 0, _row_bytes(self.view.spec) if is_narrow(self.view.parts[0]) else 4
        rereads = self._counts[covered].sum() * width <= _REREAD_BYTES
        for piece in self._within(covered):
            if isinstance(piece, range):
                place = self._column_of(piece.start)
                column: Any = self.view.parts[place]
                if (held := column if is_narrow(column) else column.checksums) is not None:
                    first = piece.start - int(self.view.starts[place])
                    own = _crc_of(held, range(first, first + len(piece)), rereads)
                    crc = crc32_combine(crc, own, len(piece) * width)
                    continue
            for rows in _in_arrays(piece):
                crc = crc32(summaries(self._all, rows).tobytes(), crc)
        return crc

    def _by_files(self, methods: np.ndarray, trimmed: bool) -> list[int]:
        """Checksums each array of the columns. If `trimmed`, they end with their last row."""
        crcs: dict[int, int] = {}
        rereads = self._bytes[methods == _FILES].sum() <= _REREAD_BYTES
        for place in np.flatnonzero(methods == _FILES):
            column = self.view.parts[place]
            lengths = _lengths(column, int(self._counts[place]) if trimmed else None)
            for number, (array, length) in enumerate(zip(_arrays(column), lengths, strict=True)):
                own = _crc_of(array, range(length), rereads)
                crcs[number] = crc32_combine(crcs.get(number, 0), own, length * array.row_bytes)
        return list(crcs.values())

    def _choice(self, methods: np.ndarray) -> int:
        """Returns a hash of which rows are taken from the columns that are not covered by rows.

        It is 0 if they are the first ones, in order, so that it stays the same as a source grows.
        """
        rest = methods > _ROWS
        shifts = np.cumsum(self._sizes * rest) - self.view.starts[1:]
        crc, done, is_in_order = 0, 0, True
        for piece in self._within(rest):
            is_range = isinstance(piece, range)
            if is_in_order and is_range and piece[0] + shifts[self._column_of(piece[0])] == done:
                done += len(piece)
                continue
            for rows in _in_arrays(piece):
                moves = rows + shifts[self._column_of(rows)] - np.arange(done, done + len(rows))
                moves = np.trim_zeros(moves, "f") if is_in_order else moves
                crc, done = crc32(moves.astype("<i8").data, crc), done + len(rows)
                is_in_order &= not len(moves)
        return crc

    def _within(self, columns: np.ndarray) -> Iterator[Any]:
        """Yields the pieces, without the rows of other columns than these."""
        for piece in self._pieces if columns.any() else ():
            if not isinstance(piece, range):
                yield piece[columns[self._column_of(piece)]]
            elif columns[self._column_of(piece.start)]:
                yield piece

    def _cost(self, columns: np.ndarray) -> float:
        return float(self._costs[columns].sum())

    def _column_of(self, rows: Any) -> Any:
        return np.searchsorted(self.view.starts, rows, side="right") - 1


def _pieces(view: View, runs: Runs) -> Iterator[range | np.ndarray]:
    """Yields the rows of `runs` as the parts number them, in ranges where they are adjacent."""
    found: list[Any] = []
    for start, stop in runs.tolist():
        if view.rows is None:
            found.append(range(start, stop))
            continue
        for first in range(start, stop, _ROWS_AT_ONCE):
            rows = view.rows[first : min(first + _ROWS_AT_ONCE, stop)]
            if not (np.diff(rows) == 1).all():
                found.append(rows)
            elif found and isinstance(found[-1], range) and found[-1].stop == rows[0]:
                found[-1] = range(found[-1].start, int(rows[-1]) + 1)
            else:
                found.append(range(int(rows[0]), int(rows[-1]) + 1))
    for piece in found:
        if isinstance(piece, range):
            low, high = np.searchsorted(view.starts, [piece.start + 1, piece.stop])
            ends = [piece.start, *view.starts[low:high].tolist(), piece.stop]
            yield from filter(None, itertools.starmap(range, itertools.pairwise(ends)))
        else:
            yield piece


def _in_arrays(piece: range | np.ndarray) -> Iterator[np.ndarray]:
    for first in range(0, len(piece), _ROWS_AT_ONCE):
        rows = piece[first : first + _ROWS_AT_ONCE]
        yield np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows


def _crc_of(array: Dense, rows: range, rereads: bool) -> int:
    """Computes the CRC-32 of some rows. If they are most of a file, only the others are read."""
    known = None if rereads and not array.fetched else known_crc(array)
    if known is None or rows.start or len(rows) < len(array) / 2:
        return _read_crc(array, rows)
    rest = range(rows.stop, len(array))
    # Combining multiplies by a power of x, whose order modulo CRC-32's polynomial is 2**32 - 1.
    back = -len(rest) * array.row_bytes % (2**32 - 1)
    return crc32_combine(known ^ _read_crc(array, rest), 0, back)


def _read_crc(array: Dense, rows: range) -> int:
    crc = 0
    for piece in chunks(len(rows), array.row_bytes):
        first, count = rows.start + piece.start, piece.stop - piece.start
        if array.fetched:
            crc = crc32(array.span(first, count), crc)
        else:
            values = np.ascontiguousarray(array.values[first : first + count])
            crc = crc32(values.reshape(-1).view(np.uint8).data, crc)
    return crc


def known_crc(array: Dense) -> int | None:
    """Returns the CRC-32 of all rows, if their file holds it."""
    if array.stride != array.row_bytes:
        return None
    return array.store.crcs.get((array.offset, len(array) * array.row_bytes)) if len(array) else 0


def _arrays(column: Column) -> list[Dense]:
    """Returns the arrays that hold a column's content."""
    if isinstance(column, Ragged):
        return [column.extents, *_arrays(column.items)]
    if isinstance(column, Encoded):
        return [column.index, column.blob] if column.checksums is None else [column.checksums]
    assert isinstance(column, Dense)
    return [column]


def _lengths(column: Column, rows: int | None) -> list[int]:
    """Returns how much of each of `_arrays` belongs to a column's first `rows`, or to all."""
    if rows is None or isinstance(column, Encoded):
        return list(map(len, _arrays(column)))
    if isinstance(column, Ragged):
        return [rows, *_lengths(column.items, int(column.extents.values[:rows][-1:].sum()))]
    return [rows]


def _lacks_checksums(column: Any) -> bool:
    return column.checksums is None


def is_narrow(column: Column) -> bool:
    """Returns whether the rows are their own summaries."""
    return isinstance(column, Dense) and column.row_bytes < CHECKSUMMED_ROW_BYTES


def _row_bytes(spec: FieldSpec) -> int:
    """Returns the size of a row. A dimension that varies counts as 100."""
    shape = spec.shape if spec.dtype.kind not in "US" else (*spec.shape, None)
    return math.prod(size or 100 for size in shape) * max(spec.dtype.itemsize, 1)
