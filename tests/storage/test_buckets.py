"""Reading from and writing to moto's S3 server."""

import io
import json
import os
import pickle
import tarfile
import threading
import traceback
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image
from servers import npz
from support import arrays, assert_same

import jaxdata as jd
from jaxdata.cli.main import main
from jaxdata.writing import packing

OLD, NEW = arrays(50), arrays(50, seed=1)


def png(value, side=4):
    file = io.BytesIO()
    Image.new("RGB", (side, side), (value, 0, 0)).save(file, "PNG")
    return file.getvalue()


def rows(source):
    """Each row's red value and the name of its class."""
    names = [source.class_names[label] for label in source["label"]]
    return list(zip(source["image"][:, 0, 0, 0].tolist(), names, strict=True))


@pytest.fixture
def load(s3):
    return lambda path, **more: jd.load(f"{s3.url}/{path}", storage_options=s3.options, **more)


@pytest.fixture
def pets(s3):
    for value, key in enumerate(
        ["train/ant/0", "train/cat/0", "train/dog/0", "val/cat/0", "val/dog/0"]
    ):
        s3.put(f"pets/{key}.png", png(value))


@pytest.mark.parametrize("markers", [["pets/", "pets/val/", "pets/val/cat/"], ["pets", "pets/val"]])
def test_keys_that_mark_folders_are_skipped(s3, pets, load, markers):
    for key in markers:
        s3.put(key, b"")
    assert rows(load("pets/", split="val")) == [(3, "cat"), (4, "dog")]


def test_only_the_split_is_fetched_and_then_only_what_is_new(s3, pets, load):
    val = load("pets", split="validation")
    assert val["label"].tolist() == [1, 2]  # The class "ant" of train counts.
    assert s3.fetched() == ["pets/val/cat/0.png", "pets/val/dog/0.png"]
    s3.put("pets/val/cat/1.png", png(9))
    s3.put("pets/val/dog/0.png", png(8))
    assert rows(load("pets", split="val")) == [(3, "cat"), (9, "cat"), (8, "dog")]
    assert s3.fetched() == ["pets/val/cat/1.png", "pets/val/dog/0.png"]
    assert rows(load("pets")) == [(0, "ant"), (1, "cat"), (2, "dog")]
    assert s3.fetched() == [f"pets/train/{name}/0.png" for name in ("ant", "cat", "dog")]
    s3.client.delete_object(Bucket=s3.name, Key="pets/val/cat/0.png")
    assert rows(load("pets", split="val")) == [(9, "cat"), (8, "dog")]
    with pytest.raises(jd.DataError, match="no split 'vla'.*train.*val"):
        load("pets", split="vla")
    assert s3.fetched() == []


def test_a_pickled_folder_loads_into_another_cache(s3, pets, load, tmp_path, monkeypatch):
    s3.put("pets/val/dog/1.png", png(5, side=6))  # Images of two sizes are read in place.
    s3.put("classes.txt", b"dog\ncat\nant\n")
    pickled = pickle.dumps(load("pets", split="val", classes=f"{s3.url}/classes.txt"))
    monkeypatch.setenv("JAXDATA_CACHE", str(tmp_path))
    source = pickle.loads(pickled)
    found = zip(
        source["label"].tolist(), (image[0, 0, 0] for image in source["image"]), strict=True
    )
    assert sorted(found) == [(0, 4), (0, 5), (1, 3)]


def test_a_pickle_notices_a_local_label_file_that_changed(s3, load, tmp_path):
    np.save(file := io.BytesIO(), OLD["image"])
    s3.put("image.npy", file.getvalue())
    np.save(tmp_path / "y.npy", OLD["label"])
    pickled = pickle.dumps(load("image.npy", labels=tmp_path / "y.npy"))
    assert_same(pickle.loads(pickled)[:], OLD)
    np.save(tmp_path / "y.npy", NEW["label"])
    with pytest.raises(jd.DataError, match="changed since this source was pickled"):
        pickle.loads(pickled)


def test_only_the_shards_of_the_split_are_fetched(s3, load):
    for value, name in enumerate(["train-0", "train-1", "val-0"]):
        file = io.BytesIO()
        with tarfile.open(fileobj=file, mode="w") as tar:
            for member, body in (("a.png", png(value)), ("a.cls", b"%d" % value)):
                info = tarfile.TarInfo(member)
                info.size = len(body)
                tar.addfile(info, io.BytesIO(body))
        s3.put(f"shards/{name}.tar", file.getvalue())
    assert load("shards", split="val")["label"].tolist() == [2]
    assert s3.fetched() == ["shards/val-0.tar"]
    assert load("shards")["label"].tolist() == [0, 1]


def test_objects_are_fetched_several_at_a_time(s3, moto, pets, load):
    together = threading.Barrier(3, timeout=30)

    def meet(method, key):
        if method == "GET" and "/cat/1" in key:  # The load looks at a few others first.
            together.wait()

    for name in ("10", "11", "12", "2"):
        s3.put(f"pets/train/cat/{name}.png", png(0))
    moto.hook = meet
    assert len(load("pets")) == 7 and not together.broken


def test_a_misspelt_option_is_refused_before_the_download(s3, pets, load):
    with pytest.raises(jd.DataError, match="option 'first_class'.*first_classes"):
        load("pets", first_class=1)
    assert s3.fetched() == []


def test_a_public_bucket_needs_no_credentials(s3):
    s3.put("a.npz", npz(OLD), ACL="public-read")
    with pytest.raises(jd.DataError, match="NoCredentials.*'anon': True"):
        jd.load(f"{s3.url}/a.npz")
    assert_same(jd.load(f"{s3.url}/a.npz", storage_options={"anon": True})[:], OLD)


def test_storage_options_reach_a_label_file_but_no_message_or_cache_file(s3, moto, load, cache_dir):
    for name in OLD:
        np.save(file := io.BytesIO(), OLD[name])
        s3.put(f"{name}.npy", file.getvalue())
    source = load("image.npy", labels=f"{s3.url}/label.npy")
    assert_same(source[:], OLD)
    moto.hook = lambda method, key: "403 Forbidden"
    with pytest.raises(jd.DataError, match="Check your credentials") as refused:
        load("image.npy")
    wrong = s3.options | {"endpoint_url": s3.options["secret"]}
    with pytest.raises(jd.DataError, match=r"endpoint: \*\*\*") as invalid:
        jd.load(f"{s3.url}/image.npy", storage_options=wrong)
    said = [traceback.format_exception(error.value) for error in (refused, invalid)]
    kept = [(file, file.read_bytes()) for file in cache_dir.rglob("*") if file.is_file()]
    assert "dummy" not in f"{source} {said} {kept}"


def test_copies_serve_offline_while_the_bucket_is_down(s3, moto, pets, load, monkeypatch):
    s3.put("part-0.npz", npz(OLD))
    load("pets", split="val"), load("part-*.npz")
    moto.hook = lambda method, key: "503 Service Unavailable"
    with pytest.raises(jd.DataError, match="Service Unavailable.*JAXDATA_OFFLINE=1"):
        load("pets", split="val")
    monkeypatch.setenv("JAXDATA_OFFLINE", "1")
    assert rows(load("pets", split="val")) == [(3, "cat"), (4, "dog")]
    assert_same(load("part-*.npz")[:], OLD)
    with pytest.raises(jd.DataError, match="pets/train/.* cannot be read.*Service Unavailable"):
        load("pets", split="train")


@pytest.mark.parametrize("event", ["fails", "is replaced"])
def test_a_large_object_is_resumed_and_never_spliced(s3, moto, load, monkeypatch, event):
    monkeypatch.setattr("jaxdata.io.buckets.LONGEST_REQUEST", 1000)
    monkeypatch.setattr("jaxdata.io.buckets._PIECES_AHEAD", 1)
    s3.put("a.npz", npz(OLD))
    gets = []

    def on_the_ninth_block(method, key):
        gets.extend([key] * (method == "GET"))
        if method == "GET" and len(gets) == 9:
            return "503 Service Unavailable" if event == "fails" else s3.put(key, npz(NEW))

    moto.hook = on_the_ninth_block
    assert_same(load("a.npz")[:], OLD if event == "fails" else NEW)
    assert (len(gets) < 16) == (event == "fails")  # The object has 11 blocks.


def test_brackets_in_a_key_are_a_name_if_one_has_them(s3, load):
    s3.put("run [v2]/part-0.npz", npz(NEW))
    s3.put("run 2/part-0.npz", npz(OLD))
    for name in ("part-*.npz", "part-[01].npz", "part-0.npz"):
        assert_same(load(f"run [v2]/{name}")[:], NEW)
    assert_same(load("run [12]/part-*.npz")[:], OLD)


def test_a_key_that_would_leave_its_folder_is_refused(s3, load, cache_dir):
    s3.put("data/../../a.png", png(0))
    with pytest.raises(jd.DataError, match=r"'\.\./\.\./a.png'.*Rename"):
        load("data")
    assert not list(cache_dir.rglob("*.png"))


def test_save_uploads_the_data_then_the_manifest_then_removes_the_old(
    s3, load, tmp_path, cache_dir, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    jd.save(jd.from_arrays(**OLD), f"{s3.url}/s", storage_options=s3.options)
    assert not os.listdir(cache_dir) and not os.listdir(tmp_path)
    first, before = load("s"), s3.keys()
    s3.requests.clear()
    jd.save(jd.from_arrays(**NEW), f"{s3.url}/s/", storage_options=s3.options)
    writes = [m for m, key in s3.requests if m in ("PUT", "DELETE") and not key.endswith(".tmp")]
    data = len(before) - 1
    assert writes == ["PUT"] * (data + 1) + ["DELETE"] * data
    assert [key for method, key in s3.requests if method == "PUT"][-1] == "s/jaxdata.json"
    assert set(s3.keys()) & set(before) == {"s/jaxdata.json"}
    assert_same(load("s")[:], NEW)
    assert_same(first[:], OLD)


def test_a_failed_upload_leaves_the_old_save(s3, moto, load):
    jd.save(jd.from_arrays(**OLD), f"{s3.url}/s", storage_options=s3.options)
    before = s3.keys()
    moto.hook = lambda method, key: key.endswith("-1.bin") and method == "PUT" and "503 Busy"
    with pytest.raises(jd.DataError, match="/s cannot be written"):
        jd.save(jd.from_arrays(**NEW), f"{s3.url}/s", storage_options=s3.options)
    assert_same(load("s")[:], OLD)
    moto.hook = lambda method, key: None
    jd.save(jd.from_arrays(**NEW), f"{s3.url}/s", storage_options=s3.options)
    assert_same(load("s")[:], NEW)
    assert len(s3.keys()) == len(before)


@pytest.mark.parametrize("key", ["s", "s/thesis.txt", "s/train/jaxdata.json"])
def test_a_prefix_with_other_objects_is_left_alone(s3, key):
    s3.put(key, b"mine")
    with pytest.raises(jd.DataError, match="left alone|is a file"):
        jd.save(jd.from_arrays(**OLD), f"{s3.url}/s", storage_options=s3.options)
    assert s3.keys() == [key]


def test_pack_uploads(s3, pets, load, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy-key")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy-secret")
    options = '--options={"storage_options": {"skip_instance_cache": true}}'
    with pytest.raises(SystemExit, match="s3://absent/pack cannot be written"):
        main(["pack", f"--data={s3.url}/pets", "--out=s3://absent/pack", options])
    assert s3.fetched() == []
    main(["pack", f"--data={s3.url}/pets", f"--out={s3.url}/pack", options])
    assert f"3 rows into {s3.url}/pack" in capsys.readouterr().out and not os.listdir(tmp_path)
    assert rows(load("pack")) == [(0, "ant"), (1, "cat"), (2, "dog")]
    for data in (f"{s3.url}/pack", f"{s3.url}/pac*", f"{s3.url}/pack".replace("s3:", "s3a:")):
        with pytest.raises(SystemExit, match="is the data itself"):
            main(["pack", f"--data={data}", f"--out={s3.url}/pack/", options])
    assert main(["pack", f"--data={s3.url}/pet*", f"--out={s3.url}/pack", options]) == 0


@pytest.mark.parametrize("quality, packs", [(80, 0), (70, 1)])
def test_a_failed_upload_is_not_packed_again(s3, moto, pets, load, monkeypatch, quality, packs):
    options = f"--options={json.dumps({'storage_options': s3.options})}"
    command = ["pack", f"--data={s3.url}/pets", f"--out={s3.url}/pack", options]
    moto.hook = lambda method, key: method == "PUT" and key.endswith(".bin") and "503 Busy"
    with pytest.raises(SystemExit, match="cannot be written"):
        main([*command, "--quality=80"])
    moto.hook = lambda method, key: None
    monkeypatch.setattr(packing, "in_tiles", encoded := mock.Mock(wraps=packing.in_tiles))
    main([*command, f"--quality={quality}"])
    assert encoded.call_count == 3 * packs and len(load("pack")) == 3


def test_a_large_file_goes_up_in_parts_and_a_failed_upload_leaves_none(s3, moto, load, monkeypatch):
    monkeypatch.setattr("jaxdata.io.clients.PART_BYTES", 4000)
    monkeypatch.setattr("moto.s3.models.S3_UPLOAD_PART_MIN_SIZE", 4000)
    options = s3.options | {"s3_additional_kwargs": {"StorageClass": "STANDARD_IA"}}
    moto.hook = lambda method, key: method == "PUT" and key.endswith(".bin") and "403 Forbidden"
    with pytest.raises(jd.DataError, match="cannot be written"):
        jd.save(jd.from_arrays(image=OLD["image"]), f"{s3.url}/s", storage_options=options)
    assert "Uploads" not in s3.client.list_multipart_uploads(Bucket=s3.name)
    moto.hook = lambda method, key: None
    jd.save(jd.from_arrays(**OLD), f"{s3.url}/s", storage_options=options)
    assert_same(load("s")[:], OLD)
    listed = s3.client.list_objects_v2(Bucket=s3.name)["Contents"]
    assert any(item["ETag"].endswith('-3"') for item in listed)
    assert {item["StorageClass"] for item in listed} == {"STANDARD_IA"}


def test_other_urls_are_written_or_refused_and_never_become_local_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = jd.from_arrays(**OLD)
    for url in (f"memory://{tmp_path.name}/s", f"file://{tmp_path}/s"):
        jd.save(source, url)
        assert_same(jd.load(url)[:], OLD)
    for call, message in [
        (lambda: jd.save(source, "http://127.0.0.1/s"), "cannot be written over HTTP"),
        (lambda: jd.save(source, "s4://bucket/s"), "Protocol not known"),
        (lambda: jd.save(source, Path("s3://bucket/s")), "lost a slash"),
        (lambda: jd.Shelf(Path("s3://bucket/s")), "lost a slash"),
        (lambda: jd.Shelf("s3://bucket/s"), "is a URL"),
    ]:
        with pytest.raises(jd.DataError, match=message):
            call()
    assert os.listdir(tmp_path) == ["s"]


@pytest.mark.parametrize("scheme", ["memory", "file"])
def test_large_files_of_other_file_systems_are_read_in_blocks(tmp_path, monkeypatch, scheme):
    monkeypatch.setattr("jaxdata.io.file_systems.BLOCK_BYTES", 1000)
    for data in (OLD, NEW):
        jd.save(jd.from_arrays(**data), f"{scheme}://{tmp_path}/s")
        assert_same(jd.load(f"{scheme}://{tmp_path}/s")[:], data)


def test_a_label_file_in_the_folder_shares_the_training_classes(s3, load):
    s3.put("pets/train/a.png", png(0))
    s3.put("pets/train/metadata.csv", b"file_name,label\na.png,ant\nb.png,bee\nc.png,cow")
    s3.put("pets/test/e.png", png(2))
    s3.put("pets/test/metadata.csv", b"file_name,label\ne.png,cow")
    source = load("pets", split="test", labels=f"{s3.url}/pets/test/metadata.csv")
    assert (source.class_names, source["label"].tolist()) == (("ant", "bee", "cow"), [2])
