"""A drop-in replacement for the `datasets` module of DeepMind's adversarial_robustness.

The loaders return a `tf.data.Dataset`, as the originals do, but a jaxdata pipeline fills it.
"""

import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxdata import lazy, ops, stats
from jaxdata.data.source import Source, name_of
from jaxdata.errors import DataError, one_of, whole_number
from jaxdata.formats.loading import load
from jaxdata.host.allocation import reuse_freed_memory
from jaxdata.io import remote
from jaxdata.pipeline import Pipeline

__all__ = [
    "cifar10_normalize",
    "cifar10_preprocess",
    "cifar100_normalize",
    "load_cifar10",
    "load_dummy_data",
    "load_extra",
    "mnist_normalize",
]

_tf = lazy.tensorflow()
_SHAPE = (32, 32, 3)
_PAD = 4
_DOWNLOADS = {
    "cifar10_ddpm.npz": "https://storage.googleapis.com/dm-adversarial-robustness/cifar10_ddpm.npz"
}


def load_cifar10(
    batch_sizes: Sequence[int],
    subset: str = "train",
    is_training: bool = True,
    drop_remainder: bool = True,
    repeat: int = 1,
) -> Any:
    """Loads CIFAR-10 from TFDS. Every host reads the same examples.

    Args:
      batch_sizes: The leading dimensions of this host's batches, such as `[devices, per device]`.
      subset: "train" or "test".
      is_training: True shuffles, pads by 4, crops and flips, without end. False makes one ordered
        pass without augmentation.
      drop_remainder: Whether that pass drops the rows that do not fill a batch. If not, they come
        last, as one or more smaller batches.
      repeat: The number of adjacent copies of each example, each augmented separately. It must
        divide the last of `batch_sizes`.

    Returns:
      A `tf.data.Dataset` of dicts. `image` is float32 `[*batch_sizes, 32, 32, 3]` in [0, 1], and
      `label` is int32 `[*batch_sizes]`.
    """
    one_of("subset", subset, ("train", "test"))
    dims = _dims(batch_sizes)
    if dims[-1] % whole_number("repeat", repeat, 1):
        raise ValueError(f"The last batch size, {dims[-1]}, must be a multiple of repeat={repeat}.")
    source = load("tfds:cifar10", split=subset)
    return _dataset(source, dims, is_training, drop_remainder, repeat, "replicate")


def load_extra(
    batch_sizes: Sequence[int],
    path_npz: str | os.PathLike[str],
    is_training: bool = True,
    drop_remainder: bool = True,
) -> Any:
    """Loads generated images from an npz file. Each host shuffles them with its own seed.

    Args:
      batch_sizes: The leading dimensions of this host's batches, such as `[devices, per device]`.
      path_npz: A file with uint8 `image` `[N, 32, 32, 3]` and integer `label` `[N]`. If it is
        "cifar10_ddpm.npz" and does not exist, DeepMind's file is downloaded into the cache.
      is_training: True shuffles, pads by 4, crops and flips, without end. False makes one ordered
        pass without augmentation.
      drop_remainder: Whether that pass drops the rows that do not fill a batch. If not, they come
        last, as one or more smaller batches.

    Returns:
      A `tf.data.Dataset` of dicts. `image` is float32 `[*batch_sizes, 32, 32, 3]` in [0, 1], and
      `label` is int32 `[*batch_sizes]`.
    """
    dims, path = _dims(batch_sizes), os.fspath(path_npz)
    if path in _DOWNLOADS and not os.path.exists(path):
        with remote.downloading(offline=True) as tree:  # The file never changes.
            path = str(tree.named(tree.at(_DOWNLOADS[path])).local())
    return _dataset(load(path, fields=[]), dims, is_training, drop_remainder, 1, "reseed")


def load_dummy_data(batch_sizes: Sequence[int], is_training: bool = True, **unused: Any) -> Any:
    """Makes black images of class 0, for testing a training loop.

    Args:
      batch_sizes: The leading dimensions of this host's batches, such as `[devices, per device]`.
      is_training: True repeats one batch without end, and False gives it once.
      **unused: Ignored, so that this function can replace any of the other loaders.

    Returns:
      A `tf.data.Dataset` of dicts. `image` is float32 `[*batch_sizes, 32, 32, 3]` in [0, 1], and
      `label` is int32 `[*batch_sizes]`.

    >>> next(load_dummy_data([2, 4]).as_numpy_iterator())["image"].shape
    (2, 4, 32, 32, 3)
    """
    dims = _dims(batch_sizes)
    batch = {"image": _tf.zeros(dims + _SHAPE, _tf.float32), "label": _tf.zeros(dims, _tf.int32)}
    return _tf.data.Dataset.from_tensors(batch).repeat(None if is_training else 1)


def cifar10_preprocess(mode: str = "train") -> Callable[[dict[str, Any]], dict[str, Any]]:
    """Makes a TensorFlow function that preprocesses one CIFAR-10 example, for `Dataset.map`.

    Args:
      mode: "train" pads by 4, crops and flips at random. Any other value only converts dtypes.

    Returns:
      A function from a dict with uint8 `image` `[32, 32, 3]` and `label`, to one with a float32
      `image` in [0, 1] and an int32 `label`.
    """

    def preprocess(example: dict[str, Any]) -> dict[str, Any]:
        image = _tf.image.convert_image_dtype(example["image"], _tf.float32)
        if mode == "train":
            padded = _tf.pad(image, [[_PAD, _PAD], [_PAD, _PAD], [0, 0]])
            image = _tf.image.random_flip_left_right(_tf.image.random_crop(padded, _SHAPE))
        return {"image": image, "label": _tf.cast(example["label"], _tf.int32)}

    return preprocess


def cifar10_normalize(image: chex.Array) -> chex.Array:
    """Normalizes images with the mean and standard deviation of CIFAR-10.

    Args:
      image: Floats `[..., 3]` in [0, 1].

    Returns:
      `(image - mean) / std`, with the same shape and dtype.
    """
    return _normalize(image, *stats.CIFAR10)


def cifar100_normalize(image: chex.Array) -> chex.Array:
    """Normalizes images with the mean and standard deviation of CIFAR-100.

    Args:
      image: Floats `[..., 3]` in [0, 1].

    Returns:
      `(image - mean) / std`, with the same shape and dtype.
    """
    return _normalize(image, *stats.CIFAR100)


def mnist_normalize(image: chex.Array) -> chex.Array:
    """Pads images with 2 black pixels on each side, and maps their values to [-1, 1].

    Args:
      image: Floats `[..., H, W, C]` in [0, 1].

    Returns:
      `[..., H + 4, W + 4, C]` of the same dtype.

    >>> mnist_normalize(np.zeros((8, 28, 28, 1), np.float32)).shape
    (8, 32, 32, 1)
    """
    pixels = _floats(image)
    return 2 * jnp.pad(pixels, [(0, 0)] * (pixels.ndim - 3) + [(2, 2), (2, 2), (0, 0)]) - 1


def _floats(image: chex.Array) -> jax.Array:
    pixels = jnp.asarray(image)
    if not jnp.issubdtype(pixels.dtype, jnp.floating):
        raise ValueError(f"image must be floats in [0, 1], found {pixels.dtype}. Divide it by 255.")
    return pixels


def _normalize(image: chex.Array, mean: Sequence[float], std: Sequence[float]) -> jax.Array:
    pixels = _floats(image)
    if pixels.shape[-1:] != (3,):
        raise ValueError(f"image must end in 3 colour channels, found shape {pixels.shape}.")
    return (pixels - jnp.asarray(mean, pixels.dtype)) / jnp.asarray(std, pixels.dtype)


def _dims(batch_sizes: Sequence[int]) -> tuple[int, ...]:
    dims = tuple(whole_number("Each of batch_sizes", size, 1) for size in batch_sizes)
    if not dims:
        raise ValueError("batch_sizes is empty. Give at least one, such as [128].")
    return dims


def _dataset(
    source: Source,
    dims: tuple[int, ...],
    is_training: bool,
    drop_remainder: bool,
    repeat: int,
    per_host: str,
) -> Any:
    source = source.select("image", "label")
    if source.spec["image"].shape != _SHAPE:
        raise DataError(
            f"{name_of(source)}: field 'image' is {source.spec['image']}, not 32x32x3 like CIFAR. "
            "Resize it, or use jaxdata.Pipeline, which takes any size."
        )
    size = math.prod(dims)
    if is_training:
        hosts = jax.process_count()
        augment = [ops.pad_crop(_PAD), ops.flip()]
        train = Pipeline(
            source, batch_size=size * hosts, repeat=repeat, per_host=per_host, host=augment
        )
        dataset = train.as_dataset(dims, process_index=jax.process_index(), process_count=hosts)
    else:
        ordered = Pipeline(source, batch_size=size, repeat=repeat, shuffle=False, epochs=1)
        whole, rest = divmod(len(source) * repeat, size)
        dataset = ordered.as_dataset(dims, process_index=0, process_count=1).take(whole)
        if rest and not drop_remainder:
            for piece in _remainder(ordered.batch_at(whole), rest, dims):
                dataset = dataset.concatenate(_tf.data.Dataset.from_tensors(piece))
    reuse_freed_memory()  # The floats are TensorFlow's own, and not from the kernels' pool.
    return dataset.map(_scaled, num_parallel_calls=_tf.data.AUTOTUNE).prefetch(2)


def _remainder(batch: dict[str, np.ndarray], rows: int, dims: tuple[int, ...]) -> list[Any]:
    """Cuts the first `rows` rows of the padded last batch into as few smaller batches as possible.

    Each has the rank of `dims`. For example, 19 rows under `(4, 8)` become `(2, 8)` and `(1, 3)`.
    """
    pieces, start = [], 0
    for axis in range(len(dims)):
        count, rows = divmod(rows, math.prod(dims[axis + 1 :]))
        shape = (1,) * axis + (count, *dims[axis + 1 :])
        stop = start + math.prod(shape)
        if count:
            pieces.append({k: x[start:stop].reshape(shape + x.shape[1:]) for k, x in batch.items()})
        start = stop
    return pieces


@_tf.autograph.experimental.do_not_convert
def _scaled(batch: dict[str, Any]) -> dict[str, Any]:
    return {
        "image": _tf.image.convert_image_dtype(batch["image"], _tf.float32),
        "label": batch["label"],
    }
