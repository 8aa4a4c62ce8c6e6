"""What single ops do to masks and boxes, and what a pipeline refuses."""

import dataclasses
import pickle
from fractions import Fraction

import jax
import numpy as np
import pytest
from annotation_support import random_boxes, run
from PIL import Image
from support import arrays

import jaxdata as jd
from jaxdata import ops
from jaxdata.ops.moving_masks import through_resize

BOTH = {"masks": ["mask"], "boxes": ["boxes"]}


def annotated(rows=4, **changes):
    random = np.random.default_rng(0)
    fields = {
        "image": arrays(rows, (8, 10, 3))["image"],
        "mask": random.integers(0, 200, (rows, 8, 10), np.uint8),
        "boxes": random_boxes(random, rows, 3) / 2 + 0.25,
    }
    return jd.from_arrays(**fields | changes)


def test_cutmix_pastes_masks_and_keeps_what_is_in_sight_of_both_rows_boxes():
    rows, random = 32, np.random.default_rng(0)
    corners = np.sort(random.integers(0, (13, 17), (rows, 6, 2, 2)), axis=2).reshape(rows, 6, 4)
    number = np.broadcast_to(np.arange(rows, dtype=np.uint8)[:, None, None], (rows, 12, 16))
    kinds = np.arange(rows * 6).reshape(rows, 6)
    data = jd.from_arrays(
        image=number[..., None], mask=number, boxes=corners / (12, 16, 12, 16), kinds=kinds
    )
    cutmix = ops.cutmix(mode="elem", probability=0.8, box_fields=["kinds"])
    batch = run("device", data, [cutmix], **BOTH)
    np.testing.assert_array_equal(batch["mask"], batch["image"][..., 0], strict=True)
    assert batch["boxes"].shape == (rows, 12, 4) and (batch["kinds"][:, :6] == kinds).all()
    wanted = np.zeros((rows, 12, 4))
    for (row, place), kind in np.ndenumerate(batch["kinds"]):
        top, left, bottom, right = corners.reshape(-1, 4)[kind]
        seen = np.argwhere(batch["image"][row, top:bottom, left:right, 0] == kind // 6)
        if len(seen):
            wanted[row, place] = np.add([*seen.min(0), *seen.max(0) + 1], (top, left) * 2)
    np.testing.assert_allclose(batch["boxes"] * (12, 16, 12, 16), wanted, atol=1e-4)
    np.testing.assert_array_equal(batch["boxes_valid"], wanted.any(axis=-1))
    trimmed = batch["boxes_valid"][:, :6] & (wanted[:, :6] != corners).any(axis=-1)
    assert trimmed.any() and batch["boxes_valid"][:, 6:].any()


def test_a_reflected_border_mirrors_the_mask_and_shifts_the_boxes():
    data = annotated()
    data = data.with_fields(mask=data["image"][..., :1])
    batch = run("device", data, [ops.pad(2, mode="reflect")], **BOTH)
    np.testing.assert_array_equal(batch["mask"], batch["image"][..., :1], strict=True)
    wanted = (data["boxes"] * (8, 10, 8, 10) + 2) * batch["boxes_valid"][..., None]
    np.testing.assert_allclose(batch["boxes"] * (12, 14, 12, 14), wanted, atol=1e-5)
    batch = run("device", data, [ops.pad_crop(3, mode="reflect")], **BOTH)
    np.testing.assert_array_equal(batch["mask"], batch["image"][..., :1])


def test_colours_erasing_and_ops_on_other_fields_leave_them_alone():
    data = annotated(other=arrays(4)["image"])
    listed = [
        ops.on("other", ops.flip(probability=1), ops.resize(3)),
        ops.aug_splits(2, [ops.cutout(4)]),
        ops.to_float(),
        ops.grayscale(),
        ops.random_erasing(probability=1),
    ]
    batch = run("device", data, listed, **BOTH)
    np.testing.assert_array_equal(batch["mask"], data["mask"])
    np.testing.assert_array_equal(batch["boxes"], data["boxes"])


def test_only_moves_them_in_the_rows_of_its_source():
    data, flip = annotated(), ops.only(1, ops.flip(probability=1))
    pipeline = jd.Pipeline(jd.mix([data, data], [1, 1]), batch_size=8, device=[flip], **BOTH)
    batch = pipeline.on_device(pipeline.batch_at(0))
    for row, (index, flipped) in enumerate(zip(batch["_index"], batch["_source"], strict=True)):
        mask, boxes = data["mask"][index], data["boxes"][index]
        np.testing.assert_array_equal(batch["mask"][row], mask[:, ::-1] if flipped else mask)
        np.testing.assert_allclose(
            batch["boxes"][row, :, 1], 1 - boxes[:, 3] if flipped else boxes[:, 1], atol=1e-6
        )


def test_batch_at_clips_and_marks_boxes_that_no_op_moves():
    boxes = [[[-0.1, 0.2, 1.1, 0.4], [1.1, 0, 1.2, 1], [-1, -1, -1, -1]]]
    batch = jd.Pipeline(annotated(1, boxes=boxes), batch_size=1, **BOTH).batch_at(0)
    np.testing.assert_allclose(batch["boxes"][0], [[0, 0.2, 1, 0.4], [0] * 4, [0] * 4])
    assert batch["boxes_valid"].tolist() == [[True, False, False]]


def test_a_mask_is_resized_exactly_where_products_pass_32_bits():
    axes = [(0, 8191, 2**27 - 1, 2**26), (5, 8000, 99_999_989, 99_999_940), (0, 8192, 3, -9)]
    table = np.int32([(0, 1, 1, 0, *axis, 0) for axis in axes])
    masks = np.broadcast_to(np.arange(8192, dtype=np.int32), (3, 1, 8192))
    found = jax.jit(lambda x, table: through_resize(x, -1, table, (1, 64)))(masks, table)
    for line, (start, length, scaled, offset) in zip(found[:, 0].tolist(), axes, strict=True):
        shares = [Fraction(2 * place + 1, 2 * scaled) for place in range(offset, offset + 64)]
        assert line == [start + int(x * length) if 0 < x < 1 else -1 for x in shares]


def halved(key, example):
    return {**example, "image": example["image"][::2]}


@pytest.mark.parametrize(
    "listed, message",
    [
        ([ops.mixup(num_classes=2)], r"mixup.*'mask' and 'boxes' cannot follow.*Use ops.cutmix"),
        ([ops.augmix("augmix-w1-d1")], r"augmix.*cannot follow.*Use ops.rand_augment"),
        ([ops.aug_splits(2, [ops.flip()])], r"aug_splits.*flip\(\) moves each view.*before"),
        ([ops.aug_splits(2, []), ops.rand_augment()], r"rand_augment.*warps each view.*before"),
        ([ops.on("mask", ops.flip())], r"flip\(\) on 'mask' would move 'mask' apart"),
        ([halved, ops.flip()], r"flip\(\): the mask 'mask' is \[8, 10\], but the image is \[4, 10"),
        ([ops.cutmix()], "has labels.*Give num_classes"),
        ([ops.cutmix(num_classes=2, box_fields=["label"])], "box_fields has 'label'"),
    ],
)
def test_an_op_that_cannot_carry_them_is_refused(listed, message):
    with pytest.raises(ValueError, match=message):
        jd.Pipeline(annotated(label=[0] * 4), batch_size=4, device=listed, **BOTH)


def with_box(box, ragged):
    rows = [np.zeros((row % 3 if ragged else 2, 4), np.float32) for row in range(4)]
    rows[2][1] = box
    return annotated(boxes=rows)


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize(
    "box, message",
    [
        ((1, 2, 6, 9), r"\(1, 2, 6, 9\), but boxes go from 0 to 1.*divide"),
        ((0.5, 0.1, 0.2, 0.3), "corners are swapped"),
        ((0.1, 0.1, np.nan, 0.3), "not a number"),
    ],
)
def test_a_bad_box_is_refused_with_its_row(box, message, ragged):
    data, options = with_box(box, ragged), {"host": [ops.pad_to("boxes", 2)], **BOTH}
    with pytest.raises(jd.DataError, match=f"row 1: 'boxes' has the box .*{message}"):
        jd.Pipeline(data.subset([3, 2, 1]), batch_size=1, **options)
    jd.Pipeline(data.subset([0, 1, 3]), batch_size=1, **options)


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"mask": np.zeros((4, 10, 8), "u1")}, "row 0: the mask 'mask' is 10x8.* is 8x10.*nearest"),
        ({"mask": np.zeros((4, 8, 10, 3), "u1")}, "in colour.*Map each colour"),
        ({"mask": np.zeros((4, 8, 10), "f4")}, "Convert its class ids"),
        ({"mask": np.zeros((4, 80), "u1")}, r"as \[H, W\] or"),
        ({"mask": [np.zeros((n + 1, 10), "u1") for n in range(4)]}, "jd.from_files"),
        ({"boxes": np.ones((4, 3, 4), "i4")}, "Divide pixels"),
        ({"boxes": np.ones((4, 4), "f4")}, "also for one box"),
        ({"boxes": [np.zeros((n, 4), "f4") for n in range(4)]}, r"ops.pad_to\('boxes'"),
        ({"boxes_valid": np.ones((4, 3), bool)}, "which boxes= would replace"),
    ],
)
def test_a_field_that_does_not_fit_is_refused(fields, message):
    with pytest.raises(jd.DataError, match=message):
        jd.Pipeline(annotated(**fields), batch_size=4, **BOTH)


def test_a_mask_of_another_size_is_refused_with_the_file(tmp_path):
    paths = [tmp_path / f"{n}.png" for n in range(3)]
    for path, width in zip(paths, (10, 11, 10), strict=True):
        Image.new("RGB", (width, 8)).save(path)
    data = jd.from_files(paths, mask=np.zeros((3, 8, 10), np.uint8))
    with pytest.raises(jd.DataError, match=r"row 1 \(.*1\.png\): .* 8x10 pixels.* is 8x11"):
        jd.Pipeline(data, batch_size=1, host=[ops.resize(4)], masks=["mask"])


@pytest.mark.parametrize(
    "options, message",
    [
        ({"masks": "mask"}, "must be a list of field names"),
        ({"masks": ["image"]}, "cannot have 'image'"),
        ({"masks": ["mask"], "boxes": ["mask"]}, "'mask' twice"),
        ({"masks": ["segments"]}, "need the field 'segments'"),
        ({"masks": {"mask": 0.5}}, "must be a whole number"),
        ({"masks": {"mask": -1}}, "uint8, which cannot hold its fill"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jd.Pipeline(annotated(), batch_size=4, **options)


def test_they_are_part_of_the_state_and_survive_pickling():
    plain = jd.Pipeline(annotated(), batch_size=4)
    masked = dataclasses.replace(plain, masks=["mask"])
    state = masked.state_at(3)
    assert pickle.loads(pickle.dumps(masked)).state_at(state) == state
    assert dataclasses.replace(plain, masks={"mask": 255}).state_at(state) == state
    for options in ({}, {"masks": {"mask": 0}}, BOTH):
        with pytest.raises(ValueError, match="different pipeline"):
            dataclasses.replace(plain, **options).state_at(state)
