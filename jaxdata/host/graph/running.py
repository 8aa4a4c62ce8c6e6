"""Builds and runs the tf.data graph, from planned rows to NumPy batches.

The rows come from the plan, from a queue that Python feeds, or from a single call. The work on each
batch is spread over the threads, in pieces that fit a core's cache. The graph holds no source and
no number of the plan. Those are its arguments, so pipelines that differ only in seed, weights or
rows trace it once.
"""

import collections
import functools
import math
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple, NoReturn

import numpy as np

from jaxdata.data.columns import FieldSpec, RowSpec
from jaxdata.host.graph import drawing
from jaxdata.host.graph.executor import Executor
from jaxdata.host.graph.memory import AddressTables, to_numpy
from jaxdata.host.graph.tape import Tape
from jaxdata.host.runtime import kernels, one_branch, shaped, tf, traced
from jaxdata.host.steps import (
    Decode,
    DecodeFollower,
    MapExamples,
    Resample,
    Work,
    WorkBySource,
    all_changes,
)
from jaxdata.ops.base import Batch
from jaxdata.plan.backend import Tables
from jaxdata.plan.form import Form, of_slots
from jaxdata.plan.schedule import Plan
from jaxdata.plan.stepping import SteppedForm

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


def batches(
    work: Work | WorkBySource, handles: dict[str, Any], planned: Any, dims: tuple[int, ...]
) -> Any:
    """Turns a dataset of `Planned` into one of `(batch, seconds)`.

    `seconds` is the time that it took to read, to decode and to augment the batch.
    """
    maker = _Maker(work, handles, dims)
    if (count := len(maker.firsts)) == 1:
        calls = work.threads + 1
        return planned.map(as_is(maker.whole), num_parallel_calls=calls, deterministic=True)
    # A second batch is under way, so that no thread waits for the last pieces of the first.
    calls = count + 2 * work.threads
    pieces = planned.map(as_is(maker.hand_out)).unbatch()
    done = pieces.map(as_is(maker.fill), num_parallel_calls=calls, deterministic=True)
    return done.batch(count, drop_remainder=True).map(as_is(maker.collect))


def piece_count(work: Work, size: int) -> int:
    """Decides into how many pieces a batch of `size` rows is cut."""
    changes = list(all_changes(work.changes))
    cost = max(sum(_bytes(spec) for spec in work.spec.values()), 1)
    for step in (*work.reads, *changes):
        if isinstance(step, Resample):
            cost = max(cost, math.prod(step.size) * step.spec.shape[-1])
        least = {Decode: _DECODING_BYTES, MapExamples: _FUNCTION_BYTES}.get(type(step), 0)
        cost = max(cost, least)
    # A piece is copied once more than a whole batch, which matters if copying is all the work.
    only_copies = not changes and not any(
        isinstance(step, Decode | DecodeFollower) for step in work.reads
    )
    most = _WHOLE_BATCH_BYTES // (work.threads + 1) if only_copies else _PIECE_BYTES
    if size * cost <= max(most, _PIECE_BYTES):
        return 1
    rows = min(_PIECE_BYTES // cost, size * _MOST_BATCHES // (2 * work.threads))
    return math.ceil(size / max(rows, 1))


class _Maker:
    """Adds the ops that make a batch: whole, or in pieces that start at the rows `firsts`.

    Pieces are written straight into the batch's memory, since tf.data's own `batch` would copy them
    again. So each goes to its thread with a batch handle, which is a scalar that refers to the
    whole batch, and the handles are batched.

    Under `WorkBySource`, a `Planned` comes without its `drawn`. What `_chosen` runs is then traced
    for each shape, so it is kept as small as can be.
    """

    def __init__(
        self, work: Work | WorkBySource, handles: dict[str, Any], dims: tuple[int, ...]
    ) -> None:
        self._works, self._choices = (
            (work.works, work.choices) if isinstance(work, WorkBySource) else ((work,), ())
        )
        self._handles, self._dims, self._size = handles, dims, math.prod(dims)
        count = max(piece_count(one, self._size) for one in self._works)
        self._length = math.ceil(self._size / count)
        self.firsts = np.arange(count, dtype=np.int32) * self._length
        self._specs: dict[Work | None, Any] = {}

    def whole(self, plan: Planned) -> tuple[Batch, Any]:
        """Returns the batch, and the seconds that it took."""

        def make(executor: Executor) -> tuple[Batch, Any]:
            if executor.work.idle:
                return _blanks(executor.work, self._size), tf.zeros(3, tf.float64)
            return executor.run(plan.rows, self._drawn(executor, plan), plan.ahead)

        batch, seconds = self._chosen(plan, make)
        return self._finished(plan, batch), seconds

    def hand_out(self, plan: Planned) -> tuple[Any, Any]:
        """Allocates a batch, and returns its handle for each piece, with the piece's first row."""

        def begin(executor: Executor) -> tuple[Any, Batch]:
            drawn = self._packed(executor.work, self._drawn(executor, plan))
            return drawn, _blanks(executor.work, self._size)

        drawn, batch = self._chosen(plan, begin)
        handle = self._packed(None, (plan._replace(drawn=drawn), batch))
        return tf.fill(self.firsts.shape, handle), self.firsts

    def fill(self, handle: Any, first: Any) -> tuple[Any, Any, Any]:
        """Makes the piece that starts at the row `first`. It adds the seconds to its arguments."""
        if self._works[0].idle:
            return handle, first, tf.zeros(3, tf.float64)
        plan, batch = self._opened(None, handle)
        # The last piece is made as long as the others by repeating the batch's last row.
        slots = tf.minimum(first + np.arange(self._length, dtype=np.int32), self._size - 1)
        own = functools.partial(tf.nest.map_structure, lambda x: tf.gather(x, slots))
        rows, ahead = own((plan.rows, plan.ahead))

        def make(executor: Executor) -> tuple[Batch, Any]:
            return executor.run(rows, own(self._opened(executor.work, plan.drawn)), ahead)

        piece, seconds = self._chosen(plan, make)
        with tf.control_dependencies(
            [kernels.jaxdata_place(batch[k], first, piece[k]) for k in batch]
        ):
            return handle, tf.identity(first), seconds

    def collect(self, handles: Any, filled: Any, seconds: Any) -> tuple[Batch, Any]:
        """Returns the batch and its seconds, from the results of `fill` for all of its pieces."""
        # Unless it is fused with `map`, `batch` goes on from the piece after one that failed.
        is_whole = tf.reduce_all(tf.equal(filled, self.firsts))
        tf.raw_ops.Assert(condition=is_whole, data=["An earlier row could not be read."])
        return self._finished(*self._opened(None, handles[0])), tf.reduce_sum(seconds, axis=0)

    def _chosen(self, plan: Planned, make: Callable[[Executor], Any]) -> Any:
        """Runs `make` for the work of the batch's source."""
        handles = self._handles | dict(plan.tables)
        branches = [functools.partial(make, Executor(work, handles)) for work in self._works]
        if not self._choices:
            return branches[0]()
        return one_branch(tf.gather(self._choices, plan.rows["_source"][0]), branches)

    def _drawn(self, executor: Executor, plan: Planned) -> tuple[Any, ...]:
        return executor.draw(plan.rows) if self._choices else plan.drawn

    def _packed(self, key: Work | None, contents: Any) -> Any:
        """Returns a handle for a structure of tensors, which `_opened` takes with the same key."""
        self._specs[key] = tf.nest.map_structure(tf.TensorSpec.from_tensor, contents)
        if not (tensors := tf.nest.flatten(contents)):
            return tf.raw_ops.OptionalNone()
        return tf.raw_ops.OptionalFromValue(components=tensors)

    def _opened(self, key: Work | None, handle: Any) -> Any:
        if not tf.nest.flatten(specs := self._specs[key]):
            return specs
        values = tf.raw_ops.OptionalGetValue(optional=handle, **_kinds(specs))
        return tf.nest.pack_sequence_as(specs, values)

    def _finished(self, plan: Planned, batch: Batch) -> Batch:
        """Adds the bookkeeping fields, and gives all fields their leading dimensions."""
        batch = batch | plan.rows
        if len(self._dims) == 1:
            return batch
        return {
            name: shaped(
                tf.reshape(x, tf.concat([self._dims, tf.shape(x)[1:]], 0)),
                (*self._dims, *x.shape[1:]),
            )
            for name, x in batch.items()
        }


def _drawn_early(work: Work | WorkBySource, handles: dict[str, Any], rows: Batch) -> tuple:
    """Draws for the rows of any number of batches, unless each batch has work of its own."""
    return Executor(work, handles).draw(rows) if isinstance(work, Work) else ()


def _blanks(work: Work, size: int) -> Batch:
    """Allocates a batch, without clearing it."""
    return {
        name: shaped(kernels.jaxdata_blank((size, *row), dtype=dtype), (size, *row))
        for name, (row, dtype) in work.spec.items()
    }


def _kinds(specs: Any) -> dict[str, list[Any]]:
    """Describes the tensors of a structure as raw ops need it."""
    flat = tf.nest.flatten(specs)
    return {"output_types": [x.dtype for x in flat], "output_shapes": [x.shape for x in flat]}


def _bytes(spec: FieldSpec) -> int:
    return math.prod(spec.shape) * spec.dtype.itemsize


# Many batches are planned in one call, since a call for each would cost more than reading it.
_PLANNED_ROWS = 8192
_PLANNED_STEPS = 128
_PLANNED_WORDS = 2 << 20


def planned_dataset(
    work: Work | WorkBySource,
    addresses: AddressTables,
    plan: Plan,
    slots: np.ndarray,
    dims: tuple[int, ...],
    start: int,
    timed: bool,
) -> Any:
    """Makes the dataset of some slots' batches from step `start` on, with seconds if `timed`."""
    with tf.device("CPU"):
        numbers = tf.nest.map_structure(
            tf.constant, (plan.tables(slots), np.int64(start), np.int64(plan.steps))
        )
        make = work.compiled(_planned_maker, plan.form, dims)
        made = with_threads(make(addresses.handles, *numbers), work.threads)
    return made if timed else made.map(as_is(lambda batch, seconds: batch))


def with_threads(dataset: Any, threads: int) -> Any:
    """Makes a dataset run on its own threads, and lets no op start further ones."""
    options = tf.data.Options()
    options.threading.private_threadpool_size = threads
    options.threading.max_intra_op_parallelism = 1
    options.experimental_optimization.map_and_batch_fusion = True
    return dataset.with_options(options)


def _planned_maker(work: Work | WorkBySource, form: Form, dims: tuple[int, ...]) -> Any:
    words = drawing.words_for_each_row(work) if isinstance(work, Work) else 0
    rows = min(_PLANNED_ROWS, _PLANNED_WORDS // max(words, 1))
    stride = min(max(rows // math.prod(dims), 1), _PLANNED_STEPS)

    def make(handles: dict[str, Any], tables: Tables, start: Any, end: Any) -> Any:
        @as_is
        def plan_steps(first: Any) -> Planned:
            rows, ahead = _planned(form, stride, tables, first)
            return Planned(rows, _drawn_early(work, handles, rows), ahead)

        # One call runs ahead. `prefetch` would log warnings whenever a plan waits 10 s for use.
        planned = tf.data.Dataset.range(start, end, stride).map(plan_steps, num_parallel_calls=1)
        return batches(work, handles, planned.unbatch().take(tf.maximum(end - start, 0)), dims)

    return traced(make)


def _planned(form: Form, stride: int, tables: Tables, first: Any) -> tuple[Batch, tuple[Any, ...]]:
    """Plans `stride` steps from `first` on: their rows, and any rows to read ahead."""
    tape, slots = Tape(), tables["slot"].shape[0]
    xp, row = tape.xp, tape.row.astype(np.uint32)
    own = of_slots(xp, {name: tape.table(x) for name, x in tables.items()}, row % slots)
    steps = tape.table(tf.cast(first, tf.uint32)) + row // slots
    if form.stepped:  # A tape of its own finds each step's source once, and not for every row.
        dealt = _dealt(form.stepped, stride, tables, first)
        own |= {name: xp.take(tape.table(x), row // slots) for name, x in dealt.items()}
    ahead = (form.rows_ahead(xp, own, steps),) if form.reads_ahead(slots) else ()
    return tape.replay((form.rows(xp, own, steps), ahead), (stride, slots))


def _dealt(form: SteppedForm, stride: int, tables: Tables, first: Any) -> Tables:
    tape = Tape()
    steps = tape.table(tf.cast(first, tf.uint32)) + tape.row.astype(np.uint32)
    own = {name: tape.table(x) for name, x in tables.items()}
    return tape.replay(form.deal(tape.xp, own, steps), (stride,))


def stream(
    dataset: Any, explain: Callable[[int, str], NoReturn]
) -> Generator[tuple[Batch, np.ndarray], None, None]:
    """Starts the tf.data graph, and yields each NumPy batch with the seconds that it took.

    The graph's threads end when the iterator is closed or dropped.
    If the graph fails, `explain` gets the number of batches before that, and TensorFlow's message.
    """
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    names, kinds = sorted(dataset.element_spec[0]), _kinds(dataset.element_spec)
    # These raw ops are what `iter(dataset)` runs, less 170 us of Python for each batch.
    with tf.device("CPU"):
        iterator = tf.raw_ops.AnonymousIteratorV3(**kinds)
        variant = tf.data.experimental.to_variant(dataset.with_options(options))
        tf.raw_ops.MakeIterator(dataset=variant, iterator=iterator)

    def pull(iterator: Any) -> Generator[tuple[Batch, np.ndarray], None, None]:
        # These are looked up now, since the module's names are gone if Python exits first.
        done, ended, failed = 0, tf.errors.OutOfRangeError, tf.errors.OpError
        try:
            while True:
                *fields, seconds = map(
                    to_numpy, tf.raw_ops.IteratorGetNext(iterator=iterator, **kinds)
                )
                yield dict(zip(names, fields, strict=True)), seconds
                done += 1
        except ended:
            return
        except failed as error:
            message = error.message
        del iterator  # A traceback would keep it running.
        explain(done, message)

    return pull(iterator)


def read_batch(
    work: Work, addresses: AddressTables, rows: Batch, explain: Callable[[Batch, str], NoReturn]
) -> Batch:
    """Runs the graph once, on the bookkeeping fields of `[N]` rows."""
    try:
        with tf.device("CPU"):
            given = tf.nest.map_structure(tf.constant, rows)
            return tf.nest.map_structure(to_numpy, work.compiled(_reader)(addresses.handles, given))
    except tf.errors.OpError as error:
        message = error.message
    explain(rows, message)


def from_python(
    generate: Callable[[], Iterator[Batch]], dims: tuple[int, ...], spec: RowSpec
) -> Any:
    """Returns a dataset of the batches `[*dims, ...]` that a Python function yields."""
    specs = {name: tf.TensorSpec((*dims, *row), dtype) for name, (row, dtype) in spec.items()}
    return tf.data.Dataset.from_generator(generate, output_signature=specs)


def _reader(work: Work) -> Any:
    def read(handles: dict[str, Any], rows: Batch) -> Batch:
        planned = tf.data.Dataset.from_tensors(Planned(rows, _drawn_early(work, handles, rows)))
        made = batches(work, handles, planned, tuple(rows["_index"].shape))
        return with_threads(made, work.threads).get_single_element()[0]

    return traced(read)


_Bookkeeping = tuple[tuple[str, tuple[int, ...], np.dtype], ...]
"""The name, shape and dtype of each bookkeeping field of a batch."""

_KEPT_TABLES = 3


class Feed:
    """Runs the graph on batches that Python has had to prepare, by fetching or checking their rows.

    One thread puts each batch's planned rows in a queue, which the graph reads in place of the
    plan, and another takes the batches. So the graph runs freely, never gets ahead of the
    preparation, and calls no Python.
    """

    def __init__(
        self,
        work: Work | WorkBySource,
        addresses: AddressTables,
        example: Batch,
        explain: Callable[[str], NoReturn],
    ) -> None:
        """Starts a graph for rows like `example`. If a batch fails, `explain` gets the message."""
        self._addresses = addresses
        form = tuple((name, x.shape, x.dtype) for name, x in example.items())
        with tf.device("CPU"):
            self._queue = tf.queue.FIFOQueue(-1, _types(form, addresses.per_batch))
            make = work.compiled(_fed_maker, form, addresses.per_batch)
            dataset = with_threads(make(addresses.handles, self._queue.queue_ref), work.threads)
        self._batches = stream(dataset, lambda _, message: explain(message))
        self._tables: collections.deque[Any] = collections.deque()
        self._taken = 0

    def put(self, rows: Batch, held: Any, owned: Any) -> None:
        """Queues a batch with its held columns. `owned` is kept alive while the graph reads it."""
        tables = self._addresses.of_batch(held, owned)
        # The last reference to a table must be Python's. Freeing one takes the interpreter lock,
        # which a thread of the graph could wait for while Python waits for that thread.
        self._tables.append(tables)
        with tf.device("CPU"):
            components = [*map(tf.constant, rows.values()), *tables]
            tf.raw_ops.QueueEnqueueV2(handle=self._queue.queue_ref, components=components)

    def take(self) -> tuple[Batch, np.ndarray]:
        """Returns the oldest batch that was put, with the seconds that its stages took."""
        made = next(self._batches)
        self._taken += 1
        if self._taken > _KEPT_TABLES:
            self._tables.popleft()
        return made

    def close(self) -> None:
        """Ends the graph's threads."""
        with tf.device("CPU"):
            self._queue.close(cancel_pending_enqueues=True)
        self._batches.close()


def _types(form: _Bookkeeping, per_batch: tuple[str, ...]) -> list[Any]:
    return [tf.as_dtype(dtype) for _, _, dtype in form] + [tf.int64] * len(per_batch)


def _fed_maker(work: Work | WorkBySource, form: _Bookkeeping, per_batch: tuple[str, ...]) -> Any:
    def make(handles: dict[str, Any], queue: Any) -> Any:
        @as_is
        def dequeue(_: Any) -> Planned:
            values = tf.raw_ops.QueueDequeueV2(
                handle=queue, component_types=_types(form, per_batch)
            )
            rows = {
                name: shaped(x, shape) for (name, shape, _), x in zip(form, values, strict=False)
            }
            tables = dict(zip(per_batch, values[len(form) :], strict=True))
            return Planned(rows, _drawn_early(work, handles | tables, rows), (), tables)

        planned = tf.data.Dataset.range(2**62).map(dequeue)
        return batches(work, handles, planned, form[0][1][:1])

    return traced(make)
