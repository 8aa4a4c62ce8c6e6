"""Which two rows are mixed. It goes by slots alone, so the device count cannot change it."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxdata.errors import one_of, whole_number
from jaxdata.ops.base import Batch, Context, field
from jaxdata.ops.custom import in_groups
from jaxdata.plan.draws import Draws


class Pairing:
    """Pairs the first half of each group of adjacent slots with the second half.

    Copies of an example are adjacent, so half a group of at least the repeat keeps them apart.
    """

    def __init__(self, mode: str, group: int | None) -> None:
        if mode == "half":
            raise ValueError(
                "mode='half' would halve the batch. Use mode='elem', which mixes rows in the same "
                "way; with group=2 and twice the batch size, [::2] of a batch is timm's result."
            )
        self._mode = one_of("mode", mode, ("batch", "pair", "elem"))
        self._group = None if group is None else whole_number("group", group, 2)
        if self._group and self._group % 2:
            raise ValueError(f"group must be even, found {group}. Use {self._group + 1}.")

    def partners(self, tree: Any, context: Context) -> Any:
        """The arrays `[N, ...]` with each row in its partner's place."""
        least = 2 * max(context.repeats)
        size = self._group or 1 << (least - 1).bit_length()
        if size < least:
            raise ValueError(
                f"group={size} would pair copies of one example under repeat={least // 2}. "
                f"Use a group of at least {least}."
            )

        def swap(x: jax.Array) -> jax.Array:
            halves = x.reshape(len(x), 2, size // 2, *x.shape[2:])
            return halves[:, ::-1].reshape(-1, *x.shape[2:])

        return jax.tree.map(swap, in_groups(tree, size))

    def allowed(self, batch: Batch, context: Context) -> jax.Array:
        """Whether a row and its partner are both real, and different examples.

        One example can meet itself where an epoch ends, or when a source is tiny.
        """
        own = [field(batch, name) for name in ("_mask", "_index", "_source")]
        other = self.partners(own, context)
        return own[0] & other[0] & ((own[1] != other[1]) | (own[2] != other[2]))

    def draws(self, draws: Draws, context: Context) -> Draws:
        """Draws that are the same for the whole batch, for a pair, or for no two rows."""
        if self._mode == "batch":
            return draws.shared_by(draws.slot * 0)
        if self._mode == "pair":
            return draws.shared_by(jnp.minimum(draws.slot, self.partners(draws.slot, context)))
        return draws
