"""The instructions that describe what a pixel op does to each image, and how JAX carries them out.

An op draws a float32 table `[N, steps, WIDTH]`. Each row of it is a `Code`, followed by that
code's values. JAX and the C kernels (`native/transform.c`) both carry out such tables, so an op's
draws and formulas are written only once. A layer is one instruction for each image of a batch.

On an accelerator, a branch for each code would compute every transform for every image. So the
codes are grouped under a few kernels, such as an affine warp, a lookup table and a blend. Each
kernel is applied once to the whole batch, if the op has a code that needs it. A CPU gains nothing
from treating all images alike, so there each image goes through its own code's kernel alone.
"""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxdata.ops._math import pixels
from jaxdata.ops._math.pixels import PIXEL_VALUES, shift_hue
from jaxdata.ops._math.warp import warp, warp_nearest
from jaxdata.ops.base import per_row
from jaxdata.plan.backend import Array, Backend

WIDTH = 7


class Code(enum.IntEnum):
    """What an instruction does. The comments name its values."""

    SKIP = 0
    # The warps take (a, b, c, d, e, f), and read the pixel (x, y) from (ax + by + c, dx + ey + f).
    BILINEAR = 1
    BICUBIC = 2
    NEAREST = 3
    # (bits, threshold, addend): keeps the high bits, inverts the values from the threshold on, and
    # adds to those below 128.
    LEVELS = 4
    AUTO_CONTRAST = 5
    EQUALIZE = 6
    # The blends take a factor, which is 1 for the image and 0 for a degraded copy of it. The copy
    # is one constant (the second value), the grey image, its mean, or the smoothed image.
    BRIGHTNESS = 7
    COLOR = 8
    CONTRAST = 9
    SHARPNESS = 10
    BOX_BLUR = 11  # (radius,): Pillow's approximation of a Gaussian.
    BOX = 12  # (top, left, bottom, right): paints that box with the fill.
    HUE = 13  # (steps,), of 256 for the whole circle.
    GAUSSIAN = 14  # (sigma, radius of the kernel)
    # AugMix ends each chain with one of these, and starts the next from the original image.
    ADD_CHAIN = 15  # (weight, is the last chain, share of the sum in the result)
    BLEND_CHAIN = 16  # (factor, is the last chain)


WARPS = frozenset({Code.BILINEAR, Code.BICUBIC, Code.NEAREST})
LOOKUPS = frozenset({Code.LEVELS, Code.AUTO_CONTRAST, Code.EQUALIZE})
BLENDS = frozenset({Code.BRIGHTNESS, Code.COLOR, Code.CONTRAST, Code.SHARPNESS})

Instruction = tuple[Any, ...]
"""A code and its values. Each is a number, or an array with an entry for each image."""


def is_warp(code: Array) -> Array:
    """Returns which of the float32 codes from a table are warps."""
    return (code >= float(min(WARPS))) & (code <= float(max(WARPS)))


def select(xp: Backend, which: Array, options: Sequence[Instruction]) -> Array:
    """Makes the table that has `options[which]` in each place, or SKIP where `which` is -1.

    Args:
      xp: The array library.
      which: int32 of any shape. The arrays in `options` broadcast to it.
      options: The instructions to choose from. Values that one leaves out are 0.

    Returns:
      float32 `[*which.shape, WIDTH]`.
    """
    columns = [xp.astype(which * 0, np.float32)] * WIDTH
    for place, option in enumerate(options):
        for column, value in enumerate(option):
            if isinstance(value, int | float):
                if value == 0:
                    continue
                value = np.float32(value)
            value = xp.astype(xp.asarray(value), np.float32)
            columns[column] = xp.where(which == place, value, columns[column])
    return xp.stack(columns, axis=-1)


def only_where(xp: Backend, chosen: Array, instruction: Instruction) -> Array:
    """Makes a table `[N, 1, WIDTH]` with one instruction for the images where `chosen` is true."""
    return select(xp, xp.astype(chosen, np.int32) - 1, [instruction])[:, None]


Codes = frozenset[Code]
PixelValues = tuple[int, ...]
Chosen = dict[Code, jax.Array]
"""For each code, a bool `[N]` mask of the images whose instruction has it."""


def apply_layers(image: jax.Array, table: jax.Array, codes: Codes, fill: PixelValues) -> jax.Array:
    """Carries out a table `[N, layers, WIDTH]` on uint8 `[N, H, W, C]`.

    `codes` are those that the table can hold, besides SKIP. The scan compiles a layer only once.
    """
    pixels.require_photo(image)
    pixels.require_fill(fill, image)
    chex.assert_shape(table, (len(image), None, WIDTH))
    paths = {"cpu": _row_by_row, "default": _all_at_once}
    bound: dict[str, Any] = {k: functools.partial(path, codes, fill) for k, path in paths.items()}
    # The barrier makes XLA compute the table once for each row, and not again for each pixel.
    layers = jax.lax.optimization_barrier(table.swapaxes(0, 1))
    return jax.lax.scan(
        lambda x, layer: (jax.lax.platform_dependent(x, layer, **bound), None), image, layers
    )[0]


def _all_at_once(codes: Codes, fill: PixelValues, image: jax.Array, layer: jax.Array) -> jax.Array:
    """Applies each kernel to the whole batch, and keeps its result for the images that chose it."""
    result = image
    for family, kernel in _KERNELS:
        if chosen := {code: layer[:, 0] == code.value for code in sorted(codes & family)}:
            rows = jnp.stack(list(chosen.values())).any(axis=0)
            made = kernel(image, chosen, layer[:, 1:], fill)
            result = jnp.where(per_row(rows, image), made, result)
    return result


def _row_by_row(codes: Codes, fill: PixelValues, image: jax.Array, layer: jax.Array) -> jax.Array:
    """Loops over the images, and applies to each only the kernel of its own code."""
    groups = [frozenset(), *(codes & family for family, _ in _KERNELS if codes & family)]
    branches = [functools.partial(_all_at_once, group, fill) for group in groups]
    branch_of = jnp.array([sum(i * (code in g) for i, g in enumerate(groups)) for code in Code])

    def one(row: tuple[jax.Array, jax.Array]) -> jax.Array:
        branch = branch_of[row[1][0].astype(jnp.int32)]
        return jax.lax.switch(branch, branches, row[0][None], row[1][None])[0]

    return jax.lax.map(one, (image, layer))


def _warped(image: jax.Array, chosen: Chosen, values: jax.Array, fill: PixelValues) -> jax.Array:
    """Carries out the geometric transforms, each of which is an affine matrix."""
    if Code.NEAREST in chosen:  # No op has this code beside the other two.
        return warp_nearest(image, values, fill)
    return warp(image, values, chosen.get(Code.BICUBIC), fill)


def _looked_up(image: jax.Array, chosen: Chosen, values: jax.Array, _: PixelValues) -> jax.Array:
    """Carries out the transforms that map each pixel value to another through a table."""
    bits, threshold, addend = (values[:, i, None, None].astype(jnp.int32) for i in range(3))
    kept = -(256 >> jnp.clip(bits, 0, 8)) & PIXEL_VALUES
    table = jnp.where(kept < threshold, kept, 255 - kept) + addend * (PIXEL_VALUES < 128)
    makers: dict[Code, Callable[[], jax.Array]] = {
        Code.AUTO_CONTRAST: lambda: pixels.auto_contrast(image),
        Code.EQUALIZE: lambda: pixels.equalize(image, chosen[Code.EQUALIZE]),
    }
    for code in sorted(makers.keys() & chosen.keys()):
        table = jnp.where(per_row(chosen[code], table), makers[code](), table)
    return pixels.look_up(image, jax.lax.optimization_barrier(table))


def _blended(image: jax.Array, chosen: Chosen, values: jax.Array, _: PixelValues) -> jax.Array:
    """Carries out the transforms that move an image towards or away from a degraded copy."""
    base = per_row(values[:, 1], image).astype(jnp.uint8)
    for code, make in (
        (Code.COLOR, pixels.luma),
        (Code.CONTRAST, pixels.mean_luma),
        (Code.SHARPNESS, pixels.smooth),
    ):
        if code in chosen:
            base = jnp.where(per_row(chosen[code], image), make(image), base)
    return pixels.blend(base, image, values[:, 0])


def _blurred(image: jax.Array, _: Chosen, values: jax.Array, __: PixelValues) -> jax.Array:
    return pixels.box_blur(image, values[:, 0])


def _boxed(image: jax.Array, _: Chosen, values: jax.Array, fill: PixelValues) -> jax.Array:
    top, left, bottom, right = values[:, :4].astype(jnp.int32).T
    box = pixels.in_box(image, (top, bottom), (left, right))
    return jnp.where(box, jnp.array(fill, jnp.uint8), image)


def _hue_shifted(image: jax.Array, _: Chosen, values: jax.Array, __: PixelValues) -> jax.Array:
    return shift_hue(image, values[:, 0].astype(jnp.int32)) if image.shape[-1] == 3 else image


_KERNELS = (
    (WARPS, _warped),
    (LOOKUPS, _looked_up),
    (BLENDS, _blended),
    ({Code.BOX_BLUR}, _blurred),
    ({Code.BOX}, _boxed),
    ({Code.HUE}, _hue_shifted),
)
