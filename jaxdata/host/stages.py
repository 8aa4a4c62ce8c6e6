"""The host's work on one batch, as TensorFlow ops."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdata.host.memory import address_table
from jaxdata.host.runtime import TENSORFLOW, kernels, tf
from jaxdata.ops.base import Batch, Op, Run
from jaxdata.ops.window import compose
from jaxdata.plan.draws import Draws
from jaxdata.plan.schedule import BOOKKEEPING
from jaxdata.sources.source import Source
from jaxdata.sources.table import FieldSpec

Spec = dict[str, FieldSpec]


class Stages:
    """Reads planned rows and applies the host ops. `specs[i]` is a row before `runs[i]`."""

    def __init__(
        self, sources: Sequence[Source], runs: Sequence[Run], specs: Sequence[Spec]
    ) -> None:
        self.runs, self.specs = runs, specs
        self.tables = {field: address_table(sources, field) for field in specs[0]}

    def draw(self, key: Any) -> Batch:
        """The windows of `[N]` rows. They need only keys, so the plan draws them for many steps."""
        return {
            f"_window{number}": compose(Draws(TENSORFLOW, key), run, *spec["image"].shape[:2]).table  # type: ignore[arg-type]
            for number, (run, spec) in enumerate(zip(self.runs, self.specs, strict=False))
            if run[0][1].window
        }

    def read(self, rows: Batch, fields: Sequence[str]) -> tuple[Batch, int]:
        """Gathers `fields`. Also returns how many runs that did: the first, if it is a window."""
        fused = "_window0" in rows
        batch = {}
        for field in fields:
            windowed = fused and field == "image"
            shape, dtype = self.specs[windowed][field]
            window = rows["_window0"] if windowed else np.empty(0, np.int32)
            batch[field] = self.gather(field, rows, shape, dtype, window)
        return batch, int(fused)

    def gather(self, field: str, rows: Batch, shape: tuple, dtype: np.dtype, window: Any) -> Any:
        """One field of the planned rows, as it is stored or through a window."""
        source, index = rows["_source"], rows["_index"]
        shape = (math.prod(index.shape), *shape)
        table = self.tables[field]
        return _shaped(
            kernels.jaxdata_gather(table, source, index, window, shape, dtype=dtype), shape
        )

    def augment(self, batch: Batch, rows: Batch, done: int) -> Batch:
        """Applies the runs from number `done` on."""
        for number in range(done, len(self.runs)):
            place, op = self.runs[number][0]
            if op.window:
                shape = (batch["image"].shape[0], *self.specs[number + 1]["image"].shape)
                image = kernels.jaxdata_window(batch["image"], rows[f"_window{number}"], shape)
                batch = {**batch, "image": _shaped(image, shape)}
            else:
                batch = _map_examples(op, place, batch, rows, self.specs[number + 1])
        return batch


def result_spec(op: Op, spec: Spec) -> Spec:
    """The row that a TensorFlow op makes of a row of `spec`."""
    example = {name: tf.TensorSpec(shape, dtype) for name, (shape, dtype) in spec.items()}
    example |= {name: tf.TensorSpec((), tf.int32) for name in ("_index", "_source")}
    traced = tf.function(op.tensorflow).get_concrete_function(tf.TensorSpec([2], tf.int32), example)
    calls = traced.graph.as_graph_def()
    nodes = [*calls.node, *(node for f in calls.library.function for node in f.node_def)]
    if any("PyFunc" in node.op for node in nodes):
        raise ValueError(
            "it calls back into Python, which stalls the graph. Use TensorFlow ops only."
        )
    result = {}
    for name, tensor in traced.structured_outputs.items():
        dtype = np.dtype(tensor.dtype.as_numpy_dtype)
        if not tensor.shape.is_fully_defined() or dtype.kind not in "biuf" or dtype.itemsize > 4:
            raise ValueError(
                f"it returned {name!r} as {tensor.dtype.name} {tensor.shape}. Every field needs a "
                "fixed shape (see tf.ensure_shape) and numbers of at most 32 bits."
            )
        result[name] = FieldSpec(tuple(tensor.shape), dtype)
    return result


def _map_examples(op: Op, place: int, batch: Batch, rows: Batch, spec: Spec) -> Batch:
    function = tf.function(op.tensorflow)
    seeds = tf.bitcast(Draws(TENSORFLOW, rows["_key"]).within(place).bits("key", (2,)), tf.int32)
    examples = batch | {name: rows[name] for name in BOOKKEEPING[:2]}
    signature = {name: tf.TensorSpec(shape, dtype) for name, (shape, dtype) in spec.items()}
    return tf.map_fn(lambda pair: function(*pair), (seeds, examples), fn_output_signature=signature)


def _shaped(tensor: Any, shape: tuple) -> Any:
    tensor.set_shape(shape)
    return tensor
