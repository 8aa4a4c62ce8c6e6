"""Transparency, bit depth, palettes and huge images mean the same in every format."""

import io
import re
import struct
import zlib

import numpy as np
import pytest
from image_support import encode, picture
from PIL import Image
from shard_support import write_samples, write_zip
from support import needs_tensorflow, python

import jaxdata as jd
from jaxdata import ops
from jaxdata.cli.main import main
from jaxdata.codecs import images
from jaxdata.data.masks import uses_as_class

FORMATS = ["files", "folder", "zip", "tar", "parquet"]
RGB = picture(6, 8)
ALPHA = np.linspace(0, 255, 48).astype(np.uint8).reshape(6, 8)
RAMP = np.linspace(0, 4095, 48).astype(np.uint16).reshape(6, 8)


def written(folder, files, suffix="png"):
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{n}.{suffix}" for n in range(len(files))]
    for path, data in zip(paths, files, strict=True):
        path.write_bytes(data)
    return paths


def loaded(kind, folder, files, masks=None, **options):
    """A source of these image files, and perhaps masks, in one kind of container."""
    if kind == "files":
        masks = masks and written(folder / "masks", masks)
        return jd.from_files(written(folder / "d", files), masks=masks, **options)
    options |= {"masks": ["mask"]} if masks else {}
    if not (path := folder / f"d.{kind}").exists():
        if kind == "folder":
            written(path, files)
        elif kind == "zip":
            write_zip(path, {f"{c}/{n}.png": data for c in "ab" for n, data in enumerate(files)})
        elif kind == "tar":
            write_samples(path, files, **({"mask.png": masks} if masks else {}))
        else:
            import pyarrow.parquet

            columns = {"image": files} | ({"mask": masks} if masks else {})
            cells = {k: [{"bytes": data} for data in x] for k, x in columns.items()}
            pyarrow.parquet.write_table(pyarrow.table(cells | {"label": [0] * len(files)}), path)
    return jd.load(path, **options | ({"masks": ["mask.png"]} if masks and kind == "tar" else {}))


def saved(image, kind="PNG", **options):
    image.save(out := io.BytesIO(), kind, **options)
    return out.getvalue()


def raw_png(lines, width, depth, colour, transparent=b""):
    """A PNG of a kind that Pillow does not write."""

    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    head = chunk(b"IHDR", struct.pack(">IIBBBBB", width, len(lines), depth, colour, 0, 0, 0))
    head += chunk(b"tRNS", transparent) if transparent else b""
    data = zlib.compress(b"".join(b"\0" + line.tobytes() for line in lines))
    return b"\x89PNG\r\n\x1a\n" + head + chunk(b"IDAT", data) + chunk(b"IEND", b"")


def deep_png(*channels, transparent=b""):
    colour = {1: 0, 2: 4, 3: 2, 4: 6}[len(channels)]
    return raw_png(np.dstack(channels).astype(">u2"), 8, 16, colour, transparent)


def with_palette(ids, colours):
    image = Image.fromarray(np.asarray(ids, np.uint8))
    image.putpalette(np.ravel(colours).tolist())
    return image


def transparent_files():
    """Each kind of file with transparency, with the colours and the alpha that it holds."""
    grey, rgba, keyed = np.dstack([ALPHA[::-1]] * 3), np.dstack([RGB, ALPHA]), RGB.copy()
    keyed[0] = (1, 2, 3)
    top_clear = np.repeat([0, 255, 255, 255, 255, 255], 8).reshape(6, 8)
    indexed = with_palette(np.arange(48).reshape(6, 8), RGB)
    first_clear = np.where(np.arange(48).reshape(6, 8) == 0, 0, 255)
    deep, nibbles = keyed.astype(np.uint16) * 257, np.full((6, 4), 0x55, np.uint8)
    nibbles[0] = 0x33
    return [
        (encode(rgba, "PNG"), RGB, ALPHA),
        (encode(rgba, "TIFF"), RGB, ALPHA),
        (encode(rgba, "WEBP", lossless=True, exact=True), RGB, ALPHA),
        (encode(np.dstack([grey[..., 0], ALPHA]), "PNG"), grey, ALPHA),
        (saved(indexed, transparency=ALPHA.tobytes()), RGB, ALPHA),
        (saved(indexed, "GIF", transparency=0), RGB, first_clear),
        (encode(keyed, "PNG", transparency=(1, 2, 3)), keyed, top_clear),
        (encode(ALPHA, "PNG", transparency=0), np.dstack([ALPHA] * 3), first_clear),
        (deep_png(*deep.transpose(2, 0, 1), transparent=b"\1\1\2\2\3\3"), keyed, top_clear),
        (deep_png(*rgba.transpose(2, 0, 1) * np.uint16(257)), RGB, ALPHA),
        (deep_png(grey[..., 0] * np.uint16(257), ALPHA * np.uint16(257)), grey, ALPHA),
        (raw_png(nibbles, 8, 4, 0, b"\0\3"), np.dstack([nibbles.repeat(2, 1)] * 3), top_clear),
    ]


def on(background, colours, alpha):
    share = alpha[..., None] / 255
    return colours if background is None else np.rint(colours * share + (1 - share) * background)


@pytest.mark.parametrize("check", ["full", "headers"])
@pytest.mark.parametrize("kind", FORMATS)
def test_transparent_pixels_are_blended_on_the_background(tmp_path, kind, check):
    files, colours, alphas = zip(*transparent_files(), strict=True)
    for options in ({}, {"background": 0}, {"background": [9, 80, 200]}, {"background": None}):
        source = loaded(kind, tmp_path, files[:10], check=check, **options)
        for row in range(10):
            expected = on(options.get("background", 255), colours[row], alphas[row])
            np.testing.assert_array_equal(source[row]["image"], expected, f"{row}, {options}")


def test_written_files_are_blended_on_white(tmp_path):
    files, colours, alphas = zip(*transparent_files(), strict=True)
    jd.save([{"image": list(files)}], tmp_path)
    for found, *parts in zip(jd.load(tmp_path)["image"], colours, alphas, strict=True):
        np.testing.assert_array_equal(found, on(255, *parts))


@needs_tensorflow
def test_a_stream_blends_a_png_that_its_own_decoder_could_read(tmp_path):
    keyed = picture(130, 140)
    keyed[:60] = 0
    paths = written(tmp_path, [encode(keyed, "PNG", transparency=(0, 0, 0))])
    pipeline = jd.Pipeline(jd.from_files(paths), batch_size=1, host=[ops.resize((130, 140))])
    with pipeline.as_numpy() as stream:
        assert (next(stream)["image"][0, :60] == 255).all()


@pytest.mark.parametrize("background", [256, -1, (1, 2), "white", 0.5, True])
def test_a_background_that_is_no_colour_is_refused(tmp_path, background):
    with pytest.raises((ValueError, TypeError), match="background must be"):
        loaded("files", tmp_path, [encode(RGB)], background=background)


def suggested_bits(call):
    with pytest.raises((jd.DataError, SystemExit), match="bits=") as caught:
        call()
    return [int(bits) for bits in re.findall(r"(?:Pass|, or|paths,) bits=(\d+)", str(caught.value))]


@pytest.mark.parametrize("check", ["full", "headers"])
@pytest.mark.parametrize("kind", FORMATS)
def test_twelve_bits_in_sixteen_are_refused_with_fixes_that_work(tmp_path, kind, check):
    def load(**options):
        return loaded(kind, tmp_path, files, check=check, **options)

    files = [encode(RAMP // 8, "PNG"), encode(RAMP, "PNG"), encode(RGB, "PNG")]
    assert suggested_bits(load) == [12, 16]
    for bits in (12, 16):
        np.testing.assert_array_equal(load(bits=bits)[1]["image"][..., 0], RAMP >> bits - 8)
    assert suggested_bits(lambda: load(bits=10)) == [12]


@pytest.mark.parametrize("kind", FORMATS)
def test_dark_images_beside_a_bright_one_have_sixteen_bits(tmp_path, kind):
    source = loaded(kind, tmp_path, [encode(RAMP, "PNG")] * 2 + [encode(RAMP * 16, "PNG")])
    assert [source[row]["image"].max() for row in range(3)] == [15, 15, 255]


@pytest.mark.parametrize("kind", FORMATS)
def test_one_stuck_pixel_does_not_turn_twelve_bits_black(tmp_path, kind):
    stuck = np.where(RAMP == 0, 65535, RAMP).astype(np.uint16)
    files = [encode(stuck, "PNG")] + [encode(RAMP, "PNG")] * 11
    (bits,) = suggested_bits(lambda: loaded(kind, tmp_path, files))
    assert loaded(kind, tmp_path, files, bits=bits)[0]["image"][0, 0, 0] == 255


@pytest.mark.parametrize(
    "data",
    [
        encode(RAMP, "TIFF"),
        deep_png(RAMP, RAMP, RAMP),
        deep_png(RAMP, np.full_like(RAMP, 65535)),
        b"P5 8 6 65535\n" + RAMP.astype(">u2").tobytes(),
        b"P6 8 6 65535\n" + RAMP.repeat(3).astype(">u2").tobytes(),
    ],
    ids=["tiff", "rgb", "grey and alpha", "pgm", "ppm"],
)
def test_every_kind_of_deep_file_is_judged(tmp_path, data):
    assert suggested_bits(lambda: loaded("files", tmp_path, [data])) == [12, 16]
    found = loaded("files", tmp_path, [data], bits=12)[0]["image"]
    np.testing.assert_array_equal(found, np.dstack([RAMP >> 4] * 3))


@pytest.mark.parametrize("shift", [-1000, 70_000])
def test_values_outside_sixteen_bits_are_not_clipped(tmp_path, shift):
    with pytest.raises(jd.DataError, match=f"0.png has values from {shift:,} to"):
        loaded("files", tmp_path, [encode(RAMP.astype(np.int32) + shift, "TIFF")])


def test_a_pack_and_a_writer_name_bits_too(tmp_path):
    paths = written(tmp_path / "data", [encode(RAMP, "PNG")])
    command = ["pack", f"--data={tmp_path / 'data'}", f"--out={tmp_path / 'pack'}"]
    with pytest.raises(SystemExit, match="to pack: ") as caught:
        main(command)
    main([*command, re.search(r"--bits=\d+", str(caught.value))[0]])
    with jd.writer(tmp_path / "rows") as out:
        (bits,) = suggested_bits(lambda: out.append(image=[paths[0].read_bytes()]))
    jd.save(jd.from_files(paths, bits=bits), tmp_path / "saved")
    for name in ("pack", "saved"):
        np.testing.assert_array_equal(jd.load(tmp_path / name)[0]["image"][..., 0], RAMP >> 4)


BLACK, RED, GREEN, WHITE = (0, 0, 0), (200, 0, 0), (0, 200, 0), (255, 255, 255)


def mask(ids, colours=None):
    ids = np.resize(np.array(ids, np.uint8), (6, 8))
    return saved(with_palette(ids, colours)) if colours else encode(ids, "PNG")


CLASHES = {
    "an id has two colours": [mask([0, 1], [BLACK, RED]), mask([0, 1], [BLACK, GREEN])],
    "a colour has two ids": [mask([0, 1], [BLACK, RED]), mask([0, 2], [BLACK, GREEN, RED])],
    "one was optimized": [mask([0, 255]), mask([0, 1], [BLACK, WHITE])],
    "one has one bit": [mask([0, 255]), encode(ALPHA > 9, "PNG")],
}


@pytest.mark.parametrize("masks", CLASHES.values(), ids=CLASHES)
@pytest.mark.parametrize("kind", ["files", "tar", "parquet"])
def test_masks_whose_palettes_clash_are_refused(tmp_path, kind, masks):
    with pytest.raises(jd.DataError, match="palettes clash: class .* with one palette"):
        loaded(kind, tmp_path, [encode(RGB)] * 2, masks)


def test_a_writer_refuses_a_palette_that_clashes_with_an_earlier_batch(tmp_path):
    first, second = CLASHES["an id has two colours"]
    with jd.writer(tmp_path) as out:
        with pytest.raises(jd.DataError, match="palettes clash"):
            out.append(image=[encode(RGB)] * 2, mask=[second, first])
        out.append(image=[encode(RGB)], mask=[first])
        with pytest.raises(jd.DataError, match="palettes clash"):
            out.append(image=[encode(RGB)], mask=[second])
    assert len(jd.load(tmp_path)) == 1


def test_palettes_that_agree_on_the_classes_in_use_load(tmp_path):
    shared = [BLACK, RED, BLACK, GREEN]
    ids = [[0, 1], [2, 3], [0, 1], [1, 3]]
    masks = list(map(mask, ids, [shared, shared, [BLACK, RED, BLACK, WHITE], None]))
    source = loaded("files", tmp_path, [encode(RGB)] * 4, masks)
    assert [np.unique(found).tolist() for found in source["mask"]] == ids


@pytest.mark.parametrize("colours", [[RED, BLACK, GREEN], [BLACK] * 3])
def test_grey_masks_load_beside_a_palette_that_only_shows_their_ids(tmp_path, colours):
    source = loaded("files", tmp_path, [encode(RGB)] * 2, [mask([0, 1], colours), mask([0, 2])])
    assert [np.unique(found).tolist() for found in source["mask"]] == [[0, 1], [0, 2]]


def npy(array):
    np.save(out := io.BytesIO(), array)
    return out.getvalue()


def test_masks_load_from_npy_files(tmp_path):
    arrays = [
        ALPHA.astype(np.int64),
        RAMP.T.copy().T,
        ALPHA > 9,
        ALPHA[None] * 1.0,
        ALPHA[..., None],
    ]
    source = loaded("files", tmp_path, [encode(RGB)] * 5, list(map(npy, arrays)))
    np.testing.assert_array_equal(source["mask"], [x.reshape(6, 8) for x in arrays])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (npy(ALPHA / 255), "holds float64 from 0.0 to 1.0"),
        (npy(ALPHA - np.int32(1)), "holds int32 from -1"),
        (npy(RGB), r"is uint8 \[6, 8, 3\]"),
        (npy(ALPHA.T), "is 8x6 pixels"),
        (npy(ALPHA)[:-5], "not a sound array"),
        (npy(ALPHA.astype(object)), "not a sound array"),
    ],
    ids=range(6),
)
def test_an_npy_file_without_class_ids_is_refused(tmp_path, data, message):
    with pytest.raises(jd.DataError, match=message):
        loaded("files", tmp_path, [encode(RGB)], [data])


@pytest.mark.parametrize(
    ("ids", "is_class"),
    [
        ([0, 255], True),
        ([0, 128, 255], True),
        ([0, 3, 90, 254, 255], True),
        ([0, 1, 255], False),
        ([0, 15, 181, 255], False),
        ([0, 1], False),
    ],
)
def test_255_is_told_from_a_mark_for_pixels_to_ignore(tmp_path, ids, is_class):
    planes = np.zeros((100, 6, 8), np.uint8)
    planes[37] = np.resize(ids, (6, 8))  # As in a set of defects, nearly all masks are blank.
    masks = [encode(plane, "PNG") for plane in planes]
    files = loaded("files", tmp_path, [encode(RGB)] * 100, masks)
    jd.save([{"image": [encode(RGB)] * 100, "mask": masks}], tmp_path / "encoded")
    for source in (files, jd.load(tmp_path / "encoded")):
        assert uses_as_class(source, "mask", 255) == is_class


@pytest.mark.parametrize(
    ("usual", "rare", "is_class"),
    [
        ([0], [0, 255], True),
        ([0], [255], True),
        ([0, 128], [0, 128, 255], True),
        (range(300, 320), [0, 7], True),
        ([0, 300, 26_001], [0, 7], False),
        ([255], [0, 4, 255], False),
        ([0], [0, 1], False),
    ],
)
def test_one_mask_among_thousands_settles_the_fill(tmp_path, usual, rare, is_class):
    planes = np.resize(np.array(usual, np.uint16), (3000, 48))
    planes = np.random.default_rng(0).permuted(planes, axis=1).reshape(-1, 6, 8)
    planes[1234] = np.resize(rare, (6, 8))
    source = jd.from_arrays(image=np.zeros((3000, 6, 8, 3), np.uint8), mask=planes)
    assert uses_as_class(source, "mask", 255) == is_class


def test_a_filled_mask_is_found_though_its_file_is_no_longer_than_the_blank_ones(tmp_path):
    blank, spot = np.zeros((2, 6, 8), np.uint8)
    spot[2, 2] = 255
    masks = [saved(Image.fromarray(x), compress_level=0) for x in (blank, spot)]
    rows = {"image": [encode(RGB)] * 200, "mask": [masks[row == 77] for row in range(200)]}
    jd.save([rows], tmp_path)
    with pytest.raises(jd.DataError, match="pads the mask 'mask' with 255"):
        jd.Pipeline(jd.load(tmp_path), batch_size=2, masks=["mask"], host=[ops.pad_crop(2)])


@pytest.mark.programs
def test_only_an_unusual_format_imports_all_of_pillows_plugins(tmp_path):
    program = """if True:
        import sys, jaxdata as jd
        for path in sys.argv[1:]:
            jd.from_files([path])
            print("PIL.IcoImagePlugin" in sys.modules)
    """
    paths = [written(tmp_path, [encode(RGB, kind)], kind)[0] for kind in ("JPEG", "TIFF")]
    assert python("-c", program, *paths).stdout.split() == ["False", "True"]


@pytest.mark.parametrize("flags", [[], ["--skip_damaged"]])
@pytest.mark.parametrize("kind", ["folder", "tar"])
def test_a_pack_shrinks_images_that_a_load_refuses(tmp_path, monkeypatch, kind, flags):
    monkeypatch.setattr(images, "MAX_PIXELS", 50_000)
    smooth = Image.fromarray(RGB).resize((400, 300), Image.Resampling.BICUBIC)
    files = [saved(smooth, "JPEG", quality=95), saved(smooth), encode(RGB)]
    with pytest.raises(jd.DataError, match=r"too large \(400x300 pixels\).*pack` with --max_side"):
        loaded(kind, tmp_path, files)
    data, out = tmp_path / f"d.{kind}", tmp_path / "out"
    main(["pack", f"--data={data}", f"--out={out}", "--max_side=100", "--quality=98", *flags])
    packed, expected = jd.load(out), np.asarray(smooth.resize((100, 75)), int)
    assert packed.sizes.tolist() == [[75, 100], [75, 100], [6, 8]]
    assert all(np.abs(packed[row]["image"] - expected).mean() < 4 for row in (0, 1))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("side", "fix"), [(10_400, "--max_side"), (60_000, "a smaller copy")])
def test_a_huge_image_is_refused_by_its_header_in_our_words(tmp_path, side, fix):
    data = raw_png([np.zeros(1, np.uint8)] * side, side, 8, 2)
    with pytest.raises(jd.DataError, match=f"{side}x{side} pixels.*{fix}") as caught:
        loaded("files", tmp_path, [data])
    assert "attack" not in str(caught.value)


def test_a_pack_leaves_no_field_at_the_size_that_its_image_had(tmp_path):
    jpeg, command = (
        encode(picture(140, 160)),
        ["pack", f"--out={tmp_path / 'out'}", "--max_side=80"],
    )
    pair = write_samples(tmp_path / "pair.tar", [jpeg], **{"target.jpg": [jpeg]})
    main([*command, f"--data={pair}", '--options={"fields": ["target.jpg"]}'])
    row = jd.load(tmp_path / "out")[0]
    np.testing.assert_array_equal(row["target.jpg"], row["image"])
    depth = np.ones((1, 140, 160, 5), np.float32)
    jd.save([{"image": [jpeg], "depth": depth, "score": [0.5]}], tmp_path / "depth")
    command.append(f"--data={tmp_path / 'depth'}")
    with pytest.raises(SystemExit, match="'depth' lies on the image") as caught:
        main(command)
    main([*command, "--options=" + re.search("--options='(.*)'", str(caught.value))[1]])
    assert list(jd.load(tmp_path / "out").spec) == ["image", "score"]
