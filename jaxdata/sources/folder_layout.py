"""Which folders of a tree of images are splits, and which are classes."""

import os
import re
from pathlib import Path

from jaxdata.sources import images, sniff
from jaxdata.sources.split_names import choose_split, refuse_split

_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing", "dev", "eval"}
_VARIANT = re.compile(rf"({'|'.join(_SPLITS)})[-_.\d].*", re.IGNORECASE)  # Such as val_v2.
_SEARCH_DEPTH = 4


def subfolders(folder: Path) -> list[str]:
    """The sorted names of the folders that are not hidden."""
    with os.scandir(folder) as entries:
        return sorted(e.name for e in entries if e.is_dir() and not sniff.is_hidden(e.name))


def has_images(folder: Path) -> bool:
    """Whether there is an image directly in the folder."""
    with os.scandir(folder) as entries:
        names = (entry.name for entry in entries if not entry.is_dir())
        return any(n.lower().endswith(images.SUFFIXES) and not sniff.is_hidden(n) for n in names)


def has_images_below(folder: Path, depth: int = _SEARCH_DEPTH) -> bool:
    """Whether a subfolder has an image. Stops at the first."""
    inner = (folder / name for name in (subfolders(folder) if depth else ()))
    return any(_holds_images(place, depth - 1) for place in inner)


def _holds_images(folder: Path, depth: int = _SEARCH_DEPTH) -> bool:
    try:
        return has_images(folder) or has_images_below(folder, depth)
    except PermissionError:
        return False


def is_test(folder: Path) -> bool:
    """Whether the folder is named as a test split, which may lack labels."""
    return folder.name.lower().startswith("test")


def find_split(root: Path, split: str | None, labelled: bool) -> tuple[Path, list[Path]]:
    """The folder to read, and the folders of all the splits, with that one among them."""
    inside = subfolders(root)
    splits = [name for name in inside if name.lower() in _SPLITS or name == split]
    if splits and ((labelled and split is not None) or _are_splits(root, splits, inside)):
        return root / choose_split(root, split, splits), [root / name for name in splits]
    refuse_split(root, split)
    here = root.absolute()
    usual = here.name.lower() in _SPLITS
    if not (usual or _VARIANT.fullmatch(here.name)):
        return root, [root]
    names = (name for name in subfolders(here.parent) if name.lower() in _SPLITS)
    beside = [here.parent / name for name in names if name != here.name]
    if not (usual or any(set(inside) & set(subfolders(split)) for split in beside)):
        return root, [root]
    return root, sorted([root, *beside], key=lambda split: split.absolute().name)


def _are_splits(root: Path, splits: list[str], inside: list[str]) -> bool:
    """A split holds class folders. One that holds images is a class if other classes do."""
    usual = [root / name for name in splits if name.lower() in _SPLITS]
    nested = [root / name for name in splits if subfolders(root / name)]
    if any(not has_images(folder) for folder in nested):
        return True
    if len(usual) > 1 and nested:  # Class folders with a stray image among them.
        return True
    others = (root / name for name in inside if name.lower() not in _SPLITS)
    return bool(usual) and not any(map(_holds_images, others))


def class_names(by_split: dict[Path, list[str]]) -> list[str]:
    """The usual splits' sorted classes, then any others, which thus shift no label."""
    usual = {
        name
        for split, names in by_split.items()
        if split.absolute().name.lower() in _SPLITS
        for name in names
    }
    return sorted(set().union(*by_split.values()), key=lambda name: (name not in usual, name))


def class_folders(splits: list[Path]) -> dict[Path, list[str]]:
    """The subfolders of the splits that share a name with train's. Others' are not classes."""
    inner = {split: names for split in splits if (names := subfolders(split))}
    if not inner:
        return {}
    main = max(inner, key=lambda s: (s.name.lower().startswith("train"), len(inner[s])))
    classes = set(inner[main])
    return {split: names for split, names in inner.items() if classes.intersection(names)}
