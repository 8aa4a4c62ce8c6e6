"""The one cache of compiled code, through which pipelines that do equal work share it."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from jaxdata.ops.chain import FusedWindows, OneSource, Placed

MOST_PROGRAMS = 128
_Program = TypeVar("_Program")


class _HasReferencesError(Exception):
    """An op has a user's function among its arguments, or another object that may change."""


def shared(description: Any, make: Callable[[], _Program]) -> _Program:
    """Returns what `make` gave for an equal description before, or else calls it.

    The description is all that the program depends on: ops and hashable values, in tuples, dicts
    and dataclasses. The program must not refer to a source, since the most recent ones outlive
    their pipelines. A program with a user's function is never kept, because that function may hold
    any data, or read values that have changed by the time the next pipeline is built.
    """
    try:
        entry = _entry(_key_of(description))
    except _HasReferencesError:
        entry = []
    if not entry:
        entry.append(make())
    return entry[0]


@functools.lru_cache(maxsize=MOST_PROGRAMS)
def _entry(key: Hashable) -> list[Any]:
    return []


def _key_of(value: Any) -> Any:
    if isinstance(value, Placed):
        if isinstance(kernel := value.kernel, OneSource):
            return kernel.source, _key_of(kernel.ops)
        if isinstance(kernel, FusedWindows):
            return _key_of(kernel.parts)
        if value.op is None or value.op.has_references:
            raise _HasReferencesError
        # Ops are equal if their numbers agree to seven digits, but shared code must be exact.
        return value.op, value.op.exact_arguments, value.field, value.scope, value.copies
    if dataclasses.is_dataclass(value):
        return type(value), *(_key_of(getattr(value, f.name)) for f in dataclasses.fields(value))
    if isinstance(value, dict):
        return _key_of(tuple(value.items()))
    return tuple(map(_key_of, value)) if isinstance(value, tuple | list) else value
