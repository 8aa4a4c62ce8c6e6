"""Ops for a pipeline's `host` and `device` lists. Images are `[H, W, C]` throughout."""

from jaxdata.ops.blending import cutmix, mixup
from jaxdata.ops.converting import normalize, one_hot, standardize, to_float
from jaxdata.ops.custom import numpy, per_batch, tensorflow
from jaxdata.ops.geometry import center_crop, flip, pad, pad_crop, random_crop, vertical_flip
from jaxdata.ops.nesting import on, only, views
from jaxdata.ops.padding import pad_to
from jaxdata.ops.photometric import blur, color_jitter, cutout, grayscale, random_erasing, solarize
from jaxdata.ops.policies import aug_splits, augmix, auto_augment, rand_augment
from jaxdata.ops.resizing import (
    adm_center_crop,
    random_resized_crop,
    resize,
    resize_center_crop,
    resize_pad,
    scale_jitter,
)

__all__ = [
    "adm_center_crop",
    "aug_splits",
    "augmix",
    "auto_augment",
    "blur",
    "center_crop",
    "color_jitter",
    "cutmix",
    "cutout",
    "flip",
    "grayscale",
    "mixup",
    "normalize",
    "numpy",
    "on",
    "one_hot",
    "only",
    "pad",
    "pad_crop",
    "pad_to",
    "per_batch",
    "rand_augment",
    "random_crop",
    "random_erasing",
    "random_resized_crop",
    "resize",
    "resize_center_crop",
    "resize_pad",
    "scale_jitter",
    "solarize",
    "standardize",
    "tensorflow",
    "to_float",
    "vertical_flip",
    "views",
]
