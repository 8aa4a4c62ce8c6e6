"""Checks an installed jaxdata: it streams real images, mixed with a generated npz, to `for_pmap`.

The real images are CIFAR-10's from JAXDATA_TEST_DATA, or else the bundled sample. The argument
names the one package that must provide TensorFlow.
"""

import importlib.metadata
import os
import sys
import tempfile

import jax
import numpy as np

import jaxdata as jd


def main(tensorflow: str) -> None:
    assert jd.__file__.startswith(sys.prefix), f"{jd.__file__} is not an installed copy"
    packages = {package.name.replace("_", "-") for package in importlib.metadata.distributions()}
    assert packages & {"tensorflow", "tensorflow-cpu"} == {tensorflow}

    jax.config.update("jax_num_cpu_devices", 2)
    data = os.environ.get("JAXDATA_TEST_DATA")
    real = jd.load(f"{data}/cifar/cifar10_train_5000.npz" if data else "sample")
    images = [real["image"], 255 - real["image"]]
    with tempfile.TemporaryDirectory() as folder:
        np.savez(f"{folder}/extra.npz", image=images[1], label=real["label"])
        mix = jd.mix([real, jd.load(f"{folder}/extra.npz")], [0.3, 0.7])
        train = jd.Pipeline(
            mix, batch_size=100, host=[jd.ops.flip(probability=1)], device=[jd.ops.to_float()]
        )
        with train.for_pmap() as stream:
            batch = jax.device_get(jax.pmap(lambda x: x)(next(stream)))
    assert batch["_source"].shape == (2, 50) and batch["_source"].sum() == 70
    expected = np.stack(images)[batch["_source"], batch["_index"]][:, :, :, ::-1]
    np.testing.assert_allclose(batch["image"] * 255, expected, atol=1e-3)
    python = sys.version.split()[0]
    print(f"{real} streams on Python {python}, JAX {jax.__version__} and {tensorflow}.")


if __name__ == "__main__":
    main(sys.argv[1])
