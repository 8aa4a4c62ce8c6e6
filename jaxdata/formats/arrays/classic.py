"""CIFAR's archives and the idx files of MNIST and its kin, as their authors publish them."""

import contextlib
import itertools
import posixpath
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxdata.data.source import Source, may_reach, replaced, table_of
from jaxdata.errors import DataError
from jaxdata.formats import meaning, tars
from jaxdata.formats.arrays import gathering, pickles
from jaxdata.formats.arrays.named import Copied
from jaxdata.formats.arrays.numpy_files import Idx
from jaxdata.formats.arrays.parts import ArrayOptions, in_memory
from jaxdata.formats.damage import CutOffError, cut_off
from jaxdata.formats.split_names import choose_split, refuse_split
from jaxdata.io.tree import Node

_PIXELS = 3 * 32 * 32


class _Edition(NamedTuple):
    """The file names of one edition of CIFAR, and its labels in the order of a binary record.

    `labels` gives the key that each field has in a pickled batch.
    """

    train: tuple[str, ...]
    test: str
    names: str
    labels: dict[str, str]


_BATCHES = tuple(f"data_batch_{n}" for n in range(1, 6))
_TEN, _HUNDRED = {"label": "labels"}, {"coarse_label": "coarse_labels", "label": "fine_labels"}
_EDITIONS = (
    _Edition(_BATCHES, "test_batch", "batches.meta", _TEN),
    _Edition(tuple(f"{x}.bin" for x in _BATCHES), "test_batch.bin", "batches.meta.txt", _TEN),
    _Edition(("train",), "test", "meta", _HUNDRED),
    _Edition(("train.bin",), "test.bin", "fine_label_names.txt", _HUNDRED),
)
_EDITION_OF = {name: edition for edition in _EDITIONS for name in (*edition.train, edition.test)}
_CIFAR_FILES = {*_EDITION_OF, *(edition.names for edition in _EDITIONS)}

_IDX_IMAGES = re.compile(r"(?:([^.].*)-)?(train|t10k|test)-images[-.]idx3-ubyte(\.gz)?")


def is_cifar(node: Node) -> bool:
    if not tars.is_tar(node):
        return _cifar_folder(node) is not None or _is_lone_batch(node)
    with contextlib.suppress(CutOffError):  # The format that takes it reports that.
        first = itertools.islice(tars.members(node), 16)
        return any(posixpath.basename(member.name) in _EDITION_OF for member in first)
    return False


def _is_lone_batch(file: Node) -> bool:
    if file.name not in _EDITION_OF or not file.is_file():
        return False
    # Any file could be called "train" or "test", so CIFAR-100's count only beside its class names.
    return "batch" in file.name or file.with_name(_EDITION_OF[file.name].names).exists()


def _cifar_folder(node: Node, depth: int = 2) -> Node | None:
    """Finds the folder with the batches, which is `node` or the only CIFAR folder within it."""
    children = list(node.scan()) if node.is_dir() else []
    if any(child.name in _EDITION_OF and child.is_file() for child in children):
        return node
    inner = [x.name for x in children if depth and x.name[:5].lower() == "cifar" and x.is_dir()]
    return _cifar_folder(node / inner[0], depth - 1) if len(inner) == 1 else None


def load_cifar(node: Node, request: ArrayOptions) -> Source:
    """Loads a split of CIFAR-10 or CIFAR-100: python or binary, packed or unpacked."""
    files = gathering.Gathered(Copied, [node], request).labels
    if _is_lone_batch(node):
        raise DataError(
            f"{node} is one batch of CIFAR. Load its folder, {node.parent}, and choose with split=."
        )
    split, folder = choose_split(node, request.split, ("train", "test")), _cifar_folder(node)
    inputs = [x for x in folder.iterdir() if x.name in _CIFAR_FILES] if folder else [node]

    def find() -> Iterator[tuple[str, Any]]:
        if folder:
            node.tree.will_read(inputs)
            pickles.require_memory(node, sum(file.size for file in inputs))
            return _cifar_rows(node, {file.name: file.read_bytes() for file in inputs}, split)
        found = ((posixpath.basename(x.name), x) for x in tars.members(node))
        return _cifar_rows(node, {k: x.read() for k, x in found if k in _CIFAR_FILES}, split)

    version = [node.tree.identity(inputs), [file.name for file in inputs if folder], split]
    arrays = Copied("cifar", node, version, find, inputs)
    part = arrays.part(gathering.beside(files, request).but(split=None))
    part.notes["split"], numbering = split, request.numbering
    names = in_memory(arrays.read("_names")).tolist() if "_names" in arrays.specs else []
    if part.origin and part.origin.key == "label" and set(numbering.classes or ()) & set(names):
        # The user's `classes` are matched by name, so that another order renumbers the labels.
        own = meaning.labels(part.origin, part.labels, classes=names, first_label=0).numbers
        part.labels = np.array([*names, ""])[own]
    source = gathering.source_of([part], request, gathering.arrays_in(files))
    labels = table_of(source).views.get("label") if request.label_key != "coarse_label" else None
    fits = names and labels and not source.class_names and not may_reach(labels, len(names))
    return replaced(source, class_names=tuple(names)) if fits else source


def _cifar_rows(node: Node, files: dict[str, bytes], split: str) -> Iterator[tuple[str, Any]]:
    """Yields the arrays of a split's batches, and the class names as "_names"."""
    edition = next(x for name, x in _EDITION_OF.items() if name in files)
    is_binary, count = edition.test.endswith(".bin"), len(edition.labels)

    def unpickled(file: str) -> dict[str, Any]:
        name = f"{node}: {file}"
        return pickles.named_values(name, pickles.unpickle(name, files[file]))

    if edition.names in files:
        meta = {} if is_binary else unpickled(edition.names)
        names = meta.get("label_names", meta.get("fine_label_names"))
        names = pickles.text(files[edition.names]).split() if is_binary else names
        if names and isinstance(names, list):
            yield "_names", list(map(pickles.text, names))
    for file in edition.train if split == "train" else (edition.test,):
        name = f"{node}: {file}"
        if file not in files:
            raise DataError(f"{name} is missing; found {sorted(files)}. Fetch the archive again.")
        if not is_binary:
            batch = unpickled(file)
            keys = [*edition.labels.values(), "data"]
            *labels, pixels = (pickles.rows_of(name, batch.get(key)) for key in keys)
        elif len(files[file]) % (count + _PIXELS):
            raise cut_off(name, f"it is not whole CIFAR records of {count + _PIXELS} bytes")
        else:
            records = np.frombuffer(files[file], np.uint8).reshape(-1, count + _PIXELS)
            labels, pixels = list(records.T[:count]), records[:, count:]
        shapes = [getattr(values, "shape", None) for values in (pixels, *labels)]
        rows = (shapes[0] or (0,))[0]
        if shapes != [(rows, _PIXELS), *[(rows,)] * count]:
            raise cut_off(name, f"its data and its labels have the shapes {shapes}")
        node.tree.require_room(name, pixels.nbytes)
        yield "image", pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        yield from zip(edition.labels, labels, strict=True)


def is_idx(node: Node) -> bool:
    is_named = "idx3-ubyte" in node.name and node.is_file()
    return is_named or bool(re.match(rb"\0\0[\x08\x0b]\x03", node.head()) or _idx_splits(node))


def _idx_splits(folder: Node) -> dict[str, dict[str, Node]]:
    """Finds the image files of each split, by the name of the data set that they belong to."""
    if not folder.is_dir():
        return {}
    folder = folder / "raw" if (folder / "raw").is_dir() else folder  # As torchvision keeps them.
    splits: dict[str, dict[str, Node]] = {}
    for name in sorted((x.name for x in folder.scan() if "idx3" in x.name), reverse=True):
        if (match := _IDX_IMAGES.fullmatch(name)) and (file := folder / name).is_file():
            splits.setdefault(match[2].replace("t10k", "test"), {})[match[1] or "mnist"] = file
    return splits


def load_idx(file: Node, request: ArrayOptions) -> Source:
    """Loads a file of images, or a split of a folder, with the labels that lie beside it."""
    split = request.split
    if splits := _idx_splits(file):
        split = choose_split(file, split, splits)
        if len(names := sorted(splits[split])) > 1:
            raise DataError(
                f"{file} holds several data sets: {names}. Load the images of one, as in "
                f"jd.load({str(splits[split][names[0]])!r}); its labels are found beside them."
            )
        file = splits[split][names[0]]
    else:
        refuse_split(file, split)
    _require_emnist_options(file, request)
    found = gathering.Gathered(Idx, [file], request)
    seeks_labels = request.labels is None and request.label_key is not None
    labels = gathering.arrays_in([_labels_beside(file)] if seeks_labels else found.labels)
    part = Idx(file).part(request)
    part.notes["split"] = split
    return gathering.source_of([part], request, labels, gathering.arrays_in(found.masks, "masks"))


def _require_emnist_options(file: Node, request: ArrayOptions) -> None:
    """Libraries differ in whether they undo EMNIST's oddities, and a model may rely on either."""
    needed = []
    if file.name.startswith("emnist-") and request.layout is None:
        needed.append(("stores its images transposed", "layout='NWH'", "layout='NHW'"))
    if file.name.startswith("emnist-letters-") and request.numbering.first_label is None:
        needed.append(("numbers its letters from 1", "first_label=1", "first_label=0"))
    if needed:
        facts, undone, kept = zip(*needed, strict=True)
        raise DataError(
            f"{file}: EMNIST {' and '.join(facts)}. To undo that, pass {', '.join(undone)}. To "
            f"keep the data as it is stored, pass {', '.join(kept)}."
        )


def _labels_beside(images: Node) -> Node:
    name = images.name.removesuffix(".gz").replace("images", "labels").replace("idx3", "idx1")
    for candidate in (images.with_name(name), images.with_name(f"{name}.gz")):
        if candidate != images and candidate.is_file():
            return candidate
    raise DataError(
        f"{images} has no {name} beside it. Name the label file with labels=, or pass labels=False."
    )
