"""Copies a source to a store, in bounded memory. Packs are made so too."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxdata import cluster, parallel
from jaxdata.codecs.records import EncodedImage, Record
from jaxdata.data import columns, storage
from jaxdata.data.columns import Column, Dense, Ragged
from jaxdata.data.encoded import Encoded
from jaxdata.data.holding import fetch_now
from jaxdata.data.source import Source, roles_of, table_of
from jaxdata.data.views import View
from jaxdata.io.progress import progress
from jaxdata.store.array_writer import ArrayWriter

_TASK_ROWS = 32  # Enough to outweigh the cost of a request to a bucket, or of a Ray task.
_WEIGHED_ROWS = 1 << 15
_OBJECT_BYTES = 256  # About what Python adds to a row that is an object of its own.
# Decoded pixels are held only while a task runs, so they get this many times the room of files.
_ROOM_FOR_PIXELS = 4

Encoder = Callable[[Any, int], EncodedImage]
"""Gives the image to store, for a column and a row of it."""


class FieldEncoder(NamedTuple):
    """How a field is stored: its kind of encoded column, and what makes a row's file."""

    kind: str
    encode: Encoder


def write_source(
    out: ArrayWriter,
    source: Source,
    remade: Mapping[str, FieldEncoder] | None = None,
    ray: str | None = None,
) -> None:
    """Copies the rows that `out` does not have yet, in bounded memory.

    Encoded images keep their bytes, unless their field is `remade`. They are read and encoded on
    this machine's threads, or on the Ray cluster at the address `ray`.
    """
    storage.mark_as_source(out, source.class_names)
    if roles := roles_of(source):
        out.meta["roles"] = roles
    views = table_of(source).views
    files = {
        field: FieldEncoder(first.kind, Encoded.read)
        for field, view in views.items()
        if isinstance(first := view.parts[0], Encoded)
    } | dict(remade or {})
    encoders = {field: file.encode for field, file in files.items()}
    todo = range(out.length(next(iter(views))), len(source))
    encoded = {field: views[field] for field in encoders}
    images = _made_images(encoded, encoders, todo, ray) if encoders else iter(())
    with progress(f"Writing {out.path}", len(source), done=todo.start) as bar:
        for rows, _ in _pieces(views, todo, columns.CHUNK_BYTES) if todo else [(todo, 0)]:
            made = list(itertools.islice(images, len(rows)))
            for field, view in views.items():
                if field in encoders:
                    storage.append_images(out, field, [x[field] for x in made], files[field].kind)
                else:
                    storage.append_column(out, field, _copied(view, rows), checksums=True)
                    storage.declare_items(out, field, view.parts[0])
            out.checkpoint_now_and_then()
            bar.update(len(rows))


def _pieces(
    views: Mapping[str, View], todo: range, most_bytes: int, most_rows: int = _WEIGHED_ROWS
) -> Iterator[tuple[range, int]]:
    """Cuts rows into runs of up to `most_bytes`, or of one larger row, and gives their bytes."""
    for first in range(0, len(todo), _WEIGHED_ROWS):
        rows, start = todo[first : first + _WEIGHED_ROWS], 0
        ends = np.cumsum(np.append(0, sum(x.collect(rows, _bytes_of) for x in views.values())))
        while start < len(rows):
            stop = int(np.searchsorted(ends, ends[start] + most_bytes, "right")) - 1
            stop = min(max(stop, start + 1), start + most_rows)
            yield rows[start:stop], int(ends[stop] - ends[start])
            start = stop


def _bytes_of(column: Column, rows: np.ndarray) -> np.ndarray:
    """int64 `[N]`: the memory that a copy of each row takes, going by the column's index alone."""
    if isinstance(column, Encoded):
        record = Record(*column.index.values[rows].T)
        # A plain image can be a tiny file, and yet take a few bits a pixel in tiles.
        sizes = np.max([record.length, record.file_size, record.height * record.width // 4], 0)
    elif isinstance(column, Dense):
        return np.full(len(rows), column.row_bytes, np.int64)
    else:
        assert isinstance(column, Ragged)
        extents = column.checked_ranges(rows, column.extents.values[rows], len(column.items))
        if isinstance(column.items, Dense):
            sizes = extents[:, 1] * column.items.row_bytes
        else:
            inner = column.items.lengths
            sizes = np.array([inner[at : at + n].sum() + n * _OBJECT_BYTES for at, n in extents])
    return np.maximum(sizes, 0) + _OBJECT_BYTES


def _pixel_bytes_of(column: Column, rows: np.ndarray) -> np.ndarray:
    if not isinstance(column, Encoded):
        return _bytes_of(column, rows)
    record = Record(*column.index.values[rows].T)
    return np.multiply(record.height, record.width) * 3


def _made_images(
    views: Mapping[str, View], encoders: Mapping[str, Encoder], todo: range, ray: str | None
) -> Iterator[dict[str, EncodedImage]]:
    """Yields the images of each row, which threads or a cluster make ahead of time."""
    make = functools.partial(_images_of, views, encoders)
    if ray is not None or any(view.is_fetched for view in views.values()):
        task_bytes = columns.CHUNK_BYTES
    else:
        task_bytes = min(parallel.TASK_BYTES, parallel.BYTES_IN_FLIGHT // (2 * parallel.CPUS))
    tasks = _pieces(views, todo, task_bytes, _TASK_ROWS)
    decoded = [views[field] for field, encode in encoders.items() if encode is not Encoded.read]

    def bytes_of(task: tuple[range, int]) -> int:
        pixels = (int(view.collect(task[0], _pixel_bytes_of).max()) for view in decoded)
        return max(task[1], sum(pixels) // _ROOM_FOR_PIXELS)

    return itertools.chain.from_iterable(
        parallel.ordered_map(lambda task: make(task[0]), tasks, 1, bytes_of=bytes_of)
        if ray is None
        else cluster.ordered_map(ray, make, (rows for rows, _ in tasks))
    )


def _images_of(
    views: Mapping[str, View], encoders: Mapping[str, Encoder], rows: range
) -> list[dict[str, EncodedImage]]:
    """The images of each row, by field. Rows that are in a bucket are fetched together."""
    if remote := [view for view in views.values() if view.is_fetched]:
        some = np.asarray(rows)
        held = fetch_now([one for view in remote for one in view.wanted(some, np.zeros_like(some))])
        views = {field: view.holding(held) for field, view in views.items()}
    made = [views[k].collect(rows, functools.partial(_each, f)) for k, f in encoders.items()]
    return [dict(zip(encoders, row, strict=True)) for row in zip(*made, strict=True)]


def _each(encode: Encoder, column: Column, rows: np.ndarray) -> np.ndarray:
    return np.fromiter((encode(column, row) for row in rows.tolist()), object, len(rows))


def _copied(view: View, rows: range) -> Column:
    """Copies some rows of a dense or ragged field into a column in memory."""
    first, values = view.parts[0], view.take(rows)
    if isinstance(first, Dense):
        return Dense.of(first.name, values)
    assert isinstance(first, Ragged)
    if first.kind != "list":
        return Ragged.of_strings(first.name, first.kind, values.tolist())
    joined = np.concatenate(list(values)) if len(values) else first.items.take(np.empty(0, int))
    items: Dense | Ragged = (
        Dense.of(first.name, joined)
        if isinstance(first.items, Dense)
        else Ragged.of_strings(first.name, first.items.kind, joined.tolist())
    )
    return Ragged.of_lengths(first.name, "list", [len(row) for row in values], items)
