"""Turns what an object's `__getitem__` returns into plain values, and finds its class names.

This module imports nothing of the package, so that a worker can run it without importing JAX.
"""

import contextlib
import copy
import datetime
import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

_ORIENTATION = 0x0112


def row_of(dataset: Any, number: int) -> dict[str, Any]:
    """Returns a row by field. It shares no memory with the object, which may reuse its buffers."""
    item = dataset[number]
    if hasattr(item, "_asdict") and "image" in item._fields:
        item = item._asdict()
    elif isinstance(item, tuple | list) and len(item) in (1, 2):
        item = dict(zip(("image", "label"), item, strict=False))
    elif isinstance(item, Image.Image | bytes):
        item = {"image": item}
    if isinstance(item, Mapping) and item and all(isinstance(key, str) for key in item):
        return {key: _plain(value) for key, value in item.items()}
    found = f"{len(item)} values" if isinstance(item, tuple | list) else f"{item!r:.60}"
    raise TypeError(
        f"it is {found}, and a row is (image, label), or a dict from the name of each field to "
        "its value, such as {'image': image, 'caption': text}"
    )


def _plain(value: Any) -> Any:
    if isinstance(value, Image.Image):
        return _of_pillow(value)
    if isinstance(value, Mapping):
        if value.keys() == {"bytes", "path"}:  # This is a file of Hugging Face's.
            return Path(value["path"]).read_bytes() if value["bytes"] is None else value["bytes"]
        return {key: _plain(x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return list(value if value and type(value[0]) in (int, float) else map(_plain, value))
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if isinstance(value, os.PathLike | datetime.date | datetime.time):
        return str(value)
    if hasattr(value, "detach"):  # This is a tensor of torch's, whose bfloat16 NumPy cannot take.
        value = value.detach().cpu()
        value = value.float() if "bfloat16" in str(value.dtype) else value
    if not hasattr(value, "__array__"):
        return value
    array = np.asarray(value).copy()
    return _plain(array.tolist()) if array.dtype.kind in "OUS" else array[()]


def _of_pillow(image: Any) -> bytes | Image.Image:
    """Returns a file that shows what the image does, or else a copy with only its pixels."""
    if image.format in ("JPEG", "MPO", "PNG") and image.tile and not image.decoderconfig:
        with contextlib.suppress(Exception):  # Decoding reports what is wrong with it.
            image.fp.seek(0)
            file = Image.open(io.BytesIO(data := image.fp.read()))
            # A file would be turned by its EXIF orientation, and the object's pixels are not.
            is_upright = Image.Image.getexif(file).get(_ORIENTATION, 1) == 1
            may_turn_late = file.format == "PNG" and b"eXIf" in data
            if is_upright and not may_turn_late and _header(file) == _header(image):
                return data
    image = image.copy()
    image.info = {key: image.info[key] for key in image.info.keys() & {"transparency"}}
    if image.mode in ("1", "P") or image.info:  # A pickle would lose a palette's alpha.
        image.save(out := io.BytesIO(), "PNG", compress_level=1)
        return out.getvalue()
    if image.mode not in ("L", "LA", "RGB", "RGBA") and image.mode[0] not in "IF":
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    image.nbytes = 4 * image.width * image.height  # The rows in flight are limited by this.
    return image


def _header(image: Image.Image) -> tuple[Any, ...]:
    """Returns what a program can change in an image without Pillow decoding it."""
    palette = image.palette and image.palette.getdata()
    return image.mode, image.tell(), image.info.get("transparency"), palette


def features_of(dataset: Any) -> Mapping[str, Any]:
    """Returns the features of a Hugging Face data set, and none for any other object."""
    return dataset.features if hasattr(type(dataset), "cast_column") else {}


def with_files(dataset: Any) -> Any:
    """Has a Hugging Face data set give its image files, unless it is set to change their pixels."""
    for key, feature in features_of(dataset).items():
        is_image = type(feature).__name__ == "Image" and not getattr(feature, "mode", None)
        if is_image and dataset.format["type"] != "custom":
            (undecoded := copy.copy(feature)).decode = False
            dataset = dataset.cast_column(key, undecoded)
    return dataset


def class_names(dataset: Any, label_key: str) -> list[str] | None:
    """Returns the names that Hugging Face or torchvision keep, also through `Subset` and such."""
    if getattr(dataset, "target_transform", None):  # The labels may no longer follow the names.
        return None
    found = [getattr(features_of(dataset).get(label_key), "names", None)]
    found += [getattr(dataset, name, None) for name in ("class_names", "classes", "wnids")]
    for names in (x.tolist() if isinstance(x, np.ndarray) else x for x in found):
        if isinstance(names, list | tuple) and names and all(isinstance(x, str) for x in names):
            return list(names)
    if hasattr(dataset, "indices") and hasattr(dataset, "dataset"):
        return class_names(dataset.dataset, label_key)
    parts = dataset.datasets if hasattr(dataset, "cumulative_sizes") else [None]
    first, *others = (None if x is None else class_names(x, label_key) for x in parts)
    return first if all(names == first for names in others) else None
