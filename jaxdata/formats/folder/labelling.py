"""Gives listed images their labels and further fields, from whatever describes them.

docs/labels.md gives the rules.
"""

import dataclasses
import functools
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxdata.data.checks import require_labels_below
from jaxdata.data.source import Source, noted, replaced, table_of
from jaxdata.errors import DataError
from jaxdata.formats import meaning
from jaxdata.formats.files import from_files
from jaxdata.formats.folder import headings, label_files, label_tables, nearby
from jaxdata.formats.folder.folder_options import Options, image_options
from jaxdata.formats.folder.label_files import UNLISTED, Matched
from jaxdata.formats.folder.matching import ImageIndex
from jaxdata.formats.readers.listing import Listing

_MASK = re.compile(r"(.+_)?(mask|segmentation|annotation)")


@dataclasses.dataclass(frozen=True)
class Labelling:
    """What a folder's structure or its label file says of the images that were loaded."""

    kept: np.ndarray | None = None  # A mask of the images that stay. None keeps all.
    fields: dict[str, Any] = dataclasses.field(default_factory=dict)  # For the kept images.
    classes: list[str] = dataclasses.field(default_factory=list)
    source: str | None = None  # Where the labels came from, in words.
    fields_left_out: list[str] = dataclasses.field(default_factory=list)
    cuts_rows: bool = True  # False if only the images of `first_classes` were listed.


def of_members(
    folder: Path,
    names: Sequence[str],
    loaded: np.ndarray,
    members: Collection[str],
    read: Callable[[str], bytes],
    options: Options,
    classes: list[str],
    by_folder: np.ndarray | None = None,
) -> Labelling:
    """Does what `of_folder` does, for files that have no listing, such as those in a zip.

    Args:
      folder: The path of the load, or that path with the folder of a split below it.
      names: The images, relative to `folder`, with those that were skipped as damaged.
      loaded: The place in `names` of each image that was loaded.
      members: All the files, relative to the path of the load.
      read: Returns the content of one of `members`.
      options, classes, by_folder: As for `of_folder`.
    """
    files = nearby.Files(f"{options.call.path}/", frozenset(members), read)
    index = ImageIndex([str(folder / name) for name in names], f"{folder}/")
    reading = _Reading(lambda: index, files, loaded, classes, options, by_folder)
    reading.add_all(folder, {os.path.splitext(name)[1].lower() for name in members})
    return reading.result()


def of_folder(
    folder: Path,
    listing: Listing,
    options: Options,
    classes: list[str],
    by_folder: np.ndarray | None = None,
) -> Labelling:
    """Reads a folder's label file or metadata, and the files beside its images.

    Args:
      folder: The folder of one split, or of all the data.
      listing: Its images.
      options: The options of the load.
      classes: The class names from the user or from class folders, or else nothing.
      by_folder: The label of each row of the listing, if class folders give them.
    """
    index = functools.cache(lambda: ImageIndex(listing.listed(), f"{folder.resolve()}/"))
    loaded, kinds = np.asarray(listing.listed_of_row), set(listing.other_types)
    if file := nearby.standard_file(*nearby.up_to(folder, options.call.path)):
        kinds.add(file.name)
    reading = _Reading(index, nearby.ON_DISK, loaded, classes, options, by_folder)
    reading.add_all(folder, kinds)
    return reading.result()


@dataclasses.dataclass
class _Reading:
    """Collects the tables that describe some images, and joins what they say."""

    images: Callable[[], ImageIndex]  # A large folder is not indexed unless a table needs that.
    files: nearby.Files
    loaded: np.ndarray
    classes: list[str]
    options: Options
    by_folder: np.ndarray | None = None
    tables: list[Matched] = dataclasses.field(default_factory=list)
    unread: list[str] = dataclasses.field(default_factory=list)  # Kinds of file beside the images.
    labelled: Matched | None = None  # The table that gives the labels.

    @property
    def index(self) -> ImageIndex:
        return self.images()

    @property
    def seeks_labels(self) -> bool:
        """Whether the user has left open where the labels are, and no table has given them."""
        options = self.options
        is_settled = self.by_folder is not None and options.classes is not None
        is_open = options.labels is None and options.label_column is not False
        return is_open and not is_settled and self.labelled is None

    def add_all(self, folder: Path, kinds: Collection[str]) -> None:
        """Adds every table. `kinds` has the extensions of the other files, and standard names."""
        if isinstance(self.options.labels, Path):
            self._add_file(self.options.labels)
        elif any({name, Path(name).suffix} & set(kinds) for name in nearby.STANDARD_FILES):
            self._add_metadata(folder)
        self._add_sidecars(folder, kinds)
        if self.seeks_labels and nearby.text_files(folder, self.options, self.files):
            self._refuse_unused_labels(folder)

    def _add_file(self, file: Path) -> None:
        if not nearby.is_unlabelled(data := self.files.read(str(file))):
            table = label_tables.parse(str(file), data, self.index, self.options)
            self.tables.append(label_files.match(table, self.index, self.classes, self.options))
            self.labelled = None if self.tables[0].label_column is None else self.tables[0]

    def _add_metadata(self, folder: Path) -> None:
        """Adds the standard files. If nothing is wanted from them, their faults do not matter."""
        options = self.options
        is_asked = options.file_column is not None or _names_labels(options)
        if not (self.seeks_labels or _names_labels(options)):
            options = dataclasses.replace(options, label_column=False)
        is_needed = is_asked or options.fields or (self.seeks_labels and self.by_folder is None)
        try:
            table = nearby.metadata(folder, self.index, self.files, options)
            if not table or table.file_column is None:
                return
            matched = label_files.match(table, self.index, self.classes, options)
        except (DataError, ImportError) as error:
            is_unrelated = isinstance(error, label_files.UnrelatedError) and not is_asked
            is_grouped = isinstance(error, label_tables.SeveralImagesError) and self.seeks_labels
            if is_grouped or (is_needed and not is_unrelated):
                raise
        else:
            self._add(matched)

    def _add_sidecars(self, folder: Path, kinds: Collection[str]) -> None:
        """Adds the files beside the images, for the labels and fields that no table has."""
        options, label = self.options, None
        keys = [name for name in options.fields or () if name != "label" and not self._places(name)]
        if self.labelled is None and isinstance(options.label_column, str):
            label = options.label_column
        elif self.seeks_labels and ".cls" in kinds:
            label = "cls"
        elif self.seeks_labels and self.by_folder is None and "label" in (options.fields or ()):
            label = "label"
        keys += [label] if label else []
        if keys and (".json" in kinds or all(f".{key.lower()}" in kinds for key in keys)):
            matched = nearby.sidecars(
                folder, self.index.paths, keys, kinds, self.files, options.encoding
            )
            if (table := matched.table).rows:
                place = table.find(label) if label else None
                values = [] if place is None else table.values(place)
                self._add(dataclasses.replace(matched, label_column=place, values=values))
        if options.fields is None:
            others = (kind[1:] for kind in nearby.SIDECARS if kind in kinds and kind[1:] != label)
            self.unread += [
                kind for kind in others if nearby.sidecar(self.index.paths[0], kind, self.files)
            ]

    def _add(self, matched: Matched) -> None:
        """Adds a table that the user did not name. Class folders keep their labels."""
        self.tables.append(matched)
        if matched.label_column is None:
            return
        if self.by_folder is None or _names_labels(self.options):
            self.labelled = matched
        elif not self._agrees(nearby.written_labels(matched, self.index)):
            column = matched.table.option(matched.label_column)
            raise self._contradiction(matched.table.name, {"label_column": column})

    def _refuse_unused_labels(self, folder: Path) -> None:
        """Raises if a file near the images has labels for them that no class folders repeat."""
        options, is_flat = self.options, self.by_folder is None
        read = {Path(matched.table.name).absolute() for matched in self.tables}
        found = nearby.unused_labels(
            folder, self.index.paths, options, self.files, all_rows=is_flat
        )
        found = [unused for unused in found if unused.path.absolute() not in read]
        if found and is_flat:
            raise options.error(
                f"{found[0].path} has labels for the images of {folder}, but labels= does not "
                "name it.",
                {
                    "To use it": options.call.using(**found[0].options),
                    "If no labels are wanted": options.call.using(labels=False),
                },
            )
        agreeing = {unused.path for unused in found if self._agrees(unused.labels)}
        # A file may have further columns, such as a coarser class, beside one that agrees.
        for unused in (unused for unused in found if unused.path not in agreeing):
            # A column that nothing marks as the label, such as a manifest's licence, says nothing
            # about the classes unless it names them.
            if unused.is_marked or not set(self.classes).isdisjoint(unused.labels.values()):
                raise self._contradiction(unused.path, unused.options)

    def _agrees(self, written: Mapping[str, str]) -> bool:
        """Whether each value is its folder's name, its label from 0 or 1, or a new name for it."""
        assert self.by_folder is not None
        labels = zip(self.loaded.tolist(), self.by_folder.tolist(), strict=True)
        pairs = {(label, written.get(self.index.paths[image], "")) for image, label in labels}
        pairs = {(label, value) for label, value in pairs if value not in {*meaning.MISSING, "-1"}}
        values, names = {value for _, value in pairs}, [name.lower() for name in self.classes]
        if values <= set(self.classes) or {value.lower() for value in values} <= set(names):
            return all(names[label] == value.lower() for label, value in pairs)
        if all(map(str.isdigit, values)):
            return any(all(v == str(label + start) for label, v in pairs) for start in (0, 1))
        return len(pairs) == len(values) == len({label for label, _ in pairs})

    def _contradiction(self, file: object, needed: Mapping[str, Any]) -> DataError:
        call = self.options.call
        return self.options.error(
            f"{file} gives the images other classes than their folders do.",
            {
                "To use it": call.using(**needed),
                "If the folders are the classes": call.using(classes=self.classes),
            },
        )

    @functools.cached_property
    def further(self) -> dict[str, tuple[Matched, int]]:
        """The columns of the first table that name further images, by field."""
        if not self.tables or (matched := self.tables[0]).table.file_column is None:
            return {}
        places = nearby.further_images(matched.table, self.files)
        return {field: (matched, place) for field, place in places.items()}

    def _places(self, field: str) -> dict[str, tuple[Matched, int]]:
        """The column of a field or, for a name such as `objects`, those of all its members."""
        if self.tables and field in self.further:
            return {field: self.further[field]}
        for matched in self.tables:
            names = matched.table.headings
            found = {n: (matched, p) for p, n in enumerate(names) if n.startswith(f"{field}/")}
            if field.lower() in map(str.lower, names):
                found[field] = (matched, matched.table.find(field))
            if found:
                return found
        return {}

    def result(self) -> Labelling:
        """Returns the labels and the fields that were asked for."""
        options, labelled = self.options, self.labelled
        has_label = labelled is not None or self.by_folder is not None
        columns: dict[str, tuple[Matched, int]] = {}
        for field in [*(options.fields or ()), *(self.further.keys() & {options.masks})]:
            if not (field == "label" and has_label):
                columns |= self._places(field) or self._refuse_field(field)
        if labelled is None and (_names_labels(options) or options.first_label):
            raise DataError(
                f"{options.call.path} has no label file for label_column= or first_label= to apply "
                "to. Name the file with labels=."
            )
        needed = [
            m for m in self.tables if m is labelled or any(m is c for c, _ in columns.values())
        ]
        kept = self._kept(self.tables[:1] + needed if isinstance(options.labels, Path) else needed)
        images = self.loaded[kept]
        fields: dict[str, Any] = {}
        found = Labelling(None if kept.all() else kept, fields, fields_left_out=self._unread())
        if labelled is not None:
            numbers, names = label_files.labels(labelled, self._classes(labelled), options)
            fields["label"], table = numbers[images].astype(np.int32), labelled.table
            column = list(labelled.one_hot) or table.option(labelled.label_column or 0)
            origin = f"{table.name}, column {column!r}"
            if table.file_column is None and not table.files:
                origin += ", in the order of the images"
            found = dataclasses.replace(found, classes=list(names or ()), source=origin)
        elif self.by_folder is not None:
            fields["label"] = self.by_folder[kept]
            origin = "the class folders"
            found = dataclasses.replace(found, classes=self.classes, source=origin, cuts_rows=False)
        for field, (matched, place) in columns.items():
            if field in self.further:
                fields[field] = self._image_field(field, matched, place, images)
            else:
                fields[field] = label_files.field(matched, place, images)
        return found

    def _unread(self) -> list[str]:
        renamed = {matched.table.headings[p]: field for field, (matched, p) in self.further.items()}
        return self.unread + [
            renamed.get(name, name)
            for matched in self.tables
            for place, name in enumerate(matched.table.headings)
            if place not in (matched.table.file_column, matched.label_column)
            and not (headings.is_index(name) or name in matched.one_hot)
        ]

    def _refuse_field(self, field: str) -> Any:
        has = [name for matched in self.tables for name in matched.table.headings if name]
        raise DataError(
            f"{self.options.call.path} has no field {field!r}"
            + (f", but only {has[:20]}. " if has else ". ")
            + "A field is a column of the metadata or of the file in labels=, the extension of a "
            "file beside each image, such as 'txt', or a key in a .json beside each image."
        )

    def _kept(self, needed: list[Matched]) -> np.ndarray:
        """The mask of the loaded images that are examples, and have a row in each needed table."""
        kept = np.ones(len(self.loaded), bool)
        for matched, place in self.further.values():
            names = (n for value in matched.table.values(place) for n in label_tables.listed(value))
            named = [image for image in map(self.index.find, names) if image is not None]
            kept &= ~np.isin(self.loaded, named) | (matched.row_of_image[self.loaded] != UNLISTED)
        for matched in needed:
            absent = kept & (matched.row_of_image[self.loaded] == UNLISTED)
            if absent.any() and not self.options.skip_unlisted:
                what = "label" if matched is self.labelled else "entry"
                first = self.index.paths[self.loaded[absent][0]]
                raise self.options.error(
                    f"{matched.table.name} has no {what} for {absent.sum():,} of the "
                    f"{kept.sum():,} images, such as {first}. Add one for each, with its folders "
                    "if names repeat.",
                    {"To leave those images out": self.options.call.using(skip_unlisted=True)},
                )
            kept &= ~absent
        return kept

    def _classes(self, matched: Matched) -> list[str]:
        """The known class names, as far as they apply to the labels in a table."""
        options, classes = self.options, self.classes
        values = set(map(label_tables.cell, matched.values)) - {""}
        if values <= set(classes):
            return classes
        if options.classes is None:
            # Folders that the labels have nothing to do with only store the images.
            in_folders = self.index.paths[0][len(self.index.folder) :].partition("/")[0] in classes
            names = values - meaning.MISSING - {"-1"}
            places = set(map(str, range(len(classes) + 1))) if options.labels else set()
            is_apart = (
                values.isdisjoint(classes) and not {n.removesuffix(".0") for n in names} <= places
            )
            return [] if in_folders and is_apart else classes
        if not isinstance(options.classes, Path):
            return classes
        # The labels may use the lines of the file otherwise than was assumed.
        other = _read_classes(options.classes, values, options.encoding)
        fits_better = len(values.intersection(other)) > len(values.intersection(classes))
        return other if fits_better and len(set(other)) == len(other) else classes

    def _image_field(self, field: str, matched: Matched, place: int, images: np.ndarray) -> Any:
        """The column of the files under a heading such as `mask_file_name`."""
        table, rows = matched.table, matched.row_of_image[images].tolist()
        values, folder = table.values(place), nearby.folder_of(table)
        for row in rows:
            if not isinstance(values[row], str) or not os.path.isfile(folder / values[row]):
                raise DataError(
                    f"{table.name}, {table.where(row)}: {table.headings[place]!r} holds "
                    f"{values[row]!r:.80}, and a field takes one unpacked image file in each row. "
                    f"Correct it or, for the names alone, pass fields={[table.headings[place]]}."
                )
        files, checking = [folder / values[row] for row in rows], self.options.checking
        given = image_options(checking)
        given.pop("skip_damaged", None)  # The rows are settled by now.
        if field == self.options.masks or _MASK.fullmatch(field):
            own = [self.index.paths[image] for image in images.tolist()]
            return table_of(from_files(own, masks=files, **given)).views["mask"].parts[0]
        return table_of(from_files(files, **given)).views["image"].parts[0]


def _names_labels(options: Options) -> bool:
    return options.label_column is not None and options.label_column is not False


def applied(
    images: Source, labelling: Labelling, options: Options, listing: Listing | None = None
) -> Source:
    """Returns the source of `images` with the labels and fields, cut down to `first_classes`.

    A folder's `listing` has the paths whose order an array in `labels=` follows.
    """
    source = images if labelling.kept is None else images.subset(labelling.kept)
    fields, classes, origin = labelling.fields, labelling.classes, labelling.source
    if options.label_array is not None:
        array = options.label_array
        if listing is not None:
            rows = listing.listed_of_row[slice(None) if labelling.kept is None else labelling.kept]
            array = _in_order(listing.listed(), rows, options)
        classes, origin = given_classes(options, ()), "the array in labels="
        if np.asarray(array).dtype.kind in "USO" or options.first_label:
            named = meaning.Origin(options.call.path, "labels", no_label="labels=False")
            array, names = meaning.labels(
                named, np.asarray(array), classes=classes, first_label=options.first_label
            )
            classes = list(names or ())
        fields = fields | {"label": array}
    unread = tuple(labelling.fields_left_out) if options.fields is None else ()
    source = noted(source.with_fields(**fields), labels=origin, unread_fields=unread)
    if classes and options.label_array is not None:
        require_labels_below(source, len(classes), "classes has")
    source = replaced(source, class_names=tuple(first_classes(classes, options)) or None)
    if not (options.first_classes and labelling.cuts_rows):
        return source
    if "label" not in fields:
        raise DataError(f"{options.call.path} has no labels, so first_classes= cannot apply.")
    labels = source["label"]
    return source.subset((labels >= 0) & (labels < options.first_classes))


def _in_order(paths: Sequence[str], rows: np.ndarray, options: Options) -> Any:
    """Returns the entries of the array in `labels=` for the images at `paths[rows]`.

    The array may have an entry for each of `paths`, or only for each of `rows`.
    """
    array = options.label_array
    if len(array) == len(rows):
        paths, rows = [paths[row] for row in rows.tolist()], np.arange(len(rows))
    elif len(array) != len(paths):
        raise options.error(
            f"labels= has {len(array):,} labels for {len(rows):,} images. Give one for each image, "
            "in the order of their paths.",
            {},
        )
    return np.asarray(array)[label_files.places_by_order("labels=", paths, options)[rows]]


def first_classes(names: list[str], options: Options) -> list[str]:
    """Returns the class names that `first_classes=` keeps."""
    count = options.first_classes
    if count and names and count > len(names):
        raise DataError(
            f"{options.call.path} has {len(names)} classes, fewer than first_classes={count}."
        )
    return names[:count]


def given_classes(options: Options, folders: Collection[str]) -> list[str]:
    """Returns the names that `classes=` gives, if any. `folders` are the tree's class folders."""
    names = options.classes or []
    if isinstance(names, Path):
        names = _read_classes(names, folders, options.encoding)
    meaning.Numbering(names)  # This refuses a name that occurs twice.
    return names


def _read_classes(path: Path, known: Collection[str], encoding: str) -> list[str]:
    """Takes whole lines, unless their first words are ids, or are among the `known` names."""
    text = label_tables.decoded(path, label_tables.read_bytes(path), encoding)
    lines = [line.strip() for line in text.split("\n")]
    rows = [(line, words) for line in lines if (words := label_tables.words(line))]
    if not rows:
        raise DataError(f"{path} is empty. Give a file with one class on each line.")
    firsts = [words[0] for _, words in rows]
    wholes = [line if words[1:] or line in known else words[0] for line, words in rows]
    longer = {whole: first for whole, first in zip(wholes, firsts, strict=True) if whole != first}
    if any(whole in known for whole in longer):
        return [longer[w] if w not in known and longer.get(w) in known else w for w in wholes]
    ids = all(re.search(r"\d", first) for first in firsts) and len(set(firsts)) == len(firsts)
    numbered = all(words[1:] == [str(n)] for n, (_, words) in enumerate(rows))  # As in "cat 0".
    return firsts if ids or numbered or any(f in known for f in longer.values()) else wholes
