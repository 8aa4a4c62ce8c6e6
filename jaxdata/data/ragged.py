"""`Ragged`: a column whose rows vary in length, such as lists, text and bytes."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata.codecs.records import row_checksum
from jaxdata.data.columns import BYTES, TEXT, Column, FieldSpec, KernelLayout, as_summary
from jaxdata.data.dense import Dense
from jaxdata.storage.fetched import FetchedBytes

_INT32_LIST = FieldSpec((None,), np.dtype(np.int32))


class Extent(NamedTuple):
    """Which items belong to one row. The C kernels read the same layout."""

    offset: int
    length: int


@dataclasses.dataclass(frozen=True, eq=False)
class Ragged(Column):
    """Rows that are each a range of the rows of another column, `items`.

    `extents` is int64 `[N, 2]`. If `kind` is "text" or "bytes", the items are uint8, and text is
    UTF-8. If it is "list", they are any dense column, or text or bytes.
    """

    kind: str
    extents: Dense
    items: "Dense | Ragged"
    checksums: Dense | None = None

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
        if isinstance(self.items, Dense):
            return as_summary([row_checksum(self._items_of(row)) for row in rows.tolist()])
        inner = (self.items.summary(np.arange(*self._bounds(row))) for row in rows.tolist())
        return as_summary([row_checksum(summary) for summary in inner])

    def layout(self) -> KernelLayout:
        assert isinstance(self.items, Dense), "The kernels do not read lists of text."
        blob = self.items.values.reshape(-1).view(np.uint8)
        checksums = None if self.checksums is None else self.checksums.values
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
        if self.checksums is not None and row_checksum(items) != self.checksums.values[row]:
            raise self.damaged(row)
        return items


def is_untyped(column: object) -> bool:
    """Whether a column holds only empty lists, which have the type int32 for want of another."""
    return isinstance(column, Ragged) and not len(column.items) and column.spec == _INT32_LIST


def as_bytes(value: str | bytes) -> bytes:
    """Encodes text as UTF-8. Lone surrogates, which file names can hold, survive the round trip."""
    return value.encode(errors="surrogatepass") if isinstance(value, str) else bytes(value)
