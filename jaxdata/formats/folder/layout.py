"""Finds the one like set of images that a load takes from a folder or a zip.

A set is `images`, `class/images` or `split/class/images`, perhaps within folders that only wrap
it. Every other image is another split's or a mask, and every other file is known company. Where
a tree can be read in two ways, the load stops and gives a call for each. Names decide nearly
everything, so this comes before the images are fetched. docs/folders.md gives the rules.
"""

import dataclasses
import difflib
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdata.codecs import images
from jaxdata.errors import DataError, NoSuchSplitError
from jaxdata.formats.folder import company, nearby, splits
from jaxdata.formats.folder.matching import ImageNames, stem
from jaxdata.formats.folder.options import Options, some
from jaxdata.formats.folder.splits import FURTHER_SPLIT, STORAGE
from jaxdata.formats.folder_tree import Folder
from jaxdata.formats.protocol import ChoiceError, Choices, SplitChoiceError
from jaxdata.formats.split_names import (
    choose_split,
    is_plain,
    refuse_split,
    split_role,
    subject,
    without_role,
)
from jaxdata.io.tree import Node, natural

_AS_CLASSES = "If these folders are the classes"
_MOST_STEPS, _MOST_SETS, _SAMPLED_NAMES = 6, 3, 2000
_SKIPPING: Choices = {"To leave that out": {"skip_unlisted": True}}
_UNLABELLED: Choices = {
    "For all the images, without labels": {"first_classes": None, "classes": None, "labels": False}
}


@dataclasses.dataclass
class ImageSet:
    """The images that a load takes, and what their folders say of them.

    Attributes:
      folder: The folder that holds them.
      split: The name of their split's folder, if they are one of several splits.
      classes: The class names of all splits, if the folders or `classes=` give any.
      other_types: How many files are not images, by their extension in lower case.
      notes: What was left out, in words.
      unnamed: The note on the folders that the user has left out of `classes=`, if any.
      names: The images' paths, counted from `folder`, in the order of the rows.
      labels: Each image's place in `classes`, `[N]`, if it lies in a class folder.
      masks: Each image's mask, if `masks=` was given.
    """

    folder: Folder
    split: str | None
    classes: list[str]
    other_types: dict[str, int]
    notes: list[str]
    unnamed: str = ""
    names: Sequence[str] = ()
    labels: np.ndarray | None = None
    masks: list[Node] | None = None


def of(root: Folder, options: Options) -> ImageSet:
    """Returns the set in a tree, or raises an error whose calls have been tried on the tree."""
    try:
        return _Reading(root, options).image_set()
    except ChoiceError as doubt:
        tried = {why: _completed(root, options, changes) for why, changes in doubt.choices.items()}
        working = {why: changes for why, changes in tried.items() if changes}
        raise options.error(str(doubt), working, type(doubt)) from None


def _completed(root: Folder, given: Options, changes: dict[str, Any]) -> dict[str, Any]:
    """Adds to a choice whatever else it needs in order to load. Returns {} if nothing helps."""
    for _ in range(_MOST_STEPS):
        options = given.using(**changes)
        if root.is_zipped and options.root != root.node:
            break
        try:
            found = _Reading(root.at(options.root), options).image_set()
        except DataError as error:
            if not (isinstance(error, ChoiceError) and error.choices):
                break
            changes = changes | next(iter(error.choices.values()))
        else:
            if found.masks and not company.hold_class_ids(found.masks[0]):
                break
            is_bare = options.labels is None and found.labels is None
            return changes | _label_file(found, options) if is_bare else changes
    return {}


def _label_file(found: ImageSet, options: Options) -> dict[str, Any]:
    """Returns the options that load a label file for the folder's images, if one lies near."""
    names = ImageNames(found.folder.node, found.folder.paths())
    return next((x.options for x in nearby.unused_labels(names, found.other_types, options)), {})


class _Reading:
    """One attempt to read a tree under some options. It raises a `ChoiceError` where it cannot.

    Attributes:
      top: The folder of the wanted split, or else the root.
      siblings: The other splits, or None if the folder above cannot be listed.
      levels: For each split, the folder that has its classes. The training split comes first.
      by_split: For each split, the names of the folders in that one.
    """

    def __init__(self, root: Folder, options: Options) -> None:
        self.root, self.options = root, options
        self.notes: list[str] = []

    def image_set(self) -> ImageSet:
        """Returns the set, with each image's mask if there are masks."""
        options, types = self.options, self.options.skip_types
        hidden = [x if "*" in x else f"*{x}" for x in types if "*" in x or x in self.root.suffixes]
        self.notes += [f"the files {some(hidden)}"] if hidden else []
        found = self._without(hidden + ([str(options.masks)] if options.masks else []))
        if self.options.masks:
            masks = company.paired_masks(self.root, found.folder, found.names, options)
            kept = [place for place, mask in enumerate(masks) if mask]
            if lacking := len(masks) - len(kept):
                found.notes.append(f"{lacking:,} image(s) that have no mask")
            found.names, found.masks = [found.names[n] for n in kept], list(filter(None, masks))
            found.labels = None if found.labels is None else found.labels[kept]
        return found

    def _without(self, hidden: list[str]) -> ImageSet:
        """Returns the set of the tree as it is without the files that match some patterns."""
        options, root = self.options, self.root
        root = root.without(company.matcher(root, x) for x in hidden)
        self.top, self.siblings = top, _ = self._split(root)
        other_types = company.other_types(top, options)
        if not top.holds_images:
            raise DataError(
                f"{top.node} is empty: it has no image ({' '.join(top.suffixes)})"
                + (f" besides {some(hidden)}." if hidden else ".")
                + f" Its files are of other types: {company.counted(other_types)}."
                * bool(other_types)
                + " Give the path of a zip to load the images in it." * (".zip" in other_types)
            )
        self.levels = splits.levels_of(top, self.siblings or [], top is root)
        self.by_split = {
            k: [*(x.filled if x.is_zipped else x.folders)] for k, x in self.levels.items()
        }
        given = options.class_names(set().union(*self.by_split.values()))
        folder = splits.level_of(top, {*given, *next(iter(self.by_split.values()), ())})
        inner = next((x for x in folder.walk() if x is not root and splits.splits_in(x)), None)
        if top is root and not inner:
            refuse_split(root.node, options.split)
        metadata = self._metadata(folder)
        fields, examples = nearby.image_fields(folder, options) if metadata else ([], [])
        if options.masks in fields:  # The metadata names each image's mask.
            self.options = options.using(masks=False)
            return self._without([x for x in hidden if x != options.masks])
        is_listed = isinstance(options.labels, Node)
        if options.masks is not False and not fields:
            kinds = company.masks_in(folder, set(given))
            certain = [x for x, is_certain in kinds.items() if is_certain and x not in hidden]
            if certain and options.masks:  # The kinds that `masks=` does not name are company.
                return self._without(hidden + certain)
            if certain or (kinds and not (options.masks or is_listed or metadata)):
                raise self._masks_found(folder, certain or list(kinds))
        if inner and ((options.split and top is root) or not (given or is_listed)):
            raise self._several_sets(folder, f"hold splits of their own, as {inner.node} does", {})
        is_split = top is not root or len(self.by_split) > 1
        found = ImageSet(folder, top.name if is_split else None, given, other_types, self.notes)
        if options.labels is None and not (fields or self._is_storage(folder, metadata)):
            self._by_class(found)
        elif not given and set(self.by_split) - {top.name}:
            found.classes = self._sorted_classes()
        if found.labels is None:
            found.names = examples if fields else folder.paths()
        if not (is_split or given or metadata) and options.labels is None:
            self._refuse_splits_in_names(found)
        if other_types:
            self.notes.append(f"files of other types: {company.counted(other_types)}")
        return found

    def _split(self, root: Folder) -> tuple[Folder, list[Folder] | None]:
        """Returns the folder of the wanted split, or else `root`, and the splits beside it."""
        options = self.options
        for folder in splits.wrapped(root):
            named = options.class_names(folder.folders)
            if not options.split and folder.filled and set(folder.filled) <= set(named):
                break
            if names := splits.splits_in(folder, options.split, options.labels is not None):
                top = folder.filled[self._chosen(folder, names)]
                alone = {"split": None, "skip_types": [f"{name}/*" for name in names]}
                self._leave_out_images(folder, "beside its splits", {"For those alone": alone})
                others = [folder.filled[name] for name in names if name != top.name]
                return top, others or splits.splits_beside(top) or []
        return root, splits.splits_beside(root)

    def _chosen(self, folder: Folder, names: list[str]) -> str:
        """Returns the one of some splits that the load asks for."""
        split, options = self.options.split, self.options
        role = split_role(split or "train")
        ordered = sorted(names, key=lambda name: split_role(name) != role)
        shown = ordered[: 1 if isinstance(options.labels, Node) else _MOST_SETS]
        fixes = {f"To load {name!r}": {"split": name} for name in shown}
        try:
            # The only split with images is the default, unless a training split has lost its own.
            has_training = "train" in map(split_role, folder.folders)
            name = choose_split(folder.node, split or ("train" if has_training else None), names)
        except NoSuchSplitError as error:
            alike = [x for x in names if split_role(x) == role and is_plain(split or "train")]
            if len(alike) != 1:
                if not alike and role in map(split_role, folder.folders):
                    company.other_types(folder, options)  # The split may be all HEIC.
                raise (ChoiceError if alike else SplitChoiceError)(str(error), fixes) from None
            name = alike[0]
        # With `labels=`, such folders may as well be parts of one set that is meant as a whole.
        is_usual = all(map(is_plain, names)) or (is_plain(name) and folder.filled[name].filled)
        if not (split or is_usual or options.labels is None):
            raise _about(ordered, folder, "are splits. Choose one with split=", fixes)
        return name

    def _metadata(self, folder: Folder) -> set[str]:
        """Returns the standard label files that are on the way to `folder`, or in each part."""
        standard, way = set(nearby.STANDARD_FILES), nearby.up_to(folder.node, self.options)
        found = standard.intersection(name for node in way for name in folder.entries(node)[1])
        parts = [standard.intersection(x.files) for x in folder.filled.values()]
        return found.union(*parts) if all(parts) else found

    def _is_storage(self, folder: Folder, metadata: set[str]) -> bool:
        """Whether the subfolders are known not to be classes, since files describe their images."""
        names, options, is_stylegan = list(folder.filled), self.options, "dataset.json" in metadata
        if options.file_column is not None or options.label_column is not None:
            return True
        if names and options.classes is not None and not is_stylegan:
            return False
        # img2dataset writes a table and a summary beside each of its numbered folders.
        files = set(folder.files)
        if names and all(
            x.isdigit() and files & {f"{x}.parquet", f"{x}_stats.json"} for x in names
        ):
            return True
        is_alone = len(set().union(*(x.filled for x in self.levels.values()))) == 1
        is_sure = folder.is_zipped if is_stylegan else is_alone
        return bool(metadata) and (
            is_sure or splits.are_chunks(names) or all(map(STORAGE.fullmatch, names))
        )

    def _sorted_classes(self) -> list[str]:
        """Returns the classes of all splits. Any that a split such as val_v2 adds come last."""
        key, by_split = natural if self.options.order == "numeric" else str, self.by_split
        main = set().union(*(by_split[x] for n, x in enumerate(by_split) if not n or is_plain(x)))
        return sorted(main, key=key) + sorted(set().union(*by_split.values()) - main, key=key)

    def _by_class(self, found: ImageSet) -> None:
        """Gives the images their labels by folder, if they lie in class folders."""
        folder, options, name = found.folder, self.options, self.top.name
        names, found.classes = found.classes or self._sorted_classes(), []
        if folder.filled.keys().isdisjoint(names):
            lacks_labels = split_role(name) == "test" or FURTHER_SPLIT.fullmatch(name)
            if (names and not (lacks_labels and len(folder.filled) < 2)) or options.first_classes:
                raise self._classless(found, names)
            return
        if options.classes is None:
            self._refuse_doubts(folder, names)
        self._leave_out_images(folder, "which have no class", _UNLABELLED)
        self._leave_out_folders(found, names)
        found.classes = options.first_of(names)
        numbers = {name: number for number, name in enumerate(found.classes)}
        paths = {name: x.paths() for name, x in folder.filled.items() if name in numbers}
        found.names = [f"{name}/{path}" for name in paths for path in paths[name]]
        counts = list(map(len, paths.values()))
        found.labels = np.repeat(np.array([numbers[name] for name in paths], np.int32), counts)
        if not found.names:
            raise DataError(f"{folder.node} has no image of the classes {some(found.classes)}.")

    def _refuse_doubts(self, folder: Folder, names: list[str]) -> None:
        """Raises if there is a reason why the subfolders may not be the classes `names`."""
        options, top, by_split, own = self.options, self.top, self.by_split, list(folder.filled)
        as_classes: Choices = {_AS_CLASSES: {"classes": names}}
        if like := splits.named_like_splits(own):
            fixes: Choices = {f"If {x!r} is a split": {"split": x} for x in like[:_MOST_SETS]}
            fixes = (fixes if top is folder and not options.split else {}) | as_classes
            raise _about(like, folder, "are named like splits, but stand among others", fixes)
        stored = list(filter(STORAGE.fullmatch, own))
        if own[2:] and [name.lower() for name in stored] in (["masks"], ["labels"]):
            stored = [x for x in stored if not company.are_photographs(folder.filled[x])]
        if stored:
            fixes = {
                f"To load {stored[0]!r} alone": {"spec": folder.node / stored[0], "split": None}
            }
            why = "are named for parts or kinds of data, and may not be classes"
            raise _about(stored, folder, why, _UNLABELLED | fixes | as_classes)
        if options.order is None and splits.are_chunks(names):
            why = "may be classes, or only numbered chunks of one set of images"
            raise _about(names, folder, why, _UNLABELLED | {_AS_CLASSES: {"order": "numeric"}})
        for name, inner in folder.filled.items():
            if inner.filled and len(splits.innermost(inner).filled) > 1:
                why = f"hold several folders of images, as {name!r} does"
                raise self._several_sets(folder, why, _UNLABELLED)
        if twins := splits.twins_in(own):
            why = "seem to be one class under two names. Merge them, or remove the copy"
            raise _about(twins, folder, why, as_classes)
        for other in (self.siblings or ()) if options.masks else ():
            if is_plain(other.name) and other.name not in by_split and len(other.filled) > 1:
                why = f"are not in the split {other.name!r}, so they may be places, and not classes"
                raise _about(names, folder, why, _UNLABELLED | as_classes)
        if empty := set(names).difference(*(x.filled for x in self.levels.values())):
            fixes = {"To leave them out": {"classes": [x for x in names if x not in empty]}}
            why = "hold no images, but would take up labels"
            raise _about(sorted(empty), folder, why, fixes | as_classes)
        training = next((name for name in by_split if split_role(name) == "train"), "")
        trained = set(by_split.get(training, names))
        # The classes that a further split such as val_v2 adds come last, and so shift no label.
        main = (x for x in by_split if is_plain(x) or without_role(x) == without_role(training))
        if extra := sorted({x for split in main for x in by_split[split]} - trained):
            fix = {"classes": [x for x in names if x in trained], "skip_unlisted": True}
            raise ChoiceError(
                f"The classes {some(extra)} are not in the split {training!r}, so the splits of "
                f"{options.root} differ in their classes. Give every split the same classes=.",
                {"To use the training classes alone": fix} | as_classes,
            )
        if self.siblings is None and split_role(top.name) != "train" and not subject(top.name):
            why = (
                "would be numbered without the splits beside it, since the folder above cannot be "
                "listed. Pass the training source's class_names as classes="
            )
            raise _about(names, folder, why, {"If no class is lacking": {"classes": names}})
        if options.order is None and splits.sort_in_two_ways(names):
            fixes = {"To sort them by number": {"order": "numeric"}}
            fixes["To sort them as text, as torchvision does"] = {"order": "text"}
            raise _about(names, folder, "sort in one way as text, and in another as numbers", fixes)

    def _several_sets(self, folder: Folder, why: str, more: Choices) -> ChoiceError:
        split, names = self.options.split, list(folder.filled)
        is_chosen = any(map(split_role, folder.node.relative_to(self.options.root).parts))
        fixes: Choices = {
            f"To load {x!r} alone": {"spec": folder.node / x, "split": None if is_chosen else split}
            for x in names[:_MOST_SETS]
        }
        whole = {"split": split if is_chosen else None, "classes": names}
        why += ", so they may be several sets of images, and not classes"
        why += ". Unpack the zip to load one of them" * folder.is_zipped
        return _about(names, folder, why, fixes | more | {_AS_CLASSES: whole})

    def _classless(self, found: ImageSet, names: list[str]) -> ChoiceError:
        folder, needed = found.folder, _label_file(found, self.options)
        fixes = {"To use the label file": needed} if needed else {}
        if folder.filled:
            fixes[_AS_CLASSES] = {"first_classes": None, "classes": list(folder.filled)}
        problem = f"{folder.node} has no class folders. Name its label file with labels=."
        if (top := folder if folder.filled else self.top).filled:
            problem = (
                f"{top.node} has the folders {some(list(top.filled))}, and none is among the "
                f"classes ({some(names)}). Name its label file with labels=, or its classes with "
                "classes=."
            )
        # The folders of a set with masks are more often places or scenes than classes.
        first = _UNLABELLED if self.options.masks else {}
        return ChoiceError(problem, first | fixes | _UNLABELLED)

    def _masks_found(self, folder: Folder, patterns: list[str]) -> ChoiceError:
        fixes: Choices = {
            f"To load {x!r} as the field 'mask'": {"masks": x.removesuffix("/*")}
            for x in patterns[:_MOST_SETS]
        }
        fixes["To leave them out"] = {"skip_types": [*self.options.skip_types, *patterns]}
        fixes["If they are images in their own right"] = {"masks": False}
        return ChoiceError(
            f"The files {some(patterns)} in {folder.node} seem to be masks or other versions of "
            "the images there, and would become rows.",
            fixes,
        )

    def _refuse_splits_in_names(self, found: ImageSet) -> None:
        """Raises if files such as train_1.jpg and test_1.jpg would be joined."""
        sample = found.names[:: len(found.names) // _SAMPLED_NAMES + 1]
        starts = {re.split(r"\d", stem(path), maxsplit=1)[0] for path in sample}
        roles = {x: split_role(x) for x in sorted(starts) if split_role(x) and not subject(x)}
        if len(set(roles.values())) > 1 and self.root.suffixes == images.SUFFIXES:
            fixes: Choices = {}
            for role in sorted(set(roles.values()), key=lambda role: (role != "train", role)):
                skipped = [*self.options.skip_types, *(f"{x}*" for x in roles if roles[x] != role)]
                fixes[f"For the {role} images"] = {"skip_types": skipped}
            fixes["To join them"] = (
                {"classes": found.classes} if found.classes else {"labels": False}
            )
            raise ChoiceError(
                f"The names of the images in {found.folder.node} start with {some(list(roles))}, "
                "so they seem to be of several splits.",
                fixes,
            )

    def _leave_out_images(self, folder: Folder, why: str, more: Choices) -> None:
        """Raises if there are images directly in `folder`, unless the user lets them go."""
        note = f"{len(folder.images):,} image(s) directly in {folder.node}, {why}"
        if folder.images and not self.options.skip_unlisted:
            raise ChoiceError(f"There are {note}, such as {folder.images[0]!r}.", _SKIPPING | more)
        self.notes += [note] if folder.images and note not in self.notes else []

    def _leave_out_folders(self, found: ImageSet, names: list[str]) -> None:
        """Notes the folders that `classes=` does not name, and raises if it misspells one."""
        here = found.folder.node
        if not (others := sorted(set(found.folder.filled) - set(names))):
            return
        found.unnamed = f"the folders of {here} that classes= does not name: {some(others)}"
        self.notes.append(found.unnamed)
        absent = sorted(set(names).difference(*(x.folders for x in self.levels.values())))
        spelled = {name.lower(): name for name in others}
        for name in () if self.options.skip_unlisted else absent[:20]:
            for close in difflib.get_close_matches(name.lower(), spelled, 1, 0.8):
                meant = [spelled[close] if x == name else x for x in names]
                raise ChoiceError(
                    f"classes= names {name!r}, which has no folder in {here}, and would leave out "
                    f"the folder {spelled[close]!r}.",
                    {"If that folder is the class": {"classes": meant}} | _SKIPPING,
                )


def _about(names: Sequence[str], folder: Folder, why: str, fixes: Choices) -> ChoiceError:
    """Returns a doubt about some of the folders in `folder`."""
    return ChoiceError(f"The folders {some(names)} of {folder.node} {why}.", fixes)
