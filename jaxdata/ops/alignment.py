"""Decides which fields follow the image, so that no geometric op leaves one behind in silence.

The fields that the load knows to be masks or boxes follow without being named. Any other field that
seems to describe the image's pixels is an error, until the user says what becomes of it.
"""

import dataclasses
import itertools
import re
from collections.abc import Sequence

import numpy as np

from jaxdata.data.columns import is_number
from jaxdata.data.masks import uses_as_class
from jaxdata.data.source import Source, image_sizes, name_of, roles_of, table_of
from jaxdata.data.views import View
from jaxdata.errors import DataError
from jaxdata.ops import chain
from jaxdata.ops.arguments import DEFAULT_FILL, DefaultFill
from jaxdata.ops.base import Context
from jaxdata.ops.chain import Placed
from jaxdata.ops.following import is_to_scale, left_behind
from jaxdata.ops.viewing import Views

_SAMPLED_ROWS = 64
# The names that give a field away: as one coordinate, as several, or as a map of any size.
_COORDINATE = re.compile(r"(^|[^a-z])[xy]_?(min|max)s?$|box(es)?[_/.]?[xy]\d?$")
_COORDINATES = re.compile(r"keypoints|kpts|landmarks|polygons?$")
_MAP = re.compile(r"(?<!attention_)(?<!attn_)(?<![a-z])(mask|depth|disparity|seg(ment|map|$|_))")


def with_followers(sources: Sequence[Source], ops: Sequence[Placed], context: Context) -> Context:
    """Adds the known masks and boxes to `context`, if any op moves the image's pixels."""
    leaves = [op for op, _ in chain.leaves(ops)]
    views = [op for op in leaves if isinstance(op.kernel, Views) and op.field == "image"]
    images = {"image", *(name for op in views for name in op.kernel.counts)}
    moving = next((op for op in leaves if op.kernel.moves and op.field in images), None)
    if moving is None:
        return context
    sources = [source for source in sources if "image" in source.spec and len(source)]
    roles = {name: role for source in sources for name, role in roles_of(source).items()}
    known = sorted(roles.keys() - {"image", *context.annotations})
    masks = [(name, DEFAULT_FILL) for name in known if roles[name] == "mask"]
    context = dataclasses.replace(
        context,
        masks=tuple(sorted([*context.masks, *masks])),
        boxes=tuple(sorted([*context.boxes, *(name for name in known if roles[name] == "boxes")])),
        unnamed=tuple(known),
    )
    for source in () if context.others_stay else sources:
        for name, spec in source.spec.items():
            if name not in ("image", *context.annotations) and _describes_pixels(source, name):
                problem = left_behind(name, spec, can_follow=not views)
                raise DataError(f"{name_of(source)}: {moving.name}: {problem}")
    return context


def with_safe_fills(sources: Sequence[Source], ops: Sequence[Placed], context: Context) -> Context:
    """Settles the fills that the user left open. Raises if padding would get a real class."""
    on_image = (op for op, _ in chain.leaves(ops) if op.field == "image")
    unsettled = [name for name, fill in context.masks if isinstance(fill, DefaultFill)]
    if unsettled and (padding := next((op for op in on_image if op.kernel.pads), None)):
        for source, name in itertools.product(sources, unsettled):
            if uses_as_class(source, name, DEFAULT_FILL):
                raise DataError(
                    f"{name_of(source)}: {padding.name} pads the mask {name!r} with 255, which is "
                    "one of its classes, so padding would pass for that class. Give "
                    f"masks={{{name!r}: 0}} to pad with the background, or any other fill there."
                )
    return dataclasses.replace(context, masks=tuple((k, int(fill)) for k, fill in context.masks))


def _describes_pixels(source: Source, name: str) -> bool:
    """Whether a field seems to hold coordinates, or a map of the image."""
    views, word = table_of(source).views, name.lower()
    shape, dtype = views[name].spec
    if not is_number(dtype):
        return False
    if _COORDINATE.search(word) or (shape and _COORDINATES.search(word)):
        return True
    if "box" in word and shape[-1:] in ((4,), (5,), (6,)):  # A class and a score may come along.
        return True
    if len(shape) < 2:
        return False
    if shape[:2] == (None, None) or _MAP.search(word) or ("point" in word and shape[-1] == 2):
        return True
    sizes = np.unique(views["image"].collect(_spread(source), image_sizes), axis=0).tolist()
    if all(is_to_scale(shape, size) for size in sizes):
        return True
    return shape[1:] == (4,) and _could_be_boxes(views[name], _spread(source))


def _could_be_boxes(view: View, rows: np.ndarray) -> bool:
    """Lists of `[4]` could be if few values are negative, and `[K, 4]` if it holds two corners."""
    values = np.concatenate(list(view.take(rows)))
    if view.spec.shape[0] is None:
        return bool((values < 0).sum() <= values.size / 10)
    first, second = np.split(values, 2, axis=-1)
    return bool((first <= second).all() and (first < second).all(axis=-1).any())


def _spread(source: Source) -> np.ndarray:
    """The numbers of some evenly spaced rows."""
    return np.linspace(0, len(source) - 1, min(len(source), _SAMPLED_ROWS), dtype=np.int64)
