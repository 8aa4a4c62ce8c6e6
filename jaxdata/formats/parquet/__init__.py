"""Parquet files, such as Hugging Face's and img2dataset's, which are read in place."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxdata.codecs import images
from jaxdata.data.source import Source
from jaxdata.errors import DataError
from jaxdata.formats import shards
from jaxdata.formats.checking import Checking
from jaxdata.formats.meaning import Numbering
from jaxdata.formats.parquet import cells, reading
from jaxdata.formats.parquet.row_groups import Parquet
from jaxdata.formats.protocol import Format, Keys
from jaxdata.io.tree import Node

_SUFFIXES = (".parquet",)
_MOST_PICTURES = 32


def recognises(path: Node) -> bool:
    if not path.is_dir():
        return path.suffix.lower() in _SUFFIXES or path.head().startswith(b"PAR1")
    if not (files := shards.names_in(path, _SUFFIXES)):
        return False
    # Numbered files are always shards. Others may be notes in a folder of images.
    if any(re.search(r"(^|-)\d+(-|$)", Path(file).stem) for file in files):
        return True
    are_notes = all(Path(file).stem.lower() == "metadata" for file in files)
    if are_notes and any(child.name.lower().endswith(images.SUFFIXES) for child in path.scan()):
        return False
    if shards.first_in(path, _SUFFIXES):
        return True
    # A few loose images only illustrate files that hold images themselves.
    return not are_notes and _embeds(path / min(files)) and len(path.glob("*/*")) <= _MOST_PICTURES


def _embeds(file: Node) -> bool:
    """Whether a file has Hugging Face's images."""
    try:
        schema = Parquet.of(Keys()).schema_of(file)
    except (DataError, ImportError):
        return False
    return any(cells.is_image(kind) for _, kind in cells.leaves(schema))


def load(
    paths: Sequence[Node],
    split: str | None,
    *,
    keys: Keys,
    numbering: Numbering,
    checking: Checking,
    index: Any = None,
) -> Source:
    of_split = functools.partial(shards.of_split, paths, inside=_SUFFIXES)
    return reading.source_of(Parquet.of(keys), of_split, split, keys, numbering, checking, index)


FORMAT = Format("parquet", recognises, load, rank=35, joins_paths=True, has_index=True)
