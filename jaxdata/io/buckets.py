"""What the clients of S3 and Google Cloud Storage have in common."""

import collections
import functools
import os
import re
import threading
from collections.abc import Callable, Mapping
from typing import Any

from jaxdata.errors import DataError, MissingFileError
from jaxdata.io import urls
from jaxdata.io.clients import Client, DeniedError, RemoteFile
from jaxdata.io.objects import LONGEST_REQUEST, RemoteObject
from jaxdata.io.requests import Request, Requests
from jaxdata.io.web import WebCall, WebClient

TEXT, FLAG, ANYTHING = (str, "a string"), (bool | int, "True or False"), (object, "")
# These tune the caches and pools of fsspec's clients. There are none here, so nothing is lost.
CACHE_OPTIONS = {
    **dict.fromkeys(
        ("skip_instance_cache", "use_listings_cache", "listings_expiry_time"), ANYTHING
    ),
    **dict.fromkeys(("version_aware", "asynchronous", "max_concurrency"), ANYTHING),
}
_PIECES_AHEAD = 6
_SETTINGS = re.compile("AWS_|GOOGLE_|GCLOUD_|CLOUDSDK_|GCE_|HOME$")
_accounts: dict[tuple[Any, ...], tuple[Any, Any]] = {}


class BucketClient(WebClient):
    """The client of a bucket's URL. Its paths are "bucket/key".

    A subclass has `open_account`, `describe`, `upload`, `put_parts`, and the hooks of `WebClient`.

    Attributes:
        pinned: The query that names the version of the URL's own object, or nothing.
    """

    lists = True
    url_of, key_of = Client.url_of, Client.key_of

    def __init__(self, url: str, options: Mapping[str, Any], pin: str, *aliases: str) -> None:
        super().__init__(url, options, *aliases)
        self.check_options(self.options, self.known_options)  # fsspec's configuration is in these.
        path, _, version = url.partition("://")[2].partition(f"?{pin}=")
        self.path, self.pinned = path.rstrip("/"), {pin: version} if version else {}

    def connect(self) -> None:
        _ = self.account

    @functools.cached_property
    def account(self) -> Any:
        """The result of `open_account`, which is slow, and so is shared by like clients."""
        settings = sorted(pair for pair in os.environ.items() if _SETTINGS.match(pair[0]))
        key = type(self), repr(self.options), *settings
        with _lock_of(os.getpid()):
            if key not in _accounts:
                try:
                    # The options are kept too, since the key has the addresses of their objects.
                    _accounts[key] = self.open_account(), self.options
                except DataError:
                    raise
                except Exception as error:
                    raise self.account_failure(error) from None
            return _accounts[key][0]

    def open_account(self) -> Any:
        """Reads the vendor's settings, and finds the credentials."""
        raise NotImplementedError

    def account_failure(self, error: Exception, context: str = "") -> DataError:
        """The error for what the vendor's library raised while it found or renewed credentials."""
        cause = context + urls.scrubbed(f"{type(error).__name__}: {error}", self.url, self.options)
        if re.search("Connect|Timeout|Transport", type(error).__name__):
            return self.unreachable(self.path, f"no credentials were fetched: {cause}")
        said = f"{self.name} cannot be used ({cause.strip(': .')})."
        if isinstance(error, ImportError):
            return DataError(f"{said} The 'remote' extra of jaxdata adds gs:// and s3://.")
        if type(error) in (TypeError, ValueError):
            return DataError(f"{said} Check the URL and storage_options.")
        return DeniedError(f"{said} {self.credentials_advice(cause)}")

    def credentials_advice(self, code: str) -> str:
        _accounts.clear()  # The user may mend the credentials, and load again.
        if re.search("(?i)expired", code):
            return "The credentials have expired. Renew them, and load the data again."
        return (
            "Check your credentials, or give them in storage_options. A public bucket needs "
            "storage_options={'anon': True} on S3, and {'token': 'anon'} on GCS. One that bills "
            "its readers needs {'requester_pays': True}."
        )

    def stat(self, path: str) -> RemoteFile:
        if "/" not in path:
            raise MissingFileError(f"{self.url_of(path)} is a bucket, and no file. Check the URL.")
        return self.describe(path)

    def describe(self, path: str) -> RemoteFile:
        """`stat` for the path of an object."""
        raise NotImplementedError

    def delete(self, path: str) -> None:
        self.ask(WebCall("DELETE", path, allowed=[404]))

    def create(self, path: str, content: bytes) -> bool:
        return self.ask(self.upload(path, content, only_new=True)).status != 412

    def put(self, path: str, content: bytes) -> None:
        self.ask(self.upload(path, content))

    def upload(self, path: str, body: bytes, *, only_new: bool = False) -> WebCall:
        """The request that writes a small object. With `only_new`, it may get the status 412."""
        raise NotImplementedError

    def _append(self, path: str, listed: RemoteFile, out: Any, take: Callable[..., Any]) -> None:
        """A bucket limits the rate of each connection, so a large object takes several."""
        if (listed.size or 0) <= 2 * LONGEST_REQUEST:
            return super()._append(path, listed, out, take)
        file = RemoteObject(self, path, listed)
        ahead: collections.deque[Request] = collections.deque()
        with Requests() as requests:
            for start in range(out.tell(), file.size, LONGEST_REQUEST):
                ahead.append(Request(file, start, min(start + LONGEST_REQUEST, file.size)))
                requests.add([ahead[-1]])
                if len(ahead) == _PIECES_AHEAD:
                    take(ahead.popleft().result())
            for piece in ahead:
                take(piece.result())


@functools.cache
def _lock_of(process: int) -> threading.Lock:
    """A forked child has a lock of its own, since its parent's may have been held."""
    return threading.Lock()
