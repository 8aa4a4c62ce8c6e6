"""Checks the batches that users write, and appends them to a store."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxdata.codecs import images
from jaxdata.codecs.records import EncodedImage, Examined
from jaxdata.codecs.survey import Survey, require_used_bits
from jaxdata.data import storage
from jaxdata.data.columns import ENCODED_IMAGE, Column, Dense, FieldSpec, RowSpec, is_untyped
from jaxdata.data.encoded import Encoded
from jaxdata.data.fields import LABELS, is_scalar, make_column, role_of
from jaxdata.errors import DataError
from jaxdata.parallel import ordered_map
from jaxdata.store.array_writer import ArrayWriter
from jaxdata.writing import beside

Values = Column | list[EncodedImage] | beside.FileRows
CheckedBatch = dict[str, Values]
# Lists that have all been empty so far. The first filled one decides the type of their items.
ANY_LIST = FieldSpec((None,), np.dtype(object))
_CONVERT = "Give their pixels in 8 bits, or save jd.from_files(paths, bits={bits})."


def checked_batch(
    name: str, fields: Mapping[str, Any], spec: RowSpec, survey: Survey
) -> CheckedBatch:
    """Converts a batch. `spec` is one of the earlier rows, if there are any.

    `survey` takes note of the batch's image files. The result is empty if the batch has no rows.
    """
    if not all(isinstance(field, str) for field in fields):
        raise TypeError(f"{name}: the names of fields must be strings, found {list(fields)}.")
    rows = _row_count(name, fields := _without_bookkeeping(name, fields))
    if not rows:
        return {}
    made: CheckedBatch = {}
    for field in sorted(fields, key=lambda field: field != "image"):
        values, earlier, image = fields[field], spec.get(field), made.get("image")
        if isinstance(image, list) and beside.are_files(field, values, image, earlier):
            made[field] = beside.checked_rows(name, field, values, image, earlier, survey)
        else:
            made[field] = _converted(name, field, values, rows, earlier, survey)
    return {field: made[field] for field in fields}


def spec_of(batch: Mapping[str, Values]) -> RowSpec:
    """The shape and dtype of one row of a batch."""

    def one(x: Values) -> FieldSpec:
        if isinstance(x, beside.FileRows | Encoded):
            return beside.SPECS[x.kind]
        return ENCODED_IMAGE if isinstance(x, list) else ANY_LIST if is_untyped(x) else x.spec

    return {field: one(x) for field, x in batch.items()}


def joined_spec(name: str, found: RowSpec, spec: RowSpec, others: str = "earlier rows") -> RowSpec:
    """The row of both the new rows and the `others`. Raises if they do not match."""
    if not (found and spec) or found == spec:
        return found or spec
    if found.keys() != spec.keys():
        raise DataError(
            f"{name}: the batch has the fields {list(found)}, but the {others} have {list(spec)}. "
            "Give every batch the same fields, or write to another folder."
        )
    joined = {}
    for field, expected in spec.items():
        both = {found[field], expected}
        both -= {ANY_LIST} if all(map(_is_list, both)) else set()
        if len(both) > 1:
            raise DataError(
                f"{name}: field {field!r} is {_in_words(found[field])} in the batch, but "
                f"{_in_words(expected)} in the {others}. Convert it to match, or write to another "
                "folder."
            )
        joined[field] = next(iter(both), ANY_LIST)
    return joined


def append_batch(out: ArrayWriter, batch: CheckedBatch) -> int:
    """Adds a checked batch to a store, and returns its number of rows."""
    for field, values in batch.items():
        if isinstance(values, list):
            storage.append_images(out, field, values)
        elif isinstance(values, beside.FileRows):
            storage.append_images(out, field, values.rows, values.kind)
        else:
            storage.append_column(out, field, values, checksums=True)
            storage.declare_items(out, field, values)
    return len(next(iter(batch.values()), ()))


def _without_bookkeeping(name: str, batch: Mapping[str, Any]) -> Mapping[str, Any]:
    """The real rows and the data of a batch that a pipeline made. Any other stays as it is."""
    if "_mask" not in batch:
        return batch
    mask = np.asarray(batch["_mask"], bool)

    def real_rows(field: str, values: Any) -> Any:
        if is_scalar(values):
            return values
        # As an array, a list could not vary in length, and its strings would lose their last zeros.
        is_list = isinstance(values, list | tuple)
        shape = (len(values),) if is_list else np.shape(values)
        if shape[: mask.ndim] != mask.shape:
            raise DataError(
                f"{name}: field {field!r} has shape {shape}, but '_mask' has {mask.shape}. Give "
                "it one entry for each row of the pipeline's batch, padding included."
            )
        return list(itertools.compress(values, mask)) if is_list else np.asarray(values)[mask]

    return {k: real_rows(k, values) for k, values in batch.items() if not k.startswith("_")}


def _row_count(name: str, fields: Mapping[str, Any]) -> int:
    lengths = {}
    for field, values in fields.items():
        if is_scalar(values):
            continue
        if not hasattr(values, "__len__"):
            raise DataError(
                f"{name}: field {field!r} is {values!r:.60}. Give an array or a list with one "
                "entry per row."
            )
        lengths[field] = len(values)
    if len(set(lengths.values())) != 1:
        found = f"differ in length: {lengths}" if lengths else f"{list(fields)} hold no array"
        raise DataError(f"{name}: the batch's fields {found}. Give each one entry per row.")
    return next(iter(lengths.values()))


def _converted(
    name: str, field: str, values: Any, rows: int, earlier: FieldSpec | None, survey: Survey
) -> Column | list[EncodedImage]:
    # The usual batch is just like the earlier ones, and then only its labels need a check.
    is_alike = type(values) is np.ndarray and (values.shape[1:], values.dtype) == earlier
    if is_alike and values.ndim and (field not in LABELS or values.min() >= -1):
        return Dense.of(name, values)
    if is_scalar(values):
        return make_column(name, field, values, rows)
    # Read as grey images, the lines of one image would become rows.
    if field == "image" and getattr(values, "shape", ())[2:] in ((1,), (3,)):
        raise DataError(
            f"{name}: field 'image' has shape {values.shape}, which is one image. Give a batch "
            "[N, H, W, C], such as image[None]."
        )
    is_python = isinstance(values, list | tuple)
    if field == "image" and (is_python or getattr(values, "dtype", None) == np.dtype(object)):
        if any(isinstance(value, bytes | bytearray | memoryview) for value in values):
            found = list(ordered_map(lambda row: _examined(name, *row), enumerate(values)))
            for image in found:
                survey.add(field, image.seen)
            require_used_bits(name, field, survey.peaks[field], _CONVERT)
            return [EncodedImage.of(image.record, image.data) for image in found]
        if len({np.shape(value) for value in values}) > 1:
            raise DataError(
                f"{name}: field 'image' has rows of different shapes. Resize them to one shape, "
                "or give each as the bytes of a JPEG or PNG file."
            )
        values = list(values)
    # Lists of one length would become a dense field, which a later batch might not fit.
    is_ragged = _is_list(earlier) if earlier else is_python and not is_scalar(values[0])
    if is_ragged and field not in ("image", *LABELS):
        values = np.fromiter(values if is_python else np.asarray(values), object, rows)
    return make_column(name, role_of(field, values), values)


def _examined(name: str, row: int, data: Any) -> Examined:
    where = f"{name}: the image in row {row} of the batch"
    if not isinstance(data, bytes | bytearray | memoryview):
        raise DataError(f"{where} is {type(data).__name__}, and others are bytes. Encode all.")
    try:
        return images.examine(where, bytes(data), kept_pixels=0)
    except images.BadImageError as error:
        raise DataError(f"{error.args[0]}. Replace it, or leave its row out.") from None


def _is_list(spec: FieldSpec) -> bool:
    return spec.shape[:1] == (None,) and spec.shape[1:2] != (None,)


def _in_words(spec: FieldSpec) -> str:
    words = {ENCODED_IMAGE: "encoded images", ANY_LIST: "empty lists"}
    return (words | {beside.SPECS["map16"]: "16-bit maps"}).get(spec, str(spec))
