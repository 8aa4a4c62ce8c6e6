"""TensorFlow, the compiled kernels, and the plan's backend for both."""

from pathlib import Path
from typing import Any

from jaxdata import lazy
from jaxdata.plan.backend import Backend

tf = lazy.tensorflow()

TENSORFLOW = Backend(
    asarray=tf.convert_to_tensor,
    astype=tf.cast,
    maximum=tf.maximum,
    minimum=tf.minimum,
    right_shift=tf.bitwise.right_shift,
    stack=tf.stack,
    take=lambda table, at, axis=0: tf.gather(table, at, axis=axis),
    where=tf.where,
    loop=lambda count, body, state: tf.while_loop(
        lambda *_: True, body, state, maximum_iterations=count
    ),
)


def _load_kernels() -> Any:
    path = Path(__file__).with_name("libkernels.so")
    if not path.exists():
        raise ImportError(f"{path} is not built. In a clone of jaxdata, run: pip install -e .")
    library = tf.load_op_library(str(path))
    if not hasattr(library, "jaxdata_gather"):
        raise ImportError(
            f"jaxdata's kernels found no C API in TensorFlow {tf.__version__}. "
            "Install tensorflow or tensorflow-cpu 2.20 or newer from PyPI."
        )
    return library


kernels = _load_kernels()


def shaped(tensor: Any, shape: tuple) -> Any:
    """Tells TensorFlow the shape of a kernel's result."""
    tensor.set_shape(shape)
    return tensor


def time_after(tensors: Any = ()) -> Any:
    """The clock, read once the tensors are ready."""
    with tf.control_dependencies(tf.nest.flatten(tensors)):
        return shaped(kernels.jaxdata_clock(), ())
