"""TFRecord and ArrayRecord files of tf.train.Example records, which are read in place."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from jaxdata.codecs.images import BadImageError
from jaxdata.data.columns import Column, Ragged
from jaxdata.data.source import Source, noted
from jaxdata.errors import DataError
from jaxdata.formats import array_records, boxes, indexing, protocol, record_files, shards
from jaxdata.formats.checking import Checking
from jaxdata.formats.indexing import Example, ImageFile
from jaxdata.formats.meaning import Numbering
from jaxdata.formats.protocol import Format, Keys
from jaxdata.formats.record_files import Stored, features_of, is_unset, tensor_of, values_of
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

Features = Mapping[str, Any]


def recognises(path: Node) -> bool:
    file = shards.first_in(path, shards.RECORDS) if path.is_dir() else path
    if not (file and file.is_file()):
        return False
    return bool(
        record_files.kind_of(file) if file.size else shards.RECORDS.search(file.name.lower())
    )


def load(
    paths: Sequence[Node],
    split: str | None,
    *,
    keys: Keys,
    numbering: Numbering,
    checking: Checking,
    index: Any = None,
) -> Source:
    split, files = shards.of_split(paths, split, shards.RECORDS)
    if keys.masks is None and keys.image_key is not None and _MASK in (keys.fields or ()):
        keys = keys._replace(masks=[_MASK])
    found = indexing.index_of(files, _Examples.of(keys), checking, index)
    kinds, label_key = found.store.meta.get("kinds", {}), found.store.meta["label_key"]
    # ImageNet's usual TFRecords have this key, and count from 1.
    source = found.source(numbering, often_from_one=label_key == "image/class/label")
    lists = [field for field, spec in source.spec.items() if spec.shape == (None, 4)]
    turned = [field for field in lists if kinds.get(field) != "tensor"]
    return noted(boxes.judged(source, [*turned, *(keys.boxes or ())], keys.boxes), split=split)


@dataclasses.dataclass
class _Examples(indexing.KeyedReader):
    """Picks the fields out of records. The files have no schema, so the first records settle it.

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

    def settled(self, shards: Sequence[Node]) -> Self:
        def sound(shard: Node) -> Iterator[tuple[str, Features]]:
            for record in record_files.records(shard):
                with contextlib.suppress(BadImageError):  # The scan reports that.
                    if isinstance(record, Stored):
                        yield record.name, _features(record)

        for shard in shards:
            if first := list(itertools.islice(sound(shard), _RECORDS_SEEN)):
                return self._settled_by(first[0][0], [features for _, features in first])
        return self

    def copied_bytes(self, shard: Node) -> int:
        return (
            shard.size if self.kinds.get("image") == "pixels" else record_files.copied_bytes(shard)
        )

    @property
    def why_copied(self) -> str:
        has_pixels = self.kinds.get("image") == "pixels"
        return "holds pixels and not image files" if has_pixels else "is compressed"

    def notes(self) -> dict[str, Any]:
        main = {"image": ("file", "pixels"), "label": ("label",)}
        keys = {f"{x}_key": self.keys[x] if self.kinds.get(x) in main[x] else None for x in main}
        return keys | {"unread_fields": list(self.unread), "kinds": self.kinds}

    def byte_store(self, files: Sequence[Any], places: np.ndarray) -> Any:
        return array_records.ChunkedBytes(files, places)

    def opened(self, field: str, column: Column, meta: Mapping[str, Any]) -> Column:
        """Lists of one length are dense. The first indexes also kept single values as lists."""
        if isinstance(column, Ragged) and meta.get("kinds", {}).get(field) != "tensor":
            if _is_of_objects(field) or column.spec.shape == (None, 4):
                return column
            if (column.lengths == 1).all():
                return column.items
        return indexing.evened(column)

    def examples(self, shard: Node) -> Iterator[Example]:
        for record in record_files.records(shard):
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
        asked = Keys(self.image_key, self.label_key, self.fields)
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
            if isinstance(tensor_of(filled[0][0]), np.ndarray):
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
    return (
        isinstance(values, list)
        and len(values) == 1
        and bool(indexing.IMAGE_START.match(values[0]))
    )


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
    if (tensor := tensor_of(values[0])) is None:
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


FORMAT = Format("tfrecord", recognises, load, rank=42, joins_paths=True, has_index=True)
