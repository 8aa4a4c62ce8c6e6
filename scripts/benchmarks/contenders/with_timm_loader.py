"""timm's own training loader, on the original files."""

import itertools
from collections.abc import Iterable
from typing import Any

import timm.data
import torch


def jpeg(path: str, policy: str, batch_size: int) -> Iterable[Any]:
    """The loader runs in this process, so that its CPU time is counted. Its batches are uint8."""
    torch.set_num_threads(1)
    loader = timm.data.create_loader(
        timm.data.create_dataset("", path),
        input_size=(3, 224, 224),
        batch_size=batch_size,
        is_training=True,
        auto_augment=policy,
        interpolation="bicubic",
        num_workers=0,
        persistent_workers=False,
        device=torch.device("cpu"),
    )
    # The outer loader only moves batches to the device, and normalizes them there.
    return itertools.chain.from_iterable(itertools.repeat(loader.loader))
