"""Chooses the files of a config and a split, in a data set of the Hugging Face Hub.

The card of a data set, which is the head of its README, may list configs and say which files make
each of their splits. Where it does not, the repository is read like any other folder.
"""

import posixpath
import re
from collections.abc import Mapping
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
    if not patterns:
        return Choice(name, [tree.named(folder)], split)
    split = choose_split(url, split, patterns)
    files = _matches(tree.named(folder), patterns[split], f"{url}, split {split!r},")
    if any(file.name.lower().endswith(images.SUFFIXES) for file in files):
        files = [_folder_of(folder, files, f"{url}, split {split!r},")]
    return Choice(f"{name} ({entry['config_name']}, {split})", files, None)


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
    return _config(str(root), {k: {"data_dir": k} for k in sorted(names) if names[k]}, wanted)


def _patterns(data_files: Any) -> dict[str, list[str]]:
    """The globs of each split, from any of the forms that a card may give them in."""
    if isinstance(data_files, list) and all(isinstance(x, Mapping) for x in data_files):
        data_files = {entry["split"]: entry["path"] for entry in data_files}
    if not isinstance(data_files, Mapping):
        data_files = {"train": data_files} if data_files else {}
    listed = {str(k): [x] if isinstance(x, str) else x for k, x in data_files.items()}
    return {split: list(map(posixpath.normpath, globs)) for split, globs in listed.items()}


def _matches(folder: Node, globs: list[str], title: str) -> list[Node]:
    """The files that some globs match, in the order that `datasets` gives them."""
    every = {x.relative_to(folder).as_posix(): x for x in folder.glob("**/*") if x.is_file()}
    found, in_order = dict[str, Node](), sorted(every)
    for glob in globs:
        is_match = re.compile(fsspec.utils.glob_translate(glob)).match
        names = [x for x in in_order if is_match(x) and (x == glob or not _NO_DATA.search(x))]
        counted = (shard_names.Name.of(every[x]) for x in names if "-of-" in x)
        for like in shard_names.like_sets(counted):
            where = posixpath.dirname(str(like[0]).removeprefix(f"{folder}/"))
            lost = (posixpath.join(where, x) for x in shard_names.missing(like))
            if first := next(filter(is_match, lost), None):
                raise MissingFileError(
                    f"{title} lacks the shard {first}. If it is being uploaded, load it later. To "
                    f"load only the shards that are there, give a list of their URLs."
                )
        if not names:
            raise MissingFileError(f"{title} has no file that matches {glob!r}, as its card says.")
        found |= {name: every[name] for name in names}
    return list(found.values())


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
