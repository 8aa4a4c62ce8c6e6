"""A load takes one whole set of like shards, and accounts for every other file that it meets."""

import re

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from shard_support import JPEGS, example, tar_bytes, write_tfrecord
from support import needs_tensorflow

import jaxdata as jd

TFREC = pytest.param("tfrec", marks=needs_tensorflow)
FORMATS = ["tar", "parquet", TFREC]
UUIDS = ["3f2a9c1e-77b0-4c1d-9e55-0a1b2c3d4e5f", "b81d44aa-0c3e-4f6a-8d21-99887766aabb"]


def write(folder, names, ending="tar"):
    """Writes one row into each shard. Its label is the place of the shard's name in `names`."""
    for label, name in enumerate(names):
        path = folder / f"{name}.{ending}"
        path.parent.mkdir(parents=True, exist_ok=True)
        if ending == "tar":
            path.write_bytes(tar_bytes([("0.jpg", JPEGS[0]), ("0.cls", b"%d" % label)]))
        elif ending == "parquet":
            pq.write_table(pa.table({"image": [{"bytes": JPEGS[0]}], "label": [label]}), path)
        else:
            write_tfrecord(path, [example({"image": JPEGS[0], "label": label})])
    return folder


def labels(*spec, **options):
    return jd.load(*spec, **options)["label"].tolist()


def suggested(match, *spec, **options):
    """The labels that each call in the load's error gives."""
    with pytest.raises(jd.DataError, match=match) as error:
        jd.load(*spec, **options)
    calls = re.findall(r"^    (jd\.load\(.*\))$", str(error.value), re.MULTILINE)
    return [eval(call, {"jd": jd, **options})["label"].tolist() for call in calls]


@pytest.mark.parametrize("ending", FORMATS)
def test_kaggles_numbered_splits_stay_apart(tmp_path, caplog, ending):
    write(tmp_path, ["train00-2071", "train01-2061", "test00-687"], ending)
    assert (labels(tmp_path), labels(tmp_path, "test")) == ([0, 1], [2])
    assert labels(tmp_path / "*", "train") == labels(tmp_path / "train*") == [0, 1]
    assert suggested("several splits", tmp_path / f"*.{ending}") == [[2], [0, 1]]
    assert labels(sorted(tmp_path.glob("t*"))) == [2, 0, 1] and not caplog.text


@pytest.mark.parametrize("form", ["{}-{}", "my_{}_{}", "{}/{}", "data/{}/part-{}", "{1}.{0}"])
@pytest.mark.parametrize("other", ["holdout", "dev", "prüfung", "train_extra", "测试"])
def test_any_word_in_the_place_of_train_is_another_split(tmp_path, form, other):
    write(tmp_path, [form.format("train", 0), form.format("train", 1), form.format(other, 0)])
    assert (labels(tmp_path), labels(tmp_path, other)) == ([0, 1], [2])


@pytest.mark.parametrize("spec", ["", "**/*.tar"])
@pytest.mark.parametrize(
    "names",
    [
        ("apprentissage-0", "apprentissage-1", "essai-0"),
        ("a/0", "a/1", "b/0"),
        ("learnset0", "learnset1", "testset0"),
        ("train-00000-of-00002", "train-00001-of-00002", "train-00000-of-00001"),
        [f"part-0000{n}-{UUIDS[export]}-c000" for n, export in [(0, 0), (1, 0), (0, 1)]],
        ("train2014-0", "train2014-1", "train2017-0"),
        ("img_64-0", "img_64-1", "img_128-0"),
        ("x-v1-0", "x-v1-1", "x-v2-0"),
        ("x-00", "x-01", "x-00000"),
        ("x-0", "x-1", "x-1 (1)"),
        ("x-0-20240101", "x-1-20240101", "x-0-20240102"),
        ("train-0", "train-1", "train-final"),
        ("train-0", "train-1", "train-2_copy"),
        ("train-a-0", "train-a-1", "train-b-0"),
        ("0", "1", "train-0"),
        ("0", "1", "val/0"),
    ],
)
def test_unlike_shards_stop_the_load_with_a_call_for_each_set(tmp_path, names, spec):
    *alone, joined = suggested("load one", write(tmp_path, names) / spec)
    assert sorted(alone) == [[0, 1], [2]] and sorted(joined) == [0, 1, 2]


@pytest.mark.parametrize(
    "names", [("cifar10", "cifar100"), ("train2014", "train2015"), ("a_32", "a_64"), ("1m", "5m")]
)
def test_files_that_differ_in_a_size_or_a_year_are_not_shards(tmp_path, names):
    assert suggested("load one", write(tmp_path, names)) == [[0], [1], [0, 1]]


@needs_tensorflow
def test_stylegans_resolutions_are_not_shards(tmp_path):
    write(tmp_path, ["ffhq-r02", "ffhq-r03"], "tfrecords")
    assert suggested("load one", tmp_path)[:2] == [[0], [1]]


@pytest.mark.parametrize("names", [("a-0", "b-0"), ("00", "02")])
def test_the_calls_keep_the_options_of_the_load(tmp_path, names):
    for name in names:
        members = [("0.left.jpg", JPEGS[0]), ("0.id", b"2")]
        (tmp_path / f"{name}.tar").write_bytes(tar_bytes(members))
    options = {"image_key": "left.jpg", "label_key": "id", "first_label": 1}
    secret = {"storage_options": {"token": "hunter2"}}
    assert suggested("name them", tmp_path, **options, **secret)[-1] == [1, 1]
    with pytest.raises(jd.DataError, match="storage_options=storage_options") as error:
        jd.load(tmp_path, **options, **secret)
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize("names", [("a", "b"), ("00", "02")])
def test_the_calls_keep_a_split_that_lies_within_the_files(tmp_path, names):
    image = np.zeros((1, 4, 4, 3), np.uint8)
    for name in names:
        np.savez(tmp_path / name, x_train=image, y_train=[0], x_test=image, y_test=[1])
    found = suggested("name them", tmp_path, "test")
    assert found[-1] == [1, 1] and set(found[0]) == {1}


def test_the_call_without_an_empty_part_keeps_a_split_that_lies_within_the_files(tmp_path):
    image = np.zeros((1, 4, 4, 3), np.uint8)
    np.savez(tmp_path / "part-0", x_train=image, y_train=[0], x_test=image, y_test=[1])
    (tmp_path / "part-1.npz").touch()
    assert suggested("are empty", tmp_path / "*.npz", "test") == [[1]]


def test_one_shard_under_two_hashes_is_two_exports(tmp_path):
    names = [f"train-00000-of-00001-{x}" for x in ("0a1b2c3d4e5f6a7b", "9f8e7d6c5b4a3f2e")]
    assert suggested("exports", write(tmp_path, names, "parquet"))[:2] == [[0], [1]]


@pytest.mark.parametrize(
    "names",
    [
        ("train-00000-of-00002-0a1b2c3d4e5f6a7b", "train-00001-of-00002-1234567890123456"),
        ("00-192x192-798", "01-192x192-783"),
        ("rank0-000", "rank0-001", "rank1-000"),
        ("part-1-of-2", "part-2-of-2"),
        ("seed7", "seed42", "seed1234"),
        ("00000", "01000", "02000"),
        ("n01440764", "n01443537"),
        ("val-0146", "val-0147"),
        ("shard-17", "shard-18"),
        ("cfg1.0-seed42", "cfg1.0-seed77"),
    ],
)
def test_like_shards_load_without_a_word(tmp_path, caplog, names):
    assert labels(write(tmp_path, names)) == labels(tmp_path / "*.tar") == list(range(len(names)))
    assert not caplog.text


def test_the_working_folder_loads(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, ["train-0", "train-1", "dev-0", "dev-2"]))
    assert labels(".") == labels("train*") == [0, 1]
    assert suggested("no split 'x'", ".", "x")[:2] == [[2, 3], [0, 1]]


def test_a_split_may_have_a_number_and_is_never_a_part_of_a_joint_one(tmp_path):
    write(tmp_path / "a", ["fold0-0", "fold1-0", "fold1-1", "fold2-0"])
    assert labels(tmp_path / "a", "fold1") == [1, 2]
    write(tmp_path / "b", ["train_val-0", "test-0"])
    assert suggested("no split 'val'", tmp_path / "b", "val")[:2] == [[1], [0]]
    write(tmp_path / "val", ["0"])
    assert labels(tmp_path / "val", "validation") == [0]
    with pytest.raises(jd.DataError, match=r"no split 'train'.*\['val'\]"):
        jd.load(tmp_path / "val", "train")


@pytest.mark.parametrize("spec", ["", "*"])
@pytest.mark.parametrize(
    "form, numbers, lost",
    [
        ("train-{:05}-of-00004", [0, 2, 3], "train-00001-of-00004"),
        ("train-{:05}-of-01024", [0], "train-00001-of-01024.tar is missing, and 1,022 more"),
        ("train-{0:05}-of-00010-abcdef0{0}99", range(9), "train-00009-of-00010"),
        ("{:05}", [0, 1, 7], "00002"),
        ("shard-{}", [8, 9, 11], "shard-10"),
        ("w{}-0", [0, 1, 3], "w2-0"),
    ],
)
def test_missing_shards_stop_the_load(tmp_path, spec, form, numbers, lost):
    write(tmp_path, [form.format(n) for n in numbers])
    assert suggested(lost, tmp_path / spec) == [list(range(len(numbers)))]


def test_shards_that_are_named_or_that_a_narrow_glob_matches_are_a_choice(tmp_path, caplog):
    write(tmp_path, [f"train-{n:05}-of-00009" for n in range(4)])
    for spec in ("train-0000[12]-*", "train-{00001..00002}-of-00009.tar"):
        assert labels(tmp_path / spec) == [1, 2]
    assert labels([tmp_path / f"train-0000{n}-of-00009.tar" for n in (3, 0)]) == [3, 0]
    assert not caplog.text


def test_each_folder_or_glob_of_a_list_gives_its_own_set(tmp_path):
    write(tmp_path, ["a/train-0", "a/test-0", "b/train-0", "b/test-0"])
    assert labels([tmp_path / "a", tmp_path / "b"], "test") == [1, 3]
    assert labels([tmp_path / "a/train*", tmp_path / "a/test*"]) == [0, 1]
    assert labels(tmp_path / "*/train-*") == [0, 2]


@pytest.mark.parametrize("spec", ["", "*"])
def test_the_calls_for_a_bucket_name_its_urls(tmp_path, spec):
    url = f"memory://{tmp_path.name}"
    for file in write(tmp_path / "d", [f"train-{n:05}-of-00004" for n in (0, 2, 3)]).iterdir():
        with fsspec.open(f"{url}/{file.name}", "wb") as out:
            out.write(file.read_bytes())
    assert suggested(f"{url}/train-00001-of-00004.tar is missing", f"{url}/{spec}") == [[0, 1, 2]]


@pytest.mark.parametrize("ending", FORMATS)
def test_an_empty_shard_stops_the_load(tmp_path, ending):
    (write(tmp_path, "012", ending) / f"1.{ending}").write_bytes(b"")
    for spec in ("", "*", f"{{0..2}}.{ending}"):
        assert suggested(f"1 of the 3 shards are empty.*1.{ending}", tmp_path / spec) == [[0, 2]]


@pytest.mark.parametrize("ending", ["tar", TFREC])
def test_company_is_passed_over(tmp_path, caplog, ending):
    write(write(tmp_path, ["00000", "00001"], ending), ["00001", "00000"], "parquet")
    for name in ("00000_stats.json", "00000.idx", "README.md", "LICENSE", "_SUCCESS", ".DS_Store"):
        (tmp_path / name).write_text("{}")
    for name in ("_committed_4711", "pipeline.config"):
        (tmp_path / name).write_text("{}")
    assert labels(tmp_path / "*") == [0, 1]
    (tmp_path / "teaser.jpg").write_bytes(JPEGS[0])
    assert labels(tmp_path) == [0, 1] and not caplog.text


@pytest.mark.parametrize("stray", ["2.tar.part", "2.zip", "7.jpg", "more/2.tfrec", "2"])
def test_any_other_file_stops_the_load(tmp_path, stray):
    (write(tmp_path, "01") / "more").mkdir()
    (tmp_path / stray).write_bytes(JPEGS[0])
    assert suggested(re.escape(f"['{stray}']"), tmp_path) == [[0, 1]]


@needs_tensorflow
def test_a_glob_does_not_join_formats(tmp_path):
    write(write(tmp_path, "01"), ["2"], "tfrec")
    assert suggested("several formats", tmp_path / "*") == [[0, 1], [0], [0, 1, 0]]


def test_parts_of_arrays_follow_the_same_rule(tmp_path):
    for label, name in enumerate(["train-0", "train-1", "holdout-0", "holdout-2"]):
        np.savez(tmp_path / name, image=np.zeros((1, 4, 4, 3), np.uint8), label=[label])
    assert labels(tmp_path) == labels(tmp_path / "train*") == [0, 1]
    assert suggested("several splits", tmp_path / "*.npz")[:2] == [[2, 3], [0, 1]]
    assert suggested("holdout-1.npz is missing", tmp_path, "holdout") == [[2, 3]]
