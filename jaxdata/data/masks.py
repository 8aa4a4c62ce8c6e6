"""Fields of masks: which they are, which classes they use, and how they are written."""

import dataclasses
import functools
import itertools
import json
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxdata.codecs import images, masks, tiles
from jaxdata.codecs.records import PNG_16, EncodedImage, Seen
from jaxdata.codecs.survey import Survey
from jaxdata.data.columns import Column, FieldSpec
from jaxdata.data.encoded import KINDS, Encoded
from jaxdata.data.fields import is_scalar
from jaxdata.data.fingerprints import summaries
from jaxdata.data.source import Source, table_of
from jaxdata.data.views import View
from jaxdata.errors import DataError
from jaxdata.parallel import ordered_map

_KIND_OF = {KINDS[kind]: kind for kind in ("mask8", "mask16")}
_TELLING_MASKS = 32
_VERDICTS: "weakref.WeakKeyDictionary[View, dict[int, bool]]" = weakref.WeakKeyDictionary()


class FieldEncoder(NamedTuple):
    """How a pack stores a field: its kind of encoded column, and what makes a row's file."""

    kind: str
    encode: Callable[[Column, int], EncodedImage]


@dataclasses.dataclass(frozen=True)
class MaskRows:
    """The encoded masks of one batch, and the kind of encoded column that they go into."""

    kind: str
    rows: list[EncodedImage]

    def __len__(self) -> int:
        return len(self.rows)


def mask_fields(source: Source) -> list[str]:
    """The fields that were read as masks, or that have one integer for each pixel of the image."""

    def is_mask(view: View) -> bool:
        shape, dtype = view.spec
        is_plane = len(shape) >= 2 and shape[2:] in ((), (1,)) and dtype.kind in "iub"
        return view.spec in _KIND_OF or (is_plane and _has_sizes(view, source.sizes))

    return [k for k, view in table_of(source).views.items() if k != "image" and is_mask(view)]


def uses_as_class(source: Source, field: str, value: int) -> bool:
    """Whether a field of masks has `value` as a class, and not as a mark for pixels to ignore.

    Such a mark lies far above the class ids, which count up from 0. So a value is a class if the
    masks have nothing else but 0, if their values are evenly spaced grey levels, or if they reach
    up to it, as soft edges do. Masks are read until enough of them are not blank, or all have been.
    """
    verdicts = _VERDICTS.setdefault(view := table_of(source).views[field], {})
    if value not in verdicts:
        used, telling = set[int](), 0
        for ids in _distinct_masks(view):
            used.update(ids)
            telling += len(ids) > 1
            # Beside grey levels that lack only the value itself, it may yet turn up.
            if telling >= _TELLING_MASKS and (value in used or not _are_levels(used, value)):
                break
        is_reached = any(other > 0.97 * value for other in used - {value})
        # Among ids that count on past the value it is a class, however rare a one.
        is_passed = sum(value < other <= 2 * value for other in used) >= 8
        verdicts[value] = is_passed or (value in used and (is_reached or _are_levels(used, value)))
    return verdicts[value]


def _are_levels(used: set[int], top: int) -> bool:
    """Whether the values, with 0 and `top`, are evenly spaced."""
    levels = sorted(used | {0, top})
    return np.allclose(levels, np.linspace(0, top, len(levels)), atol=2)


def _distinct_masks(view: View) -> Iterator[list[int]]:
    """Yields the values of each mask, in a fixed order that jumps all over the rows.

    A mask with the checksum of an earlier one is not read, so blank ones cost next to nothing.
    """
    count, done, known = len(view), 0, set[bytes]()
    step = next(n for n in itertools.count(int(0.618 * count)) if math.gcd(n, count) == 1)
    while done < count:
        rows = np.arange(done, min(2 * done + _TELLING_MASKS, done + 4096, count)) * step % count
        for row, summary in zip(rows.tolist(), map(bytes, summaries(view, rows)), strict=True):
            if summary not in known:
                known.add(summary)
                yield masks.used_ids(np.asarray(view.take(np.array([row]))[0]))
        done += len(rows)


def shrinking(
    source: Source, max_side: int | None, encode: Callable[[Column, int], EncodedImage]
) -> dict[str, FieldEncoder]:
    """For each field that lies on the image, what shrinks a row as `encode` shrinks the image."""
    if max_side is None or source.sizes.max(initial=0) <= max_side:
        return {}
    table, found, planes = table_of(source), {}, mask_fields(source)
    for field, view in table.views.items():
        if field in planes:
            shrink = functools.partial(_shrunk_row, f"{field!r} of {table.name}", max_side)
            found[field] = FieldEncoder(f"mask{min(view.spec.dtype.itemsize, 2) * 8}", shrink)
        elif field != "image" and _has_sizes(view, source.sizes):
            if view.spec.shape[2:] != (3,) or view.spec.dtype != np.uint8:
                others = json.dumps(
                    {"fields": [k for k in table.views if k not in ("image", field)]}
                )
                raise DataError(
                    f"{table.name}: {field!r} has the size of the image, but is {view.spec}, and a "
                    "pack shrinks only RGB images and masks. Leave out --max_side, or leave out "
                    f"the field with --options='{others}'"
                )
            found[field] = FieldEncoder("image", encode)
    return found


def _has_sizes(view: View, sizes: np.ndarray) -> bool:
    if isinstance(view.parts[0], Encoded):
        own = view.collect(range(len(view)), lambda column, rows: column.index.values[rows, 2:4])
        return np.array_equal(own, sizes)
    return len(view.spec.shape) >= 2 and bool((sizes == view.spec.shape[:2]).all())


def are_masks(field: str, values: Any, earlier: FieldSpec | None) -> bool:
    """Whether a batch's field beside encoded images holds masks, which may vary in size."""
    if earlier:
        return earlier in _KIND_OF and not is_scalar(values)
    is_list = isinstance(values, list | tuple) or getattr(values, "dtype", None) == np.dtype(object)
    return field == "mask" and is_list and (_is_file(values[0]) or np.ndim(values[0]) == 2)


def checked_rows(
    name: str,
    field: str,
    values: Any,
    beside: list[EncodedImage],
    earlier: FieldSpec | None,
    survey: Survey,
) -> MaskRows:
    """Encodes a batch's masks, each the bytes of a file or an array, for the images `beside`."""

    def encoded(row: int) -> tuple[EncodedImage, Seen]:
        where, image = f"{field!r} in row {row} of the batch for {name}", beside[row].record
        if not _is_file(values[row]):
            masks.require_size(where, np.shape(values[row]), image, "in that row")
            return masks.encode(where, np.asarray(values[row])), 0
        try:
            found = masks.examiner(image, "in that row")(where, bytes(values[row]))
        except images.BadImageError as error:
            raise DataError(f"{error.args[0]}. Replace it, or leave its row out.") from None
        return EncodedImage.of(found.record, found.data), found.seen

    rows = []
    for mask, seen in ordered_map(encoded, range(len(beside))):
        survey.add(field, seen)
        rows.append(mask)
    is_wide = earlier == KINDS["mask16"] or any(row.record.kind == PNG_16 for row in rows)
    return MaskRows("mask16" if is_wide else "mask8", rows)


def _is_file(value: Any) -> bool:
    return isinstance(value, bytes | bytearray | memoryview)


def _shrunk_row(name: str, max_side: int, column: Column, row: int) -> EncodedImage:
    if isinstance(column, Encoded):
        record = column.entry(row).record
        if max(record.height, record.width) <= max_side:
            return column.read(row)
    ids = column.take(np.array([row]))[0]
    ids = ids.reshape(ids.shape[:2])
    size = tiles.shrunk_size(len(ids), ids.shape[1], max_side)
    # Each new pixel takes the class of the old one beneath its centre.
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new)
        for old, new in zip(ids.shape, size, strict=True)
    )
    return masks.encode(f"{name}, row {row},", ids[rows][:, columns])
