"""Makes each row's random key, the field `_key`, and the numbers that ops draw from it."""

import dataclasses
import math

import numpy as np

from jaxdata.plan.backend import Array, Backend
from jaxdata.plan.hashing import GOLDEN, scale_to, scramble, words


def row_keys(xp: Backend, seed: int, step: Array, slot: Array) -> Array:
    """Returns the key of each row as uint32 `[..., 2]`, for `step` and `slot` that broadcast.

    The first word depends on the seed and the step. The second also encodes the slot, which is the
    row's position in the global batch, in a way that `Draws.slot` can undo.
    """
    return salted_keys(xp, key_salt(seed), step, slot)


def key_salt(seed: int) -> np.ndarray:
    """Returns all that the keys depend on of the seed, as uint32 `[2]`."""
    return words("key", seed)


def salted_keys(xp: Backend, salt: Array, step: Array, slot: Array) -> Array:
    """Returns `row_keys` for the seed whose `key_salt` is `salt`, which may be traced."""
    first = scramble(xp, scramble(xp, step ^ salt[0]) + salt[1])
    second = slot ^ scramble(xp, first)
    return xp.stack([first + second * 0, second], axis=-1)


@dataclasses.dataclass(frozen=True)
class Draws:
    """Named random numbers for N rows. The same name always gives the same numbers.

    Each method takes the draw's name and an optional `shape`, and returns `[N, *shape]`. A result
    depends only on the row's key, the scope and the name, so the host and the device agree on it
    bit for bit. Renaming a draw changes what a seed gives.

    Attributes:
      xp: The array library to compute with.
      key: uint32 `[N, 2]`, from `row_keys`.
      scope: A prefix for the names, which keeps the draws of different ops independent.
    """

    xp: Backend
    key: Array
    scope: str = ""

    def within(self, name: object) -> "Draws":
        """Returns draws that are independent of these, such as those for one op of a list."""
        return Draws(self.xp, self.key, f"{self.scope}/{name}")

    @property
    def slot(self) -> Array:
        """Each row's position in the global batch, as uint32 `[N]`."""
        return self.key[:, 1] ^ scramble(self.xp, self.key[:, 0])

    def shared_by(self, group: Array) -> "Draws":
        """Returns draws that are equal for the rows of a step whose uint32 `group` is equal."""
        key = self.xp.stack([self.key[:, 0], group ^ scramble(self.xp, self.key[:, 0])], axis=-1)
        return Draws(self.xp, key, self.scope)

    def copy_keys(self, name: str, count: int) -> Array:
        """Returns a key for each of `count` copies of each row, as uint32 `[N, count, 2]`.

        They have the form of `row_keys`. The first word depends on the step and the copy's number,
        and the second still encodes the row's slot in the batch.
        """
        first = self.shared_by(self.slot * 0).bits(name, (count,))
        return self.xp.stack([first, self.slot[:, None] ^ scramble(self.xp, first)], axis=-1)

    def bits(self, name: str, shape: tuple[int, ...] = ()) -> Array:
        """Draws uniform uint32 numbers."""
        xp, salt = self.xp, words(self.scope, name)
        step = scramble(xp, self.key[:, 0] ^ salt[0])
        row = scramble(xp, scramble(xp, self.key[:, 1] + step) ^ salt[1])
        if not shape:
            return row
        counter = np.arange(math.prod(shape), dtype=np.uint32).reshape(shape) * GOLDEN
        spread = (slice(None), *[None] * len(shape))
        return scramble(xp, scramble(xp, row[spread] + counter) ^ step[spread])

    def below(self, name: str, bound: Array, shape: tuple[int, ...] = ()) -> Array:
        """Draws uniform int32 numbers from 0 to `bound - 1`."""
        bound = self.xp.astype(self.xp.asarray(bound), np.uint32)
        return self.xp.astype(scale_to(self.xp, self.bits(name, shape), bound), np.int32)

    def chance(self, name: str, probability: float, shape: tuple[int, ...] = ()) -> Array:
        """Draws booleans that are true with the given probability."""
        bits = self.xp.right_shift(self.bits(name, shape), 8)
        return bits < np.uint32(round(probability * 2**24))

    def uniform(
        self, name: str, low: Array = 0.0, high: Array = 1.0, shape: tuple[int, ...] = ()
    ) -> Array:
        """Draws uniform float32 numbers, by scaling the open interval (0, 1) to `low` and `high`.

        Libraries may round floats differently, so an op whose pixels must be the same on the host
        and on the device cannot use it.
        """
        steps = self.xp.astype(self.xp.right_shift(self.bits(name, shape), 9), np.float32)
        return low + (high - low) * ((steps + 0.5) * 2.0**-23)
