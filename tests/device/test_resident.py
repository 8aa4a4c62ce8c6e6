import dataclasses
import re
import tracemalloc
import types

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support import arrays, assert_same, needs_tensorflow, source

import jaxdata as jd
from jaxdata import ops

batch_at = jax.jit(lambda data, step: data.batch_at(step))


def make(kind):
    view = source(90, seed=1).subset(np.arange(80, 0, -3))
    host = [ops.pad_crop(2), ops.flip()]
    if kind == "evaluation":
        return jd.Pipeline(
            view, batch_size=16, shuffle=False, epochs=1, host=[ops.resize_center_crop(6)]
        )
    device = (
        [ops.to_float(), ops.cutout(3), ops.cutmix(num_classes=10)] if kind == "augmented" else []
    )
    shuffle = jd.BlockShuffle(block=4, window=2) if kind == "blocks" else True
    data = jd.mix([source(50), view], [0.3, 0.7])
    return jd.Pipeline(
        data, batch_size=16, seed=3, shuffle=shuffle, repeat=(2, 1), host=host, device=device
    )


def steps_of(pipeline):
    return range(pipeline.steps) if pipeline.steps else (0, 17, 524_288, 10**9, 2**31 - 1)


@pytest.fixture(scope="module")
def pipeline():
    return make("mix")


@pytest.mark.parametrize("devices", [1, pytest.param(4, marks=pytest.mark.four_devices)])
@pytest.mark.parametrize("kind", ["mix", "blocks", "evaluation", "augmented"])
def test_it_equals_the_numpy_batches(kind, devices):
    pipeline = make(kind)
    resident = pipeline.resident(None if devices == 4 else jax.devices()[0])
    for step in steps_of(pipeline):
        batch = batch_at(resident, step)
        assert len(batch["image"].sharding.device_set) == devices
        assert_same(batch, pipeline.on_device(pipeline.batch_at(step)))


@needs_tensorflow
@pytest.mark.parametrize(
    "kind, devices", [("mix", 4), ("blocks", 1), ("evaluation", 4), ("augmented", 1)]
)
@pytest.mark.four_devices
def test_it_equals_the_stream(kind, devices):
    pipeline, sharding = make(kind), None if devices == 4 else jax.devices()[0]
    resident = pipeline.resident(sharding)
    for step in steps_of(pipeline):
        with pipeline.for_jit(sharding, start=step) as stream:
            assert_same(resident.batch_at(step), next(stream))


def test_its_pixels_are_those_of_the_rows():
    data = arrays(30)
    batch = (
        jd.Pipeline(jd.from_arrays(**data), batch_size=16, host=[ops.flip(probability=1)])
        .resident()
        .batch_at(4)
    )
    np.testing.assert_array_equal(batch["image"], data["image"][batch["_index"], :, ::-1])


def test_in_scan(pipeline):
    run = jax.jit(lambda data, steps: jax.lax.scan(lambda _, s: (0, data.batch_at(s)), 0, steps)[1])
    stacked = run(pipeline.resident(), np.arange(5, 8))
    assert_same({k: x[2] for k, x in stacked.items()}, pipeline.batch_at(7))


@pytest.mark.parametrize("name", [None, "batch"])
@pytest.mark.four_devices
def test_in_pmap(pipeline, name):
    split = jax.pmap(
        lambda _, data, s: data.batch_at(s, axis_name=name), name, in_axes=(0, None, None)
    )
    batch = split(np.zeros(4), pipeline.resident(), 9)
    assert batch["image"].shape == (4, 4, 8, 8, 3)
    assert_same({k: np.concatenate(x) for k, x in batch.items()}, pipeline.batch_at(9))


@pytest.mark.parametrize("kind", ["shuffled", "explicit"])
@pytest.mark.four_devices
def test_on_a_mesh_with_a_model_axis(pipeline, kind):
    mesh = Mesh(np.array(jax.devices())[[2, 0, 3, 1]].reshape(2, 2), ("model", "data"))
    mesh = jax.make_mesh((2, 2), ("model", "data")) if kind == "explicit" else mesh
    resident = pipeline.resident(NamedSharding(mesh, P("data")))
    mapped = jax.shard_map(
        lambda data, s: data.batch_at(s), mesh=mesh, in_specs=P(), out_specs=P("data")
    )
    assert_same(jax.jit(mapped)(resident, 2), pipeline.batch_at(2))
    assert_same(batch_at(resident, 2), pipeline.batch_at(2))


@pytest.mark.four_devices
def test_each_device_computes_its_own_rows_from_an_argument(pipeline):
    large = dataclasses.replace(pipeline, data=source(50_000), repeat=1, batch_size=1000)
    program = batch_at.lower(large.resident(), 0).compile().as_text()
    assert re.search(r"u8\[50\d\d\d,192\]\S* parameter", program) and "u8[250," in program
    assert not re.search(r"u8\[1000,|all-gather|all-reduce|collective-permute|callback", program)


def test_closing_over_the_data_is_refused(pipeline):
    with pytest.raises(ValueError, match="as a constant"):
        jax.jit(pipeline.resident().batch_at)(0)


def test_uploading_holds_little_on_the_host():
    data = jd.concat([source(1000, (64, 64, 3))] * 16)
    pipeline = jd.Pipeline(data, batch_size=4, shuffle=False)
    tracemalloc.start()
    resident = pipeline.resident(jax.devices()[0])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 60e6 < len(data) * 64 * 64 * 3 / 3
    np.testing.assert_array_equal(resident.batch_at(3999)["image"], data[-4:]["image"])


@pytest.mark.four_devices
@pytest.mark.skipif("jax.default_backend() != 'cpu'", reason="it limits the host's memory")
def test_data_that_cannot_fit_is_refused_with_the_sizes(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: types.SimpleNamespace(available=4e8))
    data = jd.concat([source(1000, (32, 32, 3))] * 100)
    with pytest.raises(MemoryError, match=r"0.31 GB on each device \(100,000 rows.*0.10 GB free"):
        jd.Pipeline(data, batch_size=4).resident()


@pytest.mark.four_devices
def test_misuse_inside_transforms_is_refused(pipeline):
    resident = dataclasses.replace(pipeline, data=source(64), repeat=1).resident()
    mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("data", "model"))
    with pytest.raises(ValueError, match="as a constant"):
        jax.jit(lambda: resident.batch_at(3))()
    for in_specs, message in [(P("data"), r"in_specs=P\(\)"), (P(), "axis_name=")]:
        with pytest.raises(ValueError, match=message):
            jax.shard_map(
                lambda d: d.batch_at(3), mesh=mesh, in_specs=in_specs, out_specs=P("data")
            )(resident)


@pytest.mark.four_devices
@pytest.mark.programs
def test_under_a_context_mesh_with_explicit_axes_and_strict_ranks():
    expected = (pipeline := make("augmented")).on_device(pipeline.batch_at(3))
    mesh = jax.make_mesh((4,), ("x",))
    sharded = jax.device_put(pipeline.batch_at(3), NamedSharding(mesh, P("x")))
    assert_same(jax.jit(pipeline.on_device)(sharded), expected)
    with jax.set_mesh(mesh), jax.numpy_rank_promotion("raise"):
        assert_same(batch_at(make("augmented").resident(), 3), expected)
        assert_same(jax.jit(pipeline.on_device)(sharded), expected)
