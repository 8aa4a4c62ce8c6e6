"""Finds where the values of a parquet column of bytes lie, which pyarrow does not tell.

A file is a series of row groups, and a footer that describes them. A row group has a chunk for each
column, which is a series of pages that may be compressed. A data page has a level for each row,
which marks the nulls, and then the values: each after its length, or as its number in the chunk's
dictionary page. An offset index, if there is one, lists the data pages of a chunk.
"""

import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import cramjam
import numpy as np
from zlib_ng import zlib_ng

from jaxdata import lazy
from jaxdata.formats.indexing import PlacedBytes
from jaxdata.formats.record_files import varint

_CODECS = {0: None, 1: "snappy", 2: "gzip", 4: "brotli", 6: "zstd", 7: "lz4_raw"}
_SNAPPY, _SNAPPY_BLOCK = 1, 1 << 16
_PLAIN, _ENCODINGS = 0, {0, 2, 3, 4, 8}  # The others are those of dictionaries and of levels.
_DATA_PAGE, _DICTIONARY_PAGE, _DATA_PAGE_V2 = 0, 2, 3
_HEADER_BYTES = 1 << 14
_LENGTH = struct.Struct("<I")

ReadRange = Callable[[int, int], memoryview]
"""Gives the bytes from a start to a stop."""


def faults() -> tuple[type[Exception], ...]:
    """What damaged bytes can raise, here or in pyarrow."""
    plain = ValueError, LookupError, TypeError, OSError, OverflowError, RecursionError, MemoryError
    arrow = lazy.optional("pyarrow", "tables")
    return *plain, struct.error, cramjam.DecompressionError, arrow.ArrowException


class Chunk(NamedTuple):
    """One column of one row group.

    Attributes:
      start, stop: Where its pages lie in the file.
      rows: How many rows it has.
      codec: Parquet's number for its compression.
      depth: The level of a row that is not null.
      is_readable: Whether this module knows its encodings and its compression.
      listed_at: Where its offset index lies, if each page can be read without a dictionary.
    """

    start: int
    stop: int
    rows: int
    codec: int
    depth: int
    is_readable: bool
    listed_at: tuple[int, int] | None

    def pages(self, read: ReadRange) -> list[tuple[int, int, int]]:
        """The first row, start and size of each range that can be read on its own."""
        if self.listed_at is None:
            return [(0, self.start, self.stop - self.start)]
        return [(page[3], page[1], page[2]) for page in _struct(read(*self.listed_at), 0)[0][1]]


def row_groups(footer: memoryview, depths: Sequence[int]) -> list[list[Chunk]]:
    """The chunks of each row group. The numbers are those of the fields in parquet.thrift."""

    def chunk(column: dict[int, Any], rows: int, depth: int) -> Chunk:
        about = column[3]
        start = min(about.get(11) or about[9], about[9] or about.get(11, 0))
        has_index = 4 in column and not {2, 8} & set(about[2])
        index = (column[4], column[4] + column[5]) if has_index else None
        is_readable = about[4] in _CODECS and _ENCODINGS.issuperset(about[2])
        return Chunk(start, start + about[7], rows, about[4], depth, is_readable, index)

    groups = _struct(footer, 0)[0].get(4, ())
    return [[chunk(x, g[3], depth) for x, depth in zip(g[1], depths, strict=True)] for g in groups]


class _Page:
    """The unpacked `data` of a page whose `packed` bytes lie at `start`."""

    def __init__(self, start: int, packed: memoryview, codec: int, size: int) -> None:
        self.start, self.packed, self.codec = start, packed, codec
        self.data = _unpacked(packed, codec, size)
        self._cuts: list[int] | None = None

    def values(self, at: int, count: int) -> list["Value"]:
        """The values that follow each other from `at` on, each after its length."""
        found = []
        for _ in range(count):
            found.append(Value(self, at + 4, length := _LENGTH.unpack_from(self.data, at)[0]))
            at += 4 + length
        if at > len(self.data):
            raise ValueError("a value runs past its page")
        return found

    def place(self, skip: int, length: int) -> tuple[int, ...]:
        """Where some of the unpacked bytes lie, in the terms of `PackedBytes`."""
        if not self.codec:
            return (self.start + skip,)
        if self._cuts is None:
            self._cuts = _snappy_cuts(self.packed, len(self.data)) if self.codec == _SNAPPY else []
        start, stop, size = 0, len(self.packed), len(self.data)
        if self.codec == _SNAPPY:
            start = varint(self.packed, 0)[1]
        if self._cuts and length:
            first, last = skip // _SNAPPY_BLOCK, -(-(skip + length) // _SNAPPY_BLOCK)
            start, stop, skip = self._cuts[first], self._cuts[last], skip % _SNAPPY_BLOCK
            size = min(last * _SNAPPY_BLOCK, size) - first * _SNAPPY_BLOCK
        return self.start + start, stop - start, skip, size << 8 | self.codec


class Value(NamedTuple):
    """One row's bytes, `skip` bytes into an unpacked page."""

    page: _Page
    skip: int
    length: int

    @property
    def data(self) -> memoryview:
        """The bytes themselves."""
        return self.page.data[self.skip : self.skip + self.length]


def values_in(
    read: ReadRange, at: int, stop: int, codec: int, depth: int
) -> Iterator[Value | None]:
    """Yields the value of each row in the pages from `at` to `stop`, or None for a null."""
    dictionary: list[Value] = []
    while at < stop:
        header, start = _header(read, at, stop)
        if not start <= (at := start + header[3]) <= stop:
            raise ValueError("a page runs past its row group")
        body, size, first = read(start, at), header[2], 0
        if 4 in header and zlib_ng.crc32(body) != header[4] % 2**32:
            raise ValueError("a page does not match its checksum")
        if header[1] == _DICTIONARY_PAGE:
            dictionary = _Page(start, body, codec, size).values(0, header[7][1])
            continue
        if header[1] == _DATA_PAGE_V2:  # Its levels are not compressed.
            count, encoding, end = header[8][1], header[8][4], header[8][5]
            levels, own = body[:end], codec if header[8].get(7, True) else 0
            page = _Page(start + end, body[end:], own, size - end)
        elif header[1] == _DATA_PAGE:
            count, encoding, page = header[5][1], header[5][2], _Page(start, body, codec, size)
            first = 4 + _LENGTH.unpack_from(page.data)[0] if depth else 0
            levels = page.data[4:first]
        else:
            continue
        is_there = [level == depth for level in _runs(levels, depth.bit_length(), count)]
        if encoding == _PLAIN or not any(is_there):
            values = iter(page.values(first, sum(is_there)))
        else:
            numbers = _runs(page.data[first + 1 :], page.data[first], sum(is_there))
            values = iter([dictionary[number] for number in numbers])
        yield from (next(values) if there else None for there in is_there)


class PackedBytes(PlacedBytes):
    """The rows that a scan has placed in compressed pages.

    An entry of the table has a row's offset; the start and the size of its compressed bytes; how
    far into the result it lies; and the result's size times 256, plus the codec.
    """

    shares_extents = True

    def unpacked(self, offset: int, extent: memoryview) -> memoryview:
        _, start, _, _, code = self.entries(offset).tolist()
        size, codec = divmod(code, 256)
        if codec == _SNAPPY:  # It starts with the size of the result, seven bits to a byte.
            digits = [size >> shift & 127 for shift in range(0, size.bit_length() or 1, 7)]
            extent = memoryview(bytes([*(x | 128 for x in digits[:-1]), digits[-1]]) + extent)
        try:
            return _unpacked(extent, codec, size)
        except faults() as error:
            raise self.damaged(start, error) from None

    def content(self, offset: int, length: int, unpacked: memoryview) -> bytes | memoryview:
        skip = self.entries(offset)[3]
        return unpacked[skip : skip + length]


class PagedBytes(PlacedBytes):
    """The rows of one column in files that no scan has read. An offset is the number of a row.

    The table has an entry for each page or row group: its first row, its number of rows, its start,
    its size, and the `codec` and the `depth` of its `Chunk`.
    """

    shares_extents = True
    RANGE = slice(2, 4)

    def page_sizes(self) -> list[tuple[int, np.ndarray]]:
        """Each file's first row, and the rows and bytes of its pages, which tell files apart."""
        ends = np.flatnonzero(np.diff(self.places_of(self.places[:, 2]))) + 1
        return [(int(own[0, 0]), own[:, [1, 3]]) for own in np.split(self.places, ends)]

    def unpacked(self, offset: int, extent: memoryview) -> tuple[int, list[Value | None]]:
        first, count, start, size, codec, depth = self.entries(offset).tolist()
        try:
            found = values_in(lambda at, stop: extent[at:stop], 0, size, codec, depth)
            if len(values := list(itertools.islice(found, count + 1))) != count:
                raise ValueError("a page has other rows than the footer says")
        except faults() as error:
            raise self.damaged(start, error) from None
        for value in filter(None, values):
            value.page.packed = memoryview(b"")  # Only a scan needs those.
        return first, values

    def content(self, offset: int, length: int, unpacked: Any) -> bytes | memoryview:
        first, values = unpacked
        return value.data if (value := values[offset - first]) else b""


def _unpacked(data: memoryview, codec: int, size: int) -> memoryview:
    if not (codec and size):
        return data
    if codec != _SNAPPY:
        out = lazy.optional("pyarrow", "tables").decompress(data, size, _CODECS[codec])
        return memoryview(out).cast("B")
    # This takes under half of pyarrow's time, whose own allocator keeps asking for fresh pages.
    if cramjam.snappy.decompress_raw_into(data, out := np.empty(size, np.uint8).data) != size:
        raise ValueError("a page is shorter than it says")
    return out


def _snappy_cuts(data: memoryview, size: int) -> list[int]:
    """Where each block starts in Snappy's data, and then its end; or nothing if it has no blocks.

    The usual encoders pack each 64 KiB on its own, so a row can be unpacked without the rest of its
    page. The format does not promise that, so this walks the literals and the copies to make sure.
    Image files have few of either. Where there are many, the walk is given up.
    """
    at, done, cuts = varint(data, 0)[1], 0, list[int]()
    for _ in range(size // 64 + 64):
        if at == len(data):
            return [*cuts, at]
        if not (within := done % _SNAPPY_BLOCK):
            cuts.append(at)
        kind, high, back = data[at] & 3, data[at] >> 2, 0
        extra = (max(high - 59, 0), 1, 2, 4)[kind]
        number, at = int.from_bytes(data[at + 1 : at + 1 + extra], "little"), at + 1 + extra
        if kind == 0:
            length = 1 + (number if extra else high)
            at += length
        else:
            length, back = (
                (4 + high % 8, high >> 3 << 8 | number) if kind == 1 else (1 + high, number)
            )
        if back > within or within + length > _SNAPPY_BLOCK:
            break
        done += length
    return []


def _runs(data: memoryview, width: int, count: int) -> list[int]:
    """Decodes numbers of `width` bits, which come as runs of one value or packed groups of 8."""
    found, at = [0] * count * (not width), 0
    while len(found) < count:
        header, at = varint(data, at)
        size = (header >> 1) * width if header & 1 else (width + 7) // 8
        some, at = data[at : at + size], at + size
        if header & 1:
            bits = np.unpackbits(np.frombuffer(some, np.uint8), bitorder="little")
            numbers = bits[: len(bits) - len(bits) % width].reshape(-1, width)
            found += (numbers @ (1 << np.arange(width))).tolist()
        else:
            found += [int.from_bytes(some, "little")] * min(header >> 1, count)
    return found[:count]


def _header(read: ReadRange, at: int, stop: int, size: int = _HEADER_BYTES) -> tuple[Any, int]:
    """A page's header, and where it ends. Its statistics can make it as long as two values."""
    try:
        header, length = _struct(read(at, min(at + size, stop)), 0)
        return header, at + length
    except IndexError:
        if at + size >= stop:
            raise
        return _header(read, at, stop, 16 * size)


def _struct(data: memoryview, at: int) -> tuple[dict[int, Any], int]:
    """Reads a struct of Thrift's compact protocol. Gives its fields by number, and its end."""
    fields, number = dict[int, Any](), 0
    while byte := data[at]:
        number, at = (number + (byte >> 4), at + 1) if byte >> 4 else _value(data, at + 1, 4)
        kind = byte & 15
        fields[number], at = (kind == 1, at) if kind in (1, 2) else _value(data, at, kind)
    return fields, at + 1


def _value(data: memoryview, at: int, kind: int) -> tuple[Any, int]:
    """Reads an integer, a struct or a list, and steps over any other value."""
    if kind in (4, 5, 6):
        number, at = varint(data, at)
        return number >> 1 ^ -(number & 1), at
    if kind == 12:
        return _struct(data, at)
    if kind == 8:  # Bytes, after their length.
        return None, sum(varint(data, at))
    if kind not in (9, 10):
        return None, at + {1: 1, 2: 1, 3: 1, 7: 8, 13: 16}[kind]
    items, (count, kind), at = [], divmod(data[at], 16), at + 1
    count, at = varint(data, at) if count == 15 else (count, at)
    for _ in range(min(count, len(data))):
        item, at = _value(data, at, kind)
        items.append(item)
    return items, at
