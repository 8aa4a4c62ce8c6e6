"""What the policies draw. `test_layer.py` checks what each drawn op does."""

import collections

import jax
import numpy as np
import pytest
from PIL import Image, ImageOps
from scipy import stats

from jaxdata import ops
from jaxdata.ops import policies, transforms
from jaxdata.ops.base import JAX
from jaxdata.plan.backend import NUMPY
from jaxdata.plan.draws import Draws, row_keys

ROWS = 20_000
KEYS = row_keys(NUMPY, 0, np.zeros(1, np.uint32), np.arange(ROWS, dtype=np.uint32))


@pytest.fixture
def drawn(monkeypatch):
    """The names (or "" for none) and the other choices that an op hands to its layers."""

    def run(op):
        seen = {}

        def record(xp, names, choice, *rest):
            flat = jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), choice)
            seen.update(names=np.array([*names, ""]), choice=flat)
            return transforms.instructions(xp, names, choice, *rest)

        def choices(key):
            op.kernel.instructions(Draws(JAX, key), 1, 1)
            return seen["choice"]

        monkeypatch.setattr(policies, "instructions", record)
        choice = jax.device_get(jax.jit(choices)(KEYS))
        return seen["names"][choice.op], choice

    return run


def shares(names):
    return {name: n / names.size for name, n in collections.Counter(names.ravel()).items()}


def test_rand_augment_defaults(drawn):
    names, choice = drawn(ops.rand_augment())
    expected = "AutoContrast Equalize Invert Rotate Posterize Solarize SolarizeAdd Color Contrast"
    expected += " Brightness Sharpness ShearX ShearY TranslateXRel TranslateYRel"
    assert names.shape == (ROWS, 2)
    assert shares(names[names != ""]) == pytest.approx(
        dict.fromkeys(expected.split(), 1 / 15), abs=0.007
    )
    assert shares((names != "").sum(axis=1)) == pytest.approx({0: 0.25, 1: 0.5, 2: 0.25}, abs=0.015)
    assert (choice.magnitude == 10).all()
    assert shares(choice.sign) == pytest.approx({-1: 0.5, 1: 0.5}, abs=0.01)
    assert not choice.cubic.any()
    assert names[:3].tolist() == [["", "Invert"], ["SolarizeAdd", "TranslateXRel"], ["Color", ""]]


def test_rand_augment_keys(drawn):
    names, choice = drawn(ops.rand_augment("rand-m9-n3-p1-mstd0.5-inc1", interpolation="random"))
    assert names.shape == (ROWS, 3)
    assert sum(name.endswith("Increasing") for name in shares(names)) == 6
    assert (names[:, 0] == names[:, 1]).mean() == pytest.approx(1 / 15, abs=0.007)
    assert choice.magnitude.max() == 10
    quartiles = np.quantile(choice.magnitude, [0.25, 0.5, 0.75])
    np.testing.assert_allclose(quartiles, stats.norm(9, 0.5).ppf([0.25, 0.5, 0.75]), atol=0.02)
    assert choice.cubic.mean() == pytest.approx(0.5, abs=0.01)


def test_large_noise_means_uniform_and_mmax_lifts_the_cap(drawn):
    names, choice = drawn(ops.rand_augment("rand-m20-mstd101-mmax15-t3a-p1"))
    assert set(shares(names)) == {"SolarizeIncreasing", "Desaturate", "GaussianBlur"}
    quantiles = np.quantile(choice.magnitude, [0.1, 0.5, 0.8])
    np.testing.assert_allclose(quantiles, [2, 10, 15], atol=0.2)


@pytest.mark.parametrize(
    ("key", "count", "total", "weights"),
    [
        ("tweights", 15, 10.1, {"Rotate": 3, "ShearY": 2, "AutoContrast": 0.25, "Invert": 0.05}),
        ("t3aw", 14, 33, {"SolarizeIncreasing": 6, "Rotate": 3, "ShearX": 2, "Equalize": 1}),
    ],
)
def test_weighted_sets_draw_no_op_twice(drawn, key, count, total, weights):
    names, _ = drawn(ops.rand_augment(f"rand-{key}-p1"))
    first = shares(names[:, 0])
    assert len(first) == count
    assert {name: first[name] for name in weights} == pytest.approx(
        {name: weight / total for name, weight in weights.items()}, abs=0.01
    )
    assert (names[:, 0] != names[:, 1]).all()


def test_auto_augment_follows_its_sub_policies(drawn):
    names, choice = drawn(ops.auto_augment())
    pairs = shares(np.array(["+".join(row) for row in names]))
    assert pairs["Color+Contrast"] == pytest.approx(2 * 0.6 / 25, abs=0.005)
    assert pairs["+Contrast"] == pytest.approx(2 * 0.4 / 25, abs=0.005)
    assert pairs["PosterizeOriginal+Rotate"] == pytest.approx(0.4 * 0.6 / 25, abs=0.003)
    assert set(choice.magnitude[names == "Contrast"]) == {8}
    assert names[:3].tolist() == [["", ""], ["ShearX", "Equalize"], ["Color", ""]]


def test_auto_augment_variants(drawn):
    names, choice = drawn(ops.auto_augment("v0r-mstd0.5"))
    assert {name for name in shares(names) if "Posterize" in name} == {"PosterizeIncreasing"}
    assert choice.magnitude[names == "Equalize"].max() == 10
    assert choice.magnitude[names == "ShearX"].mean() == pytest.approx(9, abs=0.15)
    names, choice = drawn(ops.auto_augment("3a"))
    thirds = dict.fromkeys(["Solarize", "Desaturate", "GaussianBlurRand"], 1 / 3)
    assert shares(names) == pytest.approx(thirds, abs=0.012)


def test_augmix_draws(drawn):
    names, choice = drawn(ops.augmix())
    assert names.shape == (3 * ROWS, 3)
    assert shares((names != "").sum(axis=1)) == pytest.approx({1: 1 / 3, 2: 1 / 3, 3: 1 / 3}, 0.03)
    assert list(shares(names[names != ""]).values()) == pytest.approx([1 / 13] * 13, abs=0.004)
    assert stats.kstest(choice.magnitude.ravel(), stats.uniform(0, 3).cdf).statistic < 0.01
    assert names[0].tolist() == ["AutoContrast", "Equalize", "ShearX"]
    names, choice = drawn(ops.augmix("augmix-m5-w4-d2-mstd0"))
    assert names.shape == (4 * ROWS, 2)
    assert (names != "").all()
    assert (choice.magnitude == 5).all()


@pytest.mark.parametrize("config", ["augmix-a2", "augmix-a2-b1"])
def test_augmix_weighs_a_chain_by_dirichlet_times_beta(through, monkeypatch, unshared, config):
    def light_one_channel(image, *_):
        return np.tile(255 * np.eye(3, dtype=np.uint8), (ROWS, 1)).reshape(image.shape)

    monkeypatch.setattr(policies, "apply_layers", light_one_channel)
    found = through([ops.augmix(config)], np.zeros((ROWS, 1, 1, 3), np.uint8))["image"][:, 0, 0]
    random = np.random.default_rng(0)
    expected = 255 * random.dirichlet([2] * 3, 50_000)[:, 0] * random.beta(2, 2, 50_000)
    points = [0.1, 0.5, 0.9]
    for channel in found.T:
        np.testing.assert_allclose(
            np.quantile(channel, points), np.quantile(expected, points), atol=3
        )


def test_layers_run_in_order(through, photos, monkeypatch):
    steps = (("Solarize", 1.0, 3), ("Rotate", 0.0, 9), ("Equalize", 1.0, 0))
    monkeypatch.setitem(policies.transforms.POLICIES, "v0", (steps,))
    expected = [ImageOps.equalize(ImageOps.solarize(Image.fromarray(x), 76)) for x in photos]
    np.testing.assert_array_equal(through([ops.auto_augment("v0")], photos)["image"], expected)


def test_every_listed_op_has_a_kernel():
    tables = policies.transforms
    listed = {op for policy in tables.POLICIES.values() for steps in policy for op, _, _ in steps}
    listed = listed.union(tables.RAND, tables.AUGMIX, *tables.NAMED_SETS.values())
    assert listed == {*transforms.WARPS, *transforms.TF_WARPS, *transforms.CODES}


@pytest.mark.parametrize(
    ("make", "config", "message"),
    [
        (ops.rand_augment, "rand-m9-mstdinf", "section 'mstdinf'"),
        (ops.rand_augment, "rand-w0", "the keys are m, n, p"),
        (ops.rand_augment, "rand-", "section ''"),
        (ops.rand_augment, "random", "must be one of 'rand'"),
        (ops.rand_augment, "rand-m9-m8", "sets m twice"),
        (ops.rand_augment, "rand-m9.5", "m must be a whole number"),
        (ops.rand_augment, "rand-p2", "p must be from 0 to 1"),
        (ops.rand_augment, "rand-inc0", "timm reads as on"),
        (ops.rand_augment, "rand-tall", "t must be one of"),
        (ops.rand_augment, "rand-t3aw-n15", "n is at most 14"),
        (ops.rand_augment, "v0", "Use ops.auto_augment"),
        (ops.auto_augment, "v1", "found 'v1'"),
        (ops.auto_augment, "v0-m9", "the keys are mstd"),
        (ops.augmix, "augmix-w0", "w must be from 1"),
        (ops.augmix, "augmix-a0", "a must be from"),
        (ops.augmix, None, "must be a string"),
    ],
)
def test_a_wrong_string_is_an_error(make, config, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make(config)


@pytest.mark.parametrize(
    ("device", "channels", "message"),
    [
        ([ops.to_float(), ops.rand_augment()], 3, r"rand_augment\(\).*before to_float"),
        ([ops.augmix(fill=(1, 2, 3))], 1, "fill has 3 values for 1"),
        ([ops.auto_augment()], 4, "grey or RGB"),
    ],
)
def test_images_that_do_not_fit_are_refused(through, device, channels, message):
    with pytest.raises(ValueError, match=message):
        through(device, np.zeros((2, 8, 8, channels), np.uint8))


def test_the_cifar_policy_has_torchvisions_strengths():
    """The numbers are those of `torchvision.transforms.AutoAugment` for the table's bins."""
    policy = policies.transforms.POLICIES["cifar10"]
    assert len(policy) == 25

    def values(sub_policy, step):
        name, _, magnitude = policy[sub_policy][step]
        choice = transforms.Picks(np.zeros(1, int), *np.float32([[magnitude], [1], *[[0]] * 4]))
        style = transforms.Style("nearest", (0,))
        return transforms.instructions(NUMPY, [name], choice, style, (32, 32))[0, 1:]

    assert values(0, 1)[0] == pytest.approx(1.6)  # Contrast, bin 6.
    assert values(5, 1)[0] == 5  # Posterize, bin 7.
    assert values(3, 0)[3] == pytest.approx(0.3 * 8 / 9)  # ShearY, bin 8.
    assert [values(*at)[1] for at in ((14, 0), (18, 1), (20, 0), (22, 1))] == [199, 29, 114, 170]
