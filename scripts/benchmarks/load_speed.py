"""Times a first load of small PNGs beside a Pillow loop, and `jaxdata pack` beside another version.

The PNGs are written for the run from the images of --small, with their columns rotated to make
them distinct. A first load starts from an empty jaxdata cache, and all files are in the system's
page cache throughout. Imports are not timed.

Examples:
  python scripts/benchmarks/load_speed.py --small=cifar10_train.npz
  python scripts/benchmarks/load_speed.py --photos=imagenet/val --baseline=../older_checkout
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags
from PIL import Image

import jaxdata as jd
from jaxdata.cli import common

FLAGS = flags.FLAGS
flags.DEFINE_string("small", None, "Data with small RGB images of one size, such as CIFAR-10.")
flags.DEFINE_integer("pngs", 50_000, "PNG files to write and load.", lower_bound=1)
flags.DEFINE_string("photos", None, "A folder with JPEGs below it.")
flags.DEFINE_integer("packed", 1000, "Images to pack. Photos repeat as needed.", lower_bound=1)
flags.DEFINE_string("baseline", None, "A built checkout of jaxdata, to compare the packing with.")
flags.DEFINE_integer("rounds", 3, "Times to run each contender, in turn.", lower_bound=1)

Seconds = tuple[float, float]
"""The wall time and the CPU time of a run."""

_PACK = """if True:
    import sys, time, jaxdata.cli.main, jaxdata.cli.pack
    wall, cpu = time.perf_counter(), time.process_time()
    jaxdata.cli.main.main(["pack", "--max_side=500", "--quality=90", *sys.argv[1:]])
    print(time.perf_counter() - wall, time.process_time() - cpu)
"""


def compare(count: int, contenders: Mapping[str, Callable[[], Seconds]], folder: Path) -> None:
    """Runs each contender with an empty cache, and prints its speed beside that of the first."""
    runs: dict[str, list[Seconds]] = {name: [] for name in contenders}
    for _ in range(FLAGS.rounds):
        for name, run in contenders.items():
            os.environ["JAXDATA_CACHE"] = tempfile.mkdtemp(dir=folder)
            runs[name].append(run())
    medians = {k: [statistics.median(x) for x in zip(*v, strict=True)] for k, v in runs.items()}
    first_wall, first_cpu = next(iter(medians.values()))
    for name, (wall, cpu) in medians.items():
        print(
            f"  {name:10}{count / wall:9,.0f} images/s {first_wall / wall:5.2f}x"
            f"{count / cpu:9,.0f} for each CPU-second {first_cpu / cpu:5.2f}x"
        )


def time_loading(folder: Path) -> None:
    images = jd.load(FLAGS.small)["image"]
    paths = sorted(folder / f"pngs/{n % 10}/{n:07}.png" for n in range(FLAGS.pngs))
    for n, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.roll(images[n % len(images)], n // len(images), 1)).save(path)
    results: dict[str, Any] = {}

    def timed(name: str, load: Callable[[], Any]) -> Callable[[], Seconds]:
        def run() -> Seconds:
            wall, cpu = time.perf_counter(), time.process_time()
            results[name] = load()
            return time.perf_counter() - wall, time.process_time() - cpu

        return run

    loaders = {
        "Pillow": lambda: [np.asarray(Image.open(path).convert("RGB")) for path in paths],
        "jd.load": lambda: jd.load(folder / "pngs"),
    }
    print(f"First load of {len(paths):,} PNGs of {images.shape[1]} x {images.shape[2]}")
    compare(len(paths), {name: timed(name, load) for name, load in loaders.items()}, folder)
    if not np.array_equal(results["jd.load"]["image"], results["Pillow"]):
        raise ValueError("jd.load and Pillow read different pixels.")


def time_packing(folder: Path) -> None:
    files = Path(FLAGS.photos).absolute().rglob("*")
    photos = sorted(file for file in files if file.suffix.lower() in (".jpg", ".jpeg"))
    if not photos:
        raise ValueError(f"--photos={FLAGS.photos} has no JPEG below it.")
    for n in range(FLAGS.packed):
        (link := folder / f"photos/{n % 10}/{n:07}.jpg").parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(photos[n % len(photos)])

    def packer(name: str, checkout: Path) -> Callable[[], Seconds]:
        def run() -> Seconds:
            paths = [f"--data={folder / 'photos'}", f"--out={folder / name}"]
            command = [sys.executable, "-c", _PACK, *paths]
            done = subprocess.run(command, cwd=checkout, capture_output=True, text=True)
            if done.returncode:
                raise ValueError(f"Packing failed in {checkout}:\n{done.stderr}")
            wall, cpu = done.stdout.split()[-2:]
            return float(wall), float(cpu)

        return run

    checkouts = {"baseline": Path(FLAGS.baseline)} if FLAGS.baseline else {}
    checkouts["jaxdata"] = Path(jd.__file__).parents[1]
    print(f"jaxdata pack --max_side=500 --quality=90, of {FLAGS.packed:,} JPEGs")
    compare(FLAGS.packed, {name: packer(name, path) for name, path in checkouts.items()}, folder)
    packs = [jd.load(folder / name) for name in checkouts]
    for row in range(FLAGS.packed) if FLAGS.baseline else ():
        if not np.array_equal(*(pack[row]["image"] for pack in packs)):
            raise ValueError(f"The two packs have different pixels in row {row}.")
    for name in checkouts:
        size = sum(file.stat().st_size for file in (folder / name).iterdir())
        print(f"  {name:10}{size / 1e6:9,.1f} MB")


def main(_: list[str]) -> None:
    with common.reported("load_speed"), tempfile.TemporaryDirectory() as folder:
        if not (FLAGS.small or FLAGS.photos):
            raise ValueError("Give --small, --photos or both. See --help for examples.")
        if FLAGS.small:
            time_loading(Path(folder))
        if FLAGS.photos:
            time_packing(Path(folder))


if __name__ == "__main__":
    app.run(main)
