"""Image files for tests, and Pillow's way of reading them."""

import io

import numpy as np
from PIL import Image, ImageOps

import jaxdata as jd
from jaxdata import ops


def picture(height, width, seed=0):
    """Smooth colour with some noise, so that both JPEG and a wrong pixel show."""
    random = np.random.default_rng(seed)
    coarse = Image.fromarray(random.integers(0, 256, (6, 6, 3), np.uint8)).resize((width, height))
    return np.clip(np.asarray(coarse) + random.normal(0, 12, (height, width, 3)), 0, 255).astype(
        np.uint8
    )


def encode(pixels, kind="JPEG", **options):
    out = io.BytesIO()
    Image.fromarray(pixels).save(out, kind, **options)
    return out.getvalue()


def write(path, seed=0, kind="JPEG", **options):
    """An image whose size, too, depends on the seed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode(picture(40 + 7 * seed, 90 - seed % 40, seed), kind, **options))
    return path


def pillow(file):
    image = ImageOps.exif_transpose(
        Image.open(io.BytesIO(file) if isinstance(file, bytes) else file)
    )
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image) // 256).astype(np.uint8))
    white = Image.new("RGBA", image.size, "white")
    return np.asarray(Image.alpha_composite(white, image.convert("RGBA")))[..., :3]


def assert_images(source, files):
    assert len(source) == len(files)
    for row, file in enumerate(files):
        np.testing.assert_array_equal(source[row]["image"], pillow(file), str(file)[:80])


def boxes(op, batch, sizes):
    """The top, height, left and width that `op`, first in its pipeline, drew for each row."""
    from jaxdata.plan.backend import NUMPY
    from jaxdata.plan.draws import Draws

    table = op.kernel.table(Draws(NUMPY, batch["_key"]).within(0), *np.array(sizes, np.uint32).T)
    return table[:, [0, 1, 4, 5]].tolist()


def crop_errors(source, originals, size=64, interpolation="bilinear", repeat=1):
    """How far the graph's random crops are from Pillow's crops of the same boxes."""
    op = ops.random_resized_crop(size, interpolation=interpolation)
    pipeline = jd.Pipeline(source, batch_size=len(source) * repeat, repeat=repeat, host=[op])
    batch = next(pipeline.as_numpy())
    wholes = [originals[index] for index in batch["_index"]]
    expected = [
        Image.fromarray(whole[top : top + h, left : left + w]).resize(
            (size, size), Image.Resampling[interpolation.upper()]
        )
        for whole, (top, h, left, w) in zip(
            wholes, boxes(op, batch, [x.shape[:2] for x in wholes]), strict=True
        )
    ]
    return np.abs(batch["image"].astype(int) - np.array(expected))
