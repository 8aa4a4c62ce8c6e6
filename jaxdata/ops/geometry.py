"""Pads, crops and flips. They run on the host or the device, with the same pixels."""

from jaxdata.errors import number_between, whole_number
from jaxdata.ops.base import Op, factory
from jaxdata.ops.window import Span
from jaxdata.plan.draws import Draws

MAX_SIDE = 2**14


@factory
def pad_crop(pad: int) -> Op:
    """Pads `[H, W, C]` with `pad` zeros on each side, and crops back to `[H, W, C]` at random."""
    pad = whole_number("pad", pad, 0, MAX_SIDE)

    def window(draws: Draws, height: int, width: int) -> tuple[Span, Span]:
        top, left = (draws.below(name, 2 * pad + 1) - pad for name in ("top", "left"))
        return Span(height, top), Span(width, left)

    return Op(window=window)


@factory
def flip(*, probability: float = 0.5) -> Op:
    """Mirrors `[H, W, C]` left to right, each example on its own."""
    probability = number_between("probability", probability)
    return Op(
        window=lambda draws, height, width: (Span(height), _mirror(draws, width, probability))
    )


def _mirror(draws: Draws, size: int, probability: float) -> Span:
    flipped = draws.xp.astype(draws.chance("flip", probability), "int32")
    return Span(size, flipped * (size - 1), 1 - 2 * flipped)
