"""The rule of `rounding="step"`, which gives each whole batch to one source.

Steps are dealt out as the turns of a carried mix are, so the shares are exact over time and every
host finds the same source. In a plan that ends, a source leaves the deal once it has finished its
epochs, and the others go on in their proportions. The steps between two such events are a phase.
The source of a step depends only on its number and on which sources are left. So a plan that goes
on from a state deals as the unbroken one would.
"""

import bisect
import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxdata.plan import dealing, hashing
from jaxdata.plan.backend import Array, Backend, Tables
from jaxdata.plan.rounding import Fixed, Located, Shares, divided, jumps


class _Phase(NamedTuple):
    """The steps from `start` on, for as long as `dealer` deals them.

    `leads` has how many more batches each source has had than this dealer counts for it.
    """

    start: int
    dealer: dealing.Dealer
    leads: list[int]

    def batches_before(self, step: int) -> list[int]:
        return [a + b for a, b in zip(self.dealer.counts(step), self.leads, strict=True)]

    def ends_any(self, limits: Sequence[int], left: Sequence[int], step: int) -> bool:
        batches = self.batches_before(step)
        return any(batches[place] >= limits[place] for place in left)


def _phase(start: int, dealer: dealing.Dealer, batches: Sequence[int]) -> _Phase:
    leads = [a - b for a, b in zip(batches, dealer.counts(start), strict=True)]
    return _Phase(start, dealer, leads)


class Stepped:
    """Deals the steps from `first_step` on to the sources, and counts their batches from there."""

    def __init__(self, shares: Shares, first_step: int) -> None:
        for place, repeat in enumerate(shares.repeats):
            if shares.slots % repeat and shares.weights[place]:
                parts = f"each of the {shares.parts} hosts or lanes of " * (shares.parts > 1)
                raise ValueError(
                    f'With rounding="step", a batch holds whole examples of one source. Those of '
                    f"source {place} fill {repeat} slots each, and {parts}a batch has "
                    f"{shares.slots}. Use a batch_size that {repeat * shares.parts} divides."
                )
        self._shares = shares
        self._examples = [shares.slots // repeat for repeat in shares.repeats]
        self._strides = [n * ways for n, ways in zip(self._examples, shares.ways, strict=True)]
        self.quotas = tuple(weight * shares.slots * shares.parts for weight in shares.weights)
        self._phases = [_phase(first_step, dealing.Dealer(shares.weights), [0] * len(self.quotas))]

    @property
    def form(self) -> "SteppedForm":
        return SteppedForm(self._phases[0].dealer.depth, self._shares.in_lanes)

    def end_after(self, examples: Sequence[int]) -> int:
        """Lets each source leave once it has given so many examples, and returns the last end."""
        terms = zip(examples, self._strides, self._shares.weights, strict=True)
        limits = [max(-(-count // stride), 0) if weight else 0 for count, stride, weight in terms]
        step, dealer, _ = self._phases[0]
        end, batches, phases = step + sum(limits), [0] * len(limits), []
        while left := [place for place, limit in enumerate(limits) if batches[place] < limit]:
            phases.append(phase := _phase(step, dealer.among(left), batches))
            has_ended = functools.partial(phase.ends_any, limits, left)
            step += bisect.bisect_left(range(step, end), True, key=has_ended)
            batches = phase.batches_before(step)
        self._phases = phases or self._phases
        return end

    def slots_before(self, step: int) -> list[int]:
        """Returns how many slots of a part each source has filled before `step`."""
        at = bisect.bisect_right(self._phases, step, lo=1, key=lambda phase: phase.start) - 1
        return [count * self._shares.slots for count in self._phases[at].batches_before(step)]

    def tables(self, sizes: Sequence[int], offsets: Sequence[int]) -> Tables:
        """Returns the arrays for `locate`, where each source's examples count from its offset.

        The phases' trees lie end to end, and their number is filled up to a power of two.
        """
        shares, nodes = self._shares, 2 * len(sizes) - 1
        count = len(self._phases)
        phases = self._phases + self._phases[-1:] * ((1 << (count - 1).bit_length()) - count)
        trees, firsts = [p.dealer.tables() for p in phases], range(0, nodes * len(phases), nodes)
        leads = [[lead % 2**32 for lead in p.leads] + [0] * (len(sizes) - 1) for p in phases]
        return {
            "phase_starts": np.array([phase.start for phase in phases], np.uint32),
            "root": np.concatenate([t["root"] + n for t, n in zip(trees, firsts, strict=True)]),
            "children": np.hstack([t["children"] + n for t, n in zip(trees, firsts, strict=True)]),
            "shares": np.hstack([tree["shares"] for tree in trees]),
            "leads": np.array(leads, np.uint32).ravel(),
            "place": np.tile(np.arange(shares.slots, dtype=np.uint32), shares.parts),
            "ways": np.array(shares.ways, np.uint32),
            "repeats": np.array(shares.repeats, np.uint32),
            "examples": np.array(self._examples, np.uint32),
            "first": divided(offsets, sizes),
            "jumps": jumps(self._strides, sizes),
        }


@dataclasses.dataclass(frozen=True)
class SteppedForm:
    """The settings of a `Stepped` that change its compiled code, and that code."""

    depth: int
    in_lanes: bool

    def deal(self, xp: Backend, tables: Tables, steps: Array) -> Tables:
        """Returns the int32 `owner` of each step, and how many batches that source has `had`."""
        phases, phase = tables["phase_starts"].shape[0], xp.astype(steps * 0, np.int32)
        for level in range(1, phases.bit_length()):
            later = phase + (phases >> level)
            phase = xp.where(xp.take(tables["phase_starts"], later) <= steps, later, phase)
        tree = tables | {"root": xp.take(tables["root"], phase)}
        leaf, turns = dealing.deal(xp, tree, self.depth, (steps * 0, steps))
        nodes = tables["leads"].shape[0] // phases
        return {"owner": leaf - phase * nodes, "had": turns[1] + xp.take(tables["leads"], leaf)}

    def locate(self, xp: Backend, tables: Tables, steps: Array) -> Located:
        """Finds each step's source, and then its examples as if it had every step to itself.

        The tables may hold the result of `deal` for these steps already.
        """
        dealt = tables if "owner" in tables else self.deal(xp, tables, steps)
        source = dealt["owner"][:, None] + tables["part"] * 0
        ways, size = xp.take(tables["ways"], source), xp.take(tables["sizes"], source)
        way = xp.astype(tables["part"], np.uint32) % ways
        repeat = xp.take(tables["repeats"], source)
        rank, copy = tables["place"] // repeat, tables["place"] % repeat
        if self.in_lanes:
            rank = rank * ways + way
        else:
            rank = rank + way * xp.take(tables["examples"], source)
        epoch, position = hashing.look_up(xp, tables["first"], source)
        rank = rank + position
        first = {"source": source, "epoch": epoch + rank // size, "position": rank % size}
        return Fixed.locate(xp, tables | first | {"copy": copy}, dealt["had"])
