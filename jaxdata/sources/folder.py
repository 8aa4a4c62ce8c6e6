"""Folders of image files: one folder for each class, or flat with a label file."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxdata.errors import DataError, whole_number
from jaxdata.sources import encoded, images, label_files, sniff
from jaxdata.sources.listing import Listing
from jaxdata.sources.source import Source
from jaxdata.sources.split_names import choose_split, refuse_split
from jaxdata.sources.table import Table

_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing", "dev", "eval"}


def recognises(path: Path) -> bool:
    return path.is_dir() and bool(_subfolders(path) or _has_images(path))


def load(
    path: Path,
    split: str | None,
    *,
    labels: str | os.PathLike[str] | None = None,
    classes: Sequence[str] | str | os.PathLike[str] | None = None,
    first_classes: int | None = None,
    skip_damaged: bool = False,
) -> Source:
    folder, siblings = _find_split(path, split)
    found = sorted({name for sibling in siblings for name in _subfolders(sibling)})
    if isinstance(classes, str | os.PathLike):
        classes = label_files.read_classes(Path(classes))
    names = list(found if classes is None else classes)
    if len(set(names)) < len(names):
        raise DataError("classes names a class twice. List each one once.")
    keep = None if first_classes is None else whole_number("first_classes", first_classes, 1)
    if labels is None and _subfolders(folder):
        source = _by_folder(folder, _first(names, keep, path), skip_damaged)
    elif labels is None:
        if keep or (names and not folder.name.lower().startswith("test")):
            raise DataError(f"{folder} has no class folders. Name its label file with labels=.")
        source = Source([Listing(folder, [""], skip_damaged).table])
    else:
        listing = Listing(folder, [""], skip_damaged)
        known = names if classes is not None or not _subfolders(folder) else []
        label, known = label_files.read_labels(Path(labels).expanduser(), listing.files(), known)
        whole = encoded.finish(
            _labelled(listing, label, _first(known, keep, path) if known else None), grey=False
        )
        return whole if keep is None else whole.subset(label < keep)
    return encoded.finish(source, grey=False)


def _subfolders(folder: Path) -> list[str]:
    with os.scandir(folder) as entries:
        return sorted(e.name for e in entries if e.is_dir() and not sniff.is_hidden(e.name))


def _has_images(folder: Path) -> bool:
    with os.scandir(folder) as entries:
        names = (entry.name for entry in entries if not entry.is_dir())
        return any(n.lower().endswith(images.SUFFIXES) and not sniff.is_hidden(n) for n in names)


def _find_split(root: Path, split: str | None) -> tuple[Path, list[Path]]:
    """The folder to read, and the folders of all the splits, which share one class map."""
    inside = _subfolders(root)
    splits = [name for name in inside if name.lower() in _SPLITS or name == split]
    # A lone "train" among other folders is a class: the vehicle.
    if splits and (split is not None or len(splits) > 1 or splits == inside):
        return root / choose_split(root, split, splits), [root / name for name in splits]
    refuse_split(root, split)
    here = root.absolute()
    if here.name.lower() not in _SPLITS:
        return root, [root]
    return root, [
        here.parent / name for name in _subfolders(here.parent) if name.lower() in _SPLITS
    ]


def _first(names: list[str], count: int | None, root: Path) -> list[str]:
    if count and count > len(names):
        raise DataError(f"{root} has {len(names)} classes, fewer than first_classes={count}.")
    return names[:count]


def _by_folder(folder: Path, names: list[str], skip_damaged: bool) -> Source:
    if _has_images(folder):
        logging.getLogger("jaxdata").warning(
            "Images directly in %s have no class and are left out.", folder
        )
    numbers = {name: number for number, name in enumerate(names)}
    present = [name for name in _subfolders(folder) if name in numbers]
    listing = Listing(folder, present, skip_damaged)
    label = np.array([numbers[name] for name in present], np.int32)[listing.folder_of_row]
    return _labelled(listing, label, names)


def _labelled(listing: Listing, label: np.ndarray, names: list[str] | None) -> Source:
    table = listing.table
    arrays = table.arrays | {"label": label}
    return Source([Table(table.name, arrays, table.blob, table.store)], class_names=names)
