"""Rewrites the records of a JSON Lines table as comma-separated rows, for the same checks."""

import json
from pathlib import Path
from typing import Any

from jaxdata.errors import DataError
from jaxdata.formats import meaning
from jaxdata.formats.readers import text_rows
from jaxdata.formats.table.head import label_origin


def cells(path: Path, text: str, line: int) -> dict[str, Any]:
    """Returns one record's values by column. A list `x` gives the columns `x[0]`, `x[1]`, ..."""
    found: dict[str, Any] = {}
    for key, value in meaning.flattened(text_rows.json_record(path, text, line)).items():
        if isinstance(value, list) and key.lower() in ("label", "labels"):  # A one-hot row.
            found[key] = meaning.label_cell(label_origin(path, [line]), 0, value)
        elif isinstance(value, list):
            found |= {f"{key}[{place}]": item for place, item in enumerate(value)}
        else:
            found[key] = value
    return found


def as_delimited(path: Path, text: str, line: int, names: list[str]) -> str:
    """Returns one record as a comma-separated row, with its values in the order of `names`."""
    found = cells(path, text, line)
    if odd := sorted(found.keys() ^ set(names)):
        raise DataError(
            f"{path}, line {line} {'has' if odd[0] in found else 'lacks'} {odd[0]!r}, unlike the "
            "first line. Give every record the same keys, and its lists the same lengths."
        )
    return ",".join(_cell(found[name]) for name in names)


def _cell(value: Any) -> str:
    if isinstance(value, int | float):
        return repr(value + 0)  # Adding 0 turns true and false into 1 and 0.
    return '"' + json.dumps(value, ensure_ascii=False).strip('"').replace('"', '""') + '"'
