"""What labels and further fields mean in shards: across rows, across splits, and when refused."""

import io
import itertools
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from formats.test_every_format import MASKS, PHOTOS, parquet, plain, png, suggested, tar
from shard_support import tar_bytes

import jaxdata as jd

PNG = png(PHOTOS[0])


def write(path, labels, **more):
    """A tar or a parquet file with any number of rows."""
    path.parent.mkdir(exist_ok=True)
    columns = {"label": labels, **more}
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"image": [PNG] * len(labels), **columns}), path)
        return path
    members = []
    for n, label in enumerate(labels):
        about = json.dumps({key: values[n] for key, values in more.items()}).encode()
        members += [(f"{n}.png", PNG), (f"{n}.cls", str(label).encode()), (f"{n}.json", about)]
    path.write_bytes(tar_bytes(members))
    return path


def mended(match, *spec, **options):
    """The source that loads with the options which the first load's error gives."""
    with pytest.raises(jd.DataError, match=match) as refused:
        jd.load(*spec, **options)
    return jd.load(*spec, **options | suggested(str(refused.value)))


def names_of(source):
    return [source.class_names[label] for label in source["label"]]


def npy_bytes(array):
    np.save(out := io.BytesIO(), array)
    return out.getvalue()


@pytest.fixture(params=["tar", "parquet"])
def suffix(request):
    return request.param


def test_the_last_row_decides_with_the_first(tmp_path, suffix, monkeypatch):
    monkeypatch.setattr("jaxdata.formats.indexing.writing._ROWS_PER_WRITE", 1)
    more = {"seed": [123456789, 5, None], "note": [None, None, "wet"], "tags": [None, [], [2]]}
    path = write(tmp_path / f"a.{suffix}", ["10", "2", "many"], **more)
    source = mended("row 2: .*'many', a word among numbers", path, fields=list(more))
    assert names_of(source) == ["10", "2", "many"]
    expected = [["123456789", "5", ""], ["", "", "wet"], [[], [], [2]]]
    assert [plain(source[key]) for key in more] == plain(expected)


@pytest.mark.parametrize(
    "name, held_out",
    [
        ("{}-0.{}", ("", "test")),
        ("{}-0.{}", ("test-0.{}", None)),
        ("{}-0.{}", ("test-*", None)),
        ("{}/0.{}", ("test", None)),
        ("{}/0.{}", ("test/0.{}", None)),
    ],
)
def test_a_split_that_lacks_a_class_is_numbered_as_in_training(tmp_path, suffix, name, held_out):
    write(tmp_path / name.format("train", suffix), ["vole", "heron", "otter"])
    write(tmp_path / name.format("test", suffix), ["vole", "otter"])
    test = jd.load(tmp_path / held_out[0].format(suffix), held_out[1])
    assert (test["label"].tolist(), test.class_names) == ([2, 1], ("heron", "otter", "vole"))


def test_one_held_out_file_finds_the_numbered_shards_of_training(tmp_path):
    for name, labels in {"train-0": ["vole"], "train-1": ["heron"], "test": ["vole"]}.items():
        write(tmp_path / f"{name}.parquet", labels)
    assert jd.load(tmp_path / "test.parquet")["label"].tolist() == [1]


def test_a_class_that_training_lacks_is_refused(tmp_path, suffix):
    write(tmp_path / f"train-0.{suffix}", ["vole", "otter"])
    write(tmp_path / f"val-0.{suffix}", ["heron", "vole"])
    with pytest.raises(jd.DataError, match="'heron', a class that the training") as refused:
        jd.load(tmp_path, "val")
    options = suggested(str(refused.value).replace("both with", "pass"))
    both = jd.concat([jd.load(tmp_path, split, **options) for split in ("train", "val")])
    assert both["label"].tolist() == [1, 0, 2, 1]


def test_a_held_out_split_says_why_it_reads_the_training_split(tmp_path):
    (tmp_path / "train-0.parquet").write_bytes(b"PAR1")
    write(tmp_path / "val-0.parquet", ["heron", "vole"])
    with pytest.raises(jd.DataError, match="classes=.*train-0.parquet is cut off"):
        jd.load(tmp_path, "val")
    assert jd.load(tmp_path, "val", classes=["vole", "heron"])["label"].tolist() == [1, 0]


def test_class_names_do_not_swap_the_names_that_the_data_has(tmp_path, suffix):
    path = write(tmp_path / f"a.{suffix}", ["otter", "heron"])
    source = mended("changes no label", path, class_names=["otter", "heron"])
    assert source["label"].tolist() == [0, 1] and names_of(source) == ["otter", "heron"]
    assert names_of(jd.load(path, class_names=["Reiher", "Otter"])) == ["Otter", "Reiher"]


@pytest.mark.parametrize(
    "labels, match",
    [
        (["0", "1", "unsure", "maybe", "skip"], "a word among numbers"),
        (["sea lion", "sealion", "otter"], "only in spelling"),
        (["otter", "vole", "3", "heron", "newt"], "'3', a number among words"),
        (["otter", "otter\u200b"], "only in spelling"),
        (["otter", '"otter'], "only in spelling"),
        (["otter", "<b>otter</b>&nbsp;"], "only in spelling"),
        (["otter", "**otter**"], "only in spelling"),
        (["EU", "NA", "SA"], "may be a class or mean no label"),
    ],
)
def test_doubtful_names_load_once_they_are_listed(tmp_path, labels, match):
    assert names_of(mended(match, write(tmp_path / "a.parquet", labels))) == labels


@pytest.mark.parametrize(
    "labels", [list("01abAB"), ["747", "A320", "DC-3", "Fokker 50"], ["None", "mild", "severe"]]
)
def test_names_that_only_look_doubtful_load(tmp_path, labels):
    assert names_of(jd.load(write(tmp_path / "a.parquet", labels))) == labels


def test_minus_one_and_one_may_be_two_classes(tmp_path, suffix):
    path = write(tmp_path / f"a.{suffix}", [1, -1] * 6)
    assert mended("only -1 and 1", path)["label"].tolist() == [1, 0] * 6
    assert jd.load(path, first_label=0)["label"].tolist() == [1, -1] * 6


def test_a_name_may_consist_of_two_others_among_many(tmp_path):
    labels = ["ski", "mask", "ski mask", *(f"kind {letter}" for letter in "abcdefgh")]
    assert names_of(jd.load(write(tmp_path / "a.parquet", labels))) == labels


def test_spaces_around_a_name_make_no_class(tmp_path):
    source = jd.load(write(tmp_path / "a.tar", ["otter\n", " otter", "heron"]))
    assert source["label"].tolist() == [1, 1, 0]


@pytest.mark.parametrize(
    "labels",
    [
        [[1, 1, 0], [0, 1, 0]],
        [[3, 7], [2]],
        [[0, 1], [2]],
        [["a", "b"], ["b"]],
        [0.5, 1.5],
        [2**40, 1],
    ],
)
def test_labels_that_are_not_one_class_load_as_a_field(tmp_path, labels):
    source = mended("not one class|not a class number", write(tmp_path / "a.parquet", labels))
    expected = [str(2**40), "1"] if labels[1] == 1 else labels
    assert list(source.spec) == ["image", "labels"] and plain(source["labels"]) == plain(expected)


def test_integers_that_pandas_wrote_as_floats_stay_exact(tmp_path):
    more = {"seed": [123456789.0, float("nan")], "price": [20000001.0, 0.5]}
    source = jd.load(write(tmp_path / "a.parquet", [0, 1], **more), fields=list(more))
    assert source["seed"].tolist() == ["123456789", ""]
    assert source.spec["price"].dtype == np.float32


def test_nulls_within_lists(tmp_path, suffix):
    more = {"x": [[1, None], [2]], "words": [["a", None], []], "ids": [[123456789, None], []]}
    path = write(tmp_path / f"a.{suffix}", [0, 1], **more, wide=[[2**40], []])
    source = jd.load(path, fields=["x", "words"])
    assert plain(source["x"]) == plain([[1.0, float("nan")], [2.0]])
    assert plain(source["words"]) == plain([["a", ""], []])
    for key in ("ids", "wide"):
        with pytest.raises(jd.DataError, match=f"'{key}' holds.*leave the field out"):
            jd.load(path, fields=[key])


def test_a_json_key_may_be_absent_or_of_one_value(tmp_path):
    about = [{}, {"score": 0.5, "tags": "wet"}, {"tags": ["dry", "old"], "odd": 1}, {"odd": "x"}]
    rows = ([(f"{n}.png", PNG), (f"{n}.json", json.dumps(x).encode())] for n, x in enumerate(about))
    (path := tmp_path / "a.tar").write_bytes(tar_bytes(itertools.chain(*rows)))
    source = jd.load(path, fields=["score", "tags"])
    np.testing.assert_equal(source["score"], [np.nan, 0.5, np.nan, np.nan])
    assert plain(source["tags"]) == plain([[], ["wet"], ["dry", "old"], []])
    with pytest.raises(jd.DataError, match="row 3: 'odd' holds 'x', after rows that hold number"):
        jd.load(path, fields=["odd"])


@pytest.mark.parametrize("keys", [["img.v1.a", "img.v1.b"], ["a", "a.1"], ["a", "dose 1.5"]])
def test_dots_in_keys_are_named_as_the_cause(tmp_path, keys):
    members = [(f"{key}.{end}", x) for key in keys for end, x in (("png", PNG), ("cls", b"0"))]
    (path := tmp_path / "a.tar").write_bytes(tar_bytes(members))
    with pytest.raises(jd.DataError, match="ends a key at the first dot"):
        jd.load(path, skip_damaged=True)


def test_an_image_member_with_a_dot_loads_by_its_key(tmp_path):
    (path := tmp_path / "a.tar").write_bytes(tar_bytes([("0.left.png", PNG), ("0.left.txt", b"")]))
    with pytest.raises(jd.DataError, match="pass image_key='left.png'"):
        jd.load(path, label_key=None)
    assert (jd.load(path, label_key=None, image_key="left.png")["image"] == PHOTOS[0]).all()


def test_pixels_and_masks_may_be_arrays_in_a_tar(tmp_path):
    arrays = {"npy": PHOTOS, "seg.npy": MASKS.astype(np.int64)}
    members = [(f"{n}.{key}", npy_bytes(x[n])) for n in range(3) for key, x in arrays.items()]
    (path := tmp_path / "a.tar").write_bytes(tar_bytes(members))
    source = jd.load(path, image_key="npy", masks=["seg.npy"])
    assert (source["image"] == PHOTOS).all() and (source["seg.npy"] == MASKS).all()


@pytest.mark.parametrize(
    "column",
    [PHOTOS.tolist(), pa.FixedShapeTensorArray.from_numpy_ndarray(PHOTOS), map(npy_bytes, PHOTOS)],
    ids=["lists", "tensors", "npy"],
)
def test_raw_pixels_with_a_shape_load_from_parquet(tmp_path, column):
    column = list(column) if isinstance(column, map) else column
    pq.write_table(pa.table({"image": column, "label": [0, 1, 2]}), tmp_path / "a.parquet")
    np.testing.assert_array_equal(jd.load(tmp_path / "a.parquet")["image"], PHOTOS, strict=True)


@pytest.mark.parametrize("form", [list, bytes])
def test_raw_pixels_without_a_shape_are_named_for_what_they_are(tmp_path, form):
    rows = [form(photo.ravel().tolist()) for photo in PHOTOS]
    pq.write_table(pa.table({"image": rows, "label": [0, 1, 2]}), tmp_path / "a.parquet")
    source = mended("raw pixels without a shape", tmp_path / "a.parquet")
    assert [form(row) for row in source["pixels"]] == rows


def test_img2dataset_gives_the_same_rows_as_tars_and_as_parquet(tmp_path, caplog):
    states = ["failed_to_download", "success", "failed_to_resize", "success"]
    rows = [
        {"caption": f"photo {n}", "url": f"u{n}", "status": state, "width": 8 if n % 2 else None}
        for n, state in enumerate(states)
    ]
    for name in ("tars", "tables"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "00000_stats.json").write_text('{"count": 4}')
    members = [
        [(f"{n}.jpg", PNG), (f"{n}.json", json.dumps(rows[n]).encode()), (f"{n}.txt", b"photo")]
        for n in (1, 3)
    ]
    (tmp_path / "tars/00000.tar").write_bytes(tar_bytes(itertools.chain(*members)))
    pq.write_table(table := pa.Table.from_pylist(rows), tmp_path / "tars/00000.parquet")
    table = table.append_column("jpg", pa.array([None, PNG] * 2))
    pq.write_table(table, tmp_path / "tables/00000.parquet")
    for name in ("tars", "tables"):
        assert list(jd.load(tmp_path / name).spec) == ["image"]
        source = jd.load(tmp_path / name, fields=["caption", "width"])
        assert source["caption"].tolist() == ["photo 1", "photo 3"]
        assert plain(source["width"]) == plain([8, 8]) and (source["image"] == PHOTOS[0]).all()
    assert not caplog.records


@pytest.mark.parametrize("write", [tar, parquet])
def test_labels_under_another_key_are_not_passed_over(tmp_path, write):
    path, _ = write(tmp_path / "a", {"image": PHOTOS, "caption": list("abc"), "class": [2, 0, 1]})
    with pytest.raises(jd.DataError, match="'class'.*label_key="):
        jd.load(path)
    assert jd.load(path, label_key="class")["label"].tolist() == [2, 0, 1]
