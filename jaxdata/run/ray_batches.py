"""Has Ray actors make a host's batches, with the graph that the host would run itself.

The workers divide the host's slots as hosts divide a batch. Each thus runs one ordinary stream of
consecutive steps, which can read ahead. Every step is a call of its own, whose result depends on
nothing but the step, so Ray can restart a lost worker and repeat its calls.
"""

import atexit
import collections
import contextlib
import copy
import dataclasses
import functools
import itertools
import threading
import time
import weakref
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from jaxdata import cluster
from jaxdata.background import Background
from jaxdata.data.source import Source
from jaxdata.errors import warn_once
from jaxdata.host.batches import host_batches
from jaxdata.host.by_source import host_program
from jaxdata.host.program import HostProgram
from jaxdata.io.requests import Traffic
from jaxdata.ops import chain
from jaxdata.ops.base import Batch, Context, Op
from jaxdata.plan.schedule import Plan
from jaxdata.stream import Tally, Timed

_STEPS_AHEAD = 4
_POLL_SECONDS = 0.1
_PATIENCE_SECONDS = 60.0


@dataclasses.dataclass(frozen=True)
class Assignment:
    """All that a worker needs to make a host's batches. The plan already reflects the hosts."""

    sources: Sequence[Source]
    ops: Sequence[Op]
    context: Context
    threads: int | None
    plan: Plan
    slots: np.ndarray


class WorkerRows(NamedTuple):
    """One worker's rows of a batch, with what it took to make them."""

    batch: Batch
    seconds: np.ndarray
    damaged_rows: int
    fetching: np.ndarray  # What `_counts` has gained since the worker's last part.


class Worker:
    """The actor. It keeps its stream open for as long as it is asked for the next step."""

    def __init__(self) -> None:
        self._host: HostProgram | None = None
        self._next_step: int | None = None

    def part(self, sent: list[Any], first: int, stop: int, step: int) -> WorkerRows:
        """Makes the rows `first:stop` of the host's batch of one step.

        `sent` holds a reference to the assignment. That is loaded on the first call, since Ray
        would report an error in `__init__` as a worker's death.
        """
        if self._host is None:
            given = self._assignment = cluster.fetch(sent[0])
            placed = chain.place(given.ops, given.sources)
            by_step = bool(given.plan.form.stepped)
            self._host = host_program(given.sources, placed, given.context, given.threads, by_step)
        expected, self._next_step = self._next_step, None
        if step != expected:
            plan, slots = self._assignment.plan, self._assignment.slots[first:stop]
            self._batches, self._tally = host_batches(self._host, plan, slots, slots.shape, step)
            self._told = np.zeros(len(_counts(self._tally)))
        batch, seconds = next(self._batches)
        self._next_step = step + 1
        before, self._told = self._told, _counts(self._tally)
        return WorkerRows(batch, seconds, self._tally.damaged.pop(step, 0), self._told - before)


def _counts(tally: Tally) -> np.ndarray:
    """Lists a tally's running totals: the wait for fetches, and then the fields of `Traffic`."""
    return np.array([tally.fetch_seconds, *dataclasses.astuple(tally.traffic)])


class RayBatches:
    """An iterator of batches `[*dims]` from `step` on, which Ray actors make. It fills `tally`.

    Closing or dropping it ends its workers.
    """

    def __init__(self, given: Assignment, workers: int, dims: tuple[int, ...], step: int) -> None:
        ray, stopped, rows = cluster.connect(), threading.Event(), len(given.slots)
        pool = _Workers(ray, min(workers, rows), given.threads or 1, stopped)
        parts = pool.parts(cluster.send(given), rows, range(step, given.plan.steps))
        self.tally = Tally()
        self.tally.on_close(stopped.set)  # A later stage may be waiting for a batch.
        self._ahead = Background(_joined(parts, dims, step, self.tally))
        self.close = weakref.finalize(self, _close, stopped, self._ahead)
        _closed_at_exit().add(self)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Timed:
        return next(self._ahead)


def _joined(
    steps: Generator[list[WorkerRows], None, None], dims: tuple[int, ...], first: int, tally: Tally
) -> Iterator[Timed]:
    """Copies each step's parts, which are read-only views of Ray's memory, into one batch."""
    with contextlib.closing(steps):
        for step, parts in enumerate(steps, first):
            batch = {}
            for name in parts[0].batch:
                values = np.concatenate([part.batch[name] for part in parts])
                values = copy.deepcopy(values) if values.dtype == object else values
                batch[name] = values.reshape(dims + values.shape[1:])
            if count := sum(part.damaged_rows for part in parts):
                tally.damaged[step] = count
            fetching = np.array([part.fetching for part in parts])
            _, *traffic = _counts(tally) + fetching.sum(axis=0)
            tally.traffic = Traffic(*map(int, traffic))
            tally.fetch_seconds += fetching[:, 0].max()
            yield batch, np.sum([part.seconds for part in parts], axis=0)


@dataclasses.dataclass(frozen=True)
class _Workers:
    """The `size` workers of one stream, each of which reserves `cpus` of the cluster's CPUs."""

    ray: Any
    size: int
    cpus: int
    stopped: threading.Event

    def parts(self, sent: Any, rows: int, steps: range) -> Generator[list[WorkerRows], None, None]:
        """Starts the workers, yields their parts of each step in order, and ends them."""
        actor = self.ray.remote(
            num_cpus=self.cpus,
            max_restarts=-1,
            max_task_retries=cluster.RETRIES,
            scheduling_strategy="SPREAD",
            runtime_env=cluster.WORKER_ENVIRONMENT,
        )(Worker)
        self._require_connection()
        workers = [actor.remote() for _ in range(self.size)]
        edges = [rows * n // self.size for n in range(self.size + 1)]

        def ask(step: int) -> list[Any]:
            self._require_connection()
            return [w.part.remote([sent], *edges[n : n + 2], step) for n, w in enumerate(workers)]

        pending: collections.deque[list[Any]] = collections.deque()
        try:
            if self.size * self.cpus > self.ray.cluster_resources().get("CPU", 0):
                self._warn_of_waiting()
            calls = map(ask, steps)
            pending.extend(itertools.islice(calls, _STEPS_AHEAD))
            while pending and self._wait_for(pending[0]):
                with cluster.plain_errors(self.ray):
                    parts = self.ray.get(pending.popleft())
                pending.extend(itertools.islice(calls, 1))
                yield parts
        finally:
            if self.ray.is_initialized():
                # Ray would announce a retry of every call that had not been cancelled.
                for call in itertools.chain.from_iterable(pending):
                    self.ray.cancel(call)
                for worker in workers:
                    self.ray.kill(worker)

    def _wait_for(self, calls: list[Any]) -> bool:
        """Waits until the calls have ended, and returns False if the stream is closed first."""
        patience = time.monotonic() + _PATIENCE_SECONDS
        while not self.stopped.is_set():
            self._require_connection()
            _, waiting = self.ray.wait(
                calls, num_returns=len(calls), timeout=_POLL_SECONDS, fetch_local=False
            )
            if not waiting:
                return True
            if time.monotonic() > patience:
                self._warn_of_waiting()
        return False

    def _warn_of_waiting(self) -> None:
        warn_once(
            f"A stream is waiting for its {self.size} Ray worker(s), which need {self.cpus} free "
            "CPU(s) each. If `ray status` shows that they are pending, add machines to the "
            "cluster, close other streams, or lower ray_workers or threads."
        )

    def _require_connection(self) -> None:
        """Raises if Ray has been shut down, since any further call would start a new cluster."""
        if not self.ray.is_initialized():
            raise ConnectionError("Ray was shut down under an open stream. Close streams first.")


def _close(stopped: threading.Event, ahead: Background) -> None:
    stopped.set()
    ahead.close()


@functools.cache
def _closed_at_exit() -> weakref.WeakSet[RayBatches]:
    """Returns the open iterators. Their exit handler comes after Ray's, so that it runs first."""
    iterators: weakref.WeakSet[RayBatches] = weakref.WeakSet()
    atexit.register(lambda: [iterator.close() for iterator in list(iterators)])
    return iterators
