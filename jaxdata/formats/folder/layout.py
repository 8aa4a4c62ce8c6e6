"""Finds the one like set of images that a load takes from a folder or a zip.

A set is `images`, `class/images` or `split/class/images`, perhaps within folders that only wrap
it. Every other image is another split's or a mask, and every other file is known company. Where
a tree can be read in two ways, the load stops and gives a call for each. Names decide nearly
everything, so this comes before the images are checked. docs/folders.md gives the rules.
"""

import dataclasses
import difflib
import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from jaxdata.codecs import images
from jaxdata.data.source import Source, noted
from jaxdata.errors import DataError, NoSuchSplitError, warn_once
from jaxdata.formats.discovery.folders import Folder, is_plain, split_role, subject, without_role
from jaxdata.formats.discovery.split_names import choose_split, refuse_split
from jaxdata.formats.folder import advice, labelling, left_out, mask_files, nearby
from jaxdata.formats.folder.advice import Call, DoubtError, some
from jaxdata.formats.folder.folder_options import Options
from jaxdata.formats.folder.split_folders import (
    FURTHER_SPLIT,
    STORAGE,
    are_chunks,
    are_numbered,
    innermost,
    level_of,
    levels_of,
    named_like_splits,
    splits_beside,
    splits_in,
    twins_in,
    wrapped,
)
from jaxdata.io import remote
from jaxdata.io.names import natural

_AS_CLASSES = "If these folders are the classes"
_MOST_STEPS, _MOST_SETS, _SAMPLED_NAMES = 6, 3, 2000


@dataclasses.dataclass
class Layout:
    """The images that a load takes, and what their folders say of them.

    Attributes:
      folder: The folder that holds them.
      split: The name of their split's folder, if they are one of several splits.
      names: Their paths, counted from `folder`, in the order of the rows.
      classes: The class names of all splits, if the folders or `classes=` give any.
      labels: Each image's place in `classes`, `[N]`, if it lies in a class folder.
      masks: Each image's mask, if `masks=` was given.
      other_types: How many files are not images, by their extension in lower case.
      notes: What was left out, in words.
      unnamed: The note on the folders that the user has left out of `classes=`, if any.
    """

    folder: Folder
    split: str | None
    names: Sequence[str] = ()
    classes: list[str] = dataclasses.field(default_factory=list)
    labels: np.ndarray | None = None
    masks: list[Path] | None = None
    other_types: dict[str, int] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)
    unnamed: str = ""

    def noted(self, source: Source, options: Options) -> Source:
        """Returns the loaded source, with the split's name and with what was left out."""
        if self.unnamed and not options.skip_unlisted:
            warn_once(f"Left out {self.unnamed}. Pass skip_unlisted=True to do so quietly.")
        return noted(source, split=self.split, ignored_files=tuple(self.notes))


def of(root: Folder, options: Options) -> Layout:
    """Returns the layout of a tree, or raises an error whose calls have been tried on the tree."""
    try:
        return _Reading(root, options).layout()
    except DoubtError as doubt:
        tried = {why: _completed(root, call, options) for why, call in doubt.fixes.items()}
        first = {str(call): why for why, call in reversed(tried.items())}
        fixes = {why: call for why, call in tried.items() if call and why in first.values()}
        raise doubt.kind(advice.message(doubt.problem, options.call, fixes)) from None


def _completed(root: Folder, call: Call, given: Options) -> Call | None:
    """Adds to a call whatever else it needs in order to load. Returns None if nothing helps."""
    for _ in range(_MOST_STEPS):
        if root.is_packed and call.path != root.path:
            break
        try:
            found = _Reading(root.at(call.path), options := given.of_call(call)).layout()
        except DoubtError as doubt:
            if not doubt.fixes:
                break
            call = next(iter(doubt.fixes.values()))
            continue
        except DataError:
            break
        if found.masks and not mask_files.hold_class_ids(root, found.masks[0]):
            break
        if options.labels is None and found.labels is None:
            return call.using(**_label_file(found.folder, options))
        return call
    return None


def _label_file(folder: Folder, options: Options) -> Mapping[str, object]:
    """Returns the options that load a label file for the folder's images, if one lies near."""
    if folder.is_packed:
        return {}
    start = folder.path.resolve()
    unused = nearby.unused_labels(folder.path, [f"{start}/{x}" for x in folder.paths()], options)
    return unused[0].options if unused else {}


class _Reading:
    """One attempt to read a tree under some options. It raises a `DoubtError` where it cannot."""

    def __init__(self, root: Folder, options: Options) -> None:
        self.root, self.options, self.call = root, options, options.call
        self.notes: list[str] = []
        self.levels: dict[str, Folder] = {}  # For each split, the folder that has its classes.
        self.apart: list[str] = []  # The splits whose subfolders are none of those classes.

    def layout(self) -> Layout:
        options, suffixes = self.options, self.root.suffixes
        hidden = [
            x if "*" in x else f"*{x}" for x in options.skip_types if x in suffixes or "*" in x
        ]
        self.notes += [f"the files {some(hidden)}"] if hidden else []
        hidden += [str(options.masks)] if options.masks else []
        found = self._layout(hidden)
        if self.options.masks:
            masks = mask_files.paired(self.root, found.folder, found.names, options)
            kept = [place for place, mask in enumerate(masks) if mask]
            if lacking := len(masks) - len(kept):
                found.notes.append(f"{lacking:,} image(s) that have no mask")
            found.names, found.masks = [found.names[n] for n in kept], list(filter(None, masks))
            found.labels = None if found.labels is None else found.labels[kept]
        return found

    def _layout(self, hidden: list[str]) -> Layout:
        options, call = self.options, self.call
        root = self.root.without(mask_files.matcher(self.root.path, x) for x in hidden)
        top, siblings = self._split(root)
        other_types = left_out.other_types(top, options)
        if not top.holds_images:
            others = f" Its files are of other types: {left_out.counted(other_types)}."
            raise DataError(
                f"{top.path} is empty: it has no image ({' '.join(top.suffixes)})"
                + (f" besides {some(hidden)}." if hidden else ".")
                + (others if other_types else "")
            )
        self.levels = levels_of(top, siblings, top is root)
        apart = (x for x in siblings if is_plain(x.name) and x.name not in self.levels)
        self.apart = [x.name for x in apart if len(x.filled) > 1] if options.masks else []
        # A zip need not have entries for folders, so only those with images count there.
        by_split = {k: list(x.filled if x.is_packed else x.folders) for k, x in self.levels.items()}
        classes = labelling.given_classes(options, {x for n in by_split.values() for x in n})
        folder = level_of(top, {*classes, *next(iter(by_split.values()), ())})
        inner = next((x for x in folder.walk() if x is not root and splits_in(x)), None)
        if top is root and not inner:
            refuse_split(root.path, call.split)
        metadata = self._metadata(folder)
        fields = nearby.names_further_images(folder.path, options) if metadata else []
        if options.masks in fields:  # The metadata names each image's mask.
            self.options = dataclasses.replace(options, masks=False)
            return self._layout([x for x in hidden if x != options.masks])
        is_listed = isinstance(options.labels, Path)
        if options.masks is not False and not fields:
            kinds = mask_files.kinds_in(folder, classes)
            certain = [x.pattern for x in kinds if x.is_certain and x.pattern not in hidden]
            if certain and options.masks:  # The kinds that `masks=` does not name are company.
                return self._layout(hidden + certain)
            if certain or (kinds and not (options.masks or is_listed or metadata)):
                raise self._masks_found(folder, certain or [x.pattern for x in kinds])
        if inner and ((call.split and top is root) or not (classes or is_listed)):
            raise self._several_sets(folder, f"hold splits of their own, as {inner.path} does", {})
        is_split = top is not root or len(by_split) > 1
        found = Layout(folder, top.name if is_split else None, [], classes, notes=self.notes)
        found.other_types = other_types
        if options.labels is None and not (fields or self._is_storage(folder, metadata)):
            self._by_class(found, top, by_split)
        elif not classes and set(by_split) - {top.name}:
            found.classes = self._sorted(by_split)
        if found.labels is None:
            found.names = found.folder.paths()
        if not (is_split or classes or metadata) and options.labels is None:
            self._refuse_splits_in_names(found)
        if other_types:
            self.notes.append(f"files of other types: {left_out.counted(other_types)}")
        return found

    def _split(self, root: Folder) -> tuple[Folder, list[Folder]]:
        """Returns the folder of the wanted split, or else `root`, and the splits beside it."""
        options, call = self.options, self.call
        for folder in wrapped(root):
            named = labelling.given_classes(options, folder.folders)
            if not call.split and folder.filled and set(folder.filled) <= set(named):
                break
            if splits := splits_in(folder, call.split, options.labels is not None):
                top = folder.filled[self._chosen(folder, splits)]
                alone = call.at(call.path).using(skip_types=[f"{name}/*" for name in splits])
                self._leave_out_images(folder, "beside its splits", {"For those alone": alone})
                others = [folder.filled[name] for name in splits if name != top.name]
                return top, others or splits_beside(top)
        return root, splits_beside(root)

    def _chosen(self, folder: Folder, splits: list[str]) -> str:
        split, options = self.call.split, self.options
        role = split_role(split or "train")
        ordered = sorted(splits, key=lambda name: split_role(name) != role)
        shown = ordered[: 1 if isinstance(options.labels, Path) else _MOST_SETS]
        fixes = {f"To load {x!r}": dataclasses.replace(self.call, split=x) for x in shown}
        try:
            # The only split with images is the default, unless a training split has lost its own.
            has_training = "train" in map(split_role, folder.folders)
            name = choose_split(folder.path, split or ("train" if has_training else None), splits)
        except NoSuchSplitError as error:
            alike = [x for x in splits if split_role(x) == role and is_plain(split or "train")]
            if len(alike) != 1:
                if not alike and any(split_role(x) == role for x in folder.folders):
                    left_out.other_types(folder, options)  # The split may be all HEIC.
                raise DoubtError(str(error), fixes, DataError if alike else type(error)) from None
            name = alike[0]
        # With `labels=`, such folders may as well be parts of one set that is meant as a whole.
        is_usual = all(map(is_plain, splits)) or (is_plain(name) and folder.filled[name].filled)
        if not (split or is_usual or options.labels is None):
            raise DoubtError(
                f"The folders {some(ordered)} of {folder.path} are splits. Choose one with split=.",
                fixes,
            )
        return name

    def _refuse_splits_in_names(self, found: Layout) -> None:
        """Raises if files such as train_1.jpg and test_1.jpg would be joined."""
        sample = found.names[:: len(found.names) // _SAMPLED_NAMES + 1]
        stems = [name.rpartition("/")[2].rpartition(".")[0] for name in sample]
        starts = {re.split(r"\d", stem)[0] for stem in stems}
        roles = {x: split_role(x) for x in sorted(starts) if split_role(x) and not subject(x)}
        if len(set(roles.values())) < 2 or self.root.suffixes != images.SUFFIXES:
            return
        fixes = {
            f"For the {role} images": self.call.using(
                skip_types=[*self.options.skip_types, *(f"{x}*" for x in roles if roles[x] != role)]
            )
            for role in sorted(set(roles.values()), key=lambda role: role != "train")
        }
        whole = {"classes": found.classes} if found.classes else {"labels": False}
        raise DoubtError(
            f"The names of the images in {found.folder.path} start with {some(list(roles))}, so "
            "they seem to be of several splits.",
            fixes | {"To join them": self.call.using(**whole)},
        )

    def _metadata(self, folder: Folder) -> set[str]:
        """Returns the standard label files that are on the way to `folder`, or in each part."""
        steps, standard = folder.path.relative_to(self.root.path).parts, set(nearby.STANDARD_FILES)
        way = itertools.accumulate(steps, Path.joinpath, initial=self.root.path)
        found = standard.intersection(name for path in way for name in folder.entries(path)[1])
        parts = [standard.intersection(x.files) for x in folder.filled.values()]
        return found.union(*parts) if all(parts) else found

    def _masks_found(self, folder: Folder, patterns: list[str]) -> DoubtError:
        call = self.call
        fixes = {
            f"To load {x!r} as the field 'mask'": call.using(masks=x.removesuffix("/*"))
            for x in patterns[:_MOST_SETS]
        }
        fixes["To leave them out"] = call.using(skip_types=[*self.options.skip_types, *patterns])
        fixes["If they are images in their own right"] = call.using(masks=False)
        return DoubtError(
            f"The files {some(patterns)} in {folder.path} seem to be masks or other versions of "
            "the images there, and would become rows.",
            fixes,
        )

    def _is_storage(self, folder: Folder, metadata: set[str]) -> bool:
        """Whether the subfolders are known not to be classes, since files describe their images."""
        names, options = list(folder.filled), self.options
        if options.file_column is not None or options.label_column is not None:
            return True
        is_stylegan = "dataset.json" in metadata
        if names and options.classes is not None and not is_stylegan:
            return False
        # img2dataset writes a table and a summary beside each of its numbered folders.
        logs = [{f"{name}.parquet", f"{name}_stats.json"} for name in names if name.isdigit()]
        if names and len(logs) == len(names) and all(map(set(folder.files).intersection, logs)):
            return True
        is_alone = len({name for x in self.levels.values() for name in x.filled}) == 1
        is_sure = folder.is_packed if is_stylegan else is_alone
        is_stored = are_chunks(names) or all(map(STORAGE.fullmatch, names))
        return bool(metadata) and (is_sure or is_stored)

    def _sorted(self, by_split: Mapping[str, list[str]]) -> list[str]:
        """Returns the classes of all splits. Any that a split such as val_v2 adds come last."""
        key = natural if self.options.order == "numeric" else str
        main = [x for n, x in enumerate(by_split) if not n or is_plain(x)]
        first = {name for split in main for name in by_split[split]}
        return sorted(first, key=key) + sorted(set().union(*by_split.values()) - first, key=key)

    def _by_class(self, found: Layout, top: Folder, by_split: Mapping[str, list[str]]) -> None:
        """Gives the images their labels by folder, if they lie in class folders."""
        folder, options, call = found.folder, self.options, self.call
        found.classes = names = found.classes or self._sorted(by_split)
        if not set(names) & set(folder.filled):
            lacks_labels = split_role(top.name) == "test" or FURTHER_SPLIT.fullmatch(top.name)
            is_unlabelled = lacks_labels and len(folder.filled) < 2
            found.classes = []
            if (names and not is_unlabelled) or options.first_classes:
                raise self._classless(folder if folder.filled else top, folder, names)
            return
        if options.classes is None:
            self._refuse_doubtful(folder, top, names, by_split)
        self._leave_out_images(folder, "which have no class", self._unlabelled())
        self._leave_out_folders(found, names)
        found.classes = labelling.first_classes(names, options)
        numbers = {name: number for number, name in enumerate(found.classes)}
        paths = {name: x.paths() for name, x in folder.filled.items() if name in numbers}
        found.names = [f"{name}/{path}" for name in paths for path in paths[name]]
        counts = list(map(len, paths.values()))
        found.labels = np.repeat(np.array([numbers[name] for name in paths], np.int32), counts)
        if not found.names:
            raise DataError(f"{folder.path} has no image of the classes that {call} keeps.")

    def _classless(self, top: Folder, folder: Folder, names: list[str]) -> DoubtError:
        problem = f"{folder.path} has no class folders. Name its label file with labels=."
        fixes = {}
        if needed := _label_file(folder, self.options):
            fixes["To use the label file"] = self.call.using(**needed)
        call = self.call.without("first_classes")
        if top.filled:
            problem = (
                f"{top.path} has the folders {some(list(top.filled))}, and none is among the "
                f"classes ({some(names)}). Name its label file with labels=, or its classes with "
                "classes=."
            )
        if folder.filled:
            fixes[_AS_CLASSES] = call.using(classes=list(folder.filled))
        # The folders of a set with masks are more often places or scenes than classes.
        first = self._unlabelled() if self.options.masks else {}
        return DoubtError(problem, first | fixes | self._unlabelled())

    def _refuse_doubtful(
        self, folder: Folder, top: Folder, names: list[str], by_split: Mapping[str, list[str]]
    ) -> None:
        """Raises unless the subfolders are certainly the classes, and `names` their one order."""
        call, order, here = self.call, self.options.order, folder.path
        as_classes = {_AS_CLASSES: call.using(classes=names)}
        unlabelled, place = self._unlabelled(), {name: n for n, name in enumerate(names)}
        if like := named_like_splits(list(folder.filled)):
            fixes = {f"If {x!r} is a split": dataclasses.replace(call, split=x) for x in like[:3]}
            raise DoubtError(
                f"The folders {some(like)} of {here} are named like splits, but stand among "
                "folders that may be classes.",
                ({} if top is not folder or call.split else fixes) | as_classes,
            )
        stored = [name for name in folder.filled if STORAGE.fullmatch(name)]
        if len(folder.filled) > 2 and [name.lower() for name in stored] in (["masks"], ["labels"]):
            stored = [x for x in stored if not mask_files.are_photographs(folder.filled[x])]
        if stored:
            alone = {f"To load {stored[0]!r} alone": call.at(here / stored[0])}
            raise DoubtError(
                f"The folders {some(stored)} of {here} are named for parts or kinds of data, and "
                "may not be classes.",
                unlabelled | alone | as_classes,
            )
        if order is None and are_chunks(names):
            raise DoubtError(
                f"The numbered folders {some(names)} of {here} may be classes, or only chunks of "
                "one set of images.",
                unlabelled | {_AS_CLASSES: call.using(order="numeric")},
            )
        if nested := [x.name for x in folder.filled.values() if len(innermost(x).filled) > 1]:
            why = f"hold several folders of images, as {nested[0]!r} does"
            raise self._several_sets(folder, why, unlabelled)
        if twins := twins_in(list(folder.filled)):
            raise DoubtError(
                f"The folders {some(twins)} of {here} seem to be one class under two names. "
                "Merge them, or remove the copy.",
                as_classes,
            )
        if self.apart:
            raise DoubtError(
                f"The folders {some(names)} of {here} are not in the split {self.apart[0]!r}, so "
                "they may be places or scenes, and not classes.",
                unlabelled | as_classes,
            )
        if empty := sorted(set(names).difference(*(x.filled for x in self.levels.values()))):
            filled = sorted(set(names) - set(empty), key=place.__getitem__)
            raise DoubtError(
                f"The folders {some(empty)} of {here} hold no images, but would take up labels.",
                {"To leave them out": call.using(classes=filled)} | as_classes,
            )
        training = next((name for name in by_split if split_role(name) == "train"), "")
        # The classes that a further split such as val_v2 adds come last, and so shift no label.
        main = (x for x in by_split if is_plain(x) or without_role(x) == without_role(training))
        extra = sorted(
            {x for split in main for x in by_split[split]} - {*by_split.get(training, names)}
        )
        if extra:
            trained = call.using(
                classes=sorted(by_split[training], key=place.__getitem__), skip_unlisted=True
            )
            raise DoubtError(
                f"The classes {some(extra)} are not in the split {training!r}, so the splits of "
                f"{call.path} differ in their classes. Give every split the same classes=.",
                {"To use the training classes alone": trained} | as_classes,
            )
        is_held_out = split_role(top.name) not in (None, "train") and not subject(top.name)
        if is_held_out and top.path == call.path and (url := remote.url_of(top.path)):
            above = Call(Path(), top.name, call.options).text(url.rstrip("/").rpartition("/")[0])
            raise DoubtError(
                f"The classes of {url} would be numbered without the splits beside it, so its "
                f"labels would shift if it lacks a class. To number them together:\n    {above}",
                {"If it has every class": call.using(classes=names)},
            )
        if order is None and are_numbered(names) and sorted(names, key=natural) != sorted(names):
            raise DoubtError(
                f"The numbered classes of {here} sort in one way as text, {some(names)}, and in "
                "another as numbers.",
                {
                    "To sort them by number": call.using(order="numeric"),
                    "To sort them as text, as torchvision does": call.using(order="text"),
                },
            )

    def _several_sets(self, folder: Folder, why: str, more: dict[str, Call]) -> DoubtError:
        call, names = self.call, list(folder.filled)
        is_chosen = any(map(split_role, folder.path.relative_to(call.path).parts))
        fixes = {
            f"To load {x!r} alone": Call(
                folder.path / x, None if is_chosen else call.split, call.options
            )
            for x in names[:_MOST_SETS]
        }
        whole = call if is_chosen else call.at(call.path)
        return DoubtError(
            f"The folders {some(names)} of {folder.path} {why}, so they may be several sets of "
            "images, and not classes." + " Unpack the zip to load one of them." * folder.is_packed,
            fixes | more | {_AS_CLASSES: whole.using(classes=names)},
        )

    def _unlabelled(self) -> dict[str, Call]:
        call = self.call.without("first_classes").without("classes").using(labels=False)
        return {"For all the images, without labels": call}

    def _leave_out_images(self, folder: Folder, why: str, more: dict[str, Call]) -> None:
        """Raises if there are images directly in `folder`, unless the user lets them go."""
        note = f"{len(folder.images):,} image(s) directly in {folder.path}, {why}"
        if folder.images and not self.options.skip_unlisted:
            fixes = {"To leave them out": self.call.using(skip_unlisted=True)} | more
            raise DoubtError(f"There are {note}, such as {folder.images[0]!r}.", fixes)
        self.notes += [note] if folder.images and note not in self.notes else []

    def _leave_out_folders(self, found: Layout, names: list[str]) -> None:
        """Notes the folders that `classes=` does not name, and raises if it misspells one."""
        folder = found.folder
        if not (others := sorted(set(folder.filled) - set(names))):
            return
        found.unnamed = f"the folders of {folder.path} that classes= does not name: {some(others)}"
        self.notes.append(found.unnamed)
        absent = sorted(set(names).difference(*(x.folders for x in self.levels.values())))
        spelled = {name.lower(): name for name in others}
        for name in () if self.options.skip_unlisted else absent[:20]:
            if close := difflib.get_close_matches(name.lower(), spelled, 1, 0.8):
                meant = [spelled[close[0]] if x == name else x for x in names]
                raise DoubtError(
                    f"classes= names {name!r}, which has no folder in {folder.path}, and would "
                    f"leave out the folder {spelled[close[0]]!r}.",
                    {
                        "If that folder is the class": self.call.using(classes=meant),
                        "To leave it out": self.call.using(skip_unlisted=True),
                    },
                )
