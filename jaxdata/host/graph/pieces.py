"""Spreads the work on each batch over the threads, in pieces that fit a core's cache."""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxdata.data.columns import FieldSpec
from jaxdata.host.graph.executor import Executor
from jaxdata.host.runtime import kernels, shaped, tf
from jaxdata.host.steps import Decode, DecodeMask, MapExamples, Resample
from jaxdata.host.work import Work, all_changes
from jaxdata.ops.base import Batch
from jaxdata.plan.schedule import BOOKKEEPING

_PIECE_BYTES = 640 << 10
_WHOLE_BATCH_BYTES = 256 << 20
# However small a row is, decoding it or mapping a function over it counts as this many bytes.
_DECODING_BYTES, _FUNCTION_BYTES = 150 << 10, 10 << 10
_MOST_BATCHES = 16  # tf.data fills no more at a time.
as_is = tf.autograph.experimental.do_not_convert


class Planned(NamedTuple):
    """One batch before it is read.

    Attributes:
      rows: The bookkeeping fields.
      drawn: The tables of `Executor.draw`.
      ahead: Under a block shuffle, the rows to start reading from disk; otherwise empty.
      tables: The batch's own address tables, by field, if its rows were fetched.
    """

    rows: Batch
    drawn: tuple[Any, ...]
    ahead: tuple[Any, ...] = ()
    tables: Any = ()


def batches(executor: Executor, planned: Any, dims: tuple[int, ...]) -> Any:
    """Turns a dataset of `Planned` into one of `(batch, seconds)`.

    `seconds` is the time that it took to read, to decode and to augment the batch.
    """
    size, threads = math.prod(dims), executor.work.threads
    count = piece_count(executor.work, size)

    def finish(batch: Batch, rows: Batch, seconds: Any) -> tuple[Batch, Any]:
        batch = batch | {name: rows[name] for name in BOOKKEEPING}
        return {k: tf.reshape(x, dims + tuple(x.shape[1:])) for k, x in batch.items()}, seconds

    @as_is
    def whole(plan: Planned) -> tuple[Batch, Any]:
        if executor.work.idle:
            return finish(_blanks(executor.work, size), plan.rows, tf.zeros(3, tf.float64))
        batch, seconds = executor.with_tables(plan.tables).run(*plan[:3])
        return finish(batch, plan.rows, seconds)

    if count == 1:
        return planned.map(whole, num_parallel_calls=threads + 1, deterministic=True)
    return _in_pieces(executor, planned, size, count, finish)


def piece_count(work: Work, size: int) -> int:
    """Into how many pieces a batch of `size` rows is cut."""
    changes = list(all_changes(work.changes))
    cost = max(sum(_bytes(spec) for spec in work.spec.values()), 1)
    for step in (*work.reads, *changes):
        if isinstance(step, Resample):
            cost = max(cost, math.prod(step.size) * step.spec.shape[-1])
        least = {Decode: _DECODING_BYTES, MapExamples: _FUNCTION_BYTES}.get(type(step), 0)
        cost = max(cost, least)
    # A piece is copied once more than a whole batch, which matters if copying is all the work.
    only_copies = not changes and not any(
        isinstance(step, Decode | DecodeMask) for step in work.reads
    )
    most = _WHOLE_BATCH_BYTES // (work.threads + 1) if only_copies else _PIECE_BYTES
    if size * cost <= max(most, _PIECE_BYTES):
        return 1
    rows = min(_PIECE_BYTES // cost, size * _MOST_BATCHES // (2 * work.threads))
    return math.ceil(size / max(rows, 1))


def _in_pieces(executor: Executor, planned: Any, size: int, count: int, finish: Any) -> Any:
    """Makes each batch in `count` pieces, which are written straight into the batch's memory.

    tf.data's own `batch` would copy them again. So each piece goes to its thread with a batch
    handle, which is a scalar that refers to the whole batch, and the handles are batched.
    """
    work, length = executor.work, math.ceil(size / count)
    blanks = {name: tf.TensorSpec((size, *row), dtype) for name, (row, dtype) in work.spec.items()}
    contents = (planned.element_spec, blanks)
    firsts = np.arange(count, dtype=np.int32) * length

    def batch_of(handle: Any) -> tuple[Planned, Batch]:
        types, sizes = zip(*((s.dtype, s.shape) for s in tf.nest.flatten(contents)), strict=True)
        values = tf.raw_ops.OptionalGetValue(
            optional=handle, output_types=types, output_shapes=sizes
        )
        return tf.nest.pack_sequence_as(contents, values)

    @as_is
    def hand_out(plan: Planned) -> tuple[Any, ...]:
        components = tf.nest.flatten((plan, _blanks(work, size)))
        return tf.fill([count], tf.raw_ops.OptionalFromValue(components=components)), firsts

    @as_is
    def fill(handle: Any, first: Any) -> tuple[Any, ...]:
        if work.idle:
            return handle, first, tf.zeros(3, tf.float64)
        plan, batch = batch_of(handle)
        # The last piece is made as long as the others by repeating the batch's last row.
        slots = tf.minimum(first + np.arange(length, dtype=np.int32), size - 1)
        own = tf.nest.map_structure(lambda x: tf.gather(x, slots), plan[:3])
        piece, seconds = executor.with_tables(plan.tables).run(*own)
        with tf.control_dependencies(
            [kernels.jaxdata_place(batch[k], first, piece[k]) for k in batch]
        ):
            return handle, tf.identity(first), seconds

    @as_is
    def collect(handles: Any, filled: Any, seconds: Any) -> tuple[Batch, Any]:
        # Unless it is fused with `map`, `batch` goes on from the piece after one that failed.
        is_whole = tf.reduce_all(tf.equal(filled, firsts))
        tf.raw_ops.Assert(condition=is_whole, data=["An earlier row could not be read."])
        plan, batch = batch_of(handles[0])
        return finish(batch, plan.rows, tf.reduce_sum(seconds, axis=0))

    # A second batch is under way, so that no thread waits for the last pieces of the first.
    calls = count + 2 * work.threads
    done = planned.map(hand_out).unbatch().map(fill, num_parallel_calls=calls, deterministic=True)
    return done.batch(count, drop_remainder=True).map(collect)


def _blanks(work: Work, size: int) -> Batch:
    """Allocates a batch, without clearing it."""
    return {
        name: shaped(kernels.jaxdata_blank((size, *row), dtype=dtype), (size, *row))
        for name, (row, dtype) in work.spec.items()
    }


def _bytes(spec: FieldSpec) -> int:
    return math.prod(spec.shape) * spec.dtype.itemsize
