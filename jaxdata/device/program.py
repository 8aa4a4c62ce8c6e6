"""Defines `DeviceProgram`, which checks a pipeline's device ops against its rows and runs them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdata.data.columns import RowSpec, is_fixed, require_fixed
from jaxdata.errors import warn_once
from jaxdata.ops import chain
from jaxdata.ops.base import Batch, Context
from jaxdata.ops.chain import Placed, abstract_batch


class DeviceProgram:
    """Runs the device ops in JAX. Building it checks that they fit the host's rows, `spec`."""

    def __init__(self, ops: Sequence[Placed], spec: RowSpec, context: Context) -> None:
        self.ops, self.spec, self._context = ops, spec, context
        self._compiled = jax.jit(self._apply)
        for op, _ in chain.leaves(ops):
            if op.field in spec and not op.kernel.custom:
                require_fixed({op.field: spec[op.field]}, op.name)
        self.check_share(context.batch_size)

    def check_share(self, rows: int) -> None:
        """Raises unless the ops work on this many rows at a time."""
        fixed = {name: field for name, field in self.spec.items() if is_fixed(field)}
        jax.eval_shape(self._compiled, abstract_batch(fixed, rows))

    def warn_if_slow_on(self, device: Any) -> None:
        """Warns of an op that suits this device badly, and that the host could run instead."""
        slow = [op for op, _ in chain.leaves(self.ops) if op.kernel.warps]
        if slow and device.platform == "tpu":
            warn_once(
                f"{slow[0].name} warps images, which takes a gather for each pixel, and a TPU is "
                'slow at those. Move the policy to host=, or give the recipe augment_on="host".'
            )

    def __call__(self, batch: Batch) -> Batch:
        """Applies the ops to a batch with any leading dimensions."""
        objects = [k for k, x in batch.items() if isinstance(x, np.ndarray) and x.dtype == object]
        require_fixed({k: x for k, x in self.spec.items() if k in objects}, "on_device")
        return self._compiled(batch)

    def _apply(self, batch: Batch) -> Batch:
        apply = functools.partial(chain.run_ops, self.ops, context=self._context)
        sharding = jax.typeof(batch.get("_key", 0)).sharding
        if any(axis is not None for axis in sharding.spec):
            # On explicit mesh axes, every op would have to state the sharding of its result.
            # Running the ops on each device's own rows avoids that.
            rows = jax.P(*tuple(sharding.spec)[:-1])
            return jax.shard_map(
                apply, mesh=sharding.mesh, in_specs=rows, out_specs=rows, check_vma=False
            )(batch)
        if np.ndim(batch.get("_key", 0)) > 2 and _may_be_sharded():
            return _keeping_axes(apply, batch, chain.rows_together(self.ops, self._context))
        return apply(batch)


def _may_be_sharded() -> bool:
    """Tells whether the compiler may split the traced arrays. Within `shard_map` it may not."""
    return not jax.sharding.get_abstract_mesh().are_all_axes_manual and jax.device_count() > 1


def _keeping_axes(apply: Callable[[Batch], Batch], batch: Batch, group: int | None) -> Batch:
    """Maps `apply` over groups of adjacent rows, without merging the batch's leading axes.

    Any of those axes may be sharded, and tracing cannot tell which. Merging a sharded axis into the
    one before it would make the compiler gather all rows on every device. So axes are merged only
    where a group spans them. A `group` of None stands for all rows.
    """
    leading = batch["_key"].shape[:-1]
    if group is None or math.prod(leading) % group:
        group = math.prod(leading)
    kept = max(n for n in range(len(leading)) if math.prod(leading[n:]) % group == 0)
    grouped = (*leading[:kept], math.prod(leading[kept:]) // group, group)
    for _ in grouped[:-1]:
        apply = jax.vmap(apply)
    result = apply(jax.tree.map(lambda x: x.reshape(grouped + x.shape[len(leading) :]), batch))

    def restored(x: jax.Array) -> jax.Array:
        x = x.reshape(leading + x.shape[len(grouped) :])
        # This holds for every row. Depending on it makes the compiler shard the result like `_key`.
        always = jnp.expand_dims((batch["_key"][..., 0] | 1) > 0, range(len(leading), x.ndim))
        return jnp.where(always, x, jnp.zeros_like(x))

    return jax.tree.map(restored, result)
