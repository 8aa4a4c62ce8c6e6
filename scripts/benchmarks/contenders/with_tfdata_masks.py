"""The usual tf.data recipe for segmentation, as in the TensorFlow Model Garden."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tensorflow as tf


def segmentation(path: str, size: int, scale: list[float], batch_size: int) -> Iterable[Any]:
    """Decodes both, scales them at random, crops or pads, and flips. Its batches are uint8."""

    def augment(image_path: Any, mask_path: Any) -> dict[str, Any]:
        image = tf.io.decode_jpeg(tf.io.read_file(image_path), 3)
        mask = tf.io.decode_png(tf.io.read_file(mask_path), 1)
        sides = tf.cast(tf.shape(image)[:2], tf.float32)
        factor = tf.random.uniform((), *scale) * size / tf.reduce_max(sides)
        scaled = tf.cast(tf.round(sides * factor), tf.int32)
        spare = tf.cast(tf.maximum(scaled - size, 0), tf.float32)
        top, left = tf.unstack(tf.cast(tf.random.uniform([2]) * spare, tf.int32))
        flips = tf.random.uniform(()) < 0.5

        def moved(x: Any, method: str) -> Any:
            x = tf.image.resize(x, scaled, method)[top : top + size, left : left + size]
            x = tf.image.pad_to_bounding_box(tf.cast(x, tf.uint8), 0, 0, size, size)
            return tf.cond(flips, lambda: tf.image.flip_left_right(x), lambda: x)

        # Padding is with zeros, which become the ignored class 255 when 1 is taken away again.
        return {"image": moved(image, "bilinear"), "mask": moved(mask + 1, "nearest") - 1}

    files = [sorted(map(str, Path(path).glob(f"*.{end}"))) for end in ("jpg", "png")]
    pairs = tf.data.Dataset.from_tensor_slices(tuple(files)).shuffle(len(files[0])).repeat()
    examples = pairs.map(augment, num_parallel_calls=tf.data.AUTOTUNE)
    batches = examples.batch(batch_size, drop_remainder=True).prefetch(tf.data.AUTOTUNE)
    return ([memoryview(x) for x in batch.values()] for batch in batches)
