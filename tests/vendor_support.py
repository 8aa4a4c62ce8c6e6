"""Starts the imitations of `vendors.py`, and loads one file from them."""

import os
import traceback

import pytest
import vendors
from servers import npz
from support import arrays, assert_same

import jaxdata as jd

DATA = arrays(64, (16, 16, 3))
KEYS = {"key": "hush-id", "secret": "di-hsuh"}
both_modes = pytest.mark.parametrize("mode", [{}, {"cache_bytes": 4000}], ids=["copy", "stream"])
KINDS = {"s3": vendors.Aws, "gs": vendors.Google, "http": vendors.Imitation}


@pytest.fixture
def start(no_pauses, monkeypatch, tmp_path):
    """Starts servers that have "set/a.npz". The machine's own credentials are out of reach."""
    for name in [x for x in os.environ if x.startswith(("AWS_", "GOOGLE_")) or "CA_BUNDLE" in x]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "NETRC", "CLOUDSDK_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / name))
    servers = []

    def start(kind, *arguments):
        servers.append(server := kind(*arguments))
        server.objects["set/a.npz"] = npz(DATA)
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def located(scheme, server):
    """The URL of a server's file, and options that reach it."""
    if scheme == "http":
        return f"{server.url}/set/a.npz", {}
    login = KEYS if scheme == "s3" else {"token": "hush-token"}
    return f"{scheme}://data/set/a.npz", login | {"endpoint_url": server.url}


def loads(url, options, mode):
    assert_same(jd.load(url, storage_options=options, **mode)[:], DATA)


def refusal(url, options, mode, match):
    with pytest.raises(jd.DataError, match=match) as caught:
        jd.load(url, storage_options=options, **mode)[:]
    assert "hush" not in "".join(traceback.format_exception(caught.value, limit=0))
