"""Resizes that keep the aspect ratio, for detection, segmentation and diffusion."""

from collections.abc import Sequence

import numpy as np

from jaxdata.errors import whole_number
from jaxdata.ops._math.boxes import divide
from jaxdata.ops.arguments import least_and_most, pixel_values
from jaxdata.ops.base import Kernel, factory
from jaxdata.ops.geometry import MAX_SIDE, Size, height_and_width
from jaxdata.ops.kernels import Resize, ResizeAxis
from jaxdata.ops.resizing import QUANTILES, check_filter, with_filter
from jaxdata.plan.backend import Array, Backend
from jaxdata.plan.draws import Draws


@factory
def scale_jitter(
    size: Size,
    *,
    scale: Sequence[float] = (0.1, 2.0),
    interpolation: str = "bilinear",
    antialias: bool = True,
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
      antialias: Whether the filter widens when it shrinks an image, as Pillow's does.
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
    antialias: bool = True,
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
      antialias: Whether the filter widens when it shrinks an image, as Pillow's does.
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
    """The largest size with the image's aspect ratio that fits within the size `frame`."""
    free = divide(height * frame[1], width), divide(width * frame[0], height)
    return [xp.maximum(xp.minimum(n, most), 1) for n, most in zip(free, frame, strict=True)]
