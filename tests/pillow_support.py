"""What Pillow makes of each transform that a policy can draw."""

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from jaxdata.ops import instructions, transforms

NAMES = (*transforms.WARPS, *(name for name in transforms.CODES if not name.startswith("Tf")))
LOOKUPS = [name for name in NAMES if transforms.CODES.get(name) in instructions.LOOKUPS]
FILL = (124, 116, 104)
MAGNITUDES = np.float32([9, 0, 1, 2.5, 3, 4.37, 5, 6, 7, 8.81, 10, 14])
SIGNS = np.float32([1, -1] * 6)
SHARES = np.full(12, 0.75, np.float32)
CUBIC = np.array([True, True, False, False] * 3)


def pillow(image, name, magnitude, sign, cubic):
    level, (width, height) = magnitude / 10, image.size
    signed = sign * level
    how = {"resample": Image.BICUBIC if cubic else Image.BILINEAR}
    how["fillcolor"] = FILL[: len(image.getbands())]
    matrices = {
        "ShearX": (1, 0.3 * signed, 0, 0, 1, 0),
        "ShearY": (1, 0, 0, 0.3 * signed, 1, 0),
        "TranslateXRel": (1, 0, 0.45 * signed * width, 0, 1, 0),
        "TranslateYRel": (1, 0, 0, 0, 1, 0.45 * signed * height),
    }
    if name in matrices:
        return image.transform(image.size, Image.AFFINE, matrices[name], **how)
    if name.startswith("Posterize"):
        bits = {"": 0, "Increasing": -4, "Original": 4}[name[9:]] + int(4 * level)
        bits = min(-bits if "Increasing" in name else bits, 8)
        return ImageOps.posterize(image, bits) if bits > 0 else image.point(lambda _: 0)
    if enhancer := getattr(ImageEnhance, name.removesuffix("Increasing"), None):
        rising = max(0.1, 1 + 0.9 * signed)
        return enhancer(image).enhance(rising if "Increasing" in name else 0.1 + 1.8 * level)
    capped = min(level, 1)
    return {
        "Rotate": lambda: image.rotate(30 * signed, **how),
        "AutoContrast": lambda: ImageOps.autocontrast(image),
        "Equalize": lambda: ImageOps.equalize(image),
        "Invert": lambda: ImageOps.invert(image),
        "Solarize": lambda: ImageOps.solarize(image, int(256 * capped)),
        "SolarizeIncreasing": lambda: ImageOps.solarize(image, 256 - int(256 * capped)),
        "SolarizeAdd": lambda: image.point(lambda v: v + min(128, int(110 * level)) * (v < 128)),
        "Desaturate": lambda: ImageEnhance.Color(image).enhance(0.5 - 0.5 * capped),
        "GaussianBlur": lambda: image.filter(ImageFilter.GaussianBlur(0.1 + 1.9 * capped)),
        "GaussianBlurRand": lambda: image.filter(ImageFilter.GaussianBlur(0.025 + 1.5 * capped)),
    }[name]()


def table_of(xp, op, names, interpolation, size):
    choice = transforms.Picks(op, MAGNITUDES, SIGNS, SHARES, CUBIC, SHARES, SHARES)
    style = transforms.Style(interpolation, FILL)
    table = transforms.instructions(xp, names, choice, style, size)
    return table, transforms.codes_of(names, style)


def errors(images, name, found, cubic=CUBIC):
    settings = zip(images, MAGNITUDES.tolist(), SIGNS.tolist(), cubic, strict=True)
    expected = [
        pillow(Image.fromarray(x[..., 0] if x.shape[-1] == 1 else x), name, *rest)
        for x, *rest in settings
    ]
    return abs(np.asarray(found).astype(int) - np.stack(expected).reshape(images.shape))
