import dataclasses
import json
import random

import numpy as np
import pytest
from scipy import stats
from support import arrays, assert_same, needs_tensorflow, source

import jaxdata as jd
from jaxdata import ops

pytestmark = needs_tensorflow
AUGMENT = [ops.pad_crop(2), ops.flip()]


def take(stream, count):
    with stream:
        return [next(stream) for _ in range(count)]


def find_augmentation(original, delivered, pad):
    """The one (top, left, flipped) that makes `delivered` of `original`, by trying them all."""
    padded = np.pad(original, [(pad, pad), (pad, pad), (0, 0)])
    crops = np.lib.stride_tricks.sliding_window_view(padded, original.shape)[:, :, 0]
    both = np.stack([crops, crops[..., ::-1, :]], axis=2)
    (match,) = np.argwhere((both == delivered).all(axis=(3, 4, 5)))
    return tuple(match)


@pytest.fixture(scope="module")
def mixed():
    data = jd.mix([source(50), source(333, seed=1)], [0.3, 0.7], rounding="batch")
    return jd.Pipeline(data, batch_size=32, seed=5, repeat=(2, 1), host=AUGMENT)


@pytest.mark.parametrize("shape", [(32, 32, 3), (28, 28, 1), (7, 19, 3), (9, 6, 5), (12, 101, 2)])
def test_every_pixel_is_a_padded_crop_of_its_row(shape):
    data = [arrays(40, shape), arrays(70, shape, seed=1)]
    sources = jd.mix([jd.from_arrays(**fields) for fields in data], [1, 2])
    for batch in take(jd.Pipeline(sources, batch_size=48, host=AUGMENT).as_numpy(), 3):
        for row in range(48):
            fields, index = data[batch["_source"][row]], batch["_index"][row]
            assert batch["label"][row] == fields["label"][index]
            assert find_augmentation(fields["image"][index], batch["image"][row], 2)


def test_crops_and_flips_are_uniform_and_differ_by_epoch_and_copy():
    data = arrays(1)
    pipeline = jd.Pipeline(jd.from_arrays(**data), batch_size=500, repeat=2, host=AUGMENT)
    images = np.concatenate([batch["image"] for batch in take(pipeline.as_numpy(), 6)])
    drawn = np.array([find_augmentation(data["image"][0], image, 2) for image in images])
    codes = np.ravel_multi_index(drawn.T, (5, 5, 2))
    assert stats.chisquare(np.bincount(codes, minlength=50)).pvalue > 1e-3
    assert (codes[::2] == codes[1::2]).mean() < 0.04
    assert (codes[:500] == codes[500:1000]).mean() < 0.05


def test_a_mix_has_fixed_quotas_adjacent_copies_and_its_own_epochs(mixed):
    batches = take(mixed.as_numpy(), 31)
    assert mixed.quotas == (10, 22)
    assert all(np.bincount(batch["_source"]).tolist() == [10, 22] for batch in batches)
    real, extra = (
        np.concatenate([b["_index"][b["_source"] == s] for b in batches]) for s in (0, 1)
    )
    assert (real[::2] == real[1::2]).all()
    assert (np.sort(real[::2][:150].reshape(3, 50)) == np.arange(50)).all()
    assert (np.sort(extra[:666].reshape(2, 333)) == np.arange(333)).all()


def test_a_source_of_weight_zero_is_never_drawn():
    pipeline = jd.Pipeline(jd.mix([source(5), source(5)], [0, 1]), batch_size=4)
    assert take(pipeline.as_numpy(), 1)[0]["_source"].tolist() == [1] * 4


@pytest.mark.parametrize("step", [0, 10, 524_288, 10**9, 2**31 - 2])
def test_all_ways_out_agree(mixed, step):
    streamed = take(mixed.as_numpy(start=step), 2)
    for offset, from_dataset in enumerate(mixed.as_dataset(start=step).take(2)):
        assert_same(streamed[offset], mixed.batch_at(step + offset))
        assert_same(from_dataset, streamed[offset])


def test_resuming_twice_over_equals_the_unbroken_run(mixed):
    unbroken, resumed, state = take(mixed.as_numpy(), 140), [], 0
    for count in (10, 0, 1, 129):  # The first stop is the end of an epoch.
        with mixed.as_numpy(start=state) as stream:
            resumed += [next(stream) for _ in range(count)]
        state = json.loads(json.dumps(stream.state()))
    for found, expected in zip(resumed, unbroken, strict=True):
        assert_same(found, expected)


@pytest.mark.parametrize(
    "change, named",
    [
        ({"seed": 6}, "seed was 5 and is 6"),
        ({"batch_size": 64}, "quotas"),
        ({"host": [ops.pad_crop(3), ops.flip()]}, "ops"),
        ({"shuffle": False}, "shuffle"),
        ({"data": jd.mix([source(50), source(333, seed=2)], [0.3, 0.7], rounding="batch")}, "data"),
    ],
)
def test_a_state_of_another_pipeline_is_refused(mixed, change, named):
    with pytest.raises(ValueError, match=named):
        dataclasses.replace(mixed, **change).as_numpy(start=mixed.as_numpy().state())


def test_a_state_follows_its_data_to_another_place(tmp_path):
    jd.save(source(20), tmp_path / "moved")
    state = jd.Pipeline(source(20), batch_size=4).as_numpy(start=3).state()
    assert (
        jd.Pipeline(jd.load(tmp_path / "moved"), batch_size=4).as_numpy(start=state).state()
        == state
    )


def test_batch_dims_only_reshape(mixed):
    (nested,) = take(mixed.as_numpy((2, 4, 1, 4)), 1)
    assert_same(
        nested, {k: x.reshape(2, 4, 1, 4, *x.shape[1:]) for k, x in mixed.batch_at(0).items()}
    )


def on_hosts(pipeline, hosts, count):
    streams = (pipeline.as_numpy(process_index=i, process_count=hosts) for i in range(hosts))
    batches = [list(stream) if count is None else take(stream, count) for stream in streams]
    return {k: np.array([[batch[k] for batch in host] for host in batches]) for k in batches[0][0]}


def test_shards_make_up_the_global_batch(mixed):
    assert_same(
        {k: np.concatenate(x[:, 0]) for k, x in on_hosts(mixed, 2, 1).items()}, mixed.batch_at(0)
    )


def test_hosts_replicate_one_source_and_reseed_another():
    data = jd.mix([source(24), source(24, seed=1)], [1, 1])
    pipeline = jd.Pipeline(data, batch_size=16, per_host=("replicate", "reseed"), host=AUGMENT)
    got = on_hosts(pipeline, 2, 6)
    same, own = (got["_index"][got["_source"] == s].reshape(2, 24) for s in (0, 1))
    assert (np.sort([*same, *own]) == np.arange(24)).all()
    assert (same[0] == same[1]).all() and (own[0] != own[1]).mean() > 0.7
    images = got["image"][got["_source"] == 0].reshape(2, 24, -1)
    assert (images[0] != images[1]).any(axis=1).mean() > 0.8


@pytest.mark.parametrize("rows, hosts, epochs", [(100, 1, 1), (100, 2, 3), (1, 2, 1), (32, 1, 1)])
def test_evaluation_counts_each_row_once_an_epoch(rows, hosts, epochs):
    got = on_hosts(jd.Pipeline(source(rows), batch_size=16, epochs=epochs), hosts, None)
    assert got["_mask"].shape == (hosts, -(-rows * epochs // 16), 16 // hosts)
    assert np.bincount(got["_index"][got["_mask"]]).tolist() == [epochs] * rows
    assert not got["image"][~got["_mask"]].any() and not got["label"][~got["_mask"]].any()


def test_a_finite_mix_ends_with_its_first_source(mixed):
    finite = dataclasses.replace(mixed, epochs=1, batch_size=40)
    with finite.as_numpy() as stream:
        batches = list(stream)
    real = np.concatenate([b["_index"][b["_mask"] & (b["_source"] == 0)] for b in batches])
    assert np.bincount(real).tolist() == [2] * 50
    assert len(batches) == finite.steps == 9
    assert list(finite.as_numpy(start=stream.state())) == []


def test_batches_never_change_and_writing_to_one_changes_nothing_else():
    data = arrays(64, (32, 32, 3))
    pipeline = jd.Pipeline(jd.from_arrays(**data), batch_size=64, shuffle=False)
    with pipeline.as_numpy() as stream:
        kept = next(stream)
        for step in range(1, 20):
            batch = next(stream)
            assert_same(batch, pipeline.batch_at(step))
            for values in batch.values():
                values[...] = 0
    assert_same(kept, pipeline.batch_at(0))
    assert_same(data, arrays(64, (32, 32, 3)))


def test_global_generators_are_neither_used_nor_moved(mixed):
    import tensorflow as tf

    tf.random.set_seed(1)
    before = random.getstate(), np.random.get_state()[1].tolist()
    (batch,) = take(dataclasses.replace(mixed).as_numpy(), 1)
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before
    assert_same(batch, mixed.batch_at(0))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"batch_size": 0}, "batch_size must be from 1"),
        ({"batch_size": 8.0}, "whole number, found 8.0"),
        ({"repeat": 3, "data": jd.mix([source(4)], [1], rounding="batch")}, "cannot be filled"),
        ({"repeat": (1, 2)}, "2 entries for 1 source"),
        ({"per_host": "all"}, "'shard', 'reseed', 'replicate'"),
        ({"epochs": 0}, "epochs"),
        ({"shuffle": 1000}, "shuffle must be"),
        ({"data": source(4).subset([])}, "is empty"),
        ({"data": np.zeros(3)}, "from_arrays"),
        (
            {"data": jd.mix([source(4), source(4, (64, 64, 3))], [1, 1])},
            r"'image' is uint8 \[64, 64, 3\]",
        ),
        ({"data": jd.mix([source(4), source(4).select("image")], [1, 1])}, r"select\('image'\)"),
        ({"data": jd.mix([source(4), source(4)], [1, 1000], rounding="batch")}, "Raise its weight"),
        ({"host": [ops.to_float()]}, r"to_float\(\) runs in JAX"),
        ({"host": [ops.flip]}, "Call it"),
        ({"host": ops.flip()}, "list of ops"),
        ({"device": [ops.tensorflow(lambda seed, example: example)]}, "runs in TensorFlow"),
    ],
)
def test_mistakes_are_refused_when_the_pipeline_is_built(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jd.Pipeline(**{"data": source(4), "batch_size": 8, **options})


def test_mistakes_are_refused_when_a_stream_is_asked_for(mixed):
    for call, message in [
        (lambda: mixed.as_numpy((3, 10)), "Make their product 32"),
        (lambda: mixed.as_numpy(process_index=0, process_count=5), "among 5 hosts"),
        (lambda: mixed.as_numpy(start=2**31), "start must be from 0"),
        (lambda: mixed.as_numpy(start={"step": 1}), "stream.state"),
        (lambda: mixed.as_numpy(start={"version": 4}), "Upgrade"),
        (lambda: mixed.batch_at(-1), "step must be from 0"),
        (lambda: jd.Pipeline(source(4), batch_size=6).for_pmap(), "among 4 devices"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(dataclasses.FrozenInstanceError):
        mixed.seed = 1
