"""Glob patterns in which some brackets are a part of a name, as in `run [v2]/part-*.npz`."""

import glob
from collections.abc import Callable, Collection


def literal_first(pattern: str, find: Callable[[str], Collection[str]]) -> str:
    """`pattern`, with brackets and question marks escaped wherever real names have them.

    Args:
        pattern: A glob, with "/" between its parts.
        find: Gives the paths that match a glob.
    """
    settled: list[str] = []
    for part in pattern.split("/"):
        readings = dict.fromkeys((glob.escape(part).replace("[*]", "*"), part.replace("[", "[[]")))
        literal = (r for r in readings if r != part and find("/".join([*settled, r])))
        settled.append(next(literal, part))
    return "/".join(settled)
