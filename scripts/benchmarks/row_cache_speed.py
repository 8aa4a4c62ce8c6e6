"""Measures what the cache of streamed rows costs for each step, when it holds few rows and many.

Example:
  python scripts/benchmarks/row_cache_speed.py --sizes=100000,10000000
"""

import itertools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from absl import app, flags

from jaxdata.io.row_cache import RowCache

FLAGS = flags.FLAGS
flags.DEFINE_list("sizes", ["100000", "10000000"], "The numbers of rows in the cache.")
flags.DEFINE_integer("batch_size", 256, "Rows that a step finds, and adds.", lower_bound=1)
flags.DEFINE_integer("steps", 100, "Measurements at each size.", lower_bound=1)

ROW = memoryview(bytes(16))  # Rows are tiny, so that the table's cost is not hidden by theirs.
ROOM, ROWS_AT_ONCE = 1 << 40, 1 << 16


def filled(folder: Path, rows: int) -> Callable[[], float]:
    """Fills a cache, and returns a function that gives the CPU time of one more step."""
    cache, random = RowCache(ROOM), np.random.default_rng(0)
    folder.mkdir()
    cache.open(folder, ROOM, afresh=True)
    keys = random.integers(1 << 63, size=rows, dtype=np.uint64)
    for some in np.array_split(keys, max(rows // ROWS_AT_ONCE, 1)):
        cache.keep(some, [ROW] * len(some))

    def step() -> float:
        old = random.choice(keys, FLAGS.batch_size)
        new = random.integers(1 << 63, size=FLAGS.batch_size, dtype=np.uint64)
        began = time.process_time()
        entries = cache.find(np.concatenate([old, new]))[: len(old)]
        found = list(itertools.starmap(cache.read, entries.tolist()))
        cache.keep(new, [ROW] * len(new))
        seconds = time.process_time() - began
        if found != [ROW] * len(old):
            raise RuntimeError("The cache has lost rows.")
        return seconds

    return step


def main(_: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        steps = [filled(Path(scratch, size), int(size)) for size in FLAGS.sizes]
        seconds = [[step() for step in steps] for _ in range(FLAGS.steps)]
        for size, taken in zip(FLAGS.sizes, zip(*seconds, strict=True), strict=True):
            print(f"{int(size):,} rows: {statistics.median(taken) * 1e3:.2f} ms a step")


if __name__ == "__main__":
    app.run(main)
