"""Parquet files, such as Hugging Face's and img2dataset's, which are copied once into the cache."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path

from jaxdata.data.source import Source
from jaxdata.formats import shards
from jaxdata.formats.checking import Checking
from jaxdata.formats.discovery import folders, sniff
from jaxdata.formats.meaning import Numbering
from jaxdata.formats.parquet import reading
from jaxdata.formats.protocol import Format, Keys

_SUFFIXES = (".parquet",)


def recognises(path: Path) -> bool:
    if not path.is_dir():
        return path.suffix.lower() in _SUFFIXES or sniff.head(path).startswith(b"PAR1")
    if not (files := shards.names_in(path, _SUFFIXES)):
        return False
    # Numbered files are always shards. Others may be notes in a folder of images.
    if any(re.search(r"(^|-)\d+(-|$)", Path(file).stem) for file in files):
        return True
    are_notes = all(Path(file).stem.lower() == "metadata" for file in files)
    return not ((are_notes and folders.has_images(path)) or folders.has_images_below(path))


def load(
    paths: Sequence[Path],
    split: str | None,
    *,
    keys: Keys,
    numbering: Numbering,
    checking: Checking,
) -> Source:
    of_split = functools.partial(shards.of_split, paths, inside=_SUFFIXES)
    return reading.source_of(reading.parquet_file, of_split, split, keys, numbering, checking)


FORMAT = Format("parquet", recognises, load, rank=35, joins_paths=True)
