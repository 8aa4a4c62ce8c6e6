"""A real S3 server, which checks signatures and has conditional writes."""

import json
import os
import sys

import numpy as np
import pytest
from streaming_support import CROP, ROOMY, assert_same_batches, batches, photos
from support import ROOT, arrays, assert_same

import jaxdata as jd
from jaxdata.cli.main import main
from jaxdata.errors import DataError
from jaxdata.io import requests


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
    large = {"image": np.random.default_rng(0).integers(0, 256, (70, 512, 512, 1), np.uint8)}
    jd.save(jd.from_arrays(**large), f"{url}/a b+é", **given)  # It goes up and down in parts.
    assert_same(jd.load(f"{url}/a b+é", **given)[:], large)
    with pytest.raises(DataError, match="Check your credentials"):
        wrong = server.options(port) | {"secret": "another-secret"}
        jd.load(f"{url}/saved", cache_bytes=ROOMY, storage_options=wrong)
