"""Checks the `masks` and `boxes` arguments of a pipeline, which name the image's annotations."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxdata.errors import whole_number

DEFAULT_FILL = 255


def masks_and_boxes(masks: Any, boxes: Any) -> tuple[tuple[tuple[str, int], ...], tuple[str, ...]]:
    """Checks both arguments, and returns them sorted by name, as a `Context` holds them."""
    names = _names("masks", list(masks) if isinstance(masks, Mapping) else masks)
    fills = masks if isinstance(masks, Mapping) else dict.fromkeys(names, DEFAULT_FILL)
    box_names = _names("boxes", boxes)
    both = [*names, *box_names]
    if repeated := [name for name in both if both.count(name) > 1]:
        raise ValueError(f"masks= and boxes= name {repeated[0]!r} twice. Name each field once.")
    filled = [(x, whole_number(f"The fill of the mask {x!r}", fills[x], -(2**31))) for x in names]
    return tuple(filled), box_names


def _names(argument: str, names: Any) -> tuple[str, ...]:
    is_list = isinstance(names, Sequence) and not isinstance(names, str)
    if not is_list or not all(isinstance(name, str) for name in names):
        example = [names if isinstance(names, str) else "mask" if argument == "masks" else "boxes"]
        raise TypeError(
            f"{argument} must be a list of field names, such as {example}; found {names!r}."
        )
    for name in names:
        if name == "image" or name.startswith("_"):
            raise ValueError(
                f"{argument}= names the fields that follow the image, so it cannot have {name!r}."
            )
    return tuple(sorted(names))
