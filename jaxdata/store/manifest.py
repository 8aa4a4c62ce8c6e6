"""The JSON file that makes a folder a store. docs/storage.md describes the format."""

import dataclasses
import functools
import json
import math
import operator
import os
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (It teaches NumPy the name "bfloat16".)
import numpy as np

from jaxdata.errors import DataError
from jaxdata.io.byte_stores import starts_of
from jaxdata.io.fetched import NARROW_ROW_BYTES
from jaxdata.io.tree import Node

VERSION = 2
# A store with this key in `meta` has records of WebP images. Like one with maps or pieces, it is
# written as version 3, so that an earlier release asks for an upgrade instead of misreading it.
HAS_WEBP, _NEWEST = "has_webp", 3
MANIFEST = "jaxdata.json"
JOURNAL = "jaxdata.partial.json"
LOCK = "jaxdata.lock"
SCRATCH = "jaxdata.tmp"
PARTS = "jaxdata.parts"
FLUSHES = "jaxdata.flushes"
# The key in `meta` of a store that a writer adds rows to.
PART_ID = "part_id"
DATA_FILE = re.compile(r"jaxdata-[0-9a-f]{16}-\d+(\.\d+)?\.bin")
MAX_BYTES = 64 << 20
_STREAMED = "streamed"
_DTYPE = re.compile(r"\|[biu]1|<[iuf][248]|bfloat16")


class DamagedError(DataError):
    """A store whose files are not what its manifest says."""


@dataclasses.dataclass
class Entry:
    """One array of a store: a file that starts with its raw values, in C order.

    A large array in a bucket is cut into `pieces` instead. Each has a size and a CRC-32.
    """

    file: str
    dtype: str
    shape: list[int]
    crc32: int = 0
    pieces: Sequence[list[int]] = ()

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @property
    def files(self) -> "list[Entry]":
        """What each of the array's files holds: all of it, or the bytes of one piece."""
        pieces = [Entry(self.piece_name(n), "|u1", x[:1], x[1]) for n, x in enumerate(self.pieces)]
        return pieces or [self]

    def piece_name(self, number: int) -> str:
        """Returns the name of the file that holds a piece."""
        return f"{self.file.removesuffix('.bin')}.{number}.bin"


@dataclasses.dataclass
class Manifest:
    """A store's arrays, and whatever JSON its writer keeps with them.

    `streamed` has the arrays that may stay on a server, and how many bytes a row counts as. The
    others make up the index, which a reader needs whole.
    """

    arrays: dict[str, Entry]
    meta: dict[str, Any]
    version: int = VERSION
    streamed: dict[str, int] = dataclasses.field(default_factory=dict)

    @property
    def file_names(self) -> set[str]:
        """The names of the store's data files."""
        return {piece.file for entry in self.arrays.values() for piece in entry.files}

    def as_bytes(self) -> bytes:
        """Returns the manifest's file, with the earliest version that can describe the store."""
        arrays = {
            name: {key: value for key, value in vars(entry).items() if key != "pieces" or value}
            for name, entry in self.arrays.items()
        }
        body = {
            "arrays": arrays,
            "meta": self.meta | {_STREAMED: _streamed(self.arrays, self.meta)},
        }
        has_maps = any(
            x.startswith(("map", "float")) for x in self.meta.get("columns", {}).values()
        )
        has_pieces = any(entry.pieces for entry in self.arrays.values())
        version = _NEWEST if HAS_WEBP in self.meta or has_maps or has_pieces else VERSION
        document = {"format": "jaxdata", "version": version, "crc32": _checksum(body), **body}
        return json.dumps(document, indent=1).encode()


def is_ours(name: str) -> bool:
    """Returns whether a store may hold a file of this name."""
    return name in (MANIFEST, JOURNAL, LOCK, SCRATCH) or bool(DATA_FILE.fullmatch(name))


def storable(dtype: np.dtype) -> bool:
    """Returns whether a store can hold this dtype: booleans, integers and floats."""
    return bool(_DTYPE.fullmatch(dtype_name(dtype)))


@functools.cache
def dtype_name(dtype: np.dtype) -> str:
    """Returns the manifest's name for the little-endian form of a dtype."""
    return "bfloat16" if dtype.name == "bfloat16" else dtype.newbyteorder("<").str


def write(path: Path, manifest: Manifest) -> None:
    """Writes the manifest to `path` atomically."""
    os.replace(draft(path.parent, manifest), path)


def draft(folder: Path, manifest: Manifest) -> Path:
    """Writes the manifest to a scratch file, and returns that file for the caller to rename."""
    with open(folder / SCRATCH, "wb") as file:
        file.write(manifest.as_bytes())
        file.flush()
        os.fsync(file.fileno())
    return folder / SCRATCH


def read(file: Node | Path) -> Manifest:
    """Reads and checks a manifest."""
    if (path := Node.of(file)).size > MAX_BYTES:
        raise damaged(path, f"it is over the limit of {MAX_BYTES >> 20} MiB")
    return parse(path, path.read_bytes())


def parse(path: object, text: bytes) -> Manifest:
    """Checks the content of the manifest that messages call `path`. All versions read alike."""
    try:
        document = json.loads(text)
        newer = document["format"] == "jaxdata" and document["version"] > _NEWEST
        if not newer:
            body = {"arrays": document["arrays"], "meta": dict(document["meta"])}
            if document["crc32"] != _checksum(body) or document["version"] not in (1, 2, 3):
                raise ValueError("its checksum does not match")
            arrays = {name: _entry(fields) for name, fields in body["arrays"].items()}
            meta = body["meta"]
            # Stores that were written before manifests told this have arrays of the same names.
            streamed = meta.pop(_STREAMED, None) or _streamed(arrays, meta)
            streamed = {name: int(row_bytes) for name, row_bytes in streamed.items()}
            return Manifest(arrays, meta, document["version"], streamed)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise damaged(path, f"{type(error).__name__}: {error}") from None
    raise DataError(
        f"{path}: format version {document['version']} is newer than this jaxdata reads "
        f"({_NEWEST}). Upgrade jaxdata."
    )


def damaged(path: object, cause: str) -> DamagedError:
    """Makes the error that reports a damaged file of a store."""
    return DamagedError(f"{path} is damaged ({cause}). Restore it, or save or pack the data again.")


def _streamed(arrays: dict[str, Entry], meta: dict[str, Any]) -> dict[str, int]:
    """Returns the arrays that hold the content of rows. `data/storage.py` describes their names."""
    kinds, found = meta.get("columns", {}), {}
    for name, entry in arrays.items():
        field = name.removeprefix("_items/").removeprefix("_pixels/")
        field = "image" if name == "_bytes" else field  # In version 1, `image` was its index.
        is_dense = len(entry.shape) > 1 and not (name == "image" and "_bytes" in arrays)
        has_content = name != field or is_dense
        if name == "_items/_copies":  # These are the images that an index of shards holds itself.
            found[name] = NARROW_ROW_BYTES
        elif name not in kinds and has_content and field[:1] != "_" and field in arrays:
            is_image = field == "image" or kinds.get(field, "list") not in ("list", "text", "bytes")
            row_bytes = entry.nbytes // max(*arrays[field].shape[:1], 1, 1)
            found[name] = max(row_bytes, NARROW_ROW_BYTES * is_image)
    return found


def _entry(fields: dict[str, Any]) -> Entry:
    entry = Entry(**fields)
    sound = all(type(n) is int and 0 <= n < 2**62 for n in entry.shape) and len(entry.shape) <= 32
    if entry.pieces:  # They are mapped side by side, which must leave no gaps.
        sizes = [operator.index(size) for size, _ in entry.pieces]
        sound &= min(sizes) > 0 and starts_of(sizes)[-2] + sizes[-1] == sum(sizes) == entry.nbytes
    if not (sound and DATA_FILE.fullmatch(entry.file) and _DTYPE.fullmatch(entry.dtype)):
        raise ValueError(f"not a valid array: {fields}")
    return entry


def _checksum(body: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(body, sort_keys=True).encode())
