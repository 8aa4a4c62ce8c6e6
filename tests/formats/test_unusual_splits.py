"""Splits under other names than train, val and test are never mixed up in silence."""

import fsspec
import numpy as np
import pytest
from folder_support import assert_true_labels, greys, pets, put, quiet_load, refused, suggested
from formats.test_containers import samples, write_tar
from PIL import Image
from support import arrays

import jaxdata as jd


@pytest.mark.parametrize(
    "train, other", [("training_set", "test"), ("train_images", "val"), ("trainval", "test")]
)
def test_a_folder_named_like_train_is_the_training_split(tmp_path, caplog, train, other):
    put(tmp_path, pets(train, other) | {f"{train}/dog/more.png": 1})
    for split in (None, "train", train):
        assert_true_labels(quiet_load(caplog, tmp_path, split), [0, 1, 1])
    assert_true_labels(quiet_load(caplog, tmp_path, other), [0, 1])


def test_the_only_usual_split_is_not_the_default_beside_other_images(tmp_path, caplog):
    put(tmp_path, pets("most", "test") | {"most/dog/more.png": 1})
    for split in (None, "train"):
        first, second = refused(caplog, "no split 'train'.*'most'", tmp_path, split)
        assert_true_labels(first, [0, 1, 1])
        assert_true_labels(second, [0, 1])
    assert_true_labels(quiet_load(caplog, tmp_path, "most"), [0, 1, 1])


@pytest.mark.parametrize("name", ["test set", "my_test", "link"])
def test_a_split_that_lacks_a_class_keeps_the_training_numbers(tmp_path, caplog, name):
    put(tmp_path / "d", pets("train") | {f"{'val' if name == 'link' else name}/dog/a.png": 1})
    (tmp_path / "link").symlink_to(tmp_path / "d/val")
    assert_true_labels(
        quiet_load(caplog, tmp_path / ("link" if name == "link" else f"d/{name}")), [1]
    )


@pytest.mark.parametrize(
    "names, message",
    [(("image", "mask"), "seem to be masks"), (("images_001", "images_002"), "may not be classes")],
)
def test_folders_that_are_hardly_classes_are_refused(tmp_path, caplog, names, message):
    put(tmp_path, {f"d/{name}/a.png": number for number, name in enumerate(names)})
    assert [0] in map(greys, refused(caplog, message, tmp_path / "d"))


def test_unlabeled_images_are_no_class_beside_train(tmp_path, caplog):
    put(tmp_path, {"train/a.png": 0, "unlabeled/a.png": 1})
    assert greys(quiet_load(caplog, tmp_path)) == [0]


def test_a_train_among_vehicles_is_a_class(tmp_path, caplog):
    put(tmp_path, {f"{name}/a.png": n for n, name in enumerate(["bus", "car", "ship", "train"])})
    assert_true_labels(quiet_load(caplog, tmp_path), [0, 1, 2, 3])


@pytest.mark.parametrize("names", [("train", "test", "sample"), ("train2017", "val2017")])
def test_a_flat_split_loads_by_its_name(tmp_path, caplog, names):
    put(tmp_path, {f"{name}/a.png": number for number, name in enumerate(names)})
    assert greys(quiet_load(caplog, tmp_path, names[1])) == [1]
    if "sample" in names:
        assert [0] in map(greys, refused(caplog, "named like splits", tmp_path))
    else:
        assert greys(quiet_load(caplog, tmp_path)) == [0]


def test_training_and_testing_shards_stay_apart(tmp_path):
    for label, name in enumerate(
        ["a/training-0", "a/testing-0", "b/training_data-train-0", "b/training_data-test-0"]
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_tar(tmp_path / f"{name}.tar", samples([label]))
    for root in (tmp_path, tmp_path.as_uri()):
        found = [jd.load(f"{root}/{f}", s)["label"].tolist() for f in "ab" for s in (None, "test")]
        assert found == [[0], [1], [2], [3]]


def test_advice_about_a_remote_folder_names_its_url(tmp_path, caplog):
    url = "memory://advice-about-a-folder"
    put(tmp_path, pets("most", "test_set"))
    for file in tmp_path.rglob("*.png"):
        with fsspec.open(f"{url}/{file.relative_to(tmp_path)}", "wb") as out:
            out.write(file.read_bytes())
    with pytest.raises(jd.DataError, match=rf"jd.load\('{url}") as error:
        jd.load(url)
    assert suggested(caplog, str(error.value))[0].class_names == ("cat", "dog")


def test_messages_point_at_the_cause(tmp_path):
    for name in ("train", "test"):
        np.savez(tmp_path / f"{name}.npz", **arrays(len(name)))
    assert (len(jd.load(tmp_path, "train")), len(jd.load(tmp_path, "test"))) == (5, 4)
    with pytest.raises(jd.DataError, match="labels= takes the labels themselves"):
        jd.load(tmp_path / "train.npz", labels=tmp_path / "test.npz")
    with pytest.raises(jd.DataError, match="archive of class folders, unpack it"):
        jd.load(write_tar(tmp_path / "a.tar", samples([0])[:1]))
    Image.fromarray(np.zeros((4, 4), np.float32)).save(tmp_path / "a.tif")
    with pytest.raises(jd.DataError, match="a.tif has float pixels"):
        jd.from_files([tmp_path / "a.tif"])
