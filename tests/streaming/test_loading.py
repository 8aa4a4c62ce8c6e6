"""A streaming load copies its index once, does no needless scan, and speaks of URLs."""

import concurrent.futures
import json
import time

import numpy as np
import pytest
from servers import npz
from shard_support import noise, write_samples
from streaming_support import ROOMY

import jaxdata as jd
from jaxdata.cli.main import main
from jaxdata.errors import DataError
from jaxdata.store import logs

FILES = [noise(130, 130 + n, n) for n in range(4)]


@pytest.fixture
def shard(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    return write_samples(tmp_path / "data/a.tar", FILES)


@pytest.fixture
def indexed(web, shard, monkeypatch):
    """The URL of a shard with a shared index. Scanning it would fail."""
    main(["index", str(shard)])
    monkeypatch.delattr("jaxdata.formats.indexing.scanning.rows_of")
    return web.put_folder("data", shard.parent) + "/a.tar"


def test_an_index_that_is_too_large_is_refused_without_a_scan(indexed, caplog):
    with pytest.raises(DataError, match="cache_bytes=100. Raise cache_bytes"):
        jd.load(indexed, cache_bytes=100)
    assert not caplog.text


def test_an_outage_while_the_index_is_copied_starts_no_scan(indexed, web):
    web.rule = lambda handler: 503 if handler.path.endswith(".bin") else 200
    with pytest.raises(DataError, match=r"\.bin cannot be read.*503"):
        jd.load(indexed, cache_bytes=ROOMY)


def test_loads_that_start_together_download_the_index_once(indexed, web):
    web.rule = lambda handler: time.sleep(0.3 * handler.path.endswith(".bin")) or 200
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        sources = list(pool.map(lambda _: jd.load(indexed, cache_bytes=ROOMY), range(3)))
    copied = [path for path, _ in web.gets if path.endswith(".bin")]
    assert len(copied) == len(set(copied)) > 0
    assert [len(source) for source in sources] == [4, 4, 4]


def test_what_a_killed_download_left_is_removed(indexed, cache_dir):
    jd.load(indexed, cache_bytes=ROOMY)
    for copy in list(cache_dir.glob("remote-*/data/**/*.bin")):
        copy.rename(next(cache_dir.glob("remote-*/partial")) / copy.name)
    assert list(cache_dir.glob("*/partial/*")) and len(jd.load(indexed, cache_bytes=ROOMY)) == 4
    assert not list(cache_dir.glob("*/partial/*"))


@pytest.mark.parametrize("in_bucket", [False, True])
def test_an_index_replaces_an_index_but_no_saved_data(s3, shard, tmp_path, in_bucket):
    place, options = s3.url if in_bucket else tmp_path, {"storage_options": s3.options}
    jd.save(jd.from_arrays(label=np.arange(3)), f"{place}/saved", **options)
    command = ["index", str(shard), f"--options={json.dumps(options)}"]
    with pytest.raises(SystemExit, match="saved holds saved data"):
        main([*command, f"--out={place}/saved"])
    assert jd.load(f"{place}/saved", **options)["label"].tolist() == [0, 1, 2]
    for _ in range(2):
        main([*command, f"--out={place}/index"])


def test_a_missing_commit_is_named_by_its_url(s3):
    options = {"storage_options": s3.options}
    with jd.writer(f"{s3.url}/made", **options) as writer:
        for _ in range(3):
            writer.append(label=np.arange(2))
            writer.flush()
    s3.client.delete_object(Bucket=s3.name, Key=f"made/{logs.commit_file(1)}")
    with pytest.raises(DataError) as caught:
        jd.load(f"{s3.url}/made", cache_bytes=ROOMY, **options)
    assert f"{s3.url}/made/{logs.commit_file(1)} is missing" in str(caught.value)


@pytest.mark.parametrize("value", [float("inf"), float("nan")])
def test_a_limit_that_is_not_finite_is_refused(value):
    with pytest.raises(TypeError, match="cache_bytes must be a whole number"):
        jd.load("sample", cache_bytes=value)


def test_an_outage_is_never_called_damage(web):
    web.files["/a.npz"] = npz({"image": np.zeros((4, 16, 16, 3), np.uint8), "label": np.arange(4)})
    jd.load(web.url + "/a.npz", cache_bytes=ROOMY)
    for answered in range(min(len(web.gets), 4)):
        web.gets.clear()
        web.rule = lambda handler, answered=answered: (
            503 if [path for path, _ in web.gets].count("/a.npz") > answered else 200
        )
        with pytest.raises(DataError, match=r"^\S+a.npz cannot be read.*503"):
            jd.load(web.url + "/a.npz", cache_bytes=ROOMY)


def test_commands_refuse_before_a_download_that_was_not_asked_for(web, shard, cache_dir):
    web.files["/a.csv"], web.files["/a.tar"] = b"x,label\n1,0\n2,1\n", shard.read_bytes()
    with pytest.raises(SystemExit, match=r"a\.csv needs no index.*'table', which has no index"):
        main(["index", web.url + "/a.csv"])
    with pytest.raises(SystemExit, match="--out is empty"):
        main(["index", web.url + "/a.tar", "--out="])
    with pytest.raises(SystemExit, match="cannot keep to cache_bytes"):
        main(["verify", f"--data={web.url}/a.tar", '--options={"cache_bytes": 1000}'])
    assert not list(cache_dir.glob("remote-*/data"))
