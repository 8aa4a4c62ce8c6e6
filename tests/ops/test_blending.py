import jax
import numpy as np
import pytest
from scipy import stats
from support import arrays, assert_same, source

import jaxdata as jd
from jaxdata import ops


def black_and_white(rows, height=12, width=20):
    """Rows that alternate, with their level as their class."""
    label = np.arange(rows, dtype=np.int32) % 2
    return np.tile(255 * label.astype(np.uint8)[:, None, None, None], (1, height, width, 1)), label


def numbered(rows):
    return jd.from_arrays(image=arrays(rows)["image"], label=np.arange(rows, dtype=np.int32))


def partners_in(label):
    """Each row's partner, or itself, where the class of a row is its place."""
    others = np.array(label) * (1 - np.eye(*label.shape))
    return np.where(others.any(axis=1), others.argmax(axis=1), np.arange(len(label)))


def by_place(rows):
    """An op that makes each row's label its place in the batch."""
    return ops.per_batch(lambda _, batch: {**batch, "label": jax.numpy.arange(rows)})


@pytest.mark.parametrize("make", [ops.one_hot, ops.mixup, ops.cutmix])
def test_labels_past_num_classes_are_refused_unless_a_users_op_comes_first(make):
    def halve(_, example):
        return {**example, "label": example["label"] // 2}

    device = [ops.to_float(), make(num_classes=4)]
    with pytest.raises(jd.DataError, match=r"holds 7, but \w+\(num_classes=4\) has only 4"):
        jd.Pipeline(numbered(8), batch_size=4, device=device)
    for fitting in (
        jd.Pipeline(numbered(8), batch_size=4, device=[halve, *device]),
        jd.Pipeline(numbered(8).subset(range(4)), batch_size=4, device=device),
    ):
        np.testing.assert_allclose(fitting.on_device(fitting.batch_at(0))["label"].sum(1), 1, 1e-6)


def test_smoothing_can_differ_by_source():
    data = jd.mix([source(8), source(8, seed=1)], [0.5, 0.5])
    pipeline = jd.Pipeline(data, batch_size=8, device=[ops.one_hot(10, smoothing=(0, 0.1))])
    batch = pipeline.batch_at(0)
    share = 0.1 * batch["_source"][:, None]
    found = pipeline.on_device(batch)["label"]
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, np.eye(10)[batch["label"]] * (1 - share) + share / 10, 1e-6)


def test_mixup_blends_pixels_and_labels_alike(through):
    images = arrays(4000, (2, 2, 3))["image"]
    op = ops.mixup(num_classes=2, alpha=0.8, mode="elem", probability=0.7)
    rows = np.arange(4000)
    found = through([op], images, rows % 2)
    kept = found["label"][rows, rows % 2]
    share = kept[:, None, None, None]
    assert found["image"].dtype == np.uint8
    assert abs(found["image"] - share * images - (1 - share) * images[rows ^ 1]).max() < 0.501
    assert (kept == 1).mean() == pytest.approx(0.3, abs=0.025)
    assert stats.kstest(kept[kept < 1], stats.beta(0.8, 0.8).cdf).statistic < 0.035
    np.testing.assert_allclose(kept[:4], [0.81467, 1.0, 1.0, 0.73633], atol=1e-4)


def test_cutmix_boxes_follow_timms_distribution(through):
    found = through([ops.cutmix(num_classes=2, alpha=0.5, mode="elem")], *black_and_white(8000))
    white = found["image"].mean(axis=(1, 2, 3)) / 255
    np.testing.assert_allclose(found["label"][:, 1], white, atol=1e-6)
    random = np.random.default_rng(0)
    side, area = np.sqrt(1 - random.beta(0.5, 0.5, 50_000)), 1
    for n in (12, 20):
        half, centre = (n * side).astype(int) // 2, random.integers(0, n, 50_000)
        area = area * (np.minimum(centre + half, n) - np.maximum(centre - half, 0))
    counts = (found["image"][::2] > 0).sum(axis=(1, 2, 3))
    assert stats.ks_2samp(counts, area, method="asymp").statistic < 0.03
    assert counts[:4].tolist() == [100, 64, 8, 32]


def test_uncorrected_lambda_is_the_draw(through):
    op = ops.cutmix(num_classes=2, mode="elem", correct_lambda=False)
    kept = through([op], *black_and_white(4000))["label"][::2, 0]
    assert stats.kstest(kept, "uniform").statistic < 0.04


def test_minmax_boxes_lie_inside_and_are_always_corrected(through):
    op = ops.cutmix(num_classes=2, minmax=(0.25, 0.75), mode="elem", correct_lambda=False)
    found = through([op], *black_and_white(2000))
    box = found["image"][::2] > 0
    assert set(box.any(axis=2).sum(axis=1).ravel()) == set(range(3, 9))
    assert set(box.any(axis=1).sum(axis=1).ravel()) == set(range(5, 15))
    assert box[:, 0].any()
    assert not box[:, -1].any()
    np.testing.assert_allclose(found["label"][::2, 1], box.mean(axis=(1, 2, 3)), atol=1e-6)


def test_switch_probability(through):
    op = ops.mixup(num_classes=2, cutmix_alpha=1, switch_probability=0.2, mode="elem")
    found = through([ops.to_float(), op], *black_and_white(4000))
    assert np.isin(found["image"][:, 0, 0, 0], (0, 1)).mean() == pytest.approx(0.2, abs=0.02)
    np.testing.assert_allclose(found["label"][:, 1], found["image"].mean((1, 2, 3)), atol=1e-5)


@pytest.mark.parametrize(("mode", "distinct"), [("batch", 1), ("pair", 8), ("elem", 16)])
def test_modes_share_draws_on_one_device_and_on_four(mode, distinct):
    op = ops.mixup(num_classes=16, mode=mode, cutmix_alpha=1, correct_lambda=False, group=4)
    pipeline = jd.Pipeline(numbered(16), batch_size=16, shuffle=False, device=[op])
    on_four, seen = jax.pmap(pipeline.on_device), set()
    for step in range(6):
        batch = pipeline.batch_at(step)
        whole = jax.device_get(pipeline.on_device(batch))
        split = on_four(jax.tree.map(lambda x: x.reshape(4, 4, *x.shape[1:]), batch))
        assert_same(jax.tree.map(lambda x: np.array(x).reshape(16, *x.shape[2:]), split), whole)
        kept = whole["label"].diagonal()
        other = partners_in(whole["label"])
        np.testing.assert_allclose(whole["label"][np.arange(16), other], 1 - kept)
        assert len(set(kept)) == distinct
        assert mode == "elem" or (kept == kept[other]).all()
        seen |= set(kept)
    assert len(seen) == 6 * distinct


@pytest.mark.parametrize("repeat", [(1, 1), (2, 1), (3, 2)])
def test_every_row_meets_another_example_under_repeats(repeat):
    second = jd.from_arrays(image=arrays(50)["image"], label=np.arange(50, 100, dtype=np.int32))
    data = jd.mix([numbered(50), second], [0.5, 0.5])
    device = [ops.mixup(num_classes=100, alpha=8)]
    pipeline = jd.Pipeline(data, batch_size=48, repeat=repeat, shuffle=False, device=device)
    assert ((pipeline.on_device(pipeline.batch_at(0))["label"] > 0).sum(axis=1) == 2).all()


@pytest.mark.parametrize("repeat", [1, (2, 1)])
def test_real_rows_meet_in_a_mix_with_a_large_group(repeat):
    data = jd.mix([source(500), source(500, seed=1)], [0.3, 0.7])
    device = [by_place(160), ops.cutmix(num_classes=160, minmax=(0.4, 0.6), group=16)]
    pipeline = jd.Pipeline(data, batch_size=160, repeat=repeat, device=device)
    rows, met, seen = np.arange(160), [], []
    for step in range(30):
        batch = pipeline.batch_at(step)
        other = partners_in(pipeline.on_device(batch)["label"])
        example, real = 2 * batch["_index"] + batch["_source"], batch["_source"] == 0
        assert (other[other] == rows).all() and (other // 16 == rows // 16).all()
        assert (example[other] != example).all()
        met.append(real[other][real].mean())
        seen += map(tuple, other.reshape(10, 16) % 16)
    assert 0.17 < np.mean(met) < 0.33
    assert len(set(seen)) > 290


@pytest.mark.parametrize(
    ("sizes", "weights", "repeat", "epochs"),
    [((1, 9), (0.75, 0.25), 1, None), ((2, 3), (0.5, 0.5), (3, 1), None)]
    + [((rows, 9), (0.5, 0.5), (2, 1), 1) for rows in (1, 3)],
)
def test_no_group_could_make_more_pairs(sizes, weights, repeat, epochs):
    data = jd.mix([source(rows) for rows in sizes], weights)
    device = [by_place(24), ops.mixup(num_classes=24, alpha=8, group=12)]
    pipeline = jd.Pipeline(data, batch_size=24, repeat=repeat, epochs=epochs, device=device)
    for step in range(epochs or 10):
        batch = pipeline.batch_at(step)
        mask, example = batch["_mask"], 2 * batch["_index"] + batch["_source"]
        other = np.where(mask, partners_in(pipeline.on_device(batch)["label"]), np.arange(24))
        paired = other != np.arange(24)
        assert mask[other][paired].all() and (example[other] != example)[paired].all()
        for group in slice(12), slice(12, 24):
            copies = np.unique(example[group][mask[group]], return_counts=True)[1]
            most = min(copies.sum() // 2, copies.sum() - copies.max(initial=0))
            assert paired[group].sum() == 2 * most


def test_an_example_never_meets_itself(through):
    device = [ops.cutout(3), ops.mixup(num_classes=2)]
    image = arrays(1)["image"]
    expected = through(device[:1], image, batch_size=8)["image"]
    np.testing.assert_array_equal(through(device, image, batch_size=8)["image"], expected)


def test_padding_is_never_mixed_in(through):
    images = arrays(5)["image"]
    op = ops.mixup(num_classes=5, alpha=8, group=8)
    found = through([op], images, batch_size=8, epochs=1)
    alone = (found["label"][:5] > 0).sum(axis=1) == 1
    assert alone.sum() == 1
    np.testing.assert_array_equal(found["image"][:5][alone], images[alone])
    assert not found["image"][5:].any()


def test_labels_may_be_one_hot_already(through):
    images = arrays(4)["image"]
    direct = through([ops.flip(), ops.cutmix(num_classes=4, smoothing=0.1)], images)
    encoded = through([ops.one_hot(4, smoothing=0.1), ops.cutmix(num_classes=4)], images)
    np.testing.assert_allclose(direct["label"], encoded["label"], atol=1e-6)
    assert direct["label"].min() == pytest.approx(0.025)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [ops.mixup(num_classes=10, mode="half")], "Use mode='elem'"),
        (lambda: [ops.mixup(num_classes=10, alpha=0)], "both 0"),
        (lambda: [ops.cutmix(num_classes=10, alpha=0)], "ops.cutmix: alpha must be"),
        (lambda: [ops.cutmix(num_classes=10, minmax=(0.8, 0.2))], r"minmax must be \(least"),
        (lambda: [ops.cutmix(num_classes=10, group=5)], "must be even"),
        (lambda: [ops.cutmix(num_classes=10, group=2)], "Use group=4 or more"),
        (lambda: [ops.cutmix(num_classes=10, group=8)], "groups of 8 rows"),
        (lambda: [ops.one_hot(10, smoothing=(0, 0.1))], "2 entries for 1 source"),
        (lambda: [ops.one_hot(10), ops.one_hot(10)], "only once"),
        (lambda: [ops.one_hot(10), ops.mixup(num_classes=12)], r"float32\[10\].*num_classes=12"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ValueError, match=message):
        jd.Pipeline(source(12), batch_size=12, repeat=2, device=make())
