"""Moves aligned fields with their image, by the table that moves its pixels and with its filter.

An aligned field is `[H, W]` or `[H, W, C]`, and keeps its rank and dtype. Its `scale` is how many
of its pixels lie along one pixel of the image. Every length and position in a table is multiplied
by that, so the field covers the same part of the scene, and keeps its scale.

A field of uint8 goes through the image's own kernels. The others are maps. They have kernels of
their own, here and in `native/maps.c`, which keep a constant area constant and let a value that is
not finite spoil only the pixels that are made of it.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdata.ops._math import resample, window
from jaxdata.ops._math.warp import warp, warp_nearest
from jaxdata.ops._math.window import Span, WindowTable
from jaxdata.ops.base import JAX, per_row
from jaxdata.ops.instructions import WARPS, Code, apply_layers, is_warp
from jaxdata.plan.backend import Array, Backend

DTYPES = tuple(map(np.dtype, (np.uint8, np.uint16, np.int16, np.float16, jnp.bfloat16, np.float32)))
"""The dtypes of aligned fields, in the order of the types in `native/maps.c`."""


def fill_of(fill: tuple[Any, ...], field: Any, image: Any) -> tuple[Any, ...]:
    """Gives a further image the op's fill, and a map zeros. Both have a `shape` and a `dtype`."""
    is_alike = len(field.shape) == 3 and field.shape[-1] == image.shape[-1]
    return fill if is_alike and field.dtype in (np.uint8, image.dtype) else (0,)


def is_photo(channels: int, dtype: np.dtype) -> bool:
    """Tells whether the image's own warps can take a field."""
    return dtype == np.uint8 and channels in (1, 3)


def scaled_windows(xp: Backend, table: Array, scale: int) -> Array:
    """Scales the int32 `[N, 8]` table of a `Window`."""
    axes = xp.reshape(table, (-1, 4))
    start, step, low, high = (axes[:, i] for i in range(4))
    scaled = [_scaled_start(start, step, scale), step, low * scale, high * scale]
    return xp.reshape(xp.stack(scaled, axis=-1), (-1, 8))


def scaled_boxes(table: Array, scale: int) -> Array:
    """Scales the int32 `[N, 9]` table of a `Resize`, whose last entry is the filter."""
    return table * np.array([[scale] * 8 + [1]], np.int32)


def scaled_warps(xp: Backend, table: Array, scale: int) -> Array:
    """Scales the warps in the float32 `[N, steps, 7]` table of a `Pixels`, and skips the rest."""
    factors = np.array([[[1, 1, 1, scale, 1, 1, scale]]], np.float32)
    return xp.where(is_warp(table[..., :1]), table * factors, np.float32(Code.SKIP))


def through_window(values: jax.Array, scale: int, drawn: WindowTable) -> jax.Array:
    """Copies each row's window out of `[N, H, W, C]`."""

    def scaled(span: Span) -> Span:
        skipped = span.skipped and (span.skipped[0] * scale, span.skipped[1] * scale)
        start = _scaled_start(span.start, span.step, scale)
        return Span(span.size * scale, start, span.step, skipped)

    table = scaled_windows(JAX, drawn.table, scale)
    spans = [list(map(scaled, pair)) for pair in drawn.spans]
    return window.copy(values, WindowTable(drawn.height * scale, drawn.width * scale, table, spans))


def through_resize(
    values: jax.Array, scale: int, table: jax.Array, out: tuple[int, int], fill: tuple[int, ...]
) -> jax.Array:
    """Resizes `[N, H, W, C]` to `scale` times `out`."""
    size, table = (out[0] * scale, out[1] * scale), scaled_boxes(table, scale)
    return resample.resample(values, size, table, fill, as_map=values.dtype != np.uint8)


def through_warps(
    values: jax.Array, scale: int, table: jax.Array, codes: frozenset[Code], fill: tuple[Any, ...]
) -> jax.Array:
    """Carries out the warps among some instructions, which may have `codes`, on `[N, H, W, C]`."""
    table = scaled_warps(JAX, table, scale)
    if is_photo(values.shape[-1], values.dtype):
        return apply_layers(values, table, codes & WARPS, fill)

    def layer(maps: jax.Array, row: jax.Array) -> tuple[jax.Array, None]:
        code, matrix = row[:, 0], row[:, 1:]
        if Code.NEAREST in codes:
            made = warp_nearest(maps, matrix, (0,))
        else:
            cubic = code == Code.BICUBIC.value if Code.BICUBIC in codes else None
            made = warp(maps, matrix, cubic, (0,))
        return jnp.where(per_row(is_warp(code), maps), made, maps), None

    layers = jax.lax.optimization_barrier(table.swapaxes(0, 1))
    made = jax.lax.scan(layer, values.astype(jnp.float32), layers)[0]
    if values.dtype.kind in "iu":
        made = jnp.clip(jnp.rint(made), np.iinfo(values.dtype).min, np.iinfo(values.dtype).max)
    return made.astype(values.dtype)


def reflected(values: jax.Array, scale: int, pad: int) -> jax.Array:
    """Mirrors `[N, H, W, C]` into a border, about the middle of the image's outermost pixels."""
    for axis in (1, 2):
        count = values.shape[axis] // scale
        pixels = np.pad(np.arange(count), pad, "reflect")
        backwards = np.gradient(pixels)[:, None] < 0 if count > 1 else False
        within = np.where(backwards, np.arange(scale)[::-1], np.arange(scale))
        values = jnp.take(values, (pixels[:, None] * scale + within).ravel(), axis, mode="clip")
    return values


def _scaled_start(start: Array, step: Array, scale: int) -> Array:
    """Read backwards, a pixel of the image begins with the last of the field's pixels in it."""
    return start * scale + (1 - step) // 2 * (scale - 1)
