"""Zips of images, read in place by the rules of folders."""

import dataclasses
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxdata.codecs.images import MAX_FILE_BYTES
from jaxdata.data.source import Source, with_roles
from jaxdata.errors import DataError
from jaxdata.formats import indexing
from jaxdata.formats.folder import labelling, layout
from jaxdata.formats.folder.options import Options, taking_options
from jaxdata.formats.folder_tree import Folder
from jaxdata.formats.protocol import Format
from jaxdata.io import disk
from jaxdata.io.tree import Node
from jaxdata.io.zip_tree import ZipNode, root


def recognises(file: Node) -> bool:
    return file.suffix.lower() == ".zip" and file.head().startswith(b"PK")


@taking_options
def load(file: Node, split: str | None, *, index: Any = None, **given: Any) -> Source:
    top = Folder.of(members := root(file))
    options = Options.checked(members, split, **given)
    found = layout.of(top, options)
    # Loads of some of the classes share the index of them all. StyleGAN sorts whole paths as text.
    order = None if "dataset.json" in top.files else lambda name: name.split("/")
    names = sorted(found.names if found.masks else found.folder.paths(), key=order)
    place_of = {name: place for place, name in enumerate(found.names)}
    places = np.array([place_of.get(name, -1) for name in names])
    lists: dict[str, list[Any]] = {"image": [found.folder.node / name for name in names]}
    lists |= {"mask": [found.masks[place] for place in places]} if found.masks else {}
    infos = (member.info for own in lists.values() for member in own)
    in_split = (x for x in top.walk() if found.split in (None, *x.node.relative_to(members).parts))
    reader = _Members(
        {field: [member.inner for member in own] for field, own in lists.items()},
        found.split,
        is_whole=not found.masks and len(names) == sum(len(x.images) for x in in_split),
        copied=sum(x.file_size for x in infos if x.compress_type != zipfile.ZIP_STORED),
    )
    rows = indexing.index_of([file], reader, options.checking, index, str(file)).source()
    if not (kept := (places := places[np.asarray(rows["member"])]) >= 0).all():
        rows, places = rows.subset(kept), places[kept]
    rows = with_roles(rows.select(*lists), dict.fromkeys(reader.masks, "mask"))
    return labelling.applied(rows, found, places, options)


@dataclasses.dataclass
class _Members(indexing.Reader):
    """Reads the files that are named for each field. The field `member` is each row's place."""

    names: dict[str, list[str]]
    split: str | None
    is_whole: bool  # Whether the split alone says which members these are.
    copied: int
    finds_grey = False

    def __post_init__(self) -> None:
        self.masks = list(self.names)[1:]

    @property
    def key(self) -> object:
        lists = self.names["image"], self.names.get("mask", [])
        return ["zip", self.split, *([] if self.is_whole else [disk.digest(*lists)])]

    def copied_bytes(self, shard: Node) -> int:
        return self.copied

    def examples(self, shard: Node) -> Iterator[indexing.Example]:
        top = root(shard)
        for number in range(len(self.names["image"])):
            row = {field: _image_file(top / own[number]) for field, own in self.names.items()}
            yield {"image": row["image"], "member": number} | row


def _image_file(member: ZipNode) -> indexing.ImageFile:
    title = f"{member.archive.node}: {member.inner!r}"
    if member.size > MAX_FILE_BYTES:
        raise DataError(f"{title} is over the limit of {MAX_FILE_BYTES >> 20} MiB. Remove it.")
    data, start = member.placed()
    return indexing.ImageFile(title, data, None if start is None else (start,))


FORMAT = Format("zip", recognises, load, rank=85)
