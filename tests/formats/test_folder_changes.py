"""What a later load notices of changes to a folder, and what it reads again."""

import os

import numpy as np
import pytest
from folder_support import assert_true_labels, greys, pets, put
from image_support import assert_images, encode, write
from PIL import Image

import jaxdata as jd
from jaxdata.codecs import images
from jaxdata.formats import files as loose_files
from jaxdata.formats.folder import layout
from jaxdata.io.tree import Node


@pytest.mark.parametrize("watched", [0, 100])
def test_a_mounted_bucket_shows_added_files_and_a_new_mount_reads_none(
    tmp_path, monkeypatch, watched
):
    """gcsfuse gives every folder the time of the mount, and numbers the files anew for each."""
    mount, read, stat, examine = [1], [], os.stat, images.examine

    def stamp_of(path):
        if os.path.isdir(path):
            return 0, mount[0], mount[0], mount[0]
        found = stat(path)
        return found.st_size, *[found.st_mtime_ns] * 2, found.st_ino + mount[0]

    def add(numbers):
        for n in numbers:
            Image.new("RGB", (4, 4), (n, n, n)).save(tmp_path / f"{n:02}.bmp")

    monkeypatch.setattr(loose_files, "WATCHED_FILES", watched)
    monkeypatch.setattr(loose_files, "stamp_of", stamp_of)
    monkeypatch.setattr(Node, "stamp", lambda node: None)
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
    monkeypatch.setattr(loose_files, "WATCHED_FILES", 0)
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
    monkeypatch.setattr(loose_files, "WATCHED_FILES", watched)
    for value, name in enumerate(["cat", "dog"]):
        pixels = np.full((side, side, 3), value, np.uint8)
        put(tmp_path, {f"{name}/0.bmp": encode(pixels, kind, compress_level=0)})
    set_times(tmp_path)
    assert [image.max() for image in jd.load(tmp_path)["image"]] == [0, 1]
    for old, new in (("cat", "x"), ("dog", "cat"), ("x", "dog")):
        (tmp_path / old).rename(tmp_path / new)
    assert [image.max() for image in jd.load(tmp_path)["image"]] == [1, 0]


def test_a_large_folder_watches_only_the_files_that_streams_do_not_read(tmp_path, monkeypatch):
    monkeypatch.setattr(loose_files, "WATCHED_FILES", 0)
    small = put(tmp_path / "small", {"0.png": 0, "1.png": 1})
    files = [write(tmp_path / "mixed/0.jpg"), write(tmp_path / "mixed/1.bmp", 1, "BMP")]
    assert greys(jd.load(small)) == [0, 1] and len(jd.load(tmp_path / "mixed")) == 2
    put(small, {"1.png": 7})
    write(files[1], 2, "BMP")
    assert greys(jd.load(small)) == [0, 7]
    assert_images(jd.load(tmp_path / "mixed"), files)
    looked_at, stamp_of = [], loose_files.stamp_of
    monkeypatch.setattr(
        loose_files, "stamp_of", lambda path: looked_at.append(path) or stamp_of(path)
    )
    jd.load(tmp_path / "mixed")
    assert list(map(os.path.basename, looked_at)) == ["", "1.bmp"]
