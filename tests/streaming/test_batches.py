"""Streamed data gives the batches of the same data on the local disk."""

import itertools
import pickle
import time

import numpy as np
import pytest
from servers import npz
from streaming_support import CROP, ROOMY, assert_same_batches, batches, photos
from support import ROOT, arrays, assert_rows, assert_same, varied

import jaxdata as jd
from jaxdata import ops
from jaxdata.errors import DataError
from jaxdata.writing.packing import pack

LANES = jd.BlockShuffle(block=4, window=4, lanes=4)


@pytest.mark.parametrize("shuffle", [True, LANES])
@pytest.mark.parametrize("quality", [None, 90])
def test_a_pack_on_a_web_server(web, tmp_path, shuffle, quality):
    pack(photos(tmp_path / "photos", 45), tmp_path / "pack", max_side=None, quality=quality)
    remote = jd.load(web.put_folder("pack", tmp_path / "pack"), cache_bytes=20_000)
    local = jd.load(tmp_path / "pack")
    options = {"shuffle": shuffle, "host": CROP, "epochs": 2}
    expected, _ = batches(local, **options)
    assert_same_batches(batches(remote, **options)[0], expected)
    # A state of the local data resumes on the remote data.
    state = jd.Pipeline(local, batch_size=8, seed=3, **options).state_at(7)
    assert_same_batches(batches(remote, stream={"start": state}, **options)[0], expected[7:])
    assert repr(remote).startswith(f"Source({web.url}/pack: 45 rows")


@pytest.mark.programs
def test_fetching_runs_ahead_across_the_shapes_of_a_mix_by_step(web, tmp_path):
    pack(photos(tmp_path / "photos", 90), tmp_path / "pack", max_side=None, quality=None)
    remote = jd.load(web.put_folder("pack", tmp_path / "pack"), cache_bytes=ROOMY)
    local = jd.load(tmp_path / "pack")
    sizes = [ops.only(n, ops.random_resized_crop((8 + n, 12 - n))) for n in range(3)]

    def by_step(*sources):
        buckets = [data.subset(slice(n, None, 3)) for n, data in enumerate(sources)]
        data = jd.mix(buckets, [1, 2, 1], rounding="step")
        return jd.Pipeline(data, batch_size=4, epochs=1, host=sizes)

    with by_step(local, local, local).as_numpy() as stream:
        expected = list(stream)
    pipeline = by_step(remote, local, remote)
    rows = np.concatenate([3 * x["_index"] + x["_source"] for x in expected[:20]])
    files = [tmp_path / "photos" / f"{row}.jpg" for row in rows if row >= 0 and row % 3 != 1]
    with pipeline.as_numpy() as stream:
        found, deadline = list(itertools.islice(stream, 6)), time.monotonic() + 60
        while stream.stats()["fetched_bytes"] < sum(file.stat().st_size for file in files):
            assert time.monotonic() < deadline, "The rows of later steps were not fetched."
            time.sleep(0.01)
        assert_same_batches([*found, *stream], expected)
    assert_same(pipeline.batch_at(23), expected[23])
    assert_same(list(pipeline.as_dataset(start=22))[1], expected[23])


def test_a_pack_on_s3_reaches_the_devices_and_a_dataset(s3, tmp_path):
    local = photos(tmp_path / "photos", 20)
    jd.save(local, f"{s3.url}/pack", storage_options=s3.options)
    remote = jd.load(f"{s3.url}/pack", storage_options=s3.options, cache_bytes=ROOMY)
    pipeline, expected = (jd.Pipeline(x, batch_size=8, host=CROP) for x in (remote, local))
    with pipeline.for_jit(start=2) as stream:
        assert_same(next(stream), expected.batch_at(2))
    assert_same(next(pipeline.as_dataset(start=3).as_numpy_iterator()), expected.batch_at(3))
    assert_same(pickle.loads(pickle.dumps(pipeline)).batch_at(10**6), expected.batch_at(10**6))
    assert_rows(remote[[3, 1, 3]]["image"], local[[3, 1, 3]]["image"])
    assert len(remote[:0]["image"]) == 0


def test_every_kind_of_field_streams_from_the_parts_of_a_writer(s3, tmp_path):
    for part in range(3):
        fields = arrays(10, (16, 16, 3), part) | varied(10)
        fields |= {"long": ["é" * 200 * (n % 3) for n in range(10)]}
        fields |= {"points": [np.full((40 * (n % 4), 2), n + part, np.float32) for n in range(10)]}
        with jd.writer(tmp_path / "set", part=part) as out:
            out.append(**fields)
    s3.put_folder("set", tmp_path / "set")
    remote = jd.load(f"{s3.url}/set", storage_options=s3.options, cache_bytes=ROOMY)
    options = {"host": [ops.pad_to("points", 120), ops.flip()], "epochs": 2, "aligned": []}
    found, stats = batches(remote, **options)
    assert_same_batches(found, batches(jd.load(tmp_path / "set"), **options)[0])
    # The images, the long texts and the points are fetched by range, and each only once.
    assert stats["fetched_bytes"] <= 3 * (10 * 768 + 9 * 400 + 13 * 320) * 1.07


def test_remote_npz_parts_mix_with_local_data(web, tmp_path):
    for part in range(3):
        data = npz(arrays(12, (16, 16), part) | {"latent": np.full((12, 80), part, np.float32)})
        web.files[f"/part-{part}.npz"] = data
        (tmp_path / f"part-{part}.npz").write_bytes(data)
    real = jd.from_arrays(**arrays(9, (16, 16, 1), 7), latent=np.ones((9, 80), np.float32))
    remote = jd.load(f"{web.url}/part-{{0..2}}.npz", cache_bytes=4096)

    def with_row(rng, example):
        return example | {"row": example["_index"]}

    def mixed(extra):
        data = jd.mix([jd.concat([real, extra.subset(slice(3, 30, 2))]), extra], [1, 3])
        return batches(data, 12, repeat=[1, 2], host=[ops.pad_crop(2), ops.numpy(with_row)])[0]

    local = jd.load(tmp_path / "part-*.npz")
    assert_same_batches(mixed(remote), mixed(local))
    other = jd.load(f"{web.url}/part-1.npz", cache_bytes=4096)
    absent = jd.Pipeline(jd.mix([remote, other], [1, 0]), batch_size=8)
    assert_same(
        absent.batch_at(3), jd.Pipeline(jd.mix([local, local], [1, 0]), batch_size=8).batch_at(3)
    )
    resident = jd.Pipeline(remote, batch_size=8).resident()
    assert_same(resident.batch_at(5), jd.Pipeline(local, batch_size=8).batch_at(5))


def test_npy_parts_and_their_labels(s3, tmp_path):
    data = arrays(30, (8, 8, 3))
    for part in range(3):
        np.save(tmp_path / f"x-{part}.npy", data["image"][10 * part :][:10])
    np.save(tmp_path / "labels.npy", data["label"].astype(np.int64))
    s3.put_folder("set", tmp_path)
    for spec in ("set", "set/*.npy"):
        remote = jd.load(f"{s3.url}/{spec}", storage_options=s3.options, cache_bytes=2000)
        assert_same(remote[:], data)


def test_the_stores_of_earlier_versions_stream(web):
    stores = sorted(path.parent for path in (ROOT / "tests/stored").rglob("jaxdata.json"))
    sources = [path for path in stores if '"source"' in (path / "jaxdata.json").read_text()]
    assert any('"_bytes"' in (path / "jaxdata.json").read_text() for path in sources)
    for number, path in enumerate(sources):
        url = web.put_folder(number, path)
        if (path / "jaxdata.parts/jaxdata.flushes").exists():
            with pytest.raises(DataError, match="in parts, which a web server cannot list"):
                jd.load(url, cache_bytes=ROOMY)
        elif not (path / "jaxdata.parts").exists():
            assert_same_batches([jd.load(url, cache_bytes=ROOMY)[:]], [jd.load(path)[:]])


def test_a_streamed_source_is_saved_and_packed(web, tmp_path):
    local = photos(tmp_path / "photos", 12)
    jd.save(local, tmp_path / "first")
    remote = jd.load(web.put_folder("first", tmp_path / "first"), cache_bytes=4000)
    for name, source in {"local": local, "remote": remote}.items():
        jd.save(source, tmp_path / name)
        pack(source, tmp_path / f"{name}-pack", max_side=64, quality=80)
    for end in ("", "-pack"):
        found, expected = (jd.load(tmp_path / f"{name}{end}")[:] for name in ("remote", "local"))
        assert_same_batches([found], [expected])


def test_arrays_that_need_converting_are_refused_with_the_fix(web):
    image = arrays(4, (16, 16, 3))["image"]
    web.files["/wide.npz"] = npz({"image": image.astype(np.int64), "label": np.arange(4)})
    web.files["/planar.npz"] = npz({"image": image.transpose(0, 3, 1, 2).copy(), "label": [0] * 4})
    with pytest.raises(
        DataError, match=f"{web.url}/wide.npz: field 'image' has dtype int64.*uint8"
    ):
        jd.load(f"{web.url}/wide.npz", cache_bytes=ROOMY)
    with pytest.raises(DataError, match="cannot be reordered.*without cache_bytes"):
        jd.load(f"{web.url}/planar.npz", layout="NCHW", cache_bytes=ROOMY)


def test_other_formats_are_downloaded_only_if_they_fit(s3, tmp_path):
    (tmp_path / "set").mkdir()
    local = photos(tmp_path / "set/cat", 4)
    photos(tmp_path / "set/dog", 2)
    s3.put_folder("set", tmp_path / "set")
    with pytest.raises(DataError, match="cannot be read by range.*cache_bytes=1,000.*jaxdata pack"):
        jd.load(f"{s3.url}/set", storage_options=s3.options, cache_bytes=1000)
    assert s3.fetched() == []
    remote = jd.load(f"{s3.url}/set", storage_options=s3.options, cache_bytes=ROOMY)
    assert_rows(remote[:4]["image"], local["image"])


def test_local_data_ignores_the_limit(tmp_path):
    np.savez(tmp_path / "a.npz", **arrays(5))
    assert_same(jd.load(tmp_path / "a.npz", cache_bytes=1)[:], arrays(5))
    with pytest.raises(TypeError, match="cache_bytes must be a whole number, found '5GB'"):
        jd.load(tmp_path / "a.npz", cache_bytes="5GB")


@pytest.mark.parametrize("shuffle", [True, LANES])
def test_groups_fetch_only_the_rows_that_they_draw(web, tmp_path, shuffle):
    captions = [f"caption {n // 8} " * 30 for n in range(160)]
    jd.save(jd.from_arrays(**arrays(160, (64, 64, 3)), caption=captions), tmp_path / "set")
    remote = jd.load(web.put_folder("set", tmp_path / "set"), cache_bytes=ROOMY)
    local, remote = (
        x.grouped("caption", take=2).select("image") for x in (jd.load(tmp_path / "set"), remote)
    )
    found, stats = batches(remote, shuffle=shuffle, epochs=1)
    assert_same_batches(found, batches(local, shuffle=shuffle, epochs=1)[0])
    assert 40 <= stats["fetched_bytes"] / (64 * 64 * 3) < 160
