"""Small data and processes that many tests use."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxdata as jd

ROOT = Path(__file__).parent.parent

needs_tensorflow = pytest.mark.skipif(
    importlib.util.find_spec("tensorflow") is None, reason="TensorFlow is not installed"
)


def arrays(rows, shape=(8, 8, 3), seed=0, classes=10):
    """Random pixels that are never 0, so that padding shows."""
    random = np.random.default_rng(seed)
    image = random.integers(1, 256, (rows, *shape), np.uint8)
    return {"image": image, "label": random.integers(0, classes, rows).astype(np.int32)}


def source(rows, shape=(8, 8, 3), seed=0, classes=10):
    return jd.from_arrays(**arrays(rows, shape, seed, classes))


def assert_same(found, expected):
    """The same fields, dtypes and values."""
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(
            np.asarray(found[name]), np.asarray(expected[name]), name, strict=True
        )


def python(*arguments, env=None, check=True, timeout=300):
    """Runs Python from the repository's root, on one CPU device unless `env` says otherwise."""
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "JAX_NUM_CPU_DEVICES": "1", **(env or {})},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert not (check and result.returncode), result.stderr[-3000:]
    return result


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run_examples(page):
    """Runs a page's ```python blocks in order, as one program, and returns its variables."""
    names = {"__name__": "example"}
    for number, block in enumerate(blocks(page, "python")):
        exec(compile(block, f"{page.name}, block {number}", "exec"), names)
    return names


def assert_rows(found, expected):
    """The same values in each row, for fields whose rows are text or vary in size."""
    assert len(found) == len(expected)
    for one, other in zip(found, expected, strict=True):
        assert isinstance(one, str) == isinstance(other, str)
        assert np.asarray(one).tolist() == np.asarray(other).tolist()


def varied(rows):
    """A field of every kind that is not dense. Each row's values tell its number."""
    return {
        "caption": [f"número {n} 🐈" * (n % 3) for n in range(rows)],
        "blob": [bytes([n % 256, 255]) * (n % 4) for n in range(rows)],
        "tokens": [list(range(n, n + n % 5)) for n in range(rows)],
        "boxes": [np.full((n % 3, 4), n, np.float16) for n in range(rows)],
        "tags": [[f"tag {n}", "é"][: n % 3] for n in range(rows)],
    }
