"""TFRecord and ArrayRecord files of tf.train.Example records, which are read in place.

The records are parsed without TensorFlow, which is slow to import.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from jaxdata.codecs.images import BadImageError
from jaxdata.data.columns import Column, Ragged
from jaxdata.data.source import Source
from jaxdata.errors import DataError
from jaxdata.formats import boxes, indexing, protocol, record_files, shards
from jaxdata.formats.indexing import Example, ImageFile
from jaxdata.formats.indexing.scanning import IMAGE_START, attempts
from jaxdata.formats.meaning import Numbering
from jaxdata.formats.protocol import Keys
from jaxdata.formats.record_files import Stored
from jaxdata.io.tree import Node

_USUAL_KEYS = {
    "image": ("image/encoded", "image", "image_raw", "jpg", "png", "webp"),
    "label": ("image/class/label", "label"),
}
# Where the converters of DeepLab and of the Model Garden put class ids.
_MASK = "image/segmentation/class/encoded"
_EDGES = ("ymin", "xmin", "ymax", "xmax")
_SIDES = (("height", "rows"), ("width", "cols", "columns"))
_DEPTH = ("depth", "channels", "num_channels")
_NULL = [b""]  # img2dataset writes this for a missing value of any type.
_RECORDS_SEEN = 16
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

Features = Mapping[str, Any]


def recognises(path: Node) -> bool:
    file = shards.first_in(path, shards.RECORDS) if path.is_dir() else path
    if not (file and file.is_file()):
        return False
    return bool(
        record_files.kind_of(file) if file.size else shards.RECORDS.search(file.name.lower())
    )


class _Examples(indexing.KeyedReader):
    """Picks the fields out of records. The files have no schema, so the first records settle it.

    Attributes:
      kinds: What each field holds: "file" or "pixels" for an image; or "label", "boxes", "tensor",
        "text", "bytes" or "numbers".
    """

    NAME, ENDINGS = "tfrecord", shards.RECORDS
    knows_boxes = True
    byte_store = record_files.ChunkedBytes

    def __init__(self, asked: Keys) -> None:
        super().__init__(asked)
        self.kinds: dict[str, str] = {}
        if asked.masks is None and asked.image_key is not None and _MASK in (asked.fields or ()):
            self.masks = [_MASK]

    def settle(self, shards: Sequence[Node]) -> None:
        for shard in shards:
            found = attempts(_features, record_files.records(shard))  # The scan reports damage.
            sound = (x for x in found if not isinstance(x, BadImageError))
            if first := list(itertools.islice(sound, _RECORDS_SEEN)):
                self._choose(shard, first)
                return

    def copied_bytes(self, shard: Node) -> int:
        has_pixels = self.kinds.get("image") == "pixels"
        return shard.size if has_pixels else record_files.copied_bytes(shard)

    def notes(self) -> dict[str, Any]:
        return super().notes() | {"kinds": self.kinds}

    def source(self, index: indexing.Index, numbering: Numbering, paths: Any) -> Source:
        kinds, given = index.store.meta.get("kinds", {}), self.asked.boxes
        # ImageNet's usual TFRecords have this key, and count from 1.
        source = index.source(numbering, index.store.meta["label_key"] == "image/class/label")
        lists = [field for field, spec in source.spec.items() if spec.shape == (None, 4)]
        turned = [field for field in lists if kinds.get(field) != "tensor"]
        return boxes.judged(source, [*turned, *(given or ())], given)

    def opened(self, field: str, column: Column, meta: Mapping[str, Any]) -> Column:
        """Lists of one length are dense. The first indexes also kept single values as lists."""
        if isinstance(column, Ragged) and meta.get("kinds", {}).get(field) != "tensor":
            if _is_of_objects(field) or column.spec.shape == (None, 4):
                return column
            if (column.lengths == 1).all():
                return column.items
        return indexing.evened(column)

    def examples(self, shard: Node) -> Iterator[Example]:
        def example(record: Stored) -> Example:
            features, row = _features(record), dict[str, Any]()
            for field in self.keys:
                row[field] = self._value(record, features, field, row.get("image"))
            return row

        return attempts(example, record_files.records(shard))

    def _choose(self, shard: Node, first: Sequence[Features]) -> None:
        names, asked = sorted({key for features in first for key in features}), self.asked
        self.main = main = protocol.main_keys(shard, asked, _USUAL_KEYS, names, "feature")
        others = [key for key in names if key not in main.values()]
        further = others if asked.fields is None and asked.image_key is None else asked.fields or []
        self.keys = protocol.with_further(shard, main, further)
        self.kinds = {key: self._kind(shard, first, names, key) for key in further}
        self.kinds |= {x: "label" if x == "label" else _image_kind(first, main[x]) for x in main}
        self.unread = protocol.unread(names, self.keys, asked.fields)
        self.boxes = [field for field in self.boxes if self.kinds[field] != "boxes"]
        if self.kinds.get("image") == "pixels":
            self.why_copied = "holds pixels and not image files"

    def _kind(self, name: Node, first: Sequence[Features], names: list[str], key: str) -> str:
        if key not in names and (f"{key}/ymin" in names or key == "image/object/bbox"):
            return "boxes"
        if not _is_of_objects(key):
            protocol.checked_fields(name, [key], names)
        if key in self.masks:
            return _image_kind(first, key)
        lists = [values_of(features.get(key)) for features in first]
        filled = [x for x in lists if len(x) and not _is_null(x)]
        if not (filled and isinstance(filled[0], list)):
            return "numbers"
        if len(filled[0]) == 1 and not _is_of_objects(key):
            if _is_file(filled[0]):
                return "file"
            if isinstance(_tensor_of(filled[0][0]), np.ndarray):
                return "tensor"
        strings = (value for values in filled if isinstance(values, list) for value in values)
        return "text" if all(map(_is_text, strings)) else "bytes"

    def _value(self, record: Stored, features: Features, field: str, image: Any) -> Any:
        key, kind = self.keys[field], self.kinds[field]
        if kind == "boxes":
            return boxes.upright(_boxes(record, features, key), image, _stated_size(features))
        if key not in features and not _is_of_objects(key):
            raise BadImageError(f"{record.name} has no feature {key!r} (it has {sorted(features)})")
        values = values_of(features.get(key))
        if kind in ("file", "pixels"):
            return _image(record, features, key, values, kind)
        if _is_of_objects(key) and kind != "label":
            return _listed(values, kind)
        # A feature with no list at all is how a null is written.
        is_unset = not (isinstance(features[key], list) or features[key].ListFields())
        if is_unset or (kind == "numbers" and _is_null(values)):
            return None
        if kind in ("label", "tensor") and isinstance(values, list):
            tensor = _tensor_of(values[0]) if len(values) == 1 else None
            if tensor is not None:
                return tensor[()] if isinstance(tensor, np.ndarray) else tensor
            if kind == "tensor":
                raise BadImageError(f"{record.name}: {key!r} does not hold a serialized tensor")
        if len(values) != 1:
            return _listed(values, kind)
        return values.item() if isinstance(values, np.ndarray) else _listed(values, kind)[0]


def _listed(values: Any, kind: str) -> Any:
    """A feature's list, with text in place of bytes unless the field holds bytes."""
    if isinstance(values, np.ndarray) or kind in ("bytes", "label"):
        return values
    return [value.decode(errors="surrogateescape") for value in values]


def _features(record: Stored) -> Features:
    """A record that is only a serialized tensor counts as one with the feature `image`."""
    is_tensor = record.is_sound and _tensor_of(record.data) is not None
    return {"image": [record.data]} if is_tensor else features_of(record)


def _image_kind(first: Sequence[Features], key: str) -> str:
    """Raw pixels can start as a file does, and a file can be damaged, so most records decide."""
    lists = [values_of(features[key]) for features in first if key in features]
    filled = [values for values in lists if not _is_null(values)]
    return "file" if 2 * sum(map(_is_file, filled)) >= len(filled) else "pixels"


def _image(record: Stored, features: Features, key: str, values: Any, kind: str) -> ImageFile:
    name = f"{record.name}: {key!r}"
    if kind == "pixels":
        found: Any = _pixels(record.name, key, features)
        is_file = isinstance(found, bytes)
        return record.image(name, found) if is_file else indexing.pixels_file(name, key, found)
    if len(values) != 1 or not isinstance(values, list):
        raise BadImageError(f"{name} does not hold one image file")
    return record.image(name, values[0])


def _boxes(record: Stored, features: Features, key: str) -> np.ndarray:
    sides = [values_of(features.get(f"{key}/{side}")) for side in _EDGES]
    if len(set(map(len, sides))) > 1 or any(isinstance(x, list) and x for x in sides):
        raise BadImageError(
            f"{record.name}: {key}/{{{','.join(_EDGES)}}} must be lists of numbers of one "
            f"length, found the lengths {list(map(len, sides))}"
        )
    return np.stack(sides, axis=1).astype(np.float32)


def _is_null(values: Any) -> bool:
    return isinstance(values, list) and values == _NULL


def _is_text(value: bytes) -> bool:
    return b"\0" not in value and value.decode(errors="ignore").encode() == value


def _is_of_objects(key: str) -> bool:
    """Whether a feature has an entry for each object, so that an image with none may lack it."""
    return key.startswith("image/object/")


def _is_file(values: Any) -> bool:
    """Whether a feature's list is one file that starts as an image does."""
    return isinstance(values, list) and len(values) == 1 and bool(IMAGE_START.match(values[0]))


def _stated_size(features: Features) -> tuple[int, ...]:
    """The height and width that a record gives for its image, if it gives both."""
    size = tuple(side for names in _SIDES for side in _numbers(features, names)[:1])
    return size if len(size) == 2 else ()


def _pixels(name: str, key: str, features: Features) -> np.ndarray | bytes:
    """The pixels of a feature, or the bytes of an image file that a tensor wraps."""
    values = values_of(features.get(key))
    if isinstance(values, np.ndarray):
        return _shaped(name, key, values, features, f"a list of {len(values):,} numbers")
    if len(values) != 1:
        raise _no_image(name, key, f"a list of {len(values):,} strings")
    if (tensor := _tensor_of(values[0])) is None:
        raw = np.frombuffer(values[0], np.uint8)
        return _shaped(name, key, raw, features, f"{len(raw):,} raw bytes")
    if isinstance(tensor, bytes):
        return tensor
    found = f"a serialized tensor of {tensor.dtype} {list(tensor.shape)}"
    if tensor.dtype.kind not in "biu":
        raise _no_image(name, key, f"{found}, and pixels are integers")
    return _shaped(name, key, tensor, features, found) if tensor.ndim == 1 else tensor


def _shaped(name: str, key: str, flat: np.ndarray, features: Features, found: str) -> np.ndarray:
    """Gives flat pixels the shape that other features state."""
    if not (shape := _numbers(features, ("shape",)) or list(_stated_size(features))):
        raise _no_image(name, key, f"{found}, with no features 'height' and 'width' to shape them")
    if len(shape) == 2 and len(flat) != math.prod(shape):
        # Four bytes for each pixel may be a float as well as RGBA, so that has to be stated.
        shape += _numbers(features, _DEPTH)[:1] or [3]
    if min(shape) < 1 or math.prod(shape) != len(flat):
        raise _no_image(name, key, f"{found}, which are not 8-bit pixels of the shape {shape}")
    return flat.reshape(shape)


def _numbers(features: Features, names: tuple[str, ...]) -> list[int]:
    """The integers of the first feature that has one of these names, such as `image/height`."""
    keys = (start + name for name in names for start in ("image/", "", "image_", "img_"))
    values = values_of(next((features[key] for key in keys if key in features), None))
    return values.tolist() if isinstance(values, np.ndarray) and values.dtype == np.int64 else []


def _no_image(name: str, key: str, found: str) -> DataError:
    return DataError(
        f"{name}: {key!r} does not hold one image file, but {found}. To load the feature as it is, "
        f"pass image_key=None, fields={[key]}."
    )


def features_of(record: Stored) -> Features:
    """The features of a record by name. `values_of` reads one."""
    if not record.is_sound:
        raise BadImageError(f"{record.name} is damaged (its checksum does not match)")
    if (example := _parsed("Example", record.data)) is None:
        raise BadImageError(f"{record.name} is damaged, or is not a tf.train.Example")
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


def _tensor_of(data: bytes) -> np.ndarray | bytes | None:
    """The array or the one string that `tf.io.serialize_tensor` has written, if `data` is that."""
    # It starts with the tags of the dtype and of the shape.
    if data[:3:2] != b"\x08\x12" or (tensor := _parsed("Tensor", data)) is None:
        return None
    shape, content = [dim.size for dim in tensor.shape.dim], tensor.content
    if tensor.dtype == _STRING and len(tensor.strings) == 1:
        return tensor.strings[0]
    if tensor.dtype not in _DTYPES or min(shape, default=0) < 0 or len(shape) > 32:
        return None
    dtype = np.dtype(_DTYPES[tensor.dtype])  # type: ignore[call-overload]
    is_whole = math.prod(shape) * dtype.itemsize == len(content) and max(shape, default=0) < 2**31
    return np.frombuffer(content, dtype).reshape(shape) if is_whole else None


def _parsed(kind: str, data: bytes) -> Any:
    """The message of this kind in some bytes, or None if they are none."""
    from google.protobuf.message import DecodeError

    try:
        return _message(kind).FromString(data)
    except DecodeError:
        return None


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


FORMAT = _Examples.format("tfrecord", recognises, rank=42)
