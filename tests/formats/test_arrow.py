"""Arrow files, the folders of Hugging Face's `save_to_disk`, and class names in a schema."""

import json
import os
import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from formats.test_every_format import PHOTOS, arrow_table, suggested

import jaxdata as jd

NAMES = ["vole", "heron", "otter"]


def info(names):
    return {"features": {"image": {"_type": "Image"}, "label": {"names": names}}}


def table(labels, names=None):
    made = arrow_table({"image": PHOTOS[labels], "label": labels})
    metadata = names and {"huggingface": json.dumps({"info": info(names)})}
    return made.replace_schema_metadata(metadata)


def write(path, rows, new=pa.ipc.new_stream):
    with new(path, rows.schema) as out:
        out.write_table(rows, max_chunksize=1)
    return path


def save_to_disk(folder, splits, in_schema=True):
    (folder / "dataset_dict.json").write_text(json.dumps({"splits": list(splits)}))
    for split, shards in splits.items():
        (folder / split).mkdir()
        files = [f"data-{n:05}-of-{len(shards):05}.arrow" for n in range(len(shards))]
        for file, labels in zip(files, shards, strict=True):
            write(folder / split / file, table(labels, NAMES if in_schema else None))
        write(folder / split / "cache-5f3a9c0d2b7e4a11.arrow", table([0]))
        state = {"_data_files": [{"filename": file} for file in files]}
        (folder / split / "state.json").write_text(json.dumps(state))
        (folder / split / "dataset_info.json").write_text(json.dumps(info(NAMES)))


@pytest.mark.parametrize("in_schema", [True, False])
def test_saved_folders_load_by_split_with_their_class_names(tmp_path, in_schema, caplog):
    save_to_disk(tmp_path, {"train": [[2, 0], [1]], "validation": [[1]], "x": [[2]]}, in_schema)
    for spec, split, labels in [
        (tmp_path, None, [2, 0, 1]),
        (tmp_path, "val", [1]),
        (tmp_path, "x", [2]),
        (tmp_path / "train", None, [2, 0, 1]),
    ]:
        source = pickle.loads(pickle.dumps(jd.load(spec, split)))
        assert (source["label"].tolist(), source.class_names) == (labels, tuple(NAMES))
        assert (source["image"] == PHOTOS[labels]).all()
    assert not caplog.records
    with pytest.raises(jd.DataError, match="no split 'test'.*'validation'"):
        jd.load(tmp_path, "test")


def test_a_saved_folder_that_is_not_whole_is_refused(tmp_path):
    save_to_disk(tmp_path, {"train": [[0], [1]], "test": [[1]]})
    (tmp_path / "train/data-00001-of-00002.arrow").unlink()
    with pytest.raises(jd.DataError, match="data-00001-of-00002.arrow is missing"):
        jd.load(tmp_path)
    (tmp_path / "test/state.json").write_text("{}")
    with pytest.raises(jd.DataError, match="state.json .*by a glob"):
        jd.load(tmp_path, "test")
    assert jd.load(tmp_path / "test/data-*.arrow")["label"].tolist() == [1]


@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
def test_a_file_cut_even_between_batches_is_refused(tmp_path, new):
    first = write(tmp_path / "first.arrow", table([2]), new).stat().st_size - 8
    path = write(tmp_path / "a.arrow", table([2, 0]), new)
    assert jd.load(path)["label"].tolist() == [2, 0]
    for size in (first + 50, first, 3):
        os.truncate(path, size)
        with pytest.raises(jd.DataError, match="a.arrow is cut off"):
            jd.load(path)


def test_splits_whose_schemas_list_other_classes_share_one_numbering(tmp_path):
    for split, names in {
        "train": NAMES,
        "test": ["heron", "otter"],
        "val": ["eel", "vole"],
    }.items():
        pq.write_table(table([1, 0], names), tmp_path / f"{split}-0.parquet")
    for test in (jd.load(tmp_path, "test"), jd.load(tmp_path / "test-0.parquet")):
        assert (test["label"].tolist(), test.class_names) == ([2, 1], tuple(NAMES))
    with pytest.raises(jd.DataError, match="'eel', which the training split lacks") as refused:
        jd.load(tmp_path, "val")
    options = suggested(str(refused.value).replace("both with", "pass"))
    assert jd.load(tmp_path, "val", **options)["label"].tolist() == [0, 3]


def test_shards_whose_schemas_list_other_classes_join_under_one_list(tmp_path):
    files = [tmp_path / f"part-{n}.parquet" for n in range(2)]
    for file, names in zip(files, (["otter", "vole"], ["heron", "otter"]), strict=True):
        pq.write_table(table([0, 1], names), file)
    with pytest.raises(jd.DataError, match="part-1.parquet names its classes") as refused:
        jd.load(tmp_path)
    options = suggested(str(refused.value).replace("each with", "pass"))
    both = jd.concat([jd.load(file, **options) for file in files])
    assert [both.class_names[n] for n in both["label"]] == ["otter", "vole", "heron", "otter"]
