"""How thoroughly a load checks encoded images, and how it converts them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from jaxdata.codecs import images, small_pngs
from jaxdata.codecs.records import Examined
from jaxdata.errors import one_of, whole_number


class Shrinking(str):
    """A value of `check` with which a pack has the load shrink images that it would refuse."""

    max_side: int


class Checking(NamedTuple):
    """The options of a load that say how its encoded images are checked and converted.

    A format gets them by declaring the parameter `checking: Checking`.
    """

    headers_only: bool = False
    skip_damaged: bool = False
    bits: int | None = None
    background: tuple[int, int, int] | None = (255, 255, 255)
    max_side: int | None = None

    @classmethod
    def of(
        cls, check: Any = "full", skip_damaged: Any = False, bits: Any = None, background: Any = 255
    ) -> Self:
        """Checks the user's values."""
        return cls(
            one_of("check", check, ("full", "headers")) == "headers",
            bool(skip_damaged),
            None if bits is None else whole_number("bits", bits, 8, 16),
            None if background is None else _colour(background),
            check.max_side if isinstance(check, Shrinking) else None,
        )

    @property
    def key(self) -> object:
        """The part of a cache key that tells these options apart, and marks WebP as not copied."""
        return [*self, "WebP"]

    @property
    def index_key(self) -> object:
        """What stands for these options in the name of a shared index, which is a stored format."""
        if self[2:] != Checking()[2:]:
            return list(self)
        return ["headers", self.skip_damaged] if self.headers_only else self.skip_damaged

    def examine(self, name: str, data: bytes) -> Examined:
        """Checks one image."""
        how = images.Conversion(self.bits, self.background, self.max_side)
        return (images.examine_header if self.headers_only else images.examine)(name, data, how)

    def examine_small(self, files: Sequence[bytes]) -> Sequence[Examined | None]:
        """Checks at once those of some images that are small PNGs. Gives None for the others."""
        return [None] * len(files) if self.headers_only else small_pngs.examine(files)


def _colour(background: Any) -> Any:
    values = [background] * 3 if np.ndim(background) == 0 else list(background)
    if len(values) != 3 or isinstance(background, str):
        raise ValueError(
            "background must be a grey value from 0 to 255, three such values for red, green and "
            f"blue, or None to drop alpha; found {background!r}."
        )
    return tuple(whole_number("background", value, 0, 255) for value in values)
