"""Hashes that tell sources apart by their content. Saved states hold them, so they never change."""

import hashlib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxdata.data.columns import Column, FieldSpec, is_fixed
from jaxdata.data.dense import Dense
from jaxdata.data.encoded import Encoded
from jaxdata.data.views import View

_MOST_BYTES = 64 << 20


def of_views(views: Mapping[str, View], rows: np.ndarray | None = None) -> str:
    """Hashes every byte of some evenly spaced rows, and the choice of rows in full.

    Choosing the first N rows in order counts as no choice. With `rows`, it gives the fingerprint
    that a source had before it grew, when it had only those rows.
    """
    digest, choices = hashlib.sha256(), {name: _choice(view, rows) for name, view in views.items()}
    # Beside a writer's columns, other fields' row numbers shift whenever one of its parts grows.
    is_written = any(written for written, _ in choices.values())
    for name, view in sorted(views.items()):
        count, (written, choice) = len(view if rows is None else rows), choices[name]
        digest.update(f"{name} {view.spec} {count}".encode(errors="surrogatepass"))
        if choice is not None and written == is_written:
            digest.update(choice.astype(np.int32, copy=False).data)
        sample = _evenly_spaced(count, _sample_size(view.spec))
        sample = sample if rows is None else rows[sample]
        summary = view.collect_content(sample, lambda c, local: c.summary(local), _lacks_checksums)
        digest.update(summary.tobytes())
    return digest.hexdigest()[:16]


def version_1(views: Mapping[str, View]) -> str:
    """The fingerprint that stream states of version 1 hold."""
    main = next(iter(views.values()))  # All fields then shared one choice of rows.
    return _version_1(views, len(main), main.rows)


def version_1_of_start(views: Mapping[str, View], count: int) -> list[str]:
    """What `version_1` may have given when the source had only its first `count` rows."""
    rows = next(iter(views.values())).resolve(range(count)).astype(np.int32)
    choices = [rows, None] if (rows == np.arange(count)).all() else [rows]
    return [_version_1(views, count, choice) for choice in choices]


def _version_1(views: Mapping[str, View], count: int, choice: np.ndarray | None) -> str:
    digest = hashlib.sha256(str(count).encode())
    if choice is not None:
        digest.update(choice.data)
    for name, view in sorted(views.items()):
        digest.update(f"{name} {view.spec.shape} {view.spec.dtype}".encode())
        rows = _evenly_spaced(count, 2**16 if view.spec.shape == () else 256)
        digest.update(view.collect_content(rows, _summary_version_1, _is_dense).tobytes())
    return digest.hexdigest()[:16]


def _choice(view: View, rows: np.ndarray | None) -> tuple[bool, np.ndarray | None]:
    """Whether any of the rows are a writer's, and the row numbers to hash, if they are a choice.

    A writer's rows are numbered within their parts, which is what stays the same as those grow.
    """
    is_written = np.array([part.flushes is not None for part in view.parts])
    chosen = view.rows if rows is None else view.resolve(rows)
    if chosen is None:
        return bool(is_written.any()), None
    if is_written.any():
        parts = np.searchsorted(view.starts, chosen, side="right") - 1
        if is_written[parts].any():
            before = np.array([_rows_before(column) for column in view.parts])
            local, step = chosen - view.starts[parts] + before[parts], np.diff(chosen, prepend=-1)
            return True, None if ((step == 1) | ((step > 0) & (local == 0))).all() else local
    return False, None if (chosen == np.arange(len(chosen), dtype=np.int32)).all() else chosen


def _lacks_checksums(column: Any) -> bool:
    return column.checksums is None


def _is_dense(column: Column) -> bool:
    return isinstance(column, Dense)


def _rows_before(column: Column) -> int:
    """How many rows of a writer's part are in earlier columns."""
    return 0 if column.flushes is None else -int(column.flushes[:, 1].min(initial=0))


def _sample_size(spec: FieldSpec) -> int:
    if not is_fixed(spec):
        return 256
    row_bytes = math.prod(spec.shape) * spec.dtype.itemsize
    return 2**16 if not spec.shape else min(256, max(4, _MOST_BYTES // row_bytes))


def _evenly_spaced(count: int, most: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, most), dtype=int)


def _summary_version_1(column: Column, rows: np.ndarray) -> np.ndarray:
    if isinstance(column, Encoded):
        r = column.records
        size = np.where(r.file_size[rows] > 0, r.file_size[rows], r.length[rows])
        return np.stack([r.height[rows], r.width[rows], size], axis=1).astype(np.float64)
    if not isinstance(column, Dense):
        return column.summary(rows)  # Version 1 had no such column, so no state will match.
    flat = column.values[rows].reshape(len(rows), math.prod(column.spec.shape))
    return flat[:, :: flat.shape[1] // 4096 + 1].astype(np.float64)
