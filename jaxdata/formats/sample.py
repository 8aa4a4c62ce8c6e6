"""The slice of Fashion-MNIST that ships with the package."""

from pathlib import Path

import numpy as np

from jaxdata.data.source import Source, make_source
from jaxdata.formats.split_names import choose_split

_FILE = Path(__file__).parent.parent / "sample" / "fashion_mnist.npz"
_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)


def load(name: str, split: str | None) -> Source:
    split = choose_split(name, split, ("train", "test"))
    with np.load(_FILE) as arrays:
        fields = {"image": arrays[f"x_{split}"], "label": arrays[f"y_{split}"]}
    return make_source(f"sample ({split})", fields, _CLASSES, split=split)
