"""Plain tf.data: the usual recipes, and the limits that no pipeline can pass."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

AUTOTUNE = tf.data.AUTOTUNE


def recipe(path: str, batch_size: int) -> Iterable[Any]:
    """One example at a time, in float32."""

    def augment(example: dict[str, Any]) -> dict[str, Any]:
        image = tf.image.convert_image_dtype(example["image"], tf.float32)
        image = tf.image.random_crop(tf.pad(image, [[4, 4], [4, 4], [0, 0]]), image.shape)
        return {"image": tf.image.random_flip_left_right(image), "label": example["label"]}

    examples = tf.data.Dataset.from_tensor_slices(dict(np.load(path))).cache().repeat()
    examples = examples.shuffle(50_000).map(augment, num_parallel_calls=AUTOTUNE)
    batches = examples.batch(batch_size // 8, drop_remainder=True).batch(8, drop_remainder=True)
    return batches.prefetch(AUTOTUNE).as_numpy_iterator()


def bare_gather(path: str, batch_size: int) -> Iterable[Any]:
    """Random rows of the images, with replacement: no labels, no crop and no flip."""
    images = tf.Variable(np.load(path)["image"])

    def gather(step: Any) -> Any:
        rows = tf.random.stateless_uniform([batch_size], [step, 0], 0, images.shape[0], tf.int32)
        return tf.gather(images, rows)

    batches = tf.data.Dataset.counter().map(gather, num_parallel_calls=AUTOTUNE).prefetch(AUTOTUNE)
    return (np.asarray(memoryview(batch)) for batch in batches)


def imagenet(pattern: str, batch_size: int) -> Iterable[Any]:
    """The usual recipe for TFRecords, which decodes only the crop and does not antialias."""
    features = {
        "image/encoded": tf.io.FixedLenFeature((), tf.string),
        "image/class/label": tf.io.FixedLenFeature((), tf.int64),
    }

    def augment(record: Any) -> dict[str, Any]:
        example = tf.io.parse_single_example(record, features)
        corner, size, _ = tf.image.sample_distorted_bounding_box(
            tf.io.extract_jpeg_shape(example["image/encoded"]),
            tf.zeros((0, 0, 4)),
            min_object_covered=0.0,
            area_range=(0.08, 1.0),
            max_attempts=10,
            use_image_if_no_bounding_boxes=True,
        )
        box = tf.concat([corner[:2], size[:2]], 0)
        image = tf.io.decode_and_crop_jpeg(example["image/encoded"], box, channels=3)
        image = tf.image.random_flip_left_right(tf.image.resize(image, (224, 224)))
        return {"image": tf.cast(image, tf.uint8), "label": example["image/class/label"] - 1}

    files = tf.data.Dataset.list_files(pattern).repeat()
    records = files.interleave(tf.data.TFRecordDataset, 16, num_parallel_calls=AUTOTUNE)
    examples = records.shuffle(16 * batch_size).map(augment, num_parallel_calls=AUTOTUNE)
    return examples.batch(batch_size, drop_remainder=True).prefetch(AUTOTUNE).as_numpy_iterator()
