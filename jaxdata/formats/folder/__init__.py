"""Folders and zips of image files, with labels from class folders or from a label file.

A load has three steps. `layout` chooses one set of images by the names in the tree, the builder of
indexes checks those images, and `labelling` adds what folders and files say of them.
docs/folders.md gives the rules.
"""

import contextlib
import dataclasses
import functools
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxdata.codecs.images import MAX_FILE_BYTES, SUFFIXES
from jaxdata.data.source import Source, with_roles
from jaxdata.errors import DataError
from jaxdata.formats import files, indexing
from jaxdata.formats.folder import labelling, layout, nearby
from jaxdata.formats.folder.options import Options, taking_options
from jaxdata.formats.folder_tree import Children, Folder, is_hidden
from jaxdata.formats.protocol import Format
from jaxdata.io import disk, zip_tree
from jaxdata.io.tree import Node
from jaxdata.store import cache
from jaxdata.store.array_writer import ArrayWriter
from jaxdata.store.reader import Store, is_store, open_store

_KEPT = ("split", "classes", "other_types", "notes", "unnamed")


def has_images(root: Node) -> bool:
    shown = (x for x in root.scan() if not is_hidden(x.name)) if root.is_dir() else ()
    return any(x.is_dir() or x.name.lower().endswith(SUFFIXES) for x in shown)


@taking_options
def load_folder(root: Node, split: str | None, **given: Any) -> Source:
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
    key, stamps = [top.path, repr(options.using(label_array=None))], dict[str, Any]()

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


def is_zip(file: Node) -> bool:
    return file.suffix.lower() == ".zip" and file.head().startswith(b"PK")


@taking_options
def load_zip(file: Node, split: str | None, *, index: Any = None, **given: Any) -> Source:
    top = Folder.of(members := zip_tree.root(file))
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
        top = zip_tree.root(shard)
        for number in range(len(self.names["image"])):
            row = {field: _image_file(top / own[number]) for field, own in self.names.items()}
            yield {"image": row["image"], "member": number} | row


def _image_file(member: zip_tree.ZipNode) -> indexing.ImageFile:
    title = f"{member.archive.node}: {member.inner!r}"
    if member.size > MAX_FILE_BYTES:
        raise DataError(f"{title} is over the limit of {MAX_FILE_BYTES >> 20} MiB. Remove it.")
    data, start = member.placed()
    return indexing.ImageFile(title, data, None if start is None else (start,))


FORMATS = (Format("zip", is_zip, load_zip, 85), Format("folder", has_images, load_folder, 90))
