"""Tells whether a shared index from before `building.RULES` has the rows that a scan would give.

Those releases dropped alpha, kept the high 8 of any 16 bits, left boxes unturned under EXIF, and
did not compare the palettes of masks. Most data has none of this, and its index still serves.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxdata.codecs import masks, records
from jaxdata.codecs.survey import surveyed
from jaxdata.data.encoded import Encoded
from jaxdata.formats.indexing import opening, scanning
from jaxdata.formats.indexing.building import Job
from jaxdata.formats.indexing.writing import PLACES
from jaxdata.io.fetched import starts_of
from jaxdata.store import cache
from jaxdata.store.reader import Store
from jaxdata.store.writer import Writer

_LOCAL_SAMPLE, _REMOTE_SAMPLE = 1024, 64
_PIXELS = (
    "it was made by a release that read every image as background=None and bits=16 do, which gives "
    "other pixels for some of these"
)


def fault(job: Job, store: Store) -> str | None:
    """Why the rows of an earlier index are not those of today, if so. The verdict is cached."""

    def build(out: Writer) -> None:
        out.meta["fault"] = _fault(job, store)

    key = [store.meta["shards"], store.meta["options"], job.checking.key]
    return cache.cached("verdict", key, build).meta["fault"]


def _fault(job: Job, store: Store) -> str | None:
    columns = opening.columns_of(opening.Index(job.title, store, job.shards))
    encoded = {field: x for field, x in columns.items() if isinstance(x, Encoded)}
    has_boxes = any(column.spec.shape in ((4,), (None, 4)) for column in columns.values())
    is_turned = "image" in encoded and (encoded["image"].records.orientation != 1).any()
    if job.reader.knows_boxes and has_boxes and is_turned:
        return "it was made before boxes turned with their images, and some of these are turned"
    doubtful: set[int] = set()
    for field, column in encoded.items():
        if not len(pngs := np.flatnonzero(column.records.kind == records.PNG)):
            continue
        sample = pngs[:: 1 + len(pngs) // (_LOCAL_SAMPLE if job.is_local else _REMOTE_SAMPLE)]
        if column.kind != "image":
            list(surveyed(job.title, ({field: _mask(column, row)} for row in sample)))
            continue
        if job.checking.background and any(_has_colour_key(column, row) for row in sample):
            return _PIXELS
        doubtful.update(_shards_of_copies(job, store, field, pngs))
    if not doubtful:
        return None
    # Whatever had alpha or 16 bits was copied as a PNG. A scan of just those shards shows
    # whether it would still be that PNG.
    shards = [job.shards[number] for number in sorted(doubtful)]
    rows = scanning.rows_of(job.reader.settled(job.shards), job.checking, shards)
    found = [
        value.checked.image.checksum
        for row in surveyed(job.title, rows)
        for value in (() if isinstance(row, str) else row.values())
        if isinstance(value, scanning.Placed) and value.place is None
    ]
    known = np.concatenate([x.checksums.values for x in encoded.values() if x.checksums])
    return None if np.isin(found, known).all() else _PIXELS


def _mask(column: Encoded, row: int) -> Any:
    record, data, _ = column.entry(row)
    return masks.examiner(record, "")(f"row {row}", data)


def _has_colour_key(column: Encoded, row: int) -> bool:
    """A PNG of plain RGB or grey can call one colour transparent, and it was not copied."""
    return b"tRNS" in column.entry(row).stored.partition(b"IDAT")[0]


def _shards_of_copies(job: Job, store: Store, field: str, rows: np.ndarray) -> Iterator[int]:
    """The shards that the copies among some rows may be from, going by the rows around them."""
    places = store.arrays.get(PLACES + field)
    offsets = store.arrays[field][:, 0] if places is None else places[:, 1]
    in_place = store.meta["in_place"]
    ends = starts_of([job.shards[number].file.size for number in in_place])[1:]
    numbers = np.array([*in_place, -1], np.int32)[ends.searchsorted(offsets, "right")]
    copies, last = rows[numbers[rows] < 0], len(job.shards) - 1
    before = np.maximum.accumulate(numbers.clip(0))[copies]
    after = np.minimum.accumulate(np.where(numbers < 0, last, numbers)[::-1])[::-1][copies]
    for first, final in set(zip(before.tolist(), after.tolist(), strict=True)):
        yield from range(first, final + 1)
