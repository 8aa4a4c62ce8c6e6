"""How thoroughly a load checks encoded images, and what it keeps of each."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from jaxdata.codecs import images, small_pngs
from jaxdata.codecs.records import EncodedImage, Examined, Seen
from jaxdata.errors import one_of, whole_number

OPTIONS = ("check", "skip_damaged", "bits", "background")


class Checked(NamedTuple):
    """An image on its way into a store.

    Attributes:
      image: What is stored.
      pixels: The upright pixels of a small image, so that it need not be decoded again.
      name: None if all of the image has been checked. Otherwise, what a message is to call it if
        it turns out to be damaged, which is empty for a file that is stored as its path.
      seen: What `codecs.survey.surveyed` judges once all images are checked.
    """

    image: EncodedImage
    pixels: np.ndarray | None = None
    name: str | None = None
    seen: Seen = 0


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
        """Checks the user's values, which have the names in `OPTIONS`."""
        return cls(
            checked_depth("check", check) == "headers",
            bool(skip_damaged),
            None if bits is None else whole_number("bits", bits, 8, 16),
            None if background is None else _colour(background),
            check.max_side if isinstance(check, Shrinking) else None,
        )

    @property
    def key(self) -> object:
        """The part of a cache key that tells these options apart."""
        return list(self)

    @property
    def index_key(self) -> object:
        """What stands for these options in the name of a shared index, which is a stored format."""
        if self[2:] != Checking()[2:]:
            return self.key
        return ["headers", self.skip_damaged] if self.headers_only else self.skip_damaged

    def examine(self, name: str, data: bytes) -> Examined:
        """Checks one image."""
        how = images.Conversion(self.bits, self.background, self.max_side)
        return (images.examine_header if self.headers_only else images.examine)(name, data, how)

    def examine_small(self, files: Sequence[bytes]) -> Sequence[Examined | None]:
        """Checks at once those of some images that are small PNGs. Gives None for the others."""
        return [None] * len(files) if self.headers_only else small_pngs.examine(files)

    def kept(
        self, image: EncodedImage, pixels: np.ndarray | None, name: str = "", seen: Seen = 0
    ) -> Checked:
        """What there is to write of an image that has passed `examine`."""
        if self.headers_only:
            return Checked(image, None, name, seen)
        return Checked(image, pixels, None, seen)

    def copied(self, found: Examined, name: str = "") -> Checked:
        """Does what `kept` does, for an image whose own bytes are to be stored."""
        return self.kept(EncodedImage.of(found.record, found.data), found.pixels, name, found.seen)


def bytes_in(row: Any) -> int:
    """The bytes of the files and arrays in an example or a checked row, which may end a pair."""
    row, total = row[-1] if type(row) is tuple else row, 0
    for value in row.values() if type(row) is dict else ():
        # A `Placed` starts with its `Checked`, and that with its `EncodedImage`. Like an
        # `ImageFile`, the last has its bytes second.
        while isinstance(value, tuple) and len(value) > 1:
            value = value[1] if type(value[1]) is bytes else value[0]
        total += len(value) if type(value) is bytes else getattr(value, "nbytes", 0)
    return total


def _colour(background: Any) -> Any:
    values = [background] * 3 if np.ndim(background) == 0 else list(background)
    if len(values) != 3 or isinstance(background, str):
        raise ValueError(
            "background must be a grey value from 0 to 255, three such values for red, green and "
            f"blue, or None to drop alpha; found {background!r}."
        )
    return tuple(whole_number("background", value, 0, 255) for value in values)


def checked_depth(name: str, value: Any) -> str:
    """Returns the value of the option `check`, or lists the choices."""
    return one_of(name, value, ("full", "headers"))
