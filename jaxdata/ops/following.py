"""Makes masks, boxes and aligned fields follow the image in JAX, for the kernels that move pixels.

A pipeline checks that all of these exist. One that a batch lacks here was dropped by a
user's function, or is not part of the row whose shape is being worked out.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxdata.codecs.maps import scale_of
from jaxdata.data.columns import FieldSpec
from jaxdata.ops import moving_aligned, moving_boxes, moving_masks
from jaxdata.ops.base import JAX, Batch, Context


def followed(
    batch: Batch,
    context: Context,
    move_masks: Callable[[jax.Array, int], jax.Array],
    move_boxes: Callable[[jax.Array], jax.Array],
    move_aligned: Callable[[jax.Array, int, tuple[Any, ...]], jax.Array],
    image_fill: tuple[Any, ...] = (0,),
) -> Batch:
    """Returns the batch with all that follows its image moved. The image is as the op found it.

    Args:
      batch: Fields with one leading dimension.
      context: Which fields follow.
      move_masks: Takes masks `[N, H, W]` and their fill, and returns masks of any size.
      move_boxes: Takes boxes `[N, K, 4]`, and returns boxes of any number.
      move_aligned: Takes values `[N, H, W, C]`, their scale and their fill, and returns any size.
      image_fill: What the op pads the image with.
    """
    batch = with_valid_boxes(batch, context)
    for name, fill in context.masks:
        if (masks := batch.get(name)) is not None:
            require_mask(name, _spec(masks), fill)
            if masks.shape[1:3] != (size := batch["image"].shape[-3:-1]):
                raise ValueError(
                    f"the mask {name!r} is {list(masks.shape[1:3])}, but the image is "
                    f"{list(size)}. If a function of yours resizes one, make it resize both."
                )
            moved = move_masks(masks.reshape(masks.shape[:3]), fill)
            batch[name] = moved.reshape(moved.shape + masks.shape[3:])
    for name in context.boxes:
        if name in batch:
            batch |= moving_boxes.with_validity(name, move_boxes(batch[name]))
    for name in context.aligned:
        if (values := batch.get(name)) is not None:
            require_aligned(name, spec := _spec(values))
            if not (scale := scale_of(spec.shape, batch["image"].shape[-3:-1])):
                raise ValueError(
                    f"the aligned field {name!r} is {list(spec.shape[:2])}, which is no whole "
                    f"multiple of the image's {list(batch['image'].shape[-3:-1])}. If a function "
                    "of yours resizes one, make it resize both."
                )
            own = moving_aligned.fill_of(image_fill, spec, batch["image"])
            moved = move_aligned(values.reshape(*values.shape[:3], -1), scale, own)
            batch[name] = moved.reshape(moved.shape[:3] + values.shape[3:])
    return batch


def with_valid_boxes(batch: Batch, context: Context) -> Batch:
    """Returns a copy of the batch with its boxes clipped, each field with its `<name>_valid`."""
    batch = dict(batch)
    for name in context.boxes:
        if name in batch:
            require_boxes(name, _spec(batch[name]))
            batch |= moving_boxes.with_validity(name, moving_boxes.clipped(JAX, batch[name]))
    return batch


def refuse(context: Context, because: str, fix: str) -> None:
    """Raises if any field follows the image, for an op that cannot carry them."""
    if names := context.annotations:
        raise ValueError(
            f"{' and '.join(map(repr, names))} cannot follow it, since {because}. {fix} Or do "
            "without them: keep only the other fields with source.select, and do not name these."
        )


def require_none_left_behind(batch: Batch, context: Context) -> None:
    """Raises if a field that does not follow has the image's size by now.

    The sources' own fields are checked earlier, so this finds those that ops have made or resized.
    """
    size: Any = batch["image"].shape[-3:-1] if "image" in batch and not context.others_stay else ()
    for name, values in batch.items() if len(size) == 2 else ():
        is_other = name not in ("image", *context.annotations, *context.staying)
        if is_other and size in itertools.pairwise(getattr(values, "shape", ())[1:]):
            raise ValueError(left_behind(name, _spec(values), context))


def is_to_scale(shape: Sequence[Any], size: Sequence[int]) -> bool:
    """Tells whether two adjacent axes are a whole multiple or fraction of an image's size."""
    height, width = size
    for rows, columns in itertools.pairwise(shape):
        if rows is None or columns is None:
            found = columns == width
        else:
            # A small matrix, such as a camera's, divides many sizes by chance.
            is_map = columns > (1 if len(shape) > 2 else 4) and width % columns == 0
            found = rows * width == columns * height and (columns % width == 0 or is_map)
        if found:
            return True
    return False


def left_behind(name: str, spec: FieldSpec, context: Context, can_follow: bool = True) -> str:
    """Words the error for an op that would move the image without this field."""
    fix = "Leave it out with source.select"
    if can_follow and spec.shape[1:] == (4,):
        fix = f"If it holds boxes, give boxes=[{name!r}]"
    elif can_follow and len(spec.shape) in (2, 3):
        fixes = []
        if spec.shape[2:] in ((), (1,)) and spec.dtype.kind in "iub":
            fixes.append(f"If it holds class ids, give masks=[{name!r}]")
        if spec.dtype in moving_aligned.DTYPES:
            fixes.append(f"If it is an image or a map, give aligned={[*context.aligned, name]}")
        fix = ". ".join(fixes) or fix
    named = dict.fromkeys(context.aligned, True) | dict.fromkeys((*context.staying, name), False)
    return (
        f"it moves the pixels of 'image', and the field {name!r}, {spec}, would no longer line up "
        f"with them. {fix}. If it is meant to stay as it is, give "
        f"aligned={named if context.aligned else []}."
    )


def require_channels_last(image: jax.Array, context: Context) -> None:
    """Raises if the last three axes look like `[C, H, W]`, as PyTorch's images and latents are."""
    if image.ndim < 4 or "image" in context.channels_last:
        return
    first, second, last = image.shape[-3:]
    shorter, longer = sorted((second, last))
    is_plane = second == last or (2 * first <= shorter and longer <= 2 * shorter)
    if shorter > 4 and first != second and (first <= 4 or (first in (8, 16, 32) and is_plane)):
        raise ValueError(
            f"it needs the layout [H, W, C], and {[first, second, last]} looks like channels "
            "first. Move the channels to the end with np.moveaxis(x, -3, -1), in "
            "source.with_fields or in a function before this op, or load the file with "
            'layout="CHW". If they are last already, load it with layout="HWC".'
        )


def require_mask(name: str, spec: FieldSpec, fill: int) -> None:
    """Raises unless rows of this kind are masks of class ids that can hold the fill."""
    if len(spec.shape) == 3 and spec.shape[2] in (3, 4):
        raise ValueError(
            f"the mask {name!r} is {spec}, which is in colour, so its class ids are unknown. Map "
            "each colour to its id, and give the ids as [H, W]."
        )
    if len(spec.shape) < 2 or spec.shape[2:] not in ((), (1,)):
        raise ValueError(f"the mask {name!r} is {spec}. Give its class ids as [H, W] or [H, W, 1].")
    if spec.dtype not in moving_masks.DTYPES:
        raise ValueError(
            f"the mask {name!r} is {spec}. Convert its class ids to uint8, uint16 or int32."
        )
    if not np.iinfo(spec.dtype).min <= fill <= np.iinfo(spec.dtype).max:
        raise ValueError(
            f"the mask {name!r} is {spec.dtype}, which cannot hold its fill, {fill}. Choose "
            "another in masks=, or convert the mask to int32."
        )


def require_aligned(name: str, spec: FieldSpec) -> None:
    """Raises unless rows of this kind can be resampled as images."""
    if len(spec.shape) not in (2, 3):
        raise ValueError(f"the aligned field {name!r} is {spec}. Give it as [H, W] or [H, W, C].")
    if spec.dtype not in moving_aligned.DTYPES:
        raise ValueError(
            f"the aligned field {name!r} is {spec}. Convert it to uint8, to integers of 16 bits or "
            "to floats. If it holds class ids, name it in masks= instead."
        )


def require_boxes(name: str, spec: FieldSpec) -> None:
    """Raises unless rows of this kind are lists of boxes."""
    if len(spec.shape) != 2 or spec.shape[1] != 4 or spec.dtype != np.float32:
        raise ValueError(
            f"the boxes {name!r} are {spec}. Give each row float32 [K, 4], also for one box, as "
            "(ymin, xmin, ymax, xmax) from 0 to 1. Divide pixels by the image's height and width."
        )


def _spec(values: jax.Array) -> FieldSpec:
    return FieldSpec(values.shape[1:], values.dtype)
