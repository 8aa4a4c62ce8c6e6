"""Masks and boxes follow their image through any list of ops, wherever those run."""

import os
import tarfile

import numpy as np
import pytest
from annotation_support import PLACES, UNSURE, expected, random_boxes, run
from PIL import Image
from support import needs_tensorflow

import jaxdata as jd
from jaxdata import ops
from jaxdata.ops import transforms

ROWS = 12
LISTS = int(os.environ.get("JAXDATA_OP_LISTS", "2"))


def random_resize(random, size):
    return random.choice(
        [
            ops.resize(size, interpolation="bicubic"),
            ops.random_resized_crop(size),
            ops.resize_center_crop(size, 0.7, mode=random.choice(["center", "border"]), trim=1),
            ops.scale_jitter(size, scale=(0.4, 2)),
            ops.resize_pad(size, size_field=None),
            ops.adm_center_crop(size[0]),
        ]
    )


def random_ops(random, size, warps):
    """A few ops that fit one another, with a policy among them if it `warps`."""
    chosen = []
    for kind in random.permutation(["window", "window", "resize", "policy" if warps else "any"]):
        kind = random.choice(["window", "resize", "colour"]) if kind == "any" else kind
        border, crop = (
            int(random.integers(1, 6)),
            tuple(n - int(random.integers(n / 3)) for n in size),
        )
        if kind == "window":
            options = [
                (ops.flip(), size),
                (ops.vertical_flip(), size),
                (ops.pad_crop(border), size),
                (ops.pad(border), tuple(n + 2 * border for n in size)),
                (ops.random_crop(crop), crop),
                (ops.center_crop(crop), crop),
            ]
            op, size = options[random.integers(len(options))]
        elif kind == "resize":
            op = random_resize(random, random.integers(12, 40, 2).tolist())
            size = op.kernel.size
        elif kind == "colour":
            op = random.choice([ops.cutout(5), ops.solarize()])
        else:
            op = ops.rand_augment("rand-n2-p0.9-m7-mstd2", interpolation="nearest")
        chosen.append(op)
    return chosen


def assert_as_reference(batch, listed, masks, fill, boxes):
    sure = []
    for row, key in enumerate(batch["_key"]):
        padded = np.pad(boxes[row], [(0, 5 - len(boxes[row])), (0, 0)])
        plain = masks[row].reshape(masks[row].shape[:2])
        mask, corners = expected(listed, 1, key, plain, fill, padded)
        assert batch["mask"][row].shape == mask.shape + masks[row].shape[2:]
        sure.append(mask != UNSURE)
        found = batch["mask"][row].reshape(mask.shape)
        np.testing.assert_array_equal(found[sure[-1]], mask[sure[-1]], str(listed))
        np.testing.assert_allclose(batch["boxes"][row], corners, atol=2e-5, err_msg=str(listed))
        np.testing.assert_array_equal(batch["boxes_valid"][row], corners.any(axis=1), strict=True)
    assert np.mean(sure) > 0.8 and batch["boxes_valid"].any()
    assert (batch["mask"].dtype, batch["boxes"].dtype) == (masks[0].dtype, np.float32)
    assert not batch["boxes"][~batch["boxes_valid"]].any()


@pytest.mark.parametrize("number", range(LISTS))
@pytest.mark.parametrize("place", PLACES)
def test_random_lists_match_the_reference(place, number):
    random = np.random.default_rng([number, *place.encode()])
    turn = number + ["device", "resident", "host"].index(place)
    size = tuple(random.integers(16, 40, 2).tolist())
    dtype, fill = [(np.uint8, 255), (np.uint16, 65535), (np.int32, -1)][turn % 3]
    shape = (ROWS, *size, *[1] * random.integers(2))
    masks = random.integers(np.iinfo(dtype).min + 1, np.iinfo(dtype).max, shape, dtype)
    boxes = [random_boxes(random, row % 6) for row in range(ROWS)]
    image = random.integers(0, 256, (ROWS, *size, 3), np.uint8)
    listed = random_ops(random, size, warps=number % 2)
    batch = run(
        place,
        jd.from_arrays(image=image, mask=masks, boxes=boxes),
        listed,
        [ops.pad_to("boxes", 5, fill=-1)],
        masks=["mask"] if fill == 255 else {"mask": fill},
        boxes=["boxes"],
        seed=number,
    )
    assert_as_reference(batch, listed, masks, fill, boxes)


@needs_tensorflow
@pytest.mark.parametrize("number", range(LISTS // 2))
def test_files_of_any_size_match_the_reference(number, tmp_path):
    random = np.random.default_rng(number)
    dtype, sizes = [np.uint8, np.uint16][number % 2], random.integers(20, 90, (ROWS, 2))
    masks = [random.integers(0, np.iinfo(dtype).max, size, dtype) for size in sizes]
    paths = [[tmp_path / f"{row}.{end}" for row in range(ROWS)] for end in ("jpg", "png")]
    for mask, image_path, mask_path in zip(masks, *paths, strict=True):
        Image.new("RGB", mask.shape[::-1]).save(image_path)
        Image.fromarray(mask).save(mask_path)
    boxes = [random_boxes(random, row % 6) for row in range(ROWS)]
    first = random_resize(random, (30, 24))
    listed = [first, *random_ops(random, first.kernel.size, warps=False)]
    data = jd.from_files(paths[0], masks=paths[1], boxes=boxes)
    batch = run("host", data, listed, [ops.pad_to("boxes", 5)], masks=["mask"], boxes=["boxes"])
    assert_as_reference(batch, listed, masks, 255, boxes)


@pytest.mark.parametrize("place", [place for place in PLACES if place != "resident"])
def test_a_mask_and_a_box_stay_on_the_pixels_that_they_mark(place, monkeypatch, unshared):
    """Each pixel holds its own coordinates, so this test needs none of the ops' tables."""
    monkeypatch.setattr(transforms, "RAND", transforms.WARPS)
    y, x = np.indices((40, 50))
    painted = np.stack([5 * y, 5 * x, y * 0 + 255], axis=-1).astype(np.uint8)
    fields = {"image": painted, "where": y * 50 + x, "box": np.float32([[0.4, 0.4, 0.6, 0.7]])}
    data = jd.from_arrays(**{name: np.stack([row] * ROWS) for name, row in fields.items()})
    policy = ops.rand_augment("rand-n1-p1-m4", fill=0)
    listed = [ops.flip(), ops.pad_crop(3), ops.scale_jitter(128, scale=(0.9, 1.2)), policy]
    batch = run(place, data, listed, masks={"where": -1}, boxes=["box"])
    for image, where, (box,) in zip(batch["image"], batch["where"], batch["box"], strict=True):
        whole, marked = image[..., 2] == 255, np.stack(np.divmod(where, 50), axis=-1)
        assert whole.mean() > 0.3 and (where[whole] >= 0).all()
        # A sample that lies exactly on the image's edge may fall on either side of it.
        assert (where[image[..., 2] == 0] != -1).sum() < 8
        error = (image[..., :2] / 5 - marked)[whole]
        assert np.abs(error).max() < 1.1 and np.abs(error.mean(axis=0)).max() < 0.25
        within = np.argwhere(((marked >= (16, 20)) & (marked < (24, 35))).all(axis=-1))
        np.testing.assert_allclose(box * 128, [*within.min(0), *within.max(0) + 1], atol=2)


def test_a_mask_that_was_loaded_as_an_image_is_refused_with_the_option_to_use(tmp_path):
    with tarfile.open(tmp_path / "0.tar", "w") as tar:
        for row in range(2):
            Image.new("L", (8 + row, 6)).save(path := tmp_path / "0.png")
            tar.add(path, f"{row}.png")
            tar.add(path, f"{row}.seg.png")
    data = jd.load(tmp_path / "0.tar", fields=["seg.png"])
    with pytest.raises(jd.DataError, match=r"Load it with masks=\['seg.png'\]"):
        jd.Pipeline(data, batch_size=1, masks=["seg.png"], host=[ops.resize(4)])
