"""Every policy op against Pillow."""

import functools

import jax
import numpy as np
import pytest
from pillow_support import FILL, LOOKUPS, NAMES, errors, table_of

from jaxdata.ops import instructions, transforms
from jaxdata.ops._math import pixels
from jaxdata.ops.base import JAX

pytestmark = pytest.mark.usefixtures("optimized")


@functools.partial(jax.jit, static_argnums=(2, 3))
def apply(images, op, names=NAMES, interpolation="random"):
    table, codes = table_of(JAX, op, names, interpolation, images.shape[1:3])
    return instructions.apply_layers(images, table[:, None], codes, FILL[: images.shape[-1]])


@pytest.mark.parametrize("channels", [3, 1])
@pytest.mark.parametrize("name", NAMES)
def test_op_matches_pillow(photos, name, channels):
    images = photos[..., :channels]
    error = errors(images, name, apply(images, np.full(12, NAMES.index(name))))
    if name in transforms.WARPS:  # A sample exactly on the border may round to either side of it.
        assert (error > 1).mean() < 1e-3
        assert (error > 0).mean() < 0.05
    else:
        assert error.max() <= (0 if name in LOOKUPS else 1)
        assert (error > 0).mean() < 0.05


def test_the_four_pixel_warp_matches_pillow(photos):
    found = apply(photos, np.zeros(12, int), ("Rotate",), "bilinear")
    error = errors(photos, "Rotate", found, [False] * 12)
    assert error.max() <= 1
    assert (error > 0).mean() < 0.01


def test_each_row_gets_its_own_op_or_none(photos):
    op = np.array([transforms.SKIP, *range(0, 22, 2)])
    found = apply(photos, op)
    np.testing.assert_array_equal(found[0], photos[0])
    for row in range(1, 12):
        np.testing.assert_array_equal(found[row], apply(photos, np.full(12, op[row]))[row])


def test_auto_contrast_is_exact_for_every_range():
    low, high = np.triu_indices(256, 1)
    ends = np.stack([low, high], axis=1).astype(np.uint8)[:, None, :, None]
    found = np.asarray(jax.jit(pixels.auto_contrast)(ends))[:, 0]
    scale, levels = 255 / (high - low)[:, None], np.arange(256)
    expected = (levels * scale - low[:, None] * scale).astype(int)
    present = (low[:, None] <= levels) & (levels <= high[:, None])
    np.testing.assert_array_equal(found[present], expected[present])


def test_the_mean_of_a_large_image_does_not_overflow():
    assert jax.jit(pixels.mean_luma)(np.full((1, 3000, 3000, 1), 254, np.uint8)).item() == 254


def test_kernels_that_no_op_uses_are_left_out():
    def program(*names):
        table, codes = table_of(JAX, np.zeros(12, int), names, "random", (8, 8))
        on_accelerators = functools.partial(instructions._all_at_once, codes, FILL)
        return str(jax.make_jaxpr(on_accelerators)(images, table))

    images = np.zeros((12, 8, 8, 3), np.uint8)
    assert "scatter" in program("Equalize")
    assert "scatter" not in program("Invert", "Rotate")
    assert "gather" not in program("Color", "Sharpness")
    everything = program(*NAMES)  # It branches on the platform, and never on the data.
    assert everything.count("cond[") == everything.count("branches_platforms=")


@pytest.mark.parametrize(
    "shape, dtype, factors",
    [((2, 4, 4, 3), np.float32, 2), ((2, 4, 4), np.uint8, 2), ((2, 4, 4, 3), np.uint8, 1)],
    ids=["dtype", "rank", "one factor for two images"],
)
def test_the_arithmetic_asserts_its_shapes_and_dtypes(shape, dtype, factors):
    with pytest.raises(AssertionError, match="Chex"):
        pixels.blend(np.zeros((), np.uint8), np.zeros(shape, dtype), np.ones(factors))
