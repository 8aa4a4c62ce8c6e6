"""Draws a batch as a labelled grid above its class balance, and draws pairs of images.

Each row of a batch is a strip of pictures: its image with boxes, its masks and other images.
"""

import colorsys
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from jaxdata.ops.base import Batch

FILL = 255
_MAGENTA = np.array([255, 0, 255], np.uint8)
_STRIP_GAP, _MOST_TILES = 3, 16


class Shown(NamedTuple):
    """The names of the fields to draw."""

    images: tuple[str, ...]
    masks: tuple[str, ...] = ()
    boxes: tuple[str, ...] = ()
    caption: str | None = None
    aligned: tuple[str, ...] = ()


def colour_of(number: int) -> tuple[int, ...]:
    """Returns a colour for a class or a box, which is far from those of the numbers next to it."""
    # Hues that are five or eight steps apart are close, so those differ in depth or in lightness.
    saturation, value = ((0.9, 1), (0.45, 1), (1, 0.6))[number // 4 % 3]
    rgb = colorsys.hsv_to_rgb(number * 0.618 % 1, saturation, value)
    return tuple(round(255 * c) for c in rgb)


def mask_colour(number: int) -> tuple[int, ...]:
    """Class 0, which is usually the background, is black. The fill is white."""
    return {0: (0, 0, 0), FILL: (255, 255, 255)}.get(number) or colour_of(number)


def thumbnail(pixels: np.ndarray, side: int) -> Image.Image:
    """Returns an RGB picture of uint8 `[H, W, C]` whose longer side is `side`."""
    image = Image.fromarray(pixels[..., :3] if pixels.shape[-1] >= 3 else pixels[..., 0])
    width, height = (max(1, n * side // max(image.size)) for n in image.size)
    is_tiny = 2 * max(image.size) <= side
    how = Image.Resampling.NEAREST if is_tiny else Image.Resampling.BILINEAR
    return image.resize((width, height), how).convert("RGB")


def strip(batch: Batch, row: int, fields: Shown, side: int, width: int) -> Image.Image:
    """Lays the row's pictures side by side at one scale, within `side` each and `width` in all."""
    images = [x for name in fields.images for x in _copies(batch[name][row])][:_MOST_TILES]
    masks = [batch[name][row] for name in fields.masks]
    aligned = [_as_pixels(batch[name][row]) for name in fields.aligned]
    # An aligned field shows the same scene as the image, so it is drawn at the same size.
    shapes = np.array([x.shape[:2] for x in (*images, *masks, *images[:1] * len(aligned))])
    scale = min(side / shapes.max(), (width - _STRIP_GAP * (len(shapes) - 1)) / shapes[:, 1].sum())
    tiles = [thumbnail(x, max(1, round(scale * max(x.shape[:2]) - 0.49))) for x in images]
    tiles[1:1] = [_overlaid(tiles[0], mask) for mask in masks]
    tiles += [thumbnail(x, max(tiles[0].size)) for x in aligned]
    for name in fields.boxes:
        _outline(tiles[0], batch[name][row], batch[f"{name}_valid"][row])
    lefts = np.cumsum([0, *(tile.width + _STRIP_GAP for tile in tiles)]).tolist()
    page = Image.new("RGB", (lefts[-1] - _STRIP_GAP, max(tile.height for tile in tiles)), "white")
    for tile, left in zip(tiles, lefts, strict=False):
        page.paste(tile, (left, 0))
    return page


def _copies(pixels: np.ndarray) -> np.ndarray:
    """Returns the images `[count, H, W, C]` of a field that holds one image, or a view's copies."""
    return pixels.reshape(-1, *pixels.shape[-3:])


def _as_pixels(values: np.ndarray) -> np.ndarray:
    """Turns a map into uint8 `[H, W, 3]`, from black at its least value to white at its greatest.

    A map of two channels is drawn in red and green, and a value that is not finite in magenta.
    """
    values = np.atleast_3d(values)[..., :3]
    if values.dtype != np.uint8:
        values = values.astype(np.float64)
        finite = np.isfinite(values).all(axis=-1, keepdims=True)
        known = values[finite[..., 0]] if finite.any() else np.zeros(1)
        grey = (np.where(finite, values, known.min()) - known.min()) / (np.ptp(known) or 1)
        return np.where(finite, _as_pixels((255 * grey).astype(np.uint8)), _MAGENTA)
    if values.shape[-1] == 2:
        return np.pad(values, [(0, 0), (0, 0), (0, 1)])
    return np.broadcast_to(values, (*values.shape[:2], 3))


def _overlaid(image: Image.Image, mask: np.ndarray) -> Image.Image:
    """Draws the classes' colours over the grey image, so that a misplaced mask shows."""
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


_COLUMNS, _MOST_LINES, _MOST_LARGE_LINES = 8, 8, 6
_CELL, _GAP, _LINE, _CHART = 112, 10, 18, 150
_WIDTH = _COLUMNS * (_CELL + _GAP) + _GAP
_LARGE_CELL = 2 * _CELL + _GAP  # For images with masks, boxes, captions or views.
_CAPTION_LINES, _CAPTION_LINE = 3, 14
_SOURCE_COLOURS = ("#0072b2", "#d55e00")
_GROUP_COLOURS = ("#ffe9a8", "#cfe8cf", "#e6d5f2")
_LEGEND_CLASSES = 16
_MARK = ("Software", "jaxdata show")


def printable(text: str) -> str:
    """Replaces the characters that a terminal would act on."""
    return "".join(c if c.isprintable() else "?" for c in text)


def class_name(names: Sequence[str] | None, label: int) -> str:
    """Returns a label's name, or its number if the classes have no names."""
    if label < 0:
        return "unlabelled"
    return printable(str(names[label])) if names and label < len(names) else f"class {label}"


def draw(
    title: str,
    batch: dict[str, np.ndarray],
    fields: Shown,
    sources: Sequence[str],
    names: Sequence[str] | None,
    labels: np.ndarray | None,
    step: int,
) -> Image.Image:
    """Draws the picture.

    Args:
      title: The heading.
      batch: The batch of `step`.
      fields: Which of its fields to draw. Without images, there is no grid.
      sources: The name of each source in the mix.
      names: The class names, if there are any.
      labels: `[steps, batch]`, from `step` on, or None for no chart.
      step: The step of the batch.
    """
    side = _CELL if fields == Shown(("image",)) else _LARGE_CELL
    made = [strip(batch, 0, fields, side, _WIDTH - 2 * _GAP)] if fields.images else []
    cell, height = (max(made[0].width, side), made[0].height) if made else (side, 0)
    across = max(1, (_WIDTH - _GAP) // (cell + _GAP))
    run = _runs(batch)
    if (longest := np.bincount(run).max()) <= across:
        across -= across % longest  # A line then ends with a whole group.
    lines = _MOST_LINES if side == _CELL else _MOST_LARGE_LINES
    shown = min(len(batch["_index"]), across * lines) if made else 0
    made += [strip(batch, row, fields, side, _WIDTH - 2 * _GAP) for row in range(1, shown)]
    page = Image.new("RGB", (_WIDTH, 3000), "white")
    pen = ImageDraw.Draw(page)
    pen.font = ImageFont.load_default(12)
    pen.text(
        (_GAP, _GAP), title + (f": the first {shown} rows" if shown else ""), "black", font_size=16
    )
    y = _GAP + 26
    for place, name in enumerate(sources):
        rows = int((batch["_source"] == place).sum())
        text = f"{printable(name[-110:])}: {rows} rows of the batch"
        _legend_entry(pen, _GAP, y, _SOURCE_COLOURS[place], text)
        y += _LINE
    y = _key(pen, y, {name: x[:shown] for name, x in batch.items()}, fields)
    pitch = height + 2 * _LINE + (_CAPTION_LINES * _CAPTION_LINE if fields.caption else 0)
    for row, drawn in enumerate(made):
        x, top = _GAP + row % across * (cell + _GAP), y + _GAP + row // across * pitch
        colour = _SOURCE_COLOURS[batch["_source"][row]]
        if "_group" in batch:
            panel = (x - _GAP // 2, top - 6, x + cell + _GAP // 2 - 1, top + pitch - 15)
            pen.rectangle(panel, _GROUP_COLOURS[run[row] % len(_GROUP_COLOURS)])
        pen.rectangle((x - 3, top - 3, x + drawn.width + 2, top + height + 2), colour)
        page.paste(drawn, (x, top))
        name = class_name(names, batch["label"][row]) if "label" in batch else ""
        pen.text(
            (x, top + height + 4), _fitted(pen, name, f" #{batch['_index'][row]}", cell), colour
        )
        caption = batch[fields.caption][row] if fields.caption else ""
        for number, line in enumerate(_wrapped(pen, caption, cell)):
            pen.text((x, top + height + 2 + _LINE + number * _CAPTION_LINE), line, "black")
    y += _GAP + -(-shown // across) * pitch
    if labels is not None:
        y = _chart(pen, y, labels, names, step)
    return page.crop((0, 0, _WIDTH, y + _GAP))


def _runs(batch: Batch) -> np.ndarray:
    """Numbers the runs of adjacent rows of one group. Without groups, each row is a run."""
    group = batch.get("_group", np.arange(len(batch["_source"])))
    return np.cumsum([0, *((np.diff(group) != 0) | (np.diff(batch["_source"]) != 0))])


class Pair(NamedTuple):
    """Two images, the text below each, and whether they count as copies."""

    images: tuple[np.ndarray, np.ndarray]
    captions: tuple[str, str]
    is_copy: bool


def draw_pairs(sections: dict[str, list[Pair]]) -> Image.Image:
    """Draws each heading above its pairs. Copies are framed in orange, and others in blue."""
    pitch, across = _CELL + 2 * _LINE, _COLUMNS // 2
    heights = [26 + -(-len(pairs) // across) * pitch for pairs in sections.values()]
    page = Image.new("RGB", (_WIDTH, _GAP + sum(heights)), "white")
    pen = ImageDraw.Draw(page)
    pen.font = ImageFont.load_default(12)
    for (heading, pairs), y in zip(sections.items(), np.cumsum([_GAP, *heights]), strict=False):
        pen.text((_GAP, y), heading, "black", font_size=16)
        for place, pair in enumerate(pairs):
            x = _GAP + place % across * 2 * (_CELL + _GAP)
            top, colour = int(y) + 26 + place // across * pitch, _SOURCE_COLOURS[pair.is_copy]
            pen.rectangle((x - 3, top - 3, x + 2 * _CELL + 5, top + _CELL + 2), colour)
            for image, caption, left in zip(
                pair.images, pair.captions, (x, x + _CELL + 3), strict=True
            ):
                page.paste(thumbnail(image, _CELL), (left, top))
                pen.text((left, top + _CELL + 4), caption, colour)
    return page


def save(page: Image.Image, path: Path) -> None:
    """Writes a PNG with a mark by which `is_ours` recognises it."""
    info = PngImagePlugin.PngInfo()
    info.add_text(*_MARK)
    page.save(path, "PNG", pnginfo=info)


def is_ours(path: Path) -> bool:
    """Returns whether overwriting `path` loses nothing but an earlier picture."""
    try:
        with Image.open(path, formats=["PNG"]) as image:
            return image.info.get(_MARK[0]) == _MARK[1]
    except OSError:
        return False


def _fitted(pen: Any, name: str, ending: str = "", width: int = _CELL - 16) -> str:
    """Shortens `name` until it fits in `width`, together with `ending`."""
    name = name[: width // 2]
    while name and pen.textlength(name + ending) > width:
        name = name[:-1]
    return (name + ending).strip()


def _without_accents(text: str) -> str:
    """Removes accents, since Pillow's own font draws most letters outside ASCII as boxes."""
    return "".join(c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))


def _wrapped(pen: Any, text: str, width: int) -> list[str]:
    """Breaks a caption into a few lines, of which the last ends in dots if there is more."""
    rest = _without_accents(printable(" ".join(text[:2000].split())))
    lines: list[str] = []
    while rest and len(lines) < _CAPTION_LINES - 1:
        line = _fitted(pen, rest, width=width)
        if rest[len(line) :][:1].strip():  # The line ends within a word.
            line = line.rpartition(" ")[0] or line
        lines.append(line)
        rest = rest[len(line) :].lstrip()
    return [*lines, _fitted(pen, rest, "..." if pen.textlength(rest) > width else "", width)]


def _key(pen: Any, y: int, batch: dict[str, np.ndarray], fields: Shown) -> int:
    """Says which fields are drawn, and the masks' colours. Returns the height below."""
    views = [f"{name} ({batch[name].shape[1]})" for name in fields.images if name != "image"]
    drawn = {"Views": views, "Boxes": fields.boxes, "Masks": fields.masks}
    drawn["Aligned"] = [f"{k} ({'x'.join(map(str, batch[k].shape[1:3]))})" for k in fields.aligned]
    drawn["Caption"] = [fields.caption] if fields.caption and fields.images else []
    drawn["Groups"] = ["adjacent rows on one background"] * ("_group" in batch)
    if text := " ".join(f"{kind}: {', '.join(names)}." for kind, names in drawn.items() if names):
        pen.text((_GAP, y), _fitted(pen, printable(text), width=_WIDTH - 2 * _GAP), "black")
        y += _LINE
    ids = sorted({int(number) for name in fields.masks for number in np.unique(batch[name])})
    for place, number in enumerate(ids[:_LEGEND_CLASSES]):
        x, text = _GAP + place * 54, f"{number}, the fill" if number == FILL else str(number)
        is_cut = place == _LEGEND_CLASSES - 1 < len(ids) - 1
        text = f"{number}, {len(ids) - place - 1} more" if is_cut else text
        _legend_entry(pen, x, y, mask_colour(number), text)
    return y + _LINE * bool(ids)


def _legend_entry(pen: Any, x: int, y: int, colour: Any, text: str) -> None:
    pen.rectangle((x, y + 2, x + 10, y + 12), colour, "grey")
    pen.text((x + 16, y), text, "black")


def _chart(pen: Any, y: int, labels: np.ndarray, names: Sequence[str] | None, step: int) -> int:
    """Draws one stacked bar for each step from height `y` down, and returns the height below."""
    classes = np.unique(labels)
    hues = (np.arange(len(classes)) * 0.618 % 1).tolist()
    colours = [
        tuple(round(255 * c) for c in colorsys.hsv_to_rgb(h, 0.55, 0.9 - 0.2 * (i % 2)))
        for i, h in enumerate(hues)
    ]
    last = step + len(labels) - 1
    pen.text((_GAP, y), f"Share of each class in steps {step} to {last}", "black", font_size=16)
    y, width = y + 26, (_WIDTH - 2 * _GAP) / len(labels)
    for column, batch in enumerate(labels):
        present, counts = np.unique(np.searchsorted(classes, batch), return_counts=True)
        edges = y + _CHART * np.cumsum([0, *counts]) / len(batch)
        for place, top, bottom in zip(present, edges, edges[1:], strict=False):
            left = _GAP + column * width
            pen.rectangle((left, top, left + width - 3, bottom), colours[place])
    y += _CHART + _GAP
    if len(classes) > _LEGEND_CLASSES:
        pen.text((_GAP, y), f"{len(classes)} classes, lowest label at the top", "black")
        return y + _LINE
    for place, label in enumerate(classes):
        x, top = _GAP + place % _COLUMNS * (_CELL + _GAP), y + place // _COLUMNS * _LINE
        _legend_entry(pen, x, top, colours[place], _fitted(pen, class_name(names, label)))
    return y + -(-len(classes) // _COLUMNS) * _LINE
