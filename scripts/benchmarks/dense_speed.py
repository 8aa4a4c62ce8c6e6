"""Measures many crops from one decoding, images with masks, and pairs, against the usual ways.

Example:
  python scripts/benchmarks/dense_speed.py --data=imagenet/train --torch_python=torch/bin/python
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from absl import app, flags
from contenders import inputs
from contenders.race import Contender, race
from PIL import Image, ImageFilter, ImageOps

import jaxdata as jd
from jaxdata.cli import common
from jaxdata.writing.packing import pack

FLAGS = flags.FLAGS
flags.DEFINE_string("data", None, "Class folders of JPEG photographs.", required=True)
flags.DEFINE_integer("files", 256, "How many files to make of them.", lower_bound=32)
flags.DEFINE_float("seconds", 1.5, "Length of one measurement.", lower_bound=0.01)
flags.DEFINE_integer("rounds", 5, "Measurements of each contender.", lower_bound=1)
CHECKS = ["crops", "colour", "masks", "pairs"]
flags.DEFINE_list("checks", CHECKS, "Which to take. There are also: packed, equal_pairs.")
flags.DEFINE_string("torch_python", sys.executable, "A Python that has torchvision installed.")
BATCH = {"batch_size": 16}


def with_masks(photos: Path, path: Path) -> str:
    """Copies the photographs, and gives each a grey PNG of eight classes that follow its shapes."""
    path.mkdir()
    for photo in photos.glob("*/*"):
        shutil.copyfile(photo, path / photo.name)
        with Image.open(photo) as image:
            smooth = image.convert("L").filter(ImageFilter.GaussianBlur(max(image.size) / 60))
        smooth.point(lambda value: value // 32).save(path / f"{photo.stem}.png")
    return str(path)


def in_pairs(photos: Path, path: Path, scale: int) -> str:
    """Makes a target of about DIV2K's size of each photograph, and an input `scale` times smaller.

    A target is a mosaic of the photographs at their own resolution, so that it has real detail.
    """
    files = sorted(photos.glob("*/*"))
    for folder in ("input", "target"):
        (path / folder).mkdir(parents=True)
    tiles = [ImageOps.fit(Image.open(file).convert("RGB"), (408, 340)) for file in files]
    for number in range(len(files) // 4):
        target = Image.new("RGB", (2040, 1356) if scale > 1 else (1024, 1024))
        for place in range(20):
            tile = tiles[(4 * number + place) % len(tiles)]
            target.paste(tile, (place % 5 * tile.width, place // 5 * tile.height))
        target.save(path / f"target/{number}.jpg", quality=90)
        low = target.reduce(scale) if scale > 1 else target.filter(ImageFilter.GaussianBlur(1))
        low.save(path / f"input/{number}.jpg", quality=90)
    return str(path)


def pair(check: str, photos: Path) -> tuple[Contender, Contender, int]:
    """Our contender in a check, the one to compare it with, and the ratio to reach."""
    options = {"path": str(photos), **BATCH}
    if check == "colour":
        peer = ("with_torchvision", "dino", options, FLAGS.torch_python, "torchvision")
        ours = Contender("views with colour ops", "with_dense", "dino", options)
        return ours, Contender("torchvision", *peer), 4
    if check == "masks":
        path = with_masks(photos, photos.with_name("masks"))
        options |= {"path": path, "size": 512, "scale": [0.5, 2.0]}
        ours = Contender("image and mask", "with_dense", "segmentation", options)
        return ours, Contender("tf.data", "with_tfdata_masks", "segmentation", options), 2
    if check in ("pairs", "equal_pairs"):
        scale = 4 if check == "pairs" else 1
        path = in_pairs(photos, photos.with_name(check), scale)
        options |= {"path": path, "size": 256 // scale}
        ours = Contender(f"pairs at {scale}x", "with_dense", "pairs", options)
        return ours, Contender("Pillow", "with_pillow", "pairs", options), 3
    if check == "packed":
        pack(jd.load(photos), photos.with_name("pack"), max_side=500, quality=90)
        options["path"] = str(photos.with_name("pack"))
    elif check != "crops":
        raise ValueError(f"--checks has {check!r}. Choose among {CHECKS}, packed and equal_pairs.")
    ours = Contender(
        "views of a pack" if check == "packed" else "views", "with_dense", "crops", options
    )
    return ours, Contender("ten decodings", "with_dense", "ten_decodings", options), 3


def main(_: list[str]) -> None:
    with common.reported("dense_speed"), tempfile.TemporaryDirectory() as scratch:
        os.environ["JAXDATA_CACHE"] = f"{scratch}/cache"
        photos = Path(inputs.tiled_folder(Path(FLAGS.data), FLAGS.files, Path(scratch, "photos")))
        for check in FLAGS.checks:
            ours, peer, target = pair(check, photos)
            rates = race([ours, peer], FLAGS.seconds, FLAGS.rounds, lambda: inputs.warm(photos))
            for name, rate in rates.items():
                print(
                    f"{name:24}{rate['per_second']:8,.0f} images/s"
                    f"{rate['per_cpu_second']:8,.0f} per CPU-second"
                )
            if peer.name in rates:
                ratio = rates[ours.name]["per_cpu_second"] / rates[peer.name]["per_cpu_second"]
                print(f"  {ratio:.2f}x for each CPU-second; the target is {target}x\n", flush=True)


if __name__ == "__main__":
    app.run(main)
