"""`Ragged`: a column whose rows vary in length, such as lists, text and bytes."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata.codecs.checksums import row_checksums
from jaxdata.codecs.records import row_checksum
from jaxdata.data.columns import BYTES, TEXT, Column, FieldSpec, KernelLayout, as_summary, chunks
from jaxdata.data.dense import Dense
from jaxdata.io.fetched import FetchedBytes

_INT32_LIST = FieldSpec((None,), np.dtype(np.int32))


class Extent(NamedTuple):
    """Which items belong to one row. The C kernels read the same layout."""

    offset: int
    length: int


@dataclasses.dataclass(frozen=True, eq=False)
class Ragged(Column):
    """Rows that are each a range of the rows of another column, `items`.

    `extents` is int64 `[N, 2]`. If `kind` is "text" or "bytes", the items are uint8, and text is
    UTF-8. If it is "list", they are any dense column, or text or bytes. A row is compared with its
    entry in `checksums` whenever it is read, unless the store `is_checked` whole.
    """

    BY_ROW = ("extents", "checksums")

    kind: str
    extents: Dense
    items: "Dense | Ragged"
    checksums: Dense | None = None
    is_checked: bool = dataclasses.field(default=False, kw_only=True)

    @classmethod
    def of_lengths(cls, name: str, kind: str, lengths: Any, items: "Dense | Ragged") -> "Ragged":
        """Cuts `items` into consecutive rows of the given lengths."""
        lengths = np.asarray(lengths, np.int64)
        extents = np.stack([np.cumsum(lengths) - lengths, lengths], axis=1)
        return cls(name, kind, Dense.of(name, extents), items)

    @classmethod
    def of_strings(cls, name: str, kind: str, values: Sequence[Any]) -> "Ragged":
        """Makes a column of "text" from strings, or one of "bytes" from bytes."""
        parts = [as_bytes(value) for value in values]
        data = Dense.of(name, np.frombuffer(b"".join(parts), np.uint8))
        return cls.of_lengths(name, kind, [len(part) for part in parts], data)

    @property
    def spec(self) -> FieldSpec:
        if self.kind == "list":
            return FieldSpec((None, *self.items.spec.shape), self.items.spec.dtype)
        return TEXT if self.kind == "text" else BYTES

    @property
    def lengths(self) -> np.ndarray:
        """int64 `[N]`: how many items, or bytes, each row has."""
        return self.extents.values[:, 1]

    @property
    def version(self) -> tuple[Any, ...]:
        return self.extents.version, self.items.version

    def __len__(self) -> int:
        return len(self.extents)

    def take(self, rows: np.ndarray) -> np.ndarray:
        taken = np.empty(len(rows), object)
        for place, row in enumerate(rows.tolist()):
            items = self._items_of(row)
            if self.kind == "list":
                taken[place] = np.array(items)
            elif self.kind == "bytes":
                taken[place] = items.tobytes()
            else:
                taken[place] = items.tobytes().decode(errors="surrogatepass")
        return taken

    def summary(self, rows: np.ndarray) -> np.ndarray:
        if self.checksums is not None:
            return as_summary(self.checksums.values[rows])
        offsets, lengths = self.checked_ranges(rows, self.extents.values[rows], len(self.items)).T
        if isinstance(self.items, Dense):
            data, size = self.items.values, self.items.row_bytes
        else:
            starts = np.cumsum(lengths) - lengths
            data = self.items.summary(
                np.arange(lengths.sum()) + np.repeat(offsets - starts, lengths)
            )
            offsets, size = starts, 4
        flat = data.reshape(-1).view(np.uint8)
        return as_summary(_range_checksums(flat, offsets * size, lengths * size))

    def layout(self) -> KernelLayout:
        assert isinstance(self.items, Dense), "The kernels do not read lists of text."
        blob = self.items.values.reshape(-1).view(np.uint8)
        checksums = None if self.checksums is None or self.is_checked else self.checksums.values
        return KernelLayout(self.extents.values, blob, checksums)

    @property
    def fetched(self) -> FetchedBytes | None:
        return self.items.fetched

    def ranges(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        assert isinstance(self.items, Dense), "Lists of text are always copied whole."
        extents = self.checked_ranges(rows, self.extents.values[rows], len(self.items))
        offsets, lengths = extents.T * self.items.stride
        return self.items.offset + offsets, lengths

    def holding(self, rows: np.ndarray, contents: Sequence[Any]) -> "Ragged":
        lengths, (shape, dtype) = self.lengths[rows], self.items.spec
        items = np.frombuffer(b"".join(contents), dtype).reshape(-1, *shape)
        extents = np.stack([np.cumsum(lengths) - lengths, lengths], axis=1)
        return dataclasses.replace(
            self, extents=self.extents.with_rows(rows, extents), items=Dense.of(self.name, items)
        )

    def _bounds(self, row: int) -> tuple[int, int]:
        offset, length = self.extents.values[row].tolist()
        if not 0 <= offset <= offset + length <= len(self.items):
            raise self.damaged(row, "its index entry points outside the data")
        return offset, offset + length

    def _items_of(self, row: int) -> np.ndarray:
        if isinstance(self.items, Ragged):
            return self.items.take(np.arange(*self._bounds(row)))
        items = self.items.values[slice(*self._bounds(row))]
        checksums = None if self.is_checked else self.checksums
        if checksums is not None and row_checksum(items) != checksums.values[row]:
            raise self.damaged(row)
        return items


def _range_checksums(data: np.ndarray, offsets: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """uint32 `[N]`: the CRC-32C of some ranges of bytes. Those of one length take one call."""
    found, order = np.zeros(len(offsets), np.uint32), np.argsort(lengths)
    for alike in np.split(order, np.flatnonzero(np.diff(lengths[order])) + 1):
        if length := int(lengths[alike[:1]].sum()):
            windows = np.lib.stride_tricks.sliding_window_view(data, length)
            for piece in chunks(len(alike), length):
                found[alike[piece]] = row_checksums(windows[offsets[alike[piece]]])
    return found


def is_untyped(column: object) -> bool:
    """Whether a column holds only empty lists, which have the type int32 for want of another."""
    return isinstance(column, Ragged) and not len(column.items) and column.spec == _INT32_LIST


def as_bytes(value: str | bytes) -> bytes:
    """Encodes text as UTF-8. Lone surrogates, which file names can hold, survive the round trip."""
    return value.encode(errors="surrogatepass") if isinstance(value, str) else bytes(value)
