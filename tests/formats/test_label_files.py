"""Label files as people and programs write them. An image's grey value is its true class."""

import json
import sys

import numpy as np
import pytest
from folder_support import assert_true_labels, greys, put, quiet_load, refused
from label_support import advised

import jaxdata as jd

ABC = {"a.png": 0, "b.png": 2, "c.png": 10}
ROWS = "a.png,0\nb.png,2\nc.png,10\n"
RECORDS = [{"file_name": name, "label": value} for name, value in ABC.items()]


@pytest.fixture
def given(tmp_path):
    """Writes images and a label file, and returns the arguments that load them."""

    def given(text, images=ABC):
        put(tmp_path / "images", images)
        return {"spec": tmp_path / "images", "labels": put(tmp_path, {"l.csv": text}) / "l.csv"}

    return given


FORMS = {
    "bare": ROWS,
    "ids": "id,label\na,0\nb,2\nc,10",
    "unusual headings": "bild,art\n" + ROWS,
    "unusual headings below a title": "Made,today\nRows,3\nbild,art\na,0\nb,2\nc,10",
    "an unusual heading and a fold": "id,fold,grade\nA,1,0\nB,1,2\nC,0,10",
    "windows": "\ufeff" + ("file;label\n" + ROWS.replace(",", ";")).replace("\n", "\r\n"),
    "old mac": ROWS.replace("\n", "\r"),
    "tabs": ROWS.replace(",", "\t"),
    "spaces": "# file label\n" + ROWS.replace(",", "   "),
    "colons": ROWS.replace(",", ": "),
    "idx": "file,idx\n" + ROWS,
    "index": "file,index\n" + ROWS,
    "comments": ROWS.replace(",", " ") + "#c.png 5\n# b.png 5\n#old/a.png 5",
    "comments among ids": "# by hand\na 0\n# not sure\nb 2\nc 10\n# c 5",
    "comments in csv": ROWS + "#c.png,5\n# old/a.png,5",
    "mixed delimiters": "a.png,0\nb.png 2\nc.png;10",
    "quotes": '"File Name" , "Label"\n"a.png", "0"\n"b.png", "2"\n"c.png", "10"',
    "floats": "id,label\na,0.0\nb,2.00\nc,1e1",
    "decimal commas": "id;label\na;0,0\nb;2,0\nc;10,0",
    "titles": "sep=,\nAnimal report,\nExported,2024\n,\nid,label\na,0\nb,2\nc,10",
    "a title and no header": "Animal report\n" + ROWS,
    "two header rows": "Input,Output\nid,label\n,(number)\na,0\nb,2\nc,10",
    "empty rows and a sum": "file,label,\na.png,0,\n,,\n \nb.png,2,\nc.png,10,\nTotal,12,",
    "joined files": "file,label\na.png,0\nfile,label\nb.png,2\nc.png,10\na.png,0",
    "pandas": ",file,label\n0,a.png,0\n1,b.png,2\n2,c.png,10",
    "pandas with unusual headings": "Unnamed: 0,file,art\n0,a.png,0\n1,b.png,2\n2,c.png,10",
    "pandas with no names": "0,1\n" + ROWS,
    "a pandas series": ",label\n" + ROWS,
    "an index and no header": "0,a.png,0\n1,b.png,2\n2,c.png,10",
    "r": '"file" "label"\n"1" "a.png" "0"\n"2" "b.png" "2"\n"3" "c.png" "10"',
    "label first": "10,c.png\n0,a.png\n2,b.png",
    "further columns": 'note,class,fold,path\n"x, y",0,1,a.png\n"z\nz",2,1,b.png\n,10,0,c.png',
    "other paths": "C:\\my data\\a.JPG,0\n./b.dcm,2\n/old/place/c,10\n/old/place/gone.png,3",
    "json lines": "\n".join(map(json.dumps, RECORDS)),
    "json": json.dumps(RECORDS, indent=1),
    "json columns": json.dumps({"file": list(ABC), "labels": list(ABC.values())}),
    "pandas' json": '{"bild":{"0":"a.png","1":"b.png","2":"c.png"},"art":{"0":0,"1":2,"2":10}}',
    "pandas' json with names as the index": json.dumps({"label": ABC}),
    "pandas' json by rows": json.dumps({name: {"label": n} for name, n in ABC.items()}),
    "one-hot rows": "\n".join(
        json.dumps({"id": name, "label": np.eye(11)[n].tolist()}) for name, n in ABC.items()
    ),
    "one-hot rows as pandas writes them": "id,label\n"
    + "".join(f'{name},"{np.eye(11)[n]}"\n' for name, n in ABC.items()),
    "a comment that is wider than the rows": "#Image CLASS ID\n" + ROWS.replace(",", " "),
    "a further id": "file,image_id,art\na.png,71,0\nb.png,72,2\nc.png,73,10",
    "a json mapping": json.dumps(ABC),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_one_file_agree(given, caplog, monkeypatch, form):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    source = quiet_load(caplog, **given(FORMS[form]), fields=[])
    assert_true_labels(source, [0, 2, 10])
    assert source.class_names is None and list(source.spec) == ["image", "label"]


@pytest.mark.parametrize(
    "images, text",
    [
        (["img (1).png", "img (2).png"], "file,label\nimg (2).png,1\nimg (1).png,0"),
        (["img (1).png", "img (2).png"], "img (2).png 1\nimg (1).png 0"),
        (["a,1.png", "a,2.png"], '"a,2.png",1\n"a,1.png",0'),
        (["a/abbey/1.jpg", "a/alley/1.jpg"], "/a/alley/1.jpg 1\n/a/abbey/1.jpg 0"),
        (["a/1.jpg", "b/a/1.jpg"], "b\\a\\1,1\na\\1,0"),
        (["#1.png", "#2.png"], "#2.png 1\n#1.png 0"),
        (["img (1).png", "img (2).png"], "img (2).png: dog\nimg (1).png: cat"),
        (["x.jpg", "x.png"], "x.png,1\nx.jpg,0"),
        (["1.jpg", "2.jpg"], "other/1.jpg,5\nimages/1.jpg,0\nimages/2.jpg,1\nother/2.jpg,5"),
        (["1.2.3.png", "1.2.4.png"], "id,label\n1.2.4,1\n1.2.3,0"),
        (["007.png", "010.png"], "id,label\n10,1\n7,0"),
        (["0.png", "1.png"], ",label,id\n0,1,1\n1,0,0"),
        (["e\u0301.png", "f.png"], "\u00e9.png,0\nf.png,1"),
    ],
)
def test_names_find_their_images(given, caplog, images, text):
    source = quiet_load(caplog, **given(text, {name: n for n, name in enumerate(images)}))
    assert_true_labels(source, [0, 1])


@pytest.mark.parametrize(
    "text, names, labels",
    [
        *((f"id,label\na,0\nb,{x}\nc,10", None, [0, -1, 10]) for x in ("", "NA", "nan", "None")),
        *((f"a,cat\nb,{x}\nc,dog", ("cat", "dog"), [0, -1, 1]) for x in ("", "NA", "-1")),
        ("id,label\na,\nb,\nc,", None, [-1, -1, -1]),
        ('{"id": "a", "label": 3}\n{"id": "b", "label": null}\n{"id": "c"}', None, [3, -1, -1]),
        ("a,none\nb,mild\nc,none", ("mild", "none"), [1, 0, 1]),
        ("a,caf\u00e9\nb,cafe\u0301\nc,tea\nTotal,3", ("caf\u00e9", "tea"), [0, 0, 1]),
        ("a Boeing 717\nb A320\nc A320", ("A320", "Boeing 717"), [1, 0, 0]),
        ("a.png\tn2\t0\t3\nb.png\tn1\t5\t5\nc.png\tn1\t1\t1", ("n1", "n2"), [1, 0, 0]),
    ],
)
def test_values(given, caplog, text, names, labels):
    source = quiet_load(caplog, **given(text))
    assert (source.class_names, source["label"].tolist()) == (names, labels)


@pytest.mark.parametrize(
    "values, problem",
    [
        (["2", "10", "about 3"], "line 3: .* 'about 3', a word among numbers"),
        (["cat", "Cat", "dog"], "line 2: .* 'Cat', which differs from 'cat'"),
        (["cat", "cat\x1b[0m", "dog"], "control character"),
        (["EU", "NA", "AS"], "'NA', which may be a class"),
        (["cat", "?", "dog"], "'[?]', which may be a class"),
        (["sea_lion", "sea lion", "otter"], "only in spelling"),
    ],
)
def test_classes_that_look_like_slips(given, caplog, values, problem):
    arguments = given("".join(f"{n},{value}\n" for n, value in zip(ABC, values, strict=True)))
    source = advised(problem, **arguments)[0]
    assert [source.class_names[label] for label in source["label"]] == values
    assert quiet_load(caplog, **arguments, classes=values)["label"].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "text, problem",
    [
        ("a,0\nb,2.5\nc,1", "line 2: .* '2.5', which is not a class number"),
        ("a,0\nb,-2\nc,1", "line 2: 'column 1' holds '?-2"),
        ("a,0\nb,#DIV/0!\nc,1", "line 2: .* '#DIV/0!', which is not one class"),
        ("id,label\na,0\nb,1 2\nc,1", "line 3: .* '1 2', which is not one class"),
        ('id,label\na,x\nb,y\nc,"x\nd,y', "line 4: .* close every quote"),
        ("id,label\na,x\nb,big, red\nc,x", "line 3 has 3 cells"),
        (ROWS + "b.png,3", "line 2 and line 4 give one image the labels '2' and '3'"),
        ("x.png,0\ny.png,2\nz.png,10", "names none of the images"),
        ("0\n2", "has 2 labels for 3 images"),
        ("file\na.png\nb.png\nc.png", "file names, but no labels"),
        ("id,label\n", "is empty"),
        ("", "is empty"),
        ('{"id": "a", "label": 0}\n{"id": "b",}', "line 2 is not valid JSON"),
        (ROWS.encode("utf-16"), "encoding='utf-16'"),
    ],
)
def test_faults_are_named(given, text, problem):
    with pytest.raises(jd.DataError, match=f"l.csv.*{problem}"):
        jd.load(**given(text))


def test_columns_that_headings_do_not_settle(given, caplog):
    arguments = given("id,grade,site\na,0,x\nb,2,y\nc,10,x")
    grade, site, neither = refused(caplog, "several columns", **arguments, fields=[])
    assert_true_labels(grade, [0, 2, 10])
    assert site.class_names == ("x", "y") and list(neither.spec) == ["image", "grade", "site"]
    arguments = given("left,right,label\na,b,0\nb,c,2\nc,a,10")
    left, right = refused(caplog, "all name images", **arguments)
    assert_true_labels(left, [0, 2, 10])
    assert (
        right["label"].tolist()
        == jd.load(**arguments, file_column=1)["label"].tolist()
        == [10, 0, 2]
    )
    assert_true_labels(jd.load(**given(ROWS.encode("utf-16")), encoding="utf-16"), [0, 2, 10])


def test_a_mark_for_no_label(given):
    unlabelled = advised("may be a class or mean no label", **given("a,cat\nb,-\nc,dog"))[1]
    assert unlabelled["label"].tolist() == [0, -1, 1]
    assert jd.load(**given("a,+\nb,-\nc,x")).class_names == ("+", "-", "x")


@pytest.mark.parametrize(
    "heading, values",
    [
        ("findings", ["rust", "rust|scab", "scab"]),
        ("labels", ["rust", "rust scab", "scab"]),
        ("tags", ["clear forest", "hazy forest", "clear road"]),
    ],
)
def test_several_classes_in_one_cell(given, heading, values):
    rows = "".join(f"{name},{value}\n" for name, value in zip(ABC, values, strict=True))
    as_text, as_classes = advised("not one class", **given(f"id,{heading}\n{rows}"))
    assert as_text[heading].tolist() == values and "label" not in as_text.spec
    assert [as_classes.class_names[label] for label in as_classes["label"]] == values


def test_a_column_for_each_class(given, caplog):
    text, images = (
        "image,mole,cyst,wart\na,0,1.0,0\nb,1,0,0\nc,0,1,0",
        {"a.png": 1, "b.png": 0, "c.png": 1},
    )
    source = quiet_load(caplog, **given(text, images))
    assert_true_labels(source, [1, 0, 1])
    assert source.class_names == ("mole", "cyst", "wart")
    with pytest.raises(jd.DataError, match="several columns"):
        jd.load(**given(text.replace("c,0", "c,1"), images))


def test_images_that_the_file_lacks(given, caplog):
    (part,) = refused(caplog, "no label for 1 of the 3 .*b.png", **given("a,0\nc,10"))
    assert_true_labels(part, [0, 10])


def test_labels_by_order(given, caplog):
    arguments = given("big cat\nsmall dog\nsmall dog", {"1.png": 0, "2.png": 1, "10.png": 1})
    text, numeric = refused(caplog, "sorted in more than one way", **arguments)
    assert text["label"].tolist() == [0, 1, 1]
    assert_true_labels(numeric, [0, 1, 1])
    arguments = given("4\n5\n6", {"1.png": 4, "2.png": 5, "10.png": 6})
    assert_true_labels(quiet_load(caplog, **arguments, order="numeric"), [4, 6, 5])


def test_an_order_that_is_not_in_doubt_needs_no_option(given, caplog):
    assert_true_labels(quiet_load(caplog, **given("0\n2\n10")), [0, 2, 10])
    (text,) = refused(caplog, "more than one way", **given("5\n0\n2\n10", {"Z.png": 5}))
    assert_true_labels(text, [5, 0, 2, 10])


@pytest.mark.parametrize("name", ["{}.csv", "{}_labels.txt", "{}/metadata.csv"])
def test_splits_share_the_training_files_classes(tmp_path, caplog, name):
    def write(split, values):
        rows = "".join(f"{n}.png,{['ant', 'bee', 'cow', 'asp'][n]}\n" for n in values)
        put(tmp_path, {f"{split}/{n}.png": n for n in values})
        put(tmp_path, {name.format(split): "file_name,label\n" + rows})
        return {"spec": tmp_path, "split": split, "labels": tmp_path / name.format(split)}

    assert_true_labels(quiet_load(caplog, **write("train", [0, 1, 2])), [0, 1, 2])
    assert_true_labels(quiet_load(caplog, **write("val", [0, 2])), [0, 2])
    (as_trained,) = advised("'asp', a class that the training split lacks", **write("test", [2, 3]))
    assert_true_labels(as_trained, [2, 3])


def test_a_training_file_without_header_or_extensions(tmp_path, caplog):
    put(tmp_path, {"train.txt": "x ant\ny big bee\nz cow", "val.txt": "a cow", "images/a.png": 2})
    assert_true_labels(quiet_load(caplog, tmp_path / "images", labels=tmp_path / "val.txt"), [2])


METADATA = {
    "metadata.csv": 'file_name,text,score,votes\nb.png,"a dog, big",,3\na.png,007,0.5,4\n',
    "metadata.jsonl": '{"file_name": "b.png", "text": "a dog, big", "score": null, "votes": 3}\n'
    '{"file_name": "a.png", "text": "007", "score": 0.5, "votes": 4}\n',
}


@pytest.mark.parametrize("name", METADATA)
@pytest.mark.parametrize("folders", [("", ""), ("images/", "images/"), ("cat/", "dog/")])
def test_hugging_faces_metadata(tmp_path, caplog, name, folders):
    put(
        tmp_path / "train", {f"{folders[0]}a.png": 0, f"{folders[1]}b.png": 1, name: METADATA[name]}
    )
    plain = quiet_load(caplog, tmp_path)
    assert list(plain.spec) == ["image", "label"][: len(set(folders))]
    source = quiet_load(caplog, tmp_path, fields=["text", "score", "votes"])
    assert set(source.spec) == {*plain.spec, "text", "score", "votes"} and greys(source) == [0, 1]
    assert source["text"].tolist() == ["007", "a dog, big"]
    np.testing.assert_array_equal(source["score"], np.float32([0.5, np.nan]), strict=True)
    np.testing.assert_array_equal(source["votes"], np.int32([4, 3]), strict=True)


def test_fields_follow_their_images(given, caplog):
    text = "id,label,caption,score\na,0,first,1\nb,1,second,2\nc,0,third,oops"
    arguments = given(text, ABC | {"a.png": b"damaged"}) | {"skip_damaged": True}
    source = jd.load(**arguments, fields=["caption"], first_classes=1)
    assert (greys(source), source["caption"].tolist()) == ([10], ["third"])
    with pytest.raises(jd.DataError, match="line 4: 'score' holds 'oops'"):
        jd.load(**given(text), fields=["score"])
    (captions,) = refused(caplog, "no column that holds", **given("id,text\na,x\nb,y\nc,z"))
    assert list(captions.spec) == ["image", "text"]


def test_names_that_the_training_folders_lack_are_refused(tmp_path):
    put(tmp_path, {"train/Cat/0.png": 0, "train/Dog/0.png": 1, "val/a.png": 1, "l.txt": "a dog"})
    with pytest.raises(jd.DataError, match="'dog', which is none of the 2 classes"):
        jd.load(tmp_path, "val", labels=tmp_path / "l.txt")


def test_labels_as_an_array(given):
    source = jd.load(given("")["spec"], labels=[2, 1, 3], first_label=1)
    assert source["label"].tolist() == [1, 0, 2]
    source = jd.load(given("")["spec"], labels=np.array([1, 0, 1]), classes=["x", "y"])
    assert (source.class_names, source["label"].tolist()) == (("x", "y"), [1, 0, 1])
    source = jd.load(given("")["spec"], labels=np.array(["y", "x", "y"]))
    assert (source.class_names, source["label"].tolist()) == (("x", "y"), [1, 0, 1])
