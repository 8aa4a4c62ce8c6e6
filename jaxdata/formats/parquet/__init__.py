"""Parquet files, such as Hugging Face's, which are copied once into the cache."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxdata import lazy
from jaxdata.data import saved
from jaxdata.data.checks import require_labels_below
from jaxdata.data.source import Source, noted
from jaxdata.errors import DataError
from jaxdata.formats import protocol
from jaxdata.formats.discovery import folders, shards, sniff
from jaxdata.formats.parquet import cells
from jaxdata.formats.protocol import USUAL, Format
from jaxdata.formats.readers import examples
from jaxdata.formats.readers.checking import Checking
from jaxdata.storage import cache
from jaxdata.storage.writer import Writer

_USUAL = {"image": ("image", "img"), "label": ("label", "fine_label", "labels")}


def recognises(path: Path) -> bool:
    if path.is_dir():
        files = _files(path)
        # img2dataset puts a parquet file of metadata beside each of its tar shards.
        are_data = not all(file.with_suffix(".tar").exists() for file in files)
        return are_data and not _describe_images(path, files)
    return path.suffix.lower() == ".parquet" or sniff.head(path).startswith(b"PAR1")


def load(
    paths: Sequence[Path],
    split: str | None,
    *,
    image_key: str | None = USUAL,
    label_key: str | None = USUAL,
    fields: Sequence[str] | None = None,
    checking: Checking,
) -> Source:
    split, files = shards.of_split(paths, split, _files)
    title = sniff.title(files)
    asked = (
        image_key,
        label_key,
        None if fields is None else protocol.checked_fields(title, fields, None),
    )

    def build(out: Writer) -> None:
        first: dict[str, str] = {}
        rows = (example for file in files for example in _examples(file, asked, first, out))
        examples.write_examples(out, title, rows, None, checking)

    source = saved.cached_source(
        "parquet", title, [cache.identity(files), asked, checking.key], build
    )
    if source.class_names:
        require_labels_below(source, len(source.class_names), "its metadata names")
    return examples.finish(noted(source, split=split), grey=True)


def _files(folder: Path) -> list[Path]:
    return shards.find(folder, (".parquet",))


def _describe_images(folder: Path, files: list[Path]) -> bool:
    """Whether the files are notes in a folder of images. Numbered ones are always shards."""
    if any(re.search(r"(^|-)\d+(-|$)", file.stem) for file in files):
        return False
    notes = all(file.stem.lower() == "metadata" for file in files)
    return (notes and folders.has_images(folder)) or folders.has_images_below(folder)


def _examples(
    path: Path, asked: tuple[Any, ...], first: dict[str, str], out: Writer
) -> Iterator[examples.Example]:
    """Yields the rows of one file. `first` gets the first file's columns, which all must have."""
    arrow, reader = lazy.optional("pyarrow", "tables"), lazy.optional("pyarrow.parquet", "tables")
    try:
        with reader.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            types = dict(cells.leaves(file.schema_arrow))
            keys = _columns(path, types, *asked)
            if first and first.keys() != keys.keys():
                raise DataError(
                    f"{path} has the fields {list(keys)}, but the files before it have "
                    f"{list(first)}. Name those that they share with fields=."
                )
            first.update(keys)
            out.meta["unread_fields"] = protocol.unread(types, keys, asked[2])
            _keep_class_names(path, file.schema_arrow, keys.get("label"), out)
            tops = [
                n
                for n in file.schema_arrow.names
                if any(f"{k}/".startswith(f"{n}/") for k in keys.values())
            ]
            done = 0
            for batch in file.iter_batches(64, columns=tops):
                yield from cells.rows_of(batch, keys, path, done)
                done += len(batch)
    except (arrow.ArrowException, OSError) as error:
        raise DataError(f"{path} is cut off or damaged ({error}). Fetch it again.") from None


def _columns(
    path: Path, types: dict[str, Any], image_key: str | None, label_key: str | None, fields: Any
) -> dict[str, str]:
    """The column that each field comes from."""
    usual = {f: next((n for n in names if n in types), None) for f, names in _USUAL.items()}
    if image_key is None and fields is None and usual["image"]:
        image_key = USUAL  # On its own, None asks for the usual image in this format.
    if label_key == USUAL and protocol.label_is_optional(image_key, fields):
        is_further = usual["label"] != "label" and usual["label"] in (fields or ())
        label_key = None if is_further else usual["label"]
    asked = {"image": image_key, "label": label_key}
    keys = {f: key or usual[f] or f for f, key in asked.items() if key is not None}
    for field, key in keys.items():
        protocol.require_key(path, field, key, types, "column")
    if fields is not None:
        return protocol.with_further(path, keys, protocol.checked_fields(path, fields, types))
    further = ["coarse_label"] * ("coarse_label" in types and keys.get("label") == "fine_label")
    if image_key is None:
        taken = ("label", *keys.values())
        further = [
            k for k in types if cells.is_numeric(types[k]) and k not in taken and k[0] != "_"
        ]
    return protocol.with_further(path, keys, further)


def _keep_class_names(path: Path, schema: Any, column: str | None, out: Writer) -> None:
    try:
        names = list(
            json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]["names"]
        )
    except (KeyError, TypeError, ValueError):
        return
    if out.meta["class_names"] not in (None, names):
        raise DataError(
            f"{path} names its classes differently from the files before it. Load it alone."
        )
    saved.describe(out, names)


FORMAT = Format("parquet", recognises, load, rank=35, joins_paths=True)
