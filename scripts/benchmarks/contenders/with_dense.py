"""jaxdata's entries for DINO's crops, for images with masks, and for pairs of images."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jaxdata as jd
from jaxdata import ops


def _crop(size: int) -> list[Any]:
    scale = (0.4, 1.0) if size == 224 else (0.05, 0.4)
    return [ops.random_resized_crop(size, scale=scale, interpolation="bicubic"), ops.flip()]


def crops(path: str, batch_size: int) -> Iterable[Any]:
    """DINO's ten crops and their flips, from one decoding."""
    views = ops.views(large=(2, _crop(224)), small=(8, _crop(96)))
    return jd.Pipeline(jd.load(path), batch_size=batch_size, host=[views]).as_numpy()


def ten_decodings(path: str, batch_size: int) -> Iterable[Any]:
    """The same crops without views: each is a row, for which its part of the image is decoded."""
    large, small = (
        jd.Pipeline(jd.load(path), batch_size=count * batch_size, repeat=count, host=_crop(size))
        for count, size in ((2, 224), (8, 96))
    )
    return zip(large.as_numpy(), small.as_numpy(), strict=True)


def dino(path: str, batch_size: int) -> Iterable[Any]:
    """DINO's crops with their colour ops."""
    colour = [ops.color_jitter(0.4, 0.4, 0.2, 0.1, probability=0.8), ops.grayscale(probability=0.2)]
    second = [ops.blur(probability=0.1), ops.solarize(probability=0.2)]
    views = ops.views(
        first=(1, [*_crop(224), *colour, ops.blur()]),
        second=(1, [*_crop(224), *colour, *second]),
        small=(8, [*_crop(96), *colour, ops.blur(probability=0.5)]),
    )
    return jd.Pipeline(jd.load(path), batch_size=batch_size, host=[views]).as_numpy()


def segmentation(path: str, size: int, scale: list[float], batch_size: int) -> Iterable[Any]:
    """A random scale and crop, and a flip. Like tf.data's usual resize, it does not antialias."""
    images = sorted(Path(path).glob("*.jpg"))
    data = jd.from_files(images, masks=[image.with_suffix(".png") for image in images])
    host = [ops.scale_jitter(size, scale=scale, antialias=False), ops.flip()]
    return jd.Pipeline(data, batch_size=batch_size, masks=["mask"], host=host).as_numpy()


def pairs(path: str, size: int, batch_size: int) -> Iterable[Any]:
    """One crop of an input and of its target, at their own resolution, and a flip."""
    inputs, targets = (sorted(Path(path, folder).iterdir()) for folder in ("input", "target"))
    data = jd.from_files(inputs, images={"target": targets})
    host = [ops.random_crop(size), ops.flip()]
    return jd.Pipeline(data, batch_size=batch_size, aligned=["target"], host=host).as_numpy()
