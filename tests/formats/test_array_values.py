"""safetensors files, and the labels, masks, bits and alpha of all array files."""

import os

import ml_dtypes
import numpy as np
import pytest
from array_support import advised, safetensors_bytes, write_tree
from servers import no_pauses, web
from support import arrays, assert_same

import jaxdata as jd
from jaxdata.data import columns
from jaxdata.data.source import roles_of

__all__ = ["no_pauses", "web"]

DATA = arrays(4, (6, 7, 3))
IMAGE, LABEL = DATA["image"], DATA["label"]
MASKS = IMAGE[..., 0] % 5


def written(tmp_path, name, content):
    return write_tree(tmp_path, {name: content}) / name


@pytest.fixture(params=["a.npz", "a.safetensors"])
def write(request, tmp_path):
    return lambda **named: written(tmp_path, request.param, named)


def test_safetensors_are_mapped_with_their_types(tmp_path, cache_dir):
    tensors = {
        "flag": LABEL > 4,
        "latents": (IMAGE / 7).astype(ml_dtypes.bfloat16),
        "pooled": (MASKS / 3).astype(np.float16),
    }
    path = written(tmp_path, "a.safetensors", tensors | {"label": LABEL.astype(np.int64)})
    assert_same(jd.load(path, image_key=None)[:], tensors | {"label": LABEL})
    assert not os.listdir(cache_dir)
    assert_same(jd.load(path.rename(tmp_path / "a"), image_key=None)[:], tensors | {"label": LABEL})


def test_a_file_that_the_safetensors_library_wrote(tmp_path):
    # Version 0.8.0 pads the header with spaces, and puts the widest types first.
    header = (
        b'{"__metadata__":{"format":"pt"},"label":{"dtype":"I64","shape":[2],"data_offsets":[0,16]}'
        b',"latent":{"dtype":"BF16","shape":[2,3],"data_offsets":[16,28]}'
        b',"kept":{"dtype":"BOOL","shape":[2],"data_offsets":[28,30]}}    '
    )
    data = bytes.fromhex("0700000000000000 0200000000000000 003f00c04040803f000080be 0100")
    (path := tmp_path / "a.safetensors").write_bytes(b"\xd8\0\0\0\0\0\0\0" + header + data)
    latent = np.array([[0.5, -2, 3], [1, 0, -0.25]], ml_dtypes.bfloat16)
    expected = {"label": np.int32([7, 2]), "latent": latent, "kept": np.array([True, False])}
    assert_same(jd.load(path, image_key=None)[:], expected)


def test_a_tensor_of_another_type_can_be_left_out(tmp_path):
    small = MASKS.astype(ml_dtypes.float8_e4m3fn)
    path = written(tmp_path, "a.safetensors", DATA | {"small": small})
    with pytest.raises(jd.DataError, match="'small' has dtype F8_E4M3"):
        jd.load(path, fields=["small"])
    assert_same(jd.load(path, fields=[])[:], DATA)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:50],
        lambda data: data[:-1],
        lambda data: b"\xff" * 8 + data[8:],
        lambda data: data.replace(b"[4, 6, 7, 3]", b"[4, 6, 7, 4]"),
        lambda data: data.replace(b"[4, 6, 7, 3]", b"[-4,-6,7, 3]"),
        lambda data: data.replace(b'"dtype"', b'"dtypo"'),
    ],
)
def test_damaged_safetensors_are_named(tmp_path, damage):
    (path := tmp_path / "a.safetensors").write_bytes(damage(safetensors_bytes(**DATA)))
    with pytest.raises(jd.DataError, match="a.safetensors is cut off or damaged"):
        jd.load(path)


@pytest.mark.parametrize("test", ["test", "test-0"])
def test_names_are_numbered_over_all_parts_and_as_in_training(tmp_path, test):
    labels = {"train-0": ["vole", "vole"], "train-1": ["heron", "otter"], test: ["vole", "otter"]}
    write_tree(tmp_path, {f"{k}.npz": {"image": IMAGE[:2], "label": x} for k, x in labels.items()})
    assert jd.load(tmp_path, "test")["label"].tolist() == [2, 1]
    for spec, expected in (("train-*.npz", [2, 2, 0, 1]), (f"{test}.npz", [2, 1])):
        source = jd.load(tmp_path / spec)
        assert source["label"].tolist() == expected
        assert source.class_names == ("heron", "otter", "vole")


@pytest.mark.parametrize(
    "stored, expected",
    [
        (np.eye(3, dtype=ml_dtypes.bfloat16)[[2, 0, 1, 2]], [2, 0, 1, 2]),
        (np.array([2, np.nan, 0, 1]), [2, -1, 0, 1]),
        (np.array([b"otter", b"", b"heron", b"otter"]), [1, -1, 0, 1]),
    ],
)
def test_a_file_of_labels_holds_any_kind_of_them(tmp_path, stored, expected):
    write_tree(tmp_path, {"x.npy": IMAGE, "y.npy": stored})
    assert jd.load(tmp_path / "x.npy", labels=tmp_path / "y.npy")["label"].tolist() == expected


@pytest.mark.parametrize("rows, field", [(np.tri(4, 3, dtype="u1"), "labels"), (None, "label")])
def test_the_advice_for_rows_that_are_not_one_class_works(tmp_path, write, rows, field):
    rows = np.full((4, 2), 0.5, np.float32) if rows is None else rows
    (source,) = advised(write(image=IMAGE, label=rows), "not one class")
    assert_same(source[:], {"image": IMAGE, field: rows})
    write_tree(tmp_path, {"x.npy": IMAGE, "y.npy": rows})
    (bare,) = advised(tmp_path / "x.npy", r"with_fields\(target=", labels=tmp_path / "y.npy")
    assert_same(bare.with_fields(target=rows)[:], {"image": IMAGE, "target": rows})


def test_wide_integers_stay_exact_in_every_part(tmp_path):
    seeds = [[1, 2], [3, 2**40 + 1]]
    files = {f"{n}.npz": {"label": [0, 1], "seed": seeds[n]} for n in range(2)}
    source = jd.load(write_tree(tmp_path, files) / "*.npz", image_key=None)
    assert source["seed"].tolist() == ["1", "2", "3", str(2**40 + 1)]


@pytest.mark.parametrize(
    "stored, dtype",
    [(MASKS, "u1"), (MASKS[..., None], "u1"), (MASKS.astype("i8"), "u2"), (MASKS * 1.0, "u2")],
)
def test_masks_become_class_ids_that_follow_the_image(tmp_path, write, stored, dtype):
    write_tree(tmp_path, {"x.npy": IMAGE, "m.npy": stored})
    for key in ("mask", "label", None):
        path = write(image=IMAGE, **{key: stored}) if key else tmp_path / "x.npy"
        source = jd.load(path, masks=[key or tmp_path / "m.npy"])
        assert_same(source[:], {"image": IMAGE, "mask": MASKS.astype(dtype)})
        assert roles_of(source) == {"mask": "mask"}


def test_masks_are_stored_in_the_layout_of_their_images(write):
    for stored in (MASKS.swapaxes(1, 2), MASKS.swapaxes(1, 2)[:, None]):
        path = write(image=IMAGE.transpose(0, 3, 2, 1), seg=stored)
        assert_same(jd.load(path, masks=["seg"], layout="CWH")[:], {"image": IMAGE, "seg": MASKS})


@pytest.mark.parametrize(
    "stored, problem",
    [
        (MASKS[:, :3], r"shape \(4, 3, 7\)"),
        (IMAGE, "one class id for each pixel"),
        (MASKS.astype(np.int32) - 1, "hold -1"),
        (np.full(MASKS.shape, 0.5, np.float32), "hold 0.5"),
    ],
)
def test_arrays_that_are_not_masks_load_as_fields(write, stored, problem):
    path = write(image=IMAGE, seg=stored)
    with pytest.raises(jd.DataError, match=f"{problem}.*name them in fields="):
        jd.load(path, masks=["seg"])
    assert_same(jd.load(path, fields=["seg"])[:], {"image": IMAGE, "seg": stored})


@pytest.mark.parametrize("dtype", ["<u2", ">u2", "<i4"])
@pytest.mark.parametrize("chunk_bytes", [300, 1 << 20])
def test_deep_pixels_are_neither_wrapped_nor_black(tmp_path, dtype, chunk_bytes, monkeypatch):
    monkeypatch.setattr(columns, "CHUNK_BYTES", chunk_bytes)

    def deep(shift):
        return written(tmp_path, "a.npy", ((IMAGE.astype("i4") << shift) + shift).astype(dtype))

    # Such a split may be the dark part of 16-bit data. A wider type says nothing about the depth.
    low = [jd.load(deep(0))] if dtype == "<i4" else advised(deep(0), "Pass bits=8")
    for source, expected in zip(low, (IMAGE, IMAGE * 0), strict=False):
        np.testing.assert_array_equal(source["image"], expected)
    np.testing.assert_array_equal(jd.load(deep(8))["image"], IMAGE)
    twelve, dark = advised(deep(4), "Pass bits=12")
    np.testing.assert_array_equal(twelve["image"], IMAGE)
    np.testing.assert_array_equal(dark["image"], IMAGE >> 4)
    np.testing.assert_array_equal(advised(deep(4), "not fit bits=10", bits=10)[0]["image"], IMAGE)


def test_a_dark_part_is_scaled_like_the_others(tmp_path):
    bright, dark = IMAGE.astype(np.uint16) << 8, IMAGE.astype(np.uint16)
    source = jd.load(write_tree(tmp_path, {"0.npy": dark, "1.npy": bright}) / "*.npy")
    np.testing.assert_array_equal(source["image"], np.concatenate([IMAGE * 0, IMAGE]))


def test_alpha_is_blended_or_kept_and_a_fourth_band_stays(write):
    alpha = np.choose(MASKS, [0, 0, 255, 255, 100]).astype(np.uint8)[..., None]
    drawings, bands = (np.concatenate([IMAGE, x], -1) for x in (alpha, IMAGE[..., :1]))
    path = write(image=drawings, label=LABEL)
    on_white, kept = advised(path, "looks like alpha")
    np.testing.assert_array_equal(kept["image"], drawings)
    for source, colour in ((on_white, 255), (jd.load(path, background=(9, 0, 70)), (9, 0, 70))):
        blended = IMAGE * (alpha / 255) + np.array(colour) * (1 - alpha / 255)
        np.testing.assert_allclose(source["image"], blended, atol=0.51)
    np.testing.assert_array_equal(jd.load(path, background=None)["image"], IMAGE)
    np.testing.assert_array_equal(jd.load(write(image=bands, label=LABEL))["image"], bands)


def test_the_advice_on_rows_that_come_last_works(write):
    path = write(image=IMAGE.transpose(1, 2, 3, 0), label=LABEL)
    assert_same(advised(path, "last axis counts them")[0][:], DATA)


def test_latents_take_a_layout(write):
    latents, tokens = IMAGE.astype(np.float16), MASKS.astype(np.float16)
    path = write(latents=latents.transpose(0, 3, 1, 2), tokens=tokens)
    loaded = jd.load(path, image_key=None, layout="NCHW")
    assert_same(loaded[:], {"latents": latents, "tokens": tokens})


def test_flat_rows_are_refused_before_their_labels(write):
    with pytest.raises(jd.DataError, match="layout='CHW'"):
        jd.load(write(data=np.zeros((2, 3072), np.uint8), labels=[1, 1000]))


def test_remote_safetensors_and_their_masks_are_read_by_range(web):
    image, mask = np.tile(IMAGE, (1, 8, 8, 1)), np.tile(MASKS, (1, 8, 8))
    web.files["/a.safetensors"] = safetensors_bytes(image=image, mask=mask, label=LABEL + 1)
    url, limit = web.url + "/a.safetensors", image[0].nbytes
    source = jd.load(url, masks=["mask"], first_label=1, cache_bytes=limit)
    assert_same(source[:], {"image": image, "label": LABEL, "mask": mask})


def test_the_latents_in_a_remote_zip_stay_on_the_server(web, tmp_path):
    latents = np.random.default_rng(0).normal(size=(4, 4, 32, 32)).astype(np.float32)
    path = write_tree(tmp_path / "a.zip", {f"{n}.npy": latents[n] for n in range(4)})
    web.files["/a.zip"] = path.read_bytes()
    source = jd.load(f"{web.url}/a.zip", image_key=None, cache_bytes=latents[0].nbytes)
    assert_same(source[:], {"features": latents})
    moved = jd.load(f"{web.url}/a.zip", image_key=None, layout="CHW", cache_bytes=1 << 20)
    assert_same(moved[:], {"features": latents.transpose(0, 2, 3, 1)})
