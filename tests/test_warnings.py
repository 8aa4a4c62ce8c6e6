"""What is said about users' TensorFlow functions."""

import pytest
from support import needs_tensorflow, source

import jaxdata as jd
from jaxdata import lazy, ops

RANDOM = {
    "RandomUniform": lambda tf, seed, x: tf.image.random_flip_left_right(x),
    "RandomShuffle": lambda tf, seed, x: tf.random.shuffle(x),
    "RandomUniformInt": lambda tf, seed, x: tf.cond(
        seed[0] > 0, lambda: tf.image.random_crop(x, x.shape), lambda: x
    ),
    None: lambda tf, seed, x: tf.image.stateless_random_crop(
        tf.image.stateless_random_flip_left_right(x, seed), x.shape, seed
    ),
}


@needs_tensorflow
@pytest.mark.parametrize("kind", RANDOM)
def test_only_stateful_random_ops_are_refused(kind):
    def augment(seed, example):
        return {**example, "image": RANDOM[kind](lazy.tensorflow(), seed, example["image"])}

    def build():
        return jd.Pipeline(source(8), batch_size=4, host=[ops.tensorflow(augment)])

    if kind:
        with pytest.raises(ValueError, match=rf"augment.*\({kind}\).*stateless_"):
            build()
    else:
        assert build().batch_at(0)["image"].shape == (4, 8, 8, 3)


@needs_tensorflow
def test_a_failure_in_a_tensorflow_function_is_blamed_on_it():
    def picky(seed, example):
        lazy.tensorflow().debugging.assert_less(example["_index"], 4, "too far")
        return example

    pipeline = jd.Pipeline(source(8), batch_size=4, shuffle=False, host=[ops.tensorflow(picky)])
    stream = pipeline.as_numpy()
    assert next(stream)["_index"].tolist() == [0, 1, 2, 3]
    for read in (stream.__next__, lambda: pipeline.batch_at(1)):
        with pytest.raises(ValueError, match=r"(?s)picky\) failed.*too far") as caught:
            read()
        assert not isinstance(caught.value, jd.DataError) and "verify" not in str(caught.value)
