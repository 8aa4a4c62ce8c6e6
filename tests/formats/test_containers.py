"""HDF5, WebDataset, parquet, and TFDS data of varying size."""

import io
import json
import os
import tarfile

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from image_support import assert_images, encode, picture, pillow
from support import arrays, assert_same, needs_tensorflow
from tfds_support import build_tfds

import jaxdata as jd
from jaxdata.data.source import columns_of

JPEGS = [encode(picture(30 + n, 50, n)) for n in range(6)]


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_hdf5(tmp_path, compression, cache_dir):
    path, splits = tmp_path / "imagenet.hdf5", {"train": arrays(9), "val": arrays(4, seed=1)}
    with h5py.File(path, "w", userblock_size=0) as file:
        for split, data in splits.items():
            file.create_dataset(f"{split}_img", data=data["image"], compression=compression)
            file[f"{split}_labels"] = data["label"].astype(np.int16)
    for split, data in splits.items():
        assert_same(jd.load(path, split)[:], data)
    assert bool(os.listdir(cache_dir)) == bool(compression)
    assert_same(jd.load(path, image_key="val_img", label_key="val_labels")[:], splits["val"])
    with pytest.raises(jd.DataError, match="no dataset 'x'.*train_img"):
        jd.load(path, image_key="x")
    os.truncate(path, 3000)
    with pytest.raises(jd.DataError, match="imagenet.hdf5.* is cut off"):
        jd.load(path)


def write_tar(path, members):
    with tarfile.open(path, "w:gz" if path.suffix == ".tgz" else "w") as tar:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return path


def samples(numbers):
    pairs = ([(f"a.b/{n}.cls", b"%d\n" % n), (f"a.b/{n}.JPG", JPEGS[n])] for n in numbers)
    return [member for n, pair in enumerate(pairs) for member in pair[:: 1 if n % 2 else -1]]


def test_webdataset_shards(tmp_path):
    clutter = [("README", b""), ("__meta__/a.json", b""), ("a.b/._0.JPG", b"")]
    write_tar(tmp_path / "train-00.tar", clutter + samples([0, 1]) + [("a.b/1.seg.png", b"")])
    write_tar(tmp_path / "train-01.tar", samples([2, 3]))
    write_tar(tmp_path / "val-00.tgz", samples([4, 5]))
    for spec in (tmp_path, tmp_path / "train-*.tar", tmp_path / "train-{00..01}.tar"):
        assert_images(jd.load(spec), JPEGS[:4])
        assert jd.load(spec)["label"].tolist() == [0, 1, 2, 3]
    assert_images(jd.load(tmp_path, "val"), JPEGS[4:])


def test_a_shard_written_by_webdataset(real_data):
    source = jd.load(real_data / "webdataset/sample.tgz")
    with tarfile.open(real_data / "webdataset/sample.tgz") as tar:
        files = {info.name: tar.extractfile(info).read() for info in tar}
    keys = [name[:-4] for name in files if name.endswith(".png")]
    assert source["label"].tolist() == [int(files[f"{key}.cls"]) for key in keys]
    expected = np.array([pillow(files[f"{key}.png"]) for key in keys])
    np.testing.assert_array_equal(np.broadcast_to(source["image"], expected.shape), expected)


@pytest.mark.parametrize(
    "members, message",
    [
        ([("0.jpg", JPEGS[0])], "sample '0': field 'cls'"),
        ([("0.cls", b"1 2"), ("0.jpg", JPEGS[0])], "holds '1 2', which is not one class"),
        ([("0.cls", b"1"), ("0.cls", b"2"), ("0.jpg", JPEGS[0])], "each field once"),
        ([("0.cls", b"1"), ("0.jpg", JPEGS[0][:-100])], r"0\.jpg is cut off"),
        ([], "is empty"),
    ],
)
def test_bad_samples_are_named(tmp_path, members, message):
    with pytest.raises(jd.DataError, match=f"shard.tar.*{message}"):
        jd.load(write_tar(tmp_path / "shard.tar", members))


def test_a_shard_cut_anywhere_is_refused_even_between_samples(tmp_path):
    path = write_tar(tmp_path / "shard.tar", samples(range(3)))
    with tarfile.open(path) as tar:
        between = tar.getmembers()[4].offset
    for size in (between + 700, between + 100, between):
        os.truncate(path, size)
        with pytest.raises(jd.DataError, match="shard.tar is cut off"):
            jd.load(path)


def write_parquet(path, files, labels, image="image", label="label"):
    path.parent.mkdir(exist_ok=True)
    features = {"info": {"features": {label: {"_type": "ClassLabel", "names": list("abcdef")}}}}
    table = pa.table({image: [{"bytes": data, "path": "x.jpg"} for data in files], label: labels})
    pq.write_table(
        table.replace_schema_metadata({"huggingface": json.dumps(features)}), path, row_group_size=2
    )
    return path


def test_parquet(tmp_path):
    for name, rows in {
        "train-00000-of-00002": [0, 1, 2],
        "train-00001-of-00002": [3],
        "test-00000-of-00001": [4, 5],
    }.items():
        write_parquet(tmp_path / f"data/{name}.parquet", [JPEGS[n] for n in rows], rows)
    train = jd.load(tmp_path)
    assert_images(train, JPEGS[:4])
    assert (train["label"].tolist(), train.class_names) == ([0, 1, 2, 3], tuple("abcdef"))
    assert_images(jd.load(tmp_path / "data/*.parquet", "test"), JPEGS[4:])


@pytest.mark.parametrize("channels", [1, 3])
def test_parquet_of_small_images_gives_plain_arrays(tmp_path, channels):
    data = arrays(5, (8, 8, channels), classes=6)
    files = [encode(image.squeeze(), "PNG") for image in data["image"]]
    assert_same(
        jd.load(write_parquet(tmp_path / "x.parquet", files, data["label"], "img", "fine_label"))[
            :
        ],
        data,
    )


def test_bad_parquet_is_named(tmp_path):
    for files, labels, message in [
        ([None], [0], "row 0: column 'image'"),
        (JPEGS[:2], [0, 0.5], "row 1: 'label' holds '0.5'"),
    ]:
        with pytest.raises(jd.DataError, match=message):
            jd.load(write_parquet(tmp_path / "x.parquet", files, labels))
    with pytest.raises(jd.DataError, match="no column 'photo'"):
        jd.load(tmp_path / "x.parquet", image_key="photo")
    os.truncate(tmp_path / "x.parquet", 500)
    with pytest.raises(jd.DataError, match="x.parquet is cut off"):
        jd.load(tmp_path / "x.parquet")


@needs_tensorflow
@pytest.mark.parametrize("file_format", ["tfrecord", "array_record"])
def test_tfds_images_of_any_size_keep_their_bytes(tmp_path, offline_tfds, file_format):
    rows = [{"image": io.BytesIO(data), "label": n} for n, data in enumerate(JPEGS)]
    order = build_tfds(tmp_path, "photos", {"train": rows}, (None, None, 3), file_format, "jpeg")[
        "train"
    ]
    source = jd.load("tfds:photos", data_dir=tmp_path)
    assert source["label"].tolist() == order
    (column,) = columns_of(source)["image"]
    assert [column.read(row).stored for row in range(6)] == [JPEGS[n] for n in order]


def test_hdf5_keys_that_name_a_split(tmp_path):
    path, data = tmp_path / "x.h5", arrays(4)
    with h5py.File(path, "w", userblock_size=512) as file:
        file["val_img"], file["val_labels"] = data["image"], data["label"]
        file.create_dataset("train_img", (4, 8, 8, 3), "u1", fillvalue=7)
        file["train_labels"] = data["label"]
    for split in (None, "validation"):
        assert_same(jd.load(path, split, image_key="val_img")[:], data)
    with pytest.raises(jd.DataError, match="'val_img' is not the images of split='train'"):
        jd.load(path, "train", image_key="val_img")
    assert (jd.load(path)["image"] == 7).all()


@pytest.mark.parametrize("name", ["{}/{}.tar", "{}-{}.tar", "imagenet_{}_{}.tar"])
def test_shards_load_by_split_in_numeric_order(tmp_path, name):
    for label, place in enumerate([("train", 1), ("train", 2), ("train", 10), ("val", 0)]):
        path = tmp_path / name.format(*place)
        path.parent.mkdir(exist_ok=True)
        write_tar(path, samples([label]))
    assert jd.load(tmp_path)["label"].tolist() == [0, 1, 2]
    assert jd.load(tmp_path, "val")["label"].tolist() == [3]


@pytest.mark.parametrize("name", ["{}-0.parquet", "ds-{}_0.parquet", "{}/0000.parquet"])
def test_parquet_splits_go_by_their_whole_names(tmp_path, name):
    splits = [
        "train",
        "test",
        "test_ood",
        "hard_test",
        "test-hard",
        "test-v2",
        "test-near_ood",
        "extra",
    ]
    (tmp_path / "default").mkdir()
    for label, split in enumerate(splits):
        write_parquet(
            tmp_path / "default" / name.format(split), JPEGS[label % 2 :][:1], [label // 2]
        )
    for label, split in enumerate(splits):
        found = jd.load(tmp_path, split)
        assert found["label"].tolist() == [label // 2]
        np.testing.assert_array_equal(found[0]["image"], pillow(JPEGS[label % 2]))


@pytest.mark.parametrize(
    "names",
    [
        ("train-images-0", "train-images-1"),
        ("train-0", "train-part-1"),
        ("train-0a1b2c", "train-deface"),
    ],
)
def test_words_that_name_no_other_split_leave_shards_in_theirs(tmp_path, names):
    for label, name in enumerate([*names, "test-0"]):
        write_parquet(tmp_path / f"{name}.parquet", JPEGS[:1], [label])
    assert jd.load(tmp_path, "train")["label"].tolist() == [0, 1]


def test_parquet_labels_past_the_files_own_classes_are_refused(tmp_path):
    with pytest.raises(jd.DataError, match="a.parquet: field 'label' holds 6, but its metadata"):
        jd.load(write_parquet(tmp_path / "a.parquet", JPEGS[:2], [5, 6]))


def test_parquet_configs_are_not_joined(tmp_path):
    for config in ("full", "160px"):
        write_parquet(tmp_path / config / "train-0.parquet", JPEGS[:1], [0])
    with pytest.raises(jd.DataError, match=r"\['160px', 'full'\]"):
        jd.load(tmp_path, "train")
    assert len(jd.load(tmp_path / "full", "train")) == 1
    assert len(jd.load(tmp_path / "*/*.parquet", "train")) == 2
