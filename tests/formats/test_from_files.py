"""`from_files`, masks and `source.sizes`."""

import numpy as np
import pytest
from image_support import assert_images, encode, picture, pillow, write
from PIL import Image
from support import assert_rows

import jaxdata as jd
from jaxdata.codecs import images


@pytest.fixture
def paths(tmp_path):
    kinds = ["JPEG", "PNG", "BMP"]
    return [write(tmp_path / f"{9 - n}.{kind}", n, kind) for n, kind in enumerate(kinds)]


def turned(code):
    exif = Image.Exif()
    exif[0x0112] = code
    return exif


def test_rows_are_in_the_order_given_with_their_fields(paths, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = [paths[0].name, *paths[1:], str(paths[0])]
    data = jd.from_files(iter(given), label=[2, 0, 1, 2], caption=list("abcd"), weight=0.5)
    assert_images(data, [*paths, paths[0]])
    assert (data[3]["label"], data[3]["caption"], data[3]["weight"]) == (2, "d", 0.5)
    write(paths[1], 8, "PNG")
    assert_images(jd.from_files(given), [*paths, paths[0]])


def test_sizes_are_upright_and_need_no_decoding(paths, tmp_path):
    paths.append(write(tmp_path / "turned.jpg", 1, exif=turned(6)))
    expected, data = [pillow(path).shape[:2] for path in paths], jd.from_files(paths)
    for path in paths:
        path.unlink()
    sizes = jd.concat([data, data]).subset([7, 2, 0]).sizes
    np.testing.assert_array_equal(sizes, np.array(expected, np.int32)[[3, 2, 0]], strict=True)


@pytest.mark.parametrize("form", ["grey", "palette", "rgb", "16 bits", "tiff"])
def test_masks_keep_their_class_ids_also_in_a_save(paths, tmp_path, form):
    top, dtype = (3000, np.uint16) if form == "16 bits" else (256, np.uint8)
    ids = [np.random.default_rng(0).integers(0, top, pillow(p).shape[:2], dtype) for p in paths]
    masks = [tmp_path / f"mask-{n}.{'tif' if form == 'tiff' else 'png'}" for n in range(3)]
    for values, path in zip(ids, masks, strict=True):
        image = Image.fromarray(values)
        if form == "palette":
            image.putpalette(np.random.default_rng(1).integers(0, 256, 768).tolist())
        (image.convert("RGB") if form == "rgb" else image).save(path)
    data = jd.from_files(paths, masks=masks)
    jd.save(data, tmp_path / "saved")
    for made in (data, jd.load(tmp_path / "saved")):
        assert made.spec["mask"] == ((None, None), dtype)
        assert_rows(made["mask"], ids)


@pytest.mark.parametrize("drawn_upright", [False, True])
def test_a_mask_follows_its_images_orientation(tmp_path, drawn_upright):
    path = write(tmp_path / "a.png", 1, "PNG", exif=turned(6))
    pixels = pillow(path) if drawn_upright else np.asarray(Image.open(path))
    Image.fromarray(pixels[..., 0]).save(tmp_path / "mask.png")
    row = jd.from_files([path], masks=[tmp_path / "mask.png"])[0]
    np.testing.assert_array_equal(row["mask"], row["image"][..., 0], strict=True)


def test_bad_input_is_refused_with_the_field_the_value_and_the_fix(paths, tmp_path):
    Image.new("L", (3, 4)).save(small := tmp_path / "small.png")
    (broken := tmp_path / "broken.jpg").write_bytes(paths[0].read_bytes()[:-400])
    for files, options, message in [
        (
            [paths[0], "gone.jpg"],
            {},
            r"paths\[1\] is 'gone.jpg', and there is no such file. Correct",
        ),
        ([paths[0], None], {}, r"paths\[1\] is None"),
        ([], {}, "paths is empty"),
        ([broken], {}, "broken.jpg is cut off.*skip_damaged=True"),
        (paths, {"label": [1, 2]}, "field 'label' has 2 entries for 3 paths"),
        (paths, {"_id": [1, 2, 3]}, "field '_id' starts with an underscore"),
        (paths, {"image": 0}, "'image' comes from the files"),
        (paths, {"masks": paths[:1]}, "field 'mask' has 1 entries for 3 paths"),
        (paths[:1], {"masks": ["gone.png"]}, r"masks\[0\] is 'gone.png'"),
        (paths[:1], {"masks": [small]}, "small.png is 4x3 pixels, but its image .*9.JPEG is 40x90"),
        (paths[:1], {"masks": paths[:1]}, "is a JPEG"),
        (paths[1:2], {"masks": paths[1:2]}, "in colour without a palette"),
    ]:
        with pytest.raises(jd.DataError, match=message):
            jd.from_files(files, **options)
    with pytest.raises(TypeError, match="must be a list of files"):
        jd.from_files(str(tmp_path))


def test_small_images_of_one_size_are_plain_pixels_until_they_join_others(paths):
    alike = jd.from_files(paths[:1] * 2)
    assert alike.spec["image"].shape == (40, 90, 3)
    assert_images(jd.concat([alike.subset([1]), jd.from_files(paths[1:])]), paths)


@pytest.mark.parametrize("wide", [0, 2])
def test_small_masks_of_one_size_are_dense_in_the_widest_dtype(tmp_path, monkeypatch, wide):
    monkeypatch.setattr("jaxdata.formats.indexing.writing._ROWS_PER_WRITE", 1)
    (image := tmp_path / "a.png").write_bytes(encode(picture(16, 16), "PNG"))
    ids = np.stack([np.full((16, 16), 900 if n == wide else n, np.uint16) for n in range(3)])
    for n, mask in enumerate(ids):
        np.save(tmp_path / f"{n}.npy", mask)
    data = jd.from_files([image] * 3, masks=sorted(tmp_path.glob("*.npy")))
    np.testing.assert_array_equal(data["mask"], ids, strict=True)


@pytest.mark.parametrize("check", ["full", "headers"])
def test_only_a_changed_file_is_checked_again(paths, monkeypatch, check):
    jd.from_files(paths, check=check)
    write(paths[0], 7)
    checked, opened = set(), images.opened
    with monkeypatch.context() as patch:
        patch.setattr(images, "opened", lambda *given: checked.add(given[0]) or opened(*given))
        data = jd.from_files(paths, check=check)
    assert checked == {str(paths[0])}
    assert_images(data, paths)


def test_a_changed_mask_and_a_mended_image_are_noticed(paths, tmp_path):
    def save_masks(value):
        for path, size in zip(masks, sizes, strict=True):
            np.save(path, np.full(size, value))

    masks, sizes = [tmp_path / f"{n}.npy" for n in range(3)], [pillow(x).shape[:2] for x in paths]
    sound = paths[1].read_bytes()
    paths[1].write_bytes(sound[:99])
    save_masks(1)
    data = jd.from_files(paths, masks=masks, skip_damaged=True, label=[0, 1, 2])
    assert data["label"].tolist() == [0, 2]
    paths[1].write_bytes(sound)
    save_masks(2)
    data = jd.from_files(paths, masks=masks, skip_damaged=True)
    assert_images(data, paths)
    assert_rows(data["mask"], [np.full(size, 2) for size in sizes])
