"""Files that are unusual but sound, shards with gaps, and files in no known format."""

import gzip
import io
import json
import pickle
import sqlite3
import struct
import tarfile
import zipfile

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from image_support import assert_images, encode, picture, pillow
from PIL import Image, PngImagePlugin
from servers import no_pauses, web
from support import needs_tensorflow

import jaxdata as jd
from jaxdata import ops
from jaxdata.codecs import images

__all__ = ["no_pauses", "web"]

JPEGS = [encode(picture(30 + n, 50, n)) for n in range(4)]


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"optimize": True, "quality": 95}])
def test_junk_before_the_end_of_a_jpeg_is_no_damage(tmp_path, options):
    random = np.random.default_rng(0)
    files = [encode(picture(40 + n, 64, n), **options) for n in range(30)]
    for n, data in enumerate(files):
        junk = random.integers(0, 255, 20 + 9 * n, np.uint8).tobytes()
        (tmp_path / f"{n:02}.jpg").write_bytes(data[:-2] + junk + data[-2:])
    assert_images(jd.load(tmp_path), files)


def test_damage_that_leaves_bytes_over_is_not_taken_for_junk():
    data, random, refused = encode(picture(200, 300)), np.random.default_rng(0), 0
    for at in range(1000, 9000, 200):
        with pytest.raises(jd.DataError, match="damaged"):
            images.examine("zeros", data[:at] + bytes(3000) + data[at:])
        noise = random.integers(0, 255, 600, np.uint8).tobytes()
        try:
            images.examine("noise", data[:at] + noise + data[at:])
        except jd.DataError:
            refused += 1
    # One time in four, the decoder stops at bits that look like an encoder's padding.
    assert refused >= 24


def png_with(kind):
    text, exif = PngImagePlugin.PngInfo(), Image.Exif()
    exif[0x0112] = 6
    if kind != "profile":
        add = text.add_itxt if kind == "iTXt" else text.add_text
        add("workflow", "x" * (2 << 20), zip=kind != "tEXt")
    profile = bytes(2 << 20) if kind == "profile" else None
    return encode(picture(140, 150), "PNG", icc_profile=profile, pnginfo=text, exif=exif)


@needs_tensorflow
@pytest.mark.parametrize("kind", ["profile", "zTXt", "iTXt", "tEXt"])
def test_a_png_with_large_metadata_loads_and_streams(tmp_path, kind):
    (path := tmp_path / "a.png").write_bytes(png_with(kind))
    source, upright = jd.load(tmp_path), np.rot90(picture(140, 150), -1)
    np.testing.assert_array_equal(source[0]["image"], upright)
    batch = next(jd.Pipeline(source, batch_size=1, host=[ops.resize((150, 140))]).as_numpy())
    np.testing.assert_array_equal(batch["image"][0], upright)
    if kind != "tEXt":
        with pytest.raises(ValueError, match="too large"):
            pillow(path)


def write_tar(path, members):
    with tarfile.open(path, "w") as tar:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return path


def samples(numbers):
    return {
        f"{n}.{kind}": data
        for n in numbers
        for kind, data in (("jpg", JPEGS[n]), ("cls", b"%d" % n), ("txt", b"photo %d" % n))
    }


def assert_skips_to(path, kept, message):
    with pytest.raises(jd.DataError, match=f"{message}.*skip_damaged=True"):
        jd.load(path)
    source = jd.load(path, skip_damaged=True, fields=["txt"])
    assert_images(source, [JPEGS[n] for n in kept])
    assert source["label"].tolist() == kept
    assert source["txt"].tolist() == [f"photo {n}" for n in kept]


@pytest.mark.parametrize("gap", [0, 2])
def test_skipping_a_sample_or_a_row_without_an_image(tmp_path, gap):
    members, kept = samples(range(4)), [n for n in range(4) if n != gap]
    del members[f"{gap}.jpg"]
    assert_skips_to(write_tar(tmp_path / "a.tar", members), kept, "no image")
    for nothing in (None, {"bytes": None, "path": None}):
        cells = [{"bytes": JPEGS[n], "path": "a"} if n != gap else nothing for n in range(4)]
        table = {"image": cells, "label": range(4), "txt": [f"photo {n}" for n in range(4)]}
        pq.write_table(pa.table(table), tmp_path / "a.parquet")
        assert_skips_to(tmp_path / "a.parquet", kept, "no image")


def test_skipping_the_rest_of_a_cut_off_tar(tmp_path):
    data = write_tar(tmp_path / "0.tar", samples([0, 1, 2])).read_bytes()
    (tmp_path / "0.tar").write_bytes(data[: data.index(JPEGS[2]) + 100])
    write_tar(tmp_path / "1.tar", samples([3]))
    assert_skips_to(tmp_path, [0, 1, 3], "0.tar is cut off")


@pytest.mark.parametrize("skip_damaged", [False, True])
def test_an_unsorted_tar_is_named(tmp_path, skip_damaged):
    members = dict(sorted(samples([0, 1]).items(), key=lambda member: member[0][2:]))
    with pytest.raises(jd.DataError, match="not adjacent.*--sort=name"):
        jd.load(write_tar(tmp_path / "a.tar", members), skip_damaged=skip_damaged)


def test_an_img2dataset_folder(tmp_path):
    for n in range(2):
        members = {f"{n}.jpg": JPEGS[n], f"{n}.txt": b"photo %d" % n, f"{n}.json": b"{}"}
        write_tar(tmp_path / f"0000{n}.tar", members)
        pq.write_table(pa.table({"key": [str(n)]}), tmp_path / f"0000{n}.parquet")
        (tmp_path / f"0000{n}_stats.json").write_text("{}")
    source = jd.load(tmp_path, fields=["txt"])
    assert_images(source, JPEGS[:2])
    assert source["txt"].tolist() == ["photo 0", "photo 1"]


def zipped(name):
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        archive.writestr(name, b"words")
    return out.getvalue()


def database():
    connection = sqlite3.connect(":memory:")
    connection.execute("create table a (b)")
    return connection.serialize()


UNKNOWN = [
    ("a.archive", zipped("notes.txt"), "zip"),
    ("a.pt", zipped("archive/data.pkl"), "PyTorch checkpoint"),
    ("a.pth", pickle.dumps(0x1950A86A20F9469CFC6C, 2), "PyTorch checkpoint"),
    ("data.mdb", bytes(16) + struct.pack("<I", 0xBEEFC0DE), "LMDB"),
    ("a.db", database(), "SQLite"),
    ("a.gz", gzip.compress(b"words"), "(?i:gzip)"),
    ("a.jpg", JPEGS[0], "a single image"),
    ("a", encode(picture(9, 9), "PNG"), "a single image"),
    ("a.webp", encode(picture(9, 9), "WEBP"), "a single image"),
    ("a.mp4", b"\0\0\0\x20ftypisom\0\0\2\0isomiso2avc1mp41", "a video"),
    ("a.json", json.dumps({"images": [1, 2]}).encode(), "JSON"),
    ("a.npz", b"<!DOCTYPE html><title>403</title>", "HTML page"),
    ("a.parquet", b"version https://git-lfs.github.com/spec/v1\noid sha256:1", "Git LFS pointer"),
    ("a.bin", b"", "an empty file"),
]


@pytest.mark.parametrize("name, data, kind", UNKNOWN, ids=[case[0] for case in UNKNOWN])
def test_an_unknown_file_is_named_for_what_it_is(tmp_path, name, data, kind):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(jd.DataError, match=f"{name} is .*{kind}.*from_arrays"):
        jd.load(tmp_path / name)


def test_an_unknown_folder_is_named_by_its_files(tmp_path):
    with pytest.raises(jd.DataError, match="an empty folder"):
        jd.load(tmp_path)
    (tmp_path / "train-00000-of-01024").write_bytes(database())
    with pytest.raises(jd.DataError, match="1 with no extension.*SQLite.*register_format"):
        jd.load(tmp_path)


def test_a_damaged_image_in_a_remote_folder_is_named_by_its_url():
    url = "memory://damaged-photos"
    fsspec.filesystem("memory").pipe({f"{url}/a.jpg": JPEGS[0], f"{url}/b.jpg": JPEGS[1][:200]})
    with pytest.raises(jd.DataError, match=f"^{url}/b.jpg is cut off"):
        jd.load(url)


@pytest.mark.parametrize("spec", ["data", "data/*.tar"])
def test_a_folder_or_a_glob_on_a_web_server_points_to_a_range(tmp_path, web, spec):
    web.files["/data"] = b"<!DOCTYPE html><title>Index of /data</title>"
    for n in range(2):
        web.files[f"/data/{n}.tar"] = write_tar(tmp_path / "a.tar", samples([n])).read_bytes()
    with pytest.raises(jd.DataError, match="cannot list files.*by a range"):
        jd.load(f"{web.url}/{spec}")
    assert jd.load(f"{web.url}/data/{{0..1}}.tar")["label"].tolist() == [0, 1]


def test_small_masks_of_8_and_16_bits_keep_the_form_that_saved_states_know(tmp_path):
    ids = [np.full((6, 6), 7, np.uint8), np.full((6, 6), 700, np.uint16)]
    members = {}
    for n, mask in enumerate(ids):
        members |= {f"{n}.png": encode(picture(6, 6, n), "PNG"), f"{n}.m.png": encode(mask, "PNG")}
    source = jd.load(write_tar(tmp_path / "a.tar", members), label_key=None, masks=["m.png"])
    assert source.spec["m.png"] == ((None, None), np.uint16)
    np.testing.assert_array_equal([source[n]["m.png"] for n in range(2)], ids)
