"""`BlockShuffle(lanes=)`: each lane of the batch walks its own blocks."""

import hashlib
import itertools
import json

import jax
import numpy as np
import pytest
from support import assert_same, needs_tensorflow

import jaxdata as jd
from jaxdata import BlockShuffle
from jaxdata.plan.backend import NUMPY
from jaxdata.plan.schedule import Plan

BLOCKS = BlockShuffle(block=4, window=8, lanes=4)


def plan(sizes, batch, shuffle=BLOCKS, weights=(1,), repeats=None, **options):
    options = {"per_host": ["shard"] * len(sizes), "hosts": 1, "epochs": None, "seed": 0} | options
    return Plan(
        sizes=sizes, weights=[w / sum(weights) for w in weights], batch_size=batch,
        repeats=repeats or [1] * len(sizes), shuffle=shuffle, **options,
    )  # fmt: skip


def rows(planned, steps, first=0):
    return planned.rows_between(first, first + steps, np.arange(planned.batch_size))


def numbers(count):
    return jd.from_arrays(value=np.arange(count))


def delivered(pipeline, steps, source=0):
    batches = map(pipeline.batch_at, steps)
    return [n for b in batches for n in b["_index"][b["_mask"] & (b["_source"] == source)].tolist()]


@pytest.mark.parametrize(
    "size, lanes, window", [(1000, 4, 8), (1003, 4, 9), (997, 6, 1), (5, 3, 3)]
)
def test_lanes_cut_the_order_without_lanes_into_shares_and_windows(size, lanes, window):
    # The reference starts from the released order of blocks, and cuts it up with lists.
    whole = plan([size], size, BlockShuffle(block=8, window=size))
    order = whole.form.rows_ahead(NUMPY, whole.tables(np.arange(size)), np.uint32([0]))[0]
    span = 8 * -(-window // lanes)
    found = rows(plan([size], lanes, BlockShuffle(block=8, window=window, lanes=lanes)), size)
    second_epoch = found["_index"].ravel()[size : 2 * size]
    for share, places in enumerate(np.array_split(np.arange(size), lanes)):
        walked = iter(second_epoch[share::lanes])
        for _, group in itertools.groupby(places, lambda n: (n - places[0] // 8 * 8) // span):  # noqa: B023
            expected = order[list(group)]
            assert sorted(itertools.islice(walked, len(expected))) == sorted(expected)


def test_the_order_is_pinned():
    assert rows(plan([100], 8), 2)["_index"].tolist() == [
        [38, 91, 74, 85, 0, 2, 31, 54],
        [39, 90, 75, 84, 1, 3, 53, 55],
    ]
    blocks, digest = BlockShuffle(block=16, window=20, lanes=8), hashlib.sha256()
    for rounding in ("batch", "carry"):
        mixed = plan([1003, 2**31 - 1], 64, blocks, [5, 3], [1, 3], rounding=rounding, seed=7)
        for first in (0, 10**9):
            digest.update(rows(mixed, 50, first)["_index"].astype("<i4").tobytes())
    assert digest.hexdigest()[:16] == "38ad56f55c2c6f67"


@pytest.mark.parametrize("rounding, repeats", [("batch", [1, 2]), ("carry", [3, 1])])
def test_a_host_reads_whole_blocks_that_no_other_needs(rounding, repeats):
    blocks = BlockShuffle(block=16, window=16, lanes=8)
    sizes, weights = [8 * 16 * 10, 10**6], [1, 1]
    found = rows(plan(sizes, 64, blocks, weights, repeats, epochs=1, rounding=rounding), 130)
    first = found["_mask"] & (found["_source"] == 0)
    hosts = [np.unique(x[x >= 0]) for x in np.split(np.where(first, found["_index"], -1), 4, 1)]
    assert sorted(np.concatenate(hosts)) == list(range(sizes[0]))
    for own in hosts:
        is_own = np.isin(np.arange(sizes[0]), own)
        borders = np.flatnonzero(is_own != np.roll(is_own, 1))
        assert len(set(borders % 16)) == 1 and len(borders) > 20


@pytest.mark.parametrize("seed", range(40))
def test_each_epoch_has_every_row_once(seed):
    random = np.random.default_rng(seed)
    lanes, count, hosts = (int(random.integers(1, most)) for most in (7, 4, 4))
    blocks = BlockShuffle(block=seed % 5 + 1, window=seed % 7 + 1, lanes=lanes + 1)
    sizes, repeats = (random.integers(1, most, count).tolist() for most in (90, 4))
    modes = random.choice(["shard", "reseed", "replicate"], count).tolist()
    batch = blocks.lanes * hosts * int(random.integers(1, 6))
    weights = random.integers(1, 4, count).tolist()
    planned = plan(sizes, batch, blocks, weights, repeats, per_host=modes, hosts=hosts, epochs=2)
    found = rows(planned, planned.steps + 1)
    assert found["_mask"][-2].any() and not found["_mask"][-1].any()
    for place, mode in enumerate(modes):
        index = np.where(found["_source"] == place, found["_index"], -1)
        shares = np.split(index, 1 if mode == "shard" else hosts, axis=1)
        for share in shares:
            counts = np.bincount(share[share >= 0], minlength=sizes[place])
            assert place or (counts == 2 * repeats[0]).all()
            assert np.ptp(counts) <= 2 * repeats[place] - 1 or sizes[place] < batch
        assert mode != "replicate" or (np.array(shares) == shares[0]).all()


def test_lanes_do_not_move_the_shares_of_a_mix():
    assert plan([50, 50], 32, weights=[3, 1]).form.carried is None
    carried = plan([50, 50], 40, weights=[19, 1])
    assert carried.quotas == (38, 2) and rows(carried, 10)["_source"].sum() == 20
    with pytest.raises(ValueError, match="Each of the 4 lanes"):
        plan([50], 12, repeats=[2], rounding="batch")


def test_each_lane_reads_its_next_window_ahead_in_sequence():
    planned = plan([64 * 4 * 100], 32, BlockShuffle(block=64, window=8, lanes=4))
    assert [planned.form.reads_ahead(slots) for slots in (32, 16, 8, 4)] == [True] * 3 + [False]
    tables, steps = planned.tables(np.arange(8, 16)), np.arange(784, 832, dtype=np.uint32)
    windows = planned.form.rows(NUMPY, tables, steps)["_index"].reshape(3, 128)
    ahead = planned.form.rows_ahead(NUMPY, tables, steps).reshape(3, 128)
    assert (np.diff(ahead) == 1).mean() > 0.98
    np.testing.assert_array_equal(np.sort(ahead[:-1]), np.sort(windows[1:]))


@pytest.mark.parametrize("batch, repeat, grown", [(8, 1, 0), (20, 1, 0), (12, 2, 0), (16, 1, 30)])
def test_a_changed_pipeline_finishes_the_epoch(batch, repeat, grown):
    first = jd.Pipeline(numbers(103), batch_size=8, shuffle=BLOCKS, epochs=1)
    state = json.loads(json.dumps(first.state_at(5)))
    options = {"batch_size": batch, "repeat": repeat, "shuffle": BLOCKS, "epochs": 2}
    second = jd.Pipeline(numbers(103 + grown), **options).continued(state)
    rest = delivered(second, range(5, second.steps))
    counts = np.bincount(delivered(first, range(5)) * repeat + rest)
    assert counts.tolist() == [2 * repeat] * 103 + [repeat] * grown


@pytest.mark.parametrize("rounding", ["batch", "carry"])
def test_a_continued_mix_skips_no_row(rounding):
    def mixed(weights, epochs):
        data = jd.mix([numbers(21), numbers(500)], weights, rounding=rounding)
        return jd.Pipeline(data, batch_size=16, shuffle=BLOCKS, repeat=[1, 2], epochs=epochs)

    first = mixed([1, 1], None)
    assert_same(first.continued(first.state_at(3)).batch_at(9), first.batch_at(9))
    first = mixed([1, 1], 1)
    second = mixed([0, 1], None).continued(first.state_at(first.steps))
    seen = delivered(first, range(first.steps), 1)
    seen += delivered(second, range(first.steps, first.steps + 63), 1)
    assert set(seen[:1000]) == set(range(500))


def test_states_and_descriptions_tell_lanes_apart():
    plain = BlockShuffle(block=4, window=8)
    assert repr(plain) == "BlockShuffle(block=4, window=8)" and "lanes=4" in repr(BLOCKS)
    one, other = (jd.Pipeline(numbers(50), batch_size=8, shuffle=s) for s in (plain, BLOCKS))
    assert jax.tree.structure(one.state_at(1)) == jax.tree.structure(other.state_at(1))
    for use in (one.state_at, one.continued):
        with pytest.raises(ValueError, match=r"shuffle was \[4, 8\] in 4 lanes and is \[4, 8\]"):
            use(other.state_at(1))


def test_bad_lanes_are_refused():
    with pytest.raises(ValueError, match="lanes"):
        BlockShuffle(lanes=0)
    with pytest.raises(ValueError, match="batch_size=10 cannot be cut into lanes=4"):
        jd.Pipeline(numbers(50), batch_size=10, shuffle=BLOCKS)


@needs_tensorflow
def test_hosts_and_resident_data_give_the_same_batches(caplog):
    data = jd.mix([numbers(103), numbers(9)], [2, 1], rounding="carry")
    pipeline = jd.Pipeline(data, batch_size=24, shuffle=BLOCKS, repeat=[1, 2], epochs=1)
    state, last = pipeline.state_at(pipeline.steps - 1), pipeline.batch_at(pipeline.steps - 1)
    assert not last["_mask"].all()
    for count in (2, 3):
        with pipeline.as_numpy(start=state, process_index=1, process_count=count) as stream:
            assert_same(next(stream), {k: np.split(x, count)[1] for k, x in last.items()})
        assert ("not whole lanes" in caplog.text) == (count == 3)
    made = pipeline.resident().batch_at(pipeline.steps - 1)
    np.testing.assert_array_equal(made["_index"], last["_index"])
