"""The format of tables of numbers, which gives the fields `features` and `label`.

`numeric_plan.py` finds the layout in the first lines, and pyarrow then parses a block of rows at a
time. docs/tables.md has the rules. Label files share the reader of text in `delimited.py`.
"""

import bisect
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxdata import lazy
from jaxdata.data import storage
from jaxdata.data.columns import chunks
from jaxdata.data.source import Source, replaced
from jaxdata.errors import DataError, one_of, whole_number
from jaxdata.formats import meaning
from jaxdata.formats.meaning import NUMBER
from jaxdata.formats.protocol import Format
from jaxdata.formats.split_names import refuse_split
from jaxdata.formats.table import delimited, headings
from jaxdata.formats.table.delimited import ColumnKey, checked_column, counts_from_one
from jaxdata.formats.table.numeric_plan import TWO_NUMBERS, TablePlan, label_origin
from jaxdata.io.progress import progress
from jaxdata.io.tree import Node
from jaxdata.parallel import ordered_map
from jaxdata.store import cache
from jaxdata.store.array_writer import ArrayWriter

BLOCK = 4 << 20
THREADS = 3
DTYPES = ("uint8", "int8", "uint16", "int16", "int32", "float32")
# pyarrow walks a block once for each column, which is quicker if the block stays in cache.
_CACHED_BYTES = 1 << 20
_MANY_LABELS = 1000
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_OTHER_FORMAT = re.compile(rb"\A\s*[{\[<]|[\x00-\x08]")


def recognises(file: Node) -> bool:
    if not file.is_file():
        return False
    if file.suffix.lower() in (".csv", ".tsv", ".jsonl", ".ndjson"):
        return True
    head = file.read(0, min(file.size, 1 << 20))  # This is enough to get past the longest header.
    return bool(re.search(TWO_NUMBERS.encode(), head)) and not _OTHER_FORMAT.search(head[:4096])


def load(
    file: Node,
    split: str | None,
    *,
    label_column: ColumnKey | None = None,
    dtype: Any = None,
    skip_columns: Sequence[ColumnKey] = (),
    skip_rows: int = 0,
    header: bool | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8",
    numbering: meaning.Numbering,
) -> Source:
    refuse_split(file, split)
    if not isinstance(header, bool | None):
        raise TypeError(f"header must be True or False, found {header!r}.")
    if not isinstance(skip_columns, list | tuple | range):
        raise TypeError(f"skip_columns must be a list such as ['id'], found {skip_columns!r}.")
    if label_column is False and (numbering.classes or numbering.first_label):
        raise DataError("With label_column=False, leave out classes= and first_label=.")
    options = (
        label_column and checked_column("label_column", label_column),
        [checked_column("Each of skip_columns", column) for column in skip_columns],
        whole_number("skip_rows", skip_rows),
        header,
        None if delimiter is None else one_of("delimiter", delimiter, tuple(",;\t| ")),
        None if decimal is None else one_of("decimal", decimal, (".", ",")),
        encoding,
    )
    if dtype is not None:
        dtype = one_of("dtype", dtype if isinstance(dtype, str) else np.dtype(dtype).name, DTYPES)

    def build(out: ArrayWriter) -> None:
        storage.mark_as_source(out, None)
        Parser(TablePlan(file, *options), dtype).write(out)

    key = [file.tree.identity([file]), options, dtype]
    store = cache.cached("table", key, build, inputs=[file])
    source, cells = storage.from_store(store, str(file)), store.meta["cells"]
    if label_column is False:
        return source
    origin = label_origin(file, store.meta["lines"])
    found = numbering.labels(origin, cells, often_from_one=counts_from_one(cells, len(source)))
    labels = found.numbers.astype(np.int32)[source["label"]]
    if found.names is None and numbering.first_label is None:
        meaning.labels(origin, labels)  # Some doubts depend on the number of rows.
    return replaced(source.with_fields(label=labels), class_names=found.names)


class Parser:
    """Reads a table once, into a store of its features and the place of each row's label cell."""

    def __init__(self, plan: TablePlan, dtype: str | None) -> None:
        self._csv = lazy.optional("pyarrow.csv", "tables")
        self._arrow = lazy.optional("pyarrow", "tables")
        self._plan, self._fixed = plan, dtype
        self._dtype = dtype or DTYPES[0]  # The narrowest that holds the features read so far.
        self._low, self._high, self._whole = 0.0, 0.0, True
        self._too_wide: DataError | None = None
        # The different label cells, with their places and the lines where they first occur.
        self._places: dict[str, int] = {}
        self._first_lines: list[int] = []

    def write(self, out: ArrayWriter) -> None:
        """Writes `features` and `label`, and the label `cells` and their `lines` as metadata."""
        self._plan.settle()
        blocks = ordered_map(lambda x: (*x, self._parse(x[0])), self._blocks(), 1, threads=THREADS)
        for lines, numbers, parsed in blocks:
            self._append(out, lines, numbers, parsed)
        if self._too_wide and self._whole:
            raise self._too_wide
        if not out.length("features"):
            raise DataError(f"{self._plan.file} is empty: it has 0 rows. Check it and its header.")
        out.meta.update(cells=list(self._places), lines=self._first_lines)

    def _blocks(self) -> Iterator[tuple[list[str], np.ndarray]]:
        """Yields blocks of the lines that hold a value, with their line numbers."""
        plan, blank = self._plan, delimited.BLANK
        with progress(f"Reading {plan.file.name}", plan.file.size, "B") as bar:
            for first, block in plan.line_blocks(BLOCK):
                above = max(0, plan.first_line - first)
                if kept := [n for n in range(above, len(block)) if block[n].strip(blank)]:
                    as_rows = (self._as_row(block[n], first + n) for n in kept)
                    lines = list(as_rows) if plan.is_json else [block[n] for n in kept]
                    yield lines, np.add(kept, first)
                bar.update(sum(map(len, block)) + len(block))

    def _as_row(self, text: str, line: int) -> str:
        """Rewrites a line of JSON as a comma-separated row, which then gets the same checks."""
        plan, found = self._plan, self._plan.json_cells(text, line)
        if odd := sorted(found.keys() ^ set(plan.names)):
            raise DataError(
                f"{plan.file}, line {line} {'has' if odd[0] in found else 'lacks'} {odd[0]!r}, "
                "unlike the first line. Give every record the same keys, and its lists the same "
                "lengths."
            )

        def cell(value: Any) -> str:
            if isinstance(value, int | float):
                return repr(value + 0)  # Adding 0 turns true and false into 1 and 0.
            return '"' + json.dumps(value, ensure_ascii=False).strip('"').replace('"', '""') + '"'

        return ",".join(cell(found[name]) for name in plan.names)

    def _append(self, out: ArrayWriter, lines: list[str], numbers: np.ndarray, parsed: Any) -> None:
        """Checks the values that `_parse` has found in a block, and writes them."""
        if parsed is None:
            # The first bad line ends the shortest prefix that fails to parse.
            ends = range(1, len(lines))
            row = bisect.bisect(ends, False, key=lambda end: self._parse(lines[:end]) is None)
            raise self._bad_line(numbers[row], lines[row])
        (labels, features), before = parsed, self._dtype
        if labels is not None:
            out.append("label", self._label_places(labels, numbers))
        self._widen(features, numbers)
        if self._dtype != before and out.length("features"):
            earlier = out.take_back("features")
            for rows in chunks(len(earlier), earlier[0].nbytes):
                out.append("features", earlier[rows].astype(self._dtype))
        out.append("features", np.ascontiguousarray(features.astype(self._dtype, copy=False).T))

    def _widen(self, features: np.ndarray, numbers: np.ndarray) -> None:
        """Makes the dtype hold these features `[F, N]` too, or raises if it cannot."""

        def first_bad(good: np.ndarray, fix: str) -> DataError:
            row, place = np.argwhere(~good.T)[0]
            column = self._plan.features[place]
            return self._bad_cell(numbers[row], column, f"{features[place, row]:.15g}", fix)

        low, high = features.min().item(), features.max().item()
        if not -_FLOAT32_MAX <= low <= high <= _FLOAT32_MAX:
            fix = "Features must be finite as float32; write such a number there, or drop the row"
            raise first_bad(abs(features) <= _FLOAT32_MAX, fix)
        self._low, self._high = min(self._low, low), max(self._high, high)
        self._whole &= features.dtype.kind != "f" or bool((features == np.floor(features)).all())
        if self._fixed == "float32" or not (self._fixed or self._whole) or self._too_wide:
            self._dtype = "float32"
            return
        for self._dtype in [self._fixed] if self._fixed else DTYPES[:-1]:  # noqa: B020
            limits = np.iinfo(self._dtype)
            if self._whole and limits.min <= self._low <= self._high <= limits.max:
                return
        good = (features >= limits.min) & (features <= limits.max) & (features % 1 == 0)
        error = first_bad(good, f"That does not fit {limits.dtype}; pass a wider dtype=")
        if self._fixed:
            raise error
        self._dtype, self._too_wide = "float32", error  # A later fraction would allow float32.

    def _label_places(self, column: Any, numbers: np.ndarray) -> np.ndarray:
        """Returns the place of each of a block's label cells among the different ones."""
        is_first, column = not self._places, column.dictionary_encode()
        codes = column.indices.to_numpy()
        cells = [cell.strip().strip('"') for cell in column.dictionary.to_pylist()]
        _, rows, counts = np.unique(codes, return_index=True, return_counts=True)
        for cell, row, count in zip(cells, rows, counts, strict=True):
            # "average" is a class if it comes again, as it does beside "good" and "poor".
            is_mean = cell.lower() in ("mean", "average") and count < 2 and cell not in self._places
            if "\ufffd" in cell or is_mean or headings.is_sum(cell):
                fix = "Check encoding=" if "\ufffd" in cell else "Remove this summary of the rows"
                raise self._bad_cell(numbers[row], self._plan.label or 0, repr(cell[:40]), fix)
            if cell not in self._places:
                self._places[cell] = len(self._places)
                self._first_lines.append(int(numbers[row]))
        if is_first and len(cells) > _MANY_LABELS and all(map(NUMBER.fullmatch, cells)):
            # A column of scores would otherwise fill the memory before it is refused.
            meaning.labels(label_origin(self._plan.file, self._first_lines), list(self._places))
        return np.array([self._places[cell] for cell in cells], np.int32)[codes]

    def _parse(self, lines: list[str]) -> tuple[Any, np.ndarray] | None:
        """Returns the label cells and the features `[F, N]`, or None if a line is not numbers."""
        plan, arrow, csv = self._plan, self._arrow, self._csv
        text = "\n".join([*lines, ""]).encode(errors="replace")
        # Small integers are quicker to check than floats, but pyarrow takes 0x10 for one.
        is_plain = not any(mark.encode() in text for mark in f"{plan.decimal}xX")
        integers = ("uint8", "int16") if self._dtype == "uint8" else ("int16",)
        reading = csv.ReadOptions(
            column_names=list(map(str, range(len(plan.names)))),
            block_size=max(_CACHED_BYTES, 4 * max(map(len, lines)) + 1),  # A line must fit.
            use_threads=False,
        )
        parsing = csv.ParseOptions(delimiter=plan.delimiter, quote_char=b'"' in text and '"')
        texts = {str(c): "string" for c in (plan.label, *plan.margins) if c is not None}
        for kind in (*integers, "float64") if is_plain else ("float64",):
            types = dict.fromkeys(map(str, plan.features), arrow.type_for_alias(kind)) | texts
            converting = csv.ConvertOptions(
                column_types=types,
                include_columns=list(types),
                null_values=[],
                decimal_point=plan.decimal,
            )
            try:
                table = csv.read_csv(arrow.BufferReader(text), reading, parsing, converting)
            except arrow.ArrowInvalid:
                continue
            in_margins = "".join(x for c in plan.margins for x in table[str(c)].to_pylist())
            if in_margins.strip() or len(table) != len(lines):
                break
            labels = None if plan.label is None else table[str(plan.label)].combine_chunks()
            return labels, np.stack([x.to_numpy() for x in table.columns[: len(plan.features)]])
        return None

    def _bad_line(self, number: int, line: str) -> DataError:
        plan = self._plan
        cells = next(delimited.split(plan.file, [line], plan.delimiter or ",", number - 1)).cells
        if len(cells) != len(plan.names):
            return DataError(
                f"{plan.file}, line {number} has {len(cells)} cells, but the table has "
                f"{len(plan.names)} columns; it starts with {line[:40]!r}. Correct or remove it."
            )
        for column in sorted((*plan.features, *plan.margins)):
            cell, mark = cells[column], "," if plan.decimal == "." else "."
            if column in plan.margins:
                fix = cell and "The first rows leave this column empty; fill them in, or empty it"
            elif not NUMBER.fullmatch(cell):
                fix = "Write a number with no unit or thousands separator, or pass skip_columns="
            else:
                fix = f"If {mark!r} is the decimal mark of the whole file, pass decimal={mark!r}"
                fix = fix if mark in cell else ""
            if fix:
                return self._bad_cell(number, column, repr(cell[:40]) if cell else "nothing", fix)
        return DataError(
            f"{plan.file}, line {number} cannot be read: {line[:40]!r}. Here and on the line "
            "above, close every quote on the line that opens it."
        )

    def _bad_cell(self, number: int, column: int, found: str, fix: str) -> DataError:
        name = self._plan.names[column]
        where = f"line {number}, column {column + 1}" + (f" ({name[:40]!r})" if name else "")
        return DataError(f"{self._plan.file}, {where} holds {found}. {fix}.")


FORMAT = Format("table", recognises, load, rank=95)
