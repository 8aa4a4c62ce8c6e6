"""Runs the graph, and hands its batches to Python as NumPy arrays."""

from collections.abc import Callable, Generator, Iterator
from typing import Any, NoReturn

import numpy as np

from jaxdata.data.columns import RowSpec
from jaxdata.host.graph.dataset import with_threads
from jaxdata.host.graph.executor import Executor
from jaxdata.host.graph.memory import AddressTables, to_numpy
from jaxdata.host.graph.pieces import Planned, batches
from jaxdata.host.runtime import tf, traced
from jaxdata.host.work import Work
from jaxdata.ops.base import Batch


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
    names = sorted(dataset.element_spec[0])
    specs = tf.nest.flatten(dataset.element_spec)
    kinds = {"output_types": [s.dtype for s in specs], "output_shapes": [s.shape for s in specs]}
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
    batches: Callable[[], Iterator[Batch]], dims: tuple[int, ...], spec: RowSpec
) -> Any:
    """A dataset of the batches `[*dims, ...]` that a Python function yields."""
    specs = {name: tf.TensorSpec((*dims, *row), dtype) for name, (row, dtype) in spec.items()}
    return tf.data.Dataset.from_generator(batches, output_signature=specs)


def _reader(work: Work) -> Any:
    def read(handles: dict[str, Any], rows: Batch) -> Batch:
        executor = Executor(work, handles)
        planned = tf.data.Dataset.from_tensors(Planned(rows, executor.draw(rows)))
        made = batches(executor, planned, tuple(rows["_index"].shape))
        return with_threads(made, work.threads).get_single_element()[0]

    return traced(read)
