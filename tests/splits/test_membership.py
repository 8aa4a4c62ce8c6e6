import collections

import numpy as np
import pytest
import support

import jaxdata as jd
from jaxdata import splits

POOL = jd.from_arrays(row=np.arange(100))


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([10, 0, 1], [10, 0, 1]),
        (np.array([60, 40]), [60, 40]),
        ([0.29, 0.57], [29, 57]),
        ([0.1] * 10, [10] * 10),
        (np.full(3, 1 / 3, np.float32), [33, 34, 33]),
        ([1.0, 0], [100, 0]),
    ],
)
def test_split_sizes(sizes, expected):
    parts = splits.split(POOL, sizes, seed=0)
    assert [len(part) for part in parts] == expected
    assert len(set(jd.concat(parts)["row"].tolist())) == sum(expected)


def test_stratified_parts_have_exact_sizes_and_their_share_of_each_class():
    random = np.random.default_rng(0)
    for seed in range(60):
        have = random.integers(1, random.integers(2, 40), random.integers(1, 15))
        total, classes = have.sum(), len(have)
        data = jd.from_arrays(label=np.repeat(np.arange(classes), have), row=np.arange(total))
        counts = random.multinomial(total, random.dirichlet(np.ones(random.integers(2, 9))))[:-1]
        parts = splits.split(data, counts, seed=seed, stratify=True)
        assert [len(part) for part in parts] == counts.tolist()
        assert len(set(jd.concat(parts)["row"].tolist())) == counts.sum()
        found = np.array([np.bincount(part["label"], minlength=classes) for part in parts])
        assert (abs(found - np.outer(counts, have) / total) <= 1).all()


def test_stratified_parts_are_not_sorted_by_class():
    data = jd.from_arrays(label=np.repeat(np.arange(4), 100))
    for part in splits.split(data, [0.5, 0.5], seed=0, stratify=True):
        assert len(set(part["label"][:40].tolist())) == 4


def test_a_pool_of_two_sources_keeps_its_rows_whole():
    first, second = support.arrays(20), support.arrays(10, seed=1)
    joined = jd.concat([jd.from_arrays(**first), jd.from_arrays(**second)])
    found = jd.concat(splits.shards(splits.shuffled(joined, seed=0), 4, seed=0))[:]

    def pairs(*tables):
        return sorted(
            (x.tobytes(), y) for t in tables for x, y in zip(t["image"], t["label"], strict=True)
        )

    assert pairs(found) == pairs(first, second)


@pytest.mark.parametrize(("size", "count"), [(1, 2), (7, 4), (100, 64)])
def test_each_row_is_in_exactly_half_of_the_shadow_sets(size, count):
    masks = splits.shadow_masks(POOL.subset(slice(size)), count, seed=0)
    assert masks.shape == (count, size) and masks.dtype == bool
    assert (masks.sum(axis=0) == count // 2).all()


def test_every_choice_of_shadow_sets_is_equally_likely():
    masks = splits.shadow_masks(jd.from_arrays(row=np.arange(6000)), 4, seed=0)
    patterns = collections.Counter(map(bytes, masks.T))
    assert len(patterns) == 6 and all(880 < times < 1120 for times in patterns.values())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: splits.split(POOL, [60, 41], seed=0), "add up to 101, but there are 100"),
        (lambda: splits.split(POOL, [0.6, 0.5], seed=0), "add up to 1.1"),
        (lambda: splits.split(POOL, [1, 0.5], seed=0), "mixes counts and fractions"),
        (lambda: splits.split(POOL, [5, -1], seed=0), "found -1"),
        (lambda: splits.split(POOL, 0.8, seed=0), "must be a list"),
        (lambda: splits.split(POOL, [5], seed=0, stratify="row"), "stratify must be True"),
        (lambda: splits.shards(POOL, 101, seed=0), "100 rows, too few for 101"),
        (lambda: splits.shadow_masks(POOL, 5, seed=0), "must be even"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
