"""The small network that `segment.py` trains, in plain JAX: a class for each pixel."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

Params = dict[str, Any]
_CHANNELS, _STRIDES = (3, 16, 32, 64, 64), (2, 2, 2, 1)


def init(key: jax.Array, classes: int) -> Params:
    """Weights for RGB images: four convolutions, and a head on each of the first and the last."""
    he, keys = jax.nn.initializers.he_normal(), jax.random.split(key, len(_STRIDES))
    convolutions = [
        {"w": he(use, (3, 3, before, after)), "b": jnp.zeros(after)}
        for use, before, after in zip(keys, _CHANNELS, _CHANNELS[1:], strict=False)
    ]
    heads = {
        "fine": jnp.zeros((_CHANNELS[1], classes)),
        "coarse": jnp.zeros((_CHANNELS[-1], classes)),
    }
    return {"convolutions": convolutions, **heads}


def logits(params: Params, image: jax.Array) -> jax.Array:
    """`[N, H, W, 3]` -> `[N, H, W, classes]`. The coarse head finds classes, and the fine edges."""
    x, features, layout = image, [], ("NHWC", "HWIO", "NHWC")
    for layer, n in zip(params["convolutions"], _STRIDES, strict=True):
        x = jax.lax.conv_general_dilated(x, layer["w"], (n, n), "SAME", dimension_numbers=layout)
        features.append(x := jax.nn.relu(x + layer["b"]))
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
