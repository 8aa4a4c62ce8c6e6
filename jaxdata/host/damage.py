"""Checks the images that a load has left unchecked, before a batch reads them.

A decoder stops at the bottom of its crop, so what it notices would depend on the seed. Here each
image is decoded in full once, and the graph never gets to see a damaged one.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxdata.data.columns import RowSpec, blank_rows
from jaxdata.data.encoded import Encoded
from jaxdata.data.source import Source, table_of
from jaxdata.data.views import View
from jaxdata.ops.base import Batch


class Screened(NamedTuple):
    """A batch's rows with the damaged ones masked, and the rows to read for it, if any is sound."""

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

    def check(self, rows: Batch) -> Screened:
        """Checks the images of `[N]` planned rows.

        A damaged row raises, unless its load skips those. Its `_mask` is then False. It keeps its
        `_index`, which tells it from padding.
        """
        mask = rows["_mask"].copy()
        for place, view in self._views:
            here = mask & (rows["_source"] == place)
            mask[here] = view.collect(rows["_index"][here], self._are_sound)
        if (mask == rows["_mask"]).all():
            return Screened(rows, rows)
        rows = rows | {"_mask": mask}
        # A sound row is read in place of the others, padding included, and is blanked afterwards.
        sound = {k: np.where(mask, rows[k], rows[k][mask.argmax()]) for k in ("_source", "_index")}
        return Screened(rows, rows | sound if mask.any() else None)

    def _are_sound(self, column: Encoded, rows: np.ndarray) -> np.ndarray:
        return column.are_sound(rows, self._threads)


def damaged_rows(batch: Batch) -> int:
    """How many rows of a batch are masked although they are not padding."""
    return int((~batch["_mask"] & (batch["_index"] >= 0)).sum())
