import os
import struct
import zlib

import numpy as np
import pytest
import scipy.io
from image_support import assert_images, encode, picture, write

import jaxdata as jd
from jaxdata.codecs import images
from jaxdata.errors import UnsplitError


def tree(root, *names):
    return [write(root / name, seed) for seed, name in enumerate(names)]


def test_classes_and_files_are_sorted_and_clutter_is_ignored(tmp_path):
    files = tree(
        tmp_path, "ant/b.JPEG", "ant/deep/er/a.Jpg", "train/1.png", "zébra/10.jpg", "zébra/9.jpg"
    )
    (tmp_path / "bee").mkdir()
    for clutter in (
        "ant/._b.JPEG",
        "ant/Thumbs.db",
        "ant/notes.txt",
        ".cache/x.jpg",
        "__MACOSX/ant/b.jpg",
    ):
        (tmp_path / clutter).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / clutter).write_text("not an image")
    source = jd.load(tmp_path, classes=["ant", "bee", "train", "zébra"])
    assert source.class_names == ("ant", "bee", "train", "zébra")
    assert source["label"].tolist() == [0, 0, 2, 3, 3]
    assert_images(source, files)


def test_a_further_split_shares_the_class_map_and_shifts_no_label(tmp_path):
    tree(tmp_path, "train/b/0.jpg", "train/c/0.jpg", "val_v2/a/0.jpg", "val_v2/c/0.jpg")
    for source in (jd.load(tmp_path / "val_v2"), jd.load(tmp_path, "val_v2")):
        assert source.class_names == ("b", "c", "a") and source["label"].tolist() == [2, 1]
    tree(tmp_path, "train_birds/x/0.jpg")
    assert jd.load(tmp_path / "train_birds").class_names == ("x",)


@pytest.mark.parametrize("train, val", [("train_v1", "val"), ("train2017", "val2017")])
def test_splits_with_no_plain_train_have_one_sorted_class_map(tmp_path, train, val):
    tree(tmp_path, f"{train}/a/0.jpg", f"{train}/b/0.jpg", f"{train}/c/0.jpg", f"{val}/c/0.jpg")
    for split, labels in ((train, [0, 1, 2]), (val, [2])):
        for source in (jd.load(tmp_path / split), jd.load(tmp_path, split)):
            assert source.class_names == ("a", "b", "c") and source["label"].tolist() == labels


def test_versions_of_a_data_set_leave_each_others_classes_alone(tmp_path):
    for kind in ("train", "test"):
        tree(tmp_path, f"{kind}_1/b/0.jpg", f"{kind}_2/a/0.jpg", f"{kind}_2/b/0.jpg")
    assert [jd.load(tmp_path / name).class_names for name in ("train_1", "test_1")] == [("b",)] * 2


def test_one_class_map_for_all_splits(tmp_path):
    tree(tmp_path, *(f"train/{name}/0.jpg" for name in "abc"), "val/b/0.jpg", "val/c/0.jpg")
    for source, labels in [
        (jd.load(tmp_path), [0, 1, 2]),
        (jd.load(tmp_path, "val"), [1, 2]),
        (jd.load(tmp_path, "validation"), [1, 2]),
        (jd.load(tmp_path / "val"), [1, 2]),
    ]:
        assert (source.class_names, source["label"].tolist()) == (("a", "b", "c"), labels)
    first = jd.load(tmp_path, "val", first_classes=2)
    assert (first.class_names, first["label"].tolist()) == (("a", "b"), [1])
    with pytest.raises(jd.DataError, match=r"no split 'test'.*\['train', 'val'\]"):
        jd.load(tmp_path, "test")


def test_the_listing_is_cached_and_only_changes_are_read_again(tmp_path, monkeypatch):
    files = tree(tmp_path, "a/0.jpg", "a/sub/1.jpg", "b/2.jpg")
    jd.load(tmp_path)
    read, examine = [], images.examine
    monkeypatch.setattr(
        images, "examine", lambda name, *rest: read.append(name) or examine(name, *rest)
    )
    assert_images(jd.load(tmp_path), files)
    assert not read
    write(files[0], 9)
    assert_images(jd.load(tmp_path), files)
    monkeypatch.setattr("jaxdata.formats.files.WATCHED_FILES", 0)
    files.insert(2, write(tmp_path / "a/sub/3.jpg", 3))
    assert_images(jd.load(tmp_path), files)
    files.append(write(tmp_path / "c/4.jpg", 4))
    files.pop(1).unlink()
    assert_images(jd.load(tmp_path), files)
    assert [os.path.basename(name) for name in read] == ["0.jpg", "3.jpg", "4.jpg"]


def test_small_images_of_one_size_become_plain_arrays(tmp_path):
    pixels = [picture(32, 32, seed) for seed in range(3)]
    (tmp_path / "a").mkdir()
    for number, image in enumerate(pixels):
        (tmp_path / f"a/{number}.png").write_bytes(encode(image, "PNG"))
    np.testing.assert_array_equal(jd.load(tmp_path)["image"], np.array(pixels), strict=True)


SYNSETS = ["n03", "n01", "n02", "n03"]
NAMES = [f"ILSVRC2012_val_{n:08}" for n in (1, 2, 3, 4)]
LABEL_FILES = {
    "synsets": "\n".join(SYNSETS),
    "numbers": "".join(
        f"{name}.JPEG {int(s[1:]) - 1}\n" for name, s in zip(NAMES, SYNSETS, strict=True)
    ),
    "kaggle": "ImageId,PredictionString\n"
    + "".join(
        f"{n},{s} 1 2 3 4 {s} 5 6 7 8 \n" for n, s in zip(NAMES[::-1], SYNSETS[::-1], strict=True)
    ),
    "devkit": "1\n2\n3\n1\n",
}


@pytest.mark.parametrize("form", LABEL_FILES)
def test_the_flat_validation_folder(tmp_path, form):
    tree(tmp_path, *(f"train/{synset}/0.jpg" for synset in SYNSETS[:3]))
    files = tree(tmp_path / "val", *(f"{name}.JPEG" for name in NAMES[1:]))
    labels = tmp_path / "ILSVRC2012_validation_ground_truth.txt"
    labels.write_bytes(LABEL_FILES[form].replace("\n", "\r\n").encode("utf-8-sig"))
    if form == "devkit":
        with pytest.raises(jd.DataError, match="need .*meta.mat"):
            jd.load(tmp_path, "val", labels=labels)
        rows = np.array(
            [(1, "n03"), (2, "n01"), (3, "n02")], [("ILSVRC2012_ID", "O"), ("WNID", "O")]
        )
        scipy.io.savemat(tmp_path / "meta.mat", {"synsets": rows})
    source = jd.load(tmp_path, "val", labels=labels)
    assert (source["label"].tolist(), source.class_names) == ([0, 1, 2], ("n01", "n02", "n03"))
    assert_images(jd.load(tmp_path, "val", labels=labels, first_classes=2), files[:2])
    with pytest.raises(jd.DataError, match="labels="):
        jd.load(tmp_path, "val")


def test_imagenets_real_validation_labels(tmp_path, real_data):
    tree(tmp_path, "ILSVRC2012_val_00000001.JPEG", "ILSVRC2012_val_00000002.JPEG")
    source = jd.load(tmp_path, labels=real_data / "imagenet_labels/validation_synsets.txt")
    assert source["label"].tolist() == [65, 970]
    assert (
        list(source.class_names) == (real_data / "imagenet_labels/synsets.txt").read_text().split()
    )


def huge_png():
    header = b"IHDR" + struct.pack(">IIBBBBB", 60_000, 60_000, 8, 2, 0, 0, 0)
    return (
        b"\x89PNG\r\n\x1a\n\0\0\0\r"
        + header
        + struct.pack(">I", zlib.crc32(header))
        + b"\0\0\0\0IDAT"
    )


JPEG, PNG, WEBP = (encode(picture(300, 200), kind) for kind in ("JPEG", "PNG", "WEBP"))
BAD = {
    "cut jpeg": (JPEG[:-200], "cut off or damaged"),
    "cut and closed jpeg": (JPEG[:-2000] + b"\xff\xd9", "cut off or damaged"),
    "holed jpeg": (JPEG[:3000] + JPEG[5000:], "cut off or damaged"),
    "zeroed jpeg": (JPEG[:3000] + bytes(2000) + JPEG[5000:], "cut off or damaged"),
    "cut png": (PNG[:-200], "cut off or damaged"),
    "flipped png": (PNG[:-30] + bytes([PNG[-30] ^ 1]) + PNG[-29:], "cut off or damaged"),
    "cut webp": (WEBP[:-200], "cut off or damaged"),
    "empty": (b"", "not an image"),
    "postscript": (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "not an image"),
    "huge": (huge_png(), "limit is 80,000,000 pixels"),
}


@pytest.mark.parametrize("fault", BAD)
def test_a_bad_image_is_named_or_skipped_on_request(tmp_path, fault, caplog):
    good = tree(tmp_path, "a/0.jpg", "b/2.jpg")
    (tmp_path / "a/1.jpg").write_bytes(BAD[fault][0])
    with pytest.raises(jd.DataError, match=rf"a/1\.jpg .*{BAD[fault][1]}"):
        jd.load(tmp_path)
    source = jd.load(tmp_path, skip_damaged=True)
    assert_images(source, good)
    assert source["label"].tolist() == [0, 1] and "a/1.jpg" in caplog.text


def test_harmless_padding_is_no_damage(tmp_path):
    for number, data in enumerate([JPEG + b"trailer", JPEG[:-2] + bytes(500) + b"\xff\xd9"]):
        (tmp_path / f"{number}.jpg").write_bytes(data)
    assert_images(jd.load(tmp_path), [JPEG, JPEG])


def test_a_loop_of_links_and_an_empty_folder_are_named(tmp_path):
    (tmp_path / "a").mkdir()
    with pytest.raises(jd.DataError, match="is empty"):
        jd.load(tmp_path)
    (tmp_path / "a/again").symlink_to(tmp_path / "a")
    with pytest.raises(jd.DataError, match="again links back"):
        jd.load(tmp_path)


def labels_of(source):
    return source.class_names, source["label"].tolist()


@pytest.mark.parametrize(
    "text, expected",
    [
        ("filename,label\n1.jpg,2\n2.jpg,10", (None, [2, 10])),
        ("id,breed\n1,b\n2,a", (("a", "b"), [1, 0])),
        ("label\nb\na", (("a", "b"), [1, 0])),
        ("gone.jpg,a\n1.jpg,b\n2.jpg,c", (("a", "b", "c"), [1, 2])),
        ("1.jpg,-1\n2.jpg,5", (None, [-1, 5])),
        ("1.jpg,-1\n2.jpg,a", (("a",), [-1, 0])),
    ],
)
def test_headers_and_minus_one_are_not_classes(tmp_path, text, expected):
    tree(tmp_path, "1.jpg", "2.jpg")
    (tmp_path / "labels.csv").write_text(text)
    assert labels_of(jd.load(tmp_path, labels=tmp_path / "labels.csv")) == expected


def test_labels_by_order_count_skipped_images(tmp_path):
    files = tree(tmp_path, "a.jpg", "b.jpg", "c.jpg")
    files.pop(1).write_bytes(JPEG[:-200])
    (tmp_path / "labels.txt").write_text("x\ny\nz")
    source = jd.load(tmp_path, labels=tmp_path / "labels.txt", skip_damaged=True, order="text")
    assert labels_of(source) == (("x", "y", "z"), [0, 2])
    assert_images(source, files)


def test_a_zeroed_tail_is_not_padding(real_data):
    data = (real_data / "imagenet/n01775062/n01775062_wolf_spider.JPEG").read_bytes()
    half = len(data) // 2
    images.examine("padded", data[:-2] + bytes(half) + data[-2:])
    with pytest.raises(jd.DataError, match="cut off or damaged"):
        images.examine("zeroed", data[:half] + bytes(half - 2) + data[-2:])


@pytest.mark.parametrize("marker", [b"\xff\xdb", b"\xff\xd0"])
def test_a_harmless_warning_hides_no_damage(marker):
    data = encode(picture(300, 200), restart_marker_rows=int(marker == b"\xff\xd0"))
    data = data.replace(marker, bytes(12) + marker, 1)
    images.examine("whole", data)
    with pytest.raises(jd.DataError, match="cut off or damaged"):
        images.examine("cut", data[: len(data) // 2] + b"\xff\xd9")


def test_a_damaged_avif_is_a_bad_image():
    data = encode(picture(48, 64), "AVIF")
    start = data.index(b"mdat") + 4
    for bad in (data[:start] + b"\xff" * (len(data) - start), data.replace(b"av1C", b"xxxx")):
        with pytest.raises(jd.DataError, match="cut off or damaged"):
            images.examine("x.avif", bad)


@pytest.mark.parametrize("val", [["images/0.jpg", "images/1.jpg"], ["0.jpg", "thumbs/1.jpg"]])
def test_folders_that_train_lacks_are_not_classes(tmp_path, val):
    tree(tmp_path, *(f"train/n0{n}/images/0.jpg" for n in (1, 2, 3)), "test/images/0.jpg")
    tree(tmp_path / "val", *val)
    (labels := tmp_path / "labels.txt").write_text("0.jpg n03\n1.jpg n02")
    names = ("n01", "n02", "n03")
    assert labels_of(jd.load(tmp_path, "train")) == (names, [0, 1, 2])
    assert labels_of(jd.load(tmp_path, "val", labels=labels)) == (names, [2, 1])
    assert labels_of(jd.load(tmp_path / "val", labels=labels)) == (names, [2, 1])
    assert list(jd.load(tmp_path, "test").spec) == ["image"]
    with pytest.raises(jd.DataError, match="none is among the classes.*labels="):
        jd.load(tmp_path, "val")


def test_splits_are_told_from_classes_by_structure(tmp_path):
    tree(tmp_path, "x/train/a/0.jpg", "x/train/b/0.jpg", "y/car/0.jpg", "y/train/0.jpg")
    (tmp_path / "x/devkit").mkdir()
    assert labels_of(jd.load(tmp_path / "x")) == (("a", "b"), [0, 1])
    assert labels_of(jd.load(tmp_path / "y")) == (("car", "train"), [0, 1])
    for split in ("train", "car"):
        with pytest.raises(UnsplitError):
            jd.load(tmp_path / "y", split)


def test_a_file_of_classes(tmp_path, monkeypatch, caplog):
    tree(tmp_path / "dogs", "golden retriever/0.jpg", "pug/0.jpg", "cat/0.jpg")
    (tmp_path / "classes.txt").write_text("pug\ngreat dane\ngolden retriever\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    source = jd.load(tmp_path / "dogs", classes="~/classes.txt")
    assert labels_of(source) == (("pug", "great dane", "golden retriever"), [2, 0])
    assert "does not name: 'cat'" in caplog.text


@pytest.mark.parametrize(
    "extra", ["metadata.parquet", "train/metadata.parquet", "train.tar", "devkit/kit.tar.gz"]
)
def test_a_stray_table_or_tar_leaves_an_image_folder_one(tmp_path, extra):
    tree(tmp_path, "train/a/0.jpg", "train/b/0.jpg", extra)
    assert labels_of(jd.load(tmp_path, "train")) == (("a", "b"), [0, 1])
