import numpy as np
import pytest

import jaxdata as jd
from jaxdata import splits


def pool(labels):
    return jd.from_arrays(label=np.asarray(labels), row=np.arange(len(labels)))


def rows(parts):
    return [part["row"].tolist() for part in parts]


def class_counts(parts, classes):
    return np.array([np.bincount(part["label"], minlength=classes) for part in parts])


SORTED = pool(np.repeat(np.arange(10), 200))
CUTS = {
    "iid": lambda s, n, seed: splits.iid(s, n, seed=seed),
    "dirichlet": lambda s, n, seed: splits.dirichlet(s, n, alpha=0.5, seed=seed),
    "tiny alpha": lambda s, n, seed: splits.dirichlet(s, n, alpha=1e-12, seed=seed),
    "huge alpha": lambda s, n, seed: splits.dirichlet(s, n, alpha=1e12, seed=seed),
    "min_size": lambda s, n, seed: splits.dirichlet(
        s, n, alpha=1e-3, seed=seed, min_size=len(s) // n
    ),
    "by_class": lambda s, n, seed: splits.by_class(s, n, num_classes=12),
    "by_field": lambda s, n, seed: list(splits.by_field(s, "label").values()),
    "shards": lambda s, n, seed: splits.shards(s, min(n, len(s)), seed=seed),
    "split": lambda s, n, seed: splits.split(s, [1 / n] * n, seed=seed),
    "stratified": lambda s, n, seed: splits.split(s, [1 / n] * n, seed=seed, stratify=True),
    "shuffled": lambda s, n, seed: [splits.shuffled(s, seed=seed)],
}


@pytest.mark.parametrize("name", CUTS)
def test_parts_are_disjoint_complete_reproducible_and_truly_sized(name):
    random = np.random.default_rng(0)
    cases = [(1, 1), (1, 4), (2, 2), (7, 7), (5, 30), *random.integers(1, [300, 25], (12, 2))]
    for seed, (size, count) in enumerate(cases):
        labels = random.integers(0, random.integers(1, 13), size)
        labels = np.sort(labels) if seed % 2 else labels
        parts = CUTS[name](pool(labels), count, seed)
        found = rows(parts)
        assert sorted(row for part in found for row in part) == list(range(size))
        assert [len(part) for part in parts] == [len(part) for part in found]
        assert found == rows(CUTS[name](pool(labels), count, seed))
        assert all(np.array_equal(part["label"], labels[part["row"]]) for part in parts)
        assert len(parts) == count or name in ("by_field", "shards", "shuffled")


@pytest.mark.parametrize("name", [name for name in CUTS if not name.startswith("by_")])
def test_seeds_differ_and_leave_the_global_generator_alone(name):
    before = np.random.get_state()[1].copy(), np.random.get_state()[2]
    cuts = [str(rows(CUTS[name](SORTED, 4, seed))) for seed in (0, 1, -1, 2**32, 2**64 - 1)]
    assert len(set(cuts)) == len(cuts)
    assert np.array_equal(before[0], np.random.get_state()[1])
    assert before[1] == np.random.get_state()[2]


def test_what_a_seed_gives_never_changes():
    data = pool([0, 0, 0, 0, 1, 1, 1, 1, 2, 2])
    found = {
        "iid": rows(splits.iid(data, 3, seed=1)),
        "dirichlet": rows(splits.dirichlet(data, 3, alpha=0.3, seed=1)),
        "min_size": rows(splits.dirichlet(data, 3, alpha=0.01, seed=1, min_size=3)),
        "shuffled": rows([splits.shuffled(data, seed=1)]),
        "split": rows(splits.split(data, [0.5, 0.3], seed=1)),
        "stratified": rows(splits.split(data, [5, 3], seed=1, stratify=True)),
        "shards": rows(splits.shards(data, 3, seed=1)),
        "kfold": rows(splits.kfold(data, 3, seed=1)),
        "masks": [np.flatnonzero(mask).tolist() for mask in splits.shadow_masks(data, 4, seed=1)],
        "novelty": rows(
            splits.novelty([data] * 3, test_fold=0, inliers=2, outlier_share=0.5, seed=1)
        ),
    }
    assert found == {
        "iid": [[8, 7, 6, 0], [5, 1, 4], [2, 9, 3]],
        "dirichlet": [[6, 4, 5, 7], [2, 1], [8, 0, 3, 9]],
        "min_size": [[6, 4, 5, 7], [8, 9, 0], [3, 2, 1]],
        "shuffled": [[5, 9, 3, 4, 1, 2, 8, 7, 6, 0]],
        "split": [[4, 6, 7, 3, 5], [9, 8, 1]],
        "stratified": [[7, 3, 5, 8, 2], [6, 9, 0]],
        "shards": [[4, 8, 0, 3], [5, 7, 1], [2, 6, 9]],
        "kfold": [[1, 9, 5, 0], [2, 7, 8], [4, 6, 3]],
        "masks": [[0, 3, 6, 8, 9], [0, 1, 2, 3, 4, 5, 8], [1, 2, 5, 7], [4, 6, 7, 9]],
        "novelty": [[8, 9], [0, 5, 8, 9], [4, 7, 8, 9]],
    }


def test_iid_mixes_sorted_classes_evenly():
    parts = splits.iid(SORTED, 7, seed=0)
    assert {len(part) for part in parts} == {285, 286}
    assert class_counts(parts, 10).min() > 10


@pytest.mark.parametrize("alpha", [0.05, 1.0, 20.0])
def test_dirichlet_shares_have_the_moments_of_the_distribution(alpha):
    data = pool(np.repeat(np.arange(400), 250))
    shares = class_counts(splits.dirichlet(data, 5, alpha=alpha, seed=0), 400) / 250
    np.testing.assert_allclose(shares.mean(axis=1), 0.2, atol=0.06)
    np.testing.assert_allclose(shares.var(), 0.2 * 0.8 / (5 * alpha + 1), rtol=0.15)


def test_dirichlet_favours_no_client_when_classes_are_single_rows():
    sizes = [len(part) for part in splits.dirichlet(pool(np.arange(2000)), 4, alpha=1e6, seed=0)]
    assert min(sizes) > 420


@pytest.mark.parametrize("alpha", [1e-6, 1e-300])
def test_tiny_alpha_gives_each_class_to_one_client(alpha):
    counts = class_counts(splits.dirichlet(SORTED, 30, alpha=alpha, seed=0), 10)
    assert (counts.max(axis=0) == 200).all()
    assert 5 < np.count_nonzero(counts.sum(axis=1)) <= 10


@pytest.mark.parametrize("min_size", [1, 10, 40])
def test_min_size_moves_only_what_is_lacking(min_size):
    free = rows(splits.dirichlet(SORTED, 50, alpha=0.01, seed=3))
    bound = rows(splits.dirichlet(SORTED, 50, alpha=0.01, seed=3, min_size=min_size))
    assert min(map(len, free)) == 0 and min(map(len, bound)) == min_size
    moved = sum(len(set(after) - set(before)) for before, after in zip(free, bound, strict=True))
    assert moved == sum(max(min_size - len(part), 0) for part in free)


@pytest.mark.parametrize(("count", "each"), [(1000, 1), (100, 10)])
def test_by_class_gives_imagenet_clients_their_classes(count, each):
    data = pool(np.random.default_rng(0).permutation(2000) % 1000)
    for k, part in enumerate(splits.by_class(data, count, num_classes=1000)):
        assert set(part["label"].tolist()) == set(range(k * each, (k + 1) * each))


@pytest.mark.parametrize("count", [1, 3, 7, 10, 20, 25])
def test_by_class_is_even_and_the_same_for_a_split_that_lacks_classes(count):
    train = class_counts(splits.by_class(SORTED, count, num_classes=10), 10)
    held = train > 0
    assert held.any(axis=1).all() and np.ptp(held.sum(axis=1)) <= 1
    assert all(np.ptp(shares[shares > 0]) <= 1 for shares in train.T)
    test = pool(np.tile([8, 1, 2, 5], 6))
    found = class_counts(splits.by_class(test, count, num_classes=10), 10) > 0
    np.testing.assert_array_equal(found, held & np.isin(np.arange(10), [1, 2, 5, 8]))


def test_by_class_counts_the_class_names():
    test = jd.load("sample", "test")
    parts = splits.by_class(test.subset(test["label"] < 5), 5)
    assert [set(part["label"].tolist()) for part in parts] == [{0, 1}, {2, 3}, {4}, set(), set()]


def test_by_field_keys_do_not_depend_on_row_order():
    data = jd.from_arrays(writer=[70, -2, 70, 5], row=np.arange(4))
    for view in (data, data.subset([3, 2, 1, 0])):
        found = [(k, sorted(part["row"])) for k, part in splits.by_field(view, "writer").items()]
        assert found == [(-2, [1]), (5, [3]), (70, [0, 2])]


def test_no_row_crosses_a_split_over_many_epochs():
    data = pool(np.repeat(np.arange(3), 20))
    seen = []
    for part in splits.split(data, [0.7, 0.3], seed=0, stratify=True):
        pipeline = jd.Pipeline(part, batch_size=64, epochs=50)
        batches = map(pipeline.batch_at, range(pipeline.steps))
        seen.append(np.bincount(np.concatenate([b["row"][b["_mask"]] for b in batches]), None, 60))
    assert (np.sort(seen, axis=0) == [[0], [50]]).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: splits.iid(SORTED, 0, seed=0), "num_clients must be from 1"),
        (lambda: splits.iid([1, 2], 2, seed=0), "must be a source, found list"),
        (lambda: splits.iid(SORTED, 2, seed=None), "seed must be a whole number, found None"),
        (lambda: splits.dirichlet(SORTED, 2, alpha=0, seed=0), "alpha must be .* found 0"),
        (lambda: splits.dirichlet(SORTED, 2, alpha=np.nan, seed=0), "alpha must be .* found nan"),
        (lambda: splits.dirichlet(SORTED, 3, alpha=1, seed=0, min_size=667), "min_size=666 or"),
        (lambda: splits.dirichlet(pool([0, -1]), 2, alpha=1, seed=0), "holds -1 .* row 1"),
        (lambda: splits.dirichlet(SORTED.select("row"), 2, alpha=1, seed=0), r"\['label'\]"),
        (lambda: splits.by_class(SORTED, 5), "Give num_classes="),
        (lambda: splits.by_class(SORTED, 5, num_classes=9), "holds 9 in row 1800"),
        (lambda: splits.by_field(jd.from_arrays(x=[0.5]), "x"), "'x' is float32"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
