"""Reads ArrayRecord files, and tells where each record lies in them.

ArrayRecord uses Riegeli's layout. Records are grouped in chunks, which may be compressed, and a
block header interrupts whatever lies at each multiple of 64 KiB. The last block says where the
records end.
"""

import io
import itertools
import struct
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

import cramjam
import numpy as np

from jaxdata.codecs.images import BadImageError
from jaxdata.errors import DataError
from jaxdata.io.byte_stores import DataFile
from jaxdata.io.fetched import FetchedBytes
from jaxdata.io.tree import Node

SIGNATURE = b"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f"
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
_FAULTS = (ValueError, IndexError, KeyError, struct.error, cramjam.DecompressionError)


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


class ChunkedBytes(FetchedBytes):
    """Rows in ArrayRecord files. `places` is int64 `[N, 5]`: an offset and a `ChunkRange` each.

    A row with the size 0 is a plain range, as the copies in an index are.
    """

    def __init__(self, files: Sequence[DataFile], places: np.ndarray) -> None:
        super().__init__(files)
        self._places = places
        self._offsets = np.ascontiguousarray(places[:, 0])

    def extents(self, offsets: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        _, starts, sizes, _, _ = self._places[self._offsets.searchsorted(offsets)].T
        return starts, np.where(sizes > 0, sizes, lengths)

    def content(self, offset: int, length: int, extent: memoryview) -> bytes | memoryview:
        start, size, skip, codec = self._places[self._offsets.searchsorted(offset), 1:].tolist()
        if not size:
            return extent
        try:
            return _unpacked(_without_headers(extent, start), codec)[skip : skip + length]
        except _FAULTS as error:
            name = self.files[self.places_of(start)].name
            raise DataError(f"{name} is damaged ({error}). Restore it.") from None


def records(file: Node) -> Iterator[tuple[bytes, ChunkRange | None] | BadImageError]:
    """Yields each record with its place, if it can be read in place. Damage ends the file."""
    try:
        with file.open() as opened:
            for chunk in _chunks(file, opened):
                yield from chunk.records(opened)
    except _UnreadableError as error:
        raise DataError(f"{file} {error}. Write it again with 'group_size:1'.") from None
    except DataError:
        raise
    except _FAULTS as error:
        yield BadImageError(
            f"{file} is cut off or damaged ({error}), so the records from there on are lost"
        )


def has_large_groups(file: Node) -> bool:
    """Whether the records have to be copied, to judge by the first chunk."""
    if file.size <= _BLOCK:
        return False  # It is cut off, which the scan reports.
    head = file.read(_FIRST_CHUNK, _FIRST_CHUNK + _CHUNK_HEADER + 1)
    return _RecordChunk.at(_FIRST_CHUNK, head).is_large_group and head[-1] != 0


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
        codec, (size, first) = data[0], _varint(data, 1)
        sizes, values = _unpacked(data[first : first + size], codec), data[first + size :]
        whole = ChunkRange(self.data_start, 0, 0, 0).part(first + size, len(values))
        whole, values = whole._replace(codec=codec), _unpacked(values, codec)
        lengths, at = [], 0
        while at < len(sizes):
            length, at = _varint(sizes, at)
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
            end, at = _varint(message, 1)
            if _varint(message, at + 1)[0] == _MAGIC and end < file.size:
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
    size, at = _varint(data, 0)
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


def _varint(data: bytes | memoryview, at: int) -> tuple[int, int]:
    """The number that starts at `at`, and where it ends."""
    value = 0
    for shift in range(0, 70, 7):
        value, at = value | (data[at] & 127) << shift, at + 1
        if data[at - 1] < 128:
            return value, at
    raise ValueError("a number is too long")
