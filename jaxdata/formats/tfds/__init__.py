"""TensorFlow Datasets. Each split's prepared shards are read in place, through one index."""

import functools
import os
import re
from pathlib import Path
from typing import Any

from jaxdata.data.columns import Column
from jaxdata.data.ragged import Ragged
from jaxdata.data.source import Source, noted, replaced
from jaxdata.errors import DataError, NoSuchSplitError
from jaxdata.formats import boxes
from jaxdata.formats.checking import Checking
from jaxdata.formats.discovery.paths import expand
from jaxdata.formats.discovery.split_names import is_split
from jaxdata.formats.indexing import finding, opening
from jaxdata.formats.meaning import Numbering
from jaxdata.formats.protocol import Format, Keys
from jaxdata.formats.readers import examples
from jaxdata.formats.tfds import builders, slices
from jaxdata.formats.tfds.features import Features
from jaxdata.formats.tfds.shards import SplitReader
from jaxdata.io import data_files, urls

_FILE_FORMATS = ("tfrecord", "array_record", "parquet")


def recognises(path: Path) -> bool:
    return all((path / name).is_file() for name in ("dataset_info.json", "features.json"))


def load(
    data: str | Path,
    split: str | None,
    *,
    data_dir: str | os.PathLike[str] | None = None,
    keys: Keys,
    numbering: Numbering,
    checking: Checking,
    index: str | os.PathLike[str] | None = None,
) -> Source:
    """`data` is a data set's name, or the folder that TFDS has prepared."""
    if isinstance(data, Path):
        name, builder = data_files.location_of(data), builders.of_folder(data)
    else:
        name, builder = f"tfds:{data}", builders.of_name(data, data_dir)
    splits = builder.info.splits
    split = _checked_split(name, splits, split)
    title = f"{name} ({split})"
    if not splits[split].num_examples:
        raise DataError(f"{title} is empty: it has 0 rows. Choose a larger slice.")
    features = Features(title, builder.info.features, keys)
    file_format = getattr(builder.info.file_format, "value", "tfrecord")
    if file_format not in _FILE_FORMATS:
        raise DataError(
            f"{title} is stored as {file_format}. Prepare it as one of {_FILE_FORMATS}."
        )

    def index_of(whole: str) -> opening.Index:
        shards = splits[whole].file_instructions
        reader = SplitReader(features, file_format, [shard.take for shard in shards])
        paths = _paths([shard.filename for shard in shards])
        # The index lists damaged images and goes on, since a slice may not include them.
        lenient = checking._replace(skip_damaged=True)
        return finding.index_of(f"{name} ({whole})", paths, reader, lenient, index)

    def shaped(field: str, column: Ragged) -> Column:
        return column if features.varies(features.keys[field]) else examples.evened(column)

    pieces = slices.of_expression(splits, split)
    indexes = {whole: index_of(whole) for whole in dict.fromkeys(x.split for x in pieces)}
    opened = functools.partial(opening.source_of, numbering=numbering, shaped=shaped)
    source = slices.source_of(title, indexes, pieces, opened, checking.skip_damaged)
    dropped = [field for field in features.keys if field not in source.spec]
    source = noted(source, split=split, unread_fields=(*features.unread, *dropped))
    source = boxes.judged(source, [*features.boxes, *features.named_boxes], keys.boxes)
    # TFDS's names go by the numbers in the file.
    names = source.class_names or (features.class_names or [])[max(numbering.first_label or 0, 0) :]
    return replaced(source, class_names=tuple(names) or None)


def _checked_split(name: str, splits: Any, split: str | None) -> str:
    """The split, or the expression of slices, under the names that the data set uses."""

    def stored(word: re.Match[str]) -> str:
        return (
            word[0]
            if word[0] in splits
            else next((s for s in splits if is_split(s, word[0])), word[0])
        )

    split = split or ("train" if len(splits) > 1 else next(iter(splits)))
    split = re.sub(r"[A-Za-z_][\w-]*", stored, split)
    try:
        _ = splits[split].num_examples
    except (KeyError, ValueError, AssertionError) as error:
        raise NoSuchSplitError(
            f"{name} has no split {split!r} ({error}). Choose one of {sorted(splits)}, "
            "or a slice such as 'train[:1024]'."
        ) from None
    return split


def _paths(files: list[str]) -> list[Path]:
    """The shards on the disk, or their stand-ins. Those at URLs are downloaded."""
    if urls.is_url(files[0]):
        return expand(files)
    if missing := [file for file in files if not os.path.isfile(file)]:
        name = data_files.location_of(Path(missing[0]))
        raise DataError(f"{name} is missing. Restore it, or delete the data and prepare it again.")
    return list(map(Path, files))


FORMAT = Format("tfds", recognises, load, rank=5, streams=True)
