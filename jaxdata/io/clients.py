"""One client for each scheme, through which everything at a URL is listed, read and written.

`client_for` picks the client from `SCHEMES`. A client pickles, and holds no connection until it is
used. Its calls wait for their result, are tried again as `requests.retried` says, and raise errors
that name a fix and no secret. Downloads and ranges share one `fetch`, so `storage_options` mean the
same with and without `cache_bytes`.
"""

import base64
import contextlib
import functools
import os
import pkgutil
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from threading import Event, get_ident
from typing import Any, NamedTuple, TypeVar

import fsspec.config

from jaxdata.errors import DataError, MissingFileError
from jaxdata.io import requests, urls
from jaxdata.io.disk import digest
from jaxdata.io.requests import UnreachableError
from jaxdata.parallel import ordered_map

# A client's module is imported when its scheme is first used. fsspec serves all other schemes.
SCHEMES = {
    **dict.fromkeys(("http", "https"), "jaxdata.io.web.WebClient"),
    **dict.fromkeys(("s3", "s3a"), "jaxdata.io.s3.S3Client"),
    **dict.fromkeys(("gs", "gcs"), "jaxdata.io.gcs.GcsClient"),
    "hf://datasets": "jaxdata.io.hub.HubClient",
}
_OTHER_SCHEMES = "jaxdata.io.file_systems.FileSystemClient"
THREADS = 8
PART_BYTES = 16 << 20
# What servers say about a file's content, and failing that, about when it was written.
_CONTENT_KEYS = ("ETag", "etag", "generation", "md5Hash", "crc32c", "blob_id")
_TIME_KEYS = ("mtime", "created", "updated", "LastModified", "last_modified", "modify")
# The settings that choose a server. Buckets of one name on two servers are different data.
_SERVER_OPTIONS = ("endpoint_url", "account_name", "host")
_SERVER_VARIABLES = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "STORAGE_EMULATOR_HOST")

_T = TypeVar("_T")


class ChangedError(MissingFileError):
    """A file that was replaced or removed after it was listed."""


class DeniedError(MissingFileError):
    """A request that the credentials do not allow, or that there are no credentials for."""


class RemoteFile(NamedTuple):
    """One file on a server.

    Attributes:
        size: The number of bytes, if the server tells it.
        version: A digest that changes when the content does.
        tag: What the answer to a request for its bytes says of this version: its ETag, its
            generation, or failing those its time.
        md5: The MD5 in hex, where the server gives it apart from the ETag.
        sha256: The SHA-256 in hex, where the server gives it.
    """

    size: int | None
    version: str
    tag: str = ""
    md5: str = ""
    sha256: str = ""

    @classmethod
    def of(cls, info: Mapping[str, Any]) -> "RemoteFile":
        """Reads an entry of a bucket's listing, or of fsspec's."""
        content = [str(info[key]).strip('"') for key in _CONTENT_KEYS if info.get(key)]
        times = (info.get(key) for key in _TIME_KEYS)
        stamps = content or [str(t.timestamp() if isinstance(t, datetime) else t) for t in times]
        tag = str(info.get("generation") or info.get("ETag") or "").strip('"')
        md5 = base64.b64decode(info.get("md5Hash") or "").hex()
        return cls(info.get("size"), digest(info.get("size"), stamps), tag, md5)


Entries = dict[str, RemoteFile | None]
"""Files and folders by their paths. A folder has None."""


def client_for(url: str, storage_options: Mapping[str, Any] | None = None) -> "Client":
    """The client of a URL. Options that it cannot honour are refused, and nothing is requested."""
    scheme, _, path = url.partition("://")
    known = SCHEMES.get(scheme.lower()) or SCHEMES.get(f"{scheme}://{path.partition('/')[0]}")
    kind = pkgutil.resolve_name(known or _OTHER_SCHEMES)
    return kind(url, urls.checked_options(storage_options))


class Client:
    """Reads and writes the files on the server of one URL, by their paths there.

    A subclass has `stat`, `entries` and `fetch` to read, and `put`, `put_parts`, `create` and
    `delete` to write. It keeps whatever cannot be pickled in cached properties.

    Attributes:
        name: The URL as it may be shown.
        path: The URL's own path, such as "bucket/prefix".
        key: A digest of the URL without its signature, and of the settings that choose a server.
        server: Names the server or the bucket, whose limits all of its clients share.
        lists: Whether folders can be listed.
        has_ranges: Whether files can be read by range.
        attempts: How often a request may fail in a row.
        threads: How many files may be read or written at once.
        timeout: The seconds of silence after which a request fails.
    """

    lists, has_ranges, attempts, threads = True, True, 5, THREADS
    path: str
    timeout: float | None = None

    def __init__(self, url: str, options: Mapping[str, Any], *aliases: str) -> None:
        """`aliases` are the scheme's names in fsspec's configuration, which gives defaults."""
        self.url, self.name = url, urls.shown(url)
        self.options: dict[str, Any] = {}
        self._hurried: set[int] = set()
        for settings in (*(fsspec.config.conf.get(alias, {}) for alias in aliases), options):
            self.options.update(settings)
        inner = self.options.get("client_kwargs")
        given = self.options | (dict(inner) if isinstance(inner, Mapping) else {})
        self._settings = [str(given.get(name)) for name in _SERVER_OPTIONS]
        self._settings += [os.environ.get(name, "") for name in _SERVER_VARIABLES]
        self.key = digest(urls.address(url), self._settings)
        self.server = digest(self.name.split("/")[:3], self._settings)

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self).items()
            if not isinstance(getattr(type(self), name, None), functools.cached_property)
        }

    def pin(self, node: Any) -> None:
        """Settles which version the load of a `RemoteNode` reads, if the URL follows a branch."""

    def connect(self) -> None:
        """Finds the credentials. That may block, so it is never done on the requests' thread."""

    def url_of(self, path: str) -> str:
        """The URL of a path, as it may be shown."""
        return f"{self.name.partition('://')[0]}://{path.strip('/')}"

    def key_of(self, path: str) -> str:
        """A digest of where a path is, the same for every URL that names it."""
        # The host, or the archive of a chained URL, is not a part of the path.
        around = "".join(urls.address(self.url).rsplit(self.path.strip("/") or "?", 1))
        return digest(around.rstrip("/"), path, self._settings)

    def spelled(self, path: str) -> str:
        """A path as the server is asked for it. The user's own URL keeps any slash at its end."""
        return self.path if path == self.path.rstrip("/") else path

    def stat(self, path: str) -> RemoteFile:
        """What the server says of a file. Raises `MissingFileError` if there is none."""
        raise NotImplementedError

    def entries(self, prefix: str, *, deep: bool) -> Entries:
        """What starts with `prefix`. Unless `deep`, a folder stands for all that is in it."""
        raise NotImplementedError

    async def fetch(
        self, path: str, listed: RemoteFile, start: int, stop: int | None, take: Callable[..., Any]
    ) -> None:
        """Makes one attempt to pass the bytes from `start` to `stop`, or to the end, to `take`.

        Raises:
            ChangedError: If the file is no longer the one that was `listed`.
        """
        raise NotImplementedError

    def put(self, path: str, content: bytes) -> None:
        """Makes or replaces a file, which appears whole or not at all."""
        raise NotImplementedError

    def put_parts(self, path: str, size: int, read: Callable[[int, int], bytes]) -> None:
        """Uploads a file of over `PART_BYTES` in parts. `read` takes a length and an offset."""
        raise NotImplementedError

    def create(self, path: str, content: bytes) -> bool:
        """Makes a file unless there is one at that path, and returns whether it did."""
        raise NotImplementedError

    def delete(self, path: str) -> None:
        """Removes a file, if it is there."""
        raise NotImplementedError

    def children(self, path: str) -> Entries:
        """The files and folders directly in a folder, by their names."""
        prefix = f"{path.rstrip('/')}/" if path else ""
        found = self.entries(prefix, deep=False).items()
        return {name.removeprefix(prefix): file for name, file in found if not _is_marker(name)}

    def files_below(self, path: str) -> dict[str, RemoteFile]:
        """The files in a folder and in those below it, by their relative paths."""
        prefix = f"{path.rstrip('/')}/" if path else ""
        found = self.entries(prefix, deep=True).items()
        files = {name.removeprefix(prefix): x for name, x in found if x and not _is_marker(name)}
        parents = {name[: name.rfind("/") + 1] for name in files}
        folders = {name[: slash.start()] for name in parents for slash in re.finditer("/", name)}
        for name, file in files.items():
            if {"", ".", ".."} & set(name.split("/")) or (name in folders and file.size):
                raise DataError(
                    f"{self.name} holds {name!r}, which cannot be a file in a folder. Rename it."
                )
        return {name: file for name, file in files.items() if name not in folders}

    def read(self, path: str) -> bytes:
        """The whole of a small file, as it is now."""

        async def attempt() -> bytes:
            chunks: list[bytes] = []
            await self.fetch(path, RemoteFile(None, ""), 0, None, chunks.append)
            return b"".join(chunks)

        return self.call(attempt)

    def download(
        self, path: str, listed: RemoteFile, target: Path, on_bytes: Callable[[int], Any] = int
    ) -> None:
        """Completes `target`, which is absent or holds the start of this version of the file.

        `on_bytes` is told the size of each chunk, and may raise to stop the download.
        """
        try:
            with open(target, "ab") as out:

                def take(chunk: bytes) -> None:
                    out.write(chunk)
                    on_bytes(len(chunk))

                self._append(path, listed, out, take)
            if listed.size not in (None, target.stat().st_size):
                raise self.changed(path, "it has another size")
        except ChangedError:
            target.unlink()
            raise

    def _append(self, path: str, listed: RemoteFile, out: Any, take: Callable[..., Any]) -> None:
        """Passes on the bytes that the file `out` lacks."""

        async def attempt() -> None:
            if listed.size is None:  # Such a body is made anew for each request.
                out.truncate(out.seek(0))
            if listed.size is None or out.tell() < listed.size:
                await self.fetch(path, listed, out.tell(), None, take)

        self.call(attempt, int if listed.size is None else out.tell)

    def call(self, attempt: Callable[[], Awaitable[_T]], progress: Callable[[], int] = int) -> _T:
        """Waits for the result of a request, which is made again while that can help."""
        self.connect()
        hurry = get_ident() in self._hurried
        attempts = min(self.attempts, 2) if hurry else self.attempts
        work = requests.retried(attempt, self.server, attempts, progress=progress, hurry=hurry)
        return requests.run(work)

    @contextlib.contextmanager
    def hurried(self, hurry: bool = True) -> Iterator[None]:
        """Within the block, this thread's calls soon give up, also on a server that is busy."""
        added = {get_ident()} - self._hurried if hurry else set()
        self._hurried |= added
        try:
            yield
        finally:
            self._hurried -= added

    def changed(self, path: str, cause: str) -> ChangedError:
        """The error for a file that is no longer what the server listed."""
        return ChangedError(
            f"{self.url_of(path)} has changed since it was loaded ({cause}). Put it back as it "
            "was, or load the data again when its writer has ended."
        )

    def unreachable(self, path: str, cause: str, method: str = "GET") -> UnreachableError:
        """The error for a request that got no whole answer."""
        advice = "Check the URL, the network and any proxy."
        return UnreachableError(f"{self.cannot(path, method)} ({cause}). {advice}")

    def silent(self, path: str, seconds: float | None, method: str = "GET") -> UnreachableError:
        """The error for a request that has timed out."""
        return self.unreachable(path, f"the server was silent for {seconds} s", method)

    def cannot(self, path: str, method: str) -> str:
        """How the message of a failed request begins."""
        if method in ("GET", "HEAD"):
            return f"{self.url_of(path)} cannot be read"
        return f"{self.name} cannot be written"


def _is_marker(path: str) -> bool:
    """Whether an object only marks a folder."""
    return path.endswith(("/", "_$folder$"))


def each(
    call: Callable[[Any], _T], items: Sequence[Any], threads: int, failed: Event | None = None
) -> list[_T]:
    """`call` of every item, several at a time. One alone runs where Ctrl-C reaches it at once."""
    if min(len(items), threads) <= 1:
        return [call(item) for item in items]
    return list(ordered_map(call, items, 1, threads=threads, failed=failed))
