"""Turns an index into a source whose images point into the shards. No shard is read."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata.data import stored
from jaxdata.data.columns import Column
from jaxdata.data.dense import Dense
from jaxdata.data.encoded import Encoded
from jaxdata.data.fields import make_column
from jaxdata.data.ragged import Ragged
from jaxdata.data.source import Source
from jaxdata.data.table import Notes, Table
from jaxdata.data.views import View
from jaxdata.errors import DataError
from jaxdata.formats import meaning
from jaxdata.formats.indexing.scanning import Shard
from jaxdata.formats.indexing.writing import COPIES, PIXELS, PLACES
from jaxdata.formats.readers import examples
from jaxdata.formats.readers.record_chunks import ChunkedBytes
from jaxdata.io.joined import file_of, joined
from jaxdata.store.reader import Store

_AS_FOUND = meaning.Numbering()


class Index(NamedTuple):
    """An opened index, with the shards that it describes and what messages call them."""

    title: str
    store: Store
    shards: Sequence[Shard]


@dataclasses.dataclass(frozen=True, eq=False)
class _Blob(Dense):
    """The bytes of some shards, and then perhaps those of the index's own copies."""

    shard_count: int = 0

    @property
    def version(self) -> tuple[Any, ...]:
        # Each cache has its own file of copies, whose content the rows' checksums cover.
        return self.store.version[: self.shard_count]


def source_of(
    index: Index,
    numbering: meaning.Numbering = _AS_FOUND,
    shaped: Callable[[str, Ragged], Column] = lambda _, column: examples.evened(column),
    often_from_one: bool = False,
) -> Source:
    """The source of all rows. `shaped` gives each ragged field its final form.

    `often_from_one` says that labels without a 0 are ambiguous in this kind of file.
    """
    columns, meta = columns_of(index), index.store.meta
    names = meta.get("class_names")
    if "label" in columns and meta.get("label_key", "label") is not None:
        columns["label"], names = _numbered(index, columns["label"], numbering, often_from_one)
    elif numbering.first_label or numbering.classes:
        given = "classes=" if numbering.classes else f"first_label={numbering.first_label}"
        raise DataError(f"{index.title}: {given} was given, but no labels are read from it.")
    for field, column in columns.items():
        if isinstance(column, Ragged):
            columns[field] = shaped(field, column)
        elif isinstance(column, Encoded) and column.pixels is not None:
            columns[field] = dataclasses.replace(column.pixels, decoded_from=column)
    views = {field: View((column,)) for field, column in columns.items()}
    notes = Notes(skipped=tuple(meta["skipped"]), unread_fields=tuple(meta["unread_fields"]))
    return Source(Table(index.title, views, None if names is None else tuple(names), notes))


def _numbered(
    index: Index, column: Column, numbering: meaning.Numbering, often_from_one: bool
) -> tuple[Column, Sequence[str] | None]:
    """The labels under the options of this load, and their names. Most need no copy."""
    meta, found = index.store.meta, column.layout().rows
    origin = meaning.Origin(index.title, meta.get("label_key", "label"))
    cells, names = meta.get("label_cells"), meta.get("class_names")
    if cells is None and (names is None or numbering.first_label):
        counting = dataclasses.replace(numbering, classes=names or numbering.classes)
        numbers, given = counting.labels(origin, found, often_from_one)
        column = column if numbers is found else make_column(index.title, "label", numbers)
        if names is None:
            return column, given
        found, numbering = numbers, dataclasses.replace(numbering, first_label=None)
    if cells is None and not numbering.classes:
        return column, names
    # Each stored label is now a place among `cells`, so only those need to be numbered.
    numbering = dataclasses.replace(numbering, classes=numbering.classes or names)
    origin = dataclasses.replace(origin, row=lambda cell: f"row {np.argmax(found == cell)}")
    table, names = numbering.labels(origin, cells or names)
    if not np.array_equal(table, np.arange(len(table))):
        column = make_column(index.title, "label", np.append(table, -1).astype(np.int32)[found])
    return column, names


def columns_of(index: Index) -> dict[str, Column]:
    """The columns as they are stored, with the images still encoded."""
    title, store, shards = index
    files = [shards[number].file for number in store.meta["in_place"]]
    count = len(files)
    files += [file_of(store.arrays[COPIES])] if COPIES in store.arrays else []
    shared = functools.cache(lambda: joined(files))

    def with_bytes(field: str, column: Encoded) -> Encoded:
        if PLACES + field in store.arrays:
            data: Any = ChunkedBytes(files, store.arrays[PLACES + field])
            size = int(column.records.offset[-1] + column.records.length[-1])
        else:
            data = shared()
            size = int(data.starts[-1])
        blob = _Blob(title, data, 0, 1, (size,), np.dtype(np.uint8), shard_count=count)
        pixels: Any = None
        if column.pixels is not None:
            pixels = stored.read_column(store, title, PIXELS + field)
        return dataclasses.replace(column, blob=blob, pixels=pixels)

    found = stored.read_columns(store, title)
    columns = ((field, found[field]) for field in store.meta["fields"] if field in found)
    return {k: with_bytes(k, x) if isinstance(x, Encoded) else x for k, x in columns}
