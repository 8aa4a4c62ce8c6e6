"""Writes generated data: samples of a class-conditional Gaussian that is fitted to a source.

An --out that ends in .npz becomes one file. Any other is a folder for `jd.writer`: if the job is
killed, the same command continues it, and several jobs can each write a --part of it.

Examples:
  python scripts/make_extra.py --data=sample --rows=20000 --out=extra.npz
  python scripts/make_extra.py --data=sample --rows=1000000 --out=generated --part=3
"""

import math
import os
import tempfile
import zipfile
from pathlib import Path
from typing import IO

import numpy as np
from absl import app, flags

import jaxdata as jd
from jaxdata.cli import common

FLAGS = flags.FLAGS
common.define_data_flags(FLAGS, "sample")
flags.DEFINE_string("out", None, "The .npz file to write, or a folder to add rows to.")
flags.DEFINE_integer("part", None, "This job's part of the folder.", lower_bound=0)
flags.DEFINE_integer(
    "rows", 20_000, "Images to generate, spread evenly over classes.", lower_bound=1
)
flags.DEFINE_integer("rank", 64, "Principal components kept for each class.", lower_bound=1)
flags.DEFINE_integer("seed", 0, "Seed of the samples.", lower_bound=0)
flags.DEFINE_bool("overwrite", False, "Replace the .npz file if it exists.")

FITTED_ROWS = 1000
FLUSHED_BYTES = 8 << 20


def fit(images: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """The mean `[D]`, and a factor `[rank, D]` of the covariance."""
    flat = images.reshape(len(images), -1).astype(np.float32)
    mean = flat.mean(axis=0)
    _, scales, axes = np.linalg.svd(flat - mean, full_matrices=False)
    return mean, scales[:rank, None] * axes[:rank] / np.float32(max(len(flat) - 1, 1) ** 0.5)


def pixels(values: np.ndarray) -> np.ndarray:
    return np.clip(np.rint(values), 0, 255).astype(np.uint8)


def write_images(file: IO[bytes], source: jd.Source, labels: np.ndarray) -> None:
    """Writes one `.npy` image array for the sorted `labels`, a few rows at a time."""
    random, real = np.random.default_rng(FLAGS.seed), source["label"]
    shape = (len(labels), *source.spec["image"].shape)
    np.lib.format.write_array_header_1_0(
        file, {"descr": "|u1", "fortran_order": False, "shape": shape}
    )
    for label, count in zip(*np.unique(labels, return_counts=True), strict=True):
        rows = random.permutation(np.flatnonzero(real == label))[:FITTED_ROWS]
        mean, factor = fit(source[rows]["image"], FLAGS.rank)
        step = max(1, 2**23 // len(mean))
        for done in range(0, count, step):
            noise = random.standard_normal((min(step, count - done), len(factor)), np.float32)
            file.write(pixels(mean + noise @ factor).tobytes())


def write_npz(out: Path, source: jd.Source, classes: np.ndarray) -> None:
    labels = np.sort(np.resize(classes, FLAGS.rows)).astype(np.int32)
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".") as scratch:
        with zipfile.ZipFile(Path(scratch, "data"), "w") as archive:
            with archive.open("image.npy", "w", force_zip64=True) as file:
                write_images(file, source, labels)
            with archive.open("label.npy", "w", force_zip64=True) as file:
                np.save(file, labels)
        os.replace(Path(scratch, "data"), out)


def write_part(out: Path, source: jd.Source, classes: np.ndarray) -> None:
    """Adds the rows that the part lacks. They do not depend on where the job was stopped."""
    shape, real = source.spec["image"].shape, source["label"]
    step = max(1, FLUSHED_BYTES // math.prod(shape))
    job = [FLAGS.seed, 0 if FLAGS.part is None else FLAGS.part + 1]
    with jd.writer(out, part=FLAGS.part) as writer:
        if len(writer) > FLAGS.rows:
            raise ValueError(f"{out} has {len(writer):,} rows already. Choose another --out.")
        random = np.random.default_rng(FLAGS.seed)
        chosen = (random.permutation(np.flatnonzero(real == c))[:FITTED_ROWS] for c in classes)
        models = [fit(source[rows]["image"], FLAGS.rank) for rows in chosen]

        def block(first: int) -> tuple[np.ndarray, np.ndarray]:
            places = np.arange(first, first + step) % len(classes)
            noise = np.random.default_rng([*job, first]).standard_normal((step, FLAGS.rank), "f")
            images = np.empty((step, *shape), np.uint8)
            for place in np.unique(places):
                (mean, factor), rows = models[place], places == place
                images[rows] = pixels(mean + noise[rows, : len(factor)] @ factor).reshape(
                    -1, *shape
                )
            return images, classes[places]

        if len(writer):
            require_same_job(out, block(0)[0][: len(writer)])
        while len(writer) < FLAGS.rows:
            first = len(writer) // step * step
            images, labels = block(first)
            wanted = slice(len(writer) - first, FLAGS.rows - first)
            writer.append(image=images[wanted], label=labels[wanted])
            writer.flush()


def require_same_job(out: Path, expected: np.ndarray) -> None:
    """Raises unless the part begins with these images, give or take another machine's rounding."""
    part = out if FLAGS.part is None else out / "jaxdata.parts" / str(FLAGS.part)
    written = jd.load(part)
    found = written[: len(expected)]["image"] if "image" in written.spec else np.empty(0)
    if found.shape != expected.shape or np.abs(found.astype(np.int16) - expected).max() > 1:
        raise ValueError(
            f"{part} was not made with --seed={FLAGS.seed}, --rank={FLAGS.rank} and this --data. "
            "Continue it with the flags that began it, or choose another --part or --out."
        )


def main(_: list[str]) -> None:
    with common.reported("make_extra"):
        out = Path(common.required(FLAGS, "out"))
        is_npz = out.suffix.lower() == ".npz" or out.is_file()
        if is_npz and out.exists() and not FLAGS.overwrite:
            raise ValueError(f"{out} exists. Choose another --out, or pass --overwrite.")
        if FLAGS.part is not None if is_npz else FLAGS.overwrite and out.exists():
            raise ValueError("--part is for a folder, and --overwrite for an .npz file.")
        source = common.load_source(FLAGS).select("image", "label")
        if None in source.spec["image"].shape:
            raise ValueError(f"{FLAGS.data} has images of varying size. Use fixed-size data.")
        classes = np.setdiff1d(source["label"], [-1])
        (write_npz if is_npz else write_part)(out, source, classes)
        print(f"Wrote {FLAGS.rows:,} images of {len(classes)} classes to {out}")


if __name__ == "__main__":
    app.run(main)
