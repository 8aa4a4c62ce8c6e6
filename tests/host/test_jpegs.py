"""The decoder of baseline, progressive and tiled JPEGs against Pillow, and on damaged bytes."""

import io

import numpy as np
import pytest
from image_support import OTHER_SCANS, picture
from PIL import Image
from support import needs_tensorflow

from jaxdata.codecs.records import JPEG, Record
from jaxdata.codecs.tiles import encode_tiles
from jaxdata.data.columns import Dense
from jaxdata.data.encoded import Encoded
from jaxdata.data.source import make_source
from jaxdata.ops._math.resample import ResizeAxis

pytestmark = needs_tensorflow


def decoder(record, data):
    """Returns a function that decodes a box, or gives None if that is left for TensorFlow.

    The column has no checksum, as in a version 1 pack.
    """
    from jaxdata.host.graph.memory import AddressTables
    from jaxdata.host.runtime import kernels, tf

    index = np.array([Record(*record)._replace(length=len(data))], np.int64)
    blob = np.frombuffer(data, np.uint8).copy()
    column = Encoded("tiles", "image", Dense.of("index", index), Dense.of("blob", blob))
    tables = AddressTables([make_source("tiles", {"image": column})], ["image"])

    def decode(top, left, height, width):
        table = tf.raw_ops.ReadVariableOp(resource=tables.handles["image"], dtype=tf.int64)
        how = [[*ResizeAxis(top, height, height, 0), *ResizeAxis(left, width, width, 0), 0]]
        size = [1, height, width]
        _, left, made = kernels.jaxdata_decode(table, [0], [0], how, size, [0] * 3, results=1)
        return made[0][0] if left[0] < 0 else None

    return decode


def tiled(pixels, quality):
    return encode_tiles(pixels, None, quality)[:2]


def plain(pixels, mode="RGB", **options):
    Image.fromarray(pixels).convert(mode).save(out := io.BytesIO(), "JPEG", **options)
    return Record(0, 0, *pixels.shape[:2], JPEG, 1), out.getvalue()


def noise(size):
    """Black and white noise has the longest codes, the most stuffed bytes and the most clipping."""
    return np.random.default_rng(0).integers(0, 2, (*size, 3), np.uint8) * 255


def assert_boxes_equal_pillows(in_every_form, record, data, boxes=8):
    expected = np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))
    decode, random = decoder(record, data), np.random.default_rng(len(data))
    height, width = record.height, record.width
    corners = [np.sort(random.integers(0, (height, width), (2, 2)), axis=0) for _ in range(boxes)]
    for (top, left), (bottom, right) in [((0, 0), (height - 1, width - 1)), *corners]:
        box = tuple(map(int, (top, left, bottom - top + 1, right - left + 1)))
        found = in_every_form(lambda box=box: decode(*box))
        np.testing.assert_array_equal(found, expected[top : bottom + 1, left : right + 1], str(box))


@pytest.mark.parametrize("quality", [5, 75, 100])
def test_any_box_of_a_photograph_equals_pillows(photo_files, in_every_form, quality):
    for path in photo_files[:6]:
        photo = np.asarray(Image.open(path).convert("RGB"))[:400, :400]
        assert_boxes_equal_pillows(in_every_form, *tiled(photo, quality))


@pytest.mark.parametrize("size", [(1, 1), (2, 17), (15, 16), (16, 33), (17, 2), (31, 65), (64, 96)])
@pytest.mark.parametrize("quality", [30, 100])
def test_any_box_of_noise_equals_pillows(in_every_form, size, quality):
    assert_boxes_equal_pillows(in_every_form, *tiled(noise(size), quality))


@pytest.mark.programs
def test_any_box_of_an_original_file_equals_pillows(photo_files, in_every_form):
    for path in photo_files:
        record = Record(0, 0, *Image.open(path).size[::-1], JPEG, 1)
        assert_boxes_equal_pillows(in_every_form, record, path.read_bytes())


@pytest.mark.parametrize("restarts", [0, 1, 2, 3, 7])
@pytest.mark.parametrize("chroma", ["4:4:4", "4:2:2", "4:2:0", "grey"])
def test_any_sampling_and_restart_interval_equals_pillows(in_every_form, chroma, restarts):
    options = {"mode": "L"} if chroma == "grey" else {"subsampling": chroma}
    options["restart_marker_blocks"] = restarts
    sizes = [(1, 5), (2, 17), (15, 6), (16, 33), (17, 16), (31, 66), (57, 90)]
    for n, size in enumerate(sizes):
        for pixels, quality in ((noise(size), 100), (picture(*size), 15 + 12 * n)):
            for coding in ({"optimize": n % 2 == 0}, {"progressive": True}):
                encoded = plain(pixels, quality=quality, **coding, **options)
                assert_boxes_equal_pillows(in_every_form, *encoded, boxes=3)


@pytest.mark.parametrize(("quality", "chroma"), [(20, "4:2:0"), (90, "4:2:2"), (100, "4:4:4")])
def test_any_box_of_a_progressive_photograph_equals_pillows(
    photo_files, in_every_form, quality, chroma
):
    for path in photo_files[:3]:
        photo = np.asarray(Image.open(path).convert("RGB"))[:333, :333]
        encoded = plain(photo, quality=quality, subsampling=chroma, progressive=True)
        assert_boxes_equal_pillows(in_every_form, *encoded, boxes=3)


@pytest.mark.parametrize("path", OTHER_SCANS, ids=lambda path: path.stem)
def test_any_box_of_other_scan_scripts_equals_pillows(in_every_form, path):
    assert_boxes_equal_pillows(in_every_form, Record(0, 0, 37, 53, JPEG, 1), path.read_bytes())


@pytest.mark.parametrize("restarts", [0, 20])
def test_long_segments_and_data_after_the_end_equal_pillows(in_every_form, restarts):
    """These segments take several windows, and phones append further images to a file."""
    options = {"quality": 100, "subsampling": 2, "restart_marker_blocks": restarts}
    record, data = plain(noise((100, 150)), **options)
    for tail in (b"", b"\0\0", plain(picture(8, 8))[1]):
        assert_boxes_equal_pillows(in_every_form, record, data + tail, boxes=2)
    for at in range(len(data) // 8, len(data) - 100, len(data) // 8):
        assert decoder(record, data[:at] + data[-2:] + data[at:])(0, 0, 100, 150) is None


def test_a_progressive_jpeg_without_some_scans_is_left_for_tensorflow():
    """libjpeg smooths such an image, or warns of it."""
    record, data = plain(picture(40, 50), progressive=True)
    head, *scans = data[:-2].split(b"\xff\xda")
    for kept in (scans[:-1], scans[:1] + scans[2:], scans + scans[-1:]):
        assert decoder(record, b"\xff\xda".join([head, *kept]) + data[-2:])(0, 0, 40, 50) is None


def test_each_component_has_its_own_quantizers(in_every_form):
    tables = [[step] * 64 for step in (3, 20, 7)]
    assert_boxes_equal_pillows(in_every_form, *plain(noise((20, 30)), qtables=tables))


@pytest.mark.parametrize(
    "options",
    [{"keep_rgb": True}, {"mode": "CMYK"}, {"qtables": [[300] * 64] * 2}],
)
def test_other_kinds_are_left_for_tensorflow(options):
    assert decoder(*plain(picture(20, 30), **options))(0, 0, 20, 30) is None


@pytest.mark.parametrize(
    "options", [{"subsampling": 0}, {"restart_marker_blocks": 2}, {"progressive": True}]
)
def test_damaged_bytes_of_a_plain_jpeg_give_pixels_or_are_left_for_tensorflow(options):
    record, data = plain(picture(40, 50), quality=90, optimize=True, **options)
    random, left = np.random.default_rng(0), 0
    for trial in range(400):
        changed = np.frombuffer(data, np.uint8).copy()
        changed[random.integers(len(data), size=1 + trial % 3)] = trial % 256 | -(trial % 2) & 255
        left += decoder(record, changed.tobytes())(20, 20, 20, 30) is None
    assert 100 < left < 400
    for length in range(1, len(data), 37):
        assert decoder(record, data[:length])(0, 0, 40, 50) is None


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
