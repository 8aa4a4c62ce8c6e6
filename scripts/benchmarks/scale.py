"""Measures how time and memory grow with the data, the hosts and the length of a run.

Example:
  python scripts/benchmarks/scale.py --cifar=tfds:cifar10 --jpeg=imagenet/train --checks=npz,hosts
"""

import gc
import io
import itertools
import json
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import psutil
from absl import app, flags
from contenders import inputs
from PIL import Image

import jaxdata as jd
from jaxdata import lazy, ops
from jaxdata.cli import common, example
from jaxdata.cli.measure import rate
from jaxdata.errors import one_of
from jaxdata.store.array_writer import new_store
from jaxdata.store.reader import open_store
from jaxdata.writing.packing import pack

FLAGS = flags.FLAGS
flags.DEFINE_string("cifar", "sample", "Small images, in any form that jd.load reads.")
flags.DEFINE_string(
    "jpeg", None, "Class folders of JPEG files, for the checks 'folder', 'pack' and 'shards'."
)
flags.DEFINE_list(
    "checks", ["npz", "hosts", "soak"], "Of npz, folder, pack, shards, cold, hosts and soak."
)
flags.DEFINE_float("shrink", 1, "Divides every size, for a quick trial.", lower_bound=1)
flags.DEFINE_string("scratch", None, "Where to make the data. Default: the temporary folder.")
flags.DEFINE_string("probe", None, "Only open and stream this path, and print the cost as JSON.")

IMAGENET_ROWS = 1_281_167
AUGMENT = [ops.pad_crop(4), ops.flip()]


def sized(count: int) -> int:
    return max(int(count / FLAGS.shrink), 10)


def private_mb() -> float:
    memory = psutil.Process().memory_info()
    return (memory.rss - memory.shared) / 1e6


def probe(path: str) -> None:
    lazy.tensorflow()
    began = time.perf_counter()
    source = jd.load(path)
    opened, encoded = time.perf_counter(), example.varies(source)
    host = [ops.random_resized_crop(224), ops.flip()] if encoded else AUGMENT
    stream = jd.Pipeline(source, batch_size=128 if encoded else 1024, host=host).as_numpy()
    next(stream)
    first = time.perf_counter()
    memory = max(private_mb() for _ in itertools.islice(stream, sized(20 if encoded else 2000)))
    print(json.dumps([len(source), opened - began, first - began, memory]))


def report(what: str, path: object, runs: int = 3) -> None:
    """Medians of fresh processes."""
    command = [sys.executable, __file__, f"--probe={path}", f"--shrink={FLAGS.shrink}"]
    results = [json.loads(subprocess.check_output(command)) for _ in range(runs)]
    rows, opened, first, memory = np.median(results, axis=0)
    print(
        f"{what}, {rows:,.0f} rows: "
        f"opens in {opened:.2f} s, first batch at {first:.2f} s, {memory:,.0f} MB private",
        flush=True,
    )


def check_npz(scratch: Path) -> None:
    for rows in (100_000, 1_000_000):
        report("npz", inputs.tiled_npz(jd.load(FLAGS.cifar), sized(rows), scratch / f"{rows}.npz"))


def check_folder(scratch: Path) -> None:
    """Hard links to shrunken copies, so that a million files take no room and little time."""
    originals = sorted(
        Path(inputs.tiled_folder(Path(common.required(FLAGS, "jpeg")), 128, scratch / "few")).glob(
            "*/*"
        )
    )
    for file in originals:
        with Image.open(file) as image:
            image.thumbnail((64, 64))
            image.save(file)
    for count in (1_281, IMAGENET_ROWS):
        for number, file in zip(range(sized(count)), itertools.cycle(originals), strict=False):
            folder = scratch / f"{count}/n{number % 1000:03}"
            if number < 1000:
                folder.mkdir(parents=True)
            os.link(file, folder / f"{number:08}.JPEG")
        report("folder, first time", scratch / str(count), runs=1)
        report("folder, listed", scratch / str(count))


def check_pack(scratch: Path) -> None:
    """Indexes of any length over the bytes of one small pack."""
    pack(jd.load(common.required(FLAGS, "jpeg")), scratch / "few", max_side=500, quality=90)
    few = open_store(scratch / "few")
    for count in (1_281, IMAGENET_ROWS, 10 * IMAGENET_ROWS):
        with new_store(scratch / "pack") as out:
            out.meta.update(few.meta)
            for name, array in few.arrays.items():
                is_index = len(array) == len(few.arrays["image"])
                out.append(
                    name, np.resize(array, (sized(count), *array.shape[1:])) if is_index else array
                )
        report("pack", scratch / "pack")


def check_shards(scratch: Path) -> None:
    """ImageNet's usual number of shards, and ten times that, each a tar of a few small images."""
    image = io.BytesIO()
    Image.fromarray(jd.load(common.required(FLAGS, "jpeg"))[0]["image"][:64, :64]).save(
        image, "JPEG"
    )
    members = {"jpg": image.getvalue(), "cls": b"0"}
    for count in (1_024, 10_240):
        (folder := scratch / str(count)).mkdir()
        for shard in range(sized(count)):
            with tarfile.open(folder / f"train-{shard:05}.tar", "w") as tar:
                for row, (suffix, data) in itertools.product(range(4), members.items()):
                    member = tarfile.TarInfo(f"{shard}_{row}.{suffix}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))
        report(f"{sized(count):,} shards, first time", folder, runs=1)
        report(f"{sized(count):,} shards, indexed", folder)


def check_cold(scratch: Path) -> None:
    """Both shuffles on a file that is dropped from the page cache before each round."""
    path = inputs.tiled_npz(jd.load(FLAGS.cifar), sized(2_000_000), scratch / "cold.npz")
    results: dict[bool | jd.BlockShuffle, list[list[float]]] = {True: [], jd.BlockShuffle(): []}
    for seed, shuffle in itertools.product(range(3), results):
        pipeline = jd.Pipeline(
            jd.load(path), batch_size=1024, seed=seed, shuffle=shuffle, host=AUGMENT
        )
        with pipeline.as_numpy() as stream:
            next(stream)  # Compiles.
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        batches, began, read = sized(200), time.perf_counter(), psutil.Process().io_counters()
        with pipeline.as_numpy(start=sized(1000)) as stream:
            used = sum(batch["image"].nbytes for batch in itertools.islice(stream, batches))
            seconds = time.perf_counter() - began
        fetched = psutil.Process().io_counters().read_bytes - read.read_bytes
        results[shuffle].append([1024 * batches / seconds, fetched / used])
        del pipeline, stream  # Pages that are still mapped would not be dropped.
        gc.collect()
    for shuffle, rounds in results.items():
        per_second, waste = np.median(rounds, axis=0)
        print(
            f"shuffle={shuffle}: {per_second:,.0f} images/s, {waste:.1f} bytes read for each used"
        )


def check_hosts(scratch: Path) -> None:
    real = jd.load(inputs.tiled_npz(jd.load(FLAGS.cifar), sized(50_000), scratch / "real.npz"))
    streams = {}
    for copies, hosts, share in [(1, 1, 256), (1000, 1, 256), (1000, 256, 256), (1000, 256, 1024)]:
        pipeline = jd.Pipeline(jd.concat([real] * copies), batch_size=hosts * share, host=AUGMENT)
        name = f"{copies * len(real):,} rows, one host of {hosts}, {share} rows each"
        streams[name] = pipeline.as_numpy(
            start=10**6, process_index=hosts // 2, process_count=hosts
        )
    rounds = [
        [rate(stream, 1, 1 / FLAGS.shrink)[1] for stream in streams.values()] for _ in range(8)
    ]
    for name, rates in zip(streams, zip(*rounds[1:], strict=True), strict=True):
        print(f"{name}: {1e6 / statistics.median(rates):,.0f} us of CPU a batch", flush=True)


def check_soak(scratch: Path) -> None:
    real = jd.load(inputs.tiled_npz(jd.load(FLAGS.cifar), sized(50_000), scratch / "real.npz"))
    with jd.Pipeline(real, batch_size=1024, host=AUGMENT).for_pmap() as stream:
        memory = []
        for _ in range(10):
            for batch in itertools.islice(stream, sized(10_000)):
                jax.block_until_ready(batch)
            memory.append(round(private_mb()))
    print(f"Private MB after each {sized(10_000):,} batches: {memory}")
    device = [ops.to_float(), ops.normalize(*jd.stats.HALF)]
    with jd.Pipeline(real, batch_size=1024, host=AUGMENT, device=device).for_pmap() as stream:
        steps, unready = sized(2000), 0
        for batch in itertools.islice(stream, steps):
            unready += not batch["image"].is_ready()
            time.sleep(0.01)
    print(
        f"Steps of 10 ms wait {stream.stats()['wait_share']:.2%} of the time; "
        f"{unready} of {steps} batches were not yet normalized"
    )


CHECKS = {
    "npz": check_npz,
    "folder": check_folder,
    "pack": check_pack,
    "shards": check_shards,
    "cold": check_cold,
    "hosts": check_hosts,
    "soak": check_soak,
}


def main(_: list[str]) -> None:
    with common.reported("scale"):
        if FLAGS.probe:
            return probe(FLAGS.probe)
        for check in [CHECKS[one_of("--checks", name, CHECKS)] for name in FLAGS.checks]:
            with tempfile.TemporaryDirectory(dir=FLAGS.scratch) as scratch:
                os.environ["JAXDATA_CACHE"] = os.path.join(scratch, "cache")
                check(Path(scratch))


if __name__ == "__main__":
    app.run(main)
