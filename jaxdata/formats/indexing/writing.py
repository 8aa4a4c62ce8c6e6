"""Writes the rows of a scan as an index. docs/storage.md describes its arrays."""

import contextlib
import itertools
import tempfile
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxdata.codecs.checksums import row_checksums
from jaxdata.codecs.records import PNG_16
from jaxdata.codecs.survey import surveyed
from jaxdata.data import stored
from jaxdata.data.columns import chunks
from jaxdata.data.dense import CHECKSUMMED_ROW_BYTES, Dense
from jaxdata.data.fields import make_columns
from jaxdata.errors import DataError
from jaxdata.formats import meaning
from jaxdata.formats.checking import bytes_in
from jaxdata.formats.indexing.scanning import Placed, Reader, Row, Shard
from jaxdata.formats.indexing.values import FieldWriter, LabelWriter
from jaxdata.io.fetched import starts_of
from jaxdata.io.progress import progress
from jaxdata.parallel import batched
from jaxdata.store.writer import Writer

COPIES = "_items/_copies"
PLACES, PIXELS, CHECKSUMS = "_places/", "_pixels/", "_checksums/"
_ROWS_PER_WRITE = 256


class IndexWriter:
    """Adds rows to an index. Offsets count in the shards that hold an image, laid end to end."""

    def __init__(self, out: Writer, title: str, reader: Reader, shards: Sequence[Shard]) -> None:
        self._out, self._title, self._reader, self._shards = out, title, reader, shards
        self._starts: dict[int, int] = {}
        self._end = self._count = 0
        self._values: dict[str, FieldWriter | LabelWriter] = {}
        self._closing = contextlib.ExitStack()
        self._images: list[str] = []
        self._dropped: list[str] = []
        self._wide_masks: set[str] = set()
        self._coloured: set[str] = set()
        self._chunked = False

    def write(self, rows: Iterable[Row], on_damage: str) -> None:
        """Writes all rows. `on_damage` is what damage to an unchecked image will lead to."""
        meta = self._out.meta
        meta.update(self._reader.notes(), skipped=[], skipped_rows=[])
        with progress(f"Indexing {self._title}", None) as bar, self._closing:
            for some in batched(enumerate(surveyed(self._title, rows)), _ROWS_PER_WRITE, bytes_in):
                meta["skipped"] += [row for _, row in some if isinstance(row, str)]
                meta["skipped_rows"] += [number for number, row in some if isinstance(row, str)]
                kept = [row for _, row in some if not isinstance(row, str)]
                for field in kept[0] if kept else ():
                    meta.setdefault("fields", list(kept[0]))
                    values = [row[field] for row in kept]
                    if isinstance(values[0], Placed):
                        self._append_images(field, values, on_damage)
                    elif field not in self._dropped:
                        self._append_values(field, values)
                self._count += len(kept)
                bar.update(len(some))
            self._finish()

    def _append_values(self, field: str, values: list[Any]) -> None:
        out = self._out
        if field in self._reader.optional and _overflows(np.asarray(values)):
            self._dropped.append(field)
            self._values.pop(field, None)
            out.meta.get("columns", {}).pop(field, None)
            self._drop(field, f"_items/{field}", CHECKSUMS + field)
            return
        # Where its key is None, a further field only has the name of the image or the label.
        key = out.meta.get(f"{field}_key", field)
        if field == "coarse_label" or (field == "image" and key is not None):
            where = (
                f"{self._title}, counting from row {self._count}" if self._count else self._title
            )
            column = make_columns(where, {field: [-1 if x is None else x for x in values]})[field]
            stored.append_column(out, field, column, checksums=True)
            return
        if field not in self._values:
            origin = meaning.Origin(self._title, field)
            if field == "label" and key is not None:
                self._values[field] = LabelWriter(out, meaning.Origin(self._title, key))
            else:
                file = self._closing.enter_context(tempfile.TemporaryFile(dir=out.path))  # noqa: SIM115
                self._values[field] = FieldWriter(out, origin, file)
        self._values[field].append(values)

    def _append_images(self, field: str, values: list[Placed], on_damage: str) -> None:
        out = self._out
        if field not in self._images:
            self._images.append(field)
        encoded = [value.checked.image for value in values]
        numbers = itertools.chain.from_iterable(image.record for image in encoded)
        records = np.fromiter(numbers, np.int64).reshape(len(values), -1)
        places, copied = np.zeros((len(values), 3), np.int64), out.length(COPIES)
        # The copies come after the last shard, whose end is not known yet.
        lengths = np.array([len(image.stored) for image in encoded])
        records[:, 0] = -1 - copied - (np.cumsum(lengths) - lengths)
        for row, (_, shard, place) in enumerate(values):
            if place is not None:
                records[row, 0] = self._start_of(shard) + place[0]
                if len(place) > 1:
                    places[row], self._chunked = place[1:], True
        if data := b"".join(image.stored for image in encoded):
            out.append(COPIES, np.frombuffer(data, np.uint8))
        out.append(field, records)
        out.append(PLACES + field, places)
        out.append(CHECKSUMS + field, np.array([image.checksum for image in encoded], np.uint32))
        self._append_pixels(field, [value.checked.pixels for value in values])
        if names := [x.checked.name for x in values if x.checked.name is not None]:
            stored.append_unchecked(out, field, names, on_damage)
        if any(image.record.kind == PNG_16 for image in encoded):
            self._wide_masks.add(field)

    def _append_pixels(self, field: str, rows: list[Any]) -> None:
        """Keeps the pixels of small images, and their checksums, for as long as all are alike."""
        out, name = self._out, PIXELS + field
        stored.append_pixels(out, field, rows)
        if not out.length(name):
            self._drop(CHECKSUMS + name)
            return
        pixels = np.array(rows)
        if field not in self._coloured and (pixels.ndim < 4 or (pixels != pixels[..., :1]).any()):
            self._coloured.add(field)
        if rows[0].nbytes >= CHECKSUMMED_ROW_BYTES:
            out.append(CHECKSUMS + name, row_checksums(pixels))

    def _drop(self, *names: str) -> None:
        for name in filter(self._out.length, names):
            self._out.take_back(name)

    def _start_of(self, shard: int) -> int:
        if shard not in self._starts:
            self._starts[shard] = self._end
            self._end += int(starts_of([self._shards[shard].file.size])[1])
        return self._starts[shard]

    def _finish(self) -> None:
        meta = self._out.meta
        if not self._count:
            fix = "Check the path and the split."
            if meta["skipped"]:
                fix = f"All were left out as damaged. The first: {meta['skipped'][0]}"
            raise DataError(f"{self._title} is empty: it has 0 rows. {fix}")
        meta["in_place"] = list(self._starts)
        meta["unread_fields"] = [*meta.get("unread_fields", ()), *self._dropped]
        for writer in self._values.values():
            writer.finish()
        for field in self._images:
            kind = "mask16" if field in self._wide_masks else "mask8"
            kind = kind if field in self._reader.masks else "image"
            meta.setdefault("columns", {})[field] = kind
            self._finish_offsets(field)
            if meta["pixels"][field] and self._reader.finds_grey and field not in self._coloured:
                self._keep_one_channel(PIXELS + field)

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

    def _keep_one_channel(self, name: str) -> None:
        pixels = self._out.take_back(name)[..., :1]
        self._drop(CHECKSUMS + name)
        for rows in chunks(len(pixels), pixels[0].nbytes):
            stored.append_column(self._out, name, Dense.of(name, pixels[rows]), checksums=True)


def _overflows(values: np.ndarray) -> bool:
    is_wide = values.dtype.kind in "iu" and values.itemsize > 4
    return is_wide and bool((values != values.astype(np.int32)).any())
