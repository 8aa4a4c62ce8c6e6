"""Opens a store: named arrays, mapped in place."""

import dataclasses
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from jaxdata.errors import DataError
from jaxdata.storage import manifest
from jaxdata.storage.manifest import JOURNAL, MANIFEST, Entry
from jaxdata.storage.progress import progress

# Files up to this size are checksummed on every open; it takes about a tenth of a second.
CHECKED_ON_OPEN = 256 << 20


@dataclasses.dataclass(frozen=True)
class Store:
    """The read-only arrays of a folder. They stay whole if it is replaced or deleted."""

    path: Path
    arrays: dict[str, np.ndarray]
    meta: dict[str, Any]
    version: str
    """Differs between any two writes."""


def is_store(path: Path) -> bool:
    """Whether `path` is a store, finished or not."""
    return any((path / name).is_file() for name in (MANIFEST, JOURNAL, manifest.LOCK))


def open_store(path: Path, *, verify: bool = False) -> Store:
    """Maps the store in `path`. `verify` checks the checksums of large files too."""
    if not (path / MANIFEST).is_file() and (path / JOURNAL).is_file():
        raise DataError(
            f"{path} is unfinished: its writer was stopped. Run the same command again."
        )
    if not (path / MANIFEST).exists() and is_store(path):
        raise manifest.damaged(path / MANIFEST, "the file is missing")
    while True:
        seen = manifest.read(path / MANIFEST)
        try:
            arrays = {name: _map(path / e.file, e, verify) for name, e in seen.arrays.items()}
            return Store(path, arrays, seen.meta, " ".join(e.file for e in seen.arrays.values()))
        except FileNotFoundError as error:
            # Either a writer has just replaced the store, or a file is really gone.
            if manifest.read(path / MANIFEST) == seen:
                raise manifest.damaged(Path(error.filename), "the file is missing") from None


def _map(path: Path, entry: Entry, verify: bool) -> np.ndarray:
    size = path.stat().st_size
    if size != entry.nbytes:
        raise manifest.damaged(path, f"it has {size} bytes, not {entry.nbytes}")
    raw = np.asarray(np.memmap(path, np.uint8, "r")) if size else np.empty(0, np.uint8)
    if (verify or size <= CHECKED_ON_OPEN) and checksum(path) != entry.crc32:
        raise manifest.damaged(path, "its checksum does not match")
    return raw.view(entry.dtype).reshape(entry.shape)


def checksum(path: Path) -> int:
    """The CRC-32 of a file."""
    crc = 0
    with (
        open(path, "rb") as file,
        progress(f"Checking {path.name}", path.stat().st_size, "B") as bar,
    ):
        while data := file.read(1 << 20):
            crc = zlib.crc32(data, crc)
            bar.update(len(data))
    return crc
