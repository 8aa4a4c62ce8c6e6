"""`Work`: all that decides a pipeline's tf.data graph, so that equal pipelines can share one."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from jaxdata.data.columns import RowSpec
from jaxdata.host.steps import Change, ForSource, MapExamples, Read
from jaxdata.ops import chain
from jaxdata.ops.chain import Placed

KEPT = 64
"""How many traced or compiled functions of each kind are kept for later pipelines."""


@dataclasses.dataclass(frozen=True, eq=False)
class Work:
    """The steps of a graph, and how it runs them. It holds no source.

    Attributes:
      reads: The steps that read fields.
      changes: The steps that then change them.
      spec: A row as the graph delivers it.
      foreign: The fields that have images which TensorFlow may have to decode.
      threads: How many threads share the work.
      idle: Whether to leave out the work that is spread over the threads, and deliver batches of
        arbitrary bytes. What remains is what a benchmark counts as serial.
    """

    reads: tuple[Read, ...]
    changes: tuple[Change, ...]
    spec: RowSpec
    foreign: frozenset[str]
    threads: int
    idle: bool = False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Work) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def compiled(self, make: Callable[..., Any], *arguments: Hashable) -> Any:
        """Returns `make(self, *arguments)`, which is called only once for equal work.

        The result for a user's function is not shared, since the function may hold any data.
        """
        if not any(isinstance(step, MapExamples) for step in all_changes(self.changes)):
            return _shared(make, self, *arguments)
        if (make, arguments) not in self._own:
            self._own[make, arguments] = make(dataclasses.replace(self), *arguments)
        return self._own[make, arguments]

    @functools.cached_property
    def _own(self) -> dict[Hashable, Any]:
        return {}

    @functools.cached_property
    def _key(self) -> Hashable:
        return key_of(self)


def all_changes(steps: Sequence[Change]) -> Iterator[Change]:
    """Yields the steps in order, with those within a `ForSource` in its place."""
    for step in steps:
        if isinstance(step, ForSource):
            yield from all_changes(step.steps)
        else:
            yield step


def key_of(value: Any) -> Any:
    """A key that is equal for steps, or collections of steps, that do the same work."""
    if isinstance(value, Placed):
        return chain.signature([value])
    if dataclasses.is_dataclass(value):
        return type(value), *(key_of(getattr(value, f.name)) for f in dataclasses.fields(value))
    if isinstance(value, dict):
        return key_of(tuple(value.items()))
    return tuple(map(key_of, value)) if isinstance(value, tuple) else value


@functools.lru_cache(maxsize=KEPT)
def _shared(make: Callable[..., Any], *arguments: Hashable) -> Any:
    return make(*arguments)
