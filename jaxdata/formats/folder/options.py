"""The options of loading a folder or a zip, and errors that answer with other options.

An error shows the problem, the tree, and a whole call of `jd.load` for each thing that may be
meant. docs/folders.md explains the options.
"""

import dataclasses
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from jaxdata.data.source import Source
from jaxdata.errors import DataError, one_of, true_or_false, whole_number
from jaxdata.formats.checking import Checking
from jaxdata.formats.folder_tree import Folder
from jaxdata.formats.options import is_array
from jaxdata.formats.protocol import checked_fields
from jaxdata.formats.table.delimited import ColumnKey, checked_column
from jaxdata.io.tree import Node
from jaxdata.io.zip_tree import ZipNode

_SHOWN_FOLDERS = (6, 3, 0)  # On each level of a tree.


@dataclasses.dataclass(frozen=True)
class Call:
    """A call of `jd.load`. It prints as code, and `options` holds only those that were given."""

    root: Node
    split: str | None
    options: Mapping[str, Any]

    def using(self, **options: Any) -> "Call":
        """Returns this call with options added or replaced. None takes an option away."""
        merged = {name: x for name, x in {**self.options, **options}.items() if name != "split"}
        gone = {name for name in _CHECKS if options.get(name, "") is None}
        kept = {name: value for name, value in merged.items() if name not in gone}
        return Call(self.root, options.get("split", self.split), kept)

    def at(self, folder: Node, split: str | None = None) -> "Call":
        """Returns this call for another folder."""
        return Call(folder, split, self.options)

    def __str__(self) -> str:
        arguments = [repr(str(self.root)), *[f"split={self.split!r}"] * bool(self.split)]
        for name, value in self.options.items():
            code = repr(str(value) if isinstance(value, Node) else value)
            arguments.append(f"{name}={name if name == 'labels' and is_array(value) else code}")
        return f"jd.load({', '.join(arguments)})"


class DoubtError(Exception):
    """A tree that cannot be loaded as it was asked for. It reaches the user as a `kind`.

    `fixes` has a call for each thing that may be meant, with the likeliest first.
    """

    def __init__(self, problem: str, fixes: Mapping[str, Call], kind: type = DataError) -> None:
        super().__init__(problem)
        self.problem, self.fixes, self.kind = problem, fixes, kind


@dataclasses.dataclass(frozen=True)
class Options:
    """What the user asked for, with the `call` that messages repeat."""

    call: Call
    labels: Node | bool | None = None  # False means no labels, and None that folders give them.
    classes: list[str] | Node | None = None
    first_classes: int | None = None
    file_column: ColumnKey | None = None
    label_column: ColumnKey | None = None  # False means that no column holds labels.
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
    def checked(cls, root: Node, split: str | None, **values: Any) -> Self:
        """Checks the arguments of a load. Those at their defaults are left out of the call."""
        checking, given = values.pop("checking", Checking()), {}
        for name, value in values.items():
            if type(value) is not type(getattr(cls, name)) or value != getattr(cls, name):
                value = _CHECKS[name](name, value)
                is_file = name in ("labels", "classes") and isinstance(value, str)
                given[name] = _located(root, value) if is_file else value
        given |= {"check": "headers"} if checking.headers_only else {}
        for name in ("skip_damaged", "bits", "background"):
            if getattr(checking, name) != getattr(Checking(), name):
                given[name] = getattr(checking, name)
        call = Call(root, split, given)
        return cls(call, checking=checking).of_call(call)

    def of_call(self, call: Call) -> Self:
        """Returns the options of a call that was derived from this load's."""
        given = {name: value for name, value in call.options.items() if name in _CHECKS}
        if is_array(given.get("labels")):
            given |= {"labels": False, "label_array": given["labels"]}
        if given.get("boxes"):
            given["fields"] = list(dict.fromkeys([*given.get("fields", ()), *given["boxes"]]))
        return type(self)(call, checking=self.checking, **given)

    @property
    def names_label_column(self) -> bool:
        """Whether `label_column` names a column, which may be column 0."""
        return self.label_column is not None and self.label_column is not False

    def error(self, problem: str, fixes: Mapping[str, Call], kind: type = DataError) -> Exception:
        """Returns an error that shows the tree, and a call for each thing that may be meant."""
        calls = (f"{meaning}:\n    {call}" for meaning, call in fixes.items())
        return kind("\n".join([problem, *_drawn(Folder.of(self.call.root)), *calls]))


def taking_options(load: Callable[..., Source]) -> Callable[..., Source]:
    """Spells out a format's `**given` as the fields of `Options`, for jd.load to inspect."""
    *own, _ = inspect.signature(load).parameters.values()
    fields, kind = inspect.signature(Options).parameters, inspect.Parameter.KEYWORD_ONLY
    shared = (fields[name].replace(kind=kind) for name in [*_CHECKS, "checking"])
    load.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
    return load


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
    "file_column": checked_column,
    "label_column": lambda name, x: x is not False and checked_column(name, x),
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
