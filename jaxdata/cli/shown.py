"""Decides which fields `jaxdata show` draws, and builds the pipeline that makes them."""

import dataclasses

import jax
import numpy as np
from absl import flags

from jaxdata import ops, recipes
from jaxdata.cli import example
from jaxdata.cli.picture import Parts, printable
from jaxdata.data.columns import TEXT
from jaxdata.data.combining import Mix
from jaxdata.data.masks import mask_fields
from jaxdata.data.ragged import Ragged
from jaxdata.data.source import roles_of, table_of
from jaxdata.ops.base import Batch
from jaxdata.pipeline import Pipeline

_RECIPES = ("dino", "simclr", "fixmatch")
_CAPTIONS = ("caption", "txt", "text", "prompt")


def define_flags(values: flags.FlagValues) -> None:
    for name, default in (
        ("masks", "those with an integer for each pixel"),
        ("boxes", "those of floats [K, 4] with 'box' in their name"),
    ):
        meaning = f"The fields to draw as {name}. Default: {default}."
        flags.DEFINE_list(name, None, meaning, flag_values=values)
    caption = "The text field to write below each image. Default: one with a name such as 'txt'."
    flags.DEFINE_string("caption", None, caption, flag_values=values)
    views = f"Draw views: a number of crops of each image, or those of {', '.join(_RECIPES)}."
    flags.DEFINE_string("views", None, views, flag_values=values)


def build(values: flags.FlagValues, data: Mix) -> tuple[Pipeline, Batch, Parts]:
    """Returns the pipeline, its batch of --step with pixels as uint8, and the fields to draw."""
    first = data.sources[0]
    texts = [name for name, spec in first.spec.items() if spec == TEXT]
    if values.caption and values.caption not in texts:
        raise ValueError(f"--caption={values.caption} must be one of the text fields {texts}.")
    usual = next((name for name in _CAPTIONS if name in texts), next(iter(texts), None))
    caption = (usual if values.caption is None else values.caption) or None
    if values.views is not None:
        if values.masks or values.boxes:
            raise ValueError("Masks and boxes do not follow views. Leave out --views to draw them.")
        kept = [name for name in ("image", "label", caption) if name in first.spec]
        data = dataclasses.replace(data, sources=tuple(s.select(*kept) for s in data.sources))
        pipeline, batch = _views(values, data)
        views = tuple(name for name, x in batch.items() if x.ndim == 5)
        return pipeline, batch, Parts(views, caption=caption)
    if "image" not in first.spec:
        pipeline = example.make_pipeline(values, data, 64)
        views = tuple(k for k, x in first.spec.items() if len(x.shape) == 4 and x.dtype == np.uint8)
        return pipeline, pipeline.batch_at(values.step), Parts(views, caption=caption)
    masks = mask_fields(first) if values.masks is None else values.masks
    boxes = _box_fields(data) if values.boxes is None else values.boxes
    padding = [ops.pad_to(name, most) for name in boxes if (most := _longest(data, name))]
    try:
        pipeline = example.make_pipeline(values, data, 64, first=padding, masks=masks, boxes=boxes)
    except ValueError as error:
        if values.masks or values.boxes:
            raise
        # Fields that only looked like masks or boxes do not keep the rest from being shown.
        rest = tuple(s.select(*(k for k in s.spec if k not in roles_of(s))) for s in data.sources)
        pipeline = example.make_pipeline(values, dataclasses.replace(data, sources=rest), 64)
        masks, boxes = [], []
        print(printable(f"Masks and boxes are not drawn. {error}"))
    parts = Parts(("image",), tuple(masks), tuple(boxes), caption)
    return pipeline, pipeline.batch_at(values.step), parts


def _box_fields(data: Mix) -> list[str]:
    return [
        name
        for name, (shape, dtype) in data.sources[0].spec.items()
        if roles_of(data.sources[0]).get(name) == "boxes"
        or ("box" in name.lower() and shape[1:] == (4,) and dtype.kind == "f")
    ]


def _longest(data: Mix, name: str) -> int:
    """The length to pad a ragged field to, or 0 for any other field."""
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
