"""Judges what no single file shows: how many of 16 bits are in use, and whether palettes agree.

Checking an image leaves what it has `seen`. Every format passes its rows through `surveyed`.
"""

import collections
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from jaxdata.codecs.records import Colours, Seen
from jaxdata.errors import DataError

_USUAL_BITS = (8, 10, 12, 14)
_DARK = 1 << 12
_PASS_BITS = (
    "Pass bits={bits} if they hold {bits}-bit data, or bits=16 if they are that dark "
    "(to pack: --bits={bits})."
)


class Survey:
    """What has been seen in the images of one data set, by field."""

    def __init__(self) -> None:
        self.peaks: dict[str, int] = {}
        # For each class id and colour, the first mask that has the pair.
        self._pairs: dict[str, dict[tuple[int, bytes, bool], Colours]] = {}

    def copy(self) -> "Survey":
        """Returns a survey that goes on from this one, and leaves it as it is."""
        other = Survey()
        other.peaks, other._pairs = self.peaks.copy(), {k: x.copy() for k, x in self._pairs.items()}
        return other

    def add(self, field: str, seen: Seen) -> None:
        """Takes note of one image, and raises if it is a mask that contradicts an earlier one."""
        if isinstance(seen, int):
            self.peaks[field] = max(self.peaks.get(field, 0), seen)
            return
        pairs = self._pairs.setdefault(field, {})
        for class_id in seen.ids:
            if (pair := (class_id, seen.of(class_id), seen.is_palette)) not in pairs:
                for (earlier_id, *_), earlier in pairs.items():
                    _require_agreement(earlier, earlier_id, seen, class_id)
                pairs[pair] = seen


def surveyed(title: str, rows: Iterable[Any]) -> Iterator[Any]:
    """Yields the rows of a whole data set, and raises if their images do not make sense together.

    The values that count are those with an attribute `seen`, in rows that are dicts.
    """
    survey = Survey()
    deep: dict[str, collections.Counter[bool]] = collections.defaultdict(collections.Counter)
    for row in rows:
        for field, value in row.items() if isinstance(row, dict | Mapping) else ():
            if seen := getattr(value, "seen", 0):
                survey.add(field, seen)
                if isinstance(seen, int):
                    deep[field][seen < _DARK] += 1
        yield row
    for field, peak in sorted(survey.peaks.items(), key=lambda item: -item[1]):
        require_used_bits(title, field, peak)
        # One stuck pixel, or one file from another camera, must not pass for proof of 16 bits.
        if (dark := deep[field][True]) >= 0.9 * deep[field].total():
            raise DataError(
                f"{title}: {dark:,} of the {deep[field].total():,} 16-bit images in {field!r} stay "
                f"below {_DARK:,} and would be nearly black, while others reach {peak:,}. Pass "
                "bits=16 if they are that dark (to pack: --bits=16), or bring all to one scale."
            )


def require_used_bits(title: str, field: str, peak: int, fix: str = _PASS_BITS) -> None:
    """Raises if 16-bit images whose largest value is `peak` would all be nearly black."""
    if bits := next((bits for bits in _USUAL_BITS if 0 < peak < 1 << bits), None):
        raise DataError(
            f"{title}: no 16-bit image in {field!r} has a value above {peak:,} of 65,535, so no "
            f"pixel would be above {peak >> 8} of 255. {fix.format(bits=bits)}"
        )


def _require_agreement(one: Colours, one_id: int, other: Colours, other_id: int) -> None:
    colour, other_colour = one.of(one_id), other.of(other_id)
    if (one_id == other_id) == (colour == other_colour):
        return
    if one.is_palette and other.is_palette:
        # One palette may well give several classes the same colour, as Cityscapes' does.
        clash = not one.of(other_id) == other.of(one_id) == colour
    else:
        # Grey values are plain ids, which a palette may show in any colours. But a palette of
        # distinct greys is what an optimizer makes of a grey mask, whose ids it renumbers.
        is_grey = all(x.table[::3] == x.table[1::3] == x.table[2::3] for x in (one, other))
        clash = is_grey and colour not in (one.of(other_id), other.of(one_id))
    if clash:
        raise DataError(
            f"The masks' palettes clash: class {one_id} is the colour {tuple(colour)} in "
            f"{one.name}, but class {other_id} is {tuple(other_colour)} in {other.name}. A mask's "
            "classes are its palette indices, so save all masks with one palette, or save the "
            "class ids as grey PNGs."
        )
