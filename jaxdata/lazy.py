"""Imports of libraries that are heavy or optional, made when they are first needed."""

import contextlib
import functools
import gc
import importlib
import importlib.metadata
import importlib.util
import os
import shlex
import sys
from collections.abc import Iterator
from typing import Any

_TENSORFLOWS = ("tensorflow", "tensorflow-cpu")
TENSORFLOW_BOUNDS = {
    "tensorflow": ">=2.20",
    "numpy": ">=2.0,<2.6",  # TensorFlow 2.22 cannot be imported beside 2.6, and does not say so.
    "protobuf": ">=6.31.1",  # The generated code in what TFDS imports needs it.
}
"""The versions that TensorFlow works with. `setup.py` reads them from here."""


@functools.cache
def tensorflow() -> Any:
    """Imports TensorFlow and keeps it off the GPUs, so that their memory stays JAX's.

    If this is the first import of TensorFlow, it gets no GPU support and never loads the CUDA
    driver. If the program has imported it already, its GPUs are hidden. If the program has also
    run an op, its devices are fixed and stay as they are.
    """
    try:
        with contextlib.nullcontext() if "tensorflow" in sys.modules else _first_import():
            tf = importlib.import_module("tensorflow")
    except Exception as error:  # Beside a NumPy or protobuf that does not suit it, any may come.
        raise ImportError(_why_no_tensorflow(error)) from error
    # TensorFlow raises RuntimeError once its devices are fixed.
    with contextlib.suppress(RuntimeError):
        tf.config.set_visible_devices([], "GPU")
    return tf


@contextlib.contextmanager
def _first_import() -> Iterator[None]:
    """Sets the variables that TensorFlow reads as it loads, except those that the user has set."""
    settings = {
        # Hiding the GPUs is not enough, because TensorFlow starts the CUDA driver to list them.
        # CUDA_VISIBLE_DEVICES would not do either: the driver reads it once, for JAX as well.
        "TF_ENABLED_DEVICE_TYPES": "CPU,XLA_CPU",
        # No op of ours uses oneDNN, whose notice is printed before any log level applies.
        "TF_ENABLE_ONEDNN_OPTS": "0",
    }
    if not importlib.util.find_spec("tf_keras"):
        # TensorFlow then looks for the old Keras and goes on without it, which saves a third of
        # its import. `tf.keras` reads the variable again when it is first used, and gets Keras 3.
        settings["TF_USE_LEGACY_KERAS"] = "1"
    settings = {name: value for name, value in settings.items() if name not in os.environ}
    os.environ.update(settings)
    # The import makes a million objects that all stay, so one collection at its end is enough.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        for name in settings:
            os.environ.pop(name, None)  # Child processes choose for themselves.
        if was_collecting:
            gc.enable()
            gc.collect()


def _why_no_tensorflow(error: Exception) -> str:
    """Names the installed versions, and says what to install."""
    found = {}
    for name in (*_TENSORFLOWS, "numpy", "protobuf"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    own = [name for name in _TENSORFLOWS if name in found]
    package = {"tensorflow": (own or _TENSORFLOWS)[-1]}
    wanted = [package.get(name, name) + bounds for name, bounds in TENSORFLOW_BOUNDS.items()]
    fix = shlex.join(["pip", "install", *wanted])
    if len(own) > 1:  # They share their files, so removing one would break the other.
        fix = f"pip uninstall {' '.join(own)} && {fix}"
    versions = ", ".join(f"{name} {version}" for name, version in found.items())
    return (
        f"Streams, TFDS and jaxdata.datasets need TensorFlow, which cannot be imported with "
        f"{versions} ({type(error).__name__}: {error}). TensorFlow 2.22 and earlier do not work "
        f"beside NumPy 2.6. Run: {fix}. Pipeline.resident() and batch_at() need no TensorFlow."
    )


def optional(module: str, extra: str) -> Any:
    """Imports a library that comes with one of jaxdata's extras, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module}, which comes with jaxdata's {extra!r} extra: "
            f"run pip install '.[{extra}]' in a clone of jaxdata."
        ) from error
