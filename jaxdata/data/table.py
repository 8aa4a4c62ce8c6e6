"""Defines `Table`, which a `Source` is made of, and how users choose, weigh and group its rows."""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxdata.data import fingerprints
from jaxdata.data.columns import RowSpec, chunks, is_number
from jaxdata.data.views import View
from jaxdata.errors import DataError
from jaxdata.plan.groups import Groups, numbered

MAX_ROWS = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class Notes:
    """What a format decided while it loaded the data. `jaxdata show` prints this.

    Attributes:
      split: The split that was read, if the data has splits.
      labels: Where the labels came from, in words.
      skipped: Each damaged sample that was left out, with the reason.
      unread_fields: The fields that the files have, and that `fields=` would bring along.
      ignored_files: One sentence for each other kind of thing that was left out.
    """

    split: str | None = None
    labels: str | None = None
    skipped: tuple[str, ...] = ()
    unread_fields: tuple[str, ...] = ()
    ignored_files: tuple[str, ...] = ()

    @classmethod
    def joined(cls, notes: list["Notes"]) -> "Notes":
        """Returns the notes of several parts as one."""

        def distinct(name: str) -> tuple[str, ...]:
            values = (getattr(note, name) or () for note in notes)
            return tuple(
                dict.fromkeys(x for v in values for x in ([v] if isinstance(v, str) else v))
            )

        split, labels, *lists = map(distinct, (field.name for field in dataclasses.fields(cls)))
        return cls(", ".join(split) or None, "; ".join(labels) or None, *lists)


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """Named views of one length, with the name that messages use for them.

    `weights` is float64 `[rows]` if a pipeline is to draw the rows in proportion to it. With
    `groups`, it draws groups of rows instead. A table never has both.
    """

    name: str
    views: Mapping[str, View]
    class_names: tuple[str, ...] | None = None
    notes: Notes = Notes()
    weights: np.ndarray | None = None
    groups: Groups | None = None

    def __post_init__(self) -> None:
        if any(max(view.starts[-1], len(view)) > MAX_ROWS for view in self.views.values()):
            raise DataError(f"{self.name} has over {MAX_ROWS} rows. Mix smaller sources instead.")
        if self.groups and self.weights is not None:
            raise DataError(
                f"{self.name} cannot be both grouped and weighted, since every group comes once in "
                "an epoch. Use one of the two, or mix grouped subsets with weights."
            )

    def __len__(self) -> int:
        return len(next(iter(self.views.values())))

    @property
    def spec(self) -> RowSpec:
        """The shape and dtype of one row of each field."""
        return {name: view.spec for name, view in self.views.items()}

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the rows. See `data/fingerprints.py`."""
        return fingerprints.of_views(self.views)

    def fingerprint_of(self, runs: fingerprints.Runs) -> str:
        """Returns the fingerprint that the table had when it had only these rows."""
        is_whole = np.diff(runs).sum() == len(self)
        return self.fingerprint if is_whole else fingerprints.of_views(self.views, runs)

    def held(self, runs: fingerprints.Runs, epoch: fingerprints.Runs | None, content: int) -> bool:
        """Tells whether a state's `content` is of these rows, however they were stored then."""
        # An answer can cost a read of all rows, and opening a stream asks more than once.
        answers = vars(self).setdefault("answers", {})
        key = runs.tobytes(), None if epoch is None else epoch.tobytes(), content
        if key not in answers:
            others = fingerprints.candidates(self.views, runs, content)
            found = itertools.chain([self.fingerprint_of(runs)], others)
            grouping = self.grouping(runs)
            contents = (fingerprints.content_of(x + grouping, epoch) for x in found)
            answers[key] = content in contents
        return answers[key]

    def grouping(self, runs: fingerprints.Runs | None = None) -> str:
        """Returns what a state adds to the fingerprint of these rows, if they are grouped."""
        return f" in groups {self.groups.of_runs(runs).checksum}" if self.groups else ""

    def examples(self, runs: fingerprints.Runs) -> int:
        """Counts the groups of these rows, or the rows themselves if they are not grouped."""
        return self.groups.of_runs(runs).count if self.groups else int(np.diff(runs).sum())

    @functools.cached_property
    def weights_hash(self) -> str | None:
        """A hash of all the weights, if there are any."""
        return None if self.weights is None else hashlib.sha256(self.weights.data).hexdigest()[:16]

    def __reduce__(self) -> tuple[Any, ...]:
        # The notes can list thousands of skipped images, and matter only where the load was made.
        return Table, (self.name, self.views, self.class_names, Notes(), self.weights, self.groups)


def row_numbers(name: str, indices: Any, size: int) -> np.ndarray | range:
    """Turns any way of choosing among `size` rows into row numbers from 0."""
    if isinstance(indices, slice):
        return range(size)[indices]
    rows = np.asarray(indices)
    if rows.dtype == bool:
        if rows.shape != (size,):
            raise IndexError(f"{name} has {size} rows, but the mask has shape {rows.shape}.")
        return np.flatnonzero(rows)
    if rows.size and rows.dtype.kind not in "iu":
        raise TypeError(f"Rows are chosen by integers, a slice or a mask; found {rows.dtype}.")
    for row in (int(rows.min()), int(rows.max())) if rows.size else ():
        if not -size <= row < size:
            raise IndexError(f"{name} has {size} rows, so there is no row {row}.")
    rows = rows.astype(np.int64)
    return np.where(rows < 0, rows + size, rows)


def row_weights(name: str, weights: Any, size: int) -> np.ndarray:
    """Returns a float64 copy of one weight for each of `size` rows."""
    found = np.asarray(weights)
    if found.shape != (size,) or not is_number(found.dtype) or found.dtype.kind == "c":
        raise DataError(
            f"{name} has {size} rows, but the weights are {found.dtype}{list(found.shape)}. Give "
            "one number for each row, such as source['score']."
        )
    found = found.astype(np.float64)
    if len(bad := np.flatnonzero(~(np.isfinite(found) & (found >= 0)))):
        raise DataError(
            f"{name}: the weight of row {bad[0]} is {found[bad[0]]}. Weights must be finite and at "
            "least 0; give a row 0 to leave it out."
        )
    require_some_weight(name, found)
    return found


def group_numbers(table: Table, field: str) -> np.ndarray:
    """Returns int32 `[N]`, which numbers the distinct values of a field as they first appear."""
    if not isinstance(field, str) or field not in table.views:
        raise DataError(
            f"{table.name} has no field {field!r} to group by. It has {list(table.views)}."
        )
    view, rows = table.views[field], range(len(table))
    if view.spec.shape or view.spec.dtype.kind not in "biuUS":
        raise DataError(
            f"{table.name}: field {field!r} is {view.spec}, and rows can be grouped only by one "
            "integer or text each. Add such a field with source.with_fields."
        )
    if view.spec.dtype.kind in "biu":
        return numbered(view.take(rows))
    seen: dict[str | bytes, int] = {}
    texts = (text for piece in chunks(len(rows), 256) for text in view.take(rows[piece]))
    return np.fromiter((seen.setdefault(text, len(seen)) for text in texts), np.int32, len(rows))


def require_some_weight(name: str, weights: np.ndarray) -> None:
    """Raises if no row could be drawn."""
    if not weights.any():
        raise DataError(f"{name}: the weights of all its rows are 0. Give at least one row more.")
