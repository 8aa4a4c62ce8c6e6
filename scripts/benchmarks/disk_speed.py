"""Streams packs that do not stay in memory, and compares that with reading them in sequence.

The script imitates a memory limit, so that it needs no privileges: each run starts with
nothing of the pack in the page cache, and drops each window's pages once its rows are delivered.
It prints the most of the pack that was ever in memory. It needs Linux.

Example:
  python scripts/benchmarks/disk_speed.py --jpeg=imagenet/train --scratch=/mnt/disk
"""

import ctypes
import itertools
import math
import mmap
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil
from absl import app, flags
from contenders import inputs

import jaxdata as jd
from jaxdata import ops
from jaxdata.cli import common
from jaxdata.store.reader import open_store
from jaxdata.writing.packing import pack

FLAGS = flags.FLAGS
flags.DEFINE_string("jpeg", None, "Class folders of JPEG files, which are repeated to fill a pack.")
flags.DEFINE_float("gigabytes", 4, "The size of each pack. One exists at a time.", lower_bound=0.1)
flags.DEFINE_float("seconds", 5, "The longest that one run may take.", lower_bound=0.1)
flags.DEFINE_integer("rounds", 3, "How many runs each median is taken over.", lower_bound=1)
flags.DEFINE_string("scratch", None, "Where to make the packs. Default: the temporary folder.")

BLOCK_BYTES, WINDOW, LANES, HOST_ROWS = 2 << 20, 64, 8, 64
LIBC = ctypes.CDLL(None, use_errno=True)


class Pack:
    """A saved source, with control over which pages of its largest file are in memory."""

    def __init__(self, folder: Path) -> None:
        arrays = open_store(folder).arrays
        index = arrays["image"]
        if "_items/image" in arrays:
            self.borders = np.append(index[:, 0], index[-1, :2].sum())
        else:
            self.borders = np.arange(len(index) + 1) * index[0].nbytes
        del arrays, index
        self.source = jd.load(folder)
        self.file = max(folder.resolve().iterdir(), key=lambda file: file.stat().st_size)
        self.size = self.file.stat().st_size
        maps = psutil.Process().memory_maps(grouped=False)
        self._mapped_at = [int(m.addr.split("-")[0], 16) for m in maps if m.path == str(self.file)]

    def drop(self, rows: np.ndarray) -> None:
        """Takes these rows out of memory. The system drops only pages that nobody has mapped."""
        rows = np.unique(rows)
        with open(self.file, "rb") as file:
            for run in np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1):
                start, end = int(self.borders[run[0]]) & -mmap.PAGESIZE, self.borders[run[-1] + 1]
                for address in self._mapped_at:
                    _call(LIBC.madvise, address + start, end - start, mmap.MADV_DONTNEED)
                os.posix_fadvise(file.fileno(), start, end - start, os.POSIX_FADV_DONTNEED)

    def cached_bytes(self) -> int:
        """How much of the file is in the page cache."""
        pages = np.zeros(-(-self.size // mmap.PAGESIZE), np.uint8)
        _call(LIBC.mincore, self._mapped_at[0], self.size, pages.ctypes.data)
        return int(np.count_nonzero(pages & 1)) * mmap.PAGESIZE

    def sequential_rate(self) -> float:
        """Bytes per second for reading the file from its start, with nothing cached."""
        self.drop(np.arange(len(self.source)))
        buffer, began = bytearray(8 << 20), time.perf_counter()
        with open(self.file, "rb", buffering=0) as file:
            while file.readinto(buffer) and time.perf_counter() < began + FLAGS.seconds:
                pass
            return file.tell() / (time.perf_counter() - began)


def _call(function: Callable[..., int], *arguments: int) -> None:
    if function(*map(ctypes.c_size_t, arguments)):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def streamed(data: Pack, host: list, seed: int, hosts: int, lanes: int, cold: bool) -> list[float]:
    """Returns bytes of rows per second, bytes read for each one used, and the most ever cached."""
    block = 2 ** round(math.log2(BLOCK_BYTES * len(data.source) / data.size))
    blocks = jd.BlockShuffle(block=block, window=WINDOW, lanes=lanes)
    pipeline = jd.Pipeline(
        data.source, batch_size=HOST_ROWS * hosts, seed=seed, shuffle=blocks, epochs=1, host=host
    )
    share = {"process_index": hosts // 2, "process_count": hosts}
    with pipeline.as_numpy(None, **share) as stream:
        next(stream)  # This compiles.
    if cold:
        data.drop(np.arange(len(data.source)))
    steps = max(block * WINDOW // pipeline.batch_size, 1)
    used = cached = 0
    read, began = psutil.Process().io_counters().read_bytes, time.perf_counter()
    with pipeline.as_numpy(None, **share) as stream:
        while window := [b["_index"][b["_mask"]] for b in itertools.islice(stream, steps)]:
            rows = np.concatenate(window)
            used += (data.borders[rows + 1] - data.borders[rows]).sum()
            if cold and len(rows):
                cached = max(cached, data.cached_bytes())
                data.drop(rows)
            if (seconds := time.perf_counter() - began) > FLAGS.seconds:
                break
    return [used / seconds, (psutil.Process().io_counters().read_bytes - read) / used, cached]


def measure(name: str, few: jd.Source, size: int, host: list, scratch: Path) -> None:
    """Repeats `few`, which takes `size` bytes, to make a pack, and prints the figures for that."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        jd.save(jd.concat([few] * math.ceil(FLAGS.gigabytes * 1e9 / size)), folder)
        data = Pack(Path(folder))
        runs = {
            "from memory": (1, 1, False),
            "one host": (1, 1, True),
            f"one host of {LANES}, lanes={LANES}": (LANES, LANES, True),
        }
        disk, results = [], []
        for seed in range(FLAGS.rounds):
            disk.append(data.sequential_rate())
            inputs.warm(Path(folder))
            results.append([streamed(data, host, seed, *run) for run in runs.values()])
    print(
        f"{name}: {data.size / 1e9:.1f} GB, read in sequence at {np.median(disk) / 1e6:,.0f} MB/s"
    )
    for run, (rate, waste, cached) in zip(runs, np.median(results, axis=0), strict=True):
        line = f"  {run}: {rate * len(data.source) / data.size:,.0f} images/s, "
        line += f"{rate / 1e6:,.0f} MB/s, {rate / np.median(disk):.0%} of that rate"
        if cached:
            line += f", {waste:.2f} bytes read for each used, at most {cached / 1e6:,.0f} MB cached"
        print(line, flush=True)


def main(_: list[str]) -> None:
    with common.reported("disk_speed"), tempfile.TemporaryDirectory(dir=FLAGS.scratch) as folder:
        scratch = Path(folder)
        os.environ["JAXDATA_CACHE"] = str(scratch / "cache")
        photos = jd.load(common.required(FLAGS, "jpeg")).select("image", "label")
        photos = photos.subset(np.random.default_rng(0).permutation(len(photos))[:256])
        resize = [ops.resize_center_crop(256)]
        batch = jd.Pipeline(photos, batch_size=len(photos), host=resize).batch_at(0)
        pixels = jd.from_arrays(image=batch["image"], label=batch["label"])
        crop = [ops.random_crop(224), ops.flip()]
        measure("Pixels of 256 x 256", pixels, batch["image"].nbytes, crop, scratch)
        pack(photos, scratch / "few", max_side=500, quality=90)
        size = open_store(scratch / "few").arrays["_items/image"].nbytes
        crop = [ops.random_resized_crop(224), ops.flip()]
        measure("JPEG in tiles", jd.load(scratch / "few"), size, crop, scratch)


if __name__ == "__main__":
    app.run(main)
