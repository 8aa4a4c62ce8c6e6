"""Sources in the project's own format: saved, packed or cached."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxdata.errors import DataError
from jaxdata.sources import fields, records
from jaxdata.sources.source import Source, as_sources
from jaxdata.sources.split_names import refuse_split
from jaxdata.sources.table import ENCODED_IMAGE, Table
from jaxdata.storage import cache, manifest
from jaxdata.storage.progress import progress
from jaxdata.storage.reader import Store, is_store, open_store
from jaxdata.storage.writer import Writer, writing

BLOB = "_bytes"


def save(source: Source, path: str | os.PathLike[str]) -> None:
    """Writes `source` to the folder `path`, for `load` to map. Replaces an earlier save atomically."""
    as_sources("save", [source])
    with writing(Path(path).expanduser()) as out:
        write_source(out, source)


def write_source(out: Writer, source: Source) -> None:
    """Copies every row, in bounded memory. Encoded images keep their bytes."""
    describe(out, source.class_names)
    encoded = source.spec.get("image") == ENCODED_IMAGE
    plain = [name for name in source.spec if not (encoded and name == "image")]
    view = source.select(*plain) if plain else None
    row_bytes = sum(array.nbytes for array in view[:1].values()) if view else 0
    with progress(f"Writing {out.path}", len(source)) as bar:
        runs = fields.chunks(len(source), row_bytes + encoded * 2**17)
        for rows in runs if len(source) else [slice(0)]:
            if encoded:
                append_encoded(out, encoded_rows(source, rows))
            for name, values in view[rows].items() if view is not None else ():
                out.append(name, values)
            bar.update(rows.stop - (rows.start or 0))


def describe(out: Writer, class_names: Sequence[str] | None) -> None:
    """Marks the store as a source."""
    out.meta.update(kind="source", class_names=None if class_names is None else list(class_names))


def encoded_rows(source: Source, rows: slice) -> list[tuple[records.Record, bytes]]:
    """The records and encoded bytes of some rows, read from their files where need be."""
    places = zip(*source._locate(source._resolve(rows)), strict=True)
    stored = (source._tables[which].encoded(row) for which, row in places)
    return [
        (record._replace(file_size=0, file_mtime_ns=0), records.contents(record, data))
        for record, data in stored
    ]


def append_encoded(out: Writer, images: Sequence[tuple[records.Record, bytes]]) -> None:
    """Adds encoded images to the blob, and their records to the field `image`."""
    index = np.array([record for record, _ in images], np.int64).reshape(
        -1, len(records.Record._fields)
    )
    index[:, 1] = [len(data) for _, data in images]
    index[:, 0] = out.length(BLOB) + np.cumsum(index[:, 1]) - index[:, 1]
    out.append("image", index)
    out.append(BLOB, np.frombuffer(b"".join(data for _, data in images), np.uint8))


def append_fields(out: Writer, name: str, chunk: Mapping[str, Any]) -> None:
    """Checks some rows of fixed-size fields, and adds them."""
    for field, values in fields.make_table(name, chunk).arrays.items():
        out.append(field, values)


def from_store(store: Store, name: str) -> Source:
    """The source that a store holds."""
    if store.meta.get("kind") != "source":
        raise DataError(f"{name} holds plain arrays, not a source. Read it with jd.Shelf.")
    arrays = dict(store.arrays)
    blob = arrays.pop(BLOB, None)
    index = arrays.get("image", np.empty(0))
    width = len(records.Record._fields)
    if len({array.shape[:1] for array in arrays.values()}) != 1 or not all(
        a.ndim for a in arrays.values()
    ):
        raise manifest.damaged(store.path, "its fields differ in length")
    if blob is not None and (index.dtype, index.shape[1:], blob.dtype) != (
        np.int64,
        (width,),
        np.uint8,
    ):
        raise manifest.damaged(store.path, "its image index has the wrong shape")
    return Source([Table(name, arrays, blob)], class_names=store.meta.get("class_names"))


def cached_source(kind: str, name: str, key: object, build: Callable[[Writer], None]) -> Source:
    """A source that `build` writes into the cache once."""

    def build_source(out: Writer) -> None:
        describe(out, None)
        build(out)
        if not any(out.length(field) for field in ("image", "label", "features")):
            raise DataError(f"{name} is empty: it has 0 rows. Check the path and the split.")

    return from_store(cache.cached(kind, key, build_source), name)


def batched(items: Iterable[Any], size: int) -> Iterable[list[Any]]:
    """Lists of up to `size` items."""
    batch = []
    for item in items:
        batch.append(item)
        if len(batch) == size:
            yield batch
            batch = []
    if batch:
        yield batch


def recognises(path: Path) -> bool:
    return is_store(path)


def load(path: Path, split: str | None) -> Source:
    refuse_split(path, split)
    return from_store(open_store(path), str(path))
