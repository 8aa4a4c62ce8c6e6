"""Tells the JPEG decoder's harmless warnings from the traces of damage."""

import bisect
import io
import re

import simplejpeg
from PIL import JpegImagePlugin

from jaxdata.codecs.records import MAX_PIXELS

_DAMAGE = re.compile(r"premature end|bad (huffman|arithmetic) code|instead of RST", re.IGNORECASE)
_STRAY = re.compile(r"(\d+) extraneous bytes before marker 0x(d[0-79])")
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xda-\xfe]")
_END = b"\xff\xd9"
# The decoder's count of stray bytes can be off by this many, since it reads ahead.
_HARMLESS_BYTES = 16
# A lost block of a disk or a download reads as zeros, or as the ones of erased flash memory.
_BLANK = re.compile(rb"\0{64}|\xff{64}")


def is_clean(data: bytes, colours: str) -> bool:
    """Returns whether the JPEG decodes without a warning. Raises ValueError if it is damaged."""
    if (warning := _first_warning(data, colours)) is None:
        return True
    # The decoder reports only its first fault, so a harmless one in the header hides the others.
    header, scans = _bare(data)
    if header + scans != data:
        warning = _first_warning(header + scans, colours)
    if warning is None:
        return False
    end = scans.find(_END)
    body = (scans if end < 0 else scans[:end]).rstrip(b"\xff")
    stray = _STRAY.search(warning)
    if stray and stray[2] == "d9":
        unread = int(stray[1])
        if not (_is_padding(body, unread) or _is_junk(header, body, unread, colours)):
            raise ValueError(warning)
    elif stray and int(stray[1]) > _HARMLESS_BYTES:
        raise ValueError(warning)
    elif _wants_more(header + body):
        raise ValueError("its data ends before its last pixel")
    return False


def has_clean_header(data: bytes) -> bool:
    """Returns whether the decoder reads the JPEG's header without a warning."""
    try:
        simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):  # simplejpeg has no name for some kinds of subsampling.
        return False
    return True


def _first_warning(data: bytes, colours: str) -> str | None:
    try:
        # Decoding at an eighth of the size still reads all data. Pillow would hide the warnings.
        simplejpeg.decode_jpeg(data, colours, min_height=1, min_width=1)
    except ValueError as error:
        if _DAMAGE.search(str(error)):
            raise
        return str(error)
    return None


def _bare(data: bytes) -> tuple[bytes, bytes]:
    """Returns the header without stray bytes or metadata, and the rest from the first scan on."""
    kept, at = [data[:2]], 2
    while marker := _MARKER.search(data, at):
        start, code = marker.start(), marker[0][1]
        if code == 0xDA:
            return b"".join(kept), data[start:]
        at = start + 2 + int.from_bytes(data[start + 2 : start + 4], "big")
        if code < 0xE0:
            kept.append(data[start:at])
    raise ValueError("it has no image data")


def _is_padding(body: bytes, unread: int) -> bool:
    """Returns whether the `unread` bytes at the end are padding: a few bytes, or a run of one byte.

    A run that starts within the bytes that were decoded has replaced image data.
    """
    run = len(body) - len(body.rstrip(body[-1:]))
    return (unread <= _HARMLESS_BYTES or unread <= run) and run <= unread + _HARMLESS_BYTES


def _is_junk(header: bytes, body: bytes, unread: int, colours: str) -> bool:
    """Tells whether the `unread` bytes are junk, because the image ends properly before them.

    Damage can also make the decoder finish early. But then it stops at an arbitrary bit, whereas
    an encoder fills up its last byte with ones. That tells most damage from junk, though not all.
    """

    def is_whole(data: bytes) -> bool:
        try:
            _first_warning(header + data + _END, colours)
        except ValueError:
            return False
        return True

    near = max(len(body) - unread - 2 * _HARMLESS_BYTES, 0)
    size = bisect.bisect(range(len(body)), False, near, key=lambda size: is_whole(body[:size]))
    data = body[:size]
    if _BLANK.search(data) or body[size - _HARMLESS_BYTES :].startswith(data[-1:] * 32):
        return False
    if data.endswith(b"\xff\0"):  # This is how a byte of all ones is written.
        return True
    # At a proper end, the last bit that is 0 belongs to the image, so setting it has an effect.
    changed = data[:-1] + bytes([data[-1] | (data[-1] + 1) & 0xFF]).replace(b"\xff", b"\xff\0")
    return not is_whole(changed) or _pixels(header + changed) != _pixels(header + data)


def _wants_more(unclosed: bytes) -> bool:
    """Returns whether bytes that are added to the data change the pixels."""
    return _pixels(unclosed) != _pixels(unclosed + bytes(range(85, 213)))


def _pixels(unclosed: bytes) -> bytes:
    image = JpegImagePlugin.JpegImageFile(io.BytesIO(unclosed + _END))
    if image.width * image.height > MAX_PIXELS:
        image.draft(None, (1, 1))
    return image.tobytes()
