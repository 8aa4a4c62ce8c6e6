"""The steps that recipes share: loading the right split, and building a pipeline on it."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from jaxdata.data.combining import Mix
from jaxdata.data.source import Source
from jaxdata.errors import one_of
from jaxdata.formats.loading import load_for
from jaxdata.formats.paths import PathSpec
from jaxdata.ops.base import Op
from jaxdata.pipeline import Pipeline
from jaxdata.plan.shuffle import BlockShuffle

Data = Source | Mix | PathSpec


class Following(TypedDict, total=False):
    """The arguments that say which fields follow the image. A recipe passes them on."""

    masks: Sequence[str] | Mapping[str, int]
    boxes: Sequence[str]
    aligned: Sequence[str] | Mapping[str, bool] | None


def only_following(arguments: Following) -> Following:
    """Returns a recipe's further keyword arguments, unless `Following` lacks one of them."""
    for name in sorted(arguments.keys() - Following.__optional_keys__):
        raise TypeError(f"The recipe got an unexpected keyword argument {name!r}.")
    return arguments


def placed(augmentation: list[Op], augment_on: str) -> tuple[list[Op], list[Op]]:
    """Returns the ops for the end of `host` and for the start of `device`."""
    on_host = one_of("augment_on", augment_on, ("device", "host")) == "host"
    return (augmentation, []) if on_host else ([], augmentation)


def pipeline(
    data: Data,
    train: bool,
    batch_size: int,
    seed: int,
    host: Sequence[Op],
    device: Sequence[Op],
    following: Following,
    shuffle: bool | BlockShuffle = True,
    repeat: int = 1,
) -> Pipeline:
    """Builds an endless shuffled pipeline for training, or one ordered pass for evaluation."""
    options: dict[str, Any] = {"batch_size": batch_size, "seed": seed, **only_following(following)}
    options |= {"shuffle": shuffle, "repeat": repeat} if train else {"shuffle": False, "epochs": 1}
    source = data if isinstance(data, Source | Mix) else load_for(data, train=train)
    return Pipeline(source, host=host, device=device, **options)
