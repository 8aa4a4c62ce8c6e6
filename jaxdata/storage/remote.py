"""Copies files at URLs into the cache, through fsspec."""

import contextlib
import json
import os
import re
import shutil
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

import fsspec

from jaxdata.errors import DataError, MissingFileError
from jaxdata.storage import cache, reader, writer
from jaxdata.storage.names import natural
from jaxdata.storage.progress import progress

# What file systems say about a file's content. Other details, such as access times, drift.
_VERSION_KEYS = (
    *("size", "mtime", "created", "updated", "generation", "md5Hash", "crc32c", "etag", "ETag"),
    *("LastModified", "Last-Modified", "last_modified", "Content-MD5", "Digest"),
)


_CHECKSUMS = ".jaxdata-checksums.json"


def is_url(spec: str) -> bool:
    """Whether `spec` starts with a scheme, such as `gs://`."""
    return bool(re.match(r"[a-zA-Z][\w+.-]+://", spec))


def stage(url: str) -> list[Path]:
    """Local copies of the file, folder or glob at `url`, fetched again only when it changes."""
    try:
        system, path = fsspec.core.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise DataError(
            f"{url}: {error}. The 'remote' extra of jaxdata adds gs://, s3:// and https://."
        ) from None
    web = urlsplit(url).scheme in ("http", "https")
    matches = (
        sorted(system.glob(path), key=natural) if not web and re.search(r"[*?[]", path) else [path]
    )
    try:
        if not matches:
            raise FileNotFoundError(url)
        return [_stage_one(system, match, web) for match in matches]
    except FileNotFoundError as error:
        cause = f" ({error.__cause__})" if error.__cause__ else ""
        raise MissingFileError(
            f"{url} cannot be read{cause}. Check the URL and the network."
        ) from None


def stage_once(url: str) -> Path:
    """`stage` for one file that never changes, so that later runs need no network."""
    link = cache.entry_path("link", url)
    if not (link.exists() and is_intact(link.resolve().parent)):
        (file,) = stage(url)
        link.unlink(missing_ok=True)  # A link to a copy that is gone or damaged.
        with contextlib.suppress(FileExistsError):
            link.symlink_to(file.relative_to(link.parent))
    return link.resolve()


def _stage_one(system: Any, path: str, web: bool) -> Path:
    info = system.info(path)
    if info["type"] == "directory":
        found = system.find(path, detail=True)
        files = {name: (os.path.relpath(name, path), details) for name, details in found.items()}
    else:
        files = {path: (".", info)}
    key = {
        name: [str(details.get(k)) for k in _VERSION_KEYS] for name, (_, details) in files.items()
    }
    entry = cache.entry_path("remote", [system.unstrip_protocol(path), key])
    name = PurePosixPath(urlsplit(path).path if web else path).name
    target = entry / "whole" / (name.strip(".") or "data")
    if is_intact(entry / "whole"):
        return target
    with cache.explained(), writer.locked(entry):
        if not is_intact(entry / "whole"):
            for folder in ("partial", "whole"):
                shutil.rmtree(entry / folder, ignore_errors=True)
            _download(system, files, entry / "partial" / target.name)
            os.rename(entry / "partial", entry / "whole")
    return target


def is_intact(folder: Path, *, verify: bool = False) -> bool:
    """Whether a staged copy is as it arrived. Large files are read only to `verify`."""
    try:
        for name, (size, crc32) in json.loads((folder / _CHECKSUMS).read_bytes()).items():
            read = verify or size <= reader.CHECKED_ON_OPEN
            if (folder / name).stat().st_size != size or (
                read and reader.checksum(folder / name) != crc32
            ):
                return False
    except (OSError, ValueError, TypeError, AttributeError):
        return False
    return True


def _download(system: Any, files: dict[str, tuple[str, dict[str, Any]]], target: Path) -> None:
    total = sum(info.get("size") or 0 for _, info in files.values())
    target.parent.mkdir()
    with progress(f"Fetching {target.name}", total or None, "B") as bar:
        for name, (relative, info) in files.items():
            if ".." in Path(relative).parts:
                raise DataError(f"{name} would be written outside its folder. Rename it.")
            file = target / relative
            file.parent.mkdir(parents=True, exist_ok=True)
            before = bar.n
            callback = fsspec.Callback(
                hooks={"bar": lambda _, value, before=before: bar.update(before + value - bar.n)}
            )
            system.get_file(name, str(file), callback=callback)
            if info.get("size") not in (None, file.stat().st_size):
                raise DataError(
                    f"{name}: received {file.stat().st_size} of {info['size']} bytes. Try again."
                )
    copies = (target / relative for relative, _ in files.values())
    sums = {
        str(f.relative_to(target.parent)): [f.stat().st_size, reader.checksum(f)] for f in copies
    }
    (target.parent / _CHECKSUMS).write_text(json.dumps(sums))
