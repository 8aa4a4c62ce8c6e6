"""Keys, splits and layouts, which work alike in npz, HDF5, MATLAB files and pickles."""

import collections
import os
import pickle

import h5py
import numpy as np
import pytest
import scipy.io
from array_support import advised
from support import arrays, assert_same

import jaxdata as jd
from jaxdata.data import columns

DATA, OTHER = arrays(7, (6, 6, 3)), arrays(7, (6, 6, 3), seed=1)
IMAGE, LABEL = DATA["image"], DATA["label"]


def write(path, **named):
    if path.suffix == ".npz":
        np.savez(path, **named)
    elif path.suffix == ".mat":
        scipy.io.savemat(path, named, do_compression=True)
    elif path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file.update(named)
    else:
        path.write_bytes(pickle.dumps(named))
    return path


@pytest.fixture(params=["npz", "h5", "mat", "pkl"])
def path(request, tmp_path):
    return tmp_path / f"data.{request.param}"


@pytest.mark.parametrize(
    "image, label", [("x_{}", "y_{}"), ("{}_img", "{}_labels"), ("{}_images", "{}_labels")]
)
def test_splits_by_their_usual_names(path, image, label, caplog):
    named = {}
    for split, data in (("train", DATA), ("val", OTHER)):
        named |= {image.format(split): data["image"], label.format(split): data["label"][:, None]}
    write(path, **named)
    assert_same(jd.load(path)[:], DATA)
    assert_same(jd.load(path, "validation")[:], OTHER)
    assert_same(jd.load(path, image_key=image.format("val"))[:], OTHER)
    assert not caplog.text
    with pytest.raises(jd.DataError, match=r"no split 'test'.*\['train', 'val'\]"):
        jd.load(path, "test")
    with pytest.raises(jd.DataError, match="is not the images of split='train'"):
        jd.load(path, "train", image_key=image.format("val"))


def test_chosen_keys_and_fields(path):
    score = np.linspace(0, 1, 7, dtype=np.float32)
    write(path, a=IMAGE, b=LABEL, score=score, mean=np.zeros(3))
    with pytest.raises(jd.DataError, match="'image'; it has .*'a', 'b'.*image_key="):
        jd.load(path)
    with pytest.raises(jd.DataError, match="label_key="):
        jd.load(path, image_key="a")
    assert_same(jd.load(path, image_key="a", label_key="b")[:], DATA)
    loaded = jd.load(path, image_key="a", label_key="b", fields=["score"])
    assert_same(loaded[:], DATA | {"score": score})
    assert_same(pickle.loads(pickle.dumps(loaded))[:], loaded[:])
    assert_same(jd.load(path, image_key=None, fields=["score"])[:], {"score": score})


@pytest.mark.parametrize(
    "layout, stored",
    [
        ("NCHW", IMAGE.transpose(0, 3, 1, 2)),
        ("chw", IMAGE.transpose(0, 3, 1, 2)),
        ("channels_first", IMAGE.transpose(0, 3, 1, 2)),
        ("HWCN", IMAGE.transpose(1, 2, 3, 0)),
        ("CHW", IMAGE.transpose(0, 3, 1, 2).reshape(7, -1)),
        ("CHWN", IMAGE.transpose(3, 1, 2, 0).reshape(-1, 7)),
        ("NHWC", IMAGE.reshape(7, -1)),
        ({"W": 6, "C": 3, "H": 6}, IMAGE.transpose(0, 2, 3, 1).reshape(7, -1)),
    ],
)
def test_layouts(path, layout, stored, monkeypatch):
    monkeypatch.setattr(columns, "CHUNK_BYTES", 300)
    write(path, image=stored, label=LABEL + 1)
    assert_same(jd.load(path, layout=layout, first_label=1)[:], DATA)
    with pytest.raises(jd.DataError, match="layout="):
        jd.load(path)
    np.save(images := path.with_name("x.npy"), stored)
    np.save(labels := path.with_name("y.npy"), LABEL + 1)
    assert_same(jd.load(images, labels=labels, layout=layout, first_label=1)[:], DATA)


@pytest.mark.parametrize(
    "image, options, message",
    [
        (IMAGE, {"layout": "NCHW"}, "6 x 3 pixels with 6 channels"),
        (IMAGE, {"layout": "NHW"}, r"\(7, 6, 6, 3\), which does not fit"),
        (IMAGE, {"layout": "rgb"}, "order of the axes"),
        (IMAGE[:, 0, :, 0], {"layout": "CHW"}, "rows of 6 values are not square"),
        (IMAGE.reshape(7, -1), {"layout": {"H": 5, "W": 5}}, "does not fit"),
        (IMAGE, {"first_label": 5}, "below first_label=5"),
        (IMAGE, {"first_label": 1, "label_key": None}, "no labels are read"),
        (IMAGE, {"layout": "HWC", "image_key": None}, "layout= is for images"),
    ],
)
def test_options_that_do_not_fit_are_refused(tmp_path, image, options, message):
    with pytest.raises(jd.DataError, match=message):
        jd.load(write(tmp_path / "a.npz", image=image, label=LABEL), **options)


def test_flat_grey_rows(tmp_path):
    path = write(tmp_path / "a.npz", image=IMAGE[..., 0].reshape(7, 36), label=LABEL)
    (grey,) = advised(path, "grey images of 6 x 6", layout="CHW")
    np.testing.assert_array_equal(grey["image"], IMAGE[..., :1])


def test_downsampled_imagenet(tmp_path, caplog):
    planes = np.hstack([IMAGE[:2, ..., c].reshape(2, -1) for c in range(3)])
    (pickled := tmp_path / "train_data_batch_1").write_bytes(
        pickle.dumps({"data": planes, "labels": [1, 1000], "mean": np.zeros(108)})
    )
    for path in (write(tmp_path / "a.npz", data=planes, labels=[1, 1000]), pickled):
        expected = {"image": IMAGE[:2], "label": np.int32([0, 999])}
        assert_same(jd.load(path, layout="CHW", first_label=1)[:], expected)
    assert not caplog.text
    found = advised(pickled, "may count from 1", layout="CHW")
    assert [source["label"].tolist() for source in found] == [[0, 999], [1, 1000]]


def test_adm_samples(tmp_path):
    np.savez(path := tmp_path / "a.npz", IMAGE, LABEL)
    assert_same(jd.load(path)[:], DATA)
    np.savez(path, IMAGE)
    assert_same(jd.load(path)[:], {"image": IMAGE})
    np.savez(path, IMAGE, LABEL, IMAGE, LABEL)
    with pytest.raises(jd.DataError, match="arr_3.*image_key="):
        jd.load(path)


def test_several_labels_a_row_come_as_a_field(tmp_path):
    findings = np.tri(7, 14, dtype=np.uint8)
    path = write(tmp_path / "chestmnist.npz", test_images=IMAGE, test_labels=findings)
    (loaded,) = advised(path, "not one class", split="test")
    assert_same(loaded[:], {"image": IMAGE, "test_labels": findings})


def test_the_advice_for_latents_under_the_key_image_works(path):
    latents = np.random.default_rng(0).normal(size=(7, 8, 8, 4)).astype(np.float32)
    write(path, image=latents, label=LABEL)
    with pytest.raises(jd.DataError, match="image_key=None") as error:
        jd.load(path)
    assert "round" not in str(error.value)
    for options in ({}, {"fields": ["image"]}):
        loaded = jd.load(path, image_key=None, **options)
        assert_same(loaded[:], {"label": LABEL, "features": latents})


def test_default_fields_differ_between_npz_and_hdf5(tmp_path):
    named = DATA | {"weight": np.arange(7, dtype=np.int32)}
    assert_same(jd.load(write(tmp_path / "a.npz", **named))[:], named)
    for options in ({}, {"image_key": None}):
        assert_same(jd.load(write(tmp_path / "a.h5", **named), **options)[:], DATA)


def write_svhn(path, seed=0, dtype=np.uint8):
    images = arrays(4, (32, 32, 3), seed)["image"]
    write(path, X=np.stack(list(images), axis=-1), y=np.array([[10], [1], [9], [10]], dtype))
    return {"image": images, "label": np.int32([0, 1, 9, 0])}


def test_svhn(tmp_path, caplog):
    for seed, split in enumerate(["train", "test", "extra"]):
        file = tmp_path / f"{split}_32x32.mat"
        expected = write_svhn(file, seed, [np.uint8, np.float64][seed % 2])
        assert_same(jd.load(file)[:], expected)
        assert_same(jd.load(file, image_key="X", label_key="y")[:], expected)
        assert_same(jd.load(tmp_path, split if seed else None)[:], expected)
    assert not caplog.text
    with pytest.raises(jd.DataError, match="no option 'key'"):
        jd.load(tmp_path, key="X")


def test_the_svhn_rule_is_not_applied_to_other_files_in_silence(tmp_path, caplog):
    expected = write_svhn(path := tmp_path / "objects.mat")
    with pytest.raises(jd.DataError, match="layout='HWCN'"):
        jd.load(path, image_key="X", label_key=None)
    loaded = jd.load(path, image_key="X", label_key="y", layout="HWCN")
    assert loaded["label"].tolist() == [10, 1, 9, 10]
    assert jd.load(path, first_label=1)["label"].tolist() == [9, 0, 8, 9]
    assert not caplog.text
    found = advised(path, "shapes of SVHN.* such as train_32x32.mat")
    assert [source["label"].tolist() for source in found] == [[9, 0, 8, 9], [10, 1, 9, 10]]
    assert_same(jd.load(path.rename(tmp_path / "train_32x32.mat"))[:], expected)


def test_matlabs_labels_from_1_and_axes_need_a_word(tmp_path):
    path = write(tmp_path / "a.mat", image=IMAGE[:4], label=[2.0, 1.0, 3.0, 1.0])
    found = advised(path, "may count from 1")
    assert [source["label"].tolist() for source in found] == [[1, 0, 2, 0], [2, 1, 3, 1]]
    stored = IMAGE[:, :, :5, 0]
    last, first = advised(write(path, image=stored), "along the last axis", label_key=None)
    np.testing.assert_array_equal(last["image"][..., 0], stored.transpose(2, 0, 1))
    np.testing.assert_array_equal(first["image"][..., 0], stored)


def test_a_mat_file_of_version_7_3_has_matlabs_axes(tmp_path):
    with h5py.File(path := tmp_path / "a.mat", "w", userblock_size=512) as file:
        file["image"], file["label"] = IMAGE.transpose(1, 2, 3, 0).T, LABEL[None].astype(float)
    with open(path, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")
    assert_same(jd.load(path, layout="HWCN")[:], DATA)


@pytest.mark.parametrize("protocol", [0, 2, 4, 5])
def test_pickles_as_people_write_them(tmp_path, protocol):
    path, names = tmp_path / "a.pickle", [f"{n}.png" for n in range(7)]
    carmon = {"data": IMAGE, "extrapolated_targets": LABEL, "model": "wrn", "args": {"lr": 0.1}}
    lists = {b"image": list(IMAGE), b"label": list(LABEL), "odd": [None, 1]}
    for content in (carmon, lists, collections.OrderedDict(DATA), (IMAGE, LABEL)):
        path.write_bytes(pickle.dumps(content, protocol))
        assert_same(jd.load(path)[:], DATA)
    more = {"name": names, "tag": np.array(names), "tokens": [[1] * n for n in range(7)]}
    path.write_bytes(pickle.dumps(DATA | more, protocol))
    loaded = jd.load(path, fields=list(more))
    assert loaded["name"].tolist() == loaded["tag"].tolist() == names
    assert [row.tolist() for row in loaded["tokens"]] == more["tokens"]


def test_a_pickle_neither_runs_code_nor_fills_the_memory(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(jd.DataError, match="mkdir, which is never run"):
        jd.load(write(tmp_path / "a.pkl", image=Trap()))
    assert not (tmp_path / "ran").exists()
    with pytest.raises(jd.DataError, match="bytes of memory"):
        jd.load(write(tmp_path / "a.pkl", image=[np.zeros(10**7, np.uint8)] * 300_000))


def test_a_mat_file_that_crashes_scipy_is_an_error(tmp_path):
    scipy.io.savemat(path := tmp_path / "a.mat", DATA)
    # A variable's name is padded to 8 bytes, and the type code of its numbers follows.
    path.write_bytes(path.read_bytes().replace(b"image\0\0\0\2\0", b"image\0\0\0\0\0"))
    with pytest.raises(jd.DataError, match="a.mat is cut off or damaged"):
        jd.load(path)


@pytest.mark.parametrize("size", [0, 200])
def test_a_cut_off_file_is_named(path, size):
    os.truncate(write(path, **DATA), size)
    with pytest.raises(jd.DataError, match=f"{path.name} is cut off"):
        jd.load(path)


@pytest.mark.parametrize("mode", ["r", "r+", "w"])
def test_an_hdf5_file_that_is_also_open_in_h5py(tmp_path, mode):
    named = {f"examples/a/{name}": values for name, values in DATA.items()} | DATA
    with h5py.File(path := write(tmp_path / "a.h5", **named), mode) as file:
        if mode == "w":
            file.update(named)
        assert_same(jd.load(path)[:], DATA)
        nested = jd.load(path, image_key="examples/a/image", label_key="examples/a/label")
        assert_same(nested[:], DATA)
        assert_same(jd.federated.load_clients(path).union[:], DATA)
        assert file["label"][:].tolist() == LABEL.tolist()


@pytest.mark.parametrize("protocol", [4, 5])
def test_a_pickled_array_keeps_its_order_of_axes(tmp_path, protocol):
    image = np.arange(2 * 3 * 5 * 6, dtype=np.uint8).reshape(2, 3, 5, 6).transpose(0, 2, 3, 1)
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"image": image, "label": [0, 1]}, protocol))
    np.testing.assert_array_equal(jd.load(tmp_path / "a.pkl")["image"], image)
