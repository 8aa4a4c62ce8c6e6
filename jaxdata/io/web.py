"""Reads one file over HTTP. requests brings proxies and timeouts, and smart_open resuming."""

import contextlib
import email.utils
import http.client
import io
from collections.abc import Generator, Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

import fsspec.config
import requests
import smart_open.http
import urllib3

from jaxdata.errors import DataError, MissingFileError
from jaxdata.io import remote_files, urls
from jaxdata.io.remote_files import Match, RemoteFile, UnreachableError
from jaxdata.store import cache

_OPTIONS = ("headers", "timeout")
_PASSING_STATUSES = (408, 425, 429, 500, 502, 503, 504)
_VERSION_HEADERS = ("ETag", "Last-Modified", "Content-MD5", "Digest")
_SMALLEST_CHUNK, _LARGEST_CHUNK = 1 << 15, 1 << 19


class WebServer:
    """The `base.Server` of an http:// or https:// URL."""

    attempts = 5
    threads = remote_files.THREADS

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.name = urls.shown(url)
        if unknown := [name for name in options if name not in _OPTIONS]:
            raise DataError(
                f"{self.name}: storage_options has no {unknown[0]!r} for HTTP. "
                f"It has {list(_OPTIONS)}."
            )
        self._url, self._reader, self._chunk = url, None, _SMALLEST_CHUNK
        with self._explained():
            self.key = cache.digest(urls.address(url))
            settings = {**fsspec.config.conf.get(urlsplit(url).scheme, {}), **options}
        headers = settings.get("headers") or {}
        timeout = options.get("timeout", remote_files.SILENCE_SECONDS)
        # The values stay out of the messages, since they may be secrets.
        if not isinstance(headers, Mapping) or not all(
            isinstance(x, str | bytes | None) for pair in headers.items() for x in pair
        ):
            found = "other values in it" if isinstance(headers, Mapping) else type(headers).__name__
            raise DataError(
                f"{self.name}: 'headers' in storage_options must be a dict of strings, such as "
                f"{{'Authorization': 'Bearer ...'}}; found {found}."
            )
        if not isinstance(timeout, int | float | tuple | None):
            raise DataError(
                f"{self.name}: 'timeout' in storage_options must be a number of seconds; found "
                f"{type(timeout).__name__}."
            )
        self._request: dict[str, Any] = {
            "headers": {"Accept-Encoding": "identity", **headers},
            "timeout": timeout,
        }

    def headers(self) -> dict[str, Any]:
        """The headers of a request, with any login from the URL or from `~/.netrc`."""
        with self._explained(), requests.Session() as session:
            session.headers.clear()
            request = requests.Request("GET", self._url, self._request["headers"])
            return dict(session.prepare_request(request).headers)

    def look(self) -> list[Match]:
        with self._explained():
            response = requests.head(self._url, allow_redirects=True, **self._request)
            if not response.ok or "Content-Length" not in response.headers:
                # A signed URL allows GET alone. The body is left unread.
                with requests.get(self._url, stream=True, **self._request) as response:
                    response.raise_for_status()
            return [Match(urlsplit(self._url).path, self.key, {"": _describe(response)})]

    def read(self, match: Match, file: str, start: int) -> tuple[int, Generator[bytes, None, None]]:
        # Large chunks are quicker, but a cut loses the one that was being read.
        self._chunk = min(max((match.files[file].size or 0) >> 10, _SMALLEST_CHUNK), _LARGEST_CHUNK)
        with self._explained():
            if not (start and self._resume(match.files[file], start)):
                start, self._reader = 0, self._open()
        return start, self._chunks(self._reader)

    def _open(self) -> Any:
        reader: Any = smart_open.http.open(
            self._url, "rb", buffer_size=self._chunk, **self._request
        )
        reader.response.raw.decode_content = True  # Some servers compress without being asked.
        return reader

    def _resume(self, expected: RemoteFile, start: int) -> bool:
        """Moves the reader to `start`, if the server has the same file and serves parts of it."""
        if expected.size is None:
            return False
        if self._reader is None:
            self._reader = self._open()
            if _describe(self._reader.response) != expected:
                self._reader.close()
                return False
        try:
            self._reader.seek(0, io.SEEK_END)  # This drops the connection that failed.
            self._reader.seek(start)
        except io.UnsupportedOperation:
            return False
        except requests.HTTPError as error:
            if getattr(error.response, "status_code", None) != http.HTTPStatus.PRECONDITION_FAILED:
                raise
            return False
        return True

    def _chunks(self, reader: Any) -> Generator[bytes, None, None]:
        with self._explained():
            yield from iter(lambda: reader.read(self._chunk), b"")
        reader.close()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        # The libraries' own messages quote the URL and the headers, so none is passed on.
        try:
            yield
        except requests.HTTPError as error:
            raise self._refusal(error.response) from None
        except ValueError as error:
            raise DataError(
                f"{self.name} cannot be requested ({type(error).__name__}). "
                "Check the URL, the proxy settings and storage_options."
            ) from None
        except (OSError, urllib3.exceptions.HTTPError) as error:
            raise UnreachableError(
                f"{self.name} cannot be read ({self._cause(error)}). "
                "Check the URL, the network and any proxy."
            ) from None

    def _cause(self, error: BaseException) -> str:
        through = "at the proxy: " if isinstance(error, requests.exceptions.ProxyError) else ""
        while inner := error.__cause__ or error.__context__:
            error = inner
        if isinstance(error, TimeoutError):
            return f"{through}the server was silent for {self._request['timeout']} s"
        if isinstance(error, http.client.HTTPException):
            return f"{through}the connection was cut"
        return through + (getattr(error, "strerror", None) or type(error).__name__)

    def _refusal(self, response: Any) -> MissingFileError:
        status = response.status_code
        answer = f"{status} {http.client.responses.get(status, '')}".strip()
        said = f"{self.name} cannot be read: the server answered {answer}."
        if status in _PASSING_STATUSES:
            error = UnreachableError(f"{said} Try again later.")
            with contextlib.suppress(ValueError):
                error.retry_after = int(response.headers.get("Retry-After", ""))
            return error
        if status in (401, 403):
            return MissingFileError(
                f"{said} If the URL is signed, it may have expired. "
                "A token goes in storage_options={'headers': {...}}."
            )
        return MissingFileError(f"{said} Check the URL.")


def _describe(response: Any) -> RemoteFile:
    headers = response.headers
    plain = headers.get("Content-Encoding", "identity") in ("identity", "")
    size = int(headers["Content-Length"]) if plain and "Content-Length" in headers else None
    modified = email.utils.parsedate_tz(headers.get("Last-Modified"))
    tag = headers.get("ETag", "").strip('"') or (
        modified and float(email.utils.mktime_tz(modified))
    )
    version = cache.digest(size, *map(headers.get, _VERSION_HEADERS))
    return RemoteFile(size, version, str(tag or ""))
