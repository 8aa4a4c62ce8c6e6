"""Copies examples with encoded images into a store. Folders and shards have this in common."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxdata.codecs import images
from jaxdata.codecs.records import SMALL_PIXELS, EncodedImage, Examined
from jaxdata.data import saved, stored
from jaxdata.data.columns import Column, chunks
from jaxdata.data.dense import Dense
from jaxdata.data.encoded import Encoded
from jaxdata.data.fields import LABELS, make_column
from jaxdata.data.ragged import Ragged
from jaxdata.data.source import Source, replaced, table_of
from jaxdata.data.views import View
from jaxdata.formats.readers.checking import Checked, Checking
from jaxdata.parallel import batched, ordered_map
from jaxdata.storage import cache
from jaxdata.storage.progress import progress
from jaxdata.storage.writer import Writer

_ROWS_PER_TASK = 32
_ROWS_PER_WRITE = 256


class ImageFile(NamedTuple):
    """The bytes of an image that has not been checked yet, and what messages call it.

    If it can be read in place, `place` is its offset in the shard, or its `record_chunks.Place`.
    """

    name: str
    data: bytes
    place: tuple[int, ...] | None = None


Example = Mapping[str, Any] | images.BadImageError
"""One row by field, or the reason why it is unusable. Its images are `ImageFile`s."""


def write_examples(
    out: Writer, title: str, examples: Iterable[Example], total: int | None, checking: Checking
) -> None:
    """Checks each example's images, on all cores, and copies the example."""

    def check(example: Example, small: dict[int, Examined | None]) -> Mapping[str, Any]:
        def checked(file: ImageFile) -> Checked:
            record, data, pixels = small[id(file)] or checking.examine(file.name, file.data)
            return checking.kept(EncodedImage.of(record, data), pixels, file.name)

        if isinstance(example, images.BadImageError):
            raise example
        return {k: checked(x) if isinstance(x, ImageFile) else x for k, x in example.items()}

    prepare = functools.partial(examine_small, checking)
    write_checked(out, title, prepare, check, examples, total, checking.skip_damaged)


def examine_small(checking: Checking, some: list[Example]) -> dict[int, Examined | None]:
    """Checks the small PNGs of some examples at once. The result goes by each file's `id`."""
    rows = (example for example in some if isinstance(example, Mapping))
    files = [x for row in rows for x in row.values() if isinstance(x, ImageFile)]
    found = checking.examine_small([file.data for file in files])
    return dict(zip(map(id, files), found, strict=True))


def write_checked(
    out: Writer,
    title: str,
    prepare: Callable[[list[Any]], Any],
    check: Callable[[Any, Any], Mapping[str, Any]],
    items: Iterable[Any],
    total: int | None,
    skip_damaged: bool,
) -> None:
    """Writes the rows of `checked_rows`, in which images are `Checked`.

    Those that are left out are listed in `out.meta["skipped"]`.
    """
    skipped, done = out.meta.setdefault("skipped", []), 0
    with progress(f"Checking {title}", total, " images") as bar:
        for results in batched(checked_rows(prepare, check, items, skip_damaged), _ROWS_PER_WRITE):
            skipped += [result for result in results if isinstance(result, str)]
            rows = [result for result in results if not isinstance(result, str)]
            for field in rows[0] if rows else ():
                values = [row[field] for row in rows]
                if isinstance(values[0], Checked):
                    _append_checked(out, field, values, skip_damaged)
                else:
                    where = f"{title}, counting from row {done}" if done else title
                    saved.append_fields(out, where, {field: kept_ragged(field, values)})
            done += len(rows)
            bar.update(len(results))


def checked_rows(
    prepare: Callable[[list[Any]], Any],
    check: Callable[[Any, Any], Any],
    items: Iterable[Any],
    skip_damaged: bool,
) -> Iterator[Any]:
    """Yields the row that `check` makes of each item, working on all cores.

    `prepare` does the work that is quicker on several items at once, and `check` gets its result
    with each of those items. With `skip_damaged`, a `BadImageError` gives its text instead.
    """

    def attempt(some: list[Any]) -> list[Any]:
        prepared, results = prepare(some), list[Any]()
        for item in some:
            try:
                results.append(check(item, prepared))
            except images.BadImageError as error:
                if not skip_damaged:
                    raise
                results.append(error.args[0])
        return results

    return itertools.chain.from_iterable(ordered_map(attempt, batched(items, _ROWS_PER_TASK), 1))


def _append_checked(out: Writer, field: str, values: list[Checked], skip_damaged: bool) -> None:
    encoded, pixels, names = zip(*values, strict=True)
    stored.append_images(out, field, encoded)
    stored.append_pixels(out, field, pixels)
    if names[0] is not None:
        stored.append_unchecked(out, field, names, "mask" if skip_damaged else "raise")


def kept_ragged(field: str, values: list[Any]) -> Any:
    """Keeps lists and arrays ragged, since later rows may differ in length from these few."""
    if field in ("image", *LABELS) or not isinstance(values[0], list | np.ndarray):
        return values
    return np.fromiter(values, object, len(values))


def finish(source: Source, *, grey: bool, ragged: Collection[str] = ()) -> Source:
    """Turns the columns whose rows have turned out to be alike into dense ones.

    Small images of one size become their pixels, unless they are unchecked. With `grey`, those get
    one channel if none has any colour. Lists of one length become dense, except those in `ragged`.
    """

    def finished(field: str, column: Column) -> Column:
        if isinstance(column, Encoded):
            is_alike = is_small_and_alike(column.records.height, column.records.width)
            return _decoded(column, grey) if is_alike and not column.unchecked else column
        return evened(column) if isinstance(column, Ragged) and field not in ragged else column

    views = {
        field: dataclasses.replace(view, parts=tuple(finished(field, part) for part in view.parts))
        for field, view in table_of(source).views.items()
    }
    return replaced(source, views=views)


def is_small_and_alike(height: np.ndarray, width: np.ndarray) -> bool:
    """Whether images of these sizes, each `[N]`, are decoded once into the cache."""
    return height[0] * width[0] <= SMALL_PIXELS and not (np.ptp(height) or np.ptp(width))


def _decoded(column: Encoded, grey: bool) -> Column:
    pixels = decoded_again(column) if column.pixels is None else column.pixels.values
    if grey and column.kind == "image" and is_grey(pixels):
        pixels = pixels[..., :1]
    return dataclasses.replace(make_column(column.name, "pixels", pixels), decoded_from=column)


def decoded_again(column: Encoded) -> np.ndarray:
    """For an entry without pixels: an older one, or a listing that once had images of any size."""

    def decode(rows: slice) -> np.ndarray:
        return np.stack(list(View((column,)).take(range(len(column))[rows])))

    def build(out: Writer) -> None:
        with progress(f"Decoding {column.name}", len(column), " images") as bar:
            for pixels in ordered_map(decode, chunks(len(column), SMALL_PIXELS * 3), 1):
                out.append("pixels", pixels)
                bar.update(len(pixels))

    return cache.cached("decoded", [column.version, column.kind], build).arrays["pixels"]


def is_grey(pixels: np.ndarray) -> bool:
    """Stops at the first colour. Grey images are read in full anyway, to copy their one channel."""
    pieces = (pixels[rows] for rows in chunks(len(pixels), SMALL_PIXELS * 3))
    return all(np.array_equal(x[..., 0], x[..., k]) for x in pieces for k in (1, 2))


def evened(column: Ragged) -> Column:
    """Lists of numbers as a dense column on the same bytes, if they all have one length."""
    items, lengths = column.items, column.lengths
    if column.kind != "list" or not isinstance(items, Dense) or np.ptp(lengths) or not lengths[0]:
        return column
    first, length = column.extents.values[0].tolist()
    shape, offset = (len(column), length, *items.spec.shape), items.offset + first * items.stride
    return Dense(column.name, items.store, offset, length * items.stride, shape, items.dtype)
