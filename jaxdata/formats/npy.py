"""NumPy's `.npy` files, mapped in place."""

import io
import math
import re
import tokenize
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import ml_dtypes
import numpy as np

from jaxdata.data.columns import is_number
from jaxdata.data.combining import concat
from jaxdata.data.source import Source, make_source
from jaxdata.errors import DataError, warn_once
from jaxdata.formats.arrays.conversion import Layout, arranged, renumbered
from jaxdata.formats.discovery import sniff
from jaxdata.formats.discovery.paths import expand
from jaxdata.formats.discovery.split_names import refuse_split
from jaxdata.formats.options import is_array
from jaxdata.formats.protocol import Format, checked_fields
from jaxdata.storage import data_files
from jaxdata.storage.byte_stores import MappedFile
from jaxdata.storage.fetched import remote_array
from jaxdata.storage.names import natural

_LABELS = "labels.npy"
_SPLIT_WORD = re.compile(r"(?<![a-z])(train|test|val)", re.IGNORECASE)


class Header(NamedTuple):
    """What a `.npy` header says, and its own size in bytes."""

    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype
    size: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def check(self, name: str, available: int) -> None:
        """Raises unless `available` bytes hold this header and its numbers."""
        if not (is_number(self.dtype) or (self.dtype.kind in "US" and self.dtype.itemsize)):
            raise DataError(
                f"{name} has dtype {self.dtype}, and only arrays of numbers or strings are read "
                "(never pickled objects). Save it again as one such array."
            )
        if min(self.shape, default=0) < 0 or available < self.size + self.nbytes:
            raise DataError(
                f"{name} is cut off: shape {self.shape} needs {self.size + self.nbytes} bytes, "
                f"found {available}. Copy or write the file again."
            )

    def view(self, data: np.ndarray) -> np.ndarray:
        """The array in the bytes that follow the header."""
        flat = data[: self.nbytes].view(self.dtype)
        return flat.reshape(self.shape, order="F" if self.fortran else "C")

    def within(self, file: data_files.DataFile, start: int, by_range: bool) -> Any:
        """The array of the `.npy` data at `start` in a remote file.

        Wide rows are read by range, and with `by_range` narrow ones too. The rest is copied.
        """
        has_rows = len(self.shape) > 1 and not self.fortran and is_number(self.dtype)
        row_bytes = math.inf if by_range else self.nbytes / max(*self.shape[:1], 1, 1)
        shape = self.shape[::-1] if self.fortran else self.shape
        array = remote_array(
            file, start + self.size, shape, self.dtype, row_bytes if has_rows else None
        )
        return np.transpose(array) if self.fortran else array  # type: ignore[arg-type]


def read_header(name: str, file: IO[bytes]) -> Header:
    """Reads from the start of a `.npy` file up to its data."""
    try:
        short = np.lib.format.read_magic(file) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if short else np.lib.format.read_array_header_2_0
        shape, fortran, dtype = read(file)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
        raise DataError(f"{name} is cut off or not NumPy data ({error}). Write it again.") from None
    return Header(shape, fortran, stored_dtype(dtype), file.tell())


def stored_dtype(dtype: np.dtype) -> np.dtype:
    """Files have no name for bfloat16, so NumPy and h5py write it as two untyped bytes."""
    return np.dtype(ml_dtypes.bfloat16) if dtype == np.dtype("V2") else dtype


def parse(name: str, file: io.BytesIO) -> np.ndarray:
    """The array of a `.npy` file that is in memory."""
    header = read_header(name, file)
    header.check(name, len(file.getvalue()))
    return header.view(np.frombuffer(file.read(), np.uint8))


def map_array(path: Path, *, by_range: bool = False) -> Any:
    """The array in a `.npy` file. `Header.within` explains `by_range`."""
    file = data_files.of(sniff.existing(path))
    with file.open() as opened:
        header = read_header(str(path), opened)
    header.check(str(path), file.size)
    if isinstance(file, data_files.LocalFile):
        return header.view(MappedFile(path).bytes_from(header.size))
    return header.within(file, 0, by_range)


def recognises(path: Path) -> bool:
    if path.is_dir():
        return bool(_in_folder(path))
    return path.suffix.lower() == ".npy" or sniff.head(path).startswith(b"\x93NUMPY")


def _in_folder(folder: Path) -> list[Path]:
    """Lists a folder that has `labels.npy`, the arrays that it labels, and no other data."""
    entries = sniff.visible(folder) if (folder / _LABELS).is_file() else []
    data = [e for e in entries if e.is_dir() or e.suffix.lower() not in ("", ".txt", ".md")]
    # Files that are named like splits must not be joined.
    is_plain = all(e.suffix == ".npy" and not _SPLIT_WORD.search(e.stem) for e in data)
    return sorted(data, key=natural) if is_plain and len(data) > 1 else []


def load(
    paths: Sequence[Path],
    split: str | None,
    *,
    labels: Any = None,
    image_key: str | None = "image",
    fields: Sequence[str] | None = None,
    layout: Layout | None = None,
    first_label: int | None = None,
) -> Source:
    """Joins files of one array each. That is the image, or else the field that `fields` names."""
    title = sniff.title(paths)
    refuse_split(paths[0], split)
    names = [] if fields is None else checked_fields(title, fields, None)
    if image_key not in ("image", None) or len(names) > (image_key is None):
        raise DataError(
            f"{title} holds one array without a name. Load it as the image, or under another name "
            "with image_key=None and fields=['latent']. Add other files with source.with_fields."
        )
    field = image_key or next(iter(names), "features")
    paths = [file for path in paths for file in (_in_folder(path) if path.is_dir() else [path])]
    paths, files = _images_and_labels(paths, labels)
    found = data_files.each(lambda path: map_array(path, by_range=field == "image"), paths)
    arrays = [arranged(path, array, layout) for path, array in zip(paths, found, strict=True)]
    given = [renumbered(file, map_array(file), first_label) for file in files]
    if len(files) == 1 < len(paths):
        files, given = files * len(paths), _for_each_part(paths, arrays, files[0], given[0])
    if files and len(files) != len(paths):
        raise DataError(
            f"{title}: labels= names {len(files)} files for {len(paths)} of images. "
            "Give one for each, or one for all rows."
        )
    parts = []
    for place, array in enumerate(arrays):
        name = " with ".join(map(str, [paths[place], *files[place : place + 1]]))
        parts.append(make_source(name, {field: array} | ({"label": given[place]} if files else {})))
    if files or (labels := renumbered(title, labels, first_label)) is None:
        return concat(parts)
    return concat(parts).with_fields(label=labels)


def _images_and_labels(paths: list[Path], labels: Any) -> tuple[list[Path], list[Path]]:
    """Tells the files of images from those of labels, since a glob often matches both."""
    beside = [path for path in paths if path.name == _LABELS]
    files = beside if labels is None or is_array(labels) else expand(labels)
    taken = {file.resolve() for file in (*files, *beside)}
    if not (images := [path for path in paths if path.resolve() not in taken]):
        return paths, [] if files is beside else files
    if files is beside and len(beside) > 1:
        return images, [] if is_array(labels) else [path.with_name(_LABELS) for path in images]
    return images, [] if is_array(labels) else files


def _for_each_part(
    paths: list[Path], arrays: list[np.ndarray], file: Path, labels: np.ndarray
) -> list[np.ndarray]:
    """Cuts one file's labels among the parts, or repeats them if each part has all of the rows."""
    labels, sizes = np.atleast_1d(labels), [(*array.shape, 1)[0] for array in arrays]
    # A numbered file, such as label-0.npy, has the labels of one part and not of each.
    if set(sizes) != {len(labels)} or file.stem[-1:].isdigit():
        return np.split(labels, np.cumsum(sizes)[:-1])
    if len({re.sub(r"\d+", "", path.name) for path in paths}) == 1 or any(
        _SPLIT_WORD.search(path.stem) for path in paths
    ):
        warn_once(
            f"{sniff.title(paths)}: every part got the same {len(labels)} labels of {file}. If "
            "the parts are different images, give a file for each. If this is meant, list the "
            "file once for each part in labels=."
        )
    return [labels] * len(paths)


FORMAT = Format("npy", recognises, load, rank=15, joins_paths=True, streams=True)
