"""Reads the records of TFRecord and ArrayRecord files, and the tf.train.Example in each.

TensorFlow is not used: it is slow to import, and does not tell where in its file a record lies.
"""

import contextlib
import functools
import importlib
import io
import math
import struct
import zlib
from collections.abc import Iterator, Mapping
from typing import IO, Any, NamedTuple

import google_crc32c
import ml_dtypes
import numpy as np

from jaxdata.codecs.images import BadImageError
from jaxdata.errors import DataError
from jaxdata.formats import array_records
from jaxdata.formats.indexing import ImageFile
from jaxdata.io.tree import Node

MAX_RECORD_BYTES = 1 << 30
_PARQUET_ROWS = 256
_HEAD_BYTES = 1024
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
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


class Stored(NamedTuple):
    """A record, and what messages call it. `place` is None if compression hides it."""

    name: str
    data: bytes
    place: int | array_records.ChunkRange | None

    def image(self, name: str, data: bytes) -> ImageFile:
        """An image whose bytes are among the record's."""
        if self.place is None:
            return ImageFile(name, data)
        # Searching for the start alone is much quicker, and nearly always finds the image.
        at = self.data.find(data[:64])
        at = at if self.data.startswith(data, at) else self.data.index(data)
        if isinstance(self.place, int):
            return ImageFile(name, data, (self.place + at,))
        return ImageFile(name, data, self.place.part(at, len(data)))


def kind_of(file: Node) -> str | None:
    """Tells "tfrecord", "compressed" (one with GZIP or ZLIB) and "array_record" by content."""
    head = file.read(0, min(file.size, _HEAD_BYTES))
    if head.startswith(array_records.SIGNATURE):
        return "array_record"
    if _is_header(head):
        return "tfrecord"
    with contextlib.suppress(zlib.error):
        start = (stream := zlib.decompressobj(_GZIP_OR_ZLIB)).decompress(head, 12)
        if _is_header(start) or (stream.eof and not start):
            return "compressed"
    return None


def copied_bytes(file: Node) -> int:
    """Roughly how much of a file has to be copied, because it is compressed."""
    kind = kind_of(file)
    is_copied = kind == "array_record" and array_records.has_large_groups(file)
    return file.size if is_copied or kind == "compressed" else 0


def records(file: Node) -> Iterator[Stored | BadImageError]:
    """Yields each record, or the reason why it is unusable."""
    kind = kind_of(file)
    if kind == "array_record":
        for number, found in enumerate(array_records.records(file)):
            is_damage = isinstance(found, BadImageError)
            yield found if is_damage else Stored(f"{file}, record {number}", *found)  # type: ignore[misc]
        return
    with file.open() as opened:
        is_plain = kind != "compressed"
        unpacked: Any = opened if is_plain else io.BufferedReader(_Inflated(opened), 1 << 16)
        try:
            yield from _tfrecords(file, unpacked, is_plain)
        except (EOFError, zlib.error) as error:
            yield BadImageError(
                f"{file} is cut off or damaged ({error}), so the records from there on are lost"
            )


class _Inflated(io.RawIOBase):
    """What GZIP or ZLIB streams unpack to. Python has a file object only for the first kind."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._stream = file, zlib.decompressobj(_GZIP_OR_ZLIB)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            rest = self._stream.unused_data if self._stream.eof else self._stream.unconsumed_tail
            data = rest or self._file.read(1 << 16)
            if self._stream.eof:
                if not data:
                    return 0
                self._stream = zlib.decompressobj(_GZIP_OR_ZLIB)  # Files can be concatenated.
            if unpacked := self._stream.decompress(data, len(buffer)):
                buffer[: len(unpacked)] = unpacked
                return len(unpacked)
            if not (data or self._stream.eof):
                raise EOFError("its compressed data ends too early")


def _tfrecords(name: object, file: IO[bytes], is_plain: bool) -> Iterator[Stored | BadImageError]:
    """Each record is its length, a checksum of that, its data, and a checksum of the data."""
    start = 0
    for number, header in enumerate(iter(lambda: file.read(12), b"")):
        if not _is_header(header):
            raise EOFError(f"there is no record at byte {start}")
        (length,) = struct.unpack_from("<Q", header)
        if length > MAX_RECORD_BYTES:
            raise EOFError(f"a record of {length:,} bytes passes the limit of {MAX_RECORD_BYTES:,}")
        data, checksum = file.read(length), file.read(4)
        if len(checksum) < 4:
            raise EOFError(f"it ends within record {number}")
        if checksum == _checksum(data):
            yield Stored(f"{name}, record {number}", data, start + 12 if is_plain else None)
        else:
            yield BadImageError(f"{name}, record {number} is damaged (its checksum does not match)")
        start += length + 16


def _is_header(head: bytes) -> bool:
    """A TFRecord file has no signature, but starts with a length and its checksum."""
    return head[8:12] == _checksum(head[:8])


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32).to_bytes(4, "little")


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


def in_parquet(shard: Node) -> Iterator[Stored]:
    """Yields the records in the first column of a parquet file, where TFDS can keep them."""
    parquet = importlib.import_module("pyarrow.parquet")  # TFDS requires pyarrow.
    with shard.open() as file:
        try:
            batches = parquet.ParquetFile(file).iter_batches(_PARQUET_ROWS)
            rows = (data for batch in batches for data in batch.column(0).to_pylist())
            yield from (Stored(f"{shard}, record {n}", x, None) for n, x in enumerate(rows))
        except DataError:
            raise
        except (ValueError, OSError) as error:
            raise BadImageError(str(error)) from None
