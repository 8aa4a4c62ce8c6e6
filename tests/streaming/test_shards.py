"""Shards in a bucket stream through their index, and give the batches of the local shards."""

import io
import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from image_support import encode, picture, pillow
from shard_support import (
    bytes_in,
    imagenet_records,
    noise,
    write_array_record,
    write_samples,
    write_tfrecord,
    write_zip,
)
from streaming_support import CROP, ROOMY, assert_same_batches, batches, disk_use
from support import assert_rows, assert_same, needs_tensorflow
from tfds_support import build_tfds

import jaxdata as jd
from jaxdata.cli.main import main
from jaxdata.data.source import table_of

pytestmark = needs_tensorflow

FILES = [*(noise(130, 130 + n, n) for n in range(7)), encode(picture(40, 40), "GIF")]
WRITERS = {
    "a.tar": write_samples,
    "a.tar.gz": write_samples,
    "a.tfrecord": lambda path, files: write_tfrecord(path, imagenet_records(files)),
    "a.array_record": lambda path, files: write_array_record(path, imagenet_records(files)),
    "a.zip": lambda path, files: write_zip(path, {f"{n}/a.jpg": x for n, x in enumerate(files)}),
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


def assert_streams_alike(remote, local):
    assert table_of(remote).fingerprint == table_of(local).fingerprint
    options = {"host": CROP, "epochs": 2, "batch_size": 4}
    assert_same_batches(batches(remote, **options)[0], batches(local, **options)[0])


@pytest.mark.parametrize("name", WRITERS)
def test_an_index_in_the_bucket_spares_every_host_the_scan(s3, folder, caplog, monkeypatch, name):
    local = jd.load(WRITERS[name](folder / name, FILES))
    s3.put_folder("data", folder)
    url, options = f"{s3.url}/data/{name}", {"storage_options": s3.options}
    monkeypatch.setenv("JAXDATA_CACHE", str(folder.parent / "host"))
    main(["index", url, f"--options={json.dumps(options)}"])
    assert disk_use(folder.parent / "host") < 5000
    caplog.clear()
    monkeypatch.delattr("jaxdata.formats.indexing.scanning.rows_of")
    remote = jd.load(url, cache_bytes=50_000, **options)
    assert_streams_alike(pickle.loads(pickle.dumps(remote)), local)
    assert not caplog.text


def test_without_an_index_a_host_warns_and_scans(web, folder, caplog, cache_dir):
    for n in range(2):
        write_samples(folder / f"{n}.tar", FILES[4 * n : 4 * n + 4], 4 * n)
    url = web.put_folder("data", folder)
    remote = jd.load(url + "/{0..1}.tar", cache_bytes=ROOMY)
    assert "reads all its" in caplog.text and "`jaxdata index`" in caplog.text
    assert bytes_in(cache_dir) < 8000
    assert_streams_alike(remote, jd.load(folder))


def test_a_forced_copy_must_fit_in_cache_bytes(web, folder):
    write_samples(folder / "a.tar.gz", FILES)
    with pytest.raises(jd.DataError, match="a.tar.gz is compressed.*cache_bytes"):
        jd.load(web.put_folder("data", folder) + "/a.tar.gz", cache_bytes=50_000)


def test_a_local_index_holds_after_an_upload_until_a_shard_changes(s3, folder, caplog):
    grey = [encode(picture(20, 20, n)[..., 0], "PNG") for n in range(6)]
    for n in range(2):
        write_samples(folder / f"{n}.tar", grey[2 * n : 2 * n + 2], 2 * n)
    main(["index", str(folder)])
    s3.put_folder("data", folder)
    options = {"storage_options": s3.options, "cache_bytes": ROOMY}
    remote = jd.load(f"{s3.url}/data", **options)
    assert remote.spec["image"].shape == (20, 20, 1)
    assert_same(remote[:], jd.load(folder)[:])
    assert not [key for key in s3.fetched() if key.endswith(".tar")] and not caplog.text
    s3.put("data/1.tar", write_samples(folder / "1.tar", grey[4:]).read_bytes())
    assert_same(jd.load(f"{s3.url}/data", **options)[:], jd.load(folder)[:])
    assert f"{s3.url}/data/1.tar has changed" in caplog.text


@pytest.mark.usefixtures("offline_tfds")
def test_tfds_streams_by_name_and_by_folder(s3, folder, monkeypatch):
    rows = [{"image": io.BytesIO(file), "label": n} for n, file in enumerate(FILES[:7])]
    build_tfds(folder, "tiny", {"train": rows}, (None, None, 3), "tfrecord", "jpeg")
    local = jd.load("tfds:tiny", "train[2:]", data_dir=folder)
    s3.put_folder("data", folder)
    options = {"data_dir": f"{s3.url}/data", "storage_options": s3.options}
    main(["index", "tfds:tiny", f"--options={json.dumps(options)}"])
    monkeypatch.delattr("jaxdata.formats.indexing.scanning.rows_of")
    remote = jd.load("tfds:tiny", "train[2:]", cache_bytes=ROOMY, **options)
    assert_streams_alike(pickle.loads(pickle.dumps(remote)), local)
    with pytest.raises(jd.DataError, match="no prepared data set 'absent' in s3://"):
        jd.load("tfds:absent", cache_bytes=ROOMY, **options)
    downloaded = jd.load("tfds:tiny", "train[2:]", **options)
    assert_streams_alike(pickle.loads(pickle.dumps(downloaded)), local)
    url = options.pop("data_dir") + "/tiny/3.0.2"
    assert_streams_alike(jd.load(url, "train[2:]", cache_bytes=ROOMY, **options), local)


@pytest.mark.parametrize("name", ["a.tar", "a.parquet", "saved"])
def test_further_images_and_maps_come_from_a_bucket(s3, folder, name):
    planes = [pillow(data)[..., 0] for data in FILES]
    expected = {
        "target": list(map(pillow, FILES)),
        "depth": [plane * np.uint16(9) for plane in planes],
        "height": [plane / np.float32(9) for plane in planes],
    }
    files = {"target": FILES, "depth": [encode(x, "PNG") for x in expected["depth"]]}
    files["height"] = [encode(x, "TIFF") for x in expected["height"]]
    tar = write_samples(folder / "a.tar", FILES, **files)
    pq.write_table(pa.table({"image": FILES, **files}), folder / "a.parquet")
    jd.save(jd.load(tar, fields=list(files)), folder / "saved")
    s3.put_folder("data", folder)
    options = {"storage_options": s3.options, "cache_bytes": ROOMY, "fields": list(files)}
    remote = jd.load(f"{s3.url}/data/{name}", **options)
    for field, rows in expected.items():
        assert_rows(remote[field], rows)
