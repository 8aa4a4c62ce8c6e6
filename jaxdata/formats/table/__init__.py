"""Tables: the one reader of delimited text, label files, and the format of tables of numbers.

That format gives the fields `features` and `label`. docs/tables.md has its rules.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdata.data import storage
from jaxdata.data.source import Source, replaced
from jaxdata.errors import DataError, one_of, whole_number
from jaxdata.formats import meaning
from jaxdata.formats.protocol import Format
from jaxdata.formats.split_names import refuse_split
from jaxdata.formats.table.delimited import ColumnKey, checked_column, counts_from_one
from jaxdata.formats.table.numeric_plan import TWO_NUMBERS, LabelColumn, TablePlan
from jaxdata.formats.table.parsing import DTYPES, Parser
from jaxdata.io.tree import Node
from jaxdata.store import cache
from jaxdata.store.array_writer import ArrayWriter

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
    origin = LabelColumn.of(file, store.meta["lines"])
    found = numbering.labels(origin, cells, often_from_one=counts_from_one(cells, len(source)))
    labels = found.numbers.astype(np.int32)[source["label"]]
    if found.names is None and numbering.first_label is None:
        meaning.labels(origin, labels)  # Some doubts depend on the number of rows.
    return replaced(source.with_fields(label=labels), class_names=found.names)


FORMAT = Format("table", recognises, load, rank=95)
