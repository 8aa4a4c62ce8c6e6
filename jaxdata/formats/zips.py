"""Zips of images, read in place: class folders, or StyleGAN's and EDM's with a dataset.json."""

import contextlib
import dataclasses
import lzma
import os
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from jaxdata.codecs import images
from jaxdata.data.source import Source, noted
from jaxdata.errors import DataError
from jaxdata.formats.discovery import sniff
from jaxdata.formats.discovery.split_names import refuse_split
from jaxdata.formats.folder import label_tables, labelling, zip_trees
from jaxdata.formats.folder.folder_options import Options
from jaxdata.formats.folder.matching import ImageIndex, has_image_suffix
from jaxdata.formats.indexing import finding, opening
from jaxdata.formats.indexing.scanning import Reader, Shard
from jaxdata.formats.protocol import Format
from jaxdata.formats.readers import examples
from jaxdata.storage import data_files
from jaxdata.storage.data_files import DataFile

_LABELS = "dataset.json"
# RuntimeError is for an encrypted member, or a method of compression that Python lacks.
_FAULTS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, UnicodeError)


def recognises(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and sniff.head(path).startswith(b"PK")


def load(
    path: Path,
    split: str | None,
    *,
    labels: str | os.PathLike[str] | bool | None = None,
    classes: Sequence[str] | str | os.PathLike[str] | None = None,
    first_classes: int | None = None,
    fields: Sequence[str] | None = None,
    check: str = "full",
    skip_damaged: bool = False,
    skip_unlisted: bool = False,
    index: str | os.PathLike[str] | None = None,
) -> Source:
    options = Options.checked(**{name: x for name, x in locals().items() if name != "index"})
    with _opened(data_files.location_of(path), data_files.of(path)) as (archive, _):
        return _read(path, archive, options, index)


def _read(path: Path, archive: zipfile.ZipFile, options: Options, index: Any) -> Source:
    members = archive.NameToInfo
    visible = (name for name in members if not any(map(sniff.is_hidden, name.split("/"))))
    names = sorted(filter(has_image_suffix, visible))  # StyleGAN reads them in this order too.
    has_file, split = _LABELS in members or options.labels is not None, options.call.split
    if _LABELS in members and names:
        refuse_split(path, split)
        tree = zip_trees.Tree(None, names, [], [])
    else:
        tree = zip_trees.tree_of(path, names, options, needs_classes=not has_file)
    title = data_files.location_of(path)
    reader = _Members(tree.names, tree.split)
    source = opening.source_of(finding.index_of(title, [path], reader, options.checking, index))
    loaded, found = np.asarray(source["member"]), labelling.Labelling()
    if not has_file:
        found = zip_trees.by_folder(tree, loaded, options)
    elif options.labels is not False:
        file, text = _label_file(path, archive, options)
        classes = labelling.given_classes(options, ())
        found = labelling.from_text(file, text, ImageIndex(tree.names), loaded, classes, options)
    return noted(labelling.applied(source.select("image"), found, options), split=tree.split)


@dataclasses.dataclass
class _Members(Reader):
    """Reads the images that are named. The field `member` is each one's place among the names."""

    names: list[str]
    split: str | None
    finds_grey = False

    @property
    def key(self) -> object:
        return ["zip", self.split]

    def copied_bytes(self, shard: Shard) -> int:
        with _opened(shard, shard.file) as (archive, _):
            members = map(archive.getinfo, self.names)
            return sum(x.file_size for x in members if x.compress_type != zipfile.ZIP_STORED)

    def examples(self, shard: Shard) -> Iterator[examples.Example]:
        with _opened(shard, shard.file) as (archive, file):
            for number, member in enumerate(map(archive.getinfo, self.names)):
                name = f"{shard}: {member.filename!r}"
                if member.file_size > images.MAX_FILE_BYTES:
                    limit = images.MAX_FILE_BYTES >> 20
                    raise DataError(f"{name} is over the limit of {limit} MiB. Remove it.")
                if not 0 <= member.header_offset < shard.file.size:
                    raise zipfile.BadZipFile(f"{member.filename!r} lies outside the file")
                with archive.open(member) as opened:
                    start, data = file.tell(), opened.read()  # Opening reads up to the data.
                place = (start,) if member.compress_type == zipfile.ZIP_STORED else None
                yield {"image": examples.ImageFile(name, data, place), "member": number}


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


def _label_file(path: Path, archive: zipfile.ZipFile, options: Options) -> tuple[Path, str]:
    """Returns the path and text of the user's label file, or else of the zip's own."""
    if isinstance(options.labels, Path):
        return options.labels, label_tables.read_text(options.labels, options.encoding)
    file = path / _LABELS
    label_tables.check_size(file, archive.getinfo(_LABELS).file_size)
    return file, label_tables.decoded(file, archive.read(_LABELS), options.encoding)


FORMAT = Format("zip", recognises, load, rank=85, streams=True)
