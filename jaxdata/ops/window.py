"""Pads, crops and flips as one copy: any run of them is a single window on the image."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdata.ops.base import Run
from jaxdata.plan.backend import Array
from jaxdata.plan.draws import Draws


class Span(NamedTuple):
    """Along one axis, output pixel i is input pixel `start + step * i`, or 0 outside the image."""

    size: int
    start: Array = 0
    step: Array = 1


class Window(NamedTuple):
    """`table` is int32 `[N, 8]`: start, step, low and high for the rows, then for the columns.

    Output pixels from `low` up to `high` are copied, and the rest are 0.
    """

    height: int
    width: int
    table: Array


def compose(draws: Draws, run: Run, height: int, width: int) -> Window:
    """The window that does what the ops do in turn."""
    xp, sizes = draws.xp, [height, width]
    zero = xp.astype(draws.key[:, 0] * 0, np.int32)
    axes = [(zero, zero + 1, zero, zero + size) for size in sizes]
    for place, op in run:
        assert op.window
        for axis, span in enumerate(op.window(draws.within(place), *sizes)):
            start, step, low, high = axes[axis]
            forward = zero + span.step > 0
            low, high = (
                xp.where(forward, low - span.start, span.start - high + 1),
                xp.where(forward, high - span.start, span.start - low + 1),
            )
            low, high = xp.maximum(low, 0), xp.minimum(high, span.size)
            axes[axis] = (start + step * span.start, step * span.step, low, high)
            sizes[axis] = span.size
    return Window(sizes[0], sizes[1], xp.stack([*axes[0], *axes[1]], axis=-1))


def copy_window(image: jax.Array, window: Window) -> jax.Array:
    """The JAX twin of the host's kernel, on `[N, ..., H, W, C]`."""

    def along(pixels: jax.Array, size: int, span: jax.Array) -> tuple[jax.Array, jax.Array]:
        place = jnp.arange(size, dtype=jnp.int32)
        taken = jnp.take(pixels, span[0] + span[1] * place, axis=-2, mode="clip")
        return taken, (span[2] <= place) & (place < span[3])

    def one(pixels: jax.Array, table: jax.Array) -> jax.Array:
        pixels, columns = along(pixels, window.width, table[4:])
        # As `[H, W * C]`, rows are copied whole and masked in wide vectors.
        lines, rows = along(pixels.reshape(*pixels.shape[:-2], -1), window.height, table[:4])
        lines = jnp.where(rows[:, None] & jnp.repeat(columns, pixels.shape[-1]), lines, 0)
        return lines.reshape(*lines.shape[:-1], *pixels.shape[-2:])

    # Without the barrier, XLA fuses the random draws into the copy and redoes them for every pixel.
    return jax.vmap(one)(image, jax.lax.optimization_barrier(window.table))
