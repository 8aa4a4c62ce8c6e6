"""TensorFlow Datasets. Each split's prepared shards are read in place, through one index.

TFDS finds the data set, resolves slices, and decodes every feature but the images that can stay
encoded. It reads only the description, of which it gets a local copy, and never the shards.
"""

import dataclasses
import functools
import importlib
import math
import operator
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np

from jaxdata import lazy
from jaxdata.codecs import maps
from jaxdata.codecs.images import BadImageError
from jaxdata.codecs.records import SMALL_PIXELS
from jaxdata.data.columns import Column, is_number
from jaxdata.data.combining import concat
from jaxdata.data.encoded import Encoded
from jaxdata.data.source import Source, noted, replaced, table_of
from jaxdata.data.views import View
from jaxdata.errors import DataError, NoSuchSplitError
from jaxdata.formats import boxes, indexing, protocol, record_files, tf_examples
from jaxdata.formats.checking import Checking
from jaxdata.formats.damage import cut_off, reported
from jaxdata.formats.meaning import Numbering
from jaxdata.formats.protocol import Format, Keys
from jaxdata.formats.record_files import Stored
from jaxdata.formats.split_names import is_split
from jaxdata.io import urls
from jaxdata.io.tree import Node, Tree
from jaxdata.parallel import batched

_FILE_FORMATS = ("tfrecord", "array_record", "parquet")
_USUAL = {"image": ("image",), "label": ("label",)}
_DESCRIBING = (".json", ".txt", ".tokens", ".subwords")
_CHUNK_ROWS = 256


def recognises(path: Node) -> bool:
    return path.is_dir() and all(
        (path / f"{x}.json").is_file() for x in ("dataset_info", "features")
    )


def load(
    data: str | Node,
    split: str | None,
    *,
    tree: Tree | None = None,
    data_dir: str | os.PathLike[str] | None = None,
    keys: Keys,
    numbering: Numbering,
    checking: Checking,
    index: Any = None,
) -> Source:
    """`data` is a data set's name, or the folder that TFDS has prepared."""
    name = f"tfds:{data}" if isinstance(data, str) else str(data)
    folder = _folder_of(data, data_dir, tree or Tree()) if isinstance(data, str) else data
    builder = _builder(folder)
    splits = builder.info.splits
    split = _checked_split(name, splits, split)
    title = f"{name} ({split})"
    if not splits[split].num_examples:
        raise DataError(f"{title} is empty: it has 0 rows. Choose a larger slice.")
    reader = _FeatureReader(title, builder.info, keys)
    # The index lists damaged images and goes on, since a slice may not include them.
    lenient, slices, indexes = checking._replace(skip_damaged=True), _slices(splits, split), {}
    for whole in dict.fromkeys(whole for whole, _ in slices):
        listed = splits[whole].file_instructions
        shards = [folder / os.path.relpath(x.filename, builder.data_dir) for x in listed]
        if lost := next((shard for shard in shards if not shard.is_file()), None):
            raise DataError(
                f"{lost} is missing. Restore it, or delete the data and prepare it again."
            )
        reader.lengths |= {x.absolute(): y.take for x, y in zip(shards, listed, strict=True)}
        indexes[whole] = indexing.index_of(shards, reader, lenient, index, f"{name} ({whole})")
    source = _joined(title, indexes, slices, numbering, checking.skip_damaged)
    dropped = [field for field in reader.keys if field not in source.spec]
    source = noted(source, split=split, unread_fields=(*reader.unread, *dropped))
    source = boxes.judged(source, [*reader.declared_boxes, *reader.boxes], keys.boxes)
    # TFDS's names go by the numbers in the file.
    names = source.class_names or reader.class_names(folder)[max(numbering.first_label or 0, 0) :]
    return replaced(source, class_names=tuple(names) or None)


def _tfds(part: str = "") -> Any:
    lazy.tensorflow()
    return importlib.import_module(f"tensorflow_datasets{part}")


def _described(folder: Node) -> Path:
    """A real folder with the files below `folder` that describe data, and perhaps no shards."""
    found = (file for file in folder.glob("**/*") if file.name.endswith(_DESCRIBING))
    return folder.local(file.relative_to(folder).as_posix() for file in found)


def _builder(folder: Node) -> Any:
    described = _described(folder)
    try:
        return _tfds().builder_from_directory(os.fspath(described))
    except Exception as error:  # TFDS raises errors of many kinds.
        raise DataError(
            f"TFDS cannot read the description in {folder} ({error}). "
            "Restore dataset_info.json and features.json, or prepare the data again."
        ) from None


def _folder_of(name: str, data_dir: Any, tree: Tree) -> Node:
    """The folder that holds a named data set's shards. It is prepared if it is not there yet."""
    data_dir = data_dir or os.environ.get("TFDS_DATA_DIR")  # TFDS reads it only on its import.
    if not urls.is_url(data_dir):
        return tree.at(_found(name, data_dir) or _prepared(name, data_dir))
    # Only this data set's folder is listed, since the others may hold very many files.
    own = name.partition("/")[0].partition(":")[0]
    if (folder := tree.at(data_dir) / own).is_dir():
        with tempfile.TemporaryDirectory() as parent:
            Path(parent, own).symlink_to(_described(folder).absolute())
            if found := _found(name, parent):
                return folder / os.path.relpath(found, Path(parent, own))
    raise DataError(
        f"There is no prepared data set {name!r} in {folder}. Check the name and its config, or "
        "prepare it first, as with `tfds build`."
    )


def _found(name: str, data_dir: Any) -> str | None:
    """The folder of a prepared data set, if any. This avoids TFDS's look at the network."""
    try:
        return _tfds(".core.read_only_builder").builder_from_files(name, data_dir=data_dir).data_dir
    except _tfds().core.registered.DatasetNotFoundError:
        return None


def _prepared(name: str, data_dir: Any) -> str:
    try:
        builder = _tfds().builder(name, data_dir=data_dir)
    except _tfds().core.registered.DatasetNotFoundError:
        raise DataError(
            f"TFDS has no data set {name!r}, prepared or in its catalogue. Check the name, "
            "and data_dir= or TFDS_DATA_DIR."
        ) from None
    # TFDS does not guard against two processes that prepare one data set, so one waits here.
    Path(builder.data_dir_root).mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(Path(builder.data_dir_root, f".{builder.name}.jaxdata.lock")):
        builder = _tfds().builder(name, data_dir=data_dir)  # It sees what another process has made.
        builder.download_and_prepare()
    return builder.data_dir


def _checked_split(name: str, splits: Any, split: str | None) -> str:
    """The split, or the expression of slices, under the names that the data set uses."""

    def stored(word: re.Match[str]) -> str:
        return next(
            (x for x in (word[0], *splits) if x in splits and is_split(x, word[0])), word[0]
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


def _slices(splits: Any, expression: str) -> list[tuple[str, range]]:
    """The splits, and a range of each, that an expression such as `train[:10%]+test` means."""
    starts = {}
    for name, info in splits.items():
        first = 0
        for shard in info.file_instructions if info.num_examples else ():
            starts[shard.filename], first = (name, first), first + shard.take
    found: list[tuple[str, range]] = []
    for piece in splits[expression].file_instructions:
        name, first = starts[piece.filename]
        start = first + piece.skip
        goes_on = found and (found[-1][0], found[-1][1].stop) == (name, start)
        found.append((name, range(found.pop()[1].start if goes_on else start, start + piece.take)))
    return found


def _joined(
    title: str,
    indexes: Mapping[str, indexing.Index],
    slices: Sequence[tuple[str, range]],
    numbering: Numbering,
    skip_damaged: bool,
) -> Source:
    """Lays the slices end to end, without a copy. Damage counts only within one of them."""

    def cut(column: Column, rows: range) -> View:
        if isinstance(column, Encoded) and column.unchecked and not skip_damaged:
            column = dataclasses.replace(column, unchecked="raise")
        return View((column.cut(rows),))

    whole = {split: index.source(numbering) for split, index in indexes.items()}
    fields = [x for x in whole[slices[0][0]].spec if all(x in s.spec for s in whole.values())]
    pieces, skipped = [], []
    for split, asked in slices:
        meta, views = indexes[split].store.meta, table_of(whole[split]).views
        before, within = np.searchsorted(meta["skipped_rows"], [asked.start, asked.stop]).tolist()
        skipped += meta["skipped"][before:within]
        if rows := range(asked.start - before, asked.stop - within):
            own = {field: cut(views[field].parts[0], rows) for field in fields}
            pieces.append(replaced(whole[split], name=title, views=own))
    if skipped and not skip_damaged:
        raise BadImageError(skipped[0])
    if not pieces:
        raise DataError(f"{title} is empty: all were left out as damaged. The first: {skipped[0]}")
    return noted(concat(pieces), skipped=tuple(skipped))


class _Feature(NamedTuple):
    """One leaf among a data set's features. `declared` is TFDS's own object for it."""

    path: tuple[str, ...]
    declared: Any
    shape: tuple[Any, ...]
    dtype: np.dtype
    is_sequence: bool

    def is_a(self, kind: str) -> bool:
        return isinstance(self.declared, getattr(_tfds().features, kind))

    @property
    def varies(self) -> bool:
        return None in self.shape

    @property
    def is_image(self) -> bool:
        return self.is_a("Image") and len(self.shape) == 3

    @property
    def needs_converting(self) -> bool:
        """Whether it is an image of one size, with alpha or 16 bits."""
        is_fixed = self.is_image and not self.varies
        return is_fixed and (self.shape[2] in (2, 4) or self.dtype == np.uint16)

    @property
    def is_one_class(self) -> bool:
        """Whether it is one value, or a row of numbers that may be one-hot."""
        is_list = self.is_sequence or self.is_a("ClassLabel") or self.varies
        return self.shape in ((), (1,)) or (len(self.shape) == 1 and not is_list)

    @property
    def is_plain(self) -> bool:
        """Whether it is numbers of one shape at the top level."""
        is_fixed = not (self.varies or self.is_sequence or self.path[1:])
        return self.is_a("Tensor") and is_fixed and is_number(self.dtype)

    @property
    def is_mask(self) -> bool:
        """Whether it is declared to hold class ids, or is one channel that is named so."""
        if not (self.is_image and self.shape[2] == 1 and self.dtype.kind == "u"):
            return False
        is_named = re.search(r"(?<![a-z])(segmentation|mask)s?(?![a-z])", str(self.path).lower())
        is_exact = self.declared.encoding_format != "jpeg"
        return self.is_a("LabeledImage") or bool(is_named and is_exact)


def _leaves(declared: Any, info: Any, path: tuple[str, ...] = ()) -> Iterator[_Feature]:
    """Walks nested features together with their tensor infos."""
    while isinstance(declared, _tfds().features.Sequence):
        declared = declared.feature
    if not isinstance(info, Mapping):
        yield _Feature(
            path, declared, info.shape, np.dtype(info.np_dtype), bool(info.sequence_rank)
        )
        return
    is_dict = isinstance(declared, _tfds().features.FeaturesDict)
    for name, inner in info.items():
        yield from _leaves(declared[name] if is_dict else declared, inner, (*path, name))


class _FeatureReader(indexing.Reader):
    """Chooses among the features of a data set, with nested ones as `a/b`, and reads those.

    Attributes:
      keys: The feature that each field is read from.
      declared_boxes: The fields that TFDS knows to hold boxes on the image.
      lengths: The number of examples in each shard.
    """

    byte_store = record_files.ChunkedBytes

    def __init__(self, title: str, info: Any, keys: Keys) -> None:
        self.lengths: dict[Node, int] = {}
        self._format = getattr(info.file_format, "value", "tfrecord")
        if self._format not in _FILE_FORMATS:
            raise DataError(
                f"{title} is stored as {self._format}. Prepare it as one of {_FILE_FORMATS}."
            )
        self._whole, leaves = info.features, _leaves(info.features, info.features.get_tensor_info())
        self._features = every = {"/".join(feature.path): feature for feature in leaves}
        main = protocol.main_keys(title, keys, _USUAL, every, "feature")
        self._image, self._label = image, label = main.get("image"), main.get("label")
        if label and not every[label].is_one_class:
            raise DataError(
                f"{title}: the feature {label!r} is {every[label].declared} of shape "
                f"{every[label].shape}, a list and not one class for each row. "
                f"Pass label_key=None, and fields=[{label!r}] to bring it along."
            )
        plain = [key for key in every if every[key].is_plain and key not in (*main, *main.values())]
        self.optional = plain if keys.fields is None else []
        named = protocol.checked_fields(title, keys.fields or self.optional, every)
        self.keys = protocol.with_further(title, main, named)
        if label is None and "label" in self.keys and every["label"].shape:
            self.keys["labels"] = self.keys.pop("label")  # `label` is always one class.
        self.unread = protocol.unread(every, self.keys, keys.fields)
        further = [key for field, key in self.keys.items() if image and field == key != image]
        self.masks = [x for x in further if every[x].is_mask] if keys.masks is None else keys.masks
        self.declared_boxes = list(filter(self._are_boxes, further))
        self.boxes = [key for key in keys.boxes or () if key not in self.declared_boxes]
        self.knows_boxes = bool(self.declared_boxes)
        self._is_converted = bool(image and every[image].needs_converting)
        self._encoded, self._decoded = list[str](), dict[str, _Feature]()
        for key in dict.fromkeys(self.keys.values()):
            self._add(title, key, every[key])
        shapes = [feature.shape for feature in self._decoded.values() if feature.is_image]
        self._pixel_bytes = sum(math.prod(x) for x in shapes if x[0] * x[1] > SMALL_PIXELS)
        if self._pixel_bytes:
            self.why_copied = "declares one size for its images, which are kept as pixels"
        elif self._format == "parquet":
            self.why_copied = "is stored as parquet"

    def _add(self, title: str, key: str, feature: _Feature) -> None:
        """Decides whether a feature stays an image file, or TFDS decodes it."""
        is_kept = feature.varies or key in self.masks or (key == self._image and self._is_converted)
        if feature.is_image and is_kept:
            self._encoded.append(key)
        elif key in self.masks:
            raise DataError(
                f"{title}: masks= names {key!r}, which is {feature.declared} and not one image. "
                "Name it with fields= instead."
            )
        elif feature.shape.count(None) > 1:
            raise DataError(
                f"{title}: the feature {key!r} has the shape {feature.shape}, and only a field's "
                "first dimension may vary. Leave it out of fields=."
            )
        else:
            self._decoded[key] = feature

    def class_names(self, folder: Node) -> list[str]:
        """The names of the label's classes. On a web server, TFDS has not seen their file."""
        if not (feature := self._features.get(self.keys.get("label", ""))):
            return []
        file = folder / f"{'-'.join(feature.path).replace('/', '.')}.labels.txt"
        if feature.is_a("ClassLabel") and file.is_file():
            return [line.strip() for line in file.read_bytes().decode().split("\n") if line.strip()]
        return getattr(feature.declared, "names", None) or []

    def _are_boxes(self, key: str) -> bool:
        """Whether a feature has boxes on the image, and not on a photograph nested with it."""
        feature, top = self._features[key], key.partition("/")[0]
        order = getattr(getattr(feature.declared, "bbox_format", None), "value", "YXYX")
        photos = (k for k, x in self._features.items() if x.is_image and x.shape[2] != 1)
        beside = [photo for photo in photos if photo.partition("/")[0] == top]
        is_on_image = not beside or self._image in beside
        return feature.is_a("BBoxFeature") and order.endswith("YXYX") and is_on_image

    @property
    def key(self) -> object:
        types = [
            f"{x.dtype} {x.shape}" for x in map(self._features.__getitem__, self.keys.values())
        ]
        types += ["converted"] * self._is_converted
        return ["tfds", list(self.keys.items()), self.optional, self.masks, types, *self.boxes]

    def notes(self) -> dict[str, Any]:
        return {"image_key": self._image, "label_key": self._label}

    def copied_bytes(self, shard: Node) -> int:
        size = self._pixel_bytes * self.lengths[shard.absolute()]
        if self._encoded:
            size += shard.size if self._format == "parquet" else record_files.copied_bytes(shard)
        return size

    def opened(self, field: str, column: Column, meta: Mapping[str, Any]) -> Column:
        return column if self._features[self.keys[field]].varies else indexing.evened(column)

    def examples(self, shard: Node) -> Iterator[indexing.Example]:
        # Slices count rows, so no damage but an image's own can be skipped: rows would shift.
        read = _in_parquet if self._format == "parquet" else record_files.records
        count, expected = 0, self.lengths[shard.absolute()]
        try:
            for some in batched(read(shard), _CHUNK_ROWS):
                files, count = list(map(self._images, some)), count + len(some)
                for found, values in zip(files, self._values([x.data for x in some]), strict=True):
                    image = (found := found | values).get(self._image or "")
                    found |= {x: boxes.upright(found[x], image) for x in self.declared_boxes}
                    yield {field: found[key] for field, key in self.keys.items()}
            if count != expected:
                raise BadImageError(f"it has {count} records, not {expected}")
        except (lazy.tensorflow().errors.OpError, BadImageError) as error:
            cause = getattr(error, "message", None) or error.args[0]
            raise cut_off(
                shard, " ".join(cause.split()), "Restore it, or prepare it again."
            ) from None

    def _images(self, record: Stored) -> dict[str, Any]:
        """The features that stay image files. It also refuses a record that is not sound."""
        found, is_needed = {}, self._encoded or not record.is_sound
        features = tf_examples.features_of(record) if is_needed else {}
        for key in self._encoded:
            values = tf_examples.values_of(features.get(key))
            if not isinstance(values, list) or len(values) != 1:
                raise BadImageError(f"{record.name} has no image in {key!r}")
            found[key] = record.image(name := f"{record.name}: {key!r}", values[0])
            if self._features[key].dtype == np.float32:
                found[key] = indexing.ImageFile(name, maps.of_packed_floats(name, values[0]))
        return found

    def _values(self, records: list[bytes]) -> list[dict[str, Any]]:
        """The values of the features that TFDS decodes, in each record."""

        def flat(tree: Any) -> dict[str, Any]:
            return {k: functools.reduce(operator.getitem, x.path, tree) for k, x in wanted.items()}

        if not (wanted := self._decoded):
            return [{} for _ in records]
        # TFDS reads TFRecords with TensorFlow and the rest with NumPy, whose JPEG pixels differ.
        if self._format != "tfrecord":
            rows = [flat(self._partial.deserialize_example_np(x)) for x in records]
        elif any(feature.varies for feature in wanted.values()):
            rows = list(map(flat, self._dataset(records).as_numpy_iterator()))
        else:
            (batch,) = map(flat, self._dataset(records).batch(len(records)).as_numpy_iterator())
            rows = [{key: batch[key][row] for key in wanted} for row in range(len(records))]
        texts = [key for key, feature in wanted.items() if feature.dtype.kind in "OUS"]
        return [row | {key: _as_text(row[key]) for key in texts} for row in rows]

    @functools.cached_property
    def _partial(self) -> Any:
        """The data set's features, cut down to those that TFDS is to decode."""
        wanted: dict[str, Any] = {}
        for *steps, name in (feature.path for feature in self._decoded.values()):
            functools.reduce(lambda tree, step: tree.setdefault(step, {}), steps, wanted)[name] = (
                True
            )
        return _tfds().decode.PartialDecoding(wanted).extract_features(self._whole)

    @functools.cached_property
    def _dataset(self) -> Any:
        """A function from records to the dataset of their features, which is traced only once."""
        tf, decode = lazy.tensorflow(), self._partial.deserialize_example

        @tf.function(input_signature=[tf.TensorSpec([None], tf.string)], autograph=False)
        def dataset(records: Any) -> Any:
            return tf.data.Dataset.from_tensor_slices(records).map(decode, tf.data.AUTOTUNE)

        return lambda records: dataset(tf.constant(records))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_dataset"}


def _as_text(value: Any) -> Any:
    """Turns bytes, or nested lists of them, into text. Bytes that are not UTF-8 are kept."""
    if isinstance(value, bytes | str):
        return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
    return [_as_text(item) for item in value]


def _in_parquet(shard: Node) -> Iterator[Stored]:
    """Yields the records in the first column of a parquet file, where TFDS can keep them."""
    parquet = importlib.import_module("pyarrow.parquet")  # TFDS requires pyarrow.
    with shard.open() as file, reported(shard, ValueError, OSError):
        batches = parquet.ParquetFile(file).iter_batches(_CHUNK_ROWS)
        rows = (data for batch in batches for data in batch.column(0).to_pylist())
        yield from (Stored(f"{shard}, record {n}", x, None) for n, x in enumerate(rows))


FORMAT = Format("tfds", recognises, load, rank=5)
