import itertools

import jax
import numpy as np
import pytest
from PIL import Image, ImageEnhance
from scipy import ndimage, stats

from jaxdata import ops
from jaxdata.ops._math.pixels import shift_hue

ENHANCERS = {
    "brightness": ImageEnhance.Brightness,
    "contrast": ImageEnhance.Contrast,
    "saturation": ImageEnhance.Color,
}


def pillow(pixels, name, amount):
    image = Image.fromarray(pixels)
    if name != "hue":
        return np.array(ENHANCERS[name](image).enhance(amount)).astype(int)
    hue, *rest = image.convert("HSV").split()
    turned = hue.point(lambda h: (h + int(255 * amount)) % 256)
    return np.array(Image.merge("HSV", (turned, *rest)).convert("RGB")).astype(int)


@pytest.mark.parametrize(
    ("name", "amount"), [("brightness", 1.3), ("contrast", 0.7), ("saturation", 1.4), ("hue", -0.1)]
)
def test_jitter_matches_pillow(through, photos, name, amount):
    found = through([ops.color_jitter(**{name: (amount, amount)})], photos)["image"]
    assert abs(found - np.stack([pillow(x, name, amount) for x in photos])).max() <= 1


def test_hue_is_exact_across_the_colour_cube():
    colours = np.random.default_rng(0).integers(0, 256, (1, 600, 600, 3), np.uint8)
    found = jax.jit(shift_hue)(colours, np.array([76]))
    np.testing.assert_array_equal(found[0], pillow(colours[0], "hue", 0.3))


def test_every_order_is_equally_likely(through):
    image = np.random.default_rng(0).integers(0, 256, (4, 4, 3), np.uint8)
    amounts = {"brightness": 1.75, "contrast": 0.5, "hue": 0.2}
    expected = []
    for order in itertools.permutations(amounts):
        expected.append(image)
        for name in order:
            expected[-1] = pillow(expected[-1], name, amounts[name]).astype(np.uint8)
    jitter = ops.color_jitter(**{name: (v, v) for name, v in amounts.items()})
    found = through([jitter], np.tile(image, (3000, 1, 1, 1)))["image"]
    matches = (found[:, None] == np.stack(expected)).all(axis=(2, 3, 4))
    assert matches.any(axis=1).all()
    np.testing.assert_allclose(matches.mean(axis=0), 1 / 6, atol=0.025)


def test_factors_are_uniform_and_gated_as_a_whole(through):
    jitter = ops.color_jitter(1.5, saturation=0.4, hue=0.1, probability=0.7)
    found = through([jitter], np.full((4000, 1, 1, 1), 100, np.uint8))["image"].ravel()
    assert (found == 100).mean() == pytest.approx(0.3, abs=0.025)
    assert stats.kstest(found[found != 100], stats.uniform(0, 250).cdf).statistic < 0.035
    assert found[:6].tolist() == [145, 100, 100, 164, 230, 111]


def test_grayscale_matches_pillow(through, photos):
    expected = np.stack([Image.fromarray(x).convert("L").convert("RGB") for x in photos])
    np.testing.assert_array_equal(through([ops.grayscale()], photos)["image"], expected)
    floats = through([ops.to_float(), ops.grayscale()], photos)["image"]
    np.testing.assert_allclose(255 * floats, expected, atol=0.501)


def test_blur_is_a_mirrored_gaussian(through, photos):
    found = through([ops.blur(sigma=1.7)], photos)["image"]
    expected = ndimage.gaussian_filter(photos / 1, 1.7, mode="mirror", radius=11, axes=(1, 2))
    assert found.dtype == np.uint8
    assert abs(found - expected).max() < 0.501


def test_sigma_is_uniform(through):
    dot = np.zeros((3000, 1, 5, 1), np.uint8)
    dot[:, :, 2] = 255
    blur = ops.blur(sigma=(0.5, 2), kernel_size=3)
    found = through([ops.to_float(), blur], dot)["image"][:, 0, :, 0]
    sigma = (2 * np.log(found[:, 2] / found[:, 1])) ** -0.5
    assert stats.kstest(sigma, stats.uniform(0.5, 1.5).cdf).statistic < 0.035


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ops.color_jitter(-0.1), "brightness must be from 0"),
        (lambda: ops.color_jitter(hue=0.6), "hue must be from 0 to 0.5, found 0.6"),
        (lambda: ops.color_jitter((0.4, 0.4, 0.4)), r"must be \(least, most\)"),
        (lambda: ops.grayscale(probability=20), "found 20"),
        (lambda: ops.blur(kernel_size=4), "Use 5"),
        (lambda: ops.blur(sigma=(2, 1)), r"found \(2, 1\)"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()
