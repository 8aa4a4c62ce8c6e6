"""The per-row `_key`, and the random numbers that ops draw from it."""

import dataclasses
import math

import numpy as np

from jaxdata.plan.backend import Array, Backend
from jaxdata.plan.hashing import GOLDEN, scale_to, scramble, words


def row_keys(xp: Backend, seed: int, step: Array, slot: Array) -> Array:
    """uint32 `[..., 2]`: a word for the step, and one from which the slot can be read back."""
    salt = words("key", seed)
    first = scramble(xp, scramble(xp, step ^ salt[0]) + salt[1])
    second = slot ^ scramble(xp, first)
    return xp.stack([first + second * 0, second], axis=-1)


@dataclasses.dataclass(frozen=True)
class Draws:
    """Named random numbers for N rows. The same name always gives the same numbers.

    Results have shape `[N, *shape]`. They depend on the row's key and the scope alone, so the
    host and the device agree on them bit for bit.
    """

    xp: Backend
    key: Array
    scope: str = ""

    def within(self, name: object) -> "Draws":
        """Draws unrelated to these, such as those of one op in a list."""
        return Draws(self.xp, self.key, f"{self.scope}/{name}")

    @property
    def slot(self) -> Array:
        """uint32 `[N]`: each row's place in the global batch."""
        return self.key[:, 1] ^ scramble(self.xp, self.key[:, 0])

    def shared_by(self, group: Array) -> "Draws":
        """Draws that agree between rows of one step whose uint32 `group` is equal."""
        key = self.xp.stack([self.key[:, 0], group ^ scramble(self.xp, self.key[:, 0])], axis=-1)
        return Draws(self.xp, key, self.scope)

    def bits(self, name: str, shape: tuple[int, ...] = ()) -> Array:
        """Uniform uint32."""
        xp, salt = self.xp, words(self.scope, name)
        step = scramble(xp, self.key[:, 0] ^ salt[0])
        row = scramble(xp, scramble(xp, self.key[:, 1] + step) ^ salt[1])
        if not shape:
            return row
        counter = np.arange(math.prod(shape), dtype=np.uint32).reshape(shape) * GOLDEN
        spread = (slice(None), *[None] * len(shape))
        return scramble(xp, scramble(xp, row[spread] + counter) ^ step[spread])

    def below(self, name: str, bound: Array, shape: tuple[int, ...] = ()) -> Array:
        """Uniform int32 from 0 to `bound - 1`."""
        bound = self.xp.astype(self.xp.asarray(bound), np.uint32)
        return self.xp.astype(scale_to(self.xp, self.bits(name, shape), bound), np.int32)

    def chance(self, name: str, probability: float, shape: tuple[int, ...] = ()) -> Array:
        """True with the given probability."""
        bits = self.xp.right_shift(self.bits(name, shape), 8)
        return bits < np.uint32(round(probability * 2**24))

    def uniform(
        self, name: str, low: Array = 0.0, high: Array = 1.0, shape: tuple[int, ...] = ()
    ) -> Array:
        """Uniform float32, inside (0, 1) before scaling. Not for host ops: floats round."""
        steps = self.xp.astype(self.xp.right_shift(self.bits(name, shape), 9), np.float32)
        return low + (high - low) * ((steps + 0.5) * 2.0**-23)
