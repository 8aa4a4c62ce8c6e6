"""MATLAB's `.mat` files, and the folder in which SVHN has one for each split."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxdata.codecs import images
from jaxdata.data.columns import FieldSpec
from jaxdata.errors import DataError
from jaxdata.formats.arrays import hdf5
from jaxdata.formats.arrays.named import NAMINGS, Copied, NamedArrays, Naming
from jaxdata.formats.arrays.parts import ArrayOptions, Part
from jaxdata.formats.damage import cut_off
from jaxdata.formats.folder_tree import visible
from jaxdata.formats.protocol import USUAL
from jaxdata.io import disk
from jaxdata.io.tree import Node

_SVHN_FILE = re.compile(r"(train|test|extra)_32x32\.mat")
# SciPy's reader can crash its process on a damaged file, so it gets a process of its own.
_TO_NPZ = """
import sys, numpy, scipy.io
found = {k: numpy.asarray(v) for k, v in scipy.io.loadmat(sys.argv[1], appendmat=False).items()}
plain = {k: v for k, v in found.items() if v.dtype.kind in "biufU" and not k.startswith("__")}
numpy.savez(sys.argv[2], numpy.array(list(plain), str), *plain.values())
"""


def is_mat(node: Node) -> bool:
    if not node.is_dir():
        return node.suffix.lower() == ".mat" or node.head().startswith(b"MATLAB ")
    # A folder that also has images, or folders of them, is read as one of images.
    return bool(Variables.files_in(node)) and not any(
        x.is_dir() or x.suffix.lower() in images.SUFFIXES for x in visible(node)
    )


class Variables(NamedArrays):
    """The variables of a file. They are stored with their axes reversed, which this undoes."""

    noun = "variable"

    def __init__(self, file: Node) -> None:
        self._stored: NamedArrays
        if file.head().startswith(b"MATLAB 7.3"):
            self._stored = hdf5.Datasets(file)
        else:
            version = file.tree.identity([file])
            self._stored = Copied("mat", file, version, lambda: _read_all(file), [file])
        stored = sorted(self._stored.specs.items())
        self.name, self.specs = str(file), {k: _reversed(*x) for k, x in stored if k[:1] != "#"}
        shape = self.specs["X"].shape if list(self.specs) == ["X", "y"] else ()
        self._looks_like_svhn = len(shape) == 4 and shape[:3] == (32, 32, 3)
        self._is_named_svhn = bool(_SVHN_FILE.fullmatch(file.name))
        self.namings = (Naming("X", "y"), *NAMINGS) if self._looks_like_svhn else NAMINGS

    @staticmethod
    def files_in(folder: Node) -> list[Node]:
        return sorted(folder / x.name for x in folder.scan() if _SVHN_FILE.fullmatch(x.name))

    def read(self, key: str) -> Any:
        value = self._stored.read(key)
        return value.T.reshape(self.specs[key].shape) if isinstance(value, np.ndarray) else value

    def part(self, request: ArrayOptions) -> Part:
        is_svhn = self._looks_like_svhn and (self._is_named_svhn or request.image_key == USUAL)
        if is_svhn and request.image_key is not None and request.layout is None:
            request = request.but(layout="HWCN")
        part = super().part(request)
        shape = getattr(part.fields.get("image"), "shape", ())
        if part.layout is None and _may_have_rows_last(shape):
            last, first = ("HWCN", "NHWC") if len(shape) == 4 else ("HWN", "NHW")
            raise DataError(
                f"{self.name}: the images have shape {shape}, and MATLAB often counts them along "
                f"the last axis. If so, pass layout={last!r}; if along the first, layout={first!r}."
            )
        if not isinstance(part.labels, np.ndarray) or request.numbering.first_label is not None:
            return part
        used = np.unique(part.labels).tolist()
        if not (is_svhn and 10 in used and 0 not in used):  # MATLAB counts from 1.
            part.often_from_one = len(used) > 1 and used == list(range(1, len(used) + 1))
        elif self._is_named_svhn:
            part.labels = np.where(part.labels == 10, 0, part.labels)
        else:
            raise DataError(
                f"{self.name} has the variables and shapes of SVHN, whose label 10 is the digit 0, "
                "but not its name. If it is SVHN, give it its own name, such as train_32x32.mat. "
                "Otherwise pass first_label=1 to count the labels from 0, or first_label=0 to "
                "keep them."
            )
        return part


def _reversed(shape: Any, dtype: np.dtype) -> FieldSpec:
    """MATLAB has no arrays of one dimension, only matrices of one row or one column."""
    return FieldSpec((max(shape),) if len(shape) == 2 and 1 in shape else shape[::-1], dtype)


def _may_have_rows_last(shape: tuple[int, ...]) -> bool:
    """Whether a shape is as likely `[H, W, C, N]` or `[H, W, N]` as it is to have N first."""
    if len(shape) == 4:
        return shape[2] in (1, 3) or shape[3] > 4
    return len(shape) == 3 and shape[1] != shape[2]


def _read_all(file: Node) -> Iterator[tuple[str, Any]]:
    """Yields the variables that are numbers or text. Structs and cell arrays are left out."""
    with tempfile.NamedTemporaryFile(suffix=".npz", dir=disk.root()) as copy:
        command = [sys.executable, "-P", "-c", _TO_NPZ, str(file.local()), copy.name]
        if (run := subprocess.run(command, capture_output=True, text=True)).returncode:
            cause = run.stderr.strip().rpartition("\n")[2] or f"status {run.returncode}"
            raise cut_off(file, f"SciPy's reader of MATLAB files ended with {cause}")
        with np.load(copy.name) as arrays:
            names, *values = arrays.values()
    file.tree.require_room(file, sum(value.nbytes for value in values))
    for name, value in zip(names.tolist(), values, strict=True):
        # MATLAB pads the rows of a matrix of characters with spaces.
        yield name, np.char.rstrip(value).tolist() if value.dtype.kind == "U" else value.T
