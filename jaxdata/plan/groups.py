"""Draws the rows of a grouped source, whose examples are groups of rows.

The rest of the plan orders groups as it does rows, and gives each the adjacent slots that `repeat`
would give to copies. The slots then take the first few rows of a permutation of their group, which
is new in each epoch. How groups are numbered and permuted is part of what a seed means.
"""

import dataclasses
import functools
import zlib
from collections.abc import Sequence

import numpy as np

from jaxdata.plan.alias import padded
from jaxdata.plan.backend import Array, Backend, Tables
from jaxdata.plan.hashing import GOLDEN, scale_to, scramble
from jaxdata.plan.shuffle import Key, permute

MOST_SLOTS = 4096
"""How many slots one example may fill."""
# Half of a shuffle's rounds decide which rows come together. A random rotation after them makes
# all rows equally likely, which would otherwise take the other half.
_ROUNDS = 16


@dataclasses.dataclass(frozen=True, eq=False)
class Groups:
    """How the rows of a source are grouped.

    Attributes:
      field: The field that they were grouped by, for messages. The source may no longer have it.
      take: How many rows are drawn from a group.
      numbers: int32 `[rows]`, each row's group. Groups are numbered by their first rows, so the
        numbers do not depend on the field's type, and stay when rows are added at the end.
    """

    field: str
    take: int
    numbers: np.ndarray

    @functools.cached_property
    def count(self) -> int:
        """The number of groups."""
        return self.count_in_first(len(self.numbers))

    @functools.cached_property
    def checksum(self) -> int:
        """A hash of which rows are together."""
        return zlib.crc32(self.numbers.astype("<i4", copy=False).data)

    def count_in_first(self, rows: int) -> int:
        """Returns how many groups the first `rows` rows belong to."""
        return int(self.numbers[:rows].max(initial=-1)) + 1

    def of_rows(self, rows: np.ndarray | range) -> "Groups":
        """Returns the groups of a source of only these rows."""
        return Groups(self.field, self.take, numbered(self.numbers[rows]))

    def of_runs(self, runs: np.ndarray | None) -> "Groups":
        """Does the same for runs `(start, stop)` of rows. None stands for all rows."""
        if runs is None or runs.tolist() == [[0, len(self.numbers)]]:
            return self
        return self.of_rows(_rows_in(runs))


def numbered(values: np.ndarray) -> np.ndarray:
    """Numbers the distinct values from 0 as they first appear, and returns int32 `[N]`."""
    _, firsts, places = np.unique(values, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(firsts)).astype(np.int32)[places]


def _rows_in(runs: np.ndarray) -> np.ndarray:
    return np.concatenate([np.arange(*run) for run in runs.tolist()])


def tables(
    groups: Sequence[Groups | None], slots: Sequence[int], epoch_rows: Sequence[np.ndarray | None]
) -> Tables:
    """Returns the arrays for `draw`, which list the rows of all sources group by group.

    Args:
      groups: For each source, its groups if it has any.
      slots: For each source, how many slots an example fills.
      epoch_rows: For a source that grew within an epoch, the runs of that epoch's rows. Their
        groups are listed too, after today's, so that the epoch ends with the rows that it had.
    """
    sizes: list[np.ndarray] = []
    members, numbers, first = [], [], []
    for own, runs in zip(groups, epoch_rows, strict=True):
        first.append(-1 if own is None else sum(map(len, sizes)))
        if own is None:
            continue
        for some in (None,) if runs is None else (None, runs):
            within = own.of_runs(some).numbers
            order = np.argsort(within, kind="stable")
            members.append(order if some is None else _rows_in(some)[order])
            sizes.append(np.bincount(within))
            numbers.append(own.numbers[members[-1][np.cumsum(sizes[-1]) - 1]])
    if (total := sum(map(len, members))) >= 2**31 - 1:
        raise ValueError(f"The grouped sources have {total} rows. The limit is 2**31 - 2.")

    def joined(parts: list[np.ndarray]) -> np.ndarray:
        whole = np.concatenate(parts, dtype=np.uint32, casting="unsafe")
        return np.pad(whole, (0, padded(len(whole)) - len(whole)))

    copies = [1 if own is None else n // own.take for own, n in zip(groups, slots, strict=True)]
    return {
        "first_group": np.array(first, np.int32),
        "row_copies": np.array(copies, np.uint32),
        "group_starts": joined([np.cumsum(np.concatenate([[0], *sizes]))]),
        "group_numbers": joined(numbers),
        "members": joined(members),
    }


def draw(
    xp: Backend, tables: Tables, source: Array, example: Array, copy: Array, salt: Array, key: Key
) -> tuple[Array, Array]:
    """Returns the row and the group's number for the slot `copy` of each `example`.

    `key` is the epoch's, and `salt` tells its examples apart. In a source without groups, both
    results are the example itself.
    """
    first = xp.take(tables["first_group"], source)
    at = xp.where(first < 0, 0, first + xp.astype(example, np.int32))
    start = xp.take(tables["group_starts"], at)
    size = xp.take(tables["group_starts"], at + 1) - start
    # A group that is too small starts over, so its rows are used as evenly as can be.
    place = copy // xp.take(tables["row_copies"], source) % size
    counter = scramble(xp, scramble(xp, salt + GOLDEN) ^ key[0])
    bits = scramble(xp, counter + key[1])
    place = permute(xp, place, size, (counter, bits), _ROUNDS) + scale_to(xp, bits, size)
    place = xp.where(place >= size, place - size, place)
    row = xp.take(tables["members"], xp.astype(start + place, np.int32))
    number = xp.take(tables["group_numbers"], at)
    return xp.where(first < 0, example, row), xp.where(first < 0, example, number)
