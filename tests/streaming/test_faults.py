"""Servers that fail, stall, cut their answers short or change their data."""

import email.utils
import random
import threading
import time

import numpy as np
import pytest
from servers import cut, npz, stall
from streaming_support import CROP, ROOMY, assert_same_batches, batches, photos
from support import arrays, python

import jaxdata as jd
from jaxdata.errors import DataError
from jaxdata.io import requests

DATA = arrays(256, (16, 16, 3))


@pytest.fixture
def remote(web, monkeypatch):
    monkeypatch.setattr(requests, "PATIENCE_SECONDS", 0.3)
    web.files["/a.npz"] = npz(DATA)
    return jd.load(f"{web.url}/a.npz?X-Amz-Signature=hush-hush", cache_bytes=4000)


def test_batches_are_unchanged_by_failures_stalls_and_cuts(web, tmp_path, monkeypatch):
    monkeypatch.setattr(requests, "PATIENCE_SECONDS", 0.3)
    jd.save(local := photos(tmp_path / "photos", 120), tmp_path / "pack")
    remote = jd.load(web.put_folder("pack", tmp_path / "pack"), cache_bytes=16000)
    local, remote = (x.subset(range(0, 120, 2)) for x in (local, remote))  # A request for each row.
    faults = [500, 503, 429, cut(0), cut(500), stall(0), stall(500)]
    draws = random.Random(0)
    web.faults += [x for fault in faults * 2 for x in (fault, *[200] * draws.randrange(4))]
    found, stats = batches(remote, host=CROP, epochs=3)
    assert_same_batches(found, batches(local, host=CROP, epochs=3)[0])
    assert not web.faults and stats["retries"] >= 2 * len(faults)


@pytest.mark.parametrize(("fault", "said"), [(503, "answered 503"), (403, "answered 403.*expired")])
def test_a_lasting_failure_names_the_object_and_no_secret(web, remote, fault, said):
    stream = jd.Pipeline(remote, batch_size=4).as_numpy()
    next(stream)
    web.rule = lambda handler: fault
    with pytest.raises(DataError, match=f"{web.url}/a.npz cannot be read.*{said}") as caught:
        for batch in stream:
            np.testing.assert_array_equal(batch["image"], DATA["image"][batch["_index"]])
    assert "hush" not in str(caught.value)
    assert all(path.endswith("?X-Amz-Signature=hush-hush") for path, _ in web.gets)


@pytest.mark.parametrize("rows", [256, 300, 3, None])
def test_a_changed_object_is_an_error_that_names_it(web, remote, rows):
    web.files["/a.npz"] = rows and npz(arrays(rows, (16, 16, 3), seed=1))
    with pytest.raises(DataError, match=f"{web.url}/a.npz has changed since it was loaded"):
        jd.Pipeline(remote, batch_size=4).batch_at(0)


def test_without_an_etag_the_time_shows_a_change(web):
    web.files["/a.npz"] = npz(DATA)
    web.extra = {"ETag": None, "Last-Modified": email.utils.formatdate(10**9, usegmt=True)}
    remote = jd.load(f"{web.url}/a.npz", cache_bytes=ROOMY)
    np.testing.assert_array_equal(remote[7]["image"], DATA["image"][7])
    web.extra["Last-Modified"] = email.utils.formatdate(10**9 + 1, usegmt=True)
    with pytest.raises(DataError, match="has changed"):
        remote[8]


def test_a_changed_object_on_s3(s3):
    s3.put("a b+é.npz", npz(DATA))
    remote = jd.load(f"{s3.url}/a b+é.npz", storage_options=s3.options, cache_bytes=ROOMY)
    np.testing.assert_array_equal(remote[7]["image"], DATA["image"][7])
    s3.put("a b+é.npz", npz(arrays(256, (16, 16, 3), seed=1)))
    with pytest.raises(DataError, match=f"{s3.url}/a b\\+é.npz has changed"):
        remote[8]


def test_damage_on_the_server_names_the_row(web, tmp_path):
    jd.save(photos(tmp_path / "photos", 8), tmp_path / "pack")
    blob = max((tmp_path / "pack").iterdir(), key=lambda file: file.stat().st_size)
    blob.write_bytes(blob.read_bytes()[:-100] + bytes(100))
    remote = jd.load(web.put_folder("pack", tmp_path / "pack"), cache_bytes=ROOMY)
    with pytest.raises(DataError, match=f"{web.url}/pack, row 7 is damaged"):
        batches(remote, 1, host=CROP)


def test_a_server_without_ranges_is_named(web):
    web.files["/a.npz"], web.ranges = npz(DATA), False
    with pytest.raises(DataError, match="does not answer requests for ranges.*without cache_bytes"):
        jd.load(f"{web.url}/a.npz", cache_bytes=ROOMY)


def test_headers_and_logins_reach_the_range_requests(web):
    web.files["/a%20b.npz"] = npz(DATA)
    url = web.url.replace("//", "//me:secret@") + "/a%20b.npz"
    jd.load(url, storage_options={"headers": {"X-Team": "vision"}}, cache_bytes=ROOMY)[3]
    sent = {(one["Authorization"], one["X-Team"]) for one in web.headers}
    assert sent == {("Basic bWU6c2VjcmV0", "vision")}


@pytest.mark.parametrize("kind", ["as_numpy", "for_jit"])
def test_closing_a_stream_drops_its_connections_and_makes_no_more(web, remote, kind, monkeypatch):
    stream = getattr(jd.Pipeline(remote, batch_size=4), kind)()
    next(stream)
    monkeypatch.setattr(requests, "PATIENCE_SECONDS", 60)
    waiting, dropped = threading.Semaphore(0), []

    def hang(handler, body):
        waiting.release()
        dropped.append(handler.connection.recv(1))

    web.rule = lambda handler: hang
    reader = threading.Thread(target=list, args=(stream,))
    reader.start()
    assert waiting.acquire(timeout=30)
    stream.close()
    reader.join(30)
    time.sleep(0.3)
    count = len(web.gets)
    time.sleep(0.5)
    assert not reader.is_alive() and len(web.gets) == count and set(dropped) == {b""}


@pytest.mark.programs
def test_the_process_exits_cleanly_with_requests_under_way(web, remote):
    script = f"""
import jaxdata as jd
stream = jd.Pipeline(jd.load("{web.url}/a.npz", cache_bytes=4000), batch_size=16).as_numpy()
for _ in range(6):
    next(stream)
raise KeyError("on purpose")
"""
    result = python("-c", script, check=False)
    assert result.returncode == 1 and result.stderr.strip().endswith("KeyError: 'on purpose'")


def test_waiting_for_a_slow_server_counts_as_the_fetch_stage(web, remote):
    web.rule = lambda handler: time.sleep(0.2) or 200
    _, stats = batches(remote, 3, batch_size=4)
    assert stats["stage_seconds"]["fetch"] > 0
    assert jd.Pipeline(jd.load("sample"), batch_size=4).as_numpy().stats()["requests"] == 0


def test_a_load_that_overlaps_a_save_gives_the_new_data(s3, moto):
    url, options = f"{s3.url}/set", {"storage_options": s3.options}
    jd.save(jd.from_arrays(**DATA), url, **options)
    new = arrays(5, (16, 16, 3), seed=1)

    def save_first(method, key):
        if (method, key) == ("GET", "set/jaxdata.json"):
            moto.hook = lambda method, key: None
            jd.save(jd.from_arrays(**new), url, **options)

    moto.hook = save_first
    remote = jd.load(url, cache_bytes=ROOMY, **options)
    np.testing.assert_array_equal(remote["image"], new["image"])
