"""`make accelerator` runs these tests on real devices, of which there may be any number."""

import jax
import pytest


def pytest_configure(config):
    config.addinivalue_line("markers", "four_devices: is skipped unless JAX has four devices")


def pytest_runtest_setup(item):
    if item.get_closest_marker("four_devices") and jax.device_count() != 4:
        pytest.skip(f"it needs four devices, and JAX has {jax.device_count()}")
