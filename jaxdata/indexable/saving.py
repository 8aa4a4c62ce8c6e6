"""`save`, which tells sources, batches and rows apart, and writes an object's rows to a store.

The rows pass through the builder of indexes, which decides what they mean. Their files go straight
to the store. All else waits in a temporary index, since its type depends on the whole column.
"""

import contextlib
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from PIL import Image

from jaxdata.codecs.images import BadImageError
from jaxdata.codecs.records import EncodedImage
from jaxdata.data import storage
from jaxdata.data.combining import require_labels_below
from jaxdata.data.encoded import Encoded
from jaxdata.data.fields import is_scalar
from jaxdata.data.source import Source, columns_of
from jaxdata.errors import DataError
from jaxdata.formats import boxes
from jaxdata.formats.checking import Checking
from jaxdata.formats.indexing import Index, scanning
from jaxdata.formats.indexing.writing import IndexWriter
from jaxdata.indexable.reading import Rows
from jaxdata.indexable.rows import features_of
from jaxdata.io.tree import Node
from jaxdata.parallel import batched
from jaxdata.store.array_writer import ArrayWriter, new_store
from jaxdata.store.publish import destination
from jaxdata.store.reader import Store
from jaxdata.writing import batches, saving

_ROWS_PER_WRITE = 256
# The rules for values advise options of a load. Here, the same fix lies in the object.
_ADVICE = {
    r"pass \w+_key=None, fields=\[.*?\]": "give dicts in which it has another name",
    r"leave (it|the field) out (of|with) fields=(\[\])?": "leave it out of the rows",
    r"(?<=[Pp]ass )classes=|(?<=in )classes=": "dataset.classes=",
    r"[Pp]ass (?=dataset\.)": "set ",
    r"Pass bits=.*": "Give their pixels in 8 bits, or save jd.from_files(paths, bits=...).",
    r"(For \(ymin|If they are on the upright).*": "Give PIL images, turned as the coordinates are.",
    r"If -1 means no label, pass first_label=0": "If -1 means no label, give None in its place",
}


def save(
    source: Any, path: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None
) -> None:
    """Writes data to a folder that `load` maps. An earlier save is replaced atomically.

    Args:
      source: What to write, in constant memory. Encoded images keep their bytes. It is a `Source`;
        or any object with `__len__` and `__getitem__` whose rows are dicts or `(image, label)`,
        such as a torch or Hugging Face data set, as docs/moving.md describes; or an iterable of
        batches, each a dict of what `writer`'s `append` takes. A pipeline's batches lose their
        padding rows and the fields that start with `_`.
      path: A folder that is new, empty or an earlier save; or such a URL, as in `s3://a/b`. What
        `writer` has flushed is never replaced.
      storage_options: For a URL: credentials and other settings of the file system.

    Returns:
      None.

    Raises:
      DataError: If a row or a batch is bad. An earlier save then stays as it was.

    >>> import tempfile, jaxdata as jd
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(jd.from_arrays(label=[3, 1], caption=["a cat", "a dog"]), folder)
    ...     jd.load(folder)["caption"].tolist()
    ['a cat', 'a dog']
    """
    has_rows = _has_rows(source)
    is_iterable = isinstance(source, Iterable) and not isinstance(source, Mapping | str)
    if not (has_rows or is_iterable or isinstance(source, Source)):
        raise batches.not_saveable(type(source).__name__)
    if has_rows and not len(source):
        raise DataError(f"{path} was not written: the data has 0 rows. Give at least one.")
    with destination(path, storage_options) as folder, new_store(folder) as out:
        if isinstance(source, Source):
            saving.write_source(out, source)
        elif has_rows:
            with _advised():
                _write_rows(out, source)
        else:
            batches.write_batches(out, source)


@contextlib.contextmanager
def _advised() -> Iterator[None]:
    """Gives the errors of a load the fixes that work for an object."""
    try:
        yield
    except BadImageError as error:
        raise DataError(f"{error.args[0]}. Replace it, or leave its row out.") from None
    except DataError as error:
        for pattern, advice in _ADVICE.items() if error.__cause__ is None else ():
            error.args = (re.sub(pattern, advice, str(error)),)
        raise


def _has_rows(data: Any) -> bool:
    """Tells whether an object gives rows by their number. A list of batches could do so too."""
    is_indexable = hasattr(type(data), "__len__") and hasattr(type(data), "__getitem__")
    is_streamed = hasattr(type(data), "cast_column") and not is_indexable  # By Hugging Face.
    if is_streamed and not all(map(_is_list, next(iter(data), {}).values())):
        raise DataError(
            "save: this IterableDataset gives single rows, and an iterable must give batches. "
            "Load it without streaming=True, or read it with jd.load('hf://datasets/...')."
        )
    if not is_indexable or isinstance(data, Source | Mapping | str | bytes | np.ndarray):
        return False
    if not isinstance(data, Iterable) or features_of(data):
        return True
    try:
        first = data[0]  # type: ignore[index]
    except NotImplementedError:  # torch's IterableDataset inherits a method that only raises this.
        return False
    except Exception:  # Reading it as a row reports that.
        return not isinstance(data, list | tuple)
    if not isinstance(first, Mapping):
        return isinstance(first, tuple | list | bytes | Image.Image)
    image = first.get("image")
    if isinstance(image, bytes | Mapping) or any(
        isinstance(x, Image.Image) for x in first.values()
    ):
        return True
    shape = tuple(getattr(image, "shape", ()))
    if "_mask" in first or (image is not None and len(shape) not in (2, 3)):
        return False
    lists = list(filter(_is_list, first.values()))
    is_float = "float" in str(getattr(image, "dtype", ""))
    if not lists or is_float or len(shape) == 2 or shape[2:] in ((1,), (3,)):
        return True
    if shape and (shape[0] in (1, 3) or shape[2] == 4) and len(lists) == 1:
        if not isinstance(data, list | tuple):
            return True
        if len(first) > 1 or hasattr(image, "detach"):
            raise DataError(
                f"save: 'image' has shape {shape}, so it may be one image or a batch of grey ones. "
                "Give rows as (image, label) or with PIL images, or batches as [N, H, W, 1]."
            )
    is_batch = len(lists) == len(first) and len(set(map(len, lists))) == 1
    return not (is_batch or isinstance(data, list | tuple))


def _is_list(value: Any) -> bool:
    return hasattr(value, "__len__") and not is_scalar(value)


def _write_rows(out: ArrayWriter, dataset: Any) -> None:
    title = type(dataset).__name__
    reader = Rows(title, dataset)
    checked: Any = scanning.rows_of(reader, Checking(), [(0, Node.of(title))], reader.workers.ended)
    # No manifest names this writer's files, so they are removed with the store's other leftovers.
    index = ArrayWriter(out.path, None)
    with contextlib.closing(reader.workers), contextlib.closing(checked):
        IndexWriter(index, title, reader, ()).write(_diverted(out, checked), False, len(dataset))
    store = Store(Node.of(out.path), index.arrays(), index.meta, "", sys.maxsize)
    source = Index(title, store, (), reader).source()
    if not features_of(dataset):  # Hugging Face turns its images too, so its rows stay as they are.
        boxes.judged(source, (), None)
    if source.class_names:
        require_labels_below(source, len(source.class_names), "its class names list")
    rest = []
    for field, (column,) in columns_of(source).items():
        if field in reader.images and isinstance(column, Encoded):
            out.meta["columns"][field] = column.kind
        else:  # Small images of one size are kept as pixels, as a load keeps them.
            storage.remove_images(out, field)
            rest.append(field)
    storage.mark_as_source(out, source.class_names)
    if rest:
        saving.write_source(out, source.select(*rest))


def _diverted(out: ArrayWriter, rows: Iterable[Any]) -> Iterator[dict[str, Any]]:
    """Writes the rows' files to `out`, and yields the rows with one byte in place of each file."""
    for some in batched(rows, _ROWS_PER_WRITE, scanning.bytes_in):
        fields = [field for field, x in some[0].items() if type(x) is scanning.Checked]
        for field in fields:
            storage.append_images(out, field, [EncodedImage(*row[field][:3]) for row in some])
        yield from (row | {k: row[k]._replace(stored=b"\0") for k in fields} for row in some)
