"""Reads all 16 bits of an image's values, of which Pillow keeps only 8 for colour images."""

import io
import re
import sys
from typing import Any

import numpy as np
from PIL import Image

# Pillow's name for 16-bit colour ends in its byte order: big-endian, little-endian or native.
_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")
_REVERSED = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def read(image: Image.Image, data: bytes) -> np.ndarray | None:
    """Returns the values `[H, W, C]` of a 16-bit image, or None for any other image.

    `image` is the opened file, and `data` is its content. Of 2 or 4 channels, the last is alpha.
    """
    if image.mode.startswith("I"):
        return np.asarray(image)[..., None]
    if image.format not in ("PNG", "TIFF", "PPM"):
        return None
    again: Any = Image.open(io.BytesIO(data), formats=[image.format])
    first, (width, height) = again.tile[0], image.size
    if first.codec_name == "ppm" and first.args == ("RGB", 65535):
        return np.frombuffer(data, ">u2", height * width * 3, first.offset).reshape(height, -1, 3)
    if first.args == "LA;16B":  # These four bytes of a pixel can pass for four channels.
        again.tile = [first._replace(args="RGBA")]
        return np.asarray(again).view(">u2")
    # Pillow keeps each value's high byte. Told the opposite byte order, it keeps the low one.
    for place, tile in enumerate(again.tile):
        mode, *rest = tile.args if isinstance(tile.args, tuple) else [tile.args]
        if not (colour := _COLOUR.fullmatch(str(mode))):
            return None
        again.tile[place] = tile._replace(args=(colour[1] + _REVERSED[colour[2]], *rest))
    return np.asarray(image).astype(np.uint16) << 8 | np.asarray(again)
