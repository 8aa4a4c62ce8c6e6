"""TFRecord and ArrayRecord files of tf.train.Example records, which are read in place."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxdata.data.columns import Column
from jaxdata.data.ragged import Ragged
from jaxdata.data.source import Source, noted
from jaxdata.errors import warn_once
from jaxdata.formats.discovery import folders, shards, sniff
from jaxdata.formats.indexing import finding, opening, scanning
from jaxdata.formats.protocol import USUAL, Format
from jaxdata.formats.readers import examples, record_files
from jaxdata.formats.readers.checking import Checking
from jaxdata.formats.tf_examples.selection import Selection, is_of_objects
from jaxdata.storage import data_files

_NAME = re.compile(r"(\.(tfrecords?|tfrec|records?|array_?record)(-\d+)?|-\d+-of-\d+)(\.gz)?$")


def recognises(path: Path) -> bool:
    if path.is_dir():
        files = _files(path)
        return bool(files) and recognises(files[0]) and not folders.has_images_below(path)
    if not path.is_file():
        return False
    file = data_files.of(path)
    # A writer leaves a shard empty if it has no records for it.
    return bool(record_files.kind_of(file) if file.size else _NAME.search(path.name.lower()))


def load(
    paths: Sequence[Path],
    split: str | None,
    *,
    image_key: str | None = USUAL,
    label_key: str | None = USUAL,
    fields: Sequence[str] | None = None,
    masks: Sequence[str] | None = None,
    first_label: int | None = None,
    checking: Checking,
    index: str | os.PathLike[str] | None = None,
) -> Source:
    split, files = shards.of_split(paths, split, _files)
    title = sniff.title(files)
    masks, further = scanning.checked_masks(title, masks, fields)
    reader = Selection(image_key, label_key, further, masks)
    found = finding.index_of(title, files, reader, checking, index)
    if empty := [shard for shard in found.shards if not shard.file.size]:
        warn_once(
            f"{len(empty):,} of the {len(files):,} shards have no bytes, such as {empty[0]}. If "
            "they should hold rows, write or copy them again."
        )
    is_imagenets = found.store.meta["label_key"] == "image/class/label"
    if first_label is None and is_imagenets and np.min(found.store.arrays["label"]) == 1:
        warn_once(
            f"{title}: the lowest label is 1, as in ImageNet's usual TFRecords. Pass first_label=1 "
            "to count the classes from 0, or first_label=0 to keep the labels as they are."
        )
    return noted(opening.source_of(found, first_label, _shaped), split=split)


def _shaped(field: str, column: Ragged) -> Column:
    """Every feature is a list. One with a single value in each row becomes that value."""
    if is_of_objects(field) or column.spec.shape == (None, 4):
        return column
    return column.items if (column.lengths == 1).all() else examples.evened(column)


def _files(folder: Path) -> list[Path]:
    return shards.find(folder, _NAME)


FORMAT = Format(
    "tfrecord", recognises, load, rank=42, joins_paths=True, streams=True, has_index=True
)
