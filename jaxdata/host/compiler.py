"""Compiles the host ops of a pipeline to steps, and checks on the way that every op fits."""

import dataclasses
import importlib
import math
from collections.abc import Sequence

import numpy as np

from jaxdata.data.columns import FieldSpec, RowSpec, is_fixed
from jaxdata.data.source import Source
from jaxdata.host import followers, reads
from jaxdata.host.steps import (
    Change,
    ClipBoxes,
    CopyWindow,
    Decode,
    DecodeMask,
    Follow,
    ForSource,
    Gather,
    MapExamples,
    Read,
    Resample,
    Spread,
    Transform,
    one_copy,
)
from jaxdata.host.work import all_changes
from jaxdata.ops import chain
from jaxdata.ops.base import Context, field
from jaxdata.ops.chain import OneSource, Placed, abstract_batch, instruction_words, spec_after
from jaxdata.ops.kernels import InNumPy, InTensorFlow, Pixels, Window
from jaxdata.ops.nesting import Views, require_copies
from jaxdata.ops.padding import PadTo


@dataclasses.dataclass(frozen=True, eq=False)
class HostSteps:
    """All that the host does to make a batch.

    Attributes:
      reads: The steps that read fields in the graph.
      changes: The steps that then change the batch in the graph.
      spec: A row as the graph delivers it.
      fetched: The fields that the graph cannot hold, such as text. Python reads them afterwards.
      functions: The ops that Python runs after that.
      ops: The ops that are left once fields are decoded and padded, for JAX to run instead.
      read_spec: A row as those ops get it.
    """

    reads: tuple[Read, ...]
    changes: tuple[Change, ...]
    spec: RowSpec
    fetched: RowSpec
    functions: tuple[Placed, ...]
    ops: tuple[Placed, ...]
    read_spec: RowSpec

    @property
    def needs_tensorflow_for(self) -> str | None:
        """What in these steps only the graph can do, if anything."""
        for op, _ in chain.leaves(self.ops):
            if isinstance(op.kernel, InTensorFlow):
                return op.name
        decodes = any(isinstance(step, Decode | DecodeMask) for step in self.reads)
        return "decoding images of any size" if decodes else None

    @property
    def rounds_unlike_jax(self) -> bool:
        """Whether JAX would round some results differently: those of pixel ops, and moved boxes."""
        return any(
            isinstance(step, Transform) or (isinstance(step, Follow) and step.boxes)
            for step in all_changes(self.changes)
        )

    @property
    def copied_values(self) -> int:
        """About how many numbers JAX would hold for a row, as it gives each copy a whole image."""
        return sum(
            sum(op.kernel.counts.values()) * math.prod(self.read_spec[op.field].shape)
            for op in self.ops
            if isinstance(op.kernel, Views) and op.field in self.read_spec
        )


def compile_host(sources: Sequence[Source], ops: Sequence[Placed], context: Context) -> HostSteps:
    """Compiles the host ops for these sources. Raises if the rows or an op do not fit."""
    ops, functions = _split_off_functions(ops)
    by_field, ops, whole = reads.plan_reads(sources, ops, context, has_functions=bool(functions))
    read_spec = {name: spec for name, spec in whole.items() if is_fixed(spec)}
    fetched = {name: spec for name, spec in whole.items() if not is_fixed(spec)}
    kept, spec = followers.after_reading(by_field.values(), read_spec, context)
    changes, spec = _changes(ops, spec, fetched, context)
    fetched = {name: row for name, row in fetched.items() if name not in spec}
    for step in changes:
        if isinstance(step, CopyWindow) and (joined := _joined(step, by_field, kept)):
            by_field[joined.field] = joined
        else:
            kept.append(step)
    return HostSteps(
        tuple(by_field.values()), _sharing(kept), spec, fetched, functions, tuple(ops), read_spec
    )


def _split_off_functions(ops: Sequence[Placed]) -> tuple[list[Placed], tuple[Placed, ...]]:
    """Parts the ops of the graph from the Python functions, which must all come after them."""
    functions: list[Placed] = []
    for op, _ in chain.leaves(ops):
        if isinstance(op.kernel, InNumPy):
            functions.append(op)
            continue
        # A function in a view sees nothing else, so ops on other fields may still follow it.
        sees_all = op.kernel.custom and not op.copies
        for first in (f for f in functions if not f.copies or f.field == op.field or sees_all):
            where = "its view" if first.copies and first.field == op.field else "host="
            raise ValueError(
                f"{first.name} runs in Python after the graph, so it must be last in {where}. "
                f"Move {op.name} before it, or do that work in the function."
            )
    return list(_keeping(ops, in_python=False)), _keeping(ops, in_python=True)


def _keeping(ops: Sequence[Placed], *, in_python: bool) -> tuple[Placed, ...]:
    kept = []
    for op in ops:
        if not isinstance(op.kernel, OneSource):
            kept += [op] if isinstance(op.kernel, InNumPy) == in_python else []
        elif inner := _keeping(op.kernel.ops, in_python=in_python):
            kept.append(dataclasses.replace(op, kernel=OneSource(op.kernel.source, inner)))
    return tuple(kept)


def _changes(
    ops: Sequence[Placed], spec: RowSpec, fetched: RowSpec, context: Context, custom: bool = False
) -> tuple[list[Change], RowSpec]:
    """The step of each op, and the row that they make of a row of `spec`.

    `custom` says whether a user's function has come before them.
    """
    steps: list[Change] = []
    for op in ops:
        custom = custom or any(leaf.kernel.custom for leaf, _ in chain.leaves([op]))
        if op.copies:
            with op.blamed():
                require_copies(op.field, field(spec, op.field).shape, op.copies)
        if isinstance(op.kernel, OneSource):
            inner, after = _changes(op.kernel.ops, spec, fetched, context, custom)
            with op.blamed():
                before, made = (abstract_batch(row, 1) for row in (spec, after))
                chain.require_same_fields(before, made, "the other sources' rows", "only")
            steps.append(ForSource(op.kernel.source, tuple(inner)))
        elif isinstance(op.kernel, InTensorFlow):
            with op.blamed():
                spec = importlib.import_module("jaxdata.host.graph.functions").result_spec(op, spec)
            steps.append(MapExamples(op, spec))
        elif isinstance(op.kernel, PadTo):
            raise ValueError(f"{op.name} must apply to all rows. Take it out of ops.only.")
        elif isinstance(op.kernel, Views):
            if op.field in fetched:
                raise ValueError(
                    f"{op.name} needs images, or rows of one size, and {op.field!r} is "
                    f"{fetched[op.field]}. Start each view of RGB images with a resize."
                )
            with op.blamed():
                op.kernel.require_free(fetched)
            spec = spec_after([op], spec, context)
            steps.append(Spread(op.field, dict(op.kernel.counts)))
        else:
            image = _pixels(op, spec | fetched)
            spec = spec_after([op], spec, context)
            result = one_copy(spec[op.field], op.copies)
            step: CopyWindow | Resample | Transform
            if not isinstance(op.kernel, Pixels):
                kind = CopyWindow if isinstance(op.kernel, Window) else Resample
                step = kind(op, image.shape[:2], result)  # type: ignore[union-attr]
            elif words := instruction_words(op, result):
                step = Transform(op, words, result)
            else:
                continue
            steps += [step, *followers.after(step, spec, context, clip=custom)]
    return steps, spec


def _pixels(op: Placed, spec: RowSpec) -> FieldSpec | None:
    """The field that a built-in op works on. The C kernels take only pixels."""
    image = one_copy(spec[op.field], op.copies) if op.field in spec else None
    if image and not is_fixed(image):
        raise ValueError(
            f"{op.name} needs rows of one size, and {op.field!r} is {image}. Give images of any "
            "size a resize as their first op. For masks, use ops.numpy."
        )
    if image and (image.dtype != np.uint8 or len(image.shape) != 3):
        raise ValueError(
            f"On the host, {op.name} needs uint8 [H, W, C]; found {image}. Move it to device=."
        )
    return image


def _sharing(steps: Sequence[Change]) -> tuple[Change, ...]:
    """Saves copying the image for each view that starts with a window or a resize."""
    shared = list(steps)
    for place, step in enumerate(steps):
        if isinstance(step, Spread):
            later = steps[place + 1 :]
            counts = {k: 1 if _is_cut_first(k, later) else n for k, n in step.counts.items()}
            shared[place] = Spread(step.field, counts)
    return tuple(shared)


def _is_cut_first(view: str, steps: Sequence[Change]) -> bool:
    for step in steps:
        if (
            not isinstance(step, CopyWindow | Resample | Transform | MapExamples)
            or not step.op.copies
        ):
            return False
        if step.op.field == view:
            return isinstance(step, CopyWindow | Resample)
    return False


def _joined(step: CopyWindow, by_field: dict[str, Read], earlier: Sequence[Change]) -> Read | None:
    """The read step that cuts this window too, unless an earlier step has touched its field."""
    read = by_field.get(step.op.field)
    untouched = all(
        isinstance(other, ClipBoxes | Follow)
        or (
            isinstance(other, CopyWindow | Resample | Transform) and other.op.field != step.op.field
        )
        for other in earlier
    )
    if untouched and isinstance(read, Gather) and read.window is None:
        return dataclasses.replace(read, window=step)
    return None
