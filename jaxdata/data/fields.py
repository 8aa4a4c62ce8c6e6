"""Checks the values that users bring, and turns each field into a column of its canonical type."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from jaxdata.data import columns
from jaxdata.data.columns import Column, Dense, Ragged, can_share, chunks, is_number
from jaxdata.errors import DataError
from jaxdata.io.byte_stores import mapped_file_of
from jaxdata.io.fetched import FetchedArray
from jaxdata.io.progress import progress
from jaxdata.store import cache
from jaxdata.store.array_writer import ArrayWriter

LABELS = ("label", "coarse_label")
_INT32 = np.iinfo(np.int32)


def make_columns(name: str, fields: Mapping[str, Any]) -> dict[str, Column]:
    """Makes a column of each field, and checks that they all have the same number of rows."""
    if not fields:
        raise DataError(f"{name}: no fields. Give at least one, such as image=... and label=...")
    made = {field: make_column(name, field, values) for field, values in fields.items()}
    lengths = {field: len(column) for field, column in made.items()}
    if len(set(lengths.values())) > 1:
        raise DataError(
            f"{name}: the fields differ in length: {lengths}. Give each one entry per row."
        )
    if not any(lengths.values()):
        raise DataError(f"{name} is empty: {', '.join(made)} have 0 rows. Give it at least one.")
    return made


def make_column(name: str, field: str, values: Any, rows: int | None = None) -> Column:
    """Makes a column of an array, a list of strings or a list of lists.

    If the number of `rows` is given, `values` may also be one scalar, which serves every row.
    """
    if field.startswith("_"):
        found = "starts with an underscore, which batches keep for their own fields"
        _Converter(name, field).refuse(found, "Rename it")
    if isinstance(values, Column):
        return values
    if isinstance(values, FetchedArray):
        return _Converter(name, field).remote(values)
    if rows is None or not is_scalar(values):
        return _Converter(name, field).column(values)
    one = _Converter(name, field).column(
        [values] if _holds_strings(values) else np.asarray(values)[None]
    )
    if isinstance(one, Dense):
        return dataclasses.replace(one, shape=(rows,), stride=0)
    return dataclasses.replace(
        one, extents=dataclasses.replace(one.extents, shape=(rows, 2), stride=0)
    )


def plain_column(name: str, field: str, values: Any) -> Column:
    """Makes a column as `make_column` does, but without the rules for `image` and `label`."""
    if field.startswith("_"):
        return make_column(name, field, values)  # That refuses the name.
    return _Converter(name, field, is_further=True).column(values)


def role_of(field: str, values: Any) -> str:
    """Returns the name to check a field under, where `label` may also be floats `[N, classes]`."""
    shape: Any = () if isinstance(values, Column) else getattr(values, "shape", ())
    is_matrix = field == "label" and len(shape) == 2 and shape[1] > 1
    return "soft label" if is_matrix and np.asarray(values[:0]).dtype.kind in "fV" else field


def is_scalar(values: Any) -> bool:
    """Returns whether this is one number or string, and not an entry for each row."""
    return values.shape == () if hasattr(values, "shape") else np.isscalar(values)


@dataclasses.dataclass(frozen=True)
class _Converter:
    """A field that is being converted. `name` is what messages call its source."""

    name: str
    field: str
    is_further: bool = False

    @property
    def is_image(self) -> bool:
        return self.field == "image" and not self.is_further

    @property
    def is_label(self) -> bool:
        return self.field in LABELS and not self.is_further

    def refuse(self, found: str, fix: str) -> NoReturn:
        raise DataError(f"{self.name}: field {self.field!r} {found}. {fix}.") from None

    def column(self, values: Any) -> Dense | Ragged:
        may_vary = not (self.is_image or self.is_label)
        # NumPy would pad every string to the longest, and turn numbers among them into strings.
        if may_vary and isinstance(values, list | tuple) and any(map(_holds_strings, values)):
            return self._varying(values)
        try:
            array = np.asarray(values)
        except ValueError:
            if not may_vary:
                self.refuse("has rows of different shapes", "Pad or resize them to one shape")
            return self._varying(values)
        if not array.shape:
            self.refuse(
                f"has shape (), as it is {values!r:.60}",
                "Give a list or array with one entry per row",
            )
        if may_vary and array.dtype.kind in "OUST":
            return self._varying(array.tolist())
        return self._dense(self._shaped(array))

    def remote(self, array: FetchedArray) -> Dense:
        """Makes a column of a remote array, which cannot be converted."""
        like = self._shaped(np.empty((0, *array.shape[1:]), array.dtype))
        if (dtype := self._target(like)[0]) != array.dtype:
            self.refuse(
                f"has dtype {array.dtype}, and rows that are read by range cannot be converted",
                f"Store it as {dtype}, or load it without cache_bytes",
            )
        return Dense.of(self.name, dataclasses.replace(array, shape=(len(array), *like.shape[1:])))

    def _varying(self, values: Sequence[Any]) -> Dense | Ragged:
        """Makes a column of Python values: strings, bytes, lists, or numbers after all."""
        kinds = [_kind_of(value) for value in values]
        for row, kind in enumerate(kinds):
            if kind != kinds[0] or not kind:
                beside = f", but row 0 holds {values[0]!r:.60}" if row else ""
                self.refuse(
                    f"holds {values[row]!r:.60} in row {row}{beside}",
                    "Give every row a value of one kind: numbers, text, bytes or lists of these",
                )
        kind = next(filter(None, kinds), "text")
        if kind == "number":
            return self._dense(np.array(values))
        if kind != "list":
            return Ragged.of_strings(self.name, kind, values)
        return Ragged.of_lengths(self.name, "list", list(map(len, values)), self._items(values))

    def _items(self, lists: Sequence[Any]) -> Dense | Ragged:
        """Makes one column of the items of all rows. Only a row's first dimension may vary."""
        # An empty list has no type and no item shape, so it gets no say. An empty array has both.
        filled = [row for row in lists if len(row)]
        filled = filled or [row for row in lists[:1] if isinstance(row, np.ndarray)]
        if any(_holds_strings(row[0]) for row in filled if len(row)):
            items = self._varying([item for row in filled for item in row])
            if items.spec.shape:
                self.refuse("holds lists of lists of text", "Flatten each row to one list")
            return items
        try:
            joined = np.concatenate(filled) if filled else np.empty(0, np.int32)
        except (ValueError, TypeError):
            fix = "leave it out of fields=" if self.is_further else "for images, use jd.from_files"
            found = "has rows that differ in more than their length"
            self.refuse(found, f"Only the first dimension of a row may vary; {fix}")
        return self._dense(joined, "item")

    def _shaped(self, array: np.ndarray) -> np.ndarray:
        shape, found = array.shape, f"has shape {array.shape}"
        if 0 in shape[1:]:
            self.refuse(found, "Give one entry, of at least one value, per row")
        if self.is_image:
            if array.ndim not in (3, 4):
                self.refuse(
                    found,
                    "Reshape it to [N, H, W, C], or [N, H, W] if grey. In a file, load flat rows "
                    "with layout='CHW' if they hold one channel's plane after another, with "
                    "'HWC' if they hold pixel after pixel, or with 'HW' if they are grey; and "
                    "load features with image_key=None",
                )
            if array.ndim == 4 and array.dtype.kind in "iu" and _channels_first(*shape[1:]):
                self.refuse(
                    f"{found}, with channels first",
                    "Load the file with layout='NCHW', or use .transpose(0, 2, 3, 1) on an array",
                )
            return array if array.ndim == 4 else array[..., None]
        if self.is_label:
            if shape[1:] not in ((), (1,)):
                self.refuse(found, "Give one class per row; for one-hot rows, .argmax(-1)")
            return array.reshape(len(array))
        return array

    def _target(self, array: np.ndarray) -> tuple[np.dtype, tuple[int, int] | None]:
        """Returns the field's dtype, and the range that its values must lie in, if any."""
        kind, found = array.dtype.kind, f"has dtype {array.dtype}"
        is_float = is_number(array.dtype) and kind not in "iub"
        if is_float and (self.is_image or self.is_label) and array.size:
            low, high = float(array[:64].min()), float(array[:64].max())
            found += f", with values from {low:g} to {high:g} in its first rows"
        if self.is_image:
            if kind not in "iu":
                self.refuse(found, _advice_on_pixels(array[:64] if is_float else np.zeros(1)))
            return np.dtype(np.uint8), None if array.dtype == np.uint8 else (0, 255)
        if self.is_label:
            if kind not in "iub":
                self.refuse(found, "Labels must be integers; convert them to class numbers")
            return np.dtype(np.int32), (-1, _INT32.max)
        if not is_number(array.dtype):
            self.refuse(found, "A field holds numbers, text, bytes or lists of these; convert it")
        if array.dtype.itemsize <= 4:
            return array.dtype if array.dtype.isnative else array.dtype.newbyteorder("="), None
        if is_float:
            return np.dtype(np.float32), None
        return np.dtype(np.int32), (_INT32.min, _INT32.max)

    def _dense(self, array: np.ndarray, unit: str = "row") -> Dense:
        """Shares the array if it has the right type. Large mapped ones are converted on disk."""
        dtype, bounds = self._target(array)
        pieces, file = chunks(len(array), array[:1].nbytes), mapped_file_of(array)

        def checked(rows: slice) -> np.ndarray:
            part = array[rows]
            if bounds and not bounds[0] <= int(part.min()) <= int(part.max()) <= bounds[1]:
                at = np.argwhere((part < bounds[0]) | (part > bounds[1]))[0]
                optional = (file or self.is_further) and not (self.is_image or self.is_label)
                self.refuse(
                    f"holds {part[tuple(at)]} in {unit} {rows.start + at[0]}",
                    f"Its values must be from {bounds[0]} to {bounds[1]}; rescale or renumber them"
                    + (", or leave the field out with fields=[]" if optional else ""),
                )
            return part

        def build(out: ArrayWriter) -> None:
            with progress(f"Converting {self.field!r} of {self.name}", len(array)) as bar:
                for rows in pieces:
                    out.append("values", checked(rows).astype(dtype))
                    bar.update(rows.stop - rows.start)

        shared = array
        if file and array.ndim == 1 and array.dtype.str in ("<i8", "<u8"):
            # The low half of a small int64 is its int32, so mapped labels need no copy.
            shared = array[:, None].view(np.int32)[:, 0]
        in_place = shared.dtype == dtype and can_share(shared)
        if file and not in_place and array.nbytes > columns.CHUNK_BYTES:
            stored_as = array.strides, array.shape, array.dtype.str
            key = [file.content_key(array), *stored_as, dtype.name, bounds]
            return Dense.of(self.name, cache.cached("converted", key, build).arrays["values"])
        for rows in pieces if bounds else ():
            checked(rows)
        return Dense.of(self.name, shared if in_place else np.ascontiguousarray(array, dtype))


def _kind_of(value: Any) -> str | None:
    if isinstance(value, str | bytes):
        return "text" if isinstance(value, str) else "bytes"
    if isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0:
        return "list"
    return "number" if is_number(np.asarray(value).dtype) else None


def _holds_strings(value: Any) -> bool:
    """Returns whether a value is text or bytes, or a list that starts with one of these."""
    while (
        isinstance(value, list | tuple | np.ndarray)
        and getattr(value, "ndim", 1) > 0
        and len(value)
    ):
        value = value[0]
    return isinstance(value, str | bytes)


def _channels_first(channels: int, height: int, width: int) -> bool:
    return channels in (1, 3, 4) and min(height, width) > 4 and (width == height or width > 16)


def _advice_on_pixels(sample: np.ndarray) -> str:
    """Says how to store floats that were given as images, going by their range."""
    low, high = float(sample.min(initial=0)), float(sample.max(initial=0))
    latents = "Load latents or features with image_key=None, or give the field another name"
    if low < -1.5:
        return f"Pixels are uint8, and these values are not pixels. {latents}"
    scaled = "image" if high > 8 else "(image + 1) * 127.5" if low < -0.25 else "image * 255"
    return (
        f"Pixels must be uint8 from 0 to 255. {latents}. For pixels on this scale, use "
        f"np.round({scaled}).clip(0, 255).astype(np.uint8)"
    )
