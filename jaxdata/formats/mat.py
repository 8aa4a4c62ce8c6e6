"""MATLAB's `.mat` files, and the folder in which SVHN has one for each split."""

import contextlib
import dataclasses
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxdata.codecs import images
from jaxdata.errors import DataError
from jaxdata.formats import hdf5
from jaxdata.formats.arrays import keys as naming
from jaxdata.formats.arrays.copied import CopiedArrays
from jaxdata.formats.arrays.keyed import Keyed
from jaxdata.formats.arrays.named import NamedArrays
from jaxdata.formats.arrays.parts import Part, Request
from jaxdata.formats.discovery import sniff
from jaxdata.formats.protocol import USUAL, Format
from jaxdata.store import cache

_SVHN_FILE = re.compile(r"(train|test|extra)_32x32\.mat")
_SVHN = naming.Naming("X", "y", needs_label=True)
# SciPy's reader can crash its process on a damaged file, so it gets a process of its own.
_TO_NPZ = """
import sys, numpy, scipy.io
found = {k: numpy.asarray(v) for k, v in scipy.io.loadmat(sys.argv[1], appendmat=False).items()}
plain = {k: v for k, v in found.items() if v.dtype.kind in "biufU" and not k.startswith("__")}
numpy.savez(sys.argv[2], numpy.array(list(plain), str), *plain.values())
"""


class _MatArrays(NamedArrays):
    """The variables of a file, with their axes in the order in which MATLAB shows them."""

    noun = "variable"

    def __init__(self, path: Path, stored: NamedArrays, is_hdf5: bool) -> None:
        super().__init__(path, [name for name in stored.names if name[:1] != "#"])
        self._stored, self._is_hdf5 = stored, is_hdf5
        self._is_named_svhn = bool(_SVHN_FILE.fullmatch(path.name))
        shape = self.describe("X")[0] if sorted(self.names) == ["X", "y"] else ()
        self._looks_like_svhn = len(shape) == 4 and shape[:3] == (32, 32, 3)
        if self._looks_like_svhn:
            self.namings = (_SVHN, *naming.NAMINGS)

    def describe(self, key: str) -> tuple[tuple[int, ...], np.dtype]:
        shape, dtype = self._stored.describe(key)
        shape = shape[::-1] if self._is_hdf5 else shape
        return (max(shape),) if len(shape) == 2 and 1 in shape else shape, dtype

    def read(self, key: str) -> Any:
        value = self._stored.read(key)
        if not isinstance(value, np.ndarray):
            return value
        # MATLAB has no arrays of one dimension, only matrices of one row or one column.
        return (value.T if self._is_hdf5 else value).reshape(self.describe(key)[0])

    def part(self, request: Request) -> Part:
        is_svhn = self._looks_like_svhn and (self._is_named_svhn or request.image_key == USUAL)
        if is_svhn and request.image_key is not None and request.layout is None:
            request = dataclasses.replace(request, layout="HWCN")
        part = super().part(request)
        shape = getattr(part.fields.get("image"), "shape", ())
        if part.layout is None and _has_rows_last(shape):
            last, first = ("HWCN", "NHWC") if len(shape) == 4 else ("HWN", "NHW")
            raise DataError(
                f"{self.path}: the images have shape {shape}, and MATLAB often counts them along "
                f"the last axis. If so, pass layout={last!r}; if along the first, layout={first!r}."
            )
        if isinstance(part.labels, np.ndarray) and request.numbering.first_label is None:
            used = np.unique(part.labels).tolist()
            if is_svhn and 10 in used and 0 not in used:
                part.labels = self._digits(part.labels)
            else:  # MATLAB counts from 1.
                part.often_from_one = len(used) > 1 and used == list(range(1, len(used) + 1))
        return part

    def _digits(self, labels: np.ndarray) -> np.ndarray:
        """SVHN's labels run from 1 to 10, and 10 stands for the digit 0."""
        if not self._is_named_svhn:
            raise DataError(
                f"{self.path} has the variables and shapes of SVHN, whose label 10 is the digit 0, "
                "but not its name. If it is SVHN, give it its own name, such as train_32x32.mat. "
                "Otherwise pass first_label=1 to count the labels from 0, or first_label=0 to "
                "keep them."
            )
        return np.where(labels == 10, 0, labels)


def _has_rows_last(shape: tuple[int, ...]) -> bool:
    """Whether a shape is as likely `[H, W, C, N]` or `[H, W, N]` as it is to have N first."""
    if len(shape) == 4:
        return shape[2] in (1, 3) or shape[3] > 4
    return len(shape) == 3 and shape[1] != shape[2]


def recognises(path: Path) -> bool:
    if path.is_dir():
        # A folder that also has images, or folders of them, is read as one of images.
        return bool(_svhn_files(path)) and not any(
            entry.is_dir() or entry.suffix.lower() in images.SUFFIXES
            for entry in sniff.visible(path)
        )
    return path.suffix.lower() == ".mat" or sniff.head(path).startswith(b"MATLAB ")


def _svhn_files(folder: Path) -> list[Path]:
    return [file for file in sniff.visible(folder) if _SVHN_FILE.fullmatch(file.name)]


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[NamedArrays]:
    if sniff.head(path).startswith(b"MATLAB 7.3"):
        with hdf5.opened(path) as arrays:
            yield _MatArrays(path, arrays, is_hdf5=True)
    else:
        yield _MatArrays(path, CopiedArrays("mat", path, _read_all), is_hdf5=False)


def _read_all(path: Path) -> dict[str, Any]:
    """Reads the variables that are numbers or text. Structs and cell arrays are left out."""
    with tempfile.NamedTemporaryFile(suffix=".npz", dir=cache.root()) as copy:
        command = [sys.executable, "-P", "-c", _TO_NPZ, str(path), copy.name]
        if (run := subprocess.run(command, capture_output=True, text=True)).returncode:
            cause = run.stderr.strip().rpartition("\n")[2] or f"status {run.returncode}"
            raise DataError(
                f"{path} is cut off, damaged or not a MATLAB file (SciPy's reader ended with "
                f"{cause}). Fetch it again."
            )
        with np.load(copy.name) as arrays:
            names, *values = arrays.values()
    # MATLAB pads the rows of a matrix of characters with spaces.
    return {
        name: np.char.rstrip(value).tolist() if value.dtype.kind == "U" else value
        for name, value in zip(names.tolist(), values, strict=True)
    }


FORMAT = Format(
    "mat", recognises, Keyed(_opened, inside=_svhn_files).load, rank=46, joins_paths=True
)
