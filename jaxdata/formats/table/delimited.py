"""Splits text into rows of cells. This is the one reader of label files and numeric tables.

Such files have no fixed layout, but the caller knows what some column must hold: numbers, or the
names of images. The delimiter is therefore the one under which a column has most such cells. A
general sniffer lacks that knowledge, and is misled by titles, comments and decimal commas.
"""

import collections
import csv
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jaxdata.errors import DataError, whole_number
from jaxdata.formats.table.headings import has_image_suffix

DELIMITERS = ("\t", ";", "|", ",")  # The comma comes last, because it can be a decimal mark.
WORDS = "words"
"""As a delimiter, this stands for any run of white space, commas and semicolons."""
BLANK = ' \t,;|"\n\ufeff'
"""A line that has nothing but these characters holds no value."""
SAMPLED_ROWS = 500
_WORD = re.compile(r'"([^"]*)"|([^\s,;"]+)')

ColumnKey = int | str
"""A column's position from 0, or its name in the header."""
Expected = Callable[[str], Any]
"""Tells whether a cell is of the kind that the caller is looking for."""


class TextRow(NamedTuple):
    """One row of a file. Lines count from 1, and a quoted cell can span several."""

    line: int
    last_line: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        """The cells that are not empty."""
        return [cell for cell in self.cells if cell]


def read(
    name: object, lines: list[str], expected: Expected, delimiters: Sequence[str], above: int = 0
) -> tuple[str, list[TextRow]]:
    """Returns the best of some delimiters, and the rows that hold a value.

    Args:
      name: The file's name, for messages.
      lines: The text, with its line ends.
      expected: Tells the cells that some column should be full of.
      delimiters: Those to try. The first wins a tie.
      above: How many lines of the file come before `lines`.
    """

    def rows_of(some: list[str], delimiter: str) -> list[TextRow]:
        if delimiter != WORDS:
            return list(split(name, some, delimiter, above))
        rows = (TextRow(n, n, _spaced(line, expected)) for n, line in enumerate(some, above + 1))
        return [row for row in rows if row.filled]

    def fit(delimiter: str) -> tuple[int, float]:
        # Each line is split alone, so that an open quote takes no others with it.
        rows = [row.cells for line in lines[:SAMPLED_ROWS] for row in rows_of([line], delimiter)]
        columns = itertools.zip_longest(*rows, fillvalue="")
        hits = max((sum(1 for cell in cells if expected(cell)) for cells in columns), default=0)
        width, count = (collections.Counter(map(len, rows)).most_common(1) or [(0, 0)])[0]
        return hits, 0.5 if delimiter == WORDS else count * (width > 1)

    delimiter = max(delimiters, key=fit)
    try:
        rows = rows_of(lines, delimiter)
        if delimiter != WORDS:
            _check_quotes(name, lines, above, rows, delimiter, expected)
    except DataError:
        if delimiter != "\t":
            raise
        # Many programs write TSV with no quoting at all, so that its quotes are part of the text.
        rows = list(split(name, lines, delimiter, above, quotechar=None))
    return delimiter, rows


def split(
    name: object, lines: Iterable[str], delimiter: str, above: int, quotechar: str | None = '"'
) -> Iterator[TextRow]:
    """Yields the rows that hold a value, without the quotes and spaces around their cells."""
    reader = csv.reader(
        lines, delimiter=delimiter, quotechar=quotechar, skipinitialspace=delimiter != " "
    )
    start = above + 1
    try:
        for cells in reader:
            end = above + reader.line_num
            if "".join(cells).strip(BLANK):
                yield TextRow(start, end, list(map(str.strip, cells)))
            start = end + 1
    except csv.Error as error:
        raise DataError(
            f"{name}, line {start} cannot be read ({error}). Look there for a quote that is "
            "never closed."
        ) from None


def _check_quotes(
    name: object, lines: list[str], above: int, rows: list[TextRow], mark: str, expected: Expected
) -> None:
    """Raises if a quote encloses less than a cell, or has swallowed the rows below it."""
    escaped = re.escape(mark)
    bare = f'[^{escaped}"]*+' if mark == "\t" else f'(?! *")[^{escaped}]*+'
    cell = f'(?: *"(?:[^"]|"")*+" *|{bare})'
    well_formed = re.compile(f"{cell}(?:{escaped}{cell})*+")

    def hits(line: str) -> set[int]:
        cells = line.split(mark) if mark in line else []
        return {place for place, cell in enumerate(cells) if expected(cell.strip(' "\n'))}

    for row in (row for row in rows if '"' in lines[row.line - above - 1]):
        first, *more = lines[row.line - above - 1 : row.last_line - above]
        if well_formed.fullmatch("".join([first, *more]).rstrip("\n")):
            is_odd = any(hits(first) & hits(line) for line in more)
        else:
            is_odd = bool(more or hits(first))  # What a title does with quotes is of no concern.
        if is_odd:
            raise DataError(
                f"{name}, line {row.line}: a cell opens with a quote that does not close at its "
                "end. Put quotes around such a cell, double those within it, and close every quote."
            )


def words(line: str) -> list[str]:
    """Splits a line at white space, commas and semicolons, except within quotes."""
    return [quoted or bare for quoted, bare in _WORD.findall(line)]


def _spaced(line: str, expected: Expected) -> list[str]:
    """Splits a line into words, but keeps a file name at its start whole, and a comment's mark."""
    before, colon, after = line.partition(": ")
    if colon and (has_image_suffix(before) or expected(before.strip())):
        line = f"{before} {after}"
    cells = words(re.sub(r"^[#\s]*#\s*", "#", line) if "#" in line else line)
    end = next((n for n, word in enumerate(cells[:-1]) if has_image_suffix(word)), 0)
    if end and '"' not in line and not (cells[0].isdigit() and expected(cells[end])):
        return [line[: line.index(cells[end]) + len(cells[end])].strip(), *cells[end + 1 :]]
    return cells


def json_value(name: object, text: str, line: int = 1) -> Any:
    """Parses one JSON value that starts on `line` of the file `name`."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line += getattr(error, "lineno", 1) - 1
        raise DataError(
            f"{name}, line {line} is not valid JSON ({getattr(error, 'msg', error)}). Write one "
            "object on each line, with no comments and no comma after its last item."
        ) from None


def json_record(name: object, text: str, line: int) -> dict[str, Any]:
    """Parses one line of a JSON Lines file, which must hold an object."""
    if not isinstance(record := json_value(name, text.rstrip(), line), dict):
        raise DataError(
            f"{name}, line {line} holds {text.strip()[:40]!r}. Write one JSON object on each line."
        )
    return record


def counts_from_one(cells: Iterable[str], rows: int) -> bool:
    """Returns whether a file's labels are most of the numbers from 1 to some count, without a 0."""
    numbers = {int(m[1]) for cell in cells if (m := re.fullmatch(r"([0-9]{1,9})([.,]0*)?", cell))}
    least = 2 if rows > 10 else 3  # In a few rows, a 1 and a 2 without a 0 may well be chance.
    return len(numbers) >= least and min(numbers) == 1 and 4 * len(numbers) > 3 * max(numbers)


def checked_column(option: str, key: Any) -> Any:
    """Returns `key` if it is a name or a whole number, or says what `option` must be."""
    return key if isinstance(key, str) else whole_number(option, key, -(2**31))


def find_column(name: object, key: ColumnKey, headings: list[str], places: Sequence[int]) -> int:
    """Returns the place of the column that a user named. Positions count among `places`."""
    if isinstance(key, int):
        if not -len(places) <= key < len(places):
            raise DataError(f"{name} has no column {key}. Choose one from 0 to {len(places) - 1}.")
        return places[key]
    if headings.count(key) != 1:
        raise DataError(
            f"{name} has {headings.count(key)} columns named {key!r}; its first row starts with "
            f"{headings[:8]}. Give a name that occurs once in the header, or a position from 0."
        )
    return headings.index(key)


def column_key(headings: list[str], place: int, margin: int = 0) -> ColumnKey:
    """Returns what a user would write to name a column, after `margin` empty ones."""
    heading = headings[place]
    return heading if heading and headings.count(heading) == 1 else place - margin
