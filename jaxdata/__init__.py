"""A fast, reproducible image input pipeline for JAX. docs/api.md lists all that is public."""

import importlib
from typing import Any

from jaxdata import federated, ops, recipes, splits, stats
from jaxdata.data.combining import concat, mix
from jaxdata.data.kmeans import kmeans_labels
from jaxdata.data.source import Source, from_arrays
from jaxdata.device.prefetch import prefetch
from jaxdata.device.resident import Resident
from jaxdata.errors import DataError
from jaxdata.formats.files import from_files
from jaxdata.formats.loading import load
from jaxdata.formats.registry import register_format
from jaxdata.indexable.saving import save
from jaxdata.pipeline import Pipeline
from jaxdata.plan.shuffle import BlockShuffle
from jaxdata.results.annotating import annotate
from jaxdata.stream import Stream
from jaxdata.writing.shelf import Shelf
from jaxdata.writing.writer import writer

__version__ = "0.2.0"

__all__ = [
    "BlockShuffle",
    "DataError",
    "Pipeline",
    "Resident",
    "Shelf",
    "Source",
    "Stream",
    "annotate",
    "concat",
    "federated",
    "from_arrays",
    "from_files",
    "kmeans_labels",
    "load",
    "mix",
    "ops",
    "prefetch",
    "recipes",
    "register_format",
    "save",
    "splits",
    "stats",
    "writer",
]


def __getattr__(name: str) -> Any:
    if name == "datasets":  # It loads TensorFlow.
        return importlib.import_module("jaxdata.datasets")
    raise AttributeError(f"module 'jaxdata' has no attribute {name!r}")
