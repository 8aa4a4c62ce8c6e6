import os

import jax
import numpy as np
import pytest
from image_support import assert_images, crop_errors, picture, pillow, write
from PIL import Image
from support import assert_same, needs_tensorflow

import jaxdata as jd
from jaxdata import ops
from jaxdata.codecs import images
from jaxdata.codecs.tiles import encode_tiles
from jaxdata.writing.packing import pack

pytestmark = needs_tensorflow


def image_files(folder):
    return sorted(path for path in folder.rglob("*") if path.suffix.lower() in images.SUFFIXES)


@pytest.fixture
def folder(tmp_path):
    for seed in range(10):
        write(
            tmp_path / "data" / f"c{seed % 2}" / f"{seed}.jpg", seed, "PNG" if seed == 3 else "JPEG"
        )
    return tmp_path / "data"


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_crops_of_real_jpegs_agree_with_pillow(photo_files, interpolation):
    originals = [pillow(file) for file in photo_files]
    errors = crop_errors(jd.from_files(photo_files), originals, 224, interpolation)
    assert errors.mean() < 0.1 and (errors > 2).mean() < 1e-3
    # Pillow 13 filters tall boxes rows first, so bicubic overshoot is clipped at another point.
    assert interpolation == "bicubic" or errors.max() <= 2


@pytest.mark.filterwarnings("ignore:.*EXIF")
def test_every_odd_image_gives_the_right_pixels(real_data):
    files, source = image_files(real_data / "odd_images"), jd.load(real_data / "odd_images")
    assert len(files) == 76
    assert_images(source, files)
    assert crop_errors(source, [pillow(file) for file in files], repeat=4).max() <= 2
    grey16 = source[files.index(real_data / "odd_images/pngsuite/basn0g16.png")]["image"]
    assert 100 < grey16.mean() < 160


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_orientation_is_applied(tmp_path, kind):
    files = []
    for code in range(10):
        exif = Image.Exif()
        exif[0x0112] = code
        files.append(write(tmp_path / f"{code}.jpg", code, kind, exif=exif))
    assert_images(jd.load(tmp_path), files)
    assert crop_errors(jd.load(tmp_path), [pillow(file) for file in files], repeat=3).max() <= 2


@pytest.mark.programs
def test_tiled_decoding_equals_whole_decoding(tmp_path):
    for seed, size in enumerate([(1, 1), (16, 32), (17, 33), (200, 31), (5, 300), (333, 500)]):
        Image.fromarray(picture(*size, seed)).save(tmp_path / f"{seed}.png")
    pack(jd.load(tmp_path), tmp_path / "pack", max_side=None, quality=90)
    packed = jd.load(tmp_path / "pack")
    for row in range(6):
        host = [ops.random_resized_crop(24, scale=(0.01, 1), interpolation="random"), ops.flip()]
        whole = jd.from_arrays(image=packed[row]["image"][None])
        tiled, plain = (
            next(jd.Pipeline(s, batch_size=64, host=host).as_numpy())
            for s in (packed.subset([row]), whole)
        )
        assert_same(tiled, plain)


@pytest.mark.parametrize("width", [2, 6, 104])
def test_the_last_column_of_a_tiled_image_equals_whole_decoding(tmp_path, width):
    noise = np.random.default_rng(0).integers(0, 256, (20, width, 3), np.uint8)
    Image.fromarray(noise).save(tmp_path / "a.png")
    Image.fromarray(picture(200, 200)).save(tmp_path / "b.png")
    pack(jd.load(tmp_path), tmp_path / "pack", max_side=None, quality=90)
    packed = jd.load(tmp_path / "pack")
    pipeline = jd.Pipeline(packed, batch_size=1, shuffle=False, host=[ops.resize((20, width))])
    np.testing.assert_array_equal(pipeline.batch_at(0)["image"][0], packed[0]["image"])


@pytest.mark.programs
def test_encoded_images_mix_resume_and_shard_like_any_others(folder):
    generated = jd.from_arrays(image=[picture(20, 20, s) for s in range(5)], label=[1] * 5)
    host = [ops.random_resized_crop(16), ops.pad_crop(2), ops.flip()]
    pipeline = jd.Pipeline(
        jd.mix([jd.load(folder), generated], [1, 1]), batch_size=8, repeat=(2, 1), host=host
    )
    with pipeline.as_numpy(start=10**9, process_index=1, process_count=2) as stream:
        for step in (10**9, 10**9 + 1):
            assert_same(next(stream), {k: x[4:] for k, x in pipeline.batch_at(step).items()})
    batch = pipeline.batch_at(0)
    rows = batch["_source"] == 1
    on_device = jd.Pipeline(generated, batch_size=4, device=host).on_device
    expected = on_device(
        {"image": generated[batch["_index"][rows]]["image"], "_key": batch["_key"][rows]}
    )
    np.testing.assert_array_equal(batch["image"][rows], expected["image"])


def test_evaluation_is_exact_and_padding_is_black(folder):
    source, op = jd.load(folder), ops.resize_center_crop(16)
    batches = list(jd.Pipeline(source, batch_size=4, shuffle=False, epochs=1, host=[op]).for_jit())
    got = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
    assert got["_index"].tolist() == [*range(10), -1, -1] and not got["image"][10:].any()
    alone = jd.Pipeline(jd.from_arrays(image=source[9]["image"][None]), batch_size=1, host=[op])
    np.testing.assert_array_equal(got["image"][9], alone.batch_at(0)["image"][0])


@pytest.mark.parametrize(
    "change", [os.remove, lambda path: os.truncate(path, 900), lambda path: write(path, 30)]
)
def test_a_file_that_changes_under_a_stream_is_named(folder, change):
    pipeline = jd.Pipeline(jd.load(folder), batch_size=2, shuffle=False, host=[ops.resize(8)])
    change(folder / "c0/4.jpg")
    stream = pipeline.for_jit(jax.devices()[0])
    assert next(stream)["_index"].tolist() == [0, 1]
    for read in (lambda: next(stream), lambda: pipeline.batch_at(1)):
        with pytest.raises(jd.DataError, match=r"c0/4\.jpg is not as it was listed"):
            read()
    assert stream.state()["step"] == 1


def test_images_of_any_size_need_a_resize_on_the_host(folder):
    with pytest.raises(ValueError, match="first host op must fix"):
        jd.Pipeline(jd.load(folder), batch_size=4, host=[ops.flip()], device=[ops.resize(8)])
    with pytest.raises(ValueError, match="Use a stream"):
        jd.Pipeline(jd.load(folder), batch_size=4, host=[ops.resize(8)]).resident()


def test_the_graph_has_no_python_in_it(folder):
    import tensorflow as tf

    blocks = jd.BlockShuffle(block=2, window=2)
    pipeline = jd.Pipeline(
        jd.load(folder), batch_size=4, shuffle=blocks, host=[ops.resize(8), ops.flip()]
    )
    dataset = pipeline.as_dataset()
    assert_same(next(iter(dataset)), pipeline.batch_at(0))
    serialized = tf.raw_ops.DatasetToGraphV2(
        input_dataset=tf.data.experimental.to_variant(dataset), external_state_policy=1
    )
    graph = tf.compat.v1.GraphDef.FromString(serialized.numpy())
    names = {node.op for function in graph.library.function for node in function.node_def}
    assert {"JaxdataOpen", "JaxdataGather"} <= names and not any("PyFunc" in name for name in names)


def test_pure_noise_can_be_packed():
    noise = 255 * np.random.default_rng(0).integers(0, 2, (600, 600, 3), np.uint8)
    record, jpeg, _ = encode_tiles(noise, None, 94)
    assert len(jpeg) > 600 * 608 and pillow(jpeg).shape == (600, 608, 3) and record.width == 600
