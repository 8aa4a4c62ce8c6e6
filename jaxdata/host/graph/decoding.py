"""The TensorFlow ops of the steps that decode."""

from typing import Any

import numpy as np

from jaxdata.data.source import Source
from jaxdata.host.graph.memory import AddressTables
from jaxdata.host.runtime import kernels, shaped, tf, time_after, traced
from jaxdata.host.steps import Decode
from jaxdata.ops.base import Batch


def images(
    step: Decode, table: Any, rows: Batch, boxes: Any, is_foreign: bool
) -> tuple[Batch, Any]:
    """Returns the step's fields, and the seconds spent on reading, decoding and resizing.

    `is_foreign` says whether some images may need one of TensorFlow's decoders.
    """
    results, count = step.results, rows["_index"].shape[0]
    shapes = np.array([(max(r.copies, 1), *r.spec.shape[:2]) for r in results], np.int32)
    fills = [[np.broadcast_to(op.kernel.fill, 3) for op in r.resizes] for r in results]
    inputs = (table, rows["_source"], rows["_index"], boxes, shapes, np.array(fills, np.int32))
    seconds, left, made = kernels.jaxdata_decode(*inputs, results=len(results))
    inputs = (*inputs[:2], left, *inputs[3:])
    # A piece that decodes has only a few rows, so this loop is unrolled.
    for slot in range(count if is_foreign else 0):
        times = [time_after(seconds)]
        with tf.control_dependencies(times):
            data, decoder, box = kernels.jaxdata_open(*inputs, slot)
        times.append(time_after(data))
        with tf.control_dependencies(times):
            pixels = _decoded(shaped(data, ()), shaped(decoder, ()), shaped(box, (4,)))
        times.append(time_after(pixels))
        with tf.control_dependencies(times):
            times.append(time_after(kernels.jaxdata_patch(*inputs, slot, pixels, made)))
        seconds += tf.subtract(times[1:], times[:-1])
    with tf.control_dependencies([seconds]):
        fields = {
            result.field: tf.reshape(x, (count, *result.row.shape))
            for result, x in zip(results, made, strict=True)
        }
    return fields, shaped(seconds, (3,))


def seconds_for_each(step: Decode, source: Source, boxes: list[np.ndarray]) -> np.ndarray:
    """How long a step takes for each `image` of a source, with that row's boxes, at best."""
    tables = AddressTables([source], ["image"])
    table = tf.raw_ops.ReadVariableOp(resource=tables.handles["image"], dtype=tf.int64)

    @traced
    def timed(table: Any, index: Any, boxes: Any) -> Any:
        return images(step, table, {"_source": 0 * index, "_index": index}, boxes, True)[1]

    rows = [(tf.constant([row]), tf.constant(own[None])) for row, own in enumerate(boxes)]
    return np.min([[np.sum(timed(table, *row)) for row in rows] for _ in range(3)], axis=0)


@traced
def _decoded(data: Any, decoder: Any, box: Any) -> Any:
    """Runs the decoder of TensorFlow's that `open_kernel` has picked, if any."""
    decoders = [
        lambda: tf.zeros((0, 0, 3), tf.uint8),
        # The default method gives pixel values that differ from Pillow's by up to 4.
        lambda: tf.io.decode_and_crop_jpeg(data, box, 3, dct_method="INTEGER_ACCURATE"),
    ]
    return tf.switch_case(decoder, decoders)
