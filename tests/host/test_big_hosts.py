"""The host's work is spread over any number of threads, and pipelines share their graphs."""

import dataclasses
import gc
import weakref

import numpy as np
import psutil
import pytest
from support import assert_same, needs_tensorflow, source

import jaxdata as jd
from jaxdata import ops, parallel
from jaxdata.pipeline import runner_of


@pytest.mark.parametrize(
    "membership, files, cores",
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/outside", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "9900000 100000"}, 64),
        (
            "3:cpuset:/x\n2:cpu,cpuacct:/job",
            {"cpu/job/cpu.cfs_quota_us": "800000", "cpu/job/cpu.cfs_period_us": "100000"},
            8,
        ),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
        (None, {}, 64),
    ],
)
def test_the_default_follows_affinity_and_quota(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (contents | ({"proc/self/cgroup": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert parallel.usable_cores(tmp_path) == cores


def brighter(seed, example):
    return {**example, "image": example["image"] // 2 + 100}


@needs_tensorflow
@pytest.mark.programs
def test_batches_are_the_same_in_any_number_of_pieces():
    from jaxdata.host.graph.running import piece_count

    lists = [np.arange(n % 4) for n in range(30)]
    data = source(30, (160, 160, 3)).with_fields(score=np.arange(30.0), tokens=lists)
    host = [
        ops.pad_to("tokens", 3),
        ops.random_resized_crop(96),
        ops.tensorflow(brighter),
    ]
    plain = jd.Pipeline(data, batch_size=22, epochs=1, host=host[:2])
    expected, counts = [plain.batch_at(step) for step in (0, 1)], []
    for threads in (1, 100):
        pipeline = dataclasses.replace(plain, host=host, threads=threads)
        counts.append(piece_count(runner_of(pipeline).host._work, 22))
        for found, batch in zip(pipeline.as_numpy(), expected, strict=True):
            assert_same(found, brighter(None, batch))
    assert counts == [3, 22]


@needs_tensorflow
def test_a_stream_runs_on_its_own_threads_and_ends_them():
    def running(threads):
        with jd.Pipeline(source(30), batch_size=4, threads=threads).as_numpy() as stream:
            next(stream)
            return psutil.Process().num_threads()

    many, few = running(103), running(3)
    assert many - few == pytest.approx(100, abs=10)


@needs_tensorflow
def test_pipelines_that_differ_in_seed_weights_or_rows_trace_once_and_keep_no_data(monkeypatch):
    from jaxdata.host.graph import running

    traces, batches = [], running.batches
    monkeypatch.setattr(running, "batches", lambda *x: traces.append(1) or batches(*x))
    for number in range(3):
        image = np.full((20 + number, 7, 9, 3), 1 + number, np.uint8)
        parts = [
            jd.from_arrays(image=image),
            jd.concat([source(5, (7, 9, 3)).select("image")] * (1 + number)),
        ]
        host = [ops.pad_crop(3), ops.only(parts[1], ops.flip())]
        pipeline = jd.Pipeline(
            jd.mix(parts, [1 + number, 2], rounding="batch"), batch_size=14, seed=number, host=host
        )
        with pipeline.as_numpy(start=number) as stream:
            assert_same(next(stream), pipeline.batch_at(number))
        held = weakref.ref(image)
        del image, parts, host, pipeline, stream
        gc.collect()
        assert held() is None
    assert len(traces) == 1


@needs_tensorflow
def test_different_pipelines_get_no_warning_about_tracing(caplog):
    from tensorflow.python.eager.polymorphic_function import polymorphic_function

    # TensorFlow warns only twice in a process, so earlier tests must not count.
    polymorphic_function._frequent_tracing_detector_manager._detectors.clear()
    for threshold in range(5):
        pipeline = jd.Pipeline(source(4), batch_size=4, host=[ops.solarize(threshold)])
        pipeline.batch_at(0)
        pipeline.as_dataset()
    assert "retracing" not in caplog.text
