"""Deals an endless sequence of turns out to the sources of a mix, in exact shares.

The sources are the leaves of a binary tree. Of the first `n` turns that reach a node, the left
child gets `n * p` rounded down, where `p` is its share. So the owner of any turn follows from one
walk down the tree, with no state.

Over any span of turns, a split is off by less than one turn, and a source inherits its part of the
errors of the splits above it. A source of weight `w` is thus off by less than `1 + sum(w / W)`,
over the weights `W` of the nodes between it and the root. The tree is chosen to keep that sum
within 1, or else as near to it as the search gets. Its shape is part of what a seed means.
"""

import heapq
import itertools
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from jaxdata.plan import hashing
from jaxdata.plan.backend import Array, Backend, Tables
from jaxdata.plan.hashing import Wide

# The search is cubic in the number of subtrees, so those past this many are first joined greedily.
_MOST_SEARCHED = 64

Shape = int | tuple
"""A source's place in the mix, or a pair of shapes."""


class _Subtree(NamedTuple):
    """A subtree that the search has yet to place.

    `room` is the largest `sum(1 / W)` over the nodes above it that keeps all its leaves in bounds.
    """

    room: float
    weight: float
    shape: Shape


class Dealer:
    """The tree that deals out the turns of one mix. The sources are its first nodes."""

    def __init__(self, weights: Sequence[float], shape: Shape | None = None) -> None:
        # A leaf is a node that hands every turn on to itself.
        self._children = [(leaf, leaf) for leaf in range(len(weights))]
        self._shares = [0] * len(weights)
        self._weights = [Fraction(weight) for weight in weights]
        self._sources = len(weights)
        self._shape = _best_shape(weights) if shape is None else shape
        self._root, self.depth = self._add(self._shape)

    def among(self, sources: Sequence[int]) -> "Dealer":
        """Returns the dealer whose tree is this one without the other sources."""
        kept = set(sources)

        def pruned(shape: Shape) -> Shape | None:
            if isinstance(shape, int):
                return shape if shape in kept else None
            left, right = map(pruned, shape)
            return right if left is None else left if right is None else (left, right)

        return Dealer(list(map(float, self._weights[: self._sources])), pruned(self._shape))

    def _add(self, shape: Shape) -> tuple[int, int]:
        """Numbers the nodes of a subtree, and returns its root and its depth."""
        if isinstance(shape, int):
            return shape, 0
        (left, one), (right, other) = map(self._add, shape)
        total = self._weights[left] + self._weights[right]
        self._children.append((left, right))
        self._shares.append(min(-(-self._weights[left] * 2**64 // total), 2**64 - 1))
        self._weights.append(total)
        return len(self._weights) - 1, 1 + max(one, other)

    def counts(self, turns: int) -> list[int]:
        """Returns how many of the first `turns` turns each source gets."""
        counts = [0] * len(self._shares)
        counts[self._root] = turns
        for node in reversed(range(self._sources, len(counts))):
            left, right = self._children[node]
            counts[left] = counts[node] * self._shares[node] >> 64
            counts[right] = counts[node] - counts[left]
        return counts[: self._sources]

    def tables(self) -> dict[str, np.ndarray]:
        """Returns the arrays for `deal`, whose shapes depend only on the number of sources."""
        unused = 2 * self._sources - 1 - len(self._shares)
        return {
            "root": np.array([self._root], np.int32),
            "children": np.array(self._children + [(0, 0)] * unused, np.int32).T.copy(),
            "shares": hashing.table(self._shares + [0] * unused),
        }


def deal(xp: Backend, tables: Tables, depth: int, turn: Wide) -> tuple[Array, Wide]:
    """Returns the int32 source whose turn each `turn` is, and how many turns it has had before."""

    def descend(node: Array, high: Array, low: Array) -> tuple[Array, Array, Array]:
        share = hashing.look_up(xp, tables["shares"], node)
        before, rest = hashing.scaled(xp, (high, low), share)
        # The turn is the left child's if adding the share once more makes the rest overflow.
        left = (rest[0] > ~share[0]) | ((rest[0] >= ~share[0]) & (rest[1] > ~share[1]))
        others = hashing.subtract(xp, (high, low), before)
        child = xp.where(left, *hashing.look_up(xp, tables["children"], node))
        return child, xp.where(left, before[0], others[0]), xp.where(left, before[1], others[1])

    state = (tables["root"] + xp.astype(turn[1] * 0, np.int32), *turn)
    if depth:
        state = xp.loop(depth, descend, state) if depth > 1 else descend(*state)
    return state[0], (state[1], state[2])


def _best_shape(weights: Sequence[float]) -> Shape:
    """Finds the tree of the sources with any weight, relaxing the error bound until one fits."""
    # Weights that would not get one turn in 2**64 are raised to that, so that no room overflows.
    leaves = [(max(weight, 2.0**-64), place) for place, weight in enumerate(weights) if weight]
    bound, shape = 1.0, None
    while shape is None:
        shape = _searched(_joined_greedily([_Subtree(bound / w, w, place) for w, place in leaves]))
        bound += 1 / 32
    return shape


def _joined_greedily(subtrees: list[_Subtree]) -> list[_Subtree]:
    """Joins the two subtrees with the most room until few are left, and sorts those by room."""
    order = itertools.count()
    heap = sorted((-subtree.room, next(order), subtree) for subtree in subtrees)
    while len(heap) > _MOST_SEARCHED:
        one, other = heapq.heappop(heap)[2], heapq.heappop(heap)[2]
        weight = one.weight + other.weight
        joined = _Subtree(other.room - 1 / weight, weight, (one.shape, other.shape))
        heapq.heappush(heap, (-joined.room, next(order), joined))
    return [subtree for _, _, subtree in sorted(heap)]


def _searched(subtrees: list[_Subtree]) -> Shape | None:
    """Finds a shallow tree with enough room that keeps the subtrees in order, if there is any.

    It is a dynamic program: `room[i, j]` is the most that a tree of `subtrees[i:j]` can have.
    """
    count, weights = len(subtrees), np.array([subtree.weight for subtree in subtrees])
    room, cost = np.zeros((2, count, count + 1))
    room[range(count), range(1, count + 1)] = [subtree.room for subtree in subtrees]
    total = weights
    for length in range(2, count + 1):
        start = np.arange(count - length + 1)[:, None]
        cuts, end = start + np.arange(1, length), start + length
        total = total[:-1] + weights[length - 1 :]
        cost[start, end] = (length < count) / total[:, None]
        best = np.minimum(room[start, cuts], room[cuts, end]).max(axis=1, keepdims=True)
        room[start, end] = best - cost[start, end]

    def shape(start: int, end: int, needed: float) -> Shape:
        if end - start == 1:
            return subtrees[start].shape
        cuts, needed = np.arange(start + 1, end), needed + cost[start, end]
        options = np.minimum(room[start, cuts], room[cuts, end])
        cuts = cuts[options >= min(needed, options.max())]
        cut = int(cuts[np.abs(2 * cuts - start - end).argmin()])
        return shape(start, cut, needed), shape(cut, end, needed)

    return shape(0, count, 0.0) if room[0, count] >= 0 else None
