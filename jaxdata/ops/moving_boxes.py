"""Moves bounding boxes with their image. It is written once, for NumPy, JAX and TensorFlow.

Boxes are float32 `[N, K, 4]`, as `(ymin, xmin, ymax, xmax)` from 0 to 1 of the upright image.
The host and the device both keep these rules:

- A field of boxes goes through `clipped` once, when it has been read and padded, even if no op
  moves it. Each function here then takes such boxes and returns such boxes.
- A box is valid if it has an area, and any other is all zeros. So padding is invalid whatever
  its fill, and the field `<name>_valid` is always `is_valid` of the boxes beside it.
- Only an op on the field `image` moves boxes, by the very table that moves the pixels.

Libraries round floats differently, so their boxes agree to about 1e-6 and not in every bit.
"""

from collections.abc import Sequence

import numpy as np

from jaxdata.ops.instructions import is_warp
from jaxdata.plan.backend import Array, Backend

Sides = Sequence[Array]
"""A height and a width in pixels. Each is one number, or integers `[N]`."""

# A box that only touches the edge of a crop may keep a sliver from rounding, which is no area.
_LEAST_SIDE = 1e-5


def valid_field(name: str) -> str:
    """Returns the name of the bool field `[K]` that goes with a field of boxes."""
    return f"{name}_valid"


def is_valid(boxes: Array) -> Array:
    """Returns bool `[N, K]`: which of the boxes have an area."""
    height, width = boxes[..., 2] - boxes[..., 0], boxes[..., 3] - boxes[..., 1]
    return (height > _LEAST_SIDE) & (width > _LEAST_SIDE)


def with_validity(name: str, boxes: Array) -> dict[str, Array]:
    """Returns a field of boxes together with its `<name>_valid`."""
    return {name: boxes, valid_field(name): is_valid(boxes)}


def clipped(xp: Backend, boxes: Array) -> Array:
    """Clips boxes to the image, and turns those that have no area there into zeros."""
    inside = xp.minimum(xp.maximum(boxes, 0.0), 1.0)
    return xp.where(is_valid(inside)[..., None], inside, 0.0)


def through_window(xp: Backend, boxes: Array, table: Array, size: Sides, out: Sides) -> Array:
    """Moves boxes through the int32 `[N, 8]` table of a `Window`, from `size` to `out`."""
    edges = []
    for axis in range(2):
        start, step, low, high = (_column(xp, table[:, 4 * axis + i]) for i in range(4))
        # Read backwards, the output begins at the far edge of the pixel `start`.
        origin = start + (1 - step) / 2
        a, b = ((x * _column(xp, size[axis]) - origin) * step for x in _along(boxes, axis))
        ends = xp.minimum(a, b), xp.maximum(a, b)
        edges.append([_within(xp, x, low, high) / _column(xp, out[axis]) for x in ends])
    return _joined(xp, *edges)


def through_resize(xp: Backend, boxes: Array, table: Array, size: Sides, out: Sides) -> Array:
    """Moves boxes through the int32 `[N, 9]` table of a `Resize`, from `size` to `out`."""
    edges = []
    for axis in range(2):
        start, length, scaled, offset = (_column(xp, table[:, 4 * axis + i]) for i in range(4))
        cut = (
            _within(xp, x * _column(xp, size[axis]) - start, 0.0, length)
            for x in _along(boxes, axis)
        )
        edges.append([(x * scaled / length - offset) / _column(xp, out[axis]) for x in cut])
    return _joined(xp, *edges)


def through_warps(xp: Backend, boxes: Array, instructions: Array, size: Sides) -> Array:
    """Moves boxes through the warps in the float32 `[N, steps, 7]` table of a `Pixels`.

    After each warp, a box is the upright rectangle around its four corners, clipped to the image.
    """
    height, width = (_column(xp, n) for n in size)
    for step in range(instructions.shape[1]):
        warps = is_warp(instructions[:, step, 0])[:, None]
        a, b, c, d, e, f = (instructions[:, step, i, None] for i in range(1, 7))
        # The matrix maps the output to the input, so the corners go through its inverse.
        determinant = xp.where(warps, a * e - b * d, 1.0)
        ys = [y * height - f for y in _along(boxes, 0)]
        xs = [x * width - c for x in _along(boxes, 1)]
        rows = [(a * y - d * x) / determinant / height for y in ys for x in xs]
        columns = [(e * x - b * y) / determinant / width for y in ys for x in xs]
        moved = _joined(xp, _extremes(xp, rows), _extremes(xp, columns))
        boxes = xp.where(warps[..., None], moved, boxes)
    return boxes


def inside(xp: Backend, boxes: Array, patch: Array) -> Array:
    """Clips boxes to each image's `patch`, which is one box, float32 `[N, 4]`."""
    patch = patch[:, None]
    edges = ([_within(xp, x, *_along(patch, axis)) for x in _along(boxes, axis)] for axis in (0, 1))
    return _joined(xp, *edges)


def outside(xp: Backend, boxes: Array, patch: Array) -> Array:
    """Shrinks boxes to the rectangle around what each image's `patch` `[N, 4]` leaves in sight."""
    ends, cuts = ([_along(x, axis) for axis in (0, 1)] for x in (boxes, patch[:, None]))
    covered = [
        [(start - _LEAST_SIDE <= x) & (x <= stop + _LEAST_SIDE) for x in ends[axis]]
        for axis, (start, stop) in enumerate(cuts)
    ]
    edges = []
    for axis, ((low, high), (start, stop)) in enumerate(zip(ends, cuts, strict=True)):
        # An edge of a box moves only if the patch hides all of it.
        spans = covered[1 - axis][0] & covered[1 - axis][1]
        first, last = (spans & end for end in covered[axis])
        edges.append((xp.where(first, stop, low), xp.where(last, start, high)))
    return _joined(xp, *edges)


def _along(boxes: Array, axis: int) -> tuple[Array, Array]:
    return boxes[..., axis], boxes[..., axis + 2]


def _joined(xp: Backend, rows: Sequence[Array], columns: Sequence[Array]) -> Array:
    return clipped(xp, xp.stack([rows[0], columns[0], rows[1], columns[1]], axis=-1))


def _column(xp: Backend, values: Array) -> Array:
    """Turns one number, or `[N]`, into float32 that broadcasts against `[N, K]`."""
    return xp.reshape(xp.astype(xp.asarray(values), np.float32), (-1, 1))


def _within(xp: Backend, values: Array, low: Array, high: Array) -> Array:
    return xp.minimum(xp.maximum(values, low), high)


def _extremes(xp: Backend, values: Sequence[Array]) -> tuple[Array, Array]:
    stacked = xp.stack(values, axis=0)
    return -xp.max(-stacked, axis=0), xp.max(stacked, axis=0)
