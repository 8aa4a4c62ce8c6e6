"""JAX's stricter modes, and its settings that hold for one thread only."""

import jax
import numpy as np
import pytest
from support import assert_same, needs_tensorflow, source

import jaxdata as jd
from jaxdata import ops
from jaxdata.device.resident import upload


def make():
    host, device = [ops.pad_crop(1), ops.resize(6)], [ops.cutout(2)]
    return jd.Pipeline(source(20), batch_size=8, host=host, device=device)


@pytest.fixture(scope="module")
def expected():
    pipeline = make()
    return jax.device_get(pipeline.on_device(pipeline.batch_at(2)))


@pytest.fixture
def guarded():
    """Disallows implicit transfers in every thread."""
    jax.config.update("jax_transfer_guard", "disallow")
    yield
    jax.config.update("jax_transfer_guard", "allow")


def test_batches_without_a_stream_under_a_transfer_guard(expected, guarded):
    pipeline = make()
    assert_same(pipeline.on_device(jax.device_put(pipeline.batch_at(2))), expected)
    resident = pipeline.resident()
    for step in (2, jax.device_put(np.int32(2))):
        assert_same(jax.device_get(resident.batch_at(step)), expected)
    cohorts = jd.federated.Cohorts(
        [source(4)], clients_per_round=1, batch_size=4, host=[ops.flip(probability=1)]
    )
    cohort = cohorts.at(0)
    np.testing.assert_array_equal(cohort["image"], source(4)["image"][cohort["_index"], :, ::-1])
    with pytest.raises(Exception, match="Disallowed"):
        jax.numpy.sin(np.ones(2))


@needs_tensorflow
def test_streams_under_a_transfer_guard(expected, guarded):
    pipeline = make()
    with pipeline.for_jit(start=2) as whole, pipeline.for_pmap(start=2) as split:
        assert_same(jax.device_get(next(whole)), expected)
        assert_same(
            {k: np.concatenate(x) for k, x in jax.device_get(next(split)).items()}, expected
        )
    with jd.prefetch(pipeline.as_numpy(start=2)) as stream:
        assert_same(jax.device_get(next(stream)), pipeline.batch_at(2))


@pytest.mark.four_devices
def test_each_copy_of_resident_data_is_built_on_its_own_device():
    data, mesh = source(20), jax.make_mesh((4,), ("x",))
    with jax.transfer_guard_device_to_device("disallow_explicit"):
        uploaded = upload(lambda _, rows: data[rows], [20], data.spec, mesh)
    for shard in uploaded["image"].addressable_shards:
        np.testing.assert_array_equal(shard.data, data["image"].reshape(20, -1))


def test_prefetch_inherits_the_settings_of_its_caller():
    def batches():
        yield {"id": np.full(4, 2**40), "x": np.full(4, 0.1), "key": jax.random.PRNGKey(0)}

    with jax.enable_x64(), jax.default_prng_impl("rbg"):
        stream = jd.prefetch(batches(), jax.devices()[0])
    batch = jax.device_get(next(stream))
    assert batch["id"].tolist() == [2**40] * 4 and batch["x"].tolist() == [0.1] * 4
    assert batch["key"].shape == (4,)  # The default generator's keys have two words.


@needs_tensorflow
def test_a_stream_gives_the_same_batches_with_64_bits(expected):
    with jax.enable_x64(), make().for_jit(start=2) as stream:
        assert_same(next(stream), expected)


@pytest.mark.programs
def test_every_op_runs_under_strict_promotion():
    device = [
        *(ops.pad(1), ops.pad_crop(1, mode="reflect"), ops.random_crop(9), ops.center_crop(8)),
        *(ops.only(0, ops.flip()), ops.on("image", ops.vertical_flip()), ops.cutout(2)),
        *(ops.resize(9), ops.random_resized_crop(9), ops.resize_center_crop(8)),
        *(ops.color_jitter(0.4, 0.4, 0.4, 0.1), ops.grayscale(), ops.blur(kernel_size=3)),
        *(ops.solarize(), ops.scale_jitter(9), ops.resize_pad(9), ops.adm_center_crop(8)),
        *(ops.rand_augment("rand-m9-n1"), ops.auto_augment(), ops.augmix("augmix-w1-d1")),
        *(ops.per_batch(lambda _, batch: batch, group=2), lambda _, example: example),
        *(ops.aug_splits(2, [ops.flip()]), ops.to_float(jax.numpy.bfloat16)),
        *(ops.normalize(0.5, 0.2), ops.standardize(), ops.random_erasing(mode="pixel")),
        *(ops.mixup(num_classes=10), ops.cutmix(num_classes=10)),
        ops.on("other", ops.one_hot(10, smoothing=0.1)),
    ]
    views = [ops.views(small=(2, [ops.random_resized_crop(4)])), ops.on("small", ops.flip())]
    used = " ".join(map(repr, device + views))
    assert {op for op in ops.__all__ if f"{op}(" not in used} == {"numpy", "pad_to", "tensorflow"}
    data = source(20).with_fields(other=np.arange(20) % 10)
    with jax.numpy_dtype_promotion("strict"):
        jd.Pipeline(data, batch_size=8, device=device)  # This traces every op.
        jd.Pipeline(data, batch_size=8, device=views)


def test_masks_and_boxes_follow_under_strict_promotion():
    device = [
        *(ops.pad_crop(1), ops.flip(), ops.random_resized_crop(9), ops.scale_jitter(9)),
        *(ops.resize_pad(8), ops.rand_augment("rand-m9-n1"), ops.cutmix(num_classes=10)),
    ]
    data = source(20, (8, 8, 3)).with_fields(
        mask=np.ones((20, 8, 8), np.uint16), boxes=np.float32([[[0, 0, 0.5, 0.5]]] * 20)
    )
    with jax.numpy_dtype_promotion("strict"):
        pipeline = jd.Pipeline(data, batch_size=8, masks=["mask"], boxes=["boxes"], device=device)
        batch = jax.eval_shape(pipeline.on_device, pipeline.batch_at(0))
    assert (batch["mask"].dtype, batch["boxes"].dtype) == (np.uint16, np.float32)


@pytest.mark.parametrize(
    "shuffle", [True, jd.BlockShuffle(block=4, window=2)], ids=["all", "blocks"]
)
def test_resident_plans_its_rows_under_strict_promotion(shuffle):
    pipeline = jd.Pipeline(source(20), batch_size=8, epochs=1, shuffle=shuffle)
    with jax.numpy_dtype_promotion("strict"):
        assert_same(pipeline.resident().batch_at(2), pipeline.batch_at(2))
