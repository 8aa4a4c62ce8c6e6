"""Keeps the boxes of a row on their objects when the image is turned upright."""

import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from jaxdata.codecs import images, records
from jaxdata.data.columns import Column, is_number
from jaxdata.data.encoded import Encoded
from jaxdata.data.source import Source, columns_of, name_of, with_roles
from jaxdata.errors import DataError

# Boxes from 0 to 1 often reach a little past the image. Larger numbers count pixels.
_MOST_RELATIVE = 1.5
_ROWS_JUDGED = 256
_COORDINATES = re.compile(
    r"bbox|(?<![a-z])(box(es)?|keypoints?|landmarks?|polygons?|[xy]_?(min|max)s?)(?![a-z])"
)
_ABOUT_THEM = re.compile(r"(label|class|score|id|categor|count|num|area|conf|vis)[a-z]*$|num_")


def checked(name: object, key: str, value: Any) -> np.ndarray:
    """One row's value of a field that `boxes=` names, as float32 `[K, 4]`. A null has no box."""
    try:
        found = np.asarray([] if value is None else value, np.float32)
        if found.ndim < 2 or found.shape[1:] == (4,):
            return found.reshape(-1, 4)
    except (TypeError, ValueError):
        pass
    raise DataError(
        f"{name}: boxes= names {key!r}, which holds {value!r:.60} and not four numbers for each "
        "box. Name it in fields= instead."
    )


def upright(boxes: Any, image: Any, stated: tuple[int, ...] = ()) -> Any:
    """Applies an `ImageFile`'s EXIF orientation to `(ymin, xmin, ymax, xmax)`, as `[..., 4]`.

    As with masks, they were drawn on the stored pixels, unless only the upright image has the
    `stated` height and width.
    """
    if not (type(getattr(image, "data", None)) is bytes and np.size(boxes)):
        return boxes
    if image.data.startswith(b"\xff\xd8") and not any(x in image.data for x in (b"Exif", b"tiff:")):
        return boxes
    try:
        with images.opened(image.name, image.data) as file:
            size, orientation = file.size[::-1], images.orientation_of(file)
    except images.BadImageError:  # The check of the image reports that.
        return boxes
    shown = size[::-1] if orientation > 4 else size
    is_upright = orientation == 1 or stated == shown != size
    return boxes if is_upright else turned(boxes, orientation, shown)


def turned(boxes: Any, orientation: int, shown: tuple[int, int]) -> np.ndarray:
    """Moves boxes from the stored pixels to the upright image, which has the size `shown`."""
    boxes = np.asarray(boxes, np.float32)
    height, width = (1, 1) if boxes.max(initial=0) <= _MOST_RELATIVE else shown
    # Turning the four corners of a picture tells what happens to each axis.
    (first, right), (below, _) = records.upright(np.array([[0, 1], [2, 3]]), orientation).tolist()
    sides = []
    for step, length in ((below - first, height), (right - first, width)):
        low, high = (boxes[..., k] for k in ((0, 2) if abs(step) == 2 else (1, 3)))
        sides.append((low, high) if step > 0 else (length - high, length - low))
    (ymin, ymax), (xmin, xmax) = sides
    return np.stack([ymin, xmin, ymax, xmax], axis=-1)


def judged(source: Source, known: Collection[str], given: Sequence[str] | None) -> Source:
    """Gives the role "boxes" to the `known` boxes, which are upright, if they go from 0 to 1.

    Unless `boxes=` was `given`, it refuses any other coordinates if an image has been turned, since
    nothing says in which order they are, or whether they are on the stored or the upright image.
    """
    if "image" not in (spec := source.spec):
        return source
    others = [x for x in spec if x not in known and may_be_coordinates(x, *spec[x])]
    if given is None and others and any(map(_is_turned, columns_of(source)["image"])):
        lists = [field for field in others if spec[field].shape[-1:] == (4,)]
        turn = f" For (ymin, xmin, ymax, xmax) on the stored pixels, pass boxes={lists}."
        raise DataError(
            f"{name_of(source)}: {others} may be coordinates, and some images are turned upright "
            f"by their EXIF orientation.{turn if lists else ''} If they are on the upright images, "
            "or are no coordinates, pass boxes=[]."
        )
    rows = np.linspace(0, len(source) - 1, min(len(source), _ROWS_JUDGED), dtype=int)

    def is_relative(field: str) -> bool:
        found = source.select(field)[rows][field]
        return all(np.max(boxes, initial=0) <= _MOST_RELATIVE for boxes in found)

    lists = [field for field in known if field in spec and spec[field].shape[1:] == (4,)]
    return with_roles(source, dict.fromkeys(filter(is_relative, lists), "boxes"))


def may_be_coordinates(field: str, shape: tuple[int | None, ...], dtype: np.dtype) -> bool:
    """Whether a field's name or shape suggests points on the image."""
    is_named = _COORDINATES.search(field.lower()) and not _ABOUT_THEM.search(field.lower())
    return is_number(dtype) and bool(is_named or shape == (None, 4))


def _is_turned(column: Column) -> bool:
    encoded = column.decoded_from or column
    return isinstance(encoded, Encoded) and bool((encoded.records.orientation != 1).any())
