"""What CutMix does to the masks and boxes of two rows."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxdata.ops import moving_boxes
from jaxdata.ops._math.pairing import Partners
from jaxdata.ops._math.pixels import Edges, in_box
from jaxdata.ops.base import JAX, Batch, Context, field, per_row
from jaxdata.ops.following import followed


def pasted(
    batch: Batch,
    context: Context,
    partners: Partners,
    cut: jax.Array,
    patch: Sequence[Edges],
    box_fields: Sequence[str],
) -> Batch:
    """Gives each row the annotations of its partner within a patch. The image is left as it is.

    Args:
      batch: Fields with one leading dimension.
      context: Which fields are masks and boxes.
      partners: The row that each patch comes from.
      cut: bool `[N]`, the rows that get a patch at all.
      patch: The edges of the patch's rows and of its columns, in pixels.
      box_fields: The fields that have an entry for each box.
    """
    (top, bottom), (left, right) = patch
    size = jnp.array(batch["image"].shape[-3:-1] * 2, jnp.float32)
    corners = jnp.stack([top, left, bottom, right], axis=-1) / size

    def paste_masks(masks: jax.Array, _: int) -> jax.Array:
        inside = per_row(cut, masks) & in_box(masks[..., None], *patch)[..., 0]
        return jnp.where(inside, partners.of(masks), masks)

    def join_boxes(boxes: jax.Array) -> jax.Array:
        own = moving_boxes.outside(JAX, boxes, corners)
        brought = moving_boxes.inside(JAX, partners.of(boxes), corners)
        unmixed = jnp.concatenate([boxes, jnp.zeros_like(boxes)], axis=1)
        return jnp.where(per_row(cut, boxes), jnp.concatenate([own, brought], axis=1), unmixed)

    counts = [batch[name].shape[1:2] for name in context.boxes if name in batch]
    joined = {}
    for name in box_fields:
        if (values := field(batch, name)).shape[1:2] not in counts or name in context.annotations:
            raise ValueError(
                f"box_fields has {name!r}, which is not a further field with an entry for each "
                "box. Name the boxes in the pipeline's boxes=, and pad both to one length."
            )
        joined[name] = jnp.concatenate([values, partners.of(values)], axis=1)
    return followed(batch, context, paste_masks, join_boxes) | joined
