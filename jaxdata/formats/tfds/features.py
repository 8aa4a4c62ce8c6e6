"""Chooses which features of a TFDS data set become which fields."""

import functools
import importlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata.data.columns import is_number
from jaxdata.errors import DataError
from jaxdata.formats import protocol


class Features:
    """The features of a data set by name, with nested ones as `a/b`, and the choice among them.

    Attributes:
      keys: The feature that each field is read from.
      optional: The fields that come along by default, and so must not make the load fail.
      masks: The fields that are read as class ids.
    """

    def __init__(
        self,
        title: str,
        features: Any,
        image_key: str | None,
        label_key: str | None,
        fields: Sequence[str] | None,
        masks: Sequence[str],
    ) -> None:
        tfds = importlib.import_module("tensorflow_datasets")
        self.connector, self.masks, self._fields = features, masks, fields
        self._image_type, self._tensor_type = tfds.features.Image, tfds.features.Tensor
        self._infos = dict(flattened(features.get_tensor_info()))
        self._top_level = set(features.keys())
        self._features = {key: _feature_at(tfds, features, key) for key in self._infos}
        if label_key == "label" and label_key not in self._infos:
            label_key = None if protocol.label_is_optional(image_key, fields) else label_key
        main = {"image": image_key, "label": label_key}
        self.keys = {field: key for field, key in main.items() if key is not None}
        for field, key in self.keys.items():
            protocol.require_key(title, field, key, self._infos, "feature")
        if label_key and (
            self._infos[label_key].shape not in ((), (1,)) or self.is_text(label_key)
        ):
            raise DataError(
                f"{title}: the feature {label_key!r} is {self._features[label_key]} of shape "
                f"{self._infos[label_key].shape}, a list or text and not one class for each row. "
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
        for key in masks:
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

    @property
    def ragged(self) -> list[str]:
        """The fields whose length is declared to vary."""
        return [field for field, key in self.keys.items() if self.varies(key)]

    @functools.cached_property
    def encoded(self) -> list[str]:
        """The chosen features that keep their bytes."""
        return [key for key in dict.fromkeys(self.keys.values()) if self.is_encoded(key)]

    @property
    def decoded(self) -> list[str]:
        """The chosen features that TFDS decodes."""
        return [key for key in dict.fromkeys(self.keys.values()) if not self.is_encoded(key)]

    @property
    def description(self) -> list[str]:
        """The declared shape and dtype of each field."""
        infos = (self._infos[key] for key in self.keys.values())
        return [f"{np.dtype(info.np_dtype)} {info.shape}" for info in infos]

    def varies(self, key: str) -> bool:
        """Whether a feature's shape is declared to vary."""
        return None in self._infos[key].shape

    def is_encoded(self, key: str) -> bool:
        """Whether a feature is a mask, or one image of any size, which keeps its bytes."""
        return self._is_image(key) and (self.varies(key) or key in self.masks)

    def _is_image(self, key: str) -> bool:
        is_image = isinstance(self._features[key], self._image_type)
        return is_image and len(self._infos[key].shape) == 3

    def is_text(self, key: str) -> bool:
        """Whether a feature holds strings."""
        return np.dtype(self._infos[key].np_dtype).kind in "OUS"

    def _is_plain(self, key: str) -> bool:
        """Whether a feature is numbers of one shape at the top level."""
        info, is_tensor = self._infos[key], isinstance(self._features[key], self._tensor_type)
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
