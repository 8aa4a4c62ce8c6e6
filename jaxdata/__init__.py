"""A fast, reproducible image input pipeline for JAX. docs/api.md lists all that is public."""

import importlib
from typing import Any

from jaxdata import federated, ops, recipes, splits, stats
from jaxdata.device.prefetch import prefetch
from jaxdata.device.resident import Resident
from jaxdata.errors import DataError
from jaxdata.pipeline import Pipeline
from jaxdata.plan.shuffle import BlockShuffle
from jaxdata.shelf import Shelf
from jaxdata.sources.fields import from_arrays
from jaxdata.sources.kmeans import kmeans_labels
from jaxdata.sources.loading import load
from jaxdata.sources.mixing import mix
from jaxdata.sources.saved import save
from jaxdata.sources.source import Source, concat
from jaxdata.stream import Stream

__version__ = "0.1.0"

__all__ = [
    "BlockShuffle",
    "DataError",
    "Pipeline",
    "Resident",
    "Shelf",
    "Source",
    "Stream",
    "concat",
    "federated",
    "from_arrays",
    "kmeans_labels",
    "load",
    "mix",
    "ops",
    "prefetch",
    "recipes",
    "save",
    "splits",
    "stats",
]


def __getattr__(name: str) -> Any:
    if name == "datasets":  # It loads TensorFlow.
        return importlib.import_module("jaxdata.datasets")
    raise AttributeError(f"module 'jaxdata' has no attribute {name!r}")
