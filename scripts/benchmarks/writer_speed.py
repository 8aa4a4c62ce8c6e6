"""Times jd.writer beside a plain file that gets the same bytes, and watches its memory.

Both sides put their bytes on the disk at every flush and at the end. The plain file is also timed
without that, when it only fills the system's page cache.

Example:
  python scripts/benchmarks/writer_speed.py --data=tfds:cifar10 --folder=/scratch
"""

import itertools
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import psutil
from absl import app, flags

import jaxdata as jd
from jaxdata.cli import common

FLAGS = flags.FLAGS
common.define_data_flags(FLAGS, "sample")
flags.DEFINE_string("folder", None, "Where to write. By default, the system's temporary folder.")
flags.DEFINE_integer("rows", 200_000, "Rows in each timed round.", lower_bound=1)
flags.DEFINE_integer("rounds", 9, "Times to run each side, in turn.", lower_bound=1)
flags.DEFINE_list("batch_sizes", "256,1024,4096", "The batch sizes to time.")
flags.DEFINE_integer("flush_rows", 50_000, "Rows from one flush to the next.", lower_bound=1)
flags.DEFINE_integer("long_rows", 5_000_000, "Rows of the run that watches memory.", lower_bound=0)

Batch = dict[str, np.ndarray]


def batches(data: Batch, size: int, rows: int) -> Iterable[tuple[Batch, bool]]:
    """Yields the data's rows over and over, and whether to flush after each batch."""
    count = max(len(data["image"]) // size, 1)
    whole = {k: np.resize(x, (count, size, *x.shape[1:])) for k, x in data.items()}
    made = itertools.cycle([{k: x[n] for k, x in whole.items()} for n in range(count)])
    flushes = [(n + size) % FLAGS.flush_rows < size for n in range(0, rows, size)]
    return list(zip(made, flushes, strict=False))


def with_writer(path: Path, work: Iterable[tuple[Batch, bool]]) -> None:
    with jd.writer(path, part=0) as out:
        for batch, flush in work:
            out.append(**batch)
            if flush:
                out.flush()


def with_file(path: Path, work: Iterable[tuple[Batch, bool]], *, sync: bool = True) -> None:
    path.mkdir()
    with open(path / "plain", "wb") as file:
        for batch, flush in itertools.chain(work, [({}, True)]):
            for values in batch.values():
                file.write(values.data)
            if flush and sync:
                file.flush()
                os.fsync(file.fileno())


def race(path: Path, data: Batch, size: int) -> None:
    work = batches(data, size, FLAGS.rows)
    total = sum(x.nbytes for batch, _ in work for x in batch.values())
    sides = {
        "jd.writer": lambda: with_writer(path, work),
        "plain file": lambda: with_file(path, work),
        "page cache only": lambda: with_file(path, work, sync=False),
    }
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for number in range(FLAGS.rounds):
        for name in np.roll(list(sides), number).tolist():
            # A virtual machine is slow to touch memory that has lain free, so that is done first.
            np.ones(total * 3 // 2, np.uint8)
            began = time.perf_counter()
            sides[name]()
            seconds[name].append(time.perf_counter() - began)
            shutil.rmtree(path)
    rates = {name: total / statistics.median(times) for name, times in seconds.items()}
    ours = rates.pop("jd.writer")
    others = (f"{ours / rate:.0%} of {name} ({rate / 1e6:,.0f})" for name, rate in rates.items())
    print(f"Batch {size}: jd.writer {ours / 1e6:,.0f} MB/s;", "; ".join(others))


def watch_memory(path: Path, data: Batch) -> None:
    size, process, marks = 1000, psutil.Process(), []
    work = list(batches(data, size, FLAGS.long_rows))

    def watched() -> Iterable[tuple[Batch, bool]]:
        for number, item in enumerate(work, 1):
            yield item
            if number % max(len(work) // 10, 1) == 0:
                marks.append(f"{process.memory_info().rss / 1e6:.1f}")

    with_writer(path, watched())
    print(f"Resident MB after each tenth of {len(jd.load(path)):,} rows:", *marks)


def main(_: list[str]) -> None:
    with common.reported("writer_speed"), tempfile.TemporaryDirectory(dir=FLAGS.folder) as folder:
        data = common.load_source(FLAGS).select("image", "label")[:8192]
        for size in FLAGS.batch_sizes:
            race(Path(folder, "out"), data, int(size))
        if FLAGS.long_rows:
            watch_memory(Path(folder, "out"), data)


if __name__ == "__main__":
    app.run(main)
