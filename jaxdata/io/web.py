"""The client of web servers. Those of buckets extend it with their own addresses and signatures.

It uses aiohttp for connections alone. Redirects, proxies and the meaning of each status are handled
here, because the policy for retries needs to see every answer.
"""

import asyncio
import base64
import contextlib
import email.utils
import functools
import http.client
import io
import netrc
import os
import re
import ssl
import time
import urllib.request
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urljoin, urlsplit

import aiohttp
import certifi
from aiohttp.client import URL

from jaxdata.errors import DataError, MissingFileError
from jaxdata.io import requests, urls
from jaxdata.io.clients import Client, DeniedError, RemoteFile
from jaxdata.io.disk import digest
from jaxdata.io.requests import UnreachableError

SILENCE_SECONDS = 30.0
SECONDS = (int | float | tuple, "a number of seconds")
_PASSING_STATUSES = (408, 425, 429, 500, 502, 503, 504)
_REDIRECTS, _MOST_REDIRECTS = (301, 302, 303, 307, 308), 20
_VERSION_HEADERS = ("ETag", "Last-Modified", "Content-MD5", "Digest")
# No other header follows a redirect to another server, since any of them may hold a secret.
_PUBLIC_HEADERS = ("range", "accept", "accept-encoding", "user-agent")
# Refusals that other credentials or another URL would not mend, by their codes in S3's API.
_ADVICE = {
    "RequestTimeTooSkewed": "This machine's clock is wrong. Set it.",
    "InvalidObjectState": "The object is archived. Restore it first.",
    "NotImplemented": "Use a server with this part of S3's API, or write to a local folder.",
}
_URL_CHARACTERS = "%/:?@!$&'()*+,;=[]#"
_LONGEST_REFUSAL, _SHORT_BODY = 1 << 16, 1 << 20
_NO_TIMEOUT = aiohttp.ClientTimeout(None)
_SLOWEST_UPLOAD = 10_000  # In bytes a second. aiohttp has no timeout for a stalled write.


class Answer(NamedTuple):
    """A server's whole answer to one request."""

    status: int
    headers: Mapping[str, str]
    body: bytes


class WebCall(NamedTuple):
    """One request about the file at `path`.

    Attributes:
        allowed: The statuses from 300 on that are no failure. A redirect that is among them is
            followed only within the server.
        is_range: Whether `Requests` makes it, and so watches it for stalls.
        url: Where the server has said to send it, in place of the path's own address.
    """

    method: str
    path: str
    query: Mapping[str, str] = {}
    headers: Mapping[str, str] = {}
    body: bytes | None = None
    allowed: Collection[int] = ()
    url: str = ""
    is_range: bool = False


class WebClient(Client):
    """The client of an http:// or https:// URL.

    Attributes:
        known_options: The type of each key of `storage_options`, and that type in words.
        is_redirected: Whether the server redirects. Ranges then go straight to where it points.
        decompresses: Whether a `Content-Encoding` is undone, or is a part of the file.
        connect_timeout: The seconds that making a connection may take.
        proxies: The proxy for each scheme, in place of those of the environment.
        verify: A file or folder of trusted certificates, True for the usual ones or False for any.
    """

    lists, is_redirected, decompresses, _has_answered = False, False, True, False
    known_options: Mapping[str, Any] = {"headers": (Mapping, "a dict"), "timeout": SECONDS}
    proxies: Mapping[str, str] | None = None
    verify: str | bool = True

    def __init__(self, url: str, options: Mapping[str, Any], *aliases: str) -> None:
        self.name = urls.shown(url)
        self.check_options(options, self.known_options)
        super().__init__(url, options, *aliases or [url.partition("://")[0].lower()])
        self._parts = urlsplit(url)
        self.path, timeout = self._parts.path, self.options.get("timeout", SILENCE_SECONDS)
        self.connect_timeout, self.timeout = (
            timeout if isinstance(timeout, tuple) else [timeout] * 2
        )
        self._headers: dict[str, str] = {}
        for name, value in (self.options.get("headers") or {}).items():
            pair = [x.decode("latin-1") if isinstance(x, bytes) else x for x in (name, value or "")]
            if not all(isinstance(x, str) and x.isprintable() for x in pair):
                raise DataError(
                    f"{self.name}: 'headers' in storage_options must hold strings of one line, "
                    "such as {'Authorization': 'Bearer ...'}."
                )
            if value is not None:
                self._headers[pair[0]] = pair[1]

    def check_options(self, options: Mapping[str, Any], known: Mapping[str, Any]) -> None:
        """Refuses unknown keys and wrong types. Values may be secrets, so none is shown."""
        for name, value in options.items():
            if name not in known:
                scheme = self.name.partition("://")[0].upper()
                raise DataError(
                    f"{self.name}: storage_options has no {name!r} for {scheme}, so leave it out. "
                    f"In its place there can be {', '.join(known)}. It applies to every URL of a "
                    "call, so give what only one of them needs in environment variables."
                )
            if isinstance(known[name], Mapping) and isinstance(value, Mapping):
                self.check_options(value, known[name])
                continue
            kind, words = (Mapping, "a dict") if isinstance(known[name], Mapping) else known[name]
            if value is not None and not isinstance(value, kind):
                raise DataError(
                    f"{self.name}: {name!r} in storage_options must be {words}; found "
                    f"{type(value).__name__}."
                )

    def url_of(self, path: str) -> str:
        return urls.shown(self.address(path))

    def key_of(self, path: str) -> str:
        return digest(urlsplit(urls.address(self.url))._replace(path=path).geturl())

    def address(self, path: str) -> str:
        """The URL that is asked for a path. It has the query of the client's URL, and no login."""
        host = self._parts.netloc.rpartition("@")[2]
        return self._parts._replace(netloc=host, path=path, fragment="").geturl()

    async def prepare(self, call: WebCall, headers: dict[str, str]) -> str:
        """Adds the credentials to the headers of a request, and returns its URL."""
        headers.update(self._login)
        return quote(self.address(call.path), _URL_CHARACTERS)

    async def adapt(self, answer: Answer, sent: Mapping[str, str]) -> bool:
        """Learns from the refusal of a request with the headers `sent`. True sends it again."""
        return False

    def refusal(self, answer: Answer, path: str, method: str = "GET") -> DataError:
        """The error for an answer that is no success."""
        status, code = answer.status, self.error_code(answer)
        words = f"{status} {http.client.responses.get(status, '')}".strip()
        said = f"{self.cannot(path, method)}: the server answered {words}{code and f' ({code})'}."
        if status in _PASSING_STATUSES or code in ("RequestTimeout", "ConditionalRequestConflict"):
            error = UnreachableError(f"{said} Try again later.")
            error.retry_after = _retry_after(answer.headers) if status in (429, 503) else 0
            # A bare 503 is also what stands in front of a dead server.
            is_alive = self._has_answered or error.retry_after > 0 or code == "SlowDown"
            error.is_busy = status == 429 or (status == 503 and is_alive)
            return error
        if code in _ADVICE:
            return DataError(f"{said} {_ADVICE[code]}")
        if status in (401, 403) or re.search("Token|requester pays", code):
            return DeniedError(f"{said} {self.credentials_advice(code)}")
        return MissingFileError(f"{said} Check the URL.")

    def error_code(self, answer: Answer) -> str:
        """The cause that the body of a refusal gives, in the XML of S3, GCS and Azure."""
        found = re.search(rb"<Code>([A-Za-z]{1,60})</Code>", answer.body)
        return found[1].decode() if found else ""

    def credentials_advice(self, code: str) -> str:
        """What to do about a request that was denied with this `error_code`."""
        return (
            "If the URL is signed, it may have expired. "
            "A token goes in storage_options={'headers': {...}}."
        )

    def ask(self, call: WebCall, parse: Callable[[Answer], Any] = lambda answer: answer) -> Any:
        """Makes a request, and waits for its small answer. `parse` may fail the attempt."""

        async def attempt() -> Any:
            async with self._answer(call) as answer:
                return parse(Answer(answer.status, answer.headers, await answer.read()))

        return self.call(attempt)

    def stat(self, path: str) -> RemoteFile:
        async def attempt() -> RemoteFile:
            async with self._answer(WebCall("HEAD", path, allowed=range(400, 600))) as answer:
                if answer.ok and "Content-Length" in answer.headers:
                    return _describe(answer.headers)
                # Files beside the URL's own are only guessed at, so a 404 settles those.
                is_absent = answer.status == 404 and path != self.path
                if is_absent or (answer.status in (429, 503) and _retry_after(answer.headers)):
                    raise self.refusal(Answer(answer.status, answer.headers, b""), path)
            # A signed URL allows GET alone. The body is left unread.
            async with self._answer(WebCall("GET", path)) as answer:
                return _describe(answer.headers)

        return self.call(attempt)

    async def fetch(
        self, path: str, listed: RemoteFile, start: int, stop: int | None, take: Callable[..., Any]
    ) -> None:
        if start == stop:
            return
        headers = {"Range": f"bytes={start}-{stop - 1 if stop else ''}"} if start or stop else {}
        allowed = (404, 410, 416) if listed.version else ()
        call = WebCall("GET", path, headers=headers, allowed=allowed, is_range=stop is not None)
        async with self._answer(call) as answer:
            position = self._checked_start(answer, path, listed, start, stop)
            while chunk := await answer.content.readany():
                # A server that has no ranges sends the whole file again.
                wanted = chunk[max(start - position, 0) : stop and max(stop - position, 0)]
                position += len(chunk)
                if wanted:
                    take(wanted)
        if position < (stop or listed.size or 0):
            raise self.unreachable(path, "the connection was cut")

    def _checked_start(
        self, answer: Any, path: str, listed: RemoteFile, start: int, stop: int | None
    ) -> int:
        """Where in the file the body of an answer starts, provided that the file is the same."""
        if not answer.ok:
            raise self.changed(path, "it is shorter" if answer.status == 416 else "it is gone")
        headers, first = answer.headers, 0
        is_plain = not self.decompresses or _is_plain(headers)
        size = headers.get("Content-Length") if is_plain else None
        if part := re.fullmatch(r"bytes (\d+)-\d+/(\d+|\*)", headers.get("Content-Range", "")):
            first, size = int(part[1]), part[2].strip("*")
        # Mirrors differ in their tags, which does not matter to a file that arrives in one piece.
        tag = listed.tag if start or stop or self.lists else ""
        found = headers.get("x-goog-generation"), headers.get("ETag", "").strip('"')
        is_other = tag and any(found) and tag not in found
        is_other = is_other or (tag and not any(found) and _modified(headers) not in ("", tag))
        if is_other or (size and listed.size not in (None, int(size))):
            raise self.changed(path, "it was replaced")
        is_whole = not part and answer.status == 200
        if (stop and is_whole and (start or stop != listed.size)) or not (
            is_whole or (part and is_plain and first <= start)
        ):
            raise DataError(
                f"{self.url_of(path)} is on a server that does not answer requests for ranges. "
                "Load it without cache_bytes, or move it to a bucket."
            )
        return first

    @contextlib.asynccontextmanager
    async def _answer(self, call: WebCall) -> AsyncIterator[Any]:
        """Makes one attempt, and gives the successful answer with its body unread."""
        try:
            is_kept = call.is_range and self.is_redirected
            answer = await self._send_to_target(call) if is_kept else None
            for may_adapt in (True, True, False):
                sent: dict[str, str] = {}
                answer = answer or await self._send(call, sent)
                async with answer:
                    if answer.status < 300 or answer.status in call.allowed:
                        self._has_answered |= answer.ok
                        yield answer
                        return
                    body = await answer.content.read(_LONGEST_REFUSAL)
                refused, answer = Answer(answer.status, answer.headers, body), None
                if not (may_adapt and await self.adapt(refused, sent)):
                    raise self.refusal(refused, call.path, call.method)
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, TimeoutError) as error:
            raise self._failure(error, call) from None

    async def _send_to_target(self, call: WebCall) -> Any:
        """Asks where an earlier redirect pointed, and renews that once if it has expired.

        All ranges of a file share one request to the first server, which may allow only a few.
        Returns None if the target refuses even then.
        """

        async def target() -> str:
            # No range is named, since the Hub would sign its redirect for that range alone.
            async with self._answer(WebCall("GET", call.path, allowed=_REDIRECTS)) as answer:
                return str(_location(answer) or answer.url)

        for _ in range(2):
            if not (finding := self._targets.get(call.path)):
                finding = self._targets[call.path] = asyncio.create_task(target())
                # Its error is no news if all who waited for it have been cancelled.
                finding.add_done_callback(lambda task: task.cancelled() or task.exception())
            is_good = False
            try:
                answer = await self._send(call, {}, await asyncio.shield(finding))
                if is_good := answer.ok or answer.status in _PASSING_STATUSES:
                    return answer
                answer.release()
            except asyncio.CancelledError:
                is_good = finding.done() and not finding.cancelled() and not finding.exception()
                raise
            finally:
                if not is_good and self._targets.get(call.path) is finding:
                    del self._targets[call.path]
        return None

    async def _send(self, call: WebCall, headers: dict[str, str], target: str = "") -> Any:
        """Sends a request, to `target` if that is given, and follows the redirects of a read.

        The empty dict `headers` is filled with those that are sent.
        """
        headers |= {"Accept-Encoding": "identity", **self._headers, **call.headers}
        home = URL(call.url or await self.prepare(call, headers), encoded=True)
        url = URL(target, encoded=True) if target else home
        for _ in range(_MOST_REDIRECTS):
            try:
                if url is not home and not _is_same_server(home, url):
                    headers = {k: v for k, v in headers.items() if k.lower() in _PUBLIC_HEADERS}
                answer = await requests.session(_new_session).request(
                    call.method,
                    url,
                    headers=headers,
                    cookies=self._cookies.get(url.host),
                    data=io.BytesIO(call.body) if call.body else call.body,
                    allow_redirects=False,
                    auto_decompress=self.decompresses,
                    timeout=_NO_TIMEOUT if call.is_range else self._timeout(len(call.body or b"")),
                    **self._route(url.scheme, url.raw_authority),
                )
            except ValueError as error:
                raise error if type(error) is not ValueError else aiohttp.InvalidURL("") from None
            if not (call.method in ("GET", "HEAD") and (moved := _location(answer))):
                break
            self.is_redirected = True
            cookies = {name: cookie.value for name, cookie in answer.cookies.items()}
            self._cookies.setdefault(url.host, {}).update(cookies)
            if answer.status in call.allowed and not _is_same_server(home, moved):
                break
            answer.release()
            url = moved
        return answer

    def _failure(self, error: Exception, call: WebCall) -> DataError:
        """The error for a request that got no answer. aiohttp's own messages quote the URL."""
        said = self.cannot(call.path, call.method)
        if isinstance(error, aiohttp.ClientConnectorCertificateError):
            reason = getattr(error.certificate_error, "verify_message", "it is not valid")
            return DataError(
                f"{said}: the server's certificate is refused ({reason}). If a private authority "
                "has signed it, set SSL_CERT_FILE to that authority's certificate."
            )
        if isinstance(error, aiohttp.InvalidURL | aiohttp.NonHttpUrlClientError):
            return DataError(f"{said}: its address is not valid. Check the URL and any proxy.")
        if isinstance(error, TimeoutError):
            is_early = isinstance(error, aiohttp.ConnectionTimeoutError)
            seconds = self.connect_timeout if is_early else self.timeout
            return self.silent(call.path, seconds, call.method)
        if isinstance(error, aiohttp.ClientHttpProxyError):
            cause = f"the proxy answered {error.status}"
        elif isinstance(error, aiohttp.ClientConnectorError):
            inner = error.os_error
            words = os.strerror(inner.errno or 0) if isinstance(inner, ConnectionError) else ""
            cause = "at the proxy: " * isinstance(error, aiohttp.ClientProxyConnectionError)
            cause += (inner.errno and words) or inner.strerror or "no connection"
        else:
            cause = "the connection was cut"
        return self.unreachable(call.path, cause, call.method)

    def _timeout(self, sent_bytes: int) -> aiohttp.ClientTimeout:
        # A short request has no deadline: S3 may take minutes to join an upload's parts.
        is_long = sent_bytes > _SHORT_BODY
        total = self.timeout + sent_bytes / _SLOWEST_UPLOAD if self.timeout and is_long else None
        return aiohttp.ClientTimeout(
            total, sock_connect=self.connect_timeout, sock_read=self.timeout
        )

    @functools.cached_property
    def _targets(self) -> "dict[str, asyncio.Task[str]]":
        """Where each path is redirected to."""
        return {}

    @functools.cached_property
    def _cookies(self) -> dict[str | None, dict[str, str]]:
        """The cookies of each host. Sharing links set them as they redirect."""
        return {}

    @functools.cached_property
    def _route(self) -> Callable[[str, str], dict[str, Any]]:
        """Gives the proxy and the trusted certificates for a scheme and a host."""
        given, verify, name = self.proxies, self.verify, self.name

        @functools.cache
        def route(scheme: str, host: str) -> dict[str, Any]:
            proxies = given
            if proxies is None:
                proxies = {} if urllib.request.proxy_bypass(host) else urllib.request.getproxies()
            proxy = proxies.get(scheme) or proxies.get("all")
            found: dict[str, Any] = {"proxy": proxy and ("http://" * ("://" not in proxy) + proxy)}
            if scheme == "https":
                names = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")
                usual = next(filter(None, map(os.environ.get, names)), "")
                try:
                    found["ssl"] = verify and _trusting(usual if verify is True else verify)
                except OSError as error:
                    raise DataError(
                        f"{name}: the CA bundle cannot be read ({error.strerror}). Check 'verify' "
                        f"in storage_options, AWS_CA_BUNDLE, {', '.join(names)}."
                    ) from None
            return found

        return route

    @functools.cached_property
    def _login(self) -> dict[str, str]:
        """The header for the login in the URL, or else in `~/.netrc`."""
        login = [unquote(self._parts.username or ""), unquote(self._parts.password or "")]
        if not any(login) and "authorization" not in map(str.lower, self._headers):
            with contextlib.suppress(OSError, TypeError, netrc.NetrcParseError):
                file = netrc.netrc(os.path.expanduser(os.environ.get("NETRC", "~/.netrc")))
                login = list(file.authenticators(self._parts.hostname or ""))[::2]  # type: ignore[arg-type]
        encoded = base64.b64encode(":".join(login).encode()).decode()
        return {"Authorization": f"Basic {encoded}"} if any(login) else {}


def _new_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        cookie_jar=aiohttp.DummyCookieJar(),
        read_bufsize=1 << 20,
    )


@functools.cache
def _trusting(bundle: str) -> ssl.SSLContext:
    """Trusts a file or folder of certificates, or else those of the system and of Mozilla."""
    if os.path.isdir(bundle):
        return ssl.create_default_context(capath=bundle)
    context = ssl.create_default_context(cafile=bundle or certifi.where())
    if not bundle:
        context.load_default_certs()
    return context


def _location(answer: Any) -> URL | None:
    """Where an answer redirects to. A move to another region of S3 needs a new signature."""
    headers = answer.headers
    if answer.status not in _REDIRECTS or "x-amz-bucket-region" in headers:
        return None
    location = urljoin(str(answer.url), headers.get("Location", ""))
    quoted = quote(location, _URL_CHARACTERS, errors="surrogateescape")
    return URL(quoted, encoded=True) if "Location" in headers else None


def _is_same_server(home: URL, url: URL) -> bool:
    old, new = (home.scheme, home.port), (url.scheme, url.port)
    return url.host == home.host and (new == old or (old, new) == (("http", 80), ("https", 443)))


def _retry_after(headers: Mapping[str, str]) -> float:
    """The pause that a server asks for, in `Retry-After` or as the Hugging Face Hub does."""
    text = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", text):
        return float(text)
    if date := email.utils.parsedate_tz(text):
        now = email.utils.parsedate_tz(headers.get("Date"))  # The two clocks may differ.
        seconds = email.utils.mktime_tz(date) - (email.utils.mktime_tz(now) if now else time.time())
        return max(seconds, 0)
    reset = re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", ""))
    return float(reset[1]) if reset else 0


def _is_plain(headers: Mapping[str, str]) -> bool:
    return headers.get("Content-Encoding", "") in ("identity", "")


def _modified(headers: Mapping[str, str]) -> str:
    date = email.utils.parsedate_tz(headers.get("Last-Modified"))
    return str(float(email.utils.mktime_tz(date))) if date else ""


def _describe(headers: Mapping[str, str]) -> RemoteFile:
    is_sized = _is_plain(headers) and "Content-Length" in headers
    size = int(headers["Content-Length"]) if is_sized else None
    tag = headers.get("ETag", "").strip('"') or _modified(headers)
    return RemoteFile(size, digest(size, *map(headers.get, _VERSION_HEADERS)), tag)
