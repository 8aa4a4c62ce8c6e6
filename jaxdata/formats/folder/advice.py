"""Words the errors about a folder: the problem, the tree, and calls that settle it."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxdata.errors import DataError
from jaxdata.formats.discovery.folders import Folder
from jaxdata.io import remote

_SHOWN_FOLDERS = (6, 3, 0)  # On each level of a tree.
_SHOWN_FILES = 3


class Variable(str):
    """An option's value that is too large to print, so that a call shows this name for it."""

    def __repr__(self) -> str:
        return str(self)


@dataclasses.dataclass(frozen=True)
class Call:
    """A call of `jd.load`. It prints as code, and `options` holds only those that were given."""

    path: Path
    split: str | None = None
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def using(self, **options: Any) -> "Call":
        """Returns this call with options added or replaced."""
        return Call(self.path, self.split, {**self.options, **options})

    def without(self, option: str) -> "Call":
        """Returns this call with one option less."""
        return Call(self.path, self.split, {k: v for k, v in self.options.items() if k != option})

    def at(self, folder: Path) -> "Call":
        """Returns this call for another folder, which is read as a whole."""
        return Call(folder, None, self.options)

    def text(self, spec: object) -> str:
        """Returns the code of this call, with `spec` as its first argument."""
        options = {"split": self.split, **self.options} if self.split else self.options
        arguments = (f"{name}={_literal(value)}" for name, value in options.items())
        return f"jd.load({', '.join([_literal(spec), *arguments])})"

    def __str__(self) -> str:
        return self.text(self.path)


class DoubtError(Exception):
    """A tree that cannot be loaded as it was asked for. It reaches the user as a `kind`.

    `fixes` has a call for each thing that may be meant, with the likeliest first.
    """

    def __init__(
        self, problem: str, fixes: Mapping[str, Call] | None = None, kind: type = DataError
    ) -> None:
        super().__init__(problem)
        self.problem, self.fixes, self.kind = problem, fixes or {}, kind


def message(problem: str, call: Call, fixes: Mapping[str, Call]) -> str:
    """Joins a problem, the tree that `call` reads, and a call for each thing that may be meant."""
    lines = [problem, *(_tree(Folder.on_disk(call.path)) if call.path.is_dir() else [])]
    for meaning, fix in fixes.items():
        lines += [f"{meaning}:", f"    {fix}"]
    return "\n".join(lines)


def some(names: Sequence[object], most: int = 10) -> str:
    """Quotes the first few names, and counts the rest."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more


def _literal(value: Any) -> str:
    if isinstance(value, os.PathLike):
        value = remote.url_of(Path(value)) or os.fspath(value)
    return repr(value)


def _tree(folder: Folder, depth: int = 0) -> list[str]:
    """Returns a line for the folder and its files, and lines for its first subfolders."""
    try:
        inner, others = list(folder.folders.values()), sorted({*folder.files} - {*folder.images})
    except (OSError, DataError):
        return []
    most = _SHOWN_FOLDERS[depth]
    held = [f"{len(folder.images):,} image(s)"] if folder.images else []
    held += [some(others, _SHOWN_FILES)] if others else []
    held += [f"{len(inner):,} folder(s)"] if len(inner) > most else []
    line = f"{'  ' * (depth + 1)}{repr(folder.name)[1:-1]}/  {'; '.join(held)}".rstrip()
    return [line, *(x for below in inner[:most] for x in _tree(below, depth + 1))]
