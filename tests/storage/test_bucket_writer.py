"""`jd.writer` with a URL. A local writer that is given the same batches is the reference."""

import json
import shutil
import uuid

import numpy as np
import pytest
from support import ROOT, arrays, assert_rows, assert_same, varied

import jaxdata as jd
from jaxdata.store import part_writers

STORED = ROOT / "tests/stored/bucket-v1"


def values(start, end):
    return {"value": np.arange(start, end, dtype=np.int32)}


def state(source):
    return jd.Pipeline(source, batch_size=2).state_at(1)


@pytest.fixture
def url():
    return f"memory://{uuid.uuid4().hex}/made"


@pytest.fixture
def machine(tmp_path_factory, monkeypatch):
    """Moves the test to a machine with an empty cache."""
    return lambda: monkeypatch.setenv("JAXDATA_CACHE", str(tmp_path_factory.mktemp("machine")))


@pytest.fixture
def bucket(s3):
    options = {"storage_options": s3.options}
    s3.writer = lambda **more: jd.writer(f"{s3.url}/made", **options, **more)
    s3.load = lambda: jd.load(f"{s3.url}/made", **options)
    return s3


def test_rows_order_and_states_are_those_of_a_local_writer(url, tmp_path, photo_files):
    fields = varied(24) | arrays(24) | {"image": [photo_files[0].read_bytes()] * 24}
    fields["tokens"][:3] = [[]] * 3
    for place in (url, tmp_path):
        for n, part in enumerate(["a1", "a", 10, None, "a", 2, 10, None]):
            with jd.writer(place, part=part) as out:
                out.append(**{name: x[3 * n : 3 * n + 3] for name, x in fields.items()})
    remote, local = jd.load(url), jd.load(tmp_path)
    for name in fields.keys() - {"image"}:
        assert_rows(remote[name], local[name])
    assert_same({"image": remote[23]["image"]}, {"image": local[23]["image"]})
    views = (lambda x: x, lambda x: x.subset([22, 4, 5, 11]))
    chosen = [
        [state(view(jd.load(p, fields=["caption"], image_key=None))) for view in views]
        for p in (url, tmp_path)
    ]
    assert chosen[0] == chosen[1]


def test_each_flush_uploads_only_its_rows_and_publishes_last(bucket, moto, machine):
    with bucket.writer(part=0) as out:
        out.append(**values(0, 1000))
        with pytest.raises(jd.DataError, match="is empty"):
            bucket.load()
        out.flush()
        before = set(bucket.keys())
        out.append(**values(1000, 1010))
        bucket.requests.clear()
        out.flush()
        (*stores, last) = written = [key for method, key in bucket.requests if method == "PUT"]
        assert len(stores) == 2 and last.endswith("+log/0000000001.json")
        assert len(bucket.requests) == 3 and not before & set(written)
        (data,) = (key for key in stores if key.endswith(".bin"))
        assert bucket.client.head_object(Bucket=bucket.name, Key=data)["ContentLength"] == 40
        out.append(**values(1010, 1020))
        machine()
        assert_same(bucket.load()[:], values(0, 1010))


@pytest.mark.parametrize("refused", [".bin", "jaxdata.json", "0001.json"])
def test_another_machine_continues_after_a_failed_flush(bucket, moto, machine, refused):
    out = bucket.writer()
    out.append(**values(0, 5))
    out.flush()
    out.append(**values(-9, 0))
    moto.hook = lambda method, key: method == "PUT" and key.endswith(refused) and "503 Busy"
    with pytest.raises(jd.DataError, match="cannot be written"):
        out.close()
    moto.hook = lambda method, key: None
    machine()
    assert_same(bucket.load()[:], values(0, 5))
    with bucket.writer() as out:
        out.append(**values(len(out), 8))
    assert_same(bucket.load()[:], values(0, 8))
    keys = bucket.keys()
    assert sum(key.endswith(("jaxdata.json", ".bin")) for key in keys) == 4


def test_a_commit_whose_answer_is_lost_counts_once(bucket, moto, monkeypatch):
    with bucket.writer() as out:
        create = part_writers.BucketPartWriter._create

        def unanswered(*arguments):
            create(*arguments)
            raise TimeoutError

        out.append(**values(0, 5))
        with monkeypatch.context() as patch, pytest.raises(TimeoutError):
            patch.setattr(part_writers.BucketPartWriter, "_create", unanswered)
            out.flush()
        out.append(**values(5, 7))
    assert_same(bucket.load()[:], values(0, 7))


def test_parts_write_at_once_and_a_pipeline_continues_as_they_grow(bucket):
    writers = [bucket.writer(part=part) for part in range(3)]

    def add(part, start):
        writers[part].append(**values(100 * part + start, 100 * part + start + 4))
        writers[part].flush()

    # The mock's conditional write is not atomic, so here the flushes only interleave.
    for part, start in [(2, 0), (0, 0), (1, 0), (2, 4)]:
        add(part, start)
    first = jd.Pipeline(bucket.load(), batch_size=4, epochs=1)
    for part, start in [(0, 4), (1, 4)]:
        add(part, start)
    for out in writers:
        out.close()
    grown = bucket.load()
    assert grown["value"].tolist() == [100 * part + n for part in range(3) for n in range(8)]
    second = jd.Pipeline(grown, batch_size=4, epochs=1).continued(first.state_at(1))
    seen = [first.batch_at(0), *map(second.batch_at, range(1, second.steps))]
    assert sorted(np.concatenate([b["value"] for b in seen])) == sorted(first.data["value"])


def test_a_part_has_one_writer_and_all_parts_have_the_same_fields(url, machine):
    first, other = jd.writer(url, part=0), jd.writer(url, part=1)
    with pytest.raises(jd.DataError, match="open in another writer"):
        jd.writer(url, part=0)
    machine()
    first.append(**values(5, 9))
    other.append(value=np.zeros(2, np.float32))
    with jd.writer(url, part=0) as second:
        second.append(**values(0, 3))
    with pytest.raises(jd.DataError, match="Another writer has flushed"):
        first.close()
    with pytest.raises(jd.DataError, match="float32.*int32.*other parts"):
        other.close()
    assert_same(jd.load(url)[:], values(0, 3))


def test_the_local_disk_stays_bounded_without_a_flush(url, cache_dir, monkeypatch):
    monkeypatch.setattr(part_writers, "STAGED_BYTES", 1000)
    with jd.writer(url) as out:
        for start in range(0, 2000, 100):
            out.append(**values(start, start + 100))
            assert sum(file.stat().st_size for file in cache_dir.rglob("*.bin")) < 1400
        with pytest.raises(jd.DataError, match="is empty"):
            jd.load(url)
    assert not list(cache_dir.glob("upload-*"))
    assert_same(jd.load(url)[:], values(0, 2000))


def test_rows_are_added_to_a_save_which_is_then_never_replaced(url):
    jd.save(sample := jd.load("sample").subset([0, 1]), url)
    with jd.writer(url) as out:
        with pytest.raises(jd.DataError, match="label"):
            out.append(image=sample["image"], label=np.int32([10, 0]))
        out.append(**sample[:])
        assert len(out) == 4
    with pytest.raises(jd.DataError, match="never replaced"):
        jd.save(jd.from_arrays(label=[0]), url)
    source = jd.load(url)
    assert source.class_names == sample.class_names
    assert_same(source[:], jd.concat([sample, sample])[:])


def test_foreign_objects_and_a_server_that_overwrites_are_refused(bucket, url, monkeypatch):
    bucket.put("made/thesis.txt", b"mine")
    with pytest.raises(jd.DataError, match="left alone"):
        bucket.writer()
    assert bucket.keys() == ["made/thesis.txt"]
    monkeypatch.setattr(
        "fsspec.implementations.memory.MemoryFileSystem.pipe_file", lambda *a, **k: 0
    )
    with pytest.raises(jd.DataError, match="conditional writes"):
        jd.writer(url)


def test_a_writer_names_a_commit_that_is_missing(s3):
    url, lost = f"{s3.url}/w", "w/jaxdata.parts/+log/0000000000.json"
    with jd.writer(url, storage_options=s3.options) as out:
        for start in range(2):
            out.append(**values(start, start + 1))
            out.flush()
    s3.client.delete_object(Bucket=s3.name, Key=lost)
    with pytest.raises(jd.DataError, match="0000000000.json is missing, so no rows can be added"):
        jd.writer(url, storage_options=s3.options)


def test_the_stored_sample_opens_and_damage_to_it_is_named(tmp_path):
    assert jd.load(STORED)["value"].tolist() == [2, 3, 0, 1, 4, 5]
    copy = shutil.copytree(STORED, tmp_path / "copy")
    with pytest.raises(jd.DataError, match="copy of what jd.writer wrote to a bucket"):
        jd.writer(copy)
    first, second, _ = sorted(copy.glob("jaxdata.parts/+log/*.json"))
    second.rename(tmp_path / "aside")
    with pytest.raises(jd.DataError, match="0000000001.json is missing.*restore the file"):
        jd.load(copy)
    (tmp_path / "aside").rename(second)
    assert len(jd.load(copy)) == 6
    commit = json.loads(first.read_text())
    for change, message in [({"version": 2}, "Upgrade"), ({"stores": ["../.."]}, "is damaged")]:
        first.write_text(json.dumps(commit | change))
        with pytest.raises(jd.DataError, match=message):
            jd.load(copy)
    first.write_text(json.dumps(commit))
    shutil.rmtree(copy / "jaxdata.parts" / commit["stores"][0])
    with pytest.raises(jd.DataError, match="the file is missing"):
        jd.load(copy)


def test_a_save_is_never_seen_in_part(s3, moto, tmp_path):
    url, options = f"{s3.url}/s", {"storage_options": s3.options}
    moto.hook = lambda method, key: method == "PUT" and key.endswith("/jaxdata.json") and "503 Busy"
    with pytest.raises(jd.DataError, match="cannot be written"):
        jd.save(jd.from_arrays(**values(0, 5)), url, **options)
    with pytest.raises(jd.DataError, match="unfinished"):
        jd.load(url, **options)
    moto.hook = lambda method, key: None
    jd.save(jd.from_arrays(**values(0, 5)), url, **options)
    jd.save(jd.from_arrays(**values(5, 8)), tmp_path / "new")

    def replace_after_the_listing(method, key):
        if (method, key) == ("GET", "s/jaxdata.json"):
            moto.hook = lambda method, key: None
            s3.put_folder("s", tmp_path / "new")

    moto.hook = replace_after_the_listing
    assert_same(jd.load(url, **options)[:], values(5, 8))


def test_a_save_whose_files_another_job_removes_publishes_nothing(s3, moto):
    url, options = f"{s3.url}/s", {"storage_options": s3.options}
    jd.save(jd.from_arrays(**values(0, 5)), url, **options)
    moto.hook = lambda method, key: method == "PUT" and key.endswith(".bin") and "200 OK"
    with pytest.raises(jd.DataError, match="Nothing was published"):
        jd.save(jd.from_arrays(**values(5, 8)), url, **options)
    assert_same(jd.load(url, **options)[:], values(0, 5))
