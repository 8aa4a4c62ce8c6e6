"""Grain, with NumPy transforms."""

from collections.abc import Iterable
from typing import Any

import grain
import numpy as np


def small(path: str, batch_size: int) -> Iterable[Any]:
    arrays = dict(np.load(path))
    height, width = arrays["image"].shape[1:3]

    def augment(row: int, random: np.random.Generator) -> dict[str, Any]:
        padded = np.zeros((height + 8, width + 8, arrays["image"].shape[3]), np.uint8)
        padded[4:-4, 4:-4] = arrays["image"][row]
        top, left, flip = random.integers([9, 9, 2])
        image = padded[top : top + height, left : left + width]
        return {"image": image[:, ::-1] if flip else image, "label": arrays["label"][row]}

    rows = grain.MapDataset.range(len(arrays["label"])).seed(0).shuffle().repeat()
    # Threads only contend for the interpreter here.
    return rows.random_map(augment).batch(batch_size).to_iter_dataset(grain.ReadOptions(0, 0))
