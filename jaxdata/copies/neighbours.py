"""Finds the nearest descriptors, in tiles of a fixed size.

The descriptors are grouped into cells by k-means, and a query searches only the cells nearest to
it, as in an inverted file. So its cost hardly grows with their number. If there are no more cells
than a query searches, it is compared with everything.
"""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

CANDIDATES = 4
CELL_ROWS = 1024
_TILE, _QUERIES, _LANES = 512, 1024, 32
_ITERATIONS, _SAMPLES_PER_CELL, _MOST_CELLS = 6, 32, 8192
_NO_ROW = 2**31 - 1
_NOTHING = np.int64(0x7F800000) << 32  # An infinite distance, in the high half of a result.


class InvertedFile:
    """Searches the given `rows` of `descriptors` `[N, D]`, which may be mapped, in place."""

    def __init__(self, descriptors: np.ndarray, rows: np.ndarray, probes: int) -> None:
        self._descriptors = descriptors
        count = min(len(rows) // CELL_ROWS, _MOST_CELLS)
        self._centres, self._probes = np.zeros((1, descriptors.shape[1]), np.float32), 1
        if count > probes:
            self._centres, self._probes = _k_means(descriptors, rows, count), probes
        cells = _nearest_cells(descriptors, rows, self._centres, 1)[:, 0]
        self._members = [rows[places] for places in _groups(cells, len(self._centres))]

    def search(self, queries: np.ndarray, below: np.ndarray) -> np.ndarray:
        """Finds the nearest rows of queries `[Q, D]`, each among the rows `below` its own limit.

        Returns:
          int32 `[Q, CANDIDATES]`, nearest first. Where there are fewer, the rest are -1.
        """
        best = np.full((len(queries), CANDIDATES), _NOTHING)
        cells = _nearest_cells(queries, np.arange(len(queries)), self._centres, self._probes)
        visits = _groups(cells.ravel(), len(self._centres))
        for members, places in zip(self._members, visits, strict=True):
            visitors = places // self._probes
            for rows in _pieces(members, _TILE) if len(visitors) else ():
                tile = jax.device_put(padded(self._descriptors[rows], _TILE))
                numbers = np.pad(rows, (0, _TILE - len(rows)), constant_values=_NO_ROW)
                for some in _pieces(visitors[below[visitors] > rows[0]], _QUERIES):
                    asked = (padded(x[some], _QUERIES) for x in (queries, below))
                    keys = np.asarray(_search_tile(*asked, tile, numbers))[: len(some)]
                    found = (keys & -_TILE).astype(np.int64) << 32 | numbers[keys % _TILE]
                    best[some] = np.sort(np.hstack([best[some], found]))[:, :CANDIDATES]
        return np.where(best < _NOTHING, best.astype(np.int32), -1)


def padded(array: np.ndarray, rows: int) -> np.ndarray:
    """Adds rows of zeros, so that a compiled function sees one shape."""
    missing = np.zeros((rows - len(array), *array.shape[1:]), array.dtype)
    return np.concatenate([array, missing]) if len(missing) else array


@jax.jit
def _search_tile(
    queries: jax.Array, below: jax.Array, tile: jax.Array, numbers: jax.Array
) -> jax.Array:
    """Finds each query's nearest rows in a tile.

    Each result is an int32 whose high bits are the distance, and whose low bits are the place.
    """
    distances = jnp.where(numbers[:, None] < below, _distances(tile, queries), jnp.inf)
    # Positive floats sort as their bits do, and a minimum is far cheaper than `argmin` or `top_k`.
    keys = distances.view(jnp.int32) & -_TILE | jnp.arange(_TILE, dtype=jnp.int32)[:, None]
    # Of the rows that share a lane only the nearest is kept, which seldom loses one of the best.
    lanes = functools.reduce(jnp.minimum, keys.reshape(-1, _LANES, len(queries)))
    nearest = []
    for _ in range(CANDIDATES):
        nearest.append(lanes.min(axis=0))
        lanes = jnp.where(lanes == nearest[-1], _NO_ROW, lanes)
    return jnp.stack(nearest, axis=1)


def _distances(rows: jax.Array, columns: jax.Array) -> jax.Array:
    a, b = rows.astype(jnp.float32), columns.astype(jnp.float32)
    products = jnp.dot(a, b.T, precision="highest")
    return jnp.abs((a**2).sum(axis=1)[:, None] + (b**2).sum(axis=1) - 2 * products)


@functools.partial(jax.jit, static_argnums=2)
def _nearest_centres(points: jax.Array, centres: jax.Array, count: int) -> jax.Array:
    return jax.lax.top_k(-_distances(points, centres), count)[1].astype(jnp.int16)


def _nearest_cells(
    descriptors: np.ndarray, rows: np.ndarray, centres: np.ndarray, count: int
) -> np.ndarray:
    if len(centres) == 1:
        return np.zeros((len(rows), 1), np.int16)
    on_device = jax.device_put(centres)
    pieces = (padded(descriptors[some], _QUERIES) for some in _pieces(rows, _QUERIES))
    found = [np.asarray(_nearest_centres(piece, on_device, count)) for piece in pieces]
    return np.concatenate(found)[: len(rows)]


def _k_means(descriptors: np.ndarray, rows: np.ndarray, count: int) -> np.ndarray:
    chosen = np.random.default_rng(0).choice(len(rows), count * _SAMPLES_PER_CELL, replace=False)
    sample = descriptors[rows[chosen]].astype(np.float32)
    centres = sample[:count].copy()
    for _ in range(_ITERATIONS):
        cells = _nearest_cells(sample, np.arange(len(sample)), centres, 1)[:, 0]
        for cell, places in enumerate(_groups(cells, count)):
            centres[cell] = sample[places].mean(axis=0) if len(places) else centres[cell]
    return centres


def _groups(cells: np.ndarray, count: int) -> list[np.ndarray]:
    """Lists for each of `count` cells the places at which `cells` names it, in ascending order."""
    ends = np.cumsum(np.bincount(cells, minlength=count))
    return np.split(np.argsort(cells, kind="stable"), ends[:-1])


def _pieces(rows: np.ndarray, size: int) -> Iterator[np.ndarray]:
    return (rows[first : first + size] for first in range(0, len(rows), size))
