"""The tf.data graph: steps -> planned rows -> batches."""

import math
from typing import Any

import numpy as np

from jaxdata.host.runtime import TENSORFLOW, kernels, tf, time_after
from jaxdata.host.stages import Stages
from jaxdata.ops.base import Batch
from jaxdata.parallel import CPUS
from jaxdata.plan.schedule import BOOKKEEPING, Plan
from jaxdata.plan.shuffle import BlockShuffle

# Rows planned in one call. A call for each batch would cost more than reading the batch.
_PLANNED_ROWS = 32768
_PLANNED_STEPS = 128
_BYTES_IN_FLIGHT = 64 << 20
_as_is = tf.autograph.experimental.do_not_convert


class Graph:
    """The batches of some slots of a plan. Compiled once, and started from any step."""

    def __init__(
        self, stages: Stages, plan: Plan, slots: np.ndarray, dims: tuple[int, ...]
    ) -> None:
        self._stages, self._dims, self._end = stages, dims, plan.steps
        self._stride = min(max(_PLANNED_ROWS // len(slots), 1), _PLANNED_STEPS, plan.steps)
        # A host with a part of the batch would read ahead mostly other hosts' rows.
        reads_ahead = isinstance(plan.shuffle, BlockShuffle) and len(slots) == plan.batch_size

        def plan_rows(first: Any) -> Batch:
            steps = tf.cast(first + np.arange(self._stride), tf.uint32)
            ahead = {"_ahead": plan.rows_ahead(TENSORFLOW, steps, slots)} if reads_ahead else {}
            return plan.rows(TENSORFLOW, steps, slots) | ahead

        self._rows = tf.function(plan_rows, jit_compile=True, autograph=False)
        self._draw = tf.function(stages.draw, jit_compile=True, autograph=False)

    def dataset(self, start: int) -> Any:
        """The dataset of `batches` from step `start` on."""
        with tf.device("CPU"):
            firsts = tf.data.Dataset.range(start, self._end, self._stride)
            # One call runs ahead. `prefetch` would log warnings whenever a plan waits 10 s for use.
            planned = firsts.map(self._plan_steps, num_parallel_calls=1).unbatch()
            return batches(self._stages, planned.take(max(self._end - start, 0)), self._dims)

    @_as_is
    def _plan_steps(self, first: Any) -> Batch:
        rows = self._rows(first)
        drawn = self._draw(tf.reshape(rows["_key"], (-1, 2)), self._stages.sizes(rows))
        return rows | {
            name: tf.reshape(x, (*rows["_index"].shape, -1)) for name, x in drawn.items()
        }


def batches(stages: Stages, planned: Any, dims: tuple[int, ...]) -> Any:
    """The dataset of `(batch, seconds)`: the seconds spent to read, decode and augment it."""

    @_as_is
    def fill(rows: Batch) -> tuple[Batch, Any]:
        began = time_after()
        with tf.control_dependencies([began]):
            batch, done = stages.read(rows)
            ahead = stages.read_ahead(rows["_source"], rows["_ahead"]) if "_ahead" in rows else []
        read = time_after([batch, ahead, began])
        if stages.decodes:
            batch["image"] = rows["_image"]
        with tf.control_dependencies([read]):
            batch = stages.augment(batch, rows, done)
        seconds = tf.stack([read - began, 0.0, time_after([batch, read]) - read])
        if stages.decodes:
            seconds += rows["_seconds"]
        batch |= {name: rows[name] for name in BOOKKEEPING}
        return {k: tf.reshape(x, dims + tuple(x.shape[1:])) for k, x in batch.items()}, seconds

    size = math.prod(dims)
    row_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in stages.specs[-1].values())
    calls = min(CPUS + 1, 8, max(2, _BYTES_IN_FLIGHT // max(size * row_bytes, 1)))
    if stages.decodes:
        planned = _with_images(stages, planned, size)
    return planned.map(fill, num_parallel_calls=calls, deterministic=True)


def _with_images(stages: Stages, planned: Any, size: int) -> Any:
    """Adds `_image`, decoded on all cores straight into the batch, and the `_seconds` it took.

    Each row goes to its thread with a ticket: a scalar that refers to its whole batch.
    """
    blank = tf.TensorSpec((size, *stages.specs[stages.decoded_runs]["image"].shape), tf.uint8)
    spec = planned.element_spec | {"_image": blank}
    needed = ["_source", "_index", *(f"_drawn{n}" for n in range(stages.decoded_runs))]

    def batch_of(ticket: Any) -> Batch:
        types, shapes = zip(*((s.dtype, s.shape) for s in spec.values()), strict=True)
        values = tf.raw_ops.OptionalGetValue(
            optional=ticket, output_types=types, output_shapes=shapes
        )
        return dict(zip(spec, values, strict=True))

    @_as_is
    def hand_out(rows: Batch) -> tuple[Any, ...]:
        rows = rows | {"_image": kernels.jaxdata_blank(blank.shape.as_list())}
        ticket = tf.raw_ops.OptionalFromValue(components=[rows[name] for name in spec])
        return tf.fill([size], ticket), tf.range(size), *(rows[name] for name in needed)

    @_as_is
    def decode(ticket: Any, slot: Any, *row: Any) -> tuple[Any, ...]:
        return ticket, slot, stages.decode(batch_of(ticket)["_image"], slot, *row)

    @_as_is
    def collect(tickets: Any, slots: Any, seconds: Any) -> Batch:
        # Unless it is fused with `map`, `batch` goes on from the row after one that failed.
        tf.debugging.assert_equal(slots, tf.range(size), "An earlier image could not be decoded.")
        return batch_of(tickets[0]) | {"_seconds": tf.reduce_sum(seconds, axis=0)}

    rows = planned.map(hand_out).unbatch()
    done = rows.map(decode, num_parallel_calls=4 * CPUS, deterministic=True)
    fused = tf.data.Options()
    fused.experimental_optimization.map_and_batch_fusion = True
    return done.batch(size, drop_remainder=True).map(collect).with_options(fused)


def without_timings(dataset: Any) -> Any:
    """A dataset of `batches`, as users get it."""
    return dataset.map(_as_is(lambda batch, seconds: batch))
