"""Checks image files that stay where they are, and notes what would show that they have changed."""

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxdata.codecs import images, small_pngs
from jaxdata.codecs.records import EncodedImage, Examined, Record, row_checksum
from jaxdata.formats.checking import Checked, Checking

Examine = Callable[[str, bytes], Examined]


class Stamp(NamedTuple):
    """What shows that a file or folder has changed. Copying tools restore mtime, but not ctime."""

    size: int
    mtime_ns: int
    ctime_ns: int
    inode: int


def stamp_of(path: bytes) -> Stamp:
    """Returns the stamp of a file or folder as it is now."""
    try:
        stat = os.stat(path)
    except FileNotFoundError:  # A broken link, or a file that has gone.
        return Stamp(-1, -1, -1, -1)
    return Stamp(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino % 2**63)


def unchanged(now: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Compares the stamps `[N, 4]` of some paths with their earlier ones, and returns `[N]`.

    A mounted bucket numbers its files anew each time, so a new inode alone is no change. It counts
    only where two files that are otherwise alike have changed places.
    """
    same = (now[:, :3] == seen[:, :3]).all(axis=1)
    if len(moved := np.flatnonzero(same & (now[:, 3] != seen[:, 3]))):
        before, after = (list(map(tuple, x[moved].tolist())) for x in (seen, now))
        if set(before) == set(after) or len(moved) < len(now):
            others = set(before)
            same[moved] = [stamp not in others for stamp in after]
    return same


def examine_file(
    path: bytes, stamp: Sequence[int], checking: Checking, examine: Examine | None = None
) -> Checked:
    """Checks an image file. It is stored as its path, unless it had to be converted."""
    name = os.fsdecode(path)
    if not os.path.isfile(path) or stamp[0] > images.MAX_FILE_BYTES:
        raise images.BadImageError(
            f"{name} is a broken link, or over the limit of {images.MAX_FILE_BYTES >> 20} MiB"
        )
    with open(name, "rb", buffering=0) as file:
        data = file.read()
    found = (examine or checking.examine)(name, data)
    if found.data is not data:
        return checking.copied(found)
    return checking.kept(_in_place(path, stamp, found.record, data), found.pixels, seen=found.seen)


def examine_small_files(
    paths: Sequence[bytes], checking: Checking
) -> dict[bytes, tuple[list[int], Checked]]:
    """Checks at once those of some files that are small PNGs, and gives each with its stamp."""
    pngs = [path for path in paths if path[-4:].lower() == b".png"]
    if checking.headers_only or not pngs:
        return {}
    stamps, files = zip(*small_pngs.read(pngs), strict=True)
    return {
        path: (stamp, Checked(_in_place(path, stamp, found.record, found.data), found.pixels))
        for path, stamp, found in zip(pngs, stamps, small_pngs.examine(files), strict=True)
        if found
    }


def _in_place(path: bytes, stamp: Sequence[int], record: Record, data: bytes) -> EncodedImage:
    return EncodedImage(Record(*record[:6], *stamp[:2]), path, row_checksum(data))
