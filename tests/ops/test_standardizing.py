import numpy as np
import pytest

from jaxdata import ops


def test_each_image_is_scaled_by_its_own_statistics(through, photos):
    images = photos.copy()
    images[:2] = 77
    images[1, 3, 3, 0] = 78
    found = through([ops.to_float(), ops.standardize()], images)["image"]
    x, axes = images / 255, (1, 2, 3)
    spread = np.maximum(x.std(axis=axes, keepdims=True), x[0].size ** -0.5 / 255)
    np.testing.assert_allclose(
        found, (x - x.mean(axis=axes, keepdims=True)) / spread, rtol=1e-4, atol=2e-4
    )
    assert not found[0].any()


def test_low_contrast_reaches_deviation_one(through):
    images = np.random.default_rng(0).normal(128, 3, (4, 24, 24, 3)).round().astype(np.uint8)
    found = through([ops.to_float(), ops.standardize()], images)["image"]
    np.testing.assert_allclose(found.std(axis=(1, 2, 3)), 1, atol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_flat_images_of_every_level_become_zero(through, dtype):
    images = np.tile(np.arange(256, dtype=np.uint8)[:, None, None, None], (1, 23, 21, 3))
    found = through([ops.to_float(dtype), ops.standardize()], images)["image"]
    assert found.dtype.name == dtype and (found == 0).all()


def test_levels_are_refused(through):
    with pytest.raises(ValueError, match=r"standardize\(\).*Put to_float"):
        through([ops.standardize()], np.zeros((2, 4, 4, 3), np.uint8))
