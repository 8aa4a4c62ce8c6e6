import numpy as np
import pytest

from jaxdata import ops


def test_each_image_is_scaled_by_its_own_statistics(through, photos):
    images = photos.copy()
    images[:2] = 77
    images[1, 3, 3, 0] = 78
    found = through([ops.to_float(), ops.standardize()], images)["image"]
    x, axes = images / 255, (1, 2, 3)
    spread = np.maximum(x.std(axis=axes, keepdims=True), x[0].size ** -0.5)
    np.testing.assert_allclose(found, (x - x.mean(axis=axes, keepdims=True)) / spread, atol=2e-4)
    assert not found[0].any()


def test_levels_are_refused(through):
    with pytest.raises(ValueError, match=r"standardize\(\).*Put to_float"):
        through([ops.standardize()], np.zeros((2, 4, 4, 3), np.uint8))
