"""Compiles the steps that make masks and boxes follow the image."""

from collections.abc import Iterable

import numpy as np

from jaxdata.data.columns import FieldSpec, RowSpec
from jaxdata.host.steps import (
    Change,
    ClipBoxes,
    CopyWindow,
    Decode,
    Follow,
    Read,
    Resample,
    Transform,
)
from jaxdata.ops.base import Context
from jaxdata.ops.moving_boxes import valid_field


def after_reading(
    reads: Iterable[Read], spec: RowSpec, context: Context
) -> tuple[list[Change], RowSpec]:
    """The steps that clip the boxes and move them through decoding, and the row after those."""
    steps: list[Change] = [ClipBoxes(context.boxes)] if context.boxes else []
    spec = spec | {
        valid_field(name): FieldSpec(spec[name].shape[:1], np.dtype(bool)) for name in context.boxes
    }
    for step in (step for step in reads if isinstance(step, Decode)):
        boxes = context.for_field(step.field).boxes
        if size_field := step.results[0].resizes[0].kernel.size_field:
            if size_field in spec:
                raise ValueError(
                    f"{step.results[0].resizes[0].name}: the batch already has a field "
                    f"{size_field!r}. Give another size_field."
                )
            spec[size_field] = FieldSpec((2,), np.dtype(np.int32))
        steps += [Follow(step, (), boxes, size_field)] if boxes or size_field else []
    return steps, spec


def after(
    leader: CopyWindow | Resample | Transform, spec: RowSpec, context: Context, clip: bool
) -> list[Change]:
    """The steps that go with one that may move pixels, for the annotations that `spec` has.

    `clip` is for boxes that a user's function may have changed.
    """
    kernel, own = leader.op.kernel, context.for_field(leader.op.field)
    masks = tuple(mask for mask in own.masks if mask[0] in spec)
    boxes = tuple(name for name in own.boxes if name in spec)
    size_field = kernel.size_field if isinstance(leader, Resample) else None
    if not (kernel.moves and (masks or boxes or size_field)):
        return []
    clipping: list[Change] = [ClipBoxes(boxes)] if clip and boxes else []
    return [*clipping, Follow(leader, masks, boxes, size_field)]
