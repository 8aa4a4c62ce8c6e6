"""Accounts for the files of a tree that are not its images: each is company, or stops the load."""

import collections
import contextlib
import io
import os
import re
from pathlib import Path

from PIL import Image

from jaxdata.formats.discovery.folders import Folder
from jaxdata.formats.folder.advice import DoubtError
from jaxdata.formats.folder.folder_options import Options

# Kinds of picture that jaxdata cannot decode. They are rows that would be lost, wherever they lie.
_PICTURES = {
    *(".heic", ".heif", ".hif", ".jxl", ".jp2", ".j2k", ".jpx", ".jxr", ".svg", ".psd", ".tga"),
    *(".exr", ".hdr", ".pfm", ".pnm", ".pcx", ".dib", ".apng", ".qoi", ".dds", ".ico", ".eps"),
    *(".dng", ".raw", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2"),
    *(".dcm", ".dicom", ".nii", ".fits", ".svs"),
}
# Captions, labels, metadata, documents, code, checksums, and the archives that images came in.
_COMPANY = {
    *(".txt", ".caption", ".cls", ".csv", ".tsv", ".json", ".jsonl", ".parquet", ".xml", ".xmp"),
    *(".yaml", ".yml", ".toml", ".ini", ".cfg", ".mat", ".lst", ".list", ".names", ".cache"),
    *(".md", ".rst", ".html", ".htm", ".pdf", ".doc", ".docx", ".xls", ".xlsx", ".log", ".url"),
    *(".py", ".ipynb", ".sh", ".m", ".md5", ".sha256", ".db", ".aae", ".bak"),
    *(".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar"),
}
_NOTES = re.compile(r"readme|licen[cs]e|copying|notice|citation|authors|makefile|sums", re.I)
_LARGEST_SNIFFED = 1 << 26


def other_types(top: Folder, options: Options) -> dict[str, int]:
    """Counts the files that are not images by their extension, and raises if some may be rows.

    Those are pictures of a type that is not read, and files of an unknown type among the images
    that are not named after one: several of a type, or one that turns out to be a picture.
    """
    counts, lost = collections.Counter[str](), collections.defaultdict(list)
    for folder in top.walk():
        if len(folder.files) == len(folder.images):
            continue
        others = set(folder.files).difference(folder.images)
        stems = {name.partition(".")[0] for name in folder.images}
        unknown = collections.defaultdict[str, list[Path]](list)
        for name in sorted(others):
            counts[kind := _type(name)] += 1
            if kind in _PICTURES:
                lost[kind].append(folder.path / name)
            elif stems and kind not in _COMPANY and name.partition(".")[0] not in stems:
                unknown[kind] += [] if _NOTES.search(name) else [folder.path / name]
        for kind, paths in unknown.items():
            lost[kind] += paths if len(paths) > 1 or any(_is_picture(top, x) for x in paths) else []
    if kinds := [k for k in sorted(lost) if lost[k] and (k or ".") not in options.skip_types]:
        skipped = [*options.skip_types, *(kind or "." for kind in kinds)]
        raise DoubtError(
            f"{top.path} has files of a type that jaxdata does not read, such as "
            f"{lost[kinds[0]][0]}: {counted({kind: len(lost[kind]) for kind in kinds})}. Convert "
            "pictures to JPEG or PNG, and give them that extension.",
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


def _is_picture(tree: Folder, path: Path) -> bool:
    with contextlib.suppress(OSError, ValueError, Image.DecompressionBombError):
        if tree.is_packed or (path.is_file() and path.stat().st_size <= _LARGEST_SNIFFED):
            Image.open(io.BytesIO(tree.read(path)), formats=["JPEG", "PNG", "WEBP", "GIF", "TIFF"])
            return True
    return False
