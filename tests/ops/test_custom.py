import jax
import numpy as np
import pytest
from support import assert_same, needs_tensorflow, source

import jaxdata as jd
from jaxdata import ops


def test_a_plain_function_sees_one_example_and_its_own_key():
    def noisy(key, example):
        assert example["image"].shape == (8, 8, 3)
        return {"image": 255 - example["image"], "noise": jax.random.uniform(key)}

    pipeline = jd.Pipeline(source(4), batch_size=16, repeat=2, device=[noisy])
    before = pipeline.batch_at(0)
    after = pipeline.on_device(before)
    assert after.keys() == {"image", "noise", "_index", "_source", "_mask", "_key"}
    np.testing.assert_array_equal(after["image"], 255 - before["image"])
    assert len(set(after["noise"].tolist())) == 16


def test_a_grouped_batch_function_does_not_depend_on_the_device_count():
    def swap(key, batch):
        return {**batch, "label": batch["label"][::-1], "noise": jax.random.uniform(key, (2,))}

    pipeline = jd.Pipeline(source(40), batch_size=16, device=[ops.per_batch(swap, group=2)])
    batch = pipeline.batch_at(0)
    one = pipeline.on_device(batch)
    four = jax.pmap(pipeline.on_device)(
        {k: x.reshape(4, 4, *x.shape[1:]) for k, x in batch.items()}
    )
    assert_same({k: np.concatenate(x) for k, x in four.items()}, one)
    np.testing.assert_array_equal(one["label"], batch["label"].reshape(8, 2)[:, ::-1].ravel())


@pytest.mark.parametrize(
    "op, message",
    [
        (lambda key, example: example["image"], "Return a flat dict"),
        (ops.per_batch(lambda key, batch: {"image": batch["image"][:1]}), "for 4 rows"),
        (ops.per_batch(lambda key, batch: batch, group=3), "groups of 3"),
    ],
)
def test_a_function_that_does_not_fit_is_refused(op, message):
    with pytest.raises(ValueError, match=message):
        jd.Pipeline(source(4), batch_size=4, device=[op])


@needs_tensorflow
def test_a_tensorflow_function_runs_in_the_graph_between_other_ops():
    import tensorflow as tf

    def halve(seed, example):
        return {
            **example,
            "image": example["image"][:4],
            "noise": tf.random.stateless_uniform((), seed),
        }

    data = source(8)
    host = [ops.vertical_flip(probability=1), ops.tensorflow(halve), ops.flip(probability=1)]
    pipeline = jd.Pipeline(data, batch_size=8, shuffle=False, host=host)
    batch = next(pipeline.as_numpy())
    np.testing.assert_array_equal(batch["image"], data["image"][:, :3:-1, ::-1])
    assert len(set(batch["noise"])) == 8
    assert_same(pipeline.batch_at(0), batch)


@needs_tensorflow
def test_a_python_callback_is_refused():
    import tensorflow as tf

    def slow(seed, example):
        return {"label": tf.ensure_shape(tf.numpy_function(abs, [example["label"]], tf.int32), ())}

    with pytest.raises(ValueError, match="slow.*calls back into Python"):
        jd.Pipeline(source(2), batch_size=2, host=[ops.tensorflow(slow)])
