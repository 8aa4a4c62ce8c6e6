"""Label files that could give an image a wrong label. Its grey value is its true class."""

from pathlib import Path

import numpy as np
import pytest
import scipy.io
from folder_support import assert_true_labels, put, quiet_load, refused, zipped
from label_support import advised

import jaxdata as jd
from jaxdata.formats.folder import nearby


@pytest.mark.parametrize("prefix", ["", "./", "d/", "/kaggle/input/d/", "C:\\d\\"])
@pytest.mark.parametrize("other, own", [("train", "test"), ("monday", "friday")])
def test_rows_for_another_folder_give_no_labels(tmp_path, caplog, prefix, other, own):
    put(tmp_path / "d", {f"{other}/0.png": 0, f"{other}/1.png": 1})
    put(tmp_path / "d", {f"{own}/0.png": 2, f"{own}/1.png": 3})
    rows = f"{prefix}{other}/0.png,0\n{prefix}{other}/1.png,1\n"
    put(tmp_path, {"other.csv": rows, "all.csv": f"{rows}{prefix}{own}/0.png,2"})
    folder = tmp_path / "d" / own
    with pytest.raises(jd.DataError, match="describes another folder: line 1"):
        jd.load(folder, labels=tmp_path / "other.csv")
    (part,) = refused(caplog, "no label for 1 of the 2", folder, labels=tmp_path / "all.csv")
    assert_true_labels(part, [2])


def test_rows_for_a_split_that_is_not_here_give_no_labels(tmp_path):
    put(tmp_path, {"test/0.png": 1, "l.csv": "train/0.png,0"})
    with pytest.raises(jd.DataError, match="describes another folder"):
        jd.load(tmp_path, "test", labels=tmp_path / "l.csv")


@pytest.mark.parametrize(
    "written, own, beside",
    [
        ("/home/dev/pictures", "train", {}),
        ("/old/val", "test", {}),
        ("train", "val", {"train/a.png": 3}),
        ("images", "images_256", {"images/a.png": 4}),
    ],
)
def test_rows_follow_images_that_were_moved_or_copied(tmp_path, caplog, written, own, beside):
    put(tmp_path, {f"{own}/a.png": 3, "l.csv": f"{written}/a.png,3", **beside})
    assert_true_labels(quiet_load(caplog, tmp_path / own, labels=tmp_path / "l.csv"), [3])


def test_numbers_for_zero_padded_class_folders(tmp_path, caplog):
    put(tmp_path, {f"train/0{n + 1}/a.png": n for n in range(3)} | {"val/x.png": 0, "val/y.png": 1})
    arguments = {"spec": tmp_path, "split": "val", "labels": tmp_path / "l.csv"}
    for rows in ("x,01\ny,02", "x,1\ny,2\nz,3", "x,0\ny,1"):
        put(tmp_path, {"l.csv": rows})
        assert_true_labels(quiet_load(caplog, **arguments), [0, 1])
    put(tmp_path, {"l.csv": "x,1\ny,2"})
    places, named = advised("name of the class '01' or the place of the class '02'", **arguments)
    assert places["label"].tolist() == [1, 2]
    assert_true_labels(named, [0, 1])


SPLITS = {"train/a.png": 0, "val/e.png": 0, "val/f.png": 2}
VAL = "image,label\ne.png,ant\nf.png,cow"


@pytest.mark.parametrize(
    "training",
    [
        "filename,label\na.png,ant\nb.png,bee\nc.png,cow",
        "class,bild\nant,a.png\nbee,b.png\ncow,c.png",
        ",id,species\n0,a,ant\n1,b,bee\n2,c,cow",
        "a.png,ant\nb.png,bee\nc.png,cow",
        "ant\nbee\ncow",
    ],
)
def test_a_training_file_with_other_headings(tmp_path, caplog, training):
    put(tmp_path, SPLITS | {"train.csv": training, "val.csv": VAL})
    assert_true_labels(quiet_load(caplog, tmp_path, "val", labels=tmp_path / "val.csv"), [0, 2])


@pytest.mark.parametrize(
    "name, others", [("val.csv", {}), ("answers.csv", {}), ("val.csv", {"train.csv": b"\xff"})]
)
def test_classes_from_a_held_out_file_alone(tmp_path, caplog, name, others):
    put(tmp_path, SPLITS | {name: VAL} | others)
    for spec in ((tmp_path, "val"), (tmp_path / "val",)):
        (alone,) = refused(caplog, "held-out split.* classes=", *spec, labels=tmp_path / name)
        assert alone.class_names == ("ant", "cow")
        source = quiet_load(caplog, *spec, labels=tmp_path / name, classes=["ant", "bee", "cow"])
        assert_true_labels(source, [0, 2])


def test_one_file_for_all_splits(tmp_path, caplog):
    put(tmp_path, SPLITS | {"all.csv": VAL + "\na.png,bee"})
    assert_true_labels(quiet_load(caplog, tmp_path, "val", labels=tmp_path / "all.csv"), [0, 2])


def test_an_array_follows_order(tmp_path, caplog):
    folder, labels = put(tmp_path / "d", {f"{n}.png": n for n in (1, 2, 10)}), [1, 2, 10]
    assert_true_labels(quiet_load(caplog, folder, labels=labels, order="numeric"), [1, 10, 2])
    assert quiet_load(caplog, folder, labels=labels, order="text")["label"].tolist() == labels
    with pytest.raises(jd.DataError, match="labels=.1, 2, 10., order='numeric'"):
        jd.load(folder, labels=labels)
    put(folder, {"1.png": b"damaged"})
    for given in (labels, labels[1:]):
        source = jd.load(folder, labels=given, order="numeric", skip_damaged=True)
        assert_true_labels(source, [10, 2])
    with pytest.raises(jd.DataError, match="1 labels for 2 images"):
        jd.load(folder, labels=[1], skip_damaged=True)


@pytest.mark.parametrize(
    "lines, values, names",
    [
        ("red fox\nred deer", ["0", "1"], ("red fox", "red deer")),
        ("golden retriever\ncat", ["golden retriever", "cat"], ("golden retriever", "cat")),
        ("n02 tench, Tinca\nn01 goldfish", ["0", "1"], ("n02", "n01")),
        ("n02 tench, Tinca\nn01 goldfish", ["n02", "n01"], ("n02", "n01")),
        ("dog it barks\ncat it purrs", ["dog", "cat"], ("dog", "cat")),
        ("2 euro\n1 euro", ["2 euro", "1 euro"], ("2 euro", "1 euro")),
        ("dog,0\ncat,1", ["0", "1"], ("dog", "cat")),
    ],
)
def test_a_file_of_classes_for_a_flat_folder(tmp_path, caplog, lines, values, names):
    rows = f"a.png,{values[0]}\nb.png,{values[1]}"
    put(tmp_path, {"d/a.png": 0, "d/b.png": 1, "l.csv": rows, "c.txt": lines})
    files = {"labels": tmp_path / "l.csv", "classes": tmp_path / "c.txt"}
    source = quiet_load(caplog, tmp_path / "d", **files)
    assert_true_labels(source, [0, 1])
    assert source.class_names == names


def test_binary_label_files(tmp_path, caplog):
    folder = put(tmp_path / "d", {f"{n}.png": n for n in (1, 2, 10)})
    np.save(tmp_path / "l.npy", np.uint8([[1], [2], [10]]))
    text, numeric = refused(caplog, "order of their paths", folder, labels=tmp_path / "l.npy")
    assert text["label"].tolist() == [1, 2, 10]
    assert_true_labels(numeric, [1, 10, 2])
    np.save(tmp_path / "cube.npy", np.ones((3, 2, 2)))
    np.save(tmp_path / "objects.npy", np.array([1, 2, None]))
    np.savez(tmp_path / "l.npz", [1, 2, 10])
    scipy.io.savemat(tmp_path / "l.mat", {"labels": [1, 2, 10]})
    kinds = {"cube.npy": "float64", "objects.npy": "Object", "l.npz": "zip", "l.mat": "MATLAB"}
    for name, kind in kinds.items():
        with pytest.raises(jd.DataError, match=f"{name} .*{kind}.* array for labels="):
            jd.load(folder, labels=tmp_path / name)


@pytest.mark.parametrize("name", ["sample_submission.csv", "sampleSubmission.csv"])
def test_a_sample_submission_is_not_offered(tmp_path, caplog, name):
    rows = "file,label\nx.png,a\ny.png,b"
    put(tmp_path, {"d/x.png": 0, "d/y.png": 1, name: rows})
    assert list(quiet_load(caplog, tmp_path / "d").spec) == ["image"]
    put(tmp_path, {"answers.csv": rows})
    assert_true_labels(refused(caplog, "answers.csv has labels", tmp_path / "d")[0], [0, 1])


@pytest.mark.parametrize("pack", [Path, zipped])
@pytest.mark.parametrize("name", ["d/l.csv", "l.csv"])
def test_a_label_file_that_is_not_named(tmp_path, caplog, monkeypatch, pack, name):
    put(tmp_path, {"d/x.png": 0, "d/y.png": 1, "d/z.png": 5, name: "id,label\nx,0\ny,1"})
    monkeypatch.chdir(tmp_path)
    used, plain = refused(caplog, "l.csv has labels", pack(Path("d")))
    assert_true_labels(used, [0, 1])
    assert list(plain.spec) == ["image"] and len(plain) == 3


@pytest.mark.parametrize(
    "files",
    [
        {"log.csv": "epoch,steps\n0,100\n1,200\n2,300"},
        {"classes.txt": "0 cat\n1 dog\n2 cow"},
        {"c.csv": "file,caption\n0.png,a cat\n1.png,a dog"},
        {"c.txt": "0.png\ta small grey cat\n1.png\ta big old dog"},
        {f"d/{n}.txt": "0 1 1 2 2\n1 3 3 4 4" for n in range(3)},
        {"d/dataset.json": '{"name": "scans", "labels": {"a": "liver"}}'},
    ],
)
def test_other_files_near_the_images_are_no_labels(tmp_path, caplog, files):
    put(tmp_path, {f"d/{n}.png": n for n in range(3)} | files)
    assert list(quiet_load(caplog, tmp_path / "d").spec) == ["image"]


PETS = {"cat/a.png": 0, "cat/b.png": 1, "dog/c.png": 1}


@pytest.mark.parametrize("name, most", [("l.csv", 9), ("l.csv", 2), ("metadata.csv", 9)])
def test_a_file_beside_class_folders(tmp_path, caplog, monkeypatch, name, most):
    monkeypatch.setattr(nearby, "_MOST_IMAGES", most)

    def write(*labels):
        rows = "".join(f"{path},{label}\n" for path, label in zip(PETS, labels, strict=True))
        put(tmp_path, PETS | {name: "file_name,label\n" + rows})

    for agreeing in (("cat", "cat", "dog"), ("Cat", "", "Dog"), (1, 1, 2), ("x", "x", "y")):
        write(*agreeing)
        assert quiet_load(caplog, tmp_path)["label"].tolist() == [0, 0, 1]
    write("cat", "dog", "dog")
    by_file, by_folder = refused(caplog, "other classes than their folders", tmp_path)
    assert_true_labels(by_file, [0, 1, 1])
    assert by_folder["label"].tolist() == [0, 0, 1]


@pytest.mark.parametrize("labels, numbers", [("xyx", [0, 1, 0]), ("075", [0, 7, 5])])
def test_a_file_with_other_classes_than_the_splits_folders(tmp_path, caplog, labels, numbers):
    put(tmp_path, {f"{split}/{path}": 0 for split in ("train", "val") for path in PETS})
    put(tmp_path, {"train.csv": "".join(f"{p},{x}\n" for p, x in zip(PETS, labels, strict=True))})
    by_file, _ = refused(caplog, "other classes than their folders", tmp_path)
    assert by_file["label"].tolist() == numbers and by_file.class_names != ("cat", "dog")


def test_labels_from_one(tmp_path, caplog):
    put(tmp_path, {"d/a.png": 0, "d/b.png": 2, "l.csv": "id,label\na,1\nb,3\nc,2"})
    arguments = {"spec": tmp_path / "d", "labels": tmp_path / "l.csv"}
    shifted, kept = advised("may count from 1", **arguments)
    assert_true_labels(shifted, [0, 2])
    assert kept["label"].tolist() == [1, 3]
    assert_true_labels(refused(caplog, "does not name it", tmp_path / "d")[0], [0, 2])
    assert_true_labels(advised("may count from 1", **arguments, classes=list("xyz"))[0], [0, 2])


def test_a_held_out_file_may_lack_class_0(tmp_path, caplog):
    put(tmp_path, {"val/a.png": 1, "val/b.png": 2, "val.csv": "id,label\na,1\nb,2\nc,3"})
    put(tmp_path, {"train.csv": "id,label\nx,0\ny,1\nz,2"})
    assert_true_labels(quiet_load(caplog, tmp_path / "val", labels=tmp_path / "val.csv"), [1, 2])


def test_another_letter_case_in_a_held_out_file(tmp_path):
    put(tmp_path, SPLITS | {"train.csv": "a.png,ant\nb.png,cow", "val.csv": "e.png,ant\nf.png,Cow"})
    with pytest.raises(jd.DataError, match="line 2: .*'Cow'"):
        jd.load(tmp_path, "val", labels=tmp_path / "val.csv")


@pytest.mark.parametrize(
    "heading, values, contradicts",
    [
        ("licence", ["MIT", "CC0"], False),
        ("fold", ["0", "1"], False),
        ("label", ["0", "1"], True),
        ("animal", ["dog", "cat"], True),
    ],
)
def test_only_a_column_of_classes_can_contradict_the_folders(
    tmp_path, caplog, heading, values, contradicts
):
    files = {f"{name}/{name}{n}.png": k for k, name in enumerate(["cat", "dog"]) for n in range(4)}
    rows = [f"{file},{100 + n},{values[n % 2]}\n" for n, file in enumerate(files)]
    put(tmp_path, files | {"manifest.csv": f"file,bytes,{heading}\n" + "".join(rows)})
    if contradicts:
        with pytest.raises(jd.DataError, match="other classes than their folders"):
            jd.load(tmp_path)
    else:
        assert_true_labels(quiet_load(caplog, tmp_path), [0] * 4 + [1] * 4)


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
