"""Ops that change pixel values in place: colour jitter, grayscale, solarize, blur and erasing.

The first four match torchvision on Pillow images.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxdata.errors import number_between, one_of, true_or_false, whole_number
from jaxdata.ops._math import pixels
from jaxdata.ops._math.pixels import Edges, in_box, require_fill
from jaxdata.ops._math.sampling import normal, ranking
from jaxdata.ops.base import (
    Batch,
    Context,
    Kernel,
    factory,
    field,
    least_and_most,
    per_row,
    require_float,
    require_uint8,
)
from jaxdata.ops.geometry import MAX_SIDE
from jaxdata.ops.instructions import Code, Instruction, only_where, select
from jaxdata.ops.kernels import ImageFunction, InJax, each_view, on_pixels
from jaxdata.plan.backend import Array
from jaxdata.plan.draws import Draws

Amount = float | Sequence[float]
_MAX_FACTOR = 255
_JITTER_CODES = {
    "brightness": Code.BRIGHTNESS,
    "contrast": Code.CONTRAST,
    "saturation": Code.COLOR,
    "hue": Code.HUE,
}


@factory
def color_jitter(
    brightness: Amount = 0,
    contrast: Amount = 0,
    saturation: Amount = 0,
    hue: Amount = 0,
    *,
    probability: float = 1.0,
) -> Kernel:
    """Changes brightness, contrast, saturation and hue by random amounts, in a random order.

    Each amount is one number, or a pair `(minimum, maximum)` that gives the range directly.

    Args:
      brightness: A number `v` draws a factor from `max(1 - v, 0)` to `1 + v`.
      contrast: The range of the contrast factor, given as for `brightness`.
      saturation: The range of the saturation factor, given as for `brightness`.
      hue: A number `v`, at most 0.5, draws a shift from `-v` to `v`, as a fraction of the hue
        circle.
      probability: The chance that an image is changed.

    Returns:
      An op for `host` or `device` that takes uint8 `[H, W, C]` with 1 or 3 channels, and keeps that
      shape and dtype. Saturation and hue leave a grey image unchanged.

    >>> color_jitter(0.4, 0.4, 0.4, hue=0.1, probability=0.8)
    color_jitter(brightness=0.4, contrast=0.4, saturation=0.4, hue=0.1, probability=0.8)
    """
    ranges = {
        "brightness": _around("brightness", brightness, 1, 0, _MAX_FACTOR),
        "contrast": _around("contrast", contrast, 1, 0, _MAX_FACTOR),
        "saturation": _around("saturation", saturation, 1, 0, _MAX_FACTOR),
        "hue": _around("hue", hue, 0, -0.5, 0.5),
    }
    names = [name for name in ranges if ranges[name] != ((0, 0) if name == "hue" else (1, 1))]
    probability = number_between("probability", probability)

    def table(draws: Draws, *_: int) -> Array:
        xp, amounts = draws.xp, {name: draws.uniform(name, *ranges[name]) for name in names}
        if "hue" in amounts:
            amounts["hue"] = xp.astype(255 * amounts["hue"], np.int32)
        order = ranking(draws, "order", np.ones(len(names)))
        order = xp.where(draws.chance("apply", probability)[:, None], order, -1)
        return select(xp, order, [(_JITTER_CODES[name], amounts[name][:, None]) for name in names])

    return on_pixels(table, (_JITTER_CODES[name] for name in names))


@factory
def grayscale(*, probability: float = 1.0) -> Kernel:
    """Turns an image grey, by writing its luma (the weighted mean of RGB) to every channel.

    Args:
      probability: The chance that an image is changed.

    Returns:
      An op for `host`, on uint8 pixels, or for `device`, on uint8 or float pixels. It takes `[H, W,
      C]` with 1 or 3 channels, and keeps that shape and dtype.
    """

    def grey(_: Draws, image: jax.Array) -> jax.Array:
        pixels.require_grey_or_rgb(image)
        if image.dtype == jnp.uint8 or image.shape[-1] == 1:
            return jnp.broadcast_to(pixels.luma(image), image.shape)
        require_float(image)
        luma = (image * (np.array(pixels.LUMA, np.float32) / 2**16)).sum(axis=-1, keepdims=True)
        return jnp.broadcast_to(luma.astype(image.dtype), image.shape)

    return _sometimes(grey, Code.COLOR, lambda _: (0,), probability)


@factory
def solarize(threshold: int = 128, *, probability: float = 1.0) -> Kernel:
    """Inverts the pixel values from a threshold on, as Pillow's `ImageOps.solarize` does.

    Args:
      threshold: The lowest value `v` that becomes `255 - v`. It is from 0 to 256.
      probability: The chance that an image is changed.

    Returns:
      An op for `host` or `device` that takes uint8 `[H, W, C]`, and keeps that shape and dtype.

    >>> import jaxdata as jd
    >>> train = jd.Pipeline(jd.load("sample"), batch_size=8, host=[solarize()])
    >>> int(train.batch_at(0)["image"].max())
    127
    """
    threshold = whole_number("threshold", threshold, 0, 256)

    def inverted(_: Draws, image: jax.Array) -> jax.Array:
        require_uint8(image)
        return jnp.where(image.astype(jnp.int32) < threshold, image, 255 - image)

    return _sometimes(inverted, Code.LEVELS, lambda _: (8, threshold), probability)


@factory
def blur(*, sigma: Amount = (0.1, 2.0), kernel_size: int = 23, probability: float = 1.0) -> Kernel:
    """Applies a Gaussian blur. The image is mirrored at its border.

    Args:
      sigma: The standard deviation in pixels: one number, or the `(minimum, maximum)` of a uniform
        draw for each image.
      kernel_size: The width of the filter in pixels. It must be odd.
      probability: The chance that an image is changed.

    Returns:
      An op for `host`, on uint8 pixels, or for `device`, on uint8 or float pixels. It keeps the
      shape `[H, W, C]` and the dtype.
    """
    least, most = least_and_most("sigma", sigma if np.ndim(sigma) else (sigma, sigma), 1e-3, 1e3)
    radius, odd = divmod(whole_number("kernel_size", kernel_size, 1, 255), 2)
    if not odd:
        raise ValueError(f"kernel_size must be odd, found {kernel_size}. Use {kernel_size + 1}.")

    def values(draws: Draws) -> Instruction:
        return draws.uniform("sigma", least, most), radius

    def blurred(draws: Draws, image: jax.Array) -> jax.Array:
        if image.dtype != jnp.uint8:
            require_float(image)
        offsets = np.arange(-radius, radius + 1, dtype=np.float32)
        weights = jax.nn.softmax(-0.5 * (offsets / values(draws)[0][:, None]) ** 2)
        x = image
        for axis in (2, 1):
            shifted = enumerate(pixels.neighbours(x, axis, radius, "reflect"))
            # If XLA fused the two passes, they would read kernel_size**2 pixels for each result.
            x = jax.lax.optimization_barrier(sum(per_row(weights[:, i], x) * y for i, y in shifted))
        return (jnp.rint(x) if image.dtype == jnp.uint8 else x).astype(image.dtype)

    return _sometimes(blurred, Code.GAUSSIAN, values, probability)


def _sometimes(
    function: ImageFunction, code: Code, values: Callable[[Draws], Instruction], probability: float
) -> Kernel:
    """Makes a kernel that changes each image with the given probability.

    The device applies `function`, and the host the instruction of `code` and `values`.
    """
    probability = number_between("probability", probability)

    def gated(draws: Draws, image: jax.Array) -> jax.Array:
        chosen = per_row(draws.chance("apply", probability), image)
        return jnp.where(chosen, function(draws, image), image)

    def table(draws: Draws, *_: int) -> Array:
        return only_where(draws.xp, draws.chance("apply", probability), (code, *values(draws)))

    return on_pixels(table, [code], in_jax=gated)


def _around(name: str, amount: Amount, centre: int, low: float, high: float) -> tuple[float, float]:
    """Returns the range that a jitter argument stands for. `centre` is the neutral amount."""
    if np.ndim(amount):
        return least_and_most(name, amount, low, high)
    radius = number_between(name, amount, 0, high - centre)
    return max(centre - radius, low), centre + radius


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
