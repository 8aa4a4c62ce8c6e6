"""Pillow's affine transform in JAX, on uint8 `[N, H, W, C]` with one matrix for each image.

It also takes maps of float32, whose values it neither clips nor truncates.
"""

import functools
from collections.abc import Callable, Sequence

import chex
import jax
import jax.numpy as jnp

PixelsAt = Callable[[jax.Array], jax.Array]
"""Takes the places `y * W + x` of pixels of one image, and returns those as uint8 `[..., C]`."""
Sampler = Callable[[PixelsAt, jax.Array, jax.Array, jax.Array], jax.Array]
"""`(read, x, y, is_cubic)` gives the uint8 `[..., C]` of one image at the points `(x, y)`."""
STRIP = 16  # A TPU makes this many rows of pixels at a time.


def warp(
    image: jax.Array, matrix: jax.Array, cubic: jax.Array | None, fill: Sequence[int]
) -> jax.Array:
    """Applies an affine transform to each image.

    Args:
      image: uint8 `[N, H, W, C]`.
      matrix: float `[N, 6]`. With the row `(a, b, c, d, e, f)`, the output pixel `(x, y)` is read
        from the input at `(ax + by + c, dx + ey + f)`.
      cubic: bool `[N]`, which marks the images to sample bicubically. None means that all are
        bilinear, and then 4 pixels are read for each result in place of 16.
      fill: The pixel value for points outside the input: one, or one for each channel.

    Returns:
      uint8 `[N, H, W, C]`.
    """
    height, width = image.shape[1:3]
    taps = (0, 1) if cubic is None else (-1, 0, 1, 2)

    def sample(read: PixelsAt, x: jax.Array, y: jax.Array, is_cubic: jax.Array) -> jax.Array:
        (left, dx), (top, dy) = _split(x - 0.5), _split(y - 0.5)
        columns = [jnp.clip(left + tap, 0, width - 1) for tap in taps]
        rows = []
        for tap in taps:
            start = jnp.clip(top + tap, 0, height - 1) * width
            values = [read(start + column).astype(jnp.float32) for column in columns]
            rows.append(_interpolate(values, dx, is_cubic))
        made = _interpolate(rows, dy, is_cubic)
        return jnp.clip(made, 0, 255).astype(jnp.uint8) if image.dtype == jnp.uint8 else made

    return _transform(sample, fill, image, matrix, cubic)


def warp_nearest(image: jax.Array, matrix: jax.Array, fill: Sequence[int]) -> jax.Array:
    """Applies an affine transform as `warp` does, but takes the nearest pixel for each result."""

    def sample(read: PixelsAt, x: jax.Array, y: jax.Array, _: jax.Array) -> jax.Array:
        return read(y.astype(jnp.int32) * image.shape[2] + x.astype(jnp.int32))

    return _transform(sample, fill, image, matrix, None)


def _transform(
    sample: Sampler,
    fill: Sequence[int],
    image: jax.Array,
    matrix: jax.Array,
    cubic: jax.Array | None,
) -> jax.Array:
    """Samples each image at the points that its matrix gives, and fills what lies outside."""
    chex.assert_shape(matrix, (len(image), 6))
    height, width, channels = image.shape[1:]

    def lines(read: PixelsAt, rows: jax.Array, m: jax.Array, is_cubic: jax.Array) -> jax.Array:
        across = jnp.arange(width, dtype=jnp.float32) + 0.5
        down = rows.astype(jnp.float32)[:, None] + 0.5
        x, y = m[0] * across + m[1] * down + m[2], m[3] * across + m[4] * down + m[5]
        inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
        return jnp.where(
            inside[..., None], sample(read, x, y, is_cubic), jnp.array(fill, image.dtype)
        )

    def whole(pixels: jax.Array, *settings: jax.Array) -> jax.Array:
        read = functools.partial(jnp.take, pixels.reshape(-1, channels), axis=0, mode="clip")
        return lines(read, jnp.arange(height), *settings)

    def in_strips(pixels: jax.Array, *settings: jax.Array) -> jax.Array:
        # A TPU pads a gather's last axis to 128, so a pixel is gathered as one word. The loop
        # limits scratch memory. It is over strips, because the batch may be split among devices.
        words = _pack(pixels).ravel()

        def read(at: jax.Array) -> jax.Array:
            return _unpack(jnp.take(words, at, mode="clip"), channels)

        strips = jnp.arange(height + -height % STRIP).reshape(-1, STRIP)
        made = jax.lax.map(lambda rows: _pack(lines(read, rows, *settings)), strips)
        return _unpack(made.reshape(-1, width)[:height], channels)

    cubic = jnp.zeros(len(image), bool) if cubic is None else cubic
    if image.dtype != jnp.uint8:
        return jax.vmap(whole)(image, matrix, cubic)
    return jax.lax.platform_dependent(
        image, matrix, cubic, tpu=jax.vmap(in_strips), default=jax.vmap(whole)
    )


def _pack(pixels: jax.Array) -> jax.Array:
    """Packs uint8 `[..., C]`, of at most four channels, into int32 `[...]`."""
    chex.assert_axis_dimension_lteq(pixels, -1, 4)
    shifts = 8 * jnp.arange(pixels.shape[-1], dtype=jnp.int32)
    return (pixels.astype(jnp.int32) << shifts).sum(axis=-1, dtype=jnp.int32)


def _unpack(words: jax.Array, channels: int) -> jax.Array:
    return (words[..., None] >> 8 * jnp.arange(channels, dtype=jnp.int32) & 255).astype(jnp.uint8)


def _split(coordinate: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Splits a coordinate into its integer and fractional parts."""
    whole = jnp.floor(coordinate)
    return whole.astype(jnp.int32), (coordinate - whole)[..., None]


def _interpolate(values: list[jax.Array], t: jax.Array, is_cubic: jax.Array) -> jax.Array:
    """Interpolates at the fraction `t` between the middle two of 2 or 4 adjacent values.

    It works on differences between the values, so that a constant area stays exactly constant.
    """
    if len(values) == 2:
        return values[0] + t * (values[1] - values[0])
    before, start, end, after = values
    rise = end - start
    early, late = start - before, after - end
    # This term turns the straight line into the cubic whose slopes at its two ends are
    # `early + rise` and `rise + late`.
    bend = (1 - t) * (early - t * (early + late))
    return start + t * (rise + jnp.where(is_cubic, bend, 0))
