"""Turns each compiled step into TensorFlow ops, most of which call the C kernels.

The steps read and decode fields, change images, move the fields that follow them, and run users'
TensorFlow functions.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata.data.columns import FieldSpec, RowSpec, is_number
from jaxdata.data.source import Source
from jaxdata.host.graph import drawing
from jaxdata.host.graph.memory import AddressTables
from jaxdata.host.runtime import TENSORFLOW, kernels, shaped, tf, time_after, traced
from jaxdata.host.steps import (
    Change,
    ClipBoxes,
    CopyWindow,
    Decode,
    DecodeFollower,
    Follow,
    ForSource,
    Gather,
    ImageChange,
    MapExamples,
    Pad,
    Resample,
    Spread,
    Transform,
    Work,
    one_copy,
    with_copies,
)
from jaxdata.ops import moving_aligned, moving_boxes, moving_masks
from jaxdata.ops.base import Batch
from jaxdata.ops.chain import Placed
from jaxdata.ops.instructions import WIDTH
from jaxdata.ops.nesting import copy_draws, the_image
from jaxdata.plan.draws import Draws

Drawn = Mapping[Any, Any]
"""For each step that draws, the `[N, K]` table of the rows' windows, boxes or instructions."""

_NO_WINDOW = np.empty(0, np.int32)


class Executor:
    """Adds the ops of some `Work` to a graph, given each field's address table or its handle."""

    def __init__(self, work: Work, handles: Mapping[str, Any]) -> None:
        self.work, self._handles = work, handles
        self._drawing = drawing.steps_that_draw(work)
        self._decodes = [step for step in work.reads if isinstance(step, Decode)]

    def draw(self, rows: Batch) -> tuple[Any, ...]:
        """Draws the tables `[..., K]` for rows `[...]`, which may span many batches."""
        source, index = rows["_source"], rows["_index"]
        count = math.prod(index.shape)
        sizes = tuple(self._sizes(step, rows) for step in self._decodes)
        key, source = tf.reshape(rows["_key"], (count, 2)), tf.reshape(source, (count,))
        tables = drawing.draw(self._drawing, key, source, sizes) if self._drawing else ()
        return tuple(tf.reshape(table, (*index.shape, -1)) for table in tables)

    def run(self, rows: Batch, tables: Sequence[Any], ahead: Sequence[Any]) -> tuple[Batch, Any]:
        """Reads and changes `[N]` rows, and asks the system to start reading those in `ahead`.

        Returns:
          The fields, and the seconds that it took to read, to decode and to augment them.
        """
        drawn: Drawn = dict(zip(self._drawing, tables, strict=True))
        source = rows["_source"]
        began = time_after()
        with tf.control_dependencies([began]):
            batch = self._read(rows, drawn)
            advised = [
                kernels.jaxdata_advise(self._table(field), source, index)
                for index in ahead
                for field in self._handles
            ]
        read = decoded = time_after([batch, advised, began])
        seconds = []
        for step in self._decodes:
            with tf.control_dependencies([decoded]):
                is_foreign = step.field in self.work.foreign
                table = self._table(step.field)
                made, spent = _decode_images(step, table, rows, drawn[step], is_foreign)
            batch |= made
            seconds.append(spent)
            decoded = time_after(made)
        for follower in (step for step in self.work.reads if isinstance(step, DecodeFollower)):
            with tf.control_dependencies([before := decoded]):
                values, spent = self._read_follower(follower, rows, drawn)
            batch[follower.field], decoded = values, time_after(values)
            seconds.append(tf.stack([0.0, decoded - before, 0.0]) if spent is None else spent)
        with tf.control_dependencies([decoded]):
            batch = self._change(self.work.changes, batch, rows, drawn)
        changed = time_after([batch, decoded])
        return batch, tf.add_n([tf.stack([read - began, 0.0, changed - decoded]), *seconds])

    def _table(self, field: str) -> Any:
        if (handle := self._handles[field]).dtype != tf.resource:
            return handle
        return tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.int64)

    def _sizes(self, step: Decode, rows: Batch) -> Any:
        sizes = kernels.jaxdata_sizes(self._table(step.field), rows["_source"], rows["_index"])
        return shaped(sizes, (math.prod(rows["_index"].shape), 2, 2))

    def _upright_sizes(self, step: object, rows: Batch) -> Any:
        """Returns the sizes `[N, 2]` of the images that a step decodes, or None if it does not."""
        return self._sizes(step, rows)[:, 0] if isinstance(step, Decode) else None

    def _read_follower(self, step: DecodeFollower, rows: Batch, drawn: Drawn) -> tuple[Any, Any]:
        """Reads a field by the boxes that its images have drawn. Only images come with seconds."""
        table, count, size = self._table(step.field), rows["_index"].shape[0], step.spec.shape[:2]
        if step.leader:
            sizes = self._upright_sizes(step.leader, rows) * step.scale
            boxes = moving_aligned.scaled_boxes(drawn[step.leader], step.scale)
        else:
            sizes = np.tile(np.array(size, np.uint32), (count, 1))
            whole = np.array([0, size[0], size[0], 0, 0, size[1], size[1], 0, 0], np.int32)
            boxes = np.tile(whole, (count, 1))
        if step.as_images:
            is_foreign = step.field in self.work.foreign
            made, seconds = _decode_images(step.as_images, table, rows, boxes, is_foreign)
            return made[step.field], seconds
        inputs = (table, rows["_source"], rows["_index"], sizes, boxes)
        if step.fill is None:
            values = _resized_maps(kernels.jaxdata_read_maps, inputs, step.spec)
        else:
            values = kernels.jaxdata_read_masks(*inputs, size, np.array(step.fill, step.spec.dtype))
        return tf.reshape(values, (count, *step.spec.shape)), None

    def _read(self, rows: Batch, drawn: Drawn) -> Batch:
        """Reads all fields but those that need decoding."""
        source, index, batch = rows["_source"], rows["_index"], {}
        for step in self.work.reads:
            if isinstance(step, Gather):
                (row, dtype), window = step.spec, _NO_WINDOW
                if step.window:
                    row = (*(step.scale * n for n in step.window.spec.shape[:2]), *row[2:])
                    window = _scaled_windows(drawn[step.window], step.scale)
                table, shape = self._table(step.field), (index.shape[0], *row)
                values = kernels.jaxdata_gather(table, source, index, window, shape, dtype=dtype)
                batch[step.field] = shaped(values, shape)
            elif isinstance(step, Pad):
                table, shape = self._table(step.field), (index.shape[0], *step.spec.shape)
                fill = np.array(step.op.kernel.fill, step.spec.dtype)
                values, lengths = kernels.jaxdata_pad(table, source, index, fill, shape)
                batch[step.field] = shaped(values, shape)
                batch[step.op.kernel.length_field] = shaped(lengths, shape[:1])
        return batch

    def _change(self, steps: Sequence[Change], batch: Batch, rows: Batch, drawn: Drawn) -> Batch:
        """Applies steps to rows that have been read."""
        for step in steps:
            if isinstance(step, ForSource):
                made = self._change(step.steps, batch, rows, drawn)
                chosen = rows["_source"] == step.source
                batch = {
                    k: x if x is batch[k] else tf.raw_ops.Select(condition=chosen, x=x, y=batch[k])
                    for k, x in made.items()
                }
            elif isinstance(step, Spread):
                image = tf.expand_dims(batch[step.field], 1)
                batch = {name: x for name, x in batch.items() if name != step.field} | {
                    view: tf.broadcast_to(image, (image.shape[0], count, *image.shape[2:]))
                    for view, count in step.counts.items()
                }
            elif isinstance(step, ClipBoxes):
                batch = _with_valid_boxes(batch, step.boxes)
            elif isinstance(step, Follow):
                sizes = self._upright_sizes(step.leader, rows)
                batch = _follow(step, batch, drawn[step.leader], sizes)
            elif isinstance(step, MapExamples):
                batch = _map_examples(step, batch, rows)
            else:
                batch = {**batch, step.op.field: _changed(step, batch[step.op.field], drawn[step])}
        return batch


def _changed(step: ImageChange, images: Any, table: Any) -> Any:
    rows, copies = images.shape[0], step.op.copies
    shape = (rows * max(copies, 1), *step.spec.shape)
    if copies:
        images = tf.reshape(images, (-1, *images.shape[2:]))
    if isinstance(step, CopyWindow):
        images = kernels.jaxdata_window(images, table, shape)
    elif isinstance(step, Resample):
        images = kernels.jaxdata_resize(images, table, shape[1:3], step.op.kernel.fill)
    else:
        fill = np.broadcast_to(step.op.kernel.fill, shape[-1]).astype(np.uint8)
        images = kernels.jaxdata_transform(images, table, fill)
    return tf.reshape(images, (rows, copies, *shape[1:])) if copies else shaped(images, shape)


def _decode_images(
    step: Decode, table: Any, rows: Batch, boxes: Any, is_foreign: bool
) -> tuple[Batch, Any]:
    """Returns the step's fields, and the seconds spent on reading, decoding and resizing.

    `is_foreign` says whether some images may need one of TensorFlow's decoders.
    """
    results, count = step.results, rows["_index"].shape[0]
    shapes = np.array([(max(r.copies, 1), *r.spec.shape[:2]) for r in results], np.int32)
    fills = [[np.broadcast_to(op.kernel.fill, 3) for op in r.resizes] for r in results]
    settings = tf.constant(shapes), tf.constant(np.array(fills, np.int32))
    inputs = (table, rows["_source"], rows["_index"], boxes, *settings)
    seconds, left, made = kernels.jaxdata_decode(*inputs, results=len(results))
    if is_foreign:  # Hardly any piece has such an image, so the others skip all of those ops.
        arguments = (*inputs[:2], left, *inputs[3:]), made
        # Unlike `tf.cond`, the raw op takes traced functions, so all shapes of a mix share those.
        patch, skip = (x.get_concrete_function(*arguments) for x in (_patch, _no_patch))
        is_needed = tf.reduce_max(left, 0) >= 0
        seconds += tf.raw_ops.If(
            cond=is_needed,
            input=tf.nest.flatten(arguments),
            Tout=[tf.float64],
            then_branch=patch,
            else_branch=skip,
        )[0]
    with tf.control_dependencies([seconds]):
        fields = {
            result.field: tf.reshape(x, (count, *result.row.shape))
            for result, x in zip(results, made, strict=True)
        }
    return fields, shaped(seconds, (3,))


@tf.function(autograph=False)
def _no_patch(inputs: Sequence[Any], made: Sequence[Any]) -> Any:
    return tf.zeros(3, tf.float64)


@tf.function(autograph=False)
def _patch(inputs: Sequence[Any], made: Sequence[Any]) -> Any:
    """Has TensorFlow decode the images that the kernel has left, and returns the three times."""
    seconds = tf.zeros(3, tf.float64)
    # A piece that decodes has only a few rows, so this loop is unrolled.
    for slot in range(inputs[1].shape[0]):
        times = [time_after(seconds)]
        with tf.control_dependencies(times):
            data, decoder, box = kernels.jaxdata_open(*inputs, slot)
        times.append(time_after(data))
        with tf.control_dependencies(times):
            pixels = _decoded(shaped(data, ()), shaped(decoder, ()), shaped(box, (4,)))
        times.append(time_after(pixels))
        with tf.control_dependencies(times):
            times.append(time_after(kernels.jaxdata_patch(*inputs, slot, pixels, made)))
        seconds += tf.subtract(times[1:], times[:-1])
    return seconds


def seconds_for_each(step: Decode, source: Source, boxes: list[np.ndarray]) -> np.ndarray:
    """Times a step on each `image` of a source with that row's boxes, as the best of three."""
    tables = AddressTables([source], ["image"])
    table = tf.raw_ops.ReadVariableOp(resource=tables.handles["image"], dtype=tf.int64)

    @traced
    def timed(table: Any, index: Any, boxes: Any) -> Any:
        return _decode_images(step, table, {"_source": 0 * index, "_index": index}, boxes, True)[1]

    rows = [(tf.constant([row]), tf.constant(own[None])) for row, own in enumerate(boxes)]
    return np.min([[np.sum(timed(table, *row)) for row in rows] for _ in range(3)], axis=0)


@traced
def _decoded(data: Any, decoder: Any, box: Any) -> Any:
    """Runs the decoder of TensorFlow's that `open_kernel` has picked, if any."""
    decoders = [
        lambda: tf.zeros((0, 0, 3), tf.uint8),
        # The default method gives pixel values that differ from Pillow's by up to 4.
        lambda: tf.io.decode_and_crop_jpeg(data, box, 3, dct_method="INTEGER_ACCURATE"),
    ]
    return tf.switch_case(decoder, decoders)


def _scaled_windows(table: Any, scale: int) -> Any:
    return table if scale == 1 else moving_aligned.scaled_windows(TENSORFLOW, table, scale)


def _resized_maps(kernel: Any, inputs: Sequence[Any], spec: FieldSpec) -> Any:
    """Calls a kernel of `native/maps.c` that resizes, for results of `spec`."""
    form = (*spec.shape[:2], math.prod(spec.shape[2:]), moving_aligned.DTYPES.index(spec.dtype))
    made = kernel(*inputs, form, dtype=np.uint8 if spec.dtype == np.uint8 else np.float32)
    return tf.cast(made, spec.dtype)


def _moved_aligned(leader: ImageChange, values: Any, table: Any, scale: int) -> Any:
    """Moves an aligned field as `ops/moving_aligned.py` describes."""
    count, dtype = values.shape[0], np.dtype(values.dtype.as_numpy_dtype)
    spec = FieldSpec((*(scale * n for n in leader.spec.shape[:2]), *values.shape[3:]), dtype)
    values = tf.reshape(values, (*values.shape[:3], -1))
    channels = values.shape[-1]
    if isinstance(leader, CopyWindow):  # A pixel of any dtype is copied as its bytes.
        pixels = tf.reshape(tf.bitcast(values, tf.uint8), (*values.shape[:3], -1))
        shape = (count, *spec.shape[:2], pixels.shape[-1])
        made = kernels.jaxdata_window(pixels, _scaled_windows(table, scale), shape)
        if dtype.itemsize > 1:
            made = tf.bitcast(tf.reshape(made, (-1, dtype.itemsize)), dtype)
        return tf.reshape(made, (count, *spec.shape))
    fill = moving_aligned.fill_of(leader.op.kernel.fill, spec, leader.spec)
    if isinstance(leader, Resample):
        boxes = moving_aligned.scaled_boxes(table, scale)
        if dtype == np.uint8:
            made = kernels.jaxdata_resize(values, boxes, spec.shape[:2], fill)
        else:
            made = _resized_maps(kernels.jaxdata_resize_maps, (values, boxes), spec)
    else:
        warps = moving_aligned.scaled_warps(TENSORFLOW, table, scale)
        if moving_aligned.is_photo(channels, dtype):
            colour = np.broadcast_to(fill, channels).astype(np.uint8)
            made = kernels.jaxdata_transform(values, warps, colour)
        else:
            made = kernels.jaxdata_warp_maps(tf.cast(values, tf.float32), warps)
            is_whole = dtype.kind in "iu"
            made = tf.saturate_cast(tf.round(made), dtype) if is_whole else tf.cast(made, dtype)
    return tf.reshape(made, (count, *spec.shape))


def _with_valid_boxes(batch: Batch, names: tuple[str, ...]) -> Batch:
    """Clips fields of boxes, and gives each its `<name>_valid`."""
    for name in names:
        batch = batch | moving_boxes.with_validity(
            name, moving_boxes.clipped(TENSORFLOW, batch[name])
        )
    return batch


def _follow(step: Follow, batch: Batch, table: Any, sizes: Any) -> Batch:
    """Moves the step's fields by the leader's `table`. `sizes` are a `Decode`'s, as `[N, 2]`."""
    leader, batch, count = step.leader, dict(batch), table.shape[0]
    if isinstance(leader, Decode):
        kernel, out = leader.results[0].resizes[0].kernel, leader.results[0].spec.shape[:2]
        size = tf.unstack(sizes, axis=1)
    else:
        kernel, out = leader.op.kernel, leader.spec.shape[:2]
        size = [np.full(count, n) for n in (out if isinstance(leader, Transform) else leader.size)]
    if isinstance(leader, Transform):
        table = tf.reshape(table, (count, -1, WIDTH))
    for name, fill in step.masks:
        masks = batch[name]
        fill = tf.constant(fill, masks.dtype)
        if isinstance(leader, Transform):
            matrices = moving_masks.fixed_warps(TENSORFLOW, table)
            moved = kernels.jaxdata_warp_masks(masks, matrices, out, fill)
        else:
            moved = kernels.jaxdata_move_masks(masks, table, out, fill)
        batch[name] = tf.reshape(moved, (count, *out, *masks.shape[3:]))
    if not isinstance(leader, Decode):
        batch |= {k: _moved_aligned(leader, batch[k], table, scale) for k, scale in step.aligned}
    for name in step.boxes:
        if isinstance(leader, Transform):
            boxes = moving_boxes.through_warps(TENSORFLOW, batch[name], table, size)
        elif isinstance(leader, CopyWindow):
            boxes = moving_boxes.through_window(TENSORFLOW, batch[name], table, size, out)
        else:
            boxes = moving_boxes.through_resize(TENSORFLOW, batch[name], table, size, out)
        batch |= moving_boxes.with_validity(name, boxes)
    return batch | (kernel.new_fields(TENSORFLOW, *size) if step.size_field else {})


_SHOWN = ("_index", "_source")


def result_spec(op: Placed, spec: RowSpec) -> RowSpec:
    """Traces the op's function, and returns the row that it makes of a row of `spec`."""
    given = {"image": one_copy(spec[op.field], op.copies)} if op.copies else spec
    example = _signature(given) | dict.fromkeys(_SHOWN, tf.TensorSpec((), tf.int32))
    concrete = _function(op).get_concrete_function(tf.TensorSpec([2], tf.int32), example)
    graph = concrete.graph.as_graph_def()
    kinds = {node.op for node in graph.node}
    kinds |= {node.op for function in graph.library.function for node in function.node_def}
    if any("PyFunc" in kind for kind in kinds):
        raise ValueError(
            "it calls back into Python, which stalls the graph. Use TensorFlow ops only, or run "
            "the function with ops.numpy."
        )
    if stateful := sorted(filter(_draws_from_hidden_state, kinds)):
        raise ValueError(
            f"it uses TensorFlow's stateful random ops ({', '.join(stateful)}), so one seed would "
            "give different batches in each run. Pass the function's seed to the stateless forms, "
            "such as tf.image.stateless_random_flip_left_right or tf.random.stateless_uniform."
        )
    result = {}
    for name, tensor in concrete.structured_outputs.items():
        dtype = np.dtype(tensor.dtype.as_numpy_dtype)
        if not tensor.shape.is_fully_defined() or not is_number(dtype) or dtype.itemsize > 4:
            raise ValueError(
                f"it returned {name!r} as {tensor.dtype.name} {tensor.shape}. Every field needs a "
                "fixed shape (see tf.ensure_shape) and numbers of at most 32 bits."
            )
        result[name] = FieldSpec(tuple(tensor.shape), dtype)
    return spec | {op.field: with_copies(the_image(result), op.copies)} if op.copies else result


def _map_examples(step: MapExamples, batch: Batch, rows: Batch) -> Batch:
    """Runs the function on each example of a batch, or on each copy in a view."""
    op, function = step.op, _function(step.op)
    root = copy_draws(Draws(TENSORFLOW, rows["_key"]), op.copies)
    seeds = tf.bitcast(op.draws(root).bits("key", (2,)), tf.int32)

    def mapped(examples: Batch, spec: RowSpec) -> Batch:
        return tf.map_fn(
            lambda pair: function(*pair), (seeds, examples), fn_output_signature=_signature(spec)
        )

    if not op.copies:
        return mapped(batch | {name: rows[name] for name in _SHOWN}, step.spec)
    copies, result = batch[op.field], one_copy(step.spec[op.field], op.copies)
    examples = {name: tf.repeat(rows[name], op.copies) for name in _SHOWN}
    examples["image"] = tf.reshape(copies, (-1, *copies.shape[2:]))
    made = mapped(examples, {"image": result})["image"]
    return batch | {op.field: tf.reshape(made, (*copies.shape[:2], *result.shape))}


def _function(op: Placed) -> Any:
    # AutoGraph is for the user's function alone. It would only be in the way in the wrapper.
    inner = tf.function(op.kernel.function)
    if op.copies:
        return inner
    return tf.function(lambda seed, x: op.on_field(lambda e: inner(seed, e), x), autograph=False)


def _draws_from_hidden_state(kind: str) -> bool:
    words = r"Random|TruncatedNormal|Multinomial|SampleDistorted|Rng|StatefulUniform"
    return not kind.startswith("Stateless") and bool(re.search(words, kind))


def _signature(spec: RowSpec) -> dict[str, Any]:
    return {name: tf.TensorSpec(shape, dtype) for name, (shape, dtype) in spec.items()}
