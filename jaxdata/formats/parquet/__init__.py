"""Parquet files, such as Hugging Face's and img2dataset's, which are copied once into the cache."""

import re
from collections.abc import Sequence
from pathlib import Path

from jaxdata.data.source import Source
from jaxdata.formats.discovery import folders, shards, sniff
from jaxdata.formats.indexing import scanning
from jaxdata.formats.meaning import Numbering
from jaxdata.formats.parquet import reading
from jaxdata.formats.protocol import USUAL, Format
from jaxdata.formats.readers.checking import Checking


def recognises(path: Path) -> bool:
    if path.is_dir():
        files = shards.names_in(path, (".parquet",))
        return bool(files) and not _describe_images(path, files)
    return path.suffix.lower() == ".parquet" or sniff.head(path).startswith(b"PAR1")


def load(
    paths: Sequence[Path],
    split: str | None,
    *,
    image_key: str | None = USUAL,
    label_key: str | None = USUAL,
    fields: Sequence[str] | None = None,
    masks: Sequence[str] | None = None,
    numbering: Numbering,
    checking: Checking,
) -> Source:
    masks, further = scanning.checked_masks(sniff.title(paths), masks, fields)
    reader = reading.Selection(reading.parquet_file, image_key, label_key, further, masks)
    return reading.source_of(
        lambda name: shards.of_split(paths, name, _files), split, reader, numbering, checking
    )


def _files(folder: Path) -> list[Path]:
    return shards.find(folder, (".parquet",))


def _describe_images(folder: Path, files: list[str]) -> bool:
    """Whether the files are notes in a folder of images. Numbered ones are always shards."""
    if any(re.search(r"(^|-)\d+(-|$)", Path(file).stem) for file in files):
        return False
    notes = all(Path(file).stem.lower() == "metadata" for file in files)
    return (notes and folders.has_images(folder)) or folders.has_images_below(folder)


FORMAT = Format("parquet", recognises, load, rank=35, joins_paths=True)
