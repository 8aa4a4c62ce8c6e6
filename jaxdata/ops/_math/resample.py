"""Resizes images in JAX, with the same bits as `native/resize.c`, and computes the boxes to resize.

It is Pillow's method: columns first, then rows, rounding after each. The boxes and the filter
weights are worked out in integers, since NumPy, TensorFlow and JAX may round floats differently.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdata.plan.backend import Array, Backend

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
    image: jax.Array,
    size: tuple[int, int],
    table: jax.Array,
    fill: tuple[int, ...],
    as_map: bool = False,
) -> jax.Array:
    """Resizes `[N, ..., H, W, C]` to `size`. Float images are filtered without rounding.

    `table` is int32 `[N, 9]`: the `ResizeAxis` of the rows, that of the columns, and the filter.
    Output pixels beyond the scaled image get the pixel value `fill`. With `as_map`, the values are
    filtered as `_filtered_map` describes.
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
            if as_map:
                x = _filtered_map(formula, axis, weights, x, image.dtype)
            else:
                # Every partial sum is a whole number below 2**24, so float32 is exact.
                x = _summed(formula, weights, x) / _WHOLE
                x = jnp.clip(jnp.floor(x + 0.5), 0, 255) if rounds else x
            inside.append((place >= 0) & (place < spans[2]))
        outside = jnp.array(fill, jnp.float32) / (1 if rounds else 255)
        return jnp.where((inside[1][:, None] & inside[0])[..., None], x, outside).astype(
            image.dtype
        )

    return jax.vmap(one)(image, table)


def _summed(formula: str, weights: jax.Array, x: jax.Array) -> jax.Array:
    weights, x = weights.astype(jnp.float32), x.astype(jnp.float32)
    return jnp.einsum(formula, weights, x, precision="highest")


def _filtered_map(
    formula: str, axis: int, weights: jax.Array, x: jax.Array, dtype: np.dtype
) -> jax.Array:
    """Filters one axis of a map of `dtype`, whose values are float32 here, as `native/maps.c` does.

    The rounded weights miss `_WHOLE` by a little, which more than 8 bits would show. So the sums
    are divided by the weights' own total.
    """
    total = jnp.expand_dims(jnp.maximum(weights.sum(axis=1), 1), range(1, -axis))
    if dtype.kind in "iu":  # The sums of each byte are exact in float32.
        high, low = (_summed(formula, weights, b).astype(jnp.int32) for b in jnp.divmod(x, 256))
        limits = np.iinfo(dtype)
        return jnp.clip((256 * high + low + total // 2) // total, limits.min, limits.max)
    # A weight of 0 times NaN is NaN, so such values would spread along the whole axis.
    made = _summed(formula, weights / total.reshape(-1, 1), jnp.where(jnp.isfinite(x), x, 0))
    for end in (np.inf, -np.inf):
        made += jnp.where(_summed(formula, weights != 0, jnp.isnan(x) | (x == end)) > 0, end, 0)
    return made


def _weights(
    place: jax.Array,
    size: int,
    start: jax.Array,
    length: jax.Array,
    scaled: jax.Array,
    kind: jax.Array,
) -> jax.Array:
    """Returns the weight of each input pixel, out of `_WHOLE`, as int32 `[output pixels, size]`.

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


def box_table(xp: Backend, axes: Sequence[ResizeAxis], kind: Array) -> Array:
    """Stacks both axes and the int32 `[N]` filters into one int32 row for each image."""
    return xp.stack(
        [kind * 0 + xp.astype(xp.asarray(x), np.int32) for x in (*axes[0], *axes[1], kind)], axis=-1
    )


def fixed(values: np.ndarray) -> np.ndarray:
    """Converts floats to uint32 fixed point, with 14 fractional bits."""
    return np.rint(values * 2**14).astype(np.uint32)


def divide(a: Array, b: Array) -> Array:
    """Returns `round(a / b)` in integers. Halves go to the even number, as in Python."""
    return a // b + (2 * (a % b) + (a // b & 1)) // (b + 1)


def square_root(xp: Backend, value: Array) -> Array:
    """Returns the integer square root of a uint32, found one bit at a time."""
    root = value * 0
    for bit in reversed(range(16)):
        trial = root + (1 << bit)
        root = xp.where(trial * trial <= value, trial, root)
    return root
