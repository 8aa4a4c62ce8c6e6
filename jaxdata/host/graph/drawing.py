"""Draws the windows, boxes and instructions of many rows at once, in one compiled function."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from jaxdata.host.runtime import TENSORFLOW, tf, traced
from jaxdata.host.steps import CopyWindow, Decode, Gather, Resample, Resized, Transform
from jaxdata.host.work import KEPT, Work, all_changes, key_of
from jaxdata.ops.viewing import copy_draws
from jaxdata.plan.draws import Draws

Drawing = Decode | CopyWindow | Resample | Transform
_BOX_WORDS = 9


def steps_that_draw(work: Work) -> tuple[Drawing, ...]:
    """The steps that need a table of draws. Those that decode come first."""
    windows = (step.window for step in work.reads if isinstance(step, Gather))
    steps = (*work.reads, *windows, *all_changes(work.changes))
    return tuple(step for step in steps if isinstance(step, Drawing))


def words_for_each_row(work: Work) -> int:
    """The size of a row's instructions and its views' boxes, the only tables that can be large."""
    steps = steps_that_draw(work)
    views = sum(r.copies for step in steps if isinstance(step, Decode) for r in step.results)
    return _BOX_WORDS * views + sum(
        step.words * max(step.op.copies, 1) for step in steps if isinstance(step, Transform)
    )


def draw(steps: tuple[Drawing, ...], key: Any, source: Any, sizes: tuple[Any, ...]) -> Any:
    """Returns a table for each step, whose values are in the order of rows and then of copies.

    Args:
      steps: What `steps_that_draw` gives.
      key: The rows' `_key`.
      source: The rows' `_source`.
      sizes: For each `Decode`, uint32 `[N, 2, 2]`: the height and width of each image when it is
        upright, and as it is stored.
    """
    counts = {r.copies for step in steps if isinstance(step, Decode) for r in step.results}
    counts |= {step.op.copies for step in steps if not isinstance(step, Decode)}
    # Copies become plain rows out here. If XLA's CPU backend fused that, or the joining of the
    # tables, with a box's arithmetic, it would repeat the work an exponential number of times.
    rows = {count: _copies(_Rows(key, source, sizes), count) for count in sorted(counts)}
    tables = _compiled(_Steps(key_of(steps), steps))(rows)
    return [
        tf.concat([tf.reshape(x, (key.shape[0], -1)) for x in table], axis=1)
        if isinstance(step, Decode)
        else table
        for step, table in zip(steps, tables, strict=True)
    ]


class _Rows(NamedTuple):
    key: Any
    source: Any
    sizes: tuple[Any, ...]


def _copies(rows: _Rows, count: int) -> _Rows:
    """Makes a row of each copy in a view. A count of 0 stands for no view."""
    if not count:
        return rows
    original = np.arange(rows.key.shape[0], dtype=np.int32).repeat(count)
    repeated = tf.nest.map_structure(lambda x: tf.gather(x, original), rows[1:])
    return _Rows(copy_draws(Draws(TENSORFLOW, rows.key), count).key, *repeated)


@dataclasses.dataclass(frozen=True)
class _Steps:
    key: Hashable
    steps: tuple[Drawing, ...] = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=KEPT)
def _compiled(known: _Steps) -> Any:
    def tables(rows: dict[int, _Rows]) -> tuple[Any, ...]:
        return tuple(
            [_boxes(result, rows[result.copies], place) for result in step.results]
            if isinstance(step, Decode)
            else _table(step, Draws(TENSORFLOW, rows[step.op.copies].key))
            for place, step in enumerate(known.steps)
        )

    return traced(tables, with_xla=True)


def _boxes(result: Resized, rows: _Rows, decode: int) -> Any:
    """The box of each row, from the resize of its own source. `decode` is its step's number."""
    root, source, sizes = Draws(TENSORFLOW, rows.key), rows.source, rows.sizes[decode]
    boxes = {
        op: op.kernel.table(op.draws(root), *tf.unstack(sizes[:, int(op.kernel.as_stored)], axis=1))
        for op in dict.fromkeys(result.resizes)
    }
    table = boxes[result.resizes[0]]
    for place, op in enumerate(result.resizes):
        if op is not result.resizes[0]:
            table = tf.where((source == place)[:, None], boxes[op], table)
    return table


def _table(step: CopyWindow | Resample | Transform, root: Draws) -> Any:
    kernel, draws = step.op.kernel, step.op.draws(root)
    if isinstance(step, CopyWindow):
        return kernel.table(draws, *step.size).table
    if isinstance(step, Resample):
        return kernel.table(draws, *(root.key[:, 0] * 0 + n for n in step.size))
    return kernel.instructions(draws, *step.spec.shape[:2])
