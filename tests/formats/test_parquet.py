"""Parquet and Arrow in place and streamed, against the same images in a folder."""

import io
import os
import pickle
import struct
import types

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from servers import moto, no_pauses, s3, web
from streaming_support import CROP, ROOMY, assert_same_batches, batches, disk_use
from support import assert_rows

import jaxdata as jd
from jaxdata.cli.main import main
from jaxdata.codecs import glance, images
from jaxdata.data import fingerprints
from jaxdata.formats.parquet import pages

__all__ = ["moto", "no_pauses", "s3", "web"]
NAMES = ["heron", "otter", "vole"]
LANES = jd.BlockShuffle(block=8, window=4, lanes=2)


def noise(row, height=None, width=150, channels=3):
    shape = (height or 130 + row % 7, width, channels)
    return np.random.default_rng(row).integers(0, 256, shape, np.uint8).squeeze()


def encoded(pixels, kind="JPEG", mode=None, orientation=None, **options):
    image = Image.fromarray(pixels)
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    image.convert(mode or image.mode).save(out := io.BytesIO(), kind, **options)
    return out.getvalue()


JPEGS = [encoded(noise(row), quality=90) for row in range(48)]
ODD = [
    encoded(noise(1), mode="CMYK"),
    encoded(noise(2, channels=4), "PNG"),
    encoded(noise(3, channels=1).astype(np.uint16) * 257, "PNG"),
    encoded(noise(4), orientation=6),
    encoded(noise(5), progressive=True),
    encoded(noise(6, channels=1)),
    encoded(noise(7), "WEBP"),
    encoded(noise(8), "PNG"),
    JPEGS[9][:-2] + b"\0\0\0" + JPEGS[9][-2:],  # Junk before the end marker is harmless.
]
PHOTOS = [*ODD, *JPEGS[len(ODD) :]]
LABELS = sorted(row % 3 for row in range(len(PHOTOS)))


def table(files, **more):
    cells = [None if data is None else {"bytes": data, "path": "a.jpg"} for data in files]
    return pa.table({"image": cells, "label": np.arange(len(files)) % 3, **more})


def served(web, path, rows, **options):
    pq.write_table(rows, path, **{"row_group_size": 8, **options})
    web.files[f"/{path.name}"] = path.read_bytes()
    return f"{web.url}/{path.name}"


def decoded(files):
    return [np.asarray(Image.open(io.BytesIO(data)).convert("RGB")) for data in files]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """The photos in class folders, and as Hugging Face's library writes them."""
    os.environ.update(HF_DATASETS_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    datasets, root = pytest.importorskip("datasets"), tmp_path_factory.mktemp("written")
    datasets.disable_progress_bars()
    for row, (data, label) in enumerate(zip(PHOTOS, LABELS, strict=True)):
        (root / "folder" / NAMES[label]).mkdir(parents=True, exist_ok=True)
        (root / "folder" / NAMES[label] / f"{row:02}.jpg").write_bytes(data)
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=NAMES))
    columns = {"image": [{"bytes": data, "path": None} for data in PHOTOS], "label": LABELS}
    rows = datasets.Dataset.from_dict(columns, features)
    for style in ("new", "old"):
        (root / style).mkdir()
    for n in range(2):
        shard, name = rows.shard(2, n), f"train-{n:05}-of-00002.parquet"
        shard.to_parquet(root / "new" / name, batch_size=10)
        # Earlier versions left everything but the row groups to pyarrow's defaults.
        pq.write_table(shard.with_format("arrow")[:], root / "old" / name, row_group_size=10)
    splits = datasets.DatasetDict(train=rows, test=rows.select([47, 20]))
    splits.save_to_disk(root / "saved", num_shards={"train": 2, "test": 1})
    new, old = (pq.read_metadata(root / x / name).row_group(0).column(0) for x in ("new", "old"))
    assert (new.compression, new.has_offset_index) == ("UNCOMPRESSED", True)
    assert (old.compression, old.has_dictionary_page, old.has_offset_index) == ("SNAPPY", 1, 0)
    return root


def remote(web, written, style, **options):
    url = web.put_folder(style, written / style)
    names = (
        "train/data-0000{0..1}-of-00002.arrow"
        if style == "saved"
        else "train-0000{0..1}-of-00002.parquet"
    )
    return jd.load(f"{url}/{names}", cache_bytes=ROOMY, **options)


@pytest.mark.parametrize("style", ["new", "old", "saved"])
def test_files_of_the_real_library_give_the_batches_of_a_folder(web, written, cache_dir, style):
    local = jd.load(written / style)
    # Only the images that have to be converted are copied, as they are for a folder.
    assert disk_use(cache_dir) < 5 * noise(0).nbytes + 20_000 < sum(map(len, PHOTOS)) / 2
    folder, streamed = jd.load(written / "folder"), remote(web, written, style)
    assert local.class_names == streamed.class_names == folder.class_names == tuple(NAMES)
    for shuffle in (True, LANES):
        options = {"host": CROP, "shuffle": shuffle, "epochs": 1}
        expected, _ = batches(folder, **options)
        for source in (local, pickle.loads(pickle.dumps(streamed))):
            assert_same_batches(batches(source, **options)[0], expected)
    np.testing.assert_array_equal(streamed.sizes, folder.sizes)
    assert_rows(streamed[:10]["image"], folder[:10]["image"])


def test_the_pictures_of_a_readme_are_not_taken_for_the_data(tmp_path):
    root = tmp_path / "snapshot"
    for name in ("figures", "examples"):
        (root / name).mkdir(parents=True)
        (root / name / "a.jpg").write_bytes(JPEGS[9])
    pq.write_table(table(JPEGS[:3]), root / "train.parquet")
    assert_rows(jd.load(root)["image"], decoded(JPEGS[:3]))
    for row in range(40):  # Now they are class folders, with an export beside them.
        (root / "figures" / f"{row}.jpg").write_bytes(JPEGS[row])
    assert jd.load(root).class_names == ("examples", "figures")


@pytest.mark.programs
def test_a_folder_of_the_real_library_has_its_splits(written, s3):
    s3.put_folder("saved", written / "saved")
    streamed = {"storage_options": s3.options, "cache_bytes": ROOMY}
    for spec, options in [(written / "saved", {}), (f"{s3.url}/saved", streamed)]:
        test = jd.load(spec, "test", **options)
        assert (test["label"].tolist(), test.class_names) == ([2, 1], tuple(NAMES))
        assert_rows(test["image"], decoded([PHOTOS[47], PHOTOS[20]]))


@pytest.mark.parametrize("is_large", [False, True])
def test_states_resume_between_a_folder_and_unindexed_parquet(web, written, monkeypatch, is_large):
    if is_large:  # Then a remote state covers only a sample of the images.
        monkeypatch.setattr(fingerprints, "_SAMPLED_ROWS", 16)
    sources = [jd.load(written / "folder"), jd.load(written / "old"), remote(web, written, "old")]
    pipelines = [jd.Pipeline(x, batch_size=8, host=CROP) for x in sources]
    states = [pipeline.state_at(3) for pipeline in pipelines]
    assert (states[0] == states[2]) != is_large
    for pipeline in pipelines:
        assert [pipeline.state_at(state)["step"] for state in states] == [3] * 3
    other = table(JPEGS).set_column(1, "label", [LABELS])
    other = jd.load(served(web, written / "other.parquet", other), cache_bytes=ROOMY)
    for state in states[::2]:
        with pytest.raises(ValueError, match="data was"):
            jd.Pipeline(other, batch_size=8, host=CROP).state_at(state)


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "none", "use_dictionary": False, "write_page_index": True},
        {"compression": "none"},
        {"compression": "snappy", "dictionary_pagesize_limit": 50_000},
        {"compression": "snappy", "use_dictionary": False, "data_page_version": "2.0"},
        {"compression": "zstd", "use_dictionary": False, "write_page_index": True},
        {"compression": "gzip", "data_page_version": "2.0", "write_page_checksum": True},
        {"compression": "brotli", "compression_level": 1, "write_page_index": True},
        {"compression": "lz4", "version": "1.0"},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
@pytest.mark.parametrize("is_plain", [False, True])
def test_every_kind_of_page_is_read_in_place(web, tmp_path, cache_dir, options, is_plain):
    files = [*JPEGS[:20], JPEGS[3], JPEGS[3], *JPEGS[20:24]]
    rows = table(files)
    if is_plain:  # A column of bytes that cannot be null has no levels.
        rows = rows.set_column(0, pa.field("image", pa.binary(), nullable=False), [files])
    pages = {"row_group_size": 23, "data_page_size": 60_000, "write_batch_size": 4}
    url = served(web, tmp_path / "a.parquet", rows, **pages, **options)
    local = jd.load(tmp_path / "a.parquet")
    assert disk_use(cache_dir) < len(JPEGS[0])
    for source in (local, jd.load(url, cache_bytes=ROOMY)):
        assert_rows(source[::-1]["image"], decoded(files[::-1]))
        assert_rows([source[21]["image"]], decoded(files[21:22]))


@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
@pytest.mark.parametrize("kind", [pa.binary(), pa.large_binary(), pa.binary_view()], ids=str)
def test_every_kind_of_arrow_is_read_in_place(tmp_path, cache_dir, monkeypatch, new, kind):
    monkeypatch.setattr("jaxdata.formats.parquet.reading.BATCH_ROWS", 3)
    rows = pa.table({"label": range(12), "image": pa.array(JPEGS[:12], kind)})
    with new(tmp_path / "a.arrow", rows.schema) as out:
        out.write_table(rows, max_chunksize=7)
    assert_rows(jd.load(tmp_path / "a.arrow")["image"], decoded(JPEGS[:12]))
    assert disk_use(cache_dir) < len(JPEGS[0])


def test_pages_that_hide_their_values_are_copied_with_a_warning(web, tmp_path, caplog):
    options = {"use_dictionary": False, "column_encoding": {"image.bytes": "DELTA_BYTE_ARRAY"}}
    url = served(web, tmp_path / "a.parquet", table(JPEGS[:6]), **options)
    packed = pa.ipc.IpcWriteOptions(compression="zstd")
    with pa.ipc.new_file(tmp_path / "b.arrow", table(JPEGS).schema, options=packed) as out:
        out.write_table(table(JPEGS[:6]))
    for spec, options in [(url, {"cache_bytes": ROOMY}), (tmp_path / "b.arrow", {})]:
        caplog.clear()
        assert_rows(jd.load(spec, **options)["image"], decoded(JPEGS[:6]))
        assert "are copied once" in caplog.text


@pytest.mark.parametrize("style", [{}, {"use_dictionary": False, "write_page_index": True}])
def test_a_remote_load_reads_no_image_but_those_of_one_page(web, tmp_path, caplog, style):
    captions = [f"photo {row}" for row in range(192)]
    url = served(web, tmp_path / "a.parquet", table(JPEGS * 4, text=captions), **style)
    source = jd.load(url, fields=["text"], cache_bytes=ROOMY)
    assert source["text"].tolist() == captions and source["label"].tolist() == [0, 1, 2] * 64
    assert sum(web.sent) < 13 * len(JPEGS[6]) and not caplog.records
    assert sum(size != 512 for size in web.sent) <= 192 // 8 + 3  # The others tell the format.
    only = jd.load(url, label_key=None, cache_bytes=ROOMY)
    assert_rows(only[[191, 8]]["image"], decoded([JPEGS[47], JPEGS[8]]))


def test_lanes_fetch_and_unpack_each_row_group_once(web, tmp_path, monkeypatch):
    url = served(web, tmp_path / "a.parquet", table(JPEGS), compression="zstd")
    # The cache has no room for a row group.
    sources = jd.load(url, cache_bytes=100_000), jd.load(tmp_path / "a.parquet")
    sizes, unpack = [], pages._unpacked
    monkeypatch.setattr(pages, "_unpacked", lambda *x: sizes.append(x[2]) or unpack(*x))
    for source, fetched in zip(sources, (1, 0), strict=True):
        pipeline = jd.Pipeline(source, batch_size=4, shuffle=LANES, host=CROP, epochs=1)
        pipeline.state_at(0)  # The fingerprint of so few rows reads them all.
        sizes.clear()
        web.sent.clear()
        with pipeline.as_numpy() as stream:
            assert len(list(stream)) == 12
        assert sum(web.sent) / sum(map(len, JPEGS)) == pytest.approx(fetched, abs=0.03)
        assert sum(size > 1000 for size in sizes) == 6


def test_a_global_shuffle_of_row_groups_warns_and_needs_little_memory(
    web, tmp_path, monkeypatch, caplog
):
    url = served(web, tmp_path / "a.parquet", table(JPEGS * 2), use_dictionary=False)
    local, source = jd.load(tmp_path / "a.parquet"), jd.load(url, cache_bytes=100_000)
    monkeypatch.setattr("jaxdata.io.lookahead.LONGEST_REQUEST", 100_000)
    monkeypatch.setattr("jaxdata.host.preparing._LARGE_EXTENT", 140_000)
    monkeypatch.setattr("jaxdata.host.preparing._LEAST_BYTES", 100_000)
    # This leaves room to request one row group for a step, and to keep four.
    monkeypatch.setattr("psutil.virtual_memory", lambda: types.SimpleNamespace(available=2_600_000))
    expected, _ = batches(local, 4, host=CROP)
    caplog.clear()
    found, stats = batches(source, 4, host=CROP)
    assert_same_batches(found, expected)
    assert "BlockShuffle" in caplog.text and stats["requests"] <= 12


def test_a_shared_index_fetches_little_more_than_a_row_of_a_snappy_page(web, tmp_path):
    (folder := tmp_path / "set").mkdir()
    pq.write_table(table(JPEGS), folder / "a.parquet")
    main(["index", str(folder)])
    source = jd.load(f"{web.put_folder('set', folder)}/a.parquet", cache_bytes=ROOMY)
    web.sent.clear()
    assert_rows([source[30]["image"]], decoded(JPEGS[30:31]))
    assert sum(web.sent) <= 2.01 * 65536 < sum(map(len, JPEGS)) / 4


@pytest.mark.parametrize(("channels", "last"), [(1, 28), (3, 28), (3, 29)])
def test_small_images_take_the_form_that_they_have_locally(web, tmp_path, channels, last):
    pixels = [noise(row, 28, 28, channels) for row in range(19)] + [noise(0, last, 28, channels)]
    url = served(web, tmp_path / "a.parquet", table([encoded(x, "PNG") for x in pixels]))
    source = jd.load(url, cache_bytes=ROOMY)
    assert source.spec == jd.load(tmp_path / "a.parquet").spec
    assert source.spec["image"].shape == ((28, 28, channels) if last == 28 else (None, None, 3))
    assert_rows([x.squeeze() for x in source["image"]], pixels)


def test_masks_follow_their_images_without_an_index(web, tmp_path):
    files = [encoded(noise(row), orientation=1 + row % 8) for row in range(16)]
    ids = [noise(row, channels=1) % 5 for row in range(16)]
    masks = [{"bytes": encoded(x, "PNG")} for x in ids]
    url = served(web, tmp_path / "a.parquet", table(files, mask=masks))
    local = jd.load(tmp_path / "a.parquet", masks=["mask"])
    source = jd.load(url, masks=["mask"], cache_bytes=ROOMY)
    assert_rows(source["mask"], local["mask"])
    assert_rows([source[5]["mask"]], [np.rot90(ids[5], -1)])
    assert_same_batches(*(batches(x, host=CROP, epochs=1)[0] for x in (source, local)))
    url = served(web, tmp_path / "b.parquet", table(files, mask=[*masks[:15], masks[0]]))
    with pytest.raises(jd.DataError, match="row 15 is 130x150 pixels, but its image"):
        jd.load(url, masks=["mask"], cache_bytes=ROOMY)[15]


def spoiled(data, patch):
    return data[:5000] + patch + data[5000 + len(patch) :]


DAMAGED = {
    "null": None,
    "text": b"<html>404</html>",
    "cut": JPEGS[9][:5000],
    "blank": spoiled(JPEGS[9], bytes(4096)),
    "marker": spoiled(JPEGS[9], b"\xff\xd3"),
    "webp": encoded(noise(9), "WEBP")[:-100],
    "png": spoiled(encoded(noise(9), "PNG"), b"flip"),
}


@pytest.mark.parametrize("kind", DAMAGED)
def test_a_damaged_image_is_named_or_masked_when_it_arrives(web, tmp_path, kind):
    url = served(web, tmp_path / "a.parquet", table([*JPEGS[:9], DAMAGED[kind], *JPEGS[10:16]]))
    options = {"batch_size": 8, "shuffle": False, "host": CROP}
    pipeline = jd.Pipeline(jd.load(url, cache_bytes=ROOMY), **options)
    assert pipeline.batch_at(0)["_mask"].all()
    with pytest.raises(jd.DataError, match="a.parquet, row 9 .*skip_damaged"):
        pipeline.batch_at(1)
    batch = jd.Pipeline(jd.load(url, cache_bytes=ROOMY, skip_damaged=True), **options).batch_at(1)
    assert batch["_mask"].tolist() == [row != 9 for row in range(8, 16)]
    assert not batch["image"][1].any()


@pytest.mark.parametrize(
    ("kind", "patch", "has_checksums", "skips"),
    [
        ("PNG", b"flip", False, False),
        ("JPEG", b"flip", True, False),
        ("JPEG", b"\xff\xd3", False, False),
        ("JPEG", b"\xff\xd3", False, True),
        ("JPEG", b"\xff\0" * 4000, False, True),  # Only decoding shows this one.
    ],
    ids=["png", "page", "marker", "marker-skipping", "data-skipping"],
)
def test_damage_on_the_way_is_fetched_again_where_it_shows(
    web, tmp_path, kind, patch, has_checksums, skips
):
    files = [encoded(noise(row), kind) for row in range(8)]
    url = served(web, tmp_path / "a.parquet", table(files), write_page_checksum=has_checksums)
    source = jd.load(url, cache_bytes=ROOMY, skip_damaged=skips)
    web.faults.append(lambda handler, body: handler.wfile.write(spoiled(body, patch)))
    web.sent.clear()
    assert_rows(source["image"], decoded(files))
    assert_rows(source["image"], decoded(files))  # This is from the cache.
    assert len(web.sent) == 2


def test_webp_and_jpegs_with_odd_metadata_stream_without_a_full_check(web, tmp_path, monkeypatch):
    files = [encoded(noise(row), "WEBP", lossless=row % 2 == 1) for row in range(5)]
    files += [encoded(noise(5), "WEBP", orientation=6), encoded(noise(6), orientation=9)]
    files += [encoded(noise(7), xmp=b'<x tiff:Orientation="6"/>')]
    url = served(web, tmp_path / "a.parquet", table(files))
    expected, _ = batches(jd.load(tmp_path / "a.parquet"), 2, host=CROP)
    source = jd.load(url, cache_bytes=ROOMY)
    assert_same_batches(batches(source, 2, host=CROP)[0], expected)
    monkeypatch.setattr(images, "examine", None)
    assert source.sizes[5:].tolist() == [[150, 135], [136, 150], [150, 130]]


def test_a_first_crop_needs_an_index(web, tmp_path):
    url, host = served(web, tmp_path / "a.parquet", table(JPEGS[:8])), [jd.ops.center_crop(100)]
    with pytest.raises(jd.DataError, match="size of every image.*jaxdata index"):
        jd.Pipeline(jd.load(url, cache_bytes=ROOMY), batch_size=8, host=host)
    main(["index", url, f"--out={tmp_path / 'index'}"])
    source = jd.load(url, cache_bytes=ROOMY, index=tmp_path / "index")
    batch = jd.Pipeline(source, batch_size=8, shuffle=False, host=host).batch_at(0)
    np.testing.assert_array_equal(batch["image"][0], decoded(JPEGS[:1])[0][15:115, 25:125])


def test_what_only_a_scan_can_settle_is_refused_with_a_fix(web, tmp_path):
    dark = encoded(noise(3, channels=1).astype(np.uint16) * 16, "PNG")
    boxes = [[[0.0, 0.0, 0.5, 0.25]]] * 3
    url = served(web, tmp_path / "a.parquet", table([JPEGS[0], dark, ODD[3]], bbox=boxes))
    with pytest.raises(jd.DataError, match="row 1 is a 16-bit image .* bits=12"):
        jd.load(url, cache_bytes=ROOMY)[1]
    source = jd.load(url, bits=12, boxes=["bbox"], cache_bytes=ROOMY)
    assert_rows([source[1]["image"][..., 0]], [noise(3, channels=1)])
    with pytest.raises(jd.DataError, match="row 2 is turned upright .*jaxdata index"):
        source[2]
    upright = jd.load(url, bits=12, fields=["bbox"], boxes=[], cache_bytes=ROOMY)
    assert upright[2]["image"].shape == (150, 134, 3)


def test_failed_downloads_are_passed_over_without_an_index(web, tmp_path):
    status = ["success", "failed_to_download", "success"] * 4
    files = [JPEGS[row] if x == "success" else None for row, x in enumerate(status)]
    rows = pa.table({"jpg": files, "url": ["x"] * 12, "status": status, "key": range(12)})
    source = jd.load(served(web, tmp_path / "0.parquet", rows), fields=["key"], cache_bytes=ROOMY)
    assert source["key"].tolist() == [0, 2, 3, 5, 6, 8, 9, 11]
    assert_rows(source["image"], decoded(filter(None, files)))


def test_unindexed_parquet_is_saved_with_its_bytes(web, written, tmp_path):
    jd.save(remote(web, written, "new"), tmp_path / "copy")
    assert_rows(jd.load(tmp_path / "copy")["image"], jd.load(written / "folder")["image"])


def test_a_glance_agrees_with_the_full_check_or_gives_no_answer():
    plain = encoded(noise(0, 24, 40))
    big_endian = b"Exif\0\0MM\0*" + struct.pack(">IHHHIHHI", 8, 1, 0x0112, 3, 1, 8, 0, 0)
    seeds = [plain, encoded(noise(0, 24, 40), exif=big_endian, restart_marker_blocks=1)]
    seeds += [encoded(noise(0, 24, 40), orientation=n, progressive=n > 4) for n in range(1, 9)]
    xmp = encoded(noise(0, 24, 40), xmp=b'<x tiff:Orientation="6"/>')
    assert glance.jpeg_records(seeds)[:, 5].tolist() == [1, 8, *range(1, 9)]
    assert glance.jpeg_records([xmp])[0, [2, 3, 5]].tolist() == [24, 40, 0]
    assert not glance.jpeg_records([ODD[0], ODD[1], plain[:-1], b"", b"\xff\xd8"])[:, 2].any()
    random, files = np.random.default_rng(0), list(seeds)
    for seed in seeds * 40:
        changed = bytearray(seed)
        changed[random.integers(2, 200)] = random.integers(256)
        files.append(bytes(changed))
    compared = 0
    for data, record in zip(files, glance.jpeg_records(files).tolist(), strict=True):
        try:
            expected = images.examine_header("a", data).record if record[5] else None
        except images.BadImageError:  # The decoder refuses such a file in the graph.
            continue
        assert expected is None or record[2:4] + record[5:6] == [*expected[2:4], expected[5]]
        compared += expected is not None
    assert compared > 100


@pytest.mark.parametrize("where", ["parquet", "arrow", "bucket"])
def test_files_may_have_different_usual_names_for_a_column(tmp_path, request, where):
    (folder := tmp_path / "d").mkdir()
    for n, (image, label) in enumerate([("image", "label"), ("img", "fine_label")]):
        rows = pa.table({image: JPEGS[2 * n : 2 * n + 2], label: [n, 2]})
        if where == "arrow":
            with pa.ipc.new_stream(str(folder / f"a-{n}.arrow"), rows.schema) as out:
                out.write_table(rows)
        else:
            pq.write_table(rows, folder / f"a-{n}.parquet")
    options = {}
    if where == "bucket":
        (bucket := request.getfixturevalue("s3")).put_folder("d", folder)
        folder, options = f"{bucket.url}/d", {"storage_options": bucket.options}
    source = jd.load(folder, cache_bytes=ROOMY, **options)
    assert source["label"].tolist() == [0, 2, 1, 2]
    assert_rows(source["image"], [np.asarray(Image.open(io.BytesIO(x))) for x in JPEGS[:4]])
