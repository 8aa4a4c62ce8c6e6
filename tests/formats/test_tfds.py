import concurrent.futures
import functools
import io
import os
import pickle
import threading

import filelock
import numpy as np
import pytest
from image_support import assert_images, encode, picture
from PIL import Image
from servers import no_pauses, web
from shard_support import bytes_in, noise
from support import arrays, assert_rows, assert_same, needs_tensorflow
from tfds_support import build_tfds, examples

import jaxdata as jd
from jaxdata.data.source import roles_of

__all__ = ["no_pauses", "web"]

pytestmark = [needs_tensorflow, pytest.mark.usefixtures("offline_tfds")]


@pytest.mark.parametrize("file_format", ["tfrecord", "array_record", "parquet"])
def test_splits_and_slices_load_offline_in_tfds_order(tmp_path, file_format):
    data = arrays(40, (6, 5, 1))
    order = build_tfds(tmp_path, "tiny", {"train": examples(data)}, (6, 5, 1), file_format)["train"]
    for split, rows in [
        (None, order),
        ("train[2:4]", order[2:4]),
        ("train[15:25]", order[15:25]),
        ("train[:10%]+train[-1:]", order[:4] + order[-1:]),
    ]:
        loaded = jd.load("tfds:tiny", split, data_dir=tmp_path)
        assert_same(loaded[:], {name: values[rows] for name, values in data.items()})
    assert loaded.class_names == tuple("abcdefghij")


def test_it_is_decoded_once_and_mistakes_are_named(tmp_path, cache_dir):
    build_tfds(tmp_path, "tiny", {"train": examples(arrays(8))}, (8, 8, 3))
    jd.load("tfds:tiny", data_dir=tmp_path)
    written = sorted(cache_dir.rglob("*.bin"))
    jd.load("tfds:tiny", data_dir=tmp_path)
    assert sorted(cache_dir.rglob("*.bin")) == written
    os.truncate(next(tmp_path.rglob("*tfrecord-00000*")), 300)
    for name, options, message in [
        ("tiny", {"split": "test"}, r"no split 'test'.*\['train'\]"),
        ("tiny", {"image_key": "img"}, "no feature 'img'"),
        ("tiny", {}, "cut off or damaged"),
        ("absent", {}, "no data set 'absent'"),
    ]:
        with pytest.raises(jd.DataError, match=message):
            jd.load(f"tfds:{name}", data_dir=tmp_path, **options)


def test_val_means_validation_and_a_large_integer_is_left_out(tmp_path, caplog):
    data = arrays(6) | {"hash": np.arange(6) + 2**40, "year": np.arange(6) + 2000}
    splits = {"train": examples(data)[:2], "validation": examples(data)}
    order = build_tfds(tmp_path, "tiny", splits, (8, 8, 3), hash=np.int64, year=np.int64)
    for split, rows in [("val", order["validation"]), ("val[1:3]", order["validation"][1:3])]:
        loaded = jd.load("tfds:tiny", split, data_dir=tmp_path)
        assert set(loaded.spec) == {"image", "label", "year"}
        assert loaded["year"].tolist() == data["year"][rows].tolist()
    assert [record for record in caplog.records if record.name == "jaxdata"] == []
    digits = jd.load("tfds:tiny", "val", data_dir=tmp_path, fields=["hash"])["hash"]
    assert list(map(int, digits)) == data["hash"][order["validation"]].tolist()


@pytest.mark.parametrize("length", [None, 2])
def test_a_label_that_is_a_list_is_not_called_damage(tmp_path, length):
    import tensorflow_datasets as tfds

    labels = [[1, 2], [3, 4], [5, 6] if length else [5]]
    rows = examples({"image": arrays(3)["image"], "label": labels})
    feature = tfds.features.Sequence(tfds.features.ClassLabel(num_classes=9), length=length)
    order = build_tfds(tmp_path, "tiny", {"train": rows}, (8, 8, 3), label=feature)["train"]
    with pytest.raises(jd.DataError, match=r"a list.*label_key=None, and fields=\['label'\]"):
        jd.load("tfds:tiny", data_dir=tmp_path)
    loaded = jd.load("tfds:tiny", data_dir=tmp_path, label_key=None, fields=["label"])
    assert [row.tolist() for row in loaded["labels"]] == [labels[n] for n in order]


@pytest.mark.parametrize("file_format", ["tfrecord", "array_record"])
def test_further_features_of_every_kind(tmp_path, file_format):
    import tensorflow_datasets as tfds

    kinds = tfds.features
    data = arrays(5) | {
        "caption": [f"café {n}" for n in range(5)],
        "tokens": [list(range(n)) for n in range(5)],
        "meta": [{"score": n / 2, "place": {"city": f"c{n}"}} for n in range(5)],
        "objects": [{"kind": [n] * n, "name": ["x"] * n} for n in range(5)],
        "depth": arrays(5, (4, 4, 1))["image"],
        "photo": [picture(10 + n, 12, n) for n in range(5)],
        "latent": np.linspace(-3, 3, 20, dtype=np.float32).reshape(5, 4),
    }
    features = {
        "caption": kinds.Text(),
        "tokens": kinds.Sequence(np.int64),
        "meta": {"score": np.float32, "place": {"city": kinds.Text()}},
        "objects": kinds.Sequence({"kind": kinds.ClassLabel(num_classes=5), "name": kinds.Text()}),
        "depth": kinds.Image(shape=(4, 4, 1)),
        "photo": kinds.Image(),
        "latent": kinds.Tensor(shape=(4,), dtype=np.float32),
    }
    splits = {"train": examples(data)}
    order = build_tfds(tmp_path, "tiny", splits, (8, 8, 3), file_format, **features)["train"]
    expected = data | {
        "meta/score": np.arange(5) / 2,
        "meta/place/city": [f"c{n}" for n in range(5)],
        "objects/kind": [[n] * n for n in range(5)],
        "objects/name": [["x"] * n for n in range(5)],
    }
    nested = ["meta/score", "meta/place/city", "objects/kind", "objects/name"]
    for options, fields in [
        ({}, ["image", "label", "latent"]),
        ({"image_key": None}, ["label", "latent"]),
        ({"image_key": None, "label_key": None, "fields": ["caption"]}, ["caption"]),
        ({"fields": ["caption", "tokens"]}, ["image", "label", "caption", "tokens"]),
        ({"fields": nested}, ["image", "label", *nested]),
        ({"fields": ["depth", "photo"]}, ["image", "label", "depth", "photo"]),
    ]:
        loaded = jd.load("tfds:tiny", data_dir=tmp_path, **options)
        assert list(loaded.spec) == fields
        for field in fields:
            found = [np.asarray(row).tolist() for row in loaded[field]]
            assert found == [np.asarray(expected[field][n]).tolist() for n in order], field
    with pytest.raises(jd.DataError, match="no field 'meta'.*meta/score"):
        jd.load("tfds:tiny", data_dir=tmp_path, fields=["meta"])


@pytest.mark.parametrize("file_format", ["tfrecord", "array_record"])
def test_captions_stay_with_their_images_when_one_is_damaged(tmp_path, file_format):
    files = [encode(picture(20 + n, 30, n)) for n in range(5)]
    files[2] = files[2][:-200]
    rows = [{"image": io.BytesIO(file), "label": n} for n, file in enumerate(files)]
    order = build_tfds(tmp_path, "tiny", {"train": rows}, (None, None, 3), file_format, "jpeg")
    with pytest.raises(jd.DataError, match="skip_damaged=True"):
        jd.load("tfds:tiny", data_dir=tmp_path, fields=["id"])
    loaded = jd.load("tfds:tiny", data_dir=tmp_path, fields=["id"], skip_damaged=True)
    kept = [n for n in order["train"] if n != 2]
    assert loaded["id"].tolist() == list(map(str, kept)) and loaded["label"].tolist() == kept
    assert_images(loaded, [files[n] for n in kept])


def test_of_two_loads_one_prepares_and_the_other_waits(tmp_path, monkeypatch):
    """The lock is on a file, so two threads contend for it just as two processes do."""
    import tensorflow_datasets as tfds

    data, preparations, at_the_lock = arrays(4), [], threading.Barrier(2)

    class PreparedOnce(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {"image": tfds.features.Image(shape=(8, 8, 3)), "label": np.int32}
            return self.dataset_info_from_configs(features=tfds.features.FeaturesDict(features))

        def _split_generators(self, manager):
            preparations.append(threading.get_ident())
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            return enumerate(examples(data))

    real_lock = filelock.FileLock

    def lock_when_both_have_found_nothing(path, *arguments, **options):
        if str(path).endswith(".prepared_once.jaxdata.lock"):
            at_the_lock.wait(60)
            waited.append(path)
        return real_lock(path, *arguments, **options)

    waited = []
    monkeypatch.setattr(filelock, "FileLock", lock_when_both_have_found_nothing)
    monkeypatch.setattr("tensorflow_datasets.core.utils.gcs_utils._is_gcs_disabled", True)
    monkeypatch.setattr("tensorflow_datasets.core.utils.gcs_utils.exists", lambda path: False)
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        loads = [pool.submit(jd.load, "tfds:prepared_once", data_dir=tmp_path) for _ in range(2)]
    assert_same(loads[0].result()[:], loads[1].result()[:])
    assert sorted(loads[0].result()["label"]) == sorted(data["label"])
    assert (len(waited), len(preparations)) == (2, 1)


@pytest.mark.parametrize("file_format", ["tfrecord", "array_record"])
def test_slices_share_one_index_and_a_prepared_folder_loads(tmp_path, cache_dir, file_format):
    files = [noise(130, 130 + n, n) for n in range(6)]
    rows = [{"image": io.BytesIO(file), "label": n} for n, file in enumerate(files)]
    order = build_tfds(tmp_path, "tiny", {"train": rows}, (None, None, 3), file_format, "jpeg")
    ordered = [files[n] for n in order["train"]]
    assert_images(jd.load("tfds:tiny", "train[4:]", data_dir=tmp_path), ordered[4:])
    folder = jd.load(tmp_path / "tiny/3.0.2", "train[1:4]")
    assert_images(pickle.loads(pickle.dumps(folder)), ordered[1:4])
    assert folder.class_names == tuple("abcdefghij")
    assert len(list(cache_dir.glob("index-*"))) == 1 and bytes_in(cache_dir) < 1000


@pytest.mark.parametrize("size", [None, 12])
def test_masks_are_class_ids_and_boxes_are_lists(tmp_path, size):
    import tensorflow_datasets as tfds

    ids = [np.full((size or 10 + n, 12), 300 * n, np.uint16) for n in range(3)]
    box = tfds.features.BBox(0.0, 0.25, 0.5, 1.0)
    rows = [
        {"image": picture(*x.shape), "label": n, "seg": x[..., None], "boxes": [box] * n}
        for n, x in enumerate(ids)
    ]
    features = {
        "seg": tfds.features.Image(shape=(size, size, 1), dtype=np.uint16),
        "boxes": tfds.features.Sequence(tfds.features.BBoxFeature()),
    }
    order = build_tfds(tmp_path, "tiny", {"train": rows}, (size, size, 3), **features)["train"]
    loaded = jd.load("tfds:tiny", data_dir=tmp_path, masks=["seg"], fields=["boxes"])
    assert loaded.spec["seg"] == ((size, size), np.uint16)
    assert loaded.spec["boxes"] == ((None, 4), np.float32)
    assert_rows(loaded["seg"], [ids[n] for n in order])
    assert_rows(loaded["boxes"], [[list(box)] * n for n in order])
    assert roles_of(loaded) == {"seg": "mask", "boxes": "boxes"}
    with pytest.raises(jd.DataError, match="masks= names 'boxes'.*not one image"):
        jd.load("tfds:tiny", data_dir=tmp_path, masks=["boxes"])


def test_large_images_of_a_declared_size_are_copied_with_a_warning(tmp_path, caplog):
    data = arrays(2, (130, 130, 3))
    order = build_tfds(tmp_path, "tiny", {"train": examples(data)}, (130, 130, 3))["train"]
    loaded = jd.load("tfds:tiny", data_dir=tmp_path)
    np.testing.assert_array_equal(loaded["image"], data["image"][order], strict=True)
    assert "declares one size" in caplog.text and "101,400 bytes are copied" in caplog.text


def test_known_masks_and_boxes_have_their_roles_and_turn_with_the_image(tmp_path):
    import tensorflow_datasets as tfds

    kinds, exif = tfds.features, Image.Exif()
    ids, exif[0x112] = np.zeros((16, 32, 1), np.uint8), 6
    ids[:8, 8:16] = 3
    photo = encode(np.repeat(ids * 85, 3, axis=2), exif=exif, quality=100)
    row = {
        "label": b"otter",
        "boxes": [kinds.BBox(0.0, 0.25, 0.5, 0.5)],
    }
    features = {
        "label": kinds.Text(),
        "boxes": kinds.Sequence(kinds.BBoxFeature()),
        "parts": kinds.LabeledImage(labels=4),
        "segmentation_mask": kinds.Image(shape=(None, None, 1)),
        "depth": kinds.Image(shape=(None, None, 1)),
    }
    row |= dict.fromkeys(list(features)[2:], ids)
    rows = [row | {"image": io.BytesIO(photo)} for _ in range(2)]
    build_tfds(tmp_path, "tiny", {"train": rows}, (None, None, 3), "tfrecord", "jpeg", **features)
    loaded = jd.load("tfds:tiny", data_dir=tmp_path, fields=list(features)[1:])
    assert roles_of(loaded) == {"boxes": "boxes", "parts": "mask", "segmentation_mask": "mask"}
    assert (loaded["label"].tolist(), loaded.class_names) == ([0, 0], ("otter",))
    turned = np.rot90(ids[..., 0], -1)
    np.testing.assert_array_equal(loaded[0]["image"][..., 0] > 128, turned == 3)
    np.testing.assert_array_equal(loaded[0]["parts"], turned)
    assert loaded[0]["boxes"].tolist() == [[0.25, 0.5, 0.5, 1.0]]
    assert not roles_of(jd.load("tfds:tiny", data_dir=tmp_path, fields=["parts"], masks=[]))


def test_images_of_one_size_take_background_and_bits(tmp_path):
    import tensorflow_datasets as tfds

    drawing, deep = np.zeros((4, 4, 4), np.uint8), np.full((4, 4, 1), 4095, np.uint16)
    drawing[0, :, 3] = 255
    scan = tfds.features.Image(shape=(4, 4, 1), dtype=np.uint16)
    rows = [{"image": drawing, "label": 0, "scan": deep}] * 2
    build_tfds(tmp_path, "tiny", {"train": rows}, (4, 4, 4), scan=scan)
    load = functools.partial(jd.load, "tfds:tiny", data_dir=tmp_path)
    assert load()[0]["image"][:2, 0, 0].tolist() == [0, 255]
    assert load(background=9)[0]["image"][:2, 0, 0].tolist() == [0, 9]
    with pytest.raises(jd.DataError, match="bits=12"):
        load(image_key="scan")
    assert (load(image_key="scan", bits=12)["image"] == 255).all()


@pytest.mark.parametrize("key", ["label", "image/class"])
def test_a_folder_on_a_web_server_has_its_class_names(tmp_path, web, key):
    import tensorflow_datasets as tfds

    rows = [{"image": picture(4, 4), "label": 0, key: 1}] * 2
    classes = {key: tfds.features.ClassLabel(names=["heron", "otter"])}
    build_tfds(tmp_path, "tiny", {"train": rows}, (4, 4, 3), **classes)
    web.files |= {f"/tiny/{x.name}": x.read_bytes() for x in tmp_path.glob("tiny/3.0.2/*")}
    assert jd.load(f"{web.url}/tiny", label_key=key).class_names == ("heron", "otter")
