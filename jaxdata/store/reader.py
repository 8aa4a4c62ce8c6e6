"""Opens a store, which is a folder of named arrays, by mapping its files."""

import dataclasses
import sys
from pathlib import Path
from typing import Any

import numpy as np

from jaxdata.errors import MissingFileError, NoRowsError
from jaxdata.io.byte_stores import MappedPieces, mapped_file_of
from jaxdata.io.disk import CHECKED_ON_OPEN
from jaxdata.io.fetched import FetchedArray, FetchedBytes, with_crc
from jaxdata.io.tree import Node, natural
from jaxdata.store import manifest
from jaxdata.store.logs import part_of
from jaxdata.store.manifest import JOURNAL, LOCK, MANIFEST, PART_ID, PARTS, Entry, Manifest


@dataclasses.dataclass(frozen=True)
class Store:
    """The read-only arrays of a folder. They stay whole if the folder is replaced or deleted.

    `version` is different for any two writes. The arrays of up to `checked_up_to` bytes have been
    checked whole. In a bucket, the arrays that hold the rows' content are `FetchedArray`s.
    `files` has the names of each array's files in `path`.
    """

    path: Node
    arrays: dict[str, Any]
    meta: dict[str, Any]
    version: str
    checked_up_to: int
    files: dict[str, list[str]] = dataclasses.field(default_factory=dict)


def is_store(path: Node | Path) -> bool:
    """Returns whether `path` is a store, finished or not, or a data set in parts."""
    named = any((path / name).is_file() for name in (MANIFEST, JOURNAL, LOCK))
    return named or (path / PARTS).is_dir()


def part_folders(path: Node) -> list[Node]:
    """Returns the stores that make up the data set in `path`: its own, and then those of its parts.

    A part without a manifest is left out, since its writer has not published any rows yet.
    """
    if not (path / PARTS).is_dir():
        return [path]
    folders = [path, *sorted((path / PARTS).iterdir(), key=natural)]
    if published := list(filter(_is_published, folders)):
        return published
    raise NoRowsError(
        f"{path} is empty: none of its parts has been written yet. Wait for a writer."
    )


def _is_published(folder: Node) -> bool:
    """Tells whether a part has a manifest, and raises if it has rows but has lost that."""
    if (folder / MANIFEST).is_file():
        return True
    # The files of a flush to a bucket are uploaded before its manifest.
    is_whole = part_of(folder.name) is None and folder.is_dir()
    names = [child.name for child in folder.scan()] if is_whole else []
    has_rows = any(map(manifest.DATA_FILE.fullmatch, names)) and JOURNAL not in names
    # A first flush renames its manifest into place before it removes the journal.
    if has_rows and not ((folder / JOURNAL).is_file() or (folder / MANIFEST).is_file()):
        raise manifest.damaged(folder / MANIFEST, "the file is missing")
    return False


def open_store(
    folder: Node | Path, *, verify: bool = False, checked_up_to: int | None = None
) -> Store:
    """Maps the store in `folder`, and checks its small files. With `verify`, it checks them all."""
    path, limit = Node.of(folder), CHECKED_ON_OPEN if checked_up_to is None else checked_up_to
    limit = sys.maxsize if verify else limit
    if not (path / MANIFEST).is_file() and (path / JOURNAL).is_file():
        raise NoRowsError(
            f"{path} is unfinished: it has no rows yet. Wait for its writer to flush or to end. "
            "If the writer was stopped, run the same command again."
        )
    if not (path / MANIFEST).exists() and is_store(path):
        raise manifest.damaged(path / MANIFEST, "the file is missing")
    while True:
        seen = (path / MANIFEST).parsed(manifest.read)
        try:
            return _opened(path, seen, limit)
        except MissingFileError:  # A server has failed, and the error says how.
            raise
        except FileNotFoundError as error:
            # Either a writer has just replaced the store, or a file is really gone.
            if manifest.read(path / MANIFEST) == seen:
                raise manifest.damaged(error.filename, "the file is missing") from None


def _opened(path: Node, seen: Manifest, limit: int) -> Store:
    grows, entries = PART_ID in seen.meta, seen.arrays
    pieces = [(name, piece) for name, entry in entries.items() for piece in entry.files]
    files = {piece.file: path / piece.file for _, piece in pieces}

    def checked(name: str, piece: Entry) -> Any:
        file, is_small = files[piece.file], entries[name].nbytes <= limit
        # A file may be longer than its array: a writer adds rows before it updates the manifest.
        if file.size < piece.nbytes or (entries[name].pieces and file.size > piece.nbytes):
            raise manifest.damaged(file, f"it has {file.size} bytes, not {piece.nbytes}")
        how: dict[str, Any] = {"row_bytes": seen.streamed.get(name), "check": is_small}
        found = file.checked_array(piece.shape, piece.dtype, piece.crc32, grows=grows, **how)
        if found is None:
            raise manifest.damaged(file, "its checksum does not match")
        return found

    def array(name: str) -> Any:
        entry, own = entries[name], [opened[file] for file in names[name]]
        if not entry.pieces:
            return own[0]
        shape, dtype = tuple(entry.shape), np.dtype(entry.dtype)
        if any(isinstance(piece, FetchedArray) for piece in own):
            data = FetchedBytes([files[file].file for file in names[name]])
            return with_crc(FetchedArray(data, 0, shape, dtype), entry.crc32)
        mapped = MappedPieces(list(filter(None, map(mapped_file_of, own))), entry.crc32)
        return with_crc(mapped.bytes_from(0).view(dtype).reshape(shape), entry.crc32)

    path.tree.will_read(files.values())
    found = path.tree.each(lambda pair: checked(*pair), pieces)
    opened = {piece.file: x for (_, piece), x in zip(pieces, found, strict=True)}
    names = {name: [piece.file for piece in entry.files] for name, entry in entries.items()}
    version = " ".join(e.file + f":{e.nbytes}" * grows for e in entries.values())
    return Store(path, {name: array(name) for name in entries}, seen.meta, version, limit, names)
