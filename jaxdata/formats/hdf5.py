"""HDF5 files of arrays, which are mapped in place, or copied once if chunked or compressed."""

import contextlib
import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxdata import lazy
from jaxdata.data import stored
from jaxdata.data.columns import chunks
from jaxdata.data.fields import make_column
from jaxdata.errors import DataError
from jaxdata.formats import npy
from jaxdata.formats.arrays import keys as naming
from jaxdata.formats.arrays.keyed import Keyed
from jaxdata.formats.arrays.named import NamedArrays
from jaxdata.formats.arrays.parts import Part, Request
from jaxdata.formats.discovery import sniff
from jaxdata.formats.protocol import USUAL, Format
from jaxdata.io.byte_stores import MappedFile
from jaxdata.io.progress import progress
from jaxdata.store import cache
from jaxdata.store.writer import Writer

# What a row of text or of varying length is taken to weigh, to decide how many to copy at once.
_USUAL_VARYING_BYTES = 4096


def recognises(path: Path) -> bool:
    named = path.is_file() and path.suffix.lower() in (".h5", ".hdf5")
    return named or sniff.head(path).startswith(b"\x89HDF")


@contextlib.contextmanager
def open_file(path: Path) -> Iterator[Any]:
    """Opens an `h5py.File` for reading, even if h5py has it open elsewhere in any mode."""
    h5py = lazy.optional("h5py", "hdf5")
    try:
        # Through a file object, HDF5 neither takes a lock nor minds how others opened the file.
        with open(path, "rb") as raw:
            flush_writers(path)
            with h5py.File(raw, "r") as file:
                yield file
    except (OSError, KeyError, RuntimeError) as error:
        if getattr(error, "errno", None):  # This one is from the system, as for a full disk.
            raise
        raise DataError(
            f"{path} is cut off or damaged ({error}). If a program is still writing it, let that "
            "finish; otherwise copy it again."
        ) from None


def flush_writers(path: Path) -> None:
    """Writes out what this process has put in the file through a handle that is still open."""
    if not (h5py := sys.modules.get("h5py")):
        return
    for handle in h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE):
        # Another thread may close its handle meanwhile, and a name may no longer be on the disk.
        with contextlib.suppress(OSError, ValueError):
            if handle.get_intent() & h5py.h5f.ACC_RDWR and os.path.samefile(handle.name, path):
                h5py.h5f.flush(handle)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[NamedArrays]:
    """Opens the datasets of a file. Those within groups are named by their path, as `a/b`."""
    with open_file(path) as file:
        yield _Datasets(path, file)


class _Datasets(NamedArrays):
    noun = "dataset"
    namings = (naming.FEDML, *naming.NAMINGS)
    brings_numbers = False

    def __init__(self, path: Path, file: Any) -> None:
        super().__init__(path, list(file))
        self._path = path
        self._file, self._identity = file, functools.cache(lambda: cache.identity([path]))

    def describe(self, key: str) -> tuple[tuple[int, ...], np.dtype]:
        h5py = lazy.optional("h5py", "hdf5")
        is_own = not isinstance(self._file.get(key, getlink=True), h5py.ExternalLink)
        if not is_own or not isinstance(dataset := self._file.get(key), h5py.Dataset):
            return (), np.dtype(object)
        return dataset.shape or (), npy.stored_dtype(dataset.dtype)

    def read(self, key: str) -> Any:
        return _values(self._path, _member(self._path, self._file, key), self._identity)

    def part(self, request: Request) -> Part:
        asked = [request.image_key, request.label_key]
        for keys in (request.fields, request.masks):
            asked += keys if isinstance(keys, list | tuple) else []
        paths = (key for key in asked if isinstance(key, str) and "/" in key)
        self.names += [key for key in paths if key in self._file]
        usual = [k for k in self.names if k == "image" or naming.FEDML.split_of(k)]
        if "examples" in self.names and not usual and not set(asked) & set(self.names):
            raise DataError(f"{self.path} holds clients. Use jd.federated.load_clients.")
        # In this format, image_key=None on its own asks for the usual images, if there are any.
        has_pixels = not all(map(self.holds_floats, usual))
        if request.image_key is None and request.fields is None and has_pixels:
            request = dataclasses.replace(request, image_key=USUAL)
        return super().part(request)


def _member(path: Path, file: Any, key: str) -> Any:
    """A group or dataset of the file, or None. A link into another file is never followed."""
    if isinstance(file.get(key, getlink=True), lazy.optional("h5py", "hdf5").ExternalLink):
        raise _elsewhere(f"{path}: {key}")
    return file.get(key)


def _elsewhere(name: str) -> DataError:
    return DataError(f"{name} keeps its values in other files. Load those, or copy them into one.")


def _values(path: Path, dataset: Any, identity: Callable[[], Any]) -> Any:
    """Reads a dataset as a mapped array, or as a column if it holds text or ragged rows."""
    h5py = lazy.optional("h5py", "hdf5")
    name = f"{path}: {dataset.name}"
    if not isinstance(dataset, h5py.Dataset) or not dataset.shape:
        raise DataError(f"{name} is not an array of rows. Name a dataset with one entry per row.")
    is_text = h5py.check_string_dtype(dataset.dtype) is not None
    varies = is_text or h5py.check_vlen_dtype(dataset.dtype) is not None
    if not varies and dataset.dtype.kind not in "biuf" and dataset.dtype != np.dtype("V2"):
        raise DataError(
            f"{name} is {dataset.dtype} {dataset.shape}. Store rows of numbers or text."
        )
    if dataset.external or dataset.is_virtual:
        raise _elsewhere(name)
    if not dataset.size:
        return np.empty(dataset.shape, dataset.dtype)
    # A dataset that was never written can have an offset, and no bytes there.
    written = dataset.id.get_storage_size() == dataset.nbytes
    if written and not varies and (offset := dataset.id.get_offset()) is not None:
        header = npy.Header(dataset.shape, False, npy.stored_dtype(dataset.dtype), offset)
        header.check(name, path.stat().st_size)
        return header.view(MappedFile(path).bytes_from(offset))

    def copy(out: Writer) -> None:
        cache.require_room(name, dataset.nbytes)
        row_bytes = _USUAL_VARYING_BYTES if varies else dataset.nbytes // len(dataset)
        with progress(f"Copying {name}", len(dataset)) as bar:
            for rows in chunks(len(dataset), row_bytes):
                values = (dataset.asstr("utf-8", "replace") if is_text else dataset)[rows]
                if varies:
                    stored.append_column(out, "values", make_column(name, "values", values))
                else:
                    out.append("values", values.view(npy.stored_dtype(values.dtype)))
                bar.update(rows.stop - rows.start)

    store = cache.cached("hdf5", [identity(), dataset.name], copy)
    return stored.read_column(store, name, "values") if varies else store.arrays["values"]


FORMAT = Format("hdf5", recognises, Keyed(opened).load, rank=20, joins_paths=True)
