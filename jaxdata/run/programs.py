"""Compiles sources and lists of ops to a host program and a device program."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from jaxdata.data.checks import require_labels_below
from jaxdata.data.source import Source
from jaxdata.device.program import DeviceProgram
from jaxdata.host.program import HostProgram
from jaxdata.ops import chain
from jaxdata.ops.alignment import check_annotations, with_followers, with_safe_fills
from jaxdata.ops.base import Context, Op
from jaxdata.ops.chain import Placed
from jaxdata.ops.kernels import InTensorFlow
from jaxdata.ops.sharing import shared


def compile_programs(
    sources: Sequence[Source],
    host: Sequence[Op],
    device: Sequence[Op],
    context: Context,
    threads: int | None = None,
) -> tuple[HostProgram, DeviceProgram, Context]:
    """Checks that every op is in the right list and fits the rows, and compiles both lists.

    The context that it returns also has the masks and boxes that follow without being named.
    """
    on_host = chain.place(host, sources)
    on_device = chain.place(device, sources, len(host), on_host)
    _check_lists(on_host, on_device)
    context = with_followers(sources, ops := (*on_host, *on_device), context)
    check_annotations(sources, ops, context)
    context = with_safe_fills(sources, ops, context)
    host_program = HostProgram(sources, on_host, context, threads)
    spec = host_program.python.spec
    device_program = shared(
        (on_device, spec, context), lambda: DeviceProgram(on_device, spec, context)
    )
    _check_labels(sources, ops)
    return host_program, device_program, context


def pickled_as_call(description: Any) -> tuple[Any, ...]:
    """The `__reduce__` of a frozen dataclass, which leaves out all that was compiled from it."""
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


def _before_any_function(ops: Sequence[Placed]) -> list[tuple[Placed, int | None]]:
    """The ops that still see the sources' own values. A user's function may change any field."""
    return list(itertools.takewhile(lambda pair: not pair[0].kernel.custom, chain.leaves(ops)))


def _check_labels(sources: Sequence[Source], ops: Sequence[Placed]) -> None:
    """A label past `num_classes` would become a target of all zeros."""
    for op, only in _before_any_function(ops):
        field = op.field if op.kernel.field == "label" else "label"
        for source in (
            (sources if only is None else [sources[only]]) if op.kernel.num_classes else ()
        ):
            require_labels_below(source, op.kernel.num_classes, f"{op.name} has", field)
