"""Opens stored results, and adds them to the rows that they belong to.

Results are an ordinary data set with one more field, the identity of each one's row. The name of
that field has the version of this format, and a hash of whatever made the results.
"""

import dataclasses
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxdata.data.columns import chunks
from jaxdata.data.source import Source, name_of, table_of, with_views
from jaxdata.data.views import View
from jaxdata.errors import DataError, NoRowsError
from jaxdata.formats.loading import load
from jaxdata.indexable.saving import save
from jaxdata.io.remote import RemoteTree
from jaxdata.results.identity import Identities, gaps_in, places_in, runs_of
from jaxdata.state import hashed
from jaxdata.store.reader import is_store

VERSION = 1
_IDENTITY = re.compile(r"jaxdata\.row\.(\d+)\.[0-9a-f]{8}")
# Each run becomes a column. With more runs than this, a row number for each row is cheaper.
_MOST_RUNS = 1 << 14
_ROWS_AT_ONCE = 1 << 20

Location = str | os.PathLike[str]


def identity_field(maker: str) -> str:
    """The name of the field of identities, in the results of what `maker` describes."""
    return f"jaxdata.row.{VERSION}.{hashed(maker):08x}"


def save_results(
    source: Source, fields: Mapping[str, np.ndarray], path: Location, maker: str
) -> None:
    """Stores one entry of each field for every row, in place of any earlier save at `path`."""
    identities, field = Identities(source), identity_field(maker)
    pieces = (np.arange(x.start, x.stop) for x in chunks(len(source), 64))
    save(
        ({k: x[rows] for k, x in fields.items()} | {field: identities.of(rows)} for rows in pieces),
        path,
    )


class Results:
    """The results at a path, as they are now.

    Attributes:
      identity: The name of their field of identities.
      fields: Their other fields.
    """

    def __init__(self, stored: Source) -> None:
        self.name, self.fields = name_of(stored), dict(table_of(stored).views)
        if not (found := next(filter(None, map(_IDENTITY.fullmatch, self.fields)), None)):
            raise DataError(
                f"{self.name} holds other data than results of jd.annotate or jaxdata dedup. "
                "Choose another path. To add its fields by position, use source.with_fields."
            )
        if int(found[1]) > VERSION:
            raise DataError(f"{self.name} has results of version {found[1]}. Upgrade jaxdata.")
        self.identity, self._identities = found[0], self.fields.pop(found[0])

    @classmethod
    def at(cls, path: Location, settings: Mapping[str, Any]) -> "Results | None":
        """Opens the results, or gives None if none have been stored. `settings` are for `load`."""
        try:
            is_there = is_store(RemoteTree(settings.get("storage_options")).at(path))
            return cls(load(path, **settings)) if is_there else None
        except NoRowsError:
            return None

    def runs_for(self, identities: Identities, name: str) -> np.ndarray:
        """The runs of `Identities.matches`, which must not be empty."""
        if not len(runs := identities.matches(self._identities)):
            raise DataError(
                f"{self.name} holds results for other data than {name}: none is for any of its "
                "rows. Load the data that was annotated, or choose another path."
            )
        return runs


def lacking(view: View, runs: np.ndarray) -> np.ndarray:
    """int64 `[G, 2]`: the runs of a view's own rows that are in none of the matched `runs`."""
    gaps = gaps_in(runs, int(view.starts[-1]))
    if view.rows is None or not len(gaps):
        return gaps
    found = [gaps[:0]]
    for first in range(0, len(view), _ROWS_AT_ONCE):
        rows = first + np.flatnonzero(places_in(runs, view.rows[first : first + _ROWS_AT_ONCE]) < 0)
        starts, _, lengths = runs_of(rows, rows).T
        found.append(np.stack([starts, starts + lengths], axis=1))
    return np.concatenate(found)


def joined(source: Source, path: Location, partial: bool, settings: Mapping[str, Any]) -> Source:
    """Does the work of `Source.joined`."""
    # If there are no results, the error of `load` says why.
    results, identities = Results(load(path, **settings)), Identities(source)
    runs, view = results.runs_for(identities, name_of(source)), identities.view
    if len(gaps := lacking(view, runs)):
        if not partial:
            raise DataError(
                f"{results.name} has no results for {int(np.diff(gaps).sum()):,} of the "
                f"{len(source):,} rows of {name_of(source)}, such as row {gaps[0, 0]}. Compute "
                "them with the same call of jd.annotate, or leave them out with partial=True."
            )
        edges = np.concatenate([[0], gaps.ravel(), [len(source)]])
        source = source.subset(np.repeat(np.arange(len(edges) - 1) % 2 == 0, np.diff(edges)))
        view = next(x for x in table_of(source).views.values() if x.parts is view.parts)
    if len(runs) <= _MOST_RUNS and runs[:, 2].sum() == view.starts[-1]:
        added = {k: View(_cut(x, runs), view.rows) for k, x in results.fields.items()}
    else:
        places = np.empty(len(view), np.int32)
        for first in range(0, len(view), _ROWS_AT_ONCE):
            rows = range(len(view))[first : first + _ROWS_AT_ONCE]
            places[first : rows.stop] = places_in(runs, view.resolve(rows))
        added = {k: View(_cut(x), places) for k, x in results.fields.items()}
    return with_views(source, added)


def _cut(stored: View, runs: np.ndarray | None = None) -> tuple[Any, ...]:
    """The columns of some stored runs, or of all rows.

    They forget when they were flushed, since a source grows as its own rows do.
    """
    columns = []
    for _, first, length in [(0, 0, len(stored))] if runs is None else runs.tolist():
        low, high = np.searchsorted(stored.starts, [first + 1, first + length])
        for start, column in zip(
            stored.starts[low - 1 : high], stored.parts[low - 1 :], strict=False
        ):
            rows = range(len(column))[max(first - start, 0) : first + length - start]
            columns.append(dataclasses.replace(column.cut(rows), flushes=None))
    return tuple(columns)
