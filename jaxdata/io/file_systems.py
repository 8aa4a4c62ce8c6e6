"""The client of every other scheme that fsspec knows. Its `storage_options` go to fsspec."""

import asyncio
import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import fsspec

from jaxdata.errors import DataError, MissingFileError
from jaxdata.io import urls
from jaxdata.io.clients import THREADS, Client, DeniedError, Entries, RemoteFile

BLOCK_BYTES = 8 << 20
# Each file system has error classes of its own, so a lack of rights is known by its words.
_DENIED = re.compile(r"Credentials|PermissionError|Forbidden|Authentication|, 40[13]$")


class FileSystemClient(Client):
    """Adapts a file system of fsspec. Those try requests again by themselves, too."""

    attempts, has_ranges = 2, False

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url, options)
        with self._explained("", "GET"):
            kind = fsspec.get_filesystem_class(url.partition("://")[0])
        # The others, such as FTP's, have real folders, and one connection that is not shared.
        self._is_bucket = kind.async_impl
        self.threads = THREADS if self._is_bucket else 1

    @functools.cached_property
    def path(self) -> str:  # type: ignore[override]
        with self._explained("", "GET"):
            return fsspec.core.url_to_fs(self.url, **self.options)[1]

    @functools.cached_property
    def _system(self) -> Any:
        return fsspec.core.url_to_fs(self.url, **self.options)[0]

    def url_of(self, path: str) -> str:
        own = self.path.strip("/") if path else ""  # An error may be about finding `path` itself.
        if not own or own not in self.name:
            return self.name
        return path.strip("/").join(self.name.rstrip("/").rsplit(own, 1))

    def stat(self, path: str) -> RemoteFile:
        info = self._ask(path, "GET", lambda: self._system.info(path))
        if info["type"] == "directory":
            raise MissingFileError(f"{self.url_of(path)} is a folder, and no file. Check the URL.")
        return RemoteFile.of(info)

    def entries(self, prefix: str, *, deep: bool) -> Entries:
        def listed() -> Any:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                return self._system.find(prefix, None if deep else 1, not deep, detail=True)
            return {}

        found: Entries = {}
        for path, info in self._ask(prefix, "GET", listed).items():
            if path.startswith(prefix) and path != prefix:
                is_folder = info["type"] == "directory" or path.endswith("/")
                found[path.rstrip("/")] = None if is_folder else RemoteFile.of(info)
        return found

    async def fetch(
        self, path: str, listed: RemoteFile, start: int, stop: int | None, take: Callable[..., Any]
    ) -> None:
        step = functools.partial(self._attempt, path, "GET")
        try:
            if not start and (listed.size or 0) <= BLOCK_BYTES:
                return take(await step(lambda: self._system.cat_file(path)))
            # Some describe a file one way in a listing and another way alone, so a difference
            # here only rules out resuming.
            before = RemoteFile.of(await step(lambda: self._system.info(path)))
            if start and before != listed:
                raise self.changed(path, "it was replaced")
            with await step(lambda: self._system.open(path, "rb")) as file:
                await step(lambda: start and file.seek(start))
                while block := await step(lambda: file.read(BLOCK_BYTES)):
                    take(block)
            if RemoteFile.of(await step(lambda: self._system.info(path))) != before:
                raise self.changed(path, "it was replaced")
        except MissingFileError as error:
            is_gone = type(error) is MissingFileError and listed.version
            raise self.changed(path, "it is gone") if is_gone else error from None

    def put(self, path: str, content: bytes) -> None:
        self._write(path, lambda: self._system.pipe_file(path, content))

    def put_parts(self, path: str, size: int, read: Callable[[int, int], bytes]) -> None:
        def write() -> None:
            with self._system.open(path, "wb") as file:
                for start in range(0, size, BLOCK_BYTES):
                    file.write(read(BLOCK_BYTES, start))

        self._write(path, write)

    def create(self, path: str, content: bytes) -> bool:
        def create() -> bool:
            try:
                self._system.pipe_file(path, content, mode="create")
            except Exception:  # Each file system words this refusal in its own way.
                self._system.invalidate_cache()
                if self._system.exists(path):
                    return False
                raise
            return True

        return self._write(path, create)

    def delete(self, path: str) -> None:
        def delete() -> None:
            with contextlib.suppress(FileNotFoundError):
                self._system.rm_file(path)

        self._ask(path, "DELETE", delete)

    def _write(self, path: str, work: Callable[[], Any]) -> Any:
        if not self._is_bucket:
            self._ask(path, "PUT", lambda: self._system.makedirs(path.rpartition("/")[0], True))
        return self._ask(path, "PUT", work)

    def _ask(self, path: str, method: str, work: Callable[[], Any]) -> Any:
        return self.call(lambda: self._attempt(path, method, work))

    async def _attempt(self, path: str, method: str, work: Callable[[], Any]) -> Any:
        def fresh() -> Any:
            self._system.invalidate_cache()
            return work()

        with self._explained(path, method):
            return await asyncio.to_thread(fresh)

    @contextlib.contextmanager
    def _explained(self, path: str, method: str) -> Iterator[None]:
        """Turns the errors of any file system into jaxdata's, with no secret in them."""
        try:
            yield
        except Exception as error:
            cause = urls.scrubbed(f"{type(error).__name__}: {error}", self.url, self.options)
            said = f"{self.cannot(path, method)} ({cause.strip(': .')})."
            if isinstance(error, FileNotFoundError):
                raise MissingFileError(f"{said} Nothing is there. Check the URL.") from None
            if _DENIED.search(cause):
                raise DeniedError(f"{said} Check your credentials and storage_options.") from None
            if isinstance(error, TypeError | ValueError | ImportError):
                raise DataError(f"{said} Check the URL and storage_options.") from None
            raise self.unreachable(path, cause, method) from None
