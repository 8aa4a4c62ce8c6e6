"""The options of loading a folder or a zip, which docs/folders.md explains."""

import dataclasses
import inspect
import os
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, Self

from jaxdata.data.source import Source
from jaxdata.errors import DataError, one_of, true_or_false, whole_number
from jaxdata.formats.checking import Checking
from jaxdata.formats.folder_tree import Folder
from jaxdata.formats.meaning import Numbering
from jaxdata.formats.options import is_array
from jaxdata.formats.protocol import ChoiceError, Choices, checked_fields
from jaxdata.formats.table import delimited, sheets
from jaxdata.io.tree import Node
from jaxdata.io.zip_tree import ZipNode

_SHOWN_FOLDERS = (6, 3, 0)  # On each level of a tree.


@dataclasses.dataclass(frozen=True)
class Options:
    """What the user asked for. `root` is the folder, or the top of the zip."""

    root: Node
    split: str | None
    labels: Node | bool | None = None  # False means no labels, and None that folders give them.
    classes: list[str] | Node | None = None
    first_classes: int | None = None
    file_column: delimited.ColumnKey | None = None
    label_column: delimited.ColumnKey | None = None  # False means that no column holds labels.
    fields: list[str] | None = None
    order: str | None = None
    encoding: str = "utf-8"
    first_label: int | None = None
    masks: str | bool | None = None  # A pattern for the masks. False means that no file is one.
    boxes: list[str] | None = None
    skip_unlisted: bool = False
    skip_types: Sequence[str] = ()
    checking: Checking = Checking()  # noqa: RUF009
    label_array: Any = None  # What `labels=` held, if that was an array.

    @classmethod
    def checked(cls, root: Node, split: str | None, **given: Any) -> Self:
        """Checks the arguments of a load."""
        for name in filter(_CHECKS.__contains__, given):
            if given[name] is not getattr(cls, name):
                value = _CHECKS[name](name, given[name])
                is_file = name in ("labels", "classes") and isinstance(value, str)
                given[name] = _located(root, value) if is_file else value
        if is_array(given.get("labels")):
            given |= {"labels": False, "label_array": given["labels"]}
        if given.get("boxes"):
            given["fields"] = list(dict.fromkeys([*(given.get("fields") or ()), *given["boxes"]]))
        return cls(root, split, **given)

    def using(self, spec: Node | None = None, **changes: Any) -> Self:
        """Returns the options of this load with some other arguments."""
        return dataclasses.replace(self, root=spec or self.root, **changes)

    @property
    def names_label_column(self) -> bool:
        """Whether `label_column` names a column, which may be column 0."""
        return self.label_column is not None and self.label_column is not False

    def class_names(self, known: Collection[str] = ()) -> list[str]:
        """Returns the names that `classes=` gives, if any. The data uses the `known` names."""
        names = self.classes or []
        names = classes_in(names, known, self.encoding) if isinstance(names, Node) else names
        Numbering(names)  # This refuses a name that occurs twice.
        return names

    def first_of(self, names: list[str]) -> list[str]:
        """Returns the class names that `first_classes=` keeps."""
        if names and (count := self.first_classes or 0) > len(names):
            raise DataError(
                f"{self.root} has {len(names)} classes, fewer than first_classes={count}."
            )
        return names[: self.first_classes]

    def error(self, problem: str, choices: Choices, kind: type = ChoiceError) -> Exception:
        """Returns an error that shows the tree, and a call for each thing that may be meant."""
        own = {"spec": self.root, "split": self.split}
        lines = [problem, *_drawn(Folder.of(self.root))]
        return kind("\n".join(lines), {why: own | changes for why, changes in choices.items()})


def taking_options(load: Callable[..., Source]) -> Callable[..., Source]:
    """Spells out a format's `**given` as the fields of `Options`, for jd.load to inspect."""
    *own, _ = inspect.signature(load).parameters.values()
    fields, kind = inspect.signature(Options).parameters, inspect.Parameter.KEYWORD_ONLY
    shared = (fields[name].replace(kind=kind) for name in [*_CHECKS, "checking"])
    load.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
    return load


def classes_in(file: Node, known: Collection[str], encoding: str) -> list[str]:
    """Reads whole lines as classes, unless their first words are ids or `known` names."""
    lines = map(str.strip, sheets.decoded(file, sheets.content(file), encoding).split("\n"))
    if not (rows := [(line, words) for line in lines if (words := delimited.words(line))]):
        raise DataError(f"{file} is empty. Give a file with one class on each line.")
    firsts = [words[0] for _, words in rows]
    wholes = [line if words[1:] or line in known else words[0] for line, words in rows]
    longer = {whole: first for whole, first in zip(wholes, firsts, strict=True) if whole != first}
    if any(whole in known for whole in longer):
        return [longer[x] if x not in known and longer.get(x) in known else x for x in wholes]
    ids = all(re.search(r"\d", first) for first in firsts) and len(set(firsts)) == len(firsts)
    numbered = all(words[1:] == [str(n)] for n, (_, words) in enumerate(rows))  # As in "cat 0".
    return firsts if ids or numbered or any(x in known for x in longer.values()) else wholes


def some(names: Sequence[object], most: int = 10) -> str:
    """Quotes the first few names, and counts the rest."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more


def _drawn(folder: Folder, depth: int = 0) -> list[str]:
    """Returns a line for the folder and its files, and lines for its first subfolders."""
    try:
        inner, others = list(folder.folders.values()), sorted({*folder.files} - {*folder.images})
    except (OSError, DataError):
        return []
    most = _SHOWN_FOLDERS[depth]
    held = [f"{len(folder.images):,} image(s)"] if folder.images else []
    held += [some(others, 3)] if others else []
    held += [f"{len(inner):,} folder(s)"] if len(inner) > most else []
    line = f"{'  ' * (depth + 1)}{repr(folder.name)[1:-1]}/  {'; '.join(held)}".rstrip()
    return [line, *(x for below in inner[:most] for x in _drawn(below, depth + 1))]


def _located(root: Node, location: str) -> Node:
    """Returns the file that an option names, which may lie in the zip that is being loaded."""
    path, top = str((node := root.tree.at(location)).absolute()), f"{root.absolute()}/"
    return root / path[len(top) :] if isinstance(root, ZipNode) and path.startswith(top) else node


def _path(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be the path of a file, found {value!r:.80}.")
    return os.fspath(value)


def _names(name: str, value: Any) -> list[str]:
    if isinstance(value, str) or not hasattr(value, "__iter__"):
        raise TypeError(f"{name} must be a list of strings, found {value!r:.80}.")
    return [str(item) for item in value]


def _masks(name: str, value: Any) -> str | bool:
    if isinstance(value, list | tuple) and len(value) < 2:  # As the formats with keys take it.
        value = value[0] if value else False
    if value is not False and not (isinstance(value, str | os.PathLike) and os.fspath(value)):
        raise TypeError(
            f"{name} must be the folder of the masks, one pattern for their names such as "
            f"'*_mask.png', or False; found {value!r:.80}."
        )
    return value is not False and os.path.expanduser(value)


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "labels": lambda name, x: x if x is False or is_array(x) else _path(name, x),
    "classes": lambda name, x: (_path if isinstance(x, str | os.PathLike) else _names)(name, x),
    "first_classes": lambda name, x: whole_number(name, x, 1),
    "file_column": delimited.checked_column,
    "label_column": lambda name, x: x is not False and delimited.checked_column(name, x),
    "fields": lambda name, x: checked_fields("load", x, None),
    "order": lambda name, x: one_of(name, x, ("text", "numeric")),
    "encoding": lambda name, x: str(x),
    "first_label": whole_number,
    "masks": _masks,
    "boxes": _names,
    "skip_unlisted": true_or_false,
    "skip_types": lambda name, types: [
        x if "*" in x else "." + x.lstrip(".").lower() for x in _names(name, types)
    ],
}
