"""Ops that hold other ops, and apply them to another field, to one source, or to several copies."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxdata.data.source import Source
from jaxdata.errors import whole_number
from jaxdata.ops.base import Batch, Kernel, Op, factory, field
from jaxdata.ops.custom import Function, as_ops
from jaxdata.plan.draws import Draws
from jaxdata.plan.schedule import BOOKKEEPING


@dataclasses.dataclass(frozen=True)
class Group(Kernel):
    """Several ops, with the field or the source to apply them to. `chain.place` takes it apart."""

    ops: tuple[Op, ...]
    other_field: str | None = None
    source: int | Source | None = None


@factory
def on(field: str, *ops: Op | Function) -> Kernel:
    """Applies ops to another field than `image`.

    The field takes the place of `image`, also in the example that a function of yours gets. For
    `one_hot`, it takes the place of `label`. The ops have draws of their own, so a crop here does
    not follow a crop of the image.

    Args:
      field: The name of the field.
      *ops: One or more ops that can run in the list that this op is in.

    Returns:
      An op for `host` or `device`.

    >>> import numpy as np, jaxdata as jd
    >>> data = jd.from_arrays(latent=np.zeros((4, 8, 8, 4), np.float32))
    >>> train = jd.Pipeline(data, batch_size=2, device=[on("latent", jd.ops.random_crop(6))])
    >>> train.on_device(train.batch_at(0))["latent"].shape
    (2, 6, 6, 4)
    """
    if not isinstance(field, str) or field.startswith("_"):
        raise TypeError(f"field must be the name of one of the data's fields, found {field!r}.")
    return Group(_checked(ops), other_field=field)


@factory
def only(source: int | Source, *ops: Op | Function) -> Kernel:
    """Applies ops to the rows of one source of a mix, and leaves the other rows as they are.

    Together the ops must keep the shape and dtype of every field, since the rows share a batch.
    The exception is a resize that comes first on the host, which may give a source the size of
    the others. Mixup and CutMix change only this source's rows, but take their partners from all.
    In a mix with `rounding="step"`, each batch has one source, so the ops may change any shape.

    Args:
      source: The source's place in the mix, from 0, or the source itself.
      *ops: One or more ops that can run in the list that this op is in.

    Returns:
      An op for `host` or `device`.

    >>> import jaxdata as jd
    >>> data = jd.mix([jd.load("sample", "train"), jd.load("sample", "test")], [1, 1])
    >>> train = jd.Pipeline(data, batch_size=8, host=[only(0, jd.ops.pad_crop(4), jd.ops.flip())])
    >>> train.batch_at(0)["image"].shape
    (8, 28, 28, 1)
    """
    chosen = source if isinstance(source, Source) else whole_number("source", source)
    return Group(_checked(ops), source=chosen)


def _checked(ops: tuple[Any, ...]) -> tuple[Op, ...]:
    if not ops:
        raise ValueError("it has no ops. Give one or more after the first argument.")
    if isinstance(ops[0], list | tuple):
        raise TypeError("give the ops as separate arguments, not as a list: write *ops.")
    return as_ops("it", ops)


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
        """Replaces the field `name` by the copies, in JAX."""
        image, others = field(batch, name), {k: x for k, x in batch.items() if k != name}
        self.require_free(others)
        return others | {
            view: jnp.broadcast_to(image[:, None], (len(image), count, *image.shape[1:]))
            for view, count in self.counts.items()
        }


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


def copy_draws(root: Draws, count: int) -> Draws:
    """Returns the draws of all copies as `N * count` rows, or `root` if the count is 0."""
    if not count:
        return root
    return Draws(root.xp, root.xp.reshape(root.copy_keys("copies", count), (-1, 2)), root.scope)


def on_each_copy(
    function: Callable[[Draws, Batch], Batch], root: Draws, batch: Batch, name: str, count: int
) -> Batch:
    """Maps a JAX function of a batch over the copies in the field `name`."""
    require_copies(name, field(batch, name).shape[1:], count)
    shown = {k: batch[k] for k in BOOKKEEPING if k in batch}

    def one(key: jax.Array, image: jax.Array) -> jax.Array:
        given = shown | {"image": image, "_key": key}
        return the_image(function(Draws(root.xp, key, root.scope), given))

    return {**batch, name: jax.vmap(one, 1, 1)(root.copy_keys("copies", count), batch[name])}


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
