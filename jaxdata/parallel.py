"""Runs functions on a thread for each core. It speeds up code that releases the GIL."""

import collections
import concurrent.futures
import contextlib
import itertools
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any


def usable_cores(root: Path = Path("/")) -> int:
    """Returns how many cores this process may use, given its affinity and its cgroups' quotas."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, *_quotas(root)])


def _quotas(root: Path) -> Iterator[int]:
    """Yields the CPU quota of each cgroup that holds this process, rounded up to whole cores."""
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, controllers, name = line.split(":", 2)
        # Version 2 has one hierarchy, whose line names no controller.
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        # A container may see its own group at the top of the hierarchy, and not under its name.
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            path = root / "sys/fs/cgroup" / ("cpu" if controllers else "") / folder
            with contextlib.suppress(OSError):
                quota, period = " ".join((path / file).read_text() for file in files).split()
                if quota.isdigit():
                    yield math.ceil(int(quota) / int(period))


CPUS = usable_cores()
# How many bytes of data one task may hold, and all tasks that are under way or wait to be taken.
TASK_BYTES, BYTES_IN_FLIGHT = 4 << 20, 128 << 20


def batched(
    items: Iterable[Any], size: int, bytes_of: Callable[[Any], int] | None = None
) -> Iterator[list[Any]]:
    """Yields the items in lists of `size`. With `bytes_of`, a list also ends at TASK_BYTES."""
    remaining = iter(items)

    def take() -> list[Any]:
        if bytes_of is None:
            return list(itertools.islice(remaining, size))
        some, total = [], 0
        for item in remaining:
            some.append(item)
            if (total := total + bytes_of(item)) >= TASK_BYTES or len(some) == size:
                break
        return some

    return iter(take, [])


def ordered_map(
    function: Callable[[Any], Any],
    items: Iterable[Any],
    group: int = 16,
    *,
    threads: int | None = None,
    failed: threading.Event | None = None,
    bytes_of: Callable[[Any], int] | None = None,
) -> Iterator[Any]:
    """Yields `function(item)` for each item in order, computing the results on threads.

    Each task handles `group` items, and there is one thread for each core unless `threads` says
    otherwise. About two tasks for each thread are submitted ahead. If `bytes_of` tells the memory
    that an item takes, no more are than fit in BYTES_IN_FLIGHT, however many cores there are.
    After an error or Ctrl-C, `failed` is set, so that long tasks can end early.
    """
    threads, held = threads or CPUS, 0
    pool = concurrent.futures.ThreadPoolExecutor(threads)
    pending: collections.deque[tuple[concurrent.futures.Future, int]] = collections.deque()
    try:
        for some in batched(items, group):
            size = sum(map(bytes_of, some)) if bytes_of else 0
            pending.append((pool.submit(_apply, function, some), size))
            held += size
            while len(pending) > 2 * threads or held > BYTES_IN_FLIGHT:
                held -= pending[0][1]
                yield from pending.popleft()[0].result()
        while pending:
            yield from pending.popleft()[0].result()
    except BaseException:
        if failed:
            failed.set()
        raise
    finally:
        pool.shutdown(cancel_futures=True)


def map_in_tasks(
    function: Callable[[list[Any]], list[Any]],
    items: Iterable[Any],
    size: int,
    bytes_of: Callable[[Any], int],
    failed: threading.Event | None = None,
) -> Iterator[Any]:
    """Yields a result for each item, from a `function` that takes up to `size` items at once.

    Memory is bounded in bytes. `bytes_of` weighs both items and results, and an item is expected
    to give a result as large as a recent one. `failed` is that of `ordered_map`.
    """
    expected = TASK_BYTES

    def weight(item: Any) -> int:
        return max(bytes_of(item), expected)

    tasks = batched(items, size, weight)
    # Only its last item can take a task far past TASK_BYTES.
    for results in ordered_map(
        function,
        tasks,
        1,
        failed=failed,
        bytes_of=lambda some: weight(some[0]) * (len(some) - 1) + weight(some[-1]),
    ):
        expected = max(bytes_of(results[-1]), expected // 2)
        yield from results


def _apply(function: Callable[[Any], Any], items: list[Any]) -> list[Any]:
    return [function(item) for item in items]
