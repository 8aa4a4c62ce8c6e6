"""Splits CSV, TSV and JSON Lines text into rows of cells, for label files and numeric tables."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jaxdata.errors import DataError, whole_number

# The comma comes last, because it can also be a decimal mark.
DELIMITERS = "\t;|,"
# A line that has nothing but these characters holds no value.
BLANK = ' \t,;|"\n\ufeff'

Column = int | str
"""A column's position from 0, or its name in the header."""


class Row(NamedTuple):
    """One row of a file. Lines count from 1, and a quoted cell can span several."""

    line: int
    last_line: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        """The cells that are not empty."""
        return [cell for cell in self.cells if cell]


def delimited_rows(
    name: object, lines: Iterable[str], delimiter: str, lines_above: int = 0
) -> Iterator[Row]:
    """Yields the rows that hold a value, without the quotes and spaces around their cells.

    Args:
      name: The file's name, for messages.
      lines: The text, line by line.
      delimiter: The character between cells.
      lines_above: How many lines of the file come before `lines`.
    """
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " ")
    start = lines_above + 1
    try:
        for cells in reader:
            end = lines_above + reader.line_num
            if "".join(cells).strip(BLANK):
                yield Row(start, end, [cell.strip() for cell in cells])
            start = end + 1
    except csv.Error as error:
        raise DataError(
            f"{name}, line {start} cannot be read ({error}). Look there for a quote that is "
            "never closed."
        ) from None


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
    record = json_value(name, text.rstrip(), line)
    if not isinstance(record, dict):
        raise DataError(
            f"{name}, line {line} holds {text.strip()[:40]!r}. Write one JSON object on each line."
        )
    return record


def counts_from_one(cells: Iterable[str], rows: int) -> bool:
    """Returns whether a file's labels are most of the numbers from 1 to some count, without a 0."""
    numbers = {int(m[1]) for cell in cells if (m := re.fullmatch(r"([0-9]{1,9})([.,]0*)?", cell))}
    least = 2 if rows > 10 else 3  # In a few rows, a 1 and a 2 without a 0 may well be chance.
    return len(numbers) >= least and min(numbers) == 1 and 4 * len(numbers) > 3 * max(numbers)


def checked_column(option: str, column: Column) -> Column:
    """Returns `column` if it is a name or a whole number, or says what `option` must be."""
    return column if isinstance(column, str) else whole_number(option, column, -(2**31))


def find_column(name: object, column: Column, headings: list[str], places: Sequence[int]) -> int:
    """Returns the place in a row's cells of the column that a user named.

    Args:
      name: The file's name, for messages.
      column: A heading, or an index into `places`.
      headings: The cells of the header.
      places: The places of the columns that positions count.
    """
    if isinstance(column, int):
        if not -len(places) <= column < len(places):
            raise DataError(
                f"{name} has no column {column}. Choose one from 0 to {len(places) - 1}."
            )
        return places[column]
    if headings.count(column) != 1:
        raise DataError(
            f"{name} has {headings.count(column)} columns named {column!r}; its first row starts "
            f"with {headings[:8]}. Give a name that occurs once in the header, or a position "
            "from 0."
        )
    return headings.index(column)
