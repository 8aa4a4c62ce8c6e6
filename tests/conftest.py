"""Four CPU devices, a cache of the test's own, and no network."""

import ctypes
import gc
import os
import socket
import tempfile
from pathlib import Path
from unittest import mock

os.environ["JAX_PLATFORMS"] = os.environ.get("JAXDATA_TEST_PLATFORM", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import jax
import numpy as np
import pytest

# Most of the tests' time goes to compiling, which takes less than half as long this way.
jax.config.update("jax_disable_most_optimizations", True)
if jax.__version_info__ < (0, 11):
    # This JAX still has XLA's earlier code generator, which halves that once more. XLA reads its
    # flags at its first use, so TensorFlow and child processes keep the usual ones.
    with mock.patch.dict(os.environ, XLA_FLAGS="--xla_cpu_use_fusion_emitters=false"):
        jax.numpy.zeros(1)
# Tracing makes many objects, and each full collection walks all of JAX and TensorFlow.
gc.set_threshold(50_000, 20, 20)

# These run the manual's pages, commands, Ray, an S3 server, or programs that import JAX again.
PROGRAMS = (
    *("tests/cli/", "tests/scripts/", "tests/ray_cluster/", "tests/test_build.py"),
    *("tests/test_docs.py", "tests/test_hosts.py", "tests/test_lifecycle.py"),
    *("tests/test_processes.py", "tests/data/test_pickling.py", "tests/storage/test_faults.py"),
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.startswith(PROGRAMS) or "moto" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.programs)


@pytest.fixture(scope="module")
def optimized():
    """Compiles as users do, for tests whose results could depend on how floats are rounded."""
    jax.clear_caches()
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def tmp_path(tmp_path_factory):
    """A folder with nothing beside it. pytest and `load` would both list thousands of siblings."""
    path = Path(tempfile.mkdtemp(dir=tmp_path_factory.getbasetemp()), "own")
    path.mkdir()
    return path


@pytest.fixture(autouse=True)
def cache_dir(tmp_path_factory, monkeypatch):
    path = Path(tempfile.mkdtemp(dir=tmp_path_factory.getbasetemp()))
    monkeypatch.setenv("JAXDATA_CACHE", str(path))
    return path


@pytest.fixture(autouse=True)
def no_warnings_yet():
    from jaxdata.errors import warn_once

    warn_once.cache_clear()


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    resolve = socket.getaddrinfo

    def local_only(host, *args, **kwargs):
        assert host in ("127.0.0.1", "localhost", None), f"a test looked up {host}"
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", local_only)


@pytest.fixture
def offline_tfds(monkeypatch):
    """TFDS reaches Google Cloud Storage from C++, where `no_network` cannot see it."""

    def refuse(path):
        raise AssertionError(f"TFDS looked for {path}")

    monkeypatch.setattr("tensorflow_datasets.core.utils.gcs_utils.exists", refuse)


@pytest.fixture
def in_every_form():
    """Calls a function with each form of the kernels that runs here, and returns the one result."""
    from jaxdata.host import runtime

    library = ctypes.CDLL(runtime.__file__.replace("runtime.py", "libkernels.so"))
    switches = [ctypes.c_bool.in_dll(library, f"jaxdata_use_{x}") for x in ("avx512", "avx2")]
    switches = [switch for switch in switches if switch.value]

    def run(function):
        found = np.asarray(function())
        try:
            for switch in switches:
                switch.value = False
                np.testing.assert_array_equal(found, np.asarray(function()))
        finally:
            for switch in switches:
                switch.value = True
        return found

    return run


@pytest.fixture(scope="session")
def real_data():
    """The folder of real images, which may not be redistributed."""
    if not os.environ.get("JAXDATA_TEST_DATA"):
        pytest.skip("set JAXDATA_TEST_DATA to the folder of real test data")
    return Path(os.environ["JAXDATA_TEST_DATA"])


@pytest.fixture(scope="session")
def photo_files():
    """The paths of JPEG photographs: ImageNet's from the real test data, or else free ones."""
    if folder := os.environ.get("JAXDATA_TEST_DATA"):
        paths = sorted(Path(folder).glob("imagenet/*/*"))
        assert paths, f"JAXDATA_TEST_DATA is {folder}, which has no images under imagenet/"
        return paths
    return sorted(Path(__file__).parent.glob("photos/*.jpg"))


@pytest.fixture(params=["folder", "zip"])
def made(request, tmp_path):
    """Writes a tree, and returns the path of its folder or of a zip of it."""
    from folder_support import put, zipped

    def make(files):
        folder = put(tmp_path / "data", files)
        return zipped(folder) if request.param == "zip" else folder

    return make
