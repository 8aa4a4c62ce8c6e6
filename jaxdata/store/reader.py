"""Opens a store, which is a folder of named arrays, by mapping its files."""

import dataclasses
import functools
import math
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

from jaxdata.errors import DataError, MissingFileError
from jaxdata.io import data_files
from jaxdata.io.byte_stores import MappedFile, mapped_file_of
from jaxdata.io.fetched import FetchedArray, remote_array, with_crc
from jaxdata.io.names import natural
from jaxdata.io.progress import progress
from jaxdata.store import manifest
from jaxdata.store.commits import part_of
from jaxdata.store.manifest import JOURNAL, LOCK, MANIFEST, PART_ID, PARTS, Entry

# Files up to this size are checksummed on every open, which takes under a tenth of a second.
CHECKED_ON_OPEN = 256 << 20


@dataclasses.dataclass(frozen=True)
class Store:
    """The read-only arrays of a folder. They stay whole if the folder is replaced or deleted.

    `version` is different for any two writes. The arrays of up to `checked_up_to` bytes have been
    checked whole. In a bucket, the arrays that hold the rows' content are `FetchedArray`s.
    """

    path: Path
    arrays: dict[str, Any]
    meta: dict[str, Any]
    version: str
    format_version: int
    checked_up_to: int


def is_store(path: Path) -> bool:
    """Whether `path` is a store, finished or not, or a data set in parts."""
    named = any((path / name).is_file() for name in (MANIFEST, JOURNAL, LOCK))
    return named or (path / PARTS).is_dir()


def part_folders(path: Path) -> list[Path]:
    """The stores that make up the data set in `path`: its own, and then those of its parts.

    A part without a manifest is left out, since its writer has not published any rows yet.
    """
    if not (path / PARTS).is_dir():
        return [path]
    folders = [path, *sorted((path / PARTS).iterdir(), key=natural)]
    if published := list(filter(_is_published, folders)):
        return published
    raise DataError(f"{path} is empty: none of its parts has been written yet. Wait for a writer.")


def _is_published(folder: Path) -> bool:
    """Whether a part has a manifest. One that has rows, and lost its manifest, is an error."""
    if (folder / MANIFEST).is_file():
        return True
    # The files of a flush to a bucket are uploaded before its manifest.
    names = [] if part_of(folder.name) is not None or not folder.is_dir() else os.listdir(folder)
    has_rows = any(map(manifest.DATA_FILE.fullmatch, names)) and JOURNAL not in names
    # A first flush renames its manifest into place before it removes the journal.
    if has_rows and not ((folder / JOURNAL).is_file() or (folder / MANIFEST).is_file()):
        raise manifest.damaged(folder / MANIFEST, "the file is missing")
    return False


def open_store(path: Any, *, verify: bool = False, checked_up_to: int | None = None) -> Store:
    """Maps the store in `path`, and checks its small files. With `verify`, it checks them all."""
    path = Path(str(path))
    limit = CHECKED_ON_OPEN if checked_up_to is None else checked_up_to
    limit = sys.maxsize if verify else limit
    if not (path / MANIFEST).is_file() and (path / JOURNAL).is_file():
        raise DataError(
            f"{path} is unfinished: it has no rows yet. Wait for its writer to flush or to end. "
            "If the writer was stopped, run the same command again."
        )
    if not (path / MANIFEST).exists() and is_store(path):
        raise manifest.damaged(path / MANIFEST, "the file is missing")
    while True:
        seen = manifest.read(path / MANIFEST)
        try:
            grows, entries = PART_ID in seen.meta, seen.arrays
            if data_files.location_of(path) != str(path):
                found = data_files.each(functools.partial(_remote, path, seen), list(entries))
                arrays = dict(zip(entries, found, strict=True))
            else:
                arrays = {name: _map(path / e.file, e, limit, grows) for name, e in entries.items()}
            version = " ".join(e.file + f":{e.nbytes}" * grows for e in entries.values())
            return Store(path, arrays, seen.meta, version, seen.version, limit)
        except MissingFileError:  # A server has failed, and the error says how.
            raise
        except FileNotFoundError as error:
            # Either a writer has just replaced the store, or a file is really gone.
            if manifest.read(path / MANIFEST) == seen:
                raise manifest.damaged(Path(error.filename), "the file is missing") from None


def _map(path: Path, entry: Entry, checked_up_to: int, grows: bool) -> np.ndarray:
    # A file may be longer than its array: a writer adds rows before it updates the manifest.
    file = MappedFile(path, checksum=entry.crc32, up_to=entry.nbytes if grows else None)
    if file.size < entry.nbytes:
        raise manifest.damaged(path, f"it has {file.size} bytes, not {entry.nbytes}")
    if entry.nbytes <= checked_up_to and checksum(path, entry.nbytes) != entry.crc32:
        raise manifest.damaged(path, "its checksum does not match")
    file.crcs[0, entry.nbytes] = entry.crc32
    return file.bytes_from(0)[: entry.nbytes].view(entry.dtype).reshape(entry.shape)


def _remote(folder: Path, seen: manifest.Manifest, name: str) -> np.ndarray | FetchedArray:
    entry = seen.arrays[name]
    if (file := data_files.of(folder / entry.file)).size < entry.nbytes:
        raise manifest.damaged(folder / entry.file, f"it has {file.size} bytes, not {entry.nbytes}")
    array = remote_array(file, 0, entry.shape, np.dtype(entry.dtype), _row_bytes(name, seen))
    copy = mapped_file_of(array) if isinstance(array, np.ndarray) else None
    if copy and copy.version != (entry.nbytes, entry.crc32):
        raise manifest.damaged(folder / entry.file, "its checksum does not match")
    return with_crc(array, entry.crc32)


def _row_bytes(name: str, seen: manifest.Manifest) -> float | None:
    """How wide the rows of an array count as, or None if it is a part of the index.

    Images always count as wide. `data/stored.py` describes the names.
    """
    if name == "_items/_copies":  # These are the images that an index of shards holds itself.
        return math.inf
    entry, kinds = seen.arrays[name], seen.meta.get("columns", {})
    field = "image" if name == "_bytes" else name.removeprefix("_items/").removeprefix("_pixels/")
    is_content = name not in kinds if name != field else name not in kinds and len(entry.shape) > 1
    if not is_content or field[:1] == "_" or field not in seen.arrays:
        return None
    if name == "image" and "_bytes" in seen.arrays:  # This is the index of version 1.
        return None
    if field == "image" or kinds.get(field, "list") not in ("list", "text", "bytes"):
        return math.inf
    return entry.nbytes / max(seen.arrays[field].shape[0], 1)


def checksum(path: Path, size: int | None = None) -> int:
    """The CRC-32 of a file, or of its first `size` bytes."""
    crc, left = 0, path.stat().st_size if size is None else size
    with open(path, "rb") as file, progress(f"Checking {path.name}", left, "B") as bar:
        while data := file.read(min(left, 1 << 20)):
            crc, left = zlib_ng.crc32(data, crc), left - len(data)
            bar.update(len(data))
    return crc
