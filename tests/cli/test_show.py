"""What `jaxdata show` says of how the data was read."""

import json
import re

import numpy as np
import pytest
from folder_support import pets, put
from image_support import picture as photo
from PIL import Image

import jaxdata as jd
from jaxdata.cli import picture
from jaxdata.cli.main import main


@pytest.fixture
def show(capsys, tmp_path):
    def show(data, **options):
        out = tmp_path / "batch.png"
        flags = [f"--data={data}", f"--options={json.dumps(options)}", f"--out={out}", "--pad=1"]
        assert main(["show", *flags]) == 0
        Image.open(out).verify()
        return [line.strip() for line in capsys.readouterr().out.splitlines()]

    return show


def test_the_decisions_about_a_folder(show, tmp_path):
    odd = {"train/cat/1.heic": "", "train/dog/\x1b[2J.png": "damaged", "train/cover.png": 0}
    data = put(tmp_path / "data", pets("train", "val") | odd)
    assert show(data, skip_damaged=True, skip_types=[".heic"], skip_unlisted=True)[1:8] == [
        "split: train",
        "labels: the class folders",
        "class names (2): cat, dog",
        f"left out: 1 image(s) directly in {data}/train, which have no class",
        "left out: files of other types: 1 .heic",
        "left out: 1 damaged sample(s), starting with",
        f"{data}/train/dog/?[2J.png is cut off or damaged (not an image)",
    ]


def test_saved_soft_labels_count_as_their_likeliest_classes(show, tmp_path):
    soft = np.float32([[0.2, 0.8], [0, 1], [0, 0]])
    data = jd.from_arrays(image=np.zeros((3, 4, 4), np.uint8)).with_fields(label=soft)
    jd.save(data, tmp_path / "soft")
    assert (jd.load(tmp_path / "soft")["label"] == soft).all()
    assert {"1 unlabelled rows", "1 classes, with 2 to 2 rows each"} <= set(show(tmp_path / "soft"))


def test_a_label_file_with_captions(show, tmp_path):
    labels = put(tmp_path, {"y.csv": "id,class,text\na,,a cat\nb,3,a dog"}) / "y.csv"
    data = put(tmp_path / "data", {"a.png": 0, "b.png": 1})
    assert show(data, labels=str(labels))[1:5] == [
        f"labels: {labels}, column 'class'",
        "left out: the fields text",
        "1 unlabelled rows",
        "1 classes, with 1 to 1 rows each",
    ]
    lines = show(data, labels=str(labels), fields=["text"], label_column=False)
    assert "text text []" in lines[0] and lines[1] == "labels: none"


def test_a_source_with_no_image(show, tmp_path):
    jd.save(jd.from_arrays(text=["a", "b"], ids=[[1], [2, 3]], label=[-1, -1]), tmp_path / "saved")
    assert "2 unlabelled rows" in show(tmp_path / "saved")


@pytest.fixture
def drawn(show, monkeypatch, tmp_path):
    """Runs the command on some fields, and gives the page with the strip of each row."""

    def drawn(fields, *flags):
        made, strip = [], picture.strip
        monkeypatch.setattr(picture, "strip", lambda *x: made.append(strip(*x)) or made[-1])
        jd.save(jd.from_arrays(**fields), tmp_path / "saved")
        flags = [f"--data={tmp_path}/saved", f"--out={tmp_path}/a.png", "--batch_size=4", *flags]
        assert main(["show", *flags]) == 0
        return np.asarray(Image.open(tmp_path / "a.png")), [np.asarray(x) for x in made]

    return drawn


def test_the_rows_of_a_group_are_drawn_on_one_background(drawn, capsys):
    fields = {"image": np.zeros((7, 8, 8, 3), np.uint8), "id": [0, 1, 2, 0, 1, 2, 0]}
    page, _ = drawn(fields, "--grouped=id", "--take=3", "--batch_size=6")
    assert "3 groups, with 2 to 3 rows each; 2 have fewer than 3" in capsys.readouterr().out
    # This line of pixels runs below the text of the first line of images.
    below = page[np.flatnonzero((page[:, 20] != 255).any(axis=1))[-1], 20:740:122]
    assert len(np.unique(below[:3], axis=0)) == len(np.unique(below[3:], axis=0)) == 1
    assert (below[0] != below[3]).any()


def test_the_default_batch_holds_whole_groups(tmp_path):
    assert (
        main(["show", "--data=sample", "--grouped=label", "--take=7", f"--out={tmp_path}/a.png"])
        == 0
    )


def test_masks_and_boxes_are_drawn_where_the_crop_has_moved_the_object(drawn):
    image, mask = np.zeros((2, 26, 26, 3), np.uint8), np.zeros((2, 26, 26), np.uint8)
    image[:, 5:12, 4:15], mask[:, 5:12, 4:15] = 100, 7
    box = np.float32([5, 4, 12, 15]) / 26
    _, rows = drawn({"image": image, "parts": mask, "bbox": [[box], [box, box * 0]]}, "--pad=3")
    assert len({row.tobytes() for row in rows}) == 4

    def extent(chosen):
        places = np.argwhere(chosen.all(axis=2))
        return np.concatenate([places.min(axis=0), places.max(axis=0) + 1])

    for row in rows:
        left, right = row[:, :234], row[:, -234:].astype(int)
        outline = extent(left == picture.colour_of(0))
        np.testing.assert_array_equal(np.add(outline, (2, 2, -2, -2)), extent(left == 100))
        painted = abs(right - 40 - 0.6 * np.array(picture.colour_of(7))) <= 1
        np.testing.assert_array_equal(extent(painted), outline)


def test_any_caption_stays_text_within_its_cell(drawn):
    def page(caption):
        return drawn({"image": np.zeros((1, 9, 9), np.uint8), "txt": [caption]})[0]

    blank = page("")
    for caption in ("a cat", "<b>{0}%s\x1b[2J\0\n" * 9999, "猫" * 500, "x" * 500):
        lines, columns = np.nonzero((page(caption) != blank).any(axis=2))
        assert np.ptp(lines) < 3 * 14 and columns.max() < 4 * 244


@pytest.mark.parametrize("views, count", [("3", 3), ("fixmatch", 2)])
def test_views_are_drawn_side_by_side(drawn, views, count):
    _, rows = drawn({"image": [photo(28, 28) // 3]}, f"--views={views}", "--size=28")
    gaps = (rows[0] == 255).all(axis=(0, 2))
    assert np.count_nonzero(np.diff(gaps.astype(int)) == 1) == count - 1


@pytest.mark.parametrize(
    "flag, message",
    [
        ("--views=moco", "--views must be a number, or one of dino"),
        ("--caption=label", r"--caption=label must be one of the text fields \[\]"),
        ("--masks=gone", "need the field 'gone'"),
        ("--boxes=boxes", "row 0.*If these are pixels"),
    ],
)
def test_a_wrong_field_or_view_is_refused(drawn, flag, message):
    with pytest.raises(SystemExit, match=message):
        drawn({"image": np.zeros((1, 9, 9), np.uint8), "boxes": [[[1.0, 2, 7, 8]]]}, flag)


def test_boxes_in_pixels_are_reported_and_the_rest_is_drawn(drawn, capsys):
    _, rows = drawn({"image": np.zeros((1, 9, 9), np.uint8), "boxes": [[[1.0, 2, 7, 8]]]})
    assert len(rows) == 4 and not np.any(rows)
    assert re.search("boxes are not drawn.*row 0.*If these are pixels", capsys.readouterr().out)


def test_statistics_leave_out_damage_that_the_load_did_not_look_for(show, tmp_path):
    (tmp_path / "data").mkdir()
    noise = np.random.default_rng(0).integers(0, 256, (200, 240, 3), np.uint8)
    Image.fromarray(noise).save(broken := tmp_path / "data/0.jpg")
    content = broken.read_bytes()
    broken.write_bytes(content[: len(content) // 2] + content[-2:])
    Image.new("RGB", (250, 200), "white").save(tmp_path / "data/1.jpg")
    lines = show(tmp_path / "data", check="headers", skip_damaged=True)
    assert "2 rows" in lines[0] and any(x.startswith("mean [1.0, 1.0, 1.0]") for x in lines)
