"""Reads and decodes small PNGs by the dozen, in C and without the interpreter lock.

For an image of a few kilobytes, Pillow spends longer in Python than in its decoder, and threads
then only wait for each other.
"""

import collections
import ctypes
import re
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdata.codecs import native
from jaxdata.codecs.records import PNG, SMALL_PIXELS, Examined, Record

_MOST_BYTES = 64 << 10
# The signature and the header of a PNG of 8-bit grey or RGB pixels, without interlacing.
_PLAIN = re.compile(rb"\x89PNG\r\n\x1a\n\0\0\0\rIHDR(.{8})\x08[\0\2]\0\0\0", re.DOTALL)


def read(paths: Sequence[bytes]) -> list[tuple[list[int], bytes]]:
    """Returns each file's size, mtime, ctime and inode, with its bytes.

    A file that is large or cannot be read has no bytes, and the numbers then mean nothing.
    """
    data, stamps = np.empty((len(paths), _MOST_BYTES), np.uint8), np.zeros((len(paths), 4), "i8")
    native.library().read_files(
        len(paths), _pointers(paths), _MOST_BYTES, data.ctypes, stamps.ctypes
    )
    return [(x, data[n, : max(x[0], 0)].tobytes()) for n, x in enumerate(stamps.tolist())]


def examine(
    files: Sequence[bytes], kept_pixels: int = SMALL_PIXELS, most_pixels: int = SMALL_PIXELS
) -> list[Examined | None]:
    """Gives what `images.examine` would for each plain and sound PNG of `most_pixels`, or None."""
    by_size = collections.defaultdict(list)
    for place, data in enumerate(files):
        if header := _PLAIN.match(data):
            by_size[header[1]].append(place)
    found: list[Examined | None] = [None] * len(files)
    for size, places in by_size.items():
        width, height = struct.unpack(">II", size)
        if not 0 < width * height <= most_pixels:
            continue
        pngs = [files[place] for place in places]
        sizes, sound = np.array(list(map(len, pngs)), np.int64), np.zeros(len(pngs), bool)
        pixels = np.empty((len(pngs), height, width, 3), np.uint8)
        arrays = sizes.ctypes, pixels.ctypes, sound.ctypes
        native.library().decode_pngs(len(pngs), _pointers(pngs), *arrays)
        for place, data, image, is_sound in zip(places, pngs, pixels, sound.tolist(), strict=True):
            if is_sound:
                kept = image if width * height <= kept_pixels else None
                found[place] = Examined(Record(0, len(data), height, width, PNG), data, kept)
    return found


def _pointers(items: Sequence[bytes]) -> Any:
    return (ctypes.c_char_p * len(items))(*items)
