"""Turns each compiled step into TensorFlow ops."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata.host.graph import annotations, decoding, drawing, functions
from jaxdata.host.runtime import kernels, shaped, tf, time_after
from jaxdata.host.steps import (
    Change,
    ClipBoxes,
    CopyWindow,
    Decode,
    DecodeMask,
    Follow,
    ForSource,
    Gather,
    MapExamples,
    Pad,
    Resample,
    Spread,
    Transform,
)
from jaxdata.host.work import Work
from jaxdata.ops.base import Batch

Drawn = Mapping[Any, Any]
"""For each step that draws, the `[N, K]` table of the rows' windows, boxes or instructions."""

_NO_WINDOW = np.empty(0, np.int32)


class Executor:
    """Builds the parts of the graph, given each field's address table or a handle to it."""

    def __init__(self, work: Work, handles: Mapping[str, Any]) -> None:
        self.work, self._handles = work, handles
        self._drawing = drawing.steps_that_draw(work)
        self._decodes = [step for step in work.reads if isinstance(step, Decode)]

    def with_tables(self, tables: Mapping[str, Any]) -> "Executor":
        """The executor for a batch that brings its own address tables for some fields."""
        return Executor(self.work, {**self._handles, **tables}) if tables else self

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
                made, spent = decoding.images(step, table, rows, drawn[step], is_foreign)
            batch |= made
            seconds.append(spent)
            decoded = time_after(made)
        for mask in (step for step in self.work.reads if isinstance(step, DecodeMask)):
            with tf.control_dependencies([before := decoded]):
                leading = self._upright_sizes(mask.leader, rows), drawn.get(mask.leader)
                masks = annotations.read_masks(mask, self._table(mask.field), rows, *leading)
            batch[mask.field], decoded = masks, time_after(masks)
            seconds.append(tf.stack([0.0, decoded - before, 0.0]))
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
        """The sizes `[N, 2]` of the images that a step decodes, or None for any other step."""
        return self._sizes(step, rows)[:, 0] if isinstance(step, Decode) else None

    def _read(self, rows: Batch, drawn: Drawn) -> Batch:
        """Reads all fields but those that need decoding."""
        source, index, batch = rows["_source"], rows["_index"], {}
        for step in self.work.reads:
            if isinstance(step, Gather):
                row, dtype = (step.window or step).spec
                table, shape = self._table(step.field), (index.shape[0], *row)
                window = drawn[step.window] if step.window else _NO_WINDOW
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
                batch = annotations.with_valid_boxes(batch, step.boxes)
            elif isinstance(step, Follow):
                sizes = self._upright_sizes(step.leader, rows)
                batch = annotations.follow(step, batch, drawn[step.leader], sizes)
            elif isinstance(step, MapExamples):
                batch = functions.map_examples(step, batch, rows)
            else:
                batch = {**batch, step.op.field: _changed(step, batch[step.op.field], drawn[step])}
        return batch


def _changed(step: CopyWindow | Resample | Transform, images: Any, table: Any) -> Any:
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
