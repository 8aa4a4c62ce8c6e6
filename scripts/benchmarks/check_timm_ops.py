"""Compares the device ops with timm and torchvision, which must be installed.

It prints how far the pixels are apart under equal settings, and how far the results of whole
random ops are apart as distributions. It fails if any figure is beyond its limit.

Example:
  python scripts/benchmarks/check_timm_ops.py --images='imagenet/*/*.JPEG'
"""

import glob
import importlib
import random
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np
import torch
from absl import app, flags
from PIL import Image
from scipy import stats
from timm.data import Mixup
from timm.data.random_erasing import RandomErasing
from torchvision import transforms

import jaxdata as jd
from jaxdata import ops
from jaxdata.ops import instructions
from jaxdata.ops import transforms as named
from jaxdata.ops.base import JAX

FLAGS = flags.FLAGS
flags.DEFINE_string("images", None, "A glob of photographs.", required=True)
flags.DEFINE_integer("count", 32, "Photographs to compare pixel by pixel.", lower_bound=1)
flags.DEFINE_integer("size", 224, "Their side.", lower_bound=8)
flags.DEFINE_integer("draws", 4000, "Samples of each random op; an even number.", lower_bound=100)

timm_aa: Any = importlib.import_module("timm.data.auto_augment")
FILL = (124, 116, 104)
HPARAMS = {"img_mean": FILL, "interpolation": Image.Resampling.BILINEAR}
Result = tuple[str, bool]


def read(path: str, side: int) -> np.ndarray:
    """uint8 `[side, side, 3]`."""
    with Image.open(path) as image:
        return np.array(image.convert("RGB").resize((side, side)))


def ours(device: list[Any], images: np.ndarray) -> Any:
    """The batch that device ops make of the images, whose classes alternate."""
    source = jd.from_arrays(image=images, label=np.arange(len(images), dtype=np.int32) % 2)
    pipeline = jd.Pipeline(source, batch_size=len(images), shuffle=False, device=device)
    return jax.device_get(pipeline.on_device(pipeline.batch_at(0)))


def theirs(transform: Callable[[Any], Any], images: np.ndarray) -> np.ndarray:
    """A transform of Pillow images, on each image."""
    return np.stack([transform(Image.fromarray(image)) for image in images])


def pixel_gap(name: str, found: Any, expected: Any, most: int, outliers: float = 0) -> Result:
    """Passes if no more than a share `outliers` of the values are over `most` levels apart."""
    gap = abs(np.asarray(found).astype(int) - expected)
    line = f"{name:36} largest {gap.max():3}, differ {(gap > 0).mean():8.4%}"
    return f"{line}, by over 1 {(gap > 1).mean():8.4%}", bool((gap > most).mean() <= outliers)


def distribution_gap(name: str, found: np.ndarray, expected: np.ndarray) -> Result:
    """The largest Kolmogorov-Smirnov distance over the columns, against what chance explains."""
    gap = stats.ks_2samp(found, expected, method="asymp").statistic.max()
    limit = 2.3 * (2 / len(found)) ** 0.5
    return f"{name:36} distance {gap:.3f}, limit {limit:.3f}", bool(gap < limit)


def check_tables() -> Iterator[Result]:
    """AutoAugment's policies and RandAugment's sets, entry by entry."""
    for name, policy in named.POLICIES.items():
        if name == "cifar10":  # timm lacks it. `check_random_colours` compares it with torchvision.
            continue
        steps = timm_aa.auto_augment_policy(name, HPARAMS)
        yield (
            f"policy {name}",
            policy == tuple(tuple((x.name, x.prob, x.magnitude) for x in sub) for sub in steps),
        )
    for name, pool in named.NAMED_SETS.items():
        if name == "bigvision":
            continue
        choices = timm_aa.rand_augment_choices(name)
        yield f"set t{name}", choices == (pool if isinstance(pool, dict) else list(pool))


def check_policy_ops(photos: np.ndarray) -> Iterator[Result]:
    """Each policy op, with the same magnitude, sign and filter on both sides."""
    names = (*(name for name in named.CODES if not name.startswith("Tf")), *named.WARPS)
    rows = np.arange(len(photos))
    # Pillow refuses to posterize to 0 bits, which magnitudes outside this range ask for.
    magnitude = np.random.uniform(2.5, 9.99, len(rows)).astype(np.float32)
    sign, cubic = np.float32(1) - 2 * (rows % 2), rows % 4 > 1
    style = named.Style("random", FILL)

    @jax.jit
    def run(choice: named.Picks) -> jax.Array:
        table = named.instructions(JAX, names, choice, style, (photos.shape[1], photos.shape[2]))
        codes = named.codes_of(names, style)
        return instructions.apply_layers(jax.numpy.asarray(photos), table[:, None], codes, FILL)

    for place, name in enumerate(names):
        expected = []
        for row, photo in enumerate(photos):
            kind = Image.Resampling.BICUBIC if cubic[row] else Image.Resampling.BILINEAR
            op = timm_aa.AugmentOp(
                name, 1, float(magnitude[row]), HPARAMS | {"interpolation": kind}
            )
            with (
                mock.patch("random.random", return_value=0.5 - 0.25 * sign[row]),
                mock.patch("random.uniform", lambda low, high: (low + high) / 2),
            ):
                expected.append(op(Image.fromarray(photo)))
        half = rows * 0 + 0.5
        found = run(named.Picks(rows * 0 + place, magnitude, sign, half, cubic, half, half))
        most, outliers = (
            int(named.CODES.get(name) not in instructions.LOOKUPS),
            1e-4 * (name in named.WARPS),
        )
        yield pixel_gap(name, found, np.stack(expected), most, outliers)


def check_colour(photos: np.ndarray) -> Iterator[Result]:
    """torchvision's transforms, with ranges of a single value."""
    pairs = [(ops.grayscale(), transforms.Grayscale(3))]
    pairs.append((ops.blur(sigma=1.3), transforms.GaussianBlur(23, 1.3)))
    for name, v in {"brightness": 1.3, "contrast": 0.7, "saturation": 1.3, "hue": -0.1}.items():
        fixed: dict[str, Any] = {name: (v, v)}
        pairs.append((ops.color_jitter(**fixed), transforms.ColorJitter(**fixed)))
    for op, transform in pairs:
        yield pixel_gap(op.name, ours([op], photos)["image"], theirs(transform, photos), 1)


def check_random_colours(images: np.ndarray) -> Iterator[Result]:
    """Whole policies and the jitter, by statistics of what they make of one image."""

    def summary(results: np.ndarray) -> np.ndarray:
        change = abs(results.astype(int) - images)
        values = [results.mean((1, 2, 3)), results.std((1, 2, 3)), change.mean((1, 2, 3))]
        return np.stack(values, axis=1).round(1)

    pairs = {
        "jitter": (ops.color_jitter(0.4, 0.4, 0.4, 0.1), transforms.ColorJitter(0.4, 0.4, 0.4, 0.1))
    }
    cifar = transforms.AutoAugment(transforms.AutoAugmentPolicy.CIFAR10, fill=list(FILL))
    pairs["cifar10"] = ops.auto_augment("cifar10", interpolation="nearest", fill=FILL), cifar
    for make, reference, extra, configs in (
        (
            ops.rand_augment,
            timm_aa.rand_augment_transform,
            {},
            ["rand-m9-mstd0.5-inc1", "rand-m7-n3-p0.8-mstd101-tweights"],
        ),
        (ops.auto_augment, timm_aa.auto_augment_transform, {}, ["original-mstd0.5", "3a"]),
        (
            ops.augmix,
            timm_aa.augment_and_mix_transform,
            {"translate_pct": 0.3},
            ["augmix-m5", "augmix-m5-w4-d2-b1"],
        ),
    ):
        pairs |= {c: (make(c, fill=FILL), reference(c, HPARAMS | extra)) for c in configs}
    posterize = timm_aa.ImageOps.posterize
    with mock.patch(
        "PIL.ImageOps.posterize", lambda x, bits: posterize(x, bits) if bits else x.point([0] * 768)
    ):
        for name, (op, transform) in pairs.items():
            found, expected = ours([op], images)["image"], theirs(transform, images)
            yield distribution_gap(name, summary(found), summary(expected))


def check_boxes(rows: int) -> Iterator[Result]:
    """Erasing and Mixup, by statistics of what they make of black and white images."""

    def summary(results: np.ndarray) -> np.ndarray:
        parts = (results, results[:, :6], results[:, :, -8:], results**2)
        return np.stack([part.mean((1, 2, 3), np.float64) for part in parts], axis=1).round(4)

    def planes(images: np.ndarray) -> Any:
        return torch.from_numpy(images / np.float32(255)).permute(0, 3, 1, 2).contiguous()

    white = np.full((rows, 24, 32, 3), 255, np.uint8)
    for mode in ("const", "rand", "pixel"):
        found = ours(
            [ops.to_float(), ops.random_erasing(probability=0.8, mode=mode, count=3)], white
        )
        erased = RandomErasing(0.8, mode=mode, max_count=3, device="cpu")(planes(white))
        expected = erased.permute(0, 2, 3, 1).numpy()
        yield distribution_gap(f"erasing {mode}", summary(found["image"]), summary(expected))

    label = np.arange(rows) % 2  # On both sides, a row's partner is of the other class.
    images = white * label.astype(np.uint8)[:, None, None, None]
    for minmax in (None, (0.2, 0.8)):
        shared: dict[str, Any] = {
            "cutmix_alpha": 1.0,
            "cutmix_minmax": minmax,
            "mode": "elem",
            "num_classes": 2,
        }
        found = ours([ops.to_float(), ops.mixup(alpha=0.8, smoothing=0.1, **shared)], images)
        mixed, target = Mixup(0.8, **shared)(planes(images), torch.from_numpy(label))
        sides = [
            (found["image"], found["label"]),
            (mixed.permute(0, 2, 3, 1).numpy(), target.numpy()),
        ]
        a, b = (np.hstack([summary(x), y.astype(float).round(4)]) for x, y in sides)
        yield distribution_gap(f"mixup, minmax {minmax}", a, b)


def main(_: list[str]) -> int:
    """Prints a line for each check."""
    paths = sorted(glob.glob(FLAGS.images))[: FLAGS.count]
    if not paths:
        raise app.UsageError(f"--images={FLAGS.images} matches no file.")
    if FLAGS.draws % 2:
        raise app.UsageError(f"--draws must be even, found {FLAGS.draws}.")
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    photos = np.stack([read(path, FLAGS.size) for path in paths])
    small = np.tile(read(paths[0], 24), (FLAGS.draws, 1, 1, 1))
    failures = 0
    for check in (
        check_tables(),
        check_policy_ops(photos),
        check_colour(photos),
        check_random_colours(small),
        check_boxes(FLAGS.draws),
    ):
        for line, passed in check:
            print("ok  " if passed else "FAIL", line, flush=True)
            failures += not passed
    return int(failures > 0)


if __name__ == "__main__":
    app.run(main)
