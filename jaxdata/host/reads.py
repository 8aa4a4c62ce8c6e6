"""Decides how each field is read, which is what gives the rows of all sources one shape."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdata.data.checks import require_same_spec
from jaxdata.data.columns import ENCODED_IMAGE, FieldSpec, RowSpec, is_fixed
from jaxdata.data.ragged import Ragged
from jaxdata.data.source import Source, image_sizes, name_of, table_of
from jaxdata.data.unseen import Unseen
from jaxdata.errors import DataError, warn_once
from jaxdata.host.steps import Decode, DecodeMask, Gather, Pad, Read, Resized
from jaxdata.ops import chain, resizing
from jaxdata.ops.base import Context, field
from jaxdata.ops.chain import OneSource, Placed
from jaxdata.ops.geometry import Crop
from jaxdata.ops.nesting import Views
from jaxdata.ops.padding import PadTo, pad_to

_RESIZES = (
    "ops.random_resized_crop, ops.resize_center_crop, ops.scale_jitter, ops.resize_pad, "
    "ops.resize, ops.random_crop or ops.center_crop"
)


def plan_reads(
    sources: Sequence[Source], ops: Sequence[Placed], context: Context, *, has_functions: bool
) -> tuple[dict[str, Read], list[Placed], RowSpec]:
    """Finds the read step of each field that the graph can hold.

    Returns:
      The steps by field; the ops that they have not taken over; and a row as it is then, with the
      fields that have no step as well.
    """
    for source in sources:
        if not len(source):
            raise DataError(f"{name_of(source)} is empty: it has 0 rows. Give it at least one.")
    specs = [source.spec for source in sources]
    steps: dict[str, Read] = {}
    for op in ops:
        if isinstance(op.kernel, PadTo):
            steps[op.field] = _pad(op, sources, specs)
    for name in context.boxes:
        if name not in steps and not is_fixed(specs[0][name]):
            length = max(1, *(_longest_row(source, name) for source in sources))
            steps[name] = _pad(chain.place([pad_to(name, length)], ())[0], sources, specs)
    rest = [op for op in ops if not isinstance(op.kernel, PadTo)]
    for name in list(specs[0]):
        if found := _decode(name, specs, rest, context):
            steps[name], rest = found
            _require_room_for_crops(found[0], sources)
            made = {result.field: result.row for result in found[0].results}
            gone = {name} - made.keys()
            specs = [{k: x for k, x in (spec | made).items() if k not in gone} for spec in specs]
    for name, fill in context.masks:
        if mask := _decode_mask(name, fill, specs, steps.get("image")):
            steps[name] = mask
            specs = [spec | {name: mask.spec} for spec in specs]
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
    """The most items in any stored row of a field of lists, text or bytes."""
    return max(
        int(part.lengths.max(initial=0) if isinstance(part, Ragged) else part.spec.shape[0])
        for part in table_of(source).views[name].parts
    )


def _pad(op: Placed, sources: Sequence[Source], specs: list[RowSpec]) -> Pad:
    """The step of a `pad_to`. It also changes `specs` to what the step makes."""
    kernel: PadTo = op.kernel
    for source, spec in zip(sources, specs, strict=True):
        with op.blamed():
            made = kernel.result_spec(field(spec, op.field))
            if kernel.length_field in spec:
                raise ValueError(
                    f"the data already has a field {kernel.length_field!r}. Pad each field once, "
                    "and leave a field of that name out with source.select."
                )
        spec.update(made)
        if (longest := _longest_row(source, op.field)) > kernel.length:
            warn_once(
                f"{op.name} cuts longer rows: {name_of(source)} has up to {longest} items in "
                f"{op.field!r}. Raise the length to keep them whole."
            )
    return Pad(op.field, op, specs[0][op.field])


def _decode(
    name: str, specs: Sequence[RowSpec], ops: Sequence[Placed], context: Context
) -> tuple[Decode, list[Placed]] | None:
    """The step for RGB images that differ in size, if their first op resizes or crops them."""
    images = [spec.get(name) for spec in specs]
    is_rgb = all(x and x.dtype == np.uint8 and x.shape[2:] == (3,) for x in images)
    if not is_rgb or (len(set(images)) == 1 and images[0] != ENCODED_IMAGE):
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


def _require_room_for_crops(step: Decode, sources: Sequence[Source]) -> None:
    """Raises if an image is smaller than a crop that comes first on it."""
    for op, source in (x for made in step.results for x in zip(made.resizes, sources, strict=True)):
        if not (op.op and isinstance(op.op.kernel, Crop)):
            continue
        view, (height, width) = table_of(source).views[step.field], op.kernel.size
        if any(isinstance(part, Unseen) for part in view.parts):
            raise DataError(
                f"{op.name} needs the size of every image, and {name_of(source)} is streamed "
                "without an index. Make one with `jaxdata index`, or start with a resize."
            )
        sizes = view.collect(range(len(view)), image_sizes)
        if len(small := np.flatnonzero((sizes < (height, width)).any(axis=1))):
            column, row = view.locate(small[0])
            file = column.name_of(row) if column.spec == ENCODED_IMAGE else column.name
            raise DataError(
                f"{op.name} cannot cut {height}x{width} from {file} (row {small[0]} of the "
                f"source), which is {'x'.join(map(str, sizes[small[0]]))}. {len(small):,} of "
                f"{len(view):,} images are too small. Leave them out, crop at most "
                f"{'x'.join(map(str, sizes.min(axis=0)))}, or start with a resize."
            )


def _decode_mask(
    name: str, fill: int, specs: Sequence[RowSpec], images: Read | None
) -> DecodeMask | None:
    """The step for masks that are encoded, or whose images are decoded, if the graph has those."""
    image, masks = specs[0]["image"], [spec[name] for spec in specs]
    leader = images if isinstance(images, Decode) else None
    if not is_fixed(image) or (not leader and all(map(is_fixed, masks))):
        return None
    made = [FieldSpec((*image.shape[:2], *mask.shape[2:]), mask.dtype) for mask in masks]
    for place in (place for place, spec in enumerate(made) if spec != made[0]):
        raise DataError(
            f"The mask {name!r} is {masks[0]} in source 0, but {masks[place]} in source {place}. "
            "Give the masks of all sources one dtype, and one number of axes."
        )
    return DecodeMask(name, leader, fill, made[0])


def _resized(
    name: str, copies: int, images: Sequence[Any], ops: Sequence[Placed], context: Context
) -> tuple[Resized | None, list[Placed]]:
    """What the first resizes of a field make of each source's `images`, and the other ops."""
    resizes, rest = _first_resizes(name, len(images), ops)
    if not resizes:
        return None, rest
    size = next(iter(resizes.values())).kernel.size
    result = FieldSpec((*size, 3), np.dtype(np.uint8))
    for place, image in enumerate(images):
        # The result of a resize does not depend on the size of its input.
        if op := resizes.get(place):
            with op.blamed():
                op.kernel.check(3, context.for_field(name))
            image = FieldSpec((*op.kernel.size, 3), result.dtype)
        if image != result:
            raise ValueError(
                f"In source {place}, {name!r} is {image} after its first op, but in another source "
                f"it is resized to {result}. Resize the rows of every source to one size."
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
