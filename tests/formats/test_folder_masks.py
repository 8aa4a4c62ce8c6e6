"""Masks and boxes that lie among the images of a folder or a zip."""

import json

import numpy as np
import pytest
from folder_support import put, quiet_load, refused
from image_support import encode, picture
from PIL import Image

import jaxdata as jd
from jaxdata.data.source import roles_of


def ids(n):
    return ((np.arange(20 * 24).reshape(20, 24) // 100 + n) % 4).astype(np.uint8)


# The paths of the nth image and of its mask, and of other files that belong to it.
MASKED = {
    "among the images": ("{}.png", "{}_mask.png"),
    "a word in front": ("img_{}.png", "mask_{}.png"),
    "two endings": ("{}_sat.png", "{}-GT.png"),
    "no telling word": ("{}.png", "{}_x.png"),
    "another extension": ("{}.bmp", "{}.png"),
    "in a folder beside them": ("images/{}.png", "masks/{}.png"),
    "in a folder of any name": ("a/{}.png", "b/{}.png"),
    "within a split": ("train/images/{}.png", "train/masks/{}_m.png"),
    "each with splits": ("images/train/{}.png", "annotations/train/{}.png"),
    "one folder for each": ("images/{}/0.png", "labels/{}/0.png"),
    "one folder for each pair": ("{}/image.png", "{}/mask.png"),
    "copies numbered by Windows": ("a ({}).png", "a ({})_mask.png"),
    "voc": ("JPEGImages/{}.png", "SegmentationClass/{}.png", "SegmentationObject/{}.png"),
    "cityscapes": (
        "leftImg8bit/train/ulm/ulm_{}_leftImg8bit.png",
        "gtFine/train/ulm/ulm_{}_gtFine_labelIds.png",
        "gtFine/train/ulm/ulm_{}_gtFine_instanceIds.png",
    ),
}


def masked(image, mask, *others, count=3):
    files = {}
    for n in range(count):
        files[image.format(n)] = encode(picture(20, 24, n), image[-3:].upper())
        files[mask.format(n)] = encode(ids(n), "PNG")
        files |= {other.format(n): encode(ids(n) * 0, "PNG") for other in others}
    return files


def assert_masks(source, rows):
    np.testing.assert_array_equal(source["image"], [picture(20, 24, n) for n in rows])
    np.testing.assert_array_equal(source["mask"], [ids(n) for n in rows])
    assert roles_of(source) == {"mask": "mask"}


@pytest.mark.parametrize("tree", MASKED)
def test_masks_are_never_rows_or_classes(made, caplog, tree):
    path = made(masked(*MASKED[tree]))
    with_masks, *others = refused(caplog, "seem to be masks", path, labels=False)
    assert_masks(with_masks, range(3))
    assert next(len(x) for x in others if "mask" not in x.spec) == 3
    with pytest.raises(jd.DataError, match="seem to be masks"):
        jd.load(path)


@pytest.mark.parametrize("names", [("gloves", "gowns", "masks"), ("labels", "photos", "x", "y")])
def test_photographs_of_masks_and_labels_are_classes(made, caplog, names):
    files = {f"{name}/0.png": encode(picture(20, 24, n), "PNG") for n, name in enumerate(names)}
    assert quiet_load(caplog, made(files)).class_names == names


def test_plain_images_of_another_size_are_no_masks(made, caplog):
    files = {"icon/0.png": 0, "scene/0.png": encode(picture(20, 24), "PNG")}
    assert quiet_load(caplog, made(files)).class_names == ("icon", "scene")


@pytest.mark.parametrize("split", ["train", "val"])
def test_the_cities_of_a_set_with_masks_are_no_classes(made, caplog, split):
    files = masked("img/train/a{}/0.png", "gt/train/a{}/0.png")
    path = made(files | masked("img/val/b{}/0.png", "gt/val/b{}/0.png"))
    source, _ = refused(caplog, "not in the split|none is among", path, split, masks="gt")
    assert_masks(source, range(3))
    assert "label" not in source.spec


def test_masks_pair_within_their_class_and_split(made, caplog):
    files = masked("train/c{}/0.png", "train/c{}/0_mask.png")
    files |= {"val/c2/0.png": files["train/c1/0.png"], "val/c2/0_mask.png": encode(ids(1), "PNG")}
    path = made(files)
    train, val = (quiet_load(caplog, path, x, masks="*_mask.png") for x in ("train", "val"))
    assert_masks(train, range(3))
    assert_masks(val, [1])
    assert_masks(quiet_load(caplog, path, "val", masks=["_mask"]), [1])
    assert (train["label"].tolist(), val["label"].tolist()) == ([0, 1, 2], [2])


def test_masks_outside_the_folder_and_as_arrays(tmp_path, caplog):
    put(tmp_path, masked("images/val/{}.png", "ids/val/{}.png") | {"ids/train/0.png": 9})
    for masks in (tmp_path / "ids", "../../ids", ["ids/val"]):
        assert_masks(quiet_load(caplog, tmp_path / "images/val", masks=masks), range(3))
    for n in range(3):
        np.save(tmp_path / f"images/val/{n}.npy", ids(n))
    assert_masks(quiet_load(caplog, tmp_path / "images/val", masks="*.npy"), range(3))


def test_masks_that_do_not_pair(made, caplog):
    files = masked("{}.png", "{}_mask.png")
    del files["1_mask.png"]
    path = made(files)
    (source,) = refused(caplog, r"1 image\(s\) have no mask", path, masks="*_mask.png")
    assert_masks(source, [0, 2])
    with pytest.raises(jd.DataError, match="matches no file"):
        jd.load(path, masks="*_seg.png")
    with pytest.raises(TypeError, match="folder of the masks"):
        jd.load(path, masks=3)


def test_a_folder_with_several_kinds_of_mask_gives_a_call_for_each(made, caplog):
    path = made(masked("images/{}.png", "masks/{}_labels.png", "masks/{}_parts.png"))
    labels, parts, paired = refused(caplog, "are left over", path, masks="masks")
    assert_masks(labels, range(3))
    assert_masks(paired, range(3))
    assert len(parts) == 3 and not parts["mask"].any()


def test_masks_in_colour_are_not_offered_as_class_ids(made, caplog):
    red = encode(np.dstack([ids(0) * 60, ids(0) * 0, ids(0) * 0]), "PNG")
    path = made({"0.png": encode(picture(20, 24), "PNG"), "0_mask.png": red})
    assert list(map(len, refused(caplog, "seem to be masks", path))) == [1, 2]


@pytest.mark.parametrize("counts", [(1, 1), (2, 0)])
def test_boxes_in_metadata_turn_with_their_images(made, caplog, counts):
    pixels, exif = np.zeros((10, 20, 3), np.uint8), Image.Exif()
    pixels[:5, 4:8], exif[0x0112] = 255, 6
    box = [0, 0.2, 0.5, 0.4]
    rows = [{"file_name": f"{n}.png", "bbox": [box] * count} for n, count in enumerate(counts)]
    files = {"0.png": encode(pixels, "PNG", exif=exif), "1.png": encode(pixels, "PNG")}
    path = made(files | {"metadata.jsonl": "\n".join(map(json.dumps, rows))})
    with pytest.raises(jd.DataError, match=r"pass boxes=\['bbox'\].*pass boxes=\[\]"):
        jd.load(path, fields=["bbox"])
    np.testing.assert_allclose(jd.load(path, fields=["bbox"], boxes=[])[0]["bbox"][0], box)
    source = quiet_load(caplog, path, boxes=["bbox"])
    assert roles_of(source) == {"bbox": "boxes"}
    for row, count in enumerate(counts):
        image, found = source[row]["image"], source[row]["bbox"]
        lit = np.argwhere(image[..., 0])
        corners = np.concatenate([lit.min(0), lit.max(0) + 1]) / np.tile(image.shape[:2], 2)
        np.testing.assert_allclose(found, np.tile(corners, (count, 1)), atol=1e-6)


@pytest.mark.parametrize("above", ["a", "b", "a/b"])
def test_the_names_of_the_folders_above_the_data_do_not_matter(tmp_path, caplog, above):
    path = put(tmp_path / above / "data", masked("a/{}.png", "b/{}.png"))
    assert_masks(refused(caplog, "seem to be masks", path)[0], range(3))
