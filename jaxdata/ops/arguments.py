"""Argument checks that several families of ops share, and those of a pipeline's masks and boxes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata.errors import number_between, whole_number

_MASK_FILL = 255


def least_and_most(name: str, pair: Any, low: float, high: float) -> tuple[float, float]:
    """Returns `pair` as (minimum, maximum). Raises unless both are from `low` to `high`."""
    ends = [number_between(name, end, low, high) for end in np.ravel(pair).tolist()]
    if len(ends) != 2 or ends[0] > ends[1]:
        raise ValueError(f"{name} must be (least, most), found {pair!r}.")
    return ends[0], ends[1]


def pixel_values(fill: int | Sequence[int]) -> tuple[int, ...]:
    """Checks a `fill` argument, which is one pixel value or one for each channel."""
    return tuple(whole_number("fill", value, 0, 255) for value in np.atleast_1d(fill).tolist())


def masks_and_boxes(masks: Any, boxes: Any) -> tuple[tuple[tuple[str, int], ...], tuple[str, ...]]:
    """Checks both arguments, and returns them sorted by name, as a `Context` holds them."""
    names = field_names("masks", list(masks) if isinstance(masks, Mapping) else masks)
    fills = masks if isinstance(masks, Mapping) else dict.fromkeys(names, _MASK_FILL)
    box_names = field_names("boxes", boxes)
    both = [*names, *box_names]
    if repeated := [name for name in both if both.count(name) > 1]:
        raise ValueError(f"masks= and boxes= name {repeated[0]!r} twice. Name each field once.")
    filled = [(x, whole_number(f"The fill of the mask {x!r}", fills[x], -(2**31))) for x in names]
    return tuple(filled), box_names


def field_names(argument: str, names: Any) -> tuple[str, ...]:
    """Checks a list of fields that go with the image, and sorts it."""
    is_list = isinstance(names, Sequence) and not isinstance(names, str)
    if not is_list or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{argument} must be a list of field names, found {names!r}.")
    for name in names:
        if name == "image" or name.startswith("_"):
            raise ValueError(
                f"{argument}= names the fields that follow the image, so it cannot have {name!r}."
            )
    return tuple(sorted(names))
