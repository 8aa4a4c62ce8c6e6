"""timm's augmentation splits: several views of each image, in a batch `[N, views, H, W, C]`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxdata.errors import whole_number
from jaxdata.ops import chain
from jaxdata.ops._math.instructions import WARPS, Code
from jaxdata.ops.base import Batch, Context, Kernel, Op, factory, field
from jaxdata.ops.custom import Function, as_ops
from jaxdata.ops.following import refuse, require_channels_last
from jaxdata.ops.kernels import (
    InJax,
    InTensorFlow,
    Moving,
    Pixels,
)
from jaxdata.ops.layer import apply_layers
from jaxdata.plan.backend import Array
from jaxdata.plan.draws import Draws
from jaxdata.plan.hashing import scramble

ImageFunction = Callable[[Draws, jax.Array], jax.Array]


@factory
def aug_splits(count: int, ops: Sequence[Op | Function]) -> Kernel:
    """Makes several views of each image: the image unchanged, and then augmented copies.

    Args:
      count: The number of views, including the unchanged one. It is from 2 to 64.
      ops: The device ops that make each augmented view, with random draws of its own. They must
        keep the image's shape and dtype, and may not change the label.

    Returns:
      An op for `device` that turns uint8 or float `[H, W, C]` into `[count, H, W, C]`. The other
      fields keep their shapes.

    >>> import jaxdata as jd
    >>> views = aug_splits(3, [jd.ops.cutout(8)])
    >>> train = jd.Pipeline(jd.load("sample"), batch_size=2, device=[views])
    >>> train.on_device(train.batch_at(0))["image"].shape
    (2, 3, 28, 28, 1)
    """
    count = whole_number("count", count, 2, 64)
    inner = chain.place(as_ops("ops", ops), sources=())
    for op, _ in chain.leaves(inner):
        if "device" not in op.kernel.lists:
            where = "TensorFlow" if isinstance(op.kernel, InTensorFlow) else "Python"
            raise ValueError(f"{op.name} runs in {where}, and views are made in JAX. Use a JAX op.")
        if op.kernel.num_classes:
            raise ValueError(
                f"{op.name} changes the label, which views share. Put it after aug_splits."
            )

    moves = [op for op, _ in chain.leaves(inner) if op.kernel.moves and op.field == "image"]

    def apply(draws: Draws, batch: Batch, context: Context) -> Batch:
        clean = field(batch, "image")
        if clean.ndim != 4:
            raise ValueError(f"it needs [H, W, C], found {clean.shape[1:]}. Split only once.")
        if moves:
            refuse(
                context, f"{moves[0].name} moves each view apart", "Put that op before aug_splits."
            )

        def view(key: jax.Array) -> jax.Array:
            made = chain.run_flat(inner, Draws(draws.xp, key, draws.scope), batch, context)
            chain.require_same_fields(batch, made, "the clean view", "aug_splits")
            return made["image"]

        others = jax.vmap(view, 1, 1)(_view_keys(draws, count - 1))
        return {**batch, "image": jnp.concatenate([clean[:, None], others], axis=1)}

    warps = any(op.kernel.warps for op, _ in chain.leaves(inner))
    return (Moving if moves else InJax)(
        apply, warps=warps, rows_together=lambda context: chain.rows_together(inner, context)
    )


def on_each_view(function: ImageFunction) -> InJax:
    """Makes a device kernel that replaces the image with the result of `each_view`."""

    def apply(draws: Draws, batch: Batch, context: Context) -> Batch:
        return {**batch, "image": each_view(function, draws, field(batch, "image"), context)}

    return InJax(apply)


def on_pixels(
    instructions: Callable[[Draws, int, int], Array],
    codes: Iterable[Code],
    fill: tuple[Any, ...] = (0,),
    in_jax: ImageFunction | None = None,
) -> Pixels:
    """Makes a kernel for either list, as `Pixels` describes. `codes` are those that it can draw.

    The device carries out the instructions too, unless `in_jax` does the same work for it. An op
    has such a function if it also takes floats, or if the device has a faster way.
    """
    known = frozenset(codes)

    def carry_out(draws: Draws, image: jax.Array) -> jax.Array:
        return apply_layers(image, instructions(draws, *image.shape[1:3]), known, fill)

    function = on_each_view(in_jax or carry_out).function
    blends = bool(known & {Code.ADD_CHAIN, Code.BLEND_CHAIN})
    return Pixels(function, instructions, fill, blends, warps=bool(known & WARPS))


def each_view(function: ImageFunction, draws: Draws, image: Array, context: Context) -> Array:
    """Applies a function of `[N, H, W, C]` to a batch, which may also be `[N, views, H, W, C]`.

    Each view gets random draws of its own.
    """
    require_image(image, context)
    if image.ndim == 4:
        return function(draws, image)
    keys = _view_keys(draws, image.shape[1]).reshape(-1, 2)
    flat = image.reshape(-1, *image.shape[2:])
    return function(Draws(draws.xp, keys, draws.scope), flat).reshape(image.shape)


def require_image(image: jax.Array, context: Context) -> None:
    """Raises unless the batch's rank shows which axes are the height and the width."""
    if image.ndim not in (4, 5):
        raise ValueError(
            f"it needs images of [H, W, C] or [views, H, W, C], found {image.shape[1:]}. "
            "Reshape them first; a grey image is [H, W, 1]."
        )
    require_channels_last(image, context)


def _view_keys(draws: Draws, count: int) -> jax.Array:
    """Returns a key for each view of each row, as uint32 `[N, count, 2]`.

    They have the form of `plan.draws.row_keys`. The first word depends on the step and the view,
    and the second still encodes the row's slot in the batch.
    """
    first = draws.shared_by(draws.slot * 0).bits("views", (count,))
    return jnp.stack([first, draws.slot[:, None] ^ scramble(draws.xp, first)], axis=-1)
