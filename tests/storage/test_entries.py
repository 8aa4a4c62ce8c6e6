"""`jaxdata cache`: what it lists, what it removes and what it leaves."""

import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from servers import cut, npz
from support import arrays, assert_same

import jaxdata as jd
from jaxdata.cli.main import main
from jaxdata.store import array_writer, cache, entries, manifest

OLD, NEW = arrays(500), arrays(600, seed=1)
DIGEST = "0" * 32


@pytest.fixture
def run(capsys):
    def command(*flags):
        assert main(["cache", *flags]) == 0
        return capsys.readouterr().out

    return command


def loaded(path, data):
    np.savez_compressed(path, **data)
    return jd.load(path)


def test_entries_are_listed_with_their_size_and_origin(tmp_path, cache_dir, run, monkeypatch):
    assert "0 entries" in run() and "jaxdata cache --prune" in run("--help")
    monkeypatch.chdir(tmp_path)
    loaded("a\x1b.npz", OLD)
    size, name, origin = run().splitlines()[0].split()
    on_disk = sum(file.stat().st_size for file in (cache_dir / name).iterdir())
    assert (size, origin) == (f"{on_disk / 1000:.1f}kB", ascii(f"{tmp_path}/a\x1b.npz"))
    assert on_disk > OLD["image"].nbytes


@pytest.mark.parametrize("reason", ["has changed", "is gone"])
def test_only_the_entries_of_an_outdated_input_are_removed(tmp_path, cache_dir, run, reason):
    loaded(tmp_path / "part-0.npz", arrays(9, seed=5))
    kept = set(os.listdir(cache_dir))
    np.savez_compressed(tmp_path / "part-1.npz", **OLD)
    source = jd.load(tmp_path / "part-*.npz")
    everything = set(os.listdir(cache_dir))
    assert "utdated" not in run()
    if reason == "is gone":
        os.remove(tmp_path / "part-1.npz")
    else:
        np.savez_compressed(tmp_path / "part-1.npz", **NEW)
    assert f"part-1.npz  [outdated: its input {reason}]" in run()
    assert set(os.listdir(cache_dir)) == everything
    run("--prune")
    assert set(os.listdir(cache_dir)) == kept
    assert_same(source[9:], OLD)


def test_an_entry_stays_while_any_input_that_used_it_does(tmp_path, run):
    loaded(tmp_path / "a.npz", OLD)
    (tmp_path / "a.npz").rename(tmp_path / "b.npz")
    jd.load(tmp_path / "b.npz")
    assert "Removed 0 entries" in run("--prune")
    assert f"{tmp_path}/a.npz, {tmp_path}/b.npz" in run()


def test_what_was_made_from_an_input_goes_with_it(tmp_path, cache_dir, run):
    for name in ("a/0", "b/0"):
        (tmp_path / "data" / name).parent.mkdir(parents=True)
        Image.new("RGB", (4, 4)).save(tmp_path / f"data/{name}.png")
    np.save(tmp_path / "data/.wide.npy", np.zeros((1 << 16, 64), np.float64))
    jd.load(tmp_path / "data")
    jd.load(tmp_path / "data/.wide.npy", image_key=None, labels=False)
    assert len(os.listdir(cache_dir)) == 2 and "  -" not in run()
    assert "Removed 0 entries" in run("--prune")
    shutil.rmtree(tmp_path / "data")
    run("--prune")
    assert os.listdir(cache_dir) == []


def test_the_old_version_of_a_download_goes_and_the_new_one_serves_offline(
    web, tmp_path, cache_dir, run, monkeypatch
):
    for data in (NEW, OLD, NEW):
        np.savez_compressed(tmp_path / "a.npz", **data)
        web.files["/a.npz"] = (tmp_path / "a.npz").read_bytes()
        jd.load(f"{web.url}/a.npz")
    web.files["/b.npz"], web.faults = npz(OLD), [cut(70_000), 403]
    with pytest.raises(jd.DataError):
        jd.load(f"{web.url}/b.npz")
    web.stop()
    said = run("--prune")
    assert f"{web.url}/a.npz  [outdated: its input has changed]" in said
    assert "Removed 3 entries" in said  # The old version's two members, and the start of b.npz.
    assert [file.stat().st_size for file in cache_dir.rglob("*.npz")] == [len(web.files["/a.npz"])]
    before = set(os.listdir(cache_dir))
    monkeypatch.setenv("JAXDATA_OFFLINE", "1")
    assert_same(jd.load(f"{web.url}/a.npz")[:], NEW)
    assert set(os.listdir(cache_dir)) == before


def test_leftovers_go_but_not_while_they_are_written(cache_dir, run):
    def build(out):
        out.append("a", np.arange(5))
        assert "[being written]" in run() and "Removed 0 entries" in run("--prune")
        shutil.copytree(out.path, cache_dir / f"killed-{DIGEST}")

    cache.cached("test", 1, build)
    assert f"killed-{DIGEST}  -  [outdated: its writer was stopped]" in run("--prune")
    assert os.listdir(cache_dir) == [cache.entry_path("test", 1).name]


def test_an_entry_that_a_writer_takes_after_the_scan_stays(cache_dir):
    path = cache.entry_path("test", 1)
    with array_writer.locked(path):
        (path / manifest.SCRATCH).touch()
    os.utime(path, (0, 0))
    found = entries.scan()
    assert found[0].outdated
    with array_writer.locked(path):
        assert list(entries.remove_outdated(found)) == []
    cache.cached("test", 1, lambda out: out.append("a", np.arange(5)))
    assert list(entries.remove_outdated(found)) == [] and (path / manifest.MANIFEST).exists()


def test_entries_of_the_first_release_go(cache_dir, run):
    shutil.copytree(Path(__file__).parents[1] / "stored/source-v1", cache_dir / f"idx-{DIGEST}")
    assert run("--prune").count("an older jaxdata") == 1 and os.listdir(cache_dir) == []


def test_nothing_that_jaxdata_did_not_put_there_is_removed(tmp_path, cache_dir, run):
    jd.save(jd.from_arrays(**OLD), cache_dir / "my-save")
    (cache_dir / f"thesis-{DIGEST}").mkdir()
    (cache_dir / f"thesis-{DIGEST}/notes.txt").touch()
    (cache_dir / f"file-{DIGEST}").touch()
    (tmp_path / manifest.SCRATCH).touch()
    (cache_dir / f"npz-{DIGEST}").symlink_to(tmp_path)
    before = sorted([*cache_dir.rglob("*"), *tmp_path.iterdir()])
    assert "Removed 0 entries" in run("--prune")
    assert sorted([*cache_dir.rglob("*"), *tmp_path.iterdir()]) == before


def test_a_read_only_cache_serves_a_url_and_a_new_origin(web, tmp_path, run, monkeypatch):
    loaded(tmp_path / "a.npz", OLD)
    web.files["/a.npz"] = (tmp_path / "a.npz").read_bytes()
    jd.load(f"{web.url}/a.npz")
    shutil.copy(tmp_path / "a.npz", tmp_path / "b.npz")

    def refuse(path, *_, **__):  # Permissions would not stop root.
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))

    for name in ("pathlib.Path.mkdir", "pathlib.Path.write_bytes", "os.utime", "filelock.FileLock"):
        monkeypatch.setattr(name, refuse)
    for spec in (f"{web.url}/a.npz", tmp_path / "b.npz"):
        assert_same(jd.load(spec)[:], OLD)
    assert f"{web.url}/a.npz" in run()
