"""The input pipeline of big_vision's ViT-S/16 baseline on ImageNet (Beyer et al. 2022)."""

from typing import Any, Unpack

import jax.numpy as jnp

from jaxdata import ops
from jaxdata.errors import whole_number
from jaxdata.ops.arguments import Following
from jaxdata.ops.tf_crops import inception_crop, resize_small_and_crop
from jaxdata.pipeline import Pipeline
from jaxdata.plan.shuffle import BlockShuffle
from jaxdata.recipes.assembly import Data, pipeline, placed
from jaxdata.stats import HALF


def big_vision(
    data: Data,
    *,
    batch_size: int,
    train: bool = True,
    size: int = 224,
    num_classes: int = 1000,
    layers: int = 2,
    magnitude: int = 10,
    mixup: float = 0.2,
    augment_on: str = "host",
    seed: int = 0,
    shuffle: bool | BlockShuffle = True,
    dtype: Any = jnp.float32,
    **following: Unpack[Following],
) -> Pipeline:
    """Builds the pipeline of big_vision's `vit_s16_i1k` config, with pixels from -1 to 1.

    Training takes TensorFlow's Inception crop, flips it, and applies big_vision's RandAugment and
    then Mixup. Evaluation resizes the shorter side to `size / 0.875` with the area filter, and
    crops the centre. EXIF rotation is ignored. docs/moving.md lists what differs from big_vision.

    Args:
      data: A source, a mix, or anything that `load` takes. Where `load` finds splits, `train` picks
        the training split, or else the validation or test split.
      batch_size: The number of rows in a global batch, over all hosts.
      train: True gives an endless, shuffled pipeline. False gives one ordered pass without
        augmentation, whose last batch is padded.
      size: The side of the square images, in pixels.
      num_classes: The length of a training label.
      layers: How many transforms RandAugment applies to each image. 0 turns it off.
      magnitude: Their strength, from 0 to 20.
      mixup: The alpha of Mixup. With 0, the training labels are one-hot.
      augment_on: Where RandAugment runs: "host", which suits a TPU, or "device".
      seed: Decides the order of the rows and every random draw.
      shuffle: How to shuffle in training, as in `Pipeline`.
      dtype: The dtype of the images on the device: float32, bfloat16 or float16.
      **following: `masks`, `boxes` and `aligned`, as in `Pipeline`.

    Returns:
      A pipeline whose `image` is `[batch_size, size, size, 3]` of `dtype` on the device. `label` is
      float32 `[batch_size, num_classes]` in training, and the class number in evaluation.

    >>> import numpy as np
    >>> import jaxdata as jd
    >>> photos = jd.from_arrays(image=np.zeros((4, 40, 60, 3), np.uint8), label=np.arange(4))
    >>> big_vision(photos, batch_size=4, size=28, train=False).batch_at(0)["image"].shape
    (4, 28, 28, 3)
    """
    size, layers = whole_number("size", size, 1), whole_number("layers", layers, 0, 64)
    config = f"rand-n{layers}-m{whole_number('magnitude', magnitude, 0, 20)}-mmax20-p1-tbigvision"
    policy = [ops.rand_augment(config, interpolation="nearest")] if train and layers else []
    host, device = placed(policy, augment_on)
    device += [ops.to_float(dtype), ops.normalize(*HALF)]
    if train:
        host = [inception_crop(size), ops.flip(), *host]
        device.append(
            ops.mixup(num_classes=num_classes, alpha=mixup) if mixup else ops.one_hot(num_classes)
        )
    else:
        host = [resize_small_and_crop(round(size / 0.875), size)]
    return pipeline(
        data, train, following, shuffle, batch_size=batch_size, seed=seed, host=host, device=device
    )
