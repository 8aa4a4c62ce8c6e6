"""Picks the image, the label and the further fields out of WebDataset samples."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

from jaxdata.codecs.images import BadImageError
from jaxdata.errors import DataError
from jaxdata.formats import tars
from jaxdata.formats.indexing.scanning import KeyedReader, Shard
from jaxdata.formats.protocol import USUAL, label_is_optional, with_further
from jaxdata.formats.readers.examples import Example
from jaxdata.formats.webdataset import class_tars
from jaxdata.formats.webdataset.samples import IMAGE_MEMBERS, Sample, samples, scattered_keys

# A key of the `.json` that none of so many samples has is taken for a slip.
_SAMPLES_SEARCHED = 1000


@dataclasses.dataclass
class Selection(KeyedReader):
    """The options of a load. The first sample settles what they leave open."""

    NAME = "tar"

    unread: list[str] = dataclasses.field(default_factory=list)
    _has_class_tars: bool = False
    _json_keys: Sequence[str] = ()

    def settled(self, shards: Sequence[Shard]) -> Self:
        reader = dataclasses.replace(self)
        for shard in shards:
            with contextlib.suppress(tars.CutOffError):  # The scan reports that.
                if self._may_be_class_tars and class_tars.recognises(shard):
                    return dataclasses.replace(self, _has_class_tars=True)
                for first in samples(shard, lambda _: True):
                    reader._settle(first)
                    reader._find_json_keys(shard)
                    return reader
        return reader

    @property
    def _may_be_class_tars(self) -> bool:
        return self.image_key == USUAL and self.label_key in (USUAL, None) and not self.fields

    def copied_bytes(self, shard: Shard) -> int:
        return shard.file.size if tars.is_compressed(shard.head()) else 0

    def notes(self) -> dict[str, Any]:
        label_key = "cls" if self.label_key == USUAL else self.label_key
        return {"unread_fields": self.unread, "label_key": label_key, "image_key": self.image_key}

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
        except tars.CutOffError as error:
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
        names = list(first.members)
        with contextlib.suppress(BadImageError):
            names += first.metadata
        if self.label_key == USUAL:
            optional = label_is_optional(self.image_key, self.fields, names)
            self.label_key = None if optional and "cls" not in first.members else "cls"
        taken = [*self._images(first), self.label_key]
        others = [name for name in first.members if name not in taken]
        if self.fields is None and self.image_key is None:
            self.fields = others
        elif self.fields is None:
            self.unread = [name for name in names if name not in (*taken, "json")]
        keys = {"image": self.image_key, "label": self.label_key}
        keys = {field: key for field, key in keys.items() if key is not None}
        with_further(first.shard, keys, self.fields or ())  # type: ignore[arg-type]

    def _find_json_keys(self, shard: Shard) -> None:
        """Finds the fields that are keys of the `.json`. A sample may lack those, as a null."""
        sought = {key for key in (self.label_key, *(self.fields or ())) if key}
        some = itertools.islice(samples(shard, "json".__eq__), _SAMPLES_SEARCHED)
        with contextlib.suppress(tars.CutOffError):
            for sample in some:
                if not (sought := {key for key in sought if key.lower() not in sample.members}):
                    return
                with contextlib.suppress(BadImageError):
                    self._json_keys = [*self._json_keys, *sought.intersection(sample.metadata)]
                    sought -= set(self._json_keys)

    def _refuse_dots(self, sample: Sample, has_image: bool) -> None:
        """Raises if dots in the files' names hide the image, or have joined several samples."""
        groups: dict[str, set[str]] = {}
        for extension in sample.members:
            start, _, end = extension.rpartition(".")
            if not (start and self._wants(extension)):
                groups.setdefault(start, set()).add(end)
        plain = groups.pop("", set())
        for start, ends in groups.items():
            is_another = len(plain) > 1 and ends >= plain if has_image else not plain
            if is_another and (image := next((x for x in ends if x in IMAGE_MEMBERS), None)):
                choice = (
                    ""
                    if has_image
                    else f" Or, if that is its image's field, pass image_key='{start}.{image}'."
                )
                raise DataError(
                    f"{sample} has the fields {sample.extensions[:8]}, since WebDataset ends a "
                    f"key at the first dot of a name such as '{sample.key}.{start}.{image}'. Write "
                    f"the shard again without dots in its keys.{choice}"
                )

    def _example(self, sample: Sample, scattered: Callable[[], set[str]]) -> dict[str, Any]:
        found = [] if self.image_key is None else self._images(sample)
        if self.image_key == USUAL and "." in "".join(sample.extensions):
            self._refuse_dots(sample, bool(found))
        has = f"{sample} has the fields {sample.extensions}"
        if len(found) > 1 or len(sample.members) < len(sample.extensions):
            raise DataError(
                f"{has}. It needs each field once, and one image; choose it with image_key=."
            )
        lacks_image = self.image_key is not None and not found
        named = (key for key in (self.label_key, *(self.fields or ())) if key)
        lacks = [
            key
            for key in named
            if key.lower() not in sample.members
            and not ("json" in sample.members and key in (*self._json_keys, *sample.metadata))
        ]
        if (lacks_image or lacks) and sample.key in scattered():
            raise DataError(
                f"{sample} has files that are not adjacent, and WebDataset needs them together. "
                "Write the archive again in sorted order, as `tar --sort=name` does."
            )
        if lacks_image:
            raise BadImageError(f"{has}, and no image (name it with image_key=, or pass None)")
        if self.label_key in lacks:
            raise DataError(
                f"{sample}: field {self.label_key!r}, its label, is not among "
                f"{[*sample.members, *sample.metadata]}. Name the right one with label_key=, or "
                "pass label_key=None for no labels."
                + (" If it is an archive of class folders, unpack it." if "/" in sample.key else "")
            )
        if lacks:
            names = [*sample.members, *sample.metadata]
            raise BadImageError(f"{sample} has no field {lacks[0]!r} (fields= can name {names})")
        row: dict[str, Any] = {"image": sample.image(found[0])} if found else {}
        if (key := self.label_key) is not None:
            is_text = key.lower() in sample.members and not key.lower().endswith("npy")
            row["label"] = sample.members[key.lower()] if is_text else sample.value(key)
        for field in self.fields or ():
            if field not in row:
                row[field] = sample.mask(field) if field in self.masks else sample.value(field)
        return row
