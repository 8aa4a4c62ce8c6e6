"""Joins the parts of a data set that writers add to, and finds the rows that it had earlier.

The rows are in the order of the parts, so new rows can appear in the middle. Each column knows when
its rows were flushed, which tells the rows that a source had at any earlier time.
"""

import dataclasses
import itertools
from collections.abc import Collection, Iterator

import numpy as np

from jaxdata.data.columns import Column, Ragged, chunks, is_untyped
from jaxdata.data.combining import concat
from jaxdata.data.fingerprints import Runs
from jaxdata.data.source import Source, columns_of, replaced, table_of
from jaxdata.data.storage import from_store
from jaxdata.data.views import View
from jaxdata.errors import DataError, NoRowsError
from jaxdata.io import disk
from jaxdata.io.tree import Node, natural
from jaxdata.store import logs, manifest, reader
from jaxdata.store.manifest import MANIFEST, PART_ID, PARTS

_NO_FLUSHES = np.empty((0, 2), np.int64)


def join_parts(path: Node) -> Source:
    """Opens the rows that had been flushed at one moment, with one column for each store."""
    logged = len(logs.read_flushes(path))
    # A pickled load takes the commits that it saw, since later ones change none of their rows.
    count, version = path.tree.pins.get(str(path), (None, None))
    log = logs.read_commits(path)[:count]
    committed = {
        path / PARTS / name: logged + number
        for number, commit in enumerate(log)
        for name in commit.stores
    }
    folders = _in_order(path, committed)
    # The parts of a field count as one file, so that opening thousands reads no more than one.
    limit = reader.CHECKED_ON_OPEN // len(folders)
    path.tree.will_read(x for folder in folders for x in folder.glob("jaxdata[-.]*"))
    stores = path.tree.each(lambda folder: reader.open_store(folder, checked_up_to=limit), folders)
    if log:
        path.tree.pins[str(path)] = now = len(log), disk.digest([x.version for x in stores])
        if version not in (None, now[1]):
            raise DataError(f"{path} has other rows than were flushed to it before.")
    history = logs.flushes_by_part(logs.read_flushes(path))
    parts = []
    for store in stores:
        part = from_store(store, str(store.path))
        if store.path in committed:
            start = -logs.first_row_of(store.path.name)
            part = _as_flushed(part, len(part), np.array([[committed[store.path], start]]))
        elif PART_ID in store.meta:
            known = history.get(store.meta[PART_ID], _NO_FLUSHES)
            # Flushes that began while the parts were opened are left out of all of them alike.
            is_late = known[:, 0] >= logged
            if not (rows := int(known[is_late, 1].min(initial=len(part)))):
                continue
            part = _as_flushed(part, rows, known[~is_late])
        parts.append(part)
    # If every flush was late, none of them is on a second try.
    return replaced(concat(_typed_alike(parts)), name=str(path)) if parts else join_parts(path)


def _in_order(path: Node, committed: Collection[Node]) -> list[Node]:
    """Sorts the published stores by part. Within one, those of a bucket's flushes come last."""
    if missing := [folder for folder in committed if not (folder / MANIFEST).is_file()]:
        raise manifest.damaged(missing[0] / MANIFEST, "the file is missing")
    whole = [f for f in reader.part_folders(path) if f == path or logs.part_of(f.name) is None]
    if not (whole or committed):
        raise NoRowsError(
            f"{path} is empty: none of its parts has been flushed. Wait for a writer."
        )
    parts = {f: "" if f == path else f.name.partition("~")[0] for f in [*whole, *committed]}
    return sorted(parts, key=lambda folder: natural(parts[folder]))


def histories(
    source: Source, count: int, epoch_rows: int, head: int = 0
) -> Iterator[tuple[Runs, Runs]]:
    """Yields the rows that the source may have had at the size `count`, and at `epoch_rows` before.

    It grew either wherever its writers added to their parts, or at its end. Of the epoch's rows,
    those that it had at the size `head` come first.
    """
    each = {size: earlier_runs(source, size) for size in {count, epoch_rows, head or epoch_rows}}
    for rows, epoch, first in itertools.product(
        each[count], each[epoch_rows], each[head or epoch_rows]
    ):
        if _contains(rows, epoch) and _contains(epoch, first):
            yield rows, led_by(first, epoch)


def led_by(first: Runs, runs: Runs) -> Runs:
    """Reorders ascending `runs` so that `first`, which are some of their rows, lead."""
    return _merged(np.concatenate([first, np.setxor1d(first, runs).reshape(-1, 2)]))


def within(rows: Runs, epoch: Runs) -> Runs | None:
    """Renumbers `epoch` as in a source of only `rows`. Returns None if it has all of those."""
    runs = _merged(_places_in(rows, epoch))
    return None if runs.tolist() == [[0, np.diff(rows).sum()]] else runs


def _contains(runs: Runs, some: Runs) -> bool:
    return bool((np.diff(_places_in(runs, some)) == np.diff(some)).all())


def _places_in(runs: Runs, rows: np.ndarray) -> np.ndarray:
    """Returns how many rows of `runs` come before each of `rows`."""
    ends = np.cumsum(np.diff(runs))
    counts = np.stack([ends - np.diff(runs).ravel(), ends], axis=1)
    return np.interp(rows, runs.ravel(), counts.ravel()).round().astype(np.int64)


def earlier_runs(source: Source, count: int) -> list[Runs]:
    """Lists which rows a source may have had at the size `count`.

    They are those that were flushed first, or else simply its first rows.
    """
    first = np.array([[0, count]], np.int64)
    for view in table_of(source).views.values() if count < len(source) else ():
        if any(part.flushes is not None for part in view.parts):
            starts = _flush_starts(view)
            order = np.argsort(view.collect(starts, _flush_of), kind="stable")
            lengths = np.diff(starts, append=len(view))[order]
            taken = np.clip(count - (np.cumsum(lengths) - lengths), 0, lengths)[np.argsort(order)]
            flushed = _merged(np.stack([starts, starts + taken], axis=1)[taken > 0])
            return [first] if np.array_equal(flushed, first) else [flushed, first]
    return [first]


def _flush_starts(view: View) -> np.ndarray:
    """Returns the ascending rows of a view at which the rows of another flush may begin."""
    if view.rows is None:
        known = zip(view.starts, view.parts, strict=False)
        inner = [at + x.flushes[:, 1].clip(0, len(x)) for at, x in known if x.flushes is not None]
        return np.unique(np.concatenate([view.starts, *inner]))[:-1]
    return np.concatenate(
        [
            rows.start
            + np.flatnonzero(np.diff(view.collect(range(len(view))[rows], _flush_of), prepend=-3))
            for rows in chunks(len(view), 64)
        ]
    )


def _merged(runs: Runs) -> Runs:
    """Joins each run to the one before it, if it starts where that one stops."""
    is_gap = runs[1:, 0] != runs[:-1, 1]
    return np.stack([runs[np.append(True, is_gap), 0], runs[np.append(is_gap, True), 1]], axis=1)


def _flush_of(column: Column, rows: np.ndarray) -> np.ndarray:
    """Returns the place in the log of the flush that published each row, or -1 if it is older.

    Rows that no writer made count as older still, since a writer without parts keeps no log.
    """
    if (known := column.flushes) is None:
        return np.full(len(rows), -2)
    # A flush that was killed is followed by one with the same first row, which is the one found.
    return np.append(-1, known[:, 0])[np.searchsorted(known[:, 1], rows, side="right")]


def _as_flushed(part: Source, rows: int, known: np.ndarray) -> Source:
    views = {
        field: View((dataclasses.replace(column.cut(range(rows)), flushes=known),))
        for field, (column,) in columns_of(part).items()
    }
    return replaced(part, views=views)


def _typed_alike(parts: list[Source]) -> list[Source]:
    """Gives a part whose lists are all empty the type of items that the other parts have."""
    typed = {
        field: column.items
        for part in parts
        for field, (column,) in columns_of(part).items()
        if isinstance(column, Ragged) and column.kind == "list" and not is_untyped(column)
    }

    def retyped(field: str, column: Column) -> Column:
        if field in typed and isinstance(column, Ragged) and is_untyped(column):
            return dataclasses.replace(column, items=typed[field])
        return column

    return [
        replaced(part, views={k: View((retyped(k, c),)) for k, (c,) in columns_of(part).items()})
        for part in parts
    ]
