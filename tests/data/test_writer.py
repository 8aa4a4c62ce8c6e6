"""`jd.writer` in one process, and `jd.save` of batches."""

import errno
import io
import os
import pickle
import shutil
import threading
import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image
from support import ROOT, arrays, assert_rows, assert_same, needs_tensorflow, source, varied

import jaxdata as jd
from jaxdata import ops
from jaxdata.cli.main import main
from jaxdata.data.source import columns_of
from jaxdata.store import reader


def rows_of(fields, rows):
    return {name: values[rows] for name, values in fields.items()}


def encoded(pixels, kind="PNG"):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind)
    return file.getvalue()


@pytest.mark.parametrize("limit", [0, 1 << 20])
def test_every_kind_of_field_comes_back_across_reopenings(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(reader, "CHECKED_ON_OPEN", limit)
    dense = arrays(9, (200, 200, 3)) | {"z": jnp.arange(18, dtype=jnp.bfloat16).reshape(9, 2)}
    for rows in (np.s_[:1], np.s_[1:1], np.s_[1:2], np.s_[2:]):
        with jd.writer(tmp_path) as out:
            assert len(out) == rows.start if rows.start else not len(out)
            out.append(**rows_of(dense | varied(9), rows), model="v1")
    data = jd.load(tmp_path)
    assert_same(data.select(*dense)[:], {name: np.asarray(x) for name, x in dense.items()})
    for name, values in (varied(9) | {"model": ["v1"] * 9}).items():
        assert_rows(data[name], values)
    assert {len(parts) for parts in columns_of(data).values()} == {1}
    assert main(["verify", f"--data={tmp_path}"]) == 0


def test_readers_see_only_flushed_rows_and_keep_them(tmp_path):
    data = arrays(6)
    with jd.writer(tmp_path) as out:
        out.append(**rows_of(data, np.s_[:2]))
        with pytest.raises(jd.DataError, match="no rows yet. Wait for its writer to flush"):
            jd.load(tmp_path)
        out.flush()
        out.append(**rows_of(data, np.s_[2:]))
        early = jd.load(tmp_path)
        assert (len(early), len(out)) == (2, 6)
    for kept in (early, pickle.loads(pickle.dumps(early))):
        assert_same(kept[:], rows_of(data, np.s_[:2]))
    assert_same(jd.load(tmp_path)[:], data)
    with pytest.raises(ValueError, match="is closed"):
        out.append(**data)
    pickled = pickle.dumps(early)
    shutil.rmtree(tmp_path)
    jd.save(source(6), tmp_path)
    with pytest.raises(jd.DataError, match="changed since this source was pickled"):
        pickle.loads(pickled)


def test_a_buffer_can_be_filled_again_at_once(tmp_path):
    buffer = np.empty((4, 1 << 18), np.uint8)
    with jd.writer(tmp_path) as out:
        for number in range(5):
            buffer[:] = number
            out.append(x=buffer)
    assert (jd.load(tmp_path)["x"] == np.arange(5).repeat(4)[:, None]).all()


@needs_tensorflow
def test_encoded_images_keep_their_bytes_and_stream(tmp_path):
    pixels = [arrays(1, (9 + n, 12, 3), seed=n)["image"][0] for n in range(3)]
    files = [encoded(pixels[0]), encoded(pixels[1], "JPEG"), encoded(pixels[2], "BMP")]
    with jd.writer(tmp_path) as out:
        out.append(image=files[:2], label=[0, 1])
        with pytest.raises(jd.DataError, match="row 1 of the batch is cut off.*leave its row out"):
            out.append(image=[files[0], files[1][:-99]], label=[0, 1])
        with pytest.raises(jd.DataError, match="but encoded images in the earlier rows"):
            out.append(image=pixels[:1], label=[0])
        out.append(image=files[2:], label=[2])
    data = jd.load(tmp_path)
    assert_rows(data["image"], [np.array(Image.open(io.BytesIO(file))) for file in files])
    assert any(files[1] in file.read_bytes() for file in tmp_path.glob("*.bin"))
    pipeline = jd.Pipeline(data, batch_size=3, shuffle=False, host=[ops.resize((9, 12))])
    assert (next(pipeline.as_numpy())["image"][0] == pixels[0]).all()


@pytest.mark.parametrize(
    "change, message",
    [
        ({"image": np.ones((2, 9, 8, 3), np.uint8)}, r"'image' is uint8 \[9, 8, 3\] in the batch"),
        ({"image": np.ones((2, 8, 8, 3))}, "Pixels must be uint8"),
        ({"image": [np.ones((n, 8, 3), np.uint8) for n in (7, 8)]}, "bytes of a JPEG or PNG"),
        ({"image": [b"", np.ones((8, 8, 3), np.uint8)]}, "row 0 of the batch"),
        ({"score": [1, 2]}, r"'score' is int32 \[\] in the batch, but float32"),
        ({"score": ["a", "b"]}, "'score' is text"),
        ({"tokens": [1, 2]}, r"'tokens' is int32 \[\] in"),
        ({"score": None}, "'score' is None"),
        ({"score": [0.5]}, "differ in length"),
        ({"tokens": [["a"], []]}, "'tokens' is text"),
        ({"label": np.int32([0, -5])}, "holds -5 in row 1"),
        ({"more": [1, 2]}, "has the fields .*'more'"),
        ({"_index": [1, 2]}, "underscore"),
    ],
)
def test_a_batch_that_does_not_match_is_refused_and_nothing_is_lost(tmp_path, change, message):
    good = arrays(2) | {"score": [0.5, 1.5], "tokens": [[1, 2], [3, 4]]}
    with pytest.raises(jd.DataError, match=message), jd.writer(tmp_path) as out:
        out.append(**good)
        out.append(**good | change)
    with jd.writer(tmp_path) as out:
        with pytest.raises(jd.DataError, match=message):
            out.append(**good | change)
        out.append(**good | {"tokens": np.array([[5], [6]])})
    data = jd.load(tmp_path)
    assert_same(data.select("image", "label")[:], rows_of(arrays(2), [0, 1, 0, 1]))
    assert_rows(data["tokens"], [[1, 2], [3, 4], [5], [6]])


def test_a_full_disk_takes_back_the_whole_batch(tmp_path, monkeypatch):
    def with_room_for_images_only(file, data, offset):
        if len(data) < 100:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(file, data[:100], offset)

    data, write = arrays(3, (10, 10, 3)), os.pwrite
    with jd.writer(tmp_path) as out:
        out.append(**rows_of(data, [0]))
        with monkeypatch.context() as patch, pytest.raises(OSError, match=tmp_path.name):
            patch.setattr(os, "pwrite", with_room_for_images_only)
            out.append(**rows_of(data, [2, 2]))
        out.append(**rows_of(data, [1, 2]))
    assert_same(jd.load(tmp_path)[:], data)


def test_threads_can_share_a_writer(tmp_path):
    def work(number):
        for _ in range(20):
            out.append(a=[number] * 3, b=[str(number)] * 3)

    with jd.writer(tmp_path) as out:
        threads = [threading.Thread(target=work, args=(n,)) for n in range(4)]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, threads))
    data = jd.load(tmp_path)
    assert np.bincount(data["a"]).tolist() == [60] * 4
    assert data["b"].tolist() == list(map(str, data["a"]))


def test_a_save_can_be_added_to_and_keeps_its_classes(tmp_path):
    sample = jd.load("sample", "test")
    jd.save(sample.subset(slice(3)), tmp_path)
    with jd.writer(tmp_path) as out:
        with pytest.raises(jd.DataError, match="holds 10, but .* only 10 classes"):
            out.append(**sample[3:4] | {"label": [10]})
        out.append(**sample[3:5])
    assert_same(jd.load(tmp_path)[:], sample[:5])
    assert jd.load(tmp_path).class_names == sample.class_names


def test_folders_that_cannot_be_added_to_are_left_as_they_are(tmp_path):
    def contents():
        files = (p for p in tmp_path.rglob("*") if p.is_file() and p.suffix != ".lock")
        return {file: file.read_bytes() for file in files}

    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.txt").write_text("mine")
    jd.Shelf(tmp_path).save("arrays", {"x": np.ones(3)})
    shutil.copytree(ROOT / "tests/stored/source-v1", tmp_path / "old")
    jd.save(source(2), tmp_path / "lost")
    (tmp_path / "lost/jaxdata.json").unlink()
    before = contents()
    causes = {"mine": "notes.txt", "arrays": "plain arrays", "old": "older", "lost": "is missing"}
    for name, cause in causes.items():
        for _ in range(2):  # The first refusal must not leave the folder locked.
            with pytest.raises(jd.DataError, match=cause):
                jd.writer(tmp_path / name)
    with pytest.raises(jd.DataError, match="needs a local folder"):
        jd.writer("")
    assert contents() == before


def test_memory_does_not_grow_with_the_rows(tmp_path):
    batch, used = arrays(64) | {"prompt": ["a cat"] * 64}, []
    tracemalloc.start()
    with jd.writer(tmp_path) as out:
        for _ in range(3):
            for _ in range(100):
                out.append(**batch)
            out.flush()
            used.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert used[2] - used[1] < 100 * 64 * 4


def test_save_takes_batches_and_a_bad_one_keeps_the_earlier_save(tmp_path):
    data = arrays(7) | varied(7)
    jd.save((rows_of(data, np.s_[n : n + 3]) for n in range(0, 7, 3)), tmp_path)
    for bad, error, message in (
        ([data, data | {"label": None}], jd.DataError, "batch 1: field 'label'"),
        (iter([]), jd.DataError, "0 rows"),
        ([source(2)], TypeError, "iterable of Source.*jd.concat"),
    ):
        with pytest.raises(error, match=message):
            jd.save(bad, tmp_path)
    for name, values in data.items():
        assert_rows(jd.load(tmp_path)[name], values)


@needs_tensorflow
def test_save_takes_a_stream_without_its_padding(tmp_path):
    jd.save(jd.Pipeline(source(7), batch_size=4, shuffle=False, epochs=1).as_numpy(), tmp_path)
    assert_same(jd.load(tmp_path)[:], arrays(7))


def test_soft_labels_are_written(tmp_path):
    soft = np.random.default_rng(0).dirichlet(np.ones(3), 6)
    for rows in (soft[:2], jnp.asarray(soft[2:4]), np.float32(soft[4:])):
        with jd.writer(tmp_path) as out:
            out.append(label=rows)
    assert (jd.load(tmp_path)["label"] == np.float32(soft)).all()


@pytest.mark.parametrize("channels", [1, 3])
def test_one_image_is_not_taken_for_a_batch_of_its_lines(tmp_path, channels):
    with jd.writer(tmp_path) as out, pytest.raises(jd.DataError, match=r"image\[None\]"):
        out.append(image=np.zeros((8, 8, channels), np.uint8), label=3)


def test_fields_of_any_kind_can_be_added_to_a_padded_batch(tmp_path):
    pixels = arrays(3)["image"]
    batch = {
        "_mask": np.array([True, False, True]),
        "image": [encoded(image) for image in pixels],
        "model": "v1",
        "raw": [b"a\0", b"", b"\0"],
        "tokens": [[1], [], [2, 3]],
    }
    jd.save([batch], tmp_path)
    rows = jd.load(tmp_path)[:]
    assert_rows(rows["image"], pixels[::2])
    assert_rows(rows["tokens"], [[1], [2, 3]])
    assert rows["raw"].tolist() == [b"a\0", b"\0"] and rows["model"].tolist() == ["v1", "v1"]
    with pytest.raises(jd.DataError, match="'score' has shape .*padding included"):
        jd.save([batch | {"score": np.ones(2)}], tmp_path)


def test_a_saved_folder_is_not_taken_for_a_split_of_image_files(tmp_path):
    for split in ("train", "test"):
        jd.save(source(2), tmp_path / split)
    with pytest.raises(jd.DataError, match="test is saved data. Load that folder itself"):
        jd.load(tmp_path, "test")


def test_a_writer_that_is_dropped_flushes(tmp_path):
    out = jd.writer(tmp_path)
    out.append(label=[1, 2])
    del out
    assert jd.load(tmp_path)["label"].tolist() == [1, 2]
