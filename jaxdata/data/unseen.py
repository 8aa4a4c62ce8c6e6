"""Defines `Unseen`, a column of images whose sizes and kinds are known only once they are fetched.

Remote parquet without a shared index gives such columns. Holding some rows examines them as a scan
would, except that an ordinary image file is not decoded, and gives a plain `Encoded` column.
"""

import dataclasses
import functools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdata.codecs import glance, images, maps, masks
from jaxdata.codecs.images import Conversion
from jaxdata.codecs.records import PNG, PNG_16, EncodedImage, Examined, Record
from jaxdata.codecs.survey import Survey
from jaxdata.data.columns import Dense, chunks
from jaxdata.data.encoded import DAMAGED, PLAUSIBLE, SOUND, Encoded
from jaxdata.data.holding import Wanted, fetch_now
from jaxdata.errors import DataError, warn_once
from jaxdata.io.byte_stores import Scattered
from jaxdata.parallel import ordered_map

_BRIGHT = 1 << 14  # A 16-bit image that reaches this value shows that all of its bits are in use.
_LOST = Examined(Record(0, 1, 1, 1, PNG), b"\0")
_INDEX_IT = "Make an index with `jaxdata index --out=FOLDER`, and load with index=FOLDER"
_SURVEYING = threading.Lock()


@dataclasses.dataclass(frozen=True, eq=False)
class Unseen(Encoded):
    """Images or masks whose `index` has only a guess of their length.

    Attributes:
      numbers: int64 `[N]`, each row's offset in the fetched store, which counts rows and not bytes.
      conversion: How pixels become 8-bit RGB.
      headers_only: Whether the load has `check="headers"`, which keeps a JPEG with a harmless
        fault as it is.
      images: For masks and maps, their images, which may decide their size and orientation.
      coordinates: The fields that would be wrong beside an image that is turned upright.
      is_thorough: Whether every image is examined in full, as a scan does.
    """

    BY_ROW = (*Encoded.BY_ROW, "numbers", "images")  # type: ignore[assignment]

    _: dataclasses.KW_ONLY
    numbers: Dense
    conversion: Conversion
    headers_only: bool = False
    coordinates: tuple[str, ...] = ()
    is_thorough: bool = False
    images: "Unseen | None" = None

    def ranges(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.numbers.values[rows], self.index.values[rows, 1]

    def holding(self, rows: np.ndarray, contents: Sequence[Any], beside: Any = None) -> Encoded:
        """Examines the rows. Masks need the held column of their images as `beside`."""
        rows, firsts = np.unique(rows, return_index=True)
        pairs = zip(rows.tolist(), firsts.tolist(), strict=True)
        files = [self._refetched.get(row, contents[first]) for row, first in pairs]
        index, verdicts = glance.jpeg_records(files), self._verdicts
        if beside is not None or self.is_thorough:
            index[:] = 0
        is_settled = index[:, 5] > 0
        if self.unchecked == "raise":
            verdicts[rows[is_settled & (verdicts[rows] == 0)]] = PLAUSIBLE
        others = np.flatnonzero(~is_settled | ~np.isin(verdicts[rows], (SOUND, PLAUSIBLE))).tolist()
        examined = ordered_map(
            lambda n: self._examined(int(rows[n]), bytes(files[n]), beside), others, 4
        )
        for n, found in zip(others, examined, strict=False):
            index[n], files[n] = found.record, found.data
        for row in rows[index[:, 5] != 1][:1] if self.coordinates else ():
            raise DataError(
                f"{self.name}, row {row} is turned upright by its EXIF orientation, and "
                f"{list(self.coordinates)} may be coordinates, which only an index can turn with "
                f"it. {_INDEX_IT}. If they are on the upright images, name them in fields= and "
                "pass boxes=[]."
            )
        store = Scattered(files)
        index[:, 0], index[:, 1] = store.offsets[: len(rows)], list(map(len, files))
        blob = Dense.of_bytes(self.name, store, store.size)
        index_column = self.index.with_rows(rows, index)
        held = Encoded(self.name, self.kind, index_column, blob, unchecked=self.unchecked)
        vars(held)["verdicts"] = verdicts
        return held

    def _examined(self, row: int, data: bytes, beside: Encoded | None) -> Examined:
        """Examines a file for which a glance is not enough, and notes the verdict."""
        name = f"{self.name}, row {row}"
        examine = self._image if beside is None else functools.partial(self._mask, beside)
        if self._verdicts[row] == DAMAGED:
            return _LOST
        try:
            if not data:
                raise images.BadImageError(f"{name} holds no image")
            try:
                return examine(name, row, data)
            except images.BadImageError:  # The damage may have happened on the way.
                store: Any = self.fetched
                data = store.read(self.numbers.values[row], len(data))
                found, self._refetched[row] = examine(name, row, data), data
                return found
        except images.BadImageError as error:
            if self.unchecked != "mask":
                raise
            self._verdicts[row] = DAMAGED
            warn_once(f"{error.args[0]}. Batches mask its row, as skip_damaged=True asks.")
            return _LOST

    def _image(self, name: str, row: int, data: bytes) -> Examined:
        is_intact = not self.is_thorough and glance.is_intact(data)
        if not (is_intact or self.headers_only):
            found = images.examine(name, data, self.conversion, 0)
            self._verdicts[row] = SOUND
        else:
            found = images.examine_header(name, data, self.conversion)
            # To mask a row, its verdict must not depend on the crop, so it is decoded in full.
            if is_intact and self.unchecked == "raise":
                self._verdicts[row] = self._verdicts[row] or PLAUSIBLE
            elif self._verdicts[row] != SOUND:
                images.examine_rest(name, found.data, found.record, with_pixels=False)
                self._verdicts[row] = SOUND
        if isinstance(found.seen, int) and 0 < found.seen < _BRIGHT:
            raise DataError(
                f"{name} is a 16-bit image with no value above {found.seen:,}, and without an "
                "index the others are not known. Pass bits=16 if it is that dark, or the number of "
                "bits that the images use, such as bits=12."
            )
        return found

    def _mask(self, beside: Encoded, name: str, row: int, data: bytes) -> Examined:
        if not beside.are_sound(np.array([row]), 1)[0]:
            self._verdicts[row] = DAMAGED
            return _LOST
        image = beside.entry(row).record
        if self.own_role == "map":
            own = maps.examine(name, data, image)
            if own is None or maps.KINDS.get(own.record.kind) != self.kind:
                raise DataError(f"{name} is not {self.spec} like the first maps. Save all alike.")
            self._verdicts[row] = SOUND
            return own
        found = masks.examine(name, data, image)
        if found.record.kind == PNG_16 and self.kind == "mask8":
            raise DataError(f"{name} is a 16-bit mask, but the first ones have 8. {_INDEX_IT}.")
        with _SURVEYING:
            self._survey.add("mask", found.seen)
        self._verdicts[row] = SOUND
        return found

    @functools.cached_property
    def _refetched(self) -> dict[int, bytes]:
        """The rows that were sound only when fetched again. The cache may have the damaged copy."""
        return {}

    @functools.cached_property
    def _survey(self) -> Survey:
        """The palettes of the masks that this process has met."""
        return Survey()

    def _now(self, rows: Any) -> Any:
        """Fetches some rows, and gives the held column that has them."""
        rows = np.atleast_1d(rows)
        if not len(rows):
            return self.holding(rows, [])
        return fetch_now([Wanted(self, rows, np.zeros_like(rows))])[self]

    def _in_pieces(self, method: str, rows: np.ndarray) -> np.ndarray:
        """Calls a method of the held column on rows, which are fetched some at a time."""
        pieces = [rows[some] for some in chunks(len(rows), int(self.index.values[0, 1]) // 16)]
        return np.concatenate([getattr(self._now(x), method)(x) for x in pieces or [rows]])

    def sizes(self, rows: np.ndarray) -> np.ndarray:
        return self._in_pieces("sizes", rows)

    def summary(self, rows: np.ndarray) -> np.ndarray:
        # A scan converts a JPEG with a harmless fault, and the checksum is that of the result.
        return dataclasses.replace(self, is_thorough=True)._in_pieces("summary", rows)

    def are_sound(self, rows: np.ndarray, threads: int) -> np.ndarray:
        return self._now(rows).are_sound(rows, threads)

    def entry(self, row: int) -> EncodedImage:
        return self._now(row).entry(row)

    def read(self, row: int) -> EncodedImage:
        return self._now(row).read(row)

    def decode(self, row: int, with_pixels: bool = True) -> Any:
        return self._now(row).decode(row, with_pixels)
