"""The cache's folder on the local disk: where it is, what fits in it, and how it is written."""

import contextlib
import errno
import fcntl
import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import platformdirs
from zlib_ng import zlib_ng

from jaxdata.errors import DataError
from jaxdata.io.progress import progress

# Files up to this size are checksummed on every open, which takes under a tenth of a second.
CHECKED_ON_OPEN = 256 << 20


class OverLimitError(DataError):
    """What a load has to keep does not fit in its `cache_bytes`, or on the disk."""


def root() -> Path:
    """`JAXDATA_CACHE`, or the user's cache folder."""
    folder = os.environ.get("JAXDATA_CACHE") or platformdirs.user_cache_dir("jaxdata")
    return Path(folder).expanduser().absolute()


def digest(*parts: object) -> str:
    """A name for JSON-safe `parts`."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def require_disk(name: object, size: int, verb: str, fix: str = "") -> None:
    """Refuses more bytes than the cache's disk has free."""
    free = shutil.disk_usage(next(p for p in (root(), *root().parents) if p.exists())).free
    if size > free:
        raise OverLimitError(
            f"{name} {verb} {size:,} bytes, and the cache in {root()} has {free:,} free. "
            f"Set JAXDATA_CACHE to a folder with more room.{fix}"
        )


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Turns a failure to write to the cache into a message that says what to do."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        where = Path(os.fsdecode(error.filename or ""))
        if not (full or where.is_relative_to(root()) or where in root().parents):
            raise
        raise OSError(
            error.errno,
            f"Cannot write to the cache in {root()} ({error.strerror}). "
            "Set JAXDATA_CACHE to a writable folder with enough room",
        ) from error


@contextlib.contextmanager
def flocked(file: IO[bytes] | int, how: int = fcntl.LOCK_EX) -> Iterator[None]:
    """Holds an open file or folder against other processes. A kill frees it."""
    fcntl.flock(file, how)
    try:
        yield
    finally:
        fcntl.flock(file, fcntl.LOCK_UN)  # A forked child would keep it past the close.


def write_if_possible(file: Path, text: str) -> None:
    """Replaces a file of notes in one step if it differs. Loading goes on where that fails."""
    with contextlib.suppress(OSError):
        if not file.exists() or file.read_bytes() != text.encode():
            file.parent.mkdir(parents=True, exist_ok=True)
            scratch = file.with_name(f"{file.name}.{secrets.token_hex(4)}")
            scratch.write_bytes(text.encode())
            scratch.replace(file)


def checksum(path: Path, size: int | None = None) -> int:
    """The CRC-32 of a file, or of its first `size` bytes."""
    crc, left = 0, path.stat().st_size if size is None else size
    with open(path, "rb") as file, progress(f"Checking {path.name}", left, "B") as bar:
        while data := file.read(min(left, 1 << 20)):
            crc, left = zlib_ng.crc32(data, crc), left - len(data)
            bar.update(len(data))
    return crc


def size_of(folder: Path) -> int:
    """How many bytes the files in a folder and below it have."""
    total = 0
    for inner, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):  # Another process may be removing it.
                total += os.lstat(os.path.join(inner, name)).st_size
    return total
