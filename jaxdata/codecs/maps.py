"""Says what a further image field holds: RGB images, or maps, whose values are measurements.

A map, such as a depth map or optical flow, is never converted to 8 bits. It is a grey image of 16
bits or of floats, or an array. It is kept upright, as a 16-bit PNG or as a .npy file of float32.
"""

import io
from typing import Any

import numpy as np

from jaxdata.codecs import images, records
from jaxdata.codecs.png_metadata import without_large_metadata
from jaxdata.codecs.records import FLOATS, PNG, PNG_16, SMALL_PIXELS, Examined, Record
from jaxdata.errors import DataError

KINDS = {PNG_16: "map16"} | {kind: f"float{n}" for n, kind in enumerate(FLOATS, 1)}
"""The kind of column for each kind of record that a map can have."""
_MAY_BE_DEEP = (b"II", b"MM", b"P2", b"P5", b"Pf")  # How TIFF, PGM and PFM files start.
_DEEP_GREY = b"\x10\0"  # The bit depth and the colour type in a PNG's header.


def scale_of(size: tuple[int, ...], image_size: tuple[int, ...]) -> int:
    """Returns how many times higher and wider than its image a field is, or 0 unless whole."""
    scale = size[0] // image_size[0]
    return scale if tuple(size[:2]) == (scale * image_size[0], scale * image_size[1]) else 0


def examine(name: str, data: bytes, image: Record | None = None) -> Examined | None:
    """Checks a file that lies beside `image`. Gives None for an image file that is not a map."""
    orientation, is_upright = 1, False
    if data.startswith(np.lib.format.MAGIC_PREFIX):
        found = images.array_in(name, data)
        values = _values(name, found)
        is_plain = found.dtype == values.dtype == "<f4" and found.flags.c_contiguous
        is_plain = is_plain and data.endswith(values.data.cast("B"))
    elif data.startswith(_MAY_BE_DEEP) or (data[1:4], data[24:26]) == (b"PNG", _DEEP_GREY):
        with images.opened(name, data) as file:
            if file.mode[0] not in "IF":
                return None
            is_upright = images.turns_itself(file)
            found = _stored_values(file, data)
            # Only a TIFF has signed or wide integers. Pillow may widen the 16 bits of the others.
            is_16 = file.mode == "I" and file.format != "TIFF"
            values = _values(name, found.astype(np.uint16) if is_16 else found)
            orientation = images.orientation_of(file)
            is_plain = file.format == "PNG" and without_large_metadata(data) is data
    else:
        return None
    if orientation == 1 and image and not is_upright:
        orientation = orientation_beside(image, values.shape)
    values = records.upright(values, orientation)
    return encode(name, values, data if is_plain and orientation == 1 else None)


def turned_with(image: Record, array: np.ndarray) -> np.ndarray:
    """Turns the array of a .npy file with its image, if it lies on that as a map does."""
    orientation = orientation_beside(image, array.shape) if array.ndim in (2, 3) else 1
    return array if orientation == 1 else records.upright(array, orientation)


def orientation_beside(image: Record, shape: tuple[int, ...]) -> int:
    """A mask or a map lies on the stored pixels, unless only the upright ones have its shape."""
    stored = (image.height, image.width)[:: -1 if image.orientation > 4 else 1]
    return image.orientation if scale_of(shape, stored) else 1


def _stored_values(file: Any, data: bytes) -> np.ndarray:
    """Checks and decodes a file. Pillow stretches a PGM's range to 16 bits, which is undone."""
    top = file.tile[0].args[-1] if file.tile[0].codec_name.startswith("ppm") else None
    images.is_clean(file, data)
    return np.rint(np.asarray(file) * (top / 65535)) if top else np.asarray(file)


def encode(name: str, array: np.ndarray, data: bytes | None = None) -> Examined:
    """Encodes an upright map or RGB image without loss, unless its file is given as `data`."""
    values = _values(name, array)
    if values.dtype == np.float32:
        kind = FLOATS[np.atleast_3d(values).shape[2] - 1]
        if data is None:
            np.save(file := io.BytesIO(), values)
            data = file.getvalue()
    else:
        kind = PNG if values.ndim == 3 else PNG_16
        data = data or images.as_png_on_any_thread(values)
    height, width = values.shape[:2]
    kept = values if height * width <= SMALL_PIXELS else None
    return Examined(Record(0, len(data), height, width, kind), data, kept)


def of_packed_floats(name: str, data: bytes) -> bytes:
    """Returns the file for a PNG whose four channels are the bytes of floats, as TFDS writes it."""
    with images.opened(name, data) as file:
        return encode(name, np.asarray(file).view("<f4")).data


def is_image_file(value: object) -> bool:
    """Tells whether a value is the bytes of a file that has the header of an image."""
    if not isinstance(value, bytes):
        return False
    try:
        with images.opened("", value):
            return True
    except DataError:
        return False


def _values(name: str, array: np.ndarray) -> np.ndarray:
    """Returns uint8 `[H, W, 3]`, uint16 `[H, W]` or else float32, with integers exact."""
    values = array[..., 0] if array.shape[2:] == (1,) else array
    values = values[0] if values.ndim == 3 and len(values) == 1 < values.shape[2] - 3 else values
    is_shaped = values.size and values.ndim in (2, 3) and values.shape[2:] <= (len(FLOATS),)
    if not is_shaped or values.dtype.kind not in "biuf":
        raise DataError(
            f"{name} is {array.dtype} {list(array.shape)}. A map is numbers [H, W], or [H, W, C] "
            f"with up to {len(FLOATS)} channels, which come last."
        )
    if values.dtype == np.uint8 and values.shape[2:] == (3,):
        return values
    if values.dtype.kind in "bu" and values.itemsize <= 2 and values.ndim == 2:
        return np.ascontiguousarray(values, np.uint16)
    floats = np.ascontiguousarray(values, np.float32)
    if values.dtype.kind != "f" and (floats != values).any():
        raise DataError(
            f"{name} holds integers from {values.min():,} to {values.max():,}, which neither 16 "
            "bits nor float32 hold exactly. Save it as floats, or on a smaller scale."
        )
    return floats
