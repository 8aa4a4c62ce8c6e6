"""Says what type a further field has, which is any but the image and the label.

As with labels in `meaning.py`, a format only finds the values, and the whole column decides.
"""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata.data.columns import Column
from jaxdata.data.fields import plain_column
from jaxdata.formats.meaning import GROUPED, MISSING, NUMBER, Origin, is_list, kind_of

_ID = re.compile(r"0\d+|\d{20,}")  # Digits that are no number.
_EXACT_IN_FLOAT32 = 2**24


def parsed(origin: Origin, cells: Sequence[str]) -> list[Any]:
    """The values of a column whose file has no types, as a CSV: numbers and None, or else text."""
    filled = [cell for cell in cells if cell not in MISSING]
    numbers = [cell for cell in filled if NUMBER.fullmatch(cell)]
    if 2 * len(numbers) <= len(filled) or any(map(_ID.fullmatch, numbers)):
        return list(cells)

    def number(row: int, cell: str) -> float:
        if not NUMBER.fullmatch(cell) or ("," in cell and GROUPED.fullmatch(cell)):
            fix = "Write a plain number there, or nothing."
            origin.refuse(row, f"holds {cell[:40]!r} among numbers. {fix}")
        return int(cell) if cell.lstrip("+-").isdigit() else float(cell.replace(",", "."))

    return [None if cell in MISSING else number(row, cell) for row, cell in enumerate(cells)]


def flattened(tree: Mapping[str, Any]) -> dict[str, Any]:
    """Names nested keys `a/b`. A list of structs becomes one list for each of their members."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, dict):
            flat |= {f"{key}/{name}": x for name, x in flattened(value).items()}
        elif isinstance(value, list) and _holds_structs(value):
            items = [flattened({key: item}) for item in value]
            names = dict.fromkeys(name for item in items for name in item if name != key)
            flat |= {name: [item.get(name) for item in items] for name in names}
        else:
            flat[key] = value
    return flat


def _holds_structs(items: list[Any]) -> bool:
    first = next((x for x in items if (x if isinstance(x, list) else x is not None)), None)
    return isinstance(first, dict) or (isinstance(first, list) and _holds_structs(first))


@dataclasses.dataclass
class Field:
    """A further field, whose type follows from all of its values.

    Show it every value with `see`, in as many pieces as memory needs. Then `column` converts the
    same pieces. A null is NaN among numbers, and empty among text, bytes and lists. Integers that
    no type of 32 bits holds exactly become their digits, as text. Among lists, a single value is
    a list of one.
    """

    origin: Origin
    kind: str | None = None
    _rows: int = 0
    _has_gaps: bool = False
    _types: set[type] = dataclasses.field(default_factory=set)
    _has_fractions: bool = False
    _low: int = 0
    _high: int = 0
    _item_shape: tuple[int, ...] | None = None

    def see(self, values: Sequence[Any]) -> None:
        """Takes note of the next values."""
        for row, value in enumerate(values, self._rows):
            kind = kind_of(value)
            self.kind = "list" if kind == "list" else self.kind or kind
            if kind is None:
                self._has_gaps = True
            elif self.kind not in (kind, "list") or kind == "other":
                among = "" if kind == self.kind else f", after rows that hold {self.kind} values"
                self.origin.refuse(
                    row,
                    f"holds {value!r:.60}{among}. A field holds numbers, text, bytes or lists, "
                    "and only one of these. Correct it, or leave it out of fields=.",
                )
            elif kind == "number":
                self._types.add(type(value))
                self._see_number(value)
            elif isinstance(value, np.ndarray) and len(value) and value.dtype != object:
                self._see_array(row, value)
        self._rows += len(values)

    def _see_array(self, row: int, value: np.ndarray) -> None:
        if self._item_shape not in (None, value.shape[1:]):
            self.origin.refuse(
                row,
                f"has the shape {value.shape} after rows of items {self._item_shape}, so its rows "
                "differ in more than their length. Only the first dimension of a row may vary, "
                "unless it lies on the image. Correct it, or leave it out of fields=.",
            )
        self._item_shape = value.shape[1:]

    def _see_number(self, value: Any) -> None:
        # pandas writes integers with gaps as floats, so a whole float may be an integer too.
        is_whole = isinstance(value, int | np.integer) or (
            float(value).is_integer() and abs(float(value)) < 2**63
        )
        if is_whole:
            self._low, self._high = min(self._low, int(value)), max(self._high, int(value))
        self._has_fractions |= not is_whole

    def column(self, values: Sequence[Any]) -> Column:
        """The column of some of the values that were seen. Lists stay ragged."""
        rows: Any
        if self.kind == "list":
            rows = [self._list(value) if kind_of(value) else [] for value in values]
            rows = np.fromiter(rows, object, len(values))
        elif self.kind in ("text", "bytes"):
            rows = [x if kind_of(x) else "" if self.kind == "text" else b"" for x in values]
        elif (dtype := self._dtype()) is None:
            rows = [str(int(value)) if kind_of(value) else "" for value in values]
        else:
            rows = np.array([np.nan if value is None else value for value in values], dtype)
        return plain_column(str(self.origin.title), self.origin.key, rows)

    def _dtype(self) -> Any:
        """The type that holds all numbers, with integers exact, or None if there is none."""
        types = {np.dtype(kind) for kind in self._types}
        integers = {dtype for dtype in types if dtype.kind in "biuO"}
        is_narrow = len(types) == 1 and min(types).itemsize <= 4
        if is_narrow and not (integers and self._has_gaps):
            return min(types)
        if self._has_fractions or not (integers or self._has_gaps):
            return np.float32
        if max(-self._low, self._high) <= _EXACT_IN_FLOAT32 and (
            self._has_gaps or types != integers
        ):
            return np.float32
        if self._has_gaps:
            return None
        if self._low >= -(2**31) and self._high < 2**31:
            return np.int32
        return np.uint32 if self._low >= 0 and self._high < 2**32 else None

    def _list(self, value: Any) -> Any:
        """One row's list, with its nulls filled."""
        if not is_list(value):
            return [value]
        if isinstance(value, np.ndarray) and value.dtype != object:
            return value
        kinds = set(map(kind_of, value))
        if None not in kinds and "list" not in kinds:  # `plain_column` refuses mixed kinds.
            return list(value)
        if "list" in kinds:
            rows = [self._list(item) if kind_of(item) else None for item in value]
            filled = np.array(next(row for row in rows if row is not None), object)
            return [np.full(filled.shape, np.nan) if row is None else row for row in rows]
        if any(isinstance(x, int) and abs(x) > _EXACT_IN_FLOAT32 for x in value):
            self.origin.refuse(
                None,
                f"holds {value!r:.60}, and a null among such large integers has no exact form. "
                "Write -1 in its place, or leave the field out of fields=.",
            )
        gap = "" if "text" in kinds else b"" if "bytes" in kinds else np.nan  # type: ignore[assignment]
        return [item if kind_of(item) else gap for item in value]


def column(origin: Origin, values: Sequence[Any]) -> Column:
    """The column of a further field whose values are all at hand. See `Field`."""
    field = Field(origin)
    field.see(values)
    return field.column(values)
