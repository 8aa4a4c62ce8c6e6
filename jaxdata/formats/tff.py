"""Reads TensorFlow Federated's HDF5 files, which hold `/examples/<client id>/<field>`."""

from pathlib import Path
from typing import Any

from jaxdata import lazy
from jaxdata.data import saved, stored
from jaxdata.data.checks import require_same_spec
from jaxdata.data.columns import FieldSpec, chunks
from jaxdata.data.fields import make_columns
from jaxdata.data.source import Source
from jaxdata.errors import DataError
from jaxdata.formats import hdf5
from jaxdata.formats.discovery import sniff
from jaxdata.io.progress import progress
from jaxdata.store import cache
from jaxdata.store.writer import Writer

_LAYOUT = "Write one array for each field as /examples/<client id>/<field>."


def load(path: Path) -> tuple[Source, dict[str, int]]:
    """Returns one source with the rows of every client in order, and each client's row count.

    The clients are sorted by their ids, as strings. The file is converted once, into the cache.
    """
    if path.is_dir():
        found = [file.name for file in sniff.visible(path) if file.suffix in (".h5", ".hdf5")]
        raise DataError(f"{path} is a folder, with the HDF5 files {found}. Give one split's file.")

    def build(out: Writer) -> None:
        if not lazy.optional("h5py", "hdf5").is_hdf5(path):
            raise DataError(
                f"{path} starts with {sniff.head(path)[:8]!r}, so it is not an HDF5 file. If it is "
                "an archive, unpack it and give one split's .h5 file."
            )
        with hdf5.open_file(path) as file:
            _convert(path, file, out)

    hdf5.flush_writers(path)  # The cache must see the file as it now is.
    store = cache.cached("clients", cache.identity([path]), build)
    sizes = dict(zip(store.meta["ids"], store.meta["sizes"], strict=True))
    return saved.from_store(store, str(path)), sizes


def _convert(path: Path, file: Any, out: Writer) -> None:
    """Writes the rows of all clients to `out`, with their ids and sizes as metadata."""
    if "examples" not in list(file):
        raise DataError(f"{path} has no group 'examples'; it has {list(file)[:8]}. {_LAYOUT}")
    examples = _member(path, file, "examples", "Group")
    ids, sizes = sorted(examples), []
    first: tuple[str, dict[str, FieldSpec]] | None = None
    with progress(f"Converting {path}", len(ids), " clients") as bar:
        for client in ids:
            name, group = f"{path}, client {client!r}", _member(path, examples, client, "Group")
            arrays = {field: _member(path, group, field, "Dataset") for field in group}
            sizes.append(_size(name, arrays))
            size = sum(array.nbytes for array in arrays.values())
            cache.require_room(name, size)
            for rows in chunks(sizes[-1], size // max(sizes[-1], 1)):
                columns = make_columns(name, {f: array[rows] for f, array in arrays.items()})
                spec = {field: column.spec for field, column in columns.items()}
                first = first or (name, spec)
                require_same_spec(*first, name, spec)
                for field, column in columns.items():
                    stored.append_column(out, field, column)
            bar.update()
    if first is None:
        raise DataError(f"{path} is empty: its {len(ids)} clients have 0 rows. {_LAYOUT}")
    saved.describe(out, None)
    out.meta.update(ids=ids, sizes=sizes)


def _member(path: Path, group: Any, name: str, kind: str) -> Any:
    """Returns the member `name` of `group`, which must be of the h5py class `kind`.

    HDF5 can link to any other file on the machine, so data that is stored elsewhere is refused.
    """
    h5py = lazy.optional("h5py", "hdf5")
    where = f"{path}: {group.name.rstrip('/')}/{name}"
    member = group[name] if isinstance(group.get(name, getlink=True), h5py.HardLink) else None
    if member is None or getattr(member, "external", None) or getattr(member, "is_virtual", False):
        raise DataError(f"{where} is a link to data kept elsewhere. Copy that data into its place.")
    if not isinstance(member, getattr(h5py, kind)):
        raise DataError(f"{where} is a {type(member).__name__}, not a {kind}. {_LAYOUT}")
    return member


def _size(name: str, arrays: dict[str, Any]) -> int:
    """Returns a client's number of rows, on which all of its arrays must agree."""
    shapes = {field: array.shape for field, array in arrays.items()}
    if not all(shapes.values()) or len({shape[0] for shape in shapes.values()}) > 1:
        raise DataError(
            f"{name}: the fields have the shapes {shapes}. Give each one entry per row."
        )
    return max((shape[0] for shape in shapes.values()), default=0)
