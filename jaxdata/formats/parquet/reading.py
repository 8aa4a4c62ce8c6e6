"""What parquet and Arrow have in common: choosing columns, class names, and making the source."""

import abc
import contextlib
import dataclasses
import glob
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

from jaxdata import lazy
from jaxdata.codecs import maps
from jaxdata.data.combining import require_labels_below
from jaxdata.data.source import Source, noted
from jaxdata.errors import DataError
from jaxdata.formats import boxes, indexing, protocol
from jaxdata.formats.checking import Checking
from jaxdata.formats.meaning import Numbering
from jaxdata.formats.parquet import cells, pages
from jaxdata.formats.protocol import USUAL, Keys
from jaxdata.formats.split_names import is_split
from jaxdata.io.requests import UnreachableError
from jaxdata.io.tree import Node

BATCH_ROWS = 128
_STATUS = "_status"
_USUAL = {
    "image": ("image", "img", "jpg", "png", "webp"),
    "label": ("label", "fine_label", "labels"),
}


@dataclasses.dataclass
class Selection(indexing.KeyedReader):
    """Reads the chosen columns of files of record batches. Their schemas settle the choice.

    Attributes:
      keys: The column that each field is read from.
      images: The fields that are images or masks.
      failed: How many rows were passed over because img2dataset could not download their images.
      is_copied: Whether the first row's images have no place in their file.
    """

    keys: dict[str, str] = dataclasses.field(default_factory=dict)
    images: Sequence[str] = ()
    unread: Sequence[str] = ()
    class_names: list[str] | None = None
    failed: int = 0
    is_copied: bool = False

    @abc.abstractmethod
    def schema_of(self, shard: Node) -> Any:
        """The Arrow schema of a file."""

    @abc.abstractmethod
    def batches(self, shard: Node) -> Iterator[tuple[Any, dict[str, str], dict[str, Any]]]:
        """Yields record batches, each with the file's `keys_in` and the places of its images."""

    def completed_source(
        self, source: Source, index: indexing.Index, checking: Checking, keys: Keys
    ) -> Source:
        """Adds to the source of an index what only the format can make of it."""
        return source

    def notes(self) -> dict[str, Any]:
        keys = {f"{field}_key": self._main.get(field) for field in _USUAL}
        known = {"unread_fields": list(self.unread), "class_names": self.class_names}
        return {**keys, **known, "failed": self.failed}

    def settled(self, shards: Sequence[Node]) -> Self:
        self.choose(shards, shards[0].tree.each(self.schema_of, shards))
        first = next((x for x in self.examples(shards[0]) if isinstance(x, dict)), {})
        self.is_copied = any(first[field].place is None for field in self.images if first)
        self.failed = 0
        return self

    def copied_bytes(self, shard: Node) -> int:
        return shard.size * self.is_copied

    @property
    def why_copied(self) -> str:
        return "holds raw pixels, or image files in a form that hides where they lie"

    def choose(self, shards: Sequence[Node], schemas: Sequence[Any]) -> None:
        """Chooses the columns, and checks that all files agree on them before any row is read."""
        for path, schema in zip(shards, schemas, strict=True):
            with reported(path):
                types = dict(cells.leaves(schema))
            keys = self._columns(path, types)
            if self.keys and self.keys.keys() != keys.keys():
                raise DataError(
                    f"{path} has the fields {list(keys)}, but the files before it have "
                    f"{list(self.keys)}. Name those that they share with fields=."
                )
            names = _class_names(path, schema, self._main.get("label"))
            if names and self.class_names not in (None, names):
                every = list(dict.fromkeys([*(self.class_names or ()), *names]))
                raise DataError(
                    f"{path} names its classes differently from the files before it. Load each "
                    f"with classes={every!r:.2000}, and join them with jd.concat."
                )
            self.keys, self.class_names = keys, names or self.class_names
            self.unread = protocol.unread(types, keys, self.fields)
            named = {*self.masks, *self._main.keys() & {"image"}}
            self.images = [k for k in keys if k in named or cells.is_image(types[keys[k]])]
        plain = [
            k for k, x in self.keys.items() if k not in self.images and cells.is_bytes(types[x])
        ]
        # Beside an image, plain bytes are further images if the first of them are an image file.
        with reported(shards[0]):
            first = next(self.batches(shards[0]), None) if plain and "image" in self._main else None
            for field in plain if first else ():
                values = filter(None, cells.values_of(first[0], first[1][field]))  # type: ignore[index]
                self.images = [*self.images, *[field] * maps.is_image_file(next(values, None))]

    def keys_in(self, shard: Node, schema: Any) -> dict[str, str]:
        """The columns to read of one file, whose image may have another of the usual names."""
        types = dict(cells.leaves(schema))
        keys = dataclasses.replace(self)._columns(shard, types)
        has_status = {"url", "status"} <= types.keys() and "image" in self._main
        return keys | {_STATUS: "status"} if has_status else keys

    def examples(self, shard: Node) -> Iterator[indexing.Example]:
        done = 0
        with reported(shard):
            for batch, keys, places in self.batches(shard):
                rows = cells.rows_of(batch, {k: keys[k] for k in self.keys}, places, shard, done)
                for row, is_failed in zip(rows, failures(batch, keys), strict=True):
                    if is_failed and isinstance(row, Exception):
                        self.failed += 1
                    else:
                        yield row
                done += len(batch)

    def _columns(self, path: Node, types: dict[str, Any]) -> dict[str, str]:
        """The column that each field comes from. `_main` gets those of the image and the label."""
        image_key, label_key, fields = self.image_key, self.label_key, self.fields
        if image_key is None and fields is None and types.keys() & _USUAL["image"]:
            image_key = USUAL  # On its own, None asks for the usual image in this format.
        first = next((name for name in _USUAL["label"] if name in types), None)
        if label_key == USUAL and first != "label" and first in (fields or ()):
            label_key = None
        asked = Keys(image_key, label_key, fields)
        self._main = keys = protocol.main_keys(path, asked, _USUAL, types, "column")
        if "label" in keys and cells.is_image(types[key := keys["label"]]):
            raise DataError(
                f"{path}: the column {key!r} holds images, and not classes. If they are "
                f"segmentation masks, pass label_key=None, masks={[key]}."
            )
        if fields is not None:
            return protocol.with_further(path, keys, protocol.checked_fields(path, fields, types))
        further = ["coarse_label"] * ("coarse_label" in types and keys.get("label") == "fine_label")
        if image_key is None:
            taken = ("label", *keys.values())
            further = [
                k for k in types if cells.is_numeric(types[k]) and k not in taken and k[0] != "_"
            ]
        return protocol.with_further(path, keys, further)


@contextlib.contextmanager
def reported(shard: Node) -> Iterator[None]:
    """Reports a failure to parse a file as damage to it."""
    try:
        yield
    except DataError:
        raise
    except (lazy.optional("pyarrow", "tables").ArrowException, *pages.FAULTS) as error:
        raise DataError(f"{shard} is cut off or damaged ({error}). Fetch it again.") from None


def failures(batch: Any, keys: dict[str, str]) -> list[bool]:
    """Which rows img2dataset could not download. It leaves those out of its tars."""
    states = cells.values_of(batch, keys[_STATUS]) if _STATUS in keys else [""] * len(batch)
    return [str(state).startswith("failed_to_") for state in states]


def is_within(key: str, column: str) -> bool:
    """Whether a key names a column of the schema, or a member of it."""
    return f"{key}/".startswith(f"{column}/")


def source_of(
    reader: Selection,
    of_split: Callable[[str | None], tuple[str | None, list[Node]]],
    split: str | None,
    keys: Keys,
    numbering: Numbering,
    checking: Checking,
    index: Any,
) -> Source:
    """The source of a split. `of_split` gives any split's name and files."""
    split, files = of_split(split)
    found = indexing.index_of(files, dataclasses.replace(reader), checking, index)
    meta = found.store.meta
    if names := meta["class_names"]:
        if not numbering.classes and not is_split(split or "", "train"):
            trained = _training_names(of_split, files, reader) or names
            numbering = _as_in_training(found.title, trained, names, numbering)
        if not (numbering.first_label or "label_cells" in meta):
            require_labels_below(found.source(), len(names), "its metadata names")
    source = reader.completed_source(found.source(numbering), found, checking, keys)
    failed = f"{meta['failed']:,} rows whose images failed to download"
    source = noted(source, split=split, ignored_files=(failed,) if meta["failed"] else ())
    return boxes.judged(source, reader.boxes, keys.boxes)


def _training_names(of_split: Any, files: Sequence[Node], reader: Selection) -> list[str] | None:
    """The class names in the schema of the training split, if it lies beside held-out files."""
    folder = files[0].absolute().parent
    try:
        twins = protocol.training_twin(f"{glob.escape(folder.name)}/{files[0].name}")
        beside = [x for twin in twins for x in folder.parent.glob(twin)]
        if (first := (beside or of_split("train")[1])[0]) not in files:
            reader.choose([first], [reader.schema_of(first)])
    except UnreachableError:
        raise
    except (DataError, OSError):  # There is none, or it is other data.
        return None
    return reader.class_names


def _as_in_training(
    title: str, trained: list[str], names: list[str], numbering: Numbering
) -> Numbering:
    """Numbers the classes as the training split does, whose metadata may list others."""
    if trained == names:
        return numbering
    if added := [name for name in names if name not in trained]:
        raise DataError(
            f"{title} has the class {added[0]!r}, which the training split lacks, so the two would "
            f"number their classes differently. Load both with classes={trained + added!r:.2000}."
        )
    return dataclasses.replace(numbering, classes=trained)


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
