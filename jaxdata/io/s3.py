"""The client of Amazon S3, and of the servers that speak its API.

botocore reads AWS's settings, finds the credentials and says what address a bucket has. The
requests are made and signed here, because botocore takes longer for that than a range may cost.
"""

import asyncio
import base64
import contextlib
import functools
import hashlib
import hmac
import inspect
import os
import re
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, unquote_plus, urlsplit
from xml.etree import ElementTree

from jaxdata.errors import DataError
from jaxdata.io import clients, requests
from jaxdata.io.buckets import ANYTHING, CACHE_OPTIONS, FLAG, TEXT, BucketClient
from jaxdata.io.clients import Entries, RemoteFile, each
from jaxdata.io.web import SECONDS, Answer, WebCall

_UPLOAD_THREADS = 4
_KEYS = {
    "key": "aws_access_key_id",
    "secret": "aws_secret_access_key",
    "token": "aws_session_token",
}
_UPLOAD_HEADERS = {
    "ACL": "x-amz-acl",
    "ServerSideEncryption": "x-amz-server-side-encryption",
    "SSEKMSKeyId": "x-amz-server-side-encryption-aws-kms-key-id",
    "StorageClass": "x-amz-storage-class",
}
# The options have the names that s3fs gives them.
_OPTIONS = {
    **dict.fromkeys((*_KEYS, "profile", "endpoint_url"), TEXT),
    **dict.fromkeys(("anon", "requester_pays", "use_ssl"), FLAG),
    "session": ANYTHING,
    "timeout": SECONDS,
    "client_kwargs": {
        **dict.fromkeys((*_KEYS.values(), "endpoint_url", "region_name"), TEXT),
        "use_ssl": FLAG,
        "verify": (bool | str | os.PathLike, "a path or False"),
    },
    "config_kwargs": {
        **dict.fromkeys(("connect_timeout", "read_timeout"), SECONDS),
        **dict.fromkeys(("s3", "proxies", "retries"), (Mapping, "a dict")),
        **dict.fromkeys(("use_dualstack_endpoint", "use_fips_endpoint"), FLAG),
        **dict.fromkeys(("region_name", "signature_version", "max_pool_connections"), ANYTHING),
        # These switch off checksums that some servers refuse, and that are never sent here.
        **dict.fromkeys(("request_checksum_calculation", "response_checksum_validation"), TEXT),
        "tcp_keepalive": FLAG,
    },
    "s3_additional_kwargs": dict.fromkeys(_UPLOAD_HEADERS, TEXT),
    **dict.fromkeys(("default_block_size", "default_cache_type", "default_fill_cache"), ANYTHING),
    **dict.fromkeys(("cache_regions", "fixed_upload_size"), FLAG),
    **CACHE_OPTIONS,
}
_MOVED_CODES = ("PermanentRedirect", "IllegalLocationConstraintException")
_NO_BODY = hashlib.sha256().hexdigest()


class _Address(NamedTuple):
    """Where a bucket's objects are, and the region that signatures name."""

    origin: str
    prefix: str
    region: str


class _Addressed(Exception):
    """Stops a request of botocore's once its address is known."""


class _AwsAccount:
    """The credentials and the addresses that some options and the environment stand for."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        import botocore.config
        import botocore.session

        given = {k: v for k, v in (options.get("client_kwargs") or {}).items() if v is not None}
        config = dict(options.get("config_kwargs") or {})
        self._session = botocore.session.Session(profile=options.get("profile"))
        if (source := options.get("session") or self._session) is not self._session:
            if not isinstance(source, botocore.session.Session):
                raise TypeError("'session' must be a session of botocore or aiobotocore")
            for name in ("profile", "config_file", "credentials_file", "region", "ca_bundle"):
                if value := source.get_config_variable(name):
                    self._session.set_config_variable(name, value)
        is_anonymous = options.get("anon") or config.get("signature_version") is botocore.UNSIGNED
        keys = [options.get(short) or given.get(name) for short, name in _KEYS.items()]
        self.credentials = None
        if any(keys) and not is_anonymous:
            if not all(keys[:2]):
                raise ValueError("'key' and 'secret' go together")
            self.credentials = botocore.credentials.Credentials(*keys)
        elif not is_anonymous:
            found = source.get_credentials()
            self.credentials = requests.run(found) if inspect.iscoroutine(found) else found
            if self.credentials is None:
                raise botocore.exceptions.NoCredentialsError
        self.verify = given.get("verify", self._session.get_config_variable("ca_bundle") or True)
        if config.get("signature_version") in (None, botocore.UNSIGNED):
            config["signature_version"] = "s3v4"
        self._arguments = {
            "endpoint_url": options.get("endpoint_url") or given.get("endpoint_url"),
            "use_ssl": given.get("use_ssl", options.get("use_ssl", True)),
            "config": botocore.config.Config(**config | {"retries": None}),
            # botocore never sends a request, so it needs no credentials of its own.
            "aws_access_key_id": "unused",
            "aws_secret_access_key": "unused",
        }
        self._region, self._lock = given.get("region_name"), threading.Lock()
        self._clients: dict[str | None, Any] = {}
        self.addresses: dict[str, _Address] = {}

    def locate(self, bucket: str, region: str | None = None) -> None:
        """Notes in `addresses` where botocore would send a request for an object of the bucket."""

        def stop(request: Any, region_name: str, signing_name: str, **more: Any) -> None:
            if more["signature_version"] not in ("v4", "s3v4") or signing_name != "s3":
                raise ValueError("it needs a kind of signature other than S3's version 4")
            url = urlsplit(request.url)
            host = url.netloc.removesuffix(":443" if url.scheme == "https" else ":80")
            signed = request.context.get("signing", {}).get("region", region_name)
            raise _Addressed(_Address(f"{url.scheme}://{host}", url.path[:-2], signed))

        with self._lock:
            if (region := region or self._region) not in self._clients:
                self._clients[region] = self._session.create_client("s3", region, **self._arguments)
                self._clients[region].meta.events.register("before-sign.s3", stop)
            try:
                self._clients[region].head_object(Bucket=bucket, Key="k")
            except _Addressed as found:
                self.addresses[bucket] = found.args[0]

    async def keys(self) -> Any:
        """The key, the secret and the token as they are now. Renewing them may block."""
        frozen = self.credentials.get_frozen_credentials  # type: ignore[union-attr]
        if inspect.iscoroutinefunction(frozen):
            return await frozen()
        is_due = getattr(self.credentials, "refresh_needed", bool)()
        return await asyncio.to_thread(frozen) if is_due else frozen()


class S3Client(BucketClient):
    """The client of an s3:// URL."""

    known_options, decompresses = _OPTIONS, False

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url, options, "versionId", "s3a", "s3")
        self._bucket, config = self.path.partition("/")[0], self.options.get("config_kwargs") or {}
        self.connect_timeout = config.get("connect_timeout", self.connect_timeout)
        self.timeout = config.get("read_timeout", self.timeout)
        self.proxies, retries = config.get("proxies"), config.get("retries") or {}
        most = retries.get("max_attempts", self.attempts - 1) + 1
        self.attempts = retries.get("total_max_attempts", most)
        extra = (self.options.get("s3_additional_kwargs") or {}).items()
        self._upload_headers = {_UPLOAD_HEADERS[name]: value for name, value in extra if value}

    def open_account(self) -> _AwsAccount:
        return _AwsAccount(self.options)

    def connect(self) -> None:
        self.verify = self.account.verify
        if self._bucket not in self.account.addresses:
            try:
                self.account.locate(self._bucket)
            except Exception as error:
                raise self.account_failure(error) from None

    async def prepare(self, call: WebCall, headers: dict[str, str]) -> str:
        address, key = self.account.addresses[self._bucket], call.path.partition("/")[2]
        pairs = {**self.pinned, **call.query} if call.path == self.path else call.query
        query = "&".join(f"{name}={quote(pairs[name], '')}" for name in sorted(pairs))
        is_listing = "list-type" in pairs
        path = address.prefix or "/" if is_listing else f"{address.prefix}/{quote(key)}"
        if self.options.get("requester_pays"):
            headers["x-amz-request-payer"] = "requester"
        if self.account.credentials:
            try:
                keys = await self.account.keys()
            except Exception as error:
                raise self.account_failure(error) from None
            body = await asyncio.to_thread(_hashes, call.body) if call.body else {}
            headers |= {"x-amz-content-sha256": _NO_BODY, **body}
            amazons = tuple(pair for pair in headers.items() if pair[0].startswith("x-amz-"))
            request, minute = f"{call.method}\n{path}\n{query}", time.time() // 60
            headers |= _signature(request, amazons, address, keys[:3], minute)
        return f"{address.origin}{path}{query and '?'}{query}"

    async def adapt(self, answer: Answer, sent: Mapping[str, str]) -> bool:
        """Moves to the bucket's own region, which Amazon names in a refusal whatever the policy."""
        named = re.search(rb"<Region>([\w-]+)</Region>", answer.body)
        region = answer.headers.get("x-amz-bucket-region") or (named[1].decode() if named else "")
        is_vague = not answer.body or self.error_code(answer) in _MOVED_CODES
        if not region and answer.status in (301, 400) and is_vague:
            # The refusal of an object may not name it, but any answer about the bucket does.
            async with self._answer(WebCall("HEAD", self._bucket, allowed=range(600))) as bucket:
                region = bucket.headers.get("x-amz-bucket-region", "")
        if not region or answer.status > 403 or f"/{region}/s3/" in sent.get("Authorization", ""):
            return False
        if region != self.account.addresses[self._bucket].region:
            await asyncio.to_thread(self.account.locate, self._bucket, region)
            return True
        return "Authorization" in sent or answer.status < 400  # Another request has moved us.

    def describe(self, path: str) -> RemoteFile:
        headers = self.ask(WebCall("HEAD", path)).headers
        return RemoteFile.of({"size": int(headers["Content-Length"]), "ETag": headers.get("ETag")})

    def entries(self, prefix: str, *, deep: bool) -> Entries:
        query = {"list-type": "2", "encoding-type": "url", "prefix": prefix.partition("/")[2]}
        query |= {} if deep else {"delimiter": "/"}
        found: Entries = {}
        while True:
            page = self._parsed(WebCall("GET", prefix, query), "ListBucketResult")
            decoded = unquote_plus if page.findtext("EncodingType") == "url" else str
            for folder in page.iterfind("CommonPrefixes/Prefix"):
                found.setdefault(f"{self._bucket}/{decoded(folder.text or '')[:-1]}")
            for item in page.iterfind("Contents"):
                info = {"size": int(item.findtext("Size", "")), "ETag": item.findtext("ETag")}
                found[f"{self._bucket}/{decoded(item.findtext('Key', ''))}"] = RemoteFile.of(info)
            if page.findtext("IsTruncated") != "true":
                return found
            if not (token := page.findtext("NextContinuationToken")):
                raise DataError(f"{self.name} is on a server without ListObjectsV2. Upgrade that.")
            query["continuation-token"] = token

    def upload(self, path: str, body: bytes, *, only_new: bool = False) -> WebCall:
        headers = self._upload_headers | ({"If-None-Match": "*"} if only_new else {})
        return WebCall("PUT", path, {}, headers, body, allowed=[412] * only_new)

    def put_parts(self, path: str, size: int, read: Callable[[int, int], bytes]) -> None:
        start = WebCall("POST", path, {"uploads": ""}, self._upload_headers, b"")
        started = self._parsed(start, "InitiateMultipartUploadResult")
        upload, length = {"uploadId": started.findtext("UploadId", "")}, clients.PART_BYTES

        def put(number: int) -> str:
            query, body = upload | {"partNumber": str(number)}, read(length, (number - 1) * length)
            tag = self.ask(WebCall("PUT", path, query, body=body)).headers["ETag"]
            return f"<Part><PartNumber>{number}</PartNumber><ETag>{tag}</ETag></Part>"

        try:
            parts = "".join(each(put, range(1, -(-size // length) + 1), _UPLOAD_THREADS))
            body = f"<CompleteMultipartUpload>{parts}</CompleteMultipartUpload>".encode()
            self._parsed(WebCall("POST", path, upload, body=body), "CompleteMultipartUploadResult")
        except BaseException:
            with contextlib.suppress(DataError), self.hurried():  # Its parts would be billed.
                self.ask(WebCall("DELETE", path, upload))
            raise

    def _parsed(self, call: WebCall, root: str) -> ElementTree.Element:
        """Asks for XML whose root has this name. S3 may report a failure under the status 200."""

        def parsed(answer: Answer) -> ElementTree.Element:
            with contextlib.suppress(ElementTree.ParseError):
                tree = ElementTree.fromstring(re.sub(rb' xmlns="[^"]*"', b"", answer.body.strip()))
                if tree.tag != "Error" and (tree.tag == root or call.method == "POST"):
                    return tree
            cause = self.error_code(answer) or "the answer is not one of S3's"
            raise self.unreachable(call.path, cause, call.method)

        return self.ask(call, parsed)


def _hashes(body: bytes) -> dict[str, str]:
    """The headers by which the server checks a body. Buckets with Object Lock require the MD5."""
    md5 = base64.b64encode(hashlib.md5(body, usedforsecurity=False).digest()).decode()
    return {"x-amz-content-sha256": hashlib.sha256(body).hexdigest(), "Content-MD5": md5}


@functools.lru_cache(maxsize=1 << 12)
def _signature(
    request: str, amazons: tuple[Any, ...], address: _Address, keys: tuple[str, ...], minute: float
) -> dict[str, str]:
    """The headers of AWS's Signature Version 4.

    `request` has the method, the path and the query on three lines, and `amazons` are its x-amz-
    headers. The range is not signed and the date is the start of the minute, so one signature
    serves many ranges. S3 accepts it for 15 minutes.
    """
    (key, secret, token), now = keys, time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(60 * minute))
    headers = {"host": address.origin.partition("://")[2], "x-amz-date": now, **dict(amazons)}
    headers |= {"x-amz-security-token": token} if token else {}
    names = ";".join(sorted(headers))
    lines = "".join(f"{name}:{headers[name]}\n" for name in sorted(headers))
    canonical = f"{request}\n{lines}\n{names}\n{headers['x-amz-content-sha256']}"
    scope = f"{now[:8]}/{address.region}/s3/aws4_request"
    text = f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{hashlib.sha256(canonical.encode()).hexdigest()}"
    signature = f"AWS4{secret}".encode()
    for part in (*scope.split("/"), text):
        signature = hmac.digest(signature, part.encode(), "sha256")
    fields = f"Credential={key}/{scope}, SignedHeaders={names}, Signature={signature.hex()}"
    return headers | {"Authorization": f"AWS4-HMAC-SHA256 {fields}"}
