"""Copies sources to the devices, a few rows at a time."""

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
from jaxdata.io.progress import progress
from jaxdata.plan.alias import padded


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
