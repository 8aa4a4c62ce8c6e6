"""Recipes for ImageNet and other data sets of large photographs, with labels or with captions."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Unpack

import jax.numpy as jnp
import numpy as np

from jaxdata import ops
from jaxdata.data.combining import Mix
from jaxdata.data.source import Source
from jaxdata.errors import DataError, whole_number
from jaxdata.formats.loading import load_for
from jaxdata.ops.base import Batch, Op
from jaxdata.ops.geometry import Size
from jaxdata.ops.paper_variants import inception_crop, resize_small_and_crop
from jaxdata.pipeline import Pipeline
from jaxdata.plan.shuffle import BlockShuffle
from jaxdata.recipes.assembly import Data, Following, pipeline, placed
from jaxdata.stats import HALF, IMAGENET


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
    return pipeline(data, train, batch_size, seed, host, device, following, shuffle)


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
    centred = functools.partial(ops.resize_center_crop, interpolation=fixed)
    device = [ops.to_float(dtype), ops.normalize(*stats)]
    colour: list[Op] = []
    if not train:
        border = fill if crop_mode == "border" else 0
        host = [centred(size, crop_pct, mode=crop_mode, fill=border, trim=trim)]
    elif not augment:
        host = [centred(size, 1, mode="squash" if np.ndim(size) else "center")]
    else:
        crop = ops.random_resized_crop(size, scale=scale, ratio=ratio, interpolation=interpolation)
        host = [crop]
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
    host, device = host + last, first + device
    return pipeline(data, train, batch_size, seed, host, device, following, shuffle, repeat)


def _policy(config: str, interpolation: str, fill: list[int]) -> Op:
    """Makes the policy op that a config string's name belongs to."""
    prefixes = {"rand": ops.rand_augment, "augmix": ops.augmix}
    make = prefixes.get(config.partition("-")[0], ops.auto_augment)
    return make(config, interpolation=interpolation, fill=fill)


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
    return pipeline(data, train, batch_size, seed, host, device, following, shuffle)


_STATS = ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711))


def clip(
    data: Data,
    tokenizer: Callable[[str], Any],
    *,
    batch_size: int,
    train: bool = True,
    size: int = 224,
    text: str = "txt",
    context_length: int = 77,
    seed: int = 0,
    shuffle: bool | BlockShuffle = True,
    dtype: Any = jnp.float32,
    **following: Unpack[Following],
) -> Pipeline:
    """Builds a pipeline of images and tokenized captions, normalized with CLIP's statistics.

    Training takes a bicubic crop of 90% to 100% of the image, and does not flip it. Evaluation
    resizes the shorter side to `size`, and crops the centre.

    Args:
      data: A source, a mix, or anything that `load` takes. Where `load` finds splits, `train` picks
        the training split, or else the validation or test split.
      tokenizer: Turns one caption into its token ids, `[n]` or `[1, n]`, including the tokens for
        the start and the end. It is called from several threads.
      batch_size: The number of rows in a global batch, over all hosts.
      train: True gives an endless, shuffled pipeline. False gives one ordered pass without
        augmentation, whose last batch is padded.
      size: The side of the square images, in pixels.
      text: The field that has one caption for each row.
      context_length: The length of a row of tokens. A shorter row is padded with zeros. A longer
        one is cut, and keeps its last token.
      seed: Decides the order of the rows and every random draw.
      shuffle: How to shuffle in training, as in `Pipeline`.
      dtype: The dtype of the images on the device: float32, bfloat16 or float16.
      **following: `masks`, `boxes` and `aligned`, as in `Pipeline`.

    Returns:
      A pipeline whose `image` is `[batch_size, size, size, 3]` of `dtype` on the device. In place
      of the captions it has `tokens`, as int32 `[batch_size, context_length]`.

    >>> import jaxdata as jd
    >>> pairs = jd.from_arrays(image=np.zeros((1, 40, 60, 3), np.uint8), txt=["cat"])
    >>> train = clip(pairs, lambda txt: [1, *txt.encode(), 2], batch_size=1, context_length=6)
    >>> train.batch_at(0)["tokens"].tolist()
    [[1, 99, 97, 116, 2, 0]]
    """
    if not callable(tokenizer):
        raise TypeError(f"tokenizer must be a function from text to ids, found {tokenizer!r:.60}.")
    tokens = _Tokens(tokenizer, text, whole_number("context_length", context_length, 2))
    if not isinstance(data, Source | Mix):
        data = load_for(data, train=train, fields=[text])
    for source in data.sources if isinstance(data, Mix) else [data]:
        if (spec := source.spec.get(text)) is None or spec.shape or spec.dtype.kind != "U":
            raise DataError(
                f"clip needs one caption for each row in the field {text!r}, but {source!r} has "
                "none. Load the captions with fields=[...], and name their field with text=."
            )
    crop = (
        ops.random_resized_crop(size, scale=(0.9, 1.0), interpolation="bicubic")
        if train
        else ops.resize_center_crop(size, 1, interpolation="bicubic")
    )
    host, device = [crop, ops.numpy(tokens)], [ops.to_float(dtype), ops.normalize(*_STATS)]
    return pipeline(data, train, batch_size, seed, host, device, following, shuffle)


@dataclasses.dataclass(frozen=True)
class _Tokens:
    """Replaces an example's caption by a row of tokens. Unlike a closure, it pickles."""

    tokenizer: Callable[[str], Any]
    text: str
    length: int

    def __call__(self, rng: np.random.Generator, example: Batch) -> Batch:
        ids = np.asarray(given := self.tokenizer(example[self.text]))
        is_one_list = ids.ndim and ids.shape[:-1] in ((), (1,))
        if not is_one_list or (ids.size and ids.dtype.kind not in "iu"):
            raise ValueError(
                f"The tokenizer returned {given!r:.60}. Make it return one list of integers, such "
                'as `lambda text: tokenizer(text)["input_ids"]` does for Hugging Face\'s.'
            )
        ids, tokens = ids.ravel(), np.zeros(self.length, np.int32)
        tokens[: len(ids)] = ids[: self.length]
        if len(ids) > self.length:
            tokens[-1] = ids[-1]
        return {name: x for name, x in example.items() if name != self.text} | {"tokens": tokens}
