"""Reads a label file of any form into one shape, a `Sheet` of headings and columns.

The content decides on the form, and not the extension. In text, the header is sought above the
first row that names an image.
"""

import collections
import dataclasses
import functools
import io
import itertools
import json
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Self

import numpy as np

from jaxdata import lazy
from jaxdata.errors import DataError
from jaxdata.formats import further_fields, meaning
from jaxdata.formats.table import delimited, headings
from jaxdata.formats.table.delimited import ColumnKey, Expected, TextRow
from jaxdata.formats.table.headings import has_image_suffix
from jaxdata.io.tree import Node

MAX_BYTES = 256 << 20
# Comments and code fences are not JSON, but the message about them should come from its parser.
_JSON = re.compile(r'\s*((//|```)[^\n]*\n\s*){0,20}(\{\s*["}]|\[\s*[\[{\]])')
_as_json = json.JSONEncoder(default=str).encode
_NOT_TEXT = {
    rb"MATLAB \d\.\d MAT": "a MATLAB file",
    rb"PK\x03\x04": "a zip, as .npz, .xlsx and .pt files are",
    rb"\x89HDF|\x1f\x8b|\xd0\xcf\x11\xe0|\x80[\x02-\x05]": "HDF5, gzip, a workbook or a pickle",
}

Records = Iterable[tuple[int, dict[str, Any]]]
"""Objects, each with its line, or with its place from 1 if the file has no lines."""


@dataclasses.dataclass(frozen=True)
class Sheet:
    """The rows of a label file below its header.

    Attributes:
      name: The file's name, for messages.
      headings: One for each column. All are empty if there is no header.
      values: The values of each column.
      lines: The line of each row.
      is_typed: Whether the values have types of their own. Otherwise they are all text.
      files: The file of each row, if the sheet was joined from several.
      uneven: The cells of any row that has too many or too few, by the row's place.
    """

    name: str
    headings: list[str]
    values: Sequence[Sequence[Any]]
    lines: Sequence[int]
    is_typed: bool = False
    files: list[str] | None = None
    uneven: dict[int, list[str]] = dataclasses.field(default_factory=dict)

    @classmethod
    def of_records(
        cls, name: str, records: Records, is_typed: bool = True, files: list[str] | None = None
    ) -> Self:
        """Makes a sheet of objects. Nested keys get headings such as `a/b`."""
        try:
            flat = [(line, further_fields.flattened(record)) for line, record in records]
        except RecursionError:
            raise DataError(f"{name} nests its values too deeply. Flatten them.") from None
        keys, gap = dict.fromkeys(key for _, row in flat for key in row), None if is_typed else ""
        columns = {key: [row.get(key, gap) for _, row in flat] for key in keys}
        # A row without objects has an empty list where the others have the members of theirs.
        for key in (key for key in keys if any(x.startswith(f"{key}/") for x in keys)):
            if all(value in (None, []) for value in columns[key]):
                del columns[key]
        lines = [line for line, _ in flat]
        return cls(name, list(columns), list(columns.values()), lines, is_typed, files)

    def records(self) -> Records:
        """Returns each row as an object."""
        rows = (dict(zip(self.headings, x, strict=True)) for x in zip(*self.values, strict=True))
        return zip(self.lines, rows, strict=True)

    @functools.cached_property
    def cells(self) -> Sequence[Sequence[str]]:
        """The values of each column, as a CSV file would hold them."""
        return [list(map(cell, x)) for x in self.values] if self.is_typed else self.values

    def where(self, row: int) -> str:
        """Returns a row's place, for messages."""
        return f"line {self.lines[row]}" + (f" of {self.files[row]}" if self.files else "")

    def find(self, key: ColumnKey) -> int:
        """Returns the place of a column that the user named, in any letter case."""
        if isinstance(key, str) and key not in self.headings:
            key = next((x for x in self.headings if x.lower() == key.lower()), key)
        return delimited.find_column(self.name, key, self.headings, range(len(self.headings)))

    def key(self, place: int) -> ColumnKey:
        """Returns what a user would write to name a column."""
        return delimited.column_key(self.headings, place)


def cell(value: Any) -> str:
    """Returns a value as a CSV file would hold it."""
    if isinstance(value, str):
        return value.strip()
    return "" if value is None else repr(value) if type(value) in (int, float) else _as_json(value)


def content(file: Node) -> bytes:
    """Returns the bytes of a label file, unless it is too large to hold in memory."""
    if not file.is_file():
        raise DataError(f"{file.tree.named(file)} is a folder. Give the label file itself.")
    _check_size(file, file.size)
    return file.read_bytes()


def _check_size(name: object, size: int) -> None:
    if size > MAX_BYTES:
        raise DataError(f"{name} is over the limit of {MAX_BYTES >> 20} MiB for a label file.")


def decoded(name: object, data: bytes, encoding: str) -> str:
    """Returns `data` as text with plain line ends and no byte-order mark."""
    if kind := next((kind for start, kind in _NOT_TEXT.items() if re.match(start, data)), None):
        raise DataError(
            f"{name} is {kind}, and not text. Save it as CSV, or read it yourself and pass an "
            "array for labels=, with one label for each image in the order of their paths."
        )
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding).read().removeprefix("\ufeff")
    except (UnicodeError, LookupError) as error:
        raise DataError(
            f"{name} is not {encoding.upper()} text ({error}). Save it in UTF-8, or name "
            "its encoding, such as encoding='cp1252' or encoding='utf-16'."
        ) from None


def read(
    name: str, data: bytes, encoding: str, is_image: Expected | None, named: Collection[str]
) -> Sheet:
    """Reads CSV, TSV, words between spaces, JSON Lines, JSON, Parquet or a .npy file.

    Args:
      name: The file's name, for messages.
      data: Its content.
      encoding: That of its text.
      is_image: Tells whether a cell names an image. It is None if the images are not at hand.
      named: Headings that the user has named, in lower case.
    """
    if data.startswith(b"\x93NUMPY"):
        sheet = Sheet.of_records(name, enumerate(_npy_records(name, data), 1))
    elif data.startswith(b"PAR1\x15"):
        sheet = Sheet.of_records(name, enumerate(_parquet_records(name, data), 1))
    elif _JSON.match(text := decoded(name, data, encoding)):
        sheet = Sheet.of_records(name, _json_records(name, text))
    else:
        sheet = _of_text(name, io.StringIO(text).readlines(), is_image, named)
    if not (sheet.lines and sheet.headings):
        raise DataError(f"{name} is empty. Give a file with a row for each image.")
    return sheet


def _npy_records(name: str, data: bytes) -> list[dict[str, Any]]:
    fix = "Save one label for each image, or pass an array for labels=."
    try:
        array = np.load(io.BytesIO(data), allow_pickle=False)
    except (ValueError, EOFError, MemoryError) as error:
        raise DataError(f"{name} cannot be read as an array ({error}). {fix}") from None
    if array.dtype.kind not in "biufUS" or not array.size or array.ndim not in (1, 2):
        raise DataError(f"{name} holds {array.dtype} of shape {array.shape}. {fix}")
    return [{"label": x} for x in (array.ravel() if array.size in array.shape else array).tolist()]


def _parquet_records(name: str, data: bytes) -> list[dict[str, Any]]:
    arrow, parquet = lazy.optional("pyarrow", "tables"), lazy.optional("pyarrow.parquet", "tables")
    try:
        file = parquet.ParquetFile(arrow.BufferReader(data))
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        _check_size(f"{name}, unpacked,", sum(group.total_byte_size for group in groups))
        return file.read(use_threads=False).to_pylist()
    except (arrow.ArrowException, OSError, UnicodeError) as error:
        raise DataError(f"{name} is a damaged Parquet file ({error}). Fetch it again.") from None


def _json_records(name: str, text: str) -> Records:
    """Takes JSON Lines; a list of objects or of pairs, alone or under "labels"; or one object."""
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if lines[1:] and re.fullmatch(r"\{.*}", lines[0][1].strip()):
        return [(number, delimited.json_record(name, line, number)) for number, line in lines]
    if isinstance(value := delimited.json_value(name, text), dict):
        if rows := _coco_records(value) or _pandas_records(value):
            value = rows
        elif isinstance(value.get("labels", ""), list | None):
            value = value["labels"] or []
        else:
            value = [value] if any(map(headings.is_file, value)) else map(list, value.items())
    return enumerate((item if isinstance(item, dict) else _pair(item) for item in value), 1)


def _coco_records(value: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns a row for each of COCO's annotations and each image that has none, or else none."""
    try:
        images = {image["id"]: image["file_name"] for image in value["images"]}
        rows = [{"file_name": images[row["image_id"]], **row} for row in value["annotations"]]
        annotated = {row["file_name"] for row in rows}
        return rows + [{"file_name": name} for name in images.values() if name not in annotated]
    except (KeyError, TypeError):
        return []


def _pandas_records(value: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the rows of an object of columns or of rows, as pandas writes them, or else none.

    The keys of the rows go into a column without a heading, since they may name the images.
    """

    def is_column(name: str, values: Collection[Any]) -> bool:
        are_files = len(values) > 1 and all(has_image_suffix(str(x)) for x in values)
        return are_files or headings.is_file(name) or headings.label_rank(name) > 0

    parts = list(value.values())
    if all(isinstance(part, dict) for part in parts):
        if not any(is_column(name, part.values()) for name, part in value.items()):
            return [{"": key, **row} for key, row in value.items()]
        keys = dict.fromkeys(key for part in parts for key in part)
        return [{"": key} | {name: part.get(key) for name, part in value.items()} for key in keys]
    is_even = all(isinstance(part, list) and len(part) == len(parts[0]) for part in parts)
    if not (is_even and parts[1:]) or any(isinstance(x, list) for x in value.get("labels", ())):
        return []  # StyleGAN has pairs under "labels".
    rows = zip(*parts, strict=True) if any(itertools.starmap(is_column, value.items())) else ()
    return [dict(zip(value, row, strict=True)) for row in rows]


def _pair(item: Any) -> dict[str, Any]:
    file, label = item if isinstance(item, list) and len(item) == 2 else (item, None)
    if not isinstance(label, list):
        return {"file_name": file, "label": label}
    # StyleGAN's label can be a vector, such as a camera pose, which is not a class.
    is_text = any(isinstance(item, str) for item in label)
    return {"file_name": file, "caption" if is_text else headings.CONDITION: label}


def _of_text(
    name: str, lines: list[str], is_image: Expected | None, named: Collection[str]
) -> Sheet:
    names_image = functools.cache(is_image) if is_image else lambda cell: False
    mark, rows = delimited.read(name, lines, names_image, (*delimited.DELIMITERS, delimited.WORDS))
    wide = (place for place, row in enumerate(rows) if row.cells[1:])
    first = next((place for place in wide if any(map(names_image, rows[place].cells))), None)
    if is_image and first is None and len({tuple(row.cells) for row in rows}) < len(rows):
        # No line names an image and some lines repeat, so each whole line is a class.
        rows = [row._replace(cells=[lines[row.line - 1].strip(delimited.BLANK)]) for row in rows]
    if not any(row.filled[1:] for row in rows):
        return Sheet(name, [""], [[row.filled[0] for row in rows]], [row.line for row in rows])
    names, rows = _split_header(rows, first, named)
    if mark == delimited.WORDS and (names or len({len(row.cells) for row in rows}) > 1):
        widths = {len(row.cells) for row in rows if names_image(row.cells[0])} - {1}
        if len(names) > max(widths, default=len(names)):
            names = []  # These words are a comment, or headings with spaces in them.
        if len(names) <= 2 and (len(widths) > 1 or (widths and names)):
            rows = [_in_two(row, lines[row.line - 1]) for row in rows]  # A value has spaces.
    counts = collections.Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    width = max(max(counts, key=counts.__getitem__, default=1), len(names))
    if all(names) and 0 < len(names) == width - 1 and any(any(x.cells[width - 1 :]) for x in rows):
        names = ["", *names]  # R writes no heading above its row names.
    needed = max((place + 1 for place, heading in enumerate(names) if heading), default=width)
    cells, uneven = [row.cells for row in rows], {}
    for place, row in enumerate(rows):
        if len(row.cells) != width:
            cells[place] = [*row.cells, *[""] * width][:width]
            # A file name alone is a row with no values. Other rows' cells may have shifted.
            if any(row.cells[width:]) or (len(row.cells) < needed and row.filled[1:]):
                uneven[place] = row.cells
    names += [""] * (width - len(names))
    columns = [[row[place] for row in cells] for place in range(width)]
    return Sheet(name, names, columns, [row.line for row in rows], uneven=uneven)


def _in_two(row: TextRow, line: str) -> TextRow:
    """Returns a row of words as its first word, and the rest of the line as it is written."""
    rest = line.partition(row.cells[0] or '"')[2].removeprefix('"').lstrip(" \t:,;").rstrip()
    return row._replace(cells=[row.cells[0], rest if row.cells[2:] else "".join(row.cells[1:])])


def _split_header(
    rows: list[TextRow], first: int | None, named: Collection[str]
) -> tuple[list[str], list[TextRow]]:
    """Returns the header's cells, if any, and the rows below. `rows[first]` names an image."""
    above = [[x.lstrip("# ") for x in row.cells] for row in rows[:first][: delimited.SAMPLED_ROWS]]
    if any(scores := [headings.header_score(cells, named) for cells in above]):
        place = max(range(len(above)), key=lambda n: (scores[n], n))
        return above[place], rows[place + 1 :]
    if rows[0].filled == ["0", "1"] and any(map(has_image_suffix, rows[-1].cells)):
        return rows[0].cells, rows[1:]  # pandas numbers the columns that have no names.
    # With no usual heading, a header is a row of words whose last word occurs once. Titles can
    # look so too, and the last such row is taken, unless rows of data are words as well.
    counts = collections.Counter(x for row in (rows if above else ()) for x in set(row.cells))
    ends = "" if first is None else rows[first].filled[0] + rows[first].filled[-1][0]
    titles = next((place for place, row in enumerate(rows) if row.filled[1:]), 0)
    for place in reversed(range(len(above))[: None if re.search(r"[\d.]", ends) else titles + 1]):
        filled = rows[place].filled
        data = any(meaning.NUMBER.fullmatch(x) or has_image_suffix(x) for x in filled)
        if filled[1:] and counts[filled[-1]] == 1 and not (data or re.search(r"[\d.]", filled[0])):
            return above[place], rows[place + 1 :]
    return [], rows
