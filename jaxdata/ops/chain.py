"""Lays a list of ops out for running, runs it in JAX, and works out the shapes that it gives."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdata.data.columns import FieldSpec, RowSpec
from jaxdata.data.source import Source, name_of
from jaxdata.ops._math import window
from jaxdata.ops._math.window import WindowTable
from jaxdata.ops.base import JAX, Batch, Context, Kernel, Op, field, per_row
from jaxdata.ops.following import require_none_left_behind
from jaxdata.ops.geometry import Crop
from jaxdata.ops.kernels import Resize, Window
from jaxdata.ops.nesting import Group, Views, on_each_copy
from jaxdata.ops.padding import PadTo
from jaxdata.plan.draws import Draws


@dataclasses.dataclass(frozen=True, eq=False)
class Placed:
    """A kernel at its place in a pipeline.

    Attributes:
      name: What messages call it.
      kernel: What it does.
      field: The field that it works on.
      scope: Its position in the host and device ops together, and then within other ops.
        Its draws depend on this, so moving the border between the two lists changes none.
      op: The call that made it, or None if it only holds other ops.
      copies: If the field is a view, how many copies it holds, and otherwise 0. The kernel then
        works on each copy as `image`, with that copy's draws.
    """

    name: str
    kernel: Any
    field: str
    scope: tuple[int | str, ...]
    op: Op | None = None
    copies: int = 0

    def draws(self, root: Draws) -> Draws:
        """Returns the draws of this op, given those of the whole list."""
        for position in self.scope:
            root = root.within(position)
        return root

    def on_field(self, function: Callable[[Batch], Batch], batch: Batch) -> Batch:
        """Calls `function` with this op's field in the place of the one that its kernel expects."""
        own = self.kernel.field
        if self.field == own:
            return function(batch)
        others = {name: values for name, values in batch.items() if name not in (own, self.field)}
        result = dict(function(others | {own: field(batch, self.field)}))
        result[self.field] = field(result, own)
        del result[own]
        return result | {name: batch[name] for name in batch.keys() & {own}}

    def apply(self, root: Draws, batch: Batch, context: Context) -> Batch:
        """Runs the op in JAX, given the draws of the whole list."""

        def applied(root: Draws, batch: Batch) -> Batch:
            return self.kernel.apply(self.draws(root), batch, context.for_field(self.field))

        if isinstance(self.kernel, Views):
            return self.kernel.spread(batch, self.field)
        if self.copies:
            return on_each_copy(applied, root, batch, self.field, self.copies)
        if self.kernel.moves:
            require_none_left_behind(batch, context.for_field(self.field))
        return self.on_field(functools.partial(applied, root), batch)

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Puts the op's name in any error that is raised within."""
        try:
            yield
        except ValueError as error:
            raise ValueError(f"{self.name}: {error}") from error
        except Exception as error:
            error.add_note(f"Raised by the op {self.name}.")
            raise


@dataclasses.dataclass(frozen=True)
class FusedWindows(Window):
    """Adjacent pads, crops and flips of one field, carried out as a single copy."""

    parts: tuple[Placed, ...]

    def table(self, draws: Draws, height: int, width: int) -> WindowTable:
        return window.compose([(p.draws(draws), p.kernel.spans) for p in self.parts], height, width)


@dataclasses.dataclass(frozen=True)
class OneSource(Kernel):
    """Runs ops on the whole batch, and keeps their results only in the rows of one source."""

    source: int
    ops: tuple[Placed, ...]

    def apply(self, draws: Draws, batch: Batch, context: Context) -> Batch:
        changed = run_flat(self.ops, draws, batch, context)
        require_same_fields(batch, changed, "the other sources' rows", "only")
        chosen = field(batch, "_source") == self.source
        return {
            name: x if x is batch[name] else jnp.where(per_row(chosen, x), x, batch[name])
            for name, x in changed.items()
        }


def place(
    ops: Sequence[Op], sources: Sequence[Source], first: int = 0, after: Sequence[Placed] = ()
) -> tuple[Placed, ...]:
    """Numbers the ops from `first`, takes `on` and `views` apart, and fuses adjacent windows.

    `after` has the ops that run before these, whose views these may work on.
    """
    counts = {
        k: n for op in after if isinstance(op.kernel, Views) for k, n in op.kernel.counts.items()
    }
    return _fused(
        [p for n, op in enumerate(ops, first) for p in _placed(op, (n,), None, sources, counts)]
    )


def leading_resize(op: Placed) -> tuple[Placed, ...]:
    """Splits an op that starts with a resize or a crop into that, as a resize, and the rest.

    The result is empty for any other op.
    """
    if isinstance(op.kernel, FusedWindows) and isinstance(op.kernel.parts[0].kernel, Crop):
        crop, *rest = op.kernel.parts
        return dataclasses.replace(crop, kernel=crop.kernel.resize), *_fused(rest)
    return (op,) if isinstance(op.kernel, Resize) else ()


def leaves(ops: Sequence[Placed], source: int | None = None) -> Iterator[tuple[Placed, int | None]]:
    """Yields every op, also from within `only`, with the source that it is limited to, if any."""
    for op in ops:
        if not isinstance(op.kernel, OneSource):
            yield op, source
        else:
            yield from leaves(op.kernel.ops, op.kernel.source)


def of_source(ops: Sequence[Placed], source: int) -> tuple[Placed, ...]:
    """Returns the ops for a batch that has only rows of one source. Their draws stay the same."""
    return tuple(op for op, only in leaves(ops) if only in (None, source))


def first_alike(ops: Sequence[Placed], specs: Sequence[RowSpec]) -> list[int]:
    """Returns for each source the first one that has the same kind of rows and the same ops."""
    singled_out, firsts = {only for _, only in leaves(ops)}, dict[Any, int]()
    return [
        place if place in singled_out else firsts.setdefault(frozenset(spec.items()), place)
        for place, spec in enumerate(specs)
    ]


@contextlib.contextmanager
def blaming_source(source: int) -> Iterator[None]:
    """Says in an error that is raised within for which source the ops were being compiled."""
    try:
        yield
    except ValueError as error:
        error.args = (f"In source {source} of the mix: {error}",)
        raise


def rows_together(ops: Sequence[Placed], context: Context) -> int | None:
    """Returns how many adjacent rows the ops must see at once, or None for the whole batch."""
    sizes = [op.kernel.rows_together(context) for op, _ in leaves(ops)]
    return None if None in sizes else math.lcm(*sizes)


def run_ops(ops: Sequence[Placed], batch: Batch, context: Context) -> Batch:
    """Applies ops in JAX to a batch with any leading dimensions."""
    if "_key" not in batch:
        raise ValueError(f"The batch has {list(batch)} but no '_key'. Pass it whole, as delivered.")
    leading = batch["_key"].shape[:-1]
    rows = math.prod(leading)
    flat = jax.tree.map(lambda x: x.reshape(rows, *x.shape[len(leading) :]), batch)
    flat = run_flat(ops, Draws(JAX, flat["_key"]), flat, context)
    return jax.tree.map(lambda x: x.reshape((*leading, *x.shape[1:])), flat)


@jax.numpy_rank_promotion("allow")
def run_flat(ops: Sequence[Placed], draws: Draws, batch: Batch, context: Context) -> Batch:
    """Applies ops in JAX to a batch with one leading dimension."""
    for op in ops:
        label = f"jaxdata/{op.name.partition('(')[0]}"
        # A program may ask for strict promotion. That is meant for its own code, not for ours.
        promotion = (
            contextlib.nullcontext() if op.kernel.custom else jax.numpy_dtype_promotion("standard")
        )
        with op.blamed(), jax.named_scope(label), promotion:
            batch = op.apply(draws, batch, context)
    return batch


def require_same_fields(
    before: Mapping[str, Any], after: Mapping[str, Any], others: str, wrapper: str
) -> None:
    """Raises if the ops within `wrapper` changed a field's shape or dtype in `[N, ...]` arrays."""
    for name in sorted(before.keys() | after.keys()):
        old, new = (
            f"{b[name].dtype}{list(b[name].shape[1:])}" if name in b else "nothing"
            for b in (before, after)
        )
        if old != new:
            raise ValueError(
                f"its ops turn {name!r} from {old} into {new}, unlike {others}. "
                f"Put that op before or after {wrapper}."
            )


def _placed(
    op: Op,
    scope: tuple[int | str, ...],
    on: str | None,
    sources: Sequence[Source],
    counts: dict[str, int],
) -> Iterator[Placed]:
    """Lays one op out. `counts` has the views so far, and gains those that the op makes."""
    kernel = op.kernel

    def within(ops: Sequence[Op], on: str | None, *name: str) -> list[Placed]:
        placed = (_placed(o, (*scope, *name, n), on, sources, counts) for n, o in enumerate(ops))
        return [p for each in placed for p in each]

    if not isinstance(kernel, Group):
        if on and isinstance(kernel, PadTo):
            raise ValueError(f"{op} names its own field. Take it out of ops.on({on!r}, ...).")
        # A function outside `on` is for the whole example, even if a view is called "image".
        copies = counts.get(on or kernel.field, 0) if on or not kernel.custom else 0
        if copies and (kernel.num_classes or isinstance(kernel, Views)):
            does = "changes the label, which they share" if kernel.num_classes else "makes views"
            raise ValueError(
                f"{op} cannot run on the copies in the view {on or kernel.field!r}, since it "
                f"{does}. Take it out of the view."
            )
        if copies and isinstance(kernel, Resize) and kernel.size_field:
            raise ValueError(f"{op} cannot add a field from within a view. Give size_field=None.")
        name = f"{op} on {on!r}" if on else repr(op)
        yield Placed(name, kernel, on or kernel.field, scope, op, copies)
        for view, ops in kernel.ops.items() if isinstance(kernel, Views) else ():
            counts[view] = kernel.counts[view]  # type: ignore[attr-defined]
            for placed in (inner := within(ops, view, view)):
                if stray := [o for o, _ in leaves([placed]) if o.field != view]:
                    raise ValueError(f"{stray[0].name} is in the view {view!r}. Take it out.")
            yield from inner
        return
    inner = within(kernel.ops, kernel.other_field or on)
    if kernel.source is None:
        yield from inner
    else:
        if any(isinstance(placed.kernel, OneSource) for placed in inner):
            raise ValueError(f"{op} has another ops.only within it. Put the two side by side.")
        if any(isinstance(placed.kernel, Views) for placed in inner):
            raise ValueError(f"{op}: all sources need the same views. Put ops.only in a view.")
        limited = OneSource(_position(op, kernel.source, sources), _fused(inner))
        yield Placed(repr(op), limited, limited.field, ())


def _position(op: Op, source: int | Source, sources: Sequence[Source]) -> int:
    """Returns the place in the mix of the source that `only` names."""
    if not sources:
        raise ValueError(f"{op} cannot be within another op here. Put that op within it instead.")
    found = [n for n, other in enumerate(sources) if other is source or n == source]
    if len(found) != 1:
        named = name_of(source) if isinstance(source, Source) else f"source {source}"
        raise ValueError(
            f"{op}: {named} is in the data {len(found)} times. Give its place in the mix, from 0 "
            f"to {len(sources) - 1}."
        )
    return found[0]


def _fused(ops: Sequence[Placed]) -> tuple[Placed, ...]:
    fused: list[Placed] = []
    for op in ops:
        if isinstance(op.kernel, Window):
            joins = fused and isinstance(fused[-1].kernel, Window) and fused[-1].field == op.field
            parts = (*(fused.pop().kernel.parts if joins else ()), op)
            name = ", ".join(part.name for part in parts)
            kernel = FusedWindows(op.kernel.spans, parts, pads=any(p.kernel.pads for p in parts))
            op = Placed(name, kernel, op.field, (), copies=op.copies)
        fused.append(op)
    return tuple(fused)


_BOOKKEEPING = {
    "_index": FieldSpec((), np.dtype(np.int32)),
    "_source": FieldSpec((), np.dtype(np.int32)),
    "_mask": FieldSpec((), np.dtype(bool)),
    "_key": FieldSpec((2,), np.dtype(np.uint32)),
}


def abstract_batch(spec: RowSpec, rows: int) -> Batch:
    """Returns the shapes and dtypes of a batch of such rows, with its bookkeeping fields."""
    fields = spec | _BOOKKEEPING
    return {k: jax.ShapeDtypeStruct((rows, *shape), dtype) for k, (shape, dtype) in fields.items()}


def instruction_words(op: Placed, image: FieldSpec) -> int:
    """Returns how many numbers the instructions of a pixel op have for each image."""
    key, size = abstract_batch({}, 1)["_key"], image.shape[:2]
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        return jax.eval_shape(lambda x: op.kernel.instructions(Draws(JAX, x), *size), key).size


def spec_after(ops: Sequence[Placed], spec: RowSpec, context: Context) -> RowSpec:
    """Works out what the ops make of a row of `spec`, without running them.

    If an op does not fit the row, the error names that op.
    """
    batch = jax.eval_shape(lambda b: run_ops(ops, b, context), abstract_batch(spec, 1))
    return {
        name: FieldSpec(batch[name].shape[1:], batch[name].dtype)
        for name in [*spec, *batch]
        if name in batch and name not in _BOOKKEEPING
    }
