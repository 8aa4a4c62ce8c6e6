"""`Pipeline`: batches as a pure function of `(seed, step)`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxdata.device.background import Background
from jaxdata.device.hosts import require_agreement
from jaxdata.device.placement import Placement, row_sharding
from jaxdata.errors import one_of, whole_number
from jaxdata.ops.base import Batch, Context
from jaxdata.ops.custom import as_ops
from jaxdata.plan.backend import NUMPY
from jaxdata.plan.schedule import PER_HOST, Plan, host_share
from jaxdata.plan.shuffle import BlockShuffle
from jaxdata.reader import Reader, host_module
from jaxdata.sources.mixing import Mix
from jaxdata.sources.source import Source
from jaxdata.state import Fingerprint, first_step
from jaxdata.stream import Stream, Timed

Start = int | Mapping[str, Any]
MAX_BATCH_SIZE = 2**24


@dataclasses.dataclass(frozen=True, eq=False)
class Pipeline:
    """A frozen description of a stream of batches, checked in full when it is built.

    A batch is a dict of the source's fields plus `_index`, `_source`, `_mask` and `_key`.

    Attributes:
      data: A source, or a `mix` of sources.
      batch_size: Rows in the global batch, over all hosts.
      seed: Decides the order and every random draw.
      shuffle: True for a fresh permutation of all rows in each epoch, False, or a `BlockShuffle`.
      epochs: None for no end. Counted on a mix's first source; the last batch is padded.
      repeat: Adjacent slots that each example fills; one number, or one for each source.
      per_host: "shard", "reseed" or "replicate"; one, or one for each source.
      host: Ops that run in the tf.data graph.
      device: Ops that run on the accelerator.

    >>> import jaxdata as jd
    >>> train = Pipeline(jd.load("sample"), batch_size=64, host=[jd.ops.pad_crop(2)])
    >>> train.batch_at(10**9)["image"].shape
    (64, 28, 28, 1)
    """

    data: Source | Mix
    _: dataclasses.KW_ONLY
    batch_size: int
    seed: int = 0
    shuffle: bool | BlockShuffle = True
    epochs: int | None = None
    repeat: int | Sequence[int] = 1
    per_host: str | Sequence[str] = "shard"
    host: Sequence[Any] = ()
    device: Sequence[Any] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.data, Source | Mix):
            raise TypeError(
                f"data must be a source or a mix, found {type(self.data).__name__}. "
                "Make one with jd.load, jd.from_arrays or jd.mix."
            )
        if not isinstance(self.shuffle, bool | np.bool_ | BlockShuffle):
            raise TypeError(
                f"shuffle must be True, False or a BlockShuffle; found {self.shuffle!r}."
            )
        checked = {
            "batch_size": whole_number("batch_size", self.batch_size, 1, MAX_BATCH_SIZE),
            "seed": whole_number("seed", self.seed, -(2**63), 2**64 - 1),
            "epochs": None if self.epochs is None else whole_number("epochs", self.epochs, 1),
            "repeat": self._repeats if np.ndim(self.repeat) else self._repeats[0],
            "per_host": self._modes if np.ndim(self.per_host) else self._modes[0],
            "host": as_ops("host", self.host),
            "device": as_ops("device", self.device),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        _ = self._reader, self._plan(1)

    @property
    def quotas(self) -> tuple[int, ...]:
        """Rows from each source in every global batch."""
        return self._plan().quotas

    @property
    def steps(self) -> int | None:
        """How many batches there are, or None if they never end."""
        return None if self.epochs is None else self._plan().steps

    def as_numpy(
        self,
        batch_dims: Sequence[int] | None = None,
        *,
        start: Start = 0,
        process_index: int | None = None,
        process_count: int | None = None,
    ) -> Stream:
        """This host's NumPy batches after the host ops, with leading dimensions `batch_dims`."""
        plan, slots = self._host_slots(process_index, process_count)
        dims = _batch_dims(batch_dims, len(slots))
        step = self._begin(plan, start, together=process_index is None)
        return Stream(self._batches(plan, slots, dims, step), step, self._fingerprint(plan))

    def as_dataset(
        self,
        batch_dims: Sequence[int] | None = None,
        *,
        start: Start = 0,
        process_index: int | None = None,
        process_count: int | None = None,
    ) -> Any:
        """The batches of `as_numpy`, as a `tf.data.Dataset`."""
        plan, slots = self._host_slots(process_index, process_count)
        dims = _batch_dims(batch_dims, len(slots))
        step = self._begin(plan, start, together=process_index is None)
        return host_module("graph").without_timings(self._dataset(plan, slots, dims, step))

    def on_device(self, batch: Batch) -> Batch:
        """The device ops as a pure function of a batch with any leading dimensions."""
        return self._reader.on_device(batch)

    def for_pmap(self, *, start: Start = 0) -> Stream:
        """Prefetched batches of `[local devices, per device, ...]`, with the device ops done."""
        plan, slots = self._host_slots(None, None)
        devices = jax.local_devices()
        if len(slots) % len(devices):
            raise ValueError(
                f"batch_size={self.batch_size} does not divide among {jax.device_count()} devices. "
                f"Use a multiple of {jax.device_count()}."
            )
        starts = dict(zip(devices, slots[:: len(slots) // len(devices)].tolist(), strict=True))
        return self._deliver(plan, starts, len(slots) // len(devices), start, None)

    def for_jit(self, sharding: Any = None, *, start: Start = 0) -> Stream:
        """Prefetched global batches of `[batch, ...]`, with the device ops done."""
        sharding = row_sharding(sharding, self.batch_size)
        held = sharding.addressable_devices_indices_map((self.batch_size,))
        starts = {d: held[d][0].start or 0 for d in sharding.mesh.devices.flat if d in held}
        (rows,) = sharding.shard_shape((self.batch_size,))
        return self._deliver(self._plan(), starts, rows, start, sharding)

    def batch_at(self, step: int) -> Batch:
        """The global NumPy batch of any step, after the host ops."""
        plan = self._plan()
        steps = np.array([whole_number("step", step, 0, plan.steps - 1)], np.uint32)
        rows = plan.rows(NUMPY, steps, np.arange(self.batch_size))
        return self._reader.read({name: values[0] for name, values in rows.items()})

    @functools.cached_property
    def _mix(self) -> Mix:
        return self.data if isinstance(self.data, Mix) else Mix((self.data,), (1.0,))

    @functools.cached_property
    def _repeats(self) -> tuple[int, ...]:
        return tuple(whole_number("repeat", r, 1, 4096) for r in self._per_source("repeat"))

    @functools.cached_property
    def _modes(self) -> tuple[str, ...]:
        return tuple(one_of("per_host", mode, PER_HOST) for mode in self._per_source("per_host"))

    def _per_source(self, name: str) -> list[Any]:
        value, count = getattr(self, name), len(self._mix.sources)
        values = list(value) if np.ndim(value) else [value] * count
        if len(values) != count:
            raise ValueError(f"{name}={value} has {len(values)} entries for {count} source(s).")
        return values

    @functools.cached_property
    def _reader(self) -> Reader:
        context = Context(self.batch_size, self._repeats)
        return Reader(self._mix.sources, self.host, self.device, context)

    @functools.cached_property
    def _kept(self) -> dict[Any, Any]:
        """Plans, graphs and placements, so that a second stream compiles nothing."""
        return {}

    def _once(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self._kept:
            self._kept[key] = make()
        return self._kept[key]

    def _plan(self, hosts: int | None = None) -> Plan:
        # One global batch needs no host count, and asking JAX for it would start its backend.
        count = 1 if set(self._modes) == {"shard"} else hosts or jax.process_count()
        return self._once(
            count,
            lambda: Plan(
                sizes=[len(source) for source in self._mix.sources],
                weights=self._mix.weights,
                repeats=self._repeats,
                per_host=self._modes,
                batch_size=self.batch_size,
                seed=self.seed,
                shuffle=self.shuffle,
                epochs=self.epochs,
                hosts=count,
            ),
        )

    def _fingerprint(self, plan: Plan) -> Fingerprint:
        """Everything that decides the batches. Saved states hold this, so its wording is a format."""
        sources = [f"{len(source)} rows {source._fingerprint}" for source in self._mix.sources]
        shuffle = self.shuffle
        settings = {
            "data": ", ".join(sources),
            "quotas": list(plan.quotas),
            "seed": self.seed,
            "shuffle": [shuffle.block, shuffle.window]
            if isinstance(shuffle, BlockShuffle)
            else shuffle,
            "epochs": self.epochs,
            "repeat": list(self._repeats),
            "per_host": f"{', '.join(self._modes)} on {plan.hosts} hosts"
            if plan.hosts > 1
            else "shard",
            "ops": ", ".join(op.name for op in (*self.host, *self.device)) or None,
        }
        return {name: str(value) for name, value in settings.items()}

    def _host_slots(self, index: int | None, count: int | None) -> tuple[Plan, np.ndarray]:
        count = jax.process_count() if count is None else whole_number("process_count", count, 1)
        index = jax.process_index() if index is None else index
        index = whole_number("process_index", index, 0, count - 1)
        share = host_share(self.batch_size, count)
        return self._plan(count), np.arange(index * share, (index + 1) * share)

    def _begin(self, plan: Plan, start: Start, together: bool) -> int:
        fingerprint = self._fingerprint(plan)
        if together:  # First, so that a host with a bad state does not leave the others waiting.
            step, saved = (
                (start.get("step"), start.get("fingerprint"))
                if isinstance(start, Mapping)
                else (start, fingerprint)
            )
            require_agreement(
                fingerprint | {"start": str(step), "state": str(saved == fingerprint)}
            )
        return first_step(start, fingerprint)

    def _dataset(self, plan: Plan, slots: np.ndarray, dims: tuple[int, ...], step: int) -> Any:
        graph = host_module("graph")
        make = functools.partial(graph.Graph, self._reader.stages, plan, slots, dims)
        return self._once((plan, slots.tobytes(), dims), make).dataset(step)

    def _batches(
        self, plan: Plan, slots: np.ndarray, dims: tuple[int, ...], step: int
    ) -> Iterator[Timed]:
        return host_module("graph").numpy_batches(self._dataset(plan, slots, dims, step))

    def _deliver(
        self, plan: Plan, starts: dict[Any, int], rows: int, start: Start, sharding: Any
    ) -> Stream:
        step = self._begin(
            plan, start, together=sharding is None or not sharding.is_fully_addressable
        )
        self._reader.check_device_share(rows)
        on_device = self._reader.on_device if self.device else None
        placement = self._once((*starts.items(), rows), lambda: Placement(starts, rows, on_device))
        batches = self._batches(plan, placement.slots, placement.host_dims, step)
        whole = None if sharding is None else (sharding, self.batch_size)
        return Stream(Background(placement.deliver(batches, whole)), step, self._fingerprint(plan))


def _batch_dims(batch_dims: Sequence[int] | None, share: int) -> tuple[int, ...]:
    if batch_dims is None:
        return (share,)
    dims = tuple(whole_number("Each of batch_dims", n, 1) for n in np.atleast_1d(batch_dims))
    if not dims or math.prod(dims) != share:
        raise ValueError(
            f"batch_dims={dims} holds {math.prod(dims)} rows, but this host's share of the batch "
            f"is {share}. Make their product {share}."
        )
    return dims
