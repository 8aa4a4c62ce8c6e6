"""Makes a source of slices of indexed splits, without a copy.

A slice is cut out of the columns themselves, and is not a choice of their rows. It therefore has
the fingerprint and the spec that those rows would have on their own.
"""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata.codecs.images import BadImageError
from jaxdata.data.columns import Column
from jaxdata.data.dense import Dense
from jaxdata.data.encoded import Encoded
from jaxdata.data.fields import make_column
from jaxdata.data.ragged import Ragged
from jaxdata.data.source import Source
from jaxdata.data.views import View
from jaxdata.errors import DataError
from jaxdata.formats.indexing import opening
from jaxdata.formats.indexing.finding import Index
from jaxdata.formats.readers import examples


class Slice(NamedTuple):
    """The examples from `start` to `stop` of a split, counting those that its index left out."""

    split: str
    start: int
    stop: int


def source_of(
    title: str,
    indexes: dict[str, Index],
    slices: Sequence[Slice],
    ragged: Collection[str],
    skip_damaged: bool,
) -> Source:
    """Lays the slices end to end. Damage counts only where it lies within one of them."""
    whole = {split: opening.columns_of(index) for split, index in indexes.items()}
    pieces, skipped = [], []
    for split, start, stop in slices:
        meta = indexes[split].store.meta
        before, within = np.searchsorted(meta["skipped_rows"], [start, stop]).tolist()
        skipped += meta["skipped"][before:within]
        if rows := range(start - before, stop - within):
            pieces.append({field: _cut(column, rows) for field, column in whole[split].items()})
    if skipped and not skip_damaged:
        raise BadImageError(skipped[0])
    if not pieces:
        raise DataError(f"{title} is empty: all were left out as damaged. The first: {skipped[0]}")
    views = {}
    for field in pieces[0]:
        if all(field in piece for piece in pieces):
            parts = [dataclasses.replace(piece[field], name=title) for piece in pieces]
            views[field] = View(tuple(_finished(parts, field in ragged, skip_damaged)))
    return opening.source_with(next(iter(indexes.values()))._replace(title=title), views, skipped)


def _cut(column: Any, rows: range) -> Any:
    """Some adjacent rows of a column, on the same bytes."""
    if column is None or len(rows) == len(column):
        return column
    if isinstance(column, Dense):
        offset, shape = column.offset + rows.start * column.stride, (len(rows), *column.shape[1:])
        checksums = _cut(column.checksums, rows)
        return dataclasses.replace(column, offset=offset, shape=shape, checksums=checksums)
    names = ("index", "pixels", "names") if isinstance(column, Encoded) else ("extents",)
    cut = {name: _cut(getattr(column, name), rows) for name in (*names, "checksums")}
    return dataclasses.replace(column, **cut)


def _finished(parts: list[Any], is_ragged: bool, skip_damaged: bool) -> list[Column]:
    if isinstance(parts[0], Ragged) and not is_ragged:
        return list(map(examples.evened, parts))
    if not isinstance(parts[0], Encoded):
        return parts
    if parts[0].unchecked:
        return [
            dataclasses.replace(x, unchecked="mask" if skip_damaged else "raise") for x in parts
        ]
    kind = "mask16" if any(part.kind == "mask16" for part in parts) else parts[0].kind
    parts = [x if x.kind == kind else dataclasses.replace(x, kind=kind, pixels=None) for x in parts]
    sizes = np.concatenate([part.index.values[:, 2:4] for part in parts])
    if not examples.is_small_and_alike(*sizes.T):
        return parts
    dense: list[Any] = [x.pixels or Dense.of(x.name, examples.decoded_again(x)) for x in parts]
    if kind == "image":
        dense = _with_channels(dense, 1 if all(map(_is_grey, dense)) else 3)
    return [
        dataclasses.replace(pixels, name=part.name, decoded_from=part)
        for pixels, part in zip(dense, parts, strict=True)
    ]


def _is_grey(pixels: Dense) -> bool:
    """Pixels in a bucket are not fetched to find out, so their whole split decides."""
    return pixels.shape[-1] == 1 or (not pixels.fetched and examples.is_grey(pixels.values))


def _with_channels(parts: list[Dense], count: int) -> list[Any]:
    def changed(part: Dense) -> Column:
        values = np.broadcast_to(part.values[..., :1], (*part.shape[:-1], count))
        return make_column(part.name, "pixels", values)

    return [part if part.shape[-1] == count else changed(part) for part in parts]
