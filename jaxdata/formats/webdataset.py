"""Tar shards, as WebDataset and img2dataset write them, and ImageNet's tar of tars."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from jaxdata.codecs import maps
from jaxdata.codecs.images import SUFFIXES, BadImageError
from jaxdata.errors import DataError
from jaxdata.formats import further_fields, indexing, shards, tars
from jaxdata.formats.arrays.numpy_files import parse_npy
from jaxdata.formats.damage import CutOffError
from jaxdata.formats.folder_tree import is_hidden
from jaxdata.formats.indexing import Example, ImageFile
from jaxdata.formats.indexing.scanning import ClassName, attempts
from jaxdata.formats.protocol import USUAL, label_is_optional, with_further
from jaxdata.io.tree import Node

_IMAGES = [suffix[1:] for suffix in SUFFIXES]
_TEXTS = ("txt", "text", "caption", "transcript", "json", "xml", "html")
_INTEGERS = ("cls", "cls2", "class", "count", "index", "id")
# A key of the `.json` that none of so many samples has is taken for a slip.
_SAMPLES_SEARCHED = 1000


def recognises(path: Node) -> bool:
    return bool(shards.first_in(path, tars.SUFFIXES)) if path.is_dir() else tars.is_tar(path)


@dataclasses.dataclass
class _Sample:
    """Adjacent members that share a key, by their extension. Unwanted ones have no bytes."""

    shard: Node
    key: str
    extensions: list[str]
    members: dict[str, bytes]
    offsets: dict[str, int | None]

    def __str__(self) -> str:
        return f"{self.shard}: sample {self.key!r}"

    @functools.cached_property
    def metadata(self) -> dict[str, Any]:
        """The values in the sample's `.json`, with nested keys as `a/b`."""
        try:
            tree = json.loads(self.members.get("json") or b"{}")
            return further_fields.flattened(tree) if isinstance(tree, dict) else {}
        except (ValueError, RecursionError) as error:
            raise BadImageError(f"{self} has a damaged .json ({error})") from None

    def image(self, extension: str) -> ImageFile:
        """A member as an image. It is an image file, or an array of pixels."""
        name, offset = f"{self.shard}: {self.key}.{extension}", self.offsets[extension]
        if extension.rpartition(".")[2] == "npy":
            return indexing.pixels_file(name, extension, self.value(extension))
        return ImageFile(name, self.members[extension], None if offset is None else (offset,))

    def value(self, field: str) -> Any:
        """Decodes a member by its extension, or else looks the field up in the `.json`."""
        if (data := self.members.get(field.lower())) is None:
            # A list of structs has a key of its own only in the rows where it is empty or null.
            if field not in self.metadata and (
                inner := [key for key in self.metadata if key.startswith(f"{field}/")]
            ):
                raise DataError(f"{self}: {field!r} has several members. Pass fields={inner}.")
            return self.metadata.get(field)
        if (kind := field.lower().rpartition(".")[2]) in _IMAGES:
            return self.image(field.lower())
        try:
            if kind == "npy":
                return parse_npy("it", data)[()]
            if kind in _INTEGERS:
                return int(data) if data.strip() else None
            return data.decode("utf-8-sig") if kind in _TEXTS else data
        except ValueError as error:
            raise BadImageError(f"{self} has a damaged .{field} ({error})") from None


def _samples(shard: Node, wanted: Callable[[str], bool]) -> Iterator[_Sample]:
    """Yields the samples of a shard, and reads the members whose extension is `wanted`."""

    def keyed() -> Iterator[tuple[str, str, tars.TarMember]]:
        for member in tars.members(shard):
            folder, slash, base = member.name.rpartition("/")
            stem, dot, extension = base.partition(".")
            is_skipped = is_hidden(base) or re.match(r"__[^/]*__(/|$)", member.name)
            if stem and dot and not is_skipped:
                yield folder + slash + stem, extension.lower(), member

    for key, group in itertools.groupby(keyed(), lambda member: member[0]):
        # Reading here, within the group, keeps a cut-off member from costing the sample before it.
        sample = _Sample(shard, key, [], {}, {})
        for _, extension, member in group:
            sample.extensions.append(extension)
            sample.members[extension] = member.read() if wanted(extension) else b""
            sample.offsets[extension] = member.offset
        yield sample


class _Tars(indexing.KeyedReader):
    """Picks the fields out of samples. The first sample settles what the options leave open.

    Attributes:
      further: The members, or the keys of the `.json`, that become further fields.
      json_keys: The fields that are keys of the `.json`. A sample may lack those, as a null.
      images: The further fields that hold image files, whatever their extension.
    """

    NAME, ENDINGS = "tar", tars.SUFFIXES
    turns_arrays = True
    has_class_tars = False
    further: Sequence[str] = ()
    json_keys: Sequence[str] = ()
    images: Sequence[str] = ()

    def settle(self, shards: Sequence[Node]) -> None:
        image_key, label_key, fields = self.asked[:3]
        self.main = {"image": USUAL} | ({} if label_key is None else {"label": "cls"})
        is_plain = image_key == USUAL and not (label_key or fields)
        for shard in shards:
            with contextlib.suppress(CutOffError):  # The scan reports that.
                self.has_class_tars = is_plain and _starts_with_tars(shard)
                if self.has_class_tars:
                    return
                for first in _samples(shard, lambda _: True):
                    self._choose(first)
                    self._find_json_keys(shard)
                    return

    def copied_bytes(self, shard: Node) -> int:
        return shard.size if tars.is_compressed(shard.head()) else 0

    def examples(self, shard: Node) -> Iterator[Example]:
        @functools.cache
        def places() -> collections.Counter[str]:
            """In how many places of the shard each key has members."""
            counts: collections.Counter[str] = collections.Counter()
            with contextlib.suppress(CutOffError):  # The scan reports that when it gets there.
                counts.update(sample.key for sample in _samples(shard, lambda _: False))
            return counts

        if self.has_class_tars:
            return attempts(lambda x: x, _in_class_tars(shard, labelled="label" in self.main))
        return attempts(lambda x: self._example(x, places), _samples(shard, self._wants))

    def _wants(self, extension: str) -> bool:
        is_image = self.main.get("image") == USUAL and extension in _IMAGES
        return is_image or extension in ("json", *map(str.lower, self.keys.values()))

    def _images(self, sample: _Sample) -> list[str]:
        if key := self.asked.image_key:
            return [name for name in sample.members if name == key.lower()]
        usual = [name for name in sample.members if name in _IMAGES]
        return [name for name in usual if name not in (self.asked.fields or ())] or usual

    def _choose(self, first: _Sample) -> None:
        image_key, label_key, fields = self.asked[:3]
        if image_key is None and fields is None and self._images(first):
            image_key = USUAL  # On its own, None asks for the usual image in this format.
        names = list(first.members)
        with contextlib.suppress(BadImageError):
            names += first.metadata
        if label_key == USUAL:
            is_needed = "cls" in first.members or not label_is_optional(image_key, fields, names)
            label_key = "cls" if is_needed else None
        self.main = {k: x for k, x in (("image", image_key), ("label", label_key)) if x is not None}
        taken = [*self._images(first), label_key]
        if fields is None and image_key is None:
            fields = [name for name in first.members if name not in taken]
        elif fields is None:
            self.unread = [name for name in names if name not in (*taken, "json")]
        self.keys = with_further(first.shard, self.main, fields or ())
        self.further = [field for field in self.keys if field not in self.main]
        beside = self.further if "image" in self.main else ()
        self.images = [x for x in beside if maps.is_image_file(first.members.get(x.lower()))]

    def _find_json_keys(self, shard: Node) -> None:
        sought = {self.main.get("label", ""), *self.further} - {""}
        with contextlib.suppress(CutOffError):
            for sample in itertools.islice(_samples(shard, "json".__eq__), _SAMPLES_SEARCHED):
                if not (sought := {key for key in sought if key.lower() not in sample.members}):
                    return
                with contextlib.suppress(BadImageError):
                    self.json_keys = [*self.json_keys, *sought.intersection(sample.metadata)]
                    sought -= set(self.json_keys)

    def _refuse_dots(self, sample: _Sample, has_image: bool) -> None:
        """Raises if dots in the files' names hide the image, or have joined several samples."""
        groups: dict[str, set[str]] = {}
        for extension in sample.members:
            start, _, end = extension.rpartition(".")
            if not (start and self._wants(extension)):
                groups.setdefault(start, set()).add(end)
        plain = groups.pop("", set())
        for start, ends in groups.items():
            is_another = len(plain) > 1 and ends >= plain if has_image else not plain
            if is_another and (image := next((x for x in ends if x in _IMAGES), None)):
                choice = f" Or, if that is its image's field, pass image_key='{start}.{image}'."
                raise DataError(
                    f"{sample} has the fields {sample.extensions[:8]}, since WebDataset ends a "
                    f"key at the first dot of a name such as '{sample.key}.{start}.{image}'. Write "
                    f"the shard again without dots in its keys.{'' if has_image else choice}"
                )

    def _example(self, sample: _Sample, places: Callable[[], Any]) -> dict[str, Any]:
        image_key, label_key = self.main.get("image"), self.main.get("label")
        found = [] if image_key is None else self._images(sample)
        if image_key == USUAL and "." in "".join(sample.extensions):
            self._refuse_dots(sample, bool(found))
        if len(found) > 1 or len(sample.members) < len(sample.extensions):
            raise DataError(
                f"{sample} has the fields {sample.extensions}. It needs each field once, and one "
                "image; choose it with image_key=."
            )
        if image_key is not None and not found:
            raise self._incomplete(sample, None, places())
        for key in filter(None, (label_key, *self.further)):
            if key.lower() not in sample.members and not (
                "json" in sample.members and (key in self.json_keys or key in sample.metadata)
            ):
                raise self._incomplete(sample, key, places())
        row: dict[str, Any] = {"image": sample.image(found[0])} if found else {}
        if label_key is not None:
            is_text = (member := label_key.lower()) in sample.members and not member.endswith("npy")
            row["label"] = sample.members[member] if is_text else sample.value(label_key)
        for field in self.further:
            value = sample.value(field)
            # A mask is an image whatever its extension, unless that is one of text or numbers.
            is_mask = field in self.masks and isinstance(value, bytes | np.ndarray)
            row[field] = sample.image(field.lower()) if is_mask or field in self.images else value
        return row

    def _incomplete(self, sample: _Sample, key: str | None, places: Any) -> DataError:
        """The error for a sample that lacks the field `key` or, for None, its image."""
        if places[sample.key] > 1:
            return DataError(
                f"{sample} has files that are not adjacent, and WebDataset needs them together. "
                "Write the archive again in sorted order, as `tar --sort=name` does."
            )
        if key is None:
            return BadImageError(
                f"{sample} has the fields {sample.extensions}, and no image (name it with "
                "image_key=, or pass None)"
            )
        names = [*sample.members, *sample.metadata]
        if key != self.main.get("label"):
            return BadImageError(f"{sample} has no field {key!r} (fields= can name {names})")
        return DataError(
            f"{sample}: field {key!r}, its label, is not among {names}. Name the right one with "
            "label_key=, or pass label_key=None for no labels."
            + " If it is an archive of class folders, unpack it."
            * ("/" in sample.key)
        )


def _starts_with_tars(shard: Node) -> bool:
    """Whether the first members are tars, with no image between them."""
    members = _visible(itertools.islice(tars.members(shard), 16), ".tar")
    return {member.name.lower()[-4:] for member in itertools.islice(members, 2)} == {".tar"}


def _in_class_tars(shard: Node, labelled: bool) -> Iterator[Example]:
    """Yields the images in a tar of tars, with those tars' names as their classes."""
    for tar in _visible(tars.members(shard), ".tar"):
        name = f"{shard}: {tar.name}"
        if not tar.name.lower().endswith(".tar"):
            raise DataError(f"{name} lies outside the tars of the classes. Move it into one.")
        label = {"label": ClassName(PurePosixPath(tar.name).stem)} if labelled else {}

        def example(member: tars.TarMember, name: str = name, label: Any = label) -> Example:
            place = None if member.offset is None else (member.offset,)
            return {"image": ImageFile(f"{name}: {member.name}", member.read(), place), **label}

        yield from attempts(example, _visible(tars.members_within(name, tar)))


def _visible(members: Iterator[tars.TarMember], *more: str) -> Iterator[tars.TarMember]:
    """Yields the members that are images or have one of `more` suffixes, and are not hidden."""
    for member in members:
        is_skipped = any(map(is_hidden, PurePosixPath(member.name).parts))
        if member.name.lower().endswith(SUFFIXES + more) and not is_skipped:
            yield member


FORMAT = _Tars.format("webdataset", recognises, rank=40)
