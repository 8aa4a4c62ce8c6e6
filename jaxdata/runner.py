"""`Runner`: a checked pipeline's plans, graphs and placements, and the streams made of them."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxdata.device.background import Background
from jaxdata.device.hosts import require_agreement
from jaxdata.device.placement import Placement, split_over
from jaxdata.device.resident import Program, Resident
from jaxdata.device.upload import upload
from jaxdata.plan.schedule import Plan
from jaxdata.plan.shuffle import BlockShuffle
from jaxdata.reader import Reader, host_module
from jaxdata.state import Fingerprint, Start, first_step
from jaxdata.stream import Stream, Timed


class Runner:
    """Keeps what it builds, so that a second stream of a pipeline compiles nothing."""

    def __init__(self, reader: Reader, **planning: Any) -> None:
        """`planning` has the arguments of `Plan`, but for the sizes and the number of hosts."""
        self.reader, self._planning = reader, planning
        self._kept: dict[Any, Any] = {}
        self.plan(1)

    def plan(self, hosts: int | None = None) -> Plan:
        """The plan for this many hosts; by default, JAX's count."""
        # One global batch needs no host count, and asking JAX for it would start its backend.
        hosts = 1 if set(self._planning["per_host"]) == {"shard"} else hosts or jax.process_count()
        sizes = [len(source) for source in self.reader.sources]
        return self._once(
            hosts, functools.partial(Plan, sizes=sizes, hosts=hosts, **self._planning)
        )

    def fingerprint(self, plan: Plan) -> Fingerprint:
        """All that decides the batches. Saved states hold this, so its wording is a format."""
        reader, shuffle, modes = self.reader, plan.shuffle, ", ".join(self._planning["per_host"])
        settings = {
            "data": ", ".join(
                f"{len(source)} rows {source._fingerprint}" for source in reader.sources
            ),
            "quotas": list(plan.quotas),
            "seed": plan.seed,
            "shuffle": [shuffle.block, shuffle.window]
            if isinstance(shuffle, BlockShuffle)
            else shuffle,
            "epochs": self._planning["epochs"],
            "repeat": list(reader.context.repeats),
            "per_host": f"{modes} on {plan.hosts} hosts" if plan.hosts > 1 else "shard",
            "ops": ", ".join(op.name for op in (*reader.host, *reader.device)) or None,
        }
        return {name: str(value) for name, value in settings.items()}

    def begin(self, plan: Plan, start: Start, together: bool) -> int:
        """The first step of a stream. If all hosts open it `together`, they must agree on it."""
        fingerprint = self.fingerprint(plan)
        if together:  # First, so that a host with a bad state does not leave the others waiting.
            state = (
                start if isinstance(start, Mapping) else {"step": start, "fingerprint": fingerprint}
            )
            fits = state.get("fingerprint") == fingerprint
            require_agreement(fingerprint | {"start": str(state.get("step")), "state": str(fits)})
        return first_step(start, fingerprint)

    def dataset(self, plan: Plan, slots: np.ndarray, dims: tuple[int, ...], step: int) -> Any:
        """The tf.data graph for some slots, from `step` on."""
        make = functools.partial(host_module("graph").Graph, self.reader.stages, plan, slots, dims)
        return self._once((plan, slots.tobytes(), dims), make).dataset(step)

    def batches(
        self, plan: Plan, slots: np.ndarray, dims: tuple[int, ...], step: int
    ) -> Iterator[Timed]:
        """`dataset`, running."""

        def explain(done: int, message: str) -> None:
            self.reader.explain(plan.rows_at(step + done, slots), message)

        return host_module("running").stream(self.dataset(plan, slots, dims, step), explain)

    def deliver(self, starts: dict[Any, int], rows: int, start: Start, sharding: Any) -> Stream:
        """A stream on the devices of `starts`: global with a `sharding`, or else for `pmap`."""
        plan, reader = self.plan(), self.reader
        step = self.begin(
            plan, start, together=sharding is None or not sharding.is_fully_addressable
        )
        reader.check_device_share(rows)
        make = functools.partial(
            Placement, starts, rows, reader.on_device if reader.device else None
        )
        placement = self._once((*starts.items(), rows), make)
        batches = self.batches(plan, placement.slots, placement.host_dims, step)
        whole = None if sharding is None else (sharding, plan.batch_size)
        return Stream(Background(placement.deliver(batches, whole)), step, self.fingerprint(plan))

    def resident(self, sharding: Any, host_local: bool) -> Resident:
        """Uploads the data: as global arrays on the sharding's mesh, or as this host's own."""
        plan, reader = self.plan(), self.reader
        if reader.needs_graph:
            culprit = next(
                (op for op in reader.host if op.tensorflow), "decoding images of any size"
            )
            raise ValueError(
                f"resident() works without TensorFlow, which {culprit} needs. Use a stream."
            )
        self.begin(plan, 0, together=not sharding.is_fully_addressable)
        reader.check_device_share(*sharding.shard_shape((plan.batch_size,)))
        make = functools.partial(
            Program,
            plan=plan,
            ops=(*reader.host, *reader.device),
            context=reader.context,
            shapes={name: field.shape for name, field in reader.specs[0].items()},
            offsets=np.cumsum([0, *map(len, reader.sources)], dtype=np.int32),
            sharding=sharding,
        )
        mesh: Any = (split_over(jax.local_devices()) if host_local else sharding).mesh
        with jax.set_mesh(None):  # The upload works on one device at a time.
            return Resident(upload(reader.sources, mesh), self._once((plan, sharding), make))

    def _once(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self._kept:
            self._kept[key] = make()
        return self._kept[key]
