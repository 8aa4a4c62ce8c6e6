"""Compiles the host ops of a pipeline to steps, and checks on the way that every op fits.

It first decides how each field is read. Each remaining op then becomes a step that changes the
batch, followed by the steps of `followers.py`, which move other fields with the image.
"""

import dataclasses
import importlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdata.data.columns import ENCODED_IMAGE, FieldSpec, Ragged, RowSpec, is_fixed
from jaxdata.data.combining import BY_STEP, require_same_spec
from jaxdata.data.source import Source, image_sizes, name_of, table_of
from jaxdata.data.unseen import Unseen
from jaxdata.errors import DataError, warn_once
from jaxdata.host import followers
from jaxdata.host.steps import (
    Change,
    ClipBoxes,
    CopyWindow,
    Decode,
    DecodeFollower,
    Follow,
    ForSource,
    Gather,
    ImageChange,
    MapExamples,
    Pad,
    Read,
    Resample,
    Resized,
    Spread,
    Transform,
    all_changes,
    one_copy,
)
from jaxdata.ops import chain, resizing
from jaxdata.ops.base import Context, field
from jaxdata.ops.chain import OneSource, Placed, abstract_batch, instruction_words, spec_after
from jaxdata.ops.geometry import Crop
from jaxdata.ops.kernels import InNumPy, InTensorFlow, Pixels, Window
from jaxdata.ops.nesting import Views, require_copies
from jaxdata.ops.padding import PadTo, pad_to


@dataclasses.dataclass(frozen=True, eq=False)
class HostSteps:
    """All that the host does to make a batch.

    Attributes:
      reads: The steps that read fields in the graph.
      changes: The steps that then change the batch in the graph.
      spec: A row as the graph delivers it.
      varying: The fields that the graph cannot hold, such as text. Python reads them afterwards.
      functions: The ops that Python runs after that.
      ops: The ops that are left once fields are decoded and padded, for JAX to run instead.
      read_spec: A row as those ops get it.
    """

    reads: tuple[Read, ...]
    changes: tuple[Change, ...]
    spec: RowSpec
    varying: RowSpec
    functions: tuple[Placed, ...]
    ops: tuple[Placed, ...]
    read_spec: RowSpec

    @property
    def needs_tensorflow_for(self) -> str | None:
        """Names the work in these steps that only the graph can do, or is None."""
        for op, _ in chain.leaves(self.ops):
            if isinstance(op.kernel, InTensorFlow):
                return op.name
        decodes = any(isinstance(step, Decode | DecodeFollower) for step in self.reads)
        return "decoding images of any size" if decodes else None

    @property
    def rounds_unlike_jax(self) -> bool:
        """Whether JAX would round some results differently: pixel ops, and moved floats."""
        return any(
            isinstance(step, Transform) or (isinstance(step, Follow) and step.has_floats)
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
    by_field, ops, whole = _plan_reads(sources, ops, context, has_functions=bool(functions))
    read_spec = {name: spec for name, spec in whole.items() if is_fixed(spec)}
    varying = {name: spec for name, spec in whole.items() if not is_fixed(spec)}
    kept, spec = followers.after_reads(by_field.values(), read_spec, context)
    changes, spec = _changes(ops, spec, varying, context)
    varying = {name: row for name, row in varying.items() if name not in spec}
    for step in changes:
        if isinstance(step, CopyWindow) and (
            joined := _joined(step, by_field.get(step.op.field), kept)
        ):
            by_field[joined.field] = joined
        elif isinstance(step, Follow) and (aligned := _joined_followers(step, by_field, kept)):
            by_field |= aligned
            left = tuple(pair for pair in step.aligned if pair[0] not in aligned)
            if left or step.masks or step.boxes:
                kept.append(dataclasses.replace(step, aligned=left))
        else:
            kept.append(step)
    return HostSteps(
        tuple(by_field.values()), _sharing(kept), spec, varying, functions, tuple(ops), read_spec
    )


def _split_off_functions(ops: Sequence[Placed]) -> tuple[list[Placed], tuple[Placed, ...]]:
    """Separates the ops of the graph from the Python functions, which must all come last."""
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
    ops: Sequence[Placed], spec: RowSpec, varying: RowSpec, context: Context, custom: bool = False
) -> tuple[list[Change], RowSpec]:
    """Returns the step of each op, and the row that they make of a row of `spec`.

    `custom` says whether a user's function has come before them.
    """
    steps: list[Change] = []
    for op in ops:
        custom = custom or any(leaf.kernel.custom for leaf, _ in chain.leaves([op]))
        if op.copies:
            with op.blamed():
                require_copies(op.field, field(spec, op.field).shape, op.copies)
        if isinstance(op.kernel, OneSource):
            inner, after = _changes(op.kernel.ops, spec, varying, context, custom)
            with op.blamed():
                before, made = (abstract_batch(row, 1) for row in (spec, after))
                chain.require_same_fields(before, made, "the other sources' rows", "only")
            steps.append(ForSource(op.kernel.source, tuple(inner)))
        elif isinstance(op.kernel, InTensorFlow):
            with op.blamed():
                spec = importlib.import_module("jaxdata.host.graph.executor").result_spec(op, spec)
            steps.append(MapExamples(op, spec))
        elif isinstance(op.kernel, PadTo):
            raise ValueError(f"{op.name} must apply to all rows. Take it out of ops.only.")
        elif isinstance(op.kernel, Views):
            if op.field in varying:
                raise ValueError(
                    f"{op.name} needs images, or rows of one size, and {op.field!r} is "
                    f"{varying[op.field]}. Start each view of RGB images with a resize."
                )
            with op.blamed():
                op.kernel.require_free(varying)
            spec = spec_after([op], spec, context)
            steps.append(Spread(op.field, dict(op.kernel.counts)))
        else:
            image = _pixels(op, spec | varying)
            spec = spec_after([op], spec, context)
            result = one_copy(spec[op.field], op.copies)
            step: ImageChange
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
    """Returns the field that a built-in op works on. The C kernels take only pixels."""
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
    """Lets the copies of a view share one image, if the view starts with a window or a resize."""
    shared = list(steps)
    for place, step in enumerate(steps):
        if isinstance(step, Spread):
            later = steps[place + 1 :]
            counts = {k: 1 if _is_cut_first(k, later) else n for k, n in step.counts.items()}
            shared[place] = Spread(step.field, counts)
    return tuple(shared)


def _is_cut_first(view: str, steps: Sequence[Change]) -> bool:
    """Returns whether the first step that can see a view is a window or a resize of it."""
    for step in steps:
        if not (isinstance(step, ImageChange | MapExamples) and step.op.copies):
            return False
        if step.op.field == view:
            return isinstance(step, CopyWindow | Resample)
    return False


def _joined(
    step: CopyWindow, read: Read | None, earlier: Sequence[Change], scale: int = 1
) -> Read | None:
    """Folds a window into the read of a field, unless an earlier step has touched that field."""
    if not isinstance(read, Gather) or read.window:
        return None
    others = (other for other in earlier if not isinstance(other, ClipBoxes | Follow))
    untouched = all(isinstance(x, ImageChange) and x.op.field != read.field for x in others)
    return dataclasses.replace(read, window=step, scale=scale) if untouched else None


def _joined_followers(
    step: Follow, by_field: dict[str, Read], earlier: Sequence[Change]
) -> dict[str, Read]:
    """Folds the window that the image is read with into the reads of its further images."""
    image, joined = by_field.get("image"), {}
    for name, scale in step.aligned:
        read = by_field.get(name)
        is_image = isinstance(read, Gather) and read.spec.dtype == np.uint8 and read.spec.shape[2:]
        if is_image and isinstance(image, Gather) and image.window is step.leader:
            joined[name] = _joined(image.window, read, earlier, scale)
    return {name: read for name, read in joined.items() if read}


_RESIZES = (
    "ops.random_resized_crop, ops.resize_center_crop, ops.scale_jitter, ops.resize_pad, "
    "ops.resize, ops.random_crop or ops.center_crop"
)


def _plan_reads(
    sources: Sequence[Source], ops: Sequence[Placed], context: Context, *, has_functions: bool
) -> tuple[dict[str, Read], list[Placed], RowSpec]:
    """Decides how each field is read, which is what gives the rows of all sources one shape.

    Returns:
      The step of each field that the graph can hold; the ops that those steps have not taken over;
      and a row after reading, which also has the fields without a step.
    """
    for source in sources:
        if not len(source):
            raise DataError(f"{name_of(source)} is empty: it has 0 rows. Give it at least one.")
    specs, views = [source.spec for source in sources], [table_of(x).views for x in sources]
    steps: dict[str, Read] = {}
    for op in ops:
        if isinstance(op.kernel, PadTo):
            steps[op.field] = _pad(op, sources, specs)
    for name in context.boxes:
        if name not in steps and not is_fixed(specs[0][name]):
            length = max(1, *(_longest_row(source, name) for source in set(sources)))
            steps[name] = _pad(chain.place([pad_to(name, length)], ())[0], sources, specs)
    rest = [op for op in ops if not isinstance(op.kernel, PadTo)]
    for name in [name for name in specs[0] if name not in context.aligned]:
        if found := _decode(name, specs, rest, context):
            steps[name], rest = found
            firsts = [x for made in found[0].results for x in enumerate(made.resizes)]
            _require_room_for_crops(name, firsts, sources)
            made = {result.field: result.row for result in found[0].results}
            gone = {name} - made.keys()
            specs = [{k: x for k, x in (spec | made).items() if k not in gone} for spec in specs]
        elif all(name in x and x[name].parts[0].decoded_from for x in views):  # Small, of one size.
            firsts = list(_first_resizes(name, len(sources), rest)[0].items())
            _require_room_for_crops(name, firsts, sources)
    for follower in followers.reads(sources, specs, steps.get("image"), context):
        steps[follower.field] = follower
        specs = [spec | {follower.field: follower.spec} for spec in specs]
    for source, spec in zip(sources, specs, strict=True):
        if spec.get("image") == ENCODED_IMAGE and not has_functions:
            raise ValueError(
                f"{name_of(source)} holds encoded images of any size, so the first host op must "
                f"fix one: {_RESIZES}."
            )
        require_same_spec(name_of(sources[0]), specs[0], name_of(source), spec)
    plain = [n for n in sources[0].spec if n not in steps and is_fixed(specs[0][n])]
    return steps | {name: Gather(name, specs[0][name]) for name in plain}, rest, specs[0]


def _longest_row(source: Source, name: str) -> int:
    """Returns the most items in any stored row of a field of lists, text or bytes."""
    return max(
        int(part.lengths.max(initial=0) if isinstance(part, Ragged) else part.spec.shape[0])
        for part in table_of(source).views[name].parts
    )


def _pad(op: Placed, sources: Sequence[Source], specs: list[RowSpec]) -> Pad:
    """Returns the step of a `pad_to`. It also changes `specs` to what the step makes."""
    kernel: PadTo = op.kernel
    for spec in specs:
        with op.blamed():
            made = kernel.result_spec(field(spec, op.field))
            if kernel.length_field in spec:
                raise ValueError(
                    f"the data already has a field {kernel.length_field!r}. Pad each field once, "
                    "and leave a field of that name out with source.select."
                )
        spec.update(made)
    for source in dict.fromkeys(sources):
        if (longest := _longest_row(source, op.field)) > kernel.length:
            warn_once(
                f"{op.name} cuts longer rows: {name_of(source)} has up to {longest} items in "
                f"{op.field!r}. Raise the length to keep them whole."
            )
    return Pad(op.field, op, specs[0][op.field])


def _decode(
    name: str, specs: Sequence[RowSpec], ops: Sequence[Placed], context: Context
) -> tuple[Decode, list[Placed]] | None:
    """Makes the step that decodes RGB images of any size, if a resize or crop comes first."""
    images = [spec.get(name) for spec in specs]
    is_rgb = all(x and x.dtype == np.uint8 and x.shape[2:] == (3,) for x in images)
    # Beside images that are arrays, this step lets an aligned file be decoded only in part.
    fields = (name, *context.for_field(name).aligned)
    if not is_rgb or all(is_fixed(x[k]) and x[k] == specs[0][k] for x in specs for k in fields):
        return None
    first = next((op for op, _ in chain.leaves(ops) if op.field == name or op.kernel.custom), None)
    if not (first and first.field == name and isinstance(first.kernel, Views)):
        result, rest = _resized(name, 0, images, ops, context)
        return (Decode(name, (result,)), rest) if result else None
    with first.blamed():
        first.kernel.require_free(specs[0].keys() - {name})
    place, results = ops.index(first), []
    rest = list(ops[place + 1 :])
    for view, count in first.kernel.counts.items():
        result, rest = _resized(view, count, images, rest, context)
        if not result:
            raise ValueError(
                f"{name!r} holds images of any size, so the first op of the view {view!r} must fix "
                f"one: {_RESIZES}."
            )
        results.append(result)
    return Decode(name, tuple(results)), [*ops[:place], *rest]


def _require_room_for_crops(
    name: str, firsts: Sequence[tuple[int, Placed]], sources: Sequence[Source]
) -> None:
    """Raises if an image is smaller than a crop in `firsts`, which has each source's first ops."""
    for op, source in dict.fromkeys((op, sources[place]) for place, op in firsts):
        if not (op.op and isinstance(op.op.kernel, Crop)):
            continue
        view, (height, width) = table_of(source).views[name], op.kernel.size
        if any(isinstance(part, Unseen) for part in view.parts):
            raise DataError(
                f"{op.name} needs the size of every image, and {name_of(source)} is streamed "
                "without an index. Make one with `jaxdata index`, or start with a resize."
            )
        sizes = view.collect(range(len(view)), image_sizes)
        if len(small := np.flatnonzero((sizes < (height, width)).any(axis=1))):
            column, row = view.locate(small[0])
            column = column.decoded_from or column
            file = column.name_of(row) if column.spec == ENCODED_IMAGE else column.name
            raise DataError(
                f"{op.name} cannot cut {height}x{width} from {file} (row {small[0]} of the "
                f"source), which is {'x'.join(map(str, sizes[small[0]]))}. {len(small):,} of "
                f"{len(view):,} images are too small. Leave them out, crop at most "
                f"{'x'.join(map(str, sizes.min(axis=0)))}, or start with a resize."
            )


def _resized(
    name: str, copies: int, images: Sequence[Any], ops: Sequence[Placed], context: Context
) -> tuple[Resized | None, list[Placed]]:
    """Moves each source's first resize of a field into decoding, and returns the other ops too."""
    resizes, rest = _first_resizes(name, len(images), ops)
    if not resizes:
        return None, rest
    if context.for_field(name).annotations:
        own = {op: dataclasses.replace(op, kernel=op.kernel.upright()) for op in resizes.values()}
        resizes = {place: own[op] for place, op in resizes.items()}
    size = next(iter(resizes.values())).kernel.size
    result = FieldSpec((*size, 3), np.dtype(np.uint8))
    for place, image in enumerate(images):
        # The result of a resize does not depend on the size of its input.
        if op := resizes.get(place):
            with op.blamed():
                op.kernel.check(3)
            image = FieldSpec((*op.kernel.size, 3), result.dtype)
        if image != result:
            raise ValueError(
                f"In source {place}, {name!r} is {image} after its first op, but in another source "
                f"it is resized to {result}. Resize the rows of every source to one size, "
                f"{BY_STEP}."
            )
    (as_it_is,) = chain.place([resizing.resize(size)], ())
    chosen = tuple(resizes.get(place, as_it_is) for place in range(len(images)))
    if len({op.kernel.size_field for op in chosen}) > 1:
        raise ValueError(
            f"The first resizes of {name!r} differ in their size_field, but the rows of all "
            "sources need the same fields. Give them one size_field, or None."
        )
    return Resized(name, chosen, result, copies), rest


def _first_resizes(
    name: str, count: int, ops: Sequence[Placed]
) -> tuple[dict[int, Placed], list[Placed]]:
    """Takes each source's first op on a field out of `ops`, if that is a resize or a crop."""
    found: dict[int, Placed] = {}
    touched: set[int] = set()

    def remaining(ops: Sequence[Placed], rows: set[int]) -> list[Placed]:
        kept = []
        for op in ops:
            if isinstance(op.kernel, OneSource):
                inner = remaining(op.kernel.ops, rows & {op.kernel.source})
                limited = OneSource(op.kernel.source, tuple(inner))
                kept += [dataclasses.replace(op, kernel=limited)] if inner else []
                continue
            if op.field == name and not rows & touched and (parts := chain.leading_resize(op)):
                found.update(dict.fromkeys(rows, parts[0]))
                kept += parts[1:]
            else:
                kept.append(op)
            sees_all = op.kernel.custom and not op.copies
            touched.update(rows if op.field == name or sees_all else ())
        return kept

    return found, remaining(ops, set(range(count)))
