"""Ops that run a user's function, written in JAX, TensorFlow or NumPy."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax

from jaxdata.errors import whole_or_none
from jaxdata.ops.base import Batch, Context, Kernel, Op, factory
from jaxdata.ops.kernels import InJax, InNumPy, InTensorFlow
from jaxdata.plan.draws import Draws
from jaxdata.plan.schedule import BOOKKEEPING

Function = Callable[[Any, Batch], Batch]


def as_ops(where: str, ops: Iterable[Op | Function]) -> tuple[Op, ...]:
    """Checks a list of ops, and wraps each plain function in it with `per_example`."""
    if isinstance(ops, Op | str) or not isinstance(ops, Iterable):
        raise TypeError(f"{where} must be a list of ops, such as [ops.flip()]; found {ops!r}.")
    ops = tuple(ops)
    for op in ops:
        if getattr(op, "is_factory", False):
            name = getattr(op, "__name__", "")
            raise TypeError(f"{where} holds ops.{name} itself. Call it: ops.{name}(...).")
        if not (isinstance(op, Op) or callable(op)):
            raise TypeError(
                f"{where} holds {op!r}. Give an op or a function (key, example) -> example."
            )
    return tuple(op if isinstance(op, Op) else per_example(op) for op in ops)


@factory
def per_example(function: Function) -> Kernel:
    """Makes a device op that maps the JAX function `(key, example) -> example` over the rows."""

    def apply(draws: Draws, batch: Batch, _: Context) -> Batch:
        return _merged(batch, jax.vmap(function)(_keys(draws), batch))

    return InJax(apply, custom=True)


@factory
def per_batch(function: Function, *, group: int | None = None) -> Kernel:
    """Runs a JAX function on many rows at once.

    Args:
      function: `(key, batch) -> batch`. `key` is a JAX random key, and `batch` is a dict of `[rows,
        ...]` arrays. The result must have the same number of rows.
      group: How many adjacent rows the function sees at a time. By default it sees all the rows on
        a device. Give a group if the function combines rows or uses its key, so that the number of
        devices cannot change its result.

    Returns:
      An op for `device`, on pixels of any dtype. The batch has the fields that the function
      returns.

    >>> import numpy as np, jaxdata as jd
    >>> def centre(key, batch):
    ...     return {"score": batch["score"] - batch["score"].mean()}
    >>> data = jd.from_arrays(score=np.float32([1, 3, 10, 20]))
    >>> pairs = jd.Pipeline(data, batch_size=4, shuffle=False, device=[per_batch(centre, group=2)])
    >>> pairs.on_device(pairs.batch_at(0))["score"].tolist()
    [-1.0, 1.0, -5.0, 5.0]
    """
    group = whole_or_none("group", group, 1)

    def apply(draws: Draws, batch: Batch, _: Context) -> Batch:
        size = group or len(draws.key)
        grouped = jax.vmap(function)(_keys(draws)[::size], in_groups(batch, size))
        for name, values in _fields(grouped).items():
            if values.shape[1:2] != (size,):
                raise ValueError(
                    f"it returned {name!r} with shape {values.shape[1:]} for {size} rows."
                )
        return _merged(batch, jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), grouped))

    return InJax(apply, custom=True, rows_together=lambda _: group)


@factory
def tensorflow(function: Function) -> Kernel:
    """Runs a TensorFlow function on each example, inside the host's tf.data graph.

    Stateful random ops, such as `tf.image.random_flip_left_right`, are refused, because one seed
    would give different batches each time.

    Args:
      function: `(seed, example) -> example`. `seed` is an int32 `[2]` for the
        `tf.random.stateless_*` functions. `example` is a dict of one row's tensors, with `_index`
        and `_source`. Text and ragged fields are not in it, and reach the batch unchanged. Each
        field of the result must have a fixed shape, and numbers of at most 32 bits.

    Returns:
      An op for `host`, where pixels are uint8 unless an earlier function has converted them.
    """
    if not callable(function):
        raise TypeError(f"give a function (seed, example) -> example; found {function!r}.")
    return InTensorFlow(lambda seed, example: _merged({}, function(seed, example)))


@factory
def numpy(function: Function) -> Kernel:
    """Runs a Python function on each example, such as a tokenizer or albumentations.

    It runs on threads after the tf.data graph, so it comes last in `host`, and must be safe to call
    from several threads. It is also called on a few rows when the pipeline is built, to see what it
    returns. It is never called on padding. Draw only from `rng`, and the result is then the same on
    any number of threads.

    Args:
      function: `(rng, example) -> example`. `rng` is a `np.random.Generator` that depends only on
        the seed, the step and the row's slot. `example` is a dict of one row's fields, with text
        as `str`, and with `_index` and `_source`. The result is a dict of text, bytes, or numbers
        that have the same shape in every row.

    Returns:
      An op for `host`. The batch has the fields that the function returns.

    >>> import jaxdata as jd
    >>> def count_words(rng, example):
    ...     return {"words": len(example["caption"].split())}
    >>> data = jd.from_arrays(caption=["a cat", "a big dog"])
    >>> counted = jd.Pipeline(data, batch_size=2, shuffle=False, host=[numpy(count_words)])
    >>> counted.batch_at(0)["words"].tolist()
    [2, 3]
    """
    if not callable(function):
        raise TypeError(f"give a function (rng, example) -> example; found {function!r}.")
    return InNumPy(function)


def in_groups(tree: Any, size: int) -> Any:
    """Reshapes each array of a pytree from `[rows, ...]` to `[rows // size, size, ...]`."""
    rows = len(jax.tree.leaves(tree)[0])
    if rows % size:
        raise ValueError(
            f"it works on groups of {size} rows, and a batch or a device's share of it has {rows}. "
            "Change the batch size, or pass a group= that divides it."
        )
    return jax.tree.map(lambda x: x.reshape(rows // size, size, *x.shape[1:]), tree)


def _keys(draws: Draws) -> jax.Array:
    """Returns one JAX random key for each row."""
    return jax.random.wrap_key_data(draws.bits("key", (2,)), impl="threefry2x32")


def _fields(result: Any) -> Batch:
    """Checks a function's result, and drops `_index`, `_key` and the like, which it may not set."""
    if not isinstance(result, Mapping) or not all(hasattr(x, "shape") for x in result.values()):
        raise ValueError(
            f"it returned {type(result).__name__}. Return a flat dict of arrays, such as "
            "{**example, 'image': new_image}."
        )
    return {name: values for name, values in result.items() if name not in BOOKKEEPING}


def _merged(batch: Batch, result: Any) -> Batch:
    """Returns a function's result with the bookkeeping fields of the batch that it was given."""
    return _fields(result) | {name: batch[name] for name in BOOKKEEPING if name in batch}
