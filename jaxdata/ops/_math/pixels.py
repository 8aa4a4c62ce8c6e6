"""Pillow's pixel arithmetic in JAX, on uint8 `[N, H, W, C]` with parameters for each image."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxdata.ops.base import per_row, require_uint8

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
