"""HDF5 files, whose datasets are mapped in place, or copied once if chunked or compressed.

HDF5 can link to any other file on the machine. Only a virtual dataset is followed, and only to
parts in its own folder or below.
"""

import contextlib
import functools
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from jaxdata import lazy
from jaxdata.data.columns import Column, FieldSpec, chunks
from jaxdata.data.combining import require_same_spec
from jaxdata.data.fields import LABELS, make_column, plain_column
from jaxdata.data.source import Source
from jaxdata.errors import DataError, MissingFileError
from jaxdata.formats import meaning
from jaxdata.formats.arrays.named import FEDML, KEY, NAMINGS, NO_ARRAY, Copied, NamedArrays
from jaxdata.formats.arrays.numpy_files import Header, has_suffix, stored_dtype
from jaxdata.formats.arrays.parts import (
    ArrayOptions,
    Part,
    Pieces,
    cut,
    in_memory,
    joined,
    shape_of,
)
from jaxdata.formats.damage import reported
from jaxdata.formats.protocol import USUAL
from jaxdata.io.progress import progress
from jaxdata.io.tree import Node

# What a row of text or of varying length is taken to weigh, to decide how many to copy at once.
_USUAL_VARYING_BYTES = 4096
_CLIENTS_LAYOUT = "Write one array for each field as /examples/<client id>/<field>."


def is_hdf5(file: Node) -> bool:
    return has_suffix(file, ".h5", ".hdf5") or file.head().startswith(b"\x89HDF")


def _h5py() -> Any:
    return lazy.optional("h5py", "hdf5")


def _flushed(file: Node) -> Node:
    """The file on this disk, with all that this process has written to it through open handles."""
    path, h5py = file.local(), sys.modules.get("h5py")
    for handle in h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE) if h5py else ():
        # Another thread may close its handle meanwhile, and a name may no longer be on the disk.
        with contextlib.suppress(OSError, ValueError):
            if handle.get_intent() & _h5py().h5f.ACC_RDWR and os.path.samefile(handle.name, path):
                _h5py().h5f.flush(handle)
    return Node.of(Path(path))


@contextlib.contextmanager
def _opened(name: object, local: Node) -> Iterator[Any]:
    """Opens an `h5py.File` for reading, even if h5py has it open elsewhere in any mode."""
    # Through a file object, HDF5 neither takes a lock nor minds how others opened the file.
    with (
        reported(name, OSError, KeyError, RuntimeError, kind="an HDF5 file"),
        local.open() as stream,
        _h5py().File(stream, "r") as root,
    ):
        yield root


def _is_link(group: Any, key: str) -> bool:
    return isinstance(group.get(key, getlink=True), _h5py().ExternalLink)


def _member(file: object, group: Any, key: str, kind: str, fix: str, virtual: bool = False) -> Any:
    """A member of a group, which must be of the h5py class `kind`, and lie within the file."""
    name = f"{file}: {group.name.rstrip('/')}/{key.lstrip('/')}"
    member = None if _is_link(group, key) else group.get(key, ())
    is_virtual = getattr(member, "is_virtual", False) and not virtual
    # A group on the way, or a soft link, may have led into another file.
    is_elsewhere = member is None or getattr(member, "id", group.id).fileno != group.id.fileno
    if is_elsewhere or is_virtual or getattr(member, "external", None):
        raise DataError(f"{name} is a link to data in other files. Copy that data into its place.")
    if not isinstance(member, getattr(_h5py(), kind)):
        found = "missing" if isinstance(member, tuple) else f"a {type(member).__name__}"
        raise DataError(f"{name} is {found}, not a {kind}. {fix}")
    return member


class Datasets(NamedArrays):
    """The datasets of a file. Those within groups are named by their path, as `a/b`."""

    noun = "dataset"
    namings = (FEDML, *NAMINGS)
    brings_numbers = False

    def __init__(self, file: Node) -> None:
        self.name, self._file, self._local = str(file), file, _flushed(file)
        with _opened(file, self._local) as root:
            self.specs: dict[str, FieldSpec] = dict.fromkeys(root, NO_ARRAY)
            for key in (key for key in root if not _is_link(root, key)):
                if isinstance(dataset := root.get(key), _h5py().Dataset):
                    self.specs[key] = FieldSpec(dataset.shape or (), stored_dtype(dataset.dtype))

    @functools.cached_property
    def _version(self) -> object:
        return self._local.tree.identity([self._local])

    def part(self, request: ArrayOptions) -> Part:
        asked = [request.image_key, request.label_key]
        for keys in (request.fields, request.masks):
            asked += keys if isinstance(keys, list | tuple) else []
        self.specs |= {key: NO_ARRAY for key in asked if isinstance(key, str) and "/" in key}
        usual = [key for key in self.specs if key == "image" or FEDML.split_of(key)]
        if "examples" in self.specs and not usual and not any(key in self.specs for key in asked):
            raise DataError(f"{self.name} holds clients. Use jd.federated.load_clients.")
        # In this format, image_key=None on its own asks for the usual images, if there are any.
        has_pixels = not all(map(self.holds_floats, usual))
        is_usual = request.image_key is None and request.fields is None and has_pixels
        return super().part(request.but(image_key=USUAL) if is_usual else request)

    def read(self, key: str, is_part: bool = False) -> Any:
        name, fix = f"{self.name}: {key}", "Name a dataset of numbers or text, one for each row."
        with _opened(self.name, self._local) as root:
            dataset = _member(self.name, root, key, "Dataset", fix, virtual=not is_part)
            shape, dtype = dataset.shape, stored_dtype(dataset.dtype)
            is_text = _h5py().check_string_dtype(dtype) is not None
            varies = is_text or _h5py().check_vlen_dtype(dtype) is not None
            if not shape or not (varies or dtype.kind in "biuf" or dtype != dataset.dtype):
                raise DataError(f"{name} is {dtype} {shape}, and not an array of rows. {fix}")
            if not dataset.size:
                return np.empty(shape, dtype)
            if dataset.is_virtual:
                return self._joined(name, dataset)
            # A dataset that was never written can have an offset, and no bytes there.
            is_plain = dataset.id.get_storage_size() == dataset.nbytes and not varies
            if is_plain and (offset := dataset.id.get_offset()) is not None:
                Header(shape, dtype, offset).checked(name, self._local.size)
                return self._local.array(offset, shape, dtype)

            def copy() -> Iterator[tuple[str, Any]]:
                self._file.tree.require_room(name, dataset.nbytes)
                row_bytes = _USUAL_VARYING_BYTES if varies else dataset.nbytes // len(dataset)
                with progress(f"Copying {name}", len(dataset)) as bar:
                    for rows in chunks(len(dataset), row_bytes):
                        values = (dataset.asstr("utf-8", "replace") if is_text else dataset)[rows]
                        yield KEY, make_column(name, KEY, values) if varies else values.view(dtype)
                        bar.update(len(values))

            return Copied("hdf5", name, [self._version, dataset.name], copy, [self._file]).read(KEY)

    def _joined(self, name: str, dataset: Any) -> Pieces:
        """The parts of a virtual dataset. HDF5 itself would give fill values for a missing one."""
        row, pieces, end = dataset.shape[1:], {}, 0
        refusal = DataError(
            f"{name} is virtual, and its parts do not fill it with whole rows of {dataset.dtype} "
            f"{row}, each row once. Load the parts, or copy the values into a plain dataset."
        )
        blocks = [(_block(x.vspace, dataset.shape), x) for x in dataset.virtual_sources()]
        homes: dict[Node, str] = {}
        for block, source in sorted(blocks, key=lambda x: x[0][0].start if x[0] else -1):
            if not block or block[0].start != end or list(block[1:]) != [slice(0, n) for n in row]:
                raise refusal
            file = self._file_of(name, source.file_name)
            values = Datasets(file).read(source.dset_name, is_part=True)
            taken = _block(source.src_space, shape_of(values))
            shape, end = (block[0].stop - end, *row), block[0].stop
            if not taken or homes.setdefault(file, source.file_name) != source.file_name:
                raise refusal
            if isinstance(values, Column):
                values = cut(values, taken[0].start, taken[0].stop)
                fits = len(values) == shape[0]
            else:
                fits = (values := values[taken]).size == math.prod(shape)
                fits = fits and values.dtype == stored_dtype(dataset.dtype)
            if not fits:
                raise refusal
            pieces[block[0].start] = values if isinstance(values, Column) else values.reshape(shape)
        if end != len(dataset):
            raise refusal
        return Pieces(pieces, dataset.shape)

    def _file_of(self, name: str, written: str) -> Node:
        """Finds a part. Its path is often that of the machine on which the dataset was made."""
        path, folder = PurePosixPath(written), self._file.parent
        if written == ".":
            return self._file
        steps = [step for step in path.parts if step not in ("/", "..")]
        is_below = not path.is_absolute() and ".." not in path.parts
        tails = ["/".join(steps[n:]) for n in range(1 if is_below else len(steps))]
        if found := next((folder / tail for tail in tails if (folder / tail).is_file()), None):
            return found
        raise MissingFileError(
            f"{name} is virtual, and its part {written!r} is not in {folder}. Put it there."
        )


def _block(space: Any, shape: tuple[int, ...]) -> tuple[slice, ...] | None:
    """The slices that an HDF5 selection takes of an array, if it is one block within that array."""
    if space.get_select_type() == _h5py().h5s.SEL_ALL:
        return tuple(slice(0, size) for size in shape)
    with contextlib.suppress(RuntimeError, ValueError, TypeError):  # It is empty or unlimited.
        low, high = np.array(space.get_select_bounds(), object)
        is_within = len(low) == len(shape) and (high < shape).all()
        if is_within and math.prod(high - low + 1) == space.get_select_npoints():
            return tuple(map(slice, low, high + 1))
    return None


def load_clients(file: Node) -> tuple[Source, dict[str, int]]:
    """Reads TensorFlow Federated's layout: one source of all clients, and each one's row count.

    The clients are sorted by their ids, as strings. The file is copied once into the cache.
    """
    if file.is_dir():
        found = [inner.name for inner in file.iterdir() if has_suffix(inner, ".h5", ".hdf5")]
        raise DataError(f"{file} is a folder, with the HDF5 files {found}. Give one split's file.")
    local = _flushed(file)
    version = local.tree.identity([local])
    arrays = Copied("clients", file, version, lambda: _client_rows(file, local), [file])
    fields = {key: arrays.read(key) for key in arrays.specs}
    sizes = zip(in_memory(fields.pop("/ids")).tolist(), fields.pop("/sizes").tolist(), strict=True)
    twin = file.with_name(file.name.replace("test", "train"))

    def training() -> Any:
        return (twin != file and twin.is_file() and load_clients(twin)[0].class_names) or ()

    order, layout = list(fields), "NHWC" if "image" in fields else None
    labels = fields.pop("label", None)
    part = Part(str(file), fields, layout, labels, meaning.Origin(file, "label"))
    numbering = meaning.Numbering(first_label=0, training=training)
    return joined([part], ArrayOptions(numbering=numbering)).select(*order), dict(sizes)


def _client_rows(file: Node, local: Node) -> Iterator[tuple[str, Any]]:
    """Yields the rows of each client in turn, and then the clients' "/ids" and "/sizes"."""
    with _opened(file, local) as root:
        if "examples" not in (top := list(root)):
            raise DataError(f"{file} has no group 'examples'; it has {top[:8]}. {_CLIENTS_LAYOUT}")
        examples = _member(file, root, "examples", "Group", _CLIENTS_LAYOUT)
        ids, sizes, first = sorted(examples), [], None
        with progress(f"Converting {file}", len(ids), " clients") as bar:
            for client in ids:
                name = f"{file}, client {client!r}"
                group = _member(file, examples, client, "Group", _CLIENTS_LAYOUT)
                datasets = {k: _member(file, group, k, "Dataset", _CLIENTS_LAYOUT) for k in group}
                shapes: dict[str, Any] = {field: x.shape for field, x in datasets.items()}
                if not all(shapes.values()) or len({shape[0] for shape in shapes.values()}) > 1:
                    raise DataError(f"{name} has the shapes {shapes}. Give each an entry per row.")
                sizes.append(max((shape[0] for shape in shapes.values()), default=0))
                file.tree.require_room(name, size := sum(x.nbytes for x in datasets.values()))
                for rows in chunks(sizes[-1], size // max(sizes[-1], 1)):
                    found = {k: _checked(name, k, dataset[rows]) for k, dataset in datasets.items()}
                    specs = {k: getattr(x, "spec", None) or _row_of(x) for k, x in found.items()}
                    first = first or (name, specs)
                    require_same_spec(*first, name, specs)
                    yield from found.items()
                bar.update()
    if first is None:
        raise DataError(f"{file} is empty: its {len(ids)} clients have 0 rows. {_CLIENTS_LAYOUT}")
    yield from {"/ids": ids, "/sizes": np.array(sizes)}.items()


def _checked(name: str, field: str, values: np.ndarray) -> Any:
    """Checks now what needs no other client's values, so that an error names this client."""
    is_classes = field in LABELS and values.dtype.kind in "iu" and values.shape[1:] in ((), (1,))
    if field == "image" or is_classes:
        return make_column(name, field, values)
    return values if values.dtype.kind in "biuf" else plain_column(name, field, values)


def _row_of(values: np.ndarray) -> FieldSpec:
    return FieldSpec(values.shape[1:], values.dtype)
