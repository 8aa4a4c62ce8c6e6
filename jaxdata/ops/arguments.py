"""Argument checks that several families of ops share."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdata.errors import number_between, whole_number


def least_and_most(name: str, pair: Any, low: float, high: float) -> tuple[float, float]:
    """Returns `pair` as (minimum, maximum). Raises unless both are from `low` to `high`."""
    ends = [number_between(name, end, low, high) for end in np.ravel(pair).tolist()]
    if len(ends) != 2 or ends[0] > ends[1]:
        raise ValueError(f"{name} must be (least, most), found {pair!r}.")
    return ends[0], ends[1]


def pixel_values(fill: int | Sequence[int]) -> tuple[int, ...]:
    """Checks a `fill` argument, which is one pixel value or one for each channel."""
    return tuple(whole_number("fill", value, 0, 255) for value in np.atleast_1d(fill).tolist())
