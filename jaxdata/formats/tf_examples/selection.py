"""Picks the image, the label and the further fields out of tf.train.Example records."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from jaxdata.codecs.images import BadImageError
from jaxdata.formats import boxes, protocol
from jaxdata.formats.indexing.scanning import KeyedReader, Shard
from jaxdata.formats.readers import record_files
from jaxdata.formats.readers.example_protos import features_of, is_unset, tensor_of, values_of
from jaxdata.formats.readers.examples import Example, ImageFile, pixels_file
from jaxdata.formats.readers.record_files import Stored
from jaxdata.formats.tf_examples import pixels

_USUAL_KEYS = {
    "image": ("image/encoded", "image", "image_raw", "jpg", "png", "webp"),
    "label": ("image/class/label", "label"),
}
_SIDES = ("ymin", "xmin", "ymax", "xmax")
_NULL = [b""]  # img2dataset writes this for a missing value of any type.
_RECORDS_SEEN = 16

Features = Mapping[str, Any]


def is_of_objects(key: str) -> bool:
    """Whether a feature has an entry for each object, so that an image with none may lack it."""
    return key.startswith("image/object/")


@dataclasses.dataclass
class Selection(KeyedReader):
    """The options of a load. The first records settle the rest, since the files have no schema.

    Attributes:
      keys: The feature that each field is read from.
      kinds: What each field holds: "file" or "pixels" for an image; or "label", "boxes", "tensor",
        "text", "bytes" or "numbers".
    """

    NAME = "tfrecord"
    knows_boxes = True

    keys: dict[str, str] = dataclasses.field(default_factory=dict)
    kinds: dict[str, str] = dataclasses.field(default_factory=dict)
    unread: Sequence[str] = ()

    def settled(self, shards: Sequence[Shard]) -> Self:
        def sound(shard: Shard) -> Iterator[tuple[str, Features]]:
            for record in record_files.records(shard, shard.file):
                with contextlib.suppress(BadImageError):  # The scan reports that.
                    if isinstance(record, Stored):
                        yield record.name, _features(record)

        for shard in shards:
            if first := list(itertools.islice(sound(shard), _RECORDS_SEEN)):
                return self._settled_by(first[0][0], [features for _, features in first])
        return self

    def copied_bytes(self, shard: Shard) -> int:
        return shard.file.size if self._has_pixels else record_files.copied_bytes(shard.file)

    @property
    def why_copied(self) -> str:
        return "holds pixels and not image files" if self._has_pixels else "is compressed"

    @property
    def _has_pixels(self) -> bool:
        return self.kinds.get("image") == "pixels"

    def notes(self) -> dict[str, Any]:
        main = {"image": ("file", "pixels"), "label": ("label",)}
        keys = {f"{x}_key": self.keys[x] if self.kinds.get(x) in main[x] else None for x in main}
        return keys | {"unread_fields": list(self.unread), "kinds": self.kinds}

    def examples(self, shard: Shard) -> Iterator[Example]:
        for record in record_files.records(shard, shard.file):
            try:
                if isinstance(record, BadImageError):
                    raise record
                features, row = _features(record), dict[str, Any]()
                for field in self.keys:
                    row[field] = self._value(record, features, field, row.get("image"))
                yield row
            except BadImageError as error:
                yield error

    def _settled_by(self, name: str, first: Sequence[Features]) -> Self:
        names = sorted({key for features in first for key in features})
        asked = protocol.Keys(self.image_key, self.label_key, self.fields)
        keys = protocol.main_keys(name, asked, _USUAL_KEYS, names, "feature")
        kinds = {x: "label" if x == "label" else _image_kind(first, k) for x, k in keys.items()}
        others = [key for key in names if key not in keys.values()]
        further = others if self.fields is None and self.image_key is None else self.fields or []
        keys = protocol.with_further(name, keys, further)
        kinds = {key: self._kind(name, first, names, key) for key in further} | kinds
        unread = protocol.unread(names, keys, self.fields)
        unturned = [field for field in self.boxes if kinds[field] != "boxes"]
        return dataclasses.replace(self, boxes=unturned, keys=keys, kinds=kinds, unread=unread)

    def _kind(self, name: str, first: Sequence[Features], names: list[str], key: str) -> str:
        if key not in names and (f"{key}/ymin" in names or key == "image/object/bbox"):
            return "boxes"
        if not is_of_objects(key):
            protocol.checked_fields(name, [key], names)
        if key in self.masks:
            return _image_kind(first, key)
        lists = [values_of(features.get(key)) for features in first]
        filled = [x for x in lists if len(x) and not _is_null(x)]
        if not (filled and isinstance(filled[0], list)):
            return "numbers"
        if len(filled[0]) == 1 and not is_of_objects(key):
            if pixels.is_file(filled[0]):
                return "file"
            if isinstance(tensor_of(filled[0][0]), np.ndarray):
                return "tensor"
        strings = (value for values in filled if isinstance(values, list) for value in values)
        return "text" if all(map(_is_text, strings)) else "bytes"

    def _value(self, record: Stored, features: Features, field: str, image: Any) -> Any:
        key, kind = self.keys[field], self.kinds[field]
        if kind == "boxes":
            return boxes.upright(_boxes(record, features, key), image, pixels.stated_size(features))
        if key not in features and not is_of_objects(key):
            raise BadImageError(f"{record.name} has no feature {key!r} (it has {sorted(features)})")
        values = values_of(features.get(key))
        if kind in ("file", "pixels"):
            return _image(record, features, key, values, kind)
        if is_of_objects(key) and kind != "label":
            return _listed(values, kind)
        if is_unset(features[key]) or (kind == "numbers" and _is_null(values)):
            return None
        if kind in ("label", "tensor") and isinstance(values, list):
            tensor = tensor_of(values[0]) if len(values) == 1 else None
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
    return features_of(record) if tensor_of(record.data) is None else {"image": [record.data]}


def _image_kind(first: Sequence[Features], key: str) -> str:
    """Raw pixels can start as a file does, and a file can be damaged, so most records decide."""
    lists = [values_of(features[key]) for features in first if key in features]
    filled = [values for values in lists if not _is_null(values)]
    return "file" if 2 * sum(map(pixels.is_file, filled)) >= len(filled) else "pixels"


def _image(record: Stored, features: Features, key: str, values: Any, kind: str) -> ImageFile:
    name = f"{record.name}: {key!r}"
    if kind == "pixels":
        found = pixels.pixels_of(record.name, key, features)
        return (
            record.image(name, found) if isinstance(found, bytes) else pixels_file(name, key, found)
        )
    if len(values) != 1 or not isinstance(values, list):
        raise BadImageError(f"{name} does not hold one image file")
    return record.image(name, values[0])


def _boxes(record: Stored, features: Features, key: str) -> np.ndarray:
    sides = [values_of(features.get(f"{key}/{side}")) for side in _SIDES]
    if len(set(map(len, sides))) > 1 or any(isinstance(x, list) and x for x in sides):
        raise BadImageError(
            f"{record.name}: {key}/{{{','.join(_SIDES)}}} must be lists of numbers of one "
            f"length, found the lengths {list(map(len, sides))}"
        )
    return np.stack(sides, axis=1).astype(np.float32)


def _is_null(values: Any) -> bool:
    return isinstance(values, list) and values == _NULL


def _is_text(value: bytes) -> bool:
    return b"\0" not in value and value.decode(errors="ignore").encode() == value
