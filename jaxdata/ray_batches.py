"""Has Ray actors make a host's batches, with the graph that the host would run itself.

The workers take turns at runs of consecutive steps, so that each can read ahead within its run.
Every step is a call of its own, whose result depends on nothing but the step. Ray can therefore
restart a lost worker and repeat its calls.
"""

import atexit
import collections
import copy
import dataclasses
import functools
import itertools
import math
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from jaxdata import cluster
from jaxdata.background import Background
from jaxdata.data.columns import RowSpec
from jaxdata.data.source import Source
from jaxdata.errors import warn_once
from jaxdata.host.batches import host_batches
from jaxdata.host.program import HostProgram
from jaxdata.ops.base import Context, Op
from jaxdata.plan.schedule import Plan
from jaxdata.programs import compile_programs
from jaxdata.stream import Damaged, Timed

_AHEAD_BYTES = 256 << 20  # How much of Ray's object store each worker's finished batches may fill.
_LONGEST_RUN = 64
_USUAL_SIDE = 512  # What a dimension that varies is taken to measure.
_POLL_SECONDS = 0.1
_PATIENCE_SECONDS = 60.0


@dataclasses.dataclass(frozen=True)
class Job:
    """All that a worker is sent. It has the finished plan, so it never needs the host count."""

    sources: Sequence[Source]
    ops: Sequence[Op]
    context: Context
    threads: int | None
    plan: Plan
    slots: np.ndarray
    dims: tuple[int, ...]


class Worker:
    """The actor. It keeps a run's stream open for as long as it is asked for the next step."""

    def __init__(self, job: bytes) -> None:
        self._pickled = job
        self._next: tuple[int, int] | None = None

    @functools.cached_property
    def _loaded(self) -> tuple[Job, HostProgram]:
        """This is not done in `__init__`, whose errors Ray would report as the worker's death."""
        job: Job = cluster.unpickled(self._pickled)
        host, _ = compile_programs(job.sources, job.ops, (), job.context, job.threads)
        del self._pickled  # It holds a copy of any source that is in memory.
        return job, host

    def batch(self, step: int, stop: int) -> tuple[Timed, int]:
        """The batch of `step`, in a run that ends before `stop`, and its number of damaged rows."""
        job, host = self._loaded
        expected, self._next = self._next, None
        if expected != (step, stop):
            plan = copy.copy(job.plan)
            plan.steps = stop  # The graph must not work ahead on another worker's steps.
            self._batches, self._damaged = host_batches(host, plan, job.slots, job.dims, step)
        timed = next(self._batches)
        self._next = step + 1, stop
        return timed, self._damaged.pop(step, 0)


class RayBatches:
    """An iterator of a job's batches from `step` on. Closing or dropping it ends its workers.

    `spec` describes a row of the batches, and `damaged` is filled as they arrive.
    """

    def __init__(self, job: Job, workers: int, spec: RowSpec, step: int) -> None:
        ray, stopped = cluster.connect(), threading.Event()
        steps = range(step, job.plan.steps)
        run = run_length(spec, len(job.slots), math.ceil(len(steps) / workers))
        workers = min(workers, math.ceil(len(steps) / run))
        crew = _Crew(ray, ray.put(cluster.pickled(job)), workers, job.threads or 1, stopped)
        self.damaged: Damaged = {}
        self._ahead = Background(crew.batches(steps, run, self.damaged))
        self.close = weakref.finalize(self, _close, stopped, self._ahead)
        _closed_at_exit().add(self)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Timed:
        return next(self._ahead)


def run_length(spec: RowSpec, rows: int, most: int) -> int:
    """How many consecutive steps a worker makes. It is asked for one more than that ahead."""
    row_bytes = sum(
        math.prod(_USUAL_SIDE if n is None else n for n in field.shape) * field.dtype.itemsize
        for field in spec.values()
    )
    return max(1, min(_AHEAD_BYTES // max(rows * row_bytes, 1) - 1, _LONGEST_RUN, most))


@dataclasses.dataclass(frozen=True)
class _Crew:
    """The `size` workers of one stream, each of which reserves `cpus` of the cluster's CPUs."""

    ray: Any
    job: Any
    size: int
    cpus: int
    stopped: threading.Event

    def batches(self, steps: range, run: int, damaged: Damaged) -> Iterator[Timed]:
        """Starts the workers, yields their batches in order, and ends them."""
        actor = self.ray.remote(
            num_cpus=self.cpus,
            max_restarts=-1,
            max_task_retries=cluster.RETRIES,
            scheduling_strategy="SPREAD",
            runtime_env=cluster.WORKER_ENVIRONMENT,
        )(Worker)
        self._require_connection()
        workers = [actor.remote(self.job) for _ in range(self.size)]

        def ask(step: int) -> Any:
            self._require_connection()
            turn = (step - steps.start) // run
            stop = min(steps.start + (turn + 1) * run, steps.stop)
            return workers[turn % self.size].batch.remote(step, stop)

        try:
            if self.size * self.cpus > self.ray.cluster_resources().get("CPU", 0):
                self._warn_of_waiting()
            calls = map(ask, steps)
            pending = collections.deque(itertools.islice(calls, self.size * (run + 1)))
            for step in steps:
                if not self._wait_for(pending[0]):
                    return
                with cluster.plain_errors(self.ray):
                    # Ray's arrays are read-only views of its object store.
                    timed, count = copy.deepcopy(self.ray.get(pending.popleft()))
                pending.extend(itertools.islice(calls, 1))
                if count:
                    damaged[step] = count
                yield timed
        finally:
            for worker in workers if self.ray.is_initialized() else ():
                self.ray.kill(worker)

    def _wait_for(self, call: Any) -> bool:
        """Waits until the call has ended, and returns False if the stream is closed first."""
        patience = time.monotonic() + _PATIENCE_SECONDS
        while not self.stopped.is_set():
            self._require_connection()
            if self.ray.wait([call], timeout=_POLL_SECONDS, fetch_local=False)[0]:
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
        """Without a connection, any call of Ray's would start a new cluster."""
        if not self.ray.is_initialized():
            raise ConnectionError("Ray was shut down under an open stream. Close streams first.")


def _close(stopped: threading.Event, ahead: Background) -> None:
    stopped.set()
    ahead.close()


@functools.cache
def _closed_at_exit() -> weakref.WeakSet[RayBatches]:
    """The open iterators. Their exit handler is registered after Ray's, so that it runs before."""
    iterators: weakref.WeakSet[RayBatches] = weakref.WeakSet()
    atexit.register(lambda: [iterator.close() for iterator in list(iterators)])
    return iterators
