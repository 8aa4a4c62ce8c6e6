"""Says how far a stream has got in each source, so that another plan can go on from there."""

from typing import NamedTuple

import numpy as np


class Cursor(NamedTuple):
    """The example of one source that a stream would deliver next.

    Attributes:
      epoch: The number of its epoch.
      position: Its place in that epoch.
      epoch_rows: The number of rows in that epoch. The source may have gained more since.
      copies: Under `rounding="carry"`, how many of its copies have been delivered.
      turn_slots: Likewise, how many slots of the source's turn, if a batch ended within that.
      head: If not 0, the epoch had begun with this many rows when the source grew. It delivers
        those first, in the order that they had, and then the rest of its `epoch_rows`.
    """

    epoch: int
    position: int
    epoch_rows: int
    copies: int = 0
    turn_slots: int = 0
    head: int = 0

    @property
    def has_begun(self) -> bool:
        """Whether any row of the epoch has been delivered."""
        return bool(self.position or self.copies)

    def after_growth(self, ways: int, had: int, has: int, epochs: int | None) -> "Cursor":
        """Where a source goes on that `had` some rows at this cursor, and now `has` more.

        `ways` hosts or lanes deliver the copies of that many examples side by side. If some of
        those examples are of the next epoch, shuffling it anew would deliver them again. So the
        cursor moves past them, and that epoch keeps its order and gets the new rows at its end.
        """
        beyond = self.position + ways - self.epoch_rows
        if not self.copies or beyond <= 0 or self.epoch + 1 == epochs:
            return self
        if epochs is not None:
            beyond = min(beyond, (epochs - self.epoch - 1) * had)
        whole, last = divmod(beyond - 1, had)
        return Cursor(self.epoch + 1 + whole, last + 1, has, head=had)


class Origin(NamedTuple):
    """Where a plan takes over from an earlier one.

    Attributes:
      step: The first step of the new plan.
      cursors: The cursor of each source there.
      groups: For each source under the earlier plan, its repeat, and how many hosts or lanes took
        different examples of it side by side.
      epoch_rows: For each source, today's numbers of the rows in its cursor's epoch, as int64
        `[R, 2]` runs `(start, stop)`, with those of its head first; or None if those are all its
        rows in order.
    """

    step: int
    cursors: tuple[Cursor, ...]
    groups: tuple[tuple[int, int], ...]
    epoch_rows: tuple[np.ndarray | None, ...]
