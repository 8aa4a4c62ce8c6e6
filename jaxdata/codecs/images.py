"""Checks an image file once, so that the graph can decode it without surprises.

Ordinary JPEGs, PNGs and still WebPs are kept as they are. Anything else, such as an image
with transparent pixels, becomes a PNG of Pillow's pixels.
"""

import contextlib
import io
import re
import struct
import sys
import threading
from collections.abc import Iterator
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from zlib_ng import zlib_ng

from jaxdata.codecs import jpeg_faults, native, records, small_pngs, tiles
from jaxdata.codecs.png_metadata import has_late_metadata, lacks_lines, without_large_metadata
from jaxdata.codecs.records import MAX_PIXELS, SMALL_PIXELS, Examined, Record
from jaxdata.errors import DataError

MAX_SIDE = 65_000
MAX_FILE_BYTES = 1 << 29
MAX_SHRUNK_PIXELS = 1 << 28  # The limit for an image that a pack shrinks.
PACK_SHRINKS_IT = "`jaxdata pack` with --max_side=2048 or the like makes a smaller copy of the data"
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".bmp", ".gif"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".avif"),
)
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
_FAULTS = (
    *(OSError, SyntaxError, ValueError, EOFError, IndexError, KeyError, struct.error),
    *(RuntimeError, AssertionError),  # From the AVIF decoder, and for a missing palette.
)
_ARRAY_FAULTS = (
    *(ValueError, EOFError, MemoryError, OverflowError, RecursionError),
    *(SyntaxError, TokenError, TypeError),  # The header is a Python literal.
)
_ORIENTATION = 0x0112
# Pillow's name for 16-bit colour ends in its byte order: big-endian, little-endian or native.
_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")
_REVERSED = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_ONE_HUGE_IMAGE = threading.Lock()


class BadImageError(DataError):
    """A sample whose image or other field is damaged, missing or past a limit."""

    def __str__(self) -> str:
        return f"{self.args[0]}. Replace it, or pass skip_damaged=True (to pack: --skip_damaged)."


class Conversion(NamedTuple):
    """How a file's pixels become 8-bit RGB.

    Attributes:
      bits: How many bits of 16-bit values are in use. The high 8 of them are kept. None counts as
        16, and leaves it to `survey.py` to object.
      background: The colour under transparent pixels. None drops alpha.
      max_side: If given, an image of more than MAX_PIXELS is shrunk to this, and not refused.
    """

    bits: int | None = None
    background: tuple[int, int, int] | None = (255, 255, 255)
    max_side: int | None = None


_DEFAULT = Conversion()


def examine(
    name: str, data: bytes, how: Conversion = _DEFAULT, kept_pixels: int = SMALL_PIXELS
) -> Examined:
    """Checks an image by decoding it once. The result has `data` or the PNG that replaces it.

    An image of at most `kept_pixels` comes with its pixels.
    """
    (plain,) = small_pngs.examine([data], kept_pixels, MAX_PIXELS)
    if plain and max(plain.record.height, plain.record.width) <= MAX_SIDE:
        return plain
    with opened(name, data, how) as image:
        width, height = image.size
        if how.max_side and width * height > MAX_PIXELS:
            return _shrunk(image, data, how.max_side)
        is_kept = width * height <= kept_pixels
        kind, pixels, peak = _plain_kind(image, data), None, 0
        if kind == records.JPEG and is_kept:
            pixels = records.clean_jpeg(data)
        if pixels is None and not is_clean(image, data):
            kind = None
        if image.mode == "F":
            raise BadImageError(f"{name} has float pixels of unknown scale, not 8 or 16 bits")
        if kind and how.background and _alpha(image, data) is not None:
            kind = None
        orientation = orientation_of(image)
        if kind is None:
            pixels, peak = _converted(name, image, data, how)
            (height, width), orientation = pixels.shape[:2], orientation_of(image)
            kind, data = records.PNG, as_png(pixels)
        elif is_kept and pixels is None:
            pixels = _rgb(image)
    record = _record(data, height, width, kind, orientation)
    if pixels is None or not is_kept:
        return Examined(record, data, None, peak)
    rgb = pixels if pixels.ndim == 3 else np.dstack([pixels] * 3)
    return Examined(record, data, records.upright(rgb, orientation), peak)


def examine_header(name: str, data: bytes, how: Conversion = _DEFAULT) -> Examined:
    """Does what `examine` does without decoding, so that damage to the pixels goes unseen.

    An image that has to be converted, or whose header does not tell enough, is still decoded.
    """
    with opened(name, data, how) as image:
        is_as_stored = image.width * image.height <= MAX_PIXELS and not image.has_transparency_data
        kind = _plain_kind(image, data) if is_as_stored else None
        if kind == records.WEBP or (kind == records.JPEG and jpeg_faults.has_clean_header(data)):
            return Examined(_record(data, *image.size[::-1], kind, orientation_of(image)), data)
        if kind == records.PNG and not has_late_metadata(data):
            orientation = orientation_of(image, decoding=False)
            return Examined(_record(data, *image.size[::-1], kind, orientation), data)
    return examine(name, data, how, 0)


def examine_rest(name: str, data: bytes, record: Record, with_pixels: bool) -> np.ndarray | None:
    """Checks in full an image that has passed `examine_header`, and gives its pixels if asked."""
    is_jpeg = record.kind == records.JPEG
    pixels = records.clean_jpeg(data, 0 if with_pixels else 3) if is_jpeg else None
    if pixels is None:
        # Whatever had to be blended on a background has been.
        found = examine(name, data, Conversion(background=None), MAX_PIXELS if with_pixels else 0)
        # A PNG that replaces a file has its orientation only in the record.
        if (pixels := found.pixels) is None or found.record.orientation == record.orientation:
            return pixels
    return records.upright(pixels, record.orientation) if with_pixels else None


def _record(data: bytes, height: int, width: int, kind: int, orientation: int) -> Record:
    size = (width, height) if orientation > 4 else (height, width)
    return Record(0, len(data), *size, kind, orientation)


@contextlib.contextmanager
def opened(name: str, data: bytes, how: Conversion | None = None) -> Iterator[Image.Image]:
    """Opens an image within the size limits, and reports a failure to decode it as damage.

    A mask is opened without a conversion.
    """
    try:
        image = _open(without_large_metadata(data))
        if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
            _require_shrinking(name, image, data, how)
        yield image
    except DataError:
        raise
    except Image.DecompressionBombError:  # Some decoders check sizes of their own.
        raise BadImageError(f"{name} is too large: the limit is {MAX_PIXELS:,} pixels") from None
    except _FAULTS as error:
        raise BadImageError(f"{name} is cut off or damaged ({error})") from None


def array_in(name: str, data: bytes) -> np.ndarray:
    """Returns the array in a .npy file, and reports a failure to read it as damage."""
    try:
        return np.load(io.BytesIO(data), allow_pickle=False)
    except _ARRAY_FAULTS as error:
        raise BadImageError(f"{name} is not a sound array of numbers ({error})") from None


def _open(data: bytes) -> Image.Image:
    """Does what `Image.open` does, but leaves the limit on the size to the caller."""
    # The first imports only the usual formats. Importing all would delay a first batch by 30 ms.
    for import_formats in (Image.preinit, Image.init):
        import_formats()
        for factory, accepts in (Image.OPEN[kind] for kind in _FORMATS if kind in Image.OPEN):
            if accepts and (verdict := accepts(data[:16])) and not isinstance(verdict, str):
                with contextlib.suppress(SyntaxError, IndexError, TypeError, struct.error):
                    return factory(io.BytesIO(data), "")
    raise ValueError("not an image")


def _require_shrinking(name: str, image: Image.Image, data: bytes, how: Conversion | None) -> None:
    """Refuses an image that is past the limits, unless it is to be shrunk to within them."""
    width, height = image.size
    is_plain = _plain_kind(image, data) and not image.has_transparency_data
    is_plain = is_plain and image.mode in ("RGB", "L")
    fits = width * height <= MAX_SHRUNK_PIXELS and max(width, height) <= MAX_SIDE
    if how and how.max_side and is_plain and fits:
        height, width = tiles.shrunk_size(height, width, how.max_side)
    if width * height > MAX_PIXELS or not fits:
        fix = PACK_SHRINKS_IT if how and is_plain and fits else "It needs a smaller copy"
        raise BadImageError(
            f"{name} is too large ({image.width}x{image.height} pixels): the limit is "
            f"{MAX_PIXELS:,} pixels and {MAX_SIDE:,} a side. {fix}"
        )


def _shrunk(image: Image.Image, data: bytes, max_side: int) -> Examined:
    """Shrinks a huge JPEG or PNG. A JPEG is decoded at a half to an eighth of its size."""
    height, width = tiles.shrunk_size(image.height, image.width, max_side)
    with _ONE_HUGE_IMAGE:
        is_clean(image, data)
        orientation = orientation_of(image)
        _, box = image.draft(None, (2 * width, 2 * height)) or (None, None)
        data = as_png(np.asarray(image.resize((width, height), Image.Resampling.BICUBIC, box)))
        image.close()
    return Examined(_record(data, height, width, records.PNG, orientation), data)


def _plain_kind(image: Image.Image, data: bytes) -> int | None:
    """Returns the kind of an image to which the kernels give Pillow's pixels, if it is sound."""
    if image.format in ("JPEG", "MPO"):
        return records.JPEG if image.mode in ("RGB", "L") else None
    if image.format == "WEBP":
        is_animation = data[12:16] == b"VP8X" and data[20] & 2
        return None if is_animation else records.WEBP
    is_plain = image.format == "PNG" and data[12:16] == b"IHDR" and data[24] <= 8
    return records.PNG if is_plain and without_large_metadata(data) is data else None


def is_clean(image: Image.Image, data: bytes) -> bool:
    """Decodes all of an image, and raises if it is damaged. A harmless fault gives False."""
    if image.format in ("JPEG", "MPO"):
        return jpeg_faults.is_clean(data, "GRAY" if image.mode in ("RGB", "L") else "CMYK")
    if image.format == "PNG":
        _open(without_large_metadata(data)).verify()
    if image.format in ("PNG", "WEBP"):
        image.load()
    if image.format == "PNG" and data[12:16] == b"IHDR" and _lacks_lines(image, data):
        raise ValueError("its last lines are missing")
    return True


def _lacks_lines(image: Image.Image, data: bytes) -> bool:
    """Tells whether a PNG has too few lines. Pillow says nothing, and leaves them black."""
    if data[24] <= 8:
        return not native.library().png_is_complete(data, len(data))
    last = image.crop((0, image.height - 1, image.width, image.height))
    return not any(last.tobytes()) and lacks_lines(data)


def orientation_of(image: Image.Image, decoding: bool = True) -> int:
    """Returns the EXIF orientation, from 1 to 8. A missing or invalid one counts as upright.

    Pillow decodes a PNG to get at the metadata after its pixels, unless `decoding` is False.
    """
    try:
        value = (image.getexif() if decoding else Image.Image.getexif(image)).get(_ORIENTATION)
    except _FAULTS:
        return 1
    return int(value) if value in range(1, 9) else 1  # type: ignore[arg-type]


def turns_itself(image: Image.Image) -> bool:
    """Tells whether a file is a turned TIFF. Decoding makes that upright, and drops its tag."""
    return image.format == "TIFF" and orientation_of(image) != 1


def _converted(
    name: str, image: Image.Image, data: bytes, how: Conversion
) -> tuple[np.ndarray, int]:
    """Returns 8-bit grey or RGB pixels, and for `survey.py` the largest of any 16-bit values."""
    deep, peak = deep_values(image, without_large_metadata(data)), 0
    alpha = _alpha(image, data, deep) if how.background else None
    if deep is None:
        pixels = _rgb(image)
    else:
        values = deep[..., :3] if deep.shape[2] > 2 else deep[..., 0]
        peak = checked_peak(name, values, how.bits or 16)
        # Pillow would clip 16-bit grey to white. Of 16-bit colour it keeps the high 8 bits.
        is_ours = (how.bits or 16) < 16 or deep.shape[2] == 1
        pixels = (values >> ((how.bits or 16) - 8)).astype(np.uint8) if is_ours else _rgb(image)
    if alpha is not None:
        pixels = blended(np.dstack([pixels, np.asarray(alpha)]), how.background)
    return pixels, 0 if how.bits else peak


def deep_values(image: Image.Image, data: bytes) -> np.ndarray | None:
    """Returns the values `[H, W, C]` of a 16-bit image, or None for any other image.

    Pillow alone keeps only 8 bits of colour. `image` is the opened file, and `data` is its content.
    Of 2 or 4 channels, the last is alpha.
    """
    if image.mode.startswith("I"):
        return np.asarray(image)[..., None]
    if image.format not in ("PNG", "TIFF", "PPM"):
        return None
    again: Any = Image.open(io.BytesIO(data), formats=[image.format])
    first, (width, height) = again.tile[0], image.size
    if first.codec_name == "ppm" and first.args == ("RGB", 65535):
        return np.frombuffer(data, ">u2", height * width * 3, first.offset).reshape(height, -1, 3)
    if first.args == "LA;16B":  # These four bytes of a pixel can pass for four channels.
        again.tile = [first._replace(args="RGBA")]
        return np.asarray(again).view(">u2")
    # Pillow keeps each value's high byte. Told the opposite byte order, it keeps the low one.
    for place, tile in enumerate(again.tile):
        mode, *rest = tile.args if isinstance(tile.args, tuple) else [tile.args]
        if not (colour := _COLOUR.fullmatch(str(mode))):
            return None
        again.tile[place] = tile._replace(args=(colour[1] + _REVERSED[colour[2]], *rest))
    return np.asarray(image).astype(np.uint16) << 8 | np.asarray(again)


def blended(pixels: np.ndarray, background: tuple[int, int, int] | None) -> np.ndarray:
    """Lays uint8 `[..., W, 2 or 4]` with alpha on a colour, to give RGB. None drops alpha."""
    rows = np.ascontiguousarray(pixels).reshape(-1, *pixels.shape[-2:])
    image = Image.fromarray(rows).convert("RGBA")
    result = Image.new("RGB", image.size, background or 0)
    result.paste(image, mask=image if background else None)
    return np.asarray(result).reshape(*pixels.shape[:-1], 3)


def checked_peak(name: str, values: np.ndarray, bits: int) -> int:
    """Returns the largest of an image's values, and raises unless all of them fit the bits."""
    least, peak = int(values.min()), int(values.max())
    if least < 0 or peak >> 16:
        raise BadImageError(
            f"{name} has values from {least:,} to {peak:,}, and pixels must be from 0 to 65,535"
        )
    if peak >> bits:
        raise DataError(
            f"{name} holds the value {peak:,}, which does not fit bits={bits}. "
            f"Pass bits={peak.bit_length()} or more."
        )
    return peak


def _alpha(image: Image.Image, data: bytes, deep: np.ndarray | None = None) -> Image.Image | None:
    """Returns how opaque each pixel is, from 0 to 255, or None if all are fully so."""
    if not image.has_transparency_data:
        return None
    key = image.info.get("transparency")
    if image.format == "PNG" and key is not None and image.mode not in ("1", "P"):
        # One value is transparent. Pillow compares it with pixels that it has scaled to 8 bits.
        values = np.atleast_3d(np.asarray(image)) if deep is None else deep
        key = key * (255 // (2 ** data[24] - 1)) if data[24] < 8 else key
        alpha = Image.fromarray((values != key).any(-1)).convert("L")
    else:
        alpha = image.convert("RGBA").getchannel("A")
    return None if alpha.getextrema()[0] == 255 else alpha


def _rgb(image: Image.Image) -> np.ndarray:
    image.info.pop("transparency", None)
    return np.asarray(image.convert("RGB"))


def as_png(pixels: np.ndarray) -> bytes:
    """Encodes pixels quickly and without loss."""
    out = io.BytesIO()
    Image.fromarray(pixels).save(out, "PNG", compress_level=1)
    return out.getvalue()


def as_png_on_any_thread(pixels: np.ndarray) -> bytes:
    """Does what `as_png` does, with other bytes. Pillow's encoder holds the interpreter lock."""
    height, width, channels = np.atleast_3d(pixels).shape
    rows = np.ascontiguousarray(pixels, pixels.dtype.newbyteorder(">")).reshape(height, -1)
    rows = rows.view(np.uint8)
    # Each line starts with the number of its filter, and "Up" is the difference to the line above.
    lines = np.full((height, 1 + rows.shape[1]), 2, np.uint8)
    lines[:, 1:] = rows
    lines[1:, 1:] -= rows[:-1]
    colour = (0, 4, 2, 6)[channels - 1]
    header = struct.pack(">IIBB3x", width, height, 8 * pixels.itemsize, colour)
    chunks = (b"IHDR" + header, b"IDAT" + zlib_ng.compress(lines.data, 2), b"IEND")
    framed = ((len(x) - 4).to_bytes(4) + x + zlib_ng.crc32(x).to_bytes(4) for x in chunks)
    return b"".join([b"\x89PNG\r\n\x1a\n", *framed])
