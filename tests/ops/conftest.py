"""Images and a short way through a pipeline, for the tests of the device ops."""

import jax
import numpy as np
import pytest
from PIL import Image

import jaxdata as jd

SIZE = (56, 40)


@pytest.fixture(scope="session", params=["drawn", "real"])
def photos(request, photo_files):
    """uint8 `[12, 40, 56, 3]`: photographs, or drawn images of which the first is one colour."""
    if request.param == "real":
        paths = photo_files[:: max(len(photo_files) // 12, 1)][:12]
        wholes = [Image.open(path).convert("RGB") for path in paths]
        corners = [x.crop((0, 0, x.width // 2, x.height // 2)) for x in wholes]
        return np.stack([x.resize(SIZE) for x in (wholes + corners)[:12]])
    random = np.random.default_rng(0)
    coarse = [random.integers(9 * i, 256 - 7 * i, (6, 8, 3), np.uint8) for i in range(12)]
    images = np.stack([Image.fromarray(pixels).resize(SIZE) for pixels in coarse])
    images[0] = 77
    return images


@pytest.fixture(scope="session")
def through():
    """`through(ops, images)` is the NumPy batch that the device ops make of all the images."""

    def run(device, image, label=None, step=0, **options):
        label = np.arange(len(image), dtype=np.int32) if label is None else label
        options = {"batch_size": len(image), "shuffle": False} | options
        pipeline = jd.Pipeline(jd.from_arrays(image=image, label=label), device=device, **options)
        return jax.device_get(pipeline.on_device(pipeline.batch_at(step)))

    return run


@pytest.fixture
def unshared(monkeypatch):
    """For a test that patches an op. Its programs must not come from other tests, or reach them."""
    monkeypatch.setattr("jaxdata.ops.sharing._entry", lambda *key: [])
