"""Ops for a pipeline's `host` and `device` lists. Images are `[H, W, C]` throughout."""

from jaxdata.ops.custom import per_batch, tensorflow
from jaxdata.ops.geometry import flip, pad_crop
from jaxdata.ops.scaling import normalize, to_float

__all__ = ["flip", "normalize", "pad_crop", "per_batch", "tensorflow", "to_float"]
