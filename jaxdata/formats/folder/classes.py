"""Numbers the classes of a label file, so that all splits of a data set agree on them."""

import contextlib
import itertools
import re
from collections.abc import Collection

import numpy as np

from jaxdata.errors import DataError
from jaxdata.formats import meaning
from jaxdata.formats.folder.label_files import UNLISTED, LabelFile
from jaxdata.formats.folder.matching import ImageNames
from jaxdata.formats.folder.options import Options
from jaxdata.formats.folder_tree import entries_near
from jaxdata.formats.split_names import split_role, without_role
from jaxdata.formats.table import delimited, headings, sheets
from jaxdata.io.tree import Node

_SYNSET = re.compile(r"n\d{8}")


def numbered(file: LabelFile, classes: list[str]) -> meaning.Labels:
    """Returns the label of each image, or -1. `classes` are the names that are known already."""
    firsts, options, cells = file.row_of_image, file.options, file.labels
    origin, classes = file.origin(file.label_column or 0), classes or list(file.one_hot)
    if file.sheet.is_typed or any(cell.startswith("[") for cell in set(cells)):
        cells = list(itertools.starmap(meaning.label_reader(origin), enumerate(cells)))
    if classes:  # Rows for absent images need no class. Their numbers still show how they count.
        own = {*firsts.tolist(), *itertools.chain(*file.more_rows.values())}
        by_name = {cells[row] for row in own} <= {*classes, ""}
        numbers = set() if by_name else set(map(str, range(len(classes) + 1)))
        cells = [cell if row in own or cell in numbers else "" for row, cell in enumerate(cells)]
    written = set(cells) - {""}

    def training_names() -> Collection[str]:
        trained = _training_labels(file, written)
        if not trained and _is_held_out(file) and not all(map(_SYNSET.match, written)):
            names = sorted(written - meaning.MISSING - {"-1"})
            raise options.error(
                f"{file.node} has the labels of a held-out split, and no training file with these "
                "classes was found. If it lacks a class, the splits would number their classes "
                "differently. Pass the training source's class_names as classes=.",
                {"If no class is lacking": {"classes": names}},
            )
        return trained

    found = meaning.labels(
        origin,
        cells,
        classes=classes,
        training=training_names,
        first_label=options.first_label,
        often_from_one=may_count_from_one(file, written),
    )
    for image, rows in file.more_rows.items():
        row, where = firsts[image], file.sheet.where
        for other in (other for other in rows if found.numbers[other] != found.numbers[row]):
            raise DataError(
                f"{file.node}, {where(row)} and {where(other)} give one image the labels "
                f"{cells[row]!r} and {cells[other]!r}. Keep one of them or, for a list of each "
                f"image's values, pass {origin.as_field}."
            )
    return meaning.Labels(np.where(firsts == UNLISTED, -1, found.numbers[firsts]), found.names)


def may_count_from_one(file: LabelFile, written: set[str]) -> bool:
    """Returns whether the labels seem to, here and in training. StyleGAN's never do."""
    rows = len(file.labels)
    if file.node.name == "dataset.json" or not delimited.counts_from_one(written, rows):
        return False
    return delimited.counts_from_one(written | _training_labels(file, written), rows)


def _training_labels(file: LabelFile, own: set[str]) -> set[str]:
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


def _is_held_out(file: LabelFile) -> bool:
    """Returns whether the file describes a validation or test split, and nothing else."""
    if role := split_role(file.node.stem):
        return role != "train"
    own = (file.row_of_image != UNLISTED).sum() + sum(map(len, file.more_rows.values()))
    if sum(value != "" for value in file.labels) > own and not _twins(file):
        return False  # One file for all the splits gives each of them the same classes.
    loaded = file.options.root.absolute() / (file.options.split or "")
    return any(x.is_dir() for x in _trainings(loaded))
