"""The usual data set for pairs of images: Pillow opens both files, and cuts one box from each."""

import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps


def _example(files: tuple[Path, Path], size: int) -> list[np.ndarray]:
    images = [Image.open(file) for file in files]
    left, top = (random.randint(0, side - size) for side in images[0].size)
    is_flipped, made = random.random() < 0.5, []
    for image in images:
        scale = image.width // images[0].width
        # Cropping comes before the conversion, which would copy the whole image.
        x, y, side = scale * left, scale * top, scale * size
        cut = image.crop((x, y, x + side, y + side)).convert("RGB")
        made.append(np.asarray(ImageOps.mirror(cut) if is_flipped else cut))
    return made


def pairs(path: str, size: int, batch_size: int) -> Iterator[Any]:
    """It runs in this process and without a loader, so only the data set's own work is counted."""
    folders = (sorted(Path(path, folder).iterdir()) for folder in ("input", "target"))
    files = list(zip(*folders, strict=True))
    while True:
        examples = [_example(pair, size) for pair in random.choices(files, k=batch_size)]
        yield [np.stack(field) for field in zip(*examples, strict=True)]
