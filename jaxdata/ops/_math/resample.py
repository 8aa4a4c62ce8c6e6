"""The JAX implementation of resizing. It gives the same bits as `native/resize.c`.

It is Pillow's method (columns first, then rows, rounding after each), with the filter weights
worked out in integers, since floats would round differently on each machine.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxdata.plan.backend import Array

# The bits of a filter. AS_STORED makes the host's decoder ignore an image's EXIF rotation, and
# EXACT makes it decode a large JPEG at its full size.
BILINEAR, BICUBIC, NO_ANTIALIAS, AREA, AS_STORED, EXACT = 0, 1, 2, 4, 8, 16
_UNIT = 1 << 12  # One filter radius.
_WHOLE = 1 << 14  # The sum of an output pixel's weights.


class ResizeAxis(NamedTuple):
    """How one axis is resized. The C kernels read the same layout.

    `length` input pixels from `start` on are resized to `scaled` pixels, and the output begins at
    pixel `offset` of those.
    """

    start: Array
    length: Array
    scaled: Array
    offset: Array


def resample(
    image: jax.Array, size: tuple[int, int], table: jax.Array, fill: tuple[int, ...]
) -> jax.Array:
    """Resizes `[N, ..., H, W, C]` to `size`. Float images are filtered without rounding.

    `table` is int32 `[N, 9]`: the `ResizeAxis` of the rows, that of the columns, and the filter.
    Output pixels beyond the scaled image get the pixel value `fill`.
    """
    rounds = image.dtype == jnp.uint8
    if max(image.shape[-3:-1]) > 2**13:
        raise ValueError(f"it resizes sides of at most {2**13}; found {image.shape[-3:-1]}.")

    def one(pixels: jax.Array, table: jax.Array) -> jax.Array:
        x, inside = pixels.astype(jnp.float32), []
        for axis, count, spans, formula in (
            (-2, size[1], table[4:8], "oj,...hjc->...hoc"),
            (-3, size[0], table[:4], "oj,...jwc->...owc"),
        ):
            place = jnp.arange(count, dtype=jnp.int32) + spans[3]
            weights = _weights(place, pixels.shape[axis], spans[0], spans[1], spans[2], table[8])
            # Every partial sum is a whole number below 2**24, so float32 is exact.
            x = jnp.einsum(formula, weights.astype(jnp.float32), x, precision="highest") / _WHOLE
            x = jnp.clip(jnp.floor(x + 0.5), 0, 255) if rounds else x
            inside.append((place >= 0) & (place < spans[2]))
        outside = jnp.array(fill, jnp.float32) / (1 if rounds else 255)
        return jnp.where((inside[1][:, None] & inside[0])[..., None], x, outside).astype(
            image.dtype
        )

    return jax.vmap(one)(image, table)


def _weights(
    place: jax.Array,
    size: int,
    start: jax.Array,
    length: jax.Array,
    scaled: jax.Array,
    kind: jax.Array,
) -> jax.Array:
    """int32 `[output pixels, size]`: the weight of each input pixel, out of `_WHOLE`.

    Distances are in units of 1 / (2 * scaled) input pixels. For a long, thin image `scaled` reaches
    2**27, and the products need 42 bits, which JAX does not have by default. So each is computed
    twice: roughly in float32, and modulo 2**32 in int32. Together they give the exact value,
    however the floats were rounded.
    """
    source = jnp.arange(size, dtype=jnp.int32) - start
    radius = 2 * jnp.where(kind & NO_ANTIALIAS, scaled, jnp.maximum(length, scaled))
    radius = jnp.where(kind & AREA, scaled + length, radius)
    pixel, centre = 2 * source + 1, 2 * place[:, None] + 1
    near = jnp.abs(pixel.astype(jnp.float32) * scaled - centre.astype(jnp.float32) * length) < 2**30
    distance = jnp.abs(pixel * scaled - centre * length)
    distance = jnp.where(near, jnp.minimum(distance, 2 * radius), 2 * radius)
    # The area filter is a triangle whose top is cut off, where one pixel lies wholly in the other.
    distance = jnp.where(kind & AREA, jnp.maximum(distance, jnp.abs(length - scaled)), distance)
    # This is `distance * _UNIT / radius`, rounded: an estimate, corrected by its small remainder.
    t = (distance.astype(jnp.float32) * (_UNIT / radius.astype(jnp.float32))).astype(jnp.int32)
    t += (distance * _UNIT + radius // 2 - t * radius) // radius
    square = t * t // _UNIT
    cube = square * t // _UNIT
    cubic = jnp.where(
        t < _UNIT, 3 * cube - 5 * square + 2 * _UNIT, 5 * square - cube - 8 * t + 4 * _UNIT
    )
    weights = jnp.where(kind & BICUBIC, cubic, jnp.maximum(_UNIT - t, 0))
    weights = jnp.where((source >= 0) & (source < length), weights, 0)
    total = jnp.maximum(weights.sum(axis=1, keepdims=True), 1)
    return (weights * _WHOLE + total // 2) // total
