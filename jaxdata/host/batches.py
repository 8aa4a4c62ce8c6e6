"""Makes the host's stream of NumPy batches: the tf.data graph, and then the Python stage."""

import concurrent.futures
import contextlib
import math
import time
from collections.abc import Generator, Iterator
from typing import Any, NoReturn

import numpy as np

from jaxdata.background import Background
from jaxdata.data.columns import FieldSpec
from jaxdata.host.preparing import Screened, damaged_rows
from jaxdata.host.program import HostProgram, graph_module
from jaxdata.io.watch import Watch
from jaxdata.ops.base import Batch
from jaxdata.plan.schedule import Plan
from jaxdata.stream import STAGES, Tally, Timed


def host_batches(
    host: HostProgram, plan: Plan, slots: np.ndarray, dims: tuple[int, ...], step: int
) -> tuple[Iterator[Timed], Tally]:
    """Returns the batches of some slots as `[*dims]` from `step` on, and their tally."""
    tally, watch = Tally(), Watch(host.files)
    if host.prepares:
        graph_module("running")  # It refuses a forked process.
        return Background(_watched(_fed(host, plan, slots, dims, step, tally), watch)), tally
    return _from_graph(host, plan, slots, dims, step, watch), tally


def _watched(batches: Any, watch: Watch) -> Generator[Timed, None, None]:
    """Yields the batches, but raises instead if one may have been read from a changed file."""
    with contextlib.closing(watch), contextlib.closing(batches):
        # Taking a batch has the graph read a later one, which a shortened file would not survive.
        watch.check_reported()
        for batch in batches:
            watch.check()
            yield batch
            watch.check_reported()


def batches_as_dataset(
    host: HostProgram, plan: Plan, slots: np.ndarray, dims: tuple[int, ...], step: int
) -> Any:
    """Wraps the stream in a dataset, for batches whose rows Python has to fetch or check."""

    def batches() -> Iterator[Batch]:
        return (batch for batch, _ in host_batches(host, plan, slots, dims, step)[0])

    rows = plan.rows_at(plan.first_step, slots[:1])
    spec = {k: FieldSpec(x.shape[1:], x.dtype) for k, x in rows.items()}
    for name, field in host.programs[0].python.spec.items():
        axes = zip(*(program.python.spec[name].shape for program in host.programs), strict=True)
        spec[name] = FieldSpec(tuple(n[0] if len(set(n)) == 1 else None for n in axes), field.dtype)
    return graph_module("running").from_python(batches, dims, spec)


def _fed(
    host: HostProgram,
    plan: Plan,
    slots: np.ndarray,
    dims: tuple[int, ...],
    first: int,
    tally: Tally,
) -> Iterator[Timed]:
    """Feeds the graph each batch once its rows have been fetched and checked, a few steps ahead."""

    def prepared() -> Iterator[tuple[HostProgram, Screened, float]]:
        with contextlib.suppress(concurrent.futures.CancelledError):  # The stream has been closed.
            for rows, held in host.fetch_stage.ahead(plan, slots, first, tally):
                began, program = time.perf_counter(), host.for_rows(rows).holding(held)
                if (screened := program.screen.check(rows)).readable:
                    feed.put(screened.readable, held, program.sources)
                yield program, screened, time.perf_counter() - began

    def explain(message: str) -> NoReturn:
        HostProgram.explain(program, screened.readable or {}, message)

    feed = host.feed(plan.rows_at(plan.first_step, slots), explain)
    with contextlib.closing(feed), contextlib.closing(Background(prepared())) as ready:
        for step, (program, screened, checking) in enumerate(ready, first):
            batch, seconds = feed.take() if screened.readable else ({}, np.zeros(3))
            began = time.perf_counter()
            batch = screened.blanked(batch and program.python(batch), program.python.spec)
            if count := damaged_rows(batch):
                tally.damaged[step] = count
            batch = {k: x.reshape(dims + x.shape[1:]) for k, x in batch.items()}
            yield batch, seconds + np.array([0, checking, time.perf_counter() - began])


def _from_graph(
    host: HostProgram, plan: Plan, slots: np.ndarray, dims: tuple[int, ...], step: int, watch: Watch
) -> Iterator[Timed]:
    def explain(done: int, message: str) -> None:
        host.explain(plan.rows_at(step + done, slots), message)

    needs_python = any(x.steps.varying or x.steps.functions for x in host.programs)
    dataset = host.dataset(plan, slots, (math.prod(dims),) if needs_python else dims, step)
    batches = graph_module("running").stream(dataset, explain)
    if not needs_python:
        return _watched(batches, watch)
    completed = _watched(_completed(batches, host, dims), watch)
    return Background(completed) if any(x.python.is_slow for x in host.programs) else completed


def _completed(
    batches: Generator[Timed, None, None], host: HostProgram, dims: tuple[int, ...]
) -> Iterator[Timed]:
    """Applies the Python stage to flat batches, and gives them their leading dimensions."""
    with contextlib.closing(batches):
        for batch, seconds in batches:
            began = time.perf_counter()
            batch = host.for_rows(batch).python(batch)
            batch = {k: x.reshape(dims + x.shape[1:]) for k, x in batch.items()}
            seconds[STAGES.index("augment")] += time.perf_counter() - began
            yield batch, seconds
