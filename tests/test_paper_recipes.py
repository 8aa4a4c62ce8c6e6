"""DINO, SimCLR, FixMatch and CLIP, against their papers' steps carried out with Pillow."""

import pickle

import jax
import numpy as np
import pytest
from image_support import boxes, encode, picture
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from scipy import ndimage, stats
from support import assert_same, needs_tensorflow

import jaxdata as jd
from jaxdata import recipes

PHOTO = picture(60, 80) // 2 + np.uint8([110, 60, 20])
ROWS = 600


def copies(count=ROWS, image=PHOTO, **fields):
    return jd.from_arrays(image=np.broadcast_to(image, (count, *image.shape)), **fields)


def on_device(pipeline):
    return jax.device_get(pipeline.on_device(pipeline.batch_at(0)))


def random_crop(random, side, least, most):
    """torchvision's RandomResizedCrop of the photograph, bicubic and then flipped at random."""
    while True:
        area, aspect = 60 * 80 * random.uniform(least, most), (4 / 3) ** random.uniform(-1, 1)
        h, w = round((area / aspect) ** 0.5), round((area * aspect) ** 0.5)
        if h <= 60 and w <= 80:
            top, left = random.integers(61 - h), random.integers(81 - w)
            crop = Image.fromarray(PHOTO[top : top + h, left : left + w])
            crop = crop.resize((side, side), Image.BICUBIC)
            return ImageOps.mirror(crop) if random.random() < 0.5 else crop


def distorted(random, image, *amounts):
    """Colour jitter four times in five, and then grey one time in five."""
    for which in random.permutation(4) if random.random() < 0.8 else ():
        change = random.uniform(-1, 1) * amounts[which]
        if which < 3:
            kind = (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color)[which]
            image = kind(image).enhance(1 + change)
        else:
            hue, *rest = image.convert("HSV").split()
            hue = Image.fromarray(np.asarray(hue) + np.uint8(int(255 * change) % 256))
            image = Image.merge("HSV", (hue, *rest)).convert("RGB")
    return image.convert("L").convert("RGB") if random.random() < 0.2 else image


def assert_alike(found, expected):
    """Two sets of images agree in how bright, contrasted, colourful, red and sharp they are."""

    def measures(images):
        x = np.array(images, np.float32)
        parts = x, x.std(axis=1, keepdims=True), np.ptp(x, axis=3), x[..., 0] - x[..., 1]
        parts += x.max(axis=(1, 2, 3)), abs(np.diff(x, 2, axis=1)), x[:, :, 0] - x[:, :, -1]
        return np.stack([part.reshape(len(x), -1).mean(axis=1) for part in parts], axis=1)

    assert stats.ks_2samp(measures(found), measures(expected), method="asymp").pvalue.min() > 1e-3


@needs_tensorflow
@pytest.mark.programs
def test_dinos_views_are_distributed_as_the_papers():
    random = np.random.default_rng(0)
    train = recipes.dino(copies(), batch_size=ROWS, size=28, local_size=12)
    batch = train.batch_at(0)
    assert batch["local"].shape == (ROWS, 8, 12, 12, 3) and "image" not in batch

    def reference(side, scale, blur, solarize):
        image = distorted(random, random_crop(random, side, *scale), 0.4, 0.4, 0.2, 0.1)
        if random.random() < blur:
            image = image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))
        return ImageOps.solarize(image) if random.random() < solarize else image

    for name, settings in {
        "global_1": (28, (0.4, 1), 1, 0),
        "global_2": (28, (0.4, 1), 0.1, 0.2),
        "local": (12, (0.05, 0.4), 0.5, 0),
    }.items():
        assert_alike(batch[name][:, -1], [reference(*settings) for _ in range(2 * ROWS)])
    with pytest.raises(AssertionError):
        assert_alike(
            batch["global_2"][:, 0], [reference(28, (0.4, 1), 0.1, 0) for _ in range(ROWS)]
        )
    normalized = (batch["local"] / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    np.testing.assert_allclose(train.on_device(batch)["local"], normalized, atol=1e-5)


@needs_tensorflow
@pytest.mark.programs
def test_simclrs_colours_are_distributed_as_the_papers():
    random = np.random.default_rng(0)
    train = recipes.simclr(copies(), batch_size=ROWS, size=50, augment_on="device")
    # The crop is compared with TensorFlow's elsewhere, so the reference starts from these crops.
    crops, found = train.batch_at(0)["views"], on_device(train)["views"]
    assert found.shape == (ROWS, 2, 50, 50, 3) and (crops[:, 0] != crops[:, 1]).any()

    def reference(crop):
        image = np.float32(distorted(random, Image.fromarray(crop), 0.8, 0.8, 0.8, 0.2))
        sigma = random.uniform(0.1, 2) * (random.random() < 0.5)
        return np.rint(ndimage.gaussian_filter(image, sigma, mode="mirror", radius=2, axes=(0, 1)))

    assert_alike(np.rint(255 * found[:, 1]), [reference(x) for x in crops.reshape(-1, 50, 50, 3)])


def test_fixmatch_shifts_with_mirrored_borders_and_cuts_a_grey_square():
    image, pair = PHOTO[:32, :32], recipes.fixmatch(copies(9), copies(9))
    assert [train.batch_size for train in pair] == [64, 448]
    first, second = map(on_device, recipes.fixmatch(copies(9, image), copies(9, image)))
    padded = [np.pad(x, [(4, 4), (4, 4), (0, 0)], "reflect") for x in (image, image[:, ::-1])]
    moves = np.array([x[i : i + 32, j : j + 32] for x in padded for i, j in np.ndindex(9, 9)])
    number_of = {move.tobytes(): number for number, move in enumerate(moves)}

    def pixels(x):
        return np.rint((x + 1) * 127.5).astype(np.uint8)

    assert all(x.tobytes() in number_of for x in pixels(first["image"]))
    weak = np.array([number_of[x.tobytes()] for x in pixels(second["weak"][:, 0])])
    assert len(set(weak)) > 140
    strong = second["strong"][:, 0]
    cut = (strong == 0).all(axis=3)
    assert 8 * 8 <= cut.sum(axis=(1, 2)).min() < cut.sum(axis=(1, 2)).max() == 16 * 16
    same = [
        (moves == x)[:, ~gone].all(axis=(1, 2)) for x, gone in zip(pixels(strong), cut, strict=True)
    ]
    # Each of two transforms is skipped, is the identity, or is an enhancer at its neutral level.
    assert abs(np.any(same, axis=1).mean() - (1 / 2 + 13 / 9 / 28) ** 2) < 0.07
    assert np.array(same)[np.arange(448), weak].mean() < 0.02


def tokenize(text):
    return [[300, *text.encode(), 301]]


@needs_tensorflow
@pytest.mark.parametrize("recipe, resized", [("clip", 28), ("dino", 32)])
def test_evaluation_resizes_the_shorter_side_and_crops_the_centre(recipe, resized):
    given = [copies(1, txt=["a"]), tokenize] if recipe == "clip" else [copies(1)]
    found = on_device(getattr(recipes, recipe)(*given, batch_size=1, size=28, train=False))
    whole = Image.fromarray(PHOTO).resize((resized * 80 // 60, resized), Image.BICUBIC)
    left, top = (round((n - 28) / 2) for n in whole.size)
    mean, std = {
        "clip": ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),
        "dino": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    }[recipe]
    error = 255 * (found["image"][0] * std + mean) - np.asarray(whole)[top:, left:][:28, :28]
    assert abs(error).max() < 1.01 and abs(error).mean() < 0.1


@needs_tensorflow
def test_clip_crops_lightly_and_pads_or_cuts_the_tokens(tmp_path):
    captions, square = ["", "cat", "cats", "a long caption"], PHOTO[:, :60]
    with jd.writer(tmp_path) as out:
        out.append(image=[encode(square, "PNG")] * 4, caption=captions)
    options = {"batch_size": 4, "size": 16, "text": "caption", "context_length": 6}
    train = recipes.clip(tmp_path, tokenize, shuffle=False, **options)
    with train.for_jit() as stream:
        assert next(stream)["tokens"].tolist() == [
            [300, 301, 0, 0, 0, 0],
            [300, *b"cat", 301, 0],
            [300, *b"cats", 301],
            [300, *b"a lo", 301],
        ]
    batch = train.batch_at(1)
    drawn = boxes(train.host[0], batch, [(60, 60)] * 4)
    for found, (top, h, left, w) in zip(batch["image"], drawn, strict=True):
        crop = Image.fromarray(square[top : top + h, left : left + w])
        assert h * w > 0.88 * 60 * 60
        assert abs(found - np.int16(crop.resize((16, 16), Image.BICUBIC))).max() <= 1
    assert_same(pickle.loads(pickle.dumps(train)).batch_at(1), batch)


def test_clip_refuses_missing_captions_and_a_tokenizer_without_ids():
    with pytest.raises(jd.DataError, match=r"field 'txt'.*caption.*text="):
        recipes.clip(copies(1, caption=["a"]), tokenize, batch_size=1)
    for tokenizer in (str.split, lambda text: {"input_ids": [1]}):
        with pytest.raises(ValueError, match="The tokenizer returned .* list of integers"):
            recipes.clip(copies(1, txt=["a"]), tokenizer, batch_size=1)
