"""Finds the metadata of a PNG, and removes what is too large for Pillow to open the image."""

import contextlib
import struct
import zlib
from collections.abc import Iterator

from PIL import PngImagePlugin

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_CHUNK_HEAD = struct.Struct(">I4s")
_EXIF_KEYWORDS = (b"exif", b"Raw profile type exif", b"XML:com.adobe.xmp", b"xmp")


def without_large_metadata(data: bytes) -> bytes:
    """Returns `data` without oversized colour profiles and text, or `data` itself if it has none.

    Pillow's limits are global, so raising them would change the user's own program. Small chunks
    stay, since text can hold the EXIF orientation.
    """
    if not data.startswith(SIGNATURE):
        return data
    kept, start, total = [], 0, 0
    for kind, at, length, end in chunks(data):
        if kind in (b"iCCP", b"zTXt", b"iTXt", b"tEXt"):
            is_full = total > PngImagePlugin.MAX_TEXT_MEMORY
            unpacked = 0 if is_full else _unpacked_size(kind, data[at + _CHUNK_HEAD.size : end - 4])
            total += unpacked or length
            if unpacked > PngImagePlugin.MAX_TEXT_CHUNK or total > PngImagePlugin.MAX_TEXT_MEMORY:
                kept.append(data[start:at])
                start = end
    return b"".join([*kept, data[start:]]) if kept else data


def has_late_metadata(data: bytes) -> bool:
    """Tells whether a chunk that can hold orientation or transparency comes after the pixels."""
    has_pixels = False
    for kind, at, *_ in chunks(data):
        has_pixels |= kind == b"IDAT"
        is_text = kind in (b"zTXt", b"iTXt", b"tEXt") and data.startswith(
            _EXIF_KEYWORDS, at + _CHUNK_HEAD.size
        )
        if has_pixels and (is_text or kind in (b"eXIf", b"tRNS")):
            return True
    return False


def lacks_lines(data: bytes) -> bool:
    """Tells whether the compressed data of a 16-bit PNG ends before its last line."""
    width, height, colour = struct.unpack_from(">IIxB", data, 16)
    size = height * (1 + 2 * width * {0: 1, 4: 2, 2: 3, 6: 4}[colour])
    packed = b"".join(
        data[at + 8 : end - 4] for kind, at, _, end in chunks(data) if kind == b"IDAT"
    )
    return len(zlib.decompressobj().decompress(packed, size)) < size


def chunks(data: bytes) -> Iterator[tuple[bytes, int, int, int]]:
    """Yields each chunk's kind, where it starts, the length of its body, and where it ends."""
    at = len(SIGNATURE)
    while at + _CHUNK_HEAD.size <= len(data):
        length, kind = _CHUNK_HEAD.unpack_from(data, at)
        end = at + _CHUNK_HEAD.size + length + 4  # A checksum follows the body.
        yield kind, at, length, end
        at = end


def _unpacked_size(kind: bytes, body: bytes) -> int:
    """Measures a chunk's compressed content up to just past Pillow's limit. It is 0 if none."""
    rest = body.partition(b"\0")[2]
    if kind == b"tEXt" or (kind == b"iTXt" and rest[:1] == b"\0"):
        return 0
    # The compression method comes first, and in iTXt also a flag, a language and a translation.
    packed = rest[2:].split(b"\0", 2)[-1] if kind == b"iTXt" else rest[1:]
    with contextlib.suppress(zlib.error):
        return len(zlib.decompressobj().decompress(packed, PngImagePlugin.MAX_TEXT_CHUNK + 1))
    return 0
