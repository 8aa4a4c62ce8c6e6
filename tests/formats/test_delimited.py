import os
import random
import tracemalloc

import numpy as np
import pytest
from label_support import advised
from support import assert_same, needs_tensorflow

import jaxdata as jd
from jaxdata.formats import table as tables
from jaxdata.formats.table import numeric_plan

pytest.importorskip("pyarrow")

ROWS = "3,0,1,1\n2,1,0,0\n7,1,1,0\n"
HEADER = "label,milk,tea,rice\n"
EXPECTED = {
    "label": np.int32([3, 2, 7]),
    "features": np.uint8([[0, 1, 1], [1, 0, 0], [1, 1, 0]]),
}


@pytest.fixture
def load(tmp_path):
    def load(text, name="table.csv", **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return jd.load(tmp_path / name, **options)

    return load


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(tables, "BLOCK", 64)


FORMS = {
    "plain": lambda t: t,
    "semicolons": lambda t: t.replace(",", ";"),
    "tabs": lambda t: t.replace(",", "\t"),
    "windows": lambda t: "\ufeff" + t.replace("\n", "\r\n"),
    "old mac": lambda t: t.replace("\n", "\r"),
    "title": lambda t: "Purchases, 2024\n\n" + t,
    "padded title": lambda t: "Purchases,,,\nExported today,,,\n,,,\n" + t,
    "title in another encoding": lambda t: "Einkäufe\n".encode("cp1252") + t.encode(),
    "empty rows": lambda t: "\n" + t.replace("\n", "\n \n,,,\n"),
    "no last line end": str.rstrip,
    "spaces": lambda t: t.replace(",", " , "),
    "quotes": lambda t: '"' + t.replace(",", '","').replace("\n", '"\n"')[:-1],
    "empty edge columns": lambda t: "," + t.replace("\n", ",\n,")[:-1],
    "floats": lambda t: t.replace("1", "1.0").replace("3", "3e0"),
}


@pytest.mark.parametrize("name", ["table.csv", "raw_data"])
@pytest.mark.parametrize("header", ["", HEADER], ids=["bare", "header"])
@pytest.mark.parametrize("form", FORMS)
def test_forms_of_one_table_agree(load, form, header, name):
    assert_same(load(FORMS[form](header + ROWS), name)[:], EXPECTED)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("a,b,y,c\n0,1,3,1\n1,0,2,0\n1,1,7,0", {"label_column": "y"}),
        ("0,1,1,3\n1,0,0,2\n1,1,0,7", {"label_column": -1}),
        ("4,0,1,1\n3,1,0,0\n8,1,1,0", {"first_label": 1}),
        ("ann,3,0,1,1\nbo,2,1,0,0\ncy,7,1,1,0", {"skip_columns": [0]}),
        ("label,0,1,2\n" + ROWS, {"header": True}),
        ("digit,p0,p1,p2\n" + ROWS, {}),
        ("class_id,milk,tea,rice\n" + ROWS, {}),
        ("Purchases,,,\n" + ROWS, {"header": False}),
        ("Purchases, 2024\n" + ROWS, {"header": False, "skip_rows": 1}),
        ("2024\n" + ROWS, {"skip_rows": 1}),
        (ROWS.replace(",", " "), {"delimiter": " "}),
        (ROWS.encode("utf-16"), {"encoding": "utf-16"}),
        ('label,"whole\nmilk",tea,rice\n' + ROWS, {}),
    ],
)
def test_options(load, text, options):
    assert_same(load(text, **options)[:], EXPECTED)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (ROWS + "\n1,0,1\n", {}, "line 5 has 3 cells, but the table has 4"),
        ("1,0\n" + ROWS, {}, "line 1 has 2 cells"),
        ("NA,1,,\n" + ROWS, {}, "line 1, column 1 holds 'NA'.*skip_rows=1"),
        ("abc,,,1\n" + ROWS, {}, "line 1, column 1 holds 'abc'.*skip_rows=1"),
        ("NA,1,,\n" + ROWS, {"header": False}, "line 1, column 3 holds nothing"),
        ("abc,,,1\n" + ROWS, {"header": False}, "line 1, column 2 holds nothing"),
        ("l,0\n" + ROWS, {"header": False}, "line 1 has 2 cells.*skip_rows=1"),
        ("Title\n\nl,0\n" + ROWS, {"header": False}, "line 3 has 2 cells.*skip_rows=3"),
        ("1 0 1 1\n" + ROWS, {}, "line 1 has 1 cells"),
        ("Title\n\n" + HEADER + ROWS + "1,0,x,1", {}, r"line 7, column 3 \('tea'\) holds 'x'"),
        (ROWS * 40 + "1,0,,1\n" + ROWS, {}, "line 121, column 3 holds nothing"),
        (HEADER + "NA,NA,NA,NA\n" + ROWS, {}, "line 2, column 2 .* holds 'NA'"),
        ("3,0,?,1\n" + ROWS, {}, r"line 1, column 3 holds '\?'"),
        (ROWS + "1,0,0x1,1", {}, "line 4, column 3 holds '0x1'"),
        (ROWS + "1,0,nan,1", {}, "line 4, column 3 holds nan"),
        (ROWS + "1,0,1e39,1", {}, "line 4, column 3 holds 1e"),
        (ROWS + "1,0,4294967301,1", {}, "line 4, column 3 holds 4294967301"),
        (ROWS + "1.5,0,1,1", {}, "line 4: 'label' holds '1.5'"),
        (ROWS + "about 2,0,1,1", {}, "line 4: 'label' holds 'about 2', a word among numbers"),
        (HEADER + "cat,0,1,1\nCat,1,1,1", {}, "line 3: 'label' holds 'Cat'"),
        (HEADER + "cat,0,1,1\nTotal,0,1,1", {}, "line 3, column 1 .* holds 'Total'"),
        ((HEADER + "b\xe4r,0,1,1").encode("cp1252"), {}, "line 2, column 1 .* encoding="),
        ("Sales,1,2\n" + ROWS, {}, "line 1 has 3 cells.*skip_rows=1"),
        (ROWS + "0,0,1,1", {"first_label": 1}, "line 4: .* below first_label=1"),
        (ROWS + "1,0,256,1", {"dtype": "uint8"}, "line 4, column 3 holds 256"),
        (ROWS + "1,0,0.5,1", {"dtype": np.int32}, "line 4, column 3 holds 0.5"),
        ("1,0,\n" * 1200 + "1,0,5", {}, "line 1201, column 3 holds '5'"),
        ('1,0,a\n2,1,"b\n3,1,c\n', {"skip_columns": [2]}, "close every quote"),
        ("label,0,1,2\n" + ROWS, {}, "header=True"),
        ("0,1,2,3\n" + ROWS, {}, "header=True"),
        ("a,b,c\n" + ROWS, {}, "line 1 has 3 cells, but the rows below have 4"),
        (",y,a,b\n" + ROWS, {}, r"skip_columns=\[0\]"),
        ("a,b,Label,c\n" + ROWS, {}, "label_column='Label'"),
        (HEADER + ROWS, {"label_column": "y"}, "0 columns named 'y'"),
        (ROWS, {"label_column": 4}, "no column 4"),
        ("1;1,234\n2;7", {}, "line 1 holds '1,234'.*decimal=','"),
        (ROWS.encode("utf-16"), {}, "encoding='utf-16'"),
        (HEADER, {}, "no row of numbers"),
        ("", {}, "no row of numbers"),
        (ROWS, {"split": "test"}, "has no splits"),
    ],
)
def test_faults_are_named(load, small_blocks, text, options, message):
    with pytest.raises(jd.DataError, match=f"table.csv.*{message}"):
        load(text, **options)


@pytest.mark.parametrize("form", [form for form in FORMS if form != "floats"])
@pytest.mark.parametrize(
    ("header", "skip"),
    [("id,name,y,a\n", ["id", "name"]), ("id,name,y,a\n", [0, 1]), ("", [0, -3])],
)
def test_skipped_columns_do_not_count_against_a_row(load, form, header, skip):
    found = load(FORMS[form](header + "u1,bob,1,0\nu2,al,2,1\n"), skip_columns=skip)
    assert_same(found[:], {"label": np.int32([1, 2]), "features": np.uint8([[0], [1]])})


def test_json_lines(load, small_blocks):
    text = (
        '{"x": [0, 1], "label": 3, "id": "a, \\"b", "y": true}\n\n'
        '{"label": 2.0, "y": 0, "x": [1, 0], "id": null}\n'
        '{"id": "c", "x": [1, 1], "y": false, "label": 7}\n'
    )
    assert_same(load(text, "t.jsonl", skip_columns=["id"])[:], EXPECTED)
    for bad, message in [
        (text.replace("[1, 0]", "[1]"), r"line 3 lacks 'x\[1\]'"),
        (text.replace("false", "null"), r"line 4, column 5 \('y'\) holds 'null'"),
        (text + "{", "line 5 is not valid JSON"),
        (text.replace("label", "kind"), "label_column="),
    ]:
        with pytest.raises(jd.DataError, match=message):
            load(bad, "t.jsonl", skip_columns=["id"])


@pytest.mark.parametrize("header", ["", "a,b,kind\n"])
def test_labels_as_names_and_nulls(tmp_path, header):
    (tmp_path / "t.csv").write_text(header + "5,1,rose\n4,0,iris\n3,2,rose\n")
    source = advised("column 3 holds words", tmp_path / "t.csv")[0]
    assert (source.class_names, source["label"].tolist()) == (("iris", "rose"), [1, 0, 1])
    assert source["features"].tolist() == [[5, 1], [4, 0], [3, 2]]
    (tmp_path / "train.csv").write_text(HEADER + "ant,0,1,1\n,1,0,0\nbee,1,1,0\nNA,1,1,0")
    (tmp_path / "test.csv").write_text(HEADER + "bee,0,1,1\n")
    assert jd.load(tmp_path / "train.csv")["label"].tolist() == [0, -1, 1, -1]
    assert jd.load(tmp_path / "test.csv")["label"].tolist() == [1]


@pytest.mark.parametrize("header", ["age,sex,target", "p0,p1,p2", "Id,p0,p1", "age,sex,ill"])
def test_a_first_column_that_may_not_be_the_label(tmp_path, header):
    (tmp_path / "t.csv").write_text(header + "\n63,1,0\n37,0,1\n")
    first, last, none = advised("may not hold the labels", tmp_path / "t.csv")
    assert (first["label"].tolist(), last["label"].tolist()) == ([63, 37], [0, 1])
    assert_same(none[:], {"features": np.uint8([[63, 1, 0], [37, 0, 1]])})


def test_the_row_numbers_that_pandas_writes(tmp_path):
    (tmp_path / "t.csv").write_text(",a,b,label\n0,5,6,1\n1,7,8,0\n")
    (source,) = advised("has no name", tmp_path / "t.csv")
    assert_same(source[:], {"label": np.int32([1, 0]), "features": np.uint8([[5, 6], [7, 8]])})


def test_minus_one_and_one(tmp_path):
    (tmp_path / "t.csv").write_text("+1,5\n-1.0,6\n" * 6)
    two, kept = advised("only -1 and 1", tmp_path / "t.csv")
    assert (two["label"].tolist(), kept["label"].tolist()) == ([1, 0] * 6, [1, -1] * 6)


def test_labels_in_json_lines(load):
    lines = '{"label": [0, 0, 1], "x": {"a": 4}}\n{"label": null, "x": {"a": 5}}'
    expected = {"label": np.int32([2, -1]), "features": np.uint8([[4], [5]])}
    assert_same(load(lines, "t.jsonl")[:], expected)


def test_labels_from_one(tmp_path):
    (tmp_path / "t.csv").write_text("2,0\n1,1\n3,1\n")
    shifted, kept = advised("may count from 1", tmp_path / "t.csv")
    assert (shifted["label"].tolist(), kept["label"].tolist()) == ([1, 0, 2], [2, 1, 3])


def test_limits(load):
    with pytest.raises(jd.DataError, match="16,385 columns, over the limit"):
        load("1," * numeric_plan.MAX_COLUMNS + "1\n")
    with pytest.raises(jd.DataError, match="line 4 is over the limit"):
        load(ROWS + "1," * numeric_plan.MAX_LINE)


@pytest.mark.parametrize(
    ("last", "dtype"),
    [(255, "u1"), (-1, "i1"), (256, "u2"), (-200, "i2"), (2**31 - 1, "i4"), (0.1, "f4")],
)
def test_the_last_row_can_widen_the_dtype(load, small_blocks, tmp_path, last, dtype):
    source = load(ROWS * 30 + f"1,0,{last},1\n")
    table = np.loadtxt(tmp_path / "table.csv", delimiter=",")
    assert_same(source[:], {"label": np.int32(table[:, 0]), "features": table[:, 1:].astype(dtype)})


def test_decimal_commas(load, tmp_path):
    (tmp_path / "late.csv").write_text("0;1\n" * 1100 + "0;0,5")
    assert advised("line 1101.* the decimal mark", tmp_path / "late.csv")[0]["features"][-1] == 0.5
    assert load("1;1,234;0,5\n")["features"].tolist() == np.float32([[1.234, 0.5]]).tolist()
    assert load("1;1,250\n", decimal=",")["features"].tolist() == [[1.25]]


def test_a_fixed_dtype_joins_files(load, tmp_path):
    load("1,0\n", "a.csv")
    load("2,0.5\n", "b.csv")
    assert jd.load(tmp_path / "*.csv", dtype="float32")["features"].tolist() == [[0], [0.5]]


def test_the_cache_follows_the_file_and_the_options(load, monkeypatch):
    assert load("1,0\n")["label"].tolist() == [1]
    assert load("2,0\n")["label"].tolist() == [2]
    assert load("2,0\n", first_label=1)["label"].tolist() == [1]
    monkeypatch.delattr(tables.Parser, "write")
    assert load("1,0\n")["label"].tolist() == [1]


def test_memory_is_bounded_and_a_cell_takes_a_byte(load, tmp_path, cache_dir, monkeypatch):
    monkeypatch.setattr(tables, "BLOCK", 1 << 16)
    load(ROWS)
    peaks = []
    # The peak is the whole process's, so one of the loads may include another allocation.
    for rows in (30_000, 30_001):
        (tmp_path / f"{rows}.csv").write_text(("1" + ",0,1" * 50 + "\n") * rows)
        tracemalloc.start()
        assert len(jd.load(tmp_path / f"{rows}.csv")) == rows
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert min(peaks) < 30_000 * 100
    assert sum(map(os.path.getsize, cache_dir.glob("*/*"))) < 60_000 * 105


def test_other_text_is_not_taken_for_a_table(load):
    for text in ("Some notes, in words.\n", "[[1, 2], [3, 4]]"):
        with pytest.raises(jd.DataError, match="in no format"):
            load(text, "notes")


def test_damage_gives_a_result_or_a_data_error(load, small_blocks):
    draw, outcomes = random.Random(0), set()
    pieces = [b"", *(bytes([c]) for c in b',;\t|"\n\r .-e9x#\0\xff'), b"nan", b"\xef\xbb\xbf"]
    for _ in range(250):
        text = bytearray(draw.choice(["", HEADER, "Title\n"]) + ROWS * draw.randint(0, 4), "ascii")
        for _ in range(draw.randint(1, 5)):
            at = draw.randint(0, len(text))
            text[at : at + draw.randint(0, 3)] = draw.choice(pieces)
        options = draw.choice([{}, {}, {"header": True}, {"header": False}, {"skip_columns": [1]}])
        try:
            outcomes.add(np.isfinite(load(bytes(text), **options)["features"]).all())
        except jd.DataError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


@needs_tensorflow
@pytest.mark.parametrize("scale", [1, -100, 300, 0.25])
def test_tables_stream(tmp_path, scale):
    table = np.random.default_rng(0).integers(0, 4, (21, 6)) * np.array([1, *[scale] * 5])
    np.savetxt(tmp_path / "table", table, delimiter=",")
    pipeline = jd.Pipeline(jd.load(tmp_path / "table"), batch_size=8, epochs=1)
    for stream in pipeline.as_numpy(), pipeline.for_jit():
        batches = list(stream)
        rows = {name: np.concatenate([b[name] for b in batches]) for name in batches[0]}
        index = rows["_index"][rows["_mask"]]
        assert sorted(index) == list(range(21))
        np.testing.assert_array_equal(rows["features"][rows["_mask"]], table[index, 1:])
        np.testing.assert_array_equal(rows["label"][rows["_mask"]], table[index, 0])


def test_average_is_a_class_unless_it_occurs_once(load):
    table = load(HEADER + "good,0,1,1\naverage,1,0,0\naverage,1,1,0\n")
    assert table.class_names == ("average", "good") and table["label"].tolist() == [1, 0, 0]
    with pytest.raises(jd.DataError, match="line 4.*Remove this summary"):
        load(HEADER + "cat,0,1,1\ndog,1,1,1\nAverage,0.5,1,1\n")
