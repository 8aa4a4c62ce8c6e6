"""Decides which rows of a batch each device holds, and sends them there, alone or in stacks.

That works only if all the processes of a job make the same batches, which is checked here too.
"""

import functools
import itertools
import json
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.profiler import TraceAnnotation
from jax.sharding import Mesh, NamedSharding, Sharding
from jax.sharding import PartitionSpec as P

from jaxdata.ops.base import Batch
from jaxdata.plan.hashing import words
from jaxdata.stream import STAGES, Timed


def from_all_hosts(values: np.ndarray) -> np.ndarray:
    """Stacks every process's `values` along a new first axis. Every process must call it."""
    with jax.transfer_guard("allow"):
        return np.asarray(multihost_utils.process_allgather(values))


def require_agreement(settings: dict[str, str]) -> None:
    """Raises on every process if any has other settings. Every process must call it."""
    if jax.process_count() == 1:
        return
    mine = np.array([words(json.dumps(value)) for value in settings.values()])
    differs = (from_all_hosts(mine) != mine).any(axis=-1)
    if differs.any():
        here = [f"{k} (here {settings[k]})" for k in itertools.compress(settings, differs.any(0))]
        raise ValueError(
            f"Process {jax.process_index()} disagrees with process(es) "
            f"{np.flatnonzero(differs.any(1)).tolist()} on {', '.join(here)}. Give every host the "
            "same data, arguments and start; per_host= sets how they divide the work."
        )


def stacked(
    batches: Iterator[Timed], count: int, step: int, rows_at: Callable[[int], Batch]
) -> Iterator[Timed]:
    """Turns `[blocks, rows, ...]` batches from `step` on into `[blocks, count, rows, ...]`.

    The last stack is filled up with batches of padding, whose bookkeeping fields `rows_at` gives.
    """
    try:
        while taken := list(itertools.islice(batches, count)):
            stack = [batch for batch, _ in taken]
            for late in range(step + len(stack), step + count):
                blank = {name: np.zeros_like(values) for name, values in stack[0].items()}
                stack.append(
                    blank | {k: x.reshape(blank[k].shape) for k, x in rows_at(late).items()}
                )
            step += count
            joined = {name: np.stack([batch[name] for batch in stack], 1) for name in stack[0]}
            yield joined, np.sum([seconds for _, seconds in taken], axis=0)
    finally:
        if close := getattr(batches, "close", None):
            close()


def split_over(devices: Any) -> NamedSharding:
    """Makes a sharding that splits the first dimension among the devices, as `pmap` expects."""
    return NamedSharding(Mesh(np.array(devices), ("i",)), P("i"))


def over_all_devices() -> NamedSharding:
    """Makes the default sharding, over the mesh of `jax.set_mesh` or else over all devices."""
    mesh = jax.sharding.get_mesh()
    return split_over(jax.devices()) if mesh.empty else NamedSharding(mesh, P(mesh.axis_names))


def row_sharding(sharding: Any, batch_size: int) -> NamedSharding:
    """Checks a user's sharding of batches. By default, rows are split over all devices."""
    is_unnamed = isinstance(sharding, Sharding) and not isinstance(sharding, NamedSharding)
    if is_unnamed and sharding.num_devices == 1:
        (sharding,) = sharding.device_set
    if sharding is None or isinstance(sharding, jax.Device):
        sharding = over_all_devices() if sharding is None else split_over([sharding])
    if not isinstance(sharding, NamedSharding):
        raise TypeError(f"sharding must be a NamedSharding or a device, found {sharding!r}.")
    if any(axis is not None for axis in tuple(sharding.spec)[1:]):
        raise ValueError(
            f"sharding has {sharding.spec}, but only the rows of a batch can be split. "
            f"Use P({sharding.spec[0]!r}) and reshard the images inside your step."
        )
    sharding = sharding.update(spec=P(*tuple(sharding.spec)[:1]))
    ways = math.prod(sharding.mesh.shape[axis] for axis in row_axes(sharding))
    if batch_size % ways:
        raise ValueError(
            f"batch_size={batch_size} does not divide among {ways} devices. "
            f"Use a multiple of {ways}."
        )
    return sharding


def row_axes(sharding: NamedSharding) -> tuple[str, ...]:
    """Returns the mesh axes that split the rows."""
    axes = sharding.spec[0] if len(sharding.spec) else None
    return () if axes is None else axes if isinstance(axes, tuple) else (axes,)


class Placement:
    """Sends this host's rows to its devices, and runs the device ops there.

    The ops run as a program of this host alone, with no communication, so a thread can launch
    them in any order relative to the user's collectives.
    """

    def __init__(
        self,
        starts: dict[Any, int],
        rows: int,
        on_device: Sequence[Callable[[Batch], Batch] | None],
        for_pmap: bool,
        stacked: bool,
    ) -> None:
        """Gives each local device `rows` adjacent slots of the batch, from `starts[device]` on.

        Devices with the same start hold replicas, and the host makes those rows only once. The host
        gives `[blocks, rows, ...]`, or `[blocks, steps, rows, ...]` if `stacked`. `on_device` has
        the ops of each source, if any. A batch gets those of the source of its first row.
        """
        blocks = sorted(set(starts.values()))
        self.slots = (np.array(blocks)[:, None] + np.arange(rows)).ravel()
        self.host_dims = (len(blocks), rows)
        self._devices, self._for_pmap = list(starts), for_pmap
        self._blocks = [blocks.index(start) for start in starts.values()]
        self._axis = int(stacked and not for_pmap)  # The axis that is split among the devices.
        spec = P(*[None] * self._axis, "i")
        self._local = split_over(self._devices).update(spec=spec)

        @functools.cache
        def compiled(ops: Callable[[Batch], Batch]) -> Callable[[Batch], Batch]:
            run = functools.partial(each_step, ops, int(for_pmap)) if stacked else ops
            rows_only = {"in_specs": spec, "out_specs": spec, "check_vma": False}
            return jax.jit(jax.shard_map(run, mesh=self._local.mesh, **rows_only))  # type: ignore[call-overload]

        self._ops = [compiled(ops) if ops else dict for ops in on_device]

    def deliver(
        self, batches: Iterator[Timed], whole: tuple[NamedSharding, int] | None
    ) -> Iterator[Timed]:
        """Yields each batch on the devices, with the seconds that it spent in each stage.

        For `pmap`, the arrays are `[local devices, rows, ...]`. Otherwise `whole` gives a sharding
        and a batch size, and they are global arrays `[batch size, ...]`. A stack's steps come
        just before the rows.
        """
        costs = None
        while True:
            with TraceAnnotation("jaxdata/host"):
                batch, seconds = next(batches, (None, None))
            if batch is None or seconds is None:
                return
            ops = self._ops[batch["_source"].flat[0]]
            if costs is None:
                costs = self._time_stages(ops, batch)
            # Waiting for a device here would also wait for the training steps queued on it.
            with TraceAnnotation("jaxdata/transfer", **dict(zip(STAGES, seconds, strict=False))):
                batch = self._transfer(batch)
            with TraceAnnotation("jaxdata/augment"):
                batch = ops(batch)
            if whole:
                batch = {
                    name: _assemble(local, self._axis, *whole) for name, local in batch.items()
                }
            yield batch, costs + np.append(seconds, 0)

    def _time_stages(self, ops: Callable[[Batch], Batch], batch: Batch) -> np.ndarray:
        """Times the transfer and the device ops once, before training keeps the devices busy."""
        jax.block_until_ready(ops(self._transfer(batch)))  # This call compiles.
        began = time.perf_counter()
        batch = jax.block_until_ready(self._transfer(batch))
        sent = time.perf_counter()
        jax.block_until_ready(ops(batch))
        return np.array([0, 0, time.perf_counter() - sent, sent - began])

    def _transfer(self, batch: Batch) -> Batch:
        return {name: self._put(blocks) for name, blocks in batch.items()}

    def _put(self, blocks: np.ndarray) -> jax.Array:
        if self._axis or self._blocks != list(range(len(blocks))):
            shards = [blocks[b : b + 1] if self._for_pmap else blocks[b] for b in self._blocks]
            shape = list(shards[0].shape)
            shape[self._axis] *= len(shards)
            on_devices = jax.device_put(shards, self._devices)
            return jax.make_array_from_single_device_arrays(tuple(shape), self._local, on_devices)
        return jax.device_put(
            blocks if self._for_pmap else blocks.reshape(-1, *blocks.shape[2:]), self._local
        )


def each_step(on_device: Callable[[Batch], Batch], axis: int, stack: Batch) -> Batch:
    """Runs the ops on one step at a time, so that they need no more memory than without a stack."""
    made = jax.lax.map(on_device, jax.tree.map(lambda x: x.swapaxes(0, axis), stack))
    return jax.tree.map(lambda x: x.swapaxes(0, axis), made)


def _assemble(local: jax.Array, axis: int, sharding: NamedSharding, batch_size: int) -> jax.Array:
    """Presents this host's buffers as its shards of one global array, without copying them."""
    sharding = sharding.update(spec=P(None, *sharding.spec)) if axis else sharding
    if local.sharding == sharding:
        return local
    shape = (*local.shape[:axis], batch_size, *local.shape[axis + 1 :])
    shards = [shard.data for shard in local.addressable_shards]
    return jax.make_array_from_single_device_arrays(shape, sharding, shards)
