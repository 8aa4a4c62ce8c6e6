"""Parses tf.train.Example messages with protobuf alone, since TensorFlow is slow to import."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxdata.codecs.images import BadImageError
from jaxdata.formats.readers.record_files import Stored

# The fields of each message: the name, whether it repeats, and the type. They count from 1.
_MESSAGES = {
    "BytesList": [("value", True, "BYTES")],
    "FloatList": [("value", True, "FLOAT")],
    "Int64List": [("value", True, "INT64")],
    "Feature": [
        ("bytes_list", False, "BytesList"),
        ("float_list", False, "FloatList"),
        ("int64_list", False, "Int64List"),
    ],
    "Entry": [("key", False, "STRING"), ("value", False, "Feature")],
    "Features": [("feature", True, "Entry")],
    "Example": [("features", False, "Features")],
}


def features_of(record: Stored) -> Mapping[str, Any]:
    """The features of a record by name. `values_of` reads one."""
    from google.protobuf.message import DecodeError

    try:
        example = _example_class().FromString(record.data)
    except DecodeError:
        raise BadImageError(f"{record.name} is damaged, or is not a tf.train.Example") from None
    return {entry.key: entry.value for entry in example.features.feature}


def values_of(feature: Any) -> list[bytes] | np.ndarray:
    """A feature's list: of bytes, or as int64 or float32 `[K]`. It is empty for None."""
    if feature is not None and feature.HasField("int64_list"):
        return np.array(feature.int64_list.value[:], np.int64)
    if feature is not None and feature.HasField("float_list"):
        return np.array(feature.float_list.value[:], np.float32)
    return [] if feature is None else feature.bytes_list.value[:]


@functools.cache
def _example_class() -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for message, fields in _MESSAGES.items():
        added = file.message_type.add(name=message)
        for number, (name, repeats, kind) in enumerate(fields, 1):
            label = kinds.LABEL_REPEATED if repeats else kinds.LABEL_OPTIONAL
            field = added.field.add(name=name, number=number, label=label)
            if kind in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
