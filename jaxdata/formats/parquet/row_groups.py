"""Reads parquet files a row group at a time, for a scan or for an outline.

A scan reads and checks every image, and notes where each lies. An outline is the index of remote
files that have no shared one: it has the other columns, and the pages that hold the images.
"""

import bisect
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from jaxdata import lazy
from jaxdata.codecs import images, maps, masks
from jaxdata.codecs.records import JPEG, PNG_16, SMALL_PIXELS, Record
from jaxdata.data.columns import Dense
from jaxdata.data.source import Source, replaced, table_of
from jaxdata.data.unseen import Unseen
from jaxdata.data.views import View
from jaxdata.errors import DataError
from jaxdata.formats import boxes, indexing
from jaxdata.formats.checking import Checking
from jaxdata.formats.parquet import cells, pages, reading
from jaxdata.formats.protocol import Keys
from jaxdata.io.byte_stores import starts_of
from jaxdata.io.tree import Node
from jaxdata.parallel import ordered_map

_TAIL_BYTES = 1 << 16  # This is how much pyarrow reads in the hope of getting the whole footer.
_HELD_BYTES = 128 << 20  # A larger row group is scanned a page at a time.
_MOST_FETCHED = 1 << 30  # Files in which a row costs more than this to fetch are scanned.
_REQUESTS_AT_ONCE, _SAMPLED_ROWS, _OUTLINED_ROWS = 32, 64, 4096
_PAGES = "_pages/"


class _ParquetFile:
    """A parquet file, whose reads come from the ranges that it holds where they can.

    Attributes:
      schema: Its Arrow schema.
      held: The start and the bytes of some ranges, in order. One is the end of the file.
    """

    closed = False

    def __init__(self, shard: Node) -> None:
        self.shard, self._at = shard, 0
        self.held = self._tail = self.fetch([(max(shard.size - _TAIL_BYTES, 0), shard.size)])
        start = shard.size - 8 - int.from_bytes(self._tail[0][1][-8:-4], "little")
        if 0 < start < self._tail[0][0] and self._tail[0][1][-4:] == b"PAR1":
            self.held = self._tail = self.fetch([(start, shard.size)])
        with reading.reported(shard):
            self._footer, self._metadata = (start, shard.size - 8), None
            file = self._opened()
            self.schema, self._metadata = file.schema_arrow, file.metadata
            self._leaves = [file.schema.column(n) for n in range(len(file.schema))]

    def _opened(self) -> Any:
        source = lazy.optional("pyarrow", "tables").PythonFile(self, "r")
        return lazy.optional("pyarrow.parquet", "tables").ParquetFile(
            source, metadata=self._metadata, buffer_size=4 << 20, pre_buffer=False
        )

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self.shard.size)[whence]
        return self._at

    def tell(self) -> int:
        return self._at

    def read(self, size: int = -1) -> Any:
        return self.between(self._at, self.seek(max(min(size, self.shard.size - self._at), 0), 1))

    def between(self, start: int, stop: int) -> memoryview:
        """The bytes from `start` to `stop`."""
        first, data = self.held[bisect.bisect(self.held, start, key=lambda x: x[0]) - 1]
        if not first <= start <= stop <= first + len(data):
            ((first, data),) = self.fetch([(start, stop)])
        return data[start - first : stop - first]

    def fetch(self, ranges: Sequence[tuple[int, int]]) -> list[tuple[int, memoryview]]:
        """Reads some ranges, with one request for those that touch."""
        merged: list[list[int]] = []
        for start, stop in sorted(ranges):
            if not 0 <= start <= stop <= self.shard.size:
                raise ValueError("its footer points outside it")
            if merged and start <= merged[-1][1] + 1024:  # Chunks may end with their own metadata.
                merged[-1][1] = stop
            else:
                merged.append([start, stop])
        return [(start, memoryview(self.shard.read(start, stop))) for start, stop in merged]

    def groups(self) -> list[list[pages.Chunk]]:
        """For each row group, the chunk of each leaf column."""
        depths = [leaf.max_definition_level for leaf in self._leaves]
        return pages.row_groups(self.between(*self._footer), depths)

    def leaves(self, keys: Collection[str]) -> list[int]:
        """The numbers of the leaf columns that some keys need."""
        tops = [x for x in self.schema.names if any(reading.is_within(key, x) for key in keys)]
        paths = enumerate(f"{leaf.path}." for leaf in self._leaves)
        return [n for n, path in paths if any(path.startswith(f"{top}.") for top in tops)]

    def files_in(self, key: str) -> int | None:
        """The number of the leaf column that has a key's image files, if it has such."""
        names = [x.replace(".", "/") for x in (key, f"{key}/bytes")]
        paths = enumerate(leaf.path.replace(".", "/") for leaf in self._leaves)
        is_bytes = cells.is_bytes(dict(cells.leaves(self.schema))[key])
        return next((n for n, path in paths if path in names and is_bytes), None)

    def batches(self, group: int, leaves: list[int], held: list[Any], rows: int) -> Iterator[Any]:
        """Yields a row group's record batches, given what `fetch` has read of it."""
        self.held = sorted([*held, *self._tail], key=lambda x: x[0])
        columns = [self._leaves[n].path for n in leaves]
        # Arrow's threads would cost more than they gain, and would have to call back into Python.
        yield from self._opened().iter_batches(rows, [group], columns, use_threads=False)
        self.held = self._tail


class Parquet(reading.Selection):
    """The reader of parquet files."""

    NAME = "parquet"
    has_outline = True

    def schema_of(self, shard: Node) -> Any:
        return _ParquetFile(shard).schema

    def byte_store(self, files: Sequence[Any], places: np.ndarray) -> Any:
        return pages.PackedBytes(files, places)

    def batches(self, shard: Node) -> Iterator[tuple[Any, dict[str, str], dict[str, Any]]]:
        file = _ParquetFile(shard)
        keys, groups = self.keys_in(shard, file.schema), file.groups()
        leaves = file.leaves(keys.values())
        of_images = {field: file.files_in(keys[field]) for field in self.images}
        for number, group in enumerate(groups):
            ranges = [group[leaf][:2] for leaf in leaves]
            held = file.fetch(ranges) if _size(ranges) <= _HELD_BYTES else []
            places = {
                k: _places(file, None if n is None else group[n]) for k, n in of_images.items()
            }
            for batch in file.batches(number, leaves, held, reading.BATCH_ROWS):
                yield (
                    batch,
                    keys,
                    {k: list(itertools.islice(x, len(batch))) for k, x in places.items()},
                )

    def outline(self, shards: Sequence[Node], checking: Checking) -> Iterator[Any] | None:
        files = shards[0].tree.each(_ParquetFile, shards)
        self.choose(shards, [file.schema for file in files])
        outlines = shards[0].tree.each(lambda file: _Outline(self, file), files)
        if any(outline.needs_scan for outline in outlines):
            return None
        tables, firsts = {}, np.cumsum([0, *(outline.rows for outline in outlines)])
        if not firsts[-1]:
            return None
        for field in self.images:
            moves = zip(outlines, firsts, starts_of([shard.size for shard in shards]), strict=False)
            table = np.concatenate([x.pages[field] + [row, 0, at, 0, 0, 0] for x, row, at in moves])
            first = next(outline for outline in outlines if outline.rows)
            if not (kind := _kind(first, field, field in self.masks, checking)):
                return None
            tables[f"{_PAGES}{kind}/{field}"] = table
        size = sum(_size(ranges) for outline in outlines for ranges in outline.ranges)
        shards[0].tree.require_room(f"The copy of the other columns of {shards[0]}", size, "needs")
        return itertools.chain([tables], self._other_columns(outlines))

    def _other_columns(self, outlines: Sequence["_Outline"]) -> Iterator[dict[str, Any]]:
        """Yields the columns of some rows at a time. An image is only the number of its row."""

        def fetched(item: Any) -> Any:
            with reading.reported(item[0].file.shard):
                return item, item[0].file.fetch(item[-1])

        groups = ((x, n, ranges) for x in outlines for n, ranges in enumerate(x.ranges))
        done = 0
        for (outline, number, _), held in ordered_map(
            fetched, groups, 1, threads=_REQUESTS_AT_ONCE, bytes_of=lambda x: _size(x[-1])
        ):
            file, keys = outline.file, outline.keys
            with reading.reported(file.shard):
                for whole in file.batches(number, outline.leaves, held, _OUTLINED_ROWS):
                    kept = np.flatnonzero(np.logical_not(reading.failures(whole, keys)))
                    batch = whole if len(kept) == len(whole) else whole.take(kept)
                    columns = {
                        k: done + kept if k in self.images else cells.values_of(batch, keys[k])
                        for k in self.keys
                    }
                    for k in self.boxes:
                        columns[k] = [boxes.checked(file.shard, k, x) for x in columns[k]]
                    done, self.failed = done + len(whole), self.failed + len(whole) - len(kept)
                    yield from [columns] if len(kept) else []

    def completed_source(
        self, source: Source, index: indexing.Index, checking: Checking, keys: Keys
    ) -> Source:
        """Turns the row numbers that an outline has for images into unseen columns."""
        tables = {k: x for k, x in index.store.arrays.items() if k.startswith(_PAGES)}
        views, spec = dict(table_of(source).views), source.spec
        coordinates = keys.boxes
        if coordinates is None:
            others = spec.keys() - {name.split("/", 2)[2] for name in tables}
            coordinates = sorted(k for k in others if boxes.may_be_coordinates(k, *spec[k]))
        for name in sorted(tables, key=lambda x: x != f"{_PAGES}image/image"):  # Others need it.
            (_, kind, field), table = name.split("/", 2), tables[name]
            store = pages.PagedBytes([shard.file for shard in index.shards], table)
            guess = Record(0, 1 + table[:, 3].sum() // table[:, 1].sum(), 1, 1, JPEG)
            records = np.broadcast_to(np.array(guess, np.int64), (len(source), len(guess)))
            column = Unseen(
                index.title,
                kind,
                Dense.of(index.title, records),
                Dense.of_bytes(index.title, store, int(table[:, 3].sum())),
                unchecked="mask" if checking.skip_damaged else "raise",
                numbers=views[field].parts[0],  # type: ignore[arg-type]
                conversion=_conversion(checking),
                headers_only=checking.headers_only,
                coordinates=tuple(coordinates if field == "image" else ()),
                images=None if kind == "image" else views["image"].parts[0],  # type: ignore[arg-type]
            )
            views[field] = View((column,))
        return replaced(source, views=views)


class _Outline:
    """What the footer and the offset indexes of one file say about the chosen columns.

    Attributes:
      leaves: The leaf columns that are not images.
      ranges: For each row group, where those columns lie.
      pages: For each field of images, the table of a `PagedBytes` of this file alone.
      needs_scan: Whether some images cannot be fetched by their pages.
    """

    def __init__(self, reader: Parquet, file: _ParquetFile) -> None:
        with reading.reported(file.shard):
            self.file, self.keys, groups = (
                file,
                reader.keys_in(file.shard, file.schema),
                file.groups(),
            )
            self.leaves = file.leaves([x for k, x in self.keys.items() if k not in reader.images])
            self.ranges = [[group[leaf][:2] for leaf in self.leaves] for group in groups]
            self.rows, self.pages = sum(group[0].rows for group in groups), {}
            self.needs_scan = bool(reader.masks) and "image" not in reader.images
            for field in reader.images:
                if (leaf := file.files_in(self.keys[field])) is None or leaf in self.leaves:
                    self.needs_scan = True
                    continue
                chunks = [group[leaf] for group in groups if group[leaf].rows]
                self.pages[field] = table = _table_of(file, chunks)
                self.needs_scan |= not all(chunk.is_readable for chunk in chunks)
                self.needs_scan |= bool((table[:, 3] > _MOST_FETCHED).any())


def _size(ranges: Sequence[tuple[int, int]]) -> int:
    return sum(stop - start for start, stop in ranges)


def _table_of(file: _ParquetFile, chunks: Sequence[pages.Chunk]) -> np.ndarray:
    """The table of a `PagedBytes` for one column. All offset indexes take one request."""
    indexes = [chunk.listed_at for chunk in chunks if chunk.listed_at] or [(file.shard.size,) * 2]
    first = min(indexes)[0]
    data, rows, done = file.between(first, max(indexes)[1]), [], 0
    for chunk in chunks:
        found = chunk.pages(lambda start, stop: data[start - first : stop - first])
        ends = [*(row for row, _, _ in found[1:]), chunk.rows]
        for (row, start, size), end in zip(found, ends, strict=True):
            if not (0 <= row <= end and 0 < start < start + size <= file.shard.size):
                raise ValueError("its footer points outside it")
            rows += [(done + row, end - row, start, size, chunk.codec, chunk.depth)] * (end > row)
        done += chunk.rows
    return np.array(rows, np.int64).reshape(-1, 6)


def _places(file: _ParquetFile, chunk: pages.Chunk | None) -> Iterator[Any]:
    """Yields the place of each row's image file, and None for ever where there is none."""
    if chunk and chunk.is_readable:
        for value in pages.values_in(
            file.between, chunk.start, chunk.stop, chunk.codec, chunk.depth
        ):
            yield value and value.page.place(value.skip, value.length)
    yield from itertools.repeat(None)


def _conversion(checking: Checking) -> images.Conversion:
    return images.Conversion(checking.bits, checking.background, checking.max_side)


def _kind(outline: _Outline, field: str, is_mask: bool, checking: Checking) -> str | None:
    """The kind of column that the first page shows, or None if only a scan can tell its form.

    That is so if it holds no image files, or small images of one size: whether those become an
    array, and of how many channels, depends on all the others.
    """
    _, _, start, length, codec, depth = outline.pages[field][0].tolist()
    sizes, kind = set(), "mask8" if is_mask else "image"
    with reading.reported(outline.file.shard):
        page = outline.file.between(start, start + length)
        values = pages.values_in(lambda at, stop: page[at:stop], 0, length, codec, depth)
        files = [bytes(x.data) for x in itertools.islice(filter(None, values), _SAMPLED_ROWS)]
    for data in files:
        if data.startswith(np.lib.format.MAGIC_PREFIX):
            return None
        try:
            with images.opened(field, data) as image:
                size = image.size[:: -1 if images.orientation_of(image, False) > 4 else 1]
            if is_mask:
                found = masks.examiner(Record(0, 0, size[1], size[0], JPEG), "")(field, data)
                kind = "mask16" if found.record.kind == PNG_16 else kind
            elif field != "image" and (own := maps.examine(field, data)):
                kind = maps.KINDS[own.record.kind]
        except DataError:  # The row is reported when it is used.
            continue
        sizes.add(size)
    is_array = len(sizes) == 1 and np.prod(min(sizes)) <= SMALL_PIXELS
    if not sizes or (is_array and (kind != "image" or not checking.headers_only)):
        return None
    return kind if kind == "image" or "image" in outline.pages else None
