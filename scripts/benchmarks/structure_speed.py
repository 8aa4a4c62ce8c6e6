"""Times streams of batches with structure beside the plain stream of the same rows and ops.

The streams of a case run in turn, several times, and their medians are compared. The target for
each is 90% of the plain stream's rate. The last pair with buckets then runs once more, each in a
process of its own, to show what the buckets add to the start-up and to the memory.

Example:
  python scripts/benchmarks/structure_speed.py --small=cifar10.npz --photos=imagenet/train
"""

import dataclasses
import itertools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from absl import app, flags
from contenders import inputs

import jaxdata as jd
from jaxdata import lazy, ops
from jaxdata.cli import common, measure
from jaxdata.writing.packing import pack

FLAGS = flags.FLAGS
flags.DEFINE_string("small", "sample", "Labelled images of one small size, such as CIFAR's.")
flags.DEFINE_string("photos", None, "Class folders of JPEG photographs. Without them, no pack.")
flags.DEFINE_integer("rows", 100_000, "How many rows to make of --small.", lower_bound=1000)
flags.DEFINE_integer("files", 512, "How many files to make of --photos.", lower_bound=64)
flags.DEFINE_float("seconds", 3.0, "How long each stream runs in each round.", lower_bound=0.01)
flags.DEFINE_integer("rounds", 5, "Times to run each stream, in turn.", lower_bound=1)
TARGET = 0.9
BUCKETS = 30

Case = tuple[str, dict[str, jd.Pipeline]]
"""A title, and pipelines by name. The first is the plain one that the others are compared with."""


def grouped(source: jd.Source, batch_size: int, host: list[object]) -> dict[str, jd.Pipeline]:
    """Plain rows, 4 of each caption's 8 rows, which lie anywhere, and 4 rows of each class."""
    captions = np.random.default_rng(0).permutation(len(source)) // 8
    sources = {
        "plain": source,
        "4 of 8": source.with_fields(caption=captions).grouped("caption", take=4),
        "4 of a class": source.grouped("label", take=4),
    }
    return {
        name: jd.Pipeline(data.select("image", "label"), batch_size=batch_size, host=host)
        for name, data in sources.items()
    }


def shapes_of(side: int) -> list[tuple[int, int]]:
    """Returns heights and widths from about 1:3 to 2:1, each with the pixels of this square."""
    heights = np.linspace(0.56 * side, 1.47 * side, BUCKETS).round().astype(int).tolist()
    return [(height, round(side**2 / height)) for height in heights]


def by_step(sources: list[jd.Source], **arguments: Any) -> jd.Pipeline:
    return jd.Pipeline(jd.mix(sources, list(map(len, sources)), rounding="step"), **arguments)


def bucketed_latents(scratch: Path) -> dict[str, jd.Pipeline]:
    """Saved latents of 32x32x4 numbers, and as many in buckets of other shapes."""

    def saved(rows: int, shape: tuple[int, int], name: str) -> jd.Source:
        jd.save(jd.from_arrays(latent=np.ones((rows, *shape, 4), np.float16)), scratch / name)
        return jd.load(scratch / name)

    rows = max(FLAGS.rows // 3 // BUCKETS, 1)
    buckets = [saved(rows, shape, f"latents{n}") for n, shape in enumerate(shapes_of(32))]
    return {
        "plain": jd.Pipeline(saved(rows * BUCKETS, (32, 32), "latents"), batch_size=256),
        f"{BUCKETS} buckets": by_step(buckets, batch_size=256),
    }


def bucketed_photos(photos: jd.Source) -> dict[str, jd.Pipeline]:
    """The same crops of the same photographs, resized to one shape or to that of a bucket."""
    buckets = [photos.subset(slice(n, None, BUCKETS)) for n in range(BUCKETS)]
    crops = [ops.only(n, ops.random_resized_crop(x)) for n, x in enumerate(shapes_of(224))]
    plain = jd.Pipeline(photos, batch_size=64, host=[ops.random_resized_crop(224), ops.flip()])
    return {
        "plain": plain,
        f"{BUCKETS} buckets": by_step(buckets, batch_size=64, host=[*crops, ops.flip()]),
    }


def footprint(pipeline: jd.Pipeline) -> str:
    """Streams in a new process, and words its start-up, its peak private memory and its threads."""
    lazy.tensorflow()
    began, process, most = time.perf_counter(), psutil.Process(), 0
    with dataclasses.replace(pipeline).as_numpy() as stream:
        next(stream)
        first = time.perf_counter() - began
        for _ in itertools.islice(stream, 2 * BUCKETS):
            memory = process.memory_info()
            most = max(most, memory.rss - getattr(memory, "shared", 0))
        threads = process.num_threads()
    return f"first batch after {first:.1f} s, {most / 1e6:,.0f} MB private, {threads} threads"


def cases(scratch: Path) -> Iterator[Case]:
    """Makes the data of each case when its turn comes."""
    small = jd.load(inputs.tiled_npz(jd.load(FLAGS.small), FLAGS.rows, scratch / "small.npz"))
    yield "small images", grouped(small, 1024, [ops.pad_crop(4), ops.flip()])
    yield "latents", bucketed_latents(scratch)
    if FLAGS.photos:
        folder = inputs.tiled_folder(Path(FLAGS.photos), FLAGS.files, scratch / "photos")
        pack(jd.load(folder), scratch / "pack", max_side=500, quality=90)
        packed = jd.load(scratch / "pack")
        yield "packed JPEGs", grouped(packed, 32, [ops.random_resized_crop(224), ops.flip()])
        yield "JPEG files", bucketed_photos(jd.load(folder))


def median_rates(pipelines: list[jd.Pipeline]) -> np.ndarray:
    """Returns each pipeline's images per second and per CPU-second, as `[pipelines, 2]`."""

    def rates(pipeline: jd.Pipeline) -> tuple[float, float]:
        # A stream that stayed open would prefetch during the others' turns.
        with pipeline.as_numpy() as stream:
            # TensorFlow sets up a shape's ops at its first batch, which happens once in a stream.
            for _ in range(BUCKETS):
                next(stream)
            measure.rate(stream, pipeline.batch_size, FLAGS.seconds / 4)
            return measure.rate(stream, pipeline.batch_size, FLAGS.seconds)

    return np.median([list(map(rates, pipelines)) for _ in range(FLAGS.rounds)], axis=0)


def main(_: list[str]) -> None:
    with common.reported("structure_speed"), tempfile.TemporaryDirectory() as scratch:
        os.environ["JAXDATA_CACHE"] = f"{scratch}/cache"
        print(f"{'':30}{'images/s':>12}{'of plain':>10}{'per CPU-s':>12}{'of plain':>10}")
        for title, pipelines in cases(Path(scratch)):
            medians = median_rates(list(pipelines.values()))
            for name, (wall, cpu), shares in zip(
                pipelines, medians, medians / medians[0], strict=True
            ):
                verdict = f"  below the target of {TARGET:.0%}" * bool(shares[0] < TARGET)
                rates = f"{wall:12,.0f}{shares[0]:10.0%}{cpu:12,.0f}{shares[1]:10.0%}"
                print(f"{title:15}{name:15}{rates}{verdict}", flush=True)
            if f"{BUCKETS} buckets" in pipelines:
                last = title, pipelines
        for name, pipeline in last[1].items():
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(f"{last[0]:15}{name:15}{pool.apply(footprint, [pipeline])}", flush=True)


if __name__ == "__main__":
    app.run(main)
