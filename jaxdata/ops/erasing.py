"""Ops that overwrite random boxes of an image."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxdata.errors import number_between, one_of, true_or_false, whole_number
from jaxdata.ops._math.instructions import Code, only_where
from jaxdata.ops._math.pixels import Edges, in_box, require_fill
from jaxdata.ops._math.sampling import normal
from jaxdata.ops.base import Batch, Context, Kernel, factory, field, per_row, require_float
from jaxdata.ops.geometry import MAX_SIDE
from jaxdata.ops.kernels import InJax
from jaxdata.ops.multi_view import each_view, on_pixels
from jaxdata.plan.backend import Array
from jaxdata.plan.draws import Draws

_ATTEMPTS = 10
_AREA = (0.02, 1 / 3)
_LOG_ASPECT = -math.log(0.3)


@factory
def cutout(length: int, *, fill: float | Sequence[float] = 0) -> Kernel:
    """Sets a random square of the image to one value.

    The square's centre is uniform over the image, so the border may clip it.

    Args:
      length: The side of the square in pixels.
      fill: The value that is written: one number, or one for each channel. For uint8 pixels it is
        a whole number from 0 to 255. A float image gets the number as it is, with no scaling.

    Returns:
      An op for `host`, on uint8 pixels, or for `device`, on uint8 or float pixels. It keeps the
      shape `[H, W, C]` and the dtype.
    """
    length = whole_number("length", length, 1, MAX_SIDE)
    values = tuple(number_between("fill", x, -65504, 65504) for x in np.atleast_1d(fill).tolist())

    def corner(draws: Draws, height: int, width: int) -> tuple[Array, Array]:
        return draws.below("row", height) - length // 2, draws.below("column", width) - length // 2

    def table(draws: Draws, height: int, width: int) -> Array:
        top, left = corner(draws, height, width)
        return only_where(
            draws.xp, top < height, (Code.BOX, top, left, top + length, left + length)
        )

    def cut(draws: Draws, image: jax.Array) -> jax.Array:
        require_fill(values, image)
        if image.dtype == jnp.uint8 and not all(x in range(256) for x in values):
            raise ValueError(
                f"fill is {fill!r}, and the pixels are uint8. Give whole numbers from 0 to 255, or "
                "put cutout after to_float()."
            )
        top, left = corner(draws, *image.shape[1:3])
        box = in_box(image, (top, top + length), (left, left + length))
        return jnp.where(box, np.array(values).astype(image.dtype), image)

    return on_pixels(table, [Code.BOX], values, cut)


@factory
def random_erasing(
    *, probability: float = 0.25, mode: str = "const", count: int = 1, split: bool = False
) -> Kernel:
    """Overwrites random boxes of a normalized image, as timm's `RandomErasing` does.

    Args:
      probability: The chance that an image is changed.
      mode: What fills a box: 0 ("const"), one colour from a standard normal distribution ("rand"),
        or standard normal noise in each pixel ("pixel").
      count: The largest number of boxes. Each image that is changed gets 1 to `count`.
      split: Whether to leave some images unchanged: view 0 after `aug_splits`, and otherwise the
        first half of the global batch.

    Returns:
      An op for `device` that takes float `[H, W, C]`, and keeps that shape and dtype. Put it after
      `normalize`.
    """
    probability = number_between("probability", probability)
    one_of("mode", mode, ("const", "rand", "pixel"))
    count = whole_number("count", count, 1, 64)
    split = true_or_false("split", split)

    def erase(draws: Draws, image: jax.Array) -> jax.Array:
        require_float(image)
        boxes = (1 + draws.below("count", count)) * draws.chance("apply", probability)
        paint = normal(draws, "noise", image.shape[1:]) if mode == "pixel" else jnp.zeros(())
        for number in range(count):
            own = draws.within(number)
            if mode == "rand":
                paint = normal(own, "colour", (1, 1, image.shape[-1]))
            box = in_box(image, *_box(own, image.shape[1:3], boxes, number < boxes))
            image = jnp.where(box, paint.astype(image.dtype), image)
        return image

    def apply(draws: Draws, batch: Batch, context: Context) -> Batch:
        image = field(batch, "image")
        erased = each_view(erase, draws, image, context)
        if split:
            first_half = draws.slot < context.batch_size // 2
            spared = jnp.arange(image.shape[1])[None] == 0 if image.ndim == 5 else first_half
            erased = jnp.where(per_row(spared, image), image, erased)
        return {**batch, "image": erased}

    return InJax(apply)


def _box(draws: Draws, size: tuple[int, ...], boxes: jax.Array, wanted: jax.Array) -> list[Edges]:
    """Draws several boxes for each image, and returns the edges of the first that fits.

    The box is empty if none fits, or if `wanted` is false for that image.
    """
    share = draws.uniform("area", *_AREA, (_ATTEMPTS,)) / jnp.maximum(boxes, 1)[:, None]
    aspect = jnp.exp(draws.uniform("aspect", -_LOG_ASPECT, _LOG_ASPECT, (_ATTEMPTS,)))
    area = share * math.prod(size)
    sides = [jnp.rint(jnp.sqrt(x)).astype(jnp.int32) for x in (area * aspect, area / aspect)]
    fits = (sides[0] < size[0]) & (sides[1] < size[1]) & wanted[:, None]
    first = fits & (jnp.cumsum(fits, axis=1) == 1)
    edges = []
    for name, attempts, whole in zip(("top", "left"), sides, size, strict=True):
        side = (attempts * first).sum(axis=1)
        start = draws.below(name, whole - side + 1)
        edges.append((start, start + side))
    # The barrier makes XLA compute this once for each row, and not again for each pixel.
    return jax.lax.optimization_barrier(edges)
