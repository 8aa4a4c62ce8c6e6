"""Copies examples with encoded images into a store. Folders and shards have this in common."""

import dataclasses
import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from jaxdata.codecs import images
from jaxdata.codecs.records import SMALL_PIXELS
from jaxdata.codecs.survey import surveyed
from jaxdata.data import saved, stored
from jaxdata.data.columns import Column, chunks
from jaxdata.data.dense import Dense
from jaxdata.data.encoded import Encoded
from jaxdata.data.fields import make_column
from jaxdata.data.ragged import Ragged
from jaxdata.data.source import Source, replaced, table_of
from jaxdata.data.views import View
from jaxdata.errors import DataError
from jaxdata.formats.checking import Checked, bytes_in
from jaxdata.io.progress import progress
from jaxdata.parallel import batched, map_in_tasks, ordered_map
from jaxdata.store import cache
from jaxdata.store.writer import Writer

_ROWS_PER_TASK = 32
_ROWS_PER_WRITE = 256
_CHANNELS = ((2,), (3,), (4,))
# How a file of JPEG, PNG, WebP, GIF, BMP, TIFF, PPM or AVIF starts.
IMAGE_START = re.compile(
    rb"\xff\xd8\xff|\x89PNG|RIFF.{4}WEBP|GIF8[79]a|BM.{4}\0{4}|II[*+]\0|MM\0[*+]|P[1-6f]\s|.{4}ftyp",
    re.DOTALL,
)


class ImageFile(NamedTuple):
    """The bytes of an image that has not been checked yet, and what messages call it.

    If it can be read in place, `place` is its offset in the shard, or its `record_chunks.Place`.
    """

    name: str
    data: bytes
    place: tuple[int, ...] | None = None


Example = Mapping[str, Any] | images.BadImageError
"""One row by field, or the reason why it is unusable. Its images are `ImageFile`s."""


def pixels_file(name: str, key: str, pixels: Any) -> ImageFile:
    """Raw pixels or class ids as a PNG, so that the rules for image files hold for them too."""
    try:
        array = np.asarray(pixels)
    except ValueError:
        raise images.BadImageError(f"{name} holds rows of pixels of different lengths") from None
    if array.ndim == 3 and array.shape[0] in (1, 3) and array.shape[2] > 4:
        array = np.moveaxis(array, 0, -1)
    array = array[..., 0] if array.ndim == 3 and array.shape[2] == 1 else array
    is_grey = array.ndim == 2
    fits = array.size and array.dtype.kind in "biu" and (is_grey or array.shape[2:] in _CHANNELS)
    if not fits or array.min() < 0 or array.max() > (65535 if is_grey else 255):
        raise DataError(
            f"{name} holds {array.dtype} values of shape {array.shape}, and pixels are integers "
            "[H, W], [H, W, C] or [C, H, W], from 0 to 255. To load them as they are, pass "
            f"image_key=None, fields={[key]}."
        )
    is_deep = is_grey and (array.dtype == np.uint16 or array.max() > 255)
    image = Image.fromarray(array.astype(np.uint16 if is_deep else np.uint8))
    image.save(out := io.BytesIO(), "PNG", compress_level=1)
    return ImageFile(name, out.getvalue())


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
    skipped = out.meta.setdefault("skipped", [])
    with progress(f"Checking {title}", total, " images") as bar:
        every = surveyed(title, checked_rows(prepare, check, items, skip_damaged))
        for results in batched(every, _ROWS_PER_WRITE, bytes_in):
            skipped += [result for result in results if isinstance(result, str)]
            rows = [result for result in results if not isinstance(result, str)]
            for field in rows[0] if rows else ():
                values = [row[field] for row in rows]
                if isinstance(values[0], Checked):
                    _append_checked(out, field, values, skip_damaged)
                else:
                    saved.append_fields(out, title, {field: values})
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

    return map_in_tasks(attempt, items, _ROWS_PER_TASK, bytes_in)


def _append_checked(out: Writer, field: str, values: list[Checked], skip_damaged: bool) -> None:
    stored.append_images(out, field, [value.image for value in values])
    stored.append_pixels(out, field, [value.pixels for value in values])
    if names := [value.name for value in values if value.name is not None]:
        stored.append_unchecked(out, field, names, "mask" if skip_damaged else "raise")


def finish(source: Source) -> Source:
    """Turns the columns whose rows have turned out to be alike into dense ones.

    Small images of one size become their pixels, unless they are unchecked, and lists of one length
    become dense.
    """

    def finished(column: Column) -> Column:
        if isinstance(column, Encoded):
            is_alike = is_small_and_alike(column.records.height, column.records.width)
            return _decoded(column) if is_alike and not column.unchecked else column
        return evened(column) if isinstance(column, Ragged) else column

    views = {
        field: dataclasses.replace(view, parts=tuple(map(finished, view.parts)))
        for field, view in table_of(source).views.items()
    }
    return replaced(source, views=views)


def is_small_and_alike(height: np.ndarray, width: np.ndarray) -> bool:
    """Whether images of these sizes, each `[N]`, are decoded once into the cache."""
    return height[0] * width[0] <= SMALL_PIXELS and not (np.ptp(height) or np.ptp(width))


def _decoded(column: Encoded) -> Column:
    pixels = decoded_again(column) if column.pixels is None else column.pixels.values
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


def evened(column: Ragged) -> Column:
    """Lists of numbers as a dense column on the same bytes, if they all have one length."""
    items, lengths = column.items, column.lengths
    if column.kind != "list" or not isinstance(items, Dense) or np.ptp(lengths) or not lengths[0]:
        return column
    first, length = column.extents.values[0].tolist()
    shape, offset = (len(column), length, *items.spec.shape), items.offset + first * items.stride
    return Dense(column.name, items.store, offset, length * items.stride, shape, items.dtype)
