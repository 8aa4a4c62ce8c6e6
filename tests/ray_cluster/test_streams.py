"""Streams with `ray_workers`, compared with the same streams on one machine.

Each worker takes seconds to start, so each test checks several things on one stream.
"""

import dataclasses
import itertools
import os
import sys
import time

import jax
import numpy as np
import psutil
import pytest
from image_support import encode, picture, write
from ray_support import die_once
from support import arrays, assert_rows, assert_same, needs_tensorflow, source

import jaxdata as jd
from jaxdata import cluster, ops, ray_batches

pytestmark = needs_tensorflow


@pytest.fixture(autouse=True)
def short_runs(ray_address, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", ray_address)
    monkeypatch.setattr(ray_batches, "_LONGEST_RUN", 3)


def assert_ended(pids):
    deadline = time.monotonic() + 30
    while any(map(psutil.pid_exists, pids)):
        assert time.monotonic() < deadline, "A worker is still running."
        time.sleep(0.05)


def test_a_resumed_share_is_the_same_although_a_worker_is_killed(tmp_path):
    for row in range(12):
        write(tmp_path / "photos" / "ab"[row % 2] / f"{row}.jpg", row)
    photos = jd.load(tmp_path / "photos").with_fields(tokens=[[n] * (n % 3) for n in range(12)])
    noisy = ops.numpy(
        lambda rng, example: example | {"noise": rng.random(), "pid": np.int32(os.getpid())}
    )
    local = jd.Pipeline(
        jd.mix([photos, photos.subset(range(5))], [3, 1]),
        batch_size=8,
        per_host=["shard", "reseed"],
        host=[ops.random_resized_crop(16), ops.flip(), noisy],
    )
    share = {"batch_dims": (2, 2), "process_index": 1, "process_count": 2}
    with local.as_numpy(**share, start=6) as stream:
        next(stream)
        start, expected = stream.state(), list(itertools.islice(stream, 30))
        end = stream.state()
    pids = []
    with dataclasses.replace(local, ray_workers=2).as_numpy(**share, start=start) as stream:
        for wanted, batch in zip(expected, stream, strict=False):
            tokens = batch.pop("tokens").ravel()
            assert all(array.flags.writeable for array in (*batch.values(), *tokens))
            assert_rows(tokens, wanted.pop("tokens").ravel())
            pids.append(int(batch["pid"][0, 0]))
            assert_same(batch | {"pid": wanted["pid"]}, wanted)
            if len(pids) == 5:
                psutil.Process(pids[0]).kill()
        assert stream.state() == end
        assert stream.stats()["batches"] == 30 and stream.stats()["stage_seconds"]["decode"] > 0
    assert pids[:6] == [pids[0]] * 3 + [pids[3]] * 3
    assert len(set(pids) - {os.getpid()}) == 3
    assert_ended(pids)


def test_a_stream_to_the_devices_ends_with_its_padding_and_counts_damaged_rows(tmp_path):
    for row in range(30):
        write(tmp_path / "photos" / "ab"[row % 2] / f"{row}.jpg", row % 5)
    (tmp_path / "photos/a/4.jpg").write_bytes(encode(picture(60, 60))[:-400])
    data = jd.load(tmp_path / "photos", check="headers", skip_damaged=True)
    local = jd.Pipeline(
        data, batch_size=8, epochs=1, host=[ops.resize(8)], device=[ops.to_float()], threads=1
    )
    with local.for_jit() as here, dataclasses.replace(local, ray_workers=1).for_jit() as there:
        for batch, wanted in zip(there, here, strict=True):
            assert batch["image"].sharding == wanted["image"].sharding
            assert_same(batch, wanted)
        assert there.stats()["damaged_rows"] == here.stats()["damaged_rows"] == 1
        assert there.state() == here.state()


def test_an_error_comes_at_its_step_and_ends_the_workers():
    def checked(rng, example):
        if example["_index"] == 17:
            raise jd.DataError("a bad row")
        return example | {"pid": np.int32(os.getpid())}

    local = jd.Pipeline(source(40), batch_size=4, shuffle=False, host=[ops.numpy(checked)])
    with dataclasses.replace(local, ray_workers=1).for_pmap() as stream:
        batches = list(itertools.islice(stream, 4))
        with pytest.raises(jd.DataError) as caught:
            next(stream)
    assert (type(caught.value), caught.value.args) == (jd.DataError, ("a bad row",))
    assert "row 17" in caught.value.__notes__[0]
    assert batches[3]["image"].shape[0] == jax.local_device_count()
    assert batches[3]["_index"].ravel().tolist() == [12, 13, 14, 15]
    assert_ended([int(batches[0]["pid"][0, 0])])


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
    stream = jd.Pipeline(source(8), batch_size=4, threads=64, ray_workers=1).as_numpy()
    deadline = time.monotonic() + 30
    while "need 64 free CPU" not in caplog.text:
        assert time.monotonic() < deadline
        time.sleep(0.05)
    stream.close()
    assert list(stream) == []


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


def test_runs_are_shorter_for_larger_batches():
    spec = source(1, (224, 224, 3)).spec
    assert [ray_batches.run_length(spec, rows, 9) for rows in (8, 512, 4096)] == [3, 2, 1]
