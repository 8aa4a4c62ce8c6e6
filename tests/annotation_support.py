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


def smooth(random, size, channels, dtype):
    """An image or a map without sharp edges, in which a shift by one pixel still shows."""
    planes = [Image.fromarray(random.random((5, 5), np.float32)) for _ in range(channels or 1)]
    size = (int(size[1]), int(size[0]))
    values = np.stack([x.resize(size, Image.Resampling.BILINEAR) for x in planes], axis=-1)
    return (values if channels else values[..., 0]).dot(_full_range(dtype)).astype(dtype)


def _full_range(dtype):
    return 10 if np.dtype(dtype).kind == "f" else np.iinfo(dtype).max


def assert_follows(batch, source, ops, names):
    """Holds aligned fields to Pillow, which takes each op's own draws and moves each channel."""
    for slot in np.flatnonzero(batch["_mask"]):
        row = source[int(batch["_index"][slot])]
        for name in names:
            found, values = batch[name][slot], row[name]
            scale = len(values) // len(row["image"])
            expected = _aligned(ops, batch["_key"][slot], values, scale)
            assert found.dtype == values.dtype and found.shape == expected.shape
            # Eight bits are rounded after each pass, and warps truncate them.
            most = 2 * len(ops) if values.dtype == np.uint8 else _full_range(values.dtype) / 2000
            if not any(isinstance(op.kernel, kernels.Resize | kernels.Pixels) for op in ops):
                most = 0
            np.testing.assert_allclose(found, expected, 0, most, err_msg=name)


def _aligned(ops, key, values, scale):
    planes = [Image.fromarray(np.float32(x)) for x in np.moveaxis(np.atleast_3d(values), -1, 0)]
    for position, op in enumerate(ops):
        draws, fills = Draws(NUMPY, key[None]).within(position), getattr(op.kernel, "fill", 0)
        fills = np.broadcast_to(fills if values.shape[2:] == (3,) else 0, len(planes)).tolist()
        planes = [
            _moved(op.kernel, draws, x, scale, fill, values.dtype)
            for x, fill in zip(planes, fills, strict=True)
        ]
    return np.stack(planes, axis=-1).reshape(planes[0].size[::-1] + values.shape[2:])


def _moved(kernel, draws, plane, scale, fill, dtype):
    size = (plane.height // scale, plane.width // scale)

    def cut(plane, top, left, out):
        canvas = Image.new("F", (out[1] * scale, out[0] * scale), fill)
        canvas.paste(plane, (-left * scale, -top * scale))
        return canvas

    def clipped(plane):
        is_float = dtype.kind == "f"
        return plane if is_float else Image.fromarray(np.clip(plane, 0, np.iinfo(dtype).max))

    if isinstance(kernel, kernels.Window):
        spans, starts = kernel.spans(draws, *size), []
        for axis, span in enumerate(spans):
            starts.append(np.asarray(span.start).item())
            if np.asarray(span.step).item() < 0:
                plane = Image.fromarray(np.flip(plane, axis))
                starts[axis] = size[axis] - 1 - starts[axis]
        return cut(plane, *starts, [span.size for span in spans])
    if isinstance(kernel, kernels.Resize):
        (table,) = kernel.table(draws, *np.uint32(size)[:, None]).tolist()
        starts, lengths, scaled, offsets = zip(table[:4], table[4:8], strict=True)
        plane, how = cut(plane, *starts, lengths), _FILTERS[table[8]]
        plane = clipped(plane.resize((scaled[1] * scale, plane.height), how))
        plane = clipped(plane.resize((plane.width, scaled[0] * scale), how))
        return cut(plane, *offsets, kernel.size)
    for code, *matrix in kernel.instructions(draws, *size)[0].tolist():
        if how := Image.Resampling.__members__.get(kernels.Code(code).name):
            matrix = np.multiply(matrix, (1, 1, scale) * 2).tolist()
            plane = plane.transform(plane.size, Image.AFFINE, matrix, how, fillcolor=fill)
    return clipped(plane)


_FILTERS = (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC)
