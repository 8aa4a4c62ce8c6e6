"""Resizing in JAX: the twin of `host/kernels/resize.c`, equal to it in every bit.

It is Pillow's method (columns first, then rows, rounding after each) with the filter weights
worked out in integers, since floats would round differently on each machine.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxdata.plan.backend import Array

BILINEAR, BICUBIC, NO_ANTIALIAS = 0, 1, 2
_UNIT = 1 << 12  # One filter radius.
_WHOLE = 1 << 14  # The sum of an output pixel's weights.


class Resample(NamedTuple):
    """`table` is int32 `[N, 9]`: four numbers for the rows, four for the columns, and the filter.

    The four are start, length, scaled and offset: `length` input pixels from `start` on are resized
    to `scaled`, and the output begins at `offset` of those. Output beyond them is `fill`.
    """

    height: int
    width: int
    table: Array
    fill: tuple[int, ...] = (0,)


def resample(image: jax.Array, how: Resample) -> jax.Array:
    """Resizes `[N, ..., H, W, C]`. Float images are filtered without rounding."""
    levels = image.dtype == jnp.uint8
    if len(how.fill) not in (1, image.shape[-1]):
        raise ValueError(f"fill has {len(how.fill)} values for {image.shape[-1]} channel(s).")
    if max(image.shape[-3:-1]) > 2**13:
        raise ValueError(f"it resizes sides of at most {2**13}; found {image.shape[-3:-1]}.")

    def one(pixels: jax.Array, table: jax.Array) -> jax.Array:
        x, inside = pixels.astype(jnp.float32), []
        for axis, size, spans, formula in (
            (-2, how.width, table[4:8], "oj,...hjc->...hoc"),
            (-3, how.height, table[:4], "oj,...jwc->...owc"),
        ):
            place = jnp.arange(size, dtype=jnp.int32) + spans[3]
            weights = _weights(place, pixels.shape[axis], spans[0], spans[1], spans[2], table[8])
            # Every partial sum is a whole number below 2**24, so float32 is exact.
            x = jnp.einsum(formula, weights.astype(jnp.float32), x, precision="highest") / _WHOLE
            x = jnp.clip(jnp.floor(x + 0.5), 0, 255) if levels else x
            inside.append((place >= 0) & (place < spans[2]))
        fill = jnp.array(how.fill, jnp.float32) / (1 if levels else 255)
        return jnp.where((inside[1][:, None] & inside[0])[..., None], x, fill).astype(image.dtype)

    return jax.vmap(one)(image, how.table)


def _weights(
    place: jax.Array,
    size: int,
    start: jax.Array,
    length: jax.Array,
    scaled: jax.Array,
    kind: jax.Array,
) -> jax.Array:
    """int32 `[output pixels, size]`."""
    source = jnp.arange(size, dtype=jnp.int32) - start
    radius = 2 * jnp.where(kind & NO_ANTIALIAS, scaled, jnp.maximum(length, scaled))
    distance = jnp.abs((2 * source + 1) * scaled - (2 * place[:, None] + 1) * length)
    t = (jnp.minimum(distance, 2 * radius) * _UNIT + radius // 2) // radius
    square = t * t // _UNIT
    cube = square * t // _UNIT
    cubic = jnp.where(
        t < _UNIT, 3 * cube - 5 * square + 2 * _UNIT, 5 * square - cube - 8 * t + 4 * _UNIT
    )
    weights = jnp.where(kind & BICUBIC, cubic, jnp.maximum(_UNIT - t, 0))
    weights = jnp.where((source >= 0) & (source < length), weights, 0)
    total = jnp.maximum(weights.sum(axis=1, keepdims=True), 1)
    return (weights * _WHOLE + total // 2) // total
