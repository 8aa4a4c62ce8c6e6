"""Reads the first lines of a numeric table, to say where its rows start and what its columns are.

Whatever those lines leave in doubt is refused, with the option that settles it.
"""

import collections
import dataclasses
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from jaxdata.errors import DataError
from jaxdata.formats import further_fields, meaning
from jaxdata.formats.meaning import GROUPED, NUMBER
from jaxdata.formats.table import delimited
from jaxdata.formats.table.delimited import ColumnKey, TextRow, column_key, find_column
from jaxdata.io.tree import Node

MAX_COLUMNS = 16_384
MAX_LINE = 1 << 20
TWO_NUMBERS = r'\d"? *[,;\t|] *"?[-+.]*\d'
_HEAD_LINES, _HEAD_SIZE = 1000, 1 << 16
_LABEL = re.compile(r"(?<![a-z])(label|class|categor|target)|^y$", re.I)
_is_number = NUMBER.fullmatch


def label_origin(file: Node, lines: Sequence[int]) -> meaning.Origin:
    """Describes the different cells of the label column, which first occur on `lines`."""
    instead = "label_column= for another column, which makes this one a feature"
    return meaning.Origin(file, "label", lambda place: f"line {lines[place]}", instead)


@dataclasses.dataclass
class TablePlan:
    """How to read a table. It starts with the user's options, and `settle` fills in the rest.

    Lines count from 1, and columns from 0. `label_column=False` means that no column has labels.
    """

    file: Node
    label_column: ColumnKey | None
    skip_columns: list[ColumnKey]
    skip_rows: int
    header: bool | None
    delimiter: str | None
    decimal: str | None
    encoding: str

    def line_blocks(self, size: int) -> Iterator[tuple[int, list[str]]]:
        """Yields blocks of whole lines, of about `size` characters, each with its first number."""
        number = 1
        with self.file.open() as raw, io.TextIOWrapper(raw, self.encoding, "replace") as file:
            while text := file.read(size):
                text += file.readline(MAX_LINE + 1)
                lines = text.removeprefix("\ufeff").removesuffix("\n").split("\n")
                if len(longest := max(lines, key=len)) > MAX_LINE:
                    raise DataError(
                        f"{self.file}, line {number + lines.index(longest)} is over the limit of "
                        f"{MAX_LINE:,} characters. Save data this wide as .npz."
                    )
                yield number, lines
                number += len(lines)

    def json_cells(self, text: str, line: int) -> dict[str, Any]:
        """Returns one line's values by column. A list `x` gives the columns `x[0]`, `x[1]`, ..."""
        found: dict[str, Any] = {}
        record = delimited.json_record(self.file, text, line)
        for key, value in further_fields.flattened(record).items():
            if isinstance(value, list) and key.lower() in ("label", "labels"):  # A one-hot row.
                found[key] = meaning.label_cell(label_origin(self.file, [line]), 0, value)
            elif isinstance(value, list):
                found |= {f"{key}[{place}]": item for place, item in enumerate(value)}
            else:
                found[key] = value
        return found

    def settle(self) -> None:
        """Sets `is_json`, `first_line`, `names`, `label`, `features` and the empty `margins`."""
        try:
            lines = self._head()
        except (UnicodeError, LookupError) as error:
            raise DataError(f"{self.file} cannot be read ({error}). Check encoding=.") from None
        top, text = next(((n, x) for n, x in enumerate(lines, 1) if x.strip()), (0, ""))
        self.is_json = bool(re.match(r'\s*\{\s*"', text))
        rows = self._json_head(text, self.skip_rows + top) if self.is_json else self._rows(lines)
        if len(self.names) > MAX_COLUMNS:
            raise DataError(
                f"{self.file} has {len(self.names):,} columns, over the limit of {MAX_COLUMNS:,}. "
                "Save it as .npz."
            )
        self.margins = sorted(set(range(len(self.names))) - set(self._columns))
        self._assign_columns(rows)
        self.decimal = self.decimal or self._decimal(rows)

    def _head(self) -> list[str]:
        """Returns enough of the lines below `skip_rows` to show the table's layout."""
        below = (line for _, block in self.line_blocks(_HEAD_SIZE) for line in block)
        lines, size = [], 0
        for line in itertools.islice(below, self.skip_rows, self.skip_rows + _HEAD_LINES):
            if "\0" in line:
                raise DataError(
                    f"{self.file} is not {self.encoding} text: it holds zero bytes. Save it as CSV "
                    "in UTF-8, or name its encoding, such as encoding='utf-16'."
                )
            lines.append(line + "\n")
            size += len(line)
            has_rows = size > _HEAD_SIZE and lines[3:] and re.search(TWO_NUMBERS, lines[-3])
            if has_rows or size > 2 * MAX_LINE:
                break
        return lines

    def _json_head(self, text: str, line: int) -> list[TextRow]:
        """Takes the columns from the first object. Keys have no order, so the label is named."""
        self.names = list(self.json_cells(text, line))
        self.first_line, self._columns = line, range(len(self.names))
        self.delimiter, self.decimal = ",", "."
        if self.label_column is None:
            if len(named := [x for x in self.names if x.lower() in ("label", "labels")]) != 1:
                raise DataError(
                    f"{self.file} has the keys {self.names[:8]}. Name the one that holds the label "
                    "with label_column=. If it labels images, load their folder with labels=."
                )
            self.label_column = named[0]
        return []

    def _rows(self, lines: list[str]) -> list[TextRow]:
        """Returns the first rows below any titles and header."""
        marks = [self.delimiter] if self.delimiter else delimited.DELIMITERS
        marks = [mark for mark in marks if any(mark in line for line in lines)] or marks
        self.delimiter, rows = delimited.read(self.file, lines, _is_number, marks, self.skip_rows)
        numbers = [sum(1 for cell in row.cells if _is_number(cell)) for row in rows]
        widths = collections.Counter[int]()
        for row, count in zip(rows, numbers, strict=True):
            if count and row.filled[1:] and (self.skip_columns or _is_data(row, count)):
                widths[len(row.cells)] += count
        if not widths:
            raise DataError(
                f"{self.file} has no row of numbers in its first {self.skip_rows + len(lines)} "
                f"lines, which start with {''.join(lines).lstrip()[:60]!r}. A row is a label and "
                "its features, all numbers, with commas, semicolons or tabs between them. Check "
                "the file, or pass delimiter=, skip_rows= or skip_columns=."
            )
        width = widths.most_common(1)[0][0]
        half = max(1, max(len(row.filled) for row in rows if len(row.cells) == width) // 2)
        for start, (row, count) in enumerate(zip(rows, numbers, strict=True)):  # noqa: B007
            if len(row.cells) == width and (count or len(row.filled) > half):
                break
            # A title is words. A row of numbers with another width may be a damaged example.
            if _is_data(row, count) or count > 1 or (count and self.header is False):
                raise self._wrong_width(row, width)
        titles, rows = rows[:start], rows[start:]
        held = [c for c in range(width) if any(any(row.cells[c : c + 1]) for row in rows)]
        self._columns = range(held[0], held[-1] + 1)
        self.names, self.first_line = [""] * width, rows[0].line
        if titles and numbers[start] and len(titles[-1].filled) > max(1, width // 2):
            raise self._wrong_width(titles[-1], width)
        if not self._starts_with_header(rows):
            return rows
        self.names = [name.lstrip("# ") for name in rows[0].cells]
        self.first_line = rows[0].last_line + 1
        return rows[1:]

    def _wrong_width(self, row: TextRow, width: int) -> DataError:
        return DataError(
            f"{self.file}, line {row.line} has {len(row.cells)} cells, but the rows below have "
            f"{width}. If it is a header or an example, give it every column; if it is a title, "
            f"pass skip_rows={row.last_line}."
        )

    def _starts_with_header(self, rows: list[TextRow]) -> bool:
        row = rows[0]
        if self.header is not None:
            return self.header
        if any(isinstance(key, str) for key in (self.label_column, *self.skip_columns)):
            return True
        skipped = set(map(self._find, self.skip_columns))
        cells = {c: cell for c, cell in enumerate(row.cells) if cell and c not in skipped}
        words = [c for c, cell in cells.items() if not _is_number(cell)]
        if len(words) == 1 < len(cells) and any(cells[words[0]] in x.cells for x in rows[1:]):
            return False  # A word that comes again below is the name of a class.
        if 0 < len(words) < len(cells):
            raise DataError(
                f"{self.file}, line {row.line}, column {words[0] + 1} holds "
                f"{cells[words[0]][:40]!r} among numbers. If the line is a header, pass "
                f"header=True; if it is a title, skip_rows={row.last_line}; if the word is its "
                "class, header=False; otherwise write a number there, or pass skip_columns=."
            )
        if len(row.filled) > 3 and row.filled == list(map(str, range(len(row.filled)))):
            raise DataError(
                f"{self.file}, line {row.line} counts 0, 1, 2, ..., as a header of column numbers "
                "does. Pass header=True if it is one, or header=False if it is an example."
            )
        return any(map(str.isalpha, "".join(cells[c] for c in words)))

    def _find(self, key: ColumnKey) -> int:
        return find_column(self.file, key, self.names, self._columns)

    def _assign_columns(self, rows: list[TextRow]) -> None:
        """Chooses the label's column, which is the first unless the user says otherwise."""
        names, given = self.names, self.label_column
        skipped = set(map(self._find, self.skip_columns))
        if len(kept := [column for column in self._columns if column not in skipped]) < 2:
            raise DataError(
                f"{self.file} has {len(kept)} column(s) to read, and needs a label and at least "
                "one feature. Check delimiter= and skip_columns=."
            )
        first, *others = kept
        self.label = first if given is None else None if given is False else self._find(given)
        self.features = [column for column in kept if column != self.label]
        named = [c for c in kept if names[c].lower() in ("label", "labels")]
        named = named or [c for c in kept if _LABEL.search(names[c])]

        def key(column: int) -> ColumnKey:
            return column_key(names, column, self._columns[0])

        def has_words(column: int) -> bool:
            cells = (cell for row in rows for cell in row.cells[column : column + 1])
            return bool(rows) and all(cell and not _is_number(cell) for cell in cells)

        if any(names) and not names[first] and (given is None or self.label != first):
            also = f", label_column={key(named[0])!r}" if named and given is None else ""
            raise DataError(
                f"{self.file}: column {first + 1} has no name, like a column of row numbers. To "
                f"leave it out, pass skip_columns={[key(first)]}{also}. Or name it in the header."
            )
        if given is not None:
            return
        for column in filter(has_words, others):
            raise DataError(
                f"{self.file}: column {column + 1} holds words. If they are the classes, pass "
                f"label_column={key(column)!r}. If the first column has those, pass "
                f"label_column={key(first)!r}, skip_columns={[key(column)]}."
            )
        # A header such as "digit,pixel0,pixel1" sets the first column apart.
        own, *series = (re.sub(r"\d+", "0", names[column]) for column in kept)
        is_apart = len(set(series)) == 1 < len(series) and own not in series
        is_likely = (is_apart or has_words(first)) and own.lower() not in ("id", "index")
        if any(names) and not (first in named if named else is_likely):
            raise DataError(
                f"{self.file}: the first column, {names[first]!r}, may not hold the labels. If it "
                f"does, pass label_column={key(first)!r}. For another, name it, as in "
                f"label_column={key((named or others)[-1])!r}. If none does, pass "
                "label_column=False."
            )

    def _decimal(self, rows: list[TextRow]) -> str:
        """Returns the mark of the first number in which it cannot separate thousands."""
        cells = ((x.line, x.cells[c]) for x in rows for c in self.features if c < len(x.cells))
        marked = [(n, x) for n, x in cells if ("." in x or "," in x) and _is_number(x)]
        for line, cell in sorted(marked, key=lambda pair: bool(GROUPED.fullmatch(pair[1]))):
            mark = "," if "," in cell else "."
            if not GROUPED.fullmatch(cell):
                return mark
            if mark == "," or self.delimiter == ";":
                raise DataError(
                    f"{self.file}, line {line} holds {cell!r}, which may be a fraction or over a "
                    f"thousand. Pass decimal={mark!r} for a fraction, or save it without thousands "
                    "separators."
                )
        return "."


def _is_data(row: TextRow, numbers: int) -> bool:
    """Returns whether a row, which has so many numbers, is too much like data to be a title."""
    text = "".join(row.cells)
    is_wordless = not any(map(str.isalpha, text)) and any(map(str.isdigit, text))
    return is_wordless or bool(_is_number(row.filled[0])) or 2 * numbers > len(row.filled)
