"""Pillow's pixel arithmetic in JAX, on uint8 `[N, H, W, C]` with parameters for each image.

Lookup tables are int32 `[N, C, 256]`, one for each image and channel. A TPU gathers and scatters
single values slowly, and pads their indices to 128 times their size. So there each value is
compared with every possible one, inside a sum that the compiler can fuse.
"""

import functools
import math

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxdata.ops.base import per_row, require_uint8
from jaxdata.plan.backend import Array

LUMA = (19595, 38470, 7471)  # The weights of red, green and blue, which add up to 2**16.
Edges = tuple[jax.Array, jax.Array]


def assert_images(image: jax.Array, *parameters: jax.Array) -> None:
    """Asserts that `image` is uint8 `[N, H, W, C]`, and that each parameter is `[N]`.

    A failure is a bug in the calling op, which must first refuse a user's mistake with a message
    that says what to do, as the two functions below do.
    """
    chex.assert_rank(image, 4)
    chex.assert_type(image, jnp.uint8)
    for parameter in parameters:
        chex.assert_shape(parameter, (len(image),))


def require_grey_or_rgb(image: jax.Array) -> None:
    """Raises unless the images have 1 or 3 channels, for ops that read channels as colours."""
    if image.shape[-1] not in (1, 3):
        raise ValueError(
            f"it needs grey or RGB images, found {image.shape[-1]} channels in "
            f"{image.shape[1:]}. Convert them to [H, W, 1] or [H, W, 3]."
        )


def require_photo(image: jax.Array) -> None:
    """Raises unless the images are uint8, and either grey or RGB."""
    require_uint8(image)
    require_grey_or_rgb(image)


def require_fill(fill: tuple[float, ...], image: jax.Array) -> None:
    """Raises unless `fill` has one value, or one for each channel."""
    if len(fill) not in (1, image.shape[-1]):
        raise ValueError(
            f"fill has {len(fill)} values for {image.shape[-1]} channel(s). "
            "Give one pixel value, or one for each channel."
        )


def in_box(image: jax.Array, rows: Edges, columns: Edges) -> jax.Array:
    """Returns a mask that is true inside each image's box, and broadcasts to `[N, ..., H, W, C]`.

    `rows` and `columns` are each a pair of `[N]` arrays: the box's start, and its exclusive end.
    """
    y, x = jnp.arange(image.shape[-3])[:, None, None], jnp.arange(image.shape[-2])[:, None]
    top, bottom, left, right = (per_row(edge, image) for edge in (*rows, *columns))
    return (top <= y) & (y < bottom) & (left <= x) & (x < right)


def luma(image: jax.Array) -> jax.Array:
    """Returns the grey value of each pixel, as uint8 `[N, H, W, 1]`. Grey images pass unchanged."""
    if image.shape[-1] == 1:
        return image
    assert_images(image)
    chex.assert_axis_dimension(image, -1, 3)
    total = sum(image[..., c : c + 1].astype(jnp.int32) * share for c, share in enumerate(LUMA))
    return jnp.right_shift(total + 2**15, 16).astype(jnp.uint8)


def mean_luma(image: jax.Array) -> jax.Array:
    """Returns the mean grey value of each image, rounded to uint8 `[N, 1, 1, 1]`."""
    assert_images(image)
    pixels = image.shape[1] * image.shape[2]
    row_sums = luma(image).sum(axis=2, keepdims=True, dtype=jnp.int32)
    # Each row of pixels is divided separately, because a large image's sum overflows 32 bits.
    whole, rest = (x.sum(axis=1, keepdims=True) for x in jnp.divmod(row_sums, image.shape[2]))
    high, low = jnp.divmod(whole, image.shape[1])
    return (high + (low * image.shape[2] + rest + pixels // 2) // pixels).astype(jnp.uint8)


def blend(base: jax.Array, image: jax.Array, factor: jax.Array) -> jax.Array:
    """Returns `base + factor[n] * (image - base)`, clipped and truncated to uint8."""
    assert_images(image, factor)
    chex.assert_is_broadcastable(base.shape, image.shape)
    start = base.astype(jnp.float32)
    blended = start + per_row(factor, image) * (image.astype(jnp.float32) - start)
    return jnp.clip(blended, 0, 255).astype(jnp.uint8)


def smooth(image: jax.Array) -> jax.Array:
    """Applies Pillow's 3x3 SMOOTH filter, which Sharpness blends with. The border is unchanged."""
    assert_images(image)
    height, width = image.shape[1:3]
    padded = jnp.pad(image, [(0, 0), (1, 1), (1, 1), (0, 0)])
    total = 4 * image.astype(jnp.int32) + sum(
        padded[:, y : y + height, x : x + width].astype(jnp.int32)
        for y in range(3)
        for x in range(3)
    )
    rows, columns = ((jnp.arange(n) > 0) & (jnp.arange(n) < n - 1) for n in (height, width))
    inside = (rows[:, None] & columns)[..., None]
    return jnp.where(inside, ((total + 6) // 13).astype(jnp.uint8), image)


def neighbours(image: jax.Array, axis: int, radius: int, mode: str) -> list[jax.Array]:
    """Returns the images shifted along `axis` by each offset from `-radius` to `radius`.

    They may have any dtype. `mode` is the mode of `jnp.pad` that fills in beyond the border.
    """
    chex.assert_rank(image, 4)
    padded = jnp.pad(image, [(radius, radius) if a == axis else (0, 0) for a in range(4)], mode)
    size = image.shape[axis]
    return [jax.lax.slice_in_dim(padded, i, i + size, axis=axis) for i in range(2 * radius + 1)]


def box_blur(image: jax.Array, radius: jax.Array) -> jax.Array:
    """Applies Pillow's GaussianBlur, with a `radius[n]` of up to 2 pixels.

    Pillow approximates the Gaussian by three box filters along each axis. A box has a fractional
    width, so its two outermost pixels get a smaller weight than the inner ones.
    """
    assert_images(image, radius)
    variance = radius * radius / 3
    whole = jnp.floor((jnp.sqrt(12 * variance + 1) - 1) / 2)
    part = (
        (2 * whole + 1) * (whole * (whole + 1) - 3 * variance) / (variance - (whole + 1) ** 2) / 6
    )
    inner = 2**24 / (2 * (whole + part) + 1)
    taps = 2 * whole.astype(jnp.int32) + 1
    inner = jnp.minimum(inner.astype(jnp.int32), 2**24 // taps)
    outer = (2**24 - taps * inner) // 2
    weights = [
        per_row(jnp.where(d <= whole, inner, outer * (d == whole + 1)).astype(jnp.uint32), image)
        for d in (2, 1, 0, 1, 2)
    ]
    for axis in (2, 2, 2, 1, 1, 1):
        shifted = neighbours(image, axis, 2, "edge")
        total = sum(w * x.astype(jnp.uint32) for w, x in zip(weights, shifted, strict=True))
        # If XLA fused the six passes, they would compute each pixel 5**6 times.
        image = jax.lax.optimization_barrier(jnp.right_shift(total + 2**23, 24).astype(jnp.uint8))
    return image


def shift_hue(image: jax.Array, steps: jax.Array) -> jax.Array:
    """Adds the integer `steps[n]`, modulo 256, to the hue of image `n` of uint8 `[N, H, W, 3]`."""
    assert_images(image, steps)
    chex.assert_axis_dimension(image, -1, 3)
    red, green, blue = (image[..., c].astype(jnp.int32) for c in range(3))
    value = jnp.maximum(jnp.maximum(red, green), blue)
    chroma = value - jnp.minimum(jnp.minimum(red, green), blue)
    largest = jnp.where(red == value, 0, jnp.where(green == value, 1, 2))
    difference = jnp.where(
        largest == 0, green - blue, jnp.where(largest == 1, blue - red, red - green)
    )
    hue, saturation = jax.lax.platform_dependent(
        value, chroma, largest, difference, tpu=_hue_by_arithmetic, default=_hue_from_tables
    )
    hue, saturation = (hue + steps[:, None, None]) & 255, saturation.astype(jnp.int32)

    # This converts back to RGB. As a function of hue, each channel falls below `value` by the same
    # trapezoid, and the three channels are a third of the hue circle apart.
    phase = (6 * hue[..., None] + 255 * np.array([5, 3, 1], np.int32)) % (6 * 255)
    dip = saturation[..., None] * jnp.clip(jnp.minimum(phase, 4 * 255 - phase), 0, 255)
    return ((value[..., None] * (255**2 - dip) + 255**2 // 2) // 255**2).astype(jnp.uint8)


def _hue_from_tables(
    value: jax.Array, chroma: jax.Array, largest: jax.Array, difference: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the hue and the saturation as uint8."""
    hues, saturations = map(jnp.asarray, _hue_tables())
    return hues[largest, chroma, difference + 255], saturations[value, chroma]


def _hue_by_arithmetic(
    value: jax.Array, chroma: jax.Array, largest: jax.Array, difference: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the same as `_hue_from_tables` without a gather, which is slow on a TPU."""
    # The hue is in 255ths of the circle, and each channel's third of the circle is 85 of them.
    hue, is_whole = _divide(85 * (2 * largest * chroma + difference), 2 * jnp.maximum(chroma, 1))
    hue = jnp.where(hue < 0, hue + 255, hue)
    hue -= is_whole * _falls_short(hue)
    saturation, _ = _divide(255 * chroma, jnp.maximum(value, 1))
    # The barrier makes XLA store these as bytes, and not compute them again for each channel.
    return jax.lax.optimization_barrier((hue.astype(jnp.uint8), saturation.astype(jnp.uint8)))


def _divide(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns `a // b` and whether that is exact, for `0 < b <= 510` and quotients within 256 of 0.

    Adding a half keeps the quotient at least 30 float32 steps away from any whole number, so a
    device's approximate division cannot change the result.
    """
    quotient = jnp.floor((a.astype(jnp.float32) + 0.5) / b.astype(jnp.float32)).astype(jnp.int32)
    return quotient, quotient * b == a


def _falls_short(hue: jax.Array) -> jax.Array:
    """Returns 1 where Pillow gives one less than a hue that is exactly this whole number, or 0.

    Pillow's rounding matters only at whole numbers, and there depends on the number alone. So the
    256 answers are read from the table at a chroma of 85, and packed into eight constants.
    """
    exact = np.arange(256) % 255
    largest = (exact + 42) // 85
    pillows = _hue_tables()[0][largest % 3, 85, 2 * (exact - 85 * largest) + 255]
    words = np.packbits(pillows < exact, bitorder="little").view("<i4")
    word = jnp.full_like(hue, words[0])
    for place in range(1, len(words)):
        word = jnp.where(hue >= 32 * place, words[place], word)
    return word >> (hue & 31) & 1


@functools.cache
def _hue_tables() -> tuple[np.ndarray, np.ndarray]:
    """Returns the tables `hue[largest, chroma, difference + 255]` and `saturation[value, chroma]`.

    `largest` is the index of the largest channel, and `difference` is that between the other two.
    Pillow computes these in a mix of float32 and float64 and then truncates, and an error of one
    step in hue changes a pixel value by up to 6. Tables give Pillow's result on any device.
    """
    largest, chroma, difference = np.ogrid[:3, :256, -255:256]
    chroma = np.maximum(chroma, 1)
    gap = ((chroma - abs(difference)) / chroma).astype(np.float32).astype(np.float64)
    sixths = (2 * largest + np.sign(difference) * (1 - gap)).astype(np.float32).astype(np.float64)
    values = np.arange(256)
    angles, shares = (sixths / 6 + 1) % 1, np.minimum(values / np.maximum(values, 1)[:, None], 1)
    hues, saturations = (x.astype(np.float32).astype(np.float64) * 255 for x in (angles, shares))
    return hues.astype(np.uint8), saturations.astype(np.uint8)


PIXEL_VALUES = np.arange(256, dtype=np.int32)
# A span with more steps than this divides 510, so Pillow's floats are exact and need no correction.
_MOST_STEPS = 55


def look_up(image: jax.Array, table: jax.Array) -> jax.Array:
    """Replaces each pixel value with its entry in the table for its image and channel."""
    assert_images(image)
    chex.assert_shape(table, ({1, len(image)}, {1, image.shape[-1]}, 256))
    tables = jnp.broadcast_to(table, (len(image), image.shape[-1], 256)).astype(jnp.uint8)
    return jax.lax.platform_dependent(image, tables, tpu=_compare_entries, default=_gather_entries)


def equalize(image: jax.Array, wanted: jax.Array) -> jax.Array:
    """Returns tables that flatten each histogram, or the identity where `wanted[n]` is false."""
    assert_images(image, wanted)
    counts = jax.lax.platform_dependent(image, wanted, tpu=_compare_counts, default=_scatter_counts)
    below = jnp.cumsum(counts, axis=-1) - counts
    step = jnp.where(counts > 0, below, 0).max(axis=-1, keepdims=True) // 255
    return jnp.where(
        step > 0, jnp.minimum((step // 2 + below) // jnp.maximum(step, 1), 255), PIXEL_VALUES
    )


def auto_contrast(image: jax.Array) -> jax.Array:
    """Returns tables that stretch each channel to the full range from 0 to 255."""
    assert_images(image)
    low, high = (f(image, axis=(1, 2)).astype(jnp.int32)[..., None] for f in (jnp.min, jnp.max))
    span, above = jnp.maximum(high - low, 1), jnp.maximum(PIXEL_VALUES - low, 0)
    stretched, rest = jnp.divmod(above * 255, span)
    step = jnp.minimum(above * _whole_steps(span) // span, _MOST_STEPS)
    first, second = jax.lax.platform_dependent(
        256 * low + span,
        tpu=lambda at: [_select(jnp.asarray(x)[:, None, None, None], at) for x in _shortfalls()],
        default=lambda at: [jnp.asarray(x)[at] for x in _shortfalls()],
    )
    short = jnp.where(step < 32, first, second) >> (step & 31) & 1
    return jnp.where(high > low, jnp.clip(stretched - short * (rest == 0), 0, 255), PIXEL_VALUES)


def _whole_steps(span: Array) -> Array:
    """Returns `gcd(span, 255)`: how often stretching the span to 255 gives a whole number."""
    return math.prod(1 + (factor - 1) * (span % factor == 0) for factor in (3, 5, 17))


@functools.cache
def _shortfalls() -> np.ndarray:
    """Returns bits that mark where Pillow's auto-contrast is 1 too low, as int32 `[2, 65536]`.

    Pillow computes in float64 and truncates, so a result that falls just short of a whole number
    loses 1. That can happen only where the exact result is a whole number, as it is at `gcd(span,
    255)` evenly spaced steps. `low` is the channel's minimum, and `span` is its range. The
    two words at `256 * low + span` have one bit for each step.
    """
    low, span, step = np.ogrid[:256, :256, :64]
    scale, steps = 255 / np.maximum(span, 1), _whole_steps(span)
    short = (low + step * (span // steps)) * scale - low * scale < step * (255 // steps)
    return np.packbits(short, axis=-1, bitorder="little").view("<i4").reshape(-1, 2).T


def _gather_entries(image: jax.Array, tables: jax.Array) -> jax.Array:
    return jax.vmap(functools.partial(jnp.take, mode="clip"))(tables, _table_indices(image))


def _compare_entries(image: jax.Array, tables: jax.Array) -> jax.Array:
    """Packs four entries in each 32-bit word, so that a pixel needs only 64 comparisons."""
    words = sum(tables[..., byte::4].astype(jnp.int32) << 8 * byte for byte in range(4))
    values = image.astype(jnp.int32)
    word = _select(jnp.moveaxis(words, -1, 0)[:, :, None, None], values >> 2)
    return (word >> 8 * (values & 3) & 255).astype(jnp.uint8)


def _select(options: jax.Array, index: jax.Array) -> jax.Array:
    """Returns `options[index[i], i]` for every position `i`. Other axes of `options` broadcast."""
    places = jax.lax.broadcasted_iota(jnp.int32, (len(options), *index.shape), 0)
    return jnp.where(places == index, options, 0).sum(axis=0, dtype=jnp.int32)


def _scatter_counts(image: jax.Array, wanted: jax.Array) -> jax.Array:
    """Returns histograms `[N, C, 256]`, which are empty where `wanted[n]` is false."""
    empty = jnp.zeros(image.shape[-1] * 256, jnp.int32)
    # Unwanted images get an index that is out of bounds, so a GPU skips their atomic additions.
    indices = jnp.where(wanted[:, None], _table_indices(image).reshape(len(image), -1), len(empty))
    counts = jax.vmap(lambda row: empty.at[row].add(1, mode="drop"))(indices)
    return counts.reshape(len(image), -1, 256)


def _compare_counts(image: jax.Array, wanted: jax.Array) -> jax.Array:
    """Returns the same histograms as `_scatter_counts`."""
    places = jax.lax.broadcasted_iota(jnp.int32, (256, *image.shape), 0)
    counts = (places == image.astype(jnp.int32)).sum(axis=(2, 3), dtype=jnp.int32)
    return jnp.where(wanted[:, None, None], jnp.moveaxis(counts, 0, -1), 0)


def _table_indices(image: jax.Array) -> jax.Array:
    """Returns the index of each pixel value in a `[C, 256]` table that has been flattened."""
    return image.astype(jnp.int32) + 256 * jnp.arange(image.shape[-1], dtype=jnp.int32)
