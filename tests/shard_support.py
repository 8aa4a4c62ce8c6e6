"""Writes shards with the libraries that define their formats."""

import io
import tarfile
import zipfile

import numpy as np
from image_support import encode, picture

JPEGS = [encode(picture(30 + n, 50, n)) for n in range(6)]


def tar_bytes(members, mode="w", **options):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode=mode, **options) as tar:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return out.getvalue()


def write_samples(path, files, first=0, **more):
    """A WebDataset shard with labels from `first`. `more` has a list for each further extension."""
    columns = {"jpg": files, "cls": [b"%d" % (first + n) for n in range(len(files))], **more}
    members = [(f"{n}.{key}", x[n]) for n in range(len(files)) for key, x in columns.items()]
    path.write_bytes(tar_bytes(members, "w:gz" if path.name.endswith("gz") else "w"))
    return path


def write_zip(path, members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path


def example(features):
    """A serialized tf.train.Example."""
    import tensorflow as tf

    made = tf.train.Example()
    for key, value in features.items():
        values = value if isinstance(value, list) else [value]
        feature = made.features.feature[key]
        kinds = {bytes: feature.bytes_list, int: feature.int64_list, float: feature.float_list}
        if values:
            kinds[type(values[0])].value.extend(values)
    return made.SerializeToString()


def imagenet_records(files, first=0):
    return [
        example({"image/encoded": data, "image/class/label": first + n})
        for n, data in enumerate(files)
    ]


def write_tfrecord(path, records, compression=None):
    import tensorflow as tf

    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for record in records:
            writer.write(record)
    return path


def write_array_record(path, records, options="group_size:1"):
    from array_record.python.array_record_module import ArrayRecordWriter

    writer = ArrayRecordWriter(str(path), options)
    for record in records:
        writer.write(record)
    writer.close()
    return path


def noise(height, width, seed=0):
    """A JPEG that is large for its pixels."""
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return encode(pixels, quality=98)


def bytes_in(folder):
    return sum(file.stat().st_size for file in folder.rglob("*.bin"))
