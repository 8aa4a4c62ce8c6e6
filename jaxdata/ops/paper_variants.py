"""The variants of ops that one paper's code uses, and that its recipe is built from.

The crops follow TensorFlow's image ops. Those of big_vision also ignore EXIF rotation, as it does,
unless other fields follow the image.
"""

import numpy as np

from jaxdata.errors import number_between, whole_number
from jaxdata.ops._math import resample
from jaxdata.ops._math.resample import AREA, AS_STORED, BICUBIC, NO_ANTIALIAS, ResizeAxis
from jaxdata.ops.base import Kernel, factory
from jaxdata.ops.geometry import MAX_SIDE
from jaxdata.ops.instructions import Code, only_where
from jaxdata.ops.kernels import Resize, on_pixels
from jaxdata.ops.transforms import SKIP, Picks, Style, codes_of, instructions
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
        choice = Picks(op, magnitude, sign, unused, unused, unused, unused)
        return instructions(xp, _FIXMATCH, choice, style, (height, width))

    return on_pixels(table, codes_of(_FIXMATCH, style), style.fill)


_ATTEMPTS = 10
_ASPECTS = np.arange(3072, 5448, dtype=np.uint32)  # From 0.75 to 1.33, in units of 1 / 4096.


@factory
def inception_crop(size: int) -> Kernel:
    """Resizes a box from `tf.image.sample_distorted_bounding_box`, without antialiasing.

    That op draws the box's height uniformly, and not its area, so its boxes are smaller on average
    than those of `random_resized_crop`. If no attempt fits, the whole image is taken.
    """
    return _distorted_box(size, 0.05, NO_ANTIALIAS | AS_STORED)


@factory
def simclr_crop(size: int) -> Kernel:
    """Crops as `inception_crop` does, but bicubic, upright, and at least a tenth of the image.

    SimCLR asks for 8% of the area or more, but also that the box covers a tenth of the image.
    """
    return _distorted_box(size, 0.1, NO_ANTIALIAS | BICUBIC)


def _distorted_box(size: int, least_area: float, filter_bits: int) -> Kernel:
    size = whole_number("size", size, 1, MAX_SIDE)
    least_shares = resample.fixed(np.sqrt(least_area * 4096 / _ASPECTS))

    def box(draws: Draws, height: Array, width: Array) -> Array:
        xp, place = draws.xp, draws.below("aspect", len(_ASPECTS), (_ATTEMPTS,))
        aspect = xp.take(xp.asarray(_ASPECTS), place)
        quarters = resample.square_root(xp, 16 * height * width)[:, None]
        least = xp.right_shift(quarters * xp.take(xp.asarray(least_shares), place), 16) + 1
        most = xp.minimum(height[:, None], (width[:, None] * 4096 + 2047) // aspect)
        choices = xp.maximum(most, least) - least + 1
        heights = least + xp.astype(draws.below("height", choices, (_ATTEMPTS,)), np.uint32)
        widths = xp.right_shift(heights * aspect + 2048, 12)
        h, w = height, width
        for attempt in reversed(range(_ATTEMPTS)):
            fits = least[:, attempt] <= most[:, attempt]
            h, w = xp.where(fits, heights[:, attempt], h), xp.where(fits, widths[:, attempt], w)
        top, left = draws.below("top", height - h), draws.below("left", width - w)
        axes = ResizeAxis(top, h, size, 0), ResizeAxis(left, w, size, 0)
        return resample.box_table(xp, axes, top * 0 + filter_bits)

    return Resize((size, size), box, as_stored=bool(filter_bits & AS_STORED))


@factory
def resize_small_and_crop(smaller: int, size: int) -> Kernel:
    """Resizes the shorter side to `smaller` with the area filter, and crops the middle square."""
    smaller = whole_number("smaller", smaller, 1, MAX_SIDE)
    size = whole_number("size", size, 1, smaller)

    def box(draws: Draws, height: Array, width: Array) -> Array:
        xp, axes = draws.xp, []
        for length in (height, width):
            scaled = resample.divide(length * smaller, xp.minimum(height, width))
            axes.append(ResizeAxis(0, length, scaled, (scaled - size) // 2))
        return resample.box_table(xp, axes, xp.astype(height * 0, np.int32) + (AREA | AS_STORED))

    return Resize((size, size), box, as_stored=True)
