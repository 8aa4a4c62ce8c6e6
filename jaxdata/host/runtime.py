"""Loads TensorFlow and the C kernels, and lets the ops' arithmetic run in a TensorFlow graph."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jaxdata import lazy
from jaxdata.codecs import native
from jaxdata.plan.backend import Backend

tf = lazy.tensorflow()

TENSORFLOW = Backend(
    asarray=tf.convert_to_tensor,
    astype=tf.cast,
    concatenate=tf.concat,
    cos=tf.cos,
    erf_inv=tf.math.erfinv,
    exp=tf.exp,
    log=tf.math.log,
    max=tf.reduce_max,
    maximum=tf.maximum,
    minimum=tf.minimum,
    reshape=tf.reshape,
    right_shift=tf.bitwise.right_shift,
    sin=tf.sin,
    stack=tf.stack,
    sum=tf.reduce_sum,
    take=lambda table, at, axis=0: tf.gather(table, at, axis=axis),
    where=tf.where,
)


def load_kernels(path: Path) -> Any:
    """Registers the ops of a compiled library of kernels with TensorFlow.

    Args:
        path: The library that `setup.py` builds from `native/`.

    Returns:
        A module with one function for each op, such as `jaxdata_gather`.
    """
    if not path.exists():
        raise ImportError(f"{path} is not built. In a clone of jaxdata, run: pip install -e .")
    module = tf.load_op_library(str(path))
    library = native.link(ctypes.CDLL(str(path)))
    error = ctypes.c_char.in_dll(library, "jaxdata_load_error")
    if reason := ctypes.string_at(ctypes.addressof(error)).decode(errors="replace"):
        raise ImportError(
            f"jaxdata's kernels cannot use TensorFlow {tf.__version__}, because {reason}. "
            "Install tensorflow or tensorflow-cpu 2.20 or newer from PyPI."
        )
    return module


kernels = load_kernels(Path(__file__).with_name("libkernels.so"))


def traced(function: Callable[..., Any], *, with_xla: bool = False) -> Callable[..., Any]:
    """Wraps a function of tensors, so that it is traced once for each signature.

    Calling a `tf.function` directly would log warnings of retracing, which TensorFlow counts over
    all the functions that are made from the same lines of code.
    """
    wrapped = tf.function(function, autograph=False, jit_compile=with_xla)
    return lambda *arguments: wrapped.get_concrete_function(*arguments)(*arguments)


def one_branch(choice: Any, branches: Sequence[Callable[[], Any]]) -> Any:
    """Runs one of the branches, whose results may differ in shape.

    `tf.switch_case` inlines them all, and each call would then visit the ops of every branch. It
    leaves them as functions only while it traces for the single-threaded executor.
    """

    def as_usual(branch: Callable[[], Any]) -> Any:
        with tf.experimental.function_executor_type(""):
            return branch()

    with tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR"):
        return tf.switch_case(choice, [functools.partial(as_usual, x) for x in branches])


def shaped(tensor: Any, shape: tuple) -> Any:
    """Tells TensorFlow the shape of a kernel's result."""
    tensor.set_shape(shape)
    return tensor


def time_after(tensors: Any = ()) -> Any:
    """Returns the seconds on the monotonic clock, read once the tensors have been computed."""
    with tf.control_dependencies(tf.nest.flatten(tensors)):
        return shaped(kernels.jaxdata_clock(), ())
