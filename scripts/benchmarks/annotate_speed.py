"""Measures `jd.annotate` beside a plain stream, and joins on data of many millions of rows.

Example:
  python scripts/benchmarks/annotate_speed.py --cifar=tfds:cifar10 --jpeg=imagenet/train
"""

import concurrent.futures
import multiprocessing
import os
import shutil
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil
from absl import app, flags
from contenders import inputs

import jaxdata as jd
from jaxdata import lazy, ops
from jaxdata.cli import choosing, common
from jaxdata.results import joining
from jaxdata.results.identity import Identities
from jaxdata.writing.packing import pack

FLAGS = flags.FLAGS
flags.DEFINE_string("cifar", None, "Small images, in any form that jd.load reads.")
flags.DEFINE_string("jpeg", None, "Class folders of JPEG files, such as ImageNet's.")
flags.DEFINE_integer("rows", 1_000_000, "--cifar is repeated to this many rows.", lower_bound=1024)
flags.DEFINE_integer("files", 8192, "The JPEGs are repeated to this many.", lower_bound=256)
flags.DEFINE_integer("rounds", 5, "Measurements of each side.", lower_bound=1)
flags.DEFINE_list("sizes", ["30000000", "300000000"], "Rows of the sparse data that is joined.")
flags.DEFINE_integer("top_k", 100_000, "Rows to keep of each of ten classes.", lower_bound=1)

PARTS = 30


@jax.jit
def trivial(batch: dict[str, jax.Array]) -> dict[str, jax.Array]:
    return {"corner": batch["image"][:, 0, 0, 0]}


def clocks() -> np.ndarray:
    """Seconds of wall-clock time, and of CPU time in all threads."""
    return np.array([time.perf_counter(), time.process_time()])


def compare(name: str, source: jd.Source, scratch: Path, **ways: Any) -> None:
    """Times whole passes, from building the pipeline to the end. Both sides call the function."""

    def plain() -> None:
        for batch in jd.Pipeline(source, shuffle=False, epochs=1, **ways).for_jit():
            last = trivial(batch)
        jax.block_until_ready(last)

    def annotated() -> None:
        jd.annotate(source, trivial, scratch / "results", **ways)

    seconds: dict[Any, list[np.ndarray]] = {plain: [], annotated: []}
    for _ in range(FLAGS.rounds + 1):
        for run, taken in seconds.items():
            shutil.rmtree(scratch / "results", ignore_errors=True)
            began = clocks()
            run()
            taken.append(clocks() - began)
    base, ours = (len(source) / np.median(taken[1:], axis=0) for taken in seconds.values())
    for unit, theirs, own in zip(("s", "CPU-s"), base, ours, strict=True):
        print(f"{name}: annotate {own:,.0f} rows/{unit}, plain {theirs:,.0f}: {own / theirs:.0%}")


def make_scored(folder: Path, rows: int) -> None:
    """Sparse files of black CIFAR-shaped images, with the results that `annotate` would store."""
    folder.mkdir()
    for part in range(PARTS):
        shape = (rows // PARTS, 32, 32, 3)
        np.lib.format.open_memmap(folder / f"part-{part}.npy", "w+", np.uint8, shape)[0] = part
    source, random = jd.load(folder / "part-*.npy"), np.random.default_rng(0)
    identities = Identities(source)
    with jd.writer(folder / "scores", part=0) as out:
        for first in range(0, len(source), 1 << 20):
            some = np.arange(first, min(first + (1 << 20), len(source)))
            fields = {joining.identity_field("[]"): identities.of(some)}
            label, score = random.integers(10, size=len(some)), random.random(len(some), np.float32)
            out.append(label=label, score=score, **fields)


def join_and_stream(folder: Path, top_k: int) -> list[str]:
    """The seconds of each step in this new process, and the most private memory that it added."""
    lazy.tensorflow()
    process, peak = psutil.Process(), [0]
    lines: list[str] = []

    def private() -> int:
        return (memory := process.memory_info()).rss - memory.shared

    def watch() -> None:
        while not time.sleep(0.01):  # type: ignore[func-returns-value]
            peak[0] = max(peak[0], private())

    def step(name: str, call: Any) -> Any:
        peak[0], began = private(), clocks()
        result = call()
        (wall, cpu), added = clocks() - began, (peak[0] - start) / 1e6
        lines.append(f"{name} {wall:.1f} s ({cpu:.1f} of CPU), {added:.0f} MB")
        return result

    start = private()
    threading.Thread(target=watch, daemon=True).start()
    source = step("join", lambda: jd.load(folder / "part-*.npy").joined(folder / "scores"))
    best = step("top K", lambda: source.subset(choosing.best_rows(source, top_k)))
    host = [ops.pad_crop(4), ops.flip()]
    step("first batch", lambda: next(jd.Pipeline(best, batch_size=1024, host=host).as_numpy()))
    return lines


def main(_: list[str]) -> None:
    with common.reported("annotate_speed"), tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        os.environ["JAXDATA_CACHE"] = str(scratch / "cache")
        if FLAGS.cifar:
            source = jd.load(inputs.tiled_npz(jd.load(FLAGS.cifar), FLAGS.rows, scratch / "a.npz"))
            jd.save(source, scratch / "saved")
            for form, rows in ("npz", source), ("save", jd.load(scratch / "saved")):
                for size in (1024, 4096):
                    compare(f"CIFAR, {form}, batches of {size}", rows, scratch, batch_size=size)
        if FLAGS.jpeg:
            files = jd.load(inputs.tiled_folder(Path(FLAGS.jpeg), 256, scratch / "files"))
            pack(files, scratch / "few", max_side=500, quality=90)
            jd.save(jd.load(scratch / "few").subset(np.arange(FLAGS.files) % 256), scratch / "pack")
            crop = [ops.resize_center_crop(224)]
            compare("Packed JPEG", jd.load(scratch / "pack"), scratch, batch_size=128, host=crop)
        for count in map(int, filter(None, FLAGS.sizes)):
            make_scored(scratch / "sparse", count)
            context = multiprocessing.get_context("spawn")
            with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
                lines = pool.submit(join_and_stream, scratch / "sparse", FLAGS.top_k).result()
            print(f"{count:,} rows: {'; '.join(lines)}")
            shutil.rmtree(scratch / "sparse")


if __name__ == "__main__":
    app.run(main)
