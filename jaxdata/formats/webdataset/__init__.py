"""Tar shards, as WebDataset and img2dataset write them, and ImageNet's tar of tars."""

import os
from collections.abc import Sequence
from pathlib import Path

from jaxdata.data.source import Source, noted
from jaxdata.formats.discovery import folders, shards, sniff
from jaxdata.formats.indexing import finding, opening, scanning
from jaxdata.formats.meaning import Numbering
from jaxdata.formats.protocol import USUAL, Format
from jaxdata.formats.readers import archive
from jaxdata.formats.readers.checking import Checking
from jaxdata.formats.webdataset.selection import Selection


def recognises(path: Path) -> bool:
    if not path.is_dir():
        return archive.is_tar(path)
    return bool(shards.names_in(path, archive.SUFFIXES)) and not folders.has_images_below(path)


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
    index: str | os.PathLike[str] | None = None,
) -> Source:
    split, files = shards.of_split(paths, split, _files)
    title = sniff.title(files)
    masks, further = scanning.checked_masks(title, masks, fields)
    reader = Selection(image_key, label_key, further, masks)
    found = finding.index_of(title, files, reader, checking, index)
    return noted(opening.source_of(found, numbering), split=split)


def _files(folder: Path) -> list[Path]:
    return shards.find(folder, archive.SUFFIXES)


FORMAT = Format(
    "webdataset", recognises, load, rank=40, joins_paths=True, streams=True, has_index=True
)
