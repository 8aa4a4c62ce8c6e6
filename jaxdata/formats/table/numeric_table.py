"""CSV, TSV and JSON Lines tables of numbers, as the fields `features` and `label`.

docs/tables.md gives the rules.
"""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxdata.data import saved
from jaxdata.data.columns import chunks
from jaxdata.data.source import Source, replaced
from jaxdata.errors import DataError, one_of, whole_number
from jaxdata.formats import meaning
from jaxdata.formats.discovery.split_names import refuse_split
from jaxdata.formats.readers.text_rows import Column, checked_column, counts_from_one
from jaxdata.formats.table.parsing import DTYPES, Parser, label_origin
from jaxdata.formats.table.table_layout import Options, find_layout
from jaxdata.store import cache
from jaxdata.store.writer import Writer

_TWO_NUMBERS = re.compile(rb'\d"? *[,;\t|] *"?[-+.]*\d')
_OTHER_FORMAT = re.compile(rb"\A\s*[{\[<]|[\x00-\x08]")


def recognises(path: Path) -> bool:
    if not path.is_file():
        return False
    if path.suffix.lower() in (".csv", ".tsv", ".jsonl", ".ndjson"):
        return True
    with open(path, "rb") as file:
        head = file.read(1 << 20)  # Enough to get past the longest header.
    return bool(_TWO_NUMBERS.search(head)) and not _OTHER_FORMAT.search(head[:4096])


def load(
    path: Path,
    split: str | None,
    *,
    label_column: Column | None = None,
    dtype: Any = None,
    skip_columns: Sequence[Column] = (),
    skip_rows: int = 0,
    header: bool | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8",
    numbering: meaning.Numbering,
) -> Source:
    refuse_split(path, split)
    if not isinstance(header, bool | None):
        raise TypeError(f"header must be True or False, found {header!r}.")
    if not isinstance(skip_columns, list | tuple | range):
        raise TypeError(f"skip_columns must be a list such as ['id'], found {skip_columns!r}.")
    options = Options(
        label_column=label_column and checked_column("label_column", label_column),
        skip_columns=[checked_column("Each of skip_columns", column) for column in skip_columns],
        skip_rows=whole_number("skip_rows", skip_rows),
        header=header,
        delimiter=None if delimiter is None else one_of("delimiter", delimiter, tuple(",;\t| ")),
        decimal=None if decimal is None else one_of("decimal", decimal, (".", ",")),
        encoding=encoding,
    )
    if dtype is not None:
        dtype = one_of("dtype", dtype if isinstance(dtype, str) else np.dtype(dtype).name, DTYPES)

    def build(out: Writer) -> None:
        saved.describe(out, None)
        _write(out, Parser(find_layout(path, options), dtype))
        if not out.length("features"):
            raise DataError(f"{path} is empty: it has 0 rows. Check the file and its header.")

    key = [cache.identity([path]), dataclasses.asdict(options), dtype, {"labels": "cells"}]
    store = cache.cached("table", key, build)
    source, cells = saved.from_store(store, str(path)), store.meta["cells"]
    if label_column is False:
        if numbering.classes or numbering.first_label:
            raise DataError("With label_column=False, leave out classes= and first_label=.")
        return source
    origin = label_origin(path, store.meta["lines"])
    found = numbering.labels(origin, cells, often_from_one=counts_from_one(cells, len(source)))
    labels = found.numbers.astype(np.int32)[source["label"]]
    if found.names is None and numbering.first_label is None:
        meaning.labels(origin, labels)  # Some doubts depend on the number of rows.
    return replaced(source.with_fields(label=labels), class_names=found.names)


def _write(out: Writer, parser: Parser) -> None:
    """Writes the features, and each label as its place among the different label cells."""
    dtype = None
    for features, labels in parser.blocks():
        if dtype and dtype != parser.dtype:  # These rows need a wider dtype than those before.
            earlier = out.take_back("features")
            for rows in chunks(len(earlier), earlier[0].nbytes):
                out.append("features", earlier[rows].astype(parser.dtype))
        dtype = parser.dtype
        if len(labels):
            out.append("label", labels)
        out.append("features", features.astype(dtype, copy=False))
    out.meta.update(cells=list(parser.places), lines=parser.first_lines)
