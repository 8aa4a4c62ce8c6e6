"""The decoder of tiled JPEGs against Pillow, and on damaged bytes."""

import io

import numpy as np
import pytest
from image_support import picture
from PIL import Image
from support import needs_tensorflow

from jaxdata.codecs.records import Record
from jaxdata.codecs.tiles import encode_tiles
from jaxdata.data.dense import Dense
from jaxdata.data.encoded import Encoded
from jaxdata.data.source import make_source
from jaxdata.ops._math.resample import ResizeAxis

pytestmark = needs_tensorflow


def decoder(record, data):
    """Returns a function that decodes a box. The column has no checksum, as in a version 1 pack."""
    from jaxdata.host.graph.memory import AddressTables
    from jaxdata.host.runtime import kernels, tf

    index = np.array([Record(*record)._replace(length=len(data))], np.int64)
    blob = np.frombuffer(data, np.uint8).copy()
    column = Encoded("tiles", "image", Dense.of("index", index), Dense.of("blob", blob))
    tables = AddressTables([make_source("tiles", {"image": column})], ["image"])

    def decode(top, left, height, width):
        table = tf.raw_ops.ReadVariableOp(resource=tables.handles["image"], dtype=tf.int64)
        how = [[*ResizeAxis(top, height, height, 0), *ResizeAxis(left, width, width, 0), 0]]
        return kernels.jaxdata_decode(table, [0], [0], how, [1, height, width], [0] * 3, results=1)[
            1
        ][0][0]

    return decode


def assert_boxes_equal_pillows(in_both_forms, pixels, quality):
    record, data, _ = encode_tiles(pixels, None, quality)
    expected, decode = np.asarray(Image.open(io.BytesIO(data))), decoder(record, data)
    random, (height, width) = np.random.default_rng(quality), pixels.shape[:2]
    corners = [np.sort(random.integers(0, (height, width), (2, 2)), axis=0) for _ in range(8)]
    for (top, left), (bottom, right) in [((0, 0), (height - 1, width - 1)), *corners]:
        box = tuple(map(int, (top, left, bottom - top + 1, right - left + 1)))
        found = in_both_forms(lambda box=box: decode(*box))
        np.testing.assert_array_equal(found, expected[top : bottom + 1, left : right + 1], str(box))


@pytest.mark.parametrize("quality", [5, 75, 100])
def test_any_box_of_a_photograph_equals_pillows(photo_files, in_both_forms, quality):
    for path in photo_files[:6]:
        photo = np.asarray(Image.open(path).convert("RGB"))[:400, :400]
        assert_boxes_equal_pillows(in_both_forms, photo, quality)


@pytest.mark.parametrize("size", [(1, 1), (2, 17), (15, 16), (16, 33), (17, 2), (31, 65), (64, 96)])
@pytest.mark.parametrize("quality", [30, 100])
def test_any_box_of_noise_equals_pillows(in_both_forms, size, quality):
    """Black and white noise has the longest codes, the most stuffed bytes and the most clipping."""
    noise = np.random.default_rng(0).integers(0, 2, (*size, 3), np.uint8) * 255
    assert_boxes_equal_pillows(in_both_forms, noise, quality)


def test_damaged_bytes_give_an_error_or_pixels_and_a_cut_file_an_error():
    from jaxdata.host.runtime import tf

    record, data, _ = encode_tiles(picture(40, 50), None, 90)
    random, refused = np.random.default_rng(0), 0
    for trial in range(400):
        changed = np.frombuffer(data, np.uint8).copy()
        changed[random.integers(len(data), size=1 + trial % 3)] = random.choice(
            [0, 255, trial % 256]
        )
        try:
            assert decoder(record, changed.tobytes())(0, 0, 40, 50).shape == (40, 50, 3)
        except tf.errors.InvalidArgumentError as error:
            refused += "damaged" in error.message
    assert 100 < refused < 400
    for length in range(1, len(data), 37):
        with pytest.raises(tf.errors.InvalidArgumentError, match="damaged"):
            decoder(record, data[:length])(0, 0, 40, 50)
