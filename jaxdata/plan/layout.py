"""Decides which source fills which slot of a batch. The answer is the same at every step.

The unit is a group: the adjacent slots that one example fills under `repeat`. The aim is that each
device's slice of the batch is within one group of its share, for every possible device count.

With three or more sources, no order is that even in every window of slots. But slices start only at
multiples of their length, which leaves room for a local search. It uses integers and a fixed seed,
so it finds the same order everywhere. That order is part of what a pipeline's seed means, so the
search may be made faster, but each of its decisions must stay as it is.
"""

from collections.abc import Sequence

import numpy as np

# Slices for more devices than this may be two groups off. They are too many to search quickly.
_MOST_DEVICES = 512
_MOST_SWAPS = 40_000
_MOST_SLOTS_BY_SOURCES = 1 << 20


def balanced(order: np.ndarray, repeats: np.ndarray) -> np.ndarray:
    """Swaps groups near the edges of uneven slices until none is left.

    Args:
      order: `[groups]`, the source of each group.
      repeats: `[sources]`, the slots in a group of each source.

    Returns:
      The new order, or `order` itself if the batch is too large or the search gives up.
    """
    if repeats[order].sum() * len(repeats) > _MOST_SLOTS_BY_SOURCES:
        return order
    slices, random, swaps = _Slices(order, repeats), np.random.RandomState(0), 0
    while len(edges := slices.penalize_uneven()):
        if (swaps := swaps + len(edges)) > _MOST_SWAPS:
            return order
        for edge in edges.tolist():
            at, reach = int(slices.starts.searchsorted(edge)), 2 << random.randint(5)
            before, after = random.randint(reach), random.randint(reach)
            slices.try_swap(max(at - 1 - before, 0), min(at + after, len(order) - 1))
    return slices.order


class _Slices:
    """The slices of a batch for every device count, and how uneven each one is.

    An edge is the slot at which one slice ends and the next of the same length begins. A swap
    changes only the slices that have an edge between the two groups, so only those are recounted.
    """

    def __init__(self, order: np.ndarray, repeats: np.ndarray) -> None:
        self.order, self._repeats = order.copy(), repeats
        self.starts = np.concatenate([[0], np.cumsum(repeats[order])])  # Each group's first slot.
        counts = np.bincount(order, minlength=len(repeats)) * repeats
        self._size = size = int(counts.sum())
        # How far each source is ahead of its share before each slot, in 1 / size of a row.
        self._gains = size * np.eye(len(repeats), dtype=np.int64) - counts
        self._lead = np.zeros((size + 1, len(repeats)), np.int64)
        self._lead[1:] = self._gains[order.repeat(repeats[order])].cumsum(axis=0)

        lengths = 2 + np.flatnonzero(size % np.arange(2, size) == 0)
        length = lengths.repeat(size // lengths)
        self._begin = (length.cumsum() - length) % size
        self._end = self._begin + length
        self._limit = size * repeats.max() * np.where(size // length > _MOST_DEVICES, 2, 1)[:, None]
        self._weight = np.ones(len(length), np.int64)
        self._excess = self._measure(np.arange(len(length)))

        # The two slices that meet at each edge, sorted by edge, and where each slot's pairs start.
        later = np.flatnonzero(self._begin)
        later = later[np.argsort(self._begin[later])]
        self._pairs = np.stack([later - 1, later], axis=1).ravel()
        self._pairs_from = (2 * self._begin[later].searchsorted(np.arange(size + 1))).tolist()

    def penalize_uneven(self) -> np.ndarray:
        """Returns the edges of the uneven slices, and raises their weight to end any stalemate."""
        uneven = np.flatnonzero(self._excess > 0)
        self._weight[uneven] += 1
        edges = np.union1d(self._begin[uneven], self._end[uneven])
        return edges[edges % self._size > 0]

    def try_swap(self, first: int, last: int) -> None:
        """Swaps two groups, unless that raises the weighted excess of the slices around them."""
        if self.order[first] == self.order[last]:
            return
        start, end = int(self.starts[first]), int(self.starts[last + 1])
        groups = self.order[first : last + 1].copy()
        groups[0], groups[-1] = groups[-1], groups[0]
        copies = self._repeats[groups]
        lead = self._lead[start : end + 1]
        old_lead = lead.copy()
        self._gains.take(groups.repeat(copies), axis=0, out=lead[1:], mode="clip")
        lead.cumsum(axis=0, out=lead)
        touched = self._pairs[self._pairs_from[start + 1] : self._pairs_from[end]]
        excess = self._measure(touched)
        if (excess - self._excess[touched]) @ self._weight[touched] > 0:
            lead[:] = old_lead
            return
        self.order[first : last + 1], self._excess[touched] = groups, excess
        self.starts[first + 1 : last + 2] = start + copies.cumsum()

    def _measure(self, slices: np.ndarray) -> np.ndarray:
        """Measures for each slice how far past the limit its sources are from their shares."""
        off = self._lead.take(self._end[slices], axis=0)
        off -= self._lead.take(self._begin[slices], axis=0)
        return np.maximum(np.abs(off) - self._limit[slices], 0).sum(axis=1)


def quotas(weights: Sequence[float], repeats: Sequence[int], size: int) -> tuple[int, ...]:
    """Shares `size` slots among the sources in multiples of their repeats, nearest to the weights.

    It is a dynamic program: `best` maps each total so far to its least squared error and counts.
    """
    reach = max(repeats)
    best: dict[int, tuple[float, tuple[int, ...]]] = {0: (0.0, ())}
    for place, (weight, repeat) in enumerate(zip(weights, repeats, strict=True)):
        ideal = weight * size
        if 0 < ideal < 0.5:
            raise ValueError(
                f"Source {place} has weight {weight:g}, which is {ideal:.2g} rows of a batch of "
                f"{size}. Raise its weight or the batch size."
            )
        near = round(ideal / repeat)
        groups = range(max(1, near - reach), near + reach + 1) if weight else range(1)
        grown: dict[int, tuple[float, tuple[int, ...]]] = {}
        for total, (error, counts) in best.items():
            for count in (group * repeat for group in groups):
                # The error is rounded so that float noise never decides between equal answers.
                option = (round(error + (count - ideal) ** 2, 6), (*counts, count))
                grown[total + count] = min(option, grown.get(total + count, option))
        best = grown
    if size not in best:
        raise ValueError(
            f"A batch of {size} cannot be filled with whole groups of repeat={tuple(repeats)} from "
            f"every source. Choose a larger batch_size that the repeats divide."
        )
    return best[size][1]


def arrange(counts: Sequence[int], repeats: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Returns each slot's source, and the place of its example among those from that source."""
    ideal = _spread(np.array(counts))
    centres = [
        np.flatnonzero(ideal == place).reshape(-1, repeat).mean(axis=1)
        for place, repeat in enumerate(repeats)
    ]
    order = np.argsort(np.concatenate(centres), kind="stable")
    source = np.repeat(np.arange(len(counts)), [len(c) for c in centres])[order]
    if np.count_nonzero(counts) > 2:
        source = balanced(source, np.array(repeats))
    rank = np.empty_like(source)
    rank[np.argsort(source, kind="stable")] = np.concatenate([np.arange(len(c)) for c in centres])
    copies = np.array(repeats)[source]
    return np.repeat(source, copies), np.repeat(rank, copies)


def _spread(counts: np.ndarray) -> np.ndarray:
    """Returns a source for each of `counts.sum()` slots, interleaved as evenly as possible."""
    size = int(counts.sum())
    if np.count_nonzero(counts) <= 2:
        centres = np.concatenate([(np.arange(count) + 0.5) / max(count, 1) for count in counts])
        return np.repeat(np.arange(len(counts)), counts)[np.argsort(centres, kind="stable")]
    # For a power of two, splitting into even halves again and again gives `balanced` a good start.
    if size & (size - 1) == 0:
        half = counts // 2
        half[np.flatnonzero(counts % 2)[::2]] += 1
        return np.concatenate([_spread(half), _spread(counts - half)])
    # Otherwise each slot goes to the source that is due first, of those not ahead of their share.
    # That keeps every prefix within one row of its share.
    quota, taken, order = counts.tolist(), [0] * len(counts), []
    for filled in range(1, size + 1):
        behind = (s for s, count in enumerate(quota) if taken[s] * size < filled * count)
        order.append(min(behind, key=lambda s: (taken[s] + 1) / quota[s]))
        taken[order[-1]] += 1
    return np.array(order)
