"""Checks the images that a load has left unchecked, before a batch reads them.

A decoder stops at the bottom of its crop, so what it notices would depend on the seed. Here each
image is decoded in full once, and the graph never gets to see a damaged one.
"""

from collections.abc import Callable, Sequence

import numpy as np

from jaxdata.data.columns import RowSpec, blank_rows
from jaxdata.data.encoded import Encoded
from jaxdata.data.source import Source, table_of
from jaxdata.data.views import View
from jaxdata.ops.base import Batch


class Screen:
    """Stands between the plan and the reading of rows. It is false if there is nothing to check."""

    def __init__(self, sources: Sequence[Source], threads: int) -> None:
        self._threads = threads
        self._views: list[tuple[int, View]] = [
            (place, view)
            for place, source in enumerate(sources)
            for view in table_of(source).views.values()
            if any(isinstance(part, Encoded) and part.unchecked for part in view.parts)
        ]

    def __bool__(self) -> bool:
        return bool(self._views)

    def read(self, rows: Batch, read: Callable[[Batch], Batch], spec: RowSpec) -> Batch:
        """Makes the batch of `[N]` rows with `read`, which gives rows of `spec`.

        A damaged row raises, unless its load skips those. It is then blank, and its `_mask` is
        False. It keeps its `_index`, which tells it from padding.
        """
        if not self._views:
            return read(rows)
        mask = rows["_mask"].copy()
        for place, view in self._views:
            here = mask & (rows["_source"] == place)
            mask[here] = view.collect(rows["_index"][here], self._are_sound)
        if mask.all():
            return read(rows)
        rows = rows | {"_mask": mask}
        if not mask.any():
            return {name: blank_rows(field, len(mask)) for name, field in spec.items()} | rows
        # A sound row stands in for the others, padding included, and is then blanked.
        sound = {k: np.where(mask, rows[k], rows[k][mask.argmax()]) for k in ("_source", "_index")}
        batch = read(rows | sound)
        for name, field in spec.items():
            batch[name][~mask] = blank_rows(field, 1)
        return batch | rows

    def _are_sound(self, column: Encoded, rows: np.ndarray) -> np.ndarray:
        return column.are_sound(rows, self._threads)


def damaged_rows(batch: Batch) -> int:
    """How many rows of a batch are masked although they are not padding."""
    return int((~batch["_mask"] & (batch["_index"] >= 0)).sum())
