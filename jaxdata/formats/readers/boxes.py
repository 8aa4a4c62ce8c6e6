"""Keeps the boxes of a record on their objects when the image is turned upright."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxdata.codecs import images
from jaxdata.data.source import Source, with_roles
from jaxdata.formats import meaning
from jaxdata.formats.readers.examples import ImageFile

# Boxes from 0 to 1 often reach a little past the image. Larger numbers count pixels.
_MOST_RELATIVE = 1.5
_ROWS_JUDGED = 256


def upright(boxes: Any, image: Any, stated: tuple[int, ...] = ()) -> Any:
    """Applies an image file's EXIF orientation to `(ymin, xmin, ymax, xmax)`, as `[..., 4]`.

    As with masks, they were drawn on the stored pixels, unless only the upright image has the
    `stated` height and width.
    """
    if not (isinstance(image, ImageFile) and np.size(boxes)):
        return boxes
    if image.data.startswith(b"\xff\xd8") and not any(x in image.data for x in (b"Exif", b"tiff:")):
        return boxes
    try:
        with images.opened(image.name, image.data) as file:
            size, orientation = file.size[::-1], images.orientation_of(file)
    except images.BadImageError:  # The check of the image reports that.
        return boxes
    shown = size[::-1] if orientation > 4 else size
    if orientation == 1 or stated == shown != size:
        return boxes
    if (boxes := np.asarray(boxes, np.float32)).max() <= _MOST_RELATIVE:
        return meaning.turned_boxes(boxes, orientation)
    turned = meaning.turned_boxes(boxes / np.tile(size, 2), orientation)
    return (turned * np.tile(shown, 2)).astype(boxes.dtype)


def marked(source: Source, fields: Iterable[str]) -> Source:
    """Gives the role "boxes" to those of some lists of boxes that go from 0 to 1."""
    rows = np.linspace(0, len(source) - 1, min(len(source), _ROWS_JUDGED), dtype=int)

    def is_relative(field: str) -> bool:
        found = source.select(field)[rows][field]
        return all(np.max(boxes, initial=0) <= _MOST_RELATIVE for boxes in found)

    lists = [x for x in fields if "image" in source.spec and source.spec[x].shape == (None, 4)]
    return with_roles(source, dict.fromkeys(filter(is_relative, lists), "boxes"))
