"""The host's program for a mix whose batches each come from one source, and may differ in shape.

Each shape is compiled as an ordinary `HostProgram`. A stream still runs a single graph, which picks
the work of each batch by its source. So all shapes share one pool of threads, one queue of batches
and one fetch stage, and none of these grows with the number of shapes.
"""

import functools
from collections.abc import Sequence

from jaxdata.data.columns import RowSpec, is_fixed
from jaxdata.data.combining import require_same_spec
from jaxdata.data.source import Source, name_of
from jaxdata.errors import DataError
from jaxdata.host.preparing import FetchStage
from jaxdata.host.program import HostProgram
from jaxdata.host.steps import WorkBySource
from jaxdata.ops import chain
from jaxdata.ops.base import Batch, Context
from jaxdata.ops.chain import Placed


def host_program(
    sources: Sequence[Source],
    ops: Sequence[Placed],
    context: Context,
    threads: int | None,
    by_step: bool,
) -> HostProgram:
    """Compiles the host ops. `by_step` says whether each batch comes from one source."""
    leaders = chain.first_alike(ops, [source.spec for source in sources]) if by_step else [0]
    if not any(leaders):
        return HostProgram(sources, ops, context, threads)
    for source in sources:
        if source.spec.keys() != sources[0].spec.keys():
            require_same_spec(name_of(sources[0]), sources[0].spec, name_of(source), source.spec)
    programs = {}
    for leader in dict.fromkeys(leaders):
        # A row's `_source` is its place in the whole mix, so the leader fills the other places.
        own = [x if n == leader else sources[leader] for x, n in zip(sources, leaders, strict=True)]
        with chain.blaming_source(leader):
            programs[leader] = HostProgram(
                own, chain.of_source(ops, leader), context, threads, leader
            )
    return HostBySource(sources, [programs[leader] for leader in leaders])


class HostBySource(HostProgram):
    """Makes each batch with the program of its source. Its own `steps` are the first source's."""

    def __init__(self, sources: Sequence[Source], programs: Sequence[HostProgram]) -> None:
        first, self.sources, self._programs = programs[0], sources, programs
        for place, program in enumerate(programs):
            _require_like_fields(first.python.spec, place, program.python.spec)
            _require_like_fields(first.steps.spec, place, program.steps.spec)
        self.steps, self.threads, self.fetch_stage = first.steps, first.threads, FetchStage(sources)
        self.prepares = any(program.prepares for program in programs)

    @property
    def programs(self) -> Sequence[HostProgram]:
        return self._programs

    def for_rows(self, rows: Batch) -> HostProgram:
        return self._programs[rows["_source"].flat[0]]

    def read(self, rows: Batch) -> Batch:
        return self.for_rows(rows).read(rows)

    @functools.cached_property
    def _work(self) -> WorkBySource:  # type: ignore[override]
        distinct = list(dict.fromkeys(self._programs))
        works = tuple(program._work for program in distinct)
        return WorkBySource(works, tuple(map(distinct.index, self._programs)), self.threads)


def _require_like_fields(first: RowSpec, place: int, spec: RowSpec) -> None:
    """Raises unless the rows of two sources differ in nothing but the lengths of their axes."""
    for name in sorted(first.keys() | spec.keys()):
        one, other = (
            x and (x.dtype, len(x.shape), is_fixed(x)) for x in (first.get(name), spec.get(name))
        )
        if one != other:
            raise DataError(
                f"After the host ops, {name!r} is {spec.get(name, 'missing')} in source {place}, "
                f'but {first.get(name, "missing")} in source 0. With rounding="step", only the '
                "lengths of a field's axes may differ. Convert one source to match the other."
            )
