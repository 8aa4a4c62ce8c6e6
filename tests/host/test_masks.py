"""Masks and boxes on the host: decoding class ids, and agreement with JAX."""

import numpy as np
import pytest
from annotation_support import expected, random_boxes, run
from image_support import any_png, picture
from PIL import Image
from support import assert_same, needs_tensorflow

import jaxdata as jd
from jaxdata import ops
from jaxdata.codecs.records import PNG, Record
from jaxdata.data.columns import Dense
from jaxdata.data.encoded import Encoded
from jaxdata.data.source import make_source

pytestmark = needs_tensorflow


def png(ids, depth, palette=False, interlaced=False):
    return any_png(ids[..., None], depth, 3 * palette, interlaced)


def regions(random, size, depth):
    """Flat areas, as real masks have, with a few stray pixels."""
    coarse = random.integers(0, 1 << depth, (3, 3))
    ids = coarse[np.ix_(*(np.arange(n) * 3 // n for n in size))]
    return np.where(random.random(size) < 0.02, random.integers(0, 1 << depth, size), ids)


@pytest.mark.parametrize("wide", [False, True])
def test_every_kind_of_png_keeps_its_ids_under_every_rotation(tmp_path, wide):
    random, paths, upright = np.random.default_rng(0), ([], []), []
    kinds = [
        (1, True),
        (2, True),
        (4, True),
        (8, True),
        (4, False),
        (8, False),
        (8 + 8 * wide, False),
    ]
    for row in range(56):
        (depth, palette), code = kinds[row % 7], 1 + row % 8
        size = (1, 2) if row % 19 == 3 else tuple(random.integers(3, 130, 2))
        ids = regions(random, size, depth)
        exif = Image.Exif()
        exif[0x0112] = code
        for files, end in zip(paths, ("jpg", "png"), strict=True):
            files.append(tmp_path / f"{row}.{end}")
        Image.new("RGB", size[::-1]).save(paths[0][-1], exif=exif)
        paths[1][-1].write_bytes(png(ids, depth, palette, interlaced=row % 3 == 0))
        ids = ids * (17 if (depth, palette) == (4, False) else 1)
        flips = [(), (1,), (0, 1), (0,)][(code - 1) % 4]
        upright.append(np.flip(ids.T if code > 4 else ids, flips))
    listed = [ops.scale_jitter((40, 56), scale=(0.5, 3))]
    data = jd.from_files(paths[0], masks=paths[1])
    batch = run("host", data, listed, masks={"mask": 9}, batch_size=57, epochs=1)
    assert batch["mask"].dtype == (np.uint16 if wide else np.uint8)
    assert set(np.unique(batch["mask"][56])) <= {0, 9}
    for ids, key, found in zip(upright, batch["_key"], batch["mask"], strict=False):
        np.testing.assert_array_equal(found, expected(listed, 0, key, ids, 9, np.zeros((0, 4)))[0])


def annotated(size, seed, rows=4):
    random = np.random.default_rng(seed)
    return jd.from_arrays(
        image=np.stack([picture(*size, seed + row) for row in range(rows)]),
        mask=random.integers(-9, 2**20, (rows, *size, 1), np.int32),
        boxes=random_boxes(random, rows, 3),
    )


@pytest.mark.programs
def test_the_host_gives_the_bits_of_jax_and_batch_at_gives_the_streams():
    data = jd.mix([annotated((30, 44), 0), annotated((30, 44), 1)], [1, 1])
    policy = ops.rand_augment("rand-n2-p1-tbigvision", interpolation="nearest")
    listed = [ops.pad_crop(3), ops.resize_pad(36), ops.only(1, ops.flip(), policy)]
    options = {"masks": {"mask": -1}, "boxes": ["boxes"], "batch_size": 8, "shuffle": False}
    host, device = (run(place, data, listed, **options) for place in ("host", "device"))
    assert_same(jd.Pipeline(data, host=listed, **options).batch_at(0), host)
    np.testing.assert_allclose(host.pop("boxes"), device.pop("boxes"), atol=1e-5)
    del host["image"], device["image"]
    assert_same(host, device)


def test_arrays_of_two_sizes_follow_their_own_resize_and_tell_their_size():
    sizes = (20, 30), (44, 25)
    sources = [annotated(size, 0) for size in sizes]
    options = {"masks": {"mask": 255}, "boxes": ["boxes"], "batch_size": 8}
    batch = run("host", jd.mix(sources, [1, 1]), [ops.resize_pad(32)], **options)
    for slot, (place, row) in enumerate(zip(batch["_source"], batch["_index"], strict=True)):
        given, key = sources[place][row], batch["_key"][slot]
        mask, boxes = expected(
            [ops.resize_pad(32)], 0, key, given["mask"][..., 0], 255, given["boxes"]
        )
        np.testing.assert_array_equal(batch["mask"][slot, ..., 0], mask)
        np.testing.assert_allclose(batch["boxes"][slot], boxes, atol=1e-5)
        assert tuple(batch["original_size"][slot]) == sizes[place]


def encoded(data, size):
    """One mask without a checksum, so that any bytes reach the decoder."""
    index = Dense.of("index", np.array([Record(0, len(data), *size, PNG)], np.int64))
    return Encoded("masks", "mask16", index, Dense.of("blob", np.frombuffer(data, np.uint8).copy()))


def test_encoded_masks_follow_images_that_are_arrays():
    ids = regions(np.random.default_rng(0), (9, 40), 16)
    fields = {"image": np.zeros((1, 9, 40, 1), np.uint8), "mask": encoded(png(ids, 16), (9, 40))}
    flip = [ops.flip(probability=1)]
    pipeline = jd.Pipeline(make_source("one", fields), batch_size=1, masks=["mask"], host=flip)
    np.testing.assert_array_equal(pipeline.batch_at(0)["mask"][0], ids[:, ::-1])


@pytest.mark.parametrize(("depth", "interlaced"), [(8, False), (16, False), (2, True)])
def test_a_damaged_mask_raises_or_decodes_and_never_crashes(depth, interlaced):
    from jaxdata.host.graph.memory import AddressTables
    from jaxdata.host.runtime import kernels, tf

    random, failures = np.random.default_rng(depth), 0
    sound = png(regions(random, (21, 37), depth), depth, depth == 2, interlaced)
    for trial in range(100):
        data = bytearray(sound[: random.integers(1, len(sound))] if trial % 4 == 0 else sound)
        data[random.integers(len(data) if trial % 2 else min(len(data), 45))] ^= 1 << trial % 8
        tables = AddressTables([make_source("one", {"mask": encoded(data, (21, 37))})], ["mask"])
        table = tf.raw_ops.ReadVariableOp(resource=tables.handles["mask"], dtype=tf.int64)
        how, sizes = [0, 21, 21, 0, 0, 37, 37, 0, 0], np.uint32([21, 37])
        try:
            kernels.jaxdata_read_masks(table, [0], [0], sizes, how, sizes.tolist(), np.uint16(0))
        except tf.errors.InvalidArgumentError as error:
            assert "a PNG is damaged" in error.message
            failures += 1
    assert failures > 40


def test_views_refuse_masks_and_boxes_by_name():
    views = ops.views(a=(2, [ops.flip()]))
    with pytest.raises(ValueError, match=r"views\(.*'mask' and 'boxes' cannot follow"):
        jd.Pipeline(
            annotated((8, 8), 0), batch_size=2, masks=["mask"], boxes=["boxes"], host=[views]
        )
