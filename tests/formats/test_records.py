"""TFRecord and ArrayRecord files, as TensorFlow and the array_record library write them."""

import os
import pickle

import fsspec
import numpy as np
import pytest
from image_support import assert_images, encode, picture, pillow
from shard_support import (
    JPEGS,
    bytes_in,
    example,
    imagenet_records,
    noise,
    write_array_record,
    write_tfrecord,
)
from support import assert_rows, needs_tensorflow

import jaxdata as jd

pytestmark = needs_tensorflow

# Two of these span several of ArrayRecord's blocks, and one has to be converted.
FILES = [noise(400, 400), JPEGS[0], encode(picture(9, 9), "WEBP"), noise(300, 500), *JPEGS[1:]]


def test_imagenets_tfrecords(tmp_path, cache_dir, caplog):
    write_tfrecord(tmp_path / "train-00000-of-00003", imagenet_records(FILES[:3], 1))
    write_tfrecord(tmp_path / "train-00001-of-00003", imagenet_records(FILES[3:4], 4))
    write_tfrecord(tmp_path / "train-00002-of-00003", imagenet_records(FILES[4:], 5))
    write_tfrecord(tmp_path / "validation-00000-of-00001", imagenet_records(JPEGS, 1))
    for spec in (tmp_path, tmp_path / "train-*", tmp_path / "train-{00000..00002}-of-00003"):
        source = jd.load(spec, first_label=1)
        assert_images(source, FILES)
        assert source["label"].tolist() == list(range(9))
    assert bytes_in(cache_dir) < 2000 and not caplog.text
    assert_images(pickle.loads(pickle.dumps(source)), FILES)
    assert jd.load(tmp_path, "val", image_key="image/encoded")["label"].min() == 1
    assert "Pass first_label=1" in caplog.text
    with pytest.raises(jd.DataError, match="has the label 1, which is below first_label=2"):
        jd.load(tmp_path, first_label=2)


@pytest.mark.parametrize("spec", ["", "train-*"])
def test_a_missing_shard_gives_a_warning(tmp_path, caplog, spec):
    files = [tmp_path / f"train-{n:05}-of-00004" for n in range(4)]
    for file in files:
        write_tfrecord(file, imagenet_records(JPEGS[:1]))
    assert len(jd.load(files[:3])) == 3
    files[1].unlink()
    assert len(jd.load(files[0])) == 1 and not caplog.text
    assert len(jd.load(tmp_path / spec)) == 3
    assert f"Only 3 of the 4 shards {tmp_path}/train-*-of-00004 are loaded" in caplog.text


@pytest.mark.parametrize("spec", ["", "train-*"])
def test_a_shard_that_is_missing_from_a_download_gives_a_warning(tmp_path, caplog, spec):
    record = write_tfrecord(tmp_path / "one", imagenet_records(JPEGS[:1])).read_bytes()
    folder = f"memory://{tmp_path.name}"
    for n in (0, 2, 3):
        with fsspec.open(f"{folder}/train-{n:05}-of-00004", "wb") as file:
            file.write(record)
    assert len(jd.load(f"{folder}/{spec}")) == 3
    assert f"Only 3 of the 4 shards {folder}/train-*-of-00004 are loaded" in caplog.text


def test_an_empty_shard_gives_a_warning(tmp_path, caplog):
    write_tfrecord(tmp_path / "train-00000-of-00002", [])
    write_tfrecord(tmp_path / "train-00001-of-00002", imagenet_records(JPEGS))
    assert_images(jd.load(tmp_path), JPEGS)
    assert f"1 of the 2 shards have no bytes, such as {tmp_path}/train-00000" in caplog.text


@pytest.mark.parametrize("write", [write_tfrecord, write_array_record])
def test_streams_give_the_files_pixels(tmp_path, write):
    files = [noise(300, 200, n) for n in range(4)]
    source = jd.load(write(tmp_path / "a", imagenet_records(files)))
    pipeline = jd.Pipeline(source, batch_size=4, epochs=1, host=[jd.ops.resize((300, 200))])
    (batch,) = pipeline.as_numpy()
    np.testing.assert_array_equal(batch["image"], [pillow(files[n]) for n in batch["label"]])


@pytest.mark.parametrize(
    "options",
    [
        "group_size:1",
        "group_size:1,uncompressed",
        "group_size:64,uncompressed",
        "group_size:2,brotli:1",
        "group_size:3,snappy",
        "group_size:2,zstd:1,pad_to_block_boundary",
    ],
)
def test_array_records_are_read_in_place(tmp_path, cache_dir, options):
    write_array_record(tmp_path / "a.array_record-0-of-3", imagenet_records(FILES[:4]), options)
    write_array_record(tmp_path / "a.array_record-1-of-3", [], options)
    write_array_record(tmp_path / "a.array_record-2-of-3", imagenet_records(FILES[4:], 4), options)
    source = jd.load(tmp_path)
    assert_images(source, FILES)
    assert source["label"].tolist() == list(range(9)) and bytes_in(cache_dir) < 2500


def test_an_image_may_start_or_end_anywhere_around_a_block_header(tmp_path):
    def padded(n):
        return [bytes(n), *imagenet_records(JPEGS[:2])]

    probe = write_array_record(tmp_path / "probe", padded(60_000), "uncompressed,group_size:1")
    start = probe.read_bytes().index(JPEGS[0])
    # The image's start, its end, and the next chunk's header each cross the boundary in turn.
    shifts = [-1, 0, 1, *(len(JPEGS[0]) + n for n in range(-2, 90, 3))]
    for n, shift in enumerate(shifts):
        records = padded(60_000 + 2**16 - start - shift)
        path = write_array_record(tmp_path / str(n), records, "uncompressed,group_size:1")
        assert_images(jd.load(path, skip_damaged=True), JPEGS[:2])


@pytest.mark.parametrize(
    "write, setting", [(write_tfrecord, "GZIP"), (write_array_record, "group_size:64,zstd:1")]
)
def test_compressed_records_are_copied_once(tmp_path, cache_dir, caplog, write, setting):
    files = [noise(500, 500, n) for n in range(4)]
    assert_images(jd.load(write(tmp_path / "a", imagenet_records(files), setting)), files)
    assert "cannot be read in place" in caplog.text
    assert 0 < bytes_in(cache_dir) - sum(map(len, files)) < 1000


def test_further_features_masks_and_boxes(tmp_path, caplog):
    ids = [np.full((30 + n, 50), n, np.uint8) for n in range(3)]
    boxes = [[], [[0.0, 0.25, 0.5, 1.0]], [[0.125, 0.0, 0.75, 0.5]] * 2]
    sides = list(enumerate(["ymin", "xmin", "ymax", "xmax"]))
    rows = [
        {
            "image/encoded": JPEGS[n],
            "image/filename": f"é{n}".encode(),
            "image/height": 30 + n,
            "image/segmentation/class/encoded": encode(ids[n], "PNG"),
            "image/object/class/text": [b"cat"] * n,
            "latent": [n / 2, 1.0],
            "tokens": list(range(1, n + 2)),
            "raw": bytes([255, n]),
            **{f"image/object/bbox/{side}": [x[k] for x in boxes[n]] for k, side in sides if n},
        }
        for n in range(3)
    ]
    path, mask = (
        write_tfrecord(tmp_path / "a", map(example, rows)),
        "image/segmentation/class/encoded",
    )
    fields = [
        "image/filename",
        "image/height",
        "image/object/class/text",
        "latent",
        "tokens",
        "raw",
    ]
    source = jd.load(path, fields=[*fields, "image/object/bbox"], masks=[mask])
    assert [str(spec) for spec in source.spec.values()] == [
        *("uint8 [?, ?, 3]", "text []", "int32 []", "text [?]", "float32 [2]", "int32 [?]"),
        *("bytes []", "float32 [?, 4]", "uint8 [?, ?]"),
    ]
    assert source["image/filename"].tolist() == ["é0", "é1", "é2"]
    assert_rows(source["image/object/class/text"], [[], ["cat"], ["cat", "cat"]])
    for field in ("image/height", "latent", "tokens", "raw"):
        assert_rows(source[field], [row[field] for row in rows])
    assert_rows(source["image/object/bbox"], boxes)
    assert_rows(source[mask], ids)
    assert list(jd.load(path, label_key=None).spec) == ["image"] and "'latent'" in caplog.text
    assert list(jd.load(path, image_key=None, fields=["latent"]).spec) == ["latent"]
    empty = jd.load(
        write_tfrecord(tmp_path / "b", [example(rows[0])]), fields=["image/object/bbox"]
    )
    assert empty.spec["image/object/bbox"] == ((None, 4), np.float32)


@pytest.mark.parametrize(
    "features, options, message",
    [
        ({"jpeg": JPEGS[0]}, {}, r"no feature 'image/encoded'; it has \['jpeg'\].*image_key="),
        ({"image": JPEGS[0]}, {}, "label_key=None"),
        ({"image": JPEGS[0], "label": b"cat"}, {}, "must be one class number.*cat"),
        ({"image": [1, 2], "label": 0}, {}, "does not hold one image file"),
        ({"image": JPEGS[0][:-200], "label": 0}, {}, "'image' is cut off"),
        ({"image": JPEGS[0], "label": 0}, {"fields": ["x"]}, "no field 'x'"),
        ({"image": JPEGS[0], "b/ymin": 0.5}, {"fields": ["b"]}, r"lengths \[1, 0, 0, 0\]"),
    ],
)
def test_bad_records_are_named(tmp_path, features, options, message):
    with pytest.raises(jd.DataError, match=f"a.tfrecord, record 0.*{message}"):
        jd.load(write_tfrecord(tmp_path / "a.tfrecord", [example(features)]), **options)


def test_damage_is_named_or_skipped(tmp_path):
    path = write_tfrecord(tmp_path / "0.tfrecord", imagenet_records(JPEGS[:4]))
    data = bytearray(path.read_bytes())
    data[data.index(JPEGS[1]) + 20] ^= 1  # The image itself still decodes.
    path.write_bytes(data[:-100])
    write_tfrecord(tmp_path / "1.tfrecord", [b"\xff", *imagenet_records(JPEGS[4:], 4)])
    with pytest.raises(jd.DataError, match="0.tfrecord, record 1 is damaged"):
        jd.load(tmp_path)
    assert jd.load(tmp_path, skip_damaged=True)["label"].tolist() == [0, 2, 4, 5]


def test_unfinished_and_transposed_array_records_are_refused(tmp_path):
    path = write_array_record(tmp_path / "a", imagenet_records(JPEGS), "transpose")
    with pytest.raises(jd.DataError, match="'transpose'.*group_size:1"):
        jd.load(path)
    os.truncate(write_array_record(path, imagenet_records(FILES)), 2**17)
    with pytest.raises(jd.DataError, match="a is cut off or damaged"):
        jd.load(path)
