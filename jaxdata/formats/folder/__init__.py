"""Folders of image files, with labels from class folders or from a label file.

A load has three steps. `layout` chooses one set of images by the names in the tree, the builder of
indexes checks those images, and `labelling` adds what folders and files say of them. A zip takes
the same steps in `formats/zips.py`. docs/folders.md gives the rules.
"""

import contextlib
import dataclasses
import functools
from typing import Any

import numpy as np

from jaxdata.codecs import images
from jaxdata.data.source import Source
from jaxdata.errors import DataError
from jaxdata.formats import files
from jaxdata.formats.folder import labelling, layout, nearby
from jaxdata.formats.folder.options import Options, taking_options
from jaxdata.formats.folder_tree import Children, Folder, is_hidden
from jaxdata.formats.protocol import Format
from jaxdata.io.tree import Node
from jaxdata.store import cache
from jaxdata.store.array_writer import ArrayWriter
from jaxdata.store.reader import Store, is_store, open_store

_KEPT = ("split", "classes", "other_types", "notes", "unnamed")


def recognises(root: Node) -> bool:
    shown = (x for x in root.scan() if not is_hidden(x.name)) if root.is_dir() else ()
    return any(x.is_dir() or x.name.lower().endswith(images.SUFFIXES) for x in shown)


@taking_options
def load(root: Node, split: str | None, **given: Any) -> Source:
    options = Options.checked(root, split, **given)
    if split and is_store(root / split):
        raise DataError(f"{root / split} is saved data. Load that folder itself, with no split.")
    found = _image_set(Folder.of(root), options)
    # Loads that take other parts of one folder must not outdate each other's index.
    classes = found.classes if options.classes or options.first_classes else None
    part = [found.labels is None, classes, list(options.skip_types), options.masks or None]
    rows, places = files.images(found.folder.node, found.names, options.checking, found.masks, part)
    return labelling.applied(rows, found, places, options)


def _image_set(top: Folder, options: Options) -> layout.ImageSet:
    """Reads the names in the tree, unless it is large and its folders' times show no change."""
    key, stamps = [top.path, str(options.call)], dict[str, Any]()

    @functools.cache
    def entries(folder: Node) -> Children:
        # A change while the folder is being listed must outdate the stamp, so that comes first.
        stamps[str(folder.absolute())] = folder.stamp()
        for name in set(nearby.STANDARD_FILES).intersection((listed := top.entries(folder))[1]):
            stamps[str(folder.absolute() / name)] = (folder / name).stamp()
        return listed

    def is_fresh(store: Store) -> bool:
        return all(top.node.tree.at(path).stamp() == x for path, x in store.meta["stamps"].items())

    def build(out: ArrayWriter) -> None:
        out.meta.update({name: getattr(found, name) for name in _KEPT})
        inner = found.folder.node.relative_to(top.node).as_posix()
        out.meta.update(stamps=stamps, folder=inner, count=len(found.names))
        out.append("names", files.Names.of(found.names).joined)
        out.append("labels", np.zeros(0, np.int32) if found.labels is None else found.labels)

    with contextlib.suppress(OSError, DataError):
        if is_fresh(store := open_store(cache.entry_path("image-set", key))):
            return layout.ImageSet(
                top.at(top.node / store.meta["folder"]),
                names=files.Names(store.arrays["names"], store.meta["count"]),
                labels=store.arrays["labels"] if len(store.arrays["labels"]) else None,
                **{name: store.meta[name] for name in _KEPT},
            )
    found = layout.of(dataclasses.replace(top, entries=entries), options)
    is_simple = not (found.masks or isinstance(options.classes, Node))
    if len(found.names) > files.WATCHED_FILES and is_simple and all(stamps.values()):
        cache.cached("image-set", key, build, is_fresh, [top.node])
    return found


FORMAT = Format("folder", recognises, load, rank=90)
