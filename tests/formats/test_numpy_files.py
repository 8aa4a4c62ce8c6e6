import os
import resource
import tracemalloc

import fsspec
import numpy as np
import pytest
from support import ROOT, arrays, assert_same, needs_tensorflow

import jaxdata as jd
from jaxdata.data import columns

DATA = arrays(30)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", ["C", "F"])
def test_npz_is_read_and_left_as_it_was(tmp_path, save, order, monkeypatch):
    monkeypatch.setattr(columns, "CHUNK_BYTES", 1000)
    path = tmp_path / "data [1].npz"
    image = np.asarray(DATA["image"], order=order)
    save(
        path,
        names=np.array(["a"] * 30),
        mean=np.zeros(3),
        image=image,
        label=DATA["label"].astype(int),
    )
    before = path.read_bytes()
    assert_same(jd.load(path)[:], DATA)
    assert path.read_bytes() == before and os.listdir(tmp_path) == [path.name]


def test_a_stored_npz_is_mapped_and_a_compressed_one_is_unpacked_once(tmp_path, cache_dir):
    np.savez(tmp_path / "a.npz", **DATA)
    jd.load(tmp_path / "a.npz")
    assert not os.listdir(cache_dir)
    written = []
    for name in ("b.npz", "c.npz"):
        np.savez_compressed(tmp_path / name, **DATA)
        jd.load(tmp_path / name)
        written.append(sorted(cache_dir.rglob("*.bin")))
    assert written[0] == written[1] != []


def test_the_cache_follows_content_not_name_or_time(tmp_path):
    path = tmp_path / "a.npz"
    for seed in (0, 1):
        np.savez_compressed(path, **arrays(30, seed=seed))
        os.utime(path, (0, 0))
        assert_same(jd.load(path)[:], arrays(30, seed=seed))


@needs_tensorflow
def test_parts_stream_in_numeric_order(tmp_path):
    for part in range(15):
        np.savez(tmp_path / f"part-{part}.npz", **{k: x[2 * part :][:2] for k, x in DATA.items()})
    parts = jd.load(str(tmp_path / "part-*.npz"))
    batch = next(jd.Pipeline(parts, batch_size=30, shuffle=False).as_numpy())
    assert_same({name: batch[name] for name in DATA}, DATA)


def test_other_keys_and_keras_splits(tmp_path):
    path, test = tmp_path / "mnist.npz", arrays(30, seed=1)
    np.savez(
        path,
        x_train=DATA["image"],
        y_train=DATA["label"],
        x_test=test["image"],
        y_test=test["label"],
    )
    assert_same(jd.load(path)[:], DATA)
    assert_same(jd.load(path, "test")[:], test)
    assert_same(jd.load(path, image_key="x_test", label_key=None)[:], {"image": test["image"]})
    with pytest.raises(jd.DataError, match=r"no split 'val'.*\['test', 'train'\]"):
        jd.load(path, "val")


def test_npy_with_labels(tmp_path):
    for name, values in DATA.items():
        np.save(tmp_path / f"{name}.npy", values)
    assert_same(jd.load(tmp_path / "image.npy", labels=tmp_path / "label.npy")[:], DATA)
    os.truncate(tmp_path / "image.npy", 1000)
    with pytest.raises(jd.DataError, match="image.npy is cut off"):
        jd.load(tmp_path / "image.npy")


def test_bad_files_are_named(tmp_path):
    np.savez(tmp_path / "keys.npz", x=DATA["image"])
    np.savez(tmp_path / "pickled.npz", image=np.array([None]), label=[0])
    np.savez(tmp_path / "cut.npz", **DATA)
    os.truncate(tmp_path / "cut.npz", 3000)
    (tmp_path / "empty.npz").touch()
    for name, options, message in [
        ("keys.npz", {}, r"keys.npz has no key 'image'; it has \['x'\].*image_key="),
        ("keys.npz", {"key": "x"}, "no option 'key'"),
        ("keys.npz", {"split": "test"}, "has no splits"),
        ("pickled.npz", {}, "dtype object"),
        ("cut.npz", {}, "cut.npz is cut off"),
        ("empty.npz", {}, "empty.npz is cut off"),
        ("absent.npz", {}, "absent.npz does not exist"),
        ("none-*.npz", {}, "No file matches"),
    ]:
        with pytest.raises(jd.DataError, match=message):
            jd.load(tmp_path / name, **options)


def test_urls_are_staged_once_and_again_when_they_change(tmp_path, cache_dir):
    for seed in (0, 1):
        with fsspec.open("memory://bucket/part-0.npz", "wb") as file:
            np.savez(file, **arrays(30, seed=seed))
        for url in ("memory://bucket/part-0.npz", "memory://bucket/part-*.npz"):
            assert_same(jd.load(url)[:], arrays(30, seed=seed))
        assert len(list(cache_dir.rglob("*.npz"))) == 1
    jd.save(jd.from_arrays(**DATA), tmp_path / "saved")
    assert_same(jd.load((tmp_path / "saved").as_uri())[:], DATA)
    with pytest.raises(FileNotFoundError, match="memory://bucket/other.npz"):
        jd.load("memory://bucket/other.npz")


def test_the_sample_is_small_balanced_and_credited():
    assert np.bincount(jd.load("sample")["label"]).tolist() == [300] * 10
    assert np.bincount(jd.load("sample", "test")["label"]).tolist() == [100] * 10
    assert sum(file.stat().st_size for file in (ROOT / "jaxdata/sample").iterdir()) < 2_000_000
    assert "Zalando" in (ROOT / "jaxdata/sample/LICENSE").read_text()


def test_real_cifar_files(real_data):
    paths = sorted(real_data.glob("cifar/*.npz"))
    assert paths, f"{real_data} has no cifar/*.npz"
    for path in paths:
        stored = dict(np.load(path))
        assert_same(
            jd.load(path)[:],
            {k: x if k == "image" else x.astype(np.int32) for k, x in stored.items()},
        )


def test_npy_parts_get_their_own_labels_in_numeric_order_from_any_url(tmp_path):
    for part in range(15):
        for name, values in DATA.items():
            np.save(tmp_path / f"{name}-{part}.npy", values[2 * part :][:2])
    np.save(tmp_path / "all.npy", DATA["label"])
    for folder in (tmp_path, tmp_path.as_uri()):
        for labels in ("label-*.npy", "all.npy"):
            assert_same(jd.load(f"{folder}/image-*.npy", labels=f"{folder}/{labels}")[:], DATA)
    for labels, message in [
        ("label-0.npy", "differ in length"),
        ("label-1*.npy", "6 files for 15"),
    ]:
        with pytest.raises(jd.DataError, match=message):
            jd.load(tmp_path / "image-*.npy", labels=tmp_path / labels)


def test_a_damaged_copy_of_a_url_is_fetched_again(tmp_path, cache_dir):
    np.savez(tmp_path / "a.npz", **DATA)
    jd.load((tmp_path / "a.npz").as_uri())
    with open(next(cache_dir.rglob("a.npz")), "r+b") as copy:
        copy.seek(1000)
        copy.write(bytes(100))
    assert_same(jd.load((tmp_path / "a.npz").as_uri())[:], DATA)


def test_an_unwanted_key_can_be_left_out(tmp_path):
    np.savez(tmp_path / "a.npz", **DATA, seed=np.arange(60).reshape(30, 2) + 2**40)
    with pytest.raises(jd.DataError, match=r"'seed'.*fields=\[\]"):
        jd.load(tmp_path / "a.npz")
    assert_same(jd.load(tmp_path / "a.npz", fields=[])[:], DATA)


def write_corruptions(folder, names=("fog", "snow", "zoom_blur")):
    parts = [arrays(30, seed=seed)["image"] for seed in range(len(names))]
    for name, images in zip(names, parts, strict=True):
        np.save(folder / f"{name}.npy", images)
    np.save(folder / "labels.npy", DATA["label"].astype(np.uint8))
    return {"image": np.concatenate(parts), "label": np.tile(DATA["label"], len(names))}


def test_cifar_10_c_shares_one_file_of_labels(tmp_path, caplog):
    expected, labels = write_corruptions(tmp_path), tmp_path / "labels.npy"
    (tmp_path / "README.txt").write_text("CIFAR-10-C")
    for spec, options in [
        (tmp_path / "[fsz]*.npy", {"labels": labels}),
        (tmp_path / "*.npy", {"labels": labels}),
        (tmp_path / "*.npy", {}),
        (tmp_path, {}),
        (tmp_path, {"labels": expected["label"]}),
    ]:
        assert_same(jd.load(spec, **options)[:], expected)
    assert list(jd.load(tmp_path / "fog.npy").spec) == ["image"]
    assert jd.load(labels, image_key=None)["features"].tolist() == DATA["label"].tolist()
    assert not caplog.text


def test_thousands_of_parts_need_no_file_descriptors(tmp_path):
    for part in range(2000):
        np.savez(tmp_path / f"part-{part}.npz", image=DATA["image"][:1], label=[part])
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        labels = jd.load(tmp_path / "part-*.npz")["label"]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert labels.tolist() == list(range(2000))


@pytest.mark.parametrize("parts", [1, 2])
def test_reading_a_field_takes_under_twice_its_size(tmp_path, parts):
    np.savez(tmp_path / "a.npz", label=np.arange(1_000_000))
    source = jd.load([tmp_path / "a.npz"] * parts, image_key=None)
    tracemalloc.start()
    labels = source["label"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert labels[-1] == 999_999 and labels.nbytes <= peak < 2 * labels.nbytes


def test_saving_a_dict_is_explained(tmp_path):
    with pytest.raises(TypeError, match="one source, .* found dict.*from_arrays"):
        jd.save(DATA, tmp_path / "saved")
    assert not os.listdir(tmp_path)
