"""A tree of image files, on a disk or within a zip, and what the names of its folders say."""

import dataclasses
import functools
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from jaxdata.codecs import images
from jaxdata.errors import DataError
from jaxdata.formats.discovery import sniff

MAX_DEPTH = 32
# The usual names of splits in English and in other languages, by the role that each plays.
_ROLES = {
    "train": "train|training|trn|entrenamiento|treino|treinamento|entra[iî]nement|apprentissage"
    "|addestramento|trening|e[gğ]itim|latih|обучение|训练|訓練|学習|학습|훈련",
    "validation": "val|valid|validation|validate|dev|eval|evaluation|hold_?out|heldout"
    "|validaci[oó]n|valida[cç][aã]o|validazione|validierung|validatie|validasi|walidacja"
    "|do[gğ]rulama|валидация|验证|驗證|検証|검증",
    "test": "test|testing|tst|pruebas?|teste|essai|prova|uji|тест|测试|測試|テスト|테스트",
}
_SPLIT = "|".join(f"(?P<{role}>{names})" for role, names in _ROLES.items())
_PLAIN = re.compile(_SPLIT, re.IGNORECASE)
# Words that come with a split's name and say no more than "data".
_FILLER = "sets?|s?daten|dat(?:a|os)|dados|images?|imgs?|s?bilder|val|数据|集|用|データ"
WORD_START = r"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))"
# A split's name as a word of a longer name, such as seg_train, Test Data, valA, myTrain or testset.
_WORD = re.compile(rf"{WORD_START}(?i:(?:{_SPLIT})(?={_FILLER}|im|ann|mask|label|(?-i:[^a-z])|$))")

Entries = tuple[list[str], list[str]]
"""The sorted names of a folder's subfolders and of its files, without the hidden ones."""


@dataclasses.dataclass(frozen=True)
class Folder:
    """One folder of a tree. It is listed only when it is asked about, and then only once.

    Attributes:
      path: Where it is. Within a zip, that is below the zip's own path.
      entries: Lists any folder of the tree.
      read: Returns the bytes of any file of the tree.
      suffixes: The extensions of the files that count as images.
      is_packed: Whether the tree is a zip's, whose inner folders cannot be loaded by their paths.
      hidden: The files whose paths match one of these are treated as if they were not there.
    """

    path: Path
    entries: Callable[[Path], Entries]
    read: Callable[[Path], bytes]
    suffixes: tuple[str, ...] = images.SUFFIXES
    is_packed: bool = False
    hidden: tuple[re.Pattern[str], ...] = ()

    @classmethod
    def on_disk(cls, path: Path, suffixes: tuple[str, ...] = images.SUFFIXES) -> "Folder":
        """Returns the tree below a local folder."""
        return cls(path, functools.cache(_entries), Path.read_bytes, suffixes)

    @classmethod
    def of_names(
        cls,
        path: Path,
        names: Iterable[str],
        suffixes: tuple[str, ...] = images.SUFFIXES,
        read: Callable[[str], bytes] = lambda name: b"",
    ) -> "Folder":
        """Returns the tree of an archive at `path`, whose members `read` reads by their names."""
        found: dict[str, tuple[set[str], list[str]]] = {"": (set(), [])}
        for name in names:
            *steps, last = name.split("/")
            if not last or any(map(sniff.is_hidden, [*steps, last])):
                continue
            if len(steps) > MAX_DEPTH:
                raise DataError(f"{path}: {name!r:.200} is over {MAX_DEPTH} folders deep.")
            if (place := "/".join(steps)) not in found:
                for depth, step in enumerate(steps):
                    found["/".join(steps[:depth])][0].add(step)
                    found.setdefault("/".join(steps[: depth + 1]), (set(), []))
            found[place][1].append(last)
        by_path = {path / place: (sorted(x), sorted(y)) for place, (x, y) in found.items()}

        def read_file(file: Path) -> bytes:
            return read(Path(os.path.relpath(file, path)).as_posix())

        return cls(path, lambda place: by_path.get(place, ([], [])), read_file, suffixes, True)

    def at(self, path: Path) -> "Folder":
        """Returns another folder of the same tree."""
        return Folder(path, self.entries, self.read, self.suffixes, self.is_packed, self.hidden)

    def without(self, patterns: Iterable[re.Pattern[str]]) -> "Folder":
        """Returns this folder as it would be without the files whose absolute paths match."""
        more = tuple(patterns)
        return dataclasses.replace(self, hidden=self.hidden + more) if more else self

    @property
    def name(self) -> str:
        return os.path.basename(os.path.abspath(self.path))

    @functools.cached_property
    def folders(self) -> dict[str, "Folder"]:
        """The subfolders by name, but for those of which everything is hidden."""
        inner = {name: self.at(self.path / name) for name in self.entries(self.path)[0]}
        return {name: x for name, x in inner.items() if not (self.hidden and x._is_hidden())}

    def _is_hidden(self) -> bool:
        return any(self.entries(self.path)) and not (self.files or self.folders)

    @functools.cached_property
    def files(self) -> list[str]:
        """The names of all the files directly in the folder."""
        names = self.entries(self.path)[1]
        for pattern in self.hidden:
            start = os.path.abspath(self.path) + "/"
            names = [name for name in names if not pattern.fullmatch(start + name)]
        return names

    @functools.cached_property
    def images(self) -> list[str]:
        """The names of the images directly in the folder."""
        return [name for name in self.files if name.lower().endswith(self.suffixes)]

    @functools.cached_property
    def holds_images(self) -> bool:
        """Whether the folder can be read, and has an image in it or below it."""
        try:
            return any(folder.images for folder in self.walk())
        except (PermissionError, FileNotFoundError, NotADirectoryError):
            return False

    @functools.cached_property
    def filled(self) -> dict[str, "Folder"]:
        """The subfolders that hold images."""
        return {name: folder for name, folder in self.folders.items() if folder.holds_images}

    def walk(self) -> Iterator["Folder"]:
        """Yields this folder and all those below it."""
        yield self
        for folder in self.folders.values():
            yield from folder.walk()

    def paths(self) -> list[str]:
        """Returns the paths of all the images, counted from this folder and sorted."""
        below = (f"{name}/{path}" for name, x in self.folders.items() for path in x.paths())
        return sorted([*self.images, *below])


def _entries(path: Path) -> Entries:
    place = os.path.abspath(path)
    if path.is_symlink() and os.path.realpath(path) in map(os.path.realpath, Path(place).parents):
        raise DataError(f"{path} links back to a folder above it. Remove the link.")
    if place.count("/") > 4 * MAX_DEPTH:
        raise DataError(f"{path} is over {4 * MAX_DEPTH} folders deep. Flatten the folders.")
    folders, files = list[str](), list[str]()
    with os.scandir(path) as scan:
        for entry in scan:
            if not sniff.is_hidden(name := entry.name):
                (folders if entry.is_dir() else files).append(name)
    return sorted(folders), sorted(files)


def subfolders(folder: Path) -> list[str]:
    """Returns the sorted names of the subfolders that are not hidden."""
    return _entries(folder)[0]


def has_images(folder: Path) -> bool:
    """Returns whether there is an image directly in the folder."""
    return bool(Folder.on_disk(folder).images)


def has_images_below(folder: Path) -> bool:
    """Returns whether there is an image in a subfolder."""
    return any(Folder.on_disk(folder / name).holds_images for name in subfolders(folder))


def split_role(name: str) -> str | None:
    """Returns "train", "validation" or "test" if a word of `name` is such a split's name."""
    word = _WORD.search(_composed(name))
    return word.lastgroup if word else None


def is_plain(name: str) -> bool:
    """Returns whether `name` is one of the usual names of a split, with nothing added."""
    return bool(_PLAIN.fullmatch(_composed(name)))


def without_role(name: str) -> str:
    """Returns what is the same in the names of two splits of one data set, such as `*2017`."""
    return _WORD.sub("*", _composed(name), count=1).lower()


def subject(name: str) -> str:
    """Returns what a name says besides its split: nothing for test1 or train_images."""
    return re.sub(rf"v(?=\d)|[\W\d_]|{_FILLER}", "", without_role(name))


def _composed(name: str) -> str:
    """macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", name)


def training_twin(file: Path) -> Path | None:
    """Returns the training split's file for one such as val.csv or val/metadata.csv, if any."""
    here = file.absolute()
    for part, rest in ((here, ()), (here.parent, (here.name,))):
        if split_role(part.name) not in (None, "train") and os.access(part.parent, os.R_OK):
            for other in sniff.visible(part.parent):
                alike = without_role(other.name) == without_role(part.name)
                if alike and split_role(other.name) == "train" and other.joinpath(*rest).is_file():
                    return other.joinpath(*rest)
    return None
