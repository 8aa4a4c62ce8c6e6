"""Defines `Resident`, which makes batches on the devices from a copy of the data there."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxdata.data.columns import RowSpec, chunks
from jaxdata.data.table import MAX_ROWS
from jaxdata.device.placement import row_axes
from jaxdata.errors import whole_number
from jaxdata.io.progress import progress
from jaxdata.ops.base import JAX, Batch, Context, per_row
from jaxdata.ops.chain import Placed, run_ops
from jaxdata.ops.following import with_valid_boxes
from jaxdata.plan.alias import padded
from jaxdata.plan.backend import Tables
from jaxdata.plan.form import SEEDED, Form, of_slots
from jaxdata.plan.schedule import STEP_LIMIT

Contents = tuple[tuple[str, tuple[int, ...], np.dtype], ...]
"""The name, shape and dtype of each table in a packed array, in order."""


def pack(tables: Tables, multiple: int) -> tuple[np.ndarray, Contents]:
    """Lays tables of at most 32 bits end to end as uint32, padded to a multiple of `multiple`."""
    words = np.concatenate([table.astype(np.uint32).ravel() for table in tables.values()])
    contents = tuple((name, table.shape, table.dtype) for name, table in tables.items())
    return np.pad(words, (0, -len(words) % multiple)), contents


def unpack(words: jax.Array, contents: Contents) -> Tables:
    """Undoes `pack`."""
    tables, start = {}, 0
    for name, shape, dtype in contents:
        tables[name] = words[start : start + math.prod(shape)].reshape(shape).astype(dtype)
        start += math.prod(shape)
    return tables


@jax.transfer_guard_host_to_device("allow")
def upload(
    read: Callable[[int, range], dict[str, np.ndarray]],
    sizes: Sequence[int],
    spec: RowSpec,
    mesh: Mesh,
) -> dict[str, jax.Array]:
    """Puts each field of all sources on every device, end to end, as `[rows, values]`.

    `read(source, rows)` reads rows of the source with that number, which has `sizes[source]` rows.
    Each row is flattened, since an accelerator would pad an image's few channels to a whole tile.
    Up to 3% more rows of zeros follow, so that data of nearly the same size has the same shape.
    """
    rows = padded(sum(sizes))
    widths = {name: math.prod(field.shape) for name, field in spec.items()}
    row_bytes = sum(widths[name] * field.dtype.itemsize for name, field in spec.items())
    _require_room(sum(sizes), row_bytes, mesh.local_devices)
    copies = [
        {name: _zeros_on(device, (rows, widths[name]), spec[name].dtype) for name in spec}
        for device in mesh.local_devices
    ]
    with progress("Uploading", rows) as bar:
        for piece in chunks(rows, row_bytes):
            count = piece.stop - piece.start
            parts = [read(source, own) for source, own in _rows_within(piece, sizes)]
            chunk = {
                name: _joined([part.pop(name) for part in parts], count, widths[name], field.dtype)
                for name, field in spec.items()
            }
            # Without this wait, every chunk would queue up in the host's memory.
            copies = jax.block_until_ready([_insert(copy, chunk, piece.start) for copy in copies])
            bar.update(count)
    everywhere = NamedSharding(mesh, P())
    return {
        name: jax.make_array_from_single_device_arrays(
            (rows, widths[name]), everywhere, [copy[name] for copy in copies]
        )
        for name in spec
    }


@jax.transfer_guard_host_to_device("allow")
def on_every_device(values: np.ndarray, mesh: Mesh) -> jax.Array:
    """Copies an array that all hosts have to each device of the mesh, with no communication."""
    return jax.make_array_from_callback(values.shape, NamedSharding(mesh, P()), values.__getitem__)


def _rows_within(piece: slice, sizes: Sequence[int]) -> Iterator[tuple[int, range]]:
    """Yields each source that has rows in a piece of all sources end to end, with those rows."""
    for source, start in enumerate(itertools.accumulate(sizes[:-1], initial=0)):
        if rows := range(max(piece.start - start, 0), min(piece.stop - start, sizes[source])):
            yield source, rows


def _joined(parts: list[np.ndarray], rows: int, width: int, dtype: np.dtype) -> np.ndarray:
    """Lays the parts end to end as `[rows, width]`, with zeros after them."""
    parts = [part.reshape(len(part), width) for part in parts]
    if missing := rows - sum(map(len, parts)):
        parts.append(np.zeros((missing, width), dtype))
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _zeros_on(device: Any, shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    # With `device=` alone, JAX fills the array on the default device and then copies it over.
    with jax.default_device(device):
        return jnp.zeros(shape, dtype, device=device)


@functools.partial(jax.jit, donate_argnums=0)
def _insert(whole: Any, chunk: Any, start: jax.Array) -> Any:
    return jax.tree.map(
        lambda a, b: jax.lax.dynamic_update_slice_in_dim(a, b, start, 0), whole, chunk
    )


def _require_room(rows: int, row_bytes: int, devices: Sequence[Any]) -> None:
    free = min(_free_bytes(device, len(devices)) for device in devices)
    if padded(rows) * row_bytes > free or rows > MAX_ROWS:
        raise MemoryError(
            f"resident() needs {padded(rows) * row_bytes / 1e9:,.2f} GB on each device ({rows:,} "
            f"rows of {row_bytes:,} bytes), and {devices[0].device_kind} has {free / 1e9:,.2f} GB "
            "free. Use a subset, or stream the data with for_jit() or for_pmap()."
        )


def _free_bytes(device: Any, devices: int) -> float:
    if device.platform == "cpu":
        return psutil.virtual_memory().available / devices
    stats = device.memory_stats() or {}
    return stats.get("bytes_limit", np.inf) - stats.get("bytes_in_use", 0)


@dataclasses.dataclass(frozen=True, eq=False)
class ResidentProgram:
    """The static part of a `Resident`, which pipelines that differ in seed, weights or rows share.

    Attributes:
      ops: The host ops, and then the device ops.
      form: The arithmetic of the plan.
      pads: Whether a batch may hold padding.
      members: How many seeds `resident` was given, if any. The `SEEDED` tables have one row each.
      contents: What the packed tables are: the plan's, and the `offsets` of the sources' rows.
      context: What the ops know of the pipeline.
      shapes: The name of each field, with the shape of a row.
      sharding: How the rows of a batch are split.
    """

    ops: tuple[Placed, ...]
    form: Form
    pads: bool
    members: int | None
    contents: Contents
    context: Context
    shapes: tuple[tuple[str, tuple], ...]
    sharding: NamedSharding

    @functools.cached_property
    def global_batch(self) -> Any:
        """The compiled function `(data, tables, step, member) -> batch`."""
        rows = functools.partial(_device_rows, self, row_axes(self.sharding))
        mesh, spec = self.sharding.mesh, self.sharding.spec
        return jax.jit(
            jax.shard_map(rows, mesh=mesh, in_specs=P(), out_specs=spec, check_vma=False)
        )


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["_data", "_tables"],
    meta_fields=["_program", "_steps"],
)
@dataclasses.dataclass(frozen=True, eq=False)
class Resident:
    """A copy of a pipeline's data on each device, from which the devices make their own batches.

    `Pipeline.resident()` returns one. It is a pytree: pass it to a compiled function as an
    argument, with `in_axes=None` under `pmap` or `in_specs=P()` under `shard_map`. Closing over it
    would compile the data into the function, and is refused.

    >>> import jaxdata as jd
    >>> data = jd.Pipeline(jd.load("sample"), batch_size=64).resident()
    >>> labels_at = jax.jit(lambda data, step: data.batch_at(step)["label"])
    >>> labels_at(data, 7).shape
    (64,)
    """

    _data: dict[str, jax.Array]
    _tables: jax.Array
    _program: ResidentProgram
    _steps: range

    def __repr__(self) -> str:
        return f"Resident({', '.join(self._data)}; batches of {self._program.form.batch_size})"

    def batch_at(self, step: Any, *, axis_name: Any = None, member: Any = None) -> Batch:
        """Makes the batch of any step on the devices, with the host and device ops done.

        Args:
          step: An integer scalar, which may be traced, as in `jit` or `scan`.
          axis_name: Inside `pmap` or `shard_map`, the name or tuple of names of the mapped axes
            that split the rows. It is needed only where the sharding of `resident()` does not tell.
          member: After `resident(seeds=)`, the place in that list of the seed to use. It may be
            traced, as in `vmap`. A traced step or member that is out of range gives padding.

        Returns:
          A dict of JAX arrays with the values that `for_jit()` gives at that step. In `jit` or
          outside any transform, they are the global batch `[batch_size, ...]`. Inside `pmap` or
          `shard_map`, they are this device's rows, `[batch_size / devices, ...]`.

        >>> import jaxdata as jd
        >>> data = jd.Pipeline(jd.load("sample"), batch_size=64).resident()
        >>> data.batch_at(10**6)["image"].shape
        (64, 28, 28, 1)
        """
        program = self._program
        step = _checked("step", step, self._steps)
        if (member is None) != (program.members is None):
            raise ValueError(
                "batch_at needs member= if resident() was given seeds=, and takes none otherwise; "
                f"found member={member} for {program.members or 'no'} seeds."
            )
        member = None if member is None else _checked("member", member, range(program.members or 0))
        if len(self._tables) < sum(math.prod(shape) for _, shape, _ in program.contents):
            raise ValueError(
                "The resident data was split, and each device needs all of it. Pass it with "
                "in_specs=P() to shard_map, or in_axes=None to pmap."
            )
        if not _is_traced(self._data) and _is_traced([step, jax.lax.iota(np.int32, 1)]):
            raise ValueError(
                "The resident data would be compiled into your function as a constant. "
                "Pass the Resident as an argument (with in_axes=None under pmap)."
            )
        axis_name = _mapped_axes(program.sharding) if axis_name is None else axis_name
        if axis_name is None:
            with jax.transfer_guard("allow"):  # The step may have to be sent to the devices.
                return program.global_batch(self._data, self._tables, step, member)
        return _device_rows(program, axis_name, self._data, self._tables, step, member)


def _checked(name: str, number: Any, allowed: range) -> Any:
    """Checks the range of a number that is known, and the type of one that may be traced."""
    if isinstance(number, int | np.integer):
        return np.uint32(whole_number(name, number, allowed.start, allowed.stop - 1))
    if jnp.shape(number) or not jnp.issubdtype(jnp.result_type(number), jnp.integer):
        raise TypeError(f"{name} must be one integer, found {jax.typeof(number)}.")
    return number


def _mapped_axes(sharding: NamedSharding) -> tuple[str, ...] | None:
    """Returns the axes that split the rows, if this is inside `pmap` or `shard_map`."""
    mapped, own = set(jax.sharding.get_abstract_mesh().manual_axes), set(sharding.mesh.axis_names)
    if not mapped:
        return None
    if own <= mapped:
        return row_axes(sharding)
    if len(mapped) > 1 or mapped <= own - set(row_axes(sharding)):
        raise ValueError(
            f"It is not clear which of the mapped axes {sorted(mapped)} split the rows. "
            "Pass axis_name= to batch_at, or this mesh's sharding to resident()."
        )
    return tuple(mapped)


def _is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


@jax.numpy_rank_promotion("allow")
def _device_rows(
    program: ResidentProgram, axes: Any, data: Batch, packed: jax.Array, step: Any, member: Any
) -> Batch:
    axes = axes if isinstance(axes, tuple) else (axes,)
    ways, size = math.prod(map(jax.lax.axis_size, axes)), program.form.batch_size
    if size % ways:
        raise ValueError(f"batch_size={size} does not divide among the {ways} devices of {axes}.")
    tables = unpack(packed, program.contents)
    with jax.numpy_dtype_promotion("standard"):
        if ways > 1:
            share = size // ways
            tables = of_slots(JAX, tables, jax.lax.axis_index(axes) * share + np.arange(share))
        step = jnp.asarray(step).astype(jnp.uint32)
        if program.members:
            member = jnp.asarray(member).astype(jnp.uint32)
            tables |= {name: JAX.take(tables[name], member) for name in SEEDED}
            step = jnp.where(member < program.members, step, np.uint32(STEP_LIMIT))
        planned = program.form.rows(JAX, tables, step[None])
    batch = {name: values[0] for name, values in planned.items()}
    row = tables["offsets"][batch["_source"]] + batch["_index"]
    for name, shape in program.shapes:
        values = jnp.take(data[name], row, axis=0, mode="clip")
        if program.pads:
            values = jnp.where(per_row(batch["_mask"], values), values, jnp.zeros((), values.dtype))
        batch[name] = values.reshape(-1, *shape)
    return run_ops(program.ops, with_valid_boxes(batch, program.context), program.context)
