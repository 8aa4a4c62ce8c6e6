"""Builds the example pipeline that the commands `bench` and `show` run on a user's data."""

from typing import Any

from absl import flags

from jaxdata import ops
from jaxdata.cli import common
from jaxdata.data.combining import Mix, mix
from jaxdata.data.source import Source, roles_of
from jaxdata.errors import number_between
from jaxdata.formats.loading import load
from jaxdata.pipeline import Pipeline


def define_flags(values: flags.FlagValues, batch_size: str) -> None:
    """Defines the flags for data, mix and batch. `batch_size` is the default that help shows."""
    common.define_data_flags(values)
    flags.DEFINE_string("extra", None, "A second source to mix in.", flag_values=values)
    flags.DEFINE_float("extra_share", 0.7, "Its share of each batch.", flag_values=values)
    flags.DEFINE_string("grouped", None, "A field to group --data by.", flag_values=values)
    for name, default, purpose in (
        ("batch_size", None, f"Rows in a batch. Default: {batch_size}."),
        ("size", 224, "The crop of images that vary in size."),
        ("pad", 4, "The padding before the crop of other images."),
        ("repeat", 1, "Augmented copies of each --data example."),
        ("take", 4, "The rows to draw from each group of --grouped."),
        ("seed", 0, "The pipeline's seed."),
    ):
        flags.DEFINE_integer(name, default, purpose, flag_values=values)


def load_data(values: flags.FlagValues) -> Mix:
    """Loads and groups --data, and mixes in --extra if given, keeping the fields that both have."""
    source = common.load_source(values)
    if values.grouped:
        source = source.grouped(values.grouped, take=values.take)
    elif values["take"].present:
        raise ValueError("--take needs --grouped, which names the field to group the rows by.")
    if not values.extra:
        return mix([source], [1])
    share, extra = number_between("--extra_share", values.extra_share), load(values.extra)
    shared = [name for name in source.spec if name in extra.spec] or list(source.spec)
    return mix([source.select(*shared), extra.select(*shared)], [1 - share, share])


def varies(source: Source) -> bool:
    """Returns whether the source's images may differ in size."""
    return "image" in source.spec and None in source.spec["image"].shape


def make_pipeline(
    values: flags.FlagValues,
    data: Mix,
    batch_size: int,
    device: Any = (),
    first: Any = (),
    masks: Any = (),
    aligned: Any = (),
    **options: Any,
) -> Pipeline:
    """Builds a shuffled pipeline, which also crops and flips if the data has images.

    `batch_size` is used, rounded up to whole groups, unless --batch_size is given. `device` has
    further ops for the images, and `first` host ops for before the crop. `masks` follow the image
    beside the known ones, and are padded with the background. Of the other fields, only the
    `aligned` ones follow. `options` go to the pipeline.
    """
    any_size = any(map(varies, data.sources))
    crop = ops.random_resized_crop(values.size) if any_size else ops.pad_crop(values.pad)
    images = "image" in data.sources[0].spec
    known = [k for source in data.sources for k, role in roles_of(source).items() if role == "mask"]
    settled = ("image", *masks, *known, *options.get("boxes", ()))
    further = [name for name in data.sources[0].spec if name not in settled]
    if values.grouped:
        batch_size += -batch_size % (values.take * values.repeat)
    return Pipeline(
        data,
        batch_size=batch_size if values.batch_size is None else values.batch_size,
        seed=values.seed,
        repeat=[values.repeat, 1][: len(data.sources)],
        host=[*first, crop, ops.flip()] if images else [],
        device=device if images else [],
        masks=dict.fromkeys([*masks, *known] if images else (), 0),
        aligned={name: name in aligned for name in further} if aligned else [],
        **options,
    )
