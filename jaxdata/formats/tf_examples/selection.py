"""Picks the image, the label and the further fields out of tf.train.Example records."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from jaxdata.codecs.images import BadImageError
from jaxdata.errors import DataError
from jaxdata.formats import protocol
from jaxdata.formats.indexing.scanning import Reader, Shard
from jaxdata.formats.protocol import USUAL
from jaxdata.formats.readers import record_files
from jaxdata.formats.readers.example_protos import features_of, values_of
from jaxdata.formats.readers.examples import Example
from jaxdata.formats.readers.record_files import Stored

_USUAL_KEYS = {"image": ("image/encoded", "image"), "label": ("image/class/label", "label")}
_SIDES = ("ymin", "xmin", "ymax", "xmax")
_IMAGE_STARTS = (b"\xff\xd8\xff", b"\x89PNG\r\n")


def is_of_objects(key: str) -> bool:
    """Whether a feature has an entry for each object, so that an image with none may lack it."""
    return key.startswith("image/object/")


@dataclasses.dataclass
class Selection(Reader):
    """The options of a load. The first record settles the rest.

    Attributes:
      keys: The feature that each field is read from.
      kinds: What each field holds: "image", "label", "boxes", "bytes", or else "values".
    """

    image_key: str | None
    label_key: str | None
    fields: list[str] | None
    masks: Sequence[str] = ()
    keys: dict[str, str] = dataclasses.field(default_factory=dict)
    kinds: dict[str, str] = dataclasses.field(default_factory=dict)
    unread: Sequence[str] = ()

    @property
    def key(self) -> object:
        return ["tfrecord", self.image_key, self.label_key, self.fields, self.masks]

    def settled(self, shards: Sequence[Shard]) -> Self:
        for shard in shards:
            for record in record_files.records(shard, shard.file):
                with contextlib.suppress(BadImageError):  # The scan reports that.
                    if isinstance(record, Stored):
                        return self._settled_by(record.name, features_of(record))
        return self

    def copied_bytes(self, shard: Shard) -> int:
        return record_files.copied_bytes(shard.file)

    def notes(self) -> dict[str, Any]:
        return {"unread_fields": list(self.unread), "label_key": self.keys.get("label")}

    def examples(self, shard: Shard) -> Iterator[Example]:
        for record in record_files.records(shard, shard.file):
            try:
                if isinstance(record, BadImageError):
                    raise record
                features = features_of(record)
                yield {field: self._value(record, features, field) for field in self.keys}
            except BadImageError as error:
                yield error

    def _settled_by(self, name: str, features: Mapping[str, Any]) -> Self:
        names, keys = sorted(features), {}
        for field, key in {"image": self.image_key, "label": self.label_key}.items():
            if key == USUAL:
                key = next((k for k in _USUAL_KEYS[field] if k in features), _USUAL_KEYS[field][0])
                optional = protocol.label_is_optional(self.image_key, self.fields)
                key = None if field == "label" and optional and key not in features else key
            if key is not None:
                protocol.require_key(name, field, key, names, "feature")
                keys[field] = key
        kinds = {field: field for field in keys}
        others = [key for key in names if key not in keys.values()]
        further = others if self.fields is None and self.image_key is None else self.fields or []
        keys = protocol.with_further(name, keys, further)
        kinds = {key: self._kind(name, features, key) for key in further} | kinds
        unread = protocol.unread(names, keys, self.fields)
        return dataclasses.replace(self, keys=keys, kinds=kinds, unread=unread)

    def _kind(self, name: str, features: Mapping[str, Any], key: str) -> str:
        if key not in features and (f"{key}/ymin" in features or key == "image/object/bbox"):
            return "boxes"
        if not is_of_objects(key):
            protocol.checked_fields(name, [key], sorted(features))
        values = values_of(features.get(key))
        if not isinstance(values, list):
            return "values"
        is_one = len(values) == 1 and not is_of_objects(key)
        if key in self.masks or (is_one and values[0].startswith(_IMAGE_STARTS)):
            return "image"
        return "values" if all(map(_is_text, values)) else "bytes"

    def _value(self, record: Stored, features: Mapping[str, Any], field: str) -> Any:
        key, kind = self.keys[field], self.kinds[field]
        if kind == "boxes":
            sides = [values_of(features.get(f"{key}/{side}")) for side in _SIDES]
            if len({len(side) for side in sides}) > 1 or any(map(_has_strings, sides)):
                raise BadImageError(
                    f"{record.name}: {key}/{{{','.join(_SIDES)}}} must be lists of numbers of one "
                    f"length, found the lengths {list(map(len, sides))}"
                )
            return np.stack(sides, axis=1).astype(np.float32)
        if key not in features and not is_of_objects(key):
            raise BadImageError(f"{record.name} has no feature {key!r} (it has {sorted(features)})")
        values = values_of(features.get(key))
        if kind == "image":
            if len(values) != 1 or not _has_strings(values):
                raise BadImageError(f"{record.name}: {key!r} does not hold one image file")
            return record.image(f"{record.name}: {key!r}", values[0])  # type: ignore[arg-type]
        if kind == "label":
            if len(values) != 1 or not isinstance(values[0], np.integer):
                raise DataError(
                    f"{record.name}: feature {key!r} must be one class number, found "
                    f"{values!r:.60}. Name the right one with label_key=, or None for no labels."
                )
            return int(values[0])
        if kind == "values" and isinstance(values, list):
            return [value.decode(errors="surrogateescape") for value in values]
        return values


def _has_strings(values: Any) -> bool:
    return isinstance(values, list) and bool(values)


def _is_text(value: bytes) -> bool:
    return b"\0" not in value and value.decode(errors="ignore").encode() == value
