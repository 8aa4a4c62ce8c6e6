"""Writes the fields of an index that are not images, in flat memory.

What a value means depends on its whole column, which a scan meets a few rows at a time. So these
writers hold back what they cannot decide yet.
"""

import pickle
from collections.abc import Iterable, Sequence
from typing import IO, Any

import numpy as np

from jaxdata.codecs import maps
from jaxdata.codecs.records import EncodedImage
from jaxdata.data import storage
from jaxdata.data.columns import Column, Dense, chunks
from jaxdata.data.encoded import KINDS
from jaxdata.errors import DataError
from jaxdata.formats import further_fields, meaning
from jaxdata.formats.indexing.scanning import Checked, ClassName
from jaxdata.store.array_writer import ArrayWriter

_MOST_NAMES = 1 << 18  # The names are kept in the manifest, whose size has a limit.


def one_kind(origin: meaning.Origin, first: int, kinds: Sequence[int], earlier: str | None) -> str:
    """Returns the kind of column for these kinds of record, which start at the row `first`."""
    expected = earlier or maps.KINDS.get(kinds[0], "image")
    for row, kind in enumerate(kinds, first):
        if (found := maps.KINDS.get(kind, "image")) != expected:
            origin.refuse(
                row,
                f"is {KINDS[found]}, but the rows before it are {KINDS[expected]}, so their values "
                "are on different scales. Save all as 8-bit images, all as 16-bit grey images, or "
                "all as floats with one number of channels.",
            )
    return expected


class FieldWriter:
    """Writes a further field. Its values wait in a temporary file until their type is known.

    Arrays that lie on their images are written as maps, once they turn out to differ in width.
    """

    def __init__(self, out: ArrayWriter, origin: meaning.Origin, waiting: IO[bytes]) -> None:
        self._out, self._field, self._waiting = out, further_fields.Field(origin), waiting
        self._pieces = 0
        self._last: Column | None = None
        self._widths: set[int] = set()
        self._may_be_maps = True

    def compare(self, values: list[Any], images: Iterable[Any]) -> None:
        """Notes whether the next values could be maps of these images, which may be unknown."""
        if not self._may_be_maps or len(self._widths) > 1:
            return
        sizes = iter(images)
        for value in values:
            fits: Any = isinstance(value, np.ndarray) and value.size and value.ndim in (2, 3)
            if fits and (image := next(sizes, False)) is not False:
                fits = type(image) is Checked and maps.scale_of(value.shape, image.record[2:4])
            if not fits or value.dtype.kind not in "biuf":
                self._may_be_maps = False
                return
            self._widths.add(value.shape[1])
            if len(self._widths) > 1:
                for row in storage.taken_back(self._out, self._field.origin.key):
                    self._append_maps([row])
                self._last = None
                return

    def append(self, values: list[Any]) -> None:
        """Adds the values of the next rows."""
        if len(self._widths) > 1:
            self._append_maps(values)
            return
        self._field.see(values)
        if self._field.kind != "list":
            pickle.dump(values, self._waiting)
            self._pieces += 1
        else:
            self._write_waiting()
            self._write(values)

    def finish(self) -> None:
        """Writes what is left."""
        self._write_waiting()
        if self._last is not None and self._last.spec.shape == (None, 4):
            storage.declare_items(self._out, self._field.origin.key, self._last)

    def _append_maps(self, arrays: list[Any]) -> None:
        out, origin = self._out, self._field.origin
        rows = enumerate(map(np.asarray, arrays), first := out.length(origin.key))
        made = [maps.encode(f"{origin.title}, row {n}: {origin.key!r}", x) for n, x in rows]
        earlier = out.meta.get("columns", {}).get(origin.key)
        kind = one_kind(origin, first, [x.record.kind for x in made], earlier)
        storage.append_images(out, origin.key, [EncodedImage.of(*x[:2]) for x in made], kind)

    def _write_waiting(self) -> None:
        self._waiting.seek(0)
        for _ in range(self._pieces):
            self._write(pickle.load(self._waiting))  # Only this object has written the file.
        self._pieces = 0

    def _write(self, values: list[Any]) -> None:
        self._last = column = self._field.column(values)
        key = self._field.origin.key
        storage.append_column(self._out, key, column, checksums=isinstance(column, Dense))


class LabelWriter:
    """Writes the labels as class numbers if that is what they are.

    Otherwise, each is written as its place in `meta["label_cells"]`, the sorted values that were
    found, and `opening.py` numbers those under the options of each load.
    """

    def __init__(self, out: ArrayWriter, origin: meaning.Origin) -> None:
        self._out, self._origin = out, origin
        # Until the end, anything but a class number is stored as -2 minus its place here.
        self._cells: dict[str, int] = {}
        self._cell = meaning.label_reader(origin)
        self._are_classes = False

    def append(self, values: list[Any]) -> None:
        """Adds the labels of the next rows."""
        self._are_classes = isinstance(values[0], ClassName)
        if set(map(type, values)) <= {int, np.int64} and min(values) >= -1 and max(values) < 2**31:
            self._out.append("label", np.array(values, np.int32))
            return
        rows = enumerate(values, self._out.length("label"))
        self._out.append("label", np.array([self._code(*row) for row in rows], np.int32))

    def _code(self, row: int, value: Any) -> int:
        if isinstance(value, bytes) and len(value) < 10 and value.strip().isdigit():
            return int(value)
        if isinstance(value, int | np.integer) and -1 <= value < 2**31:
            return int(value)
        if not (cell := self._cell(row, value)):
            return -1
        if len(self._cells) > _MOST_NAMES:
            self._origin.refuse(
                row,
                f"holds over {_MOST_NAMES:,} different names, too many for classes. To load the "
                f"column as it is, pass {self._origin.as_field}.",
            )
        return -2 - self._cells.setdefault(cell, len(self._cells))

    def finish(self) -> None:
        """Gives the rows that were no plain numbers their final form."""
        if not self._cells:
            return
        codes = self._out.take_back("label")
        pieces = list(chunks(len(codes), codes.itemsize))
        used = np.unique(np.concatenate([np.unique(codes[rows]) for rows in pieces]))
        found = list(self._cells)
        cells = [found[-2 - code] if code < -1 else str(code) for code in used.tolist()]
        if self._are_classes or (table := self._as_numbers(cells)) is None:
            names = sorted(set(cells) - {"-1"})
            self._out.meta["class_names" if self._are_classes else "label_cells"] = names
            places = {cell: place for place, cell in enumerate(names)}
            table = np.array([places.get(cell, -1) for cell in cells])
        for rows in pieces:
            self._out.append("label", table[used.searchsorted(codes[rows])].astype(np.int32))

    def _as_numbers(self, cells: list[str]) -> np.ndarray | None:
        try:
            numbers, names = meaning.labels(self._origin, cells)
        except DataError:  # A load's options may yet settle it.
            return None
        return numbers if names is None and numbers.min() >= -1 else None
