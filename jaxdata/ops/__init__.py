"""Ops for a pipeline's `host` and `device` lists. Images are `[H, W, C]` throughout."""

from jaxdata.ops.blending import cutmix, mixup
from jaxdata.ops.color import blur, color_jitter, grayscale, solarize
from jaxdata.ops.custom import numpy, per_batch, tensorflow
from jaxdata.ops.erasing import cutout, random_erasing
from jaxdata.ops.geometry import center_crop, flip, pad, pad_crop, random_crop, vertical_flip
from jaxdata.ops.labels import one_hot
from jaxdata.ops.multi_view import aug_splits
from jaxdata.ops.padding import pad_to
from jaxdata.ops.policies import augmix, auto_augment, rand_augment
from jaxdata.ops.resizing import (
    adm_center_crop,
    random_resized_crop,
    resize,
    resize_center_crop,
    resize_pad,
    scale_jitter,
)
from jaxdata.ops.scaling import normalize, standardize, to_float
from jaxdata.ops.scoping import on, only
from jaxdata.ops.viewing import views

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
