"""Mends an order of repeat groups until every device's slice is within one group of its share.

With three or more sources, no order is that even in every window. But slices start only at
multiples of their length, which leaves room for a search. It uses integers and a fixed seed, so it
finds the same order everywhere.
"""

import numpy as np

# Slices for more devices may be two groups off. They are so many that the search would be slow.
_MOST_DEVICES = 512
_MOST_SWAPS = 40_000
_MOST_SLOTS_BY_SOURCES = 1 << 20


def balanced(order: np.ndarray, repeats: np.ndarray) -> np.ndarray:
    """`order`, the source of each group, with some groups swapped; or as it is, if that fails."""
    if repeats[order].sum() * len(repeats) > _MOST_SLOTS_BY_SOURCES:
        return order
    slices, random, swaps = _Slices(order, repeats), np.random.RandomState(0), 0
    while len(edges := slices.blame()):
        if (swaps := swaps + len(edges)) > _MOST_SWAPS:
            return order
        for edge in edges:
            at = np.searchsorted(slices.starts, edge)
            before, after = random.randint(0, 2 << random.randint(5), 2)
            slices.try_swap(max(at - 1 - before, 0), min(at + after, len(order) - 1))
    return slices.order


class _Slices:
    """The slices of a batch for every device count. An edge is a slot between two of them."""

    def __init__(self, order: np.ndarray, repeats: np.ndarray) -> None:
        self.order, self._repeats = order.copy(), repeats
        self.starts = np.zeros(len(order) + 1, np.int64)
        counts = np.bincount(order, minlength=len(repeats)) * repeats
        self._size = size = int(counts.sum())
        self._lengths = 2 + np.flatnonzero(size % np.arange(2, size) == 0)
        self._limits = size * repeats.max() * np.where(size // self._lengths > _MOST_DEVICES, 2, 1)
        self._weights = np.ones((size + 1, len(self._lengths)), np.int64)  # By end and length.
        # How far each source is ahead of its share before each slot, in 1 / size of a row.
        self._lead = np.zeros((size + 1, len(repeats)), np.int64)
        self._gains = size * np.eye(len(repeats), dtype=np.int64) - counts
        self._recount(0, len(order) - 1)

    def blame(self) -> np.ndarray:
        """The edges of the uneven slices. Those weigh more from now on, which ends a stalemate."""
        edges, kinds = self._edges(0, self._size)
        side, at = np.nonzero(self._cost(edges, kinds))
        self._weights[edges[at] + side * self._lengths[kinds[at]], kinds[at]] += 1
        return np.unique(edges[at])

    def try_swap(self, first: int, last: int) -> None:
        """Swaps two groups, unless that makes the slices less even."""
        if self.order[first] != self.order[last]:
            edges = self._edges(self.starts[first], self.starts[last + 1])
            before = self._cost(*edges).sum()
            self._swap(first, last)
            if self._cost(*edges).sum() > before:
                self._swap(first, last)

    def _swap(self, first: int, last: int) -> None:
        self.order[first], self.order[last] = self.order[last], self.order[first]
        self._recount(first, last)

    def _recount(self, first: int, last: int) -> None:
        groups, start = self.order[first : last + 1], self.starts[first]
        self.starts[first + 1 : last + 2] = start + np.cumsum(self._repeats[groups])
        gains = self._gains[np.repeat(groups, self._repeats[groups])]
        self._lead[start + 1 : start + 1 + len(gains)] = self._lead[start] + gains.cumsum(axis=0)

    def _edges(self, start: int, end: int) -> tuple[np.ndarray, np.ndarray]:
        """The edges between two slots, each with the place of its slices' length in `_lengths`."""
        slots = np.arange(start + 1, end)
        at, kinds = np.nonzero(slots[:, None] % self._lengths == 0)
        return slots[at], kinds

    def _cost(self, edges: np.ndarray, kinds: np.ndarray) -> np.ndarray:
        """`[2, edges]`: how far past their limit the slices before and after are off, weighted."""
        before, after = edges - self._lengths[kinds], edges + self._lengths[kinds]
        off = np.abs(self._lead[[before, after]] - self._lead[edges])
        excess = np.maximum(off - self._limits[kinds, None], 0).sum(axis=2)
        return excess * self._weights[[edges, after], kinds]
