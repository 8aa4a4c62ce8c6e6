"""Finding the shards in a folder, and those of one split among them."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from jaxdata.codecs import images
from jaxdata.errors import DataError, warn_once
from jaxdata.formats.discovery import sniff
from jaxdata.formats.discovery.split_names import LONG_NAMES, VALIDATION, choose_split, refuse_split
from jaxdata.storage import data_files, remote
from jaxdata.storage.names import natural

# A folder with more subfolders or images than this is one of images, and slow to search.
_MAX_FOLDERS = 32
_MAX_IMAGES = 64
_WORDS = ("train", "test", *VALIDATION)
_COUNTER = re.compile(r"_(\d+|(shard|part|chunk|batch)\d*)(_.*)?$")
# Words between a split's name and the shard's number, as in test-v2-0. A hash is not one.
_VARIANT = re.compile(r"(-(?!((shard|part|chunk|batch)[\d_]*|[a-f\d]{6,})\b)[a-z]\w*)+")
_ONE_OF = re.compile(r"(.*-)\d+(-of-(\d+)[^/]*)")


def find(folder: Path, endings: tuple[str, ...] | re.Pattern[str]) -> list[Path]:
    """The shards in the folder, or else one or two levels down, in numeric order."""
    if isinstance(endings, tuple):
        endings = re.compile(f"({'|'.join(map(re.escape, endings))})$")
    places = [folder]
    for _ in range(3):
        scans = [_scan(place, endings) for place in places]
        if found := [file for files, _ in scans for file in files]:
            return sorted(found, key=natural)
        places = [place for _, inner in scans if len(inner) <= _MAX_FOLDERS for place in inner]
    return []


def _scan(folder: Path, endings: re.Pattern[str]) -> tuple[list[Path], list[Path]]:
    files, inner, pictures = [], [], 0
    with os.scandir(folder) as entries:
        for entry in entries:
            if sniff.is_hidden(entry.name):
                continue
            if entry.is_dir():
                if os.access(entry.path, os.R_OK | os.X_OK):
                    inner.append(Path(entry.path))
            elif endings.search(entry.name.lower()):
                files.append(Path(entry.path))
            elif entry.name.lower().endswith(images.SUFFIXES):
                pictures += 1
                if pictures > _MAX_IMAGES:
                    return [], []
    return files, inner


def of_split(
    paths: Sequence[Path], split: str | None, inside: Callable[[Path], list[Path]]
) -> tuple[str | None, list[Path]]:
    """The name of the split, and its shards. Folders are replaced by the files `inside` them.

    A shard's split is a part of its name, as in `test_ood-0001.tar`, or the name of its folder.
    """
    found = [(path, file) for path in paths for file in (inside(path) if path.is_dir() else [path])]
    if split is None and [file for _, file in found] == list(paths):
        _warn_of_missing(found)
        return None, list(paths)
    wanted = (split or "train").lower()
    # A word such as "training" names a split only where no shard has a more usual word.
    for known in (_WORDS, (*_WORDS, *LONG_NAMES)):
        words = re.compile(rf"(?<![^-_.])({'|'.join(map(re.escape, (wanted, *known)))})(?![^-_.])")
        parts = [_split_of(file, path, words) for path, file in found]
        if any(name for _, name, _ in parts):
            break
    # test-ood is a split of its own beside test. With no plain train, train-images is train.
    plain = {(start, name) for start, name, variant in parts if not variant}
    names = [(start, name + variant * ((start, name) in plain)) for start, name, variant in parts]
    # What all the names start with, as in imagenet_train and imagenet_val, names the data set.
    shared = len({start for start, name in names if name}) == 1
    shared = shared and all(start + name != wanted for start, name in names)
    groups: dict[str, list[tuple[Path, Path]]] = {}
    for pair, (start, name) in zip(found, names, strict=True):
        groups.setdefault(name if shared else start + name, []).append(pair)
    if list(groups) == [""]:
        refuse_split(paths[0], split)
    else:
        split = choose_split(paths[0], split, groups)
        found = groups[split]
    _refuse_configs(found)
    _warn_of_missing(found)
    return split, [file for _, file in found]


def _split_of(file: Path, given: Path, words: re.Pattern[str]) -> tuple[str, str, str]:
    """The name of the file's split, cut before the word that shows it is one; and its variant."""
    folder = file.parent.name.lower()
    below = given in file.parent.parents
    for text in (file.name.lower(), folder if below or words.fullmatch(folder) else ""):
        if word := words.search(text):
            start = re.split(r"[-.]", text[: word.start()])[-1]
            rest = re.split(r"[-.]", text[word.end() :])[0]
            more = _VARIANT.match(text, word.end() + len(rest))
            name, variant = (_COUNTER.sub("", part) for part in (rest, more[0] if more else ""))
            return re.sub(r"^\d+_", "", start), word[0] + name, variant
    return "", "", ""


def _warn_of_missing(found: list[tuple[Path, Path]]) -> None:
    """Warns if names such as `train-00000-of-01024` count more shards than there are."""
    groups: dict[tuple[str, str, int, bool], list[Path]] = {}
    for given, file in found:
        # Each download has a folder of its own, so the files are grouped by where they came from.
        if name := _ONE_OF.fullmatch(remote.url_of(file) or data_files.location_of(file)):
            groups.setdefault((name[1], name[2], int(name[3]), given == file), []).append(file)
    for (start, end, total, is_named), files in groups.items():
        # Shards that the user named are a choice if they are few, or if the others lie beside them.
        if (count := len(files)) >= total or (is_named and 2 * count <= total):
            continue
        beside, first = os.listdir(files[0].parent), os.path.basename(start)
        if sum(name.startswith(first) and name.endswith(end) for name in beside) < total:
            warn_once(
                f"Only {count:,} of the {total:,} shards {start}*{end} are loaded. If you "
                "want all rows, check that the others have been written or copied there."
            )


def _refuse_configs(found: list[tuple[Path, Path]]) -> None:
    folders: dict[Path, set[Path]] = {}
    for given, file in found:
        folders.setdefault(given, set()).add(file.parent)
    for given, parents in folders.items():
        if len(parents) > 1:
            names = sorted(str(parent.relative_to(given)) for parent in parents)
            raise DataError(
                f"{given} has shards in several folders, which may be configs of one data set: "
                f"{names}. Load one, such as {given / names[0]}, or join them with a glob."
            )
