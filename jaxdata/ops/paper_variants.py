"""The variants of pixel ops that one paper's code uses, and that its recipe is built from."""

import numpy as np

from jaxdata.errors import number_between
from jaxdata.ops._math.instructions import Code, only_where
from jaxdata.ops.base import Kernel, factory
from jaxdata.ops.multi_view import on_pixels
from jaxdata.ops.transforms import SKIP, Choice, Style, codes_of, instructions
from jaxdata.plan.backend import Array
from jaxdata.plan.draws import Draws

# FixMatch also draws the identity, as a fourteenth transform.
_FIXMATCH = (
    *("TfTranslateX", "TfTranslateY", "Rotate", "ShearX", "ShearY"),
    *("AutoContrast", "Equalize", "SolarizeIncreasing", "PosterizeIncreasing"),
    *("Color", "Contrast", "Brightness", "Sharpness"),
)


@factory
def pillow_blur(*, probability: float = 1.0) -> Kernel:
    """Applies Pillow's `GaussianBlur` with a uniform radius from 0.1 to 2, as DINO does.

    Pillow approximates the Gaussian by box filters, and repeats the pixels on the border.
    """
    probability = number_between("probability", probability)

    def table(draws: Draws, *_: int) -> Array:
        blur = (Code.BOX_BLUR, draws.uniform("radius", 0.1, 2.0))
        return only_where(draws.xp, draws.chance("apply", probability), blur)

    return on_pixels(table, [Code.BOX_BLUR])


@factory
def fixmatch_augment() -> Kernel:
    """Applies FixMatch's RandAugment: two transforms, each with a chance of one half.

    Each has a whole magnitude from 1 to 9. Warps take the nearest pixel, and fill with grey.
    """
    style, layers = Style("nearest", (128,)), (2,)

    def table(draws: Draws, height: int, width: int) -> Array:
        xp, op = draws.xp, draws.below("op", len(_FIXMATCH) + 1, layers)
        op = xp.where(draws.chance("apply", 0.5, layers) & (op < len(_FIXMATCH)), op, SKIP)
        level = xp.astype(1 + draws.below("magnitude", 9, layers), np.float32)
        sign = 1 - 2 * xp.astype(draws.chance("sign", 0.5, layers), np.float32)
        # The two translations move by ten pixels for each level, and FixMatch's by one.
        magnitude, unused = xp.where(op < 2, level / 10, level), level * 0
        choice = Choice(op, magnitude, sign, unused, unused, unused, unused)
        return instructions(xp, _FIXMATCH, choice, style, (height, width))

    return on_pixels(table, codes_of(_FIXMATCH, style), style.fill)
