"""`Work`: all that decides a pipeline's tf.data graph, so that equal pipelines can share one."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from jaxdata.data.columns import RowSpec
from jaxdata.host.steps import Change, ForSource, Read
from jaxdata.ops.sharing import shared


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

    def compiled(self, make: Callable[..., Any], *arguments: Hashable) -> Any:
        """Returns `make(self, *arguments)`, which is called only once for equal work."""
        if (key := (make, arguments)) not in self._own:
            work = dataclasses.replace(self)  # The result must not keep `_own` alive.
            self._own[key] = shared((work, key), lambda: make(work, *arguments))
        return self._own[key]

    @functools.cached_property
    def _own(self) -> dict[Hashable, Any]:
        return {}


def all_changes(steps: Sequence[Change]) -> Iterator[Change]:
    """Yields the steps in order, with those within a `ForSource` in its place."""
    for step in steps:
        if isinstance(step, ForSource):
            yield from all_changes(step.steps)
        else:
            yield step
