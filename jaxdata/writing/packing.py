"""Writes a pack: a saved source whose images are kept as they are or encoded again in tiles."""

import dataclasses
import functools
from pathlib import Path

import numpy as np

from jaxdata.codecs import tiles
from jaxdata.codecs.records import JPEG, LARGE_PIXELS, EncodedImage, Record
from jaxdata.data.columns import Column
from jaxdata.data.encoded import Encoded
from jaxdata.data.orientations import require_turned_alike
from jaxdata.data.source import Source, columns_of, table_of
from jaxdata.errors import DataError
from jaxdata.io import disk
from jaxdata.store.array_writer import new_store
from jaxdata.store.manifest import MANIFEST
from jaxdata.store.reader import open_store
from jaxdata.writing import saving


def pack(
    source: Source,
    path: Path,
    *,
    max_side: int | None,
    quality: int | None,
    ray: str | None = None,
    receipt: Path | None = None,
) -> None:
    """Writes `source` to `path`, and continues an earlier attempt at the same job.

    With `ray`, the cluster at that address reads and encodes the images. Only this process writes.
    The file `receipt` records a finished pack, so that one whose upload failed is not made again.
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

    encode = functools.partial(in_tiles, max_side, quality or 90) if tiled else None
    versions = [[part.version for part in parts] for parts in columns_of(source).values()]
    job = disk.digest(table.fingerprint, source.class_names, versions, max_side, quality)
    if receipt and _is_finished(path, job, receipt):
        return
    with new_store(path, job=job) as out:
        out.meta["skipped"] = list(table.notes.skipped)
        saving.write_source(out, source, encode, ray, max_side)
    if receipt:
        receipt.write_bytes(job.encode() + (path / MANIFEST).read_bytes())


def _is_finished(path: Path, job: str, receipt: Path) -> bool:
    """Whether `path` still holds the whole pack that `job` made."""
    try:
        if receipt.read_bytes() != job.encode() + (path / MANIFEST).read_bytes():
            return False
        open_store(path)
    except (OSError, DataError):
        return False
    return True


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
