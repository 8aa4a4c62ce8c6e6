"""Compiles the steps that make masks, boxes and aligned fields follow the image on the host."""

from collections.abc import Iterable, Sequence

import numpy as np

from jaxdata.codecs.maps import scale_of
from jaxdata.data.columns import FieldSpec, RowSpec, is_fixed
from jaxdata.data.source import Source
from jaxdata.errors import DataError
from jaxdata.host.steps import (
    Change,
    ClipBoxes,
    Decode,
    DecodeFollower,
    Follow,
    ImageChange,
    Read,
    Resample,
    Resized,
)
from jaxdata.ops import chain, resizing
from jaxdata.ops.alignment import aligned_scale
from jaxdata.ops.base import Context
from jaxdata.ops.moving_boxes import valid_field


def reads(
    sources: Sequence[Source], specs: Sequence[RowSpec], images: Read | None, context: Context
) -> list[DecodeFollower]:
    """Makes the steps that decode masks and aligned fields, unless gathering them will do.

    `images` reads the image, and `specs` has each source's row after that.
    """
    leader, steps = images if isinstance(images, Decode) else None, []
    for name, fill in (*context.masks, *((name, None) for name in context.aligned)):
        image, stored = specs[0]["image"], [spec[name] for spec in specs]
        if not is_fixed(image) or (not leader and all(map(is_fixed, stored))):
            continue
        scales = [aligned_scale(source, name) if fill is None else 1 for source in sources]
        made = [
            FieldSpec((scale * image.shape[0], scale * image.shape[1], *shape[2:]), dtype)
            for scale, (shape, dtype) in zip(scales, stored, strict=True)
        ]
        for place in (place for place, spec in enumerate(made) if spec != made[0]):
            if fill is None:
                raise DataError(
                    f"The aligned field {name!r} becomes {made[0]} in source 0, but {made[place]} "
                    f"in source {place}. Give it one dtype, one number of channels and one "
                    "multiple of the image's size in all sources."
                )
            raise DataError(
                f"The mask {name!r} is {stored[0]} in source 0, but {stored[place]} in source "
                f"{place}. Give the masks of all sources one dtype, and one number of axes."
            )
        as_images = None
        if made[0].dtype == np.uint8 and made[0].shape[2:] == (3,):
            as_it_is = chain.place([resizing.resize(image.shape[:2])], ()) * len(sources)
            resizes = leader.results[0].resizes if leader else as_it_is
            as_images = Decode(name, (Resized(name, resizes, made[0]),))
        steps.append(DecodeFollower(name, leader, made[0], fill, scales[0], as_images))
    return steps


def after_reads(
    read_steps: Iterable[Read], spec: RowSpec, context: Context
) -> tuple[list[Change], RowSpec]:
    """Makes the steps that clip the boxes and move them through decoding, and the row after."""
    steps: list[Change] = [ClipBoxes(context.boxes)] if context.boxes else []
    spec = spec | {
        valid_field(name): FieldSpec(spec[name].shape[:1], np.dtype(bool)) for name in context.boxes
    }
    for step in (step for step in read_steps if isinstance(step, Decode)):
        boxes = context.for_field(step.field).boxes
        if size_field := step.results[0].resizes[0].kernel.size_field:
            if size_field in spec:
                raise ValueError(
                    f"{step.results[0].resizes[0].name}: the batch already has a field "
                    f"{size_field!r}. Give another size_field."
                )
            spec[size_field] = FieldSpec((2,), np.dtype(np.int32))
        if boxes or size_field:
            steps.append(Follow(step, (), boxes, size_field, has_floats=bool(boxes)))
    return steps, spec


def after(leader: ImageChange, spec: RowSpec, context: Context, clip: bool) -> list[Change]:
    """Makes the steps that move the fields that follow as `leader` moves the image's pixels.

    With `clip`, the boxes are clipped first, since a user's function may have changed them.
    """
    kernel, own = leader.op.kernel, context.for_field(leader.op.field)
    masks = tuple(mask for mask in own.masks if mask[0] in spec)
    boxes = tuple(name for name in own.boxes if name in spec)
    aligned = tuple(
        (name, scale_of(spec[name].shape, leader.spec.shape))
        for name in own.aligned
        if name in spec
    )
    size_field = kernel.size_field if isinstance(leader, Resample) else None
    if not (kernel.moves and (masks or boxes or aligned or size_field)):
        return []
    clipping: list[Change] = [ClipBoxes(boxes)] if clip and boxes else []
    resizes_floats = isinstance(leader, Resample) and any(
        spec[name].dtype.kind not in "iu" for name, _ in aligned
    )
    has_floats = bool(boxes) or resizes_floats
    return [*clipping, Follow(leader, masks, boxes, size_field, aligned, has_floats)]
