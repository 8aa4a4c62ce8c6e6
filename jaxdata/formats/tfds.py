"""TensorFlow Datasets. Each split's prepared shards are read in place, through one index.

TFDS finds the data set, resolves slices, and decodes every feature but the images that can stay
encoded. It reads only the description, of which it gets a local copy, and never the shards.
"""

import contextlib
import dataclasses
import functools
import importlib
import json
import math
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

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
from jaxdata.formats import array_records, boxes, indexing, protocol, record_files
from jaxdata.formats.checking import Checking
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
    names = source.class_names or reader.class_names[max(numbering.first_label or 0, 0) :]
    return replaced(source, class_names=tuple(names) or None)


def _tfds(part: str = "") -> Any:
    lazy.tensorflow()
    return importlib.import_module(f"tensorflow_datasets{part}")


def _described(folder: Node) -> Path:
    """A real folder with the files below `folder` that describe data, and perhaps no shards."""
    found = {file for file in folder.glob("**/*") if file.name.endswith(_DESCRIBING)}
    if (features := folder / "features.json").is_file():  # A web server lists no other files.
        with contextlib.suppress(json.JSONDecodeError, UnicodeError):
            names = _class_files(json.loads(features.read_bytes()))
            found.update(file for name in names if (file := folder / name).is_file())
    return folder.local(file.relative_to(folder).as_posix() for file in found)


def _class_files(described: Any, keys: tuple[str, ...] = ()) -> Iterator[str]:
    """Yields the name of the file with the class names of each `ClassLabel` in features.json."""
    for key, value in described.items() if isinstance(described, dict) else ():
        if key == "classLabel":
            yield f"{'-'.join(keys)}.labels.txt"
        elif key == "features" and isinstance(value, dict):
            yield from (x for name in value for x in _class_files(value[name], (*keys, name)))
        else:
            yield from _class_files(value, keys)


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


class _FeatureReader(indexing.Reader):
    """Chooses among the features of a data set, with nested ones as `a/b`, and reads those.

    Attributes:
      keys: The feature that each field is read from.
      declared_boxes: The fields that TFDS knows to hold boxes on the image.
      lengths: The number of examples in each shard.
    """

    def __init__(self, title: str, info: Any, keys: Keys) -> None:
        self.lengths: dict[Node, int] = {}
        self._format = getattr(info.file_format, "value", "tfrecord")
        if self._format not in _FILE_FORMATS:
            raise DataError(
                f"{title} is stored as {self._format}. Prepare it as one of {_FILE_FORMATS}."
            )
        self._whole, self._infos = info.features, _flattened(info.features.get_tensor_info())
        self._features = {key: _feature_at(self._whole, key) for key in self._infos}
        main = protocol.main_keys(title, keys, _USUAL, self._infos, "feature")
        self._image, self._label = image, label = main.get("image"), main.get("label")
        if label and not self._is_one_class(label):
            raise DataError(
                f"{title}: the feature {label!r} is {self._features[label]} of shape "
                f"{self._infos[label].shape}, a list and not one class for each row. "
                f"Pass label_key=None, and fields=[{label!r}] to bring it along."
            )
        plain = [x for x in self._infos if self._is_plain(x) and x not in (*main, *main.values())]
        self.optional = plain if keys.fields is None else []
        named = protocol.checked_fields(title, keys.fields or self.optional, self._infos)
        self.keys = protocol.with_further(title, main, named)
        if label is None and "label" in self.keys and self._infos["label"].shape:
            self.keys["labels"] = self.keys.pop("label")  # `label` is always one class.
        self.unread = protocol.unread(self._infos, self.keys, keys.fields)
        self.class_names = (
            getattr(self._features.get(self.keys.get("label", "")), "names", None) or []
        )
        further = [key for field, key in self.keys.items() if image and field == key != image]
        self.masks = list(filter(self._is_mask, further)) if keys.masks is None else keys.masks
        self.declared_boxes = list(filter(self._are_boxes, further))
        self.boxes = [key for key in keys.boxes or () if key not in self.declared_boxes]
        self.knows_boxes = bool(self.declared_boxes)
        for key in self.masks:
            if not self._is_image(key):
                raise DataError(
                    f"{title}: masks= names {key!r}, which is {self._features[key]} and not one "
                    "image. Name it with fields= instead."
                )
        chosen = dict.fromkeys(self.keys.values())
        self._encoded = list(filter(self._keeps_bytes, chosen))
        self._decoded = [key for key in chosen if key not in self._encoded]
        for key in self._decoded:
            if self._infos[key].shape.count(None) > 1:
                raise DataError(
                    f"{title}: the feature {key!r} has the shape {self._infos[key].shape}, and "
                    "only a field's first dimension may vary. Leave it out of fields=."
                )
        shapes = [self._infos[key].shape for key in self._decoded if self._is_image(key)]
        self._pixel_bytes = sum(math.prod(x) for x in shapes if x[0] * x[1] > SMALL_PIXELS)

    def _is(self, key: str, kind: str) -> bool:
        return isinstance(self._features[key], getattr(_tfds().features, kind))

    def _dtype(self, key: str) -> np.dtype:
        return np.dtype(self._infos[key].np_dtype)

    def _varies(self, key: str) -> bool:
        return None in self._infos[key].shape

    def _is_image(self, key: str) -> bool:
        return self._is(key, "Image") and len(self._infos[key].shape) == 3

    def _keeps_bytes(self, key: str) -> bool:
        """Whether a feature is an image file that TFDS does not decode."""
        is_kept = self._varies(key) or key in self.masks or self._is_converted(key)
        return self._is_image(key) and is_kept

    def _is_converted(self, key: str | None) -> bool:
        """Whether this is the image, of one size, with alpha or 16 bits for the load to convert."""
        if key is None or key != self._image or not self._is_image(key) or self._varies(key):
            return False
        return self._infos[key].shape[2] in (2, 4) or self._dtype(key) == np.uint16

    def _is_one_class(self, key: str) -> bool:
        """Whether a feature is one value, or a row of numbers that may be one-hot."""
        info = self._infos[key]
        is_list = info.sequence_rank or self._is(key, "ClassLabel") or self._varies(key)
        return info.shape in ((), (1,)) or (len(info.shape) == 1 and not is_list)

    def _is_plain(self, key: str) -> bool:
        """Whether a feature is numbers of one shape at the top level."""
        is_fixed = not (self._varies(key) or self._infos[key].sequence_rank)
        is_tensor = self._is(key, "Tensor") and key in list(self._whole.keys())
        return is_tensor and is_fixed and is_number(self._dtype(key))

    def _is_mask(self, key: str) -> bool:
        """Whether a feature is declared to hold class ids, or is one channel that is named so."""
        if (
            not self._is_image(key)
            or self._infos[key].shape[2] != 1
            or self._dtype(key).kind != "u"
        ):
            return False
        is_named = re.search(r"(?<![a-z])(segmentation|mask)s?(?![a-z])", key.lower())
        is_exact = self._features[key].encoding_format != "jpeg"
        return self._is(key, "LabeledImage") or bool(is_named and is_exact)

    def _are_boxes(self, key: str) -> bool:
        """Whether a feature has boxes on the image, and not on a photograph nested with it."""
        order = getattr(getattr(self._features[key], "bbox_format", None), "value", "YXYX")
        photos = [x for x in self._infos if self._is_image(x) and self._infos[x].shape[2] != 1]
        beside = [x for x in photos if x.partition("/")[0] == key.partition("/")[0]]
        is_on_image = not beside or self._image in beside
        return self._is(key, "BBoxFeature") and order.endswith("YXYX") and is_on_image

    @property
    def key(self) -> object:
        types = [f"{self._dtype(key)} {self._infos[key].shape}" for key in self.keys.values()]
        types += ["converted"] * self._is_converted(self._image)
        return ["tfds", list(self.keys.items()), self.optional, self.masks, types, *self.boxes]

    def notes(self) -> dict[str, Any]:
        return {"image_key": self._image, "label_key": self._label}

    def copied_bytes(self, shard: Node) -> int:
        pixels = self._pixel_bytes * self.lengths[shard.absolute()]
        if not self._encoded:
            return pixels
        return pixels + (
            shard.size if self._format == "parquet" else record_files.copied_bytes(shard)
        )

    @property
    def why_copied(self) -> str:
        if self._pixel_bytes:
            return "declares one size for its images, which are kept as pixels"
        return "is stored as parquet" if self._format == "parquet" else "is compressed"

    def byte_store(self, files: Sequence[Any], places: np.ndarray) -> Any:
        return array_records.ChunkedBytes(files, places)

    def opened(self, field: str, column: Column, meta: Mapping[str, Any]) -> Column:
        return column if self._varies(self.keys[field]) else indexing.evened(column)

    def examples(self, shard: Node) -> Iterator[indexing.Example]:
        read = record_files.in_parquet if self._format == "parquet" else record_files.records
        count, expected = 0, self.lengths[shard.absolute()]
        try:
            for some in batched(read(shard), _CHUNK_ROWS):
                if damage := next((x for x in some if isinstance(x, BadImageError)), None):
                    raise damage
                count += len(some)
                for record, found in zip(some, self._values([x.data for x in some]), strict=True):
                    found |= self._images(record)
                    image = found.get(self._image or "")
                    found |= {x: boxes.upright(found[x], image) for x in self.declared_boxes}
                    yield {field: found[key] for field, key in self.keys.items()}
            if count != expected:
                raise BadImageError(f"it has {count} records, not {expected}")
        except (lazy.tensorflow().errors.OpError, BadImageError) as error:
            # Slices count rows, so skipping a part of a shard would shift all later ones.
            cause = getattr(error, "message", None) or error.args[0]
            cause = cause.removeprefix(f"{shard} is cut off or damaged (").partition("), so the")[0]
            raise DataError(
                f"{shard} is cut off or damaged ({cause}). Restore it, or prepare it again."
            ) from None

    def _images(self, record: Stored) -> dict[str, Any]:
        features, found = record_files.features_of(record) if self._encoded else {}, {}
        for key in self._encoded:
            values = record_files.values_of(features.get(key))
            if not isinstance(values, list) or len(values) != 1:
                raise BadImageError(f"{record.name} has no image in {key!r}")
            found[key] = record.image(name := f"{record.name}: {key!r}", values[0])
            if self._dtype(key) == np.float32:
                found[key] = indexing.ImageFile(name, maps.of_packed_floats(name, values[0]))
        return found

    def _values(self, records: list[bytes]) -> list[dict[str, Any]]:
        """The values of the features that TFDS decodes, in each record."""
        if not (keys := self._decoded):
            return [{} for _ in records]
        # TFDS reads TFRecords with TensorFlow and the rest with NumPy, whose JPEG pixels differ.
        if self._format != "tfrecord":
            rows = [_flattened(self._partial.deserialize_example_np(x)) for x in records]
        elif any(map(self._varies, keys)):
            rows = list(map(_flattened, self._dataset(records).as_numpy_iterator()))
        else:
            (batch,) = map(
                _flattened, self._dataset(records).batch(len(records)).as_numpy_iterator()
            )
            rows = [{key: batch[key][row] for key in keys} for row in range(len(records))]
        texts = [key for key in keys if self._dtype(key).kind in "OUS"]
        return [row | {key: _as_text(row[key]) for key in texts} for row in rows]

    @functools.cached_property
    def _partial(self) -> Any:
        """The data set's features, cut down to those that TFDS is to decode."""
        wanted = _pruned(self._whole.get_tensor_info(), self._decoded)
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


def _flattened(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The leaves of nested dicts, with their keys joined by slashes."""
    flat: dict[str, Any] = {}
    for key, x in tree.items():
        flat |= _flattened(x, f"{prefix}{key}/") if isinstance(x, Mapping) else {prefix + key: x}
    return flat


def _pruned(tree: Mapping[str, Any], keys: Sequence[str], prefix: str = "") -> dict[str, Any]:
    """Nests `keys`, whose parts are joined by slashes, in the way that `tree` is nested."""
    kept: dict[str, Any] = {}
    for key, value in tree.items():
        if prefix + key in keys:
            kept[key] = True
        elif isinstance(value, Mapping) and (inner := _pruned(value, keys, f"{prefix}{key}/")):
            kept[key] = inner
    return kept


def _feature_at(features: Any, key: str) -> Any:
    """Walks down to a nested feature. A feature's own name may have a slash in it too."""
    while isinstance(features, _tfds().features.Sequence):
        features = features.feature
    if not key or not isinstance(features, _tfds().features.FeaturesDict):
        return features
    name = next(name for name in features if key == name or key.startswith(f"{name}/"))
    return _feature_at(features[name], key[len(name) + 1 :])


FORMAT = Format("tfds", recognises, load, rank=5)
