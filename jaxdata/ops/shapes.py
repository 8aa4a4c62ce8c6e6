"""Works out what ops make of a row, without running them."""

from collections.abc import Sequence

import jax
import numpy as np

from jaxdata.data.columns import FieldSpec, RowSpec
from jaxdata.ops.base import JAX, Batch, Context
from jaxdata.ops.chain import Placed, run_ops
from jaxdata.plan.draws import Draws

_BOOKKEEPING = {
    "_index": FieldSpec((), np.dtype(np.int32)),
    "_source": FieldSpec((), np.dtype(np.int32)),
    "_mask": FieldSpec((), np.dtype(bool)),
    "_key": FieldSpec((2,), np.dtype(np.uint32)),
}


def abstract_batch(spec: RowSpec, rows: int) -> Batch:
    """The shapes and dtypes of a batch of such rows, with its bookkeeping fields."""
    fields = spec | _BOOKKEEPING
    return {k: jax.ShapeDtypeStruct((rows, *shape), dtype) for k, (shape, dtype) in fields.items()}


def instruction_words(op: Placed, image: FieldSpec) -> int:
    """How many numbers the instructions of a pixel op have for each image."""
    key, size = abstract_batch({}, 1)["_key"], image.shape[:2]
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        return jax.eval_shape(lambda x: op.kernel.instructions(Draws(JAX, x), *size), key).size


def spec_after(ops: Sequence[Placed], spec: RowSpec, context: Context) -> RowSpec:
    """The row that the ops make of a row of `spec`. Raises, naming the op, if one does not fit."""
    batch = jax.eval_shape(lambda b: run_ops(ops, b, context), abstract_batch(spec, 1))
    return {
        name: FieldSpec(batch[name].shape[1:], batch[name].dtype)
        for name in [*spec, *batch]
        if name in batch and name not in _BOOKKEEPING
    }
