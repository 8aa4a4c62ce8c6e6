"""Measures jaxdata beside the usual recipe, the bare limit and the peers that are installed.

Example:
  python scripts/benchmarks/compare.py --cifar=tfds:cifar10 --ffcv_python=envs/ffcv/bin/python
  python scripts/benchmarks/compare.py --jpeg=imagenet/train --dali_python=envs/dali/bin/python
"""

import importlib
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from absl import app, flags
from contenders import inputs
from contenders.race import Contender, race

import jaxdata as jd
from jaxdata.cli import common
from jaxdata.writing.packing import pack

FLAGS = flags.FLAGS
flags.DEFINE_string("cifar", None, "Small images, in any form that jd.load reads.")
flags.DEFINE_string("jpeg", None, "Class folders of JPEG files, such as ImageNet's.")
flags.DEFINE_string("clients", None, "Small images, to fill a file of 500 federated clients with.")
flags.DEFINE_integer("files", 1024, "The JPEGs are repeated or cut to this many.", lower_bound=256)
flags.DEFINE_integer("rows", 50_000, "--cifar is repeated or cut to this many.", lower_bound=1024)
flags.DEFINE_integer("extra_rows", 1_000_000, "Rows of the mapped npz in the mix.", lower_bound=1)
flags.DEFINE_float("seconds", 1.0, "Length of one measurement.", lower_bound=0.01)
flags.DEFINE_integer("rounds", 7, "Measurements of each contender.", lower_bound=1)
flags.DEFINE_string("scratch", None, "Where to make the data. Default: the temporary folder.")
flags.DEFINE_list("only", [], "Run only the contenders whose names contain one of these.")
flags.DEFINE_string(
    "checkout", None, "Another version of jaxdata, built in place, to compare with."
)
flags.DEFINE_bool("json", False, "Print JSON.")
for peer in ("ffcv", "grain", "dali", "timm"):
    flags.DEFINE_string(f"{peer}_python", sys.executable, f"A Python that has {peer} installed.")

Target = tuple[str, str, float | None]
Suite = tuple[list[Contender], list[Target]]


def small_images(scratch: Path) -> Suite:
    """Shuffle, pad 4, crop and flip, at batch 1024."""
    source = jd.load(FLAGS.cifar)
    real = inputs.tiled_npz(source, FLAGS.rows, scratch / "real.npz")
    extra = inputs.tiled_npz(source, FLAGS.extra_rows, scratch / "extra.npz")
    one = {"path": real, "batch_size": 1024}
    alone = {"paths": [real], "weights": [1], "batch_size": 1024}
    mixed = {"paths": [real, extra], "weights": [0.3, 0.7], "batch_size": 1024}
    beton = {**one, "out": str(scratch / "small.beton")}
    contenders = [
        Contender("per-example recipe", "with_tfdata", "recipe", one),
        Contender("bare gather", "with_tfdata", "bare_gather", one),
        Contender("Grain", "with_grain", "small", one, FLAGS.grain_python, "grain"),
        Contender("FFCV", "with_ffcv", "small", beton, FLAGS.ffcv_python, "ffcv"),
        Contender("jaxdata as_numpy", "with_jaxdata", "small", alone),
        Contender("jaxdata mixed 30/70", "with_jaxdata", "small", mixed),
        Contender("jaxdata load_extra", "with_jaxdata", "load_extra", one),
        Contender("jaxdata resident", "with_jaxdata", "resident", one),
    ]
    return contenders, [
        ("jaxdata as_numpy", "per-example recipe", 40),
        ("jaxdata as_numpy", "FFCV", 8),
        ("jaxdata as_numpy", "Grain", None),
        ("jaxdata as_numpy", "bare gather", 0.5),
        ("jaxdata mixed 30/70", "per-example recipe", 20),
        ("jaxdata load_extra", "per-example recipe", 8),
        ("jaxdata resident", "per-example recipe", 20),
    ]


def jpegs(scratch: Path) -> Suite:
    """Random resized crop to 224 and flip, at batch 128. Packs: long side 500, quality 90."""
    folder = inputs.tiled_folder(Path(FLAGS.jpeg), FLAGS.files, scratch / "files")
    pack(jd.load(folder), scratch / "pack", max_side=500, quality=90)
    files, packed = ({"path": path, "batch_size": 128} for path in (folder, str(scratch / "pack")))
    beton = {**files, "out": str(scratch / "jpeg.beton")}
    policy = {"policy": "rand-m9-mstd0.5-inc1"}
    contenders = [
        Contender("FFCV packed", "with_ffcv", "jpeg", beton, FLAGS.ffcv_python, "ffcv"),
        Contender("DALI files", "with_dali", "jpeg", files, FLAGS.dali_python, "nvidia.dali"),
        Contender("jaxdata packed", "with_jaxdata", "jpeg", {**packed, "antialias": True}),
        Contender(
            "jaxdata packed, no antialias", "with_jaxdata", "jpeg", {**packed, "antialias": False}
        ),
        Contender(
            "jaxdata packed, no checksums",
            "with_jaxdata",
            "jpeg",
            {**packed, "antialias": True, "checksums": False},
        ),
        Contender("jaxdata packed, AVX2 alone", "with_jaxdata", "jpeg_with_avx2", packed),
        Contender("jaxdata files", "with_jaxdata", "jpeg", {**files, "antialias": True}),
        Contender("jaxdata bicubic", "with_jaxdata", "augmented", {**packed, "policy": None}),
        Contender("jaxdata RandAugment", "with_jaxdata", "augmented", packed | policy),
        Contender(
            "timm RandAugment",
            "with_timm_loader",
            "jpeg",
            files | policy,
            FLAGS.timm_python,
            "timm",
        ),
    ]
    if FLAGS.checkout:
        other = {"checkout": os.path.abspath(FLAGS.checkout), "out": str(scratch / "other")}
        contenders.append(Contender("checkout packed", "with_checkout", "jpeg", files | other))
    return contenders, [
        ("jaxdata packed", "FFCV packed", 2),
        ("jaxdata packed, AVX2 alone", "FFCV packed", None),
        ("jaxdata packed, no antialias", "FFCV packed", 3),
        ("jaxdata files", "DALI files", 1),
        ("jaxdata packed", "jaxdata packed, no checksums", 0.97),
        ("jaxdata packed", "checkout packed", None),
        ("jaxdata RandAugment", "timm RandAugment", 4),
        ("jaxdata RandAugment", "jaxdata bicubic", 0.715),  # The policy adds at most 40%.
    ]


def cohorts(scratch: Path) -> Suite:
    """Cohorts of 10 clients x 5 steps x 20, cropped and flipped."""
    with_clients = importlib.import_module("contenders.with_clients")
    options = {
        "path": with_clients.tiled_clients(jd.load(FLAGS.clients), scratch / "clients.h5"),
        "batch_size": 1000,
    }
    contenders = [
        Contender("per-client tf.data", "with_clients", "per_client_tfdata", options),
        Contender("jaxdata cohorts", "with_clients", "cohorts", options),
    ]
    return contenders, [("jaxdata cohorts", "per-client tf.data", 10)]


SUITES = {"cifar": small_images, "jpeg": jpegs, "clients": cohorts}


def run_suite(scratch: Path, contenders: list[Contender], targets: list[Target]) -> dict[str, Any]:
    chosen = [c for c in contenders if any(part in c.name for part in FLAGS.only or [""])]
    rates = race(chosen, FLAGS.seconds, FLAGS.rounds, lambda: inputs.warm(scratch))
    ratios = [
        {
            "of": a,
            "to": b,
            "ratio": rates[a]["per_second"] / rates[b]["per_second"],
            "cpu_ratio": rates[a]["per_cpu_second"] / rates[b]["per_cpu_second"],
            "target": target,
        }
        for a, b, target in targets
        if a in rates and b in rates
    ]
    return {"rates": rates, "ratios": ratios}


def show(result: dict[str, Any]) -> None:
    print(f"\n{'':40}{'images/s':>12}{'images/CPU-s':>14}")
    for name, rate in result["rates"].items():
        print(f"{name:40}{rate['per_second']:>12,.0f}{rate['per_cpu_second']:>14,.0f}")
    for row in result["ratios"]:
        # timm runs on one core here, so only its rate for each CPU-second can be compared.
        ratio = row["cpu_ratio"] if "timm" in row["to"] else row["ratio"]
        verdict = "met" if ratio >= (row["target"] or 0) else "MISSED"
        target = f" (target {row['target']}x: {verdict})" if row["target"] else ""
        both = f"{row['ratio']:.2f}x, or {row['cpu_ratio']:.2f}x for each CPU-second"
        print(f"{row['of']} / {row['to']}: {both}{target}")


def main(_: list[str]) -> None:
    with common.reported("compare"):
        suites = {name: make for name, make in SUITES.items() if FLAGS[name].value}
        if not suites:
            raise ValueError(f"Give at least one of {', '.join('--' + name for name in SUITES)}.")
        results = {}
        for name, make in suites.items():
            with tempfile.TemporaryDirectory(dir=FLAGS.scratch) as scratch:
                os.environ["JAXDATA_CACHE"] = os.path.join(scratch, "cache")
                results[name] = run_suite(Path(scratch), *make(Path(scratch)))
            if not FLAGS.json:
                show(results[name])
        if FLAGS.json:
            print(json.dumps(results, indent=1))


if __name__ == "__main__":
    app.run(main)
