"""The order of files that hold the parts of one data set."""

import re
from typing import Any


def natural(name: object) -> list[Any]:
    """A sort key that puts part-2 before part-10."""
    parts = re.split(r"([0-9]+)", str(name))
    return [[int(part) if place % 2 else part for place, part in enumerate(parts)], str(name)]
