"""Picks the image, the label and the further fields out of WebDataset samples."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

from jaxdata.codecs.images import BadImageError
from jaxdata.errors import DataError
from jaxdata.formats.indexing.scanning import Reader, Shard
from jaxdata.formats.protocol import USUAL, label_is_optional, with_further
from jaxdata.formats.readers import archive
from jaxdata.formats.readers.examples import Example
from jaxdata.formats.webdataset import class_tars
from jaxdata.formats.webdataset.samples import IMAGE_MEMBERS, Sample, samples, scattered_keys


@dataclasses.dataclass
class Selection(Reader):
    """The options of a load. The first sample settles what they leave open."""

    image_key: str | None
    label_key: str | None
    fields: list[str] | None
    masks: Sequence[str] = ()
    unread: list[str] = dataclasses.field(default_factory=list)
    _has_class_tars: bool = False

    @property
    def key(self) -> object:
        return ["tar", self.image_key, self.label_key, self.fields, self.masks]

    def settled(self, shards: Sequence[Shard]) -> Self:
        reader = dataclasses.replace(self)
        for shard in shards:
            with contextlib.suppress(archive.CutOffError):  # The scan reports that.
                if self._may_be_class_tars and class_tars.recognises(shard):
                    return dataclasses.replace(self, _has_class_tars=True)
                for first in samples(shard, lambda _: True):
                    reader._settle(first)
                    return reader
        return reader

    @property
    def _may_be_class_tars(self) -> bool:
        return self.image_key == USUAL and self.label_key in (USUAL, None) and not self.fields

    def copied_bytes(self, shard: Shard) -> int:
        return shard.file.size if archive.is_compressed(shard.head()) else 0

    def notes(self) -> dict[str, Any]:
        return {"unread_fields": self.unread}

    def examples(self, shard: Shard) -> Iterator[Example]:
        """Yields the example of each sample, or the reason why there is none."""
        scattered = functools.cache(lambda: scattered_keys(shard))
        try:
            if self._has_class_tars:
                yield from class_tars.examples(shard, labelled=self.label_key is not None)
                return
            for sample in samples(shard, self._wants):
                try:
                    yield self._example(sample, scattered)
                except BadImageError as error:
                    yield error
        except archive.CutOffError as error:
            yield BadImageError(f"{error.problem}, so the samples from there on are lost")

    def _wants(self, extension: str) -> bool:
        named = [self.image_key, self.label_key, "json", *(self.fields or ())]
        return extension in [name.lower() for name in named if name] or (
            self.image_key == USUAL and extension in IMAGE_MEMBERS
        )

    def _images(self, sample: Sample) -> list[str]:
        if self.image_key:
            return [name for name in sample.members if name == self.image_key.lower()]
        usual = [name for name in sample.members if name in IMAGE_MEMBERS]
        return [name for name in usual if name not in (self.fields or ())] or usual

    def _settle(self, first: Sample) -> None:
        if self.image_key is None and self.fields is None and self._images(first):
            self.image_key = USUAL  # On its own, None asks for the usual image in this format.
        if self.label_key == USUAL:
            optional = label_is_optional(self.image_key, self.fields)
            self.label_key = None if optional and "cls" not in first.members else "cls"
        taken = [*self._images(first), self.label_key]
        others = [name for name in first.members if name not in taken]
        if self.fields is None and self.image_key is None:
            self.fields = others
        elif self.fields is None:
            with contextlib.suppress(BadImageError):
                others += [key for key in first.metadata if key not in taken]
            self.unread = [name for name in others if name != "json"]
        keys = {"image": self.image_key, "label": self.label_key}
        keys = {field: key for field, key in keys.items() if key is not None}
        with_further(first.shard, keys, self.fields or ())  # type: ignore[arg-type]

    def _example(self, sample: Sample, scattered: Callable[[], set[str]]) -> dict[str, Any]:
        found = [] if self.image_key is None else self._images(sample)
        has = f"{sample} has the fields {sample.extensions}"
        if len(found) > 1 or len(sample.members) < len(sample.extensions):
            raise DataError(
                f"{has}. It needs each field once, and one image; choose it with image_key=."
            )
        lacks_image = self.image_key is not None and not found
        lacks = [
            key for key in (self.label_key, *(self.fields or ())) if key and not sample.has(key)
        ]
        if (lacks_image or lacks) and sample.key in scattered():
            raise DataError(
                f"{sample} has files that are not adjacent, and WebDataset needs them together. "
                "Write the archive again in sorted order, as `tar --sort=name` does."
            )
        if lacks_image:
            raise BadImageError(f"{has}, and no image (name it with image_key=, or pass None)")
        row: dict[str, Any] = {"image": sample.image(found[0])} if found else {}
        if self.label_key is not None:
            row["label"] = sample.label(self.label_key)
        if lacks:
            names = [*sample.members, *sample.metadata]
            raise BadImageError(f"{sample} has no field {lacks[0]!r} (fields= can name {names})")
        return row | {field: sample.value(field) for field in self.fields or () if field not in row}
