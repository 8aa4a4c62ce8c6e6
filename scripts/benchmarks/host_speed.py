"""Measures what limits a big host, and how long later pipelines wait for their first batch.

Example:
  python scripts/benchmarks/host_speed.py --jpeg=imagenet/train
"""

import gc
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from absl import app, flags
from contenders import inputs

import jaxdata as jd
from jaxdata import lazy, ops
from jaxdata.cli import common
from jaxdata.cli.bench import serial_figures
from jaxdata.writing.packing import pack

FLAGS = flags.FLAGS
flags.DEFINE_string("jpeg", None, "Class folders of JPEG files.", required=True)
flags.DEFINE_float("seconds", 3.0, "Length of one measurement.", lower_bound=0.01)
flags.DEFINE_integer("pipelines", 2000, "How many pipelines to start.", lower_bound=4)
flags.DEFINE_list("checks", ["pipelines", "ceiling"], "Which measurements to take.")


def first_batch_seconds(sample: jd.Source, number: int) -> float:
    """Builds a pipeline whose seed, weights and rows depend on `number`, and takes one batch."""
    began, share = time.perf_counter(), 0.2 + number % 7 / 10
    parts = [sample.subset(np.arange(1000 + number % 500)), sample.subset(np.arange(2000, 3000))]
    pipeline = jd.Pipeline(
        jd.mix(parts, [share, 1 - share]),
        batch_size=256,
        seed=number,
        host=[ops.pad_crop(4), ops.flip()],
        device=[ops.to_float(), ops.normalize(*jd.stats.FASHION_MNIST)],
    )
    with pipeline.for_jit() as stream:
        next(stream)["image"].block_until_ready()
        return time.perf_counter() - began


def pipelines() -> None:
    """Starts many pipelines, and prints their waits and what the process holds on the way."""
    lazy.tensorflow()
    sample, process = jd.load("sample"), psutil.Process()
    seconds = []
    for number in range(FLAGS.pipelines):
        seconds.append(first_batch_seconds(sample, number))
        if (number + 1) % (FLAGS.pipelines // 4) == 0:
            gc.collect()
            mappings, memory = len(process.memory_maps(grouped=False)), process.memory_info().rss
            print(f"After {number + 1:,} pipelines: {mappings:,} mappings, {memory / 1e6:,.0f} MB")
    first, later = seconds[0], statistics.median(seconds[1:])
    print(f"First batch: {first:.3f} s, then {later:.3f} s, which is {later / first:.2f} of that")


def ceiling(scratch: Path) -> None:
    """Prints the serial CPU time of random resized crops to 224 pixels, in batches of 256."""
    files = jd.load(inputs.tiled_folder(Path(FLAGS.jpeg), 256, scratch / "files"))
    pack(files, scratch / "pack", max_side=500, quality=90)
    packed = jd.load(scratch / "pack")
    arrays = jd.Pipeline(files, batch_size=256, host=[ops.resize(256)]).batch_at(0)["image"]
    crop = [ops.random_resized_crop(224), ops.flip()]
    for name, data, host in (
        ("JPEG files", files, crop),
        ("Packed JPEG", packed, crop),
        ("Packed JPEG, RandAugment", packed, [*crop, ops.rand_augment("rand-m9-mstd0.5-inc1")]),
        ("Arrays of 256 pixels", jd.from_arrays(image=arrays, label=files["label"]), crop),
    ):
        found = serial_figures(jd.Pipeline(data, batch_size=256, host=host), FLAGS.seconds)
        print(
            f"{name:28}{found['microseconds_per_row']:6.2f} us a row, a ceiling of "
            f"{found['ceiling_images_per_second']:,.0f} images/s"
        )


def main(_: list[str]) -> None:
    with common.reported("host_speed"), tempfile.TemporaryDirectory() as scratch:
        if "pipelines" in FLAGS.checks:  # It comes first, since nothing may be compiled yet.
            pipelines()
        if "ceiling" in FLAGS.checks:
            ceiling(Path(scratch))


if __name__ == "__main__":
    app.run(main)
