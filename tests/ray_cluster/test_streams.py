"""Streams with `ray_workers`, compared with the same streams on one machine.

Each worker takes seconds to start, so each test checks several things on one stream.
"""

import dataclasses
import itertools
import os
import sys
import threading
import time

import numpy as np
import psutil
import pytest
from image_support import encode, picture, write
from ray_support import die_once
from support import ROOT, arrays, assert_rows, assert_same, needs_tensorflow, run_examples, source

import jaxdata as jd
from jaxdata import cluster, ops

pytestmark = needs_tensorflow


@pytest.fixture(autouse=True)
def address_in_environment(ray_address, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", ray_address)


def assert_ended(pids):
    deadline = time.monotonic() + 30
    while any(map(psutil.pid_exists, pids)):
        assert time.monotonic() < deadline, "A worker is still running."
        time.sleep(0.05)


def test_a_resumed_share_is_the_same_although_a_worker_is_killed(tmp_path, web):
    for row in range(13):
        write(tmp_path / "photos" / "ab"[row % 2] / f"{row}.jpg", row)
    photos = jd.load(tmp_path / "photos").with_fields(tokens=[[n] * (n % 3) for n in range(13)])
    jd.save(photos.subset(range(5)), tmp_path / "pack")
    streamed = jd.load(web.put_folder("pack", tmp_path / "pack"), cache_bytes=10_000)
    noisy = ops.numpy(
        lambda rng, example: example | {"noise": rng.random(), "pid": np.int32(os.getpid())}
    )
    local = jd.Pipeline(
        jd.mix([photos, streamed.grouped("label", take=3)], [2, 1]),
        batch_size=18,
        epochs=29,
        per_host=["shard", "reseed"],
        host=[ops.random_resized_crop(16), ops.flip(), noisy],
    )
    share = {"batch_dims": (3, 3), "process_index": 1, "process_count": 2}
    with local.as_numpy(**share, start=6) as stream:
        next(stream)
        start, expected = stream.state(), list(stream)
        end = stream.state()
    assert not expected[-1]["_mask"].all()
    pids = []
    with dataclasses.replace(local, ray_workers=2).as_numpy(**share, start=start) as stream:
        for wanted, batch in zip(expected, stream, strict=True):
            tokens = batch.pop("tokens").ravel()
            assert all(array.flags.writeable for array in (*batch.values(), *tokens))
            assert_rows(tokens, wanted.pop("tokens").ravel())
            pids.append(batch["pid"].ravel().tolist())
            assert_same(batch | {"pid": wanted["pid"]}, wanted)
            if len(pids) == 5:
                psutil.Process(pids[0][0]).kill()
        assert stream.state() == end
        assert (
            stream.stats()["batches"] == len(expected)
            and stream.stats()["stage_seconds"]["decode"] > 0
        )
    assert stream.stats()["fetched_bytes"] > stream.stats()["requests"] > 0
    (killed, *_, other), successor = pids[0], pids[-2][0]
    assert len({killed, other, successor, os.getpid()}) == 4
    assert pids[0] == [killed] * 4 + [other] * 5 and pids[-2] == [successor] * 4 + [other] * 5
    assert_ended([other, successor])


def test_a_stream_to_the_devices_counts_damaged_rows_and_fails_at_an_errors_step(tmp_path):
    def checked(rng, example):
        if example["_index"] == 17:
            raise jd.DataError("a bad row")
        return example | {"pid": np.int32(os.getpid())}

    for row in range(24):
        write(tmp_path / "photos" / f"{row:02}.jpg", row % 5)
    (tmp_path / "photos/05.jpg").write_bytes(encode(picture(60, 60))[:-400])
    local = jd.Pipeline(
        jd.load(tmp_path / "photos", check="headers", skip_damaged=True),
        batch_size=8,
        shuffle=False,
        host=[ops.resize(8), ops.numpy(checked)],
        device=[ops.to_float()],
    )
    with dataclasses.replace(local, ray_workers=1).for_pmap() as there, local.for_pmap() as here:
        for wanted, batch in itertools.islice(zip(here, there, strict=True), 2):
            assert batch["image"].sharding == wanted["image"].sharding
            assert_same(batch | {"pid": wanted["pid"]}, wanted)
        with pytest.raises(jd.DataError) as caught:
            next(there)
        assert there.stats()["damaged_rows"] == here.stats()["damaged_rows"] == 1
    assert (type(caught.value), caught.value.args) == (jd.DataError, ("a bad row",))
    assert "row 17" in caught.value.__notes__[0]
    assert_ended([int(batch["pid"][0, 0])])


def test_a_worker_whose_data_differs_is_refused(tmp_path):
    np.savez(tmp_path / "a.npz", **arrays(8))
    pipeline = jd.Pipeline(jd.load(tmp_path / "a.npz"), batch_size=4, ray_workers=1)
    np.savez(tmp_path / "b.npz", **arrays(8, seed=1))
    os.replace(tmp_path / "b.npz", tmp_path / "a.npz")
    with pytest.raises(jd.DataError, match=r"does not see the data .*a\.npz has changed"):
        next(pipeline.as_numpy())


def test_a_worker_that_keeps_dying_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "RETRIES", 1)
    driver = os.getpid()

    def fatal(rng, example):
        if os.getpid() != driver:
            die_once(tmp_path / str(os.getpid()))
        return example

    pipeline = jd.Pipeline(source(8), batch_size=4, host=[ops.numpy(fatal)], ray_workers=1)
    with pytest.raises(ChildProcessError, match="Ray worker was lost"):
        next(pipeline.as_numpy())
    assert len(list(tmp_path.iterdir())) == 2


def test_workers_that_do_not_fit_are_reported_and_the_stream_still_closes(caplog):
    before = set(threading.enumerate())
    stream = jd.Pipeline(source(8), batch_size=4, threads=64, ray_workers=1).for_jit()
    deadline = time.monotonic() + 30
    while "need 64 free CPU" not in caplog.text:
        assert time.monotonic() < deadline
        time.sleep(0.05)
    threads = [t for t in set(threading.enumerate()) - before if t.name == "jaxdata"]
    stream.close()
    assert list(stream) == []
    for thread in threads:
        thread.join(30)
    assert threads and not any(thread.is_alive() for thread in threads)


def test_without_a_cluster_only_streams_are_refused(monkeypatch):
    cluster.connect().shutdown()
    monkeypatch.delenv("RAY_ADDRESS")
    pipeline = jd.Pipeline(source(8), batch_size=4, ray_workers=1)
    with pytest.raises(ConnectionError, match="RAY_ADDRESS"):
        pipeline.as_numpy()
    monkeypatch.setitem(sys.modules, "ray", None)
    assert_same(pipeline.batch_at(1), jd.Pipeline(source(8), batch_size=4).batch_at(1))
    with pytest.raises(ImportError, match="'ray' extra"):
        pipeline.for_jit()
    with pytest.raises(ValueError, match="ray_workers must be from 1"):
        dataclasses.replace(pipeline, ray_workers=0)


def test_the_example_in_the_manual():
    names = run_examples(ROOT / "docs/ray.md")
    assert_same(names["batch"], names["train"].batch_at(0))


def test_workers_make_the_shapes_of_a_mix_by_step():
    data = jd.mix([source(9, (4, 8, 3)), source(20, (8, 4, 3))], [1, 1], rounding="step")
    local = jd.Pipeline(data, batch_size=8, epochs=1, threads=1)
    with dataclasses.replace(local, ray_workers=1).as_numpy() as stream:
        for step, batch in zip(range(5), stream, strict=True):
            assert_same(batch, local.batch_at(step))
