"""jaxdata's entries."""

from collections.abc import Iterable
from typing import Any

import jaxdata as jd
from jaxdata import ops


def small(paths: list[str], weights: list[float], batch_size: int) -> Iterable[Any]:
    data = jd.mix([jd.load(path) for path in paths], weights)
    return jd.Pipeline(data, batch_size=batch_size, host=[ops.pad_crop(4), ops.flip()]).as_numpy()


def load_extra(path: str, batch_size: int) -> Iterable[Any]:
    return jd.datasets.load_extra([8, batch_size // 8], path).as_numpy_iterator()
