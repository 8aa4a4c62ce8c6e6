"""The plan, which says for each step which row of which source fills each slot of the batch.

A plan can also tell how far it has got in each source, so that another can go on from there.
"""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxdata.errors import warn_once
from jaxdata.plan import alias, groups
from jaxdata.plan.backend import NUMPY, Tables
from jaxdata.plan.draws import key_salt
from jaxdata.plan.form import Form, of_slots, run_tables
from jaxdata.plan.groups import Groups
from jaxdata.plan.hashing import words
from jaxdata.plan.rounding import Carried, Fixed, Shares, choose, parts_and_ways
from jaxdata.plan.shuffle import BlockShuffle, lanes_of
from jaxdata.plan.stepping import Stepped


class Cursor(NamedTuple):
    """The example of one source that a stream would deliver next.

    Attributes:
      epoch: The number of its epoch.
      position: Its place in that epoch. In a grouped source it counts groups, and not rows.
      epoch_rows: The number of rows in that epoch. The source may have gained more since.
      copies: Under `rounding="carry"`, how many of its copies have been delivered.
      turn_slots: Likewise, how many slots of the source's turn, if a batch ended within that.
      head: If not 0, the epoch had begun with this many rows when the source grew. It delivers
        those first, in the order that they had, and then the rest of its `epoch_rows`.
    """

    epoch: int
    position: int
    epoch_rows: int
    copies: int = 0
    turn_slots: int = 0
    head: int = 0

    @property
    def has_begun(self) -> bool:
        """Whether any row of the epoch has been delivered."""
        return bool(self.position or self.copies)

    def after_growth(
        self, ways: int, had: int, has: int, epochs: int | None, examples: tuple[int, int]
    ) -> "Cursor":
        """Returns the cursor to go on from, once the source has grown from `had` rows to `has`.

        `examples` are how many the cursor's epoch has, and how many those `had` rows make.

        `ways` hosts or lanes deliver the copies of that many examples side by side. If some of
        those examples are of the next epoch, shuffling it anew would deliver them again. So the
        cursor moves past them, and that epoch keeps its order and gets the new rows at its end.
        """
        beyond = self.position + ways - examples[0]
        if not self.copies or beyond <= 0 or self.epoch + 1 == epochs:
            return self
        if epochs is not None:
            beyond = min(beyond, (epochs - self.epoch - 1) * examples[1])
        whole, last = divmod(beyond - 1, examples[1])
        return Cursor(self.epoch + 1 + whole, last + 1, has, head=had)


class Handover(NamedTuple):
    """Where a plan takes over from an earlier one.

    Attributes:
      step: The first step of the new plan.
      cursors: The cursor of each source there.
      layouts: For each source under the earlier plan, its repeat, and how many hosts or lanes took
        different examples of it side by side.
      epoch_rows: For each source, today's numbers of the rows in its cursor's epoch, as int64
        `[R, 2]` runs `(start, stop)`, with those of its head first; or None if those are all its
        rows in order.
    """

    step: int
    cursors: tuple[Cursor, ...]
    layouts: tuple[tuple[int, int], ...]
    epoch_rows: tuple[np.ndarray | None, ...]


STEP_LIMIT = 2**31
PER_HOST = ("shard", "reseed", "replicate")
BOOKKEEPING = ("_index", "_source", "_mask", "_key", "_group")
"""The fields that a plan adds to each row. Only a plan with a grouped source has `_group`."""


class Plan:
    """Computes the rows of any step directly, with no state.

    A slot is a position in the global batch. Think of a source as an endless sequence of examples,
    one shuffled epoch after another. The `rule` says which of them fills each slot. A plan with a
    `handover` starts at a later step, and shifts each sequence so that it goes on at its cursor.

    An example is a row, or a group of rows if its source has `row_groups`. `repeats` are the slots
    that an example fills. The attribute `sizes` counts each source's examples, and `rows` its rows.

    `plan.form.rows(xp, plan.tables(slots), steps)` gives the rows in any array library.
    """

    def __init__(
        self,
        *,
        sizes: Sequence[int],
        weights: Sequence[float],
        repeats: Sequence[int],
        per_host: Sequence[str],
        batch_size: int,
        seed: int,
        shuffle: bool | BlockShuffle,
        epochs: int | None,
        hosts: int,
        rounding: str | None = None,
        row_weights: Sequence[np.ndarray | None] = (),
        row_groups: Sequence[Groups | None] = (),
        handover: Handover | None = None,
    ) -> None:
        self.batch_size, self.seed, self.shuffle, self.epochs = batch_size, seed, shuffle, epochs
        self.rows, row_groups = tuple(sizes), row_groups or [None] * len(sizes)
        self.takes = tuple(own.take if own else 0 for own in row_groups)
        sizes = [own.count if own else n for own, n in zip(row_groups, sizes, strict=True)]
        self.sizes, self.repeats, self.per_host = tuple(sizes), tuple(repeats), tuple(per_host)
        # If all sources are sharded, the batch does not depend on the number of hosts. Otherwise
        # each host's share of the batch has the same arrangement of sources.
        self.hosts = hosts = 1 if set(per_host) == {"shard"} else hosts
        self.lanes = lanes = lanes_of(shuffle)
        if batch_size % lanes:
            raise ValueError(
                f"batch_size={batch_size} cannot be cut into lanes={lanes} equal lanes. Use a "
                f"multiple of {lanes}, or a number of lanes that divides {batch_size}."
            )
        parts, ways = parts_and_ways(per_host, hosts, lanes)
        slots = host_share(batch_size, hosts) * hosts // parts
        grouped = tuple(place for place, take in enumerate(self.takes) if take > 1)
        self.shares = Shares(tuple(weights), self.repeats, slots, parts, ways, lanes > 1, grouped)
        self.first_step = first = handover.step if handover else 0
        by_step = rounding == "step"
        self.rule = Stepped(self.shares, first) if by_step else choose(self.shares, rounding)
        self.quotas = self.rule.quotas
        self.moves_shares = isinstance(self.rule, Fixed) and self.rule.moves_shares
        self.pads = epochs is not None or self.first_step > 0
        self._begin(handover, row_groups)
        self.steps = STEP_LIMIT
        if isinstance(self.rule, Stepped) and epochs is not None:
            left = [epochs * size - done for size, done in zip(sizes, self._offsets, strict=True)]
            self.steps = _within_limit(self.rule.end_after(left), epochs)

        is_weighted = [weights is not None for weights in row_weights]
        self.form = Form(
            batch_size,
            False if is_weighted and all(is_weighted) else shuffle,
            self.rule.form if isinstance(self.rule, Carried) else None,
            weighted=any(is_weighted),
            grouped=any(self.takes),
            grown=any(self._added) or any(self._heads) or any(x is not None for x in self._runs),
            stepped=self.rule.form if isinstance(self.rule, Stepped) else None,
        )
        self._tables = {
            "slot": np.arange(batch_size, dtype=np.uint32),
            "part": np.arange(batch_size, dtype=np.int32) // slots,
            "sizes": np.array(sizes, np.uint32),
            "first_step": np.array([self.first_step], np.uint32),
            **self.seed_tables(seed),
            **self.rule.tables(sizes, self._offsets),
            **(alias.tables(row_weights) if self.form.weighted else {}),
        }
        if self.form.grouped:
            epoch_rows = handover.epoch_rows if handover else self._runs
            self._tables |= groups.tables(row_groups, self.repeats, epoch_rows)
        if self.form.grown:
            self._tables |= run_tables(self._runs) | {
                "added": np.array(self._added, np.uint32),
                "head": np.array(self._heads, np.uint32),
                "first_epoch": np.array([n % 2**32 for n in self._first_epochs], np.uint32),
            }
        self._end()

    def tables(self, slots: np.ndarray) -> Tables:
        """Returns the NumPy arrays from which `form` computes the rows of these slots."""
        return of_slots(NUMPY, self._tables, slots)

    def seed_tables(self, seed: int) -> Tables:
        """Returns the `SEEDED` tables that this plan would have with any other seed."""
        salts = [
            [words("order", seed, place, host * (mode == "reseed")) for host in range(self.hosts)]
            for place, mode in enumerate(self.per_host)
        ]
        of_parts = np.repeat(np.array(salts), self.shares.parts // self.hosts, axis=1)
        return {"key_salt": key_salt(seed), "salts": of_parts.transpose(2, 0, 1).copy()}

    def rows_at(self, step: int, slots: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the `BOOKKEEPING` fields of one step, as NumPy arrays `[slots, ...]`."""
        return {name: x[0] for name, x in self.rows_between(step, step + 1, slots).items()}

    def rows_between(
        self, first_step: int, end_step: int, slots: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Returns the fields of the steps before `end_step`, as `[steps, slots, ...]` in NumPy."""
        steps = np.arange(first_step, end_step).astype(np.uint32)
        return self.form.rows(NUMPY, self.tables(slots), steps)

    def warn_of_cut_lanes(self, slots: np.ndarray) -> None:
        """Warns if a host with these slots shares a lane, and so its blocks, with another host."""
        own, width = np.unique(slots), self.batch_size // self.lanes
        if self.lanes > 1 and (np.bincount(own // width) % width).any():
            warn_once(
                f"This host's {len(own)} rows of the batch are not whole lanes of {width} rows, "
                "so it reads blocks that other hosts read too. The batches are still right. Make "
                f"lanes={self.lanes} a multiple of the number of hosts, or else of devices."
            )

    def cursors(self, step: int) -> list[Cursor]:
        """Returns where each source stands before `step`. Padding moves no cursor."""
        if self._final and step >= self.steps:
            return self._final
        filled = self.rule.slots_before(step)
        turn_slots = self.rule.turn_slots(step) if isinstance(self.rule, Carried) else None
        return [
            self._cursor(place, slots)._replace(turn_slots=turn_slots[place] if turn_slots else 0)
            for place, slots in enumerate(filled)
        ]

    def _cursor(self, place: int, slots: int) -> Cursor:
        """Returns the cursor of a source that has filled this many slots of a part."""
        examples, copies = divmod(slots, self.repeats[place])
        count, size = examples * self.shares.ways[place] + self._offsets[place], self.sizes[place]
        if self.form.stepped and self.epochs is not None:
            count = min(count, max(self.epochs * size, self._offsets[place]))
        epoch, position = divmod(count, size)
        if epoch != self._first_epochs[place]:
            return Cursor(epoch, position, self.rows[place], copies)
        rows, head = self._first_rows[place]
        return Cursor(epoch, position - self._added[place], rows, copies, head=head)

    def _begin(self, handover: Handover | None, row_groups: Sequence[Groups | None]) -> None:
        """Finds the offsets that put each source at its cursor in the first step."""
        zeros = [0] * len(self.sizes)
        layouts = tuple(zip(self.repeats, self.shares.ways, strict=True))
        self._offsets, self._added, self._first_epochs = list(zeros), list(zeros), list(zeros)
        # The first epoch's head and runs of examples, and its size and head in rows, for states.
        self._heads, self._first_rows = list(zeros), [(rows, 0) for rows in self.rows]
        self._runs = list(handover.epoch_rows if handover else [None] * len(zeros))
        if handover is None:
            return
        goes_on = False  # Whether the examples that the last batch cut short get their other slots.
        if isinstance(self.rule, Carried):
            _, _, _, copies, turn_slots, _ = zip(*handover.cursors, strict=True)
            goes_on = handover.layouts == layouts and self.rule.align(
                handover.step, turn_slots, copies
            )
            if not goes_on:
                self.rule.align(handover.step, zeros, zeros)
        for place, slots in enumerate(self.rule.slots_before(handover.step)):
            cursor, size = handover.cursors[place], self.sizes[place]
            (repeat, ways), self._first_epochs[place] = layouts[place], cursor.epoch
            rows = cursor.epoch_rows if cursor.has_begun else self.rows[place]
            examples, head = self._first_rows[place] = rows, cursor.head
            if own := row_groups[place]:
                earlier = own.of_runs(self._runs[place])
                examples, head = earlier.count, earlier.count_in_first(head)
                if self._runs[place] is not None:  # `groups.tables` lists these after today's.
                    self._runs[place] = np.array([[size, size + examples]])
            self._added[place], self._heads[place] = size - examples, head
            count = cursor.epoch * size + self._added[place] + cursor.position
            if cursor.copies and not goes_on:
                count += handover.layouts[place][1]
            self._offsets[place] = count - slots // repeat * ways

    def _end(self) -> None:
        """Finds the number of steps, and the last one's mask and cursors."""
        self._final, mask, epochs = list[Cursor](), np.ones(self.batch_size, bool), self.epochs
        if self.form.stepped:
            self._final = self.cursors(self.steps)
        elif epochs is not None:
            if not self.shares.weights[0]:
                raise ValueError(
                    "epochs are counted on the first source of a mix, and its weight is 0."
                )
            steps = bisect.bisect_left(
                range(2**62),
                epochs,
                lo=self.first_step,
                key=lambda step: self._cursor(0, self.rule.slots_before(step)[0]).epoch,
            )
            self.steps = _within_limit(steps, epochs)
            if steps > self.first_step:
                mask, self._final = self._last_step(steps - 1, epochs)
            else:
                self._final = self.cursors(steps)
        last_step = np.array([max(self.steps - 1, 0)], np.uint32)
        last_epoch = np.array([min(epochs or 2**32, 2**32) - 1], np.uint32)
        self._tables |= {"last_mask": mask, "last_step": last_step, "last_epoch": last_epoch}

    def _last_step(self, step: int, epochs: int) -> tuple[np.ndarray, list[Cursor]]:
        """Returns the mask of the step in which the first source ends, and the cursors after it."""
        source, epoch, *_ = self.form.locate(NUMPY, self._tables, np.array([step], np.uint32))
        source = source.reshape(self.shares.parts, -1)
        # The other sources stop where the first does, which keeps the shares of the last batch.
        is_over = (source == 0) & (epoch.reshape(source.shape) >= epochs)
        mask = np.cumsum(is_over, axis=1) == 0
        if self.lanes > 1:  # They go as far in every lane as in the first, so none skips a row.
            mask = mask[0] & ~is_over
        filled = np.bincount(source[0, mask[0]], minlength=len(self.sizes)).tolist()
        final = [Cursor(epochs, 0, self.rows[0])]
        for place, before in list(enumerate(self.rule.slots_before(step)))[1:]:
            slots = before + filled[place]
            final.append(self._cursor(place, slots + -slots % self.repeats[place]))
        return mask.ravel(), final


def _within_limit(steps: int, epochs: int) -> int:
    if steps > STEP_LIMIT:
        raise ValueError(f"epochs={epochs} needs {steps} steps; the limit is 2**31.")
    return steps


def host_share(batch_size: int, hosts: int) -> int:
    """Returns the number of rows of a batch that each host gets."""
    if batch_size % hosts:
        raise ValueError(
            f"batch_size={batch_size} does not divide among {hosts} hosts. "
            f"Use a multiple of {hosts}."
        )
    return batch_size // hosts
