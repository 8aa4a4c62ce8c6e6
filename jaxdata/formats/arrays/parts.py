"""Makes one source of the arrays that were found in each file, whatever the files' format.

Labels and bit depth are decided over all files at once, since one part may lack a class or be dark.
"""

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxdata.data.columns import Column
from jaxdata.data.combining import concat
from jaxdata.data.fields import LABELS, make_column, plain_column
from jaxdata.data.source import Source, make_source, with_roles
from jaxdata.errors import DataError, true_or_false
from jaxdata.formats import further_fields, meaning
from jaxdata.formats.arrays import conversion
from jaxdata.formats.checking import Checking
from jaxdata.formats.protocol import USUAL
from jaxdata.io.fetched import FetchedArray

_IMAGENET_CLASSES = 1000


@dataclasses.dataclass(frozen=True, kw_only=True)
class ArrayOptions:
    """The options of a load, as docs/arrays.md describes them."""

    split: str | None = dataclasses.field(default=None, kw_only=False)
    image_key: str | None = USUAL
    label_key: str | None = USUAL
    fields: Sequence[str] | None = None
    labels: Any = None
    masks: Any = None
    layout: conversion.Layout | None = None
    numbering: meaning.Numbering = meaning.Numbering()  # noqa: RUF009
    bits: int | None = None
    background: Any = USUAL
    sample_per_file: bool | None = None

    def __post_init__(self) -> None:
        Checking.of(bits=self.bits, background=0 if self.background is USUAL else self.background)
        if self.sample_per_file is not None:
            true_or_false("sample_per_file", self.sample_per_file)

    def but(self, **changes: Any) -> "ArrayOptions":
        """The same request with some other options."""
        return dataclasses.replace(self, **changes)


def taking_request(read: Callable[..., Source], *more: str) -> Callable[..., Source]:
    """Turns `read(files, request, **more)` into a format's `load`, with each option by name."""
    target = next(iter(inspect.signature(read).parameters.values()))
    own = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in more]
    shared = inspect.signature(ArrayOptions).parameters

    def load(files: Any, split: str | None = None, **options: Any) -> Source:
        known = {name: options.pop(name) for name in shared if name in options}
        return read(files, ArrayOptions(split, **known), **options)

    load.__signature__ = inspect.Signature([target, *shared.values(), *own])  # type: ignore[attr-defined]
    return load


class Pieces:
    """An array whose rows lie in several arrays or columns, which are not copied into one."""

    def __init__(self, pieces: Sequence[Any], shape: tuple[int, ...]) -> None:
        self.pieces, self.shape = pieces, shape
        self.starts = np.cumsum([0, *map(len, pieces)])

    def __len__(self) -> int:
        return self.shape[0]


def cut(values: Any, start: int, stop: int) -> Any:
    """Some adjacent rows of an array, of a column, or of one of several `Pieces`."""
    if isinstance(values, Pieces):
        place = int(np.searchsorted(values.starts, start, "right")) - 1
        first = int(values.starts[place])
        return cut(values.pieces[place], start - first, stop - first)
    return values.cut(range(start, stop)) if isinstance(values, Column) else values[start:stop]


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

    def __len__(self) -> int:
        values = next(iter(self.fields.values()), self.labels)
        return conversion.rows_in(self.name, shape_of(values), self.layout)

    def divided(self) -> list["Part"]:
        """Cuts all arrays wherever one of them goes on in another piece."""
        arrays = [x for x in (*self.fields.values(), self.labels) if x is not None]
        if not (starts := {int(n) for x in arrays if isinstance(x, Pieces) for n in x.starts}):
            return [self]
        if set(map(len, arrays)) != {len(self)}:
            raise DataError(
                f"{self.name}: the arrays have the shapes {list(map(shape_of, arrays))}. Give each "
                "one entry per row, along its first axis."
            )
        return [
            dataclasses.replace(
                self,
                fields={field: cut(values, *rows) for field, values in self.fields.items()},
                labels=None if self.labels is None else cut(self.labels, *rows),
            )
            for rows in itertools.pairwise(sorted(starts))
        ]


def shape_of(values: Any) -> tuple[int, ...]:
    """The shape of an array. Text and rows of varying length have only the one axis."""
    return values.shape if hasattr(values, "shape") else (len(values),)


def joined(parts: Sequence[Part], request: ArrayOptions) -> Source:
    """Lays the parts end to end, with their images, masks and labels in the usual form."""
    return concat(sources_of([piece for part in parts for piece in part.divided()], request))


def sources_of(parts: Sequence[Part], request: ArrayOptions) -> list[Source]:
    """Makes a source of each part, such that a value means the same in all of them."""
    images = list(map(_arranged, parts))
    if request.background is USUAL and parts[0].layout is None:
        conversion.refuse_hidden_alpha(parts[0].name, images[0])
    images = conversion.as_pixels(parts[0].name, images, request.bits, request.background)
    labels, classes = _numbered(parts, request.numbering)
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
        roles = dict.fromkeys(_latents(part), "latent") | dict.fromkeys(part.masks, "mask")
        sources.append(with_roles(source, roles))
    return sources


def _arranged(part: Part) -> Any:
    """The part's images with their rows first and their channels last, or None if it has none.

    Without images, the layout is that of the latents, which are put in order in the part itself.
    """
    if (image := part.fields.get("image")) is None:
        for field in _latents(part):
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
    if labels[:3] == shape[:3] and type(part.origin) is meaning.Origin:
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


def _latents(part: Part) -> list[str]:
    """The fields that `layout` describes in a part without images: those with the most axes."""
    if part.layout is None or "image" in part.fields:
        return []
    axes = {k: getattr(x, "ndim", 0) for k, x in part.fields.items() if k not in part.masks}
    if (most := max(axes.values(), default=0)) < 3:
        raise DataError(f"{part.name}: layout= is for images and latents, and none are loaded.")
    return [field for field in axes if axes[field] == most]


def _keep_exact(parts: Sequence[Part], field: str) -> None:
    """Has `meaning` choose the type of 64-bit integers that int32 or float32 would not hold."""
    arrays: list[Any] = [part.fields.get(field) for part in parts]
    if not all(isinstance(x, np.ndarray) and x.ndim == 1 and x.dtype.kind in "iuf" for x in arrays):
        return

    def is_wide(array: np.ndarray) -> bool:
        low, high = np.fmin.reduce(array), np.fmax.reduce(array)
        if array.dtype.kind != "f":
            return not -(2**31) <= int(low) <= int(high) < 2**31
        # Integers with gaps are stored as floats, with NaN in the gaps.
        return bool(max(-low, high) > 2**24 and np.isnan(array).any())

    if any(is_wide(array) for array in arrays if array.itemsize > 4 and array.size):
        decided = further_fields.Field(meaning.Origin(parts[0].name, field))
        for array in arrays:
            decided.see(array.tolist())
        for part, array in zip(parts, arrays, strict=True):
            part.fields[field] = decided.column(array.tolist())


def _numbered(parts: Sequence[Part], numbering: meaning.Numbering) -> tuple[list[Any], Any]:
    """Each part's class numbers, and the class names if they are known."""
    found, is_asked = [part.labels for part in parts], numbering.first_label or numbering.classes
    if is_asked and all(labels is None for labels in found):
        option = "first_label" if numbering.first_label else "classes"
        raise DataError(f"{parts[0].name}: {option}= was given, but no labels are read from it.")
    if any(labels is None for labels in found):
        return found, None  # If only some parts have labels, `concat` says which.
    often_from_one = any(part.often_from_one or _is_like_imagenet(part) for part in parts)
    if not (is_asked or often_from_one) and all(map(_are_integers, found)):
        return found, None  # They stay mapped, and are not read.
    found = [x.astype(np.float32) if x.dtype.kind == "V" else x for x in map(in_memory, found)]
    is_alike = len({(x.shape[1:], x.dtype.kind) for x in found}) == 1
    whole = np.concatenate(found) if is_alike else list(itertools.chain.from_iterable(found))
    starts = np.cumsum([0, *map(len, found)])

    def place(row: int) -> str:
        at = int(np.searchsorted(starts, row, "right")) - 1
        return f"row {row - starts[at]}" + f" of {parts[at].name}" * bool(at)

    origin = dataclasses.replace(parts[0].origin or meaning.Origin(parts[0].name, ""), row=place)
    numbers, names = numbering.labels(origin, whole, often_from_one)
    return np.split(numbers, starts[1:-1]), names


def _is_like_imagenet(part: Part) -> bool:
    """Downsampled ImageNet, which has flat rows and the key `labels`, counts from 1 to 1000."""
    is_like = part.layout is not None or (part.origin and part.origin.key == "labels")
    is_read = isinstance(part.labels, np.ndarray) and _are_integers(part.labels)
    return bool(is_like and is_read and part.labels.max(initial=0) == _IMAGENET_CLASSES)


def _are_integers(values: Any) -> bool:
    """Whether an array has one integer for each row."""
    is_array = isinstance(values, np.ndarray | FetchedArray)
    return is_array and values.dtype.kind in "iub" and values.shape[1:] in ((), (1,))


def in_memory(values: Any) -> np.ndarray:
    """Any kind of array or column as a NumPy array with at least one axis."""
    if isinstance(values, FetchedArray):
        data = values.store.read(values.offset, values.nbytes)
        values = np.frombuffer(data, values.dtype).reshape(values.shape)
    elif isinstance(values, Column):
        values = values.take(np.arange(len(values)))
    return np.atleast_1d(values)
