"""The fetch stage: it reads the plan ahead, and has each step's remote rows ready in time."""

import functools
import time
from collections.abc import Generator, Mapping, Sequence
from typing import Any

import numpy as np
import psutil

from jaxdata.data.columns import Column
from jaxdata.data.holding import Fetcher, Wanted
from jaxdata.data.source import Source, table_of
from jaxdata.data.views import View
from jaxdata.errors import warn_once
from jaxdata.io.lookahead import row_cache_of
from jaxdata.ops.base import Batch
from jaxdata.plan.schedule import Plan
from jaxdata.plan.shuffle import BlockShuffle, window_rows
from jaxdata.stream import Tally

Held = Mapping[Column, Column]
"""For each fetched column that a batch reads, the held column with the batch's rows."""

_LEAST_STEPS = 4
# Enough rows to keep the requests busy while a stalled one times out.
_LEAST_BYTES, _MOST_ROWS = 512 << 20, 1 << 18
_WINDOWS = 2.5
_WASTEFUL, _LARGE_EXTENT = 3, 256 << 10


class FetchStage:
    """The views of some sources that have fetched columns. It is false if there are none."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._views: list[tuple[int, View]] = [
            (place, view)
            for place, source in enumerate(sources)
            for view in table_of(source).views.values()
            if view.is_fetched
        ]

    def __bool__(self) -> bool:
        return bool(self._views)

    def wanted(self, rows: Batch, steps: np.ndarray | int = 0) -> list[Wanted]:
        """What some planned rows need. The steps are broadcast against the rows."""
        steps, is_real = np.broadcast_to(steps, rows["_index"].shape), rows["_index"] >= 0
        wanted = []
        for place, view in self._views:
            here = is_real & (rows["_source"] == place)
            wanted += view.wanted(rows["_index"][here], steps[here])
        return wanted

    def ahead(
        self, plan: Plan, slots: np.ndarray, first: int, tally: Tally
    ) -> Generator[tuple[Batch, Held], None, None]:
        """Yields the rows of each step from `first` on, with their bytes at hand.

        The plan is known up to a horizon. Rows of its nearer half are requested, along with their
        neighbours from the rest. The first batch waits only for its own rows. After that the
        requests reach further with each batch that is taken, so that a short look costs little.
        """
        end = plan.steps
        if not self._views:
            yield from ((plan.rows_at(step, slots), {}) for step in range(first, end))
            return
        fetcher, known, asked, most = Fetcher(tally.traffic), first, first, _LEAST_STEPS
        planned: dict[int, Batch] = {}
        tally.on_close(fetcher.close)
        try:
            for step in range(first, end):
                span = min(4 * (step - first) + 1, most)
                if asked <= step + span // 3:
                    horizon = min(max(step + (most if step > first else 1), known), end)
                    rows = plan.rows_between(known, horizon, slots)
                    wanted = self.wanted(rows, np.arange(known, horizon)[:, None])
                    fetcher.expect(wanted)
                    if horizon > known:
                        cost = sum(_cost(one, plan.form.shuffle) for one in wanted)
                        most = self._horizon(plan, len(slots), cost / (horizon - known))
                    for n in range(horizon - known):
                        planned[known + n] = {name: x[n] for name, x in rows.items()}
                    known, asked = horizon, step + (span + 1) // 2
                    fetcher.request(asked)
                rows, began = planned.pop(step), time.perf_counter()
                held = fetcher.take(self.wanted(rows), step)
                tally.fetch_seconds += (time.perf_counter() - began) * (step > first)
                yield rows, held
        finally:
            fetcher.close()

    def _horizon(self, plan: Plan, slots: int, step_bytes: float) -> int:
        """How many steps to know ahead. Their rows may all be in memory at once."""
        steps, shuffle = _LEAST_BYTES / max(step_bytes, 1), plan.form.shuffle
        if isinstance(shuffle, BlockShuffle):  # A block is one request only if its window is known.
            window = window_rows(shuffle) * shuffle.lanes / plan.batch_size
            steps = max(steps, min(_WINDOWS * window, self._memory / max(step_bytes, 1)))
        return max(int(min(steps, _MOST_ROWS / slots)), _LEAST_STEPS)

    @functools.cached_property
    def _memory(self) -> int:
        """The most bytes to hold for a block shuffle."""
        stores = {part.fetched for _, view in self._views for part in view.parts}
        caches = {row_cache_of(store) for store in stores if store} - {None}
        return min(sum(cache.limit for cache in caches), psutil.virtual_memory().available // 4)


def _cost(wanted: Wanted, shuffle: bool | BlockShuffle) -> float:
    """How many bytes some rows take to fetch. Where rows share extents, a block costs one more."""
    store: Any = wanted.column.fetched
    offsets, lengths = wanted.column.ranges(wanted.rows)
    if not (store.shares_extents and shuffle):
        return float(lengths.sum())
    own, whole = lengths.mean(), store.extents(offsets, lengths)[1].mean()
    cost = own + max(whole - own, 0) / getattr(shuffle, "block", 1)
    if cost > _WASTEFUL * own and whole > _LARGE_EXTENT and store.starts[-1] > _LEAST_BYTES:
        warn_once(
            f"{wanted.column.name} is read by pages or row groups that hold many rows, so this "
            f"shuffle reads over {_WASTEFUL} times the bytes that it uses. A jd.BlockShuffle with "
            "larger blocks reads less: docs/parquet.md says which to choose."
        )
    return float(cost * len(lengths))
