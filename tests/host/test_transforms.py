"""The pixel ops on the host: each C kernel against Pillow, and whole ops against the device."""

import jax
import numpy as np
import pytest
from image_support import picture
from PIL import Image, ImageOps
from pillow_support import FILL, LOOKUPS, NAMES, errors, table_of
from scipy import ndimage
from support import assert_same, needs_tensorflow

import jaxdata as jd
from jaxdata import ops
from jaxdata.ops import transforms
from jaxdata.ops.instructions import WIDTH, Code
from jaxdata.plan.backend import NUMPY

pytestmark = [needs_tensorflow, pytest.mark.usefixtures("optimized")]


def carry_out(images, table):
    from jaxdata.host.runtime import kernels

    fill = np.resize(np.uint8(FILL), images.shape[-1])
    return kernels.jaxdata_transform(images, np.float32(table), fill).numpy()


def same_for_all(images, *instruction):
    return np.tile(np.pad(instruction, (0, WIDTH - len(instruction))), (len(images), 1))


@pytest.fixture(scope="module")
def photos(photo_files):
    paths = np.resize(photo_files[:: len(photo_files) // 12 or 1], 12)
    return np.stack([Image.open(path).convert("RGB").resize((275, 224)) for path in paths])


@pytest.mark.parametrize("channels", [3, 1])
@pytest.mark.parametrize("name", NAMES)
def test_a_transform_is_within_the_manuals_tolerance_of_pillow(
    photos, in_every_form, name, channels
):
    images = photos[..., :channels]
    table, _ = table_of(NUMPY, np.full(12, NAMES.index(name)), NAMES, "random", images.shape[1:3])
    error = errors(images, name, in_every_form(lambda: carry_out(images, table)))
    if name in transforms.WARPS:  # A sample exactly on the border may round to either side of it.
        assert (error > 1).mean() < 1e-3 and (error > 0).mean() < 0.05
    else:
        assert error.max() <= (name not in LOOKUPS) and (error > 0).mean() < 0.05


@pytest.mark.parametrize("size", [(1, 1), (1, 9), (9, 1), (2, 2), (3, 300), (5, 7)])
def test_tiny_and_thin_images_match_pillow(in_every_form, size):
    images = np.array([picture(*size, seed) for seed in range(12)])
    for place, name in enumerate(NAMES):
        table, _ = table_of(NUMPY, np.full(12, place), NAMES, "random", size)
        error = errors(images, name, in_every_form(lambda table=table: carry_out(images, table)))
        assert (error > 1).mean() <= 0.02 * (name in transforms.WARPS), name


def test_nearest_warps_match_pillow(photos, in_every_form):
    matrix = (0.91, -0.4, 50.3, 0.37, 0.93, -41.2)
    found = in_every_form(lambda: carry_out(photos, same_for_all(photos, Code.NEAREST, *matrix)))
    expected = [
        Image.fromarray(x).transform((275, 224), Image.AFFINE, matrix, fillcolor=FILL)
        for x in photos
    ]
    assert (found != np.array(expected)).mean() < 0.02  # Pillow steps in 16-bit fixed point.


@pytest.mark.parametrize("steps", [0, 25, -100])
def test_a_hue_shift_equals_pillows(in_every_form, steps):
    colours = np.random.default_rng(steps % 7).integers(0, 256, (1, 512, 512, 3), np.uint8)
    colours[0, :16] //= 64
    hsv = np.array(Image.fromarray(colours[0]).convert("HSV"))
    hsv[..., 0] += np.uint8(steps % 256)
    expected = Image.frombytes("HSV", (512, 512), hsv.tobytes()).convert("RGB")
    found = in_every_form(lambda: carry_out(colours, same_for_all(colours, Code.HUE, steps)))
    np.testing.assert_array_equal(found[0], expected)


@pytest.mark.parametrize("shape", [(40, 56, 3), (4, 3, 5), (1, 1, 1)])
@pytest.mark.parametrize("sigma, radius", [(0.1, 11), (2.0, 11), (5.0, 2)])
def test_a_gaussian_blur_matches_scipy(in_every_form, shape, sigma, radius):
    images = np.random.default_rng(0).integers(0, 256, (2, *shape), np.uint8)
    table = same_for_all(images, Code.GAUSSIAN, sigma, radius)
    expected = ndimage.gaussian_filter(
        1.0 * images, sigma, mode="mirror", radius=radius, axes=(1, 2)
    )
    assert abs(in_every_form(lambda: carry_out(images, table)) - expected).max() < 0.501


@pytest.mark.parametrize(
    "instruction", [(99,), (-1,), (Code.BILINEAR, np.nan), (Code.GAUSSIAN, 0), (Code.BOX_BLUR, 9)]
)
def test_an_impossible_instruction_is_an_error(instruction):
    from jaxdata.host.runtime import tf

    images = np.zeros((1, 4, 4, 3), np.uint8)
    with pytest.raises(tf.errors.InvalidArgumentError, match="do not fit"):
        carry_out(images, same_for_all(images, *instruction))


SMALL = jd.from_arrays(image=[picture(24, 31, seed) for seed in range(64)])


@pytest.mark.parametrize(
    "chosen, share",
    [
        ([ops.solarize(77, probability=0.5), ops.grayscale(probability=0.3)], 0),
        ([ops.cutout(9, fill=FILL), ops.flip(), ops.only(0, ops.cutout(4))], 0),
        ([ops.color_jitter(0.4, 0.4, 0.4, 0.1, probability=0.8), ops.blur(probability=0.5)], 1e-3),
        ([ops.rand_augment("rand-m9-mstd0.5-inc1", interpolation="random", fill=FILL)], 3e-3),
        ([ops.auto_augment("cifar10")], 1e-2),  # Its round factors leave more to rounding.
        ([ops.augmix("augmix-m5")], 3e-3),
        ([ops.augmix("augmix-w2-d1-b1"), ops.rand_augment("rand-t3a-n1")], 3e-3),
    ],
    ids=lambda value: repr(value[0]) if isinstance(value, list) else "",
)
@pytest.mark.programs
def test_the_host_takes_the_devices_draws(chosen, share):
    host, device = (jd.Pipeline(SMALL, batch_size=64, **{k: chosen}) for k in ("host", "device"))
    before = device.batch_at(3)
    found, expected = host.batch_at(3)["image"], np.asarray(device.on_device(before)["image"])
    assert (found != expected).mean() <= share
    assert (found != before["image"]).any(axis=(1, 2, 3)).mean() > 0.5


@pytest.mark.programs
def test_streams_hosts_and_resident_data_agree_on_a_policy():
    pipeline = jd.Pipeline(SMALL, batch_size=16, host=[ops.rand_augment("rand-m9-mstd0.5-n1")])
    batch = pipeline.batch_at(5)
    halves = [next(pipeline.as_numpy(start=5, process_index=n, process_count=2)) for n in (0, 1)]
    assert_same({name: np.concatenate([half[name] for half in halves]) for name in batch}, batch)
    resident = pipeline.resident(jax.devices()[0]).batch_at(5)["image"]
    assert (np.asarray(resident) != batch["image"]).mean() < 3e-3


def test_solarize_equals_pillow_and_empty_policies_change_nothing():
    idle = [ops.rand_augment("rand-n0"), ops.color_jitter()]
    pipeline = jd.Pipeline(SMALL, batch_size=4, shuffle=False, host=[*idle, ops.solarize(100)])
    expected = [ImageOps.solarize(Image.fromarray(x), 100) for x in SMALL["image"][:4]]
    np.testing.assert_array_equal(pipeline.batch_at(0)["image"], expected)


@pytest.mark.parametrize(
    "op, shape, dtype, message",
    [
        (ops.cutout(2, fill=0.5), (4, 4, 3), np.uint8, "whole numbers from 0 to 255"),
        (ops.cutout(2, fill=(1, 2)), (4, 4, 3), np.uint8, "fill has 2 values for 3"),
        (ops.rand_augment(), (4, 4, 4), np.uint8, "grey or RGB"),
        (ops.blur(), (4, 4, 3), np.float32, "needs uint8 .* Move it to device="),
    ],
)
def test_rows_that_do_not_fit_are_refused_when_the_pipeline_is_built(op, shape, dtype, message):
    with pytest.raises(ValueError, match=message):
        data = jd.from_arrays(other=np.zeros((2, *shape), dtype))
        jd.Pipeline(data, batch_size=2, host=[ops.on("other", op)])
