"""Says what the values that a format has found mean, so that all formats agree.

A format only finds values: numbers, text, bytes, lists, or None where a row has none. The rules
here decide over a whole column, since a few rows cannot tell numbers from names, or whether a later
integer is missing.
"""

import collections
import contextlib
import dataclasses
import itertools
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from jaxdata.data.columns import Column, is_number
from jaxdata.data.fields import plain_column
from jaxdata.errors import DataError, whole_number

NUMBER = re.compile(r"[-+]?(([0-9]+([.,][0-9]*)?|[.,][0-9]+)(e[-+]?[0-9]+)?|nan|inf)", re.I)
GROUPED = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")
"""A number such as 1,234, whose mark may separate either thousands or decimals."""
MISSING = frozenset(["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N"])
"""What programs write into a text cell that has no value."""
_MARKS = ("?", "-", ".")  # Beside words, these may be a class or stand for no label.
# These stand for no value among numbers, but among names they are often classes.
_MISSING_NUMBER = {"None", "none", "na", "NAN", "Nan", *_MARKS}
_WHOLE = re.compile(r"([-+]?[0-9]{1,18})([.,]0*)?")
# A list of labels, a spreadsheet's error, or the rows that an unclosed quote took in.
_NOT_A_CLASS = re.compile(r"(?s)\[.*]|\{.*}|-?\d+([\s,;|]+-?\d+)+|#[A-Z/0]+[!?]|-?Infinity|.*\n.*")
_ONE_HOT_TEXT = re.compile(r"\[\s*[01](\.0*)?([\s,]+[01](\.0*)?)+\s*]")
_ID = re.compile(r"0\d+|\d{20,}")  # Digits that are no number.
_EXACT_IN_FLOAT32 = 2**24
# What may part the words of a name, quotes, and what HTML or Markdown leave around it.
_DRESSING = re.compile(
    r"""[\s\u200b-\u200f\ufeff]|(?<=[a-z])[-_](?=[a-z])|</?[a-z]+>|&\w+;|^["'*_.]+|["'*_.]+$"""
)


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where a column was found, for messages.

    Attributes:
      title: The file or files.
      key: The column's name there.
      row: Gives the words for a row's place, such as "line 7".
      no_label: The option that loads this format without a label.
    """

    title: object
    key: str
    row: Callable[[int], str] | None = "row {}".format
    no_label: str = "label_key=None"

    def refuse(self, row: int | None, problem: str) -> NoReturn:
        """Raises the error about a row, or about the whole column."""
        place = "" if row is None or self.row is None else f", {self.row(row)}"
        raise DataError(f"{self.title}{place}: {self.key!r} {problem}") from None

    @property
    def as_field(self) -> str:
        """The options that load the column as it is, and not as classes."""
        return f"{self.no_label}, fields={[self.key]}"


class Labels(NamedTuple):
    """Class numbers `[N]`, with -1 for no label, and the classes' names if they are known."""

    numbers: np.ndarray
    names: tuple[str, ...] | None


def labels(
    origin: Origin,
    found: Any,
    *,
    classes: Sequence[str] | None = None,
    training: Callable[[], Iterable[Any]] = tuple,
    first_label: int | None = None,
    often_from_one: bool = False,
) -> Labels:
    """Decides on a whole column of labels. Integers that need no change are not copied.

    Args:
      origin: Where they were found.
      found: An array or a list of numbers, numbers as text, names, nulls or one-hot rows.
      classes: The class names, if the user or the data gives them. Otherwise names are numbered
        in sorted order.
      training: Gives the labels found in the training split, if this is another split. It is
        called only for names, which then get the numbers that they have in training.
      first_label: The user's option: the number that the first class has in the file.
      often_from_one: Whether this kind of file often counts from 1, so that labels without a 0
        are ambiguous.
    """
    names = tuple(classes) if classes else None
    first = None if first_label is None else whole_number("first_label", first_label, -(2**31))
    if isinstance(found, np.ndarray) and found.dtype.kind in "biuf":
        found = found.reshape(len(found)) if found.shape[1:] == (1,) else found
        found = found if found.ndim == 1 else _hot_places(origin, found)
        if found.dtype.kind in "iu" and not (names and all(map(NUMBER.fullmatch, names))):
            return Labels(_counted_from_0(origin, found, names, first, often_from_one), names)
        distinct, codes = np.unique(found, return_inverse=True)
        cells = [label_cell(origin, None, value) for value in distinct.tolist()]
    else:
        seen: dict[str, int] = {}
        each = itertools.starmap(label_reader(origin), enumerate(found))
        codes = np.fromiter((seen.setdefault(cell, len(seen)) for cell in each), np.int64)
        cells = list(seen)

    def refuse(cell: str, problem: str) -> NoReturn:
        row = int(np.argmax(codes == cells.index(cell)))
        origin.refuse(row, f"holds {cell[:60]!r}, {problem}")

    used = _present(cells, names or ())
    places = {_composed(name): place for place, name in enumerate(names or ())}
    are_names = bool(names) and not first and all(_composed(cell) in places for cell in used)
    if not are_names and all(map(NUMBER.fullmatch, used)):
        numbers = _numbers(
            origin, used, names if first is None else None, min(first or 0, -1), refuse
        )
        table = np.array([numbers.get(cell, -1) for cell in cells], np.int64)
        return Labels(_counted_from_0(origin, table[codes], names, first, often_from_one), names)
    if first:
        origin.refuse(None, f"holds class names, so first_label={first} does not apply. Omit it.")
    for cell in used:
        if _composed(cell) not in places and _NOT_A_CLASS.fullmatch(cell):
            refuse(cell, _not_one_class(origin))
    names = names or _class_names(origin, cells, used, training, refuse)
    places = {_composed(name): place for place, name in enumerate(names)}
    for cell in used:
        if _composed(cell) not in places:
            refuse(cell, f"which is none of the {len(names)} classes. List them all in classes=.")
    table = np.array([places[_composed(c)] if c in used else -1 for c in cells], np.int32)
    return Labels(table[codes], names)


@dataclasses.dataclass(frozen=True)
class Numbering:
    """The options of a load that say how its labels are numbered.

    A format gets them by declaring the parameter `numbering: Numbering`. `labels` explains them.
    """

    classes: Sequence[str] | None = None
    first_label: int | None = None
    training: Callable[[], Sequence[str]] = tuple

    def __post_init__(self) -> None:
        names = () if self.classes is None else self.classes
        if not isinstance(names, list | tuple) or not all(isinstance(n, str) for n in names):
            raise TypeError(f"classes must be a list of strings, found {names!r:.80}.")
        if twice := [name for name, count in collections.Counter(names).items() if count > 1]:
            raise DataError(f"classes= has {twice[0]!r} twice. Give each class one name.")

    def labels(self, origin: Origin, found: Any, often_from_one: bool = False) -> Labels:
        """Decides on a whole column, as the function `labels` does."""
        return labels(origin, found, **vars(self), often_from_one=often_from_one)


NUMBERING_OPTIONS = ("classes", "first_label")


def label_cell(origin: Origin, row: int | None, value: Any) -> str:
    """One label as text: a name, a number, the place of a one-hot row's 1, or "" for none."""
    if isinstance(value, bytes):
        with contextlib.suppress(UnicodeDecodeError):  # Bytes that are no text are refused below.
            value = value.decode("utf-8-sig")
    if isinstance(value, str):
        if not _ONE_HOT_TEXT.fullmatch(value := value.strip()):
            return value
        value = [float(item) for item in re.findall(r"[01.]+", value)]  # As pandas writes a list.
    if _is_list(value):
        if len(value) < 2:
            return label_cell(origin, row, value[0]) if len(value) else ""
        if set(map(kind_of, value)) == {"number"}:
            return str(_hot_places(origin, np.array([value]), row)[0])
    if kind_of(value) not in (None, "number"):
        origin.refuse(row, f"holds {value!r:.60}, {_not_one_class(origin)}")
    return "" if kind_of(value) is None else str(int(value) if value % 1 == 0 else value)


def label_reader(origin: Origin) -> Callable[[int, Any], str]:
    """`label_cell` for the rows of a column, in which `[0, 1]` beside `[2]` is not one-hot."""
    lengths: set[int] = set()

    def cell(row: int, value: Any) -> str:
        if not isinstance(value, str) and _is_list(value) and len(value):
            lengths.add(len(value))
            if len(lengths) > 1:
                found = f"holds {value!r:.60} among lists of another length"
                origin.refuse(row, f"{found}, {_not_one_class(origin)}")
        return label_cell(origin, row, value)

    return cell


def _not_one_class(origin: Origin) -> str:
    return f"which is not one class. To load the column as it is, pass {origin.as_field}."


def _hot_places(origin: Origin, rows: np.ndarray, first: int | None = 0) -> np.ndarray:
    """The class of each one-hot row. A row of zeros has none, as `one_hot` writes it for -1."""
    flat = rows.reshape(len(rows), -1)
    ones = (flat == 1).sum(axis=1)
    if (odd := (ones > 1) | (ones != (flat != 0).sum(axis=1)) | (rows.ndim > 2)).any():
        row = int(odd.argmax())
        found = f"holds {rows[row].tolist()!r:.60}, {_not_one_class(origin)}"
        origin.refuse(None if first is None else first + row, found)
    return np.where(ones, flat.argmax(axis=1), -1)


def _counted_from_0(
    origin: Origin, found: np.ndarray, names: Any, first: int | None, often_from_one: bool
) -> np.ndarray:
    # The first rows rule this out for nearly all data, which then need not be read.
    is_signed = len(found) > 10 and all((abs(x) == 1).all() for x in (found[:1000], found))
    if is_signed and first is None and not names and found.min() < found.max():
        origin.refuse(
            None,
            "holds only -1 and 1. If these are two classes, pass classes=['-1', '1']. If -1 means "
            "no label, pass first_label=0.",
        )
    if not len(found) or not (first or names or (often_from_one and first is None)):
        return found
    known = found != -1 if (first or 0) >= 0 else np.ones(len(found), bool)
    if not known.any():
        return found
    low, high = int(found[known].min()), int(found.max())
    if first is None and low > 0 and (high == len(names) if names else often_from_one):
        keep = "" if names else ", or first_label=0 to keep them as they are"
        origin.refuse(
            None,
            f"holds labels from {low} to {high}, which may count from 1. Pass first_label=1 to "
            f"count them from 0{keep}.",
        )
    if first and low < first:
        origin.refuse(
            int(np.argmax(found == low)),
            f"has the label {low}, which is below first_label={first}. Give the number that the "
            "first class has in the file.",
        )
    if names and high - (first or 0) >= len(names):
        origin.refuse(
            int(found.argmax()),
            f"holds {high}, which is none of the {len(names)} classes. List them all in classes=.",
        )
    return np.where(known, found.astype(np.int64) - first, -1) if first else found


def _numbers(
    origin: Origin,
    used: Collection[str],
    names: Any,
    least: int,
    refuse: Callable[[str, str], NoReturn],
) -> dict[str, int]:
    """The label that each number means: the class of that name, or else the number itself."""
    whole = {}
    for cell in used:
        if (number := _whole(cell)) is None or not least <= number < 2**31:
            refuse(
                cell,
                f"which is not a class number. For scores or ids, pass {origin.as_field}. If such "
                "values are class names, list them in classes=.",
            )
        whole[cell] = number
    plain = [str(int(name)) if re.fullmatch("[0-9]{1,18}", name) else name for name in names or ()]
    places = {name: n for n, name in enumerate(plain if len(set(plain)) == len(plain) else names)}
    if not all(str(number) in places for number in whole.values()):
        return whole
    by_name = {cell: places[str(number)] for cell, number in whole.items()}
    is_padded = any(names[by_name[cell]] != str(whole[cell]) for cell in whole)
    if is_padded and by_name != whole and all(0 <= n < len(names) for n in whole.values()):
        cell = next(cell for cell in whole if by_name[cell] != whole[cell])
        refuse(
            cell,
            f"which may be the name of the class {names[by_name[cell]]!r} or the place of the "
            f"class {names[whole[cell]]!r}. For places, pass first_label=0. For names, pass "
            f"classes={plain}.",
        )
    return by_name


def _class_names(
    origin: Origin,
    cells: list[str],
    used: Collection[str],
    training: Callable[[], Iterable[Any]],
    refuse: Callable[[str, str], NoReturn],
) -> tuple[str, ...]:
    """The sorted names. What looks like a slip is refused, since it would shift other classes."""
    names = sorted(set(map(_composed, used)))
    fix = f"Correct it, or if these are the classes, pass classes={_listed(names)}."
    words = [cell for cell in used if not NUMBER.fullmatch(cell)]
    numbers = [cell for cell in used if NUMBER.fullmatch(cell)]
    # Among many names, a number may be a name too: an aeroplane's, or a digit beside letters.
    places = [cell for cell in numbers if _whole(cell) in range(len(used) + 1)]
    is_mixed = len(words) < 3 or (places and max(map(len, words)) > 1)
    if len(numbers) >= len(words) or (numbers[1:] and is_mixed):
        refuse(words[0], f"a word among numbers. {fix}")
    if numbers and is_mixed:
        refuse(numbers[0], f"a number among words. {fix}")
    alike = collections.defaultdict(list)
    for cell in used:
        key = _DRESSING.sub("", unicodedata.normalize("NFKC", cell).casefold())
        alike[key].append(cell)
        if len(key) > 1 and _composed(other := alike[key][0]) != _composed(cell):
            refuse(cell, f"which differs from {other!r} only in spelling. {fix}")
        if re.search(r"[\0-\x1f]", cell):
            refuse(cell, f"which has a control character in it. {fix}")
    parts = {cell: set(re.split(r"[\s|;,]+", cell)) for cell in used}
    joined = [
        c for c, p in parts.items() if len(p) > 1 and (origin.key == "tags" or p <= parts.keys())
    ]
    for cell in joined:
        # Among many classes, one such as "ski mask" consists of two others by chance.
        if re.search("[|;,]", cell) or 10 * len(joined) > len(used):
            listed = f"If it is one, pass classes={_listed(names)}."
            refuse(cell, f"{_not_one_class(origin)} {listed}")
    rest = [name for name in names if name not in _MARKS]
    gaps = [mark for mark in _MARKS if mark in used and min(map(len, rest), default=0) > 1]
    for gap in gaps + ["NA"] * ("NA" in cells and all(map(str.isupper, names))):
        refuse(
            gap,
            f"which may be a class or mean no label. For a class, pass "
            f"classes={_listed(sorted({*names, gap}))}; for none, pass classes={_listed(rest)}.",
        )
    seen = {label_cell(origin, None, value) for value in training()}
    trained = sorted(set(map(_composed, _present(seen, ()))))
    if all(map(NUMBER.fullmatch, trained)):
        return tuple(names)
    if added := [cell for cell in used if _composed(cell) not in trained]:
        refuse(
            added[0],
            "a class that the training split lacks, so the two would number their classes "
            f"differently. Load both with classes={_listed(trained + sorted(added))}.",
        )
    return tuple(trained)


def _listed(names: list[str]) -> str:
    return repr(names) if len(names) <= 200 else f"[...], with all {len(names):,} names"


def _present(cells: Iterable[str], classes: Collection[str]) -> dict[str, None]:
    """The cells that do not mean "no label", in order. A class of that name takes precedence."""
    known = set(classes)
    missing = MISSING.union(_MARKS if known else ()) - known
    used = [c for c in cells if c not in missing and (_whole(c) != -1 or "-1" in known)]
    rest = [cell for cell in used if cell in known or cell not in _MISSING_NUMBER]
    return dict.fromkeys(rest if rest and all(map(NUMBER.fullmatch, rest)) else used)


def _composed(name: str) -> str:
    """macOS writes an accent as a character of its own, and other systems do not."""
    return unicodedata.normalize("NFC", name)


def _whole(cell: str) -> int | None:
    if digits := _WHOLE.fullmatch(cell):
        return int(digits[1])
    number = float(cell.replace(",", ".")) if NUMBER.fullmatch(cell) else 0.5
    return int(number) if number.is_integer() else None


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
    first = next((item for item in items if item is not None and item != []), None)
    return isinstance(first, dict) or (isinstance(first, list) and _holds_structs(first))


def kind_of(value: Any) -> str | None:
    """One of "number", "text", "bytes", "list" and "other"; or None for a null, which NaN is."""
    if isinstance(value, str | bytes):
        return "text" if isinstance(value, str) else "bytes"
    if isinstance(value, int | float) or (isinstance(value, np.generic) and is_number(value.dtype)):
        return "number" if value == value else None
    return "list" if _is_list(value) else None if value is None else "other"


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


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
        self._rows += len(values)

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
        if not _is_list(value):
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
