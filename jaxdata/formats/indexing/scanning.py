"""What a format's reader yields, and the scan that checks those images on all cores."""

import abc
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata.codecs import images, maps, masks
from jaxdata.codecs.records import RAW, Examined, Record, Seen, row_checksum
from jaxdata.data.columns import Column, Dense, Ragged
from jaxdata.errors import DataError
from jaxdata.formats import boxes
from jaxdata.formats.checking import Checking
from jaxdata.formats.damage import CutOffError
from jaxdata.io.byte_stores import LooseFile
from jaxdata.io.tree import Node
from jaxdata.parallel import batched, map_in_tasks

IMAGE_START = re.compile(
    rb"\xff\xd8\xff|\x89PNG|RIFF.{4}WEBP|GIF8[79]a|BM.{4}\0{4}|II[*+]\0|MM\0[*+]|P[1-6f]\s|.{4}ftyp",
    re.DOTALL,
)
"""How a file of JPEG, PNG, WebP, GIF, BMP, TIFF, PPM or AVIF starts."""
_ROWS_PER_TASK = 32
_CHANNELS = ((2,), (3,), (4,))


class ImageFile(NamedTuple):
    """The bytes of an image that has not been checked yet, and what messages call it.

    `place` says where it can be read again: at `(offset,)` in its shard, at four numbers that the
    reader's `byte_store` understands, or in a file of its own. Without a place, it is copied.
    """

    name: str
    data: bytes
    place: tuple[int, ...] | LooseFile | None = None


class Checked(NamedTuple):
    """An image on its way into an index.

    Attributes:
      record: Its size and kind. The index gives it its offset.
      stored: What the index itself keeps: a copy, the path of a loose file, or nothing.
      checksum: The checksum of the image's bytes.
      pixels: The upright pixels of a small image, so that it need not be decoded again.
      seen: What `codecs.survey.surveyed` judges once all images are checked.
      name: None if all of the image has been checked, and else what a message is to call it.
      place: If it stays in a shard, that shard's number and then its place there.
    """

    record: Record
    stored: bytes
    checksum: int
    pixels: np.ndarray | None = None
    seen: Seen = 0
    name: str | None = None
    place: tuple[int, ...] | None = None


class ClassName(str):
    """A label that becomes its rank among the sorted names of all classes."""


Example = Mapping[str, Any] | images.BadImageError
"""One row by field, or the reason why it is unusable. Its images are `ImageFile`s."""
Scanned = Mapping[str, Any] | str
"""An example whose images are `Checked`, or the reason why it was left out."""


class Reader(abc.ABC):
    """How one format is scanned and opened, under the options of one load. It pickles.

    Attributes:
      masks: The fields whose images are class ids.
      boxes: The fields that the scan is to turn with the image.
      knows_boxes: Whether the format declares boxes, which `examples` has turned.
      optional: The fields that are left out, rather than refused, if they do not fit in 32 bits.
      finds_grey: Whether small images of one size get one channel if none has any colour.
      turns_arrays: Whether its arrays are .npy files, which turn with an image that they lie on.
      why_copied: What forces the `copied_bytes`, as words that follow the data's name.
      byte_store: The class that reads the images whose places are four numbers.
      outline: In a format whose metadata tell where the images lie, `outline(shards, checking)`
        spares remote shards the scan. It gives what `IndexWriter.write_columns` takes, or None.
    """

    masks: Sequence[str] = ()
    boxes: Sequence[str] = ()
    knows_boxes = False
    optional: Sequence[str] = ()
    finds_grey = True
    turns_arrays = False
    why_copied = "is compressed"
    byte_store: Any = None
    outline: Any = None

    @property
    @abc.abstractmethod
    def key(self) -> object:
        """The format's name and the options that decide the rows. It names shared indexes."""

    @abc.abstractmethod
    def examples(self, shard: Node) -> Iterable[Any]:
        """Yields each `Example` of a shard, or something that `completed` makes one of."""

    def completed(self, some: list[Any]) -> Iterable[Example]:
        """Does the part of reading some examples that can run on any core."""
        return some

    def settle(self, shards: Sequence[Node]) -> None:  # noqa: B027
        """Has the first examples settle what the options leave open. It comes before a scan."""

    def copied_bytes(self, shard: Node) -> int:
        """Roughly how many bytes the index has to copy."""
        return 0

    def notes(self) -> dict[str, Any]:
        """What the index keeps beside the rows, such as `unread_fields`. The scan is over."""
        return {}

    def opened(self, field: str, column: Column, meta: Mapping[str, Any]) -> Column:
        """The final form of a column of the index."""
        return evened(column)


def attempts(make: Callable[[Any], Example], items: Iterable[Any]) -> Iterator[Example]:
    """Makes an example of each item of a shard. Damage costs one row, or the rest of the shard."""
    try:
        for item in items:
            try:
                yield make(item)
            except images.BadImageError as error:
                yield error
    except CutOffError as error:
        yield images.BadImageError(f"{error.problem}, so the rows from there on are lost")


def rows_of(
    reader: Reader,
    checking: Checking,
    shards: Iterable[tuple[int, Node]],
    failed: threading.Event | None = None,
) -> Iterator[Scanned]:
    """Yields the checked rows of some numbered shards in order, working on all cores."""

    def task(items: list[tuple[int, Node, Any]]) -> list[Scanned]:
        rows: list[Scanned] = []
        for some in batched(reader.completed([x[2] for x in items]), len(items), bytes_in):
            sound = (row for row in some if not isinstance(row, Exception))
            files = [x for row in sound for x in row.values() if type(x) is ImageFile]
            found = checking.examine_small([file.data for file in files])
            small = dict(zip(map(id, files), found, strict=True))
            for example in some:
                number, shard, _ = items[len(rows)]
                try:
                    rows.append(_checked_row(reader, checking, number, shard, example, small))
                except images.BadImageError as error:
                    if not checking.skip_damaged:
                        raise
                    rows.append(error.args[0])
        return rows

    items = ((n, shard, example) for n, shard in shards for example in reader.examples(shard))
    return map_in_tasks(task, items, _ROWS_PER_TASK, bytes_in, failed)


def _checked_row(
    reader: Reader,
    checking: Checking,
    number: int,
    shard: Node,
    example: Example,
    small: Mapping[int, Examined | None],
) -> Scanned:
    """Checks one example. `small` has what is known already, by the `id` of each `ImageFile`."""
    if isinstance(example, images.BadImageError):
        raise example
    row, is_whole = dict(example), not checking.headers_only
    for field, file in example.items():  # The image comes first.
        if type(file) is ImageFile and field not in reader.masks:
            found = small[id(file)]
            beside = getattr(row.get("image"), "record", None)
            if field != "image" and not found and (own := maps.examine(*file[:2], beside)):
                row[field] = _checked(number, file, own, True)
            else:
                found = found or checking.examine(file.name, file.data)
                row[field] = _checked(number, file, found, is_whole)
        elif reader.turns_arrays and type(file) is np.ndarray and type(row.get("image")) is Checked:
            row[field] = maps.turned_with(row["image"].record, file)
    for field in reader.masks:
        image, mask = row.get("image"), example[field]
        if image is None or type(mask) is not ImageFile:
            raise DataError(
                f"{shard}: masks= names {field!r}, which must be an image file, such as a PNG, "
                "beside the row's image. Name other fields with fields=."
            )
        size = (
            image.record if type(image) is Checked else Record(0, 0, len(image), len(image[0]), RAW)
        )
        beside = size, getattr(example["image"], "name", None) or "in that row"
        row[field] = _checked(number, mask, masks.examine(mask.name, mask.data, *beside), True)
    for field in reader.boxes:
        listed = boxes.checked(shard, field, example[field])
        row[field] = boxes.upright(listed, example.get("image"))
    return row


def _checked(shard: int, file: ImageFile, found: Examined, is_whole: bool) -> Checked:
    record, data, pixels, seen = found
    # An image that had to be converted is copied.
    stored, name, place = data, file.name, file.place if data is file.data else None
    if isinstance(place, LooseFile):
        record = Record._make((*record[:6], place.size, place.mtime_ns))
        stored, name, place = os.fsencode(place.path), "", None
    elif place:
        stored, place = b"", (shard, *place)
    pixels, unchecked = (pixels, None) if is_whole else (None, name)
    return Checked(record, stored, row_checksum(data), pixels, seen, unchecked, place)


def bytes_in(row: Any) -> int:
    """The bytes of the files and arrays in an example or a checked row, which may end a tuple."""
    row, total = row[-1] if type(row) is tuple else row, 0
    for value in row.values() if type(row) is dict else ():
        value = value[1] if type(value) in (ImageFile, Checked) else value
        total += len(value) if type(value) is bytes else getattr(value, "nbytes", 0)
    return total


def pixels_file(name: str, key: str, pixels: Any, as_png: Any = images.as_png) -> ImageFile:
    """Raw pixels or class ids as a PNG, so that the rules for image files hold for them too."""
    try:
        array = np.asarray(pixels)
    except ValueError:
        raise images.BadImageError(f"{name} holds rows of pixels of different lengths") from None
    if array.ndim == 3 and array.shape[0] in (1, 3) and array.shape[2] > 4:
        array = np.moveaxis(array, 0, -1)
    array = array[..., 0] if array.ndim == 3 and array.shape[2] == 1 else array
    is_grey = array.ndim == 2
    fits = array.size and array.dtype.kind in "biu" and (is_grey or array.shape[2:] in _CHANNELS)
    if not fits or array.min() < 0 or array.max() > (65535 if is_grey else 255):
        raise DataError(
            f"{name} holds {array.dtype} values of shape {array.shape}, and pixels are integers "
            "[H, W], [H, W, C] or [C, H, W], from 0 to 255. To load them as they are, pass "
            f"image_key=None, fields={[key]}."
        )
    is_deep = is_grey and (array.dtype == np.uint16 or array.max() > 255)
    return ImageFile(name, as_png(array.astype(np.uint16 if is_deep else np.uint8)))


def evened(column: Column) -> Column:
    """Lists of numbers as a dense column on the same bytes, if they all have one length."""
    if not (isinstance(column, Ragged) and column.kind == "list"):
        return column
    items, lengths = column.items, column.lengths
    if not isinstance(items, Dense) or np.ptp(lengths) or not lengths[0]:
        return column
    first, length = column.extents.values[0].tolist()
    shape, offset = (len(column), length, *items.spec.shape), items.offset + first * items.stride
    return Dense(column.name, items.store, offset, length * items.stride, shape, items.dtype)
