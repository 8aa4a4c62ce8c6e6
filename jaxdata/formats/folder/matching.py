"""Finds the image that a name in a label file stands for."""

import filecmp
import functools
import itertools
import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from jaxdata.codecs import images
from jaxdata.formats.discovery.folders import split_role

# A folder of latents has an array file in place of each image.
_SUFFIXES = (*images.SUFFIXES, ".npy", ".npz", ".safetensors")
_ANY_SUFFIX = re.compile(r"\.\w{1,5}(#\d+)?$")
_WHOLE_NUMBER = re.compile(r"0*([0-9]+)(\.0+)?")
_SEVERAL = -1


def has_image_suffix(name: str) -> bool:
    """Returns whether `name` ends as an image file's does."""
    return name.lower().endswith(_SUFFIXES)


class ImageIndex:
    """The images of one folder, by the names that label files give them.

    A name can be a path, a file name or an id without extension. Its folders and its extension
    matter only where they tell images apart, so a label file still fits after a move.
    """

    def __init__(self, paths: Sequence[str], folder: str = "") -> None:
        """Indexes `paths`, which all start with the path `folder`."""
        self.paths, self.folder = paths, folder

    @functools.cached_property
    def _by_stem(self) -> dict[str, int]:
        index: dict[str, int] = {}
        for image, path in enumerate(self.paths):
            _add(index, stem(path), image)
        return index

    @functools.cached_property
    def _by_tail(self) -> dict[str, int]:
        """The images that share their stem, by the endings of their paths."""
        index: dict[str, int] = {}
        whole: dict[str, int] = {}
        for image, path in enumerate(self.paths):
            tails = (
                _tails(path[len(self.folder) :]) if self._by_stem[stem(path)] == _SEVERAL else []
            )
            for tail in tails:
                _add(index, tail, image)
            for tail in tails[:2]:
                _add(whole, tail, image)
        return index | whole  # A whole path beats the end of a longer one.

    def find(self, name: str) -> int | None:
        """Returns the place in `paths` of the one image that `name` fits, if there is one."""
        key = stem(name)
        image = self._by_stem.get(key)
        if image is None:
            image = self._by_loose_stem.get(_loose(key))
        # The images may have been converted, as from DICOM, and Flickr's captions add "#0" or "#1".
        if image is None and "." in key:
            image = self._by_stem.get(_ANY_SUFFIX.sub("", key))
        if image == _SEVERAL:
            image = next((self._by_tail[t] for t in _tails(name) if t in self._by_tail), None)
        return None if image == _SEVERAL else image

    @functools.cached_property
    def _by_loose_stem(self) -> dict[str, int]:
        index: dict[str, int] = {}
        for name, image in self._by_stem.items():
            _add(index, _loose(name), image)
        return index

    def closeness(self, name: str, image: int) -> int:
        """Returns a score that grows with how much of the image's path `name` repeats."""
        return len(set(_tails(name)) & set(_tails(self.paths[image])))


class OtherFolders:
    """Decides whether the folders in a row's path lead somewhere else than to an image.

    Folders that do not exist here, such as those of another machine, say nothing.
    """

    def __init__(self, roots: Sequence[Path]) -> None:
        """A relative path may start in one of `roots`, or in any folder above the image."""
        self._roots = roots
        self._meaning = functools.cache(self._meaning_of)

    def hold(self, name: str, image: str) -> bool:
        """Returns whether `name` stands for another file than the one at the path `image`."""
        written, _, file = name.replace("\\", "/").rpartition("/")
        if not written or not os.path.isabs(image):
            return False
        folder, _, own_file = image.rpartition("/")
        places, other_split = self._meaning(written, folder)
        files = [place / last for place in places for last in {file, own_file}]
        if files := [path for path in files if os.path.isfile(path) and os.access(path, os.R_OK)]:
            return not any(filecmp.cmp(path, image, shallow=False) for path in files)
        return other_split

    def _meaning_of(self, written: str, folder: str) -> tuple[list[Path], bool]:
        """Returns the other folders that `written` may be, and whether it is another split's."""
        theirs, ours = PurePosixPath(written).parts[::-1], Path(folder).parts[::-1]
        pairs = zip(theirs, ours, strict=False)
        shared = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
        if shared in (len(theirs), len(ours)):
            return [], False
        named, own = theirs[shared], ours[shared]
        beside = Path(*ours[:shared:-1], *theirs[shared::-1])
        starts = [*self._roots, *Path(folder).parents]
        places = list(filter(os.path.isdir, {beside, *(start / written for start in starts)}))
        if any(os.path.samefile(place, folder) for place in places):
            return [], False
        roles = {split_role(named), split_role(own)}
        # A validation folder is often renamed to test, so those two differ only if both are here.
        if None not in roles and len(roles) == 2 and (places or "train" in roles):
            return places, True
        is_converted_copy = re.match(rf"{re.escape(named)}[\W_]", own)  # As images_256 is.
        return [] if is_converted_copy else places, False


def stem(name: str) -> str:
    """Returns the last part of a path, without the extension if that is an image's."""
    last = _normal(name).rpartition("/")[2]
    return last.rpartition(".")[0] if has_image_suffix(last) else last


def _loose(name: str) -> str:
    """Windows ignores letter case, and spreadsheets write the id 007 as 7 or 7.0."""
    number = _WHOLE_NUMBER.fullmatch(name)
    return number[1] if number else name.lower()


def _normal(name: str) -> str:
    return unicodedata.normalize("NFC", name).replace("\\", "/")


def _tails(name: str) -> list[str]:
    """Returns the endings of a path, longest first, each with and then without its extension."""
    parts = [part for part in _normal(name).split("/") if part not in ("", ".")]
    ends = (parts[-1], stem(name)) if parts else ()
    return ["/".join([*parts[start:-1], end]) for start in range(len(parts)) for end in ends]


def _add(index: dict[str, int], key: str, image: int) -> None:
    index[key] = image if index.get(key, image) == image else _SEVERAL
