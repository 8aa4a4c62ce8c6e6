import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support import assert_same, needs_tensorflow, source

import jaxdata as jd
from jaxdata import ops


@pytest.fixture(scope="module")
def pipeline():
    device = [ops.to_float(), ops.normalize(*jd.stats.CIFAR10)]
    return jd.Pipeline(
        source(100), batch_size=16, host=[ops.pad_crop(2), ops.flip()], device=device
    )


def expected(pipeline, step):
    batch, (mean, std) = pipeline.batch_at(step), jd.stats.CIFAR10
    return batch | {"image": (batch["image"] / 255 - mean) / std}


def assert_close(batch, wanted):
    for name, values in wanted.items():
        np.testing.assert_allclose(np.asarray(batch[name]).reshape(values.shape), values, atol=1e-6)


@needs_tensorflow
@pytest.mark.four_devices
def test_pmap_takes_batches_without_a_transfer(pipeline):
    total = jax.pmap(lambda batch: batch["image"].sum(), axis_name="batch")
    with pipeline.for_pmap(start=7) as stream:
        for step in (7, 8):
            batch = next(stream)
            with jax.transfer_guard("disallow"):
                sums = total(batch)
            assert batch["image"].shape == (4, 4, 8, 8, 3) and sums.shape == (4,)
            assert_close(batch, expected(pipeline, step))
        assert stream.state()["step"] == 9  # Prefetched batches do not count.
    with jax.transfer_guard("disallow"), pytest.raises(Exception, match="Disallowed"):
        total(jax.device_get(batch))


@needs_tensorflow
@pytest.mark.parametrize("spec", [P("a"), P("b", None), P(("b", "a")), P()], ids=str)
@pytest.mark.four_devices
def test_for_jit_fills_any_mesh(pipeline, spec):
    mesh = Mesh(np.array(jax.devices())[[2, 0, 3, 1]].reshape(2, 2), ("a", "b"))
    with pipeline.for_jit(NamedSharding(mesh, spec)) as stream:
        batch = next(stream)
    assert batch["image"].sharding.is_equivalent_to(NamedSharding(mesh, spec), 4)
    for shard in batch["image"].addressable_shards:
        np.testing.assert_allclose(
            shard.data, expected(pipeline, 0)["image"][shard.index], atol=1e-6
        )


@needs_tensorflow
@pytest.mark.parametrize(
    "make",
    [
        lambda: None,
        lambda: jax.devices()[2],
        lambda: NamedSharding(jax.make_mesh((4,), ("x",)), P("x")),
    ],
)
@pytest.mark.four_devices
def test_for_jit_by_default_on_one_device_and_on_an_explicit_mesh(pipeline, make):
    with pipeline.for_jit(make()) as stream:
        assert_close(next(stream), expected(pipeline, 0))


@needs_tensorflow
def test_pixels_cross_as_uint8(pipeline, monkeypatch):
    sent, put = set(), jax.device_put
    monkeypatch.setattr(
        jax, "device_put", lambda x, *a: sent.add((x.ndim, x.dtype.name)) or put(x, *a)
    )
    with pipeline.for_jit() as stream:
        assert next(stream)["image"].dtype == np.float32
    assert {dtype for ndim, dtype in sent if ndim == 4} == {"uint8"}


@pytest.mark.four_devices
def test_on_device_works_inside_pmap_and_jit(pipeline):
    batch = pipeline.batch_at(3)
    split = {k: x.reshape(4, 2, 2, *x.shape[1:]) for k, x in batch.items()}
    assert_close(jax.pmap(pipeline.on_device)(split), expected(pipeline, 3))
    assert_close(jax.jit(pipeline.on_device)(batch), expected(pipeline, 3))


@pytest.mark.four_devices
def test_splitting_pixels_is_refused(pipeline):
    mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("a", "b"))
    with pytest.raises(ValueError, match="only the rows"):
        pipeline.for_jit(NamedSharding(mesh, P("a", "b")))


def test_prefetch_is_safe_from_an_iterable_that_reuses_an_aligned_buffer():
    def reusing():
        raw = np.zeros(4096 + 16, np.float32)
        buffer = raw[-raw.ctypes.data % 64 // 4 :][:4096]
        for step in range(8):
            buffer[:] = step
            yield {"x": (buffer,), "step": step}

    for sharding in (None, jax.devices()[0]):
        batches = list(jd.prefetch(reusing(), sharding))
        assert [np.unique(batch["x"][0]).tolist() for batch in batches] == [[s] for s in range(8)]
        devices = 1 if sharding else jax.device_count()
        assert len(batches[0]["x"][0].sharding.device_set) == devices


def test_prefetch_hands_errors_over_in_order_and_never_ends_quietly_after_one():
    def failing():
        yield np.zeros(8)
        raise KeyError("lost")

    stream = jd.prefetch(failing())
    assert next(stream).shape == (8,)
    with pytest.raises(KeyError, match="lost"):
        next(stream)
    with pytest.raises(RuntimeError, match="stopped at step 1"):
        next(stream)


def test_prefetch_refuses_integers_that_would_wrap():
    with pytest.raises(ValueError, match="4294967301"):
        next(jd.prefetch([np.full(8, 2**32 + 5)]))


@needs_tensorflow
def test_prefetch_keeps_the_state_of_a_stream(pipeline):
    with jd.prefetch(pipeline.as_numpy(start=2)) as stream:
        assert_same(next(stream), pipeline.batch_at(2))
        assert stream.state() == pipeline.as_numpy(start=3).state()


@needs_tensorflow
@pytest.mark.four_devices
def test_for_jit_follows_the_context_mesh(pipeline):
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"))), pipeline.for_jit() as stream:
        assert_close(jax.jit(lambda batch: batch)(next(stream)), expected(pipeline, 0))


@pytest.mark.four_devices
def test_prefetch_names_a_field_that_does_not_divide():
    with pytest.raises(ValueError, match=r"batch\['x'\] of shape \(10,\).*4 devices"):
        next(jd.prefetch([{"x": np.zeros(10)}]))
