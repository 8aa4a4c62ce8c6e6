"""Times jaxdata dedup's searches, and measures their precision and recall on planted copies.

The first line of results is for the real images as they are. The larger data sets are made of
blends of those images, so that their rows are distinct and have real textures.

Example:
  python scripts/benchmarks/dedup_speed.py --data=tfds:cifar10 --sizes=1000000x10000,10000000x10000
"""

import io
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from absl import app, flags
from PIL import Image

import jaxdata as jd
from jaxdata.cli import common
from jaxdata.copies.finder import THRESHOLD, Finder, Matches

FLAGS = flags.FLAGS
common.define_data_flags(FLAGS, "sample")
flags.DEFINE_list(
    "sizes", "100000x10000,1000000x10000,100000x100000", "Each run's rows, and the rows against."
)
flags.DEFINE_bool("within", True, "Also time the search within the data.")
flags.DEFINE_string("folder", None, "Where to write. By default, the system's temporary folder.")

random = np.random.default_rng(0)


def shifted(image: np.ndarray) -> np.ndarray:
    top, left = random.integers(0, 9, 2)
    padded = np.pad(image, [(4, 4), (4, 4), (0, 0)])
    return padded[top : top + image.shape[0], left : left + image.shape[1]]


def compressed(image: np.ndarray, quality: int) -> np.ndarray:
    file = io.BytesIO()
    Image.fromarray(image.squeeze()).save(file, "JPEG", quality=quality)
    return np.asarray(Image.open(file)).reshape(image.shape)


CHANGES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "exact": lambda image: image,
    "flip": lambda image: image[:, ::-1],
    "shift": shifted,
    "JPEG 75": lambda image: compressed(image, 75),
    "JPEG 50": lambda image: compressed(image, 50),
    "flip, shift, JPEG 75": lambda image: compressed(shifted(image[:, ::-1]), 75),
}


def planted(source: jd.Source, count: int) -> tuple[jd.Source, np.ndarray]:
    """Copies of `count` rows, with each of the changes in turn, and the rows that they copy."""
    rows, changes = random.choice(len(source), count, replace=False), list(CHANGES.values())
    images = [changes[n % len(changes)](x) for n, x in enumerate(source[rows]["image"])]
    return jd.from_arrays(image=np.stack(images)), rows


def blends(images: np.ndarray, count: int) -> Iterator[dict[str, np.ndarray]]:
    """Yields batches in which each row is made of three images, with contrast like theirs."""
    turned = np.concatenate([np.rot90(images, n, (1, 2)) for n in range(4)]).astype(np.int16)
    for first in range(0, count, 1024):
        a, b, c = turned[random.integers(len(turned), size=(3, min(1024, count - first)))]
        yield {"image": ((a + b + c) * 9 // 16 - 88).clip(0, 255).astype(np.uint8)}


def timed(work: Callable[..., Any], *arguments: Any) -> tuple[Any, str]:
    """The result; and the time and the peak of memory, apart from mapped files, in words."""
    done, peaks = threading.Event(), [0]

    def watch() -> None:
        while not done.wait(0.1):
            memory = psutil.Process().memory_info()
            peaks.append(memory.rss - memory.shared)

    threading.Thread(target=watch, daemon=True).start()
    began, cpu = time.perf_counter(), time.process_time()
    result = work(*arguments)
    done.set()
    seconds = f"{time.perf_counter() - began:.1f} s ({time.process_time() - cpu:.1f} CPU-s)"
    return result, f"{seconds}, {max(peaks) / 1e6:,.0f} MB"


def quality(matches: Matches, first: int, originals: np.ndarray) -> str:
    """The copies are the rows from `first` on. One that matches the wrong row is an error."""
    is_copy, rows = matches.distance <= THRESHOLD, slice(first, first + len(originals))
    found = is_copy[rows] & (matches.row[rows] == originals)
    kinds = (f"{name} {found[n :: len(CHANGES)].mean():.3f}" for n, name in enumerate(CHANGES))
    precision = found.sum() / is_copy.sum()
    return f"precision {precision:.4f}, recall {found.mean():.4f} ({'; '.join(kinds)})"


def run(title: str, plain: jd.Source, against: jd.Source) -> None:
    count = min(3000, len(against) // 6 * 6, len(plain) // 6 * 6)
    (leaked, leaked_rows), (doubled, doubled_rows) = planted(against, count), planted(plain, count)
    source = jd.concat([plain, leaked, doubled])
    print(f"{title}: {len(plain):,} rows and {2 * count:,} copies, against {len(against):,}")

    def read() -> Any:
        finder = Finder([source, against])
        return finder, finder.describe(source), finder.describe(against)

    (finder, data, others), cost = timed(read)
    print(f"  reading: {cost}")
    matches, cost = timed(finder.across, data, others)
    print(f"  across:  {cost}; {quality(matches, len(plain), leaked_rows)}", flush=True)
    if FLAGS.within:
        matches, cost = timed(finder.within, data)
        print(f"  within:  {cost}; {quality(matches, len(plain) + count, doubled_rows)}")


def main(_: list[str]) -> None:
    with common.reported("dedup_speed"), tempfile.TemporaryDirectory(dir=FLAGS.folder) as folder:
        real = common.load_source(FLAGS).select("image").subset(slice(10_000))
        fifth = len(real) // 5
        run("Real images", real.subset(slice(fifth, None)), real.subset(slice(fifth)))
        for size in FLAGS.sizes:
            paths = Path(folder, "data"), Path(folder, "against")
            for path, count in zip(paths, size.split("x"), strict=True):
                jd.save(blends(real["image"], int(count)), path)
            run("Blends", *map(jd.load, paths))


if __name__ == "__main__":
    app.run(main)
