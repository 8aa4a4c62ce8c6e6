"""Finds the splits and the class folders among the names in a zip.

Only the plain layouts are read: `CLASS/IMAGE` and `SPLIT/CLASS/IMAGE`, perhaps within folders that
hold everything. Any other tree is refused, since the rules of image folders need it unpacked.
"""

import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxdata.errors import DataError
from jaxdata.formats.discovery import folders
from jaxdata.formats.discovery.split_names import choose_split, refuse_split
from jaxdata.formats.folder import labelling
from jaxdata.formats.folder.advice import Call
from jaxdata.formats.folder.folder_options import Options


class Tree(NamedTuple):
    """The images of one split, the class folder of each, and the classes of all splits."""

    split: str | None
    names: list[str]
    folders: list[str]
    classes: list[str]


def tree_of(path: Path, names: list[str], options: Options, needs_classes: bool) -> Tree:
    """Chooses the split among the sorted names of a zip's images."""
    parts = {name: name.split("/") for name in names}
    levels = map(set, zip(*(steps[:-1] for steps in parts.values()), strict=False))
    shared = [name for (name,) in itertools.takewhile(lambda level: len(level) == 1, levels)]
    depth = next((n for n, name in enumerate(shared) if folders.is_usual(Path(name))), len(shared))
    tops = {steps[depth] for steps in parts.values()}
    split, chosen = options.call.split, names
    if names and all(folders.is_usual(Path(top)) for top in tops):
        split = choose_split(path, split, tops)
        chosen, depth = [name for name in names if parts[name][depth] == split], depth + 1
    elif any(map(folders.split_role, tops)) and any(len(x) > depth + 2 for x in parts.values()):
        chosen = []  # These may be splits under other names.
    else:
        refuse_split(path, split)
    is_plain = all(len(parts[name]) == depth + 2 for name in chosen)
    classes = sorted({steps[depth] for steps in parts.values() if len(steps) == depth + 2})
    is_plain &= len(classes) > 1 and len(set(filter(None, map(folders.split_role, classes)))) < 2
    if not chosen or (needs_classes and not is_plain):
        folder = path.with_suffix("")
        raise DataError(
            f"{path} is a zip, which is read as it is only if it has plain class folders or a "
            f"dataset.json, or with labels=. Unpack it to {folder}, and load that:\n"
            f"    {Call(folder, options.call.split, options.call.options)}"
        )
    chosen = sorted(chosen, key=parts.__getitem__)
    return Tree(split, chosen, [parts[name][depth] for name in chosen], classes)


def by_folder(tree: Tree, loaded: np.ndarray, options: Options) -> labelling.Labelling:
    """Labels the images at the places `loaded` by their folders."""
    if options.fields:
        raise DataError(
            f"{options.call.path} has no label file to take fields= from. Give labels=."
        )
    classes = labelling.given_classes(options, tree.classes) or tree.classes
    number = {name: place for place, name in enumerate(classes)}
    labels = np.array([number.get(folder, -1) for folder in tree.folders], np.int32)[loaded]
    if not (kept := labels >= 0).any():
        raise DataError(f"{options.call.path} has none of the classes. It has {tree.classes[:20]}.")
    kept = None if kept.all() else kept
    return labelling.Labelling(kept, {"label": labels[labels >= 0]}, classes, "the zip's folders")
