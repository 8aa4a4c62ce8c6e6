"""`Dense`: a column whose rows are numbers of one shape."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from jaxdata.codecs.checksums import row_checksums
from jaxdata.codecs.records import row_checksum
from jaxdata.data.columns import Column, FieldSpec, KernelLayout, as_summary, chunks
from jaxdata.io.byte_stores import ByteStore, Memory, mapped_file_of, sparse_zeros
from jaxdata.io.fetched import FetchedArray, FetchedBytes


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
        """The first `size` bytes of a store, as the blob of an encoded column."""
        return cls(name, store, 0, 1, (size,), np.dtype(np.uint8))

    def span(self, first: int, count: int) -> bytes:
        """The bytes of `count` adjacent rows, unchecked."""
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
        """A column of the same shape that has these values in these rows, and zeros elsewhere."""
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
    """Whether a dense column can read an array where it lies.

    Rows with gaps between them are shared only if they are mapped, since in memory the gaps would
    have to be kept and pickled too.
    """
    if array.flags.c_contiguous:
        return True
    stride, whole_rows = array.strides[0], array[:1].flags.c_contiguous
    return whole_rows and (stride == 0 or (stride > 0 and mapped_file_of(array) is not None))
