"""Times jd.load beside np.loadtxt on a table of Purchase-100's size, written for the run.

A cold load starts from an empty jaxdata cache. The file is in the system's page cache throughout.

Examples:
  python scripts/benchmarks/table_speed.py
  python scripts/benchmarks/table_speed.py --rows=20000 --loadtxt_dtype=uint8
"""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags

import jaxdata as jd
from jaxdata.cli import common

FLAGS = flags.FLAGS
flags.DEFINE_integer("rows", 197_324, "Rows in the table.", lower_bound=1)
flags.DEFINE_integer("features", 600, "Columns of 0 or 1 after the label.", lower_bound=1)
flags.DEFINE_integer("rounds", 3, "Times to run each loader, in turn.", lower_bound=1)
flags.DEFINE_string("loadtxt_dtype", "float64", "The dtype that np.loadtxt is asked for.")


def write_table(path: Path) -> None:
    random = np.random.default_rng(0)
    with open(path, "wb") as file:
        for start in range(0, FLAGS.rows, 4096):
            count = min(4096, FLAGS.rows - start)
            text = np.full((count, 2 * FLAGS.features), ord(","), np.uint8)
            text[:, 1::2] = ord("0") + (random.random((count, FLAGS.features)) < 0.25)
            for label, row in zip(random.integers(1, 101, count), text, strict=True):
                file.write(b"%d%b\n" % (label, row.tobytes()))


def run(folder: Path) -> None:
    path = folder / "dataset_purchase"
    write_table(path)
    loaders: dict[str, Callable[[], Any]] = {
        "np.loadtxt": lambda: np.loadtxt(path, FLAGS.loadtxt_dtype, delimiter=",", ndmin=2),
        "jd.load, cold": lambda: jd.load(path, first_label=0),
        "jd.load, warm": lambda: jd.load(path, first_label=0),
    }
    seconds: dict[str, list[float]] = {name: [] for name in loaders}
    for number in range(FLAGS.rounds):
        cache, results = folder / f"cache-{number}", []
        os.environ["JAXDATA_CACHE"] = str(cache)
        for name, load in loaders.items():
            began = time.perf_counter()
            results.append(load())
            seconds[name].append(time.perf_counter() - began)
    table, _, source = results
    for found, expected in (source["features"], table[:, 1:]), (source["label"], table[:, 0]):
        if not np.array_equal(found, expected):
            raise ValueError("jd.load and np.loadtxt read different values.")

    print(f"{FLAGS.rows:,} x {FLAGS.features + 1:,} cells, {path.stat().st_size / 1e6:,.1f} MB")
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    for name, median in medians.items():
        print(f"{name:14}{median:8.3f} s {medians['np.loadtxt'] / median:7.2f}x")
    kept = sum(file.stat().st_size for file in cache.rglob("*") if file.is_file())
    print(
        f"Bytes a cell: {source.spec['features'].dtype.itemsize} for features, "
        f"{kept / table.size:.4f} for the whole cache entry; np.loadtxt holds {table.itemsize}"
    )


def main(_: list[str]) -> None:
    with common.reported("table_speed"), tempfile.TemporaryDirectory() as folder:
        run(Path(folder))


if __name__ == "__main__":
    app.run(main)
