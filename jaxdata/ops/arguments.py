"""Argument checks that several families of ops share, and those of a pipeline's masks and boxes."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import numpy as np

from jaxdata.errors import number_between, whole_number


class DefaultFill(int):
    """A mask's fill that the user did not choose, and that is therefore checked against the data.

    The mark is on the value so that it survives pickling and `dataclasses.replace` of a pipeline.
    """


DEFAULT_FILL = DefaultFill(255)


class Following(TypedDict, total=False):
    """The arguments that say which fields follow the image. A recipe passes them on."""

    masks: Sequence[str] | Mapping[str, int]
    boxes: Sequence[str]
    aligned: Sequence[str] | None


def only_following(arguments: Following) -> Following:
    """Returns a recipe's further keyword arguments, unless `Following` lacks one of them."""
    for name in sorted(arguments.keys() - Following.__optional_keys__):
        raise TypeError(f"The recipe got an unexpected keyword argument {name!r}.")
    return arguments


def least_and_most(name: str, pair: Any, low: float, high: float) -> tuple[float, float]:
    """Returns `pair` as (minimum, maximum). Raises unless both are from `low` to `high`."""
    ends = [number_between(name, end, low, high) for end in np.ravel(pair).tolist()]
    if len(ends) != 2 or ends[0] > ends[1]:
        raise ValueError(f"{name} must be (least, most), found {pair!r}.")
    return ends[0], ends[1]


def pixel_values(fill: int | Sequence[int]) -> tuple[int, ...]:
    """Checks a `fill` argument, which is one pixel value or one for each channel."""
    return tuple(whole_number("fill", value, 0, 255) for value in np.atleast_1d(fill).tolist())


def following(masks: Any, boxes: Any, aligned: Any) -> dict[str, Any]:
    """Checks these three arguments of a pipeline, and returns them as fields of a `Context`."""
    names = field_names("masks", list(masks) if isinstance(masks, Mapping) else masks)
    fills = masks if isinstance(masks, Mapping) else dict.fromkeys(names, DEFAULT_FILL)
    box_names = field_names("boxes", boxes)
    both = [*names, *box_names]
    if repeated := [name for name in both if both.count(name) > 1]:
        raise ValueError(f"masks= and boxes= name {repeated[0]!r} twice. Name each field once.")
    if aligned is not None and field_names("aligned", aligned):
        raise ValueError(
            f"aligned={list(aligned)} is not supported: only masks and boxes can follow the image. "
            "Name those in masks= or boxes=. For other fields, give aligned=[], and move them "
            "together with the image in a function of your own."
        )

    def fill(name: str) -> int:
        if isinstance(fills[name], DefaultFill):
            return DEFAULT_FILL
        return whole_number(f"The fill of the mask {name!r}", fills[name], -(2**31))

    filled = tuple((name, fill(name)) for name in names)
    return {"masks": filled, "boxes": box_names, "others_stay": aligned is not None}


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
