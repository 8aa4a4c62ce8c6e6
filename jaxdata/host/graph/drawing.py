"""Draws the windows, boxes and instructions of many rows at once."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdata.host.graph.tape import Tape
from jaxdata.host.runtime import TENSORFLOW, traced
from jaxdata.host.steps import (
    CopyWindow,
    Decode,
    Gather,
    ImageChange,
    Resample,
    Resized,
    Transform,
    Work,
    all_changes,
)
from jaxdata.ops.nesting import copy_draws
from jaxdata.ops.sharing import shared
from jaxdata.plan.draws import Draws

Drawing = Decode | ImageChange
_BOX_WORDS = 9


def steps_that_draw(work: Work) -> tuple[Drawing, ...]:
    """Returns the steps that need a table of draws. Those that decode come first."""
    windows = (step.window for step in work.reads if isinstance(step, Gather))
    steps = (*work.reads, *windows, *all_changes(work.changes))
    return tuple(step for step in steps if isinstance(step, Drawing))


def words_for_each_row(work: Work) -> int:
    """Counts the numbers drawn for a row's instructions and views. The rest are few."""
    steps = steps_that_draw(work)
    views = sum(r.copies for step in steps if isinstance(step, Decode) for r in step.results)
    views += sum(step.op.copies for step in steps if isinstance(step, CopyWindow | Resample))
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
    tape, rows = Tape(), key.shape[0]
    own_key, own_source, *own_sizes = (
        tape.xp.take(tape.table(x), tape.row) for x in (key, source, *sizes)
    )
    root, exact = Draws(tape.xp, own_key), []
    for place, step in enumerate(steps):
        if isinstance(step, Decode):
            parts = [_boxes(result, root, own_source, own_sizes[place]) for result in step.results]
            exact.append(tape.xp.concatenate([x.reshape((1, -1)) for x in parts], axis=1))
        elif not isinstance(step, Transform):
            exact.append(_table(step, copy_draws(root, step.op.copies)).reshape((1, -1)))
    integers = iter(tape.replay(exact, (rows,)) if exact else ())
    floats = iter(_instructions(tuple(s for s in steps if isinstance(s, Transform)), key))
    return [next(floats if isinstance(step, Transform) else integers) for step in steps]


def _boxes(result: Resized, root: Draws, source: Any, sizes: Any) -> Any:
    """Returns the box of each copy of a row, from the resize of the row's own source."""
    root, sizes = copy_draws(root, result.copies), sizes[np.zeros(max(result.copies, 1), int)]
    boxes = {}
    for op in dict.fromkeys(result.resizes):
        size = sizes[:, int(op.kernel.as_stored)]
        boxes[op] = op.kernel.table(op.draws(root), size[:, 0], size[:, 1])
    table = boxes[result.resizes[0]]
    for place, op in enumerate(result.resizes):
        if op is not result.resizes[0]:
            table = root.xp.where(source == place, boxes[op], table)
    return table


def _table(step: CopyWindow | Resample, root: Draws) -> Any:
    kernel, draws = step.op.kernel, step.op.draws(root)
    if isinstance(step, CopyWindow):
        return kernel.table(draws, *step.size).table
    return kernel.table(draws, *(root.key[:, 0] * 0 + n for n in step.size))


def _instructions(steps: tuple[Transform, ...], key: Any) -> Sequence[Any]:
    """Draws the tables of pixel ops. Their floats are those of XLA, which the device has too."""
    # Copies become plain rows out here. If XLA's CPU backend fused that with the draws, it would
    # repeat the work an exponential number of times.
    counts = sorted({step.op.copies for step in steps})
    keys = {count: copy_draws(Draws(TENSORFLOW, key), count).key for count in counts}

    def table(step: Transform, key: Any) -> Any:
        draws = step.op.draws(Draws(TENSORFLOW, key))
        return step.op.kernel.instructions(draws, *step.spec.shape[:2])

    def tables(keys: dict[int, Any]) -> list[Any]:
        return [table(step, keys[step.op.copies]) for step in steps]

    return shared(("draws", steps), lambda: traced(tables, with_xla=True))(keys) if steps else ()
