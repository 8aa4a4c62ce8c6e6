"""DINO's augmentation as its authors run it: torchvision's transforms on Pillow images."""

import itertools
import random
from collections.abc import Iterable
from typing import Any

import torch
from PIL import Image, ImageFilter
from torchvision import datasets, transforms


def _blurred(image: Image.Image) -> Image.Image:
    # Pillow's blur is DINO's, and several times as fast as torchvision's own.
    return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2.0)))


def _view(size: int, scale: tuple[float, float], blur: float, solarize: float = 0) -> Any:
    bicubic = transforms.InterpolationMode.BICUBIC
    return transforms.Compose(
        [
            transforms.RandomResizedCrop(size, scale, interpolation=bicubic),
            transforms.RandomHorizontalFlip(),
            transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
            transforms.RandomGrayscale(0.2),
            transforms.RandomApply([_blurred], blur),
            transforms.RandomSolarize(128, solarize),
            transforms.PILToTensor(),
        ]
    )


def dino(path: str, batch_size: int) -> Iterable[Any]:
    """The loader runs in this process, so that its CPU time is counted. Its batches are uint8."""
    torch.set_num_threads(1)
    views = [_view(224, (0.4, 1), 1), _view(224, (0.4, 1), 0.1, 0.2)]
    views += [_view(96, (0.05, 0.4), 0.5)] * 8
    data = datasets.ImageFolder(path, lambda image: [view(image) for view in views])
    loader = torch.utils.data.DataLoader(data, batch_size, shuffle=True, drop_last=True)
    return itertools.chain.from_iterable(itertools.repeat(loader))
