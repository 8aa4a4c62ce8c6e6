"""`views`: several augmented copies of each image, in fields of their own."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxdata.errors import whole_number
from jaxdata.ops.base import Batch, Context, Kernel, Op, factory, field
from jaxdata.ops.custom import Function, as_ops
from jaxdata.plan.backend import Array
from jaxdata.plan.draws import Draws
from jaxdata.plan.hashing import scramble
from jaxdata.plan.schedule import BOOKKEEPING

MOST_COPIES = 256


@dataclasses.dataclass(frozen=True)
class Views(Kernel):
    """Replaces the image by `counts[name]` equal copies under each name.

    `chain.place` lays each view's `ops` out after it, as ops on each copy in that field.
    """

    lists = ("host", "device")
    counts: Mapping[str, int]
    ops: Mapping[str, tuple[Op, ...]]

    def require_free(self, fields: Any) -> None:
        """Raises if a view would overwrite one of these fields."""
        if taken := [name for name in self.counts if name in fields]:
            raise ValueError(
                f"the data already has a field {taken[0]!r}. Give the view another name."
            )

    def spread(self, batch: Batch, name: str) -> Batch:
        """The JAX implementation, on the field `name`."""
        image, others = field(batch, name), {k: x for k, x in batch.items() if k != name}
        self.require_free(others)
        return others | {
            view: jnp.broadcast_to(image[:, None], (len(image), count, *image.shape[1:]))
            for view, count in self.counts.items()
        }

    def apply(self, draws: Draws, batch: Batch, context: Context) -> Batch:
        return self.spread(batch, self.field)


@factory
def views(**named: tuple[int, Sequence[Op | Function]]) -> Kernel:
    """Makes several augmented copies of each image from one decoding, as DINO and SimCLR need.

    Each copy has random draws of its own. Later ops reach a view through `ops.on(name, ...)`, and
    draw anew for each copy too. A function of yours in a view gets one copy as `image`, without the
    row's other fields, and returns it as `image`.

    Args:
      **named: For each view, `name=(count, ops)`: how many copies to make, from 1 to 256, and the
        list of ops for each. The ops must be able to run in the list that this op is in. For images
        of any size, each view starts with a resize.

    Returns:
      An op for `host` or `device`. It replaces `image` by one field `[count, H, W, C]` for each
      name. The other fields stay as they are.

    >>> import jaxdata as jd
    >>> crops = views(large=(2, [jd.ops.pad_crop(2)]), small=(4, [jd.ops.random_resized_crop(12)]))
    >>> batch = jd.Pipeline(jd.load("sample"), batch_size=8, host=[crops]).batch_at(0)
    >>> batch["large"].shape, batch["small"].shape
    ((8, 2, 28, 28, 1), (8, 4, 12, 12, 1))
    """
    if not named:
        raise ValueError("it has no views. Give one or more, such as crops=(2, [ops.flip()]).")
    counts, ops = {}, {}
    for name, view in named.items():
        if not name or name.startswith("_"):
            raise ValueError(f"a view's name may not be empty or start with _, found {name!r}.")
        if not isinstance(view, tuple | list) or len(view) != 2 or isinstance(view[0], Op):
            raise TypeError(
                f"{name} must be (count, ops), such as (2, [ops.flip()]); found {view!r}."
            )
        counts[name] = whole_number(f"The count of {name}", view[0], 1, MOST_COPIES)
        ops[name] = as_ops(f"the second entry of {name}", view[1])
        if not isinstance(view[1], Sequence):
            raise TypeError(f"the ops of {name} must be in a list; found {view[1]!r}.")
    return Views(counts, ops)


def copy_keys(root: Draws, count: int) -> Array:
    """Returns a key for each copy of each row, as uint32 `[N, count, 2]`.

    They have the form of `plan.draws.row_keys`. The first word depends on the step and the copy's
    number, and the second still encodes the row's slot in the batch.
    """
    first = root.shared_by(root.slot * 0).bits("copies", (count,))
    return root.xp.stack([first, root.slot[:, None] ^ scramble(root.xp, first)], axis=-1)


def copy_draws(root: Draws, count: int) -> Draws:
    """The draws of all copies as `N * count` rows. A count of 0 stands for no view, and `root`."""
    if not count:
        return root
    return Draws(root.xp, root.xp.reshape(copy_keys(root, count), (-1, 2)), root.scope)


def on_each_copy(
    function: Callable[[Draws, Batch], Batch], root: Draws, batch: Batch, name: str, count: int
) -> Batch:
    """Maps a JAX function of a batch over the copies in the field `name`."""
    require_copies(name, field(batch, name).shape[1:], count)
    shown = {k: batch[k] for k in BOOKKEEPING if k in batch}

    def one(key: jax.Array, image: jax.Array) -> jax.Array:
        given = shown | {"image": image, "_key": key}
        return the_image(function(Draws(root.xp, key, root.scope), given))

    return {**batch, name: jax.vmap(one, 1, 1)(copy_keys(root, count), batch[name])}


def require_copies(name: str, shape: tuple[Any, ...], count: int) -> None:
    """Raises unless a row of this shape still holds the copies of a view."""
    if shape[:1] != (count,):
        raise ValueError(
            f"the view {name!r} had {count} copies, and an earlier function has made it "
            f"{list(shape)}. Put this op before that function."
        )


def the_image(result: Mapping[str, Any]) -> Any:
    """Takes the image from what an op has made of one copy."""
    if (found := [name for name in result if name not in BOOKKEEPING]) != ["image"]:
        raise ValueError(
            f"in a view it must return 'image' alone, and it returned {found}. "
            "Change other fields in an op of their own, outside the view."
        )
    return result["image"]
