"""Mapped files that change under a stream, or under a source that is then pickled."""

import os
import pickle

import numpy as np
import pytest
from support import arrays, assert_same, needs_tensorflow

import jaxdata as jd
from jaxdata.data.source import table_of
from jaxdata.data.views import mapped_files
from jaxdata.host import batches
from jaxdata.io import watch

DATA = arrays(40)


def overwrite(path):
    with open(path, "r+b") as file:
        file.seek(500)
        file.write(bytes(1000))


def overwrite_and_restore_the_time(path):
    stat = path.stat()
    overwrite(path)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def write_through_a_mapping(path):
    np.memmap(path, mode="r+")[500:1500] = 0


def shorten(path):
    os.truncate(path, path.stat().st_size - 1)


def watch_of(source):
    return watch.Watch(mapped_files(table_of(source).views.values()))


def many_files(folder, count=30):
    for number in range(count):
        np.savez(folder / f"{number}.npz", **DATA)
        os.utime(folder / f"{number}.npz", (1, 1))
    return jd.load(folder / "*.npz")


@needs_tensorflow
@pytest.mark.parametrize("deliver", ["as_numpy", "for_jit"])
def test_a_stream_fails_before_it_delivers_a_wrong_batch(tmp_path, deliver):
    np.savez(tmp_path / "a.npz", **DATA)
    pipeline = jd.Pipeline(jd.load(tmp_path / "a.npz"), batch_size=8)
    with getattr(pipeline, deliver)() as stream:
        next(stream)
        overwrite(tmp_path / "a.npz")
        with pytest.raises(jd.DataError, match=r"a\.npz was overwritten.*rename it"):
            for _, batch in zip(range(50), stream, strict=False):
                assert (np.asarray(batch["image"]) == DATA["image"][batch["_index"]]).all()
        state = stream.state()
    for call in (pipeline.as_numpy, pipeline.as_dataset):
        with pytest.raises(jd.DataError, match="was overwritten"):
            call()
    np.savez(tmp_path / "new.npz", **DATA)
    os.replace(tmp_path / "new.npz", tmp_path / "a.npz")
    assert jd.Pipeline(jd.load(tmp_path / "a.npz"), batch_size=8).state_at(state) == state


@needs_tensorflow
def test_a_file_that_is_replaced_by_a_rename_goes_on_giving_its_old_rows(tmp_path):
    np.savez(tmp_path / "a.npz", **DATA)
    with jd.Pipeline(jd.load(tmp_path / "a.npz"), batch_size=8).as_numpy() as stream:
        np.savez(tmp_path / "new.npz", **arrays(3, seed=1))
        os.replace(tmp_path / "new.npz", tmp_path / "a.npz")
        overwrite(tmp_path / "a.npz")
        for _, batch in zip(range(30), stream, strict=False):
            assert (batch["image"] == DATA["image"][batch["_index"]]).all()


def test_a_file_that_has_shrunk_since_the_load_is_not_read(tmp_path):
    np.save(tmp_path / "a.npy", DATA["image"])
    pipeline = jd.Pipeline(jd.load(tmp_path / "a.npy"), batch_size=8)
    os.truncate(tmp_path / "a.npy", 0)
    for call in (pipeline.state_at, pipeline.batch_at):
        with pytest.raises(jd.DataError, match=r"a\.npy has shrunk from 7,808 to 0 bytes"):
            call(0)


@pytest.mark.parametrize("has_inotify", [True, False])
@pytest.mark.parametrize("change", [overwrite, write_through_a_mapping, shorten])
def test_one_of_many_files_is_noticed_at_once(tmp_path, change, has_inotify, monkeypatch):
    if not has_inotify:
        monkeypatch.setattr(watch, "_libc", None)
    watching = watch_of(many_files(tmp_path))
    watching.check()
    change(tmp_path / "17.npz")
    with pytest.raises(jd.DataError, match=r"17\.npz (was overwritten|has shrunk)"):
        watching.check()


def test_a_restored_time_hides_nothing_and_a_new_mode_is_no_change(tmp_path):
    watching = watch_of(many_files(tmp_path, 2))
    (tmp_path / "0.npz").chmod(0o600)
    os.link(tmp_path / "0.npz", tmp_path / "link")
    watching.check()
    overwrite_and_restore_the_time(tmp_path / "1.npz")
    with pytest.raises(jd.DataError, match=r"1\.npz was overwritten"):
        watching.check()


def test_a_batch_looks_at_two_files_however_many_there_are(tmp_path, monkeypatch):
    watching, looked_at, stat = watch_of(many_files(tmp_path)), [], os.stat
    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", lambda path: looked_at.append(path) or stat(path))
        assert len(list(batches._watched((n for n in range(15)), watching))) == 15
    assert len(looked_at) == len(set(looked_at)) == 30


def test_a_store_may_be_touched_or_added_to_but_not_overwritten(tmp_path):
    jd.save(jd.from_arrays(**DATA), tmp_path)
    watching = watch_of(jd.load(tmp_path))
    largest = max(tmp_path.glob("*.bin"), key=os.path.getsize)
    os.utime(largest, (1, 1))
    for _ in range(2):
        watching.check()
        with jd.writer(tmp_path) as out:
            out.append(**DATA)
    watching.check()
    overwrite(largest)
    with pytest.raises(jd.DataError, match=f"{largest.name} was overwritten"):
        watching.check()


def test_a_mapping_whose_file_was_replaced_is_not_pickled_as_that_file(tmp_path):
    values = np.zeros((300, 4096), np.uint8)
    np.save(tmp_path / "a.npy", values)
    mapped = np.load(tmp_path / "a.npy", mmap_mode="r")

    def replace():
        np.save(tmp_path / "new.npy", values)
        os.replace(tmp_path / "new.npy", tmp_path / "a.npy")

    replace()  # An equal file serves as well.
    assert not pickle.loads(pickle.dumps(jd.from_arrays(value=mapped)))["value"].any()
    values[2, 0] = 1
    replace()
    with pytest.raises(jd.DataError, match=r"no longer the file.*np\.array\(array\)"):
        pickle.dumps(jd.from_arrays(value=mapped))
    copy = pickle.loads(pickle.dumps(jd.from_arrays(value=np.array(mapped))))
    assert_same(copy[:], {"value": np.zeros_like(values)})
