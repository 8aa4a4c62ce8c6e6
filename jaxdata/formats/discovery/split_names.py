"""Choosing among the splits that a file holds."""

from collections.abc import Collection

from jaxdata.errors import NoSuchSplitError, UnsplitError

_SYNONYMS = (("val", "validation", "valid"), ("train", "training"), ("test", "testing"))


def choose_split(name: object, split: str | None, available: Collection[str]) -> str:
    """Finds the stored name of `split`. The default is the only split there is, or else "train"."""
    if split is None and len(available) == 1:
        return next(iter(available))
    wanted = "train" if split is None else split
    for alias in (wanted, *_names_of(wanted)):
        for stored in available:
            if stored.lower() == alias.lower():
                return stored
    raise NoSuchSplitError(f"{name} has no split {wanted!r}. Choose one of {sorted(available)}.")


def is_split(stored: str, split: str) -> bool:
    """Whether `stored` is a name of `split`."""
    return stored.lower() in _names_of(split)


def refuse_split(name: object, split: str | None) -> None:
    """Raises if a split is asked of data that has none."""
    if split is not None:
        raise UnsplitError(
            f"{name} has no splits, but split={split!r} was given. "
            "Leave it out, and cut the source with subset() if needed."
        )


def _names_of(split: str) -> tuple[str, ...]:
    return next((names for names in _SYNONYMS if split.lower() in names), (split.lower(),))
