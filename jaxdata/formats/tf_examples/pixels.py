"""Reads an image that a record holds as pixels: a serialized tensor, raw bytes or a list."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxdata.errors import DataError
from jaxdata.formats.readers.example_protos import tensor_of, values_of
from jaxdata.formats.readers.examples import IMAGE_START

_SIDES = (("height", "rows"), ("width", "cols", "columns"))
_DEPTH = ("depth", "channels", "num_channels")


def is_file(values: Any) -> bool:
    """Whether a feature's list is one file that starts as an image does."""
    return isinstance(values, list) and len(values) == 1 and bool(IMAGE_START.match(values[0]))


def stated_size(features: Mapping[str, Any]) -> tuple[int, ...]:
    """The height and width that a record gives for its image, if it gives both."""
    size = tuple(side for names in _SIDES for side in _numbers(features, names)[:1])
    return size if len(size) == 2 else ()


def pixels_of(name: str, key: str, features: Mapping[str, Any]) -> np.ndarray | bytes:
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


def _shaped(
    name: str, key: str, flat: np.ndarray, features: Mapping[str, Any], found: str
) -> np.ndarray:
    """Gives flat pixels the shape that other features state."""
    if not (shape := _numbers(features, ("shape",)) or list(stated_size(features))):
        raise _no_image(name, key, f"{found}, with no features 'height' and 'width' to shape them")
    if len(shape) == 2 and len(flat) != math.prod(shape):
        # Four bytes for each pixel may be a float as well as RGBA, so that has to be stated.
        shape += _numbers(features, _DEPTH)[:1] or [3]
    if min(shape) < 1 or math.prod(shape) != len(flat):
        raise _no_image(name, key, f"{found}, which are not 8-bit pixels of the shape {shape}")
    return flat.reshape(shape)


def _numbers(features: Mapping[str, Any], names: tuple[str, ...]) -> list[int]:
    """The integers of the first feature that has one of these names, such as `image/height`."""
    keys = (start + name for name in names for start in ("image/", "", "image_", "img_"))
    values = values_of(next((features[key] for key in keys if key in features), None))
    return values.tolist() if isinstance(values, np.ndarray) and values.dtype == np.int64 else []


def _no_image(name: str, key: str, found: str) -> DataError:
    return DataError(
        f"{name}: {key!r} does not hold one image file, but {found}. To load the feature as it is, "
        f"pass image_key=None, fields={[key]}."
    )
