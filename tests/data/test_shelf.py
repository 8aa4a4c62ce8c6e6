import os

import numpy as np
import pytest
import support
from support import assert_same

import jaxdata as jd
from jaxdata.store.array_writer import ArrayWriter
from jaxdata.writing.shelf import Shelf


@pytest.fixture
def shelf(tmp_path):
    return Shelf(tmp_path / "shelf")


def test_save_load_list_delete(shelf, tmp_path):
    source = jd.load("sample", "test").subset([5, 1, 5])
    arrays = {
        "label": np.float64([[0.1, 1e300]]),
        "_big": np.int64([2**40]),
        "../mask": np.eye(3, dtype=bool)[:, ::2],
        "scalar": np.float16(2),
        "empty": np.empty((0, 3), np.uint64),
    }
    assert shelf.list() == []
    shelf.save("target", source)
    shelf.save("attack", arrays)
    shelf.save("one", np.arange(3))
    assert shelf.list() == ["attack", "one", "target"]
    assert_same(shelf.load("target")[:], source[:])
    assert_same(jd.load(tmp_path / "shelf/target")[:], source[:])
    assert shelf.load("target").class_names == source.class_names
    assert_same(shelf.load("attack"), arrays)
    np.testing.assert_array_equal(shelf.load("one"), np.arange(3), strict=True)
    shelf.delete("one")
    assert sorted(os.listdir(tmp_path / "shelf")) == ["attack", "target"]
    for call in shelf.load, shelf.delete:
        with pytest.raises(FileNotFoundError, match="nothing saved as 'one'.*'attack'"):
            call("one")


def test_readers_outlive_replacing_and_deleting(shelf):
    shelf.save("set", support.source(9))
    first = shelf.load("set")
    shelf.save("set", first.subset([2, 1]))
    second = shelf.load("set")
    shelf.delete("set")
    assert_same(first[:], support.arrays(9))
    assert_same(second[:], support.source(9)[[2, 1]])


def test_an_interrupted_save_keeps_the_old_one(shelf, monkeypatch):
    shelf.save("set", {"a": np.arange(2)})
    append = ArrayWriter.append

    def stop(out, name, rows):
        append(out, name, rows)
        raise KeyboardInterrupt

    monkeypatch.setattr(ArrayWriter, "append", stop)
    for name in "set", "new":
        with pytest.raises(KeyboardInterrupt):
            shelf.save(name, {"a": np.arange(5), "b": np.arange(5)})
    assert shelf.list() == ["set"]
    assert_same(shelf.load("set"), {"a": np.arange(2)})


@pytest.mark.parametrize(
    "value",
    [None, ["a"], [[1], [1, 2]], {1: [1]}, {"a": support.source(2)}, np.ma.array([1], mask=[1])],
)
def test_what_needs_pickle_is_refused(shelf, tmp_path, value):
    with pytest.raises(jd.DataError):
        shelf.save("set", value)
    assert not (tmp_path / "shelf").exists()


@pytest.mark.parametrize("name", ["", ".", "..", "../x", "a/../../x", "a\\b", "a\n", "a" * 201])
def test_a_name_stays_in_its_folder(shelf, tmp_path, name):
    for call in shelf.load, shelf.delete, lambda name: shelf.save(name, [1]):
        with pytest.raises(jd.DataError, match="cannot be a name"):
            call(name)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("link", ["link", "set/jaxdata.tmp"])
def test_links_are_not_followed(shelf, tmp_path, link):
    Shelf(tmp_path).save("outside", [7])
    shelf.save("set", [1])
    target = "outside" if link == "link" else "outside/jaxdata.json"
    (tmp_path / "shelf" / link).symlink_to(tmp_path / target)
    for call in shelf.load, shelf.delete, lambda name: shelf.save(name, [1]):
        with pytest.raises(jd.DataError, match="symbolic link"):
            call(link.split("/")[0])
    assert shelf.list() == ["set"] and Shelf(tmp_path).load("outside").tolist() == [7]


@pytest.mark.parametrize("file", ["notes", "notes/a.txt", "notes/jaxdata.json", "set/a.txt"])
def test_other_peoples_files_are_left_alone(shelf, tmp_path, file):
    shelf.save("set", [1])
    path = tmp_path / "shelf" / file
    path.parent.mkdir(exist_ok=True)
    path.write_text("mine")
    for call in shelf.delete, lambda name: shelf.save(name, [2]):
        with pytest.raises(jd.DataError):
            call(file.split("/")[0])
    assert path.read_text() == "mine" and shelf.load("set").tolist() == [1]
