"""Other servers than moto's: a real S3 server, and an imitation of Google Cloud Storage."""

import base64
import hashlib
import json
import os
import sys

import pytest
from servers import npz
from streaming_support import CROP, ROOMY, assert_same_batches, batches, photos
from support import ROOT, arrays, assert_same

import jaxdata as jd
from jaxdata.cli.main import main
from jaxdata.errors import DataError
from jaxdata.io import requests


@pytest.mark.parametrize("is_public", [True, False])
def test_google_cloud_storage(web, monkeypatch, is_public):
    # Otherwise gcsfs asks Google what kind of bucket this is. It reads this when it is imported.
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    import gcsfs
    from google.oauth2.credentials import Credentials

    assert gcsfs.GCSFileSystem is gcsfs.core.GCSFileSystem
    data = npz(arrays(20, (16, 16, 3)))
    md5 = base64.b64encode(hashlib.md5(data).digest()).decode()
    described = {"name": "a.npz", "size": len(data), "generation": "7", "md5Hash": md5}
    web.files["/storage/v1/b/data/o/a.npz"] = json.dumps(described).encode()
    web.files["/storage/v1/b/data/o"] = json.dumps({"kind": "storage#objects"}).encode()
    web.files["/data/a%2Enpz"] = data
    web.extra = {"x-goog-generation": "7", "Last-Modified": "Sun, 09 Sep 2001 01:46:40 GMT"}
    token = "anon" if is_public else Credentials("dummy-token")
    options = {"endpoint_url": web.url, "token": token, "project": "dummy"}
    remote = jd.load("gs://data/a.npz", storage_options=options, cache_bytes=1000)
    assert_same(remote[:], arrays(20, (16, 16, 3)))
    ranged = {headers["Authorization"] for headers in web.headers if "Range" in headers}
    assert ranged == {None if is_public else "Bearer dummy-token"}
    web.extra["x-goog-generation"] = "8"
    with pytest.raises(DataError, match="gs://data/a.npz has changed"):
        remote[19]


@pytest.fixture(scope="module")
def seaweed(tmp_path_factory):
    """The modules that the benchmark runs SeaweedFS with, and the port of a running one."""
    if not (program := os.environ.get("JAXDATA_TEST_WEED")):
        pytest.skip("set JAXDATA_TEST_WEED to SeaweedFS's program, or run `make test-store`")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [str(ROOT / "scripts/benchmarks"), *sys.path])
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        from buckets import proxy, seaweed, shards

        with seaweed.running(program, tmp_path_factory.mktemp("seaweed")) as port:
            yield seaweed, shards, proxy.Proxy, port


def test_shards_stream_from_a_real_store_through_faults(seaweed, tmp_path, monkeypatch, no_pauses):
    server, shards, make_proxy, port = seaweed
    monkeypatch.setattr(requests, "PATIENCE_SECONDS", 0.3)
    (tmp_path / "photos").mkdir()
    photos(tmp_path / "photos/cat", 50)
    shards.write_tars(shards.photos_in(tmp_path / "photos"), 200, 30, tmp_path / "tars")
    shards.upload(server.client(port), tmp_path / "tars")
    url, given = f"s3://{server.BUCKET}/tars", {"storage_options": server.options(port)}
    main(["index", f"--data={url}", f"--options={json.dumps(given)}"])
    with make_proxy(port, 0.005) as proxy:
        remote = jd.load(url, storage_options=server.options(proxy.port), cache_bytes=50_000)
        assert proxy.bytes < 50_000  # The index, and none of the shards.
        proxy.fault_share = 0.05
        for shuffle in (True, jd.BlockShuffle(block=8, window=4, lanes=2)):
            options = {"host": CROP, "epochs": 2, "shuffle": shuffle}
            expected = batches(jd.load(tmp_path / "tars"), **options)[0]
            assert_same_batches(batches(remote, **options)[0], expected)
        assert proxy.faults > 10


def test_saves_and_writers_publish_to_a_real_store(seaweed, no_pauses):
    server, *_, port = seaweed
    url, given = f"s3://{server.BUCKET}", {"storage_options": server.options(port)}
    data = [arrays(10, (16, 16, 3), seed) for seed in range(3)]
    for some in data[:2]:
        jd.save(jd.from_arrays(**some), f"{url}/saved", **given)
        assert_same(jd.load(f"{url}/saved", cache_bytes=ROOMY, **given)[:], some)
    for part, some in zip((0, 0, 1), data, strict=True):
        with jd.writer(f"{url}/written", part=part, **given) as out:
            out.append(**some)
    expected = jd.concat([jd.from_arrays(**some) for some in data])[:]
    assert_same(jd.load(f"{url}/written", cache_bytes=ROOMY, **given)[:], expected)
    with pytest.raises(DataError, match="Check your credentials"):
        wrong = server.options(port) | {"secret": "another-secret"}
        jd.load(f"{url}/saved", cache_bytes=ROOMY, storage_options=wrong)
