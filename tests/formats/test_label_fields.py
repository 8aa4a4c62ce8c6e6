"""Captions and other fields beside images. An image's grey value tells which one it is."""

import json
import zipfile

import numpy as np
import pytest
from folder_support import assert_true_labels, greys, put, quiet_load, refused
from image_support import encode
from label_support import advised

import jaxdata as jd

IMAGES = {"a.png": 0, "b.png": 1, "c.png": 2}


def lists(column):
    return [np.asarray(row).tolist() for row in column]


def write_metadata(folder, form, rows):
    folder.mkdir(parents=True, exist_ok=True)
    if form == "parquet":
        arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
        parquet.write_table(arrow.Table.from_pylist(rows), folder / "metadata.parquet")
    elif form == "jsonl":
        put(folder, {"metadata.jsonl": "\n".join(map(json.dumps, rows))})
    else:
        cells = (["" if x is None else str(x) for x in row.values()] for row in rows)
        put(folder, {"metadata.csv": "\n".join(map(",".join, [rows[0], *cells]))})
    return folder


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("folders", [("", ""), ("cat/", "dog/"), ("00000/", "00001/")])
def test_files_beside_the_images(tmp_path, caplog, folders, zipped):
    files = {}
    for n, folder in enumerate(folders):
        files[f"{folder}{n}.png"] = n
        files[f"{folder}{n}.txt"] = f"\ufeffgrey n\u00b0 {n}\r\n"
        files[f"{folder}{n}.png.caption"] = "007"
        files[f"{folder}{n}.json"] = json.dumps({"score": [0.5, None][n], "exif": {"iso": n}})
        files[f"{folder}{n}.cls"] = f"{n}\n"
    if folders[0] == "00000/":  # As img2dataset writes them.
        files |= {f"{folder[:-1]}_stats.json": "{}" for folder in folders}
    path = put(tmp_path / "d", files)
    if zipped:
        with zipfile.ZipFile(path := tmp_path / "d.zip", "w") as archive:
            for name in files:
                archive.write(tmp_path / "d" / name, name)
    source = quiet_load(caplog, path, fields=["txt", "caption", "score", "exif/iso", "json"])
    assert_true_labels(source, [0, 1])
    assert source["txt"].tolist() == ["grey n\u00b0 0", "grey n\u00b0 1"]
    assert source["caption"].tolist() == ["007"] * 2 and source["exif/iso"].tolist() == [0, 1]
    np.testing.assert_array_equal(source["score"], np.float32([0.5, np.nan]), strict=True)
    assert json.loads(source["json"][0])["score"] == 0.5


def test_an_image_without_its_caption(tmp_path, caplog):
    put(tmp_path, IMAGES | {"a.txt": "first", "c.txt": ""})
    (part,) = refused(caplog, "no entry for 1 of the 3 .*b.png", tmp_path, fields=["txt"])
    assert (greys(part), part["txt"].tolist()) == ([0, 2], ["first", ""])
    with pytest.raises(jd.DataError, match="has no field 'caption'"):
        jd.load(tmp_path, fields=["caption"])


def test_a_label_in_the_json_beside_each_image(tmp_path, caplog):
    kinds = {f"{n}.json": json.dumps({"kind": x}) for n, x in zip("abc", "xyz", strict=True)}
    put(tmp_path, IMAGES | kinds)
    assert_true_labels(quiet_load(caplog, tmp_path, label_column="kind"), [0, 1, 2])
    put(tmp_path, {name: text.replace("kind", "label") for name, text in kinds.items()})
    assert_true_labels(quiet_load(caplog, tmp_path, fields=["label"]), [0, 1, 2])


def test_the_closest_name_gives_the_caption(tmp_path):
    put(tmp_path, {"a.bmp": 0, "a.png": 1, "a.txt": "MATLAB plot", "a.png.txt": "a copy"})
    assert jd.load(tmp_path, fields=["txt"])["txt"].tolist() == ["MATLAB plot", "a copy"]


CAPTIONS = [("b", "a dog, wet"), ("a", "a cat"), ("b", "it swims"), ("c", "7"), ("b", "it swims")]
SEVERAL = {
    "csv": "image,caption\n" + "".join(f'{n}.png,"{text}"\n' for n, text in CAPTIONS),
    "spaces": "image caption\n" + "".join(f"{n}.png {text}\n" for n, text in CAPTIONS),
    "flickr": "".join(f"{n}.png#{k}\t{text}\n" for k, (n, text) in enumerate(CAPTIONS)),
    "jsonl": "\n".join(json.dumps({"id": n, "caption": text}) for n, text in CAPTIONS),
    "mapping": json.dumps({k: [text for n, text in CAPTIONS if n == k] for k in "abc"}),
    "coco": json.dumps(
        {
            "images": [{"id": ord(name[0]), "file_name": name} for name in IMAGES],
            "annotations": [{"image_id": ord(n), "caption": text} for n, text in CAPTIONS],
        }
    ),
}


@pytest.mark.parametrize("form", SEVERAL)
def test_several_captions_for_one_image(tmp_path, caplog, form):
    file = put(tmp_path, {"c.txt": SEVERAL[form]}) / "c.txt"
    options = {"labels": file, "label_column": False, "fields": ["caption"]}
    source = quiet_load(caplog, put(tmp_path / "d", IMAGES), **options)
    assert lists(source["caption"]) == [["a cat"], ["a dog, wet", "it swims", "it swims"], ["7"]]


def test_ids_beside_the_fields_are_no_labels(tmp_path, caplog):
    talks = [{"id": f"0{n}", "image": x, "talk": [{"says": x}]} for x, n in IMAGES.items()]
    coco = {
        "images": [{"id": n, "file_name": name} for name, n in IMAGES.items()],
        "annotations": [{"id": 7 + k, "image_id": k // 2, "caption": "xyz"[k]} for k in range(3)],
    }
    put(tmp_path, {"talks.json": json.dumps(talks), "coco.json": json.dumps(coco)})
    folder = put(tmp_path / "d", IMAGES)
    source = quiet_load(caplog, folder, labels=tmp_path / "talks.json", fields=["talk"])
    assert list(source.spec) == ["image", "talk/says"]
    source = quiet_load(caplog, folder, labels=tmp_path / "coco.json", fields=["caption"])
    assert list(source.spec) == ["image", "caption"]
    assert lists(source["caption"]) == [["x", "y"], ["z"], []]


def test_several_rows_must_agree_on_the_label(tmp_path, caplog):
    rows = "id,label,x,width\na,0,5,9\nb,1,6,8\nb,1.0,7,8\nc,2,8,7\n"
    put(tmp_path, {"l.csv": rows, "other.csv": rows + "c,0,9,7"})
    folder = put(tmp_path / "d", IMAGES)
    source = quiet_load(caplog, folder, labels=tmp_path / "l.csv", fields=["x", "width"])
    assert_true_labels(source, [0, 1, 2])
    assert (lists(source["x"]), source["width"].tolist()) == ([[5], [6, 7], [8]], [9, 8, 7])
    (each,) = advised("line 5 and line 6 give one image", folder, labels=tmp_path / "other.csv")
    assert lists(each["labels"]) == [[0], [1, 1], [2, 0]]


@pytest.mark.parametrize(
    "titles",
    [
        ['"Sunny side', 'a 7" record', "a cow"],
        ['"Sunny side', 'a record of 7"', "a cow"],
        ['"Sunny side', "a record", "a cow"],
        ['"Hello" she said', '"Quoted"', "a cow"],
    ],
)
def test_quotes_that_enclose_no_cell(tmp_path, titles):
    folder, file = put(tmp_path / "d", IMAGES), tmp_path / "c.txt"
    text = "path\ttitle\n" + "".join(f"{n}\t{x}\n" for n, x in zip(IMAGES, titles, strict=True))
    options = {"labels": file, "label_column": False, "fields": ["title"]}
    file.write_text(text)
    assert jd.load(folder, **options)["title"].tolist() == titles
    file.write_text(text.replace("\t", ","))
    with pytest.raises(jd.DataError, match="line 2: a cell opens with a quote"):
        jd.load(folder, **options)
    file.write_text('path\ttitle\na.png\t"two\nlines"\nb.png\t"a 7"" record"\nc.png\tx\n')
    assert jd.load(folder, **options)["title"].tolist() == ["two\nlines", 'a 7" record', "x"]


@pytest.mark.parametrize("form", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("place", ["top", "split", "subfolder"])
def test_metadata_in_every_form_and_place(tmp_path, caplog, form, place):
    greys_of = {"train/part1": [0, 1], "train/part2": [2], "test/part1": [2], "test/part2": [1]}
    tables = {}
    for folder, values in greys_of.items():
        home = {"top": "", "split": folder.split("/")[0], "subfolder": folder}[place]
        for n, grey in enumerate(values):
            put(tmp_path, {f"{folder}/{n}.png": grey})
            name = f"{folder}/{n}.png".removeprefix(home).lstrip("/")
            row = {"file_name": name, "label": "xyz"[grey], "seed": [None, 2**24 + 1, 3][grey]}
            tables.setdefault(home, []).append(row)
    for home, rows in tables.items():
        write_metadata(tmp_path / home, form, rows)
    train = quiet_load(caplog, tmp_path, label_column="label", fields=["seed"])
    assert_true_labels(train, [0, 1, 2])
    assert train["seed"].tolist() == ["", "16777217", "3"]
    assert_true_labels(quiet_load(caplog, tmp_path, "test", label_column="label"), [2, 1])


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
@pytest.mark.parametrize("as_structs", [False, True])
def test_lists_and_nested_objects(tmp_path, caplog, form, as_structs):
    boxes, tags = [[], [[1.5, 2, 3, 4]], [[5, 6, 7, 8]] * 2], [["x", "y"], [], ["z"]]
    rows = []
    for name, own, words in zip(IMAGES, boxes, tags, strict=True):
        objects = {"bbox": own, "category": [7] * len(own)}
        structs = [{"bbox": box, "category": 7} for box in own]
        rows.append(
            {"file_name": name, "objects": structs if as_structs else objects, "tags": words}
        )
    write_metadata(put(tmp_path, IMAGES), form, rows)
    for fields in (["tags", "objects"], ["tags", "objects/bbox", "objects/category"]):
        source = quiet_load(caplog, tmp_path, fields=fields)
        assert list(source.spec) == ["image", "tags", "objects/bbox", "objects/category"]
        assert (lists(source["objects/bbox"]), lists(source["tags"])) == (boxes, tags)
        assert lists(source["objects/category"]) == [[], [7], [7, 7]]


def test_odd_keys_and_values_in_metadata(tmp_path):
    about = {"km": 3, "km/h": 9, "category": ["x", "y"], "target": "yes", "o": [[[1], [1, 2]]]}
    write_metadata(put(tmp_path, IMAGES), "jsonl", [{"file_name": n} | about for n in IMAGES])
    row = jd.load(tmp_path, fields=["km", "target"])[0]
    assert (row["km"], row["target"]) == (3, "yes") and "label" not in row
    with pytest.raises(jd.DataError, match="'o' has rows that differ"):
        jd.load(tmp_path, fields=["o"])


def test_lists_of_numbers_with_one_shape_are_an_array(tmp_path):
    write_metadata(
        put(tmp_path, IMAGES), "jsonl", [{"file_name": n, "v": [1, x]} for n, x in IMAGES.items()]
    )
    found = jd.load(tmp_path, fields=["v"])["v"]
    np.testing.assert_array_equal(found, np.int32([[1, 0], [1, 1], [1, 2]]), strict=True)


def test_several_labels_for_one_image_load_as_a_field(tmp_path):
    rows = [{"file_name": name, "labels": [5, *range(n)]} for name, n in IMAGES.items()]
    write_metadata(put(tmp_path, IMAGES), "jsonl", rows)
    for source in (
        *advised("line 2: .* not one class", tmp_path),
        jd.load(tmp_path, fields=["labels"]),
    ):
        assert list(source.spec) == ["image", "labels"]
        assert lists(source["labels"]) == [[5], [5, 0], [5, 0, 1]]


def test_a_list_of_classes_is_not_taken_for_a_one_hot_row(tmp_path):
    found = [[0], [0, 1], [1]]
    rows = [{"file_name": name, "labels": found[n]} for name, n in IMAGES.items()]
    (source,) = advised("another length", write_metadata(put(tmp_path, IMAGES), "jsonl", rows))
    assert lists(source["labels"]) == found


def test_the_label_in_a_flat_folders_metadata_comes_along(tmp_path, caplog):
    rows = [{"file_name": name, "label": grey} for name, grey in IMAGES.items()]
    write_metadata(put(tmp_path, IMAGES), "csv", rows)
    assert_true_labels(quiet_load(caplog, tmp_path), [0, 1, 2])
    assert list(quiet_load(caplog, tmp_path, labels=False).spec) == ["image"]
    write_metadata(tmp_path, "jsonl", rows)
    for source in refused(caplog, "has the metadata files", tmp_path):
        assert_true_labels(source, [0, 1, 2])


@pytest.mark.parametrize("main", ["file_name", "image_file_name"])
@pytest.mark.parametrize("pattern", ["{kind}/{n}.png", "{n}_{kind}.png"])
def test_further_images_are_fields_and_not_rows(tmp_path, caplog, main, pattern):
    rows = []
    for n in range(2):
        image, edges, mask = (pattern.format(kind=k, n=n) for k in ("photo", "edges", "mask"))
        put(
            tmp_path,
            {image: n, edges: n + 10, mask: encode(np.full((4, 4), n + 3, np.uint8), "PNG")},
        )
        rows.append({main: image, "edges_file_name": edges, "mask_file_name": mask})
    write_metadata(tmp_path, "jsonl", rows)
    for options in ({}, {"labels": False}):
        plain = quiet_load(caplog, tmp_path, **options)
        assert (list(plain.spec), greys(plain)) == (["image"], [0, 1])
    row = quiet_load(caplog, tmp_path, fields=["edges", "mask"])[1]
    assert (row["image"] == 1).all() and (row["edges"] == 11).all()
    np.testing.assert_array_equal(row["mask"], np.full((4, 4), 4, np.uint8), strict=True)
    (tmp_path / rows[1]["edges_file_name"]).unlink()
    (names,) = advised("line 2: 'edges_file_name' holds", tmp_path, fields=["edges"])
    assert names["edges_file_name"].tolist() == [row["edges_file_name"] for row in rows]


def test_rows_with_several_images_and_no_main_one(tmp_path, caplog):
    rows = [{"file_names": ["a.png", "c.png"], "text": "x"}, {"file_names": ["b.png"], "text": "y"}]
    write_metadata(put(tmp_path, IMAGES), "jsonl", rows)
    (each,) = refused(caplog, "several images in a row", tmp_path, fields=["text"])
    assert (greys(each), each["text"].tolist()) == ([0, 1, 2], ["x", "y", "x"])
    rows = [{"input_file_name": f"{n}.png", "output_file_name": "c.png"} for n in "ab"]
    write_metadata(tmp_path, "jsonl", rows)
    inputs, outputs = refused(caplog, "several images in a row", tmp_path)
    assert (greys(inputs), greys(outputs)) == ([0, 1], [2])


def test_folders_of_paired_images_are_not_classes(tmp_path, caplog):
    put(tmp_path, {"old/a.png": 0, "new/a.png": 1})
    write_metadata(tmp_path, "csv", [{"old_file_name": "old/a.png", "new_file_name": "new/a.png"}])
    old, new = refused(caplog, "several images in a row", tmp_path)
    assert (greys(old), greys(new), list(old.spec)) == ([0], [1], ["image"])
