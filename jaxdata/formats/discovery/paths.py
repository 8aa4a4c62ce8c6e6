"""From the paths, globs, ranges and URLs that users write to local files."""

import functools
import glob
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from jaxdata.errors import DataError, MissingFileError
from jaxdata.formats import shard_names, shards
from jaxdata.formats.discovery import sniff, unneeded
from jaxdata.io import data_files, patterns, remote, urls
from jaxdata.io.tree import Node, Tree

PathSpec = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_RANGE = re.compile(r"\{(\d{1,9})\.\.(\d{1,9})\}")


def nodes(spec: PathSpec, tree: Tree) -> list[Node]:
    """The files and folders that a spec names. It is an error if any is missing."""
    return [tree.at(path) for path in expand(spec)]


def expand(spec: PathSpec, unneeded: remote.Unneeded = lambda names: ()) -> list[Path]:
    """The local files and folders that a spec names. URLs are fetched, all but `unneeded` files."""
    return [sniff.existing(path) for _, paths in _expanded(spec, unneeded) for path in paths]


def expand_split(spec: PathSpec, split: str | None) -> list[Path]:
    """`expand` for a load, which marks what globs match, and fetches no other split of a folder."""
    found = _expanded(spec, functools.partial(unneeded.of_other_splits, split))
    return [x for text, paths in found for x in (shards.matches(text, paths) if text else paths)]


def _expanded(spec: PathSpec, unneeded: remote.Unneeded) -> Iterator[tuple[str | None, list[Path]]]:
    """Yields each glob with its matches, and None with the paths that are named as they are."""
    stand_ins = data_files.current()
    remotely = stand_ins.stage if stand_ins else functools.partial(remote.stage, unneeded=unneeded)
    for (are_urls, pattern), texts in itertools.groupby(items(spec), _kind_of):
        paths = (remotely if are_urls else _locally)(texts)
        # Brackets may be a part of an object's name.
        is_literal = are_urls and len(paths) == 1 and "*" not in (pattern or "")
        yield None if is_literal else pattern, paths


def _kind_of(text: str) -> tuple[bool, str | None]:
    """Whether an item of a spec is a URL; and the item itself, if it is a glob."""
    is_url = urls.is_url(text)
    is_glob = glob.has_magic(text) and not (urls.is_web(text) if is_url else os.path.exists(text))
    return is_url, (urls.shown(text) if is_url else text) if is_glob else None


def items(spec: PathSpec) -> Iterator[str]:
    """Each path, glob or URL of a spec, with its ranges written out."""
    if isinstance(spec, list | tuple):
        if not spec:
            raise DataError("The list of paths is empty. Give at least one.")
        for item in spec:
            yield from items(item)
        return
    text = os.path.expanduser(spec)  # type: ignore[arg-type]
    if not text:
        raise DataError("The path is empty. Give a file, folder, glob or URL.")
    # Braces in the name of a file or folder that exists are not a range.
    ranges = (
        found
        for found in _RANGE.finditer(text)
        if not os.path.exists(text[: found.end()] + text[found.end() :].partition("/")[0])
    )
    if not (braces := next(ranges, None)):
        yield text
        return
    if int(braces[1]) > int(braces[2]):
        raise DataError(f"The range {braces[0]} is empty. Put the smaller number first.")
    for n in range(int(braces[1]), int(braces[2]) + 1):
        yield from items(f"{text[: braces.start()]}{n:0{len(braces[1])}}{text[braces.end() :]}")


def _locally(texts: Iterable[str]) -> list[Path]:
    return [path for text in texts for path in _local(text)]


def _local(text: str) -> list[Path]:
    if os.path.exists(text):
        return [Path(text)]
    urls.refuse_mangled(text)
    if not glob.has_magic(text):
        return [sniff.existing(Path(text))]
    find = functools.partial(glob.glob, recursive=True)
    matches = shard_names.in_order(find(patterns.literal_first(text, find)))
    if not matches:
        raise MissingFileError(f"No file matches {text}. Check the pattern and the working folder.")
    return list(map(shards.Matched, matches))
