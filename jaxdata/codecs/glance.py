"""Checks images by their markers and checksums alone, in about a hundredth of a decode's time."""

import ctypes
from collections.abc import Sequence

import numpy as np
from zlib_ng import zlib_ng

from jaxdata.codecs import images, native, png_metadata
from jaxdata.codecs.records import JPEG, MAX_PIXELS, Record


def jpeg_records(files: Sequence[bytes | memoryview]) -> np.ndarray:
    """Returns the `Record` of each ordinary JPEG as int64 `[N, 8]`. Others get the height 0.

    A JPEG that is cut off, or that has stray markers or blank bytes in its data, is not ordinary.
    The orientation is 0 for those, and also where only Pillow can tell it.
    """
    sizes, found = np.array(list(map(len, files)), np.int64), np.zeros((len(files), 3), np.int32)
    pointers = np.array([np.frombuffer(x, np.uint8).ctypes.data for x in files], np.uintp)
    native.library().glance_at_jpegs(
        ctypes.c_int64(len(files)), pointers.ctypes, sizes.ctypes, found.ctypes
    )
    stored, orientation = found[:, :2], found[:, 2]
    stored[(stored.prod(1, np.int64) > MAX_PIXELS) | (stored.max(1) > images.MAX_SIDE)] = 0
    records = np.zeros((len(files), len(Record._fields)), np.int64)
    records[:, 1], records[:, 4], records[:, 5] = sizes, JPEG, orientation
    records[:, 2:4] = np.where(orientation[:, None] > 4, stored[:, ::-1], stored)
    return records


def is_intact(data: bytes) -> bool:
    """Tells whether a file is an ordinary JPEG, a WebP of its stated length, or a whole PNG."""
    if data[8:12] == b"WEBP":
        return int.from_bytes(data[4:8], "little") == len(data) - 8
    if not data.startswith(png_metadata.SIGNATURE):
        return bool(jpeg_records([data])[0, 2])
    view = memoryview(data)
    for kind, at, _, end in png_metadata.chunks(data):
        if zlib_ng.crc32(view[at + 4 : end - 4]).to_bytes(4, "big") != view[end - 4 : end]:
            return False
        if kind == b"IEND":
            return True
    return False
