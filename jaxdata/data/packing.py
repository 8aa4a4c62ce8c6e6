"""Writes a pack: a saved source whose images are kept as they are or encoded again in tiles."""

import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxdata import cluster
from jaxdata.codecs import tiles
from jaxdata.codecs.records import EncodedImage
from jaxdata.data import saved
from jaxdata.data.encoded import Encoded
from jaxdata.data.source import Source, columns_of, table_of
from jaxdata.data.views import View
from jaxdata.errors import DataError
from jaxdata.parallel import ordered_map
from jaxdata.storage import cache
from jaxdata.storage.writer import writing

_TASK_ROWS = 64  # Enough to outweigh the cost of a Ray task, and some megabytes of result.


def pack(
    source: Source, path: Path, *, max_side: int | None, quality: int | None, ray: str | None = None
) -> None:
    """Writes `source` to `path`, and continues an earlier attempt at the same job.

    With `ray`, the cluster at that address reads and encodes the images. Only this process writes.
    """
    table, tiled = table_of(source), max_side is not None or quality is not None
    image = source.spec.get("image")
    if tiled and (image is None or image.shape[2] != 3):
        raise DataError(
            f"{table.name}: tiles need RGB images, found {image}. "
            "Leave out --max_side and --quality."
        )

    encode: saved.Encoder | None = None
    if tiled:
        encode = functools.partial(_in_tiles, table.views["image"], max_side, quality or 90)
    map_rows: saved.RowMap = ordered_map if ray is None else functools.partial(_map_on_ray, ray)
    versions = [[part.version for part in parts] for parts in columns_of(source).values()]
    job = cache.digest(table.fingerprint, source.class_names, versions, max_side, quality)
    with writing(path, job=job) as out:
        out.meta["skipped"] = list(table.notes.skipped)
        saved.write_source(out, source, encode, map_rows)


def _in_tiles(view: View, max_side: int | None, quality: int, row: int) -> EncodedImage:
    column, local = view.locate(row)
    is_encoded = isinstance(column, Encoded)
    pixels = column.decode(local) if is_encoded else column.take(np.array([local]))[0]
    return tiles.encode_tiles(pixels, max_side, quality)


def _map_on_ray(address: str, function: Callable[[int], Any], rows: range) -> Iterator[Any]:
    tasks = (rows[first : first + _TASK_ROWS] for first in range(0, len(rows), _TASK_ROWS))
    results = cluster.ordered_map(address, lambda some: list(map(function, some)), tasks)
    return itertools.chain.from_iterable(results)
