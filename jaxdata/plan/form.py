"""Computes a plan's rows from its tables of numbers.

A plan has two halves. Its `Form` decides which operations run, and its tables hold the seed, the
sizes and the shares. Compiled code takes the tables as arguments, so plans of one form share it.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

from jaxdata.plan import alias, groups
from jaxdata.plan.backend import Array, Backend, Tables
from jaxdata.plan.draws import salted_keys
from jaxdata.plan.hashing import scramble
from jaxdata.plan.rounding import CarriedForm, Fixed, Located, advance
from jaxdata.plan.shuffle import (
    BlockShuffle,
    Key,
    block_order,
    permute,
    permute_blocks,
    window_rows,
)
from jaxdata.plan.stepping import SteppedForm

PER_SLOT = ("slot", "part", "last_mask", "source", "epoch", "position", "place", "copy")
"""The tables that have one entry for each slot."""
SEEDED = ("key_salt", "salts")
"""The tables that depend on the seed."""


@dataclasses.dataclass(frozen=True)
class Form:
    """The settings of a plan that change its compiled code, and that code as methods.

    Attributes:
      batch_size: The number of slots on all hosts together.
      shuffle: The order of the sources that are not weighted.
      carried: How remainders are carried, or None if every batch has the same sources.
      weighted: Whether any source's rows are drawn by weight.
      grouped: Whether any source's examples are groups of rows.
      grown: Whether any source has gained rows since its first epoch began.
      stepped: How whole steps are dealt to the sources, if they are.
    """

    batch_size: int
    shuffle: bool | BlockShuffle
    carried: CarriedForm | None = None
    weighted: bool = False
    grouped: bool = False
    grown: bool = False
    stepped: SteppedForm | None = None

    def rows(self, xp: Backend, tables: Tables, steps: Array) -> dict[str, Array]:
        """Returns the bookkeeping fields, each `[steps, slots, ...]`, for uint32 `steps`."""
        source, epoch, _, _ = located = self.locate(xp, tables, steps)
        index, group = self._row(xp, tables, located, permute_blocks)
        step, first, last = steps[:, None], tables["first_step"], tables["last_step"]
        mask = (step >= first) & ((step < last) | ((step <= last) & tables["last_mask"]))
        if self.carried:
            # Copies can span steps, so some hosts may reach the next epoch before the last step.
            mask = mask & ((source > 0) | (epoch <= tables["last_epoch"]))
        if self.stepped:  # Each source ends with a padded batch of its own.
            mask = mask & (epoch <= tables["last_epoch"])
        return {
            "_index": xp.where(mask, index, -1),
            "_source": source + index * 0,
            "_mask": mask,
            "_key": salted_keys(xp, tables["key_salt"], step, tables["slot"]),
            **({"_group": xp.where(mask, group, -1)} if self.grouped else {}),
        }

    def reads_ahead(self, slots: int) -> bool:
        """Returns whether a host with this many slots should read `rows_ahead` from disk early."""
        # A host with a part of a lane would read ahead mostly other hosts' rows.
        blocks = self.shuffle
        return isinstance(blocks, BlockShuffle) and slots * blocks.lanes % self.batch_size == 0

    def rows_ahead(self, xp: Backend, tables: Tables, steps: Array) -> Array:
        """Returns the rows that a `BlockShuffle` needs a window later, as int32 `[steps, slots]`.

        They are in the order of their blocks, so that reading them ahead is sequential. Each is of
        the source that `rows` gives for its step and slot.
        """
        assert isinstance(self.shuffle, BlockShuffle)
        source, epoch, position, copy = self.locate(xp, tables, steps)
        size = xp.take(tables["sizes"], source)
        # A multiple of the lanes keeps each slot in its own lane, also past the end of an epoch.
        lanes = self.shuffle.lanes
        lead = xp.minimum(size // lanes, window_rows(self.shuffle)) * lanes
        later = advance(xp, epoch, position, 0, lead, size)
        return self._row(xp, tables, (source, *later, copy), block_order)[0]

    def locate(self, xp: Backend, tables: Tables, steps: Array) -> Located:
        """Returns each slot's source, its example's epoch and position there, and its copy."""
        return (self.stepped or self.carried or Fixed).locate(xp, tables, steps)

    def _row(
        self, xp: Backend, tables: Tables, located: Located, in_blocks: Callable
    ) -> tuple[Array, Array]:
        """Returns each slot's int32 row and group, where `in_blocks` orders a `BlockShuffle`."""
        source, epoch, position, copy = located
        key = _epoch_key(xp, tables, source, epoch)
        row, size = position, xp.take(tables["sizes"], source)
        rows_now = size
        if self.grown:
            # The smaller epoch counts as a full one whose first positions were left out.
            added = xp.take(tables["added"], source)
            is_first = ((epoch ^ xp.take(tables["first_epoch"], source)) < 1) & (row >= added)
            row, size = xp.where(is_first, row - added, row), xp.where(is_first, size - added, size)
            # An epoch's head and its other rows are shuffled apart.
            head = xp.where(is_first, xp.take(tables["head"], source), 0)
            passed = xp.where(row < head, 0, head)
            row, size = row - passed, xp.where(row < head, head, size - head)
        if isinstance(self.shuffle, BlockShuffle):
            row = in_blocks(xp, self.shuffle, row, size, key)
        elif self.shuffle:
            row = permute(xp, row, size, key)
        salt = row  # Growth may give a group another number, which must not change its draw.
        if self.grown:
            salt = row + passed
            row = xp.where(is_first, _renumbered(xp, tables, source, salt), row)
        if self.weighted:
            first = xp.take(tables["first_cell"], source)
            row = xp.where(first < 0, row, alias.draw(xp, tables, first, position, rows_now, key))
        group = row
        if self.grouped:
            row, group = groups.draw(xp, tables, source, row, copy, salt, key)
        return xp.astype(row, np.int32), xp.astype(group, np.int32)


def of_slots(xp: Backend, tables: Tables, slots: Array) -> Tables:
    """Narrows the tables of a whole batch to some of its slots."""
    return {name: xp.take(x, slots) if name in PER_SLOT else x for name, x in tables.items()}


def run_tables(epoch_rows: list[np.ndarray | None]) -> Tables:
    """Returns the tables that renumber the rows of sources which have grown within an epoch.

    For each run of adjacent rows, they hold its earlier first row and how far it has moved since.
    """
    each = [np.zeros((1, 2), np.int64) if runs is None else runs for runs in epoch_rows]
    shape = len(each), 1 << (max(map(len, each)) - 1).bit_length()
    starts, moved = np.full(shape, 2**32 - 1, np.uint32), np.zeros(shape, np.uint32)
    for place, runs in enumerate(each):
        lengths = runs[:, 1] - runs[:, 0]
        firsts = np.cumsum(lengths) - lengths
        starts[place, : len(runs)], moved[place, : len(runs)] = firsts, runs[:, 0] - firsts
    return {"run_starts": starts, "run_moves": moved}


def _renumbered(xp: Backend, tables: Tables, source: Array, row: Array) -> Array:
    """Returns today's number of a row of a source as it was, by a binary search of its runs."""
    runs = tables["run_starts"].shape[1]
    starts, moves = (xp.reshape(tables[name], (-1,)) for name in ("run_starts", "run_moves"))
    at = source * runs
    for level in range(1, runs.bit_length()):
        further = at + (runs >> level)
        at = xp.where(xp.take(starts, further) <= row, further, at)
    return row + xp.take(moves, at)


def _epoch_key(xp: Backend, tables: Tables, source: Array, epoch: Array) -> Key:
    """Returns the key of the permutation that shuffles each slot's source in this epoch."""
    at = source * tables["salts"].shape[-1] + tables["part"]
    salt = [xp.take(xp.reshape(tables["salts"][word], (-1,)), at) for word in range(2)]
    first = scramble(xp, epoch ^ salt[0])
    second = scramble(xp, first + salt[1])
    return first ^ scramble(xp, second), second
