"""WebP images stay in their files, and crops of them have Pillow's pixels."""

import ctypes
import json
import tarfile

import numpy as np
import pytest
from image_support import encode, picture, pillow
from PIL import Image
from support import needs_tensorflow

import jaxdata as jd
from jaxdata import ops
from jaxdata.data.source import columns_of

pytestmark = needs_tensorflow
NOISE = np.random.default_rng(0).integers(0, 256, (151, 173, 3), np.uint8)
OPAQUE = np.dstack([NOISE, np.full(NOISE.shape[:2], 255, np.uint8)])
CLEAR = np.dstack([NOISE, NOISE[..., 0]])


def written(folder, *files):
    folder.mkdir(exist_ok=True)
    for n, data in enumerate(files):
        (folder / f"{n}.webp").write_bytes(data)
    return folder


def stored(source, row):
    return columns_of(source)["image"][0].read(row).stored


@pytest.mark.parametrize("check", ["full", "headers"])
def test_crops_equal_those_of_pillows_pixels(tmp_path, check):
    files = [encode(NOISE, "WEBP", quality=quality) for quality in (5, 95)]
    files += [encode(x, "WEBP", lossless=y) for x in (OPAQUE, CLEAR) for y in (False, True)]
    files.append(encode(picture(151, 173), "WEBP", quality=30))
    source = jd.load(written(tmp_path, *files), check=check, background=None)
    assert [stored(source, row) for row in range(len(files))] == files
    wholes = np.stack([Image.open(x).convert("RGB") for x in sorted(tmp_path.glob("*.webp"))])
    host = [ops.random_resized_crop(40, scale=(0.001, 1))]
    found, expected = (
        jd.Pipeline(x, batch_size=140, repeat=20, host=host).batch_at(0)["image"]
        for x in (source, jd.from_arrays(image=wholes))
    )
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("check", ["full", "headers"])
def test_an_animation_gives_its_first_frame_and_alpha_is_blended(tmp_path, check):
    film = encode(NOISE, "WEBP", save_all=True, append_images=[Image.fromarray(255 - NOISE)])
    hidden = encode(np.dstack([NOISE, 0 * NOISE[..., 0]]), "WEBP")
    source, host = jd.load(written(tmp_path, film, hidden), check=check), [ops.resize((151, 173))]
    found = jd.Pipeline(source, batch_size=2, shuffle=False, host=host).batch_at(0)["image"]
    np.testing.assert_array_equal(found[0], pillow(film))
    assert (found[1] == 255).all()


def test_only_a_store_with_webp_has_version_3(tmp_path):
    webp, jpeg = encode(NOISE, "WEBP"), encode(NOISE)
    for version, files in [(2, [jpeg, jpeg]), (3, [jpeg, webp])]:
        folder = written(tmp_path / f"files{version}", *files)
        with tarfile.open(shard := tmp_path / f"{version}.tar", "w") as archive:
            archive.add(folder, "")
        jd.save(jd.load(shard, label_key=None), saved := tmp_path / f"saved{version}")
        assert json.loads((saved / "jaxdata.json").read_text())["version"] == version
        assert stored(jd.load(saved), 1) == files[1]
        np.testing.assert_array_equal(jd.load(saved)[1]["image"], pillow(files[1]))


def test_a_pillow_that_hides_libwebp_is_named(tmp_path):
    from jaxdata.codecs import native
    from jaxdata.host import runtime

    source = jd.load(written(tmp_path, encode(NOISE, "WEBP")))
    library = ctypes.CDLL(runtime.__file__.replace("runtime.py", "libkernels.so"))
    ctypes.c_void_p.in_dll(library, "jaxdata_WebPDecode").value = None
    try:
        with pytest.raises(jd.DataError, match="Pillow's libwebp"):
            jd.Pipeline(source, batch_size=1, host=[ops.resize(8)]).batch_at(0)
    finally:
        native.link(library)
