"""Temporary, until the folder format has been converted."""

import os
from typing import Any, NamedTuple

from jaxdata.formats.files import WATCHED_FILES, Names, images  # noqa: F401
from jaxdata.io.tree import Node


class Listing(NamedTuple):
    source: Any
    root: Any
    names: Any
    listed_of_row: Any
    other_types: Any

    def listed(self) -> list[str]:
        start = os.path.join(self.root, "")
        return [start + name for name in self.names]


def checked(root: Any, names: Any, checking: Any, part: object) -> Any:
    return images(Node.of(root), names, checking, None, part)
