"""Encodes the masks of a batch that is written, and shrinks those of a pack with their images."""

import dataclasses
import functools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxdata.codecs import images, masks, tiles
from jaxdata.codecs.records import PNG_16, EncodedImage, Seen
from jaxdata.codecs.survey import Survey
from jaxdata.data.columns import Column, FieldSpec
from jaxdata.data.encoded import KINDS, Encoded
from jaxdata.data.fields import is_scalar
from jaxdata.data.masks import MASK_KINDS, has_sizes, mask_fields
from jaxdata.data.source import Source, table_of
from jaxdata.errors import DataError
from jaxdata.parallel import ordered_map


class FieldEncoder(NamedTuple):
    """How a pack stores a field: its kind of encoded column, and what makes a row's file."""

    kind: str
    encode: Callable[[Column, int], EncodedImage]


@dataclasses.dataclass(frozen=True)
class MaskRows:
    """The encoded masks of one batch, and the kind of encoded column that they go into."""

    kind: str
    rows: list[EncodedImage]

    def __len__(self) -> int:
        return len(self.rows)


def shrinking(
    source: Source, max_side: int | None, encode: Callable[[Column, int], EncodedImage]
) -> dict[str, FieldEncoder]:
    """For each field that lies on the image, what shrinks a row as `encode` shrinks the image."""
    if max_side is None or source.sizes.max(initial=0) <= max_side:
        return {}
    table, found, planes = table_of(source), {}, mask_fields(source)
    for field, view in table.views.items():
        if field in planes:
            shrink = functools.partial(_shrunk_row, f"{field!r} of {table.name}", max_side)
            found[field] = FieldEncoder(f"mask{min(view.spec.dtype.itemsize, 2) * 8}", shrink)
        elif field != "image" and has_sizes(view, source.sizes):
            if view.spec.shape[2:] != (3,) or view.spec.dtype != np.uint8:
                others = json.dumps(
                    {"fields": [k for k in table.views if k not in ("image", field)]}
                )
                raise DataError(
                    f"{table.name}: {field!r} has the size of the image, but is {view.spec}, and a "
                    "pack shrinks only RGB images and masks. Leave out --max_side, or leave out "
                    f"the field with --options='{others}'"
                )
            found[field] = FieldEncoder("image", encode)
    return found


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


def _shrunk_row(name: str, max_side: int, column: Column, row: int) -> EncodedImage:
    if isinstance(column, Encoded):
        record = column.entry(row).record
        if max(record.height, record.width) <= max_side:
            return column.read(row)
    ids = column.take(np.array([row]))[0]
    ids = ids.reshape(ids.shape[:2])
    size = tiles.shrunk_size(len(ids), ids.shape[1], max_side)
    # Each new pixel takes the class of the old one beneath its centre.
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new)
        for old, new in zip(ids.shape, size, strict=True)
    )
    return masks.encode(f"{name}, row {row},", ids[rows][:, columns])
