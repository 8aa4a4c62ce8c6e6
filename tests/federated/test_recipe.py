"""The recipe, the script that trains with it, and the benchmark's two contenders."""

import re
import runpy

import numpy as np
import pytest
import support

import jaxdata as jd
from jaxdata.recipes.small import federated_cifar100

DATA = support.arrays(200, (32, 32, 3), classes=100)


@pytest.fixture(scope="module")
def contenders():
    pytest.importorskip("h5py")
    return runpy.run_path(str(support.ROOT / "scripts/benchmarks/contenders/with_clients.py"))


@pytest.fixture
def file(contenders, tmp_path):
    return contenders["tiled_clients"](jd.from_arrays(**DATA), tmp_path / "clients.h5", 2)


def standardized(image):
    axes = {"axis": (-3, -2, -1), "keepdims": True}
    return (image - image.mean(**axes)) / image.std(**axes)


def place_of(crop, image):
    """The top, left and direction with which `crop` was cut from `image`."""
    places = [(y, x, way) for y in range(9) for x in range(9) for way in (1, -1)]
    return next(
        (y, x, way)
        for y, x, way in places
        if np.array_equal(image[y : y + 24, x : x + 24][:, ::way], crop)
    )


@pytest.mark.parametrize(("crop", "kept"), [(24, slice(4, 28)), (None, slice(None))])
def test_evaluation_takes_the_standardized_centre_of_each_row(file, crop, kept):
    rounds = federated_cifar100(file, train=False, crop=crop)
    cohort = rounds.on_device(rounds.at(0))
    assert rounds.rounds == 1 and np.isfinite(cohort["image"]).all()
    expected = standardized(DATA["image"][:, kept, kept])
    np.testing.assert_allclose(cohort["image"][cohort["_mask"]], expected, atol=1e-4)


def test_training_crops_and_flips_at_random_before_it_standardizes(file):
    rounds = federated_cifar100(file, clients_per_round=1)
    cohort = rounds.at(0)
    assert cohort["image"].shape == (1, 5, 20, 24, 24, 3)
    originals = DATA["image"][100 * cohort["_client"] + cohort["_index"].ravel()]
    places = np.array(list(map(place_of, cohort["image"].reshape(100, 24, 24, 3), originals)))
    assert [len(set(column)) for column in places.T] == [9, 9, 2]
    found = rounds.on_device(cohort)["image"]
    np.testing.assert_allclose(found, standardized(cohort["image"]), atol=1e-4)


@support.needs_tensorflow
@pytest.mark.parametrize("name", ["cohorts", "per_client_tfdata"])
def test_both_contenders_do_the_same_work(contenders, file, name):
    rounds = iter(contenders[name](file, 200))
    first, second = next(rounds), next(rounds)
    assert first["image"].shape == (2, 5, 20, 24, 24, 3) and first["image"].dtype == np.uint8
    assert sorted(first["label"].ravel()) == sorted(DATA["label"])
    np.testing.assert_array_equal(first["coarse_label"], first["label"] // 5)
    assert not any(np.array_equal(a, b) for a in first["label"] for b in second["label"])
    assert first["image"].sum() != second["image"].sum()


@pytest.mark.programs
def test_the_script_learns():
    pytest.importorskip("optax")
    flags = ["--rounds=20", "--clients_per_round=3", "--local_steps=2"]
    output = support.python("scripts/federated.py", *flags).stdout
    hits, rows = map(int, re.search(r"\((\d+) of (\d+) rows\)", output).groups())
    assert rows == 1000 and hits > 400
