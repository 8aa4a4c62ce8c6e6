"""Named arrays from a file that can only be read whole. They are copied once into the cache."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxdata.data import stored
from jaxdata.data.columns import chunks, is_number
from jaxdata.data.dense import Dense
from jaxdata.errors import DataError
from jaxdata.formats import meaning
from jaxdata.formats.arrays.named import NamedArrays
from jaxdata.store import cache
from jaxdata.store.writer import Writer


class CopiedArrays(NamedArrays):
    """The values that `read_all(path)` returns, mapped from the cache.

    A value is an array of numbers, a list with one entry for each row, or else None.
    """

    def __init__(
        self, kind: str, path: Path, read_all: Callable[[Path], Mapping[str, Any]]
    ) -> None:
        def build(out: Writer) -> None:
            out.meta["entries"] = {
                key: _copy(out, f"array{number}", f"{path}: {key!r}", value)
                for number, (key, value) in enumerate(read_all(path).items())
            }

        self._store = cache.cached(kind, [cache.identity([path]), 2], build)
        self._entries = self._store.meta["entries"]
        super().__init__(path, sorted(self._entries))

    def describe(self, key: str) -> tuple[tuple[int, ...], np.dtype]:
        if self._entries[key] is None:
            return (), np.dtype(object)
        value = self.read(key)
        if isinstance(value, np.ndarray):
            return value.shape, value.dtype
        return (len(value),), np.dtype(object)

    def read(self, key: str) -> Any:
        if self._entries[key] is None:
            raise DataError(
                f"{self.path}: {key!r} is empty, or is not an array of rows. Name a key that "
                "holds numbers or text, with one entry for each row."
            )
        slot, form = self._entries[key]
        if form == "column":
            column = stored.read_column(self._store, str(self.path), slot)
            return column.values if isinstance(column, Dense) else column
        return self._store.arrays[slot].T if form == "transposed" else self._store.arrays[slot]


def _copy(out: Writer, slot: str, name: str, value: Any) -> list[str] | None:
    """Writes a value under the name `slot`. Returns that name and the form that it has there."""
    if isinstance(value, list) and value:
        try:
            column = meaning.column(meaning.Origin(name, slot), value)
        except DataError:  # A key that is no field must not keep the others from loading.
            return None
        stored.append_column(out, slot, column)
        return [slot, "column"]
    if not (isinstance(value, np.ndarray) and is_number(value.dtype) and value.ndim and value.size):
        return None
    cache.require_room(name, value.nbytes)
    # MATLAB's arrays are in Fortran order, so their transpose can be written without reordering.
    form = "plain" if value.flags.c_contiguous else "transposed"
    value = value if form == "plain" else value.T
    for rows in chunks(len(value), value[:1].nbytes):
        out.append(slot, np.ascontiguousarray(value[rows], value.dtype.newbyteorder("=")))
    return [slot, form]
