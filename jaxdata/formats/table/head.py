"""Reads the first lines of a numeric table, to find its delimiter and its first row of numbers."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from jaxdata.errors import DataError
from jaxdata.formats import meaning
from jaxdata.formats.meaning import NUMBER
from jaxdata.formats.readers.text_rows import BLANK, DELIMITERS, Column, Row, delimited_rows

MAX_LINE = 1 << 20
HEAD_LINES = 1000


def label_origin(path: Path, lines: list[int]) -> meaning.Origin:
    """Describes the different cells of the label column, which first occur on `lines`."""
    return _LabelColumn(path, "label", lambda place: f"line {lines[place]}")


class _LabelColumn(meaning.Origin):
    @property
    def as_field(self) -> str:
        return "label_column= for another column, which makes this one a feature"


def line_blocks(path: Path, encoding: str, size: int) -> Iterator[tuple[int, list[str]]]:
    """Yields blocks of whole lines, of about `size` characters, with their first line's number."""
    number = 1
    with open(path, encoding=encoding, errors="replace") as file:
        while text := file.read(size):
            text += file.readline(MAX_LINE + 1)
            lines = text.removeprefix("\ufeff").removesuffix("\n").split("\n")
            if len(longest := max(lines, key=len)) > MAX_LINE:
                raise DataError(
                    f"{path}, line {number + lines.index(longest)} is over the limit of "
                    f"{MAX_LINE:,} characters. Save data this wide as .npz."
                )
            yield number, lines
            number += len(lines)


def first_lines(path: Path, encoding: str, skip_rows: int) -> list[str]:
    """Returns enough of the lines below `skip_rows` to show the table's layout."""
    blocks = line_blocks(path, encoding, 1 << 16)
    below = itertools.islice((line for _, block in blocks for line in block), skip_rows, None)
    lines, size = [], 0
    for line in itertools.islice(below, HEAD_LINES):
        lines.append(line + "\n")
        size += len(line)
        if size > 1 << 16 and line.strip(BLANK) and _delimiter(path, lines[-3:-2]):
            break
        if size > 2 * MAX_LINE:
            break
    if any("\0" in line for line in lines):
        raise DataError(
            f"{path} is not {encoding} text: it holds zero bytes. Save it as CSV in "
            "UTF-8, or name its encoding, such as encoding='utf-16'."
        )
    return lines


def first_rows(
    path: Path, lines: list[str], skip_rows: int, given: str | None, skip: Sequence[Column]
) -> tuple[str, list[Row], int]:
    """Returns the delimiter, the rows of `lines`, and the index of the first row of numbers.

    `given` is the user's delimiter, if any. The columns in `skip` need not hold numbers.
    """
    if delimiter := _delimiter(path, lines, given, skip):
        rows = list(delimited_rows(path, lines, delimiter, skip_rows))
        read = _cells_to_read([row.cells for row in rows], skip)
        for start, row in enumerate(rows):
            if _is_data(read(row.cells)):
                return delimiter, rows, start
    found = next((line.strip() for line in lines if line.strip(BLANK)), None)
    raise DataError(
        f"{path} has no row of numbers in its first {skip_rows + len(lines)} lines"
        + (f", which start with {found[:60]!r}" if found else "")
        + ". A row is a label and its features, all numbers, with commas, semicolons or tabs "
        "between them. Check the file, or pass delimiter=, skip_rows= or skip_columns=."
    )


def _delimiter(
    path: Path, lines: list[str], given: str | None = None, skip: Sequence[Column] = ()
) -> str | None:
    """Returns the delimiter of the first row of numbers, or None if there is no such row."""

    def split(line: str, mark: str) -> list[str]:
        rows = delimited_rows(path, [line] if mark in line else [], mark)
        return next((row.cells for row in rows), [])

    @functools.cache
    def reader(mark: str) -> Callable[[list[str]], list[str]]:
        return _cells_to_read([split(line, mark) for line in lines] if skip else [], skip)

    for line in lines:
        for candidate in given or DELIMITERS:
            filled = reader(candidate)(split(line, candidate)) if candidate in line else []
            if len(filled) > 1 and any(map(NUMBER.fullmatch, filled)) and _is_data(filled):
                return candidate
    return None


def _cells_to_read(
    rows: list[list[str]], skip: Sequence[Column]
) -> Callable[[list[str]], list[str]]:
    """Returns a function from a row's cells to those that are filled and not skipped.

    The header is not known yet, so this goes by the commonest width, and refuses nothing.
    """
    rows = [cells for cells in rows if sum(map(bool, cells)) > 1] if skip else []
    widths = collections.Counter(map(len, reversed(rows)))  # Titles lose a tie.
    width = max(widths, key=widths.__getitem__, default=0)
    rows = [cells for cells in rows if len(cells) == width]
    held = [c for c in range(width) if any(cells[c] for cells in rows)]
    columns = range(held[0], held[-1] + 1) if held else range(0)
    skipped = {columns[c] for c in skip if isinstance(c, int) and -len(columns) <= c < len(columns)}
    if named := {column for column in skip if isinstance(column, str)}:
        headers = ([cell.lstrip("# ") for cell in cells] for cells in rows)
        names = next(filter(named.issubset, headers), [])
        skipped |= {c for c, name in enumerate(names) if name in named}
    if len(columns) - len(skipped) < 2:  # Not a table under this delimiter.
        skipped = set()
    return lambda cells: [
        cell for c, cell in enumerate(cells) if cell and not (c in skipped and len(cells) == width)
    ]


def _is_data(filled: list[str]) -> bool:
    """Whether the cells are too much like numbers to be dropped as a title."""
    numbers = [bool(NUMBER.fullmatch(cell)) for cell in filled[:64]]
    wordless = not any(map(str.isalpha, "".join(filled))) and any(map(str.isdigit, "".join(filled)))
    return wordless or any(numbers[:1]) or 2 * sum(numbers) > len(numbers)
