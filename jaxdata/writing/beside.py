"""Encodes what a written batch has beside its image files: masks, further images and maps."""

import dataclasses
from typing import Any

import numpy as np

from jaxdata.codecs import images, maps, masks
from jaxdata.codecs.records import PNG_16, EncodedImage, Record, Seen
from jaxdata.codecs.survey import Survey
from jaxdata.data.columns import FieldSpec
from jaxdata.data.encoded import KINDS
from jaxdata.data.fields import LABELS, is_scalar
from jaxdata.data.masks import MASK_KINDS
from jaxdata.errors import DataError
from jaxdata.parallel import ordered_map

# A writer knows the earlier rows only by their spec, so a 16-bit map must differ from a mask there.
SPECS = KINDS | {"map16": FieldSpec((None, None), np.dtype(">u2"))}


@dataclasses.dataclass(frozen=True)
class FileRows:
    """The files of one field of a batch, and the kind of encoded column that they go into."""

    kind: str
    rows: list[EncodedImage]

    def __len__(self) -> int:
        return len(self.rows)


def are_files(
    field: str, values: Any, image: list[EncodedImage], earlier: FieldSpec | None
) -> bool:
    """Tells whether a field is stored as files, like the `image`, so that it may vary in size."""
    if earlier:
        return earlier in SPECS.values() and not is_scalar(values)
    is_list = isinstance(values, list | tuple) or getattr(values, "dtype", None) == np.dtype(object)
    if not is_list or field in LABELS:
        return False
    if _is_file(first := values[0]):
        return field == "mask" or maps.is_image_file(bytes(first))
    if field == "mask":
        return np.ndim(first) == 2
    is_plane = isinstance(first, np.ndarray) and first.ndim in (2, 3) and first.shape[2:] <= (4,)
    return is_plane and bool(maps.scale_of(first.shape, image[0].record[2:4]))


def checked_rows(
    name: str,
    field: str,
    values: Any,
    image: list[EncodedImage],
    earlier: FieldSpec | None,
    survey: Survey,
) -> FileRows:
    """Encodes a field whose rows are each the bytes of a file, or an array."""
    are_masks = earlier in MASK_KINDS if earlier else field == "mask"

    def encoded(row: int) -> tuple[EncodedImage, Seen]:
        where = f"{field!r} in row {row} of the batch for {name}"
        try:
            return (_mask if are_masks else _further)(where, values[row], image[row].record)
        except images.BadImageError as error:
            raise DataError(f"{error.args[0]}. Replace it, or leave its row out.") from None

    rows = []
    for file, seen in ordered_map(encoded, range(len(image))):
        survey.add(field, seen)
        rows.append(file)
    if are_masks:
        is_wide = earlier == KINDS["mask16"] or any(row.record.kind == PNG_16 for row in rows)
        return FileRows("mask16" if is_wide else "mask8", rows)
    kinds = [maps.KINDS.get(row.record.kind, "image") for row in rows]
    for row in (row for row, kind in enumerate(kinds) if kind != kinds[0]):
        raise DataError(
            f"{name}: {field!r} is {KINDS[kinds[row]]} in row {row} of the batch, but "
            f"{KINDS[kinds[0]]} in row 0. Convert it to match."
        )
    return FileRows(kinds[0], rows)


def _mask(name: str, value: Any, image: Record) -> tuple[EncodedImage, Seen]:
    if not _is_file(value):
        masks.require_size(name, np.shape(value), image, "in that row")
        return masks.encode(name, np.asarray(value)), 0
    found = masks.examine(name, bytes(value), image)
    return EncodedImage.of(found.record, found.data), found.seen


def _further(name: str, value: Any, image: Record) -> tuple[EncodedImage, Seen]:
    if _is_file(value):
        data = bytes(value)
        found = maps.examine(name, data, image) or images.examine(name, data, kept_pixels=0)
    else:
        found = maps.encode(name, np.asarray(value))
    return EncodedImage.of(found.record, found.data), found.seen


def _is_file(value: Any) -> bool:
    return isinstance(value, bytes | bytearray | memoryview)
