"""The protocol that every kind of column answers, and the description of one row."""

import abc
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from jaxdata.errors import DataError
from jaxdata.io.fetched import FetchedBytes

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
    """Whether a field holds numbers of one shape, which is all that a device can take."""
    return None not in spec.shape and spec.dtype.kind not in "US"


def is_number(dtype: np.dtype) -> bool:
    """Whether a dtype is a boolean, an integer or a float. NumPy does not count bfloat16 as one."""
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
        image through a pipeline without being named, and a save keeps the role.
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

    def cut(self, rows: range) -> Self:
        """Some adjacent rows as a column of their own, on the same bytes."""
        if len(rows) == len(self):
            return self
        inner: dict[str, Any] = {name: getattr(self, name) for name in self.BY_ROW}
        cut = {name: column.cut(rows) for name, column in inner.items() if column is not None}
        return dataclasses.replace(self, **cut)

    @abc.abstractmethod
    def summary(self, rows: np.ndarray) -> np.ndarray:
        """uint8 `[N, K]`, which depends on every byte of each row and not on where it is kept."""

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
        """The offset and the length of each row's content in the fetched store."""

    @abc.abstractmethod
    def holding(self, rows: np.ndarray, contents: Sequence[Any]) -> "Column":
        """A copy in memory that can read only these rows, given the bytes of their ranges."""

    def damaged(self, row: int, cause: str = "its checksum does not match") -> DataError:
        """Makes the error for a row that is not as it was written."""
        return DataError(
            f"{self.name}, row {row} is damaged ({cause}). "
            "Restore the data, or save or pack it again."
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
