"""Transparent and 16-bit images in a folder or a zip."""

import struct
import zlib

import numpy as np
import pytest
from folder_support import greys, put, quiet_load
from image_support import encode

import jaxdata as jd


def test_transparent_pixels_lie_on_the_background(made):
    path = made({"0.png": encode(np.zeros((4, 4, 4), np.uint8), "PNG")})
    assert (greys(jd.load(path)), greys(jd.load(path, background=40))) == ([255], [40])


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_twelve_bits_in_sixteen(made, caplog, kind):
    values = np.linspace(0, 4095, 64).astype(np.uint16).reshape(8, 8)
    path = made({"a.png": encode(values, kind), "dark.png": encode(values // 9, kind)})
    with pytest.raises(jd.DataError, match="above 4,095.*bits=12.*bits=16"):
        jd.load(path)
    for bits, step in ((12, 16), (16, 256)):
        found = quiet_load(caplog, path, bits=bits)["image"][..., 0]
        np.testing.assert_array_equal(found, [values // step, values // 9 // step])
    made({"full.png": encode(values * 16, kind)})
    assert len(quiet_load(caplog, path)) == 3
    made({"b.png": encode(values, kind)})
    assert len(quiet_load(caplog, path)) == 4
    with pytest.raises(jd.DataError, match="full.png.* holds the value 65,520.*bits=12"):
        jd.load(path, bits=12, skip_damaged=True)


def test_twelve_bits_of_colour(tmp_path, caplog):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    values = np.linspace(0, 4095, 60).astype(">u2").reshape(4, 5, 3)
    header = b"IHDR" + struct.pack(">IIBBBBB", 5, 4, 16, 2, 0, 0, 0)
    rows = b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in values))
    put(tmp_path, {"a.png": b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, [header, rows, b"IEND"]))})
    with pytest.raises(jd.DataError, match="above 4,095"):
        jd.load(tmp_path)
    np.testing.assert_array_equal(quiet_load(caplog, tmp_path, bits=12)["image"][0], values // 16)
