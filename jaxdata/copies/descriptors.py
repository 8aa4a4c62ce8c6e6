"""Shrinks images to thumbnails, and describes each by a vector that a copy nearly shares.

The features are those that a flip leaves alone and a shift barely changes: the magnitudes of the
spectrum, and coarse maps of colour and of edges. Linear discriminant analysis, on copies that are
made of a sample of the data, then finds the directions that best tell copies from other images.
"""

import hashlib
import io
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from PIL import Image

from jaxdata.data.source import Source, table_of

SIDE = 32
_LEAST_SIDE = 24
# The largest shift that is found, in pixels of a thumbnail.
MAX_SHIFT = 4
LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def side_for(sources: Sequence[Source]) -> int:
    """Chooses the thumbnails' side. Images that all have one side near `SIDE` keep it."""
    sizes = {size for source in sources for size in source.spec["image"].shape[:2]}
    return side if (side := sizes.pop()) in range(_LEAST_SIDE, SIDE + 1) and not sizes else SIDE


def read_thumbnails(
    source: Source, rows: np.ndarray | range, side: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns some rows as uint8 thumbnails `[N, side, side, 3]`, and their uint64 hashes."""
    view = table_of(source).views["image"]
    height, width, channels = view.spec.shape
    small, hashes = np.empty((len(rows), side, side, 3), np.uint8), np.empty(len(rows), np.uint64)
    if height == width == side and channels in (1, 3):
        small[:] = images = view.take(rows)
        return small, np.fromiter(map(_hash, images), np.uint64, len(rows))
    step = max(1, (1 << 20) // (height * width)) if height else 1
    for first in range(0, len(rows), step):
        for place, image in enumerate(view.take(rows[first : first + step]), first):
            small[place], hashes[place] = _shrunk(image, side), _hash(image)
    return small, hashes


def _shrunk(image: np.ndarray, side: int) -> np.ndarray:
    picture = Image.fromarray(image[..., :3] if image.shape[2] >= 3 else image[..., 0])
    return np.atleast_3d(picture.resize((side, side), Image.Resampling.BILINEAR))  # type: ignore[call-overload]


def _hash(image: np.ndarray) -> int:
    digest = hashlib.sha256(b"%d %d" % image.shape[:2])
    digest.update(np.ascontiguousarray(image).data)
    return int.from_bytes(digest.digest()[:8])


SIZE = 64
ROWS = 512  # The number of rows in each compiled call.
_FREQUENCIES = 13


class Projection(NamedTuple):
    """Turns features into descriptors: `(features - mean) @ matrix`."""

    mean: np.ndarray
    matrix: np.ndarray


def fit(sample: np.ndarray) -> Projection:
    """Learns the projection from a multiple of `ROWS` thumbnails, uint8 `[N, S, S, 3]`."""
    random = np.random.default_rng(0)
    copies = np.stack([_copied(image, random) for image in sample])
    own, other = (
        np.concatenate([_features(x[at : at + ROWS]) for at in range(0, len(x), ROWS)], dtype=float)
        for x in (sample, copies)
    )
    noise = (own - other).T @ (own - other) / len(own)
    noise += np.diag(0.02 * np.diag(noise) + 1e-5)
    ratios, directions = scipy.linalg.eigh(np.cov(own, rowvar=False), noise)
    # The noise is 1 in every direction. One in which images differ no more than that counts less.
    ratios, directions = ratios[-SIZE:].clip(0), directions[:, -SIZE:]
    matrix = directions * np.sqrt(ratios / (ratios + 1))
    return Projection(own.mean(axis=0).astype(np.float32), matrix.astype(np.float32))


@jax.jit
def describe(projection: Projection, thumbnails: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the descriptors, as float32 `[N, SIZE]`, and the thumbnails in grey, as uint8."""
    centred = _features(thumbnails) - projection.mean
    grey = jnp.round(_grey(thumbnails)).astype(jnp.uint8)
    return jnp.dot(centred, projection.matrix, precision="highest"), grey


def _grey(thumbnails: jax.Array) -> jax.Array:
    red, green, blue = (thumbnails[..., n].astype(jnp.float32) * LUMA[n] for n in range(3))
    return red + green + blue


@jax.jit
def _features(thumbnails: jax.Array) -> jax.Array:
    grey = _grey(thumbnails)
    down, across = jnp.diff(grey, axis=1)[:, :, 1:], jnp.diff(grey, axis=2)[:, 1:]
    maps = [_pooled(thumbnails[..., n].astype(jnp.float32), 6) / 32 for n in range(3)]
    maps += [jnp.sqrt(_pooled(jnp.abs(edges), 4) + 1) for edges in (down, across)]
    folded = [(x + x[..., ::-1])[..., : x.shape[2] // 2] for x in maps]
    return jnp.concatenate([x.reshape(len(x), -1) for x in (_spectrum(grey), *folded)], axis=1)


def _spectrum(grey: jax.Array) -> jax.Array:
    """Adds the magnitudes of the frequencies `(v, u)` and `(v, -u)`, which a flip swaps."""
    side = grey.shape[1]
    place = np.arange(side)
    window = np.sin(np.pi * (place + MAX_SHIFT) / (side - 1 + 2 * MAX_SHIFT))
    angles = 2 * np.pi * np.outer(place, np.arange(_FREQUENCIES)) / SIDE
    basis = np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * window[:, None]
    # The window would spread the image's mean brightness over all frequencies.
    basis[:, 1:] -= np.outer(window, basis[:, 1:].sum(axis=0) / window.sum())
    products = _separable(grey, basis / 10)
    (cc, cs), (sc, ss) = (jnp.split(x, 2, axis=2) for x in jnp.split(products, 2, axis=1))
    one, other = (jnp.sqrt((cc + n * ss) ** 2 + (cs - n * sc) ** 2 + 0.5) for n in (-1, 1))
    return one + other


def _pooled(image: jax.Array, cells: int) -> jax.Array:
    """Averages `[N, S, S]` over a grid of soft, overlapping cells that avoid the borders."""
    side = image.shape[1]
    place = np.arange(side)[:, None]
    centres = np.linspace(6, side - 7, cells)
    weights = np.exp(-0.5 * ((place - centres) / 3) ** 2)
    weights *= np.minimum(np.minimum(place, side - 1 - place) / (2 * MAX_SHIFT), 1) ** 2
    return _separable(image, weights / weights.sum(axis=0))


def _separable(image: jax.Array, basis: np.ndarray) -> jax.Array:
    matrix = basis.astype(np.float32)
    across = jnp.dot(image, matrix, precision="highest")
    # The GPU's compiler fails if it may fuse this transpose into the product.
    lines = jax.lax.optimization_barrier(across.swapaxes(1, 2).reshape(-1, len(matrix)))
    down = jnp.dot(lines, matrix, precision="highest")
    return down.reshape(len(image), matrix.shape[1], -1).swapaxes(1, 2)


def _copied(image: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Returns a copy that is shifted, with any of the usual fillings, and perhaps compressed."""
    mode = ("constant", "constant", "reflect", "wrap")[random.integers(4)]
    padded = np.pad(image, [(MAX_SHIFT, MAX_SHIFT)] * 2 + [(0, 0)], mode)  # type: ignore[call-overload]
    top, left = random.integers(0, 2 * MAX_SHIFT + 1, 2)
    shifted = padded[top : top + len(image), left : left + len(image)]
    if random.random() < 0.5:
        return shifted
    file = io.BytesIO()
    Image.fromarray(shifted).save(file, "JPEG", quality=int(random.integers(50, 96)))
    return np.asarray(Image.open(file))
