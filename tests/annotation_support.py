"""Annotated data, three ways to run ops on it, and a reference in Pillow and float64."""

import jax
import numpy as np
import pytest
from PIL import Image
from support import needs_tensorflow

import jaxdata as jd
from jaxdata.ops import kernels
from jaxdata.plan.backend import NUMPY
from jaxdata.plan.draws import Draws

PLACES = ["device", "resident", pytest.param("host", marks=needs_tensorflow)]
UNSURE = -(2**31)  # The reference's mark for a sample that lies on the border between two pixels.


def run(place, data, ops, reads=(), **options):
    """The first batch of all rows in order. `reads` are ops that always run on the host."""
    options = {"batch_size": options.get("batch_size") or len(data), "shuffle": False} | options
    host, device = ([*reads], ops) if place == "device" else ([*reads, *ops], [])
    pipeline = jd.Pipeline(data, host=host, device=device, **options)
    if place == "host":
        with pipeline.as_numpy() as stream:
            return next(stream)
    if place == "resident":
        return jax.device_get(pipeline.resident(jax.devices()[0]).batch_at(0))
    return jax.device_get(pipeline.on_device(pipeline.batch_at(0)))


def random_boxes(random, *shape):
    """float32 `[*shape, 4]`, of which some run over the image's edge."""
    return np.sort(random.uniform(-0.1, 1.1, (*shape, 2, 2)), -2).reshape(*shape, 4).astype("f4")


def expected(ops, first, key, mask, fill, boxes):
    """One row's mask `[H, W]` and boxes `[K, 4]` after the ops, which are numbered from `first`.

    It takes each op's own draws, and shares no code with what moves masks and boxes.
    """
    mask = mask.astype(np.int32)
    corners = _seen(boxes.astype(float) * (mask.shape * 2), mask.shape)
    for position, op in enumerate(ops, first):
        kernel, draws = op.kernel, Draws(NUMPY, key[None]).within(position)
        if isinstance(kernel, kernels.Window):
            mask, corners = _window(mask, fill, corners, kernel.spans(draws, *mask.shape))
        elif isinstance(kernel, kernels.Resize):
            (table,) = kernel.table(draws, *np.uint32(mask.shape)[:, None]).tolist()
            mask, corners = _resize(mask, fill, corners, table, kernel.size)
        else:
            for code, *matrix in kernel.instructions(draws, *mask.shape)[0].tolist():
                if kernels.Code(code).name in ("NEAREST", "BILINEAR", "BICUBIC"):
                    mask, corners = _warp(mask, fill, corners, matrix)
    return mask, corners / (mask.shape * 2)


def _seen(corners, size):
    corners = corners.clip(0, tuple(size) * 2)
    return corners * (corners[:, 2:] - corners[:, :2] > 1e-4).all(axis=1, keepdims=True)


def _cropped(mask, fill, corners, top, left, size):
    canvas = Image.new("I", size[::-1], fill)
    canvas.paste(Image.fromarray(np.ascontiguousarray(mask)), (-left, -top))
    return np.asarray(canvas), _seen(corners - (top, left) * 2, size)


def _window(mask, fill, corners, spans):
    starts = []
    for axis, span in enumerate(spans):
        start, length = np.asarray(span.start).item(), mask.shape[axis]
        if np.asarray(span.step).item() < 0:
            mask, start = np.flip(mask, axis), length - 1 - start
            corners[:, [axis, axis + 2]] = length - corners[:, [axis + 2, axis]]
        starts.append(start)
    return _cropped(mask, fill, corners, *starts, tuple(span.size for span in spans))


def _resize(mask, fill, corners, table, size):
    starts, lengths, scaled, offsets = zip(table[:4], table[4:8], strict=True)
    mask, corners = _cropped(mask, fill, corners, *starts, lengths)
    down, across = np.divide(lengths, scaled)
    # The small shift settles a centre on the border between two pixels, which takes the later one.
    matrix = (across, 0, 1e-7, 0, down, 1e-7)
    mask = np.asarray(Image.fromarray(mask).transform(scaled[::-1], Image.AFFINE, matrix))
    return _cropped(mask, fill, corners / ((down, across) * 2), *offsets, size)


def _warp(mask, fill, corners, matrix):
    matrix = np.reshape([*matrix, 0, 0, 1], (3, 3))
    y, x = np.indices(mask.shape) + 0.5
    at = np.stack([x, y, np.ones_like(x)], axis=-1) @ matrix[1::-1].T
    pixel = np.floor(at).astype(int)
    inside = ((pixel >= 0) & (pixel < mask.shape)).all(axis=-1)
    warped = np.full_like(mask, fill)
    warped[inside] = mask[tuple(pixel[inside].T)]
    warped[(np.abs(at - np.rint(at)) < 1e-3).any(axis=-1)] = UNSURE
    points = np.stack([corners[:, [1, 3, 1, 3]], corners[:, [0, 0, 2, 2]], corners * 0 + 1], -1)
    points = points @ np.linalg.inv(matrix)[1::-1].T
    return warped, _seen(np.hstack([points.min(axis=1), points.max(axis=1)]), mask.shape)
