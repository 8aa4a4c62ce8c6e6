"""With check="headers", damage is found when a row is first used, whatever the crop."""

import io
import json
import pickle
import tarfile
import zipfile

import numpy as np
import pytest
from image_support import assert_images, encode, picture, pillow
from PIL import Image, PngImagePlugin
from support import assert_same, needs_tensorflow

import jaxdata as jd
from jaxdata import ops
from jaxdata.cli.main import main

SOUND = [encode(picture(200, 48, n), "PNG" if n == 5 else "JPEG") for n in range(8)]
# A decoder has nothing against stray bytes before the end marker but a warning.
SOUND[2] = SOUND[2][:-2] + bytes(8) + SOUND[2][-2:]
DAMAGED = [0, 5]
# Only the last lines are lost, and a centre crop does not reach those.
FILES = [data[:-100] if n in DAMAGED else data for n, data in enumerate(SOUND)]
LENIENT = {"check": "headers", "skip_damaged": True}


def folder(path, files=FILES):
    (path / "a").mkdir(parents=True)
    for n, data in enumerate(files):
        (path / f"a/{n}.jpg").write_bytes(data)
    return path


def tar(path):
    with tarfile.open(path := path / "a.tar", "w") as out:
        for n, image in enumerate(FILES):
            for name, data in ((f"{n}.jpg", image), (f"{n}.cls", b"0")):
                (info := tarfile.TarInfo(name)).size = len(data)
                out.addfile(info, io.BytesIO(data))
    return path


def stylegan(path):
    with zipfile.ZipFile(path := path / "a.zip", "w") as out:
        out.writestr("dataset.json", json.dumps({"labels": None}))
        for n, image in enumerate(FILES):
            out.writestr(f"{n}.jpg", image)
    return path


def parquet(path):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    table = pa.table({"image": [{"bytes": data} for data in FILES], "label": [0] * 8})
    pq.write_table(table, path / "a.parquet")
    return path / "a.parquet"


def pipeline(data, **options):
    options = {"batch_size": 4, "host": [ops.resize_center_crop(16)]} | options
    return jd.Pipeline(data, **options)


@pytest.mark.parametrize(
    "write, name",
    [(folder, "a/5.jpg"), (tar, "a.tar: 5.jpg"), (stylegan, "'5.jpg'"), (parquet, "row 5")],
)
def test_a_load_does_not_decode_and_a_read_names_the_damage(tmp_path, write, name):
    source = jd.load(spec := write(tmp_path), check="headers")
    assert source.sizes.tolist() == [[200, 48]] * 8
    assert_images(source.subset([1, 2, 3]), SOUND[1:4])
    with pytest.raises(jd.DataError, match=f"{name}.* damaged.*skip_damaged"):
        pickle.loads(pickle.dumps(source))[5]
    with pytest.raises(jd.DataError, match="damaged"):
        jd.load(spec)
    with pytest.raises(jd.DataError, match=f'{name}.* can mask a row.*check="full" and skip_dam'):
        jd.load(spec, **LENIENT)[5]
    assert len(jd.load(spec, check="full", skip_damaged=True)[:]["image"]) == 6


def test_from_files_masks_rows_or_leaves_them_out(tmp_path):
    paths = sorted(folder(tmp_path, [*FILES, b"no header"]).glob("a/*"))
    for options, rows in ((LENIENT, range(8)), ({"skip_damaged": True}, [1, 2, 3, 4, 6, 7])):
        source = pickle.loads(pickle.dumps(jd.from_files(paths, n=np.arange(9), **options)))
        assert source["n"].tolist() == list(rows)
        np.testing.assert_array_equal(source[-1]["image"], pillow(SOUND[7]))
    with pytest.raises(jd.DataError, match=r"8\.jpg is cut off"):
        jd.from_files(paths, check="headers")


def test_every_format_takes_the_option_and_checks_it(tmp_path):
    assert len(jd.load("sample", "test", check="headers")) == 1000
    for spec in ("sample", folder(tmp_path)):
        with pytest.raises(ValueError, match="check must be one of 'full', 'headers'; found 'no'"):
            jd.load(spec, check="no")


def test_an_orientation_after_the_pixels_of_a_png_counts(tmp_path):
    exif, late = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    PngImagePlugin.putchunk(late, b"eXIf", exif.tobytes()[6:])
    files = [
        SOUND[5][:-12] + late.getvalue() + SOUND[5][-12:],
        encode(picture(200, 48), "PNG", exif=exif),
    ]
    source = jd.load(folder(tmp_path, files), check="headers")
    assert source.sizes.tolist() == [[48, 200]] * 2
    assert_images(source, files)


@needs_tensorflow
def test_damage_stops_the_stream_at_its_step_even_outside_the_crop(tmp_path):
    source = jd.load(folder(tmp_path), check="headers").subset([1, 2, 3, 4, 6, 7, 1, 0])
    data = pipeline(source, shuffle=False)
    with data.as_numpy() as stream:
        assert next(stream)["_mask"].all()
        with pytest.raises(jd.DataError, match=r"a/0\.jpg is cut off"):
            next(stream)
    dataset = data.as_dataset().as_numpy_iterator()
    assert next(dataset)["_mask"].all()
    with pytest.raises(Exception, match=r"a/0\.jpg is cut off"):
        next(dataset)


@needs_tensorflow
def test_damaged_rows_are_masked_and_counted_and_the_others_are_as_ever(tmp_path):
    options = {"host": [ops.random_resized_crop(16), ops.flip()], "batch_size": 12, "epochs": 4}
    numbers = np.arange(1, 9)
    lenient = jd.load(folder(tmp_path / "bad"), **LENIENT).with_fields(n=numbers)
    data = pipeline(lenient, **options)
    sound = pipeline(jd.load(folder(tmp_path / "good", SOUND)).with_fields(n=numbers), **options)
    with data.as_numpy() as stream:
        batches = list(stream)
    assert stream.stats()["damaged_rows"] == 8 and not batches[-1]["_mask"][-4:].any()
    for step, batch in enumerate(batches):
        expected = sound.batch_at(step)
        for name in ("image", "n", "_mask"):
            expected[name][np.isin(expected["_index"], DAMAGED)] = 0
        assert_same(batch, expected)
        assert_same(data.batch_at(step), expected)
    first = np.isin(batches[0]["_index"], DAMAGED).sum()
    for stream in (data.for_jit(), jd.prefetch(data.as_numpy())):
        with stream:
            assert_same(next(stream), batches[0])
            assert stream.stats()["damaged_rows"] == first > 0


@needs_tensorflow
def test_a_stream_ends_after_a_partial_stack(tmp_path):
    data = pipeline(jd.load(folder(tmp_path), **LENIENT), batch_size=8, epochs=3)
    with data.for_jit(stack=2) as stream:
        assert [np.sum(batch["_mask"]) for batch in stream] == [12, 6]
    assert stream.stats()["damaged_rows"] == 6


@needs_tensorflow
def test_functions_see_no_damaged_row_and_a_batch_may_have_no_other(tmp_path):
    source = jd.load(folder(tmp_path), **LENIENT).subset([0, 5, 0, 1])
    corner = ops.numpy(lambda rng, example: {"image": example["image"][:2, :2] | 1})
    with pipeline(
        source, batch_size=2, shuffle=False, epochs=1, host=[corner]
    ).as_numpy() as stream:
        images = np.concatenate([batch["image"] for batch in stream])
    assert not images[:3].any() and stream.stats()["damaged_rows"] == 3
    np.testing.assert_array_equal(images[3], pillow(SOUND[1])[:2, :2] | 1)


@needs_tensorflow
def test_a_file_that_changes_is_an_error_and_never_a_masked_row(tmp_path):
    source = jd.load(folder(tmp_path), **LENIENT)
    (tmp_path / "a/1.jpg").unlink()
    with pytest.raises(jd.DataError, match=r"1\.jpg is not as it was listed"):
        pipeline(source, shuffle=False).batch_at(0)


def test_no_damaged_image_is_saved_or_packed(tmp_path):
    data, out = folder(tmp_path / "data"), tmp_path / "out"
    with pytest.raises(jd.DataError, match=r'0\.jpg is cut off.*check="full"'):
        jd.save(jd.load(data, **LENIENT), out)
    jd.save(jd.load(data, **LENIENT).subset([1, 2]), out)
    command = ["pack", f"--data={data}", f"--out={out}", "--quality=90"]
    for more in ([], ["--skip_damaged", '--options={"check": "headers"}']):
        with pytest.raises(SystemExit, match=r"0\.jpg is cut off"):
            main(command + more)
    with pytest.raises(SystemExit, match=r"0\.jpg is cut off"):
        main(["verify", f"--data={data}", '--options={"check": "headers"}'])
    assert_images(jd.load(out), SOUND[1:3])
    main([*command, "--skip_damaged"])
    assert len(jd.load(out)) == 6
