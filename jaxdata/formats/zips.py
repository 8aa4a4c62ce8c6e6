"""Zips of images, read in place by the rules of folders."""

import contextlib
import dataclasses
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from jaxdata.codecs import images
from jaxdata.data.source import Source, with_roles
from jaxdata.errors import DataError
from jaxdata.formats.discovery import sniff
from jaxdata.formats.discovery.folders import Folder
from jaxdata.formats.folder import label_tables, labelling, layout
from jaxdata.formats.folder.folder_options import Options, taking_options
from jaxdata.formats.folder.image_folder import with_boxes
from jaxdata.formats.indexing import finding
from jaxdata.formats.indexing.scanning import Reader
from jaxdata.formats.protocol import Format
from jaxdata.formats.readers import examples
from jaxdata.formats.tars import MAX_MEMBER_BYTES, MAX_RATIO
from jaxdata.io import data_files
from jaxdata.io.data_files import DataFile
from jaxdata.io.tree import Node
from jaxdata.store import cache

# RuntimeError is for an encrypted member, or a method of compression that Python lacks.
_FAULTS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, UnicodeError)


def recognises(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and sniff.head(path).startswith(b"PK")


@taking_options
def load(path: Path, split: str | None, *, index: Any = None, **given: Any) -> Source:
    options = Options.checked(path, split, **given)
    with _opened(data_files.location_of(path), file := data_files.of(path)) as (archive, _):
        refuse_bomb(path, archive, file.size)
        return _read(path, archive, options, index)


def refuse_bomb(path: Path, archive: zipfile.ZipFile, size: int) -> None:
    """Applies the limits of tars. Python reads no more of a member than its header declares."""
    total = sum(member.file_size for member in archive.infolist())
    if total > MAX_MEMBER_BYTES + MAX_RATIO * size:
        raise DataError(
            f"{path} would unpack to {total:,} bytes, which passes the limit of {MAX_RATIO} times "
            "the archive's size in all. Unpack the archive yourself if it is sound."
        )


def _read(path: Path, archive: zipfile.ZipFile, options: Options, index: Any) -> Source:
    members = {plain(name): name for name in archive.NameToInfo}

    def read(name: str) -> bytes:
        label_tables.check_size(path / name, archive.getinfo(members[name]).file_size)
        return archive.read(members[name])

    tree = Folder.of_names(path, members, read=read)
    found = layout.of(tree, options)
    start = "".join(f"{step}/" for step in found.folder.path.relative_to(path).parts)
    # Loads of some of the classes share the index of them all. StyleGAN sorts whole paths as text.
    names = found.names if found.masks else found.folder.paths()
    names = sorted(names, key=None if "dataset.json" in members else lambda name: name.split("/"))
    places = {name: place for place, name in enumerate(found.names)}
    masks = (
        [found.masks[places[x]].relative_to(path).as_posix() for x in names] if found.masks else []
    )
    reader = _Members([members[start + x] for x in names], [members[x] for x in masks], found.split)
    reader.is_whole = not masks and len(names) == _count(tree, found.split)
    title = data_files.location_of(path)
    source = finding.index_of([Node.of(path)], reader, options.checking, index, title).source()
    loaded = np.asarray(source["member"])
    taken = np.array([places.get(name, -1) for name in names])[loaded]
    if not (kept := taken >= 0).all():
        source, loaded, taken = source.subset(kept), loaded[kept], taken[kept]
    by_folder = None if found.labels is None else found.labels[taken]
    described = labelling.of_members(
        found.folder.path, names, loaded, members, read, options, found.classes, by_folder
    )
    source = source.select("image", *reader.masks)
    source = with_roles(source, dict.fromkeys(reader.masks, "mask"))
    return found.noted(with_boxes(labelling.applied(source, described, options), options), options)


def plain(name: str) -> str:
    """Returns a member's path as it would be unpacked. Old Windows tools wrote backslashes."""
    steps = name.replace("\\", "/").split("/")
    return "/".join(x for x in steps if x not in ("", ".", "..")) + "/" * name.endswith(("/", "\\"))


def _count(tree: Folder, split: str | None) -> int:
    """Returns how many images there are in all the folders of a split's name, or in the zip."""
    own = (x for x in tree.walk() if split is None or split in x.path.relative_to(tree.path).parts)
    return sum(len(folder.images) for folder in own)


@dataclasses.dataclass
class _Members(Reader):
    """Reads the images that are named. The field `member` is each one's place among the names."""

    names: list[str]
    mask_names: list[str]
    split: str | None
    is_whole: bool = True  # Whether the split alone says which members these are.
    finds_grey = False

    def __post_init__(self) -> None:
        self.masks = ["mask"] if self.mask_names else []

    @property
    def key(self) -> object:
        part = [] if self.is_whole else [cache.digest(self.names, self.mask_names)]
        return ["zip", self.split, *part]

    def copied_bytes(self, shard: Node) -> int:
        with _opened(shard, shard.file) as (archive, _):
            members = map(archive.getinfo, [*self.names, *self.mask_names])
            return sum(x.file_size for x in members if x.compress_type != zipfile.ZIP_STORED)

    def examples(self, shard: Node) -> Iterator[examples.Example]:
        with _opened(shard, shard.file) as (archive, file):
            for number, name in enumerate(self.names):
                row = {"image": _image_file(shard, archive, file, name), "member": number}
                if self.mask_names:
                    row["mask"] = _image_file(shard, archive, file, self.mask_names[number])
                yield row


def _image_file(shard: Node, archive: zipfile.ZipFile, file: IO[bytes], name: str) -> Any:
    member, title = archive.getinfo(name), f"{shard}: {name!r}"
    if member.file_size > images.MAX_FILE_BYTES:
        raise DataError(
            f"{title} is over the limit of {images.MAX_FILE_BYTES >> 20} MiB. Remove it."
        )
    if not 0 <= member.header_offset < shard.file.size:
        raise zipfile.BadZipFile(f"{name!r} lies outside the file")
    with archive.open(member) as opened:
        # Opening reads up to the data. With a size, a member is not inflated beyond it.
        start, data = file.tell(), opened.read(member.file_size + 1)
    is_stored = member.compress_type == zipfile.ZIP_STORED
    return examples.ImageFile(title, data, (start,) if is_stored else None)


@contextlib.contextmanager
def _opened(name: object, data: DataFile) -> Iterator[tuple[zipfile.ZipFile, IO[bytes]]]:
    try:
        with data.open() as file, zipfile.ZipFile(file) as archive:
            yield archive, file
    except _FAULTS as error:
        raise DataError(
            f"{name} is a zip that is cut off, damaged or encrypted ({error}). Fetch it again, or "
            "unpack it and load the folder."
        ) from None


FORMAT = Format("zip", recognises, load, rank=85, streams=True)
