"""Finds the image that a name in a label file stands for."""

import functools
import itertools
import re
import unicodedata
from collections.abc import Iterable, Sequence

from jaxdata.formats.folder_tree import is_folder
from jaxdata.formats.split_names import split_role
from jaxdata.formats.table.headings import has_image_suffix
from jaxdata.io.tree import Node

_ANY_SUFFIX = re.compile(r"\.\w{1,5}(#\d+)?$")
_WHOLE_NUMBER = re.compile(r"0*([0-9]+)(\.0+)?")
_SEVERAL = -1


class ImageNames:
    """The images of one folder, by the names that label files give them.

    A name can be a path, a file name or an id without extension. Its folders and its extension
    matter only where they tell images apart, so a label file still fits after a move.
    """

    def __init__(self, folder: Node, names: Sequence[str]) -> None:
        """Takes the paths of the images, counted from `folder`. They are indexed when needed."""
        self.folder, self.names, self._top = folder, names, folder.resolve()
        self._is_folder = functools.cache(is_folder)
        self._places: dict[tuple[str, str], tuple[list[Node], bool]] = {}

    @functools.cached_property
    def _by_stem(self) -> dict[str, int]:
        return _index(zip(map(stem, self.names), itertools.count()))

    @functools.cached_property
    def _by_loose_stem(self) -> dict[str, int]:
        return _index((_loose(name), image) for name, image in self._by_stem.items())

    @functools.cached_property
    def _by_tail(self) -> dict[str, int]:
        """The images that share their stem, by the endings of their paths."""
        shared = (x for x in enumerate(self.names) if self._by_stem[stem(x[1])] == _SEVERAL)
        tails = [(image, _tails(name)) for image, name in shared]
        whole = _index((tail, image) for image, own in tails for tail in own[:2])
        # A whole path beats the end of a longer one.
        return _index((tail, image) for image, own in tails for tail in own) | whole

    def find(self, name: str) -> int | None:
        """Returns the place in `names` of the one image that `name` fits, if there is one."""
        if (image := self._by_stem.get(key := stem(name))) is None:
            image = self._by_loose_stem.get(_loose(key))
        # The images may have been converted, as from DICOM, and Flickr's captions add "#0" or "#1".
        if image is None and "." in key:
            image = self._by_stem.get(_ANY_SUFFIX.sub("", key))
        if image == _SEVERAL:
            image = next((self._by_tail[x] for x in _tails(name) if x in self._by_tail), None)
        return None if image == _SEVERAL else image

    def path(self, image: int) -> str:
        """Returns the absolute path of an image."""
        return f"{self._top}/{self.names[image]}"

    def closeness(self, name: str, image: int) -> int:
        """Returns a score that grows with how much of the image's path `name` repeats."""
        return len(set(_tails(name)) & set(_tails(self.path(image))))

    def is_other_file(self, name: str, image: int, roots: Sequence[Node]) -> bool:
        """Returns whether the folders in `name` lead somewhere else than to the image it fits.

        A relative path may start in one of `roots`, or in any folder above the image. Folders that
        do not exist here, such as those of another machine, say nothing.
        """
        written, _, file = name.replace("\\", "/").rpartition("/")
        inner, _, own = self.names[image].rpartition("/")
        if written in ("", inner):
            return False
        if (key := (written, inner)) not in self._places:
            self._places[key] = self._other_folders(written, self._top / inner, roots)
        places, is_other_split = self._places[key]
        if files := [x / last for x in places for last in {file, own} if (x / last).is_file()]:
            ours = self.folder / self.names[image]
            alike = (x for x in files if x.size == ours.size)
            return not any(x.read_bytes() == ours.read_bytes() for x in alike)
        return is_other_split

    def _other_folders(
        self, written: str, folder: Node, roots: Sequence[Node]
    ) -> tuple[list[Node], bool]:
        """Returns the other folders that `written` may be, and whether it is another split's."""
        steps, above, shared = _steps(written), folder, ""
        while steps and steps[-1] == above.name:
            shared, above = f"{steps.pop()}/{shared}", above.parent
        if not (steps and above.name):
            return [], False
        starts = [*roots, *above.parents, above]
        tops = {above.parent / steps[-1], *(start / "/".join(steps) for start in starts)}
        if written.startswith("/") and str(folder).startswith("/"):
            tops = {above.parent / steps[-1], folder.tree.at("/" + "/".join(steps))}
        places = [x for top in filter(self._is_folder, tops) if is_folder(x := top / shared)]
        if any(place.resolve() == folder.resolve() for place in places):
            return [], False
        roles = {split_role(steps[-1]), split_role(above.name)}
        # A validation folder is often renamed to test, so those two differ only if both are here.
        if None not in roles and len(roles) == 2 and (places or "train" in roles):
            return places, True
        is_converted_copy = re.match(rf"{re.escape(steps[-1])}[\W_]", above.name)  # As images_256.
        return [] if is_converted_copy else places, False


def stem(name: str) -> str:
    """Returns the last part of a path, without the extension if that is an image's."""
    last = unicodedata.normalize("NFC", name).replace("\\", "/").rpartition("/")[2]
    return last.rpartition(".")[0] if has_image_suffix(last) else last


def _loose(name: str) -> str:
    """Windows ignores letter case, and spreadsheets write the id 007 as 7 or 7.0."""
    return number[1] if (number := _WHOLE_NUMBER.fullmatch(name)) else name.lower()


def _steps(path: str) -> list[str]:
    return [step for step in path.replace("\\", "/").split("/") if step not in ("", ".")]


def _tails(name: str) -> list[str]:
    """Returns the endings of a path, longest first, each with and then without its extension."""
    parts = _steps(unicodedata.normalize("NFC", name))
    ends = (parts[-1], stem(name)) if parts else ()
    return ["/".join([*parts[start:-1], end]) for start in range(len(parts)) for end in ends]


def _index(pairs: Iterable[tuple[str, int]]) -> dict[str, int]:
    """Returns the image of each key, or `_SEVERAL` if it has more than one."""
    index: dict[str, int] = {}
    for key, image in pairs:
        if index.setdefault(key, image) != image:
            index[key] = _SEVERAL
    return index
