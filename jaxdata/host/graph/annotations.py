"""The TensorFlow ops that make masks and boxes follow the image. `ops/following.py` is JAX's."""

from typing import Any

import numpy as np

from jaxdata.host.runtime import TENSORFLOW, kernels, tf
from jaxdata.host.steps import CopyWindow, Decode, DecodeMask, Follow, Transform
from jaxdata.ops import moving_boxes, moving_masks
from jaxdata.ops.base import Batch
from jaxdata.ops.instructions import WIDTH


def read_masks(step: DecodeMask, table: Any, rows: Batch, sizes: Any, boxes: Any) -> Any:
    """Reads masks, and resizes them by the `boxes` that images of these `sizes` have drawn.

    Without a leader there are neither, and the masks keep their size.
    """
    count, size = rows["_index"].shape[0], step.spec.shape[:2]
    if step.leader is None:
        sizes = np.tile(np.array(size, np.uint32), (count, 1))
        whole = np.array([0, size[0], size[0], 0, 0, size[1], size[1], 0, 0], np.int32)
        boxes = np.tile(whole, (count, 1))
    fill = np.array(step.fill, step.spec.dtype)
    masks = kernels.jaxdata_read_masks(
        table, rows["_source"], rows["_index"], sizes, boxes, size, fill
    )
    return tf.reshape(masks, (count, *step.spec.shape))


def with_valid_boxes(batch: Batch, names: tuple[str, ...]) -> Batch:
    """Clips fields of boxes, and gives each its `<name>_valid`."""
    for name in names:
        batch = batch | moving_boxes.with_validity(
            name, moving_boxes.clipped(TENSORFLOW, batch[name])
        )
    return batch


def follow(step: Follow, batch: Batch, table: Any, sizes: Any) -> Batch:
    """Moves masks and boxes by the leader's `table`. `sizes` are a `Decode`'s, as `[N, 2]`."""
    leader, batch, count = step.leader, dict(batch), table.shape[0]
    if isinstance(leader, Decode):
        kernel, out = leader.results[0].resizes[0].kernel, leader.results[0].spec.shape[:2]
        size = tf.unstack(sizes, axis=1)
    else:
        kernel, out = leader.op.kernel, leader.spec.shape[:2]
        size = [np.full(count, n) for n in (out if isinstance(leader, Transform) else leader.size)]
    if isinstance(leader, Transform):
        table = tf.reshape(table, (count, -1, WIDTH))
    for name, fill in step.masks:
        masks = batch[name]
        fill = tf.constant(fill, masks.dtype)
        if isinstance(leader, Transform):
            matrices = moving_masks.fixed_warps(TENSORFLOW, table)
            moved = kernels.jaxdata_warp_masks(masks, matrices, out, fill)
        else:
            moved = kernels.jaxdata_move_masks(masks, table, out, fill)
        batch[name] = tf.reshape(moved, (count, *out, *masks.shape[3:]))
    for name in step.boxes:
        if isinstance(leader, Transform):
            boxes = moving_boxes.through_warps(TENSORFLOW, batch[name], table, size)
        elif isinstance(leader, CopyWindow):
            boxes = moving_boxes.through_window(TENSORFLOW, batch[name], table, size, out)
        else:
            boxes = moving_boxes.through_resize(TENSORFLOW, batch[name], table, size, out)
        batch |= moving_boxes.with_validity(name, boxes)
    return batch | (kernel.new_fields(TENSORFLOW, *size) if step.size_field else {})
