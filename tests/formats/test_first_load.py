"""A first load decodes each image once, and its short cuts give what Pillow gives."""

import io
import os
import struct
import zlib

import numpy as np
import pytest
from image_support import assert_images, encode, picture, pillow
from PIL import Image

import jaxdata as jd
from jaxdata.codecs import images, records, small_pngs, tiles
from jaxdata.formats.indexing import writing


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def png(lines, width, colour=2, before=b"", between=b"", after=b"", height=None, depth=8):
    """A PNG of lines that start with their filter, with its data in two chunks."""
    header = struct.pack(">IIBBBBB", width, height or len(lines), depth, colour, 0, 0, 0)
    data = zlib.compress(lines.tobytes())
    body = chunk(b"IDAT", data[:5]) + between + chunk(b"IDAT", data[5:])
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + before + body + after + chunk(b"IEND", b"")
    )


def noise(height, line_bytes, seed=0):
    random = np.random.default_rng(seed)
    lines = random.integers(0, 256, (height, 1 + line_bytes), np.uint8)
    lines[:, 0] = (np.arange(height) + seed) % 5
    return lines


def put(folder, files, suffix="png"):
    folder.mkdir(exist_ok=True)
    for number, data in enumerate(files):
        (folder / f"{number:03}.{suffix}").write_bytes(data)
    return folder


def test_every_filter_gives_pillows_pixels():
    notes = chunk(b"gAMA", b"\0\0\xb1\x8f") + chunk(b"tEXt", b"date:create\0today")
    files = [
        png(noise(height, width * channels, seed), width, colour, before=notes)
        for height, width in ((1, 1), (7, 33), (128, 128))
        for channels, colour in ((1, 0), (3, 2))
        for seed in range(5)
    ]
    for data, found in zip(files, small_pngs.examine(files), strict=True):
        np.testing.assert_array_equal(found.pixels, pillow(data))
        assert found.record == images.examine("x", data).record and found.data is data


def test_what_is_unusual_or_damaged_is_left_to_pillow():
    lines, exif = noise(4, 12), Image.Exif()
    exif[0x0112] = 6
    sound, wrong_filter = png(lines, 4), lines.copy()
    wrong_filter[2, 0] = 5
    files = [
        png(lines, 4, after=chunk(b"eXIf", exif.tobytes()[6:])),
        png(lines, 4, before=chunk(b"gAMA", b"")),
        png(lines, 4, between=chunk(b"sRGB", b"\0")),
        png(lines, 4, height=5),
        png(lines, 4, height=3),
        png(wrong_filter, 4),
        png(noise(129, 128), 128, 0),
        *(sound[:size] for size in range(len(sound))),
        *(sound[:at] + bytes([sound[at] ^ 4]) + sound[at + 1 :] for at in range(len(sound))),
    ]
    *others, last = small_pngs.examine([*files, sound])
    assert last is not None and others == [None] * len(files)


@pytest.mark.parametrize("depth", [8, 16])
@pytest.mark.parametrize("field", ["mask", "depth"])
def test_a_mask_or_a_map_whose_last_lines_are_missing_is_damaged(tmp_path, field, depth):
    lines = np.pad(noise(3, depth // 2), [(0, 2), (0, 0)])
    whole, short = (png(x, 4, 0, height=5, depth=depth) for x in (lines, lines[:3]))
    image, *files = sorted(put(tmp_path, [png(noise(5, 12), 4), whole, short]).iterdir())
    given = [{"masks": [x]} if field == "mask" else {"images": {field: [x]}} for x in files]
    np.testing.assert_array_equal(jd.from_files([image], **given[0])[0][field][3:], 0)
    with pytest.raises(jd.DataError, match=r"002\.png is cut off or damaged"):
        jd.from_files([image], **given[1])


def test_files_are_read_with_the_stamps_that_python_gives(tmp_path):
    put(tmp_path, [b"small", bytes(1 << 16)])
    os.mkfifo(tmp_path / "pipe")
    names = ("000.png", "001.png", "pipe", "absent")
    stamps, data = zip(*small_pngs.read([bytes(tmp_path / n) for n in names]), strict=True)
    stat = (tmp_path / "000.png").stat()
    assert stamps[0] == [5, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino]
    assert data == (b"small", b"", b"", b"")


def test_small_images_of_any_kind_are_not_decoded_a_second_time(tmp_path, monkeypatch):
    exif = Image.Exif()
    exif[0x0112] = 6
    files = [encode(picture(8, 12, seed), "PNG") for seed in range(40)]
    files += [encode(picture(8, 12), kind) for kind in ("JPEG", "WEBP", "GIF")]
    files += [encode(picture(12, 8), kind, exif=exif) for kind in ("JPEG", "PNG")]
    files += [encode(picture(8, 12)[..., 0], kind) for kind in ("JPEG", "PNG")]
    files += [encode(picture(8, 12)[..., 0] * np.uint16(257), "PNG")]
    monkeypatch.setattr(writing, "_ROWS_PER_WRITE", 16)
    monkeypatch.setattr(records, "decode", None)
    folder = put(tmp_path / "data", files)
    for source in (jd.load(folder), jd.from_files(sorted(folder.iterdir()))):
        assert source.spec["image"].shape == (8, 12, 3)
        assert_images(source, files)
    files[3] = files[0]
    (folder / "003.png").write_bytes(files[0])
    assert_images(jd.load(folder), files)


def test_a_late_image_of_another_size_drops_the_pixels(tmp_path, monkeypatch, cache_dir):
    monkeypatch.setattr(writing, "_ROWS_PER_WRITE", 4)
    files = [encode(np.zeros((128 - (n == 5), 128, 3), np.uint8), "PNG") for n in range(12)]
    assert_images(jd.load(put(tmp_path, files)), files)
    assert sum(file.stat().st_size for file in cache_dir.rglob("*.bin")) < 128 * 128


def test_a_damaged_small_png_is_named_or_skipped(tmp_path):
    files = [encode(picture(8, 8, seed), "PNG") for seed in range(3)]
    put(tmp_path, [files[0], files[1][:60] + b"?" + files[1][61:], files[2]])
    with pytest.raises(jd.DataError, match=r"001\.png is cut off or damaged"):
        jd.load(tmp_path)
    assert_images(jd.load(tmp_path, skip_damaged=True), files[::2])


@pytest.mark.parametrize("max_side", [None, 1, 17, 64, 149])
def test_tiles_are_what_pillow_alone_would_make(max_side):
    random = np.random.default_rng(max_side)
    for shape in [(1, 1), (1, 150), (150, 1), (150, 150), *random.integers(2, 400, (25, 2))]:
        pixels = random.choice(np.uint8([0, 40, 255]), (*shape, 3))
        record, data, _ = tiles.encode_tiles(pixels, max_side, 90)
        assert max(record.height, record.width) == min(max(shape), max_side or 400)
        small = Image.fromarray(pixels).resize((record.width, record.height), Image.BICUBIC)
        padded = np.pad(small, [(0, 0), (0, -record.width % 16), (0, 0)], "edge")
        assert data == encode(padded, quality=90, subsampling="4:2:0", restart_marker_blocks=1)


def test_headers_tell_what_decoding_tells_of_awkward_images(real_data):
    files = [x for x in (real_data / "odd_images").rglob("*") if x.suffix in images.SUFFIXES]
    assert len(files) > 50
    for data in (file.read_bytes() for file in files):
        whole = images.examine("x", data, kept_pixels=records.MAX_PIXELS)
        header = images.examine_header("x", data)
        assert header.record[2:4] == whole.record[2:4]
        pixels = images.examine_rest("x", header.data, header.record, True)
        np.testing.assert_array_equal(pixels, records.decode(whole.record, whole.data, "x"))
        np.testing.assert_array_equal(pixels, whole.pixels)
        if Image.open(io.BytesIO(data)).format == "JPEG":
            np.testing.assert_array_equal(pixels, pillow(data))
