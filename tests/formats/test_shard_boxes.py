"""Fields of shards that describe pixels stay true to their image, or stop the load."""

import io
import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from image_support import encode
from PIL import Image
from shard_support import example, write_samples, write_tfrecord
from support import needs_tensorflow

import jaxdata as jd
from jaxdata.data.source import roles_of

FORMATS = ["tar", "parquet", pytest.param("tfrecord", marks=needs_tensorflow)]
BOX = np.array([0, 8, 8, 16])  # Where the white object is, in the stored 16 x 32 pixels.
RELATIVE = (BOX / [16, 32, 16, 32]).tolist()


def photo(orientation):
    pixels, exif = np.zeros((16, 32, 3), np.uint8), Image.Exif()
    pixels[:8, 8:16], exif[0x112] = 255, orientation
    return encode(pixels, exif=exif, quality=100)


def written(folder, kind, orientations, rows):
    path, files = folder / f"a.{kind}", list(map(photo, orientations))
    if kind == "tar":
        return write_samples(path, files, json=[json.dumps(row).encode() for row in rows])
    rows = [{"image": x, "label": 0} | row for x, row in zip(files, rows, strict=True)]
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    else:
        flat = (
            {k: np.ravel(x).tolist() if k == "bbox" else x for k, x in row.items()} for row in rows
        )
        write_tfrecord(path, list(map(example, flat)))
    return path


def fixes(path, **options):
    """The source that each `boxes=` in the load's error gives."""
    with pytest.raises(jd.DataError, match="EXIF") as error:
        jd.load(path, **options)
    found = re.findall(r"pass boxes=(\[.*?\])", str(error.value))
    return [jd.load(path, **options, boxes=eval(names)) for names in found]


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("box", [RELATIVE, BOX.tolist()])
def test_named_boxes_turn_with_their_image(tmp_path, kind, box):
    rows = [{"bbox": [box] * (1 + n % 2)} for n in range(8)]
    source = jd.load(written(tmp_path, kind, range(1, 9), rows), boxes=["bbox"])
    for n, (image, boxes) in enumerate(zip(source["image"], source["bbox"], strict=True)):
        ys, xs = np.nonzero(image[..., 0] > 128)
        scale = np.tile(image.shape[:2], 2) if box is RELATIVE else 1
        expected = [[ys.min(), xs.min(), ys.max() + 1, xs.max() + 1]] * (1 + n % 2)
        np.testing.assert_allclose(boxes * scale, expected)
    assert roles_of(source) == ({"bbox": "boxes"} if box is RELATIVE else {})


@pytest.mark.parametrize("kind", FORMATS[:2])
def test_other_boxes_beside_a_turned_image_need_a_choice(tmp_path, kind):
    rows = [{"objects": x} for x in ([], None, [{"bbox": RELATIVE, "id": 7}])]
    path = written(tmp_path, kind, [1, 6, 2], rows)
    turned, kept = fixes(path, fields=["objects/bbox"])
    assert [x.tolist() for x in turned["objects/bbox"]] == [[], [], [[0, 0.5, 0.5, 0.75]]]
    assert [x.tolist() for x in kept["objects/bbox"]] == [[], [], [RELATIVE]]
    assert jd.load(path, fields=["objects/id"])["objects/id"][2].tolist() == [7]


@pytest.mark.parametrize("kind", FORMATS)
def test_single_coordinates_are_refused_only_beside_a_turned_image(tmp_path, kind):
    rows = [{"xmin": 0.25, "box_score": 0.5}] * 2
    upright = jd.load(written(tmp_path, kind, [1, 1], rows), fields=["xmin"])
    path = written(tmp_path, kind, [1, 3], rows)
    (kept,) = fixes(path, fields=["xmin"])
    assert upright["xmin"].tolist() == kept["xmin"].tolist() == [0.25] * 2
    assert jd.load(path, fields=["box_score"])["box_score"].tolist() == [0.5] * 2
    with pytest.raises(jd.DataError, match="boxes= names 'xmin'.*not four numbers"):
        jd.load(path, boxes=["xmin"])


def test_a_list_of_structs_is_not_emptied_by_a_first_row_without_any(tmp_path):
    path = written(tmp_path, "tar", [1, 1], [{"objects": []}, {"objects": [{"id": 7}]}])
    with pytest.raises(jd.DataError, match=r"Pass fields=\['objects/id'\]"):
        jd.load(path, fields=["objects"])
    assert [x.tolist() for x in jd.load(path, fields=["objects/id"])["objects/id"]] == [[], [7]]


def test_channels_first_pixels_load_as_they_do_from_records(tmp_path):
    pixels = np.arange(90).reshape(3, 5, 6)
    pq.write_table(pa.table({"image": [pixels.tolist()], "label": [0]}), tmp_path / "a.parquet")
    assert (jd.load(tmp_path)["image"][0] == pixels.transpose(1, 2, 0)).all()


def test_masks_in_the_column_of_the_label_are_named(tmp_path):
    ids = np.eye(16, 32, dtype=np.uint8)
    Image.fromarray(ids).save(file := io.BytesIO(), "PNG")
    path = written(tmp_path, "parquet", [1], [{"label": {"bytes": file.getvalue()}}])
    with pytest.raises(jd.DataError, match=r"pass label_key=None, masks=\['label'\]"):
        jd.load(path)
    source = jd.load(path, label_key=None, masks=["label"])
    assert roles_of(source) == {"labels": "mask"} and (source["labels"][0] == ids).all()
