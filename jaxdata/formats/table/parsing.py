"""Parses a text table's rows with pyarrow, a block at a time, and names the first bad one."""

import bisect
import collections
import re
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from jaxdata import lazy
from jaxdata.errors import DataError
from jaxdata.formats import meaning
from jaxdata.formats.meaning import NUMBER
from jaxdata.formats.readers.text_rows import BLANK, delimited_rows
from jaxdata.formats.table import json_lines
from jaxdata.formats.table.head import label_origin, line_blocks
from jaxdata.formats.table.table_layout import Layout
from jaxdata.io.progress import progress

BLOCK = 4 << 20
THREADS = 3
# pyarrow walks a block once for each column, which is quicker if the block stays in cache.
_CACHED_BYTES = 1 << 20
_INTEGERS = ("uint8", "int8", "uint16", "int16", "int32")
_MANY_LABELS = 1000
DTYPES = (*_INTEGERS, "float32")
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Parser:
    """Reads a table once.

    Attributes:
      dtype: The narrowest that holds the features read so far.
      places: The different cells of the label column, each with its place in the order of reading.
      first_lines: The line on which each of those first occurs.
    """

    def __init__(self, layout: Layout, dtype: str | None) -> None:
        self._layout = layout
        self._fixed = dtype
        self.places: dict[str, int] = {}
        self.first_lines: list[int] = []
        self._low, self._high, self._whole = 0.0, 0.0, True
        self._too_wide: DataError | None = None
        self._csv = lazy.optional("pyarrow.csv", "tables")
        self._arrow = lazy.optional("pyarrow", "tables")

    @property
    def dtype(self) -> str:
        return self._fixed or _narrowest(self._low, self._high, self._whole) or "float32"

    def blocks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields each block's features `[N, F]`, in a dtype that holds them, and `places` `[N]`."""
        ahead: collections.deque[tuple[list[str], np.ndarray, Future]] = collections.deque()
        with ThreadPoolExecutor(THREADS) as pool:
            for lines, numbers in self._lines():
                ahead.append((lines, numbers, pool.submit(self._parse, lines)))
                if len(ahead) > THREADS:
                    yield self._checked(*ahead.popleft())
            while ahead:
                yield self._checked(*ahead.popleft())
        if self._too_wide and self._whole:
            raise self._too_wide

    def _lines(self) -> Iterator[tuple[list[str], np.ndarray]]:
        """Yields blocks of the lines that hold a value, with their line numbers."""
        layout = self._layout
        with progress(f"Reading {layout.path.name}", layout.path.stat().st_size, "B") as bar:
            for first, block in line_blocks(layout.path, layout.encoding, BLOCK):
                above = max(0, layout.first_line - first)
                places = [i for i in range(above, len(block)) if block[i].strip(BLANK)]
                lines = [block[i] for i in places]
                if layout.is_json:
                    lines = [
                        json_lines.as_delimited(layout.path, block[i], first + i, layout.names)
                        for i in places
                    ]
                if lines:
                    yield lines, np.add(places, first)
                bar.update(sum(map(len, block)) + len(block))

    def _checked(
        self, lines: list[str], numbers: np.ndarray, parsing: Future
    ) -> tuple[np.ndarray, np.ndarray]:
        """Waits for a block, checks its values, and returns its features and labels."""

        def first_bad(good: np.ndarray, values: np.ndarray, fix: str) -> DataError:
            row, place = np.argwhere(~good.T)[0]
            column = self._layout.features[place]
            return self._bad_cell(numbers[row], column, f"{values[place, row]:.15g}", fix)

        if (parsed := parsing.result()) is None:
            # The first bad line ends the shortest prefix that fails to parse.
            ends = range(1, len(lines))
            row = bisect.bisect(ends, False, key=lambda end: self._parse(lines[:end]) is None)
            raise self._bad_line(numbers[row], lines[row])
        labels, features = self._places(parsed[0], numbers), parsed[1]
        low, high = features.min().item(), features.max().item()
        whole = features.dtype.kind != "f" or bool((features == np.floor(features)).all())
        if not -_FLOAT32_MAX <= low <= high <= _FLOAT32_MAX:
            fix = "Features must be finite as float32; write such a number there, or drop the row"
            raise first_bad(abs(features) <= _FLOAT32_MAX, features, fix)
        dtype = _narrowest(low, high, whole)
        if self._fixed != "float32" and (self._fixed or dtype is None):
            limits = np.iinfo(self._fixed or "int32")
            good = (features >= limits.min) & (features <= limits.max)
            good &= whole or features == np.floor(features)
            if not good.all():
                fix = f"That does not fit {limits.dtype}; pass a wider dtype=, up to 'float32'"
                error = first_bad(good, features, fix)
                if self._fixed:
                    raise error
                self._too_wide = self._too_wide or error  # A later fraction allows float32.
        self._low, self._high = min(self._low, low), max(self._high, high)
        self._whole &= whole
        return np.ascontiguousarray(features.astype(dtype or "float32", copy=False).T), labels

    def _places(self, column: Any, numbers: np.ndarray) -> np.ndarray:
        """Returns the place of each of a block's label cells among the different ones."""
        if self._layout.label is None:
            return np.zeros(0, np.int32)
        is_first, path = not self.places, self._layout.path
        column = column.dictionary_encode()
        codes, cells = column.indices.to_numpy(), column.dictionary.to_pylist()
        cells = [cell.strip().strip('"') for cell in cells]
        for cell, row in zip(cells, np.unique(codes, return_index=True)[1], strict=True):
            if "\ufffd" in cell or re.fullmatch(r"(grand |sub)?total|sum|mean|average", cell, re.I):
                fix = "Check encoding=" if "\ufffd" in cell else "Remove this summary of the rows"
                raise self._bad_cell(numbers[row], self._layout.label, repr(cell[:40]), fix)
            if cell not in self.places:
                self.places[cell] = len(self.places)
                self.first_lines.append(int(numbers[row]))
        if is_first and len(cells) > _MANY_LABELS and all(map(NUMBER.fullmatch, cells)):
            # A column of scores would otherwise fill the memory before it is refused.
            meaning.labels(label_origin(path, self.first_lines), list(self.places))
        return np.array([self.places[cell] for cell in cells], np.int32)[codes]

    def _parse(self, lines: list[str]) -> tuple[Any, np.ndarray] | None:
        """Returns the label cells and the features `[F, N]`, or None if a line is not numbers."""
        text = "\n".join([*lines, ""]).encode(errors="replace")
        # Small integers are quicker to check than floats, but pyarrow takes 0x10 for one.
        plain = not any(mark in text for mark in (self._layout.decimal.encode(), b"x", b"X"))
        longest = max(map(len, lines), default=0)
        integers = ("uint8", "int16") if self.dtype == "uint8" else ("int16",)
        for kind in (*integers, "float64") if plain else ("float64",):
            try:
                labels, values = self._parse_as(text, kind, longest)
            except self._arrow.ArrowInvalid:
                continue
            return (labels, values) if values.shape[1] == len(lines) else None
        return None

    def _parse_as(self, text: bytes, kind: str, longest: int) -> tuple[Any, np.ndarray]:
        layout, arrow = self._layout, self._arrow
        wanted = [str(column) for column in layout.features]
        types = dict.fromkeys(wanted, arrow.type_for_alias(kind))
        types |= {str(c): arrow.string() for c in (layout.label, *layout.margins) if c is not None}
        table = self._csv.read_csv(
            arrow.BufferReader(text),
            self._csv.ReadOptions(
                column_names=list(map(str, range(len(layout.names)))),
                block_size=max(_CACHED_BYTES, 4 * longest + 1),  # A line must fit.
                use_threads=False,
            ),
            self._csv.ParseOptions(
                delimiter=layout.delimiter, quote_char='"' if b'"' in text else False
            ),
            self._csv.ConvertOptions(
                column_types=types,
                include_columns=list(types),
                null_values=[],
                decimal_point=layout.decimal,
            ),
        )
        if any("".join(table[str(c)].to_pylist()).strip() for c in layout.margins):
            raise arrow.ArrowInvalid("a value in an empty column")
        labels = None if layout.label is None else table[str(layout.label)].combine_chunks()
        return labels, np.stack([column.to_numpy() for column in table.columns[: len(wanted)]])

    def _bad_line(self, number: int, line: str) -> DataError:
        layout = self._layout
        where = f"{layout.path}, line {number}"
        cells = next(delimited_rows(layout.path, [line], layout.delimiter, number - 1)).cells
        if len(cells) != len(layout.names):
            title = f", or pass skip_rows={number}" if number == layout.first_line else ""
            return DataError(
                f"{where} has {len(cells)} cells, but the table has {len(layout.names)} columns; "
                f"it starts with {line[:40]!r}. Correct or remove it{title}."
            )
        for column in sorted((*layout.features, *layout.margins)):
            cell = cells[column]
            if column in layout.margins:
                fix = cell and "The first rows leave this column empty; fill them in, or empty it"
            elif not NUMBER.fullmatch(cell):
                fix = "Write a number with no unit or thousands separator, or pass skip_columns="
            elif (mark := "," if layout.decimal == "." else ".") in cell:
                fix = f"If {mark!r} is the decimal mark of the whole file, pass decimal={mark!r}"
            else:
                fix = ""
            if fix:
                return self._bad_cell(number, column, repr(cell[:40]) if cell else "nothing", fix)
        return DataError(
            f"{where} cannot be read: {line[:40]!r}. Close each quote on the line that opens it, "
            "here and on the line above."
        )

    def _bad_cell(self, number: int, column: int, found: str, fix: str) -> DataError:
        name = self._layout.names[column]
        where = f"line {number}, column {column + 1}" + (f" ({name[:40]!r})" if name else "")
        return DataError(f"{self._layout.path}, {where} holds {found}. {fix}.")


def _narrowest(low: float, high: float, whole: bool) -> str | None:
    """Returns the smallest dtype for this range, or None past int32, JAX's widest by default."""
    if not whole:
        return "float32"
    return next((d for d in _INTEGERS if np.iinfo(d).min <= low <= high <= np.iinfo(d).max), None)
