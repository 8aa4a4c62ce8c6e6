"""Turns an index into a source whose images point into the shards."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata.codecs import masks, records
from jaxdata.codecs.survey import surveyed
from jaxdata.data import storage
from jaxdata.data.columns import Column, Dense
from jaxdata.data.encoded import Encoded
from jaxdata.data.fields import make_column
from jaxdata.data.source import Source
from jaxdata.data.table import Notes, Table
from jaxdata.data.views import View
from jaxdata.errors import DataError
from jaxdata.formats import meaning
from jaxdata.formats.checking import Checking
from jaxdata.formats.indexing import scanning
from jaxdata.formats.indexing.scanning import Checked, Reader
from jaxdata.formats.indexing.writing import COPIES, PIXELS, PLACES
from jaxdata.io.byte_stores import DataFile, starts_of
from jaxdata.io.fetched import FetchedBytes
from jaxdata.io.tree import Node
from jaxdata.store.reader import Store

_AS_FOUND = meaning.Numbering()
_SAMPLE, _FETCHED_SAMPLE = 1024, 64
_PIXELS = (
    "it was made by a release that read every image as background=None and bits=16 do, which gives "
    "other pixels for some of these"
)


class PlacedBytes(FetchedBytes):
    """Rows that lie within larger or packed ranges of their files, as a table of `places` says.

    The table is int64, with an entry for each row or run of rows. That starts with its offset, and
    has the start and the size of its range in the columns `RANGE`. A size of 0 means a plain row.
    """

    RANGE = slice(1, 3)

    def __init__(self, files: Sequence[DataFile], places: np.ndarray) -> None:
        super().__init__(files)
        self.places, self._offsets = places, np.ascontiguousarray(places[:, 0])

    def entries(self, offsets: Any) -> np.ndarray:
        """The entries of the table for one offset, or for an array of them."""
        return self.places[self._offsets.searchsorted(offsets, "right") - 1]

    def extents(self, offsets: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        starts, sizes = self.entries(offsets)[:, self.RANGE].T
        return starts, np.where(sizes > 0, sizes, lengths)

    def damaged(self, start: int, cause: Exception) -> DataError:
        """The error for the range at `start`, which does not unpack."""
        name = self.files[self.places_of(start)].name
        return DataError(f"{name} is damaged ({cause}). Restore it.")


@dataclasses.dataclass(frozen=True, eq=False)
class _Blob(Dense):
    """The bytes of some shards, and then perhaps those of the index's own copies."""

    shard_count: int = 0

    @property
    def version(self) -> tuple[Any, ...]:
        # Each cache has its own file of copies, whose content the rows' checksums cover.
        return self.store.version[: self.shard_count]


class Index(NamedTuple):
    """An opened index, with what messages call it, and the shards and options of its load."""

    title: str
    store: Store
    shards: Sequence[Node]
    reader: Reader
    checking: Checking = Checking()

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


def outdated(index: Index) -> str | None:
    """Why a shared index from before `finding.RULES` lacks the rows that a scan would give, if so.

    Those releases dropped alpha, kept the high 8 of any 16 bits, left boxes unturned under EXIF,
    and did not compare the palettes of masks. Most data has none of this, and its index serves.
    """
    columns, checking = index.columns(), index.checking
    encoded = {field: x for field, x in columns.items() if isinstance(x, Encoded)}
    has_boxes = any(column.spec.shape in ((4,), (None, 4)) for column in columns.values())
    is_turned = "image" in encoded and (encoded["image"].records.orientation != 1).any()
    if index.reader.knows_boxes and has_boxes and is_turned:
        return "it was made before boxes turned with their images, and some of these are turned"
    doubtful: set[int] = set()
    for field, column in encoded.items():
        if not len(pngs := np.flatnonzero(column.records.kind == records.PNG)):
            continue
        sample = pngs[:: 1 + len(pngs) // (_FETCHED_SAMPLE if column.fetched else _SAMPLE)]
        if column.kind != "image":
            list(surveyed(index.title, ({field: _mask(column, row)} for row in sample)))
            continue
        if checking.background and any(_has_colour_key(column, row) for row in sample):
            return _PIXELS
        doubtful.update(_shards_of_copies(index, field, pngs))
    if not doubtful:
        return None
    # Whatever had alpha or 16 bits was copied as a PNG. A scan of just those shards shows
    # whether it would still be that PNG.
    shards = [(number, index.shards[number]) for number in sorted(doubtful)]
    index.reader.settle(index.shards)
    found = [
        value.checksum
        for row in surveyed(index.title, scanning.rows_of(index.reader, checking, shards))
        for value in (() if isinstance(row, str) else row.values())
        if isinstance(value, Checked)
        and (value.place is None or value.record.kind == records.PNG_16)
    ]
    known = np.concatenate([x.checksums.values for x in encoded.values() if x.checksums])
    return None if np.isin(found, known).all() else _PIXELS


def _mask(column: Encoded, row: int) -> Any:
    record, data, _ = column.entry(row)
    return masks.examine(f"row {row}", data, record)


def _has_colour_key(column: Encoded, row: int) -> bool:
    """A PNG of plain RGB or grey can call one colour transparent, and it was not copied."""
    return b"tRNS" in column.entry(row).stored.partition(b"IDAT")[0]


def _shards_of_copies(index: Index, field: str, rows: np.ndarray) -> Iterator[int]:
    """The shards that the copies among some rows may be from, going by the rows around them."""
    store = index.store
    places = store.arrays.get(PLACES + field)
    offsets = store.arrays[field][:, 0] if places is None else places[:, 1]
    in_place = store.meta["in_place"]
    ends = starts_of([index.shards[number].size for number in in_place])[1:]
    numbers = np.array([*in_place, -1], np.int32)[ends.searchsorted(offsets, "right")]
    copies, last = rows[numbers[rows] < 0], len(index.shards) - 1
    before = np.maximum.accumulate(numbers.clip(0))[copies]
    after = np.minimum.accumulate(np.where(numbers < 0, last, numbers)[::-1])[::-1][copies]
    for first, final in set(zip(before.tolist(), after.tolist(), strict=True)):
        yield from range(first, final + 1)
