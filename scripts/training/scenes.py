"""Makes a small segmentation task, by placing the sample's items on coloured backgrounds."""

import numpy as np
from PIL import Image

import jaxdata as jd

SIDE, _ITEM_SIDE = 32, 18
_OUTLINE = 40  # The pixels of an item are brighter than this.


def scenes(split: str, count: int, seed: int) -> jd.Source:
    """`count` RGB scenes of two items each. In `mask`, 0 is background and 1 to 10 are classes."""
    items, random = jd.load("sample", split), np.random.default_rng(seed)
    pixels = [Image.fromarray(x[..., 0]).resize((_ITEM_SIDE, _ITEM_SIDE)) for x in items["image"]]
    labels = items["label"]
    images = np.empty((count, SIDE, SIDE, 3), np.uint8)
    masks = np.zeros((count, SIDE, SIDE), np.uint8)
    for image, mask in zip(images, masks, strict=True):
        colours = Image.fromarray(random.integers(0, 128, (3, 3, 3), np.uint8))
        image[:] = np.asarray(colours.resize((SIDE, SIDE), Image.Resampling.BICUBIC))
        for row in random.integers(len(items), size=2):
            item = np.asarray(pixels[row])[..., None]
            top, left = random.integers(SIDE - len(item) + 1, size=2)
            place = np.s_[top : top + len(item), left : left + len(item)]
            covered = item[..., 0] > _OUTLINE
            image[place][covered] = (item * random.uniform(0.8, 1, 3))[covered]
            mask[place][covered] = labels[row] + 1
    return jd.from_arrays(image=images, mask=masks)
