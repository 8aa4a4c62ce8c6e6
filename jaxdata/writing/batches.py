"""Checks the batches that users write, and appends them to a store."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxdata.codecs import images, maps, masks
from jaxdata.codecs.records import PNG_16, EncodedImage, Record, Seen
from jaxdata.codecs.survey import Survey, require_used_bits
from jaxdata.data import storage
from jaxdata.data.columns import ENCODED_IMAGE, Column, Dense, FieldSpec, RowSpec, is_untyped
from jaxdata.data.encoded import KINDS, Encoded
from jaxdata.data.fields import LABELS, is_scalar, make_column, role_of
from jaxdata.data.masks import MASK_KINDS
from jaxdata.errors import DataError
from jaxdata.io.progress import progress
from jaxdata.parallel import ordered_map
from jaxdata.store.array_writer import ArrayWriter

# A writer knows the earlier rows only by their spec, so a 16-bit map must differ from a mask there.
_SPECS = KINDS | {"map16": FieldSpec((None, None), np.dtype(">u2"))}
# Lists that have all been empty so far. The first filled one decides the type of their items.
ANY_LIST = FieldSpec((None,), np.dtype(object))
_CONVERT = "Give their pixels in 8 bits, or save jd.from_files(paths, bits={bits})."


@dataclasses.dataclass(frozen=True)
class FileRows:
    """The files of one field of a batch, and the kind of encoded column that they go into."""

    kind: str
    rows: list[EncodedImage]

    def __len__(self) -> int:
        return len(self.rows)


CheckedBatch = dict[str, Column | FileRows]


def write_batches(out: ArrayWriter, given: Iterable[Any]) -> None:
    """Fills a new store with some batches."""
    storage.mark_as_source(out, None)
    spec: RowSpec = {}
    survey = Survey()
    with progress(f"Writing {out.path}", None) as bar:
        for number, fields in enumerate(given):
            if not isinstance(fields, Mapping):
                raise not_saveable(f"an iterable of {type(fields).__name__}")
            name = f"{out.path}, batch {number}"
            batch = checked_batch(name, fields, spec, survey)
            spec = joined_spec(name, spec_of(batch), spec)
            bar.update(append_batch(out, batch))
    if not spec:
        raise DataError(f"{out.path} was not written: the batches have 0 rows. Give at least one.")


def not_saveable(found: str) -> TypeError:
    """Makes the error for what `jd.save` cannot take."""
    return TypeError(
        f"save needs one source, an object with __len__ and __getitem__, or an iterable of dicts "
        f"of arrays; found {found}. Make a source of one batch with jd.from_arrays(**batch), join "
        "several sources with jd.concat, and save each split of a DatasetDict by itself."
    )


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
        if isinstance(image, FileRows) and _are_files(field, values, image.rows[0].record, earlier):
            made[field] = _files(name, field, values, image, earlier, survey)
        else:
            made[field] = _converted(name, field, values, rows, earlier, survey)
    return {field: made[field] for field in fields}


def spec_of(batch: Mapping[str, Column | FileRows]) -> RowSpec:
    """The shape and dtype of one row of a batch."""

    def one(x: Column | FileRows) -> FieldSpec:
        if isinstance(x, FileRows | Encoded):
            return _SPECS[x.kind]
        return ANY_LIST if is_untyped(x) else x.spec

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
        if isinstance(values, FileRows):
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
) -> Column | FileRows:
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
        if any(map(_is_file, values)):
            found = _files(name, field, values, None, earlier, survey)
            require_used_bits(name, field, survey.peaks[field], _CONVERT)
            return found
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


def _are_files(field: str, values: Any, image: Record, earlier: FieldSpec | None) -> bool:
    """Tells whether a field is stored as files, like the `image`, so that it may vary in size."""
    if earlier:
        return earlier in _SPECS.values() and not is_scalar(values)
    is_list = isinstance(values, list | tuple) or getattr(values, "dtype", None) == np.dtype(object)
    if not is_list or field in LABELS:
        return False
    if _is_file(first := values[0]):
        return field == "mask" or maps.is_image_file(bytes(first))
    if field == "mask":
        return np.ndim(first) == 2
    is_plane = isinstance(first, np.ndarray) and first.ndim in (2, 3) and first.shape[2:] <= (4,)
    return is_plane and bool(maps.scale_of(first.shape, image[2:4]))


def _files(
    name: str,
    field: str,
    values: Any,
    image: FileRows | None,
    earlier: FieldSpec | None,
    survey: Survey,
) -> FileRows:
    """Encodes the image, or a field beside the `image` whose rows are each a file or an array."""
    are_masks = earlier in MASK_KINDS if earlier else field == "mask"

    def encoded(row: int) -> tuple[EncodedImage, Seen]:
        where = f"{field!r} in row {row} of the batch for {name}"
        try:
            if image is None:
                return _image(f"{name}: the image in row {row} of the batch", values[row])
            return (_mask if are_masks else _further)(where, values[row], image.rows[row].record)
        except images.BadImageError as error:
            raise DataError(f"{error.args[0]}. Replace it, or leave its row out.") from None

    rows = []
    for file, seen in ordered_map(encoded, range(len(values))):
        survey.add(field, seen)
        rows.append(file)
    if image is None:
        return FileRows("image", rows)
    if are_masks:
        is_wide = earlier == KINDS["mask16"] or any(row.record.kind == PNG_16 for row in rows)
        return FileRows("mask16" if is_wide else "mask8", rows)
    kinds = [maps.KINDS.get(row.record.kind, "image") for row in rows]
    for row in (row for row, kind in enumerate(kinds) if kind != kinds[0]):
        raise DataError(
            f"{name}: {field!r} is {KINDS[kinds[row]]} in row {row} of the batch, but "
            f"{KINDS[kinds[0]]} in row 0. Convert it to match."
        )
    return FileRows(kinds[0], rows)


def _image(name: str, value: Any) -> tuple[EncodedImage, Seen]:
    if not _is_file(value):
        raise DataError(f"{name} is {type(value).__name__}, and others are bytes. Encode all.")
    found = images.examine(name, bytes(value), kept_pixels=0)
    return EncodedImage.of(found.record, found.data), found.seen


def _mask(name: str, value: Any, image: Record) -> tuple[EncodedImage, Seen]:
    if not _is_file(value):
        masks.require_size(name, np.shape(value), image, "in that row")
        return masks.encode(name, np.asarray(value)), 0
    found = masks.examine(name, bytes(value), image)
    return EncodedImage.of(found.record, found.data), found.seen


def _further(name: str, value: Any, image: Record) -> tuple[EncodedImage, Seen]:
    if _is_file(value):
        data = bytes(value)
        found = maps.examine(name, data, image) or images.examine(name, data, kept_pixels=0)
    else:
        found = maps.encode(name, np.asarray(value))
    return EncodedImage.of(found.record, found.data), found.seen


def _is_file(value: Any) -> bool:
    return isinstance(value, bytes | bytearray | memoryview)


def _is_list(spec: FieldSpec) -> bool:
    return spec.shape[:1] == (None,) and spec.shape[1:2] != (None,)


def _in_words(spec: FieldSpec) -> str:
    words = {
        ENCODED_IMAGE: "encoded images",
        ANY_LIST: "empty lists",
        _SPECS["map16"]: "16-bit maps",
    }
    return words.get(spec, str(spec))
