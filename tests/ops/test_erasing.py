import math

import numpy as np
import pytest
from scipy import stats

from jaxdata import ops


def white(rows, height=24, width=32, channels=1):
    return np.full((rows, height, width, channels), 255, np.uint8)


def erased(through, images, **options):
    return through([ops.to_float(), ops.random_erasing(**options)], images)["image"]


def extents(mask):
    """The height, width, top and left of each image's box."""
    rows, columns = mask.any(axis=(2, 3)), mask.any(axis=(1, 3))
    return np.stack([rows.sum(1), columns.sum(1), rows.argmax(1), columns.argmax(1)], axis=1)


def reference(random, height, width, count):
    """One image's mask, by timm's rule."""
    mask, boxes = np.zeros((height, width, 1), bool), random.integers(1, count + 1)
    for _ in range(boxes):
        for _ in range(10):
            area = random.uniform(0.02, 1 / 3) * height * width / boxes
            aspect = 0.3 ** random.uniform(-1, 1)
            h, w = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
            if h < height and w < width:
                top, left = random.integers(height - h + 1), random.integers(width - w + 1)
                mask[top : top + h, left : left + w] = True
                break
    return mask


@pytest.mark.parametrize(("size", "count"), [((24, 32), 1), ((6, 60), 1), ((24, 32), 3)])
def test_boxes_follow_timms_distribution(through, size, count):
    found = erased(through, white(4000, *size), probability=1, count=count) == 0
    random = np.random.default_rng(0)
    expected = np.stack([reference(random, *size, count) for _ in range(4000)])
    for a, b in zip(extents(found).T, extents(expected).T, strict=True):
        assert stats.ks_2samp(a, b, method="asymp").statistic < 0.04
    assert found.mean() == pytest.approx(expected.mean(), rel=0.05)


def test_one_gate_for_each_image(through):
    boxes = extents(erased(through, white(4000)) == 0)
    assert boxes.any(axis=1).mean() == pytest.approx(0.25, abs=0.02)
    assert boxes[boxes.any(axis=1)][:2].tolist() == [[4, 12, 18, 13], [6, 11, 14, 3]]


@pytest.mark.parametrize("mode", ["rand", "pixel"])
def test_modes_paint_normal_values(through, mode):
    found = erased(through, white(1000, 12, 12, 3), probability=1, mode=mode)
    boxes = [image[image != 1] for image in found]
    colours = [np.unique(box) for box in boxes]
    assert stats.kstest(np.concatenate(colours), "norm").statistic < 0.03
    expected = 3000 if mode == "rand" else sum(map(len, boxes))
    assert sum(map(len, colours)) == pytest.approx(expected, rel=0.001)


def test_split_spares_the_first_half(through):
    found = erased(through, white(8), probability=1, split=True)
    assert (found == 0).any(axis=(1, 2, 3)).tolist() == [False] * 4 + [True] * 4


@pytest.mark.parametrize("length", [4, 5])
def test_cutout_has_a_uniform_centre_and_is_clipped(through, length):
    found = through([ops.cutout(length)], white(4800, 6, 8))["image"]
    every = np.full((6, 8, 16, 18, 1), 255)
    for y, x in np.ndindex(6, 8):
        every[y, x, y + 3 : y + 3 + length, x + 3 : x + 3 + length] = 0
    matches = (found[:, None] == every[:, :, 5:11, 5:13].reshape(48, 6, 8, 1)).all(axis=(2, 3, 4))
    assert (matches.sum(axis=1) == 1).all()
    assert stats.chisquare(matches.sum(axis=0)).pvalue > 0.001
    assert matches[:4].argmax(axis=1).tolist() == [22, 6, 45, 40]


def test_erasing_refuses_levels_and_bad_arguments(through):
    with pytest.raises(ValueError, match="Put to_float"):
        through([ops.random_erasing()], white(2))
    with pytest.raises(ValueError, match="found 'noise'"):
        ops.random_erasing(mode="noise")
    with pytest.raises(TypeError, match="split must be True or False, found 2"):
        ops.random_erasing(split=2)
