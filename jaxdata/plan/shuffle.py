"""Random permutations that are evaluated one position at a time, and so are never stored."""

import dataclasses

from jaxdata.errors import whole_number
from jaxdata.plan.backend import Array, Backend
from jaxdata.plan.hashing import GOLDEN, scale_to, scramble

Key = tuple[Array, Array]

# A row is never swapped with probability 2**-ROUNDS. With 32 rounds, less than one such row is
# expected even in the largest source.
ROUNDS = 32


def permute(xp: Backend, position: Array, size: Array, key: Key, rounds: int = ROUNDS) -> Array:
    """Returns the element at `position` of the permutation of `range(size)` that `key` selects.

    This is the swap-or-not shuffle (Hoang, Morris and Rogaway, 2012). Each round pairs x with
    `pivot - x`, and a hash of the key and the pair decides whether the two swap. All arguments are
    uint32. `position` and `key[0]` have the same shape, to which the others broadcast.
    """
    if xp.permute:
        return xp.permute(position, size, *key, rounds=rounds)
    bit_mask = size - 1
    for distance in (1, 2, 4, 8, 16):
        bit_mask = bit_mask | xp.right_shift(bit_mask, distance)

    def swap(x: Array, counter: Array) -> Key:
        bits = scramble(xp, counter) ^ key[1]
        # Masking avoids a division. It makes the pivot slightly non-uniform, which does no harm,
        # because every pivot gives a permutation.
        pivot = bits & bit_mask
        pivot = xp.where(pivot >= size, pivot - size, pivot)
        partner = xp.where(pivot >= x, pivot - x, pivot + size - x)
        coin = scramble(xp, xp.maximum(x, partner) ^ (bits * GOLDEN))
        return xp.where(xp.right_shift(coin, 31) > 0, partner, x), counter + GOLDEN

    return xp.loop(rounds, swap, (position, key[0]))[0]


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlockShuffle:
    """A shuffle that reads mostly in sequence, for data that is larger than memory.

    Each epoch visits blocks of consecutive rows in a new random order. It takes `window` blocks at
    a time, and shuffles their rows together.

    With `lanes`, the batch is cut into equal runs of adjacent slots, and each walks its own share
    of the epoch's blocks. A host that holds whole lanes thus reads blocks that no other host needs,
    apart from one where two shares meet. See docs/hosts.md.

    Attributes:
      block: The number of consecutive rows in a block.
      window: The number of blocks that are in use at a time, over all lanes. Each lane shuffles
        the rows of `window / lanes` blocks together, rounded up.
      lanes: The number of lanes, which must divide the batch size. Choose a multiple of every host
        count that the job may run on. The host count does not change a sharded source's batches.

    >>> import jaxdata as jd
    >>> train = jd.Pipeline(jd.load("sample"), batch_size=8, shuffle=BlockShuffle(block=16))
    >>> train.batch_at(0)["label"].shape
    (8,)
    >>> import numpy as np
    >>> rows = jd.from_arrays(value=np.arange(1000))
    >>> train = jd.Pipeline(rows, batch_size=8, shuffle=BlockShuffle(block=4, window=2, lanes=2))
    >>> np.ptp(train.batch_at(0)["value"].reshape(2, 4), axis=1).tolist()  # One block in each lane.
    [3, 3]
    """

    block: int = 64
    window: int = 512
    lanes: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "block", whole_number("block", self.block, 1, 2**30))
        most = 2**30 // self.block
        object.__setattr__(self, "window", whole_number("window", self.window, 1, most))
        object.__setattr__(self, "lanes", whole_number("lanes", self.lanes, 1, 2**16))

    def __repr__(self) -> str:
        lanes = f", lanes={self.lanes}" if self.lanes > 1 else ""
        return f"BlockShuffle(block={self.block}, window={self.window}{lanes})"


def lanes_of(shuffle: bool | BlockShuffle) -> int:
    """Returns the number of lanes into which a pipeline's `shuffle` cuts the batch."""
    return shuffle.lanes if isinstance(shuffle, BlockShuffle) else 1


def window_rows(blocks: BlockShuffle) -> int:
    """Returns the number of rows that each lane shuffles together."""
    return blocks.block * -(-blocks.window // blocks.lanes)


def block_order(xp: Backend, blocks: BlockShuffle, position: Array, size: Array, key: Key) -> Array:
    """Returns the row at `position` of an epoch that shuffles whole blocks, but not their rows.

    This is the order in which the epoch reads from disk.
    """
    return _row_of_blocks(xp, blocks, _in_lane(xp, blocks, position, size)[0], size, key)


def permute_blocks(
    xp: Backend, blocks: BlockShuffle, position: Array, size: Array, key: Key
) -> Array:
    """Returns the row at `position` of `block_order`, after shuffling within each window."""
    place, start, end = _in_lane(xp, blocks, position, size)
    # Windows hold whole blocks, so a lane that starts within a block has a shorter first one.
    span = window_rows(blocks)
    border = place - (place - start + start % blocks.block) % span
    first, last = xp.maximum(border, start), xp.minimum(border + span, end)
    window_key = (scramble(xp, key[0] + first + 1), key[1])
    shuffled = first + permute(xp, place - first, last - first, window_key)
    return _row_of_blocks(xp, blocks, shuffled, size, key)


def _in_lane(
    xp: Backend, blocks: BlockShuffle, position: Array, size: Array
) -> tuple[Array, Array, Array]:
    """Returns a position's place among the shuffled blocks, and where its share starts and ends.

    The shuffled blocks are laid end to end and cut into one share for each lane. The epoch takes
    a row from each share in turn. Its order thus does not depend on the batch size, and one
    position says how far all lanes have got.
    """
    if blocks.lanes == 1:
        return position, size * 0, size
    share, shortest, longer = position % blocks.lanes, size // blocks.lanes, size % blocks.lanes
    start, end = (n * shortest + xp.minimum(n, longer) for n in (share, share + 1))
    return start + position // blocks.lanes, start, end


def _row_of_blocks(
    xp: Backend, blocks: BlockShuffle, position: Array, size: Array, key: Key
) -> Array:
    """Returns the row at `position` of the epoch's shuffled blocks, laid end to end."""
    whole = xp.maximum(size // blocks.block, 1)
    block = position // blocks.block
    moved = permute(xp, xp.minimum(block, whole - 1), whole, key)
    row = xp.where(block < whole, moved * blocks.block + position % blocks.block, position)
    # Adding a random offset, modulo the size, gives each epoch different block boundaries. It also
    # changes which rows are in the short last block.
    row = row + scale_to(xp, scramble(xp, key[0] ^ key[1]), size)
    return xp.where(row >= size, row - size, row)
