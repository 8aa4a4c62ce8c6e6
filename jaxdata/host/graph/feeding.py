"""Runs the graph on batches that Python has had to prepare, by fetching or checking their rows.

Python puts each batch's planned rows in a queue, from which the graph reads in place of the plan.
So the graph runs freely, never gets ahead of the preparation, and calls no Python.
"""

import collections
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from jaxdata.host.graph import running
from jaxdata.host.graph.dataset import with_threads
from jaxdata.host.graph.executor import Executor
from jaxdata.host.graph.memory import AddressTables
from jaxdata.host.graph.pieces import Planned, as_is, batches
from jaxdata.host.runtime import shaped, tf, traced
from jaxdata.host.work import Work
from jaxdata.ops.base import Batch

_Form = tuple[tuple[str, tuple[int, ...], np.dtype], ...]
"""The name, shape and dtype of each bookkeeping field of a batch."""

_KEPT_TABLES = 3


class Feed:
    """A running graph for batches of rows like `example`. One thread puts, and another takes."""

    def __init__(
        self,
        work: Work,
        addresses: AddressTables,
        example: Batch,
        explain: Callable[[str], NoReturn],
    ) -> None:
        """If the graph fails on the batch that is being taken, `explain` gets its message."""
        self._addresses = addresses
        form = tuple((name, x.shape, x.dtype) for name, x in example.items())
        with tf.device("CPU"):
            self._queue = tf.queue.FIFOQueue(-1, _types(form, addresses.fetched))
            make = work.compiled(_dataset_maker, form, addresses.fetched)
            dataset = with_threads(make(addresses.handles, self._queue.queue_ref), work.threads)
        self._batches = running.stream(dataset, lambda _, message: explain(message))
        self._tables: collections.deque[Any] = collections.deque()
        self._taken = 0

    def put(self, rows: Batch, held: Any, owned: Any) -> None:
        """Queues a batch. `held` has the stand-ins of its fetched columns, which `owned` holds."""
        tables = self._addresses.of_batch(held, owned)
        # The last reference to a table must be Python's. Freeing one takes the interpreter lock,
        # which a thread of the graph could wait for while Python waits for that thread.
        self._tables.append(tables)
        with tf.device("CPU"):
            components = [*map(tf.constant, rows.values()), *tables]
            tf.raw_ops.QueueEnqueueV2(handle=self._queue.queue_ref, components=components)

    def take(self) -> tuple[Batch, np.ndarray]:
        """The oldest batch that was put, with the seconds that its stages took."""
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


def _types(form: _Form, fetched: tuple[str, ...]) -> list[Any]:
    return [tf.as_dtype(dtype) for _, _, dtype in form] + [tf.int64] * len(fetched)


def _dataset_maker(work: Work, form: _Form, fetched: tuple[str, ...]) -> Any:
    def make(handles: dict[str, Any], queue: Any) -> Any:
        @as_is
        def dequeue(_: Any) -> Planned:
            values = tf.raw_ops.QueueDequeueV2(handle=queue, component_types=_types(form, fetched))
            rows = {
                name: shaped(x, shape) for (name, shape, _), x in zip(form, values, strict=False)
            }
            tables = dict(zip(fetched, values[len(form) :], strict=True))
            return Planned(rows, Executor(work, handles | tables).draw(rows), (), tables)

        planned = tf.data.Dataset.range(2**62).map(dequeue)
        return batches(Executor(work, handles), planned, form[0][1][:1])

    return traced(make)
