"""What version 2 of the store adds: a checksum for each row, parts, and files that grow."""

import dataclasses
import json
import os

import numpy as np
import pytest
from image_support import write
from support import ROOT, arrays, assert_rows, assert_same, needs_tensorflow, source, varied

import jaxdata as jd
from jaxdata import ops
from jaxdata.cli.main import main
from jaxdata.codecs.records import row_checksums
from jaxdata.store import reader
from jaxdata.writing.packing import pack


def crc32c(data):
    """The definition, bit by bit."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF


def array_of(folder, name):
    """An array of a store, mapped for writing by following docs/storage.md alone."""
    entry = json.loads((folder / "jaxdata.json").read_text())["arrays"][name]
    return np.memmap(folder / entry["file"], entry["dtype"], "r+", shape=tuple(entry["shape"]))


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(reader, "CHECKED_ON_OPEN", 0)


def test_the_stored_sample_opens_whole():
    data = jd.load(ROOT / "tests/stored/source-v2")
    assert data.class_names == ("a", "b") and data["label"].tolist() == [0, 1, 0, 1, 0, 1]
    assert (
        data["latent"].dtype.name == "bfloat16" and data["latent"][:, 127].tolist() == [0, 1, 2] * 2
    )
    for name, values in varied(3).items():
        assert_rows(data[name], values * 2)
    for row, (image, mask) in enumerate(zip(data["image"], data["mask"], strict=True)):
        assert image.shape == (4 + row % 3, 5, 3) and (image == 10 * (row % 3)).all()
        assert mask.shape == image.shape[:2] and (mask == 300 + row % 3).all()


def test_checksums_are_the_crc32c_of_each_row(tmp_path):
    files = [write(tmp_path / f"{n}.jpg", n) for n in range(2)]
    wide = np.arange(128, dtype=np.int32).reshape(2, 64)
    jd.save(jd.from_files(files, wide=wide, txt=["123456789", ""]), tmp_path / "saved")
    found = {
        f: array_of(tmp_path / "saved", f"_checksums/{f}").tolist()
        for f in ("image", "wide", "txt")
    }
    assert found["txt"] == [0xE3069283, 0]  # The standard's check value.
    assert found["image"] == [crc32c(file.read_bytes()) for file in files]
    assert found["wide"] == [crc32c(row.tobytes()) for row in wide]


@pytest.mark.parametrize(
    "count, size", [(0, 9), (1, 7), (4, 8), (11, 37), (1, 1021), (5, 1052), (1, 70_001)]
)
def test_many_rows_at_once_get_the_same_checksums(count, size):
    data = np.random.default_rng(0).integers(0, 256, (count, size + 3), np.uint8)
    for rows in (data, data[:, 3:], np.broadcast_to(data[:1], data.shape)):
        assert row_checksums(rows).tolist() == [crc32c(row.tobytes()) for row in rows]


@needs_tensorflow
@pytest.mark.parametrize("quality", [None, 90])
def test_zeros_in_a_large_pack_are_an_error_that_names_the_row(tmp_path, as_if_large, quality):
    files = [write(tmp_path / f"{n}.jpg", n, quality=98) for n in range(6)]
    pack(jd.from_files(files), tmp_path / "pack", max_side=None, quality=quality)
    offset, length = array_of(tmp_path / "pack", "image")[3, :2]
    array_of(tmp_path / "pack", "_items/image")[offset + length - 40 : offset + length - 8] = 0
    data = jd.load(tmp_path / "pack")
    # The crop is far above the damage, which a decoder would never reach.
    pipeline = jd.Pipeline(data, batch_size=2, shuffle=False, host=[ops.resize_center_crop(4, 0.2)])
    stream = pipeline.as_numpy()
    assert next(stream)["_index"].tolist() == [0, 1]
    for read in (lambda: next(stream), lambda: data[3], lambda: jd.save(data, tmp_path / "copy")):
        with pytest.raises(jd.DataError, match="pack, row 3 is damaged .*checksum"):
            read()


@needs_tensorflow
@pytest.mark.parametrize("name, at", [("image", (2, 9, 9, 2)), ("_items/txt", 7)])
def test_large_dense_and_ragged_fields_are_checked_too(tmp_path, as_if_large, name, at):
    jd.save(source(4, (10, 10, 3)).with_fields(txt="abc"), tmp_path)
    array_of(tmp_path, name)[at] ^= 1
    host = [ops.flip(), ops.pad_to("txt", 3)]
    pipeline = jd.Pipeline(jd.load(tmp_path), batch_size=2, shuffle=False, host=host)
    stream = pipeline.as_numpy()
    assert_same(next(stream), pipeline.batch_at(0))
    whole = dataclasses.replace(pipeline, batch_size=4)
    for read in (lambda: next(stream), lambda: pipeline.batch_at(1), whole.resident):
        with pytest.raises(jd.DataError, match="row 2 is damaged"):
            read()


@needs_tensorflow
def test_a_loose_file_that_changes_under_its_old_size_and_time_is_noticed(tmp_path):
    files = [write(tmp_path / f"{n}.jpg", n) for n in range(2)]
    pipeline = jd.Pipeline(jd.from_files(files), batch_size=2, host=[ops.resize(4)])
    data, stat = bytearray(files[1].read_bytes()), files[1].stat()
    data[-9] ^= 1
    files[1].write_bytes(data)
    os.utime(files[1], ns=(stat.st_atime_ns, stat.st_mtime_ns))
    with pytest.raises(jd.DataError, match="1.jpg is not as it was listed"):
        pipeline.batch_at(0)


def test_parts_join_in_numeric_order_and_unpublished_rows_are_not_seen(tmp_path):
    parts = tmp_path / "jaxdata.parts"
    (parts / "5").mkdir(parents=True)
    with pytest.raises(jd.DataError, match="none of its parts has been written"):
        jd.load(tmp_path)
    for name, rows in (("10", np.s_[4:]), ("2", np.s_[:4])):
        jd.save(source(9).subset(rows), parts / name)
    for file in parts.glob("2/*.bin"):
        file.write_bytes(file.read_bytes() + b"half a row")
    assert_same(jd.load(tmp_path)[:], arrays(9))
    array_of(parts / "10", "image")[0] ^= 1
    with pytest.raises(SystemExit, match="parts/10/.* is damaged"):
        main(["verify", f"--data={tmp_path}"])


@needs_tensorflow
def test_kernels_with_other_struct_layouts_are_refused():
    from typing import NamedTuple

    from jaxdata.host.graph.memory import require_same_layouts

    require_same_layouts()
    with pytest.raises(ImportError, match="lack the layout 'Extent: length, offset'"):
        require_same_layouts((NamedTuple("Extent", [("length", int), ("offset", int)]),))
