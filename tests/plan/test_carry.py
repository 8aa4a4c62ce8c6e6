"""Mixes that carry their remainders from step to step."""

import hashlib
import itertools
from fractions import Fraction

import numpy as np
import pytest
from support import assert_same, needs_tensorflow, source

import jaxdata as jd
from jaxdata import ops
from jaxdata.plan import dealing, hashing
from jaxdata.plan.backend import NUMPY
from jaxdata.plan.schedule import Plan


def plan(weights, batch, repeats=None, sizes=None, **options):
    count = len(weights)
    options = {"per_host": ["shard"] * count, "hosts": 1, "epochs": None, "shuffle": True} | options
    total = np.cumsum(weights)[-1]  # The built-in sum of floats changed in Python 3.12.
    return Plan(
        sizes=sizes or [50] * count, weights=(np.array(weights) / total).tolist(), seed=0,
        repeats=repeats or [1] * count, batch_size=batch, rounding="carry", **options,
    )  # fmt: skip


def rows(planned, steps, first=0):
    tables = planned.tables(np.arange(planned.batch_size))
    return planned.form.rows(NUMPY, tables, np.arange(first, first + steps, dtype=np.uint32))


def worst_span(planned, steps, first=0):
    """How many rows any source is off its share, at worst, over any span of those steps."""
    source = rows(planned, steps, first)["_source"]
    ahead = [((source == s) - w).sum(axis=1) for s, w in enumerate(planned.shares.weights)]
    return np.ptp(np.cumsum(np.pad(ahead, ((0, 0), (1, 0))), axis=1), axis=1).max()


def test_wide_numbers_match_unbounded_integers():
    random = np.random.default_rng(0)
    edges = [0, 1, 2**32 - 1, 2**32, 2**63, 2**64 - 1]
    a, b = (edges * 6, np.repeat(np.array(edges, object), 6).tolist())
    a, b = (x + random.integers(2**64, size=500, dtype=np.uint64).tolist() for x in (a, b))
    whole, rest = hashing.scaled(NUMPY, hashing.table(a), hashing.table(b))
    products = [divmod(x * y, 2**64) for x, y in zip(a, b, strict=True)]
    assert np.array_equal([whole, rest], [hashing.table(x) for x in zip(*products, strict=True)])
    for divisor in (1, 3, 4096, 50_000, 2**31 - 1):
        inverse = hashing.table([hashing.reciprocal(divisor)])
        quotient, rest = hashing.divide(NUMPY, hashing.table(a), np.uint32([divisor]), inverse)
        assert np.array_equal(quotient, hashing.table(x // divisor for x in a))
        assert rest.tolist() == [x % divisor for x in a]


@pytest.mark.parametrize("seed", range(40))
def test_shares_are_within_two_groups_over_any_span(seed):
    random = np.random.default_rng(seed)
    weights = random.dirichlet([random.choice([0.2, 1, 5])] * random.integers(2, 9))
    repeats = random.integers(1, random.choice([2, 5]), len(weights)).tolist()
    planned = plan(weights, int(random.integers(1, 70)), repeats)
    assert worst_span(planned, 400, int(random.integers(2**31 - 400))) < 2 * max(repeats)


@pytest.mark.parametrize(
    "weights, bound",
    [([0.999, 0.001], 1), ([0.9, 0.09, 0.009, 0.001], 2), ([1] * 100, 1), (range(1, 101), 2)],
)
def test_every_window_of_slots_is_near_its_share(weights, bound):
    assert worst_span(plan(list(weights), 1), 30_000) < bound + 1e-6


def test_even_very_unequal_weights_stay_within_two_and_a_half():
    for seed in range(10):
        weights = np.random.default_rng(seed).dirichlet([0.1] * 12)
        assert worst_span(plan(weights, 1), 20_000) < 2.5


def test_no_drift_up_to_the_last_step_of_the_largest_batch():
    weights, turns = [0.001, 0.299, 0.7, 0.0, 1e-300], 2**55
    dealer = dealing.Dealer(weights)
    for count, weight in zip(dealer.counts(turns), weights, strict=True):
        assert abs(count - turns * Fraction(weight) / sum(map(Fraction, weights))) < 2
    late = range(turns, turns + 2000)
    owners, before = dealing.deal(NUMPY, dealer.tables(), dealer.depth, tuple(hashing.table(late)))
    for turn, owner, high, low in zip(late, owners, *before, strict=True):
        count = int(high) << 32 | int(low)
        assert [dealer.counts(turn + n)[owner] for n in (0, 1)] == [count, count + 1]


@pytest.mark.parametrize("repeats", [[1, 1, 1], [3, 3, 3], [4, 1, 2], [2, 3, 1]], ids=str)
def test_each_source_runs_through_whole_epochs_of_whole_groups(repeats):
    sizes = [7, 23, 1]
    found = rows(plan([5, 3, 1], 10, repeats, sizes), 300)
    for place, (size, repeat) in enumerate(zip(sizes, repeats, strict=True)):
        slots = np.flatnonzero(found["_source"] == place)[: 3 * size * repeat].reshape(3, size, -1)
        index = found["_index"].ravel()[slots]
        assert (np.sort(index, axis=1) == np.arange(size)[:, None]).all()
        assert (index == index[..., :1]).all()
        assert max(repeats) % repeat or (np.diff(slots) == 1).all()


def test_positions_match_unbounded_integers():
    planned = plan([1], 1000, [3], [2**31 - 1], shuffle=False)
    for step in (0, 1, 10**9, 2**31 - 1):
        expected = [(step * 1000 + slot) // 3 % (2**31 - 1) for slot in range(1000)]
        assert rows(planned, 1, step)["_index"][0].tolist() == expected


def test_each_mode_divides_a_source_among_hosts_as_without_carrying():
    modes = ["shard", "reseed", "replicate"]
    found = rows(plan([3, 2, 2], 10, [2, 1, 1], [20] * 3, per_host=modes, hosts=2), 40)
    source, index = (
        found[name].reshape(40, 2, 5).swapaxes(0, 1).reshape(2, -1)
        for name in ("_source", "_index")
    )
    shard, reseed, replicate = (index[source == s].reshape(2, -1)[:, :20] for s in range(3))
    assert sorted(shard.ravel()) == sorted([*range(20)] * 2)
    assert (np.sort(reseed) == np.arange(20)).all() and (reseed[0] != reseed[1]).any()
    assert (replicate[0] == replicate[1]).all() and sorted(replicate[0]) == list(range(20))


def test_epochs_end_with_the_last_copy_of_the_first_source():
    planned = plan([1, 2], 8, [3, 1], [11, 5], epochs=2)
    found = rows(planned, planned.steps + 1)
    first = found["_index"][(found["_source"] == 0) & found["_mask"]]
    assert np.bincount(first).tolist() == [6] * 11
    assert found["_mask"][:-2].all() and found["_mask"][-2].any() and not found["_mask"][-1].any()


def test_what_the_released_rule_refuses_is_carried():
    rare = jd.Pipeline(jd.mix([source(9), source(9)], [0.999, 0.001]), batch_size=256)
    assert rare.quotas == pytest.approx((255.744, 0.256))
    assert sum(rare.batch_at(step)["_source"].sum() for step in range(125)) == 32
    many = jd.Pipeline(jd.mix([source(3)] * 100, [1] * 100), batch_size=64)
    drawn = np.concatenate([many.batch_at(step)["_source"] for step in range(25)])
    assert np.bincount(drawn).tolist() == [16] * 100


def test_three_repeats_in_1024_rows_never_mix_with_their_own_copies():
    data = jd.from_arrays(image=np.zeros((900, 2, 2, 1), np.uint8), label=np.arange(900))
    mixup = ops.mixup(num_classes=900, alpha=50)
    pipeline = jd.Pipeline(data, batch_size=1024, repeat=3, device=[mixup])
    batches = [pipeline.batch_at(step) for step in range(2)]
    index = np.concatenate([batch["_index"] for batch in batches])[:2046].reshape(-1, 3)
    assert (index == index[:, :1]).all() and len(set(index[:, 0])) == 682
    assert ((np.asarray(pipeline.on_device(batches[1])["label"]) > 0).sum(axis=1) == 2).all()


def test_an_unknown_rounding_is_refused():
    with pytest.raises(ValueError, match="'batch', 'carry', 'step'; found 'up'"):
        jd.mix([source(4)], [1], rounding="up")


@needs_tensorflow
@pytest.mark.parametrize("shuffle", [True, jd.BlockShuffle(block=4, window=2)], ids=str)
def test_streams_on_any_host_count_and_resident_data_agree(shuffle):
    sources = [source(30), source(9, seed=1).weighted(range(9)), source(5, seed=2)]
    data = jd.mix(sources, [0.6, 0.37, 0.03], rounding="carry")
    pipeline = jd.Pipeline(data, batch_size=16, repeat=(3, 1, 2), shuffle=shuffle)
    start = 2**31 - 3
    expected = [pipeline.batch_at(start + n) for n in range(3)]
    for hosts in (1, 2, 4) if shuffle is True else (1,):
        streams = [
            pipeline.as_numpy(start=start, process_index=host, process_count=hosts)
            for host in range(hosts)
        ]
        for batch, *shares in zip(expected, *streams, strict=True):
            assert_same({k: np.concatenate([share[k] for share in shares]) for k in batch}, batch)
    assert_same(pipeline.resident().batch_at(start + 1), expected[1])


@pytest.mark.parametrize(
    "weights, repeats, digest",
    [
        ([0.999, 0.001], [1, 1], "5bcb7ff2524c3644"),
        ([5, 3, 1, 0, 2], [3, 1, 2, 1, 1], "84e34c953e254df9"),
        (list(itertools.islice(itertools.cycle([1, 7, 0.02]), 100)), [1] * 100, "b76083c89e5b81eb"),
    ],
)
def test_a_seed_keeps_its_rows(weights, repeats, digest):
    found = rows(plan(weights, 64, repeats), 100, first=10**9)
    content = np.array([found["_source"], found["_index"]], "<i4").tobytes()
    assert hashlib.sha256(content).hexdigest()[:16] == digest


@pytest.mark.parametrize("seed", range(30))
def test_no_host_goes_past_the_last_epoch_while_another_finishes_its_copies(seed):
    random = np.random.default_rng(seed)
    size, repeat, share = (int(random.integers(*span)) for span in ((5, 30), (2, 6), (1, 4)))
    options = {"per_host": ["shard", "reseed"], "hosts": 4, "epochs": 2}
    planned = plan([2, 1], 4 * share, [repeat, 1], [size, 9], **options)
    found = rows(planned, planned.steps)
    index = found["_index"][found["_mask"] & (found["_source"] == 0)]
    assert np.bincount(index).tolist() == [2 * repeat] * size
