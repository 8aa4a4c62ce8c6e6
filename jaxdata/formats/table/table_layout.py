"""Decides where the rows of a numeric table start, and what each column is."""

import collections
import dataclasses
import re
from pathlib import Path

from jaxdata.errors import DataError
from jaxdata.formats.meaning import GROUPED, NUMBER
from jaxdata.formats.readers.text_rows import Column, Row, find_column
from jaxdata.formats.table import head, json_lines

MAX_COLUMNS = 16_384
_LABEL = re.compile(r"(?<![a-z])(label|class|categor|target)|^y$", re.I)


@dataclasses.dataclass(frozen=True)
class Options:
    """What the user said about the table. None leaves it to be read from the file."""

    label_column: Column | None  # False means that no column holds labels.
    skip_columns: list[Column]
    skip_rows: int
    header: bool | None
    delimiter: str | None
    decimal: str | None
    encoding: str


@dataclasses.dataclass(frozen=True)
class Layout:
    """How to read a table's rows. Lines count from 1, and columns from 0."""

    path: Path
    encoding: str
    delimiter: str
    decimal: str
    first_line: int
    names: list[str]  # One for each column; empty where there is no header.
    label: int | None
    features: list[int]
    margins: list[int]  # Columns at the edges that hold nothing.
    is_json: bool = False


def find_layout(path: Path, options: Options) -> Layout:
    """Looks at the first lines, and refuses what they leave in doubt."""
    try:
        lines = head.first_lines(path, options.encoding, options.skip_rows)
    except (UnicodeError, LookupError) as error:
        raise DataError(f"{path} cannot be read ({error}). Check it, and encoding=.") from None
    first = next((place for place, line in enumerate(lines) if line.strip()), None)
    if first is not None and re.match(r'\s*\{\s*"', lines[first]):
        return _json_layout(path, lines[first], options.skip_rows + first + 1, options)
    delimiter, rows, start = head.first_rows(
        path, lines, options.skip_rows, options.delimiter, options.skip_columns
    )
    widths = collections.Counter(len(row.cells) for row in rows[start:] if len(row.cells) > 1)
    width = max(widths, key=widths.__getitem__, default=1)
    _check_width(path, width)
    rows = _without_titles(path, rows, start, width, options)
    held = [c for c in range(width) if any(any(row.cells[c : c + 1]) for row in rows)]
    columns = list(range(held[0], held[-1] + 1)) if held else []
    names, first_line = [""] * width, rows[0].line
    if _is_header(path, rows, columns, options):
        if len(rows[0].cells) != width:
            raise _wrong_width(path, rows[0], width)
        names, first_line = [name.lstrip("# ") for name in rows[0].cells], rows[0].last_line + 1
        rows = rows[1:]
    label, features = _roles(path, names, columns, rows, options)
    decimal = options.decimal or _decimal(path, delimiter, rows, features)
    margins = sorted(set(range(width)) - set(columns))
    return Layout(
        path, options.encoding, delimiter, decimal, first_line, names, label, features, margins
    )


def _json_layout(path: Path, text: str, line: int, options: Options) -> Layout:
    """The keys of JSON objects have no order that matters, so the label is found by its name."""
    names = list(json_lines.cells(path, text, line))
    _check_width(path, len(names))
    if options.label_column is None:
        named = [name for name in names if name.lower() in ("label", "labels")]
        if len(named) != 1:
            raise DataError(
                f"{path} has the keys {names[:8]}. Name the one that holds the label with "
                "label_column=. If this file labels images, load their folder with labels=."
            )
        options = dataclasses.replace(options, label_column=named[0])
    label, features = _roles(path, names, list(range(len(names))), [], options)
    return Layout(path, options.encoding, ",", ".", line, names, label, features, [], is_json=True)


def _check_width(path: Path, width: int) -> None:
    if width > MAX_COLUMNS:
        raise DataError(
            f"{path} has {width:,} columns, over the limit of {MAX_COLUMNS:,}. Save it as .npz."
        )


def _without_titles(
    path: Path, rows: list[Row], start: int, width: int, options: Options
) -> list[Row]:
    """Drops the title rows above `rows[start]`, the first row of numbers, but not a header."""
    for place, row in enumerate(rows[:start]):
        number = any(map(NUMBER.fullmatch, row.filled))
        crowded = len(row.filled) > max(1, len(rows[start].filled) // 2)
        if len(row.cells) == width and (number or crowded):
            return rows[place:]
        # A row that is nearly all numbers may be a damaged example, where a title is words.
        if number and (
            options.header is False or sum(map(bool, map(NUMBER.fullmatch, row.filled))) > 1
        ):
            raise DataError(
                f"{path}, line {row.line} holds a number, but has {len(row.cells)} cells where the "
                f"rows below have {width}. If it is an example, correct it; if it is a title, "
                f"pass skip_rows={row.last_line}."
            )
    if start and len(rows[start - 1].filled) > max(1, width // 2):
        raise _wrong_width(path, rows[start - 1], width)
    return rows[start:]


def _wrong_width(path: Path, row: Row, width: int) -> DataError:
    return DataError(
        f"{path}, line {row.line} has {len(row.cells)} cells, but the rows below have {width}. "
        f"If it is a header, name every column; if it is a title, pass skip_rows={row.last_line}."
    )


def _is_header(path: Path, rows: list[Row], columns: list[int], options: Options) -> bool:
    row = rows[0]
    if options.header is not None:
        return options.header
    if any(isinstance(column, str) for column in (options.label_column, *options.skip_columns)):
        return True
    skipped = {find_column(path, column, [], columns) for column in options.skip_columns}
    cells = {c: cell for c, cell in enumerate(row.cells) if cell and c not in skipped}
    words = [c for c, cell in cells.items() if not NUMBER.fullmatch(cell)]
    if len(words) == 1 < len(cells) and any(cells[words[0]] in r.cells for r in rows[1:]):
        return False  # A word that comes again below is the name of a class.
    if 0 < len(words) < len(cells):
        raise DataError(
            f"{path}, line {row.line}, column {words[0] + 1} holds {cells[words[0]][:40]!r} among "
            "numbers. If the line is a header, pass header=True; if it is a title, "
            f"skip_rows={row.last_line}; if the word is its class, header=False; otherwise write a "
            "number there, or pass skip_columns=."
        )
    if len(row.filled) > 3 and row.filled == list(map(str, range(len(row.filled)))):
        raise DataError(
            f"{path}, line {row.line} counts 0, 1, 2, ..., as a header of column numbers does. "
            "Pass header=True if it is one, or header=False if it is an example."
        )
    return any(map(str.isalpha, "".join(cells[c] for c in words)))


def _roles(
    path: Path, names: list[str], columns: list[int], rows: list[Row], options: Options
) -> tuple[int | None, list[int]]:
    """Returns the label's column, and the features' columns."""
    skipped = {find_column(path, column, names, columns) for column in options.skip_columns}
    kept = [column for column in columns if column not in skipped]
    if len(kept) < 2:
        raise DataError(
            f"{path} has {len(kept)} column(s) to read, and needs a label and at least one "
            "feature. Check delimiter= and skip_columns=."
        )
    given = kept[0] - columns[0] if options.label_column is None else options.label_column
    label = None if given is False else find_column(path, given, names, columns)
    if any(names) and not names[kept[0]] and (options.label_column is None or label != kept[0]):
        named = [name for name in names if _LABEL.search(name) and options.label_column is None]
        also = f", label_column={named[0]!r}" if named else ""
        raise DataError(
            f"{path}: column {kept[0] + 1} has no name, like a column of row numbers. To leave it "
            f"out, pass skip_columns=[{kept[0] - columns[0]}]{also}. Or name it in the header."
        )
    if options.label_column is None:
        _refuse_other_labels(path, names, kept, rows, columns[0])
    return label, [column for column in kept if column != label]


def _refuse_other_labels(
    path: Path, names: list[str], kept: list[int], rows: list[Row], margin: int
) -> None:
    """Raises unless the first column is the only one that is likely to hold the labels."""

    def option(column: int) -> Column:
        return (
            names[column] if names[column] and names.count(names[column]) == 1 else column - margin
        )

    def has_words(column: int) -> bool:
        cells = (cell for row in rows for cell in row.cells[column : column + 1])
        return bool(rows) and all(cell and not NUMBER.fullmatch(cell) for cell in cells)

    first, *others = kept
    for column in filter(has_words, others):
        raise DataError(
            f"{path}: column {column + 1} holds words. If they are the classes, pass "
            f"label_column={option(column)!r}. If the first column has those, pass "
            f"label_column={option(first)!r}, skip_columns={[option(column)]}."
        )
    named = [c for c in kept if names[c].lower() in ("label", "labels")]
    named = named or [c for c in kept if _LABEL.search(names[c])]
    # A header such as "digit,pixel0,pixel1" sets the first column apart.
    series = {re.sub(r"\d+", "0", names[column]) for column in others}
    is_apart = len(series) == 1 < len(others) and re.sub(r"\d+", "0", names[first]) not in series
    is_likely = (is_apart or has_words(first)) and names[first].lower() not in ("id", "index")
    if any(names) and not (first in named if named else is_likely):
        other = option((named or others)[-1])
        raise DataError(
            f"{path}: the first column, {names[first]!r}, may not hold the labels. If it does, "
            f"pass label_column={option(first)!r}. For another, name it, as in "
            f"label_column={other!r}. If none does, pass label_column=False."
        )


def _decimal(path: Path, delimiter: str, rows: list[Row], features: list[int]) -> str:
    """Returns the decimal mark of the first number whose mark cannot be a thousands separator."""
    cells = ((row.line, row.cells[c]) for row in rows for c in features if c < len(row.cells))
    marked = [
        (n, cell) for n, cell in cells if ("." in cell or "," in cell) and NUMBER.fullmatch(cell)
    ]
    for _, cell in marked:
        if not GROUPED.fullmatch(cell):
            return "," if "," in cell else "."
    for line, cell in marked:
        if "," in cell or delimiter == ";":
            mark = "," if "," in cell else "."
            raise DataError(
                f"{path}, line {line} holds {cell!r}, which may be a fraction or over a thousand. "
                f"Pass decimal={mark!r} for a fraction, or save it without thousands separators."
            )
    return "."
