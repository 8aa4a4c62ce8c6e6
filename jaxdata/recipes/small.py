"""Recipes for small images: CIFAR and MNIST, adversarial training, and federated CIFAR-100."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Unpack

import jax.numpy as jnp
import numpy as np

from jaxdata import ops, stats
from jaxdata.data.combining import mix
from jaxdata.data.source import Source, replaced
from jaxdata.errors import number_between, whole_number
from jaxdata.federated import Cohorts, load_clients
from jaxdata.formats.loading import load_for
from jaxdata.formats.paths import PathSpec
from jaxdata.pipeline import Pipeline
from jaxdata.plan.dividing import random_state, stratified
from jaxdata.recipes.assembly import Data, Following, only_following, pipeline

_CROP_AND_FLIP = (ops.pad_crop(4), ops.flip())
_MOVED = (
    "The first {0} rows do not hold the classes in proportion, so the seed draws the hold-out. "
    "To go on with a run that held those rows out, call recipes.deepmind on "
    "real.subset(slice({0}, None)) with held_out=0."
)


def cifar10(
    data: Data = "tfds:cifar10",
    *,
    batch_size: int,
    train: bool = True,
    seed: int = 0,
    dtype: Any = jnp.float32,
    **following: Unpack[Following],
) -> Pipeline:
    """Builds the standard CIFAR-10 pipeline, normalized with `stats.CIFAR10`.

    Training pads each image by 4 pixels, crops it back at random, and flips it.

    Args:
      data: A source, a mix, or anything that `load` takes. Where `load` finds splits, `train` picks
        the training split, or else the validation or test split.
      batch_size: The number of rows in a global batch, over all hosts.
      train: True gives an endless, shuffled pipeline. False gives one ordered pass without
        augmentation, whose last batch is padded.
      seed: Decides the order of the rows and every random draw.
      dtype: The dtype of the images on the device: float32, bfloat16 or float16.
      **following: `masks`, `boxes` and `aligned`, as in `Pipeline`.

    Returns:
      A pipeline whose `image` is `[batch_size, 32, 32, 3]` of `dtype` on the device.
    """
    device = [ops.to_float(dtype), ops.normalize(*stats.CIFAR10)]
    return pipeline(
        data, train, batch_size, seed, _CROP_AND_FLIP if train else (), device, following
    )


def cifar100(
    data: Data = "tfds:cifar100",
    *,
    batch_size: int,
    train: bool = True,
    seed: int = 0,
    dtype: Any = jnp.float32,
    **following: Unpack[Following],
) -> Pipeline:
    """Builds the standard CIFAR-100 pipeline, normalized with `stats.CIFAR100`.

    Training pads each image by 4 pixels, crops it back at random, and flips it.

    Args:
      data: A source, a mix, or anything that `load` takes. Where `load` finds splits, `train` picks
        the training split, or else the validation or test split.
      batch_size: The number of rows in a global batch, over all hosts.
      train: True gives an endless, shuffled pipeline. False gives one ordered pass without
        augmentation, whose last batch is padded.
      seed: Decides the order of the rows and every random draw.
      dtype: The dtype of the images on the device: float32, bfloat16 or float16.
      **following: `masks`, `boxes` and `aligned`, as in `Pipeline`.

    Returns:
      A pipeline whose `image` is `[batch_size, 32, 32, 3]` of `dtype` on the device.
    """
    device = [ops.to_float(dtype), ops.normalize(*stats.CIFAR100)]
    return pipeline(
        data, train, batch_size, seed, _CROP_AND_FLIP if train else (), device, following
    )


def mnist(
    data: Data = "tfds:mnist",
    *,
    batch_size: int,
    train: bool = True,
    seed: int = 0,
    dtype: Any = jnp.float32,
    **following: Unpack[Following],
) -> Pipeline:
    """Builds an MNIST pipeline, normalized with `stats.MNIST`. It neither crops nor flips.

    Args:
      data: A source, a mix, or anything that `load` takes. Where `load` finds splits, `train` picks
        the training split, or else the validation or test split.
      batch_size: The number of rows in a global batch, over all hosts.
      train: True gives an endless, shuffled pipeline. False gives one ordered pass without
        augmentation, whose last batch is padded.
      seed: Decides the order of the rows and every random draw.
      dtype: The dtype of the images on the device: float32, bfloat16 or float16.
      **following: `masks`, `boxes` and `aligned`, as in `Pipeline`.

    Returns:
      A pipeline whose `image` is `[batch_size, 28, 28, 1]` of `dtype` on the device.

    >>> train = mnist("sample", batch_size=8)
    >>> train.on_device(train.batch_at(0))["image"].shape
    (8, 28, 28, 1)
    """
    device = [ops.to_float(dtype), ops.normalize(*stats.MNIST)]
    return pipeline(data, train, batch_size, seed, (), device, following)


class TrainAndValidation(NamedTuple):
    """The two pipelines of the `deepmind` recipe.

    Attributes:
      train: The endless pipeline over the real examples, and any generated ones.
      validation: One pass over the held-out real examples, or None if there are none.
    """

    train: Pipeline
    validation: Pipeline | None


def deepmind(
    real: Source | PathSpec,
    extra: Source | PathSpec | None = None,
    *,
    batch_size: int = 1024,
    num_classes: int | None = None,
    extra_share: float = 0.7,
    repeat: int = 1,
    smoothing: float = 0.1,
    cutmix: bool = False,
    group: int = 16,
    held_out: int = 1024,
    seed: int = 0,
) -> TrainAndValidation:
    """Builds the adversarial training pipeline of Gowal et al. (2020) and Rebuffi et al. (2021).

    Each batch mixes real and generated images, which are padded by 4, cropped and flipped. All
    hosts read the same real examples, and each shuffles the generated ones with its own seed.

    Args:
      real: The real examples: a source, or anything that `load` takes.
      extra: The generated examples, in the same form and with the same image size. With None,
        all rows are real, and the hosts divide them.
      batch_size: The number of rows in a global batch, over all hosts.
      num_classes: The number of classes. By default it comes from the class names of `real`, or
        else from its largest label.
      extra_share: The fraction of each batch that is generated.
      repeat: The number of adjacent copies of each real example. Generated ones are not repeated.
      smoothing: The label smoothing of generated rows. Real rows get none.
      cutmix: Whether to apply CutMix.
      group: CutMix draws partners within groups of this many adjacent rows.
      held_out: How many real examples to keep out of training, for early stopping. They are the
        first ones if those hold the classes in proportion, as in a shuffled data set. Otherwise
        they are drawn from each class in proportion.
      seed: Decides the order of the rows, every random draw, and a hold-out that is drawn.

    Returns:
      The named tuple `(train, validation)`, whose second pipeline is None if `held_out` is 0. On
      the device, `image` is float32 `[batch_size, H, W, C]`, left in [0, 1] for the attack. The
      training `label` is float32 `[batch_size, num_classes]`, and the validation one an integer.
    """
    real = _labelled_images(real)
    held_out = whole_number("held_out", held_out, 0, len(real) - 1)
    share = number_between("extra_share", extra_share)
    if num_classes is None:
        num_classes = len(real.class_names or ()) or 1 + int(real["label"].max())
    targets: Any = functools.partial(ops.cutmix, group=group) if cutmix else ops.one_hot
    held: Any = slice(held_out)
    kept, advice = real.subset(slice(held_out, None)), ""
    if held_out and not _starts_in_proportion(classes := _classes(real), held_out):
        held = np.zeros(len(real), bool)
        held[stratified(classes, [held_out], random_state("hold-out", seed))[0]] = True
        kept, advice = real.subset(~held), _MOVED.format(held_out)
    data, modes = mix([kept], [1]), ["shard"]
    if extra is not None:
        data = mix([kept, _labelled_images(extra)], [1 - share, share])
        modes = ["replicate", "reseed"]
    labels = targets(num_classes=num_classes, smoothing=(0.0, smoothing)[: len(modes)])
    train = Pipeline(
        data,
        batch_size=batch_size,
        seed=seed,
        repeat=(repeat, 1)[: len(modes)],
        per_host=modes,
        host=_CROP_AND_FLIP,
        device=[ops.to_float(), labels],
        _advice=advice,
    )
    if not held_out:
        return TrainAndValidation(train, None)
    each_once = replaced(real, weights=None, groups=None).subset(held)
    validation = pipeline(each_once, False, batch_size, 0, (), [ops.to_float()], {})
    return TrainAndValidation(train, validation)


def _classes(source: Source) -> np.ndarray:
    """Numbers each row's class from 0, without gaps. A soft label counts as its likeliest class."""
    labels = source["label"]
    return np.unique(labels.argmax(axis=1) if labels.ndim > 1 else labels, return_inverse=True)[1]


def _starts_in_proportion(classes: np.ndarray, count: int) -> bool:
    """Tells whether the first rows hold the classes about as evenly as random rows would.

    The measure is the divergence of their classes from those of all rows. Its limit comes from
    random rows, since the usual approximations fail where a class is expected less than once.
    """
    shares = np.bincount(classes) / len(classes)

    def divergence(some: np.ndarray) -> float:
        found, counts = np.unique(some, return_counts=True)
        return float(counts @ np.log(counts / (count * shares[found])))

    # A hold-out of very few rows tells little, so the order of all rows is looked at too.
    if 0 < np.count_nonzero(np.diff(classes)) < len(shares):
        return False
    random = random_state("proportion", 0)
    usual = [divergence(classes[random.randint(len(classes), size=count)]) for _ in range(256)]
    return bool(divergence(classes[:count]) <= np.mean(usual) + 6 * np.std(usual))


def _labelled_images(data: Source | PathSpec) -> Source:
    source = data if isinstance(data, Source) else load_for(data, train=True)
    return source.select("image", "label")


def federated_cifar100(
    clients: str | os.PathLike[str] | Mapping[Any, Source] | Sequence[Source],
    *,
    train: bool = True,
    crop: int | None = 24,
    clients_per_round: int = 10,
    batch_size: int = 20,
    steps: int | None = None,
    epochs: int | None = 1,
    seed: int = 0,
    **following: Unpack[Following],
) -> Cohorts:
    """Builds federated CIFAR-100 cohorts, whose images are cropped, flipped and standardized.

    Args:
      clients: The HDF5 file of one split, or a mapping or list of sources.
      train: True draws clients at random, and crops and flips at random. False takes each client
        once, in order, and crops the centre.
      crop: The side of the crop in pixels. None turns off both the crop and the flip.
      clients_per_round: The number of different clients in each cohort.
      batch_size: The number of rows in one local batch of a client.
      steps: The number of local batches for each client, by default enough for the largest.
      epochs: The largest number of passes over a client's rows in a round. None fills all steps.
      seed: Decides the clients, their rows and every random draw.
      **following: `masks`, `boxes` and `aligned`, as in `Pipeline`.

    Returns:
      `Cohorts`. After `on_device`, `image` is float32 `[clients_per_round, steps, batch_size, crop,
      crop, C]`, and each image has mean 0 and standard deviation 1.
    """
    host = []
    if crop is not None:
        host = [ops.random_crop(crop), ops.flip()] if train else [ops.center_crop(crop)]
    return Cohorts(
        load_clients(clients) if isinstance(clients, str | os.PathLike) else clients,
        clients_per_round=clients_per_round,
        batch_size=batch_size,
        steps=steps,
        epochs=epochs,
        seed=seed,
        shuffle=train,
        host=host,
        device=[ops.to_float(), ops.standardize()],
        **only_following(following),
    )
