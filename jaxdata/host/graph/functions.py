"""Runs users' TensorFlow functions in the graph."""

from typing import Any

import numpy as np

from jaxdata.data.columns import FieldSpec, RowSpec, is_number
from jaxdata.host.runtime import TENSORFLOW, tf
from jaxdata.host.steps import MapExamples, one_copy, with_copies
from jaxdata.ops.base import Batch
from jaxdata.ops.chain import Placed
from jaxdata.ops.nesting import copy_draws, the_image
from jaxdata.plan.draws import Draws

_SHOWN = ("_index", "_source")


def result_spec(op: Placed, spec: RowSpec) -> RowSpec:
    """Traces the op's function, and returns the row that it makes of a row of `spec`."""
    given = {"image": one_copy(spec[op.field], op.copies)} if op.copies else spec
    example = _signature(given) | dict.fromkeys(_SHOWN, tf.TensorSpec((), tf.int32))
    traced = _function(op).get_concrete_function(tf.TensorSpec([2], tf.int32), example)
    graph = traced.graph.as_graph_def()
    kinds = {node.op for node in graph.node}
    kinds |= {node.op for function in graph.library.function for node in function.node_def}
    if any("PyFunc" in kind for kind in kinds):
        raise ValueError(
            "it calls back into Python, which stalls the graph. Use TensorFlow ops only, or run "
            "the function with ops.numpy."
        )
    if stateful := sorted(filter(_draws_from_hidden_state, kinds)):
        raise ValueError(
            f"it uses TensorFlow's stateful random ops ({', '.join(stateful)}), so one seed would "
            "give different batches in each run. Pass the function's seed to the stateless forms, "
            "such as tf.image.stateless_random_flip_left_right or tf.random.stateless_uniform."
        )
    result = {}
    for name, tensor in traced.structured_outputs.items():
        dtype = np.dtype(tensor.dtype.as_numpy_dtype)
        if not tensor.shape.is_fully_defined() or not is_number(dtype) or dtype.itemsize > 4:
            raise ValueError(
                f"it returned {name!r} as {tensor.dtype.name} {tensor.shape}. Every field needs a "
                "fixed shape (see tf.ensure_shape) and numbers of at most 32 bits."
            )
        result[name] = FieldSpec(tuple(tensor.shape), dtype)
    return spec | {op.field: with_copies(the_image(result), op.copies)} if op.copies else result


def map_examples(step: MapExamples, batch: Batch, rows: Batch) -> Batch:
    """Runs the function on each example of a batch, or on each copy in a view."""
    op, function = step.op, _function(step.op)
    root = copy_draws(Draws(TENSORFLOW, rows["_key"]), op.copies)
    seeds = tf.bitcast(op.draws(root).bits("key", (2,)), tf.int32)

    def mapped(examples: Batch, spec: RowSpec) -> Batch:
        return tf.map_fn(
            lambda pair: function(*pair), (seeds, examples), fn_output_signature=_signature(spec)
        )

    if not op.copies:
        return mapped(batch | {name: rows[name] for name in _SHOWN}, step.spec)
    copies, result = batch[op.field], one_copy(step.spec[op.field], op.copies)
    examples = {name: tf.repeat(rows[name], op.copies) for name in _SHOWN}
    examples["image"] = tf.reshape(copies, (-1, *copies.shape[2:]))
    made = mapped(examples, {"image": result})["image"]
    return batch | {op.field: tf.reshape(made, (*copies.shape[:2], *result.shape))}


def _function(op: Placed) -> Any:
    # AutoGraph is for the user's function alone. It would only be in the way in the wrapper.
    inner = tf.function(op.kernel.function)
    if op.copies:
        return inner
    return tf.function(lambda seed, x: op.on_field(lambda e: inner(seed, e), x), autograph=False)


def _draws_from_hidden_state(kind: str) -> bool:
    words = (
        "Random",
        "TruncatedNormal",
        "Multinomial",
        "SampleDistorted",
        "Rng",
        "StatefulUniform",
    )
    return not kind.startswith("Stateless") and any(word in kind for word in words)


def _signature(spec: RowSpec) -> dict[str, Any]:
    return {name: tf.TensorSpec(shape, dtype) for name, (shape, dtype) in spec.items()}
