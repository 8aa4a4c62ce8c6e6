"""Parquet files, such as Hugging Face's and img2dataset's, which are read in place."""

import re
from pathlib import Path

from jaxdata.codecs import images
from jaxdata.errors import DataError
from jaxdata.formats import shards
from jaxdata.formats.parquet import reading
from jaxdata.formats.parquet.row_groups import Parquet
from jaxdata.formats.protocol import Keys
from jaxdata.io.tree import Node

_MOST_PICTURES = 32


def recognises(path: Node) -> bool:
    if not path.is_dir():
        return path.suffix.lower() in Parquet.ENDINGS or path.head().startswith(b"PAR1")
    if not (files := shards.names_in(path, Parquet.ENDINGS)):
        return False
    # Numbered files are always shards. Others may be notes in a folder of images.
    if any(re.search(r"(^|-)\d+(-|$)", Path(file).stem) for file in files):
        return True
    are_notes = all(Path(file).stem.lower() == "metadata" for file in files)
    if are_notes and any(child.name.lower().endswith(images.SUFFIXES) for child in path.scan()):
        return False
    if shards.first_in(path, Parquet.ENDINGS):
        return True
    # A few loose images only illustrate files that hold images themselves.
    return not are_notes and _embeds(path / min(files)) and len(path.glob("*/*")) <= _MOST_PICTURES


def _embeds(file: Node) -> bool:
    """Whether a file has Hugging Face's images."""
    try:
        schema = Parquet(Keys()).schema_of(file)
    except (DataError, ImportError):
        return False
    return any(reading.is_image(kind) for _, kind in reading.leaves(schema))


FORMAT = Parquet.format("parquet", recognises, rank=35)
