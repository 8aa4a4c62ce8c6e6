"""Reads an object's rows as a format reads a shard, so that their values mean what they do there.

No load options say which field is what, so the first row settles that.
"""

import io
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from jaxdata.codecs import images, maps
from jaxdata.errors import DataError
from jaxdata.formats import indexing
from jaxdata.formats.further_fields import flattened
from jaxdata.formats.indexing import ImageFile
from jaxdata.indexable import rows
from jaxdata.indexable.workers import NUMBER, RowWorkers
from jaxdata.io.tree import Node

_MASK = re.compile(r"(.+[_/])?(mask|segmentation|annotation)")
_IMAGE_KEYS, _LABEL_KEYS = ("img", "jpg", "png", "webp"), ("fine_label", "labels")
_SEARCHED_ROWS = 100


class Rows(indexing.Reader):
    """The rows of an object. Its `workers` must be closed.

    Attributes:
      keys: The key in a row that each field is read from.
      images: The fields that are stored as files: images, masks and maps.
      planar: The fields of arrays that lie on the image, and have their channels first as it does.
    """

    key = None

    def __init__(self, title: str, dataset: Any) -> None:
        self._title = title
        self.workers = RowWorkers(title, rows.with_files(dataset))
        first = flattened(self.workers.own_row(0))
        # An empty list or a null does not show the members that it has in other rows.
        for number in range(1, min(len(dataset), _SEARCHED_ROWS)):
            if not (empty := [key for key, x in first.items() if _is_empty(x)]):
                break
            row = flattened(self.workers.own_row(number))
            found = {k: x for k, x in row.items() if _is_within(k, empty)}
            first = {key: x for key, x in first.items() if key not in empty} | found
        self._choose_keys(first, dataset)
        self._find_images({field: first[key] for field, key in self.keys.items()})
        label = self.keys.get("label")
        self.class_names = None if label is None else rows.class_names(dataset, label)

    def _choose_keys(self, first: dict[str, Any], dataset: Any) -> None:
        """Gives the image and the label the names that a load of the same data would."""
        names, features = dict[str, str](), rows.features_of(dataset)
        if "image" not in first:
            names |= dict.fromkeys([k for k in _IMAGE_KEYS if _size(first.get(k))][:1], "image")
        if "label" not in first:
            classes = [key for key in _LABEL_KEYS if hasattr(features.get(key), "names")]
            names |= dict.fromkeys(classes[:1], "label")
        elif min(_size(first["label"]), default=0) > 1:
            if "mask" in first or not _has_palette(first["label"]):
                raise DataError(
                    f"{self._title}, row 0: 'label' is an image, and not a class. Give dicts in "
                    "which it is 'mask' if it holds class ids, or else has a name such as 'target'."
                )
            names["label"] = "mask"
        keys = {names.get(key, key): key for key in first}
        self.keys = dict(sorted(keys.items(), key=lambda item: item[0] != "image"))
        for field in (field for field in keys if field[:1] in "_"):
            raise DataError(
                f"{self._title}: the field {field!r} has no name or starts with an underscore, "
                "which batches keep for their own fields. Rename it."
            )

    def _find_images(self, first: dict[str, Any]) -> None:
        size = _size(first.get("image"))
        is_planar = _is_planar(first.get("image"))
        is_scaled = is_planar and first["image"].dtype.kind == "f"
        self.images = {k for k, x in first.items() if k == "image" or _is_image(x)}
        self.planar, self.masks = set[str](), []
        for field, value in first.items() if size else ():
            # "masks" is the usual name for [objects, H, W], whose planes are no channels.
            is_array = type(value) is np.ndarray and value.ndim in (2, 3)
            if is_array and field != "image" and not field.endswith("masks"):
                planes = (is_planar or len(value) == 1) and _is_planar(value)
                if not maps.scale_of(value.shape[planes:], size):
                    continue
                self.planar.update([field] * planes)
                is_rgb = value.shape[0 if planes else 2 :][:1] == (3,) and (
                    value.dtype == np.uint8 or (is_scaled and planes and _levels(value) is not None)
                )
                self.images.update([field] * bool(is_rgb or _MASK.fullmatch(field)))
            self.masks += [field] * bool(field in self.images and _MASK.fullmatch(field))

    def notes(self) -> dict[str, Any]:
        return {"class_names": self.class_names}

    def examples(self, shard: Node) -> Iterator[Any]:
        return map(flattened, self.workers.numbered())

    def completed(self, some: list[Any]) -> Iterator[indexing.Example]:
        for row in some:
            number = row.pop(NUMBER)
            values = row or flattened(self.workers.row(number))
            yield self._example(f"{self._title}, row {number}", values)

    def _example(self, name: str, row: dict[str, Any]) -> dict[str, Any]:
        keys = self.keys.values()
        if row.keys() != set(keys):
            empty = [key for key, value in row.items() if _is_empty(value)]
            if any(not _is_within(key, empty) for key in row.keys() ^ keys) or not all(
                any(_is_within(key, [own]) for key in keys) for own in empty
            ):
                raise DataError(
                    f"{name} has the fields {list(row)}, but row 0 has {list(keys)}. Give every "
                    "row the same fields, with None for a missing value."
                )
        example = {}
        for field, key in self.keys.items():
            value, where = row.get(key), f"{name}: {key!r}"
            if field in self.planar and _is_planar(value):
                value = np.moveaxis(np.asarray(value), 0, -1)
            if field in self.images:
                value = ImageFile(where, self._file(where, field, value))
            elif isinstance(value, Image.Image):
                raise DataError(f"{where} is an image, but is none in row 0. Make all rows alike.")
            example[field] = value
        return example

    def _file(self, name: str, field: str, value: Any) -> bytes:
        """Returns the file that holds an image, a mask or a map without loss."""
        if isinstance(value, bytes):
            return value
        has_mode = isinstance(value, Image.Image)
        value = np.asarray(value) if has_mode else value
        if not isinstance(value, np.ndarray | list) or (array := _array(value)).ndim not in (2, 3):
            shape = f"an array {list(value.shape)}" if isinstance(value, np.ndarray) else None
            raise DataError(
                f"{name} is {shape or f'{value!r:.60}'}. Give one PIL image, the bytes of an image "
                "file, or pixels [H, W], [H, W, C] or [C, H, W]. For paths, use jd.from_files."
            )
        if field in self.masks and array.dtype != np.uint8 and array.shape[2:] in ((), (1,)):
            np.save(file := io.BytesIO(), array)
            return file.getvalue()
        if field != "image" and array.dtype != np.uint8 and array.shape[2:] != (3,):
            return maps.encode(name, array).data
        if (
            not has_mode
            and array.ndim == 3
            and array.shape[0 if _is_planar(array) else 2] in (2, 4)
        ):
            raise DataError(
                f"{name} is an array {list(array.shape)}, whose last channel may be alpha or data. "
                "Give a PIL image if it is alpha, and else give the array another name."
            )
        if (pixels := _levels(array) if array.dtype.kind == "f" else array) is None:
            raise DataError(
                f"{name} holds floats from {array.min():g} to {array.max():g}, which are not 8-bit "
                "pixels divided by 255. Take away the transform, since ops crop and normalize "
                "later, or give latents or features another name than 'image'."
            )
        # Each row would otherwise get the scale that its own largest value suggests.
        if pixels.dtype.kind in "iu" and pixels.dtype.name != "uint16" and np.any(pixels > 255):
            raise DataError(
                f"{name} holds {pixels.dtype} up to {pixels.max():,}, so its scale is unknown. "
                "Give every row as uint8 or as uint16, or give the array another name."
            )
        return indexing.pixels_file(name, field, pixels, images.as_png_on_any_thread).data


def _array(value: Any) -> np.ndarray:
    try:
        return np.asarray(value)
    except ValueError:  # Its lists differ in length.
        return np.empty(0)


def _levels(floats: np.ndarray) -> np.ndarray | None:
    """Undoes torchvision's `ToTensor`. Other floats could be on any scale, and would be rounded."""
    scaled = floats.astype(np.float32) * 255
    levels = np.rint(scaled).clip(0, 255)
    return levels.astype(np.uint8) if np.abs(scaled - levels).max(initial=0) < 1e-3 else None


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, list) and not value)


def _is_within(key: str, parents: list[str]) -> bool:
    return any(f"{key}/".startswith(f"{parent}/") for parent in parents)


def _is_image(value: Any) -> bool:
    return isinstance(value, Image.Image) or maps.is_image_file(value)


def _is_planar(value: Any) -> bool:
    return type(value) is np.ndarray and value.ndim == 3 and len(value) <= 4 < value.shape[2]


def _size(value: Any) -> tuple[int, ...]:
    """Returns the height and width of an image in any form, and () for any other value."""
    if isinstance(value, np.ndarray):
        return value.shape[_is_planar(value) :][:2] if value.ndim in (2, 3) and value.size else ()
    if isinstance(value, Image.Image):
        return value.size[::-1]
    if not maps.is_image_file(value):
        return ()
    with images.opened("", value) as file:
        return file.size[:: 1 if images.orientation_of(file, decoding=False) > 4 else -1]


def _has_palette(value: Any) -> bool:
    if not isinstance(value, bytes):
        return False
    with images.opened("", value) as file:
        return file.mode == "P"
