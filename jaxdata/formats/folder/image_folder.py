"""Loads a folder of image files, with labels from class folders or from a label file.

docs/folders.md gives the rules.
"""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxdata.data.source import Source, noted
from jaxdata.errors import DataError
from jaxdata.formats.discovery import folders
from jaxdata.formats.files import from_files
from jaxdata.formats.folder import labelling, layout
from jaxdata.formats.folder.folder_options import Options, image_options
from jaxdata.formats.readers import listing
from jaxdata.formats.readers.checking import Checking, Shrinking
from jaxdata.formats.readers.text_rows import Column
from jaxdata.storage.reader import is_store


def recognises(path: Path) -> bool:
    return path.is_dir() and bool(folders.subfolders(path) or folders.has_images(path))


def load(
    path: Path,
    split: str | None,
    *,
    labels: str | os.PathLike[str] | bool | None = None,
    classes: Sequence[str] | str | os.PathLike[str] | None = None,
    first_classes: int | None = None,
    file_column: Column | None = None,
    label_column: Column | None = None,
    fields: Sequence[str] | None = None,
    order: str | None = None,
    encoding: str = "utf-8",
    first_label: int | None = None,
    masks: str | os.PathLike[str] | Sequence[str] | bool | None = None,
    skip_unlisted: bool = False,
    skip_types: Sequence[str] = (),
    checking: Checking,
) -> Source:
    options = Options.checked(**locals())
    if split and is_store(path / split):
        raise DataError(f"{path / split} is saved data. Load that folder itself, with no split.")
    found = layout.of(folders.Folder.on_disk(path), options)
    listed = _listing(found, options)
    by_folder = None if found.labels is None else found.labels[listed.listed_of_row]
    described = labelling.of_folder(found.folder.path, listed, options, found.classes, by_folder)
    if described.kept is not None:
        found.notes.append(f"{(~described.kept).sum():,} image(s) that the label file lacks")
    source = labelling.applied(listed.source, described, options, listed)
    return noted(source, split=found.split, ignored_files=tuple(found.notes))


def _listing(found: layout.Layout, options: Options) -> listing.Listing:
    """Checks the images, and their masks if they have some."""
    root = found.folder.path.resolve()
    if found.masks is None:
        # Loads that take other parts of one folder must not outdate each other's listing.
        classes = found.classes if options.classes or options.first_classes else None
        part = [found.labels is None, classes, list(options.skip_types)]
        source, rows = listing.checked(root, found.names, options.checking, part)
    else:
        paths, given = [root / name for name in found.names], image_options(options.checking)
        if options.checking.max_side:
            given["check"] = check = Shrinking(given.get("check", "full"))
            check.max_side = options.checking.max_side
        source = from_files(paths, masks=found.masks, row=np.arange(len(paths)), **given)
        source, rows = source.select("image", "mask"), source["row"]
    return listing.Listing(source, root, found.names, rows, found.other_types)
