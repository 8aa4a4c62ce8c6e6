"""Defines `View`, one field of a source: columns laid end to end, and a choice of their rows."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata.data import load_calls
from jaxdata.data.columns import Column, FieldSpec
from jaxdata.data.holding import Wanted, fetch_now
from jaxdata.io.byte_stores import Mapped

# Long reads are done in pieces, so that the row numbers do not outweigh a field of small values.
_ROWS_AT_ONCE = 1 << 15
_FETCHED_AT_ONCE = 1 << 11


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """The rows `rows` of the columns `parts`, or all their rows in order if `rows` is None.

    Each field has a view of its own, which is how a field can be added to a subset without a copy.
    `made_of` has the row numbers of the views that this one was just made of, from which
    `run/migration.py` works out what earlier states hashed.
    """

    parts: tuple[Column, ...]
    rows: np.ndarray | None = None
    made_of: tuple[np.ndarray, ...] = ()

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """The number of each part's first row, and then the total number of rows."""
        return np.cumsum([0, *map(len, self.parts)])

    @property
    def spec(self) -> FieldSpec:
        """The shape and dtype of one row."""
        return self.parts[0].spec

    def __len__(self) -> int:
        return int(self.starts[-1]) if self.rows is None else len(self.rows)

    def resolve(self, rows: np.ndarray | range) -> np.ndarray:
        """Turns rows of this view into rows of the parts laid end to end."""
        rows = np.arange(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows
        return rows if self.rows is None else self.rows[rows]

    def locate(self, row: int) -> tuple[Any, int]:
        """Returns the column that holds a row, and the row's number in that column."""
        ((part, _, local),) = self._by_part(np.array([row]))
        return part, int(local[0])

    def take(self, rows: np.ndarray | range) -> np.ndarray:
        """Copies rows, as `Column.take` does."""
        return self.collect_content(rows, lambda column, local: column.take(local))

    @functools.cached_property
    def is_fetched(self) -> bool:
        """Whether any of the columns has rows that must be fetched before they are read."""
        return any(part.fetched for part in self.parts)

    def wanted(self, rows: np.ndarray, steps: np.ndarray) -> list[Wanted]:
        """Returns what has to be fetched for the rows `[N]`, which are needed at these steps."""
        found = self._by_part(rows) if len(rows) else ()
        return [Wanted(part, local, steps[places]) for part, places, local in found if part.fetched]

    def holding(self, held: Mapping[Column, Column]) -> "View":
        """Returns this view with held columns in place of the fetched ones."""
        view = View(tuple(held.get(part, part) for part in self.parts), self.rows)
        vars(view).update(starts=self.starts, is_fetched=False)
        return view

    def collect_content(
        self,
        rows: np.ndarray | range,
        read: Callable[[Any, np.ndarray], np.ndarray],
        needs_content: Callable[[Column], bool] = lambda column: True,
    ) -> np.ndarray:
        """Does what `collect` does, but first fetches the content of any remote rows."""
        if not len(rows) and self.parts[0].fetched:
            return read(self.parts[0].holding(np.empty(0, int), []), np.empty(0, int))
        if not (self.is_fetched and len(rows)):
            return self.collect(rows, read)
        pieces = []
        for first in range(0, len(rows), _FETCHED_AT_ONCE):
            some = np.asarray(rows[first : first + _FETCHED_AT_ONCE])
            wanted = self.wanted(some, np.zeros_like(some))
            held = fetch_now([one for one in wanted if needs_content(one.column)])
            pieces.append(self.holding(held).collect(some, read))
        return np.concatenate(pieces)

    def collect(
        self, rows: np.ndarray | range, read: Callable[[Any, np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """Calls `read(column, its rows)` on each part, and puts the results in the rows' order."""
        if len(self.parts) == 1 and len(rows) <= _ROWS_AT_ONCE:
            return read(self.parts[0], self.resolve(rows))
        if not len(rows):
            return read(self.parts[0], np.empty(0, np.int64))
        result: Any = None
        for first in range(0, len(rows), _ROWS_AT_ONCE):
            piece = slice(first, first + _ROWS_AT_ONCE)
            for part, places, local in self._by_part(rows[piece]):
                values = read(part, local)
                if result is None:
                    result = np.empty((len(rows), *values.shape[1:]), values.dtype)
                result[piece][places] = values
        return result

    def _by_part(self, rows: np.ndarray | range) -> Iterator[tuple[Column, np.ndarray, np.ndarray]]:
        """Yields each part that is needed, with the places in `rows` and its own rows for them."""
        resolved = self.resolve(rows)
        which = np.searchsorted(self.starts, resolved, side="right") - 1
        order = np.argsort(which, kind="stable")
        for places in np.split(order, np.flatnonzero(np.diff(which[order])) + 1):
            part = which[places[0]]
            yield self.parts[part], places, resolved[places] - self.starts[part]

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (load_calls.to_references(self.parts), _as_ranges(self.rows))


def subset_views(views: dict[str, View], rows: np.ndarray | range) -> dict[str, View]:
    """Returns the views of some rows. Fields that shared their row numbers go on sharing them."""
    distinct = {id(view.rows): view for view in views.values()}
    if isinstance(rows, range):
        rows = np.arange(rows.start, rows.stop, rows.step, dtype=np.int32)
    else:
        rows = rows.astype(np.int32)
    chosen = {key: view.resolve(rows) for key, view in distinct.items()}
    return {name: View(view.parts, chosen[id(view.rows)]) for name, view in views.items()}


def concat_views(views: Sequence[View]) -> View:
    """Lays views end to end. Views of the same columns, such as shards, list those only once."""
    if all(view.rows is None for view in views):
        return View(tuple(part for view in views for part in view.parts))
    offsets: dict[tuple[Column, ...], np.int64] = {}
    total = np.int64(0)
    for view in views:
        if view.parts not in offsets:
            offsets[view.parts] = total
            total += view.starts[-1]
    rows = [view.resolve(range(len(view))) + offsets[view.parts] for view in views]
    parts = tuple(part for group in offsets for part in group)
    joined = np.concatenate(rows).astype(np.int32)
    ends = np.cumsum([len(piece) for view in views for piece in view.made_of or [view]])
    return View(parts, joined, tuple(np.split(joined, ends[:-1])))


def mapped_files(views: Iterable[View]) -> list[Mapped]:
    """Returns the files that the rows of some views are read from in place."""
    stores: dict[Any, None] = {}
    columns = [part for view in views for part in view.parts]
    while columns:
        state = columns.pop().__getstate__()
        state.pop("decoded_from")
        columns += [inner for inner in state.values() if isinstance(inner, Column)]
        stores[state.get("store")] = None
    return list(dict.fromkeys(file for store in stores for file in getattr(store, "mapped", ())))


def _as_ranges(rows: np.ndarray | None) -> Any:
    """Writes row numbers as a list of ranges, if they are a few long ones, as slices give."""
    if rows is None or len(rows) < 2 or not (step := int(rows[-1] - rows[-2])):
        return rows
    if len(ends := np.flatnonzero(np.diff(rows) != step) + 1) >= len(rows) // 16:
        return rows
    return [range(int(run[0]), int(run[-1]) + step, step) for run in np.split(rows, ends)]


def _unpickled(references: Sequence[Any], rows: Any) -> View:
    if isinstance(rows, list):
        rows = np.concatenate([np.arange(run.start, run.stop, run.step) for run in rows]).astype(
            np.int32
        )
    return View(tuple(load_calls.from_references(references)), rows)
