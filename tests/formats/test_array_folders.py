"""Several array files are parts or samples, and every one of them is accounted for."""

import pickle
import shutil
import zipfile

import numpy as np
import pytest
from array_support import advised, write_tree
from support import arrays, assert_rows, assert_same

import jaxdata as jd
from jaxdata.data import fingerprints
from jaxdata.data.source import roles_of, table_of

LATENTS = np.random.default_rng(0).normal(size=(4, 8, 16, 16)).astype(np.float32)
DATA = arrays(4, (6, 7, 3))
IMAGE, LABEL = DATA["image"], DATA["label"]
MASKS = IMAGE[..., 0] % 5
CLASSES = ["heron", "heron", "otter", "otter"]


@pytest.fixture(params=["data", "data.zip"])
def path(request, tmp_path):
    return tmp_path / request.param


def edm2(labels=(5, 0, 2, 0)):
    names = [f"{n // 2:05}/img-mean-std-{n:08}.npy" for n in range(4)]
    listed = labels and list(zip(names, labels, strict=True))
    return dict(zip(names, LATENTS, strict=True)) | {"dataset.json": {"labels": listed}}


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_edm2_has_one_row_for_each_file(path, compression, caplog):
    source = jd.load(write_tree(path, edm2(), compression), image_key=None)
    expected = {"features": LATENTS, "label": np.int32([5, 0, 2, 0])}
    assert_same(source[:], expected)
    assert_same(pickle.loads(pickle.dumps(source))[:], expected)
    assert list(jd.load(path, image_key=None, fields=["latent"]).spec) == ["latent", "label"]
    moved = jd.load(path, image_key=None, layout="CHW")["features"]
    np.testing.assert_array_equal(moved, LATENTS.transpose(0, 2, 3, 1))
    with pytest.raises(jd.DataError, match="image_key=None"):
        jd.load(path)
    assert_same(jd.load(write_tree(path, edm2(None)), image_key=None)[:], {"features": LATENTS})
    assert not caplog.text


def test_a_stored_zip_of_latents_is_read_in_place_and_checked(tmp_path, cache_dir):
    path = write_tree(tmp_path / "a.zip", edm2())
    jd.load(path, image_key=None)
    assert sum(file.stat().st_size for file in cache_dir.rglob("*.bin")) < LATENTS[0].nbytes
    path.write_bytes(path.read_bytes().replace(LATENTS[2, 3].tobytes(), LATENTS[2, 4].tobytes()))
    with pytest.raises(jd.DataError, match="damaged"):
        jd.load(path, image_key=None)[2]


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_zip_is_listed_only_once(tmp_path, cache_dir, compression, monkeypatch):
    path = write_tree(tmp_path / "a.zip", edm2(), compression)
    first = jd.load(path, image_key=None)
    with monkeypatch.context() as patched:
        patched.delattr(zipfile, "ZipFile")
        again = jd.load(path, image_key=None)
    assert_same(again[:], first[:])
    assert table_of(again).fingerprint == table_of(first).fingerprint
    assert "dataset.json" in table_of(again).notes.labels
    for entry in (*cache_dir.glob("samples-*/"), *cache_dir.glob("zip-rows-*/")):
        shutil.rmtree(entry)
    assert_same(jd.load(path, image_key=None)[:], first[:])
    cut = jd.load(path, image_key=None, first_classes=3)
    assert_same(cut[:], {"features": LATENTS[1:], "label": np.int32([0, 2, 0])})
    write_tree(path, edm2((1, 3, 0, 0)), compression)
    assert jd.load(path, image_key=None)["label"].tolist() == [1, 3, 0, 0]


def test_one_changed_value_in_a_sample_stops_a_resume(path, monkeypatch):
    for name in ("HASHED_BYTES", "_REREAD_BYTES"):  # As for data that is too large to read.
        monkeypatch.setattr(fingerprints, name, 0)

    def pipeline(place, changed=None):
        files = {f"{n:03}.npy": LATENTS[0, :1, :8, :8] + (n == changed) for n in range(300)}
        source = jd.load(write_tree(place, files), image_key=None, sample_per_file=True)
        return jd.Pipeline(source, batch_size=2)

    state = pipeline(path).state_at(5)
    assert pipeline(path.with_stem("copy")).state_at(state)["step"] == 5
    with pytest.raises(ValueError, match="data was"):
        pipeline(path, changed=6).state_at(state)  # No evenly spaced sample of 256 rows has it.


@pytest.mark.parametrize("suffix", ["npy", "npz", "safetensors"])
def test_class_and_split_folders_label_the_samples(path, suffix):
    def content(image):
        return image if suffix == "npy" else {"image": image}

    files = {f"train/{CLASSES[n]}/{n}.{suffix}": content(IMAGE[n]) for n in range(4)}
    write_tree(path, files | {f"val/otter/9.{suffix}": content(IMAGE[1]), "README.md": "Birds"})
    train, val = jd.load(path), jd.load(path, "validation")
    assert_same(train[:], {"image": IMAGE, "label": np.int32([0, 0, 1, 1])})
    assert_same(val[:], {"image": IMAGE[1:2], "label": np.int32([1])})
    assert train.class_names == val.class_names == ("heron", "otter")
    assert jd.load(path, classes=["otter", "heron"])["label"].sum() == 2


def test_samples_with_keys_bring_their_labels_masks_and_captions(path):
    rows = zip(IMAGE, CLASSES, MASKS.astype(np.int64), strict=True)
    files = {
        f"{n * 5}.npz": {"image": image, "label": name, "seg": mask, "text": "a" * n}
        for n, (image, name, mask) in enumerate(rows)
    }
    for spec in [write_tree(path, files), *[path / "*.npz"] * path.is_dir()]:
        source = jd.load(spec, masks=["seg"], fields=["text"])
        assert source["text"].tolist() == ["", "a", "aa", "aaa"]
        expected = {"image": IMAGE, "label": np.int32([0, 0, 1, 1]), "seg": MASKS.astype("u2")}
        assert_same(source.select(*expected)[:], expected)
        assert source.class_names == ("heron", "otter") and roles_of(source) == {"seg": "mask"}


def test_a_flat_folder_takes_labels_from_a_table_or_an_array_file(tmp_path):
    path = write_tree(tmp_path / "data", {f"{n * 5}.npy": IMAGE[n] for n in range(4)})
    assert_same(jd.load(path)[:], {"image": IMAGE})
    table = "file,label\n" + "".join(f"{n * 5}.npy,{LABEL[n]}\n" for n in (2, 0, 3, 1))
    write_tree(tmp_path / "other", {"y.csv": table, "y.npy": LABEL})
    for labels in (tmp_path / "other/y.npy", LABEL):
        assert_same(jd.load(path, labels=labels)[:], DATA)
        assert_same(jd.load(path / "*.npy", labels=labels)[:], DATA)
    by_table = jd.load(path, labels=tmp_path / "other/y.csv")
    assert_same(by_table.subset([0, 3, 1, 2])[:], DATA)  # As image folders, in the order of text.
    assert_same(jd.load(write_tree(path, {"labels.npy": LABEL}))[:], DATA)


def test_captions_beside_samples_and_samples_of_any_length(path):
    rows = [LATENTS[n, 0, : n + 2] for n in range(4)]
    files = {f"{CLASSES[n]}/{n}.npy": rows[n] for n in range(4)}
    write_tree(path, files | {f"{CLASSES[n]}/{n}.txt": f"bird {n}" for n in range(4)})
    for fields, field in ((["txt"], "features"), (["tokens", "txt"], "tokens")):
        source = jd.load(path, image_key=None, fields=fields)
        assert_rows(source[field], rows)
        assert source["txt"].tolist() == [f"bird {n}" for n in range(4)]


@pytest.mark.parametrize("shape", [(5,), (5, 6), (4, 8, 8)])
@pytest.mark.parametrize("pattern", ["", "*.npy"])
def test_files_that_may_be_samples_or_parts_need_a_word(tmp_path, shape, pattern):
    values = np.random.default_rng(0).normal(size=(3, *shape)).astype(np.float32)
    path = write_tree(tmp_path / "data", {f"emb_{n}.npy": values[n] for n in range(3)})
    each, joined = advised(path / pattern, "may be one sample", image_key=None)
    np.testing.assert_array_equal(each["features"], values)
    np.testing.assert_array_equal(joined["features"], np.concatenate(values))


@pytest.mark.parametrize("shape", [(20, 20, 13), (9, 12, 2), (20, 20, 30), (13, 20, 20)])
def test_images_with_many_bands_are_not_taken_for_grey_parts(tmp_path, shape):
    values = arrays(3, shape)["image"]
    path = write_tree(tmp_path / "data", {f"{n}.npy": values[n] for n in range(3)})
    each, grey = advised(path, "may be one sample")
    np.testing.assert_array_equal(each["image"], values)
    np.testing.assert_array_equal(grey["image"][..., 0], np.concatenate(values))


def test_a_preview_and_statistics_do_not_hide_parts(tmp_path):
    files = {"samples_0.npz": DATA, "samples_1.npz": DATA, "preview.png": "a grid"}
    path = write_tree(tmp_path / "data", files)
    assert len(jd.load(path)) == 8
    write_tree(path, {"fid.npz": {"mu": LATENTS[0, 0, 0]}})
    with pytest.raises(jd.DataError, match="(?s)fid.npz.*samples_0.npz and 1 more"):
        jd.load(path)


def test_a_one_hot_label_is_not_taken_for_a_label_of_each_channel(tmp_path):
    files = {f"{n}.npz": {"latent": LATENTS[n], "label": np.eye(8)[n]} for n in range(4)}
    each, _ = advised(write_tree(tmp_path / "data", files), "may be one sample", image_key=None)
    assert_same(each[:], {"label": np.int32([0, 1, 2, 3]), "latent": LATENTS})


def test_a_glob_never_joins_latents_along_their_channels(tmp_path):
    path = write_tree(tmp_path / "data", {f"{n}.npy": LATENTS[n] for n in range(4)})
    assert_same(jd.load(path, image_key=None)[:], {"features": LATENTS})
    each, _ = advised(path / "*.npy", "may be one sample", image_key=None)
    assert_same(each[:], {"features": LATENTS})


@pytest.mark.parametrize(
    "names, sizes", [("part-{}.npy", (2, 2, 2)), ("emb_{}.npy", (3, 3, 2)), ("{}.npz", (2, 3, 2))]
)
def test_parts_are_known_by_their_names_sizes_or_labels(tmp_path, names, sizes):
    values = LATENTS.reshape(-1, 16)[: sum(sizes)]
    cuts = enumerate(np.split(values, np.cumsum(sizes)[:-1]))
    keyed = names.endswith("z")
    files = {names.format(n): {"image": x, "label": [n] * len(x)} if keyed else x for n, x in cuts}
    for spec in (write_tree(tmp_path / "data", files), tmp_path / "data" / names.format("*")):
        np.testing.assert_array_equal(jd.load(spec, image_key=None)["features"], values)


def test_class_folders_of_whole_batches_are_not_taken_for_samples(tmp_path):
    path = write_tree(tmp_path / "data", {"heron/all.npy": IMAGE, "otter/all.npy": IMAGE})
    with pytest.raises(jd.DataError, match="sample_per_file"):
        jd.load(path)


@pytest.mark.parametrize("suffix", ["npz", "safetensors"])
def test_train_and_test_parts_stay_apart(tmp_path, suffix):
    names = {"train_0": [0], "train_1": [1, 2], "test_0": [3]}
    files = {f"{k}.{suffix}": {"image": IMAGE[n], "label": LABEL[n]} for k, n in names.items()}
    path = write_tree(tmp_path / "data", files)
    assert_same(jd.load(path)[:], {"image": IMAGE[:3], "label": LABEL[:3]})
    assert_same(jd.load(path, "test")[:], {"image": IMAGE[3:], "label": LABEL[3:]})
    found = advised(path / f"*.{suffix}", "several splits")
    assert sorted(map(len, found)) == [1, 3]


def test_train_and_test_samples_stay_apart(tmp_path):
    files = {f"{'test' if n == 3 else 'train'}_{n}.npy": IMAGE[n] for n in range(4)}
    path = write_tree(tmp_path / "data", files)
    assert_same(jd.load(path)[:], {"image": IMAGE[:3]})
    assert_same(jd.load(path, "test")[:], {"image": IMAGE[3:]})
    assert_same(advised(path / "*.npy", "several splits")[0][:], {"image": IMAGE[:3]})


def test_unrelated_arrays_are_not_joined(tmp_path):
    files = {"photos.npy": IMAGE, "targets_hd.npy": IMAGE[::-1], "labels.npy": LABEL}
    path = write_tree(tmp_path / "data", files)
    for spec in (path, path / "*.npy"):
        photos, targets, _ = advised(spec, "(?s)photos.npy.*targets_hd.npy")
        np.testing.assert_array_equal(photos["image"], IMAGE)
        np.testing.assert_array_equal(targets["image"], IMAGE[::-1])


def test_unrelated_arrays_among_samples_are_not_rows(tmp_path):
    files = {f"{n}.npy": IMAGE[n] for n in range(3)}
    path = write_tree(tmp_path / "data", files | {"mean.npy": IMAGE[3]})
    assert len(advised(path, "unrelated arrays")[0]) == 4
    assert_same(jd.load(path, skip_types=["mean*"])[:], {"image": IMAGE[:3]})
    assert len(advised(path / "*.npy", "unrelated arrays")[0]) == 4
    path = write_tree(tmp_path / "more", files | {"stats.npz": {"mean": IMAGE[3]}})
    assert_same(advised(path, "'stats.npz' among")[0][:], {"image": IMAGE[:3]})


def test_masks_beside_samples_are_not_rows(path):
    grey = IMAGE[..., :1]
    files = {f"{n}.npy": grey[n] for n in range(4)}
    files |= {f"{n}_mask.npy": MASKS[n, ..., None] for n in range(4)}
    masked, without, all_rows = advised(write_tree(path, files), "seem to be masks")
    assert_same(masked[:], {"image": grey, "mask": MASKS})
    assert roles_of(masked) == {"mask": "mask"}
    assert_same(without[:], {"image": grey})
    assert len(all_rows) == 8


def test_the_only_file_of_a_split_holds_its_rows_unless_it_is_like_a_sample(tmp_path):
    path = write_tree(tmp_path / "data", {"train.npy": LATENTS[0, 0], "test.npy": LATENTS[1, 0]})
    assert_same(jd.load(path, "test", image_key=None)[:], {"features": LATENTS[1, 0]})
    lone = write_tree(tmp_path / "lone", {"0.npy": LATENTS[0]})
    assert list(map(len, advised(lone, "may be one sample", image_key=None))) == [1, 8]


def test_a_folder_of_single_numbers_or_of_labels_alone_is_data(tmp_path):
    lone = write_tree(tmp_path / "lone", {"score.npy": np.float32(0.5)})
    assert jd.load(lone, image_key=None)["features"].tolist() == [0.5]
    path = write_tree(tmp_path / "data", {"train/labels.npy": LABEL, "test/labels.npy": LABEL[:2]})
    assert jd.load(path, "test", image_key=None)["features"].tolist() == LABEL[:2].tolist()


def test_a_missing_part_is_named(tmp_path):
    path = write_tree(tmp_path / "data", {f"part-0{n}.npy": IMAGE[n : n + 1] for n in (0, 1, 3)})
    assert_same(advised(path, "part-02.npy is missing")[0][:], {"image": IMAGE[[0, 1, 3]]})


def test_parts_share_one_file_of_labels_only_when_told_to(tmp_path):
    path = write_tree(tmp_path / "data", {"part-0.npy": IMAGE, "part-1.npy": IMAGE[::-1]})
    write_tree(path, {"labels.npy": LABEL})
    for spec, options in ((path, {}), (path / "part-*.npy", {"labels": path / "labels.npy"})):
        (shared,) = advised(spec, "as many as one of the 2 parts", **options)
        assert shared["label"].tolist() == LABEL.tolist() * 2


@pytest.mark.parametrize("labels", ["labels.npy", "targets_v2.npy"])
def test_labels_that_may_be_a_splits_are_neither_used_nor_dropped_in_silence(tmp_path, labels):
    files = {"train.npy": IMAGE, "test.npy": IMAGE[::-1], labels: LABEL}
    used, without = advised(write_tree(tmp_path / "data", files), "may have the labels")
    assert_same(used[:], DATA)
    assert_same(without[:], {"image": IMAGE})


@pytest.mark.parametrize(
    "data, labels",
    [("X_{}", "y_{}"), ("{}", "{}_labels"), ("c10.1_{}_data", "c10.1_{}_labels"), ("{}/x", "{}/y")],
)
def test_labels_are_paired_with_their_images_by_name(tmp_path, data, labels):
    files = {data.format("train"): IMAGE, labels.format("train"): LABEL}
    files |= {data.format("val"): IMAGE[::-1], labels.format("val"): LABEL[::-1]}
    files |= {data.format("test"): IMAGE[:2]}
    path = write_tree(tmp_path / "set", {f"{name}.npy": x for name, x in files.items()})
    assert_same(jd.load(path)[:], DATA)
    assert_same(jd.load(path, "val")[:], {name: x[::-1] for name, x in DATA.items()})
    assert_same(jd.load(path, "test")[:], {"image": IMAGE[:2]})
    assert_same(jd.load(path, labels=False)[:], {"image": IMAGE})


@pytest.mark.parametrize("rows", [lambda n: n, lambda n: slice(n, n + 1)], ids=["samples", "parts"])
@pytest.mark.parametrize("names", [("x_{}", "y_{}"), ("in_features/{}", "in_labels/{}")])
def test_each_file_may_have_a_file_of_labels(tmp_path, names, rows):
    pairs = zip(names, (IMAGE, LABEL), strict=True)
    files = {f"{name.format(n + 8)}.npy": x[rows(n)] for name, x in pairs for n in range(4)}
    path = write_tree(tmp_path / "set", files)
    data, labels = (path / f"{name.format('*')}.npy" for name in names)
    assert_same(jd.load(path)[:], DATA)
    assert_same(jd.load(data, labels=labels)[:], DATA)
    (path / f"{names[1].format(10)}.npy").unlink()
    assert_same(advised(path, "10.npy has no file of labels")[0][:], {"image": IMAGE})


def test_classes_that_are_named_like_labels_stay_samples(tmp_path):
    names = ["x/0.npy", "x/class_1.npy", "y/0.npy", "y/y_1.npy"]
    path = write_tree(tmp_path / "set", dict(zip(names, MASKS[..., :6], strict=True)))
    assert jd.load(path, classes=["x", "y"])["label"].tolist() == [0, 0, 1, 1]


def test_a_file_of_masks_is_not_passed_over(tmp_path):
    files = {"train_images.npy": IMAGE, "train_masks.npy": MASKS}
    path = write_tree(tmp_path / "set", files | {"test_images.npy": IMAGE, "test_masks.npy": MASKS})
    masked, without = advised(path, "train_masks.npy may have the masks")
    assert_same(masked[:], {"image": IMAGE, "mask": MASKS})
    assert_same(without[:], {"image": IMAGE})


def test_samples_may_have_their_masks_under_the_key_label(path):
    grey, masks = IMAGE[:, :, :6, :1], MASKS[:, :, :6]
    files = {f"case1_slice{n}.npz": {"image": grey[n, ..., 0], "label": masks[n]} for n in range(4)}
    masked, plain = advised(write_tree(path, files), "a value for each pixel")
    assert_same(masked[:], {"image": grey, "mask": masks})
    assert_same(plain[:], {"image": grey, "labels": masks})


def test_a_table_of_labels_beside_samples_is_not_passed_over(tmp_path):
    table = "id,target\n" + "".join(f"img{n}.npy,{LABEL[n]}\n" for n in range(4))
    files = {f"train/img{n}.npy": IMAGE[n] for n in range(4)} | {"train_labels.csv": table}
    used, without = advised(write_tree(tmp_path / "set", files), "train_labels.csv has labels")
    assert_same(used[:], DATA)
    assert_same(without[:], {"image": IMAGE})


def test_each_split_folder_has_its_own_labels(tmp_path):
    files = {"train/images.npy": IMAGE, "train/labels.npy": LABEL}
    files |= {"test/images.npy": IMAGE[:2], "test/labels.npy": LABEL[2:]}
    path = write_tree(tmp_path / "data", files)
    assert_same(jd.load(path)[:], DATA)
    assert_same(jd.load(path, "test")[:], {"image": IMAGE[:2], "label": LABEL[2:]})


@pytest.mark.parametrize(
    "odd, message",
    [(IMAGE[0, :, :5], r"3.npy has uint8 \[6, 5, 3\]"), (LATENTS[0], "3.npy has float32")],
)
def test_an_unlike_sample_is_named(path, odd, message):
    write_tree(path, {f"{n}.npy": IMAGE[n] for n in range(3)} | {"3.npy": odd})
    with pytest.raises(jd.DataError, match=message):
        jd.load(path)


def test_a_zip_of_parts_is_to_be_unpacked_and_an_npz_may_be_named_zip(tmp_path):
    parts = write_tree(tmp_path / "a.zip", {"part-0.npy": IMAGE, "part-1.npy": IMAGE})
    with pytest.raises(jd.DataError, match="Unpack it"):
        jd.load(parts)
    zipfile.ZipFile(parts).extractall(tmp_path / "a")
    assert len(jd.load(tmp_path / "a")) == 8
    with pytest.raises(jd.DataError, match="labels.npy. Unpack it"):
        jd.load(write_tree(parts, {f"{n}.npy": IMAGE[n] for n in range(4)} | {"labels.npy": LABEL}))
    named = write_tree(tmp_path / "b.zip", {"image.npy": IMAGE, "label.npy": LABEL})
    assert_same(jd.load(named)[:], DATA)


def test_kmnist_has_its_labels_in_a_second_npz(tmp_path):
    splits = {"train": DATA, "test": {name: values[::-1][:3] for name, values in DATA.items()}}
    files = {f"kmnist-{k}-imgs.npz": {"arr_0": x["image"]} for k, x in splits.items()}
    files |= {f"kmnist-{k}-labels.npz": {"arr_0": x["label"]} for k, x in splits.items()}
    path = write_tree(tmp_path / "kmnist", files | {"kmnist_classmap.csv": "index,char\n0,o\n"})
    for split, expected in splits.items():
        assert_same(jd.load(path, split)[:], expected)
        assert_same(jd.load(path / "*.npz", split)[:], expected)
    images, labels = (path / f"kmnist-train-{name}.npz" for name in ("imgs", "labels"))
    assert_same(jd.load(images, labels=labels)[:], DATA)
    assert_same(jd.load(path, labels=False)[:], {"image": IMAGE})


def test_a_folder_that_is_named_for_labels_may_hold_images_too(tmp_path):
    (folder := tmp_path / "pseudo_labels").mkdir()
    np.save(folder / "X_train.npy", IMAGE)
    np.save(folder / "y_train.npy", LABEL)
    assert_same(jd.load(folder)[:], {"image": IMAGE, "label": LABEL})


@pytest.mark.parametrize("options", [{}, {"label_key": None}])
def test_a_named_label_file_replaces_the_labels_in_the_samples(path, tmp_path, options):
    write_tree(path, {f"{n}.npz": {"image": IMAGE[n], "label": 7} for n in range(4)})
    rows = "".join(f"{n}.npz,{name}\n" for n, name in enumerate(CLASSES))
    (table := tmp_path / "labels.csv").write_text(f"file,label\n{rows}")
    source = jd.load(path, labels=table, **options)
    assert_same(source[:], {"image": IMAGE, "label": np.int32([0, 0, 1, 1])})
    assert source.class_names == ("heron", "otter")
