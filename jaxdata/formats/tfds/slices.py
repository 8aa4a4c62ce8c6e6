"""Makes a source of an expression such as `train[:10%]+test`, from the indexes of whole splits."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata.codecs.images import BadImageError
from jaxdata.data.combining import concat
from jaxdata.data.encoded import Encoded
from jaxdata.data.source import Source, noted, replaced, table_of
from jaxdata.data.views import View
from jaxdata.errors import DataError
from jaxdata.formats.indexing.opening import Index


class Slice(NamedTuple):
    """The examples from `start` to `stop` of a split, counting those that its index left out."""

    split: str
    start: int
    stop: int


def of_expression(splits: Any, expression: str) -> list[Slice]:
    """The ranges of whole splits that an expression stands for. `splits` is TFDS's own."""
    starts = {}
    for name, info in splits.items():
        first = 0
        for shard in info.file_instructions if info.num_examples else ():
            starts[shard.filename] = (name, first)
            first += shard.take
    found: list[Slice] = []
    for piece in splits[expression].file_instructions:
        name, first = starts[piece.filename]
        start = first + piece.skip
        goes_on = found and (found[-1].split, found[-1].stop) == (name, start)
        found.append(Slice(name, found.pop().start if goes_on else start, start + piece.take))
    return found


def source_of(
    title: str,
    indexes: dict[str, Index],
    slices: Sequence[Slice],
    opened: Callable[[Index], Source],
    skip_damaged: bool,
) -> Source:
    """Lays the slices end to end, without a copy. Damage counts only within one of them."""
    whole = {split: opened(index) for split, index in indexes.items()}
    fields = [x for x in whole[slices[0].split].spec if all(x in s.spec for s in whole.values())]
    pieces, skipped = [], []
    for split, start, stop in slices:
        meta = indexes[split].store.meta
        before, within = np.searchsorted(meta["skipped_rows"], [start, stop]).tolist()
        skipped += meta["skipped"][before:within]
        if rows := range(start - before, stop - within):
            views = table_of(whole[split]).views
            cut = {x: View((_cut(views[x].parts[0], rows, skip_damaged),)) for x in fields}
            pieces.append(replaced(whole[split], name=title, views=cut))
    if skipped and not skip_damaged:
        raise BadImageError(skipped[0])
    if not pieces:
        raise DataError(f"{title} is empty: all were left out as damaged. The first: {skipped[0]}")
    return noted(concat(pieces), skipped=tuple(skipped))


def _cut(column: Any, rows: range, skip_damaged: bool) -> Any:
    """An index always masks damaged images, so this gives them what the load has asked for."""
    if isinstance(column, Encoded) and column.unchecked and not skip_damaged:
        column = dataclasses.replace(column, unchecked="raise")
    return column.cut(rows)
