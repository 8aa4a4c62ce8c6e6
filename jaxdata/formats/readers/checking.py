"""How thoroughly a load checks encoded images, and what it keeps of each."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from jaxdata.codecs import images, small_pngs
from jaxdata.codecs.records import EncodedImage, Examined
from jaxdata.errors import one_of, whole_number

OPTIONS = ("check", "skip_damaged", "bits", "background")


class Checked(NamedTuple):
    """An image on its way into a store.

    Attributes:
      image: What is stored.
      pixels: The upright pixels of a small image, so that it need not be decoded again.
      name: None if all of the image has been checked. Otherwise, what a message is to call it if
        it turns out to be damaged, which is empty for a file that is stored as its path.
    """

    image: EncodedImage
    pixels: np.ndarray | None = None
    name: str | None = None


class Checking(NamedTuple):
    """The options of a load that say how its encoded images are checked and converted.

    A format gets them by declaring the parameter `checking: Checking`.
    """

    headers_only: bool = False
    skip_damaged: bool = False
    bits: int | None = None
    background: Any = 255

    @classmethod
    def of(
        cls, check: Any = "full", skip_damaged: Any = False, bits: Any = None, background: Any = 255
    ) -> Self:
        """Checks the user's values, which have the names in `OPTIONS`."""
        bits = None if bits is None else whole_number("bits", bits, 8, 16)
        return cls(checked_depth("check", check) == "headers", bool(skip_damaged), bits, background)

    @property
    def key(self) -> object:
        """The part of a cache key that tells these options apart."""
        return ["headers", self.skip_damaged] if self.headers_only else self.skip_damaged

    def examine(self, name: str, data: bytes, bits: int = 16) -> Examined:
        """Checks one image."""
        return (images.examine_header if self.headers_only else images.examine)(name, data, bits)

    def examine_small(self, files: Sequence[bytes]) -> Sequence[Examined | None]:
        """Checks at once those of some images that are small PNGs. Gives None for the others."""
        return [None] * len(files) if self.headers_only else small_pngs.examine(files)

    def kept(self, image: EncodedImage, pixels: np.ndarray | None, name: str = "") -> Checked:
        """What there is to write of an image that has passed `examine`."""
        return Checked(image, None, name) if self.headers_only else Checked(image, pixels)


def checked_depth(name: str, value: Any) -> str:
    """Returns the value of the option `check`, or lists the choices."""
    return one_of(name, value, ("full", "headers"))
