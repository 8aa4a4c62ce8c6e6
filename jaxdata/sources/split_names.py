"""Choosing among the splits that a file holds."""

from collections.abc import Collection

from jaxdata.errors import NoSuchSplitError

_VALIDATION = ("val", "validation", "valid")


def choose_split(name: object, split: str | None, available: Collection[str]) -> str:
    """The stored name of `split`: "train" by default, else the only one there is."""
    if split is None and len(available) == 1:
        return next(iter(available))
    wanted = "train" if split is None else split
    for alias in (wanted, *(_VALIDATION if wanted in _VALIDATION else ())):
        for stored in available:
            if stored.lower() == alias.lower():
                return stored
    raise NoSuchSplitError(f"{name} has no split {wanted!r}. Choose one of {sorted(available)}.")


def refuse_split(name: object, split: str | None) -> None:
    """For data that is all of one piece."""
    if split is not None:
        raise NoSuchSplitError(
            f"{name} has no splits, but split={split!r} was given. "
            "Leave it out, and cut the source with subset() if needed."
        )
