"""Writes generated data: samples of a class-conditional Gaussian that is fitted to a source.

Example:
  python scripts/make_extra.py --data=sample --rows=20000 --out=extra.npz
"""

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
flags.DEFINE_string("out", None, "The .npz file to write.")
flags.DEFINE_integer(
    "rows", 20_000, "Images to generate, spread evenly over classes.", lower_bound=1
)
flags.DEFINE_integer("rank", 64, "Principal components kept for each class.", lower_bound=1)
flags.DEFINE_integer("seed", 0, "Seed of the samples.", lower_bound=0)
flags.DEFINE_bool("overwrite", False, "Replace --out if it exists.")

FITTED_ROWS = 1000


def fit(images: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """The mean `[D]`, and a factor `[rank, D]` of the covariance."""
    flat = images.reshape(len(images), -1).astype(np.float32)
    mean = flat.mean(axis=0)
    _, scales, axes = np.linalg.svd(flat - mean, full_matrices=False)
    return mean, scales[:rank, None] * axes[:rank] / np.float32(max(len(flat) - 1, 1) ** 0.5)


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
            file.write(np.clip(np.rint(mean + noise @ factor), 0, 255).astype(np.uint8).tobytes())


def main(_: list[str]) -> None:
    with common.reported("make_extra"):
        out = Path(common.required(FLAGS, "out"))
        if out.exists() and not FLAGS.overwrite:
            raise ValueError(f"{out} exists. Choose another --out, or pass --overwrite.")
        source = common.load_source(FLAGS).select("image", "label")
        if None in source.spec["image"].shape:
            raise ValueError(f"{FLAGS.data} has images of varying size. Use fixed-size data.")
        classes = np.setdiff1d(source["label"], [-1])
        labels = np.sort(np.resize(classes, FLAGS.rows)).astype(np.int32)
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=".") as scratch:
            with zipfile.ZipFile(Path(scratch, "data"), "w") as archive:
                with archive.open("image.npy", "w", force_zip64=True) as file:
                    write_images(file, source, labels)
                with archive.open("label.npy", "w", force_zip64=True) as file:
                    np.save(file, labels)
            os.replace(Path(scratch, "data"), out)
        print(f"Wrote {FLAGS.rows:,} images of {len(classes)} classes to {out}")


if __name__ == "__main__":
    app.run(main)
