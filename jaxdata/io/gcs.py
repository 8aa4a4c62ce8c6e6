"""The client of Google Cloud Storage, through its JSON API. google-auth brings the credentials."""

import asyncio
import json
import os
import threading
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import quote, urlencode

from jaxdata.errors import DataError
from jaxdata.io import clients, urls
from jaxdata.io.buckets import ANYTHING, CACHE_OPTIONS, FLAG, TEXT, BucketClient
from jaxdata.io.clients import Entries, RemoteFile
from jaxdata.io.web import SECONDS, Answer, WebCall

# The options have the names that gcsfs gives them.
_OPTIONS = {
    "token": ANYTHING,
    **dict.fromkeys(("project", "endpoint_url", "access"), TEXT),
    "requester_pays": (bool | str, "True or a project"),
    **dict.fromkeys(("timeout", "requests_timeout"), SECONDS),
    "session_kwargs": {"trust_env": FLAG},
    **dict.fromkeys(("block_size", "cache_timeout"), ANYTHING),
    **CACHE_OPTIONS,
}


class _GoogleAccount:
    """The credentials that the option `token` stands for, which are None for anonymous access."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        import google.auth
        from google.auth import compute_engine
        from google.auth.transport.requests import Request
        from google.oauth2 import credentials, service_account

        token, self.project = options.get("token"), options.get("project")
        access = options.get("access") or "full_control"
        scopes = [f"https://www.googleapis.com/auth/devstorage.{access}"]
        self.credentials: Any = None
        self._transport, self._lock = Request, threading.Lock()
        if isinstance(token, os.PathLike) or (
            isinstance(token, str) and (os.path.isfile(token) or token.endswith(".json"))
        ):
            with open(os.path.expanduser(token), "rb") as file:
                token = json.load(file)
        if token in (None, "google_default"):
            try:
                self.credentials, project = google.auth.default(scopes)
                self.project = self.project or project
            except google.auth.exceptions.DefaultCredentialsError:
                if token or os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
                    raise
        elif token == "cloud":
            self.credentials = compute_engine.Credentials()
        elif isinstance(token, Mapping) and "private_key" in token:
            account = service_account.Credentials
            self.credentials = account.from_service_account_info(token, scopes=scopes)
        elif isinstance(token, Mapping) and "refresh_token" in token:
            self.credentials = credentials.Credentials.from_authorized_user_info(token)
        elif isinstance(token, google.auth.credentials.Credentials):
            self.credentials = google.auth.credentials.with_scopes_if_required(token, scopes)
        elif not isinstance(token, str) or token in ("browser", "cache"):
            raise ValueError(
                "'token' can be the key of a service account or a user, an access token or "
                "google-auth's credentials. Others go in GOOGLE_APPLICATION_CREDENTIALS"
            )
        elif token != "anon":
            self.credentials = credentials.Credentials(token)

    def renew(self, stale: str | None) -> None:
        """Fetches a token in place of `stale`, unless another thread has done so."""
        with self._lock:
            if self.credentials.token == stale:
                self.credentials.refresh(self._transport())


class GcsClient(BucketClient):
    """The client of a gs:// URL."""

    known_options = _OPTIONS

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url, options, "generation", "gcs", "gs")
        endpoint = self.options.get("endpoint_url") or os.environ.get("STORAGE_EMULATOR_HOST")
        endpoint = (endpoint or "https://storage.googleapis.com").rstrip("/")
        self._endpoint = "http://" * ("://" not in endpoint) + endpoint
        self.timeout = self.options.get("requests_timeout") or self.timeout
        if (self.options.get("session_kwargs") or {}).get("trust_env") is False:
            self.proxies = {}

    def open_account(self) -> _GoogleAccount:
        account = _GoogleAccount(self.options)
        if self.options.get("requester_pays") is True and not account.project:
            raise ValueError("'requester_pays' needs the 'project' that pays")
        return account

    async def prepare(self, call: WebCall, headers: dict[str, str]) -> str:
        bucket, _, key = call.path.partition("/")
        path, query = f"/storage/v1/b/{bucket}/o", dict(call.query)
        if "uploadType" in query:
            path, query["name"] = f"/upload{path}", key
        elif "prefix" not in query:
            path += f"/{quote(key, '')}"
            query |= self.pinned if call.path == self.path else {}
            if call.method == "GET" and query.setdefault("alt", "media") == "media":
                path = f"/download{path}"
        if payer := self.options.get("requester_pays"):
            query["userProject"] = self.account.project if payer is True else payer
        if credentials := self.account.credentials:
            if not credentials.valid:
                await self._renew(credentials.token)
            credentials.apply(headers)
        return f"{self._endpoint}{path}?{urlencode(query, quote_via=quote)}".removesuffix("?")

    async def adapt(self, answer: Answer, sent: Mapping[str, str]) -> bool:
        """Renews a token that the server takes as expired before we do."""
        if is_stale := answer.status == 401 and "authorization" in sent:
            await self._renew(sent["authorization"].removeprefix("Bearer "))
        return is_stale

    async def _renew(self, stale: str | None) -> None:
        try:
            await asyncio.to_thread(self.account.renew, stale)
        except Exception as error:
            context = "the token has expired or is not valid, and renewing it gave "
            raise self.account_failure(error, context) from None

    def error_code(self, answer: Answer) -> str:
        try:
            message = str(json.loads(answer.body)["error"]["message"])
        except (ValueError, KeyError, TypeError):
            return super().error_code(answer)
        token = getattr(self.account.credentials, "token", None)
        return urls.scrubbed(message, self.url, {"token": token})[:300].rstrip(".")

    def describe(self, path: str) -> RemoteFile:
        return _describe(self._json(WebCall("GET", path, {"alt": "json"})))

    def entries(self, prefix: str, *, deep: bool) -> Entries:
        bucket, _, key = prefix.partition("/")
        query = {"prefix": key} | ({} if deep else {"delimiter": "/"})
        found: Entries = {}
        while True:
            page = self._json(WebCall("GET", prefix, query))
            for folder in page.get("prefixes", ()):
                found.setdefault(f"{bucket}/{folder[:-1]}")
            found |= {f"{bucket}/{item['name']}": _describe(item) for item in page.get("items", ())}
            if not page.get("nextPageToken"):
                return found
            query["pageToken"] = page["nextPageToken"]

    def upload(self, path: str, body: bytes, *, only_new: bool = False) -> WebCall:
        query = {"uploadType": "media"} | ({"ifGenerationMatch": "0"} if only_new else {})
        return WebCall("POST", path, query, body=body, allowed=[412] * only_new)

    def put_parts(self, path: str, size: int, read: Callable[[int, int], bytes]) -> None:
        """Makes a resumable upload. The server skips bytes that it has, and says how far it is."""
        start = WebCall("POST", path, {"uploadType": "resumable"}, body=b"")
        url, stored = self.ask(start).headers["Location"], 0

        def stored_after(answer: Answer) -> int:
            last = answer.headers.get("Range", "bytes=0-0").rpartition("-")[2]
            if answer.status == 308 and int(last) <= stored:
                raise self.unreachable(path, "the server kept none of a part", "PUT")
            return int(last) + 1 if answer.status == 308 else size

        while stored < size:
            body = read(clients.PART_BYTES, stored)
            headers = {"Content-Range": f"bytes {stored}-{stored + len(body) - 1}/{size}"}
            stored = self.ask(WebCall("PUT", path, {}, headers, body, [308], url), stored_after)

    def _json(self, call: WebCall) -> Any:
        try:
            return self.ask(call, lambda answer: json.loads(answer.body))
        except json.JSONDecodeError:
            raise DataError(
                f"{self.name}: the answer is not one of GCS's. Check the endpoint."
            ) from None


def _describe(item: Mapping[str, Any]) -> RemoteFile:
    """An object that is stored with gzip is served unpacked, at a size that nobody knows."""
    file = RemoteFile.of({**item, "size": int(item["size"])})
    return file._replace(size=None, md5="") if item.get("contentEncoding") == "gzip" else file
