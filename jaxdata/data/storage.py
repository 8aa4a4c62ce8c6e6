"""Lays a source out as the arrays of a store, and opens it. docs/storage.md describes the format.

A dense field is the array of its own name. Any other field is listed with its kind in
`meta["columns"]`: its own array is then an index, and its content is `_items/FIELD`. The checksum
of each row, where there is one, is in `_checksums/FIELD`. Only in the cache, images may also have
`_pixels/FIELD`, or be listed in `meta["unchecked"]` and have `_names/FIELD`.
"""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from jaxdata.codecs.records import WEBP, EncodedImage, Record, row_checksums
from jaxdata.data import encoded
from jaxdata.data.columns import (
    CHECKSUMMED_ROW_BYTES,
    Column,
    Dense,
    Extent,
    Ragged,
    chunks,
    is_untyped,
)
from jaxdata.data.encoded import Encoded
from jaxdata.data.source import Source
from jaxdata.data.table import Notes, Table
from jaxdata.data.views import View
from jaxdata.errors import DataError
from jaxdata.store import manifest
from jaxdata.store.array_writer import ArrayWriter
from jaxdata.store.reader import Store

_ITEMS, _CHECKSUMS = "_items/", "_checksums/"
_PIXELS, _NAMES = "_pixels/", "_names/"


def append_column(out: ArrayWriter, field: str, column: Column, *, checksums: bool = False) -> None:
    """Adds the rows of a dense or ragged column to a field."""
    checksums &= out.length(_CHECKSUMS + field) == out.length(field)
    if isinstance(column, Dense) and checksums and column.row_bytes >= CHECKSUMMED_ROW_BYTES:
        values = column.values
        out.append(_CHECKSUMS + field, out.append(field, values, lambda: row_checksums(values)))
    elif isinstance(column, Dense):
        _append_numbers(out, field, column.values)
    else:
        assert isinstance(column, Ragged)
        out.meta.setdefault("columns", {})[field] = column.kind
        out.append(field, column.extents.values + np.array([out.length(_ITEMS + field), 0]))
        # Empty lists do not tell the type of their items, so the first filled one decides it.
        if len(column.items):
            append_column(out, _ITEMS + field, column.items)
        if checksums:
            summary = column.summary(np.arange(len(column)))
            out.append(_CHECKSUMS + field, summary.view("<u4").ravel())


def taken_back(out: ArrayWriter, field: str) -> Iterator[np.ndarray]:
    """Removes a field of lists of numbers that has no checksums, and yields its rows."""
    if out.meta.get("columns", {}).pop(field, None):
        extents, items = out.take_back(field), out.take_back(_ITEMS + field)
        yield from (items[offset : offset + length] for offset, length in extents)


def remove_images(out: ArrayWriter, field: str) -> None:
    """Undoes `append_images`, if the field has any."""
    if out.meta.get("columns", {}).pop(field, None):
        for name in (field, _ITEMS + field, _CHECKSUMS + field):
            out.take_back(name)


def declare_items(out: ArrayWriter, field: str, column: Column) -> None:
    """Gives a ragged field the item type of `column`, in case all its rows turn out empty."""
    if isinstance(column, Ragged) and out.dtype(_ITEMS + field) is None and not is_untyped(column):
        items = column.items
        if isinstance(items, Dense):
            out.append(_ITEMS + field, items.values[:0])
        else:
            append_column(out, _ITEMS + field, Ragged.of_strings(items.name, items.kind, []))
            declare_items(out, _ITEMS + field, items)


def append_images(
    out: ArrayWriter, field: str, images: Sequence[EncodedImage], kind: str = "image"
) -> None:
    """Adds encoded images to a field."""
    out.meta.setdefault("columns", {})[field] = kind
    index = np.array([image.record for image in images], np.int64).reshape(-1, len(Record._fields))
    index[:, 1] = [len(image.stored) for image in images]
    index[:, 0] = out.length(_ITEMS + field) + np.cumsum(index[:, 1]) - index[:, 1]
    append_records(out, field, index)
    out.append(_ITEMS + field, np.frombuffer(b"".join(image.stored for image in images), np.uint8))
    out.append(_CHECKSUMS + field, np.array([image.checksum for image in images], np.uint32))


def append_records(out: ArrayWriter, field: str, index: np.ndarray) -> None:
    """Adds int64 `[N, 8]` records to a field, and notes which version of the format they need."""
    out.append(field, index)
    if WEBP in Record(*index.T).kind:  # type: ignore[operator]
        out.meta[manifest.HAS_WEBP] = True


def append_unchecked(out: ArrayWriter, field: str, names: Sequence[str], on_damage: str) -> None:
    """Marks a field's images as unchecked, and adds the names of those that were just added."""
    out.meta.setdefault("unchecked", {})[field] = on_damage
    texts = [name.encode(errors="backslashreplace") for name in names]
    append_column(out, _NAMES + field, Ragged.of_strings(field, "bytes", texts))


def read_columns(store: Store, name: str) -> dict[str, Column]:
    """Returns the columns of a store that holds a source, by field."""
    if "_bytes" in store.arrays:  # Version 1 had one encoded field, and no checksums for rows.
        arrays = store.arrays | {_ITEMS + "image": store.arrays["_bytes"]}
        store = dataclasses.replace(store, arrays=arrays, meta={"columns": {"image": "image"}})
    made = {field: read_column(store, name, field) for field in store.arrays if field[:1] != "_"}
    if len(set(map(len, made.values()))) != 1:
        raise manifest.damaged(store.path, "its fields differ in length")
    roles = store.meta.get("roles", {})
    return {k: dataclasses.replace(x, role=roles[k]) if k in roles else x for k, x in made.items()}


def read_column(store: Store, name: str, field: str) -> Column:
    """Returns one column of a store. `name` is what messages call it."""

    def dense(key: str, dtype: type | None = None, row: tuple[int, ...] = ()) -> Dense:
        array = store.arrays.get(key, np.empty(0, dtype or np.int32))
        if not array.ndim or (dtype and (array.dtype, array.shape[1:]) != (dtype, row)):
            raise manifest.damaged(store.path, f"its array {key!r} has the wrong shape or dtype")
        return Dense.of(name, array)

    def is_checked(key: str) -> bool:
        """Returns whether an array was checked whole on opening."""
        array = store.arrays.get(key, np.empty(0))
        return isinstance(array, np.ndarray) and array.nbytes <= store.checked_up_to

    def checksums() -> Dense | None:
        if _CHECKSUMS + field not in store.arrays:
            return None
        if len(found := dense(_CHECKSUMS + field, np.uint32)) != len(store.arrays[field]):
            raise manifest.damaged(store.path, f"{field!r} and its checksums differ in length")
        return found

    kind, items = store.meta.get("columns", {}).get(field), _ITEMS + field
    if kind is None:
        return dataclasses.replace(
            dense(field), checksums=checksums(), is_checked=is_checked(field)
        )
    if kind in encoded.KINDS:
        index = dense(field, np.int64, (len(Record._fields),))
        unchecked = store.meta.get("unchecked", {}).get(field)
        names = read_column(store, name, _NAMES + field) if unchecked else None
        pixels = dense(_PIXELS + field) if _PIXELS + field in store.arrays else None
        blob = dense(items, np.uint8)
        return Encoded(name, kind, index, blob, checksums(), pixels, unchecked, names)
    content = read_column(store, name, items) if kind == "list" else dense(items, np.uint8)
    if kind not in ("list", "text", "bytes") or not isinstance(content, Dense | Ragged):
        raise manifest.damaged(store.path, f"the field {field!r} has the unknown kind {kind!r}")
    extents = dense(field, np.int64, (len(Extent._fields),))
    return Ragged(name, kind, extents, content, checksums(), is_checked=is_checked(items))


def _append_numbers(out: ArrayWriter, name: str, values: np.ndarray) -> None:
    """Appends rows. Formats such as JSON write 1.0 as 1, so int32 and float32 join as float32."""
    if {out.dtype(name), values.dtype} == {np.dtype(np.int32), np.dtype(np.float32)}:
        if values.dtype == np.float32:
            earlier = out.take_back(name)
            for rows in chunks(len(earlier), earlier[0].nbytes):
                out.append(name, earlier[rows].astype(np.float32))
        values = values.astype(np.float32)
    out.append(name, values)


def mark_as_source(out: ArrayWriter, class_names: Sequence[str] | None) -> None:
    """Marks the store as one that holds a source."""
    out.meta.update(kind="source", class_names=None if class_names is None else list(class_names))


def from_store(store: Store, name: str) -> Source:
    """Returns the source that a store holds. `name` is what messages call it."""
    meta = store.meta
    if meta.get("kind") == "index":
        raise DataError(f"{name} is an index of shards. Load the shards, and name it with index=.")
    if meta.get("kind") != "source":
        raise DataError(f"{name} holds plain arrays, not a source. Read it with jd.Shelf.")
    views = {field: View((column,)) for field, column in read_columns(store, name).items()}
    names = meta.get("class_names")
    notes = Notes(
        skipped=tuple(meta.get("skipped", ())), unread_fields=tuple(meta.get("unread_fields", ()))
    )
    return Source(Table(name, views, None if names is None else tuple(names), notes))
