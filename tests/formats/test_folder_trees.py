"""Trees that are not plainly class/images, as folders and as zips. Every suggested call is run."""

import io
import json
import os
import struct
import time
import zipfile
import zlib

import numpy as np
import pytest
from folder_support import assert_true_labels, greys, pets, put, quiet_load, refused, zipped
from image_support import assert_images, encode, picture, write
from PIL import Image

import jaxdata as jd
from jaxdata.codecs import images
from jaxdata.data.source import roles_of
from jaxdata.formats.discovery.folders import Folder
from jaxdata.formats.folder import image_folder, layout
from jaxdata.formats.folder.folder_options import Options
from jaxdata.formats.readers import listing, loose_files


@pytest.fixture(params=["folder", "zip"])
def made(request, tmp_path):
    """Writes a tree, and returns the path of its folder or of a zip of it."""

    def make(files):
        folder = put(tmp_path / "data", files)
        return zipped(folder) if request.param == "zip" else folder

    return make


PETS = {"cat/c.png": 0, "dog/d.png": 1}
CLEAN = {
    "classes": PETS,
    "splits": pets("train", "val") | {"test/0.png": 0, "README.md": "Pets", "devkit/a.txt": "x"},
    "one folder in each class": {
        "cat/images/a.png": 0,
        "cat/boxes.txt": "1",
        "dog/images/b.png": 1,
    },
    "longer names of splits": pets("Training", "Testing"),
    "scores": PETS | {"scores.csv": "id,quality\nc,0.5\nd,0.7"},
    "a vehicle": {"car/a.png": 0, "train/b.png": 1},
    "split words in class names": {"bullet_train/a.png": 0, "test_tube/b.png": 1},
    "a split's word and its opposite": {"invalid/a.png": 0, "valid/b.png": 1},
    "letters in both cases": {"A/0.png": 0, "a/1.png": 1},
    "classes beside their archives": {"n1/a.png": 0, "n2/b.png": 1, "n1.tar": "", "code.zip": ""},
    "the same file in each class": PETS | {"cat/order.pkl": "", "dog/order.pkl": ""},
    "a mask's word in the names of splits": pets("seg_train", "seg_test", "val"),
    "padded numbers": {"09/a.png": 0, "10/b.png": 1},
    "numbers within names": {"Audi 100/a.png": 0, "BMW 3/b.png": 1},
    "a list that agrees": PETS | {"list.txt": "cat/c.png 1\ndog/d.png 2"},
    "folds": {"a/1.png": 0, "b/2.png": 1, "folds.csv": "file,fold\n1.png,0\n2.png,0\n3.png,1"},
    "people with masks": {"with_mask/0.png": 0, "without_mask/0.png": 1},
    "company": PETS | {"cat/c.xml": "", "cat/c.npy": "", "dog/LICENSE": "", "model.pt": ""},
    "cub": pets("images") | {"parts/parts.txt": "1 back"},
    "doubled": pets("train/train", "test/test"),
    "wrapped twice": pets("archive/data/train", "archive/data/val"),
    "wrapped within a split": pets("train/images", "val/images"),
}


@pytest.mark.parametrize("tree", CLEAN)
def test_clean_trees_load_without_a_word(made, caplog, tree):
    assert_true_labels(quiet_load(caplog, made(CLEAN[tree]), fields=[]), [0, 1])


SPLITS = [
    ("training_set", "test_set"),
    ("seg_train", "seg_test"),
    ("Train Data", "Test Data"),
    ("train2017", "test2017"),
    ("seg_train/seg_train", "seg_test/seg_test"),
    ("train/train", "test/test"),
    ("TRN", "tst"),
    ("myTrainSet", "myTestSet"),
    ("Trainingsdaten", "Testdaten"),
    ("entrai\u0302nement", "essai"),
    ("EĞİTİM", "TEST"),
    ("训练集", "测试集"),
]


@pytest.mark.parametrize("train, test", SPLITS)
def test_splits_of_any_spelling_stay_apart_and_share_their_classes(made, caplog, train, test):
    path = made(pets(train) | {f"{test}/dog/0.png": 1, "seg_pred/0.png": 7})
    for split, labels in ((None, [0, 1]), ("train", [0, 1]), ("test", [1])):
        assert_true_labels(quiet_load(caplog, path, split), labels)
    assert summary(quiet_load(caplog, path, "seg_pred")) == [7]
    if path.is_dir():
        assert_true_labels(quiet_load(caplog, path / test), [1])


@pytest.mark.parametrize(
    "names",
    [
        *(("train", other) for other in ("test1", "val_v2", "holdout", "unlabeled2017")),
        *(("trainA", "testA"), ("entrenamiento", "prueba"), ("data_latih", "data_uji")),
    ],
)
def test_splits_without_class_folders(made, caplog, names):
    path = made({f"{names[0]}/a.png": 3, f"{names[1]}/a.png": 4})
    train, test = quiet_load(caplog, path), quiet_load(caplog, path, names[1])
    assert (greys(train), greys(test), list(train.spec)) == ([3], [4], ["image"])


def test_a_label_file_for_a_split_with_a_longer_name(tmp_path, caplog):
    put(tmp_path, {"train_images/a.png": 3, "test_images/b.png": 4, "y.csv": "a,3"})
    assert_true_labels(quiet_load(caplog, tmp_path, "train", labels=tmp_path / "y.csv"), [3])
    (train,) = refused(caplog, "are splits", tmp_path, labels=tmp_path / "y.csv")
    assert_true_labels(train, [3])


def test_the_error_shows_the_tree(tmp_path, caplog):
    put(tmp_path, pets("data/train") | {"data/val/dog/0.png": 1, "data/notes\x1b.txt": ""})
    tree = r"\n    data/  'notes\\x1b.txt'\n      train/  2 folder\(s\)\n      val/"
    assert list(map(greys, refused(caplog, tree, tmp_path, "test"))) == [[0, 1], [1]]


def test_flat_splits_and_annotation_folders_lead_to_their_label_file(tmp_path, caplog):
    files = {"images/a.png": 1, "images/b.png": 0, "boxes/a.xml": "", "y.csv": "id,label\na,1\nb,0"}
    assert_true_labels(refused(caplog, "y.csv has labels", put(tmp_path / "x", files))[0], [1, 0])


def summary(source):
    """The grey value of each row, paired with its label if it has one."""
    labels = source["label"].tolist() if "label" in source.spec else None
    return list(zip(greys(source), labels, strict=True)) if labels else greys(source)


RIGHT = [(0, 0), (1, 1)]
ELEVEN = sorted(range(11), key=str)
BY_NUMBER = [[(n, n) for n in ELEVEN], [(n, place) for place, n in enumerate(ELEVEN)]]
# Each has the files, the load's options, words of the error, and the rows of each suggested call.
# A zip gets no call for one of its inner folders, and those results are tuples.
DOUBTS = {
    "versions": (
        pets("v1/train", "v1/test") | {"v2/train/cat/0.png": 5, "v2/test/cat/0.png": 6},
        {},
        "splits of their own",
        [tuple(RIGHT), ((5, 0),), [(0, 0), (1, 0), (0, 0), (1, 0), (6, 1), (5, 1)]],
    ),
    "splits within classes, without labels": (
        {"cat/train/0.png": 1, "cat/test/0.png": 2, "dog/train/0.png": 3, "dog/test/0.png": 4},
        {"labels": False},
        "splits of their own",
        [(1,), (3,), [2, 1, 4, 3]],
    ),
    "two sets, or splits under unknown names": (
        pets("fit") | {"score/cat/0.png": 5, "score/dog/0.png": 6},
        {},
        "several folders",
        [tuple(RIGHT), ((5, 0), (6, 1)), [0, 1, 5, 6], [(0, 0), (1, 0), (5, 1), (6, 1)]],
    ),
    "two training sets": (
        {"trainA/0.png": 1, "trainB/0.png": 2, "testA/0.png": 3},
        {},
        "no split 'train'",
        [[1], [2], [3]],
    ),
    "a split among classes": (
        PETS | {"test/0.png": 2},
        {},
        "named like splits",
        [[2], [*RIGHT, (2, 2)]],
    ),
    "a train and its station": (
        {"train/a.png": 0, "train_station/b.png": 1},
        {},
        "named like splits",
        [[0], RIGHT],
    ),
    "splits in the names of files": (
        {"Train_1.png": 1, "Train_2.png": 2, "Test_1.png": 3},
        {},
        "of several splits",
        [[1, 2], [3], [3, 1, 2]],
    ),
    **{
        f"parts such as {a}": (
            {f"{a}/a.png": 0, f"{b}/b.png": 1},
            {},
            "named for parts",
            [[0, 1], (0,), RIGHT],
        )
        for a, b in (("skin_part_1", "skin_part_2"), ("100APPLE", "101APPLE"), ("HR", "LR"))
    },
    **{
        f"chunks such as {b}": ({f"{a}/a.png": 0, f"{b}/b.png": 1}, {}, "chunks", [[0, 1], RIGHT])
        for a, b in (("00000", "00001"), ("0", "1000"), ("2021-03-01", "2021-03-02"))
    },
    **{
        f"one class as {name}": ({"Cat/a.png": 0, f"{name}/b.png": 1}, {}, "two names", [RIGHT])
        for name in ("cat", "Cat - Copy", "Cat copy 2", "Cat (1)")
    },
    "a class that is still packed": (
        {"n01/a.png": 0, "n03/b.png": 1, "n02.tar": ""},
        {},
        r"n02.tar.*unpack it",
        [RIGHT],
    ),
    **{
        f"numbered as {form}": (
            {f"{form.format(n)}/a.png": n for n in range(11)},
            {},
            "in one way as text",
            BY_NUMBER,
        )
        for form in ("{}", "class{}", "{}-x")
    },
    **{
        f"a class that only validation has, in {split}": (
            pets("train", "val") | {"val/bird/0.png": 9},
            {"split": split},
            "'bird' are not in the split 'train'",
            [RIGHT, [(9, 0)] * (split == "val") + [(0, 1), (1, 2)]],
        )
        for split in ("train", "val")
    },
    "a class in another letter case": (
        pets("training_set") | {"test_set/cat/0.png": 0, "test_set/Dog/0.png": 1},
        {"split": "test"},
        "'Dog' are not in",
        [[(0, 0)], [(1, 2), (0, 0)]],
    ),
    "a test split with other classes": (
        pets("test") | {"train/ant/0.png": 0, "train/bee/0.png": 1},
        {"split": "test"},
        "none is among the classes",
        [RIGHT, [0, 1]],
    ),
    "a misspelt class": (
        PETS,
        {"classes": ["cat", "dogs"]},
        "names 'dogs'",
        [RIGHT, [(0, 0)]],
    ),
    "an image without a class": (PETS | {"z.png": 5}, {}, "have no class", [RIGHT, [0, 1, 5]]),
    "an image without a split": (
        pets("train", "val") | {"z.png": 5},
        {},
        "its splits",
        [RIGHT, [5]],
    ),
    "an empty training split": (pets("val") | {"train/a.txt": ""}, {}, "no split .train", [RIGHT]),
    "pictures that cannot be read": (
        PETS | {"dog/1.HEIC": "", "cat/2.heic": "", "raw.cr2": "", "cat/notes.txt": ""},
        {},
        "2 .heic, 1 .cr2. ",
        [RIGHT],
    ),
    "a class that cannot be read": (PETS | {"bee/1.heic": ""}, {}, "1 .heic", [RIGHT]),
    "a picture without extension": (PETS | {"dog/download": 1}, {}, "1 without ext", [RIGHT]),
    "samples of an unknown type": (
        PETS | {"cat/1.mp4": "", "dog/2.mp4": ""},
        {},
        "2 .mp4",
        [RIGHT],
    ),
    "two versions of each image": (
        {"a.png": 1, "a_flipped.png": 2, "b.png": 3, "b_flipped.png": 4},
        {},
        "other versions",
        [[1, 3], [1, 3], [1, 2, 3, 4]],
    ),
    "two doubts at once": (
        {f"{n}/a.png": n for n in range(11)} | {"z.heic": ""},
        {},
        "1 .heic",
        BY_NUMBER[:1],
    ),
}


@pytest.mark.parametrize("doubt", DOUBTS)
def test_a_doubt_stops_the_load_and_each_suggested_call_works(made, caplog, doubt):
    files, options, words, results = DOUBTS[doubt]
    path = made(files)
    expected = [list(rows) for rows in results if path.is_dir() or isinstance(rows, list)]
    assert list(map(summary, refused(caplog, words, path, **options))) == expected


def test_a_broken_link_to_a_class_does_not_shift_the_labels(tmp_path, caplog):
    (put(tmp_path, PETS) / "bee").symlink_to(tmp_path / "gone")
    assert list(map(summary, refused(caplog, "bee.*broken link", tmp_path))) == [RIGHT]


def test_the_work_grows_in_step_with_the_number_of_classes(tmp_path):
    def seconds(count):
        tree = Folder.of_names(tmp_path, [f"id{n:05}/{n}.jpg" for n in range(count)])
        start = time.process_time()
        assert len(layout.of(tree, Options.checked(tmp_path, None)).classes) == count
        return time.process_time() - start

    assert seconds(8000) < 40 * seconds(500)


def test_a_suggested_call_spells_out_any_number_of_classes(tmp_path, caplog):
    put(tmp_path, {f"c{n:02}/0.png": n for n in range(60)} | {"boxes/0.xml": ""})
    without, kept = refused(caplog, "'boxes' .* no images", tmp_path)
    assert_true_labels(without, list(range(60)))
    assert kept["label"].tolist() == list(range(1, 61))


def test_the_url_of_one_split_leads_to_the_url_of_them_all(tmp_path, caplog):
    fsspec = pytest.importorskip("fsspec")
    put(tmp_path, pets("train") | {"val/dog/0.png": 1})
    fsspec.filesystem("memory").put(str(tmp_path), "/one-split", recursive=True)
    try:
        together, alone = refused(caplog, "without the splits beside", "memory://one-split/val")
    finally:
        fsspec.filesystem("memory").rm("/one-split", recursive=True)
    assert_true_labels(together, [1])
    assert alone.class_names == ("dog",)


def test_img2datasets_folders_are_not_classes(made, caplog):
    files = {f"0000{n}/0000{n}0000.png": n for n in range(2)}
    files |= {name.replace("png", "txt"): f"photo {n}" for name, n in files.items()}
    path = made(files | {f"0000{n}_stats.json": "{}" for n in range(2)})
    source = quiet_load(caplog, path, fields=["txt"])
    assert summary(source) == [0, 1] and source["txt"].tolist() == ["photo 0", "photo 1"]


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


def test_one_class(tmp_path, caplog):
    assert quiet_load(caplog, put(tmp_path / "x", {"faces/0.png": 0})).class_names == ("faces",)
    assert summary(quiet_load(caplog, put(tmp_path / "y", {"images/0.png": 3}))) == [3]


def test_a_split_that_cannot_be_read_is_named_for_that(tmp_path):
    with pytest.raises(jd.DataError, match="does not read.*1 .heic"):
        jd.load(put(tmp_path, pets("train") | {"val/dog/1.heic": ""}), "val")


def test_transparent_pixels_lie_on_the_background(made):
    path = made({"0.png": encode(np.zeros((4, 4, 4), np.uint8), "PNG")})
    assert (greys(jd.load(path)), greys(jd.load(path, background=40))) == ([255], [40])


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_twelve_bits_in_sixteen(made, caplog, kind):
    values = np.linspace(0, 4095, 64).astype(np.uint16).reshape(8, 8)
    path = made({"a.png": encode(values, kind), "dark.png": encode(values // 9, kind)})
    with pytest.raises(jd.DataError, match="above 4,095.*bits=12.*bits=16"):
        jd.load(path)
    for bits, step in ((12, 16), (16, 256)):
        found = quiet_load(caplog, path, bits=bits)["image"][..., 0]
        np.testing.assert_array_equal(found, [values // step, values // 9 // step])
    made({"full.png": encode(values * 16, kind)})
    assert len(quiet_load(caplog, path)) == 3
    made({"b.png": encode(values, kind)})
    assert len(quiet_load(caplog, path)) == 4
    with pytest.raises(jd.DataError, match="full.png.* holds the value 65,520.*bits=12"):
        jd.load(path, bits=12, skip_damaged=True)


def test_twelve_bits_of_colour(tmp_path, caplog):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    values = np.linspace(0, 4095, 60).astype(">u2").reshape(4, 5, 3)
    header = b"IHDR" + struct.pack(">IIBBBBB", 5, 4, 16, 2, 0, 0, 0)
    rows = b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in values))
    put(tmp_path, {"a.png": b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, [header, rows, b"IEND"]))})
    with pytest.raises(jd.DataError, match="above 4,095"):
        jd.load(tmp_path)
    np.testing.assert_array_equal(quiet_load(caplog, tmp_path, bits=12)["image"][0], values // 16)


@pytest.mark.parametrize("place", ["train/labels.txt", "train.csv"])
def test_a_label_file_that_would_be_ignored(tmp_path, caplog, place):
    put(tmp_path, {"train/a.png": 1, "train/b.png": 0, place: "id,label\na,1\nb,0"})
    labelled, unlabelled = refused(caplog, "does not name it", tmp_path)
    assert list(unlabelled.spec) == ["image"]
    assert_true_labels(labelled, [1, 0])


def test_files_that_label_nothing_are_passed_over(tmp_path, caplog):
    files = {"test/1.png": 0, "test/2.png": 0, "test/1.txt": "a cat", "train.csv": "1,a\n2,b"}
    put(tmp_path, files | {"sample_submission.csv": "id,label\n1,0\n2,0"})
    assert list(quiet_load(caplog, tmp_path, "test").spec) == ["image"]


@pytest.mark.parametrize(
    "text, labels",
    [
        ("a.png,1\nb.png,0\nc.png,1", [1, 0, 1]),
        ("a.png,1\nb.png,1\nc.png,0", [1, 1, 0]),
        ("a.png,day2\nb.png,day2\nc.png,day1", [1, 1, 0]),
        ("id,dx,site\na,y,p\nb,x,p\nc,y,p", [1, 0, 1]),
    ],
)
def test_a_label_file_that_contradicts_the_folders(tmp_path, caplog, text, labels):
    put(tmp_path, dict(zip(["day1/a.png", "day1/b.png", "day2/c.png"], labels, strict=True)))
    put(tmp_path, {"labels.csv": text})
    labelled, same = refused(caplog, "other classes than their folders", tmp_path, fields=[])
    assert same["label"].tolist() == [0, 0, 1]
    assert_true_labels(labelled, labels)


def test_tiny_imagenets_validation_split(tmp_path, caplog):
    put(tmp_path, {f"train/n0{n}/images/n0{n}_0.JPEG": n for n in range(3)})
    boxes = "val_0.JPEG\tn02\t0\t3\t44\t62\nval_1.JPEG\tn01\t5\t5\t60\t60\n"
    put(tmp_path / "val", {"images/val_0.JPEG": 2, "images/val_1.JPEG": 1, "boxes.txt": boxes})
    labelled, unlabelled = refused(caplog, "none is among the classes", tmp_path, "val")
    assert_true_labels(labelled, [2, 1])
    assert labelled.class_names == ("n00", "n01", "n02") and list(unlabelled.spec) == ["image"]


CHUNKS = {"00000/img00000000.png": 6, "00000/img00000001.png": 9, "00001/img00001000.png": 4}


@pytest.mark.parametrize("pack", [zipped, lambda folder: folder], ids=["zip", "folder"])
def test_stylegan(tmp_path, caplog, pack):
    def data(labels):
        return pack(put(tmp_path / "x", CHUNKS | {"dataset.json": json.dumps({"labels": labels})}))

    assert_true_labels(quiet_load(caplog, data(list(CHUNKS.items())[::-1])), [6, 9, 4])
    unlabelled = quiet_load(caplog, data(None))
    assert list(unlabelled.spec) == ["image"] and greys(unlabelled) == [6, 9, 4]
    poses = data([[name, [value, 0.5]] for name, value in CHUNKS.items()])
    posed = quiet_load(caplog, poses, fields=["condition"])
    assert posed["condition"].tolist() == [[6, 0.5], [9, 0.5], [4, 0.5]]


def test_other_zips(tmp_path, caplog):
    archive = zipped(put(tmp_path, pets("x")) / "x")
    assert_true_labels(quiet_load(caplog, archive), [0, 1])
    archive.write_bytes(archive.read_bytes()[:-30])
    with pytest.raises(jd.DataError, match="x.zip is a zip that is cut off"):
        jd.load(archive)


@pytest.mark.parametrize("form", ["./{}/0.png", "/{}//0.png", "{}\\0.png", "../{}/0.png"])
def test_a_zips_members_count_as_they_would_be_unpacked(tmp_path, caplog, form):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for n, name in enumerate(["cat", "dog"]):
            archive.writestr(form.format(name), encode(np.full((4, 4, 3), n, np.uint8), "PNG"))
    assert_true_labels(quiet_load(caplog, tmp_path / "a.zip"), [0, 1])


def test_a_zip_that_unpacks_to_far_more_than_its_size_is_refused_unread(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for n in range(8):
            archive.writestr(f"{n}/0.png", bytes(1000))
            archive.getinfo(f"{n}/0.png").file_size = 1 << 28
    with pytest.raises(jd.DataError, match="2,147,483,648 bytes.*100 times the archive's size"):
        jd.load(tmp_path / "a.zip")


@pytest.mark.parametrize("watched", [0, 100])
def test_a_mounted_bucket_shows_added_files_and_a_new_mount_reads_none(
    tmp_path, monkeypatch, watched
):
    """gcsfuse gives every folder the time of the mount, and numbers the files anew for each."""
    mount, read, stat, examine = [1], [], os.stat, images.examine

    def stamp_of(path):
        if os.path.isdir(path):
            return loose_files.Stamp(0, mount[0], mount[0], mount[0])
        found = stat(path)
        return loose_files.Stamp(found.st_size, *[found.st_mtime_ns] * 2, found.st_ino + mount[0])

    def add(numbers):
        for n in numbers:
            Image.new("RGB", (4, 4), (n, n, n)).save(tmp_path / f"{n:02}.bmp")

    monkeypatch.setattr(listing, "WATCHED_FILES", watched)
    monkeypatch.setattr(listing, "stamp_of", stamp_of)
    monkeypatch.setattr(image_folder, "stamp_of", stamp_of)
    device = stat(tmp_path).st_dev
    table = f"9 1 {os.major(device)}:{os.minor(device)} / /gcs rw - fuse.gcsfuse bucket rw\n"
    monkeypatch.setattr(image_folder, "open", lambda *_, **__: io.StringIO(table), raising=False)
    monkeypatch.setattr(images, "examine", lambda *given: read.append(1) or examine(*given))
    add(range(6))
    assert greys(jd.load(tmp_path)) == list(range(6))
    add(range(6, 11))
    assert greys(jd.load(tmp_path)) == list(range(11)) and len(read) == 11
    mount[0] = 2
    assert greys(jd.load(tmp_path)) == list(range(11))
    add([11])
    assert greys(jd.load(tmp_path)) == list(range(12)) and len(read) == 12


@pytest.mark.skipif(not os.path.exists("/proc/self/mountinfo"), reason="needs the table of mounts")
def test_a_large_folder_on_a_disk_is_not_listed_again_until_it_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "WATCHED_FILES", 0)
    put(tmp_path, pets("train", "val"))
    jd.load(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(layout, "of", None)
        assert_true_labels(source := jd.load(tmp_path), [0, 1])
        assert source.class_names == ("cat", "dog")
    assert_true_labels(jd.load(put(tmp_path, {"train/dog/z.png": 1})), [0, 1, 1])
    with pytest.raises(jd.DataError, match="'bird' are not in"):
        jd.load(put(tmp_path, {"val/bird/0.png": 1}))


def set_times(root):
    for path in root.rglob("*"):
        os.utime(path, ns=(0, 10**18))


@pytest.mark.parametrize("watched", [0, 100])
@pytest.mark.parametrize("kind, side", [("BMP", 4), ("BMP", 200), ("PNG", 4)])
def test_folders_that_change_places(tmp_path, monkeypatch, kind, side, watched):
    monkeypatch.setattr(listing, "WATCHED_FILES", watched)
    for value, name in enumerate(["cat", "dog"]):
        pixels = np.full((side, side, 3), value, np.uint8)
        put(tmp_path, {f"{name}/0.bmp": encode(pixels, kind, compress_level=0)})
    set_times(tmp_path)
    assert [image.max() for image in jd.load(tmp_path)["image"]] == [0, 1]
    for old, new in (("cat", "x"), ("dog", "cat"), ("x", "dog")):
        (tmp_path / old).rename(tmp_path / new)
    assert [image.max() for image in jd.load(tmp_path)["image"]] == [1, 0]


def test_a_large_folder_watches_only_the_files_that_streams_do_not_read(tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "WATCHED_FILES", 0)
    small = put(tmp_path / "small", {"0.png": 0, "1.png": 1})
    files = [write(tmp_path / "mixed/0.jpg"), write(tmp_path / "mixed/1.webp", 1, "WEBP")]
    assert greys(jd.load(small)) == [0, 1] and len(jd.load(tmp_path / "mixed")) == 2
    put(small, {"1.png": 7})
    write(files[1], 2, "WEBP")
    assert greys(jd.load(small)) == [0, 7]
    assert_images(jd.load(tmp_path / "mixed"), files)
    looked_at, stamp_of = [], listing.stamp_of
    monkeypatch.setattr(listing, "stamp_of", lambda path: looked_at.append(path) or stamp_of(path))
    jd.load(tmp_path / "mixed")
    assert list(map(os.path.basename, looked_at)) == [b"", b"1.webp"]
