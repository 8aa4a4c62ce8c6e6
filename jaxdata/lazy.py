"""Imports of libraries that are heavy or optional, made when they are first needed."""

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Iterator
from typing import Any

quiet = False
"""Set by commands, which own their standard error: hide what TensorFlow prints as it starts."""


@functools.cache
def tensorflow() -> Any:
    """TensorFlow, with the GPUs hidden from it so that their memory stays JAX's."""
    try:
        with _hushed():
            tf = importlib.import_module("tensorflow")
    except ImportError as error:
        raise ImportError(
            f"Streams, TFDS and jaxdata.datasets need TensorFlow ({error}). Install it, or use "
            "Pipeline.resident() or batch_at(), which do not."
        ) from error
    # A program that has already started TensorFlow has made its own choice of devices.
    with contextlib.suppress(RuntimeError), _hushed():
        tf.config.set_visible_devices([], "GPU")
    return tf


@contextlib.contextmanager
def _hushed() -> Iterator[None]:
    # TensorFlow writes some lines from C++ before it reads any setting.
    if not quiet:
        yield
        return
    sys.stderr.flush()
    saved = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


def optional(module: str, extra: str) -> Any:
    """A library that comes with one of jaxdata's extras."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module}, which comes with jaxdata's {extra!r} extra: "
            f"run pip install '.[{extra}]' in a clone of jaxdata."
        ) from error
