"""Encodes JPEGs in tiles, so that a crop needs to decode only the tiles beneath it."""

import os
import tempfile
from typing import IO

import numpy as np
from PIL import Image

from jaxdata.codecs import native, records
from jaxdata.codecs.records import TILED_JPEG, EncodedImage, Record

TILE = 16  # The side of JPEG's coding unit, with chroma at half the resolution.


def encode_tiles(
    pixels: np.ndarray, max_side: int | None, quality: int, scale: int = 1
) -> EncodedImage:
    """Encodes RGB `[H, W, 3]` as a JPEG that has a restart marker after every tile.

    The width is padded to whole tiles. An image is first shrunk to its `shrunk_size`.
    """
    height, width = shrunk_size(pixels.shape[0], pixels.shape[1], max_side, scale)
    padded = shrunk_and_padded(pixels, height, width)
    image = Image.frombuffer("RGBX", padded.shape[1::-1], padded, "raw", "RGBX", 0, 1)
    # Huffman codes that are made for the image would save 4% of the bytes, in thrice the time.
    with _scratch_file() as out:
        image.save(out, "JPEG", quality=quality, subsampling="4:2:0", restart_marker_blocks=1)
        out.seek(0)
        data = out.read()
    return EncodedImage.of(Record(0, len(data), height, width, TILED_JPEG), data)


def shrunk_size(height: int, width: int, max_side: int | None, scale: int = 1) -> tuple[int, int]:
    """Returns the size that a pack gives an image, or a field of `scale` times an image's size."""
    if not max_side or (longer := max(height, width)) <= scale * max_side:
        return height, width
    height, width = (scale * max(1, round(side * max_side / longer)) for side in (height, width))
    return height, width


def shrunk_jpeg(record: Record, data: bytes, max_side: int) -> np.ndarray | None:
    """Shrinks a JPEG from a half to an eighth of its size, while that is twice the result's.

    Gives upright pixels, or None if it shrinks too little for that or may be damaged.
    """
    stored = (record.height, record.width)[:: -1 if record.orientation > 4 else 1]
    height, width = shrunk_size(stored[0], stored[1], max_side)
    shift = min(3, min(stored[0] // height, stored[1] // width).bit_length() - 2)
    pixels = records.clean_jpeg(data, shift) if shift > 0 else None
    if pixels is None or pixels.shape[:2] != tuple(-(-side >> shift) for side in stored):
        return None
    shrunk = _padded(pixels, stored, 2**shift, height, width)
    return records.upright(shrunk[:, :width, :3], record.orientation)


def shrunk_and_padded(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Shrinks RGB as Pillow's bicubic resize does, to `[height, whole tiles, 4]`."""
    # Pillow's versions disagree on which axis of a tall image comes first, so it keeps those.
    if pixels.shape[0] - height > 2 * (pixels.shape[1] - width):
        pixels = np.asarray(
            Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC)
        )
    return _padded(np.ascontiguousarray(pixels), pixels.shape[:2], 1, height, width)


def _padded(
    rgb: np.ndarray, stored: tuple[int, ...], factor: int, height: int, width: int
) -> np.ndarray:
    """Runs `shrink.c` on an image of the size `stored`, which has been reduced by `factor`."""
    assert rgb.dtype == np.uint8 and rgb.shape[2:] == (3,)
    assert 0 < height <= rgb.shape[0] and 0 < width <= rgb.shape[1]
    padded = np.empty((height, width + -width % TILE, 4), np.uint8)
    sizes = (height, width, padded.shape[1], factor)
    if not native.library().shrink_and_pad(rgb.ctypes, *stored, padded.ctypes, *sizes):
        raise MemoryError(f"There is no memory to shrink an image of {rgb.shape[:2]} pixels.")
    return padded


def _scratch_file() -> IO[bytes]:
    """Opens a real file, since only with one does Pillow encode without the interpreter lock."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("jaxdata"), "w+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)
