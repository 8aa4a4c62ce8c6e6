"""Draws one row of a batch as a strip of pictures: its image with boxes, its masks, its views."""

import colorsys
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from jaxdata.ops.base import Batch

FILL = 255
_GAP, _MOST_TILES = 3, 16


class Parts(NamedTuple):
    """The names of the fields to draw."""

    images: tuple[str, ...]
    masks: tuple[str, ...] = ()
    boxes: tuple[str, ...] = ()
    caption: str | None = None


def colour_of(number: int) -> tuple[int, ...]:
    """A colour for a class or a box, which is far from those of the numbers next to it."""
    # Hues that are five or eight steps apart are close, so those differ in depth or in lightness.
    saturation, value = ((0.9, 1), (0.45, 1), (1, 0.6))[number // 4 % 3]
    rgb = colorsys.hsv_to_rgb(number * 0.618 % 1, saturation, value)
    return tuple(round(255 * c) for c in rgb)


def mask_colour(number: int) -> tuple[int, ...]:
    """Class 0, which is usually the background, is black. The fill is white."""
    return {0: (0, 0, 0), FILL: (255, 255, 255)}.get(number) or colour_of(number)


def thumbnail(pixels: np.ndarray, side: int) -> Image.Image:
    """An RGB picture of uint8 `[H, W, C]` whose longer side is `side`."""
    image = Image.fromarray(pixels[..., :3] if pixels.shape[-1] >= 3 else pixels[..., 0])
    width, height = (max(1, n * side // max(image.size)) for n in image.size)
    is_tiny = 2 * max(image.size) <= side
    how = Image.Resampling.NEAREST if is_tiny else Image.Resampling.BILINEAR
    return image.resize((width, height), how).convert("RGB")


def strip(batch: Batch, row: int, parts: Parts, side: int, width: int) -> Image.Image:
    """Lays the row's pictures side by side at one scale, within `side` each and `width` in all."""
    images = [x for name in parts.images for x in _copies(batch[name][row])][:_MOST_TILES]
    masks = [batch[name][row] for name in parts.masks]
    shapes = np.array([x.shape[:2] for x in (*images, *masks)])
    scale = min(side / shapes.max(), (width - _GAP * (len(shapes) - 1)) / shapes[:, 1].sum())
    tiles = [thumbnail(x, max(1, round(scale * max(x.shape[:2]) - 0.49))) for x in images]
    tiles[1:1] = [_overlaid(tiles[0], mask) for mask in masks]
    for name in parts.boxes:
        _outline(tiles[0], batch[name][row], batch[f"{name}_valid"][row])
    lefts = np.cumsum([0, *(tile.width + _GAP for tile in tiles)]).tolist()
    page = Image.new("RGB", (lefts[-1] - _GAP, max(tile.height for tile in tiles)), "white")
    for tile, left in zip(tiles, lefts, strict=False):
        page.paste(tile, (left, 0))
    return page


def _copies(pixels: np.ndarray) -> np.ndarray:
    """The images `[count, H, W, C]` of a field that holds one image, or a view's copies."""
    return pixels.reshape(-1, *pixels.shape[-3:])


def _overlaid(image: Image.Image, mask: np.ndarray) -> Image.Image:
    """The classes' colours over the grey image, so that a mask that is out of place shows."""
    classes, places = np.unique(mask, return_inverse=True)
    palette = np.array([mask_colour(int(number)) for number in classes], np.uint8)
    painted = Image.fromarray(palette[places.reshape(mask.shape[:2])])
    painted = painted.resize(image.size, Image.Resampling.NEAREST)
    is_fill = (np.asarray(painted) == 255).all(axis=2)
    opacity = Image.fromarray(np.where(is_fill, 255, 153).astype(np.uint8))
    return Image.composite(painted, image.convert("L").convert("RGB"), opacity)


def _outline(image: Image.Image, boxes: np.ndarray, valid: np.ndarray) -> None:
    pen = ImageDraw.Draw(image)
    for number in np.flatnonzero(valid).tolist():
        top, left, bottom, right = np.rint(boxes[number] * np.tile(image.size[::-1], 2)).tolist()
        corners = (left, top, max(left, right - 1), max(top, bottom - 1))
        pen.rectangle(corners, outline=colour_of(number), width=2)
