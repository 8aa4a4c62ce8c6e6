"""The transforms that policies choose from, such as Rotate, and the sets that they come in.

Each transform turns a magnitude into an instruction. The names are timm's, and those that start
with "Tf" are the variants in big_vision's TensorFlow code. The sets are those of RandAugment and
AugMix, and AutoAugment's policies (Cubuk et al. 2019).
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxdata.ops.instructions import Code, Instruction, select
from jaxdata.plan.backend import Array, Backend

SKIP = -1


class Picks(NamedTuple):
    """The random choices of a policy, as arrays with an entry for each transform of each image.

    Attributes:
      op: An index into the policy's list of names, or `SKIP` to leave the image unchanged.
      magnitude: The strength of the transform, where 10 is the usual maximum.
      sign: 1 or -1, the direction of transforms that have one, such as Rotate.
      share: A uniform number in (0, 1), which picks the radius of GaussianBlurRand.
      cubic: Whether a warp samples bicubically, under the interpolation "random".
      row: A uniform number in (0, 1), which picks the row of Cutout's centre.
      column: The same for its column.
    """

    op: Array
    magnitude: Array
    sign: Array
    share: Array
    cubic: Array
    row: Array
    column: Array


class Style(NamedTuple):
    """The settings that all the warps of a policy share.

    Attributes:
      interpolation: A key of `WARP_CODES`.
      fill: The pixel value for uncovered areas: one, or one for each channel.
      translate: The shift at magnitude 10, as a fraction of the image's side.
    """

    interpolation: str
    fill: tuple[int, ...]
    translate: float = 0.45


WARP_CODES = {
    "bilinear": {Code.BILINEAR},
    "bicubic": {Code.BICUBIC},
    "random": {Code.BILINEAR, Code.BICUBIC},
    "nearest": {Code.NEAREST},
}
WARPS = ("Rotate", "ShearX", "ShearY", "TranslateXRel", "TranslateYRel")
TF_WARPS = ("TfShearX", "TfShearY", "TfTranslateX", "TfTranslateY")
_LEVELS = (
    *("Invert", "Solarize", "SolarizeIncreasing", "SolarizeAdd", "TfSolarize"),
    *("Posterize", "PosterizeIncreasing", "PosterizeOriginal"),
)
_ENHANCED = {
    "Brightness": Code.BRIGHTNESS,
    "Color": Code.COLOR,
    "Contrast": Code.CONTRAST,
    "Sharpness": Code.SHARPNESS,
}
CODES = {
    **dict.fromkeys(_LEVELS, Code.LEVELS),
    "AutoContrast": Code.AUTO_CONTRAST,
    "Equalize": Code.EQUALIZE,
    **_ENHANCED,
    **{f"{name}Increasing": code for name, code in _ENHANCED.items()},
    "Desaturate": Code.COLOR,
    "TfContrast": Code.BRIGHTNESS,
    "GaussianBlur": Code.BOX_BLUR,
    "GaussianBlurRand": Code.BOX_BLUR,
    "TfCutout": Code.BOX,
}
"""The code of each transform that is not a warp."""


def codes_of(names: Sequence[str], style: Style) -> frozenset[Code]:
    """Returns the codes that the instructions of these transforms can have."""
    warp = WARP_CODES[style.interpolation]
    return frozenset().union(*({CODES[name]} if name in CODES else warp for name in names))


def instructions(
    xp: Backend, names: Sequence[str], choice: Picks, style: Style, size: tuple[int, int]
) -> Array:
    """Returns the float32 table `[*choice.op.shape, WIDTH]`, for images of this `size`."""
    codes = WARP_CODES[style.interpolation]
    warp = min(codes) + xp.astype(choice.cubic, np.int32) * (len(codes) - 1)
    values = _matrices(xp, choice, style, *size) | _values(xp, choice, *size)
    return select(xp, choice.op, [(CODES.get(name, warp), *values[name]) for name in names])


def _matrices(
    xp: Backend, choice: Picks, style: Style, height: int, width: int
) -> dict[str, Instruction]:
    """Returns the affine matrix of each warp."""
    strength = choice.sign * choice.magnitude / 10
    angle = 30 * strength * (math.pi / 180)
    cos, sin, x, y = xp.cos(angle), xp.sin(angle), width / 2, height / 2
    shear = 0.3 * strength
    # TensorFlow shears about the centre of the first pixel, and not about its corner. The small
    # constant makes a sample that is halfway between two pixels take the later one, as it does.
    shift = 1e-3 - shear / 2
    return {
        "Rotate": (cos, -sin, x - cos * x + sin * y, sin, cos, y - sin * x - cos * y),
        "ShearX": (1, shear, 0, 0, 1, 0),
        "ShearY": (1, 0, 0, shear, 1, 0),
        "TranslateXRel": (1, 0, style.translate * width * strength, 0, 1, 0),
        "TranslateYRel": (1, 0, 0, 0, 1, style.translate * height * strength),
        "TfShearX": (1, shear, shift, 0, 1, 0),
        "TfShearY": (1, 0, 0, shear, 1, shift),
        "TfTranslateX": (1, 0, 100 * strength, 0, 1, 0),
        "TfTranslateY": (1, 0, 0, 0, 1, 100 * strength),
    }


def _values(xp: Backend, choice: Picks, height: int, width: int) -> dict[str, Instruction]:
    """Returns the values of each transform that is not a warp."""

    def scaled(most: int) -> Array:
        return xp.astype(choice.magnitude * most / 10, np.int32)

    strength = choice.magnitude / 10
    capped = xp.minimum(strength, 1)
    # This equals 0.1 + 1.8 * strength. In this form it is exactly 1 at magnitude 5, whether or not
    # the compiler uses a fused multiply-add.
    factor = 1 + 0.18 * (choice.magnitude - 5)
    increasing = xp.maximum(1 + 0.9 * choice.sign * strength, 0.1)
    row, column = (
        xp.astype(share * side, np.int32)
        for share, side in ((choice.row, height), (choice.column, width))
    )
    return {
        "AutoContrast": (),
        "Equalize": (),
        "Invert": (8, 0),
        "Posterize": (scaled(4), 256),
        "PosterizeIncreasing": (4 - scaled(4), 256),
        "PosterizeOriginal": (4 + scaled(4), 256),
        "Solarize": (8, scaled(256)),
        "SolarizeIncreasing": (8, 256 - scaled(256)),
        "SolarizeAdd": (8, 256, xp.minimum(scaled(110), 128)),
        **dict.fromkeys(_ENHANCED, (factor,)),
        **{f"{name}Increasing": (increasing,) for name in _ENHANCED},
        "Desaturate": (xp.maximum(0.5 - 0.5 * strength, 0),),
        "GaussianBlur": (0.1 + 1.9 * capped,),
        "GaussianBlurRand": (0.1 + (2 * capped - 0.1) * choice.share,),
        # TensorFlow casts the threshold to uint8, so 256 becomes 0 and inverts the whole image.
        "TfSolarize": (8, scaled(256) % 256),
        # big_vision takes the mean of the histogram's counts, and not that of the pixels.
        "TfContrast": (factor, min(height * width // 256, 255)),
        "TfCutout": (row - scaled(40), column - scaled(40), row + scaled(40), column + scaled(40)),
    }


Step = tuple[str, float, float]
"""One step of a sub-policy: an op's name, the chance of applying it, and its magnitude."""
Policy = tuple[tuple[Step, ...], ...]

_WITH_MAGNITUDE = ("Posterize", "Solarize", "Color", "Contrast", "Brightness", "Sharpness")
_INCREASING = tuple(f"{name}Increasing" for name in _WITH_MAGNITUDE)
_WITHOUT_MAGNITUDE = ("AutoContrast", "Equalize", "Invert")
_THREE_AUGMENT = ("SolarizeIncreasing", "Desaturate", "GaussianBlur")

RAND = (*_WITHOUT_MAGNITUDE, "SolarizeAdd", *_WITH_MAGNITUDE, *WARPS)
RAND_INCREASING = (*_WITHOUT_MAGNITUDE, "SolarizeAdd", *_INCREASING, *WARPS)
AUGMIX = ("AutoContrast", "Equalize", *_INCREASING, *WARPS)

NAMED_SETS: dict[str, tuple[str, ...] | dict[str, float]] = {
    "3a": _THREE_AUGMENT,
    "bigvision": (
        *_WITHOUT_MAGNITUDE,
        *("Rotate", "Posterize", "TfSolarize", "Color", "TfContrast", "Brightness", "Sharpness"),
        *(*TF_WARPS, "TfCutout", "SolarizeAdd"),
    ),
    "3aw": {
        **dict.fromkeys((*_WITHOUT_MAGNITUDE, *_INCREASING), 1),
        **dict.fromkeys(_THREE_AUGMENT, 6),
        **{"Rotate": 3, "ShearX": 2, "ShearY": 2},
    },
    "weights": {
        **dict.fromkeys(RAND_INCREASING, 0.05),
        **dict.fromkeys(("AutoContrast", "ColorIncreasing", "SharpnessIncreasing"), 0.25),
        **{"Rotate": 3, "ShearX": 2, "ShearY": 2, "TranslateXRel": 1, "TranslateYRel": 1},
    },
}
"""The op sets that RandAugment's key `t` selects. A dict has weights, and draws no op twice."""

_ORIGINAL: Policy = (
    (("PosterizeOriginal", 0.4, 8), ("Rotate", 0.6, 9)),
    (("Solarize", 0.6, 5), ("AutoContrast", 0.6, 5)),
    (("Equalize", 0.8, 8), ("Equalize", 0.6, 3)),
    (("PosterizeOriginal", 0.6, 7), ("PosterizeOriginal", 0.6, 6)),
    (("Equalize", 0.4, 7), ("Solarize", 0.2, 4)),
    (("Equalize", 0.4, 4), ("Rotate", 0.8, 8)),
    (("Solarize", 0.6, 3), ("Equalize", 0.6, 7)),
    (("PosterizeOriginal", 0.8, 5), ("Equalize", 1.0, 2)),
    (("Rotate", 0.2, 3), ("Solarize", 0.6, 8)),
    (("Equalize", 0.6, 8), ("PosterizeOriginal", 0.4, 6)),
    (("Rotate", 0.8, 8), ("Color", 0.4, 0)),
    (("Rotate", 0.4, 9), ("Equalize", 0.6, 2)),
    (("Equalize", 0.0, 7), ("Equalize", 0.8, 8)),
    (("Invert", 0.6, 4), ("Equalize", 1.0, 8)),
    (("Color", 0.6, 4), ("Contrast", 1.0, 8)),
    (("Rotate", 0.8, 8), ("Color", 1.0, 2)),
    (("Color", 0.8, 8), ("Solarize", 0.8, 7)),
    (("Sharpness", 0.4, 7), ("Invert", 0.6, 8)),
    (("ShearX", 0.6, 5), ("Equalize", 1.0, 9)),
    (("Color", 0.4, 0), ("Equalize", 0.6, 3)),
    (("Equalize", 0.4, 7), ("Solarize", 0.2, 4)),
    (("Solarize", 0.6, 5), ("AutoContrast", 0.6, 5)),
    (("Invert", 0.6, 4), ("Equalize", 1.0, 8)),
    (("Color", 0.6, 4), ("Contrast", 1.0, 8)),
    (("Equalize", 0.8, 8), ("Equalize", 0.6, 3)),
)
_V0: Policy = (
    (("Equalize", 0.8, 1), ("ShearY", 0.8, 4)),
    (("Color", 0.4, 9), ("Equalize", 0.6, 3)),
    (("Color", 0.4, 1), ("Rotate", 0.6, 8)),
    (("Solarize", 0.8, 3), ("Equalize", 0.4, 7)),
    (("Solarize", 0.4, 2), ("Solarize", 0.6, 2)),
    (("Color", 0.2, 0), ("Equalize", 0.8, 8)),
    (("Equalize", 0.4, 8), ("SolarizeAdd", 0.8, 3)),
    (("ShearX", 0.2, 9), ("Rotate", 0.6, 8)),
    (("Color", 0.6, 1), ("Equalize", 1.0, 2)),
    (("Invert", 0.4, 9), ("Rotate", 0.6, 0)),
    (("Equalize", 1.0, 9), ("ShearY", 0.6, 3)),
    (("Color", 0.4, 7), ("Equalize", 0.6, 0)),
    (("Posterize", 0.4, 6), ("AutoContrast", 0.4, 7)),
    (("Solarize", 0.6, 8), ("Color", 0.6, 9)),
    (("Solarize", 0.2, 4), ("Rotate", 0.8, 9)),
    (("Rotate", 1.0, 7), ("TranslateYRel", 0.8, 9)),
    (("ShearX", 0.0, 0), ("Solarize", 0.8, 4)),
    (("ShearY", 0.8, 0), ("Color", 0.6, 4)),
    (("Color", 1.0, 0), ("Rotate", 0.6, 2)),
    (("Equalize", 0.8, 4), ("Equalize", 0.0, 8)),
    (("Equalize", 1.0, 4), ("AutoContrast", 0.6, 2)),
    (("ShearY", 0.4, 7), ("SolarizeAdd", 0.6, 7)),
    (("Posterize", 0.8, 2), ("Solarize", 0.6, 10)),
    (("Solarize", 0.6, 8), ("Equalize", 0.6, 1)),
    (("Color", 0.8, 6), ("Rotate", 0.4, 5)),
)
# The paper's table gives each magnitude as one of ten bins, from 0 to 9.
_CIFAR10_BINS = (
    (("Invert", 0.1, 0), ("Contrast", 0.2, 6)),
    (("Rotate", 0.7, 2), ("TranslateX", 0.3, 9)),
    (("Sharpness", 0.8, 1), ("Sharpness", 0.9, 3)),
    (("ShearY", 0.5, 8), ("TranslateY", 0.7, 9)),
    (("AutoContrast", 0.5, 0), ("Equalize", 0.9, 0)),
    (("ShearY", 0.2, 7), ("Posterize", 0.3, 7)),
    (("Color", 0.4, 3), ("Brightness", 0.6, 7)),
    (("Sharpness", 0.3, 9), ("Brightness", 0.7, 9)),
    (("Equalize", 0.6, 0), ("Equalize", 0.5, 0)),
    (("Contrast", 0.6, 7), ("Sharpness", 0.6, 5)),
    (("Color", 0.7, 7), ("TranslateX", 0.5, 8)),
    (("Equalize", 0.3, 0), ("AutoContrast", 0.4, 0)),
    (("TranslateY", 0.4, 3), ("Sharpness", 0.2, 6)),
    (("Brightness", 0.9, 6), ("Color", 0.2, 8)),
    (("Solarize", 0.5, 2), ("Invert", 0.0, 0)),
    (("Equalize", 0.2, 0), ("AutoContrast", 0.6, 0)),
    (("Equalize", 0.2, 0), ("Equalize", 0.6, 0)),
    (("Color", 0.9, 9), ("Equalize", 0.6, 0)),
    (("AutoContrast", 0.8, 0), ("Solarize", 0.2, 8)),
    (("Brightness", 0.1, 3), ("Color", 0.7, 0)),
    (("Solarize", 0.4, 5), ("AutoContrast", 0.9, 0)),
    (("TranslateY", 0.9, 9), ("TranslateY", 0.7, 9)),
    (("AutoContrast", 0.9, 0), ("Solarize", 0.8, 3)),
    (("Equalize", 0.8, 0), ("Invert", 0.1, 0)),
    (("TranslateY", 0.7, 9), ("AutoContrast", 0.9, 0)),
)


def _from_bin(name: str, probability: float, place: int) -> Step:
    """Converts a step of the paper's table to the transform that torchvision makes of it."""
    if name == "Posterize":  # It keeps 8 bits down to 4.
        return "PosterizeOriginal", probability, 2.5 * (4 - round(place * 4 / 9))
    if name == "Solarize":  # The threshold goes from 255 down to 0.
        return name, probability, math.ceil(255 * (9 - place) / 9) * 10 / 256
    suffix = "Increasing" if name in _WITH_MAGNITUDE else "Rel" if "Translate" in name else ""
    return name + suffix, probability, place * 10 / 9


def _with_increasing_posterize(policy: Policy) -> Policy:
    return tuple(
        tuple(("PosterizeIncreasing" if "Posterize" in op else op, p, m) for op, p, m in steps)
        for steps in policy
    )


POLICIES: dict[str, Policy] = {
    "original": _ORIGINAL,
    "originalr": _with_increasing_posterize(_ORIGINAL),
    "v0": _V0,
    "v0r": _with_increasing_posterize(_V0),
    "cifar10": tuple(tuple(_from_bin(*step) for step in steps) for steps in _CIFAR10_BINS),
    "3a": ((("Solarize", 1.0, 5),), (("Desaturate", 1.0, 10),), (("GaussianBlurRand", 1.0, 10),)),
}
