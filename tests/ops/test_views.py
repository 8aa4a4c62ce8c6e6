import jax
import numpy as np
import pytest
from support import arrays, source

import jaxdata as jd
from jaxdata import ops
from jaxdata.ops import transforms

IMAGES = arrays(8, (12, 16, 3))["image"]
SAME_VIEWS = ops.aug_splits(3, [])


def differ(a, b):
    return (a != b).any(axis=(-3, -2, -1))


def test_view_0_is_clean_and_the_others_draw_their_own(through):
    inner = [ops.pad_crop(4), lambda key, x: {**x, "image": 255 - x["image"]}, ops.cutout(3)]
    found = through([ops.aug_splits(3, inner)], IMAGES)
    views = found["image"]
    assert views.shape == (8, 3, 12, 16, 3)
    assert found["label"].tolist() == list(range(8))
    np.testing.assert_array_equal(views[:, 0], IMAGES)
    for a, b in ((0, 1), (0, 2), (1, 2)):
        assert differ(views[:, a], views[:, b]).all()


@pytest.mark.parametrize(
    "later",
    [
        [ops.cutout(4), ops.cutout(4)],
        [ops.color_jitter(0.4, 0.4)],
        [ops.rand_augment("rand-m5-mstd1-p1-n3-t3a")],
        [ops.to_float(), ops.blur(sigma=(1, 2), kernel_size=3), ops.standardize()],
        [ops.to_float(), ops.random_erasing(probability=1)],
    ],
    ids=str,
)
def test_later_ops_draw_for_each_view(through, later):
    views = through([SAME_VIEWS, *later], IMAGES)["image"]
    assert views.shape == (8, 3, 12, 16, 3)
    assert differ(views[:, 0], views[:, 1]).all()
    assert differ(views[:, 1], views[:, 2]).all()


def test_split_erasing_spares_the_clean_view(through):
    device = [SAME_VIEWS, ops.to_float(), ops.random_erasing(probability=1, split=True)]
    erased = (through(device, IMAGES)["image"] == 0).any(axis=(2, 3, 4))
    assert erased.tolist() == [[False, True, True]] * 8


def test_views_are_mixed_alike_since_they_share_a_label(through):
    op = ops.mixup(num_classes=8, cutmix_alpha=1, mode="elem")
    views = through([SAME_VIEWS, op], IMAGES)["image"]
    assert differ(views[:, 0], IMAGES).any()
    np.testing.assert_array_equal(views[:, 0], views[:, 2])


def test_a_whole_recipe_is_the_same_on_one_device_and_on_four(monkeypatch, unshared):
    # One op for each kernel compiles in a fraction of the time.
    monkeypatch.setattr(transforms, "AUGMIX", ("Rotate", "Equalize", "ContrastIncreasing"))
    device = [
        ops.aug_splits(3, [ops.augmix("augmix-w2")]),
        ops.to_float(),
        ops.random_erasing(probability=1, split=True),
    ]
    pipeline = jd.Pipeline(source(8, (12, 16, 1)), batch_size=8, device=device)
    batch = pipeline.batch_at(3)
    whole = np.array(pipeline.on_device(batch)["image"])
    split = jax.pmap(pipeline.on_device)(
        jax.tree.map(lambda x: x.reshape(4, 2, *x.shape[1:]), batch)
    )
    np.testing.assert_allclose(np.array(split["image"]).reshape(whole.shape), whole, atol=1e-6)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [ops.aug_splits(1, [])], "count must be from 2"),
        (lambda: [SAME_VIEWS, SAME_VIEWS], "Split only once"),
        (lambda: [ops.aug_splits(2, [ops.to_float()])], r"from uint8\[8, 8, 3\] into float32"),
        (lambda: [ops.aug_splits(2, [ops.center_crop(4)])], r"into uint8\[4, 4, 3\]"),
        (lambda: [ops.aug_splits(2, [ops.mixup(num_classes=10)])], "Put it after aug_splits"),
        (lambda: [ops.aug_splits(2, [ops.tensorflow(print)])], "runs in TensorFlow"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ValueError, match=message):
        jd.Pipeline(source(4), batch_size=4, device=make())
