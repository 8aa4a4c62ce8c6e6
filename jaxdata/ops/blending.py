"""Mixup and CutMix, which combine the images, labels, masks and boxes of two rows on the device.

A row's partner depends on the step and on its group of adjacent rows, and never on the number
of devices.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp

from jaxdata.errors import number_between, one_of, true_or_false, whole_or_none
from jaxdata.ops import moving_boxes
from jaxdata.ops._math.pixels import Edges, in_box
from jaxdata.ops._math.sampling import beta, concentration
from jaxdata.ops.base import (
    JAX,
    Batch,
    Context,
    Kernel,
    factory,
    field,
    field_names,
    least_and_most,
    per_row,
    require_float,
)
from jaxdata.ops.converting import Smoothing, Targets
from jaxdata.ops.custom import in_groups
from jaxdata.ops.following import followed, refuse
from jaxdata.ops.kernels import Moving, require_image
from jaxdata.plan.draws import Draws


class Partners(NamedTuple):
    """The pairs of one step.

    Attributes:
      positions: int32 `[groups, size]`, the position of each row's partner within their group. A
        row without a partner has its own position.
    """

    positions: jax.Array

    @property
    def found(self) -> jax.Array:
        """Whether each row has a partner, as bool `[N]`."""
        return (self.positions != jnp.arange(self.positions.shape[1])).ravel()

    def of(self, tree: Any) -> Any:
        """Returns a pytree of `[N, ...]` arrays with each row replaced by its partner's."""
        chex.assert_tree_shape_prefix(tree, (self.positions.size,))

        def gather(x: jax.Array) -> jax.Array:
            return jax.vmap(lambda rows, at: rows[at])(x, self.positions)

        def gather_unfused(x: jax.Array) -> jax.Array:
            # XLA's CPU backend ignores optimization barriers. It would fuse the earlier ops into
            # the gather, and compute them again one value at a time. It never fuses across a
            # conditional, so this one serves as the barrier.
            return jax.lax.cond(self.found.any(), gather, lambda same: same, x)

        def swap(x: jax.Array) -> jax.Array:
            swapped = jax.lax.platform_dependent(x, cpu=gather_unfused, default=gather)
            return swapped.reshape(-1, *x.shape[2:])

        return jax.tree.map(swap, in_groups(tree, self.positions.shape[1]))


class Pairing:
    """Pairs rows at random within each group of adjacent rows, anew at every step."""

    def __init__(self, mode: str, group: int | None) -> None:
        if mode == "half":
            raise ValueError(
                "mode='half' would halve the batch. Use mode='elem', which pairs rows in the same "
                "way; with group=2 and twice the batch size, [::2] of a batch is timm's result."
            )
        self._mode = one_of("mode", mode, ("batch", "pair", "elem"))
        self._group = whole_or_none("group", group, 2)
        if self._group and self._group % 2:
            raise ValueError(f"group must be even, found {group}. Use {self._group + 1}.")

    def group_size(self, context: Context) -> int:
        """Returns the number of adjacent rows among which partners are drawn."""
        least = 2 * max(context.repeats)
        size = self._group or 1 << (least - 1).bit_length()
        if size < least:
            raise ValueError(
                f"group={size} would pair copies of one example under repeat={least // 2}, or the "
                f"rows of a source's group that fills as many slots. Use group={least} or more."
            )
        return size

    def partners(self, draws: Draws, batch: Batch, context: Context) -> Partners:
        """Makes as many pairs of different examples as each group allows, leaving out padding."""
        size = self.group_size(context)
        example = "_group" if "_group" in batch else "_index"
        rows = in_groups([field(batch, name) for name in ("_mask", example, "_source")], size)
        sort_keys = draws.shared_by(draws.slot // size).bits("partners", (size,))[::size]
        positions = jax.vmap(_match)(sort_keys, *rows)
        # The barrier makes XLA compute this once for each row, and not again for each pixel.
        return Partners(jax.lax.optimization_barrier(positions))

    def draws(self, draws: Draws, partners: Partners) -> Draws:
        """Returns draws that the batch, each pair or no rows share, depending on the mode."""
        if self._mode == "batch":
            return draws.shared_by(draws.slot * 0)
        if self._mode == "pair":
            return draws.shared_by(jnp.minimum(draws.slot, partners.of(draws.slot)))
        return draws


def _match(sort_keys: jax.Array, mask: jax.Array, index: jax.Array, source: jax.Array) -> jax.Array:
    """Returns the position of each row's partner in one group. All arguments are `[size]`.

    The rows are sorted by the random `sort_keys`, with the copies of an example next to each other
    and padding last. The first half of the real rows is then paired with the second half, in order.
    Two copies face each other only if their example fills more than half of the real rows. All
    other rows are then already paired, so those copies stay without a partner.
    """
    chex.assert_rank(sort_keys, 1)
    chex.assert_equal_shape([sort_keys, mask, index, source])
    same = (index[:, None] == index) & (source[:, None] == source)
    first_copy = same.argmax(axis=1)
    order = jnp.lexsort((sort_keys, first_copy, sort_keys[first_copy], ~mask))
    rank, count = jnp.argsort(order), mask.sum()
    half = (count + 1) // 2
    opposite = jnp.where(rank < half, rank + half, rank - half)
    other = order[jnp.minimum(opposite, len(order) - 1)]
    paired = mask & (opposite < count) & (first_copy[other] != first_copy)
    return jnp.where(paired, other, jnp.arange(len(order)))


def pasted(
    batch: Batch,
    context: Context,
    partners: Partners,
    cut: jax.Array,
    patch: Sequence[Edges],
    box_fields: Sequence[str],
) -> Batch:
    """Gives each row the annotations of its partner within a patch. The image is left as it is.

    Args:
      batch: Fields with one leading dimension.
      context: Which fields follow the image.
      partners: The row that each patch comes from.
      cut: bool `[N]`, the rows that get a patch at all.
      patch: The edges of the patch's rows and of its columns, in pixels.
      box_fields: The fields that have an entry for each box.
    """
    (top, bottom), (left, right) = patch
    size = jnp.array(batch["image"].shape[-3:-1] * 2, jnp.float32)
    corners = jnp.stack([top, left, bottom, right], axis=-1) / size

    def paste(values: jax.Array, scale: int = 1, *_: Any) -> jax.Array:
        edges = [(first * scale, end * scale) for first, end in patch]
        return jnp.where(per_row(cut, values) & in_box(values, *edges), partners.of(values), values)

    def paste_masks(masks: jax.Array, _: int) -> jax.Array:
        return paste(masks[..., None])[..., 0]

    def join_boxes(boxes: jax.Array) -> jax.Array:
        own = moving_boxes.outside(JAX, boxes, corners)
        brought = moving_boxes.inside(JAX, partners.of(boxes), corners)
        uncut = jnp.concatenate([boxes, jnp.zeros_like(boxes)], axis=1)
        return jnp.where(per_row(cut, boxes), jnp.concatenate([own, brought], axis=1), uncut)

    counts = [batch[name].shape[1:2] for name in context.boxes if name in batch]
    joined = {}
    for name in box_fields:
        if (values := field(batch, name)).shape[1:2] not in counts or name in context.annotations:
            raise ValueError(
                f"box_fields has {name!r}, which is not a further field with an entry for each "
                "box. Name the boxes in the pipeline's boxes=, and pad both to one length."
            )
        joined[name] = jnp.concatenate([values, partners.of(values)], axis=1)
    return followed(batch, context, paste_masks, join_boxes, paste) | joined


SideRange = tuple[float, float]


class _Methods(NamedTuple):
    """The parameters of blending and of cutting, and the chance of a cut if both are in use."""

    alpha: float
    cutmix_alpha: float
    minmax: SideRange | None
    switch: float


@factory
def mixup(
    *,
    num_classes: int | None = None,
    alpha: float = 1.0,
    cutmix_alpha: float = 0.0,
    cutmix_minmax: Sequence[float] | None = None,
    probability: float = 1.0,
    switch_probability: float = 0.5,
    mode: str = "batch",
    correct_lambda: bool = True,
    smoothing: Smoothing = 0.0,
    group: int | None = None,
) -> Kernel:
    """Blends each image with that of another row, and blends their labels to match.

    Partners are drawn anew at each step. A partner is never padding, a copy of the same example, or
    in the same group of a `grouped` source. A row that is left without one stays as it is.
    Aligned fields are blended like the image.

    Args:
      num_classes: The number of classes. Leave it out if the data has no `label`.
      alpha: A row keeps a share lambda ~ Beta(alpha, alpha) of itself. 0 turns blending off, and
        leaves only CutMix.
      cutmix_alpha: If above 0, CutMix is used too, with this as its `alpha`.
      cutmix_minmax: If given, CutMix is used too, with this as its `minmax`.
      probability: The chance that a row is combined with its partner at all.
      switch_probability: The chance of CutMix in place of blending, when both are in use.
      mode: Which rows share those decisions, lambda and the box: the global "batch", the two rows
        of a "pair", or none ("elem").
      correct_lambda: Whether CutMix weighs the labels by the area of its box after the border has
        clipped it, and not by the lambda that was drawn.
      smoothing: The share of each label that is spread evenly over all classes. It is one number,
        or one for each source of a mix.
      group: Partners are drawn within groups of this many adjacent rows. It must be even, at least
        twice the largest `repeat` times `take`, and divide each device's share of the batch. The
        default is the smallest power of two that is large enough.

    Returns:
      An op for `device` that takes uint8 or float `[H, W, C]`, and keeps that shape and dtype. It
      turns `label`, a class number or a distribution, into float32 `[num_classes]`.

    >>> import jaxdata as jd
    >>> train = jd.Pipeline(jd.load("sample"), batch_size=8, device=[mixup(num_classes=10)])
    >>> train.on_device(train.batch_at(0))["label"].shape
    (8, 10)
    """
    alpha, cutmix_alpha = (
        concentration(name, value) if number_between(name, value, 0, 1e4) else 0
        for name, value in (("alpha", alpha), ("cutmix_alpha", cutmix_alpha))
    )
    minmax = _side_range("cutmix_minmax", cutmix_minmax)
    if not (alpha or cutmix_alpha or minmax):
        raise ValueError("alpha and cutmix_alpha are both 0. Raise one, or use ops.one_hot.")
    switch = number_between("switch_probability", switch_probability)
    return _blending(
        Pairing(mode, group),
        whole_or_none("num_classes", num_classes, 1),
        smoothing,
        probability,
        correct_lambda,
        _Methods(alpha, cutmix_alpha, minmax, switch),
    )


@factory
def cutmix(
    *,
    num_classes: int | None = None,
    alpha: float = 1.0,
    minmax: Sequence[float] | None = None,
    probability: float = 1.0,
    mode: str = "batch",
    correct_lambda: bool = True,
    smoothing: Smoothing = 0.0,
    group: int | None = None,
    box_fields: Sequence[str] = (),
) -> Kernel:
    """Fills a box of each image from another row's image, and blends their labels by area.

    Partners are drawn as in `mixup`. Masks and aligned fields are pasted like the image. Boxes
    `[K, 4]` become `[2 * K, 4]`: the row's own and then its partner's, cut to what stays in sight.

    Args:
      num_classes: The number of classes. Leave it out if the data has no `label`.
      alpha: The box covers `1 - lambda` of the image before the border clips it, where lambda ~
        Beta(alpha, alpha).
      minmax: `(minimum, maximum)` of each side of the box, as a fraction of the image's side. If
        given, it replaces `alpha`, and the box lies wholly inside the image.
      probability: The chance that a row is combined with its partner at all.
      mode: Which rows share that decision, lambda and the box: the global "batch", the two rows of
        a "pair", or none ("elem").
      correct_lambda: Whether CutMix weighs the labels by the area of its box after the border has
        clipped it, and not by the lambda that was drawn.
      smoothing: The share of each label that is spread evenly over all classes. It is one number,
        or one for each source of a mix.
      group: Partners are drawn within groups of this many adjacent rows. It must be even, at least
        twice the largest `repeat` times `take`, and divide each device's share of the batch. The
        default is the smallest power of two that is large enough.
      box_fields: The fields with an entry for each box, such as its class. They are joined like
        the boxes, from `[K, ...]` to `[2 * K, ...]`.

    Returns:
      An op for `device` that takes uint8 or float `[H, W, C]`, and keeps that shape and dtype. It
      turns `label`, a class number or a distribution, into float32 `[num_classes]`.
    """
    methods = _Methods(0, concentration("alpha", alpha), _side_range("minmax", minmax), 1)
    pairing, listed = Pairing(mode, group), field_names("box_fields", box_fields)
    return _blending(pairing, num_classes, smoothing, probability, correct_lambda, methods, listed)


def _blending(
    pairing: Pairing,
    num_classes: int | None,
    smoothing: Smoothing,
    probability: float,
    correct_lambda: bool,
    methods: _Methods,
    box_fields: Sequence[str] = (),
) -> Kernel:
    """Makes the kernel of both ops, since CutMix alone is Mixup without blending."""
    alpha, cutmix_alpha, minmax, switch = methods
    cuts = bool(cutmix_alpha or minmax)
    probability = number_between("probability", probability)
    corrected = true_or_false("correct_lambda", correct_lambda)
    targets = None if num_classes is None else Targets(num_classes, smoothing)

    def apply(draws: Draws, batch: Batch, context: Context) -> Batch:
        image, label = field(batch, "image"), targets(batch, context) if targets else None
        if not targets and "label" in batch:
            raise ValueError("the batch has labels, which must be blended too. Give num_classes.")
        if image.dtype != jnp.uint8:
            require_float(image)
        partners = pairing.partners(draws, batch, context)
        other_image, other_label = partners.of((image, label))
        draws = pairing.draws(draws, partners)
        applied = partners.found & draws.chance("apply", probability)
        cut = applied & draws.chance("cut", switch if alpha and cuts else float(cuts))
        kept = jnp.ones(len(image), jnp.float32)
        if alpha:
            others = dataclasses.replace(context, aligned=())
            refuse(others, "it blends two images in each pixel", "Use ops.cutmix.")
            kept = jnp.where(applied & ~cut, beta(draws, "lambda", alpha), kept)
            share = jax.lax.optimization_barrier(kept)
            image = _blend(image, other_image, share)
            theirs = {name: partners.of(batch[name]) for name in context.aligned if name in batch}
        if cuts:
            require_image(image, context)
            box, outside = _box(draws, image.shape[-3:-1], cutmix_alpha, minmax, corrected)
            batch = pasted(batch, context, partners, cut, box, box_fields)
            image = jnp.where(per_row(cut, image) & in_box(image, *box), other_image, image)
            kept = jnp.where(cut, outside, kept)
        if alpha:  # This comes last, so that no patch is cut from a row that is blended already.
            batch = batch | {name: _blend(batch[name], x, share) for name, x in theirs.items()}
        labels = {} if label is None else {"label": _blend(label, other_label, kept)}
        return {**batch, "image": image, **labels}

    return Moving(apply, num_classes=num_classes, rows_together=pairing.group_size)


def _side_range(name: str, pair: Sequence[float] | None) -> SideRange | None:
    return None if pair is None else least_and_most(name, pair, 0, 1)


def _blend(own: jax.Array, other: jax.Array, kept: jax.Array) -> jax.Array:
    """Returns `kept * own + (1 - kept) * other` in the dtype of `own`, for `[N]` weights."""
    kept = per_row(kept, own)
    blended = kept * own.astype(jnp.float32) + (1 - kept) * other.astype(jnp.float32)
    blended = jnp.rint(blended) if own.dtype.kind in "iu" else blended
    # Padding may have become NaN in an earlier op, and 0 * NaN would spread it.
    return jnp.where(kept < 1, blended.astype(own.dtype), own)


def _box(
    draws: Draws, size: tuple[int, ...], alpha: float, minmax: SideRange | None, corrected: bool
) -> tuple[list[Edges], jax.Array]:
    """Draws the edges of CutMix's box, and returns them with the weight of the row's own label."""
    kept = beta(draws, "cut lambda", alpha or 1.0)
    edges = []
    for name, whole in zip(("rows", "columns"), size, strict=True):
        if minmax:
            least, most = (int(share * whole) for share in minmax)
            side = least + draws.below(f"{name}/side", max(most - least, 1))
            start = draws.below(name, whole - side)
            edges.append((start, start + side))
        else:
            half = (whole * jnp.sqrt(1 - kept)).astype(jnp.int32) // 2
            centre = draws.below(name, whole)
            edges.append((jnp.maximum(centre - half, 0), jnp.minimum(centre + half, whole)))
    if corrected or minmax:
        (top, bottom), (left, right) = edges
        kept = 1 - ((bottom - top) * (right - left)).astype(jnp.float32) / (size[0] * size[1])
    # The barrier makes XLA compute this once for each row, and not again for each pixel.
    return jax.lax.optimization_barrier((edges, kept))
