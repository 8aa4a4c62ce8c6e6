"""Parses tf.train.Example and serialized tensors without TensorFlow, which is slow to import."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

from jaxdata.codecs.images import BadImageError
from jaxdata.formats.readers.record_files import Stored

# The fields of each message by their numbers: the name, whether it repeats, and the type.
_MESSAGES = {
    "BytesList": {1: ("value", True, "BYTES")},
    "FloatList": {1: ("value", True, "FLOAT")},
    "Int64List": {1: ("value", True, "INT64")},
    "Feature": {
        1: ("bytes_list", False, "BytesList"),
        2: ("float_list", False, "FloatList"),
        3: ("int64_list", False, "Int64List"),
    },
    "Entry": {1: ("key", False, "STRING"), 2: ("value", False, "Feature")},
    "Features": {1: ("feature", True, "Entry")},
    "Example": {1: ("features", False, "Features")},
    "Dim": {1: ("size", False, "INT64")},
    "Shape": {2: ("dim", True, "Dim")},
    "Tensor": {
        1: ("dtype", False, "INT32"),
        2: ("shape", False, "Shape"),
        4: ("content", False, "BYTES"),
        8: ("strings", True, "BYTES"),
    },
}
# TensorFlow's numbers for its dtypes.
_STRING = 7
_DTYPES = {
    1: "f4", 2: "f8", 3: "i4", 4: "u1", 5: "i2", 6: "i1", 9: "i8", 10: "?",
    14: ml_dtypes.bfloat16, 17: "u2", 19: "f2", 22: "u4", 23: "u8",
}  # fmt: skip


def features_of(record: Stored) -> Mapping[str, Any]:
    """The features of a record by name. `values_of` reads one."""
    from google.protobuf.message import DecodeError

    try:
        example = _message("Example").FromString(record.data)
    except DecodeError:
        raise BadImageError(f"{record.name} is damaged, or is not a tf.train.Example") from None
    return {entry.key: entry.value for entry in example.features.feature}


def values_of(feature: Any) -> list[bytes] | np.ndarray:
    """A feature's list: of bytes, or as int64 or float32 `[K]`. It is empty for None."""
    if isinstance(feature, list):
        return feature
    if feature is not None and feature.HasField("int64_list"):
        return np.array(feature.int64_list.value[:], np.int64)
    if feature is not None and feature.HasField("float_list"):
        return np.array(feature.float_list.value[:], np.float32)
    return [] if feature is None else feature.bytes_list.value[:]


def is_unset(feature: Any) -> bool:
    """Whether a feature has no list at all, which is how a null is written."""
    return not isinstance(feature, list) and not feature.ListFields()


def tensor_of(data: bytes) -> np.ndarray | bytes | None:
    """The array or the one string that `tf.io.serialize_tensor` has written, if `data` is that."""
    if data[:3:2] != b"\x08\x12":  # The tags of the dtype and of the shape.
        return None
    from google.protobuf.message import DecodeError

    try:
        tensor = _message("Tensor").FromString(data)
    except DecodeError:
        return None
    shape, content = [dim.size for dim in tensor.shape.dim], tensor.content
    if tensor.dtype == _STRING and len(tensor.strings) == 1:
        return tensor.strings[0]
    if tensor.dtype not in _DTYPES or min(shape, default=0) < 0 or len(shape) > 32:
        return None
    dtype = np.dtype(_DTYPES[tensor.dtype])  # type: ignore[call-overload]
    is_whole = math.prod(shape) * dtype.itemsize == len(content) and max(shape, default=0) < 2**31
    return np.frombuffer(content, dtype).reshape(shape) if is_whole else None


@functools.cache
def _message(wanted: str) -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for message, fields in _MESSAGES.items():
        added = file.message_type.add(name=message)
        for number, (name, repeats, kind) in fields.items():
            label = kinds.LABEL_REPEATED if repeats else kinds.LABEL_OPTIONAL
            field = added.field.add(name=name, number=number, label=label)
            if kind in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(wanted))
