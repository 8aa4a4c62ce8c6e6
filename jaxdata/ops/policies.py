"""RandAugment, AutoAugment and AugMix, and the augmentation splits that AugMix is trained with.

The policies are configured by timm's config strings, such as "rand-m9-mstd0.5-inc1", which are
parsed here. An unknown part of such a string is an error.
"""

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdata.errors import number_between, one_of, whole_number
from jaxdata.ops import chain, transforms
from jaxdata.ops._math import pixels, sampling
from jaxdata.ops._math.sampling import concentration
from jaxdata.ops.base import Batch, Context, Kernel, Op, factory, field, per_row, pixel_values
from jaxdata.ops.custom import Function, as_ops
from jaxdata.ops.following import refuse
from jaxdata.ops.instructions import WIDTH, Code, apply_layers, select
from jaxdata.ops.kernels import InJax, InTensorFlow, Moving, on_pixels
from jaxdata.ops.transforms import (
    NAMED_SETS,
    POLICIES,
    SKIP,
    WARP_CODES,
    Picks,
    Style,
    codes_of,
    instructions,
)
from jaxdata.plan.backend import Array
from jaxdata.plan.draws import Draws

ValueParser = Callable[[str, str], Any]
"""Takes a key and the text that follows it, and returns the checked value."""
_OP_OF_NAME = {"rand": "rand_augment", "augmix": "augmix"} | dict.fromkeys(POLICIES, "auto_augment")


def parse(
    config: str, names: Collection[str], keys: Mapping[str, ValueParser]
) -> tuple[str, dict[str, Any]]:
    """Returns the name that `config` starts with, and the values of the keys that follow it."""
    if not isinstance(config, str):
        raise TypeError(f"config must be a string such as {next(iter(names))!r}, found {config!r}.")
    name, *sections = config.split("-")
    if name in _OP_OF_NAME and name not in names:
        raise ValueError(f"{config!r} is a config for another op. Use ops.{_OP_OF_NAME[name]}.")
    one_of("The start of config", name, names)
    values: dict[str, Any] = {}
    for section in sections:
        match = re.fullmatch(r"(t)(.+)|([a-z]+)(\d+\.?\d*|\d*\.\d+)", section)
        key, text = filter(None, match.groups()) if match else ("", "")
        if key not in keys:
            raise ValueError(
                f"{config!r} has the section {section!r}. Write a key and its value, such as "
                f"mstd0.5; the keys are {', '.join(keys)}."
            )
        if key in values:
            raise ValueError(f"{config!r} sets {key} twice. Keep one.")
        values[key] = keys[key](key, text)
    return name, values


def _whole(low: int, high: int) -> ValueParser:
    return lambda key, text: whole_number(key, float(text) if "." in text else int(text), low, high)


def _real(high: float) -> ValueParser:
    return lambda key, text: number_between(key, float(text), 0, high)


def _switch(key: str, text: str) -> bool:
    if text != "1":
        raise ValueError(
            f"found {key}{text}, which timm reads as on, whatever the number. "
            f"Write {key}1 for on, or leave it out for off."
        )
    return True


AUTO_KEYS: dict[str, ValueParser] = {"mstd": _real(1e9)}
RAND_KEYS: dict[str, ValueParser] = {
    "m": _whole(0, 1000),
    "n": _whole(0, 64),
    "p": _real(1),
    **AUTO_KEYS,
    "mmax": _whole(1, 1000),
    "inc": _switch,
    "t": lambda key, text: one_of(key, text, NAMED_SETS),
}
AUGMIX_KEYS: dict[str, ValueParser] = {
    "m": _whole(0, 1000),
    "w": _whole(1, 64),
    "d": _whole(0, 64),
    "a": lambda key, text: concentration(key, float(text)),
    "b": _switch,
    **AUTO_KEYS,
}


Fill = int | Sequence[int]
_CUBIC_SHARE = {"bicubic": 1, "random": 0.5}
_ENDINGS = {False: Code.ADD_CHAIN, True: Code.BLEND_CHAIN}


@factory
def rand_augment(
    config: str = "rand", *, interpolation: str = "bilinear", fill: Fill = 128
) -> Kernel:
    """Applies RandAugment: a few ops that are drawn at random for each image.

    Args:
      config: "rand", then any of these keys, joined by dashes and shown with their defaults. `n2`
        is the number of ops, `p0.5` the chance of applying each, and `m10` their magnitude. `mstd0`
        is the standard deviation of noise on the magnitude; above 100, the magnitude is uniform up
        to `m`. `mmax10` caps the magnitude. `inc1` selects ops that all grow stronger with `m`, and
        `t3a`, `t3aw`, `tweights` or `tbigvision` another set of ops.
      interpolation: How rotations, shears and translations sample the image: "bilinear", "bicubic",
        "random" to choose between those two each time, or "nearest".
      fill: The pixel value, from 0 to 255, for the areas that those transforms uncover. It is one
        number, or one for each channel.

    Returns:
      An op for `host` or `device` that takes uint8 `[H, W, C]` with 1 or 3 channels, and keeps that
      shape and dtype.

    >>> rand_augment("rand-m9-mstd0.5-inc1", fill=(124, 116, 104))
    rand_augment(config='rand-m9-mstd0.5-inc1', fill=(124, 116, 104))
    """
    style = _style(interpolation, fill)
    given = parse(config, ["rand"], RAND_KEYS)[1]
    plain = transforms.RAND_INCREASING if "inc" in given else transforms.RAND
    pool = transforms.NAMED_SETS[given["t"]] if "t" in given else plain
    layers, noise = given.get("n", 2), given.get("mstd", 0)
    if isinstance(pool, dict) and layers > len(pool):
        raise ValueError(
            f"t{given['t']} draws no op twice, so n is at most {len(pool)}: {config!r}."
        )

    def table(draws: Draws, height: int, width: int) -> Array:
        if isinstance(pool, dict):
            op = sampling.ranking(draws, "op", np.array(list(pool.values())))[:, :layers]
        else:
            op = draws.below("op", len(pool), (layers,))
        op = draws.xp.where(draws.chance("apply", given.get("p", 0.5), (layers,)), op, SKIP)
        spread = math.inf if noise > 100 else noise
        choice = _choose(draws, style, op, given.get("m", 10), spread, given.get("mmax", 10))
        return instructions(draws.xp, list(pool), choice, style, (height, width))

    return on_pixels(table, codes_of(list(pool), style), style.fill)


@factory
def auto_augment(
    config: str = "original", *, interpolation: str = "bilinear", fill: Fill = 128
) -> Kernel:
    """Applies AutoAugment: one sub-policy, drawn for each image from a fixed table.

    Args:
      config: The table: "original", "originalr", "v0", "v0r", "3a" or "cifar10". A suffix such as
        "-mstd0.5" adds normal noise with that standard deviation to the magnitudes.
      interpolation: How rotations, shears and translations sample the image: "bilinear", "bicubic",
        "random" to choose between those two each time, or "nearest".
      fill: The pixel value, from 0 to 255, for the areas that those transforms uncover. It is one
        number, or one for each channel.

    Returns:
      An op for `host` or `device` that takes uint8 `[H, W, C]` with 1 or 3 channels, and keeps that
      shape and dtype.
    """
    style = _style(interpolation, fill)
    name, given = parse(config, transforms.POLICIES, AUTO_KEYS)
    policy = transforms.POLICIES[name]
    names = sorted({op for steps in policy for op, _, _ in steps})
    rows = np.array([[(names.index(op), p, m) for op, p, m in s] for s in policy], np.float32)

    def table(draws: Draws, height: int, width: int) -> Array:
        xp = draws.xp
        steps = xp.take(xp.asarray(rows), draws.below("policy", len(rows)))
        applied = draws.uniform("apply", shape=rows.shape[1:2]) < steps[..., 1]
        op = xp.where(applied, xp.astype(steps[..., 0], np.int32), SKIP)
        choice = _choose(draws, style, op, steps[..., 2], given.get("mstd", 0))
        return instructions(xp, names, choice, style, (height, width))

    return on_pixels(table, codes_of(names, style), style.fill)


@factory
def augmix(config: str = "augmix", *, interpolation: str = "bilinear", fill: Fill = 128) -> Kernel:
    """Applies AugMix: blends the image with several copies, each changed by a chain of ops.

    Args:
      config: "augmix", then any of these keys, joined by dashes and shown with their defaults. `w3`
        is the number of chains, and `d` the number of ops in each, which is 1 to 3 if absent. `m3`
        is the magnitude, and `mstd` the standard deviation of noise on it; if that is absent, the
        magnitude is uniform up to `m`. `a1` is the parameter of the Dirichlet and Beta weights.
        `b1`, off by default, blends the chains in one after another.
      interpolation: How rotations, shears and translations sample the image: "bilinear", "bicubic",
        "random" to choose between those two each time, or "nearest".
      fill: The pixel value, from 0 to 255, for the areas that those transforms uncover. It is one
        number, or one for each channel.

    Returns:
      An op for `host` or `device` that takes uint8 `[H, W, C]` with 1 or 3 channels, and keeps that
      shape and dtype.
    """
    style = _style(interpolation, fill)._replace(translate=0.3)
    given = parse(config, ["augmix"], AUGMIX_KEYS)[1]
    count, depth, alpha = given.get("w", 3), given.get("d", 0), given.get("a", 1.0)
    codes, ending = codes_of(transforms.AUGMIX, style), _ENDINGS["b" in given]

    def chains(draws: Draws, height: int, width: int) -> Array:
        """Draws `[N, chains, depth + 1, WIDTH]`: the steps of each chain, and then its ending."""
        xp = draws.xp
        op = draws.below("op", len(transforms.AUGMIX), (count, depth or 3))
        if not depth:
            lengths = draws.below("depth", 3, (count, 1))
            op = xp.where(lengths >= np.arange(3, dtype=np.int32), op, SKIP)
        choice = _choose(draws, style, op, given.get("m", 3), given.get("mstd", math.inf))
        steps = instructions(xp, transforms.AUGMIX, choice, style, (height, width))
        weights = sampling.dirichlet(draws, "weights", alpha, count)
        share = sampling.beta(draws, "share", alpha)
        if ending == Code.BLEND_CHAIN:
            weights = _fractions_so_far(draws, weights, share)
        last = (ending, weights, np.arange(count) == count - 1, share[:, None])
        return xp.concatenate([steps, select(xp, op[..., 0] * 0, [last])[:, :, None]], axis=2)

    def table(draws: Draws, height: int, width: int) -> Array:
        drawn = chains(draws, height, width)
        return draws.xp.reshape(drawn, (-1, count * drawn.shape[2], WIDTH))

    def side_by_side(draws: Draws, image: jax.Array) -> jax.Array:
        drawn = chains(draws, *image.shape[1:3])
        steps = drawn[:, :, :-1].reshape(len(image) * count, -1, WIDTH)
        made = apply_layers(jnp.repeat(image, count, 0), steps, codes, style.fill)
        made = made.reshape(len(image), count, *image.shape[1:])
        if ending == Code.ADD_CHAIN:
            return _blend_sum(image, made, drawn[:, :, -1, 1], drawn[:, 0, -1, 3])
        for number in range(count):
            image = pixels.blend(image, made[:, number], drawn[:, number, -1, 1])
        return image

    return on_pixels(table, codes | {ending}, style.fill, side_by_side)


def _style(interpolation: str, fill: Fill) -> Style:
    """Checks the arguments that all policies share."""
    values = pixel_values(fill)
    return Style(one_of("interpolation", interpolation, WARP_CODES), values)


def _choose(
    draws: Draws, style: Style, op: Array, magnitude: Any, noise: float, most: int = 10
) -> Picks:
    """Draws the magnitude, direction and filter for each op in `op`, int32 `[N, ..., layers]`.

    `noise` is the standard deviation of the magnitude. Infinity means uniform from 0 to
    `magnitude`.
    """
    xp, shape = draws.xp, tuple(op.shape[1:])
    if math.isinf(noise):
        magnitude = magnitude * draws.uniform("magnitude", shape=shape)
    elif noise:
        magnitude = magnitude + noise * sampling.normal(draws, "magnitude", shape)
    return Picks(
        op=op,
        magnitude=xp.minimum(xp.maximum(xp.astype(op * 0, np.float32) + magnitude, 0), most),
        sign=1 - 2 * xp.astype(draws.chance("sign", 0.5, shape), np.float32),
        share=draws.uniform("radius", shape=shape),
        cubic=draws.chance("bicubic", _CUBIC_SHARE.get(style.interpolation, 0), shape),
        row=draws.uniform("row", shape=shape),
        column=draws.uniform("column", shape=shape),
    )


def _blend_sum(
    image: jax.Array, chains: jax.Array, weights: jax.Array, share: jax.Array
) -> jax.Array:
    """Blends the image with the weighted sum of its chains, which are `[N, chains, H, W, C]`."""
    # The sum is over differences from the image. Rounding can make the weights add up to just
    # under 1, and a sum of the chains themselves would then darken the image.
    changes = per_row(weights, chains) * (chains.astype(jnp.float32) - image[:, None])
    total = jnp.clip(image + changes.sum(axis=1), 0, 255).astype(jnp.uint8)
    return pixels.blend(image, total, share)


def _fractions_so_far(draws: Draws, weights: Array, share: Array) -> Array:
    """Returns each chain's fraction of the weight so far, for blending them in one by one."""
    so_far, fractions = 1 - share, []
    for number in range(weights.shape[1]):
        weight = share * weights[:, number]
        so_far = so_far + weight
        fractions.append(weight / draws.xp.maximum(so_far, 1e-30))
    return draws.xp.stack(fractions, axis=1)


@factory
def aug_splits(count: int, ops: Sequence[Op | Function]) -> Kernel:
    """Makes several views of each image: the image unchanged, and then augmented copies.

    Args:
      count: The number of views, including the unchanged one. It is from 2 to 64.
      ops: The device ops that make each augmented view, with random draws of its own. They must
        keep the image's shape and dtype, and may not change the label.

    Returns:
      An op for `device` that turns uint8 or float `[H, W, C]` into `[count, H, W, C]`. The other
      fields keep their shapes.

    >>> import jaxdata as jd
    >>> views = aug_splits(3, [jd.ops.cutout(8)])
    >>> train = jd.Pipeline(jd.load("sample"), batch_size=2, device=[views])
    >>> train.on_device(train.batch_at(0))["image"].shape
    (2, 3, 28, 28, 1)
    """
    count = whole_number("count", count, 2, 64)
    inner = chain.place(as_ops("ops", ops), sources=())
    for op, _ in chain.leaves(inner):
        if "device" not in op.kernel.lists:
            where = "TensorFlow" if isinstance(op.kernel, InTensorFlow) else "Python"
            raise ValueError(f"{op.name} runs in {where}, and views are made in JAX. Use a JAX op.")
        if op.kernel.num_classes:
            raise ValueError(
                f"{op.name} changes the label, which views share. Put it after aug_splits."
            )

    moves = [op for op, _ in chain.leaves(inner) if op.kernel.moves and op.field == "image"]

    def apply(draws: Draws, batch: Batch, context: Context) -> Batch:
        clean = field(batch, "image")
        if clean.ndim != 4:
            raise ValueError(f"it needs [H, W, C], found {clean.shape[1:]}. Split only once.")
        if moves:
            refuse(
                context, f"{moves[0].name} moves each view apart", "Put that op before aug_splits."
            )

        def view(key: jax.Array) -> jax.Array:
            made = chain.run_flat(inner, Draws(draws.xp, key, draws.scope), batch, context)
            chain.require_same_fields(batch, made, "the clean view", "aug_splits")
            return made["image"]

        others = jax.vmap(view, 1, 1)(draws.copy_keys("views", count - 1))
        return {**batch, "image": jnp.concatenate([clean[:, None], others], axis=1)}

    warps = any(op.kernel.warps for op, _ in chain.leaves(inner))
    return (Moving if moves else InJax)(
        apply, warps=warps, rows_together=lambda context: chain.rows_together(inner, context)
    )
