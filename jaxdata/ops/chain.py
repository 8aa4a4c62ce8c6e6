"""Runs a list of ops in JAX."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp

from jaxdata.ops.base import JAX, Batch, Context, Op, Run, field
from jaxdata.ops.resample import resample
from jaxdata.ops.window import compose, copy_window
from jaxdata.plan.draws import Draws


def runs(ops: Sequence[Op], first: int = 0) -> Iterator[Run]:
    """The ops with their places: adjacent window ops together, every other op alone.

    Draws go by an op's place in host and device ops together, counted from `first`, so moving
    the border between the two lists changes none.
    """
    placed = enumerate(ops, first)
    for windows, group in itertools.groupby(placed, lambda pair: pair[1].window is not None):
        run = list(group)
        yield from [run] if windows else ([pair] for pair in run)


def run_ops(ops: Sequence[Op], batch: Batch, context: Context, first: int = 0) -> Batch:
    """Applies `ops` to a batch with any leading dimensions."""
    if "_key" not in batch:
        raise ValueError(f"The batch has {list(batch)} but no '_key'. Pass it whole, as delivered.")
    leading = batch["_key"].shape[:-1]
    rows = math.prod(leading)
    flat = jax.tree.map(lambda x: x.reshape(rows, *x.shape[len(leading) :]), batch)
    flat = run_flat(ops, Draws(JAX, flat["_key"]), flat, context, first)
    return jax.tree.map(lambda x: x.reshape((*leading, *x.shape[1:])), flat)


@jax.numpy_rank_promotion("allow")
def run_flat(
    ops: Sequence[Op], draws: Draws, batch: Batch, context: Context, first: int = 0
) -> Batch:
    """Applies `ops` to a batch with one leading dimension."""
    for run in runs(ops, first):
        place, op = run[0]
        with blamed_on(run), jax.named_scope(f"jaxdata/{op.name.partition('(')[0]}"):
            if op.apply:
                batch = op.apply(draws.within(place), batch, context)
                continue
            image = field(batch, "image")
            size = image.shape[-3:-1]
            if op.resample:
                sizes = (jnp.full(len(image), n, jnp.uint32) for n in size)
                image = resample(image, op.resample(draws.within(place), *sizes))
            else:
                image = copy_window(image, compose(draws, run, *size))
            batch = {**batch, "image": image}
    return batch


@contextlib.contextmanager
def blamed_on(run: Run) -> Iterator[None]:
    """Puts the names of the ops in the errors that they raise."""
    names = ", ".join(op.name for _, op in run)
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{names}: {error}") from error
    except Exception as error:
        error.add_note(f"Raised by the op {names}.")
        raise
