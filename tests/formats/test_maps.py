"""Further images and maps keep their values and their files, from a load to a pack."""

import io
import pickle

import numpy as np
import pytest
from image_support import encode, picture, pillow
from PIL import Image
from shard_support import bytes_in, write_samples
from support import assert_rows, needs_tensorflow
from tfds_support import build_tfds, examples

import jaxdata as jd
from jaxdata.cli.main import main
from jaxdata.data.source import roles_of

SIZES = [(130, 150), (141, 133), (40, 50)]
JPEGS = [encode(picture(*size)) for size in SIZES]


def values(dtype, *channels, scale=1, sizes=SIZES):
    rng, most = np.random.default_rng(0), 256 if dtype == np.uint8 else 30_000
    return [(rng.random((scale * h, scale * w, *channels)) * most).astype(dtype) for h, w in sizes]


def npy(array):
    np.save(out := io.BytesIO(), array)
    return out.getvalue()


def listed(folder, images=JPEGS, options=(), **fields):
    def written(name, files):
        for n, data in enumerate(files):
            (folder / f"{name}{n}").write_bytes(data)
        return [folder / f"{name}{n}" for n in range(len(files))]

    further = {name: written(name, files) for name, files in fields.items()}
    return jd.from_files(written("image", images), images=further, **dict(options))


def as_file(kind):
    return lambda array: encode(array, kind)


FILES = {
    "RGB": (values(np.uint8, 3, scale=2), as_file("PNG"), np.uint8),
    "16-bit PNG": (values(np.uint16), as_file("PNG"), np.uint16),
    "16-bit TIFF": (values(">u2"), as_file("TIFF"), np.uint16),
    "16-bit PGM": (values(np.uint16), as_file("PPM"), np.uint16),
    "signed TIFF": ([x - 500 for x in values(np.int32)], as_file("TIFF"), np.float32),
    "float TIFF": ([x * np.float32(np.inf) ** (x < 99) for x in values("f")], as_file("TIFF"), "f"),
    "PFM": (values(np.float32, scale=2), as_file("PPM"), np.float32),
    "flow": (values(np.float32, 2), npy, np.float32),
    "Fortran order": (list(map(np.asfortranarray, values(np.float16, 3))), npy, np.float32),
}


@pytest.mark.parametrize("arrays, write, dtype", FILES.values(), ids=FILES)
@pytest.mark.parametrize("check", ["full", "headers"])
def test_values_are_kept_by_a_list_a_pickle_and_a_save(tmp_path, arrays, write, dtype, check):
    source = listed(tmp_path, options={"check": check}, x=list(map(write, arrays)), y=JPEGS[::-1])
    jd.save(source, tmp_path / "saved")
    for found in (source, pickle.loads(pickle.dumps(source)), jd.load(tmp_path / "saved")):
        assert found.spec["x"] == ((None, None, *arrays[0].shape[2:]), dtype)
        assert_rows(found["x"], [x.astype(dtype) for x in arrays])
        assert_rows(found["y"], list(map(pillow, JPEGS[::-1])))
        assert roles_of(found) == ({} if dtype == np.uint8 else {"x": "map"})


def test_the_cache_has_no_copy_and_notices_a_changed_map(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXDATA_CACHE", str(tmp_path / "cache"))
    depth, flow = [encode(x, "PNG") for x in values(np.uint16)], list(map(npy, values("f", 2)))
    listed(tmp_path, depth=depth, flow=flow)
    assert bytes_in(tmp_path / "cache") < 8000
    assert listed(tmp_path, depth=depth[::-1], flow=flow)[0]["depth"].shape == SIZES[2]


def test_a_map_turns_with_its_image(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    (depth,) = values(np.uint16, scale=2, sizes=[(20, 30)])
    files = [
        encode(depth, "PNG"),
        encode(np.rot90(depth, -1), "PNG"),
        encode(depth, "PNG", exif=exif),
    ]
    source = listed(tmp_path, [encode(picture(20, 30), exif=exif)] * 3, depth=files)
    assert_rows(source["depth"], [np.rot90(depth, -1)] * 3)


@pytest.mark.parametrize(
    "bad, problem",
    [
        (JPEGS[1], r"row 1: 'depth' is uint8 \[\?, \?, 3\], but the rows before it are uint16"),
        (npy(np.zeros((4, 9, 9))), r"depth1 is float64 \[4, 9, 9\]"),
        (npy(np.full((4, 4), 2**24 + 1)), "depth1 holds integers"),
        (npy(np.zeros((4, 4)))[:-9], "depth1 is not a sound array"),
        (encode(values(np.uint16)[1], "PNG")[:-999], "depth1 is cut off"),
    ],
    ids=["8 bits", "channels first", "large integers", "cut array", "cut PNG"],
)
def test_a_bad_map_is_named(tmp_path, bad, problem):
    good = encode(values(np.uint16)[0], "PNG")
    with pytest.raises(jd.DataError, match=problem):
        listed(tmp_path, depth=[good, bad, good])


def test_the_lists_of_further_images_are_checked(tmp_path):
    with pytest.raises(jd.DataError, match="'target' has 2 entries for 3 paths"):
        listed(tmp_path, target=JPEGS[:2])
    with pytest.raises(jd.DataError, match="cannot name a field 'label'"):
        listed(tmp_path, label=JPEGS)
    source = listed(tmp_path, options={"skip_damaged": True, "n": [0, 1, 2]}, x=[b"", *JPEGS[1:]])
    assert source["n"].tolist() == [1, 2]


def test_arrays_in_shards_become_maps_once_they_differ_in_width(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxdata.formats.indexing.writing._ROWS_PER_WRITE", 2)
    rows = [0, 0, 0, 1, 2]
    flow = [values(np.float32, 2)[row] for row in rows]
    files = {"flow.npy": list(map(npy, flow))}
    tar = write_samples(tmp_path / "a.tar", [JPEGS[row] for row in rows], **files)
    source = jd.load(tar, fields=["flow.npy"])
    assert source.spec["flow.npy"] == ((None, None, 2), np.float32)
    assert_rows(source["flow.npy"], flow)


@needs_tensorflow
@pytest.mark.programs
def test_tfds_gives_its_16_bit_and_float_images_as_maps(tmp_path):
    import tensorflow_datasets as tfds

    maps = {"a": values(np.uint16, 1), "b": values(np.float32, 1)}
    more = {
        k: tfds.features.Image(shape=(None, None, 1), dtype=x[0].dtype.type)
        for k, x in maps.items()
    }
    rows = examples({"image": list(map(pillow, JPEGS)), "label": [0] * 3, **maps})
    order = build_tfds(tmp_path, "rooms", {"train": rows}, (None, None, 3), **more)["train"]
    source = jd.load("tfds:rooms", data_dir=tmp_path, fields=list(maps))
    for key, arrays in maps.items():
        assert_rows(source[key], [arrays[n][..., 0] for n in order])


def test_a_writer_keeps_further_images_and_maps_apart_from_masks(tmp_path):
    depth, flow = values(np.uint16, scale=2), values(np.float32, 2)
    batch = {"image": JPEGS, "target": JPEGS, "flow": flow}
    for _ in range(2):
        with jd.writer(tmp_path / "out") as out:
            out.append(**batch, depth=[encode(x, "PNG") for x in depth])
            with pytest.raises(jd.DataError, match="16-bit maps in the earlier rows"):
                out.append(**batch, depth=JPEGS)
    source = jd.load(tmp_path / "out")
    assert roles_of(source) == {"depth": "map", "flow": "map"}
    assert_rows(source["depth"], depth * 2)
    assert_rows(source["flow"], flow * 2)
    assert_rows(source["target"], source["image"])


def packed(source, folder):
    jd.save(source, folder / "saved")
    main(["pack", f"--data={folder / 'saved'}", f"--out={folder / 'pack'}", "--max_side=64"])
    return jd.load(folder / "pack")


def test_a_pack_keeps_each_field_at_its_multiple_of_the_image(tmp_path):
    depth, flow = values(np.uint16, scale=2), values(np.float32, 2)
    large = [encode(pillow(x).repeat(4, 0).repeat(4, 1), "PNG") for x in JPEGS]
    files = {"depth": [encode(x, "PNG") for x in depth], "flow": list(map(npy, flow))}
    pack = packed(listed(tmp_path, target=large, **files), tmp_path)
    assert pack.sizes.tolist() == [[55, 64], [64, 60], [40, 50]]
    assert roles_of(pack) == {"depth": "map", "flow": "map"}
    for n, (height, width) in enumerate(pack.sizes.tolist()):
        row, sharp = pack[n], Image.open(io.BytesIO(large[n])).resize((4 * width, 4 * height))
        assert np.abs(row["target"] - np.asarray(sharp, float)).mean() < 6
        assert row["depth"].shape == (2 * height, 2 * width) and row["depth"].dtype == np.uint16
        centres = (
            ((np.arange(x) + 0.5) * y // x).astype(int)
            for x, y in zip((height, width), SIZES[n], strict=True)
        )
        np.testing.assert_array_equal(row["flow"], flow[n][np.ix_(*centres)])


def test_a_pack_takes_no_small_map_for_a_mask(tmp_path):
    depth = [encode(values(np.uint16, sizes=[(80, 80)])[0], "PNG")]
    pack = packed(listed(tmp_path, [encode(picture(80, 80))], depth=depth), tmp_path)
    assert roles_of(pack) == {"depth": "map"} and pack[0]["depth"].shape == (64, 64)


@pytest.mark.parametrize(
    "sizes", [[(260, 300), (282, 267), (80, 100)], [(65, 75), (9, 9), (20, 25)]]
)
def test_a_pack_refuses_sizes_that_it_cannot_keep_corresponding(tmp_path, sizes):
    source = listed(tmp_path, target=[encode(picture(*size)) for size in sizes])
    with pytest.raises(SystemExit, match=r"'target' is (282x267 in row 1|65x75 in row 0)"):
        packed(source, tmp_path)
