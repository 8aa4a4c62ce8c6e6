"""TFRecord and ArrayRecord files of tf.train.Example records, which are read in place."""

import os
from collections.abc import Sequence
from pathlib import Path

from jaxdata.data.columns import Column
from jaxdata.data.ragged import Ragged
from jaxdata.data.source import Source, noted
from jaxdata.formats.discovery import folders, shards, sniff
from jaxdata.formats.indexing import finding, opening, scanning
from jaxdata.formats.meaning import Numbering
from jaxdata.formats.protocol import USUAL, Format
from jaxdata.formats.readers import boxes, examples, record_files
from jaxdata.formats.readers.checking import Checking
from jaxdata.formats.tf_examples.selection import Selection, is_of_objects
from jaxdata.storage import data_files

# Where the converters of DeepLab and of the Model Garden put class ids.
_MASK = "image/segmentation/class/encoded"


def recognises(path: Path) -> bool:
    if path.is_dir():
        first = min(shards.names_in(path, shards.RECORDS), default=None)
        return first is not None and recognises(Path(first)) and not folders.has_images_below(path)
    if not path.is_file():
        return False
    file = data_files.of(path)
    return bool(
        record_files.kind_of(file) if file.size else shards.RECORDS.search(path.name.lower())
    )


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
    _, further = scanning.checked_masks(title, None, fields)
    if masks is None and image_key is not None and _MASK in (further or ()):
        masks = [_MASK]
    masks, further = scanning.checked_masks(title, masks, further)
    reader = Selection(image_key, label_key, further, masks)
    found = finding.index_of(title, files, reader, checking, index)
    meta = found.store.meta
    tensors = [field for field, kind in meta.get("kinds", {}).items() if kind == "tensor"]

    def shaped(field: str, column: Ragged) -> Column:
        return examples.evened(column) if field in tensors else _shaped(field, column)

    from_one = meta["label_key"] == "image/class/label"  # As in ImageNet's usual TFRecords.
    source = opening.source_of(found, numbering, shaped, often_from_one=from_one)
    return noted(boxes.marked(source, set(source.spec) - set(tensors)), split=split)


def _shaped(field: str, column: Ragged) -> Column:
    """Lists of one length are dense. The first indexes also kept single values as lists."""
    if is_of_objects(field) or column.spec.shape == (None, 4):
        return column
    return column.items if (column.lengths == 1).all() else examples.evened(column)


def _files(folder: Path) -> list[Path]:
    return shards.find(folder, shards.RECORDS)


FORMAT = Format(
    "tfrecord", recognises, load, rank=42, joins_paths=True, streams=True, has_index=True
)
