import jax
import numpy as np
import pytest
import support

import jaxdata as jd
from jaxdata import ops
from jaxdata.federated import Cohorts

SIZES = [0, 1, 5, 12, 30, 7]
DATA = [support.arrays(size, seed=size) for size in SIZES]
POOL = jd.from_arrays(**{name: np.concatenate([d[name] for d in DATA]) for name in DATA[0]})
CLIENTS = [POOL.subset(rows) for rows in np.split(np.arange(55), np.cumsum(SIZES)[:-1])]
AUGMENT = [ops.random_crop(5), ops.flip()]


def cohorts(clients=CLIENTS, **options):
    return Cohorts(clients, **{"clients_per_round": 4, "steps": 3, "batch_size": 4, **options})


@pytest.mark.parametrize("epochs", [1, 2, None])
def test_each_client_gets_its_own_rows_epoch_after_epoch(epochs):
    rounds = cohorts(epochs=epochs)
    for cohort in map(rounds.at, range(40)):
        assert cohort["image"].shape == (4, 3, 4, 8, 8, 3)
        assert len(set(cohort["_client"].tolist())) == 4
        for place, client in enumerate(cohort["_client"]):
            size, mask = SIZES[client], cohort["_mask"][place]
            used = min(12, size * (epochs or 12))
            assert cohort["_size"][place] == size
            assert mask.ravel().tolist() == [True] * used + [False] * (12 - used)
            index = cohort["_index"][place][mask]
            for epoch in np.split(index, range(size, used, size or 1)):
                assert len(set(epoch.tolist())) == len(epoch)
            for name, values in DATA[client].items():
                np.testing.assert_array_equal(cohort[name][place][mask], values[index])
                assert not cohort[name][place][~mask].any()
            assert (cohort["_index"][place][~mask] == -1).all()


def test_a_cohort_depends_on_seed_and_round_alone():
    first, second = cohorts(host=AUGMENT), cohorts(host=AUGMENT)
    numbers = [0, 1, 2, 2**31 - 1]
    expected = {number: first.at(number) for number in numbers}
    for number in reversed(numbers):
        second.at(number)["image"][...] = 0
        support.assert_same(second.at(number), expected[number])
    others = [cohorts(seed=seed).at(number) for seed in (1, -1) for number in numbers]
    keys = np.stack([cohort["_key"] for cohort in (*expected.values(), *others)]).reshape(-1, 2)
    assert len(np.unique(keys, axis=0)) == len(keys)


def test_what_a_seed_gives_never_changes():
    clients = [jd.from_arrays(row=np.arange(size)) for size in (3, 5000, 2, 9)]
    cohort = cohorts(clients, steps=2, batch_size=2, epochs=None, seed=1).at(5)
    found = [cohort["_client"], cohort["row"].reshape(4, 4), cohort["_key"][1, 1]]
    assert [values.tolist() for values in found] == [
        [2, 0, 1, 3],
        [[0, 1, 0, 1], [2, 0, 1, 2], [4190, 2376, 1751, 3346], [5, 3, 2, 7]],
        [[3439389316, 1463942867], [3439389316, 1463942866]],
    ]


@pytest.mark.parametrize("size", [40, 2000])
def test_clients_and_rows_are_drawn_uniformly_without_repeats(size):
    rounds = cohorts([jd.from_arrays(row=np.arange(size))] * 8, clients_per_round=2, batch_size=10)
    drawn = [rounds.at(number) for number in range(400)]
    assert (abs(np.bincount(np.concatenate([c["_client"] for c in drawn])) - 100) < 35).all()
    rows = np.concatenate([c["row"].reshape(2, 30) for c in drawn])
    assert (np.diff(np.sort(rows)) > 0).all()
    assert (abs(np.bincount(rows[:, :10].ravel() * 10 // size) - 800) < 110).all()


def test_unshuffled_rounds_show_every_row_once():
    rounds = cohorts(dict(zip("fedcba", CLIENTS, strict=True)), steps=None, shuffle=False)
    assert (rounds.rounds, "".join(rounds.ids)) == (2, "fedcba")
    both = jax.tree.map(lambda *x: np.concatenate(x), rounds.at(0), rounds.at(1))
    assert both["_mask"].shape == (8, 8, 4)
    assert both["_client"].tolist() == [0, 1, 2, 3, 4, 5, -1, -1]
    assert both["_size"].tolist() == [*SIZES, 0, 0]
    np.testing.assert_array_equal(both["image"][both["_mask"]], POOL["image"])
    with pytest.raises(ValueError, match="round must be from 0 to 1"):
        rounds.at(2)


def test_clients_may_come_from_different_sources():
    clients = [jd.from_arrays(**DATA[2]), CLIENTS[0], CLIENTS[3], jd.from_arrays(**DATA[1])]
    cohort = cohorts(clients, shuffle=False).at(0)
    expected = np.concatenate([DATA[place]["image"] for place in (2, 3, 1)])
    np.testing.assert_array_equal(cohort["image"][cohort["_mask"]], expected)


def test_one_example_is_augmented_afresh_in_every_round_and_slot():
    image = DATA[1]["image"][0]
    crops = [image[y : y + 5, x : x + 5] for y in range(4) for x in range(4)]
    possible = {crop[:, ::way].tobytes() for crop in crops for way in (1, -1)}
    rounds = cohorts([CLIENTS[1]], clients_per_round=1, epochs=None, host=AUGMENT)
    images = np.stack([rounds.at(number)["image"].reshape(12, -1) for number in range(40)])
    assert set(map(bytes, images.reshape(480, -1))) == possible
    assert len(set(map(bytes, images[:, 0]))) > 12 and len(set(map(bytes, images[0]))) > 6


def test_device_ops_give_the_hosts_pixels_under_jit_vmap_and_pmap():
    count = min(jax.local_device_count(), 4)
    expected = cohorts(host=AUGMENT, epochs=None, clients_per_round=count).at(3)
    rounds = cohorts(host=AUGMENT[:1], device=AUGMENT[1:], epochs=None, clients_per_round=count)
    for transform in (lambda f: f, jax.jit, jax.vmap, jax.pmap):
        support.assert_same(transform(rounds.on_device)(rounds.at(3)), expected)


def test_ops_that_combine_rows_stay_inside_a_local_batch():
    rounds = cohorts(device=[ops.per_batch(lambda key, b: b | {"image": b["image"][::-1]})])
    cohort = rounds.at(0)
    np.testing.assert_array_equal(rounds.on_device(cohort)["image"], cohort["image"][:, :, ::-1])


@support.needs_tensorflow
def test_tensorflow_ops_run_on_the_host():
    invert = ops.tensorflow(lambda seed, example: example | {"image": 255 - example["image"]})
    found, plain = cohorts(host=[invert]).at(1), cohorts().at(1)
    support.assert_same(found, plain | {"image": 255 - plain["image"]})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clients": POOL}, "list or a mapping of one or more sources"),
        ({"clients": []}, "one or more sources"),
        ({"clients": [CLIENTS[0]] * 4}, "is empty"),
        ({"clients": [POOL, support.source(2, (4, 4, 3))]}, r"uint8 \[4, 4, 3\]"),
        ({"clients_per_round": 7}, "there are 6 clients"),
        ({"steps": None, "epochs": None}, "give steps="),
        ({"steps": 2**30}, "Lower one of the three"),
        ({"batch_size": 0}, "batch_size must be from 1"),
        ({"host": [ops.to_float()]}, "Move it to device="),
        ({"device": [ops.random_crop(9)]}, "cannot cut 9x9"),
    ],
)
def test_mistakes_are_refused_when_it_is_built(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        cohorts(**options)


def test_a_large_cohort_is_writable_and_shares_memory_with_nothing():
    data = support.arrays(256, (32, 32, 3))
    original = data["image"].copy()
    host = [ops.views(a=(1, []), b=(1, []), c=(1, [ops.flip()]))]
    rounds = Cohorts([jd.from_arrays(**data)], clients_per_round=1, batch_size=64, host=host)
    first = rounds.at(0)
    expected = {name: x.copy() for name, x in first.items()}
    for name in "abc":
        np.testing.assert_array_equal(first[name], expected[name])
        first[name][...] = 7
    support.assert_same(rounds.at(0), expected)
    assert all((first[name] == 7).all() for name in "abc")
    np.testing.assert_array_equal(data["image"], original)
