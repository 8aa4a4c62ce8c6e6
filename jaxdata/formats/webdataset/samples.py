"""Groups the members of a tar shard into samples, and decodes members by their extension."""

import collections
import contextlib
import dataclasses
import functools
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxdata.codecs import images
from jaxdata.errors import DataError
from jaxdata.formats import meaning, npy, tars
from jaxdata.formats.discovery import sniff
from jaxdata.formats.indexing.scanning import Shard
from jaxdata.formats.readers.examples import ImageFile, pixels_file

IMAGE_MEMBERS = [suffix[1:] for suffix in images.SUFFIXES]
_TEXT_MEMBERS = ("txt", "text", "caption", "transcript", "json", "xml", "html")
_INTEGER_MEMBERS = ("cls", "cls2", "class", "count", "index", "id")


@dataclasses.dataclass
class Sample:
    """Adjacent members that share a key, by their extension. Unwanted ones have no bytes."""

    shard: Shard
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
            return meaning.flattened(tree) if isinstance(tree, dict) else {}
        except (ValueError, RecursionError) as error:
            raise images.BadImageError(f"{self} has a damaged .json ({error})") from None

    def image(self, extension: str) -> ImageFile:
        """A member as an image. It is an image file, or an array of pixels."""
        name, offset = f"{self.shard}: {self.key}.{extension}", self.offsets[extension]
        if extension.rpartition(".")[2] == "npy":
            return pixels_file(name, extension, self.value(extension))
        return ImageFile(name, self.members[extension], None if offset is None else (offset,))

    def mask(self, field: str) -> Any:
        """A member as a mask, whatever its extension, unless that is one of text or numbers."""
        value = self.value(field)
        return self.image(field.lower()) if isinstance(value, bytes | np.ndarray) else value

    def value(self, field: str) -> Any:
        """Decodes a member by its extension, or else looks the field up in the `.json`."""
        if (data := self.members.get(field.lower())) is None:
            # A list of structs has a key of its own only in the rows where it is empty or null.
            if field not in self.metadata and (
                inner := [key for key in self.metadata if key.startswith(f"{field}/")]
            ):
                raise DataError(f"{self}: {field!r} has several members. Pass fields={inner}.")
            return self.metadata.get(field)
        kind = field.lower().rpartition(".")[2]
        if kind in IMAGE_MEMBERS:
            return self.image(field.lower())
        try:
            if kind == "npy":
                return npy.parse("it", io.BytesIO(data))[()]
            if kind in _INTEGER_MEMBERS:
                return int(data) if data.strip() else None
            return data.decode("utf-8-sig") if kind in _TEXT_MEMBERS else data
        except ValueError as error:
            raise images.BadImageError(f"{self} has a damaged .{field} ({error})") from None


def samples(shard: Shard, wanted: Callable[[str], bool]) -> Iterator[Sample]:
    """Yields the samples of a shard, and reads the members whose extension is `wanted`."""
    for key, group in itertools.groupby(_members(shard), lambda member: member[0]):
        # Reading here, within the group, keeps a cut-off member from costing the sample before it.
        sample = Sample(shard, key, [], {}, {})
        for _, extension, member in group:
            sample.extensions.append(extension)
            sample.members[extension] = member.read() if wanted(extension) else b""
            sample.offsets[extension] = member.offset
        yield sample


def scattered_keys(shard: Shard) -> set[str]:
    """The keys whose members lie in more than one place of the shard."""
    counts: collections.Counter[str] = collections.Counter()
    with contextlib.suppress(tars.CutOffError):  # The caller reports that when it gets there.
        counts.update(sample.key for sample in samples(shard, lambda _: False))
    return {key for key, count in counts.items() if count > 1}


def _members(shard: Shard) -> Iterator[tuple[str, str, tars.Member]]:
    for member in tars.members(shard, shard.file):
        name = member.name
        folder, slash, base = name.rpartition("/")
        stem, dot, extension = base.partition(".")
        if stem and dot and not sniff.is_hidden(base) and not re.match(r"__[^/]*__(/|$)", name):
            yield folder + slash + stem, extension.lower(), member
