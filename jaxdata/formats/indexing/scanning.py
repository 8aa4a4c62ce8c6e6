"""Walks shards, checks their images on all cores, and notes where each image lies."""

import abc
import dataclasses
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from jaxdata.codecs import images, masks
from jaxdata.codecs.records import RAW, EncodedImage, Examined, Record, Seen, row_checksum
from jaxdata.errors import DataError
from jaxdata.formats import boxes
from jaxdata.formats.checking import Checked, Checking
from jaxdata.formats.protocol import Keys
from jaxdata.formats.readers import examples
from jaxdata.formats.readers.examples import Example, ImageFile
from jaxdata.io import data_files
from jaxdata.io.data_files import DataFile, LocalFile


class Shard(NamedTuple):
    """One file of a data set, with what messages call it and its place among the others."""

    name: str
    number: int
    file: DataFile

    @classmethod
    def all_of(cls, paths: Sequence[Path]) -> list["Shard"]:
        """The shards at some paths, which may be stand-ins for remote files."""
        return [cls(data_files.location_of(p), n, data_files.of(p)) for n, p in enumerate(paths)]

    def head(self) -> bytes:
        """The first 512 bytes."""
        return self.file.read(0, min(self.file.size, 512))

    def __str__(self) -> str:
        return self.name


class ClassName(str):
    """A label that becomes its rank among the sorted names of all classes."""


class Reader(abc.ABC):
    """How one format is scanned, under the options of one load. It pickles.

    Attributes:
      masks: The fields whose images are class ids.
      boxes: The fields that the scan is to turn with the image.
      knows_boxes: Whether the format declares boxes, which `examples` has turned.
      optional: The fields that are left out, rather than refused, if they do not fit in 32 bits.
      finds_grey: Whether small images of one size get one channel if none has any colour.
    """

    masks: Sequence[str] = ()
    boxes: Sequence[str] = ()
    knows_boxes = False
    optional: Sequence[str] = ()
    finds_grey = True

    @property
    @abc.abstractmethod
    def key(self) -> object:
        """The format's name and the options that decide the rows, as JSON values."""

    @abc.abstractmethod
    def examples(self, shard: Shard) -> Iterator[Example]:
        """Yields each example of a shard, or the reason why it is unusable."""

    def settled(self, shards: Sequence[Shard]) -> Self:
        """The reader that scans, once the first example has settled what the options leave open."""
        return self

    def copied_bytes(self, shard: Shard) -> int:
        """Roughly how many bytes compression forces the index to copy."""
        return 0

    @property
    def why_copied(self) -> str:
        """What forces that copy, as words that follow the data's name."""
        return "is compressed"

    def notes(self) -> dict[str, Any]:
        """What the index keeps beside the rows, such as `unread_fields`."""
        return {}


@dataclasses.dataclass
class KeyedReader(Reader):
    """The reader of a format whose rows have keys, with the options that choose among them."""

    NAME: ClassVar[str]

    image_key: str | None
    label_key: str | None
    fields: list[str] | None
    masks: Sequence[str]
    boxes: Sequence[str]

    @classmethod
    def of(cls, keys: Keys, **more: Any) -> Self:
        """The reader for the options of a load."""
        return cls(*keys[:3], keys.masks or [], keys.boxes or [], **more)

    @property
    def key(self) -> object:
        # It names shared indexes, and those of earlier releases have no entry for boxes.
        return [self.NAME, self.image_key, self.label_key, self.fields, self.masks, *self.boxes]


class Placed(NamedTuple):
    """A checked image. If it has a `place` in its shard, `checked` is without its bytes."""

    checked: Checked
    shard: int
    place: tuple[int, ...] | None

    @property
    def seen(self) -> Seen:
        """What `codecs.survey.surveyed` judges."""
        return self.checked.seen


Row = Mapping[str, Any] | str
"""An example whose images are `Placed`, or the reason why it was left out."""


def rows_of(reader: Reader, checking: Checking, shards: Iterable[Shard]) -> Iterator[Row]:
    """Yields the rows of some shards in order."""

    def examine_small(some: list[tuple[Shard, Example]]) -> dict[int, Examined | None]:
        """Checks the small PNGs of some examples at once. The result goes by each file's `id`."""
        rows = [row for _, row in some if not isinstance(row, Exception)]
        files = [x for row in rows for x in row.values() if type(x) is ImageFile]
        found = checking.examine_small([file.data for file in files])
        return dict(zip(map(id, files), found, strict=True))

    def check(item: tuple[Shard, Example], small: dict[int, Examined | None]) -> Row:
        shard, example = item
        if isinstance(example, images.BadImageError):
            raise example
        row = dict(example)
        for field, file in example.items():
            if type(file) is ImageFile and field not in reader.masks:
                found = small[id(file)] or checking.examine(file.name, file.data)
                row[field] = _placed(shard, file, found, checking)
        for field in reader.masks:
            found = _examined_mask(shard, field, example, row.get("image"))
            row[field] = _placed(shard, example[field], found, Checking())
        for field in reader.boxes:
            listed = boxes.checked(shard, field, example[field])
            row[field] = boxes.upright(listed, example.get("image"))
        return row

    items = ((shard, example) for shard in shards for example in reader.examples(shard))
    return examples.checked_rows(examine_small, check, items, checking.skip_damaged)


def scan(reader: Reader, checking: Checking, shard: Shard) -> tuple[list[Row], str | None]:
    """The rows and the MD5 of one shard. This is the task that a cluster's workers run."""
    return list(rows_of(reader, checking, [shard])), md5_of(shard)


def md5_of(shard: Shard) -> str | None:
    """The MD5 of a local shard, which is the version that a plain upload gives it."""
    if not isinstance(shard.file, LocalFile):
        return None
    with open(shard.file.name, "rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def _placed(shard: Shard, file: ImageFile, found: Examined, checking: Checking) -> Placed:
    record, data, pixels, seen = found
    place = file.place if data is file.data else None
    image = EncodedImage(record, data if place is None else b"", row_checksum(data))
    return Placed(checking.kept(image, pixels, file.name, seen), shard.number, place)


def _examined_mask(shard: Shard, field: str, example: Mapping[str, Any], image: Any) -> Examined:
    mask = example[field]
    if image is None or not isinstance(mask, ImageFile):
        raise DataError(
            f"{shard}: masks= names {field!r}, which must be an image file, such as a PNG, beside "
            "the row's image. Name other fields with fields=."
        )
    if isinstance(image, Placed):
        record, name = image.checked.image.record, example["image"].name
    else:
        height, width = np.shape(image)[:2]
        record, name = Record(0, 0, height, width, RAW), "in that row"
    return masks.examiner(record, name)(mask.name, mask.data)
