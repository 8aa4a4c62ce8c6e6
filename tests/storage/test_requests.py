"""Requests outlast throttling, redirects, slow links and damage on the way."""

import pickle
import threading
import time

import numpy as np
import pytest
import vendors
from servers import flipped, npz
from streaming_support import assert_same_batches, batches
from support import needs_tensorflow
from vendor_support import DATA, both_modes, loads, located, refusal

import jaxdata as jd
from jaxdata.io import requests
from jaxdata.io.clients import client_for
from jaxdata.io.objects import RemoteObject
from jaxdata.io.web import WebCall


def test_a_download_without_a_checksum_is_made_again_once_if_it_is_damaged(web):
    web.extra["ETag"], web.files["/a.npz"] = '"no-md5"', npz(DATA)
    web.faults = [flipped(0)]
    loads(f"{web.url}/a.npz", {}, {})
    web.files["/b.npz"] = npz(DATA)[:-30]
    for _ in range(2):
        refusal(f"{web.url}/b.npz", {}, {}, "damaged")
    assert [path for path, _ in web.gets] == ["/a.npz", "/a.npz", "/b.npz", "/b.npz"]


def test_a_server_may_take_long_over_a_short_request_while_it_keeps_answering(web):
    def trickle(handler, body):
        handler.rfile.read(5)
        for byte in body:
            handler.wfile.write(bytes([byte]))
            time.sleep(0.1)

    web.files["/join"], web.faults = b"12345678", [trickle]
    client = client_for(f"{web.url}/join", {"timeout": 0.5})
    assert client.ask(WebCall("GET", "/join", body=b"parts")).body == b"12345678"
    assert len(web.gets) == 1


def test_a_client_pickles_after_it_was_used(start):
    client = client_for(*located("s3", start(vendors.Aws)))
    file = RemoteObject(client, client.path, client.stat(client.path))
    assert file.read(5, 90) == pickle.loads(pickle.dumps(file)).read(5, 90) == npz(DATA)[5:90]


@needs_tensorflow
@pytest.mark.parametrize(
    "status, headers",
    [(429, {"Retry-After": "20"}), (429, {"RateLimit": '"resolvers";r=0;t=300'}), (503, {})],
)
def test_batches_are_unchanged_through_throttling_and_an_expiring_redirect(
    start, clock, status, headers
):
    hub = start(vendors.Resolver, cdn := start(vendors.Imitation))
    cdn.objects["a.npz"] = npz(DATA)
    options = {"headers": {"Authorization": "Bearer hush", "X-Key": "hush"}}
    remote = jd.load(f"{hub.url}/resolve/main/a.npz", storage_options=options, cache_bytes=2000)
    expiring, asked, served = cdn.rule, len(hub.seen), len(cdn.seen)

    def expire_twice(request):
        hub.epoch = 1 + (len(cdn.seen) - served > 12)
        return expiring(request)

    cdn.rule, hub.rule = expire_twice, lambda request: clock.now < 300 and (status, headers, b"")
    rows = range(0, 64, 2)  # Each of them is a request.
    found = batches(remote.subset(rows), epochs=3)[0]
    assert_same_batches(found, batches(jd.from_arrays(**DATA).subset(rows), epochs=3)[0])
    assert clock.now >= 300 and hub.epoch == 2
    assert len(hub.seen) - asked < 28 or not headers  # One for each pause, and none for a row.
    assert all(x.headers["Authorization"] == "Bearer hush" for x in hub.seen)
    assert not any("hush" in str(x.headers) for x in cdn.seen)


@both_modes
def test_a_redirect_within_a_server_keeps_the_headers_and_its_cookie(start, mode):
    server = start(vendors.Imitation)

    def share(request):
        if request.path == "/a.npz":
            return 302, {"Location": "set/a.npz", "Set-Cookie": "guest=1"}, b""
        is_known = (request.headers["Cookie"], request.headers["X-Key"]) == ("guest=1", "k")
        return not is_known and (403, {}, b"")

    server.rule = share
    loads(f"{server.url}/a.npz", {"headers": {"X-Key": "k"}}, mode)
    assert sum(request.path == "/a.npz" for request in server.seen) == 2


@pytest.mark.parametrize("url", ["http://127.0.0.1:port/a.npz?sig=hush", "http://[::1/a?sig=hush"])
def test_a_malformed_url_is_named(start, url):
    refusal(url, {}, {}, "valid")


def ranges_of(server, count):
    """Reads the first bytes of a server's file, with a request for each."""
    client = client_for(f"{server.url}/set/a.npz")
    file = RemoteObject(client, client.path, client.stat(client.path))
    with requests.Requests() as queue:
        queue.add(some := [requests.Request(file, n, n + 1) for n in range(count)])
        assert b"".join(one.result() for one in some) == npz(DATA)[:count]


def test_a_busy_server_gets_fewer_requests_at_a_time(start, clock):
    server, lock, at_once, counts = start(vendors.Imitation), threading.Lock(), [], []

    def busy(request):
        if request.method != "GET":
            return None
        with lock:
            at_once.append(None)
            counts.append(len(at_once))
            is_refused = len(counts) <= 70
        time.sleep(0.002)
        at_once.pop()
        return is_refused and (429, {"Retry-After": "10"}, b"")

    server.rule = busy
    ranges_of(server, 40)
    # The first 40 were sent before any answer came. Each later one waits for a pause of its own.
    assert counts[40:70] == [1] * 30 and clock.now >= 300


@pytest.mark.parametrize(
    "answer, least, most",
    [
        ((503, {}, b""), 3, 8),  # This is what stands in front of a dead server.
        ((404, {}, b""), 0, 0),
        ((429, {"Retry-After": "86400"}, b""), 0, 0),
        ((429, {"Retry-After": "100"}, b""), 900, 900),
        ((429, {}, b""), 600, 1200),
    ],
)
def test_patience_at_a_load_depends_on_the_answer(start, clock, answer, least, most):
    server = start(vendors.Imitation)
    server.rule = lambda request: answer
    refusal(f"{server.url}/set/a.npz", {}, {}, f"answered {answer[0]}")
    assert least <= clock.now <= most


def test_a_slow_link_carries_each_byte_once(web, monkeypatch):
    monkeypatch.setattr(requests, "PATIENCE_SECONDS", 0.3)
    monkeypatch.setattr(requests, "_SLOWEST_BYTES_A_SECOND", 1e12)
    web.files["/index"] = body = np.random.default_rng(0).bytes(400_000)

    def slowly(handler, part):
        for at in range(0, len(part), 20_000):
            handler.wfile.write(part[at : at + 20_000])
            time.sleep(0.04)

    web.faults = [lambda handler, part: handler.wfile.write(part[:50_000]), slowly]
    client = client_for(f"{web.url}/index")
    assert RemoteObject(client, "/index", client.stat("/index")).read(0, len(body)) == body
    assert [first for _, first in web.gets] == [0, 50_000]
