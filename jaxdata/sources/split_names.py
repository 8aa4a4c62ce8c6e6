"""Choosing among the splits that a file holds."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

from jaxdata.errors import NoSuchSplitError, UnsplitError

_VALIDATION = ("val", "validation", "valid")


def choose_split(name: object, split: str | None, available: Collection[str]) -> str:
    """The stored name of `split`: "train" by default, else the only one there is."""
    if split is None and len(available) == 1:
        return next(iter(available))
    wanted = "train" if split is None else split
    for alias in (wanted, *(_VALIDATION if wanted in _VALIDATION else ())):
        for stored in available:
            if stored.lower() == alias.lower():
                return stored
    raise NoSuchSplitError(f"{name} has no split {wanted!r}. Choose one of {sorted(available)}.")


def refuse_split(name: object, split: str | None) -> None:
    """For data that is all of one piece."""
    if split is not None:
        raise UnsplitError(
            f"{name} has no splits, but split={split!r} was given. "
            "Leave it out, and cut the source with subset() if needed."
        )


def files_of_split(
    paths: Sequence[Path], split: str | None, inside: Callable[[Path], Iterable[Path]]
) -> list[Path]:
    """Shards, with folders replaced by the files `inside` them, and cut down to one split.

    A shard's split is a word in its name, as in `train-0001.tar`, or the name of its folder.
    """
    files = [file for path in paths for file in (inside(path) if path.is_dir() else [path])]
    if split is None and files == list(paths):
        return files
    names = {"train", "test", *_VALIDATION, (split or "train").lower()}
    groups: dict[str, list[Path]] = {}
    for file in files:
        words = [*re.split(r"[-_.]", file.name.lower()), file.parent.name.lower()]
        groups.setdefault(next((word for word in words if word in names), ""), []).append(file)
    if list(groups) == [""]:
        refuse_split(paths[0], split)
        return files
    return groups[choose_split(paths[0], split, groups)]
