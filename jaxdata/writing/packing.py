"""Writes a pack: a saved source whose images are kept as they are or encoded again in tiles.

What lies on the images shrinks with them. A field whose rows are all k times as high and wide as
their images stays so. RGB images are resampled like the image. Masks and maps keep their values, by
nearest neighbour.
"""

import dataclasses
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import numpy as np

from jaxdata.codecs import maps, masks, tiles
from jaxdata.codecs.records import JPEG, LARGE_PIXELS, EncodedImage, Record
from jaxdata.data.columns import Column
from jaxdata.data.encoded import Encoded
from jaxdata.data.masks import mask_fields
from jaxdata.data.orientations import require_turned_alike
from jaxdata.data.source import Source, columns_of, image_sizes, name_of, table_of
from jaxdata.errors import DataError
from jaxdata.io import disk
from jaxdata.store.array_writer import new_store
from jaxdata.writing import saving
from jaxdata.writing.saving import FieldEncoder


def pack(
    source: Source,
    path: Path,
    *,
    max_side: int | None,
    quality: int | None,
    ray: str | None = None,
    is_staged: bool = False,
) -> None:
    """Writes `source` to `path`, and continues an earlier attempt at the same job.

    With `ray`, the cluster at that address reads and encodes the images. Only this process writes.
    A pack that `is_staged` for an upload keeps its journal, so a failed upload costs no encoding.
    """
    table, tiled = table_of(source), max_side is not None or quality is not None
    image = source.spec.get("image")
    if tiled and (image is None or image.shape[2] != 3):
        raise DataError(
            f"{table.name}: tiles need RGB images, found {image}. "
            "Leave out --max_side and --quality."
        )
    for field in source.spec if tiled else ():  # Tiles are upright, so nothing could tell later.
        require_turned_alike(source, field)

    encode = functools.partial(in_tiles, max_side, quality or 90)
    remade = {"image": FieldEncoder("image", encode)} if tiled else {}
    remade |= _followers(source, max_side, encode)
    versions = [[part.version for part in parts] for parts in columns_of(source).values()]
    job = disk.digest(table.fingerprint, source.class_names, versions, max_side, quality)
    with new_store(path, job=job) as out:
        out.meta["skipped"] = list(table.notes.skipped)
        saving.write_source(out, source, remade, ray)
    if is_staged:
        out.checkpoint()


def in_tiles(
    max_side: int | None, quality: int, column: Column, row: int, scale: int = 1
) -> EncodedImage:
    """One image as a pack with these options stores it. A further image may have a `scale`."""
    if not isinstance(column, Encoded):
        return tiles.encode_tiles(column.take(np.array([row]))[0], max_side, quality, scale)
    record, pixels = Record(*column.index.values[row].tolist()), None
    if (
        max_side
        and scale == 1
        and record.kind == JPEG
        and record.height * record.width > LARGE_PIXELS
    ):
        # This decoding checks all of the file, so an unchecked one need not be checked first.
        data = dataclasses.replace(column, unchecked=None).read(row).stored
        pixels = tiles.shrunk_jpeg(record, data, max_side)
    pixels = column.decode(row) if pixels is None else pixels
    return tiles.encode_tiles(pixels, max_side, quality, scale)


def _followers(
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
