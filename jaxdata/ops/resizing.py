"""Ops that resize. They take images of any size, and give the same pixels on host and device."""

import math
from collections.abc import Sequence

import numpy as np

from jaxdata.errors import number_between, one_of, true_or_false, whole_number
from jaxdata.ops._math.resample import (
    AREA,
    BICUBIC,
    BILINEAR,
    EXACT,
    NO_ANTIALIAS,
    box_table,
    divide,
    fixed,
    square_root,
)
from jaxdata.ops.base import Kernel, factory, least_and_most, pixel_values
from jaxdata.ops.geometry import MAX_SIDE, Size, height_and_width
from jaxdata.ops.kernels import Resize, ResizeAxis
from jaxdata.plan.backend import Array, Backend
from jaxdata.plan.draws import Draws

_ATTEMPTS = 10
QUANTILES = 4096


@factory
def random_resized_crop(
    size: Size,
    *,
    scale: Sequence[float] = (0.08, 1.0),
    ratio: Sequence[float] = (3 / 4, 4 / 3),
    interpolation: str = "bilinear",
    antialias: bool | str = True,
) -> Kernel:
    """Crops a box of random area and aspect ratio and resizes it, as timm does in training.

    If none of ten attempts fits in the image, it takes the largest central box whose aspect ratio
    is allowed.

    Args:
      size: The size of the result in pixels: one number for a square, or `(height, width)`.
      scale: `(minimum, maximum)` of the box's area, as a fraction of the image's.
      ratio: `(minimum, maximum)` of the box's width divided by its height.
      interpolation: "bilinear", "bicubic", "random" to choose between those two for each image, or
        "area" for the mean of the pixels that each result covers.
      antialias: Whether the filter widens when it shrinks an image, as Pillow's does. "exact"
        also keeps a large JPEG from being decoded at a reduced size.

    Returns:
      An op for `host`, on uint8 pixels, or for `device`, on uint8 or float pixels. It turns `[H, W,
      C]` of any size into `[height, width, C]`.

    >>> import jaxdata as jd
    >>> train = jd.Pipeline(jd.load("sample"), batch_size=2, host=[random_resized_crop(16)])
    >>> train.batch_at(0)["image"].shape
    (2, 16, 16, 1)
    """
    out = height_and_width(size)
    scale, ratio = (
        least_and_most("scale", scale, 1e-4, 1),
        least_and_most("ratio", ratio, 1 / 15, 15),
    )
    check_filter(interpolation, antialias)
    # The host may not draw floats, so areas and aspect ratios come from tables of quantiles.
    quantiles = (np.arange(QUANTILES) + 0.5) / QUANTILES
    sides = fixed(np.sqrt(scale[0] + quantiles * (scale[1] - scale[0])))
    aspects = np.sqrt(ratio[0] * (ratio[1] / ratio[0]) ** quantiles)

    def box(draws: Draws, height: Array, width: Array) -> Array:
        xp = draws.xp
        side = xp.take(xp.asarray(sides), draws.below("area", QUANTILES, (_ATTEMPTS,)))
        aspect = draws.below("aspect", QUANTILES, (_ATTEMPTS,))
        # This is the side of a square with the image's area, in quarters of a pixel.
        quarters = square_root(xp, 16 * height * width)[:, None]
        shares = (
            xp.right_shift(side * xp.take(xp.asarray(fixed(a)), aspect), 14)
            for a in (1 / aspects, aspects)
        )
        heights, widths = (
            xp.maximum(xp.right_shift(quarters * share + 2**15, 16), 1) for share in shares
        )
        # If no attempt fits, use the largest central box that has an allowed aspect ratio.
        narrowest, widest = (round(4096 * r) for r in ratio)
        h = xp.maximum(xp.minimum(height, divide(width * 4096, narrowest)), 1)
        w = xp.maximum(xp.minimum(width, divide(height * widest, 4096)), 1)
        fits = (heights <= height[:, None]) & (widths <= width[:, None])
        found = fits[:, 0]
        for attempt in reversed(range(_ATTEMPTS)):
            h = xp.where(fits[:, attempt], heights[:, attempt], h)
            w = xp.where(fits[:, attempt], widths[:, attempt], w)
            found = found | fits[:, attempt]
        top, left = (
            xp.where(found, xp.astype(draws.below(name, margin + 1), np.uint32), margin // 2)
            for name, margin in (("top", height - h), ("left", width - w))
        )
        axes = ResizeAxis(top, h, out[0], 0), ResizeAxis(left, w, out[1], 0)
        return with_filter(draws, axes, interpolation, antialias)

    return Resize(out, box)


@factory
def resize_center_crop(
    size: Size,
    crop_pct: float = 0.875,
    *,
    interpolation: str = "bilinear",
    antialias: bool | str = True,
    mode: str = "center",
    fill: int | Sequence[int] = 0,
    trim: int = 0,
) -> Kernel:
    """Resizes an image to `size / crop_pct` and crops the middle, as timm does in evaluation.

    Args:
      size: The size of the result in pixels: one number for a square, or `(height, width)`.
      crop_pct: The fraction of the resized side that the crop keeps.
      interpolation: "bilinear", "bicubic", "random" to choose between those two for each image, or
        "area" for the mean of the pixels that each result covers.
      antialias: Whether the filter widens when it shrinks an image, as Pillow's does. "exact"
        also keeps a large JPEG from being decoded at a reduced size.
      mode: "center" keeps the aspect ratio, and resizes the image to cover `size / crop_pct`.
        "border" keeps it too, but fits the image inside that size and pads the rest. "squash"
        resizes to exactly that size, whatever the aspect ratio.
      fill: The pixel value for padding, from 0 to 255: one number, or one for each channel.
      trim: The number of pixels to cut from each edge before resizing.

    Returns:
      An op for `host`, on uint8 pixels, or for `device`, on uint8 or float pixels. It turns `[H, W,
      C]` of any size into `[height, width, C]`.
    """
    out = height_and_width(size)
    crop_pct = number_between("crop_pct", crop_pct, max(out) / MAX_SIDE, min(*out, 2))
    target = [math.floor(n / crop_pct) for n in out]
    one_of("mode", mode, ("center", "border", "squash"))
    values = pixel_values(fill)
    trim = whole_number("trim", trim, 0, MAX_SIDE)
    check_filter(interpolation, antialias)

    def box(draws: Draws, height: Array, width: Array) -> Array:
        xp = draws.xp
        cuts = [xp.minimum((n - 1) // 2, trim) for n in (height, width)]
        h, w = height - 2 * cuts[0], width - 2 * cuts[1]
        scaled = [h * 0 + n for n in target]
        if mode != "squash":
            # timm truncates the long side for a square centre crop, and otherwise rounds it.
            divided = (lambda a, b: a // b) if mode == "center" and out[0] == out[1] else divide
            kept = [
                xp.maximum(divided(h * target[1], w), 1),
                xp.maximum(divided(w * target[0], h), 1),
            ]
            pick = xp.maximum if mode == "center" else xp.minimum
            scaled = [pick(a, b) for a, b in zip(scaled, kept, strict=True)]
        offsets = [
            _centred(xp, xp.astype(a, np.int32) - b) for a, b in zip(scaled, out, strict=True)
        ]
        axes = [ResizeAxis(*axis) for axis in zip(cuts, (h, w), scaled, offsets, strict=True)]
        return with_filter(draws, axes, interpolation, antialias)

    return Resize(out, box, values)


@factory
def resize(size: Size, *, interpolation: str = "bilinear", antialias: bool | str = True) -> Kernel:
    """Resizes a whole image, without keeping its aspect ratio.

    Args:
      size: The size of the result in pixels: one number for a square, or `(height, width)`.
      interpolation: "bilinear", "bicubic", "random" to choose between those two for each image, or
        "area" for the mean of the pixels that each result covers.
      antialias: Whether the filter widens when it shrinks an image, as Pillow's does. "exact"
        also keeps a large JPEG from being decoded at a reduced size.

    Returns:
      An op for `host`, on uint8 pixels, or for `device`, on uint8 or float pixels. It turns `[H, W,
      C]` of any size into `[height, width, C]`.
    """
    out = height_and_width(size)
    check_filter(interpolation, antialias)

    def box(draws: Draws, height: Array, width: Array) -> Array:
        axes = ResizeAxis(0, height, out[0], 0), ResizeAxis(0, width, out[1], 0)
        return with_filter(draws, axes, interpolation, antialias)

    return Resize(out, box)


def check_filter(interpolation: str, antialias: bool | str) -> None:
    """Checks the two arguments that choose a filter."""
    one_of("interpolation", interpolation, ("bilinear", "bicubic", "random", "area"))
    if not (isinstance(antialias, str) and antialias == "exact"):
        true_or_false("antialias", antialias)


def with_filter(
    draws: Draws, axes: Sequence[ResizeAxis], interpolation: str, antialias: bool | str
) -> Array:
    """Draws each image's filter, and stacks it with both axes."""
    cubic = draws.chance("bicubic", {"random": 0.5, "bicubic": 1}.get(interpolation, 0))
    others = AREA if interpolation == "area" else BILINEAR if antialias else NO_ANTIALIAS
    others += EXACT * (antialias == "exact")
    return box_table(draws.xp, axes, BICUBIC * draws.xp.astype(cubic, np.int32) + others)


def _centred(xp: Backend, margin: Array) -> Array:
    """Returns where a central crop starts. If it pads, an odd pixel of padding goes at the end."""
    return xp.where(margin < 0, -(-margin // 2), margin // 2 + (margin & (margin // 2) & 1))


@factory
def scale_jitter(
    size: Size,
    *,
    scale: Sequence[float] = (0.1, 2.0),
    interpolation: str = "bilinear",
    antialias: bool | str = True,
    fill: int | Sequence[int] = 0,
) -> Kernel:
    """Resizes an image by a random factor and crops or pads it, as large-scale jitter does.

    The image keeps its aspect ratio, and is resized to fit within `size` times the factor. A side
    that is then too long is cropped at a random place. One that is too short is padded at the
    bottom or on the right.

    Args:
      size: The size of the result in pixels: one number for a square, or `(height, width)`.
      scale: `(minimum, maximum)` of the factor, which is uniform between them.
      interpolation: "bilinear", "bicubic", "random" to choose between those two for each image, or
        "area" for the mean of the pixels that each result covers.
      antialias: Whether the filter widens when it shrinks an image, as Pillow's does. "exact"
        also keeps a large JPEG from being decoded at a reduced size.
      fill: The pixel value for padding, from 0 to 255: one number, or one for each channel.

    Returns:
      An op for `host`, on uint8 pixels, or for `device`, on uint8 or float pixels. It turns `[H, W,
      C]` of any size into `[height, width, C]`.

    >>> import jaxdata as jd
    >>> train = jd.Pipeline(jd.load("sample"), batch_size=2, host=[scale_jitter(32)])
    >>> train.batch_at(0)["image"].shape
    (2, 32, 32, 1)
    """
    out = height_and_width(size)
    least, most = least_and_most("scale", scale, 1e-3, MAX_SIDE / max(out))
    check_filter(interpolation, antialias)
    # The host may not draw floats, so the sizes to fit within come from a table of quantiles.
    factors = least + (np.arange(QUANTILES) + 0.5) / QUANTILES * (most - least)
    frames = [np.maximum(np.rint(factors * n), 1).astype(np.uint32) for n in out]

    def box(draws: Draws, height: Array, width: Array) -> Array:
        xp, drawn = draws.xp, draws.below("scale", QUANTILES)
        scaled = _fitted(xp, height, width, [xp.take(xp.asarray(x), drawn) for x in frames])
        axes = [
            ResizeAxis(0, length, n, draws.below(name, xp.maximum(n, kept) - kept + 1))
            for name, length, n, kept in zip(
                ("top", "left"), (height, width), scaled, out, strict=True
            )
        ]
        return with_filter(draws, axes, interpolation, antialias)

    return Resize(out, box, pixel_values(fill))


@factory
def resize_pad(
    size: Size,
    *,
    interpolation: str = "bilinear",
    antialias: bool | str = True,
    fill: int | Sequence[int] = 0,
    size_field: str | None = "original_size",
) -> Kernel:
    """Resizes a whole image to fit within `size`, and pads it at the bottom or on the right.

    This is for evaluation that may lose nothing. An image of `(h, w)` is scaled by
    `min(height / h, width / w)`, and its sides are rounded to whole pixels.

    Args:
      size: The size of the result in pixels: one number for a square, or `(height, width)`.
      interpolation: "bilinear", "bicubic", "random" to choose between those two for each image, or
        "area" for the mean of the pixels that each result covers.
      antialias: Whether the filter widens when it shrinks an image, as Pillow's does. "exact"
        also keeps a large JPEG from being decoded at a reduced size.
      fill: The pixel value for padding, from 0 to 255: one number, or one for each channel.
      size_field: The name of a new int32 field `[2]`, for the height and width that the image had
        before this op. None adds no field.

    Returns:
      An op for `host`, on uint8 pixels, or for `device`, on uint8 or float pixels. It turns `[H, W,
      C]` of any size into `[height, width, C]`.

    >>> import jaxdata as jd
    >>> test = jd.Pipeline(jd.load("sample"), batch_size=2, device=[resize_pad((14, 20))])
    >>> batch = test.on_device(test.batch_at(0))
    >>> batch["image"].shape, batch["original_size"].tolist()
    ((2, 14, 20, 1), [[28, 28], [28, 28]])
    """
    out = height_and_width(size)
    check_filter(interpolation, antialias)
    if size_field is not None and (not isinstance(size_field, str) or size_field.startswith("_")):
        raise TypeError(f"size_field must be a name for a field, or None; found {size_field!r}.")

    def box(draws: Draws, height: Array, width: Array) -> Array:
        scaled = _fitted(draws.xp, height, width, out)
        axes = ResizeAxis(0, height, scaled[0], 0), ResizeAxis(0, width, scaled[1], 0)
        return with_filter(draws, axes, interpolation, antialias)

    return Resize(out, box, pixel_values(fill), size_field=size_field)


@factory
def adm_center_crop(size: int) -> Kernel:
    """Resizes the shorter side to `size` and crops the middle square, as ADM and DiT do.

    The square is that of guided-diffusion's `center_crop_arr`. That function halves a large image
    with a box filter before its bicubic resize, and this op makes one antialiased bicubic resize.
    So the pixels differ slightly if the shorter side is at least twice `size`.

    Args:
      size: The side of the result in pixels.

    Returns:
      An op for `host`, on uint8 pixels, or for `device`, on uint8 or float pixels. It turns `[H, W,
      C]` of any size into `[size, size, C]`.
    """
    size = whole_number("size", size, 1, MAX_SIDE)

    def box(draws: Draws, height: Array, width: Array) -> Array:
        xp, shorter, divisor = draws.xp, draws.xp.minimum(height, width), height * 0 + 1
        # Halving rounds each side down, which changes the aspect ratio a little.
        for halvings in range(1, (2**16 // size).bit_length()):
            divisor = xp.where(shorter >= size << halvings, divisor * 2, divisor)
        axes = []
        for length in (height, width):
            scaled = divide(length // divisor * size, shorter // divisor)
            axes.append(ResizeAxis(0, length, scaled, (scaled - size) // 2))
        return with_filter(draws, axes, "bicubic", antialias=True)

    return Resize((size, size), box)


def _fitted(xp: Backend, height: Array, width: Array, frame: Sequence[Array]) -> list[Array]:
    """Returns the largest size with the image's aspect ratio that fits within the size `frame`."""
    free = divide(height * frame[1], width), divide(width * frame[0], height)
    return [xp.maximum(xp.minimum(n, most), 1) for n, most in zip(free, frame, strict=True)]
