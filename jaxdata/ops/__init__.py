"""Ops for a pipeline's `host` and `device` lists. Images are `[H, W, C]` throughout."""

from jaxdata.ops.custom import per_batch, tensorflow
from jaxdata.ops.geometry import center_crop, flip, pad, pad_crop, random_crop, vertical_flip
from jaxdata.ops.resizing import random_resized_crop, resize, resize_center_crop
from jaxdata.ops.scaling import normalize, to_float

__all__ = [
    "center_crop",
    "flip",
    "normalize",
    "pad",
    "pad_crop",
    "per_batch",
    "random_crop",
    "random_resized_crop",
    "resize",
    "resize_center_crop",
    "tensorflow",
    "to_float",
    "vertical_flip",
]
