"""Encodes the masks of a batch that is written."""

import dataclasses
from typing import Any

import numpy as np

from jaxdata.codecs import images, masks
from jaxdata.codecs.records import PNG_16, EncodedImage, Seen
from jaxdata.codecs.survey import Survey
from jaxdata.data.columns import FieldSpec
from jaxdata.data.encoded import KINDS
from jaxdata.data.fields import is_scalar
from jaxdata.data.masks import MASK_KINDS
from jaxdata.errors import DataError
from jaxdata.parallel import ordered_map


@dataclasses.dataclass(frozen=True)
class MaskRows:
    """The encoded masks of one batch, and the kind of encoded column that they go into."""

    kind: str
    rows: list[EncodedImage]

    def __len__(self) -> int:
        return len(self.rows)


def are_masks(field: str, values: Any, earlier: FieldSpec | None) -> bool:
    """Whether a batch's field beside encoded images holds masks, which may vary in size."""
    if earlier:
        return earlier in MASK_KINDS and not is_scalar(values)
    is_list = isinstance(values, list | tuple) or getattr(values, "dtype", None) == np.dtype(object)
    return field == "mask" and is_list and (_is_file(values[0]) or np.ndim(values[0]) == 2)


def checked_rows(
    name: str,
    field: str,
    values: Any,
    beside: list[EncodedImage],
    earlier: FieldSpec | None,
    survey: Survey,
) -> MaskRows:
    """Encodes a batch's masks, each the bytes of a file or an array, for the images `beside`."""

    def encoded(row: int) -> tuple[EncodedImage, Seen]:
        where, image = f"{field!r} in row {row} of the batch for {name}", beside[row].record
        if not _is_file(values[row]):
            masks.require_size(where, np.shape(values[row]), image, "in that row")
            return masks.encode(where, np.asarray(values[row])), 0
        try:
            found = masks.examiner(image, "in that row")(where, bytes(values[row]))
        except images.BadImageError as error:
            raise DataError(f"{error.args[0]}. Replace it, or leave its row out.") from None
        return EncodedImage.of(found.record, found.data), found.seen

    rows = []
    for mask, seen in ordered_map(encoded, range(len(beside))):
        survey.add(field, seen)
        rows.append(mask)
    is_wide = earlier == KINDS["mask16"] or any(row.record.kind == PNG_16 for row in rows)
    return MaskRows("mask16" if is_wide else "mask8", rows)


def _is_file(value: Any) -> bool:
    return isinstance(value, bytes | bytearray | memoryview)
