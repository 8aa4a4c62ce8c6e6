"""Says how far a stream has got in each source, so that another plan can go on from there."""

from typing import NamedTuple

import numpy as np


class Cursor(NamedTuple):
    """The example of one source that a stream would deliver next.

    Attributes:
      epoch: The number of its epoch.
      position: Its place in that epoch.
      epoch_rows: The number of rows that the epoch began with.
      copies: Under `rounding="carry"`, how many of its copies have been delivered.
      turn_slots: Likewise, how many slots of the source's turn, if a batch ended within that.
    """

    epoch: int
    position: int
    epoch_rows: int
    copies: int = 0
    turn_slots: int = 0

    @property
    def has_begun(self) -> bool:
        """Whether any row of the epoch has been delivered."""
        return bool(self.position or self.copies)

    def before_growth(self, ways: int, rows: int, epochs: int | None) -> "Cursor":
        """Where a source that had `rows` rows goes on once it has more.

        `ways` hosts or lanes deliver the copies of that many examples side by side. If some of
        those examples are of the next epoch, that epoch has begun, and must keep its size and its
        order. Only the cursor's epoch does so, and the cursor therefore skips the remaining copies.
        """
        beyond = self.position + ways - self.epoch_rows
        if not self.copies or beyond <= 0 or self.epoch + 1 == epochs:
            return self
        whole, position = divmod(beyond, rows)
        if epochs is not None and self.epoch + 1 + whole >= epochs:
            return Cursor(epochs, 0, rows)
        return Cursor(self.epoch + 1 + whole, position, rows)


class Origin(NamedTuple):
    """Where a plan takes over from an earlier one.

    Attributes:
      step: The first step of the new plan.
      cursors: The cursor of each source there.
      groups: For each source under the earlier plan, its repeat, and how many hosts or lanes took
        different examples of it side by side.
      epoch_rows: For each source, today's numbers of the rows in its cursor's epoch, as int64
        `[R, 2]` ascending runs `(start, stop)`; or None if those are all its rows.
    """

    step: int
    cursors: tuple[Cursor, ...]
    groups: tuple[tuple[int, int], ...]
    epoch_rows: tuple[np.ndarray | None, ...]
