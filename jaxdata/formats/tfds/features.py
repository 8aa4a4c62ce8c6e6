"""Chooses which features of a TFDS data set become which fields."""

import functools
import importlib
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxdata.codecs.records import SMALL_PIXELS
from jaxdata.data.columns import is_number
from jaxdata.errors import DataError
from jaxdata.formats import protocol

_USUAL = {"image": ("image",), "label": ("label",)}


class Features:
    """The features of a data set by name, with nested ones as `a/b`, and the choice among them.

    Attributes:
      keys: The feature that each field is read from.
      optional: The fields that come along by default, and so must not make the load fail.
      masks: The fields that are read as class ids.
      boxes: The fields that hold boxes on the image, as `(ymin, xmin, ymax, xmax)`.
      named_boxes: Those that only the option `boxes` says so of.
    """

    def __init__(self, title: str, features: Any, keys: protocol.Keys) -> None:
        fields, masks = keys.fields, keys.masks
        tfds = importlib.import_module("tensorflow_datasets")
        self.connector, self._fields, self._kinds = features, fields, tfds.features
        self._infos = dict(flattened(features.get_tensor_info()))
        self._top_level = set(features.keys())
        self._features = {key: _feature_at(tfds, features, key) for key in self._infos}
        self.keys = protocol.main_keys(title, keys, _USUAL, self._infos, "feature")
        self.image_key, self.label_key = image_key, label_key = tuple(map(self.keys.get, _USUAL))
        if label_key and not self._is_one_class(label_key):
            raise DataError(
                f"{title}: the feature {label_key!r} is {self._features[label_key]} of shape "
                f"{self._infos[label_key].shape}, a list and not one class for each row. "
                f"Pass label_key=None, and fields=[{label_key!r}] to bring it along."
            )
        if fields is None:
            taken = (*self.keys, *self.keys.values())
            self.optional = [key for key in self._infos if self._is_plain(key) and key not in taken]
            self.keys = protocol.with_further(title, self.keys, self.optional)
        else:
            self.optional = []
            further = protocol.checked_fields(title, fields, self._infos)
            self.keys = protocol.with_further(title, self.keys, further)
        if label_key is None and "label" in self.keys and self._infos["label"].shape:
            self.keys["labels"] = self.keys.pop("label")  # `label` is always one class.
        further_keys = [key for field, key in self.keys.items() if field == key != image_key]
        known = [key for key in further_keys if image_key and self._is_mask(key)]
        self.masks = known if masks is None else masks
        self.boxes = [key for key in further_keys if image_key and self._are_boxes(key, image_key)]
        self.named_boxes = [key for key in keys.boxes or () if key not in self.boxes]
        for key in self.masks:
            if not self._is_image(key):
                raise DataError(
                    f"{title}: masks= names {key!r}, which is {self._features[key]} and not one "
                    "image. Name it with fields= instead."
                )
        for key in self.keys.values():
            if self._infos[key].shape.count(None) > 1 and not self.is_encoded(key):
                raise DataError(
                    f"{title}: the feature {key!r} has the shape {self._infos[key].shape}, and "
                    "only a field's first dimension may vary. Leave it out of fields=."
                )

    @property
    def class_names(self) -> list[str] | None:
        """The names of the label's classes, if it has any."""
        return getattr(self._features.get(self.keys.get("label", "")), "names", None)

    @property
    def unread(self) -> list[str]:
        """The features that are left out, unless the user chose the fields."""
        return list(protocol.unread(self._infos, self.keys, self._fields))

    @functools.cached_property
    def encoded(self) -> list[str]:
        """The chosen features that keep their bytes."""
        return [key for key in dict.fromkeys(self.keys.values()) if self.is_encoded(key)]

    @property
    def decoded(self) -> list[str]:
        """The chosen features that TFDS decodes."""
        return [key for key in dict.fromkeys(self.keys.values()) if not self.is_encoded(key)]

    @property
    def large_pixel_bytes(self) -> int:
        """The size of one row's images that are decoded although they are not small."""
        shapes = [self._infos[key].shape for key in self.decoded if self._is_image(key)]
        return sum(math.prod(shape) for shape in shapes if shape[0] * shape[1] > SMALL_PIXELS)

    @property
    def description(self) -> list[str]:
        """The declared shape and dtype of each field."""
        infos = (self._infos[key] for key in self.keys.values())
        found = [f"{np.dtype(info.np_dtype)} {info.shape}" for info in infos]
        return found + ["converted"] * self._is_converted(self.image_key)

    def varies(self, key: str) -> bool:
        """Whether a feature's shape is declared to vary."""
        return None in self._infos[key].shape

    def is_encoded(self, key: str) -> bool:
        """Whether a feature is an image file that keeps its bytes, and is not decoded by TFDS."""
        is_kept = self.varies(key) or key in self.masks or self._is_converted(key)
        return self._is_image(key) and is_kept

    def _is_converted(self, key: str | None) -> bool:
        """Whether this is the image, of one size, with alpha or 16 bits for the load to convert."""
        if key is None or key != self.image_key or not self._is_image(key) or self.varies(key):
            return False
        return self._infos[key].shape[2] in (2, 4) or self._infos[key].np_dtype == np.uint16

    def _is_one_class(self, key: str) -> bool:
        """Whether a feature is one value, or a row of numbers that may be one-hot."""
        info, is_class = self._infos[key], isinstance(self._features[key], self._kinds.ClassLabel)
        is_row = len(info.shape) == 1 and not (info.sequence_rank or is_class or self.varies(key))
        return info.shape in ((), (1,)) or is_row

    def _is_mask(self, key: str) -> bool:
        """Whether a feature is declared to hold class ids, or is one channel that is named so."""
        feature, info = self._features[key], self._infos[key]
        if not self._is_image(key) or info.shape[2] != 1 or np.dtype(info.np_dtype).kind != "u":
            return False
        is_named = re.search(r"(?<![a-z])(segmentation|mask)s?(?![a-z])", key.lower())
        is_exact = feature.encoding_format != "jpeg"
        return isinstance(feature, self._kinds.LabeledImage) or bool(is_named and is_exact)

    def _are_boxes(self, key: str, image_key: str) -> bool:
        """Of several photographs in a row, boxes belong to the one that is nested with them."""
        if not isinstance(feature := self._features[key], self._kinds.BBoxFeature):
            return False
        order = getattr(getattr(feature, "bbox_format", None), "value", "YXYX")
        photos = [x for x in self._infos if self._is_image(x) and self._infos[x].shape[2] != 1]
        beside = [x for x in photos if x.partition("/")[0] == key.partition("/")[0]]
        return order.endswith("YXYX") and image_key in (beside or [image_key])

    def _is_image(self, key: str) -> bool:
        is_image = isinstance(self._features[key], self._kinds.Image)
        return is_image and len(self._infos[key].shape) == 3

    def is_text(self, key: str) -> bool:
        """Whether a feature holds strings."""
        return np.dtype(self._infos[key].np_dtype).kind in "OUS"

    def _is_plain(self, key: str) -> bool:
        """Whether a feature is numbers of one shape at the top level."""
        info, is_tensor = self._infos[key], isinstance(self._features[key], self._kinds.Tensor)
        fixed = None not in info.shape and not info.sequence_rank
        return is_tensor and key in self._top_level and fixed and is_number(np.dtype(info.np_dtype))


def flattened(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the leaves of nested dicts, with their keys joined by slashes."""
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{key}/")
        else:
            yield prefix + key, value


def _feature_at(tfds: Any, features: Any, key: str) -> Any:
    """Walks down to a nested feature. A feature's own name may have a slash in it too."""
    while isinstance(features, tfds.features.Sequence):
        features = features.feature
    if not key or not isinstance(features, tfds.features.FeaturesDict):
        return features
    name = next(name for name in features if key == name or key.startswith(f"{name}/"))
    return _feature_at(tfds, features[name], key[len(name) + 1 :])
