"""Prints what a data set holds and how it was read, and draws the augmented batch of one step.

Masks, boxes and captions are drawn too. --views draws several augmented copies of each image.

Examples:
  jaxdata show --data=sample
  jaxdata show --data=tfds:cifar10 --extra=extra.npz --batch_size=1024 --step=51200 --out=jump.png
  jaxdata show --data='laion/*.tar' --options='{"fields": ["txt"]}'
  jaxdata show --data=imagenet --views=dino
"""

import dataclasses
from pathlib import Path

import numpy as np
from absl import flags

from jaxdata.cli import example, picture, shown
from jaxdata.data.columns import Column, chunks
from jaxdata.data.combining import Mix
from jaxdata.data.encoded import Encoded
from jaxdata.data.source import Source, name_of, table_of
from jaxdata.pipeline import Pipeline
from jaxdata.plan.schedule import STEP_LIMIT

_MEASURED_BYTES = 256 << 20
_MEASURED_ENCODED_IMAGES = 256
_LISTED_CLASSES = 20
_LISTED_DAMAGED = 3
_LISTED_CAPTIONS = 4
_CHARTED_STEPS = 48


def define_flags(values: flags.FlagValues) -> None:
    example.define_flags(values, "64")
    shown.define_flags(values)
    flags.DEFINE_integer("step", 0, "The step to draw.", flag_values=values)
    flags.DEFINE_string("out", "batch.png", "The PNG file to write.", flag_values=values)


def run(values: flags.FlagValues) -> None:
    out = Path(values.out).expanduser()
    if out.suffix.lower() != ".png" or (out.exists() and not picture.is_ours(out)):
        raise ValueError(
            f"--out={out} must end in .png, and be new or an earlier picture of this command."
        )
    data = example.load_data(values)
    data = dataclasses.replace(data, sources=tuple(map(_with_hard_labels, data.sources)))
    pipeline, batch, parts = shown.build(values, data)
    for source in data.sources:
        lines = [repr(source), *_decisions(source), *_balance(source), *_moments(source)]
        print(*map(picture.printable, lines), sep="\n  ")
    for row, text in enumerate(batch[parts.caption][:_LISTED_CAPTIONS] if parts.caption else ()):
        print(picture.printable(f"{parts.caption} of #{batch['_index'][row]}: {text[:200]}"))
    names = next((source.class_names for source in data.sources if source.class_names), None)
    title = f"Step {values.step} of seed {values.seed}, batch size {pipeline.batch_size}"
    titles = [name_of(source) for source in data.sources]
    labels = _labels(pipeline, data, values.step) if "label" in batch else None
    picture.save(picture.draw(title, batch, parts, titles, names, labels, values.step), out)
    print(f"Wrote {out}")


def _decisions(source: Source) -> list[str]:
    """Describes what the load chose, and what it left out."""
    notes, names = table_of(source).notes, source.class_names or ()
    lines = [f"split: {notes.split}"] if notes.split else []
    if "label" not in source.spec:
        lines.append("labels: none")
    elif notes.labels:
        lines.append(f"labels: {notes.labels}")
    if names:
        more = ", ..." if len(names) > _LISTED_CLASSES else ""
        lines.append(f"class names ({len(names):,}): {', '.join(names[:_LISTED_CLASSES])}{more}")
    if notes.unread_fields:
        lines.append(f"left out: the fields {', '.join(notes.unread_fields)}")
    lines += [f"left out: {files}" for files in notes.ignored_files]
    if notes.skipped:
        lines.append(f"left out: {len(notes.skipped):,} damaged sample(s), starting with")
        lines += [f"  {reason}" for reason in notes.skipped[:_LISTED_DAMAGED]]
    return lines


def _with_hard_labels(source: Source) -> Source:
    """Replaces soft labels by their likeliest classes, and a row of zeros by no class."""
    if "label" not in source.spec or not source.spec["label"].shape:
        return source
    soft = source["label"]
    return source.with_fields(label=np.where(soft.any(axis=1), soft.argmax(axis=1), -1))


def _balance(source: Source) -> list[str]:
    """Describes how many rows each class has."""
    if "label" not in source.spec:
        return []
    every = source["label"]
    labels, counts = np.unique(every[every >= 0], return_counts=True)
    lines = [f"{unlabelled:,} unlabelled rows"] if (unlabelled := (every < 0).sum()) else []
    if len(labels):
        lines.append(f"{len(labels)} classes, with {counts.min():,} to {counts.max():,} rows each")
    if len(labels) <= _LISTED_CLASSES:
        for label, count in zip(labels, counts, strict=True):
            name = picture.class_name(source.class_names, label)
            lines.append(f"{label:>5} {name:<16}{count:>10,} {count / len(source):>6.1%}")
    return lines


def _moments(source: Source) -> list[str]:
    """Describes each channel's mean and standard deviation, on a scale from 0 to 1."""
    if "image" not in source.spec:
        return []
    shape = source.spec["image"].shape
    most = (
        _MEASURED_ENCODED_IMAGES
        if example.varies(source)
        else _MEASURED_BYTES // np.prod(shape) + 1
    )
    rows = np.linspace(0, len(source) - 1, min(len(source), most), dtype=int)
    rows = rows[table_of(source).views["image"].collect(rows, _are_sound)]
    if not len(rows):
        return []
    counts = np.zeros((shape[2], 256))
    for piece in chunks(len(rows), _MEASURED_BYTES // most):
        images = source.select("image")[rows[piece]]["image"]
        for pixels in images if example.varies(source) else [images]:
            counts += [np.bincount(c, minlength=256) for c in pixels.reshape(-1, shape[2]).T]
    shares, values = counts / counts.sum(axis=1, keepdims=True), np.arange(256) / 255
    mean = shares @ values
    deviation = np.sqrt((shares * (values - mean[:, None]) ** 2).sum(axis=1))
    basis = "" if len(rows) == len(source) else f" (from {len(rows):,} evenly spaced rows)"
    return [f"mean {mean.round(4).tolist()}, deviation {deviation.round(4).tolist()}{basis}"]


def _are_sound(column: Column, rows: np.ndarray) -> np.ndarray:
    """bool `[N]`: False for the damaged images that a load has left for batches to mask."""
    return column.are_sound(rows, 1) if isinstance(column, Encoded) else np.ones(len(rows), bool)


def _labels(pipeline: Pipeline, data: Mix, first: int) -> np.ndarray:
    """Returns the labels `[steps, batch]` of the steps from `first` on, without reading images."""
    data = dataclasses.replace(data, sources=tuple(s.select("label") for s in data.sources))
    alone = dataclasses.replace(pipeline, data=data, host=(), device=(), masks=(), boxes=())
    steps = range(first, min(first + _CHARTED_STEPS, STEP_LIMIT))
    return np.array([alone.batch_at(step)["label"] for step in steps])
