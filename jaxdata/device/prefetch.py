"""`prefetch`: the delivery stage alone."""

import time
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.profiler import TraceAnnotation
from jax.sharding import PartitionSpec as P
from jax.sharding import Sharding

from jaxdata.device.background import Background
from jaxdata.device.placement import split_over
from jaxdata.stream import Stream, Timed


def prefetch(batches: Iterable[Any], sharding: Any = None) -> Stream:
    """Puts NumPy pytrees on the devices ahead of the loop that uses them.

    By default, the first dimension is split over all devices, and scalars are replicated. On
    several hosts, each gives its own part of the global batch. The iterable may reuse its buffers.
    """
    if sharding is None:
        sharding = split_over(jax.devices())
    elif isinstance(sharding, jax.Device):
        sharding = split_over([sharding])
    if not isinstance(sharding, Sharding):
        raise TypeError(
            f"sharding must be a jax.sharding.Sharding or a device, found {sharding!r}."
        )
    origin = (batches._step, batches._fingerprint) if isinstance(batches, Stream) else ()
    return Stream(Background(_transfer(iter(batches), sharding, reused=not origin)), *origin)


def _transfer(batches: Iterator[Any], sharding: Sharding, reused: bool) -> Iterator[Timed]:
    def put(leaf: Any) -> jax.Array:
        # A transfer reads its buffer later, and on the CPU a jax.Array can be that very buffer.
        array = np.array(leaf) if reused else np.asarray(leaf)
        _refuse_overflow(array)
        target = sharding
        if isinstance(sharding, jax.NamedSharding):
            target = sharding.update(spec=P(*tuple(sharding.spec)[: array.ndim]))
        if target.is_fully_addressable:
            return jax.device_put(array, target)
        return jax.make_array_from_process_local_data(target, array)

    asked = time.perf_counter()
    for batch in batches:
        got = time.perf_counter()
        with TraceAnnotation("jaxdata/transfer"):
            batch = jax.tree.map(put, batch)
        yield batch, np.array([got - asked, 0, 0, time.perf_counter() - got])
        asked = time.perf_counter()


def _refuse_overflow(array: np.ndarray) -> None:
    narrow = jax.dtypes.canonicalize_dtype(array.dtype) if array.dtype.kind in "iu" else array.dtype
    if narrow != array.dtype and not np.array_equal(array, array.astype(narrow)):
        raise ValueError(
            f"A batch holds {array.dtype} values from {array.min()} to {array.max()}, which JAX "
            f"would wrap to {narrow}. Renumber them, or turn on jax_enable_x64."
        )
