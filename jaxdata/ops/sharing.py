"""Lets pipelines with equal ops and shapes share one program, and so its compiled code."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from jaxdata.ops import chain
from jaxdata.ops.chain import Placed

MOST_PROGRAMS = 64
_Program = TypeVar("_Program")


def shared(ops: Sequence[Placed], shapes: Hashable, make: Callable[[], _Program]) -> _Program:
    """Returns what `make` gave for equal ops and `shapes` before, or else calls it.

    `shapes` is all else that the program depends on. Neither may refer to a source, since the most
    recent programs outlive their pipelines. A program with a user's function is never kept, because
    that function may refer to anything.
    """
    if not all(_is_plain(op) for op, _ in chain.leaves(ops)):
        return make()
    entry = _entry(chain.signature(ops), shapes)
    if not entry:
        entry.append(make())
    return entry[0]


@functools.lru_cache(maxsize=MOST_PROGRAMS)
def _entry(*key: Hashable) -> list[Any]:
    return []


def _is_plain(op: Placed) -> bool:
    if isinstance(op.kernel, chain.FusedWindows):
        return all(map(_is_plain, op.kernel.parts))
    return op.op is not None and not op.op.has_references
