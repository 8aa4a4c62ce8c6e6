"""Reads the records of TFRecord and ArrayRecord files, and tells where in its file each lies.

TensorFlow and the ArrayRecord library are not used, since they do not tell that. ArrayRecord has
Riegeli's layout. Records are grouped in chunks, which may be compressed, and a block header
interrupts whatever lies at each multiple of 64 KiB. The last block says where the records end.
"""

import contextlib
import io
import itertools
import struct
import zlib
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import cramjam
import google_crc32c
import numpy as np

from jaxdata.errors import DataError
from jaxdata.formats.damage import reported
from jaxdata.formats.indexing import ImageFile, PlacedBytes
from jaxdata.io.tree import Node

MAX_RECORD_BYTES = 1 << 30
_HEAD_BYTES = 1024
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_SIGNATURE = b"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f"
MAX_CHUNK_BYTES = 8 << 30
# Reading one row unpacks its whole chunk, so the records of a larger compressed group are copied.
MAX_GROUP_BYTES = 1 << 20
_BLOCK, _BLOCK_HEADER, _CHUNK_HEADER, _FIRST_CHUNK = 1 << 16, 24, 40, 64
_MAX_WINDOW_LOG = 27
_MAGIC = 0x71930E704FDAE05E
_UNPACK = {
    ord("b"): cramjam.brotli.decompress_into,
    ord("z"): cramjam.zstd.decompress_into,
    ord("s"): cramjam.snappy.decompress_raw_into,
}
_FAULTS = (ValueError, LookupError, struct.error, zlib.error, cramjam.DecompressionError)


class _UnreadableError(Exception):
    """A sound file that the options of its writer put out of reach."""


class ChunkRange(NamedTuple):
    """Where some bytes lie: `skip` bytes into what the range at `start` unpacks to.

    `size` counts the block headers in the range. A `codec` of 0 means no compression.
    """

    start: int
    size: int
    skip: int
    codec: int

    def part(self, offset: int, length: int) -> "ChunkRange":
        """The place of `length` of these bytes, from `offset` on."""
        if self.codec:
            return self._replace(skip=self.skip + offset)
        start = _after(self.start, offset)
        return ChunkRange(start, _after(start, length) - start, 0, 0)


class Stored(NamedTuple):
    """A record, and what messages call it. `place` is None if compression hides it.

    `is_sound` says whether it matches its checksum, where that is checked.
    """

    name: str
    data: bytes
    place: int | ChunkRange | None
    is_sound: bool = True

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


def kind_of(file: Node) -> str | None:
    """Tells "tfrecord", "compressed" (one with GZIP or ZLIB) and "array_record" by content."""
    head = file.read(0, min(file.size, _HEAD_BYTES))
    if head.startswith(_SIGNATURE):
        return "array_record"
    if _is_header(head):
        return "tfrecord"
    with contextlib.suppress(zlib.error):
        start = (stream := zlib.decompressobj(_GZIP_OR_ZLIB)).decompress(head, 12)
        if _is_header(start) or (stream.eof and not start):
            return "compressed"
    return None


def copied_bytes(file: Node) -> int:
    """Roughly how much of a file has to be copied, because it is compressed."""
    if (kind := kind_of(file)) == "array_record" and file.size > _BLOCK:
        head = file.read(_FIRST_CHUNK, _FIRST_CHUNK + _CHUNK_HEADER + 1)  # It ends in the codec.
        return file.size * (_RecordChunk.at(_FIRST_CHUNK, head).is_large_group and head[-1] != 0)
    return file.size * (kind == "compressed")


def records(file: Node) -> Iterator[Stored]:
    """Yields each record. Damage that hides the rest of the file raises a `CutOffError`."""
    kind = kind_of(file)
    with file.open() as opened, reported(file, *_FAULTS):
        found: Iterator[Any] = _tfrecords(opened, True)
        if kind == "compressed":
            found = _tfrecords(io.BufferedReader(_Inflated(opened), 1 << 16), False)
        elif kind == "array_record":
            found = (x for chunk in _chunks(file, opened) for x in chunk.records(opened))
        try:
            yield from (Stored(f"{file}, record {n}", *x) for n, x in enumerate(found))
        except _UnreadableError as error:
            raise DataError(f"{file} {error}. Write it again with 'group_size:1'.") from None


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
                raise ValueError("its compressed data ends too early")


def _tfrecords(file: IO[bytes], is_plain: bool) -> Iterator[tuple[bytes, int | None, bool]]:
    """Each record is its length, a checksum of that, its data, and a checksum of the data."""
    start = 0
    for number, header in enumerate(iter(lambda: file.read(12), b"")):
        if not _is_header(header):
            raise ValueError(f"there is no record at byte {start}")
        (length,) = struct.unpack_from("<Q", header)
        if length > MAX_RECORD_BYTES:
            raise ValueError(
                f"a record of {length:,} bytes passes the limit of {MAX_RECORD_BYTES:,}"
            )
        data, checksum = file.read(length), file.read(4)
        if len(checksum) < 4:
            raise ValueError(f"it ends within record {number}")
        yield data, start + 12 if is_plain else None, checksum == _checksum(data)
        start += length + 16


def _is_header(head: bytes) -> bool:
    """A TFRecord file has no signature, but starts with a length and its checksum."""
    return head[8:12] == _checksum(head[:8])


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32).to_bytes(4, "little")


class ChunkedBytes(PlacedBytes):
    """Rows in ArrayRecord files. An entry of the table is an offset and a `ChunkRange`."""

    def content(self, offset: int, length: int, extent: memoryview) -> bytes | memoryview:
        _, start, size, skip, codec = self.entries(offset).tolist()
        if not size:
            return extent
        try:
            return _unpacked(_without_headers(extent, start), codec)[skip : skip + length]
        except _FAULTS as error:
            raise self.damaged(start, error) from None


class _RecordChunk(NamedTuple):
    start: int
    size: int
    kind: bytes
    record_count: int
    unpacked_size: int

    @classmethod
    def at(cls, start: int, header: bytes | memoryview) -> "_RecordChunk":
        size, kind, count, unpacked = struct.unpack_from("<8xQ8xc7sQ", header)
        return cls(start, size, kind, int.from_bytes(count, "little"), unpacked)

    @property
    def data_start(self) -> int:
        return _after(self.start, _CHUNK_HEADER)

    @property
    def end(self) -> int:
        """A chunk takes at least a byte for each record, and never ends in a block's header."""
        least = self.start + self.record_count
        least += max(0, _BLOCK_HEADER + 1 - least % _BLOCK) if least % _BLOCK else 0
        return max(_after(self.data_start, self.size), least)

    @property
    def is_large_group(self) -> bool:
        return self.record_count > 1 and self.unpacked_size > MAX_GROUP_BYTES

    def records(self, file: IO[bytes]) -> Iterator[tuple[bytes, ChunkRange | None]]:
        data = _read(file, self.data_start, self.size)
        codec, (size, first) = data[0], varint(data, 1)
        sizes, values = _unpacked(data[first : first + size], codec), data[first + size :]
        whole = ChunkRange(self.data_start, 0, 0, 0).part(first + size, len(values))
        whole, values = whole._replace(codec=codec), _unpacked(values, codec)
        lengths, at = [], 0
        while at < len(sizes):
            length, at = varint(sizes, at)
            lengths.append(length)
        if len(lengths) != self.record_count or {sum(lengths), len(values)} != {self.unpacked_size}:
            raise ValueError(f"the chunk at byte {self.start} does not match its header")
        for start, length in zip(itertools.accumulate([0, *lengths]), lengths, strict=False):
            place = None if codec and self.is_large_group else whole.part(start, length)
            yield bytes(values[start : start + length]), place


def _chunks(file: Node, opened: IO[bytes]) -> Iterator[_RecordChunk]:
    start, end = _FIRST_CHUNK, _end_of_records(file)
    while start < end:
        chunk = _RecordChunk.at(start, _read(opened, start, _CHUNK_HEADER))
        if chunk.kind == b"t":
            raise _UnreadableError("was written with 'transpose', which scatters each record")
        if chunk.end > end or chunk.kind not in b"rpm":
            raise ValueError(f"the chunk at byte {start} has a wrong header")
        if chunk.kind == b"r":
            yield chunk
        start = chunk.end


def _end_of_records(file: Node) -> int:
    """Reads the postscript, a message of two numbers: where the footer starts, and a magic one."""
    if file.size > _BLOCK and not file.size % _BLOCK:
        block = io.BytesIO(file.read(file.size - _BLOCK, file.size - _BLOCK + 1024))
        chunk = _RecordChunk.at(0, _read(block, 0, _CHUNK_HEADER))
        for message, _ in chunk.records(block) if chunk.size < 900 else ():
            end, at = varint(message, 1)
            if varint(message, at + 1)[0] == _MAGIC and end < file.size:
                return end
    raise ValueError("it does not end as an ArrayRecord file does")


def _after(start: int, length: int) -> int:
    """The position `length` bytes after `start`, not counting block headers."""
    usable = _BLOCK - _BLOCK_HEADER
    return start + length + _BLOCK_HEADER * ((length + (start + usable - 1) % _BLOCK) // usable)


def _read(file: IO[bytes], start: int, length: int) -> memoryview:
    file.seek(start)
    data = _without_headers(memoryview(file.read(_after(start, length) - start)), start)
    if len(data) != length:
        raise ValueError(f"it ends within the chunk at byte {start}")
    return data


def _without_headers(data: memoryview, start: int) -> memoryview:
    """Removes the block headers from bytes that were read at `start`."""
    if (first := -start % _BLOCK) >= len(data):
        return data
    blocks = (data[at + _BLOCK_HEADER : at + _BLOCK] for at in range(first, len(data), _BLOCK))
    return memoryview(b"".join([data[:first], *blocks]))


def _unpacked(data: memoryview, codec: int) -> memoryview:
    if not codec:
        return data
    size, at = varint(data, 0)
    if size > MAX_CHUNK_BYTES:
        raise ValueError(f"a chunk of {size:,} bytes is over the limit of {MAX_CHUNK_BYTES:,}")
    out = np.empty(size, np.uint8).data
    packed = _with_fitting_window(data[at:], size) if codec == ord("z") else data[at:]
    if size and _UNPACK[codec](packed, out) != size:
        raise ValueError("a chunk is shorter than it says")
    return out


def _with_fitting_window(frame: memoryview, size: int) -> memoryview:
    """Lowers the window that a zstd frame asks for, if the decoder would refuse it.

    No match reaches further back than the `size` of the content, so that window is enough.
    """
    if len(frame) < 6 or frame[4] & 0x20 or frame[5] <= (_MAX_WINDOW_LOG - 10) << 3:
        return frame  # With that flag, the frame states no window.
    if (needed := max(17, (size - 1).bit_length())) > _MAX_WINDOW_LOG:
        raise _UnreadableError(
            f"was written with a 'window_log' above {_MAX_WINDOW_LOG} and chunks of {size:,} "
            "bytes, which need more memory than zstd allows"
        )
    return memoryview(b"".join([frame[:5], bytes([(needed - 10) << 3]), frame[6:]]))


def varint(data: bytes | memoryview, at: int) -> tuple[int, int]:
    """The number that starts at `at`, with seven bits in each byte, and where it ends."""
    value = 0
    for shift in range(0, 70, 7):
        value, at = value | (data[at] & 127) << shift, at + 1
        if data[at - 1] < 128:
            return value, at
    raise ValueError("a number is too long")
