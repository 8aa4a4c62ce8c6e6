"""The small CNN that the launch scripts train, in plain JAX."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

Params = dict[str, Any]


def init(key: jax.Array, shape: tuple[int, ...], classes: int) -> Params:
    """Weights for `[H, W, C]` images: stride-2 convolutions down to 8x8 or less, and a head."""
    height, width, channels = shape
    he = jax.nn.initializers.he_normal()
    convolutions: list[Params] = []
    while not convolutions or max(height, width) > 8:
        out = min(2 * channels, 128) if convolutions else 32
        key, use = jax.random.split(key)
        convolutions.append({"w": he(use, (3, 3, channels, out)), "b": jnp.zeros(out)})
        height, width, channels = math.ceil(height / 2), math.ceil(width / 2), out
    head = {"w": jnp.zeros((height * width * channels, classes)), "b": jnp.zeros(classes)}
    return {"convolutions": convolutions, "head": head}


def logits(params: Params, image: jax.Array) -> jax.Array:
    """`[N, H, W, C]` -> `[N, classes]`."""
    x = image.astype(jnp.float32)
    for layer in params["convolutions"]:
        layout = ("NHWC", "HWIO", "NHWC")
        x = jax.lax.conv_general_dilated(x, layer["w"], (2, 2), "SAME", dimension_numbers=layout)
        x = jax.nn.relu(x + layer["b"])
    return x.reshape(len(x), -1) @ params["head"]["w"] + params["head"]["b"]


def loss(params: Params, batch: dict[str, jax.Array]) -> jax.Array:
    """Mean cross-entropy of the rows that are not padding. Labels are classes, or distributions."""
    made, label = logits(params, batch["image"]), batch["label"]
    each = optax.softmax_cross_entropy(
        made, label if label.ndim == made.ndim else jax.nn.one_hot(label, made.shape[-1])
    )
    return jnp.where(batch["_mask"], each, 0).sum() / jnp.maximum(batch["_mask"].sum(), 1)


def score(params: Params, batch: dict[str, jax.Array]) -> jax.Array:
    """int32 `[2]`: rows classified correctly, and rows that are not padding."""
    right = logits(params, batch["image"]).argmax(-1) == batch["label"]
    return jnp.stack([(right & batch["_mask"]).sum(), batch["_mask"].sum()])
