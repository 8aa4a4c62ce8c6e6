"""Makes the host's stream of NumPy batches: the tf.data graph, and then the Python stage."""

import collections
import concurrent.futures
import contextlib
import math
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np

from jaxdata.background import Background
from jaxdata.data.columns import FieldSpec
from jaxdata.host.damage import damaged_rows
from jaxdata.host.fetching import Held
from jaxdata.host.program import HostProgram, graph_module
from jaxdata.ops.base import Batch
from jaxdata.plan.schedule import Plan
from jaxdata.stream import STAGES, Tally, Timed


def host_batches(
    host: HostProgram, plan: Plan, slots: np.ndarray, dims: tuple[int, ...], step: int
) -> tuple[Iterator[Timed], Tally]:
    """Starts at `step`. Gives the batches of some slots as `[*dims]`, and their tally."""
    tally = Tally()
    if host.screen or host.fetched:
        graph_module("running")  # It refuses a forked process.
        return Background(_one_by_one(host, plan, slots, dims, step, tally)), tally
    return _from_graph(host, plan, slots, dims, step), tally


def batches_as_dataset(
    host: HostProgram, plan: Plan, slots: np.ndarray, dims: tuple[int, ...], step: int
) -> Any:
    """The dataset of batches that need Python before the graph, to fetch or check their rows."""

    def batches() -> Iterator[Batch]:
        return (batch for batch, _ in host_batches(host, plan, slots, dims, step)[0])

    rows = plan.rows_at(plan.first_step, slots[:1])
    spec = host.python.spec | {k: FieldSpec(x.shape[1:], x.dtype) for k, x in rows.items()}
    return graph_module("running").from_python(batches, dims, spec)


def _one_by_one(
    host: HostProgram,
    plan: Plan,
    slots: np.ndarray,
    dims: tuple[int, ...],
    first: int,
    tally: Tally,
) -> Iterator[Timed]:
    """Runs the graph once for each batch, when its rows have been fetched and checked.

    Two batches are under way, so that no core waits for the last rows of one.
    """

    def make(step: int, rows: Batch, held: Held) -> Timed:
        batch, seconds = host.read_timed(rows, held)
        if count := damaged_rows(batch):
            tally.damaged[step] = count
        return {k: x.reshape(dims + x.shape[1:]) for k, x in batch.items()}, seconds

    planned: Generator[tuple[Batch, Held], None, None] = (
        host.fetched.ahead(plan, slots, first, plan.steps, tally)
        if host.fetched
        else ((plan.rows_at(step, slots), {}) for step in range(first, plan.steps))
    )
    under_way: collections.deque[concurrent.futures.Future[Timed]] = collections.deque()
    with contextlib.closing(planned), concurrent.futures.ThreadPoolExecutor(2) as pool:
        try:
            for step, (rows, held) in enumerate(planned, first):
                under_way.append(pool.submit(make, step, rows, held))
                if len(under_way) > 1 or step == first:  # The first one builds the graph.
                    yield under_way[0].result()
                    under_way.popleft()
        except concurrent.futures.CancelledError:  # The stream has been closed.
            return
        except Exception:  # The batches before the one that could not be fetched come first.
            yield from (batch.result() for batch in under_way)
            raise
        yield from (batch.result() for batch in under_way)


def _from_graph(
    host: HostProgram, plan: Plan, slots: np.ndarray, dims: tuple[int, ...], step: int
) -> Iterator[Timed]:
    def explain(done: int, message: str) -> None:
        host.explain(plan.rows_at(step + done, slots), message)

    needs_python = host.steps.fetched or host.steps.functions
    dataset = host.dataset(plan, slots, (math.prod(dims),) if needs_python else dims, step)
    batches = graph_module("running").stream(dataset, explain)
    if not needs_python:
        return batches
    completed = _completed(batches, host.python, dims)
    return Background(completed) if host.python.is_slow else completed


def _completed(
    batches: Generator[Timed, None, None], complete: Callable[[Any], Any], dims: tuple[int, ...]
) -> Iterator[Timed]:
    """Applies the Python stage to flat batches, and gives them their leading dimensions."""
    with contextlib.closing(batches):
        for batch, seconds in batches:
            began = time.perf_counter()
            batch = {k: x.reshape(dims + x.shape[1:]) for k, x in complete(batch).items()}
            seconds[STAGES.index("augment")] += time.perf_counter() - began
            yield batch, seconds
