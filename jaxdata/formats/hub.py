"""Chooses the files of a config and a split, in a data set of the Hugging Face Hub.

The card of a data set, which is the head of its README, may list configs and say which files make
each of their splits. Where it does not, the Hub tells the splits of shards by their names, and so
does this module. Any other repository is read like a folder.
"""

import collections
import posixpath
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import fsspec.utils

from jaxdata.codecs import images
from jaxdata.errors import DataError, MissingFileError
from jaxdata.formats import shard_names
from jaxdata.formats.split_names import choose_split
from jaxdata.io.tree import Node, Tree

_REPOSITORY = re.compile(r"hf://datasets/[^/]+/[^/@]+(@(refs/(convert|pr)/\w+|[^/]+))?/?")
# `datasets` takes none of these for data, even where a pattern matches them.
_NO_DATA = re.compile(r"(^|/)(\.|__[^/]*/|(README\.md|(config|dataset_(infos?|dict))\.json)$)")
_SHARDS = (".parquet", ".arrow", ".tar")
# `save_to_disk` and TFDS list their own splits and shards in these.
_OWN_LISTS = ("state.json", "features.json")
_KEYWORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
_NUMBERED = re.compile(r"data/([^/]+)-\d{5}-of-\d{5}[^/]*")
# A split's keyword is a word of a folder's name or, failing that, of the file's.
_KEYWORD_IN = (r"(^|[-._ \d/])({})([-._ \d][^/]*)?/", r"(^|[-._ \d/])({})[-._ \d][^/]*$")


class Choice(NamedTuple):
    """What a load reads: some `nodes`, and the `split` that their format has yet to find in them.

    `name` is what messages call the data. It has the commit, as a URL that loads it again.
    """

    name: str
    nodes: list[Node]
    split: str | None


def is_repository(spec: object) -> bool:
    """Whether a spec names a whole data set of the Hub, and not some of its files."""
    return isinstance(spec, str) and bool(_REPOSITORY.fullmatch(spec))


def chosen(tree: Tree, url: Any, config: Any, split: str | None) -> Choice | None:
    """Finds the files of a config and a split, if `url` names a data set of the Hub."""
    if not is_repository(url):
        return None
    root: Any = tree.at(url)
    client = root.client
    name = f"hf://datasets/{client.repository}@{client.commit}"
    if not isinstance(config, str | None):
        raise TypeError(f"config must be the name of one of the data set's, found {config!r}.")
    try:
        configs = {str(entry["config_name"]): dict(entry) for entry in client.configs or ()}
        entry = _config(url, configs, config) if configs else _undeclared(tree, root, config)
        folder = root / posixpath.normpath(f"/{entry.get('data_dir') or ''}")[1:]
        patterns = _patterns(entry.get("data_files"))
    except (LookupError, TypeError, ValueError) as error:
        if isinstance(error, DataError):
            raise
        raise DataError(
            f"{url}: the configs in its README are not as the Hub defines them. Name its files "
            f"instead, as in '{root}/data/train-*'."
        ) from None
    every = {x.relative_to(folder).as_posix(): x for x in tree.named(folder).glob("**/*")}
    every = {x: every[x] for x in sorted(every) if every[x].is_file()}
    if not (splits := patterns or _usual_splits(every)):
        return Choice(name, [folder], split)
    split = choose_split(url, split, splits)
    title = f"{url}, split {split!r},"
    if patterns:
        names = _matches(every, patterns[split], title)
    else:
        _require_whole(names := splits[split], title)
    files = [every[x] for x in _shards_among({x: every[x] for x in names}) or names]
    if any(file.name.lower().endswith(images.SUFFIXES) for file in files):
        files = [_folder_of(folder, files, title)]
    return Choice(f"{name} ({entry.get('config_name', 'default')}, {split})", files, None)


def _config(url: str, configs: Mapping[str, dict[str, Any]], wanted: str | None) -> dict[str, Any]:
    usual = [
        k for k, x in configs.items() if len(configs) == 1 or k == "default" or x.get("default")
    ]
    if wanted in configs or (wanted is None and len(usual) == 1):
        return configs[wanted or usual[0]]
    problem = "several configs, and no default" if wanted is None else f"no config {wanted!r}"
    raise DataError(f"{url} has {problem}. Choose one of {list(configs)!r:.2000} with config=.")


def _undeclared(tree: Tree, root: Any, wanted: str | None) -> dict[str, Any]:
    """A config that no card lists is a folder, as in the parquet files that the Hub converts to."""
    names = {child.name: child.is_dir() for child in tree.named(root).scan()}
    if f"{root.client.repository.partition('/')[2]}.py" in names:
        raise DataError(
            f"{root} is defined by a script, which is never run. Load the Hub's own conversion of "
            f"it, 'hf://datasets/{root.client.repository}@refs/convert/parquet', or name its files."
        )
    if wanted in (None, "default") and not names.get("default"):
        return {}
    folders = {k: {"config_name": k, "data_dir": k} for k in sorted(names) if names[k]}
    return _config(str(root), folders, wanted)


def _patterns(data_files: Any) -> dict[str, list[str]]:
    """The globs of each split, from any of the forms that a card may give them in."""
    if isinstance(data_files, list) and all(isinstance(x, Mapping) for x in data_files):
        data_files = {entry["split"]: entry["path"] for entry in data_files}
    if not isinstance(data_files, Mapping):
        data_files = {"train": data_files} if data_files else {}
    listed = {str(k): [x] if isinstance(x, str) else x for k, x in data_files.items()}
    return {split: list(map(posixpath.normpath, globs)) for split, globs in listed.items()}


def _shards_among(files: Mapping[str, Any]) -> list[str]:
    """The files of the kind that has the most bytes if those are shards, and otherwise none."""
    kinds, sizes = collections.defaultdict(list), collections.Counter[str]()
    for name, file in files.items():
        is_loose = name.lower().endswith(images.SUFFIXES) or file.name == "metadata.parquet"
        kinds[kind := "" if is_loose else file.suffix.lower()].append(name)
        sizes[kind] += file.site.file(file.client, file.path).size
    kind = max(sizes, key=sizes.__getitem__, default="")
    return kinds[kind] if kind in _SHARDS else []


def _usual_splits(every: Mapping[str, Node]) -> dict[str, list[str]]:
    """The shards of each split by the Hub's rules for names, or nothing to read it as a folder.

    The Hub would also join the shards of several folders, but those are as likely to be configs.
    Only its own conversion cuts a split into folders, which are `train-part0` and so on.
    """
    if any(file.name in _OWN_LISTS for file in every.values()):
        return {}
    names = _shards_among({x: file for x, file in every.items() if not _NO_DATA.search(x)})
    splits: dict[str, list[str]] = {}
    for found in filter(None, map(_NUMBERED.fullmatch, names)):
        splits.setdefault(found[1], []).append(found[0])
    for pattern in _KEYWORD_IN:
        splits = splits or {
            split: some
            for split, words in _KEYWORDS.items()
            if (some := list(filter(re.compile(pattern.format(words)).search, names)))
        }
    splits = splits or {"train": names}
    folders = ({re.sub(r"(-part\d+/)?[^/]*$", "", x) for x in some} for some in splits.values())
    return splits if all(len(own) == 1 for own in folders) else {}


def _matches(every: Mapping[str, Node], globs: list[str], title: str) -> list[str]:
    """The names that some globs match, in the order that `datasets` gives them."""
    found = []
    for glob in globs:
        # Old cards have globs such as `data/**.parquet`, which fsspec no longer takes.
        valid = re.sub(r"\*\*(?=[^/])", "**/*", re.sub(r"(?<=[^/])\*\*", "*", glob))
        is_match = re.compile(fsspec.utils.glob_translate(valid)).match
        names = [x for x in every if is_match(x) and (x == glob or not _NO_DATA.search(x))]
        _require_whole(names, title, is_match)
        if not names:
            raise MissingFileError(f"{title} has no file that matches {glob!r}, as its card says.")
        found += names
    return list(dict.fromkeys(found))


def _require_whole(
    names: Iterable[str], title: str, is_wanted: Callable[[str], Any] = bool
) -> None:
    """Raises if names such as `train-00000-of-00002` show that a wanted shard is missing."""
    for like in shard_names.like_sets(shard_names.Name.of(x) for x in names if "-of-" in x):
        lost = (like[0].folder + x for x in shard_names.missing(like))
        if first := next(filter(is_wanted, lost), None):
            raise MissingFileError(
                f"{title} lacks the shard {first}. If it is being uploaded, load it later. To "
                f"load only the shards that are there, give a list of their URLs."
            )


def _folder_of(top: Node, files: list[Node], title: str) -> Node:
    """Loose images load as the folder that holds them, which must hold no others."""
    folder = top / posixpath.commonpath([x.parent.relative_to(top).as_posix() for x in files])
    others = (x for x in set(folder.glob("**/*")) - set(files) if x.is_file())
    if other := next((x for x in others if x.name.lower().endswith(images.SUFFIXES)), None):
        raise DataError(
            f"{title} has some of the images in {folder}, and not {other.name}. Load the URL of a "
            "folder that holds just one split, or one folder for each."
        )
    return folder
