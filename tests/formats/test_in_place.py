"""Tars and zips are read where they lie, through an index."""

import io
import json
import pickle
import shutil
import tarfile
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
from image_support import assert_images, encode, picture, pillow
from PIL import Image
from shard_support import JPEGS, bytes_in, noise, tar_bytes, write_samples, write_zip
from support import assert_rows, assert_same, needs_tensorflow

import jaxdata as jd
from jaxdata.io.byte_stores import LocalFile

LARGE = [noise(140, 140 + n, n) for n in range(4)]
GIF = encode(picture(20, 30), "GIF")


def test_only_converted_images_are_copied(tmp_path, cache_dir, caplog):
    files = [*LARGE[:2], GIF, *LARGE[2:]]
    write_samples(tmp_path / "0.tar", files[:3])
    write_samples(tmp_path / "1.tar", files[3:], 3)
    source = jd.load(tmp_path)
    assert_images(source, files)
    assert source["label"].tolist() == list(range(5))
    assert bytes_in(cache_dir) < 3000 and not caplog.text


@needs_tensorflow
def test_a_stream_reads_plain_compressed_and_converted_images(tmp_path):
    files = [
        encode(picture(130, 140, n), kind) for n, kind in enumerate(["JPEG", "BMP", "PNG"] * 2)
    ]
    for n, name in enumerate(["0.tar", "1.tar.gz", "2.tar"]):
        write_samples(tmp_path / name, files[2 * n : 2 * n + 2])
    host = [jd.ops.resize((130, 140))]
    (batch,) = jd.Pipeline(jd.load(tmp_path), batch_size=6, epochs=1, host=host).as_numpy()
    np.testing.assert_array_equal(batch["image"], [pillow(files[n]) for n in batch["_index"]])


@pytest.mark.parametrize("spec", [".", "*.tar"])
def test_a_second_load_scans_nothing(tmp_path, monkeypatch, spec):
    for n in range(3):
        write_samples(tmp_path / f"{n}.tar", JPEGS[n : n + 1], n)
    expected = jd.load(tmp_path)[:]
    monkeypatch.delattr("jaxdata.formats.indexing.scanning.rows_of")
    reads, read = [], LocalFile.read
    monkeypatch.setattr(LocalFile, "read", lambda *x: reads.append(x[0].name) or read(*x))
    assert_rows(jd.load(tmp_path / spec)["image"], expected["image"])
    assert set(reads) <= ({str(tmp_path / "0.tar")} if "*" in spec else set())


def test_a_changed_shard_is_noticed(tmp_path):
    path = write_samples(tmp_path / "a.tar", JPEGS[:2])
    source = jd.load(path)
    kept = pickle.dumps(source)
    with open(path, "r+b") as file:
        file.seek(path.read_bytes().index(JPEGS[1]) + 700)
        file.write(b"changed")
    with pytest.raises(jd.DataError, match="a.tar, row 1 is damaged"):
        source[1]
    write_samples(path, JPEGS[2:4])
    assert_images(jd.load(path), JPEGS[2:4])
    with pytest.raises(jd.DataError, match="has changed since this source was pickled"):
        pickle.loads(kept)


def test_a_pickle_is_small_and_works_with_another_cache(tmp_path, monkeypatch):
    kept = pickle.dumps(jd.load(write_samples(tmp_path / "a.tar", [*LARGE, GIF])))
    monkeypatch.setenv("JAXDATA_CACHE", str(tmp_path / "other"))
    assert len(kept) < 2000
    assert_images(pickle.loads(kept), [*LARGE, GIF])


@pytest.mark.parametrize("name", ["a.tar.gz", "a.zip"])
def test_compression_forces_one_copy_which_must_fit(tmp_path, cache_dir, caplog, monkeypatch, name):
    path = tmp_path / name
    if name == "a.zip":
        write_zip(path, {f"{n}/a.jpg": x for n, x in enumerate(LARGE)}, zipfile.ZIP_DEFLATED)
    else:
        write_samples(path, LARGE)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=50_000))
        with pytest.raises(jd.DataError, match=f"{name} is compressed.*has 50,000 free"):
            jd.load(path)
    assert not bytes_in(cache_dir)
    assert_images(jd.load(path), LARGE)
    assert f"{name} is compressed, so it cannot be read in place" in caplog.text
    assert 0 < bytes_in(cache_dir) - sum(map(len, LARGE)) < 1000


@pytest.mark.parametrize("layout", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_long_names_do_not_shift_the_images(tmp_path, layout):
    members = [(f"{'é' * 90}/{n}.jpg", data) for n, data in enumerate(JPEGS)]
    (tmp_path / "a.tar").write_bytes(tar_bytes(members, format=layout))
    assert_images(jd.load(tmp_path / "a.tar", label_key=None), JPEGS)


def test_a_tar_of_tars_takes_its_classes_from_their_names(tmp_path, cache_dir):
    def write(last):
        path.write_bytes(
            tar_bytes([("./n07.tar", inner[0]), ("./n02.tar", last), ("./n05.tar", inner[2])])
        )

    path, groups = tmp_path / "ILSVRC2012_img_train.tar", [LARGE[:1], LARGE[1:3], LARGE[3:]]
    inner = [tar_bytes([(f"./n_{n}.JPEG", x) for n, x in enumerate(some)]) for some in groups]
    write(inner[1])
    source = jd.load(path, "train")
    assert_images(source, LARGE)
    assert (source["label"].tolist(), source.class_names) == ([2, 0, 0, 1], ("n02", "n05", "n07"))
    assert bytes_in(cache_dir) < 1000
    write(inner[1][: inner[1].index(LARGE[2]) + 100])
    with pytest.raises(jd.DataError, match="train.tar: ./n02.tar is cut off"):
        jd.load(path)
    assert jd.load(path, skip_damaged=True)["label"].tolist() == [2, 0, 1]


@pytest.mark.parametrize(
    "split, options",
    [(None, {}), ("val", {}), (None, {"first_classes": 1}), (None, {"classes": ["b", "a"]})],
)
def test_a_zip_of_class_folders_loads_as_it_would_unpacked(tmp_path, cache_dir, split, options):
    names = ["train/b/1.jpg", "train/a b/0.jpg", "val/b/0.jpg", "train/a/10.jpg", "train/a/2.jpg"]
    members = {f"pets/{name}": x for name, x in zip(names, [*LARGE, GIF], strict=True)}
    path = write_zip(tmp_path / "pets.zip", members | {"__MACOSX/pets/._a.jpg": b"", "a.txt": b""})
    found = jd.load(path, split, **options)
    assert bytes_in(cache_dir) < 3000
    shutil.unpack_archive(path, tmp_path)
    expected = jd.load(tmp_path / "pets", split, **options)
    assert found.class_names == expected.class_names
    for field in ("image", "label"):
        assert_rows(found[field], expected[field])


def test_a_flat_zip_has_no_labels_but_those_of_a_file(tmp_path):
    path = write_zip(tmp_path / "a.zip", {"x/0.jpg": JPEGS[0], "x/1.jpg": JPEGS[1]})
    assert list(jd.load(path).spec) == ["image"]
    assert_images(jd.load(path, labels=False), JPEGS[:2])
    (tmp_path / "labels.txt").write_text("1.jpg 0\n0.jpg 1\n")
    assert jd.load(path, labels=tmp_path / "labels.txt")["label"].tolist() == [1, 0]


def palette_png(ids):
    image = Image.fromarray(ids)
    image.putpalette(np.random.default_rng(0).integers(0, 256, 768).tolist())
    image.save(out := io.BytesIO(), "PNG")
    return out.getvalue()


@pytest.mark.parametrize("check", ["full", "headers"])
@pytest.mark.parametrize("wide", [False, True])
def test_masks_in_tars_are_class_ids(tmp_path, cache_dir, wide, check):
    random = np.random.default_rng(0)
    ids = [random.integers(0, 256, (140, 140 + n), np.uint8) for n in range(4)]
    ids[3] = ids[3].astype(np.uint16) * 200 if wide else ids[3]
    files = [*map(palette_png, ids[:3]), encode(ids[3], "PNG")]
    path = write_samples(tmp_path / "a.tar", LARGE, **{"seg.png": files})
    source = jd.load(path, masks=["seg.png"], check=check)
    assert source.spec["seg.png"] == ((None, None), np.uint16 if wide else np.uint8)
    assert_rows(source["seg.png"], ids)
    assert bytes_in(cache_dir) < 3000
    if wide:
        with pytest.raises(jd.DataError, match=r"row 3: 'seg.png' is uint16.*different scales"):
            jd.load(path, fields=["seg.png"])
    else:
        assert jd.load(path, fields=["seg.png"]).spec["seg.png"].shape == (None, None, 3)


def test_small_masks_of_one_size_are_dense_and_boxes_are_lists(tmp_path):
    ids = np.arange(2 * 6 * 8, dtype=np.uint8).reshape(2, 6, 8)
    boxes = [[[0, 0, 0.5, 1]], []]
    more = {
        "png": list(map(palette_png, ids)),
        "json": [json.dumps({"boxes": x}).encode() for x in boxes],
    }
    path = write_samples(tmp_path / "a.tar", [encode(picture(6, 8))] * 2, **more)
    source = jd.load(path, masks=["png"], fields=["boxes"])
    assert_same(source.select("png")[:], {"png": ids})
    assert source.spec["boxes"] == ((None, 4), np.float32)
    assert_rows(source["boxes"], boxes)


@pytest.mark.parametrize(
    "mask, options, message",
    [
        (encode(np.zeros((5, 6), np.uint8), "PNG"), {}, r"a.tar: 0.png is 5x6.*0.jpg is 30x50"),
        (encode(picture(30, 50), "PNG"), {}, "a.tar: 0.png is in colour without a palette"),
        (b"", {"masks": ["cls"], "image_key": "jpg"}, "'cls', which must be an image file"),
        (b"", {"masks": "png"}, "must be a list"),
    ],
)
def test_bad_masks_are_named(tmp_path, mask, options, message):
    path = write_samples(tmp_path / "a.tar", JPEGS[:1], png=[mask])
    with pytest.raises(jd.DataError, match=message):
        jd.load(path, **{"masks": ["png"]} | options)
