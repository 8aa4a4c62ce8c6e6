"""From the paths, globs, ranges and URLs that users write to the nodes of a tree."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from jaxdata.errors import DataError, MissingFileError
from jaxdata.formats import shard_names, shards
from jaxdata.formats.unknown import NO_LISTING
from jaxdata.io import urls
from jaxdata.io.clients import DeniedError
from jaxdata.io.tree import Node, Tree
from jaxdata.parallel import batched
from jaxdata.store import logs
from jaxdata.store.manifest import FLUSHES, MANIFEST, PARTS

PathSpec = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_RANGE = re.compile(r"\{(\d{1,9})\.\.(\d{1,9})\}")
_FILE_NAME = re.compile(
    r"\.(np[yz]|safetensors|h5|hdf5|mat|parquet|arrow|[ct]sv|txt|jsonl?|tar|t?gz|zip)$"
    r"|record[^.]*$|-\d+-of-\d+$"
)


def is_spec(value: Any) -> bool:
    """Whether a value is a path, a glob or a URL, or a list of them."""
    some = value if isinstance(value, list | tuple) else [value]
    return bool(some) and all(isinstance(item, str | os.PathLike) for item in some)


def nodes(spec: PathSpec, tree: Tree) -> list[Node]:
    """The files and folders that a spec names. It is an error if any is missing."""
    return [node for found in _found(spec, tree) for node in found]


def data_nodes(spec: PathSpec, tree: Tree) -> list[Node]:
    """`nodes` for the data of a load, without the company of the shards that a glob has matched."""
    found = ((some[0].pattern, some) for some in _found(spec, tree))
    return [x for text, some in found for x in (shards.matches(some) if text else some)]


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


def _found(spec: PathSpec, tree: Tree) -> Iterator[list[Node]]:
    """Yields what each item names. A range may be endless, so they are taken some at a time."""
    for texts in batched(items(spec), 256):
        yield from tree.each(lambda pair: _matches(*pair), [(x, tree.at(x)) for x in texts])


def _matches(text: str, node: Node) -> list[Node]:
    if urls.is_web(text):
        return [_on_the_web(node)]
    if not os.path.exists(text):
        urls.refuse_mangled(text)
    is_glob = glob.has_magic(str(node))
    # Brackets may be a part of a name. In a URL a star never is, which spares a request.
    if not is_glob or (not (urls.is_url(text) and "*" in text) and node.exists()):
        return [_named(node)]
    top = next(folder for folder in node.parents if not glob.has_magic(str(folder)))
    found = {str(x): x for x in top.glob(node.relative_to(top).as_posix())}
    matches = [found[name] for name in shard_names.in_order(list(found))]
    if not (matches := [x for x in matches if x.is_dir()] if text.endswith("/") else matches):
        raise MissingFileError(
            f"No file matches {urls.shown(text)}. Check the pattern and the working folder."
        )
    for match in matches:
        match.pattern = urls.shown(text)
    return node.tree.each(node.tree.named, matches)


def _named(node: Any) -> Node:
    """A bucket's policy may allow reading and no listing. A store is then found as on the web."""
    try:
        return node.tree.named(node)
    except DeniedError:
        if not (node / MANIFEST).is_file():
            raise
    node.client.lists, node.site.failure = False, None
    return _on_the_web(node)


def _on_the_web(node: Node) -> Node:
    """A web server lists no folders, so data in one is found by the names that its files have.

    Once the tree has seen such a file, it knows that the node is a folder.
    """
    if "*" in str(node):
        raise DataError(f"{node} is a glob, but {NO_LISTING}")
    if not _FILE_NAME.search(node.name):
        if (node / PARTS / FLUSHES).is_file() or (node / logs.commit_file(0)).is_file():
            raise DataError(
                f"{node} is a data set in parts, which a web server cannot list. Load it from a "
                f"bucket, or give the URL of each folder in {PARTS}."
            )
        any((node / name).is_file() for name in (MANIFEST, "dataset_info.json"))
    return node.tree.named(node)
