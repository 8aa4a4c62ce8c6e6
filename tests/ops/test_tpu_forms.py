"""The code that a TPU runs in place of gathers and scatters gives the same values, on a CPU."""

import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import arrays

from jaxdata import ops
from jaxdata.ops import chain, moving_masks
from jaxdata.ops._math import pixels, warp, window
from jaxdata.ops._math.window import Span
from jaxdata.ops.base import JAX, Context
from jaxdata.plan.draws import Draws


@contextlib.contextmanager
def branches_of(platform):
    """Makes the code that is traced within take this platform's branches."""
    taken = []

    def choose(*args, **branches):
        taken.append(platform in branches)
        return branches.get(platform, branches["default"])(*args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax.lax, "platform_dependent", choose)
        yield
    assert any(taken), f"there is no branch for {platform}"


def on_both(function, *arguments):
    """Returns the function's result with the TPU's branches taken, and with the default ones."""
    results = []
    for platform in ("tpu", "default"):
        with branches_of(platform):
            # JAX keeps the trace of a function, so each platform gets a function of its own.
            results.append(np.asarray(jax.jit(lambda *args: function(*args))(*arguments)))
    return results


def assert_forms_agree(function, *arguments):
    np.testing.assert_array_equal(*on_both(function, *arguments), strict=True)


def keys(rows):
    return np.random.default_rng(0).integers(0, 2**32, (rows, 2), np.uint32)


@pytest.mark.parametrize(
    "shape, windows",
    [
        ((9, 11, 3), [ops.pad_crop(4), ops.flip()]),
        ((9, 11, 1), [ops.vertical_flip(), ops.pad_crop(13), ops.pad(2), ops.flip()]),
        ((110, 13, 2), [ops.flip(), ops.random_crop((7, 4))]),
        ((2, 12, 14, 3), [ops.center_crop(7), ops.pad(3), ops.random_crop((13, 3))]),
    ],
    ids=str,
)
def test_pads_crops_and_flips(shape, windows):
    (fused,) = chain.place(windows, [])

    def copied(image, key):
        return fused.kernel.apply(Draws(JAX, key), {"image": image}, Context(1, (1,)))["image"]

    assert_forms_agree(copied, arrays(500, shape)["image"], keys(500))


def test_windows_of_an_aligned_field():
    (fused,) = chain.place([ops.flip(), ops.pad_crop(2), ops.vertical_flip(), ops.pad(1)], [])
    context = Context(1, (1,), aligned=("large",))

    def copied(large, key):
        batch = {"image": large[:, ::3, ::3], "large": large}
        return fused.kernel.apply(Draws(JAX, key), batch, context)["large"]

    assert_forms_agree(copied, arrays(100, (15, 12, 3))["image"], keys(100))


@pytest.mark.parametrize("size", [3, 7, 12])
def test_a_span_that_states_no_range_may_start_anywhere(size):
    start, step = (x.ravel().astype(np.int32) for x in np.meshgrid(range(-20, 30), [1, -1]))
    image = arrays(len(start), (5, 7, 1))["image"].astype(jnp.bfloat16)
    image[:, 2, 3], image[:, 1, 1] = np.nan, np.inf

    def copied(image, key, start, step):
        spans = Span(4, 3, -1), Span(size, start, step)
        table = window.compose([(Draws(JAX, key), lambda *_: spans)], 5, 7)
        return window.copy(image, table).astype(jnp.float32)

    assert_forms_agree(copied, image, keys(len(start)), start, step)


@pytest.mark.parametrize("tables", [(4, 3), (1, 3), (4, 1)])
def test_lookups(tables):
    random = np.random.default_rng(0)
    values = np.broadcast_to(np.arange(256, dtype=np.uint8)[:, None], (4, 256, 3))
    image = random.permuted(values, axis=1).reshape(4, 8, 32, 3)
    assert_forms_agree(pixels.look_up, image, random.integers(0, 256, (*tables, 256), np.int32))


def test_histograms(photos):
    assert_forms_agree(pixels.equalize, photos, np.arange(len(photos)) % 4 != 3)


def test_auto_contrast():
    ends = np.random.default_rng(0).integers(0, 256, (100, 1, 2, 3), np.uint8)
    assert_forms_agree(pixels.auto_contrast, ends)


def test_the_hue_of_every_colour():
    colours = np.arange(2**24, dtype="<u4").view(np.uint8).reshape(1, 4096, 4096, 4)[..., :3]
    assert np.array_equal(*on_both(pixels.shift_hue, colours, np.array([37], np.int32)))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "random"])
def test_warps(interpolation, channels):
    image = arrays(6, (37, 21, channels))["image"]
    # In sixteenths, every product is exact, so it does not matter which of them XLA fuses.
    noise = np.random.default_rng(0).integers(-6, 7, (6, 6)) / [16, 16, 2, 16, 16, 2]
    matrix, fill = np.float32(noise + np.array([1, 0, 0, 0, 1, 0])), (1, 2, 255)[:channels]

    def warped(image, matrix, cubic):
        if interpolation == "nearest":
            return warp.warp_nearest(image, matrix, fill)
        return warp.warp(image, matrix, cubic if interpolation == "random" else None, fill)

    assert_forms_agree(warped, image, matrix, np.arange(6) % 2 == 0)


def test_devices_that_share_a_batch_exchange_nothing():
    placed = chain.place([ops.pad_crop(2), ops.flip(), ops.rand_augment()], [])
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("i",)), jax.P("i"))
    batch = jax.device_put({"image": arrays(8, (40, 8, 3))["image"], "_key": keys(8)}, rows)
    with branches_of("tpu"):
        run = jax.jit(lambda b: chain.run_ops(placed, b, Context(8, (1,))))
        compiled = run.lower(batch).compile()
    assert not re.findall(
        r"all-gather|all-reduce|all-to-all|collective-permute", compiled.as_text()
    )
    assert compiled.output_shardings["image"].is_equivalent_to(rows, 4)


@pytest.mark.parametrize("dtype, fill", [(np.uint8, 255), (np.uint16, 7), (np.int32, -1)])
def test_masks(dtype, fill):
    random, draws = np.random.default_rng(0), Draws(JAX, jnp.asarray(keys(20)))
    masks = random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (20, 19, 23), dtype)
    shears = np.float32([1, 1, 0, 0, 0, 1, 0]) + random.normal(0, 0.2, (20, 2, 7)) * (
        np.arange(7) > 0
    )

    def moved(masks):
        sizes = (jnp.full(20, n, jnp.uint32) for n in (19, 23))
        masks = moving_masks.through_window(
            masks, fill, ops.pad_crop(3).kernel.table(draws, 19, 23)
        )
        table = ops.scale_jitter((21, 17)).kernel.table(draws, *sizes)
        masks = moving_masks.through_resize(masks, fill, table, (21, 17))
        matrices = moving_masks.fixed_warps(JAX, jnp.asarray(shears, jnp.float32))
        return moving_masks.through_warps(masks, fill, matrices)

    assert_forms_agree(moved, masks)
