"""Runs the graph, and hands its batches to Python as NumPy arrays."""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from jaxdata.host import graph
from jaxdata.host.memory import to_numpy
from jaxdata.host.runtime import tf
from jaxdata.host.stages import Stages
from jaxdata.ops.base import Batch


def stream(
    dataset: Any, explain: Callable[[int, str], NoReturn]
) -> Iterator[tuple[Batch, np.ndarray]]:
    """Starts a dataset of `graph.batches`. Its threads end when the iterator is closed or dropped.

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

    def pull(iterator: Any) -> Iterator[tuple[Batch, np.ndarray]]:
        # Named now: if this is closed as Python exits, the module's names are gone.
        done, ended, failed = 0, tf.errors.OutOfRangeError, tf.errors.InvalidArgumentError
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


def reader(stages: Stages, explain: Callable[[Batch, str], NoReturn]) -> Callable[[Batch], Batch]:
    """A function from the bookkeeping fields of `[N]` rows to their batch."""

    @tf.function(autograph=False)
    def read(rows: Batch) -> Batch:
        planned = tf.data.Dataset.from_tensors(rows | stages.draw(rows["_key"], stages.sizes(rows)))
        return graph.batches(stages, planned, tuple(rows["_index"].shape)).get_single_element()[0]

    def read_numpy(rows: Batch) -> Batch:
        try:
            with tf.device("CPU"):
                return tf.nest.map_structure(
                    to_numpy, read(tf.nest.map_structure(tf.constant, rows))
                )
        except tf.errors.InvalidArgumentError as error:
            message = error.message
        explain(rows, message)

    return read_numpy
