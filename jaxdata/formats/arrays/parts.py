"""Makes one source of the arrays that were found in each file, whatever the files' format.

Labels and bit depth are decided over all files at once, since one part may lack a class or be dark.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata.codecs import images, survey
from jaxdata.data import columns
from jaxdata.data.columns import Column
from jaxdata.data.combining import concat
from jaxdata.data.fields import LABELS, make_column, plain_column
from jaxdata.data.source import Source, make_source, with_roles
from jaxdata.errors import DataError, true_or_false, whole_number
from jaxdata.formats import further_fields, meaning
from jaxdata.formats.checking import Checking
from jaxdata.formats.protocol import USUAL
from jaxdata.io.byte_stores import mapped_file_of
from jaxdata.io.fetched import FetchedArray
from jaxdata.store import cache
from jaxdata.store.array_writer import ArrayWriter

Layout = str | Mapping[str, int]
"""The stored order of the axes, such as "NCHW"; or the axes of a row in order, with their sizes."""

_IMAGENET_CLASSES = 1000
_ROWS_SAMPLED = 16
_WORDS = {"CHANNELS_FIRST": "CHW", "PLANAR": "CHW", "CHANNELS_LAST": "HWC"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ArrayOptions:
    """The options of a load, as docs/arrays.md describes them."""

    split: str | None = dataclasses.field(default=None, kw_only=False)
    image_key: str | None = USUAL
    label_key: str | None = USUAL
    fields: list[str] | None = None
    labels: Any = None
    masks: Any = None
    layout: Layout | None = None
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


@dataclasses.dataclass
class Pieces:
    """An array whose rows lie in several arrays or columns, by the number of their first row."""

    pieces: dict[int, Any]
    shape: tuple[int, ...]


def cut(values: Any, start: int, stop: int) -> Any:
    """Some adjacent rows of an array, of a column, or of one of several `Pieces`."""
    if isinstance(values, Pieces):
        first = start if start in values.pieces else max(x for x in values.pieces if x < start)
        return cut(values.pieces[first], start - first, stop - first)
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
    layout: Layout | None = None
    labels: Any = None
    origin: meaning.Origin | None = None
    masks: Sequence[str] = ()
    often_from_one: bool = False
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        values = next(iter(self.fields.values()), self.labels)
        return rows_in(self.name, shape_of(values), self.layout)

    def divided(self) -> list["Part"]:
        """Cuts all arrays wherever one of them goes on in another piece."""
        arrays = [x for x in (*self.fields.values(), self.labels) if x is not None]
        if not (starts := {n for x in arrays if isinstance(x, Pieces) for n in x.pieces}):
            return [self]
        if {shape_of(x)[0] for x in arrays} != {len(self)}:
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
            for rows in itertools.pairwise([*sorted(starts), len(self)])
        ]


def shape_of(values: Any) -> tuple[int, ...]:
    """The shape of an array. Text and rows of varying length have only the one axis."""
    return values.shape if hasattr(values, "shape") else (len(values),)


def joined(parts: Sequence[Part], request: ArrayOptions) -> Source:
    """Lays the parts end to end, with their images, masks and labels in the usual form."""
    return concat(sources_of([piece for part in parts for piece in part.divided()], request))


def sources_of(parts: Sequence[Part], request: ArrayOptions) -> list[Source]:
    """Makes a source of each part, such that a value means the same in all of them."""
    pixels = _as_pixels(parts[0], list(map(_images_of, parts)), request)
    labels, classes = _numbered(parts, request.numbering)
    for field in parts[0].fields.keys() - {*LABELS, "image", *parts[0].masks}:
        _keep_exact(parts, field)
    sources = []
    for part, image, label in zip(parts, pixels, labels, strict=True):
        fields = {k: x for k, x in (("image", image), ("label", label)) if x is not None}
        for field, values in part.fields.items():
            if field in part.masks:
                fields[field] = _class_ids(part, field, image)
            elif field == "label" and not _are_integers(values):
                make = make_column if isinstance(values, Column | FetchedArray) else plain_column
                fields[field] = make(part.name, "labels", values)
            else:
                fields.setdefault(field, values)
        source = make_source(part.name, fields, classes, **part.notes)
        roles = dict.fromkeys(_latents(part), "latent") | dict.fromkeys(part.masks, "mask")
        sources.append(with_roles(source, roles))
    return sources


def _images_of(part: Part) -> Any:
    """The part's images with their rows first and their channels last, or None if it has none.

    Without images, the layout is that of the latents, which are put in order in the part itself.
    """
    if (image := part.fields.get("image")) is None:
        for field in _latents(part):
            part.fields[field] = _arranged(part.name, part.fields[field], part.layout)
        return None
    if isinstance(image, Column):
        raise DataError(
            f"{part.name}: the images are {image.spec}, and not pixels of one size. Write them as "
            "image files, or load the other arrays with image_key=None and fields=[...]."
        )
    image = _arranged(part.name, image, part.layout)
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


def _arranged(name: object, image: Any, layout: Layout | None) -> Any:
    """Returns a view `[N, H, W, C]`, or `[N, H, W]` if grey, of images stored in `layout`."""
    axes, stored = "" if layout is None else axes_of(name, layout), shape_of(image)
    if not axes or (isinstance(image, FetchedArray) and axes == "NHWC"[: image.ndim]):
        return image
    _require_local(name, image, f"reordered from layout={layout!r} to [N, H, W, C]")
    sizes = dict(zip(axes[1:], layout.values(), strict=True)) if isinstance(layout, Mapping) else {}
    if len(stored) == 2 and "N" in (axes[0], axes[-1]):
        rows = image if axes[0] == "N" else image.T
        known = sizes or _square(name, rows.shape[1], "C" in axes)
        shape = [known.get(axis, len(rows)) for axis in axes]
        image = image.reshape(shape) if math.prod(shape) == image.size else image
    found = dict(zip(axes, np.shape(image), strict=False))
    if np.ndim(image) != len(axes) or not sizes.items() <= found.items():
        raise DataError(
            f"{name}: the images have shape {stored}, which does not fit layout={layout!r}. "
            "Give one letter for each axis, such as 'NCHW', or 'NHW' for grey images."
        )
    if found.get("C", 1) > 4 and {found["H"], found["W"]} & {1, 3} and not sizes:
        raise DataError(
            f"{name}: with layout={layout!r}, the shape {stored} means images of {found['H']} x "
            f"{found['W']} pixels with {found['C']} channels. Check the order of the letters."
        )
    return image.transpose([axes.index(axis) for axis in "NHWC" if axis in axes])


def _as_pixels(first: Part, parts: Sequence[Any], request: ArrayOptions) -> list[Any]:
    """Scales all parts' integers of up to 16 bits to 8, and blends alpha if that is asked for.

    Values that are not pixels pass unchanged, since making their column says what is wrong.
    """
    title, bits, background = first.name, request.bits, request.background
    if background is USUAL and first.layout is None:
        _refuse_hidden_alpha(title, parts[0])

    def is_deep(part: Any) -> bool:
        is_integer = isinstance(part, np.ndarray) and part.dtype.kind in "iu"
        return is_integer and part.itemsize > 1 and part.ndim > 2 and part.size > 0

    deep = list(filter(is_deep, parts))
    found = [_mapped(x, "ends", lambda rows: np.array([rows.min(), rows.max()])) for x in deep]
    low, peak = min((int(x.min()) for x in found), default=0), max(map(np.max, found), default=0)
    if low < 0 or peak >= 1 << 16:
        return list(parts)
    # Wider types are what NumPy makes of any list of integers, and say nothing about the depth.
    if bits is None and (peak > 255 or any(x.itemsize == 2 for x in deep)):
        survey.require_used_bits(title, "image", int(peak))
    used = bits or (16 if peak > 255 else 8)
    images.checked_peak(title, np.array(peak), used)

    def converted(part: Any) -> Any:
        if is_deep(part) and used > 8:
            part = _mapped(part, used, lambda rows: (rows >> (used - 8)).astype(np.uint8))
        if background is USUAL or part is None or part.shape[3:] not in ((2,), (4,)):
            return part
        _require_local(title, part, "blended on background=")
        if not (is_deep(part) or part.dtype == np.uint8):
            return part
        colour = Checking.of(background=background).background
        return _mapped(part, [colour], lambda rows: images.blended(rows.astype(np.uint8), colour))

    return list(map(converted, parts))


def _refuse_hidden_alpha(name: str, image: Any) -> None:
    """Raises if the last of four channels looks like alpha, and not like a further band."""
    if not (isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.shape[3:] == (4,)):
        return
    last = image[:: max(len(image) // _ROWS_SAMPLED, 1)][:_ROWS_SAMPLED, ..., 3]
    clear, opaque = np.count_nonzero(last == 0), np.count_nonzero(last == 255)
    if clear and opaque and 2 * (clear + opaque) > last.size:
        raise DataError(
            f"{name}: the images have four channels, and the last looks like alpha. To blend them "
            "on white as image files are, pass background=255. To keep all four channels, pass "
            "layout='NHWC'."
        )


def _class_ids(part: Part, field: str, image: Any) -> Any:
    """Returns masks as uint8 or uint16 `[N, H, W]`. They are stored in their images' `layout`."""
    name, masks, layout = part.name, part.fields[field], part.layout
    if not (isinstance(masks, np.ndarray | FetchedArray) and columns.is_number(masks.dtype)):
        raise DataError(f"{name}: masks= names {field!r}, which is not numbers of one shape.")
    stored = masks.shape
    if isinstance(layout, Mapping):
        layout = {
            k: 1 if k in "Cc" else n for k, n in layout.items() if masks.ndim > 3 or k not in "Cc"
        }
    elif layout is not None and masks.ndim < 4:
        layout = axes_of(name, layout).replace("C", "")
    masks = _arranged(name, masks, layout)
    size = masks.shape[1:3] if image is None else image.shape[1:3]
    if len(size) != 2 or masks.shape[1:] not in (size, (*size, 1)):
        raise DataError(
            f"{name}: the masks {field!r} have shape {stored}, but need one class id for each "
            f"pixel of images of {size}. To load them as they are, name them in fields= instead."
        )
    if isinstance(masks, FetchedArray):
        masks = dataclasses.replace(masks, shape=masks.shape[:3])
    elif masks.ndim == 4:
        masks = masks[..., 0]
    if masks.dtype in (np.uint8, np.uint16) or not len(masks):
        return masks
    _require_local(name, masks, f"converted from {masks.dtype} to class ids")
    dtype = np.uint8 if masks.itemsize == 1 else np.uint16

    def narrowed(rows: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            ids = rows.astype(dtype)
        if len(odd := rows[ids != rows]):
            raise DataError(
                f"{name}: the masks {field!r} hold {odd[0]}. Make their class ids whole numbers "
                "from 0 to 65535, with one such as 255 for pixels to ignore; or to load them as "
                "they are, name them in fields= instead."
            )
        return ids

    return _mapped(masks, "class ids", narrowed)


def _require_local(name: object, array: Any, change: str) -> None:
    if isinstance(array, FetchedArray):
        raise DataError(
            f"{name}: rows that are read by range cannot be {change}. Load it without cache_bytes."
        )


def _mapped(array: np.ndarray, key: object, function: Callable[[np.ndarray], Any]) -> np.ndarray:
    """Applies a function to runs of rows. For a large file, the cache keeps the result by `key`."""
    runs = (function(array[rows]) for rows in columns.chunks(len(array), array[:1].nbytes))
    if array.nbytes <= columns.CHUNK_BYTES or not (file := mapped_file_of(array)):
        return np.concatenate(list(runs)) if len(array) else array

    def build(out: ArrayWriter) -> None:
        for values in runs:
            out.append("values", np.ascontiguousarray(values))

    whole = [file.content_key(array), array.strides, array.shape, array.dtype.str, key]
    return cache.cached("converted", whole, build).arrays["values"]


def axes_of(name: object, layout: Layout) -> str:
    """The letters of a layout in upper case. The rows come first unless it places N elsewhere."""
    if isinstance(layout, Mapping):
        for axis, size in layout.items():
            whole_number(f"The size of {axis} in layout", size, 1)
        axes = "N" + "".join(map(str, layout)).upper()
    else:
        text = str(layout).upper().replace("-", "_").replace(" ", "_")
        axes = _WORDS.get(text, text).replace("B", "N")
        axes = axes if "N" in axes else f"N{axes}"
    if "".join(sorted(axes)) not in ("CHNW", "HNW"):
        raise DataError(
            f"{name}: layout={layout!r} must give the stored order of the axes N, H, W and C, "
            "such as 'NCHW', 'CHW' or 'HWCN', or a row's sizes, as {'C': 3, 'H': 24, 'W': 32}."
        )
    return axes


def rows_in(name: object, shape: tuple[int, ...], layout: Layout | None) -> int:
    """How many rows an array of this shape and layout has."""
    axis = 0 if layout is None else axes_of(name, layout).index("N")
    return shape[min(axis, len(shape) - 1)] if shape else 1


def _square(name: object, values: int, has_channels: bool) -> dict[str, int]:
    """The sizes of the square RGB or grey image that a flat row of this many values holds."""
    channels = 3 if has_channels else 1
    if side := side_of(values, channels):
        return {"C": channels, "H": side, "W": side}
    side = side_of(values, 1)
    grey = f"For grey images of {side} x {side} pixels, pass layout='HW'. " if side else ""
    raise DataError(
        f"{name}: rows of {values} values are not square {'RGB' if has_channels else 'grey'} "
        f"images. {grey}For other images, give the sizes in their stored order, as in "
        "layout={'C': 3, 'H': 24, 'W': 32}."
    )


def side_of(values: int, channels: int) -> int:
    """The side of the square image that a flat row of this many values holds, or else 0."""
    side = math.isqrt(values // channels)
    return side if channels * side * side == values else 0
