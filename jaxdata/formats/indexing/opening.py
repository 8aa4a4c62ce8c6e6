"""Turns an index into a source whose images point into the shards. No shard is read."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata.data import storage
from jaxdata.data.columns import Column, Dense
from jaxdata.data.encoded import Encoded
from jaxdata.data.fields import make_column
from jaxdata.data.source import Source
from jaxdata.data.table import Notes, Table
from jaxdata.data.views import View
from jaxdata.errors import DataError
from jaxdata.formats import meaning
from jaxdata.formats.indexing.scanning import Reader
from jaxdata.formats.indexing.writing import COPIES, PIXELS, PLACES
from jaxdata.io.tree import Node
from jaxdata.store.reader import Store

_AS_FOUND = meaning.Numbering()


@dataclasses.dataclass(frozen=True, eq=False)
class _Blob(Dense):
    """The bytes of some shards, and then perhaps those of the index's own copies."""

    shard_count: int = 0

    @property
    def version(self) -> tuple[Any, ...]:
        # Each cache has its own file of copies, whose content the rows' checksums cover.
        return self.store.version[: self.shard_count]


class Index(NamedTuple):
    """An opened index, with what messages call it, its shards and their reader."""

    title: str
    store: Store
    shards: Sequence[Node]
    reader: Reader

    def source(
        self, numbering: meaning.Numbering = _AS_FOUND, often_from_one: bool = False
    ) -> Source:
        """The source of all rows. With `often_from_one`, labels without a 0 are ambiguous."""
        columns, meta = self.columns(), self.store.meta
        names = meta.get("class_names")
        if "label" in columns and meta.get("label_key", "label") is not None:
            columns["label"], names = self._numbered(columns["label"], numbering, often_from_one)
        elif numbering.first_label or numbering.classes:
            given = "classes=" if numbering.classes else f"first_label={numbering.first_label}"
            raise DataError(f"{self.title}: {given} was given, but no labels are read from it.")
        views = {}
        for field, column in columns.items():
            if isinstance(column, Encoded) and column.pixels is not None:
                column = dataclasses.replace(column.pixels, decoded_from=column)
            views[field] = View((self.reader.opened(field, column, meta),))
        notes = Notes(skipped=tuple(meta["skipped"]), unread_fields=tuple(meta["unread_fields"]))
        return Source(Table(self.title, views, None if names is None else tuple(names), notes))

    def columns(self) -> dict[str, Column]:
        """The columns as they are stored, with the images still encoded."""
        title, store, arrays = self.title, self.store, self.store.arrays
        shards = [self.shards[number] for number in store.meta["in_place"]]
        files = shards + [store.path / name for name in store.files.get(COPIES, ()) if shards]
        shared = functools.cache(lambda: shards[0].tree.joined(files))

        def blob_of(field: str, column: Encoded) -> Dense:
            if not shards:
                return Dense.of(title, arrays[COPIES])
            if PLACES + field in arrays:
                shards[0].tree.will_read(files)
                data = self.reader.byte_store([x.file for x in files], arrays[PLACES + field])
                size = int(column.records.offset[-1] + column.records.length[-1])
            else:
                data, size = shared(), int(shared().starts[-1])
            return _Blob(title, data, 0, 1, (size,), np.dtype(np.uint8), shard_count=len(shards))

        def with_bytes(field: str, column: Column) -> Column:
            if not isinstance(column, Encoded) or len(column.blob):  # Arrays bring their own.
                return column
            pixels: Any = column.pixels and storage.read_column(store, title, PIXELS + field)
            return dataclasses.replace(column, blob=blob_of(field, column), pixels=pixels)

        found = storage.read_columns(store, title)
        return {k: with_bytes(k, found[k]) for k in store.meta["fields"] if k in found}

    def _numbered(
        self, column: Column, numbering: meaning.Numbering, often_from_one: bool
    ) -> tuple[Column, Sequence[str] | None]:
        """The labels under the options of this load, and their names. Most need no copy."""
        meta, found = self.store.meta, column.layout().rows
        origin = meaning.Origin(self.title, meta.get("label_key", "label"))
        cells, names = meta.get("label_cells"), meta.get("class_names")
        if cells is None and (names is None or numbering.first_label):
            counting = dataclasses.replace(numbering, classes=names or numbering.classes)
            numbers, given = counting.labels(origin, found, often_from_one)
            column = column if numbers is found else make_column(self.title, "label", numbers)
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
            column = make_column(self.title, "label", np.append(table, -1).astype(np.int32)[found])
        return column, names
