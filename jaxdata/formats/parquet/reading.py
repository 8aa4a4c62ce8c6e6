"""Copies the chosen columns of parquet or Arrow files into the cache, in the form of an index."""

import contextlib
import dataclasses
import functools
import glob
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxdata import lazy
from jaxdata.data.checks import require_labels_below
from jaxdata.data.source import Source, noted
from jaxdata.errors import DataError
from jaxdata.formats import boxes, protocol
from jaxdata.formats.checking import Checking
from jaxdata.formats.discovery import sniff
from jaxdata.formats.discovery.split_names import is_split
from jaxdata.formats.indexing import scanning
from jaxdata.formats.indexing.opening import Index
from jaxdata.formats.indexing.scanning import KeyedReader
from jaxdata.formats.indexing.writing import IndexWriter
from jaxdata.formats.meaning import Numbering
from jaxdata.formats.parquet import cells
from jaxdata.formats.protocol import USUAL, Keys
from jaxdata.formats.readers.examples import Example
from jaxdata.io.tree import Node
from jaxdata.store import cache
from jaxdata.store.writer import Writer

BATCH_ROWS = 64
_TINY_ROW_BYTES = 1 << 14
_VERSION = 2
_USUAL = {
    "image": ("image", "img", "jpg", "png", "webp"),
    "label": ("label", "fine_label", "labels"),
}


class Opened(NamedTuple):
    """An open file: its schema, and a function that yields record batches of some columns."""

    schema: Any
    read: Callable[[list[str]], Iterator[Any]]


Opener = Callable[[Path], contextlib.AbstractContextManager[Opened]]


@contextlib.contextmanager
def parquet_file(path: Path) -> Iterator[Opened]:
    """Opens a parquet file."""
    parquet = lazy.optional("pyarrow.parquet", "tables")
    with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        row_bytes = max((x.total_byte_size // max(x.num_rows, 1) for x in groups), default=0)
        rows = BATCH_ROWS * (4 if row_bytes < _TINY_ROW_BYTES else 1)
        # Batches are so small that handing them to Arrow's threads costs more than it gains.
        read = functools.partial(file.iter_batches, rows, None, use_threads=False)
        yield Opened(file.schema_arrow, read)


@dataclasses.dataclass
class Selection(KeyedReader):
    """The options of a load. `settle` has the first file decide what they leave open.

    Attributes:
      keys: The column that each field is read from.
      failed: How many rows were passed over because img2dataset could not download their images.
    """

    NAME = "parquet"

    open: Opener = dataclasses.field(kw_only=True)
    keys: dict[str, str] = dataclasses.field(default_factory=dict)
    unread: Sequence[str] = ()
    class_names: list[str] | None = None
    failed: int = 0

    def notes(self) -> dict[str, Any]:
        keys = {f"{field}_key": self._main.get(field) for field in _USUAL}
        return {"unread_fields": list(self.unread), "class_names": self.class_names, **keys}

    def settle(self, files: Sequence[Path]) -> None:
        """Chooses the columns, and checks that all files agree on them before any row is read."""
        for path in files:
            with self._opened(path) as file:
                types = dict(cells.leaves(file.schema))
            keys = self._columns(path, types)
            if self.keys and self.keys.keys() != keys.keys():
                raise DataError(
                    f"{path} has the fields {list(keys)}, but the files before it have "
                    f"{list(self.keys)}. Name those that they share with fields=."
                )
            names = _class_names(path, file.schema, self._main.get("label"))
            if names and self.class_names not in (None, names):
                every = list(dict.fromkeys([*(self.class_names or ()), *names]))
                raise DataError(
                    f"{path} names its classes differently from the files before it. Load each "
                    f"with classes={every!r:.2000}, and join them with jd.concat."
                )
            self.keys, self.class_names = keys, names or self.class_names
            self.unread = protocol.unread(types, keys, self.fields)

    def examples(self, shard: Node) -> Iterator[Example]:
        with self._opened(path := Path(shard.file.name)) as file:
            types, done = dict(cells.leaves(file.schema)), 0
            keys = self._columns(path, types)
            images = [*self.masks, *(["image"] if "image" in self._main else [])]
            wanted = [*keys.values(), *({"status"} if {"url", "status"} <= types.keys() else ())]
            tops = [
                n for n in file.schema.names if any(f"{k}/".startswith(f"{n}/") for k in wanted)
            ]
            for batch in file.read(tops):
                rows = cells.rows_of(batch, keys, images, path, done)
                if len(wanted) > len(keys) and "image" in self._main:
                    rows = self._downloaded(rows, batch["status"].to_pylist())
                yield from rows
                done += len(batch)

    def _downloaded(self, rows: Iterator[Example], states: list[Any]) -> Iterator[Example]:
        """img2dataset keeps a row for each URL that failed, which its tars do not have."""
        for row, state in zip(rows, states, strict=True):
            if isinstance(row, Exception) and str(state).startswith("failed_to_"):
                self.failed += 1
            else:
                yield row

    @contextlib.contextmanager
    def _opened(self, path: Path) -> Iterator[Opened]:
        arrow = lazy.optional("pyarrow", "tables")
        try:
            with self.open(path) as file:
                yield file
        except (arrow.ArrowException, OSError, UnicodeError) as error:
            raise DataError(f"{path} is cut off or damaged ({error}). Fetch it again.") from None

    def _columns(self, path: Path, types: dict[str, Any]) -> dict[str, str]:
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


def source_of(
    opener: Opener,
    of_split: Callable[[str | None], tuple[str | None, list[Path]]],
    split: str | None,
    keys: Keys,
    numbering: Numbering,
    checking: Checking,
) -> Source:
    """The source of a split. `of_split` gives any split's name and files."""
    split, files = of_split(split)
    title, shards = sniff.title(files), list(map(Node.of, files))
    reader = Selection.of(keys, open=opener)

    def build(out: Writer) -> None:
        reader.settle(files)
        rows = scanning.rows_of(reader, checking, enumerate(shards))
        IndexWriter(out, title, reader, shards).write(rows, checking.skip_damaged)
        out.meta["failed"] = reader.failed

    key = [_VERSION, cache.identity(files), reader.key, checking.key]
    store = cache.cached("parquet", key, build)
    if names := store.meta["class_names"]:
        if not numbering.classes and not is_split(split or "", "train"):
            trained = _training_names(of_split, files[0], reader) or names
            numbering = _as_in_training(title, trained, names, numbering)
        if not (numbering.first_label or "label_cells" in store.meta):
            stored = Index(title, store, shards, reader).source()
            require_labels_below(stored, len(names), "its metadata names")
    source = Index(title, store, shards, reader).source(numbering)
    source = boxes.judged(source, reader.boxes, keys.boxes)
    failed = f"{store.meta['failed']:,} rows whose images failed to download"
    return noted(source, split=split, ignored_files=(failed,) if store.meta["failed"] else ())


def _training_names(of_split: Any, file: Path, reader: Selection) -> list[str] | None:
    """The class names in the schema of the training split, if it lies beside a held-out `file`."""
    files = [Path(x) for twin in protocol.training_twin(str(file)) for x in sorted(glob.glob(twin))]
    training = dataclasses.replace(reader, keys={}, class_names=None)
    with contextlib.suppress(DataError):  # There is none, or it is other data.
        training.settle((files or of_split("train")[1])[:1])
    return training.class_names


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


def _class_names(path: Path, schema: Any, column: str | None) -> list[str] | None:
    """The names that Hugging Face keeps in the schema, or in a file beside saved data."""

    def in_schema() -> Any:
        return json.loads(schema.metadata[b"huggingface"])["info"]

    def beside() -> Any:
        return json.loads(path.with_name("dataset_info.json").read_bytes())

    for info in (in_schema, beside) if column else ():
        with contextlib.suppress(KeyError, TypeError, ValueError, OSError):
            feature = info()["features"]
            for part in [column] if column in feature else str(column).split("/"):
                feature = feature[part]
            return list(map(str, feature["names"]))
    return None
