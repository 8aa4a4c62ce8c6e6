"""`Source.grouped`: which groups and rows fill the slots, through resumes, hosts and growth."""

import collections
import dataclasses
import itertools
import json
import pickle

import jax
import numpy as np
import pytest
from support import assert_same, needs_tensorflow, source

import jaxdata as jd
from jaxdata import ops

PROGRAMS = pytest.mark.programs
SHUFFLES = [True, False, jd.BlockShuffle(block=2, window=2), True]


def rows_with(values):
    """Each row has its own number, and the value that it is grouped by."""
    return jd.from_arrays(row=np.arange(len(values)), key=values)


def carried(values, take):
    """Groups that may go on in the next batch."""
    return jd.mix([rows_with(values).grouped("key", take=take)], [1], rounding="carry")


def members_of(values):
    """The reference: the rows of each value, in the order in which the values first appear."""
    members = collections.defaultdict(list)
    for row, value in enumerate(values):
        members[value].append(row)
    return members


def random_values(random, as_text=False):
    sizes = random.integers(1, 8, random.integers(1, 14))
    values = random.permutation(np.repeat(random.permutation(50)[: len(sizes)] - 9, sizes))
    return [f"número {value}" for value in values] if as_text else values.tolist()


def joined(batches):
    batches = list(batches)
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def saved(pipeline, step):
    return json.loads(json.dumps(pipeline.state_at(step)))


def assert_drawn_from(drawn, members):
    """The rows are distinct, or else every row of a smaller group is used about equally often."""
    counts = collections.Counter(drawn)
    assert set(counts) <= set(members) and len(counts) == min(len(drawn), len(members))
    assert max(counts.values()) - min(counts.values()) <= 1


@pytest.mark.parametrize("seed", range(32))
def test_groups_are_ordered_as_rows_are_and_filled_from_their_own_rows(seed):
    random = np.random.default_rng(seed)
    take, repeat = int(random.integers(1, 6)), int(random.integers(1, 3))
    span, weights = take * repeat, random.uniform(0.3, 1, 2)
    values = [random_values(random, seed >= 16) for _ in range(2)]
    members = list(map(members_of, values))
    rounding = [None, "carry", "batch", "step"][seed // 4 % 4]
    options = {"seed": seed, "shuffle": SHUFFLES[seed % 4], "epochs": 3}
    options["batch_size"] = int(random.integers(1, 30) if rounding == "carry" else 4 * span)
    grouped = [rows_with(own).grouped("key", take=take) for own in values]
    pipeline = jd.Pipeline(jd.mix(grouped, weights, rounding=rounding), repeat=repeat, **options)
    one_row_each = jd.mix([rows_with(list(own)) for own in members], weights, rounding=rounding)
    plain = jd.Pipeline(one_row_each, repeat=span, **options)
    assert pipeline.steps == plain.steps
    found, expected = (joined(map(x.batch_at, range(x.steps))) for x in (pipeline, plain))
    found["_index"], expected["_group"] = found.pop("row"), expected["_index"]
    for name in ("key", "_group", "_source", "_mask", "_key"):
        np.testing.assert_array_equal(found[name], expected[name], name)
    for place in range(2):
        own = np.flatnonzero(found["_mask"] & (found["_source"] == place))
        own = own[: len(own) // span * span]  # The last batch may cut the second source's group.
        rows, keys = found["_index"][own].reshape(-1, take, repeat), found["key"][own][::span]
        assert (rows == rows[..., :1]).all()
        for drawn, key in zip(rows[..., 0].tolist(), keys, strict=True):
            assert_drawn_from(drawn, members[place][key])
        for epoch in keys.reshape(3, -1) if place == 0 else ():
            assert sorted(epoch) == sorted(members[0])


@pytest.mark.parametrize("size", [2, 3, 5, 6])
def test_every_ordered_pair_of_rows_is_equally_likely_and_draws_are_independent(size):
    data = rows_with(np.arange(400 * size) // size).grouped("key", take=2)
    batch = jd.Pipeline(data, batch_size=800 * 30, shuffle=False).batch_at(0)
    pairs = (batch["row"] % size).reshape(30, 400, 2) @ [size, 1]
    counts, kinds = np.unique(pairs, return_counts=True)[1], size * (size - 1)
    assert len(counts) == kinds
    assert np.abs(counts - counts.mean()).max() < 4.5 * np.sqrt(counts.mean())
    for axis in (0, 1):  # Neither the next epoch nor the next group draws alike.
        assert (np.diff(pairs, axis=axis) == 0).mean() == pytest.approx(1 / kinds, abs=0.02)


@pytest.mark.parametrize("rounding", [None, "carry"])
def test_groups_of_unlike_sizes_stay_whole_beside_plain_and_weighted_rows(rounding):
    data = rows_with(np.arange(60) // 4)
    takes = [3, 2, 1, 1]
    sources = [data.grouped("key", take=3), data.grouped("key", take=2), data]
    mix = jd.mix([*sources, data.weighted(np.arange(60) < 9)], [3, 3, 2, 2], rounding=rounding)
    pipeline = jd.Pipeline(mix, batch_size=18)
    for batch in map(pipeline.batch_at, range(20)):
        slots = zip(batch["_source"], batch["_group"], strict=True)
        assert all(len(list(run)) % takes[at] == 0 for (at, _), run in itertools.groupby(slots))
        expected = np.where(batch["_source"] < 2, batch["key"], batch["row"])
        np.testing.assert_array_equal(batch["_group"], expected)
        assert (batch["row"][batch["_source"] == 3] < 9).all()


@needs_tensorflow
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=PROGRAMS) for n in (1, 2, 3))])
def test_streams_on_any_host_count_resume_to_the_same_batches(seed):
    random = np.random.default_rng(seed)
    sources = [rows_with(random_values(random)).grouped("key", take=3), rows_with(range(9))]
    shuffle = [True, jd.BlockShuffle(block=2, window=4, lanes=4)][seed % 2]
    mix = jd.mix(sources, [1, 1], rounding=["batch", "carry"][seed // 2])
    pipeline = jd.Pipeline(mix, batch_size=24, seed=seed, shuffle=shuffle)
    state = 0
    for step, hosts in zip((0, 2, 4), (2, 4, 1), strict=True):
        shares, start = [], state
        for host in range(hosts):
            with pipeline.as_numpy(start=start, process_index=host, process_count=hosts) as stream:
                shares.append([next(stream), next(stream)])
                state = json.loads(json.dumps(stream.state()))
        for later, parts in enumerate(zip(*shares, strict=True), step):
            assert_same(joined(parts), pipeline.batch_at(later))


@needs_tensorflow
def test_hosts_that_replicate_draw_alike_and_hosts_that_reseed_do_not():
    data = rows_with(np.arange(400) // 40).grouped("key", take=2)
    for per_host, distinct in (("replicate", 1), ("reseed", 2)):
        pipeline, found = jd.Pipeline(data, batch_size=40, per_host=per_host), set()
        for host in range(2):
            with pipeline.as_numpy(process_index=host, process_count=2) as stream:
                batch = next(stream)
            assert sorted(batch["key"][::2]) == list(range(10))
            found.add(frozenset(batch["row"].tolist()))
        assert len(found) == distinct


@pytest.mark.parametrize("seed", range(12))
def test_an_epoch_ends_with_the_groups_and_rows_that_it_began_with(seed, tmp_path):
    """Writers add groups, and rows to old groups, in the middle of the data too."""
    random, written = np.random.default_rng(seed), []
    state, due = None, {}
    for _ in range(8):
        if not written or random.random() < 0.6:
            keys = random.integers(len(written) // 2 + 4, size=random.integers(1, 9)).tolist()
            with jd.writer(tmp_path, part=int(random.integers(3))) as out:
                out.append(key=keys, row=len(written) + np.arange(len(keys)))
            written += keys
        take = int(random.integers(1, 5))
        data = jd.load(tmp_path).grouped("key", take=take).select("row")
        size, shuffle = take * int(random.integers(1, 4)), SHUFFLES[seed % 4]
        pipeline = jd.Pipeline(data, batch_size=size, seed=seed, shuffle=shuffle)
        pipeline = pipeline.continued(state) if state else pipeline
        first = pipeline.state_at(0)["step"]
        steps = range(first, first + int(random.integers(1, 4)))
        for drawn in joined(map(pipeline.batch_at, steps))["row"].reshape(-1, take).tolist():
            due = due or dict(members_of(written))
            assert_drawn_from(drawn, due.pop(written[drawn[0]]))
        state = saved(pipeline, steps.stop)
        assert pipeline.state_at(state) == state


@pytest.mark.parametrize("added", [[], [0, 1, 2], [7, 0, 8]])
def test_growth_leaves_the_rest_of_the_epoch_as_it_was_also_within_a_group(added):
    values = [n % 6 for n in range(30)]
    old, new = (jd.Pipeline(carried(own, 4), batch_size=3) for own in (values, values + added))
    new = new.continued(saved(old, 2))
    for step in range(2, 8):
        assert_same(new.batch_at(step), old.batch_at(step))
    assert set(joined(map(new.batch_at, range(8, 120)))["row"]) == set(range(30 + len(added)))


def test_a_group_that_a_batch_cut_does_not_shift_those_of_a_batch_size_that_fits():
    data = carried(np.arange(40) // 4, 4)
    state = saved(jd.Pipeline(data, batch_size=6, shuffle=False), 1)
    later = jd.Pipeline(data, batch_size=8, shuffle=False).continued(state)
    assert later.batch_at(1)["key"].tolist() == [2] * 4 + [3] * 4


def test_growth_while_lanes_are_within_groups_of_two_epochs_repeats_no_group():
    def lanes(values):
        shuffle = jd.BlockShuffle(block=1, lanes=4)
        return jd.Pipeline(carried(values, 2), batch_size=4, shuffle=shuffle)

    values = [n % 6 for n in range(18)]
    old = lanes(values)
    new = lanes([*values, 6, 0, 7]).continued(saved(old, 3))
    again = lanes([*values, 6, 0, 7, 8]).continued(saved(new, 3))
    for later in (new, again):
        begun, rest = old.batch_at(2)["key"][2:], [later.batch_at(n)["key"] for n in (3, 5)]
        assert sorted([*begun, *rest[0], *rest[1][:2]]) == list(range(8))


def test_a_state_is_refused_by_any_other_grouping():
    data = jd.from_arrays(a=np.arange(24) // 4, b=np.arange(24) % 6, text=list("wxyzuv") * 4)

    def pipeline(rows, repeat=1):
        return jd.Pipeline(rows, batch_size=8, repeat=repeat)

    state = saved(pipeline(data.grouped("b", take=4)), 1)
    assert pipeline(data.grouped("text", take=4)).state_at(state) == state  # The same groups.
    with pytest.raises(ValueError, match="groups' take"):
        pipeline(data.grouped("b", take=2), 2).state_at(state)
    for other in (pipeline(data.grouped("a", take=4)), pipeline(data, 4)):
        with pytest.raises(ValueError, match="data was"):
            other.state_at(state)
        with pytest.raises(jd.DataError, match="the same groups"):
            other.continued(state)
        with pytest.raises(jd.DataError, match="the same groups"):
            pipeline(data.grouped("b", take=4)).continued(saved(other, 1))


@pytest.mark.programs
def test_resident_batches_are_the_hosts_also_after_growth_and_for_other_seeds():
    def grown(rows, seed=0):
        values = [*np.arange(21) % 7, *range(rows)]
        sources = [rows_with(values).grouped("key", take=2), rows_with([5])]
        return jd.Pipeline(jd.mix(sources, [3, 1]), batch_size=8, seed=seed)

    later = grown(9).continued(saved(grown(0), 1))
    resident = later.resident()
    for step in (1, 2, 3, 10**9):
        assert_same(resident.batch_at(step), later.batch_at(step))
    assert_same(grown(0).resident(seeds=[0, 5]).batch_at(4, member=1), grown(0, 5).batch_at(4))


@pytest.mark.parametrize(("op", "take"), [(ops.mixup, 3), (ops.cutmix, 4)])
def test_mixup_never_pairs_within_a_group(op, take):
    """With so few classes, one also meets itself where two epochs join."""
    data = source(60, classes=3).with_fields(label=np.arange(60) % 3).grouped("label", take=take)
    blend = {"minmax": (0.4, 0.6)} if op is ops.cutmix else {"alpha": 100.0}
    pipeline = jd.Pipeline(data, batch_size=24 * 8, device=[op(num_classes=3, **blend)])
    before = pipeline.batch_at(0)
    after = jax.device_get(pipeline.on_device(before))
    is_mixed = (after["image"] != before["image"]).any(axis=(1, 2, 3))
    assert 0.5 < is_mixed.mean() < 1
    np.testing.assert_array_equal((after["label"] > 0).sum(axis=1), 1 + is_mixed)
    with pytest.raises(ValueError, match=f"Use group={2 * take} or more"):
        dataclasses.replace(pipeline, device=[op(num_classes=3, group=4)])


def test_groups_follow_views_and_pickles_but_not_a_save(tmp_path):
    data = rows_with(list("abcabcabcd")).grouped("key", take=2)
    assert len(data) == 10 and "10 rows in 4 groups by key, take=2" in repr(data)
    view = data.with_fields(key=0).select("row").subset([9, 4, 1, 0, 3])
    pipeline = jd.Pipeline(view, batch_size=8, shuffle=False, epochs=1)
    batch = pickle.loads(pickle.dumps(pipeline)).batch_at(0)
    assert np.sort(batch["row"].reshape(4, 2)).tolist() == [[9, 9], [1, 4], [0, 3], [0, 0]]
    assert batch["_group"].tolist() == [0, 0, 1, 1, 2, 2, -1, -1]
    jd.save(data, tmp_path / "saved")
    assert "_group" not in jd.Pipeline(jd.load(tmp_path / "saved"), batch_size=2).batch_at(0)


@needs_tensorflow
def test_annotating_sees_every_row_and_functions_keep_the_groups(tmp_path):
    data = rows_with(np.arange(12) // 4).grouped("key", take=2)
    doubled = jd.annotate(data, lambda x: {"twice": 2 * x["row"]}, tmp_path / "out", batch_size=4)
    assert doubled["twice"].tolist() == list(range(0, 24, 2))
    host = [ops.numpy(lambda rng, example: {"key": example["key"]})]
    device = [lambda key, example: {"key": example["key"] + 1}]
    pipeline = jd.Pipeline(doubled, batch_size=4, epochs=1, host=host, device=device)
    with pipeline.for_jit(stack=3) as stream:
        (stack,) = jax.device_get(list(stream))
    assert stack["_mask"].sum() == 6
    np.testing.assert_array_equal(stack["_group"], np.where(stack["_mask"], stack["key"] - 1, -1))


def test_what_cannot_work_is_refused_by_name():
    data = source(8).with_fields(score=np.ones(8), tokens=[[1]] * 8)
    grouped, lanes = data.grouped("label", take=4), jd.BlockShuffle(lanes=4)
    for message, call in {
        "no field 'caption' to group by": lambda: data.grouped("caption", take=2),
        "'score' is float32": lambda: data.grouped("score", take=2),
        "'tokens' is int32": lambda: data.grouped("tokens", take=2),
        "take must be": lambda: data.grouped("label", take=0),
        "both grouped and weighted": lambda: grouped.weighted(np.ones(8)),
        "grouped and weighted": lambda: data.weighted(np.ones(8)).grouped("label", take=2),
        "Call grouped on the result": lambda: jd.concat([data, grouped]),
        "A client is grouped": lambda: jd.federated.Cohorts(
            [grouped], clients_per_round=1, batch_size=2, steps=1
        ),
        "take=4 with repeat=2000": lambda: jd.Pipeline(grouped, batch_size=8, repeat=2000),
        "fills 4 slots, and a batch has 10, .* of 4": lambda: jd.Pipeline(grouped, batch_size=10),
        "multiple of 12": lambda: jd.Pipeline(grouped, batch_size=8, repeat=3),
        "torn between": lambda: jd.Pipeline(jd.mix([data, grouped], [1, 1]), batch_size=10),
        "multiple of 16": lambda: jd.Pipeline(grouped, batch_size=8, shuffle=lanes),
    }.items():
        with pytest.raises((ValueError, jd.DataError), match=message):
            call()
