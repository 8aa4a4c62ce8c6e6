"""Recipes that learn from several views of each image: DINO, SimCLR and FixMatch."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Unpack

import jax.numpy as jnp

from jaxdata import ops
from jaxdata.errors import number_between, true_or_false, whole_number
from jaxdata.ops.base import Op
from jaxdata.ops.paper_variants import fixmatch_augment, pillow_blur, simclr_crop
from jaxdata.pipeline import Pipeline
from jaxdata.plan.shuffle import BlockShuffle
from jaxdata.recipes.assembly import Data, Following, pipeline, placed
from jaxdata.stats import HALF, IMAGENET


class _Crops(NamedTuple):
    """How many copies a view has, the host's ops for them, and the colour ops that follow."""

    copies: int
    geometry: list[Op]
    colour: list[Op]


def dino(
    data: Data,
    *,
    batch_size: int,
    train: bool = True,
    size: int = 224,
    global_scale: Sequence[float] = (0.4, 1.0),
    local_crops: int = 8,
    local_size: int = 96,
    local_scale: Sequence[float] = (0.05, 0.4),
    augment_on: str = "host",
    seed: int = 0,
    shuffle: bool | BlockShuffle = True,
    dtype: Any = jnp.float32,
    **following: Unpack[Following],
) -> Pipeline:
    """Builds DINO's multi-crop pipeline (Caron et al. 2021), normalized with `stats.IMAGENET`.

    Every crop is bicubic, and is flipped, jittered and turned grey at random. The first global crop
    is always blurred, the second one time in ten, and a local crop half of the time. Only the
    second global crop may be solarized. Evaluation resizes and crops the centre.

    Args:
      data: A source, a mix, or anything that `load` takes. Where `load` finds splits, `train` picks
        the training split, or else the validation or test split.
      batch_size: The number of rows in a global batch, over all hosts.
      train: True gives an endless, shuffled pipeline. False gives one ordered pass without
        augmentation, whose last batch is padded.
      size: The side of the two global crops, in pixels.
      global_scale: `(minimum, maximum)` of their area, as a fraction of the image's.
      local_crops: The number of local crops. With 0, there is no field `local`.
      local_size: The side of a local crop, in pixels.
      local_scale: `(minimum, maximum)` of its area, as a fraction of the image's.
      augment_on: Where the colour ops run: "host", which suits a TPU, or "device". The two give
        different random draws.
      seed: Decides the order of the rows and every random draw.
      shuffle: How to shuffle in training, as in `Pipeline`.
      dtype: The dtype of the images on the device: float32, bfloat16 or float16.
      **following: `masks`, `boxes` and `aligned`, as in `Pipeline`.

    Returns:
      A pipeline whose `global_1` and `global_2` are `[batch_size, 1, size, size, 3]` of `dtype` on
      the device, and whose `local` is `[batch_size, local_crops, local_size, local_size, 3]`. In
      evaluation it has `image` instead, as `[batch_size, size, size, 3]`.
    """

    def view(copies: int, side: int, scale: Sequence[float], *last: Op) -> _Crops:
        crop = ops.random_resized_crop(side, scale=scale, interpolation="bicubic")
        jitter = ops.color_jitter(0.4, 0.4, 0.2, 0.1, probability=0.8)
        return _Crops(copies, [crop, ops.flip()], [jitter, ops.grayscale(probability=0.2), *last])

    device = [ops.to_float(dtype), ops.normalize(*IMAGENET)]
    host = [ops.resize_center_crop(size, interpolation="bicubic")]
    if train:
        second = pillow_blur(probability=0.1), ops.solarize(probability=0.2)
        views = {
            "global_1": view(1, size, global_scale, pillow_blur()),
            "global_2": view(1, size, global_scale, *second),
        }
        if whole_number("local_crops", local_crops):
            views["local"] = view(
                local_crops, local_size, local_scale, pillow_blur(probability=0.5)
            )
        host, device = _as_ops(views, augment_on, device)
    return pipeline(data, train, batch_size, seed, host, device, following, shuffle)


def simclr(
    data: Data,
    *,
    batch_size: int,
    train: bool = True,
    size: int = 224,
    strength: float = 1.0,
    blur: bool = True,
    augment_on: str = "host",
    seed: int = 0,
    shuffle: bool | BlockShuffle = True,
    dtype: Any = jnp.float32,
    **following: Unpack[Following],
) -> Pipeline:
    """Builds SimCLR's pipeline (Chen et al. 2020), with pixels from 0 to 1.

    Each of two views is cropped, flipped, jittered, turned grey and blurred at random. Evaluation
    crops the centre, or keeps the whole image if `size` is 32 or less. For CIFAR-10, the paper has
    `size=32, strength=0.5, blur=False`. docs/recipes.md lists what differs from its code.

    Args:
      data: A source, a mix, or anything that `load` takes. Where `load` finds splits, `train` picks
        the training split, or else the validation or test split.
      batch_size: The number of rows in a global batch, over all hosts.
      train: True gives an endless, shuffled pipeline. False gives one ordered pass without
        augmentation, whose last batch is padded.
      size: The side of the square images, in pixels.
      strength: Scales the colour jitter. It is from 0 to 1.25.
      blur: Whether to blur half of the views, with a filter a tenth as wide as the image.
      augment_on: Where the colour ops run: "host", which suits a TPU, or "device". The two give
        different random draws.
      seed: Decides the order of the rows and every random draw.
      shuffle: How to shuffle in training, as in `Pipeline`.
      dtype: The dtype of the images on the device: float32, bfloat16 or float16.
      **following: `masks`, `boxes` and `aligned`, as in `Pipeline`.

    Returns:
      A pipeline whose `views` is `[batch_size, 2, size, size, 3]` of `dtype` on the device. In
      evaluation it has `image` instead, as `[batch_size, size, size, 3]`.
    """
    size, strength = whole_number("size", size, 1), number_between("strength", strength, 0, 1.25)
    kept, device = 0.875 if size > 32 else 1, [ops.to_float(dtype)]
    host = [ops.resize_center_crop(size, kept, interpolation="bicubic", antialias=False)]
    if train:
        amount = 0.8 * strength
        jitter = ops.color_jitter(amount, amount, amount, 0.2 * strength, probability=0.8)
        colour = [jitter, ops.grayscale(probability=0.2)]
        if true_or_false("blur", blur):
            colour.append(ops.blur(kernel_size=size // 10 | 1, probability=0.5))
        views = {"views": _Crops(2, [simclr_crop(size), ops.flip()], colour)}
        host, device = _as_ops(views, augment_on, device)
    return pipeline(data, train, batch_size, seed, host, device, following, shuffle)


class LabelledAndUnlabelled(NamedTuple):
    """The two endless pipelines of the `fixmatch` recipe. A training step takes a batch of each.

    Attributes:
      labelled: The labelled examples, weakly augmented.
      unlabelled: A weak and a strong view of each unlabelled example.
    """

    labelled: Pipeline
    unlabelled: Pipeline


def fixmatch(
    labelled: Data,
    unlabelled: Data,
    *,
    batch_size: int = 64,
    ratio: int = 7,
    shift: int = 4,
    flip: float = 0.5,
    seed: int = 0,
    dtype: Any = jnp.float32,
    **following: Unpack[Following],
) -> LabelledAndUnlabelled:
    """Builds FixMatch's pipelines (Sohn et al. 2020) for small images, with pixels from -1 to 1.

    The weak augmentation flips an image and shifts it, with mirrored borders. The strong one does
    the same with draws of its own, and then applies FixMatch's RandAugment and a Cutout of 16
    pixels. All of it runs on the device. docs/recipes.md lists what differs from the paper's code.

    Args:
      labelled: The labelled examples, all of one size: a source, a mix, or anything that `load`
        takes.
      unlabelled: The unlabelled examples, in the same form. The paper includes the labelled ones.
      batch_size: The number of labelled rows in a global batch, over all hosts.
      ratio: The number of unlabelled rows for each labelled one.
      shift: The largest shift in pixels. The paper has an eighth of the side.
      flip: The chance of mirroring an image left to right. The paper has 0 for SVHN's digits.
      seed: Decides the order of the rows and every random draw.
      dtype: The dtype of the images on the device: float32, bfloat16 or float16.
      **following: `masks`, `boxes` and `aligned`, as in `Pipeline`.

    Returns:
      The named tuple `(labelled, unlabelled)`. On the device, the first has `image` as
      `[batch_size, H, W, C]` of `dtype`. The second has `weak` and `strong`, each as
      `[ratio * batch_size, 1, H, W, C]`.

    >>> import jaxdata as jd
    >>> sample = jd.load("sample")
    >>> [train.batch_size for train in fixmatch(sample.subset(slice(40)), sample)]
    [64, 448]
    """
    rows = whole_number("ratio", ratio, 1) * whole_number("batch_size", batch_size, 1)
    moved = [ops.flip(probability=flip), ops.pad_crop(shift, mode="reflect")]
    scaled = [ops.to_float(dtype), ops.normalize(*HALF)]
    strong = [*moved, fixmatch_augment(), *scaled, ops.cutout(16)]
    both = ops.views(weak=(1, moved + scaled), strong=(1, strong))
    return LabelledAndUnlabelled(
        pipeline(labelled, True, batch_size, seed, [], moved + scaled, following),
        pipeline(unlabelled, True, rows, seed, [], [both], following),
    )


def _as_ops(
    views: dict[str, _Crops], augment_on: str, scaling: list[Op]
) -> tuple[list[Op], list[Op]]:
    """Returns the `host` and `device` lists that make these views, and then scale each."""
    on_host, device = {}, []
    for name, view in views.items():
        last, first = placed(view.colour, augment_on)
        on_host[name] = (view.copies, view.geometry + last)
        device.append(ops.on(name, *first, *scaling))
    return [ops.views(**on_host)], device
