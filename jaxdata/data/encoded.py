"""Defines `Encoded`, a column of images, masks or maps that stay files and may vary in size."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdata.codecs import images, records
from jaxdata.codecs.records import EncodedImage, Record, row_checksum
from jaxdata.data.columns import ENCODED_IMAGE, Column, Dense, FieldSpec, KernelLayout, as_summary
from jaxdata.errors import DataError, warn_once
from jaxdata.io.byte_stores import LooseFile, Scattered
from jaxdata.io.fetched import FetchedBytes
from jaxdata.parallel import ordered_map

KINDS = {
    "image": ENCODED_IMAGE,
    "mask8": FieldSpec((None, None), np.dtype(np.uint8)),
    "mask16": FieldSpec((None, None), np.dtype(np.uint16)),
    "map16": FieldSpec((None, None), np.dtype(np.uint16)),
    "float1": FieldSpec((None, None), np.dtype(np.float32)),
    **{f"float{n}": FieldSpec((None, None, n), np.dtype(np.float32)) for n in (2, 3, 4)},
}
# What the check of a row has found. A plausible row has had only its markers or checksums checked.
SOUND, DAMAGED, PLAUSIBLE = 1, 2, 3


@dataclasses.dataclass(frozen=True, eq=False)
class Encoded(Column):
    """Images, each described by a `Record` that points into `blob`.

    Attributes:
      kind: One of KINDS.
      index: int64 `[N, 8]`, the records.
      checksums: An image is compared with its entry whenever it is read. Stores of version 1 have
        none.
      pixels: The decoded images, if the load kept them because they are small and of one size.
      unchecked: None if the load decoded every image. Otherwise each one is checked when it is
        first used, and this says what damage leads to: "raise" or "mask".
      names: For unchecked images, the UTF-8 names of those that are not loose files.
    """

    BY_ROW = ("index", "checksums", "pixels", "names")

    kind: str
    index: Dense
    blob: Dense
    checksums: Dense | None = None
    pixels: Dense | None = None
    unchecked: str | None = None
    names: Column | None = None

    @property
    def spec(self) -> FieldSpec:
        return KINDS[self.kind]

    @property
    def own_role(self) -> str | None:
        """What the kind tells of the values: "mask", "map", or None for RGB images."""
        return None if self.kind == "image" else "mask" if self.kind[:4] == "mask" else "map"

    @property
    def records(self) -> Any:
        """A `Record` in which each field is the array of that field's values in all rows."""
        return Record(*self.index.values.T)

    @functools.cached_property
    def all_tiled(self) -> bool:
        """Whether the graph can leave out TensorFlow's decoders."""
        return bool((self.records.kind == records.TILED_JPEG).all())

    @property
    def version(self) -> tuple[Any, ...]:
        parts = (self.index, self.blob, self.checksums)
        return tuple(part.version for part in parts if part is not None)

    def __len__(self) -> int:
        return len(self.index)

    def sizes(self, rows: np.ndarray) -> np.ndarray:
        """Returns the height and width of some upright images, as int64 `[N, 2]`."""
        return self.index.values[rows, 2:4]

    def entry(self, row: int) -> EncodedImage:
        """Returns a row as it is stored, unchecked. For a loose file, that is just its path."""
        record = Record(*self.index.values[row].tolist())
        stored = self.blob.span(record.offset, record.length)
        checksum = 0 if self.checksums is None else int(self.checksums.values[row])
        return EncodedImage(record, stored, checksum)

    def read(self, row: int) -> EncodedImage:
        """Returns a row with the image's own bytes, to be copied. It is known to be sound."""
        if self.unchecked and self._verdicts[row] != SOUND:
            self.decode(row, with_pixels=False)
        return self._read(row)

    def decode(self, row: int, with_pixels: bool = True) -> Any:
        """Decodes a row, and raises if it is damaged. Without pixels, it is only checked."""
        try:
            return self._decode(row, with_pixels)
        except images.BadImageError as error:
            if self.unchecked != "mask":
                raise
            raise DataError(
                f"{error.args[0]}, and only a batch can mask a row. Replace it, or load with "
                'check="full" and skip_damaged=True, which leaves it out.'
            ) from None

    def are_sound(self, rows: np.ndarray, threads: int) -> np.ndarray:
        """Checks some rows, and returns which are sound. Damage raises unless it is masked."""
        if not self.unchecked:
            return np.ones(len(rows), bool)
        if new := np.unique(rows[self._verdicts[rows] == 0]).tolist():
            list(ordered_map(self._judge, new, len(new) // (4 * threads) + 1, threads=threads))
        return self._verdicts[rows] != DAMAGED

    def _judge(self, row: int) -> None:
        try:
            self._decode(row, with_pixels=False)
        except images.BadImageError as error:
            if self.unchecked != "mask":
                raise
            self._verdicts[row] = DAMAGED
            warn_once(f"{error.args[0]}. Batches mask its row, as skip_damaged=True asks.")

    def _decode(self, row: int, with_pixels: bool) -> Any:
        record, data, _ = self._read(row)
        if (as_mask := self.kind != "image") or not self.unchecked:
            return records.decode(record, data, f"{self.name}, row {row}", as_mask=as_mask)
        pixels = images.examine_rest(self.name_of(row), data, record, with_pixels)
        self._verdicts[row] = SOUND
        return pixels

    def name_of(self, row: int) -> str:
        """Returns the file that a row came from, as far as the column knows."""
        if self.records.file_size[row]:
            return os.fsdecode(self.entry(row).stored)
        if self.names is None:
            return f"{self.name}, row {row}"
        return self.names.take(np.array([row]))[0].decode()

    @property
    def _verdicts(self) -> np.ndarray:
        """uint8 `[N]`: what the check of each row has found, or 0 before it."""
        if "verdicts" not in vars(self):
            vars(self).setdefault("verdicts", np.zeros(len(self), np.uint8))
        return vars(self)["verdicts"]

    def _read(self, row: int) -> EncodedImage:
        """Returns a row with the image's own bytes, which are checked against its checksum."""
        record, data, checksum = self.entry(row)
        file = None
        if record.file_size:
            file = LooseFile(os.fsdecode(data), record.file_size, record.file_mtime_ns)
            data = file.bytes_from(0).tobytes()
        image = EncodedImage.of(record, data)
        if self.checksums is not None and image.checksum != checksum:
            raise file.changed("its content is different") if file else self.damaged(row)
        return image

    def take(self, rows: np.ndarray) -> np.ndarray:
        taken = np.empty(len(rows), object)
        for place, row in enumerate(rows.tolist()):
            taken[place] = np.require(self.decode(row), self.spec.dtype, "W")
        return taken

    def summary(self, rows: np.ndarray) -> np.ndarray:
        if self.checksums is not None:
            return as_summary(self.checksums.values[rows])
        return as_summary([row_checksum(self.entry(row).stored) for row in rows.tolist()])

    def layout(self) -> KernelLayout:
        checksums = None if self.checksums is None else self.checksums.values
        buffers = self.blob.store.ranges if isinstance(self.blob.store, Scattered) else None
        return KernelLayout(self.index.values, self.blob.values, checksums, buffers=buffers)

    @property
    def fetched(self) -> FetchedBytes | None:
        return self.blob.fetched

    def ranges(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        extents = self.checked_ranges(rows, self.index.values[rows, :2], len(self.blob))
        return self.blob.offset + extents[:, 0], extents[:, 1]

    def holding(self, rows: np.ndarray, contents: Sequence[Any]) -> "Encoded":
        index, store = self.index.values[rows], Scattered(contents)
        index[:, 0], index[:, 1] = store.offsets[: len(rows)], list(map(len, contents))
        blob = Dense.of_bytes(self.name, store, store.size)
        # The rows were compared with their checksums when they were fetched.
        index_column = self.index.with_rows(rows, index)
        held = dataclasses.replace(self, index=index_column, blob=blob, checksums=None)
        vars(held).update({"verdicts": self._verdicts} if self.unchecked else {})
        return held
