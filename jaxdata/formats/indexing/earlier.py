"""Tells whether a shared index from before `finding.RULES` has the rows that a scan would give.

Those releases dropped alpha, kept the high 8 of any 16 bits, left boxes unturned under EXIF, and
did not compare the palettes of masks. Most data has none of this, and its index still serves.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxdata.codecs import masks, records
from jaxdata.codecs.survey import surveyed
from jaxdata.data.encoded import Encoded
from jaxdata.formats.checking import Checking
from jaxdata.formats.indexing import scanning
from jaxdata.formats.indexing.opening import Index
from jaxdata.formats.indexing.writing import PLACES
from jaxdata.io.byte_stores import starts_of
from jaxdata.store import cache
from jaxdata.store.array_writer import ArrayWriter

_SAMPLE, _FETCHED_SAMPLE = 1024, 64
_PIXELS = (
    "it was made by a release that read every image as background=None and bits=16 do, which gives "
    "other pixels for some of these"
)


def fault(index: Index, checking: Checking) -> str | None:
    """Why the rows of an earlier index are not those of today, if so. The verdict is cached."""

    def build(out: ArrayWriter) -> None:
        out.meta["fault"] = _fault(index, checking)

    key = [index.store.meta["shards"], index.store.meta["options"], checking.key]
    return cache.cached("verdict", key, build).meta["fault"]


def _fault(index: Index, checking: Checking) -> str | None:
    columns = index.columns()
    encoded = {field: x for field, x in columns.items() if isinstance(x, Encoded)}
    has_boxes = any(column.spec.shape in ((4,), (None, 4)) for column in columns.values())
    is_turned = "image" in encoded and (encoded["image"].records.orientation != 1).any()
    if index.reader.knows_boxes and has_boxes and is_turned:
        return "it was made before boxes turned with their images, and some of these are turned"
    doubtful: set[int] = set()
    for field, column in encoded.items():
        if not len(pngs := np.flatnonzero(column.records.kind == records.PNG)):
            continue
        sample = pngs[:: 1 + len(pngs) // (_FETCHED_SAMPLE if column.fetched else _SAMPLE)]
        if column.kind != "image":
            list(surveyed(index.title, ({field: _mask(column, row)} for row in sample)))
            continue
        if checking.background and any(_has_colour_key(column, row) for row in sample):
            return _PIXELS
        doubtful.update(_shards_of_copies(index, field, pngs))
    if not doubtful:
        return None
    # Whatever had alpha or 16 bits was copied as a PNG. A scan of just those shards shows
    # whether it would still be that PNG.
    shards = [(number, index.shards[number]) for number in sorted(doubtful)]
    rows = scanning.rows_of(index.reader.settled(index.shards), checking, shards)
    found = [
        value.checksum
        for row in surveyed(index.title, rows)
        for value in (() if isinstance(row, str) else row.values())
        if isinstance(value, scanning.Checked)
        and (value.place is None or value.record.kind == records.PNG_16)
    ]
    known = np.concatenate([x.checksums.values for x in encoded.values() if x.checksums])
    return None if np.isin(found, known).all() else _PIXELS


def _mask(column: Encoded, row: int) -> Any:
    record, data, _ = column.entry(row)
    return masks.examiner(record, "")(f"row {row}", data)


def _has_colour_key(column: Encoded, row: int) -> bool:
    """A PNG of plain RGB or grey can call one colour transparent, and it was not copied."""
    return b"tRNS" in column.entry(row).stored.partition(b"IDAT")[0]


def _shards_of_copies(index: Index, field: str, rows: np.ndarray) -> Iterator[int]:
    """The shards that the copies among some rows may be from, going by the rows around them."""
    store = index.store
    places = store.arrays.get(PLACES + field)
    offsets = store.arrays[field][:, 0] if places is None else places[:, 1]
    in_place = store.meta["in_place"]
    ends = starts_of([index.shards[number].size for number in in_place])[1:]
    numbers = np.array([*in_place, -1], np.int32)[ends.searchsorted(offsets, "right")]
    copies, last = rows[numbers[rows] < 0], len(index.shards) - 1
    before = np.maximum.accumulate(numbers.clip(0))[copies]
    after = np.minimum.accumulate(np.where(numbers < 0, last, numbers)[::-1])[::-1][copies]
    for first, final in set(zip(before.tolist(), after.tolist(), strict=True)):
        yield from range(first, final + 1)
