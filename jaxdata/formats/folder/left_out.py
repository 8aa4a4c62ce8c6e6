"""Accounts for the files of a tree that are not its images: each is company, or stops the load."""

import collections
import contextlib
import io
import os
import re

from PIL import Image

from jaxdata.formats.discovery.folders import Folder
from jaxdata.formats.folder.options import DoubtError, Options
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
            stem = name.partition(".")[0]
            is_packed = kind in _ARCHIVES and stem not in folder.filled
            if kind in _PICTURES or (is_packed and _NUMBER.sub("#", stem) in numbered):
                lost[kind].append(folder.node / name)
            elif stems and not (kind in _COMPANY or stem in stems or _NOTES.search(name)):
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
        raise DoubtError(
            f"{top.node} has files of a type that jaxdata does not read, such as {first}: "
            f"{counted({kind: len(lost[kind]) for kind in kinds})}. {advice}",
            {"To go without them": options.call.using(skip_types=skipped)},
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
    with contextlib.suppress(OSError, ValueError, Image.DecompressionBombError):
        if file.is_file() and file.size <= _LARGEST_SNIFFED:
            Image.open(
                io.BytesIO(file.read_bytes()), formats=["JPEG", "PNG", "WEBP", "GIF", "TIFF"]
            )
            return True
    return False
