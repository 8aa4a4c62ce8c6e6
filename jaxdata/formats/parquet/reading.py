"""What parquet and Arrow have in common: the choice of columns, class names, and their values."""

import abc
import contextlib
import dataclasses
import functools
import glob
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata import lazy
from jaxdata.codecs import maps
from jaxdata.codecs.images import BadImageError
from jaxdata.data.combining import require_labels_below
from jaxdata.data.source import Source, noted
from jaxdata.errors import DataError
from jaxdata.formats import boxes, damage, indexing, protocol
from jaxdata.formats.arrays.numpy_files import parse_npy
from jaxdata.formats.indexing.scanning import IMAGE_START, ImageFile, pixels_file
from jaxdata.formats.meaning import Numbering
from jaxdata.formats.parquet import pages
from jaxdata.formats.protocol import USUAL, Keys
from jaxdata.io.requests import UnreachableError
from jaxdata.io.tree import Node

BATCH_ROWS = 128
_USUAL = {
    "image": ("image", "img", "jpg", "png", "webp"),
    "label": ("label", "fine_label", "labels"),
}


class Selection(indexing.KeyedReader):
    """Reads the chosen columns of files of record batches. Their schemas settle the choice.

    Attributes:
      images: The fields that are images or masks.
      renamed: The `keys` of the files that have another usual name for the image or the label.
      has_status: Whether the files are img2dataset's, which mark the images that it failed to get.
      failed: How many rows were passed over for that reason.
      is_copied: Whether the first row's images have no place in their file.
    """

    why_copied = "holds raw pixels, or image files in a form that hides where they lie"
    images: Sequence[str] = ()
    renamed: Mapping[str, dict[str, str]] = {}
    class_names: list[str] | None = None
    has_status = is_copied = False
    failed = 0

    @abc.abstractmethod
    def schema_of(self, shard: Node) -> Any:
        """The Arrow schema of a file."""

    @abc.abstractmethod
    def batches(self, shard: Node) -> Iterator[tuple[Any, dict[str, Any]]]:
        """Yields record batches, each with the places of its images by field."""

    def completed_source(self, source: Source, index: indexing.Index) -> Source:
        """Adds to the source of an index what only the format can make of it."""
        return source

    def notes(self) -> dict[str, Any]:
        return super().notes() | {"class_names": self.class_names, "failed": self.failed}

    def settle(self, shards: Sequence[Node]) -> None:
        self.choose(shards, shards[0].tree.each(self.schema_of, shards))
        first = next((x for x in self.examples(shards[0]) if isinstance(x, dict)), {})
        self.is_copied = any(first[field].place is None for field in self.images if first)
        self.failed = 0

    def copied_bytes(self, shard: Node) -> int:
        return shard.size * self.is_copied

    def choose(self, shards: Sequence[Node], schemas: Sequence[Any]) -> None:
        """Chooses the columns, and checks that all files agree on them before any row is read."""
        self.renamed = renamed = {}
        for path, schema in zip(shards, schemas, strict=True):
            with reported(path):
                types = dict(leaves(schema))
            keys = self._columns(path, types)
            self.keys = self.keys or keys
            if self.keys.keys() != keys.keys():
                raise DataError(
                    f"{path} has the fields {list(keys)}, but the files before it have "
                    f"{list(self.keys)}. Name those that they share with fields=."
                )
            if keys != self.keys:
                renamed[str(path.absolute())] = keys
            names = _class_names(path, schema, self.main.get("label"))
            if names and self.class_names not in (None, names):
                every = list(dict.fromkeys([*(self.class_names or ()), *names]))
                raise DataError(
                    f"{path} names its classes differently from the files before it. Load each "
                    f"with classes={every!r:.2000}, and join them with jd.concat."
                )
            self.class_names = names or self.class_names
            self.has_status |= {"url", "status"} <= types.keys() and "image" in self.main
        self.unread = protocol.unread(types, keys, self.asked.fields)
        named = {*self.masks, *self.main.keys() & {"image"}}
        self.images = [k for k in keys if k in named or is_image(types[keys[k]])]
        # Beside an image, plain bytes are further images if the first of them are an image file.
        plain = [k for k in keys if k not in self.images and is_bytes(types[keys[k]])]
        with reported(shards[0]):
            if plain and "image" in self.main and (first := next(self.batches(shards[0]), None)):
                values = {k: filter(None, values_of(first[0], self.keys[k])) for k in plain}
                self.images += [k for k in plain if maps.is_image_file(next(values[k], None))]

    def keys_in(self, shard: Node) -> dict[str, str]:
        """The column that each field is read from, in one file."""
        return self.renamed.get(str(shard.absolute()), self.keys)

    def columns_in(self, shard: Node, schema: Any, without: Sequence[str] = ()) -> list[str]:
        """The columns of a file that the fields need, but for those `without`."""
        keys = [key for k, key in self.keys_in(shard).items() if k not in without]
        keys += ["status"] * self.has_status
        return [x for x in schema.names if any(f"{key}/".startswith(f"{x}/") for key in keys)]

    def failures(self, batch: Any) -> list[bool]:
        """Which rows img2dataset could not download. It leaves those out of its tars."""
        is_marked = self.has_status and "status" in batch.schema.names
        states = values_of(batch, "status") if is_marked else [""] * len(batch)
        return [str(state).startswith("failed_to_") for state in states]

    def examples(self, shard: Node) -> Iterator[indexing.Example]:
        start, done, keys = f"{shard}, row ", 0, self.keys_in(shard)
        with reported(shard):
            for batch, places in self.batches(shard):
                # Filling the rows a column at a time is quicker than making each row on its own.
                rows: list[Any] = [{} for _ in range(len(batch))]
                for field, key in keys.items():
                    for row, cell in zip(rows, values_of(batch, key), strict=True):
                        row[field] = cell
                for n, (row, is_failed) in enumerate(zip(rows, self.failures(batch), strict=True)):
                    try:
                        for k, own in places.items():
                            row[k] = _image(f"{start}{done + n}", keys[k], row[k], own[n])
                        yield row
                    except BadImageError as error:
                        self.failed += is_failed
                        yield from () if is_failed else (error,)
                done += len(batch)

    def source(self, index: indexing.Index, numbering: Numbering, paths: Any) -> Source:
        meta = index.store.meta
        if names := meta["class_names"]:
            is_free = paths and not numbering.classes
            trained = (is_free and self._training_names(paths, index.shards)) or names
            if added := [name for name in names if name not in trained]:
                raise DataError(
                    f"{index.title} has the class {added[0]!r}, which the training split lacks, so "
                    "the two would number their classes differently. Load both with "
                    f"classes={trained + added!r:.2000}."
                )
            if trained != names:
                numbering = dataclasses.replace(numbering, classes=trained)
            if not (numbering.first_label or "label_cells" in meta):
                require_labels_below(index.source(), len(names), "its metadata names")
        source = self.completed_source(index.source(numbering), index)
        failed = f"{meta['failed']:,} rows whose images failed to download"
        source = noted(source, ignored_files=(failed,) if meta["failed"] else ())
        return boxes.judged(source, self.boxes, self.asked.boxes)

    def _training_names(self, paths: Sequence[Node], files: Sequence[Node]) -> Any:
        """The class names in the schema of the training split, if it lies beside held-out files."""
        folder, reader = files[0].absolute().parent, type(self)(self.asked)
        try:
            twins = protocol.training_twin(f"{glob.escape(folder.name)}/{files[0].name}")
            beside = [x for twin in twins for x in folder.parent.glob(twin)]
            if (first := (beside or self.files_of(paths, "train")[1])[0]) not in files:
                reader.choose([first], [reader.schema_of(first)])
        except UnreachableError:
            raise
        except (DataError, OSError):  # There is none, or it is other data.
            return None
        return reader.class_names

    def _columns(self, path: Node, types: dict[str, Any]) -> dict[str, str]:
        """The column that each field comes from. `main` gets those of the image and the label."""
        image_key, label_key, fields = self.asked[:3]
        if image_key is None and fields is None and types.keys() & _USUAL["image"]:
            image_key = USUAL  # On its own, None asks for the usual image in this format.
        first = next((name for name in _USUAL["label"] if name in types), None)
        if label_key == USUAL and first != "label" and first in (fields or ()):
            label_key = None
        asked = Keys(image_key, label_key, fields)
        self.main = keys = protocol.main_keys(path, asked, _USUAL, types, "column")
        if "label" in keys and is_image(types[key := keys["label"]]):
            raise DataError(
                f"{path}: the column {key!r} holds images, and not classes. If they are "
                f"segmentation masks, pass label_key=None, masks={[key]}."
            )
        if fields is not None:
            return protocol.with_further(path, keys, protocol.checked_fields(path, fields, types))
        further = ["coarse_label"] * ("coarse_label" in types and keys.get("label") == "fine_label")
        if image_key is None:
            taken = ("label", *keys.values())
            further = [k for k in types if is_numeric(types[k]) and k not in taken and k[0] != "_"]
        return protocol.with_further(path, keys, further)


def reported(shard: Node) -> contextlib.AbstractContextManager[None]:
    """Reports a failure to parse a file as damage to it."""
    return damage.reported(shard, *pages.faults())


def _class_names(path: Node, schema: Any, column: str | None) -> list[str] | None:
    """The names that Hugging Face keeps in the schema, or in a file beside saved data."""

    def in_schema() -> Any:
        return json.loads(schema.metadata[b"huggingface"])["info"]

    def beside() -> Any:
        info = path.with_name("dataset_info.json")
        return json.loads(info.read_bytes()) if info.is_file() else None

    for info in (in_schema, beside) if column else ():
        with contextlib.suppress(KeyError, TypeError, json.JSONDecodeError, UnicodeError):
            feature = info()["features"]
            for part in [column] if column in feature else str(column).split("/"):
                feature = feature[part]
            return list(map(str, feature["names"]))
    return None


def leaves(fields: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the name and type of each column. A struct's members are `a/b`, also in a list."""
    for field in fields:
        if _types().is_struct(item := _item_type(field.type)) and not is_image(item):
            yield from leaves(item, f"{prefix}{field.name}/")
        else:
            yield prefix + field.name, field.type


def is_image(kind: Any) -> bool:
    """Whether a type is the struct in which Hugging Face keeps an image."""
    return _types().is_struct(kind) and kind.get_field_index("bytes") >= 0


def is_numeric(kind: Any) -> bool:
    """Whether a type is numbers, or lists of numbers at any depth."""
    types, kind = _types(), _item_type(kind)
    return types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)


def is_bytes(kind: Any) -> bool:
    """Whether a type is plain bytes, or Hugging Face's image."""
    return is_image(kind) or str(kind) in ("binary", "large_binary", "binary_view")


def files_of(batch: Any, key: str) -> Any:
    """The array of bytes in a column for which `is_bytes` holds."""
    array = _leaf(batch, key)
    return _leaf(array, "bytes") if is_image(array.type) else array


def values_of(batch: Any, key: str) -> list[Any]:
    """The value of each row in a column."""
    array = _leaf(batch, key)
    is_nested = _item_type(array.type) != array.type
    return list(map(_stacked, _cells(array)) if is_nested else _cells(array))


@functools.cache
def _types() -> Any:
    return lazy.optional("pyarrow", "tables").types


def _is_list(kind: Any) -> bool:
    return _types().is_nested(kind) and hasattr(kind, "value_type")


def _item_type(kind: Any) -> Any:
    """The type of the items of lists at any depth, or else `kind`."""
    kind = getattr(kind, "storage_type", kind)
    return _item_type(kind.value_type) if _is_list(kind) else kind


def _leaf(parent: Any, key: str) -> Any:
    """The array of a column, or of a member of a struct. A list of structs gives a list."""
    is_batch = hasattr(parent, "schema")
    if not is_batch and _is_list(parent.type):
        lengths = parent.value_lengths().fill_null(0).to_numpy()
        lists = lazy.optional("pyarrow", "tables").LargeListArray
        return lists.from_arrays(np.append(0, lengths.cumsum()), _leaf(parent.flatten(), key))
    names = parent.schema.names if is_batch else [field.name for field in parent.type]
    name = key if key in names else next(name for name in names if key.startswith(f"{name}/"))
    child = parent.column(name) if is_batch else parent.flatten()[names.index(name)]
    return child if name == key else _leaf(child, key[len(name) + 1 :])


def _cells(array: Any) -> Any:
    """Numbers go through NumPy to keep their dtype, unless it would make floats of integers."""
    if hasattr(array, "to_numpy_ndarray") and not array.null_count:  # A tensor in each row.
        return array.to_numpy_ndarray()
    array = items = getattr(array, "storage", array)
    if is_image(array.type) and not (files := _leaf(array, "bytes")).null_count:
        return files.to_pylist()
    if _types().is_temporal(array.type):
        return array.cast("string").to_pylist()
    while _is_list(items.type):
        items = items.flatten()
    if is_numeric(items.type) and (not items.null_count or _types().is_floating(items.type)):
        return array.to_numpy(zero_copy_only=False)
    return array.to_pylist()


def _image(name: str, key: str, cell: Any, place: Any) -> ImageFile:
    data = cell.get("bytes") if isinstance(cell, dict) else cell
    if isinstance(data, bytes) and (not data or IMAGE_START.match(data)):
        return ImageFile(name, data, place)
    holds = f"{name}: column {key!r} holds"
    if data is None and (cell is None or not cell.get("path")):
        raise BadImageError(f"{holds} no image")
    as_they_are = f"To load them as they are, pass image_key=None, fields={[key]}"
    if isinstance(data, bytes):
        if data.startswith(b"\x93NUMPY"):
            return pixels_file(f"{name}: column {key!r}", key, parse_npy(name, data))
        raise BadImageError(
            f"{holds} {len(data):,} bytes that are no image file, and may be raw pixels "
            f"without a shape. {as_they_are}. Otherwise the image is damaged"
        )
    if isinstance(data, list | np.ndarray) and len(data) and np.ndim(data[0]):
        return pixels_file(f"{name}: column {key!r}", key, data)
    if isinstance(data, np.ndarray) and data.dtype != object:
        raise DataError(
            f"{holds} {len(data):,} numbers, perhaps raw pixels without a shape. {as_they_are}."
        )
    raise DataError(
        f"{holds} {str(cell)[:80]}, not an encoded image. Write the files with their images "
        "embedded, or pass image_key=None and name the column in fields=."
    )


def _stacked(cell: Any) -> Any:
    """Arrow gives a nested list as an array of arrays. This joins those if they are alike."""
    if not isinstance(cell, np.ndarray) or cell.dtype != object:
        return cell
    items = [_stacked(item) for item in cell]
    forms = {(x.shape, x.dtype) if isinstance(x, np.ndarray) else None for x in items}
    return np.stack(items) if len(forms) == 1 and None not in forms else items
