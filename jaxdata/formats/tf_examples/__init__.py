"""TFRecord and ArrayRecord files of tf.train.Example records, which are read in place."""

import os
from collections.abc import Sequence
from pathlib import Path

from jaxdata.data.columns import Column
from jaxdata.data.ragged import Ragged
from jaxdata.data.source import Source, noted
from jaxdata.formats import boxes, shards
from jaxdata.formats.checking import Checking
from jaxdata.formats.discovery import folders, sniff
from jaxdata.formats.indexing import finding, opening
from jaxdata.formats.meaning import Numbering
from jaxdata.formats.protocol import Format, Keys
from jaxdata.formats.readers import examples, record_files
from jaxdata.formats.tf_examples.selection import Selection, is_of_objects
from jaxdata.io import data_files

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
    keys: Keys,
    numbering: Numbering,
    checking: Checking,
    index: str | os.PathLike[str] | None = None,
) -> Source:
    split, files = shards.of_split(paths, split, shards.RECORDS)
    if keys.masks is None and keys.image_key is not None and _MASK in (keys.fields or ()):
        keys = keys._replace(masks=[_MASK])
    found = finding.index_of(sniff.title(files), files, Selection.of(keys), checking, index)
    meta = found.store.meta
    tensors = [field for field, kind in meta.get("kinds", {}).items() if kind == "tensor"]

    def shaped(field: str, column: Ragged) -> Column:
        """Lists of one length are dense. The first indexes also kept single values as lists."""
        if field not in tensors and (is_of_objects(field) or column.spec.shape == (None, 4)):
            return column
        is_single = field not in tensors and (column.lengths == 1).all()
        return column.items if is_single else examples.evened(column)

    from_one = meta["label_key"] == "image/class/label"  # As in ImageNet's usual TFRecords.
    source = opening.source_of(found, numbering, shaped, often_from_one=from_one)
    turned = [k for k, x in source.spec.items() if x.shape == (None, 4) and k not in tensors]
    return noted(boxes.judged(source, [*turned, *(keys.boxes or ())], keys.boxes), split=split)


FORMAT = Format(
    "tfrecord", recognises, load, rank=42, joins_paths=True, streams=True, has_index=True
)
