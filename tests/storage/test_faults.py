"""Killed, concurrent and failing writes, and damage after the fact."""

import contextlib
import errno
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from image_support import write
from support import ROOT, arrays, assert_same, python, source

import jaxdata as jd
from jaxdata.codecs import tiles
from jaxdata.store import array_writer, reader
from jaxdata.writing import packing

OLD, NEW = arrays(50), arrays(60, seed=1)


def test_a_saved_view_round_trips_and_replacing_leaves_readers_whole(tmp_path):
    jd.save(jd.from_arrays(**OLD), tmp_path / "s")
    first = jd.load(tmp_path / "s")
    jd.save(first.subset([3, 1]), tmp_path / "s")
    assert_same(first[:], OLD)
    assert_same(jd.load(tmp_path / "s")[:], first[[3, 1]])
    assert len(list((tmp_path / "s").glob("*.bin"))) == 2
    jd.save(first.subset([]), tmp_path / "s")
    assert len(jd.load(tmp_path / "s")) == 0


def test_a_folder_of_the_users_is_not_written_to(tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    for path in (tmp_path, tmp_path / "thesis.txt"):
        with pytest.raises(jd.DataError, match="thesis.txt"):
            jd.save(source(3), path)
    assert os.listdir(tmp_path) == ["thesis.txt"]


@pytest.mark.parametrize("kind", ["save", "shelf", "pack", "cache", "listing", "download"])
def test_kill_9_at_random_moments_never_leaves_partial_data(kind, tmp_path):
    result = python(ROOT / "tests/storage/killer.py", kind, tmp_path)
    assert int(result.stdout) >= 5  # That many kills came before the write had finished.


def test_a_worker_killed_while_it_draws_a_bar_does_not_block_its_parent():
    program = """
import os
from jaxdata.io.progress import progress

bar = progress("before", 1)
if not os.fork():
    with bar.get_lock():
        os.kill(os.getpid(), 9)
os.wait()
print(progress("after", 7).total)
"""
    assert python("-c", program, timeout=60).stdout == "7\n"


def test_a_stopped_pack_is_refused_and_then_continued(tmp_path, monkeypatch):
    for seed in range(8):
        write(tmp_path / f"data/c/{seed}.jpg", seed)
    folder, encode, encoded = jd.load(tmp_path / "data"), tiles.encode_tiles, []
    monkeypatch.setattr("jaxdata.data.columns.CHUNK_BYTES", 1)
    monkeypatch.setattr(tiles, "encode_tiles", lambda *a: encoded.append(1) or encode(*a))

    def stop(self):
        self.checkpoint()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(array_writer.ArrayWriter, "checkpoint_now_and_then", stop)
        packing.pack(folder, tmp_path / "out", max_side=50, quality=None)
    with pytest.raises(jd.DataError, match="unfinished"):
        jd.load(tmp_path / "out")
    encoded.clear()
    packing.pack(folder, tmp_path / "out", max_side=50, quality=None)
    assert len(encoded) == 7
    packing.pack(folder, tmp_path / "unbroken", max_side=50, quality=None)
    assert_same(*(reader.open_store(tmp_path / name).arrays for name in ("out", "unbroken")))


def test_processes_that_start_together_build_an_entry_once(tmp_path):
    program = """if True:
        import sys, time, numpy as np
        from pathlib import Path
        from jaxdata.store import cache
        folder = Path(sys.argv[1])
        def build(out):
            with open(folder / "builds", "a") as log:
                log.write("x")
            time.sleep(0.5)
            out.append("a", np.arange(5))
        (folder / f"ready{sys.argv[2]}").touch()
        while len(list(folder.glob("ready*"))) < 3:
            time.sleep(0.01)
        print(cache.cached("test", 1, build).arrays["a"].sum())
    """
    command = [sys.executable, "-c", program, tmp_path]
    processes = [
        subprocess.Popen([*command, str(n)], stdout=subprocess.PIPE, cwd=ROOT) for n in range(3)
    ]
    assert [process.communicate(timeout=120)[0] for process in processes] == [b"10\n"] * 3
    assert (tmp_path / "builds").read_text() == "x"


@contextlib.contextmanager
def full_disk(monkeypatch):
    append = array_writer.ArrayWriter.append

    def fail(self, name, rows):
        append(self, name, rows[: len(rows) // 2])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(array_writer.ArrayWriter, "append", fail)
        yield


def test_a_full_disk_loses_nothing_and_leaves_nothing(tmp_path, cache_dir, monkeypatch):
    jd.save(jd.from_arrays(**OLD), tmp_path / "s")
    before = sorted(os.listdir(tmp_path / "s"))
    np.savez_compressed(tmp_path / "a.npz", **NEW)
    with full_disk(monkeypatch):
        with pytest.raises(OSError, match=f"No space.*{tmp_path}"):
            jd.save(jd.from_arrays(**NEW), tmp_path / "s")
        with pytest.raises(OSError, match="No space.*JAXDATA_CACHE"):
            jd.load(tmp_path / "a.npz")
    assert sorted(os.listdir(tmp_path / "s")) == before and not list(cache_dir.rglob("*.bin"))
    assert_same(jd.load(tmp_path / "s")[:], OLD)
    assert_same(jd.load(tmp_path / "a.npz")[:], NEW)


def test_a_read_only_cache_serves_what_it_has_and_explains_the_rest(
    tmp_path, cache_dir, monkeypatch
):
    for name, data in (("old", OLD), ("new", NEW)):
        np.savez_compressed(tmp_path / f"{name}.npz", **data)
    jd.load(tmp_path / "old.npz")

    def refuse(path, *_, **__):  # Permissions would not stop root.
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))

    monkeypatch.setattr(Path, "mkdir", refuse)
    assert_same(jd.load(tmp_path / "old.npz")[:], OLD)
    with pytest.raises(OSError, match=f"{cache_dir}.*Read-only.*JAXDATA_CACHE"):
        jd.load(tmp_path / "new.npz")


def test_a_removed_file_is_not_served_from_the_cache(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", **OLD)
    jd.load(tmp_path / "a.npz")
    (tmp_path / "a.npz").unlink()
    with pytest.raises(FileNotFoundError, match="a.npz"):
        jd.load(tmp_path / "a.npz")


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) * 2 // 3] ^= 1
    path.write_bytes(data)


DAMAGE = [flip_a_bit, os.remove, lambda path: os.truncate(path, 10)]


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("pattern", ["*.bin", "jaxdata.json"])
def test_a_damaged_cache_entry_is_rebuilt(tmp_path, cache_dir, damage, pattern):
    np.savez_compressed(tmp_path / "a.npz", **OLD)
    jd.load(tmp_path / "a.npz")
    for file in list(cache_dir.rglob(pattern)):
        damage(file)
    assert_same(jd.load(tmp_path / "a.npz")[:], OLD)


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("pattern", ["*.bin", "jaxdata.json"])
def test_a_damaged_saved_source_is_named(tmp_path, damage, pattern):
    jd.save(jd.from_arrays(**OLD), tmp_path)
    file = next(tmp_path.glob(pattern))
    damage(file)
    with pytest.raises(jd.DataError, match=f"{file} is damaged"):
        jd.load(tmp_path)
