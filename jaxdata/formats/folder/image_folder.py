"""Loads a folder of image files, with labels from class folders or from a label file.

docs/folders.md gives the rules.
"""

import contextlib
import dataclasses
import functools
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from jaxdata.data.source import Source, table_of
from jaxdata.errors import DataError
from jaxdata.formats import boxes
from jaxdata.formats.discovery import folders
from jaxdata.formats.files import from_files
from jaxdata.formats.folder import labelling, layout, nearby
from jaxdata.formats.folder.folder_options import Options, image_options, taking_options
from jaxdata.formats.readers import listing
from jaxdata.formats.readers.loose_files import stamp_of
from jaxdata.store import cache
from jaxdata.store.reader import Store, is_store, open_store
from jaxdata.store.writer import Writer

_KEPT = ("split", "classes", "other_types", "notes", "unnamed")


def recognises(path: Path) -> bool:
    return path.is_dir() and bool(folders.subfolders(path) or folders.has_images(path))


@taking_options
def load(path: Path, split: str | None, **given: Any) -> Source:
    options = Options.checked(path, split, **given)
    if split and is_store(path / split):
        raise DataError(f"{path / split} is saved data. Load that folder itself, with no split.")
    found = _layout(folders.Folder.on_disk(path), options)
    listed = _listing(found, options)
    by_folder = None if found.labels is None else found.labels[listed.listed_of_row]
    described = labelling.of_folder(found.folder.path, listed, options, found.classes, by_folder)
    if described.kept is not None:
        found.notes.append(f"{(~described.kept).sum():,} image(s) that the label file lacks")
    source = labelling.applied(listed.source, described, options, listed)
    return found.noted(with_boxes(source, options), options)


def with_boxes(source: Source, options: Options) -> Source:
    """Turns the fields that `boxes=` names with their images, and refuses doubtful others."""
    for field in options.boxes or ():
        if field not in source.spec:
            raise DataError(f"boxes= names {field!r}, but the fields are {list(source.spec)}.")
        orientations = (
            table_of(source)
            .views["image"]
            .collect(
                range(len(source)), lambda x, rows: (x.decoded_from or x).records.orientation[rows]
            )
        )
        rows = zip(source[field], orientations.tolist(), source.sizes.tolist(), strict=True)
        turned = [
            boxes.turned(boxes.checked(options.call.path, field, own), orientation, size)
            for own, orientation, size in rows
        ]
        source = source.with_fields(**{field: turned})
    return boxes.judged(source, options.boxes or (), options.boxes)


def _layout(tree: folders.Folder, options: Options) -> layout.Layout:
    """Reads the names in the tree, unless it is large and its folders' times show no change."""
    key = [os.path.abspath(tree.path), str(options.call)]
    seen: dict[str, list[int]] = {}

    @functools.cache
    def entries(path: Path) -> folders.Entries:
        # A change while the folder is being listed must outdate the stamp, so that comes first.
        place = os.path.abspath(path)
        seen[place] = [*stamp_of(os.fsencode(place))]
        for name in set(nearby.STANDARD_FILES).intersection(tree.entries(path)[1]):
            seen[f"{place}/{name}"] = [*stamp_of(os.fsencode(f"{place}/{name}"))]
        return tree.entries(path)

    def is_fresh(store: Store) -> bool:
        return all([*stamp_of(os.fsencode(path))] == x for path, x in store.meta["seen"].items())

    def build(out: Writer) -> None:
        out.meta.update({name: getattr(found, name) for name in _KEPT})
        out.meta.update(seen=seen, folder=str(found.folder.path), count=len(found.names))
        out.append("names", listing.Names.of(found.names).joined)
        out.append("labels", np.zeros(0, np.int32) if found.labels is None else found.labels)

    with contextlib.suppress(OSError, DataError):
        if is_fresh(store := open_store(cache.entry_path("layout", key))):
            meta, arrays = store.meta, store.arrays
            return layout.Layout(
                tree.at(Path(meta["folder"])),
                names=listing.Names(arrays["names"], meta["count"]),
                labels=arrays["labels"] if len(arrays["labels"]) else None,
                **{name: meta[name] for name in _KEPT},
            )
    found = layout.of(dataclasses.replace(tree, entries=entries), options)
    is_simple = not (found.masks or isinstance(options.classes, Path))
    if len(found.names) > listing.WATCHED_FILES and is_simple and _have_true_times(seen):
        cache.cached("layout", key, build, is_fresh)
    return found


def _have_true_times(paths: Iterable[str]) -> bool:
    """Whether these folders' times change with their files. On a mounted bucket they do not."""
    with contextlib.suppress(OSError), open("/proc/self/mountinfo", errors="replace") as mounts:
        unsure = {x.split()[2] for x in mounts if re.search(" - (fuse|virtiofs|9p|cifs|smb)", x)}
        devices = {os.stat(path).st_dev for path in paths}
        return not unsure & {f"{os.major(device)}:{os.minor(device)}" for device in devices}
    return False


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
        source = from_files(paths, masks=found.masks, row=np.arange(len(paths)), **given)
        source, rows = source.select("image", "mask"), source["row"]
    return listing.Listing(source, root, found.names, rows, found.other_types)
