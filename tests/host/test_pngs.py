"""The PNG decoder in the graph, and crops that come first on encoded images."""

import ctypes
import io
import zlib

import numpy as np
import pytest
from annotation_support import random_boxes, run
from image_support import any_png, encode, every_png, picture, pillow, png_chunk, write
from PIL import Image
from support import assert_same, needs_tensorflow

import jaxdata as jd
from jaxdata import ops
from jaxdata.codecs import images
from jaxdata.data.source import columns_of

pytestmark = needs_tensorflow


def put(folder, files):
    for number, data in enumerate(files):
        (folder / f"{number:03}.png").write_bytes(data)
    return jd.from_files(sorted(folder.glob("*.png")))


def cropped(op, images, keys):
    """Slices each image by the window that `op` draws for arrays of its size."""
    from jaxdata.plan.backend import NUMPY
    from jaxdata.plan.draws import Draws

    for image, key in zip(images, keys, strict=True):
        height, width, table, _ = op.kernel.table(
            Draws(NUMPY, key[None]).within(0), *image.shape[:2]
        )
        yield image[table[0, 0] :, table[0, 4] :][:height, :width]


@pytest.mark.parametrize("size", [(1, 1), (18, 29)])
def test_crops_of_every_kind_of_png_have_pillows_pixels_and_need_no_copy(tmp_path, size):
    # The last two take several bands. With few values, Paeth's filter meets many ties.
    noise = np.random.default_rng(0).integers(0, 256, (150, 1300, 3))
    files = [*every_png(*size), *every_png(35, 50), any_png(noise % 7, 8, 2)]
    files.append(any_png(noise, 8, 2, interlaced=True))
    source, op = put(tmp_path, files), ops.random_crop(size)
    assert columns_of(source)["image"][0].records.file_size.tolist() == list(map(len, files))
    batch = run("host", source, [op], batch_size=4 * len(files), repeat=4)
    wholes = [pillow(data) for data in files]
    expected = cropped(op, [wholes[row] for row in batch["_index"]], batch["_key"])
    np.testing.assert_array_equal(batch["image"], list(expected))


def test_only_a_png_with_transparent_pixels_on_a_background_is_converted():
    data = encode(picture(9, 9)[..., [0, 1, 2, 0]], "PNG")
    for examine in (images.examine, images.examine_header):
        np.testing.assert_array_equal(pillow(copy := examine("x", data).data), pillow(data))
        assert Image.open(io.BytesIO(copy)).mode == "RGB"
        assert examine("x", data, images.Conversion(background=None)).data is data


def test_a_png_that_ends_early_or_lacks_its_palette_is_refused_by_name(tmp_path):
    start = any_png(np.zeros((4, 4, 1)), 8, 3).partition(b"IDAT")[0][:-4]
    for head, lines in ((start, 3), (start[:33], 4)):
        pixels = png_chunk(b"IDAT", zlib.compress(bytes(5 * lines)))
        with pytest.raises(jd.DataError, match=r"000\.png is cut off or damaged"):
            put(tmp_path, [head + pixels + png_chunk(b"IEND", b"")])


@pytest.mark.parametrize("crop", [ops.random_crop, ops.center_crop])
def test_a_first_crop_gives_what_it_gives_on_arrays(tmp_path, crop):
    random, files, masks = np.random.default_rng(0), [], []
    for code, kind in enumerate(["JPEG", "PNG", "WEBP"] * 3):
        exif = Image.Exif()
        exif[0x0112] = code
        pixels = picture(*((150, 131) if code > 4 else (131, 150)), code)
        files.append(tmp_path / f"{code}.jpg")
        files[-1].write_bytes(encode(pixels, kind, exif=exif))
        masks.append(tmp_path / f"{code}.png")
        Image.fromarray(random.integers(0, 9, (131, 150), np.uint8)).save(masks[-1])
    encoded = jd.from_files(files, masks=masks, boxes=random_boxes(random, 9, 2))
    rows = [encoded[row] for row in range(9)]
    arrays = jd.from_arrays(**{k: np.stack([row[k] for row in rows]) for k in rows[0]})
    host = [crop((20, 33)), ops.flip(), ops.pad_crop(2)]
    options = {"masks": {"mask": 255}, "boxes": ["boxes"], "batch_size": 12, "epochs": 1}
    found, expected = (run("host", data, host, **options) for data in (encoded, arrays))
    found, expected = ({k: x[:9] for k, x in batch.items()} for batch in (found, expected))
    np.testing.assert_allclose(found.pop("boxes"), expected.pop("boxes"), atol=1e-5)
    assert_same(found, expected)


def test_an_image_that_is_too_small_for_a_first_crop_is_named(tmp_path):
    source = put(tmp_path, [encode(picture(*size), "PNG") for size in [(9, 9), (9, 7), (20, 8)]])
    for host in ([ops.random_crop(8), ops.flip()], [ops.views(a=(2, [ops.center_crop(8)]))]):
        with pytest.raises(jd.DataError, match=r"8x8 from .*001\.png .* 9x7\. 1 of 3 images"):
            jd.Pipeline(source, batch_size=2, host=host)
        jd.Pipeline(source.subset([0, 2]), batch_size=2, host=host)


@pytest.mark.parametrize("side", [9, 130])
def test_images_of_one_size_that_is_too_small_for_a_first_crop_are_named(tmp_path, side):
    source = put(tmp_path, [encode(picture(side, side), "PNG")] * 3).subset([2, 0])
    for crop in (ops.random_crop(side + 1), ops.center_crop(side + 1)):
        with pytest.raises(jd.DataError, match=r"from .*002\.png .* 2 of 2 images"):
            jd.Pipeline(source, batch_size=2, host=[crop, ops.flip()])
    jd.Pipeline(source.subset([0]), batch_size=1, host=[ops.center_crop(side)])


def test_a_streamed_record_must_lie_within_one_buffer(tmp_path):
    from jaxdata.data.source import make_source
    from jaxdata.host.graph.memory import AddressTables
    from jaxdata.host.runtime import kernels, tf

    (column,) = columns_of(jd.from_files([write(tmp_path / f"{n}.jpg", n) for n in range(3)]))[
        "image"
    ]
    memory = memoryview(bytes(300))
    held = column.holding(np.arange(3), [memory[200:], memory[:50], memory[100:150]])
    tables = AddressTables([make_source("held", {"image": held})], ["image"])
    table = tf.raw_ops.ReadVariableOp(resource=tables.handles["image"], dtype=tf.int64)

    def are_found():
        return (kernels.jaxdata_sizes(table, [0] * 3, [0, 1, 2]).numpy()[:, 0, 0] > 1).tolist()

    assert are_found() == [True] * 3
    index = (ctypes.c_int64 * 8 * 3).from_address(held.index.values.ctypes.data)
    index[1][1] += 1
    index[2][0] -= 1
    assert are_found() == [True, False, False]
