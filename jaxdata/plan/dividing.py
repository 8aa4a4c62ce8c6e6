"""Divides row numbers into parts, for splits and for the hold-outs of recipes.

A seed gives the same parts in every release, so the order of the random draws must not change.
"""

from collections.abc import Sequence

import numpy as np

from jaxdata.errors import checked_seed
from jaxdata.plan.hashing import words


def random_state(purpose: str, seed: int, *more: int) -> np.random.RandomState:
    """Returns a generator whose numbers are unrelated to those for any other arguments.

    It is a `RandomState` because NumPy promises never to change the numbers that one gives.
    """
    return np.random.RandomState(words(purpose, checked_seed(seed), *more))


def consecutive_parts(rows: np.ndarray, counts: Sequence[int] | np.ndarray) -> list[np.ndarray]:
    """Cuts `rows` into consecutive parts of the given lengths, and drops what is left over."""
    return np.split(rows, np.cumsum(counts, dtype=np.int64))[:-1]


def rows_by_owner(owners: np.ndarray, count: int) -> list[np.ndarray]:
    """Returns for each number below `count` the indices at which `owners` holds it, in order."""
    return consecutive_parts(
        np.argsort(owners, kind="stable"), np.bincount(owners, minlength=count)
    )


def class_rows(labels: np.ndarray) -> list[np.ndarray]:
    """Returns the row numbers of each class that occurs, in ascending order of label."""
    classes, ranks = np.unique(labels, return_inverse=True)
    return rows_by_owner(ranks, len(classes))


def even_counts(total: int, parts: int) -> np.ndarray:
    """Returns `parts` counts that add up to `total` and differ by at most one, largest first."""
    return total // parts + (np.arange(parts) < total % parts)


def stratified(
    labels: np.ndarray, counts: Sequence[int] | np.ndarray, random: np.random.RandomState
) -> list[np.ndarray]:
    """Returns the row numbers of shuffled parts that have exactly the sizes in `counts`.

    Each part gets its proportional share of every class, to within one row.
    """
    order = random.permutation(len(labels))
    classes = class_rows(labels[order])
    wanted = np.array([*counts, len(labels) - sum(counts)], np.int64)
    quotas = _quotas(np.array([len(rows) for rows in classes], np.int64), wanted, random)
    owners = np.empty(len(labels), np.int64)
    for rows, quota in zip(classes, quotas, strict=True):
        owners[rows] = random.permutation(np.repeat(np.arange(len(wanted)), quota))
    return [order[rows] for rows in rows_by_owner(owners, len(wanted))[:-1]]


def _quotas(have: np.ndarray, wanted: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    """Returns how many rows of each class go to each part, as `[classes, parts]`.

    The proportional shares are rounded so that the totals of each class, `have`, and those of each
    part, `wanted`, both stay exact.
    """
    quotas, rest = np.divmod(np.outer(have, wanted), max(have.sum(), 1))
    spare = have - quotas.sum(axis=1)
    for part, short in enumerate(wanted - quotas.sum(axis=0)):
        # Rounding up the classes with the most unassigned rows always leaves enough classes for
        # the later parts. This is Ryser's construction of a 0-1 matrix with given sums.
        chosen = np.lexsort((random.permutation(len(have)), -rest[:, part], -spare))[:short]
        quotas[chosen, part] += 1
        spare[chosen] -= 1
    return quotas
