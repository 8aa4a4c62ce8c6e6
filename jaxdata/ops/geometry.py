"""Pads, crops and flips. They give the same pixels on the host and on the device."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxdata.errors import number_between, one_of, whole_number
from jaxdata.ops import moving_aligned
from jaxdata.ops._math.resample import BILINEAR, box_table
from jaxdata.ops.base import JAX, Batch, Context, Kernel, factory, field
from jaxdata.ops.following import followed, require_channels_last
from jaxdata.ops.kernels import Moving, Resize, ResizeAxis, Span, Window
from jaxdata.ops.moving_boxes import clipped
from jaxdata.plan.backend import Array
from jaxdata.plan.draws import Draws

MAX_SIDE = 2**14
Size = int | Sequence[int]


@dataclasses.dataclass(frozen=True)
class Crop(Window):
    """A window that also takes images of any size, as the `resize` that cuts the same pixels."""

    resize: Resize


@factory
def pad_crop(pad: int, *, mode: str = "zero") -> Kernel:
    """Pads an image and crops it back to its size at random, which shifts it by up to `pad`.

    Args:
      pad: The number of pixels to add to each side.
      mode: "zero" pads with zeros. "reflect" mirrors the image, and works in `device` only.

    Returns:
      An op for `host`, on uint8 pixels, or for `device`, on uint8 or float pixels. It keeps the
      shape `[H, W, C]`.

    >>> import jaxdata as jd
    >>> train = jd.Pipeline(jd.load("sample"), batch_size=8, host=[pad_crop(4), flip()])
    >>> train.batch_at(0)["image"].shape
    (8, 28, 28, 1)
    """
    pad = whole_number("pad", pad, 0, MAX_SIDE)

    def window(draws: Draws, height: int, width: int) -> tuple[Span, Span]:
        top, left = (draws.below(name, 2 * pad + 1) - pad for name in ("top", "left"))
        return Span(height, top, skipped=(-pad, pad)), Span(width, left, skipped=(-pad, pad))

    def reflected(draws: Draws, batch: Batch, context: Context) -> Batch:
        size = field(batch, "image").shape[-3:-1]
        return _crop(size, _anywhere).apply(draws, _reflected(batch, context, pad), context)

    return Window(window, pads=pad > 0) if _is_zero(mode) else Moving(reflected)


@factory
def pad(pad: int, *, mode: str = "zero") -> Kernel:
    """Adds a border to an image.

    Args:
      pad: The number of pixels to add to each side.
      mode: "zero" pads with zeros. "reflect" mirrors the image, and works in `device` only.

    Returns:
      An op for `host`, on uint8 pixels, or for `device`, on uint8 or float pixels. It turns `[H, W,
      C]` into `[H + 2 * pad, W + 2 * pad, C]`.
    """
    pad = whole_number("pad", pad, 0, MAX_SIDE)
    if _is_zero(mode):
        return Window(
            lambda _, h, w: (Span(h + 2 * pad, -pad), Span(w + 2 * pad, -pad)), pads=pad > 0
        )
    return Moving(lambda _, batch, context: _reflected(batch, context, pad))


@factory
def random_crop(size: Size) -> Kernel:
    """Crops an image at a uniformly random position.

    Args:
      size: The size of the result in pixels: one number for a square, or `(height, width)`. It may
        not exceed the image's.

    Returns:
      An op for `host`, on uint8 pixels, or for `device`, on uint8 or float pixels. It turns `[H, W,
      C]` into `[height, width, C]`. As the first host op, it takes RGB images of any size.
    """
    return _crop(height_and_width(size), _anywhere)


@factory
def center_crop(size: Size) -> Kernel:
    """Crops the middle of an image.

    If the margin is odd, half of it is rounded to the nearest even number, as in timm.

    Args:
      size: The size of the result in pixels: one number for a square, or `(height, width)`. It may
        not exceed the image's.

    Returns:
      An op for `host`, on uint8 pixels, or for `device`, on uint8 or float pixels. It turns `[H, W,
      C]` into `[height, width, C]`. As the first host op, it takes RGB images of any size.
    """
    return _crop(height_and_width(size), _in_the_middle)


@factory
def flip(*, probability: float = 0.5) -> Kernel:
    """Mirrors images left to right, deciding for each image separately.

    Args:
      probability: The chance that an image is mirrored.

    Returns:
      An op for `host`, on uint8 pixels, or for `device`, on uint8 or float pixels. It keeps the
      shape `[H, W, C]`.
    """
    probability = number_between("probability", probability)
    return Window(lambda draws, h, w: (Span(h), _mirror(draws, w, probability)))


@factory
def vertical_flip(*, probability: float = 0.5) -> Kernel:
    """Mirrors images top to bottom, deciding for each image separately.

    Args:
      probability: The chance that an image is mirrored.

    Returns:
      An op for `host`, on uint8 pixels, or for `device`, on uint8 or float pixels. It keeps the
      shape `[H, W, C]`.
    """
    probability = number_between("probability", probability)
    return Window(lambda draws, h, w: (_mirror(draws, h, probability), Span(w)))


def height_and_width(size: Size) -> tuple[int, int]:
    """Checks a `size` argument, and returns it as `(height, width)`."""
    if np.shape(size) not in ((), (2,)):
        raise ValueError(f"size must be one number or (height, width), found {size!r}.")
    height, width = (
        whole_number("size", n, 1, MAX_SIDE) for n in np.broadcast_to(size, 2).tolist()
    )
    return height, width


def _is_zero(mode: str) -> bool:
    return one_of("mode", mode, ("zero", "reflect")) == "zero"


def _reflected(batch: Batch, context: Context, pad: int) -> Batch:
    """Mirrors the image and what follows it into a border. Mirrored objects get no boxes."""
    image = field(batch, "image")
    require_channels_last(image, context)
    size = np.array(image.shape[-3:-1] * 2, np.float32)
    batch = followed(
        batch,
        context,
        lambda masks, _: _reflect(masks[..., None], pad)[..., 0],
        lambda boxes: clipped(JAX, (boxes * size + pad) / (size + 2 * pad)),
        lambda values, scale, _: moving_aligned.reflected(values, scale, pad),
    )
    return {**batch, "image": _reflect(image, pad)}


def _reflect(image: jax.Array, pad: int) -> jax.Array:
    return jnp.pad(image, [(0, 0)] * (image.ndim - 3) + [(pad, pad), (pad, pad), (0, 0)], "reflect")


def _crop(size: Sequence[int], start: Callable[[Draws, str, Array], Array]) -> Crop:
    """Makes a crop that begins at `start(draws, edge, margin)` in an image `margin` larger."""

    def spans(draws: Draws, height: int, width: int) -> list[Span]:
        if size[0] > height or size[1] > width:
            raise ValueError(
                f"it cannot cut {size[0]}x{size[1]} from images of {height}x{width}. "
                "Pad or resize first."
            )
        axes = zip(("top", "left"), size, (height - size[0], width - size[1]), strict=True)
        return [Span(n, start(draws, edge, most), skipped=(0, most)) for edge, n, most in axes]

    def box(draws: Draws, *sides: Array) -> Array:
        axes = []
        for edge, n, side in zip(("top", "left"), size, sides, strict=True):
            length = draws.xp.minimum(side, n)  # A row of padding counts as one pixel.
            axes.append(ResizeAxis(start(draws, edge, side - length), length, n, 0))
        return box_table(draws.xp, axes, draws.xp.astype(sides[0] * 0 + BILINEAR, np.int32))

    return Crop(spans, Resize((size[0], size[1]), box))


def _anywhere(draws: Draws, edge: str, margin: Array) -> Array:
    return draws.below(edge, margin + 1)


def _in_the_middle(draws: Draws, edge: str, margin: Array) -> Array:
    return margin // 2 + (margin & (margin // 2) & 1)


def _mirror(draws: Draws, size: int, probability: float) -> Span:
    """Returns a span over a whole axis, which is read backwards in the images that are flipped."""
    flipped = draws.xp.astype(draws.chance("flip", probability), np.int32)
    return Span(size, flipped * (size - 1), 1 - 2 * flipped, skipped=(0, 0))
