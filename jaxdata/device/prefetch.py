"""Defines `prefetch`, which sends any iterable's batches to the devices in the background."""

import contextlib
import itertools
import math
import time
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.profiler import TraceAnnotation
from jax.sharding import PartitionSpec as P
from jax.sharding import Sharding

from jaxdata.background import Background
from jaxdata.device.placement import from_all_hosts, over_all_devices, split_over
from jaxdata.stream import STAGES, Stream, Timed, continued_through


class Share(NamedTuple):
    """The slots of each batch that a stream delivers, as `[*dims, ...]`.

    `open(slots, dims, step)` makes a stream of other slots of the same batches.
    """

    batch_size: int
    slots: np.ndarray
    dims: tuple[int, ...]
    open: Callable[[np.ndarray, tuple[int, ...], int], Stream]


class HostStream(Stream):
    """A stream of `Pipeline.as_numpy`, which knows which share of the global batch it has."""

    share: Share


def prefetch(batches: Iterable[Any], sharding: Any = None) -> Stream:
    """Puts NumPy pytrees on the devices ahead of the loop that uses them.

    A thread reads the iterable, under the settings that JAX has at this call, such as
    `jax.enable_x64()`. An error in the iterable is raised by the stream, after the earlier batches.

    Args:
      batches: An iterable of pytrees of numbers, usually arrays `[rows, ...]`. It may reuse its
        buffers. On several hosts, each gives the rows that its devices hold. Hosts that hold the
        same rows must give the same values, which is checked on the first batch. A stream of
        `Pipeline.as_numpy` gives the rows of `for_jit`, under any sharding.
      sharding: A `jax.sharding.Sharding` or one device. By default, the first dimension is split
        over the mesh of `jax.set_mesh`, or else over all devices. Scalars are replicated.

    Returns:
      A `Stream` of the same pytrees as JAX arrays: `[rows, ...]` on one host, and with the rows of
      all hosts on several. It has a `state()` only if `batches` is a pipeline's stream.

    >>> with prefetch({"x": np.full((8, 3), step)} for step in range(2)) as stream:
    ...     [(batch["x"].shape, int(batch["x"][0, 0])) for batch in stream]
    [((8, 3), 0), ((8, 3), 1)]
    """
    if sharding is None:
        sharding = over_all_devices()
    elif isinstance(sharding, jax.Device):
        sharding = split_over([sharding])
    if not isinstance(sharding, Sharding):
        raise TypeError(
            f"sharding must be a jax.sharding.Sharding or a device, found {sharding!r}."
        )
    rows = None
    if not sharding.is_fully_addressable:
        if isinstance(batches, HostStream):
            batches, rows = _with_rows_of(sharding, batches)
        elif not isinstance(batches, Stream) and _has_replicas_on_other_hosts(sharding):
            batches = _with_equal_replicas(sharding, iter(batches))
    if not isinstance(batches, Stream):
        return Stream(Background(_transfer(_timed(iter(batches)), sharding, rows)))
    return continued_through(batches, lambda timed: Background(_transfer(timed, sharding, rows)))


def _fitted(sharding: Sharding, rank: int) -> Sharding:
    """Returns the sharding for an array of this many dimensions."""
    if isinstance(sharding, jax.NamedSharding):
        return sharding.update(spec=P(*tuple(sharding.spec)[:rank]))
    return sharding


def _held_rows(sharding: Sharding, rows: int, host: int) -> tuple[int, ...]:
    """Returns which of a global array's rows the devices of a host hold."""
    indices: Any = _fitted(sharding, 1).devices_indices_map((rows,)).items()
    held = (range(rows)[index[0]] for device, index in indices if device.process_index == host)
    return tuple(sorted(set(itertools.chain.from_iterable(held))))


def _with_rows_of(sharding: Sharding, stream: HostStream) -> tuple[Stream, int]:
    """Opens the stream again if this host's devices hold other slots than it delivers.

    Returns the stream to read, and the first dimension of the global arrays.
    """
    share = stream.share
    inner = math.prod(share.dims[1:])
    held = np.array(_held_rows(sharding, share.batch_size // inner, jax.process_index()))
    slots = np.add.outer(held * inner, np.arange(inner)).ravel()
    if np.array_equal(slots, share.slots):
        return stream, share.batch_size // inner
    stream.close()
    dims = (len(held), *share.dims[1:])
    return share.open(slots, dims, stream.state()["step"]), share.batch_size // inner


def _has_replicas_on_other_hosts(sharding: Sharding) -> bool:
    """Returns whether two hosts hold the same values, as they do where a model axis spans them."""
    rank = len(sharding.spec) if isinstance(sharding, jax.NamedSharding) else 1
    indices: Any = sharding.devices_indices_map((sharding.num_devices,) * rank).items()
    held = {(str(index), device.process_index) for device, index in indices}
    return len(held) > len({index for index, _ in held})


def _with_equal_replicas(sharding: Sharding, batches: Iterator[Any]) -> Iterator[Any]:
    """Takes the first batch, and raises on every host if two that hold the same rows differ."""
    first = list(itertools.islice(batches, 1))
    arrays = [np.asarray(x) for x in jax.tree.leaves(first) if np.ndim(x)]
    rows = _held_rows(sharding, sharding.num_devices, jax.process_index())
    summary = (rows, [zlib.crc32(array.tobytes()) for array in arrays])
    mine = np.array([zlib.crc32(repr(part).encode()) for part in summary], np.uint32)
    everyone = from_all_hosts(mine)
    if len(np.unique(everyone, axis=0)) > len(np.unique(everyone[:, 0])):
        raise ValueError(
            "Under this sharding several hosts hold the same rows, but their batches differ. "
            "Give those hosts the same batches, or pass the stream of pipeline.as_numpy() itself."
        )
    return itertools.chain(first, batches)


def _timed(batches: Iterator[Any]) -> Generator[Timed, None, None]:
    asked = time.perf_counter()
    for batch in batches:
        # The arrays are copied because the iterable may overwrite them. A transfer reads its buffer
        # later, and on the CPU a jax.Array can share that buffer.
        yield jax.tree.map(np.array, batch), np.array([time.perf_counter() - asked])
        asked = time.perf_counter()


def _transfer(
    batches: Generator[Timed, None, None], sharding: Sharding, rows: int | None
) -> Iterator[Timed]:
    """Puts each batch on the devices, and adds the time that this took to its timings.

    `rows` is the first dimension of the global arrays, or None to infer it from this host's.
    """

    def put(path: Any, leaf: Any) -> jax.Array:
        array = np.asarray(leaf)
        if array.dtype.kind in "OUST":
            raise ValueError(
                f"batch{jax.tree_util.keystr(path)} holds text or rows of different shapes, and a "
                "device takes only numbers of a fixed shape. Use ops.pad_to, or leave it out."
            )
        _refuse_overflow(array)
        target = _fitted(sharding, array.ndim)
        try:
            if target.is_fully_addressable:
                return jax.device_put(array, target)
            shape = None if rows is None else (rows, *array.shape[1:])
            return jax.make_array_from_process_local_data(target, array, shape)
        except ValueError as error:
            raise ValueError(
                f"batch{jax.tree_util.keystr(path)} of shape {array.shape} does not fit the "
                f"sharding over {target.num_devices} devices. Make its first dimension a multiple "
                f"of that, or pass one device as sharding=. ({error})"
            ) from None

    with contextlib.closing(batches):
        for batch, before in batches:
            began, seconds = time.perf_counter(), np.zeros(len(STAGES))
            with TraceAnnotation("jaxdata/transfer"):
                batch = jax.tree.map_with_path(put, batch)
            seconds[: len(before)] = before
            seconds[-1] += time.perf_counter() - began
            yield batch, seconds


def _refuse_overflow(array: np.ndarray) -> None:
    narrow = jax.dtypes.canonicalize_dtype(array.dtype) if array.dtype.kind in "iu" else array.dtype
    if narrow != array.dtype and not np.array_equal(array, array.astype(narrow)):
        raise ValueError(
            f"A batch holds {array.dtype} values from {array.min()} to {array.max()}, which JAX "
            f"would wrap to {narrow}. Renumber them, or turn on jax_enable_x64."
        )
