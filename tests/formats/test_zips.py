"""What is particular to zips of images."""

import json
import os
import zipfile

import numpy as np
import pytest
from folder_support import assert_true_labels, greys, pets, put, quiet_load, zipped
from image_support import encode

import jaxdata as jd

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


@pytest.mark.parametrize("labels", [[1, 2, 10], "../l.txt", "l.txt"])
def test_labels_by_order_are_checked_as_in_a_folder(tmp_path, labels):
    text = "1\n2\n10"
    archive = zipped(put(tmp_path / "d", {f"{n}.png": n for n in (1, 2, 10)} | {"l.txt": text}))
    put(tmp_path, {"l.txt": text})
    given = labels if isinstance(labels, list) else os.path.normpath(archive / labels)
    with pytest.raises(jd.DataError, match="order='numeric'"):
        jd.load(archive, labels=given)
    assert_true_labels(jd.load(archive, labels=given, order="numeric"), [1, 10, 2])


def test_rows_for_another_folder_of_the_zip_give_no_labels(tmp_path):
    files = {"val/0.png": 1, "test/0.png": 2, "l.csv": "val/0.png,1"}
    archive = zipped(put(tmp_path / "d", files))
    assert_true_labels(jd.load(archive, "val", labels=archive / "l.csv"), [1])
    with pytest.raises(jd.DataError, match="describes another folder"):
        jd.load(archive, "test", labels=archive / "l.csv")
