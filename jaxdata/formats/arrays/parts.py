"""Makes one source of the arrays that a format has found in each file.

Labels and bit depth are decided over all files at once, since one part may lack a class or be dark.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdata.data.columns import Column
from jaxdata.data.combining import concat
from jaxdata.data.fields import LABELS, make_column, plain_column
from jaxdata.data.source import Source, make_source, with_roles
from jaxdata.errors import DataError, true_or_false
from jaxdata.formats import meaning
from jaxdata.formats.arrays import conversion
from jaxdata.formats.checking import Checking
from jaxdata.formats.protocol import USUAL
from jaxdata.io.fetched import FetchedArray

_IMAGENET_CLASSES = 1000


@dataclasses.dataclass(frozen=True)
class Request:
    """The options of a load, as docs/arrays.md describes them."""

    split: str | None
    numbering: meaning.Numbering
    image_key: str | None = USUAL
    label_key: str | None = USUAL
    fields: Sequence[str] | None = None
    masks: Any = None
    layout: conversion.Layout | None = None
    bits: int | None = None
    background: Any = USUAL
    sample_per_file: bool | None = None

    def __post_init__(self) -> None:
        Checking.of(bits=self.bits, background=0 if self.background is USUAL else self.background)
        if self.sample_per_file is not None:
            true_or_false("sample_per_file", self.sample_per_file)


@dataclasses.dataclass
class Part:
    """The arrays of one file, as they are stored.

    Attributes:
      name: What messages call the file.
      fields: The arrays or columns by field, but for the labels.
      layout: The order of the axes of the images and their masks.
      labels: The labels, if any are read.
      origin: Where the labels were found.
      masks: The fields that hold masks.
      often_from_one: Whether labels like these often count from 1.
      notes: The source's `Notes`.
    """

    name: str
    fields: dict[str, Any]
    layout: conversion.Layout | None = None
    labels: Any = None
    origin: meaning.Origin | None = None
    masks: Sequence[str] = ()
    often_from_one: bool = False
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)


def joined(parts: Sequence[Part], request: Request) -> Source:
    """Lays the parts end to end, with their images, masks and labels in the usual form."""
    images = [_arranged(part) for part in parts]
    if request.background is USUAL and parts[0].layout is None:
        conversion.refuse_hidden_alpha(parts[0].name, images[0])
    images = conversion.as_pixels(parts[0].name, images, request.bits, request.background)
    labels, classes = _numbered(parts, request)
    for field in parts[0].fields.keys() - {*LABELS, "image", *parts[0].masks}:
        _keep_exact(parts, field)
    sources = []
    for part, image, label in zip(parts, images, labels, strict=True):
        fields = {k: x for k, x in (("image", image), ("label", label)) if x is not None}
        for field, values in part.fields.items():
            if field in part.masks:
                fields[field] = conversion.class_ids(part.name, field, values, part.layout, image)
            elif field == "label" and not _are_integers(values):
                make = make_column if isinstance(values, Column | FetchedArray) else plain_column
                fields[field] = make(part.name, "labels", values)
            else:
                fields.setdefault(field, values)
        source = make_source(part.name, fields, classes, **part.notes)
        sources.append(with_roles(source, dict.fromkeys(part.masks, "mask")))
    return concat(sources)


def _arranged(part: Part) -> Any:
    """The part's images with their rows first and their channels last, or None if it has none.

    Without images, the layout is that of the latents, which are put in order in the part itself.
    """
    if (image := part.fields.get("image")) is None:
        planes = [k for k, x in part.fields.items() if getattr(x, "ndim", 0) > 2]
        latents = [field for field in planes if field not in part.masks]
        if part.layout is not None and not latents:
            raise DataError(f"{part.name}: layout= is for images and latents, and none are loaded.")
        for field in latents if part.layout else ():
            if part.fields[field].ndim == max(part.fields[k].ndim for k in latents):
                part.fields[field] = conversion.arranged(part.name, part.fields[field], part.layout)
        return None
    if isinstance(image, Column):
        raise DataError(
            f"{part.name}: the images are {image.spec}, and not pixels of one size. Write them as "
            "image files, or load the other arrays with image_key=None and fields=[...]."
        )
    image = conversion.arranged(part.name, image, part.layout)
    if len(shape := image.shape) < 3:
        make_column(part.name, "image", image)  # Refuses flat rows, before any label is judged.
    labels = getattr(part.labels, "shape", ())
    if part.origin and labels[:3] == shape[:3] and part.notes.get("labels"):
        raise DataError(
            f"{part.name}: {part.origin.key!r} has a value for each pixel, which is not one class. "
            f"If these are masks, pass masks={[part.origin.key]}. To load them as they are, pass "
            f"{part.origin.as_field}."
        )
    if labels[:1] == shape[-1:] != shape[:1]:
        raise DataError(
            f"{part.name}: the fields differ in length: there are {shape[-1]} labels, and the "
            f"images have shape {shape}. If their last axis counts them, pass "
            f"layout={'HWCN' if len(shape) == 4 else 'HWN'!r}."
        )
    return image


def _keep_exact(parts: Sequence[Part], field: str) -> None:
    """Has `meaning` choose the type of 64-bit integers that int32 or float32 would not hold."""
    found = [part.fields.get(field) for part in parts]
    arrays = [x for x in found if isinstance(x, np.ndarray) and x.ndim == 1 and x.size]
    if len(arrays) < len(parts) or any(x.dtype.kind not in "iuf" for x in arrays):
        return

    def is_wide(array: np.ndarray) -> bool:
        low, high = np.fmin.reduce(array), np.fmax.reduce(array)
        if array.dtype.kind != "f":
            return not -(2**31) <= int(low) <= int(high) < 2**31
        # Integers with gaps are stored as floats, with NaN in the gaps.
        return bool(max(-low, high) > 2**24 and np.isnan(array).any())

    if any(is_wide(array) for array in arrays if array.itemsize > 4):
        decided = meaning.Field(meaning.Origin(parts[0].name, field))
        for array in arrays:
            decided.see(array.tolist())
        for part, array in zip(parts, arrays, strict=True):
            part.fields[field] = decided.column(array.tolist())


def _numbered(parts: Sequence[Part], request: Request) -> tuple[list[Any], Sequence[str] | None]:
    """Each part's class numbers, and the class names if they are known."""
    numbering, found = request.numbering, [part.labels for part in parts]
    labelled = [part for part in parts if part.labels is not None]
    if not labelled and (numbering.first_label or numbering.classes):
        option = "first_label" if numbering.first_label else "classes"
        raise DataError(f"{parts[0].name}: {option}= was given, but no labels are read from it.")
    if len(labelled) < len(parts):
        return found, None  # If only some parts have labels, `concat` says which.
    often_from_one = any(part.often_from_one or _is_like_imagenet(part) for part in parts)
    is_plain = not (numbering.first_label or numbering.classes or often_from_one)
    if is_plain and all(map(_are_integers, found)):
        return found, None
    found = [_in_memory(values) for values in found]
    if len({(x.shape[1:], x.dtype.kind) for x in found}) > 1:
        whole: Any = list(itertools.chain.from_iterable(found))
    else:
        whole = np.concatenate(found)
    ends = np.cumsum(list(map(len, found)))

    def place(row: int) -> str:
        at = int(np.searchsorted(ends, row, "right"))
        return f"row {row - ends[at] + len(found[at])}" + f" of {parts[at].name}" * bool(at)

    origin = dataclasses.replace(parts[0].origin or meaning.Origin("", ""), row=place)
    numbers, names = numbering.labels(origin, whole, often_from_one)
    return np.split(numbers, ends[:-1]), names


def _is_like_imagenet(part: Part) -> bool:
    """Downsampled ImageNet, which has flat rows and the key `labels`, counts from 1 to 1000."""
    is_like = part.layout is not None or (part.origin and part.origin.key == "labels")
    is_read = isinstance(part.labels, np.ndarray) and _are_integers(part.labels)
    return bool(is_like and is_read and part.labels.max(initial=0) == _IMAGENET_CLASSES)


def _are_integers(values: Any) -> bool:
    """Whether an array has one integer for each row."""
    is_array = isinstance(values, np.ndarray | FetchedArray)
    return is_array and values.dtype.kind in "iub" and values.shape[1:] in ((), (1,))


def _in_memory(values: Any) -> np.ndarray:
    if isinstance(values, FetchedArray):
        data = values.store.read(values.offset, values.nbytes)
        values = np.frombuffer(data, values.dtype).reshape(values.shape)
    elif isinstance(values, Column):
        values = values.take(np.arange(len(values)))
    return np.atleast_1d(values.astype(np.float32) if values.dtype.kind == "V" else values)
