"""Ties the rows of a label file to the images, and finds their labels and further values.

What those values mean is for `formats/meaning.py` to say.
"""

import contextlib
import dataclasses
import importlib
import itertools
import os
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxdata.data.ragged import Ragged
from jaxdata.errors import DataError
from jaxdata.formats import meaning
from jaxdata.formats.discovery import folders
from jaxdata.formats.folder import advice, headings, label_tables
from jaxdata.formats.folder.folder_options import Options
from jaxdata.formats.folder.label_tables import LabelTable
from jaxdata.formats.folder.matching import ImageIndex, OtherFolders, has_image_suffix, stem
from jaxdata.formats.meaning import NUMBER
from jaxdata.formats.readers import examples
from jaxdata.formats.readers.text_rows import counts_from_one
from jaxdata.io.names import natural

UNLISTED = -1
_IMAGENET_NAME = re.compile(r"ILSVRC\d+_val_(\d+)")
_SYNSET = re.compile(r"n\d{8}")


class UnrelatedError(DataError):
    """A label file that has no row for any of the images."""


@dataclasses.dataclass(frozen=True)
class Matched:
    """A label file, tied to the images of a folder."""

    table: LabelTable
    row_of_image: np.ndarray  # An index into `table.rows`, or UNLISTED.
    label_column: int | None
    values: list[Any]  # Each row's label as it was found. Rows that describe no image have "".
    more_rows: dict[int, list[int]] = dataclasses.field(default_factory=dict)  # By image.
    one_hot: Sequence[str] = ()  # The headings of the classes, if each has a column of 0 and 1.

    def origin(self, place: int, rows: Sequence[int] | None = None) -> meaning.Origin:
        """Describes a column for messages about all of its values, or about those in `rows`."""
        key = self.table.headings[place] or f"column {place}"
        at = range(len(self.table.rows)) if rows is None else rows
        where = self.table.where
        return meaning.Origin(self.table.name, key, lambda n: where(at[n]), "label_column=False")


def match(table: LabelTable, index: ImageIndex, classes: list[str], options: Options) -> Matched:
    """Ties the rows to the images. `classes` are the class names that are known already."""
    if table.file_column is None:
        return _by_order(table, index, classes, options)
    names = table.column(table.file_column)
    found = _images_named(table, names, index, options)
    used = [row for row, image in enumerate(found) if image is not None]
    if not used:
        raise _no_images(table, index)
    _check_widths(table, used)
    if table.headings == ["", ""] and options.label_column is False and options.fields:
        # The one column beside the names has no heading, and takes that of the field.
        table = dataclasses.replace(table, headings=[options.fields[0]] * 2)
        table.headings[table.file_column or 0] = ""
    columns = _label_columns(table, used, classes, options)
    one_hot = [table.headings[place] for place in columns if columns[1:]]
    if one_hot:
        values = [one_hot[ones.argmax()] if ones.any() else "" for ones in _ones(table, columns)]
    else:
        values = _label_values(table, columns[0]) if columns else [""] * len(names)

    # A row for an absent image still counts towards the classes, but a title or a sum does not.
    dotted = all(has_image_suffix(names[row]) for row in used)
    for row, name in enumerate(names):
        if found[row] is None:
            is_prose = "." not in name and (dotted or name.startswith("#"))
            if not name or headings.is_sum(name) or is_prose or name in table.headings:
                values[row] = ""
    rows, more = _rows_of_each_image(index, names, found)
    return Matched(table, np.array(rows), columns[0] if columns else None, values, more, one_hot)


def _images_named(
    table: LabelTable, names: list[str], index: ImageIndex, options: Options
) -> list[int | None]:
    """Returns each row's image, or None if the row is not about an image of this folder."""
    others = OtherFolders([Path(table.name).parent, options.call.path])
    found = [index.find(name) for name in names]
    for row, (name, image) in enumerate(zip(names, found, strict=True)):
        if image is not None and name.startswith("#") and "/#" not in f"/{index.paths[image]}":
            found[row] = None  # The row is commented out.
    foreign = {
        row: index.paths[image]
        for row, image in enumerate(found)
        if image is not None and others.hold(names[row], index.paths[image])
    }
    if foreign and len(foreign) == len(found) - found.count(None):
        row = min(foreign)
        raise UnrelatedError(
            f"{table.name} describes another folder: {table.where(row)} names "
            f"{names[row]!r}, which is not {foreign[row]}. Give this folder's label file or, if "
            "the images were moved or converted, take the folders out of the file's names."
        )
    return [None if row in foreign else image for row, image in enumerate(found)]


def _rows_of_each_image(
    index: ImageIndex, names: list[str], found: list[int | None]
) -> tuple[list[int], dict[int, list[int]]]:
    """Returns the first and any further rows of each image. Only its closest names count."""
    rows = [UNLISTED] * len(index.paths)
    more: dict[int, list[int]] = {}
    for row, image in enumerate(found):
        if image is None:
            continue
        other = rows[image]
        lead = int(other == UNLISTED)
        if not lead and names[row] != names[other]:
            lead = index.closeness(names[row], image) - index.closeness(names[other], image)
        if lead > 0:
            rows[image] = row
            more.pop(image, None)
        elif lead == 0:
            more.setdefault(image, []).append(row)
    return rows, more


def _label_values(table: LabelTable, column: int) -> list[Any]:
    if table.headings[column] == headings.KAGGLE_BOXES:
        return [cell.partition(" ")[0] for cell in table.column(column)]
    return table.values(column)


def _check_widths(table: LabelTable, used: list[int]) -> None:
    """Refuses rows whose cells may have shifted. A file name alone is a row with no values."""
    width = len(table.headings)
    needed = max((place + 1 for place, name in enumerate(table.headings) if name), default=width)
    for row in (table.rows[place] for place in used):
        if any(row.cells[width:]) or (len(row.cells) < needed and len(row.filled) > 1):
            raise DataError(
                f"{table.name}, line {row.line} has {len(row.cells)} cells, but the table has "
                f"{width} columns: {advice.some(row.cells)}. Give every row the same columns, and "
                "put quotes around a value that holds the delimiter."
            )


def _ones(table: LabelTable, columns: list[int]) -> np.ndarray:
    """Returns which cells of these columns hold a 1, as `[rows, columns]`."""
    return np.isin([table.column(place) for place in columns], ("1", "1.0")).T


def _label_columns(
    table: LabelTable, used: list[int], classes: list[str], options: Options
) -> list[int]:
    """Returns the label column if there is one, or all the columns of one-hot labels.

    It goes by the option, the headings, or the only column that can be meant, in that order.
    """
    if options.label_column is not None:
        return [] if options.label_column is False else [table.find(options.label_column)]
    names = table.headings
    asked = set(options.fields or ()) - {"label"}

    def is_field(name: str) -> bool:
        is_asked = bool({name, name.split("/")[0]} & asked)
        is_list = bool(table.records and isinstance(table.records[used[0]].get(name), list))
        if options.labels is None and headings.label_rank(name) < 2:
            return is_asked or is_list  # Metadata often has other things under "category".
        return is_asked and is_list

    others = [p for p, name in enumerate(names) if p != table.file_column and not is_field(name)]
    if rank := max((headings.label_rank(names[place]) for place in others), default=0):
        others = [place for place in others if headings.label_rank(names[place]) == rank]
    elif options.labels is None or (options.fields and Path(table.name).stem == "metadata"):
        return []  # A metadata file need not have labels.
    else:
        others = _possible_labels(table, others, used, classes, options.fields or [])
    if len(others) == 1 or (not others and options.fields):
        return others
    # Two columns of a few rows may be each other's opposite by chance.
    if others and all(names[p] for p in others) and (others[2:] or len(used) > 16):
        cells = {column[row] for column in map(table.column, others) for row in used}
        if cells <= {"0", "0.0", "1", "1.0"} and (_ones(table, others)[used].sum(1) == 1).all():
            return others
    call = options.call
    fixes = {
        f"If the labels are in column {table.option(place)!r}, which starts with "
        f"{table.column(place)[used[0]][:40]!r}": call.using(label_column=table.option(place))
        for place in others[:4]
    }
    further = [name for place, name in enumerate(names) if name and place != table.file_column]
    fields = options.fields or [name for name in further if name[0] != "_" and name != "image"]
    fixes["If it has no labels"] = call.using(label_column=False, fields=fields)
    count = "several columns that could hold" if others else "no column that holds"
    raise options.error(f"{table.name} has {count} the labels.", fixes)


def _possible_labels(
    table: LabelTable, others: list[int], used: list[int], classes: list[str], fields: list[str]
) -> list[int]:
    """Narrows down `others`, the columns beside the file column, where no heading says label."""
    assert table.file_column is not None
    names, cells, files = table.headings, {}, table.column(table.file_column)
    for place in others:
        column = table.column(place)
        values = [column[row] for row in used]
        if names[2:] and headings.is_file(names[place]):
            unfit = len(set(values)) >= len({files[row] for row in used})  # These are ids.
        elif others == [place] == [table.file_column + 1] and all(map(NUMBER.fullmatch, values)):
            unfit = False  # Numbers after the name are its label, even under a heading like idx.
        elif any(names):
            unfit = headings.is_index(names[place]) or headings.is_text(names[place])
        else:
            unfit = not any(values) or (place < table.file_column and _counts_rows(column))
        if not unfit and not all(map(has_image_suffix, values)):
            cells[place] = set(values)
    cells = {p: cells[p] for p in cells if not headings.is_aside(names[p])} or cells
    words = [place for place in cells if not all(map(NUMBER.fullmatch, cells[place] - {""}))]
    if len(named := [place for place in words if cells[place] - {""} <= set(classes)]) == 1:
        return named
    if not any(names) and words == [table.file_column + 1]:
        return words  # A class and then numbers, such as Tiny ImageNet's boxes.
    left = [place for place in cells if names[place] not in fields]
    return left if len(cells) == 1 or not left else list(cells)


def _counts_rows(cells: Sequence[str]) -> bool:
    return any(list(cells) == [str(n + start) for n in range(len(cells))] for start in (0, 1))


def _no_images(table: LabelTable, index: ImageIndex) -> DataError:
    return UnrelatedError(
        f"{table.name} names none of the images: line {table.rows[0].line} holds "
        f"{advice.some([cell[:60] for cell in table.rows[0].cells])}, and the first image is "
        f"{index.paths[0]}. Give a label file that has each image's path, name or id in a column."
    )


def _by_order(
    table: LabelTable, index: ImageIndex, classes: list[str], options: Options
) -> Matched:
    """Takes the rows of a file that has no file names to follow the order of the images."""
    if len(table.headings) > 1 and (options.label_column is None or options.label_column is False):
        raise _no_images(table, index)
    count = len(index.paths)
    if table.headings == [""]:
        table = _with_single_heading(table, count, classes, options)
    column = table.find(options.label_column or 0)
    values, cells = _label_values(table, column), table.column(column)
    paths = (has_image_suffix(c) or ("/" in c and index.find(c) is not None) for c in cells)
    if headings.is_file(table.headings[column]) or any(paths):
        raise options.error(
            f"{table.name} holds file names, but no labels. Put a class after each name.",
            {"To load the images without labels": options.call.using(labels=False)},
        )

    # ImageNet's names hold their line numbers, so a part of its folder works too.
    lines = [int(m[1]) - 1 for path in index.paths if (m := _IMAGENET_NAME.fullmatch(stem(path)))]
    if options.label_column is None and all(re.fullmatch(r"-?[0-9]+", cell) for cell in cells):
        values = _devkit_synsets(table, cells, bool(lines), options)
    if len(lines) == count and 0 <= min(lines) <= max(lines) < len(values):
        return Matched(table, np.array(lines), column, values)
    if count != len(values):
        raise DataError(
            f"{table.name} has {len(values):,} labels for {count:,} images. Give one for each "
            "image, in the order of their names, or put the file name before each label."
        )
    return Matched(table, places_by_order(table.name, index.paths, options), column, values)


def places_by_order(name: str, paths: Sequence[str], options: Options) -> np.ndarray:
    """Returns the place of each path's label, `[N]`, in the list of labels called `name`.

    It needs `order=` unless the usual ways to sort the paths all agree.
    """
    as_text = np.arange(len(paths))
    if options.order == "text":
        return as_text
    by_number = sorted(range(len(paths)), key=lambda image: natural(paths[image]))
    if options.order == "numeric":
        return np.argsort(by_number)
    fixes = {"If they are sorted as text, with 10 before 2 and Z before a": "text"}
    if by_number != as_text.tolist():
        fixes["If 2 comes before 10"] = "numeric"
    lower = [path.lower() for path in paths]
    if len(fixes) > 1 or lower != sorted(lower):
        raise options.error(
            f"{name} names no images, so its labels go by the order of their paths, and these can "
            "be sorted in more than one way. Put each image's name beside its label, or say how.",
            {case: options.call.using(order=order) for case, order in fixes.items()},
        )
    return as_text


def _devkit_synsets(table: LabelTable, ids: list[str], is_imagenet: bool, options: Options) -> Any:
    """Returns the synset of each id of ImageNet's devkit, and any other numbers as they are."""
    meta = Path(table.name).with_name("meta.mat")
    if any(table.headings) or not (is_imagenet or "ILSVRC" in table.name or meta.is_file()):
        return ids
    if not meta.is_file():
        raise options.error(
            f"{table.name} holds bare numbers. In ImageNet's devkit those are not the usual class "
            f"numbers, and need {meta} beside them.",
            {"If they are class numbers": options.call.using(label_column=0)},
        )
    scipy_io = importlib.import_module("scipy.io")
    faults = (KeyError, ValueError, TypeError, IndexError, OSError, scipy_io.matlab.MatReadError)
    try:
        rows = scipy_io.loadmat(meta, squeeze_me=True)["synsets"]
        names = {int(row[0]): str(row[1]) for row in rows} | {-1: ""}
        return [names[int(number)] for number in ids]
    except faults as error:
        raise DataError(
            f"{meta} does not explain {table.name} ({error!r}). Unpack the devkit again."
        ) from None


def _with_single_heading(
    table: LabelTable, images: int, classes: list[str], options: Options
) -> LabelTable:
    """Takes the first row of a one-column file for its header if it is not a label."""
    first, *rest = table.column(0)
    if not rest or first in rest or first in classes or NUMBER.fullmatch(first):
        return table
    usual = headings.label_rank(first) or headings.is_file(first) or first == options.label_column
    if len(rest) + 1 != images and (usual or all(map(NUMBER.fullmatch, rest))):
        return dataclasses.replace(table, headings=[first], rows=table.rows[1:])
    return table


def labels(matched: Matched, classes: list[str], options: Options) -> meaning.Labels:
    """Returns the label of each image, or -1. `classes` are the names that are known already."""
    table, firsts = matched.table, matched.row_of_image
    assert matched.label_column is not None
    origin, classes = matched.origin(matched.label_column), classes or list(matched.one_hot)
    cells = list(itertools.starmap(meaning.label_reader(origin), enumerate(matched.values)))
    if classes:  # Rows for absent images need no class. Their numbers still show how they count.
        own = {*firsts.tolist(), *(row for rows in matched.more_rows.values() for row in rows)}
        by_name = {cells[row] for row in own} <= {*classes, ""}
        numbers = set() if by_name else set(map(str, range(len(classes) + 1)))
        cells = [cell if row in own or cell in numbers else "" for row, cell in enumerate(cells)]
    written = set(cells) - {""}

    def training_names() -> Collection[str]:
        trained = _training_labels(matched, written, options)
        if not trained and _is_held_out(matched, options) and not all(map(_SYNSET.match, written)):
            names = sorted(written - meaning.MISSING - {"-1"})
            raise options.error(
                f"{table.name} has the labels of a held-out split, and no training file with these "
                "classes was found. If it lacks a class, the splits would number their classes "
                "differently. Pass the training source's class_names as classes=.",
                {"If no class is lacking": options.call.using(classes=names)},
            )
        return trained

    found = meaning.labels(
        origin,
        cells,
        classes=classes,
        training=training_names,
        first_label=options.first_label,
        often_from_one=may_count_from_one(matched, written, options),
    )
    for image, rows in matched.more_rows.items():
        first = firsts[image]
        if other := next((r for r in rows if found.numbers[r] != found.numbers[first]), None):
            raise DataError(
                f"{table.name}, {table.where(first)} and {table.where(other)} give one image the "
                f"labels {cells[first]!r} and {cells[other]!r}. Keep one of them or, for a list of "
                f"each image's values, pass {origin.as_field}."
            )
    return meaning.Labels(np.where(firsts == UNLISTED, -1, found.numbers[firsts]), found.names)


def may_count_from_one(matched: Matched, written: set[str], options: Options) -> bool:
    """Whether the labels seem to, here and in the training split. StyleGAN's never do."""
    rows = len(matched.values)
    if Path(matched.table.name).name == "dataset.json" or not counts_from_one(written, rows):
        return False
    return counts_from_one(written | _training_labels(matched, written, options), rows)


def field(matched: Matched, place: int, images: np.ndarray) -> Any:
    """Returns a column's values for `images`. They are lists if the rows of any image differ."""
    table, cells = matched.table, matched.table.column(place)
    firsts = matched.row_of_image[images].tolist()
    more = [matched.more_rows.get(image, ()) for image in images.tolist()]
    rows = [*firsts, *itertools.chain(*more)]
    values = list(map(table.values(place).__getitem__, rows))
    is_text = headings.is_text(table.headings[place]) or place == table.file_column
    if table.records is None and not is_text:
        values = meaning.parsed(matched.origin(place, rows), values)
    origin, groups = matched.origin(place, firsts), list(zip(firsts, more, strict=True))
    if all(cells[row] == cells[first] for first, others in groups for row in others):
        made = meaning.column(origin, values[: len(firsts)])
        return examples.evened(made) if isinstance(made, Ragged) else made
    # A row with a name alone stands for an image that has no entries.
    value = {row: x for row, x in zip(rows, values, strict=True) if table.rows[row].filled[1:]}
    lists = [[value[row] for row in (first, *others) if row in value] for first, others in groups]
    return meaning.column(origin, lists)


def _training_labels(matched: Matched, own: set[str], options: Options) -> set[str]:
    """Returns the labels in the training split's twin of a file, as train.csv is of val.csv."""
    table = matched.table
    same = [
        None if p is None else table.option(p) for p in (table.file_column, matched.label_column)
    ]
    for file, label in (same if table.file_column is not None else (None, None), (None, None)):
        alike = dataclasses.replace(options, file_column=file, label_column=label, fields=None)
        with contextlib.suppress(DataError, OSError):
            found = {cell for twin in _twins(table) for cell in _labels_in(twin, alike)}
            if own & found:
                return found
    return set()


def _twins(table: LabelTable) -> Iterable[Path]:
    path = Path(table.name)
    if table.files is None:
        return filter(None, [folders.training_twin(path)])
    split = path.absolute().parents[1]
    if folders.split_role(split.name) in (None, "train"):
        return []
    names = [n for n in folders.subfolders(split.parent) if folders.split_role(n) == "train"]
    return [twin for name in names for twin in (split.parent / name).rglob(path.name)]


def _labels_in(twin: Path, options: Options) -> list[str]:
    """Returns the labels in another split's file, whose images are not listed."""
    data = label_tables.read_bytes(twin)
    # A first reading finds the file's own names, which then serve as the images.
    table = label_tables.parse(str(twin), data, None, options)
    if len(table.headings) == 1:
        return [cell for cell in table.column(0) if not headings.label_rank(cell)]
    place = table.file_column
    if place is None:
        place = max(range(len(table.headings)), key=lambda n: _names_files(table, n))
    names = table.column(place) + (table.headings if isinstance(options.file_column, int) else [])
    index = ImageIndex([n for n in dict.fromkeys(names) if n and not headings.is_sum(n)])
    matched = match(label_tables.parse(str(twin), data, index, options), index, [], options)
    return [meaning.label_cell(matched.origin(0), None, value) for value in matched.values]


def _names_files(table: LabelTable, place: int) -> tuple[bool, bool, bool]:
    heading = table.headings[place]
    has_suffix = any(map(has_image_suffix, table.column(place)))
    return has_suffix, headings.is_file(heading), not headings.is_index(heading)


def _is_held_out(matched: Matched, options: Options) -> bool:
    """Whether the file describes a validation or test split, and nothing else."""
    if role := folders.split_role(Path(matched.table.name).stem):
        return role != "train"
    own = (matched.row_of_image != UNLISTED).sum() + sum(map(len, matched.more_rows.values()))
    if sum(value != "" for value in matched.values) > own and not any(_twins(matched.table)):
        return False  # One file for all the splits gives each of them the same classes.
    folder = options.call.path.absolute() / (options.call.split or "")
    if folders.split_role(folder.name) in (None, "train") or not os.access(folder.parent, os.R_OK):
        return False
    return "train" in map(folders.split_role, folders.subfolders(folder.parent))
