"""`jaxdata pack --ray`, compared with the same command on one machine."""

import shutil
import signal

import numpy as np
import pytest
from image_support import encode, picture
from ray_support import die_once
from support import python

import jaxdata as jd
from jaxdata import cluster
from jaxdata.cli.main import main
from jaxdata.store import manifest
from jaxdata.writing import packing

ROWS = 300


@pytest.fixture
def photos(tmp_path, monkeypatch):
    """A folder of images, at a path that is relative to this process's working folder."""
    monkeypatch.chdir(tmp_path)
    for row in range(ROWS):
        file = tmp_path / "photos" / f"class{row // 100}" / f"{row:03}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(encode(picture(20 + row % 9, 40, row)))
    return "photos"


def contents(folder):
    """All that a pack holds, apart from the random names of its files."""
    found = manifest.read(folder / manifest.MANIFEST)
    arrays = found.arrays.items()
    return found.meta, [(k, e.dtype, e.shape, (folder / e.file).read_bytes()) for k, e in arrays]


def packed(data, out, *flags):
    assert main(["pack", f"--data={data}", f"--out={out}", *flags]) == 0
    return contents(out)


@pytest.mark.parametrize("flags", [(), ("--max_side=32",), ("--quality=80", "--skip_damaged")])
def test_a_folders_pack_has_the_same_bytes(ray_address, photos, tmp_path, flags):
    if "--skip_damaged" in flags:
        (tmp_path / "photos/class1/150.jpg").write_bytes(encode(picture(40, 40))[:-300])
    expected = packed(photos, tmp_path / "here", *flags)
    assert packed(photos, tmp_path / "there", *flags, f"--ray={ray_address}") == expected


@pytest.mark.parametrize("flags", [(), ("--quality=80",)])
def test_a_pack_of_arrays_has_the_same_bytes(ray_address, photos, tmp_path, flags):
    np.savez("a.npz", image=[picture(16, 16, row) for row in range(70)], label=np.arange(70))
    expected = packed("a.npz", tmp_path / "here", *flags)
    assert packed("a.npz", tmp_path / "there", *flags, f"--ray={ray_address}") == expected


@pytest.mark.parametrize("flags", [(), ("--quality=80",)])
def test_a_pack_of_streamed_data_has_the_same_bytes(ray_address, photos, tmp_path, web, flags):
    packed(photos, tmp_path / "first")
    url = web.put_folder("first", tmp_path / "first")
    expected = packed(tmp_path / "first", tmp_path / "local", *flags)
    flags = (*flags, '--options={"cache_bytes": 100000}')
    assert packed(url, tmp_path / "here", *flags) == expected
    assert packed(url, tmp_path / "there", *flags, f"--ray={ray_address}") == expected
    assert len(web.gets) < ROWS / 2


def test_a_pack_continues_after_the_command_and_then_a_worker_is_killed(
    ray_address, photos, tmp_path, monkeypatch
):
    program = """if True:
        import os, signal, sys
        from jaxdata.cli.main import main
        from jaxdata.data import columns
        from jaxdata.store.array_writer import ArrayWriter
        def checkpoint(out):
            out.checkpoint()
            os.kill(os.getpid(), signal.SIGKILL)
        ArrayWriter.checkpoint_now_and_then, columns.CHUNK_BYTES = checkpoint, 80_000
        main(sys.argv[1:])
    """
    data, out, flags = tmp_path / photos, tmp_path / "there", ["--quality=80"]
    expected = packed(data, tmp_path / "here", *flags)
    flags.append(f"--ray={ray_address}")
    killed = python("-c", program, "pack", f"--data={data}", f"--out={out}", *flags, check=False)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    done = manifest.read(out / manifest.JOURNAL).arrays["label"].shape[0]
    assert 0 < done < 200
    marker, in_tiles = tmp_path / "killed", packing.in_tiles

    def fragile(max_side, quality, column, row):
        assert row >= done
        if row == 200:
            die_once(marker)
        return in_tiles(max_side, quality, column, row)

    monkeypatch.setattr(packing, "in_tiles", fragile)
    assert packed(data, out, *flags) == expected
    assert marker.exists()


def test_a_damaged_image_gives_the_same_message(ray_address, photos, tmp_path):
    (tmp_path / "photos/class1/150.jpg").write_bytes(encode(picture(40, 40))[:-300])
    messages = []
    for flags in ([], [f"--ray={ray_address}"]):
        with pytest.raises(SystemExit, match=r"150\.jpg") as caught:
            packed(photos, tmp_path / "out", "--quality=80", *flags)
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


def test_a_worker_that_cannot_see_the_data_says_so(ray_address, photos, tmp_path):
    source = jd.load(photos)
    shutil.rmtree(photos)
    with pytest.raises(jd.DataError, match=r"Ray worker on .* does not see the data .*photos"):
        list(cluster.ordered_map(ray_address, source.__getitem__, [0]))
