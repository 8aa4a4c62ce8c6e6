"""TFRecord and ArrayRecord files, as TensorFlow and the array_record library write them."""

import io
import os
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
from image_support import assert_images, encode, picture, pillow
from PIL import Image, ImageOps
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
from jaxdata.data.source import roles_of

pytestmark = needs_tensorflow

# Two of these span several of ArrayRecord's blocks, and one has to be converted.
FILES = [noise(400, 400), JPEGS[0], encode(picture(9, 9), "WEBP"), noise(300, 500), *JPEGS[1:]]


def advised(match, *spec, **options):
    """Loads again with each set of options that the load's error names."""
    with pytest.raises(jd.DataError, match=match) as error:
        jd.load(*spec, **options)
    fixes = re.findall(r"first_label=\d|image_key=None, fields=\[.*?\]", str(error.value))
    return [jd.load(*spec, **options | eval(f"dict({fix})")) for fix in fixes]


def serialized(value):
    import tensorflow as tf

    return tf.io.serialize_tensor(value).numpy()


def written(path, rows):
    return write_tfrecord(path, map(example, rows))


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
    from_0, kept = advised("may count from 1", tmp_path, "val", image_key="image/encoded")
    assert (from_0["label"].min(), kept["label"].min()) == (0, 1)
    with pytest.raises(jd.DataError, match="has the label 1, which is below first_label=2"):
        jd.load(tmp_path, first_label=2)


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
        "group_size:2,zstd,window_log:30",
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
    "write, setting",
    [
        (write_tfrecord, "GZIP"),
        (write_tfrecord, "ZLIB"),
        (write_array_record, "group_size:64,zstd:1"),
    ],
)
def test_compressed_records_are_copied_once(tmp_path, cache_dir, caplog, write, setting):
    files = [noise(500, 500, n) for n in range(4)]
    assert_images(jd.load(write(tmp_path / "a", imagenet_records(files), setting)), files)
    assert "cannot be read in place" in caplog.text
    assert 0 < bytes_in(cache_dir) - sum(map(len, files)) < 1000


def test_further_features_masks_and_boxes(tmp_path):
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
    assert roles_of(source) == {mask: "mask", "image/object/bbox": "boxes"}
    assert_rows(jd.load(path, fields=[mask])[mask], ids)
    assert jd.load(path, fields=[mask], masks=[]).spec[mask].shape == (None, None, 3)
    assert list(jd.load(path, label_key=None).spec) == ["image"]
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
        ({"image": [1, 2], "label": 0}, {}, "does not hold one image file"),
        ({"image": JPEGS[0][:-200], "label": 0}, {}, "'image' is cut off"),
        ({"image": JPEGS[0], "label": 0}, {"fields": ["x"]}, "no field 'x'"),
        ({"image": JPEGS[0], "b/ymin": 0.5}, {"fields": ["b"]}, r"lengths \[1, 0, 0, 0\]"),
    ],
)
def test_bad_records_are_named(tmp_path, features, options, message):
    with pytest.raises(jd.DataError, match=f"a.tfrecord(, record 0| has).*{message}"):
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


def test_a_zstd_window_that_is_too_large_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxdata.formats.record_files._MAX_WINDOW_LOG", 17)
    path = write_array_record(tmp_path / "a", imagenet_records(FILES), "zstd,window_log:30")
    with pytest.raises(jd.DataError, match="'window_log' above 17.*Write it again"):
        jd.load(path, skip_damaged=True)


@pytest.mark.parametrize("compression", ["GZIP", "ZLIB"])
def test_compressed_files_may_be_joined_or_without_rows_but_not_cut_off(tmp_path, compression):
    write_tfrecord(tmp_path / "0.tfrecord", [], compression)
    path = write_tfrecord(tmp_path / "1.tfrecord", imagenet_records(JPEGS[:2]), compression)
    path.write_bytes(path.read_bytes() * 2)
    assert_images(jd.load(tmp_path), JPEGS[:2] * 2)
    path.write_bytes(path.read_bytes()[:-2])
    with pytest.raises(jd.DataError, match="1.tfrecord is cut off"):
        jd.load(tmp_path)


PIXELS = picture(6, 10)
SIZE = {"height": 6, "width": 10}


@pytest.mark.parametrize(
    "row, expected",
    [
        (lambda: {"image": serialized(PIXELS)}, PIXELS),
        (lambda: {"image": serialized(PIXELS.astype(np.int64))}, PIXELS),
        (lambda: {"image": serialized(PIXELS[..., 0])}, PIXELS[..., :1]),
        (lambda: {"image": serialized(PIXELS.transpose(2, 0, 1))}, PIXELS),
        (lambda: {"image": serialized(encode(PIXELS, "PNG"))}, PIXELS),
        (lambda: {"image_raw": PIXELS.tobytes(), **SIZE, "depth": 3}, PIXELS),
        (lambda: {"image": PIXELS.tobytes(), "image/height": 6, "image/width": 10}, PIXELS),
        (lambda: {"image": PIXELS[..., 0].tobytes(), **SIZE}, PIXELS[..., :1]),
        (lambda: {"image": PIXELS.ravel().tolist(), "shape": [6, 10, 3]}, PIXELS),
    ],
)
def test_tensors_and_raw_pixels_are_images(tmp_path, caplog, row, expected):
    source = jd.load(written(tmp_path / "a", [row() | {"label": serialized(n)} for n in (2, 0)]))
    np.testing.assert_array_equal(source["image"], np.stack([expected] * 2), strict=True)
    assert source["label"].tolist() == [2, 0] and not caplog.text


def test_records_that_are_bare_tensors_are_images(tmp_path):
    path = write_tfrecord(tmp_path / "a", [serialized(PIXELS)])
    np.testing.assert_array_equal(jd.load(path, label_key=None)[0]["image"], PIXELS)


FLOATS = (PIXELS / 255).astype(np.float32)


@pytest.mark.parametrize(
    "row, message, expected",
    [
        (lambda: {"x": serialized(FLOATS)}, r"serialized tensor of float32 \[6, 10, 3\]", FLOATS),
        (lambda: {"x": PIXELS.tobytes()}, "180 raw bytes, with no features", PIXELS.tobytes()),
        (lambda: {"x": FLOATS[..., 0].tobytes(), **SIZE}, "not 8-bit", FLOATS[..., 0].tobytes()),
        (lambda: {"x": FLOATS.ravel().tolist()}, "a list of 180 numbers", FLOATS.ravel()),
    ],
    ids=["tensor", "raw", "raw floats", "list"],
)
def test_other_pixels_are_named_for_what_they_are(tmp_path, row, message, expected):
    path = written(tmp_path / "a", [row() | {"label": 1}])
    (source,) = advised(message, path, image_key="x", skip_damaged=True)
    np.testing.assert_array_equal(source[0]["x"], expected)
    usual = {"image" if key == "x" else key: value for key, value in row().items()}
    (source,) = advised(message, written(tmp_path / "b", [usual | {"label": 1}]))
    np.testing.assert_array_equal(source[0]["pixels"], expected)


def test_serialized_tensors_are_further_fields_and_masks(tmp_path):
    latents = np.arange(16, dtype=np.float16).reshape(2, 1, 2, 4)
    ids = np.stack([PIXELS[..., 0] % 5] * 2)
    rows = [
        {"image": encode(PIXELS), "z": serialized(z), "m": serialized(m.astype(np.int32))}
        for z, m in zip(latents, ids, strict=True)
    ]
    source = jd.load(written(tmp_path / "a", rows), fields=["z"], masks=["m"])
    np.testing.assert_array_equal(source["z"], latents, strict=True)
    np.testing.assert_array_equal(source["m"], ids, strict=True)


@pytest.mark.parametrize(
    "found, expected, names",
    [
        ([b"otter", b"heron", b"otter"], [1, 0, 1], ("heron", "otter")),
        ([b"10", b"2", b""], [10, 2, -1], None),
        ([[0.0, 1.0], [1.0, 0.0]], [1, 0], None),
        ([2.0, 0.0], [2, 0], None),
    ],
)
def test_labels_may_be_names_nulls_or_one_hot(tmp_path, found, expected, names):
    source = jd.load(written(tmp_path / "a", [{"image": JPEGS[0], "label": x} for x in found]))
    assert (source["label"].tolist(), source.class_names) == (expected, names)


def test_img2datasets_tfrecords(tmp_path, caplog):
    import pyarrow.parquet

    for n, (score, hashed) in enumerate([(b"", 7), (0.25, 2**60 + 1)]):
        row = {"jpg": JPEGS[n], "txt": b"a ramp", "url": b"x", "status": b"success"}
        written(tmp_path / f"{n:05}.tfrecord", [row | {"similarity": score, "hash": hashed}])
        pyarrow.parquet.write_table(pyarrow.table({"key": ["0"]}), tmp_path / f"{n:05}.parquet")
        (tmp_path / f"{n:05}_stats.json").write_text("{}")
    assert_images(jd.load(tmp_path), JPEGS[:2])
    source = jd.load(tmp_path, fields=["txt", "similarity", "hash"])
    assert source["txt"].tolist() == ["a ramp"] * 2 and not caplog.text
    np.testing.assert_array_equal(source["similarity"], [np.nan, 0.25])
    assert list(map(int, source["hash"])) == [7, 2**60 + 1]


def test_a_feature_whose_length_first_changes_late_is_a_list(tmp_path):
    tags = [[n] for n in range(300)] + [[1, 2]]
    source = jd.load(written(tmp_path / "a", [{"tags": x} for x in tags]), image_key=None)
    assert_rows(source["tags"], tags)


def test_an_integer_in_a_list_is_never_wrapped(tmp_path):
    with pytest.raises(jd.DataError, match="'ids' holds 4294967301"):
        jd.load(written(tmp_path / "a", [{"ids": [1, 2**32 + 5]}]), image_key=None)


def turned_record(orientation, kind="JPEG", is_drawn_upright=False, in_pixels=False):
    """An image with one white object, and the box that someone drew around it."""
    pixels, exif = np.zeros((16, 32, 3), np.uint8), Image.Exif()
    pixels[:8, 8:16], exif[0x112] = 255, orientation
    data = encode(pixels, kind, exif=exif, quality=100)
    if is_drawn_upright:
        pixels = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    corners = box_of(pixels) / (1 if in_pixels else np.tile(pixels.shape[:2], 2))
    sides = zip(["ymin", "xmin", "ymax", "xmax"], corners.tolist(), strict=True)
    size = {"image/height": pixels.shape[0], "image/width": pixels.shape[1]}
    return {"image/encoded": data, **size, **{f"image/object/bbox/{k}": x for k, x in sides}}


def box_of(pixels):
    rows, columns = np.nonzero(pixels[..., 0] > 128)
    return np.array([rows.min(), columns.min(), rows.max() + 1, columns.max() + 1])


@pytest.mark.parametrize("in_pixels", [False, True])
def test_boxes_turn_with_their_image(tmp_path, in_pixels):
    cases = [(n, kind) for n in range(1, 9) for kind in ("JPEG", "WEBP")] + [(6, "JPEG", True)]
    rows = [turned_record(*case, in_pixels=in_pixels) for case in cases]
    source = jd.load(written(tmp_path / "a", rows), fields=["image/object/bbox"])
    for image, (box,) in zip(source["image"], source["image/object/bbox"], strict=True):
        scale = 1 if in_pixels else np.tile(image.shape[:2], 2)
        np.testing.assert_allclose(box * scale, box_of(image), atol=1e-4)
    assert roles_of(source) == ({} if in_pixels else {"image/object/bbox": "boxes"})


@pytest.mark.parametrize("name, is_used", [("upright", True), ("turned", False)])
def test_a_first_index_serves_unless_its_boxes_need_turning(cache_dir, caplog, name, is_used):
    """Commit a66a69f made the indexes beside these files, which `turned_record` wrote."""
    path = Path(__file__).parents[1] / f"stored/index-v1/{name}.tfrecord"
    source = jd.load(path, fields=["image/object/bbox"])
    image, (box,) = source[0].values()
    np.testing.assert_allclose(box * np.tile(image.shape[:2], 2), box_of(image))
    assert roles_of(source) == {"image/object/bbox": "boxes"}
    assert ("is not used" not in caplog.text) == (not list(cache_dir.glob("index-*"))) == is_used
