import functools

import jax
import numpy as np
import pytest
from image_support import picture

from jaxdata.ops import instructions, transforms
from jaxdata.ops.base import JAX


@pytest.mark.parametrize("interpolation", ["bilinear", "random", "nearest"])
def test_the_accelerators_path_gives_the_pixels_of_the_cpus(interpolation):
    """The comparisons with Pillow take the path of the platform that they run on."""
    names = (*transforms.WARPS, *transforms.CODES)
    op = np.tile(np.arange(transforms.SKIP, len(names), dtype=np.int32), 3)
    random = np.random.default_rng(0)
    magnitude, sign, share, cubic = random.random((4, len(op)), np.float32)
    signs = np.sign(sign - 0.5)
    choice = transforms.Picks(op, 10 * magnitude, signs, share, cubic > 0.5, share, sign)
    images = np.array([picture(40, 33, seed) for seed in range(len(op))])
    style = transforms.Style(interpolation, (1, 2, 3))
    table = transforms.instructions(JAX, names, choice, style, (40, 33))
    codes = transforms.codes_of(names, style)
    together, alone = (
        np.asarray(jax.jit(functools.partial(path, codes, style.fill))(images, table), int)
        for path in (instructions._all_at_once, instructions._row_by_row)
    )
    assert np.abs(together - alone).max() <= 1 and (together != alone).mean() < 1e-3
    assert (alone != images).any(axis=(1, 2, 3))[op != transforms.SKIP].mean() > 0.8
