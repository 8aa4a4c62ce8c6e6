"""Writes the rows of a scan as an index. docs/storage.md describes its arrays."""

import contextlib
import itertools
import tempfile
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxdata.codecs.records import PNG_16, row_checksums
from jaxdata.codecs.survey import surveyed
from jaxdata.data import storage
from jaxdata.data.columns import CHECKSUMMED_ROW_BYTES, chunks
from jaxdata.data.fields import make_columns
from jaxdata.errors import DataError
from jaxdata.formats import meaning
from jaxdata.formats.indexing.fields import FieldWriter, LabelWriter, one_kind
from jaxdata.formats.indexing.scanning import Checked, Reader, Scanned, bytes_in
from jaxdata.io.byte_stores import starts_of
from jaxdata.io.progress import progress
from jaxdata.io.tree import Node
from jaxdata.parallel import batched
from jaxdata.store.array_writer import ArrayWriter

COPIES = "_items/_copies"
PLACES, PIXELS, CHECKSUMS = "_places/", "_pixels/", "_checksums/"
_ROWS_PER_WRITE = 256


class IndexWriter:
    """Adds rows to an index. Offsets count in the shards that hold an image, laid end to end."""

    def __init__(
        self, out: ArrayWriter, title: str, reader: Reader, shards: Sequence[Node]
    ) -> None:
        self._out, self._title, self._reader, self._shards = out, title, reader, shards
        self._keys = reader.notes()
        self._starts: dict[int, int] = {}
        self._end = self._count = 0
        self._values: dict[str, FieldWriter | LabelWriter] = {}
        self._closing = contextlib.ExitStack()
        self._dropped: list[str] = []
        self._coloured: set[str] = set()
        self._chunked = False

    def write(self, rows: Iterable[Scanned], skip_damaged: bool, total: int | None = None) -> None:
        """Writes all rows, of which there are `total` if that is known."""
        meta = self._out.meta
        meta.update(skipped=[], skipped_rows=[])
        with progress(f"Indexing {self._title}", total) as bar, self._closing:
            for some in batched(enumerate(surveyed(self._title, rows)), _ROWS_PER_WRITE, bytes_in):
                meta["skipped"] += [row for _, row in some if isinstance(row, str)]
                meta["skipped_rows"] += [number for number, row in some if isinstance(row, str)]
                kept = [row for _, row in some if not isinstance(row, str)]
                for field in kept[0] if kept else ():
                    meta.setdefault("fields", list(kept[0]))
                    values = [row[field] for row in kept]
                    if isinstance(values[0], Checked):
                        self._append_images(field, values, "mask" if skip_damaged else "raise")
                    elif field not in self._dropped:
                        self._append_values(field, values, (row.get("image") for row in kept))
                self._count += len(kept)
                bar.update(len(some))
            self._finish()

    def write_columns(self, pieces: Iterable[dict[str, Any]]) -> None:
        """Writes rows that come as columns, some at a time.

        A list has values as a scan finds them. An array is stored as it is, and is no field if its
        name starts with `_`.
        """
        self._out.meta.update(skipped=[], skipped_rows=[])
        with progress(f"Indexing {self._title}", None) as bar, self._closing:
            for columns in pieces:
                for name, values in columns.items():
                    (self._append_values if type(values) is list else self._out.append)(
                        name, values
                    )
                if fields := [name for name in columns if name[0] != "_"]:
                    self._out.meta["fields"] = fields
                    self._count += len(columns[fields[0]])
                    bar.update(len(columns[fields[0]]))
            self._finish()

    def _append_values(self, field: str, values: list[Any], beside: Iterable[Any] = ()) -> None:
        """Adds values that are not image files. `beside` has their rows' images, if known."""
        out = self._out
        if field in self._reader.optional and _overflows(np.asarray(values)):
            self._dropped.append(field)
            self._values.pop(field, None)
            out.meta.get("columns", {}).pop(field, None)
            self._drop(field, f"_items/{field}", CHECKSUMS + field)
            return
        # Where its key is None, a further field only has the name of the image or the label.
        key = self._keys.get(f"{field}_key", field)
        if field == "coarse_label" or (field == "image" and key is not None):
            where = self._title + f", counting from row {self._count}" * bool(self._count)
            column = make_columns(where, {field: [-1 if x is None else x for x in values]})[field]
            storage.append_column(out, field, column, checksums=True)
            return
        if field not in self._values and field == "label" and key is not None:
            self._values[field] = LabelWriter(out, meaning.Origin(self._title, key))
        elif field not in self._values:
            file = self._closing.enter_context(tempfile.TemporaryFile(dir=out.path))  # noqa: SIM115
            self._values[field] = FieldWriter(out, meaning.Origin(self._title, field), file)
        if isinstance(writer := self._values[field], FieldWriter):
            writer.compare(values, beside)
        writer.append(values)

    def _append_images(self, field: str, images: list[Checked], on_damage: str) -> None:
        out = self._out
        numbers = itertools.chain.from_iterable(image.record for image in images)
        records = np.fromiter(numbers, np.int64).reshape(len(images), -1)
        self._note_kinds(field, records[:, 4].tolist())
        # The copies come after the last shard, whose end is not known yet. Until it is, their
        # offsets count down from -1.
        lengths = np.array([len(image.stored) for image in images])
        records[:, 0] = -1 - out.length(COPIES) - (np.cumsum(lengths) - lengths)
        records[:, 1] = np.where(lengths, lengths, records[:, 1])
        places = np.zeros((len(images), 3), np.int64)
        for row, image in enumerate(images):
            if place := image.place:
                records[row, 0] = self._start_of(place[0]) + place[1]
                if len(place) > 2:
                    places[row], self._chunked = place[2:], True
        if data := b"".join(image.stored for image in images):
            out.append(COPIES, np.frombuffer(data, np.uint8))
        storage.append_records(out, field, records)
        out.append(PLACES + field, places)
        out.append(CHECKSUMS + field, np.array([image.checksum for image in images], np.uint32))
        self._append_pixels(field, [image.pixels for image in images])
        if names := [image.name for image in images if image.name is not None]:
            storage.append_unchecked(out, field, names, on_damage)

    def _note_kinds(self, field: str, kinds: list[int]) -> None:
        """Settles a field's kind of column by the kinds of its next records."""
        columns = self._out.meta.setdefault("columns", {})
        if field in self._reader.masks:
            is_wide = PNG_16 in kinds or columns.get(field) == "mask16"
            columns[field] = "mask16" if is_wide else "mask8"
        else:
            origin = meaning.Origin(self._title, field)
            columns[field] = one_kind(origin, self._count, kinds, columns.get(field))

    def _append_pixels(self, field: str, rows: list[Any]) -> None:
        """Keeps the pixels of small images for as long as all have one shape."""
        name, shapes = PIXELS + field, self._out.meta.setdefault("pixels", {})
        shape = shapes.setdefault(field, rows[0] is not None and rows[0].shape)
        earlier = self._out.dtype(name)
        types = {row.dtype for row in rows if row is not None}
        types |= set() if earlier is None else {earlier}
        # In shards, masks of both 8 and 16 bits stay encoded. Saved states depend on that form.
        if any(row is None or row.shape != shape for row in rows) or (
            self._shards and len(types) > 1
        ):
            shapes[field] = False
            self._drop(name, CHECKSUMS + name)
            return
        pixels = np.array(rows)
        if earlier is not None and earlier.itemsize < pixels.itemsize:  # A first mask of 16 bits.
            self._rewrite_pixels(name, lambda some: some.astype(pixels.dtype))
        is_rgb = pixels.ndim == 4 and pixels.dtype == np.uint8
        if field not in self._coloured and (not is_rgb or (pixels != pixels[..., :1]).any()):
            self._coloured.add(field)
        self._write_pixels(name, pixels.astype(self._out.dtype(name) or pixels.dtype, copy=False))

    def _write_pixels(self, name: str, pixels: np.ndarray) -> None:
        self._out.append(name, pixels)
        if pixels[0].nbytes >= CHECKSUMMED_ROW_BYTES:
            self._out.append(CHECKSUMS + name, row_checksums(pixels))

    def _rewrite_pixels(self, name: str, change: Any) -> None:
        pixels = self._out.take_back(name)
        self._drop(CHECKSUMS + name)
        for rows in chunks(len(pixels), pixels[0].nbytes):
            self._write_pixels(name, np.ascontiguousarray(change(pixels[rows])))

    def _drop(self, *names: str) -> None:
        for name in filter(self._out.length, names):
            self._out.take_back(name)

    def _start_of(self, shard: int) -> int:
        if shard not in self._starts:
            self._starts[shard] = self._end
            self._end += int(starts_of([self._shards[shard].size])[1])
        return self._starts[shard]

    def _finish(self) -> None:
        meta = self._out.meta
        if not self._count:
            fix = "Check the path and the split."
            if meta["skipped"]:
                fix = f"All were left out as damaged. The first: {meta['skipped'][0]}"
            raise DataError(f"{self._title} is empty: it has 0 rows. {fix}")
        meta.update(self._reader.notes(), in_place=list(self._starts))
        meta["unread_fields"] = [*meta.get("unread_fields", ()), *self._dropped]
        for writer in self._values.values():
            writer.finish()
        for field in meta.get("pixels", ()):  # That has an entry for each field of image files.
            self._finish_offsets(field)
            if meta["pixels"][field] and self._reader.finds_grey and field not in self._coloured:
                self._rewrite_pixels(PIXELS + field, lambda some: some[..., :1])

    def _finish_offsets(self, field: str) -> None:
        """Gives the copies their offsets. Rows in chunks are instead numbered as if end to end."""
        out, end = self._out, 0
        places = out.take_back(PLACES + field)
        if not (self._chunked or out.length(COPIES)):
            return
        records = out.take_back(field)
        for rows in chunks(len(records), records[0].nbytes):
            some = np.array(records[rows])
            offsets, lengths = some[:, 0], some[:, 1]
            offsets[:] = np.where(offsets < 0, self._end - 1 - offsets, offsets)
            if self._chunked:
                own = end + np.cumsum(lengths) - lengths
                out.append(PLACES + field, np.column_stack([own, offsets, places[rows]]))
                offsets[:], end = own, end + int(lengths.sum())
            out.append(field, some)


def _overflows(values: np.ndarray) -> bool:
    is_wide = values.dtype.kind in "iu" and values.itemsize > 4
    return is_wide and bool((values != values.astype(np.int32)).any())
