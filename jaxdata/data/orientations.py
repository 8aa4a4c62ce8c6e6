"""Finds pairs of images of which one has lost its EXIF orientation.

Most tools drop that tag when they write a copy of a photograph. Some first turn the pixels upright
and others do not, and after a half turn or a mirror the sizes do not tell which. The pixels do.
"""

import numpy as np
from PIL import Image

from jaxdata.codecs.records import upright
from jaxdata.data.columns import Column
from jaxdata.data.encoded import Encoded
from jaxdata.data.source import Source, name_of, table_of
from jaxdata.data.unseen import Unseen
from jaxdata.errors import DataError

_COMPARED_ROWS, _THUMBNAIL = 8, (16, 16)
_ALIKE, _MARGIN = 0.8, 0.1  # Correlations of two thumbnails.
_UNDOING = {6: 8, 8: 6}  # Every other orientation undoes itself.


def require_turned_alike(source: Source, field: str) -> None:
    """Raises if a further image matches `image` as both are stored, but not when they are upright.

    It decodes a few of the rows whose two files differ in their orientation.
    """
    views = [table_of(source).views[name] for name in ("image", field)]
    are_images = all(x.spec.dtype == np.uint8 and x.spec.shape[2:] in ((1,), (3,)) for x in views)
    if not are_images or any(isinstance(part, Unseen) for x in views for part in x.parts):
        return
    codes = np.stack([view.collect(range(len(view)), _orientations) for view in views], axis=1)
    rows = np.flatnonzero(codes[:, 0] != codes[:, 1])
    for row in rows[:: len(rows) // _COMPARED_ROWS + 1].tolist():
        places = [view.locate(row) for view in views]
        if not all(x.are_sound(np.array([n]), 1)[0] for x, n in places if isinstance(x, Encoded)):
            continue
        shown = [_thumbnail(column.take(np.array([n]))[0]) for column, n in places]
        stored = [upright(x, _UNDOING.get(k, k)) for x, k in zip(shown, codes[row], strict=True)]
        if np.vdot(*stored) > max(_ALIKE, float(np.vdot(*shown)) + _MARGIN):
            files = ((x, n) for column, n in places if (x := _files(column)))
            names = " and ".join(x.name_of(n) for x, n in files if x.records.file_size[n])
            raise DataError(
                f"{name_of(source)}, row {row}{names and f' ({names})'}: 'image' has the EXIF "
                f"orientation {codes[row, 0]} and {field!r} has {codes[row, 1]}, but their pixels "
                "match as they are stored, so one would be turned against the other. Call "
                "Pillow's ImageOps.exif_transpose on a photograph before you make its copy."
            )


def _files(column: Column) -> Encoded | None:
    found = column.decoded_from or column
    return found if isinstance(found, Encoded) else None


def _orientations(column: Column, rows: np.ndarray) -> np.ndarray:
    files = _files(column)
    return np.ones(len(rows), np.int64) if files is None else files.records.orientation[rows]


def _thumbnail(pixels: np.ndarray) -> np.ndarray:
    """Returns a small grey square with a mean of 0 and a norm of 1, unless it is flat."""
    grey = Image.fromarray(np.ascontiguousarray(pixels[..., pixels.shape[2] // 2]))
    values = np.asarray(grey.resize(_THUMBNAIL, Image.Resampling.BOX), float)
    values -= values.mean()
    return values / max(float(np.linalg.norm(values)), 1)
