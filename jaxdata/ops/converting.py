"""Ops that turn pixels and labels into the floats that a model and its loss take.

They run on the device only, so that images are transferred as uint8, which is the smallest form.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdata.errors import number_between, whole_number
from jaxdata.ops.base import Batch, Context, Kernel, factory, field, require_float
from jaxdata.ops.kernels import InJax, on_each_view, on_image
from jaxdata.plan.draws import Draws


@factory
def to_float(dtype: Any = jnp.float32) -> Kernel:
    """Converts pixel values from 0 to 255 into floats from 0 to 1.

    Args:
      dtype: float32, bfloat16 or float16.

    Returns:
      An op for `device` that turns uint8 `[..., C]` into `dtype` of the same shape.
    """
    if jnp.dtype(dtype).name not in ("float32", "bfloat16", "float16"):
        raise ValueError(f"dtype must be float32, bfloat16 or float16; found {jnp.dtype(dtype)}.")

    def scale(draws: Draws, image: jax.Array) -> jax.Array:
        if image.dtype != jnp.uint8:
            raise ValueError(f"the image is already {image.dtype}. Scale it only once.")
        return (image.astype(jnp.float32) / 255).astype(dtype)

    return on_image(scale)


@factory
def normalize(mean: float | Sequence[float], std: float | Sequence[float]) -> Kernel:
    """Computes `(image - mean) / std`. `jaxdata.stats` has the values for common data sets.

    Args:
      mean: One number, or one for each channel, on the [0, 1] scale of `to_float`.
      std: The standard deviation, in the same form. It must be above 0.

    Returns:
      An op for `device` that takes float `[..., C]`, and keeps that shape and dtype.

    >>> import numpy as np, jaxdata as jd
    >>> data = jd.from_arrays(image=np.uint8([0, 255]).reshape(1, 1, 2, 1))
    >>> train = jd.Pipeline(data, batch_size=1, device=[to_float(), normalize(0.5, 0.5)])
    >>> train.on_device(train.batch_at(0))["image"].round(3).ravel().tolist()
    [-1.0, 1.0]
    """
    centre, spread = np.asarray(mean, np.float32), np.asarray(std, np.float32)
    if centre.ndim > 1 or spread.ndim > 1 or not (np.all(abs(centre) <= 1) and np.all(spread > 0)):
        raise ValueError(
            f"found mean={mean} and std={std}. Give numbers on the [0, 1] scale of to_float(), "
            "one or one per channel, with std above 0."
        )

    def shift(draws: Draws, image: jax.Array) -> jax.Array:
        require_float(image)
        for values in (centre, spread):
            if values.ndim and len(values) != image.shape[-1]:
                raise ValueError(
                    f"it has {len(values)} values for images of {image.shape[-1]} channel(s). "
                    "Use the statistics of this data."
                )
        return ((image.astype(jnp.float32) - centre) / spread).astype(image.dtype)

    return on_image(shift)


@factory
def standardize() -> Kernel:
    """Gives each image a mean of 0 and a standard deviation of 1.

    It matches `tf.image.per_image_standardization`. The divisor is at least `1 / (255 * sqrt(H * W
    * C))`, which is TensorFlow's lower bound for pixel values from 0 to 255, converted to the scale
    of `to_float`. A constant image becomes 0.

    Returns:
      An op for `device` that takes float `[H, W, C]`, and keeps that shape and dtype.
    """

    def scale(_: Draws, image: jax.Array) -> jax.Array:
        require_float(image)
        x = image.astype(jnp.float32)
        corner = x[:, :1, :1, :1]
        # Subtracting one pixel first makes a constant image exactly 0, however its mean rounds.
        x = jnp.where(x == corner, 0, x - corner)
        x = x - x.mean(axis=(1, 2, 3), keepdims=True)
        variance = jnp.square(x).mean(axis=(1, 2, 3), keepdims=True)
        floor = 1 / (255**2 * math.prod(x.shape[1:]))
        return (x / jnp.sqrt(jnp.maximum(variance, floor))).astype(image.dtype)

    return on_each_view(scale)


Smoothing = float | Sequence[float]


@factory
def one_hot(num_classes: int, *, smoothing: Smoothing = 0.0) -> Kernel:
    """Turns the integer field `label` into a one-hot vector, with optional label smoothing.

    Args:
      num_classes: The length of the vector. The label -1 means no class, and sets no entry to 1.
      smoothing: The share of each label that is spread evenly over all classes. It is one number,
        or one for each source of a mix.

    Returns:
      An op for `device` that makes `label` float32 `[num_classes]`. It does not touch the image.

    >>> import jaxdata as jd
    >>> data = jd.from_arrays(label=[2])
    >>> train = jd.Pipeline(data, batch_size=1, device=[one_hot(4, smoothing=0.5)])
    >>> train.on_device(train.batch_at(0))["label"].tolist()
    [[0.125, 0.125, 0.625, 0.125]]
    """
    targets = Targets(num_classes, smoothing)

    def apply(_: Draws, batch: Batch, context: Context) -> Batch:
        label = field(batch, "label")
        if label.ndim != 1:
            raise ValueError(
                f"it needs one class number a row, found {label.dtype}{list(label.shape[1:])}. "
                "Encode the labels only once; mixup and cutmix do it too."
            )
        return {**batch, "label": targets(batch, context)}

    return InJax(apply, field="label", num_classes=num_classes)


class Targets:
    """Turns a batch's class numbers or distributions into smoothed float32 `[N, num_classes]`."""

    def __init__(self, num_classes: int, smoothing: Smoothing) -> None:
        self._classes = whole_number("num_classes", num_classes, 1)
        self._by_source = bool(np.ndim(smoothing))
        self._shares = [number_between("smoothing", s) for s in np.atleast_1d(smoothing).tolist()]

    def __call__(self, batch: Batch, context: Context) -> jax.Array:
        label = field(batch, "label")
        if label.ndim == 1 and jnp.issubdtype(label.dtype, jnp.integer):
            label = label.astype(jnp.int32)[:, None] == jnp.arange(self._classes)
        elif label.shape[1:] != (self._classes,):
            raise ValueError(
                f"it found labels of {label.dtype}{list(label.shape[1:])}. Give one integer a "
                f"row, or a distribution over num_classes={self._classes}."
            )
        share = jnp.array(self._shares, jnp.float32)
        if self._by_source:
            if len(share) != len(context.repeats):
                raise ValueError(
                    f"smoothing has {len(share)} entries for {len(context.repeats)} source(s). "
                    "Give one number, or one for each source."
                )
            share = share[field(batch, "_source")][:, None]
        return label.astype(jnp.float32) * (1 - share) + share / self._classes
