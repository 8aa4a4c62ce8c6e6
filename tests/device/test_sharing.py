import contextlib
import gc
import weakref

import jax
import numpy as np
import pytest
from support import assert_same, needs_tensorflow, source

import jaxdata as jd
from jaxdata import ops
from jaxdata.ops import sharing


@contextlib.contextmanager
def compilations():
    seen = []

    def listen(event, _, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def make(seed, weight, rows, fill=7):
    data = jd.mix([source(rows), source(50, seed=1)], [weight, 1 - weight])
    device = [ops.pad_crop(fill), ops.only(1, ops.flip()), ops.to_float()]
    return jd.Pipeline(data, batch_size=8, seed=seed, device=device)


def from_a_stream(pipeline):
    with pipeline.for_jit(start=3) as stream:
        return next(stream)


@pytest.mark.parametrize(
    "batch_of",
    [
        lambda pipeline: pipeline.on_device(pipeline.batch_at(3)),
        lambda pipeline: pipeline.resident().batch_at(3),
        pytest.param(from_a_stream, marks=needs_tensorflow),
    ],
    ids=["on_device", "resident", "stream"],
)
def test_another_seed_weight_and_size_compile_nothing(batch_of):
    sharing._entry.cache_clear()
    with compilations() as first:
        batch_of(make(0, 0.5, 970))
    with compilations() as later:
        batch = batch_of(pipeline := make(1, 0.25, 963))
    assert first and not later
    sharing._entry.cache_clear()
    assert_same(batch, make(1, 0.25, 963).on_device(pipeline.batch_at(3)))


def test_a_function_of_resident_data_is_traced_once_for_many_pipelines():
    traces = []
    labels = jax.jit(lambda data: traces.append(1) or data.batch_at(3)["label"])
    for pipeline in (make(0, 0.5, 970), make(1, 0.25, 963)):
        assert_same({"x": labels(pipeline.resident())}, {"x": pipeline.batch_at(3)["label"]})
    assert len(traces) == 1


def test_ops_that_differ_in_the_eighth_digit_share_nothing():
    data = jd.from_arrays(image=np.zeros((1, 1, 1, 1), np.uint8))
    for mean in (0.5, 0.50000004):
        pipeline = jd.Pipeline(data, batch_size=1, device=[ops.to_float(), ops.normalize(mean, 1)])
        assert pipeline.on_device(pipeline.batch_at(0))["image"].item() == -np.float32(mean)


def test_arguments_need_not_pickle():
    class Size(tuple):
        pass

    for size in ((2, 3), (3, 2)):
        pipeline = jd.Pipeline(source(4), batch_size=4, device=[ops.center_crop(Size(size))])
        assert pipeline.on_device(pipeline.batch_at(0))["image"].shape[1:3] == size


@pytest.mark.parametrize("with_function", [False, True])
def test_kept_programs_hold_no_source(with_function):
    def run():
        data = source(20)
        own = [lambda key, x: {**x, "rows": x["label"] * 0 + len(data)}] * with_function
        pipeline = jd.Pipeline(data, batch_size=8, device=[ops.only(data, ops.flip()), *own])
        pipeline.on_device(pipeline.batch_at(0))
        pipeline.resident().batch_at(0)
        return weakref.ref(data)

    left = run()
    gc.collect()
    assert left() is None


def test_only_the_most_recent_programs_are_kept():
    def program(number):
        return jd.Pipeline(source(4), batch_size=1000 + number)._runner.device.programs[0]

    first = weakref.ref(program(0))
    gc.collect()
    assert first() is program(0)
    for number in range(sharing.MOST_PROGRAMS // 2 + 1):
        program(1 + number)
    gc.collect()
    assert first() is None
