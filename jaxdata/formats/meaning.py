"""Says what the labels that a format has found mean, so that all formats agree.

A format only finds values: numbers, text, bytes, lists, or None where a row has none. The rules
here decide over a whole column, since a few rows cannot tell numbers from names. The module
`further_fields.py` does the same for other fields.
"""

import collections
import contextlib
import dataclasses
import itertools
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from jaxdata.data.columns import is_number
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
# What may part the words of a name, quotes, and what HTML or Markdown leave around it.
_DRESSING = re.compile(
    r"""[\s\u200b-\u200f\ufeff]|(?<=[a-z])[-_](?=[a-z])|</?[a-z]+>|&\w+;|^["'*_.]+|["'*_.]+$"""
)

_Refuse = Callable[[str, str], NoReturn]  # Raises the error about a cell, given what is wrong.


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where a column was found, for messages.

    Attributes:
      title: The file or files.
      key: The column's name there.
      row: Gives the words for a row's place, such as "line 7".
      instead: The options that load the column as it is, and not as classes. `{}` is a list of it.
    """

    title: object
    key: str
    row: Callable[[int], str] | None = "row {}".format
    instead: str = "label_key=None, fields={}"

    def refuse(self, row: int | None, problem: str) -> NoReturn:
        """Raises the error about a row, or about the whole column."""
        place = "" if row is None or self.row is None else f", {self.row(row)}"
        raise DataError(f"{self.title}{place}: {self.key!r} {problem}") from None

    @property
    def as_field(self) -> str:
        """`instead`, for this column."""
        return self.instead.format([self.key])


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
        numbers = _numbers(origin, used, names, first, refuse)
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


def label_cell(origin: Origin, row: int | None, value: Any) -> str:
    """One label as text: a name, a number, the place of a one-hot row's 1, or "" for none."""
    if isinstance(value, bytes):
        with contextlib.suppress(UnicodeDecodeError):  # Bytes that are no text are refused below.
            value = value.decode("utf-8-sig")
    if isinstance(value, str):
        if not _ONE_HOT_TEXT.fullmatch(value := value.strip()):
            return value
        value = [float(item) for item in re.findall(r"[01.]+", value)]  # As pandas writes a list.
    if is_list(value):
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
        if not isinstance(value, str) and is_list(value) and len(value):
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
    origin: Origin, used: Collection[str], names: Any, first: int | None, refuse: _Refuse
) -> dict[str, int]:
    """The label that each number means: the class of that name, or else the number itself."""
    whole = {}
    for cell in used:
        if (number := _whole(cell)) is None or not min(first or 0, -1) <= number < 2**31:
            refuse(
                cell,
                f"which is not a class number. For scores or ids, pass {origin.as_field}. If such "
                "values are class names, list them in classes=.",
            )
        whole[cell] = number
    if first is not None or not names:
        return whole
    plain = [str(int(name)) if re.fullmatch("[0-9]{1,18}", name) else name for name in names]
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
    origin: Origin, cells: list[str], used: Collection[str], training: Callable, refuse: _Refuse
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


def kind_of(value: Any) -> str | None:
    """One of "number", "text", "bytes", "list" and "other"; or None for a null, which NaN is."""
    if isinstance(value, str | bytes):
        return "text" if isinstance(value, str) else "bytes"
    if isinstance(value, int | float) or (isinstance(value, np.generic) and is_number(value.dtype)):
        return "number" if value == value else None
    return "list" if is_list(value) else None if value is None else "other"


def is_list(value: Any) -> bool:
    """Whether a value is a list, a tuple or an array with axes."""
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
