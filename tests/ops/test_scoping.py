"""`ops.on` and `ops.only`, on the host, on the device and resident."""

import dataclasses

import numpy as np
import pytest
from image_support import pillow, write
from PIL import Image
from support import arrays, assert_same, needs_tensorflow, source

import jaxdata as jd
from jaxdata import ops

DATA = source(16).with_fields(other=arrays(16, (6, 7, 1), seed=5)["image"])
MIX = jd.mix([DATA, DATA.subset(slice(9))], [1, 1])
MIRROR = ops.flip(probability=1)


@needs_tensorflow
def test_on_changes_that_field_alone():
    host = [ops.on("other", MIRROR, ops.center_crop((6, 5))), ops.vertical_flip(probability=1)]
    batch = next(jd.Pipeline(DATA, batch_size=16, shuffle=False, host=host).as_numpy())
    np.testing.assert_array_equal(batch["other"], DATA["other"][:, :, ::-1][:, :, 1:6])
    np.testing.assert_array_equal(batch["image"], DATA["image"][:, ::-1])


@needs_tensorflow
def test_only_changes_the_rows_of_that_source_alone():
    host = [ops.only(1, MIRROR, ops.on("other", ops.pad(1), ops.center_crop((6, 7)), MIRROR))]
    batch = next(jd.Pipeline(MIX, batch_size=16, host=host).as_numpy())
    chosen, stored = batch["_source"][:, None, None, None] == 1, DATA[batch["_index"]]
    for name in ("image", "other"):
        expected = np.where(chosen, stored[name][:, :, ::-1], stored[name])
        np.testing.assert_array_equal(batch[name], expected)


@needs_tensorflow
@pytest.mark.programs
def test_random_ops_give_the_same_pixels_wherever_they_run():
    steps = [
        ops.on("other", ops.pad_crop(2), ops.flip()),
        ops.pad_crop(1),
        ops.only(MIX.sources[0], ops.random_resized_crop(8), ops.on("other", ops.flip())),
        ops.on("other", ops.only(1, ops.vertical_flip()), ops.resize(4)),
    ]
    on_host = jd.Pipeline(MIX, batch_size=16, host=steps)
    expected = next(on_host.as_numpy(start=3))
    assert_same(on_host.batch_at(3), expected)
    assert_same(on_host.resident().batch_at(3), expected)
    halfway = dataclasses.replace(on_host, host=steps[:1], device=steps[1:])
    assert_same(next(halfway.for_jit(start=3)), expected)


def test_device_ops_and_functions_take_any_field():
    def halved(key, example):
        return {**example, "image": example["image"] / 2}

    data = jd.from_arrays(pixels=np.full((4, 2, 2, 1), 51, np.uint8), group=[0, 2, 1, 2])
    device = [ops.on("pixels", ops.to_float(), halved), ops.on("group", ops.one_hot(3))]
    pipeline = jd.Pipeline(data, batch_size=4, shuffle=False, device=device)
    batch = pipeline.on_device(pipeline.batch_at(0))
    assert "image" not in batch and np.allclose(batch["pixels"], 0.1)
    np.testing.assert_array_equal(batch["group"], np.eye(3)[[0, 2, 1, 2]])


@needs_tensorflow
def test_a_tensorflow_function_takes_a_field_and_a_source():
    def inverted(seed, example):
        return {**example, "image": 255 - example["image"]}

    host = [ops.only(0, ops.on("other", ops.tensorflow(inverted)))]
    batch = next(jd.Pipeline(MIX, batch_size=8, host=host).as_numpy())
    stored, chosen = DATA[batch["_index"]], batch["_source"][:, None, None, None] == 0
    expected = np.where(chosen, 255 - stored["other"], stored["other"])
    np.testing.assert_array_equal(batch["other"], expected)
    np.testing.assert_array_equal(batch["image"], stored["image"])


@needs_tensorflow
def test_each_source_can_have_its_own_first_resize(tmp_path):
    files = [write(tmp_path / f"{n}.png", n, "PNG") for n in range(3)]
    small = source(5, (12, 12, 3)).select("image")
    data = jd.mix([jd.from_files(files), jd.from_files(files), small], [1, 1, 1])
    border = ops.resize_center_crop(12, 1, mode="border", fill=9)
    host = [ops.only(0, ops.resize(12)), ops.only(1, border)]
    batch = next(jd.Pipeline(data, batch_size=9, shuffle=False, host=host).as_numpy())
    squashed, bordered, untouched = (batch["image"][batch["_source"] == n] for n in range(3))
    expected = [Image.fromarray(pillow(f)).resize((12, 12), Image.BILINEAR) for f in files]
    assert np.abs(squashed.astype(int) - np.array(expected)).max() <= 2
    assert (bordered[:, 0] == 9).all() and (bordered[:, 6] != 9).any()
    np.testing.assert_array_equal(untouched, small["image"][:3])
    with pytest.raises(ValueError, match="In source 1, 'image' is .*Resize the rows of every"):
        jd.Pipeline(data, batch_size=9, host=host[:1])


@pytest.mark.parametrize("where", ["host", "device"])
@pytest.mark.parametrize(
    "op, message",
    [
        (ops.on("depth", ops.flip()), r"flip\(\) on 'depth': it needs the field 'depth'"),
        (ops.on("label", ops.flip()), r"flip\(\) on 'label'.* \[H, W, C\]"),
        (ops.only(2, ops.flip()), "source 2 is in the data 0 times.*from 0 to 1"),
        (ops.only(1, ops.only(0, ops.flip())), "another ops.only within it"),
        (ops.only(source(2), ops.flip()), "is in the data 0 times"),
        (ops.only(0, ops.pad(1)), r"turn 'image' from uint8\[8, 8, 3\] into uint8\[10, 10, 3\]"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(where, op, message):
    with pytest.raises(ValueError, match=message):
        jd.Pipeline(MIX, batch_size=4, **{where: [op]})


def test_inner_ops_are_checked_like_any_other():
    with pytest.raises(ValueError, match=r"to_float\(\) on 'other' runs in JAX"):
        jd.Pipeline(DATA, batch_size=4, host=[ops.only(0, ops.on("other", ops.to_float()))])
    with pytest.raises(jd.DataError, match="field 'group' holds 7, but one_hot"):
        jd.Pipeline(
            DATA.with_fields(group=7), batch_size=4, device=[ops.on("group", ops.one_hot(3))]
        )
    with pytest.raises(TypeError, match="separate arguments"):
        ops.on("other", [ops.flip()])


def test_a_state_tells_the_sources_of_only_apart():
    first, second = (
        jd.Pipeline(MIX, batch_size=4, host=[ops.only(s, MIRROR)]) for s in MIX.sources
    )
    with pytest.raises(ValueError, match="ops were different"):
        second.state_at(first.state_at(0))
