"""Reads a tar that holds one tar of images for each class, as ImageNet's training split does."""

import itertools
from collections.abc import Iterator
from pathlib import PurePosixPath

from jaxdata.codecs import images
from jaxdata.errors import DataError
from jaxdata.formats import tars
from jaxdata.formats.discovery import sniff
from jaxdata.formats.indexing.scanning import ClassName, Shard
from jaxdata.formats.readers.examples import Example, ImageFile


def recognises(shard: Shard) -> bool:
    """Whether the first members are tars, with no image between them."""
    members = _visible(tars.members(shard, shard.file), (".tar", *images.SUFFIXES), 16)
    return {member.name.lower()[-4:] for member in itertools.islice(members, 2)} == {".tar"}


def examples(shard: Shard, labelled: bool) -> Iterator[Example]:
    """Yields the images in their stored order, with their tars' names as their classes."""
    for tar in _visible(tars.members(shard, shard.file), (".tar", *images.SUFFIXES)):
        name = f"{shard}: {tar.name}"
        if not tar.name.lower().endswith(".tar"):
            raise DataError(f"{name} lies outside the tars of the classes. Move it into one.")
        label = {"label": ClassName(PurePosixPath(tar.name).stem)} if labelled else {}
        try:
            for member in _visible(tars.members_within(name, tar), images.SUFFIXES):
                place = None if member.offset is None else (member.offset,)
                yield {"image": ImageFile(f"{name}: {member.name}", member.read(), place), **label}
        except tars.CutOffError as error:
            yield images.BadImageError(f"{error.problem}, so the rest of that class is lost")


def _visible(
    members: Iterator[tars.Member], suffixes: tuple[str, ...], most: int | None = None
) -> Iterator[tars.Member]:
    for member in itertools.islice(members, most):
        parts = PurePosixPath(member.name).parts
        if member.name.lower().endswith(suffixes) and not any(map(sniff.is_hidden, parts)):
            yield member
