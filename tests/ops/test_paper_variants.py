"""The ops that only DINO's, SimCLR's and FixMatch's recipes use, against Pillow and TensorFlow."""

import collections

import numpy as np
from image_support import boxes, picture
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from scipy import stats
from support import needs_tensorflow

import jaxdata as jd
from jaxdata import lazy
from jaxdata.ops.paper_variants import fixmatch_augment, pillow_blur, simclr_crop
from jaxdata.plan.backend import NUMPY
from jaxdata.plan.draws import Draws, row_keys


def keys(count):
    return row_keys(NUMPY, 0, np.zeros(1, np.uint32), np.arange(count, dtype=np.uint32))


def test_the_blur_is_pillows_with_a_uniform_radius(through):
    op, image = pillow_blur(probability=0.5), picture(24, 30)
    codes, radii = op.kernel.instructions(Draws(NUMPY, keys(4000)), 24, 30)[:, 0, :2].T
    assert abs((codes > 0).mean() - 0.5) < 0.03
    assert stats.kstest(radii[codes > 0], stats.uniform(0.1, 1.9).cdf).pvalue > 1e-3
    assert radii[:4].astype(float).round(3).tolist() == [0.0, 1.105, 0.5, 0.0]
    batch = through([op], np.stack([image] * 16))
    drawn = op.kernel.instructions(Draws(NUMPY, batch["_key"]).within(0), 24, 30)[:, 0, 1]
    expected = [Image.fromarray(image).filter(ImageFilter.GaussianBlur(float(r))) for r in drawn]
    assert abs(batch["image"].astype(int) - np.array(expected)).max() <= 1


def fixmatch_outcomes(image):
    """What Pillow makes of an image under each of the 14 x 9 x 2 equally likely transforms."""

    def warped(*matrix):
        return image.transform(image.size, Image.AFFINE, matrix, fillcolor=(128,) * 3)

    for level, sign in ((level, sign) for level in range(1, 10) for sign in (1, -1)):
        move, shear = sign * level, sign * level * 0.03
        yield from {
            "identity": image,
            "contrast stretch": ImageOps.autocontrast(image),
            "equalize": ImageOps.equalize(image),
            "solarize": ImageOps.solarize(image, 256 - level * 256 // 10),
            "posterize": ImageOps.posterize(image, 4 - level * 4 // 10),
            "rotate": image.rotate(3 * move, fillcolor=(128,) * 3),
            "shear x": warped(1, shear, 0, 0, 1, 0),
            "shear y": warped(1, 0, 0, shear, 1, 0),
            "move x": warped(1, 0, move, 0, 1, 0),
            "move y": warped(1, 0, 0, 0, 1, move),
        }.items()
        for name in ("Color", "Contrast", "Brightness", "Sharpness"):
            yield name, getattr(ImageEnhance, name)(image).enhance(0.1 + 0.18 * level)


def test_fixmatchs_transforms_are_pillows_and_equally_likely(through):
    op, image, count = fixmatch_augment(), picture(20, 24) // 2 + 40, 3000
    image[0, 0] = 240  # The weakest Solarize inverts only values from 231 on.
    batch = through([op], np.stack([image] * count))
    codes = op.kernel.instructions(Draws(NUMPY, batch["_key"]).within(0), 20, 24)[..., 0]
    assert abs((codes > 0).mean(axis=0) - 13 / 28).max() < 0.03
    assert codes[:4].tolist() == [[3, 3], [10, 0], [0, 0], [4, 3]]
    names, outcomes = zip(*fixmatch_outcomes(Image.fromarray(image)), strict=True)
    outcomes, seen = np.array(outcomes, np.int16).reshape(len(names), -1), collections.Counter()
    once = batch["image"][(codes > 0).sum(axis=1) == 1]
    for found, copies in zip(*np.unique(once, axis=0, return_counts=True), strict=True):
        errors = abs(outcomes - found.ravel())
        closest = errors.sum(axis=1).argmin()
        # A shear can put one line exactly between two pixels, where rounding decides.
        assert (errors[closest] > 1).mean() < (0.051 if "shear" in names[closest] else 0.01)
        seen[names[closest]] += copies
    # At level 5, the four enhancers change nothing.
    assert abs(seen.pop("identity") / len(once) - 4 / 9 / 13) < 0.015
    shares = np.array([8 if name[0].isupper() else 9 for name in seen])
    found = np.array(list(seen.values()))
    assert len(seen) == 13
    assert stats.chisquare(found, found.sum() * shares / shares.sum()).pvalue > 1e-3


@needs_tensorflow
def test_simclrs_boxes_are_distributed_as_tensorflows():
    tf, count, size = lazy.tensorflow(), 4000, (375, 500)

    def sample(seed):
        corner, sides, _ = tf.image.stateless_sample_distorted_bounding_box(
            (*size, 3), [[[0.0, 0, 1, 1]]], (seed, 0), 0.1, (3 / 4, 4 / 3), (0.08, 1.0), 100
        )
        return tf.stack([corner[0], sides[0], corner[1], sides[1]])

    expected = tf.function(lambda: tf.map_fn(sample, tf.range(count)), autograph=False)().numpy()
    found = np.array(boxes(simclr_crop(8), {"_key": keys(count)}, [size] * count))
    assert stats.ks_2samp(found, expected, method="asymp").statistic.max() < 0.04


@needs_tensorflow
def test_simclrs_crop_is_tensorflows_bicubic_resize():
    op, image = simclr_crop(32), picture(90, 120)
    batch = jd.Pipeline(jd.from_arrays(image=[image] * 8), batch_size=8, host=[op]).batch_at(0)
    drawn = boxes(op, batch, [(90, 120)] * 8)
    assert drawn[0] == [1, 88, 2, 88]
    for found, (top, h, left, w) in zip(batch["image"], drawn, strict=True):
        crop = image[top : top + h, left : left + w]
        expected = lazy.tensorflow().image.resize(crop, (32, 32), "bicubic").numpy().clip(0, 255)
        assert abs(found - expected).mean() < 0.4 and abs(found - expected).max() < 2
