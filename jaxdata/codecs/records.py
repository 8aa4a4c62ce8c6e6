"""Defines the index entry of an encoded image, computes checksums, and decodes whole images."""

import io
from typing import NamedTuple, Self

import google_crc32c
import numpy as np
import simplejpeg
from PIL import Image

from jaxdata.codecs import native
from jaxdata.codecs.png_metadata import without_large_metadata
from jaxdata.errors import DataError

# The kinds of record. The kernels also present a row of plain pixels as a record, of kind RAW.
RAW, JPEG, TILED_JPEG, PNG, WEBP = 0, 1, 2, 3, 5
PNG_16 = 4  # Only masks and maps have this kind.
FLOATS = (6, 7, 8, 9)  # Maps of 1 to 4 channels: .npy files, which end with their float32 values.

MAX_PIXELS = 80_000_000
LARGE_PIXELS = 3_000_000  # A larger JPEG may be decoded at a reduced size, as in `decode.c`.
# Images that all have one size of up to this many pixels are decoded once, not in every epoch.
SMALL_PIXELS = 128 * 128

# For each EXIF orientation, whether to transpose the stored pixels, then whether to reverse the
# rows, and then whether to reverse the columns.
_UPRIGHT = {
    1: (0, 0, 0), 2: (0, 0, 1), 3: (0, 1, 1), 4: (0, 1, 0),
    5: (1, 0, 0), 6: (1, 0, 1), 7: (1, 1, 1), 8: (1, 1, 0),
}  # fmt: skip


class Record(NamedTuple):
    """Where an image's bytes are, and what they hold. The C kernels read the same layout.

    The height and width are those of the upright image. If `file_size` is not 0, the image is a
    loose file, and the bytes at `offset` are that file's path.
    """

    offset: int
    length: int
    height: int
    width: int
    kind: int
    orientation: int = 1
    file_size: int = 0
    file_mtime_ns: int = 0


class Colours(NamedTuple):
    """How a mask shows its classes: the ids below 256 that it uses, and three bytes for each id."""

    name: str
    ids: bytes
    table: bytes
    is_palette: bool

    def of(self, class_id: int) -> bytes:
        """Returns the red, green and blue of a class."""
        return self.table[3 * class_id : 3 * class_id + 3]


Seen = int | Colours
"""What `survey.py` judges: a mask's colours, or a 16-bit image's largest value, or else 0."""


class Examined(NamedTuple):
    """A checked image: its record, the bytes for the graph, and any upright pixels that it kept."""

    record: Record
    data: bytes
    pixels: np.ndarray | None = None
    seen: Seen = 0


class EncodedImage(NamedTuple):
    """An image on its way into a store: its record, the bytes to store, and its checksum."""

    record: Record
    stored: bytes
    checksum: int

    @classmethod
    def of(cls, record: Record, data: bytes) -> Self:
        """Describes an image whose own bytes are to be stored."""
        return cls(record._replace(file_size=0, file_mtime_ns=0), data, row_checksum(data))


def row_checksum(data: bytes | np.ndarray) -> int:
    """Computes the CRC-32C of a row's bytes, for which processors have an instruction."""
    return google_crc32c.value(data if isinstance(data, bytes) else data.tobytes())


def decode(record: Record, data: bytes, name: str, *, as_mask: bool = False) -> np.ndarray:
    """Decodes a whole image to upright uint8 `[H, W, 3]`, or a mask or a map to its values."""
    try:
        if record.kind in FLOATS:
            channels = FLOATS.index(record.kind) + 1
            start = len(data) - 4 * record.height * record.width * channels
            shape = (record.height, record.width, channels)[: 2 + (channels > 1)]
            return np.frombuffer(data, "<f4", offset=start).reshape(shape).copy()
        if (pixels := clean_jpeg(data) if record.kind in (JPEG, TILED_JPEG) else None) is None:
            file = io.BytesIO(without_large_metadata(data))
            image = Image.open(file, formats=["WEBP"] if record.kind == WEBP else ["JPEG", "PNG"])
            image.info.pop("transparency", None)
            pixels = np.array(image if as_mask else image.convert("RGB"))
        # Tiles pad the width, so the stored image can be wider than the real one.
        return upright(pixels, record.orientation)[:, : record.width]
    except (OSError, SyntaxError, ValueError, KeyError, Image.DecompressionBombError) as error:
        raise DataError(
            f"{name} is damaged ({error}). Restore it, or pack the data again."
        ) from None


def clean_jpeg(data: bytes, shift: int = 0) -> np.ndarray | None:
    """Decodes an RGB or grey JPEG as Pillow would, but faster. Gives None on any warning.

    Each side is divided by `2**shift`, and rounded up. That still takes reading all the data.
    """
    try:
        height, width, *_ = simplejpeg.decode_jpeg_header(data)
        if height * width > MAX_PIXELS:
            return None
        least = [-(-side >> shift) if shift else 0 for side in (height, width)]
        return simplejpeg.decode_jpeg(data, min_height=least[0], min_width=least[1])
    except (ValueError, KeyError):  # simplejpeg has no name for some kinds of subsampling.
        return None


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Applies an EXIF orientation to `[H, W, ...]`."""
    transpose, rows, columns = _UPRIGHT[orientation]
    pixels = pixels.swapaxes(0, 1) if transpose else pixels
    return np.ascontiguousarray(pixels[:: -1 if rows else 1, :: -1 if columns else 1])


def row_checksums(rows: np.ndarray) -> np.ndarray:
    """Computes the CRC-32C of each contiguous row of `[N, ...]` in C, as uint32 `[N]`."""
    assert rows[:1].flags.c_contiguous and rows.strides[0] >= 0
    out = np.empty(len(rows), np.uint32)
    native.library().jaxdata_row_checksums(
        rows.ctypes.data, len(rows), rows[:1].nbytes, rows.strides[0], out.ctypes.data
    )
    return out
