"""Defines `DeviceProgram`, which checks a pipeline's device ops against its rows and runs them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdata.data.columns import FieldSpec, RowSpec, is_fixed, require_fixed
from jaxdata.errors import warn_once
from jaxdata.ops import chain
from jaxdata.ops.base import Batch, Context, field
from jaxdata.ops.chain import Placed, abstract_batch


class DeviceProgram:
    """Runs the device ops in JAX. Building it checks that they fit the host's rows, `spec`."""

    def __init__(self, ops: Sequence[Placed], spec: RowSpec, context: Context) -> None:
        self.ops, self.spec, self._context = ops, spec, context
        self._compiled = jax.jit(self._apply)
        for op, _ in chain.leaves(ops):
            if op.field in spec and not op.kernel.custom:
                require_fixed({op.field: spec[op.field]}, op.name)
        self.result = self.check_share(context.batch_size)

    def check_share(self, rows: int) -> Batch:
        """Raises unless the ops work on this many rows at a time, and returns their shapes."""
        fixed = {name: row for name, row in self.spec.items() if is_fixed(row)}
        return jax.eval_shape(self._compiled, abstract_batch(fixed, rows))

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


@dataclasses.dataclass(frozen=True)
class DeviceBySource:
    """Runs the device ops on a batch with the program of its source. `programs` has one for each.

    They are all the same, unless each batch of the mix comes from one source.
    """

    programs: tuple[DeviceProgram, ...]

    @functools.cached_property
    def distinct(self) -> list[DeviceProgram]:
        return list(dict.fromkeys(self.programs))

    def require_one_shape(self, user: str, fix: str) -> None:
        """Raises unless the batches of all sources have one shape, before and after the ops."""
        first = self.programs[0]
        for place, program in enumerate(self.programs):
            pairs = (first.spec, program.spec), (_row(first.result), _row(program.result))
            for one, other in pairs:
                for name in (name for name in one | other if one.get(name) != other.get(name)):
                    raise ValueError(
                        f'{user} needs batches of one shape, but in this mix with rounding="step" '
                        f"{name!r} is {one.get(name, 'missing')} in source 0 and "
                        f"{other.get(name, 'missing')} in source {place}. {fix}"
                    )

    def __call__(self, batch: Batch) -> Batch:
        """Applies the ops. The batch's shape tells which, and where it does not, `_source` does."""
        if len(self.distinct) == 1 or "_key" not in batch:
            return self.distinct[0](batch)
        leading = np.ndim(batch["_key"]) - 1
        shapes = {name: x.shape[leading:] for name, x in batch.items() if hasattr(x, "shape")}
        fitting = [program for program in self.distinct if _takes(program, shapes)]
        if len(fitting) == 1:
            return fitting[0](batch)
        source = field(batch, "_source")
        is_traced = isinstance(source, jax.core.Tracer)
        if not is_traced and getattr(source, "is_fully_addressable", True):
            fitting = list(dict.fromkeys(self.programs[n] for n in np.unique(source)))
        first, *others = fitting or self.distinct
        made = first(batch)
        for program in others:
            own = np.array([x is program for x in self.programs])
            made = _replaced(made, program(batch), jnp.asarray(own)[source])
        return made


def _row(batch: Batch) -> RowSpec:
    leaves = jax.tree.leaves_with_path(batch)
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): FieldSpec(x.shape[1:], x.dtype)
        for path, x in leaves
    }


def _takes(program: DeviceProgram, shapes: dict[str, tuple[int, ...]]) -> bool:
    """Tells whether rows of these shapes may be of the program's source."""
    return all(shapes.get(k, x.shape) == x.shape for k, x in program.spec.items() if is_fixed(x))


def _replaced(batch: Batch, other: Batch, rows: Any) -> Batch:
    """Returns the batch with the other one's values in some rows."""
    if _row(batch) != _row(other):
        raise ValueError(
            "on_device cannot tell the shape of its result: the sources' batches look alike, and "
            "ops.only in device= gives them different shapes. Call it outside your compiled "
            "function, use for_jit(), or move those ops to host=."
        )
    return jax.tree.map(
        lambda x, y: jnp.where(jnp.expand_dims(rows, range(rows.ndim, x.ndim)), y, x), batch, other
    )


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
