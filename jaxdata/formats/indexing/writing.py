"""Writes the rows of a scan as an index, in flat memory. docs/storage.md describes its arrays.

What a value means depends on its whole column, which a scan meets a few rows at a time. So the
writers of labels and of further fields hold back what they cannot decide yet.
"""

import contextlib
import itertools
import pickle
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

import numpy as np

from jaxdata.codecs import maps
from jaxdata.codecs.records import PNG_16, EncodedImage, row_checksums
from jaxdata.codecs.survey import surveyed
from jaxdata.data import storage
from jaxdata.data.columns import CHECKSUMMED_ROW_BYTES, Column, Dense, chunks
from jaxdata.data.encoded import KINDS
from jaxdata.data.fields import make_columns
from jaxdata.errors import DataError
from jaxdata.formats import further_fields, meaning
from jaxdata.formats.indexing.scanning import Checked, ClassName, Reader, Scanned, bytes_in
from jaxdata.io.byte_stores import starts_of
from jaxdata.io.progress import progress
from jaxdata.io.tree import Node
from jaxdata.parallel import batched
from jaxdata.store.array_writer import ArrayWriter

COPIES = "_items/_copies"
PLACES, PIXELS, CHECKSUMS = "_places/", "_pixels/", "_checksums/"
_ROWS_PER_WRITE = 256
_MOST_NAMES = 1 << 18  # The names are kept in the manifest, whose size has a limit.


class IndexWriter:
    """Adds rows to an index. Offsets count in the shards that hold an image, laid end to end."""

    def __init__(
        self, out: ArrayWriter, title: str, reader: Reader, shards: Sequence[Node]
    ) -> None:
        self._out, self._title, self._reader, self._shards = out, title, reader, shards
        self._keys = reader.notes()
        self._starts: dict[int, int] = {}
        self._end = self._count = 0
        self._values: dict[str, _FieldWriter | _LabelWriter] = {}
        self._closing = contextlib.ExitStack()
        self._dropped: list[str] = []
        self._coloured: set[str] = set()
        self._chunked = False

    def write(self, rows: Iterable[Scanned], skip_damaged: bool, total: int | None = None) -> None:
        """Writes all rows, of which there are `total` if that is known."""
        meta = self._out.meta

        def pieces() -> Iterator[dict[str, Any]]:
            for some in batched(enumerate(surveyed(self._title, rows)), _ROWS_PER_WRITE, bytes_in):
                meta["skipped"] += [row for _, row in some if isinstance(row, str)]
                meta["skipped_rows"] += [number for number, row in some if isinstance(row, str)]
                if kept := [row for _, row in some if not isinstance(row, str)]:
                    yield {field: [row[field] for row in kept] for field in kept[0]}

        self.write_columns(pieces(), "mask" if skip_damaged else "raise", total)

    def write_columns(self, pieces: Iterable[Any], on_damage: str = "", total: Any = None) -> None:
        """Writes rows that come as a dict of columns, some at a time.

        A list has values as a scan finds them. An array is stored as it is, and is no field if its
        name starts with `_`. `on_damage` is for the images that have not been checked in full.
        """
        meta = self._out.meta
        meta.update(skipped=[], skipped_rows=[])
        with progress(f"Indexing {self._title}", total) as bar, self._closing:
            for columns in pieces:
                for name, values in columns.items():
                    if type(values) is not list:
                        self._out.append(name, values)
                    elif isinstance(values[0], Checked):
                        self._append_images(name, values, on_damage)
                    elif name not in self._dropped:
                        self._append_values(name, values, columns.get("image"))
                if fields := [k for k, x in columns.items() if k[0] != "_" or type(x) is list]:
                    meta.setdefault("fields", fields)
                    self._count += len(columns[fields[0]])
                    bar.update(len(columns[fields[0]]))
            self._finish()

    def _append_values(self, field: str, values: list[Any], beside: Any) -> None:
        """Adds values that are not image files. `beside` has their rows' images, if any."""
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
            self._values[field] = _LabelWriter(out, meaning.Origin(self._title, key))
        elif field not in self._values:
            file = self._closing.enter_context(tempfile.TemporaryFile(dir=out.path))  # noqa: SIM115
            self._values[field] = _FieldWriter(out, meaning.Origin(self._title, field), file)
        if isinstance(writer := self._values[field], _FieldWriter):
            writer.compare(values, () if isinstance(beside, np.ndarray) else beside or [None])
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
            columns[field] = _one_kind(origin, self._count, kinds, columns.get(field))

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


def _one_kind(origin: meaning.Origin, first: int, kinds: Sequence[int], earlier: str | None) -> str:
    """Returns the kind of column for these kinds of record, which start at the row `first`."""
    expected = earlier or maps.KINDS.get(kinds[0], "image")
    for row, kind in enumerate(kinds, first):
        if (found := maps.KINDS.get(kind, "image")) != expected:
            origin.refuse(
                row,
                f"is {KINDS[found]}, but the rows before it are {KINDS[expected]}, so their values "
                "are on different scales. Save all as 8-bit images, all as 16-bit grey images, or "
                "all as floats with one number of channels.",
            )
    return expected


class _FieldWriter:
    """Writes a further field. Its values wait in a temporary file until their type is known.

    Arrays that lie on their images are written as maps, once they turn out to differ in width.
    """

    def __init__(self, out: ArrayWriter, origin: meaning.Origin, waiting: IO[bytes]) -> None:
        self._out, self._field, self._waiting = out, further_fields.Field(origin), waiting
        self._pieces = 0
        self._last: Column | None = None
        self._widths: set[int] = set()
        self._may_be_maps = True

    def compare(self, values: list[Any], images: Iterable[Any]) -> None:
        """Notes whether the next values could be maps of these images, which may be unknown."""
        if not self._may_be_maps or len(self._widths) > 1:
            return
        sizes = iter(images)
        for value in values:
            fits: Any = isinstance(value, np.ndarray) and value.size and value.ndim in (2, 3)
            if fits and (image := next(sizes, False)) is not False:
                fits = type(image) is Checked and maps.scale_of(value.shape, image.record[2:4])
            if not fits or value.dtype.kind not in "biuf":
                self._may_be_maps = False
                return
            self._widths.add(value.shape[1])
            if len(self._widths) > 1:
                for row in storage.taken_back(self._out, self._field.origin.key):
                    self._append_maps([row])
                self._last = None
                return

    def append(self, values: list[Any]) -> None:
        """Adds the values of the next rows."""
        if len(self._widths) > 1:
            self._append_maps(values)
            return
        self._field.see(values)
        if self._field.kind != "list":
            pickle.dump(values, self._waiting)
            self._pieces += 1
        else:
            self._write_waiting()
            self._write(values)

    def finish(self) -> None:
        """Writes what is left."""
        self._write_waiting()
        if self._last is not None and self._last.spec.shape == (None, 4):
            storage.declare_items(self._out, self._field.origin.key, self._last)

    def _append_maps(self, arrays: list[Any]) -> None:
        out, origin = self._out, self._field.origin
        rows = enumerate(map(np.asarray, arrays), first := out.length(origin.key))
        made = [maps.encode(f"{origin.title}, row {n}: {origin.key!r}", x) for n, x in rows]
        earlier = out.meta.get("columns", {}).get(origin.key)
        kind = _one_kind(origin, first, [x.record.kind for x in made], earlier)
        storage.append_images(out, origin.key, [EncodedImage.of(*x[:2]) for x in made], kind)

    def _write_waiting(self) -> None:
        self._waiting.seek(0)
        for _ in range(self._pieces):
            self._write(pickle.load(self._waiting))  # Only this object has written the file.
        self._pieces = 0

    def _write(self, values: list[Any]) -> None:
        self._last = column = self._field.column(values)
        key = self._field.origin.key
        storage.append_column(self._out, key, column, checksums=isinstance(column, Dense))


class _LabelWriter:
    """Writes the labels as class numbers if that is what they are.

    Otherwise, each is written as its place in `meta["label_cells"]`, the sorted values that were
    found, and `opening.py` numbers those under the options of each load.
    """

    def __init__(self, out: ArrayWriter, origin: meaning.Origin) -> None:
        self._out, self._origin = out, origin
        # Until the end, anything but a class number is stored as -2 minus its place here.
        self._cells: dict[str, int] = {}
        self._cell = meaning.label_reader(origin)
        self._are_classes = False

    def append(self, values: list[Any]) -> None:
        """Adds the labels of the next rows."""
        self._are_classes = isinstance(values[0], ClassName)
        if set(map(type, values)) <= {int, np.int64} and min(values) >= -1 and max(values) < 2**31:
            self._out.append("label", np.array(values, np.int32))
            return
        rows = enumerate(values, self._out.length("label"))
        self._out.append("label", np.array([self._code(*row) for row in rows], np.int32))

    def _code(self, row: int, value: Any) -> int:
        if isinstance(value, bytes) and len(value) < 10 and value.strip().isdigit():
            return int(value)
        if isinstance(value, int | np.integer) and -1 <= value < 2**31:
            return int(value)
        if not (cell := self._cell(row, value)):
            return -1
        if len(self._cells) > _MOST_NAMES:
            self._origin.refuse(
                row,
                f"holds over {_MOST_NAMES:,} different names, too many for classes. To load the "
                f"column as it is, pass {self._origin.as_field}.",
            )
        return -2 - self._cells.setdefault(cell, len(self._cells))

    def finish(self) -> None:
        """Gives the rows that were no plain numbers their final form."""
        if not self._cells:
            return
        codes = self._out.take_back("label")
        pieces = list(chunks(len(codes), codes.itemsize))
        used = np.unique(np.concatenate([np.unique(codes[rows]) for rows in pieces]))
        found = list(self._cells)
        cells = [found[-2 - code] if code < -1 else str(code) for code in used.tolist()]
        if self._are_classes or (table := self._as_numbers(cells)) is None:
            names = sorted(set(cells) - {"-1"})
            self._out.meta["class_names" if self._are_classes else "label_cells"] = names
            places = {cell: place for place, cell in enumerate(names)}
            table = np.array([places.get(cell, -1) for cell in cells])
        for rows in pieces:
            self._out.append("label", table[used.searchsorted(codes[rows])].astype(np.int32))

    def _as_numbers(self, cells: list[str]) -> np.ndarray | None:
        try:
            numbers, names = meaning.labels(self._origin, cells)
        except DataError:  # A load's options may yet settle it.
            return None
        return numbers if names is None and numbers.min() >= -1 else None
