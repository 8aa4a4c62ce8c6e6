"""Prints what a data set holds and how it was read, and draws the augmented batch of one step.

Masks, boxes, aligned images and captions are drawn too. --views draws several augmented copies of
each image.

Examples:
  jaxdata show --data=sample
  jaxdata show --data=tfds:cifar10 --extra=extra.npz --batch_size=1024 --step=51200 --out=jump.png
  jaxdata show --data='laion/*.tar' --options='{"fields": ["txt"]}'
  jaxdata show --data=imagenet --views=dino
  jaxdata show --data=sample --grouped=label --take=4
"""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
from absl import flags

from jaxdata import ops, recipes
from jaxdata.cli import example, picture
from jaxdata.cli.picture import Shown
from jaxdata.codecs.maps import scale_of
from jaxdata.data.columns import TEXT, Column, Ragged, chunks
from jaxdata.data.combining import Mix
from jaxdata.data.encoded import Encoded
from jaxdata.data.masks import mask_fields
from jaxdata.data.source import Source, image_sizes, name_of, roles_of, table_of
from jaxdata.ops import moving_aligned
from jaxdata.ops.base import Batch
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
    for name, default in (
        ("masks", "those with an integer for each pixel"),
        ("boxes", "those of floats [K, 4] with 'box' in their name"),
        ("aligned", "the other images and maps whose size is a whole multiple of the image's"),
    ):
        meaning = f"The fields to draw as {name}. Default: {default}."
        flags.DEFINE_list(name, None, meaning, flag_values=values)
    caption = "The text field to write below each image. Default: one with a name such as 'txt'."
    flags.DEFINE_string("caption", None, caption, flag_values=values)
    views = f"Draw views: a number of crops of each image, or those of {', '.join(_RECIPES)}."
    flags.DEFINE_string("views", None, views, flag_values=values)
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
    pipeline, batch, fields = _build(values, data)
    for source in data.sources:
        lines = [repr(source), *_decisions(source), *_group_sizes(source), *_balance(source)]
        lines += _moments(source)
        print(*map(picture.printable, lines), sep="\n  ")
    for row, text in enumerate(batch[fields.caption][:_LISTED_CAPTIONS] if fields.caption else ()):
        print(picture.printable(f"{fields.caption} of #{batch['_index'][row]}: {text[:200]}"))
    names = next((source.class_names for source in data.sources if source.class_names), None)
    title = f"Step {values.step} of seed {values.seed}, batch size {pipeline.batch_size}"
    titles = [name_of(source) for source in data.sources]
    labels = _labels(pipeline, data, values.step) if "label" in batch else None
    picture.save(picture.draw(title, batch, fields, titles, names, labels, values.step), out)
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


def _group_sizes(source: Source) -> list[str]:
    """Describes how many rows the groups have, if there are any."""
    if not (groups := table_of(source).groups):
        return []
    sizes = np.bincount(groups.numbers)
    return [
        f"{len(sizes):,} groups, with {sizes.min():,} to {sizes.max():,} rows each; "
        f"{(sizes < groups.take).sum():,} have fewer than {groups.take}, and repeat rows"
    ]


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
    """Marks as False the damaged images that a load has left for batches to mask."""
    return column.are_sound(rows, 1) if isinstance(column, Encoded) else np.ones(len(rows), bool)


def _labels(pipeline: Pipeline, data: Mix, first: int) -> np.ndarray:
    """Returns the labels `[steps, batch]` of the steps from `first` on, without reading images."""
    data = dataclasses.replace(data, sources=tuple(s.select("label") for s in data.sources))
    alone = dataclasses.replace(
        pipeline, data=data, host=(), device=(), masks=(), boxes=(), aligned=()
    )
    steps = range(first, min(first + _CHARTED_STEPS, STEP_LIMIT))
    return np.array([alone.batch_at(step)["label"] for step in steps])


_RECIPES = ("dino", "simclr", "fixmatch")
_CAPTIONS = ("caption", "txt", "text", "prompt")


def _build(values: flags.FlagValues, data: Mix) -> tuple[Pipeline, Batch, Shown]:
    """Returns the pipeline, its batch of --step with pixels as uint8, and the fields to draw."""
    first = data.sources[0]
    texts = [name for name, spec in first.spec.items() if spec == TEXT]
    if values.caption and values.caption not in texts:
        raise ValueError(f"--caption={values.caption} must be one of the text fields {texts}.")
    usual = next((name for name in _CAPTIONS if name in texts), next(iter(texts), None))
    caption = (usual if values.caption is None else values.caption) or None
    if values.views is not None:
        if values.masks or values.boxes or values.aligned:
            raise ValueError("Other fields do not follow views. Leave out --views to draw them.")
        kept = [name for name in ("image", "label", caption) if name in first.spec]
        data = dataclasses.replace(data, sources=tuple(s.select(*kept) for s in data.sources))
        pipeline, batch = _views(values, data)
        views = tuple(name for name, x in batch.items() if x.ndim == 5)
        return pipeline, batch, Shown(views, caption=caption)
    if "image" not in first.spec:
        pipeline = example.make_pipeline(values, data, 64)
        views = tuple(k for k, x in first.spec.items() if len(x.shape) == 4 and x.dtype == np.uint8)
        return pipeline, pipeline.batch_at(values.step), Shown(views, caption=caption)
    masks = mask_fields(first) if values.masks is None else values.masks
    masks = [name for name in masks if values.masks or name not in (values.aligned or ())]
    aligned = _aligned_fields(first, masks) if values.aligned is None else values.aligned
    boxes = _box_fields(data) if values.boxes is None else values.boxes
    padding = [ops.pad_to(name, most) for name in boxes if (most := _longest(data, name))]
    try:
        following = {"masks": masks, "boxes": boxes, "aligned": aligned}
        pipeline = example.make_pipeline(values, data, 64, first=padding, **following)
    except ValueError as error:
        if values.masks or values.boxes or values.aligned:
            raise
        # Fields that only looked as if they could follow do not keep the rest from being shown.
        rest = tuple(s.select(*(k for k in s.spec if k not in roles_of(s))) for s in data.sources)
        pipeline = example.make_pipeline(values, dataclasses.replace(data, sources=rest), 64)
        left = "Masks, boxes and aligned fields" if aligned else "Masks and boxes"
        masks, boxes, aligned = [], [], []
        print(picture.printable(f"{left} are not drawn. {error}"))
    fields = Shown(("image",), tuple(masks), tuple(boxes), caption, tuple(aligned))
    return pipeline, pipeline.batch_at(values.step), fields


def _aligned_fields(source: Source, masks: Sequence[str]) -> list[str]:
    """Lists the further images and maps that have a whole multiple of the first image's size."""
    views = table_of(source).views

    def size(name: str) -> tuple[int, ...]:
        return tuple(views[name].collect(range(1), image_sizes)[0])

    def is_picture(name: str) -> bool:
        shape, dtype = views[name].spec
        is_plane = len(shape) in (2, 3) and shape[2:] <= (4,) and dtype in moving_aligned.DTYPES
        return is_plane and not isinstance(views[name].parts[0], Ragged)

    found = []
    for name in (k for k in views if k not in ("image", *masks) and is_picture(k)):
        if scale_of(size(name), size("image")):
            found.append(name)
        elif None in views[name].spec.shape or scale_of(size("image"), size(name)):
            print(
                picture.printable(f"{name} is not drawn: its size is no multiple of the image's.")
            )
    return found


def _box_fields(data: Mix) -> list[str]:
    return [
        name
        for name, (shape, dtype) in data.sources[0].spec.items()
        if roles_of(data.sources[0]).get(name) == "boxes"
        or ("box" in name.lower() and shape[1:] == (4,) and dtype.kind == "f")
    ]


def _longest(data: Mix, name: str) -> int:
    """Returns the length to pad a ragged field to, or 0 for any other field."""
    views = [table_of(source).views[name] for source in data.sources if name in source.spec]
    columns = [part for view in views for part in view.parts if isinstance(part, Ragged)]
    return max((int(column.lengths.max(initial=1)) for column in columns), default=0)


def _views(values: flags.FlagValues, data: Mix) -> tuple[Pipeline, Batch]:
    if values.views not in _RECIPES and not values.views.isdecimal():
        raise ValueError(
            f"--views must be a number, or one of {', '.join(_RECIPES)}; found {values.views!r}."
        )
    if "image" not in data.sources[0].spec:
        raise ValueError(f"--views needs images, and {data.sources[0]!r} has none.")
    plain = example.make_pipeline(values, data, 64)
    options = {"batch_size": plain.batch_size, "seed": values.seed}
    if values.views == "fixmatch":
        if any(map(example.varies, data.sources)):
            raise ValueError("--views=fixmatch needs images of one size. Choose other views.")
        pixels = dataclasses.replace(data, sources=tuple(s.select("image") for s in data.sources))
        recipe = recipes.fixmatch(pixels, pixels, ratio=1, shift=values.pad, **options).unlabelled
        made = dataclasses.replace(recipe, repeat=plain.repeat)
        scaled = jax.device_get(made.on_device(made.batch_at(values.step)))
        views = {k: np.rint((scaled[k] + 1) * 127.5).astype(np.uint8) for k in ("weak", "strong")}
        return plain, plain.batch_at(values.step) | views
    if values.views == "dino":
        local_size = max(1, values.size * 3 // 7)
        host = recipes.dino(data, size=values.size, local_size=local_size, **options).host
    elif values.views == "simclr":
        host = recipes.simclr(data, size=values.size, **options).host
    else:
        host = [ops.views(views=(int(values.views), plain.host))]
    pipeline = dataclasses.replace(plain, host=host)
    return pipeline, pipeline.batch_at(values.step)
