"""Yields the records of TFRecord and ArrayRecord files, with the place of each in its file."""

import contextlib
import io
import struct
import zlib
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import google_crc32c

from jaxdata.codecs.images import BadImageError
from jaxdata.formats.readers import record_chunks
from jaxdata.formats.readers.examples import ImageFile
from jaxdata.io.data_files import DataFile

MAX_RECORD_BYTES = 1 << 30
_HEAD_BYTES = 1024
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class Stored(NamedTuple):
    """A record, and what messages call it. `place` is None if compression hides it."""

    name: str
    data: bytes
    place: int | record_chunks.Place | None

    def image(self, name: str, data: bytes) -> ImageFile:
        """An image whose bytes are among the record's."""
        if self.place is None:
            return ImageFile(name, data)
        # Searching for the start alone is much quicker, and nearly always finds the image.
        at = self.data.find(data[:64])
        at = at if self.data.startswith(data, at) else self.data.index(data)
        if isinstance(self.place, int):
            return ImageFile(name, data, (self.place + at,))
        return ImageFile(name, data, self.place.part(at, len(data)))


def kind_of(file: DataFile) -> str | None:
    """Tells "tfrecord", "compressed" (one with GZIP or ZLIB) and "array_record" by content."""
    head = file.read(0, min(file.size, _HEAD_BYTES))
    if head.startswith(record_chunks.SIGNATURE):
        return "array_record"
    if _is_header(head):
        return "tfrecord"
    with contextlib.suppress(zlib.error):
        start = (stream := zlib.decompressobj(_GZIP_OR_ZLIB)).decompress(head, 12)
        if _is_header(start) or (stream.eof and not start):
            return "compressed"
    return None


def copied_bytes(file: DataFile) -> int:
    """Roughly how much of a file has to be copied, because it is compressed."""
    kind = kind_of(file)
    is_copied = kind == "array_record" and record_chunks.has_large_groups(file)
    return file.size if is_copied or kind == "compressed" else 0


def records(name: object, file: DataFile) -> Iterator[Stored | BadImageError]:
    """Yields each record, or the reason why it is unusable."""
    kind = kind_of(file)
    if kind == "array_record":
        for number, found in enumerate(record_chunks.records(name, file)):
            is_damage = isinstance(found, BadImageError)
            yield found if is_damage else Stored(f"{name}, record {number}", *found)  # type: ignore[misc]
        return
    with file.open() as opened:
        is_plain = kind != "compressed"
        unpacked: Any = opened if is_plain else io.BufferedReader(_Inflated(opened), 1 << 16)
        try:
            yield from _tfrecords(name, unpacked, is_plain)
        except (EOFError, zlib.error) as error:
            yield BadImageError(
                f"{name} is cut off or damaged ({error}), so the records from there on are lost"
            )


class _Inflated(io.RawIOBase):
    """What GZIP or ZLIB streams unpack to. Python has a file object only for the first kind."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._stream = file, zlib.decompressobj(_GZIP_OR_ZLIB)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            rest = self._stream.unused_data if self._stream.eof else self._stream.unconsumed_tail
            data = rest or self._file.read(1 << 16)
            if self._stream.eof:
                if not data:
                    return 0
                self._stream = zlib.decompressobj(_GZIP_OR_ZLIB)  # Files can be concatenated.
            if unpacked := self._stream.decompress(data, len(buffer)):
                buffer[: len(unpacked)] = unpacked
                return len(unpacked)
            if not (data or self._stream.eof):
                raise EOFError("its compressed data ends too early")


def _tfrecords(name: object, file: IO[bytes], is_plain: bool) -> Iterator[Stored | BadImageError]:
    """Each record is its length, a checksum of that, its data, and a checksum of the data."""
    start = 0
    for number, header in enumerate(iter(lambda: file.read(12), b"")):
        if not _is_header(header):
            raise EOFError(f"there is no record at byte {start}")
        (length,) = struct.unpack_from("<Q", header)
        if length > MAX_RECORD_BYTES:
            raise EOFError(f"a record of {length:,} bytes passes the limit of {MAX_RECORD_BYTES:,}")
        data, checksum = file.read(length), file.read(4)
        if len(checksum) < 4:
            raise EOFError(f"it ends within record {number}")
        if checksum == _checksum(data):
            yield Stored(f"{name}, record {number}", data, start + 12 if is_plain else None)
        else:
            yield BadImageError(f"{name}, record {number} is damaged (its checksum does not match)")
        start += length + 16


def _is_header(head: bytes) -> bool:
    """A TFRecord file has no signature, but starts with a length and its checksum."""
    return head[8:12] == _checksum(head[:8])


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32).to_bytes(4, "little")
