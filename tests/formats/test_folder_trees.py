"""Trees that are not plainly class/images. Every call that a message suggests is run."""

import json
import os
import struct
import zipfile
import zlib

import numpy as np
import pytest
from folder_support import assert_true_labels, greys, pets, put, quiet_load, refused, warned
from image_support import assert_images, encode, write

import jaxdata as jd
from jaxdata.formats.readers import listing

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
    "padded numbers": {"09/a.png": 0, "10/b.png": 1},
    "numbers within names": {"Audi 100/a.png": 0, "BMW 3/b.png": 1},
    "a list that agrees": PETS | {"list.txt": "cat/c.png 1\ndog/d.png 2"},
    "folds": {"a/1.png": 0, "b/2.png": 1, "folds.csv": "file,fold\n1.png,0\n2.png,0\n3.png,1"},
}


@pytest.mark.parametrize("tree", CLEAN)
def test_clean_trees_get_no_warning(tmp_path, caplog, tree):
    assert_true_labels(quiet_load(caplog, put(tmp_path, CLEAN[tree])), [0, 1])


NOT_CLASSES = {
    "training_set": (pets("training_set", "test_set"), "are splits"),
    "a shared start": (pets("seg_train", "seg_test") | {"seg_pred/0.png": 0}, "are splits"),
    "title case": (pets("Train Data", "Validation Data"), "are splits"),
    "years": (pets("train2017", "val2017"), "are splits"),
    "doubled variants": (pets("seg_train/seg_train", "seg_test/seg_test"), "are splits"),
    "cub": (pets("images") | {"parts/parts.txt": "1 back"}, "Only 'images'"),
    "doubled": (pets("train/train", "test/test"), "Only 'train'"),
    "wrapped twice": (pets("archive/data/train", "archive/data/val"), "Only 'archive'"),
    "versions": (pets("v1/train", "v1/test", "v2/train", "v2/test"), "splits of their own"),
}


@pytest.mark.parametrize("split", [None, "train"])
@pytest.mark.parametrize("tree", NOT_CLASSES)
def test_folders_that_cannot_be_classes(tmp_path, caplog, tree, split):
    files, problem = NOT_CLASSES[tree]
    meant, *_, as_classes = refused(caplog, problem, put(tmp_path, files), split)
    assert_true_labels(meant, [0, 1])
    assert meant.class_names == ("cat", "dog") != as_classes.class_names


def test_the_error_shows_the_tree_and_keeps_the_split(tmp_path, caplog):
    put(tmp_path, pets("data/train") | {"data/val/dog/0.png": 1, "data/notes\x1b.txt": ""})
    tree = r"\n    data/  'notes\\x1b.txt'\n      train/  2 folder\(s\)\n      val/"
    assert_true_labels(refused(caplog, tree, tmp_path, "validation")[0], [1])


def test_flat_splits_and_annotation_folders_lead_to_their_label_file(tmp_path, caplog):
    files = {"images/a.png": 1, "images/b.png": 0, "boxes/a.xml": "", "y.csv": "id,label\na,1\nb,0"}
    assert_true_labels(refused(caplog, "Only 'images'", put(tmp_path / "x", files))[0], [1, 0])


@pytest.mark.parametrize("names", [("trainA", "testA"), ("train", "test1"), ("train", "val_v2")])
def test_splits_without_class_folders(tmp_path, caplog, names):
    put(tmp_path, {f"{names[0]}/a.png": 3, f"{names[1]}/a.png": 4})
    train, test, _ = refused(caplog, "are splits", tmp_path)
    assert (greys(train), greys(test), list(train.spec)) == ([3], [4], ["image"])


@pytest.mark.parametrize("train, test", [("seg_train", "seg_test"), ("train/train", "test/test")])
def test_splits_named_otherwise_share_their_classes(tmp_path, caplog, train, test):
    put(tmp_path, pets(train) | {f"{test}/dog/0.png": 1})
    assert_true_labels(quiet_load(caplog, tmp_path / test), [1])


def test_a_label_file_for_a_split_with_a_longer_name(tmp_path, caplog):
    put(tmp_path, {"train_images/a.png": 3, "test_images/b.png": 4, "y.csv": "a,3"})
    (train,) = refused(caplog, "are splits", tmp_path, "train", labels=tmp_path / "y.csv")
    assert_true_labels(train, [3])


def test_one_class(tmp_path, caplog):
    put(tmp_path, {"faces/0.png": 0})
    kept, unlabelled, same = warned(caplog, "one class, 'faces'", tmp_path)
    assert kept.class_names == same.class_names == ("faces",) and list(unlabelled.spec) == ["image"]


def test_images_beside_masks(tmp_path, caplog):
    put(tmp_path, {"images/0.png": 7, "masks/0.png": 1})
    assert list(map(greys, warned(caplog, "kinds of file", tmp_path))) == [[7, 1], [7], [7, 1]]


def test_a_class_with_no_images(tmp_path, caplog):
    put(tmp_path, pets("x") | {"x/annotations/0.xml": ""})
    kept, without, same = warned(caplog, "'annotations' .* no images", tmp_path / "x")
    assert kept["label"].tolist() == same["label"].tolist() == [1, 2]
    assert_true_labels(without, [0, 1])


@pytest.mark.parametrize("split, before", [("train", [1, 2]), ("val", [0, 1, 2])])
def test_a_class_that_only_validation_has(tmp_path, caplog, split, before):
    put(tmp_path, pets("train", "val") | {"val/bird/0.png": 9})
    kept, trained, same = warned(caplog, "'bird' are not in", tmp_path, split)
    assert kept["label"].tolist() == same["label"].tolist() == before
    assert_true_labels(trained, [0, 1])


def test_classes_that_hold_several_folders(tmp_path, caplog):
    put(tmp_path, pets("photo", "sketch"))
    kept, one, same = warned(caplog, "several folders", tmp_path)
    assert kept["label"].tolist() == same["label"].tolist() == [0, 0, 1, 1]
    assert_true_labels(one, [0, 1])


@pytest.mark.parametrize("form", ["{}", "class{}", "{}_x"])
def test_numbered_classes(tmp_path, caplog, form):
    put(tmp_path, {f"{form.format(n)}/a.png": n for n in range(11)})
    kept, numeric, text = warned(caplog, "sorted as text", tmp_path)
    assert kept.class_names == text.class_names == tuple(sorted(map(form.format, range(11))))
    assert_true_labels(numeric, greys(kept))


def test_images_outside_the_classes(tmp_path, caplog):
    put(tmp_path, pets("x") | {"x/cover.png": 5})
    for source in warned(caplog, r"1 image\(s\) directly in", tmp_path / "x"):
        assert_true_labels(source, [0, 1])


def test_a_test_split_with_other_classes(tmp_path, caplog):
    put(tmp_path, pets("test") | {"train/ant/0.png": 0, "train/bee/0.png": 1})
    kept, own, unlabelled = warned(caplog, "without labels", tmp_path, "test")
    assert list(kept.spec) == list(unlabelled.spec) == ["image"]
    assert_true_labels(own, [0, 1])


def test_pictures_of_other_types_are_counted(tmp_path, caplog):
    put(tmp_path, pets("x") | {"x/dog/1.HEIC": "", "x/cat/2.heic": "", "x/cat/3.cr2": ""})
    put(tmp_path, {"x/cat/notes.txt": ""})
    assert list(map(len, warned(caplog, "read: 2 .heic, 1 .cr2. ", tmp_path / "x"))) == [2, 2]
    with pytest.raises(jd.DataError, match="other types: 1 '.heic'"):
        jd.load(put(tmp_path / "y", {"dog/1.heic": ""}))


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_twelve_bits_in_sixteen(tmp_path, caplog, kind):
    values = np.linspace(0, 4095, 64).astype(np.uint16).reshape(8, 8)
    put(tmp_path, {"a.png": encode(values, kind), "dark.png": encode(values // 9, kind)})
    kept, scaled, same = warned(caplog, "above 4,095", tmp_path)
    for source, step in ((kept, 256), (scaled, 16), (same, 256)):
        np.testing.assert_array_equal(
            source["image"][..., 0], [values // step, values // 9 // step]
        )
    put(tmp_path, {"full.png": encode(values * 16, kind)})
    assert len(quiet_load(caplog, tmp_path)) == 3
    with pytest.raises(jd.DataError, match="full.png holds the value 65,520.*bits=12"):
        jd.load(tmp_path, bits=12, skip_damaged=True)


def test_twelve_bits_of_colour(tmp_path, caplog):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    values = np.linspace(0, 4095, 60).astype(">u2").reshape(4, 5, 3)
    header = b"IHDR" + struct.pack(">IIBBBBB", 5, 4, 16, 2, 0, 0, 0)
    rows = b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in values))
    put(tmp_path, {"a.png": b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, [header, rows, b"IEND"]))})
    for source, step in zip(warned(caplog, "above 4,095", tmp_path), (256, 16, 256), strict=True):
        np.testing.assert_array_equal(source["image"][0], values // step)


@pytest.mark.parametrize("place", ["train/labels.txt", "train.csv", "train/metadata.csv"])
def test_a_label_file_that_would_be_ignored(tmp_path, caplog, place):
    put(tmp_path, {"train/a.png": 1, "train/b.png": 0, place: "id,label\na,1\nb,0"})
    kept, labelled, same = warned(caplog, "was not read", tmp_path)
    assert list(kept.spec) == list(same.spec) == ["image"]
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
    kept, labelled, same = warned(caplog, "other classes than their folders", tmp_path, fields=[])
    assert kept["label"].tolist() == same["label"].tolist() == [0, 0, 1]
    assert_true_labels(labelled, labels)


def test_tiny_imagenets_validation_split(tmp_path, caplog):
    put(tmp_path, {f"train/n0{n}/images/n0{n}_0.JPEG": n for n in range(3)})
    boxes = "val_0.JPEG\tn02\t0\t3\t44\t62\nval_1.JPEG\tn01\t5\t5\t60\t60\n"
    put(tmp_path / "val", {"images/val_0.JPEG": 2, "images/val_1.JPEG": 1, "boxes.txt": boxes})
    labelled, unlabelled = refused(caplog, "none is among the classes", tmp_path, "val")
    assert_true_labels(labelled, [2, 1])
    assert labelled.class_names == ("n00", "n01", "n02") and list(unlabelled.spec) == ["image"]


def zipped(folder):
    with zipfile.ZipFile(folder.with_suffix(".zip"), "w") as archive:
        for file in sorted(folder.rglob("*.*"), reverse=True):
            archive.write(file, file.relative_to(folder))
    return folder.with_suffix(".zip")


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
    nested = zipped(put(tmp_path, pets("y/seg_train") | pets("y/seg_test")) / "y")
    with pytest.raises(jd.DataError, match="Unpack it"):
        jd.load(nested)
    archive.write_bytes(archive.read_bytes()[:-30])
    with pytest.raises(jd.DataError, match="x.zip is a zip that is cut off"):
        jd.load(archive)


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
    assert list(map(os.path.basename, looked_at)) == [b"mixed", b"1.webp"]
