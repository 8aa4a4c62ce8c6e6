"""The kinds of kernel. An op's factory returns one, and the host compiles each kind to a step."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdata.ops import moving_aligned, moving_boxes, moving_masks
from jaxdata.ops._math import resample, window
from jaxdata.ops._math.resample import AS_STORED, ResizeAxis
from jaxdata.ops._math.window import Span, WindowAxis, WindowTable
from jaxdata.ops.base import JAX, Batch, Context, Kernel, field
from jaxdata.ops.following import followed, refuse, require_channels_last
from jaxdata.ops.instructions import WARPS, Code, apply_layers
from jaxdata.plan.backend import NUMPY, Array, Backend
from jaxdata.plan.draws import Draws

ImageFunction = Callable[[Draws, jax.Array], jax.Array]
AXES = (WindowAxis, ResizeAxis)
"""The named tuples in a window's or a resize's table, which the C kernels read as structs."""


@dataclasses.dataclass(frozen=True)
class InJax(Kernel):
    """Runs `function(draws, batch, context)` on the device."""

    function: Callable[[Draws, Batch, Context], Batch]

    def apply(self, draws: Draws, batch: Batch, context: Context) -> Batch:
        return self.function(draws, batch, context)


class Moving(InJax):
    """A device kernel whose function moves pixels, and makes the other fields follow them."""

    moves = True


def on_image(function: ImageFunction) -> InJax:
    """Makes a device kernel that replaces the image with `function(draws, image)`."""
    return InJax(lambda draws, batch, _: {**batch, "image": function(draws, field(batch, "image"))})


@dataclasses.dataclass(frozen=True)
class Pixels(InJax):
    """Changes an image's pixel values, and keeps its shape. The device runs `function`.

    The host carries out `instructions(draws, height, width)`, a table that
    `ops/instructions.py` describes. Those may have the `codes`. Warps and boxes paint with `fill`.
    If the kernel `warps`, other fields follow it, unless it blends images that were warped apart.
    """

    lists = ("host", "device")
    instructions: Callable[[Draws, int, int], Array]
    fill: tuple[float, ...] = (0,)
    codes: frozenset[Code] = frozenset()

    def apply(self, draws: Draws, batch: Batch, context: Context) -> Batch:
        made = self.function(draws, batch, context)
        if not (self.warps and context.annotations):
            return made
        if self.codes & {Code.ADD_CHAIN, Code.BLEND_CHAIN}:
            refuse(context, "it blends copies that are warped apart", "Use ops.rand_augment.")
        if made["image"].ndim > 4:
            refuse(context, "it warps each view apart", "Put it before the views are made.")
        size = made["image"].shape[1:3]
        table = self.instructions(draws, *size)
        matrices = moving_masks.fixed_warps(JAX, table)
        return followed(
            made,
            context,
            lambda masks, fill: moving_masks.through_warps(masks, fill, matrices),
            lambda boxes: moving_boxes.through_warps(JAX, boxes, table, size),
            lambda x, scale, fill: moving_aligned.through_warps(x, scale, table, self.codes, fill),
            self.fill,
        )


@dataclasses.dataclass(frozen=True)
class Window(Kernel):
    """Copies a rectangle of the image, perhaps mirrored or padded with zeros.

    `spans(draws, height, width)` says which pixels, for the rows and for the columns. The host and
    the device both work from that, so they give the same pixels. Adjacent ops of this kind are
    fused into one copy.
    """

    lists = ("host", "device")
    moves = True
    spans: Callable[[Draws, int, int], Sequence[Span]]
    pads: bool = dataclasses.field(default=False, kw_only=True)

    def table(self, draws: Draws, height: int, width: int) -> WindowTable:
        """Draws the window of each row."""
        return window.compose([(draws, self.spans)], height, width)

    def apply(self, draws: Draws, batch: Batch, context: Context) -> Batch:
        image = _image(batch, context)
        size = image.shape[-3:-1]
        drawn = self.table(draws, *size)
        batch = followed(
            batch,
            context,
            lambda masks, fill: moving_masks.through_window(masks, fill, drawn),
            lambda boxes: moving_boxes.through_window(JAX, boxes, drawn.table, size, drawn[:2]),
            lambda values, scale, _: moving_aligned.through_window(values, scale, drawn),
        )
        return {**batch, "image": window.copy(image, drawn)}


@dataclasses.dataclass(frozen=True)
class Resize(Kernel):
    """Resizes a box of the image to `size`. It is the only kind that takes images of any size.

    `table(draws, heights, widths)` gives the box of each row from uint32 `[N]` sizes, as
    `_math/resample.py` describes. Output pixels beyond the box get the value `fill`. With
    `as_stored`, the sizes and the box are those of the stored pixels, whatever their EXIF rotation.
    With a `size_field`, the batch also gains what `new_fields` returns.
    """

    lists = ("host", "device")
    moves = True
    size: tuple[int, int]
    table: Callable[[Draws, Array, Array], Array]
    fill: tuple[int, ...] = (0,)
    as_stored: bool = False
    size_field: str | None = None

    @property
    def pads(self) -> bool:
        """Whether some draws for a tall or a wide image leave part of the result empty."""
        sizes = np.tile(np.array([[300, 400], [400, 300]], np.uint32), 128)
        keys = np.arange(sizes.size, dtype=np.uint32).reshape(-1, 2)
        table = self.table(Draws(NUMPY, keys), *sizes)
        scaled, offset = table[:, [2, 6]], table[:, [3, 7]]
        return bool(((offset < 0) | (offset + self.size > scaled)).any())

    def new_fields(self, xp: Backend, heights: Array, widths: Array) -> Batch:
        """Returns the int32 `[N, 2]` sizes of the inputs as the `size_field`, if there is one."""
        if self.size_field is None:
            return {}
        return {self.size_field: xp.astype(xp.stack([heights, widths], axis=-1), np.int32)}

    def upright(self) -> "Resize":
        """Returns the same resize of the upright image, which is what other fields lie on."""
        if not self.as_stored:
            return self
        flag = np.array([[0] * 8 + [AS_STORED]], np.int32)
        return dataclasses.replace(self, table=lambda *x: self.table(*x) - flag, as_stored=False)

    def check(self, channels: int) -> None:
        """Raises unless it can resize images of this many channels."""
        if len(self.fill) not in (1, channels):
            raise ValueError(f"fill has {len(self.fill)} values for {channels} channel(s).")

    def apply(self, draws: Draws, batch: Batch, context: Context) -> Batch:
        image = _image(batch, context)
        if self.size_field in batch:
            raise ValueError(
                f"the batch already has a field {self.size_field!r}. Give another size_field."
            )
        self.check(image.shape[-1])
        sizes = [jnp.full(len(image), n, jnp.uint32) for n in image.shape[-3:-1]]
        table = self.table(draws, *sizes)
        batch = self.new_fields(JAX, *sizes) | followed(
            batch,
            context,
            lambda masks, fill: moving_masks.through_resize(masks, fill, table, self.size),
            lambda boxes: moving_boxes.through_resize(JAX, boxes, table, sizes, self.size),
            lambda x, scale, fill: moving_aligned.through_resize(x, scale, table, self.size, fill),
            self.fill,
        )
        return {**batch, "image": resample.resample(image, self.size, table, self.fill)}


@dataclasses.dataclass(frozen=True)
class _UserFunction(Kernel):
    """A user's function of one example, which only the host can run."""

    lists = ("host",)
    function: Callable[[Any, Batch], Batch]
    custom: bool = dataclasses.field(default=True, kw_only=True)


class InTensorFlow(_UserFunction):
    """Runs `function(seed, example)` in the tf.data graph."""


class InNumPy(_UserFunction):
    """Runs `function(rng, example)` in Python, after the graph."""


def on_each_view(function: ImageFunction) -> InJax:
    """Makes a device kernel that replaces the image with the result of `each_view`."""

    def apply(draws: Draws, batch: Batch, context: Context) -> Batch:
        return {**batch, "image": each_view(function, draws, field(batch, "image"), context)}

    return InJax(apply)


def on_pixels(
    instructions: Callable[[Draws, int, int], Array],
    codes: Iterable[Code],
    fill: tuple[Any, ...] = (0,),
    in_jax: ImageFunction | None = None,
) -> Pixels:
    """Makes a kernel for either list, as `Pixels` describes. `codes` are those that it can draw.

    The device carries out the instructions too, unless `in_jax` does the same work for it. An op
    has such a function if it also takes floats, or if the device has a faster way.
    """
    known = frozenset(codes)

    def carry_out(draws: Draws, image: jax.Array) -> jax.Array:
        return apply_layers(image, instructions(draws, *image.shape[1:3]), known, fill)

    function = on_each_view(in_jax or carry_out).function
    return Pixels(function, instructions, fill, known, warps=bool(known & WARPS))


def each_view(function: ImageFunction, draws: Draws, image: Array, context: Context) -> Array:
    """Applies a function of `[N, H, W, C]` to a batch, which may also be `[N, views, H, W, C]`.

    Each view gets random draws of its own.
    """
    require_image(image, context)
    if image.ndim == 4:
        return function(draws, image)
    keys = draws.copy_keys("views", image.shape[1]).reshape(-1, 2)
    flat = image.reshape(-1, *image.shape[2:])
    return function(Draws(draws.xp, keys, draws.scope), flat).reshape(image.shape)


def require_image(image: jax.Array, context: Context) -> None:
    """Raises unless the batch's rank shows which axes are the height and the width."""
    if image.ndim not in (4, 5):
        raise ValueError(
            f"it needs images of [H, W, C] or [views, H, W, C], found {image.shape[1:]}. "
            "Reshape them first; a grey image is [H, W, 1]."
        )
    require_channels_last(image, context)


def _image(batch: Batch, context: Context) -> jax.Array:
    if (image := field(batch, "image")).ndim < 4:
        raise ValueError(
            f"it needs [H, W, C], found {list(image.shape[1:])}. Give the field a channel axis."
        )
    require_channels_last(image, context)
    return image
