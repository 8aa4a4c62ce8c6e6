"""Masks as data: unusual files, the writer, and packs."""

import struct
import zlib

import numpy as np
import pytest
from image_support import encode, picture, write
from PIL import Image, ImageOps
from support import assert_rows

import jaxdata as jd
from jaxdata.cli.main import main


def ids_of(height, width, dtype=np.uint8):
    return np.random.default_rng(height).integers(0, np.iinfo(dtype).max, (height, width), dtype)


def turned(code):
    exif = Image.Exif()
    exif[0x0112] = code
    return exif


def deep_rgb_png(values):
    """A PNG of uint16 `[H, W, 3]`, which Pillow cannot write."""
    header = struct.pack(">IIBBBBB", values.shape[1], values.shape[0], 16, 2, 0, 0, 0)
    lines = zlib.compress(b"".join(b"\0" + line.astype(">u2").tobytes() for line in values))
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (b"IHDR" + header, b"IDAT" + lines, b"IEND")
    )


@pytest.fixture
def read(tmp_path):
    """Reads the bytes of a file as the mask of an image of 40x90 pixels."""

    def read(data):
        (tmp_path / "mask").write_bytes(data)
        return jd.from_files([write(tmp_path / "a.jpg")], masks=[tmp_path / "mask"])[0]["mask"]

    return read


@pytest.fixture
def pack(tmp_path):

    def pack(source, *flags):
        jd.save(source, tmp_path / "saved")
        main(["pack", f"--data={tmp_path}/saved", f"--out={tmp_path}/pack", *flags])
        return jd.load(tmp_path / "pack")

    return pack


def test_unusual_files_keep_their_class_ids(read):
    ids, wide = ids_of(40, 90), ids_of(40, 90, np.uint16)
    for data, expected in [
        (encode(ids > 99, "PNG"), (ids > 99).astype(np.uint8)),
        (encode(ids, "WEBP", lossless=True), ids),
        (encode(ids, "BMP"), ids),
        (encode(wide.astype(np.int32), "TIFF"), wide),
        (deep_rgb_png(np.dstack([wide] * 3)), wide),
    ]:
        np.testing.assert_array_equal(read(data), expected, strict=True)


def test_files_whose_class_ids_are_lost_or_unknown_are_refused(read):
    ids, sound = ids_of(40, 90), encode(ids_of(40, 90), "PNG")
    for data, message in [
        (encode(ids, "WEBP"), "is a lossy WebP.*Save the class ids"),
        (encode(ids, "TIFF", compression="jpeg"), "is a JPEG"),
        (encode(np.dstack([ids * 0, ids]), "PNG"), "differs only in its transparency"),
        (deep_rgb_png(np.dstack([ids, ids, ids // 2])), "is in colour without a palette"),
        (encode(ids.astype(np.int32) - 1, "TIFF"), "holds int32 from -1 to 253.*0 to 65535"),
        (sound[:-16] + bytes(4) + sound[-12:], "is cut off or damaged"),
    ]:
        with pytest.raises(jd.DataError, match=f"/mask {message}"):
            read(data)


@pytest.mark.parametrize("code", range(2, 9))
def test_a_mask_follows_every_orientation_into_a_pack(tmp_path, pack, code):
    ids = ids_of(150, 120)
    (tmp_path / "a.jpg").write_bytes(encode(picture(150, 120), exif=turned(code)))
    (tmp_path / "a.png").write_bytes(encode(ids, "PNG"))
    (tmp_path / "turned.png").write_bytes(encode(ids, "PNG", exif=turned(code)))
    upright = np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / "turned.png")))
    data = jd.from_files(
        [tmp_path / "a.jpg"] * 2, masks=[tmp_path / "a.png", tmp_path / "turned.png"]
    )
    assert_rows(data["mask"], [upright] * 2)
    assert_rows(pack(data, "--max_side=50")["mask"], [upright[1::3, 1::3]] * 2)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_the_writer_takes_files_and_arrays_and_a_pack_shrinks_them(tmp_path, pack, dtype):
    sizes = [(200, 131), (33, 64), (77, 300)]
    photos, ids = [encode(picture(*s)) for s in sizes], [ids_of(*s, dtype) for s in sizes]
    with jd.writer(tmp_path / "out") as out:
        out.append(mask=[encode(ids[0], "PNG"), ids[1]], image=photos[:2])
    with jd.writer(tmp_path / "out") as out:
        out.append(image=photos[2:], mask=ids[2][None])
    data = jd.load(tmp_path / "out")
    assert_rows(data["mask"], ids)
    packed = pack(data, "--max_side=64")
    assert packed.sizes.tolist() == [[64, 42], [33, 64], [16, 64]]
    assert packed.spec["mask"] == data.spec["mask"] == ((None, None), dtype)
    for found, whole, (height, width) in zip(packed["mask"], ids, packed.sizes, strict=True):
        # The box is moved a little, so that Pillow takes the later pixel where a centre is a tie.
        box = (1e-3, 1e-3, *whole.shape[::-1])
        wide = Image.fromarray(whole.astype(np.int32))
        np.testing.assert_array_equal(found, wide.resize((width, height), Image.NEAREST, box))


def test_the_writer_refuses_a_bad_mask_and_goes_on(tmp_path):
    photo, ids = encode(picture(20, 30)), ids_of(20, 30)
    with jd.writer(tmp_path) as out:
        out.append(image=[photo], mask=[ids])
        for mask, message in [
            (ids.T, "'mask' in row 1 .* is 30x20 pixels, but its image in that row is 20x30"),
            (encode(picture(20, 30), "PNG"), "row 1 .* in colour without a palette"),
            (b"junk", "row 1 .* damaged"),
            (ids / 2, "row 1 .* holds float64"),
            (ids_of(20, 30, np.uint16), "is uint16.* in the batch, but uint8"),
        ]:
            with pytest.raises(jd.DataError, match=message):
                out.append(image=[photo] * 2, mask=[ids, mask])
        out.append(image=[photo], mask=[ids + 1])
    assert_rows(jd.load(tmp_path)["mask"], [ids, ids + 1])


def test_a_pack_shrinks_the_arrays_that_have_an_integer_for_each_pixel(pack):
    ids, grid = ids_of(30, 60).astype(np.int32)[None], np.ones((1, 4, 4), np.int32)
    data = jd.from_arrays(image=[picture(30, 60)], parts=ids, seen=ids[..., None] > 9, grid=grid)
    row = pack(data, "--max_side=20")[0]
    np.testing.assert_array_equal(row["parts"], ids[0, 1::3, 1::3])
    np.testing.assert_array_equal(row["seen"], ids[0, 1::3, 1::3] > 9)
    np.testing.assert_array_equal(row["grid"], grid[0], strict=True)
    with pytest.raises(SystemExit, match="'parts' of .*, row 0, holds int32 from -1 "):
        pack(data.with_fields(parts=ids - 1), "--max_side=20")
