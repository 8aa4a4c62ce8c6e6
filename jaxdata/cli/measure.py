"""Times an iterator of batches. The peer benchmarks run this file in their own environments."""

import statistics
import time
from collections.abc import Iterator
from typing import Any


def rate(batches: Iterator[Any], batch_size: int, seconds: float) -> tuple[float, float]:
    """Images per second and per CPU-second of this process, over about `seconds`."""
    count, began, cpu = 0, time.perf_counter(), time.process_time()
    while not count or time.perf_counter() - began < seconds:
        next(batches)
        count += batch_size
    return count / (time.perf_counter() - began), count / (time.process_time() - cpu)


def measure(
    batches: Iterator[Any], batch_size: int, seconds: float, rounds: int = 3
) -> dict[str, float]:
    """Median rates. A first round is thrown away, since it drains what was prefetched."""
    rates = [rate(batches, batch_size, seconds / rounds) for _ in range(rounds + 1)][1:]
    per_second, per_cpu_second = map(statistics.median, zip(*rates, strict=True))
    return {"images_per_second": per_second, "images_per_cpu_second": per_cpu_second}
