"""Batches are written in place, into memory that earlier batches gave back."""

import itertools
import os

import numpy as np
import pytest
from image_support import write
from support import assert_same, needs_tensorflow, python, source

import jaxdata as jd
from jaxdata import ops

pytestmark = needs_tensorflow

# Four such images pass the size from which memory is reused.
LARGE = ops.random_resized_crop(320)


@pytest.fixture
def photos(tmp_path):
    for seed in range(10):
        write(tmp_path / f"c/{seed}.jpg", seed)
    return jd.load(tmp_path)


@pytest.mark.parametrize("encoded", [False, True])
@pytest.mark.programs
def test_kept_batches_never_change_and_reused_memory_never_shows(photos, encoded):
    data, first = (photos, [LARGE]) if encoded else (source(10, (320, 320, 3)), [])
    pipeline = jd.Pipeline(data, batch_size=4, epochs=9, host=[*first, ops.pad_crop(40)])
    kept, addresses = {}, []
    for step, batch in enumerate(pipeline.as_numpy()):
        addresses.append(batch["image"].ctypes.data)
        if step % 2:
            batch["image"][:] = 255
        else:
            kept[step] = batch
    assert len(set(addresses)) < len(addresses) == 23
    on_device = jd.Pipeline(source(1, (320, 320, 3)), batch_size=1, device=pipeline.host).on_device
    for step, batch in kept.items():
        assert_same(batch, pipeline.batch_at(step))
    for batch in (kept[0], kept[22]):
        row = {"image": data[batch["_index"][1]]["image"], "_key": batch["_key"][1]}
        np.testing.assert_array_equal(batch["image"][1], on_device(row)["image"])
    assert kept[22]["_mask"].sum() == 2 and not kept[22]["image"][2:].any()


@pytest.mark.parametrize(
    "optimization, delivered",
    [({}, 4), ({"apply_default_optimizations": False}, 4), ({"map_and_batch_fusion": False}, 2)],
)
def test_a_batch_with_a_failed_image_is_never_delivered(photos, tmp_path, optimization, delivered):
    import tensorflow as tf

    large = [ops.resize(512)]  # Each row is then a piece of its own.
    options = tf.data.Options()
    for name, value in optimization.items():
        setattr(options.experimental_optimization, name, value)
    pipeline = jd.Pipeline(photos, batch_size=2, shuffle=False, epochs=1, host=large)
    expected = [pipeline.batch_at(step) for step in (0, 1, 3, 4)[:delivered]]
    os.remove(tmp_path / "c/4.jpg")
    dataset = pipeline.as_dataset().with_options(options).ignore_errors()
    for pair in itertools.zip_longest(dataset, expected):
        assert_same(*pair)


@pytest.mark.programs
def test_spare_memory_goes_back_when_the_last_stream_ends():
    program = """if True:
        import time, psutil, numpy as np, jaxdata as jd
        data = jd.from_arrays(image=np.ones((9, 512, 512, 1), np.uint8))
        for batch_size in (2, 256):
            with jd.Pipeline(data, batch_size=batch_size).as_numpy() as stream:
                [next(stream) for _ in range(4)]
            time.sleep(0.3)
            print(psutil.Process().memory_info().rss >> 20)
    """
    small, large = map(int, python("-c", program).stdout.split())
    assert large - small < 128  # Four spare batches would be 256 MiB.


@pytest.mark.programs
def test_streams_run_when_tensorflow_is_told_to_be_deterministic(photos, tmp_path):
    program = """if True:
        import sys, numpy as np, tensorflow as tf, jaxdata as jd
        tf.config.experimental.enable_op_determinism()
        pipeline = jd.Pipeline(jd.load(sys.argv[1]), batch_size=4, host=[jd.ops.resize(8)])
        np.savez(sys.argv[1] + "/batch.npz", **next(pipeline.as_numpy(start=3)))
    """
    python("-c", program, tmp_path)
    here = jd.Pipeline(photos, batch_size=4, host=[ops.resize(8)])
    assert_same(dict(np.load(tmp_path / "batch.npz")), here.batch_at(3))
