"""The instructions that describe what a pixel op does to each image.

An op draws a float32 table `[N, steps, WIDTH]`. Each row of it is a code from the list below,
followed by that code's values. JAX (`ops/layer.py`) and the C kernels (`native/transform.c`)
both carry out such tables, so an op's draws and formulas are written only once.
"""

import enum
from collections.abc import Sequence
from typing import Any

import numpy as np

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
