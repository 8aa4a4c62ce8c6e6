"""What all recipes do alike."""

from typing import Any

from jaxdata.pipeline import Pipeline
from jaxdata.plan.shuffle import BlockShuffle
from jaxdata.sources.loading import load_for
from jaxdata.sources.mixing import Mix
from jaxdata.sources.source import Source
from jaxdata.sources.specs import Spec

Data = Source | Mix | Spec


def pipeline(
    data: Data, train: bool, shuffle: bool | BlockShuffle = True, **options: Any
) -> Pipeline:
    """An endless shuffled pipeline on the training split, or one pass over the other."""
    source = data if isinstance(data, Source | Mix) else load_for(data, train=train)
    return Pipeline(source, shuffle=train and shuffle, epochs=None if train else 1, **options)
