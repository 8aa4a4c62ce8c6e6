"""Recipes for ImageNet and other data sets of large photographs."""

from collections.abc import Sequence
from typing import Any, Unpack

import jax.numpy as jnp
import numpy as np

from jaxdata import ops
from jaxdata.ops.arguments import Following
from jaxdata.ops.base import Op
from jaxdata.ops.geometry import Size
from jaxdata.pipeline import Pipeline
from jaxdata.plan.shuffle import BlockShuffle
from jaxdata.recipes.assembly import Data, pipeline, placed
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
    **following: Unpack[Following],
) -> Pipeline:
    """Builds a standard ImageNet pipeline, normalized with `stats.IMAGENET`.

    Training takes a random resized crop, flips it, and applies a Cutout of 16 pixels. Evaluation
    resizes and crops the centre.

    Args:
      data: A source, a mix, or anything that `load` takes. Where `load` finds splits, `train` picks
        the training split, or else the validation or test split.
      batch_size: The number of rows in a global batch, over all hosts.
      train: True gives an endless, shuffled pipeline. False gives one ordered pass without
        augmentation, whose last batch is padded.
      size: The side of the square images, in pixels.
      seed: Decides the order of the rows and every random draw.
      shuffle: How to shuffle in training, as in `Pipeline`.
      dtype: The dtype of the images on the device: float32, bfloat16 or float16.
      **following: `masks`, `boxes` and `aligned`, as in `Pipeline`.

    Returns:
      A pipeline whose `image` is `[batch_size, size, size, 3]` of `dtype` on the device.
    """
    host = [ops.random_resized_crop(size), ops.flip()] if train else [ops.resize_center_crop(size)]
    device = [ops.to_float(dtype), ops.normalize(*IMAGENET), *([ops.cutout(16)] if train else [])]
    return pipeline(
        data, train, following, shuffle, batch_size=batch_size, seed=seed, host=host, device=device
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
    augment_on: str = "device",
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
    **following: Unpack[Following],
) -> Pipeline:
    """Builds a pipeline with the steps of timm's `create_loader`, in the same order.

    docs/moving.md maps timm's argument names to these. The arguments from `augment` to `repeat`
    apply only in training, and `crop_pct`, `crop_mode` and `trim` only in evaluation.

    Args:
      data: A source, a mix, or anything that `load` takes. Where `load` finds splits, `train` picks
        the training split, or else the validation or test split.
      batch_size: The number of rows in a global batch, over all hosts.
      train: True gives an endless, shuffled pipeline. False gives one ordered pass without
        augmentation, whose last batch is padded.
      size: The size of the images in pixels: one number for a square, or `(height, width)`.
      interpolation: "bilinear", "bicubic", or "random" to choose between the two each time. Without
        augmentation, "random" means bilinear.
      stats: The `(mean, std)` to normalize with, on the [0, 1] scale. The mean is also the colour
        of the areas that a policy or `crop_mode="border"` leaves uncovered.
      augment: False only resizes and crops the centre, and ignores the arguments from `scale` to
        `erasing`. `mixup` and `repeat` still apply.
      scale: `(minimum, maximum)` of the random crop's area, as a fraction of the image's.
      ratio: `(minimum, maximum)` of the random crop's width divided by its height.
      flip: The chance of mirroring an image left to right.
      vertical_flip: The chance of mirroring an image top to bottom.
      policy: A config string for `ops.rand_augment`, `ops.auto_augment` or `ops.augmix`, such as
        "rand-m9-mstd0.5-inc1". As in timm, it turns colour jitter off unless it contains "3a".
      color_jitter: One amount for brightness, contrast and saturation, or a sequence of those three
        and optionally hue, as in `ops.color_jitter`. None or 0 turns it off.
      color_jitter_probability: The chance of applying colour jitter.
      grayscale: The chance of turning an image grey.
      blur: The chance of a Gaussian blur.
      augment_on: Where the policy, jitter, grayscale and blur run: "device", or "host", which suits
        a TPU. The random draws are the same.
      aug_splits: The number of views of each image, or 0 for no views. View 0 skips the policy,
        jitter, grayscale and blur.
      erasing: An `ops.random_erasing`, which is applied after normalization.
      mixup: An `ops.mixup` or `ops.cutmix`, which is applied last.
      repeat: The number of adjacent copies of each example, each augmented separately.
      crop_pct: The fraction of the resized side that the centre crop keeps.
      crop_mode: "center", "border" or "squash", the `mode` of `ops.resize_center_crop`.
      trim: The number of pixels to cut from each edge before resizing.
      seed: Decides the order of the rows and every random draw.
      shuffle: How to shuffle in training, as in `Pipeline`.
      dtype: The dtype of the images on the device: float32, bfloat16 or float16.
      **following: `masks`, `boxes` and `aligned`, as in `Pipeline`.

    Returns:
      A pipeline whose `image` is `[batch_size, height, width, 3]` of `dtype` on the device, or
      `[batch_size, aug_splits, height, width, 3]`. With `mixup`, the training `label` is float32
      `[batch_size, num_classes]`.

    >>> import jaxdata as jd
    >>> photos = jd.from_arrays(image=np.zeros((4, 40, 60, 3), np.uint8), label=np.arange(4))
    >>> timm_imagenet(photos, batch_size=4, size=32, train=False).batch_at(0)["image"].shape
    (4, 32, 32, 3)
    """
    fill = np.minimum(255, np.rint(255 * np.atleast_1d(stats[0]))).astype(int).tolist()
    fixed = "bilinear" if interpolation == "random" else interpolation
    device = [ops.to_float(dtype), ops.normalize(*stats)]
    colour: list[Op] = []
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
        colour += [_policy(policy, interpolation, fill)] if policy else []
        if color_jitter and (not policy or "3a" in policy):
            amounts = color_jitter if isinstance(color_jitter, Sequence) else [color_jitter] * 3
            colour.append(ops.color_jitter(*amounts, probability=color_jitter_probability))
        colour += [ops.grayscale(probability=grayscale)] if grayscale else []
        colour += [ops.blur(probability=blur)] if blur else []
        if aug_splits and augment_on == "host":
            raise ValueError(
                'aug_splits makes its views on the device, so it needs augment_on="device". For '
                "several augmented copies from the host, use repeat=."
            )
        colour = [ops.aug_splits(aug_splits, colour)] if aug_splits else colour
        device += [erasing] if erasing else []
    last, first = placed(colour, augment_on)
    device += [mixup] if mixup and train else []
    return pipeline(
        data,
        train,
        following,
        shuffle,
        batch_size=batch_size,
        seed=seed,
        repeat=repeat if train else 1,
        host=host + last,
        device=first + device,
    )


def _policy(config: str, interpolation: str, fill: list[int]) -> Op:
    """Makes the policy op that a config string's name belongs to."""
    prefixes = {"rand": ops.rand_augment, "augmix": ops.augmix}
    make = prefixes.get(config.partition("-")[0], ops.auto_augment)
    return make(config, interpolation=interpolation, fill=fill)
