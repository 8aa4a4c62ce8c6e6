"""Encodes the masks that are written beside images: those of a pack, and those of a batch."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxdata.codecs import images, masks, tiles
from jaxdata.codecs.records import PNG_16, EncodedImage
from jaxdata.data.columns import Column, FieldSpec
from jaxdata.data.encoded import KINDS, Encoded
from jaxdata.data.fields import is_scalar
from jaxdata.data.source import Source, table_of
from jaxdata.errors import DataError
from jaxdata.parallel import ordered_map

_KIND_OF = {KINDS[kind]: kind for kind in ("mask8", "mask16")}


class MaskEncoder(NamedTuple):
    """How a field of masks is stored: its kind of encoded column, and what makes a row's PNG."""

    kind: str
    encode: Callable[[Column, int], EncodedImage]


@dataclasses.dataclass(frozen=True)
class MaskRows:
    """The encoded masks of one batch, and the kind of encoded column that they go into."""

    kind: str
    rows: list[EncodedImage]

    def __len__(self) -> int:
        return len(self.rows)


def mask_fields(source: Source) -> list[str]:
    """The fields that were read as masks, or that have one integer for each pixel of the image."""

    def is_mask(spec: FieldSpec) -> bool:
        is_plane = len(spec.shape) >= 2 and spec.shape[2:] in ((), (1,))
        return is_plane and spec.dtype.kind in "iub" and (source.sizes == spec.shape[:2]).all()

    specs = source.spec.items()
    return [k for k, spec in specs if k != "image" and (spec in _KIND_OF or is_mask(spec))]


def shrinking(source: Source, max_side: int | None) -> dict[str, MaskEncoder]:
    """For each field of masks, what shrinks a row as a pack shrinks its image."""
    if max_side is None or source.sizes.max(initial=0) <= max_side:
        return {}
    table, found = table_of(source), {}
    for field in mask_fields(source):
        view = table.views[field]
        encode = functools.partial(_shrunk_row, f"{field!r} of {table.name}", max_side)
        found[field] = MaskEncoder("mask8" if view.spec.dtype.itemsize == 1 else "mask16", encode)
    return found


def are_masks(field: str, values: Any, earlier: FieldSpec | None) -> bool:
    """Whether a batch's field beside encoded images holds masks, which may vary in size."""
    if earlier:
        return earlier in _KIND_OF and not is_scalar(values)
    is_list = isinstance(values, list | tuple) or getattr(values, "dtype", None) == np.dtype(object)
    return field == "mask" and is_list and (_is_file(values[0]) or np.ndim(values[0]) == 2)


def checked_rows(
    name: str, field: str, values: Any, beside: list[EncodedImage], earlier: FieldSpec | None
) -> MaskRows:
    """Encodes a batch's masks, each the bytes of a file or an array, for the images `beside`."""

    def encoded(row: int) -> EncodedImage:
        where, image = f"{field!r} in row {row} of the batch for {name}", beside[row].record
        if not _is_file(values[row]):
            masks.require_size(where, np.shape(values[row]), image, "in that row")
            return masks.encode(where, np.asarray(values[row]))
        try:
            record, data, _ = masks.examiner(image, "in that row")(where, bytes(values[row]))
        except images.BadImageError as error:
            raise DataError(f"{error.args[0]}. Replace it, or leave its row out.") from None
        return EncodedImage.of(record, data)

    rows = list(ordered_map(encoded, range(len(beside))))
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
