"""Recipes for ImageNet and its like."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxdata import ops
from jaxdata.ops.base import Op
from jaxdata.ops.geometry import Size
from jaxdata.pipeline import Pipeline
from jaxdata.plan.shuffle import BlockShuffle
from jaxdata.recipes.common import Data, pipeline
from jaxdata.stats import IMAGENET


def imagenet(
    data: Data,
    *,
    batch_size: int,
    train: bool = True,
    size: int = 224,
    seed: int = 0,
    shuffle: bool | BlockShuffle = True,
    dtype: Any = jnp.float32,
) -> Pipeline:
    """Random resized crop, flip, normalization with `stats.IMAGENET`, and Cutout of 16."""
    host = [ops.random_resized_crop(size), ops.flip()] if train else [ops.resize_center_crop(size)]
    device = [ops.to_float(dtype), ops.normalize(*IMAGENET), *([ops.cutout(16)] if train else [])]
    return pipeline(
        data, train, shuffle, batch_size=batch_size, seed=seed, host=host, device=device
    )


def timm_imagenet(
    data: Data,
    *,
    batch_size: int,
    train: bool = True,
    size: Size = 224,
    interpolation: str = "bilinear",
    stats: Any = IMAGENET,
    augment: bool = True,
    scale: Sequence[float] = (0.08, 1.0),
    ratio: Sequence[float] = (3 / 4, 4 / 3),
    flip: float = 0.5,
    vertical_flip: float = 0.0,
    policy: str | None = None,
    color_jitter: float | Sequence[float] | None = 0.4,
    color_jitter_probability: float = 1.0,
    grayscale: float = 0.0,
    blur: float = 0.0,
    aug_splits: int = 0,
    erasing: Op | None = None,
    mixup: Op | None = None,
    repeat: int = 1,
    crop_pct: float = 0.875,
    crop_mode: str = "center",
    trim: int = 0,
    seed: int = 0,
    shuffle: bool | BlockShuffle = True,
    dtype: Any = jnp.float32,
) -> Pipeline:
    """The steps of timm's `create_loader`, in its order. docs/moving.md maps its names to these.

    `flip`, `vertical_flip`, `grayscale` and `blur` are probabilities. `erasing` is an
    `ops.random_erasing`, and `mixup` an `ops.mixup` or `ops.cutmix`.
    """
    fill = np.minimum(255, np.rint(255 * np.atleast_1d(stats[0]))).astype(int).tolist()
    fixed = "bilinear" if interpolation == "random" else interpolation
    device = [ops.to_float(dtype), ops.normalize(*stats)]
    if not train:
        border = fill if crop_mode == "border" else 0
        host = [
            ops.resize_center_crop(
                size, crop_pct, interpolation=fixed, mode=crop_mode, fill=border, trim=trim
            )
        ]
    elif not augment:
        host = [
            ops.resize_center_crop(
                size, 1, interpolation=fixed, mode="squash" if np.ndim(size) else "center"
            )
        ]
    else:
        host = [
            ops.random_resized_crop(size, scale=scale, ratio=ratio, interpolation=interpolation)
        ]
        host += [ops.flip(probability=flip)] if flip else []
        host += [ops.vertical_flip(probability=vertical_flip)] if vertical_flip else []
        colour = [_policy(policy, interpolation, fill)] if policy else []
        if color_jitter and (not policy or "3a" in policy):
            amounts = color_jitter if isinstance(color_jitter, Sequence) else [color_jitter] * 3
            colour.append(ops.color_jitter(*amounts, probability=color_jitter_probability))
        colour += [ops.grayscale(probability=grayscale)] if grayscale else []
        colour += [ops.blur(probability=blur)] if blur else []
        device = [ops.aug_splits(aug_splits, colour), *device] if aug_splits else colour + device
        device += [erasing] if erasing else []
    device += [mixup] if mixup and train else []
    return pipeline(
        data,
        train,
        shuffle,
        batch_size=batch_size,
        seed=seed,
        repeat=repeat if train else 1,
        host=host,
        device=device,
    )


def _policy(config: str, interpolation: str, fill: list[int]) -> Op:
    prefixes = {"rand": ops.rand_augment, "augmix": ops.augmix}
    make = prefixes.get(config.partition("-")[0], ops.auto_augment)
    return make(config, interpolation=interpolation, fill=fill)
