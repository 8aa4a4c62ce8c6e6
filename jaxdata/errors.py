"""The errors and warnings about bad input, and the argument checks that every layer shares."""

import functools
import logging
import operator
from collections.abc import Collection
from typing import Any

import numpy as np


class DataError(ValueError):
    """Data that jaxdata cannot use. The message names the file, field, value and fix."""


class MissingFileError(DataError, FileNotFoundError):
    """A path that leads to nothing."""


class NoRowsError(DataError):
    """A data set whose writers have not published any rows yet."""


class NoSuchSplitError(DataError):
    """A split that the data does not have."""


class UnsplitError(DataError):
    """A split that is asked of data in one piece."""


@functools.lru_cache(maxsize=4096)
def warn_once(message: str) -> None:
    """Logs a warning on the `jaxdata` logger, unless this process has already logged it."""
    logging.getLogger("jaxdata").warning("%s", message)


def whole_number(name: str, value: Any, low: int = 0, high: int = 2**31 - 1) -> int:
    """Returns `value` as an int, or says what `name` must be instead."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, found {value!r}.")
    number = operator.index(value)
    if not low <= number <= high:
        raise ValueError(f"{name} must be from {low} to {high}, found {number}.")
    return number


def whole_or_none(name: str, value: Any, low: int = 0, high: int = 2**31 - 1) -> int | None:
    """Checks an optional argument as `whole_number` does, and lets None pass."""
    return None if value is None else whole_number(name, value, low, high)


def checked_seed(seed: Any, name: str = "seed") -> int:
    """Returns a seed as a Python int, so that NumPy's integer types give the same draws."""
    return whole_number(name, seed, -(2**63), 2**64 - 1)


def number_between(name: str, value: Any, low: float = 0.0, high: float = 1.0) -> float:
    """Returns `value` as a float, or says what `name` must be instead."""
    if isinstance(value, bool | str) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, found {value!r}.")
    if not low <= float(value) <= high:
        raise ValueError(f"{name} must be from {low} to {high}, found {value!r}.")
    return float(value)


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    """Returns `value`, or lists the choices for `name`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; found {value!r}.")
    return value


def true_or_false(name: str, value: Any) -> bool:
    """Returns `value` as a bool, or says what `name` must be instead."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, found {value!r}.")
    return bool(value)
