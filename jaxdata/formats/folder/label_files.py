"""Ties the rows of a label file to the images, and finds the column of their labels.

What the values mean is for `formats/meaning.py` to say.
"""

import dataclasses
import functools
import importlib
import io
import re
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from jaxdata.errors import DataError
from jaxdata.formats import meaning
from jaxdata.formats.folder.matching import ImageNames, stem
from jaxdata.formats.folder.options import Options, some
from jaxdata.formats.meaning import NUMBER
from jaxdata.formats.protocol import ChoiceError, Choices
from jaxdata.formats.table import headings, sheets
from jaxdata.formats.table.delimited import SAMPLED_ROWS
from jaxdata.formats.table.headings import has_image_suffix, label_rank
from jaxdata.formats.table.sheets import Sheet
from jaxdata.io.tree import Node, natural

UNLISTED = -1
_IMAGENET_NAME = re.compile(r"ILSVRC\d+_val_(\d+)")


class UnrelatedError(DataError):
    """A label file that has no row for any of the images."""


class SeveralImagesError(ChoiceError):
    """A label file with several images in each row, none of which is the main one."""


@dataclasses.dataclass
class LabelFile:
    """A sheet that describes some images. `read` finds the file column, and `tied` the rest.

    Attributes:
      node: The file. For a sheet of several files it is `FOLDER/*/NAME`.
      sheet: Its rows.
      images: The images that it is expected to name.
      options: The options of the load, which may name columns.
      file_column: The column that names images, if any does.
      row_of_image: The first row of each image, or `UNLISTED`.
      more_rows: The further rows of the images that have several.
      label_column: The column of the labels, or the first of their columns, if there are any.
      labels: Each row's label as it was found. Rows that describe no image have "".
      one_hot: The headings of the classes, if each has a column of 0 and 1.
    """

    node: Node
    sheet: Sheet
    images: ImageNames
    options: Options
    file_column: int | None = None
    row_of_image: Any = None
    more_rows: dict[int, list[int]] = dataclasses.field(default_factory=dict)
    label_column: int | None = None
    labels: Sequence[Any] = ()
    one_hot: Sequence[str] = ()

    @classmethod
    def read(cls, node: Node, data: bytes, images: ImageNames, options: Options) -> Self:
        """Reads a file's content, and finds the column that names images."""
        given = [options.file_column, options.label_column, *(options.fields or ())]
        named = {key.lower() for key in given if isinstance(key, str)}
        is_image = (lambda cell: images.find(cell) is not None) if images.names else None
        sheet = sheets.read(str(node), data, options.encoding, is_image, named)
        file = cls(node, sheet, images, options)
        if data.startswith(b"\x93NUMPY"):
            return file
        if options.file_column is None:
            return dataclasses.replace(file, file_column=file._likeliest_file_column())
        file.file_column = place = sheet.find(options.file_column)
        if any(isinstance(names, list) for names in sheet.values[place]):
            key, rows = sheet.headings[place], sheet.records()
            each = ((line, row | {key: name}) for line, row in rows for name in listed(row[key]))
            file.sheet = Sheet.of_records(sheet.name, each)
        return file

    @property
    def home(self) -> Node:
        """The folder in which the file's own paths start."""
        return self.node.parent.parent if self.sheet.files else self.node.parent

    def origin(self, place: int, rows: Sequence[int] | None = None) -> meaning.Origin:
        """Describes a column for messages about all of its values, or about those in `rows`."""
        key, where = self.sheet.headings[place] or f"column {place}", self.sheet.where
        at = range(len(self.sheet.lines)) if rows is None else rows
        return meaning.Origin(
            self.node, key, lambda n: where(at[n]), "label_column=False, fields={}"
        )

    def written(self) -> dict[str, str]:
        """Returns the label of each image that has a row, as text and by the image's name."""
        rows = zip(self.images.names, self.row_of_image.tolist(), strict=True)
        return {name: sheets.cell(self.labels[row]) for name, row in rows if row != UNLISTED}

    @functools.cached_property
    def further(self) -> dict[str, int]:
        """The columns such as `mask_file_name`, by the name of the field that each would be."""
        places, sheet, own = {}, self.sheet, self.file_column
        for place, heading in enumerate(sheet.headings):
            if own not in (None, place) and (named := headings.HUB_FILES.fullmatch(heading)):
                rows = zip(sheet.cells[own or 0], sheet.values[place], strict=True)
                if any(
                    (self.home / x).is_file() for main, y in rows for x in listed(y) if x != main
                ):
                    name = named[1] or "images"
                    places[{"label": "mask", "image": "other_image"}.get(name, name)] = place
        return places

    def further_only(self) -> set[int]:
        """Returns the images that only those columns name, and that are therefore no rows."""
        values = (x for place in self.further.values() for x in self.sheet.values[place])
        named = {self.images.find(name) for value in values for name in listed(value)}
        rows = map(self.images.find, self.sheet.cells[self.file_column or 0] if named else ())
        return {image for image in named.difference(rows) if image is not None}

    def _likeliest_file_column(self) -> int | None:
        """Returns the column that names most images. Headings and extensions settle a tie."""
        sheet, find = self.sheet, self.images.find
        if sheet.headings == [""]:
            return None
        hub = list(filter(headings.HUB_FILES.fullmatch, sheet.headings))
        if hub[1:] and (main := [name for name in ("file_name", "image_file_name") if name in hub]):
            return sheet.headings.index(main[0])
        if hub[1:] or (hub and isinstance(sheet.values[sheet.find(hub[0])][0], list)):
            raise self.options.error(
                f"{self.node} names several images in a row, under {hub}, and an example has one.",
                {f"For an example of each image in {x!r}": {"file_column": x} for x in hub},
                SeveralImagesError,
            )
        for step in (len(sheet.lines) // SAMPLED_ROWS + 1, 1):
            counts = [len(set(map(find, set(cells[::step]))) - {None}) for cells in sheet.cells]
            if 2 * max(counts) > len(sheet.lines[::step]) and sum(map(bool, counts)) == 1:
                break  # The sample leaves no doubt.
        ranks = {
            place: (
                not label_rank(heading),
                counts[place],
                any(map(has_image_suffix, sheet.cells[place][:SAMPLED_ROWS])),
                headings.is_file(heading),
                not headings.is_index(heading),
            )
            for place, heading in enumerate(sheet.headings)
            if counts[place]
        }
        best = [place for place in ranks if ranks[place] == max(ranks.values())]
        is_tie = best[1:] and sheet.headings[2:]
        if is_tie and len({tuple(map(find, sheet.cells[place])) for place in best}) > 1:
            keys = list(map(sheet.key, best))
            raise self.options.error(
                f"{self.node}: the columns {keys} all name images.",
                {f"To go by {key!r}": {"file_column": key} for key in keys[:4]},
            )
        return best[0] if best else None

    def tied(self, classes: Sequence[str] = (), **options: Any) -> Self:
        """Returns the file with its rows tied to the images, under some changed options.

        `classes` are the class names that are known already.
        """
        file = dataclasses.replace(self, options=self.options.using(**options))
        if self.file_column is None:
            file._tie_by_order(classes)
        else:
            file._tie_by_name(self.sheet.cells[self.file_column], classes)
        return file

    def _tie_by_name(self, names: Sequence[str], classes: Sequence[str]) -> None:
        sheet, options, found = self.sheet, self.options, self._images_named(names)
        used = [row for row, image in enumerate(found) if image is not None]
        for row in (row for row in sheet.uneven if found[row] is not None):
            raise DataError(
                f"{self.node}, {sheet.where(row)} has {len(sheet.uneven[row])} cells, but the "
                f"table has {len(sheet.headings)} columns: {some(sheet.uneven[row])}. Give every "
                "row the same columns, and put quotes around a value that holds the delimiter."
            )
        if sheet.headings == ["", ""] and options.label_column is False and options.fields:
            # The one column beside the names has no heading, and takes that of the field.
            renamed = ["" if place == self.file_column else options.fields[0] for place in (0, 1)]
            self.sheet = sheet = dataclasses.replace(sheet, headings=renamed)
        columns = self._label_columns(used, classes)
        labels = self._values(columns[0]) if columns else [""] * len(names)
        if columns[1:]:
            self.one_hot = [sheet.headings[place] for place in columns]
            labels = [self.one_hot[x.argmax()] if x.any() else "" for x in self._ones(columns)]
        # A row for an absent image still counts towards the classes, but a title or a sum does not.
        dotted = len(used) < len(names) and all(has_image_suffix(names[row]) for row in used)
        rows, self.more_rows = [UNLISTED] * len(self.images.names), {}
        for row, (name, image) in enumerate(zip(names, found, strict=True)):
            if image is None:
                is_prose = "." not in name and (dotted or name.startswith("#"))
                if not name or headings.is_sum(name) or is_prose or name in sheet.headings:
                    labels[row] = ""
            elif (
                rows[image] == UNLISTED or (lead := self._lead(name, names[rows[image]], image)) > 0
            ):
                rows[image] = row
                self.more_rows.pop(image, None)
            elif lead == 0:
                self.more_rows.setdefault(image, []).append(row)
        self.row_of_image, self.labels = np.array(rows), labels
        self.label_column = columns[0] if columns else None

    def _lead(self, name: str, other: str, image: int) -> int:
        """Returns how much better one name fits an image than another. Only the best count."""
        closeness = self.images.closeness
        return 0 if name == other else closeness(name, image) - closeness(other, image)

    def _images_named(self, names: Sequence[str]) -> list[int | None]:
        """Returns each row's image, or None if the row is not about an image of this folder."""
        images, roots, foreign = self.images, [self.node.parent, self.options.root], []
        found = list(map(images.find, names))
        for row, (name, image) in enumerate(zip(names, found, strict=True)):
            if image is None:
                continue
            if name.startswith("#") and "/#" not in images.path(image):
                found[row] = None  # The row is commented out.
            elif ("/" in name or "\\" in name) and images.is_other_file(name, image, roots):
                found[row] = None
                foreign.append((row, image))
        if found.count(None) < len(found):
            return found
        for row, image in foreign:
            raise UnrelatedError(
                f"{self.node} describes another folder: {self.sheet.where(row)} names "
                f"{names[row]!r}, which is not {images.path(image)}. Give this folder's label file "
                "or, if the images were moved or converted, take the folders out of its names."
            )
        raise self._names_no_image()

    def _names_no_image(self) -> DataError:
        return UnrelatedError(
            f"{self.node} names none of the images: {self.sheet.where(0)} holds "
            f"{some([cells[0][:60] for cells in self.sheet.cells])}, and the first image is "
            f"{self.images.path(0)}. Give a file with each image's path, name or id in a column."
        )

    def _values(self, place: int) -> list[Any]:
        if self.sheet.headings[place] == headings.KAGGLE_BOXES:
            return [cell.partition(" ")[0] for cell in self.sheet.cells[place]]
        return list(self.sheet.values[place])

    def _ones(self, columns: list[int]) -> np.ndarray:
        """Returns which cells of these columns hold a 1, as `[rows, columns]`."""
        return np.isin([self.sheet.cells[place] for place in columns], ("1", "1.0")).T

    def _label_columns(self, used: list[int], classes: Sequence[str]) -> list[int]:
        """Returns the label column if there is one, or all the columns of one-hot labels.

        It goes by the option, the headings, or the only column that can be meant, in that order.
        """
        sheet, options, names = self.sheet, self.options, self.sheet.headings
        if options.label_column is not None:
            return [] if options.label_column is False else [sheet.find(options.label_column)]

        def is_field(place: int) -> bool:
            asked = {names[place], names[place].split("/")[0]} - {"label"}
            signs = (
                asked & set(options.fields or ()),
                isinstance(sheet.values[place][used[0]], list),
            )
            # Metadata often has other things than labels under "category".
            return (any if options.labels is None and label_rank(names[place]) < 2 else all)(signs)

        others = [p for p in range(len(names)) if p != self.file_column and not is_field(p)]
        if rank := max((label_rank(names[place]) for place in others), default=0):
            others = [place for place in others if label_rank(names[place]) == rank]
        elif options.labels is None or (options.fields and self.node.stem == "metadata"):
            return []  # A metadata file need not have labels.
        else:
            others = self._possible_labels(others, used, classes)
        if len(others) == 1 or (not others and options.fields):
            return others
        # Two columns of a few rows may be each other's opposite by chance.
        if others and all(names[place] for place in others) and (others[2:] or used[16:]):
            cells = {sheet.cells[place][row] for place in others for row in used}
            if cells <= {"0", "0.0", "1", "1.0"} and (self._ones(others)[used].sum(1) == 1).all():
                return others
        fixes: Choices = {
            f"If the labels are in column {sheet.key(p)!r}, which starts with "
            f"{sheet.cells[p][used[0]][:40]!r}": {"label_column": sheet.key(p)}
            for p in others[:4]
        }
        further = [name for place, name in enumerate(names) if name and place != self.file_column]
        fields = options.fields or [name for name in further if name[0] != "_" and name != "image"]
        fixes["If it has no labels"] = {"label_column": False, "fields": fields}
        count = "several columns that could hold" if others else "no column that holds"
        raise options.error(f"{self.node} has {count} the labels.", fixes)

    def _possible_labels(
        self, others: list[int], used: list[int], classes: Sequence[str]
    ) -> list[int]:
        """Narrows down the columns beside the file column, where no heading says "label"."""
        names, columns, own = self.sheet.headings, self.sheet.cells, self.file_column or 0
        counting = [list(map(str, range(n, len(self.sheet.lines) + n))) for n in (0, 1) if own]
        cells = {}
        for place in others:
            values = {columns[place][row] for row in used}
            if names[2:] and headings.is_file(names[place]):
                is_unfit = len(values) >= len({columns[own][row] for row in used})  # These are ids.
            elif others == [place] == [own + 1] and all(map(NUMBER.fullmatch, values)):
                is_unfit = False  # Numbers after the name are its label, even under "idx".
            elif any(names):
                is_unfit = headings.is_index(names[place]) or headings.is_text(names[place])
            else:
                is_unfit = not any(values) or (place < own and columns[place] in counting)
            if not is_unfit and not all(map(has_image_suffix, values)):
                cells[place] = values - {""}
        cells = {p: cells[p] for p in cells if not headings.is_aside(names[p])} or cells
        words = [place for place in cells if not all(map(NUMBER.fullmatch, cells[place]))]
        if len(named := [place for place in words if cells[place] <= set(classes)]) == 1:
            return named
        if not any(names) and words == [own + 1]:
            return words  # A class and then numbers, such as Tiny ImageNet's boxes.
        left = [place for place in cells if names[place] not in (self.options.fields or ())]
        return left if len(cells) == 1 or not left else list(cells)

    def _tie_by_order(self, classes: Sequence[str]) -> None:
        """Takes the rows of a file that has no file names to follow the order of the images."""
        sheet, options, images = self.sheet, self.options, self.images
        if sheet.headings[1:] and not options.names_label_column:
            raise self._names_no_image()
        first, *rest = sheet.cells[0]
        is_label = not rest or first in rest or first in classes or NUMBER.fullmatch(first)
        if sheet.headings == [""] and not is_label and len(sheet.lines) != len(images.names):
            is_usual = label_rank(first) or headings.is_file(first) or first == options.label_column
            if is_usual or all(map(NUMBER.fullmatch, rest)):
                self.sheet = sheet = Sheet(sheet.name, [first], [rest], sheet.lines[1:])
        self.label_column = column = sheet.find(options.label_column or 0)
        self.labels, cells = self._values(column), sheet.cells[column]
        paths = (has_image_suffix(x) or ("/" in x and images.find(x) is not None) for x in cells)
        if headings.is_file(sheet.headings[column]) or any(paths):
            raise options.error(
                f"{self.node} holds file names, but no labels. Put a class after each name.",
                {"To load the images without labels": {"labels": False}},
            )
        # ImageNet's names hold their line numbers, so a part of its folder works too.
        lines = [int(x[1]) - 1 for x in map(_IMAGENET_NAME.fullmatch, map(stem, images.names)) if x]
        is_bare = options.label_column is None and not any(sheet.headings)
        if is_bare and all(re.fullmatch(r"-?[0-9]+", cell) for cell in cells):
            self.labels = self._devkit_synsets(cells, bool(lines) or "ILSVRC" in sheet.name)
        if len(lines) == len(images.names) and 0 <= min(lines) <= max(lines) < len(cells):
            self.row_of_image = np.array(lines)
        elif len(images.names) == len(cells):
            self.row_of_image = places_by_order(self.node, images.names, options)
        else:
            raise DataError(
                f"{self.node} has {len(cells):,} labels for {len(images.names):,} images. Give one "
                "for each image, in the order of their names, or put the file name before each."
            )

    def _devkit_synsets(self, ids: Sequence[str], is_imagenet: bool) -> Sequence[str]:
        """Returns the synset of each id of ImageNet's devkit, and other numbers as they are."""
        if not (meta := self.node.with_name("meta.mat")).is_file():
            if not is_imagenet:
                return ids
            raise self.options.error(
                f"{self.node} holds bare numbers. In ImageNet's devkit those are not the usual "
                f"class numbers, and need {meta} beside them.",
                {"If they are class numbers": {"label_column": 0}},
            )
        scipy, data = importlib.import_module("scipy.io"), io.BytesIO(sheets.content(meta))
        try:
            rows = scipy.loadmat(data, squeeze_me=True)["synsets"]
            names = {int(row[0]): str(row[1]) for row in rows} | {-1: ""}
            return [names[int(number)] for number in ids]
        except (LookupError, ValueError, TypeError, OSError, scipy.matlab.MatReadError) as error:
            raise DataError(
                f"{meta} does not explain {self.node} ({error!r}). Unpack the devkit again."
            ) from None


def listed(value: Any) -> list[str]:
    """Returns the file names in a value, which may be one name, a list of them, or nothing."""
    return [str(name) for name in (value if isinstance(value, list) else [value]) if name]


def places_by_order(title: object, paths: Sequence[str], options: Options) -> np.ndarray:
    """Returns the place of each path's label, `[N]`, in the list of labels called `title`.

    It needs `order=` unless the usual ways to sort the paths all agree.
    """
    as_text = np.arange(len(paths))
    if options.order == "text":
        return as_text
    by_number = sorted(range(len(paths)), key=lambda image: natural(paths[image]))
    if options.order == "numeric":
        return np.argsort(by_number)
    fixes = {"If they are sorted as text, with 10 before 2 and Z before a": {"order": "text"}}
    if by_number != as_text.tolist():
        fixes["If 2 comes before 10"] = {"order": "numeric"}
    if len(fixes) > 1 or (lower := [path.lower() for path in paths]) != sorted(lower):
        raise options.error(
            f"{title} names no images, so its labels go by the order of their paths, and these can "
            "be sorted in more than one way. Put each image's name beside its label, or say how.",
            fixes,
        )
    return as_text
