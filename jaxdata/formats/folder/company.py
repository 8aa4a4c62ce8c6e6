"""Accounts for the files of a tree that are no rows: each is known company, or stops the load.

Company is of two kinds. Files that are no images are told by their type. Masks are images too, so
they are told by being named after other images, and that name also pairs each with its image.
"""

import collections
import contextlib
import dataclasses
import itertools
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata.codecs import images
from jaxdata.codecs.maps import is_image_file
from jaxdata.errors import DataError
from jaxdata.formats.folder.matching import stem
from jaxdata.formats.folder.options import Options, some
from jaxdata.formats.folder_tree import Folder, is_folder
from jaxdata.formats.protocol import ChoiceError, Choices
from jaxdata.formats.shard_names import shared_folder
from jaxdata.formats.split_names import WORD_START, split_role
from jaxdata.io.tree import Node

# Kinds of picture that jaxdata cannot decode. They are rows that would be lost, wherever they lie.
_PICTURES = {
    *(".heic", ".heif", ".hif", ".jxl", ".jp2", ".j2k", ".jpx", ".jxr", ".svg", ".psd", ".tga"),
    *(".exr", ".hdr", ".pfm", ".pnm", ".pcx", ".dib", ".apng", ".qoi", ".dds", ".ico", ".eps"),
    *(".dng", ".raw", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2"),
    *(".dcm", ".dicom", ".nii", ".fits", ".svs"),
}
_ARCHIVES = {".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar"}
# Captions, labels, metadata, documents, code, checksums, and the archives that images came in.
_COMPANY = _ARCHIVES | {
    *(".txt", ".caption", ".cls", ".csv", ".tsv", ".json", ".jsonl", ".parquet", ".xml", ".xmp"),
    *(".yaml", ".yml", ".toml", ".ini", ".cfg", ".mat", ".lst", ".list", ".names", ".cache"),
    *(".md", ".rst", ".html", ".htm", ".pdf", ".doc", ".docx", ".xls", ".xlsx", ".log", ".url"),
    *(".py", ".ipynb", ".sh", ".m", ".md5", ".sha256", ".db", ".aae", ".bak", ".lnk"),
}
_NOTES = re.compile(r"readme|licen[cs]e|copying|notice|citation|authors|makefile|sums", re.I)
_NUMBER = re.compile(r"\d+")
_LARGEST_SNIFFED = 1 << 26

_WORDS = (
    *("mask", "seg", "segmentation", "segmented", "annotation", "label", "lbl", "gt", "truth"),
    *("anno", "annot", "trimap", "matte", "depth", "target"),
)
_MASK = re.compile(
    rf"{WORD_START}(?i:(?:ground.?)?(?:{'|'.join(_WORDS)})(?:s|maps?|ids)?)(?![a-z])"
)
_HINT = re.compile("|".join(_WORDS))  # This is a quick first test, for text in lower case.
_IMAGE = re.compile(rf"{WORD_START}(?i:(?:image|img|rgb|photo)s?)(?![a-z])")
_EITHER = re.compile(rf"[-_. ]*(?:{_MASK.pattern}|{_IMAGE.pattern})")
_LAST_WORD = re.compile(r"[-_. ][A-Za-z][A-Za-z0-9]*\.\w+$|\.\w+$")
_LOSSY = (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".avif")
# Kinds of file whose names do not give them away are looked for among so many names and folders.
_SAMPLE, _FEW_FOLDERS = 200, 6
# Class ids have at most the first number of values, and a photograph has more than the second.
_MASK_VALUES, _PHOTO_VALUES = 24, 100


def other_types(top: Folder, options: Options) -> dict[str, int]:
    """Counts the files that are not images by their extension, and raises if some may be rows.

    Those are pictures of a type that is not read, folders that are still packed, and files of an
    unknown type among the images that are not named after one: several of a type, or a picture.
    """
    counts = collections.Counter[str]()
    lost, unknown = (collections.defaultdict[str, list[Node]](list) for _ in range(2))
    for folder in top.walk():
        if len(folder.files) == len(folder.images):
            continue
        stems = {name.partition(".")[0] for name in folder.images}
        numbered = {_NUMBER.sub("#", name) for name in folder.filled if _NUMBER.search(name)}
        for name in sorted(set(folder.files).difference(folder.images)):
            counts[kind := _type(name)] += 1
            start = name.partition(".")[0]
            is_packed = kind in _ARCHIVES and start not in folder.filled
            if kind in _PICTURES or (is_packed and _NUMBER.sub("#", start) in numbered):
                lost[kind].append(folder.node / name)
            elif stems and not (kind in _COMPANY or start in stems or _NOTES.search(name)):
                unknown[kind].append(folder.node / name)
            elif folder.filled and not kind and _is_broken_link(path := folder.node / name):
                lost[kind].append(path)
    for kind, paths in unknown.items():
        if len({path.name for path in paths}) > 1 or _is_picture(paths[0]):
            lost[kind] += paths
    if kinds := [kind for kind in sorted(lost) if (kind or ".") not in options.skip_types]:
        first = lost[kinds[0]][0]
        advice = "Convert pictures to JPEG or PNG, and give them that extension."
        if kinds[0] in _ARCHIVES:
            advice = "That one is named like the folders beside it, so unpack it too."
        elif _is_broken_link(first):
            advice = "That one is a broken link, perhaps to a class folder. Mend it."
        skipped = [*options.skip_types, *(kind or "." for kind in kinds)]
        raise ChoiceError(
            f"{top.node} has files of a type that jaxdata does not read, such as {first}: "
            f"{counted({kind: len(lost[kind]) for kind in kinds})}. {advice}",
            {"To go without them": {"skip_types": skipped}},
        )
    return dict(counts)


def counted(counts: dict[str, int]) -> str:
    """Words the numbers of files of the commonest types."""
    kinds = sorted(counts, key=lambda kind: (-counts[kind], kind))[:10]
    return ", ".join(f"{counts[kind]:,} {kind or 'without extension'}" for kind in kinds)


def _type(name: str) -> str:
    kind = os.path.splitext(name)[1].lower()
    return kind if re.fullmatch(r"\.\d?[a-z]\w{0,11}", kind) else ""


def _is_broken_link(file: Node) -> bool:
    return file.is_symlink() and not file.exists()


def _is_picture(file: Node) -> bool:
    with contextlib.suppress(OSError):
        return file.is_file() and file.size <= _LARGEST_SNIFFED and is_image_file(file.read_bytes())
    return False


def matcher(root: Folder, pattern: str) -> Callable[[str], Any]:
    """Matches the absolute paths that `FOLDER`, `NAME*` or `FOLDER/NAME*` stands for.

    A bare word also stands for the files whose names end in it, as `_mask` does for a_mask.png.
    """
    (place, name), top = _parts(root, pattern), re.escape(root.path)
    if isinstance(place, Node):
        start = re.escape(str(place))
    else:
        start = f"{top}/(.*/)?{re.escape(place)}" if place else top
    name = "[^/]*".join(map(re.escape, name.split("*")))
    ending = rf"|{top}/.*{re.escape(pattern)}(\.\w+)?" if place == pattern else ""
    return re.compile(f"{start}/(.*/)?(?i:{name}){ending}", re.DOTALL).fullmatch


def _parts(root: Folder, pattern: str) -> tuple[Node | str, str]:
    """Returns a pattern's folder, as a node or as a name at any depth, and its file name."""
    place, name = os.path.split(pattern) if "*" in pattern else (pattern.rstrip("/"), "*")
    here, place = root.node.absolute(), place.removeprefix("./")
    if root.is_zipped:
        return place, name
    if place.startswith("/") or "://" in place:
        return here.tree.at(place).absolute(), name
    if place.startswith("../"):
        while place.startswith("../"):
            here, place = here.parent, place[3:]
        return here / place, name
    if any((x.node / place).is_dir() for x in [root, *root.folders.values()]):
        return place, name
    outside = [x / place for x in here.parents[: None if "/" in place else 1]]
    outside += [here.tree.at(place).absolute()] if "/" in place else []
    return next(filter(is_folder, outside), place), name


def is_named_for_masks(name: str) -> bool:
    """Returns whether a word of `name` is one for masks."""
    return bool(_HINT.search(name.lower()) and _MASK.search(name))


def masks_in(top: Folder, classes: Collection[str]) -> dict[str, bool]:
    """Finds the masks below `top`: in folders beside those of the images, and among the images.

    Returns:
      The pattern of each kind, with False if it may be mere copies, as `*_flipped.png` are.
    """
    found, is_narrow = dict[str, bool](), len(top.filled) <= _FEW_FOLDERS
    for number, folder in enumerate(top.walk()):
        for name, masks in folder.filled.items():
            is_suspect = is_named_for_masks(name) or (folder is top and is_narrow)
            if is_suspect and not (folder is top and name in classes) and _are_masks(masks, folder):
                found[f"{name}/*"] = True
        for pattern, is_certain in _among(folder, found, number < _FEW_FOLDERS):
            found.setdefault(pattern, is_certain)
    return found


def _are_masks(masks: Folder, parent: Folder) -> bool:
    """Whether one of the folders in `parent` has the masks of another.

    The more folders there are, the less a name proves, since people photograph masks and labels.
    """
    word, siblings = _MASK.search(masks.name), parent.filled.values()
    # Where both folders have the word, as with_mask and without_mask do, it says nothing.
    others = [x for x in siblings if x is not masks]
    others = [x for x in others if not word or word[0].lower() not in x.name.lower()]
    neutral = sum(not is_named_for_masks(other.name) for other in others)
    if word and neutral < 3 and any(_IMAGE.search(other.name) for other in others):
        return True
    own = _first_paths(masks)
    if len(siblings) > _FEW_FOLDERS or (not word and own[0].lower().endswith(_LOSSY)):
        return False
    for pairs in filter(None, (_pairs(_first_paths(other), own) for other in others)):
        image, mask = (_look(parent.file(path)) for path in pairs[0])
        is_plainer = neutral < 2 or mask.is_grey > image.is_grey or mask.values < image.values
        if (word and is_plainer and mask.values <= _PHOTO_VALUES) or _are_plain(parent, pairs):
            return True
    return False


def are_photographs(folder: Folder) -> bool:
    """Returns whether the first image in a folder has the many colours of a photograph."""
    look = _look(folder.file(_first_paths(folder)[0]))
    return look.values > _PHOTO_VALUES and not look.is_grey


def _first_paths(top: Folder) -> list[str]:
    paths = (f"{folder.path}/{name}" for folder in top.walk() for name in folder.images)
    return list(itertools.islice(paths, _SAMPLE))


def _among(folder: Folder, known: Collection[str], is_sampled: bool) -> Iterator[tuple[str, bool]]:
    """Yields the kinds of file in one folder that are named after others there."""
    names, text, words = folder.images, "/".join(folder.images).lower(), {}
    if not ((has_word := any(map(text.__contains__, _WORDS))) or is_sampled):
        return
    for name in names if has_word else ():
        if word := _MASK.search(name):
            start = len(name[: word.start()].rstrip("-_. "))
            words[f"*{name[start : word.end()]}*" if start else f"{word[0]}*"] = word[0].lower()
    for pattern in sorted(set(words).difference(known)):
        own = [name for name in names if pattern.strip("*") in name]
        if _pairs([name for name in names if words[pattern] not in name.lower()], own):
            yield pattern, True
    groups = collections.defaultdict(list)
    for name in names[:_SAMPLE] if is_sampled else ():
        if not _MASK.search(name) and (last := _LAST_WORD.search(name)):
            groups[last[0]].append(f"{folder.path}/{name}")
    large = {x: own for x, own in groups.items() if len(own) > 1 or len(groups) == 2}
    for (ending, own), (other, rest) in itertools.permutations(large.items(), 2):
        if len(large) > _FEW_FOLDERS or len(pairs := _pairs(rest, own)) < max(len(own) - 1, 1):
            continue
        is_lossless = not ending.lower().endswith(_LOSSY)
        if is_lossless and _are_plain(folder, pairs):
            yield f"*{ending}", True
        elif not stem(other) and (stem(ending) or is_lossless) and pairs[len(rest) // 2 or 1 :]:
            yield f"*{ending}", False


def _are_plain(top: Folder, pairs: Sequence[tuple[str, str]]) -> bool:
    """Returns whether the second files of some pairs hold few values, and the first ones many."""
    looks = ([_look(top.file(path)) for path in pair] for pair in pairs[:3])
    return all(
        image.size == mask.size and mask.values <= _MASK_VALUES and image.values > _PHOTO_VALUES
        for image, mask in looks
    )


class _Look(NamedTuple):
    """An image's size, its number of colours up to 257, and whether it has no hue."""

    size: tuple[int, int] = (0, 0)
    values: int = 0
    is_grey: bool = False


def _look(file: Node) -> _Look:
    with contextlib.suppress(DataError, OSError), images.opened(str(file), file.read_bytes()) as x:
        if len(x.getbands()) == 1:
            return _Look(x.size, min(len(np.unique(np.asarray(x))), 257), True)
        has_hue = np.ptp(np.asarray(x.convert("RGB")), axis=-1).any()
        return _Look(x.size, len(x.getcolors(256) or range(257)), not has_hue)
    return _Look()


def hold_class_ids(file: Node) -> bool:
    """Returns whether a file is one that `masks=` takes: lossless, and not in colour."""
    suffix = file.suffix.lower()
    return suffix == ".npy" or (suffix not in _LOSSY and _look(file).is_grey)


def paired_masks(root: Folder, folder: Folder, names: Sequence[str], options: Options) -> list[Any]:
    """Returns the mask that `masks=` gives each of the images `names` below `folder`, or None."""
    pattern, own = str(options.masks), folder.path
    place, _ = _parts(root, pattern)
    top = root.at(place) if isinstance(place, Node) else root
    top = dataclasses.replace(top, suffixes=(*images.SUFFIXES, ".npy"))
    every = [f"{top.path}/{path}" for path in top.paths()] if top.node.is_dir() else []
    masks = list(filter(matcher(root, pattern), every))
    shared = len(shared_folder([f"{top.path}/", f"{own}/"]))
    if role := _role(own[shared:]):
        masks = [x for x in masks if _role(os.path.dirname(x[shared:])) in (role, None)]
    if not masks:
        raise ChoiceError(
            f"masks={pattern!r} matches no file for the images of {folder.node}. Give their "
            "folder, a pattern for their names such as '*_mask.png', or both: 'gt/*_ids.png'."
        )
    paths = [f"{own}/{name}" for name in names]
    found = collections.defaultdict(list)
    for image, mask in _pairs(paths, masks):
        found[image].append(mask)
    counts = collections.Counter(mask for own in found.values() for mask in own)
    endings = {x[0] for mask in masks[:_SAMPLE] if (x := _LAST_WORD.search(mask))}
    ordered = sorted(endings, key=lambda ending: ("label" not in ending.lower(), ending))
    inside = os.path.dirname(pattern) if "*" in pattern else pattern
    narrower: Choices = {
        f"For the {x} files": {"masks": os.path.join(inside, f"*{x}")}
        for x in (ordered[:_FEW_FOLDERS] if len(ordered) > 1 else ())
    }
    if len(found) != len(counts) or sum(counts.values()) != len(found) or not found:
        raise ChoiceError(
            f"The files of masks={pattern!r}, such as {masks[0]}, do not pair one to one by name "
            f"with the images, such as {paths[0]}. Narrow the pattern to one kind of file, or "
            "pass both lists to jd.from_files.",
            narrower,
        )
    # Other splits' masks may be left over, but not one among the images or named after one of them.
    places, stems = set(map(os.path.dirname, paths)), set(map(stem, paths))
    unused = (mask for mask in masks if mask not in counts)
    spare = [
        x for x in unused if os.path.dirname(x) in places or stem(x).rpartition("_")[0] in stems
    ]
    absent = [path for path in paths if path not in found]
    if (absent or spare) and not options.skip_unlisted:
        lack = "image(s) have no mask" if absent else "mask(s) are left over"
        raise ChoiceError(
            f"With masks={pattern!r}, {len(absent or spare):,} {lack}: {some(absent or spare, 3)}.",
            ({} if absent else narrower) | {"To leave those out": {"skip_unlisted": True}},
        )
    return [top.file(found[path][0]) if path in found else None for path in paths]


def _role(path: str) -> str | None:
    return next(filter(None, map(split_role, path.split("/"))), None)


def _pairs(paths: Sequence[str], masks: Sequence[str]) -> list[tuple[str, str]]:
    """Pairs the files whose paths are the same, but for what marks each list as a whole."""
    both = (paths, masks)
    top = len(shared_folder([*paths, *masks]))  # A folder above the data may be called images too.
    places = [[path[top:].rpartition("/")[0] for path in own] for own in both]
    ours, theirs = ({step for x in set(own) for step in x.split("/")} for own in places)
    shared = ours & theirs
    short = {x: tuple(s for s in x.split("/") if s in shared) for x in {*places[0], *places[1]}}
    best: list[tuple[str, str]] = []
    for image_ids, mask_ids in itertools.product(*map(_ids, both)):
        by_key = collections.defaultdict(list)
        for mask, place, name in zip(masks, places[1], mask_ids, strict=True):
            by_key[short[place], name].append(mask)
        keyed = zip(paths, places[0], image_ids, strict=True)
        found = [(x, mask) for x, at, name in keyed for mask in by_key.get((short[at], name), ())]
        best = max(best, found, key=len)
        if len(best) >= min(map(len, both)):
            break
    return best


def _ids(paths: Sequence[str]) -> list[list[str]]:
    """Returns the files' stems: whole, without words such as "mask", and without a shared end."""
    stems = [stem(path) for path in paths]
    shared = os.path.commonprefix([x[::-1] for x in stems])[::-1]  # noqa: RUF071
    end = re.search(r"[\W_]+[A-Za-z].*", shared)
    cut = [x.removesuffix(end[0] if end else "") for x in stems]
    return [stems, [_EITHER.sub("", x).strip("-_. ") for x in stems], cut]
