"""FFCV, with a worker for each core and NumPy out."""

import itertools
import os
from collections.abc import Iterable
from typing import Any

import numpy as np
from ffcv.fields import IntField, RGBImageField, decoders
from ffcv.loader import Loader, OrderOption
from ffcv.transforms import RandomHorizontalFlip, RandomTranslate
from ffcv.writer import DatasetWriter

WORKERS = len(os.sched_getaffinity(0))


def small(path: str, out: str, batch_size: int) -> Iterable[Any]:
    arrays = np.load(path)
    _write(out, list(zip(arrays["image"], arrays["label"], strict=True)), RGBImageField())
    image = [decoders.SimpleRGBImageDecoder(), RandomTranslate(4), RandomHorizontalFlip()]
    return _endless(out, image, batch_size)


def _write(out: str, examples: Any, field: Any) -> None:
    writer = DatasetWriter(out, {"image": field, "label": IntField()}, num_workers=WORKERS)
    writer.from_indexed_dataset(examples)


def _endless(path: str, image: list[Any], batch_size: int) -> Iterable[Any]:
    pipelines = {"image": image, "label": [decoders.IntDecoder()]}
    loader = Loader(path, batch_size, WORKERS, order=OrderOption.RANDOM, pipelines=pipelines)
    return itertools.chain.from_iterable(itertools.repeat(loader))
