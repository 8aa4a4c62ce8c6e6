"""Maps keep their values and their place from any file. These tests run all of `native/maps.c`."""

import tarfile

import jax.numpy as jnp
import numpy as np
import pytest
from annotation_support import assert_follows, run, smooth
from image_support import any_png, picture
from PIL import Image, ImageOps
from support import ROOT, needs_tensorflow

import jaxdata as jd
from jaxdata import ops
from jaxdata.cli.main import main
from jaxdata.ops.paper_variants import inception_crop, resize_small_and_crop

SIZE = (130, 140)  # Smaller files of one size would become arrays.


def turned(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    return exif


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """An image under each EXIF orientation, and its green channel as maps of the stored pixels."""
    folder = tmp_path_factory.mktemp("maps")
    endings = ("image.png", "depth.png", "depth.tif", "flow.npy")
    paths = {ending: [folder / f"{row}.{ending}" for row in range(8)] for ending in endings}
    for row, (image, png, tiff, npy) in enumerate(zip(*paths.values(), strict=True)):
        pixels = picture(SIZE[0], SIZE[1] + row, row)
        Image.fromarray(pixels).save(image, exif=turned(row + 1))
        green = pixels[..., 1].astype(np.uint16)
        png.write_bytes(any_png(green[..., None], 16, 0, interlaced=row == 0))
        Image.fromarray(green).save(tiff, exif=turned(row + 1))
        np.save(npy, np.float32(green / 32)[..., None].repeat(2, 0).repeat(2, 1).repeat(2, 2))
    return paths


@pytest.fixture(scope="module")
def data(files):
    maps = {"depth": files["depth.png"], "flow": files["flow.npy"]}
    return jd.from_files(files["image.png"], images=maps, masks=files["depth.png"])


def test_each_kind_of_file_turns_once_with_its_image(files, data, tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for path in sorted([*files["image.png"], *files["flow.npy"]]):
            tar.add(path, path.name)
    shard = jd.load(tmp_path / "a.tar", image_key="image.png", fields=["flow.npy"])
    tiffs = files["depth.tif"]
    tagged = jd.from_files(files["image.png"], images={"depth": tiffs}, masks=tiffs)
    for row, path in enumerate(files["image.png"]):
        green = np.asarray(ImageOps.exif_transpose(Image.open(path)))[..., 1]
        for found in (data[row]["depth"], tagged[row]["depth"], tagged[row]["mask"]):
            np.testing.assert_array_equal(found, green)
        for found in (data[row]["flow"], shard[row]["flow.npy"]):
            np.testing.assert_array_equal(found[::2, ::2, 0], green / 32)


def test_a_pgm_keeps_its_values_whatever_its_range(files, tmp_path):
    values = np.arange(4096).reshape(64, 64)
    (tmp_path / "a.pgm").write_bytes(b"P5 64 64 4095\n" + values.astype(">u2").tobytes())
    data = jd.from_files(files["image.png"][:1], images={"depth": [tmp_path / "a.pgm"]})
    np.testing.assert_array_equal(data[0]["depth"], values.astype(np.uint16), strict=True)


@pytest.mark.parametrize("orientation", [2, 3, 6])
def test_a_copy_that_has_lost_its_orientation_is_refused(orientation, tmp_path):
    high, low, lost = (tmp_path / f"{name}.jpg" for name in ("high", "low", "lost"))
    Image.fromarray(picture(160, 200)).save(high, exif=turned(orientation))
    ImageOps.exif_transpose(Image.open(high)).reduce(4).save(low)
    Image.open(high).reduce(4).save(lost)
    jd.Pipeline(
        jd.from_files([low], images={"target": [high]}),
        batch_size=1,
        aligned=["target"],
        host=[ops.center_crop(8)],
    )
    data = jd.from_files([low, lost], images={"target": [high, high]})
    with pytest.raises(jd.DataError, match=r"row 1 \(.*lost.jpg and .*high.jpg.*exif_transpose"):
        jd.Pipeline(data, batch_size=1, aligned=["target"], host=[ops.center_crop(8)])
    jd.save(data, tmp_path / "saved")
    with pytest.raises(SystemExit, match="row 1: 'image' has the EXIF orientation 1"):
        main(["pack", f"--data={tmp_path}/saved", f"--out={tmp_path}/pack", "--quality=90"])


@needs_tensorflow
@pytest.mark.parametrize(
    "op",
    [ops.scale_jitter(50, scale=(0.5, 4), interpolation="random"), ops.random_crop(130)],
    ids=repr,
)
def test_files_are_read_up_to_their_edges(data, op):
    batch = run("host", data, [op], aligned=["depth", "flow", "mask"], batch_size=9, epochs=1)
    assert_follows(batch, data, [op], ["flow"])
    inside = batch["_mask"]
    for name in ("depth", "mask"):
        assert np.abs(batch[name] - np.float32(batch["image"][..., 1]))[inside].max() <= 2


@needs_tensorflow
@pytest.mark.parametrize(
    "op",
    [inception_crop(32), pytest.param(resize_small_and_crop(40, 32), marks=pytest.mark.programs)],
    ids=repr,
)
def test_big_visions_crops_are_upright_where_a_field_follows(data, op):
    batch = run("host", data.select("image", "depth"), [op], aligned=["depth"])
    assert np.abs(batch["depth"] - np.float32(batch["image"][..., 1])).max() <= 2
    alone = run("host", data.select("image"), [op])["image"]
    assert [np.array_equal(*x) for x in zip(alone, batch["image"], strict=True)] == [1] + [0] * 7


@needs_tensorflow
@pytest.mark.programs
def test_arrays_of_every_dtype_are_resized_and_warped():
    random = np.random.default_rng(0)
    whole = np.stack([smooth(random, (9, 7), 2, np.uint8) for _ in range(12)]) // 2
    dtypes = (np.uint8, np.uint16, np.int16, np.float16, jnp.bfloat16)
    fields = {np.dtype(dtype).name: whole.astype(dtype) for dtype in dtypes}
    data = jd.from_arrays(image=whole[..., :1], exact=np.float32(whole / 16), **fields)
    policy = ops.rand_augment("rand-m9-p1", interpolation="random")
    chosen = [ops.scale_jitter((5, 11), scale=(0.3, 3), interpolation="random"), policy]
    batch = run("host", data, chosen, aligned=["exact", *fields])
    assert_follows(batch, data, chosen, ["exact"])
    for name in fields:
        least = 0 if name[0] == "u" else None
        expected = (16 * batch["exact"]).clip(least, 255)
        np.testing.assert_allclose(np.float32(batch[name]), expected, 0, 4)


def test_the_stored_sample_opens():
    data = jd.load(ROOT / "tests/stored/maps-v3")
    assert len(data) == 2
    for row in range(2):
        ramp = np.arange(3 * (4 + row)).reshape(3, -1)
        assert data[row]["image"].shape == (3, 4 + row, 3)
        assert data[row]["target"].shape == (6, 8 + 2 * row, 3) and (data[row]["target"] == 9).all()
        np.testing.assert_array_equal(data[row]["depth"], np.uint16(ramp * 4000), strict=True)
        np.testing.assert_array_equal(data[row]["disparity"], np.float32(ramp / 4), strict=True)
        np.testing.assert_array_equal(data[row]["flow"], np.stack([ramp, -ramp], axis=-1))


@needs_tensorflow
def test_the_stored_sample_streams():
    data, host = jd.load(ROOT / "tests/stored/maps-v3"), [ops.random_crop(3)]
    names = ["target", "depth", "disparity", "flow"]
    assert_follows(run("host", data, host, aligned=names), data, host, names)
