"""The same awkward rows mean the same in every format that can hold them."""

import ast
import csv
import dataclasses
import io
import json
import re
from collections.abc import Collection

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from image_support import encode
from shard_support import tar_bytes, write_zip
from support import needs_tensorflow

import jaxdata as jd
from jaxdata.data.source import roles_of

NAN = float("nan")
PHOTOS = np.random.default_rng(0).integers(0, 256, (3, 6, 8, 3), np.uint8)
MASKS = np.random.default_rng(1).integers(0, 5, (3, 6, 8), np.uint8)
TWELVE_BITS = np.random.default_rng(2).integers(0, 4096, (3, 6, 8), np.uint16)
# Opaque on the left, and fully transparent on the right.
DRAWINGS = np.concatenate([PHOTOS, np.zeros((3, 6, 8, 1), np.uint8)], -1)
DRAWINGS[:, :, :4, 3] = 255
BOXES = [[[1.0, 2.0, 3.0, 4.0]], [], [[0.5, 1.0, 2.0, 2.5], [0.0, 0.0, 6.0, 8.0]]]


FILES = ("image", "mask", "target")


def beside(dtype, *channels, sizes=((12, 16),) * 3):
    """A further image or a map for each photo."""
    rng = np.random.default_rng(3)
    most = 256 if dtype == np.uint8 else 3000
    return [(rng.random((*size, *channels)) * most).astype(dtype) for size in sizes]


def png(pixels):
    """An image file, which is a TIFF for floats."""
    return encode(pixels, "TIFF" if pixels.dtype == np.float32 else "PNG")


def records(columns):
    """The values of each row, without its image files."""
    plain = {key: x for key, x in columns.items() if key not in FILES}
    return [{key: values[n] for key, values in plain.items()} for n in range(3)]


def files_with(columns, name, write):
    """Images, and a metadata file as Hugging Face's image folders have it."""
    files = {f"{n}.png": png(image) for n, image in enumerate(columns["image"])}
    rows = [{"file_name": f"{n}.png"} | row for n, row in enumerate(records(columns))]
    for key in FILES[1:]:
        for n, pixels in enumerate(columns.get(key, ())):
            files[f"{n}_{key}.png"], rows[n][f"{key}_file_name"] = png(pixels), f"{n}_{key}.png"
    return files | {name: write(rows)}


def as_csv(rows):
    writer = csv.DictWriter(out := io.StringIO(), rows[0])
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue().encode()


def as_jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def as_parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), out := io.BytesIO())
    return out.getvalue()


def folder_with(name, write):
    def folder(path, columns):
        path.mkdir()
        for file, data in files_with(columns, name, write).items():
            (path / file).write_bytes(data)
        return path, {}

    return folder


def zipped(path, columns):
    """A zip's masks are paired with its images by their names."""
    masks = {f"{n}_mask.png": png(mask) for n, mask in enumerate(columns.get("mask", ()))}
    files = files_with(columns | {"mask": ()}, "metadata.jsonl", as_jsonl) | masks
    write_zip(path := path.with_suffix(".zip"), files)
    return path, {"masks": "*_mask.png"} if masks else {}


def tar(path, columns):
    members = []
    for n, row in enumerate(records(columns)):
        members += [(f"{n}.png", png(columns["image"][n])), (f"{n}.json", json.dumps(row).encode())]
        members += [(f"{n}.{key}", png(columns[key][n])) for key in FILES[1:] if key in columns]
    (path := path.with_suffix(".tar")).write_bytes(tar_bytes(members))
    return path, {"label_key": "label"}


def tfrecord(path, columns):
    """A null is a feature without values, and nested keys are written out with slashes."""
    import tensorflow as tf

    with tf.io.TFRecordWriter(str(path := path.with_suffix(".tfrecord"))) as out:
        for n, row in enumerate(records(columns)):
            row |= {key: png(columns[key][n]) for key in FILES if key in columns}
            row |= {f"about/{key}": x for key, x in row.pop("about", {}).items()}
            example = tf.train.Example()
            for key, value in row.items():
                feature = example.features.feature[key]
                for item in value if isinstance(value, list) else [value] * (value is not None):
                    kind = {int: "int64_list", float: "float_list"}.get(type(item), "bytes_list")
                    item = item.encode() if isinstance(item, str) else item
                    getattr(feature, kind).value.append(item)
            out.write(example.SerializeToString())
    return path, {}


def arrow_table(columns):
    def embedded(images):
        return [{"bytes": png(image), "path": None} for image in images]

    return pa.table({k: embedded(x) if k in FILES else x for k, x in columns.items()})


def parquet(path, columns):
    pq.write_table(arrow_table(columns), path := path.with_suffix(".parquet"), row_group_size=1)
    return path, {}


def plain_parquet(path, columns):
    """Image files are plain bytes here, and not Hugging Face's structs."""
    table = pa.table({k: list(map(png, x)) if k in FILES else x for k, x in columns.items()})
    pq.write_table(table, path := path.with_suffix(".parquet"))
    return path, {}


def arrow(path, columns):
    table, path = arrow_table(columns), path.with_suffix(".arrow")
    with pa.ipc.new_stream(path, table.schema) as out:
        out.write_table(table, max_chunksize=2)
    return path, {}


def as_arrays(columns):
    """A null among numbers is NaN, as pandas writes it."""
    columns = dict(columns)
    if about := columns.pop("about", None):
        columns |= {f"about/{key}": [row[key] for row in about] for key in about[0]}

    def array(values):
        gap = "" if any(isinstance(x, str) for x in values) else NAN
        return np.array([gap if x is None else x for x in values])

    return {key: array(values) for key, values in columns.items()}


def npz(path, columns):
    np.savez(path := path.with_suffix(".npz"), **as_arrays(columns))
    return path, {}


def hdf5(path, columns):
    with h5py.File(path := path.with_suffix(".h5"), "w") as file:
        for key, values in as_arrays(columns).items():
            file[key] = values.tolist() if values.dtype.kind == "U" else values
    return path, {}


FORMATS = {
    "csv": folder_with("metadata.csv", as_csv),
    "jsonl": folder_with("metadata.jsonl", as_jsonl),
    "metadata.parquet": folder_with("metadata.parquet", as_parquet),
    "zip": zipped,
    "tar": tar,
    "tfrecord": tfrecord,
    "parquet": parquet,
    "plain parquet": plain_parquet,
    "arrow": arrow,
    "npz": npz,
    "hdf5": hdf5,
}
RECTANGULAR = ("csv", "npz", "hdf5")


@dataclasses.dataclass
class Case:
    """Some columns, and what they must load as.

    With `error`, the load must fail so, and then work with the options that the message gives.
    """

    columns: dict
    expected: dict
    options: dict = dataclasses.field(default_factory=dict)
    class_names: tuple | None = None
    error: str | None = None
    cannot_hold: Collection[str] = ()


def label(found, expected, *class_names, **more):
    return Case({"label": found}, {"label": expected}, class_names=class_names or None, **more)


def field(found, expected=None, key="x", **more):
    columns, expected = {key.partition("/")[0]: found}, found if expected is None else expected
    return Case(columns, {key: expected}, {"fields": [key]}, **more)


def target(*arguments, **sizes):
    rows = beside(*arguments, **sizes)
    return field(rows, key="target", cannot_hold=["zip", *["npz", "hdf5"] * bool(sizes)])


def on_ground(colour):
    return np.where(DRAWINGS[..., 3:], PHOTOS, np.uint8(colour))


UNLIKE = ((6, 8), (12, 16), (18, 24))
SOFT = [[0.5, 0.5], [0.25, 0.75], [1.0, 0.0]]
CASES = {
    "names": label(["otter", "heron", "otter"], [1, 0, 1], "heron", "otter"),
    "names and a null": label([None, "otter", "heron"], [-1, 1, 0], "heron", "otter"),
    "names in a given order": label(
        ["otter", "heron", "otter"],
        [0, 2, 0],
        *("otter", "vole", "heron"),
        options={"classes": ["otter", "vole", "heron"]},
    ),
    "numbers and a null": label([None, 10, 0], [-1, 10, 0]),
    "numbers as text": label(["10", "2", "0"], [10, 2, 0]),
    "numbers as floats": label([10.0, 2.0, 0.0], [10, 2, 0]),
    "numbers from 1": label([1, 3, 2], [0, 2, 1], options={"first_label": 1}),
    "from 1 among known classes": label(
        [1, 3, 2], [0, 2, 1], *"abc", options={"classes": list("abc")}, error="count from 1"
    ),
    "one-hot": label([[0, 0, 1], [1, 0, 0], [0, 1, 0]], [2, 0, 1], cannot_hold=["csv"]),
    "one-hot floats": label([[0.0, 1.0], [1.0, 0.0], [0.0, 1.0]], [1, 0, 1], cannot_hold=["csv"]),
    "soft": label(SOFT, SOFT, error="not one class", cannot_hold=["csv"]),
    "a stray word": label(["10", "2", "few"], [0, 1, 2], "10", "2", "few", error="'few', a word"),
    "letter case": label(["cat", "dog", "Cat"], [1, 2, 0], "Cat", "cat", "dog", error="spelling"),
    "null score": field([None, 0.25, 2.0], [NAN, 0.25, 2.0]),
    "null text": field([None, "a heron", "an otter"], ["", "a heron", "an otter"]),
    "small integers with a gap": field([None, 7, -3], [NAN, 7.0, -3.0]),
    "large integers with a gap": field([5, None, 123456789], ["5", "", "123456789"]),
    "unsigned integers": field([5, 2**32 - 1, 0]),
    "integers of 64 bits": field([5, 2**60 + 1, -1], ["5", str(2**60 + 1), "-1"]),
    "lists of one length": field([[1, 2], [3, 4], [5, 6]], cannot_hold=["csv"]),
    "lists of numbers": field([[7], None, [8, 9]], [[7], [], [8, 9]], cannot_hold=RECTANGULAR),
    "lists of text": field([["a"], ["b", "c"], []], cannot_hold=RECTANGULAR),
    "nested key": field([{"n": n} for n in (4, 5, 6)], [4, 5, 6], "about/n", cannot_hold=["csv"]),
    "struct of lists": field(
        [{"bbox": x} for x in BOXES], BOXES, "objects/bbox", cannot_hold=[*RECTANGULAR, "tfrecord"]
    ),
    "list of structs": field(
        [[{"bbox": box, "kind": 1} for box in boxes] for boxes in BOXES],
        BOXES,
        "objects/bbox",
        cannot_hold=[*RECTANGULAR, "tfrecord"],
    ),
    "masks": Case({"mask": MASKS}, {"mask": MASKS}, {"masks": ["mask"]}),
    "a second image": target(np.uint8, 3),
    "second images of any size": target(np.uint8, 3, sizes=UNLIKE),
    "16-bit maps": target(np.uint16),
    "16-bit maps of any size": target(np.uint16, sizes=UNLIKE),
    "float maps": target(np.float32),
    "float maps of any size": target(np.float32, sizes=UNLIKE),
    "12 bits": Case({"image": TWELVE_BITS}, {"image": TWELVE_BITS >> 4}, error="bits=12"),
    "transparency": Case({"image": DRAWINGS}, {"image": on_ground(255)}),
    "another background": Case({"image": DRAWINGS}, {"image": on_ground(9)}, {"background": 9}),
}


def suggested(message):
    """The first options that an error says to pass."""
    value = r"(?:\[.*?\]|\w+)"
    found = re.search(rf"[Pp]ass ((?:\w+={value}(?:, (?=\w+=))?)+)", message)
    call = ast.parse(f"f({found[1]})", mode="eval").body
    return {option.arg: ast.literal_eval(option.value) for option in call.keywords}


@pytest.mark.parametrize(
    "case, write",
    [
        pytest.param(
            case, write, id=f"{title}-{name}", marks=[needs_tensorflow] * (write is tfrecord)
        )
        for title, case in CASES.items()
        for name, write in FORMATS.items()
        if name not in case.cannot_hold
    ],
)
def test_the_same_rows_mean_the_same(tmp_path, case, write, caplog):
    columns = {"image": PHOTOS, "label": [2, 0, 1]} | case.columns
    path, options = write(tmp_path / "rows", columns)
    options = case.options | options
    # An array's fourth channel may be infrared, so it is not taken for alpha unasked.
    asks = write in (npz, hdf5) and columns["image"] is DRAWINGS and not case.options
    if error := "alpha" if asks else case.error:
        with pytest.raises(jd.DataError, match=error) as refused:
            jd.load(path, **options)
        options |= suggested(str(refused.value))
    source = jd.load(path, **options)
    for key, rows in ({"image": PHOTOS, "label": [2, 0, 1]} | case.expected).items():
        found = source[key]
        if key == "image" and rows.ndim == 3:  # Grey has one channel or three.
            rows = np.broadcast_to(rows[..., None], found.shape)
        assert plain(found) == plain(rows), key
    assert source.class_names == case.class_names
    is_map = "target" in columns and columns["target"][0].ndim == 2 and write not in (npz, hdf5)
    roles = {"mask": "mask"} if "mask" in columns else {"target": "map"} if is_map else {}
    assert roles_of(source) == roles
    assert not caplog.records


def plain(rows):
    """Nested lists of each value with its type, so that 7.0 is not taken for 7."""
    rows = rows.tolist() if isinstance(rows, np.ndarray) else rows
    return list(map(plain, rows)) if isinstance(rows, list) else repr(rows)
