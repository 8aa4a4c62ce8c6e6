"""The two ways to share whole slots among sources: alike in every batch, or carrying remainders.

Both work on one part of the batch, and all parts have the same arrangement of sources. A part is a
lane of a `BlockShuffle`, or a host's share if some source is not sharded, or else the whole batch.
Both number each source's examples from step 0 on, and the plan adds an offset to those numbers.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from jaxdata.plan import dealing, hashing, layout
from jaxdata.plan.backend import Array, Backend, Tables

ROUNDINGS = ("batch", "carry", "step")
_MOST_MOVED = 0.02  # By default, fixed quotas may move a share by this fraction of itself.
_LONGEST_TURN = 2**18  # A state holds a turn's slots times a repeat in 31 bits.
Located = tuple[Array, Array, Array, Array]
"""Each slot's source, epoch, position, and place among the slots of its example.

They broadcast to `[steps, slots]`.
"""


@dataclasses.dataclass(frozen=True)
class Shares:
    """The slots of a batch, and the terms on which the sources share them.

    Attributes:
      weights: The share of each source. They add up to 1.
      repeats: The slots that one example of each source fills.
      slots: The slots of one part.
      parts: The number of such parts in a batch.
      ways: For each source, how many adjacent parts take different examples of it.
      in_lanes: Whether the parts are lanes, which take a source's examples in turn.
      grouped: The sources whose examples are several rows, which should stay side by side.
    """

    weights: tuple[float, ...]
    repeats: tuple[int, ...]
    slots: int
    parts: int
    ways: tuple[int, ...]
    in_lanes: bool = False
    grouped: tuple[int, ...] = ()

    @property
    def whole_groups(self) -> int:
        """The fewest slots that each grouped source can fill with whole groups."""
        return math.lcm(*(self.repeats[place] for place in self.grouped))


def parts_and_ways(per_host: Sequence[str], hosts: int, lanes: int) -> tuple[int, tuple[int, ...]]:
    """Returns `Shares.parts` and `Shares.ways`. No part spans two hosts or two lanes."""
    parts = math.lcm(hosts, lanes)
    return parts, tuple(parts if mode == "shard" else parts // hosts for mode in per_host)


class Fixed:
    """Gives each slot the same source at every step.

    Each step consumes `stride` examples of a source, so step `t` starts at example `t * stride`. A
    slot holds the example at a fixed distance from there, which is called its `rank`.
    """

    def __init__(self, shares: Shares) -> None:
        self._shares = shares
        self._counts = layout.quotas(shares.weights, shares.repeats, shares.slots)
        self.quotas: tuple[float, ...] = tuple(count * shares.parts for count in self._counts)
        self.moves_shares = any(
            abs(count / shares.slots - weight) > _MOST_MOVED * weight + 1e-12
            for count, weight in zip(self._counts, shares.weights, strict=True)
        )

    def slots_before(self, step: int) -> list[int]:
        """Returns how many slots of a part each source has filled before `step`."""
        return [step * count for count in self._counts]

    def tables(self, sizes: Sequence[int], offsets: Sequence[int]) -> Tables:
        """Returns the arrays for `locate`, where each source's examples count from its offset."""
        shares, ways = self._shares, np.array(self._shares.ways)
        arranged = layout.arrange(self._counts, shares.repeats)
        source, rank = (np.tile(table, shares.parts) for table in arranged)
        # The slots of one example are adjacent, and a source's slots are in the order of its ranks.
        order, copy = np.argsort(source, kind="stable"), np.empty_like(source)
        sources = source[order]
        earlier = np.arange(len(order)) - sources.searchsorted(sources)
        copy[order] = earlier % np.array(shares.repeats)[sources]
        way = np.arange(len(source)) // shares.slots % ways[source]
        examples = np.array(self._counts) // shares.repeats
        first_epoch, first_position = divided(offsets, sizes).astype(np.int64)[:, source]
        rank = rank * ways[source] + way if shares.in_lanes else rank + way * examples[source]
        epoch, position = np.divmod(rank + first_position, np.array(sizes)[source])
        return {
            "source": source.astype(np.int32),
            "epoch": (first_epoch + epoch).astype(np.uint32),
            "position": position.astype(np.uint32),
            "copy": copy.astype(np.uint32),
            "jumps": jumps(examples * ways, sizes),
        }

    @staticmethod
    def locate(xp: Backend, tables: Tables, steps: Array) -> Located:
        """Computes `divmod(step * stride + rank, size)`, with a lookup for each byte of `step`."""
        source, epoch, position = tables["source"], tables["epoch"], tables["position"]
        size, sources = xp.take(tables["sizes"], source), tables["sizes"].shape[0]
        for byte in range(4):
            digit = xp.astype(xp.right_shift(steps[:, None], 8 * byte) & 255, np.int32)
            jump = xp.take(xp.reshape(tables["jumps"][byte], (-1, 2)), digit * sources + source)
            epoch, position = advance(xp, epoch, position, jump[..., 0], jump[..., 1], size)
        return source, epoch, position, tables["copy"]


class Carried:
    """Lays the batches end to end, cuts that sequence into turns, and deals those to the sources.

    A turn has as many slots as the largest repeat, rounded up to whole groups, and may span the end
    of a batch. Step `t` starts at slot `t * slots + phase` of the sequence.
    """

    def __init__(self, shares: Shares) -> None:
        self._shares, self._dealer = shares, dealing.Dealer(shares.weights)
        self._turn = max(shares.repeats) + -max(shares.repeats) % shares.whole_groups
        if self._turn > _LONGEST_TURN:
            raise ValueError(
                f"Groups of {shares.repeats} slots fit together only in {self._turn} slots, which "
                'is too many to carry. Use more similar values of take, or rounding="batch".'
            )
        self._phase, self._skews = 0, [0] * len(shares.repeats)
        self.quotas = tuple(weight * shares.slots * shares.parts for weight in shares.weights)
        self.form = CarriedForm(shares.repeats, self._turn, shares.slots, self._dealer.depth)

    def align(self, step: int, turn_slots: Sequence[int], copies: Sequence[int]) -> bool:
        """Shifts the sequence so that `step` starts where an earlier stream stopped.

        That may be partway through a turn, of which each source has filled `turn_slots`, and after
        some `copies` of each source's current example.

        Returns:
          Whether the unfinished turn belongs to the same source here as in that stream, and going
          on with it does not cut groups that would otherwise be whole.
        """
        self._phase = (sum(turn_slots) - step * self._shares.slots) % self._turn
        self._skews = [0] * len(copies)
        filled = zip(copies, self.slots_before(step), self._shares.repeats, strict=True)
        self._skews = [(wanted - slots) % repeat for wanted, slots, repeat in filled]
        whole = self._shares.whole_groups
        cuts = self._phase % whole and not self._shares.slots % whole
        cuts = cuts or any(self._skews[place] for place in self._shares.grouped)
        return self.turn_slots(step) == list(turn_slots) and not cuts

    def turn_slots(self, step: int) -> list[int]:
        """Returns how many slots of an unfinished turn each source has filled before `step`."""
        turns, slots = divmod(step * self._shares.slots + self._phase, self._turn)
        counts = zip(self._dealer.counts(turns), self._dealer.counts(turns + 1), strict=True)
        return [slots * (after - before) for before, after in counts]

    def slots_before(self, step: int) -> list[int]:
        """Returns how many slots of a part each source has filled before `step`."""
        turns = self._dealer.counts((step * self._shares.slots + self._phase) // self._turn)
        parts = zip(turns, self.turn_slots(step), self._skews, strict=True)
        return [whole * self._turn + slots + skew for whole, slots, skew in parts]

    def tables(self, sizes: Sequence[int], offsets: Sequence[int]) -> Tables:
        """Returns the arrays for `locate`, where each source's examples count from its offset."""
        shares = self._shares
        return self._dealer.tables() | {
            "place": np.tile(np.arange(shares.slots, dtype=np.uint32), shares.parts) + self._phase,
            "ways": np.array(shares.ways, np.uint32),
            "skews": np.array(self._skews, np.uint32),
            "repeats": np.array(shares.repeats, np.uint32),
            "per_repeat": hashing.table(map(hashing.reciprocal, shares.repeats)),
            "per_size": hashing.table(map(hashing.reciprocal, sizes)),
            "first": divided(offsets, sizes),
        }


@dataclasses.dataclass(frozen=True)
class CarriedForm:
    """The settings of a `Carried` that change its compiled code, and that code."""

    repeats: tuple[int, ...]
    turn: int
    slots: int
    depth: int

    def locate(self, xp: Backend, tables: Tables, steps: Array) -> Located:
        """Finds each slot's turn, then that turn's source, and then that source's example."""
        step, length = steps[:, None], np.uint32(self.turn)
        within = step * 0
        turn = hashing.add(xp, hashing.product(xp, step, step * 0 + self.slots), tables["place"])
        if length > 1:
            inverse = [step * 0 + word for word in hashing.table([hashing.reciprocal(int(length))])]
            turn, within = hashing.divide(xp, turn, length, (inverse[0], inverse[1]))
        source, example = dealing.deal(xp, tables, self.depth, turn)
        if min(self.repeats) < length:
            within += xp.take(tables["skews"], source)
            filled = hashing.add(xp, hashing.times(xp, example, step * 0 + length), within)
            inverse_repeat = hashing.look_up(xp, tables["per_repeat"], source)
            repeat = xp.take(tables["repeats"], source)
            example, within = hashing.divide(xp, filled, repeat, inverse_repeat)
        ways, size = xp.take(tables["ways"], source), xp.take(tables["sizes"], source)
        first_epoch, first_position = hashing.look_up(xp, tables["first"], source)
        way = xp.astype(tables["part"], np.uint32) % ways
        example = hashing.add(xp, hashing.times(xp, example, ways), first_position + way)
        inverse_size = hashing.look_up(xp, tables["per_size"], source)
        epoch, position = hashing.divide(xp, example, size, inverse_size)
        return source, first_epoch + epoch[1], position, within


def choose(shares: Shares, rounding: str | None) -> Fixed | Carried:
    """Picks the rounding that `mix` asks for. By default, quotas are fixed if they fit well."""
    rule, whole = _nearest(shares, rounding), shares.whole_groups
    if isinstance(rule, Carried) and shares.slots % whole and not rounding:
        parts = f" in each of its {shares.parts} lanes or hosts" * (shares.parts > 1)
        slots = " or ".join(map(str, sorted({shares.repeats[n] for n in shares.grouped})))
        raise ValueError(
            f"A group fills {slots} slots, and a batch has {shares.slots}{parts}, so groups would "
            f"be torn between two batches. Make batch_size a multiple of {shares.parts * whole}."
        )
    return rule


def _nearest(shares: Shares, rounding: str | None) -> Fixed | Carried:
    if rounding == "carry":
        return Carried(shares)
    try:
        fixed = Fixed(shares)
    except ValueError as error:
        if not rounding:
            return Carried(shares)
        lanes = f" Each of the {shares.parts} lanes is filled like a batch." * shares.in_lanes
        carry = ' With rounding="carry", any batch size fits.' * (not shares.grouped)
        raise ValueError(f"{error}{lanes}{carry}") from None
    if fixed.moves_shares and not rounding:
        return Carried(shares)
    if shares.in_lanes and not rounding:
        # Rounding within a small lane could move the shares much further than within the batch.
        whole = layout.quotas(shares.weights, shares.repeats, shares.slots * shares.parts)
        return fixed if fixed.quotas == whole else Carried(shares)
    return fixed


def advance(
    xp: Backend, epoch: Array, position: Array, epochs: Array, rows: Array, size: Array
) -> tuple[Array, Array]:
    """Moves `(epoch, position)` on by `epochs` and `rows`, carrying an overflow to the epoch."""
    position = position + rows
    over = position >= size
    return epoch + epochs + xp.astype(over, np.uint32), xp.where(over, position - size, position)


def jumps(strides: Array, sizes: Sequence[int]) -> np.ndarray:
    """Returns by how many epochs and rows each of a step number's 4 bytes moves each source on."""
    steps = np.arange(256, dtype=np.int64) << 8 * np.arange(4)[:, None]
    return np.stack(np.divmod(steps[..., None] * strides, sizes), axis=-1).astype(np.uint32)


def divided(examples: Sequence[int], sizes: Sequence[int]) -> np.ndarray:
    """Returns uint32 `[2, sources]`: whole epochs, modulo 2**32 as everywhere, and the rest."""
    pairs = list(zip(examples, sizes, strict=True))
    return np.array([[n // s % 2**32 for n, s in pairs], [n % s for n, s in pairs]], np.uint32)
