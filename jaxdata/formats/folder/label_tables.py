"""Reads a label file of any form into headings and rows, and finds the column that names images.

Label files have no fixed layout, but the images are known. So the delimiter and the file column
are the ones under which most cells name an image, and the header is above the first such row.
"""

import collections
import dataclasses
import io
import itertools
import json
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxdata import lazy
from jaxdata.errors import DataError
from jaxdata.formats import meaning
from jaxdata.formats.discovery import sniff
from jaxdata.formats.folder import headings as known
from jaxdata.formats.folder.folder_options import Options
from jaxdata.formats.folder.matching import ImageIndex, has_image_suffix
from jaxdata.formats.readers import text_rows
from jaxdata.formats.readers.text_rows import Column, Row

MAX_BYTES = 256 << 20
_SAMPLE_ROWS = 500
_SPACES = " "  # As a delimiter: any run of white space, commas and semicolons.
_WORD = re.compile(r'"([^"]*)"|([^\s,;"]+)')
# Comments and code fences are not JSON, but the message about them should come from its parser.
_JSON = re.compile(r'\s*((//|```)[^\n]*\n\s*){0,20}(\{\s*["}]|\[\s*[\[{\]])')
_as_json = json.JSONEncoder(default=str).encode
_NPY, _PARQUET = b"\x93NUMPY", b"PAR1\x15"
_OTHER_KINDS = {
    **dict.fromkeys([b"MATLAB 5.0 MAT", b"MATLAB 7.3 MAT"], "a MATLAB file"),
    b"PK\x03\x04": "a zip, as .npz, .xlsx and .pt files are",
    b"\x89HDF": "an HDF5 file",
    b"\x1f\x8b": "a gzip file",
    b"\xd0\xcf\x11\xe0": "an old Excel workbook",
    **{bytes([0x80, protocol]): "a pickle" for protocol in range(2, 6)},
}


class SeveralImagesError(DataError):
    """A table with several images in each row, none of which is the main one."""


@dataclasses.dataclass(frozen=True)
class LabelTable:
    """The rows of a label file below its header."""

    name: str
    headings: list[str]  # One for each column. All are empty if there is no header.
    rows: list[Row]
    file_column: int | None = None  # None if no column names images.
    records: list[dict[str, Any]] | None = None  # Each row's own values, if the file has types.
    files: list[str] | None = None  # The file of each row, if there are several.

    @classmethod
    def of_records(cls, name: str, records: Iterable[tuple[int, dict[str, Any]]]) -> "LabelTable":
        """Makes a table of objects, each with its line. Nested keys get headings such as `a/b`."""
        try:
            flat = [(line, meaning.flattened(record)) for line, record in records]
        except RecursionError:
            raise DataError(f"{name} nests its values too deeply. Flatten them.") from None
        keys = dict.fromkeys(key for _, record in flat for key in record)
        # A row without objects has an empty list where the others have the members of theirs.
        outer = {key for key in keys if any(other.startswith(f"{key}/") for other in keys)}
        empty = {key for key in outer if all(r.get(key) in (None, []) for _, r in flat)}
        names = [key for key in keys if key not in empty]
        rows = [Row(n, n, [cell(record.get(key)) for key in names]) for n, record in flat]
        return cls(name, names, rows, records=[record for _, record in flat])

    def column(self, place: int) -> list[str]:
        """Returns one cell of each row."""
        return [row.cells[place] if place < len(row.cells) else "" for row in self.rows]

    def values(self, place: int) -> list[Any]:
        """Returns one value of each row, in its own type if the file has types."""
        if self.records is None:
            return self.column(place)
        return [record.get(self.headings[place]) for record in self.records]

    def where(self, row: int) -> str:
        """Returns a row's place, for messages."""
        line = f"line {self.rows[row].line}"
        return f"{line} of {self.files[row]}" if self.files else line

    def find(self, column: Column) -> int:
        """Returns the place of a column that the user named, in any letter case."""
        if isinstance(column, str) and column not in self.headings:
            column = next((h for h in self.headings if h.lower() == column.lower()), column)
        return text_rows.find_column(self.name, column, self.headings, range(len(self.headings)))

    def option(self, place: int) -> Column:
        """Returns what a user would write to name a column."""
        heading = self.headings[place]
        return heading if heading and self.headings.count(heading) == 1 else place


def read_bytes(path: Path) -> bytes:
    """Returns the content of a label file or a file of class names."""
    if not sniff.existing(path).is_file():
        raise DataError(f"{path} is a folder. Give the label file itself.")
    check_size(path, path.stat().st_size)
    return path.read_bytes()


def check_size(name: object, size: int) -> None:
    """Refuses a label file that is too large to hold in memory."""
    if size > MAX_BYTES:
        raise DataError(f"{name} is over the limit of {MAX_BYTES >> 20} MiB for a label file.")


def decoded(name: object, data: bytes, encoding: str) -> str:
    """Returns `data` as text with plain line ends and no byte-order mark."""
    if kind := next((k for start, k in _OTHER_KINDS.items() if data.startswith(start)), None):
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


def words(line: str) -> list[str]:
    """Splits a line at white space, commas and semicolons, except within quotes."""
    return [quoted or bare for quoted, bare in _WORD.findall(line)]


def parse(name: str, data: bytes, index: ImageIndex | None, options: Options) -> LabelTable:
    """Splits a label file into a table.

    Args:
      name: The file's name, for messages.
      data: CSV, TSV, words between spaces, JSON Lines, JSON, Parquet or a .npy file.
      index: The images that the file is expected to name, or None if they are not at hand.
      options: The options of the load, which may name columns.
    """
    index = index or ImageIndex([])
    if data.startswith(_NPY):
        values = enumerate(_npy_labels(name, data), 1)
        return LabelTable.of_records(name, ((n, {"label": value}) for n, value in values))
    if data.startswith(_PARQUET):
        table = LabelTable.of_records(name, enumerate(_parquet_records(name, data), 1))
    elif _JSON.match(text := decoded(name, data, options.encoding)):
        table = LabelTable.of_records(name, _json_records(name, text))
    else:
        given = [options.file_column, options.label_column, *(options.fields or ())]
        named = {column.lower() for column in given if isinstance(column, str)}
        table = _delimited_table(name, text, index, named)
    if not table.rows:
        raise DataError(f"{name} is empty. Give a file with a row for each image.")
    if options.file_column is None:
        return dataclasses.replace(table, file_column=_file_column(table, index, options))
    place = table.find(options.file_column)
    if table.records and any(isinstance(names, list) for names in table.values(place)):
        key, rows = table.headings[place], zip(table.rows, table.records, strict=True)
        each = ((row.line, r | {key: file}) for row, r in rows for file in listed(r.get(key)))
        table = LabelTable.of_records(name, each)
    return dataclasses.replace(table, file_column=place)


def listed(value: Any) -> list[str]:
    """Returns the file names in a value, which may be one name, a list of them, or nothing."""
    return [str(name) for name in (value if isinstance(value, list) else [value]) if name]


def joined(folder: Path, tables: Mapping[str, LabelTable]) -> LabelTable:
    """Joins the metadata files in and below `folder`, each under the path of its own folder."""
    parts, records, files = list(tables.values()), [], []
    if len({table.records is None for table in parts}) > 1:
        raise DataError(f"{folder} has metadata both as CSV and in another form. Keep one form.")
    for start, table in tables.items():
        names = list(table.headings)
        if table.file_column is not None:
            names[table.file_column] = "file_name"
        columns = map(table.values, range(len(names)))
        for row, values in zip(table.rows, zip(*columns, strict=True), strict=True):
            record = dict(zip(names, values, strict=True))
            for key in filter(known.HUB_FILES.fullmatch, names):
                paths = [start + file for file in listed(record[key])]
                record[key] = paths if isinstance(record[key], list) else "".join(paths)
            records.append((row.line, record))
        files += [start + Path(table.name).name] * len(table.rows)
    whole = LabelTable.of_records(str(folder / "*" / Path(parts[0].name).name), records)
    place = whole.headings.index("file_name") if "file_name" in whole.headings else None
    typed = None if parts[0].records is None else whole.records
    return dataclasses.replace(whole, file_column=place, records=typed, files=files)


def cell(value: Any) -> str:
    """Returns a value as a CSV file would hold it."""
    if isinstance(value, str):
        return value.strip()
    return "" if value is None else repr(value) if type(value) in (int, float) else _as_json(value)


def _npy_labels(name: str, data: bytes) -> list[Any]:
    fix = "Save one label for each image, or pass an array for labels=."
    try:
        array = np.load(io.BytesIO(data), allow_pickle=False)
    except (ValueError, EOFError, MemoryError) as error:
        raise DataError(f"{name} cannot be read as an array ({error}). {fix}") from None
    if array.dtype.kind not in "biufUS" or not array.size or array.ndim not in (1, 2):
        raise DataError(f"{name} holds {array.dtype} of shape {array.shape}. {fix}")
    return (array.ravel() if array.size in array.shape else array).tolist()


def _parquet_records(name: str, data: bytes) -> list[dict[str, Any]]:
    arrow, parquet = lazy.optional("pyarrow", "tables"), lazy.optional("pyarrow.parquet", "tables")
    try:
        file = parquet.ParquetFile(arrow.BufferReader(data))
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        check_size(f"{name}, unpacked,", sum(group.total_byte_size for group in groups))
        return file.read(use_threads=False).to_pylist()
    except (arrow.ArrowException, OSError, UnicodeError) as error:
        raise DataError(f"{name} is a damaged Parquet file ({error}). Fetch it again.") from None


def _json_records(name: str, text: str) -> Iterable[tuple[int, dict[str, Any]]]:
    """Returns an object for each row, with its line in JSON Lines and else its place from 1."""
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    first = lines[0][1].strip()
    if len(lines) > 1 and first.startswith("{") and first.endswith("}"):
        return [(number, text_rows.json_record(name, line, number)) for number, line in lines]
    return enumerate(_records(text_rows.json_value(name, text)), 1)


def _records(value: Any) -> list[dict[str, Any]]:
    """Takes a list of objects or of pairs, alone or under "labels"; or an object of pairs."""
    if isinstance(value, dict):
        if table := _coco_records(value) or _pandas_records(value):
            return table
        if isinstance(value.get("labels", ""), list | None):
            value = value["labels"] or []
        else:
            value = [value] if any(map(known.is_file, value)) else list(map(list, value.items()))
    return [item if isinstance(item, dict) else _pair(item) for item in value]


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
    parts = list(value.values())
    if all(isinstance(part, dict) for part in parts):
        if not any(_is_column(name, part.values()) for name, part in value.items()):
            return [{"": key, **row} for key, row in value.items()]
        keys = dict.fromkeys(key for part in parts for key in part)
        return [{"": key} | {name: part.get(key) for name, part in value.items()} for key in keys]
    is_even = all(isinstance(part, list) and len(part) == len(parts[0]) for part in parts)
    if not is_even or any(isinstance(item, list) for item in value.get("labels", ())):
        return []  # StyleGAN has pairs under "labels".
    if parts[1:] and any(_is_column(name, part) for name, part in value.items()):
        return [dict(zip(value, row, strict=True)) for row in zip(*parts, strict=True)]
    return []


def _is_column(name: str, values: Collection[Any]) -> bool:
    are_files = len(values) > 1 and all(has_image_suffix(str(value)) for value in values)
    return are_files or known.is_file(name) or known.label_rank(name) > 0


def _pair(item: Any) -> dict[str, Any]:
    file, label = item if isinstance(item, list) and len(item) == 2 else (item, None)
    if not isinstance(label, list):
        return {"file_name": file, "label": label}
    # StyleGAN's label can be a vector, such as a camera pose, which is not a class.
    is_text = any(isinstance(item, str) for item in label)
    return {"file_name": file, "caption" if is_text else known.CONDITION: label}


def _delimited_table(name: str, text: str, index: ImageIndex, named: set[str]) -> LabelTable:
    lines = io.StringIO(text).readlines()

    def split(lines: list[str], delimiter: str) -> list[Row]:
        if delimiter != _SPACES:
            return list(text_rows.delimited_rows(name, lines, delimiter))
        rows = (Row(n, n, _spaced_cells(line, index)) for n, line in enumerate(lines, 1))
        return [row for row in rows if row.filled]

    def fit(delimiter: str) -> tuple[int, float]:
        rows = [row for line in lines[:_SAMPLE_ROWS] for row in split([line], delimiter)]
        widths = collections.Counter(len(row.cells) for row in rows).most_common(1)
        even = widths[0][1] if widths and widths[0][0] > 1 else 0
        return max(_matches(rows, index), default=0), 0.5 if delimiter == _SPACES else even

    delimiter = max(text_rows.DELIMITERS + _SPACES, key=fit)
    is_spaced = delimiter == _SPACES
    rows = split(lines, delimiter) if is_spaced else _quoted_rows(name, lines, delimiter, index)
    named_rows = (row.cells[1:] and any(_names(c, index) for c in row.cells) for row in rows)
    first = next((place for place, names_one in enumerate(named_rows) if names_one), None)
    if index.paths and first is None and len({tuple(row.cells) for row in rows}) < len(rows):
        # No line names an image and some lines repeat, so each whole line is a class.
        rows = [Row(r.line, r.line, [lines[r.line - 1].strip(text_rows.BLANK)]) for r in rows]
    if max((len(row.filled) for row in rows), default=0) <= 1:
        return LabelTable(name, [""], [row._replace(cells=row.filled) for row in rows])
    headings, rows = _split_header(rows, first, named)
    if is_spaced:
        widths = {len(row.cells) for row in rows if _names(row.cells[0], index)} - {1}
        if len(headings) > max(widths, default=len(headings)):
            headings = []  # These words are a comment, or headings with spaces in them.
        if len(headings) <= 2 and (len(widths) > 1 or (widths and headings)):
            rows = [_in_two(row, lines[row.line - 1]) for row in rows]  # A value has spaces.
    width = max(_usual_width(rows), len(headings))
    if headings and all(headings) and len(headings) == width - 1 and not _has_margin(rows, width):
        headings = ["", *headings]  # R writes no heading above its row names.
    return LabelTable(name, headings + [""] * (width - len(headings)), rows)


def _quoted_rows(name: str, lines: list[str], delimiter: str, index: ImageIndex) -> list[Row]:
    """Splits the lines at a delimiter, and makes sure that quotes enclose only whole cells.

    Many programs write TSV with no quoting at all. So where a quote in such a file cannot be one
    that encloses a cell, all of its quotes are part of the text.
    """
    is_tsv, mark = delimiter == "\t", re.escape(delimiter)
    bare = f'[^{mark}"]*+' if is_tsv else f'(?! *")[^{mark}]*+'
    cell = f'(?: *"(?:[^"]|"")*+" *|{bare})'
    well_formed = re.compile(f"{cell}(?:{mark}{cell})*+")

    def naming(line: str) -> set[int]:
        cells = line.split(delimiter) if delimiter in line else []
        return {place for place, cell in enumerate(cells) if _names(cell.strip(' "\n'), index)}

    def is_odd(row: Row) -> bool:
        first, *more = lines[row.line - 1 : row.last_line]
        if '"' not in first:
            return False
        if not well_formed.fullmatch("".join([first, *more]).rstrip("\n")):
            return bool(more or naming(first))  # What a title does with quotes is of no concern.
        return any(naming(first) & naming(line) for line in more)

    try:
        rows = list(text_rows.delimited_rows(name, lines, delimiter))
        if odd := next(filter(is_odd, rows), None):
            raise DataError(
                f"{name}, line {odd.line}: a cell opens with a quote that does not close at its "
                "end. Put quotes around such a cell, double those within it, and close every quote."
            )
    except DataError:
        if not is_tsv:
            raise
        cells = enumerate(([c.strip() for c in line.split(delimiter)] for line in lines), 1)
        return [Row(n, n, row) for n, row in cells if any(row)]
    return rows


def _in_two(row: Row, line: str) -> Row:
    """Returns a row of words as its first word, and the rest of the line as it is written."""
    rest = (
        line[line.find(row.cells[0]) + len(row.cells[0]) :]
        .removeprefix('"')
        .lstrip(" \t:,;")
        .rstrip()
    )
    return row._replace(cells=[row.cells[0], rest if row.cells[2:] else "".join(row.cells[1:])])


def _spaced_cells(line: str, index: ImageIndex) -> list[str]:
    """Splits a line into words, but keeps a file name at its start whole, and a comment's mark."""
    before, colon, after = line.partition(": ")
    if colon and (has_image_suffix(before) or _names(before.strip(), index)):
        line = f"{before} {after}"
    cells = words(re.sub(r"^[#\s]*#\s*", "#", line))
    end = next((n for n, word in enumerate(cells[:-1]) if has_image_suffix(word)), 0)
    if end and '"' not in line and not (cells[0].isdigit() and _names(cells[end], index)):
        return [line[: line.index(cells[end]) + len(cells[end])].strip(), *cells[end + 1 :]]
    return cells


def _names(cell: str, index: ImageIndex) -> bool:
    return index.find(cell) is not None


def _matches(rows: Iterable[Row], index: ImageIndex) -> list[int]:
    """Counts, for each column, the different images that its cells name."""
    columns = itertools.zip_longest(*(row.cells for row in rows), fillvalue="")
    return [len(set(map(index.find, set(column))) - {None}) for column in columns]


def _usual_width(rows: list[Row]) -> int:
    widths = collections.Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    return max(widths, key=widths.__getitem__, default=1)


def _has_margin(rows: list[Row], width: int) -> bool:
    return not any(any(row.cells[width - 1 :]) for row in rows)


def _split_header(
    rows: list[Row], first: int | None, named: set[str]
) -> tuple[list[str], list[Row]]:
    """Returns the header's cells, if any, and the rows below. `rows[first]` names an image."""
    above = [[cell.lstrip("# ") for cell in row.cells] for row in rows[:first][:_SAMPLE_ROWS]]
    scores = [known.header_score(cells, named) for cells in above]
    if any(scores):
        place = max(range(len(above)), key=lambda n: (scores[n], n))
        return above[place], rows[place + 1 :]
    if rows[0].filled == ["0", "1"] and any(map(has_image_suffix, rows[-1].cells)):
        return rows[0].cells, rows[1:]  # pandas numbers the columns that have no names.
    # With no usual heading, a header is a row of words whose last word occurs once. Titles can
    # look so too, and the last such row is taken, unless rows of data are words as well.
    counts = collections.Counter(cell for row in (rows if above else ()) for cell in set(row.cells))
    wordy = first is None or not re.search(
        r"[\d.]", rows[first].filled[0] + rows[first].filled[-1][0]
    )
    titles = next((place for place, row in enumerate(rows) if row.filled[1:]), 0)
    for place in reversed(range(min(len(above), titles + 1) if wordy else len(above))):
        filled = rows[place].filled
        data = any(meaning.NUMBER.fullmatch(cell) or has_image_suffix(cell) for cell in filled)
        if filled[1:] and counts[filled[-1]] == 1 and not (data or re.search(r"[\d.]", filled[0])):
            return above[place], rows[place + 1 :]
    return [], rows


def _file_column(table: LabelTable, index: ImageIndex, options: Options) -> int | None:
    """Returns the column that names most images. Headings and extensions settle a tie."""
    if len(table.headings) == 1 and not table.headings[0]:
        return None
    hub = list(filter(known.HUB_FILES.fullmatch, table.headings))
    main = [name for name in ("file_name", "image_file_name") if name in hub]
    if main and hub[1:]:
        return table.headings.index(main[0])
    if hub[1:] or (hub and table.records and isinstance(table.records[0].get(hub[0]), list)):
        error = options.error(
            f"{table.name} names several images in a row, under {hub}, and an example has one.",
            {
                f"For an example of each image in {n!r}": options.call.using(file_column=n)
                for n in hub
            },
        )
        raise SeveralImagesError(*error.args)
    sample = table.rows[:: len(table.rows) // _SAMPLE_ROWS + 1]
    counts = _matches(sample, index)
    if 2 * max(counts) <= len(sample) or sum(map(bool, counts)) > 1:  # The sample leaves a doubt.
        counts = _matches(table.rows, index)
    ranks = {
        place: (
            not known.label_rank(heading),
            count,
            any(map(has_image_suffix, table.column(place)[:_SAMPLE_ROWS])),
            known.is_file(heading),
            not known.is_index(heading),
        )
        for place, (heading, count) in enumerate(zip(table.headings, counts, strict=False))
        if count
    }
    best = [place for place in ranks if ranks[place] == max(ranks.values())]
    found = {tuple(map(index.find, table.column(place))) for place in best} if best[1:] else ()
    if len(found) > 1 and len(table.headings) > 2:
        columns = [table.option(place) for place in best]
        raise options.error(
            f"{table.name}: the columns {columns} all name images.",
            {f"To go by {c!r}": options.call.using(file_column=c) for c in columns[:4]},
        )
    return best[0] if best else None
