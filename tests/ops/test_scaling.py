import jax.numpy as jnp
import numpy as np
import pytest
from support import source

import jaxdata as jd
from jaxdata import ops


@pytest.mark.parametrize("dtype, error", [(jnp.float32, 1e-7), (jnp.bfloat16, 2**-9)])
def test_every_level_lands_in_the_unit_range(dtype, error):
    levels = np.arange(256, dtype=np.uint8).reshape(1, 16, 16, 1)
    pipeline = jd.Pipeline(jd.from_arrays(image=levels), batch_size=1, device=[ops.to_float(dtype)])
    image = pipeline.on_device(pipeline.batch_at(0))["image"]
    assert (image.dtype, image.min(), image.max()) == (dtype, 0, 1)
    np.testing.assert_allclose(np.asarray(image, np.float64), levels / 255, atol=error)


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: [ops.normalize(0.5, 0.5)], r"Put to_float\(\) before"),
        (lambda: [ops.to_float(), ops.to_float()], "only once"),
        (lambda: [ops.to_float(), ops.normalize(*jd.stats.CIFAR10)], "3 values for images of 1"),
        (lambda: [ops.normalize(125.3, 63.0)], r"\[0, 1\] scale"),
        (lambda: [ops.normalize(0.5, 0)], "above 0"),
        (lambda: [ops.to_float(np.int32)], "found int32"),
    ],
)
def test_scaling_mistakes_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        jd.Pipeline(source(2, (4, 4, 1)), batch_size=2, device=make())
