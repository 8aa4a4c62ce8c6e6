"""What Python does to a batch before the graph: it fetches remote rows, and checks their images."""

import functools
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import psutil

from jaxdata.data.columns import Column, RowSpec, blank_rows
from jaxdata.data.encoded import Encoded
from jaxdata.data.holding import Fetcher, Wanted
from jaxdata.data.source import Source, table_of
from jaxdata.data.views import View
from jaxdata.errors import warn_once
from jaxdata.io.lookahead import row_cache_of
from jaxdata.ops.alignment import require_sizes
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
_SLACK = 1.25  # By this factor a horizon may prove too far, and still be kept.
_WASTEFUL, _LARGE_EXTENT = 3, 256 << 10


class FetchStage:
    """Reads the plan ahead, to have each step's remote rows in time. It is false without any."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._views = _views_with(sources, lambda column: column.fetched)

    def __bool__(self) -> bool:
        return bool(self._views)

    def wanted(self, rows: Batch, steps: np.ndarray | int = 0) -> list[Wanted]:
        """Lists what must be fetched for some planned rows, against which `steps` broadcasts."""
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
                    while True:
                        horizon = min(max(step + (most if step > first else 1), known), end)
                        rows = plan.rows_between(known, horizon, slots)
                        wanted = self.wanted(rows, np.arange(known, horizon)[:, None])
                        if horizon > known:
                            cost = sum(_cost(one, plan.form.shuffle) for one in wanted)
                            most = self._horizon(plan, len(slots), cost / (horizon - known))
                        # The steps of a mix may cost far more than those that set the horizon.
                        if horizon <= max(step + most * _SLACK, known):
                            break
                        span = min(span, most)
                    fetcher.expect(wanted)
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
        """Returns how many steps to know ahead. Their rows may all be in memory at once."""
        steps, shuffle = _LEAST_BYTES / max(step_bytes, 1), plan.form.shuffle
        if isinstance(shuffle, BlockShuffle):  # A block is one request only if its window is known.
            window = window_rows(shuffle) * shuffle.lanes * max(plan.repeats) / plan.batch_size
            # In a mix, a source goes through its window only as fast as its share lets it.
            window /= max(plan.shares.weights[place] for place, _ in self._views) or 1
            steps = max(steps, min(_WINDOWS * window, self._memory / max(step_bytes, 1)))
        return max(int(min(steps, _MOST_ROWS / slots)), _LEAST_STEPS)

    @functools.cached_property
    def _memory(self) -> int:
        """The most bytes to hold for a block shuffle."""
        stores = {part.fetched for _, view in self._views for part in view.parts}
        caches = {row_cache_of(store) for store in stores if store} - {None}
        return min(sum(cache.limit for cache in caches), psutil.virtual_memory().available // 4)


def _cost(wanted: Wanted, shuffle: bool | BlockShuffle) -> float:
    """Estimates the bytes to fetch for some rows. If rows share extents, a block costs one more."""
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


class Screened(NamedTuple):
    """The planned rows of a batch, after their images have been checked.

    Attributes:
      rows: The bookkeeping fields, in which damaged rows are masked.
      readable: The same with a sound row in place of each masked one, or None if no row is sound.
    """

    rows: Batch
    readable: Batch | None

    def blanked(self, batch: Batch, spec: RowSpec) -> Batch:
        """Blanks the masked rows of what has been read, whose rows are of `spec`."""
        if self.readable is self.rows:
            return batch
        mask = self.rows["_mask"]
        for name, field in spec.items():
            batch.setdefault(name, blank_rows(field, len(mask)))[~mask] = blank_rows(field, 1)
        return batch | self.rows


class Screen:
    """Checks the images that a load has left unchecked. It is false if there are none.

    A decoder stops at the bottom of its crop, so what it notices would depend on the seed. Here
    each image is decoded in full once, and the graph never gets to see a damaged one.

    `scales` has the scale of each aligned field whose sizes are unknown until it is fetched, under
    its source's place and its name. Those sizes are checked here too.
    """

    def __init__(
        self, sources: Sequence[Source], threads: int, scales: Mapping[tuple[int, str], int]
    ) -> None:
        self._sources, self._threads, self._scales = sources, threads, scales
        self._views = _views_with(sources, lambda x: isinstance(x, Encoded) and x.unchecked)

    def __bool__(self) -> bool:
        return bool(self._views or self._scales)

    def of(self, sources: Sequence[Source]) -> "Screen":
        """Returns this screen for the same sources, once they hold a batch's fetched rows."""
        return Screen(sources, self._threads, self._scales)

    def check(self, rows: Batch) -> Screened:
        """Checks the images of `[N]` planned rows.

        A damaged row raises, unless its load skips those. Its `_mask` is then False. It keeps its
        `_index`, which tells it from padding.
        """
        mask = rows["_mask"].copy()
        for place, view in self._views:
            here = mask & (rows["_source"] == place)
            mask[here] = view.collect(rows["_index"][here], self._are_sound)
        for (place, name), scale in self._scales.items():
            if (here := mask & (rows["_source"] == place)).any():
                require_sizes(self._sources[place], name, rows["_index"][here], scale)
        if (mask == rows["_mask"]).all():
            return Screened(rows, rows)
        rows = rows | {"_mask": mask}
        # A sound row is read in place of the others, padding included, and is blanked afterwards.
        sound = {k: np.where(mask, rows[k], rows[k][mask.argmax()]) for k in ("_source", "_index")}
        return Screened(rows, rows | sound if mask.any() else None)

    def _are_sound(self, column: Encoded, rows: np.ndarray) -> np.ndarray:
        return column.are_sound(rows, self._threads)


def damaged_rows(batch: Batch) -> int:
    """Returns how many rows of a batch are masked although they are not padding."""
    return int((~batch["_mask"] & (batch["_index"] >= 0)).sum())


def _views_with(sources: Sequence[Source], test: Callable[[Column], Any]) -> list[tuple[int, View]]:
    """Lists the views in which some column passes `test`, each with its source's place."""
    views = [(n, view) for n, x in enumerate(sources) for view in table_of(x).views.values()]
    return [(place, view) for place, view in views if any(map(test, view.parts))]
