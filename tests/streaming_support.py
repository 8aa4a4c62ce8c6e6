"""Data and measures that the tests of streaming share."""

import itertools
import os

import numpy as np
from image_support import encode, picture
from support import assert_rows

import jaxdata as jd
from jaxdata import ops

CROP = (ops.random_resized_crop(24), ops.flip())
ROOMY = 64 << 20


def photos(folder, rows):
    """A source of JPEGs of several sizes, too large to be decoded into the cache."""
    folder.mkdir()
    paths = [folder / f"{row}.jpg" for row in range(rows)]
    for row, path in enumerate(paths):
        path.write_bytes(encode(picture(130 + row % 7, 140, row), quality=90))
    return jd.from_files(paths, label=np.arange(rows) % 10)


def batches(source, steps=None, *, stream=None, **options):
    """The first batches of a pipeline, and its stream's stats."""
    pipeline = jd.Pipeline(source, **{"batch_size": 8, "seed": 3, **options})
    with pipeline.as_numpy(**stream or {}) as opened:
        return list(itertools.islice(opened, steps)), opened.stats()


def assert_same_batches(found, expected):
    assert len(found) == len(expected) > 0
    for one, other in zip(found, expected, strict=True):
        assert one.keys() == other.keys()
        for name, values in other.items():
            if values.dtype == object:
                assert_rows(one[name], values)
            else:
                np.testing.assert_array_equal(one[name], values, name, strict=True)


def disk_use(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if os.path.isfile(path))
