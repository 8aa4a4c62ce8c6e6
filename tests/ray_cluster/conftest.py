"""The tests in this folder share one local Ray cluster."""

from ray_support import ray_address  # noqa: F401
