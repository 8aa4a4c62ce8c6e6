"""Decides which fields follow the image, and checks that they can, when a pipeline is built.

No geometric op may leave a field behind in silence. The fields that the load knows to be masks or
boxes follow without being named. Any other field that seems to describe the image's pixels is an
error, until the user says what becomes of it.
"""

import dataclasses
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata.codecs.maps import scale_of
from jaxdata.data.columns import ENCODED_IMAGE, Column, Ragged, is_fixed, is_number
from jaxdata.data.encoded import Encoded
from jaxdata.data.masks import uses_as_class
from jaxdata.data.orientations import require_turned_alike
from jaxdata.data.source import Source, image_sizes, name_of, roles_of, table_of
from jaxdata.data.unseen import Unseen
from jaxdata.data.views import View
from jaxdata.errors import DataError, true_or_false, whole_number
from jaxdata.ops import chain
from jaxdata.ops.base import Context, field_names
from jaxdata.ops.chain import Placed
from jaxdata.ops.following import (
    is_to_scale,
    left_behind,
    refuse,
    require_aligned,
    require_boxes,
    require_mask,
)
from jaxdata.ops.moving_boxes import valid_field
from jaxdata.ops.nesting import Views
from jaxdata.ops.padding import PadTo

_SAMPLED_ROWS = 64
# A field with such a name probably holds one coordinate, several, or a map of the image.
_COORDINATE = re.compile(r"(^|[^a-z])[xy]_?(min|max)s?$|box(es)?[_/.]?[xy]\d?$")
_COORDINATES = re.compile(r"keypoints|kpts|landmarks|polygons?$")
_MAP = re.compile(r"(?<!attention_)(?<!attn_)(?<![a-z])(mask|depth|disparity|seg(ment|map|$|_))")


class DefaultFill(int):
    """A mask's fill that the user did not choose, and that is therefore checked against the data.

    The mark is on the value so that it survives pickling and `dataclasses.replace` of a pipeline.
    """


DEFAULT_FILL = DefaultFill(255)


def named_context(
    batch_size: int, repeats: tuple[int, ...], masks: Any, boxes: Any, aligned: Any
) -> Context:
    """Checks the `masks`, `boxes` and `aligned` of a pipeline, and makes a context of them."""
    names = field_names("masks", list(masks) if isinstance(masks, Mapping) else masks)
    fills = masks if isinstance(masks, Mapping) else dict.fromkeys(names, DEFAULT_FILL)
    box_names = field_names("boxes", boxes)
    is_dict = isinstance(aligned, Mapping)
    further = () if aligned is None else field_names("aligned", [*aligned] if is_dict else aligned)
    both = [*names, *box_names, *further]
    if repeated := [name for name in both if both.count(name) > 1]:
        raise ValueError(
            f"masks=, boxes= and aligned= name {repeated[0]!r} twice. Name each field once."
        )
    staying = [k for k in further if is_dict and not true_or_false(f"aligned[{k!r}]", aligned[k])]

    def fill(name: str) -> int:
        if isinstance(fills[name], DefaultFill):
            return DEFAULT_FILL
        return whole_number(f"The fill of the mask {name!r}", fills[name], -(2**31))

    return Context(
        batch_size,
        repeats,
        masks=tuple((name, fill(name)) for name in names),
        boxes=box_names,
        aligned=tuple(name for name in further if name not in staying),
        staying=tuple(staying),
        others_stay=aligned is not None and not further,
    )


def aligned_argument(context: Context) -> tuple[str, ...] | dict[str, bool]:
    """Returns the checked copy of the `aligned` that a named context was made of."""
    named = dict.fromkeys(context.aligned, True) | dict.fromkeys(context.staying, False)
    return named if context.staying else context.aligned


def with_followers(sources: Sequence[Source], ops: Sequence[Placed], context: Context) -> Context:
    """Adds the known latents to `context`, and masks and boxes if any op moves the image."""
    latents = {k for source in sources for k, role in roles_of(source).items() if role == "latent"}
    context = dataclasses.replace(context, channels_last=tuple(sorted(latents)))
    leaves = [op for op, _ in chain.leaves(ops)]
    views = [op for op in leaves if isinstance(op.kernel, Views) and op.field == "image"]
    images = {"image", *(name for op in views for name in op.kernel.counts)}
    moving = next((op for op in leaves if op.kernel.moves and op.field in images), None)
    if moving is None:
        return context
    sources = [source for source in sources if "image" in source.spec and len(source)]
    roles = {name: role for source in sources for name, role in roles_of(source).items()}
    known = sorted(roles.keys() - {"image", *latents, *context.annotations, *context.staying})
    # Whoever aligns some fields, and gives another one a crop of its own, means it to stay apart.
    apart = {op.field for op in leaves if op.kernel.moves and context.aligned} - images
    masks = [(name, DEFAULT_FILL) for name in known if roles[name] == "mask"]
    context = dataclasses.replace(
        context,
        masks=tuple(sorted([*context.masks, *masks])),
        boxes=tuple(sorted([*context.boxes, *(name for name in known if roles[name] == "boxes")])),
        staying=tuple(sorted({*context.staying, *apart})),
        unnamed=tuple(known),
    )
    settled = ("image", *context.annotations, *context.staying)
    for source in () if context.others_stay else sources:
        for name, spec in source.spec.items():
            if name not in settled and _describes_pixels(source, name):
                problem = left_behind(name, spec, context, can_follow=not _moving_views(leaves))
                raise DataError(f"{name_of(source)}: {moving.name}: {problem}")
    return context


def with_safe_fills(sources: Sequence[Source], ops: Sequence[Placed], context: Context) -> Context:
    """Makes the masks' default fills final, unless padding would then look like a real class."""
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
    """Returns whether a field seems to hold coordinates, or a map of the image."""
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
    if any(part.decoded_from or part.role == "map" for part in views[name].parts):
        return True  # Small files of one size became arrays, but are images all the same.
    if shape[:2] == (None, None) or _MAP.search(word) or ("point" in word and shape[-1] == 2):
        return True
    # The size of an unseen image can cost the fetch of a whole row group.
    rows = _spread(source)[:: 16 if isinstance(views["image"].parts[0], Unseen) else 1]
    sizes = np.unique(views["image"].collect(rows, image_sizes), axis=0).tolist()
    if all(is_to_scale(shape, size) for size in sizes):
        return True
    return shape[1:] == (4,) and _could_be_boxes(views[name], _spread(source))


def _could_be_boxes(view: View, rows: np.ndarray) -> bool:
    """Guesses whether rows of groups of four numbers are boxes.

    Lists that vary in length count as boxes if few of their values are negative. Arrays `[K, 4]`
    count if each group is a pair of corners in order.
    """
    values = np.concatenate(list(view.take(rows)))
    if view.spec.shape[0] is None:
        return bool((values < 0).sum() <= values.size / 10)
    first, second = np.split(values, 2, axis=-1)
    return bool((first <= second).all() and (first < second).all(axis=-1).any())


def _spread(source: Source) -> np.ndarray:
    """Returns the numbers of some evenly spaced rows."""
    return np.linspace(0, len(source) - 1, min(len(source), _SAMPLED_ROWS), dtype=np.int64)


# Annotators let boxes run over the edge, and those are clipped. Further out, they must be pixels.
_LOWEST, _HIGHEST = -0.5, 1.5
_BOX_FAULTS = (
    "which is not a number. Mend it, or pad with zeros",
    "but boxes go from 0 to 1. If these are pixels, divide y by the image's height and x by its "
    "width, which source.sizes gives unless a pack has shrunk the images",
    "whose corners are swapped. Give (ymin, xmin, ymax, xmax), and not a corner and a size",
)


def check_annotations(sources: Sequence[Source], ops: Sequence[Placed], context: Context) -> None:
    """Raises if a field that follows does not fit its images or the ops."""
    leaves = [op for op, _ in chain.leaves(ops)]
    padded = {op.field for op in leaves if isinstance(op.kernel, PadTo)} | set(context.unnamed)
    for source in sources if context.annotations else ():
        _check_fields(source, context, padded)
        for name, _ in context.masks:
            _check_sizes(source, name)
        for name in context.aligned:
            require_turned_alike(source, name)
            _check_sizes(source, name, aligned_scale(source, name))
        for name in context.boxes:
            _check_boxes(source, name)
    for op in _moving_views(leaves):
        with op.blamed():
            fix = "Crop and flip before the views, or draw several rows of an example with repeat=."
            refuse(context.for_field(op.field), "each copy moves on its own", fix)
    for op in leaves:
        if op.kernel.moves and op.field in context.annotations:
            raise ValueError(
                f"{op.name} would move {op.field!r} apart from the image, which it already "
                "follows. Take the op out of ops.on."
            )


def _moving_views(ops: Sequence[Placed]) -> list[Placed]:
    """Lists the ops that make views whose pixels are then moved, or may be by a user's function."""
    moved = {op.field for op in ops if op.copies and (op.kernel.moves or op.kernel.custom)}
    return [op for op in ops if isinstance(op.kernel, Views) and moved & op.kernel.counts.keys()]


def _check_fields(source: Source, context: Context, padded: set[str]) -> None:
    spec = source.spec
    try:
        for name in ("image", *context.annotations):
            if name not in spec:
                is_aligned = name in context.aligned or not (context.masks or context.boxes)
                asking = "aligned= needs" if is_aligned else "masks= and boxes= need"
                raise ValueError(
                    f"{asking} the field {name!r}, and it has {list(spec)}. Load "
                    "that field with fields=[...], or add it with source.with_fields."
                )
        for name, fill in context.masks:
            if spec[name] == ENCODED_IMAGE:
                raise ValueError(
                    f"the mask {name!r} was loaded as an RGB image, so its class ids are unknown. "
                    f"Load it with masks=[{name!r}], and not with fields=."
                )
            require_mask(name, spec[name], fill)
            if spec[name].shape[0] is None and spec[name].shape[1] is not None:
                raise ValueError(
                    f"the mask {name!r} is a list of lines, {spec[name]}. Give masks that differ "
                    "in size as files, with jd.from_files(paths, masks=...)."
                )
        for name in context.aligned:
            require_aligned(name, spec[name])
            if spec[name].shape[0] is None and spec[name].shape[1] is not None:
                raise ValueError(
                    f"the aligned field {name!r} is a list of lines, {spec[name]}. Give images "
                    "that differ in size as files, with jd.from_files(paths, images=...)."
                )
        for name in context.boxes:
            require_boxes(name, spec[name])
            if not is_fixed(spec[name]) and name not in padded:
                raise ValueError(
                    f"its rows differ in their number of {name!r}. Add ops.pad_to({name!r}, "
                    "length) to host=."
                )
            if valid_field(name) in spec:
                raise ValueError(
                    f"it has a field {valid_field(name)!r}, which boxes= would replace. Set the "
                    "invalid boxes to zeros, and leave that field out with source.select."
                )
    except ValueError as error:
        raise DataError(f"{name_of(source)}: {error}") from None


def aligned_scale(source: Source, name: str) -> int:
    """Returns how many times as large as their images most rows of an aligned field are."""
    rows = _spread(source)
    if is_unseen(source, name):  # Each size costs a fetch, so the first sound row decides.
        rows = np.array([next((n for n in range(len(source)) if _is_sound(source, name, n)), 0)])
    scales = [scale for scale in map(scale_of, *_sizes(source, name, rows)) if scale]
    return int(np.bincount(scales or [1]).argmax())


def is_unseen(source: Source, name: str) -> bool:
    """Tells whether the sizes of a field or of its images are known only once they are fetched."""
    views = table_of(source).views
    return any(isinstance(part, Unseen) for x in ("image", name) for part in views[x].parts)


def _is_sound(source: Source, name: str, row: int) -> bool:
    places = (table_of(source).views[x].locate(row) for x in ("image", name))
    return all(x.are_sound(np.array([n]), 1)[0] for x, n in places if isinstance(x, Encoded))


def _sizes(source: Source, name: str, rows: np.ndarray | range) -> list[np.ndarray]:
    """Returns the sizes `[N, 2]` of a field in some rows, and those of their images."""
    return [table_of(source).views[x].collect(rows, image_sizes) for x in (name, "image")]


def _check_sizes(source: Source, name: str, scale: int | None = None) -> None:
    """Checks every row of a mask, or of an aligned field with this `scale`."""
    parts = table_of(source).views[name].parts
    if is_unseen(source, name) if scale else all(isinstance(part, Unseen) for part in parts):
        return  # Each is compared with its image when both are fetched.
    # Where all images and all rows of the field have one size, the first stands for the rest.
    is_alike = is_fixed(source.spec["image"]) and is_fixed(source.spec[name])
    require_sizes(source, name, range(1 if is_alike else len(source)), scale)


def require_sizes(source: Source, name: str, rows: np.ndarray | range, scale: int | None) -> None:
    """Raises unless these rows of a field have their images' size times `scale`, if it has one."""
    own, images = _sizes(source, name, rows)
    for place in np.flatnonzero((own != images * (scale or 1)).any(axis=1))[:1].tolist():
        found, image, wanted = (
            "x".join(map(str, size))
            for size in (own[place], images[place], images[place] * (scale or 1))
        )
        fix = f"or crop or resize it to {wanted}: all rows need one whole multiple of their image"
        if scale is None:
            fix = "or resize the mask by nearest neighbour"
        elif scale_of(images[place], own[place]):
            fix = "and that 'image' is the smaller of the two"
        raise DataError(
            f"{_where(source, name, int(rows[place]))}: the {'aligned field' if scale else 'mask'} "
            f"{name!r} is {found} pixels, but its image is {image}. Check that both are in the "
            f"same order, {fix}."
        )


def _check_boxes(source: Source, name: str) -> None:
    view = table_of(source).views[name]
    for row in np.flatnonzero(view.collect(range(len(view)), _has_faults))[:1].tolist():
        boxes = view.take(range(row, row + 1))[0]
        fault, place = np.argwhere(_faults(boxes))[0]
        shown = ", ".join(f"{x:g}" for x in boxes[place])
        raise DataError(
            f"{_where(source, name, row)}: {name!r} has the box ({shown}), {_BOX_FAULTS[fault]}."
        )


def _faults(boxes: np.ndarray) -> np.ndarray:
    """Tests boxes `[..., 4]` for each of `_BOX_FAULTS`, and returns bool `[3, ...]`."""
    top, left, bottom, right = np.moveaxis(boxes, -1, 0)
    least = np.minimum(np.minimum(top, left), np.minimum(bottom, right))
    most = np.maximum(np.maximum(top, left), np.maximum(bottom, right))
    # Four equal numbers are padding, whatever they are.
    is_far = ((least < _LOWEST) | (most > _HIGHEST)) & (least != most)
    return np.stack([np.isnan(least), is_far, (top > bottom) | (left > right)])


def _has_faults(column: Column, rows: np.ndarray) -> np.ndarray:
    if not isinstance(column, Ragged):
        return np.count_nonzero(_faults(column.take(rows)), axis=(0, 2)) > 0
    offsets, lengths = column.extents.take(rows).T
    owners = np.repeat(np.arange(len(rows)), lengths)
    items = np.arange(len(owners)) + (offsets + lengths - np.cumsum(lengths))[owners]
    faulty = _faults(column.items.take(items)).any(axis=0)
    return np.bincount(owners[faulty], minlength=len(rows)) > 0


def _where(source: Source, field: str, row: int) -> str:
    """Names a row, with the file of this field or else of its image, if either has one."""
    for name in (field, "image"):
        column, local = table_of(source).views[name].locate(row)
        if isinstance(column, Encoded) and column.records.file_size[local]:
            return f"{name_of(source)}, row {row} ({os.fsdecode(column.entry(local).stored)})"
    return f"{name_of(source)}, row {row}"
