"""From the paths, globs, ranges and URLs that users write to local files."""

import functools
import glob
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxdata.errors import DataError, MissingFileError
from jaxdata.formats.discovery import sniff, unneeded
from jaxdata.storage import data_files, patterns, remote
from jaxdata.storage.names import natural
from jaxdata.storage.transfer import urls

PathSpec = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_RANGE = re.compile(r"\{(\d{1,9})\.\.(\d{1,9})\}")


def expand(spec: PathSpec, unneeded: remote.Unneeded = lambda names: ()) -> list[Path]:
    """The local files and folders that a spec names. URLs are fetched, all but `unneeded` files."""
    paths: list[Path] = []
    for are_urls, texts in itertools.groupby(items(spec), urls.is_url):
        if are_urls and (stand_ins := data_files.current()):
            paths += stand_ins.stage(texts)
        elif are_urls:
            paths += remote.stage(texts, unneeded)
        else:
            paths += [path for text in texts for path in _local(text)]
    return paths


def expand_split(spec: PathSpec, split: str | None) -> list[Path]:
    """`expand`, without fetching the images and shards of a remote folder's other splits."""
    return expand(spec, functools.partial(unneeded.of_other_splits, split))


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


def _local(text: str) -> list[Path]:
    if os.path.exists(text):
        return [Path(text)]
    urls.refuse_mangled(text)
    if not glob.has_magic(text):
        return [sniff.existing(Path(text))]
    find = functools.partial(glob.glob, recursive=True)
    matches = sorted(find(patterns.literal_first(text, find)), key=natural)
    if not matches:
        raise MissingFileError(f"No file matches {text}. Check the pattern and the working folder.")
    return [sniff.existing(Path(match)) for match in matches]
