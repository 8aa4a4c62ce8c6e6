"""CIFAR's archives and MNIST's idx files."""

import gzip
import os
import pickle
import shutil
import struct

import numpy as np
import pytest
from array_support import advised
from support import arrays, assert_same

import jaxdata as jd

TRAIN, TEST = arrays(10, (32, 32, 3)), arrays(4, (32, 32, 3), seed=1)
NAMES = [f"class_{n}" for n in range(10)]


def write_cifar(folder, hundred, binary, protocol=2):
    folder.mkdir(parents=True)
    files = {"train": TRAIN, "test": TEST}
    if not hundred:
        files = {
            f"data_batch_{n + 1}": {k: x[2 * n :][:2] for k, x in TRAIN.items()} for n in range(5)
        }
        files["test_batch"] = TEST
    for name, data in files.items():
        planes = np.stack(
            [image[..., c].ravel() for image in data["image"] for c in range(3)]
        ).reshape(-1, 3072)
        labels = (
            {b"coarse_labels": data["label"] // 5, b"fine_labels": data["label"]}
            if hundred
            else {b"labels": data["label"]}
        )
        if binary:
            np.column_stack([*labels.values(), planes]).astype(np.uint8).tofile(
                folder / f"{name}.bin"
            )
        else:
            batch = {b"data": planes, **{key: values.tolist() for key, values in labels.items()}}
            (folder / name).write_bytes(pickle.dumps(batch, protocol))
    if binary:
        (folder / ("fine_label_names.txt" if hundred else "batches.meta.txt")).write_text(
            "\n".join(NAMES) + "\n\n"
        )
    else:
        meta = {"fine_label_names" if hundred else "label_names": NAMES}
        (folder / ("meta" if hundred else "batches.meta")).write_bytes(pickle.dumps(meta, protocol))
    return folder


@pytest.mark.parametrize("hundred", [False, True])
@pytest.mark.parametrize("binary, protocol", [(True, 2), (False, 2), (False, 4), (False, 5)])
def test_cifar_packed_and_unpacked(tmp_path, hundred, binary, protocol):
    folder = write_cifar(tmp_path / "target" / "cifar-batches", hundred, binary, protocol)
    packed = shutil.make_archive(tmp_path / "cifar", "gztar", folder.parent, folder.name)
    for path in (folder, folder.parent, packed):
        for split, data in (("train", TRAIN), ("test", TEST)):
            loaded = jd.load(path, split)
            assert_same(loaded[:], data | ({"coarse_label": data["label"] // 5} if hundred else {}))
            assert loaded.class_names == tuple(NAMES)


@pytest.mark.parametrize("hundred, name", [(False, "data_batch_1"), (True, "train")])
def test_a_lone_cifar_batch_points_to_its_folder(tmp_path, hundred, name):
    write_cifar(tmp_path / "cifar", hundred, binary=False)
    with pytest.raises(jd.DataError, match="one batch of CIFAR. Load its folder"):
        jd.load(tmp_path / "cifar" / name)


def test_a_python_2_pickle(tmp_path):
    """The opcodes that the published files use, where pixels are a Python 2 `str`."""
    pixels = TEST["image"][0].transpose(2, 0, 1).tobytes()
    (tmp_path / "test_batch").write_bytes(
        b"\x80\x02}(U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        b"(K\x01K\x01M\x00\x0c\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R"
        b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89T\x00\x0c\x00\x00"
        + pixels + b"tbU\x06labels]K\x07au."
    )  # fmt: skip
    assert_same(jd.load(tmp_path, "test")[0], {"image": TEST["image"][0], "label": np.int32(7)})


def test_a_pickle_cannot_run_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "test_batch").write_bytes(pickle.dumps({"data": Trap()}))
    with pytest.raises(jd.DataError, match="test_batch.*mkdir, which is never run"):
        jd.load(tmp_path, "test")
    assert not (tmp_path / "ran").exists()


def test_incomplete_cifar_is_named(tmp_path):
    folder = write_cifar(tmp_path / "cifar", False, True)
    packed = shutil.make_archive(tmp_path / "cifar", "gztar", tmp_path, "cifar")
    os.truncate(packed, os.path.getsize(packed) - 5000)
    os.truncate(folder / "test_batch.bin", 5000)
    (folder / "data_batch_3.bin").unlink()
    for path, split, message in [
        (packed, "train", "cifar.tar.gz is cut off"),
        (folder, "test", "test_batch.bin is cut off"),
        (folder, "train", "data_batch_3.bin is missing"),
    ]:
        with pytest.raises(jd.DataError, match=message):
            jd.load(path, split)


def write_idx(path, values):
    content = struct.pack(f">{values.ndim + 1}I", 0x800 + values.ndim, *values.shape)
    content += values.astype(np.uint8).tobytes()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx(tmp_path, suffix):
    data = arrays(5, (6, 7, 1))
    images, labels = (
        tmp_path / f"t10k-{name}-ubyte{suffix}" for name in ("images-idx3", "labels-idx1")
    )
    write_idx(images, data["image"][..., 0])
    write_idx(labels, data["label"])
    assert_same(jd.load(tmp_path, "test")[:], data)
    assert_same(jd.load(images)[:], data)
    write_idx(labels, data["label"][:4])
    with pytest.raises(jd.DataError, match="idx1-ubyte.*'image': 5, 'label': 4"):
        jd.load(images)
    os.truncate(images, 100)
    with pytest.raises(jd.DataError, match="idx3-ubyte.* is cut off"):
        jd.load(images)


def test_the_official_mnist_test_files(real_data):
    mnist = jd.load(real_data / "mnist", "test")
    assert (len(mnist), mnist["label"][:5].tolist()) == (10_000, [7, 2, 1, 0, 4])
    assert mnist["image"].mean() / 255 == pytest.approx(0.1325, abs=1e-4)


def test_an_emnist_folder_lists_its_variants(tmp_path, caplog):
    stored, labels = arrays(3, (28, 28, 1))["image"], np.array([1, 26, 7])
    for variant in ("balanced", "digits", "letters"):
        write_idx(tmp_path / f"emnist-{variant}-train-images-idx3-ubyte.gz", stored[..., 0])
        write_idx(tmp_path / f"emnist-{variant}-train-labels-idx1-ubyte.gz", labels)
    with pytest.raises(jd.DataError, match=r"balanced.*digits.*letters.*jd.load\(.*idx3-ubyte"):
        jd.load(tmp_path)
    letters = tmp_path / "emnist-letters-train-images-idx3-ubyte.gz"
    upright = jd.load(letters, layout="NWH", first_label=1)
    assert_same(upright[:], {"image": stored.swapaxes(1, 2), "label": np.int32([0, 25, 6])})
    assert not caplog.text
    undone, kept = advised(letters, "transposed and numbers its letters from 1")
    assert_same(undone[:], upright[:])
    assert_same(kept[:], {"image": stored, "label": labels.astype(np.int32)})
    undone, kept = advised(tmp_path / "emnist-digits-train-images-idx3-ubyte.gz", "transposed")
    assert_same(undone[:], {"image": stored.swapaxes(1, 2), "label": labels.astype(np.int32)})
    assert_same(kept[:], {"image": stored, "label": labels.astype(np.int32)})


def test_cifar_numbers_its_classes_by_name_and_takes_other_labels(tmp_path):
    folder = write_cifar(tmp_path / "cifar", hundred=True, binary=True)
    turned = jd.load(folder, classes=NAMES[::-1], fields=[])
    assert_same(turned[:], TRAIN | {"label": 9 - TRAIN["label"]})
    assert turned.class_names == tuple(NAMES[::-1])
    coarse = jd.load(folder, label_key="coarse_label")
    assert_same(coarse[:], TRAIN | {"label": TRAIN["label"] // 5})
    assert coarse.class_names is None
    noisy = jd.load(folder, labels=np.eye(10, dtype=int)[::-1])
    assert (noisy["label"].tolist(), noisy.class_names) == ([*range(9, -1, -1)], tuple(NAMES))


def test_idx_takes_masks_and_bits(tmp_path):
    data = arrays(5, (6, 7, 1))
    grey, (images, labels, masks) = data["image"][..., 0], (tmp_path / x for x in "abc")
    header = struct.pack(">4I", 0xB03, *grey.shape)
    images.write_bytes(header + (grey.astype(np.int16) << 4).astype(">i2").tobytes())
    write_idx(labels, data["label"])
    write_idx(masks, grey % 3)
    twelve, _ = advised(images, "Pass bits=12", labels=labels, masks=masks)
    assert_same(twelve[:], data | {"mask": grey % 3})


@pytest.mark.parametrize("name", ["labels-idx1-ubyte", "y.gz"])
def test_any_array_file_takes_its_labels_from_an_idx_file(tmp_path, name):
    np.save(tmp_path / "x.npy", TEST["image"])
    write_idx(tmp_path / name, TEST["label"])
    assert_same(jd.load(tmp_path / "x.npy", labels=tmp_path / name)[:], TEST)
