"""Finds what describes the images although the user did not name it.

That is metadata under a standard name, a file beside each image, or any label file that fits.
"""

import collections
import contextlib
import dataclasses
import functools
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxdata.errors import DataError
from jaxdata.formats.discovery import folders, sniff
from jaxdata.formats.folder import headings, label_files, label_tables
from jaxdata.formats.folder.folder_options import Options
from jaxdata.formats.folder.label_files import UNLISTED, Matched
from jaxdata.formats.folder.label_tables import LabelTable
from jaxdata.formats.folder.matching import ImageIndex, stem
from jaxdata.formats.readers import text_rows

# The first three are Hugging Face's, and the last is StyleGAN's and EDM's.
STANDARD_FILES = ("metadata.csv", "metadata.jsonl", "metadata.parquet", "dataset.json")
SIDECARS = (".txt", ".text", ".caption", ".tags", ".json", ".xml", ".cls")
"""The usual extensions of a file that describes the image of the same name."""
_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl")
# Kaggle's sample_submission.csv looks like a label file, but its values are placeholders.
_PREDICTIONS = re.compile(r"submission|sample[\W_]?sub(mit|\b)", re.IGNORECASE)
_LIKELY = re.compile(r"\.([ct]sv|jsonl)$|label|class|annot|dataset|train|val|test", re.IGNORECASE)
# The search runs in every load, so these limits keep it from slowing a large folder down.
_MOST_FILES = 16
_MOST_IMAGES = 100_000
_HEAD_BYTES = 1 << 16
# Among more images than this, some have the same class.
_FEW_IMAGES = 16


class Files(NamedTuple):
    """The files on the disk, and the members of a zip, whose paths start with the zip's own."""

    start: str = "\0"  # No path starts so.
    members: Collection[str] = ()
    read_member: Callable[[str], bytes] = str.encode

    def has(self, path: str) -> bool:
        if path.startswith(self.start):
            return path.removeprefix(self.start) in self.members
        return os.path.isfile(path)

    def read(self, path: str, most: int | None = None) -> bytes:
        """Returns a file's content, or its first `most` bytes."""
        if path.startswith(self.start) and self.has(path):
            return self.read_member(path.removeprefix(self.start))[:most]
        if most is None:
            return label_tables.read_bytes(Path(path))
        with open(path, "rb") as stream:
            return stream.read(most)

    def names(self, folder: Path) -> list[str]:
        """Returns the names in a folder, or none if it cannot be read."""
        if (top := f"{folder}/").startswith(self.start):
            top = top.removeprefix(self.start)
            return [m[len(top) :] for m in self.members if m[: m.rfind("/") + 1] == top]
        with contextlib.suppress(OSError):
            return os.listdir(folder)
        return []


ON_DISK = Files()


class Unused(NamedTuple):
    """A column of a label file that fits the images, with the options that would load it."""

    path: Path
    options: dict[str, object]
    labels: dict[str, str]  # By the image's path.
    is_marked: bool  # Whether it is the only column, or its heading or file is named for labels.


def standard_file(*places: Path) -> Path | None:
    """Returns the first file with a standard name in one of the folders."""
    return next((f for p in places for name in STANDARD_FILES if (f := p / name).is_file()), None)


def is_unlabelled(data: bytes) -> bool:
    """Returns whether this is StyleGAN's dataset.json for images that have no labels."""
    return bool(re.fullmatch(rb'\s*\{\s*"labels"\s*:\s*null\s*\}\s*', data))


def up_to(folder: Path, top: Path) -> list[Path]:
    """Returns `folder`, and the folders above it as far as `top`."""
    return [folder, *(above for above in folder.parents if above.is_relative_to(top))]


def metadata(folder: Path, index: ImageIndex, files: Files, options: Options) -> LabelTable | None:
    """Reads the standard files in and below `folder`, or else the nearest one above it."""

    def read(place: Path, own: Callable[[], ImageIndex]) -> LabelTable | None:
        found = [place / name for name in STANDARD_FILES if files.has(str(place / name))]
        if len(hub := [file for file in found if file.stem == "metadata"]) > 1:
            raise options.error(
                f"{place} has the metadata files {[file.name for file in hub]}, which may differ.",
                {f"To read {file.name}": options.call.using(labels=file) for file in hub},
            )
        if not found or is_unlabelled(data := files.read(str(found[0]))):
            return None
        return label_tables.parse(str(found[0]), data, own(), options)

    below, top = collections.defaultdict(list), index.folder
    for path in index.paths:
        place = path
        while len(place := place.rpartition("/")[0]) > len(top):
            below[place[len(top) :] + "/"].append(path)
    indexes = {s: functools.partial(ImageIndex, below[s], top + s) for s in sorted(below)}
    tables = {s: table for s, own in indexes.items() if (table := read(folder / s, own))}
    if tables:
        own = read(folder, lambda: index)
        return label_tables.joined(folder, {"": own} | tables if own else tables)
    above = (read(place, lambda: index) for place in up_to(folder, options.call.path))
    return next(filter(None, above), None)


def further_images(table: LabelTable, files: Files) -> dict[str, int]:
    """Returns the columns such as `mask_file_name`, by the name of the field that each would be."""
    places, folder = {}, folder_of(table)
    for place, heading in enumerate(table.headings):
        if (named := headings.HUB_FILES.fullmatch(heading)) and place != table.file_column:
            own = table.column(table.file_column or 0)
            lists = enumerate(map(label_tables.listed, table.values(place)))
            others = (name for row, names in lists for name in names if name != own[row])
            if any(files.has(str(folder / name)) for name in others):
                name = named[1] or "images"
                places[{"label": "mask", "image": "other_image"}.get(name, name)] = place
    return places


def folder_of(table: LabelTable) -> Path:
    """Returns the folder in which the paths of a metadata file start."""
    return Path(table.name).parents[1 if table.files else 0]


def names_further_images(folder: Path, options: Options) -> list[str]:
    """Returns the fields that the folder's metadata makes of some of its images, if any."""
    if file := standard_file(*up_to(folder, options.call.path)):
        with contextlib.suppress(DataError, OSError, ImportError):
            if b"_file_name" in (data := label_tables.read_bytes(file)):
                table = label_tables.parse(str(file), data, None, options)
                return [] if table.file_column is None else list(further_images(table, ON_DISK))
    return []


def sidecars(
    folder: Path,
    paths: Sequence[str],
    keys: Collection[str],
    kinds: Collection[str],
    files: Files,
    encoding: str,
) -> Matched:
    """Reads the files beside the images, as a table with a row for each image that has them all.

    Args:
      folder: The folder of the images.
      paths: Their paths.
      keys: What to read: extensions such as "txt", or else keys within the `.json` files.
      kinds: The extensions that occur in the folder, such as ".txt".
      files: How to read them.
      encoding: That of the files.
    """
    own = [key for key in keys if f".{key.lower()}" in kinds]
    wanted = list(dict.fromkeys([*own, "json"])) if len(own) < len(keys) else own
    rows, names = np.full(len(paths), UNLISTED), []
    records: list[tuple[int, dict[str, Any]]] = []
    for image, path in enumerate(paths):
        if not all(found := [sidecar(path, key, files) for key in wanted]):
            continue
        record: dict[str, Any] = {}
        for key, file in zip(wanted, found, strict=True):
            text = label_tables.decoded(file, files.read(file), encoding)
            if key == "json" and len(own) < len(keys):
                tree = text_rows.json_value(file, text)
                record = (tree if isinstance(tree, dict) else {}) | record
            if key in own:
                is_number = key == "cls" and re.fullmatch(r"\s*-?[0-9]{1,9}\s*", text)
                record[key] = int(text) if is_number else text.strip()
        rows[image] = len(records)
        records.append((1, record))
        names.append(os.path.basename(found[0]))
    name = str(folder / "*" / f"*.{wanted[0]}")
    table = dataclasses.replace(LabelTable.of_records(name, records), files=names)
    return Matched(table, rows, None, [])


def sidecar(path: str, extension: str, files: Files) -> str:
    """Returns the path of the file with that extension beside an image, or "" if there is none."""
    starts, ends = (path, path.rpartition(".")[0]), (extension.lower(), extension.upper())
    return next(filter(files.has, (f"{s}.{end}" for end in ends for s in starts)), "")


def text_files(folder: Path, options: Options, files: Files) -> list[Path]:
    """Returns the files in or beside `folder` that might hold its labels."""
    here, found = folder.absolute(), []
    places = {p.absolute(): p for p in [here.parent, *up_to(folder, options.call.path)]}
    for place in places.values():
        names = [n for n in files.names(place) if n.lower().endswith(_SUFFIXES)]
        names = [n for n in names if not (_PREDICTIONS.search(n) or sniff.is_hidden(n))]
        if len(names) > _MOST_FILES:  # There may be one for each image.
            names = [name for name in names if _LIKELY.search(name)]
        found += [place / name for name in sorted(names)[:_MOST_FILES]]
    role = folders.split_role(here.name)
    return [f for f in found if not role or folders.split_role(f.stem) in (role, None)]


def unused_labels(
    folder: Path,
    paths: Sequence[str],
    options: Options,
    files: Files = ON_DISK,
    all_rows: bool = True,
) -> list[Unused]:
    """Returns the labels for `paths` that files in or beside `folder` hold, the fullest first.

    Without `all_rows`, the first rows of each file are enough for a very large folder.
    """
    near, step = text_files(folder, options, files), len(paths) // _MOST_IMAGES + 1
    stems = {stem(path) for path in paths[::step]} if near else set()
    top = f"{folder if files.members else folder.resolve()}/"
    found: list[Unused] = []
    # A file with an image's name describes that image alone.
    for file in (file for file in near if file.stem not in stems and files.has(str(file))):
        with contextlib.suppress(DataError, OSError):
            head = files.read(str(file), _HEAD_BYTES)
            if not stems & (named := _stems_in(head.decode(errors="replace"))):
                continue
            if not all_rows and step > 1 and file.suffix != ".json":
                data = head.rpartition(b"\n")[0]
                some = [p for p in paths if p[p.rfind("/") + 1 : p.rfind(".")] in named]
            else:
                data, some = files.read(str(file)), list(paths)
            found += _tried(file, data, ImageIndex(some, top), options)
    return sorted(found, key=lambda unused: -len(unused.labels))


def _stems_in(text: str) -> set[str]:
    """Returns every word and cell of a text, as the stem of an image's name."""
    return {stem(name.strip()) for name in {*re.split(r'[,;|\t"\r\n]', text), *text.split()}}


def _tried(file: Path, data: bytes, index: ImageIndex, options: Options) -> Iterator[Unused]:
    """Yields each column of the file that may hold labels, and gives the images more than one."""
    asked = dataclasses.replace(options, labels=file, label_column=None, fields=None)
    table = label_tables.parse(str(file), data, index, asked)
    if table.file_column is None:
        return
    if file.name in STANDARD_FILES and not any(map(headings.label_rank, table.headings)):
        return
    try:
        tries = [(asked, label_files.match(table, index, [], asked))]
    except DataError:  # The label column is in doubt, so any whose values repeat may be it.
        places = set(range(len(table.headings))) - {table.file_column}
        columns = [p for p in sorted(places) if len(set(table.column(p))) < len(table.rows)]
        each = (dataclasses.replace(asked, label_column=table.option(p)) for p in columns[:4])
        tries = [(one, label_files.match(table, index, [], one)) for one in each]
    for one, matched in tries:
        labels = written_labels(matched, index)
        needed: dict[str, object] = {"labels": file}
        needed |= {} if one.label_column is None else {"label_column": one.label_column}
        needed |= {"skip_unlisted": True} if len(labels) < len(index.paths) else {}
        if _are_classes(matched, list(labels.values())):
            written = set(map(label_tables.cell, matched.values))
            if one.first_label is None and label_files.may_count_from_one(matched, written, one):
                needed["first_label"] = 1
            heading = table.headings[matched.label_column or 0]
            is_named = bool(headings.label_rank(heading) or _LIKELY.search(file.stem))
            yield Unused(file, needed, labels, is_named or len(table.headings) == 2)


def written_labels(matched: Matched, index: ImageIndex) -> dict[str, str]:
    """Returns the label of each image that has a row, as text and by its path."""
    rows = zip(index.paths, matched.row_of_image.tolist(), strict=True)
    return {path: label_tables.cell(matched.values[row]) for path, row in rows if row != UNLISTED}


def _are_classes(matched: Matched, labels: list[str]) -> bool:
    """Whether a column looks like the classes of the images, and not like notes or a chance fit."""
    table, values = matched.table, set(labels)
    heading, names = table.headings[matched.label_column or 0], table.column(table.file_column or 0)
    if len(values) < 2 or headings.is_aside(heading) or headings.is_text(heading):
        return False
    if any(re.fullmatch(r"-?\d*\.0*[1-9]\d*|[\[{].*", value) for value in values):
        return False
    cells = table.column(matched.label_column or 0)
    rows = matched.more_rows.items()
    if any(
        cells[row] != cells[matched.row_of_image[image]] for image, more in rows for row in more
    ):
        return False  # These are captions, or the classes of objects.
    if headings.label_rank(heading) and not names[-1].isdigit():
        return True
    is_long = len(labels) > _FEW_IMAGES or any(value.count(" ") > 1 for value in values)
    if not headings.label_rank(heading) and len(values) == len(labels) and is_long:
        return False  # These are ids or captions.
    # Any column of small numbers names images that are numbered, as in a list of the classes.
    is_named = headings.is_file(table.headings[table.file_column or 0]) or len(values) < len(labels)
    return not names[-1].isdigit() or (is_named and 2 * len(labels) > len(matched.row_of_image))
