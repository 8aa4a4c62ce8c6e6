"""Large arrays go to a bucket in pieces, which have 64 KiB here. A local save is the reference."""

import errno
import json
import pickle
import shutil

import fsspec
import numpy as np
import pytest
from shard_support import imagenet_records, write_array_record
from streaming_support import CROP, ROOMY, assert_same_batches, batches, photos
from support import ROOT, arrays, assert_rows, assert_same, needs_tensorflow

import jaxdata as jd
from jaxdata.cli.main import main
from jaxdata.store import publish, reader

PIECE = 64 << 10
STORED = ROOT / "tests/stored/pieces-v3"
OLD, NEW = arrays(50, (30, 30, 3)), arrays(50, (30, 30, 3), seed=1)
both_modes = pytest.mark.parametrize("mode", [{}, {"cache_bytes": ROOMY}], ids=["copy", "stream"])


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(publish, "PIECE_BYTES", PIECE)


@pytest.fixture
def bucket(s3):
    given = {"storage_options": s3.options}
    s3.flag = f"--options={json.dumps(given)}"
    s3.save = lambda data: jd.save(data, f"{s3.url}/s", **given)
    s3.load = lambda **more: jd.load(f"{s3.url}/s", **given, **more)
    s3.names = s3.keys
    s3.body = lambda key: s3.client.get_object(Bucket=s3.name, Key=key)["Body"].read()
    return s3


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(STORED, tmp_path / "copy")


def state(source, host=()):
    return jd.Pipeline(source, batch_size=2, host=host).state_at(1)


def assert_is_the_sample(source):
    assert_same(source[:], {"row": np.arange(70, dtype=np.uint8).repeat(1000).reshape(70, -1)})


@needs_tensorflow
def test_a_pack_in_pieces_is_the_local_pack(bucket, tmp_path):
    photos(tmp_path / "photos", 40)
    for out in (tmp_path / "pack", f"{bucket.url}/s"):
        main(["pack", f"--data={tmp_path / 'photos'}", f"--out={out}", bucket.flag])
    (tmp_path / "s").mkdir()
    for key in bucket.names():
        (tmp_path / key).write_bytes(bucket.body(key))
    sizes = [file.stat().st_size for file in (tmp_path / "s").iterdir()]
    assert max(sizes) == PIECE and sizes.count(PIECE) > 1
    local = jd.load(tmp_path / "pack")
    expected = batches(local, host=CROP, epochs=2)[0]
    for source in (bucket.load(), bucket.load(cache_bytes=ROOMY), jd.load(tmp_path / "s")):
        assert len(pickled := pickle.dumps(source)) < PIECE // 4
        assert state(source, CROP) == state(pickle.loads(pickled), CROP) == state(local, CROP)
        assert_same_batches(batches(source, host=CROP, epochs=2)[0], expected)
    assert main(["verify", f"--data={bucket.url}/s", bucket.flag]) == 0
    assert main(["verify", f"--data={tmp_path / 's'}"]) == 0


@pytest.mark.parametrize("mode", [{}, {"cache_bytes": ROOMY}, {"cache_bytes": 400_000}])
def test_every_kind_of_array_may_be_in_pieces(bucket, tmp_path, mode):
    # The index of the text fills two pieces exactly, and one of its rows spans three.
    text = [str(n) * (150_000 if n == 7 else n % 3) for n in range(8192)]
    data = jd.from_arrays(text=text, narrow=np.arange(8192 * 3, dtype=np.int32).reshape(-1, 3))
    bucket.save(data)
    jd.save(data, tmp_path / "local")
    found, rows = bucket.load(**mode), [*range(9), 5461, 8190, 8191]
    assert_rows(found.subset(rows)["text"], [text[row] for row in rows])
    assert_rows(found.subset(rows)["narrow"], data["narrow"][rows])
    assert state(found) == state(jd.load(tmp_path / "local"))


def test_a_row_across_two_pieces_is_cached_whole(bucket):
    bucket.save(jd.from_arrays(**OLD))
    assert_same(bucket.load(cache_bytes=ROOMY)[:], OLD)
    again = bucket.load(cache_bytes=ROOMY)
    bucket.fetched()
    assert_same(again[:], OLD)
    assert bucket.fetched() == []


@both_modes
@pytest.mark.parametrize("size, said", [(None, "missing"), (9, "9 bytes"), (PIECE + 1, "65537")])
def test_a_piece_that_is_missing_or_of_another_size_is_named(bucket, mode, size, said):
    bucket.save(jd.from_arrays(**OLD))
    (key,) = [key for key in bucket.names() if key.endswith(".1.bin")]
    bucket.client.delete_object(Bucket=bucket.name, Key=key)
    if size:
        bucket.put(key, bytes(size))
    with pytest.raises(jd.DataError, match=f"{key} is damaged .*{said}"):
        bucket.load(**mode)


def test_a_failed_upload_leaves_the_old_pieces_and_the_next_removes_them(bucket, moto):
    bucket.save(jd.from_arrays(**OLD))
    before = bucket.names()
    moto.hook = lambda method, key: method == "PUT" and key.endswith(".2.bin") and "403 Forbidden"
    with pytest.raises(jd.DataError, match="cannot be written"):
        bucket.save(jd.from_arrays(**NEW))
    assert_same(bucket.load()[:], OLD)
    moto.hook = lambda method, key: None
    bucket.save(jd.from_arrays(**NEW))
    assert_same(bucket.load()[:], NEW)
    assert len(bucket.names()) == len(before) and {*bucket.names()} & {*before} == {
        "s/jaxdata.json"
    }


def test_a_file_that_changes_before_its_upload_is_not_published(bucket, moto, cache_dir):
    def spoil(method, key):
        if method == "PUT" and key.endswith("partial.json"):
            with open(max(cache_dir.rglob("*.bin"), key=lambda x: x.stat().st_size), "r+b") as file:
                file.write(b"\0")

    moto.hook = spoil
    with pytest.raises(jd.DataError, match="changed before it was uploaded"):
        bucket.save(jd.from_arrays(**OLD))
    assert "s/jaxdata.json" not in bucket.names()


def test_a_writer_adds_pieces_to_pieces_on_any_file_system(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxdata.io.clients.PART_BYTES", 20_000)
    monkeypatch.setattr("jaxdata.io.file_systems.BLOCK_BYTES", 15_000)
    jd.save(jd.from_arrays(**OLD), url := f"memory://{tmp_path}/s")
    with jd.writer(url) as out:
        out.append(**NEW)
    assert_same(jd.load(url)[:], {k: np.concatenate([OLD[k], NEW[k]]) for k in OLD})
    assert max(fsspec.filesystem("memory").du(url, total=False).values()) == PIECE


@both_modes
def test_the_images_that_an_index_holds_may_be_in_pieces(bucket, tmp_path, monkeypatch, mode):
    monkeypatch.setattr("jaxdata.formats.record_files.MAX_GROUP_BYTES", PIECE)
    photos(tmp_path / "photos", 40)
    records = imagenet_records([x.read_bytes() for x in (tmp_path / "photos").iterdir()])
    (shards := tmp_path / "shards").mkdir()
    write_array_record(shards / "a-0.array_record", records[:4])
    write_array_record(shards / "a-1.array_record", records[4:], "group_size:999")
    bucket.put_folder("s", shards)
    main(["index", f"{bucket.url}/s", bucket.flag])
    assert any(key.endswith(".1.bin") for key in bucket.names())
    assert_rows(bucket.load(**mode)["image"], jd.load(shards)["image"])


def test_the_stored_sample_opens_and_is_written_in_that_form(bucket):
    assert_is_the_sample(jd.load(STORED))
    bucket.save(jd.load(STORED))
    old, new = map(
        json.loads, ((STORED / "jaxdata.json").read_bytes(), bucket.body("s/jaxdata.json"))
    )
    assert new["version"] == 3 and new["arrays"]["row"]["pieces"] == old["arrays"]["row"]["pieces"]
    bucket.save(jd.load(STORED).subset(range(65)))
    assert json.loads(body := bucket.body("s/jaxdata.json"))["version"] == 2
    assert b"pieces" not in body


def test_a_copy_on_a_disk_survives_a_failed_save(copy):
    with pytest.raises(jd.DataError, match="0 rows"):
        jd.save([], copy)
    assert_is_the_sample(source := jd.load(copy))
    jd.save(jd.from_arrays(**OLD), copy)
    assert_is_the_sample(source)
    assert not list(copy.glob("*.?.bin"))


def test_a_writer_joins_the_pieces_of_a_copy(copy):
    before, more = jd.load(copy), np.full((2, 1000), 9, np.uint8)
    with jd.writer(copy) as out:
        assert_is_the_sample(jd.load(copy))
        out.append(row=more)
    assert_is_the_sample(before)
    assert_same(jd.load(copy)[:], {"row": np.concatenate([before["row"], more])})
    assert not list(copy.glob("*.?.bin")) and main(["verify", f"--data={copy}"]) == 0


def test_a_full_disk_leaves_the_pieces_of_a_copy_as_they_were(copy, monkeypatch):
    def fail(*files):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(shutil, "copyfileobj", fail)
    with pytest.raises(OSError, match=f"No space.*{copy.name}"):
        jd.writer(copy)
    assert_is_the_sample(jd.load(copy))
    assert {x.name for x in copy.iterdir()} <= {x.name for x in STORED.iterdir()} | {"jaxdata.lock"}


def test_verify_names_a_piece_that_is_too_large_to_check_on_opening(copy, monkeypatch):
    monkeypatch.setattr(reader, "CHECKED_ON_OPEN", PIECE)
    (piece,) = copy.glob("*.1.bin")
    piece.write_bytes(bytes(piece.stat().st_size))
    with pytest.raises(jd.DataError, match="row 65 is damaged"):
        jd.load(copy)[65]
    with pytest.raises(SystemExit, match=f"{piece.name} is damaged"):
        main(["verify", f"--data={copy}"])


@needs_tensorflow
def test_a_piece_that_is_cut_under_a_stream_is_an_error(copy):
    source, (piece,) = jd.load(copy), copy.glob("*.1.bin")
    piece.write_bytes(b"")
    with pytest.raises(jd.DataError, match=f"{piece.name} has shrunk"):
        batches(source, 1)
