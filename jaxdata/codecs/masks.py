"""Checks a segmentation mask once, so that it can be read as class ids later, and encodes masks."""

import numpy as np
from PIL import Image

from jaxdata.codecs import images, maps, records
from jaxdata.codecs.png_metadata import without_large_metadata
from jaxdata.codecs.records import (
    PNG,
    PNG_16,
    SMALL_PIXELS,
    Colours,
    EncodedImage,
    Examined,
    Record,
)
from jaxdata.errors import DataError

_FIX = "Save the class ids as a grey or palette PNG."
_GREYS = bytes(value for value in range(256) for _ in "RGB")
_BLACK_AND_WHITE = bytes([0, 0, 0, 255, 255, 255])


def encode(name: str, ids: np.ndarray) -> EncodedImage:
    """Encodes upright class ids `[H, W]` as a PNG: of 8 bits if their dtype has 8, or else 16."""
    ids = _narrowed(name, ids)
    data = images.as_png(ids)
    return EncodedImage.of(Record(0, len(data), len(ids), ids.shape[1], _kind(ids)), data)


def require_size(name: str, size: tuple[int, ...], image: Record, image_name: str) -> None:
    """Raises unless a mask of this upright size fits its image."""
    if size != (image.height, image.width):
        raise DataError(
            f"The mask {name} is {'x'.join(map(str, size))} pixels, but its image {image_name} is "
            f"{image.height}x{image.width}. Check that the masks are in the order of the images, "
            "or resize the mask by nearest neighbour."
        )


def examine(name: str, data: bytes, image: Record, image_name: str = "in that row") -> Examined:
    """Does what `images.examine` does, for the mask of `image`."""
    orientation, is_plain, table, is_palette = 1, False, _GREYS, False
    is_upright = False
    if data.startswith(np.lib.format.MAGIC_PREFIX):
        ids = _array_of(name, data)
    else:
        with images.opened(name, data) as file:
            is_upright = images.turns_itself(file)
            ids = _class_ids(name, file, without_large_metadata(data))
            orientation = images.orientation_of(file)
            is_plain = file.format == "PNG" and file.mode in ("L", "P", "I;16")
            if is_palette := file.mode in ("P", "PA"):
                table = bytes(file.getpalette() or ()).ljust(len(_GREYS), b"\0")
            elif file.mode == "1":
                table = _BLACK_AND_WHITE
    if orientation == 1 and not is_upright:
        orientation = maps.orientation_beside(image, ids.shape)
    require_size(name, size := ids.shape[:: -1 if orientation > 4 else 1], image, image_name)
    data = data if is_plain and without_large_metadata(data) is data else images.as_png(ids)
    kept = records.upright(ids, orientation) if ids.size <= SMALL_PIXELS else None
    seen = Colours(name, bytes(used_ids(ids)), table, is_palette) if ids.itemsize == 1 else 0
    return Examined(
        Record(0, len(data), size[0], size[1], _kind(ids), orientation), data, kept, seen
    )


def used_ids(ids: np.ndarray) -> list[int]:
    """Returns the values that occur in a mask, in order."""
    if ids.dtype != np.uint8:
        return np.unique(ids).tolist()
    return np.flatnonzero(Image.fromarray(ids.reshape(len(ids), -1)).histogram()).tolist()


def _array_of(name: str, data: bytes) -> np.ndarray:
    """Returns the class ids in a .npy file, in the smallest dtype that holds them."""
    ids = images.array_in(name, data)
    if ids.ndim == 3 and 1 in ids.shape[::2]:
        ids = ids[..., 0] if ids.shape[2] == 1 else ids[0]
    if ids.ndim != 2 or not ids.size or ids.dtype.kind not in "biuf":
        raise DataError(
            f"The mask {name} is {ids.dtype} {list(ids.shape)}. Save one class id for each pixel, "
            "as integers [H, W]."
        )
    if ids.dtype.kind == "f" and (ids == np.abs(ids).round()).all() and float(ids.max()) < 65536:
        ids = ids.astype(np.uint16)
    ids = _narrowed(name, ids)
    return ids.astype(np.uint8) if ids.max() < 256 else ids


def _class_ids(name: str, file: Image.Image, data: bytes) -> np.ndarray:
    """Returns the palette indices or grey values, as uint8 or uint16 `[H, W]`."""
    if lossy := _lossy_kind(file, data):
        raise DataError(f"The mask {name} is {lossy}, whose compression changes class ids. {_FIX}")
    images.is_clean(file, data)
    ids = np.asarray(file)
    if ids.ndim == 3:
        if file.mode.endswith("A") and np.ptp(ids[..., -1]) and not np.ptp(ids[..., 0]):
            raise DataError(f"The mask {name} differs only in its transparency. {_FIX}")
        deep = images.deep_values(file, data)
        colours = ids if deep is None else deep
        colours = colours[..., : 1 if colours.shape[2] == 2 else 3]
        if (colours != colours[..., :1]).any():
            raise DataError(
                f"The mask {name} is in colour without a palette, so its class ids are unknown. "
                f"{_FIX}"
            )
        ids = colours[..., 0]
    return _narrowed(name, ids)


def _lossy_kind(file: Image.Image, data: bytes) -> str | None:
    """Names the file's compression if it is one that changes values."""
    if file.format in ("JPEG", "MPO") or "jpeg" in str(file.info.get("compression")):
        return "a JPEG"
    if file.format == "WEBP" and b"VP8L" not in data:
        return "a lossy WebP"
    return "an AVIF" if file.format == "AVIF" else None


def _narrowed(name: str, ids: np.ndarray) -> np.ndarray:
    if ids.dtype.kind not in "iub" or ids.min() < 0 or ids.max() > 65535:
        raise DataError(
            f"The mask {name} holds {ids.dtype} from {ids.min()} to {ids.max()}. Make its class "
            "ids whole numbers from 0 to 65535, with one such as 255 for pixels to ignore."
        )
    return ids.astype(np.uint8 if ids.itemsize == 1 else np.uint16)


def _kind(ids: np.ndarray) -> int:
    return PNG if ids.dtype == np.uint8 else PNG_16
