"""`jaxdata index`, and how loads find and trust the index that it writes."""

import dataclasses
import os
import pickle
import shutil

import pytest
from image_support import assert_images
from shard_support import JPEGS, write_samples

import jaxdata as jd
from jaxdata.cli.main import main
from jaxdata.store import manifest


@pytest.fixture(autouse=True)
def shards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    for n, name in enumerate(["train-0", "train-1", "val-0"]):
        write_samples(tmp_path / f"data/{name}.tar", JPEGS[2 * n : 2 * n + 2], 2 * n)
    return tmp_path / "data"


@pytest.fixture
def no_scans(monkeypatch):
    return lambda: monkeypatch.delattr("jaxdata.formats.indexing.scanning.rows_of")


def test_loads_find_the_index_beside_the_shards(capsys, cache_dir, no_scans, caplog):
    assert main(["index", "data"]) == main(["index", "--data=data", "--split=val"]) == 0
    assert "The index is in " in capsys.readouterr().out
    no_scans()
    for spec in ("data", "data/train-*.tar"):
        assert_images(jd.load(spec), JPEGS[:4])
    assert jd.load("data", "val", first_label=4)["label"].tolist() == [0, 1]
    assert not os.listdir(cache_dir) and not caplog.text


def test_a_copy_of_the_folder_keeps_its_index(no_scans, caplog, monkeypatch):
    main(["index", "data"])
    shutil.copytree("data", "copy")
    no_scans()
    assert_images(jd.load("copy"), JPEGS[:4])
    monkeypatch.delattr("hashlib.file_digest")  # The copy is read only once.
    assert len(jd.load("copy")) == 4 and not caplog.text


def test_a_stale_or_damaged_index_is_not_used(shards, caplog):
    main(["index", "data"])
    main(["index", "data", "--out=named"])
    size = (shards / "train-1.tar").stat().st_size
    assert write_samples(shards / "train-1.tar", JPEGS[4:]).stat().st_size == size
    assert_images(jd.load("data"), JPEGS[:2] + JPEGS[4:])
    assert "train-1.tar has changed" in caplog.text and "jaxdata index" in caplog.text
    with pytest.raises(jd.DataError, match="named does not fit.*train-1.tar has changed"):
        jd.load("data", index="named")
    main(["index", "data"])
    max(shards.glob(".*/*/*.bin"), key=os.path.getsize).write_bytes(b"")
    assert len(jd.load("data")) == 4 and "is damaged" in caplog.text


def test_a_named_index_must_fit(tmp_path, no_scans, monkeypatch):
    main(["index", "data", "--out=named"])
    no_scans()
    kept = pickle.dumps(jd.load("data", index="named"))
    jd.save(jd.from_arrays(label=[1]), "saved")
    for options, message in [
        ({"split": "val"}, "lists other shards"),
        ({"label_key": None}, "other options"),
        ({"index": "absent"}, "no index at absent"),
        ({"index": "saved"}, "not an index"),
    ]:
        with pytest.raises(jd.DataError, match=message):
            jd.load("data", **{"index": "named"} | options)
    with pytest.raises(jd.DataError, match="named is an index of shards. Load the shards"):
        jd.load("named")
    monkeypatch.chdir("data")
    assert_images(pickle.loads(kept), JPEGS[:4])
    found = manifest.read(file := tmp_path / "named" / manifest.MANIFEST)
    manifest.write(file, dataclasses.replace(found, meta=found.meta | {"index_version": 2}))
    with pytest.raises(jd.DataError, match="its format has version 2"):
        jd.load(".", index="../named")


@pytest.mark.parametrize(
    "flags, message",
    [
        ([], "--data is required"),
        (["sample"], "sample needs no index"),
        (["data", "more"], "unexpected argument 'more'"),
        (["data", "--out=data"], "holds 'train-0.tar'"),
    ],
)
def test_mistakes_are_named(flags, message):
    with pytest.raises(SystemExit, match=message):
        main(["index", *flags])
