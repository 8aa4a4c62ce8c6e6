"""Measures how far two thumbnails are from being copies, under their best flip and shift.

Only the part in which the two overlap is compared, so it does not matter what a shift has filled
the border with.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxdata.copies.descriptors import MAX_SHIFT

_MIDDLE = np.s_[..., MAX_SHIFT:-MAX_SHIFT, MAX_SHIFT:-MAX_SHIFT]
# How many pixels smaller an image is after smoothing and two slopes.
_REACH = 5
_SHIFTS = 2 * MAX_SHIFT + 1
# This many pairs are aligned together, which keeps them in the processor's cache.
_PAIRS_AT_ONCE = 128
# Every third line of pixels is enough to find the alignment.
_LINE_STEP = 3
# The summed squares of two images' edges: in usual photographs, and where there is only noise.
_USUAL_STRENGTH, _FLAT = 400.0, 4.0
# How much a difference in brightness counts, beside the same difference in the edges.
_BRIGHTNESS = 0.05


@jax.jit
def closest(images: jax.Array, candidates: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Picks the best of each image's candidates.

    Args:
      images: Grey thumbnails, uint8 `[N, S, S]`. N is a multiple of 128.
      candidates: uint8 `[N, K, S, S]`.

    Returns:
      The candidate's place, int32 `[N]`, and its distance, float32 `[N]`. That is how much their
      edges differ: 0 for the same pixels, about 0.1 after JPEG of quality 50, and about 1 for
      unrelated photographs.
    """
    groups = [x.reshape(-1, _PAIRS_AT_ONCE, *x.shape[1:]) for x in (images, candidates)]
    places, distances = jax.lax.map(lambda group: _closest(*group), groups)
    return places.ravel(), distances.ravel()


def _closest(images: jax.Array, candidates: jax.Array) -> tuple[jax.Array, jax.Array]:
    middle = images[_MIDDLE]
    # With the pairs on the last axis, the work is element-wise on contiguous vectors.
    lines = jnp.moveaxis(middle[:, 1::_LINE_STEP], 0, -1).astype(jnp.float32)
    lines = jnp.stack([lines, lines[:, ::-1]], axis=2)
    errors = jax.lax.map(lambda other: _errors(lines, other), jnp.moveaxis(candidates, 0, -1))
    best = errors.reshape(-1, len(images)).argmin(axis=0)
    place, flip, top, left = jnp.unravel_index(best, errors.shape[:-1])
    chosen = jnp.take_along_axis(candidates, place[:, None, None, None], axis=1)[:, 0]
    framed = jnp.pad(chosen, [(0, 0), (MAX_SHIFT, MAX_SHIFT), (MAX_SHIFT, MAX_SHIFT)])
    shifted = jax.vmap(lambda x, *corner: jax.lax.dynamic_slice(x, corner, x[_MIDDLE].shape))
    flipped = jnp.where(flip[:, None, None], images[:, :, ::-1], images)
    down, across = (_overlap(start - MAX_SHIFT, images.shape[1]) for start in (top, left))
    overlap = down[:, :, None] & across[:, None]
    return place, _distance(flipped, shifted(framed, top, left), overlap)


def _overlap(shift: jax.Array, side: int) -> jax.Array:
    """Returns the places whose filters lie within both images, as bool `[N, side - _REACH]`."""
    start = jnp.arange(side - _REACH) + shift[:, None]
    return (start >= 0) & (start + _REACH < side)


def _errors(lines: jax.Array, other: jax.Array) -> jax.Array:
    """Returns the squared error of each flip and shift, as `[2, shifts down, shifts across, N]`."""
    other = other.astype(jnp.float32)

    def add_line(number: jax.Array, total: jax.Array) -> jax.Array:
        rows = jax.lax.dynamic_slice_in_dim(other, 1 + number * _LINE_STEP, _SHIFTS)
        for x, pixels in enumerate(lines[number]):
            total += (pixels[:, None, None] - rows[None, :, x : x + _SHIFTS]) ** 2
        return total

    zeros = jnp.zeros((2, _SHIFTS, _SHIFTS, other.shape[-1]), jnp.float32)
    return jax.lax.fori_loop(0, len(lines), add_line, zeros)


def _distance(first: jax.Array, second: jax.Array, overlap: jax.Array) -> jax.Array:
    weights = (overlap / overlap.sum(axis=(1, 2), keepdims=True))[:, None]

    def mean(x: jax.Array) -> jax.Array:
        return (x * weights).reshape(len(x), -1).sum(axis=1) / x.shape[1]

    a, b = (_smoothed(x.astype(jnp.float32)) for x in (first, second))
    difference = _edges(a - b)[..., 1:-1, 1:-1]
    # Shrinking an image makes its shift a fraction of a pixel, which adds a part of each slope.
    for slope in map(_edges, _slopes(a + b)):
        share = mean(difference * slope) / (mean(slope**2) + 1e-6)
        difference -= share.clip(-0.3, 0.3)[:, None, None, None] * slope
    error = mean(difference**2) + _BRIGHTNESS**2 * mean((a - b)[:, None, 2:-2, 2:-2] ** 2)
    strength = mean((_edges(a) ** 2 + _edges(b) ** 2)[..., 1:-1, 1:-1])
    # Compression adds more error where edges are strong, but far less than in proportion.
    return jnp.sqrt(error / _USUAL_STRENGTH / jnp.cbrt((strength + _FLAT) / _USUAL_STRENGTH))


def _smoothed(x: jax.Array) -> jax.Array:
    return (x[:, 1:, 1:] + x[:, 1:, :-1] + x[:, :-1, 1:] + x[:, :-1, :-1]) / 4


def _slopes(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    return (x[:, 2:, 1:-1] - x[:, :-2, 1:-1]) / 2, (x[:, 1:-1, 2:] - x[:, 1:-1, :-2]) / 2


def _edges(x: jax.Array) -> jax.Array:
    return jnp.stack(_slopes(x), axis=1)
