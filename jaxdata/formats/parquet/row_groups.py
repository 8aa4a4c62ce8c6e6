"""Reads parquet files a row group at a time, for a scan or for an outline.

A scan reads and checks every image, and notes where each lies. An outline is the index of remote
files that have no shared one: it has the other columns, and the pages that hold the images.
"""

import bisect
import functools
import itertools
from collections.abc import Iterator, Sequence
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
from jaxdata.formats.parquet import pages, reading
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

    @functools.cached_property
    def groups(self) -> list[list[pages.Chunk]]:
        """For each row group, the chunk of each leaf column."""
        depths = [leaf.max_definition_level for leaf in self._leaves]
        with reading.reported(self.shard):
            return pages.row_groups(self.between(*self._footer), depths)

    def leaves(self, columns: Sequence[str]) -> list[int]:
        """The numbers of the leaves of some of the schema's columns."""
        starts = tuple(f"{column}." for column in columns)
        return [n for n, leaf in enumerate(self._leaves) if f"{leaf.path}.".startswith(starts)]

    def files_in(self, key: str) -> int | None:
        """The number of the leaf column that has a key's image files, if it has such."""
        names = [x.replace(".", "/") for x in (key, f"{key}/bytes")]
        paths = enumerate(leaf.path.replace(".", "/") for leaf in self._leaves)
        is_bytes = reading.is_bytes(dict(reading.leaves(self.schema))[key])
        return next((n for n, path in paths if path in names and is_bytes), None)

    def batches(self, group: int, leaves: list[int], held: list[Any], rows: int) -> Iterator[Any]:
        """Yields a row group's record batches, given what `fetch` has read of it."""
        self.held = sorted([*held, *self._tail], key=lambda x: x[0])
        columns = [self._leaves[n].path for n in leaves]
        # Arrow's threads would cost more than they gain, and would have to call back into Python.
        yield from self._opened().iter_batches(rows, [group], columns, use_threads=False)
        self.held = self._tail

    def places(self, group: int, leaf: int | None) -> Iterator[Any]:
        """Yields the place of each row's image file, and None for ever where there is none."""
        if leaf is not None and (chunk := self.groups[group][leaf]).is_readable:
            for value in pages.values_in(self.between, *chunk[:2], chunk.codec, chunk.depth):
                yield value and value.page.place(value.skip, value.length)
        yield from itertools.repeat(None)

    def page_table(self, leaf: int) -> np.ndarray | None:
        """The table of a `PagedBytes` for one leaf, or None if its rows cannot be fetched so."""
        chunks = [group[leaf] for group in self.groups if group[leaf].rows]
        if not all(chunk.is_readable for chunk in chunks):
            return None
        indexes = [x.listed_at for x in chunks if x.listed_at] or [(self.shard.size,) * 2]
        first, rows, done = min(indexes)[0], [], 0
        data = self.between(first, max(indexes)[1])  # All offset indexes take one request.
        for chunk in chunks:
            found = chunk.pages(lambda start, stop: data[start - first : stop - first])
            ends = [*(row for row, _, _ in found[1:]), chunk.rows]
            for (row, start, size), end in zip(found, ends, strict=True):
                if not (0 <= row <= end and 0 < start < start + size <= self.shard.size):
                    raise ValueError("its footer points outside it")
                if end > row:
                    rows.append((done + row, end - row, start, size, chunk.codec, chunk.depth))
            done += chunk.rows
        table = np.array(rows, np.int64).reshape(-1, 6)
        return None if (table[:, 3] > _MOST_FETCHED).any() else table


class Parquet(reading.Selection):
    """The reader of parquet files."""

    NAME, ENDINGS = "parquet", (".parquet",)
    byte_store = pages.PackedBytes

    def schema_of(self, shard: Node) -> Any:
        return _ParquetFile(shard).schema

    def batches(self, shard: Node) -> Iterator[tuple[Any, dict[str, Any]]]:
        file = _ParquetFile(shard)
        leaves = file.leaves(self.columns_in(shard, file.schema))
        of_images = {field: file.files_in(self.keys_in(shard)[field]) for field in self.images}
        for number, group in enumerate(file.groups):
            ranges = [group[leaf][:2] for leaf in leaves]
            held = file.fetch(ranges) if _size(ranges) <= _HELD_BYTES else []
            places = {field: file.places(number, leaf) for field, leaf in of_images.items()}
            for batch in file.batches(number, leaves, held, reading.BATCH_ROWS):
                yield batch, {k: list(itertools.islice(x, len(batch))) for k, x in places.items()}

    def outline(self, shards: Sequence[Node], checking: Checking) -> Iterator[Any] | None:
        """The tables of pages, and then the other columns; or None if the files need a scan."""
        tree, tables = shards[0].tree, {}
        files = tree.each(_ParquetFile, shards)
        self.choose(shards, [file.schema for file in files])
        counts = [sum(group[0].rows for group in file.groups) for file in files]
        if not any(counts) or self.renamed or (self.masks and "image" not in self.images):
            return None
        others = {x: x.leaves(self.columns_in(x.shard, x.schema, self.images)) for x in files}

        def page_table(key: str, file: _ParquetFile) -> np.ndarray | None:
            with reading.reported(file.shard):
                leaf = file.files_in(key)
                return None if leaf is None or leaf in others[file] else file.page_table(leaf)

        firsts, starts = np.cumsum([0, *counts]), starts_of([shard.size for shard in shards])
        first = int(np.flatnonzero(counts)[0])
        for field in self.images:
            own: list[Any] = tree.each(functools.partial(page_table, self.keys[field]), files)
            if any(table is None for table in own):
                return None
            if not (kind := self._kind(files[first], own[first], field, checking)):
                return None
            moved = (np.add(x, [firsts[n], 0, starts[n], 0, 0, 0]) for n, x in enumerate(own))
            tables[f"{_PAGES}{kind}/{field}"] = np.concatenate(list(moved))
        groups = [
            (file, number, leaves, [group[leaf][:2] for leaf in leaves])
            for file, leaves in others.items()
            for number, group in enumerate(file.groups)
        ]
        size = sum(_size(group[-1]) for group in groups)
        tree.require_room(f"The copy of the other columns of {shards[0]}", size, "needs")
        return itertools.chain([tables], self._other_columns(groups))

    def _other_columns(self, groups: Sequence[Any]) -> Iterator[dict[str, Any]]:
        """Yields the columns of some rows at a time. An image is only the number of its row."""

        def fetched(group: Any) -> Any:
            with reading.reported(group[0].shard):
                return *group[:-1], group[0].fetch(group[-1])

        done = 0
        for file, number, leaves, held in ordered_map(
            fetched, groups, 1, threads=_REQUESTS_AT_ONCE, bytes_of=lambda x: _size(x[-1])
        ):
            with reading.reported(file.shard):
                for whole in file.batches(number, leaves, held, _OUTLINED_ROWS):
                    kept = np.flatnonzero(np.logical_not(self.failures(whole)))
                    batch = whole if len(kept) == len(whole) else whole.take(kept)
                    columns = {
                        k: done + kept if k in self.images else reading.values_of(batch, key)
                        for k, key in self.keys.items()
                    }
                    for k in self.boxes:
                        columns[k] = [boxes.checked(file.shard, k, x) for x in columns[k]]
                    done, self.failed = done + len(whole), self.failed + len(whole) - len(kept)
                    yield from [columns] if len(kept) else []

    def _kind(self, file: _ParquetFile, table: Any, field: str, checking: Checking) -> str | None:
        """The kind of column that the first page shows, or None if only a scan can tell.

        That is so if it holds no image files, or small images of one size: whether those become an
        array, and of how many channels, depends on all the others.
        """
        _, _, start, length, codec, depth = table[0].tolist()
        sizes, kind = set(), "mask8" if field in self.masks else "image"
        with reading.reported(file.shard):
            page = file.between(start, start + length)
            values = pages.values_in(lambda at, stop: page[at:stop], 0, length, codec, depth)
            files = [bytes(x.data) for x in itertools.islice(filter(None, values), _SAMPLED_ROWS)]
        for data in files:
            if data.startswith(np.lib.format.MAGIC_PREFIX):
                return None
            try:
                with images.opened(field, data) as image:
                    size = image.size[:: -1 if images.orientation_of(image, False) > 4 else 1]
                if field in self.masks:
                    found = masks.examine(field, data, Record(0, 0, size[1], size[0], JPEG))
                    kind = "mask16" if found.record.kind == PNG_16 else kind
                elif field != "image" and (own := maps.examine(field, data)):
                    kind = maps.KINDS[own.record.kind]
            except DataError:  # The row is reported when it is used.
                continue
            sizes.add(size)
        is_array = len(sizes) == 1 and np.prod(min(sizes)) <= SMALL_PIXELS
        if not sizes or (is_array and (kind != "image" or not checking.headers_only)):
            return None
        return kind if kind == "image" or "image" in self.images else None

    def completed_source(self, source: Source, index: indexing.Index) -> Source:
        """Turns the row numbers that an outline has for images into unseen columns."""
        tables = {k: x for k, x in index.store.arrays.items() if k.startswith(_PAGES)}
        views, spec, checking = dict(table_of(source).views), source.spec, index.checking
        if (coordinates := self.asked.boxes) is None:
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
                conversion=images.Conversion(checking.bits, checking.background, checking.max_side),
                headers_only=checking.headers_only,
                coordinates=tuple(coordinates if field == "image" else ()),
                images=None if kind == "image" else views["image"].parts[0],  # type: ignore[arg-type]
            )
            views[field] = View((column,))
        return replaced(source, views=views)


def _size(ranges: Sequence[tuple[int, int]]) -> int:
    return sum(stop - start for start, stop in ranges)
