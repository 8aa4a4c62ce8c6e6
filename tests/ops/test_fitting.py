"""The resizes that keep the aspect ratio, against Pillow and the formulas that they follow."""

import numpy as np
import pytest
from annotation_support import PLACES, run
from PIL import Image
from support import needs_tensorflow, source

import jaxdata as jd
from jaxdata import ops
from jaxdata.plan.backend import NUMPY
from jaxdata.plan.draws import Draws, row_keys


def axes(op, sizes):
    """The drawn `(start, length, scaled, offset)`, each `[N, 2]`, for images of `[N, 2]` sizes."""
    key = row_keys(NUMPY, 0, np.uint32([0]), np.arange(len(sizes), dtype=np.uint32))
    table = op.kernel.table(Draws(NUMPY, key).within(0), *np.uint32(sizes).T)
    return table[:, :8].reshape(-1, 2, 4).transpose(2, 0, 1)


def test_scale_jitter_keeps_the_aspect_ratio_and_draws_uniformly():
    sizes = np.random.default_rng(0).integers(300, 900, (4000, 2))
    start, length, scaled, offset = axes(ops.scale_jitter((512, 640)), sizes)
    assert not start.any() and (length == sizes).all()
    ratios = scaled / sizes
    assert (np.abs(ratios[:, 0] - ratios[:, 1]) < 0.501 / sizes.min(axis=1)).all()
    factors = np.sort((scaled / (512, 640)).max(axis=1))
    np.testing.assert_allclose(factors, np.linspace(0.1, 2, len(sizes)), atol=0.05)
    margin = np.maximum(scaled - (512, 640), 0)
    assert ((offset >= 0) & (offset <= margin)).all()
    shares = np.sort(offset[margin > 50] / margin[margin > 50])
    np.testing.assert_allclose(shares, np.linspace(0, 1, len(shares)), atol=0.04)


def test_a_seed_gives_these_boxes():
    sizes = [(375, 500), (640, 427), (1200, 1601), (1, 300)]
    found = [
        np.hstack(axes(op, sizes)[2:]).tolist()
        for op in (ops.scale_jitter(256), ops.resize_pad((200, 300)), ops.adm_center_crop(256))
    ]
    assert found == [
        [[76, 101, 0, 0], [472, 315, 88, 18], [175, 234, 0, 0], [2, 512, 0, 36]],
        [[200, 267, 0, 0], [200, 133, 0, 0], [200, 267, 0, 0], [1, 300, 0, 0]],
        [[256, 341, 0, 42], [384, 256, 64, 0], [256, 341, 0, 42], [256, 76800, 0, 38272]],
    ]


@pytest.mark.parametrize("place", PLACES)
def test_resize_pad_fits_the_image_and_tells_its_size(place):
    data = source(2, (30, 50, 3))
    batch = run(place, data, [ops.resize_pad((24, 20), fill=(1, 2, 3))])
    np.testing.assert_array_equal(batch["original_size"], np.int32([[30, 50]] * 2), strict=True)
    wanted = Image.new("RGB", (20, 24), (1, 2, 3))
    wanted.paste(Image.fromarray(data["image"][1]).resize((20, 12), Image.BILINEAR))
    assert np.abs(batch["image"][1].astype(int) - wanted).max() <= 1


@needs_tensorflow
def test_resize_pad_tells_the_size_of_each_file(photo_files):
    sizes = [list(Image.open(path).size[::-1]) for path in photo_files[:6]]
    batch = run("host", jd.from_files(photo_files[:6]), [ops.resize_pad(32)])
    assert batch["original_size"].tolist() == sizes


def test_resize_pad_replaces_no_field():
    twice = [ops.resize_pad(4), ops.resize_pad(6)]
    with pytest.raises(ValueError, match="already has a field 'original_size'"):
        jd.Pipeline(source(2), batch_size=2, device=twice)


def adm_sizes(height, width, side):
    """The sizes that ADM resizes an image to in turn. All but the last halve it."""
    halvings = max(min(height, width) // side, 1).bit_length() - 1
    halves = [(height >> n, width >> n) for n in range(halvings + 1)]
    return [*halves[1:], tuple(round(n * side / min(halves[-1])) for n in halves[-1])]


def test_adm_center_crop_takes_the_square_that_adm_takes():
    sizes = np.random.default_rng(0).integers(20, 5000, (2000, 2))
    *_, scaled, offset = axes(ops.adm_center_crop(64), sizes)
    wanted = np.array([adm_sizes(*size, 64)[-1] for size in sizes.tolist()])
    np.testing.assert_array_equal([scaled, offset], [wanted, (wanted - 64) // 2])


@pytest.mark.parametrize("side, most", [(24, 0.1), (16, 4)])
def test_adm_center_crop_is_near_adms_pixels(side, most, photos, through):
    wanted = []
    for image in map(Image.fromarray, photos):
        *halves, (height, width) = adm_sizes(*photos.shape[1:3], side)
        for half in halves:
            image = image.resize(half[::-1], Image.BOX)
        left = (width - side) // 2
        wanted.append(np.asarray(image.resize((width, height), Image.BICUBIC))[:, left:][:, :side])
    found = through([ops.adm_center_crop(side)], photos)["image"]
    assert np.abs(found.astype(int) - wanted).mean() < most
