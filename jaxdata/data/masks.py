"""Tells which fields of a source are masks, and which classes those use."""

import itertools
import math
import weakref
from collections.abc import Iterator

import numpy as np

from jaxdata.codecs import masks
from jaxdata.data.encoded import KINDS, Encoded
from jaxdata.data.fingerprints import summaries
from jaxdata.data.source import Source, roles_of, table_of
from jaxdata.data.views import View

MASK_KINDS = {KINDS[kind]: kind for kind in ("mask8", "mask16")}
_TELLING_MASKS = 32
_VERDICTS: "weakref.WeakKeyDictionary[View, dict[int, bool]]" = weakref.WeakKeyDictionary()


def mask_fields(source: Source) -> list[str]:
    """Lists the fields that were read as masks, or that have one integer for each pixel."""

    def is_mask(view: View) -> bool:
        shape, dtype = view.spec
        is_plane = len(shape) >= 2 and shape[2:] in ((), (1,)) and dtype.kind in "iub"
        return view.spec in MASK_KINDS or (is_plane and has_sizes(view, source.sizes))

    others = {"image", *(k for k, role in roles_of(source).items() if role == "map")}
    return [k for k, view in table_of(source).views.items() if k not in others and is_mask(view)]


def uses_as_class(source: Source, field: str, value: int) -> bool:
    """Tells whether masks have `value` as a class, and not as a mark for pixels to ignore.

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
    """Returns whether the values, with 0 and `top`, are evenly spaced."""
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


def has_sizes(view: View, sizes: np.ndarray) -> bool:
    """Tells whether each row of a field has the height and width in `sizes`, `[N, 2]`."""
    if isinstance(view.parts[0], Encoded):
        own = view.collect(range(len(view)), lambda column, rows: column.sizes(rows))
        return np.array_equal(own, sizes)
    return len(view.spec.shape) >= 2 and bool((sizes == view.spec.shape[:2]).all())
