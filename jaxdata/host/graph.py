"""The tf.data graph: steps -> planned rows -> batches."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxdata.host.memory import to_numpy
from jaxdata.host.runtime import CPUS, TENSORFLOW, tf
from jaxdata.host.stages import Stages
from jaxdata.ops.base import Batch
from jaxdata.plan.schedule import BOOKKEEPING, Plan

# Rows planned in one call. A call for each batch would cost more than reading the batch.
_PLANNED_ROWS = 32768
_PLANNED_STEPS = 128
_as_is = tf.autograph.experimental.do_not_convert


class Graph:
    """The batches of some slots of a plan. Compiled once, and started from any step."""

    def __init__(
        self, stages: Stages, plan: Plan, slots: np.ndarray, dims: tuple[int, ...]
    ) -> None:
        self._stages, self._dims, self._end = stages, dims, plan.steps
        self._stride = steps = min(max(_PLANNED_ROWS // len(slots), 1), _PLANNED_STEPS, plan.steps)

        def plan_steps(first: Any) -> Batch:
            rows = plan.rows(TENSORFLOW, tf.cast(first + np.arange(steps), tf.uint32), slots)
            drawn = stages.draw(tf.reshape(rows["_key"], (-1, 2)))
            return rows | {k: tf.reshape(x, (steps, len(slots), -1)) for k, x in drawn.items()}

        self._plan_steps = tf.function(plan_steps, jit_compile=True, autograph=False)

    def dataset(self, start: int) -> Any:
        """The dataset of `batches` from step `start` on."""
        with tf.device("CPU"):
            firsts = tf.data.Dataset.range(start, self._end, self._stride)
            planned = firsts.map(self._plan_steps).prefetch(1).unbatch()
            return batches(self._stages, planned.take(max(self._end - start, 0)), self._dims)


def batches(stages: Stages, planned: Any, batch_dims: tuple[int, ...]) -> Any:
    """The dataset of `(batch, seconds)`: the seconds spent to read, decode and augment it."""

    def fill(rows: Batch) -> tuple[Batch, Any]:
        began = tf.timestamp()
        with tf.control_dependencies([began]):
            batch, done = stages.read(rows, list(stages.specs[0]))
        read = _time_after(batch)
        batch = stages.augment(batch, rows, done)
        seconds = tf.stack([read - began, 0.0, _time_after([batch, read]) - read])
        batch |= {name: rows[name] for name in BOOKKEEPING}
        return {
            k: tf.reshape(x, batch_dims + tuple(x.shape[1:])) for k, x in batch.items()
        }, seconds

    return planned.map(_as_is(fill), num_parallel_calls=min(CPUS + 1, 8), deterministic=True)


def without_timings(dataset: Any) -> Any:
    """A dataset of `batches`, as users get it."""
    return dataset.map(_as_is(lambda batch, seconds: batch))


def reader(stages: Stages) -> Callable[[Batch], Batch]:
    """A function from the bookkeeping fields of `[N]` rows to their batch, in NumPy."""

    @tf.function(autograph=False)
    def read(rows: Batch) -> Batch:
        planned = tf.data.Dataset.from_tensors(rows | stages.draw(rows["_key"]))
        return batches(stages, planned, tuple(rows["_index"].shape)).get_single_element()[0]

    def read_numpy(rows: Batch) -> Batch:
        return tf.nest.map_structure(to_numpy, read(tf.nest.map_structure(tf.constant, rows)))

    return read_numpy


def numpy_batches(dataset: Any) -> Iterator[tuple[Batch, np.ndarray]]:
    """Starts a dataset of `batches`. Its threads end when the returned iterator is dropped."""
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    names = sorted(dataset.element_spec[0])
    specs = tf.nest.flatten(dataset.element_spec)
    kinds = {"output_types": [s.dtype for s in specs], "output_shapes": [s.shape for s in specs]}
    # These raw ops are what `iter(dataset)` runs, less 170 us of Python for each batch.
    with tf.device("CPU"):
        iterator = tf.raw_ops.AnonymousIteratorV3(**kinds)
        variant = tf.data.experimental.to_variant(dataset.with_options(options))
        tf.raw_ops.MakeIterator(dataset=variant, iterator=iterator)

    def pull() -> Iterator[tuple[Batch, np.ndarray]]:
        while True:
            try:
                *fields, seconds = map(
                    to_numpy, tf.raw_ops.IteratorGetNext(iterator=iterator, **kinds)
                )
            except tf.errors.OutOfRangeError:
                return
            yield dict(zip(names, fields, strict=True)), seconds

    return pull()


def _time_after(tensors: Any) -> Any:
    with tf.control_dependencies(tf.nest.flatten(tensors)):
        return tf.timestamp()
