"""FFCV, with a worker for each core and NumPy out."""

import itertools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from ffcv.fields import IntField, RGBImageField, decoders
from ffcv.loader import Loader, OrderOption
from ffcv.transforms import RandomHorizontalFlip, RandomTranslate
from ffcv.writer import DatasetWriter
from PIL import Image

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


class _Files:
    def __init__(self, folder: str) -> None:
        self.files = sorted(Path(folder).glob("*/*"))

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, row: int) -> tuple[np.ndarray, int]:
        return np.asarray(Image.open(self.files[row]).convert("RGB")), row


def jpeg(path: str, out: str, batch_size: int) -> Iterable[Any]:
    _write(out, _Files(path), RGBImageField(write_mode="jpg", max_resolution=500, jpeg_quality=90))
    image = [decoders.RandomResizedCropRGBImageDecoder((224, 224)), RandomHorizontalFlip()]
    return _endless(out, image, batch_size)
