"""Integer arithmetic that is recorded on a tape and replayed in C equals NumPy's."""

import operator

import numpy as np
import pytest
from support import needs_tensorflow

from jaxdata.plan.backend import NUMPY
from jaxdata.plan.hashing import scramble
from jaxdata.plan.shuffle import permute

pytestmark = needs_tensorflow
ROWS = 700  # Two blocks of the kernel, and a part of a third.
OPERATORS = "add sub mul floordiv mod and_ or_ xor lt le gt ge eq ne"
SMALL_TABLE = np.arange(30, dtype=np.int32).reshape(5, 2, 3) ** 3


def numbers(dtype, seed):
    """Both ends of the range and small numbers come often. None is 0, so any may be a divisor."""
    random, limits = np.random.default_rng(seed), np.iinfo(dtype)
    usual = random.integers(limits.min, limits.max, ROWS, dtype) >> random.integers(0, 31, ROWS)
    edges = random.choice([limits.min + 1, limits.max, 1, 2, 2**31 - 1], ROWS)
    values = np.where(random.random(ROWS) < 0.3, edges, usual).astype(dtype)
    return np.where(values == 0, 3, values)


def assert_like_numpy(in_every_form, function, *arrays):
    from jaxdata.host.graph.tape import Tape
    from jaxdata.host.runtime import tf

    def replayed():
        tape = Tape()
        given = [tape.xp.take(tape.table(tf.constant(x)), tape.row) for x in arrays]
        return tape.replay(function(tape.xp, *given), (ROWS,))

    np.testing.assert_array_equal(in_every_form(replayed), function(NUMPY, *arrays), strict=True)


@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
@pytest.mark.parametrize("name", OPERATORS.split())
def test_operators_with_arrays_and_with_numbers(in_every_form, name, dtype):
    def results(xp, a, b):
        pairs = (a, b), (a, a), (a, 7), (2**31 - 1, b), (dtype(5), b)
        return xp.stack([getattr(operator, name)(*pair) for pair in pairs], axis=-1)

    assert_like_numpy(in_every_form, results, numbers(dtype, 0), numbers(dtype, 1))


@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
@pytest.mark.parametrize(
    "function",
    [
        lambda xp, a, b, flag: xp.maximum(a, b) - xp.minimum(9, b),
        lambda xp, a, b, flag: xp.where(flag & ~(a < b), -a, ~b),
        lambda xp, a, b, flag: xp.right_shift(a, 5) ^ (b ^ xp.right_shift(b, 13)),
        lambda xp, a, b, flag: xp.astype(flag, np.int32) + xp.astype(a, np.int32),
        lambda xp, a, b, flag: xp.astype(a & 6, bool),
        lambda xp, a, b, flag: xp.where(a & 6, a, b),
        lambda xp, a, b, flag: xp.take(SMALL_TABLE, xp.astype(a % 5, np.int32))[:, 1],
        lambda xp, a, b, flag: xp.take(SMALL_TABLE[:, 0, 1], xp.astype(a, np.int32)),
        lambda xp, a, b, flag: xp.concatenate([a[:, None], b[:, None] + np.ones(3, a.dtype)], 1),
    ],
)
def test_functions(in_every_form, function, dtype):
    arrays = numbers(dtype, 2), numbers(dtype, 3), numbers(np.int32, 4) > 5
    assert_like_numpy(in_every_form, function, *arrays)


def test_the_kernels_own_shuffle_is_the_plans(in_every_form):
    def shuffled(xp, position, size, key):
        size = xp.right_shift(size, 1) | 1
        return permute(xp, position % size, size, (key, scramble(xp, key)))

    assert_like_numpy(in_every_form, shuffled, *(numbers(np.uint32, seed) for seed in range(3)))


def test_what_a_tape_cannot_hold_is_refused():
    from jaxdata.host.graph.tape import Tape

    row = Tape().row
    for misuse in (lambda: row * 0.5, lambda: row + row.astype(np.uint32), lambda: bool(row)):
        with pytest.raises(TypeError):
            misuse()
