"""Integer arithmetic in 32-bit words: hashes of counters, and 64-bit numbers as pairs of words.

A pair has its high word first. Changing any constant of a hash would change the batches that every
seed gives.
"""

import hashlib
from collections.abc import Iterable

import numpy as np

from jaxdata.plan.backend import Array, Backend

GOLDEN = np.uint32(0x9E3779B9)  # 2**32 divided by the golden ratio. Its multiples spread evenly.


def words(*parts: object) -> np.ndarray:
    """Hashes `parts` to two uint32 words, which are unrelated for different `parts`."""
    digest = hashlib.sha256("/".join(map(str, parts)).encode()).digest()
    return np.frombuffer(digest[:8], "<u4").astype(np.uint32)


def scramble(xp: Backend, x: Array) -> Array:
    """Hashes uint32 to uint32, one to one, so that every input bit affects every output bit.

    The shifts and multipliers are those of Chris Wellons's lowbias32.
    """
    x = (x ^ xp.right_shift(x, 16)) * np.uint32(0x7FEB352D)
    x = (x ^ xp.right_shift(x, 15)) * np.uint32(0x846CA68B)
    return x ^ xp.right_shift(x, 16)


def scale_to(xp: Backend, bits: Array, bound: Array) -> Array:
    """Maps uniform uint32 `bits` to uniform numbers below `bound`.

    It computes `bits * bound // 2**32` from 16-bit halves, so that it needs no 64-bit integers.
    """
    a, b = xp.right_shift(bits, 16), bits & 0xFFFF
    c, d = xp.right_shift(bound, 16), bound & 0xFFFF
    middle = a * d + xp.right_shift(b * d, 16)
    return a * c + xp.right_shift(middle, 16) + xp.right_shift(b * c + (middle & 0xFFFF), 16)


Wide = tuple[Array, Array]


def table(numbers: Iterable[int]) -> np.ndarray:
    """Returns uint32 `[2, N]`: the high and the low words of N numbers."""
    return np.array([divmod(number, 2**32) for number in numbers], np.uint32).T.copy()


def look_up(xp: Backend, words: Array, at: Array) -> Wide:
    """Returns entries of a `table`."""
    return xp.take(words[0], at), xp.take(words[1], at)


def product(xp: Backend, a: Array, b: Array) -> Wide:
    """Multiplies two uint32 numbers."""
    return scale_to(xp, a, b), a * b


def add(xp: Backend, a: Wide, b: Array) -> Wide:
    """Adds a uint32 number."""
    low = a[1] + b
    return a[0] + xp.astype(low < b, np.uint32), low


def subtract(xp: Backend, a: Wide, b: Wide) -> Wide:
    """Returns `a - b`, which must not be negative."""
    return a[0] - b[0] - xp.astype(a[1] < b[1], np.uint32), a[1] - b[1]


def times(xp: Backend, a: Wide, b: Array) -> Wide:
    """Multiplies by a uint32 number. The result must fit."""
    high, low = product(xp, a[1], b)
    return high + a[0] * b, low


def scaled(xp: Backend, a: Wide, fraction: Wide) -> tuple[Wide, Wide]:
    """Returns `divmod(a * fraction, 2**64)`: the whole part and the rest of a fraction of `a`."""
    lowest, one, other = (product(xp, a[i], fraction[j]) for i, j in ((1, 1), (1, 0), (0, 1)))
    one = add(xp, one, lowest[0])
    other = add(xp, other, one[1])
    whole = add(xp, add(xp, product(xp, a[0], fraction[0]), one[0]), other[0])
    return whole, (other[1], lowest[1])


def reciprocal(divisor: int) -> int:
    """Returns the fraction with which `divide` avoids a division."""
    return (2**64 - 1) // divisor


def divide(xp: Backend, a: Wide, divisor: Array, inverse: Wide) -> tuple[Wide, Array]:
    """Returns `divmod(a, divisor)`, given the `reciprocal` of a divisor that is below 2**31."""
    quotient = scaled(xp, a, inverse)[0]  # It is exact, or one too small.
    rest = a[1] - quotient[1] * divisor
    over = xp.astype(rest >= divisor, np.uint32)
    return add(xp, quotient, over), rest - over * divisor
