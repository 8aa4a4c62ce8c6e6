"""Writes a store to a URL, so that a reader finds the old store or the new one."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import fsspec
from zlib_ng import zlib_ng

from jaxdata.errors import DataError, MissingFileError
from jaxdata.io import clients, disk, urls
from jaxdata.io.clients import Client, client_for
from jaxdata.io.copies import DATA
from jaxdata.io.progress import progress
from jaxdata.parallel import ordered_map
from jaxdata.store import array_writer, cache, manifest
from jaxdata.store.manifest import Entry, Manifest

# A larger array goes up as several objects, since every service limits their size.
PIECE_BYTES = 4 << 30
_CHECKED_BYTES = 1 << 20


@contextlib.contextmanager
def destination(
    path: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None
) -> Iterator[Path]:
    """Yields the local folder in which to write the store for `path`.

    For a URL it is a folder in the cache, which is uploaded and removed when the block ends. It
    is the same folder each time, so that a stopped pack continues.
    """
    bucket = place_of(path, storage_options)
    if isinstance(bucket, Path):
        yield bucket
        return
    array_writer.refuse_flushed(bucket.name, stored_meta(path, storage_options))
    # A wrong bucket or a lack of rights is found now, and not after hours of packing.
    bucket.put(probe := f"{bucket.path}/{manifest.SCRATCH}", b"")
    bucket.delete(probe)
    entry = disk.root() / f"upload-{bucket.key}"
    with disk.explained(), array_writer.locked(entry):
        cache.add_origin([entry], bucket.name)
        yield entry / DATA
        _upload(entry / DATA, bucket)
        shutil.rmtree(entry)


def place_of(
    path: str | os.PathLike[str], storage_options: Mapping[str, Any] | None
) -> Path | Client:
    """Returns the local folder or the bucket that a user asks to write to."""
    text, options = os.fspath(path), urls.checked_options(storage_options)
    urls.refuse_mangled(text)
    if not urls.is_url(text) or text.startswith("file://"):
        return Path(fsspec.core.strip_protocol(text) if urls.is_url(text) else text).expanduser()
    if urls.is_web(text):
        raise DataError(
            f"{urls.shown(text)} cannot be written over HTTP. Give a folder, or a bucket's URL "
            "such as s3://bucket/name."
        )
    return client_for(text, options)


def stored_meta(
    path: str | os.PathLike[str], storage_options: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Reads the `meta` of the store that a write to `path` would replace, or else gives `{}`."""
    place = place_of(path, storage_options)
    if isinstance(place, Path):
        return array_writer.meta_in(place / manifest.MANIFEST)
    if manifest.MANIFEST not in stored_files(place):
        return {}
    return array_writer.meta_in(place.read(f"{place.path}/{manifest.MANIFEST}"))


def stored_files(bucket: Client, *, in_parts: bool = False) -> set[str]:
    """Returns the files at the URL, provided that all of them belong to a store.

    With `in_parts`, the files of a data set in parts are accepted, whatever lies beside them.
    """
    try:
        names, file = set(bucket.files_below(bucket.path)), None
        with contextlib.suppress(MissingFileError):
            file = bucket.stat(bucket.path)
    except MissingFileError as error:
        raise type(error)(f"{bucket.name} cannot be written, because {error}") from None
    if file and file.size != 0:
        raise DataError(
            f"{bucket.name} is a file, and jaxdata keeps its data in a folder. Choose another URL."
        )
    if not (in_parts and any(name.startswith(f"{manifest.PARTS}/") for name in names)):
        array_writer.refuse_foreign_names(bucket.name, names)
    return names


def send_arrays(folder: Path, bucket: Client, prefix: str) -> Manifest:
    """Uploads the arrays of a store, several objects at a time, to their names after `prefix`.

    Returns:
      The manifest that would publish them, in which arrays of over `PIECE_BYTES` are in pieces.
    """
    saved = manifest.read(folder / manifest.MANIFEST)

    def put(job: tuple[Entry, int]) -> list[int]:
        entry, start = job
        size, crc = min(PIECE_BYTES, entry.nbytes - start), 0
        name = entry.piece_name(start // PIECE_BYTES) if size < entry.nbytes else entry.file
        with open(folder / entry.file, "rb") as file:

            def read(length: int, at: int) -> bytes:
                return os.pread(file.fileno(), min(length, size - at), start + at)

            for at in range(0, size, _CHECKED_BYTES):
                crc = zlib_ng.crc32(read(_CHECKED_BYTES, at), crc)
            if size > clients.PART_BYTES:
                bucket.put_parts(f"{bucket.path}/{prefix}{name}", size, read)
            else:
                bucket.put(f"{bucket.path}/{prefix}{name}", read(size, 0))
        return [size, crc]

    entries = saved.arrays.values()
    jobs = [(entry, at) for entry in entries for at in range(0, entry.nbytes or 1, PIECE_BYTES)]
    with progress(f"Uploading to {bucket.name}", sum(x.nbytes for x in entries), "B") as bar:
        sent = ordered_map(put, jobs, 1, threads=bucket.threads)
        for piece, (entry, _) in zip(sent, jobs, strict=True):
            entry.pieces = [*entry.pieces, piece]
            bar.update(piece[0])
    for entry in entries:
        crc = 0
        for size, own in entry.pieces:
            crc = zlib_ng.crc32_combine(crc, own, size)
        if crc != entry.crc32:  # The checksums of the pieces would vouch for the damage.
            (folder / manifest.JOURNAL).unlink(missing_ok=True)  # A pack must start again.
            raise manifest.damaged(folder / entry.file, "it changed before it was uploaded")
        entry.pieces = entry.pieces if len(entry.pieces) > 1 else ()
    return saved


def _upload(folder: Path, bucket: Client) -> None:
    replaced = stored_files(bucket)
    if manifest.MANIFEST not in replaced:  # This tells a reader that the data files are unfinished.
        bucket.put(f"{bucket.path}/{manifest.JOURNAL}", b"")
        replaced.add(manifest.JOURNAL)
    sent = send_arrays(folder, bucket, "")
    if lost := sent.file_names - stored_files(bucket):
        raise DataError(
            f"{bucket.name} lost {min(lost)} during the upload, as it does when another job saves "
            "there. Nothing was published. Let one job write to each URL."
        )
    # Data files have fresh names, so nothing refers to them until the manifest arrives.
    bucket.put(f"{bucket.path}/{manifest.MANIFEST}", sent.as_bytes())
    for name in replaced - {*sent.file_names, manifest.MANIFEST}:
        bucket.delete(f"{bucket.path}/{name}")
