"""The small network that `segment.py` trains, in plain JAX: a class for each pixel."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

Params = dict[str, Any]
_CHANNELS, _STRIDES = (3, 16, 32, 32, 32), (2, 2, 1, 1)


def init(seed: int, classes: int) -> Params:
    """Weights for RGB images: four convolutions, and a head on each of the first and the last."""
    random = np.random.default_rng(seed)
    shapes = [(3, 3, before, after) for before, after in itertools.pairwise(_CHANNELS)]
    return {
        "convolutions": [0.3 * random.standard_normal(shape, np.float32) for shape in shapes],
        "biases": [np.zeros(count, np.float32) for count in _CHANNELS[1:]],
        "fine": np.zeros((_CHANNELS[1], classes), np.float32),
        "coarse": np.zeros((_CHANNELS[-1], classes), np.float32),
    }


def logits(params: Params, image: jax.Array) -> jax.Array:
    """`[N, H, W, 3]` -> `[N, H, W, classes]`. The coarse head finds classes, and the fine edges."""
    x, features, layout = image, [], ("NHWC", "HWIO", "NHWC")
    for weights, bias, n in zip(params["convolutions"], params["biases"], _STRIDES, strict=True):
        x = jax.lax.conv_general_dilated(x, weights, (n, n), "SAME", dimension_numbers=layout)
        features.append(x := jax.nn.relu(jax.nn.standardize(x + bias, axis=(1, 2, 3))))
    fine = features[0] @ params["fine"]
    both = fine + jax.image.resize(x @ params["coarse"], fine.shape, "bilinear")
    return jax.image.resize(both, (*image.shape[:3], fine.shape[-1]), "bilinear")


def loss(params: Params, batch: dict[str, jax.Array]) -> jax.Array:
    """Mean cross-entropy of the pixels that have a class. Padding has the fill, 255."""
    found = logits(params, batch["image"])
    wanted = jax.nn.one_hot(batch["mask"], found.shape[-1])
    return optax.softmax_cross_entropy(found, wanted).sum() / jnp.maximum(wanted.sum(), 1)


def confusion(params: Params, batch: dict[str, jax.Array]) -> jax.Array:
    """`[classes, classes]`: how many pixels of each true class got each class. Padding has none."""
    found = logits(params, batch["image"])
    wanted, given = (jax.nn.one_hot(x, found.shape[-1]) for x in (batch["mask"], found.argmax(-1)))
    return jnp.einsum("n,nhwi,nhwj->ij", batch["_mask"], wanted, given).astype(jnp.int32)
