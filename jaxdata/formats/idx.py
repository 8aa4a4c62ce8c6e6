"""The idx files of MNIST, Fashion-MNIST and EMNIST, gzipped or not."""

import gzip
import math
import re
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxdata.data import saved
from jaxdata.data.columns import chunks
from jaxdata.data.source import Source, columns_of
from jaxdata.errors import DataError
from jaxdata.formats.arrays.conversion import Layout
from jaxdata.formats.arrays.parts import Part, Request, joined
from jaxdata.formats.discovery import sniff
from jaxdata.formats.discovery.paths import PathSpec, expand
from jaxdata.formats.discovery.split_names import choose_split, refuse_split
from jaxdata.formats.meaning import Numbering, Origin
from jaxdata.formats.options import is_array
from jaxdata.formats.protocol import Format
from jaxdata.store import cache
from jaxdata.store.writer import Writer

MAX_ROW_BYTES = 1 << 28
_IMAGES = re.compile(r"(?:(.*)-)?(train|t10k|test)-images[-.]idx3-ubyte(\.gz)?")


def recognises(path: Path) -> bool:
    named = path.is_file() and "idx3-ubyte" in path.name
    return named or sniff.head(path).startswith(b"\0\0\x08\x03") or bool(_splits(path))


def load(
    path: Path,
    split: str | None,
    *,
    labels: Any = None,
    layout: Layout | None = None,
    numbering: Numbering,
) -> Source:
    if path.is_dir():
        splits = _splits(path)
        split = choose_split(path, split, splits)
        path = _only_variant(path, splits[split])
    else:
        refuse_split(path, split)
    _require_emnist_options(path, layout, numbering.first_label)
    files = [path]
    if not is_array(labels):
        files.append(_labels_beside(path) if labels is None else _only(labels))

    def build(out: Writer) -> None:
        for field, rank, file in zip(("image", "label"), (3, 1), files, strict=False):
            for values in _read(file, rank):
                saved.append_fields(out, str(file), {field: values})
        if len(files) > 1 and out.length("image") != out.length("label"):
            raise DataError(
                f"{files[0]} has {out.length('image')} images, but {files[1]} has "
                f"{out.length('label')} labels. Use the two files of one split."
            )

    found = columns_of(saved.cached_source("idx", str(path), cache.identity(files), build))
    rows = {field: parts[0].layout().rows for field, parts in found.items()}
    labels = np.asarray(labels) if is_array(labels) else rows["label"]
    image, origin = {"image": rows["image"][..., 0]}, Origin(files[-1], "label")
    part = Part(str(path), image, layout, labels, origin, notes={"split": split})
    return joined([part], Request(split, numbering))


def _only_variant(folder: Path, variants: dict[str, Path]) -> Path:
    names = sorted(variants)
    if len(names) > 1:
        raise DataError(
            f"{folder} holds several data sets: {names}. Load the images of one, as in "
            f"jd.load({str(variants[names[0]])!r}); its labels are found beside them."
        )
    return variants[names[0]]


def _require_emnist_options(path: Path, layout: Layout | None, first_label: int | None) -> None:
    """Libraries differ in whether they undo EMNIST's oddities, and a model may rely on either."""
    needed = []
    if path.name.startswith("emnist-") and layout is None:
        needed.append(("stores its images transposed", "layout='NWH'", "layout='NHW'"))
    if path.name.startswith("emnist-letters-") and first_label is None:
        needed.append(("numbers its letters from 1", "first_label=1", "first_label=0"))
    if needed:
        facts, undone, kept = zip(*needed, strict=True)
        raise DataError(
            f"{path}: EMNIST {' and '.join(facts)}. To undo that, pass {', '.join(undone)}. To "
            f"keep the data as it is stored, pass {', '.join(kept)}."
        )


def _only(labels: PathSpec) -> Path:
    if len(files := expand(labels)) > 1:
        raise DataError(f"labels= names {len(files)} files. Give the one of these images.")
    return files[0]


def _splits(folder: Path) -> dict[str, dict[str, Path]]:
    """Finds the image files of each split, by the name of the data set that they belong to."""
    folder = folder / "raw" if (folder / "raw").is_dir() else folder  # As torchvision keeps them.
    files = sorted(folder.glob("*idx3-ubyte*"), reverse=True) if folder.is_dir() else []
    matches = ((_IMAGES.fullmatch(f.name), f) for f in files if f.is_file() and f.name[0] != ".")
    splits: dict[str, dict[str, Path]] = {}
    for match, file in matches:
        if match:
            splits.setdefault(match[2].replace("t10k", "test"), {})[match[1] or "mnist"] = file
    return splits


def _labels_beside(images: Path) -> Path:
    stem = images.name.removesuffix(".gz").replace("images", "labels").replace("idx3", "idx1")
    for candidate in (images.with_name(stem), images.with_name(stem + ".gz")):
        if candidate != images and candidate.is_file():
            return candidate
    raise DataError(f"{images} has no {stem} beside it. Name the label file with labels=.")


def _read(path: Path, rank: int) -> Iterator[np.ndarray]:
    opener = gzip.open if sniff.head(path).startswith(b"\x1f\x8b") else open
    try:
        with opener(path, "rb") as file:
            magic, *shape = struct.unpack(f">{rank + 1}I", file.read(4 + 4 * rank))
            row_bytes = math.prod(shape[1:])
            if magic != 0x800 + rank or not 0 < row_bytes <= MAX_ROW_BYTES:
                raise DataError(
                    f"{path} has magic number {magic} and shape {shape}; expected {0x800 + rank}, "
                    f"for uint8 of {rank} dimensions. Check that it is the right file."
                )
            cache.require_room(str(path), shape[0] * row_bytes)
            for rows in chunks(shape[0], row_bytes):
                size = (rows.stop - rows.start) * row_bytes
                if len(data := file.read(size)) < size:
                    raise EOFError(f"{rows.start + len(data) // row_bytes} of {shape[0]} rows")
                yield np.frombuffer(data, np.uint8).reshape(-1, *shape[1:])
            if file.read(1):
                raise EOFError(f"more bytes than its {shape[0]} rows")
    except (EOFError, struct.error, gzip.BadGzipFile, zlib.error) as error:
        raise DataError(f"{path} is cut off or damaged ({error}). Fetch it again.") from None


FORMAT = Format("idx", recognises, load, rank=25)
