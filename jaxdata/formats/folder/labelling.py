"""Gives loaded images their labels and further fields, from whatever describes them.

docs/labels.md gives the rules.
"""

import functools
import itertools
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jaxdata.data.columns import Ragged
from jaxdata.data.combining import require_labels_below
from jaxdata.data.source import Source, noted, replaced, table_of
from jaxdata.errors import DataError, warn_once
from jaxdata.formats import boxes, files, further_fields, indexing, meaning
from jaxdata.formats.folder import label_files, nearby
from jaxdata.formats.folder.label_files import UNLISTED, LabelFile
from jaxdata.formats.folder.layout import ImageSet
from jaxdata.formats.folder.matching import ImageNames
from jaxdata.formats.folder.options import Options, classes_in
from jaxdata.formats.table import headings, sheets
from jaxdata.io.tree import Node
from jaxdata.io.zip_tree import ZipNode

_MASK = re.compile(r"(.+_)?(mask|segmentation|annotation)")
_SYNSET = re.compile(r"n\d{8}")
# The usual extensions of a file that describes the image of the same name.
_SIDECARS = ("txt", "text", "caption", "tags", "json", "xml", "cls")


def applied(rows: Source, found: ImageSet, places: np.ndarray, options: Options) -> Source:
    """Returns some rows with their labels, classes, further fields and notes.

    Args:
      rows: The images that were loaded, or any other row for each.
      found: The set that they belong to.
      places: The place of each row in `found.names`.
      options: The options of the load.
    """
    source = _Labelling(found, np.asarray(places), options).applied(rows)
    if found.unnamed and not options.skip_unlisted:
        warn_once(f"Left out {found.unnamed}. Pass skip_unlisted=True to do so quietly.")
    return noted(_with_boxes(source, options), split=found.split, ignored_files=tuple(found.notes))


class _Labelling:
    """Collects the files that describe some images, and joins what they say."""

    def __init__(self, found: ImageSet, places: np.ndarray, options: Options) -> None:
        self.found, self.places, self.options = found, places, options
        self.images = ImageNames(found.folder.node, found.names)
        self.by_folder = None if found.labels is None else found.labels[places]
        self.files: list[LabelFile] = []
        self.labelled: LabelFile | None = None  # The one of `files` that gives the labels.
        if isinstance(options.labels, Node):
            if not nearby.is_unlabelled(data := sheets.content(options.labels)):
                file = LabelFile.read(options.labels, data, self.images, options)
                self._add(file.tied(found.classes))
        elif {".csv", ".jsonl", ".parquet", ".json"} & set(found.other_types) or (
            nearby.standard_files(*nearby.up_to(found.folder.node, options))
        ):
            self._add_metadata()
        self.further = self.files[0].further if self.files else {}
        self._add_sidecars()
        if self.seeks_labels:
            self._refuse_unused_labels()

    @property
    def seeks_labels(self) -> bool:
        """Whether the user has left open where the labels are, and no file has given them."""
        is_settled = self.by_folder is not None and self.options.classes is not None
        is_open = self.options.labels is None and self.options.label_column is not False
        return is_open and not is_settled and self.labelled is None

    def _add_metadata(self) -> None:
        """Adds the standard files. If nothing is wanted from them, their faults do not matter."""
        options = self.options
        is_asked = options.file_column is not None or options.names_label_column
        is_needed = is_asked or options.fields or (self.seeks_labels and self.by_folder is None)
        if not (self.seeks_labels or options.names_label_column):
            options = options.using(label_column=False)
        try:
            if not (file := nearby.metadata(self.images, options)) or file.file_column is None:
                return
            file = file.tied(self.found.classes)
        except (DataError, ImportError) as error:
            is_unrelated = isinstance(error, label_files.UnrelatedError) and not is_asked
            is_grouped = isinstance(error, label_files.SeveralImagesError) and self.seeks_labels
            if is_grouped or (is_needed and not is_unrelated) or isinstance(error, OSError):
                raise
        else:
            self._add(file)

    def _add_sidecars(self) -> None:
        """Adds the files beside the images, for the labels and fields that no sheet has."""
        options, kinds, label = self.options, self.found.other_types, None
        keys = [x for x in options.fields or () if x != "label" and not self._columns(x)]
        if self.labelled is None and isinstance(options.label_column, str):
            label = options.label_column
        elif self.seeks_labels and ".cls" in kinds:
            label = "cls"
        elif self.seeks_labels and self.by_folder is None and "label" in (options.fields or ()):
            label = "label"
        keys += [label] if label else []
        are_there = keys and (".json" in kinds or all(f".{key.lower()}" in kinds for key in keys))
        if are_there and (file := nearby.sidecars(self.images, keys, kinds, options)).sheet.lines:
            if label:
                file.label_column = file.sheet.find(label)
                file.labels = file.sheet.values[file.label_column]
            self._add(file)

    def _add(self, file: LabelFile) -> None:
        """Adds a file. Class folders keep their labels, unless the user has named a column."""
        self.files.append(file)
        if file.label_column is None:
            return
        if self.by_folder is None or self.options.names_label_column:
            self.labelled = file
        elif not self._agrees(file.written()):
            key = file.sheet.key(file.label_column)
            raise self._contradiction(file.node, {"label_column": key})

    def _refuse_unused_labels(self) -> None:
        """Raises if a file near the images has labels for them that no class folders repeat."""
        is_flat = self.by_folder is None
        found = nearby.unused_labels(self.images, self.found.other_types, self.options, is_flat)
        used = {file.node.absolute() for file in self.files}
        found = [unused for unused in found if unused.file.absolute() not in used]
        if found and is_flat:
            raise self.options.error(
                f"{found[0].file} has labels for the images of {self.images.folder}, but labels= "
                "does not name it.",
                {"To use it": found[0].options, "If no labels are wanted": {"labels": False}},
            )
        # A file may have further columns, such as a coarser class, beside one that agrees.
        agreeing = {unused.file for unused in found if self._agrees(unused.labels)}
        for unused in (unused for unused in found if unused.file not in agreeing):
            # A column that nothing marks as the label, such as a manifest's licence, says nothing
            # about the classes unless it names them.
            if unused.is_marked or not set(self.found.classes).isdisjoint(unused.labels.values()):
                raise self._contradiction(unused.file, unused.options)

    def _agrees(self, written: Mapping[str, str]) -> bool:
        """Whether each value is its folder's name, its label from 0 or 1, or a new name for it."""
        assert self.by_folder is not None
        cells = (written.get(self.images.names[place], "") for place in self.places.tolist())
        pairs = set(zip(self.by_folder.tolist(), cells, strict=True))
        pairs = {(label, x) for label, x in pairs if x not in meaning.MISSING and x != "-1"}
        values, names = {x for _, x in pairs}, [name.lower() for name in self.found.classes]
        if {value.lower() for value in values} <= set(names):
            return all(names[label] == value.lower() for label, value in pairs)
        if all(map(str.isdigit, values)):
            return any(all(x == str(label + start) for label, x in pairs) for start in (0, 1))
        return len(pairs) == len(values) == len({label for label, _ in pairs})

    def _contradiction(self, file: Node, needed: dict[str, Any]) -> Exception:
        return self.options.error(
            f"{file} gives the images other classes than their folders do.",
            {
                "To use it": needed,
                "If the folders are the classes": {"classes": self.found.classes},
            },
        )

    def _columns(self, field: str) -> dict[str, tuple[LabelFile, int]]:
        """Returns the column of a field or, for a name such as `objects`, those of its members."""
        for file in self.files:
            if field in self.further:
                return {field: (file, self.further[field])}
            names = file.sheet.headings
            found = {x: (file, place) for place, x in enumerate(names) if x.startswith(f"{field}/")}
            if field.lower() in map(str.lower, names):
                found[field] = (file, file.sheet.find(field))
            if found:
                return found
        return {}

    def applied(self, rows: Source) -> Source:
        """Returns the rows that stay, with their labels and the fields that were asked for."""
        options, labelled, root = self.options, self.labelled, self.options.root
        has_label = labelled is not None or self.by_folder is not None
        columns: dict[str, tuple[LabelFile, int]] = {}
        for field in [*(options.fields or ()), *(self.further.keys() & {options.masks})]:
            if not (field == "label" and has_label):
                columns |= self._columns(field) or self._refuse_field(field)
        is_array = options.label_array is not None
        needs_file = options.names_label_column or (options.first_label and not is_array)
        if labelled is None and needs_file:
            raise DataError(
                f"{root} has no label file for label_column= or first_label= to apply to. Name the "
                "file with labels=."
            )
        used = [labelled, *(file for file, _ in columns.values())]
        used += self.files[:1] if isinstance(options.labels, Node) else []
        kept = self._kept([file for file in self.files if any(file is x for x in used)])
        places, fields = self.places[kept], dict[str, Any]()
        names, origin = list[str](), None
        if labelled is not None:
            numbers, found = _numbered(labelled, self._classes(labelled))
            fields["label"], names = numbers[places].astype(np.int32), list(found or ())
            key = list(labelled.one_hot) or labelled.sheet.key(labelled.label_column or 0)
            origin = f"{labelled.node}, column {key!r}"
            if labelled.file_column is None and not labelled.sheet.files:
                origin += ", in the order of the images"
        elif self.by_folder is not None:
            fields["label"], names = self.by_folder[kept], self.found.classes
            origin = "the class folders"
        for field, (file, place) in columns.items():
            make = functools.partial(self._image_field, field) if field in self.further else _field
            fields[field] = make(file, place, places)
        if is_array:
            (fields["label"], names), origin = self._of_array(places), "the array in labels="
        if not kept.all():
            rows = rows.subset(kept)
            self.found.notes.append(f"{(~kept).sum():,} image(s) that the label file lacks")
        source = noted(rows.with_fields(**fields), labels=origin, unread_fields=self._unread())
        if names and is_array:
            require_labels_below(source, len(names), "classes has")
        source = replaced(source, class_names=tuple(options.first_of(names)) or None)
        # Of class folders, only the first were listed.
        if not options.first_classes or (labelled is None and self.by_folder is not None):
            return source
        if "label" not in fields:
            raise DataError(f"{root} has no labels, so first_classes= cannot apply.")
        return source.subset((source["label"] >= 0) & (source["label"] < options.first_classes))

    def _refuse_field(self, field: str) -> Any:
        has = [name for file in self.files for name in file.sheet.headings if name]
        raise DataError(
            f"{self.options.root} has no field {field!r}"
            + (f", but only {has[:20]}. " if has else ". ")
            + "A field is a column of the metadata or of the file in labels=, the extension of a "
            "file beside each image, such as 'txt', or a key in a .json beside each image."
        )

    def _kept(self, needed: list[LabelFile]) -> np.ndarray:
        """Returns which rows are examples in their own right, with a row in each needed file."""
        further = self.files[0].further_only() if self.further else ()
        kept, options = ~np.isin(self.places, list(further)), self.options
        for file in needed:
            absent = kept & (file.row_of_image[self.places] == UNLISTED)
            if absent.any() and not options.skip_unlisted:
                raise options.error(
                    f"{file.node} has no {'label' if file is self.labelled else 'entry'} for "
                    f"{absent.sum():,} of the {kept.sum():,} images, such as "
                    f"{self.images.path(self.places[absent][0])}. Add one for each, with its "
                    "folders if names repeat.",
                    {"To leave those images out": {"skip_unlisted": True}},
                )
            kept &= ~absent
        return kept

    def _classes(self, file: LabelFile) -> list[str]:
        """Returns the known class names, as far as they apply to the labels in a file."""
        options, known = self.options, self.found.classes
        if not known or (values := set(map(sheets.cell, file.labels)) - {""}) <= set(known):
            return known
        if isinstance(options.classes, Node):  # The labels may use its lines in another way.
            other = classes_in(options.classes, values, options.encoding)
            fits_better = len(values.intersection(other)) > len(values.intersection(known))
            return other if fits_better and len(set(other)) == len(other) else known
        if options.classes is not None or self.images.names[0].partition("/")[0] not in known:
            return known
        # Folders that the labels have nothing to do with only store the images.
        written = {value.removesuffix(".0") for value in values - meaning.MISSING - {"-1"}}
        numbers = set(map(str, range(len(known) + 1))) if options.labels else set()
        return [] if values.isdisjoint(known) and not written <= numbers else known

    def _of_array(self, places: np.ndarray) -> tuple[Any, list[str]]:
        """Returns the labels and classes of the array in `labels=`, for the images at `places`.

        The array may have an entry for each image of the set, or only for each of those.
        """
        options, names, array = self.options, self.found.names, self.options.label_array
        if len(array) == len(places):
            names, places = [names[place] for place in places.tolist()], np.arange(len(places))
        elif len(array) != len(names):
            raise DataError(
                f"labels= has {len(array):,} labels for {len(places):,} images. Give one for each "
                "image, in the order of their paths."
            )
        array = np.asarray(array)[label_files.places_by_order("labels=", names, options)[places]]
        known = options.class_names()
        if array.dtype.kind not in "USO" and not options.first_label:
            return array, known
        origin = meaning.Origin(
            options.root, "labels", instead="labels=False, and add it with with_fields"
        )
        array, found = meaning.labels(origin, array, classes=known, first_label=options.first_label)
        return array, list(found or ())

    def _image_field(self, field: str, file: LabelFile, place: int, places: np.ndarray) -> Any:
        """Returns the column of the files under a heading such as `mask_file_name`."""
        sheet, rows = file.sheet, file.row_of_image[places].tolist()
        names, heading = [sheet.values[place][row] for row in rows], sheet.headings[place]
        for row, name in zip(rows, names, strict=True):
            is_file = isinstance(name, str) and (file.home / name).is_file()
            if not is_file or isinstance(file.home, ZipNode):
                raise DataError(
                    f"{file.node}, {sheet.where(row)}: {heading!r} holds {name!r:.80}, and a field "
                    "takes one unpacked image file in each row. Correct it or, for the names "
                    f"alone, pass fields={[heading]}."
                )
        checking = self.options.checking._replace(skip_damaged=False)  # The rows are settled.
        own, part = [file.home / name for name in names], [field, str(self.images.folder)]
        further = None if field == self.options.masks or _MASK.fullmatch(field) else field
        names = [self.images.names[image] for image in places.tolist()]
        source, _ = files.images(self.images.folder, names, checking, own, part, further)
        return table_of(source).views[further or "mask"].parts[0]

    def _unread(self) -> tuple[str, ...]:
        """Returns the fields that could have been loaded, unless the user has chosen some."""
        if self.options.fields is not None:
            return ()
        kinds = [kind for kind in _SIDECARS if f".{kind}" in self.found.other_types]
        kinds = [kind for kind in kinds if not self._columns(kind)]
        unread = [kind for kind in kinds if nearby.sidecar(self.images, self.found.names[0], kind)]
        renamed = {self.files[0].sheet.headings[place]: x for x, place in self.further.items()}
        for file in self.files:
            for place, name in enumerate(file.sheet.headings):
                is_used = place in (file.file_column, file.label_column) or name in file.one_hot
                unread += [] if is_used or headings.is_index(name) else [renamed.get(name, name)]
        return tuple(unread)


def _numbered(file: LabelFile, classes: list[str]) -> meaning.Labels:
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
        trained = nearby.training_labels(file, written)
        if not trained and nearby.is_held_out(file) and not all(map(_SYNSET.match, written)):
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
        often_from_one=nearby.may_count_from_one(file, written),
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


def _field(file: LabelFile, place: int, images: np.ndarray) -> Any:
    """Returns a column's values for `images`. They are lists if the rows of any image differ."""
    sheet, firsts = file.sheet, file.row_of_image[images].tolist()
    more = [file.more_rows.get(image, ()) for image in images.tolist()]
    rows = [*firsts, *itertools.chain(*more)]
    values = list(map(sheet.values[place].__getitem__, rows))
    if not (sheet.is_typed or headings.is_text(sheet.headings[place]) or place == file.file_column):
        values = further_fields.parsed(file.origin(place, rows), values)
    origin, groups = file.origin(place, firsts), list(zip(firsts, more, strict=True))
    if all(
        sheet.cells[place][x] == sheet.cells[place][first] for first, rest in groups for x in rest
    ):
        made = further_fields.column(origin, values[: len(firsts)])
        return indexing.evened(made) if isinstance(made, Ragged) else made
    # A row with a name alone stands for an image that has no entries.
    filled = np.sum([list(map(bool, cells)) for cells in sheet.cells], axis=0).tolist()
    value = {row: x for row, x in zip(rows, values, strict=True) if filled[row] > 1}
    lists = [[value[row] for row in (first, *rest) if row in value] for first, rest in groups]
    return further_fields.column(origin, lists)


def _with_boxes(source: Source, options: Options) -> Source:
    """Turns the fields that `boxes=` names with their images, and refuses doubtful others."""
    for field in options.boxes or ():
        if field not in source.spec:
            raise DataError(f"boxes= names {field!r}, but the fields are {list(source.spec)}.")
        view, every = table_of(source).views["image"], range(len(source))
        turns = view.collect(every, lambda x, rows: (x.decoded_from or x).records.orientation[rows])
        rows = zip(source[field], turns.tolist(), source.sizes.tolist(), strict=True)
        root = options.root
        turned = [boxes.turned(boxes.checked(root, field, x), turn, size) for x, turn, size in rows]
        source = source.with_fields(**{field: turned})
    return boxes.judged(source, options.boxes or (), options.boxes)
