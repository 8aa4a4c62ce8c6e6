"""Chooses the shards that a load takes, and accounts for every other file that it meets.

A folder or a glob gives one like set, as `shard_names` defines it, and that set must be whole. Any
other file is a shard of another split, or known company such as an index or a README. If it is
neither, the load stops and shows calls that work. Files that the user names one by one are a
choice, and are taken as they are.
"""

import collections
import contextlib
import fnmatch
import functools
import itertools
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from jaxdata.codecs import images
from jaxdata.errors import DataError, NoSuchSplitError
from jaxdata.formats import shard_names
from jaxdata.formats.folder_tree import has_images_below, is_hidden
from jaxdata.formats.protocol import ChoiceError, SplitChoiceError
from jaxdata.formats.shard_names import Name, form_of, like_sets, shared_folder, template, words_of
from jaxdata.formats.split_names import is_split, refuse_split
from jaxdata.io.tree import Node, title_of

RECORDS = re.compile(
    r"(\.(tfrecords?|tfrec|records?|array_?record)([-_.]\d+)?|-\d+-of-\d+)(\.(gz|zz|zlib|z))?$"
)
# The names of shards, in each family of formats.
_KINDS = (
    re.compile(r"\.(tar(\.\w{2,3})?|tgz)$"),
    RECORDS,
    re.compile(r"\.(parquet|arrow)$"),
    re.compile(r"\.(np[yz]|safetensors|h5|hdf5)$"),
)
_TABLES = (".parquet", ".npy")
# Files that describe data, by their endings or by their whole names.
_NOTES = re.compile(
    r"\.(jsonl?|txt|md|rst|pdf|html?|[ct]sv|ya?ml|toml|ini|cfg|config|xml|pbtxt|names|log|out"
    r"|py|sh|ipynb|bib|cff|idx|index|tfindex|crc|md5|sha\d*|lock|dvc)$"
    r"|^(_[a-z_]+\d*|readme|licen[cs]e|notice|citation|makefile|(md5|sha\d+|check)sums?)$"
)
_ABOUT = re.compile(r"(?<![a-z])(labels?|class(es)?|meta(data)?|stats|annotations?)(?![a-z])")
# A folder with more subfolders or images than this is one of images, and slow to search.
_MAX_FOLDERS = 32
_MAX_IMAGES = 64
_MOST_SHOWN = 8
_MOST_COUNTED = 100_000

Sets = list[list[Name]]
Endings = tuple[str, ...] | re.Pattern[str]


def matches(found: Sequence[Node]) -> Sequence[Node]:
    """What a glob has matched. If that is shards, their company is left out."""
    if len({(_kind(x.name), x.name == "metadata.parquet") for x in found}) == 1:
        return found
    # A format may read a file of labels among its arrays, so only notes and sidecars go.
    known = _sidecars(list(map(str, found)))
    found = [x for x in found if not (str(x) in known or _NOTES.search(x.name.lower()))]
    if len({_kind(x.name) for x in found} - {None}) > 1:
        groups = ([Name.of(x) for x in found if _kind(x.name) is kind] for kind in _KINDS)
        sets = [some for names in groups for some in like_sets(names)]
        raise _Item(None, found).several("matches shards in several formats", sets)
    return found


def names_in(folder: Node, endings: Endings) -> list[str]:
    """The paths within a folder of the shards in it and up to two levels below, in any order."""
    entries = _entries(folder)
    files = (x for x in entries if x[-1] != "/")
    if isinstance(endings, tuple):
        found = [x for x in files if x.lower().endswith(endings)]
    else:
        found = [x for x in files if endings.search(x.rpartition("/")[2].lower())]
    known = _sidecars(entries) if any(x.endswith(_TABLES) for x in found) else ()
    return [x for x in found if x not in known]


def first_in(folder: Node, endings: Endings) -> Node | None:
    """One of a folder's shards, unless it has none, or they lie among class folders of images."""
    first = min(names_in(folder, endings), default=None)
    return folder / first if first and not has_images_below(folder) else None


def of_split(
    paths: Sequence[Node],
    split: str | None,
    inside: Endings | Callable[[Node], list[Node]],
    *,
    holds_splits: bool = False,
    company: Collection[Node] = (),
) -> tuple[str | None, list[Node]]:
    """The split that the names of the chosen shards show, if any, and those shards.

    Args:
      paths: Folders, the `matches` of globs, and files that were named one by one.
      split: A part of the shards' names, as in `test_ood-0001.tar`, or of their folder's.
      inside: The endings of the shards in a folder, or a function that lists them.
      holds_splits: Whether each file may hold several splits, so that its name need show none.
      company: Files beside the shards that the format reads itself, such as labels.
    """

    def listed(folder: Node) -> list[Node]:
        if callable(inside):
            return inside(folder)
        return [folder / name for name in shard_names.in_order(names_in(folder, inside))]

    taken: list[Node] = []
    shown, lacking = None, []
    for spec, group in itertools.groupby(paths, _spec_of):
        try:
            shown, files = _Item(spec, list(group), listed).chosen(split, holds_splits, company)
            taken += files
        except NoSuchSplitError as error:
            if split is None:
                raise
            lacking.append(error)
    if lacking and not taken:
        raise lacking[0]
    # A failed copy leaves a file without bytes.
    if len(taken) > 1 and (empty := [file for file in taken if not file.size]):
        rest = like_sets(Name.of(file) for file in taken if file.size)
        call = _naming(rest, None if shown else split)
        raise ChoiceError(
            f"{len(empty):,} of the {len(taken):,} shards are empty, such as {empty[0]}, which "
            "has no bytes. Write or copy them again.",
            {"If they are meant to have no rows, name the others": call} if rest else {},
        )
    return shown, taken


def _spec_of(path: Node) -> str | None:
    """The glob or the folder that a path stands for, or None for a file that was named."""
    return path.pattern or (str(path) if path.is_dir() else None)


class _Item:
    """The shards of one folder or glob. Without a `spec`, they were named one by one.

    Attributes:
      folders: The shards that `listed` finds in each of the `given` paths that is a folder.
      inner_split: The split that was asked for, if it lies within each file.
    """

    def __init__(self, spec: str | None, given: Sequence[Node], listed: Any = None) -> None:
        self.spec, self.pattern = spec, given[0].pattern
        self.title = spec or self.pattern or title_of(given)
        self.folders = {x: listed(x) for x in given if spec and listed and x.is_dir()}
        self.files = [file for path in given for file in self.folders.get(path, [path])]
        self.inner_split: str | None = None

    @functools.cached_property
    def names(self) -> list[Name]:
        return list(map(Name.of, self.files))

    @functools.cached_property
    def every(self) -> Sets:
        """All like sets."""
        return like_sets(self.names)

    @functools.cached_property
    def root(self) -> str:
        """Splits are looked for below this folder, and only failing that in its own name."""
        if self.spec and not self.pattern:
            return self.spec.rstrip("/") + "/"
        return shared_folder(names[0] for names in self.every)

    def chosen(
        self, split: str | None, holds_splits: bool, company: Collection[Node]
    ) -> tuple[str | None, list[Node]]:
        """The name of the split, and its shards."""
        if not self.files or not (self.spec or split):
            return None, self.files
        every = self.every
        shown, sets = self._named(split or "train")
        if not sets:
            usual, has_usual = self._usual(every[0][0]), any(self._usual(x[0]) for x in every)
            if holds_splits and _is_usual(split or "") and not has_usual:
                self.inner_split = split
            if (self.spec or has_usual) and not self._is_one(every):
                problem = f"has no split {split or 'train'!r}, among its sets of shards"
                raise self.several(problem, every, SplitChoiceError)
            if split and usual and not holds_splits:
                raise NoSuchSplitError(
                    f"{self.title} has no split {split!r}. Choose one of {sorted(usual)}."
                )
            if not holds_splits:
                refuse_split(self.title, split)
            shown, sets = None if split else min(usual, default=None), every
        elif not split and len(sets) < len(every) and not self.folders:
            raise self.several("matches shards of several splits", every)
        if self.spec:
            self._require_one_whole(sets)
            self._refuse_strays(sets, company)
        kept = {id(name) for some in sets for name in some}
        return shown, list(itertools.compress(self.files, (id(x) in kept for x in self.names)))

    @property
    def _own_name(self) -> str:
        return self.root.rstrip("/").rpartition("/")[2].lower()

    def _below(self, name: Name) -> str:
        return str(name).removeprefix(self.root)

    def _words(self, name: Name) -> list[str]:
        """The words that may tell a set from the others, without its numbers."""
        return _without_numbers((*form_of(name.folder.removeprefix(self.root)), *name.form))

    def _usual(self, name: Name) -> set[str]:
        """The words for train, validation and test in a shard's name, or else in its folder's."""
        own = set(filter(_is_usual, self._words(name)))
        return own or set(filter(_is_usual, [self._own_name]))

    def _own_words(self, name: Name) -> list[str]:
        """The words of a shard's name that not all sets have."""
        common = collections.Counter(self._words(name) if len(self.every) > 1 else ())
        for names in self.every[:_MAX_FOLDERS]:
            common &= collections.Counter(self._words(names[0]))
        return list(collections.Counter(self._words(name)) - common)

    def _named(self, split: str) -> tuple[str | None, Sets]:
        """The sets that `split` may mean, and how they spell it."""
        spellings = {word for names in self.every for word in self._words(names[0])}
        for wanted in (split, *sorted(word for word in spellings if is_split(word, split))):
            if not (words := words_of(wanted)):
                break
            exact, near = [], []
            for names in self._with_words(words):
                more = set(self._own_words(names[0])) - set(words)
                more = {word for word in more if not is_split(word, wanted)}
                if not any(map(_is_usual, more)):  # train_val is neither train nor val.
                    near.append(names)
                    exact += [] if more else [names]
            # test_ood-0 is a split of its own beside test-0, but more/test-0, test-final and
            # test-0_copy may be more of test.
            if near:
                is_alike = len({_outline(names[0], words) for names in near}) == 1
                return wanted.lower(), exact if exact and is_alike else near
        if is_split(self._own_name, split) and not any(map(_is_usual, spellings)):
            return self._own_name, self.every
        return None, []

    def _with_words(self, words: list[str]) -> Sets:
        """The shards whose names have these words. Only a number can take a part of a set."""

        def has(name: Name) -> bool:
            return f" {' '.join(words)} " in f" {' '.join(words_of(self._below(name)))} "

        if any(map(str.isdecimal, words)):
            return like_sets(filter(has, self.names))
        return [names for names in self.every if has(names[0])]

    def _is_one(self, sets: Sets) -> bool:
        """A glob may join folders that differ in a number, or that hold the same split."""
        firsts = [names[0] for names in sets]
        if len(sets) == 1 or not self.pattern or len({x.folder for x in firsts}) < len(sets):
            return len(sets) == 1
        splits = {frozenset(self._usual(name)) for name in firsts}
        if len(splits) == 1 and all(splits):
            return len({tuple(_without_numbers(name.form)) for name in firsts}) == 1
        return len({(form_of(name.folder), name.form) for name in firsts}) == 1

    def _require_one_whole(self, sets: Sets) -> None:
        if not self._is_one(sets):
            homes = sorted({self._below(names[0]).rpartition("/")[0] or "." for names in sets})
            where = f", in the folders {homes[:_MOST_SHOWN]}" if homes[1:] else ""
            kinds = "They may be splits, configs or exports of one data set"
            raise self.several(f"has several sets of shards{where}. {kinds}", sets)
        if rest := self._without_split(sets):
            raise self.several("has shards whose names show no split", sets + rest)
        for names in sets:
            if lost := self._lost(names):
                raise ChoiceError(
                    f"{self.title} has {len(names):,} of {len(names) + len(lost):,} shards: "
                    f"{names[0].folder}{lost[0]} is missing"
                    f"{f', and {len(lost) - 1:,} more' if lost[1:] else ''}. Write or copy them.",
                    {"To load only the others, name them": _naming(sets, self.inner_split)},
                )

    def _without_split(self, sets: Sets) -> Sets:
        """The other sets whose names lack only the split's word, as 0.tar beside train-0.tar."""
        words = set(self._words(sets[0][0]))
        others = ((x, set(self._words(x[0]))) for x in self.every if x not in sets)
        return [names for names, own in others if own < words and not any(map(_is_usual, own))]

    def _lost(self, names: list[Name]) -> list[str]:
        """The shards that a set lacks, and that the folder or glob would have taken."""
        pattern = "*" if self.folders else f"{self.pattern}".rpartition("/")[2]
        return fnmatch.filter(itertools.islice(shard_names.missing(names), _MOST_COUNTED), pattern)

    def _refuse_strays(self, sets: Sets, company: Collection[Node]) -> None:
        """Looks at the files beside the chosen shards, and at other formats' shards anywhere."""
        homes, usual = {names[0].folder for names in sets}, self._usual(sets[0][0])
        for folder in self.folders:
            start = str(folder / "x")[:-1]
            entries = [start + name for name in _entries(folder)]
            known = {*map(str, (*self.files, *company)), *_sidecars(entries)}
            met = [x for x in entries if x not in known and x[-1] != "/" and not _is_company(x)]
            listed = [
                self._below(name)
                for name in map(Name.of, shard_names.in_order(met))
                if (name.folder in homes or _kind(str(name)))
                and not _is_other_split(self._usual(name), usual)
            ]
            if listed[1:] or (listed and not _is_illustration(listed[0])):
                raise ChoiceError(
                    f"{self.title} has {len(listed):,} file(s) that are neither among its shards "
                    f"nor known to describe them: {listed[:_MOST_SHOWN]}. If they are unfinished "
                    "shards or other data, finish or move them.",
                    {"To load only the shards, name them": _naming(sets, self.inner_split)},
                )

    def several(self, problem: str, sets: Sets, kind: type[ChoiceError] = ChoiceError) -> DataError:
        """The error that shows the sets that were found, each with a call that loads it."""
        shown, advice = sets[:_MOST_SHOWN], "Delete any that are stale, or load one."
        choices = {f"For {title_of(names)}": self._call_for(names) for names in shown}
        usual = [set(filter(_is_usual, self._words(names[0]))) for names in shown]
        if len(sets) > _MOST_SHOWN:
            advice += f" If all {len(sets):,} are one split, pass sorted(glob.glob(pattern))."
        elif not any(_is_other_split(*pair) for pair in itertools.combinations(usual, 2)):
            choices["If they are parts of one split, name them"] = _naming(sets, self.inner_split)
        return kind(f"{self.title} {problem}. {advice}", choices)

    def _call_for(self, names: list[Name]) -> dict[str, Any]:
        """The arguments for one set: the name of its split if that works, and else its files."""
        split = "_".join(self._own_words(names[0]))
        is_its = self.spec and split and not self.inner_split and self._named(split)[1] == [names]
        if is_its and not (self._without_split([names]) or self._lost(names)):
            return {"spec": self.spec, "split": split}
        return _naming([names], self.inner_split)


def _naming(sets: Sets, split: str | None) -> dict[str, Any]:
    """The arguments of a load that names some shards one by one."""
    items = [item for names in sets for item in shard_names.spec_of(names)]
    return {"spec": items[0] if len(items) == 1 else items, "split": split}


def _entries(folder: Node) -> list[str]:
    """The paths within a folder, down to two levels below it. Those of folders end in a slash.

    Every format asks for them, so they are kept with the node, which belongs to one load.
    """
    if "shard_entries" not in vars(folder):
        found, places = list[str](), [""]
        for _ in range(3):
            scans = [_scan(folder, place) for place in places]
            places = [place for _, inner in scans if len(inner) <= _MAX_FOLDERS for place in inner]
            found += [path for files, inner in scans for path in (*files, *inner)]
        vars(folder)["shard_entries"] = found
    return vars(folder)["shard_entries"]


def _scan(folder: Node, place: str) -> tuple[list[str], list[str]]:
    """The files and the folders at a place within a folder, unless it is one of images."""
    files, inner, pictures = [], [], 0
    with contextlib.suppress(*[PermissionError] * bool(place)):
        for child in (folder / place).scan():
            if is_hidden(name := child.name):
                continue
            if child.is_dir():
                inner.append(f"{place}{name}/")
            elif (pictures := pictures + name.lower().endswith(images.SUFFIXES)) > _MAX_IMAGES:
                return [], []
            else:
                files.append(place + name)
    return files, inner


def _sidecars(paths: Sequence[str]) -> set[str]:
    """The tables and arrays that describe other shards, as img2dataset's 0.parquet does 0.tar."""
    if not (tables := [path for path in paths if path.endswith(_TABLES)]):
        return set()
    described = set()
    for path in paths:
        folder, slash, name = path.rstrip("/").rpartition("/")
        if name.isdecimal() or (not name.endswith(_TABLES) and _kind(name) in _KINDS[:2]):
            described.add(folder + slash + name.partition(".")[0])
    found = {path for path in tables if path.rpartition(".")[0] in described}
    notes = {path for path in tables if f"/{path}".endswith("/metadata.parquet")}
    return found | (notes if any(_kind(path) for path in paths if path not in notes) else set())


def _kind(path: str) -> re.Pattern[str] | None:
    return _judged(template(path.rpartition("/")[2]))[0]


def _is_company(path: str) -> bool:
    return _judged(template(path.rpartition("/")[2]))[1]


@functools.lru_cache(maxsize=256)
def _judged(name: str) -> tuple[re.Pattern[str] | None, bool]:
    """The family of formats that a file's name shows, if any, and whether it describes data."""
    name = name.lower()
    kind = next((kind for kind in _KINDS if kind.search(name)), None)
    return kind, bool(_NOTES.search(name) or _ABOUT.search(name))


def _is_illustration(path: str) -> bool:
    """Whether a file may be the picture of a README, and not one of a series."""
    return path.lower().endswith(images.SUFFIXES) and not re.search(r"\d[^/]*\.", path)


def _outline(name: Name, split: Sequence[str]) -> object:
    """What the shards of sibling splits share: their depth, and the words after their number."""
    end = _without_numbers(name.form[name.form.index("#") :]) if "#" in name.form else []
    return name.folder.count("/"), "#" in name.form, () if split[0] in end else tuple(end)


def _without_numbers(form: Sequence[str]) -> list[str]:
    return re.sub(r"#( of \d+)?", "", " ".join(form)).split()


def _is_usual(word: str) -> bool:
    return any(is_split(word, split) for split in ("train", "validation", "test"))


def _is_other_split(words: set[str], own: set[str]) -> bool:
    return bool(words and own) and not any(is_split(x, y) for x in words for y in own)
