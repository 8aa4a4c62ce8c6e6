import hashlib
import itertools

import numpy as np
import pytest

from jaxdata.plan import layout


def test_quotas_are_the_best_that_whole_groups_allow():
    random = np.random.default_rng(0)
    for _ in range(100):
        weights, repeats = random.dirichlet([8, 8, 8]), [*random.integers(1, 5, 2).tolist(), 1]
        size = int(random.integers(30, 60))
        firsts = itertools.product(*(range(r, size, r) for r in repeats[:2]))
        options = np.array([(a, b, size - a - b) for a, b in firsts if a + b < size])
        best = ((options - weights * size) ** 2).sum(axis=1).min()
        found = np.array(layout.quotas(weights, repeats, size))
        assert found.sum() == size and not (found % repeats).any()
        assert ((found - weights * size) ** 2).sum() == pytest.approx(best)


@pytest.mark.parametrize("sources", [2, 3, 5])
@pytest.mark.parametrize("most", [1, 2, 4])
def test_each_device_is_near_its_share(sources, most):
    random = np.random.default_rng(sources)
    for size in (60, 96, 256, 768, 1000, 1024) * 2:
        repeats = [most, *random.integers(1, most + 1, sources - 2).tolist(), 1]
        counts = layout.quotas(random.dirichlet([5] * sources), repeats, size)
        source, rank = layout.arrange(counts, repeats)
        for place, (count, repeat) in enumerate(zip(counts, repeats, strict=True)):
            assert (
                rank[source == place].tolist() == np.repeat(range(count // repeat), repeat).tolist()
            )
            assert (np.diff(np.flatnonzero(source == place).reshape(-1, repeat)) == 1).all()
            for devices in range(2, 513):
                if size % devices == 0:
                    held = (source == place).reshape(devices, -1).sum(axis=1)
                    assert np.abs(held * devices - count).max() <= most * devices


def test_a_search_that_gives_up_leaves_slices_within_two_rows(monkeypatch):
    monkeypatch.setattr("jaxdata.plan.layout._MOST_SWAPS", 0)
    counts = (374, 610, 321, 231)
    source, _ = layout.arrange(counts, [1] * 4)
    held = [np.eye(4)[source].reshape(n, -1, 4).sum(axis=1) - np.divide(counts, n) for n in (8, 96)]
    assert 1 < np.abs(np.concatenate(held)).max() < 2


@pytest.mark.parametrize(
    ("sources", "size", "most", "digest"),
    [
        (30, 10_000, 1, "4db03905098686e4"),
        (6, 1000, 1, "b3d416d43f132ec0"),
        (5, 768, 4, "9a62494f8a2aa9ca"),
        (12, 360, 2, "03a06b8a16cebb82"),
    ],
)
def test_the_search_finds_the_order_of_release_530fd30(sources, size, most, digest):
    repeats, weights = [1 + n % most for n in range(sources)], np.arange(sources) + sources / 3
    slots = layout.arrange(layout.quotas(weights / weights.sum(), repeats, size), repeats)
    assert hashlib.sha256(np.array(slots, "<i4").tobytes()).hexdigest()[:16] == digest
