"""Large JPEGs are decoded at a reduced size, with nearly the pixels of the full decoding."""

import numpy as np
import pytest
from image_support import pillow
from PIL import Image
from support import needs_tensorflow

import jaxdata as jd
from jaxdata import ops
from jaxdata.codecs import tiles
from jaxdata.data.source import columns_of
from jaxdata.writing.packing import pack

pytestmark = needs_tensorflow
SIZE = (1643, 1901)  # Neither side is a whole number of reduced pixels.
KINDS = [
    {"subsampling": "4:2:0"},
    {"subsampling": "4:2:2", "progressive": True},
    {"subsampling": "4:4:4", "restart_marker_blocks": 1},
    {"subsampling": "4:2:0", "progressive": True},
    {"subsampling": "4:2:2", "restart_marker_rows": 1},
    {"subsampling": "4:4:4", "progressive": True},
    {"mode": "L"},
    {"mode": "L", "progressive": True},
]


@pytest.fixture(scope="module")
def files(photo_files, tmp_path_factory):
    """A mosaic of real photographs, in each kind of JPEG and with each EXIF orientation."""
    mosaic, folder = Image.new("RGB", SIZE[::-1]), tmp_path_factory.mktemp("large")
    for n, (y, x) in enumerate(np.ndindex(4, 4)):
        photo = Image.open(photo_files[n % len(photo_files)]).convert("RGB")
        mosaic.paste(photo.resize((480, 420)), (480 * x, 420 * y))
    for code, kind in enumerate(KINDS, 1):
        exif = Image.Exif()
        exif[0x0112] = code
        image = mosaic.convert(kind.get("mode", "RGB"))
        image.save(folder / f"{code}.jpg", quality=90, exif=exif, **kind)
    return sorted(folder.iterdir())


def batch_of(source, *host):
    pipeline = jd.Pipeline(source, batch_size=len(source), shuffle=False, host=list(host))
    return pipeline.batch_at(0)


def mean_errors(found, expected):
    return np.abs(found.astype(int) - expected).reshape(len(found), -1).mean(1)


@pytest.mark.parametrize("size", [256, 128, 48])  # These are mostly a half, a quarter, an eighth.
def test_crops_stay_within_half_a_level_of_the_full_decoding(files, in_every_form, size):
    source, options = jd.from_files(files), {"scale": (0.6, 1), "interpolation": "random"}
    full = batch_of(source, ops.random_resized_crop(size, antialias="exact", **options))["image"]
    op = ops.random_resized_crop(size, **options)
    errors = mean_errors(in_every_form(lambda: batch_of(source, op)["image"]), full)
    assert errors.min() > 0 and errors.mean() < 0.5, errors


@pytest.mark.programs
def test_the_exact_filter_and_smaller_images_get_the_full_decoding(files, tmp_path):
    Image.open(files[0]).crop((0, 0, 1800, 1600)).save(smaller := tmp_path / "smaller.jpg")
    for path, op in [
        (files[5], ops.resize(64, antialias="exact")),
        (files[0], ops.resize(64, interpolation="area")),
        (files[0], ops.resize((412, 64))),  # Half the rows would be under twice the result's.
        (smaller, ops.resize(64)),
    ]:
        expected = batch_of(jd.from_arrays(image=pillow(path)[None]), op)["image"]
        np.testing.assert_array_equal(batch_of(jd.from_files([path]), op)["image"], expected)


def test_edges_stay_in_place_to_a_fraction_of_a_stored_pixel(tmp_path):
    """A shift by one stored pixel would move the sum of a line by 8 levels."""
    pixels = np.full(SIZE, 40, np.uint8)
    pixels[611:, 707:] = 200
    for code in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = code
        Image.fromarray(pixels).save(tmp_path / f"{code}.jpg", quality=100, exif=exif)
    found, full = (
        batch_of(jd.load(tmp_path), ops.resize_center_crop(80, antialias=x))["image"][..., 0]
        for x in (True, "exact")
    )
    difference = found.astype(int) - full
    for border in (difference[:, [0, -1]].sum(2), difference[:, :, [0, -1]].sum(1)):
        assert np.abs(border).max() <= 2


def test_views_share_the_size_that_the_finest_of_them_needs(files):
    def views(antialias):
        small = (1, [ops.resize(32, antialias=antialias)])
        large = (2, [ops.random_resized_crop(160, antialias=antialias)])
        return batch_of(jd.from_files(files), ops.views(small=small, large=large))

    found, full = views(True), views("exact")
    for field in ("small", "large"):
        assert 0 < mean_errors(found[field], full[field]).mean() < 0.5


# At 200 pixels, sixteen whole photographs have far more detail than any one would.
@pytest.mark.parametrize(("max_side", "bound"), [(400, 0.5), (200, 0.8)])
def test_a_pack_shrinks_to_nearly_pillows_pixels(files, tmp_path, monkeypatch, max_side, bound):
    shrunk, encode = {}, tiles.encode_tiles

    def watched(pixels, *options):
        image = encode(pixels, *options)
        shrunk[image.checksum] = pixels
        return image

    monkeypatch.setattr(tiles, "encode_tiles", watched)
    pack(jd.from_files(files, check="headers"), tmp_path / "pack", max_side=max_side, quality=90)
    checksums = columns_of(jd.load(tmp_path / "pack"))["image"][0].checksums.values
    errors = []
    for path, checksum in zip(files, checksums.tolist(), strict=True):
        whole = Image.fromarray(pillow(path))
        size = [round(side * max_side / max(SIZE)) for side in whole.size]
        errors += [*mean_errors(shrunk[checksum][None], whole.resize(size, Image.BICUBIC))]
    assert min(errors) > 0 and np.mean(errors) < bound, errors


def test_a_pack_names_a_large_jpeg_that_is_cut_off(files, tmp_path):
    (cut := tmp_path / "cut.jpg").write_bytes(files[0].read_bytes()[:-5000])
    with pytest.raises(jd.DataError, match=r"cut\.jpg is cut off or damaged"):
        pack(jd.from_files([cut], check="headers"), tmp_path / "pack", max_side=200, quality=90)
