"""Turns the columns of an Arrow record batch into the values of each row."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata import lazy
from jaxdata.codecs.images import BadImageError
from jaxdata.errors import DataError
from jaxdata.formats.arrays.numpy_files import parse_npy
from jaxdata.formats.indexing import IMAGE_START, Example, ImageFile, pixels_file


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
    return list(
        _cells(array) if _item_type(array.type) == array.type else map(_stacked, _cells(array))
    )


def rows_of(
    batch: Any, keys: dict[str, str], places: Mapping[str, Sequence[Any]], path: object, first: int
) -> Iterator[Example]:
    """Yields the rows of a record batch, whose first row has the number `first` in its file.

    The fields in `places` are images, and those are their places in the file.
    """
    start, numbers = f"{path}, row ", range(first, first + len(batch))
    # Filling the rows a column at a time is quicker than making each row on its own.
    rows: list[Any] = [{} for _ in numbers]
    for field, key in keys.items():
        for row, cell in zip(rows, values_of(batch, key), strict=True):
            row[field] = cell
    for number, row in zip(numbers, rows, strict=True):
        try:
            for field, own in places.items():
                row[field] = _image(
                    f"{start}{number}", keys[field], row[field], own[number - first]
                )
            yield row
        except BadImageError as error:
            yield error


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
