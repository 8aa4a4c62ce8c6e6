"""Permutations that are computed one position at a time, so none is ever stored."""

import dataclasses

from jaxdata.errors import whole_number
from jaxdata.plan.backend import Array, Backend
from jaxdata.plan.hashing import GOLDEN, scale_to, scramble

Key = tuple[Array, Array]

# A row escapes every swap with probability 2**-ROUNDS: less than one row of the largest source.
ROUNDS = 32


def permute(xp: Backend, position: Array, size: Array, key: Key) -> Array:
    """The swap-or-not shuffle (Hoang, Morris and Rogaway, 2012) of `range(size)`, at `position`.

    Each round pairs x with `pivot - x` and swaps the pairs that a keyed coin picks. All
    arguments are uint32; `position` and `key[0]` have one shape, to which the rest broadcast.
    """
    cover = size - 1
    for distance in (1, 2, 4, 8, 16):
        cover = cover | xp.right_shift(cover, distance)

    def swap(x: Array, counter: Array) -> Key:
        bits = scramble(xp, counter) ^ key[1]
        # Any pivot gives a permutation, so a slightly uneven one saves a division for free.
        pivot = bits & cover
        pivot = xp.where(pivot >= size, pivot - size, pivot)
        partner = xp.where(pivot >= x, pivot - x, pivot + size - x)
        coin = scramble(xp, xp.maximum(x, partner) ^ (bits * GOLDEN))
        return xp.where(xp.right_shift(coin, 31) > 0, partner, x), counter + GOLDEN

    return xp.loop(ROUNDS, swap, (position, key[0]))[0]


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlockShuffle:
    """A shuffle for data larger than memory: pass it as `Pipeline(..., shuffle=BlockShuffle())`.

    Each epoch visits blocks of `block` consecutive rows in a fresh order, `window` blocks at a
    time, and shuffles the rows of those blocks together.
    """

    block: int = 64
    window: int = 512

    def __post_init__(self) -> None:
        object.__setattr__(self, "block", whole_number("block", self.block, 1, 2**30))
        most = 2**30 // self.block
        object.__setattr__(self, "window", whole_number("window", self.window, 1, most))


def block_order(xp: Backend, blocks: BlockShuffle, position: Array, size: Array, key: Key) -> Array:
    """The order in which an epoch needs rows from disk: whole blocks, shuffled."""
    whole = xp.maximum(size // blocks.block, 1)
    block = position // blocks.block
    moved = permute(xp, xp.minimum(block, whole - 1), whole, key)
    row = xp.where(block < whole, moved * blocks.block + position % blocks.block, position)
    # A rotation moves the block borders, and with them the short last block, in every epoch.
    row = row + scale_to(xp, scramble(xp, key[0] ^ key[1]), size)
    return xp.where(row >= size, row - size, row)


def permute_blocks(
    xp: Backend, blocks: BlockShuffle, position: Array, size: Array, key: Key
) -> Array:
    """`block_order`, with the rows of each window shuffled among themselves."""
    span = blocks.block * blocks.window
    inside = position % span
    first = position - inside
    window_key = (scramble(xp, key[0] + first + 1), key[1])
    shuffled = first + permute(xp, inside, xp.minimum(size - first, span), window_key)
    return block_order(xp, blocks, shuffled, size, key)
