"""Makes the obstore client that reads ranges from a bucket or a web server.

Listing and credentials stay with fsspec's clients, so `storage_options` mean the same with and
without `cache_bytes`, and obstore never looks for credentials on its own.
"""

import dataclasses
import datetime
import functools
import importlib
import threading
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from jaxdata.errors import DataError
from jaxdata.io import urls
from jaxdata.io.buckets import Bucket
from jaxdata.store import cache

# `requests.py` times requests out and tries them again, by how long the others take.
_SETTINGS: dict[str, Any] = {"retry_config": {"max_retries": 0}}
_CONNECTION = {"allow_http": True, "timeout": "1h", "connect_timeout": "1h"}
# obstore asks for credentials again when they have under five minutes left.
_CREDENTIALS_LAST = datetime.timedelta(minutes=6)
_building = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Place:
    """A bucket, or a folder on a web server with the query of its URLs. It may hold secrets."""

    url: str
    options: Mapping[str, Any] = dataclasses.field(repr=False, compare=False)
    identity: str = ""

    @classmethod
    def of(cls, url: str, options: Mapping[str, Any], server_key: str) -> "Place":
        """`server_key` tells apart the servers that the environment can choose."""
        return cls(url, options, cache.digest(repr(options), server_key))

    def client(self) -> Any:
        """The client, which is made once. That can take a few requests."""
        with _building:
            return _client(self)


def require_supported(url: str) -> None:
    """Raises unless objects at this URL can be read by range."""
    if urlsplit(url).scheme.lower() not in _MAKERS:
        raise DataError(
            f"{urls.shown(url)}: cache_bytes streams from s3://, gs://, http:// and https:// "
            "URLs. Leave it out, and the data is downloaded."
        )


@functools.lru_cache(maxsize=1024)
def _client(place: Place) -> Any:
    stores = importlib.import_module("obstore.store")
    return _MAKERS[urlsplit(place.url).scheme.lower()](stores, place)


def _web(stores: Any, place: Place) -> Any:
    from jaxdata.io.web import WebServer

    headers = WebServer(place.url, place.options).headers()
    connection = _CONNECTION | {"default_headers": headers}
    return stores.HTTPStore(place.url, client_options=connection, **_SETTINGS)


def _s3(stores: Any, place: Place) -> Any:
    bucket = Bucket(place.url, place.options)
    with bucket.explained():
        system = bucket.system
        server = system.s3.meta
        config = {"region": server.region_name or "us-east-1", "endpoint": server.endpoint_url}
        if urlsplit(server.endpoint_url).netloc.endswith(".amazonaws.com"):
            # obstore does not follow Amazon's redirect to the bucket's own region.
            answer = system.call_s3("head_bucket", Bucket=bucket.path)["ResponseMetadata"]
            config = {"region": answer["HTTPHeaders"]["x-amz-bucket-region"]}
        config |= {"skip_signature": bool(system.anon), "request_payer": bool(system.req_kw)}
        found = None if system.anon else _aws_credentials(system)

    def provide() -> dict[str, Any]:
        key, secret, token = found.get_frozen_credentials()[:3] if found else ("", "", None)
        return {"access_key_id": key, "secret_access_key": secret, "token": token, **_expiry()}

    return stores.S3Store(
        bucket.path,
        config=config,
        client_options=_CONNECTION,
        credential_provider=provide,
        **_SETTINGS,
    )


def _aws_credentials(system: Any) -> Any:
    session = importlib.import_module("botocore.session").Session(profile=system.session.profile)
    given = system.client_kwargs
    if key := system.key or given.get("aws_access_key_id"):
        secret = system.secret or given.get("aws_secret_access_key")
        session.set_credentials(key, secret, system.token or given.get("aws_session_token"))
    return session.get_credentials()


def _gcs(stores: Any, place: Place) -> Any:
    bucket = Bucket(place.url, place.options)
    with bucket.explained():
        login, server = bucket.system.credentials, bucket.system.base.removesuffix("/storage/v1/")

    def provide() -> dict[str, Any]:
        login.maybe_refresh()
        return {"token": login.credentials.token if login.credentials else "", **_expiry()}

    config = {"base_url": server, "skip_signature": login.credentials is None}
    return stores.GCSStore(
        bucket.path,
        config=config,
        client_options=_CONNECTION,
        credential_provider=provide,
        **_SETTINGS,
    )


def _expiry() -> dict[str, datetime.datetime]:
    return {"expires_at": datetime.datetime.now(datetime.UTC) + _CREDENTIALS_LAST}


_MAKERS = {"s3": _s3, "s3a": _s3, "gs": _gcs, "gcs": _gcs, "http": _web, "https": _web}
