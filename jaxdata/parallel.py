"""Work on all cores, for code that lets go of the interpreter."""

import collections
import concurrent.futures
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

CPUS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def batched(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    """Lists of up to `size` items."""
    remaining = iter(items)
    return iter(lambda: list(itertools.islice(remaining, size)), [])


def ordered_map(
    function: Callable[[Any], Any], items: Iterable[Any], group: int = 16
) -> Iterator[Any]:
    """`map` in threads, `group` items to a task. It reads only a little ahead."""
    pool = concurrent.futures.ThreadPoolExecutor(CPUS)
    pending: collections.deque[concurrent.futures.Future] = collections.deque()
    try:
        for some in batched(items, group):
            pending.append(pool.submit(_apply, function, some))
            if len(pending) > 2 * CPUS:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _apply(function: Callable[[Any], Any], items: list[Any]) -> list[Any]:
    return [function(item) for item in items]
