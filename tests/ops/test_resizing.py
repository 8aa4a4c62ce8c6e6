import math
import random

import numpy as np
import pytest
from image_support import boxes, picture
from PIL import Image
from scipy import stats
from support import needs_tensorflow

import jaxdata as jd
from jaxdata import ops


def applied(pixels, op):
    return jd.Pipeline(jd.from_arrays(image=pixels[None]), batch_size=1, host=[op]).batch_at(0)[
        "image"
    ][0]


def assert_near(found, expected):
    error = np.abs(found.astype(int) - np.asarray(expected))
    assert error.mean() < 0.05 and error.max() <= 2


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(20, 31), (150, 90), (300, 400)])
def test_resize_matches_pillow(interpolation, size):
    pixels = picture(150, 203)
    expected = Image.fromarray(pixels).resize(size[::-1], Image.Resampling[interpolation.upper()])
    assert_near(applied(pixels, ops.resize(size, interpolation=interpolation)), expected)


@needs_tensorflow
@pytest.mark.parametrize(
    "channels, taps", [*((3, taps) for taps in range(2, 20, 2)), (1, 4), (1, 14), (1, 16), (4, 6)]
)
def test_a_filter_of_any_length_matches_pillow_in_every_form(in_every_form, channels, taps):
    # Shrinking by a whole factor gives the bilinear filter twice that many taps.
    pixels = np.random.default_rng(taps).integers(0, 256, (23, 19 * taps // 2, channels), np.uint8)
    planes = map(Image.fromarray, np.moveaxis(pixels, -1, 0))
    expected = np.stack([x.resize((19, 23), Image.Resampling.BILINEAR) for x in planes], axis=-1)
    host = [ops.resize((23, 19))]
    pipeline = jd.Pipeline(jd.from_arrays(image=pixels[None]), batch_size=1, epochs=1, host=host)
    # Only a stream runs the C kernels. `batch_at` resizes arrays in JAX.
    assert_near(in_every_form(lambda: next(pipeline.as_numpy())["image"][0]), expected)


def test_without_antialiasing_it_is_plain_interpolation():
    pixels = picture(120, 120)
    np.testing.assert_array_equal(
        applied(pixels, ops.resize(40, antialias=False)), pixels[1::3, 1::3]
    )


@pytest.mark.parametrize("height, width", [(375, 500), (500, 375), (256, 375), (97, 61)])
def test_evaluation_crop_follows_timm(height, width):
    pixels = picture(height, width)
    h, w = (int(256 * n / min(height, width)) for n in (height, width))
    whole = np.asarray(Image.fromarray(pixels).resize((w, h), Image.Resampling.BILINEAR))
    top, left = round((h - 224) / 2), round((w - 224) / 2)
    assert_near(
        applied(pixels, ops.resize_center_crop(224)), whole[top : top + 224, left : left + 224]
    )


def test_squash_border_and_trim():
    pixels = picture(44, 84)
    inner = Image.fromarray(pixels[2:-2, 2:-2])
    squashed = np.asarray(inner.resize((40, 40), Image.Resampling.BILINEAR))[10:30, 10:30]
    assert_near(applied(pixels, ops.resize_center_crop(20, 0.5, mode="squash", trim=2)), squashed)
    bordered = np.full((21, 21, 3), (1, 2, 3))
    bordered[5:15] = inner.resize((21, 10), Image.Resampling.BILINEAR)
    assert_near(
        applied(pixels, ops.resize_center_crop(21, 1, mode="border", fill=(1, 2, 3), trim=2)),
        bordered,
    )


def reference_box(rng, height, width):
    for _ in range(10):
        area, ratio = (
            rng.uniform(0.08, 1) * height * width,
            math.exp(rng.uniform(-1, 1) * math.log(4 / 3)),
        )
        h, w = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if h <= height and w <= width:
            return rng.randint(0, height - h), h, rng.randint(0, width - w), w
    h, w = min(height, round(width * 4 / 3)), min(width, round(height * 4 / 3))
    return (height - h) // 2, h, (width - w) // 2, w


@pytest.mark.parametrize(
    "height, width", [(375, 500), (32, 32), (60, 500), (3000, 40), (8000, 9999)]
)
def test_random_boxes_are_distributed_as_timms(height, width):
    batch = jd.Pipeline(jd.from_arrays(label=[0]), batch_size=5000).batch_at(0)
    found = np.array(boxes(ops.random_resized_crop(224), batch, [(height, width)] * 5000))
    rng = random.Random(0)
    expected = np.array([reference_box(rng, height, width) for _ in range(5000)])
    assert (found[:, 0] + found[:, 1] <= height).all() and (
        found[:, 2] + found[:, 3] <= width
    ).all()
    assert stats.ks_2samp(found, expected, method="asymp").pvalue.min() > 1e-3


def test_random_interpolation_is_either_for_each_image():
    pixels = picture(30, 30)
    pipeline = jd.Pipeline(
        jd.from_arrays(image=pixels[None]),
        batch_size=400,
        host=[ops.resize(20, interpolation="random")],
    )
    images = pipeline.batch_at(0)["image"]
    counts = [
        (images == applied(pixels, ops.resize(20, interpolation=k))).all(axis=(1, 2, 3)).sum()
        for k in ("bilinear", "bicubic")
    ]
    assert sum(counts) == 400 and stats.binomtest(counts[0], 400).pvalue > 1e-3
