"""The tests in this folder share one local Ray cluster."""

from ray_support import ray_address
from servers import no_pauses, web

__all__ = ["no_pauses", "ray_address", "web"]
