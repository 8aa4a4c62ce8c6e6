"""`from_files`: a source of the image files in a list."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxdata.codecs import images
from jaxdata.codecs.masks import examiner
from jaxdata.codecs.records import PNG_16
from jaxdata.data import stored
from jaxdata.data.fields import make_column
from jaxdata.data.load_calls import Columns, LoadCall
from jaxdata.data.source import Source, columns_of, make_source, pickling_as, replaced, table_of
from jaxdata.errors import DataError, MissingFileError
from jaxdata.formats.checking import Checking
from jaxdata.formats.loading import warn_of_omissions
from jaxdata.formats.readers import examples
from jaxdata.formats.readers.loose_files import (
    examine_file,
    examine_small_files,
    stamp_of,
    unchanged,
)
from jaxdata.store import cache
from jaxdata.store.reader import open_store
from jaxdata.store.writer import Writer

PathList = Iterable[str | os.PathLike[str]]


def from_files(
    paths: PathList,
    *,
    masks: PathList | None = None,
    check: str = "full",
    skip_damaged: bool = False,
    bits: int | None = None,
    background: int | Sequence[int] | None = 255,
    **fields: Any,
) -> Source:
    """Makes a source of image files, which stay where they are.

    The first call checks every file, and keeps what it found in the cache. Later calls with the
    same list only make sure that no file has changed.

    Args:
      paths: N local image files, in the order of the rows. They become the field `image`.
      masks: N images or .npy files of class ids, each of the size of its image. They become the
        field `mask`, `[H, W]`, as uint8, or as uint16 if a file needs 16 bits.
      check: "full" decodes every image now. "headers" checks each one when it is first used,
        as docs/formats.md describes. Masks are always decoded now.
      skip_damaged: Whether to leave out the row of a file that is found damaged now, and to mask
        one that a stream finds damaged.
      bits: How many bits of 16-bit images are in use, such as 12. The high 8 of them are kept.
      background: The grey value or the RGB colour under transparent pixels. None drops alpha.
      **fields: Further fields, such as `label`, as `Source.with_fields` takes them.

    Returns:
      A source of N rows, less any that are left out.

    Raises:
      DataError: If a file is missing or damaged, or a list has another length.

    >>> import tempfile
    >>> from PIL import Image
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     paths = [f"{folder}/{width}.jpg" for width in (300, 400)]
    ...     for path, width in zip(paths, (300, 400)):
    ...         Image.new("RGB", (width, 200)).save(path)
    ...     from_files(paths, label=[0, 1], caption=["a cat", "a dog"]).sizes.tolist()
    [[200, 300], [200, 400]]
    """
    checking = Checking.of(check, skip_damaged, bits, background)
    lists = {"image": _existing("paths", paths)}
    lists |= {} if masks is None else {"mask": _existing("masks", masks)}
    count = len(lists["image"])
    if twice := lists.keys() & fields.keys():
        raise DataError(f"from_files: the field {min(twice)!r} comes from the files. Rename yours.")
    # These are checked first, since examining the files can take minutes.
    columns = {field: make_column("from_files", field, x, count) for field, x in fields.items()}
    for field, values in (lists | columns).items():
        if len(values) != count:
            raise DataError(
                f"from_files: field {field!r} has {len(values)} entries for {count} paths. "
                "Give one for each path."
            )
    source, kept = _open(lists, checking)
    warn_of_omissions(source)
    if len(kept) == count or not columns:
        return source.with_fields(**columns)
    further = table_of(make_source("from_files", columns).subset(kept)).views
    return replaced(source, views={**table_of(source).views, **further})


def _existing(argument: str, paths: Any) -> list[bytes]:
    if isinstance(paths, str | bytes | os.PathLike) or not isinstance(paths, Iterable):
        raise TypeError(
            f"from_files: {argument} must be a list of files, found {paths!r}. "
            "For a folder or a glob, use jd.load or sorted(glob.glob(...))."
        )
    found = []
    for row, path in enumerate(paths):
        is_path = isinstance(path, str | bytes | os.PathLike)
        if not is_path or not os.path.isfile(whole := os.path.abspath(os.path.expanduser(path))):
            raise MissingFileError(
                f"from_files: {argument}[{row}] is {os.fspath(path) if is_path else path!r}, and "
                "there is no such file. Correct the path, or leave that row out of every list."
            )
        found.append(os.fsencode(whole))
    if not found:
        raise DataError(f"from_files: {argument} is empty. Give at least one file.")
    return found


def _open(lists: Mapping[str, list[bytes]], checking: Checking) -> tuple[Source, np.ndarray]:
    """Opens the cached list of these files, which is built again if any of them has changed.

    Returns:
      The images, and for each of them its place in the lists.
    """
    joined = {field: np.frombuffer(b"\0".join(paths), np.uint8) for field, paths in lists.items()}
    stamps = {field: np.array(list(map(stamp_of, paths))) for field, paths in lists.items()}

    def examine_small(rows: list[int]) -> Any:
        return examine_small_files([lists["image"][row] for row in rows], checking)

    def check(row: int, small: Any) -> dict[str, Any]:
        path, stamp = lists["image"][row], stamps["image"][row].tolist()
        image = small[path][1] if path in small else examine_file(path, stamp, checking)
        if "mask" not in lists:
            return {"image": image, "row": row}
        examine = examiner(image.image.record, os.fsdecode(path))
        mask = examine_file(lists["mask"][row], stamps["mask"][row].tolist(), Checking(), examine)
        return {"image": image, "mask": mask, "row": row}

    def build(out: Writer) -> None:
        rows, skip = range(len(lists["image"])), checking.skip_damaged
        try:
            examples.write_checked(out, "the files", examine_small, check, rows, len(rows), skip)
        except images.BadImageError as error:
            raise DataError(
                f"{error.args[0]}. Replace it, or leave its row out, as skip_damaged=True does."
            ) from None
        if out.is_empty:
            raise DataError(f"from_files: all are damaged. The first: {out.meta['skipped'][0]}")
        for field in lists:
            out.append(f"_paths/{field}", joined[field])
            out.append(f"_stamps/{field}", stamps[field])

    def fresh(store: Any) -> bool:
        return all(unchanged(stamps[f], store.arrays[f"_stamps/{f}"]).all() for f in lists)

    key = {field: cache.digest(os.fsdecode(data.tobytes())) for field, data in joined.items()}
    store = cache.cached("files", [key, checking.key], build, fresh)
    name = os.fsdecode(lists["image"][0]) + (
        f" and {more} more" if (more := len(lists["image"]) - 1) else ""
    )
    columns: dict[str, Any] = stored.read_columns(store, name)
    kept = columns.pop("row").values
    if "mask" in columns:
        is_wide = (columns["mask"].records.kind == PNG_16).any()
        columns["mask"] = dataclasses.replace(
            columns["mask"], kind="mask16" if is_wide else "mask8"
        )
    source = make_source(name, columns, skipped=tuple(store.meta["skipped"]))
    call = LoadCall(name, _open_again, (store.path, checking))
    return pickling_as(examples.finish(source), call), kept


def _open_again(entry: Path, checking: Checking) -> Columns:
    """Unpickles. The paths are read from the cache, since they would make the pickle large."""
    try:
        arrays = open_store(entry).arrays
    except OSError:
        raise DataError(f"the list of its files in {entry} is gone") from None
    fields = [field for field in ("image", "mask") if field in arrays]
    lists: dict[str, list[bytes]] = {
        field: arrays[f"_paths/{field}"].tobytes().split(b"\0") for field in fields
    }
    return columns_of(_open(lists, checking)[0])
