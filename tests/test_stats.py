import gzip
import re
import time

import jax
import numpy as np
import pytest
from image_support import encode, picture
from support import needs_tensorflow, source

import jaxdata as jd
from jaxdata import ops


def test_waiting_is_measured_apart_from_the_loops_own_time():
    def slow():
        for _ in range(6):
            time.sleep(0.05)
            yield np.zeros(4)

    starved = jd.prefetch(slow())
    assert len(list(starved)) == 6
    stats = starved.stats()
    assert stats["wait_share"] > 0.5 and (stats["batches"], stats["slowest_stage"]) == (6, "read")
    assert "local disk" in stats["advice"]
    fed = jd.prefetch([np.zeros(4)] * 4)
    for _ in fed:
        time.sleep(0.2)
    assert fed.stats()["wait_share"] < 0.5


@needs_tensorflow
def test_the_slowest_stage_is_named(tmp_path):
    import tensorflow as tf

    def heavy(seed, example):
        return {"image": tf.linalg.det(tf.random.stateless_normal([400, 400], seed))}

    (tmp_path / "a.jpg").write_bytes(encode(picture(1500, 1500), progressive=True))
    for data, op, stage in [
        (jd.load(tmp_path), ops.resize(8, antialias=False), "decode"),
        (source(4), ops.tensorflow(heavy), "augment"),
    ]:
        with jd.prefetch(
            jd.Pipeline(data, batch_size=4, epochs=16, host=[op]).as_numpy()
        ) as stream:
            list(stream)
        assert stream.stats()["slowest_stage"] == stage


@needs_tensorflow
@pytest.mark.parametrize(
    ("kind", "options", "op", "named", "flags"),
    [
        ("JPEG", {"progressive": True}, ops.resize(32), "progressive JPEG", "--max_side=500 --q"),
        ("WEBP", {}, ops.random_crop(600), "WebP", "--quality=90`"),
    ],
)
def test_slow_decoding_names_the_kind_and_measures_a_pack(
    tmp_path, kind, options, op, named, flags
):
    (tmp_path / "a.jpg").write_bytes(encode(picture(700, 700), kind, **options))
    with jd.Pipeline(jd.load(tmp_path), batch_size=4, epochs=64, host=[op]).as_numpy() as stream:
        list(stream)
    advice = stream.stats()["advice"]
    assert f"is of {named}." in advice and f"`jaxdata pack {flags}" in advice
    now, packed, ratio = map(float, re.findall(r"([\d.]+) (?:ms|times)", advice))
    assert ratio == pytest.approx(now / packed, rel=0.1) and stream.stats()["advice"] == advice


@needs_tensorflow
def test_stages_show_in_profiler_traces(tmp_path):
    pipeline = jd.Pipeline(source(16), batch_size=4, epochs=1, device=[ops.to_float()])
    list(pipeline.for_jit())
    with jax.profiler.trace(tmp_path, create_perfetto_trace=True):
        list(pipeline.for_jit())
    trace = gzip.decompress(next(tmp_path.rglob("*trace.json.gz")).read_bytes()).decode()
    for name in ("jaxdata/wait", "jaxdata/host", "jaxdata/transfer", "jaxdata/augment", '"decode"'):
        assert name in trace
