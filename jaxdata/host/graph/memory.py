"""Shares memory between NumPy and TensorFlow, in both directions, without copies."""

import collections
import copy
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from jaxdata.codecs import records
from jaxdata.data.columns import Column, Extent
from jaxdata.data.source import Source, table_of
from jaxdata.host.allocation import taken_over
from jaxdata.host.runtime import kernels, tf
from jaxdata.io.byte_stores import address_of
from jaxdata.ops.instructions import Code
from jaxdata.ops.kernels import AXES

_ALIGNMENT = 64


class SourceEntry(NamedTuple):
    """One source in an address table. `native/layouts.h` explains the fields."""

    rows: int
    indices: int
    first_part: int
    parts: int


class ColumnEntry(NamedTuple):
    """One column in an address table. `native/layouts.h` explains the fields."""

    first_row: int
    address: int
    stride: int
    row_bytes: int
    height: int
    width: int
    blob: int
    blob_size: int
    checksums: int
    verified: int
    buffers: int
    buffer_count: int


MIRRORED = (SourceEntry, ColumnEntry, records.Record, Extent, *AXES)
"""The named tuples that have a struct of the same name and the same fields in C."""


class _Owner(np.ndarray):
    """An array that keeps other objects alive."""

    owned: object


@functools.cache
def require_same_layouts(mirrored: tuple[Any, ...] = MIRRORED) -> None:
    """Raises unless the kernels were built with the structs that Python is about to write."""
    with tf.init_scope():
        layouts = getattr(kernels, "jaxdata_layouts", None)
        built = layouts().numpy().decode() if layouts else ""
    expected = [f"{kind.__name__}: {', '.join(kind._fields)}" for kind in mirrored]
    kinds = (records.RAW, records.JPEG, records.TILED_JPEG, records.PNG, records.WEBP)
    expected.append(f"kinds: {', '.join(map(str, kinds))}")
    expected.append(f"codes: {', '.join(code.name for code in sorted(Code))}")
    if different := [line for line in expected if line not in built.splitlines()]:
        raise ImportError(
            f"jaxdata's kernels were built from other sources: they lack the layout "
            f"{different[0]!r}. In a clone of jaxdata, run: pip install -e ."
        )


class AddressTables:
    """The address table of each field that a graph reads. `handles` are its arguments.

    The fields in `per_batch` have fetched columns, so each batch needs tables of its own for them.
    """

    def __init__(self, sources: Sequence[Source], fields: Iterable[str]) -> None:
        require_same_layouts()
        self._words = {field: _words(sources, field) for field in fields}
        self._variables = {k: _variable(_table(x, sources)) for k, (x, _) in self._words.items()}
        self.per_batch = tuple(field for field, (_, places) in self._words.items() if places)

    @property
    def handles(self) -> dict[str, Any]:
        return {field: variable.handle for field, variable in self._variables.items()}

    def of_batch(self, held: Mapping[Column, Column], owned: Any) -> list[Any]:
        """Makes one batch's `per_batch` tables from its held columns. They keep `owned` alive."""
        tables = []
        for words, places in map(self._words.__getitem__, self.per_batch):
            words = words.copy()
            for column, with_rows in held.items():
                for at in places.get(column, ()):
                    words[at : at + len(ColumnEntry._fields)] = _column_entry(words[at], with_rows)
            tables.append(_table(words, owned))
        return tables

    def holding(self, held: Mapping[Column, Column], owned: Any) -> "AddressTables":
        """Returns a copy that has the tables of `of_batch`."""
        tables, own = copy.copy(self), map(_variable, self.of_batch(held, owned))
        tables._variables = self._variables | dict(zip(self.per_batch, own, strict=True))
        return tables


def _words(sources: Sequence[Source], field: str) -> tuple[np.ndarray, dict[Column, list[int]]]:
    """Returns the table of `native/table.h` for one field, and where each fetched column is in it.

    The entries of those have no address yet.
    """
    entries: list[SourceEntry] = []
    parts: list[Sequence[int]] = []
    places, first = collections.defaultdict(list), 2 + len(sources) * len(SourceEntry._fields)
    for view in (table_of(source).views[field] for source in sources):
        entries.append(SourceEntry(len(view), address_of(view.rows), len(parts), len(view.parts)))
        for start, column in zip(view.starts, view.parts, strict=False):
            if column.fetched:
                places[column].append(first + len(parts) * len(ColumnEntry._fields))
            parts.append(
                [start, *[0] * (len(ColumnEntry._fields) - 1)]
                if column.fetched
                else _column_entry(start, column)
            )
    return np.concatenate([[0, len(entries)], np.ravel(entries), np.ravel(parts)]), places


def _table(words: np.ndarray, sources: Sequence[Source]) -> Any:
    """Makes a tensor of a table. Its buffer is ours, through DLPack, and holds the sources.

    So the rows outlive every dataset and iterator that can read them.
    """
    buffer = _Owner(len(words) + _ALIGNMENT // 8, np.int64)
    buffer.owned = tuple(sources)
    aligned = buffer[-address_of(buffer) % _ALIGNMENT // 8 :][: len(words)]
    aligned[:] = words
    aligned[0] = address_of(aligned)  # A copy of the table is at another address, and is refused.
    with tf.init_scope(), tf.device("CPU"):
        return tf.experimental.dlpack.from_dlpack(aligned.__dlpack__())


def _variable(table: Any) -> Any:
    """Wraps a table in a variable, since TensorFlow copies constants and captured tensors."""
    with tf.init_scope(), tf.device("CPU"):
        return tf.Variable(table, trainable=False, shape=[None])


def _column_entry(first_row: int, column: Column) -> ColumnEntry:
    rows, blob, checksums, verified, buffers = column.layout()
    height, width = rows.shape[1:3] if rows.ndim == 4 else (0, 0)
    return ColumnEntry(
        first_row=first_row,
        address=address_of(rows),
        stride=rows.strides[0],
        row_bytes=rows[:1].nbytes,
        height=height,
        width=width,
        blob=address_of(blob),
        blob_size=0 if blob is None else len(blob),
        checksums=address_of(checksums),
        verified=address_of(verified),
        buffers=address_of(buffers),
        buffer_count=0 if buffers is None else len(buffers),
    )


def to_numpy(tensor: Any) -> np.ndarray:
    """Makes a writable array that takes over the memory of a batch's tensor."""
    if tensor.dtype is tf.bfloat16:  # Python's buffers have no code for this type.
        return to_numpy(tf.bitcast(tensor, tf.uint16)).view(ml_dtypes.bfloat16)
    return taken_over(np.asarray(memoryview(tensor)))
