"""`recipes.big_vision` against the TensorFlow ops that big_vision's own pipeline calls."""

import jax
import numpy as np
import pytest
from image_support import boxes, encode, picture
from PIL import Image
from scipy import stats
from support import needs_tensorflow

import jaxdata as jd
from jaxdata import lazy, ops
from jaxdata.ops import transforms
from jaxdata.ops.paper_variants import inception_crop
from jaxdata.plan.backend import NUMPY
from jaxdata.plan.draws import Draws, row_keys

pytestmark = needs_tensorflow


def test_evaluation_resizes_by_area_and_ignores_exif(tmp_path):
    tf, exif = lazy.tensorflow(), Image.Exif()
    exif[0x0112] = 6
    sizes = [(375, 500), (500, 333), (40, 57), (64, 64), (900, 71)]
    for seed, size in enumerate(sizes):
        (tmp_path / f"{seed}.jpg").write_bytes(encode(picture(*size, seed), exif=exif))
    found = jd.recipes.big_vision(jd.load(tmp_path), batch_size=5, size=56, train=False)
    batch = found.batch_at(0)
    for seed, size in enumerate(sizes):
        stored = tf.io.decode_jpeg(
            (tmp_path / f"{seed}.jpg").read_bytes(), dct_method="INTEGER_ACCURATE"
        )
        scaled = [round(n * 64 / min(size)) for n in size]
        top, left = ((n - 56) // 2 for n in scaled)
        expected = tf.image.resize(stored, scaled, "area")[top : top + 56, left : left + 56]
        error = abs(batch["image"][seed] - expected.numpy())
        assert error.max() < 1.1 and error.mean() < 0.35
    np.testing.assert_allclose(
        found.on_device(batch)["image"], batch["image"] / 127.5 - 1, atol=1e-6
    )


@pytest.mark.parametrize("size", [(17, 5), (100, 90)])
def test_the_area_filter_is_the_same_on_the_host_and_the_device(size):
    data = jd.from_arrays(image=[picture(40, 57)])
    resize = [ops.resize(size, interpolation="area")]
    host, device = (jd.Pipeline(data, batch_size=1, **{k: resize}) for k in ("host", "device"))
    found = next(host.as_numpy())["image"]
    np.testing.assert_array_equal(found, device.on_device(device.batch_at(0))["image"])
    assert (
        abs(found - lazy.tensorflow().image.resize(data["image"], size, "area").numpy()).max() < 1.1
    )


@pytest.mark.parametrize("size", [(375, 500), (500, 200), (20, 2000)])
def test_the_training_boxes_are_distributed_as_tensorflows(size):
    tf, count = lazy.tensorflow(), 2000

    def sample(seed):
        corner, sides, _ = tf.image.stateless_sample_distorted_bounding_box(
            (*size, 3), tf.zeros((0, 0, 4)), (seed, 0), 0, (0.75, 1.33), (0.05, 1.0), 100, True
        )
        return tf.stack([corner[0], sides[0], corner[1], sides[1]])

    expected = tf.function(lambda: tf.map_fn(sample, tf.range(count)), autograph=False)().numpy()
    keys = row_keys(NUMPY, 0, np.zeros(1, np.uint32), np.arange(count, dtype=np.uint32))
    found = np.array(boxes(inception_crop(8), {"_key": keys}, [size] * count))
    assert stats.ks_2samp(found, expected, method="asymp").statistic.max() < 0.06


def transformed(image, name, magnitude, sign=1):
    from jaxdata.host.runtime import kernels

    values = (np.float32([x]) for x in (magnitude, sign, 0, 0, 0.1, 0.7))
    choice, style = (
        transforms.Picks(np.zeros(1, int), *values),
        transforms.Style("nearest", (128,)),
    )
    table = transforms.instructions(NUMPY, [name], choice, style, image.shape[:2])
    return kernels.jaxdata_transform(image[None], table, np.uint8([128] * 3))[0].numpy()


@pytest.mark.parametrize("magnitude, sign", [(10, 1), (10, -1), (7, 1)])
def test_the_warps_equal_tensorflows_projective_transform(magnitude, sign):
    tf, image, level = lazy.tensorflow(), picture(224, 200), sign * magnitude / 10
    cos, sin = np.cos(np.radians(30 * level)), np.sin(np.radians(30 * level))
    x, y = 199 / 2, 223 / 2
    for name, matrix in {
        "Rotate": (cos, -sin, x - cos * x + sin * y, sin, cos, y - sin * x - cos * y),
        "TfShearX": (1, 0.3 * level, 0, 0, 1, 0),
        "TfShearY": (1, 0, 0, 0.3 * level, 1, 0),
        "TfTranslateX": (1, 0, 100 * level, 0, 1, 0),
        "TfTranslateY": (1, 0, 0, 0, 1, 100 * level),
    }.items():
        expected = tf.raw_ops.ImageProjectiveTransformV3(
            images=image[None],
            transforms=np.float32([[*matrix, 0, 0]]),
            output_shape=(224, 200),
            fill_value=128.0,
            interpolation="NEAREST",
        )
        different = transformed(image, name, magnitude, sign) != expected[0].numpy()
        # A shear of 0.3 puts every tenth line exactly between two pixels, where rounding decides.
        assert different.mean() < (0.015 if "Shear" in name and magnitude == 10 else 3e-3), name


def test_solarize_contrast_and_cutout_keep_big_visions_quirks():
    tf, image = lazy.tensorflow(), picture(224, 224)
    for magnitude, threshold in ((5, 128), (10, 256)):
        kept = (tf.constant(image) < tf.cast(threshold, tf.uint8)).numpy()
        found = transformed(image, "TfSolarize", magnitude)
        np.testing.assert_array_equal(found, np.where(kept, image, 255 - image))
    expected = np.clip(196 + 1.9 * (image - 196.0), 0, 255)  # 224 * 224 pixels in 256 bins.
    assert abs(transformed(image, "TfContrast", 10) - expected).max() < 1.01
    expected = image.copy()
    expected[: 22 + 40, 156 - 40 : 156 + 40] = 128
    np.testing.assert_array_equal(transformed(image, "TfCutout", 10), expected)
    assert len(set(transforms.NAMED_SETS["bigvision"])) == 16


def test_training_gives_the_same_batch_wherever_the_policy_runs():
    data = jd.from_arrays(image=[picture(50, 60, n) for n in range(16)], label=np.arange(16))
    host, device = (
        jax.device_get(pipeline.on_device(pipeline.batch_at(0)))
        for where in ("host", "device")
        for pipeline in [jd.recipes.big_vision(data, batch_size=16, size=32, augment_on=where)]
    )
    assert host["label"].shape == (16, 1000) and abs(host["image"]).max() <= 1 + 1e-6
    np.testing.assert_array_equal(host["label"], device["label"])
    assert (abs(host["image"] - device["image"]) > 1e-5).mean() < 3e-3


def test_a_seed_gives_the_recorded_draws():
    keys = row_keys(NUMPY, 0, np.zeros(1, np.uint32), np.arange(6, dtype=np.uint32))
    assert boxes(inception_crop(8), {"_key": keys}, [(375, 500)] * 6)[:3] == [
        [5, 365, 12, 364],
        [92, 147, 99, 178],
        [26, 260, 121, 196],
    ]

    def codes(op):
        return op.kernel.instructions(Draws(NUMPY, keys), 32, 32)[..., 0].ravel().tolist()

    assert codes(ops.rand_augment("rand-p1-tbigvision")) == [5, 4, 1, 12, 7, 7, 1, 6, 7, 7, 1, 1]
    assert codes(ops.auto_augment("cifar10")) == [0, 5, 5, 4, 0, 0, 0, 0, 0, 0, 6, 0]
    assert codes(ops.solarize(probability=0.5)) == [0, 4, 4, 0, 4, 4]
