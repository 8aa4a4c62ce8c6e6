"""Reads buckets, and any other file system of fsspec. Their clients bring the credentials."""

import base64
import contextlib
import functools
import os
import re
from collections.abc import Generator, Iterator, Mapping
from datetime import datetime
from pathlib import PurePosixPath
from typing import Any

import fsspec

from jaxdata.errors import DataError, MissingFileError
from jaxdata.io import patterns, remote_files, urls
from jaxdata.io.names import natural
from jaxdata.io.remote_files import Match, RemoteFile, UnreachableError
from jaxdata.parallel import ordered_map
from jaxdata.store import cache

BLOCK_BYTES = 8 << 20
_BLOCK_THREADS = 3
# What file systems say about a file's content, and failing that, about when it was written.
_CONTENT_KEYS = ("ETag", "etag", "generation", "md5Hash", "crc32c")
_TIME_KEYS = ("mtime", "created", "updated", "LastModified", "last_modified", "modify")
# The settings that choose a server. Buckets of one name on two servers are different data.
_SERVER_OPTIONS = ("endpoint_url", "account_name", "host")
_SERVER_VARIABLES = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "FSSPEC_S3_ENDPOINT_URL")
# Each client has error classes of its own, so a lack of rights is known by its words.
_DENIED = re.compile(r"Credentials|PermissionError|Forbidden|Authentication|, 40[13]$")


class Bucket:
    """The `base.Server` of any URL that fsspec knows.

    Attributes:
        system: The fsspec file system. Call it within `explained`.
        path: The URL's path in that file system.
    """

    attempts = 2

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.name, self._url, self._options = urls.shown(url), url, options
        given = {**options, **options.get("client_kwargs", {})}
        self._server = [str(given.get(name)) for name in _SERVER_OPTIONS]
        self._server += [os.environ.get(name, "") for name in _SERVER_VARIABLES]
        self.key = cache.digest(urls.address(url), self._server)
        self.endpoint_key = cache.digest(self._server)
        with self.explained():
            client = fsspec.get_filesystem_class(url.partition("://")[0])
        # The other clients, such as FTP's, have one connection that threads cannot share.
        self.threads = remote_files.THREADS if client.async_impl else 1

    @property
    def system(self) -> Any:
        return self._connection[0]

    @property
    def path(self) -> str:
        return self._connection[1]

    @functools.cached_property
    def _connection(self) -> tuple[Any, str]:
        options = dict(self._options)
        if self._url.startswith(("gs://", "gcs://")):  # Or else gcsfs ignores HTTPS_PROXY.
            options["session_kwargs"] = {"trust_env": True, **options.get("session_kwargs", {})}
        return fsspec.core.url_to_fs(self._url, **options)

    def look(self) -> list[Match]:
        with self.explained():
            self.system.invalidate_cache()
            if re.search(r"[*?[]", self.path) and "?versionId=" not in self.path:
                pattern = patterns.literal_first(self.path, self.system.glob)
                details = self.system.glob(pattern, detail=True)
            else:
                details = {self.path: self.system.info(self.path)}
            names = sorted({name.rstrip("/") for name in details}, key=natural)
            matches = [self._match(name, details.get(name)) for name in names]
            if not any(match.files for match in matches):
                raise FileNotFoundError
            return matches

    def _match(self, path: str, info: Mapping[str, Any] | None) -> Match:
        # Some tools mark a folder with an empty object of the same name.
        lone = {"": _describe(info)} if info and info["type"] != "directory" else {}
        files = lone if lone and lone[""].size != 0 else self.files_below(path) or lone
        # The host, or the archive of a chained URL, is not a part of the path.
        around = urls.address(self._url).replace(self.path.strip("/"), "", 1).rstrip("/")
        return Match(path, cache.digest(around, path, self._server), files)

    def files_below(self, path: str) -> dict[str, RemoteFile]:
        """The files in the folder `path` by their relative paths, without folder markers."""
        prefix = f"{path.rstrip('/')}/" if path else ""
        files = {
            name.removeprefix(prefix): _describe(info)
            for name, info in self.system.find(path, detail=True).items()
            if name.startswith(prefix) and not name.endswith(("/", "_$folder$"))
        }
        folders = {name.rpartition("/")[0] for name in files}
        folders |= {str(above) for name in folders for above in PurePosixPath(name).parents}
        for name, file in files.items():
            if {"", ".", ".."} & set(name.split("/")) or (name in folders and file.size):
                raise DataError(
                    f"{self.name} holds {name!r}, which cannot be a file in a folder. Rename it."
                )
        return {name: file for name, file in files.items() if name not in folders}

    def read(self, match: Match, file: str, start: int) -> tuple[int, Generator[bytes, None, None]]:
        path = f"{match.path}/{file}" if file and match.path else file or match.path
        listed = match.files[file]
        if not start and listed.size is not None and listed.size <= BLOCK_BYTES:
            return 0, self._whole(path)
        with self._reading(path):
            now = self._version(path)
        # Some clients describe a file one way in a listing and another way alone, so a difference
        # here only rules out resuming.
        start = start if now == listed else 0
        return start, self._blocks(path, now, start)

    def _whole(self, path: str) -> Generator[bytes, None, None]:
        with self._reading(path):
            yield self.system.cat_file(path)

    def _blocks(self, path: str, version: RemoteFile, start: int) -> Generator[bytes, None, None]:
        size = version.size or 0

        def block(offset: int) -> bytes:
            return self.system.cat_file(path, start=offset, end=min(offset + BLOCK_BYTES, size))

        with self._reading(path):
            if self.system.async_impl and size:
                offsets = range(start, size, BLOCK_BYTES)
                yield from ordered_map(block, offsets, 1, threads=_BLOCK_THREADS)
            else:
                with self.system.open(path, "rb") as file:
                    if start:
                        file.seek(start)
                    yield from iter(lambda: file.read(BLOCK_BYTES), b"")
            # The blocks of a file that was replaced meanwhile would be of two versions.
            if self._version(path) != version:
                raise remote_files.changed(self.name, path)

    def _version(self, path: str) -> RemoteFile:
        self.system.invalidate_cache(path)
        return _describe(self.system.info(path))

    @contextlib.contextmanager
    def _reading(self, path: str) -> Iterator[None]:
        with self.explained():
            try:
                yield
            except FileNotFoundError:  # It was there when it was listed.
                raise remote_files.changed(self.name, path) from None

    @contextlib.contextmanager
    def explained(self, verb: str = "read") -> Iterator[None]:
        """Turns the errors of any client into jaxdata's, with no secret in them."""
        try:
            yield
        except DataError:
            raise
        except Exception as error:
            raise self._failure(error, verb) from None

    def _failure(self, error: Exception, verb: str) -> DataError:
        cause = urls.scrubbed(f"{type(error).__name__}: {error}", self._url, self._options)
        said = f"{self.name} cannot be {verb} ({cause.strip(': .')})."
        if isinstance(error, FileNotFoundError):
            return MissingFileError(
                f"{self.name} cannot be {verb}: nothing is there. Check the URL."
            )
        if isinstance(error, ImportError) or "Protocol not known" in cause:
            return DataError(f"{said} The 'remote' extra of jaxdata adds gs:// and s3://.")
        if _DENIED.search(cause):
            return MissingFileError(
                f"{said} Check your credentials, or give them in storage_options. A public bucket "
                "needs storage_options={'anon': True} on S3, and {'token': 'anon'} on GCS."
            )
        if isinstance(error, TypeError | ValueError):
            return DataError(f"{said} Check the URL and storage_options.")
        return UnreachableError(f"{said} Check the URL, the network and any proxy.")


def _describe(info: Mapping[str, Any]) -> RemoteFile:
    content = [str(info[key]).strip('"') for key in _CONTENT_KEYS if info.get(key)]
    times = (info.get(key) for key in _TIME_KEYS)
    stamps = content or [str(t.timestamp() if isinstance(t, datetime) else t) for t in times]
    tag = str(info.get("generation") or info.get("ETag") or "").strip('"')
    md5 = base64.b64decode(info.get("md5Hash") or "").hex()
    return RemoteFile(info.get("size"), cache.digest(info.get("size"), stamps), tag, md5)
