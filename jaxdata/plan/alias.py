"""Draws the rows of a weighted source with replacement, by Walker's alias method.

There is one cell for each row, and all cells are equally likely. A cell gives its own row up to a
threshold, and above that one other row, its alias. The tables are part of what a seed means.
"""

from collections.abc import Sequence

import numpy as np

from jaxdata.plan import hashing
from jaxdata.plan.backend import Array, Backend
from jaxdata.plan.hashing import GOLDEN, scale_to, scramble
from jaxdata.plan.shuffle import Key

_CELL = 2**31


def padded(rows: int) -> int:
    """Rounds up to six significant bits, so that tables of nearly one size have one shape."""
    return min(rows + -rows % (1 << max(rows.bit_length() - 6, 0)), 2**31 - 1)


def tables(weights: Sequence[np.ndarray | None]) -> dict[str, np.ndarray]:
    """Returns the arrays for `draw`, given the rows' weights for each source that has any."""
    starts = np.cumsum([0, *(0 if w is None else len(w) for w in weights)])
    if starts[-1] >= 2**31:
        raise ValueError(f"The weighted sources have {starts[-1]} rows. The limit is 2**31 - 1.")
    thresholds, aliases = np.zeros((2, padded(int(starts[-1]))), np.uint32)
    for start, own in zip(starts, weights, strict=False):
        if own is not None:
            thresholds[start : start + len(own)], aliases[start : start + len(own)] = cells(own)
    first = np.where([w is None for w in weights], -1, starts[:-1]).astype(np.int32)
    return {"first_cell": first, "thresholds": thresholds, "aliases": aliases}


def cells(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the threshold and the alias of each row's cell. A row of weight 0 is never drawn."""
    # Integer sums are the same on every machine. The amounts add up to exactly all the cells.
    scaled = np.cumsum((weights / weights.max() * (2**62 // len(weights))).astype(np.int64))
    amount = np.diff((scaled / scaled[-1] * (len(weights) * _CELL)).astype(np.int64), prepend=0)
    small, large = np.flatnonzero(amount < _CELL), np.flatnonzero(amount >= _CELL)
    lacking = np.concatenate([[0], np.cumsum(_CELL - amount[small])])
    spare = np.cumsum(amount[large] - _CELL)
    # The large rows fill the small rows' cells in order. Each fills whole gaps until it has given
    # more than it could spare, and the next large row then fills the gap in its own cell.
    alias = np.empty_like(amount)
    alias[small] = large[np.searchsorted(spare, lacking[:-1], side="right")]
    alias[large] = np.append(large[1:], large[-1])
    amount[large] = _CELL - (lacking[np.searchsorted(lacking, spare)] - spare)
    return amount, alias


def draw(
    xp: Backend, tables: dict[str, Array], first: Array, position: Array, size: Array, key: Key
) -> Array:
    """Returns the row at `position` of the epoch of `key`, from the `size` cells after `first`."""
    start = scramble(xp, position ^ key[0]) + key[1]
    high, low, coin = (scramble(xp, start + n) for n in GOLDEN * np.arange(3, dtype=np.uint32))
    # With 32 random bits, some cells of a large source would be likelier than others.
    cell = hashing.add(xp, hashing.product(xp, high, size), scale_to(xp, low, size))[0]
    at = xp.where(first < 0, 0, first + xp.astype(cell, np.int32))
    is_own = xp.right_shift(coin, 1) < xp.take(tables["thresholds"], at)
    return xp.where(is_own, cell, xp.take(tables["aliases"], at))
