"""Says what a file or folder is when no format reads it, and how to bring its data in."""

import collections
import contextlib
import re
from collections.abc import Callable

from jaxdata.codecs import images
from jaxdata.errors import DataError
from jaxdata.formats.folder_tree import visible
from jaxdata.formats.split_names import split_role
from jaxdata.io.tree import Node

_WAY_IN = (
    "Read it with its own library, and pass the arrays to jd.from_arrays or the paths of image "
    "files to jd.from_files; or teach jd.load the format with jd.register_format."
)
NO_LISTING = (
    "a web server cannot list files. Name them in a list, or by a range such as part-{0..9}.tar."
)
# A download or a clone can leave these under the name of the real file.
_PLACEHOLDERS = {
    rb"version https://git-lfs\.": "a Git LFS pointer, not the data. Run `git lfs pull`.",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html)": (
        "an HTML page, such as a server's error or sign-in page, not the data. Download it again. "
        f"If it shows a folder: {NO_LISTING}"
    ),
}
# What general libraries do not know, and what has advice of its own.
_SIGNATURES = {
    rb"\Z": ("an empty file", "Copy or download it again. "),
    rb"\xff{4}..\0\0\x10\0\0\0": ("an Arrow file whose name does not end in .arrow", ""),
    rb"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46|PK\x03\x04.{26}[^/]*/data\.pkl": (
        "a PyTorch checkpoint",
        "",
    ),
    rb".{16}\xde\xc0\xef\xbe": ("an LMDB database", ""),
    rb"\x0a\x23\xd7\xce": ("an MXNet RecordIO file", ""),
    rb"\0\0\x08\x01": ("an idx file of labels, which is read along with its file of images", ""),
    rb"PK": ("a zip archive", "Unpack it, and load what is inside. "),
    rb"(\xef\xbb\xbf)?\s*[{\[]\s*[\"{\[\]}\d-]": (
        "a JSON file",
        "If it has the labels of images, pass it as labels= with their folder. ",
    ),
}


def refuse_placeholder(path: Node) -> None:
    """Raises if a file is only a pointer to the data, or a web page that came in its place."""
    head = path.head()
    for pattern, what in _PLACEHOLDERS.items():
        if re.match(pattern, head):
            raise DataError(
                f"{path} is {what} (jd.from_arrays and jd.from_files take data of other kinds.)"
            )


def unknown(path: Node, is_readable: Callable[[Node], bool]) -> DataError:
    """Makes the error for a path that no format recognises. `is_readable` tells if one does."""
    what, advice = _folder(path, is_readable) if path.is_dir() else _file(path)
    return DataError(
        f"{path} is {what}, in no format that jaxdata reads (see docs/formats.md). "
        f"{advice}{_WAY_IN}"
    )


def _folder(folder: Node, is_readable: Callable[[Node], bool]) -> tuple[str, str]:
    """Describes a folder by its largest file, and counts its files by their extension."""
    if not (files := [file for file in visible(folder) if file.is_file()]):
        return "an empty folder", "Check the path. "
    largest = max(files, key=lambda file: file.size)
    counts = collections.Counter(file.suffix or "no extension" for file in files).most_common(4)
    what = f"a folder of files ({', '.join(f'{count} with {end}' for end, count in counts)})"
    if is_readable(largest) and len({split_role(file.name) for file in files} - {None}) > 1:
        return what, f"Its files are named as splits, so load one of them, such as '{largest}'. "
    if is_readable(largest):
        pattern = folder / f"*{largest.suffix}"
        return what, f"Load one file, or for data in parts give a glob such as '{pattern}'. "
    kind, advice = _file(largest)
    return f"{what}, of which {largest.name!r} is {kind}", advice


def _file(path: Node) -> tuple[str, str]:
    """Names the kind of a file by its content, with any advice that is particular to that kind."""
    head = path.head()
    for pattern, found in _SIGNATURES.items():
        if re.match(pattern, head, re.DOTALL):
            return found
    import puremagic  # Importing it parses its table of signatures.

    with contextlib.suppress(puremagic.PureError, IndexError, ValueError):
        # Signatures of one or two bytes match much by chance, so the longest one counts.
        best = max(puremagic.magic_string(head), key=lambda match: len(match.byte_match))
        if best.mime_type.startswith("image") or path.suffix.lower() in images.SUFFIXES:
            return (
                f"a single image ({best.name})",
                "Load its folder, or use jd.from_files([path]). ",
            )
        if best.mime_type.startswith("video"):
            return f"a video ({best.name})", "Extract its frames as images first. "
        return f"a file of the type {best.name!r}", ""
    return f"a file that starts with {head[:16]!r}", ""
