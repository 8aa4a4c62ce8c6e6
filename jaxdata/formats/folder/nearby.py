"""Finds what describes the images although the user did not name it.

That is metadata under a standard name, a file beside each image, any label file that fits, or the
training split's label file, by which a held-out split is numbered.
"""

import collections
import contextlib
import dataclasses
import itertools
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxdata.errors import DataError
from jaxdata.formats import meaning
from jaxdata.formats.folder.label_files import UNLISTED, LabelFile, listed
from jaxdata.formats.folder.matching import ImageNames, stem
from jaxdata.formats.folder.options import Options
from jaxdata.formats.folder_tree import Folder, entries_near
from jaxdata.formats.split_names import split_role, without_role
from jaxdata.formats.table import delimited, headings, sheets
from jaxdata.formats.table.sheets import Sheet
from jaxdata.io.tree import Node

# The first three are Hugging Face's, and the last is StyleGAN's and EDM's.
STANDARD_FILES = ("metadata.csv", "metadata.jsonl", "metadata.parquet", "dataset.json")
_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl")
# Kaggle's sample_submission.csv looks like a label file, but its values are placeholders.
_PREDICTIONS = re.compile(r"submission|sample[\W_]?sub(mit|\b)", re.IGNORECASE)
_LIKELY = re.compile(r"\.([ct]sv|jsonl)$|label|class|annot|dataset|train|val|test", re.IGNORECASE)
# The search runs in every load, so these limits keep it from slowing a large folder down.
_MOST_FILES, _MOST_IMAGES, _HEAD_BYTES = 16, 100_000, 1 << 16
_FEW_IMAGES = 16  # Among more images than this, some have the same class.


def is_unlabelled(data: bytes) -> bool:
    """Returns whether this is StyleGAN's dataset.json for images that have no labels."""
    return bool(re.fullmatch(rb'\s*\{\s*"labels"\s*:\s*null\s*\}\s*', data))


def up_to(folder: Node, options: Options) -> list[Node]:
    """Returns `folder`, and the folders above it as far as the one that is loaded."""
    return [folder, *folder.parents[: len(folder.relative_to(options.root).parts)]]


def standard_files(*folders: Node) -> list[Node]:
    """Returns the files with a standard name in some folders."""
    return [file for x in folders for name in STANDARD_FILES if (file := x / name).is_file()]


def metadata(images: ImageNames, options: Options) -> LabelFile | None:
    """Reads the standard files in and below the images' folder, or else the nearest one above."""

    def read(place: Node, own: ImageNames | list[str]) -> LabelFile | None:
        found = standard_files(place)
        if len(hub := [file for file in found if file.stem == "metadata"]) > 1:
            raise options.error(
                f"{place} has the metadata files {[file.name for file in hub]}, which may differ.",
                {f"To read {file.name}": {"labels": file} for file in hub},
            )
        if not found or is_unlabelled(data := sheets.content(found[0])):
            return None
        own = ImageNames(place, own) if isinstance(own, list) else own
        return LabelFile.read(found[0], data, own, options)

    folder, below = images.folder, collections.defaultdict(list)
    for name in images.names:
        place = name
        while place := place.rpartition("/")[0]:
            below[f"{place}/"].append(name[len(place) + 1 :])
    if not (parts := {x: file for x in sorted(below) if (file := read(folder / x, below[x]))}):
        return next(filter(None, (read(x, images) for x in up_to(folder, options))), None)
    parts = {"": own} | parts if (own := read(folder, images)) else parts
    if len(types := {file.sheet.is_typed for file in parts.values()}) > 1:
        raise DataError(f"{folder} has metadata both as CSV and in another form. Keep one form.")
    records, files = [], []
    for start, file in parts.items():
        own_names = enumerate(file.sheet.headings)
        names = ["file_name" if place == file.file_column else name for place, name in own_names]
        for line, row in dataclasses.replace(file.sheet, headings=names).records():
            for key in filter(headings.HUB_FILES.fullmatch, names):
                paths = [start + name for name in listed(row[key])]
                row[key] = paths if isinstance(row[key], list) else "".join(paths)
            records.append((line, row))
            files.append(start + file.node.name)
    node = folder / "*" / next(iter(parts.values())).node.name
    sheet = Sheet.of_records(str(node), records, types.pop(), files)
    column = sheet.find("file_name") if "file_name" in sheet.headings else None
    return LabelFile(node, sheet, images, options, column)


def image_fields(folder: Folder, options: Options) -> tuple[list[str], list[str]]:
    """Returns the fields that the metadata makes of some of a folder's images, and the others.

    The images of those fields may be maps, which would not pass the check of an example's image.
    """
    with contextlib.suppress(DataError, OSError, ImportError):  # Reading the labels reports that.
        nearest = standard_files(*up_to(folder.node, options))[:1]
        if nearest and b"_file_name" in sheets.content(nearest[0]):
            images = ImageNames(folder.node, folder.paths())
            if file := metadata(images, options):
                further = file.further_only()
                return [*file.further], [x for n, x in enumerate(images.names) if n not in further]
    return [], []


def sidecar(images: ImageNames, name: str, extension: str) -> Node | None:
    """Returns the file with that extension beside an image, if there is one."""
    starts, ends = (name, name.rpartition(".")[0]), (extension.lower(), extension.upper())
    files = (images.folder / f"{start}.{end}" for end in ends for start in starts)
    return next((file for file in files if file.is_file()), None)


def sidecars(
    images: ImageNames, keys: Collection[str], kinds: Collection[str], options: Options
) -> LabelFile:
    """Reads the files beside the images, as a sheet with a row for each image that has them all.

    `keys` are extensions such as "txt", or else keys within the `.json` files. `kinds` are the
    extensions that occur in the folder, such as ".txt".
    """
    own = [key for key in keys if f".{key.lower()}" in kinds]
    wanted = list(dict.fromkeys([*own, "json"])) if len(own) < len(keys) else own
    found: list[Any] = [[sidecar(images, name, key) for key in wanted] for name in images.names]
    has_all, found = np.array(list(map(all, found))), list(filter(all, found))
    images.folder.tree.will_read(file for files in found for file in files)
    names, records = [files[0].name for files in found], []
    while found:
        record: dict[str, Any] = {}
        for key, file in zip(wanted, found.pop(), strict=True):
            text = sheets.decoded(file, sheets.content(file), options.encoding)
            if key == "json" and len(own) < len(keys):
                tree = delimited.json_value(file, text)
                record = (tree if isinstance(tree, dict) else {}) | record
            if key in own:
                is_number = key == "cls" and re.fullmatch(r"\s*-?[0-9]{1,9}\s*", text)
                record[key] = int(text) if is_number else text.strip()
        records.append((1, record))
    node = images.folder / "*" / f"*.{wanted[0]}"
    sheet = Sheet.of_records(str(node), records[::-1], files=names)
    rows = np.where(has_all, has_all.cumsum() - 1, UNLISTED)
    return LabelFile(node, sheet, images, options, row_of_image=rows)


class Unused(NamedTuple):
    """A column of a label file that fits the images, with the options that would load it."""

    file: Node
    options: dict[str, Any]
    labels: dict[str, str]  # By the image's name.
    is_marked: bool  # Whether it is the only column, or its heading or file is named for labels.


def unused_labels(
    images: ImageNames, kinds: Collection[str], options: Options, all_rows: bool = True
) -> list[Unused]:
    """Returns the labels that files in or beside the images' folder hold, the fullest first.

    `kinds` are the extensions that occur in the folder. Without `all_rows`, the first rows of each
    file are enough for a very large folder.
    """
    here, near, found = images.folder.absolute(), list[Node](), list[Unused]()
    places = {x.absolute(): x for x in [here.parent, *up_to(images.folder, options)]}
    for place in (x for key, x in places.items() if key != here or set(kinds) & set(_SUFFIXES)):
        names = [x for x in entries_near(place)[1] if x.lower().endswith(_SUFFIXES)]
        names = [name for name in names if not _PREDICTIONS.search(name)]
        if len(names) > _MOST_FILES:  # There may be one for each image.
            names = [name for name in names if _LIKELY.search(name)]
        near += [place / name for name in names[:_MOST_FILES]]
    role, step = split_role(here.name), len(images.names) // _MOST_IMAGES + 1
    near = [file for file in near if not role or split_role(file.stem) in (role, None)]
    stems = set(map(stem, images.names[::step])) if near else set()
    # A file with an image's name describes that image alone.
    for file in (file for file in near if file.stem not in stems):
        with contextlib.suppress(DataError, OSError):
            head = file.read(0, min(file.size, _HEAD_BYTES)) if file.is_file() else b""
            text = head.decode(errors="replace")
            named = {stem(x.strip()) for x in {*re.split(r'[,;|\t"\r\n]', text), *text.split()}}
            if not stems & named:
                continue
            if all_rows or step == 1 or file.suffix == ".json":
                found += _tried(file, sheets.content(file), images, options)
            else:
                own = [x for x in images.names if x[x.rfind("/") + 1 : x.rfind(".")] in named]
                data = head.rpartition(b"\n")[0]
                found += _tried(file, data, ImageNames(images.folder, own), options)
    return sorted(found, key=lambda unused: -len(unused.labels))


def _tried(node: Node, data: bytes, images: ImageNames, options: Options) -> Iterator[Unused]:
    """Yields each column of the file that may hold labels, and gives the images more than one."""
    asked = options.using(labels=node, label_column=None, fields=None)
    sheet = (file := LabelFile.read(node, data, images, asked)).sheet
    has_label = any(map(headings.label_rank, sheet.headings))
    if file.file_column is None or (node.name in STANDARD_FILES and not has_label):
        return
    try:
        tries = [file.tied()]
    except DataError:  # The label column is in doubt, so any whose values repeat may be it.
        repeating = (n for n, cells in enumerate(sheet.cells) if len(set(cells)) < len(cells))
        places = [place for place in repeating if place != file.file_column]
        tries = [file.tied(label_column=sheet.key(place)) for place in places[:4]]
    for one in tries:
        if not _are_classes(one, list((labels := one.written()).values())):
            continue
        needed: dict[str, Any] = {"labels": node}
        if one.options.names_label_column:
            needed["label_column"] = one.options.label_column
        if len(labels) < len(images.names):
            needed["skip_unlisted"] = True
        written = set(map(sheets.cell, one.labels))
        if options.first_label is None and may_count_from_one(one, written):
            needed["first_label"] = 1
        is_named = headings.label_rank(sheet.headings[one.label_column or 0])
        is_marked = is_named or _LIKELY.search(node.stem) or len(sheet.headings) == 2
        yield Unused(node, needed, labels, bool(is_marked))


def _are_classes(file: LabelFile, labels: list[str]) -> bool:
    """Returns whether a column looks like the images' classes, and not notes or a chance fit."""
    sheet, values, own = file.sheet, set(labels), file.file_column or 0
    heading, cells = sheet.headings[file.label_column or 0], sheet.cells[file.label_column or 0]
    if len(values) < 2 or headings.is_aside(heading) or headings.is_text(heading):
        return False
    if any(re.fullmatch(r"-?\d*\.0*[1-9]\d*|[\[{].*", value) for value in values):
        return False
    firsts, more = file.row_of_image, file.more_rows
    if any(cells[row] != cells[firsts[image]] for image in more for row in more[image]):
        return False  # These are captions, or the classes of objects.
    is_long = len(labels) > _FEW_IMAGES or any(value.count(" ") > 1 for value in values)
    if not headings.label_rank(heading) and len(values) == len(labels) and is_long:
        return False  # These are ids or captions.
    # Any column of small numbers names images that are numbered, as in a list of the classes.
    is_named = headings.is_file(sheet.headings[own]) or len(values) < len(labels)
    return not sheet.cells[own][-1].isdigit() or (is_named and 2 * len(labels) > len(firsts))


def may_count_from_one(file: LabelFile, written: set[str]) -> bool:
    """Returns whether the labels seem to, here and in training. StyleGAN's never do."""
    rows = len(file.labels)
    if file.node.name == "dataset.json" or not delimited.counts_from_one(written, rows):
        return False
    return delimited.counts_from_one(written | training_labels(file, written), rows)


def training_labels(file: LabelFile, own: set[str]) -> set[str]:
    """Returns the labels in the training split's twin of a file, as train.csv is of val.csv."""
    same = [None if x is None else file.sheet.key(x) for x in (file.file_column, file.label_column)]
    file.node.tree.will_read(twins := _twins(file))
    for names, label in (same if same[0] is not None else (None, None), (None, None)):
        alike = file.options.using(file_column=names, label_column=label, fields=None)
        with contextlib.suppress(DataError, OSError):
            if own & (found := {cell for twin in twins for cell in _labels_in(twin, alike)}):
                return found
    return set()


def _twins(file: LabelFile) -> list[Node]:
    """Returns the training split's files for val.csv, val/metadata.csv or `val/*/NAME`."""
    node = file.node.absolute()
    if file.sheet.files:
        return [x for top in _trainings(file.home.absolute()) for x in top.glob(f"**/{node.name}")]
    for part, rest in ((node, ""), (node.parent, node.name)):
        for other in _trainings(part):
            if without_role(other.name) == without_role(part.name) and (other / rest).is_file():
                return [other / rest]
    return []


def _trainings(node: Node) -> list[Node]:
    """Returns what is named for training beside a file or folder of a held-out split."""
    if split_role(node.name) in (None, "train"):
        return []
    names = itertools.chain(*entries_near(node.parent))
    return [node.with_name(name) for name in names if split_role(name) == "train"]


def _labels_in(twin: Node, options: Options) -> list[str]:
    """Returns the labels in another split's file, whose images are not listed."""
    # A first reading finds the file's own names, which then serve as the images.
    data = sheets.content(twin)
    file = LabelFile.read(twin, data, ImageNames(twin.parent, []), options)
    names, cells, place = file.sheet.headings, file.sheet.cells, file.file_column
    if len(names) == 1:
        return [cell for cell in cells[0] if not headings.label_rank(cell)]

    def likeness(place: int) -> tuple[bool, ...]:
        has_suffix = any(map(headings.has_image_suffix, cells[place]))
        return has_suffix, headings.is_file(names[place]), not headings.is_index(names[place])

    own = [*cells[max(range(len(names)), key=likeness) if place is None else place]]
    own += names if isinstance(options.file_column, int) else []
    own = [name for name in dict.fromkeys(own) if name and not headings.is_sum(name)]
    file = LabelFile.read(twin, data, ImageNames(twin.parent, own), options).tied()
    return [meaning.label_cell(file.origin(0), None, value) for value in file.labels]


def is_held_out(file: LabelFile) -> bool:
    """Returns whether the file describes a validation or test split, and nothing else."""
    if role := split_role(file.node.stem):
        return role != "train"
    own = (file.row_of_image != UNLISTED).sum() + sum(map(len, file.more_rows.values()))
    if sum(value != "" for value in file.labels) > own and not _twins(file):
        return False  # One file for all the splits gives each of them the same classes.
    loaded = file.options.root.absolute() / (file.options.split or "")
    return any(x.is_dir() for x in _trainings(loaded))
