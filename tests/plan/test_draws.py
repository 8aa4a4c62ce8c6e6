import numpy as np
from scipy import stats

from jaxdata.plan.backend import NUMPY
from jaxdata.plan.draws import Draws, row_keys
from jaxdata.plan.hashing import scale_to


def draws(steps=100, slots=200, seed=0):
    step, slot = np.arange(steps, dtype=np.uint32), np.arange(slots, dtype=np.uint32)
    return Draws(NUMPY, row_keys(NUMPY, seed, step[:, None], slot).reshape(-1, 2))


def test_scaling_matches_64_bit_arithmetic():
    bits, bound = np.random.default_rng(0).integers(0, 2**32, (2, 10_000), np.uint64)
    found = scale_to(NUMPY, bits.astype(np.uint32), bound.astype(np.uint32))
    np.testing.assert_array_equal(found, bits * bound >> 32)


def test_keys_are_distinct_and_tell_the_slot():
    assert len(np.unique(draws().key, axis=0)) == 20_000
    assert draws(2, 3).slot.tolist() == [0, 1, 2, 0, 1, 2]


def test_draws_are_uniform_and_independent_across_names_scopes_slots_steps_and_seeds():
    first = draws().uniform("a")
    others = [draws().uniform("b"), draws().within(1).uniform("a"), draws(seed=1).uniform("a")]
    table = [
        first,
        np.roll(first, 1),
        np.roll(first, 200),
        *others,
        *draws().uniform("a", shape=(3,)).T,
    ]
    assert np.abs(np.corrcoef(table) - np.eye(len(table))).max() < 0.025
    assert all(stats.kstest(column, "uniform").pvalue > 1e-3 for column in table)


def test_certain_and_impossible_chances():
    assert draws().chance("a", 1).all() and not draws().chance("a", 0).any()
