"""Races jaxdata against mlx-data, DALI, SPDL and Pillow, on each kind of image file.

The work is files to a random resized crop of 224 and a flip. The files are made from real
photographs: `--jpeg` has class folders of ImageNet's size, and `--large` has JPEGs from cameras.
The jobs of large JPEGs also tell how far decoding at a reduced size moves the pixels.

Example:
  python scripts/benchmarks/decode_speed.py --jpeg=imagenet/val --large=/usr/share/backgrounds \
      --peers_python=envs/decoders/bin/python
"""

import itertools
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags
from contenders import inputs
from contenders.race import Contender, race
from PIL import Image, ImageOps

import jaxdata as jd
from jaxdata import ops
from jaxdata.cli import common

# For each job: its title, the ratio to the best peer that we aim at, and the batch size.
JOBS = {
    "baseline": ("Baseline JPEG, ImageNet's", 2.2, 64),
    "png512": ("PNG of 512 pixels", 2.5, 16),
    "png1024": ("PNG of 1,024 pixels", 2.5, 8),
    "large": ("JPEG of 5 to 17 megapixels", 2.5, 4),
    "progressive": ("Progressive JPEG", 1.5, 32),
    "webp": ("WebP", 1.2, 16),
    "large_baseline": ("Baseline JPEG of 5 to 17 megapixels", 2.5, 4),
}
PEERS, AVX2 = ("mlx-data", "DALI", "SPDL", "Pillow"), "jaxdata, AVX2 alone"
FLAGS = flags.FLAGS
flags.DEFINE_string("jpeg", None, "Class folders of JPEG files, such as ImageNet's.", required=True)
flags.DEFINE_string("large", None, "A folder with JPEGs of 5 to 17 megapixels.", required=True)
flags.DEFINE_list("jobs", list(JOBS), "Which kinds of file to measure.")
flags.DEFINE_integer("files", 128, "The most files of each kind.", lower_bound=1)
flags.DEFINE_float("seconds", 1.0, "Length of one measurement.", lower_bound=0.01)
flags.DEFINE_integer("rounds", 3, "Measurements of each contender.", lower_bound=1)
flags.DEFINE_string("peers_python", sys.executable, "A Python that has the peers installed.")
flags.DEFINE_string("scratch", None, "Where to make the data. Default: the temporary folder.")
flags.DEFINE_bool("avx2", False, "Also measure jaxdata without its AVX-512 code.")
flags.DEFINE_bool("json", False, "Print JSON, which chart.py draws.")


def photographs(folder: str, least: float = 0, most: float = 17e6) -> list[Path]:
    """The colour JPEGs under a folder that have a number of pixels in a range."""

    def fits(file: Path) -> bool:
        with Image.open(file) as image:
            return image.mode == "RGB" and least <= image.width * image.height <= most

    files = sorted(f for f in Path(folder).rglob("*") if f.suffix.lower() in (".jpg", ".jpeg"))
    if not (found := list(itertools.islice(filter(fits, files), FLAGS.files))):
        raise ValueError(f"{folder} has no RGB JPEGs of {least:,.0f} to {most:,.0f} pixels.")
    return found


def make_files(job: str, folder: Path) -> None:
    """Writes a job's files into one class folder. Those of `baseline` and `large` are copies."""
    is_small = job in ("baseline", "progressive", "webp")
    originals = photographs(FLAGS.jpeg) if is_small else photographs(FLAGS.large, 5e6)
    folder.mkdir(parents=True)
    for number, original in enumerate(originals):
        image, stem = Image.open(original), folder / str(number)
        if job == "large" or (job == "baseline" and "progressive" not in image.info):
            shutil.copyfile(original, f"{stem}.jpg")
        elif job.startswith("png"):  # Shrunk from a larger picture, it has no JPEG blocks.
            side = int(job.removeprefix("png"))
            image.draft("RGB", (side, side))
            ImageOps.fit(image, (side, side)).save(f"{stem}.png")
        elif job == "webp":
            image.save(f"{stem}.webp", quality=90)
        else:
            image.save(f"{stem}.jpg", quality=90, progressive=job == "progressive")


def contenders(folder: Path, batch_size: int) -> Iterator[Contender]:
    options, python = {"path": str(folder), "batch_size": batch_size}, FLAGS.peers_python
    yield Contender("jaxdata", "with_jaxdata", "jpeg", {**options, "antialias": True})
    if FLAGS.avx2:
        yield Contender(AVX2, "with_jaxdata", "jpeg_with_avx2", options)
    if not any(folder.rglob("*.webp")):  # mlx-data has no decoder for WebP.
        yield Contender("mlx-data", "with_decoders", "mlx", options, python, "mlx.data")
    yield Contender("DALI", "with_dali", "jpeg", options, python, "nvidia.dali")
    yield Contender("SPDL", "with_decoders", "spdl", options, python, "spdl")
    yield Contender("Pillow", "with_decoders", "pillow", options, python, "PIL")


def differences(folder: Path, crops: int = 8) -> dict[str, float]:
    """The mean distance of crops from those of a full decoding, in levels of 0 to 255."""
    source = jd.load(folder)
    reduced, full = (
        jd.Pipeline(source, batch_size=crops * len(source), shuffle=False, host=[op]).batch_at(0)
        for op in (ops.random_resized_crop(224), ops.random_resized_crop(224, antialias="exact"))
    )
    distances = np.abs(reduced["image"].astype(np.int16) - full["image"])
    by_file = distances.reshape(crops, len(source), -1).mean((0, 2))
    return {"mean": by_file.mean(), "worst_file": by_file.max()}


def run_job(job: str, scratch: Path) -> dict[str, Any]:
    title, target, batch_size = JOBS[job]
    make_files(job, (folder := scratch / job) / "class")
    entries = list(contenders(folder, batch_size))
    rates = race(entries, FLAGS.seconds, FLAGS.rounds, lambda: inputs.warm(folder))
    by_cpu = {name: rate["per_cpu_second"] for name, rate in rates.items()}
    best = max(by_cpu.keys() & set(PEERS), key=by_cpu.__getitem__)
    result: dict[str, Any] = {"title": title, "rates": rates, "best_peer": best, "target": target}
    result["cpu_ratio"] = by_cpu["jaxdata"] / by_cpu[best]
    if FLAGS.avx2:
        result["avx2_ratio"] = by_cpu[AVX2] / by_cpu[best]
    if job.startswith("large"):
        result["differences"] = differences(folder)
    return result


def table(results: Collection[dict[str, Any]]) -> Iterator[str]:
    """The lines of a Markdown table, in images for each CPU-second."""
    names = ("jaxdata", *[AVX2] * FLAGS.avx2, *PEERS)
    yield f"| Files | {' | '.join(names)} | Fastest peer | Ratio | Target |"
    yield "|---" * (len(names) + 4) + "|"
    for result in results:
        rates = result["rates"]
        cells = [f"{rates[name]['per_cpu_second']:,.0f}" if name in rates else "" for name in names]
        verdict = (
            f"{result['target']}: {'met' if result['cpu_ratio'] >= result['target'] else 'MISSED'}"
        )
        alone = f" ({result['avx2_ratio']:.2f} with AVX2 alone)" if FLAGS.avx2 else ""
        cells += [result["best_peer"], f"{result['cpu_ratio']:.2f}{alone}", verdict]
        yield f"| {result['title']} | {' | '.join(cells)} |"
    for result in results:
        if found := result.get("differences"):
            yield (
                f"\n{result['title']}: crops differ from those of a full decoding by "
                f"{found['mean']:.2f} levels on average, and by {found['worst_file']:.2f} in the "
                "worst file."
            )


def main(_: list[str]) -> None:
    with common.reported("decode_speed"), tempfile.TemporaryDirectory(dir=FLAGS.scratch) as scratch:
        if unknown := set(FLAGS.jobs) - JOBS.keys():
            raise ValueError(f"--jobs has {sorted(unknown)}. Choose from {', '.join(JOBS)}.")
        os.environ["JAXDATA_CACHE"] = os.path.join(scratch, "cache")
        results = {job: run_job(job, Path(scratch)) for job in FLAGS.jobs}
        if FLAGS.json:
            print(json.dumps({"files": results}, indent=1))
        print(*table(results.values()), sep="\n", file=sys.stderr if FLAGS.json else sys.stdout)


if __name__ == "__main__":
    app.run(main)
