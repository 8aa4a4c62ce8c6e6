"""Builds the tf.data dataset: from step numbers to planned rows, and from those to batches.

The graph holds no source and no number of the plan. Those are its arguments, so pipelines that
differ only in seed, weights or rows trace it once.
"""

import math
from typing import Any

import numpy as np

from jaxdata.host.graph import drawing
from jaxdata.host.graph.executor import Executor
from jaxdata.host.graph.memory import AddressTables
from jaxdata.host.graph.pieces import Planned, as_is, batches
from jaxdata.host.graph.tape import Tape
from jaxdata.host.runtime import tf, traced
from jaxdata.host.work import Work
from jaxdata.ops.base import Batch
from jaxdata.plan.backend import Tables
from jaxdata.plan.form import Form, of_slots
from jaxdata.plan.schedule import Plan

# Many batches are planned in one call, since a call for each would cost more than reading it.
_PLANNED_ROWS = 8192
_PLANNED_STEPS = 128
_PLANNED_WORDS = 2 << 20


def dataset(
    work: Work,
    addresses: AddressTables,
    plan: Plan,
    slots: np.ndarray,
    dims: tuple[int, ...],
    start: int,
) -> Any:
    """The dataset of `pieces.batches` for some slots of a plan, from step `start` on."""
    with tf.device("CPU"):
        numbers = tf.nest.map_structure(
            tf.constant, (plan.tables(slots), np.int64(start), np.int64(plan.steps))
        )
        make = work.compiled(_dataset_maker, plan.form, dims)
        return with_threads(make(addresses.handles, *numbers), work.threads)


def with_threads(dataset: Any, threads: int) -> Any:
    """Makes a dataset run on its own threads, and lets no op start further ones."""
    options = tf.data.Options()
    options.threading.private_threadpool_size = threads
    options.threading.max_intra_op_parallelism = 1
    options.experimental_optimization.map_and_batch_fusion = True
    return dataset.with_options(options)


def without_timings(dataset: Any) -> Any:
    """Drops the seconds from a dataset of `batches`, which leaves what users get."""
    return dataset.map(as_is(lambda batch, seconds: batch))


def _dataset_maker(work: Work, form: Form, dims: tuple[int, ...]) -> Any:
    rows = min(_PLANNED_ROWS, _PLANNED_WORDS // max(drawing.words_for_each_row(work), 1))
    stride = min(max(rows // math.prod(dims), 1), _PLANNED_STEPS)

    def make(handles: dict[str, Any], tables: Tables, start: Any, end: Any) -> Any:
        executor = Executor(work, handles)

        @as_is
        def plan_steps(first: Any) -> Planned:
            rows, ahead = _planned(form, stride, tables, first)
            return Planned(rows, executor.draw(rows), ahead)

        # One call runs ahead. `prefetch` would log warnings whenever a plan waits 10 s for use.
        planned = tf.data.Dataset.range(start, end, stride).map(plan_steps, num_parallel_calls=1)
        return batches(executor, planned.unbatch().take(tf.maximum(end - start, 0)), dims)

    return traced(make)


def _planned(form: Form, stride: int, tables: Tables, first: Any) -> tuple[Batch, tuple[Any, ...]]:
    """Plans `stride` steps from `first` on: their rows, and any rows to read ahead."""
    tape, slots = Tape(), tables["slot"].shape[0]
    xp, row = tape.xp, tape.row.astype(np.uint32)
    own = of_slots(xp, {name: tape.table(x) for name, x in tables.items()}, row % slots)
    steps = tape.table(tf.cast(first, tf.uint32)) + row // slots
    ahead = (form.rows_ahead(xp, own, steps),) if form.reads_ahead(slots) else ()
    return tape.replay((form.rows(xp, own, steps), ahead), (stride, slots))
