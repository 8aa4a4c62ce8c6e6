"""Pickles of a dict of arrays. Nothing that a pickle names is ever run."""

import contextlib
import re
from pathlib import Path
from typing import Any

import numpy as np

from jaxdata.errors import DataError
from jaxdata.formats.arrays.copied import CopiedArrays
from jaxdata.formats.arrays.keyed import Keyed
from jaxdata.formats.discovery import sniff
from jaxdata.formats.protocol import Format
from jaxdata.formats.readers import unpickle

# A protocol from 2 on, and then the start of a frame, dict, list, tuple or class name.
_START = re.compile(rb"\x80[\x02-\x05][\x95}\](c]")
_SCALARS = (int, float, str, bytes, type(None))


def recognises(path: Path) -> bool:
    named = path.is_file() and path.suffix.lower() in (".pkl", ".pickle")
    return named or bool(_START.match(sniff.head(path)))


def _read_all(path: Path) -> dict[str, Any]:
    content = unpickle.plain(unpickle.unpickle_file(path))
    if isinstance(content, np.ndarray):
        content = (content,)
    if isinstance(content, tuple):  # These get the names that `np.savez` would give them.
        content = {f"arr_{number}": value for number, value in enumerate(content)}
    if not isinstance(content, dict):
        raise DataError(
            f"{path} holds a {type(content).__name__}, not a dict of arrays. Read it yourself, "
            "and pass its arrays to jd.from_arrays."
        )
    named = ((unpickle.text(k), v) for k, v in content.items() if isinstance(k, str | bytes))
    return {key: _rows(f"{path}: {key!r}", unpickle.plain(value)) for key, value in named}


def _rows(name: str, value: Any) -> Any:
    """Turns a value into an array of numbers, a list of other rows, or None if it has no rows."""
    if isinstance(value, np.ndarray):
        return value.tolist() if value.dtype.kind in "US" and value.ndim else value
    if not isinstance(value, list | tuple):
        return None
    rows = [unpickle.plain(row) for row in value]
    # A pickle can list one object many times, so the file's size does not bound this one.
    unpickle.require_memory(name, sum(map(_size, rows)))
    lists = (row for row in rows if isinstance(row, list | tuple))
    if not all(isinstance(row, (*_SCALARS, list, tuple, np.ndarray)) for row in rows) or not all(
        isinstance(item, int | float) for row in lists for item in row
    ):
        return None
    if not any(isinstance(row, str | bytes | None) for row in rows):
        with contextlib.suppress(ValueError):  # Rows of different lengths stay a list.
            return np.array(rows)
    return rows


def _size(row: Any) -> int:
    if isinstance(row, np.ndarray):
        return row.nbytes
    return 8 * len(row) if isinstance(row, list | tuple | str | bytes) else 8


_KEYED = Keyed(lambda path: contextlib.nullcontext(CopiedArrays("pickle", path, _read_all)))
FORMAT = Format("pickle", recognises, _KEYED.load, rank=45, joins_paths=True)
