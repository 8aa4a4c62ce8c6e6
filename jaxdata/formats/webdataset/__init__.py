"""Tar shards, as WebDataset and img2dataset write them, and ImageNet's tar of tars."""

import os
from collections.abc import Sequence
from pathlib import Path

from jaxdata.data.source import Source, noted
from jaxdata.formats import boxes, shards, tars
from jaxdata.formats.checking import Checking
from jaxdata.formats.discovery import folders, sniff
from jaxdata.formats.indexing import finding, opening
from jaxdata.formats.meaning import Numbering
from jaxdata.formats.protocol import Format, Keys
from jaxdata.formats.webdataset.selection import Selection


def recognises(path: Path) -> bool:
    if not path.is_dir():
        return tars.is_tar(path)
    return bool(shards.names_in(path, tars.SUFFIXES)) and not folders.has_images_below(path)


def load(
    paths: Sequence[Path],
    split: str | None,
    *,
    keys: Keys,
    numbering: Numbering,
    checking: Checking,
    index: str | os.PathLike[str] | None = None,
) -> Source:
    split, files = shards.of_split(paths, split, tars.SUFFIXES)
    found = finding.index_of(sniff.title(files), files, Selection.of(keys), checking, index)
    source = boxes.judged(opening.source_of(found, numbering), keys.boxes or (), keys.boxes)
    return noted(source, split=split)


FORMAT = Format(
    "webdataset", recognises, load, rank=40, joins_paths=True, streams=True, has_index=True
)
