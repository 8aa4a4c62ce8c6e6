"""Compiles a pipeline's description into host and device programs, and makes its streams."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxdata.background import Background
from jaxdata.data.columns import require_fixed
from jaxdata.data.combining import require_labels_below
from jaxdata.data.source import Source, name_of, table_of
from jaxdata.data.table import require_some_weight
from jaxdata.device.placement import Placement, require_agreement, split_over, stacked
from jaxdata.device.prefetch import HostStream, Share
from jaxdata.device.program import DeviceBySource, DeviceProgram
from jaxdata.device.resident import Resident, ResidentProgram, on_every_device, pack, upload
from jaxdata.errors import whole_or_none
from jaxdata.host.batches import batches_as_dataset, host_batches
from jaxdata.host.by_source import host_program
from jaxdata.host.program import HostProgram
from jaxdata.io.watch import require_unchanged
from jaxdata.ops import chain
from jaxdata.ops.alignment import check_annotations, with_followers, with_safe_fills
from jaxdata.ops.base import Context, Op
from jaxdata.ops.chain import Placed
from jaxdata.ops.kernels import InTensorFlow
from jaxdata.ops.sharing import shared
from jaxdata.plan.schedule import Handover, Plan
from jaxdata.run.advice import on_decoding
from jaxdata.run.continuing import handover_of, identity_of
from jaxdata.run.ray_batches import Assignment, RayBatches
from jaxdata.state import Identity, Start
from jaxdata.stream import Stream, Tally, Timed


def compile_programs(
    sources: Sequence[Source],
    host: Sequence[Op],
    device: Sequence[Op],
    context: Context,
    threads: int | None = None,
    by_step: bool = False,
) -> tuple[HostProgram, DeviceBySource, Context]:
    """Checks that every op is in the right list and fits the rows, and compiles both lists.

    `by_step` says whether each batch comes from one source. The context that it returns also has
    the masks and boxes that follow without being named.
    """
    on_host = chain.place(host, sources)
    on_device = chain.place(device, sources, len(host), on_host)
    _check_lists(on_host, on_device)
    context = with_followers(sources, ops := (*on_host, *on_device), context)
    check_annotations(sources, ops, context)
    context = with_safe_fills(sources, ops, context)
    reader = host_program(sources, on_host, context, threads, by_step)
    specs = [program.python.spec for program in reader.programs]

    @functools.cache
    def device_program(place: int) -> DeviceProgram:
        own = chain.of_source(on_device, place) if by_step else on_device
        with chain.blaming_source(place) if by_step else contextlib.nullcontext():
            given = own, specs[place], context
            return shared(given, lambda: DeviceProgram(*given))

    leaders = chain.first_alike(on_device, specs) if by_step else [0] * len(sources)
    programs = DeviceBySource(tuple(map(device_program, leaders)))
    _check_labels(sources, ops)
    return reader, programs, context


def pickled_as_call(description: Any) -> tuple[Any, ...]:
    """Pickles a frozen dataclass as the call that made it, without what was compiled from it."""
    fields = (field.name for field in dataclasses.fields(description) if field.init)
    return _built, (type(description), {name: getattr(description, name) for name in fields})


def _built(kind: type, arguments: dict[str, Any]) -> Any:
    return kind(**arguments)


def _check_lists(host: Sequence[Placed], device: Sequence[Placed]) -> None:
    for op, _ in chain.leaves(host):
        if "host" not in op.kernel.lists:
            raise ValueError(
                f"{op.name} runs in JAX, so it cannot be in host=. Move it to device=, or write it "
                "in TensorFlow or NumPy and wrap it in ops.tensorflow() or ops.numpy()."
            )
    for op, _ in chain.leaves(device):
        if "device" not in op.kernel.lists:
            where = "in TensorFlow" if isinstance(op.kernel, InTensorFlow) else "on the host"
            raise ValueError(
                f"{op.name} runs {where}, so it cannot be in device=. Move it to host=."
            )


def _check_labels(sources: Sequence[Source], ops: Sequence[Placed]) -> None:
    """Refuses a label past an op's `num_classes`, which would become a target of all zeros."""
    for op, only in chain.leaves(ops):
        if op.kernel.custom:  # A user's function may change the labels that later ops see.
            return
        if classes := op.kernel.num_classes:
            field = op.field if op.kernel.field == "label" else "label"
            for source in sources if only is None else [sources[only]]:
                require_labels_below(source, classes, f"{op.name} has", field)


class Runner:
    """Makes a pipeline's streams. It keeps what it builds, so a second stream compiles nothing."""

    def __init__(
        self,
        sources: Sequence[Source],
        host: Sequence[Op],
        device: Sequence[Op],
        context: Context,
        threads: int | None,
        ray_workers: int | None,
        state: Mapping[str, Any] | Handover | None,
        advice: str,
        **planning: Any,
    ) -> None:
        """Compiles the ops and makes the plan for one host, so that any mistake shows at once.

        With a `state`, the plans go on where its stream stopped, or from that handover. `advice` is
        added to the error for a state that does not fit. `planning` has the arguments of `Plan`
        that depend neither on the sources nor on the hosts.
        """
        self._sources, self._ops, self._named = sources, (*host, *device), context
        self._compile = functools.partial(compile_programs, sources, host, device, context, threads)
        self.host, self.device, self._context = self._compile(planning["rounding"] == "step")
        self._ray_workers, self._state, self._advice = ray_workers, state, advice
        self._assignment = functools.partial(Assignment, sources, host, self._context, threads)
        self._kept: dict[Any, Any] = {}
        order = planning["seed"], planning["shuffle"]
        with self._advised(state):
            self._handover = (
                handover_of(state, sources, *order) if isinstance(state, Mapping) else state
            )
        self._planning: dict[str, Any] = planning | {
            "sizes": [len(source) for source in sources],
            "row_weights": [_row_weights(source, planning["shuffle"]) for source in sources],
            "row_groups": [table_of(source).groups for source in sources],
            "handover": self._handover,
        }
        self.plan(1)

    def plan(self, hosts: int | None = None, start: Start = 0) -> Plan:
        """Returns the plan of a stream from `start` on this many hosts, by default JAX's count."""
        # One global batch needs no host count, and asking JAX for it would start its backend.
        hosts = 1 if set(self._planning["per_host"]) == {"shard"} else hosts or jax.process_count()
        if hosts not in self._kept:
            plan = Plan(hosts=hosts, **self._planning)
            self._kept[hosts] = self._as_saved(plan, hosts, self._state)
        return self._as_saved(self._kept[hosts], hosts, start)

    def _as_saved(self, plan: Plan, hosts: int, state: Any) -> Plan:
        """Returns the plan with fixed quotas in place of `plan`, if `state` was saved under that.

        Earlier releases fixed the quotas in some mixes whose remainders are now carried by default.
        A run that resumes from such a state must keep its batches.
        """
        if isinstance(state, Mapping) and plan.form.carried and not self._planning["rounding"]:
            with contextlib.suppress(ValueError):
                planning: dict[str, Any] = {**self._planning, "rounding": "batch"}
                fixed = Plan(hosts=hosts, **planning)
                self.identity(fixed).first_step(state)
                return fixed
        return plan

    @contextlib.contextmanager
    def _advised(self, state: Any) -> Iterator[None]:
        """Adds a recipe's advice to the error that a state causes within the block."""
        try:
            yield
        except ValueError as error:
            if self._advice and isinstance(state, Mapping):
                error.args = (f"{error} {self._advice}",)
            raise

    def identity(self, plan: Plan) -> Identity:
        """Gathers all that decides the batches of a plan, to write and check its states."""
        return identity_of(plan, self._sources, self._ops, self._named, self._handover)

    def begin(self, plan: Plan, start: Start, together: bool, **further: Any) -> int:
        """Finds the first step of a stream. If all hosts open it `together`, they must agree."""
        identity = self.identity(plan)
        if together:  # This comes first, so that a host with a bad state leaves no other waiting.
            step, fits = start.get("step") if isinstance(start, Mapping) else start, False
            with contextlib.suppress(ValueError, TypeError):
                step, fits = identity.first_step(start), True
            further |= {"start": step, "state": fits}
            require_agreement(identity.describe() | {k: str(x) for k, x in further.items()})
        with self._advised(start):
            return identity.first_step(start)

    def dataset(self, plan: Plan, slots: np.ndarray, dims: tuple[int, ...], step: int) -> Any:
        """Returns the batches of some slots from `step` on, as a dataset for the user."""
        if functions := [op for x in self.host.programs for op in x.steps.functions]:
            raise ValueError(
                f"as_dataset() gives the tf.data graph alone, and {functions[0].name} runs in "
                "Python after it. Use as_numpy(), or write the function for ops.tensorflow."
            )
        require_fixed(self.device.programs[0].spec, "as_dataset()")
        if self.host.prepares:
            return batches_as_dataset(self.host, plan, slots, dims, step)
        require_unchanged(self.host.files)  # A later check would put Python in the user's graph.
        return self.host.dataset(plan, slots, dims, step, timed=False)

    def stream(self, plan: Plan, slots: np.ndarray, dims: tuple[int, ...], step: int) -> Stream:
        """Returns a stream of the NumPy batches of some slots, from `step` on."""
        batches, tally = self._host_batches(plan, slots, dims, step)
        stream = HostStream(batches, step, self.identity(plan), tally)
        stream.share = Share(plan.batch_size, slots, dims, functools.partial(self.stream, plan))
        return stream

    def deliver(
        self, starts: dict[Any, int], rows: int, start: Start, sharding: Any, stack: int | None
    ) -> Stream:
        """Makes a stream on the devices, each of which gets `rows` slots from its start on.

        With a `sharding` the batches are global arrays. Without one, they are laid out for `pmap`.
        """
        stack = whole_or_none("stack", stack, 1, 2**16)
        plan, device = self.plan(start=start), self.device
        require_fixed(device.programs[0].spec, "A stream to the devices")
        if stack:
            device.require_one_shape(f"stack={stack}", "Leave stack out.")
        together = sharding is None or not sharding.is_fully_addressable
        step = self.begin(plan, start, together, stack=stack)
        plan.warn_of_cut_lanes(np.add.outer(list(starts.values()), np.arange(rows)))
        for program in device.distinct:
            program.check_share(rows)
            program.warn_if_slow_on(next(iter(starts)))
        ops = [op for program in device.distinct for op in program.ops]
        # The steps of a stack may be of different sources.
        each = [(device if stack else x) if ops else None for x in device.programs]
        shape = (sharding is None, stack is not None)
        make = functools.partial(Placement, starts, rows, each, *shape)
        placement = self._shared(ops, (device.programs, *starts.items(), rows, shape), make)
        batches, tally = self._host_batches(plan, placement.slots, placement.host_dims, step)
        if stack:
            batches = stacked(batches, stack, step, lambda at: plan.rows_at(at, placement.slots))
        whole = None if sharding is None else (sharding, plan.batch_size)
        delivered = Background(placement.deliver(batches, whole))
        return Stream(delivered, step, self.identity(plan), tally, stack or 1)

    def resident(self, sharding: Any, host_local: bool, seeds: Sequence[int] | None) -> Resident:
        """Uploads the data: as global arrays on the sharding's mesh, or as this host's own."""
        plan, host, device = self.plan(), self.host, self.device.programs[0]
        if plan.form.stepped:  # The step is traced there, so one program must serve all sources.
            self.device.require_one_shape("resident()", "Use a stream.")
            try:
                host, joint, _ = self._compile()
            except ValueError as error:
                raise ValueError(
                    f"resident() needs sources that could share a batch. Use a stream. ({error})"
                ) from None
            device = joint.programs[0]
        steps = host.steps
        if culprit := steps.needs_tensorflow_for:
            raise ValueError(
                f"resident() works without TensorFlow, which {culprit} needs. Use a stream."
            )
        if steps.functions:
            raise ValueError(
                f"resident() makes batches on the devices, where {steps.functions[0].name} cannot "
                "run. Use a stream, or store its results with source.with_fields."
            )
        require_fixed(device.spec, "resident()")
        self.begin(plan, 0, not sharding.is_fully_addressable, seeds=seeds)
        device.check_share(*sharding.shard_shape((plan.batch_size,)))
        mesh: Any = (split_over(jax.local_devices()) if host_local else sharding).mesh
        tables = plan.tables(np.arange(plan.batch_size))
        tables["offsets"] = np.cumsum([0, *plan.rows], dtype=np.int32)
        if seeds:
            tables |= jax.tree.map(lambda *each: np.stack(each), *map(plan.seed_tables, seeds))
        words, contents = pack(tables, sharding.num_devices)
        with jax.set_mesh(None):  # The upload works on one device at a time.
            data = upload(host.read_fields, plan.rows, steps.read_spec, mesh)
            packed = on_every_device(words, mesh)
        ops = (*steps.ops, *device.ops)
        shapes = tuple((name, field.shape) for name, field in steps.read_spec.items())
        pads, members = plan.pads or bool(seeds), len(seeds) if seeds else None
        static = (plan.form, pads, members, contents, self._context, shapes, sharding)
        program = self._shared(ops, static, lambda: ResidentProgram(ops, *static))
        return Resident(data, packed, program, range(plan.first_step, plan.steps))

    def _host_batches(
        self, plan: Plan, slots: np.ndarray, dims: tuple[int, ...], step: int
    ) -> tuple[Iterator[Timed], Tally]:
        if self._ray_workers is None:
            made, tally = host_batches(self.host, plan, slots, dims, step)
            tally.on_decoding = functools.cache(
                functools.partial(on_decoding, self.host, plan, step)
            )
            return made, tally
        batches = RayBatches(self._assignment(plan, slots), self._ray_workers, dims, step)
        return batches, batches.tally

    def _shared(self, ops: Sequence[Placed], shapes: Any, make: Callable[[], Any]) -> Any:
        """Keeps a compiled program here too, since the shared cache may refuse or drop it."""
        if shapes not in self._kept:
            self._kept[shapes] = shared((ops, shapes), make)
        return self._kept[shapes]


def _row_weights(source: Source, shuffle: Any) -> np.ndarray | None:
    if (weights := table_of(source).weights) is not None:
        require_some_weight(name_of(source), weights)
        if not shuffle:
            raise ValueError(
                f"{name_of(source)} is weighted, so its rows are drawn at random, but shuffle is "
                "False. Use shuffle=True, or the source without its weights."
            )
    return weights
