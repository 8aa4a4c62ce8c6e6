"""Aligned fields that are files of any size are decoded by the box of their image."""

import io

import numpy as np
import pytest
from annotation_support import assert_follows, smooth
from image_support import picture
from PIL import Image, ImageOps
from servers import moto, no_pauses, s3
from streaming_support import assert_same_batches, batches
from support import needs_tensorflow

import jaxdata as jd
from jaxdata import ops
from jaxdata.cli.main import main

__all__ = ["moto", "no_pauses", "s3"]
pytestmark = needs_tensorflow
ROWS, NAMES = 8, ["target", "depth", "flow"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Images with targets at 4x, each under another EXIF orientation, and with two maps."""
    folder, random = tmp_path_factory.mktemp("pairs"), np.random.default_rng(0)
    endings = {"image": "jpg", "target": "jpg", "depth": "png", "flow": "npy"}
    paths = {k: [folder / f"{row}.{k}.{x}" for row in range(ROWS)] for k, x in endings.items()}
    for row in range(ROWS):
        size, exif = np.array([130 + row, 150 - 3 * row]), Image.Exif()
        Image.fromarray(picture(*size, row)).save(paths["image"][row])
        exif[274] = row + 1
        stored = 4 * size[:: -1 if row > 3 else 1]
        Image.fromarray(smooth(random, stored, 3, np.uint8)).save(paths["target"][row], exif=exif)
        Image.fromarray(smooth(random, 2 * size, None, np.uint16)).save(paths["depth"][row])
        np.save(paths["flow"][row], smooth(random, size, 2, np.float32))
    return paths


@pytest.fixture(scope="module")
def data(files):
    return jd.from_files(files["image"], images={name: files[name] for name in NAMES})


@pytest.mark.parametrize(
    "host",
    [
        [ops.random_crop((20, 33)), ops.flip()],
        pytest.param(
            [ops.scale_jitter(40, scale=(0.6, 2), fill=7, interpolation="random"), ops.pad_crop(3)],
            marks=pytest.mark.programs,
        ),
    ],
    ids=["crop", "resize"],
)
def test_files_match_pillow_also_after_a_save(data, files, host, tmp_path):
    upright = ImageOps.exif_transpose(Image.open(files["target"][6]))
    np.testing.assert_array_equal(data[6]["target"], upright)
    options = {"aligned": NAMES, "host": host, "epochs": 1, "batch_size": 5}
    made, _ = batches(data, **options)
    for batch in made:
        assert_follows(batch, data, host, NAMES)
    assert not any(made[1][name][3:].any() for name in ("depth", "flow"))
    jd.save(data, tmp_path / "saved")
    assert_same_batches(batches(jd.load(tmp_path / "saved"), **options)[0], made)


@pytest.mark.parametrize(
    "host",
    [[ops.random_crop(9)], pytest.param([ops.flip(), ops.resize(11)], marks=pytest.mark.programs)],
    ids=["crop", "flip"],
)
def test_arrays_and_files_go_together(host, tmp_path):
    random, paths = np.random.default_rng(1), [tmp_path / f"{row}.png" for row in range(3)]
    for path in paths:
        Image.fromarray(smooth(random, (150, 180), 3, np.uint8)).save(path)
    small = np.stack([smooth(random, (25, 30), 3, np.uint8) for _ in paths])
    arrays = {"grey": small[..., 0], "twice": small.repeat(2, 1).repeat(2, 2)}
    arrays["half"] = small[..., :2].astype(np.float16) / 256
    data = jd.from_files(paths, images={"target": paths}).with_fields(image=small, **arrays)
    assert None in data.spec["target"].shape
    batch = jd.Pipeline(data, batch_size=3, aligned=["target", *arrays], host=host).batch_at(0)
    assert_follows(batch, data, host, ["target", *arrays])


def test_a_row_of_another_size_is_named_and_so_is_a_source_of_another_scale(data, files):
    swapped = [files["target"][row] for row in (1, 0, *range(2, ROWS))]
    options = {"batch_size": 2, "aligned": ["target"], "host": [ops.resize(8)]}
    with pytest.raises(jd.DataError, match=r"row 0 \(.*1.target.jpg\).*524x588.*130x150.*520x600"):
        jd.Pipeline(jd.from_files(files["image"], images={"target": swapped}), **options)
    equal = jd.from_files(files["image"], images={"target": files["image"]})
    with pytest.raises(jd.DataError, match=r"\[32, 32, 3\] in source 0.*\[8, 8, 3\] in source 1"):
        jd.Pipeline(jd.mix([data.select("image", "target"), equal], [1, 1]), **options)
    with pytest.raises(jd.DataError, match=r"'target'.*aligned=\['target'\]"):
        jd.Pipeline(equal, batch_size=2, host=[ops.resize(8)])


@pytest.mark.programs
def test_from_a_bucket(data, files, s3, tmp_path):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    options = {"aligned": NAMES[:2], "host": [ops.random_resized_crop(12)], "epochs": 1}
    local = data.select("image", *NAMES[:2])
    expected, remote = batches(local, **options)[0], {"storage_options": s3.options}
    jd.save(local, f"{s3.url}/saved", **remote)
    saved = jd.load(f"{s3.url}/saved", cache_bytes=1 << 24, **remote)
    assert_same_batches(batches(saved, **options)[0], expected)

    def streamed(key, targets):
        columns = {"image": files["image"], "target": targets, "depth": files["depth"]}
        table = {k: [{"bytes": path.read_bytes()} for path in x] for k, x in columns.items()}
        pq.write_table(pa.table(table), file := io.BytesIO())
        s3.put(key, file.getvalue())
        return jd.load(f"{s3.url}/{key}", cache_bytes=1 << 24, fields=NAMES[:2], **remote)

    assert_same_batches(batches(streamed("a.parquet", files["target"]), **options)[0], expected)
    wrong = streamed("b.parquet", [*files["target"][:7], files["target"][0]])
    with pytest.raises(jd.DataError, match=r"row 7.*'target' is 520x600 pixels"):
        batches(wrong, **options)


def test_show_draws_them(tmp_path):
    image = np.zeros((2, 8, 8, 3), np.uint8)
    target = np.full((2, 16, 16, 3), (1, 200, 3), np.uint8)
    depth = np.full((2, 8, 8), np.nan, np.float32)
    jd.save(jd.from_arrays(image=image, target=target, depth=depth), tmp_path / "saved")

    def colours(*flags):
        given = [f"--data={tmp_path}/saved", f"--out={tmp_path}/batch.png", "--pad=0", *flags]
        assert main(["show", *given]) == 0
        return {colour for _, colour in Image.open(tmp_path / "batch.png").getcolors(1 << 20)}

    assert {(1, 200, 3), (255, 0, 255)} <= colours()
    assert colours("--aligned=depth") & {(1, 200, 3), (255, 0, 255)} == {(255, 0, 255)}


@pytest.mark.programs
def test_each_source_of_a_mix_by_steps_has_its_own_size_and_scale(data, files):
    equal = jd.from_files(files["image"], images={"target": files["image"]})
    sources = [data.select("image", "target"), equal]
    host = [ops.only(0, ops.center_crop(8)), ops.only(1, ops.center_crop((6, 10)))]
    made, _ = batches(jd.mix(sources, [1, 1], rounding="step"), 2, aligned=["target"], host=host)
    assert {batch["target"].shape[1:3] for batch in made} == {(32, 32), (6, 10)}
    for batch in made:
        place = batch["_source"][0]
        assert_follows(batch, sources[place], host[place].kernel.ops, ["target"])


def test_a_sparse_map_can_be_a_mask_and_small_files_are_not_left_behind(tmp_path):
    for row, width in enumerate((20, 24)):
        Image.new("RGB", (width, 9)).save(tmp_path / f"{row}.png")
        Image.fromarray(np.eye(9, width, dtype=np.uint16) * 5000).save(tmp_path / f"d{row}.png")
    images, maps = ([tmp_path / f"{kind}{row}.png" for row in range(2)] for kind in ("", "d"))
    data, host = jd.from_files(images, images={"depth": maps}), [ops.resize(30)]
    batch = jd.Pipeline(data, batch_size=2, masks={"depth": 0}, host=host).batch_at(0)
    assert np.unique(batch["depth"]).tolist() == [0, 5000]
    with pytest.raises(jd.DataError, match=r"'other'.*line up"):
        jd.Pipeline(
            jd.from_files(images[:1], images={"other": images[1:]}), batch_size=1, host=host
        )
