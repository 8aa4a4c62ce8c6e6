"""Defines the columns that hold a field's values, and the description of one row.

`Column` is what every kind of column answers. `Dense` has numbers of one shape, and `Ragged` has
rows that vary in length, such as lists, text and bytes. `encoded.py` has the columns of images.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from jaxdata.codecs.records import row_checksum, row_checksums
from jaxdata.errors import DataError
from jaxdata.io.byte_stores import ByteStore, Memory, mapped_file_of, sparse_zeros
from jaxdata.io.fetched import FetchedArray, FetchedBytes

CHUNK_BYTES = 16 << 20


class FieldSpec(NamedTuple):
    """The shape and dtype of one row of a field. A size that varies from row to row is None."""

    shape: tuple[Any, ...]
    dtype: np.dtype

    def __str__(self) -> str:
        dtype = {"U": "text", "S": "bytes"}.get(self.dtype.kind, self.dtype)
        return f"{dtype} [{', '.join('?' if n is None else str(n) for n in self.shape)}]"


RowSpec = dict[str, FieldSpec]
ENCODED_IMAGE = FieldSpec((None, None, 3), np.dtype(np.uint8))
TEXT, BYTES = FieldSpec((), np.dtype(str)), FieldSpec((), np.dtype(bytes))


def is_fixed(spec: FieldSpec) -> bool:
    """Returns whether a field holds numbers of one shape, which is all that a device can take."""
    return None not in spec.shape and spec.dtype.kind not in "US"


def is_number(dtype: np.dtype) -> bool:
    """Tells whether a dtype is a boolean, an integer or a float, which includes bfloat16."""
    return dtype.kind in "biuf" or dtype.name == "bfloat16"


def blank_rows(spec: FieldSpec, count: int) -> np.ndarray:
    """Makes the rows that pad a batch: zeros, or empty values where rows vary in size."""
    if is_fixed(spec):
        return np.zeros((count, *spec.shape), spec.dtype)
    rows = np.empty(count, object)
    empty = np.zeros([size or 0 for size in spec.shape], spec.dtype)
    rows.fill(empty if spec.shape else empty.item())
    return rows


def describe_spec(spec: Mapping[str, FieldSpec]) -> str:
    """Lists the fields and their types on one line."""
    return ", ".join(f"{name} {field}" for name, field in spec.items())


def chunks(rows: int, row_bytes: int) -> Iterator[slice]:
    """Cuts `range(rows)` into slices that are small enough to hold in memory."""
    step = max(1, CHUNK_BYTES // max(row_bytes, 8))
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


class KernelLayout(NamedTuple):
    """Where a column lies in memory, for the C kernels.

    Attributes:
      rows: The values themselves, or for each row an entry that points into `blob`.
      blob: The bytes of all rows of a ragged or encoded column.
      checksums: uint32 `[N]`, the CRC-32C of each row, if rows are to be checked as they are read.
      verified: uint8 `[N]`, in which readers mark the rows that need no second check.
      buffers: int64 `[B, 2]`, in order: the ranges of `blob` that may be read, if it has gaps.
    """

    rows: np.ndarray
    blob: np.ndarray | None = None
    checksums: np.ndarray | None = None
    verified: np.ndarray | None = None
    buffers: np.ndarray | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Column(abc.ABC):
    """The values of one field in one file. A column is dense, ragged or encoded.

    A column never changes, and any number of threads may read it at once. It pickles as its byte
    stores do, so one that is backed by files pickles as their locations.

    Attributes:
      name: What messages call the column's file.
      loaded_by: The call that loaded the column, if it can be made again. See `data/load_calls.py`.
      decoded_from: The encoded column that this one was made of, because its images were small
        and of one size. `concat` goes back to it if other sources have other sizes.
      flushes: For a column that `jd.writer` may add to, int64 `[F, 2]`: the place of each flush
        among those of all parts, and its first row. A column that continues a part has one entry,
        with the part's first row as a negative number. See `data/growth.py`.
      role: "mask" or "boxes" if the load knows that the column holds those. It then follows the
        image through a pipeline without being named, and a save keeps the role. A "map" holds
        measurements, such as depth, and is never taken for a mask.
    """

    BY_ROW: ClassVar[tuple[str, ...]]
    """The attributes that are columns with one entry for each of this one's rows."""

    name: str
    loaded_by: Any = dataclasses.field(default=None, kw_only=True)
    decoded_from: "Column | None" = dataclasses.field(default=None, kw_only=True)
    flushes: np.ndarray | None = dataclasses.field(default=None, kw_only=True)
    role: str | None = dataclasses.field(default=None, kw_only=True)

    @property
    @abc.abstractmethod
    def spec(self) -> FieldSpec:
        """The shape and dtype of one row."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def take(self, rows: np.ndarray) -> np.ndarray:
        """Copies the rows `[N]` into `[N, ...]`, or into `[N]` objects if they vary in size."""

    @property
    def rows_before(self) -> int:
        """How many rows of a writer's part are in earlier columns."""
        return 0 if self.flushes is None else -int(self.flushes[:, 1].min(initial=0))

    def cut(self, rows: range) -> Self:
        """Returns some adjacent rows as a column of their own, on the same bytes."""
        if len(rows) == len(self):
            return self
        inner: dict[str, Any] = {name: getattr(self, name) for name in self.BY_ROW}
        cut = {name: column.cut(rows) for name, column in inner.items() if column is not None}
        loaded_by = self.loaded_by and self.loaded_by.cut(rows)
        return dataclasses.replace(self, loaded_by=loaded_by, **cut)

    @abc.abstractmethod
    def summary(self, rows: np.ndarray) -> np.ndarray:
        """Returns uint8 `[N, K]` that depends on each row's every byte, wherever it is kept."""

    @abc.abstractmethod
    def layout(self) -> KernelLayout:
        """Tells the C kernels where the rows are."""

    @property
    @abc.abstractmethod
    def version(self) -> tuple[Any, ...]:
        """The versions of the byte stores, which are different if any row is."""

    @property
    @abc.abstractmethod
    def fetched(self) -> FetchedBytes | None:
        """The store of the rows' content, if it cannot be mapped. See `data/holding.py`."""

    @abc.abstractmethod
    def ranges(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the offset and the length of each row's content in the fetched store."""

    @abc.abstractmethod
    def holding(self, rows: np.ndarray, contents: Sequence[Any]) -> "Column":
        """Makes a copy in memory that can read only these rows, from their fetched bytes."""

    def damaged(self, row: int, cause: str = "its checksum does not match") -> DataError:
        """Makes the error for a row that is not as it was written."""
        misread = " If it is in shards that are sound, their index is wrong: run `jaxdata index`."
        return DataError(
            f"{self.name}, row {row} is damaged ({cause}). "
            f"Restore the data, or save or pack it again.{misread * ('://' in self.name)}"
        )

    def checked_ranges(self, rows: np.ndarray, extents: np.ndarray, size: int) -> np.ndarray:
        """Returns the rows' offsets and lengths, `[N, 2]`, unless one lies outside `size` items."""
        offsets, lengths = extents.T
        if (is_bad := (offsets < 0) | (lengths < 0) | (lengths > size - offsets)).any():
            raise self.damaged(rows[is_bad][0], "its index entry points outside the data")
        return extents

    def __getstate__(self) -> dict[str, Any]:
        # Cached properties hold arrays on the stores, and pickle would copy those.
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}


def as_summary(checksums: Any) -> np.ndarray:
    """Turns one checksum for each row into the uint8 `[N, 4]` that `Column.summary` returns."""
    return np.array(checksums, "<u4").reshape(-1, 1).view(np.uint8)


def require_fixed(spec: RowSpec, taker: str) -> None:
    """Raises unless every field is numbers of one shape. `taker` is the call that needs that."""
    for field, found in spec.items():
        if not is_fixed(found):
            raise ValueError(
                f"{taker} takes only numbers of a fixed shape, and the field {field!r} is {found}. "
                f"Fix its shape with ops.pad_to({field!r}, length) or ops.numpy in host=, "
                "keep only the other fields with source.select, or read it with as_numpy()."
            )


@dataclasses.dataclass(frozen=True, eq=False)
class Dense(Column):
    """Rows that lie `stride` bytes apart in a store, from `offset` on. Each row is contiguous.

    A stride of 0 gives every row the same value. With `checksums`, each row is checked the first
    time that it is read: a check in every epoch would cost as much as the copy. No row is checked
    if the store `is_checked` whole.
    """

    BY_ROW = ("checksums", "decoded_from")

    store: ByteStore
    offset: int
    stride: int
    shape: tuple[int, ...]
    dtype: np.dtype
    checksums: "Dense | None" = None
    is_checked: bool = dataclasses.field(default=False, kw_only=True)

    @classmethod
    def of(
        cls, name: str, array: np.ndarray | FetchedArray, checksums: "Dense | None" = None
    ) -> "Dense":
        """Wraps an array. It is copied only if `can_share` is false of it."""
        if isinstance(array, FetchedArray):
            stride = math.prod(array.shape[1:]) * array.dtype.itemsize
            return cls(name, array.store, array.offset, stride, array.shape, array.dtype, checksums)
        array = array if can_share(array) else np.ascontiguousarray(array)
        stride = array.strides[0] if len(array) > 1 else array[:1].nbytes
        if array.size and (file := mapped_file_of(array)):
            return cls(
                name, file, file.offset_of(array), stride, array.shape, array.dtype, checksums
            )
        data = (array if stride else array[:1]).reshape(-1).view(np.uint8)
        return cls(name, Memory(data), 0, stride, array.shape, array.dtype, checksums)

    @classmethod
    def of_bytes(cls, name: str, store: ByteStore, size: int) -> "Dense":
        """Returns the first `size` bytes of a store, as the blob of an encoded column."""
        return cls(name, store, 0, 1, (size,), np.dtype(np.uint8))

    def span(self, first: int, count: int) -> bytes:
        """Returns the bytes of `count` adjacent rows, unchecked."""
        if isinstance(self.store, FetchedBytes):
            return self.store.read(self.offset + first * self.stride, count * self.stride)
        return self.values[first : first + count].tobytes()

    @functools.cached_property
    def values(self) -> np.ndarray:
        """All rows as one read-only array on the store. Reading it checks no checksum."""
        inner = [math.prod(self.shape[axis + 1 :]) for axis in range(1, len(self.shape))]
        strides = (self.stride, *(count * self.dtype.itemsize for count in inner))
        return np.ndarray(self.shape, self.dtype, self.store.bytes_from(self.offset), 0, strides)

    @property
    def spec(self) -> FieldSpec:
        return FieldSpec(self.shape[1:], self.dtype)

    @property
    def row_bytes(self) -> int:
        """The size of one row."""
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def version(self) -> tuple[Any, ...]:
        return self.store.version, self.offset, self.shape

    def __len__(self) -> int:
        return self.shape[0]

    def cut(self, rows: range) -> Self:
        offset, shape = self.offset + rows.start * self.stride, (len(rows), *self.shape[1:])
        return dataclasses.replace(super().cut(rows), offset=offset, shape=shape)

    def take(self, rows: np.ndarray) -> np.ndarray:
        if self.checksums is not None and not self.is_checked:
            for row in rows[self._verified[rows] == 0].tolist():
                if row_checksum(self.values[row]) != self.checksums.values[row]:
                    raise self.damaged(row)
                self._verified[row] = 1
        return self.values[rows]

    def summary(self, rows: np.ndarray) -> np.ndarray:
        if self.checksums is not None:
            return as_summary(self.checksums.values[rows])
        if self.row_bytes < CHECKSUMMED_ROW_BYTES:
            return self.values[rows].reshape(-1).view(np.uint8).reshape(-1, self.row_bytes)
        found = np.empty(len(rows), np.uint32)
        for piece in chunks(len(rows), self.row_bytes):
            some = rows[piece]
            is_run = (np.diff(some) == 1).all()
            found[piece] = row_checksums(
                self.values[slice(some[0], some[-1] + 1) if is_run else some]
            )
        return as_summary(found)

    def layout(self) -> KernelLayout:
        if self.checksums is None or self.is_checked:
            return KernelLayout(self.values)
        return KernelLayout(self.values, None, self.checksums.values, self._verified)

    @property
    def fetched(self) -> FetchedBytes | None:
        return self.store if isinstance(self.store, FetchedBytes) else None

    def ranges(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.offset + rows.astype(np.int64) * self.stride, np.full(len(rows), self.row_bytes)

    def holding(self, rows: np.ndarray, contents: Sequence[Any]) -> "Dense":
        data = sparse_zeros((len(self), self.row_bytes), np.uint8)
        for row, content in zip(rows.tolist(), contents, strict=True):
            data[row].data[:] = content
        store = Memory(data.reshape(-1))
        return dataclasses.replace(self, store=store, offset=0, stride=self.row_bytes)

    def with_rows(self, rows: np.ndarray, values: np.ndarray) -> "Dense":
        """Makes a column of this shape that has `values` in these rows, and zeros elsewhere."""
        sparse = sparse_zeros(self.shape, self.dtype)
        sparse[rows] = values
        return Dense.of(self.name, sparse)

    @property
    def _verified(self) -> np.ndarray:
        # The kernels keep this array's address, so two threads must never each make their own.
        if "verified" not in vars(self):
            vars(self).setdefault("verified", np.zeros(len(self), np.uint8))
        return vars(self)["verified"]


CHECKSUMMED_ROW_BYTES = 256
"""Shorter rows, such as labels, have no checksum of their own, since it would rival their size."""


def can_share(array: np.ndarray) -> bool:
    """Returns whether a dense column can read an array where it lies.

    Rows with gaps between them are shared only if they are mapped, since in memory the gaps would
    have to be kept and pickled too.
    """
    if array.flags.c_contiguous:
        return True
    stride, whole_rows = array.strides[0], array[:1].flags.c_contiguous
    return whole_rows and (stride == 0 or (stride > 0 and mapped_file_of(array) is not None))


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
    """Computes the CRC-32C of some ranges of bytes, in one call for all those of one length."""
    found, order = np.zeros(len(offsets), np.uint32), np.argsort(lengths)
    for alike in np.split(order, np.flatnonzero(np.diff(lengths[order])) + 1):
        if length := int(lengths[alike[:1]].sum()):
            windows = np.lib.stride_tricks.sliding_window_view(data, length)
            for piece in chunks(len(alike), length):
                found[alike[piece]] = row_checksums(windows[offsets[alike[piece]]])
    return found


def is_untyped(column: object) -> bool:
    """Tells whether a column holds only empty lists, whose type of int32 is just a default."""
    return isinstance(column, Ragged) and not len(column.items) and column.spec == _INT32_LIST


def as_bytes(value: str | bytes) -> bytes:
    """Encodes text as UTF-8. Lone surrogates, which file names can hold, survive the round trip."""
    return value.encode(errors="surrogatepass") if isinstance(value, str) else bytes(value)
