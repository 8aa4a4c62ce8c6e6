"""Prints the installed jaxdata's requirements, with each one pinned to its lower bound.

The tools of the `dev` extra are printed as they are, since users do not install them. `datasets`
is left out, and its tests skip, since it needs newer versions than those bounds.
"""

import importlib.metadata
from collections.abc import Iterable

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet


def at_floors(requirements: Iterable[str]) -> list[str]:
    """Returns the lines of a requirements file for a package's `all` and `dev` extras."""
    lines = set()
    for requirement in map(Requirement, requirements):
        marker, requirement.marker = requirement.marker, None
        if marker is None or marker.evaluate({"extra": "all"}):
            floors = [part.version for part in requirement.specifier if part.operator == ">="]
            if not floors:
                raise SystemExit(f"setup.py gives {requirement.name} no lower bound with '>='.")
            requirement.specifier = SpecifierSet(f"=={floors[0]}")
        elif requirement.name == "datasets" or not marker.evaluate({"extra": "dev"}):
            continue
        lines.add(str(requirement))
    return sorted(lines)


if __name__ == "__main__":
    print(*at_floors(importlib.metadata.requires("jaxdata") or []), sep="\n")
