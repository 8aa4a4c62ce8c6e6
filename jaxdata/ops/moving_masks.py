"""Moves masks with their image, by nearest neighbour. The C kernels give the same bits.

A mask is `[H, W]` or `[H, W, 1]` of uint8, uint16 or int32, and keeps its rank and dtype. Each
output pixel is a copy of one input pixel, or else the mask's own fill. Only an op on the field
`image` moves masks, by the very table that moves the pixels, whatever filter that names.

**A window** copies the same pixels as of the image, with the fill where the image gets zeros.

**A resize** treats each axis alone, with its `ResizeAxis`. For the output pixel `i`, let
`place = i + offset`. It is the fill unless `0 <= place < scaled` on both axes. Otherwise it is the
input pixel under its centre, `start + (2 * place + 1) * length // (2 * scaled)`. That product
needs 64 bits.

**Warps** are carried out one after the other, each with its `(a, b, c, d, e, f)` from
`fixed_warps`. The output pixel `(x, y)` is the input pixel `((a * x + b * y + c) >> 16,
(d * x + e * y + f) >> 16)`, or the fill if that is outside. The sums wrap around as int32, and the
shifts round down.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxdata.ops._math import window
from jaxdata.ops._math.warp import STRIP
from jaxdata.ops._math.window import WindowTable
from jaxdata.ops.instructions import is_warp
from jaxdata.plan.backend import Array, Backend

DTYPES = tuple(map(np.dtype, (np.uint8, np.uint16, np.int32)))
_BITS = 16
_IDENTITY = np.array([1, 0, 0, 0, 1, 0], np.float32)


def fixed_warps(xp: Backend, instructions: Array) -> Array:
    """Turns the float32 `[N, steps, 7]` table of a `Pixels` into int32 `[N, steps, 6]` matrices.

    They have 16 fractional bits, and `c` and `f` include the half pixel to each pixel's centre.
    An instruction that is no warp becomes `(65536, 0, 32768, 0, 65536, 32768)`, which copies.
    """
    matrix = xp.where(is_warp(instructions[..., :1]), instructions[..., 1:], _IDENTITY)
    fixed = xp.astype(matrix * 2.0**_BITS + xp.where(matrix < 0, -0.5, 0.5), np.int32)
    a, b, c, d, e, f = (fixed[..., i] for i in range(6))
    return xp.stack([a, b, c + (a + b) // 2, d, e, f + (d + e) // 2], axis=-1)


def through_window(masks: jax.Array, fill: int, table: WindowTable) -> jax.Array:
    """Copies each row's window out of masks `[N, H, W]`."""
    # The copy pads with zeros, which the second exclusive or turns into the fill.
    bits = np.array(fill, masks.dtype)
    return window.copy((masks ^ bits)[..., None], table)[..., 0] ^ bits


def through_resize(
    masks: jax.Array, fill: int, table: jax.Array, out: tuple[int, int]
) -> jax.Array:
    """Resizes masks `[N, H, W]` to `out`, by the int32 `[N, 9]` table of a `Resize`."""
    # The barrier makes XLA compute this once for each row, and not again for each pixel.
    rows, columns = jax.lax.optimization_barrier(
        (_nearest(table[:, :4], out[0]), _nearest(table[:, 4:8], out[1]))
    )
    taken = jax.lax.platform_dependent(
        masks, rows, columns, tpu=_by_products, default=_by_gathering
    )
    inside = (rows >= 0)[:, :, None] & (columns >= 0)[:, None]
    return jnp.where(inside, taken, np.array(fill, masks.dtype))


def through_warps(masks: jax.Array, fill: int, matrices: jax.Array) -> jax.Array:
    """Warps masks `[N, H, W]` by the int32 `[N, steps, 6]` matrices of `fixed_warps`."""
    height, width = masks.shape[1:]

    def lines(mask: jax.Array, steps: jax.Array, rows: jax.Array) -> jax.Array:
        # Each pixel is traced back through all the warps, so that it is gathered only once.
        y, x, inside = rows[:, None], jnp.arange(width, dtype=jnp.int32), jnp.array(True)
        for a, b, c, d, e, f in steps[::-1]:
            x, y = (a * x + b * y + c) >> _BITS, (d * x + e * y + f) >> _BITS
            inside &= (x >= 0) & (x < width) & (y >= 0) & (y < height)
        taken = jnp.take(mask.ravel(), y * width + x, mode="clip")
        return jnp.where(inside, taken, np.array(fill, mask.dtype))

    def whole(mask: jax.Array, steps: jax.Array) -> jax.Array:
        return lines(mask, steps, jnp.arange(height, dtype=jnp.int32))

    def in_strips(mask: jax.Array, steps: jax.Array) -> jax.Array:
        strips = jnp.arange(height + -height % STRIP, dtype=jnp.int32).reshape(-1, STRIP)
        made = jax.lax.map(functools.partial(lines, mask, steps), strips)
        return made.reshape(-1, width)[:height]

    return jax.lax.platform_dependent(
        masks,
        jax.lax.optimization_barrier(matrices),
        tpu=jax.vmap(in_strips),
        default=jax.vmap(whole),
    )


def _nearest(axis: jax.Array, count: int) -> jax.Array:
    """Finds the input pixel of each output pixel along one axis, or -1, as int32 `[N, count]`."""
    start, length, scaled, offset = axis.T[..., None]
    place = jnp.arange(count, dtype=jnp.int32) + offset
    centre, divisor = 2 * place + 1, 2 * scaled
    # The product may pass 32 bits. So floats estimate the quotient, and its small remainder, which
    # is exact modulo 2**32, corrects it.
    pixel = (centre.astype(jnp.float32) * length / divisor).astype(jnp.int32)
    pixel += (centre * length - pixel * divisor) // divisor
    return jnp.where((place >= 0) & (place < scaled), start + pixel, -1)


@jax.vmap
def _by_gathering(mask: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
    return jnp.take(jnp.take(mask, rows, axis=0, mode="clip"), columns, axis=1, mode="clip")


def _by_products(masks: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
    """Picks pixels by products with one-hot matrices, a byte at a time, which bfloat16 holds."""
    down, across = (
        jax.nn.one_hot(at, size, dtype=jnp.bfloat16)
        for at, size in zip((rows, columns), masks.shape[1:], strict=True)
    )
    result = jnp.zeros((), masks.dtype)
    for shift in range(0, 8 * masks.itemsize, 8):
        byte = (masks >> shift & 255).astype(jnp.bfloat16)
        byte = jnp.einsum("niw,njw->nij", jnp.einsum("nih,nhw->niw", down, byte), across)
        result |= byte.astype(masks.dtype) << shift
    return result
