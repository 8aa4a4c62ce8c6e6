"""Image files for tests, and Pillow's way of reading them."""

import io
import itertools
import struct
import zlib
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import jaxdata as jd
from jaxdata import ops

# Progressive JPEGs with scans that Pillow does not write, made of `picture(37, 53)` by libjpeg's
# `cjpeg -scans`. They have a DC scan for each component, as mozjpeg's do, and unusual bands.
OTHER_SCANS = sorted(Path(__file__).with_name("scans").glob("*.jpg"))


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


def png_chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def any_png(values, depth, colour, interlaced=False, *, seed=0, level=6, chunk=9000):
    """Writes `[H, W, C]` as any kind of PNG, with a random palette and a random filter a line."""
    random, lines = np.random.default_rng(seed), []
    passes = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4)]
    passes += [(2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)]
    for top, left, down, across in passes if interlaced else [(0, 0, 1, 1)]:
        if not (part := values[top::down, left::across].astype(int)).size:
            continue
        bits = part[..., None] >> np.arange(depth)[::-1] & 1
        x = np.packbits(bits.reshape(len(part), -1), axis=1).astype(int)
        step = max(depth * part.shape[2] // 8, 1)
        padded = np.pad(x, [(1, 0), (step, 0)])
        a, b, c = padded[1:, :-step], padded[:-1, step:], padded[:-1, :-step]
        paeth = np.choose(np.abs(a + b - c - np.stack([a, b, c])).argmin(axis=0), [a, b, c])
        filters = random.integers(0, 5, (len(x), 1))
        guess = np.choose(filters, [0 * a, a, b, (a + b) // 2, paeth])
        lines.append(np.hstack([filters, x - guess]).astype(np.uint8).tobytes())
    data = zlib.compress(b"".join(lines), level)
    header = struct.pack(">IIBBBBB", *values.shape[1::-1], depth, colour, 0, 0, interlaced)
    palette = np.random.default_rng(0).bytes(768)[: 3 << depth]
    chunks = [(b"IHDR", header), *([(b"PLTE", palette)] if colour == 3 else [])]
    ends = [0, 1, *range(9, len(data), chunk), len(data)]
    chunks += [(b"IDAT", data[start:stop]) for start, stop in itertools.pairwise(ends)]
    return b"\x89PNG\r\n\x1a\n" + b"".join(png_chunk(*x) for x in [*chunks, (b"IEND", b"")])


def every_png(height, width):
    """A PNG of opaque noise in each kind that has at most 8 bits for a value."""
    random, files = np.random.default_rng(height), []
    kinds = [(depth, colour, 1) for depth in (1, 2, 4, 8) for colour in (0, 3)]
    for depth, colour, channels in [*kinds, (8, 2, 3), (8, 4, 2), (8, 6, 4)]:
        for interlaced in (False, True):
            values = random.integers(0, 1 << depth, (height, width, channels))
            values[..., -1] |= 255 * (colour > 3)
            options = {"seed": len(files), "level": len(files) % 3 * 3, "chunk": 40 << depth}
            files.append(any_png(values, depth, colour, interlaced, **options))
    return files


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
