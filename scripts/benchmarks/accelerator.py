"""Measures the device side on whatever JAX runs on. It needs no TensorFlow.

Example:
  python scripts/benchmarks/accelerator.py --cifar=cifar-10-python.tar.gz --jpeg=imagenet/val
"""

import functools
import importlib
import importlib.util
import itertools
import os
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from PIL import Image

import jaxdata as jd
from jaxdata import ops
from jaxdata.cli import common
from jaxdata.cli.measure import rate

FLAGS = flags.FLAGS
flags.DEFINE_string("cifar", "sample", "Small images. They are brought to 32x32x3.")
flags.DEFINE_string("jpeg", None, "Photographs for the 224-pixel job. Default: --cifar, enlarged.")
flags.DEFINE_integer("batch_size", 4096, "Of the small images.", lower_bound=2)
flags.DEFINE_integer("large_batch_size", 256, "Of the 224-pixel images.", lower_bound=2)
flags.DEFINE_float("seconds", 1.0, "Length of one measurement.", lower_bound=0.01)
flags.DEFINE_integer("rounds", 5, "Measurements of each job.", lower_bound=1)

ROWS = 50_000
CALLS = 8  # Queued before each wait, as a training loop would.
Job = tuple[Iterator[Any], int]
"""An endless iterator of finished work, and the images in each item."""


def rgb(source: jd.Source, rows: int, size: int) -> jd.Source:
    """`rows` separate rows of `size` x `size` x 3, from the first of the source."""
    some = source.select("image", "label")[: 5000 if size < 64 else 64]
    images = [
        Image.fromarray(np.broadcast_to(x, (*x.shape[:2], 3))).resize((size, size))
        for x in some["image"]
    ]
    return jd.from_arrays(
        image=np.resize(np.array(images), (rows, size, size, 3)),
        label=np.resize(some["label"] % 1000, rows),
    )


def repeated(
    call: Callable[[int], Any], images: int, wait: Callable[[Any], Any] = jax.block_until_ready
) -> Job:
    groups = (range(first, first + CALLS) for first in itertools.count(0, CALLS))
    return (wait([call(step) for step in group]) for group in groups), CALLS * images


def pytorch(source: jd.Source, size: int) -> Job:
    """The same job, as one gather from images padded beforehand."""
    torch = importlib.import_module("torch")
    where = "cuda" if jax.default_backend() == "gpu" else "cpu"
    data = {name: torch.from_numpy(values).to(where) for name, values in source[:].items()}
    padded = torch.nn.functional.pad(data["image"], (0, 0, 4, 4, 4, 4))
    mean, std = (torch.tensor(x, device=where) * 255 for x in jd.stats.CIFAR10)
    line = torch.arange(32, device=where)

    @functools.lru_cache(1)
    def order(epoch: int) -> Any:
        return torch.randperm(ROWS, device=where)

    def batch(step: int) -> Any:
        epoch, place = divmod(step, ROWS // size)
        rows = order(epoch)[place * size :][:size]
        top, left, flip = (torch.randint(n, (size, 1), device=where) for n in (9, 9, 2))
        y, x = top + line, left + torch.where(flip > 0, 31 - line, line)
        image = padded[rows[:, None, None], y[:, :, None], x[:, None, :]]
        return ((image - mean) / std).bfloat16(), data["label"][rows]

    return repeated(batch, size, lambda _: where == "cuda" and torch.cuda.synchronize())


def jobs() -> dict[str, Job]:
    device, size, large = jax.devices()[0], FLAGS.batch_size, FLAGS.large_batch_size
    small = rgb(jd.load(FLAGS.cifar), ROWS, 32)
    resident = jd.recipes.cifar10(small, batch_size=size, dtype=jnp.bfloat16).resident(device)
    batch_at, copy = jax.jit(lambda data, step: data.batch_at(step)), jax.jit(jnp.copy)
    # A batch reads a byte and writes two for each value; copying a byte and a half moves as much.
    # Several buffers in turn, so that they do not stay in the device's cache.
    moved = np.resize(small[:size]["image"], size * 3072 * 3 // 2)
    same_bytes = [jax.device_put(moved.copy(), device) for _ in range(CALLS)]

    policy = ops.rand_augment("rand-m9-mstd0.5-inc1-n2", fill=(124, 116, 104))
    scaling = [ops.to_float(jnp.bfloat16), ops.normalize(*jd.stats.IMAGENET)]
    last = [
        ops.random_erasing(mode="pixel"),
        ops.mixup(num_classes=1000, alpha=0.8, cutmix_alpha=1.0),
    ]
    photos = rgb(jd.load(FLAGS.jpeg or FLAGS.cifar), large, 224)
    augment = jd.Pipeline(photos, batch_size=large, device=[policy, *scaling, *last])
    on_host = [augment.batch_at(step) for step in range(CALLS)]
    on_device = jax.device_put(on_host, device)
    ahead = jd.prefetch(itertools.cycle(on_host), device)

    found = {
        "resident crop + flip + normalize (H100 target: 20,000,000)": repeated(
            lambda s: batch_at(resident, s), size
        ),
        "device copy of the same bytes": repeated(lambda s: copy(same_bytes[s % CALLS]), size),
        "RandAugment + erasing + Mixup, 224 px (H100 target: 50,000)": repeated(
            lambda s: augment.on_device(on_device[s % CALLS]), large
        ),
        "jd.prefetch, 224 px": repeated(lambda _: next(ahead), large),
        "bare device_put, 224 px": repeated(
            lambda s: jax.device_put(on_host[s % CALLS], device), large
        ),
    }
    if importlib.util.find_spec("torch"):
        found["crop + flip + normalize in batched PyTorch"] = pytorch(small, size)
    else:
        print("PyTorch is not installed, so it is left out.")
    return found


def main(_: list[str]) -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Leaves room for PyTorch.
    with common.reported("accelerator"):
        print(f"Images/s on {jax.devices()[0].device_kind}, JAX {jax.__version__}:")
        found = jobs()
        # The first round compiles.
        rounds = [
            [rate(*job, FLAGS.seconds)[0] for job in found.values()]
            for _ in range(FLAGS.rounds + 1)
        ]
        for name, rates in zip(found, zip(*rounds[1:], strict=True), strict=True):
            print(f"{statistics.median(rates):>14,.0f}  {name}")


if __name__ == "__main__":
    app.run(main)
