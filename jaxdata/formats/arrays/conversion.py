"""Brings arrays as they are stored into the form of images and masks: axes, bits and alpha."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata.codecs import images, survey
from jaxdata.data import columns
from jaxdata.errors import DataError, whole_number
from jaxdata.formats.checking import Checking
from jaxdata.formats.protocol import USUAL
from jaxdata.io.byte_stores import mapped_file_of
from jaxdata.io.fetched import FetchedArray
from jaxdata.store import cache
from jaxdata.store.array_writer import ArrayWriter

Layout = str | Mapping[str, int]
"""The stored order of the axes, such as "NCHW"; or the axes of a row in order, with their sizes."""

_ROWS_SAMPLED = 16
_WORDS = {"CHANNELS_FIRST": "CHW", "PLANAR": "CHW", "CHANNELS_LAST": "HWC"}


def arranged(name: object, image: Any, layout: Layout | None) -> Any:
    """Returns a view `[N, H, W, C]`, or `[N, H, W]` if grey, of images stored in `layout`."""
    if layout is None:
        return image
    axes, stored = axes_of(name, layout), np.shape(image)
    if isinstance(image, FetchedArray):
        if axes == "NHWC"[: image.ndim]:
            return image
        raise DataError(
            f"{name}: images that are read by range cannot be reordered from layout={layout!r}. "
            "Store them as [N, H, W, C], or load them without cache_bytes."
        )
    if len(stored) == 2 and "N" in (axes[0], axes[-1]):
        rows = image if axes[0] == "N" else image.T
        sizes = layout.values() if isinstance(layout, Mapping) else None
        square = {"N": len(rows)} | ({} if sizes else _square(name, rows.shape[1], "C" in axes))
        shape = [len(rows), *sizes] if sizes else [square[axis] for axis in axes]
        image = image.reshape(shape) if math.prod(shape) == image.size else image
    found = dict(zip(axes, np.shape(image), strict=False))
    given = map(found.get, axes[1:])
    if np.ndim(image) != len(axes) or (
        isinstance(layout, Mapping) and [*given] != [*layout.values()]
    ):
        raise DataError(
            f"{name}: the images have shape {stored}, which does not fit layout={layout!r}. "
            "Give one letter for each axis, such as 'NCHW', or 'NHW' for grey images."
        )
    if found.get("C", 1) > 4 and {found["H"], found["W"]} & {1, 3} and isinstance(layout, str):
        raise DataError(
            f"{name}: with layout={layout!r}, the shape {stored} means images of {found['H']} x "
            f"{found['W']} pixels with {found['C']} channels. Check the order of the letters."
        )
    return image.transpose([axes.index(axis) for axis in "NHWC" if axis in axes])


def as_pixels(title: str, parts: Sequence[Any], bits: int | None, background: Any) -> list[Any]:
    """Scales all parts' integers of up to 16 bits to 8, and blends alpha if that is asked for.

    Values that are not pixels pass unchanged, since making their column says what is wrong.
    """

    def is_deep(part: Any) -> bool:
        is_integer = isinstance(part, np.ndarray) and part.dtype.kind in "iu"
        return is_integer and part.itemsize > 1 and part.ndim > 2 and part.size > 0

    def ends(rows: np.ndarray) -> np.ndarray:
        return np.array([rows.min(), rows.max()])

    found = [_mapped(part, "ends", ends) for part in parts if is_deep(part)]
    low, peak = min((int(x.min()) for x in found), default=0), max(map(np.max, found), default=0)
    if low < 0 or peak >= 1 << 16:
        return list(parts)
    # Wider types are what NumPy makes of any list of integers, and say nothing about the depth.
    if bits is None and (peak > 255 or any(x.itemsize == 2 for x in filter(is_deep, parts))):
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


def refuse_hidden_alpha(name: str, image: Any) -> None:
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


def class_ids(name: str, field: str, masks: Any, layout: Layout | None, image: Any) -> Any:
    """Returns masks as uint8 or uint16 `[N, H, W]`. They are stored in their images' `layout`."""
    if not isinstance(masks, np.ndarray | FetchedArray):
        raise DataError(f"{name}: masks= names {field!r}, which is not an array of one shape.")
    stored = masks.shape
    if isinstance(layout, Mapping):
        layout = {
            k: 1 if k in "Cc" else n for k, n in layout.items() if masks.ndim > 3 or k not in "Cc"
        }
    elif layout is not None and masks.ndim < 4:
        layout = axes_of(name, layout).replace("C", "")
    masks = arranged(name, masks, layout)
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
        is_number = columns.is_number(rows.dtype)
        with np.errstate(invalid="ignore"):
            ids = rows.astype(dtype) if is_number else None
        if ids is None or (ids != rows).any():
            odd = rows.flat[0] if ids is None else rows[ids != rows][0]
            raise DataError(
                f"{name}: the masks {field!r} hold {odd}. Make their class ids whole numbers from "
                "0 to 65535, with one such as 255 for pixels to ignore; or to load them as they "
                "are, name them in fields= instead."
            )
        return ids

    return _mapped(masks, "class ids", narrowed)


def _require_local(name: str, array: Any, change: str) -> None:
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


def may_be_flat(values: int) -> bool:
    """Whether a row of this many values may be a square image, grey or RGB."""
    return any(_side(values, channels) for channels in (1, 3))


def _side(values: int, channels: int) -> int:
    side = math.isqrt(values // channels)
    return side if channels * side * side == values else 0


def _square(name: object, values: int, has_channels: bool) -> dict[str, int]:
    """The sizes of the square RGB or grey image that a flat row of this many values holds."""
    channels = 3 if has_channels else 1
    if side := _side(values, channels):
        return {"C": channels, "H": side, "W": side}
    side = _side(values, 1)
    grey = f"For grey images of {side} x {side} pixels, pass layout='HW'. " if side else ""
    raise DataError(
        f"{name}: rows of {values} values are not square {'RGB' if has_channels else 'grey'} "
        f"images. {grey}For other images, give the sizes in their stored order, as in "
        "layout={'C': 3, 'H': 24, 'W': 32}."
    )
