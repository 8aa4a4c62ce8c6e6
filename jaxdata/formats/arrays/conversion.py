"""Applies the options `layout` and `first_label` to arrays as they are stored."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxdata.errors import DataError, warn_once, whole_number
from jaxdata.storage.fetched import FetchedArray

Layout = str | Mapping[str, int]
"""The stored order of the axes, such as "NCHW"; or the axes of a row in order, with their sizes."""

_WORDS = {"CHANNELS_FIRST": "CHW", "PLANAR": "CHW", "CHANNELS_LAST": "HWC"}


def arranged(name: object, image: Any, layout: Layout | None) -> Any:
    """Returns a view `[N, H, W, C]`, or `[N, H, W]` if grey, of images stored in `layout`."""
    if layout is None:
        return image
    axes, stored = _axes(name, layout), np.shape(image)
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


def renumbered(name: object, labels: Any, first_label: int | None) -> Any:
    """Returns the labels `[N]` counted from 0, given that they are stored from `first_label`."""
    if first_label is None or not (first := whole_number("first_label", first_label, -(2**31))):
        return labels
    if labels is None:
        raise DataError(f"{name}: first_label={first} was given, but no labels are read from it.")
    values = np.asarray(labels)
    if values.dtype.kind not in "iu" or not values.size:
        return labels  # Making the column will say what is wrong with them.
    if (lowest := int(values.min())) < first:
        raise DataError(
            f"{name} has the label {lowest}, which is below first_label={first}. "
            "Give the number that the first class has in the file."
        )
    return values.astype(np.int64) - first


def _axes(name: object, layout: Layout) -> str:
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


def _square(name: object, values: int, has_channels: bool) -> dict[str, int]:
    """The sizes of the square RGB or grey image that a flat row of this many values holds."""
    for channels in (3, 1) if has_channels else (1,):
        side = math.isqrt(values // channels)
        if channels * side * side == values:
            if has_channels and channels == 1:
                warn_once(
                    f"{name}: took rows of {values} values for grey images of {side} x {side} "
                    "pixels. Confirm that with layout='HW', or give the sizes in a dict."
                )
            return {"C": channels, "H": side, "W": side}
    raise DataError(
        f"{name}: rows of {values} values are not square {'RGB' if has_channels else 'grey'} "
        "images. Give the sizes in their stored order, as in layout={'C': 3, 'H': 24, 'W': 32}."
    )
