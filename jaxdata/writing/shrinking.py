"""Shrinks what lies on the images of a pack, so that its size still corresponds to theirs.

A field whose rows are all k times as high and wide as their images stays so. RGB images are
resampled like the image. Masks and maps keep their values, by nearest neighbour.
"""

import functools
import json
from collections.abc import Callable
from typing import NamedTuple, NoReturn

import numpy as np

from jaxdata.codecs import maps, masks, tiles
from jaxdata.codecs.records import EncodedImage
from jaxdata.data.columns import Column
from jaxdata.data.encoded import Encoded
from jaxdata.data.masks import mask_fields
from jaxdata.data.source import Source, image_sizes, name_of, table_of
from jaxdata.errors import DataError


class FieldEncoder(NamedTuple):
    """How a pack stores a field: its kind of encoded column, and what makes a row's file."""

    kind: str
    encode: Callable[[Column, int], EncodedImage]


def followers(
    source: Source, max_side: int | None, encode: Callable[..., EncodedImage]
) -> dict[str, FieldEncoder]:
    """For each field that lies on the image, what shrinks a row as `encode` shrinks the image."""
    if max_side is None or source.sizes.max(initial=0) <= max_side:
        return {}
    found, planes = {}, mask_fields(source)
    for field, (shape, dtype) in source.spec.items():
        if field == "image" or not (scale := 1 if field in planes else _scale(source, field)):
            continue
        title = f"{field!r} of {name_of(source)}"
        shrink = functools.partial(_nearest, title, max_side, scale, field in planes)
        if field in planes:
            found[field] = FieldEncoder(f"mask{min(dtype.itemsize, 2) * 8}", shrink)
        elif shape[2:] == (3,) and dtype == np.uint8:
            found[field] = FieldEncoder("image", functools.partial(encode, scale=scale))
        elif len(shape) <= 3 and shape[2:] <= (4,) and dtype.kind in "biuf":
            pixel = maps.encode(title, np.zeros((1, 1, *shape[2:]), dtype))
            found[field] = FieldEncoder(maps.KINDS[pixel.record.kind], shrink)
        else:
            problem = f"lies on the image, but is {source.spec[field]}"
            _refuse(source, field, f"{problem}, and a pack shrinks maps of up to 4 channels")
    return found


def _scale(source: Source, field: str) -> int:
    """Returns how many times its image's size a field has, or 0 if it does not lie on the image."""
    view = table_of(source).views[field]
    is_file = isinstance(view.parts[0].decoded_from or view.parts[0], Encoded)
    if not is_file and (len(view.spec.shape) < 2 or None in view.spec.shape):
        return 0
    own, sizes = view.collect(range(len(view)), image_sizes), source.sizes
    scales = _multiples(own, sizes)
    if scales[0] and not np.ptp(scales):
        return int(scales[0])
    # Unrelated pictures correspond in a few rows by chance. Smaller arrays are latents and such.
    if (scales | (_multiples(sizes, own) if is_file else 0)).astype(bool).mean() >= 0.5:
        row = int(np.argmax(scales != max(np.bincount(scales).argmax(), 1)))
        found, image = ("x".join(map(str, x[row])) for x in (own, sizes))
        problem = f"is {found} in row {row}, beside an image of {image}, and a pack can shrink both"
        _refuse(source, field, f"{problem} only if all rows have one whole multiple of that size")
    return 0


def _multiples(sizes: np.ndarray, units: np.ndarray) -> np.ndarray:
    """`maps.scale_of` for the sizes `[N, 2]` of many rows."""
    scales = sizes[:, 0] // units[:, 0]
    return np.where((sizes == units * scales[:, None]).all(axis=1), scales, 0)


def _refuse(source: Source, field: str, problem: str) -> NoReturn:
    others = json.dumps({"fields": [k for k in source.spec if k not in ("image", field)]})
    raise DataError(
        f"{name_of(source)}: {field!r} {problem}. Leave out --max_side, or leave out the field "
        f"with --options='{others}'"
    )


def _nearest(
    title: str, max_side: int, scale: int, is_mask: bool, column: Column, row: int
) -> EncodedImage:
    if isinstance(column, Encoded) and column.sizes(np.array([row])).max() <= scale * max_side:
        return column.read(row)
    values, name = column.take(np.array([row]))[0], f"{title}, row {row},"
    size = tiles.shrunk_size(len(values), values.shape[1], max_side, scale)
    # Each new pixel takes the value of the old one beneath its centre.
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new)
        for old, new in zip(values.shape[:2], size, strict=True)
    )
    values = values[rows][:, columns]
    if is_mask:
        return masks.encode(name, values.reshape(size))
    return EncodedImage.of(*maps.encode(name, values)[:2])
